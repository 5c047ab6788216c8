//! A rank's tagged messages on one channel. All tags share one link to each peer and one from it.
//!
//! A small message travels whole, and waits at its receiver until a receive takes it. Any other is first *offered*, and its
//! values follow once a receive has *accepted* it. So every frame on a link has somewhere to go, and no tag waits for another.
//!
//! A large one may be spliced. Its send then ends only after the receiver's *receipt*, and its receive only once the sender has
//! *confirmed* that it waited for that.
//!
//! A [`Messenger`] has no thread. Whoever drives it calls [`Messenger::advance`] and [`Messenger::wait`] in turn.

mod frame;
mod matching;
mod receiving;
mod request;
mod sending;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use self::frame::Envelope;
use self::matching::Matching;
use self::receiving::Inbox;
pub use self::request::MessageBuffer;
pub(crate) use self::request::{MessageDirection, Parcel, RequestId, Subject};
use self::request::{Request, Requests};
use self::sending::Outbox;
use super::fault::Fault;
use super::links::{LinkRole, Links};
use super::signal::Signal;
use super::waiter::Waiter;
use crate::collective::transport::{Link, Session};
use crate::error::{Error, error};

/// Why a messenger cannot go on.
#[derive(Debug)]
pub(crate) enum MessageFault {
    Link(Fault),
    /// The two ends of a message differ.
    Disagreement(Error),
    /// This peer has closed the channel without the matching send or receive.
    Unpaired(usize),
    /// A receive from any rank has got nothing.
    NoSender(Error),
}

impl From<Fault> for MessageFault {
    fn from(fault: Fault) -> Self {
        Self::Link(fault)
    }
}

/// Counts a send or a receive with a peer, and returns whether that peer can still make its other half.
pub(crate) type Counter = Box<dyn Fn(usize, &Subject) -> bool + Send>;

#[derive(Default)]
struct Peer {
    outbox: Outbox,
    inbox: Inbox,
}

pub(crate) struct Messenger {
    /// The world ranks of the channel's members.
    members: Arc<[usize]>,
    outgoing: Links,
    incoming: Links,
    signal: Arc<Signal>,
    waiter: Waiter,
    counter: Counter,
    requests: Requests,
    matching: Matching,
    /// Those that it has had to do with, by world rank.
    peers: BTreeMap<usize, Peer>,
    /// Whether any peer's inbox has a loss.
    has_losses: bool,
    /// For [`Session::callers`].
    links_seen: Option<u64>,
    /// The request that the latest fault is about.
    faulty: Option<RequestId>,
}

impl Messenger {
    /// All members must give the same `channel`, which nothing else of the session may have.
    pub(crate) fn new(
        session: &Arc<Session>,
        channel: u64,
        members: Arc<[usize]>,
        signal: Arc<Signal>,
        counter: Counter,
    ) -> Self {
        let links = |role| Links::new(Arc::clone(session), channel, role, Arc::clone(signal.waker()));
        let mut waiter = Waiter::new(session.roster().ranks_on_same_host(session.rank()));
        waiter.begin(1);
        Self {
            members,
            outgoing: links(LinkRole::Sender),
            incoming: links(LinkRole::Receiver),
            signal,
            waiter,
            counter,
            requests: Requests::default(),
            matching: Matching::default(),
            peers: BTreeMap::new(),
            has_losses: false,
            links_seen: None,
            faulty: None,
        }
    }

    fn peer(&mut self, rank: usize) -> &mut Peer {
        self.peers.entry(rank).or_default()
    }

    /// Takes a send or a receive. Those on one route pair up in the order in which they are posted.
    pub(crate) fn post(
        &mut self,
        id: RequestId,
        subject: Subject,
        parcel: Box<dyn Parcel>,
    ) -> Result<(), MessageFault> {
        let Subject { direction, peer, envelope, .. } = subject;
        self.requests.insert(id, Request::new(subject, parcel));
        if let (MessageDirection::Send, Some(peer)) = (direction, peer) {
            self.peer(peer).outbox.push(id, envelope.bytes);
            return self.count(id);
        }
        peer.inspect(|&peer| self.peer(peer).inbox.receives += 1);
        self.matching.post(id, envelope.tag, peer).map_or(Ok(()), |arrival| self.deliver(id, arrival))
    }

    /// Starts a request's timeout, unless it has finished. A receive can no longer be withdrawn.
    ///
    /// If the wait has a `deadline` of its own, the timeout starts only then.
    pub(crate) fn note_awaited(
        &mut self,
        id: RequestId,
        deadline: Option<Instant>,
    ) -> Result<(), MessageFault> {
        self.requests.note_awaited(id, deadline);
        if self.requests.get(id).is_some() { self.count(id) } else { Ok(()) }
    }

    pub(crate) fn await_all(&mut self) -> Result<(), MessageFault> {
        self.requests.ids().into_iter().try_for_each(|id| self.note_awaited(id, None))
    }

    /// Counts a request once its peer is known.
    fn count(&mut self, id: RequestId) -> Result<(), MessageFault> {
        let request = self.requests.listed(id);
        let Some(peer) = request.subject.peer.filter(|_| !request.is_counted) else { return Ok(()) };
        request.is_counted = true;
        if (self.counter)(peer, &request.subject) { Ok(()) } else { Err(MessageFault::Unpaired(peer)) }
    }

    /// Cancels the receives that have met no message and that have not been counted.
    pub(crate) fn withdraw_receives(&mut self) {
        for (sender, id) in self.matching.withdraw(|id| self.requests.get(id).is_some_and(|it| it.is_counted))
        {
            sender.inspect(|&peer| self.peer(peer).inbox.receives -= 1);
            self.requests.finish(id, Err(error!(Cancelled, "the group was closed before the message came")));
        }
    }

    /// Does what the links allow, and returns whether anything has moved.
    pub(crate) fn advance(&mut self) -> Result<bool, MessageFault> {
        self.signal.check().map_err(Fault::Aborted)?;
        self.outgoing.begin_pass();
        self.incoming.begin_pass();
        if self.matching.listens_to_all() {
            let (session, channel) = (self.incoming.session(), self.incoming.channel());
            for peer in session.callers(channel, self.signal.waker(), &mut self.links_seen) {
                self.peer(peer).inbox.has_called = true;
            }
        }
        let mut has_moved = false;
        let mut next = 0;
        while let Some((&peer, Peer { outbox, inbox })) = self.peers.range(next..).next() {
            let is_expected = inbox.receives > 0 || outbox.awaits_answers();
            if inbox.loss.is_none() && (is_expected || inbox.has_called && self.matching.listens_to_all()) {
                has_moved |= self.receive_from(peer)?;
            }
            has_moved |= self.send_to(peer)?;
            next = peer + 1;
        }
        if let Err(fault) = self.outgoing.try_flush() {
            self.excuse(fault)?;
        }
        if has_moved {
            self.waiter.note_progress();
        }
        Ok(has_moved)
    }

    fn send_to(&mut self, peer: usize) -> Result<bool, Fault> {
        let outbox = &mut self.peers.entry(peer).or_default().outbox;
        outbox
            .advance(peer, &mut self.outgoing, &mut self.requests)
            .or_else(|fault| self.excuse(fault).map(|()| true))
    }

    /// Passes on the fault of an outgoing link, unless only credits were still to go over it. A sender need not stay for those.
    fn excuse(&mut self, fault: Fault) -> Result<(), Fault> {
        let (Fault::Lost { peer, .. } | Fault::Cut { peer, .. }) = fault else { return Err(fault) };
        let has_left = self.outgoing.session().has_left(peer);
        let outbox = &mut self.peers.entry(peer).or_default().outbox;
        self.faulty = outbox.any_send();
        if outbox.is_needed() || matches!(fault, Fault::Cut { .. }) && !has_left {
            return Err(fault);
        }
        outbox.answers.clear();
        self.outgoing.discard(peer);
        Ok(())
    }

    /// Returns when it is worth advancing again, or at `until`. Fails if an awaited request has stood still for `timeout`, or
    /// can never finish.
    pub(crate) fn wait(&mut self, timeout: Duration, until: Option<Instant>) -> Result<(), MessageFault> {
        self.check_losses()?;
        let deadline = self.requests.awaited().next().map(|(start, _, subject)| {
            let peer = subject.peer.and_then(|peer| self.peers.get(&peer));
            let moved_at = peer.and_then(|peer| peer.inbox.moved_at.max(peer.outbox.moved_at));
            moved_at.map_or(start, |moved_at| moved_at.max(start)) + timeout
        });
        let end = [deadline, until].into_iter().flatten().min();
        let patience = |_| end.map(|end| end.saturating_duration_since(Instant::now()));
        match self.waiter.wait(&mut [&mut self.outgoing, &mut self.incoming], &self.signal, &patience) {
            Err(Fault::Late(_)) if end != deadline => Ok(()),
            Err(Fault::Late(_)) if let Some((_, subject)) = self.first_awaited() => Err(match subject.peer {
                Some(peer) => Fault::Late(vec![peer]).into(),
                None => MessageFault::NoSender(error!(
                    Timeout,
                    "no rank sent a message with tag {}", subject.envelope.tag
                )),
            }),
            outcome => Ok(outcome?),
        }
    }

    /// Fails if an awaited request needs a frame from a peer that will send no more.
    fn check_losses(&mut self) -> Result<(), MessageFault> {
        if !self.has_losses && !self.matching.listens_to_all() {
            return Ok(());
        }
        let session = self.incoming.session();
        // A peer that has called may have left messages behind, until its inbox has a loss.
        let is_gone = |&peer: &usize| match self.peers.get(&peer) {
            Some(Peer { inbox, .. }) if inbox.has_called => inbox.loss.is_some(),
            _ => peer == session.rank() || session.has_left(peer),
        };
        for (_, id, subject) in self.requests.awaited() {
            let fault = match subject.peer {
                Some(peer) if let Some(cause) = &self.peers[&peer].inbox.loss => {
                    Fault::Lost { peer, cause: cause.clone() }.into()
                }
                None if self.members.iter().all(is_gone)
                    && session
                        .callers(self.incoming.channel(), self.signal.waker(), &mut None)
                        .is_empty() =>
                {
                    MessageFault::NoSender(error!(
                        PeerLost,
                        "no rank sent a message with tag {}", subject.envelope.tag
                    ))
                }
                _ => continue,
            };
            self.faulty = Some(id);
            return Err(fault);
        }
        Ok(())
    }

    /// The awaited request whose timeout starts first.
    pub(crate) fn first_awaited(&self) -> Option<(RequestId, &Subject)> {
        self.requests.awaited().next().map(|(_, id, subject)| (id, subject))
    }

    /// The request that best shows what the latest fault has stopped.
    pub(crate) fn stopped_by_fault(&self) -> Option<&Subject> {
        let id = self
            .faulty
            .or(self.first_awaited().map(|(id, _)| id))
            .or_else(|| self.requests.ids().first().copied());
        Some(&self.requests.get(id?)?.subject)
    }

    /// Whether every request has finished.
    pub(crate) fn is_drained(&self) -> bool {
        self.requests.is_empty()
    }

    /// Whether a receive from any rank has yet to meet its message.
    pub(crate) fn listens_to_all(&self) -> bool {
        self.matching.listens_to_all()
    }

    /// Whether there is no point in advancing it.
    pub(crate) fn is_idle(&self) -> bool {
        let is_quiet = |(&peer, state): (&usize, &Peer)| {
            state.outbox.answers.is_empty() && self.outgoing.get(peer).is_none_or(Link::is_flushed)
        };
        self.is_drained() && self.peers.iter().all(is_quiet)
    }

    /// A peer that is still there, and whose host may not have all that was sent to it.
    pub(crate) fn undelivered_peer(&self) -> Option<usize> {
        let is_undelivered = |&peer: &usize| {
            self.outgoing.get(peer).is_some_and(Link::is_delivering)
                && !self.outgoing.session().has_left(peer)
        };
        self.peers.keys().copied().find(is_undelivered)
    }

    /// What the copies of unread messages take, at this end.
    pub(crate) fn held_bytes(&self) -> usize {
        let unread: u64 = self.peers.values().map(|peer| peer.inbox.unread_bytes()).sum();
        self.requests.held_bytes + self.matching.table_bytes() + unread as usize
    }

    /// Ends all requests. It must not be advanced again.
    pub(crate) fn fail(&mut self, reason: &Error) {
        self.outgoing.recall();
        self.requests.ids().into_iter().for_each(|id| self.requests.finish(id, Err(reason.clone())));
    }
}

impl Drop for Messenger {
    fn drop(&mut self) {
        self.incoming.session().forget(self.incoming.channel());
    }
}
