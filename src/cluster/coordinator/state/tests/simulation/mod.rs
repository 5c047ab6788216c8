//! The real coordinator and the real workers' state, on a virtual clock, through crashes, restarts,
//! resets, outages, partitions, drains, upgrades and delayed messages. `SEEDS=17..18` replays one history.

mod client;
mod line;
mod worker;

use std::collections::BTreeSet;

use fastrand::Rng;

use self::client::SimulatedClient;
use self::worker::SimulatedWorker;
use super::*;
use crate::cluster::coordinator::state::upgrade::UPGRADE_STALL_MAX;
use crate::system::seeds::seeds;

const WORKERS: usize = 4;
const TICK: Duration = Duration::from_millis(50);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);
const WARM_UP: Duration = Duration::from_secs(5);
/// Longer than any fault, and than the time that the pool takes to get over it.
const RESPITE: Duration = Duration::from_secs(12);

/// How much goes wrong in a history.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Weather {
    /// Workers only drain. No run is even retried, and a single copy is enough.
    Calm,
    /// Connections are reset, and hosts are cut off for up to the heartbeat timeout. That is all, so no worker is lost
    /// and no run fails, with one copy and no retries.
    Gusty,
    /// One fault at a time. Two copies are enough.
    Changeable,
    /// Faults pile up, and memory is short. Runs may fail and data may be lost, but nothing is ever wrong.
    Stormy,
}

/// A coordinator, its workers and its clients. In half of the histories the workers start with an old link
/// version, and each one that is replaced comes back with the new.
struct World {
    weather: Weather,
    random: Rng,
    /// It has the clock, and draws ids.
    pool: TestPool,
    /// When the coordinator is up again, if it is down.
    down_until: Option<Instant>,
    workers: Vec<SimulatedWorker>,
    clients: Vec<SimulatedClient>,
    /// The runs and buffers that this coordinator has accepted, and not answered for.
    unanswered: BTreeSet<Id>,
    next_fault: Instant,
}

impl World {
    fn new(seed: u64) -> Self {
        let weather =
            [Weather::Calm, Weather::Gusty, Weather::Changeable, Weather::Stormy][seed as usize % 4];
        let (mut pool, mut random) = (TestPool::with(HEARTBEAT_TIMEOUT, WARM_UP, &[]), Rng::with_seed(seed));
        let link_version = if (seed / 4).is_multiple_of(2) { LINK_VERSION } else { LINK_VERSION - 1 };
        let workers = (0..WORKERS)
            .map(|number| SimulatedWorker::new(number, link_version, weather, &mut random, pool.now))
            .collect();
        let clients = (0..3).map(|_| SimulatedClient::new(weather, &mut pool, &mut random)).collect();
        let next_fault = pool.now + 2 * SECOND;
        Self {
            weather,
            random,
            pool,
            down_until: None,
            workers,
            clients,
            unanswered: BTreeSet::new(),
            next_fault,
        }
    }

    /// Makes one thing go wrong.
    fn inject_fault(&mut self) {
        let (now, victim) = (self.pool.now, self.random.usize(..WORKERS));
        let length = TICK * self.random.u32(..80);
        match self.random.u8(..if self.weather == Weather::Calm { 1 } else { 4 }) {
            _ if self.weather == Weather::Gusty => {}
            0 => self.workers[victim].start_draining(now),
            1 => self.replace_worker(victim, now + length),
            2 => self.workers[victim].cut_until = now + length,
            _ => {
                self.down_until = Some(now + length);
                self.unanswered.clear();
                self.workers.iter_mut().for_each(SimulatedWorker::lose_coordinator);
                self.clients.iter_mut().for_each(SimulatedClient::lose_coordinator);
            }
        }
        let pause = TICK * self.random.u32(..60);
        self.next_fault = now + pause + if self.weather == Weather::Stormy { TICK } else { RESPITE };
    }

    /// Now and then, resets a worker's connection or starts a short outage. That comes on top of any other fault.
    fn disturb(&mut self) {
        let (now, random) = (self.pool.now, &mut self.random);
        let worker = &mut self.workers[random.usize(..WORKERS)];
        match random.u8(..40) {
            0..3 => worker.reset(),
            // An outage that follows another at once would count as one long one.
            3 if self.weather != Weather::Calm && now > worker.offline_until + SECOND => {
                let longest =
                    if self.weather == Weather::Gusty { HEARTBEAT_TIMEOUT } else { HEARTBEAT_TIMEOUT / 4 };
                worker.offline_until = now + longest.mul_f64(random.f64());
            }
            _ => {}
        }
    }

    /// The coordinator may hear of the death at once, or only by its silence.
    fn replace_worker(&mut self, number: usize, at: Instant) {
        let new = SimulatedWorker::new(number, LINK_VERSION, self.weather, &mut self.random, at);
        let old = std::mem::replace(&mut self.workers[number], new).id;
        if self.down_until.is_none() && self.random.bool() {
            self.pool.call(|state, now| state.lose_worker(now, old, error!(Unavailable, "it died")));
        }
    }

    fn tick(&mut self) {
        match self.down_until {
            None => self.pool.advance(TICK),
            Some(until) if self.pool.now < until => self.pool.now += TICK,
            Some(_) => {
                let settings =
                    PoolSettings { incarnation: self.pool.new_id(), ..self.pool.state.settings.clone() };
                (self.pool.state, self.down_until) = (PoolState::new(self.pool.now, settings), None);
                self.pool.effects.clear();
            }
        }
        self.carry_out();
        for number in 0..WORKERS {
            self.step_worker(number);
            self.carry_out();
        }
        for number in (0..self.clients.len()).filter(|_| self.down_until.is_none()).collect::<Vec<_>>() {
            self.step_client(number);
            self.carry_out();
        }
    }

    fn carry_out(&mut self) {
        for effect in std::mem::take(&mut self.pool.effects) {
            let mut workers = self.workers.iter_mut();
            match effect {
                _ if self.down_until.is_some() => {}
                Effect::Send { worker, command } => {
                    workers.filter(|it| it.id == worker).for_each(|it| it.post(command.clone()));
                }
                Effect::Disconnect { worker, reason } => {
                    assert!(
                        !matches!(self.weather, Weather::Calm | Weather::Gusty),
                        "a worker was lost: {reason}"
                    );
                    workers
                        .find(|it| it.id == worker)
                        .into_iter()
                        .for_each(SimulatedWorker::lose_coordinator);
                }
                // Its farewell is still there for it to fetch.
                Effect::Drained { .. } | Effect::CallbacksCame => {}
                Effect::RunFinished { run, description, outcome } => {
                    assert!(self.unanswered.remove(&run.0), "a run has ended twice");
                    assert!(
                        !matches!(self.weather, Weather::Calm | Weather::Gusty) || description.retries == 0,
                        "{description:?}"
                    );
                    let result = outcome.map(|outputs| outputs[0].buffer().unwrap());
                    self.clients.iter_mut().for_each(|client| client.take_answer(run.0, &result));
                }
                Effect::BufferCreated { buffer, outcome } => {
                    assert!(self.unanswered.remove(&buffer.0), "a buffer was created twice");
                    let outcome = outcome.map(|_| buffer);
                    self.clients.iter_mut().for_each(|client| client.take_answer(buffer.0, &outcome));
                }
                Effect::SetAside { .. } | Effect::RankSeated { .. } | Effect::RunChanged { .. } => {}
            }
        }
    }

    fn pass(&mut self, time: Duration) {
        (0..time.div_duration_f32(TICK) as u32).for_each(|_| self.tick());
    }

    fn steps(&self) -> Vec<u64> {
        self.clients.iter().map(|client| client.steps).collect()
    }

    /// Lets some time pass, and returns whether the clients have made steps.
    fn is_live(&mut self) -> bool {
        let before = self.steps();
        self.pass(RESPITE);
        let steps = self.steps();
        let has_moved = |client: usize| steps[client] > before[client];
        if self.weather == Weather::Stormy { (0..3).any(has_moved) } else { (0..3).all(has_moved) }
    }

    /// Plays the history, checks that work goes on afterwards and that nothing is left over, and returns how
    /// many steps the clients have made.
    fn play(mut self) -> u64 {
        for _ in 0..800 {
            if self.pool.now >= self.next_fault {
                self.inject_fault();
            }
            self.disturb();
            self.tick();
        }
        // Buffers whose handles were lost with an answer may fill the pool until they expire.
        self.pass(if self.weather == Weather::Stormy { client::TTL + RESPITE } else { RESPITE });
        let mut is_live = self.is_live();
        // Runs that do not fit a full pool wait while an upgrade lasts, and here nobody finishes it.
        if !is_live && self.weather == Weather::Stormy && self.pool.state.is_upgrading() {
            self.pass(UPGRADE_STALL_MAX);
            is_live = self.is_live();
        }
        assert!(
            is_live,
            "work does not go on after the last fault: {:#?}",
            self.pool.state.describe_workers(Caller::OPERATOR)
        );
        let steps = self.steps();

        self.clients.iter_mut().for_each(|client| client.is_stopping = true);
        self.pass(client::TTL + RESPITE);
        let state = &self.pool.state;
        assert_eq!(self.unanswered, BTreeSet::new());
        assert_eq!(self.pool.used(), [(0, 0); WORKERS]);
        assert_eq!(
            (
                state.buffers.shard_counts.values().sum::<usize>(),
                state.buffers.by_id.len(),
                state.buffers.short.len()
            ),
            (0, 0, 0)
        );
        self.workers.iter().for_each(SimulatedWorker::check_is_empty);
        let finished = self.pool.state.runs.finished(Caller::OPERATOR).count() as u64;
        assert!(self.pool.state.settings.budget.used().into_values().sum::<u64>() <= finished * 2048);
        self.pool.advance(NEVER);
        assert_eq!(self.pool.state.next_timeout(), None);
        steps.iter().sum()
    }
}

#[test]
fn no_result_is_wrong_no_run_is_left_hanging_no_worker_is_overfilled_and_nothing_leaks() {
    let steps: u64 = seeds(400).map(|seed| World::new(seed).play()).sum();
    println!("{steps} steps were checked");
}
