//! A batch of matrix products over views, for dots and convolutions.

use bytemuck::{cast_slice, cast_slice_mut};
use faer::MatMut;

use super::matmul::{self, Factor, Real, Update};
use super::{Axis, Team, View};
use crate::collective::reduce::arithmetic::Arithmetic;
use crate::collective::reduce::dispatch::{instantiate, vectorized};
use crate::error::Result;
use crate::tensor::{ElementType, Storage};

/// The number of partial sums of a [`dot`].
const DOT_LANES: usize = 32;
/// The number of terms after which those are added to the total, which keeps a long sum accurate.
const DOT_STRETCH_LEN: usize = DOT_LANES * matmul::STRETCH_LEN;

/// One operand of a product: a matrix for each position of `batch`. An element lies at the sum of its positions in the
/// three views.
#[derive(Clone, Debug)]
pub(crate) struct Matrices {
    pub(crate) batch: View,
    pub(crate) rows: View,
    pub(crate) columns: View,
}

impl Matrices {
    /// The first `batch` axes of `view` are the batch, the next `rows` axes the rows, and the rest the columns.
    fn new(view: &View, batch: usize, rows: usize) -> Self {
        let part = |axes: &[Axis], offset| View { offset, axes: axes.to_vec() }.collapsed();
        let (batch, rest) = view.axes.split_at(batch);
        Self {
            batch: part(batch, view.offset),
            rows: part(&rest[..rows], 0),
            columns: part(&rest[rows..], 0),
        }
    }

    fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self }
    }

    /// The matrix with this index in the batch.
    fn factor<'a, T: bytemuck::Pod>(&'a self, bytes: &'a [u8], index: usize) -> Factor<'a, T> {
        let offset = self.batch.position(index);
        Factor { values: cast_slice(bytes), offset, rows: &self.rows.axes, columns: &self.columns.axes }
    }
}

/// Computes the product with this index in the batch, from the bytes of the left and the right operand.
type Multiply = fn(&Product, [&[u8]; 2], usize, &mut [u8], &mut Team<'_>) -> Result<()>;

/// A planned batch of matrix products: `[batch, rows, depth]` times `[batch, depth, columns]`.
#[derive(Debug)]
pub(crate) struct Product {
    multiply: Multiply,
    pub(crate) element_type: ElementType,
    pub(crate) left: Matrices,
    pub(crate) right: Matrices,
    /// Whether `left` is the transpose of the second operand, and `right` that of the first. That gives the same result
    /// if it is a vector, and may suit the layout better.
    pub(crate) is_swapped: bool,
}

impl Product {
    /// Plans the product of `left`, which is `[batch.., rows.., depth..]`, and `right`, which is `[batch.., depth..,
    /// columns..]`. `batch` and `depth` are numbers of axes.
    ///
    /// Returns `None` if the type has no products, or if the right view must be made dense first.
    pub(crate) fn new(
        element_type: ElementType,
        left: &View,
        right: &View,
        batch: usize,
        depth: usize,
    ) -> Option<Self> {
        let mut left = Matrices::new(left, batch, left.axes.len() - batch - depth);
        let mut right = Matrices::new(right, batch, depth);
        if let Some(multiply) = instantiate!(unsigned element_type, T => integers::<T>, Multiply) {
            return right.columns.is_dense().then_some(Self {
                multiply,
                element_type,
                left,
                right,
                is_swapped: false,
            });
        }
        let is_swapped = match (left.rows.count(), right.columns.count()) {
            (1, 2..) => right.rows.is_dense() && right.rows.count() >= DOT_LANES && left.columns.is_dense(),
            (2.., 1) => !left.columns.is_dense() && left.rows.step() == 1,
            _ => false,
        };
        if is_swapped {
            (left, right) = (right.transposed(), left.transposed());
        }
        let is_dots = right.columns.count() == 1
            && right.rows.count() >= DOT_LANES
            && left.columns.is_dense()
            && right.rows.is_dense();
        let multiply = instantiate!([C64 => f32, C128 => f64] element_type, T => complex::<T>, Multiply)
            .or(instantiate!(real element_type, T => dots::<T>, Multiply).filter(|_| is_dots))
            .or(instantiate!(real element_type, T => real::<T>, Multiply))?;
        Some(Self { multiply, element_type, left, right, is_swapped })
    }

    /// The rows, the depth and the columns of each product.
    pub(crate) fn size(&self) -> (usize, usize, usize) {
        (self.left.rows.count(), self.left.columns.count(), self.right.columns.count())
    }

    /// Whether each sum takes its terms strictly in order.
    pub(crate) fn sums_in_order(&self) -> bool {
        self.size().1 < DOT_LANES && !self.element_type.is_complex()
    }

    /// About how long it takes one thread.
    pub(crate) fn nanos(&self) -> usize {
        let (rows, depth, columns) = self.size();
        let each =
            matmul::nanos((rows.max(4) * columns.max(4)).saturating_mul(depth), self.element_type.size());
        (each + 100).saturating_mul(self.left.batch.count())
    }

    /// The most that [`run`](Self::run) allocates, besides each thread's registers.
    pub(crate) fn scratch_bytes(&self) -> usize {
        let (_, depth, columns) = self.size();
        let bytes = (2 * depth * columns * self.element_type.size()).saturating_mul(self.left.batch.count());
        if self.element_type.is_complex() { bytes } else { 0 }
    }

    /// Fills `output` with the dense products. No dimension may be 0.
    pub(crate) fn run(
        &self,
        first: &[u8],
        second: &[u8],
        output: &mut [u8],
        team: &mut Team<'_>,
    ) -> Result<()> {
        let operands = if self.is_swapped { [second, first] } else { [first, second] };
        let batch = self.left.batch.count();
        if batch == 1 {
            return (self.multiply)(self, operands, 0, output, team);
        }
        let matrix_bytes = output.len() / batch;
        // Threads share out whole matrices if there are enough, and else each product in turn.
        let nanos = if batch >= 2 * team.threads_for(self.nanos()) { self.nanos() } else { 0 };
        team.each_run(nanos, output, matrix_bytes, |first, outputs, team| {
            for (index, output) in (first..).zip(outputs.chunks_mut(matrix_bytes)) {
                (self.multiply)(self, operands, index, output, team)?;
            }
            Ok(())
        })
    }
}

fn real<T: Real>(
    product: &Product,
    [left, right]: [&[u8]; 2],
    index: usize,
    output: &mut [u8],
    team: &mut Team<'_>,
) -> Result<()> {
    let (rows, _, columns) = product.size();
    let output = MatMut::from_row_major_slice_mut(cast_slice_mut(output), rows, columns);
    matmul::multiply::<T>(
        product.left.factor(left, index),
        product.right.factor(right, index),
        output,
        Update::Replace,
        team,
    )
}

/// `T` is the type of a number's parts.
fn complex<T: Real>(
    product: &Product,
    [left, right]: [&[u8]; 2],
    index: usize,
    output: &mut [u8],
    team: &mut Team<'_>,
) -> Result<()> {
    let (rows, depth, columns) = product.size();
    let output = MatMut::from_row_major_slice_mut(cast_slice_mut(output), rows, 2 * columns);
    let mut expanded = Storage::to_overwrite(4 * depth * columns * size_of::<T>())?;
    let (left, right) = (product.left.factor(left, index), product.right.factor(right, index));
    matmul::multiply_complex::<T>(left, right, cast_slice_mut(&mut expanded), output, Update::Replace, team)
}

/// A matrix times a vector, where the terms of both lie side by side. A microkernel would use only one lane of each vector.
fn dots<T: Real>(
    product: &Product,
    [left, right]: [&[u8]; 2],
    index: usize,
    output: &mut [u8],
    team: &mut Team<'_>,
) -> Result<()> {
    let (rows, depth, _) = product.size();
    let (matrix, vector) = (product.left.factor::<T>(left, index), product.right.factor::<T>(right, index));
    let vector = &vector.values[vector.offset as usize..][..depth];
    let (vector, vector_rest) = vector.as_chunks::<DOT_LANES>();
    team.each_run(rows * depth / 8, cast_slice_mut::<u8, T>(output), 1, |first, sums, team| {
        let step = product.left.rows.step();
        product.left.rows.runs(first, sums.len(), |start, places| {
            let row = |index: usize| {
                matrix.values[(matrix.offset + start + index as isize * step) as usize..][..depth]
                    .as_chunks::<DOT_LANES>()
            };
            let sums = &mut sums[places];
            sums.fill(T::zeroed());
            for (stretch, vector) in vector.chunks(DOT_STRETCH_LEN / DOT_LANES).enumerate() {
                let first = matrix.offset + start + (stretch * DOT_STRETCH_LEN) as isize;
                vectorized(
                    #[inline(always)]
                    || {
                        for (index, sum) in sums.iter_mut().enumerate() {
                            let terms = &matrix.values[(first + index as isize * step) as usize..];
                            *sum = sum.add(dot(&terms.as_chunks().0[..vector.len()], vector));
                        }
                    },
                );
            }
            for (index, sum) in sums.iter_mut().enumerate().filter(|_| !vector_rest.is_empty()) {
                *sum = row(index)
                    .1
                    .iter()
                    .zip(vector_rest)
                    .fold(*sum, |sum, (&one, &other)| sum.add(one.multiply(other)));
            }
            sums.iter_mut().for_each(|sum| *sum = sum.canonical());
        });
        team.signal.check()
    })
}

/// The sum of the products of two lists. It has a fixed number of partial sums, so its bits are the same on every CPU.
#[inline(always)]
fn dot<T: Arithmetic>(ones: &[[T; DOT_LANES]], others: &[[T; DOT_LANES]]) -> T {
    let mut lanes = [T::zeroed(); DOT_LANES];
    for (one, other) in ones.iter().zip(others) {
        for lane in 0..DOT_LANES {
            lanes[lane] = lanes[lane].add(one[lane].multiply(other[lane]));
        }
    }
    let mut eight = [T::zeroed(); 8];
    for (lane, sum) in eight.iter_mut().enumerate() {
        *sum = lanes[lane].add(lanes[lane + 16]).add(lanes[lane + 8].add(lanes[lane + 24]));
    }
    // If the compiler sees that these end in one sum, it computes all of the above two lanes at a time.
    let [a, b, c, d, e, f, g, h]: [T; 8] = std::hint::black_box(eight);
    a.add(e).add(c.add(g)).add(b.add(f).add(d.add(h)))
}

/// The rows of the right matrix are dense.
fn integers<T: Arithmetic + Send + Sync>(
    product: &Product,
    [left, right]: [&[u8]; 2],
    index: usize,
    output: &mut [u8],
    team: &mut Team<'_>,
) -> Result<()> {
    let (rows, depth, columns) = product.size();
    let (left, right) = (product.left.factor::<T>(left, index), product.right.factor::<T>(right, index));
    let nanos = (rows * columns).saturating_mul(depth) / 4;
    team.each_run(nanos, cast_slice_mut::<u8, T>(output), columns, |first, output, team| {
        for (row, totals) in (first..).zip(output.chunks_mut(columns)) {
            team.signal.check()?;
            totals.fill(T::zeroed());
            let start = left.offset + product.left.rows.position(row);
            vectorized(
                #[inline(always)]
                || {
                    for term in 0..depth {
                        let factor = left.values[(start + product.left.columns.position(term)) as usize];
                        let values =
                            &right.values[(right.offset + product.right.rows.position(term)) as usize..];
                        for (total, &value) in totals.iter_mut().zip(values) {
                            *total = total.add(factor.multiply(value));
                        }
                    }
                },
            );
        }
        Ok(())
    })
}
