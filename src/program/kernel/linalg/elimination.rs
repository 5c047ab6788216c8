//! Gaussian elimination: triangular and tridiagonal solves, and the Cholesky and LU factorisations.
//!
//! Each large one halves its columns again and again, so that nearly all of its work is matrix products.

use super::matrix::{Matrix, Operand, Scalar, divide, subtract_multiple};
use crate::error::Result;
use crate::program::kernel::Team;
use crate::program::kernel::matmul::Update;

/// This many columns are not halved any more.
const NARROW_MAX: usize = 16;

fn half_of(columns: usize) -> usize {
    (columns / 2).next_multiple_of(NARROW_MAX)
}

/// Replaces `sides` with `X` such that `X U = sides`, for an upper triangular `U`.
pub(super) fn solve_upper<T: Scalar>(
    upper: Operand<'_, T>,
    unit_diagonal: bool,
    sides: &mut Matrix<'_, T>,
    team: &mut Team<'_>,
) -> Result<()> {
    let size = sides.columns;
    if size <= NARROW_MAX {
        for column in 0..size {
            for earlier in 0..column {
                let (solved, target) = sides.two_columns(earlier, column);
                subtract_multiple(target, upper.get(earlier, column), solved);
            }
            if !unit_diagonal {
                divide(sides.column(column), upper.get(column, column));
            }
        }
        return Ok(());
    }
    let half = half_of(size);
    let (mut left, mut right) = sides.split(half);
    solve_upper(upper.block(0..half, 0..half), unit_diagonal, &mut left, team)?;
    right.multiply(Update::Subtract, left.read(), upper.block(0..half, half..size), team)?;
    solve_upper(upper.block(half..size, half..size), unit_diagonal, &mut right, team)
}

/// Replaces the lower triangle with its Cholesky factor, and leaves anything above. Returns the number of the first
/// pivot that is not positive, counting from 1, or else 0.
pub(super) fn cholesky<T: Scalar>(matrix: &mut Matrix<'_, T>, team: &mut Team<'_>) -> Result<usize> {
    let (rows, columns) = (matrix.rows, matrix.columns);
    if columns <= NARROW_MAX {
        for column in 0..columns {
            for earlier in 0..column {
                let (factor, target) = matrix.two_columns(earlier, column);
                subtract_multiple(&mut target[column..], factor[column].conj(), &factor[column..]);
            }
            let pivot = matrix[(column, column)].widen().re;
            if pivot <= 0.0 || pivot.is_nan() {
                return Ok(column + 1);
            }
            matrix[(column, column)] = T::of(pivot.sqrt());
            divide(&mut matrix.column(column)[column + 1..], T::of(pivot.sqrt()));
        }
        return Ok(0);
    }
    let half = half_of(columns);
    let (mut left, mut right) = matrix.split(half);
    if let failed @ 1.. = cholesky(&mut left, team)? {
        return Ok(failed);
    }
    let (below, mut rest) = (left.read().block(half..rows, 0..half), right.from(half, 0));
    rest.multiply(Update::Subtract, below, below.block(0..columns - half, 0..half).adjoint(), team)?;
    Ok(match cholesky(&mut rest, team)? {
        0 => 0,
        failed => half + failed,
    })
}

/// Swaps each row with its pivot, in turn.
fn swap_rows<T: Scalar>(matrix: &mut Matrix<'_, T>, pivots: &[i32]) {
    for column in 0..matrix.columns {
        let values = matrix.column(column);
        pivots.iter().enumerate().for_each(|(row, &pivot)| values.swap(row, pivot as usize - 1));
    }
}

/// Replaces the matrix with L and U. Each pivot is the row, counting from 1, with which one was swapped.
pub(super) fn lu<T: Scalar>(
    matrix: &mut Matrix<'_, T>,
    pivots: &mut [i32],
    team: &mut Team<'_>,
) -> Result<()> {
    let (rows, columns, steps) = (matrix.rows, matrix.columns, pivots.len());
    if steps <= NARROW_MAX {
        lu_of_few_columns(matrix, pivots);
        return Ok(());
    }
    let half = half_of(steps);
    let (mut left, mut right) = matrix.split(half);
    let (early_pivots, late_pivots) = pivots.split_at_mut(half);
    lu(&mut left, early_pivots, team)?;
    swap_rows(&mut right, early_pivots);
    {
        let mut storage = Vec::new();
        let mut top = right.read().block(0..half, 0..columns - half).transposed().copied(&mut storage);
        solve_upper(left.read().block(0..half, 0..half).transposed(), true, &mut top, team)?;
        right.copy_from(top.read().transposed());
        right.from(half, 0).multiply(
            Update::Subtract,
            left.read().block(half..rows, 0..half),
            top.read().transposed(),
            team,
        )?;
    }
    lu(&mut right.from(half, 0), late_pivots, team)?;
    swap_rows(&mut left.from(half, 0), late_pivots);
    late_pivots.iter_mut().for_each(|pivot| *pivot += half as i32);
    Ok(())
}

fn lu_of_few_columns<T: Scalar>(matrix: &mut Matrix<'_, T>, pivots: &mut [i32]) {
    for (step, pivot) in pivots.iter_mut().enumerate() {
        let candidates = &matrix.column(step)[step..];
        let (mut best, mut best_size) = (0, candidates[0].size());
        for (row, value) in candidates.iter().enumerate() {
            if value.size() > best_size {
                (best, best_size) = (row, value.size());
            }
        }
        *pivot = (step + best + 1) as i32;
        (0..matrix.columns).for_each(|column| matrix.column(column).swap(step, step + best));
        if best_size != 0.0 {
            let divisor = matrix[(step, step)];
            divide(&mut matrix.column(step)[step + 1..], divisor);
        }
        for column in step + 1..matrix.columns {
            let (multipliers, target) = matrix.two_columns(step, column);
            let factor = target[step];
            subtract_multiple(&mut target[step + 1..], factor, &multipliers[step + 1..]);
        }
    }
}

/// Solves a tridiagonal system with partial pivoting. Each *column* of `sides` is one equation's right sides. Returns the
/// number of the first pivot that is zero, counting from 1, or else 0.
pub(super) fn solve_tridiagonal<T: Scalar>(
    [below, diagonal, above]: [&[T]; 3],
    sides: &mut Matrix<'_, T>,
) -> usize {
    let size = diagonal.len();
    let above = |row: usize| if row + 1 < size { above[row] } else { T::zero() };
    // Each row of the triangular factor, from its diagonal on. A swap fills in the third element.
    let mut rows = Vec::with_capacity(size);
    rows.extend(diagonal.first().map(|&first| [first, above(0), T::zero()]));
    for row in 1..size {
        let mut next = [below[row], diagonal[row], above(row)];
        let (earlier, later) = sides.two_columns(row - 1, row);
        if next[0].size() > rows[row - 1][0].size() {
            std::mem::swap(&mut next, &mut rows[row - 1]);
            earlier.swap_with_slice(later);
        }
        let pivots = rows[row - 1];
        if pivots[0].is_zero() {
            return row;
        }
        let factor = next[0].over(pivots[0]);
        subtract_multiple(later, factor, earlier);
        rows.push([next[1] - factor * pivots[1], next[2] - factor * pivots[2], T::zero()]);
    }
    if rows.last().is_some_and(|last| last[0].is_zero()) {
        return size;
    }
    for (row, factors) in rows.iter().enumerate().rev() {
        for later in row + 1..size.min(row + 3) {
            let (target, solved) = sides.two_columns(row, later);
            subtract_multiple(target, factors[later - row], solved);
        }
        divide(sides.column(row), factors[0]);
    }
    0
}
