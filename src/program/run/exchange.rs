//! Runs XLA's collectives on shaped arrays, as the engine's ops on flat buffers.

use super::ragged;
use crate::collective::call::Call;
use crate::collective::engine::{Buffers, Executor, Steps, packing};
use crate::collective::op::FlatOp;
use crate::error::{Result, error};
use crate::program::compile::exchange::{Exchange, GATHERED_BYTES_MAX};
use crate::program::graph::CollectiveOp;
use crate::program::kernel::fusion::{BLOCK_LEN, Fusion};
use crate::program::kernel::movement::transpose_blocks;
use crate::program::kernel::registers::Registers;
use crate::tensor::{ElementType, Shape, Storage, Tensor};

/// Makes the call of one step, and returns its results. `result` is the shape of the first.
pub(super) fn run(
    exchange: &Exchange,
    inputs: &[Tensor],
    result: &Shape,
    executor: &mut Executor<'_>,
) -> Result<Vec<Tensor>> {
    let first = &inputs[0];
    let output = match exchange {
        Exchange::Folded(fusion, _) => gather_and_fold(fusion, first, executor)?,
        Exchange::Permute(_) => on_one_array(exchange, first, result, executor)?,
        Exchange::Collective(collective, _) => match collective {
            CollectiveOp::RaggedAllToAll => ragged::run(inputs, executor)?,
            CollectiveOp::BroadcastFromRoots => broadcast_from_root(first, &inputs[1], executor)?,
            CollectiveOp::TupleAllToAll => {
                let op = op_of(exchange, first.shape().element_count(), executor);
                return on_packed_arrays(op, inputs, executor);
            }
            // The optimiser has combined several all-reduces into this one.
            CollectiveOp::AllReduce { .. } if inputs.len() > 1 => {
                let count = exchange.packed_count(inputs.iter().map(Tensor::shape));
                return on_packed_arrays(op_of(exchange, count, executor), inputs, executor);
            }
            CollectiveOp::AllReduce { .. }
            | CollectiveOp::AllGather { .. }
            | CollectiveOp::ReduceScatter { .. }
            | CollectiveOp::AllToAll { .. }
            | CollectiveOp::Broadcast => on_one_array(exchange, first, result, executor)?,
        },
    };
    Ok(vec![output])
}

fn op_of(exchange: &Exchange, count: usize, executor: &Executor<'_>) -> FlatOp {
    let members = executor.members;
    exchange.op(count, members.own_rank(), members.size()).expect("only a ragged all-to-all has no fixed op")
}

/// Runs an op from one array into another. If the blocks lie in several layers, it makes the input's blocks
/// contiguous first, and puts the result's back into layers afterwards.
fn on_one_array(
    exchange: &Exchange,
    input: &Tensor,
    result: &Shape,
    executor: &mut Executor<'_>,
) -> Result<Tensor> {
    let shape = input.shape();
    let input = input.as_bytes();
    let size = executor.members.size();
    let op = op_of(exchange, shape.element_count(), executor);
    let (has_input_blocks, has_result_blocks) = exchange.sides_with_blocks();
    let call = |input: &[u8], output: &mut [u8]| {
        executor.run(op, shape.element_type(), Buffers::separate(input, output))
    };
    Tensor::overwrite(result.clone(), |output| {
        let Some(layers) = exchange.layers(shape) else { return call(input, output) };
        let mut blocks = Storage::to_overwrite(input.len().max(output.len()))?;
        if !has_input_blocks {
            call(input, &mut blocks)?;
        } else if has_result_blocks {
            // The output serves as scratch for the input's blocks.
            transpose_blocks(input, layers, size, output);
            call(output, &mut blocks)?;
        } else {
            transpose_blocks(input, layers, size, &mut blocks);
            return call(&blocks, output);
        }
        transpose_blocks(&blocks, size, layers, output);
        Ok(())
    })
}

/// A broadcast whose root is data. The members first check that they name the same one, since each would otherwise make
/// another call.
fn broadcast_from_root(input: &Tensor, root: &Tensor, executor: &mut Executor<'_>) -> Result<Tensor> {
    let (rank, size) = (executor.members.own_rank(), executor.members.size());
    let mut roots = vec![0i32; size];
    let buffers = Buffers::separate(root.as_bytes(), bytemuck::cast_slice_mut(&mut roots));
    executor.run(FlatOp::AllGather { count: 1 }, ElementType::S32, buffers)?;
    if let Some(other) = roots.iter().position(|&root| root != roots[0]) {
        return Err(error!(
            Mismatch,
            "rank 0 of the group names the root {}, but rank {other} names {}", roots[0], roots[other]
        ));
    }
    let root = usize::try_from(roots[0]).ok().filter(|&root| root < size);
    let root = root.ok_or_else(|| {
        error!(InvalidArgument, "the root is {}, but the group has {size} members", roots[0])
    })?;
    let op = Call::Broadcast { root }.op(rank, size, input.shape().element_count())?;
    Tensor::overwrite(input.shape().clone(), |output| {
        executor.run(op, input.shape().element_type(), Buffers::separate(input.as_bytes(), output))
    })
}

/// Runs one op on the inputs laid end to end. Each result gets storage of its own, so that it can be freed on its own.
fn on_packed_arrays(op: FlatOp, inputs: &[Tensor], executor: &mut Executor<'_>) -> Result<Vec<Tensor>> {
    let element_type = inputs[0].shape().element_type();
    let counts =
        inputs.iter().map(|input| packing::packed_count(input.shape().element_count(), op.reduction()));
    let mut bucket = Storage::to_overwrite(counts.sum::<usize>() * element_type.size())?;
    let lengths = inputs.iter().map(|input| input.as_bytes().len());
    let mut outputs = lengths.map(Storage::to_overwrite).collect::<Result<Vec<_>>>()?;
    let mut buffers: Vec<Buffers<'_>> = inputs
        .iter()
        .zip(&mut outputs)
        .map(|(input, output)| Buffers::separate(input.as_bytes(), output))
        .collect();
    packing::run_packed(executor, op, element_type, &mut buffers, &mut bucket)?;
    let results = inputs.iter().zip(outputs);
    Ok(results.map(|(input, output)| Tensor::from_storage(input.shape().clone(), output)).collect())
}

/// An all-reduce with a reducer of its own: gathers every member's values, a part at a time, and folds them in rank
/// order.
fn gather_and_fold(fusion: &Fusion, input: &Tensor, executor: &mut Executor<'_>) -> Result<Tensor> {
    let element_type = input.shape().element_type();
    let element_bytes = element_type.size();
    let members = executor.members.size();
    let part_len = (GATHERED_BYTES_MAX / members / element_bytes).min(input.shape().element_count()).max(1);
    let part_bytes = part_len * element_bytes;
    let mut gathered = Storage::new(members * part_bytes)?;
    // The reducer cannot write over its own operand, so each block of totals is copied here first.
    let mut earlier = Storage::new(BLOCK_LEN * element_bytes)?;
    let block_bytes = earlier.len();
    let mut registers = Registers::default();
    Tensor::overwrite(input.shape().clone(), |output| {
        for (part, totals) in input.as_bytes().chunks(part_bytes).zip(output.chunks_mut(part_bytes)) {
            let gathered = &mut gathered[..members * part.len()];
            let op = FlatOp::AllGather { count: part.len() / element_bytes };
            executor.run(op, element_type, Buffers::separate(part, gathered))?;
            let (first, others) = gathered.split_at(part.len());
            totals.copy_from_slice(first);
            for values in others.chunks(part.len()) {
                for (totals, values) in totals.chunks_mut(block_bytes).zip(values.chunks(block_bytes)) {
                    let earlier = &mut earlier[..totals.len()];
                    earlier.copy_from_slice(totals);
                    let count = values.len() / element_bytes;
                    fusion.apply(&[earlier, values], count, &mut registers, &mut [totals]);
                }
            }
        }
        Ok(())
    })
}
