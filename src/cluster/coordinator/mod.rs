//! The coordinator: it knows the workers, checks programs, and decides what runs where.
//!
//! A request comes in at a `service`, is checked by `request`, and goes through the `driver` to the `state`
//! machine, which makes all decisions about the pool. `groups` is apart from that: it introduces the ranks of
//! a group to each other. `names` keeps published tensors, and `background` the runs that use those or the store.

mod attachments;
mod background;
mod compile;
mod digest;
mod driver;
mod groups;
mod names;
mod offload;
mod protocol;
mod request;
mod service;
mod state;

use std::convert::Infallible;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use tokio::sync::watch;
use tokio::task::JoinSet;

use self::background::Background;
use self::driver::PoolDriver;
use self::groups::Groups;
use self::names::Catalog;
use self::offload::Offload;
use self::service::Parts;
#[cfg(feature = "cli")]
pub(crate) use self::state::Cap;
pub(crate) use self::state::Caps;
use self::state::{PoolSettings, PoolState, REGROUP_TIME};
use super::budget::Budget;
use super::server::metering::CallBudget;
use super::server::{self, ServerPhase};
use super::store::Store;
use super::worker::{DrainTrigger, ListenOptions, Offer, Worker};
use crate::cluster::model::id::CoordinatorId;
use crate::error::{Error, Result, error};
use crate::security::{Authorizer, Caller, ClientCredentials};
use crate::system::{limits, net};
use crate::wire::address::Address;
use crate::wire::backoff::Backoff;
use crate::wire::heartbeats::HeartbeatTimeout;
use crate::wire::proto::v1;
use crate::wire::tuning::Window;

/// What the process takes outside its budget: its code, threads and workers' attachments.
const OVERHEAD_BYTES: u64 = 64 << 20;
/// How often the owners are read again from the token file.
const OWNERS_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// How to start a coordinator.
#[derive(Clone)]
pub(crate) struct CoordinatorOptions {
    pub(crate) listen: SocketAddr,
    /// Decides who may call it.
    pub(crate) authorizer: Authorizer,
    /// How long a worker or a rank may be silent.
    pub(crate) heartbeat_timeout: Duration,
    /// For this long after the start, what does not fit the pool waits for more workers.
    pub(crate) warm_up: Duration,
    /// The memory that it must stay within, apart from its workers.
    pub(crate) memory_bytes: u64,
    pub(crate) caps: Caps,
    /// Where names and background runs are durable.
    pub(crate) store: Option<Store>,
    /// The workers to start inside this process.
    pub(crate) workers: Vec<Offer>,
}

impl CoordinatorOptions {
    /// A cluster for this process alone: on loopback, with one worker that has `slots`.
    pub(crate) fn local(slots: usize) -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            authorizer: Authorizer::default(),
            // The worker can fall silent only together with the coordinator, as when the process is suspended. So
            // it must never be dropped for that.
            heartbeat_timeout: Duration::from_secs(7 * 24 * 3600),
            warm_up: Duration::ZERO,
            memory_bytes: limits::memory_bytes(),
            caps: Caps::default(),
            store: None,
            workers: vec![Offer { slots, ..Offer::default() }],
        }
    }
}

/// What decides whether a pool can shrink, and by which workers.
#[cfg(feature = "kubernetes")]
pub(crate) struct PoolHoldings {
    /// Each worker's name, and the memory that its buffers and hosted ranks take.
    pub(crate) workers: Vec<(String, u64)>,
    /// Set if the workers that stay cannot take the buffers of those that exit.
    pub(crate) workers_needed: Option<usize>,
}

/// A running coordinator. Dropping it stops it, and the workers inside it.
pub(crate) struct Coordinator {
    bound: SocketAddr,
    /// The credentials with which this process calls it.
    client_credentials: ClientCredentials,
    driver: Arc<PoolDriver>,
    pub(crate) groups: Groups,
    phase: watch::Sender<ServerPhase>,
    /// The timers, the gRPC server and the workers inside it. None of them ends unless it fails.
    tasks: JoinSet<Error>,
}

impl Coordinator {
    /// Returns once it serves, and the workers inside it have joined.
    pub(crate) async fn start(options: CoordinatorOptions) -> Result<Self> {
        let CoordinatorOptions {
            listen,
            authorizer,
            heartbeat_timeout,
            warm_up,
            memory_bytes,
            caps,
            store,
            workers,
        } = options;
        authorizer.check_exposure(listen.ip())?;
        let listener = net::listen(listen)?;
        // The rest also has to cover the allocator's slack, and what is taken before it is counted.
        let budget =
            Budget::of_coordinator(memory_bytes - (OVERHEAD_BYTES + memory_bytes / 8).min(memory_bytes / 2));
        let settings = PoolSettings {
            calendar: (Instant::now(), UNIX_EPOCH.elapsed().unwrap_or_default()),
            budget: budget.clone(),
            caps,
            has_store: store.is_some(),
            incarnation: CoordinatorId::random(),
            heartbeat_timeout: HeartbeatTimeout(heartbeat_timeout),
            warm_up,
        };
        let driver = Arc::new(PoolDriver::new(PoolState::new(Instant::now(), settings)));
        let groups = Groups::new(heartbeat_timeout, warm_up.min(REGROUP_TIME));
        let mut coordinator = Self {
            bound: listener.local_addr()?,
            client_credentials: authorizer.client_credentials.clone(),
            driver: Arc::clone(&driver),
            groups,
            phase: watch::Sender::new(ServerPhase::Serving),
            tasks: JoinSet::new(),
        };

        let offload = Arc::new(Offload::new(budget.clone()));
        let catalog = Arc::new(Catalog::new(Arc::clone(&driver), budget.clone(), store));
        let background =
            Arc::new(Background::new(Arc::clone(&driver), Arc::clone(&offload), Arc::clone(&catalog)));
        let parts = Parts {
            driver: Arc::clone(&driver),
            groups: coordinator.groups.clone(),
            offload,
            catalog,
            background,
        };
        let routes = service::routes(parts.clone(), coordinator.address());
        coordinator.tasks.spawn(async move { match keep_names(&parts, warm_up.min(REGROUP_TIME)).await {} });
        let clock = Arc::clone(&driver);
        coordinator.tasks.spawn(async move { match clock.keep_time().await {} });
        let (told, tokens) = (Arc::clone(&driver), authorizer.clone());
        driver.with(|state, now| state.set_owners(now, tokens.owners()));
        coordinator.tasks.spawn(async move {
            loop {
                tokio::time::sleep(OWNERS_POLL_INTERVAL).await;
                let owners = tokens.owners();
                told.with(|state, now| state.set_owners(now, owners));
            }
        });
        let serve = server::serve(
            listener,
            routes,
            &service::PUBLIC,
            Window::Narrow,
            authorizer.clone(),
            CallBudget { budget, stream_cost: service::stream_cost },
            coordinator.phase.subscribe(),
        );
        coordinator.tasks.spawn(async move {
            let ended = serve.await;
            ended.err().unwrap_or_else(|| error!(Io, "the gRPC server stopped"))
        });

        let count = workers.len();
        for (index, offer) in workers.into_iter().enumerate() {
            // They listen where the coordinator does, so whoever reaches it reaches them at the same host.
            let listening = ListenOptions {
                bind: Some(listen.ip()),
                advertise: Some(String::new()),
                ..ListenOptions::default()
            };
            let worker = Worker::bind(
                coordinator.address(),
                Some(format!("local-{index}")),
                offer,
                listening,
                authorizer.clone(),
            )
            .await?;
            coordinator.tasks.spawn(async move {
                match worker.run(tokio::runtime::Handle::current(), DrainTrigger::default()).await {
                    Ok(()) => std::future::pending().await,
                    Err(error) => error,
                }
            });
        }
        loop {
            let joined = driver.worker_joined.notified();
            if driver.with(|state, _| state.worker_count()) >= count {
                return Ok(coordinator);
            }
            tokio::select! {
                () = joined => {}
                error = coordinator.failure() => return Err(error),
            }
        }
    }

    /// The address that it listens on, with the port that the system chose.
    pub(crate) fn bound(&self) -> Address {
        Address {
            host: self.bound.ip().to_string(),
            port: self.bound.port(),
            name: None,
            client_credentials: self.client_credentials.clone(),
        }
    }

    /// Where this host reaches it.
    pub(crate) fn address(&self) -> Address {
        self.bound().at(match self.bound {
            SocketAddr::V4(any) if any.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, any.port()).into(),
            SocketAddr::V6(any) if any.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, any.port()).into(),
            specific => specific,
        })
    }

    /// Returns a function that reads the current status and the longest wait in a queue, for metrics.
    #[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "only the command uses it"))]
    pub(crate) fn health_reader(
        &self,
    ) -> impl Fn() -> (v1::GetStatusResponse, Duration) + Send + Sync + use<> {
        let (driver, groups) = (Arc::clone(&self.driver), self.groups.clone());
        move || {
            (
                service::status(&driver, &groups, Caller::OPERATOR),
                driver.with(|state, now| state.longest_queued(now)),
            )
        }
    }

    /// Returns a function that reads what the workers hold.
    #[cfg(feature = "kubernetes")]
    pub(crate) fn holdings_reader(&self) -> impl Fn() -> PoolHoldings + use<> {
        let driver = Arc::clone(&self.driver);
        move || {
            driver.with(|state, _| PoolHoldings {
                workers: state.held_bytes(),
                workers_needed: state.workers_needed(),
            })
        }
    }

    /// Stops, after telling its connections so.
    #[cfg(feature = "cli")]
    pub(crate) async fn stop(mut self) {
        self.phase.send_replace(ServerPhase::Stopping);
        self.driver.shut_down();
        self.failure().await;
    }

    /// Waits for a fault that it cannot carry on from.
    pub(crate) async fn failure(&mut self) -> Error {
        match self.tasks.join_next().await {
            Some(Ok(error)) => error,
            Some(Err(cause)) => error!(Internal, "the coordinator failed: {cause}"),
            None => std::future::pending().await,
        }
    }
}

/// Finds the names and the runs that an earlier coordinator has left, and then looks after the names.
async fn keep_names(Parts { catalog, background, .. }: &Parts, regroup_time: Duration) -> Infallible {
    match catalog.store() {
        Some(store) => {
            let read = async || background.resume(store, &catalog.read_store(store).await?).await;
            let mut backoff = Backoff::default();
            while let Err(cause) = read().await {
                let cause = cause.context("cannot read the store");
                catalog.declare(Err(cause.clone()));
                backoff.wait(&cause).await;
            }
            catalog.prune_all();
        }
        None => catalog.read_pool(regroup_time).await,
    }
    catalog.declare(Ok(()));
    tokio::select! {
        never = catalog.keep_up() => never,
        never = catalog.watch_bucket() => never,
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        // The driver stops first. Otherwise it would see the workers inside it stop, and report them as lost.
        self.driver.shut_down();
        self.tasks.abort_all();
    }
}
