//! Eigenvalues and singular values, from faer.
//!
//! All but a real SVD are computed in double precision, since each further type adds much to the build's time.
//! faer picks its loops by the CPU, so the bits may differ between kinds of CPU.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::{self, ComputeEigenvectors};
use faer::linalg::svd::{self, ComputeSvdVectors};
use faer::traits::ComplexField;
use faer::{ColRef, Mat, Par, c64};
use parking_lot::Mutex;

use super::matrix::{Operand, Scalar};
use crate::error::{Result, error};
use crate::program::kernel::Team;
use crate::system::priority::ThreadPriority;

/// A matrix with up to this many elements takes a few milliseconds, and so needs no way to stop.
const QUICK_ELEMENTS_MAX: usize = 128 * 128;
/// How often a device looks whether its run has stopped, while it waits.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The most that faer's copies, results and workspace take, for a matrix and its vectors with this many elements in all.
pub(super) fn scratch_bytes(elements: u128, is_complex: bool) -> u128 {
    (6 * elements + 4096) * if is_complex { 16 } else { 8 }
}

/// Does work that cannot be stopped, on a thread of its own, so that the run still can be. The thread then goes on at the
/// lowest priority, and holds a claim on its memory until it ends.
fn stoppable<R: Send + 'static>(
    elements: usize,
    team: &Team<'_>,
    work: impl FnOnce() -> R + Send + 'static,
) -> Result<R> {
    if elements <= QUICK_ELEMENTS_MAX {
        return Ok(work());
    }
    let (sender, receiver) = mpsc::channel();
    let shared = Arc::new((OnceLock::new(), Mutex::new(None)));
    let (priority, claim) = &*shared;
    let held = Arc::clone(&shared);
    let thread = std::thread::Builder::new().name("crossrep-linalg".into()).spawn(move || {
        held.0.get_or_init(ThreadPriority::of_this_thread);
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
        if let (Ok(claimed), Some(priority)) = (claimed, priority.get()) {
            *claim.lock() = claimed;
            priority.make_lowest();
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
    fn zeros(count: usize, left: (usize, usize), right: (usize, usize)) -> Self {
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

/// A copy in the type to compute in, divided by `scale`.
pub(super) fn widened<T: Scalar, W: Scalar>(matrix: Operand<'_, T>, scale: f64) -> Mat<W> {
    Mat::from_fn(matrix.rows, matrix.columns, |row, column| {
        W::narrow(matrix.get(row, column).widen().unscale(scale))
    })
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
        let mut spectrum = Spectrum::zeros(size, (0, 0), (size, if has_vectors { size } else { 0 }));
        let mut memory = MemBuffer::new(evd::self_adjoint_evd_scratch::<f64>(
            size,
            eigenvectors(has_vectors),
            Par::Seq,
            Default::default(),
        ));
        let [diagonal, below] = [&diagonal, &below].map(|values| ColRef::from_slice(values).as_diagonal());
        let (values, vectors) = (spectrum.values.as_mut(), wanted(&mut spectrum.right));
        let stack = MemStack::new(&mut memory);
        evd::tridiagonal_self_adjoint_evd(
            diagonal,
            below,
            values,
            vectors,
            Par::Seq,
            stack,
            Default::default(),
        )
        .ok()?;
        Some(spectrum)
    })
}

/// The falling singular values, and so many left and right singular vectors. `None` if they do not converge.
pub(super) fn singular<W: ComplexField + 'static>(
    matrix: Mat<W>,
    (left, right): (usize, usize),
    team: &Team<'_>,
) -> Result<Option<Spectrum<W>>> {
    let (rows, columns) = matrix.shape();
    stoppable((rows * columns).max(rows * left).max(columns * right), team, move || {
        let mut spectrum = Spectrum::zeros(rows.min(columns), (rows, left), (columns, right));
        let extent = |count: usize, size: usize| match count {
            0 => ComputeSvdVectors::No,
            _ if count == size => ComputeSvdVectors::Full,
            _ => ComputeSvdVectors::Thin,
        };
        let scratch = svd::svd_scratch::<W>(
            rows,
            columns,
            extent(left, rows),
            extent(right, columns),
            Par::Seq,
            Default::default(),
        );
        let (values, left, right) =
            (spectrum.values.as_mut(), wanted(&mut spectrum.left), wanted(&mut spectrum.right));
        let mut memory = MemBuffer::new(scratch);
        svd::svd(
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
    })
}

/// The eigenvalues of any square matrix, and those of its left and right eigenvectors that are wanted. Each vector has the
/// length 1, and its largest element is real. `None` if they do not converge.
pub(super) fn eigen<T: Scalar>(
    matrix: Operand<'_, T>,
    scale: f64,
    has_vectors: [bool; 2],
    team: &Team<'_>,
) -> Result<Option<Spectrum<c64>>> {
    let elements = matrix.rows * matrix.rows;
    let mut spectrum = if T::IS_COMPLEX {
        let matrix = widened(matrix, scale);
        stoppable(elements, team, move || eigen_of_complex(&matrix, has_vectors))?
    } else {
        let matrix = widened(matrix, scale);
        stoppable(elements, team, move || eigen_of_real(&matrix, has_vectors))?
    };
    for vectors in spectrum.iter_mut().flat_map(|spectrum| [&mut spectrum.left, &mut spectrum.right]) {
        (0..vectors.ncols()).for_each(|column| normalize(vectors.col_as_slice_mut(column)));
    }
    Ok(spectrum)
}

fn normalize(vector: &mut [c64]) {
    let length = super::matrix::norm(vector);
    vector.iter_mut().for_each(|element| *element /= length);
    let largest = (0..vector.len())
        .rev()
        .max_by(|&one, &other| vector[one].norm_sqr().total_cmp(&vector[other].norm_sqr()));
    if let Some(largest) = largest.filter(|_| vector.iter().any(|element| element.im != 0.0)) {
        let phase = vector[largest].conj() / vector[largest].norm();
        vector.iter_mut().for_each(|element| *element *= phase);
        vector[largest].im = 0.0;
    }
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

fn eigen_of_complex(matrix: &Mat<c64>, has_vectors: [bool; 2]) -> Option<Spectrum<c64>> {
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

fn eigen_of_real(matrix: &Mat<f64>, has_vectors: [bool; 2]) -> Option<Spectrum<c64>> {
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
