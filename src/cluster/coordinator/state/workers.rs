//! Workers joining and leaving the pool.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::timers::Timer;
use super::worker_programs::WorkerPrograms;
use super::{Command, Effect, PoolState, StoredProgram};
use crate::cluster::model::buffer::Holding;
use crate::cluster::model::id::{AttachmentId, BufferId, CoordinatorId, ProgramId, WorkerId};
use crate::cluster::model::labels::Labels;
use crate::cluster::model::ledger::{Claimant, Ledger, Resources};
use crate::cluster::model::member::HostingUpdate;
use crate::error::{Error, Result, error};
use crate::security::Owner;
use crate::wire::duration;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::version::Release;

const WORKERS_MAX: usize = 4096;
/// How long a new coordinator waits for the workers and ranks of its predecessor. It is longer than their
/// longest pause between two tries to connect.
pub(crate) const REGROUP_TIME: Duration = Duration::from_millis(1500);

/// A worker's `Hello`, checked.
pub(crate) struct WorkerRegistration {
    pub(crate) id: WorkerId,
    pub(crate) name: String,
    pub(crate) capacity: Resources,
    pub(crate) labels: Labels,
    /// Its data port.
    pub(crate) endpoint: pool::Endpoint,
    /// The port of its gRPC services.
    pub(crate) transfer_port: u16,
    /// The shards that it has kept from an earlier connection. It keeps its hosted ranks and programs too.
    pub(crate) holdings: Vec<Holding>,
    pub(crate) hosted: HostingUpdate,
    pub(crate) programs: Vec<StoredProgram>,
    /// The kept programs that did not fit in its `Hello`.
    pub(crate) further_programs: Vec<ProgramId>,
    /// The coordinator that it was last attached to.
    pub(crate) incarnation: Option<CoordinatorId>,
    /// The version that both ends speak.
    pub(crate) protocol_version: u32,
    pub(crate) cpu_kind: String,
    /// Set if it can resume this attachment.
    pub(crate) attachment: Option<AttachmentId>,
}

/// What the coordinator knows of a worker in the pool.
pub(super) struct WorkerRecord {
    /// No other worker in the pool has it.
    pub(super) name: String,
    pub(super) labels: Labels,
    /// Its data port.
    pub(super) endpoint: pool::Endpoint,
    /// It can share a run or a group only with workers of the same link version. Shards move over gRPC, between any.
    pub(super) release: Release,
    /// The same for workers whose CPUs give the same bits for every op.
    pub(super) cpu_kind: String,
    /// The port of its gRPC services.
    pub(super) transfer_port: u16,
    pub(super) ledger: Ledger,
    /// Its machine's load average for each core.
    pub(super) load: f64,
    pub(super) programs: WorkerPrograms,
    /// What the compiled forms of its idle programs take. That is not in its ledger, since it drops them at need.
    pub(super) idle_program_bytes: u64,
    /// What it was last told that each owner with a cap may take of its unplanned memory.
    pub(super) allowances: BTreeMap<Owner, u64>,
    /// Set while it is being drained.
    pub(super) drain: Option<Drain>,
    /// Whether its connection has broken, and it has not come back yet.
    pub(super) is_away: bool,
    /// Whether it has failed too many runs in a row.
    pub(super) is_set_aside: bool,
}

/// A drain that is under way.
pub(super) struct Drain {
    /// Whether the worker has begun to hand over its shards. Until the others have room for them, it goes on working.
    pub(super) is_admitted: bool,
    /// For a worker that will exit in any case, when it is admitted whether or not there is room.
    pub(super) forced_at: Option<Instant>,
    /// The runs up to this number were accepted before it was admitted, and may still use the worker.
    pub(super) last_run: u64,
    /// How many have asked for the drain, counting the worker itself. It is withdrawn when all of them give up.
    pub(super) requests: usize,
    /// What last kept the worker from leaving. The next search starts there, since one follows each of many copies.
    pub(super) blocker: Cell<Claimant>,
}

impl WorkerRecord {
    /// Whether it may have the things of `owner`, and has all the labels in `selector`.
    pub(super) fn suits(&self, owner: Owner, selector: &Labels) -> bool {
        (owner == Owner::DEFAULT || self.release.knows_owners())
            && selector.iter().all(|(key, value)| self.labels.get(key) == Some(value))
    }

    /// Whether it is neither draining nor set aside.
    pub(super) fn is_healthy(&self) -> bool {
        self.drain.is_none() && !self.is_set_aside
    }

    /// Whether it is handing over its shards, so that they no longer count as copies.
    pub(super) fn is_leaving(&self) -> bool {
        self.drain.as_ref().is_some_and(|drain| drain.is_admitted)
    }

    /// The buffers of which it holds shards, or is fetching some.
    pub(super) fn buffers(&self) -> Vec<BufferId> {
        let buffer = |claimant| if let Claimant::Buffer(id) = claimant { Some(id) } else { None };
        self.ledger.claimants().filter_map(buffer).collect()
    }

    /// How another worker fetches shards from it.
    pub(super) fn as_holder(&self) -> pool::Holder {
        pool::Holder { endpoint: Some(self.endpoint.clone()), port: self.transfer_port.into() }
    }
}

impl PoolState {
    /// Adds a worker, with all that it has kept. If it is in the pool already, that attachment ends, and its runs are
    /// placed again.
    pub(crate) fn join_worker(&mut self, now: Instant, registration: WorkerRegistration) -> Result<()> {
        let WorkerRegistration {
            protocol_version,
            cpu_kind,
            id,
            name,
            capacity,
            labels,
            endpoint,
            transfer_port,
            holdings,
            hosted,
            programs,
            further_programs,
            incarnation,
            attachment,
        } = registration;
        let reason = error!(Unavailable, "it connected again");
        let has_rejoined = self.workers.contains_key(&id);
        if has_rejoined {
            self.effects.push_back(Effect::Disconnect { worker: id, reason: reason.clone() });
            self.forget_worker(now, id, &reason);
        }
        if self.workers.len() >= WORKERS_MAX {
            return Err(error!(ResourceExhausted, "the pool has reached its limit of {WORKERS_MAX} workers"));
        }
        let name = self.unique_name(name);
        let welcome = pool::Welcome {
            name: name.clone(),
            heartbeat_interval: Some(duration::encode(self.settings.heartbeat_timeout.interval())),
            heartbeat_timeout: Some(duration::encode(self.settings.heartbeat_timeout.0)),
            is_resumable: attachment.is_some(),
            incarnation: self.settings.incarnation.to_string(),
            protocol_version,
        };
        let load = self.workers_on(endpoint.host_id).next().map_or(0.0, |record| record.load);
        let mut ledger = Ledger::new(capacity);
        ledger.shares.is_shared = self.owners.len() > 1;
        let record = WorkerRecord {
            load,
            release: Release::of(&endpoint),
            cpu_kind,
            is_set_aside: self.failures.are_too_many(&name),
            ledger,
            programs: WorkerPrograms::default(),
            idle_program_bytes: 0,
            allowances: BTreeMap::new(),
            drain: None,
            is_away: false,
            name,
            labels,
            endpoint,
            transfer_port,
        };
        let is_reconnecting = incarnation == Some(self.settings.incarnation);
        if let Some(ends) = self.warm_up_ends().filter(|_| incarnation.is_some() && !is_reconnecting) {
            self.timers.set(Timer::Regroup, ends.min(now + REGROUP_TIME));
        }
        self.workers.insert(id, record);
        self.note_join_for_upgrade(now, id);
        self.hear_from(now, id);
        self.keep_pulse(now);
        self.send(id, Command::Welcome(welcome));
        self.order_speed_tests(id);
        self.adopt_holdings(now, id, holdings, is_reconnecting);
        self.adopt_programs(now, id, programs, is_reconnecting);
        self.recall_programs(id, further_programs, is_reconnecting);
        self.adopt_seats(now, id, hosted);
        // This comes after its shards are back, so that the runs can be retried.
        if has_rejoined {
            self.lose_devices(now, id, &reason);
        }
        self.unpark_runs();
        self.rebalance(now);
        Ok(())
    }

    /// Gives programs, copies and runs to the workers that can take them now.
    pub(super) fn rebalance(&mut self, now: Instant) {
        self.admit_drains(now);
        self.store_programs();
        self.replenish_all(now);
        self.schedule(now);
    }

    fn workers_on(&mut self, host: u64) -> impl Iterator<Item = &mut WorkerRecord> {
        self.workers.values_mut().filter(move |record| record.endpoint.host_id == host)
    }

    /// `wanted`, with a number after it if it is taken.
    fn unique_name(&self, wanted: String) -> String {
        let taken: BTreeSet<&str> = self.workers.values().map(|record| record.name.as_str()).collect();
        let mut names =
            std::iter::once(wanted.clone()).chain((2..).map(|number| format!("{wanted}-{number}")));
        names.find(|name| !taken.contains(name.as_str())).expect("there are more numbers than workers")
    }

    pub(crate) fn handle_heartbeat(
        &mut self,
        now: Instant,
        worker: WorkerId,
        load: f64,
        used_buffers: &[BufferId],
    ) {
        let Some(record) = self.workers.get_mut(&worker) else { return };
        let load = if load.is_finite() { load.max(0.0) } else { 0.0 };
        // Placement compares the whole part of loads. All workers of a host get a new one at once, or else it would
        // choose among them by who reported last.
        if std::mem::replace(&mut record.load, load) as u64 != load as u64 {
            let host = record.endpoint.host_id;
            for neighbour in self.workers_on(host) {
                neighbour.load = load;
            }
        }
        for &buffer in used_buffers {
            self.touch_buffer(now, buffer);
        }
    }

    /// Drops a worker that has failed. Its runs fail or are retried, and its shards count as lost until it
    /// announces them again.
    pub(crate) fn lose_worker(&mut self, now: Instant, worker: WorkerId, reason: Error) {
        if self.workers.contains_key(&worker) {
            self.effects.push_back(Effect::Disconnect { worker, reason: reason.clone() });
            self.remove_worker(now, worker, &reason);
            self.schedule(now);
        }
    }

    /// Removes all traces of a worker that was lost or drained. The caller must then call `schedule`.
    pub(super) fn remove_worker(&mut self, now: Instant, worker: WorkerId, reason: &Error) {
        self.forget_worker(now, worker, reason);
        self.note_vacancy(now);
        self.lose_devices(now, worker, reason);
        self.end_upgrade_if_complete();
        self.replenish_all(now);
    }

    /// Removes a worker with its shards, programs and ranks. Its runs are left to the caller.
    fn forget_worker(&mut self, now: Instant, worker: WorkerId, reason: &Error) {
        let Some(record) = self.workers.remove(&worker) else { return };
        self.draining.remove(&worker);
        self.timers.clear(Timer::Worker(worker));
        self.timers.clear(Timer::Grace(worker));
        if record.ledger.claimants().any(|claimant| matches!(claimant, Claimant::Run(_))) {
            self.count_failure(now, &record.name);
        }
        self.forget_speeds(&record);
        self.lose_shards(worker, &record);
        self.lose_recalls(worker);
        self.lose_keeper(worker);
        self.lose_seats(now, worker, &record.name, reason);
    }

    /// Takes the news that a worker offers another amount of memory, as after its pod was resized.
    pub(super) fn resize_worker(&mut self, now: Instant, worker: WorkerId, bytes: u64) {
        if let Some(record) = self.workers.get_mut(&worker).filter(|it| it.ledger.capacity().bytes != bytes) {
            record.ledger.resize(bytes);
            self.unpark_runs();
            self.rebalance(now);
        }
    }

    pub(crate) fn worker_count(&self) -> usize {
        self.workers.len()
    }

    pub(crate) fn worker_name(&self, worker: WorkerId) -> Option<&str> {
        self.workers.get(&worker).map(|record| record.name.as_str())
    }
}
