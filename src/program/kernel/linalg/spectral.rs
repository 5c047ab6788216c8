//! Eigenvalues and singular values, from faer.
//!
//! They are computed in double precision whatever the type. In single precision faer loses up to two digits more than LAPACK.
//! faer picks its loops by the CPU, so the bits may differ between kinds of CPU.
//!
//! Its divide-and-conquer methods give wrong answers for some matrices with many equal values. So each answer is tried on a
//! random vector, and one that fails is computed again by QR iteration, which is several times slower.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::{self, ComputeEigenvectors, SelfAdjointEvdParams};
use faer::linalg::svd::{self, ComputeSvdVectors, SvdParams};
use faer::traits::ComplexField;
use faer::{Auto, ColRef, Mat, Par, c64};
use parking_lot::Mutex;

use super::matrix::{Operand, Scalar, dot, norm, subtract_multiple};
use crate::error::{Result, error};
use crate::program::kernel::Team;

/// A matrix with up to this many elements takes a few milliseconds, and so needs no way to stop.
const QUICK_ELEMENTS_MAX: usize = 128 * 128;
/// A thread this nice runs only on a core that nothing else wants.
const NICENESS_MAX: i32 = 19;
/// How often a device looks whether its run has stopped, while it waits.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The most that faer's copies, results and workspace take, for a matrix and its vectors with this many elements in all.
pub(super) fn scratch_bytes(elements: u128, is_complex: bool) -> u128 {
    (12 * elements + 4096) * if is_complex { 16 } else { 8 }
}

/// Does work that cannot be stopped, on a thread of its own, so that the run still can be. The thread then goes on at the
/// lowest priority, and holds a claim on its memory until it ends.
pub(super) fn stoppable<R: Send + 'static>(
    elements: usize,
    team: &Team<'_>,
    work: impl FnOnce() -> R + Send + 'static,
) -> Result<R> {
    if elements <= QUICK_ELEMENTS_MAX {
        return Ok(work());
    }
    let (sender, receiver) = mpsc::channel();
    let shared = Arc::new((OnceLock::new(), Mutex::new(None)));
    let (thread_id, claim) = &*shared;
    let held = Arc::clone(&shared);
    let thread = std::thread::Builder::new().name("crossrep-linalg".into()).spawn(move || {
        held.0.get_or_init(rustix::thread::gettid);
        drop(sender.send(work()));
    });
    thread.map_err(|cause| error!(ResourceExhausted, "cannot start a thread: {cause}"))?;
    loop {
        match receiver.recv_timeout(POLL_INTERVAL) {
            Ok(result) => return Ok(result),
            Err(RecvTimeoutError::Disconnected) => {
                return Err(error!(Internal, "a factorisation has panicked"));
            }
            Err(RecvTimeoutError::Timeout) => {}
        }
        let Err(cause) = team.signal.check() else { continue };
        // Until the worker has room for the claim, the run's own memory must stand for it.
        let claimed =
            team.claim_memory.map(|claim| claim(scratch_bytes(elements as u128, true) as u64)).transpose();
        if let (Ok(claimed), Some(&thread_id)) = (claimed, thread_id.get()) {
            *claim.lock() = claimed;
            _ = rustix::process::setpriority_process(Some(thread_id), NICENESS_MAX);
            return Err(cause);
        }
    }
}

/// The values, and two matrices of vectors. Those that were not asked for are empty.
pub(super) struct Spectrum<W> {
    pub(super) values: Diag<W>,
    pub(super) left: Mat<W>,
    pub(super) right: Mat<W>,
}

impl<W: ComplexField> Spectrum<W> {
    /// The sizes are the rows and the columns of each matrix.
    pub(super) fn zeros(count: usize, left: (usize, usize), right: (usize, usize)) -> Self {
        Self {
            values: Diag::zeros(count),
            left: Mat::zeros(left.0, left.1),
            right: Mat::zeros(right.0, right.1),
        }
    }
}

fn wanted<W>(vectors: &mut Mat<W>) -> Option<faer::MatMut<'_, W>> {
    (vectors.ncols() > 0).then(|| vectors.as_mut())
}

fn eigenvectors(are_wanted: bool) -> ComputeEigenvectors {
    if are_wanted { ComputeEigenvectors::Yes } else { ComputeEigenvectors::No }
}

/// A copy in double precision, divided by `scale`.
pub(super) fn widened<T: Scalar, W: Scalar>(matrix: Operand<'_, T>, scale: f64) -> Mat<W> {
    Mat::from_fn(matrix.rows, matrix.columns, |row, column| {
        W::narrow(matrix.get(row, column).widen().unscale(scale))
    })
}

/// Fixed random numbers to try an answer on.
pub(super) fn probe<W: Scalar>(len: usize) -> Vec<W> {
    let mut random = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| W::of(random.f64() - 0.5)).collect()
}

/// The product of the matrix's first columns and a vector.
pub(super) fn times<W: Scalar>(matrix: &Mat<W>, vector: &[W]) -> Vec<W> {
    let mut product = vec![W::zero(); matrix.nrows()];
    (0..).zip(vector).for_each(|(column, &element)| {
        subtract_multiple(&mut product, -element, matrix.col_as_slice(column))
    });
    product
}

pub(super) fn adjoint_times<W: Scalar>(matrix: &Mat<W>, vector: &[W]) -> Vec<W> {
    (0..matrix.ncols()).map(|column| dot(matrix.col_as_slice(column), vector)).collect()
}

/// Whether two vectors differ by no more than rounding would make them, in sums of about this magnitude.
pub(super) fn agree<W: Scalar>(mut one: Vec<W>, other: &[W], magnitude: f64) -> bool {
    subtract_multiple(&mut one, W::one(), other);
    norm(&one) <= 16.0 * W::EPSILON * (one.len() as f64).sqrt() * magnitude
}

fn is_orthonormal<W: Scalar>(vectors: &Mat<W>) -> bool {
    let probe = probe(vectors.ncols());
    agree(adjoint_times(vectors, &times(vectors, &probe)), &probe, norm(&probe))
}

/// The rising eigenvalues of a symmetric tridiagonal matrix, and its right eigenvectors. `None` if they do not converge.
pub(super) fn of_tridiagonal(
    diagonal: Vec<f64>,
    mut below: Vec<f64>,
    has_vectors: bool,
    team: &Team<'_>,
) -> Result<Option<Spectrum<f64>>> {
    let size = diagonal.len();
    below.resize(size, 0.0);
    stoppable(size * size, team, move || {
        let usual = <SelfAdjointEvdParams as Auto<f64>>::auto();
        let solve = |recursion_threshold| {
            let settings = SelfAdjointEvdParams { recursion_threshold, ..usual }.into();
            let mut spectrum = Spectrum::zeros(size, (0, 0), (size, if has_vectors { size } else { 0 }));
            let mut memory = MemBuffer::new(evd::self_adjoint_evd_scratch::<f64>(
                size,
                eigenvectors(has_vectors),
                Par::Seq,
                settings,
            ));
            let [diagonal, below] =
                [&diagonal, &below].map(|values| ColRef::from_slice(values).as_diagonal());
            let (values, vectors, stack) =
                (spectrum.values.as_mut(), wanted(&mut spectrum.right), MemStack::new(&mut memory));
            evd::tridiagonal_self_adjoint_evd(diagonal, below, values, vectors, Par::Seq, stack, settings)
                .ok()?;
            Some(spectrum)
        };
        let is_right = |Spectrum { values, right, .. }: &Spectrum<f64>| {
            let probe = probe(size);
            let vector = times(right, &probe);
            let neighbours = |row: usize| {
                row.checked_sub(1).map_or(0.0, |up| below[up] * vector[up])
                    + below[row] * vector.get(row + 1).unwrap_or(&0.0)
            };
            let product = Vec::from_iter((0..size).map(|row| diagonal[row] * vector[row] + neighbours(row)));
            let scaled = Vec::from_iter((0..size).map(|index| values[index] * probe[index]));
            agree(product, &times(right, &scaled), values[0].abs().max(values[size - 1].abs()) * norm(&probe))
                && (1..size).all(|index| values[index - 1] <= values[index])
                && is_orthonormal(right)
        };
        let may_divide = has_vectors && size >= usual.recursion_threshold;
        may_divide
            .then(|| solve(usual.recursion_threshold))
            .flatten()
            .filter(is_right)
            .or_else(|| solve(usize::MAX))
    })
}

/// The falling singular values, and at least so many left and right singular vectors. `None` if they do not converge.
pub(super) fn singular<W: Scalar + ComplexField>(
    matrix: Mat<W>,
    counts: (usize, usize),
    team: &Team<'_>,
) -> Result<Option<Spectrum<W>>> {
    let (rows, columns) = matrix.shape();
    let (least, has_vectors) = (rows.min(columns), counts != (0, 0));
    // Trying the answer takes both sets of vectors.
    let (left, right) = if has_vectors { (counts.0.max(least), counts.1.max(least)) } else { counts };
    stoppable((rows * columns).max(rows * left).max(columns * right), team, move || {
        let extent = |count: usize, size: usize| match count {
            0 => ComputeSvdVectors::No,
            _ if count == size => ComputeSvdVectors::Full,
            _ => ComputeSvdVectors::Thin,
        };
        let usual = <SvdParams as Auto<W>>::auto();
        let solve = |recursion_threshold| {
            let settings = SvdParams { recursion_threshold, ..usual }.into();
            let mut spectrum = Spectrum::zeros(least, (rows, left), (columns, right));
            let mut memory = MemBuffer::new(svd::svd_scratch::<W>(
                rows,
                columns,
                extent(left, rows),
                extent(right, columns),
                Par::Seq,
                settings,
            ));
            let (values, left, right) =
                (spectrum.values.as_mut(), wanted(&mut spectrum.left), wanted(&mut spectrum.right));
            svd::svd(matrix.as_ref(), values, left, right, Par::Seq, MemStack::new(&mut memory), settings)
                .ok()?;
            Some(spectrum)
        };
        let is_right = |Spectrum { values, left, right }: &Spectrum<W>| {
            let probe = probe(columns);
            let turned = adjoint_times(right, &probe);
            let scaled = Vec::from_iter((0..least).map(|index| values[index] * turned[index]));
            agree(times(&matrix, &probe), &times(left, &scaled), values[0].size() * norm(&probe))
                && (1..least).all(|index| values[index - 1].widen().re >= values[index].widen().re)
                && is_orthonormal(left)
                && is_orthonormal(right)
        };
        let may_divide = has_vectors && least >= usual.recursion_threshold;
        may_divide
            .then(|| solve(usual.recursion_threshold))
            .flatten()
            .filter(is_right)
            .or_else(|| solve(usize::MAX))
    })
}

/// Room for the results of an eigendecomposition, and its workspace.
fn room_for_eigen<W: ComplexField>(
    size: usize,
    [has_left, has_right]: [bool; 2],
) -> (Spectrum<W>, MemBuffer) {
    let extent = |is_wanted: bool| (size, if is_wanted { size } else { 0 });
    let scratch = evd::evd_scratch::<W>(
        size,
        eigenvectors(has_left),
        eigenvectors(has_right),
        Par::Seq,
        Default::default(),
    );
    (Spectrum::zeros(size, extent(has_left), extent(has_right)), MemBuffer::new(scratch))
}

pub(super) fn eigen_of_complex(matrix: &Mat<c64>, has_vectors: [bool; 2]) -> Option<Spectrum<c64>> {
    let (mut spectrum, mut memory) = room_for_eigen(matrix.nrows(), has_vectors);
    let (values, left, right) =
        (spectrum.values.as_mut(), wanted(&mut spectrum.left), wanted(&mut spectrum.right));
    evd::evd_cplx(
        matrix.as_ref(),
        values,
        left,
        right,
        Par::Seq,
        MemStack::new(&mut memory),
        Default::default(),
    )
    .ok()?;
    Some(spectrum)
}

pub(super) fn eigen_of_real(matrix: &Mat<f64>, has_vectors: [bool; 2]) -> Option<Spectrum<c64>> {
    let size = matrix.nrows();
    let (mut parts, mut memory) = room_for_eigen(size, has_vectors);
    let mut imaginary = Diag::zeros(size);
    let (real, left, right) = (parts.values.as_mut(), wanted(&mut parts.left), wanted(&mut parts.right));
    let stack = MemStack::new(&mut memory);
    evd::evd_real(
        matrix.as_ref(),
        real,
        imaginary.as_mut(),
        left,
        right,
        Par::Seq,
        stack,
        Default::default(),
    )
    .ok()?;
    drop(memory);
    // A conjugate pair has two columns: the real and the imaginary part of its first eigenvector.
    let mut is_second = vec![false; size];
    (1..size).for_each(|column| is_second[column] = imaginary[column - 1] != 0.0 && !is_second[column - 1]);
    let joined = |parts: &Mat<f64>| {
        Mat::from_fn(size, parts.ncols(), |row, column| match is_second[column..] {
            [true, ..] => c64::new(parts[(row, column - 1)], -parts[(row, column)]),
            [false, true, ..] => c64::new(parts[(row, column)], parts[(row, column + 1)]),
            _ => parts[(row, column)].into(),
        })
    };
    let values =
        faer::Col::from_fn(size, |index| c64::new(parts.values[index], imaginary[index])).into_diagonal();
    Some(Spectrum { values, left: joined(&parts.left), right: joined(&parts.right) })
}
