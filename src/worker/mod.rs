//! A worker: it holds shards, runs replicas and hosts ranks, as the coordinator tells it.

mod assignment;
mod attachment;
pub(crate) mod hosting;
pub(crate) mod ledger;
mod replicas;
mod state;
mod threads;
mod transfer;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;

use self::attachment::Attachment;
use self::hosting::Hosting;
use self::ledger::Resources;
pub(crate) use self::replicas::is_secondary;
use self::state::State;
use self::threads::Threads;
use crate::error::{Error, ErrorKind, Quoted, Result, error};
use crate::rpc::connect::Address;
use crate::rpc::pool::PROTOCOL_VERSION;
use crate::rpc::proto::pool::v1 as pool;
use crate::rpc::proto::v1::rank_service_server::{self, RankServiceServer};
use crate::rpc::proto::v1::transfer_service_server::{self, TransferServiceServer};
use crate::rpc::reach::{Retries, bind_and_advertise, locate};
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

/// What the attachment, its runs and the services share.
struct Shared {
    state: Mutex<State>,
    upload_ended: Notify,
    /// There is news of hosted ranks for the coordinator.
    hosting_changed: Notify,
    node: Node,
    threads: Arc<Threads>,
}

pub(crate) struct Worker {
    shared: Arc<Shared>,
    hosting: Arc<Hosting>,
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
        let (ip, host) = bind_and_advertise(routed, listening.bind, listening.advertise);
        let listener = net::listen(SocketAddr::new(ip, listening.transfer_port))?;
        let node = Node::bind(SocketAddr::new(ip, listening.data_port), offer.transport)?;
        let (endpoint, port) = (node.endpoint(host), listener.local_addr()?.port());
        let hello = pool::Hello {
            protocol_version: PROTOCOL_VERSION,
            name: name.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned()),
            slots: offer.slots.try_into().unwrap_or(u32::MAX),
            memory_bytes: offer.memory_bytes,
            labels: offer.labels.into_iter().collect(),
            endpoint: Some((&endpoint).into()),
            port: port.into(),
            ..Default::default()
        };
        let state = Mutex::new(State::new(Resources { slots: offer.slots, bytes: offer.memory_bytes }));
        let (upload_ended, hosting_changed, threads) = Default::default();
        let shared = Arc::new(Shared { state, upload_ended, hosting_changed, node, threads });
        let hosting = Arc::new(Hosting::new(Arc::clone(&shared), server.clone(), endpoint, port));
        Ok(Self { shared, hosting, server, hello, listener })
    }

    /// Works until dropped, or until the coordinator refuses this worker for good. Clients are served on `transfers`.
    pub(crate) async fn run(self, transfers: Handle) -> Error {
        let _ranks_end_with_it = self.hosting.stop_on_drop();
        let routes = Routes::new(TransferServiceServer::new(transfer::Transfers(Arc::clone(&self.shared))))
            .add_service(RankServiceServer::from_arc(Arc::clone(&self.hosting)));
        let services = [rank_service_server::SERVICE_NAME, transfer_service_server::SERVICE_NAME];
        let serve = async move { server::serve(self.listener, routes, &services, Window::Wide).await };
        tokio::select! {
            ended = AbortOnDropHandle::new(transfers.spawn(serve)) => {
                ended.ok().and_then(Result::err).unwrap_or_else(|| error!(Io, "the gRPC server stopped"))
            }
            Err(refusal) = stay_attached(&self.shared, &self.hosting, &self.server, self.hello) => refusal,
        }
    }
}

async fn stay_attached(
    shared: &Arc<Shared>,
    hosting: &Arc<Hosting>,
    server: &Address,
    mut hello: pool::Hello,
) -> Result<Infallible> {
    let mut retries = Retries::default();
    loop {
        let attach = async {
            let coordinator = locate(server).await?.into();
            let holdings = shared.state.lock().holdings();
            let hello = pool::Hello { holdings, hosted: Some(hosting.announce()), ..hello.clone() };
            Attachment::open(Arc::clone(shared), Arc::clone(hosting), coordinator, hello).await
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
