//! `DeviceService`, which leases devices.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::runtime::Handle;
use tonic::{Request, Response};

use super::{ResponseStream, RpcResult, Services, stopping};
use crate::cluster::coordinator::driver::PoolDriver;
use crate::cluster::coordinator::state::LeaseRequest;
use crate::cluster::model::id::LeaseId;
use crate::cluster::model::labels::labels;
use crate::cluster::server::access::ConnectionInfo;
use crate::cluster::server::call::caller_of;
use crate::cluster::services::device_service_server::DeviceService;
use crate::collective::groups::DEVICES_MAX;
use crate::error::{Error, ErrorKind, Result, check_name, counted, require};
use crate::security::Owner;
use crate::wire::proto::v1;

/// How often a call answers. That is sooner than proxies give up on a silent one.
const ANSWER_INTERVAL: Duration = Duration::from_secs(10);
/// A call may be dropped a moment before its connection is known to have been reset.
const RESET_NEWS_TIME: Duration = Duration::from_millis(100);

/// One call that holds a lease, until it is dropped.
struct LeaseCall {
    driver: Arc<PoolDriver>,
    owner: Owner,
    lease: LeaseId,
    was_reset: Arc<AtomicBool>,
}

impl LeaseCall {
    /// Waits until the next answer is due.
    async fn next_answer(&self, delay: Duration) -> Result<v1::LeaseDevicesResponse> {
        self.driver.stopped.run_until_cancelled(tokio::time::sleep(delay)).await.ok_or_else(stopping)?;
        self.driver.with(|state, _| state.describe_lease(self.owner, self.lease))
    }
}

impl Drop for LeaseCall {
    fn drop(&mut self) {
        let (driver, was_reset) = (Arc::clone(&self.driver), Arc::clone(&self.was_reset));
        let (owner, lease) = (self.owner, self.lease);
        // Without a runtime, the coordinator has stopped.
        let Ok(runtime) = Handle::try_current() else { return };
        runtime.spawn(async move {
            tokio::time::sleep(RESET_NEWS_TIME).await;
            driver.with(|state, now| state.end_lease_call(now, owner, lease, was_reset.load(Relaxed)));
        });
    }
}

impl TryFrom<v1::LeaseDevicesRequest> for LeaseRequest {
    type Error = Error;

    fn try_from(message: v1::LeaseDevicesRequest) -> Result<Self> {
        let v1::LeaseDevicesRequest { lease, device_count, selector, homes } = message;
        let device_count = if device_count == 0 { homes.len() } else { device_count as usize };
        let devices = counted(device_count, "device");
        require!(device_count <= DEVICES_MAX, "the lease has {devices}; the limit is {DEVICES_MAX}");
        require!(
            [0, device_count].contains(&homes.len()),
            "the lease has {devices}, but homes has {}",
            homes.len()
        );
        homes.iter().try_for_each(|name| check_name("the name of a home", name))?;
        Ok(Self { id: lease.parse()?, device_count, selector: labels("the selector", selector)?, homes })
    }
}

#[tonic::async_trait]
impl DeviceService for Services {
    type LeaseDevicesStream = ResponseStream<v1::LeaseDevicesResponse>;

    async fn lease_devices(
        &self,
        request: Request<v1::LeaseDevicesRequest>,
    ) -> RpcResult<Self::LeaseDevicesStream> {
        let owner = caller_of(&request).owner;
        let connection = request.extensions().get::<ConnectionInfo>();
        let was_reset = connection.map(|it| Arc::clone(&it.was_reset)).unwrap_or_default();
        let request = LeaseRequest::try_from(request.into_inner())?;
        let begin = || self.driver.with(|state, _| state.begin_lease_call(owner, &request));
        self.driver.retry_while_workers_arrive(&[ErrorKind::ResourceExhausted], begin).await?;
        let call = LeaseCall { driver: Arc::clone(&self.driver), owner, lease: request.id, was_reset };
        let answers = stream::try_unfold((call, Duration::ZERO), |(call, delay)| async move {
            Ok(Some((call.next_answer(delay).await?, (call, ANSWER_INTERVAL))))
        });
        Ok(Response::new(answers.boxed()))
    }

    async fn release_devices(
        &self,
        request: Request<v1::ReleaseDevicesRequest>,
    ) -> RpcResult<v1::ReleaseDevicesResponse> {
        let (owner, lease) = (caller_of(&request).owner, request.get_ref().lease.parse()?);
        self.driver.with(|state, now| state.end_lease(now, owner, lease));
        Ok(Response::new(v1::ReleaseDevicesResponse {}))
    }
}
