//! A worker: its real state, around which runs, copies and the network are modelled.

use super::line::{Call, SimulatedLine};
use super::*;
use crate::cluster::model::buffer::Holding;
use crate::cluster::worker::LocalState;
use crate::tensor::Tensor;
use crate::wire::duration;
use crate::wire::proto::pool::v1::attach_request::Kind as Message;
use crate::wire::version::PROTOCOL_VERSION;

const DRAIN_TIMEOUT: Duration = Duration::from_secs(8);

/// A worker's attachment, with all that ends when that does.
struct SimulatedConnection {
    line: SimulatedLine,
    programs: BTreeSet<String>,
    runs: Vec<(Instant, pool::Start)>,
    copies: Vec<(Instant, pool::Copy)>,
    uploads: BTreeSet<(BufferId, usize)>,
    has_asked_to_leave: bool,
}

/// One process of a worker.
pub(super) struct SimulatedWorker {
    pub(super) id: WorkerId,
    pub(super) state: LocalState,
    /// Until then it neither sends nor receives.
    pub(super) cut_until: Instant,
    /// Until then an outage holds up its messages. Transfers between workers wait that out, and do not fail.
    pub(super) offline_until: Instant,
    hello: pool::Hello,
    connection: Option<SimulatedConnection>,
    connects_at: Instant,
    /// When its next heartbeat is due.
    beats_at: Instant,
    /// When it exits even if it is not drained.
    leaves_by: Option<Instant>,
}

/// What a device makes of its input. The second element tells the attempts of a run apart.
fn step(input: &Tensor, secret: &str) -> Tensor {
    let attempt = u64::from_str_radix(&secret[16..], 16).unwrap();
    Tensor::new(&[2], &[input.as_slice::<u64>().unwrap()[0] + 1, attempt]).unwrap()
}

impl SimulatedWorker {
    pub(super) fn new(
        number: usize,
        link_version: u32,
        weather: Weather,
        random: &mut Rng,
        starts: Instant,
    ) -> Self {
        let bytes = if weather == Weather::Stormy { random.u64(100..250) } else { 10_000 };
        let id: WorkerId = id(random.u128(..));
        let capacity = Resources { slots: 2, bytes };
        let endpoint = pool::Endpoint {
            node: id.to_string(),
            host_id: number as u64,
            link_version,
            ..Default::default()
        };
        let hello = pool::Hello {
            protocol_version: PROTOCOL_VERSION,
            name: format!("w{number}"),
            slots: capacity.slots as u32,
            memory_bytes: capacity.bytes,
            endpoint: Some(endpoint),
            port: 1,
            ..Default::default()
        };
        let state = LocalState::new(capacity);
        Self {
            id,
            state,
            cut_until: starts,
            offline_until: starts,
            hello,
            connection: None,
            connects_at: starts,
            beats_at: starts,
            leaves_by: None,
        }
    }

    pub(super) fn start_draining(&mut self, now: Instant) {
        self.leaves_by.get_or_insert(now + DRAIN_TIMEOUT);
    }

    pub(super) fn post(&mut self, command: Command) {
        self.connection.iter_mut().for_each(|it| it.line.send_command(command.clone()));
    }

    pub(super) fn reset(&mut self) {
        self.connection.iter_mut().for_each(|it| it.line.call = None);
    }

    pub(super) fn lose_coordinator(&mut self) {
        self.connection.iter_mut().for_each(|it| (it.line.call, it.line.has_ended) = (None, true));
    }

    fn send(&mut self, message: Message) {
        self.connection.iter_mut().for_each(|it| it.line.send_message(message.clone()));
    }

    pub(super) fn upload(&mut self, name: (BufferId, usize), tensor: Tensor) -> Result<()> {
        let (buffer, shard) = name;
        self.state.begin_upload(buffer, shard)?;
        self.state.end_upload(buffer, shard, Some(tensor))?;
        let waits = self.state.is_copied(buffer).then_some(name);
        self.connection.iter_mut().for_each(|connection| connection.uploads.extend(waits));
        self.send(Message::Filled(pool::ShardName { buffer: buffer.to_string(), shard: shard as u32 }));
        Ok(())
    }

    pub(super) fn is_uploading(&self, buffer: BufferId) -> bool {
        self.connection.iter().flat_map(|it| &it.uploads).any(|upload| upload.0 == buffer)
    }

    pub(super) fn check_is_empty(&self) {
        assert!(self.state.is_vacant() && self.state.kept_programs() == Default::default());
        assert!(self.connection.as_ref().is_some_and(|it| it.programs.is_empty() && it.uploads.is_empty()));
    }

    fn detach(&mut self, now: Instant, random: &mut Rng) {
        let connection = self.connection.take().unwrap();
        for (_, start) in connection.runs {
            drop(self.state.end_run(start.run.parse().unwrap(), Err(error!(Unavailable, "detached"))));
        }
        for (_, copy) in connection.copies {
            let Holding { spec, shards, .. } = copy.holding.unwrap().try_into().unwrap();
            self.state.end_copy(spec.id, &shards, None);
        }
        self.connects_at = now + TICK * random.u32(1..20);
    }

    fn handle_command(&mut self, now: Instant, command: Command, random: &mut Rng) {
        const OVERFILLED: &str = "the coordinator has overfilled a worker";
        let (connection, ends) = (self.connection.as_mut().unwrap(), now + TICK * random.u32(..6));
        match command {
            Command::Welcome(welcome) => self.hello.incarnation = welcome.incarnation,
            Command::CallbacksRead(_) | Command::Host(_) | Command::Dismiss(_) | Command::Farewell(_) => {
                unreachable!()
            }
            Command::Measure(_) | Command::Draining(_) | Command::Allowance(_) => {}
            Command::Reserve(holding) => {
                let reserved = pool::Reserved { buffer: holding.buffer.clone(), failure: None };
                self.state.reserve(holding.try_into().unwrap()).expect(OVERFILLED);
                self.send(Message::Reserved(reserved));
            }
            Command::Forget(pool::Forget { buffers, programs, unloaded_programs }) => {
                connection
                    .programs
                    .retain(|program| !programs.contains(program) && !unloaded_programs.contains(program));
                programs.iter().for_each(|program| self.state.stop_keeping(program));
                for buffer in buffers.iter().map(|buffer| buffer.parse().unwrap()) {
                    connection.uploads.retain(|upload| upload.0 != buffer);
                    self.state.forget(buffer);
                }
            }
            Command::Load(load) => assert!(connection.programs.insert(load.program)),
            Command::Recall(recall) => self.send(Message::Recalled(self.state.recall(&recall.program))),
            Command::Keep(kept) => self.state.keep_program(kept),
            Command::Start(start) => {
                let own_version = self.hello.endpoint.as_ref().unwrap().link_version;
                assert!(
                    start.endpoints.iter().all(|endpoint| endpoint.link_version == own_version),
                    "a run spans two link versions"
                );
                assert!(connection.programs.contains(&start.program));
                assert!(
                    connection.runs.iter().all(|(_, other)| other.run != start.run),
                    "a run is here twice"
                );
                let needed = Resources { slots: start.devices.len(), bytes: start.memory_bytes };
                let destination = start.destinations[0].holding.clone().map(|it| it.try_into().unwrap());
                self.state
                    .begin_run(start.run.parse().unwrap(), Owner::DEFAULT, needed, vec![destination])
                    .expect(OVERFILLED);
                let ledger = self.state.ledger();
                assert!(ledger.used().slots <= ledger.capacity().slots, "{OVERFILLED}");
                connection.runs.push((ends, start));
            }
            Command::Abort(abort) => {
                self.state.abort_run(abort.run.parse().unwrap(), &abort.failure.unwrap().into())
            }
            Command::Copy(copy) => {
                self.state.begin_copy(copy.holding.clone().unwrap().try_into().unwrap()).expect(OVERFILLED);
                connection.copies.push((ends, copy));
            }
            Command::Secured(pool::Secured { shard, .. }) => {
                let pool::ShardName { buffer, shard } = shard.unwrap();
                connection.uploads.remove(&(buffer.parse().unwrap(), shard as usize));
            }
        }
    }
}

impl World {
    /// Reads from the holder, or else from the worker with this number.
    fn fetch(
        &mut self,
        own: usize,
        holder: Option<&pool::Holder>,
        buffer: &str,
        shard: u32,
    ) -> Result<Tensor> {
        let id =
            holder.map_or(self.workers[own].id, |it| it.endpoint.as_ref().unwrap().node.parse().unwrap());
        let found = self.workers.iter_mut().find(|it| it.id == id && it.cut_until <= self.pool.now);
        found
            .ok_or_else(|| error!(PeerLost, "no answer"))?
            .state
            .read(buffer.parse().unwrap(), shard as usize)
    }

    fn end_run(&mut self, own: usize, start: pool::Start) -> Message {
        let device = |source: &pool::Source| {
            let Some(pool::source::Kind::Shard(source)) = &source.kind else { unreachable!() };
            let input = self.fetch(own, source.holder.as_ref(), &source.buffer, source.shard)?;
            Ok(vec![step(&input, &start.secret)])
        };
        let outcome = start.arguments[0].sources.iter().map(device).collect();
        let failure =
            self.workers[own].state.end_run(start.run.parse().unwrap(), outcome).err().map(Into::into);
        Message::Report(pool::Report { run: start.run, failure, ..Default::default() })
    }

    fn end_copy(&mut self, own: usize, copy: pool::Copy) -> Message {
        let pool::Holding { buffer, shards, .. } = copy.holding.unwrap();
        let fetched: Result<Vec<_>> = copy
            .holders
            .iter()
            .zip(&shards)
            .map(|(it, &shard)| self.fetch(own, Some(it), &buffer, shard))
            .collect();
        let (failure, numbers) =
            (fetched.as_ref().err().map(Into::into), shards.iter().map(|&it| it as usize));
        self.workers[own].state.end_copy(buffer.parse().unwrap(), &Vec::from_iter(numbers), fetched.ok());
        Message::Copied(pool::Copied { buffer, shards, failure })
    }

    fn attach(&mut self, number: usize) {
        let worker = &mut self.workers[number];
        let (holdings, (mut programs, _)) = (worker.state.holdings(), worker.state.kept_programs());
        // Half of them stand for large ones.
        let large = programs.split_off(programs.len() / 2);
        let further_programs = Vec::from_iter(large.into_iter().map(|kept| kept.load.unwrap().program));
        let registration =
            pool::Hello { holdings, programs, further_programs, ..worker.hello.clone() }.try_into().unwrap();

        worker.connection = Some(SimulatedConnection {
            line: SimulatedLine::new(),
            programs: BTreeSet::new(),
            runs: Vec::new(),
            copies: Vec::new(),
            uploads: BTreeSet::new(),
            has_asked_to_leave: false,
        });
        self.pool.join(registration);
    }

    pub(super) fn step_worker(&mut self, number: usize) {
        let (now, worker) = (self.pool.now, &mut self.workers[number]);
        if worker.leaves_by.is_some_and(|by| now >= by) {
            assert!(self.weather == Weather::Stormy, "a drain does not end");
            return self.replace_worker(number, now + SECOND);
        }
        if now < worker.cut_until.max(worker.offline_until) {
            return;
        }
        let Some(connection) = &mut worker.connection else {
            if now >= worker.connects_at && self.down_until.is_none() {
                self.attach(number);
            }
            return;
        };
        let runs = Vec::from_iter(connection.runs.extract_if(.., |(ends, _)| *ends <= now));
        let copies = Vec::from_iter(connection.copies.extract_if(.., |(ends, _)| *ends <= now));
        let mut messages = Vec::new();
        if worker.leaves_by.is_some() && !std::mem::replace(&mut connection.has_asked_to_leave, true) {
            let [grace, timeout] = [2 * SECOND, DRAIN_TIMEOUT].map(|time| Some(duration::encode(time)));
            messages.push(Message::Leaving(pool::Leaving { grace, timeout }));
        }
        if now >= worker.beats_at {
            worker.beats_at = now + HeartbeatTimeout(HEARTBEAT_TIMEOUT).interval();
            messages.push(Message::Heartbeat(pool::Heartbeat::default()));
        }
        messages.extend(runs.into_iter().map(|(_, start)| self.end_run(number, start)));
        messages.extend(copies.into_iter().map(|(_, copy)| self.end_copy(number, copy)));

        let (worker, random) = (&mut self.workers[number], &mut self.random);
        messages.into_iter().for_each(|message| worker.send(message));
        let line = &mut worker.connection.as_mut().unwrap().line;
        if line.call.is_none() {
            if line.has_ended && self.down_until.is_none() {
                return worker.detach(now, random);
            } else if !line.has_ended {
                // It dials at once, which takes a tick. Resuming is a sign of life.
                line.call = Some(Call::new());
                self.pool.call(|state, now| state.hear_from(now, worker.id));
                self.pool.state.note_away(worker.id);
            }
            return;
        }
        for command in line.take_commands(now, random) {
            if let Command::Farewell(_) = command {
                return self.replace_worker(number, now + SECOND);
            }
            worker.handle_command(now, command, random);
        }
        for message in worker.connection.as_mut().unwrap().line.take_messages(now, random) {
            self.pool.call(|state, now| state.handle_message(now, worker.id, message)).unwrap();
        }
    }
}
