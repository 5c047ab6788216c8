//! Lowers the ops on sliding windows: `reduce_window` and `select_and_scatter`.
//!
//! The windows are a view of the padded input, so an element is not copied for each window that it is in.

use super::reduction::{EmitCombine, operands_and_initials};
use super::{Emitter, ScalarFunction, check_one_for_each, check_scalar_for, filled, inverse};
use crate::error::{Result, error, listed, require};
use crate::program::compile::body::Array;
use crate::program::compile::compute::Compute;
use crate::program::graph::{Binary, Comparison, Padding, WindowDimension};
use crate::program::kernel::View;
use crate::program::kernel::accumulate::{Accumulator, Cumulation};
use crate::tensor::{ElementType, Shape};

/// JAX writes a cumulative reduction, such as `cumsum`, as a window for each element, which takes quadratic time. Above
/// this length it is computed as a scan instead.
const WINDOWED_SCAN_LEN_MAX: usize = 16;

/// The padding of the input that a window asks for, with its base dilation as interior padding.
pub(super) fn paddings(window: &[WindowDimension]) -> Result<Vec<Padding>> {
    let padding = |it: &WindowDimension| {
        require!(
            it.stride.min(it.window_dilation).min(it.base_dilation) > 0,
            "strides and dilations must be at least 1"
        );
        Ok(Padding::new(it.padding_low, it.padding_high).with_interior(it.base_dilation - 1))
    };
    window.iter().map(padding).collect()
}

/// Views a padded array as its windows. The first half of the view's axes run within a window, and the second half from
/// one window to the next.
pub(super) fn slide(padded: &Array, window: &[WindowDimension]) -> Result<Array> {
    let mut within = Vec::new();
    let mut across = Vec::new();
    for (&axis, dimension) in padded.view.axes.iter().zip(window) {
        // The number of indices from a window's first element to its last.
        let reach = match dimension.size {
            0 => 0,
            size => (size - 1).saturating_mul(dimension.window_dilation).saturating_add(1),
        };
        let count = if reach <= axis.len { (axis.len - reach) / dimension.stride + 1 } else { 0 };
        within.push(axis.stepping(dimension.size, if count > 0 { dimension.window_dilation } else { 0 }));
        across.push(axis.stepping(count, dimension.stride));
    }
    padded.viewed(View { offset: padded.view.offset, axes: [within, across].concat() })
}

/// If the windows make a long cumulative reduction, returns its dimension and whether it runs backwards.
fn as_scan(operand: &Array, window: &[WindowDimension]) -> Option<(usize, bool)> {
    let mut wide = window.iter().enumerate().filter(|(_, it)| **it != WindowDimension::new(1));
    let (axis, &only) = wide.next()?;
    let len = operand.dimensions()[axis];
    if wide.next().is_some() || len <= WINDOWED_SCAN_LEN_MAX {
        return None;
    }
    let forwards = WindowDimension::new(len).with_padding(len as i64 - 1, 0);
    let backwards = WindowDimension::new(len).with_padding(0, len as i64 - 1);
    (only == forwards || only == backwards).then_some((axis, only == backwards))
}

impl Emitter {
    /// Pads the input with `filler`, and views it as its windows, as [`slide`] does.
    fn windows(&mut self, input: &Array, filler: &Array, window: &[WindowDimension]) -> Result<Array> {
        check_one_for_each("a window", window.len(), input)?;
        require!(window.iter().all(|it| it.size > 0), "a window must have at least one element");
        slide(&self.pad(input, filler, &paddings(window)?)?, window)
    }

    pub(in crate::program::compile) fn reduce_window(
        &mut self,
        inputs: &[Array],
        window: &[WindowDimension],
        reducer: &ScalarFunction,
    ) -> Result<Vec<Array>> {
        let (operands, initials) = operands_and_initials(inputs, reducer)?;
        let element_type = operands[0].element_type();
        let rank = operands[0].rank();
        check_one_for_each("a window", window.len(), &operands[0])?;
        let Some(op) = reducer.builtin_for(element_type) else {
            let combine =
                |emitter: &mut Self, arguments: &[Array]| emitter.call_on_arrays(reducer, arguments);
            if let Some((axis, is_backwards)) =
                as_scan(&operands[0], window).filter(|_| reducer.is_associative())
            {
                let totals = self.scan_by_doubling(operands, axis, is_backwards, &combine)?;
                return combine(self, &[initials, &totals].concat());
            }
            return self.reduce_each_window(operands, initials, window, reducer);
        };
        let wide = element_type.widened();
        let operand = self.convert(&operands[0], wide)?;
        let initial = self.convert(&initials[0], wide)?;
        let totals = if let Some((axis, is_backwards)) = as_scan(&operand, window) {
            let totals = self.cumulate(op, &operand, axis, is_backwards)?;
            self.binary(op, &initial, &totals)?
        } else {
            // As in XLA, padding has no effect on the result, even if the initial value is not the op's identity.
            let identity = self.scalar(wide, op.identity(wide))?;
            let windows = self.windows(&operand, &identity, window)?;
            match windows.view.count() {
                0 => filled(&initial, &windows.dimensions()[rank..])?,
                _ => self.reduce_with(op, &windows, &initial, &Vec::from_iter(rank..2 * rank))?,
            }
        };
        Ok(vec![self.convert(&totals, element_type)?])
    }

    /// Reduces each window with any reducer. There is no known identity to pad with, so the fold skips the padding
    /// instead.
    fn reduce_each_window(
        &mut self,
        operands: &[Array],
        initials: &[Array],
        window: &[WindowDimension],
        reducer: &ScalarFunction,
    ) -> Result<Vec<Array>> {
        let rank = operands[0].rank();
        let count = operands.len();
        let windows =
            operands.iter().zip(initials).map(|(operand, initial)| self.windows(operand, initial, window));
        let mut windows = windows.collect::<Result<Vec<_>>>()?;
        if window.iter().all(|it| it.padding_low <= 0 && it.padding_high <= 0 && it.base_dilation == 1) {
            return self.reduce(&[&windows, initials].concat(), &Vec::from_iter(0..rank), reducer);
        }
        // One more operand says which elements are not padding. Its total is not used.
        let yes = self.integer(ElementType::Pred, 1)?;
        let no = self.integer(ElementType::Pred, 0)?;
        windows.push(self.windows(&filled(&yes, operands[0].dimensions())?, &no, window)?);
        let initials = [initials, &[no]].concat();
        let skipping = reducer.composed(&[&initials[..], &initials].concat(), |emitter, scalars| {
            let totals = &scalars[..count];
            let elements = &scalars[count + 1..][..count];
            let is_element = &scalars[2 * count + 1];
            let combined = emitter.call_on_arrays(reducer, &[totals, elements].concat())?;
            let kept = combined.iter().zip(totals).map(|(new, old)| emitter.select(is_element, new, old));
            kept.chain([Ok(is_element.clone())]).collect()
        })?;
        let mut totals =
            self.fold_in_order(&windows, &initials, &Vec::from_iter(rank..2 * rank), &skipping)?;
        totals.pop();
        Ok(totals)
    }

    /// A cumulative reduction with a builtin op: each element becomes the reduction of all up to it, or backwards of all
    /// from it on.
    pub(super) fn cumulate(
        &mut self,
        op: Binary,
        operand: &Array,
        axis: usize,
        is_backwards: bool,
    ) -> Result<Array> {
        let order = self.storage_order(operand)?;
        let places = inverse(&order);
        let stored = self.dense(&operand.transpose(&order)?);
        let accumulator = Accumulator::new(op, operand.element_type())
            .ok_or_else(|| error!(InvalidArgument, "{op} is not defined for {}", operand.element_type()))?;
        let width = stored.dimensions()[places[axis] + 1..].iter().product();
        let cumulation = Cumulation { accumulator, depth: operand.dimensions()[axis], width, is_backwards };
        self.step(Compute::Cumulate(cumulation), vec![stored.clone()], &stored.shape).transpose(&places)
    }

    /// A cumulative reduction with any associative reducer. Each pass doubles the number of elements that a result covers, as in Hillis and Steele's scan.
    fn scan_by_doubling(
        &mut self,
        operands: &[Array],
        axis: usize,
        is_backwards: bool,
        combine: EmitCombine<'_>,
    ) -> Result<Vec<Array>> {
        let mut arrays = operands.to_vec();
        let len = operands[0].dimensions()[axis];
        for distance in (0..len.next_power_of_two().ilog2()).map(|pass| 1 << pass) {
            let part = |start, len| arrays.iter().map(move |array| array.narrowed(axis, start, len, 1));
            let pairs =
                part(0, len - distance).chain(part(distance, len - distance)).collect::<Result<Vec<_>>>()?;
            let finished = part(if is_backwards { len - distance } else { 0 }, distance);
            let join = |(combined, finished): (Array, Result<Array>)| {
                Ok(if is_backwards { [combined, finished?] } else { [finished?, combined] })
            };
            let parts =
                combine(self, &pairs)?.into_iter().zip(finished).map(join).collect::<Result<Vec<_>>>()?;
            arrays = parts.iter().map(|parts| self.concatenate(parts, axis)).collect::<Result<_>>()?;
        }
        Ok(arrays)
    }

    /// Finds the position of the selected element in each window, and then scatters `source` to those positions.
    pub(in crate::program::compile) fn select_and_scatter(
        &mut self,
        [operand, source, initial]: [&Array; 3],
        window: &[WindowDimension],
        selector: &ScalarFunction,
        combiner: &ScalarFunction,
    ) -> Result<Array> {
        let rank = operand.rank();
        let pair = [operand.clone(), source.clone()];
        check_scalar_for("the initial value", initial, operand)?;
        selector.check(&[operand.clone(), operand.clone()], [ElementType::Pred])?;
        combiner.check(&pair, [operand.element_type()])?;
        // Each element is paired with its position, and padding with the position -1.
        let count = self.iota(&Shape::new(ElementType::S64, &[operand.view.count()])?, 0)?;
        let positions = self.reshape(&count, operand.dimensions())?;
        let nowhere = self.integer(ElementType::S64, -1)?;
        let windows = [self.windows(operand, initial, window)?, self.windows(&positions, &nowhere, window)?];
        let counts = &windows[0].dimensions()[rank..];
        require!(
            source.dimensions() == counts,
            "the source is {}, but there are [{}] windows",
            source.shape,
            listed(counts)
        );
        // The selector must see a window's elements in order, because even `>=` is not associative where there is a
        // NaN. The earlier element stays if it is no padding and the selector keeps it, or if the later one is padding.
        let nothing = [initial.clone(), nowhere];
        let pick = selector.composed(&[&nothing[..], &nothing].concat(), |emitter, rivals| {
            let (earlier, later) = rivals.split_at(2);
            let wins = emitter.call_on_arrays(selector, &[earlier[0].clone(), later[0].clone()])?;
            let is_there = emitter.compare_integer(Comparison::Ge, &earlier[1], 0)?;
            let is_alone = emitter.compare_integer(Comparison::Lt, &later[1], 0)?;
            let wins = emitter.binary(Binary::And, &wins[0], &is_there)?;
            let stays = emitter.binary(Binary::Or, &wins, &is_alone)?;
            earlier.iter().zip(later).map(|(earlier, later)| emitter.select(&stays, earlier, later)).collect()
        })?;
        let winners = self.fold_in_order(&windows, &nothing, &Vec::from_iter(rank..2 * rank), &pick)?;
        let blank = [filled(initial, operand.dimensions())?];
        Ok(self.scatter_at(&blank, &vec![1; rank], &winners[1], &pair[1..], combiner.combiner()).remove(0))
    }
}
