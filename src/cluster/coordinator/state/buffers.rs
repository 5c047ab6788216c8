//! The life of buffers: their creation, the loss and return of their shards, and their release.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::buffer::BufferRecord;
use super::timers::Timer;
use super::workers::WorkerRecord;
use super::{Command, Effect, LeasedDevices, PoolState, placement};
use crate::cluster::budget::Purpose;
use crate::cluster::model::buffer::{BufferSpec, Holding};
use crate::cluster::model::id::{BufferId, ResidenceId, ResultDigest, WorkerId};
use crate::cluster::model::ledger::{Claim, Claimant, Ledger, Resources, Usage};
use crate::error::{Culprit, Error, Quoted, Result, counted, error, require};
use crate::security::{Caller, Owner};
use crate::system::id::Id;
use crate::wire::proto::pool::v1 as pool;

/// The limit on the shards of one owner's buffers.
const SHARDS_MAX: usize = 1 << 18;

/// What a client asks of a new buffer, besides what its spec says.
#[derive(Clone, Default)]
pub(crate) struct BufferWishes {
    /// A buffer whose workers should get its shards.
    pub(crate) beside: Option<BufferId>,
    /// The devices whose homes should. That comes before `beside`.
    pub(crate) leased: Option<LeasedDevices>,
    /// If it is temporary, the client's call that it lasts for.
    pub(crate) temporary_for: Option<String>,
    pub(crate) held: Arc<HeldMemory>,
}

/// What some work keeps in memory while it asks for more. That room is no reason for it to try again later.
#[derive(Clone, Default)]
pub(crate) struct HeldMemory {
    /// The calls whose temporary buffers it takes.
    pub(crate) calls: BTreeSet<String>,
    pub(crate) residences: BTreeSet<ResidenceId>,
}

/// All buffers, with indexes to them.
#[derive(Default)]
pub(super) struct BufferTable {
    pub(super) by_id: BTreeMap<BufferId, BufferRecord>,
    /// The buffers that are not released, by the times at which they were made.
    pub(super) listed: BTreeSet<(u64, BufferId)>,
    /// Those that belong to versions are here instead.
    pub(super) of_residences: BTreeSet<(ResidenceId, BufferId)>,
    /// The results that a repeated request can find.
    by_origin: BTreeSet<(ResultDigest, BufferId)>,
    /// The buffers that lack a copy of a shard.
    pub(super) short: BTreeSet<BufferId>,
    /// Those of them whose copies wait for a run to free its memory.
    pub(super) crowded: BTreeSet<BufferId>,
    /// The time at which the latest buffer was made.
    last_created_unix_nanos: u64,
    /// For each owner, the shards of its buffers, and those promised to its unfinished runs.
    pub(super) shard_counts: BTreeMap<Owner, usize>,
}

impl BufferTable {
    /// Finds a buffer for a client, to whom a released one is unknown, and so is another owner's.
    pub(super) fn get(&self, caller: Caller, id: BufferId) -> Result<&BufferRecord> {
        let buffer =
            self.by_id.get(&id).filter(|buffer| !buffer.is_released && caller.sees(buffer.spec.owner));
        buffer.ok_or_else(|| {
            error!(NotFound, "buffer {id} is unknown; it may have been released or have expired")
        })
    }

    /// The buffers in which earlier tries of a request have left the result `spec`.
    pub(super) fn earlier_attempts(&self, spec: &BufferSpec) -> impl Iterator<Item = &BufferRecord> {
        let from_origin = |origin| {
            self.by_origin.range((origin, BufferId(Id::LEAST))..).take_while(move |it| it.0 == origin)
        };
        spec.origin.into_iter().flat_map(from_origin).map(|(_, id)| &self.by_id[id])
    }

    /// The one of [`Self::earlier_attempts`] that has all its shards, and that a client may have been given.
    pub(super) fn earlier_result(&self, spec: &BufferSpec) -> Option<BufferId> {
        let usable =
            self.earlier_attempts(spec).find(|it| it.check_shards().is_ok() && !it.is_unpublished)?;
        Some(usable.spec.id)
    }

    /// Gives a worker's room for an owner once the runs have ended, and all temporary buffers are gone except its own for
    /// these `purposes`. With `staying`, the other residences are gone too.
    pub(super) fn room_when_quiet(
        &self,
        owner: Owner,
        purposes: &BTreeSet<&String>,
        staying: Option<BTreeSet<ResidenceId>>,
    ) -> impl Fn(&Ledger) -> Resources {
        let will_be_gone = move |claim: &Claim| {
            let Claimant::Buffer(id) = claim.claimant else { return false };
            let Some(buffer) = self.by_id.get(&id) else { return false };
            match (buffer.spec.residence, &buffer.temporary_for) {
                (Some(part), _) => staying.as_ref().is_some_and(|staying| !staying.contains(&part.id)),
                (None, Some(purpose)) => claim.owner != owner || !purposes.contains(purpose),
                (None, None) => false,
            }
        };
        move |ledger| ledger.room_when_idle_without(owner, ledger.claims().filter(&will_be_gone))
    }

    pub(super) fn add_shard_count(&mut self, owner: Owner, count: usize) {
        *self.shard_counts.entry(owner).or_default() += count;
    }

    pub(super) fn remove_shard_count(&mut self, owner: Owner, count: usize) {
        *self.shard_counts.entry(owner).or_default() -= count;
    }

    /// Fails if `more` shards would take an owner past the limit.
    fn check_room(&self, owner: Owner, more: usize) -> Result<()> {
        let held = self.shard_counts.get(&owner).copied().unwrap_or_default();
        if more > 0 && held + more > SHARDS_MAX {
            return Err(error!(
                ResourceExhausted,
                "buffers have {held} shards, and {more} more would pass the limit of {SHARDS_MAX}; release some"
            ));
        }
        Ok(())
    }
}

impl PoolState {
    /// Fails unless the coordinator has room for the records of these new buffers of one owner.
    pub(super) fn check_room_for_records<'a>(
        &self,
        owner: Owner,
        specs: impl Iterator<Item = &'a BufferSpec>,
    ) -> Result<()> {
        let sizes = specs.map(|spec| (spec.shard_count(), BufferRecord::bytes_for(spec)));
        let Some((shards, bytes)) = sizes.reduce(|a, b| (a.0 + b.0, a.1 + b.1)) else { return Ok(()) };
        self.buffers.check_room(owner, shards)?;
        self.settings.budget.open(owner, Purpose::Buffer).check_could_hold(bytes)
    }

    /// The time at which a buffer is made now. No two have the same.
    pub(super) fn next_creation_time(&mut self, now: Instant) -> u64 {
        self.buffers.last_created_unix_nanos =
            self.unix_nanos(now).max(self.buffers.last_created_unix_nanos + 1);
        self.buffers.last_created_unix_nanos
    }

    /// Asks workers to reserve a new buffer's shards. [`Effect::BufferCreated`] follows.
    pub(crate) fn create_buffer(
        &mut self,
        now: Instant,
        caller: Caller,
        spec: BufferSpec,
        BufferWishes { beside, leased, temporary_for, held }: BufferWishes,
    ) -> Result<()> {
        let owner = caller.owner;
        leased.iter().try_for_each(|leased| self.settle_devices(owner, leased))?;
        let lease = leased.as_ref().map(|leased| leased.lease);
        let spec = BufferSpec { owner, lease, created_unix_nanos: self.next_creation_time(now), ..spec };
        self.check_room_for_records(owner, [&spec].into_iter())?;
        let beside = beside.map(|id| self.buffers.get(caller, id)).transpose()?;
        let homes = self.homes(owner, leased.as_ref()).workers;
        let wanted = |shard: usize| match (homes.get(shard), beside) {
            (Some(home), _) => home.as_slice(),
            (None, Some(other)) => {
                other.holders.get(other.spec.shard_for(shard)).map_or(&[][..], Vec::as_slice)
            }
            (None, None) => &[],
        };
        let needed = Resources::memory(spec.shard_bytes() * spec.shard_count() as u64);
        self.check_caps(owner, needed, Usage::all).map_err(|refusal| {
            let fits_later = self.check_caps(owner, needed, |usage| usage.lasting).is_ok();
            shortage(refusal.context("cannot make the buffer"), fits_later)
        })?;
        let room = |ledger: &Ledger| ledger.room_for(owner);
        let shares = placement::place_shards(&self.workers, &spec, wanted, room).map_err(|refusal| {
            // The client may try again if only runs, the temporary buffers of others and stored versions are in the way.
            let purposes = BTreeSet::from_iter(temporary_for.iter().chain(&held.calls));
            let own = held.residences.iter().copied().chain(spec.residence.map(|part| part.id));
            let staying = self.staying_residences(own, u64::MAX);
            let later_room = self.buffers.room_when_quiet(owner, &purposes, staying);
            shortage(refusal, placement::place_shards(&self.workers, &spec, wanted, later_room).is_ok())
        })?;
        let buffer = self.add_buffer(now, spec.clone());
        buffer.awaited = shares.keys().copied().collect();
        buffer.temporary_for = temporary_for;
        buffer.empty = (0..spec.shard_count()).collect();
        for (worker, shards) in shares {
            self.add_shards(spec.id, worker, &shards);
            self.send(worker, Command::Reserve(spec.holding(shards)));
        }
        Ok(())
    }

    /// Takes a worker's answer to a reservation.
    pub(crate) fn handle_reserved(
        &mut self,
        now: Instant,
        worker: WorkerId,
        id: BufferId,
        outcome: Result<()>,
    ) {
        let (Some(buffer), Some(record)) = (self.buffers.by_id.get_mut(&id), self.workers.get(&worker))
        else {
            return;
        };
        if !buffer.awaited.remove(&worker) {
            return;
        }
        if let Err(error) = outcome {
            let is_busy = error.culprit() == Culprit::Load;
            self.fail_creation(
                id,
                error.context(format_args!("worker {}", Quoted(&record.name))).retryable(is_busy),
            );
            self.schedule(now);
        } else if buffer.awaited.is_empty() {
            let outcome = self.describe_buffer(now, Caller::OPERATOR, id);
            self.effects.push_back(Effect::BufferCreated { buffer: id, outcome });
        }
    }

    fn fail_creation(&mut self, buffer: BufferId, error: Error) {
        self.effects.push_back(Effect::BufferCreated { buffer, outcome: Err(error) });
        self.buffers.by_id.entry(buffer).and_modify(|buffer| buffer.awaited.clear());
        self.retire_buffer(buffer);
    }

    /// Records a buffer, with none of its shards on a worker yet.
    pub(super) fn add_buffer(&mut self, now: Instant, mut spec: BufferSpec) -> &mut BufferRecord {
        if spec.created_unix_nanos == 0 {
            spec.created_unix_nanos = self.next_creation_time(now);
        }
        // An earlier coordinator's clock may have been ahead.
        self.buffers.last_created_unix_nanos =
            self.buffers.last_created_unix_nanos.max(spec.created_unix_nanos);
        self.expect_lease(now, spec.owner, spec.lease);
        self.buffers.add_shard_count(spec.owner, spec.shard_count());
        match spec.residence {
            Some(part) => self.buffers.of_residences.insert((part.id, spec.id)),
            None => self.buffers.listed.insert((spec.created_unix_nanos, spec.id)),
        };
        self.buffers.by_origin.extend(spec.origin.map(|origin| (origin, spec.id)));
        self.timers.set(Timer::Buffer(spec.id), now + spec.ttl);
        self.buffers.by_id.entry(spec.id).or_insert(BufferRecord::new(&self.settings.budget, spec))
    }

    /// Records shards on a worker, and brings its ledger up to date.
    pub(super) fn add_shards(&mut self, id: BufferId, worker: WorkerId, shards: &[usize]) {
        let (Some(buffer), Some(record)) = (self.buffers.by_id.get_mut(&id), self.workers.get_mut(&worker))
        else {
            return;
        };
        for &shard in shards {
            buffer.holders[shard].push(worker);
        }
        match buffer.shard_count_on(worker) as u64 {
            0 => record.ledger.release(Claimant::Buffer(id)),
            count => record.ledger.claim(
                Claimant::Buffer(id),
                buffer.spec.owner,
                Resources::memory(buffer.spec.shard_bytes() * count),
            ),
        }
        self.review_shards(id, shards.iter().copied());
    }

    /// Records the shards that a joining worker holds, and tells it to forget those that are not wanted.
    ///
    /// An unknown buffer is adopted from a worker of an earlier coordinator. If the worker `is_reconnecting`
    /// to this coordinator, an unknown buffer is one that was released or expired while it was away.
    pub(super) fn adopt_holdings(
        &mut self,
        now: Instant,
        worker: WorkerId,
        holdings: Vec<Holding>,
        is_reconnecting: bool,
    ) {
        let is_released = LazyCell::new(|| self.released.to_test());
        let (holdings, gone): (Vec<_>, _) = holdings.into_iter().partition(|it| {
            self.buffers.by_id.contains_key(&it.spec.id)
                || !is_reconnecting && !is_released(it.spec.owner, it.spec.id.0)
        });
        let mut unwanted = Vec::new();
        for Holding { spec, shards, empty_shards } in holdings {
            let id = spec.id;
            // Other workers may have been given copies while this one was away.
            let is_replaced = |known: &BufferRecord| {
                shards.iter().all(|&it| known.staying(it, &self.workers) >= spec.replication.copies)
            };
            match self.buffers.by_id.get(&id) {
                Some(known) if known.spec.matches(&spec) && !is_replaced(known) => {}
                None if self.buffers.check_room(spec.owner, spec.shard_count()).is_ok() => {
                    _ = self.add_buffer(now, spec)
                }
                _ => {
                    unwanted.push(id);
                    continue;
                }
            }
            self.buffers.by_id.entry(id).and_modify(|buffer| {
                buffer.empty.retain(|shard| shards.binary_search(shard).is_err());
                buffer.empty.extend(empty_shards);
            });
            self.add_shards(id, worker, &shards);
        }
        self.forget_buffers(worker, gone.iter().map(|it| it.spec.id).chain(unwanted));
    }

    /// Tells a worker to drop its shards of these buffers.
    pub(super) fn forget_buffers(&mut self, worker: WorkerId, buffers: impl IntoIterator<Item = BufferId>) {
        let buffers: Vec<String> = buffers.into_iter().map(|id| id.to_string()).collect();
        if !buffers.is_empty() {
            self.send(worker, Command::Forget(pool::Forget { buffers, ..Default::default() }));
        }
    }

    /// Removes a worker that has left the pool from the holders of its shards.
    pub(super) fn lose_shards(&mut self, worker: WorkerId, record: &WorkerRecord) {
        for id in record.buffers() {
            let buffer = self.buffers.by_id.get_mut(&id).expect("a ledger has only buffers that exist");
            for holders in buffer.holders.iter_mut().filter(|holders| holders.contains(&worker)) {
                holders.retain(|&holder| holder != worker);
                buffer.lost_with = Some(record.name.clone());
            }
            buffer.copying.arriving.retain(|it| it.1 != worker);
            if buffer.awaited.contains(&worker) {
                let name = Quoted(&record.name);
                self.fail_creation(
                    id,
                    error!(Unavailable, "worker {name} was lost before it reserved its shards"),
                );
            }
            self.review_shards(id, 0..);
        }
    }

    /// Fails unless the buffer is known, and has all its shards.
    pub(crate) fn check_buffer(&self, caller: Caller, id: BufferId) -> Result<()> {
        self.buffers.get(caller, id)?.check_shards()
    }

    /// The worker that serves a client's upload or download of a shard, and the shard's size.
    pub(crate) fn locate_shard(
        &mut self,
        now: Instant,
        caller: Caller,
        id: BufferId,
        shard: usize,
    ) -> Result<(WorkerId, u64)> {
        self.buffers.get(caller, id)?;
        self.touch_buffer(now, id);
        let buffer = &self.buffers.by_id[&id];
        let count = buffer.holders.len();
        require!(shard < count, "buffer {id} has {}, so it has no shard {shard}", counted(count, "shard"));
        buffer
            .check_shard(shard)
            .map(|()| (buffer.source_of(shard, &self.workers), buffer.spec.shard_bytes()))
    }

    /// Counts a use of the buffer, which restarts its ttl.
    pub(super) fn touch_buffer(&mut self, now: Instant, id: BufferId) {
        if let Ok(buffer) = self.buffers.get(Caller::OPERATOR, id) {
            self.timers.set(Timer::Buffer(id), now + buffer.spec.ttl);
        }
    }

    /// Keeps a buffer for a run, whatever its ttl and even if it is released.
    pub(super) fn pin_buffer(&mut self, id: BufferId) {
        self.buffers.by_id.entry(id).and_modify(|buffer| buffer.readers += 1);
    }

    pub(super) fn unpin_buffer(&mut self, now: Instant, id: BufferId) {
        let Some(buffer) = self.buffers.by_id.get_mut(&id) else { return };
        buffer.readers -= 1;
        if buffer.is_released { self.retire_buffer(id) } else { self.touch_buffer(now, id) }
    }

    /// Releases a buffer whose ttl has passed, unless it is still being created or a run uses it.
    pub(super) fn expire_buffer(&mut self, now: Instant, id: BufferId) {
        match self.buffers.by_id.get(&id) {
            Some(buffer) if !buffer.awaited.is_empty() => {
                self.timers.set(Timer::Buffer(id), now + self.settings.heartbeat_timeout.0)
            }
            // The last reader sets the timer again.
            Some(buffer) if buffer.readers == 0 && buffer.spec.residence.is_none() => {
                self.release_buffers(now, Caller::client(buffer.spec.owner), &[id])
            }
            _ => {}
        }
    }

    /// Releases buffers as a client does. Handles that are unknown to it are ignored.
    pub(crate) fn release_buffers(&mut self, now: Instant, caller: Caller, buffers: &[BufferId]) {
        for &id in buffers {
            self.released.note(caller, id.0);
            let Ok(buffer) = self.buffers.get(caller, id) else { continue };
            if !buffer.awaited.is_empty() {
                self.fail_creation(id, error!(Cancelled, "buffer {id} was released before it was reserved"));
            } else {
                self.retire_buffer(id);
            }
        }
        self.schedule(now);
    }

    /// Hides a buffer from clients, and frees it unless a run reads it.
    pub(super) fn retire_buffer(&mut self, id: BufferId) {
        let Some(buffer) = self.buffers.by_id.get_mut(&id) else { return };
        buffer.is_released = true;
        self.buffers.listed.remove(&(buffer.spec.created_unix_nanos, id));
        if let Some(part) = buffer.spec.residence {
            self.buffers.of_residences.remove(&(part.id, id));
        }
        if let Some(origin) = buffer.spec.origin {
            self.buffers.by_origin.remove(&(origin, id));
        }
        self.timers.clear(Timer::Buffer(id));
        if buffer.readers > 0 {
            return;
        }
        let (owner, shard_count) = (buffer.spec.owner, buffer.holders.len());
        let fetchers = buffer.copying.arriving.iter().map(|(_, worker)| worker);
        let holders: BTreeSet<WorkerId> = buffer.holders.iter().flatten().chain(fetchers).copied().collect();
        self.buffers.remove_shard_count(owner, shard_count);
        self.buffers.short.remove(&id);
        self.buffers.crowded.remove(&id);
        self.buffers.by_id.remove(&id);
        for worker in holders {
            self.workers.entry(worker).and_modify(|record| record.ledger.release(Claimant::Buffer(id)));
            self.forget_buffers(worker, [id]);
        }
    }
}

/// Marks a refusal as worth retrying if there will be room later.
fn shortage(refusal: Error, fits_later: bool) -> Error {
    if fits_later { refusal.retryable(true).caused_by(Culprit::Load) } else { refusal }
}
