//! `f32` functions without branches or calls, so that loops over them vectorise. Each is within 3 units in the
//! last place. They use no fused multiply-add, and so give the same bits on every CPU.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

/// The logarithm of 2 is split into two parts. The first has so few bits that its product with any exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
/// Adding this to a small number leaves that number's nearest integer in the low bits of the sum.
const ROUNDER: f32 = (3 << 22) as f32;

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) << 23) as u32)
}

/// Returns `k` and `e` such that the exponential of `x` is `2^k * (1 + e)`. `e` comes from the Taylor series.
#[inline(always)]
fn split_exponential(x: f32) -> (i32, f32) {
    let shifted = x * LOG2_E + ROUNDER;
    let whole = shifted - ROUNDER;
    let r = (x - whole * LN_2_HIGH) - whole * LN_2_LOW;
    let square = r * r;
    let tail = (1.0 / 24.0 + r * (1.0 / 120.0)) + square * (1.0 / 720.0 + r * (1.0 / 5040.0));
    let series = (0.5 + r * (1.0 / 6.0)) + square * tail;
    (shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, r + square * series)
}

#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Reaching 0 by underflow would take the CPU's slow path, and a masked softmax is full of such values.
    let vanishes = x < -104.0;
    let (exponent, excess) = split_exponential(if vanishes {
        0.0
    } else if x > 89.0 {
        89.0
    } else {
        x
    });
    // The power of two is applied in two halves, since the whole of it may not be a normal number.
    let half = exponent >> 1;
    let result = (1.0 + excess) * power_of_two(half) * power_of_two(exponent.wrapping_sub(half));
    if vanishes { 0.0 } else { result }
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    let (exponent, excess) = split_exponential(if x.abs() > 10.0 { 20.0 } else { 2.0 * x.abs() });
    let scale = power_of_two(exponent);
    let growth = scale * excess + (scale - 1.0);
    (growth / (growth + 2.0)).copysign(x)
}

#[inline(always)]
pub(super) fn ln(x: f32) -> f32 {
    let is_subnormal = x < f32::MIN_POSITIVE;
    let bits = (x * if is_subnormal { power_of_two(23) } else { 1.0 }).to_bits() as i32;
    // `x` is `2^exponent * (1 + f)`, with the second factor within a factor of the root of 2 from 1.
    let exponent = bits.wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let f = f32::from_bits(bits.wrapping_sub(exponent << 23) as u32) - 1.0;
    let whole = (exponent - if is_subnormal { 23 } else { 0 }) as f32;
    // The logarithm of `1 + f` is twice the inverse hyperbolic tangent of `s`, and `2s` is `f - sf`.
    let s = f / (2.0 + f);
    let square = s * s;
    let series = square * (2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0 + square * (2.0 / 9.0))));
    let result = whole * LN_2_HIGH + (f + (whole * LN_2_LOW - s * (f - series)));
    let corner = if x == 0.0 {
        f32::NEG_INFINITY
    } else if x > 0.0 {
        x
    } else {
        f32::NAN
    };
    if (x > 0.0) & (x < f32::INFINITY) { result } else { corner }
}

#[inline(always)]
pub(super) fn exp_m1(x: f32) -> f32 {
    let (exponent, excess) = split_exponential(x.clamp(-20.0, 89.0));
    // The power of two may be too large, so this works with half of it.
    let half = power_of_two(exponent.wrapping_sub(1));
    let result = if exponent == 0 { excess } else { 2.0 * (half * excess + (half - 0.5)) };
    if x == 0.0 { x } else { result }
}

#[inline(always)]
pub(super) fn ln_1p(x: f32) -> f32 {
    let sum = 1.0 + x;
    // What rounding the sum has lost, times the logarithm's slope.
    let correction = if (sum > 0.0) & (sum < 1e7) { (x - (sum - 1.0)) / sum } else { 0.0 };
    if sum == 1.0 { x } else { ln(sum) + correction }
}

/// The largest angle for which [`sinusoid`] is accurate.
pub(super) const ANGLE_MAX: f32 = 1e6;

/// The sine or the cosine, computed in `f64`.
#[inline(always)]
pub(super) fn sinusoid<const IS_COSINE: bool>(x: f32) -> f32 {
    use std::f64::consts::{FRAC_1_PI, PI};
    const ROUNDER: f64 = (3u64 << 51) as f64;
    // Pi in two parts. The first has so few bits that its product with a number of half turns is exact.
    const PI_HIGH: f64 = f64::from_bits(PI.to_bits() >> 24 << 24);
    const PI_LOW: f64 = (PI - PI_HIGH) + 1.224_646_799_147_353_2e-16;
    let phase = if IS_COSINE { 0.5 } else { 0.0 };
    let shifted = (f64::from(x) * FRAC_1_PI + phase) + ROUNDER;
    let half_turns = (shifted - ROUNDER) - phase;
    // The result is the sine of `r`, negated for an odd number of half turns.
    let r = (f64::from(x) - half_turns * PI_HIGH) - half_turns * PI_LOW;
    let square = r * r;
    let tail = 1.0 / 362_880.0 + square * (-1.0 / 39_916_800.0 + square * (1.0 / 6_227_020_800.0));
    let series = (-1.0 / 6.0 + square * (1.0 / 120.0)) + (square * square) * (-1.0 / 5040.0 + square * tail);
    f64::from_bits((r * (1.0 + square * series)).to_bits() ^ (shifted.to_bits() << 63)) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_is_within_three_units_in_the_last_place() {
        let check = |ours: fn(f32) -> f32, exact: fn(f64) -> f64| {
            let corners = [0.0, -0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, 88.72, 88.73, -103.9];
            for x in (0..=u32::MAX).step_by(9973).map(f32::from_bits).chain(corners) {
                let (found, wanted) = (ours(x), exact(x.into()) as f32);
                let is_close =
                    found.to_bits().abs_diff(wanted.to_bits()) <= if wanted.is_finite() { 3 } else { 0 };
                assert!(is_close || found.is_nan() && wanted.is_nan(), "{x:e}: {found:e}, not {wanted:e}");
            }
        };
        check(exp, f64::exp);
        check(tanh, f64::tanh);
        check(ln, f64::ln);
        check(exp_m1, f64::exp_m1);
        check(ln_1p, f64::ln_1p);
        check(|x| sinusoid::<false>(x % ANGLE_MAX), |x| (x % f64::from(ANGLE_MAX)).sin());
        check(|x| sinusoid::<true>(x % ANGLE_MAX), |x| (x % f64::from(ANGLE_MAX)).cos());
    }
}
