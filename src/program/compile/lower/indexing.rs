//! Lowers the ops whose indices are data: dynamic slices, gather and scatter.
//!
//! Element-wise arithmetic turns the indices into offsets in the operand's buffer. One gather or scatter step then
//! reads or writes a window at each offset.

use super::{
    Emitter, ScalarFunction, check_one_for_each, check_same_dimensions, filled, inverse, other_dimensions,
};
use crate::error::{Result, counted, listed, require};
use crate::program::compile::body::Array;
use crate::program::compile::compute::Compute;
use crate::program::graph::{Binary, Comparison, Indexing};
use crate::program::kernel::indexing::{Combiner, Scatter};
use crate::program::kernel::{Axis, View};
use crate::tensor::{
    ElementType::{S64, U64},
    Shape,
};

/// Where the windows start. Each entry is a dimension of the operand, with a scalar or an array of integer starts. In
/// any other dimension they start at 0.
type WindowStarts = Vec<(usize, Array)>;

/// What happens to a window that does not fit in the operand.
#[derive(Clone, Copy, PartialEq)]
enum OutOfRange {
    /// It is moved until it fits.
    Clamp,
    /// Its offset becomes -1, which a scatter skips.
    Skip,
}

/// An [`Indexing`] that has been checked against its operand and its indices.
struct ResolvedIndexing {
    starts: WindowStarts,
    /// The sizes of the dimensions of the indices, without the one that holds the index vectors.
    batch: Vec<usize>,
    /// The operand's dimensions that run within a slice.
    window: Vec<usize>,
    /// The dimensions of the array of slices, which is a gather's result or a scatter's updates. Those of the batch are
    /// listed first, and then those of the window.
    order: Vec<usize>,
}

/// The window of these sizes at the start of the view.
fn window_of(view: &View, sizes: &[usize]) -> View {
    sizes.iter().enumerate().fold(view.clone(), |view, (axis, &len)| view.sliced(axis, 0, len, 1))
}

/// Checks that a slice of these sizes fits in the operand.
fn check_sizes(sizes: &[usize], operand: &Array) -> Result<()> {
    check_one_for_each("the size of a slice", sizes.len(), operand)?;
    require!(
        sizes.iter().zip(operand.dimensions()).all(|(size, len)| size <= len),
        "a slice of [{}] does not fit in {}",
        listed(sizes),
        operand.shape
    );
    Ok(())
}

/// Checks the starts of a dynamic slice: an integer scalar for each dimension.
fn scalar_starts(starts: &[Array], operand: &Array) -> Result<WindowStarts> {
    check_one_for_each("a start", starts.len(), operand)?;
    for start in starts {
        require!(
            start.rank() == 0 && start.element_type().is_integer(),
            "a start is {}, but must be an integer scalar",
            start.shape
        );
    }
    Ok(starts.iter().cloned().enumerate().collect())
}

impl Emitter {
    /// Emits the arithmetic that turns starts into offsets, for windows of `sizes` in `operand`. The result is a dense
    /// array with the dimensions `batch`.
    fn offsets(
        &mut self,
        operand: &View,
        sizes: &[usize],
        starts: WindowStarts,
        batch: &[usize],
        policy: OutOfRange,
    ) -> Result<Array> {
        // The sum over the dimensions so far, and whether the window fits in all of those.
        let mut total = None;
        let mut fits = None;
        for (dimension, mut start) in starts {
            let Axis { len, stride } = operand.axes[dimension];
            // The greatest start at which the window fits.
            let last = len as i64 - sizes[dimension] as i64;
            if last == 0 && policy == OutOfRange::Clamp {
                continue;
            }
            // A huge unsigned start must not turn negative.
            if start.element_type() == U64 {
                start = self.with_integer(Binary::Minimum, &start, i64::MAX)?;
            }
            let start = self.convert(&start, S64)?;
            let lowered = self.with_integer(Binary::Minimum, &start, last)?;
            let clamped = self.with_integer(Binary::Maximum, &lowered, 0)?;
            let part = if stride == 1 {
                clamped.clone()
            } else {
                self.with_integer(Binary::Multiply, &clamped, stride as i64)?
            };
            total = Some(match total {
                Some(total) => self.binary(Binary::Add, &total, &part)?,
                None => part,
            });
            if policy == OutOfRange::Skip {
                let is_within = self.compare(Comparison::Eq, &lowered, &start)?;
                let is_positive = self.compare(Comparison::Eq, &lowered, &clamped)?;
                let both = self.binary(Binary::And, &is_within, &is_positive)?;
                fits = Some(match fits {
                    Some(fits) => self.binary(Binary::And, &fits, &both)?,
                    None => both,
                });
            }
        }
        let mut total = match total {
            Some(total) => total,
            None => self.integer(S64, 0)?,
        };
        if let Some(fits) = fits {
            let nowhere = self.integer(S64, -1)?;
            total = self.select(&fits, &total, &nowhere)?;
        }
        let total = if total.rank() == 0 { filled(&total, batch)? } else { total };
        Ok(self.dense(&total))
    }

    /// Emits a gather of `window` at each offset. The result has the dimensions of `offsets`, and then those of
    /// `window`.
    pub(super) fn gather_at(&mut self, operand: &Array, window: View, offsets: &Array) -> Result<Array> {
        let shape =
            Shape::new(operand.element_type(), &[offsets.dimensions(), &window.dimensions()].concat())?;
        let inputs = vec![operand.viewed(window)?, self.dense(offsets)];
        Ok(self.step(Compute::Gather, inputs, &shape))
    }

    /// Emits a scatter into `targets`, and returns them as updated. Each of `updates` has the dimensions of `offsets`,
    /// and then the elements of a window of `sizes`.
    pub(super) fn scatter_at(
        &mut self,
        targets: &[Array],
        sizes: &[usize],
        offsets: &Array,
        updates: &[Array],
        combiner: Combiner,
    ) -> Vec<Array> {
        let window = window_of(&View::dense(targets[0].dimensions()), sizes).collapsed();
        let inputs = [&self.all_dense(targets), &[self.dense(offsets)][..], updates].concat();
        let outputs: Vec<Array> = targets.iter().map(|target| self.slot(&target.shape)).collect();
        self.push(Compute::Scatter(Box::new(Scatter { window, combiner })), inputs, &outputs);
        outputs
    }

    pub(in crate::program::compile) fn dynamic_slice(
        &mut self,
        operand: &Array,
        starts: &[Array],
        sizes: &[usize],
    ) -> Result<Array> {
        check_sizes(sizes, operand)?;
        let offset =
            self.offsets(&operand.view, sizes, scalar_starts(starts, operand)?, &[], OutOfRange::Clamp)?;
        self.gather_at(operand, window_of(&operand.view, sizes), &offset)
    }

    pub(in crate::program::compile) fn dynamic_update_slice(
        &mut self,
        operand: &Array,
        update: &Array,
        starts: &[Array],
    ) -> Result<Array> {
        let sizes = update.dimensions();
        let dense = View::dense(operand.dimensions());
        require!(
            update.element_type() == operand.element_type(),
            "{} cannot update {}",
            update.shape,
            operand.shape
        );
        check_sizes(sizes, operand)?;
        let offset = self.offsets(&dense, sizes, scalar_starts(starts, operand)?, &[], OutOfRange::Clamp)?;
        let targets = std::slice::from_ref(operand);
        let updates = std::slice::from_ref(update);
        Ok(self.scatter_at(targets, sizes, &offset, updates, Combiner::Replace).remove(0))
    }

    /// Checks the indexing of a gather or a scatter, and picks the starts out of the indices.
    fn resolve(&mut self, indexing: &Indexing, operand: &Array, indices: &Array) -> Result<ResolvedIndexing> {
        let Indexing {
            window_dimensions,
            indexed_dimensions,
            operand_batch_dimensions,
            indices_batch_dimensions,
            ..
        } = indexing;
        let vector = indexing.index_vector_dimension;
        require!(
            indices.element_type().is_integer(),
            "the indices are {}, but must be integers",
            indices.shape
        );
        require!(
            vector <= indices.rank(),
            "{} cannot have its index vectors in dimension {vector}",
            indices.shape
        );
        let mut view = indices.view.clone();
        // A dimension one past the last means index vectors of one entry.
        if vector == indices.rank() {
            view.axes.push(Axis::repeating(1));
        }
        let vectors = indices.viewed(view.clone())?;
        let entries = view.axes.remove(vector).len;
        require!(
            entries == indexed_dimensions.len(),
            "an index vector of {} has length {entries}, but must index {}",
            indices.shape,
            counted(indexed_dimensions.len(), "dimension")
        );
        let with_batch = |dimensions: &[usize]| [dimensions, operand_batch_dimensions].concat();
        other_dimensions(
            "the indexed and batch dimensions",
            &with_batch(indexed_dimensions),
            operand.rank(),
        )?;
        let left_out = with_batch(&indexing.collapsed_dimensions);
        let window = other_dimensions("the collapsed and batch dimensions", &left_out, operand.rank())?;
        require!(
            window_dimensions.len() == window.len() && window_dimensions.is_sorted(),
            "the window dimensions are [{}], but a slice of {} needs {} in rising order",
            listed(window_dimensions),
            operand.shape,
            window.len()
        );
        let batch = view.dimensions();
        let outer = other_dimensions("the window dimensions", window_dimensions, batch.len() + window.len())?;
        other_dimensions(
            "the indices' batch and vector dimensions",
            &[indices_batch_dimensions, &[vector][..]].concat(),
            vectors.rank(),
        )?;
        require!(
            operand_batch_dimensions
                .iter()
                .map(|&it| operand.dimensions()[it])
                .eq(indices_batch_dimensions.iter().map(|&it| vectors.dimensions()[it])),
            "the batch dimensions of {} and {} do not match",
            operand.shape,
            indices.shape
        );
        let mut starts = WindowStarts::new();
        for (entry, &dimension) in indexed_dimensions.iter().enumerate() {
            starts.push((dimension, vectors.at(vector, entry)?));
        }
        // In a batch dimension, a window starts at its own position among the indices.
        for (&dimension, &along) in operand_batch_dimensions.iter().zip(indices_batch_dimensions) {
            starts.push((
                dimension,
                self.iota(&Shape::new(S64, &batch)?, along - usize::from(along > vector))?,
            ));
        }
        Ok(ResolvedIndexing { starts, batch, window, order: [&outer[..], window_dimensions].concat() })
    }

    pub(in crate::program::compile) fn gather(
        &mut self,
        operand: &Array,
        indices: &Array,
        indexing: &Indexing,
        sizes: &[usize],
    ) -> Result<Array> {
        check_sizes(sizes, operand)?;
        let ResolvedIndexing { starts, batch, window, order } = self.resolve(indexing, operand, indices)?;
        let is_empty = batch.contains(&0) || window.iter().any(|&dimension| sizes[dimension] == 0);
        for (dimension, &size) in
            sizes.iter().enumerate().filter(|(dimension, _)| !window.contains(dimension))
        {
            require!(
                size == 1 || size == 0 && is_empty,
                "dimension {dimension} is collapsed, but a slice has size {size} there"
            );
        }
        let offsets = self.offsets(&operand.view, sizes, starts, &batch, OutOfRange::Clamp)?;
        self.gather_at(operand, window_of(&operand.view, sizes).picked(window), &offsets)?
            .transpose(&inverse(&order))
    }

    /// `inputs` are N operands, the indices, and N arrays of updates.
    pub(in crate::program::compile) fn scatter(
        &mut self,
        inputs: &[Array],
        indexing: &Indexing,
        combiner: &ScalarFunction,
    ) -> Result<Vec<Array>> {
        require!(
            inputs.len() >= 3 && inputs.len() % 2 == 1,
            "scatter takes N operands, indices and N updates, but has {}",
            counted(inputs.len(), "input")
        );
        let (operands, rest) = inputs.split_at(inputs.len() / 2);
        let operand = &operands[0];
        let indices = &rest[0];
        let updates = &rest[1..];
        check_same_dimensions(operands)?;
        check_same_dimensions(updates)?;
        combiner.check(&[operands, updates].concat(), operands.iter().map(Array::element_type))?;
        let ResolvedIndexing { starts, batch, window, order } = self.resolve(indexing, operand, indices)?;
        require!(
            updates[0].rank() == order.len()
                && order.iter().zip(&batch).all(|(&it, &len)| updates[0].dimensions()[it] == len),
            "the updates {} do not have a slice for each index in {}",
            updates[0].shape,
            indices.shape
        );
        let updates = updates.iter().map(|update| update.transpose(&order)).collect::<Result<Vec<_>>>()?;
        if operand.view.count() == 0 {
            return Ok(operands.to_vec());
        }
        let mut sizes = vec![1; operand.rank()];
        for (&dimension, &len) in window.iter().zip(&updates[0].dimensions()[batch.len()..]) {
            sizes[dimension] = len;
        }
        check_sizes(&sizes, operand)?;
        let offsets =
            self.offsets(&View::dense(operand.dimensions()), &sizes, starts, &batch, OutOfRange::Skip)?;
        Ok(self.scatter_at(operands, &sizes, &offsets, &updates, combiner.combiner()))
    }
}
