//! `crossrep drain`.

use std::time::Duration;

use super::serve::duration;
use crate::error::Result;
use crate::rpc::connect::Address;
use crate::rpc::duration::encode;
use crate::rpc::proto::v1::{self, cluster_service_client::ClusterServiceClient};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The worker's name, as status shows it
    worker: String,
    /// The coordinator
    #[arg(long, env = "CROSSREP_SERVER", value_name = "URL", default_value = "http://127.0.0.1:7420")]
    server: Address,
    /// How long its hosted ranks may stay. Then their groups break, and can re-form
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = grace)]
    grace: Duration,
    /// When to give up, and leave the worker in the pool
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    #[arg(value_parser = |text: &str| duration(text, Duration::from_millis(1)))]
    timeout: Duration,
}

/// Durations on the wire are more than zero.
pub(super) fn grace(text: &str) -> Result<Duration> {
    Ok(duration(text, Duration::ZERO)?.max(Duration::from_nanos(1)))
}

pub(super) fn run(Args { worker, server, grace, timeout }: Args) -> Result<()> {
    super::block_on(async {
        let request =
            v1::DrainWorkerRequest { worker, grace: Some(encode(grace)), timeout: Some(encode(timeout)) };
        ClusterServiceClient::new(server.connect().await?).drain_worker(request).await?;
        Ok(())
    })
}
