//! Decides who is in a group's next epoch, as a state machine with no I/O, clock or randomness.
//!
//! A *survivor* is a member that wants to go on, and its *claim* asks for a place in the next epoch. Claims
//! hold all that is needed to decide, so this works after a restart of the coordinator too. The next epoch
//! needs a majority of the members that have not exited. Each member claims a place in only one, so there
//! cannot be two.
//!
//! A member that has exited may first have gone on to a later epoch, and passed the job on to newcomers. So
//! exits count only in an epoch that is known to be the latest.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::leads::{Leads, Progress, Side};
use super::lineages::{EpochKey, EpochOrigin, Lineages};
use super::registry::Ticket;
use crate::error::{Error, Result, counted, error, named, require};
use crate::rank::WORLD_SIZE_MAX;
use crate::system::id::Id;
use crate::wire::proto::pool::v1 as pool;

/// A group remembers so many of the lineages that it has left.
const ENDED_LINEAGES_MAX: usize = 8;

/// A member that waits for the next epoch.
struct Survivor {
    ticket: Ticket,
    claim: pool::Claim,
    /// What it has found out about the members that have not come.
    absences: pool::Absences,
}

/// An epoch whose survivors wait for the next.
struct EndingEpoch {
    name: String,
    world_size: usize,
    /// By their ranks in this epoch.
    survivors: BTreeMap<usize, Survivor>,
}

/// An epoch that has just been formed.
#[derive(Debug)]
pub(super) struct Successor {
    pub name: String,
    /// The members, in the order of their ranks: first the survivors, then the newcomers.
    pub tickets: Vec<Ticket>,
    pub history: pool::History,
}

/// All survivors and newcomers that wait.
pub(super) struct Successions {
    /// The id of the epoch that was formed last. The ids of later ones follow from it.
    last_id: Id,
    endings: BTreeMap<EpochKey, EndingEpoch>,
    /// The epoch of each survivor.
    claims: BTreeMap<Ticket, EpochKey>,
    /// The name of the group that each newcomer waits for.
    newcomers: BTreeMap<Ticket, String>,
    /// The same, ordered by name and then by arrival.
    queues: BTreeSet<(String, Ticket)>,
    lineages: Lineages,
    leads: Leads,
    /// The claims that a later epoch has overtaken. The caller takes them and has their ranks apply again,
    /// which refuses them with the reason.
    pub(super) outdated: Vec<Ticket>,
}

impl EndingEpoch {
    /// The members that have not come, and that any survivor has put on one of the lists of its absences.
    fn reported(&self, list: fn(&pool::Absences) -> &[u32]) -> BTreeSet<usize> {
        let ranks = self.survivors.values().flat_map(|it| list(&it.absences)).map(|&rank| rank as usize);
        ranks.filter(|rank| *rank < self.world_size && !self.survivors.contains_key(rank)).collect()
    }

    /// The members that have neither come nor exited.
    fn absent(&self) -> Vec<usize> {
        let exited = self.reported(|absences| &absences.exited);
        (0..self.world_size)
            .filter(|rank| !self.survivors.contains_key(rank) && !exited.contains(rank))
            .collect()
    }

    /// How many newcomers the next epoch can take.
    fn room(&self) -> usize {
        let limits = self.survivors.values().map(|it| it.claim.max_size as usize).filter(|&limit| limit > 0);
        limits.fold(WORLD_SIZE_MAX, usize::min).saturating_sub(self.survivors.len())
    }

    /// The members that have not told this coordinator that they are still in this epoch.
    fn unheard(&self, origin: Option<&EpochOrigin>) -> Vec<usize> {
        let is_witness = |rank: &usize| match origin {
            _ if self.survivors.contains_key(rank) => true,
            Some(EpochOrigin::Inherited { witnesses }) => witnesses.contains(&(*rank as u16)),
            Some(EpochOrigin::FormedHere) | None => false,
        };
        (0..self.world_size).filter(|rank| !is_witness(rank)).collect()
    }

    /// Whether this is a job's epoch, from which other members may have gone on as a minority under an earlier coordinator.
    fn may_have_split(&self, origin: Option<&EpochOrigin>) -> bool {
        let splits = |it: &Survivor| it.claim.accepts_minority && it.claim.progress.is_some();
        !matches!(origin, Some(EpochOrigin::FormedHere))
            && self.survivors.values().any(splits)
            && !self.unheard(origin).is_empty()
    }

    /// Checks that the survivors may go on. Returns how many of them could have stayed away, with the rest
    /// still a majority.
    fn check_quorum(&self, origin: Option<&EpochOrigin>, newcomers: usize) -> Result<usize> {
        let claims = || self.survivors.values().map(|survivor| &survivor.claim);
        let count = self.survivors.len();
        let least = claims().map(|claim| claim.min_size).max().unwrap_or(0);
        let absent = self.absent();
        let is_formed_here = matches!(origin, Some(EpochOrigin::FormedHere));
        let unheard = self.unheard(origin);

        // If half of the members say that they are still in this epoch, the others cannot have formed a later one.
        let is_latest = is_formed_here || 2 * unheard.len() <= self.world_size;
        // Until all members are known to have entered this epoch, those that came from the previous one and are
        // missing may have formed a rival of it. At most `absent_max` of them can be missing without that being
        // possible. If this coordinator formed the epoch, it knows that the members that exited were in no rival.
        let absent_max = claims().map(|claim| claim.absent_max.unwrap_or(u32::MAX)).max().unwrap_or(0);
        let stayed = claims().map(|claim| claim.stayed as usize).max().unwrap_or(0);
        let may_be_elsewhere = if is_formed_here { &absent } else { &unheard };
        let doubtful = may_be_elsewhere.iter().filter(|&&rank| rank < stayed).count();

        if !claims().all(|claim| claim.accepts_minority) {
            let no_majority = |ranks: &[usize], doubt: &str| {
                let (present, missing) = (counted(count, "survivor"), named("rank", ranks));
                let error = error!(Timeout, "there is no majority with {present}: {missing} {doubt}");
                Err(error.blaming(ranks.iter().copied()))
            };
            if !is_formed_here && (!is_latest || doubtful > absent_max as usize) {
                return no_majority(&unheard, "may have gone on elsewhere before the coordinator restarted");
            }
            if count <= absent.len() || doubtful > absent_max as usize {
                return no_majority(&absent, "may be going on elsewhere");
            }
        }
        if count + newcomers < least as usize {
            let size = counted(count + newcomers, "rank");
            return Err(error!(Timeout, "it would have {size}, and needs at least {least}").blaming(absent));
        }
        Ok(count.saturating_sub(absent.len() + 1) / 2)
    }
}

impl Successions {
    /// `seed` must be random, so that no two coordinators give their epochs the same ids.
    pub(super) fn new(seed: Id) -> Self {
        Self {
            last_id: seed,
            endings: BTreeMap::new(),
            claims: BTreeMap::new(),
            newcomers: BTreeMap::new(),
            queues: BTreeSet::new(),
            lineages: Lineages::default(),
            leads: Leads::default(),
            outdated: Vec::new(),
        }
    }

    /// Starts a lineage, and returns the history of its first epoch.
    pub(super) fn found(&mut self, lineage: Id) -> pool::History {
        self.begin_epoch(lineage, 0)
    }

    fn begin_epoch(&mut self, lineage: Id, number: u64) -> pool::History {
        self.last_id = self.last_id.successor();
        self.lineages.note_formed(EpochKey { lineage, number, id: self.last_id });
        self.drop_claims_before(lineage, number);
        pool::History {
            lineage: lineage.to_string(),
            epoch: number,
            epoch_id: self.last_id.to_string(),
            ..Default::default()
        }
    }

    /// Takes note of a member that had lost its coordinator. `has_claimed` says whether it has asked for a place in the
    /// next epoch, in which case the answer of an earlier coordinator may still be on its way.
    pub(super) fn note_return(
        &mut self,
        place: &pool::Claim,
        has_claimed: bool,
    ) -> Result<Option<Successor>> {
        let key = EpochKey::try_from(place)?;
        self.note_place(key, place, (!has_claimed).then_some(place.rank))?;
        Ok(self.form_if_complete(key))
    }

    /// Records that a member's epoch exists, with a `witness` of it if there is one, and that its earlier lineages have ended.
    fn note_place(&mut self, key: EpochKey, place: &pool::Claim, witness: Option<u32>) -> Result<()> {
        for ended in place.ended_lineages.iter().take(ENDED_LINEAGES_MAX) {
            self.note_epoch(
                EpochKey { lineage: ended.lineage.parse()?, number: ended.epoch, id: Id::LEAST },
                None,
            );
        }
        self.note_epoch(key, witness);
        Ok(())
    }

    fn note_epoch(&mut self, key: EpochKey, witness: Option<u32>) {
        self.lineages.note_heard(key, witness);
        self.drop_claims_before(key.lineage, key.number);
    }

    /// Adds a survivor. Returns the next epoch if that completes it.
    pub(super) fn claim(
        &mut self,
        ticket: Ticket,
        name: &str,
        claim: pool::Claim,
    ) -> Result<Option<Successor>> {
        let (key, world_size) = (EpochKey::try_from(&claim)?, claim.world_size as usize);
        if let Some(latest) = self.lineages.latest_number(key.lineage).filter(|&latest| latest > key.number) {
            return Err(error!(
                Expelled,
                "it went on without this rank, and is in epoch {latest}; join as a newcomer"
            ));
        }
        self.note_place(key, &claim, Some(claim.rank))?;
        let new = || EndingEpoch { name: name.to_owned(), world_size, survivors: BTreeMap::new() };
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

    /// Adds a newcomer. Returns the next epoch if survivors were only waiting for more members.
    pub(super) fn add_newcomer(&mut self, ticket: Ticket, name: &str) -> Option<Successor> {
        self.newcomers.insert(ticket, name.to_owned());
        self.queues.insert((name.to_owned(), ticket));
        let keys = Vec::from_iter(self.endings.iter().filter(|(_, it)| it.name == name).map(|(&key, _)| key));
        keys.into_iter().find_map(|key| self.form_if_complete(key))
    }

    /// The newcomers that wait for a group, in the order in which they came.
    pub(super) fn newcomers(&self, name: &str) -> impl Iterator<Item = Ticket> {
        self.queues.range((name.to_owned(), 0)..=(name.to_owned(), Ticket::MAX)).map(|&(_, ticket)| ticket)
    }

    /// One waiting survivor from each ending epoch of this name.
    pub(super) fn first_survivors(&self, name: &str) -> impl Iterator<Item = Ticket> {
        let endings = self.endings.values().filter(move |ending| ending.name == name);
        endings.filter_map(|ending| ending.survivors.values().next().map(|survivor| survivor.ticket))
    }

    /// Replaces what a survivor has found out. Returns the next epoch if nobody is left to wait for.
    pub(super) fn report(&mut self, ticket: Ticket, absences: pool::Absences) -> Option<Successor> {
        let key = *self.claims.get(&ticket)?;
        self.endings.get_mut(&key)?.survivors.values_mut().find(|it| it.ticket == ticket)?.absences =
            absences;
        self.form_if_complete(key)
    }

    /// Ends the wait of a survivor or a newcomer. A survivor goes on without those who are late, if it has a
    /// majority. Returns `None` if the ticket is not waiting here.
    pub(super) fn time_out(&mut self, ticket: Ticket) -> Option<Result<Successor, Error>> {
        let outcome = match self.claims.get(&ticket) {
            Some(&key) => self.form(key),
            None if self.newcomers.contains_key(&ticket) => {
                Err(error!(Timeout, "it did not re-form in time"))
            }
            None => return None,
        };
        self.leave(ticket);
        Some(outcome)
    }

    pub(super) fn leave(&mut self, ticket: Ticket) {
        if let Some(name) = self.newcomers.remove(&ticket) {
            self.queues.remove(&(name, ticket));
        }
        if let Some(key) = self.claims.remove(&ticket)
            && let Some(ending) = self.endings.get_mut(&key)
        {
            ending.survivors.retain(|_, survivor| survivor.ticket != ticket);
            if ending.survivors.is_empty() {
                self.endings.remove(&key);
            }
        }
    }

    /// Forms the next epoch if every member has come, has exited or is silent. One that still answers is
    /// waited for, since it may be in a long computation.
    fn form_if_complete(&mut self, key: EpochKey) -> Option<Successor> {
        let ending = self.endings.get(&key)?;
        let silent = ending.reported(|absences| &absences.silent);
        if !ending.absent().iter().all(|rank| silent.contains(rank)) {
            return None;
        }
        self.form(key).ok()
    }

    /// Forms the next epoch from the survivors and newcomers that are here, unless they are too few.
    fn form(&mut self, key: EpochKey) -> Result<Successor> {
        let ending = &self.endings[&key];
        let newcomers = Vec::from_iter(self.newcomers(&ending.name).take(ending.room()));
        let origin = self.lineages.origin(key);
        let spare = ending.check_quorum(origin, newcomers.len())?;
        let may_have_split = ending.may_have_split(origin);
        let EndingEpoch { name, world_size, survivors } =
            self.endings.remove(&key).expect("it was read above");
        let claims = || survivors.values().map(|survivor| &survivor.claim);
        let tickets = Vec::from_iter(survivors.values().map(|survivor| survivor.ticket).chain(newcomers));
        for &ticket in &tickets {
            self.leave(ticket);
        }
        let mut next = self.begin_epoch(key.lineage, key.number + 1);
        let mut ended_lineages = claims().next().map_or(Vec::new(), |claim| claim.ended_lineages.clone());
        if may_have_split {
            // The old lineage has now ended for those that were left out. These members go on in a new one, so that their
            // later epochs do not expel a side that is out of reach.
            ended_lineages.insert(0, pool::EndedLineage { lineage: next.lineage, epoch: next.epoch });
            next = self.begin_epoch(self.last_id, key.number + 1);
        }
        ended_lineages.truncate(ENDED_LINEAGES_MAX);
        let history = pool::History {
            previous_size: world_size as u32,
            previous_ranks: claims().map(|claim| claim.rank).collect(),
            since: claims().map(|claim| claim.since.unwrap_or(key.number)).collect(),
            last_yes: claims().map(|claim| claim.last_yes).max().unwrap_or(0),
            absent_max: spare as u32,
            ended_lineages,
            ..next
        };
        Ok(Successor { name, tickets, history })
    }

    /// For each name, how many survivors and how many newcomers wait.
    pub(super) fn waiting(&self) -> BTreeMap<&str, (u32, u32)> {
        let mut waiting = BTreeMap::<&str, (u32, u32)>::new();
        for ending in self.endings.values() {
            let (survivors, _) = waiting.entry(&ending.name).or_default();
            *survivors += ending.survivors.len() as u32;
        }
        for name in self.newcomers.values() {
            let (_, newcomers) = waiting.entry(name).or_default();
            *newcomers += 1;
        }
        waiting
    }

    /// Whether this coordinator has formed or heard of any epoch of the lineage.
    pub(super) fn knows(&self, lineage: Id) -> bool {
        self.lineages.latest_number(lineage).is_some()
    }

    /// Takes a member's report of how far its job has come. Returns whether another side of the job has come further.
    pub(super) fn compare_progress(&mut self, now: Instant, name: &str, place: &pool::Claim) -> Result<bool> {
        let Some(pool::JobProgress { job_id, loops, steps }) = place.progress else { return Ok(false) };
        let side = Side { epoch: place.try_into()?, progress: Progress { loops, steps } };
        let is_latest = |key: EpochKey| self.lineages.latest_number(key.lineage) <= Some(key.number);
        Ok(self.leads.report(now, (name.to_owned(), job_id), side, is_latest) != side.epoch)
    }

    /// Moves the claims of a lineage's earlier epochs to `outdated`.
    fn drop_claims_before(&mut self, lineage: Id, number: u64) {
        let first_of = |number| EpochKey { lineage, number, id: Id::LEAST };
        let earlier = self.endings.range(first_of(0)..first_of(number));
        for ticket in Vec::from_iter(earlier.flat_map(|(_, it)| it.survivors.values().map(|it| it.ticket))) {
            self.leave(ticket);
            self.outdated.push(ticket);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    /// A coordinator that has formed the epoch of `claim`.
    fn founder() -> Successions {
        let mut successions = Successions::new(Id::LEAST);
        successions.found(Id::LEAST);
        successions
    }

    /// A coordinator that knows of no group.
    fn restarted() -> Successions {
        Successions::new(Id::random())
    }

    fn claim(rank: u32, world_size: u32) -> pool::Claim {
        pool::Claim {
            lineage: Id::LEAST.to_string(),
            epoch_id: Id::LEAST.successor().to_string(),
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
            // Each rank is on one of two sides, or has exited.
            for fates in 0..3u32.pow(size) {
                let [one, other, exited] = [0, 1, 2]
                    .map(|fate| Vec::from_iter((0..size).filter(|&rank| fates / 3u32.pow(rank) % 3 == fate)));
                let formed_by = |mut successions| {
                    side(&mut successions, &one, size, &exited).map(|it| it.history.previous_ranks)
                };
                let is_majority = one.len() > other.len();
                assert_eq!(formed_by(founder()), is_majority.then(|| one.clone()));
                let is_half_of_all = 2 * one.len() >= size as usize;
                assert_eq!(formed_by(restarted()), (is_majority && is_half_of_all).then(|| one.clone()));
            }
        }
    }

    #[test]
    fn after_a_restart_exits_count_once_half_of_the_members_have_been_heard_from() {
        for has_claimed in [false, true] {
            let mut successions = restarted();
            assert!(side(&mut successions, &[2], 3, &[0, 1]).is_none());
            let formed = successions.note_return(&claim(0, 3), has_claimed).unwrap();
            assert_eq!(formed.is_some(), !has_claimed);
        }
        let mut successions = restarted();
        side(&mut successions, &[2], 3, &[0, 1]);
        assert_eq!(
            successions.time_out(2).unwrap().unwrap_err().to_string(),
            "there is no majority with 1 survivor: ranks 0, 1 may have gone on elsewhere before the coordinator restarted"
        );
    }

    #[test]
    fn a_rank_that_was_left_out_is_told() {
        let mut successions = restarted();
        side(&mut successions, &[0, 2], 3, &[]).unwrap();
        assert_eq!(successions.claim(9, "g", claim(1, 3)).unwrap_err().kind(), ErrorKind::Expelled);
    }

    #[test]
    fn an_epoch_that_some_may_not_have_entered_needs_its_predecessors_majority() {
        let absent_max = Some(side(&mut restarted(), &[0, 1, 2], 5, &[]).unwrap().history.absent_max);
        for (is_confirmed, goes_on) in [(false, false), (true, true)] {
            let mut successions = restarted();
            successions.claim(1, "g", pool::Claim { absent_max, stayed: 3, ..claim(1, 3) }).unwrap();
            let absent_max = absent_max.filter(|_| !is_confirmed);
            successions.claim(2, "g", pool::Claim { absent_max, stayed: 3, ..claim(2, 3) }).unwrap();
            assert_eq!(successions.time_out(1).unwrap().is_ok(), goes_on);
        }
    }

    #[test]
    fn a_member_that_exited_may_have_been_in_a_rival_of_an_inherited_epoch() {
        for (mut successions, goes_on) in [(founder(), true), (restarted(), false)] {
            for rank in 1..3 {
                let claim = pool::Claim { absent_max: Some(0), stayed: 2, ..claim(rank, 3) };
                successions.claim(rank.into(), "g", claim).unwrap();
            }
            let formed = successions.report(1, pool::Absences { exited: vec![0], silent: Vec::new() });
            assert_eq!(formed.is_some(), goes_on);
        }
    }

    #[test]
    fn a_newcomer_that_never_enters_does_not_hold_up_the_survivors() {
        let mut successions = restarted();
        for rank in 0..2 {
            let claim = pool::Claim { absent_max: Some(0), stayed: 2, ..claim(rank, 3) };
            successions.claim(rank.into(), "g", claim).unwrap();
        }
        assert!(successions.report(0, pool::Absences { silent: vec![2], exited: Vec::new() }).is_some());
    }

    #[test]
    fn a_claim_that_waits_is_dropped_once_a_later_epoch_is_heard_of() {
        let mut successions = restarted();
        successions.claim(1, "g", claim(0, 3)).unwrap();
        successions.note_return(&pool::Claim { epoch: 1, ..claim(0, 1) }, false).unwrap();
        assert_eq!(successions.outdated, [1]);
        assert!(successions.report(1, pool::Absences { exited: vec![1, 2], silent: Vec::new() }).is_none());
    }

    #[test]
    fn the_epochs_of_one_side_of_a_job_expel_members_that_it_left_out_but_not_another_side() {
        let of_job =
            |claim| pool::Claim { accepts_minority: true, progress: Some(Default::default()), ..claim };
        let mut successions = restarted();
        successions.claim(1, "g", of_job(claim(0, 3))).unwrap();
        let mut history = successions.time_out(1).unwrap().unwrap().history;
        for ticket in 2..5 {
            let place = of_job(crate::rank::claim(&history, 0, 1, true));
            history = successions.claim(ticket, "g", place).unwrap().unwrap().history;
        }
        assert_eq!(history.epoch, 4);
        let mut next_coordinator = restarted();
        next_coordinator.note_return(&crate::rank::claim(&history, 0, 1, true), false).unwrap();
        for mut successions in [successions, next_coordinator] {
            let left_out = of_job(claim(1, 3));
            assert_eq!(successions.claim(5, "g", left_out).unwrap_err().kind(), ErrorKind::Expelled);
            let other_side =
                of_job(pool::Claim { epoch: 1, epoch_id: Id::random().to_string(), ..claim(0, 1) });
            assert_eq!(successions.claim(6, "g", other_side).unwrap().unwrap().history.epoch, 2);
        }
    }

    #[test]
    fn a_side_is_compared_only_with_those_of_its_own_job() {
        let (mut successions, now) = (restarted(), Instant::now());
        let [ahead, behind, new_job] = [(7, 9), (7, 8), (8, 0)].map(|(job_id, steps)| pool::Claim {
            progress: Some(pool::JobProgress { job_id, loops: 0, steps }),
            lineage: Id::random().to_string(),
            ..claim(0, 1)
        });
        assert_eq!(
            [&behind, &ahead, &behind, &new_job]
                .map(|it| successions.compare_progress(now, "g", it).unwrap()),
            [false, false, true, false]
        );
    }

    #[test]
    fn one_survivor_that_holds_all_the_yes_votes_settles_it() {
        let mut successions = restarted();
        successions.claim(1, "g", pool::Claim { last_yes: 4, ..claim(1, 2) }).unwrap();
        let formed = successions.claim(2, "g", pool::Claim { last_yes: 3, ..claim(0, 2) }).unwrap().unwrap();
        assert_eq!((formed.tickets, formed.history.last_yes), (vec![2, 1], 4));
    }
}
