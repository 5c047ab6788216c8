//! Real monitors on a simulated network and clock.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{CallFault, Monitor, MonitorEffect, MonitorSettings, Notice, SharedState};
use crate::collective::engine::Fault;
use crate::error::{Error, ErrorKind, error};
use crate::rank::journal::{Journal, JournalScope, WORLD};
use crate::rank::signature::{Kind, Signature};
use crate::system::seeds::seeds;
use crate::tensor::ElementType;
use crate::wire::heartbeats::HeartbeatTimeout;

const SECOND: Duration = Duration::from_secs(1);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const STEP: Duration = Duration::from_millis(10);
/// Up to and past the size at which not all ranks are neighbours.
const SIZES: [usize; 5] = [2, 3, 16, 17, 40];

enum WireEvent {
    Accepted,
    Notice(Notice),
    Disconnected,
}

struct MonitoredRank {
    monitor: Monitor,
    journal: Arc<Journal>,
    is_frozen: bool,
    is_gone: bool,
    /// Until then its lines carry nothing, and afterwards all that they have kept.
    offline_until: Instant,
    failure: Option<Error>,
}

struct SimulatedWorld {
    now: Instant,
    ranks: Vec<MonitoredRank>,
    connections: Vec<[usize; 2]>,
    /// By sender and receiver. Each delivers at its own pace, in order.
    wires: BTreeMap<[usize; 2], VecDeque<WireEvent>>,
    cut: Option<[usize; 2]>,
    random: fastrand::Rng,
}

impl SimulatedWorld {
    fn new(world_size: usize, seed: u64) -> Self {
        let now = Instant::now();
        let rank = |rank| {
            let scope = JournalScope::Members((0..world_size).collect());
            let journal = Arc::new(Journal::new(WORLD, scope, Arc::default()));
            let shared = Arc::new(SharedState::new(CALL_TIMEOUT));
            shared.add(&journal);
            let settings =
                MonitorSettings { rank, world_size, heartbeat_timeout: HeartbeatTimeout(HEARTBEAT_TIMEOUT) };
            let monitor = Monitor::new(now, settings, shared);
            MonitoredRank {
                monitor,
                journal,
                is_frozen: false,
                is_gone: false,
                offline_until: now,
                failure: None,
            }
        };
        let (ranks, random) = ((0..world_size).map(rank).collect(), fastrand::Rng::with_seed(seed));
        Self { now, ranks, connections: Vec::new(), wires: BTreeMap::new(), cut: None, random }
    }

    fn post(&mut self, from: usize, to: usize, event: WireEvent) {
        if self.cut != Some([from.min(to), from.max(to)]) {
            self.wires.entry([from, to]).or_default().push_back(event);
        }
    }

    fn apply_effects(&mut self, rank: usize) {
        while let Some(effect) = self.ranks[rank].monitor.poll_effect() {
            match effect {
                MonitorEffect::Dial(peer) if self.ranks[peer].is_gone => {
                    self.post(peer, rank, WireEvent::Disconnected)
                }
                MonitorEffect::Dial(peer) => {
                    self.connections.push([rank, peer]);
                    self.post(rank, peer, WireEvent::Accepted);
                }
                MonitorEffect::Send(peer, notice) => self.post(rank, peer, WireEvent::Notice(notice)),
                MonitorEffect::Broken(failure) => assert_eq!(self.ranks[rank].failure.replace(failure), None),
                MonitorEffect::Closed { .. } => {
                    self.ranks[rank].monitor.leave(false);
                    self.apply_effects(rank);
                    self.kill(rank);
                }
                MonitorEffect::Departed(_) | MonitorEffect::Report(_) => {}
            }
        }
    }

    fn kill(&mut self, rank: usize) {
        self.ranks[rank].is_gone = true;
        for [one, other] in self.connections.extract_if(.., |ends| ends.contains(&rank)).collect::<Vec<_>>() {
            self.post(rank, one + other - rank, WireEvent::Disconnected);
        }
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            let (before, now) = (self.now, self.now + STEP);
            self.now = now;
            for index in 0..self.ranks.len() {
                let rank = &mut self.ranks[index];
                if !rank.is_gone && !rank.is_frozen {
                    if rank.monitor.next_timeout(before).is_some_and(|due| due <= now) {
                        rank.monitor.handle_timeout(now);
                    }
                    self.apply_effects(index);
                }
            }
            self.wires.retain(|&[_, to], events| !events.is_empty() && !self.ranks[to].is_gone);
            for [from, to] in self.wires.keys().copied().collect::<Vec<_>>() {
                while !self.ranks[to].is_frozen
                    && !self.ranks[to].is_gone
                    && [from, to].iter().all(|&end| self.ranks[end].offline_until < now)
                    && self.random.u8(..4) > 0
                    && let Some(event) = self.wires.get_mut(&[from, to]).unwrap().pop_front()
                {
                    let monitor = &mut self.ranks[to].monitor;
                    match event {
                        WireEvent::Accepted => monitor.handle_connected(now, from),
                        WireEvent::Notice(notice) => monitor.handle_notice(now, from, notice),
                        WireEvent::Disconnected => monitor.handle_gone(now, from, "it closed".into()),
                    }
                    self.apply_effects(to);
                }
            }
        }
    }

    /// Begins an all-gather of `count` elements.
    fn begin(&mut self, rank: usize, count: usize) {
        let journal = Arc::clone(&self.ranks[rank].journal);
        if journal.begin(Signature::of(Kind::AllGather, ElementType::F32, Some(count))).is_none() {
            self.fault(rank, CallFault::PastClosing);
        }
    }

    fn call(&mut self, rank: usize, count: usize) {
        self.begin(rank, count);
        self.ranks[rank].journal.finish();
    }

    fn fault(&mut self, rank: usize, fault: CallFault) {
        let MonitoredRank { monitor, journal, .. } = &mut self.ranks[rank];
        monitor.handle_fault(self.now, journal, fault);
    }

    fn close(&mut self, rank: usize) {
        let MonitoredRank { monitor, journal, .. } = &mut self.ranks[rank];
        monitor.close(self.now, Arc::clone(journal));
    }

    #[track_caller]
    fn assert_whole(&self) {
        assert_eq!(self.ranks.iter().find_map(|rank| rank.failure.as_ref()), None);
    }

    /// Every rank that runs has such a failure.
    #[track_caller]
    fn assert_broken(&self, kind: ErrorKind, culprit: usize, texts: &[&str]) {
        let running = self.ranks.iter().enumerate().filter(|(_, rank)| !rank.is_gone && !rank.is_frozen);
        for (index, rank) in running {
            let Some(failure) = &rank.failure else {
                panic!("rank {index} of {} knows nothing", self.ranks.len())
            };
            let has_texts = texts.iter().all(|text| failure.to_string().contains(text));
            assert!(failure.kind() == kind && failure.ranks().contains(&culprit) && has_texts, "{failure:?}");
        }
    }
}

/// Each with a rank to single out.
fn worlds() -> impl Iterator<Item = (SimulatedWorld, usize, usize)> {
    SIZES.into_iter().flat_map(|size| {
        (0..if size < 4 { 20 } else { 2 }).map(move |seed| {
            let mut world = SimulatedWorld::new(size, seed);
            let odd = world.random.usize(..size);
            (world, size, odd)
        })
    })
}

#[test]
fn ranks_that_agree_all_close_whatever_their_pace() {
    for (mut world, size, _) in worlds() {
        let mut steps: Vec<usize> = (0..size).flat_map(|rank| [rank; 4]).collect();
        world.random.shuffle(&mut steps);
        for rank in steps {
            match world.ranks[rank].journal.position().begun {
                3 => world.close(rank),
                calls => world.call(rank, calls as usize),
            }
            let pause = STEP * world.random.u32(..60 / size as u32 + 2);
            world.run_for(pause);
        }
        world.run_for(SECOND);
        world.assert_whole();
        assert!(world.ranks.iter().all(|rank| rank.is_gone));
    }
}

#[test]
fn the_first_call_that_differs_is_shown_within_two_seconds_though_no_message_meets_another() {
    for (mut world, size, odd) in worlds() {
        for rank in 0..size {
            for call in 0..world.random.usize(301..500) {
                world.call(rank, if rank == odd && call >= 300 { 7 } else { 5 });
            }
        }
        world.run_for(2 * SECOND);
        let own = format!("rank {odd} made all_gather of f32[7]");
        world.assert_broken(ErrorKind::Mismatch, odd, &["disagree on call 300:", &own, "of f32[5]"]);
    }
}

#[test]
fn a_rank_that_comes_late_and_then_runs_ahead_is_compared_too() {
    for is_closing in [false, true] {
        for (mut world, size, odd) in worlds() {
            (0..size).filter(|&rank| rank != odd).for_each(|rank| world.call(rank, 5));
            world.run_for(SECOND);
            (0..2).for_each(|_| world.call(odd, 7));
            if is_closing {
                world.close(odd);
            }
            world.run_for(2 * SECOND);
            world.assert_broken(ErrorKind::Mismatch, odd, &["disagree on call 0:"]);
        }
    }
}

#[test]
fn a_death_reaches_every_rank_within_a_second_even_before_the_first_connection() {
    for age in [Duration::ZERO, SECOND] {
        for (mut world, _, odd) in worlds() {
            world.run_for(age);
            world.kill(odd);
            world.run_for(SECOND);
            world.assert_broken(ErrorKind::PeerLost, odd, &[&format!("lost rank {odd}:")]);
        }
    }
}

#[test]
fn a_frozen_rank_is_lost_after_the_heartbeat_timeout_and_is_told_so_when_it_wakes() {
    for (mut world, _, odd) in worlds() {
        world.run_for(SECOND);
        world.ranks[odd].is_frozen = true;
        world.run_for(HEARTBEAT_TIMEOUT);
        world.assert_whole();
        world.run_for(SECOND + 10 * STEP);
        world.assert_broken(ErrorKind::PeerLost, odd, &["nothing came from it for 5s"]);
        world.ranks[odd].is_frozen = false;
        world.run_for(SECOND);
        world.assert_broken(ErrorKind::PeerLost, odd, &["nothing came from it for 5s"]);
    }
}

/// A reset holds a line up until the next dial. After an outage, that may start 200 ms late.
#[test]
fn in_the_simulation_resets_and_outages_within_the_timeout_break_no_group() {
    for seed in seeds(100) {
        let size = if seed.is_multiple_of(50) { 20 } else { 2 + seed as usize % 3 };
        let mut world = SimulatedWorld::new(size, seed);
        for call in 0..2 {
            let (pause, first) = (STEP * world.random.u32(..60), world.random.usize(..size));
            world.run_for(pause);
            let is_reset = world.random.bool();
            let trouble = if is_reset {
                2 * STEP
            } else {
                HEARTBEAT_TIMEOUT.mul_f64(world.random.f64().sqrt()) + SECOND / 5
            };
            for rank in first..world.random.usize(first + 1..=size) {
                world.ranks[rank].offline_until = world.now + trouble;
            }
            (0..size).for_each(|rank| world.call(rank, call));
            if call == 1 {
                (0..size).for_each(|rank| world.close(rank));
            }
            world.run_for(trouble + SECOND / 4);
        }
        world.run_for(SECOND / 2);
        world.assert_whole();
        assert!(world.ranks.iter().all(|rank| rank.is_gone));
    }
}

#[test]
fn a_job_that_is_suspended_as_a_whole_carries_on() {
    let mut world = SimulatedWorld::new(3, 0);
    world.run_for(SECOND);
    world.now += 100 * HEARTBEAT_TIMEOUT;
    world.run_for(2 * HEARTBEAT_TIMEOUT);
    world.assert_whole();
}

#[test]
fn a_rank_of_a_large_group_may_get_its_roster_after_the_heartbeat_timeout() {
    let mut world = SimulatedWorld::new(256, 0);
    world.ranks[9].is_frozen = true;
    // Rank 100 is no neighbour, and waits for it.
    for _ in 0..(HEARTBEAT_TIMEOUT + 2 * SECOND).as_secs() * 5 {
        world.ranks[100].monitor.ping(world.now, 9);
        world.run_for(SECOND / 5);
    }
    world.assert_whole();
    world.run_for(3 * SECOND);
    world.assert_broken(ErrorKind::PeerLost, 9, &["nothing came from it"]);
}

#[test]
fn a_cut_link_names_both_its_ends() {
    let mut world = SimulatedWorld::new(4, 0);
    world.run_for(SECOND);
    world.cut = Some([1, 2]);
    world.run_for(HEARTBEAT_TIMEOUT + SECOND);
    for rank in &world.ranks {
        let failure = rank.failure.as_ref().unwrap().to_string();
        assert!(failure.contains("rank 1") && failure.contains("rank 2"), "{failure}");
    }
}

#[test]
fn in_a_large_group_a_cut_link_without_heartbeats_is_found_by_the_rank_that_waits_on_it() {
    let mut world = SimulatedWorld::new(40, 0);
    world.call(0, 5);
    world.close(0);
    world.run_for(2 * HEARTBEAT_TIMEOUT);
    world.assert_whole();
    world.cut = Some([0, 8]);
    world.run_for(HEARTBEAT_TIMEOUT + SECOND);
    world.assert_broken(ErrorKind::PeerLost, 8, &["rank 0 lost rank 8"]);
}

#[test]
fn a_rank_that_is_forty_seconds_late_breaks_nothing() {
    let mut world = SimulatedWorld::new(4, 0);
    (0..2).for_each(|rank| world.begin(rank, 5));
    world.run_for(40 * SECOND);
    (0..2).for_each(|rank| world.ranks[rank].journal.finish());
    (2..4).for_each(|rank| world.call(rank, 5));
    (0..4).for_each(|rank| world.close(rank));
    world.run_for(SECOND);
    world.assert_whole();
    assert!(world.ranks.iter().all(|rank| rank.is_gone));
}

#[test]
fn a_timeout_blames_the_rank_that_never_came_and_not_one_that_waits_for_it() {
    for (mut world, size, odd) in worlds() {
        let others: Vec<usize> = (0..size).filter(|&rank| rank != odd).collect();
        others.iter().for_each(|&rank| world.begin(rank, 5));
        world.run_for(SECOND);
        for rank in others {
            let fault = Fault::Late(vec![(rank + 1) % size]);
            world.fault(rank, CallFault::Fault { fault, timeout: CALL_TIMEOUT });
            let pause = STEP * world.random.u32(..2);
            world.run_for(pause);
        }
        world.run_for(SECOND);
        world.assert_broken(ErrorKind::Timeout, odd, &[&format!("f32[5]: rank {odd} did not make the call")]);
    }
}

#[test]
fn a_call_after_a_peer_has_closed_fails_and_names_it() {
    for pause in [Duration::ZERO, SECOND] {
        for (mut world, size, odd) in worlds() {
            (0..size).for_each(|rank| world.call(rank, 5));
            world.close(odd);
            world.run_for(pause);
            (0..size).filter(|&rank| rank != odd).for_each(|rank| world.begin(rank, 6));
            world.run_for(SECOND);
            let text = format!("rank {odd} closed the group after 1 call");
            world.assert_broken(ErrorKind::PeerLost, odd, &[&text, "call 1, all_gather of f32[6]"]);
        }
    }
}

#[test]
fn a_close_waits_for_a_peer_that_is_behind_until_the_timeout() {
    let mut world = SimulatedWorld::new(3, 0);
    (0..2).for_each(|rank| world.call(rank, 5));
    world.close(0);
    world.run_for(CALL_TIMEOUT - SECOND);
    world.assert_whole();
    world.run_for(2 * SECOND);
    world.assert_broken(ErrorKind::Timeout, 2, &["in close: rank 2 did not finish call 0"]);
}

#[test]
fn a_close_fails_if_the_only_peer_dies_before_it_has_caught_up() {
    let mut world = SimulatedWorld::new(2, 0);
    world.call(0, 5);
    world.close(0);
    world.run_for(SECOND);
    world.kill(1);
    world.run_for(SECOND);
    assert!(!world.ranks[0].is_gone);
    world.assert_broken(ErrorKind::PeerLost, 1, &["lost rank 1"]);
}

#[test]
fn a_link_that_a_failing_peer_closes_does_not_hide_its_reason() {
    let mut world = SimulatedWorld::new(2, 0);
    world.run_for(SECOND);
    world.begin(0, 5);
    let fault = Fault::Lost { peer: 1, cause: "its link closed".into() };
    world.fault(0, CallFault::Fault { fault, timeout: CALL_TIMEOUT });
    world.run_for(10 * STEP);
    world.ranks[1].monitor.give_up(world.now, error!(ResourceExhausted, "no memory"));
    world.run_for(SECOND);
    let failures = world.ranks.iter().map(|rank| rank.failure.clone().unwrap());
    let expected = [ErrorKind::PeerLost, ErrorKind::ResourceExhausted]
        .map(|kind| Error::new(kind, "rank 1 gave up: no memory").blaming([1]));
    assert_eq!(failures.collect::<Vec<_>>(), expected);
}

#[test]
fn a_rank_of_a_large_group_is_in_touch_with_few_others() {
    let mut world = SimulatedWorld::new(256, 0);
    world.run_for(SECOND);
    assert!(world.ranks.iter().all(|rank| rank.monitor.peers.len() == 6));
}
