//! Picks an algorithm for an op. The pick depends only on what all ranks share, so they reach the same one.

mod catalog;
#[cfg(test)]
pub(crate) mod checker;
mod cost;
#[cfg(any(test, feature = "cli"))]
pub(crate) mod simulator;
#[cfg(test)]
mod tests;

pub(crate) use self::cost::Estimate;
#[cfg(any(test, feature = "program"))]
pub(crate) use self::cost::Excluded;
use self::cost::{Candidate, CostModel};
use super::algorithm::depth;
use super::network::{Network, SPLICED_BYTES_MIN, Topology};
use super::op::FlatOp;
use super::reduce::{Reduction, Transit};
use super::schedule::{Lending, Schedule};
use crate::tensor::ElementType;

/// About how many times as fast an algorithm runs when its sends are spliced.
const SPLICING_GAIN: f64 = 1.15;

/// Plans one op for one group. Each method takes time and memory in proportion to the group's size.
#[derive(Clone, Copy)]
pub(crate) struct Planner<'a> {
    pub op: &'a FlatOp,
    pub element_type: ElementType,
    pub topology: &'a Topology,
    pub network: &'a Network,
}

impl Planner<'_> {
    fn candidates(&self) -> impl Iterator<Item = Candidate> {
        let model = CostModel::new(self.topology, self.network, self.transit_without_partials());
        catalog::candidates(&model, self.op).into_iter()
    }

    fn transit_without_partials(&self) -> Transit {
        let wire = self.op.reduction().and_then(Reduction::wire);
        Transit { element_type: self.element_type, wire, has_partials: false }
    }

    /// How the values travel under one of the [`Self::estimates`].
    pub(crate) fn transit(&self, estimate: &Estimate) -> Transit {
        Transit { has_partials: estimate.has_partials, ..self.transit_without_partials() }
    }

    /// The algorithms that may not run the op, each with the reason.
    #[cfg(any(test, feature = "program"))]
    pub(crate) fn excluded(&self) -> Vec<Excluded> {
        self.candidates().filter_map(Result::err).collect()
    }

    /// The algorithms that may run the op, the quickest first. There is always at least one.
    pub(crate) fn estimates(&self) -> Vec<Estimate> {
        let mut estimates: Vec<Estimate> = self.candidates().flatten().collect();
        estimates.sort_by(|one, other| one.seconds.total_cmp(&other.seconds));
        estimates
    }

    /// The algorithm to run with spliced sends, if that is quicker than any with copies. Every `rank` gets the same.
    pub(crate) fn quickest_spliced(&self, rank: usize) -> Option<Estimate> {
        // In these, ranks do not know each other's counts, so their estimates may differ.
        if matches!(self.op, FlatOp::Gather { .. } | FlatOp::RaggedAllToAll { .. }) {
            return None;
        }
        let seconds = self.estimates()[0].seconds;
        if !self.network.is_worth_splicing(seconds, 2 * depth(self.topology.size())) {
            return None;
        }
        let planner = Planner { network: &self.network.with_long_segments(self.topology, seconds), ..*self };
        let estimates = planner.estimates();
        let seconds_max = estimates[0].seconds * SPLICING_GAIN;
        // The sends must go straight from the buffers, and nothing may overwrite them too early.
        estimates.into_iter().take_while(|estimate| estimate.seconds <= seconds_max).find(|estimate| {
            estimate.segment_bytes >= SPLICED_BYTES_MIN
                && !planner.transit(estimate).converts()
                && planner.schedule(estimate, rank).lending == Lending::Always
        })
    }

    /// The part of `rank` under one of the [`Self::estimates`].
    pub(crate) fn schedule(&self, estimate: &Estimate, rank: usize) -> Schedule {
        let transit = self.transit(estimate);
        let (rounds, pace, lending) = catalog::rounds(self.op, estimate, transit, rank, self.topology);
        let segment_len = (estimate.segment_bytes / transit.unit_bytes_max()).max(1);
        Schedule::new(rounds, pace, lending, segment_len, estimate.lag)
    }
}
