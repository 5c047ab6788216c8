//! Describes the state to clients, in the messages of the public services.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use prost::Message;

use super::PoolState;
use super::buffer::BufferRecord;
use super::runs::ActiveRun;
use super::workers::WorkerRecord;
use crate::cluster::model::id::{BufferId, RunId, WorkerId};
use crate::cluster::model::ledger::{Claimant, Unplanned, in_whole_mebibytes};
use crate::error::{Error, ErrorKind, Result, error};
use crate::program::graph::ShardedShape;
use crate::security::Caller;
use crate::system::id::{Id, abridged};
use crate::wire::duration;
use crate::wire::proto::v1::{self, RunState, WorkerState};

/// Leaves room in a 4 MiB response for one more item, and for the rest of the message.
const PAGE_BYTES_MAX: usize = 2 << 20;
const FINISHED_IN_STATUS: usize = 10;

/// Takes numbered items while they fit. Also returns the number at which the next page starts, if any.
fn page<T: Message>(items: impl Iterator<Item = (u64, T)>, size: usize) -> (Vec<T>, Option<u64>) {
    let (mut taken, mut bytes) = (Vec::new(), 0);
    for (number, item) in items {
        bytes += item.encoded_len();
        if taken.len() == size || (bytes > PAGE_BYTES_MAX && !taken.is_empty()) {
            return (taken, Some(number));
        }
        taken.push(item);
    }
    (taken, None)
}

/// A finished run as lists show it. Those are shown to people, so they leave out the handles of buffers.
pub(crate) fn for_a_list(run: &v1::Run) -> v1::Run {
    let failure =
        run.failure.clone().map(|failure| v1::Failure { message: abridged(&failure.message), ..failure });
    v1::Run { result_buffers: Vec::new(), timelines: Vec::new(), failure, ..run.clone() }
}

impl PoolState {
    pub(crate) fn describe_run(&self, now: Instant, caller: Caller, id: RunId) -> Result<v1::Run> {
        if let Some(run) = self.runs.active.get(&id).filter(|run| caller.sees(run.owner())) {
            return Ok(self.describe_active(now, run));
        }
        let finished = self.runs.finished(caller).find(|finished| finished.id == id);
        let unknown = || error!(NotFound, "run {id} is unknown; only the latest runs are remembered");
        finished.map(|finished| finished.description.clone()).ok_or_else(unknown)
    }

    /// The runs that it can describe to a caller.
    pub(crate) fn run_ids(&self, caller: Caller) -> impl Iterator<Item = RunId> {
        self.active_runs(caller)
            .map(|run| run.submission.id)
            .chain(self.runs.finished(caller).map(|run| run.id))
    }

    fn active_runs(&self, caller: Caller) -> impl Iterator<Item = &ActiveRun> {
        self.runs.active.values().filter(move |run| caller.sees(run.owner()))
    }

    /// One page of runs, newest first, starting at the run numbered `from`. Also returns where the next page
    /// starts.
    pub(crate) fn list_runs(
        &self,
        now: Instant,
        caller: Caller,
        from: Option<u64>,
        size: usize,
    ) -> (Vec<v1::Run>, Option<u64>) {
        // Only the runs that fit on the page are described.
        enum Listed<'a> {
            Active(&'a ActiveRun),
            Finished(&'a v1::Run),
        }
        let active = self.active_runs(caller).map(|run| (run.number, Listed::Active(run)));
        let finished = self.runs.finished(caller).map(|run| (run.number, Listed::Finished(&run.description)));
        let mut runs: Vec<_> =
            active.chain(finished).filter(|&(number, _)| from.is_none_or(|from| number <= from)).collect();
        runs.sort_by_key(|&(number, _)| std::cmp::Reverse(number));
        let describe = |run| match run {
            Listed::Active(run) => self.describe_active(now, run),
            Listed::Finished(description) => for_a_list(description),
        };
        page(runs.into_iter().map(|(number, run)| (number, describe(run))), size)
    }

    /// Says what an active run waits for.
    pub(super) fn waiting_for(&self, run: &ActiveRun) -> String {
        match (run.placed, &run.shortfall) {
            (None, Some(shortfall)) if run.is_parked => format!("the pool to grow: {shortfall}"),
            (None, Some(shortfall)) => format!("room: {shortfall}"),
            (None, None) if let Some(run) = run.submission.awaited_runs().next() => {
                format!("the results of run {run}")
            }
            (None, None) => "its turn in the queue".to_owned(),
            (Some(_), _) if run.failure.is_some() => format!("{} to stop", run.silent_labels()),
            (Some(_), _) if run.uncopied.is_some() => "the copies of its results".to_owned(),
            (Some(_), _) => run.silent_labels(),
        }
    }

    fn describe_active(&self, now: Instant, run: &ActiveRun) -> v1::Run {
        let state = if run.placed.is_some() { RunState::Running } else { RunState::Queued };
        let mut devices = Vec::from_iter(run.parts.values().flat_map(|part| part.waits.iter().cloned()));
        devices.sort_by_key(|device| device.device);
        v1::Run { waiting_for: self.waiting_for(run), devices, ..outline(now, run, state) }
    }

    pub(super) fn describe_finished(
        &self,
        now: Instant,
        run: &ActiveRun,
        failure: Option<&Error>,
    ) -> v1::Run {
        let Some(error) = failure else {
            let result_buffers = run.submission.kept().map(|spec| spec.id.to_string()).collect();
            return v1::Run { result_buffers, ..outline(now, run, RunState::Succeeded) };
        };
        let state = if error.kind() == ErrorKind::Cancelled { RunState::Cancelled } else { RunState::Failed };
        v1::Run { failure: Some(error.into()), ..outline(now, run, state) }
    }

    /// Describes a buffer, which counts as a use of it.
    pub(crate) fn describe_buffer(
        &mut self,
        now: Instant,
        caller: Caller,
        id: BufferId,
    ) -> Result<v1::Buffer> {
        let description = self.buffer_message(now, self.buffers.get(caller, id)?);
        self.touch_buffer(now, id);
        Ok(description)
    }

    /// One page of buffers, oldest first, starting at those that were made at the time `from`. Also returns where the next
    /// page starts.
    pub(crate) fn list_buffers(
        &self,
        now: Instant,
        caller: Caller,
        from: Option<u64>,
        size: usize,
    ) -> (Vec<v1::Buffer>, Option<u64>) {
        let listed = self.buffers.listed.range((from.unwrap_or(0), BufferId(Id::LEAST))..);
        let seen = listed.filter_map(|&(created, id)| Some((created, self.buffers.get(caller, id).ok()?)));
        page(seen.map(|(created, buffer)| (created, self.buffer_message(now, buffer))), size)
    }

    fn buffer_message(&self, now: Instant, buffer: &BufferRecord) -> v1::Buffer {
        let holder = |worker: &WorkerId| {
            let record = &self.workers[worker];
            let (host, port) = (record.endpoint.host.clone(), record.transfer_port.into());
            let supports_parallel_transfers =
                crate::wire::version::Release::of(&record.endpoint).supports_parallel_transfers();
            v1::shard::Holder { worker: record.name.clone(), host, port, supports_parallel_transfers }
        };
        let ShardedShape { shape, tiling, whole } = &buffer.spec.sharded;
        let shard = |(device, ids): (usize, &Vec<WorkerId>)| {
            let origin = tiling.iter().flat_map(|tiling| tiling.origin(shape, tiling.tile_of(device)));
            v1::Shard {
                holders: ids.iter().map(holder).collect(),
                origin: origin.map(|index| index as i64).collect(),
            }
        };
        v1::Buffer {
            id: buffer.spec.id.to_string(),
            shape: Some(shape.into()),
            tiling: tiling.as_ref().map(Into::into),
            whole_shape: Some(whole.into()),
            device_count: buffer.spec.device_count as u32,
            shards: buffer.holders.iter().enumerate().map(shard).collect(),
            ttl: Some(duration::encode(buffer.spec.ttl)),
            copies: buffer.spec.replication.copies as u32,
            owner: buffer.spec.owner.to_string(),
            age: Some(duration::encode(Duration::from_nanos(
                self.unix_nanos(now).saturating_sub(buffer.spec.created_unix_nanos),
            ))),
            run: buffer.spec.run.map(|run| run.to_string()).unwrap_or_default(),
            is_filled: buffer.empty.is_empty() && buffer.check_shards().is_ok(),
        }
    }

    /// What takes a worker's memory, and the sum of that.
    fn memory_use(
        &self,
        WorkerRecord { ledger, idle_program_bytes, .. }: &WorkerRecord,
    ) -> (v1::worker::MemoryUse, u64) {
        let idle_program_bytes = in_whole_mebibytes(*idle_program_bytes).min(ledger.free().bytes);
        let unplanned = |purpose| ledger.owners().map(|owner| ledger.unplanned(owner, purpose)).sum();
        let mut parts = v1::worker::MemoryUse {
            program_bytes: ledger.records() + idle_program_bytes,
            queued_send_bytes: unplanned(Unplanned::QueuedSends),
            hosted_rank_bytes: unplanned(Unplanned::HostedRanks),
            call_bytes: unplanned(Unplanned::Calls),
            ..Default::default()
        };
        for claim in ledger.claims_on_slots() {
            let Claimant::Run(id) = claim.claimant else { continue };
            // Once a worker has reported, the claim has no slots, and is only for the results.
            let program = self
                .runs
                .active
                .get(&id)
                .filter(|_| claim.amount.slots > 0)
                .map(|run| &run.submission.program);
            let links = program.map_or(0, |program| program.link_claim() * claim.amount.slots as u64);
            let compiled = program.map_or(0, |program| program.compile_claim());
            parts.link_bytes += links;
            parts.program_bytes += compiled;
            parts.run_bytes += claim.amount.bytes.saturating_sub(links + compiled);
        }
        let total = ledger.used().bytes + idle_program_bytes;
        let v1::worker::MemoryUse {
            run_bytes,
            program_bytes,
            link_bytes,
            queued_send_bytes,
            hosted_rank_bytes,
            call_bytes,
            ..
        } = parts;
        parts.buffer_bytes = total.saturating_sub(
            run_bytes + program_bytes + link_bytes + queued_send_bytes + hosted_rank_bytes + call_bytes,
        );
        (parts, total)
    }

    pub(crate) fn describe_workers(&self, caller: Caller) -> Vec<v1::Worker> {
        let mut workers: Vec<_> = (self.workers.iter())
            .map(|(&worker, record)| (worker, record, self.memory_use(record)))
            .map(|(worker, record, (memory_use, memory_used_bytes))| v1::Worker {
                state: match record {
                    WorkerRecord { is_away: true, .. } => WorkerState::Away,
                    WorkerRecord { drain: Some(_), .. } => WorkerState::Draining,
                    WorkerRecord { is_set_aside: true, .. } => WorkerState::SetAside,
                    _ => WorkerState::Ready,
                }
                .into(),
                waiting_for: abridged(
                    &self.drain_waits_for(worker).filter(|_| caller.is_operator).unwrap_or_default(),
                ),
                name: record.name.clone(),
                host: record.endpoint.host.clone(),
                grpc_port: record.transfer_port.into(),
                data_port: record.endpoint.port,
                slots: record.ledger.capacity().slots as u32,
                slots_used: record.ledger.used().slots as u32,
                memory_bytes: record.ledger.capacity().bytes,
                memory_used_bytes,
                memory_use: Some(memory_use),
                load: record.load,
                release: record.release.name.clone(),
                labels: record.labels.clone().into_iter().collect(),
            })
            .collect();
        workers.sort_by(|a, b| a.name.cmp(&b.name));
        workers
    }

    /// What the owners that a caller may see take of the cluster.
    pub(crate) fn describe_owners(&self, caller: Caller) -> Vec<v1::OwnerUse> {
        let reserved = self.settings.budget.used();
        let mut owners = BTreeSet::from([caller.owner]);
        if caller.is_operator {
            owners.extend(self.owners.iter().chain(reserved.keys()));
            owners.extend(self.workers.values().flat_map(|record| record.ledger.owners()));
        }
        let describe = |owner| {
            let (used, runs) = (self.usage_of(owner).all(), self.runs.by_owner.get(&owner));
            v1::OwnerUse {
                owner: owner.to_string(),
                slots_used: used.slots as u32,
                slots_max: self.settings.caps.slots.of(owner).map(|slots| slots as u32),
                memory_used_bytes: used.bytes,
                memory_bytes_max: self.settings.caps.memory.of(owner),
                coordinator_memory_used_bytes: reserved.get(&owner).copied().unwrap_or_default(),
                runs_queued: runs.map_or(0, |runs| runs.waiting as u32),
                runs_running: runs.map_or(0, |runs| runs.placed as u32),
            }
        };
        owners.into_iter().map(describe).collect()
    }

    pub(crate) fn budget_bytes(&self) -> u64 {
        self.settings.budget.capacity()
    }

    /// The longest that a run has been waiting to be placed.
    pub(crate) fn longest_queued(&self, now: Instant) -> Duration {
        let waiting = self.runs.active.values().filter(|run| run.placed.is_none());
        waiting.map(|run| now - run.queued).max().unwrap_or_default()
    }

    /// With a store, a version's buffers are left out, since their loss loses nothing.
    pub(crate) fn buffers_short_of_copies(&self, caller: Caller) -> usize {
        let specs = self.buffers.short.iter().map(|id| &self.buffers.by_id[id].spec);
        specs
            .filter(|spec| caller.sees(spec.owner) && !(self.settings.has_store && spec.residence.is_some()))
            .count()
    }

    /// Active runs, oldest first, and then the latest that finished.
    pub(crate) fn describe_recent_runs(&self, now: Instant, caller: Caller) -> Vec<v1::Run> {
        let mut active = Vec::from_iter(self.active_runs(caller));
        active.sort_by_key(|run| run.number);
        let active = active.into_iter().map(|run| self.describe_active(now, run));
        let mut finished = Vec::from_iter(self.runs.finished(caller));
        finished.sort_by_key(|run| std::cmp::Reverse(run.ending_number));
        let finished = finished.into_iter().take(FINISHED_IN_STATUS).map(|run| for_a_list(&run.description));
        page(active.chain(finished).map(|run| (0, run)), usize::MAX).0
    }
}

/// The fields that the descriptions of active and finished runs share.
fn outline(now: Instant, run: &ActiveRun, state: RunState) -> v1::Run {
    let mut placements: Vec<_> = (run.parts.values())
        .map(|part| v1::run::Placement {
            worker: part.worker_name.clone(),
            devices: part.devices.iter().map(|&device| device as u32).collect(),
        })
        .collect();
    placements.sort_by(|a, b| a.devices.cmp(&b.devices));
    let (queued_for, ran_for) = run.durations(now);
    v1::Run {
        id: run.submission.id.to_string(),
        name: run.submission.name.clone(),
        state: state.into(),
        replicas: run.submission.program.signature().replicas() as u32,
        partitions: run.submission.program.signature().partitions() as u32,
        placements,
        retries: run.retried,
        owner: run.owner().to_string(),
        priority: run.submission.priority,
        queued_for: Some(duration::encode(queued_for)),
        ran_for: ran_for.map(duration::encode),
        ..Default::default()
    }
}
