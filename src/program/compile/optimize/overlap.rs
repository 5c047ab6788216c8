//! Lets a collective go on while the device computes what does not depend on it.
//!
//! A collective first moves up to where its inputs are ready. Then the steps that need its results are held back, while
//! independent ones pass. All devices compile the same program, so their collectives stay in one order.

use std::collections::{HashSet, VecDeque};

use crate::program::compile::body::{Action, Array, Body, BufferSlot, Step};
use crate::program::compile::compute::Compute;
use crate::tensor::Shape;

/// The least work, in nanoseconds, that is worth passing a collective to another thread.
const OVERLAPPED_NANOS_MIN: u64 = 50_000;
/// The most steps of that size that may pass a step which is held back. Its inputs stay alive meanwhile.
const STEPS_PASSED_MAX: usize = 16;

/// About how long a step computes.
fn nanos(step: &Step, shapes: &[Shape]) -> u64 {
    let inputs = step.inputs.iter().map(|input| input.shape.element_count());
    let count =
        inputs.chain(step.outputs.iter().map(|&slot| shapes[slot].element_count())).max().unwrap_or(0);
    let nanos = match &step.action {
        Action::Compute(Compute::Product(product)) => product.nanos(),
        Action::Compute(Compute::Fused(fusion) | Compute::Reduce(_, fusion)) => fusion.nanos(count),
        Action::Compute(Compute::Assemble(_) | Compute::Iota) => count / 4,
        Action::Compute(_) => count,
        Action::While { .. } | Action::Conditional(_) => usize::MAX,
        _ => 0,
    };
    (nanos as u64).min(OVERLAPPED_NANOS_MIN)
}

/// Whether no collective may move across the step, or go on during it.
fn is_fence(step: &Step) -> bool {
    matches!(step.action, Action::Barrier)
        || step.action.communicates() && !matches!(step.action, Action::Exchange(_))
}

pub(super) fn run(body: &mut Body) {
    if body.steps.iter().any(|step| matches!(step.action, Action::Exchange(_))) {
        hoist(body);
        let mut schedule = OverlapSchedule::default();
        for step in std::mem::take(&mut body.steps) {
            schedule.add(step, &body.shapes);
        }
        schedule.release_held(&body.shapes);
        schedule.await_started(schedule.started.len(), &body.shapes);
        body.steps = schedule.steps;
    }
}

/// Moves each collective up, if that gives it work to overlap with.
fn hoist(body: &mut Body) {
    let mut last_reader = vec![0; body.shapes.len()];
    for (index, step) in body.steps.iter().enumerate() {
        step.inputs.iter().for_each(|input| last_reader[input.slot] = index);
    }
    body.results.iter().for_each(|result| last_reader[result.slot] = usize::MAX);
    // A *gap* `n` lies just before step `n`. These are the gap after each buffer's step, and the work before each gap.
    let mut ready_at = vec![0; body.shapes.len()];
    let mut work_before = vec![0];
    let (mut after_fence, mut after_exchange) = (0, 0);
    let mut places = Vec::new();
    for (index, step) in body.steps.iter().enumerate() {
        let mut gap = index;
        if let Action::Exchange(_) = step.action {
            let ready = step.inputs.iter().map(|input| ready_at[input.slot]).fold(after_fence, usize::max);
            let is_freed = |input: &&Array| ready_at[input.slot] > 0 && last_reader[input.slot] == index;
            let freed: usize =
                step.inputs.iter().filter(is_freed).map(|input| input.shape.byte_count()).sum();
            let made: usize = step.outputs.iter().map(|&slot| body.shapes[slot].byte_count()).sum();
            // One that adds to the memory in use, such as a gather of weights, runs only one collective ahead.
            let earliest = if made <= freed { ready } else { ready.max(after_exchange) };
            if work_before[index] - work_before[earliest] >= OVERLAPPED_NANOS_MIN {
                gap = earliest;
            }
            after_exchange = index + 1;
        }
        // A callback may be the last sign of life before a collective that never ends.
        if is_fence(step) || step.action.is_heard_by_client() {
            after_fence = index + 1;
        }
        step.outputs.iter().for_each(|&slot| ready_at[slot] = index + 1);
        work_before.push(work_before[index] + nanos(step, &body.shapes));
        places.push((gap, gap == index));
    }
    if places.iter().any(|&(_, stays)| !stays) {
        let mut steps = Vec::from_iter(places.into_iter().zip(std::mem::take(&mut body.steps)));
        steps.sort_by_key(|&(place, _)| place);
        body.steps = steps.into_iter().map(|(_, step)| step).collect();
    }
}

/// The steps in their new order, as far as it is known.
#[derive(Default)]
struct OverlapSchedule {
    steps: Vec<Step>,
    /// The work in all of those.
    nanos: u64,
    /// The collectives that have not been awaited, oldest first. Each has its index in `steps` and the work before it.
    started: VecDeque<(usize, u64)>,
    /// The steps that are held back, and how many large ones have passed the first of them.
    held: Vec<Step>,
    passed_count: usize,
    /// The buffers that the started collectives and the held steps will make.
    pending: HashSet<BufferSlot>,
}

impl OverlapSchedule {
    fn needs_pending(&self, step: &Step) -> bool {
        step.inputs.iter().any(|input| self.pending.contains(&input.slot))
    }

    fn add(&mut self, step: Step, shapes: &[Shape]) {
        let keeps_its_place =
            is_fence(&step) || step.action.exchange().is_some() || step.action.is_heard_by_client();
        if !keeps_its_place && self.needs_pending(&step) {
            self.pending.extend(&step.outputs);
            return self.held.push(step);
        }
        self.passed_count +=
            usize::from(!self.held.is_empty() && nanos(&step, shapes) >= OVERLAPPED_NANOS_MIN);
        if keeps_its_place || self.passed_count > STEPS_PASSED_MAX {
            self.release_held(shapes);
        }
        self.place(step, shapes);
    }

    fn release_held(&mut self, shapes: &[Shape]) {
        self.passed_count = 0;
        for step in std::mem::take(&mut self.held) {
            for slot in &step.outputs {
                self.pending.remove(slot);
            }
            self.place(step, shapes);
        }
    }

    /// Appends a step, after waits for the collectives that it needs.
    fn place(&mut self, step: Step, shapes: &[Shape]) {
        if is_fence(&step) {
            self.await_started(self.started.len(), shapes);
        }
        while !self.started.is_empty() && self.needs_pending(&step) {
            self.await_started(1, shapes);
        }
        if let Action::Exchange(_) = step.action {
            self.pending.extend(&step.outputs);
            self.started.push_back((self.steps.len(), self.nanos));
        }
        self.nanos += nanos(&step, shapes);
        self.steps.push(step);
    }

    /// Ends the oldest collectives. One that has had little work to overlap with stays a plain step.
    fn await_started(&mut self, count: usize, shapes: &[Shape]) {
        for (index, nanos_before) in self.started.drain(..count) {
            let step = &mut self.steps[index];
            for slot in &step.outputs {
                self.pending.remove(slot);
            }
            if let Some(exchange) =
                step.action.exchange().filter(|_| self.nanos - nanos_before >= OVERLAPPED_NANOS_MIN)
            {
                step.action = Action::StartExchange(exchange.clone());
                let results = step.outputs.iter().map(|&slot| Array::dense(slot, shapes[slot].clone()));
                let wait = Step {
                    node: step.node.clone(),
                    action: Action::Await(step.outputs[0]),
                    inputs: step.inputs.iter().cloned().chain(results).collect(),
                    outputs: Vec::new(),
                    frees: Vec::new(),
                };
                self.steps.push(wait);
            }
        }
    }
}
