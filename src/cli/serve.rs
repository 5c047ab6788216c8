//! `crossrep serve`: runs a coordinator, with workers inside the same process, until a signal stops it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::flags::{duration, socket_address};
use super::kubernetes::{self, KubernetesArgs};
use super::monitoring::{self, MonitoringArgs};
use super::offer::OfferArgs;
use super::security::ServerArgs;
use super::sharing::SharingArgs;
use super::signals::StopSignals;
use crate::cluster::coordinator::{Coordinator, CoordinatorOptions};
use crate::cluster::store::Store;
use crate::error::Result;
use crate::security::Owner;
use crate::wire::proto::v1;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The address to listen on. Port 0 picks a free one
    #[arg(long, env = "CROSSREP_LISTEN", value_name = "HOST:PORT", default_value = "127.0.0.1:7420")]
    #[arg(value_parser = socket_address)]
    listen: SocketAddr,
    /// How many workers to run inside this process
    #[arg(long, env = "CROSSREP_WORKERS", value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(..=256))]
    workers: u16,
    /// How long a worker may be silent before it is dropped from the pool
    #[arg(long, env = "CROSSREP_HEARTBEAT_TIMEOUT", value_name = "DURATION", default_value = "5s")]
    #[arg(value_parser = |text: &str| duration(text, Duration::from_millis(100)))]
    heartbeat_timeout: Duration,
    /// For this long after the start, work that does not fit the pool waits for more workers
    #[arg(long, env = "CROSSREP_WARM_UP", value_name = "DURATION", default_value = "5s")]
    #[arg(value_parser = |text: &str| duration(text, Duration::ZERO))]
    warm_up: Duration,
    /// Where names and background runs are durable: a folder, or a URL that starts with s3://, gs:// or az://
    /// [default: they are only in memory]
    #[arg(long, env = "CROSSREP_STORE", value_name = "URL")]
    store: Option<String>,
    #[command(flatten)]
    sharing: SharingArgs,
    #[command(flatten)]
    monitoring: MonitoringArgs,
    #[command(flatten, next_help_heading = "Each worker inside")]
    offer: OfferArgs,
    #[command(flatten)]
    security: ServerArgs,
    #[command(flatten, next_help_heading = "In Kubernetes")]
    kubernetes: KubernetesArgs,
}

type HealthReader = dyn Fn() -> (v1::GetStatusResponse, Duration) + Send + Sync;

/// Starts coordinators, and shows the present one to probes and metrics. A standby has none.
pub(super) struct Service {
    options: CoordinatorOptions,
    /// Cancelled by a signal.
    pub(super) stop: CancellationToken,
    is_ready: AtomicBool,
    health: Mutex<Option<Weak<HealthReader>>>,
}

impl Service {
    /// Makes the readiness probe succeed from now on.
    pub(super) fn note_ready(&self) {
        self.is_ready.store(true, Relaxed);
    }

    /// Runs a coordinator, with its `duties` beside it, until it fails or a signal comes.
    pub(super) async fn serve<F: Future<Output = Infallible>>(
        &self,
        duties: impl FnOnce(&Coordinator) -> F,
    ) -> Result<()> {
        let Some(started) = self.stop.run_until_cancelled(Coordinator::start(self.options.clone())).await
        else {
            return Ok(());
        };
        let mut coordinator = started?;
        let health: Arc<HealthReader> = Arc::new(coordinator.health_reader());
        *self.health.lock() = Some(Arc::downgrade(&health));
        self.note_ready();
        tracing::info!("listening on {}", coordinator.bound());
        let duties = duties(&coordinator);
        tokio::select! {
            failure = coordinator.failure() => return Err(failure),
            never = duties => match never {},
            () = self.stop.cancelled() => {}
        }
        coordinator.stop().await;
        Ok(())
    }
}

pub(super) fn run(
    Args {
        listen,
        workers,
        heartbeat_timeout,
        warm_up,
        store,
        sharing,
        monitoring,
        offer,
        security,
        kubernetes,
    }: Args,
) -> Result<()> {
    let authorizer = security.authorizer(None)?;
    let tls = authorizer.tls().cloned();
    let (memory_bytes, caps) = (sharing.coordinator_bytes(workers > 0), sharing.caps()?);
    crate::system::heap::return_memory_promptly();
    for owner in
        sharing.named_owners().filter(|&it| it != Owner::DEFAULT && !authorizer.owners().contains(&it))
    {
        tracing::warn!("owner {owner} has a cap, but no token");
    }
    let workers = vec![offer.for_one_of(workers.into(), memory_bytes); workers.into()];
    let service = Arc::new(Service {
        options: CoordinatorOptions {
            listen,
            authorizer,
            heartbeat_timeout,
            warm_up,
            memory_bytes,
            caps,
            store: store.as_deref().map(Store::open).transpose()?,
            workers,
        },
        stop: CancellationToken::new(),
        is_ready: AtomicBool::new(false),
        health: Mutex::default(),
    });
    super::block_on(async {
        let mut signals = StopSignals::new()?;
        let (probed, scraped) = (Arc::clone(&service), Arc::clone(&service));
        let readiness = move || if probed.is_ready.load(Relaxed) { Ok(()) } else { Err("starting") };
        monitoring.start(tls, readiness, move |metrics, registry| {
            let health = scraped.health.lock().as_ref().and_then(Weak::upgrade);
            let health = health.map(|health| health());
            health.iter().flat_map(|(status, _)| &status.owners).for_each(|it| metrics.add_owner(&it.owner));
            metrics.register_for_coordinator(registry);
            monitoring::of_coordinator(registry, health);
        })?;
        let mut serve = std::pin::pin!(async {
            if kubernetes.are_given() {
                kubernetes::serve(kubernetes, &service).await
            } else {
                service.serve(|_| std::future::pending()).await
            }
        });
        let name = tokio::select! {
            failed = &mut serve => return failed,
            name = signals.next() => name,
        };
        service.stop.cancel();
        serve.await.inspect(|()| tracing::info!("stopped by {name}"))
    })
}
