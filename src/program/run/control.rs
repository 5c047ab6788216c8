//! Runs loops and branches. Their frames are used again, so an iteration on small arrays allocates nothing.

use std::sync::Arc;

use super::Evaluator;
use super::frame::Frame;
use crate::error::Result;
use crate::program::compile::body::{Body, Step};

impl<'env> Evaluator<'_, 'env, '_> {
    fn take_frame(&mut self, body: &Body) -> Box<Frame> {
        self.frames[body.index].take().unwrap_or_else(|| Frame::new(body))
    }

    /// `step` is the loop's own, in the body `outer` with the frame `frame`.
    #[inline(never)]
    pub(super) fn run_loop(
        &mut self,
        condition: &'env Body,
        body: &'env Body,
        outer: &Body,
        step: &Step,
        frame: &mut Frame,
    ) -> Result<()> {
        let (mut state, mut test) = (self.take_frame(body), self.take_frame(condition));
        frame.pass_on(outer, step, 0..step.inputs.len(), &mut state);
        let hot_loop = &self.program.hot_loops[body.index];
        let mut iterations = 0;
        loop {
            // A timeline shows the steps of each iteration for as long as it has room.
            if self.timeline.as_ref().is_none_or(|timeline| timeline.omitted > 0)
                && let Some(native) = hot_loop.native(condition, body, &mut iterations)
            {
                native.run(&mut state.slots[..body.parameter_count], self.signal)?;
                break;
            }
            if !self.holds(condition, &state, &mut test)? {
                break;
            }
            self.signal.check()?;
            self.run(body, &mut state)?;
            state.advance_state(body);
            iterations += 1;
        }
        hot_loop.count(iterations);
        for (last, &output) in state.slots.iter_mut().zip(&step.outputs) {
            frame.slots[output] = last.take();
        }
        self.frames[condition.index] = Some(test);
        self.frames[body.index] = Some(state);
        Ok(())
    }

    /// Runs a loop's condition on the state.
    #[inline]
    fn holds(&mut self, condition: &'env Body, state: &Frame, test: &mut Frame) -> Result<bool> {
        for &slot in &condition.used_parameters {
            test.slots[slot].clone_from(&state.slots[slot]);
        }
        self.run(condition, test)?;
        let holds = test.get(condition.results[0].slot).as_bytes() == [1];
        // The body can write over its state only if nothing else holds that.
        for &slot in &condition.used_parameters {
            test.slots[slot] = None;
        }
        Ok(holds)
    }

    #[inline(never)]
    pub(super) fn run_branch(
        &mut self,
        branches: &'env [Arc<Body>],
        outer: &Body,
        step: &Step,
        frame: &mut Frame,
    ) -> Result<()> {
        // As in XLA, an index out of range picks the last branch. Read as unsigned, a negative one is large.
        let index: u32 = bytemuck::pod_read_unaligned(frame.get(step.inputs[0].slot).as_bytes());
        let index = (index as usize).min(branches.len() - 1);
        let first = 1 + branches[..index].iter().map(|branch| branch.parameter_count).sum::<usize>();
        let branch = &*branches[index];
        let mut inner = self.take_frame(branch);
        frame.pass_on(outer, step, first..first + branch.parameter_count, &mut inner);
        self.run(branch, &mut inner)?;
        inner.return_results(branch, &mut frame.slots, &step.outputs);
        self.frames[branch.index] = Some(inner);
        Ok(())
    }
}
