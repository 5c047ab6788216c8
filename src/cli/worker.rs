//! `crossrep worker`, and what `serve` shares with it.

use std::convert::Infallible;
use std::net::IpAddr;

use bytesize::ByteSize;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

use crate::error::{Result, check_name, error};
use crate::rpc::connect::{Address, check_host};
use crate::transport::Transport;
use crate::worker::{Listening, Offer, Worker};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The coordinator. The worker waits until it is up, and joins again if it restarts
    #[arg(long, env = "CROSSREP_SERVER", value_name = "URL")]
    server: Address,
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
}

#[derive(clap::Args)]
pub(super) struct OfferArgs {
    /// How many replicas or ranks it holds at once [default: one for each core, and at least 8]
    #[arg(long, env = "CROSSREP_SLOTS", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    slots: Option<u16>,
    /// The memory for buffers and runs, such as 16GiB [default: what the machine and the cgroup allow]
    #[arg(long, env = "CROSSREP_MEMORY", value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Labels for status to show, with commas between them
    #[arg(long, env = "CROSSREP_LABELS", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    labels: Vec<(String, String)>,
    /// The links to use for collectives with other workers: shm, tcp, or auto for the fastest to each
    #[arg(long, env = "CROSSREP_TRANSPORT", value_name = "KIND", default_value = "auto")]
    transport: Transport,
}

impl OfferArgs {
    /// The offer of each of the workers in this process, which share its memory.
    pub(super) fn for_one_of(self, workers: u64) -> Offer {
        let whole = Offer::default();
        Offer {
            slots: self.slots.map_or(whole.slots, usize::from),
            memory_bytes: self.memory.map_or(whole.memory_bytes / workers.max(1), |size| size.as_u64()),
            labels: self.labels.into_iter().collect(),
            transport: self.transport,
        }
    }
}

fn label(text: &str) -> Result<(String, String)> {
    let pair = text.split_once('=').map(|(key, value)| (key.trim(), value.trim()));
    let (key, value) =
        pair.filter(|(key, _)| !key.is_empty()).ok_or_else(|| error!(InvalidArgument, "write KEY=VALUE"))?;
    check_name("the key", key)?;
    check_name("the value", value)?;
    Ok((key.to_owned(), value.to_owned()))
}

pub(super) fn run(Args { server, name, offer, bind, advertise, grpc_port, data_port }: Args) -> Result<()> {
    let listening = Listening { bind, advertise, transfer_port: grpc_port, data_port };
    // Control traffic has a thread to itself, which saves each command the wake-ups among a pool's threads.
    let (control, transfers) =
        (Builder::new_current_thread(), Builder::new_multi_thread().enable_all().build()?);
    let work = async {
        let worker = Worker::bind(server, name, offer.for_one_of(1), listening).await?;
        Err(worker.run(transfers.handle().clone()).await)
    };
    let outcome = super::block_on_runtime(control, until_signalled(work));
    transfers.shutdown_background();
    outcome
}

/// Runs a server until it fails, or until SIGINT or SIGTERM, which is a success.
pub(super) async fn until_signalled(server: impl Future<Output = Result<Infallible>>) -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let name = tokio::select! {
        Err(error) = server => return Err(error),
        _ = interrupt.recv() => "SIGINT",
        _ = terminate.recv() => "SIGTERM",
    };
    tracing::info!("stopped by {name}");
    Ok(())
}
