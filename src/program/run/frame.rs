//! [`Frame`]: the buffers of one body while it runs.

use crate::error::Result;
use crate::program::compile::body::{Body, BufferSlot, Step};
use crate::tensor::{Shape, Storage, Tensor};

/// A tensor for each slot that has one. Only its bytes count: it may have another shape than its slot.
///
/// A frame outlives a run of its body. A [kept](Body::is_kept) slot then still has its memory, and the next iteration
/// writes over that.
pub(super) struct Frame {
    pub(super) slots: Vec<Option<Tensor>>,
    /// Holds a loop's next state while it moves from the results to the arguments.
    next_state: Vec<Option<Tensor>>,
}

impl Frame {
    pub(super) fn new(body: &Body) -> Box<Self> {
        let mut slots = vec![None; body.shapes.len()];
        for (slot, tensor) in &body.constants {
            slots[*slot] = Some(tensor.clone());
        }
        Box::new(Self { slots, next_state: Vec::new() })
    }

    #[inline]
    pub(super) fn get(&self, slot: BufferSlot) -> &Tensor {
        self.slots[slot].as_ref().expect("a buffer is kept until its last use")
    }

    /// The inputs of a step that takes whole buffers, each with the shape under which the step sees it.
    pub(super) fn shaped_inputs(&self, step: &Step) -> Vec<Tensor> {
        step.inputs.iter().map(|input| self.get(input.slot).clone().with_shape(input.shape.clone())).collect()
    }

    /// Takes memory for a slot's next value. That is the slot's own if nothing else holds it.
    #[inline]
    pub(super) fn take_to_overwrite(&mut self, slot: BufferSlot, shape: &Shape) -> Result<Tensor> {
        if let Some(mut tensor) = self.slots[slot].take()
            && tensor.unshared_bytes().is_some()
        {
            return Ok(tensor);
        }
        Ok(Tensor::from_storage(shape.clone(), Storage::to_overwrite(shape.byte_count())?))
    }

    /// Makes one of a step's inputs its result in the same place, if nothing else needs it. Returns whether it has.
    #[inline]
    pub(super) fn hand_over(&mut self, step: &Step, place: usize) -> bool {
        let input = step.inputs[place].slot;
        let is_last_use = step.frees.binary_search(&input).is_ok()
            && step.inputs.iter().filter(|other| other.slot == input).count() == 1;
        let is_free =
            is_last_use && self.slots[input].as_mut().is_some_and(|tensor| tensor.unshared_bytes().is_some());
        if is_free {
            // The input's slot gets the result's old memory, so that neither has to allocate next time.
            self.slots.swap(input, step.outputs[place]);
        }
        is_free
    }

    /// Takes memory for one of a step's results, which starts as the input in the same place. It is the input's own if
    /// nothing else needs that.
    pub(super) fn take_to_change(&mut self, body: &Body, step: &Step, place: usize) -> Result<Tensor> {
        let (input, output) = (step.inputs[place].slot, step.outputs[place]);
        if self.hand_over(step, place) {
            return Ok(self.slots[output].take().expect("the input was there"));
        }
        let mut copy = self.take_to_overwrite(output, &body.shapes[output])?;
        copy.make_mut()?.copy_from_slice(self.get(input).as_bytes());
        Ok(copy)
    }

    /// Gives another body these inputs of a step as its arguments. A large one that is used for the last time is let go of
    /// here, so that the other may change it in place.
    pub(super) fn pass_on(
        &mut self,
        body: &Body,
        step: &Step,
        places: std::ops::Range<usize>,
        callee: &mut Self,
    ) {
        for (argument, input) in callee.slots.iter_mut().zip(&step.inputs[places]) {
            *argument = self.slots[input.slot].clone();
        }
        self.free_after(body, step);
    }

    #[inline(always)]
    pub(super) fn free_after(&mut self, body: &Body, step: &Step) {
        for &slot in &step.frees {
            if !body.is_kept[slot] {
                self.slots[slot] = None;
            }
        }
    }

    /// Puts a result in `target`, and keeps the memory that was there if it can be used again.
    #[inline]
    fn give_result(slots: &mut [Option<Tensor>], body: &Body, index: usize, target: &mut Option<Tensor>) {
        let slot = body.results[index].slot;
        if !body.is_movable[index] {
            target.clone_from(&slots[slot]);
        } else if body.is_kept[slot] {
            std::mem::swap(target, &mut slots[slot]);
        } else {
            *target = slots[slot].take();
        }
    }

    /// Lets go of the results that have been shared, except for constants and these first slots.
    fn free_shared_results(&mut self, body: &Body, first_slots: usize) {
        for (result, &is_movable) in body.results.iter().zip(&body.is_movable) {
            let slot = result.slot;
            if !is_movable
                && slot >= first_slots
                && body.constants.binary_search_by_key(&slot, |it| it.0).is_err()
            {
                self.slots[slot] = None;
            }
        }
    }

    /// Moves the results of a body that has run into these slots of another frame, and lets go of its arguments.
    pub(super) fn return_results(
        &mut self,
        body: &Body,
        caller: &mut [Option<Tensor>],
        outputs: &[BufferSlot],
    ) {
        for (index, &output) in outputs.iter().enumerate() {
            Self::give_result(&mut self.slots, body, index, &mut caller[output]);
        }
        self.free_shared_results(body, 0);
        self.slots[..body.parameter_count].fill(None);
    }

    /// Makes the results of a loop's body its arguments.
    #[inline]
    pub(super) fn advance_state(&mut self, body: &Body) {
        self.next_state.resize(body.parameter_count, None);
        let changed = || (0..body.parameter_count).filter(|&index| body.results[index].slot != index);
        for index in changed() {
            Self::give_result(&mut self.slots, body, index, &mut self.next_state[index]);
        }
        self.free_shared_results(body, body.parameter_count);
        for index in changed() {
            std::mem::swap(&mut self.slots[index], &mut self.next_state[index]);
            if !body.is_kept[index] {
                self.next_state[index] = None;
            }
        }
    }
}
