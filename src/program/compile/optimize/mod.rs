//! Optimisation passes over a body. Each takes about linear time, and none changes the bits of a result.

mod combine;
mod fuse;
mod liveness;
mod overlap;

pub(super) use self::liveness::remove_dead_steps;
use super::body::{Action, Body, Step};
use crate::error::Result;
use crate::system::heap;

/// What the finished bodies of a program add up to.
#[derive(Default)]
pub(super) struct BodyTotals {
    pub(super) body_count: usize,
    step_count: u64,
    /// The buffers that are kept from one iteration to the next.
    pub(super) kept_bytes: u64,
}

/// Runs all passes, which makes a body ready to run, and adds it to `totals`. `may_repeat` says that it belongs to a loop
/// or a branch.
pub(super) fn finish(body: &mut Body, may_repeat: bool, totals: &mut BodyTotals) -> Result<()> {
    remove_dead_steps(body);
    // A pass builds a new list of steps beside the old one.
    heap::expect(body.steps.len() * size_of::<Step>())?;
    for step in body.steps.extract_if(.., |step| matches!(step.action, Action::Constant(_))) {
        if let Action::Constant(tensor) = step.action {
            body.constants.push((step.outputs[0], tensor));
        }
    }
    fuse::run(body);
    combine::run(body);
    overlap::run(body);
    liveness::free_after_last_use(body);
    body.is_kept = vec![false; body.shapes.len()];
    if may_repeat {
        liveness::keep_small_buffers(body, &mut totals.kept_bytes);
    }
    body.peak_bytes = liveness::peak_bytes(body);
    body.communicates = body.steps.iter().any(|step| step.action.communicates());
    body.is_heard_by_client = body.steps.iter().any(|step| step.action.is_heard_by_client());
    body.numbers = totals.step_count..totals.step_count + body.steps.len() as u64;
    totals.step_count = body.numbers.end;
    body.index = totals.body_count;
    totals.body_count += 1;
    // Kernels are quickest on collapsed views. This comes last, because the passes compare views.
    for input in body.steps.iter_mut().flat_map(|step| &mut step.inputs) {
        input.view = input.view.collapsed();
    }
    body.steps.shrink_to_fit();
    heap::check()
}
