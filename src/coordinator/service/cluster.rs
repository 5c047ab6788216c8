//! `ClusterService`.

use tonic::{Request, Response};

use super::{Answer, Services};
use crate::rpc::proto::v1::{self, cluster_service_server::ClusterService};

#[tonic::async_trait]
impl ClusterService for Services {
    async fn get_status(&self, _: Request<v1::GetStatusRequest>) -> Answer<v1::GetStatusResponse> {
        let (workers, runs) =
            self.driver.with(|state, now| (state.describe_workers(), state.describe_recent_runs(now)));
        Ok(Response::new(v1::GetStatusResponse {
            workers,
            runs,
            groups: self.groups.describe(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
        }))
    }
}
