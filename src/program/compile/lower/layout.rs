//! Chooses the order in which an element-wise step goes through its elements, which is also the layout of its result.
//!
//! Any order gives the same values. A good one reads the inputs where they lie, in long runs.

use super::Emitter;
use crate::error::Result;
use crate::program::compile::body::{Action, Array};
use crate::program::kernel::View;
use crate::program::kernel::movement::crossing_axis;

/// An array with at most this many elements stays in the cache, where any order is quick.
const CACHED_ELEMENTS_MAX: usize = 1 << 13;
/// A loop over fewer neighbours than this spends most of its time starting and stopping.
const SHORT_RUN_LEN: usize = 48;
const LONG_RUN_LEN: usize = 256;

/// The view with only the first index of each axis along which it repeats.
fn without_repeats(view: &View) -> View {
    let repeating = (0..view.axes.len()).filter(|&axis| view.axes[axis].stride == 0);
    repeating.fold(view.clone(), |view, axis| view.sliced(axis, 0, 1, 1))
}

impl Emitter {
    /// The order of the axes for a step on these inputs, slowest first.
    pub(super) fn best_order(&self, inputs: &[Array]) -> Vec<usize> {
        let dimensions = inputs[0].dimensions();
        let mut order = Vec::from_iter(0..dimensions.len());
        if inputs[0].view.count() <= CACHED_ELEMENTS_MAX {
            return order;
        }
        // An input that is read in its own order can be fused, so one that an element-wise step makes counts most.
        let full = inputs.iter().filter(|input| !input.view.repeats());
        let preference = |input: &&Array| {
            (!matches!(self.maker_of(input), Some(Action::Apply(..))), !input.view.memory_order().is_sorted())
        };
        if let Some(leader) = full.min_by_key(preference) {
            return leader.view.memory_order();
        }
        // Every input repeats, as in the differences between all points and all centres. Their layouts cost little to
        // change, so a long axis can go last.
        let has_short_runs =
            |input: &Array| input.view.collapsed().axes.last().is_some_and(|it| it.len < SHORT_RUN_LEN);
        let longest = (0..dimensions.len()).max_by_key(|&axis| dimensions[axis]);
        if let Some(longest) = longest.filter(|&axis| dimensions[axis] >= LONG_RUN_LEN)
            && inputs.iter().any(has_short_runs)
        {
            order[longest..].rotate_left(1);
        }
        order
    }

    /// The input, copied first if reading it in row-major order would jump from each element to the next, all over a
    /// large array or again and again.
    pub(super) fn readable_in_order(&mut self, input: &Array) -> Result<Array> {
        if input.view.count() <= CACHED_ELEMENTS_MAX {
            return Ok(input.clone());
        }
        let (distinct, collapsed) = (without_repeats(&input.view), input.view.collapsed());
        let jumps =
            collapsed.axes.last().is_some_and(|last| last.stride.abs() > 1 && last.len >= SHORT_RUN_LEN);
        // The windows of a convolution overlap, and a copy of them would be larger than their buffer.
        let is_no_larger = distinct.count() <= self.body.shapes[input.slot].element_count();
        if !(is_no_larger && (crossing_axis(&collapsed).is_some() || jumps && input.view.repeats())) {
            return Ok(input.clone());
        }
        let copy = self.copy(&input.viewed(distinct)?);
        copy.broadcast(input.dimensions(), &Vec::from_iter(0..input.rank()))
    }

    /// The order in which the array's dimensions lie in memory, if it is all of a large buffer. Otherwise their own order.
    pub(super) fn storage_order(&self, array: &Array) -> Result<Vec<usize>> {
        let order = array.view.memory_order();
        let is_worthwhile =
            array.view.count() > CACHED_ELEMENTS_MAX && self.body.is_whole(&array.transpose(&order)?);
        Ok(if is_worthwhile { order } else { Vec::from_iter(0..array.rank()) })
    }
}
