//! The loops that turn an expression on single elements into a [`Kernel`].

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::collective::reduce::dispatch::{vectorized, vectorized_or};

/// An element-wise op for one element type. It takes up to three operands, each with as many elements as the output.
/// Of two or three, all but one may be a single element instead, which then stands for all. Those that it does not use are empty.
pub(crate) type Kernel = fn([&[u8]; 3], &mut [u8]);

/// `each!(family element_type, T, |x| expression)` gives the kernel that computes the expression for each element, in
/// a vectorised loop. It gives `None` if the type is not in that family of `instantiate!`. The closure takes one or
/// two elements, whose type the expression may name as `T`.
///
/// `each!(scalar family ...)` compiles the loop once, and not also for AVX2. It is for expressions that do not
/// vectorise, such as an integer division or a call to the C library.
macro_rules! each {
    (scalar $family:tt $element_type:expr, $alias:ident, |$x:ident| $body:expr) => {
        instantiate!($family $element_type, $alias => |[values, ..], output| {
            $crate::program::kernel::elementwise::loops::map_scalar(values, output, |$x: $alias| $body)
        }, Kernel)
    };
    (scalar $family:tt $element_type:expr, $alias:ident, |$x:ident, $y:ident| $body:expr) => {
        instantiate!($family $element_type, $alias => |[left, right, _], output| {
            let apply = |$x: $alias, $y: $alias| $body;
            $crate::program::kernel::elementwise::loops::zip_scalar(left, right, output, apply)
        }, Kernel)
    };
    ($family:tt $element_type:expr, $alias:ident, |$x:ident| $body:expr) => {
        instantiate!($family $element_type, $alias => |[values, ..], output| {
            $crate::program::kernel::elementwise::loops::map(values, output, #[inline(always)] |$x: $alias| $body)
        }, Kernel)
    };
    ($family:tt $element_type:expr, $alias:ident, |$x:ident, $y:ident| $body:expr) => {
        instantiate!($family $element_type, $alias => |[left, right, _], output| {
            $crate::program::kernel::elementwise::loops::zip(
                left, right, output, #[inline(always)] |$x: $alias, $y: $alias| $body,
            )
        }, Kernel)
    };
}

pub(super) use each;

/// Applies a function to each element, with the widest vectors that this CPU has.
#[inline(always)]
pub(super) fn map<T: Pod, R: Pod>(values: &[u8], output: &mut [u8], apply: impl Fn(T) -> R) {
    let values: &[T] = cast_slice(values);
    let output: &mut [R] = cast_slice_mut(output);
    vectorized(
        #[inline(always)]
        || {
            for (result, &value) in output.iter_mut().zip(values) {
                *result = apply(value);
            }
        },
    );
}

/// Evaluates an expression with `$at` as the function from an index to the operand's element there. It is compiled once
/// for an operand of `$len` elements and once for a single one, so that both loops vectorise.
macro_rules! with_operand {
    ($values:expr, $len:expr, $at:ident => $body:expr) => {
        if let [single] = *$values {
            let $at = |_: usize| single;
            $body
        } else {
            let values = &$values[..$len];
            let $at = |index: usize| values[index];
            $body
        }
    };
}

/// Sets each element of the output to the function of its index.
#[inline(always)]
#[expect(
    clippy::needless_range_loop,
    reason = "the compiler drops the operands' bounds checks only in this form"
)]
fn fill<R>(output: &mut [R], element: impl Fn(usize) -> R) {
    for index in 0..output.len() {
        output[index] = element(index);
    }
}

/// The element of an operand that goes with this index.
#[inline(always)]
fn element_at<T: Pod>(values: &[T], index: usize) -> T {
    values[index.min(values.len() - 1)]
}

/// Applies a function to each pair of elements, with the widest vectors that this CPU has.
#[inline(always)]
pub(super) fn zip<T: Pod, R: Pod>(left: &[u8], right: &[u8], output: &mut [u8], apply: impl Fn(T, T) -> R) {
    let (lefts, rights): (&[T], &[T]) = (cast_slice(left), cast_slice(right));
    if output.len() == size_of::<R>() {
        return output.copy_from_slice(bytemuck::bytes_of(&apply(lefts[0], rights[0])));
    }
    vectorized_or(
        output,
        #[inline(always)]
        |output| {
            let output: &mut [R] = cast_slice_mut(output);
            if let [right] = *rights {
                let lefts = &lefts[..output.len()];
                return fill(output, |index| apply(lefts[index], right));
            }
            let rights = &rights[..output.len()];
            with_operand!(lefts, output.len(), left => fill(output, |index| apply(left(index), rights[index])));
        },
        |output| zip_scalar(left, right, output, &apply),
    );
}

/// Applies a function to the elements of three operands, with the widest vectors that this CPU has.
#[inline(always)]
pub(super) fn zip_three<T: Pod, U: Pod>(
    operands: [&[u8]; 3],
    output: &mut [u8],
    apply: impl Fn(T, T, U) -> T,
) {
    let (firsts, seconds): (&[T], &[T]) = (cast_slice(operands[0]), cast_slice(operands[1]));
    let thirds: &[U] = cast_slice(operands[2]);
    let output: &mut [T] = cast_slice_mut(output);
    if let [only] = output {
        return *only = apply(firsts[0], seconds[0], thirds[0]);
    }
    vectorized_or(
        output,
        #[inline(always)]
        |output| {
            with_operand!(firsts, output.len(), first => with_operand!(seconds, output.len(), second => {
                with_operand!(thirds, output.len(), third => {
                    fill(output, |index| apply(first(index), second(index), third(index)))
                })
            }))
        },
        |output| zip_three_scalar(operands, cast_slice_mut(output), &apply),
    );
}

/// Like [`zip_three`], but compiled only for the baseline instruction set.
pub(super) fn zip_three_scalar<T: Pod, U: Pod>(
    operands: [&[u8]; 3],
    output: &mut [u8],
    apply: impl Fn(T, T, U) -> T,
) {
    let (firsts, seconds, thirds) =
        (cast_slice(operands[0]), cast_slice(operands[1]), cast_slice(operands[2]));
    fill(cast_slice_mut(output), |index| {
        apply(element_at(firsts, index), element_at(seconds, index), element_at(thirds, index))
    });
}

/// Like [`map`], but compiled only for the baseline instruction set.
pub(super) fn map_scalar<T: Pod, R: Pod>(values: &[u8], output: &mut [u8], apply: impl Fn(T) -> R) {
    let values: &[T] = cast_slice(values);
    let output: &mut [R] = cast_slice_mut(output);
    for (result, &value) in output.iter_mut().zip(values) {
        *result = apply(value);
    }
}

/// Like [`zip`], but compiled only for the baseline instruction set.
pub(super) fn zip_scalar<T: Pod, R: Pod>(
    left: &[u8],
    right: &[u8],
    output: &mut [u8],
    apply: impl Fn(T, T) -> R,
) {
    let (left, right) = (cast_slice(left), cast_slice(right));
    fill(cast_slice_mut(output), |index| apply(element_at(left, index), element_at(right, index)));
}
