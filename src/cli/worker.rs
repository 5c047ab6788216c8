//! `crossrep worker`: runs a worker in a coordinator's pool. SIGTERM drains it, and SIGINT stops it at once.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::runtime::Builder;

use super::flags::{duration, grace};
use super::monitoring::{self, MonitoringArgs};
use super::offer::OfferArgs;
use super::security::ServerArgs;
use super::signals::StopSignals;
use crate::cluster::worker::{DrainTrigger, ListenOptions, Worker, WorkerHealth};
use crate::error::{Result, check_name, error, require};
use crate::security::Tls;
use crate::wire::address::{Url, check_host};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The coordinator. The worker waits until it is up, and joins again if it restarts
    #[arg(long, env = "CROSSREP_SERVER", value_name = "URL")]
    server: Url,
    /// A name for status and errors. One that is taken gets a number [default: the host's name]
    #[arg(long, env = "CROSSREP_NAME")]
    #[arg(value_parser = |text: &str| check_name("the name", text).map(|()| text.to_owned()))]
    name: Option<String>,
    #[command(flatten)]
    offer: OfferArgs,
    /// The address to listen on [default: the one that routes to the coordinator, or all with --advertise]
    #[arg(long, env = "CROSSREP_BIND", value_name = "IP")]
    bind: Option<IpAddr>,
    /// The name or address at which others reach this worker [default: the one that it listens on]
    #[arg(long, env = "CROSSREP_ADVERTISE", value_name = "HOST")]
    #[arg(value_parser = |text: &str| check_host(text).map(|()| text.to_owned()))]
    advertise: Option<String>,
    // Not `--port`: Kubernetes sets CROSSREP_PORT wherever there is a Service named crossrep.
    /// The port for uploads and downloads. 0 picks a free one
    #[arg(long, env = "CROSSREP_GRPC_PORT", value_name = "PORT", default_value_t = 0)]
    grpc_port: u16,
    /// The port for collectives with other workers. 0 picks a free one
    #[arg(long, env = "CROSSREP_DATA_PORT", value_name = "PORT", default_value_t = 0)]
    data_port: u16,
    /// After SIGTERM, how long it may take to finish its runs and hand over its buffers
    #[arg(long, env = "CROSSREP_DRAIN_TIMEOUT", value_name = "DURATION", default_value = "25s")]
    #[arg(value_parser = |text: &str| duration(text, Duration::ZERO))]
    drain_timeout: Duration,
    /// After SIGTERM, how long its hosted ranks may stay
    #[arg(long, env = "CROSSREP_DRAIN_GRACE", value_name = "DURATION", default_value = "10s")]
    #[arg(value_parser = grace)]
    drain_grace: Duration,
    #[command(flatten)]
    monitoring: MonitoringArgs,
    #[command(flatten)]
    security: ServerArgs,
}

/// The function that reads a worker's state. It is empty until the worker has been created.
type WorkerHealthCell = Arc<OnceLock<Box<dyn Fn() -> WorkerHealth + Send + Sync>>>;

/// Starts serving probes and metrics, which must answer while the worker still waits for its coordinator.
///
/// The worker is ready once it has joined the pool, until it drains. Losing the coordinator leaves it ready, since it
/// goes on serving its buffers and ranks.
fn monitor(
    args: &MonitoringArgs,
    tls: Option<Tls>,
    drain_trigger: &DrainTrigger,
) -> Result<WorkerHealthCell> {
    let cell = WorkerHealthCell::default();
    let requested = drain_trigger.requested.clone();
    let probed = Arc::clone(&cell);
    let scraped = Arc::clone(&cell);
    let readiness = move || match probed.get().and_then(|health| health().is_attached) {
        _ if requested.is_cancelled() => Err("draining"),
        None => Err("waiting for the coordinator"),
        Some(_) => Ok(()),
    };
    args.start(tls, readiness, move |_, registry| {
        monitoring::of_worker(registry, scraped.get().map(|health| health()))
    })?;
    Ok(cell)
}

pub(super) fn run(args: Args) -> Result<()> {
    let Args {
        server,
        name,
        offer,
        bind,
        advertise,
        grpc_port,
        data_port,
        drain_timeout,
        drain_grace,
        monitoring,
        security,
    } = args;
    let authorizer = security.authorizer(Some(&server.host))?;
    require!(
        server.has_tls.is_none_or(|has_tls| has_tls == authorizer.tls().is_some()),
        "a worker needs --tls-ca, --tls-cert and --tls-key for an https:// coordinator, and none for an http:// one"
    );
    let server = server.with_client_credentials(authorizer.client_credentials.clone())?;
    crate::system::heap::return_memory_promptly();
    let listening = ListenOptions { bind, advertise, transfer_port: grpc_port, data_port };
    let drain_trigger =
        DrainTrigger { grace: drain_grace, timeout: drain_timeout, ..DrainTrigger::default() };
    // Control traffic has a single thread to itself, so that a command need not wake one thread after another.
    let control = Builder::new_current_thread();
    let transfers = super::shared_runtime().enable_all().build()?;
    let work = async {
        let health = monitor(&monitoring, authorizer.tls().cloned(), &drain_trigger)?;
        let bind = Worker::bind(server, name, offer.for_one_of(1, 0), listening, authorizer);
        let bind = drain_trigger.abandoned.run_until_cancelled(bind);
        let Some(Some(worker)) = drain_trigger.requested.run_until_cancelled(bind).await else {
            return Ok(());
        };
        let worker = worker?;
        health.get_or_init(|| Box::new(worker.health_reader()));
        worker.run(transfers.handle().clone(), drain_trigger.clone()).await
    };
    let outcome = super::block_on_runtime(control, async {
        let mut signals = StopSignals::new()?;
        let mut work = std::pin::pin!(work);
        let name = tokio::select! {
            ended = &mut work => return ended.inspect(|()| tracing::info!("drained")),
            name = signals.next() => name,
        };
        let mut outcome = Ok(());
        if name == "SIGTERM" {
            tracing::info!("draining; another signal stops it at once");
            drain_trigger.requested.cancel();
            tokio::select! {
                ended = &mut work => return ended.inspect(|()| tracing::info!("stopped by {name}")),
                () = tokio::time::sleep(drain_timeout) => {
                    outcome = Err(error!(Timeout, "it was not drained within {}", humantime::format_duration(drain_timeout)));
                }
                _ = signals.next() => {}
            }
        }
        drain_trigger.abandoned.cancel();
        outcome.and(work.await).inspect(|()| tracing::info!("stopped by {name}"))
    });
    transfers.shutdown_background();
    outcome
}
