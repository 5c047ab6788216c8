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
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::TcpListener;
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
        let (ip, host) = bind_and_advertise(routed, listening.bind, listening.advertise);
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
