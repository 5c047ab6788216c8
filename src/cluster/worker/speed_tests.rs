//! The speed tests that the coordinator has asked a worker for.

use std::collections::VecDeque;

use tokio::task::JoinSet;

use crate::collective::transport::DataNode;
use crate::error::Result;
use crate::wire::address::Address;
use crate::wire::endpoint::{Endpoint, endpoint};
use crate::wire::proto::pool::v1 as pool;

/// Runs one test at a time, so that each has the host's link to itself. Dropping this ends them.
pub(super) struct SpeedTests {
    node: DataNode,
    /// The peers that are yet to be tested.
    waiting: VecDeque<Endpoint>,
    running: JoinSet<Option<pool::Measured>>,
}

impl SpeedTests {
    pub(super) fn new(node: DataNode) -> Self {
        Self { node, waiting: VecDeque::new(), running: JoinSet::new() }
    }

    /// Takes an order, in place of what is left of an earlier one.
    pub(super) fn begin(&mut self, order: &pool::Measure, coordinator: &Address) -> Result<()> {
        self.waiting =
            order.peers.iter().map(|peer| endpoint(peer, &coordinator.host)).collect::<Result<_>>()?;
        Ok(())
    }

    /// Waits until a test succeeds, or returns `None` if none is left. A test goes on if this is cancelled.
    pub(super) async fn next(&mut self) -> Option<pool::Measured> {
        loop {
            if self.running.is_empty() {
                let (node, peer) = (self.node.clone(), self.waiting.pop_front()?);
                self.running.spawn(async move {
                    let speed = node.measure_speed(&peer, None).await?;
                    Some(pool::Measured { host_id: peer.host_id, speed: Some(speed.into()) })
                });
            }
            if let Ok(Some(measured)) = self.running.join_next().await? {
                return Some(measured);
            }
        }
    }
}
