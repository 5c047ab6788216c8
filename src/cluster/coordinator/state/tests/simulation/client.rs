//! A client that feeds each run's result to the next, as a training loop does, and checks every one.

use super::*;
use crate::cluster::model::buffer::ReplicationPolicy;
use crate::error::ErrorKind;
use crate::tensor::Tensor;

pub(super) const TTL: Duration = Duration::from_secs(20);

/// Where a client is in one step of its loop.
enum ClientStage {
    Idle,
    /// For a new buffer or a run.
    Waiting(Id),
    Answered(Result<BufferId>),
    Uploading(BufferId),
}

/// One training loop.
pub(super) struct SimulatedClient {
    pub(super) steps: u64,
    pub(super) is_stopping: bool,
    weather: Weather,
    program: Arc<CompiledProgram>,
    is_compiled: bool,
    copies: usize,
    /// The buffer that it holds. Shard `n` starts with `1000 * n + steps`.
    current: Option<BufferId>,
    /// The same until the step has an answer.
    request: RequestDigest,
    stage: ClientStage,
}

impl SimulatedClient {
    pub(super) fn new(weather: Weather, pool: &mut TestPool, random: &mut Rng) -> Self {
        let sharded = ShardedShape::from(Shape::new(ElementType::U64, &[2]).unwrap());
        let mut program = Arc::into_inner(pool.program(random.usize(1..=4), 16, &[])).unwrap();
        program.signature.parameters = vec![Parameter { name: "x".to_owned(), sharded: sharded.clone() }];
        program.signature.results = vec![sharded];
        Self {
            steps: 0,
            is_stopping: false,
            weather,
            program: program.into(),
            is_compiled: false,
            copies: random.usize(if weather == Weather::Changeable { 2 } else { 1 }..=3),
            current: None,
            request: pool.new_id(),
            stage: ClientStage::Idle,
        }
    }

    pub(super) fn take_answer(&mut self, subject: Id, outcome: &Result<BufferId>) {
        if matches!(self.stage, ClientStage::Waiting(awaited) if awaited == subject) {
            self.stage = ClientStage::Answered(outcome.clone());
        }
    }

    /// An answer that it has not read is lost too.
    pub(super) fn lose_coordinator(&mut self) {
        self.stage = ClientStage::Idle;
    }

    fn spec(&self, id: BufferId) -> BufferSpec {
        let spec = BufferSpec::new(
            id,
            self.program.signature.results[0].clone(),
            self.program.signature.replicas(),
            TTL,
        )
        .unwrap();
        BufferSpec {
            replication: ReplicationPolicy { copies: self.copies, ..ReplicationPolicy::default() },
            ..spec
        }
    }

    fn tolerate(&self, error: &Error) {
        assert!(self.weather == Weather::Stormy, "in {:?} weather: {error}", self.weather);
    }
}

impl World {
    /// Every copy that the coordinator knows of must be right, and all must come from one attempt.
    fn check(&mut self, buffer: BufferId, steps: u64) {
        let mut attempts = BTreeSet::new();
        for (shard, holders) in self.pool.state.buffers.by_id[&buffer].holders.iter().enumerate() {
            for worker in self.workers.iter_mut().filter(|worker| holders.contains(&worker.id)) {
                let tensor = worker.state.read(buffer, shard).unwrap();
                let &[value, attempt] = tensor.as_slice::<u64>().unwrap() else { unreachable!() };
                assert_eq!(value, 1000 * shard as u64 + steps);
                attempts.insert(attempt);
            }
        }
        assert!(attempts.len() <= 1, "a buffer has shards of several attempts");
    }

    fn upload(&mut self, buffer: BufferId, steps: u64) -> Result<()> {
        for shard in 0..self.pool.state.buffers.get(Caller::OPERATOR, buffer)?.holders.len() {
            let (now, (holder, _)) = (
                self.pool.now,
                self.pool.call(|it, now| it.locate_shard(now, Caller::OPERATOR, buffer, shard))?,
            );
            let worker = self.workers.iter_mut().find(|it| it.id == holder && it.cut_until <= now);
            let tensor = Tensor::new(&[2], &[1000 * shard as u64 + steps, 0]).unwrap();
            worker.ok_or_else(|| error!(Unavailable, "no answer"))?.upload((buffer, shard), tensor)?;
        }
        Ok(())
    }

    fn request(&mut self, number: usize) -> Result<Id> {
        let (pool, random, client) = (&mut self.pool, &mut self.random, &mut self.clients[number]);
        let spec = client.spec(pool.new_id());
        let Some(input) = client.current else {
            return pool
                .call(|state, now| {
                    state.create_buffer(now, Caller::OPERATOR, spec.clone(), BufferWishes::default())
                })
                .map(|()| spec.id.0);
        };
        let is_hasty = self.weather == Weather::Stormy && random.u8(..5) == 0;
        let submission = Submission {
            trace: Default::default(),
            timeline_bytes: 0,
            program: RunProgram::Single(Arc::clone(&client.program)),
            arguments: vec![RunArgument::Buffer(input)],
            destinations: vec![Some(BufferSpec { origin: Some(ResultDigest(client.request.0)), ..spec })],
            request_id: client.request.0.to_string(),
            request: Some(client.request),
            retries: if is_hasty || self.weather == Weather::Gusty { 0 } else { 10 },
            waits_for_pool: self.weather != Weather::Stormy || is_hasty,
            deadline: is_hasty.then(|| pool.now + TICK * random.u32(..40)),
            ..pool.submission(1, 1, &[])
        };
        pool.submit(submission).map(|run| run.0)
    }

    /// Whether the service would hold the client's request back, for more workers to come.
    fn must_wait(&mut self, number: usize) -> bool {
        let (pool, client) = (&mut self.pool, &mut self.clients[number]);
        let is_known =
            pool.call(|state, now| state.use_program(now, Caller::OPERATOR, client.program.id)).is_ok();
        let is_whole =
            client.current.is_none_or(|buffer| pool.state.check_buffer(Caller::OPERATOR, buffer).is_ok());
        if pool.state.warm_up_ends().is_some() && (!is_whole || client.is_compiled && !is_known) {
            return true;
        }
        if !is_known {
            if std::mem::replace(&mut client.is_compiled, true) {
                client.tolerate(&error!(NotFound, "a program's handle was lost"));
            }
            pool.call(|state, now| state.keep_program(now, Arc::clone(&client.program), TTL, None)).unwrap();
        }
        false
    }

    pub(super) fn step_client(&mut self, number: usize) {
        let is_idle = matches!(self.clients[number].stage, ClientStage::Idle);
        if is_idle && (self.clients[number].is_stopping || self.must_wait(number)) {
            return;
        }
        let client = &mut self.clients[number];
        let (current, steps) = (client.current, client.steps);
        self.clients[number].stage = match std::mem::replace(&mut client.stage, ClientStage::Idle) {
            ClientStage::Idle => match self.request(number) {
                Ok(subject) => {
                    self.unanswered.insert(subject);
                    ClientStage::Waiting(subject)
                }
                Err(refusal) => ClientStage::Answered(Err(refusal)),
            },
            ClientStage::Waiting(subject) => {
                if self.weather == Weather::Stormy && self.random.u8(..100) == 0 {
                    self.pool.cancel(RunId(subject));
                }
                ClientStage::Waiting(subject)
            }
            ClientStage::Answered(Ok(buffer)) if current.is_none() => match self.upload(buffer, steps) {
                Ok(()) => ClientStage::Uploading(buffer),
                Err(_) => {
                    self.pool.release(buffer);
                    ClientStage::Idle
                }
            },
            ClientStage::Uploading(buffer) if self.workers.iter().any(|it| it.is_uploading(buffer)) => {
                ClientStage::Uploading(buffer)
            }
            ClientStage::Uploading(buffer) => {
                self.clients[number].current = Some(buffer);
                ClientStage::Idle
            }
            ClientStage::Answered(Ok(result)) => {
                (client.current, client.steps, client.request) =
                    (Some(result), steps + 1, self.pool.new_id());
                self.check(result, steps + 1);
                current.into_iter().for_each(|input| self.pool.release(input));
                ClientStage::Idle
            }
            ClientStage::Answered(Err(error)) => {
                current.iter().for_each(|_| client.tolerate(&error));
                // It starts again from a checkpoint.
                if !matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Timeout) {
                    client.request = self.pool.new_id();
                    client.current.take().into_iter().for_each(|lost| self.pool.release(lost));
                }
                ClientStage::Idle
            }
        };
    }
}
