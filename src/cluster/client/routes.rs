//! The route by which shards travel to and from each worker: directly if it can be reached, and else through the
//! coordinator.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::cluster::model::id::BufferId;
use crate::cluster::services::buffer_service_client::BufferServiceClient;
use crate::cluster::transfer::connections::{Connections, if_it_serves_transfers};
use crate::cluster::transfer::{RemoteShard, is_server_busy};
use crate::error::{Error, ErrorKind, Quoted, Result, error};
use crate::system::distance::Distance;
use crate::wire::GrpcChannel;
use crate::wire::address::Address;
use crate::wire::backoff::Backoff;
use crate::wire::proto::v1;

/// How long a worker has to answer. A firewall that drops packets costs this much, once for each worker and
/// [`ROUTE_AGE_MAX`].
const CONNECT_WAIT_MAX: Duration = Duration::from_secs(1);
/// The same for the workers of a far coordinator. Under TLS, the answer takes four round trips.
const FAR_CONNECT_WAIT_MAX: Duration = Duration::from_secs(3);
/// How often a direct transfer asks the coordinator whether its worker is still there.
const LOSS_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// After this long, a worker that did not answer is tried anew, and connections that were not used are closed.
const ROUTE_AGE_MAX: Duration = Duration::from_secs(300);
/// How often a transfer is repeated while a server has no memory for it.
const BUSY_REPEATS_MAX: u32 = 10;
const BUSY_FIRST_DELAY: Duration = Duration::from_millis(200);
const BUSY_DELAY_MAX: Duration = Duration::from_secs(4);

/// Whether one worker can be reached directly.
struct DirectRoute {
    /// When it was made, or when its connections were last used.
    renewed: Instant,
    /// Filled by the first transfer that needs it: the connections to the worker, or none if it did not answer.
    connections: Arc<OnceCell<Option<Connections>>>,
}

/// What a client has found out about reaching the workers.
pub(super) struct Routes {
    server: Address,
    coordinator: GrpcChannel,
    /// The connections to the coordinator, of which `coordinator` is the first.
    relay: Connections,
    relay_only: bool,
    /// By the worker's address.
    direct: Mutex<HashMap<String, DirectRoute>>,
}

impl Routes {
    pub(super) fn new(server: Address, coordinator: GrpcChannel, relay_only: bool) -> Self {
        let relay = Connections::new(coordinator.clone());
        Self { server, coordinator, relay, relay_only, direct: Mutex::default() }
    }

    pub(super) fn is_coordinator_far(&self) -> bool {
        self.coordinator.distance() == Some(Distance::Far)
    }

    /// Runs `transfer` on the connections to the worker that holds the shard, or on the coordinator's if that worker
    /// cannot be reached.
    pub(super) async fn transfer<T, F: Future<Output = Result<T>>>(
        &self,
        buffer: BufferId,
        index: usize,
        shard: &v1::Shard,
        transfer: impl Fn(Connections, RemoteShard) -> F,
    ) -> Result<T> {
        let allows_parallel = shard.holders.iter().all(|holder| holder.supports_parallel_transfers);
        let remote =
            RemoteShard { buffer, index, allows_parallel: allows_parallel && !shard.holders.is_empty() };
        let holder = shard.holders.first().filter(|_| !self.relay_only);
        if let Some(holder) = holder
            && let Ok(address) = self.server.of_worker(&holder.host, holder.port)
            && let Some(worker) =
                self.direct_route(&address).get_or_init(|| self.connect_directly(&address)).await
        {
            let outcome = tokio::select! {
                outcome = transfer(worker.clone(), remote) => outcome,
                () = self.until_shard_is_lost(buffer, index, holder) => Err(error!(Unavailable, "the coordinator has lost it")),
            };
            match outcome {
                // Seen from here, the address may belong to a worker of another cluster.
                Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::NotFound) => {
                    tracing::debug!(
                        "a transfer with {address} failed, and goes through the coordinator: {error}"
                    );
                    self.direct.lock().remove(&address.to_string());
                }
                // The transfer is repeated below, until there is room.
                Err(error) if is_server_busy(&error) => tracing::debug!("{address} is busy: {error}"),
                outcome => {
                    let blame =
                        |error: Error| error.context(format_args!("worker {}", Quoted(&holder.worker)));
                    return outcome.map_err(blame);
                }
            }
        }
        let mut outcome = transfer(self.relay.clone(), remote).await;
        let mut backoff = Backoff::new(BUSY_FIRST_DELAY, BUSY_DELAY_MAX);
        for _ in 0..BUSY_REPEATS_MAX {
            if !outcome.as_ref().is_err_and(is_server_busy) {
                break;
            }
            tokio::time::sleep(backoff.next_delay()).await;
            // One call takes less of the relay's room than several.
            outcome = transfer(self.relay.clone(), RemoteShard { allows_parallel: false, ..remote }).await;
        }
        outcome
    }

    /// Returns once the coordinator says that `holder` no longer has the shard. It notices a frozen worker sooner than
    /// a connection does.
    async fn until_shard_is_lost(&self, buffer: BufferId, index: usize, holder: &v1::shard::Holder) {
        let mut buffers = BufferServiceClient::new(self.coordinator.clone());
        loop {
            tokio::time::sleep(LOSS_POLL_INTERVAL).await;
            let answer = buffers.get_buffer(v1::GetBufferRequest { buffer: buffer.to_string() }).await;
            let shards = answer.ok().and_then(|it| it.into_inner().buffer).unwrap_or_default().shards;
            let is_same = |it: &v1::shard::Holder| {
                (&it.worker, &it.host, it.port) == (&holder.worker, &holder.host, holder.port)
            };
            if shards.get(index).is_some_and(|shard| !shard.holders.iter().any(is_same)) {
                return;
            }
        }
    }

    /// The cell that holds the connections to a worker. It is empty if the worker has not been tried lately.
    fn direct_route(&self, address: &Address) -> Arc<OnceCell<Option<Connections>>> {
        let mut routes = self.direct.lock();
        routes.retain(|_, route| route.renewed.elapsed() < ROUTE_AGE_MAX);
        let untried = || DirectRoute { renewed: Instant::now(), connections: Arc::default() };
        let route = routes.entry(address.to_string()).or_insert_with(untried);
        if let Some(Some(_)) = route.connections.get() {
            route.renewed = Instant::now();
        }
        Arc::clone(&route.connections)
    }

    /// Connects to a worker, and checks that it is one.
    async fn connect_directly(&self, address: &Address) -> Option<Connections> {
        let ask = async { if_it_serves_transfers(address.connect().await.ok()?).await };
        let wait_max = if self.is_coordinator_far() { FAR_CONNECT_WAIT_MAX } else { CONNECT_WAIT_MAX };
        let channel = tokio::time::timeout(wait_max, ask).await.ok().flatten();
        match channel {
            Some(_) => tracing::debug!("tensors go straight to the worker at {address}"),
            None => {
                tracing::debug!(
                    "the worker at {address} does not answer, so tensors go through the coordinator"
                )
            }
        }
        channel.map(Connections::new)
    }
}
