//! The settings of the ops of linear algebra, and of Fourier transforms. `linalg.proto` has the rules in full.

/// The direction of a Fourier transform, and whether one side of it is real.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FftKind {
    /// From complex numbers to complex numbers.
    Forward,
    /// Undoes [`Forward`](Self::Forward).
    Inverse,
    /// From real numbers to the first `length / 2 + 1` terms along the last dimension.
    RealForward,
    /// Undoes [`RealForward`](Self::RealForward).
    RealInverse,
}

impl FftKind {
    /// The transform in the same direction that takes and gives complex numbers.
    pub(crate) fn of_complex_numbers(self) -> Self {
        match self {
            Self::Forward | Self::RealForward => Self::Forward,
            Self::Inverse | Self::RealInverse => Self::Inverse,
        }
    }
}

/// A way to factorise a matrix. Each lists its results, which are laid out as LAPACK's are. A *status* is an `s32` that is
/// above 0 if the factorisation has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Factorization {
    /// The triangular factor, and a status.
    Cholesky {
        /// Whether to use the lower triangle, and not the upper.
        lower: bool,
    },
    /// L and U in one matrix, the rows that were swapped, and a status.
    Lu,
    /// R above the reflectors of Q, and their scales.
    Qr,
    /// R above the reflectors of Q, the order of the columns, and the scales.
    PivotedQr,
    /// H above the reflectors, and their scales.
    Hessenberg,
    /// The reflectors, the diagonal, the subdiagonal, and the scales.
    Tridiagonal {
        /// Whether to use the lower triangle, and not the upper.
        lower: bool,
    },
    /// The eigenvectors of a self-adjoint matrix, its eigenvalues in rising order, and a status.
    SymmetricEigen {
        /// Whether to use the lower triangle, and not the upper.
        lower: bool,
    },
    /// The singular values in falling order, U, the adjoint of V, and a status.
    Svd {
        /// Whether U and V are square.
        full_matrices: bool,
    },
    /// The complex eigenvalues, the left eigenvectors, the right ones, and a status.
    Eigen,
    /// The Schur form, the Schur vectors, the complex eigenvalues, and a status.
    Schur,
}

/// What is done to a matrix before it is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transposition {
    /// Nothing.
    #[default]
    None,
    /// Its rows become its columns.
    Transpose,
    /// It is transposed and conjugated.
    Adjoint,
}

/// Which triangular system to solve. Start from the default, which is `A X = B` for an upper `A`, and set fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TriangularSolve {
    /// Whether to solve `X A = B` instead.
    pub right_side: bool,
    /// Whether to read the lower triangle of `A`.
    pub lower: bool,
    /// Whether to take its diagonal for ones.
    pub unit_diagonal: bool,
    /// What is done to it first.
    pub transposition: Transposition,
}
