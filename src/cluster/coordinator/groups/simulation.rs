//! Model ranks re-form their group through the real [`Successions`], while they die and freeze, newcomers come, the
//! coordinator restarts, answers are delayed or lost, and any rank may be taken for silent. `SEEDS=17..18` replays one
//! history.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::registry::Ticket;
use super::succession::{Successions, Successor};
use crate::error::Result;
use crate::system::id::Id;
use crate::system::seeds::seeds;
use crate::wire::proto::pool::v1 as pool;

/// What a rank is doing about its next epoch.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Working,
    /// With its ticket, unless it has lost its connection.
    Claiming(Option<Ticket>),
    Newcomer(Ticket),
    /// The answer with this epoch is on its way.
    Chosen(usize),
    Gone,
}

/// One process, through all the epochs that it is in.
struct SimulatedRank {
    /// The last epoch that it entered, as an index. A newcomer has none.
    epoch: Option<usize>,
    is_confirmed: bool,
    /// It does nothing, and so tells a new coordinator nothing.
    is_frozen: bool,
    phase: Phase,
}

/// An epoch that some coordinator has formed.
struct SimulatedEpoch {
    history: pool::History,
    /// The epoch whose survivors formed it, as an index.
    parent: Option<usize>,
    members: Vec<usize>,
    entered: BTreeSet<usize>,
}

/// One group, its ranks and the present coordinator.
struct SimulatedGroup {
    random: Rng,
    successions: Successions,
    tickets: Ticket,
    ranks: Vec<SimulatedRank>,
    epochs: Vec<SimulatedEpoch>,
    /// The last epoch that all its members entered. Only there can a collective call succeed.
    live: usize,
}

impl SimulatedGroup {
    fn new(mut random: Rng, size: usize) -> Self {
        let mut successions = new_coordinator(&mut random);
        let members = Vec::from_iter(0..size);
        let founder =
            |_| SimulatedRank { epoch: Some(0), is_confirmed: true, is_frozen: false, phase: Phase::Working };
        let ranks = members.iter().map(founder).collect();
        let entered = members.iter().copied().collect();
        let epochs =
            vec![SimulatedEpoch { history: successions.found(Id::LEAST), parent: None, members, entered }];
        Self { random, successions, tickets: 0, ranks, epochs, live: 0 }
    }

    fn settle(&mut self, rank: usize, outcome: Result<Option<Successor>>) {
        for ticket in std::mem::take(&mut self.successions.outdated) {
            let dropped = self.ranks.iter_mut().filter(|it| it.phase == Phase::Claiming(Some(ticket)));
            dropped.for_each(|rank| rank.phase = Phase::Claiming(None));
        }
        let Ok(successor) = outcome else { return self.ranks[rank].phase = Phase::Gone };
        let Some(Successor { tickets, history, .. }) = successor else { return };
        let holder = |&ticket| {
            self.ranks
                .iter()
                .position(|it| [Phase::Claiming(Some(ticket)), Phase::Newcomer(ticket)].contains(&it.phase))
                .unwrap()
        };
        let members = Vec::from_iter(tickets.iter().map(holder));
        members.iter().for_each(|&member| self.ranks[member].phase = Phase::Chosen(self.epochs.len()));
        let parent = self.ranks[members[0]].epoch;
        self.epochs.push(SimulatedEpoch { history, parent, members, entered: BTreeSet::new() });
    }

    fn place(&self, rank: usize) -> Option<pool::Claim> {
        let SimulatedEpoch { history, members, .. } = &self.epochs[self.ranks[rank].epoch?];
        let place = members.iter().position(|&member| member == rank).unwrap();
        Some(crate::rank::claim(history, place, members.len(), self.ranks[rank].is_confirmed))
    }

    fn claim(&mut self, rank: usize) {
        self.tickets += 1;
        self.ranks[rank].phase = Phase::Claiming(Some(self.tickets));
        let outcome = self.successions.claim(self.tickets, "group", self.place(rank).unwrap());
        self.settle(rank, outcome);
    }

    /// The rank tells the coordinator which epoch it is in.
    fn come_back(&mut self, rank: usize) {
        let Some(place) = self.place(rank) else { return };
        let outcome = self.successions.note_return(&place, self.ranks[rank].phase != Phase::Working);
        self.settle(rank, outcome);
    }

    fn report(&mut self, rank: usize) {
        let SimulatedRank { epoch: Some(epoch), phase: Phase::Claiming(Some(ticket)), .. } = self.ranks[rank]
        else {
            panic!("rank {rank} has no claim waiting");
        };
        let mut absences = pool::Absences::default();
        for (place, &member) in (0..).zip(&self.epochs[epoch].members) {
            match self.ranks[member] {
                SimulatedRank { phase: Phase::Gone, .. } => absences.exited.push(place),
                SimulatedRank { is_frozen, .. } if is_frozen || self.random.bool() => {
                    absences.silent.push(place)
                }
                _ => {}
            }
        }
        let successor = self.successions.report(ticket, absences);
        self.settle(rank, Ok(successor));
    }

    /// Checks that the live epochs are one line of descent. Then no two are ever live at once, and none forgets another.
    fn enter(&mut self, rank: usize) {
        let Phase::Chosen(epoch) = self.ranks[rank].phase else { panic!("rank {rank} was not chosen") };
        self.ranks[rank] = SimulatedRank {
            epoch: Some(epoch),
            is_confirmed: false,
            is_frozen: false,
            phase: Phase::Working,
        };
        self.epochs[epoch].entered.insert(rank);
        if self.epochs[epoch].entered.len() == self.epochs[epoch].members.len() {
            let descends = |epoch, from| {
                std::iter::successors(Some(epoch), |&epoch: &usize| self.epochs[epoch].parent)
                    .any(|it| it == from)
            };
            assert!(descends(epoch, self.live) || descends(self.live, epoch), "the group has forked");
            self.live = self.live.max(epoch);
        }
    }

    fn restart(&mut self) {
        self.successions = new_coordinator(&mut self.random);
        for rank in &mut self.ranks {
            rank.phase = match rank.phase {
                Phase::Claiming(_) => Phase::Claiming(None),
                Phase::Newcomer(_) => Phase::Gone,
                other => other,
            };
        }
    }

    fn add_newcomer(&mut self) {
        self.tickets += 1;
        let phase = Phase::Newcomer(self.tickets);
        self.ranks.push(SimulatedRank { epoch: None, is_confirmed: false, is_frozen: false, phase });
        let successor = self.successions.add_newcomer(self.tickets, "group");
        self.settle(self.ranks.len() - 1, Ok(successor));
    }

    fn step(&mut self) {
        let living = (0..self.ranks.len()).filter(|&rank| self.ranks[rank].phase != Phase::Gone);
        let Some(rank) = self.random.choice(Vec::from_iter(living)) else { return };
        let SimulatedRank { epoch, phase, is_frozen, .. } = self.ranks[rank];
        match (phase, self.random.u8(..100)) {
            (_, 0..2) => self.restart(),
            (_, 98..) => self.add_newcomer(),
            (_, 96..98) => self.ranks[rank].is_frozen = !is_frozen,
            _ if is_frozen => {}
            (Phase::Newcomer(_) | Phase::Gone, _) => {}
            (_, 88..96) => self.come_back(rank),
            (Phase::Claiming(Some(ticket)), fate @ 2..8) => {
                self.successions.leave(ticket);
                self.ranks[rank].phase = if fate == 2 { Phase::Gone } else { Phase::Claiming(None) };
            }
            (_, 2..5) => self.ranks[rank].phase = Phase::Gone,
            (Phase::Claiming(Some(ticket)), 8) => {
                let outcome = self.successions.time_out(ticket).transpose();
                self.settle(rank, outcome);
            }
            (Phase::Claiming(Some(_)), _) => self.report(rank),
            (Phase::Chosen(_), ..15) => {
                self.ranks[rank].phase = if epoch.is_some() { Phase::Claiming(None) } else { Phase::Gone };
            }
            (Phase::Chosen(_), _) => self.enter(rank),
            (Phase::Working, 50..) => {
                let SimulatedEpoch { members, entered, .. } = &self.epochs[epoch.unwrap()];
                self.ranks[rank].is_confirmed |= entered.len() == members.len();
            }
            (Phase::Working | Phase::Claiming(None), _) => self.claim(rank),
        }
    }

    /// These ranks go on to the next epoch, with any newcomers.
    fn reform(&mut self, ranks: &[usize]) {
        ranks.iter().for_each(|&rank| self.claim(rank));
        self.report(ranks[0]);
        for rank in self.epochs.last().unwrap().members.clone() {
            self.enter(rank);
            self.ranks[rank].is_confirmed = true;
        }
    }
}

fn new_coordinator(random: &mut Rng) -> Successions {
    Successions::new(Id::digest([&random.u64(..).to_le_bytes()[..]]))
}

#[test]
fn a_group_never_has_two_live_epochs() {
    for seed in seeds(2000) {
        let mut random = Rng::with_seed(seed);
        let size = random.usize(2..8);
        let mut world = SimulatedGroup::new(random, size);
        (0..500).for_each(|_| world.step());
    }
}

#[test]
fn a_rank_that_was_left_out_waits_at_a_new_coordinator_until_it_is_expelled() {
    let (stale, heir) = (2, 3);
    let mut world = SimulatedGroup::new(Rng::with_seed(0), 3);
    world.ranks[stale].is_frozen = true;
    world.add_newcomer();
    world.reform(&[0, 1]);
    world.ranks[..2].iter_mut().for_each(|founder| founder.phase = Phase::Gone);
    world.reform(&[heir]);

    world.restart();
    world.claim(stale);
    world.report(stale);
    assert!(matches!(world.ranks[stale].phase, Phase::Claiming(Some(_))));
    world.come_back(heir);
    assert_eq!(world.ranks[stale].phase, Phase::Claiming(None));
    world.claim(stale);
    assert_eq!((world.ranks[stale].phase, world.epochs.len()), (Phase::Gone, 3));
}
