//! The connection to a cluster, and one call's use of it.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::callbacks::CallbackHandler;
use super::cluster::Cluster;
use super::leases::Leases;
use super::progress::TransferProgress;
use super::routes::Routes;
use crate::cluster::coordinator::{Coordinator, CoordinatorOptions};
use crate::cluster::services::buffer_service_client::BufferServiceClient;
use crate::cluster::services::program_service_client::ProgramServiceClient;
use crate::collective::groups::DEVICES_MAX;
use crate::error::{Error, ErrorKind, Result};
use crate::security::{Authorizer, Credentials};
use crate::wire::backoff::Backoff;
use crate::wire::proto::v1;
use crate::wire::tuning::REQUEST_BYTES_MAX;
use crate::wire::{GrpcChannel, is_from_crossrep, is_too_large_for_proxy};

/// How long a call waits for a coordinator that has gone away.
const COORDINATOR_WAIT_MAX: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often a call is repeated. With their back-off, the repeats take longer than the coordinator does to drop a silent
/// worker.
const REPEATS_MAX: u32 = 10;
const FIRST_DELAY: Duration = Duration::from_millis(25);
const DELAY_MAX: Duration = Duration::from_secs(2);

/// A call that breaks after this long was cut short on its way, if the coordinator then answers within the second time.
const LONG_CALL_TIME: Duration = Duration::from_millis(200);
const ANSWER_TIME_MAX: Duration = Duration::from_secs(1);

/// Receives the description of a run.
pub(crate) type Recording = Arc<OnceLock<v1::Run>>;

/// What a client asks of its runs and buffers. The `with_` methods of `Client` describe the fields.
#[derive(Clone, Debug, Default)]
pub(super) struct RunOptions {
    pub(super) retries: Option<u32>,
    pub(super) copies: u32,
    pub(super) selector: HashMap<String, String>,
    pub(super) waits_for_pool: bool,
    pub(super) priority: i32,
    pub(super) stall_timeout: Option<Duration>,
    pub(super) callbacks: CallbackHandler,
    /// The leased devices on which runs and buffers go.
    pub(super) leased_devices: Option<v1::LeasedDevices>,
    /// Where to put the description of a run that has succeeded, with its timelines.
    pub(super) recording: Option<Recording>,
}

/// A client's channel to the coordinator, its routes to the workers, and what it holds there.
pub(super) struct ClusterConnection {
    pub(super) coordinator: GrpcChannel,
    pub(super) routes: Arc<Routes>,
    pub(super) leases: Arc<Leases>,
    /// The cluster itself, if it runs inside this process.
    _local: Option<Coordinator>,
}

impl ClusterConnection {
    /// Connects, after starting the cluster if it is local, and starts the tasks that keep the leases.
    pub(super) async fn open(cluster: Cluster) -> Result<Self> {
        let credentials = Credentials::or_from_env(cluster.credentials)?;
        let (server, local) = match cluster.server {
            Some(url) => (url.with(&credentials, false)?.naming_owner(cluster.acts_for), None),
            None => {
                let authorizer = Authorizer::without_credentials(credentials.is_insecure);
                // A slot costs nothing until a device runs in it, so every program fits.
                let local = Coordinator::start(CoordinatorOptions {
                    authorizer,
                    ..CoordinatorOptions::local(DEVICES_MAX)
                })
                .await?;
                (local.address(), Some(local))
            }
        };
        let coordinator = server.connect().await?;
        let leases = Arc::new(Leases::new(coordinator.clone()));
        tokio::spawn(Arc::clone(&leases).keep_releasing());
        tokio::spawn(Arc::clone(&leases).keep_renewing());
        let routes = Arc::new(Routes::new(server, coordinator.clone(), cluster.relay_only));
        Ok(Self { coordinator, routes, leases, _local: local })
    }
}

/// One call of a `Client`'s method, on the client's runtime. Its steps are in `execution` and `transfer`.
#[derive(Clone)]
pub(super) struct ClientCall {
    pub(super) connection: Arc<ClusterConnection>,
    pub(super) deadline: Option<Instant>,
    pub(super) options: RunOptions,
    pub(super) progress: Arc<TransferProgress>,
}

impl ClientCall {
    /// Repeats `attempt` while it fails because the coordinator or a worker is unavailable. Before each repeat it backs
    /// off, and waits until the coordinator answers.
    ///
    /// It also repeats one that has shown a proxy to limit a call's size, since the next attempt then sends less inline.
    pub(super) async fn retry_while_unavailable<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let mut repeats = 0;
        let mut backoff = Backoff::new(FIRST_DELAY, DELAY_MAX);
        loop {
            let knew_limit = self.connection.coordinator.limits_call_size();
            let has_learnt_limit = || !knew_limit && self.connection.coordinator.limits_call_size();
            let failure = match attempt().await {
                Err(error) if is_too_large_for_proxy(&error) && has_learnt_limit() => error,
                Err(error) if error.kind() == ErrorKind::Unavailable && repeats < REPEATS_MAX => error,
                outcome => return outcome,
            };
            tracing::debug!("trying again: {failure}");
            let deadline = Instant::now() + COORDINATOR_WAIT_MAX;
            let deadline = self.deadline.map_or(deadline, |own| own.min(deadline));
            let coordinator_is_back = async {
                tokio::time::sleep(backoff.next_delay()).await;
                while !self.reaches_coordinator().await {
                    tokio::time::sleep(POLL_INTERVAL).await;
                }
            };
            tokio::time::timeout_at(deadline.into(), coordinator_is_back).await.map_err(|_| failure)?;
            repeats += 1;
        }
    }

    /// Repeats a long `Execute` at once whenever a proxy's time limit or a reset ends it, however often that happens. The
    /// repeat takes over the run, so no work is lost.
    pub(super) async fn repeat_while_cut_short<T, F: Future<Output = Result<T, tonic::Status>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        loop {
            let started = Instant::now();
            let status = match attempt().await {
                Ok(answer) => return Ok(answer),
                Err(status) => status,
            };
            let is_cut_short = !is_from_crossrep(&status) && started.elapsed() >= LONG_CALL_TIME;
            let error = Error::from(status);
            if !is_cut_short || !matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Timeout) {
                return Err(error);
            }
            if tokio::time::timeout(ANSWER_TIME_MAX, self.reaches_coordinator()).await != Ok(true) {
                return Err(error);
            }
        }
    }

    /// A proxy need not route health checks, so this asks about a run that does not exist.
    async fn reaches_coordinator(&self) -> bool {
        let answer = self.programs().get_run(v1::GetRunRequest::default()).await;
        answer.is_err_and(|refusal| is_from_crossrep(&refusal))
    }

    pub(super) fn buffers(&self) -> BufferServiceClient<GrpcChannel> {
        BufferServiceClient::new(self.connection.coordinator.clone())
    }

    /// It accepts large answers, because the description of a program with many parameters can pass gRPC's default
    /// limit.
    pub(super) fn programs(&self) -> ProgramServiceClient<GrpcChannel> {
        ProgramServiceClient::new(self.connection.coordinator.clone())
            .max_decoding_message_size(REQUEST_BYTES_MAX)
    }
}
