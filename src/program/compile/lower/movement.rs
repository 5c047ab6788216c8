//! Lowers the ops that only rearrange elements. Most just make a new view, and emit no step.

use super::{Emitter, check_one_for_each, check_scalar_for, filled, infer, other_dimensions};
use crate::error::{Result, error, listed, require};
use crate::program::compile::body::Array;
use crate::program::compile::compute::Compute;
use crate::program::graph::{Padding, SliceDimension};
use crate::program::kernel::{Axis, View};
use crate::tensor::Shape;

/// A concatenation or a padding of at most this many pieces is not made for the sake of another, which copies from the
/// pieces instead.
const REUSED_PIECES_MAX: usize = 16;

/// A part of an array that is put together from others.
#[derive(Clone)]
pub(super) struct Piece {
    array: Array,
    /// The index of its first element in the whole.
    origin: Vec<usize>,
}

impl Array {
    /// Repeats the array to fill `sizes`. For each of its own dimensions, `dimensions` has the one that it becomes.
    pub(in crate::program::compile) fn broadcast(
        &self,
        sizes: &[usize],
        dimensions: &[usize],
    ) -> Result<Self> {
        let result = Shape::new(self.element_type(), sizes)?;
        check_one_for_each("a dimension of the result", dimensions.len(), self)?;
        other_dimensions("the dimensions", dimensions, sizes.len())?;
        let mut axes: Vec<Axis> = sizes.iter().map(|&len| Axis::repeating(len)).collect();
        for (own, (&axis, &dimension)) in self.view.axes.iter().zip(dimensions).enumerate() {
            require!(
                axis.len == 1 || axis.len == sizes[dimension],
                "dimension {own} of {} cannot become dimension {dimension} of {result}",
                self.shape
            );
            if axis.len > 1 {
                axes[dimension] = axis;
            }
        }
        self.viewed(View { offset: self.view.offset, axes })
    }

    pub(in crate::program::compile) fn transpose(&self, permutation: &[usize]) -> Result<Self> {
        check_one_for_each("an entry in the permutation", permutation.len(), self)?;
        other_dimensions("the permutation's entries", permutation, self.rank())?;
        self.viewed(self.view.picked(permutation.iter().copied()))
    }

    pub(in crate::program::compile) fn reverse(&self, dimensions: &[usize]) -> Result<Self> {
        other_dimensions("the dimensions", dimensions, self.rank())?;
        self.viewed(dimensions.iter().fold(self.view.clone(), |view, &axis| view.reversed(axis)))
    }

    pub(in crate::program::compile) fn slice(&self, dimensions: &[SliceDimension]) -> Result<Self> {
        check_one_for_each("a range", dimensions.len(), self)?;
        let mut view = self.view.clone();
        for (axis, &SliceDimension { start, limit, stride }) in dimensions.iter().enumerate() {
            require!(
                start <= limit && limit <= self.dimensions()[axis] && stride > 0,
                "[{start}:{limit}:{stride}] is no range of dimension {axis} of {}",
                self.shape
            );
            view = view.sliced(axis, start, (limit - start).div_ceil(stride), stride);
        }
        self.viewed(view)
    }

    /// Keeps `len` indices of one dimension, from `start` and `step` apart. They must lie within it.
    pub(in crate::program::compile) fn narrowed(
        &self,
        axis: usize,
        start: usize,
        len: usize,
        step: usize,
    ) -> Result<Self> {
        self.viewed(self.view.clone().sliced(axis, start, len, step))
    }

    /// Keeps one index of a dimension, and drops that dimension.
    pub(in crate::program::compile) fn at(&self, axis: usize, index: usize) -> Result<Self> {
        let others = (0..self.rank()).filter(|&other| other != axis);
        self.viewed(self.view.clone().sliced(axis, index, 1, 1).picked(others))
    }
}

impl Emitter {
    /// Makes a view if strides can express the new shape, and else a copy.
    pub(in crate::program::compile) fn reshape(&mut self, input: &Array, sizes: &[usize]) -> Result<Array> {
        let shape = Shape::new(input.element_type(), sizes)?;
        require!(
            shape.element_count() == input.view.count(),
            "{} and {shape} have different numbers of elements",
            input.shape
        );
        Ok(match input.view.reshaped(sizes) {
            Some(view) => Array { slot: input.slot, shape, view },
            None => Array::dense(self.copy(input).slot, shape),
        })
    }

    /// Copies the pieces into a new array, which they must cover.
    fn assemble(&mut self, shape: &Shape, given: Vec<Piece>) -> Array {
        let mut pieces = Vec::new();
        for piece in given.into_iter().filter(|piece| piece.array.view.count() > 0) {
            let is_unchanged =
                piece.array.view.is_dense() && piece.array.shape == self.body.shapes[piece.array.slot];
            match self.pieces.get(&piece.array.slot).filter(|_| is_unchanged) {
                Some(inner) => pieces.extend(inner.iter().map(|Piece { array, origin }| Piece {
                    array: array.clone(),
                    origin: origin.iter().zip(&piece.origin).map(|(inner, outer)| inner + outer).collect(),
                })),
                None => pieces.push(piece),
            }
        }
        let whole = View::dense(shape.dimensions());
        let place = |Piece { array, origin }: &Piece| {
            let cut = |view: View, axis: usize| view.sliced(axis, origin[axis], array.dimensions()[axis], 1);
            (0..origin.len()).fold(whole.clone(), cut).collapsed()
        };
        let inputs = pieces.iter().map(|piece| piece.array.clone()).collect();
        let output = self.step(Compute::Assemble(pieces.iter().map(place).collect()), inputs, shape);
        if pieces.len() <= REUSED_PIECES_MAX {
            self.pieces.insert(output.slot, pieces);
        }
        output
    }

    /// Copies into the result the elements of the input that negative padding has not cut off, and `value` everywhere
    /// else.
    pub(in crate::program::compile) fn pad(
        &mut self,
        input: &Array,
        value: &Array,
        paddings: &[Padding],
    ) -> Result<Array> {
        check_one_for_each("a padding", paddings.len(), input)?;
        check_scalar_for("the padding value", value, input)?;
        if paddings.iter().all(|&padding| padding == Padding::default()) {
            return Ok(input.clone());
        }
        let size = |(axis, (&len, padding)): (usize, (&usize, &Padding))| {
            let spread = len as i128 + len.saturating_sub(1) as i128 * padding.interior as i128;
            let size = spread + i128::from(padding.low) + i128::from(padding.high);
            usize::try_from(size).map_err(|_| {
                error!(InvalidArgument, "padding gives dimension {axis} of {} the size {size}", input.shape)
            })
        };
        let sizes =
            input.dimensions().iter().zip(paddings).enumerate().map(size).collect::<Result<Vec<_>>>()?;
        let shape = Shape::new(input.element_type(), &sizes)?;
        // The elements of the input that are kept, and where they go in the result.
        let mut kept = input.view.clone();
        let mut places = View::dense(&sizes);
        let mut origin = Vec::new();
        for (axis, padding) in paddings.iter().enumerate() {
            let low = i128::from(padding.low);
            let step = padding.interior as i128 + 1;
            // The number of the input's elements that land before this index of the result.
            let before =
                |place: i128| (place - low + step - 1).div_euclid(step).clamp(0, kept.axes[axis].len as i128);
            let first = before(0);
            let len = (before(sizes[axis] as i128) - first) as usize;
            kept = kept.sliced(axis, first as usize, len, 1);
            places = places.sliced(axis, (low + first * step) as usize, len, step as usize);
            origin.push((low + first * step) as usize);
        }
        if kept.count() > 0 && paddings.iter().all(|padding| padding.interior == 0) {
            // Each axis adds a border at both ends, which spans what is left of the axes before it.
            let mut pieces = Vec::new();
            for axis in 0..sizes.len() {
                let end = origin[axis] + kept.axes[axis].len;
                for (start, len) in [(0, origin[axis]), (end, sizes[axis] - end)] {
                    let array =
                        filled(value, &[&kept.dimensions()[..axis], &[len], &sizes[axis + 1..]].concat())?;
                    let origin = [&origin[..axis], &[start], &vec![0; sizes.len() - axis - 1]].concat();
                    pieces.push(Piece { array, origin });
                }
            }
            pieces.push(Piece { array: input.viewed(kept)?, origin });
            return Ok(self.assemble(&shape, pieces));
        }
        let places = vec![View::dense(&[shape.element_count()]), places.collapsed()];
        Ok(self.step(Compute::Assemble(places), vec![filled(value, &sizes)?, input.viewed(kept)?], &shape))
    }

    pub(in crate::program::compile) fn concatenate(
        &mut self,
        inputs: &[Array],
        dimension: usize,
    ) -> Result<Array> {
        infer::size_of(&inputs[0].shape, dimension)?;
        let common = inputs[0].shape.with_dimension(dimension, 0)?;
        // Where each input starts in the result, and then where the last one ends.
        let mut starts = vec![0usize];
        for input in inputs {
            require!(
                input.rank() == inputs[0].rank() && input.shape.with_dimension(dimension, 0)? == common,
                "the inputs may differ only in dimension {dimension}, but include {}",
                listed([&inputs[0].shape, &input.shape])
            );
            starts.push(starts[starts.len() - 1].saturating_add(input.dimensions()[dimension]));
        }
        let shape = common.with_dimension(dimension, starts[inputs.len()])?;
        let piece = |(input, start): (&Array, usize)| {
            let origin = (0..input.rank()).map(|axis| if axis == dimension { start } else { 0 }).collect();
            Piece { array: input.clone(), origin }
        };
        Ok(self.assemble(&shape, inputs.iter().zip(starts).map(piece).collect()))
    }
}
