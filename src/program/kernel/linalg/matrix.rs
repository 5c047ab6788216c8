//! Matrices whose columns lie side by side, and the arithmetic on them that the factorisations share.

use std::ops::{Index, IndexMut, Range};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use faer::MatMut;
use num_complex::{Complex, ComplexFloat};

use crate::collective::reduce::dispatch::vectorized;
use crate::error::Result;
use crate::program::kernel::matmul::{self, Factor, Real, Update};
use crate::program::kernel::transpose::transpose_into;
use crate::program::kernel::{Axis, Team};

/// A dot product keeps this many sums, whatever the width of the CPU's vectors.
const LANES: usize = 16;

/// An element of a matrix: `f32`, `f64`, or a complex number of either.
pub(super) trait Scalar: ComplexFloat + Pod + Send + Sync {
    /// The type of its real part.
    type Part: Real;
    const IS_COMPLEX: bool;
    /// The distance from 1 to the next number.
    const EPSILON: f64;
    /// The least number that has its full precision.
    const TINY: f64;

    /// A real type drops the imaginary part.
    fn narrow(value: Complex<f64>) -> Self;
    fn widen(self) -> Complex<f64>;

    fn of(value: f64) -> Self {
        Self::narrow(value.into())
    }

    /// The sum of its parts' magnitudes, which is quicker than its own and as good for comparing.
    fn size(self) -> f64 {
        let wide = self.widen();
        if Self::IS_COMPLEX { wide.l1_norm() } else { wide.re.abs() }
    }

    /// The quotient. A complex one does not overflow on the way.
    fn over(self, divisor: Self) -> Self {
        if !Self::IS_COMPLEX {
            return self / divisor;
        }
        let size = divisor.size();
        Self::narrow(self.widen().unscale(size) / divisor.widen().unscale(size))
    }
}

macro_rules! scalars {
    ($($part:ty),*) => {$(
        impl Scalar for $part {
            type Part = $part;
            const IS_COMPLEX: bool = false;
            const EPSILON: f64 = <$part>::EPSILON as f64;
            const TINY: f64 = <$part>::MIN_POSITIVE as f64;

            fn narrow(value: Complex<f64>) -> Self {
                value.re as $part
            }

            fn widen(self) -> Complex<f64> {
                f64::from(self).into()
            }
        }

        impl Scalar for Complex<$part> {
            type Part = $part;
            const IS_COMPLEX: bool = true;
            const EPSILON: f64 = <$part>::EPSILON as f64;
            const TINY: f64 = <$part>::MIN_POSITIVE as f64;

            fn narrow(value: Complex<f64>) -> Self {
                Self::new(value.re as $part, value.im as $part)
            }

            fn widen(self) -> Complex<f64> {
                Complex::new(self.re.into(), self.im.into())
            }
        }
    )*};
}

scalars!(f32, f64);

/// A matrix to change. Its columns start `stride` apart.
pub(super) struct Matrix<'a, T> {
    values: &'a mut [T],
    pub(super) rows: usize,
    pub(super) columns: usize,
    stride: usize,
}

impl<'a, T: Scalar> Matrix<'a, T> {
    pub(super) fn new(values: &'a mut [T], rows: usize, columns: usize) -> Self {
        Self { values, rows, columns, stride: rows }
    }

    #[inline]
    pub(super) fn column(&mut self, column: usize) -> &mut [T] {
        &mut self.values[column * self.stride..][..self.rows]
    }

    /// An earlier column and a later one.
    #[inline]
    pub(super) fn two_columns(&mut self, earlier: usize, later: usize) -> (&mut [T], &mut [T]) {
        let (before, after) = self.values.split_at_mut(later * self.stride);
        (&mut before[earlier * self.stride..][..self.rows], &mut after[..self.rows])
    }

    /// The first rows of some columns that follow each other.
    #[inline]
    pub(super) fn neighbouring_columns<const COUNT: usize>(
        &mut self,
        first: usize,
        rows: usize,
    ) -> [&mut [T]; COUNT] {
        let mut columns = self.values[first * self.stride..].chunks_mut(self.stride.max(1));
        std::array::from_fn(|_| &mut columns.next().unwrap_or_default()[..rows])
    }

    /// The part from this row and this column on.
    pub(super) fn from(&mut self, row: usize, column: usize) -> Matrix<'_, T> {
        let start = self.values.len().min(row + column * self.stride);
        Matrix {
            values: &mut self.values[start..],
            rows: self.rows - row,
            columns: self.columns - column,
            stride: self.stride,
        }
    }

    /// The columns before this one, and the rest.
    pub(super) fn split(&mut self, column: usize) -> (Matrix<'_, T>, Matrix<'_, T>) {
        let (left, right) = self.values.split_at_mut(self.values.len().min(column * self.stride));
        let (rows, stride) = (self.rows, self.stride);
        (
            Matrix { values: left, rows, columns: column, stride },
            Matrix { values: right, rows, columns: self.columns - column, stride },
        )
    }

    pub(super) fn read(&self) -> Operand<'_, T> {
        Operand {
            values: self.values,
            rows: self.rows,
            columns: self.columns,
            steps: (1, self.stride),
            is_conjugated: false,
        }
    }

    /// Sets ones on the diagonal, and zeros elsewhere.
    pub(super) fn set_identity(&mut self) {
        for column in 0..self.columns {
            self.column(column).fill(T::zero());
            if column < self.rows {
                self[(column, column)] = T::one();
            }
        }
    }

    /// Overwrites the first rows and columns.
    pub(super) fn copy_from(&mut self, source: Operand<'_, T>) {
        let (row_step, column_step) = source.steps;
        if row_step == 1 {
            for column in 0..source.columns {
                self.column(column)[..source.rows]
                    .copy_from_slice(&source.values[column * column_step..][..source.rows]);
            }
        } else if source.rows > 0 && source.columns > 0 {
            let (lines, columns) = (axis(source.rows, row_step), axis(source.columns, self.stride));
            transpose_into(source.values, 0, lines, self.values, columns);
        }
        for column in (0..source.columns).filter(|_| source.is_conjugated) {
            self.column(column)[..source.rows].iter_mut().for_each(|value| *value = value.conj());
        }
    }

    /// Updates it with a product.
    pub(super) fn multiply(
        &mut self,
        update: Update,
        left: Operand<'_, T>,
        right: Operand<'_, T>,
        team: &mut Team<'_>,
    ) -> Result<()> {
        if self.rows == 0 || self.columns == 0 || left.columns == 0 {
            return Ok(());
        }
        // The product's kernel writes rows, so it gets the whole equation transposed.
        let (mut left_copy, mut right_copy) = (Vec::new(), Vec::new());
        let (first, second) =
            (right.plain(&mut right_copy).transposed(), left.plain(&mut left_copy).transposed());
        let axes = [first, second].map(|it| [[axis(it.rows, it.steps.0)], [axis(it.columns, it.steps.1)]]);
        let [first, second] =
            [(first, &axes[0]), (second, &axes[1])].map(|(it, [rows, columns])| Factor::<T::Part> {
                values: cast_slice(it.values),
                offset: 0,
                rows,
                columns,
            });
        let parts = if T::IS_COMPLEX { 2 } else { 1 };
        let output = MatMut::from_column_major_slice_with_stride_mut(
            cast_slice_mut(self.values),
            parts * self.rows,
            self.columns,
            parts * self.stride,
        )
        .transpose_mut();
        if !T::IS_COMPLEX {
            return matmul::multiply(first, second, output, update, team);
        }
        let mut expanded = vec![T::zero(); 2 * left.rows * left.columns];
        matmul::multiply_complex(first, second, cast_slice_mut(&mut expanded), output, update, team)
    }
}

fn axis(len: usize, stride: usize) -> Axis {
    Axis { len, stride: stride as isize }
}

impl<T> Index<(usize, usize)> for Matrix<'_, T> {
    type Output = T;

    #[inline]
    fn index(&self, (row, column): (usize, usize)) -> &T {
        &self.values[row + column * self.stride]
    }
}

impl<T> IndexMut<(usize, usize)> for Matrix<'_, T> {
    #[inline]
    fn index_mut(&mut self, (row, column): (usize, usize)) -> &mut T {
        &mut self.values[row + column * self.stride]
    }
}

/// A matrix to read, perhaps transposed or conjugated.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a, T> {
    values: &'a [T],
    pub(super) rows: usize,
    pub(super) columns: usize,
    /// From one row to the next, and from one column to the next. One of them is 1.
    steps: (usize, usize),
    is_conjugated: bool,
}

impl<'a, T: Scalar> Operand<'a, T> {
    pub(super) fn new(values: &'a [T], rows: usize, columns: usize) -> Self {
        Self { values, rows, columns, steps: (1, rows), is_conjugated: false }
    }

    #[inline]
    pub(super) fn get(&self, row: usize, column: usize) -> T {
        let value = self.values[row * self.steps.0 + column * self.steps.1];
        if self.is_conjugated { value.conj() } else { value }
    }

    /// A column of a matrix that is neither transposed nor conjugated.
    pub(super) fn column(&self, column: usize) -> &'a [T] {
        &self.values[column * self.steps.1..][..self.rows]
    }

    pub(super) fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let start = self.values.len().min(rows.start * self.steps.0 + columns.start * self.steps.1);
        Self { values: &self.values[start..], rows: rows.len(), columns: columns.len(), ..self }
    }

    pub(super) fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, steps: (self.steps.1, self.steps.0), ..self }
    }

    pub(super) fn adjoint(self) -> Self {
        Self { is_conjugated: T::IS_COMPLEX && !self.is_conjugated, ..self.transposed() }
    }

    /// A copy, whose values lie in `storage`.
    pub(super) fn copied<'s>(self, storage: &'s mut Vec<T>) -> Matrix<'s, T> {
        storage.resize(self.rows * self.columns, T::zero());
        let mut copy = Matrix::new(storage, self.rows, self.columns);
        copy.copy_from(self);
        copy
    }

    /// The same matrix with no conjugation pending.
    fn plain(self, storage: &'a mut Vec<T>) -> Self {
        if !self.is_conjugated {
            return self;
        }
        self.copied(storage);
        Self::new(storage, self.rows, self.columns)
    }
}

/// Subtracts `factor` times `source` from `target`.
#[inline]
pub(super) fn subtract_multiple<T: Scalar>(target: &mut [T], factor: T, source: &[T]) {
    vectorized(
        #[inline(always)]
        || {
            for (value, &other) in target.iter_mut().zip(source) {
                *value = *value - factor * other;
            }
        },
    );
}

/// The sum of the products of `left`'s conjugates and `right`.
#[inline]
pub(super) fn dot<T: Scalar>(left: &[T], right: &[T]) -> T {
    let ((left, left_rest), (right, right_rest)) =
        (left.as_chunks::<LANES>(), right[..left.len()].as_chunks::<LANES>());
    let rest =
        left_rest.iter().zip(right_rest).fold(T::zero(), |sum, (&left, &right)| sum + left.conj() * right);
    if left.is_empty() {
        return rest;
    }
    let mut total = [T::zero(); LANES];
    vectorized(
        #[inline(always)]
        || {
            let mut sums = [T::zero(); LANES];
            for (left, right) in left.iter().zip(right) {
                for lane in 0..LANES {
                    sums[lane] = sums[lane] + left[lane].conj() * right[lane];
                }
            }
            total = sums;
        },
    );
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            total[lane] = total[lane] + total[lane + width];
        }
    }
    total[0] + rest
}

/// Divides each value.
pub(super) fn divide<T: Scalar>(values: &mut [T], divisor: T) {
    vectorized(
        #[inline(always)]
        || {
            for value in values {
                *value = value.over(divisor);
            }
        },
    );
}

/// The Euclidean length, also where the squares overflow or vanish.
pub(super) fn norm<T: Scalar>(values: &[T]) -> f64 {
    let squares = dot(values, values).widen().re;
    if squares.is_nan() || squares.is_finite() && squares > T::TINY / (T::EPSILON * T::EPSILON) {
        return squares.sqrt();
    }
    let scale = scale_of(values);
    scale * values.iter().map(|value| value.widen().unscale(scale).norm_sqr()).sum::<f64>().sqrt()
}

/// A power of two near the greatest magnitude. Dividing by it loses nothing.
pub(super) fn scale_of<T: Scalar>(values: &[T]) -> f64 {
    let greatest = values.iter().map(|value| value.size()).fold(0.0, f64::max);
    let exponent_mask = f64::INFINITY.to_bits();
    if greatest == 0.0 {
        1.0
    } else {
        f64::from_bits(greatest.clamp(T::TINY, f64::MAX).to_bits() & exponent_mask)
    }
}
