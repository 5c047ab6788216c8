//! The kernels for ops with two operands.

use num_complex::Complex;

use super::loops::{Kernel, each, zip};
use crate::collective::reduce::arithmetic::{Arithmetic, Ordered};
use crate::collective::reduce::dispatch::instantiate;
use crate::program::graph::Binary;
use crate::tensor::ElementType;

/// Like `each!`, for a shift. Both operands are read as unsigned, and the distance is limited to the width.
macro_rules! shift {
    ($operand:expr, |$x:ident, $by:ident| $body:expr) => {
        each!(unsigned $operand, T, |$x, by| {
            let $by = by.min(T::BITS as T) as u32;
            $body
        })
    };
}

/// The op's kernel and the type of its result, or `None` if the op is not defined for the type.
pub(super) fn kernel(op: Binary, operand: ElementType) -> Option<(Kernel, ElementType)> {
    let kernel = match op.for_type(operand) {
        Binary::Add => each!(wide_wrapping operand, T, |x, y| x.add(y).canonical()),
        Binary::Subtract => each!(wide_wrapping operand, T, |x, y| x.subtract(y).canonical()),
        Binary::Multiply => each!(wide_wrapping operand, T, |x, y| x.multiply(y).canonical()),
        Binary::Divide => each!(real operand, T, |x, y| x.divide(y).canonical())
            .or(each!(scalar integer operand, T, |x, y| x.divide(y)))
            .or(each!(scalar complex operand, T, |x, y| x.divide(y).canonical())),
        Binary::Remainder => each!(scalar wide_ordered operand, T, |x, y| x.remainder(y).canonical()),
        // Complex numbers are ordered by their real parts first. The first operand wins unless the second is beyond it.
        Binary::Minimum => each!(wide_ordered operand, T, |x, y| Ordered::minimum(x, y).canonical())
            .or(each!(scalar complex operand, T, |x, y| if (y.re, y.im) < (x.re, x.im) { y } else { x })),
        Binary::Maximum => each!(wide_ordered operand, T, |x, y| Ordered::maximum(x, y).canonical())
            .or(each!(scalar complex operand, T, |x, y| if (y.re, y.im) > (x.re, x.im) { y } else { x })),
        Binary::And => each!(bitwise operand, T, |x, y| x & y),
        Binary::Or => each!(bitwise operand, T, |x, y| x | y),
        Binary::Xor => each!(bitwise operand, T, |x, y| x ^ y),
        Binary::Power => each!(scalar real operand, T, |x, y| x.powf(y).canonical())
            .or(each!(scalar integer operand, T, |x, y| integer_power(x.into(), y.into()) as T))
            .or(each!(scalar complex operand, T, |x, y| match (x == T::ZERO, y == T::ZERO) {
                (_, true) => T::ONE,
                (true, _) if y.re > 0.0 && y.im == 0.0 => T::ZERO,
                _ => x.powc(y).canonical(),
            })),
        Binary::Atan2 => {
            let real = each!(scalar real operand, T, |y, x| y.atan2(x).canonical());
            real.or(each!(scalar complex operand, T, |y, x| {
                let on_unit_circle = (x + T::I * y).divide((x * x + y * y).sqrt());
                (-T::I * on_unit_circle.ln()).canonical()
            }))
        }
        Binary::ShiftLeft => shift!(operand, |x, by| x.unbounded_shl(by)),
        Binary::ShiftRightLogical => shift!(operand, |x, by| x.unbounded_shr(by)),
        Binary::ShiftRightArithmetic => shift!(operand, |x, by| x.cast_signed().unbounded_shr(by)),
        Binary::Mulhi => {
            each!(scalar integer operand, T, |x, y| (i128::from(x).wrapping_mul(y.into()) >> T::BITS) as T)
        }
        Binary::Complex => {
            return Some((each!(real operand, T, |x, y| Complex::new(x, y))?, operand.complex()));
        }
    };
    Some((kernel?, operand))
}

/// The kernel of [`Operation::XorRotated`](super::Operation::XorRotated), for 32-bit integers.
pub(super) fn xor_rotated([other, value, distance]: [&[u8]; 3], output: &mut [u8]) {
    let distance: u32 = bytemuck::pod_read_unaligned(distance);
    zip(
        other,
        value,
        output,
        #[inline(always)]
        move |other: u32, value: u32| other ^ value.rotate_left(distance),
    );
}

/// The low 64 bits of the power. A negative exponent gives 0, unless the base is 1 or -1.
fn integer_power(base: i128, exponent: i128) -> u64 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let mut power = 1u64;
    let mut square = base as u64;
    let mut bits = exponent.unsigned_abs() as u64;
    while bits > 0 {
        if bits & 1 == 1 {
            power = power.wrapping_mul(square);
        }
        square = square.wrapping_mul(square);
        bits >>= 1;
    }
    power
}
