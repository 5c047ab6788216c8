//! Random histories, against model workers whose messages are delayed.

use std::collections::{BTreeSet, VecDeque};

use fastrand::Rng;

use super::*;
use crate::rpc::pool::Holding;
use crate::worker::ledger::{Ledger, Tenant};

const WORKERS: usize = 3;
const CAPACITY: Resources = Resources { slots: 3, bytes: 100 };

enum Answer {
    Reserved(Id),
    Report(Id, Result<Vec<Bytes>>),
}

struct Model {
    inbox: VecDeque<Command>,
    outbox: VecDeque<Answer>,
    ledger: Ledger,
    programs: BTreeSet<String>,
    buffers: BTreeMap<Id, Holding>,
    /// Each with whether it is aborted.
    runs: BTreeMap<Id, (pool::Start, bool)>,
}

impl Model {
    fn new() -> Self {
        let (inbox, outbox, programs, buffers, runs) = Default::default();
        Self { inbox, outbox, ledger: Ledger::new(CAPACITY), programs, buffers, runs }
    }

    fn claim(&mut self, tenant: Tenant, amount: Resources) {
        assert!(self.ledger.free().covers(amount), "the coordinator overfilled a worker");
        self.ledger.claim(tenant, amount);
    }

    fn hold(&mut self, holding: Holding) {
        let bytes = holding.spec.shard_bytes() * holding.shards.len() as u64;
        self.claim(Tenant::Buffer(holding.spec.id), Resources::memory(bytes));
        self.buffers.insert(holding.spec.id, holding);
    }

    fn obey(&mut self) {
        match self.inbox.pop_front() {
            None | Some(Command::Welcome(_)) => {}
            Some(Command::Host(_) | Command::Dismiss(_)) => panic!("the walk hosts no rank"),
            Some(Command::Reserve(holding)) => {
                self.outbox.push_back(Answer::Reserved(holding.buffer.parse().unwrap()));
                self.hold(holding.try_into().unwrap());
            }
            Some(Command::Forget(forget)) => {
                self.programs.retain(|program| !forget.programs.contains(program));
                for buffer in forget.buffers.iter().map(|buffer| buffer.parse().unwrap()) {
                    self.buffers.remove(&buffer);
                    self.ledger.release(Tenant::Buffer(buffer));
                }
            }
            Some(Command::Load(load)) => assert!(self.programs.insert(load.program)),
            Some(Command::Start(start)) => {
                assert!(self.programs.contains(&start.program));
                let run = start.run.parse().unwrap();
                self.claim(
                    Tenant::Run(run),
                    Resources { slots: start.devices.len(), bytes: start.memory_bytes },
                );
                self.runs.insert(run, (start, false));
            }
            Some(Command::Abort(abort)) => {
                self.runs.entry(abort.run.parse().unwrap()).and_modify(|run| run.1 = true);
            }
        }
    }

    fn end_a_run(&mut self, random: &mut Rng) {
        let Some(&run) = random.choice(self.runs.keys()) else { return };
        let (mut start, is_aborted) = self.runs.remove(&run).unwrap();
        self.ledger.release(Tenant::Run(run));
        let outcome = match start.destinations.remove(0).holding {
            _ if is_aborted || random.u8(..10) == 0 => Err(error!(Internal, "it failed")),
            Some(holding) => {
                self.hold(holding.try_into().unwrap());
                Ok(Vec::new())
            }
            None => Ok(vec![Bytes::from("x"); start.devices.len()]),
        };
        self.outbox.push_back(Answer::Report(run, outcome));
    }
}

struct Walk {
    pool: Pool,
    random: Rng,
    models: [Model; WORKERS],
    /// The runs and buffers that were accepted, and have had no outcome yet.
    pending: BTreeSet<Id>,
    succeeded: usize,
}

impl Walk {
    fn deliver(&mut self) {
        for effect in std::mem::take(&mut self.pool.effects) {
            match effect {
                Effect::Send { worker, command } => {
                    let index = (0..WORKERS).find(|&index| id(index as u128) == worker).unwrap();
                    self.models[index].inbox.push_back(command);
                }
                Effect::RunFinished { run, outcome, .. } => {
                    assert!(self.pending.remove(&run), "a run finished twice");
                    self.succeeded += usize::from(outcome.is_ok());
                }
                Effect::BufferCreated { buffer, .. } => assert!(self.pending.remove(&buffer)),
                Effect::Disconnect { .. } | Effect::RankSeated { .. } | Effect::RunChanged { .. } => {}
            }
        }
    }

    fn worker_step(&mut self) {
        let worker = self.random.usize(..WORKERS);
        let model = &mut self.models[worker];
        match self.random.u8(..5) {
            0 | 1 => model.obey(),
            2 => model.end_a_run(&mut self.random),
            _ => match model.outbox.pop_front() {
                Some(Answer::Reserved(buffer)) => {
                    self.pool
                        .call(|state, now| state.handle_reserved(now, id(worker as u128), buffer, Ok(())));
                }
                Some(Answer::Report(run, outcome)) => self.pool.report(worker, run, outcome),
                None => {}
            },
        }
        self.deliver();
    }

    /// The worker comes back with its shards, or as a new process with none.
    fn reconnect(&mut self) {
        let worker = self.random.usize(..WORKERS);
        self.pool.lose(worker);
        self.deliver();
        let before = std::mem::replace(&mut self.models[worker], Model::new());
        let holdings: Vec<_> =
            if self.random.bool() { before.buffers.into_values().collect() } else { Vec::new() };
        holdings.iter().for_each(|holding| self.models[worker].hold(holding.clone()));
        let fresh = registration(worker, CAPACITY.slots, CAPACITY.bytes);
        self.pool.join(Registration { holdings, incarnation: Some(id(999)), ..fresh });
    }

    fn client_step(&mut self) {
        let Self { pool, random, pending, .. } = self;
        let buffer = random.choice(pool.state.buffers.by_id.values()).map(|buffer| buffer.spec.clone());
        match random.u8(..12) {
            0..=4 => {
                let input = buffer.filter(|_| random.bool());
                let devices = input.as_ref().map(|spec| spec.device_count).filter(|&count| count > 0);
                let devices = devices.unwrap_or(random.usize(1..8));
                let mut submission = pool.submission(devices, random.u64(1..40), &Vec::from_iter(&input));
                submission.destinations = vec![random.bool().then(|| pool.spec(devices, 1))];
                submission.deadline = random.bool().then(|| pool.now + SECOND * random.u32(1..20));
                submission.retries = random.u32(..3);
                pending.extend(pool.submit(submission));
            }
            5 | 6 => {
                let spec = pool.spec(random.usize(..5), random.usize(..30));
                let (id, beside) = (spec.id, buffer.map(|buffer| buffer.id));
                pending.extend(
                    pool.call(|state, now| state.create_buffer(now, spec, beside, None)).map(|()| id),
                );
            }
            7 | 8 => buffer.into_iter().for_each(|buffer| pool.release(buffer.id)),
            9 => random.choice(pending.iter()).into_iter().for_each(|&run| pool.cancel(run)),
            10 => pool.advance(SECOND * random.u32(..15)),
            _ => self.reconnect(),
        }
        self.deliver();
    }

    fn settle(&mut self) {
        while self.models.iter().any(|it| it.inbox.len() + it.outbox.len() + it.runs.len() > 0) {
            self.worker_step();
        }
    }
}

#[test]
fn every_run_ends_once_no_worker_is_overfilled_and_nothing_leaks() {
    let mut succeeded = 0;
    for seed in 0..200 {
        println!("seed {seed}");
        let mut walk = Walk {
            pool: Pool::new(&[(CAPACITY.slots, CAPACITY.bytes); WORKERS]),
            random: Rng::with_seed(seed),
            models: std::array::from_fn(|_| Model::new()),
            pending: BTreeSet::new(),
            succeeded: 0,
        };
        for _ in 0..100 {
            walk.client_step();
            (0..walk.random.u8(..40)).for_each(|_| walk.worker_step());
        }
        walk.settle();
        // A run may be pausing before a retry.
        walk.pool.advance(SECOND);
        walk.deliver();
        walk.settle();
        assert_eq!(walk.pending, BTreeSet::new());
        let held = walk.models.iter().map(|model| (0, model.ledger.used().bytes));
        assert_eq!(walk.pool.used(), Vec::from_iter(held));

        walk.pool.advance(TTL);
        walk.deliver();
        walk.settle();
        assert_eq!(walk.pool.used(), [(0, 0); WORKERS]);
        assert!(walk.models.iter().all(|model| model.buffers.is_empty() && model.programs.is_empty()));
        assert_eq!((walk.pool.state.buffers.shard_count, walk.pool.state.buffers.by_id.len()), (0, 0));
        (0..WORKERS).for_each(|worker| walk.pool.lose(worker));
        assert_eq!(walk.pool.state.next_timeout(), None);
        succeeded += walk.succeeded;
    }
    assert!(succeeded > 1000, "only {succeeded} runs succeeded, so the walk covers too little");
}
