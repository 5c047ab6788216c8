//! How a worker joins a group on behalf of a hosted rank.

use std::time::Instant;

use tokio_util::task::TaskTracker;

use crate::collective::transport::DataNode;
use crate::error::{Result, error};
use crate::rank::Communicator;
use crate::rank::membership::{Membership, RankHost, RankPort, RankRuntime};
use crate::rank::rendezvous::JoinRequest;
use crate::wire::address::Address;

impl JoinRequest {
    /// Joins on the present runtime, through the worker's `node`, which peers reach at `host`. Dropping the future
    /// withdraws the request.
    ///
    /// The rank's `tasks` end after the communicator of its last epoch is gone, once its place is free again.
    pub(crate) async fn join(
        self,
        is_newcomer: bool,
        server: &Address,
        (node, host): (&DataNode, &str),
        tasks: &TaskTracker,
    ) -> Result<Communicator> {
        let kind = self.kind(is_newcomer);
        let (endpoint, member) = node.add_member(host.to_owned());
        let assignment = self.submit(server, node, &endpoint, &kind, Instant::now() + self.timeout).await?;
        let (handle, monitor) = assignment.into_monitor();
        tasks.spawn(monitor);
        let port = RankPort { request: self, server: Some(server.clone()), node: node.clone(), endpoint };
        let runtime = RankRuntime::new(port, tasks.clone(), RankHost::Worker { _member: member });
        let membership = Membership::new(handle, runtime, None);
        let entered = tokio::task::spawn_blocking(|| Communicator::enter(membership)).await;
        entered.map_err(|cause| error!(Internal, "{cause}"))
    }
}
