//! Combines small all-reduces that are independent and near each other into one call, which pays the latency only once.
//!
//! The first such all-reduce is held back while later ones join it. Small local steps that need its results are held
//! back with it, and steps that are independent of it pass it.

use std::collections::HashSet;

use crate::program::compile::body::{Action, Body, BufferSlot, Step};
use crate::tensor::Shape;

/// Only arrays up to this size are combined. Above it, copying an array costs more than a call of its own.
const ARRAY_BYTES_MAX: usize = 64 << 10;
/// The most bytes in one combined call.
const BATCH_BYTES_MAX: usize = 1 << 20;

/// An all-reduce that is held back.
struct Batch {
    /// The all-reduce, and then the steps that are held back behind it.
    steps: Vec<Step>,
    /// The size of the all-reduce's inputs, once they are packed.
    bytes: usize,
    /// The buffers that those steps will make.
    pending: HashSet<BufferSlot>,
}

impl Batch {
    fn is_needed_by(&self, step: &Step) -> bool {
        step.inputs.iter().any(|input| self.pending.contains(&input.slot))
    }

    /// Whether another all-reduce has the same reduction, groups and element type, and fits.
    fn has_room_for(&self, step: &Step) -> bool {
        let first = &self.steps[0];
        let (Action::Exchange(ours), Action::Exchange(theirs)) = (&first.action, &step.action) else {
            return false;
        };
        ours.reduction() == theirs.reduction()
            && std::ptr::eq(ours.groups(), theirs.groups())
            && first.inputs[0].element_type() == step.inputs[0].element_type()
            && self.bytes + packed_bytes(step) <= BATCH_BYTES_MAX
    }
}

/// Whether every buffer that the step reads or makes is small.
fn is_small(step: &Step, shapes: &[Shape]) -> bool {
    let inputs = step.inputs.iter().map(|input| input.slot);
    inputs.chain(step.outputs.iter().copied()).all(|slot| shapes[slot].byte_count() <= ARRAY_BYTES_MAX)
}

fn is_all_reduce(step: &Step) -> bool {
    matches!(&step.action, Action::Exchange(exchange) if exchange.reduction().is_some())
}

/// The bytes that an all-reduce's input takes in a combined call.
fn packed_bytes(step: &Step) -> usize {
    let shape = &step.inputs[0].shape;
    let exchange = step.action.exchange().expect("an all-reduce is an exchange");
    exchange.packed_count([shape]) * shape.element_type().size()
}

pub(super) fn run(body: &mut Body) {
    let mut open: Option<Batch> = None;
    for step in std::mem::take(&mut body.steps) {
        let is_small = is_small(&step, &body.shapes);
        if let Some(batch) = &mut open {
            let waits = batch.is_needed_by(&step);
            let communicates = step.action.communicates();
            if !waits && is_small && is_all_reduce(&step) && batch.has_room_for(&step) {
                batch.bytes += packed_bytes(&step);
                batch.pending.extend(&step.outputs);
                batch.steps[0].inputs.extend(step.inputs);
                batch.steps[0].outputs.extend(step.outputs);
                continue;
            }
            if waits && is_small && !communicates && !step.action.is_heard_by_client() {
                batch.pending.extend(&step.outputs);
                batch.steps.push(step);
                continue;
            }
            // A large all-reduce or a local step may go ahead of the batch. Anything else ends it.
            let may_pass = if is_all_reduce(&step) { !is_small } else { !communicates };
            if waits || !may_pass || matches!(step.action, Action::Barrier) {
                body.steps.append(&mut batch.steps);
                open = None;
            }
        }
        if is_small && is_all_reduce(&step) {
            let bytes = packed_bytes(&step);
            let pending = step.outputs.iter().copied().collect();
            open = Some(Batch { steps: vec![step], bytes, pending });
        } else {
            body.steps.push(step);
        }
    }
    if let Some(batch) = open {
        body.steps.extend(batch.steps);
    }
}
