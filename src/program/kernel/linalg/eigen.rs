//! The eigenvalues and eigenvectors of any square matrix.
//!
//! faer is quicker for a large one. But it gives up on some matrices, and its vectors overflow if an eigenvalue is repeated
//! and has only one. So small matrices, and those for which its answer is wrong, go by this crate's Schur form.

use faer::{Mat, c64};

use super::balance::{Balanced, balance};
use super::matrix::{Matrix, Operand, Scalar, norm, scale_of, subtract_multiple};
use super::schur::{eigenvalue, schur, split_pairs};
use super::spectral::{self, Spectrum, adjoint_times, agree, probe, times};
use crate::error::Result;
use crate::program::kernel::Team;

const SMALL_SIZE_MAX: usize = 75;

/// The eigenvalues of the matrix divided by `scale`, and those of its left and right eigenvectors that are wanted. Each
/// vector has the length 1, and its largest element is real. `None` if they do not converge.
pub(super) fn eigen<T: Scalar>(
    matrix: Operand<'_, T>,
    scale: f64,
    has_vectors: [bool; 2],
    team: &mut Team<'_>,
) -> Result<Option<Spectrum<c64>>> {
    if T::IS_COMPLEX {
        of_balanced(balance(matrix, scale), spectral::eigen_of_complex, has_vectors, team)
    } else {
        of_balanced(balance(matrix, scale), spectral::eigen_of_real, has_vectors, team)
    }
}

fn of_balanced<W: Scalar>(
    Balanced { mut matrix, order, scales }: Balanced<W>,
    by_faer: fn(&Mat<W>, [bool; 2]) -> Option<Spectrum<c64>>,
    has_vectors: [bool; 2],
    team: &mut Team<'_>,
) -> Result<Option<Spectrum<c64>>> {
    let size = order.len();
    // Balancing may have made every element small.
    let scale = scale_of(&Vec::from_iter((0..size).map(|column| norm(matrix.col_as_slice(column)))));
    (0..size).for_each(|column| {
        matrix.col_as_slice_mut(column).iter_mut().for_each(|it| *it = *it * W::of(scale.recip()))
    });
    let mut found = None;
    if size > SMALL_SIZE_MAX {
        (found, matrix) =
            spectral::stoppable(size * size, team, move || (by_faer(&matrix, has_vectors), matrix))?;
        found.take_if(|spectrum| !is_right(&matrix, spectrum));
    }
    if found.is_none() {
        found = by_schur_form(&matrix, has_vectors, team)?;
    }
    let Some(mut spectrum) = found else { return Ok(None) };
    (0..size).for_each(|index| spectrum.values[index] *= scale);
    for (vectors, power) in [(&mut spectrum.left, -1), (&mut spectrum.right, 1)] {
        for index in 0..vectors.ncols() {
            let vector = vectors.col_as_slice_mut(index);
            let balanced = vector.to_vec();
            for ((element, &row), scale) in balanced.iter().zip(&order).zip(&scales) {
                vector[row] = element * scale.powi(power);
            }
            normalize(vector);
        }
    }
    Ok(Some(spectrum))
}

/// Tries faer's answer on a random vector. It also normalises the vectors.
fn is_right<W: Scalar>(matrix: &Mat<W>, Spectrum { values, left, right }: &mut Spectrum<c64>) -> bool {
    let size = matrix.nrows();
    let (matrix, probe) =
        (Mat::from_fn(size, size, |row, column| matrix[(row, column)].widen()), probe::<c64>(size));
    let holds = |(vectors, is_left): (&mut Mat<c64>, bool)| {
        (0..size).for_each(|index| normalize(vectors.col_as_slice_mut(index)));
        let product = if is_left { adjoint_times } else { times }(&matrix, &times(vectors, &probe));
        let scaled = Vec::from_iter(
            (0..size).map(|index| probe[index] * if is_left { values[index].conj() } else { values[index] }),
        );
        agree(product, &times(vectors, &scaled), (size as f64).sqrt() * norm(&probe))
    };
    let trace: c64 = (0..size).map(|index| matrix[(index, index)] - values[index]).sum();
    trace.l1_norm() < 1e-10 * size as f64
        && [(left, true), (right, false)].into_iter().filter(|(it, _)| it.ncols() > 0).all(holds)
}

fn by_schur_form<W: Scalar>(
    matrix: &Mat<W>,
    has_vectors: [bool; 2],
    team: &mut Team<'_>,
) -> Result<Option<Spectrum<c64>>> {
    let size = matrix.nrows();
    let basis_rows = if has_vectors.contains(&true) { size } else { 0 };
    let mut form = Vec::from_iter((0..size).flat_map(|column| matrix.col_as_slice(column)).copied());
    let mut basis = vec![W::zero(); basis_rows * size];
    if !schur(&mut Matrix::new(&mut form, size, size), &mut Matrix::new(&mut basis, basis_rows, size), team)?
    {
        return Ok(None);
    }
    let [left, right] = has_vectors.map(|is_wanted| (size, if is_wanted { size } else { 0 }));
    let mut spectrum = Spectrum::zeros(size, left, right);
    (0..size)
        .for_each(|index| spectrum.values[index] = eigenvalue(&Matrix::new(&mut form, size, size), index));

    let [mut form, mut basis] = [form, basis].map(|values| Vec::from_iter(values.into_iter().map(W::widen)));
    let (mut form, mut basis) =
        (Matrix::new(&mut form, size, size), Matrix::new(&mut basis, basis_rows, size));
    split_pairs(&mut form, &mut basis);
    let mut weights = vec![c64::ZERO; size];
    for (is_left, vectors) in [(true, &mut spectrum.left), (false, &mut spectrum.right)] {
        // The left vectors are the right ones of the adjoint, which is upper triangular if it is read backwards.
        let place = |index: usize| if is_left { size - 1 - index } else { index };
        let at = |row, column| {
            if is_left { form[(place(column), place(row))].conj() } else { form[(row, column)] }
        };
        for index in 0..vectors.ncols() {
            team.signal.check()?;
            // A real matrix has real vectors for its real eigenvalues, and conjugate ones for a conjugate pair.
            let imaginary = spectrum.values[index].im;
            if !W::IS_COMPLEX && imaginary < 0.0 {
                (0..size).for_each(|row| vectors[(row, index)] = vectors[(row, index - 1)].conj());
                continue;
            }
            triangular_eigenvector(at, place(index), &mut weights);
            let vector = vectors.col_as_slice_mut(index);
            (0..size)
                .for_each(|column| subtract_multiple(vector, -weights[column], basis.column(place(column))));
            normalize(vector);
            if !W::IS_COMPLEX && imaginary == 0.0 {
                vector.iter_mut().for_each(|element| element.im = 0.0);
            }
        }
    }
    Ok(Some(spectrum))
}

/// Fills `vector` with a multiple of one eigenvector of an upper triangular matrix, whose elements `at` gives and are near
/// 1 or less. Repeated eigenvalues make its elements grow very fast, so it is scaled down on the way.
fn triangular_eigenvector(at: impl Fn(usize, usize) -> c64, index: usize, vector: &mut [c64]) {
    let least_gap = (f64::EPSILON * at(index, index).size()).max(1e-100);
    vector.fill(c64::ZERO);
    vector[index] = c64::ONE;
    for column in (0..=index).rev() {
        if column < index {
            let gap = at(index, index) - at(column, column);
            vector[column] = vector[column].over(if gap.size() < least_gap { least_gap.into() } else { gap });
        }
        let size = vector[column].size();
        if size > 1e50 {
            vector.iter_mut().for_each(|element| *element /= size);
        }
        let factor = vector[column];
        (0..column).for_each(|row| vector[row] += at(row, column) * factor);
    }
}

fn normalize(vector: &mut [c64]) {
    let length = norm(vector);
    vector.iter_mut().for_each(|element| *element /= length);
    let largest = (0..vector.len())
        .rev()
        .max_by(|&one, &other| vector[one].norm_sqr().total_cmp(&vector[other].norm_sqr()));
    if let Some(largest) = largest.filter(|_| vector.iter().any(|element| element.im != 0.0)) {
        let phase = vector[largest].conj() / vector[largest].norm_sqr().sqrt();
        vector.iter_mut().for_each(|element| *element *= phase);
        vector[largest].im = 0.0;
    }
}
