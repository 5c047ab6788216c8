//! Conversion between element types, by XLA's rules.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use num_complex::Complex;

use super::{ElementType, with_number};

/// A value of any element type, held without loss. Every conversion goes through it, and where both types are known at
/// compile time it is optimised away.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Exact {
    Signed(i64),
    Unsigned(u64),
    Real(f64),
    Complex(f64, f64),
}

impl Exact {
    /// Reads one element from its bytes, which need not be aligned.
    pub(crate) fn read(element_type: ElementType, bytes: &[u8]) -> Self {
        with_number!(element_type, T => bytemuck::pod_read_unaligned::<T>(bytes).to_exact())
    }

    /// Converts the value to an element type, and writes that element's bytes.
    pub(crate) fn write(self, element_type: ElementType, bytes: &mut [u8]) {
        with_number!(element_type, T => bytes.copy_from_slice(bytemuck::bytes_of(&T::from_exact(self))))
    }

    /// The real part as an `f32`, rounded toward zero and with the lowest bit set if that lost anything. Rounding this
    /// again to a narrower float gives the same result as rounding the exact value once.
    #[inline(always)]
    fn rounded_to_odd(self) -> f32 {
        let nearest = f32::from_exact(self);
        let overshoot = match self {
            Self::Signed(value) => (nearest as i128).abs().partial_cmp(&i128::from(value).abs()),
            Self::Unsigned(value) => (nearest as u128).partial_cmp(&value.into()),
            Self::Real(value) | Self::Complex(value, _) => f64::from(nearest).abs().partial_cmp(&value.abs()),
        };
        match overshoot {
            Some(std::cmp::Ordering::Greater) => f32::from_bits((nearest.to_bits() - 1) | 1),
            Some(std::cmp::Ordering::Less) => f32::from_bits(nearest.to_bits() | 1),
            _ => nearest,
        }
    }
}

/// A Rust type in which an element is stored. Unlike with [`super::Element`], any bits are a valid value.
pub(crate) trait Number: Pod {
    fn to_exact(self) -> Exact;
    fn from_exact(value: Exact) -> Self;
}

/// A boolean as a byte. `bool` cannot be a [`Number`], because most bytes are not valid for it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Pred(u8);

impl Number for Pred {
    #[inline(always)]
    fn to_exact(self) -> Exact {
        Exact::Unsigned(self.0.into())
    }

    #[inline(always)]
    fn from_exact(value: Exact) -> Self {
        Self(u8::from(match value {
            Exact::Signed(value) => value != 0,
            Exact::Unsigned(value) => value != 0,
            Exact::Real(value) => value != 0.0,
            Exact::Complex(real, imaginary) => real != 0.0 || imaginary != 0.0,
        }))
    }
}

/// Rust's `as` follows XLA's rules: integers keep their low bits, and a float saturates into an integer, with NaN as 0.
macro_rules! primitive_numbers {
    ($variant:ident: $($primitive:ty),*) => {$(
        impl Number for $primitive {
            #[inline(always)]
            fn to_exact(self) -> Exact {
                Exact::$variant(self.into())
            }

            #[inline(always)]
            fn from_exact(value: Exact) -> Self {
                match value {
                    Exact::Signed(value) => value as Self,
                    Exact::Unsigned(value) => value as Self,
                    Exact::Real(value) | Exact::Complex(value, _) => value as Self,
                }
            }
        }
    )*};
}

primitive_numbers!(Signed: i8, i16, i32, i64);
primitive_numbers!(Unsigned: u8, u16, u32, u64);
primitive_numbers!(Real: f32, f64);

macro_rules! half_numbers {
    ($($half:ty),*) => {$(
        impl Number for $half {
            #[inline(always)]
            fn to_exact(self) -> Exact {
                Exact::Real(self.to_f32().into())
            }

            #[inline(always)]
            fn from_exact(value: Exact) -> Self {
                Self::from_f32(value.rounded_to_odd())
            }
        }
    )*};
}

half_numbers!(f16, bf16);

impl<T: Number + Into<f64>> Number for Complex<T> {
    #[inline(always)]
    fn to_exact(self) -> Exact {
        Exact::Complex(self.re.into(), self.im.into())
    }

    #[inline(always)]
    fn from_exact(value: Exact) -> Self {
        let imaginary = if let Exact::Complex(_, imaginary) = value { imaginary } else { 0.0 };
        Self::new(T::from_exact(value), T::from_exact(Exact::Real(imaginary)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrow_floats_round_once() {
        // Just above a tie, by less than an f32 can hold: rounding twice would go down.
        assert_eq!(f16::from_exact(Exact::Real(2049.0 + 1e-9)).to_f32(), 2050.0);
        assert_eq!(f16::from_exact(Exact::Real(-2051.0 + 1e-9)).to_f32(), -2050.0);
        assert_eq!(bf16::from_exact(Exact::Signed((257 << 40) + 1)).to_f64(), (258u64 << 40) as f64);
        assert_eq!(bf16::from_exact(Exact::Real(1e300)), bf16::INFINITY);
    }

    #[test]
    fn floats_saturate_into_integers_and_nan_is_true() {
        assert_eq!(i8::from_exact(Exact::Real(-300.7)), -128);
        assert_eq!(u32::from_exact(Exact::Real(f64::NAN)), 0);
        assert_eq!(u8::from_exact(Exact::Signed(-1)), 255);
        assert_eq!(Pred::from_exact(Exact::Real(f64::NAN)).0, 1);
    }
}
