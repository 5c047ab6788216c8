//! Householder reflectors, and the factorisations that are made of them.
//!
//! A reflector is `I - scale v v*`. The first element of `v` is 1, and is not stored. Signs and storage are LAPACK's,
//! since JAX passes them on to its users.

use super::matrix::{Matrix, Operand, Scalar, divide, dot, norm, subtract_multiple};
use crate::collective::reduce::dispatch::vectorized;
use crate::error::Result;
use crate::program::kernel::Team;
use crate::program::kernel::matmul::Update;

/// This many reflectors are applied together, by matrix products.
const BLOCK_LEN: usize = 32;
/// Up to this many reflectors, or columns to reflect, are done one by one.
const FEW_MAX: usize = 8;

/// Finds the reflector whose adjoint turns `values` into a real number and zeros. It stores that number and then `v`, and
/// returns the scale.
pub(super) fn reflector<T: Scalar>(values: &mut [T]) -> T {
    let (first, rest_norm) = (values[0].widen(), norm(&values[1..]));
    if rest_norm == 0.0 && first.im == 0.0 {
        return T::zero();
    }
    let image = -libm::hypot(libm::hypot(first.re, first.im), rest_norm).copysign(first.re);
    let least = T::TINY / T::EPSILON;
    if image.abs() < least {
        // Numbers this small have lost digits, and a reflector made of them would not be unitary.
        values.iter_mut().for_each(|value| *value = *value * T::of(least.recip()));
        let scale = reflector(values);
        values[0] = values[0] * T::of(least);
        return scale;
    }
    divide(&mut values[1..], T::narrow(first - image));
    values[0] = T::of(image);
    T::narrow((image - first).unscale(image))
}

/// Reflects one column. `stored` is as [`reflector`] leaves it.
#[inline]
fn reflect<T: Scalar>(stored: &[T], scale: T, column: &mut [T]) {
    if !scale.is_zero() {
        let weight = scale * (column[0] + dot(&stored[1..], &column[1..]));
        column[0] = column[0] - weight;
        subtract_multiple(&mut column[1..], weight, &stored[1..]);
    }
}

/// Multiplies `target` from the left by Q, which is the product of the reflectors, or by Q's adjoint. If `target` starts as
/// the identity, `is_identity` spares the work on its columns that are not yet affected.
pub(super) fn multiply_by_q<T: Scalar>(
    (reflectors, scales): (Operand<'_, T>, &[T]),
    adjoint: bool,
    target: &mut Matrix<'_, T>,
    is_identity: bool,
    team: &mut Team<'_>,
) -> Result<()> {
    let blocks = scales.len().div_ceil(BLOCK_LEN);
    for block in 0..blocks {
        let start = BLOCK_LEN * if adjoint { block } else { blocks - 1 - block };
        let end = scales.len().min(start + BLOCK_LEN);
        let mut affected = target.from(start, if is_identity { start } else { 0 });
        reflect_by_block(
            reflectors.block(start..reflectors.rows, start..end),
            &scales[start..end],
            adjoint,
            &mut affected,
            team,
        )?;
    }
    Ok(())
}

fn reflect_by_block<T: Scalar>(
    reflectors: Operand<'_, T>,
    scales: &[T],
    adjoint: bool,
    target: &mut Matrix<'_, T>,
    team: &mut Team<'_>,
) -> Result<()> {
    team.signal.check()?;
    let count = scales.len();
    let order = (0..count).map(|index| if adjoint { index } else { count - 1 - index });
    let scale = |index: usize| if adjoint { scales[index].conj() } else { scales[index] };
    if count.min(target.columns) < FEW_MAX || target.rows <= 2 * FEW_MAX {
        for column in 0..target.columns {
            let values = target.column(column);
            order.clone().for_each(|index| {
                reflect(&reflectors.column(index)[index..], scale(index), &mut values[index..])
            });
        }
        return Ok(());
    }
    let mut storage = Vec::new();
    let mut vectors = reflectors.copied(&mut storage);
    for index in 0..count {
        vectors.column(index)[..index].fill(T::zero());
        vectors[(index, index)] = T::one();
    }
    let vectors = vectors.read();
    // Each reflector's weights are its products with the target, less what the earlier ones have taken from that.
    let mut products = vec![T::zero(); count * (count + target.columns)];
    let mut products = Matrix::new(&mut products, count, count + target.columns);
    let (mut overlaps, mut projections) = products.split(count);
    overlaps.multiply(Update::Replace, vectors.adjoint(), vectors, team)?;
    projections.multiply(Update::Replace, vectors.adjoint(), target.read(), team)?;
    let mut storage = Vec::new();
    let mut weights = projections.read().transposed().copied(&mut storage);
    for (place, index) in order.clone().enumerate() {
        for earlier in order.clone().take(place) {
            let (low, high) = weights.two_columns(earlier.min(index), earlier.max(index));
            let (done, own) = if adjoint { (low, high) } else { (high, low) };
            subtract_multiple(own, overlaps[(index, earlier)], done);
        }
        weights.column(index).iter_mut().for_each(|weight| *weight = *weight * scale(index));
    }
    target.multiply(Update::Subtract, vectors, weights.read().transposed(), team)
}

/// Replaces the matrix with R above the reflectors.
pub(super) fn qr<T: Scalar>(matrix: &mut Matrix<'_, T>, scales: &mut [T], team: &mut Team<'_>) -> Result<()> {
    let width = [BLOCK_LEN, FEW_MAX].into_iter().find(|&width| width < scales.len()).unwrap_or(1);
    for (start, scales) in (0..).step_by(width).zip(scales.chunks_mut(width)) {
        let mut rest = matrix.from(start, start);
        let (mut panel, mut right) = rest.split(scales.len());
        match scales {
            [scale] => *scale = reflector(panel.column(0)),
            _ => qr(&mut panel, scales, team)?,
        }
        reflect_by_block(panel.read(), scales, true, &mut right, team)?;
    }
    Ok(())
}

/// Like [`qr`], but each step takes the longest column that is left. Those whose entry in `order` is not 0 come first. It
/// then has the columns' old numbers, counting from 1.
pub(super) fn pivoted_qr<T: Scalar>(
    matrix: &mut Matrix<'_, T>,
    order: &mut [i32],
    scales: &mut [T],
    team: &mut Team<'_>,
) -> Result<()> {
    let swap = |matrix: &mut Matrix<'_, T>, order: &mut [i32], earlier: usize, later: usize| {
        if earlier != later {
            let (first, second) = matrix.two_columns(earlier, later);
            first.swap_with_slice(second);
            order.swap(earlier, later);
        }
    };
    let mut fixed = 0;
    for column in 0..matrix.columns {
        if std::mem::replace(&mut order[column], column as i32 + 1) != 0 {
            swap(matrix, order, fixed, column);
            fixed += 1;
        }
    }
    // For each column, the length of its rest, and what that was when it was last computed in full.
    let mut lengths = Vec::from_iter((0..matrix.columns).map(|column| [norm(matrix.column(column)); 2]));
    for (step, scale) in scales.iter_mut().enumerate() {
        team.signal.check()?;
        let longer =
            |best: usize, column: usize| if lengths[column][0] > lengths[best][0] { column } else { best };
        let longest = if step < fixed { step } else { (step..matrix.columns).fold(step, longer) };
        swap(matrix, order, step, longest);
        lengths.swap(step, longest);
        *scale = reflector(&mut matrix.column(step)[step..]);
        for (column, [length, computed]) in lengths.iter_mut().enumerate().skip(step + 1) {
            let (stored, target) = matrix.two_columns(step, column);
            reflect(&stored[step..], scale.conj(), &mut target[step..]);
            if *length != 0.0 {
                *length *= (1.0 - target[step].widen().unscale(*length).norm_sqr()).max(0.0).sqrt();
                if (*length / *computed).powi(2) <= T::EPSILON.sqrt() {
                    *length = norm(&target[step + 1..]);
                    *computed = *length;
                }
            }
        }
    }
    Ok(())
}

/// Makes the reflector that clears a column below its subdiagonal. Returns its scale, and puts all of `v` into `vector`.
fn reflector_below_diagonal<T: Scalar>(matrix: &mut Matrix<'_, T>, column: usize, vector: &mut Vec<T>) -> T {
    let stored = &mut matrix.column(column)[column + 1..];
    let scale = reflector(stored);
    (*stored).clone_into(vector);
    vector[0] = T::one();
    scale
}

/// Replaces the matrix with its Hessenberg form above the reflectors.
pub(super) fn hessenberg<T: Scalar>(
    matrix: &mut Matrix<'_, T>,
    scales: &mut [T],
    team: &mut Team<'_>,
) -> Result<()> {
    let (mut vector, mut product) = (Vec::new(), vec![T::zero(); matrix.rows]);
    for (step, scale) in scales.iter_mut().enumerate() {
        team.signal.check()?;
        *scale = reflector_below_diagonal(matrix, step, &mut vector);
        if scale.is_zero() {
            continue;
        }
        let mut right = matrix.from(0, step + 1);
        product.fill(T::zero());
        for (column, &element) in vector.iter().enumerate() {
            subtract_multiple(&mut product, -element, right.column(column));
        }
        for (column, &element) in vector.iter().enumerate() {
            subtract_multiple(right.column(column), *scale * element.conj(), &product);
            reflect(&vector, scale.conj(), &mut right.column(column)[step + 1..]);
        }
    }
    Ok(())
}

/// Replaces the lower triangle of a self-adjoint matrix with its real tridiagonal form above the reflectors.
pub(super) fn tridiagonal<T: Scalar>(
    matrix: &mut Matrix<'_, T>,
    scales: &mut [T],
    team: &mut Team<'_>,
) -> Result<()> {
    let real_part = |value: T| T::of(value.widen().re);
    let (mut vector, mut product) = (Vec::new(), Vec::new());
    (0..matrix.rows).for_each(|index| matrix[(index, index)] = real_part(matrix[(index, index)]));
    for (step, scale) in scales.iter_mut().enumerate() {
        team.signal.check()?;
        *scale = reflector_below_diagonal(matrix, step, &mut vector);
        if scale.is_zero() {
            continue;
        }
        let mut rest = matrix.from(step + 1, step + 1);
        product.clear();
        product.resize(vector.len(), T::zero());
        // A column below the diagonal also stands for the row beside it.
        for (column, &element) in vector.iter().enumerate() {
            let values = &rest.column(column)[column..];
            product[column] = product[column] + dot(values, &vector[column..]);
            subtract_multiple(&mut product[column + 1..], -element, &values[1..]);
        }
        product.iter_mut().for_each(|value| *value = *value * *scale);
        let correction = T::of(0.5) * *scale * dot(&product, &vector);
        subtract_multiple(&mut product, correction, &vector);
        for column in 0..vector.len() {
            let (values, vector, product) =
                (&mut rest.column(column)[column..], &vector[column..], &product[column..]);
            let (of_vector, of_product) = (product[0].conj(), vector[0].conj());
            vectorized(
                #[inline(always)]
                || {
                    for ((value, &vector), &product) in values.iter_mut().zip(vector).zip(product) {
                        *value = *value - (vector * of_vector + product * of_product);
                    }
                },
            );
            values[0] = real_part(values[0]);
        }
    }
    Ok(())
}
