//! The monitor's driver, which connects the state machine to the clock, to the peers and to the rank's threads.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::line::{Line, LineEvent, LineRequest};
use super::{CallFault, Monitor, MonitorEffect, MonitorSettings, Notice, SharedState};
use crate::collective::transport::{PeerEvent, Session, is_other_version};
use crate::error::{Error, error};
use crate::rank::journal::Journal;
use crate::rank::pending::Promise;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::version::{Release, release_mismatch};

/// A line takes its requests at once, so this many never wait.
const LINE_REQUESTS_MAX: usize = 1 << 16;
/// How long a rank that leaves a broken group waits for its notices to go out.
const DRAIN_WAIT_MAX: Duration = Duration::from_millis(200);

/// What the rest of the rank asks of the monitor. A thread then waits for the promise, if there is one.
pub(in crate::rank) enum Request {
    /// Break the group for a call that has failed. The promise gets the best reason that the members find.
    Explain(Arc<Journal>, CallFault, Promise<()>),
    /// Break the group for a reason of this rank's own. The promise gets the reason that stands.
    GiveUp(Error, Promise<()>),
    /// Close a channel. The promise is kept once the peers have finished the same calls.
    Close(Arc<Journal>, Promise<()>),
    /// Tell the peers that this rank will send no more messages on a channel.
    StopSending(Arc<Journal>, bool),
    /// Tell the coordinator how far the group's job has come.
    ReportJob(pool::JobState),
    /// Break the group, because this rank's or a peer's credentials have been revoked.
    Exclude(usize),
}

/// Runs a [`Monitor`], with a task for the [`Line`] to each peer.
pub(in crate::rank) struct MonitorDriver {
    monitor: Monitor,
    session: Arc<Session>,
    activity: watch::Sender<pool::Activity>,
    /// What the lines report, and the sender that each of them gets.
    inbox: mpsc::Receiver<(usize, LineEvent)>,
    inbox_sender: mpsc::Sender<(usize, LineEvent)>,
    lines: HashMap<usize, mpsc::Sender<LineRequest>>,
    line_tasks: JoinSet<()>,
    /// The threads that wait for a channel to close, by channel.
    closes: HashMap<u64, Promise<()>>,
    /// The threads that wait to hear why the group is broken.
    explanations: Vec<Promise<()>>,
}

impl MonitorDriver {
    pub(in crate::rank) fn new(
        settings: MonitorSettings,
        shared: Arc<SharedState>,
        session: Arc<Session>,
        activity: watch::Sender<pool::Activity>,
    ) -> Self {
        let (inbox_sender, inbox) = mpsc::channel(64);
        Self {
            monitor: Monitor::new(Instant::now(), settings, shared),
            session,
            activity,
            inbox,
            inbox_sender,
            lines: HashMap::new(),
            line_tasks: JoinSet::new(),
            closes: HashMap::new(),
            explanations: Vec::new(),
        }
    }

    /// Runs until `requests` closes, and then leaves the group.
    pub(in crate::rank) async fn run(
        mut self,
        mut requests: mpsc::UnboundedReceiver<Request>,
        mut peer_events: mpsc::Receiver<PeerEvent>,
    ) {
        let mut alarm = None;
        loop {
            self.apply_effects().await;
            // The alarm only moves closer, so that a stream of notices cannot put off what is due.
            alarm = self
                .monitor
                .next_timeout(Instant::now())
                .map(|due| alarm.map_or(due, |alarm| due.min(alarm)));
            tokio::select! {
                request = requests.recv() => match request {
                    Some(request) => self.handle(request),
                    None => break,
                },
                Some(event) = peer_events.recv() => match event {
                    PeerEvent::Connected { peer, stream } => self.ask(peer, LineRequest::Accept(stream)),
                    PeerEvent::OtherVersion { peer, link_version } => self.refuse(peer, link_version),
                },
                Some((peer, event)) = self.inbox.recv() => self.handle_line_event(peer, event),
                () = tokio::time::sleep_until(alarm.unwrap_or_else(Instant::now).into()), if alarm.is_some() => {
                    alarm = None;
                    self.monitor.handle_timeout(Instant::now());
                }
            }
        }
        self.leave(peer_events).await;
    }

    /// Says goodbye. In a group that is whole it waits until the peers have that, or they would take this rank for dead.
    async fn leave(mut self, mut peer_events: mpsc::Receiver<PeerEvent>) {
        self.monitor.leave(self.monitor.shared.has_claimed.load(Relaxed));
        self.apply_effects().await;
        self.inbox.close();
        let is_whole = self.monitor.failure.is_none();
        for line in self.lines.values() {
            drop(line.try_send(LineRequest::Close { is_acknowledged: is_whole }));
        }
        let drain = async {
            loop {
                tokio::select! {
                    ended = self.line_tasks.join_next() => if ended.is_none() { break },
                    Some(PeerEvent::Connected { peer, stream }) = peer_events.recv() => {
                        self.lines.get(&peer).inspect(|line| drop(line.try_send(LineRequest::Accept(stream))));
                    }
                }
            }
        };
        let limit =
            if is_whole { self.monitor.settings.heartbeat_timeout.silence_max() } else { DRAIN_WAIT_MAX };
        drop(tokio::time::timeout(limit, drain).await);
    }

    /// Passes a request to the line to `peer`.
    fn ask(&mut self, peer: usize, request: LineRequest) {
        drop(self.line(peer).try_send(request));
    }

    /// The line to `peer`, which is started on first use.
    fn line(&mut self, peer: usize) -> &mpsc::Sender<LineRequest> {
        self.lines.entry(peer).or_insert_with(|| {
            let (sender, requests) = mpsc::channel(LINE_REQUESTS_MAX);
            self.line_tasks
                .spawn(Line::new(peer, Arc::clone(&self.session), self.inbox_sender.clone()).run(requests));
            sender
        })
    }

    fn handle_line_event(&mut self, peer: usize, event: LineEvent) {
        let now = Instant::now();
        match event {
            LineEvent::Notice(notice) => {
                if let Notice::Goodbye(pool::notice::Goodbye { has_claimed: false }) = notice {
                    self.monitor.shared.note_exit(peer);
                }
                self.monitor.handle_notice(now, peer, notice);
            }
            LineEvent::Connected => self.monitor.handle_connected(now, peer),
            LineEvent::Unreachable(cause) => self.monitor.note_obstacle(now, peer, cause.to_string()),
            LineEvent::Vanished => self.monitor.shared.note_exit(peer),
            LineEvent::Gone { cause, has_exited } => {
                if has_exited {
                    self.monitor.shared.note_exit(peer);
                }
                self.handle_gone(peer, &cause);
            }
        }
    }

    fn handle(&mut self, request: Request) {
        let now = Instant::now();
        match request {
            Request::Explain(journal, fault, promise) => {
                self.explanations.push(promise);
                self.monitor.handle_fault(now, &journal, fault);
            }
            Request::GiveUp(cause, promise) => {
                self.explanations.push(promise);
                self.monitor.give_up(now, cause);
            }
            Request::Close(journal, promise) => {
                self.closes.insert(journal.channel, promise);
                self.monitor.close(now, journal);
            }
            Request::StopSending(journal, are_receives_final) => {
                self.monitor.stop_sending(now, &journal, are_receives_final)
            }
            Request::ReportJob(job) => self.activity.send_modify(|activity| activity.set_job(job)),
            Request::Exclude(rank) => self.exclude(now, rank),
        }
    }

    /// Ends a revoked rank's part in the group. It counts as exited, so nobody waits for it to re-form.
    fn exclude(&mut self, now: Instant, rank: usize) {
        if rank >= self.monitor.settings.world_size {
            return;
        }
        self.monitor.shared.note_exit(rank);
        if !self.session.has_left(rank) {
            self.monitor
                .fail(now, error!(PeerLost, "the credentials of rank {rank} were revoked").blaming([rank]));
        }
        // A coordinator that has restarted may not know of this rank, and so cannot tell its peers.
        if rank == self.session.rank() {
            self.monitor.leave(self.monitor.shared.has_claimed.load(Relaxed));
        }
    }

    /// The release that the roster gives for `peer`. It differs from this rank's only if the coordinator has dropped
    /// all that the ranks announced, since a rank refuses any other roster that shows a difference.
    fn listed_release(&self, peer: usize) -> &Release {
        &self.session.roster().endpoints[peer].release
    }

    /// Breaks the group, because a handshake has shown that `peer` has another link version.
    fn refuse(&mut self, peer: usize, link_version: u32) {
        let mut release = self.listed_release(peer).clone();
        if release.link_version != link_version {
            release = Release { link_version, name: "unknown".to_owned() };
        }
        let rank = self.session.rank();
        let mismatch = release_mismatch(
            format_args!("rank {peer}"),
            &release,
            format_args!("rank {rank}"),
            &Release::own(),
        );
        self.monitor.fail(Instant::now(), mismatch.blaming([peer]));
    }

    fn handle_gone(&mut self, peer: usize, cause: &io::Error) {
        let listed = self.listed_release(peer).clone();
        let own = Release::own();
        let mut text = cause.to_string();
        if is_other_version(cause) {
            self.refuse(peer, listed.link_version);
        } else if !listed.can_link_with(&own) && !self.monitor.has_heard_from(peer) {
            // The peer may have been refused by another rank, and have exited before this one could reach it.
            text += &format!(
                "; the coordinator is too old to say which release each rank runs, and {listed} cannot link with {own}"
            );
        }
        self.monitor.handle_gone(Instant::now(), peer, text);
    }

    /// Does all that the monitor has asked for.
    async fn apply_effects(&mut self) {
        while let Some(effect) = self.monitor.poll_effect() {
            match effect {
                MonitorEffect::Dial(peer) => _ = self.line(peer),
                MonitorEffect::Send(peer, notice) => self.ask(peer, LineRequest::Send(notice)),
                MonitorEffect::Departed(peer) => {
                    self.session.note_departure(peer);
                    for journal in self.monitor.shared.journals() {
                        journal.signal.wake();
                    }
                }
                MonitorEffect::Closed { channel } => {
                    if let Some(close) = self.closes.remove(&channel) {
                        close.keep(Ok(()));
                    }
                }
                MonitorEffect::Broken(failure) => {
                    // Lets the lines tell the peers before the caller hears of it, and perhaps exits.
                    tokio::task::yield_now().await;
                    tracing::debug!("the group is broken: {failure}");
                    self.monitor.shared.publish(failure);
                }
                MonitorEffect::Report(activity) => {
                    self.activity.send_modify(|last| *last = pool::Activity { job: last.job, ..activity });
                }
            }
        }
        if let Some(failure) = self.monitor.shared.failure() {
            let waiting = self.explanations.drain(..).chain(self.closes.drain().map(|(_, close)| close));
            for promise in waiting {
                promise.keep(Err(failure.clone()));
            }
        }
    }
}
