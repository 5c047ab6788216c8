//! Runs, from their submission through the queue to their start on workers.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use bytesize::ByteSize;

use super::placement::{Demand, Share};
use super::timers::Timer;
use super::{Compiled, Effect, State};
use crate::error::{Error, Result, counted, error, require};
use crate::graph::{Parameter, Piece};
use crate::rpc::pool::BufferSpec;
use crate::rpc::proto::pool::v1 as pool;
use crate::rpc::proto::v1;
use crate::system::id::Id;
use crate::tensor::Tensor;
use crate::worker::ledger::{Ledger, Tenant};

pub(super) const QUEUED_MAX: usize = 4096;
const QUEUED_BYTES_MAX: usize = 256 << 20;

/// An argument whose inline tensors have the parameter's shape.
pub(crate) enum Argument {
    Replicated(Tensor),
    PerDevice(Vec<Tensor>),
    Buffer(Id),
}

pub(crate) struct Submission {
    pub(crate) id: Id,
    pub(crate) secret: Id,
    pub(crate) name: String,
    pub(crate) program: Arc<Compiled>,
    /// One for each parameter.
    pub(crate) arguments: Vec<Argument>,
    /// For each result, the buffer that will keep it, or none if it goes back inline.
    pub(crate) destinations: Vec<Option<BufferSpec>>,
    /// Whether the client asked for those buffers. If not, they are temporary.
    pub(crate) keeps_results: bool,
    /// How often it may be placed again after it has lost a worker.
    pub(crate) retries: u32,
    pub(crate) deadline: Option<Instant>,
    /// When a stopping run must give its verdict, because the client will listen no longer.
    pub(crate) verdict_by: Option<Instant>,
}

impl Submission {
    pub(super) fn buffers(&self) -> impl Iterator<Item = Id> {
        self.arguments
            .iter()
            .filter_map(|argument| if let Argument::Buffer(id) = argument { Some(*id) } else { None })
    }

    pub(super) fn kept(&self) -> impl Iterator<Item = &BufferSpec> {
        self.destinations.iter().flatten()
    }

    pub(super) fn kept_shard_count(&self) -> usize {
        self.kept().map(BufferSpec::shard_count).sum()
    }

    /// The memory that it takes on the coordinator.
    fn bytes(&self) -> usize {
        let tensors = self.arguments.iter().flat_map(|argument| match argument {
            Argument::Replicated(tensor) => std::slice::from_ref(tensor),
            Argument::PerDevice(tensors) => tensors,
            Argument::Buffer(_) => &[],
        });
        let inline: usize = tensors.map(|tensor| size_of::<Tensor>() + tensor.as_bytes().len()).sum();
        inline + self.program.recipe.graph.len()
    }
}

/// A worker's part of a placed run.
pub(super) struct Part {
    pub(super) worker_name: String,
    pub(super) devices: Vec<usize>,
    /// The inline results, once the worker has reported or been lost. Empty if it failed.
    pub(super) reported: Option<Vec<Bytes>>,
}

/// How sure it is that an error is a run's root cause.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Certainty {
    /// A device lost a peer, which has a reason of its own.
    Echo,
    LostWorker,
    /// A device failed by itself.
    Origin,
    /// The coordinator stopped the run.
    Decided,
}

pub(super) struct Run {
    /// Its place in the order of submission.
    pub(super) number: u64,
    pub(super) submission: Submission,
    pub(super) submitted: Instant,
    /// How often it has been taken back from its workers, to be placed again.
    pub(super) retried: u32,
    pub(super) placed: Option<Instant>,
    pub(super) parts: BTreeMap<Id, Part>,
    /// Why it did not fit, when it was last at the head of the queue.
    pub(super) shortfall: Option<String>,
    /// Set once it is stopping.
    pub(super) failure: Option<(Certainty, Error)>,
}

#[derive(Default)]
pub(super) struct Runs {
    pub(super) active: BTreeMap<Id, Run>,
    pub(super) queue: BTreeMap<u64, Id>,
    /// Runs with their numbers, in the order in which they finished.
    pub(super) finished: VecDeque<(u64, Id, v1::Run)>,
    submitted: u64,
    queued_bytes: usize,
}

impl Runs {
    /// A run keeps its number, and so its place before later ones.
    pub(super) fn enqueue(&mut self, id: Id) {
        let run = &self.active[&id];
        self.queue.insert(run.number, id);
        self.queued_bytes += run.submission.bytes();
    }

    pub(super) fn dequeue(&mut self, run: &Run) {
        if self.queue.remove(&run.number).is_some() {
            self.queued_bytes -= run.submission.bytes();
        }
    }
}

impl State {
    /// Queues a run, and starts it if it fits. Unless it is refused, [`Effect::RunFinished`] follows.
    pub(crate) fn submit(&mut self, now: Instant, submission: Submission) -> Result<()> {
        self.check_buffers(&submission)?;
        self.buffers.check_room(submission.kept_shard_count())?;
        let (count, bytes) = (self.runs.queue.len(), self.runs.queued_bytes);
        if count >= QUEUED_MAX || bytes + submission.bytes() > QUEUED_BYTES_MAX {
            return Err(error!(
                ResourceExhausted,
                "the queue holds {count} runs of {}, and its limits are {QUEUED_MAX} and {}",
                ByteSize(bytes as u64),
                ByteSize(QUEUED_BYTES_MAX as u64)
            ));
        }
        let demand = self.demand(&submission)?;
        let shares = if count == 0 { demand.place(&self.workers, Ledger::free) } else { None };
        let (id, number) = (submission.id, self.runs.submitted + 1);
        if shares.is_none() {
            self.check_could_fit(number, &demand)?;
        }

        submission.buffers().for_each(|buffer| self.pin_buffer(buffer));
        self.buffers.shard_count += submission.kept_shard_count();
        self.runs.submitted = number;
        if let Some(deadline) = submission.deadline {
            self.timers.set(Timer::Run(id), deadline);
        }
        let parts = BTreeMap::new();
        let run = Run {
            number,
            submission,
            submitted: now,
            retried: 0,
            placed: None,
            parts,
            shortfall: None,
            failure: None,
        };
        self.runs.active.insert(id, run);
        self.runs.enqueue(id);
        match shares {
            Some(shares) => self.start(now, id, shares),
            None if count == 0 => self.schedule(now),
            None => {}
        }
        Ok(())
    }

    fn check_buffers(&self, submission: &Submission) -> Result<()> {
        let devices = submission.program.device_count();
        for (parameter, argument) in submission.program.parameters.iter().zip(&submission.arguments) {
            let &Argument::Buffer(id) = argument else { continue };
            let check = || {
                let spec = &self.buffers.get(id)?.spec;
                require!(
                    parameter.piece.accepts(&spec.piece),
                    "it takes {}, but buffer {id} holds {}",
                    parameter.piece.whole,
                    spec.piece
                );
                require!(
                    spec.is_replicated() || spec.device_count == devices,
                    "the program has {}, but buffer {id} has shards for {}",
                    counted(devices, "device"),
                    spec.device_count
                );
                Ok(())
            };
            check().map_err(|error| parameter.blame(error))?;
        }
        Ok(())
    }

    /// Fails if the run's inputs are lost, or if the pool has become too small for it.
    pub(super) fn check_could_run(&self, run: &Run) -> Result<()> {
        self.check_could_fit(run.number, &self.demand(&run.submission)?)
    }

    /// Fails if a shard that the run reads is lost.
    fn demand(&self, submission: &Submission) -> Result<Demand<'_>> {
        let program = &submission.program;
        let result_bytes = program
            .results
            .iter()
            .fold(0, |sum, piece| (piece.shape.byte_count() as u64).saturating_add(sum));
        let mut demand = Demand {
            device_count: program.device_count(),
            bytes_per_device: program.peak_bytes.max(result_bytes),
            bytes_per_worker: 0,
            buffers: Vec::new(),
        };
        for (Parameter { piece, .. }, argument) in program.parameters.iter().zip(&submission.arguments) {
            let bytes = piece.shape.byte_count() as u64;
            match argument {
                Argument::Replicated(_) => demand.bytes_per_worker += bytes,
                Argument::PerDevice(_) => {
                    demand.bytes_per_device = demand.bytes_per_device.saturating_add(bytes)
                }
                Argument::Buffer(id) => {
                    let buffer = &self.buffers.by_id[id];
                    (0..buffer.holders.len()).try_for_each(|shard| buffer.holder_of(shard).map(drop))?;
                    if piece.must_retile(&buffer.spec.piece) {
                        // The tiles are gathered, and then put together.
                        demand.bytes_per_device =
                            demand.bytes_per_device.saturating_add(2 * piece.whole.byte_count() as u64);
                    }
                    demand.buffers.push(buffer);
                }
            }
        }
        Ok(demand)
    }

    /// Fails unless waiting may help the run with this `number`.
    fn check_could_fit(&self, number: u64, demand: &Demand) -> Result<()> {
        if self.warm_up_ends().is_some() || demand.place(&self.workers, Ledger::free_when_idle).is_some() {
            return Ok(());
        }
        // A released buffer goes when the runs that read it end, and the earlier ones do not wait for this one.
        let earlier = self.runs.active.values().filter(|run| run.number < number);
        let mut read = earlier.flat_map(|run| run.submission.buffers());
        if read.any(|buffer| self.buffers.by_id[&buffer].is_released)
            && demand.place(&self.workers, Ledger::capacity).is_some()
        {
            return Ok(());
        }
        let shortfall = demand.shortfall(&self.workers, Ledger::free_when_idle);
        // In the queue it could wait for ever, since the runs that those buffers are for may be behind it.
        let owners: Vec<_> = demand.buffers.iter().filter_map(|it| it.temporary_for.as_ref()).collect();
        if demand.place(&self.workers, self.buffers.room_when_quiet(&owners)).is_some() {
            let error = error!(
                ResourceExhausted,
                "the run does not fit beside other runs' temporary buffers: {shortfall}"
            );
            return Err(error.passing(true));
        }
        Err(error!(ResourceExhausted, "the run would not fit even with no other run active: {shortfall}"))
    }

    /// Starts queued runs in order until one does not fit, so that small runs cannot starve a large one.
    pub(super) fn schedule(&mut self, now: Instant) {
        while let Some((&number, &id)) = self.runs.queue.first_key_value() {
            let attempt = self.demand(&self.runs.active[&id].submission).and_then(|demand| {
                let Some(shares) = demand.place(&self.workers, Ledger::free) else {
                    self.check_could_fit(number, &demand)?;
                    return Ok(Err(demand.shortfall(&self.workers, Ledger::free)));
                };
                Ok(Ok(shares))
            });
            match attempt {
                Ok(Ok(shares)) => self.start(now, id, shares),
                Ok(Err(shortfall)) => {
                    let run = self.runs.active.get_mut(&id).expect("a queued run is active");
                    if run.shortfall.as_ref() != Some(&shortfall) {
                        run.shortfall = Some(shortfall);
                        self.effects.push_back(Effect::RunChanged { run: id });
                    }
                    return;
                }
                Err(refusal) => self.stop(now, id, Certainty::Decided, refusal),
            }
        }
    }

    fn start(&mut self, now: Instant, id: Id, shares: BTreeMap<Id, Share>) {
        let mut run = self.runs.active.remove(&id).expect("a queued run is active");
        self.runs.dequeue(&run);
        let submission = &run.submission;
        let endpoints: Vec<_> = shares.keys().map(|worker| self.workers[worker].endpoint.clone()).collect();
        let mut device_endpoints = vec![0; submission.program.device_count()];
        for (index, share) in shares.values().enumerate() {
            share.devices.iter().for_each(|&device| device_endpoints[device] = index as u32);
        }
        for (worker, Share { devices, claim }) in shares {
            let destination = |spec: &Option<BufferSpec>| pool::Destination {
                holding: spec.as_ref().map(|spec| spec.holding(devices.iter().copied())),
            };
            let start = pool::Start {
                run: id.to_string(),
                program: submission.program.id.to_string(),
                secret: submission.secret.to_string(),
                endpoints: endpoints.clone(),
                device_endpoints: device_endpoints.clone(),
                devices: devices.iter().map(|&device| device as u32).collect(),
                arguments: (submission.arguments.iter().zip(&submission.program.parameters))
                    .map(|(argument, parameter)| self.sources(argument, &parameter.piece, worker, &devices))
                    .collect(),
                destinations: submission.destinations.iter().map(destination).collect(),
                memory_bytes: claim.bytes,
            };
            self.start_on(worker, &submission.program, start);
            let member = self.workers.get_mut(&worker).expect("placement chooses among the workers");
            member.ledger.claim(Tenant::Run(id), claim);
            run.parts.insert(worker, Part { worker_name: member.name.clone(), devices, reported: None });
        }
        run.placed = Some(now);
        self.runs.active.insert(id, run);
        self.effects.push_back(Effect::RunChanged { run: id });
    }

    /// Where `devices`, on `worker`, get an argument.
    fn sources(&self, argument: &Argument, wanted: &Piece, worker: Id, devices: &[usize]) -> pool::Argument {
        use pool::source::Kind;
        let kinds: Vec<Kind> = match argument {
            Argument::Replicated(tensor) => vec![Kind::Tensor(tensor.into())],
            Argument::PerDevice(tensors) => {
                devices.iter().map(|&device| Kind::Tensor((&tensors[device]).into())).collect()
            }
            Argument::Buffer(id) => {
                let buffer = &self.buffers.by_id[id];
                let source = |&shard: &usize| {
                    let mut source = pool::ShardSource {
                        buffer: id.to_string(),
                        shard: shard as u32,
                        ..Default::default()
                    };
                    if !buffer.holders[shard].contains(&worker) {
                        let holder = &self.workers[&buffer.holders[shard][0]];
                        (source.host, source.port) =
                            (holder.endpoint.host.clone(), holder.transfer_port.into());
                    }
                    Kind::Shard(source)
                };
                if buffer.spec.is_replicated() { &[0] } else { devices }.iter().map(source).collect()
            }
        };
        let given =
            if let Argument::Buffer(id) = argument { &self.buffers.by_id[id].spec.piece } else { wanted };
        pool::Argument {
            sources: kinds.into_iter().map(|kind| pool::Source { kind: Some(kind) }).collect(),
            tiling: given.cuts().map(Into::into),
        }
    }
}

impl Run {
    /// The time in the queue, and the time since.
    pub(super) fn durations(&self, now: Instant) -> (Duration, Option<Duration>) {
        (self.placed.unwrap_or(now) - self.submitted, self.placed.map(|placed| now - placed))
    }
}
