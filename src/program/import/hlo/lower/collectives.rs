//! Lowers HLO's collectives, and works out the group mode, which says what their ids count.

use super::{InstructionLowering, groups};
use crate::collective::reduce::Reduction;
use crate::error::{Quoted, Result, error, require};
use crate::program::graph::{Binary, CollectiveOp, Computation, GroupMode, Instruction, Op, Reducer};
use crate::program::import::hlo::instruction::natural;
use crate::program::import::hlo::xla;

/// The most ids in all of a module's groups and pairs. Without a limit, groups in iota form could expand a short text
/// into gigabytes.
const IDS_MAX: usize = 1 << 24;
/// The frontend attribute that gives an all-reduce or a reduce-scatter a wire format. Other ops ignore it, because JAX
/// puts an attribute on every op in a scope.
const WIRE_ATTRIBUTE: &str = "crossrep_wire";

/// Whether all that a computation does is to add its two parameters.
pub(super) fn is_sum(computation: &Computation) -> bool {
    let [first, second, last] = &*computation.nodes else { return false };
    let takes =
        |node: &Instruction| matches!(node.op, Op::Parameter { .. }) && last.inputs.contains(&node.name);
    last.op == Op::Binary(Binary::Add)
        && computation.root.as_ref().is_none_or(|root| *root == last.name)
        && takes(first)
        && takes(second)
}

pub(super) fn pairs(pairs: impl IntoIterator<Item = (i64, i64)>) -> Result<Vec<(usize, usize)>> {
    pairs.into_iter().map(|(source, target)| Ok((natural(source)?, natural(target)?))).collect()
}

/// The group mode of an op that spans either replicas or partitions.
fn mode_by_channel(fields: &xla::HloInstructionProto) -> GroupMode {
    if fields.channel_id.is_some() { GroupMode::CrossPartition } else { GroupMode::CrossReplica }
}

/// What the ids in a collective's groups count.
pub(in crate::program::import::hlo) fn group_mode(
    opcode: &str,
    fields: &xla::HloInstructionProto,
) -> Result<GroupMode> {
    // XLA's rules: with a channel, these three ops span both replicas and partitions, and the others only partitions.
    let spans_both = matches!(opcode, "all-reduce" | "all-gather" | "reduce-scatter");
    match (fields.channel_id, fields.use_global_device_ids) {
        (Some(..=0), _) if opcode == "all-reduce" => {
            Err(error!(InvalidArgument, "channel_id must be above 0"))
        }
        (Some(_), true) if spans_both => Ok(GroupMode::FlattenedId),
        (Some(_), false) if spans_both => Ok(GroupMode::CrossReplicaAndPartition),
        (_, false) => Ok(mode_by_channel(fields)),
        (_, true) if spans_both => Err(error!(InvalidArgument, "use_global_device_ids needs a channel_id")),
        (_, true) => Err(error!(InvalidArgument, "{opcode} cannot have use_global_device_ids")),
    }
}

impl InstructionLowering<'_> {
    /// Returns `None` if the op is no collective, or is one in a form that is not supported.
    pub(super) fn collective(&mut self, opcode: &str) -> Result<Option<Op>> {
        let fields = &self.instruction.fields;
        let collective = match opcode {
            "all-reduce" => CollectiveOp::AllReduce { reducer: self.reducer()? },
            "all-gather" => CollectiveOp::AllGather { dimension: self.dimension()? },
            "reduce-scatter" => {
                CollectiveOp::ReduceScatter { reducer: self.reducer()?, dimension: self.dimension()? }
            }
            "all-to-all" if fields.dimensions.is_empty() => CollectiveOp::TupleAllToAll,
            "all-to-all" => CollectiveOp::AllToAll { dimension: self.dimension()? },
            "ragged-all-to-all" => CollectiveOp::RaggedAllToAll,
            "collective-broadcast" if fields.has_dynamic_root => CollectiveOp::BroadcastFromRoots,
            "collective-broadcast" => CollectiveOp::Broadcast,
            "collective-permute" if fields.dynamic_slice_sizes.is_empty() => {
                let pairs = pairs(fields.source_target_pairs.iter().map(|pair| (pair.source, pair.target)))?;
                return Ok(Some(Op::Permute { pairs, mode: mode_by_channel(fields) }));
            }
            _ => return Ok(None),
        };
        let mode = group_mode(opcode, fields)?;
        let groups = groups::of(fields)?;
        self.module.count_ids(groups.iter().map(|group| group.replica_ids.len()).sum())?;
        Ok(Some(Op::Collective { collective, groups, mode }))
    }

    /// How an all-reduce or a reduce-scatter combines its values.
    fn reducer(&self) -> Result<Reducer> {
        let name = self.applied_computation()?;
        let Some(format) = self.instruction.frontend_attribute(WIRE_ATTRIBUTE) else {
            return Ok(Reducer::Computation(name));
        };
        let format = format.parse()?;
        require!(
            self.module.sums.contains(&name),
            "the wire format {format} is for sums and means, but computation {} is not a plain sum",
            Quoted(&name)
        );
        Reduction::Sum.with_wire(format).map(Reducer::Builtin)
    }
}

impl super::ModuleLowering {
    /// Counts ids towards [`IDS_MAX`], and fails past it.
    pub(super) fn count_ids(&mut self, count: usize) -> Result<()> {
        self.id_count += count;
        require!(
            self.id_count <= IDS_MAX,
            "the module's groups and pairs list more than the limit of {IDS_MAX} ids in all"
        );
        Ok(())
    }
}
