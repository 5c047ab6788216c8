//! `ClusterService`, which shows the cluster's status and drains workers.

use std::time::Duration;

use tonic::{Request, Response};

use super::{RpcResult, Services};
use crate::cluster::coordinator::attachments::AttachmentKey;
use crate::cluster::coordinator::driver::PoolDriver;
use crate::cluster::coordinator::groups::Groups;
use crate::cluster::server::call::caller_of;
use crate::cluster::services::cluster_service_server::ClusterService;
use crate::error::{ErrorKind, Quoted, error};
use crate::security::Caller;
use crate::wire::duration;
use crate::wire::proto::v1;

const DEFAULT_GRACE: Duration = Duration::from_secs(10);
const DEFAULT_DRAIN_TIMEOUT: Duration = Duration::from_secs(600);

/// Puts a worker back to work when the call that drains it ends, unless the worker has left by then.
struct WithdrawOnDrop<'a> {
    driver: &'a PoolDriver,
    key: AttachmentKey,
}

impl Drop for WithdrawOnDrop<'_> {
    fn drop(&mut self) {
        let worker = self.key.worker;
        self.driver.with_worker(self.key, |state, _, now| state.withdraw_drain(now, worker));
    }
}

pub(in crate::cluster::coordinator) fn status(
    driver: &PoolDriver,
    groups: &Groups,
    caller: Caller,
) -> v1::GetStatusResponse {
    let groups = groups.describe(caller);
    driver.with(|state, now| v1::GetStatusResponse {
        workers: state.describe_workers(caller),
        runs: state.describe_recent_runs(now, caller),
        groups,
        version: env!("CARGO_PKG_VERSION").to_owned(),
        buffers_short_of_copies: state.buffers_short_of_copies(caller) as u32,
        owners: state.describe_owners(caller),
        coordinator_memory_bytes: state.budget_bytes(),
        ..Default::default()
    })
}

#[tonic::async_trait]
impl ClusterService for Services {
    async fn get_status(&self, request: Request<v1::GetStatusRequest>) -> RpcResult<v1::GetStatusResponse> {
        let caller = caller_of(&request);
        let mut status = status(&self.driver, &self.groups, caller);
        self.background.correct(&mut status.runs);
        Ok(Response::new(self.catalog.describe(caller, status)))
    }

    async fn drain_worker(
        &self,
        request: Request<v1::DrainWorkerRequest>,
    ) -> RpcResult<v1::DrainWorkerResponse> {
        let v1::DrainWorkerRequest { worker, grace, timeout } = request.into_inner();
        let grace = duration::decode("grace", grace)?.unwrap_or(DEFAULT_GRACE);
        let timeout = duration::decode("timeout", timeout)?.unwrap_or(DEFAULT_DRAIN_TIMEOUT);
        let (key, mut is_drained) = self
            .driver
            .retry_while_workers_arrive(&[ErrorKind::NotFound], || self.driver.drain(&worker, grace))
            .await?;
        let _withdraw = WithdrawOnDrop { driver: &self.driver, key };
        let name = Quoted(&worker);
        let failure = match tokio::time::timeout(timeout, is_drained.wait_for(|&it| it)).await {
            Ok(Ok(_)) => return Ok(Response::new(v1::DrainWorkerResponse {})),
            Ok(Err(_)) => error!(PeerLost, "worker {name} was lost before it was drained"),
            Err(_) => {
                let need = self.driver.with(|state, _| state.drain_waits_for(key.worker)).unwrap_or_default();
                error!(Timeout, "worker {name} stays in the pool, since it still waited for {need}")
            }
        };
        Err(failure.into())
    }
}
