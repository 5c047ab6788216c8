//! Which worker hosts which rank.
//!
//! A *seat* is one stay of a hosted rank on a worker. The workers own the ranks, and announce them again to a
//! new coordinator. This is only an index to them, by which the coordinator routes their requests.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Instant;

use super::workers::WorkerRecord;
use super::{Command, Effect, PoolState};
use crate::cluster::model::end_reasons::EndReasons;
use crate::cluster::model::id::{SeatId, WorkerId};
use crate::cluster::model::ledger::Unplanned;
use crate::cluster::model::member::{GroupName, HostedMember, HostingUpdate, MemberName};
use crate::error::{Error, Quoted, Result, error};
use crate::security::Owner;
use crate::wire::proto::pool::v1::{self as pool, SeatPhase};
use crate::wire::version::Release;

/// What a client's request wants of a rank. The number is that of the call with which the client goes on,
/// from 0.
#[derive(Clone, Copy)]
pub(crate) enum RankRequest {
    /// `JoinGroup`, or the opening of a session.
    Join(u64),
    /// `MakeCall`.
    Call(u64),
}

/// Where a hosted rank is.
#[derive(Debug, PartialEq)]
pub(crate) struct SeatLocation {
    pub(crate) seat: SeatId,
    pub(crate) worker: WorkerId,
    /// Whether the worker takes requests for the rank yet. If not, [`Effect::RankSeated`] follows.
    pub(crate) is_confirmed: bool,
}

/// A slot that a group holds on a worker.
#[derive(Clone, Copy)]
pub(super) struct HeldSlot {
    /// Names its claim in the worker's ledger.
    pub(super) number: u64,
    pub(super) worker: WorkerId,
    /// That of the worker.
    pub(super) link_version: u32,
}

/// One hosted rank, and where it is.
pub(super) struct Seat {
    id: SeatId,
    pub(super) slot: HeldSlot,
    pub(super) member: HostedMember,
    /// As the worker last reported it. `None` until its first report.
    phase: Option<SeatPhase>,
}

impl Seat {
    pub(super) fn is_forming(&self) -> bool {
        matches!(self.phase, None | Some(SeatPhase::Forming))
    }

    fn location(&self) -> SeatLocation {
        SeatLocation { seat: self.id, worker: self.slot.worker, is_confirmed: self.phase.is_some() }
    }
}

/// The hosted ranks under one group's name.
#[derive(Default)]
pub(super) struct HostedGroup {
    pub(super) seats: BTreeMap<MemberName, Seat>,
    /// Slots for the ranks that have not come yet, in the order in which they get them.
    pub(super) spare: VecDeque<HeldSlot>,
}

/// All hosted ranks.
#[derive(Default)]
pub(super) struct SeatTable {
    pub(super) groups: BTreeMap<GroupName, HostedGroup>,
    /// Why ranks ended without their clients' asking: a lease ran out, or a worker was lost.
    endings: EndReasons,
    /// Those of the `endings` that clients have acted on. Such a rank does not come back with its worker.
    given_up: EndReasons,
    /// The errors of requests to leave, so that a repeat gets the same answer.
    failed_leaves: EndReasons,
    /// The number of the latest slot.
    pub(super) slots_claimed: u64,
}

/// What is needed to seat a rank, in case it is new.
pub(crate) struct NewSeat {
    pub(crate) id: SeatId,
    /// The client's address, for the cluster's status.
    pub(crate) client: Option<IpAddr>,
    /// The release of the ranks that it will open links to, if any have joined the group.
    pub(crate) peers: Option<Release>,
}

impl SeatTable {
    fn get(&self, name: &MemberName) -> Option<&Seat> {
        self.groups.get(&name.group)?.seats.get(name)
    }
}

impl PoolState {
    /// Finds a rank's worker. If the rank is new, it chooses a worker and tells it to host the rank.
    pub(crate) fn seat_rank(
        &mut self,
        now: Instant,
        member: &HostedMember,
        request: RankRequest,
        NewSeat { id, client, peers }: NewSeat,
    ) -> Result<SeatLocation> {
        let (RankRequest::Join(sequence) | RankRequest::Call(sequence)) = request;
        if let Some(seat) = self.seats.get(&member.name) {
            // A job that starts again need not wait for the leases of its broken group.
            if seat.phase != Some(SeatPhase::Broken) || seat.member.key == member.key || sequence > 0 {
                return seat.member.recognize(member).map(|()| seat.location());
            }
            self.vacate(&member.name);
        }
        // A client of a rank that has ended is told why. A new job shows itself by a new key, or without keys by
        // asking to join. So does a member of an elastic group that has started again.
        let is_new_start =
            (member.key.is_empty() || member.sizes.is_some()) && matches!(request, RankRequest::Join(0));
        match self.seats.endings.reason(now, member) {
            Some(reason) if !is_new_start => {
                self.seats.given_up.note(now, member, reason.clone());
                return Err(reason);
            }
            _ if sequence > 0 => return Err(member.name.unknown()),
            _ => {}
        }
        let slot = self
            .take_slot(now, member, peers.as_ref())
            .map_err(|error| error.context(format_args!("cannot join {}", member.name.group)))?;
        let worker = &self.workers[&slot.worker].name;
        let client = client.map_or("a client".to_owned(), |ip| format!("client {ip}"));
        let process = format!("{client} on worker {}", &worker[..worker.floor_char_boundary(128)]);
        let host = pool::Host {
            seat: id.to_string(),
            member: Some(member.into()),
            process,
            owner: member.owner().to_string(),
        };
        self.send_allowances(slot.worker);
        self.send(slot.worker, Command::Host(host));
        self.occupy(Seat { id, slot, member: member.clone(), phase: None });
        self.schedule(now);
        Ok(SeatLocation { seat: id, worker: slot.worker, is_confirmed: false })
    }

    /// The seat that a client with another key holds under this member's name, unless it is known to be broken.
    pub(crate) fn seat_under_other_key(&self, member: &HostedMember) -> Option<SeatLocation> {
        let seat = self.seats.get(&member.name)?;
        let is_in_use = matches!(seat.phase, Some(SeatPhase::Forming | SeatPhase::Active));
        (is_in_use && seat.member.key != member.key).then(|| seat.location())
    }

    /// Records that a seat's group is broken, ahead of its worker's report, so that a job with new keys can
    /// take it.
    pub(crate) fn note_seat_broken(&mut self, name: &MemberName, id: SeatId) {
        let seat = self.seats.groups.get_mut(&name.group).and_then(|group| group.seats.get_mut(name));
        if let Some(seat) = seat.filter(|seat| seat.id == id) {
            seat.phase = Some(SeatPhase::Broken);
        }
    }

    /// Adds a seat, and forgets how earlier ranks of its name ended.
    fn occupy(&mut self, seat: Seat) {
        let name = seat.member.name.clone();
        self.seats.endings.forget(&name);
        self.seats.given_up.forget(&name);
        self.seats.failed_leaves.forget(&name);
        self.seats.groups.entry(name.group.clone()).or_default().seats.insert(name, seat);
    }

    /// Removes a rank, and tells its worker. The slot stays with the group if that still needs it.
    fn vacate(&mut self, name: &MemberName) {
        let Some(group) = self.seats.groups.get_mut(&name.group) else { return };
        let Some(Seat { id, slot, phase, .. }) = group.seats.remove(name) else { return };
        let is_drained = self.draining.contains(&slot.worker);
        if self.workers.contains_key(&slot.worker) {
            group.spare.push_back(slot);
        }
        self.send(slot.worker, Command::Dismiss(pool::Dismiss { seat: id.to_string(), is_drained }));
        if is_drained {
            self.free_spare_slots_on(slot.worker);
        }
        if phase.is_none() {
            self.effects.push_back(Effect::RankSeated { seat: id });
        }
        self.free_spare_slots(&name.group);
    }

    /// Finds the worker of a rank that wants to leave.
    ///
    /// If the rank has ended already, the reason is forgotten, so that it can join again. The answer is then
    /// `NotFound`, except that a repeat of a plain leave that failed gets the same error.
    pub(crate) fn locate_for_leave(
        &mut self,
        now: Instant,
        member: &HostedMember,
        is_abort: bool,
    ) -> Result<SeatLocation> {
        if let Some(seat) = self.seats.get(&member.name) {
            return seat.member.recognize(member).map(|()| seat.location());
        }
        if let Some(reason) = self.seats.endings.reason(now, member) {
            self.seats.given_up.note(now, member, reason);
            self.seats.endings.forget(&member.name);
        }
        let failure = self.seats.failed_leaves.reason(now, member).filter(|_| !is_abort);
        Err(failure.unwrap_or_else(|| member.name.unknown()))
    }

    /// Takes a worker's report on its hosted ranks.
    pub(crate) fn handle_hosted(&mut self, now: Instant, worker: WorkerId, mut news: HostingUpdate) {
        self.count_unplanned_memory(worker, &news.unplanned);
        for (id, member, phase) in news.seats {
            let seat =
                self.seats.groups.get_mut(&member.name.group).and_then(|it| it.seats.get_mut(&member.name));
            let Some(seat) = seat.filter(|seat| seat.id == id && seat.slot.worker == worker) else {
                continue;
            };
            if seat.phase.replace(phase).is_none() {
                self.effects.push_back(Effect::RankSeated { seat: id });
            }
            match phase {
                SeatPhase::Left | SeatPhase::Expired => self.vacate(&member.name),
                _ => self.free_spare_slots(&member.name.group),
            }
            if phase == SeatPhase::Expired {
                self.seats.endings.note(now, &member, member.expired());
            }
            if let Some(error) = news.failed_leaves.remove(&id) {
                self.seats.failed_leaves.note(now, &member, error);
            }
        }
        self.schedule(now);
    }

    /// Replaces all of a worker's unplanned memory in its ledger.
    fn count_unplanned_memory(&mut self, worker: WorkerId, unplanned: &[(Owner, Unplanned, u64)]) {
        let Some(WorkerRecord { ledger, .. }) = self.workers.get_mut(&worker) else { return };
        for owner in Vec::from_iter(ledger.owners()) {
            for purpose in [Unplanned::HostedRanks, Unplanned::QueuedSends, Unplanned::Calls] {
                ledger.set_unplanned(owner, purpose, 0);
            }
        }
        for &(owner, purpose, bytes) in unplanned {
            ledger.set_unplanned(owner, purpose, bytes);
        }
    }

    /// Records the ranks that a joining worker has kept from an earlier connection. It dismisses those whose
    /// names have been given to others meanwhile, or whose clients have been told that they are lost.
    pub(super) fn adopt_seats(&mut self, now: Instant, worker: WorkerId, news: HostingUpdate) {
        self.count_unplanned_memory(worker, &news.unplanned);
        for (id, member, phase) in news.seats {
            // A client may have repeated its first call to a coordinator that had not yet heard of this worker.
            let is_repeat = |other: &Seat| other.is_forming() && other.member.key == member.key;
            let is_replaced = self
                .seats
                .get(&member.name)
                .is_some_and(|other| phase != SeatPhase::Active || !is_repeat(other));
            if is_replaced || self.seats.given_up.reason(now, &member).is_some() {
                self.send(
                    worker,
                    Command::Dismiss(pool::Dismiss { seat: id.to_string(), is_drained: false }),
                );
                continue;
            }
            self.vacate(&member.name);
            let slot = self.claim_slot(worker, member.owner());
            self.occupy(Seat { id, slot, member, phase: Some(phase) });
        }
    }

    /// Ends the ranks on a draining worker.
    pub(super) fn evict_seats(&mut self, now: Instant, worker: WorkerId) {
        let Some(name) = self.worker_name(worker).map(str::to_owned) else { return };
        self.lose_seats(now, worker, &name, &error!(Unavailable, "it was drained"));
    }

    /// Removes the ranks of a worker, and notes the reason for their clients.
    pub(super) fn lose_seats(&mut self, now: Instant, worker: WorkerId, worker_name: &str, reason: &Error) {
        self.free_spare_slots_on(worker);
        let seats = self.seats.groups.values().flat_map(|group| group.seats.values());
        for member in
            Vec::from_iter(seats.filter(|seat| seat.slot.worker == worker).map(|it| it.member.clone()))
        {
            let name = &member.name;
            let error = error!(WorkerLost, "{name} was lost with worker {}: {reason}", Quoted(worker_name));
            self.vacate(name);
            self.seats.endings.note(now, &member, error.blaming(name.rank()));
        }
    }
}
