//! All that the engine works out about an op ahead of time, so that running it again allocates nothing.

use super::conversion::Converter;
use super::links::{LinkRole, Links};
use super::parallelism;
use super::units::Units;
use crate::collective::ids::Members;
use crate::collective::op::FlatOp;
use crate::collective::plan::{Estimate, Planner};
use crate::collective::reduce::{Fold, Reduction};
use crate::collective::schedule::{Schedule, Transmit};
use crate::collective::transport::Demand;
use crate::error::Result;
use crate::tensor::ElementType;

/// A call that sends less to each peer is over before a pacer could measure it.
const PACED_BYTES_MIN: usize = 256 << 10;

/// One rank's schedule for an op, with its peers as world ranks and its kernels chosen.
#[derive(Clone, Debug)]
pub(super) struct Plan {
    /// The label in metrics.
    pub op_name: &'static str,
    /// Its peers are world ranks.
    pub schedule: Schedule,
    /// The ranks that the schedule exchanges messages with.
    pub peers: Vec<PlannedPeer>,
    /// Those that it sends much to at the same time, whose links are paced together. See [`Schedule::fan_out`].
    pub fan_out: Vec<usize>,
    pub group_size: usize,
    /// Set for a reduction.
    pub folds: Option<PlanFolds>,
    /// The bytes of scratch, and at most of a message, for each element of the schedule's spans.
    pub element_bytes: usize,
    /// Set if the values travel in another form than the tensor's type.
    pub units: Option<Box<Units>>,
    /// See [`Converter::scratch_bytes`].
    pub converter_bytes: usize,
    /// See [`FlatOp::in_place_starts`].
    pub in_place_starts: Option<(usize, usize)>,
    /// The bytes in the longest span that the schedule sends.
    pub longest_send: usize,
    /// Set if large sends over TCP are spliced. All ranks then run this barrier twice, after the op.
    pub closing_barrier: Option<Box<Plan>>,
    /// If the op runs on several threads, the plan of each.
    pub stripes: Vec<Plan>,
}

/// A rank that a plan exchanges messages with.
#[derive(Clone, Copy, Debug)]
pub(super) struct PlannedPeer {
    /// Its world rank.
    pub rank: usize,
    /// `None` if its link carries little.
    pub demand: Option<Demand>,
}

/// A reduction's kernels. They differ for a mean, which divides only the total.
#[derive(Clone, Copy, Debug)]
pub(super) struct PlanFolds {
    pub partial: Fold,
    pub total: Fold,
}

impl Plan {
    /// Plans `op` with the algorithm that the cost model expects to be quickest, for the rank that has these links.
    pub(super) fn quickest(
        op: &FlatOp,
        element_type: ElementType,
        members: &Members,
        links: &Links,
    ) -> Result<Self> {
        let roster = links.roster();
        let (topology, network) = roster.placement(members.world_numbers());
        let planner = Planner { op, element_type, topology: &topology, network: &network };
        let may_splice = topology.host_count() > 1
            && links.role() == LinkRole::Member
            && links.session().may_splice(members.world_numbers());
        let rank = members.own_rank().0;
        let spliced = may_splice.then(|| planner.quickest_spliced(rank)).flatten();
        let estimate = spliced.unwrap_or_else(|| planner.estimates()[0]);
        let mut plan = Self::new(&planner, &estimate, members)?;
        if topology.host_count() == 1 {
            return Ok(plan);
        }
        if spliced.is_some() {
            let planner = Planner { op: &FlatOp::Barrier, element_type: ElementType::U8, ..planner };
            plan.closing_barrier = Some(Box::new(Self::new(&planner, &planner.estimates()[0], members)?));
        }
        let peers_max = parallelism::peers_max(op, estimate.algorithm, members.size());
        let threads = parallelism::threads(roster.threads(members.world_numbers()), peers_max);
        let run = parallelism::run(plan.schedule.segment_len * plan.element_bytes);
        Ok(plan.in_stripes(threads, run))
    }

    /// Shares the op among up to `threads` threads, which take turns at `run` segments. All ranks must give the same.
    pub(super) fn in_stripes(self, threads: usize, run: usize) -> Self {
        let schedules = self.schedule.stripes(threads, run);
        let threads = schedules.len();
        let stripe = |schedule| {
            let peers = planned_peers(&schedule, self.element_bytes, threads);
            Self { schedule, peers, ..self.clone() }
        };
        Self { stripes: schedules.into_iter().map(stripe).collect(), ..self }
    }

    pub(super) fn new(planner: &Planner<'_>, estimate: &Estimate, members: &Members) -> Result<Self> {
        let Planner { op, element_type, .. } = *planner;
        let transit = planner.transit(estimate);
        let fold = |reduction: Reduction| {
            if transit.has_partials {
                Fold::new(reduction.without_wire(), ElementType::F32)
            } else {
                Fold::new(reduction, element_type)
            }
        };
        let folds = match op.reduction() {
            Some(reduction) => {
                // The kernels for `f32` would accept any type.
                Fold::new(reduction, element_type)?;
                Some(PlanFolds {
                    total: fold(reduction)?,
                    partial: fold(reduction.without_wire().partial())?,
                })
            }
            None => None,
        };
        let element_bytes = transit.unit_bytes_max();
        let rank = members.own_rank().0;
        let mut schedule = planner.schedule(estimate, rank);
        schedule.relabel(members.world_numbers());
        let peers = planned_peers(&schedule, element_bytes, 1);
        let longest_span = schedule.sends().map(|send| send.span.len).fold(0, usize::max);
        let units = transit.converts().then(|| Box::new(Units::new(transit, op, rank, members.size())));
        let converter_bytes =
            units.as_ref().map_or(0, |_| Converter::scratch_bytes(&schedule, element_bytes));
        Ok(Self {
            op_name: op.name(),
            fan_out: schedule.fan_out(PACED_BYTES_MIN.div_ceil(element_bytes)),
            schedule,
            peers,
            group_size: members.size(),
            folds,
            element_bytes,
            units,
            converter_bytes,
            in_place_starts: op.in_place_starts(rank),
            longest_send: longest_span * element_bytes,
            closing_barrier: None,
            stripes: Vec::new(),
        })
    }

    #[inline]
    pub(super) fn scratch_bytes(&self) -> usize {
        self.schedule.scratch_len * self.element_bytes + self.converter_bytes
    }

    /// The bytes that one of the schedule's sends moves.
    pub(super) fn sent_bytes(&self, send: &Transmit) -> usize {
        let unit_bytes = |units: &Units| units.transit.unit_bytes(send.is_partial);
        send.span.len * self.units.as_deref().map_or(self.element_bytes, unit_bytes)
    }
}

/// The peers of a schedule that runs on one of the call's `threads`.
fn planned_peers(schedule: &Schedule, element_bytes: usize, threads: usize) -> Vec<PlannedPeer> {
    let traffic = schedule.traffic();
    let peer = |&(rank, elements): &(usize, usize)| PlannedPeer {
        rank,
        demand: Demand::new(elements * element_bytes, parallelism::connections(traffic.len(), threads)),
    };
    traffic.iter().map(peer).collect()
}
