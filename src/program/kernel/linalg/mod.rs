//! Factorisations and solves, for each matrix of a batch. Unless a routine says otherwise, a matrix's columns lie side by
//! side.
//!
//! All but the spectral ones are built on this crate's matrix product. So they use all of a device's cores, stop when the
//! run does, and give the same bits on every CPU.

mod balance;
mod eigen;
mod elimination;
mod householder;
mod matrix;
mod problem;
mod schur;
mod spectral;

use std::ops::Range;

use num_complex::{Complex32, Complex64};
use smallvec::SmallVec;

use self::problem::Problem;
use super::Team;
use super::team::units_per_piece;
use crate::error::Result;
use crate::program::graph::Factorization;
use crate::tensor::{ElementType, Shape};

/// The most matrices that are worked on at once, which bounds their scratch.
const THREADS_MAX: usize = 16;

/// What to do with each matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Routine {
    /// It always uses the lower triangle, and gives the results of [`Factorization`] with these differences: the adjoint
    /// of V has its rows side by side, and a pivoted QR needs its second input.
    Factorize(Factorization),
    /// Takes a lower triangle and right sides, each with its *rows* side by side.
    SolveLower { unit_diagonal: bool },
    /// Takes right sides with their rows side by side, and the three diagonals. Gives the solutions and a status.
    SolveTridiagonal,
    /// Takes reflectors and their scales.
    FormQ,
    /// Takes reflectors, their scales, and the matrix to multiply from the left.
    MultiplyByQ { adjoint: bool },
}

impl Routine {
    /// The results that it does not compute if their outputs are empty.
    pub(crate) fn optional_results(self) -> Range<usize> {
        match self {
            Self::Factorize(Factorization::SymmetricEigen { .. }) => 0..1,
            Self::Factorize(Factorization::Svd { .. } | Factorization::Eigen) => 1..3,
            Self::Factorize(Factorization::Schur) => 1..2,
            _ => 0..0,
        }
    }

    pub(crate) fn depends_on_cpu(self) -> bool {
        use Factorization::{Eigen, Svd, SymmetricEigen};
        matches!(self, Self::Factorize(SymmetricEigen { .. } | Svd { .. } | Eigen))
    }

    pub(crate) fn scratch_bytes(self, inputs: &[&Shape], outputs: &[&Shape]) -> u128 {
        let (count, ..) = batch_of(inputs[0]);
        let largest = inputs.iter().chain(outputs).map(|shape| shape.element_count()).max().unwrap_or(0);
        let (elements, element_type) = ((largest / count.max(1)) as u128, inputs[0].element_type());
        let own = (4 * elements + 4096) * element_type.size() as u128;
        let of_library = if self.depends_on_cpu() {
            spectral::scratch_bytes(elements, element_type.is_complex())
        } else {
            0
        };
        count.min(THREADS_MAX) as u128 * (own + of_library)
    }

    /// `shape` is that of the first input.
    pub(crate) fn run(
        self,
        shape: &Shape,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        team: &mut Team<'_>,
    ) -> Result<()> {
        let (count, rows, columns) = batch_of(shape);
        let run_one = match shape.element_type() {
            ElementType::F32 => Problem::solve::<f32>,
            ElementType::F64 => Problem::solve::<f64>,
            ElementType::C64 => Problem::solve::<Complex32>,
            _ => Problem::solve::<Complex64>,
        };
        // With several matrices each thread takes whole ones. A single one shares its products among the threads.
        let nanos = count.saturating_mul((rows * columns).saturating_mul(rows.min(columns) / 8 + 4));
        let threads = team.threads_for(nanos).min(THREADS_MAX).min(count);
        let per_piece = units_per_piece(count, threads);
        let sizes = SmallVec::<[usize; 4]>::from_iter(outputs.iter().map(|output| output.len() / count));
        let mut rest = Outputs::from_iter(outputs.iter_mut().map(|output| &mut **output));
        let pieces = (0..count).step_by(per_piece).map(|first| {
            let indices = first..count.min(first + per_piece);
            (take_first(&mut rest, &sizes, indices.len()), indices)
        });
        team.each(threads, Vec::from_iter(pieces).into_iter(), |(mut rest, mut indices), team| {
            indices.try_for_each(|index| {
                team.signal.check()?;
                let inputs =
                    inputs.iter().map(|input| &input[index * (input.len() / count)..][..input.len() / count]);
                run_one(
                    Problem { routine: self, rows, columns, inputs: inputs.collect() },
                    &mut take_first(&mut rest, &sizes, 1),
                    team,
                )
            })
        })
    }
}

/// The number of matrices in an array, and the rows and the columns of each if its columns lie side by side.
fn batch_of(shape: &Shape) -> (usize, usize, usize) {
    let (batch, &[columns, rows]) = shape.dimensions().split_last_chunk().expect("the input has matrices");
    (batch.iter().product(), rows, columns)
}

type Outputs<'a> = SmallVec<[&'a mut [u8]; 4]>;

/// Takes from each output the part for so many matrices. `sizes` are the bytes for one.
fn take_first<'a>(outputs: &mut Outputs<'a>, sizes: &[usize], count: usize) -> Outputs<'a> {
    let first = |(output, size): (&mut &'a mut [u8], &usize)| {
        output.split_off_mut(..size * count).expect("the batch is whole")
    };
    outputs.iter_mut().zip(sizes).map(first).collect()
}
