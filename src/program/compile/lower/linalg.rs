//! Lowers factorisations and solves.
//!
//! Each kernel has one form, and views turn the others into that. A kernel that works on columns takes its matrices
//! transposed, so that each column lies side by side.

use super::{Emitter, filled};
use crate::error::{Result, require};
use crate::program::compile::body::Array;
use crate::program::compile::compute::Compute;
use crate::program::graph::{Binary, Comparison, Factorization, Transposition, TriangularSolve, Unary};
use crate::program::kernel::linalg::Routine;
use crate::tensor::ElementType::{self, S32};
use crate::tensor::{Exact, Shape};

/// The dimensions of an array of matrices.
#[derive(Clone, Copy)]
struct MatrixBatch<'a> {
    element_type: ElementType,
    batch: &'a [usize],
    rows: usize,
    columns: usize,
}

impl<'a> MatrixBatch<'a> {
    fn of(array: &'a Array) -> Result<Self> {
        let element_type = array.element_type();
        require!(
            array.rank() >= 2 && matches!(element_type.real(), ElementType::F32 | ElementType::F64),
            "it takes matrices of f32, f64, c64 or c128, but has {}",
            array.shape
        );
        let (batch, matrix) = array.dimensions().split_at(array.rank() - 2);
        require!(
            i32::try_from(matrix[0].max(matrix[1])).is_ok(),
            "{} is too large for s32 indices",
            array.shape
        );
        Ok(Self { element_type, batch, rows: matrix[0], columns: matrix[1] })
    }

    fn square(array: &'a Array) -> Result<Self> {
        let matrices = Self::of(array)?;
        require!(matrices.rows == matrices.columns, "it takes square matrices, but has {}", array.shape);
        Ok(matrices)
    }

    /// The shape with these dimensions for each matrix.
    fn each(self, element_type: ElementType, dimensions: &[usize]) -> Result<Shape> {
        Shape::new(element_type, &[self.batch, dimensions].concat())
    }

    /// Checks that another input has the matrices' type, and these dimensions for each.
    fn check(self, what: &str, other: &Array, dimensions: &[usize]) -> Result<()> {
        let expected = self.each(self.element_type, dimensions)?;
        require!(other.shape == expected, "{what} must be {expected}, not {}", other.shape);
        Ok(())
    }
}

/// Each matrix transposed.
fn flipped(matrices: &Array) -> Result<Array> {
    let mut order = Vec::from_iter(0..matrices.rank());
    order.swap(matrices.rank() - 2, matrices.rank() - 1);
    matrices.transpose(&order)
}

fn flipped_if(condition: bool, matrices: &Array) -> Result<Array> {
    if condition { flipped(matrices) } else { Ok(matrices.clone()) }
}

/// The array with its dimensions from `first` on reversed, if the condition holds.
fn reversed_if(condition: bool, array: &Array, first: usize) -> Result<Array> {
    array.reverse(&Vec::from_iter((first..array.rank()).filter(|_| condition)))
}

impl Emitter {
    fn routine(&mut self, routine: Routine, inputs: &[Array], shapes: &[Shape]) -> Vec<Array> {
        let inputs = self.all_dense(inputs);
        self.step_with_results(Compute::LinearAlgebra(routine), inputs, shapes)
    }

    fn conjugated_if(&mut self, condition: bool, array: &Array) -> Result<Array> {
        if !condition || !array.element_type().is_complex() {
            return Ok(array.clone());
        }
        let (real, imaginary) = (self.unary(Unary::Real, array)?, self.unary(Unary::Imag, array)?);
        let negated = self.unary(Unary::Negate, &imaginary)?;
        self.binary(Binary::Complex, &real, &negated)
    }

    /// `inputs` are the matrices, and for a pivoted QR perhaps the flags of the columns that must come first.
    pub(in crate::program::compile) fn factorize(
        &mut self,
        inputs: &[Array],
        kind: Factorization,
    ) -> Result<Vec<Array>> {
        use Factorization::*;
        let a = &inputs[0];
        let it = if matches!(kind, Lu | Qr | PivotedQr | Svd { .. }) {
            MatrixBatch::of(a)
        } else {
            MatrixBatch::square(a)
        }?;
        let MatrixBatch { element_type: own, rows, columns, .. } = it;
        let (least, inner) = (rows.min(columns), rows.saturating_sub(1));
        let (by_columns, info) = (it.each(own, &[columns, rows])?, it.each(S32, &[])?);
        let complex_square = || it.each(own.complex(), &[rows, rows]);
        let mut inputs = Vec::from(inputs);
        inputs[0] = flipped(a)?;
        let shapes = match kind {
            Cholesky { lower } => {
                let mut results =
                    self.routine(Routine::Factorize(kind), &[flipped_if(lower, a)?], &[by_columns, info]);
                results[0] = flipped_if(lower, &results[0])?;
                return Ok(results);
            }
            Lu => vec![by_columns, it.each(S32, &[least])?, info],
            Qr => vec![by_columns, it.each(own, &[least])?],
            PivotedQr => {
                let pivots = it.each(S32, &[columns])?;
                if inputs.len() == 1 {
                    inputs.push(filled(&self.integer(S32, 0)?, pivots.dimensions())?);
                }
                require!(
                    inputs[1].shape == pivots,
                    "the flags of the columns must be {pivots}, not {}",
                    inputs[1].shape
                );
                vec![by_columns, pivots, it.each(own, &[least])?]
            }
            Hessenberg => vec![by_columns, it.each(own, &[inner])?],
            Tridiagonal { lower } => {
                // The upper form is the lower one, from the last row and column backwards.
                let diagonals = [it.each(own.real(), &[rows])?, it.each(own.real(), &[inner])?];
                let shapes = [&[by_columns], &diagonals[..], &[it.each(own, &[inner])?]].concat();
                let input = reversed_if(!lower, &inputs[0], it.batch.len())?;
                let mut results = self.routine(Routine::Factorize(kind), &[input], &shapes);
                results[0] = flipped(&results[0])?;
                return results.iter().map(|result| reversed_if(!lower, result, it.batch.len())).collect();
            }
            SymmetricEigen { lower } => {
                inputs[0] = if lower { inputs[0].clone() } else { self.conjugated_if(true, a)? };
                vec![by_columns, it.each(own.real(), &[rows])?, info]
            }
            Svd { full_matrices } => {
                let (left, right) = if full_matrices { (rows, columns) } else { (least, least) };
                let vectors = [it.each(own, &[left, rows])?, it.each(own, &[right, columns])?];
                [&[it.each(own.real(), &[least])?], &vectors[..], &[info]].concat()
            }
            Eigen => vec![it.each(own.complex(), &[rows])?, complex_square()?, complex_square()?, info],
            Schur => vec![by_columns.clone(), by_columns, it.each(own.complex(), &[rows])?, info],
        };
        let mut results = self.routine(Routine::Factorize(kind), &inputs, &shapes);
        let transposed = match kind {
            Svd { .. } => 1..2,
            Eigen => 1..3,
            Schur => 0..2,
            _ => 0..1,
        };
        for result in &mut results[transposed] {
            *result = flipped(result)?;
        }
        Ok(results)
    }

    /// The factor alone. A matrix that is not positive definite gives NaN.
    pub(in crate::program::compile) fn cholesky(&mut self, a: &Array, lower: bool) -> Result<Array> {
        let widened = self.convert(a, a.element_type().widened())?;
        let results = self.factorize(&[widened], Factorization::Cholesky { lower })?;
        let has_failed = self.compare_integer(Comparison::Ne, &results[1], 0)?;
        let has_failed = has_failed.broadcast(a.dimensions(), &Vec::from_iter(0..a.rank() - 2))?;
        let nan = self.scalar(results[0].element_type(), Exact::Complex(f64::NAN, f64::NAN))?;
        let factor = self.select(&has_failed, &nan, &results[0])?;
        self.convert(&factor, a.element_type())
    }

    pub(in crate::program::compile) fn triangular_solve(
        &mut self,
        a: &Array,
        b: &Array,
        settings: TriangularSolve,
    ) -> Result<Array> {
        let TriangularSolve { right_side, lower, unit_diagonal, transposition } = settings;
        require!(
            a.element_type() == b.element_type(),
            "the inputs are {} and {}, but must have one element type",
            a.shape,
            b.shape
        );
        let wide = b.element_type().widened();
        let (a, wide_b) = (self.convert(a, wide)?, self.convert(b, wide)?);
        let (it, sides) = (MatrixBatch::square(&a)?, MatrixBatch::of(&wide_b)?);
        it.check(
            "the right sides",
            &wide_b,
            &if right_side { [sides.rows, it.rows] } else { [it.rows, sides.columns] },
        )?;
        // Transposing both sides of the equation puts the matrix on the left, and reversing them makes it lower.
        let is_transposed = (transposition != Transposition::None) != right_side;
        let is_upper = lower == is_transposed;
        let triangle = self.conjugated_if(transposition == Transposition::Adjoint, &a)?;
        let triangle = reversed_if(is_upper, &flipped_if(is_transposed, &triangle)?, it.batch.len())?;
        let rows = Vec::from_iter(is_upper.then_some(it.batch.len()));
        let sides = flipped_if(right_side, &wide_b)?.reverse(&rows)?;
        let shape = sides.shape.clone();
        let solution =
            self.routine(Routine::SolveLower { unit_diagonal }, &[triangle, sides], &[shape]).remove(0);
        self.convert(&flipped_if(right_side, &solution.reverse(&rows)?)?, b.element_type())
    }

    /// Gives the solutions, and for each matrix the number of its first zero pivot.
    pub(in crate::program::compile) fn tridiagonal_solve(&mut self, inputs: &[Array]) -> Result<Vec<Array>> {
        let it = MatrixBatch::of(&inputs[3])?;
        inputs[..3].iter().try_for_each(|diagonal| it.check("each diagonal", diagonal, &[it.rows]))?;
        let reordered = [&inputs[3..], &inputs[..3]].concat();
        Ok(self.routine(
            Routine::SolveTridiagonal,
            &reordered,
            &[inputs[3].shape.clone(), it.each(S32, &[])?],
        ))
    }

    /// Checks reflectors as a QR factorisation gives them.
    fn check_reflectors<'a>(reflectors: &'a Array, scales: &Array) -> Result<MatrixBatch<'a>> {
        let it = MatrixBatch::of(reflectors)?;
        let count = scales.dimensions().last().copied().unwrap_or(0).min(it.rows).min(it.columns);
        it.check("the scales", scales, &[count]).map(|()| it)
    }

    pub(in crate::program::compile) fn householder_product(
        &mut self,
        reflectors: &Array,
        scales: &Array,
    ) -> Result<Array> {
        let it = Self::check_reflectors(reflectors, scales)?;
        require!(it.rows >= it.columns, "{} has more columns than rows", reflectors.shape);
        let columns = flipped(reflectors)?;
        let shape = columns.shape.clone();
        flipped(&self.routine(Routine::FormQ, &[columns, scales.clone()], &[shape])[0])
    }

    pub(in crate::program::compile) fn householder_multiply(
        &mut self,
        [reflectors, scales, other]: [&Array; 3],
        right_side: bool,
        adjoint: bool,
    ) -> Result<Array> {
        let (it, sides) = (Self::check_reflectors(reflectors, scales)?, MatrixBatch::of(other)?);
        it.check(
            "the third input",
            other,
            &if right_side { [sides.rows, it.rows] } else { [it.rows, sides.columns] },
        )?;
        // A product from the right is the adjoint of one from the left.
        let columns = self.conjugated_if(right_side, &flipped_if(!right_side, other)?)?;
        let shape = columns.shape.clone();
        let routine = Routine::MultiplyByQ { adjoint: adjoint != right_side };
        let product =
            self.routine(routine, &[flipped(reflectors)?, scales.clone(), columns], &[shape]).remove(0);
        flipped_if(!right_side, &self.conjugated_if(right_side, &product)?)
    }
}
