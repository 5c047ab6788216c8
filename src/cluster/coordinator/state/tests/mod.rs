//! The state machine on a virtual clock.

mod buffers;
mod copies;
mod dependents;
mod draining;
mod endings;
mod leases;
mod limits;
mod owners;
mod placement;
mod presence;
mod seats;
mod simulation;
mod speeds;
mod standstills;
mod turns;
mod upgrade;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{
    BufferWishes, Command, CompiledProgram, Effect, PoolSettings, PoolState, ProgramSource, RunArgument,
    RunOutput, RunProgram, Submission, WorkerRegistration,
};
use crate::cluster::budget::{Budget, Purpose};
use crate::cluster::model::buffer::BufferSpec;
use crate::cluster::model::id::{BufferId, ProgramId, RequestDigest, ResultDigest, RunId, SeatId, WorkerId};
use crate::cluster::model::ledger::Resources;
use crate::collective::groups::Grid;
use crate::error::{Error, Result, error};
use crate::program::compile::{Parameter, ProgramSignature};
use crate::program::graph::ShardedShape;
use crate::security::{Caller, Owner};
use crate::system::id::Id;
use crate::tensor::{ElementType, Shape};
use crate::wire::heartbeats::HeartbeatTimeout;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::v1::{self, RunState};
use crate::wire::version::LINK_VERSION;

const SECOND: Duration = Duration::from_secs(1);
const TTL: Duration = Duration::from_secs(60);
const NEVER: Duration = Duration::from_secs(1 << 24);

fn id<T: From<Id>>(number: u128) -> T {
    format!("{number:032x}").parse::<Id>().unwrap().into()
}

fn shape(bytes: usize) -> Shape {
    Shape::new(ElementType::U8, &[bytes]).unwrap()
}

fn registration(worker: usize, slots: usize, bytes: u64) -> WorkerRegistration {
    WorkerRegistration {
        cpu_kind: String::new(),
        protocol_version: 1,
        id: id(worker as u128),
        name: format!("w{worker}"),
        capacity: Resources { slots, bytes },
        labels: BTreeMap::new(),
        endpoint: pool::Endpoint {
            host: format!("host{worker}"),
            host_id: worker as u64,
            link_version: LINK_VERSION,
            release: "new".to_owned(),
            ..Default::default()
        },
        transfer_port: 1,
        holdings: Vec::new(),
        hosted: Default::default(),
        programs: Vec::new(),
        further_programs: Vec::new(),
        incarnation: None,
        attachment: None,
    }
}

/// The state machine, with a clock and a record of its effects. Tests know workers by their numbers.
struct TestPool {
    state: PoolState,
    now: Instant,
    ids_drawn: u128,
    effects: Vec<Effect>,
    /// Who makes buffers, programs and runs.
    caller: Caller,
}

impl TestPool {
    /// Each worker has these slots and bytes.
    fn new(workers: &[(usize, u64)]) -> Self {
        Self::with(NEVER, Duration::ZERO, workers)
    }

    fn with(heartbeat_timeout: Duration, warm_up: Duration, workers: &[(usize, u64)]) -> Self {
        let now = Instant::now();
        let state = PoolState::new(
            now,
            PoolSettings {
                incarnation: id(999),
                heartbeat_timeout: HeartbeatTimeout(heartbeat_timeout),
                warm_up,
                calendar: (now, NEVER),
                budget: Budget::of_coordinator(1 << 40),
                caps: Default::default(),
                has_store: false,
            },
        );
        let mut pool =
            Self { state, now, ids_drawn: 1000, effects: Vec::new(), caller: Caller::client(Owner::DEFAULT) };
        for (worker, &(slots, bytes)) in workers.iter().enumerate() {
            pool.join(registration(worker, slots, bytes));
        }
        pool
    }

    fn call<T>(&mut self, call: impl FnOnce(&mut PoolState, Instant) -> T) -> T {
        let value = call(&mut self.state, self.now);
        self.effects.extend(std::iter::from_fn(|| self.state.poll_effect()));
        value
    }

    /// Makes later calls those of this owner.
    fn act_as(&mut self, owner: &str) -> &mut Self {
        self.caller = Caller::client(owner.parse().unwrap());
        self
    }

    fn new_id<T: From<Id>>(&mut self) -> T {
        // A retry takes the next id after a result's.
        self.ids_drawn += 1000;
        id(self.ids_drawn)
    }

    /// Fires each timer on time.
    fn advance(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(due) = self.state.next_timeout().filter(|&due| due <= end) {
            self.now = self.now.max(due);
            self.call(PoolState::handle_timeout);
        }
        self.now = end;
    }

    fn join(&mut self, registration: WorkerRegistration) {
        self.call(|state, now| state.join_worker(now, registration)).unwrap();
    }

    fn lose(&mut self, worker: usize) {
        self.call(|state, now| state.lose_worker(now, id(worker as u128), error!(Unavailable, "it died")));
    }

    fn spec(&mut self, device_count: usize, bytes: usize) -> BufferSpec {
        BufferSpec::new(self.new_id(), shape(bytes).into(), device_count, TTL).unwrap()
    }

    /// A buffer that has been uploaded.
    fn buffer(&mut self, device_count: usize, bytes: usize, beside: Option<BufferId>) -> Result<BufferSpec> {
        let spec = self.spec(device_count, bytes);
        self.upload(spec, beside)
    }

    fn upload(&mut self, spec: BufferSpec, beside: Option<BufferId>) -> Result<BufferSpec> {
        let caller = self.caller;
        self.call(|state, now| {
            state.create_buffer(now, caller, spec.clone(), BufferWishes { beside, ..Default::default() })
        })?;
        for worker in self.state.workers.keys().copied().collect::<Vec<_>>() {
            self.call(|state, now| state.handle_reserved(now, worker, spec.id, Ok(())));
            for shard in 0..spec.shard_count() {
                self.call(|state, now| state.handle_filled(now, worker, spec.id, shard));
            }
        }
        Ok(spec)
    }

    /// Answers for all the copies that are under way.
    fn end_copies(&mut self, outcome: &Result<()>) {
        let buffers = self.state.buffers.by_id.iter();
        let arriving = buffers.flat_map(|(&id, it)| it.copying.arriving.iter().map(move |&copy| (id, copy)));
        for (buffer, (shard, worker)) in Vec::from_iter(arriving) {
            self.call(|state, now| state.handle_copied(now, worker, buffer, &[shard], outcome.clone()));
        }
    }

    /// Such as `w0+w1 w1+w2`.
    fn holders(&mut self, buffer: BufferId) -> String {
        let shards =
            self.call(|state, now| state.describe_buffer(now, Caller::OPERATOR, buffer)).unwrap().shards;
        let names = |shard: &v1::Shard| Vec::from_iter(shard.holders.iter().map(|it| &*it.worker)).join("+");
        Vec::from_iter(shards.iter().map(names)).join(" ")
    }

    fn release(&mut self, buffer: BufferId) {
        self.call(|state, now| state.release_buffers(now, Caller::OPERATOR, &[buffer]));
    }

    /// A program with one result of one byte.
    fn program(&mut self, devices: usize, peak_bytes: u64, inputs: &[&BufferSpec]) -> Arc<CompiledProgram> {
        let id: ProgramId = self.new_id();
        Arc::new(CompiledProgram {
            id,
            digest: id.0,
            owner: self.caller.owner,
            compile_bytes: 0,
            memory: self.state.settings.budget.open(self.caller.owner, Purpose::Program),
            source: ProgramSource { replicas: None, partitions: None, graph: id.to_string().into() },
            signature: ProgramSignature {
                callback_bytes: None,
                depends_on_cpu: false,
                name: String::new(),
                grid: Grid::new(devices, 1).unwrap(),
                parameters: inputs
                    .iter()
                    .map(|spec| Parameter { name: "x".to_owned(), sharded: spec.sharded.clone() })
                    .collect(),
                results: vec![ShardedShape::new(shape(1), None).unwrap()],
                peak_bytes,
                link_bytes: 0,
            },
        })
    }

    fn submission(&mut self, devices: usize, peak_bytes: u64, inputs: &[&BufferSpec]) -> Submission {
        Submission {
            residences: Vec::new(),
            is_published: false,
            reads_callbacks: false,
            trace: Default::default(),
            timeline_bytes: 0,
            caller: self.caller,
            priority: 0,
            _memory: self.state.settings.budget.open(self.caller.owner, Purpose::Run),
            stall_timeout: 600 * SECOND,
            id: self.new_id(),
            secret: self.new_id(),
            retries: 0,
            selector: Arc::default(),
            waits_for_pool: false,
            request_id: String::new(),
            request: None,
            name: String::new(),
            program: RunProgram::Single(self.program(devices, peak_bytes, inputs)),
            leased: None,
            arguments: inputs.iter().map(|spec| RunArgument::Buffer(spec.id)).collect(),
            keeps_results: true,
            destinations: vec![None],
            deadline: None,
            answer_by: None,
        }
    }

    fn submit(&mut self, submission: Submission) -> Result<RunId> {
        let id = submission.id;
        self.call(|state, now| state.submit(now, submission)).map(|()| id)
    }

    fn run(&mut self, devices: usize, peak_bytes: u64, inputs: &[&BufferSpec]) -> Result<RunId> {
        let submission = self.submission(devices, peak_bytes, inputs);
        self.submit(submission)
    }

    fn cancel(&mut self, run: RunId) {
        self.call(|state, now| state.stop_run(now, run, error!(Cancelled, "stop")));
    }

    fn report(&mut self, worker: usize, run: RunId, outcome: Result<Vec<Bytes>>) {
        self.call(|state, now| state.handle_report(now, id(worker as u128), run, outcome));
    }

    /// Each device's inline result is its number.
    fn succeed(&mut self, run: RunId) {
        for placement in self.describe(run).placements {
            let results = placement.devices.iter().map(|&device| vec![device as u8].into()).collect();
            self.report(placement.worker[1..].parse().unwrap(), run, Ok(results));
        }
    }

    fn describe(&self, run: RunId) -> v1::Run {
        self.state.describe_run(self.now, Caller::OPERATOR, run).unwrap()
    }

    fn states<const N: usize>(&self, runs: [RunId; N]) -> [RunState; N] {
        runs.map(|run| self.describe(run).state())
    }

    /// Such as `w0[0, 2] w1[1]`.
    fn placement(&self, run: RunId) -> String {
        let placements = self.describe(run).placements;
        placements.iter().map(|it| format!("{}{:?}", it.worker, it.devices)).collect::<Vec<_>>().join(" ")
    }

    fn outcome(&self, wanted: RunId) -> Option<&Result<Vec<RunOutput>>> {
        self.effects.iter().find_map(|effect| match effect {
            Effect::RunFinished { run, outcome, .. } if *run == wanted => Some(outcome),
            _ => None,
        })
    }

    fn failure(&self, run: RunId) -> &Error {
        self.outcome(run).expect("the run has finished").as_ref().unwrap_err()
    }

    fn commands(&self, to: usize) -> impl Iterator<Item = &Command> {
        self.effects.iter().filter_map(move |effect| match effect {
            Effect::Send { worker, command } if *worker == id(to as u128) => Some(command),
            _ => None,
        })
    }

    fn was_told_to_forget(&self, worker: usize, buffer: BufferId) -> bool {
        self.commands(worker)
            .any(|it| matches!(it, Command::Forget(it) if it.buffers.contains(&buffer.to_string())))
    }

    /// The slots and bytes in use on each worker.
    fn used(&self) -> Vec<(u32, u64)> {
        self.state
            .describe_workers(Caller::OPERATOR)
            .iter()
            .map(|it| (it.slots_used, it.memory_used_bytes))
            .collect()
    }
}
