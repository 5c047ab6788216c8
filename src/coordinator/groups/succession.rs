//! Decides who is in a group's next epoch, as a state machine with no I/O, clock or randomness.
//!
//! The survivors bring all that it needs to know, so it works after a restart too. An epoch's successor needs a
//! majority of the members that have not exited, and each claims only one, so there cannot be two.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::registry::Ticket;
use crate::communicator::WORLD_SIZE_MAX;
use crate::error::{Error, Result, counted, error, named, require};
use crate::rpc::proto::pool::v1 as pool;
use crate::system::id::Id;

/// The groups whose latest epoch is remembered, so that a rank that was left out can be told.
const LINEAGES_MAX: usize = 1 << 16;

/// A group through all its epochs, and the number and the id of the one that is ending.
type Key = (Id, u64, Id);

pub(super) fn key_of(claim: &pool::Claim) -> Result<Key> {
    let is_valid = claim.rank < claim.world_size && claim.world_size as usize <= WORLD_SIZE_MAX;
    require!(is_valid && claim.epoch < u64::MAX, "the claim is not valid");
    Ok((claim.lineage.parse()?, claim.epoch, claim.epoch_id.parse()?))
}

struct Survivor {
    ticket: Ticket,
    claim: pool::Claim,
    absences: pool::Absences,
}

struct Ending {
    name: String,
    world_size: usize,
    /// By their old ranks.
    survivors: BTreeMap<usize, Survivor>,
}

/// A new epoch, whose id is still to be drawn. `tickets` are by rank.
#[derive(Debug)]
pub(super) struct Successor {
    pub name: String,
    pub tickets: Vec<Ticket>,
    pub history: pool::History,
}

#[derive(Default)]
pub(super) struct Successions {
    endings: BTreeMap<Key, Ending>,
    claims: BTreeMap<Ticket, Key>,
    /// The name that each newcomer waits for, and the same by name.
    newcomers: BTreeMap<Ticket, String>,
    queues: BTreeSet<(String, Ticket)>,
    latest: BTreeMap<Id, u64>,
    /// The keys of `latest`, oldest first.
    lineages: VecDeque<Id>,
    /// The claims that a later epoch has overtaken. When they are made again, they are refused.
    pub(super) outdated: Vec<Ticket>,
}

impl Ending {
    /// The members that have not come, and that a survivor has put on this list.
    fn reported(&self, list: fn(&pool::Absences) -> &[u32]) -> BTreeSet<usize> {
        let ranks = self.survivors.values().flat_map(|it| list(&it.absences)).map(|&rank| rank as usize);
        ranks.filter(|rank| *rank < self.world_size && !self.survivors.contains_key(rank)).collect()
    }

    /// Those that have neither come nor exited.
    fn absent(&self) -> Vec<usize> {
        let exited = self.reported(|absences| &absences.exited);
        (0..self.world_size)
            .filter(|rank| !self.survivors.contains_key(rank) && !exited.contains(rank))
            .collect()
    }

    /// How many survivors there are to spare, or why there are too few.
    fn check_quorum(&self, newcomers: usize) -> Result<usize> {
        let (claims, absent) = (|| self.survivors.values().map(|it| &it.claim), self.absent());
        let (count, least) = (self.survivors.len(), claims().map(|claim| claim.min_size).max().unwrap_or(0));
        // Until all are known to have entered this epoch, survivors who did not may be in another successor of the last.
        let absent_max = claims().map(|claim| claim.absent_max.unwrap_or(u32::MAX)).max().unwrap_or(0);
        let stayed = claims().map(|claim| claim.stayed as usize).max().unwrap_or(0);
        let doubtful = absent.iter().filter(|&&rank| rank < stayed).count();
        let has_quorum = count > absent.len() && doubtful <= absent_max as usize;
        if !has_quorum && !claims().all(|claim| claim.accepts_minority) {
            let (present, missing) = (counted(count, "survivor"), named("rank", &absent));
            let error =
                error!(Timeout, "there is no majority with {present}: {missing} may be going on elsewhere");
            return Err(error.blaming(absent));
        }
        if count + newcomers < least as usize {
            let size = counted(count + newcomers, "rank");
            return Err(error!(Timeout, "it would have {size}, and needs at least {least}").blaming(absent));
        }
        Ok(count.saturating_sub(absent.len() + 1) / 2)
    }
}

impl Successions {
    pub(super) fn claim(
        &mut self,
        ticket: Ticket,
        name: &str,
        claim: pool::Claim,
    ) -> Result<Option<Successor>> {
        let (key, world_size) = (key_of(&claim)?, claim.world_size as usize);
        if let Some(latest) = self.latest.get(&key.0).filter(|&&latest| latest > claim.epoch) {
            return Err(error!(
                Expelled,
                "it went on without this rank, and is in epoch {latest}; join as a newcomer"
            ));
        }
        self.note_epoch(key.0, key.1);
        let new = || Ending { name: name.to_owned(), world_size, survivors: BTreeMap::new() };
        let ending = self.endings.entry(key).or_insert_with(new);
        require!(ending.world_size == world_size, "the survivors differ on the size of their epoch");
        let (rank, absences) = (claim.rank as usize, pool::Absences::default());
        // An earlier claim of the rank's came on a connection that it has lost.
        if let Some(earlier) = ending.survivors.insert(rank, Survivor { ticket, claim, absences }) {
            self.claims.remove(&earlier.ticket);
        }
        self.claims.insert(ticket, key);
        Ok(self.form_if_complete(key))
    }

    pub(super) fn add_newcomer(&mut self, ticket: Ticket, name: &str) -> Option<Successor> {
        self.newcomers.insert(ticket, name.to_owned());
        self.queues.insert((name.to_owned(), ticket));
        let keys = Vec::from_iter(self.endings.iter().filter(|(_, it)| it.name == name).map(|(&key, _)| key));
        keys.into_iter().find_map(|key| self.form_if_complete(key))
    }

    pub(super) fn newcomers(&self, name: &str) -> impl Iterator<Item = Ticket> {
        self.queues.range((name.to_owned(), 0)..=(name.to_owned(), Ticket::MAX)).map(|&(_, ticket)| ticket)
    }

    pub(super) fn report(&mut self, ticket: Ticket, absences: pool::Absences) -> Option<Successor> {
        let key = *self.claims.get(&ticket)?;
        self.endings.get_mut(&key)?.survivors.values_mut().find(|it| it.ticket == ticket)?.absences =
            absences;
        self.form_if_complete(key)
    }

    /// A survivor that has waited long enough goes on without those who are late, if it may. None if the ticket is
    /// not waiting here.
    pub(super) fn time_out(&mut self, ticket: Ticket) -> Option<Result<Successor, Error>> {
        let outcome = match self.claims.get(&ticket) {
            Some(&key) => self.form(key),
            None => {
                Err(self.newcomers.get(&ticket).map(|_| error!(Timeout, "it did not re-form in time"))?)
            }
        };
        self.leave(ticket);
        Some(outcome)
    }

    pub(super) fn leave(&mut self, ticket: Ticket) {
        self.newcomers.remove(&ticket).map(|name| self.queues.remove(&(name, ticket)));
        if let Some(key) = self.claims.remove(&ticket)
            && let Some(ending) = self.endings.get_mut(&key)
        {
            ending.survivors.retain(|_, survivor| survivor.ticket != ticket);
            if ending.survivors.is_empty() {
                self.endings.remove(&key);
            }
        }
    }

    /// A member that lives is waited for, since it may be in a long computation.
    fn form_if_complete(&mut self, key: Key) -> Option<Successor> {
        let ending = &self.endings[&key];
        let silent = ending.reported(|absences| &absences.silent);
        ending.absent().iter().all(|rank| silent.contains(rank)).then(|| self.form(key).ok())?
    }

    fn form(&mut self, key @ (lineage, epoch, _): Key) -> Result<Successor> {
        let ending = &self.endings[&key];
        let newcomers =
            Vec::from_iter(self.newcomers(&ending.name).take(WORLD_SIZE_MAX - ending.survivors.len()));
        let spare = ending.check_quorum(newcomers.len())?;
        let survivors = || ending.survivors.values();
        let history = pool::History {
            lineage: lineage.to_string(),
            epoch: epoch + 1,
            previous_size: ending.world_size as u32,
            previous_ranks: survivors().map(|it| it.claim.rank).collect(),
            last_yes: survivors().map(|it| it.claim.last_yes).max().unwrap_or(0),
            absent_max: spare as u32,
            epoch_id: String::new(),
        };
        let tickets = Vec::from_iter(survivors().map(|it| it.ticket).chain(newcomers));
        let name = ending.name.clone();
        self.endings.remove(&key);
        tickets.iter().for_each(|&ticket| self.leave(ticket));
        self.note_epoch(lineage, epoch + 1);
        Ok(Successor { name, tickets, history })
    }

    /// For each name, how many survivors and how many newcomers wait.
    pub(super) fn waiting(&self) -> BTreeMap<&str, (u32, u32)> {
        let mut waiting = BTreeMap::<&str, (u32, u32)>::new();
        self.endings
            .values()
            .for_each(|it| waiting.entry(&it.name).or_default().0 += it.survivors.len() as u32);
        self.newcomers.values().for_each(|name| waiting.entry(name).or_default().1 += 1);
        waiting
    }

    pub(super) fn knows(&self, lineage: Id) -> bool {
        self.latest.contains_key(&lineage)
    }

    /// From now on, the members of earlier epochs are told that they are expelled.
    pub(super) fn note_epoch(&mut self, lineage: Id, epoch: u64) {
        let latest = self.latest.entry(lineage).or_insert_with(|| {
            self.lineages.push_back(lineage);
            epoch
        });
        *latest = epoch.max(*latest);
        let earlier = self.endings.range((lineage, 0, Id::LEAST)..(lineage, epoch, Id::LEAST));
        for ticket in Vec::from_iter(earlier.flat_map(|(_, it)| it.survivors.values().map(|it| it.ticket))) {
            self.leave(ticket);
            self.outdated.push(ticket);
        }
        if self.lineages.len() > LINEAGES_MAX {
            self.lineages.pop_front().map(|oldest| self.latest.remove(&oldest));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(rank: u32, world_size: u32) -> pool::Claim {
        pool::Claim {
            lineage: "7".repeat(32),
            epoch_id: "8".repeat(32),
            rank,
            world_size,
            ..Default::default()
        }
    }

    /// The ranks of one side of a partition claim, and each sees all the others as silent or exited.
    fn side(successions: &mut Successions, ranks: &[u32], size: u32, exited: &[u32]) -> Option<Successor> {
        let mut formed = None;
        for &rank in ranks {
            formed = formed.or(successions.claim(rank.into(), "g", claim(rank, size)).ok()?);
        }
        let silent = (0..size).filter(|rank| !ranks.contains(rank)).collect();
        formed
            .or(successions
                .report((*ranks.first()?).into(), pool::Absences { exited: exited.into(), silent }))
    }

    #[test]
    fn of_two_sides_only_one_with_a_majority_of_the_living_goes_on() {
        for size in 1..=6 {
            // Each rank is on one of two sides, or has exited. Each side reaches a coordinator that knows of no other.
            for fates in 0..3u32.pow(size) {
                let [one, other, exited] = [0, 1, 2]
                    .map(|fate| Vec::from_iter((0..size).filter(|&rank| fates / 3u32.pow(rank) % 3 == fate)));
                let formed = side(&mut Successions::default(), &one, size, &exited);
                assert_eq!(
                    formed.map(|it| it.history.previous_ranks),
                    (one.len() > other.len()).then_some(one)
                );
            }
        }
    }

    #[test]
    fn a_rank_that_was_left_out_is_told() {
        let mut successions = Successions::default();
        side(&mut successions, &[0, 2], 3, &[]).unwrap();
        assert_eq!(successions.claim(9, "g", claim(1, 3)).unwrap_err().kind(), crate::ErrorKind::Expelled);
    }

    #[test]
    fn an_epoch_that_some_may_not_have_entered_needs_its_predecessors_majority() {
        let absent_max =
            Some(side(&mut Successions::default(), &[0, 1, 2], 5, &[]).unwrap().history.absent_max);
        for (is_confirmed, goes_on) in [(false, false), (true, true)] {
            let mut successions = Successions::default();
            successions.claim(1, "g", pool::Claim { absent_max, stayed: 3, ..claim(1, 3) }).unwrap();
            let absent_max = absent_max.filter(|_| !is_confirmed);
            successions.claim(2, "g", pool::Claim { absent_max, stayed: 3, ..claim(2, 3) }).unwrap();
            assert_eq!(successions.time_out(1).unwrap().is_ok(), goes_on);
        }
    }

    #[test]
    fn a_newcomer_that_never_enters_does_not_hold_up_the_survivors() {
        let mut successions = Successions::default();
        for rank in 0..2 {
            let claim = pool::Claim { absent_max: Some(0), stayed: 2, ..claim(rank, 3) };
            successions.claim(rank.into(), "g", claim).unwrap();
        }
        assert!(successions.report(0, pool::Absences { silent: vec![2], exited: Vec::new() }).is_some());
    }

    #[test]
    fn a_claim_that_waits_is_dropped_once_a_later_epoch_is_heard_of() {
        let mut successions = Successions::default();
        successions.claim(1, "g", claim(0, 3)).unwrap();
        successions.note_epoch(claim(0, 3).lineage.parse().unwrap(), 1);
        assert_eq!(successions.outdated, [1]);
        assert!(successions.report(1, pool::Absences { exited: vec![1, 2], silent: Vec::new() }).is_none());
    }

    #[test]
    fn one_survivor_that_holds_all_the_yes_votes_settles_it() {
        let mut successions = Successions::default();
        successions.claim(1, "g", pool::Claim { last_yes: 4, ..claim(1, 2) }).unwrap();
        let formed = successions.claim(2, "g", pool::Claim { last_yes: 3, ..claim(0, 2) }).unwrap().unwrap();
        assert_eq!((formed.tickets, formed.history.last_yes), (vec![2, 1], 4));
    }
}
