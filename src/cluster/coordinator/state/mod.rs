//! The coordinator's decisions about workers, buffers, programs, runs, leases and hosted ranks.
//!
//! [`PoolState`] is a state machine with no I/O, clock or randomness: the time and new ids are arguments.
//! After any call that changes it, take its effects with [`PoolState::poll_effect`]. Call
//! [`PoolState::handle_timeout`] when [`PoolState::next_timeout`] comes.
//!
//! Each file adds the methods for one subject. A run goes through `queue` (accepted), `turns` (chosen),
//! `placement` (given workers), `runs` (started) and `endings` (finished or retried).

mod admission;
mod arguments;
mod buffer;
mod buffers;
mod callbacks;
mod copies;
mod dependents;
mod describe;
mod draining;
mod endings;
mod failures;
mod leases;
mod messages;
mod owners;
mod placement;
mod presence;
mod programs;
mod queue;
mod recalls;
mod residences;
mod run_program;
mod run_table;
mod runs;
mod seats;
mod slots;
mod speeds;
mod standstills;
#[cfg(test)]
mod tests;
mod timers;
mod turns;
mod upgrade;
mod worker_programs;
mod workers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;

pub(super) use self::arguments::{Choice, RunArgument};
pub(super) use self::buffers::{BufferWishes, HeldMemory};
pub(super) use self::describe::for_a_list;
pub(super) use self::leases::{LeaseRequest, LeasedDevices};
#[cfg(any(test, feature = "cli"))]
pub(crate) use self::owners::Cap;
pub(crate) use self::owners::Caps;
pub(super) use self::programs::{CompiledProgram, FoundProgram, ProgramSource, StoredProgram};
pub(super) use self::queue::QUEUED_MAX;
pub(super) use self::run_program::{CheckedChain, DEVICE_VALUES_MAX, RunProgram};
pub(super) use self::runs::Submission;
pub(super) use self::seats::{NewSeat, RankRequest, SeatLocation};
use self::timers::{Timer, Timers};
pub(super) use self::workers::{REGROUP_TIME, WorkerRegistration};
use crate::cluster::budget::Budget;
use crate::cluster::model::id::{BufferId, CoordinatorId, RunId, SeatId, WorkerId};
use crate::error::{Error, Result};
use crate::security::{Caller, Owner};
use crate::system::id::Id;
use crate::wire::heartbeats::HeartbeatTimeout;
use crate::wire::proto::pool::v1::attach_response::Kind as Command;
use crate::wire::proto::v1;

/// One result of a successful run.
#[derive(Debug, PartialEq)]
pub(super) enum RunOutput {
    /// Each device's bytes.
    Inline(Vec<Bytes>),
    /// It stays in the pool.
    Buffer(BufferId),
}

impl RunOutput {
    pub(super) fn buffer(&self) -> Option<BufferId> {
        if let Self::Buffer(id) = self { Some(*id) } else { None }
    }
}

/// Something that the driver must do, or may have a caller waiting for.
#[derive(Debug, PartialEq)]
pub(super) enum Effect {
    /// Sends a command to a worker.
    Send { worker: WorkerId, command: Command },
    /// Closes the stream of a worker that has been dropped from the pool.
    Disconnect { worker: WorkerId, reason: Error },
    /// The worker of this name has failed too many runs in a row.
    SetAside { name: String },
    /// The worker has been sent its last command, and has left the pool.
    Drained { worker: WorkerId },
    /// Every worker has answered a reservation, or one has failed it.
    BufferCreated { buffer: BufferId, outcome: Result<v1::Buffer> },
    /// A new rank's worker now takes requests for it, or never will.
    RankSeated { seat: SeatId },
    /// The description of an active run has changed.
    RunChanged { run: RunId },
    /// A run has callbacks for its client to read.
    CallbacksCame,
    /// The run is over, and will not be retried.
    RunFinished { run: RunId, description: v1::Run, outcome: Result<Vec<RunOutput>> },
}

/// What is fixed when the coordinator starts.
#[derive(Clone)]
pub(super) struct PoolSettings {
    pub(super) incarnation: CoordinatorId,
    /// How long a worker may be silent before it is dropped.
    pub(super) heartbeat_timeout: HeartbeatTimeout,
    /// For this long after the start, what does not fit the pool waits for more workers.
    pub(super) warm_up: Duration,
    /// One moment, and the time from 1970 to then. By it, buffers get times that a later coordinator can read.
    pub(super) calendar: (Instant, Duration),
    pub(super) budget: Budget,
    pub(super) caps: Caps,
    /// Whether versions are in a store too.
    pub(super) has_store: bool,
}

/// The handles of the buffers and programs that were released last. A worker of an earlier coordinator may
/// still hold them when it joins, and must not bring them back.
///
/// They are kept apart for each owner, and under `None` for the operator.
#[derive(Default)]
struct ReleasedHandles(BTreeMap<Option<Owner>, VecDeque<Id>>);

impl ReleasedHandles {
    const REMEMBERED_MAX: usize = 1 << 12;

    fn note(&mut self, caller: Caller, handle: Id) {
        let handles = self.0.entry((!caller.is_operator).then_some(caller.owner)).or_default();
        if handles.len() == Self::REMEMBERED_MAX {
            handles.pop_front();
        }
        handles.push_back(handle);
    }

    /// Returns a function that says whether a handle of an owner's has been released.
    fn to_test(&self) -> impl Fn(Owner, Id) -> bool + use<> {
        let all =
            self.0.iter().flat_map(|(&owner, handles)| handles.iter().map(move |&handle| (owner, handle)));
        let all = BTreeSet::from_iter(all);
        move |owner, handle| all.contains(&(Some(owner), handle)) || all.contains(&(None, handle))
    }
}

/// All that the coordinator knows of the pool. A new coordinator rebuilds it from what the workers announce.
pub(super) struct PoolState {
    settings: PoolSettings,
    workers: BTreeMap<WorkerId, workers::WorkerRecord>,
    /// Those of the workers that are being drained.
    draining: BTreeSet<WorkerId>,
    /// Whether the workers that stay have less room than those hold.
    is_room_short: bool,
    /// Whether a worker has refused a call for lack of memory, and the catalog of names has yet to hear of it.
    has_worker_lacked_memory: bool,
    /// Set while workers are being replaced by those of another link version.
    upgrade: Option<upgrade::Upgrade>,
    /// The owners that have a token.
    owners: BTreeSet<Owner>,
    failures: failures::FailureCounts,
    released: ReleasedHandles,
    buffers: buffers::BufferTable,
    programs: programs::ProgramTable,
    recalls: VecDeque<recalls::Recall>,
    runs: run_table::RunTable,
    leases: BTreeMap<leases::LeaseKey, leases::LeaseRecord>,
    seats: seats::SeatTable,
    speeds: speeds::SpeedTable,
    timers: Timers,
    effects: VecDeque<Effect>,
}

impl PoolState {
    pub(super) fn new(now: Instant, settings: PoolSettings) -> Self {
        let warm_up = settings.warm_up;
        let mut state = Self {
            settings,
            owners: BTreeSet::new(),
            workers: BTreeMap::new(),
            draining: BTreeSet::new(),
            is_room_short: false,
            has_worker_lacked_memory: false,
            upgrade: None,
            failures: Default::default(),
            released: Default::default(),
            buffers: Default::default(),
            programs: Default::default(),
            recalls: VecDeque::new(),
            runs: Default::default(),
            leases: BTreeMap::new(),
            seats: Default::default(),
            speeds: Default::default(),
            timers: Timers::default(),
            effects: VecDeque::new(),
        };
        if !warm_up.is_zero() {
            state.timers.set(Timer::WarmUp, now + warm_up);
        }
        state
    }

    pub(super) fn poll_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        self.timers.next_due()
    }

    /// Acts on every timer that is due.
    pub(super) fn handle_timeout(&mut self, now: Instant) {
        self.excuse_own_stall(now);
        while let Some((due, timer)) = self.timers.pop_due(now) {
            match timer {
                Timer::WarmUp | Timer::Lending => self.schedule(now),
                Timer::Regroup => self.rebalance(now),
                Timer::Pulse => self.keep_pulse(now),
                Timer::Vacancy => {
                    self.unpark_runs();
                    self.schedule(now);
                }
                Timer::Admission => {
                    self.admit_drains(now);
                    self.schedule(now);
                }
                Timer::Replenish => {
                    self.replenish_all(now);
                    self.schedule(now);
                }
                Timer::Upgrade => {
                    self.end_upgrade();
                    self.schedule(now);
                }
                Timer::Grace(worker) => self.end_grace(now, worker),
                Timer::FailuresExpire(record) => self.expire_failures(now, record),
                Timer::Worker(worker) => self.handle_silence(now, worker, now - due),
                Timer::Run(run) => self.handle_run_timeout(now, run),
                Timer::Retry(run) => {
                    self.runs.enqueue(run);
                    self.schedule(now);
                }
                Timer::Buffer(buffer) => self.expire_buffer(now, buffer),
                Timer::Lease((owner, lease)) => self.end_lease(now, owner, lease),
                Timer::Program(program) => self.expire_program(now, program),
            }
        }
    }

    /// When the wait for workers after the start ends, unless it has ended.
    pub(super) fn warm_up_ends(&self) -> Option<Instant> {
        self.timers.due(Timer::WarmUp)
    }

    /// Whether this is a new coordinator that still waits to hear what its predecessor's workers hold. Until
    /// then it places nothing, since it would take shards for lost and copies for missing.
    fn is_regrouping(&self) -> bool {
        self.timers.due(Timer::Regroup).is_some()
    }

    fn unix_nanos(&self, now: Instant) -> u64 {
        let (moment, since_1970) = self.settings.calendar;
        (since_1970 + (now - moment)).as_nanos() as u64
    }

    /// Queues a command. Does nothing if the worker is gone.
    fn send(&mut self, worker: WorkerId, command: Command) {
        if self.workers.contains_key(&worker) {
            self.effects.push_back(Effect::Send { worker, command });
        }
    }
}
