//! Model ranks re-form their group through the real [`Successions`], while they die, newcomers come, the coordinator restarts, answers
//! are delayed or lost, and any rank may be taken for silent. `SEEDS=17..18` replays one history.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::registry::Ticket;
use super::succession::{Successions, Successor};
use crate::coordinator::seeds;
use crate::error::Result;
use crate::rpc::proto::pool::v1 as pool;
use crate::system::id::Id;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Working,
    /// With its ticket, unless it has lost its connection.
    Claiming(Option<Ticket>),
    Newcomer(Ticket),
    /// The answer with this epoch is on its way.
    Chosen(usize),
    Gone,
}

struct Rank {
    epoch: usize,
    is_confirmed: bool,
    phase: Phase,
}

struct Epoch {
    history: pool::History,
    members: Vec<usize>,
    entered: BTreeSet<usize>,
}

struct World {
    random: Rng,
    /// If so, no rank is ever seen to exit. If not, those that work tell a new coordinator of their epoch.
    has_amnesia: bool,
    successions: Successions,
    tickets: Ticket,
    ranks: Vec<Rank>,
    epochs: Vec<Epoch>,
}

impl World {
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
        let history = pool::History { epoch_id: format!("{:032x}", self.epochs.len()), ..history };
        self.epochs.push(Epoch { history, members, entered: BTreeSet::new() });
    }

    fn claim(&mut self, rank: usize) {
        let Epoch { history, members, .. } = &self.epochs[self.ranks[rank].epoch];
        let place = members.iter().position(|&member| member == rank).unwrap();
        let claim = crate::communicator::claim(history, place, members.len(), self.ranks[rank].is_confirmed);
        self.tickets += 1;
        self.ranks[rank].phase = Phase::Claiming(Some(self.tickets));
        let outcome = self.successions.claim(self.tickets, "group", claim);
        self.settle(rank, outcome);
    }

    fn report(&mut self, rank: usize, ticket: Ticket) {
        let mut absences = pool::Absences::default();
        for (place, &member) in (0..).zip(&self.epochs[self.ranks[rank].epoch].members) {
            match self.ranks[member].phase {
                Phase::Gone if !self.has_amnesia => absences.exited.push(place),
                _ if self.random.bool() => absences.silent.push(place),
                _ => {}
            }
        }
        let successor = self.successions.report(ticket, absences);
        self.settle(rank, Ok(successor));
    }

    fn restart(&mut self) {
        self.successions = Successions::default();
        for rank in &mut self.ranks {
            // An answer that is on its way arrives before the new coordinator decides anything.
            let epoch = if let Phase::Chosen(epoch) = rank.phase { epoch } else { rank.epoch };
            rank.phase = match rank.phase {
                Phase::Claiming(_) => Phase::Claiming(None),
                Phase::Newcomer(_) => Phase::Gone,
                other => other,
            };
            if rank.phase != Phase::Gone && !self.has_amnesia {
                self.successions.note_epoch(Id::LEAST, self.epochs[epoch].history.epoch);
            }
        }
    }

    fn add_newcomer(&mut self) {
        self.tickets += 1;
        self.ranks.push(Rank { epoch: 0, is_confirmed: false, phase: Phase::Newcomer(self.tickets) });
        let successor = self.successions.add_newcomer(self.tickets, "group");
        self.settle(self.ranks.len() - 1, Ok(successor));
    }

    fn step(&mut self) {
        let rank = self.random.usize(..self.ranks.len());
        let Rank { epoch, phase, .. } = self.ranks[rank];
        match (phase, self.random.u8(..100)) {
            (_, 0..2) => self.restart(),
            (_, 99) => self.add_newcomer(),
            (Phase::Newcomer(_), _) => {}
            (Phase::Claiming(Some(ticket)), fate @ 2..8) => {
                self.successions.leave(ticket);
                self.ranks[rank].phase = if fate == 2 { Phase::Gone } else { Phase::Claiming(None) };
            }
            (_, 2) => self.ranks[rank].phase = Phase::Gone,
            (Phase::Claiming(Some(ticket)), 8) => {
                let outcome = self.successions.time_out(ticket).transpose();
                self.settle(rank, outcome);
            }
            (Phase::Claiming(Some(ticket)), _) => self.report(rank, ticket),
            (Phase::Chosen(_), ..15) => {
                let is_survivor = self.epochs[epoch].members.contains(&rank);
                self.ranks[rank].phase = if is_survivor { Phase::Claiming(None) } else { Phase::Gone };
            }
            (Phase::Chosen(epoch), _) => {
                self.ranks[rank] = Rank { epoch, is_confirmed: false, phase: Phase::Working };
                self.epochs[epoch].entered.insert(rank);
            }
            (Phase::Working, 50..) => {
                let Epoch { members, entered, .. } = &self.epochs[epoch];
                self.ranks[rank].is_confirmed |= entered.len() == members.len();
            }
            (Phase::Working | Phase::Claiming(None), _) => self.claim(rank),
            (Phase::Gone, _) => {}
        }
    }

    /// Those in which a collective call could succeed now.
    fn live_epochs(&self) -> usize {
        let works_in = |epoch, rank: &Rank| rank.epoch == epoch && rank.phase == Phase::Working;
        let epochs = self.epochs.iter().enumerate();
        epochs
            .filter(|(epoch, it)| it.members.iter().all(|&member| works_in(*epoch, &self.ranks[member])))
            .count()
    }
}

#[test]
fn a_group_never_has_two_live_epochs() {
    for seed in seeds(300) {
        let mut random = Rng::with_seed(seed);
        let members = Vec::from_iter(0..random.usize(2..8));
        let history = pool::History {
            lineage: Id::LEAST.to_string(),
            epoch_id: Id::LEAST.to_string(),
            ..Default::default()
        };
        let mut world = World {
            random,
            has_amnesia: seed % 2 == 0,
            successions: Successions::default(),
            tickets: 0,
            ranks: members
                .iter()
                .map(|_| Rank { epoch: 0, is_confirmed: true, phase: Phase::Working })
                .collect(),
            epochs: vec![Epoch { history, entered: members.iter().copied().collect(), members }],
        };
        for _ in 0..500 {
            world.step();
            assert!(world.live_epochs() <= 1);
        }
    }
}
