//! The record of a run, and the commands that start it on its workers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::placement::RunShare;
use super::run_table::QueuePlace;
use super::{Effect, LeasedDevices, PoolState, RunArgument, RunProgram};
use crate::cluster::budget::Reservation;
use crate::cluster::model::buffer::BufferSpec;
use crate::cluster::model::id::{BufferId, RequestDigest, ResidenceId, RunId, WorkerId};
use crate::cluster::model::labels::Labels;
use crate::cluster::model::ledger::Claimant;
use crate::error::Error;
use crate::security::{Caller, Owner};
use crate::system::id::Id;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::v1;
use crate::wire::trace::Carrier;

/// A checked request to run a program.
pub(crate) struct Submission {
    pub(crate) id: RunId,
    pub(crate) caller: Caller,
    /// Of its owner's runs, those with a higher one start first.
    pub(crate) priority: i32,
    /// What it takes on the coordinator, until it has ended.
    pub(crate) _memory: Reservation,
    /// What the run's devices present to each other when they open links.
    pub(crate) secret: Id,
    pub(crate) name: String,
    pub(crate) program: RunProgram,
    /// Set if it runs on the devices of a lease.
    pub(crate) leased: Option<LeasedDevices>,
    /// One for each parameter.
    pub(crate) arguments: Vec<RunArgument>,
    /// The versions that are kept in memory for it.
    pub(crate) residences: Vec<ResidenceId>,
    /// Whether its results become a version. They are temporary then.
    pub(crate) is_published: bool,
    /// For each result, the buffer that will keep it, or none if it goes back inline.
    pub(crate) destinations: Vec<Option<BufferSpec>>,
    /// Whether the client asked for those buffers. If not, they are temporary.
    pub(crate) keeps_results: bool,
    /// How often it may be placed again after a worker's failure.
    pub(crate) retries: u32,
    /// The labels that its workers must have.
    pub(crate) selector: Arc<Labels>,
    /// Whether it waits if the pool is too small for it. If not, it is refused.
    pub(crate) waits_for_pool: bool,
    /// The id that the client gave the request, or nothing. By it a repeat finds the run while that goes on.
    pub(crate) request_id: String,
    /// Set if the request has an id and leaves buffers, so that a repeat can find those later too.
    pub(crate) request: Option<RequestDigest>,
    /// When the run is stopped.
    pub(crate) deadline: Option<Instant>,
    /// How long all its devices may wait with nothing moving.
    pub(crate) stall_timeout: Duration,
    /// When a stopping run must have its result, even without all reports, because the client's call ends.
    pub(crate) answer_by: Option<Instant>,
    /// The trace context of the span that asked for it.
    pub(crate) trace: Carrier,
    /// The most that each device's timeline may take. If 0, none is recorded.
    pub(crate) timeline_bytes: usize,
    /// Whether its program has callbacks, and the client reads them.
    pub(crate) reads_callbacks: bool,
}

impl Submission {
    /// The buffers among its arguments. One may come several times.
    pub(crate) fn buffers(&self) -> impl Iterator<Item = BufferId> {
        self.arguments.iter().flat_map(RunArgument::buffers)
    }

    /// The results that stay in the pool.
    pub(super) fn kept(&self) -> impl Iterator<Item = &BufferSpec> {
        self.destinations.iter().flatten()
    }

    pub(super) fn kept_shard_count(&self) -> usize {
        self.kept().map(BufferSpec::shard_count).sum()
    }
}

/// A worker that was lost while it ran a request.
#[derive(Clone)]
pub(super) struct Casualty {
    pub(super) worker: WorkerId,
    pub(super) name: String,
}

/// A worker's part of a placed run.
#[derive(Default)]
pub(super) struct RunPart {
    pub(super) worker_name: String,
    pub(super) devices: Vec<usize>,
    /// The inline results, once the worker has reported or been lost. Empty if it failed.
    pub(super) reported: Option<Vec<Bytes>>,
    /// What its devices were waiting for at the worker's last heartbeat.
    pub(super) waits: Vec<v1::run::Device>,
    /// Those of them that had stood still for a while by then.
    pub(super) standstills: Vec<pool::Standstill>,
    /// For how long all of them had, if none was computing.
    pub(super) still_for: Option<Duration>,
    pub(super) timelines: Vec<v1::Timeline>,
}

/// How likely an error is to be the root cause of a run's failure. Later variants override earlier ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Certainty {
    /// A device lost a peer. The peer probably has a better account.
    Echo,
    /// The coordinator lost one of the run's workers.
    LostWorker,
    /// A device failed by itself.
    Origin,
    /// The coordinator stopped the run.
    Decided,
}

/// A run that is queued, running or stopping.
pub(super) struct ActiveRun {
    /// Its place in the order of submission.
    pub(super) number: u64,
    pub(super) submission: Submission,
    /// When it was submitted, or queued again for a retry.
    pub(super) queued: Instant,
    /// How many attempts came before this one.
    pub(super) retried: u32,
    /// For each of those attempts, a worker that may have been at fault.
    pub(super) suspects: Vec<WorkerId>,
    /// The workers that were lost under any attempt, or under an earlier try of its request.
    pub(super) casualties: Vec<Casualty>,
    /// Why it cannot get a result of another run that it takes.
    pub(super) missing_result: Option<Error>,
    /// Why the last attempt failed.
    pub(super) earlier_failure: Option<Error>,
    /// When this attempt was given to workers, if it has been.
    pub(super) placed: Option<Instant>,
    /// Its place in the order in which runs were placed, or 0.
    pub(super) start_number: u64,
    /// Set once it has waited at the head of its queue. The runs with a greater start number have passed it.
    pub(super) passed_after: Option<u64>,
    pub(super) parts: BTreeMap<WorkerId, RunPart>,
    /// The batches of callbacks that the client has not read, oldest first, each with its worker.
    pub(super) callbacks: VecDeque<(WorkerId, v1::ReadCallbacksResponse)>,
    /// The workers from which it fetches shards.
    pub(super) sources: BTreeSet<WorkerId>,
    /// Once all its devices have succeeded, the results whose copies it waits for.
    pub(super) uncopied: Option<BTreeSet<BufferId>>,
    /// Whether it waits for the pool to grow.
    pub(super) is_parked: bool,
    /// Whether it was cancelled or is out of time, so that it must not be retried.
    pub(super) is_given_up: bool,
    /// Why it did not fit, when it was last at the head of the queue.
    pub(super) shortfall: Option<String>,
    /// The best account so far of why it failed. It is stopping once this is set.
    pub(super) failure: Option<(Certainty, Error)>,
}

impl PoolState {
    /// Takes a run out of the queue, and sends each of its workers a `Start`.
    pub(super) fn start(&mut self, now: Instant, id: RunId, shares: BTreeMap<WorkerId, RunShare>) {
        let mut run = self.runs.remove(id).expect("a queued run is active");
        let owner = run.owner();
        for spec in run.submission.destinations.iter_mut().flatten() {
            (spec.created_unix_nanos, spec.run) = (self.next_creation_time(now), Some(id));
        }
        let submission = &run.submission;
        // An earlier try of the request may have left results that have since lost shards. This run replaces them.
        let remains = submission.kept().flat_map(|spec| self.buffers.earlier_attempts(spec));
        let remains = remains.filter(|buffer| buffer.check_shards().is_err());
        for buffer in Vec::from_iter(remains.map(|buffer| buffer.spec.id)) {
            self.retire_buffer(buffer);
        }
        let endpoints: Vec<_> = shares.keys().map(|worker| self.workers[worker].endpoint.clone()).collect();
        let speed = self.speed_between(&endpoints).map(pool::LinkSpeed::from);
        let mut device_endpoints = vec![0; submission.program.signature().device_count()];
        for (index, share) in shares.values().enumerate() {
            for &device in &share.devices {
                device_endpoints[device] = index as u32;
            }
        }
        for (worker, share) in &shares {
            let record = self.workers.get_mut(worker).expect("placement chooses among the workers");
            record.ledger.claim(Claimant::Run(id), owner, share.claim);
        }
        let (program, chain) = match &submission.program {
            RunProgram::Single(program) => (program.id.to_string(), None),
            RunProgram::Chain(chain) => (String::new(), Some(&chain.message)),
        };
        for (worker, RunShare { devices, claim }) in shares {
            let destination = |spec: &Option<BufferSpec>| pool::Destination {
                holding: spec.as_ref().map(|spec| spec.holding(devices.iter().copied())),
            };
            let start = pool::Start {
                run: id.to_string(),
                program: program.clone(),
                chain: chain.cloned(),
                secret: submission.secret.to_string(),
                endpoints: endpoints.clone(),
                device_endpoints: device_endpoints.clone(),
                devices: devices.iter().map(|&device| device as u32).collect(),
                arguments: (submission.arguments.iter().zip(&submission.program.signature().parameters))
                    .map(|(argument, parameter)| {
                        self.sources(argument, &parameter.sharded, worker, &devices, &mut run.sources)
                    })
                    .collect(),
                destinations: submission.destinations.iter().map(destination).collect(),
                memory_bytes: claim.bytes,
                trace: submission.trace.clone(),
                timeline_bytes: submission.timeline_bytes as u32,
                passes_callbacks: submission.reads_callbacks,
                speed,
                owner: owner.to_string(),
            };
            self.send_allowances(worker);
            self.start_on(worker, submission.program.programs(), start);
            let worker_name = self.workers[&worker].name.clone();
            run.parts.insert(worker, RunPart { worker_name, devices, ..RunPart::default() });
        }
        self.runs.started += 1;
        self.runs.of(owner).last_start = self.runs.started;
        run.start_number = self.runs.started;
        run.placed = Some(now);
        run.is_parked = false;
        self.runs.insert(run);
        self.effects.push_back(Effect::RunChanged { run: id });
    }
}

impl ActiveRun {
    pub(super) fn new(now: Instant, number: u64, submission: Submission) -> Self {
        Self {
            number,
            submission,
            queued: now,
            retried: 0,
            suspects: Vec::new(),
            missing_result: None,
            earlier_failure: None,
            casualties: Vec::new(),
            placed: None,
            start_number: 0,
            passed_after: None,
            parts: BTreeMap::new(),
            callbacks: VecDeque::new(),
            sources: BTreeSet::new(),
            uncopied: None,
            is_parked: false,
            is_given_up: false,
            shortfall: None,
            failure: None,
        }
    }

    pub(super) fn owner(&self) -> Owner {
        self.submission.caller.owner
    }

    pub(super) fn queue_place(&self) -> QueuePlace {
        (Reverse(self.submission.priority), self.number)
    }

    /// Whether the run would fail without this worker: it has not reported yet, or it holds results.
    pub(super) fn needs(&self, worker: WorkerId) -> bool {
        self.parts
            .get(&worker)
            .is_some_and(|part| part.reported.is_none() || self.submission.kept().next().is_some())
    }

    /// The time in the queue, and the time since it was placed.
    pub(super) fn durations(&self, now: Instant) -> (Duration, Option<Duration>) {
        (self.placed.unwrap_or(now) - self.queued, self.placed.map(|placed| now - placed))
    }
}
