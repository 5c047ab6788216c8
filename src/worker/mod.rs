//! A worker: it holds shards and runs replicas, as the coordinator tells it.

mod assignment;
mod attachment;
pub(crate) mod ledger;
mod replicas;
mod state;
mod threads;
mod transfer;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tonic::service::Routes;

use self::attachment::Attachment;
use self::ledger::Resources;
pub(crate) use self::replicas::is_secondary;
use self::state::State;
use self::threads::Threads;
use crate::error::{Error, ErrorKind, Quoted, Result, error};
use crate::rpc::connect::Address;
use crate::rpc::pool::PROTOCOL_VERSION;
use crate::rpc::proto::pool::v1 as pool;
use crate::rpc::proto::v1::transfer_service_server::{self, TransferServiceServer};
use crate::rpc::server;
use crate::rpc::tuning::Window;
use crate::system::{limits, net};
use crate::transport::{Node, Transport};

/// What a worker offers.
#[derive(Clone, Debug)]
pub(crate) struct Offer {
    pub(crate) slots: usize,
    pub(crate) memory_bytes: u64,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) transport: Transport,
}

impl Default for Offer {
    fn default() -> Self {
        Self {
            slots: limits::cores().max(8),
            memory_bytes: limits::memory_bytes(),
            labels: BTreeMap::new(),
            transport: Transport::Auto,
        }
    }
}

/// Where a worker listens, and what it tells others.
#[derive(Clone, Debug, Default)]
pub(crate) struct Listening {
    /// By default the address that routes to the coordinator, or all addresses if `advertise` is set.
    pub(crate) bind: Option<IpAddr>,
    /// By default the bound address, or the one that routes to the coordinator if that is a wildcard. Empty
    /// stands for the coordinator's host.
    pub(crate) advertise: Option<String>,
    pub(crate) transfer_port: u16,
    pub(crate) data_port: u16,
}

/// What the attachment, its runs and the transfer service share.
struct Shared {
    state: Mutex<State>,
    upload_ended: Notify,
    node: Node,
    threads: Arc<Threads>,
}

pub(crate) struct Worker {
    shared: Arc<Shared>,
    server: Address,
    hello: pool::Hello,
    listener: TcpListener,
}

impl Worker {
    /// Opens the worker's ports. Their address depends on the route to `server`, so this waits until it is up.
    pub(crate) async fn bind(
        server: Address,
        name: Option<String>,
        offer: Offer,
        listening: Listening,
    ) -> Result<Self> {
        let mut retries = Retries::default();
        let routed = loop {
            match locate(&server).await.and_then(|found| Ok(net::local_ip_towards(found)?)) {
                Ok(ip) => break ip,
                Err(error) => retries.wait(&error).await,
            }
        };
        let any = if routed.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let ip = listening.bind.unwrap_or(if listening.advertise.is_some() { any } else { routed });
        let host =
            listening.advertise.unwrap_or_else(|| if ip.is_unspecified() { routed } else { ip }.to_string());
        let listener = net::listen(SocketAddr::new(ip, listening.transfer_port))?;
        let node = Node::bind(SocketAddr::new(ip, listening.data_port), offer.transport)?;
        let hello = pool::Hello {
            protocol_version: PROTOCOL_VERSION,
            name: name.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned()),
            slots: offer.slots.try_into().unwrap_or(u32::MAX),
            memory_bytes: offer.memory_bytes,
            labels: offer.labels.into_iter().collect(),
            endpoint: Some((&node.endpoint(host)).into()),
            port: listener.local_addr()?.port().into(),
            ..Default::default()
        };
        let state = Mutex::new(State::new(Resources { slots: offer.slots, bytes: offer.memory_bytes }));
        let shared = Arc::new(Shared { state, upload_ended: Notify::new(), node, threads: Arc::default() });
        Ok(Self { shared, server, hello, listener })
    }

    /// Works until dropped, or until the coordinator refuses this worker for good.
    pub(crate) async fn run(self) -> Error {
        let routes = Routes::new(TransferServiceServer::new(transfer::Transfers(Arc::clone(&self.shared))));
        let services = [transfer_service_server::SERVICE_NAME];
        tokio::select! {
            ended = server::serve(self.listener, routes, &services, Window::Wide) => {
                ended.err().unwrap_or_else(|| error!(Io, "the gRPC server stopped"))
            }
            Err(refusal) = stay_attached(&self.shared, &self.server, self.hello) => refusal,
        }
    }
}

async fn stay_attached(shared: &Arc<Shared>, server: &Address, mut hello: pool::Hello) -> Result<Infallible> {
    let mut retries = Retries::default();
    loop {
        let attach = async {
            let coordinator = locate(server).await?.into();
            let holdings = shared.state.lock().holdings();
            Attachment::open(Arc::clone(shared), coordinator, pool::Hello { holdings, ..hello.clone() }).await
        };
        match attach.await {
            Ok(attachment) => {
                tracing::info!("joined {server} as worker {}", Quoted(&attachment.welcome.name));
                hello.incarnation.clone_from(&attachment.welcome.incarnation);
                retries = Retries::default();
                retries.wait(&attachment.serve().await.context("lost the coordinator")).await;
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::FailedPrecondition) =>
            {
                return Err(error.context(format_args!("{server} refused this worker")));
            }
            Err(error) => retries.wait(&error).await,
        }
    }
}

/// The address at which `server` answers now. A name may have several, and they may change.
async fn locate(server: &Address) -> Result<SocketAddr> {
    const TIMEOUT: Duration = Duration::from_secs(5);
    let connected =
        tokio::time::timeout(TIMEOUT, TcpStream::connect((server.host.as_str(), server.port))).await;
    let found = connected.map_err(std::io::Error::from).and_then(|stream| stream?.peer_addr());
    found.map_err(|cause| error!(Unavailable, "cannot reach the coordinator at {server}: {cause}"))
}

/// Exponential back-off that says what it waits for, without flooding the log.
#[derive(Default)]
struct Retries {
    delay: Duration,
    last_said: Option<(Instant, Error)>,
}

impl Retries {
    async fn wait(&mut self, error: &Error) {
        // The longest delay is well inside the time for which a new coordinator waits for workers.
        self.delay = (self.delay * 2).clamp(Duration::from_millis(50), Duration::from_secs(1));
        let is_news =
            |(when, said): &(Instant, Error)| said != error || when.elapsed() > Duration::from_secs(30);
        if self.last_said.as_ref().is_none_or(is_news) {
            tracing::warn!("{error}; trying again");
            self.last_said = Some((Instant::now(), error.clone()));
        }
        tokio::time::sleep(self.delay).await;
    }
}
