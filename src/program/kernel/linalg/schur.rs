//! The Schur form, by Francis's QR iteration with two shifts at a time. faer has one, but does not give it out.

use num_complex::Complex;

use super::householder::{hessenberg, multiply_by_q, reflector};
use super::matrix::{Matrix, Scalar};
use crate::collective::reduce::dispatch::vectorized;
use crate::error::Result;
use crate::program::kernel::Team;

/// The most sweeps, for each row, that may pass without an eigenvalue.
const SWEEPS_PER_ROW_MAX: usize = 30;
/// Every so many sweeps without an eigenvalue take made-up shifts, to get out of a cycle.
const SWEEPS_PER_JOLT: usize = 10;

/// A matrix on its way to the Schur form, and the product of the transformations so far.
struct Iteration<'a, 'm, T> {
    form: &'a mut Matrix<'m, T>,
    /// It has no rows if the vectors are not wanted.
    vectors: &'a mut Matrix<'m, T>,
}

/// Replaces the matrix with its Schur form, and returns whether that has converged. Its elements must be near 1 or less.
pub(super) fn schur<'m, T: Scalar>(
    form: &mut Matrix<'m, T>,
    vectors: &mut Matrix<'m, T>,
    team: &mut Team<'_>,
) -> Result<bool> {
    let size = form.rows;
    let mut scales = vec![T::zero(); size - 1];
    hessenberg(form, &mut scales, team)?;
    if vectors.rows > 0 {
        vectors.set_identity();
        multiply_by_q(
            (form.read().block(1..size, 0..size - 1), &scales),
            false,
            &mut vectors.from(1, 1),
            true,
            team,
        )?;
    }
    (0..size).for_each(|column| form.column(column)[size.min(column + 2)..].fill(T::zero()));

    let mut iteration = Iteration { form, vectors };
    let (mut end, mut sweeps) = (size, 0);
    while end > 0 {
        team.signal.check()?;
        let start = iteration.start_of_block(end);
        if end - start <= 2 {
            if end - start == 2 {
                iteration.settle_pair(start);
            }
            (end, sweeps) = (start, 0);
        } else if sweeps < SWEEPS_PER_ROW_MAX * size.max(10) {
            sweeps += 1;
            iteration.sweep(start, end, sweeps % SWEEPS_PER_JOLT == 0);
        } else {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Makes a real Schur form triangular, given it and its vectors as complex numbers.
pub(super) fn split_pairs<'m>(form: &mut Matrix<'m, Complex<f64>>, vectors: &mut Matrix<'m, Complex<f64>>) {
    for first in 0..form.rows - 1 {
        if form[(first + 1, first)] != Complex::ZERO {
            Iteration { form, vectors }.settle_pair(first);
        }
    }
}

/// The eigenvalue in one row of a Schur form. Of a conjugate pair, the one with the positive imaginary part is first.
pub(super) fn eigenvalue<T: Scalar>(form: &Matrix<'_, T>, row: usize) -> Complex<f64> {
    let is_pair = |first: usize| first + 1 < form.rows && !form[(first + 1, first)].is_zero();
    let imaginary = |first: usize| {
        Complex::new(0.0, form[(first + 1, first)].size().sqrt() * form[(first, first + 1)].size().sqrt())
    };
    match form[(row, row)].widen() {
        diagonal if is_pair(row) => diagonal + imaginary(row),
        diagonal if row > 0 && is_pair(row - 1) => diagonal - imaginary(row - 1),
        diagonal => diagonal,
    }
}

impl<T: Scalar> Iteration<'_, '_, T> {
    /// Finds the last negligible element of the subdiagonal before `end`, clears it, and returns its row.
    fn start_of_block(&mut self, end: usize) -> usize {
        let form = &mut *self.form;
        for row in (1..end).rev() {
            let mut neighbours = form[(row - 1, row - 1)].size() + form[(row, row)].size();
            if neighbours == 0.0 {
                let near = [row - 1, row + 1].into_iter().filter(|near| (1..end).contains(near));
                neighbours = near.map(|near| form[(near, near - 1)].size()).sum();
            }
            if form[(row, row - 1)].size() <= (T::EPSILON * neighbours).max(T::TINY / T::EPSILON) {
                form[(row, row - 1)] = T::zero();
                return row;
            }
        }
        0
    }

    /// The block of two by two at this place on the diagonal, row by row.
    fn pair(&self, first: usize) -> [Complex<f64>; 4] {
        [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(row, column)| self.form[(first + row, first + column)].widen())
    }

    /// Chases a bulge down the block. The shifts are the eigenvalues of its last two rows.
    fn sweep(&mut self, start: usize, end: usize, is_jolt: bool) {
        let at = |row: usize, column: usize| self.form[(row, column)].widen();
        let [mut a, mut b, mut c, mut d] = self.pair(end - 2);
        if is_jolt {
            let size = Complex::from(c.l1_norm() + at(end - 2, end - 3).l1_norm());
            (a, b, c, d) = (d + 0.75 * size, -0.4375 * size, size, d + 0.75 * size);
        }
        let [p, q, r, s] = self.pair(start);
        let unit = (p - d).l1_norm() + c.l1_norm() + r.l1_norm();
        let (ratio, next) = (r / unit, at(start + 2, start + 1));
        let first_column = [
            (p - a) * ((p - d) / unit) - b * (c / unit) + q * ratio,
            ratio * ((p - a) + (s - d)),
            ratio * next,
        ];
        let mut bulge = first_column.map(T::narrow);
        for row in start..end - 1 {
            let len = (end - row).min(3);
            if row > start {
                bulge[..len].copy_from_slice(&self.form.column(row - 1)[row..row + len]);
            }
            let scale = reflector(&mut bulge[..len]);
            if row > start {
                self.form.column(row - 1)[row..row + len]
                    .copy_from_slice(&[bulge[0], T::zero(), T::zero()][..len]);
            }
            match len {
                3 => self.reflect(row, end.min(row + 4), scale, [T::one(), bulge[1], bulge[2]]),
                _ => self.reflect(row, end, scale, [T::one(), bulge[1]]),
            }
        }
    }

    /// Applies a reflector on both sides, at this place on the diagonal. Its columns are zeros from row `end` on.
    fn reflect<const LEN: usize>(&mut self, first: usize, end: usize, scale: T, vector: [T; LEN]) {
        let of_rows = vector.map(|element| (scale * element).conj());
        for column in first..self.form.columns {
            let values: &mut [T; LEN] =
                self.form.column(column)[first..].first_chunk_mut().expect("the rows exist");
            let weight = (0..LEN).fold(T::zero(), |sum, index| sum + of_rows[index] * values[index]);
            (0..LEN).for_each(|index| values[index] = values[index] - weight * vector[index]);
        }
        let vector_rows = self.vectors.rows;
        for (matrix, rows) in [(&mut *self.form, end), (&mut *self.vectors, vector_rows)] {
            let columns: [&mut [T]; LEN] = matrix.neighbouring_columns(first, rows);
            let factors = vector.map(|element| scale * element.conj());
            vectorized(
                #[inline(always)]
                || {
                    let mut columns = columns.map(|column| &mut column[..rows]);
                    for row in 0..rows {
                        let weight =
                            (0..LEN).fold(T::zero(), |sum, index| sum + columns[index][row] * vector[index]);
                        columns
                            .iter_mut()
                            .zip(factors)
                            .for_each(|(column, factor)| column[row] = column[row] - weight * factor);
                    }
                },
            );
        }
    }

    /// Turns a block of two by two so that its first axis points this way.
    fn turn(&mut self, first: usize, direction: [Complex<f64>; 2]) {
        let mut stored = direction.map(T::narrow);
        let scale = reflector(&mut stored);
        self.reflect(first, first + 2, scale, [T::one(), stored[1]]);
    }

    /// Makes a block of two by two triangular. A real one with complex eigenvalues gets equal diagonal elements instead.
    fn settle_pair(&mut self, first: usize) {
        let discriminant = |[a, b, c, d]: [Complex<f64>; 4]| ((a - d) / 2.0).powu(2) + b * c;
        if !T::IS_COMPLEX && discriminant(self.pair(first)).re < 0.0 {
            let [a, b, c, d] = self.pair(first).map(|value| value.re);
            if a != d {
                let (sum, radius) = (b + c, libm::hypot(b + c, a - d));
                self.turn(first, [(radius + sum.abs()).into(), ((d - a) * sum.signum()).into()]);
                let mean = T::of((a + d) / 2.0);
                (self.form[(first, first)], self.form[(first + 1, first + 1)]) = (mean, mean);
            }
            if discriminant(self.pair(first)).re < 0.0 {
                return;
            }
        }
        let [a, _, c, d] = self.pair(first);
        let (half_gap, root) = ((a - d) / 2.0, square_root(discriminant(self.pair(first))));
        let shift = if (half_gap.conj() * root).re >= 0.0 { half_gap + root } else { half_gap - root };
        self.turn(first, [shift, c]);
        self.form[(first + 1, first)] = T::zero();
    }
}

/// A complex square root by arithmetic alone, which every CPU does alike.
fn square_root(value: Complex<f64>) -> Complex<f64> {
    let greater = ((libm::hypot(value.re, value.im) + value.re.abs()) / 2.0).sqrt();
    let lesser = if greater == 0.0 { 0.0 } else { value.im / (2.0 * greater) };
    if value.re >= 0.0 { Complex::new(greater, lesser) } else { Complex::new(lesser, greater) }
}
