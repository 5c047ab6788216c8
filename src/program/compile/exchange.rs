//! [`Exchange`]: a step in which a group of devices makes a collective call, and what the compiler must know of it.
//!
//! XLA's collectives cut and join arrays along any dimension, but the engine wants each rank's block in one piece.
//! Along dimension `d`, an array holds a piece of every block in each of its *layers*, which are the index
//! combinations of the dimensions before `d`. With one layer the blocks are whole already. With more, they are
//! rearranged in scratch memory.

use std::sync::Arc;

use crate::collective::call::Call;
use crate::collective::engine::packing::packed_count;
use crate::collective::groups::{Coverage, DeviceGroups, Grid, GroupMode, Pairs};
use crate::collective::ids::Rank;
use crate::collective::op::FlatOp;
use crate::collective::reduce::Reduction;
use crate::error::Result;
use crate::program::graph::{CollectiveOp, Tiling};
use crate::program::kernel::fusion::Fusion;
use crate::tensor::Shape;

/// The most that an all-reduce with a reducer of its own gathers at once.
pub(in crate::program) const GATHERED_BYTES_MAX: usize = 4 << 20;
/// A generous bound on the tables that a ragged all-to-all keeps for each update.
const RAGGED_BYTES_PER_UPDATE: usize = 128;

/// A collective step of a program, with the devices that take part.
#[derive(Clone, Debug)]
pub(crate) enum Exchange {
    Collective(CollectiveOp<Reduction>, Arc<DeviceGroups>),
    /// An all-reduce whose reducer is not built in. Every member gathers all values and folds them itself.
    Folded(Arc<Fusion>, Arc<DeviceGroups>),
    Permute(Arc<Pairs>),
}

/// The call that a collective makes on its arrays, once they are laid out as blocks end to end.
///
/// It is `None` for a ragged all-to-all, whose counts are known only when it runs, and for a broadcast whose root is.
pub(super) fn call_of(collective: CollectiveOp<Reduction>) -> Option<Call> {
    match collective {
        CollectiveOp::AllReduce { reducer } => Some(Call::AllReduce { reduction: reducer }),
        CollectiveOp::AllGather { .. } => Some(Call::AllGather),
        CollectiveOp::ReduceScatter { reducer, .. } => Some(Call::ReduceScatter { reduction: reducer }),
        CollectiveOp::AllToAll { .. } | CollectiveOp::TupleAllToAll => Some(Call::AllToAll),
        CollectiveOp::Broadcast => Some(Call::Broadcast { root: 0 }),
        CollectiveOp::RaggedAllToAll | CollectiveOp::BroadcastFromRoots => None,
    }
}

/// The dimension along which a collective cuts or joins its array, if it does.
pub(super) fn dimension_of(collective: CollectiveOp<Reduction>) -> Option<usize> {
    match collective {
        CollectiveOp::AllGather { dimension }
        | CollectiveOp::ReduceScatter { dimension, .. }
        | CollectiveOp::AllToAll { dimension } => Some(dimension),
        CollectiveOp::AllReduce { .. }
        | CollectiveOp::TupleAllToAll
        | CollectiveOp::RaggedAllToAll
        | CollectiveOp::Broadcast
        | CollectiveOp::BroadcastFromRoots => None,
    }
}

/// The most that a device packs for sending at once in a ragged all-to-all.
pub(in crate::program) fn ragged_packing_bytes_max(input: &Shape, output: &Shape) -> usize {
    input.byte_count().max(output.byte_count())
}

impl Exchange {
    /// Gives every device all the tiles of an array, end to end.
    pub(crate) fn of_tiles(tiling: &Tiling, grid: Grid) -> Result<Self> {
        let groups = DeviceGroups::new(&tiling.groups(), GroupMode::FlattenedId, grid, Coverage::Equal)?;
        Ok(Self::Collective(CollectiveOp::AllGather { dimension: 0 }, Arc::new(groups)))
    }

    /// The reduction, if this is an all-reduce with a built-in one.
    pub(crate) fn reduction(&self) -> Option<Reduction> {
        if let Self::Collective(CollectiveOp::AllReduce { reducer }, _) = self {
            Some(*reducer)
        } else {
            None
        }
    }

    /// The elements that arrays of these shapes take once they are packed into one, for a single call.
    pub(crate) fn packed_count<'a>(&self, shapes: impl IntoIterator<Item = &'a Shape>) -> usize {
        shapes.into_iter().map(|shape| packed_count(shape.element_count(), self.reduction())).sum()
    }

    /// The name in timelines and traces. A ragged all-to-all is shown as `all_to_all`.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Permute(_) => "permute",
            Self::Folded(..) => "all_reduce",
            Self::Collective(CollectiveOp::BroadcastFromRoots, _) => "broadcast",
            Self::Collective(collective, _) => call_of(*collective).unwrap_or(Call::AllToAll).kind().name(),
        }
    }

    pub(crate) fn groups(&self) -> &DeviceGroups {
        match self {
            Self::Collective(_, groups) | Self::Folded(_, groups) => groups,
            Self::Permute(pairs) => pairs.groups(),
        }
    }

    /// The part of `rank` in a group of `size`, for an input of `count` elements. Each input of a tuple all-to-all has
    /// that many.
    ///
    /// It is `None` if it depends on the data.
    pub(crate) fn op(&self, count: usize, rank: Rank, size: usize) -> Option<FlatOp> {
        match *self {
            Self::Permute(ref pairs) => Some(FlatOp::Permute {
                count,
                target: pairs.target_of(rank.0),
                source: pairs.source_of(rank.0),
            }),
            Self::Folded(..) => Some(FlatOp::AllGather { count }),
            Self::Collective(collective, _) => {
                let count = if collective == CollectiveOp::TupleAllToAll { count * size } else { count };
                let op = call_of(collective)?.op(rank, size, count);
                Some(op.expect("the compiler has checked that the input is whole blocks"))
            }
        }
    }

    /// The number of layers, if the blocks must be rearranged.
    pub(in crate::program) fn layers(&self, input: &Shape) -> Option<usize> {
        let Self::Collective(collective, groups) = self else { return None };
        let layers = input.dimensions()[..dimension_of(*collective)?].iter().product();
        (layers > 1 && groups.size() > 1).then_some(layers)
    }

    /// Whether the input, and whether the result, holds a block for each rank along a dimension of its own choice.
    pub(in crate::program) fn sides_with_blocks(&self) -> (bool, bool) {
        let Self::Collective(collective, _) = self else { return (false, false) };
        match collective {
            CollectiveOp::ReduceScatter { .. } => (true, false),
            CollectiveOp::AllToAll { .. } => (true, true),
            CollectiveOp::AllGather { .. } => (false, true),
            CollectiveOp::AllReduce { .. }
            | CollectiveOp::Broadcast
            | CollectiveOp::BroadcastFromRoots
            | CollectiveOp::TupleAllToAll
            | CollectiveOp::RaggedAllToAll => (false, false),
        }
    }

    /// A bound on what the step allocates besides its results.
    pub(crate) fn scratch_bytes(&self, inputs: &[&Shape]) -> usize {
        let (collective, size) = match self {
            Self::Collective(collective, groups) => (collective, groups.size()),
            Self::Folded(..) => return GATHERED_BYTES_MAX,
            Self::Permute(_) => return 0,
        };
        let all_bytes = || inputs.iter().map(|input| input.byte_count()).sum::<usize>();
        let rearranged_bytes = || if self.layers(inputs[0]).is_some() { inputs[0].byte_count() } else { 0 };
        match collective {
            CollectiveOp::RaggedAllToAll => {
                let tables = (inputs[2].element_count() + size) * RAGGED_BYTES_PER_UPDATE;
                ragged_packing_bytes_max(inputs[0], inputs[1]) + inputs[1].byte_count() + tables
            }
            CollectiveOp::TupleAllToAll => all_bytes(),
            CollectiveOp::AllReduce { .. } if inputs.len() > 1 => {
                all_bytes() + self.packed_count(inputs.iter().copied()) * inputs[0].element_type().size()
            }
            CollectiveOp::AllReduce { .. } | CollectiveOp::Broadcast => 0,
            CollectiveOp::BroadcastFromRoots => size * size_of::<i32>(),
            CollectiveOp::AllGather { .. } => rearranged_bytes() * size,
            CollectiveOp::ReduceScatter { .. } | CollectiveOp::AllToAll { .. } => rearranged_bytes(),
        }
    }
}
