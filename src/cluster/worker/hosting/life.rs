//! The life of a hosted rank, from its joining to its end, as a state machine with no I/O or clock.
//!
//! ```text
//! Joining ──► Active ──► Closing ──► Unlisting ──► AwaitingDismissal ──► Removing ──► Gone
//!    │          ▲                                        ▲
//!    ├──► Withdrawing ───────────────────────────────────┤
//!    └──► Refused ───────────────────────────────────────┘
//! ```
//!
//! A rank ends because its client asks to leave, because its *lease* runs out, or because it is dismissed. The lease
//! runs while no request or session is open.
//!
//! After each [`Life::handle`], take the actions with [`Life::poll_action`]. Send [`LifeEvent::Timeout`] when
//! [`Life::next_timeout`] comes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::cluster::model::member::HostedMember;
use crate::error::{Error, Result, error};
use crate::wire::proto::pool::v1::SeatPhase;

/// A client hears of its rank's end only once the rank's place in the group is free, so that it can join again at once.
/// This bounds that wait, since the coordinator may be down.
const UNLISTING_TIMEOUT: Duration = Duration::from_secs(2);
/// The same for the wait until the coordinator has freed the rank's slot.
const DISMISSAL_TIMEOUT: Duration = Duration::from_secs(1);

/// Something that has happened to a rank.
pub(super) enum LifeEvent {
    /// A request or a session has begun.
    RequestOpened,
    RequestClosed,
    /// In place of that, for a request that may be from another job. It does not renew the lease.
    StrangerRefused,
    /// The connection on which the rank [depends](HostedMember::depends_on_connection) has closed.
    ConnectionClosed,
    /// The same for the connection of a request that was cancelled while it waited for the group.
    JoinerGone,
    /// The client asks to leave. With an `abort` reason, it wants the group broken instead of closed in good order.
    LeaveRequested {
        abort: Option<Error>,
    },
    /// The coordinator has taken the rank's slot away, or the worker is stopping.
    Dismissed {
        is_drained: bool,
    },
    /// A call has found the group broken.
    GroupBroken,
    /// A call has taken the group to its next epoch.
    GroupReformed,
    /// The time that [`Life::next_timeout`] gave may have come.
    Timeout,
    /// The group is complete, or has refused the rank. The driver starts to join without being told.
    Joined(Result<()>),
    /// Answers [`LifeAction::StopJoining`].
    StoppedJoining,
    /// Answers [`LifeAction::Close`].
    Closed(Result<()>),
    /// Answers [`LifeAction::AwaitUnlisting`].
    Unlisted,
    /// Answers [`LifeAction::Remove`].
    Removed,
}

/// Something that the driver must do.
#[derive(Debug, PartialEq)]
pub(super) enum LifeAction {
    /// Tell the coordinator that the rank, which goes on, has this phase.
    Report(SeatPhase),
    /// Give up joining the group.
    StopJoining,
    /// Close the rank's communicators. With a `cause`, break the group first.
    Close { cause: Option<Error> },
    /// Break the group, to cut a close short.
    Abort(Error),
    /// Wait until the coordinator's `GroupService` has freed the rank's place.
    AwaitUnlisting,
    /// Drop the latest result, and tell the coordinator that the rank has ended. A repeat of its request to leave must
    /// get `failed_leave`.
    ReportEnd { phase: SeatPhase, failed_leave: Option<Error> },
    /// Free the rank's name on this worker. This is the last action.
    Remove,
}

/// How a rank has ended.
#[derive(Clone, Debug)]
pub(super) struct RankEnd {
    /// `Left` or `Expired`.
    phase: SeatPhase,
    /// What its client's requests are told from now on.
    pub(super) reason: Error,
    /// How its communicators closed, which is the answer to a plain request to leave.
    pub(super) closing: Result<()>,
}

impl RankEnd {
    fn new(phase: SeatPhase, reason: Error) -> Self {
        Self { phase, reason, closing: Ok(()) }
    }
}

/// How far a rank has come. The diagram at the top of this file shows the order.
#[derive(Clone, Debug)]
enum Stage {
    /// It waits for the group to be complete.
    Joining,
    /// It was ended while it was joining. If the join succeeds just then, it closes with `cause`.
    Withdrawing { end: RankEnd, cause: Option<Error> },
    /// It could not join, and stays until a request is there to hear why.
    Refused(Error),
    /// It takes calls.
    Active,
    /// Its communicators are closing, which in good order waits for its peers.
    Closing(RankEnd),
    /// It waits for its place in the group to be free.
    Unlisting { end: RankEnd, until: Instant },
    /// Its end has been reported, and it waits for the coordinator to free its slot.
    AwaitingDismissal { end: RankEnd, until: Instant },
    /// The driver is freeing its name.
    Removing(RankEnd),
    /// Its client may now be told of its end.
    Gone(RankEnd),
}

/// What the client has asked for. A plain leave does not take back an abort.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum LeaveRequest {
    None,
    Plain,
    Abort,
}

/// The state of one hosted rank.
pub(super) struct Life {
    member: HostedMember,
    stage: Stage,
    open_requests: usize,
    /// When the last request closed, or the rank was made.
    idle_since: Instant,
    has_had_request: bool,
    leave_request: LeaveRequest,
    has_joined: bool,
    is_broken: bool,
    is_dismissed: bool,
    actions: VecDeque<LifeAction>,
}

impl Life {
    /// A rank that has begun to join. Its lease is running.
    pub(super) fn new(now: Instant, member: HostedMember) -> Self {
        Self {
            member,
            stage: Stage::Joining,
            open_requests: 0,
            idle_since: now,
            has_had_request: false,
            leave_request: LeaveRequest::None,
            has_joined: false,
            is_broken: false,
            is_dismissed: false,
            actions: VecDeque::new(),
        }
    }

    pub(super) fn has_had_request(&self) -> bool {
        self.has_had_request
    }

    /// Whether its group has ever been complete.
    pub(super) fn has_joined(&self) -> bool {
        self.has_joined
    }

    /// Whether a call has found the present epoch broken.
    pub(super) fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// How it ended, once its client may be told.
    pub(super) fn end(&self) -> Option<&RankEnd> {
        if let Stage::Gone(end) = &self.stage { Some(end) } else { None }
    }

    pub(super) fn poll_action(&mut self) -> Option<LifeAction> {
        self.actions.pop_front()
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        match self.stage {
            Stage::Joining | Stage::Refused(_) | Stage::Active => {
                (self.open_requests == 0).then(|| self.idle_since + self.member.lease)
            }
            Stage::Unlisting { until, .. } | Stage::AwaitingDismissal { until, .. } => Some(until),
            Stage::Withdrawing { .. } | Stage::Closing(_) | Stage::Removing(_) | Stage::Gone(_) => None,
        }
    }

    pub(super) fn handle(&mut self, now: Instant, event: LifeEvent) {
        match event {
            LifeEvent::RequestOpened => {
                self.open_requests += 1;
                self.has_had_request = true;
                self.deliver_refusal(now);
            }
            LifeEvent::RequestClosed => {
                self.open_requests -= 1;
                self.idle_since = now;
            }
            LifeEvent::StrangerRefused => self.open_requests -= 1,
            LifeEvent::ConnectionClosed => {
                self.expire(now, error!(Cancelled, "its connection closed during call 0, and it has no key"))
            }
            LifeEvent::JoinerGone => self.handle_joiner_gone(now),
            LifeEvent::LeaveRequested { abort } => self.handle_leave_request(now, abort),
            LifeEvent::Dismissed { is_drained } => self.handle_dismissal(now, is_drained),
            LifeEvent::GroupBroken => self.set_broken(true),
            LifeEvent::GroupReformed => self.set_broken(false),
            LifeEvent::Timeout => self.handle_timeout(now),
            LifeEvent::Joined(outcome) => self.handle_joined(now, outcome),
            LifeEvent::StoppedJoining => {
                if let Stage::Withdrawing { end, .. } = self.stage.clone() {
                    self.report_end(now, end);
                }
            }
            LifeEvent::Closed(closing) => {
                if let Stage::Closing(end) = self.stage.clone() {
                    self.stage =
                        Stage::Unlisting { end: RankEnd { closing, ..end }, until: now + UNLISTING_TIMEOUT };
                    self.actions.push_back(LifeAction::AwaitUnlisting);
                }
            }
            LifeEvent::Unlisted => {
                if let Stage::Unlisting { end, .. } = self.stage.clone() {
                    self.report_end(now, end);
                }
            }
            LifeEvent::Removed => {
                if let Stage::Removing(end) = self.stage.clone() {
                    self.stage = Stage::Gone(end);
                }
            }
        }
    }

    fn handle_joined(&mut self, now: Instant, outcome: Result<()>) {
        self.has_joined = outcome.is_ok();
        match (self.stage.clone(), outcome) {
            (Stage::Joining, Ok(())) => {
                self.stage = Stage::Active;
                self.actions.push_back(LifeAction::Report(SeatPhase::Active));
            }
            (Stage::Joining, Err(refusal)) => {
                self.stage = Stage::Refused(refusal);
                self.deliver_refusal(now);
            }
            (Stage::Withdrawing { end, cause }, Ok(())) => self.close(end, cause),
            // It is ending anyway, and `StoppedJoining` follows.
            _ => {}
        }
    }

    /// Keeps a rank whose client is gone from completing a group, in which a later job would then take its place.
    fn handle_joiner_gone(&mut self, now: Instant) {
        if self.open_requests > 0 {
            return;
        }
        let cause = error!(Unavailable, "its connection closed while it joined, and it has no key");
        if self.has_joined {
            return self.expire(now, cause);
        }
        // It has done nothing yet, so the same request may come again at once.
        let end = RankEnd::new(SeatPhase::Left, cause.clone().context(&self.member.name));
        self.begin_to_end(now, end, Some(cause));
    }

    /// Ends a rank that could not join, if a request is open to hear why.
    fn deliver_refusal(&mut self, now: Instant) {
        if let Stage::Refused(refusal) = &self.stage
            && self.open_requests > 0
        {
            self.report_end(now, RankEnd::new(SeatPhase::Left, refusal.clone()));
        }
    }

    fn set_broken(&mut self, is_broken: bool) {
        let was_broken = std::mem::replace(&mut self.is_broken, is_broken);
        if was_broken != is_broken && matches!(self.stage, Stage::Active) {
            let phase = if is_broken { SeatPhase::Broken } else { SeatPhase::Active };
            self.actions.push_back(LifeAction::Report(phase));
        }
    }

    fn handle_leave_request(&mut self, now: Instant, abort: Option<Error>) {
        let request = if abort.is_some() { LeaveRequest::Abort } else { LeaveRequest::Plain };
        self.leave_request = self.leave_request.max(request);
        match (&mut self.stage, abort) {
            // A close in good order may wait long for the peers, so an abort still cuts it short.
            (Stage::Closing(_), Some(abort)) => self.actions.push_back(LifeAction::Abort(abort)),
            (Stage::Withdrawing { cause: cause @ None, .. }, abort) => *cause = abort,
            (_, abort) => {
                let reason = error!(NotFound, "{} has left", self.member.name);
                self.begin_to_end(now, RankEnd::new(SeatPhase::Left, reason), abort);
            }
        }
    }

    fn handle_dismissal(&mut self, now: Instant, is_drained: bool) {
        self.is_dismissed = true;
        if let Stage::AwaitingDismissal { end, .. } = self.stage.clone() {
            return self.remove(end);
        }
        let cause = if is_drained {
            error!(WorkerLost, "its worker was drained")
        } else {
            error!(Unavailable, "its worker is stopping, or the rank has joined anew")
        };
        let reason = cause.clone().context(&self.member.name);
        self.begin_to_end(now, RankEnd::new(SeatPhase::Left, reason), Some(cause));
    }

    fn handle_timeout(&mut self, now: Instant) {
        if self.next_timeout().is_none_or(|due| now < due) {
            return;
        }
        match self.stage.clone() {
            Stage::Unlisting { end, .. } => self.report_end(now, end),
            Stage::AwaitingDismissal { end, .. } => self.remove(end),
            // In the other stages that have a timeout, it is the end of the lease.
            _ => {
                let lease = humantime::format_duration(self.member.lease);
                self.expire(now, error!(Cancelled, "its client was away for the whole lease of {lease}"));
            }
        }
    }

    fn expire(&mut self, now: Instant, cause: Error) {
        self.begin_to_end(now, RankEnd::new(SeatPhase::Expired, self.member.expired()), Some(cause));
    }

    /// Ends the rank, unless it is ending already. Its peers are told `cause`, and without one it closes in good order.
    fn begin_to_end(&mut self, now: Instant, end: RankEnd, cause: Option<Error>) {
        match self.stage.clone() {
            Stage::Joining => {
                self.stage = Stage::Withdrawing { end, cause };
                self.actions.push_back(LifeAction::StopJoining);
            }
            Stage::Refused(refusal) => self.report_end(now, RankEnd::new(SeatPhase::Left, refusal)),
            Stage::Active => self.close(end, cause),
            Stage::Withdrawing { .. }
            | Stage::Closing(_)
            | Stage::Unlisting { .. }
            | Stage::AwaitingDismissal { .. }
            | Stage::Removing(_)
            | Stage::Gone(_) => {}
        }
    }

    fn close(&mut self, end: RankEnd, cause: Option<Error>) {
        self.stage = Stage::Closing(end);
        self.actions.push_back(LifeAction::Close { cause });
    }

    fn report_end(&mut self, now: Instant, end: RankEnd) {
        let failed_leave = end.closing.clone().err().filter(|_| self.leave_request == LeaveRequest::Plain);
        self.actions.push_back(LifeAction::ReportEnd { phase: end.phase, failed_leave });
        if self.is_dismissed {
            self.remove(end);
        } else {
            self.stage = Stage::AwaitingDismissal { end, until: now + DISMISSAL_TIMEOUT };
        }
    }

    fn remove(&mut self, end: RankEnd) {
        self.stage = Stage::Removing(end);
        self.actions.push_back(LifeAction::Remove);
    }
}

#[cfg(test)]
mod tests {
    use LifeAction::{Abort, AwaitUnlisting, Close, Remove, Report, ReportEnd, StopJoining};
    use LifeEvent::*;

    use super::*;
    use crate::error::ErrorKind;
    use crate::wire::proto::v1;

    /// The default of a member.
    const LEASE: Duration = Duration::from_secs(60);
    const MOMENT: Duration = Duration::from_millis(1);
    const LEFT: LifeAction = ReportEnd { phase: SeatPhase::Left, failed_leave: None };
    const EXPIRED: LifeAction = ReportEnd { phase: SeatPhase::Expired, failed_leave: None };

    /// A life on a virtual clock.
    struct ClockedLife {
        life: Life,
        now: Instant,
    }

    impl ClockedLife {
        fn joining() -> Self {
            let member = v1::Member { group: "g".into(), world_size: 2, rank: Some(1), ..Default::default() };
            let now = Instant::now();
            Self {
                life: Life::new(
                    now,
                    HostedMember::new(crate::security::Owner::DEFAULT, Some(&member)).unwrap(),
                ),
                now,
            }
        }

        fn active() -> Self {
            let mut rank = Self::joining();
            assert_eq!(rank.on(Joined(Ok(()))), [Report(SeatPhase::Active)]);
            rank
        }

        fn on(&mut self, event: LifeEvent) -> Vec<LifeAction> {
            self.life.handle(self.now, event);
            std::iter::from_fn(|| self.life.poll_action()).collect()
        }

        fn after(&mut self, time: Duration) -> Vec<LifeAction> {
            self.now += time;
            self.on(Timeout)
        }

        /// Answers the last action, and returns what the client is told.
        fn reason(&mut self) -> String {
            assert!(self.life.end().is_none());
            assert_eq!(self.on(Removed), []);
            assert_eq!(self.life.next_timeout(), None);
            self.life.end().unwrap().reason.to_string()
        }
    }

    fn lease_cause() -> Option<Error> {
        Some(error!(Cancelled, "its client was away for the whole lease of 1m"))
    }

    #[test]
    fn the_lease_runs_only_from_the_end_of_the_last_request() {
        let mut rank = ClockedLife::active();
        assert_eq!(rank.after(LEASE - MOMENT), []);
        rank.on(RequestOpened);
        rank.on(RequestOpened);
        rank.on(RequestClosed);
        assert_eq!(rank.life.next_timeout(), None);
        assert_eq!(rank.after(10 * LEASE), []);
        rank.on(RequestClosed);
        assert_eq!(rank.life.next_timeout(), Some(rank.now + LEASE));
        assert_eq!(rank.after(LEASE - MOMENT), []);
        assert_eq!(rank.after(MOMENT), [Close { cause: lease_cause() }]);

        // A request that comes too late does not bring it back.
        assert_eq!(rank.on(RequestOpened), []);
        assert_eq!(rank.on(Closed(Ok(()))), [AwaitUnlisting]);
        assert_eq!(rank.on(Unlisted), [EXPIRED]);
        assert_eq!(rank.on(Dismissed { is_drained: false }), [Remove]);
        assert!(rank.reason().starts_with("rank 1 of group \"g\" has expired, after a lease of 1m"));
    }

    #[test]
    fn a_job_that_keeps_starting_again_does_not_renew_the_last_one_s_lease() {
        let mut rank = ClockedLife::active();
        rank.after(LEASE - MOMENT);
        rank.on(RequestOpened);
        rank.on(StrangerRefused);
        assert_eq!(rank.after(MOMENT), [Close { cause: lease_cause() }]);
    }

    #[test]
    fn the_lease_also_runs_while_the_group_forms() {
        let mut rank = ClockedLife::joining();
        assert_eq!(rank.after(LEASE), [StopJoining]);
        assert_eq!(rank.on(StoppedJoining), [EXPIRED]);
        assert!(!rank.life.has_joined());
    }

    #[test]
    fn a_rank_whose_joining_client_is_gone_leaves_unless_another_request_waits() {
        let mut rank = ClockedLife::joining();
        rank.on(RequestOpened);
        assert_eq!(rank.on(JoinerGone), []);
        rank.on(RequestClosed);
        assert_eq!(rank.on(JoinerGone), [StopJoining]);
        assert_eq!(rank.on(StoppedJoining), [LEFT]);
        assert!(matches!(ClockedLife::active().on(JoinerGone)[..], [Close { cause: Some(_) }]));
    }

    #[test]
    fn a_join_that_succeeds_as_the_rank_ends_is_closed() {
        let mut rank = ClockedLife::joining();
        assert_eq!(rank.after(LEASE), [StopJoining]);
        assert_eq!(rank.on(Joined(Ok(()))), [Close { cause: lease_cause() }]);
        assert_eq!(rank.on(StoppedJoining), []);
        assert_eq!(rank.on(Closed(Ok(()))), [AwaitUnlisting]);
    }

    #[test]
    fn a_refusal_waits_for_a_request_but_no_longer_than_the_lease() {
        for has_request in [true, false] {
            let mut rank = ClockedLife::joining();
            assert_eq!(rank.on(Joined(Err(error!(Timeout, "nobody came")))), []);
            assert_eq!(rank.after(LEASE - MOMENT), []);
            assert_eq!(if has_request { rank.on(RequestOpened) } else { rank.after(MOMENT) }, [LEFT]);
            assert_eq!(rank.on(Dismissed { is_drained: false }), [Remove]);
            assert_eq!(rank.reason(), "nobody came");
        }
    }

    #[test]
    fn a_rank_ends_in_bounded_time_without_a_coordinator() {
        let mut rank = ClockedLife::active();
        assert_eq!(rank.on(LeaveRequested { abort: None }), [Close { cause: None }]);
        // It waits for its peers however long its lease is.
        assert_eq!(rank.after(10 * LEASE), []);
        assert_eq!(rank.on(Closed(Ok(()))), [AwaitUnlisting]);
        assert_eq!(rank.after(UNLISTING_TIMEOUT - MOMENT), []);
        assert_eq!(rank.after(MOMENT), [LEFT]);
        assert_eq!(rank.on(Unlisted), []);
        assert_eq!(rank.after(DISMISSAL_TIMEOUT), [Remove]);
        assert_eq!(rank.reason(), "rank 1 of group \"g\" has left");
    }

    #[test]
    fn a_failed_close_is_kept_for_a_plain_leave_unless_an_abort_has_cut_it_short() {
        let failure = error!(PeerLost, "a peer is gone");
        let abort = error!(Cancelled, "enough");
        for is_aborted in [false, true] {
            let mut rank = ClockedLife::active();
            rank.on(LeaveRequested { abort: None });
            if is_aborted {
                assert_eq!(rank.on(LeaveRequested { abort: Some(abort.clone()) }), [Abort(abort.clone())]);
            }
            assert_eq!(rank.on(LeaveRequested { abort: None }), []);
            rank.on(Closed(Err(failure.clone())));
            let failed_leave = (!is_aborted).then(|| failure.clone());
            assert_eq!(rank.on(Unlisted), [ReportEnd { phase: SeatPhase::Left, failed_leave }]);
        }
    }

    #[test]
    fn a_dismissed_rank_breaks_its_group_and_waits_for_no_second_dismissal() {
        let mut rank = ClockedLife::active();
        rank.on(RequestOpened);
        let cause = Some(error!(WorkerLost, "its worker was drained"));
        assert_eq!(rank.on(Dismissed { is_drained: true }), [Close { cause }]);
        rank.on(Closed(Ok(())));
        assert_eq!(rank.on(Unlisted), [LEFT, Remove]);
        assert_eq!(rank.reason(), "rank 1 of group \"g\": its worker was drained");
        assert_eq!(rank.life.end().unwrap().reason.kind(), ErrorKind::WorkerLost);
    }

    #[test]
    fn the_coordinator_hears_when_the_group_breaks_and_when_it_has_re_formed() {
        let mut rank = ClockedLife::active();
        assert_eq!(rank.on(GroupBroken), [Report(SeatPhase::Broken)]);
        assert_eq!(rank.on(GroupBroken), []);
        assert_eq!(rank.on(GroupReformed), [Report(SeatPhase::Active)]);
        rank.on(LeaveRequested { abort: None });
        assert_eq!(rank.on(GroupBroken), []);
        assert!(rank.life.is_broken());
    }
}
