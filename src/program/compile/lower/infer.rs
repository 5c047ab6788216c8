//! The rules for each collective's operands, and the shape of its result.

use crate::collective::reduce::{Fold, Reduction};
use crate::error::{Result, counted, error, require};
use crate::program::compile::exchange::{call_of, dimension_of};
use crate::program::graph::CollectiveOp;
use crate::tensor::Shape;

/// Bounds the tables that a ragged all-to-all builds when it runs.
const RAGGED_UPDATES_MAX: usize = 1 << 20;

/// The shape of the array, or of each of the arrays, that one call makes from these inputs.
pub(super) fn collective(
    collective: CollectiveOp<Reduction>,
    inputs: &[&Shape],
    group_size: usize,
) -> Result<Shape> {
    let input = inputs[0];
    match collective {
        CollectiveOp::AllReduce { .. }
        | CollectiveOp::AllGather { .. }
        | CollectiveOp::ReduceScatter { .. }
        | CollectiveOp::AllToAll { .. }
        | CollectiveOp::Broadcast => {
            let call = call_of(collective).expect("only a ragged all-to-all has no fixed call");
            if let Some(reduction) = call.reduction() {
                Fold::new(reduction, input.element_type())?;
            }
            let Some(dimension) = dimension_of(collective) else { return Ok(input.clone()) };
            let Some(length) = call.result_length(size_of(input, dimension)?, group_size) else {
                return Err(error!(
                    InvalidArgument,
                    "dimension {dimension} of {input} cannot be cut into equal blocks for a group of {group_size}"
                ));
            };
            input.with_dimension(dimension, length)
        }
        CollectiveOp::TupleAllToAll => {
            require!(
                inputs.len() == group_size,
                "all_to_all with no dimension takes an input for each of a group's {}, but has {}; \
                 to cut one array into blocks, set dimension",
                counted(group_size, "member"),
                inputs.len()
            );
            for &other in inputs {
                require!(other == input, "the inputs must have one shape, but include {input} and {other}");
            }
            Ok(input.clone())
        }
        CollectiveOp::BroadcastFromRoots => Ok(input.clone()),
        CollectiveOp::RaggedAllToAll => ragged(inputs, group_size),
    }
}

/// The size of a dimension, which must exist.
pub(super) fn size_of(shape: &Shape, dimension: usize) -> Result<usize> {
    require!(dimension < shape.dimensions().len(), "{shape} has no dimension {dimension}");
    Ok(shape.dimensions()[dimension])
}

/// Checks the six inputs of a ragged all-to-all. Its result has the shape of the second.
fn ragged(inputs: &[&Shape], group_size: usize) -> Result<Shape> {
    let (input, output, indices) = (inputs[0], inputs[1], inputs[2]);
    size_of(input, 0)?;
    size_of(output, 0)?;
    require!(
        input.without_leading() == output.without_leading(),
        "the input is {input} and the output {output}, but they may differ only in dimension 0"
    );
    for &other in &inputs[2..] {
        require!(
            other == indices,
            "offsets and sizes must have one shape, but include {indices} and {other}"
        );
    }
    require!(indices.element_type().is_integer(), "offsets and sizes must be integers, but are {indices}");
    let fits_group = match *indices.dimensions() {
        [entries] => entries.is_multiple_of(group_size),
        [members, _] => members == group_size,
        _ => false,
    };
    require!(
        fits_group,
        "offsets and sizes are {indices}, but must be [{group_size},U] or [{group_size}*U] for U updates per member"
    );
    let updates = indices.element_count();
    require!(updates <= RAGGED_UPDATES_MAX, "there are {updates} updates; the limit is {RAGGED_UPDATES_MAX}");
    Ok(output.clone())
}
