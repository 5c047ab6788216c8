//! The monitor: it watches over a rank's peers and calls, and decides whether the group is broken, and why.
//!
//! [`Monitor`] is a state machine with no I/O or clock. It reads the rank's journals, which are plain memory, and
//! exchanges *notices* with its peers' monitors. After each input, its driver drains [`Monitor::poll_effect`], and
//! calls [`Monitor::handle_timeout`] no later than [`Monitor::next_timeout`].
//!
//! Each kind of fault has a file: `peers` finds lost ranks, `mismatch` calls that differ, `lateness` the cause of a
//! timeout, `messages` sends that were never received, and `closing` calls that some ranks never made.

mod closing;
mod connection;
mod driver;
mod lateness;
mod line;
mod messages;
mod mismatch;
mod peers;
mod shared;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use self::driver::{MonitorDriver, Request};
pub(super) use self::shared::SharedState;
use super::journal::Journal;
use crate::collective::engine::Fault;
use crate::error::{Error, error};
use crate::wire::heartbeats::HeartbeatTimeout;
use crate::wire::proto::pool::v1::Activity;
use crate::wire::proto::pool::v1::notice::Kind as Notice;

/// How often journals are compared.
const TICK: Duration = Duration::from_millis(200);
/// How long a failed call waits for a peer to explain the failure, before it reports what it has seen itself.
const EXPLANATION_WAIT_MAX: Duration = Duration::from_millis(500);

/// Why a call cannot go on, as far as its own rank can see.
#[derive(Debug)]
pub(super) enum CallFault {
    /// The engine failed, in a call that had this timeout.
    Fault { fault: Fault, timeout: Duration },
    /// A member closed the channel without making this call.
    PastClosing,
    /// This peer has closed the channel without the matching send or receive.
    Unpaired(usize),
    /// The rank knows the reason itself.
    Explained(Error),
}

/// Something that the driver must do.
#[derive(Debug, PartialEq)]
enum MonitorEffect {
    /// Open a line to this peer's monitor.
    Dial(usize),
    /// Send a notice. It comes after the peer has been dialed, or has connected.
    Send(usize, Notice),
    /// Tell the rank's calls that this peer has left, or cannot be reached and is not known to be needed.
    Departed(usize),
    /// End the rank's wait to close this channel.
    Closed { channel: u64 },
    /// Fail all calls with this error. It comes after the notices that tell the peers.
    Broken(Error),
    /// Tell the coordinator what the rank is doing.
    Report(Activity),
}

/// What stays the same for a monitor throughout its epoch.
#[derive(Clone, Copy, Debug)]
pub(super) struct MonitorSettings {
    pub rank: usize,
    pub world_size: usize,
    /// How long a peer may be silent.
    pub heartbeat_timeout: HeartbeatTimeout,
}

/// The state of one rank's monitor in one epoch.
struct Monitor {
    settings: MonitorSettings,
    shared: Arc<SharedState>,
    /// The peers that this rank is in touch with, by rank.
    peers: BTreeMap<usize, peers::PeerState>,
    /// When even the last rank should have its roster. Until then, silence means nothing.
    all_started: Instant,
    /// The channels that this rank or a peer has begun to close.
    closings: BTreeMap<u64, closing::Closing>,
    /// How far each channel had come at the last tick.
    seen: BTreeMap<u64, mismatch::ChannelSnapshot>,
    /// Set while this rank asks its peers who is late.
    inquiry: Option<lateness::Inquiry>,
    /// When a peer last asked who is late.
    questioned: Option<Instant>,
    /// The error with which the group breaks at this time, unless a better explanation has come by then.
    fallback: Option<(Instant, Error)>,
    /// Why the group is broken, as the peers were told.
    failure: Option<Error>,
    /// The last report to the coordinator, and when it was made.
    reported: Activity,
    reported_at: Instant,
    next_tick: Instant,
    next_heartbeat: Instant,
    effects: VecDeque<MonitorEffect>,
}

impl Monitor {
    fn new(now: Instant, settings: MonitorSettings, shared: Arc<SharedState>) -> Self {
        let mut monitor = Self {
            settings,
            shared,
            peers: BTreeMap::new(),
            all_started: now,
            closings: BTreeMap::new(),
            seen: BTreeMap::new(),
            inquiry: None,
            questioned: None,
            fallback: None,
            failure: None,
            reported: Activity::default(),
            reported_at: now,
            next_tick: now + TICK,
            next_heartbeat: now,
            effects: VecDeque::new(),
        };
        monitor.dial_neighbours(now);
        monitor
    }

    fn poll_effect(&mut self) -> Option<MonitorEffect> {
        self.effects.pop_front()
    }

    /// When [`Self::handle_timeout`] is next due. `None` once the group is broken.
    fn next_timeout(&self, now: Instant) -> Option<Instant> {
        let soon = [
            Some(self.next_heartbeat),
            self.fallback.as_ref().map(|&(due, _)| due),
            self.inquiry.as_ref().map(|inquiry| inquiry.due),
            self.next_review(now),
        ];
        self.failure.is_none().then(|| soon.into_iter().flatten().fold(self.next_tick, Instant::min))
    }

    fn handle_timeout(&mut self, now: Instant) {
        self.check_peers(now);
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.share_positions(now);
            for peer in self.awaited_to_close() {
                self.ping(now, peer);
            }
            self.report(now);
        }
        self.review_closings(now);
        self.conclude_inquiry(now);
        if let Some((_, error)) = self.fallback.take_if(|(due, _)| *due <= now) {
            self.fail(now, error);
        }
    }

    fn handle_notice(&mut self, now: Instant, peer: usize, notice: Notice) {
        self.record_heard(now, peer);
        match notice {
            Notice::Beat(beat) if beat.wants_answer => self.send(now, peer, Notice::Beat(Default::default())),
            Notice::Beat(_) => {}
            Notice::Position(position) => self.handle_position(now, peer, position),
            Notice::History(history) => self.find_difference(now, peer, &history),
            Notice::Question(channel) => self.answer(now, peer, channel),
            Notice::Answer(answer) => self.handle_answer(now, peer, answer),
            Notice::Closing(position) => self.handle_closing(now, peer, position),
            Notice::Mail(counts) => self.handle_message_counts(now, peer, counts),
            Notice::Settled(channel) => self.handle_settled(peer, channel),
            Notice::Goodbye(_) => self.record_departure(now, peer, "it has left the group".to_owned()),
            Notice::Broken(failure) => self.fail(now, failure.into()),
        }
    }

    /// Looks for the reason why a call has failed. [`MonitorEffect::Broken`] follows within a second, unless it has
    /// come already.
    fn handle_fault(&mut self, now: Instant, journal: &Arc<Journal>, fault: CallFault) {
        match fault {
            CallFault::Explained(error) => self.fail(now, error),
            CallFault::PastClosing => self.explain_past_closing(now, journal),
            CallFault::Unpaired(peer) => self.check_messages(now, peer, journal, false),
            CallFault::Fault { fault, timeout } => match fault {
                Fault::Aborted(cause) => self.give_up(now, cause),
                Fault::Late(awaited) => self.inquire(now, journal, awaited, timeout),
                Fault::Lost { peer, cause } => self.explain_loss(now, journal, peer, &cause),
                Fault::Cut { peer, cause } => self.explain_cut(now, journal, peer, &cause),
                Fault::Unexpected { peer, expected, found } => {
                    self.explain_message(now, journal, peer, expected, found);
                }
            },
        }
    }

    /// Breaks the group for a reason of this rank's own. This rank's error keeps its kind, and the others get
    /// `PeerLost`.
    fn give_up(&mut self, now: Instant, cause: Error) {
        let rank = self.settings.rank;
        let own = cause.context(format_args!("rank {rank} gave up")).blaming([rank]);
        self.break_group(now, error!(PeerLost, "{own}").blaming([rank]), own);
    }

    /// Breaks the group with `error` at `due`, unless something else has by then. The first such error stands.
    fn fail_unless_explained(&mut self, due: Instant, error: Error) {
        self.fallback.get_or_insert((due, error));
    }

    /// Breaks the group now, with the same error for this rank and its peers.
    fn fail(&mut self, now: Instant, error: Error) {
        self.break_group(now, error.clone(), error);
    }

    /// Gives the peers the error `told`, and this rank the error `own`. Does nothing if the group is broken already.
    fn break_group(&mut self, now: Instant, told: Error, own: Error) {
        if self.failure.is_none() {
            self.note_overdue_peers(now);
            self.tell_all(now, &Notice::Broken((&told).into()));
            self.effects.push_back(MonitorEffect::Broken(own));
            let calls = self.reported.calls;
            self.effects.push_back(MonitorEffect::Report(Activity {
                calls,
                waited: self.reported.waited,
                failure: Some((&told).into()),
                ..Activity::default()
            }));
            self.failure = Some(told);
        }
    }
}
