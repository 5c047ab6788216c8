//! XLA's collectives on shaped arrays, in terms of the engine's ops on flat buffers.
//!
//! The engine wants each rank's block in one piece. Along dimension `d`, an array holds a piece of every block
//! in each of its *layers*, the index combinations of the dimensions before `d`. With one layer the blocks are
//! whole already, and the engine works straight on the arrays.

use std::sync::Arc;

use super::call::Caller;
use super::{Collective, ragged};
use crate::collective::Op;
use crate::collective::groups::{Groups, Pairs};
use crate::error::Result;
use crate::kernel::movement::transpose_blocks;
use crate::tensor::{Shape, Storage, Tensor};

#[derive(Clone, Debug)]
pub(super) enum Exchange {
    Collective(Collective, Arc<Groups>),
    Permute(Arc<Pairs>),
}

impl Exchange {
    pub(super) fn groups(&self) -> &Groups {
        match self {
            Self::Collective(_, groups) => groups,
            Self::Permute(pairs) => pairs.groups(),
        }
    }

    /// None for a ragged exchange, whose counts are data.
    pub(super) fn op(&self, input: &Shape, rank: usize, size: usize) -> Option<Op> {
        let count = input.element_count();
        Some(match self {
            Self::Permute(pairs) => {
                Op::Permute { count, target: pairs.target_of(rank), source: pairs.source_of(rank) }
            }
            Self::Collective(collective, _) => match *collective {
                Collective::AllReduce { reduction } => Op::AllReduce { count, reduction },
                Collective::AllGather { .. } => Op::AllGather { count },
                Collective::ReduceScatter { reduction, .. } => {
                    Op::ReduceScatter { count: count / size, reduction }
                }
                Collective::AllToAll { .. } => Op::AllToAll { count: count / size },
                Collective::TupleAllToAll => Op::AllToAll { count },
                Collective::Broadcast => Op::Broadcast { count, root: 0 },
                Collective::RaggedAllToAll => return None,
            },
        })
    }

    /// The number of layers, if the blocks must be rearranged.
    fn layers(&self, input: &Shape) -> Option<usize> {
        use Collective::{AllGather, AllToAll, ReduceScatter};
        let Self::Collective(
            AllGather { dimension } | ReduceScatter { dimension, .. } | AllToAll { dimension },
            groups,
        ) = self
        else {
            return None;
        };
        Some(input.dimensions()[..*dimension].iter().product())
            .filter(|&layers| layers > 1 && groups.size() > 1)
    }

    /// The most that [`Self::run`] allocates besides its results.
    pub(super) fn scratch_bytes(&self, inputs: &[&Shape]) -> usize {
        let bytes = inputs[0].byte_count();
        match self {
            Self::Collective(Collective::RaggedAllToAll, groups) => {
                ragged::scratch_bytes(inputs, groups.size())
            }
            Self::Collective(Collective::TupleAllToAll, _) => bytes * inputs.len(),
            _ if self.layers(inputs[0]).is_none() => 0,
            Self::Collective(Collective::AllGather { .. }, groups) => bytes * groups.size(),
            _ => bytes,
        }
    }

    pub(super) fn run(
        &self,
        inputs: &[&Tensor],
        result: &Shape,
        caller: &mut Caller<'_>,
    ) -> Result<Vec<Tensor>> {
        let (shape, input, size) = (inputs[0].shape(), inputs[0].as_bytes(), caller.size());
        let Some(op) = self.op(shape, caller.rank, size) else {
            return Ok(vec![ragged::run(inputs, caller)?]);
        };
        if let Self::Collective(Collective::TupleAllToAll, _) = self {
            return tuple_all_to_all(&op, inputs, caller);
        }
        let mut call =
            |input: &[u8], output: &mut [u8]| caller.call(&op, shape.element_type(), input, output);
        // A device that is no target gets zeros.
        let build =
            if matches!(op, Op::Permute { source: None, .. }) { Tensor::build } else { Tensor::overwrite };
        let output = build(result.clone(), |output: &mut [u8]| {
            let Some(layers) = self.layers(shape) else { return call(input, output) };
            let mut blocks = Storage::to_overwrite(input.len().max(output.len()))?;
            match op {
                Op::ReduceScatter { .. } => {
                    transpose_blocks(input, layers, size, &mut blocks);
                    return call(&blocks, output);
                }
                Op::AllToAll { .. } => {
                    transpose_blocks(input, layers, size, output);
                    call(output, &mut blocks)?;
                }
                _ => call(input, &mut blocks)?,
            }
            transpose_blocks(&blocks, size, layers, output);
            Ok(())
        })?;
        Ok(vec![output])
    }
}

/// Each result gets storage of its own, so that it can be freed on its own.
fn tuple_all_to_all(op: &Op, inputs: &[&Tensor], caller: &mut Caller<'_>) -> Result<Vec<Tensor>> {
    let shape = inputs[0].shape();
    let block = |index: usize| index * shape.byte_count()..(index + 1) * shape.byte_count();
    let mut outgoing = Storage::new(inputs.len() * shape.byte_count())?;
    for (index, input) in inputs.iter().enumerate() {
        outgoing[block(index)].copy_from_slice(input.as_bytes());
    }
    let mut incoming = Storage::new(outgoing.len())?;
    caller.call(op, shape.element_type(), &outgoing, &mut incoming)?;
    drop(outgoing);
    (0..inputs.len()).map(|index| Tensor::from_bytes(shape.clone(), &incoming[block(index)])).collect()
}
