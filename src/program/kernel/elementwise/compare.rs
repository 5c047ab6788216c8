//! The kernels that compare elements, and the one that selects by the result.

use bytemuck::Pod;

use super::loops::{Kernel, each, zip, zip_three};
use crate::collective::reduce::dispatch::instantiate;
use crate::program::graph::Comparison;
use crate::program::kernel::movement::{repeat, with_width};
use crate::tensor::ElementType;

/// The kernel that gives a boolean for each pair of elements, by IEEE's rules.
pub(super) fn kernel(direction: Comparison, operand: ElementType) -> Option<Kernel> {
    let operand = if operand == ElementType::Pred { ElementType::U8 } else { operand };
    // `x > y` is `y < x`, also for NaN, so the two share a loop.
    match direction {
        Comparison::Eq => each!(wide_wrapping operand, T, |x, y| u8::from(x == y)),
        Comparison::Ne => each!(wide_wrapping operand, T, |x, y| u8::from(x != y)),
        Comparison::Lt => {
            instantiate!(wide_ordered operand, T => |[x, y, _], out| less::<T>(x, y, out), Kernel)
        }
        Comparison::Gt => {
            instantiate!(wide_ordered operand, T => |[x, y, _], out| less::<T>(y, x, out), Kernel)
        }
        Comparison::Le => {
            instantiate!(wide_ordered operand, T => |[x, y, _], out| at_most::<T>(x, y, out), Kernel)
        }
        Comparison::Ge => {
            instantiate!(wide_ordered operand, T => |[x, y, _], out| at_most::<T>(y, x, out), Kernel)
        }
    }
}

#[inline(never)]
fn less<T: Pod + PartialOrd>(left: &[u8], right: &[u8], output: &mut [u8]) {
    zip(
        left,
        right,
        output,
        #[inline(always)]
        |x: T, y: T| u8::from(x < y),
    );
}

#[inline(never)]
fn at_most<T: Pod + PartialOrd>(left: &[u8], right: &[u8], output: &mut [u8]) {
    zip(
        left,
        right,
        output,
        #[inline(always)]
        |x: T, y: T| u8::from(x <= y),
    );
}

/// The kernel that picks each element from one of two operands, by the boolean in the third.
pub(super) fn select_kernel(operand: ElementType) -> Kernel {
    with_width!(operand.size(), T => select::<T>)
}

fn select<T: Pod>(operands @ [on_true, on_false, choices]: [&[u8]; 3], output: &mut [u8]) {
    if let [choice] = *choices {
        return repeat(if choice != 0 { on_true } else { on_false }, output);
    }
    zip_three(
        operands,
        output,
        #[inline(always)]
        |on_true: T, on_false, choice: u8| std::hint::select_unpredictable(choice != 0, on_true, on_false),
    );
}
