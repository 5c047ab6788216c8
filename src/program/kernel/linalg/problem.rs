//! [`Problem`]: one matrix of a batch, from the bytes of its inputs to those of its results.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use faer::traits::ComplexField;
use num_complex::{Complex, Complex64};
use smallvec::SmallVec;

use super::matrix::{Matrix, Operand, Scalar, scale_of};
use super::{Routine, eigen, elimination, householder, schur, spectral};
use crate::error::Result;
use crate::program::graph::Factorization;
use crate::program::kernel::Team;

/// An empty part of a buffer may not be aligned.
fn typed<T: Pod>(bytes: &mut [u8]) -> &mut [T] {
    if bytes.is_empty() { &mut [] } else { cast_slice_mut(bytes) }
}

/// Writes values as elements of the type that `T` is made of, or as complex numbers of that.
fn store_parts<T: Scalar>(output: &mut [u8], values: impl IntoIterator<Item = f64>) {
    match size_of::<T::Part>() {
        4 => typed::<f32>(output).iter_mut().zip(values).for_each(|(place, value)| *place = value as f32),
        _ => typed::<f64>(output).iter_mut().zip(values).for_each(|(place, value)| *place = value),
    }
}

fn store_complex<T: Scalar>(output: &mut [u8], values: impl IntoIterator<Item = Complex<f64>>) {
    store_parts::<T>(output, values.into_iter().flat_map(|value| [value.re, value.im]));
}

fn elements<W: Copy>(matrix: &faer::Mat<W>) -> impl Iterator<Item = W> {
    (0..matrix.ncols()).flat_map(|column| matrix.col_as_slice(column).iter().copied())
}

/// One matrix of a batch, with its part of each input.
pub(super) struct Problem<'a> {
    pub(super) routine: Routine,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) inputs: SmallVec<[&'a [u8]; 4]>,
}

impl Problem<'_> {
    fn input<T: Pod>(&self, index: usize) -> &[T] {
        if self.inputs[index].is_empty() { &[] } else { cast_slice(self.inputs[index]) }
    }

    /// Copies an input to an output, which it returns as a matrix with as many rows as the first input.
    fn copy_of<'o, T: Scalar>(&self, index: usize, output: &'o mut [u8]) -> Matrix<'o, T> {
        output.copy_from_slice(self.inputs[index]);
        let columns = if index == 0 { self.columns } else { self.input::<T>(index).len() / self.rows.max(1) };
        Matrix::new(typed(output), self.rows, columns)
    }

    pub(super) fn solve<T: Scalar>(self, outputs: &mut [&mut [u8]], team: &mut Team<'_>) -> Result<()> {
        let matrix = Operand::<T>::new(self.input(0), self.rows, self.columns);
        let status = match self.routine {
            Routine::Factorize(kind) => self.factorize::<T>(kind, outputs, team)?,
            Routine::SolveLower { unit_diagonal } => {
                outputs[0].copy_from_slice(self.inputs[1]);
                let mut sides =
                    Matrix::new(typed(outputs[0]), self.input::<T>(1).len() / self.rows, self.rows);
                elimination::solve_upper(matrix, unit_diagonal, &mut sides, team).map(|()| None)?
            }
            Routine::SolveTridiagonal => {
                let diagonals = [1, 2, 3].map(|index| self.input::<T>(index));
                Some(elimination::solve_tridiagonal(diagonals, &mut self.copy_of(0, outputs[0])))
            }
            Routine::FormQ => {
                let mut product = Matrix::new(typed(outputs[0]), self.rows, self.columns);
                product.set_identity();
                householder::multiply_by_q((matrix, self.input(1)), false, &mut product, true, team)
                    .map(|()| None)?
            }
            Routine::MultiplyByQ { adjoint } => {
                let mut product = self.copy_of(2, outputs[0]);
                householder::multiply_by_q((matrix, self.input(1)), adjoint, &mut product, false, team)
                    .map(|()| None)?
            }
        };
        if let (Some(status), Some(output)) = (status, outputs.last_mut()) {
            output.copy_from_slice(&(status as i32).to_le_bytes());
        }
        Ok(())
    }

    /// Returns the status, if the factorisation has one.
    fn factorize<T: Scalar>(
        &self,
        kind: Factorization,
        outputs: &mut [&mut [u8]],
        team: &mut Team<'_>,
    ) -> Result<Option<usize>> {
        use Factorization::*;
        match (kind, outputs) {
            (Cholesky { .. }, [factor, _]) => {
                let mut factor = self.copy_of::<T>(0, factor);
                let status = elimination::cholesky(&mut factor, team)?;
                (0..self.columns).for_each(|column| factor.column(column)[..column].fill(T::zero()));
                Ok(Some(status))
            }
            (Lu, [factors, pivots, _]) => {
                let mut factors = self.copy_of::<T>(0, factors);
                elimination::lu(&mut factors, typed(pivots), team)?;
                let first_zero =
                    (0..self.rows.min(self.columns)).find(|&index| factors[(index, index)].is_zero());
                Ok(Some(first_zero.map_or(0, |index| index + 1)))
            }
            (Qr, [factors, scales]) => {
                householder::qr(&mut self.copy_of::<T>(0, factors), typed(scales), team).map(|()| None)
            }
            (PivotedQr, [factors, order, scales]) => {
                order.copy_from_slice(self.inputs[1]);
                householder::pivoted_qr(&mut self.copy_of::<T>(0, factors), typed(order), typed(scales), team)
                    .map(|()| None)
            }
            (Hessenberg, [form, scales]) => {
                householder::hessenberg(&mut self.copy_of::<T>(0, form), typed(scales), team).map(|()| None)
            }
            (Tridiagonal { .. }, [form, diagonal, below, scales]) => {
                let mut form = self.copy_of::<T>(0, form);
                householder::tridiagonal(&mut form, typed(scales), team)?;
                store_parts::<T>(diagonal, (0..self.rows).map(|row| form[(row, row)].widen().re));
                store_parts::<T>(below, (1..self.rows).map(|row| form[(row, row - 1)].widen().re));
                Ok(None)
            }
            (_, [results @ .., _]) => {
                let has_converged = self.iterate::<T>(kind, results, team)?;
                if !has_converged {
                    results
                        .iter_mut()
                        .for_each(|result| store_parts::<T>(result, std::iter::repeat(f64::NAN)));
                }
                Ok(Some(usize::from(!has_converged)))
            }
            (_, []) => unreachable!("a step has results"),
        }
    }

    /// Does a factorisation that must converge, and returns whether it has. One of a matrix that is not finite does not.
    fn iterate<T: Scalar>(
        &self,
        kind: Factorization,
        results: &mut [&mut [u8]],
        team: &mut Team<'_>,
    ) -> Result<bool> {
        let (size, values) = (self.rows, self.input::<T>(0));
        let matrix = Operand::new(values, self.rows, self.columns);
        if let (Factorization::SymmetricEigen { .. }, [vectors, eigenvalues]) = (kind, &mut *results) {
            return Self::symmetric_eigen::<T>(matrix, typed(vectors), eigenvalues, team);
        }
        if values.is_empty() || values.iter().any(|value| !value.is_finite()) {
            if let [_, left, right] = results {
                // Only the full singular vectors of an empty matrix have elements.
                for (vectors, size) in
                    [(left, self.rows), (right, self.columns)].into_iter().filter(|(it, _)| !it.is_empty())
                {
                    let columns = vectors.len() / size_of::<T>() / size;
                    Matrix::<T>::new(typed(vectors), size, columns).set_identity();
                }
            }
            return Ok(values.is_empty());
        }
        // Scaling keeps the squares on the way from overflowing.
        let scale = scale_of(values);
        match (kind, results) {
            (Factorization::Svd { .. }, results) if T::IS_COMPLEX => {
                Self::singular::<T, Complex64>(matrix, scale, results, team)
            }
            (Factorization::Svd { .. }, results) => Self::singular::<T, f64>(matrix, scale, results, team),
            (Factorization::Eigen, [eigenvalues, left, right]) => {
                let Some(spectrum) =
                    eigen::eigen(matrix, scale, [!left.is_empty(), !right.is_empty()], team)?
                else {
                    return Ok(false);
                };
                store_complex::<T>(eigenvalues, (0..size).map(|index| spectrum.values[index] * scale));
                store_complex::<T>(left, elements(&spectrum.left));
                store_complex::<T>(right, elements(&spectrum.right));
                Ok(true)
            }
            (_, [form, vectors, eigenvalues]) => {
                let (form, vectors) = (typed::<T>(form), typed::<T>(vectors));
                form.iter_mut()
                    .zip(values)
                    .for_each(|(place, value)| *place = T::narrow(value.widen().unscale(scale)));
                let vector_rows = vectors.len() / size;
                let has_converged = schur::schur(
                    &mut Matrix::new(form, size, size),
                    &mut Matrix::new(vectors, vector_rows, size),
                    team,
                )?;
                form.iter_mut().for_each(|value| *value = T::narrow(value.widen().scale(scale)));
                let form = Matrix::new(form, size, size);
                store_complex::<T>(eigenvalues, (0..size).map(|row| schur::eigenvalue(&form, row)));
                Ok(has_converged)
            }
            _ => unreachable!("the compiler gives each factorisation its results"),
        }
    }

    fn symmetric_eigen<T: Scalar>(
        matrix: Operand<'_, T>,
        vectors: &mut [T],
        eigenvalues: &mut [u8],
        team: &mut Team<'_>,
    ) -> Result<bool> {
        let size = matrix.rows;
        let mut lower = vec![T::zero(); size * size];
        for column in 0..size {
            lower[column * size..][column..size].copy_from_slice(&matrix.column(column)[column..]);
        }
        if size == 0 || lower.iter().any(|value| !value.is_finite()) {
            return Ok(size == 0);
        }
        let scale = scale_of(&lower);
        lower.iter_mut().for_each(|value| *value = T::narrow(value.widen().unscale(scale)));
        let (mut form, mut scales) = (Matrix::new(&mut lower, size, size), vec![T::zero(); size - 1]);
        householder::tridiagonal(&mut form, &mut scales, team)?;
        let diagonal =
            |offset: usize| (offset..size).map(|row| form[(row, row - offset)].widen().re).collect();
        let Some(spectrum) = spectral::of_tridiagonal(diagonal(0), diagonal(1), !vectors.is_empty(), team)?
        else {
            return Ok(false);
        };
        store_parts::<T>(eigenvalues, (0..size).map(|index| spectrum.values[index] * scale));
        if !vectors.is_empty() {
            vectors
                .iter_mut()
                .zip(elements(&spectrum.right))
                .for_each(|(place, value)| *place = T::of(value));
            let reflectors = (form.read().block(1..size, 0..size - 1), &scales[..]);
            householder::multiply_by_q(
                reflectors,
                false,
                &mut Matrix::new(vectors, size, size).from(1, 0),
                false,
                team,
            )?;
        }
        Ok(true)
    }

    /// `W` is `T` in double precision.
    fn singular<T: Scalar, W: Scalar + ComplexField>(
        matrix: Operand<'_, T>,
        scale: f64,
        results: &mut [&mut [u8]],
        team: &Team<'_>,
    ) -> Result<bool> {
        let [values, left, right] = results else { unreachable!("the compiler gives an SVD its results") };
        let (left, right) = (typed::<T>(left), typed::<T>(right));
        let counts = (left.len() / matrix.rows, right.len() / matrix.columns);
        let Some(spectrum) = spectral::singular::<W>(spectral::widened(matrix, scale), counts, team)? else {
            return Ok(false);
        };
        store_parts::<T>(
            values,
            (0..spectrum.values.dim()).map(|index| spectrum.values[index].widen().re * scale),
        );
        left.iter_mut()
            .zip(elements(&spectrum.left))
            .for_each(|(place, value)| *place = T::narrow(value.widen()));
        right
            .iter_mut()
            .zip(elements(&spectrum.right))
            .for_each(|(place, value)| *place = T::narrow(value.widen().conj()));
        Ok(true)
    }
}
