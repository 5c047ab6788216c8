//! The kernels for ops with one operand.

use std::f64::consts::LN_2;

use libm::Libm;
use num_complex::{Complex32, Complex64};

use super::loops::{Kernel, each, map, map_scalar};
use super::{gamma, transcendental};
use crate::collective::reduce::arithmetic::{Arithmetic, Ordered};
use crate::collective::reduce::dispatch::instantiate;
use crate::program::graph::Unary;
use crate::tensor::{ElementType, Number};

/// Past this real part a hyperbolic tangent is 1 to the last bit.
const TANH_SATURATION: f64 = 40.0;

/// The kernel for a function of complex numbers, which is written for `Complex64`.
macro_rules! complex {
    ($operand:expr, |$x:ident| $body:expr) => {{
        fn function($x: Complex64) -> Complex64 {
            $body
        }
        instantiate!(complex $operand, T => |[values, ..], out| map_complex::<T>(values, out, function), Kernel)
    }};
}

/// The kernel for a function that calls the C library, from its form for real floats and its form for complex numbers.
macro_rules! analytic {
    ($operand:expr, $alias:ident, |$x:ident| $real:expr, $complex:expr) => {
        each!(scalar real $operand, $alias, |$x| $real.canonical()).or(complex!($operand, |$x| $complex))
    };
}

/// The kernel for a function that has its own vectorised form for `f32`.
macro_rules! for_f32 {
    ($operand:expr, |$x:ident| $body:expr) => {
        each!([F32 => f32] $operand, T, |$x| $body)
    };
}

/// The op's kernel and the type of its result, or `None` if the op is not defined for the type.
pub(super) fn kernel(op: Unary, operand: ElementType) -> Option<(Kernel, ElementType)> {
    let kernel = match op {
        Unary::Negate => each!(wide_wrapping operand, T, |x| x.negate()),
        Unary::Abs => each!(wide_ordered operand, T, |x| x.absolute())
            .or(each!([C64 => Complex32] operand, T, |x| magnitude(x)))
            .or(each!(scalar complex operand, T, |x| x.norm())),
        Unary::Not => each!([Pred => u8] operand, T, |x| x ^ 1)
            .or(each!([S8 | S16 | S32 | S64 | U8 | U16 | U32 | U64 => u8] operand, T, |x| !x)),
        Unary::Sign => each!(integer operand, T, |x| x.cmp(&0) as T)
            .or(each!(real operand, T, |x| (if x == 0.0 { x } else { x.signum() }).canonical()))
            .or(complex!(operand, |x| if x == Complex64::ZERO { x } else { x / x.norm() })),
        Unary::Real => each!(scalar real operand, T, |x| x).or(each!(complex operand, T, |x| x.re)),
        Unary::Imag => {
            each!(scalar real operand, T, |_x| T::default()).or(each!(complex operand, T, |x| x.im))
        }
        Unary::IsFinite => each!(real operand, T, |x| u8::from(x.is_finite())),
        Unary::Popcnt => each!(unsigned operand, T, |x| x.count_ones() as T),
        Unary::CountLeadingZeros => each!(unsigned operand, T, |x| x.leading_zeros() as T),
        Unary::Floor => each!(real operand, T, |x| x.floor()),
        Unary::Ceil => each!(real operand, T, |x| x.ceil()),
        Unary::RoundNearestAfz => each!(real operand, T, |x| x.round()),
        Unary::RoundNearestEven => each!(real operand, T, |x| x.round_ties_even()),
        Unary::Sqrt => each!(real operand, T, |x| x.sqrt().canonical()).or(complex!(operand, |x| x.sqrt())),
        Unary::Rsqrt => each!(real operand, T, |x| x.sqrt().recip().canonical())
            .or(complex!(operand, |x| Complex64::ONE.divide(x.sqrt()))),

        // Neural networks and simulations rely on these, so they have vector loops for `f32`.
        Unary::Exponential => for_f32!(operand, |x| transcendental::exp(x).canonical()).or(analytic!(
            operand,
            T,
            |x| x.exp(),
            x.exp()
        )),
        Unary::Log => {
            for_f32!(operand, |x| transcendental::ln(x)).or(analytic!(operand, T, |x| x.ln(), x.ln()))
        }
        Unary::Tanh => for_f32!(operand, |x| transcendental::tanh(x).canonical()).or(analytic!(
            operand,
            T,
            |x| x.tanh(),
            complex_tanh(x)
        )),
        Unary::Logistic => for_f32!(operand, |x| (1.0 / (1.0 + transcendental::exp(-x))).canonical())
            .or(analytic!(operand, T, |x| (1.0 + (-x).exp()).recip(), complex_logistic(x))),
        Unary::ExponentialMinusOne => for_f32!(operand, |x| transcendental::exp_m1(x).canonical())
            .or(analytic!(operand, T, |x| x.exp_m1(), complex_exp_m1(x))),
        Unary::LogPlusOne => for_f32!(operand, |x| transcendental::ln_1p(x).canonical()).or(analytic!(
            operand,
            T,
            |x| x.ln_1p(),
            complex_ln_1p(x)
        )),
        Unary::Sine if operand == ElementType::F32 => Some(sinusoid::<false> as Kernel),
        Unary::Sine => analytic!(operand, T, |x| x.sin(), x.sin()),
        Unary::Cosine if operand == ElementType::F32 => Some(sinusoid::<true> as Kernel),
        Unary::Cosine => analytic!(operand, T, |x| x.cos(), x.cos()),

        Unary::Cbrt => each!(scalar real operand, T, |x| x.cbrt()),
        Unary::Erf => each!(scalar real operand, T, |x| Libm::<T>::erf(x)),
        Unary::Lgamma => each!(scalar real operand, T, |x| (gamma::lgamma(x as f64) as T).canonical()),
        Unary::Digamma => each!(scalar real operand, T, |x| (gamma::digamma(x as f64) as T).canonical()),
        Unary::Exp2 => analytic!(operand, T, |x| x.exp2(), complex_exp2(x)),
        Unary::Log2 => analytic!(operand, T, |x| x.log2(), Complex64::new(x.norm().log2(), x.arg() / LN_2)),
        Unary::Tan => analytic!(operand, T, |x| x.tan(), complex_tan(x)),
        Unary::Asin => analytic!(operand, T, |x| x.asin(), x.asin()),
        Unary::Acos => analytic!(operand, T, |x| x.acos(), x.acos()),
        Unary::Sinh => analytic!(operand, T, |x| x.sinh(), x.sinh()),
        Unary::Cosh => analytic!(operand, T, |x| x.cosh(), x.cosh()),
        Unary::Asinh => analytic!(operand, T, |x| Libm::<T>::asinh(x), x.asinh()),
        Unary::Acosh => analytic!(operand, T, |x| Libm::<T>::acosh(x), x.acosh()),
        Unary::Atanh => analytic!(operand, T, |x| Libm::<T>::atanh(x), x.atanh()),
    };
    Some((kernel?, result_type(op, operand)))
}

/// The sine or the cosine of `f32`. The vector loop serves all but very large angles, which are then computed again.
fn sinusoid<const IS_COSINE: bool>([values, ..]: [&[u8]; 3], output: &mut [u8]) {
    map(
        values,
        output,
        #[inline(always)]
        |x: f32| transcendental::sinusoid::<IS_COSINE>(x).canonical(),
    );
    let angles: &[f32] = bytemuck::cast_slice(values);
    let is_large = |x: f32| x.abs() > transcendental::ANGLE_MAX;
    if angles.iter().fold(false, |found, &x| found | is_large(x)) {
        for (result, &x) in
            bytemuck::cast_slice_mut(output).iter_mut().zip(angles).filter(|(_, x)| is_large(**x))
        {
            *result = if IS_COSINE { libm::cosf(x) } else { libm::sinf(x) }.canonical();
        }
    }
}

/// Most ops keep the type of their operand.
fn result_type(op: Unary, operand: ElementType) -> ElementType {
    if op == Unary::IsFinite {
        return ElementType::Pred;
    }
    let gives_real = matches!(op, Unary::Abs | Unary::Real | Unary::Imag);
    if gives_real { operand.real() } else { operand }
}

/// Applies a function to complex numbers of either size. It computes in `f64`, so that `c64` does not overflow on the
/// way to a result that fits. These functions are slow anyway, so all of them share this loop.
#[inline(never)]
fn map_complex<T: Number + Arithmetic>(
    values: &[u8],
    output: &mut [u8],
    function: fn(Complex64) -> Complex64,
) {
    map_scalar(values, output, |value: T| {
        let result = function(Complex64::from_exact(value.to_exact()));
        T::from_exact(result.to_exact()).canonical()
    });
}

/// In `f64` the squares cannot overflow, so this needs none of the branches of `hypot`.
#[inline(always)]
fn magnitude(x: Complex32) -> f32 {
    let is_infinite = x.re.is_infinite() | x.im.is_infinite();
    if is_infinite {
        f32::INFINITY
    } else {
        Complex64::new(x.re.into(), x.im.into()).norm_sqr().sqrt() as f32
    }
}

fn complex_logistic(x: Complex64) -> Complex64 {
    Complex64::ONE.divide(1.0 + (-x).exp())
}

fn complex_exp2(x: Complex64) -> Complex64 {
    // The general form would multiply an infinite magnitude by a sine of 0.
    if x.im == 0.0 {
        Complex64::new(x.re.exp2(), x.im)
    } else {
        Complex64::from_polar(x.re.exp2(), x.im * LN_2)
    }
}

/// `exp(x) - 1`, in a form that is accurate near 0.
fn complex_exp_m1(x: Complex64) -> Complex64 {
    Complex64::new(x.re.exp_m1() * x.im.cos() - 2.0 * (x.im / 2.0).sin().powi(2), x.exp().im)
}

/// `ln(1 + x)`, in a form that is accurate near 0.
fn complex_ln_1p(x: Complex64) -> Complex64 {
    if x.l1_norm() < 0.5 {
        Complex64::new((2.0 * x.re + x.norm_sqr()).ln_1p() / 2.0, (x + 1.0).arg())
    } else {
        (x + 1.0).ln()
    }
}

/// Limiting the imaginary part avoids an infinity divided by an infinity.
fn complex_tan(x: Complex64) -> Complex64 {
    Complex64::new(x.re, x.im.clamp(-TANH_SATURATION, TANH_SATURATION)).tan()
}

/// Limiting the real part avoids an infinity divided by an infinity.
fn complex_tanh(x: Complex64) -> Complex64 {
    Complex64::new(x.re.clamp(-TANH_SATURATION, TANH_SATURATION), x.im).tanh()
}
