//! One rank's membership of one epoch of a group, which the group's channel and those of its sub-groups share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

use super::builder::{RankThread, ThreadPlace};
use super::epoch::{Epoch, Votes};
use super::journal::{Journal, JournalScope};
use super::monitor::{CallFault, Request, SharedState};
use super::news::GroupNews;
use super::pending::{Pending, Promise};
use super::rendezvous::{JoinRequest, MonitorHandle};
use crate::collective::engine::Signal;
use crate::collective::link_speed::LinkSpeed;
#[cfg(feature = "cluster")]
use crate::collective::transport::MemberGuard;
use crate::collective::transport::{DataNode, Session};
use crate::error::{Error, Result, error};
use crate::wire::address::Address;
use crate::wire::endpoint::Endpoint;
use crate::wire::proto::pool::v1 as pool;

const DEFAULT_BUSY_TIMEOUT: Duration = Duration::from_secs(3600);

/// A rank's place in a group's roster, and the way to its monitor. The rank leaves the group when this is dropped.
pub(crate) struct Membership {
    pub(super) session: Arc<Session>,
    pub(super) shared: Arc<SharedState>,
    pub(super) history: pool::History,
    pub(super) epoch: Epoch,
    pub(super) votes: Mutex<Votes>,
    /// Whether all members are known to have entered this epoch.
    pub(super) is_confirmed: AtomicBool,
    pub(super) news: Arc<GroupNews>,
    /// How long an elastic group waits between steps for a member that is alive, unless its timeout is longer.
    pub(super) busy_timeout: Mutex<Duration>,
    /// Requests to the monitor, which runs until this is dropped. Fields drop in order, and this must drop before
    /// the last field, whose drop waits for the monitor's thread.
    pub(super) requests: mpsc::UnboundedSender<Request>,
    pub(super) runtime: Arc<RankRuntime>,
}

/// What a rank keeps through all the epochs of its group: its data port, and the place where its tasks run.
///
/// The last reference must not be dropped on the rank's own thread, because dropping it waits for that thread.
pub(super) struct RankRuntime {
    pub port: RankPort,
    pub tokio: tokio::runtime::Handle,
    /// The monitors, and a request to re-form. Dropping the host waits until these have ended.
    pub tasks: TaskTracker,
    /// The speed between hosts on which the last epoch agreed.
    pub speed: Mutex<Option<LinkSpeed>>,
    pub host: RankHost,
}

/// A rank's data port, and what it needs to join a later epoch through that port.
#[derive(Clone)]
pub(super) struct RankPort {
    pub request: JoinRequest,
    /// None if the ranks met without a coordinator.
    pub server: Option<Address>,
    pub node: DataNode,
    pub endpoint: Endpoint,
}

/// What runs a rank's tasks.
pub(super) enum RankHost {
    /// An embedded rank has a thread.
    Thread(ThreadPlace),
    /// A hosted rank shares its worker's runtime and node.
    #[cfg(feature = "cluster")]
    Worker { _member: MemberGuard },
}

impl RankHost {
    pub(super) fn thread(&self) -> Option<Arc<RankThread>> {
        match self {
            Self::Thread(place) => Some(Arc::clone(&place.thread)),
            #[cfg(feature = "cluster")]
            Self::Worker { .. } => None,
        }
    }
}

impl RankRuntime {
    /// Must be called on the runtime that is to run the rank's tasks.
    pub(super) fn new(port: RankPort, tasks: TaskTracker, host: RankHost) -> Arc<Self> {
        Arc::new(Self {
            port,
            tokio: tokio::runtime::Handle::current(),
            tasks,
            speed: Mutex::default(),
            host,
        })
    }
}

impl Membership {
    /// `open_vote` is the number of the vote that failed on this rank in the last epoch, if one did.
    pub(super) fn new(monitor: MonitorHandle, runtime: Arc<RankRuntime>, open_vote: Option<u64>) -> Self {
        let MonitorHandle { session, settings, history, shared, requests } = monitor;
        Self {
            session,
            shared,
            epoch: Epoch::new(&history, settings.world_size, open_vote),
            history,
            votes: Mutex::default(),
            is_confirmed: AtomicBool::new(false),
            news: GroupNews::new(),
            busy_timeout: DEFAULT_BUSY_TIMEOUT.into(),
            requests,
            runtime,
        }
    }

    /// Makes the journal of a new channel, or of its messages, and shows it to the monitor.
    pub(super) fn open_journal(&self, channel: u64, scope: JournalScope) -> Arc<Journal> {
        let signal = Arc::new(Signal::timed_by(Arc::clone(&self.shared.waited)));
        let journal = Arc::new(Journal::new(channel, scope, signal));
        self.shared.add(&journal);
        journal
    }

    /// Fails if the group is broken.
    pub(super) fn check(&self) -> Result<()> {
        self.shared.failure().map_or(Ok(()), Err)
    }

    /// Breaks the group for a call that cannot go on, and returns the best reason that the members can find.
    #[cold]
    pub(super) fn explain(&self, journal: &Arc<Journal>, fault: CallFault) -> Error {
        self.await_failure(|promise| Request::Explain(Arc::clone(journal), fault, promise))
    }

    /// Breaks the group for a reason of this rank's own, unless it is broken already. Returns the reason that stands.
    #[cold]
    pub(super) fn give_up(&self, cause: Error) -> Error {
        self.await_failure(|promise| Request::GiveUp(cause, promise))
    }

    /// Tells the peers that this rank sends no more messages on a channel, and with `are_receives_final` which it receives.
    pub(super) fn stop_sending(&self, journal: &Arc<Journal>, are_receives_final: bool) {
        drop(self.requests.send(Request::StopSending(Arc::clone(journal), are_receives_final)));
    }

    /// Closes a channel, and waits until the peers have finished its calls.
    pub(super) fn settle(&self, journal: &Arc<Journal>) -> Result<()> {
        self.ask(|promise| Request::Close(Arc::clone(journal), promise))
    }

    /// Makes a request that breaks the group, and returns the reason that the monitor settles on.
    fn await_failure(&self, request: impl FnOnce(Promise<()>) -> Request) -> Error {
        let error = self.ask(request).err().unwrap_or_else(|| error!(Internal, "the monitor gave no reason"));
        // A monitor that still runs has published this already.
        self.shared.publish(error)
    }

    /// Sends the monitor a request, and blocks until it answers.
    fn ask(&self, request: impl FnOnce(Promise<()>) -> Request) -> Result<()> {
        self.check()?;
        let (promise, pending) = Pending::new();
        drop(self.requests.send(request(promise)));
        pending.wait()
    }
}
