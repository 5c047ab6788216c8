//! Whose turn it is to start a run.
//!
//! - Owners take turns: first the one with the fewest slots in use, and among equals the one that has waited longest. Each
//!   offers the *head* of its queue.
//! - While a head does not fit, other runs may start in the room that there is. They are its *passers*. Once only passers
//!   are in its way, their owners start no more.
//! - A slot is only a thread's share of a core. So a head need not wait long for one: it may *borrow* the slots of runs that
//!   have lasted, and then runs beside them. Memory is never lent.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::placement::Demand;
use super::queue::{NextStep, Placement};
use super::runs::{ActiveRun, Certainty};
use super::timers::Timer;
use super::{Effect, PoolState};
use crate::cluster::model::id::RunId;
use crate::cluster::model::ledger::{Claim, Claimant, Ledger, Resources, Usage};
use crate::security::Owner;

/// A parked run is looked at whenever a worker joins, and also this often, since buffers and ranks may have gone.
const PARKING_TIME: Duration = Duration::from_secs(5);
/// A run that has lasted this long lends its slots to other owners.
pub(super) const LENDING_AGE: Duration = Duration::from_millis(500);
/// A passer that has lasted this long lends its slots to the head of its own owner.
pub(super) const PASSER_LENDING_AGE: Duration = Duration::from_secs(5);
/// How often a waiting head looks for slots to borrow.
const LENDING_INTERVAL: Duration = Duration::from_millis(100);
/// A worker never has more than this many devices and ranks for each of its slots.
pub(super) const USERS_PER_SLOT_MAX: usize = 4;
/// How many of an owner's runs behind its head may fail to fit, before the rest are left for the next time.
const MISFITS_MAX: usize = 16;
/// A run is *light* if it needs at most this part of the pool's memory.
const LIGHT_DIVISOR: u64 = 32;

fn has_lasted(run: &ActiveRun, now: Instant, age: Duration) -> bool {
    run.placed.is_some_and(|placed| now - placed >= age)
}

impl PoolState {
    /// Starts all that can start: first missing copies, then queued runs. Then it lets drained workers go.
    pub(super) fn schedule(&mut self, now: Instant) {
        if self.is_regrouping() {
            return;
        }
        for buffer in std::mem::take(&mut self.buffers.crowded) {
            self.replenish(now, buffer, None);
        }
        // The owners whose heads wait, and those that may start nothing, for the sake of such a head.
        let (mut blocked, mut held) = (Vec::new(), BTreeSet::new());
        while let Some((owner, head)) =
            self.next_head(|owner| !blocked.contains(&owner) && !held.contains(&owner))
        {
            if !self.take_turn(now, head) {
                blocked.push(owner);
                held.extend(self.held_back_by(now, &self.runs.active[&head]));
            }
        }
        for &owner in blocked.iter().filter(|owner| !held.contains(owner)) {
            self.start_passers(now, owner);
        }
        self.dismiss_drained(now);
    }

    /// Of the owners that `may_start` and have a queue, the one whose turn it is, with its head.
    fn next_head(&self, may_start: impl Fn(Owner) -> bool) -> Option<(Owner, RunId)> {
        let heads = self.runs.by_owner.iter().filter(|(owner, _)| may_start(**owner));
        let heads = heads
            .filter_map(|(&owner, runs)| Some((owner, runs.last_start, runs.queue.first_key_value()?.1.id)));
        let turn =
            |&(owner, last_start, _): &(Owner, u64, RunId)| (self.usage_of(owner).all().slots, last_start);
        // Unlike `min_by_key`, this counts nothing in the usual case of a single owner.
        heads.min_by(|a, b| turn(a).cmp(&turn(b))).map(|(owner, _, head)| (owner, head))
    }

    /// Starts, parks or ends a head. Returns false if it must wait.
    fn take_turn(&mut self, now: Instant, id: RunId) -> bool {
        let run = &self.runs.active[&id];
        if let Some(buffers) = self.earlier_results(run) {
            let are_copied = buffers.iter().all(|id| self.buffers.by_id[id].copying.arriving.is_empty());
            if are_copied {
                self.finish_with_earlier_results(now, id, &buffers);
            }
            return are_copied;
        }
        match self.next_step_of(run) {
            Ok(NextStep::Start(placement)) => self.start(now, id, placement),
            Ok(NextStep::Wait(_)) if let Some(placement) = self.place_on_lent_slots(now, run) => {
                self.start(now, id, placement)
            }
            Ok(NextStep::Wait(shortfall)) => {
                self.note_shortfall(id, shortfall, false);
                if self.timers.due(Timer::Lending).is_none() {
                    self.timers.set(Timer::Lending, now + LENDING_INTERVAL);
                }
                return false;
            }
            Ok(NextStep::Park(shortfall)) => {
                self.runs.dequeue(id);
                self.timers.set(Timer::Retry(id), now + PARKING_TIME);
                self.note_shortfall(id, shortfall, true);
            }
            Err(refusal) => {
                let earlier = run.earlier_failure.clone();
                let cause =
                    earlier.map(|cause| cause.followed_by(format_args!("; it cannot run again: {refusal}")));
                self.stop(now, id, Certainty::Decided, cause.unwrap_or(refusal));
            }
        }
        true
    }

    /// Records why a head does not fit, and from when on other runs are its passers.
    fn note_shortfall(&mut self, id: RunId, shortfall: String, is_parked: bool) {
        let run = self.runs.active.get_mut(&id).expect("a queued run is active");
        run.is_parked = is_parked;
        run.passed_after = (!is_parked).then(|| run.passed_after.unwrap_or(self.runs.started));
        if run.shortfall.as_ref() != Some(&shortfall) {
            run.shortfall = Some(shortfall);
            self.effects.push_back(Effect::RunChanged { run: id });
        }
    }

    /// Starts the runs behind an owner's head that fit now.
    fn start_passers(&mut self, now: Instant, owner: Owner) {
        let free_slots =
            |state: &Self| state.workers.values().map(|record| record.ledger.free().slots).sum::<usize>();
        let mut slots = free_slots(self);
        if slots == 0 {
            return;
        }
        let behind = self.runs.of(owner).queue.values().skip(1).filter(|run| run.device_count <= slots);
        let mut misfits = 0;
        for candidate in Vec::from_iter(behind.take(slots + MISFITS_MAX).copied()) {
            if candidate.device_count > slots {
                continue;
            }
            let run = &self.runs.active[&candidate.id];
            let is_ordinary = self.earlier_results(run).is_none() && self.deadliness(run).is_none();
            let demand = self.demand(run).ok().filter(|_| is_ordinary);
            let place =
                |demand| self.place_within_caps(run, &demand, |ledger| ledger.room_for(owner)).ok()?;
            match demand.and_then(place) {
                Some(placement) => {
                    self.start(now, candidate.id, placement);
                    slots = free_slots(self);
                }
                None if misfits == MISFITS_MAX => return,
                None => misfits += 1,
            }
        }
    }

    /// The run that has a claim, if it has passed `head`. One with a higher priority has gone ahead by right.
    fn passer(&self, head: &ActiveRun, claim: &Claim) -> Option<&ActiveRun> {
        let Claimant::Run(id) = claim.claimant else { return None };
        let run = self
            .runs
            .active
            .get(&id)
            .filter(|run| head.passed_after.is_some_and(|last| run.start_number > last))?;
        (run.owner() != head.owner() || run.submission.priority <= head.submission.priority).then_some(run)
    }

    /// The owners that must start nothing more, because only their passers keep `head` from starting.
    ///
    /// A passer that has lasted may never end. Its owner can then still start runs that need too little memory to be in the way.
    fn held_back_by(&self, now: Instant, head: &ActiveRun) -> BTreeSet<Owner> {
        let own = head.owner();
        let passing = |claim: &Claim| self.passer(head, claim).is_some();
        let all_claims = self.workers.values().flat_map(|record| record.ledger.claims_on_slots());
        let passers = Vec::from_iter(all_claims.filter(passing));
        let Some(demand) = self.demand(head).ok().filter(|_| !passers.is_empty()) else {
            return BTreeSet::new();
        };
        // Whether it would start without the passers of the owners for which `is_gone` holds.
        let would_start = |is_gone: &dyn Fn(Owner) -> bool| {
            let gone = |claim: &Claim| is_gone(claim.owner) && passing(claim);
            let own_gone = passers
                .iter()
                .filter(|claim| claim.owner == own && is_gone(own))
                .map(|claim| claim.amount)
                .sum();
            let room = |ledger: &Ledger| ledger.room_without(own, ledger.claims_on_slots().filter(gone));
            self.check_caps(own, demand.least(), |usage: Usage| usage.all() - own_gone).is_ok()
                && demand.place(&self.workers, room).is_some()
        };
        // Nobody is held up for a head that its own owner's runs are in the way of, since those may never end.
        let owners = passers.iter().map(|claim| claim.owner);
        if would_start(&|owner| owner != own) {
            let may_go_on = |owner: Owner| {
                let lasts = |claim: &Claim| {
                    self.passer(head, claim).is_some_and(|run| has_lasted(run, now, LENDING_AGE))
                };
                owner != own
                    && passers.iter().any(|claim| claim.owner == owner && lasts(claim))
                    && self.has_light_head(owner)
            };
            owners.filter(|&owner| !may_go_on(owner)).collect()
        } else {
            owners.filter(|&owner| owner == own).take(1).filter(|_| would_start(&|_| true)).collect()
        }
    }

    fn has_light_head(&self, owner: Owner) -> bool {
        let head =
            self.runs.by_owner[&owner].queue.values().next().map(|queued| &self.runs.active[&queued.id]);
        let pool_bytes: u64 = self.workers.values().map(|record| record.ledger.capacity().bytes).sum();
        head.and_then(|run| self.demand(run).ok())
            .is_none_or(|demand| demand.least().bytes <= pool_bytes / LIGHT_DIVISOR)
    }

    /// Places a head with the help of the slots that it may borrow.
    fn place_on_lent_slots(&self, now: Instant, head: &ActiveRun) -> Option<Placement> {
        let demand: Demand = self.demand(head).ok()?;
        let room = self.room_with_lent_slots(now, head.owner(), demand.device_count, Some(head));
        self.place_within_caps(head, &demand, room).ok()?
    }

    /// Gives a worker's room for an owner that needs `slots`, with those that it may borrow.
    ///
    /// It may borrow from other owners if it has no slots, or stays within an equal share of the pool's. A `head` may also
    /// borrow from its passers.
    pub(super) fn room_with_lent_slots(
        &self,
        now: Instant,
        owner: Owner,
        slots: usize,
        head: Option<&ActiveRun>,
    ) -> impl Fn(&Ledger) -> Resources {
        let claims = self.workers.values().flat_map(|record| record.ledger.claims_on_slots());
        let owner_count = BTreeSet::from_iter(claims.map(|claim| claim.owner).chain([owner])).len();
        let used = self.usage_of(owner).all().slots;
        let is_within_share = used == 0 || used + slots <= self.total_slots() / owner_count;
        let can_lend = self.workers.values().all(|record| record.release.knows_owners());
        let is_lent = move |claim: &Claim| match claim.claimant {
            _ if claim.owner == owner => head
                .and_then(|head| self.passer(head, claim))
                .is_some_and(|run| has_lasted(run, now, PASSER_LENDING_AGE)),
            // A hosted rank cannot wait in a queue, so it borrows at once.
            Claimant::Run(id) if let Some(head) = head => {
                (is_within_share || self.passer(head, claim).is_some())
                    && self.runs.active.get(&id).is_none_or(|run| has_lasted(run, now, LENDING_AGE))
            }
            _ => is_within_share,
        };
        move |ledger: &Ledger| {
            let (capacity, used) = (ledger.capacity().slots, ledger.used().slots);
            let lent: usize =
                ledger.claims_on_slots().filter(|it| can_lend && is_lent(it)).map(|it| it.amount.slots).sum();
            let slots = (capacity + lent).min(capacity * USERS_PER_SLOT_MAX).saturating_sub(used);
            Resources { slots, ..ledger.room_for(owner) }
        }
    }
}
