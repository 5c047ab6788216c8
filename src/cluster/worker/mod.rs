//! A worker: it holds shards, runs devices and hosts ranks, as the coordinator tells it.
//!
//! Its `attachment` is its stay in the pool, which a `line` carries. `state` has its shards and its ledger, which
//! outlast that stay, as its `hosting` does. A run's `assignment` is carried out by `replicas`. Shards
//! come and go through `transfer` for clients, and through `fetching` and `copies` for other workers.

mod assignment;
mod attachment;
mod callbacks;
mod copies;
mod fetching;
mod hosting;
mod line;
mod observation;
mod programs;
mod replicas;
mod run_programs;
mod speed_tests;
mod state;
mod threads;
mod transfer;
mod unplanned;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;

use self::attachment::Attachment;
use self::hosting::Hosting;
#[cfg(test)]
pub(crate) use self::state::LocalState;
use self::threads::Threads;
use self::unplanned::UnplannedClaim;
use super::budget::{Budget, Overdraft};
use super::model::ledger::{Resources, Unplanned};
use super::server::metering::CallBudget;
use super::server::{self, ServerPhase};
use super::services::account::StreamCost;
use super::services::rank_service_server::{self, RankServiceServer};
use super::services::shard_service_server::ShardServiceServer;
use super::services::transfer_service_server::{self, TransferServiceServer};
use crate::collective::transport::{DataNode, Transport};
use crate::error::{ErrorKind, Quoted, Result, error};
use crate::security::Authorizer;
use crate::system::{limits, net};
use crate::wire::address::Address;
use crate::wire::backoff::Backoff;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::reach::{bind_and_advertise, locate};
use crate::wire::tuning::{MESSAGE_BYTES_MAX, Window};
use crate::wire::version::{OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION};

/// The memory that the process takes for itself: its code, threads, idle links and [`CALL_BYTES`].
const OVERHEAD_BYTES: u64 = 96 << 20;
/// The part of that for gRPC calls. Any more comes out of the memory on offer.
const CALL_BYTES: u64 = 48 << 20;
/// A worker reads each piece as it comes, so its windows stay empty.
const STREAM_COST: StreamCost = StreamCost { copies: 2, window_bytes: 0 };
/// How long a drained worker waits for its hosted ranks to tell their peers.
const RANKS_DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// How often the memory limit is read again. Kubernetes resizes pods in place.
const LIMIT_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// What a worker offers to the pool.
#[derive(Clone, Debug)]
pub(crate) struct Offer {
    pub(crate) slots: usize,
    /// What buffers, programs, runs and hosted ranks may reserve.
    pub(crate) memory: OfferedMemory,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) transport: Transport,
}

impl Default for Offer {
    fn default() -> Self {
        Self {
            slots: limits::cores().max(8),
            memory: OfferedMemory::Share { shares: 1, set_aside: 0 },
            labels: BTreeMap::new(),
            transport: Transport::Auto,
        }
    }
}

/// How much memory a worker offers.
#[derive(Clone, Copy, Debug)]
pub(crate) enum OfferedMemory {
    #[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "only the command sets it"))]
    Bytes(u64),
    /// One of so many equal shares of what the process's limit allows at the time, less what a coordinator in the same
    /// process has set aside.
    Share { shares: u64, set_aside: u64 },
}

impl OfferedMemory {
    fn bytes(self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Share { shares, set_aside } => {
                // The rest of the limit also has to cover page tables and the allocator's slack.
                let limit = limits::memory_bytes().saturating_sub(set_aside);
                (limit - (OVERHEAD_BYTES + limit / 32).min(limit / 2)) / shares.max(1)
            }
        }
    }
}

/// Lets the owner of a worker ask for it to be drained.
#[derive(Clone, Default)]
pub(crate) struct DrainTrigger {
    /// Cancel this to start the drain.
    pub(crate) requested: CancellationToken,
    /// How long its hosted ranks may stay after that.
    pub(crate) grace: Duration,
    /// How long the owner waits for the drain.
    pub(crate) timeout: Duration,
    /// Cancel this to stop the worker, whatever it holds.
    pub(crate) abandoned: CancellationToken,
}

/// Where a worker listens, and what it tells others.
#[derive(Clone, Debug, Default)]
pub(crate) struct ListenOptions {
    /// By default the address that routes to the coordinator, or all addresses if `advertise` is set.
    pub(crate) bind: Option<IpAddr>,
    /// By default the bound address, or the one that routes to the coordinator if that is a wildcard. Empty
    /// stands for the coordinator's host.
    pub(crate) advertise: Option<String>,
    /// The port of its gRPC services. 0 picks a free one.
    pub(crate) transfer_port: u16,
    /// The port for links. 0 picks a free one.
    pub(crate) data_port: u16,
}

/// What the attachment, the runs, the hosted ranks and the services share.
struct WorkerContext {
    state: Mutex<state::LocalState>,
    /// Wakes the uploads that wait for another upload of the same shard to end.
    upload_ended: Notify,
    uploads: transfer::Uploads,
    /// Wakes the attachment when there is news of hosted ranks for the coordinator.
    hosting_changed: Notify,
    /// The data port, and the links that go through it.
    node: DataNode,
    threads: Arc<Threads>,
    /// Whether it is in the pool. `None` until it has first joined.
    is_attached: Mutex<Option<bool>>,
    /// What its gRPC server's health checks say.
    phase: watch::Sender<ServerPhase>,
    /// What it offers, and when that was last worked out.
    memory: Mutex<(OfferedMemory, Instant)>,
    authorizer: Authorizer,
}

impl WorkerContext {
    /// Takes in any change of the memory limit, and of the number of owners.
    fn follow_settings(&self) {
        let is_shared = self.authorizer.owners().len() > 1;
        self.state.lock().set_shared(is_shared);
        let (offered, checked) = &mut *self.memory.lock();
        if checked.elapsed() >= LIMIT_POLL_INTERVAL {
            *checked = Instant::now();
            let bytes = offered.bytes();
            self.state.lock().resize(bytes);
        }
    }
}

/// A worker as its probes and metrics see it.
#[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "only the command uses it"))]
pub(crate) struct WorkerHealth {
    /// Whether it is in the pool. `None` until it has first joined.
    pub(crate) is_attached: Option<bool>,
    pub(crate) capacity: Resources,
    pub(crate) used: Resources,
}

/// A worker whose ports are open, and which is ready to [run](Self::run).
pub(crate) struct Worker {
    context: Arc<WorkerContext>,
    hosting: Arc<Hosting>,
    server: Address,
    /// The parts of its first message that are the same for every connection.
    hello: pool::Hello,
    listener: TcpListener,
}

impl Worker {
    /// Opens the worker's ports. Their address depends on the route to `server`, so this waits until it is up.
    pub(crate) async fn bind(
        server: Address,
        name: Option<String>,
        offer: Offer,
        listening: ListenOptions,
        authorizer: Authorizer,
    ) -> Result<Self> {
        listening.bind.map_or(Ok(()), |ip| authorizer.check_exposure(ip))?;
        let mut backoff = Backoff::default();
        let routed = loop {
            match locate(&server).await.and_then(|found| Ok(net::local_ip_towards(found)?)) {
                Ok(ip) => break ip,
                Err(error) => backoff.wait(&error).await,
            }
        };
        let (ip, host) = bind_and_advertise(routed, listening.bind, listening.advertise);
        authorizer.check_exposure(ip)?;
        let listener = net::listen(SocketAddr::new(ip, listening.transfer_port))?;
        let data_port = net::listen(SocketAddr::new(ip, listening.data_port))?;
        let node = DataNode::for_users(
            data_port,
            offer.transport,
            authorizer.tls().cloned(),
            authorizer.local_users(),
        )?;
        let endpoint = node.endpoint(host);
        let port = listener.local_addr()?.port();
        let hello = pool::Hello {
            protocol_version: PROTOCOL_VERSION,
            oldest_protocol_version: OLDEST_PROTOCOL_VERSION,
            name: name.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned()),
            slots: offer.slots.try_into().unwrap_or(u32::MAX),
            labels: offer.labels.into_iter().collect(),
            endpoint: Some((&endpoint).into()),
            port: port.into(),
            cpu_kind: limits::cpu_kind(),
            ..Default::default()
        };
        let state =
            Mutex::new(state::LocalState::new(Resources { slots: offer.slots, bytes: offer.memory.bytes() }));
        let context = Arc::new(WorkerContext {
            state,
            upload_ended: Notify::new(),
            uploads: transfer::Uploads::default(),
            hosting_changed: Notify::new(),
            node,
            threads: Arc::default(),
            is_attached: Mutex::new(None),
            phase: watch::Sender::new(ServerPhase::Serving),
            memory: Mutex::new((offer.memory, Instant::now())),
            authorizer,
        });
        context.follow_settings();
        let hosting = Arc::new(Hosting::new(Arc::clone(&context), server.clone(), endpoint.host, port));
        Ok(Self { context, hosting, server, hello, listener })
    }

    /// Returns a function that reads the worker's current health.
    #[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "only the command uses it"))]
    pub(crate) fn health_reader(&self) -> impl Fn() -> WorkerHealth + Send + Sync + use<> {
        let context = Arc::clone(&self.context);
        move || {
            let (is_attached, state) = (*context.is_attached.lock(), context.state.lock());
            WorkerHealth { is_attached, capacity: state.ledger().capacity(), used: state.used() }
        }
    }

    /// Works until it is drained or abandoned, or the coordinator refuses it for good. Its gRPC services run on the
    /// runtime `transfers`.
    pub(crate) async fn run(self, transfers: Handle, drain_trigger: DrainTrigger) -> Result<()> {
        let _ranks_end_with_it = self.hosting.stop_on_drop();
        let shards = transfer::Shards::new(Arc::clone(&self.context), self.server.clone());
        let routes =
            Routes::new(TransferServiceServer::new(transfer::Transfers::new(Arc::clone(&self.context))))
                .add_service(RankServiceServer::from_arc(Arc::clone(&self.hosting)))
                .add_service(ShardServiceServer::new(shards).max_decoding_message_size(MESSAGE_BYTES_MAX));
        let services = [rank_service_server::SERVICE_NAME, transfer_service_server::SERVICE_NAME];
        let phase = self.context.phase.subscribe();
        let (context, authorizer) = (Arc::clone(&self.context), self.context.authorizer.clone());
        let lend = move |owner, bytes| {
            Ok(Box::new(UnplannedClaim::new(&context, owner, Unplanned::Calls, bytes)?) as Overdraft)
        };
        let memory = CallBudget {
            budget: Budget::of_worker(CALL_BYTES, Box::new(lend)),
            stream_cost: |_| STREAM_COST,
        };
        let serve = async move {
            server::serve(self.listener, routes, &services, Window::Wide, authorizer, memory, phase).await
        };
        let mut server = AbortOnDropHandle::new(transfers.spawn(serve));
        let show_drain = async {
            drain_trigger.requested.cancelled().await;
            self.context.phase.send_replace(ServerPhase::Draining);
            drain_trigger.abandoned.cancelled().await;
        };
        let outcome = tokio::select! {
            ended = &mut server => {
                return Err(ended.ok().and_then(Result::err).unwrap_or_else(|| error!(Io, "the gRPC server stopped")));
            }
            ended = stay_attached(&self.context, &self.hosting, &self.server, self.hello, &drain_trigger) => ended,
            _ = drain_trigger.abandoned.run_until_cancelled(show_drain) => Ok(()),
        };
        self.context.phase.send_replace(ServerPhase::Stopping);
        drop(server.await);
        outcome
    }
}

/// Whether a worker that is refused should give up. One that has been in the pool holds data, and its
/// credentials may only be in the middle of a rotation, so it keeps trying.
fn is_final(refusal: ErrorKind, has_joined: bool) -> bool {
    match refusal {
        ErrorKind::InvalidArgument | ErrorKind::FailedPrecondition => true,
        ErrorKind::Unauthenticated | ErrorKind::PermissionDenied => !has_joined,
        _ => false,
    }
}

/// Connects to the coordinator again and again, until the worker is drained or refused for good.
async fn stay_attached(
    context: &Arc<WorkerContext>,
    hosting: &Arc<Hosting>,
    server: &Address,
    mut hello: pool::Hello,
    drain_trigger: &DrainTrigger,
) -> Result<()> {
    let mut backoff = Backoff::default();
    let mut last_failure = None;
    loop {
        let attach = async {
            if let Some(error) = &last_failure {
                backoff.wait(error).await;
            }
            Attachment::open(Arc::clone(context), Arc::clone(hosting), server, hello.clone()).await
        };
        // A worker that is told to drain while it has no coordinator can leave at once if it holds nothing.
        let has_nothing_to_hand_over = async {
            drain_trigger.requested.cancelled().await;
            context.state.lock().is_vacant()
        };
        let attached = tokio::select! {
            attached = attach => attached,
            true = has_nothing_to_hand_over => return Ok(()),
        };
        last_failure = Some(match attached {
            Ok(attachment) => {
                tracing::info!("joined {server} as worker {}", Quoted(&attachment.welcome.name));
                hello.incarnation.clone_from(&attachment.welcome.incarnation);
                backoff = Backoff::default();
                *context.is_attached.lock() = Some(true);
                let ended = attachment.serve(drain_trigger).await;
                *context.is_attached.lock() = Some(false);
                let Err(error) = ended else { break };
                if !drain_trigger.requested.is_cancelled() {
                    context.phase.send_replace(ServerPhase::Serving);
                }
                if matches!(error.kind(), ErrorKind::Unauthenticated | ErrorKind::PermissionDenied) {
                    // Hosted ranks outlast a lost coordinator. But this worker's credentials were revoked, and through
                    // its ranks it would go on getting tensors from their clients and their peers.
                    for seat in hosting.announce().seats {
                        hosting.dismiss(seat.seat.parse()?, false);
                    }
                }
                error.context("lost the coordinator")
            }
            Err(error) if is_final(error.kind(), context.is_attached.lock().is_some()) => {
                return Err(error.context(format_args!("this worker cannot join {server}")));
            }
            Err(error) => error,
        });
    }
    drop(tokio::time::timeout(RANKS_DRAIN_TIMEOUT, hosting.drain()).await);
    Ok(())
}
