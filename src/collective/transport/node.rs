//! A process's listeners on the data plane: one TCP port, and one Unix socket for the processes on its host.

use std::io::ErrorKind;
use std::sync::Arc;

use tokio::net::{TcpListener, UnixListener};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::acceptor::{self, IncomingSocket};
use super::handshake::socket_path;
use super::kind::Transport;
#[cfg(any(test, feature = "cluster"))]
use super::mailbox::MemberGuard;
use super::mailbox::{Directory, PeerEvent};
use super::node_state::NodeState;
use super::pool::IDLE_TIME_MAX;
use super::repair::LaneTable;
use super::roster::Roster;
use super::session::Session;
use super::settings::LinkSettings;
use crate::collective::link_speed::LinkSpeed;
use crate::error::Result;
use crate::security::{LocalUsers, Tls};
use crate::system::{fork, limits};
use crate::wire::endpoint::{Endpoint, NodeId};
use crate::wire::version::Release;

/// Accepts links for all the ranks of a process. It listens until it, its clones and all its sessions are dropped.
#[derive(Clone)]
pub(crate) struct DataNode(Arc<NodeState>);

impl DataNode {
    /// A node that links with whoever knows a group's secret.
    #[cfg(test)]
    pub(crate) fn new(tcp: TcpListener, transport: Transport, tls: Option<Tls>) -> Result<Self> {
        Self::for_users(tcp, transport, tls, LocalUsers::All)
    }

    /// A node with the settings in the environment.
    #[cfg(any(test, feature = "cluster"))]
    pub(crate) fn for_users(
        tcp: TcpListener,
        transport: Transport,
        tls: Option<Tls>,
        users: LocalUsers,
    ) -> Result<Self> {
        Self::with_settings(tcp, transport, tls, users, LinkSettings::from_env()?)
    }

    /// Starts to accept links from `users`. It must be called inside the tokio runtime that is to run the handshakes.
    pub(crate) fn with_settings(
        tcp: TcpListener,
        transport: Transport,
        tls: Option<Tls>,
        users: LocalUsers,
        settings: LinkSettings,
    ) -> Result<Self> {
        let id = NodeId::random();
        let unix = match (transport != Transport::Tcp)
            .then(|| UnixListener::bind(socket_path(id)))
            .transpose()
        {
            // A sandbox may forbid Unix sockets.
            Err(error) if transport == Transport::Auto && error.kind() == ErrorKind::PermissionDenied => None,
            bound => bound?,
        };
        let stop = CancellationToken::new();
        let node = NodeState {
            id,
            transport,
            tls: tls.clone(),
            users,
            settings,
            directory: Arc::new(Directory::new(LaneTable::new(stop.clone()))),
            pool: Arc::default(),
            runtime: Handle::current(),
            port: tcp.local_addr()?.port(),
            host_id: limits::host_id() << 1 | u64::from(unix.is_none()),
            stop: stop.drop_guard(),
        };
        let directory = Arc::clone(&node.directory);
        node.spawn(async move {
            let accept = || async { Ok(IncomingSocket::Tcp(tcp.accept().await?.0, tls.clone())) };
            acceptor::serve(id, users, directory, accept).await;
        });
        if let Some(unix) = unix {
            fork::close_in_children(&unix);
            let directory = Arc::clone(&node.directory);
            node.spawn(async move {
                let accept = || async { Ok(IncomingSocket::Unix(unix.accept().await?.0)) };
                acceptor::serve(id, users, directory, accept).await;
            });
        }
        let pool = Arc::clone(&node.pool);
        node.spawn(async move {
            loop {
                tokio::time::sleep(IDLE_TIME_MAX / 4).await;
                pool.expire();
            }
        });
        Ok(Self(Arc::new(node)))
    }

    /// The endpoint of this node's own process.
    pub(crate) fn endpoint(&self, advertised_host: String) -> Endpoint {
        Endpoint {
            host: advertised_host,
            port: self.0.port,
            node: self.0.id,
            host_id: self.0.host_id,
            member: 0,
            release: Release::own(),
            cores: limits::cores() as u32,
            threads: self.0.settings.threads.unwrap_or(0) as u32,
            trusts_peers: self.0.settings.trusts_peers,
        }
    }

    /// An endpoint for a hosted rank, which may end before the node does. Probes find the rank until the guard is
    /// dropped.
    #[cfg(any(test, feature = "cluster"))]
    pub(crate) fn add_member(&self, advertised_host: String) -> (Endpoint, MemberGuard) {
        let guard = MemberGuard::new(Arc::clone(&self.0.directory));
        (Endpoint { member: guard.number, ..self.endpoint(advertised_host) }, guard)
    }

    /// Starts to accept links for one device of a run, which has no monitor.
    #[cfg(any(test, feature = "cluster"))]
    pub(crate) fn session(&self, roster: Roster, rank: usize) -> Result<Arc<Session>> {
        Session::new(Arc::clone(&self.0), roster, rank, None)
    }

    /// Starts to accept links for a rank that has a monitor. The connections of its peers' monitors go to `monitor`.
    pub(crate) fn monitored_session(
        &self,
        roster: Roster,
        rank: usize,
        monitor: mpsc::Sender<PeerEvent>,
    ) -> Result<Arc<Session>> {
        Session::new(Arc::clone(&self.0), roster, rank, Some(monitor))
    }

    /// Runs a speed test to `peer`.
    pub(crate) async fn measure_speed(&self, peer: &Endpoint, known: Option<LinkSpeed>) -> Option<LinkSpeed> {
        super::speed_test::measure(self.0.tls.as_ref(), self.0.users, peer, known).await
    }

    #[cfg(test)]
    pub(crate) fn idle_links(&self) -> usize {
        self.0.pool.len()
    }
}
