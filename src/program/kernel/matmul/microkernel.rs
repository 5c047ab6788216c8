//! The innermost loop of a matrix product: a *microkernel* computes a few rows by a few vectors, whose sums stay in
//! registers.
//!
//! Each sum starts at 0 and takes its terms in order, by fused multiply-adds. So the shape of the microkernel and the width of
//! the vectors make no difference to its bits.

#![allow(
    unsafe_code,
    reason = "it calls vector instructions, and checks its bounds once for a whole microkernel"
)]

use faer::MatMut;

use super::Update;
use crate::collective::reduce::arithmetic::Arithmetic;

/// The most rows, and the most columns, of any microkernel.
pub(super) const ROWS_MAX: usize = 12;
const COLUMNS_MAX: usize = 128;

/// Some rows of the left matrix. The terms of each come in runs, whose elements are `step` apart.
pub(super) struct LeftRows<'a, T> {
    values: &'a [T],
    /// Where each row starts. A microkernel with more rows than there are computes the last one again.
    starts: [isize; ROWS_MAX],
    /// The start of each run within a row, and its length.
    runs: &'a [(isize, usize)],
    step: isize,
    depth: usize,
}

impl<'a, T> LeftRows<'a, T> {
    /// Panics unless every term lies within `values`.
    #[inline]
    pub(super) fn new(
        values: &'a [T],
        row_starts: &[isize],
        runs: &'a [(isize, usize)],
        step: isize,
    ) -> Self {
        let starts = std::array::from_fn(|row| row_starts[row.min(row_starts.len() - 1)]);
        let range = |(low, high): (i128, i128), it: i128| (low.min(it), high.max(it));
        let rows = row_starts.iter().map(|&start| start as i128).fold((i128::MAX, i128::MIN), range);
        let ends = |&(start, len): &(isize, usize)| {
            [start as i128, start as i128 + (len as i128 - 1) * step as i128]
        };
        let terms = runs.iter().flat_map(ends).fold((ends(&runs[0])[0], ends(&runs[0])[0]), range);
        assert!(
            rows.0 + terms.0 >= 0 && rows.1 + terms.1 < values.len() as i128,
            "the rows lie within their buffer"
        );
        Self { values, starts, runs, step, depth: runs.iter().map(|&(_, len)| len).sum() }
    }
}

/// One call of a microkernel's loop.
struct Task<'a, T> {
    left: &'a LeftRows<'a, T>,
    /// The columns of the right matrix: for each term, as many as the microkernel has.
    right: *const T,
    right_stride: usize,
    output: *mut T,
    output_stride: isize,
    /// The rows and the columns that the output has.
    size: (usize, usize),
    update: Update,
}

/// The loop for microkernels of one shape. One exists only if this CPU has its instructions.
#[derive(Clone, Copy)]
pub(crate) struct Microkernel<T> {
    pub(super) rows: usize,
    pub(super) vectors: usize,
    pub(super) columns: usize,
    run: unsafe fn(&Task<'_, T>),
}

impl<T> Microkernel<T> {
    /// Multiplies the rows by the columns that start `right`, whose rows are `right_stride` apart. `output` may be
    /// smaller than the microkernel.
    #[inline]
    pub(super) fn multiply(
        &self,
        left: &LeftRows<'_, T>,
        (right, right_stride): (&[T], usize),
        output: MatMut<'_, T>,
        update: Update,
    ) {
        let size = (output.nrows(), output.ncols());
        let right_end = (left.depth - 1).saturating_mul(right_stride).saturating_add(self.columns);
        assert!(right_end <= right.len(), "the columns lie within their buffer");
        assert!(
            size.0 <= self.rows && size.1 <= self.columns && output.col_stride() == 1,
            "the output fits the microkernel"
        );
        let (output_stride, output) = (output.row_stride(), output.as_ptr_mut());
        let task = Task { left, right: right.as_ptr(), right_stride, output, output_stride, size, update };
        // SAFETY: the CPU has the loop's instructions. `LeftRows::new` and the checks above cover all that it reads and
        // writes, and the output is borrowed exclusively.
        unsafe { (self.run)(&task) }
    }
}

/// A vector of floats. Every method needs the instructions of its type, and `load` and `store` need room for all lanes.
trait Vector: Copy {
    type Element: Arithmetic;
    const LANES: usize;

    unsafe fn splat(value: Self::Element) -> Self;
    /// `self * other + addend`.
    unsafe fn mul_add(self, other: Self, addend: Self) -> Self;

    #[inline(always)]
    unsafe fn load(from: *const Self::Element) -> Self {
        // SAFETY: the caller promises the room, and any bits are a vector.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut Self::Element) {
        // SAFETY: the caller promises the room.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }
}

/// The loop itself.
///
/// # Safety
///
/// The CPU must have the instructions of `V`, and the task must have been checked as [`Microkernel::multiply`] does.
#[inline(always)]
unsafe fn compute<V: Vector, const ROWS: usize, const VECTORS: usize>(task: &Task<'_, V::Element>) {
    const { assert!(ROWS <= ROWS_MAX && VECTORS * V::LANES <= COLUMNS_MAX) };
    let LeftRows { values, starts, runs, step, .. } = *task.left;
    // SAFETY: every pointer that is read or written is one that the caller has checked.
    unsafe {
        let mut sums = [[V::splat(bytemuck::Zeroable::zeroed()); VECTORS]; ROWS];
        let mut rows = [values.as_ptr(); ROWS];
        for row in 0..ROWS {
            rows[row] = rows[row].wrapping_offset(starts[row]);
        }
        let mut right = task.right;
        for &(mut term, len) in runs {
            for _ in 0..len {
                let mut columns = sums[0];
                for (vector, column) in columns.iter_mut().enumerate() {
                    *column = V::load(right.add(vector * V::LANES));
                }
                for row in 0..ROWS {
                    let factor = V::splat(*rows[row].wrapping_offset(term));
                    for vector in 0..VECTORS {
                        sums[row][vector] = factor.mul_add(columns[vector], sums[row][vector]);
                    }
                }
                term += step;
                right = right.wrapping_add(task.right_stride);
            }
        }
        let mut lines = std::mem::MaybeUninit::<[[V; VECTORS]; ROWS]>::uninit();
        let lines = lines.as_mut_ptr().cast::<V::Element>();
        for (row, sums) in sums.iter().enumerate() {
            for (vector, sum) in sums.iter().enumerate() {
                sum.store(lines.add((row * VECTORS + vector) * V::LANES));
            }
        }
        let width = VECTORS * V::LANES;
        for row in 0..task.size.0 {
            let (sums, output) =
                (lines.add(row * width), task.output.offset(row as isize * task.output_stride));
            // With a constant length, the usual case compiles to a few vector instructions.
            if task.size.1 == width {
                task.update.apply(
                    std::slice::from_raw_parts(sums, width),
                    std::slice::from_raw_parts_mut(output, width),
                );
            } else {
                let len = task.size.1;
                task.update.apply(
                    std::slice::from_raw_parts(sums, len),
                    std::slice::from_raw_parts_mut(output, len),
                );
            }
        }
    }
}

/// Defines a function that gives the microkernels of one vector type, in these shapes of rows by vectors.
macro_rules! microkernels {
    ($name:ident, $vector:ty, [$($feature:literal),*], $(($rows:literal, $vectors:literal))*) => {
        pub(super) fn $name() -> Vec<Microkernel<<$vector as Vector>::Element>> {
            $(#[target_feature(enable = $feature)])*
            unsafe fn run<const ROWS: usize, const VECTORS: usize>(task: &Task<'_, <$vector as Vector>::Element>) {
                // SAFETY: the caller keeps the same contract.
                unsafe { compute::<$vector, ROWS, VECTORS>(task) }
            }
            let lanes = <$vector as Vector>::LANES;
            vec![$(Microkernel { rows: $rows, vectors: $vectors, columns: $vectors * lanes, run: run::<$rows, $vectors> }),*]
        }
    };
}

/// Vectors as plain arrays, for any CPU. An x86-64 that gets here has no fused multiply-add, and so rounds twice.
mod portable {
    use super::*;

    macro_rules! arrays {
        ($($element:ty, $lanes:literal);*) => {$(
            impl Vector for [$element; $lanes] {
                type Element = $element;
                const LANES: usize = $lanes;

                #[inline(always)]
                unsafe fn splat(value: $element) -> Self {
                    [value; $lanes]
                }

                #[inline(always)]
                unsafe fn mul_add(self, other: Self, mut addend: Self) -> Self {
                    for ((sum, one), other) in addend.iter_mut().zip(self).zip(other) {
                        *sum = if cfg!(target_arch = "x86_64") { one * other + *sum } else { one.mul_add(other, *sum) };
                    }
                    addend
                }
            }
        )*};
    }

    arrays!(f32, 4; f64, 2);
    microkernels!(singles, [f32; 4], [], (4, 2)(1, 8));
    microkernels!(doubles, [f64; 2], [], (4, 2)(1, 8));
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::*;

    macro_rules! vectors {
        ($($vector:ty, $element:ty, $splat:ident, $mul_add:ident);*) => {$(
            impl Vector for $vector {
                type Element = $element;
                const LANES: usize = size_of::<Self>() / size_of::<$element>();

                #[inline(always)]
                unsafe fn splat(value: $element) -> Self {
                    // SAFETY: the caller promises the instruction.
                    unsafe { $splat(value) }
                }

                #[inline(always)]
                unsafe fn mul_add(self, other: Self, addend: Self) -> Self {
                    // SAFETY: the caller promises the instruction.
                    unsafe { $mul_add(self, other, addend) }
                }
            }
        )*};
    }

    vectors!(
        __m256, f32, _mm256_set1_ps, _mm256_fmadd_ps; __m256d, f64, _mm256_set1_pd, _mm256_fmadd_pd;
        __m512, f32, _mm512_set1_ps, _mm512_fmadd_ps; __m512d, f64, _mm512_set1_pd, _mm512_fmadd_pd
    );
    microkernels!(singles, __m256, ["avx", "fma"], (6, 2)(4, 2)(8, 1)(2, 4)(1, 8));
    microkernels!(doubles, __m256d, ["avx", "fma"], (6, 2)(4, 2)(8, 1)(2, 4)(1, 8));
    microkernels!(wide_singles, __m512, ["avx512f"], (6, 4)(8, 2)(4, 4)(8, 1)(1, 8));
    microkernels!(wide_doubles, __m512d, ["avx512f"], (6, 4)(8, 2)(4, 4)(8, 1)(1, 8));
}

/// A real type that has microkernels.
pub(crate) trait Real: Arithmetic + Send + Sync {
    /// The microkernels for the widest vectors that this CPU has.
    fn microkernels() -> &'static [Microkernel<Self>];
}

macro_rules! reals {
    ($($element:ty, $narrow:ident, $wide:ident);*) => {$(
        impl Real for $element {
            fn microkernels() -> &'static [Microkernel<Self>] {
                static MICROKERNELS: std::sync::LazyLock<Vec<Microkernel<$element>>> = std::sync::LazyLock::new(|| {
                    #[cfg(target_arch = "x86_64")]
                    if is_x86_feature_detected!("avx512f") {
                        return x86::$wide();
                    } else if is_x86_feature_detected!("avx") && is_x86_feature_detected!("fma") {
                        return x86::$narrow();
                    }
                    portable::$narrow()
                });
                &MICROKERNELS
            }
        }
    )*};
}

reals!(f32, singles, wide_singles; f64, doubles, wide_doubles);
