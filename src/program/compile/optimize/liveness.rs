//! Liveness analysis: which buffers are needed, and until which step.

use std::collections::VecDeque;

use crate::program::compile::body::{Action, Body, Step};
use crate::program::compile::compute::Compute;
use crate::tensor::Shape;

/// A buffer up to this size is kept from one iteration to the next. For a larger one, allocating is a small part of the
/// work.
const KEPT_BUFFER_BYTES_MAX: u64 = 16 << 10;
/// The most that all the loops of a program keep.
const KEPT_BYTES_MAX: u64 = 2 << 20;

/// For each slot, whether it is one of the body's results.
fn results_only(body: &Body) -> Vec<bool> {
    let mut is_needed = vec![false; body.shapes.len()];
    for result in &body.results {
        is_needed[result.slot] = true;
    }
    is_needed
}

/// Removes the steps whose results nothing uses. A step that involves other devices or the client stays even so, unless it
/// is a join. A factorisation's vectors that nothing uses become empty, so that they are not computed.
pub(in crate::program::compile) fn remove_dead_steps(body: &mut Body) {
    let mut is_needed = results_only(body);
    body.steps.reverse();
    body.steps.retain(|step| {
        let has_effect = matches!(step.action, Action::Barrier)
            || step.action.is_heard_by_client()
            || step.action.communicates() && !matches!(step.action, Action::Join(..));
        let stays = has_effect || step.outputs.iter().any(|&slot| is_needed[slot]);
        if let Action::Compute(Compute::LinearAlgebra(routine)) = &step.action {
            for &slot in step.outputs[routine.optional_results()].iter().filter(|&&slot| !is_needed[slot]) {
                body.shapes[slot] =
                    Shape::new(body.shapes[slot].element_type(), &[0]).expect("it is a valid shape");
            }
        }
        if stays {
            for input in &step.inputs {
                is_needed[input.slot] = true;
            }
        }
        stays
    });
    body.steps.reverse();
}

/// Fills in each step's `frees` and the body's `is_movable`, and drops the constants that nothing reads.
pub(super) fn free_after_last_use(body: &mut Body) {
    // For each slot, how many hold it to the end.
    let mut holders = vec![0usize; body.shapes.len()];
    for result in &body.results {
        holders[result.slot] += 1;
    }
    let mut is_read = results_only(body);
    for input in body.steps.iter().flat_map(|step| &step.inputs) {
        is_read[input.slot] = true;
    }
    body.used_parameters = (0..body.parameter_count).filter(|&slot| is_read[slot]).collect();
    body.constants.retain(|&(slot, _)| is_read[slot]);
    for &(slot, _) in &body.constants {
        holders[slot] += 1;
    }
    body.is_movable = body.results.iter().map(|result| holders[result.slot] == 1).collect();
    let mut is_needed = Vec::from_iter(holders.into_iter().map(|count| count > 0));
    for step in body.steps.iter_mut().rev() {
        let touched = step.inputs.iter().map(|input| input.slot).chain(step.outputs.iter().copied());
        // Going backwards, the first step that touches a buffer is its last use.
        step.frees = touched.filter(|&slot| !std::mem::replace(&mut is_needed[slot], true)).collect();
        step.frees.sort_unstable();
    }
}

/// Marks the small buffers as kept, for as long as the program's `kept_bytes` allow.
pub(super) fn keep_small_buffers(body: &mut Body, kept_bytes: &mut u64) {
    for slot in
        (0..body.parameter_count).chain(body.steps.iter().flat_map(|step| step.outputs.iter().copied()))
    {
        let bytes = body.shapes[slot].byte_count() as u64;
        if bytes <= KEPT_BUFFER_BYTES_MAX && *kept_bytes + bytes <= KEPT_BYTES_MAX {
            body.is_kept[slot] = true;
            *kept_bytes += bytes;
        }
    }
}

/// The most memory that the body holds at once. Constants count for the whole run, and arguments not at all.
pub(super) fn peak_bytes(body: &Body) -> u128 {
    let mut freeable_bytes = vec![0; body.shapes.len()];
    // The scratch of each collective that may still be going on.
    let mut started = VecDeque::new();
    let mut live = 0u128;
    let mut peak = 0u128;
    for step @ Step { action, outputs, frees, .. } in &body.steps {
        for &slot in outputs.iter().filter(|_| !matches!(action, Action::Keep)) {
            freeable_bytes[slot] = body.shapes[slot].byte_count() as u128;
            live += freeable_bytes[slot];
        }
        let scratch_bytes = body.scratch_bytes(step);
        peak = peak.max(live + scratch_bytes);
        if let Action::StartExchange(_) = action {
            started.push_back(scratch_bytes);
            live += scratch_bytes;
        } else if let Action::Await(_) = action {
            live -= started.pop_front().unwrap_or(0);
        }
        live -= frees.iter().map(|&slot| freeable_bytes[slot]).sum::<u128>();
    }
    peak + body.constants.iter().map(|(_, tensor)| tensor.as_bytes().len() as u128).sum::<u128>()
}
