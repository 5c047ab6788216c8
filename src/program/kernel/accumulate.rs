//! Typed loops for the associative ops: combining values into totals, cumulative reductions, and combining updates into
//! an array.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::Team;
use crate::collective::reduce::arithmetic::{
    Add, And, Arithmetic, Maximum, Minimum, Multiply, Operator, Or, Stored, Xor,
};
use crate::collective::reduce::dispatch::{instantiate, vectorized};
use crate::error::Result;
use crate::program::graph::Binary;
use crate::tensor::ElementType;

/// The number of partial totals over which a row is spread, so that its loop vectorises. A shorter row is combined in
/// order.
pub(crate) const LANES: usize = 16;

/// Like `instantiate!`, for an associative op and an element type. In `$function`, `$stored` names the element's Rust
/// type and `$operator` the op's [`Operator`]. `$numeric` is the family for sums and products, and `$ordered` the one
/// for minima and maxima. It gives `None` for any other op.
macro_rules! associative {
    ($op:expr, $element_type:expr, $numeric:tt, $ordered:tt, $stored:ident, $operator:ident => $function:expr, $pointer:ty) => {
        associative!(@match $op.for_type($element_type), $element_type, $stored, $operator, $function, $pointer,
            Add $numeric, Multiply $numeric, Minimum $ordered, Maximum $ordered, And bitwise, Or bitwise, Xor bitwise)
    };
    (@match $op:expr, $element_type:expr, $stored:ident, $operator:ident, $function:expr, $pointer:ty, $($name:ident $family:tt),*) => {
        match $op {
            $(Binary::$name => {
                type $operator = $name;
                instantiate!($family $element_type, $stored => $function, $pointer)
            })*
            Binary::Subtract | Binary::Divide | Binary::Remainder | Binary::Power | Binary::Atan2
            | Binary::ShiftLeft | Binary::ShiftRightArithmetic | Binary::ShiftRightLogical | Binary::Mulhi
            | Binary::Complex => None,
        }
    };
}

/// A type in which the totals of `T` are kept.
trait TotalOf<T>: Arithmetic + From<T> {
    fn rounded(self) -> T;
}

impl<T: Arithmetic> TotalOf<T> for T {
    #[inline(always)]
    fn rounded(self) -> T {
        self.canonical()
    }
}

impl TotalOf<f32> for f64 {
    #[inline(always)]
    fn rounded(self) -> f32 {
        (self as f32).canonical()
    }
}

/// The loops of one associative op on one element type. They take bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Accumulator {
    /// Sums of `f32` are kept in `f64`, so that long ones stay accurate. Other totals have the type of their values.
    pub(crate) total_type: ElementType,
    /// Takes rows of some length, and combines each into a total of its own.
    pub(super) along_rows: fn(&[u8], usize, &mut [u8]),
    /// Takes rows that are as long as the totals, and combines each value into the total of its column.
    pub(super) down_columns: fn(&[u8], &mut [u8]),
    /// Gives every NaN among the totals the same bits.
    pub(super) canonicalize: fn(&mut [u8]),
    cumulate: fn(&mut [u8], &Cumulation),
}

impl Accumulator {
    /// Returns `None` if `op` is not associative, or not defined for the type.
    pub(crate) fn new(op: Binary, operand: ElementType) -> Option<Self> {
        if op == Binary::Add && operand == ElementType::F32 {
            return Some(Self::of::<f32, f64, Add>(ElementType::F64));
        }
        associative!(op, operand, wide_wrapping, wide_ordered, T, O => Self::of::<T, T, O>(operand), Self)
    }

    fn of<T: Pod, A: TotalOf<T>, O: Operator<A>>(total_type: ElementType) -> Self {
        Self {
            total_type,
            along_rows: along_rows::<T, A, O>,
            down_columns: down_columns::<T, A, O>,
            canonicalize: canonicalize::<A>,
            cumulate: cumulate::<T, A, O>,
        }
    }
}

fn along_rows<T: Pod, A: Pod + From<T>, O: Operator<A>>(values: &[u8], row_len: usize, totals: &mut [u8]) {
    let values: &[T] = cast_slice(values);
    let totals: &mut [A] = cast_slice_mut(totals);
    vectorized(
        #[inline(always)]
        || {
            for (index, total) in totals.iter_mut().enumerate() {
                *total = fold_run::<T, A, O>(*total, &values[index * row_len..][..row_len]);
            }
        },
    );
}

fn down_columns<T: Pod, A: Pod + From<T>, O: Operator<A>>(values: &[u8], totals: &mut [u8]) {
    let values: &[T] = cast_slice(values);
    let totals: &mut [A] = cast_slice_mut(totals);
    vectorized(
        #[inline(always)]
        || {
            for row in values.chunks(totals.len()) {
                for (total, &value) in totals.iter_mut().zip(row) {
                    *total = O::apply(*total, value.into());
                }
            }
        },
    );
}

fn canonicalize<A: Arithmetic>(totals: &mut [u8]) {
    for total in cast_slice_mut::<u8, A>(totals) {
        *total = total.canonical();
    }
}

/// Combines neighbouring elements into one total, by way of [`LANES`] partial totals.
#[inline(always)]
fn fold_run<T: Pod, A: Pod + From<T>, O: Operator<A>>(mut total: A, run: &[T]) -> A {
    let (chunks, rest) = run.as_chunks::<LANES>();
    if let Some((first, others)) = chunks.split_first() {
        let mut lanes = first.map(A::from);
        for chunk in others {
            for lane in 0..LANES {
                lanes[lane] = O::apply(lanes[lane], chunk[lane].into());
            }
        }
        for half in [LANES / 2, LANES / 4, LANES / 8, 1] {
            for lane in 0..half {
                lanes[lane] = O::apply(lanes[lane], lanes[lane + half]);
            }
        }
        total = O::apply(total, lanes[0]);
    }
    for &value in rest {
        total = O::apply(total, value.into());
    }
    total
}

/// A cumulative reduction of the middle dimension of a dense array `[any, depth, width]`, in place.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cumulation {
    pub(crate) accumulator: Accumulator,
    pub(crate) depth: usize,
    pub(crate) width: usize,
    /// Whether each element becomes the reduction of all from it on, and not of all up to it.
    pub(crate) is_backwards: bool,
}

impl Cumulation {
    /// `size` is the bytes of one element.
    pub(crate) fn run(&self, array: &mut [u8], size: usize, team: &mut Team<'_>) -> Result<()> {
        team.each_run(array.len() / size, array, self.depth * self.width * size, |_, planes, _| {
            (self.accumulator.cumulate)(planes, self);
            Ok(())
        })
    }
}

fn cumulate<T: Pod, A: TotalOf<T>, O: Operator<A>>(planes: &mut [u8], cumulation: &Cumulation) {
    /// The number of columns whose totals are kept at once.
    const COLUMNS: usize = 256;
    let &Cumulation { depth, width, is_backwards, .. } = cumulation;
    let row = |step: usize| if is_backwards { depth - 1 - step } else { step };
    let mut totals = [A::zeroed(); COLUMNS];
    for plane in cast_slice_mut::<u8, T>(planes).chunks_exact_mut(depth * width) {
        if width == 1 {
            let mut total = A::from(plane[row(0)]);
            for step in 1..depth {
                total = O::apply(total, plane[row(step)].into());
                plane[row(step)] = total.rounded();
            }
            continue;
        }
        for column in (0..width).step_by(COLUMNS) {
            let totals = &mut totals[..COLUMNS.min(width - column)];
            for (total, &value) in totals.iter_mut().zip(&plane[row(0) * width + column..]) {
                *total = value.into();
            }
            for step in 1..depth {
                for (total, value) in totals.iter_mut().zip(&mut plane[row(step) * width + column..]) {
                    *total = O::apply(*total, (*value).into());
                    *value = total.rounded();
                }
            }
        }
    }
}

/// Takes a target, positions and values. Combines each value into the target's element at its position, in order.
pub(crate) type CombineKernel = fn(&mut [u8], &[usize], &[u8]);

/// The kernel with which a scatter applies `op`, or `None` if the op is not associative or not defined for the type.
pub(crate) fn combiner(op: Binary, element_type: ElementType) -> Option<CombineKernel> {
    fn combine<T: Stored, O: Operator<T::Wide>>(target: &mut [u8], positions: &[usize], values: &[u8]) {
        let target: &mut [T] = cast_slice_mut(target);
        for (&position, value) in positions.iter().zip(cast_slice::<u8, T>(values)) {
            target[position] = T::narrow(O::apply(target[position].widen(), value.widen()).canonical());
        }
    }
    associative!(op, element_type, wrapping, ordered, T, O => combine::<T, O>, CombineKernel)
}
