//! `BufferService`, which creates, describes and releases buffers.

use tonic::{Request, Response};

use super::{RpcResult, Services, page, page_token, stopping};
use crate::cluster::coordinator::request;
use crate::cluster::coordinator::state::{BufferWishes, LeasedDevices};
use crate::cluster::model::buffer::{BufferSpec, ReplicationPolicy};
use crate::cluster::model::id::BufferId;
use crate::cluster::server::call::caller_of;
use crate::cluster::services::buffer_service_server::BufferService;
use crate::error::{ErrorKind, Result, check_name, error};
use crate::program::codec;
use crate::wire::proto::v1;

#[tonic::async_trait]
impl BufferService for Services {
    async fn create_buffer(
        &self,
        request: Request<v1::CreateBufferRequest>,
    ) -> RpcResult<v1::CreateBufferResponse> {
        let caller = caller_of(&request);
        let v1::CreateBufferRequest {
            shape,
            device_count,
            ttl,
            beside,
            temporary_for,
            tiling,
            copies,
            selector,
            leased_devices,
        } = request.into_inner();
        check_name("temporary_for", &temporary_for)?;
        let temporary_for = Some(temporary_for).filter(|name| !name.is_empty());
        let sharded = codec::sharded_shape(
            &shape.ok_or_else(|| error!(InvalidArgument, "shape is not set"))?,
            tiling.as_ref(),
        )?;
        let spec =
            BufferSpec::new(BufferId::random(), sharded, device_count as usize, request::ttl("ttl", ttl)?)?;
        let spec = BufferSpec { replication: ReplicationPolicy::new(copies, selector)?, ..spec };
        let beside = (!beside.is_empty()).then(|| beside.parse()).transpose()?;
        self.driver.await_buffers(caller, beside.as_slice()).await;
        let leased = leased_devices.map(|it| LeasedDevices::new(&it, spec.shard_count())).transpose()?;
        let wishes = BufferWishes { beside, leased, temporary_for, ..Default::default() };
        let attempt = || self.driver.create_buffer(caller, spec.clone(), wishes.clone());
        let create = || {
            attempt().or_else(
                |refusal| if self.catalog.can_make_room(&refusal) { attempt() } else { Err(refusal) },
            )
        };
        let created = self.driver.retry_while_workers_arrive(&[ErrorKind::ResourceExhausted], create).await?;
        let buffer = created.await.map_err(|_| stopping())??;
        Ok(Response::new(v1::CreateBufferResponse { buffer: Some(buffer) }))
    }

    async fn get_buffer(&self, request: Request<v1::GetBufferRequest>) -> RpcResult<v1::GetBufferResponse> {
        let (caller, id) = (caller_of(&request), request.get_ref().buffer.parse()?);
        self.driver.await_buffers(caller, &[id]).await;
        let buffer = self.driver.with(|state, now| state.describe_buffer(now, caller, id))?;
        Ok(Response::new(v1::GetBufferResponse { buffer: Some(buffer) }))
    }

    async fn list_buffers(
        &self,
        request: Request<v1::ListBuffersRequest>,
    ) -> RpcResult<v1::ListBuffersResponse> {
        let (from, size) = page(&request.get_ref().page_token, request.get_ref().page_size)?;
        let (buffers, next) =
            self.driver.with(|state, now| state.list_buffers(now, caller_of(&request), from, size));
        Ok(Response::new(v1::ListBuffersResponse { buffers, next_page_token: page_token(next) }))
    }

    async fn release_buffers(
        &self,
        request: Request<v1::ReleaseBuffersRequest>,
    ) -> RpcResult<v1::ReleaseBuffersResponse> {
        let ids = request
            .get_ref()
            .buffers
            .iter()
            .map(|handle| handle.parse())
            .collect::<Result<Vec<BufferId>>>()?;
        self.driver.with(|state, now| {
            let own = Vec::from_iter(ids.into_iter().filter(|&id| state.residence_of(id).is_none()));
            state.release_buffers(now, caller_of(&request), &own);
        });
        Ok(Response::new(v1::ReleaseBuffersResponse {}))
    }
}
