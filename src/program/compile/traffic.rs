//! What a program's collectives would cost, without running them.

use std::collections::HashSet;
use std::sync::Arc;

use crate::collective::groups::Grid;
use crate::collective::ids::{Device, Rank};
use crate::collective::network::{Network, Topology};
use crate::collective::plan::{Estimate, Excluded, Planner};
use crate::collective::reduce::Reduction;
use crate::program::compile::exchange::Exchange;
use crate::program::graph::CollectiveOp;
use crate::tensor::Shape;

/// What one collective call of a program costs.
#[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "only the command uses it"))]
pub(crate) struct Traffic {
    pub(crate) node: Arc<str>,
    /// Such as `all_reduce (sum) of f32[4]`.
    pub(crate) op: String,
    /// Such as `groups {2, 0}, {3, 1}`, in devices.
    pub(crate) participants: String,
    /// `None` if it depends on the data.
    pub(crate) cost: Option<Cost>,
}

/// The bytes that one call moves over all its groups, and the algorithms that could move them.
#[derive(Default)]
pub(crate) struct Cost {
    /// For the slowest group: the algorithm that is picked, and then those that are not.
    pub(crate) estimates: Vec<Estimate>,
    /// For the same group, the algorithms that may not run the call.
    pub(crate) excluded: Vec<Excluded>,
    pub(crate) total_bytes: u64,
    /// The most that one device sends.
    pub(crate) device_bytes_max: u64,
    pub(crate) bytes_between_hosts: u64,
}

impl Exchange {
    /// The cost of this step, if each host holds the next `devices_per_host` devices.
    pub(super) fn traffic(
        &self,
        node: &Arc<str>,
        input: &Shape,
        grid: Grid,
        devices_per_host: usize,
    ) -> Traffic {
        let (op, participants) = match self {
            Self::Collective(collective, groups) => {
                (describe(*collective, input), format!("groups {groups}"))
            }
            Self::Folded(_, groups) => {
                (format!("all_reduce of {input}, gathered for its reducer"), format!("groups {groups}"))
            }
            Self::Permute(pairs) => (format!("collective_permute of {input}"), format!("pairs {pairs}")),
        };
        Traffic { node: Arc::clone(node), op, participants, cost: self.cost(input, grid, devices_per_host) }
    }

    fn cost(&self, input: &Shape, grid: Grid, devices_per_host: usize) -> Option<Cost> {
        let groups = self.groups();
        let element_type = input.element_type();
        let mut cost = Cost::default();
        // The members of the groups that have been added up, so that each group counts once.
        let mut counted = HashSet::new();
        for device in (0..grid.device_count()).map(Device) {
            if groups.rank(device).is_none() || counted.contains(&device) {
                continue;
            }
            let members = groups.group_of(device);
            let topology = Topology::new(members.iter().map(|member| member.0 / devices_per_host));
            let network = if topology.host_count() == 1 { Network::ONE_HOST } else { Network::ETHERNET };
            for rank in 0..members.len() {
                let op = self.op(input.element_count(), Rank(rank), members.len())?;
                let planner = Planner { op: &op, element_type, topology: &topology, network: &network };
                let estimates = planner.estimates();
                let mut sent = 0u64;
                for send in planner.schedule(&estimates[0], rank).sends() {
                    let bytes =
                        (send.span.len * planner.transit(&estimates[0]).unit_bytes(send.is_partial)) as u64;
                    sent = sent.saturating_add(bytes);
                    if topology.host_of(send.to) != topology.host_of(rank) {
                        cost.bytes_between_hosts = cost.bytes_between_hosts.saturating_add(bytes);
                    }
                }
                cost.total_bytes = cost.total_bytes.saturating_add(sent);
                cost.device_bytes_max = cost.device_bytes_max.max(sent);
                if cost.estimates.first().is_none_or(|slowest| slowest.seconds < estimates[0].seconds) {
                    cost.estimates = estimates;
                    cost.excluded = planner.excluded();
                }
            }
            counted.extend(members);
        }
        Some(cost)
    }
}

fn describe(collective: CollectiveOp<Reduction>, input: &Shape) -> String {
    match collective {
        CollectiveOp::AllReduce { reducer: reduction } => format!("{collective} ({reduction}) of {input}"),
        CollectiveOp::ReduceScatter { reducer: reduction, dimension } => {
            format!("{collective} ({reduction}) of {input} along dimension {dimension}")
        }
        CollectiveOp::AllGather { dimension } | CollectiveOp::AllToAll { dimension } => {
            format!("{collective} of {input} along dimension {dimension}")
        }
        CollectiveOp::TupleAllToAll => format!("{collective} of one {input} per member"),
        CollectiveOp::RaggedAllToAll | CollectiveOp::Broadcast | CollectiveOp::BroadcastFromRoots => {
            format!("{collective} of {input}")
        }
    }
}
