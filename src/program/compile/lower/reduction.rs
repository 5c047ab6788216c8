//! Lowers reductions within a device, in one of three ways.
//!
//! A builtin reducer, such as a sum, takes one typed pass. Another reducer that is known to be associative combines
//! neighbours in pairs. Any other is folded strictly in order.

use super::{
    Emitter, ScalarFunction, check_same_dimensions, check_scalar_for, filled, inverse, other_dimensions,
};
use crate::error::{Result, counted, error, require};
use crate::program::compile::body::{Action, Array};
use crate::program::compile::compute::Compute;
use crate::program::graph::{Binary, Comparison};
use crate::program::kernel::fusion::Fusion;
use crate::program::kernel::reduction::AxisReduction;
use crate::tensor::{ElementType, Exact, Shape};

/// Emits the steps that combine the earlier elements of N arrays with the later ones. It takes those 2N arrays, and
/// gives N.
pub(super) type EmitCombine<'a> = &'a dyn Fn(&mut Emitter, &[Array]) -> Result<Vec<Array>>;

/// Checks the inputs of a reduction, and splits them into the N arrays and the N initial values.
pub(super) fn operands_and_initials<'a>(
    inputs: &'a [Array],
    reducer: &ScalarFunction,
) -> Result<(&'a [Array], &'a [Array])> {
    require!(
        inputs.len().is_multiple_of(2),
        "it takes N arrays and N scalars, but has {}",
        counted(inputs.len(), "input")
    );
    let (operands, initials) = inputs.split_at(inputs.len() / 2);
    check_same_dimensions(operands)?;
    for (operand, initial) in operands.iter().zip(initials) {
        check_scalar_for("the initial value", initial, operand)?;
    }
    reducer.check(inputs, operands.iter().map(Array::element_type))?;
    Ok((operands, initials))
}

impl Emitter {
    pub(in crate::program::compile) fn reduce(
        &mut self,
        inputs: &[Array],
        dimensions: &[usize],
        reducer: &ScalarFunction,
    ) -> Result<Vec<Array>> {
        let (operands, initials) = operands_and_initials(inputs, reducer)?;
        let kept = other_dimensions("the dimensions", dimensions, operands[0].rank())?;
        if operands[0].view.count() == 0 {
            let sizes = operands[0].view.picked(kept).dimensions();
            return initials.iter().map(|initial| filled(initial, &sizes)).collect();
        }
        if let Some(op) = reducer.builtin_for(operands[0].element_type()) {
            return Ok(vec![self.reduce_with(op, &operands[0], &initials[0], &kept)?]);
        }
        if !reducer.is_associative() {
            return self.fold_in_order(operands, initials, &kept, reducer);
        }
        let combine = |emitter: &mut Self, arguments: &[Array]| emitter.call_on_arrays(reducer, arguments);
        let totals = self.reduce_in_pairs(operands, &kept, &combine)?;
        let mut results = combine(self, &[initials, &totals].concat())?;
        // Most users of an argmax want only its index, and the steps for its value are then dropped.
        if let (Some(op), [values, indices], &[dimension]) =
            (reducer.extreme_with_index(), operands, dimensions)
            && self.counts_along(indices, dimension)
        {
            let totals = self.first_extreme(op, values, indices, &kept)?;
            results[1] = combine(self, &[initials, &totals].concat())?.remove(1);
        }
        Ok(results)
    }

    /// Whether each element of the array is its own index along this dimension.
    fn counts_along(&self, array: &Array, dimension: usize) -> bool {
        let strides = array.view.axes.iter().map(|axis| axis.stride);
        matches!(self.maker_of(array), Some(Action::Compute(Compute::Iota)))
            && matches!(array.element_type(), ElementType::S32 | ElementType::S64)
            && array.element_type() == self.body.shapes[array.slot].element_type()
            && array.view.offset == 0
            && i32::try_from(array.dimensions()[dimension]).is_ok()
            && strides.eq((0..array.rank()).map(|axis| isize::from(axis == dimension)))
    }

    /// The minimum or the maximum, and the lowest index that has it. A NaN wins. These are two builtin reductions, which
    /// is far quicker than combining pairs.
    fn first_extreme(
        &mut self,
        op: Binary,
        values: &Array,
        indices: &Array,
        kept: &[usize],
    ) -> Result<Vec<Array>> {
        let identity = self.scalar(values.element_type(), op.identity(values.element_type()))?;
        let extremes = self.reduce_with(op, values, &identity, kept)?;
        let is_equal =
            self.compare(Comparison::Eq, values, &extremes.broadcast(values.dimensions(), kept)?)?;
        let is_nan = self.compare(Comparison::Ne, values, values)?;
        let is_extreme = self.binary(Binary::Or, &is_equal, &is_nan)?;
        let none = self.scalar(indices.element_type(), Exact::Real(f64::INFINITY))?;
        let candidates = self.select(&is_extreme, indices, &none)?;
        Ok(vec![extremes, self.reduce_with(Binary::Minimum, &candidates, &none, kept)?])
    }

    /// The left fold from the initial values, in row-major order, over all dimensions but those kept.
    ///
    /// XLA leaves the result of a reducer that is not associative open, but its CPU backend gives this one.
    pub(super) fn fold_in_order(
        &mut self,
        operands: &[Array],
        initials: &[Array],
        kept: &[usize],
        reducer: &ScalarFunction,
    ) -> Result<Vec<Array>> {
        let order = [&other_dimensions("the dimensions", kept, operands[0].rank())?, kept].concat();
        let sizes = operands[0].view.picked(kept.iter().copied()).dimensions();
        let starts = initials.iter().map(|initial| filled(initial, &sizes)).collect::<Result<Vec<_>>>()?;
        if operands[0].view.count() == 0 {
            return Ok(starts);
        }
        let rows = operands.iter().map(|operand| operand.transpose(&order)).collect::<Result<_>>()?;
        let inputs = [self.all_dense(&starts), rows].concat();
        let totals = Vec::from_iter(starts.iter().map(|start| self.slot(&start.shape)));
        self.push(Compute::FoldInOrder(reducer.fusion()), inputs, &totals);
        Ok(totals)
    }

    /// Reduces all dimensions but those `kept` with a builtin op, in one pass. The array must not be empty.
    pub(super) fn reduce_with(
        &mut self,
        op: Binary,
        operand: &Array,
        initial: &Array,
        kept: &[usize],
    ) -> Result<Array> {
        let order = self.storage_order(operand)?;
        let places = inverse(&order);
        let mut kept_places = Vec::from_iter(kept.iter().map(|&dimension| places[dimension]));
        kept_places.sort_unstable();
        let totals =
            self.reduce_in_row_major_order(op, &operand.transpose(&order)?, initial, &kept_places)?;
        let place_in_totals =
            |&dimension: &usize| kept_places.partition_point(|&place| place < places[dimension]);
        totals.transpose(&Vec::from_iter(kept.iter().map(place_in_totals)))
    }

    fn reduce_in_row_major_order(
        &mut self,
        op: Binary,
        operand: &Array,
        initial: &Array,
        kept: &[usize],
    ) -> Result<Array> {
        let reduced = other_dimensions("the dimensions", kept, operand.rank())?;
        let count = |dimensions: &[usize]| operand.view.picked(dimensions.iter().copied()).count();
        // The kernel reduces the middle of `[outer, reduced, inner]`. If the reduced dimensions are neighbours, they
        // stay where they are. Otherwise they all move to the front or to the back, whichever leaves the array's last
        // dimension last.
        let place = match (reduced.first(), reduced.last()) {
            (Some(&first), Some(&last)) if last - first < reduced.len() => first,
            (_, Some(&last)) if last + 1 < operand.rank() => 0,
            _ => kept.len(),
        };
        let (outer, inner) = kept.split_at(place);
        let element_type = operand.element_type();
        let widened = self.convert(operand, element_type.widened())?;
        let ordered = widened.transpose(&[outer, &reduced, inner].concat())?;
        let reduction =
            AxisReduction::new(op, ordered.element_type(), element_type, count(&reduced), count(inner))
                .ok_or_else(|| error!(InvalidArgument, "{op} is not defined for {element_type}"))?;
        let shape = Shape::new(element_type, &operand.view.picked(kept.iter().copied()).dimensions())?;
        let inputs = vec![initial.clone(), ordered];
        Ok(self.step(Compute::Reduce(Box::new(reduction), Fusion::identity()), inputs, &shape))
    }

    /// Reduces all dimensions but those `kept` by combining neighbours, which halves a dimension in each pass. The
    /// elements stay in their row-major order, so the reducer need not be commutative.
    fn reduce_in_pairs(
        &mut self,
        operands: &[Array],
        kept: &[usize],
        combine: EmitCombine<'_>,
    ) -> Result<Vec<Array>> {
        let mut arrays = operands.to_vec();
        let part = |arrays: &[Array], axis, start, len| {
            arrays.iter().map(|array| array.narrowed(axis, start, len, 2)).collect::<Result<Vec<_>>>()
        };
        for axis in (0..operands[0].rank()).rev().filter(|axis| !kept.contains(axis)) {
            // A pass over an odd number of elements leaves the last one over. Those are combined at the end, in order.
            let mut leftovers = Vec::new();
            while let len @ 2.. = arrays[0].dimensions()[axis] {
                if len % 2 == 1 {
                    leftovers.push(part(&arrays, axis, len - 1, 1)?);
                }
                arrays = combine(
                    self,
                    &[part(&arrays, axis, 0, len / 2)?, part(&arrays, axis, 1, len / 2)?].concat(),
                )?;
            }
            while let Some(leftover) = leftovers.pop() {
                arrays = combine(self, &[arrays, leftover].concat())?;
            }
            arrays = arrays.iter().map(|array| array.at(axis, 0)).collect::<Result<_>>()?;
        }
        Ok(arrays)
    }
}
