//! The coordinator's gRPC services: each checks a request, and hands it to the driver.

mod buffer;
mod cluster;
mod device;
mod mirrors;
mod name;
mod pool;
mod program;
mod rank;
mod relay;
mod relay_queue;

use std::sync::Arc;

use tonic::service::Routes;

pub(super) use self::cluster::status;
pub(super) use self::relay::stream_cost;
use super::background::Background;
use super::driver::PoolDriver;
use super::groups::Groups;
use super::names::Catalog;
use super::offload::Offload;
use crate::cluster::model::rpc::{ResponseStream, RpcResult};
use crate::cluster::services::buffer_service_server::{self, BufferServiceServer};
use crate::cluster::services::cluster_service_server::{self, ClusterServiceServer};
use crate::cluster::services::device_service_server::{self, DeviceServiceServer};
use crate::cluster::services::group_service_server::GroupServiceServer;
use crate::cluster::services::name_service_server::{self, NameServiceServer};
use crate::cluster::services::pool_service_server::PoolServiceServer;
use crate::cluster::services::program_service_server::{self, ProgramServiceServer};
use crate::cluster::services::rank_service_server::{self, RankServiceServer};
use crate::cluster::services::transfer_service_server::{self, TransferServiceServer};
use crate::error::{Error, Quoted, Result, error};
use crate::wire::address::Address;
use crate::wire::tuning::{MESSAGE_BYTES_MAX, REQUEST_BYTES_MAX};

/// The services that health and reflection show.
pub(super) const PUBLIC: [&str; 7] = [
    buffer_service_server::SERVICE_NAME,
    cluster_service_server::SERVICE_NAME,
    device_service_server::SERVICE_NAME,
    name_service_server::SERVICE_NAME,
    program_service_server::SERVICE_NAME,
    rank_service_server::SERVICE_NAME,
    transfer_service_server::SERVICE_NAME,
];

/// Implements all of the coordinator's services but `GroupService`.
struct Services {
    driver: Arc<PoolDriver>,
    groups: Groups,
    offload: Arc<Offload>,
    catalog: Arc<Catalog>,
    background: Arc<Background>,
    /// Where the coordinator reaches itself. A worker that advertises no host is at the same host.
    address: Address,
    relays: relay::Relays,
    mirrors: mirrors::Mirrors,
}

/// The parts of a coordinator that its services use.
#[derive(Clone)]
pub(super) struct Parts {
    pub driver: Arc<PoolDriver>,
    pub groups: Groups,
    pub offload: Arc<Offload>,
    pub catalog: Arc<Catalog>,
    pub background: Arc<Background>,
}

pub(super) fn routes(
    Parts { driver, groups, offload, catalog, background }: Parts,
    address: Address,
) -> Routes {
    let (relays, mirrors) = Default::default();
    let services = Arc::new(Services {
        driver,
        groups: groups.clone(),
        offload,
        catalog,
        background,
        address,
        relays,
        mirrors,
    });
    let shared = || Arc::clone(&services);
    Routes::new(ProgramServiceServer::from_arc(shared()).max_decoding_message_size(REQUEST_BYTES_MAX))
        .add_service(BufferServiceServer::from_arc(shared()))
        .add_service(DeviceServiceServer::from_arc(shared()))
        .add_service(NameServiceServer::from_arc(shared()).max_decoding_message_size(REQUEST_BYTES_MAX))
        .add_service(TransferServiceServer::from_arc(shared()))
        .add_service(RankServiceServer::from_arc(shared()))
        .add_service(ClusterServiceServer::from_arc(shared()))
        .add_service(PoolServiceServer::from_arc(shared()).max_decoding_message_size(MESSAGE_BYTES_MAX))
        .add_service(GroupServiceServer::new(groups).max_decoding_message_size(Groups::MESSAGE_BYTES_MAX))
}

/// Reads a request's page token and page size: the number of the first item, and how many to give.
fn page(token: &str, size: u32) -> Result<(Option<u64>, usize)> {
    let from = (!token.is_empty()).then(|| token.parse()).transpose();
    let from = from.map_err(|_| error!(InvalidArgument, "{} is not a page token", Quoted(token)))?;
    Ok((from, if size == 0 { 100 } else { size.min(1000) as usize }))
}

fn page_token(next: Option<u64>) -> String {
    next.map(|number| number.to_string()).unwrap_or_default()
}

fn stopping() -> Error {
    error!(Unavailable, "the coordinator is stopping")
}
