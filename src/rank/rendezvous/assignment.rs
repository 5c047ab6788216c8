//! A rank's place in a complete group, and the start of its monitor.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{mpsc, watch};

use crate::collective::transport::{DataNode, PeerEvent, Roster, Session};
use crate::error::{Result, error};
use crate::rank::monitor::{MonitorDriver, MonitorSettings, Request, SharedState};
use crate::rank::registration::{self, RankRegistration};
use crate::wire::duration;
use crate::wire::endpoint::endpoint;
use crate::wire::heartbeats::HeartbeatTimeout;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::version::{Release, release_mismatch};

/// How long a rank that leaves waits for the coordinator to free its place.
const DEREGISTER_WAIT_MAX: Duration = Duration::from_millis(250);

/// A rank's place in one epoch of a complete group. Its node accepts links for it already.
pub(in crate::rank) struct RankAssignment {
    session: Arc<Session>,
    settings: MonitorSettings,
    call_timeout: Duration,
    history: pool::History,
    /// What the data port has for the monitor.
    peer_events: mpsc::Receiver<PeerEvent>,
    /// Where the monitor reports what the rank is doing.
    activity: watch::Sender<pool::Activity>,
    /// None where there is no coordinator.
    registration: Option<RankRegistration>,
}

/// What a rank's threads need of one epoch. The epoch's monitor runs until this is dropped.
pub(crate) struct MonitorHandle {
    pub(in crate::rank) session: Arc<Session>,
    pub(in crate::rank) settings: MonitorSettings,
    pub(in crate::rank) history: pool::History,
    pub(in crate::rank) shared: Arc<SharedState>,
    pub(in crate::rank) requests: mpsc::UnboundedSender<Request>,
}

impl RankAssignment {
    /// Checks a roster, and starts to accept links for `rank`. An endpoint without a host gets `default_host`.
    pub(super) fn new(
        node: &DataNode,
        message: &pool::Roster,
        rank: usize,
        default_host: &str,
        call_timeout: Duration,
    ) -> Result<Self> {
        check_releases(message, rank)?;
        let endpoints =
            message.endpoints.iter().map(|message| endpoint(message, default_host)).collect::<Result<_>>()?;
        let history = message.history.clone().unwrap_or_default();
        let heartbeat_timeout = duration::decode("heartbeat_timeout", message.heartbeat_timeout)?
            .map(HeartbeatTimeout)
            .ok_or_else(|| error!(Internal, "the roster is incomplete"))?;
        let roster = Roster {
            secret: message.secret.parse()?,
            epoch: history.epoch,
            endpoints,
            speed: OnceLock::new(),
            heartbeat_timeout,
        };
        let settings = MonitorSettings { rank, world_size: roster.endpoints.len(), heartbeat_timeout };
        let (to_monitor, peer_events) = mpsc::channel(64);
        Ok(Self {
            session: node.monitored_session(roster, rank, to_monitor)?,
            settings,
            call_timeout,
            history,
            peer_events,
            activity: watch::Sender::default(),
            registration: None,
        })
    }

    /// The same place, kept at a coordinator by `registration`, which forwards what is sent to `activity`.
    pub(super) fn registered(
        self,
        registration: RankRegistration,
        activity: watch::Sender<pool::Activity>,
    ) -> Self {
        Self { activity, registration: Some(registration), ..self }
    }

    /// Returns the handle to this epoch's monitor, and the monitor itself as a task that the caller must run.
    pub(in crate::rank) fn into_monitor(self) -> (MonitorHandle, impl Future<Output = ()> + Send) {
        let Self { session, settings, call_timeout, history, peer_events, activity, registration } = self;
        let shared = Arc::new(SharedState::new(call_timeout));
        let (requests, incoming_requests) = mpsc::unbounded_channel();
        let driver = MonitorDriver::new(settings, Arc::clone(&shared), Arc::clone(&session), activity);
        let place = registration::claim(&history, settings.rank, settings.world_size, false);
        // The monitor ends when the last strong sender is dropped.
        let to_monitor = requests.downgrade();
        let note_revoked = move |rank: u32| {
            to_monitor.upgrade().inspect(|requests| drop(requests.send(Request::Exclude(rank as usize))));
        };
        let registered =
            registration.map(|registration| registration.keep(place, Arc::clone(&shared), note_revoked));
        let task = async move {
            let mut monitor = pin!(driver.run(incoming_requests, peer_events));
            let Some(registered) = registered else { return monitor.await };
            let mut registered = pin!(registered);
            tokio::select! {
                // Once the coordinator has ended the stream, this rank can join by the same name again.
                () = &mut monitor => drop(tokio::time::timeout(DEREGISTER_WAIT_MAX, registered).await),
                () = &mut registered => monitor.await,
            }
        };
        (MonitorHandle { session, settings, history, shared, requests }, task)
    }
}

/// Fails if `roster` shows that a peer of `rank`, which is this process, has another link version.
///
/// A coordinator of release 0.1.0 drops what the ranks announce, as this rank's own entry then shows. In that case only
/// the handshakes can tell, and the monitor reports what they find.
pub(super) fn check_releases(roster: &pool::Roster, rank: usize) -> Result<()> {
    if roster.endpoints.get(rank).is_none_or(|own| own.link_version == 0) {
        return Ok(());
    }
    let own = Release::own();
    for (peer, endpoint) in roster.endpoints.iter().enumerate() {
        let release = Release::of(endpoint);
        if !release.can_link_with(&own) {
            let mismatch =
                release_mismatch(format_args!("rank {peer}"), &release, format_args!("rank {rank}"), &own);
            return Err(mismatch.blaming([peer]));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpStream};

    use super::*;
    use crate::collective::transport::{GroupSecret, Transport};
    use crate::error::{Error, ErrorKind};
    use crate::rank::pending::Pending;
    use crate::system::net::listen;
    use crate::wire::endpoint::NodeId;

    const NEVER: Duration = Duration::from_secs(3600);
    const HELLO_BYTES: usize = 80;
    /// The reply by which every release refuses another link version.
    const OTHER_VERSION: u8 = 2;

    fn listener() -> TcpListener {
        listen(([127, 0, 0, 1], 0).into()).unwrap()
    }

    fn node() -> (DataNode, pool::Endpoint) {
        let node = DataNode::new(listener(), Transport::Tcp, None).unwrap();
        let endpoint = (&node.endpoint("127.0.0.1".to_owned())).into();
        (node, endpoint)
    }

    /// The endpoint of a rank of release 0.1.0, which the test plays on `listener`.
    fn old_endpoint(listener: &TcpListener) -> pool::Endpoint {
        let port = listener.local_addr().unwrap().port().into();
        pool::Endpoint {
            host: "127.0.0.1".to_owned(),
            port,
            node: NodeId::random().to_string(),
            ..Default::default()
        }
    }

    fn roster(endpoints: [pool::Endpoint; 2]) -> pool::Roster {
        let heartbeat_timeout = Some(duration::encode(NEVER));
        pool::Roster {
            secret: GroupSecret::random().to_string(),
            endpoints: endpoints.into(),
            heartbeat_timeout,
            history: None,
        }
    }

    /// The roster as a coordinator of release 0.1.0 passes it on.
    fn roster_without_releases(endpoints: [pool::Endpoint; 2]) -> pool::Roster {
        roster(endpoints.map(|endpoint| pool::Endpoint {
            link_version: 0,
            release: String::new(),
            ..endpoint
        }))
    }

    fn start_monitor(node: &DataNode, roster: &pool::Roster, rank: usize) -> MonitorHandle {
        let (handle, task) = RankAssignment::new(node, roster, rank, "", NEVER).unwrap().into_monitor();
        tokio::spawn(task);
        handle
    }

    async fn failure_of(monitor: &MonitorHandle) -> Error {
        let failure = async {
            loop {
                match monitor.shared.failure() {
                    Some(failure) => return failure,
                    None => tokio::task::yield_now().await,
                }
            }
        };
        tokio::time::timeout(Duration::from_secs(60), failure).await.unwrap()
    }

    #[track_caller]
    fn assert_names_both_releases(error: &Error, kind: ErrorKind) {
        let message = error.to_string();
        assert!(
            message.contains("crossrep 0.1.0") && message.contains(&Release::own().to_string()),
            "{message}"
        );
        assert_eq!((error.kind(), error.ranks()), (kind, &[1][..]), "{message}");
    }

    #[tokio::test]
    async fn a_roster_that_shows_another_release_is_refused() {
        let (node, own) = node();
        let roster = roster([own, old_endpoint(&listener())]);
        let refusal = RankAssignment::new(&node, &roster, 0, "", NEVER).err().unwrap();
        assert_names_both_releases(&refusal, ErrorKind::FailedPrecondition);
    }

    #[tokio::test]
    async fn under_an_old_coordinator_a_peer_s_refusal_names_both_releases() {
        let (node, own) = node();
        let peer = listener();
        let monitor = start_monitor(&node, &roster_without_releases([own, old_endpoint(&peer)]), 0);
        let (mut socket, _) = peer.accept().await.unwrap();
        socket.read_exact(&mut [0; HELLO_BYTES]).await.unwrap();
        socket.write_u8(OTHER_VERSION).await.unwrap();
        assert_names_both_releases(&failure_of(&monitor).await, ErrorKind::FailedPrecondition);
    }

    #[tokio::test]
    async fn under_an_old_coordinator_a_peer_s_hello_names_both_releases() {
        let (node, own) = node();
        // It never answers, so only its own hello can tell.
        let peer = listener();
        let roster = roster_without_releases([own.clone(), old_endpoint(&peer)]);
        let monitor = start_monitor(&node, &roster, 0);
        let id_bytes = |text: &str| u128::from_str_radix(text, 16).unwrap().to_be_bytes();
        let (epoch, to, from, channel) = (0u64, 0, 1, u64::MAX);
        let hello = [
            &b"crossrep"[..],
            &2u64.to_le_bytes(),
            &id_bytes(&own.node),
            &id_bytes(&roster.secret),
            [epoch, to, from, channel].map(u64::to_le_bytes).as_flattened(),
        ]
        .concat();
        let mut socket = TcpStream::connect(("127.0.0.1", own.port as u16)).await.unwrap();
        socket.write_all(&hello).await.unwrap();
        assert_eq!(socket.read_u8().await.unwrap(), OTHER_VERSION);
        assert_names_both_releases(&failure_of(&monitor).await, ErrorKind::FailedPrecondition);
    }

    #[tokio::test]
    async fn under_an_old_coordinator_a_peer_that_is_gone_at_once_may_have_been_old() {
        let (node, own) = node();
        let peer = listener();
        let monitor = start_monitor(&node, &roster_without_releases([own, old_endpoint(&peer)]), 0);
        drop((peer.accept().await.unwrap(), peer));
        assert_names_both_releases(&failure_of(&monitor).await, ErrorKind::PeerLost);
    }

    #[tokio::test]
    async fn under_an_old_coordinator_two_ranks_of_this_release_link() {
        use crate::rank::journal::{Journal, JournalScope, WORLD};

        let [(first, first_endpoint), (second, second_endpoint)] = [node(), node()];
        let roster = roster_without_releases([first_endpoint, second_endpoint]);
        let monitors = [start_monitor(&first, &roster, 0), start_monitor(&second, &roster, 1)];
        let journals = monitors.each_ref().map(|monitor| {
            let journal =
                Arc::new(Journal::new(WORLD, JournalScope::Members((0..2).collect()), Arc::default()));
            monitor.shared.add(&journal);
            journal
        });
        // A close succeeds only once the peer has answered.
        let (promise, closed) = Pending::new();
        drop(monitors[0].requests.send(Request::Close(Arc::clone(&journals[0]), promise)));
        assert_eq!(closed.await, Ok(()));
    }
}
