//! One rank's links to its peers: opening them, accepting them, and releasing them for reuse.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::dialer::Peer;
use super::frame::Header;
use super::handshake::Hello;
use super::kind::{LinkKind, Transport};
use super::link::Link;
use super::mailbox::{Mailbox, PeerEvent};
use super::node_state::NodeState;
use super::redial::{HEDGE_INTERVAL, until_answered};
use super::roster::Roster;
use super::tcp::demand::Demand;
use super::tcp::dock::{Dock, ExtraLane, LinkId};
use super::{dialer, parking};
use crate::error::{Result, error, require};
use crate::security::Stream;
use crate::system::hedge::hedged;
use crate::system::waker::Waker;

/// One rank of one roster, on a node. The node accepts links for the rank until this is dropped.
///
/// Links between the same two ranks are told apart by a *channel* number, so that unrelated traffic never shares one.
pub(crate) struct Session {
    node: Arc<NodeState>,
    roster: Roster,
    rank: usize,
    mailbox: Arc<Mailbox>,
    /// The peers that have left the group.
    departed: Mutex<BTreeSet<usize>>,
}

/// A link that is being opened. Dropping it gives up.
pub(crate) struct Dialing {
    result: oneshot::Receiver<io::Result<Link>>,
    _task: Option<AbortOnDropHandle<()>>,
}

impl Dialing {
    /// Returns the link once it is open.
    pub(crate) fn try_finish(&mut self) -> io::Result<Option<Link>> {
        match self.result.try_recv() {
            Ok(result) => result.map(Some),
            Err(oneshot::error::TryRecvError::Empty) => Ok(None),
            Err(oneshot::error::TryRecvError::Closed) => {
                Err(io::Error::other("this process is shutting down"))
            }
        }
    }
}

impl Session {
    pub(super) fn new(
        node: Arc<NodeState>,
        roster: Roster,
        rank: usize,
        monitor: Option<mpsc::Sender<PeerEvent>>,
    ) -> Result<Arc<Self>> {
        let world_size = roster.endpoints.len();
        require!(rank < world_size, "rank {rank} is not in a roster of {world_size}");
        let Some(mailbox) = node.directory.add(roster.clone(), rank, monitor) else {
            return Err(error!(FailedPrecondition, "rank {rank} of this roster is already running here"));
        };
        Ok(Arc::new(Self { node, roster, rank, mailbox, departed: Mutex::default() }))
    }

    pub(crate) fn roster(&self) -> &Roster {
        &self.roster
    }

    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    /// Records that the peer will open and accept no more links.
    pub(crate) fn note_departure(&self, peer: usize) {
        self.departed.lock().insert(peer);
    }

    pub(crate) fn has_left(&self, peer: usize) -> bool {
        self.departed.lock().contains(&peer)
    }

    /// Whether sends among these ranks may be [spliced](Link::try_splice). All of them find the same.
    ///
    /// Encryption would copy the bytes anyway. A worker never splices, so that no page of it can reach a peer after it has
    /// come to hold another owner's tensor. Only on one host can a rank tell whether a peer is of its own user.
    pub(crate) fn may_splice(&self, ranks: &[usize]) -> bool {
        let endpoints = || ranks.iter().map(|&rank| &self.roster.endpoints[rank]);
        let is_on_one_host =
            endpoints().zip(endpoints().skip(1)).all(|(one, next)| one.is_on_same_host(next));
        self.node.tls.is_none()
            && endpoints().all(|endpoint| endpoint.member == 0)
            && (is_on_one_host || endpoints().all(|endpoint| endpoint.trusts_peers))
    }

    /// See [`LinkSettings::trusts_peers`](super::LinkSettings::trusts_peers).
    pub(crate) fn trusts_peers(&self) -> bool {
        self.node.settings.trusts_peers
    }

    fn hello(&self, peer: usize, channel: u64) -> Hello {
        Hello::new(self.roster.endpoints[peer].node, self.roster.address(peer), self.rank, channel)
    }

    /// Starts to open a link, which the peer gets from [`Self::accept`], and wakes `waker` when that succeeds or fails.
    ///
    /// With `use_pool` it may reuse an idle link. That is quicker, but may overtake a link that was opened earlier on
    /// the same channel.
    pub(crate) fn dial(&self, peer: usize, channel: u64, use_pool: bool, waker: &Arc<Waker>) -> Dialing {
        let hello = self.hello(peer, channel);
        let transport = self.node.transport;
        let directory = Arc::clone(&self.node.directory);
        let is_in_process = transport == Transport::Auto && hello.node == self.node.id;
        let ready_link = if is_in_process {
            directory.get(&hello.to).map(|mailbox| dialer::within_process(&mailbox, &hello))
        } else if use_pool {
            self.node.pool.rebind(&hello).map(Ok)
        } else {
            None
        };
        let (finish, result) = oneshot::channel();
        if let Some(link) = ready_link {
            let _ = finish.send(link);
            return Dialing { result, _task: None };
        }
        let peer = Peer::of(&self.roster, peer, self.node.tls.clone(), self.node.users);
        let waker = Arc::clone(waker);
        let task = self.node.runtime.spawn(async move {
            let link = if is_in_process {
                dialer::within_process(&*directory.wait_for(&hello.to).await, &hello)
            } else {
                dialer::link(transport, &directory.lanes, peer, &hello).await
            };
            let _ = finish.send(link);
            waker.wake();
        });
        Dialing { result, _task: Some(AbortOnDropHandle::new(task)) }
    }

    /// Prepares a link for a call, which has a `demand` if it is large. If this end opened the link, it starts to open the
    /// connections that it lacks.
    ///
    /// The call goes on meanwhile, and does without any that cannot be opened.
    #[inline]
    pub(crate) fn prepare(&self, peer: usize, link: &mut Link, demand: Option<Demand>) {
        match (link, demand) {
            (Link::Memory(_), _) => {}
            (Link::Tcp(link), None) => link.begin_small_call(),
            (Link::Tcp(link), Some(demand)) => {
                let open = |id, number, dock: &Arc<Dock>| self.open_lane(peer, id, number, dock);
                link.begin_large_call(demand, self.node.settings.connections, open);
            }
        }
    }

    /// Starts to open a further lane of a link. Returns false if the node has none to spare.
    fn open_lane(&self, peer: usize, link: LinkId, number: usize, dock: &Arc<Dock>) -> bool {
        let Some(permit) = self.node.directory.docks.permit(number) else { return false };
        let (lanes, dock) = (Arc::clone(&self.node.directory.lanes), Arc::downgrade(dock));
        self.node.spawn(async move {
            let lane = dialer::lane(&lanes, link, number).await;
            if let Err(error) = &lane {
                tracing::debug!(%error, peer, "cannot open a further connection for a link");
            }
            if let Some(dock) = dock.upgrade() {
                dock.deliver(number, lane.map(|lane| ExtraLane { lane, _permit: permit }));
            }
        });
        true
    }

    /// Takes a link that the peer opened, or has `waker` woken when there is one.
    pub(crate) fn accept(&self, peer: usize, channel: u64, waker: &Arc<Waker>) -> Option<Link> {
        self.mailbox.claim(peer, channel, waker)
    }

    /// See [`Mailbox::callers`].
    pub(crate) fn callers(&self, channel: u64, waker: &Arc<Waker>, seen: &mut Option<u64>) -> Vec<usize> {
        self.mailbox.callers(channel, waker, seen)
    }

    /// See [`Mailbox::forget`].
    pub(crate) fn forget(&self, channel: u64) {
        self.mailbox.forget(channel);
    }

    /// Keeps a link from [`Self::dial`], on which every call succeeded, for a later session.
    pub(crate) fn release_dialed(&self, peer: usize, link: Link) {
        if !matches!(link.kind(), LinkKind::Process) {
            self.node.pool.put(self.roster.endpoints[peer].node, link);
        }
    }

    /// The same for a link from [`Self::accept`]. It tells the peer, which alone decides whether to reuse the link.
    pub(crate) fn release_accepted(&self, mut link: Link) {
        // A link whose connection has just broken is kept too, since the peer may need its last message again.
        if !matches!(link.kind(), LinkKind::Process) && link.try_send(&Header::RELEASE, &[]).is_ok() {
            self.node.spawn(parking::park(Arc::clone(&self.node.directory), link));
        }
    }

    /// Opens a connection to a peer's monitor, for heartbeats and other notices. It tries for as long as the peer is out
    /// of reach, and tells `on_retry` of each failure.
    pub(crate) async fn connect_to_monitor(
        &self,
        peer: usize,
        on_retry: impl FnMut(io::Error),
    ) -> io::Result<Stream> {
        let hello = self.hello(peer, Hello::MONITOR);
        let attempt =
            || dialer::stream(self.node.tls.as_ref(), self.node.users, &self.roster.endpoints[peer], &hello);
        until_answered(|| hedged(HEDGE_INTERVAL, attempt), on_retry).await
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.node.directory.remove(&self.roster.address(self.rank));
    }
}
