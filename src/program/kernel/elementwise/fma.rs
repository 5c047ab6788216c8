//! The fused multiply-add, `a * b + c` with one rounding.

use super::loops::{Kernel, zip_three, zip_three_scalar};
use crate::collective::reduce::arithmetic::Arithmetic;
use crate::collective::reduce::dispatch::instantiate;
use crate::tensor::{ElementType, Exact, Number, with_number};

/// The kernel for a real float type, or `None` for any other type.
pub(super) fn kernel(operand: ElementType) -> Option<Kernel> {
    if operand != operand.widened() && operand.widened().is_float() {
        return Some(
            with_number!(operand, T => |operands, output| zip_three_scalar(operands, output, narrow::<T>)),
        );
    }
    // Without the CPU's instruction, `mul_add` gives the same bits in software.
    instantiate!(real operand, T => |operands, output| {
        zip_three(operands, output, #[inline(always)] |a: T, b, c: T| a.mul_add(b, c).canonical())
    }, Kernel)
}

/// The fused multiply-add for floats of fewer than 32 bits, whose products are exact in `f64`.
#[inline(never)]
fn narrow<T: Number>(a: T, b: T, c: T) -> T {
    let [a, b, c] = [a, b, c].map(|value| f64::from_exact(value.to_exact()));
    T::from_exact(Exact::Real(sum_rounded_to_odd(a * b, c).canonical()))
}

/// The sum if it is exact, and else whichever of its two neighbours has an odd last bit. Such a value is never a tie
/// in a narrower type, so rounding it again gives the same result as rounding the exact sum once.
fn sum_rounded_to_odd(a: f64, b: f64) -> f64 {
    let sum = a + b;
    // What the addition lost, by Knuth's two-sum.
    let share_of_b = sum - a;
    let lost = (a - (sum - share_of_b)) + (b - share_of_b);
    if !sum.is_finite() || lost == 0.0 || sum.to_bits() & 1 == 1 {
        sum
    } else if lost > 0.0 {
        sum.next_up()
    } else {
        sum.next_down()
    }
}
