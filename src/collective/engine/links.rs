//! An engine's links: opened on first use, and released when it ends. Peers are world ranks throughout.

use std::sync::Arc;

use super::fault::Fault;
use super::plan::PlannedPeer;
use crate::collective::transport::{
    Demand, Dialing, FanOutPacer, Header, Link, LinkError, Roster, Session, Want,
};
use crate::system::splice::Splicer;
use crate::system::waker::Waker;

/// What an engine's links are for. That decides which end opens a link, and what it means when one closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LinkRole {
    /// A rank of a group. Both ends make every call, and the lower rank opens the link.
    Member,
    /// A program's device. It is like a member, but no message is ever left unread, so a later run can reuse the link.
    Replica,
    /// The sending end of a series of messages. It opens the link, so that a small message need not wait for its receiver,
    /// and it may close the link at any time.
    Sender,
    /// The receiving end of a series of messages. When its link closes, it waits for the sender to open another.
    Receiver,
}

/// How far the link to one peer has got.
enum LinkState {
    Unused,
    Dialing(Dialing),
    Accepting,
    Open(Link),
}

/// One channel's links to all peers.
pub(super) struct Links {
    session: Arc<Session>,
    channel: u64,
    role: LinkRole,
    waker: Arc<Waker>,
    /// By world rank.
    states: Vec<LinkState>,
    /// Each peer that an attempt since [`Self::begin_pass`] was blocked on, and what it needed.
    wanted: Vec<(usize, Want)>,
    /// The peers whose links still hold unsent bytes, or loans that have not been read.
    unflushed: Vec<usize>,
    /// The peers whose links need more connections for the present call once they are open, each with what it needs.
    to_widen: Vec<(usize, Demand)>,
    fan_out_pacer: FanOutPacer,
    /// Has descriptors only while something is being sent, so that an idle group holds none and a forked child shares none.
    splicer: Splicer,
    /// Stays set after a failure or a panic, when the links hold half a call.
    in_call: bool,
    /// Whether any earlier call was left unfinished. Such links are never reused.
    failed: bool,
}

impl Links {
    pub(super) fn new(session: Arc<Session>, channel: u64, role: LinkRole, waker: Arc<Waker>) -> Self {
        let states = session.roster().endpoints.iter().map(|_| LinkState::Unused).collect();
        let splicer = Splicer::new(session.trusts_peers());
        Self {
            session,
            channel,
            role,
            waker,
            states,
            wanted: vec![],
            unflushed: vec![],
            to_widen: vec![],
            fan_out_pacer: FanOutPacer::default(),
            splicer,
            in_call: false,
            failed: false,
        }
    }

    pub(super) fn session(&self) -> &Arc<Session> {
        &self.session
    }

    pub(super) fn channel(&self) -> u64 {
        self.channel
    }

    pub(super) fn role(&self) -> LinkRole {
        self.role
    }

    pub(super) fn rank(&self) -> usize {
        self.session.rank()
    }

    pub(super) fn roster(&self) -> &Roster {
        self.session.roster()
    }

    /// Starts to open all that a call needs at once, since a peer may be waiting for any of them.
    #[inline]
    pub(super) fn begin_call(&mut self, peers: &[PlannedPeer]) {
        self.failed |= std::mem::replace(&mut self.in_call, true);
        self.to_widen.clear();
        self.fan_out_pacer.begin_call();
        for &PlannedPeer { rank: peer, demand } in peers {
            self.prepare(peer, demand);
        }
    }

    /// Starts to open the link to `peer` if it is new, and prepares it for a transfer, which has a `demand` if it is large.
    #[inline]
    pub(super) fn prepare(&mut self, peer: usize, demand: Option<Demand>) {
        if let LinkState::Unused = self.states[peer] {
            self.states[peer] = match self.role {
                LinkRole::Member | LinkRole::Replica if self.rank() > peer => LinkState::Accepting,
                LinkRole::Receiver => LinkState::Accepting,
                role => LinkState::Dialing(self.session.dial(
                    peer,
                    self.channel,
                    role == LinkRole::Replica,
                    &self.waker,
                )),
            };
        }
        match &mut self.states[peer] {
            LinkState::Open(link) => self.session.prepare(peer, link, demand),
            _ => self.to_widen.extend(demand.map(|demand| (peer, demand))),
        }
    }

    /// Called whenever there is more to send in a fan-out to these peers, which must be in order.
    pub(super) fn pace(&mut self, peers: &[usize]) {
        let Some(speed) = self.roster().speed.get().copied() else { return };
        if !self.fan_out_pacer.is_due() || peers.iter().any(|&peer| self.get(peer).is_none()) {
            return;
        }
        let links = self.states.iter_mut().enumerate().filter_map(|(peer, state)| match state {
            LinkState::Open(Link::Tcp(link)) if peers.binary_search(&peer).is_ok() => Some(&mut **link),
            _ => None,
        });
        self.fan_out_pacer.pace(links, speed.bytes_per_second());
    }

    #[inline]
    pub(super) fn finish_call(&mut self) {
        self.in_call = false;
        self.close_splicer();
    }

    #[inline]
    pub(super) fn close_splicer(&mut self) {
        self.splicer.close();
    }

    /// Takes back what the links have of this rank's buffers, which a failed call gives back to its caller.
    pub(super) fn recall(&mut self) {
        self.close_splicer();
        for peer in 0..self.states.len() {
            if self.get(peer).is_some_and(Link::recall) {
                self.discard(peer);
            }
        }
    }

    /// An [attempt](Self::attempt) at [`Link::try_splice`].
    pub(super) fn try_splice(&mut self, peer: usize, header: &Header, payload: &[u8]) -> Result<bool, Fault> {
        let mut splicer = std::mem::take(&mut self.splicer);
        let sent = self.attempt(peer, Want::Room, |link| link.try_splice(header, payload, &mut splicer));
        self.splicer = splicer;
        sent
    }

    #[inline]
    pub(super) fn begin_pass(&mut self) {
        self.wanted.clear();
    }

    /// Tries `action` on the link to `peer`, and notes what was wanted if it or the link is not ready.
    #[inline]
    pub(super) fn attempt(
        &mut self,
        peer: usize,
        want: Want,
        action: impl FnOnce(&mut Link) -> Result<bool, LinkError>,
    ) -> Result<bool, Fault> {
        if !matches!(self.states[peer], LinkState::Open(_)) {
            self.try_open(peer)?;
        }
        let done = match &mut self.states[peer] {
            LinkState::Open(link) => match action(link) {
                Ok(done) => {
                    if !link.is_flushed() && !self.unflushed.contains(&peer) {
                        self.unflushed.push(peer);
                    }
                    done
                }
                Err(LinkError::Closed) if self.role == LinkRole::Receiver => {
                    self.states[peer] = LinkState::Accepting;
                    // The next link may be there already, and then nobody else would wake this thread.
                    self.waker.wake();
                    false
                }
                Err(error) => return Err(Fault::on_link(peer, error)),
            },
            _ => false,
        };
        if !done {
            self.wanted.push((peer, want));
        }
        Ok(done)
    }

    #[cold]
    fn try_open(&mut self, peer: usize) -> Result<(), Fault> {
        // This is read before the link is looked for, so that a link that came just before the peer left is not missed.
        let has_left = self.session.has_left(peer);
        let link = match &mut self.states[peer] {
            LinkState::Dialing(dialing) => {
                dialing.try_finish().map_err(|error| Fault::on_link(peer, error.into()))?
            }
            _ => self.session.accept(peer, self.channel, &self.waker),
        };
        match link {
            Some(mut link) => {
                let demand =
                    self.to_widen.iter().find(|&&(other, _)| other == peer).map(|&(_, demand)| demand);
                self.session.prepare(peer, &mut link, demand);
                self.states[peer] = LinkState::Open(link);
            }
            None if has_left => return Err(Fault::Lost { peer, cause: "it has left".to_owned() }),
            None => {}
        }
        Ok(())
    }

    /// Gives up a link that has failed.
    pub(super) fn discard(&mut self, peer: usize) {
        self.states[peer] = LinkState::Unused;
        self.unflushed.retain(|&other| other != peer);
    }

    /// Pushes on what earlier sends left behind, and returns whether nothing is left.
    #[inline]
    pub(super) fn try_flush(&mut self) -> Result<bool, Fault> {
        for index in (0..self.unflushed.len()).rev() {
            if self.attempt(self.unflushed[index], Want::Flush, Link::try_flush)? {
                self.unflushed.swap_remove(index);
            }
        }
        Ok(self.unflushed.is_empty())
    }

    #[inline]
    pub(super) fn wanted(&self) -> &[(usize, Want)] {
        &self.wanted
    }

    #[inline]
    pub(super) fn get(&self, peer: usize) -> Option<&Link> {
        if let LinkState::Open(link) = &self.states[peer] { Some(link) } else { None }
    }

    #[inline]
    pub(super) fn get_mut(&mut self, peer: usize) -> Option<&mut Link> {
        if let LinkState::Open(link) = &mut self.states[peer] { Some(link) } else { None }
    }
}

/// Gives a device's links back to the pool, if they are clean.
impl Drop for Links {
    fn drop(&mut self) {
        if self.in_call || self.failed || self.role != LinkRole::Replica {
            return;
        }
        for (peer, state) in self.states.drain(..).enumerate() {
            match state {
                LinkState::Open(link) if self.session.rank() < peer => {
                    self.session.release_dialed(peer, link)
                }
                LinkState::Open(link) => self.session.release_accepted(link),
                _ => {}
            }
        }
    }
}
