//! The methods for linear algebra and Fourier transforms. `linalg.proto` has the rules in full.

use super::{Builder, Node};
use crate::program::graph::{Factorization, FftKind, Op, TriangularSolve};

/// # Linear algebra
///
/// A matrix is the last two dimensions of an array, and any others are a batch.
impl Builder {
    /// A Fourier transform along the last dimensions. `lengths` are their sizes, on the real side if there is one.
    pub fn fft(&self, input: Node<'_>, kind: FftKind, lengths: &[usize]) -> Node<'_> {
        self.push(Op::Fft { kind, lengths: lengths.to_vec() }, &[input])
    }

    /// The lower or the upper factor of each positive definite matrix. Any other matrix gives NaN.
    pub fn cholesky(&self, matrices: Node<'_>, lower: bool) -> Node<'_> {
        self.push(Op::Cholesky { lower }, &[matrices])
    }

    /// A tuple of the factorisation's results.
    pub fn factorize(&self, matrices: Node<'_>, kind: Factorization) -> Node<'_> {
        self.push(Op::Factorize(kind), &[matrices])
    }

    /// The solutions of triangular systems of equations.
    pub fn triangular_solve(
        &self,
        matrices: Node<'_>,
        right_sides: Node<'_>,
        settings: TriangularSolve,
    ) -> Node<'_> {
        self.push(Op::TriangularSolve(settings), &[matrices, right_sides])
    }

    /// A tuple of the solutions of tridiagonal systems, and a status for each. The diagonals are the lower, the main and
    /// the upper one, and each has an element for every row.
    pub fn tridiagonal_solve<'n>(&self, diagonals: [Node<'n>; 3], right_sides: Node<'n>) -> Node<'_> {
        self.push(Op::TridiagonalSolve, &[&diagonals[..], &[right_sides]].concat())
    }

    /// The first columns of Q, from the results of [`Factorization::Qr`].
    pub fn householder_product(&self, reflectors: Node<'_>, scales: Node<'_>) -> Node<'_> {
        self.push(Op::HouseholderProduct, &[reflectors, scales])
    }

    /// Multiplies matrices by Q or by its adjoint, from the left or from the right.
    pub fn householder_multiply(
        &self,
        reflectors: Node<'_>,
        scales: Node<'_>,
        matrices: Node<'_>,
        right_side: bool,
        adjoint: bool,
    ) -> Node<'_> {
        self.push(Op::HouseholderMultiply { right_side, adjoint }, &[reflectors, scales, matrices])
    }
}
