//! The connection to a cluster, and one call's use of it.

use std::sync::Arc;
use std::time::Instant;

use tonic::transport::Channel;

use super::Cluster;
use super::leases::Leases;
use super::progress::Progress;
use super::routes::Routes;
use crate::collective::groups::DEVICES_MAX;
use crate::coordinator::{Coordinator, Options};
use crate::error::Result;
use crate::rpc::proto::v1::buffer_service_client::BufferServiceClient;
use crate::rpc::proto::v1::program_service_client::ProgramServiceClient;
use crate::rpc::tuning::REQUEST_BYTES_MAX;

pub(super) struct Connection {
    coordinator: Channel,
    pub(super) routes: Arc<Routes>,
    pub(super) leases: Arc<Leases>,
    _local: Option<Coordinator>,
}

impl Connection {
    pub(super) async fn open(cluster: Cluster) -> Result<Self> {
        let (server, local) = match cluster.server {
            Some(server) => (server, None),
            None => {
                // A slot costs nothing until a device runs in it, so every program fits.
                let local = Coordinator::start(Options::local(DEVICES_MAX)).await?;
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

pub(super) struct Call {
    pub(super) connection: Arc<Connection>,
    pub(super) deadline: Option<Instant>,
    pub(super) progress: Arc<Progress>,
}

impl Call {
    pub(super) fn buffers(&self) -> BufferServiceClient<Channel> {
        BufferServiceClient::new(self.connection.coordinator.clone())
    }

    /// The description of a program with many parameters can pass the stock limit.
    pub(super) fn programs(&self) -> ProgramServiceClient<Channel> {
        ProgramServiceClient::new(self.connection.coordinator.clone())
            .max_decoding_message_size(REQUEST_BYTES_MAX)
    }
}
