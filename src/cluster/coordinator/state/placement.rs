//! Choosing workers for devices, shards and hosted ranks. These are pure functions, and place all or nothing.
//!
//! The devices of a run, and the ranks of a group, open links to each other. So they all go to workers of one
//! link version. Shards move over gRPC, and may be anywhere.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::ops::Bound;
use std::sync::Arc;

use bytesize::ByteSize;

use super::buffer::BufferRecord;
use super::leases::Homes;
use super::workers::WorkerRecord;
use crate::cluster::model::buffer::BufferSpec;
use crate::cluster::model::id::{ProgramId, WorkerId};
use crate::cluster::model::labels::Labels;
use crate::cluster::model::ledger::{Ledger, Resources};
use crate::error::{Quoted, Result, counted, error, listed};
use crate::security::Owner;

/// What a run needs.
pub(super) struct Demand<'a> {
    pub(super) owner: Owner,
    /// Its programs, each with what its graph claims on a worker that has yet to load it.
    pub(super) programs: Vec<(ProgramId, u64)>,
    /// Whether it needs workers that know of chains and leases.
    pub(super) needs_chains: bool,
    pub(super) homes: Homes,
    pub(super) device_count: usize,
    /// Whether its workers must have one kind of CPU, so that equal inputs give equal bits.
    pub(super) depends_on_cpu: bool,
    /// Working memory, links, and the arguments that came inline for each device.
    pub(super) bytes_per_device: u64,
    /// The compiled program and the inline arguments, which the devices on one worker share.
    pub(super) bytes_per_worker: u64,
    /// The buffers that it reads. A worker needs memory for a copy of each shard that it reads and does not
    /// hold.
    pub(super) buffers: Vec<&'a BufferRecord>,
    /// For each device, the single shards that it reads besides. Empty if no device reads any.
    pub(super) chosen: Vec<Vec<(&'a BufferRecord, usize)>>,
    /// The labels that its workers must have.
    pub(super) selector: Arc<Labels>,
    /// The run's place in the order of submission.
    pub(super) number: u64,
    /// Whether it fits without the workers that are set aside or draining. If so, it does not use them.
    pub(super) needs_only_healthy: bool,
    /// The workers on which it has failed. Empty if it does not fit without them.
    pub(super) avoided: Vec<WorkerId>,
}

/// The workers that a device may be given to.
#[derive(Clone, Copy, PartialEq)]
enum WorkerChoice {
    Home,
    /// Those that hold all its shards.
    Holder,
    Any,
}

/// One worker's part of a run.
#[derive(Default)]
pub(super) struct RunShare {
    pub(super) devices: Vec<usize>,
    /// What those devices take of the worker.
    pub(super) claim: Resources,
}

/// A key by which less loaded workers sort first: by whether they are away, by the share of slots in use, by that of
/// memory, and by the machine's load. `more` counts as in use.
fn loading(record: &WorkerRecord, more: Resources) -> impl Ord {
    let used = record.ledger.used() + more;
    let capacity = record.ledger.capacity();
    let fraction = |part: u64, whole: u64| (u128::from(part) << 32) / u128::from(whole.max(1));
    let slots = fraction(used.slots as u64, capacity.slots as u64);
    (record.is_away, slots, fraction(used.bytes, capacity.bytes), record.load as u64, &record.name)
}

/// The link versions of the workers, newest first.
pub(super) fn link_versions(workers: &BTreeMap<WorkerId, WorkerRecord>) -> impl Iterator<Item = u32> + use<> {
    let mut versions = BTreeSet::new();
    for record in workers.values() {
        versions.insert(record.release.link_version);
    }
    versions.into_iter().rev()
}

/// What to add to a message about the pool's room, if its workers cannot all work together.
pub(super) fn note_on_releases<'a>(records: impl Iterator<Item = &'a WorkerRecord>) -> String {
    let mut slots_by_version = BTreeMap::new();
    for record in records {
        let (_, slots) = slots_by_version.entry(record.release.link_version).or_insert((&record.release, 0));
        *slots += record.ledger.capacity().slots;
    }
    if slots_by_version.len() < 2 {
        return String::new();
    }
    let parts =
        slots_by_version.values().map(|(release, slots)| format!("{} on {release}", counted(*slots, "slot")));
    format!("; it can use only one link version, and the pool has {}", listed(parts))
}

/// Describes workers for an error, such as `the pool of 3 workers` or `the pool of 1 worker with
/// "zone=east"`.
pub(super) fn pool_of(count: usize, selector: &Labels) -> String {
    let labels = listed(selector.iter().map(|(key, value)| format!("{key}={value}")));
    let with = if labels.is_empty() { labels } else { format!(" with {}", Quoted(&labels)) };
    format!("the pool of {}{with}", counted(count, "worker"))
}

impl Demand<'_> {
    /// What it takes if all its devices are on one worker that holds its shards.
    pub(super) fn least(&self) -> Resources {
        let bytes = self.bytes_per_device.saturating_mul(self.device_count as u64);
        Resources { slots: self.slots_for(self.device_count), bytes }
            + Resources::memory(self.bytes_per_worker)
    }

    /// The slots that so many of its devices take on one worker.
    fn slots_for(&self, devices: usize) -> usize {
        devices.div_ceil(self.homes.devices_per_slot)
    }

    pub(super) fn room_when_idle(&self) -> impl Fn(&Ledger) -> Resources + use<> {
        let owner = self.owner;
        move |ledger| ledger.room_when_idle(owner)
    }

    fn may_use(&self, worker: &WorkerId, record: &WorkerRecord) -> bool {
        if !record.suits(self.owner, &self.selector) || self.avoided.contains(worker) {
            return false;
        }
        if self.needs_chains && !record.release.knows_chains() {
            return false;
        }
        if self.needs_only_healthy {
            return record.is_healthy();
        }
        record.drain.as_ref().is_none_or(|drain| self.number <= drain.last_run)
    }

    /// The bytes that `worker` would have to fetch for `device`, either of the replicated buffers or of the
    /// others.
    fn lacking(&self, worker: WorkerId, device: usize, replicated: bool) -> u64 {
        let buffers = self.buffers.iter().filter(|buffer| buffer.spec.is_replicated() == replicated);
        let whole = buffers.map(|&buffer| (buffer, buffer.spec.shard_for(device)));
        let chosen = self.chosen.get(device).filter(|_| !replicated).into_iter().flatten().copied();
        let lacked = whole.chain(chosen).filter(|(buffer, shard)| !buffer.holders[*shard].contains(&worker));
        lacked.fold(0, |bytes, (buffer, _)| bytes.saturating_add(buffer.spec.shard_bytes()))
    }

    /// What all its workers must have in common: the link version, and perhaps the kind of CPU.
    fn kind_of<'w>(&self, record: &'w WorkerRecord) -> (u32, &'w str) {
        (record.release.link_version, if self.depends_on_cpu { &record.cpu_kind } else { "" })
    }

    /// The kinds of the workers, those of the newest link version first.
    fn kinds<'w>(
        &self,
        workers: &'w BTreeMap<WorkerId, WorkerRecord>,
    ) -> impl Iterator<Item = (u32, &'w str)> + use<'w> {
        let mut kinds = BTreeSet::new();
        kinds.extend(workers.values().map(|record| self.kind_of(record)));
        kinds.into_iter().rev()
    }

    /// Places the devices in what `room` says is available on each worker.
    ///
    /// Of the kinds of worker on which the run fits, it takes the one that has to fetch the least, and then the newest.
    pub(super) fn place(
        &self,
        workers: &BTreeMap<WorkerId, WorkerRecord>,
        room: impl Fn(&Ledger) -> Resources,
    ) -> Option<BTreeMap<WorkerId, RunShare>> {
        let placements = self.kinds(workers).filter_map(|kind| {
            let usable = workers
                .iter()
                .filter(|(worker, record)| self.kind_of(record) == kind && self.may_use(worker, record));
            self.place_among(&Vec::from_iter(usable), &room)
        });
        // Unlike `min_by_key`, this counts nothing in the usual case of a single version.
        placements.min_by(|a, b| self.fetched_bytes(a).cmp(&self.fetched_bytes(b)))
    }

    /// The bytes of the shards that a placement's workers do not hold.
    fn fetched_bytes(&self, shares: &BTreeMap<WorkerId, RunShare>) -> u64 {
        let mut bytes: u64 = 0;
        for (&worker, share) in shares {
            bytes = bytes.saturating_add(self.lacking(worker, 0, true));
            for &device in &share.devices {
                bytes = bytes.saturating_add(self.lacking(worker, device, false));
            }
        }
        bytes
    }

    /// Gives each device in turn to its home, or else to the worker that has to fetch the least for it, and then to the least
    /// loaded.
    fn place_among(
        &self,
        workers: &[(&WorkerId, &WorkerRecord)],
        room: impl Fn(&Ledger) -> Resources,
    ) -> Option<BTreeMap<WorkerId, RunShare>> {
        let rooms = Vec::from_iter(workers.iter().map(|(_, record)| room(&record.ledger)));
        if rooms.iter().map(|room| room.slots).sum::<usize>() < self.slots_for(self.device_count) {
            return None;
        }
        // Replicated data is copied to a worker once, however many devices it gets.
        let copied: Vec<u64> = workers.iter().map(|&(&worker, _)| self.lacking(worker, 0, true)).collect();
        let mut shares: Vec<RunShare> = workers.iter().map(|_| RunShare::default()).collect();

        // Returns whether the device has found a worker.
        let mut assign = |device: usize, choice: WorkerChoice| {
            let home = self.homes.workers.get(device).copied().flatten();
            let candidates = workers.iter().enumerate().filter_map(|(index, &(&worker, record))| {
                if choice == WorkerChoice::Home && home != Some(worker) {
                    return None;
                }
                let share = &shares[index];
                let fetched = self.lacking(worker, device, false);
                let mut claim =
                    share.claim + Resources::memory(self.bytes_per_device) + Resources::memory(fetched);
                claim.slots = self.slots_for(share.devices.len() + 1);
                if share.devices.is_empty() {
                    claim =
                        claim + Resources::memory(self.bytes_per_worker) + Resources::memory(copied[index]);
                }
                let unloaded =
                    self.programs.iter().filter(|(program, _)| !record.programs.has_loaded(*program));
                let graphs = Resources::memory(unloaded.map(|&(_, bytes)| bytes).sum());
                let is_possible =
                    rooms[index].covers(claim + graphs) && (fetched == 0 || choice != WorkerChoice::Holder);
                let cost = (fetched, copied[index], loading(record, share.claim));
                is_possible.then_some((cost, index, claim))
            });
            let Some((_, index, claim)) = candidates.min_by(|a, b| a.0.cmp(&b.0)) else { return false };
            shares[index].devices.push(device);
            shares[index].claim = claim;
            true
        };
        // A device that cannot be at home or with its own shards goes later, so that it takes no place from one that can.
        let mut unplaced = Vec::from_iter(0..self.device_count);
        if !self.homes.workers.is_empty() {
            unplaced.retain(|&device| !assign(device, WorkerChoice::Home));
        }
        unplaced.retain(|&device| !assign(device, WorkerChoice::Holder));
        if !unplaced.into_iter().all(|device| assign(device, WorkerChoice::Any)) {
            return None;
        }

        let mut placement = BTreeMap::new();
        for (&(&worker, _), mut share) in workers.iter().zip(shares) {
            if !share.devices.is_empty() {
                share.devices.sort_unstable();
                placement.insert(worker, share);
            }
        }
        Some(placement)
    }

    /// Says, with the numbers, why [`Self::place`] found no way.
    pub(super) fn shortfall(
        &self,
        workers: &BTreeMap<WorkerId, WorkerRecord>,
        room: impl Fn(&Ledger) -> Resources,
    ) -> String {
        let usable =
            || workers.iter().filter(|(worker, it)| self.may_use(worker, it)).map(|(_, record)| record);
        let rooms = || usable().map(|record| room(&record.ledger));
        let needed = counted(self.slots_for(self.device_count), "slot");
        let pool = pool_of(usable().count(), &self.selector);
        let releases = note_on_releases(usable());

        let slots: usize = rooms().map(|room| room.slots).sum();
        let slots_of = |kind| -> usize {
            usable()
                .filter(|record| self.kind_of(record) == kind)
                .map(|record| room(&record.ledger).slots)
                .sum()
        };
        if self.kinds(workers).all(|kind| slots_of(kind) < self.slots_for(self.device_count)) {
            let cpus = BTreeSet::from_iter(usable().map(|record| self.kind_of(record).1));
            let cpus = if cpus.len() < 2 {
                String::new()
            } else {
                format!(
                    "; eigenvalues and singular values need one kind of CPU, and it has {}",
                    listed(cpus.into_iter().map(Quoted))
                )
            };
            return format!("it needs {needed}, and {pool} has {slots} available{releases}{cpus}");
        }
        let graphs: u64 = self.programs.iter().map(|&(_, bytes)| bytes).sum();
        let inline = self.bytes_per_device.saturating_add(self.bytes_per_worker + graphs);
        let chosen = self.chosen.first().into_iter().flatten().map(|(buffer, _)| buffer);
        let shards = self
            .buffers
            .iter()
            .chain(chosen)
            .fold(0, |bytes, buffer| buffer.spec.shard_bytes().saturating_add(bytes));
        let fetched = if shards == 0 {
            String::new()
        } else {
            format!(" (and up to {} for fetched shards)", ByteSize(shards))
        };
        format!(
            "it needs {needed} with {} of memory each{fetched}, and {pool} has {}{releases}",
            ByteSize(inline),
            memory_of(rooms().filter(|room| room.slots > 0))
        )
    }
}

/// Describes the memory that workers have available, for an error.
fn memory_of(rooms: impl Iterator<Item = Resources>) -> String {
    let (total, most) =
        rooms.fold((0, 0), |(total, most), room| (room.bytes.saturating_add(total), room.bytes.max(most)));
    format!("{} available, at most {} on one worker", ByteSize(total), ByteSize(most))
}

fn may_hold(record: &WorkerRecord, spec: &BufferSpec) -> bool {
    record.drain.is_none() && record.suits(spec.owner, &spec.replication.selector)
}

/// Chooses the worker for each shard of a new buffer, and returns each worker's shards. A shard goes to one of the
/// workers that are `wanted` for it, if it can.
pub(super) fn place_shards<'a>(
    workers: &BTreeMap<WorkerId, WorkerRecord>,
    spec: &BufferSpec,
    wanted: impl Fn(usize) -> &'a [WorkerId],
    room: impl Fn(&Ledger) -> Resources,
) -> Result<BTreeMap<WorkerId, Vec<usize>>> {
    let mut shares: BTreeMap<WorkerId, Vec<usize>> = BTreeMap::new();
    let workers = || workers.iter().filter(|(_, record)| may_hold(record, spec));
    for shard in 0..spec.shard_count() {
        let candidates = workers().filter_map(|(&worker, record)| {
            let count = shares.get(&worker).map_or(0, Vec::len);
            // Devices will follow their shards, so shards spread in proportion to slots.
            let crowding = ((count as u64) << 32) / record.ledger.capacity().slots.max(1) as u64;
            let is_wanted = wanted(shard).contains(&worker);
            let needed =
                spec.shard_bytes() * (count as u64 + 1) + record.ledger.next_record_bytes(spec.owner);
            let has_room = room(&record.ledger).bytes >= needed;
            let load = loading(record, Resources::default());
            has_room.then_some(((record.is_set_aside, Reverse(is_wanted), crowding, load), worker))
        });
        let Some((_, worker)) = candidates.min() else {
            return Err(error!(
                ResourceExhausted,
                "the buffer needs {} of {}, and {} has {}",
                counted(spec.shard_count(), "shard"),
                ByteSize(spec.shard_bytes()),
                pool_of(workers().count(), &spec.replication.selector),
                memory_of(workers().map(|(_, record)| room(&record.ledger)))
            ));
        };
        shares.entry(worker).or_default().push(shard);
    }
    Ok(shares)
}

/// Chooses workers for the copies that a buffer lacks, and returns the shards that each should fetch.
///
/// A copy goes to the next worker after the shard's first holder, so that a device's shards of all buffers
/// stay together. A worker on another host is preferred.
pub(super) fn place_copies(
    workers: &BTreeMap<WorkerId, WorkerRecord>,
    buffer: &BufferRecord,
    copies_max: usize,
    room: impl Fn(&Ledger) -> Resources,
) -> BTreeMap<WorkerId, Vec<usize>> {
    let spec = &buffer.spec;
    let mut shares: BTreeMap<WorkerId, Vec<usize>> = BTreeMap::new();
    for &shard in &buffer.copying.short {
        let first = buffer.holders[shard][0];
        let mut taken =
            Vec::from_iter(buffer.holders[shard].iter().copied().chain(buffer.copying.fetchers(shard)));
        taken.retain(|worker| !workers[worker].is_leaving());
        while taken.len() < spec.replication.copies.min(copies_max) {
            let in_turn =
                workers.range((Bound::Excluded(first), Bound::Unbounded)).chain(workers.range(..first));
            let has_room = |worker, record: &WorkerRecord| {
                room(&record.ledger).bytes
                    >= spec.shard_bytes() * (shares.get(worker).map_or(0, Vec::len) as u64 + 1)
            };
            let mut candidates = Vec::from_iter(in_turn.filter(|&(it, record)| {
                !taken.contains(it) && may_hold(record, spec) && has_room(it, record)
            }));
            let is_beside = |record: &WorkerRecord| {
                taken.iter().any(|it| workers[it].endpoint.host_id == record.endpoint.host_id)
            };
            candidates.sort_by_key(|(_, record)| (record.is_set_aside, record.is_away, is_beside(record)));
            // After a failure it tries the next best.
            let Some(&(&worker, _)) = candidates.get(buffer.copying.failures % candidates.len().max(1))
            else {
                break;
            };
            taken.push(worker);
            shares.entry(worker).or_default().push(shard);
        }
    }
    shares
}

/// A worker of this link version for each of `count` hosted ranks, or `None` if they have too few free slots. Each rank
/// in turn goes to the least loaded.
pub(super) fn place_ranks(
    workers: &BTreeMap<WorkerId, WorkerRecord>,
    owner: Owner,
    link_version: u32,
    count: usize,
    room: impl Fn(&Ledger) -> Resources,
) -> Option<Vec<WorkerId>> {
    // A worker's entry in the heap, once it has been given `taken` ranks. It has none if it can take no more.
    let entry = |worker: WorkerId, taken: usize| {
        let record = &workers[&worker];
        let can_take_more = record.release.link_version == link_version
            && record.drain.is_none()
            && record.suits(owner, &Labels::new())
            && room(&record.ledger).slots > taken;
        let cost = (record.is_set_aside, loading(record, Resources { slots: taken, bytes: 0 }));
        can_take_more.then_some(Reverse((cost, worker, taken)))
    };
    let mut candidates: BinaryHeap<_> = workers.keys().filter_map(|&worker| entry(worker, 0)).collect();
    let mut chosen = Vec::new();
    for _ in 0..count {
        let Reverse((_, worker, taken)) = candidates.pop()?;
        candidates.extend(entry(worker, taken + 1));
        chosen.push(worker);
    }
    Some(chosen)
}
