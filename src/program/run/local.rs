//! The steps that a device computes alone.

use bytemuck::{cast_slice, cast_slice_mut};
use smallvec::SmallVec;

use super::frame::Frame;
use crate::error::Result;
use crate::program::compile::body::{Array, Body, BufferSlot, Step};
use crate::program::compile::compute::Compute;
use crate::program::kernel::fusion::Operands;
use crate::program::kernel::movement::ArrayRef;
use crate::program::kernel::{Team, indexing, random, sort};
use crate::tensor::{Exact, Number, Tensor, with_number};

/// Runs a kernel on the frame's buffers, and puts its results there.
///
/// It is not inlined, so that its locals stay off the stack while the evaluator recurses into loops and branches.
#[inline(never)]
pub(super) fn run(
    compute: &Compute,
    step: &Step,
    body: &Body,
    frame: &mut Frame,
    team: &mut Team<'_>,
) -> Result<()> {
    let is_in_place = compute.works_in_place();
    // In a loop, most steps write over their one result of the last iteration, or over their input. That needs no tensor to move.
    if let [slot] = *step.outputs
        && (!is_in_place || frame.hand_over(step, 0))
        && let (before, [Some(result), after @ ..]) = frame.slots.split_at_mut(slot)
        && let Some(output) = result.unshared_bytes()
    {
        let tensor = |input: usize| if input < slot { &before[input] } else { &after[input - slot - 1] };
        return run_on(compute, step, body, tensor, &mut [output], team);
    }
    let mut results = SmallVec::<[Tensor; 4]>::new();
    for (place, &slot) in step.outputs.iter().enumerate() {
        results.push(match is_in_place {
            true => frame.take_to_change(body, step, place)?,
            false => frame.take_to_overwrite(slot, &body.shapes[slot])?,
        });
    }
    let mut outputs = SmallVec::<[&mut [u8]; 4]>::new();
    for result in &mut results {
        outputs.push(result.unshared_bytes().expect("the frame gives memory that nothing shares"));
    }
    run_on(compute, step, body, |input| &frame.slots[input], &mut outputs, team)?;
    drop(outputs);
    for (&slot, result) in step.outputs.iter().zip(results) {
        frame.slots[slot] = Some(result);
    }
    Ok(())
}

/// `tensor` gives what a slot holds.
#[inline(always)]
fn run_on<'a>(
    compute: &Compute,
    step: &'a Step,
    body: &Body,
    tensor: impl Fn(BufferSlot) -> &'a Option<Tensor>,
    outputs: &mut [&mut [u8]],
    team: &mut Team<'_>,
) -> Result<()> {
    // A generator's state and a factorisation's status are results too, even for an empty array.
    if outputs.iter().all(|output| output.is_empty()) {
        return Ok(());
    }
    let mut inputs = Operands::new();
    for Array { slot, shape, view } in
        &step.inputs[if compute.works_in_place() { outputs.len() } else { 0 }..]
    {
        let bytes = tensor(*slot).as_ref().expect("a buffer is kept until its last use").as_bytes();
        inputs.push(ArrayRef { bytes, view, size: shape.element_type().size() });
    }
    run_kernel(compute, step, body, &inputs, outputs, team)
}

/// The kernel must write every byte of its outputs. If it works in place, `inputs` lacks those that became the outputs.
fn run_kernel(
    compute: &Compute,
    step: &Step,
    body: &Body,
    inputs: &[ArrayRef<'_>],
    outputs: &mut [&mut [u8]],
    team: &mut Team<'_>,
) -> Result<()> {
    let shape = &body.shapes[step.outputs[0]];
    let row_len = || step.inputs[0].dimensions()[step.inputs[0].dimensions().len() - 1];
    match compute {
        Compute::Iota => {
            with_number!(shape.element_type(), T => count_up::<T>(outputs[0]));
            Ok(())
        }
        Compute::Fused(fusion) => fusion.evaluate(inputs, shape.element_count(), outputs, team),
        Compute::Reduce(reduction, fusion) => {
            reduction.run(inputs[0].first(), fusion, &inputs[1..], outputs[0], team)
        }
        Compute::FoldInOrder(fusion) => fusion.fold(inputs, outputs, team),
        Compute::Cumulate(cumulation) => cumulation.run(outputs[0], shape.element_type().size(), team),
        Compute::Assemble(places) => inputs
            .iter()
            .zip(places)
            .try_for_each(|(input, places)| input.copy_together(outputs[0], places, team)),
        Compute::Gather => indexing::gather(inputs[0], cast_slice(inputs[1].bytes), outputs[0], team),
        Compute::Scatter(scatter) => scatter.run(outputs, cast_slice(inputs[0].bytes), &inputs[1..], team),
        Compute::Product(product) => product.run(inputs[0].bytes, inputs[1].bytes, outputs[0], team),
        Compute::OrderByKeys => {
            sort::by_keys(cast_slice(inputs[0].bytes), row_len(), cast_slice_mut(outputs[0]), team)
        }
        Compute::OrderByComparator(precedes) => {
            let arrays: Vec<_> = inputs.iter().map(|input| (input.bytes, input.size)).collect();
            sort::by_comparator(precedes, &arrays, row_len(), cast_slice_mut(outputs[0]), team)
        }
        Compute::Fourier(fourier) => fourier.run(inputs[0].bytes, outputs[0], team),
        Compute::LinearAlgebra(routine) => {
            let inputs = Vec::from_iter(inputs.iter().map(|input| input.bytes));
            routine.run(&step.inputs[0].shape, &inputs, outputs, team)
        }
        &Compute::RandomBits(algorithm) => random::generate(algorithm, inputs[0].bytes, outputs, team),
    }
}

#[inline(never)]
fn count_up<T: Number>(output: &mut [u8]) {
    for (value, index) in cast_slice_mut(output).iter_mut().zip(0..) {
        *value = T::from_exact(Exact::Signed(index));
    }
}
