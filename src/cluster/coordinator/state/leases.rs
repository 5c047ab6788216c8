//! Leases of devices: how long each lasts, what ends with it, and the *home* of each device.
//!
//! A home is the worker on which a device runs and keeps its shards, whenever that has room. It reserves nothing there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::PoolState;
use super::placement::pool_of;
use super::timers::Timer;
use super::turns::USERS_PER_SLOT_MAX;
use super::workers::WorkerRecord;
use crate::cluster::budget::{Purpose, Reservation};
use crate::cluster::model::id::{LeaseId, WorkerId};
use crate::cluster::model::labels::Labels;
use crate::error::{Result, counted, error, require};
use crate::security::{Caller, Owner};
use crate::wire::proto::v1;

/// The most leases of one owner.
const LEASES_MAX: usize = 1024;
/// How long a lease waits for a client that may only be cut off. Clients go on trying for a minute.
pub(super) const ABSENCE_MAX: Duration = Duration::from_secs(75);
/// About what a lease's record takes for each device, and for itself.
const DEVICE_BYTES: u64 = 512;

/// Owners draw their own handles, so each has its own.
pub(super) type LeaseKey = (Owner, LeaseId);

/// Some of a lease's devices: for each device of a run or each shard of a buffer, its number in the lease.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LeasedDevices {
    pub(crate) lease: LeaseId,
    devices: Vec<usize>,
}

impl LeasedDevices {
    /// Checks that the message has `count` different devices.
    pub(crate) fn new(message: &v1::LeasedDevices, count: usize) -> Result<Self> {
        let devices = Vec::from_iter(message.devices.iter().map(|&device| device as usize));
        let given = counted(devices.len(), "device");
        require!(devices.len() == count, "leased_devices has {given}, but must have {count}");
        require!(BTreeSet::from_iter(&devices).len() == count, "leased_devices has a device twice");
        Ok(Self { lease: message.lease.parse()?, devices })
    }
}

/// A checked `LeaseDevicesRequest`.
pub(crate) struct LeaseRequest {
    pub(crate) id: LeaseId,
    /// If 0, one for each worker.
    pub(crate) device_count: usize,
    pub(crate) selector: Labels,
    /// The names of its devices' homes so far. Empty if the lease is new.
    pub(crate) homes: Vec<String>,
}

/// Where one device is at home.
#[derive(Clone, Default)]
struct Home {
    /// `None` until it has been chosen, and while no worker can be its home.
    worker: Option<WorkerId>,
    /// The name of its latest home.
    name: String,
}

/// A lease that a client has asked this coordinator for.
pub(super) struct LeaseRecord {
    selector: Arc<Labels>,
    /// One for each device.
    homes: Vec<Home>,
    /// How many calls hold it.
    calls: usize,
    _memory: Reservation,
}

/// Where the devices of a run or a buffer would like to be.
pub(super) struct Homes {
    /// One for each device.
    pub(super) workers: Vec<Option<WorkerId>>,
    /// How many of them may share a slot.
    pub(super) devices_per_slot: usize,
}

impl Default for Homes {
    fn default() -> Self {
        Self { workers: Vec::new(), devices_per_slot: 1 }
    }
}

impl PoolState {
    /// The workers that may be homes.
    fn possible_homes(
        &self,
        owner: Owner,
        selector: &Labels,
    ) -> impl Iterator<Item = (&WorkerId, &WorkerRecord)> {
        let is_possible = move |record: &WorkerRecord| {
            record.is_healthy() && record.release.knows_chains() && record.suits(owner, selector)
        };
        self.workers.iter().filter(move |(_, record)| is_possible(record))
    }

    fn slots_for(&self, owner: Owner, selector: &Labels) -> usize {
        self.possible_homes(owner, selector).map(|(_, record)| record.ledger.capacity().slots).sum()
    }

    /// How many of a lease's devices must share a slot for all to run at once.
    fn devices_per_slot(&self, owner: Owner, lease: &LeaseRecord) -> usize {
        lease.homes.len().div_ceil(self.slots_for(owner, &lease.selector).max(1)).min(USERS_PER_SLOT_MAX)
    }

    /// Counts one more call that holds a lease, which begins if it is unknown. The caller must call [`Self::end_lease_call`].
    pub(crate) fn begin_lease_call(&mut self, owner: Owner, request: &LeaseRequest) -> Result<()> {
        let key = (owner, request.id);
        if !self.leases.contains_key(&key) {
            let lease = self.new_lease(owner, request)?;
            self.leases.insert(key, lease);
        }
        let lease = self.leases.get_mut(&key).expect("it was added if it was unknown");
        let (count, asked) = (lease.homes.len(), request.device_count);
        require!(asked == 0 || asked == count, "the lease has {}, not {asked}", counted(count, "device"));
        lease.calls += 1;
        self.timers.clear(Timer::Lease(key));
        Ok(())
    }

    fn new_lease(&self, owner: Owner, request: &LeaseRequest) -> Result<LeaseRecord> {
        if self.leases.keys().filter(|key| key.0 == owner).count() >= LEASES_MAX {
            return Err(error!(
                FailedPrecondition,
                "owner {owner} has {LEASES_MAX} leases, which is the limit"
            ));
        }
        let mut homes =
            Vec::from_iter(request.homes.iter().map(|name| Home { worker: None, name: name.clone() }));
        if homes.is_empty() {
            let workers = self.possible_homes(owner, &request.selector).count();
            let count = if request.device_count == 0 { workers.max(1) } else { request.device_count };
            let slots = self.slots_for(owner, &request.selector);
            if count > slots * USERS_PER_SLOT_MAX {
                return Err(error!(
                    ResourceExhausted,
                    "cannot lease {}: {} has {}, and at most {USERS_PER_SLOT_MAX} devices share each",
                    counted(count, "device"),
                    pool_of(workers, &request.selector),
                    counted(slots, "slot")
                ));
            }
            homes.resize(count, Home::default());
        }
        let bytes = DEVICE_BYTES * (homes.len() + request.selector.len() + 1) as u64;
        let memory = self.settings.budget.reserve(owner, Purpose::Buffer, bytes)?;
        Ok(LeaseRecord { selector: request.selector.clone().into(), homes, calls: 0, _memory: memory })
    }

    /// Takes the news that a call which held a lease has ended. With `was_reset`, its client did not choose that.
    pub(crate) fn end_lease_call(&mut self, now: Instant, owner: Owner, id: LeaseId, was_reset: bool) {
        let Some(lease) = self.leases.get_mut(&(owner, id)) else { return };
        lease.calls = lease.calls.saturating_sub(1);
        if lease.calls == 0 {
            let silence = self.settings.heartbeat_timeout.silence_max();
            self.timers.set(
                Timer::Lease((owner, id)),
                now + if was_reset { silence.max(ABSENCE_MAX) } else { silence },
            );
        }
    }

    /// Takes note of a lease that a buffer or a program ends with. After a restart its client may never come back.
    pub(super) fn expect_lease(&mut self, now: Instant, owner: Owner, lease: Option<LeaseId>) {
        if let Some(key) = lease.map(|id| (owner, id))
            && !self.leases.contains_key(&key)
            && self.timers.due(Timer::Lease(key)).is_none()
        {
            self.timers.set(Timer::Lease(key), now + ABSENCE_MAX);
        }
    }

    /// Ends a lease, with its runs, buffers and programs.
    pub(crate) fn end_lease(&mut self, now: Instant, owner: Owner, id: LeaseId) {
        self.leases.remove(&(owner, id));
        self.timers.clear(Timer::Lease((owner, id)));
        let is_leased = |leased: &LeasedDevices| leased.lease == id;
        let runs = self.runs.active.values().map(|run| &run.submission);
        let runs = runs.filter(|it| it.caller.owner == owner && it.leased.as_ref().is_some_and(is_leased));
        for run in Vec::from_iter(runs.map(|submission| submission.id)) {
            self.stop_run(now, run, error!(Cancelled, "the lease of its devices has ended"));
        }
        self.drop_programs_of_lease(owner, id);
        let specs = self.buffers.by_id.values().map(|buffer| &buffer.spec);
        let buffers = specs.filter(|spec| spec.owner == owner && spec.lease == Some(id)).map(|spec| spec.id);
        self.release_buffers(now, Caller::client(owner), &Vec::from_iter(buffers));
    }

    pub(super) fn lease(&self, owner: Owner, id: LeaseId) -> Result<&LeaseRecord> {
        self.leases.get(&(owner, id)).ok_or_else(|| {
            error!(
                NotFound,
                "lease {id} is unknown; it may have ended, or the coordinator may have restarted"
            )
        })
    }

    /// The names of a lease's homes, after each device has been given one if possible.
    pub(crate) fn describe_lease(&mut self, owner: Owner, id: LeaseId) -> Result<v1::LeaseDevicesResponse> {
        self.choose_homes(owner, id)?;
        let is_settled = self.warm_up_ends().is_none();
        let name =
            |home: &Home| if home.worker.is_none() && is_settled { String::new() } else { home.name.clone() };
        Ok(v1::LeaseDevicesResponse { homes: self.lease(owner, id)?.homes.iter().map(name).collect() })
    }

    /// Checks that a lease has these devices, and gives them homes if possible.
    pub(super) fn settle_devices(&mut self, owner: Owner, leased: &LeasedDevices) -> Result<()> {
        let count = self.lease(owner, leased.lease)?.homes.len();
        if let Some(device) = leased.devices.iter().find(|&&device| device >= count) {
            return Err(error!(
                InvalidArgument,
                "the lease has {}, so it has no device {device}",
                counted(count, "device")
            ));
        }
        self.choose_homes(owner, leased.lease)
    }

    /// The homes of some devices. They have none if their lease has ended.
    pub(super) fn homes(&self, owner: Owner, leased: Option<&LeasedDevices>) -> Homes {
        let homes = leased.and_then(|leased| {
            let lease = self.lease(owner, leased.lease).ok()?;
            let workers = leased.devices.iter().map(|&device| lease.homes.get(device)?.worker).collect();
            Some(Homes { workers, devices_per_slot: self.devices_per_slot(owner, lease) })
        });
        homes.unwrap_or_default()
    }

    /// Gives a new home to each device that has none, or whose home is leaving or has more than its share of devices.
    fn choose_homes(&mut self, owner: Owner, id: LeaseId) -> Result<()> {
        let lease = self.lease(owner, id)?;
        let (selector, per_slot) = (Arc::clone(&lease.selector), self.devices_per_slot(owner, lease));
        let possible = BTreeMap::from_iter(self.possible_homes(owner, &selector));
        let mut own_counts = BTreeMap::<WorkerId, usize>::new();
        let capacity = |record: &&WorkerRecord| record.ledger.capacity().slots * per_slot;
        // The fewest devices for each worker with which those that are present can take all.
        let present = Vec::from_iter(possible.values().filter(|record| !record.is_away).map(capacity));
        let count = lease.homes.len();
        let takes_all = |&share: &usize| present.iter().map(|&it| it.min(share)).sum::<usize>() >= count;
        let share = (count / present.len().max(1)..count).find(takes_all).unwrap_or(count);
        let has_room = |worker: &WorkerId, counts: &BTreeMap<WorkerId, usize>| {
            counts.get(worker).copied().unwrap_or_default()
                < possible.get(worker).map_or(0, capacity).min(share)
        };
        let mut homeless = Vec::new();
        for (device, home) in lease.homes.iter().enumerate() {
            match home.worker.filter(|worker| has_room(worker, &own_counts)) {
                Some(worker) => *own_counts.entry(worker).or_default() += 1,
                None => homeless.push(device),
            }
        }
        if homeless.is_empty() || self.is_regrouping() {
            return Ok(());
        }
        let mut all_counts = BTreeMap::<WorkerId, usize>::new();
        for worker in self.leases.values().flat_map(|lease| &lease.homes).filter_map(|home| home.worker) {
            *all_counts.entry(worker).or_default() += 1;
        }
        let mut homes = lease.homes.clone();
        for device in homeless {
            let cost = |(worker, record): &(&&WorkerId, &&WorkerRecord)| {
                let [own, all] =
                    [&own_counts, &all_counts].map(|counts| counts.get(worker).copied().unwrap_or(0));
                let crowding = ((all as u64) << 32) / record.ledger.capacity().slots as u64;
                (record.name != homes[device].name, record.is_away, own, crowding, record.name.clone())
            };
            let chosen = possible.iter().filter(|(worker, _)| has_room(worker, &own_counts)).min_by_key(cost);
            match chosen {
                Some((&&worker, record)) => {
                    *own_counts.entry(worker).or_default() += 1;
                    homes[device] = Home { worker: Some(worker), name: record.name.clone() };
                }
                None => homes[device].worker = None,
            }
        }
        self.leases.entry((owner, id)).and_modify(|lease| lease.homes = homes);
        Ok(())
    }
}
