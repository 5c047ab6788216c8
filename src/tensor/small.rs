//! The floats of at most 8 bits and the integers of under 8, which Rust has no types for.

use bytemuck::{Pod, Zeroable};

use super::{ElementType, Encoding, Exact, Number};

/// Which codes of a [`Minifloat`] are not finite numbers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Specials {
    /// The highest exponent is for infinity and the NaNs.
    Ieee,
    /// The highest magnitude is NaN.
    Nan,
    /// The code that would be -0 is NaN.
    NanForNegativeZero,
    None,
}

/// The format of a float of at most 8 bits. Without a mantissa it has no subnormals, and so no zero.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    pub(crate) has_sign: bool,
    pub(crate) exponent_bits: u32,
    pub(crate) mantissa_bits: u32,
    pub(crate) bias: i32,
    pub(crate) specials: Specials,
}

impl Minifloat {
    /// The number of codes of one sign, which is also the sign's bit.
    fn magnitudes(self) -> i32 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    /// The code of the largest finite value.
    fn largest(self) -> i32 {
        self.magnitudes()
            - match self.specials {
                Specials::Ieee => 1 + (1 << self.mantissa_bits),
                Specials::Nan => 2,
                Specials::NanForNegativeZero | Specials::None => 1,
            }
    }

    /// The exponent field of the smallest normal value.
    fn lowest_exponent(self) -> i32 {
        i32::from(self.mantissa_bits > 0)
    }

    /// The distance between neighbouring values that have this exponent field.
    fn spacing(self, exponent: i32) -> f64 {
        f64::from_bits(((exponent - self.bias - self.mantissa_bits as i32 + 1023) as u64) << 52)
    }

    fn decode(self, byte: u8) -> f64 {
        let is_negative = i32::from(byte) & self.magnitudes() != 0;
        let code = i32::from(byte) % self.magnitudes();
        let magnitude = if self.specials == Specials::Ieee && code == self.largest() + 1 {
            f64::INFINITY
        } else if code > self.largest()
            || self.specials == Specials::NanForNegativeZero && is_negative && code == 0
        {
            f64::NAN
        } else {
            let exponent = (code >> self.mantissa_bits).max(self.lowest_exponent());
            f64::from(code - ((exponent - 1) << self.mantissa_bits)) * self.spacing(exponent)
        };
        if is_negative { -magnitude } else { magnitude }
    }

    /// The code nearest to a magnitude, with ties to even. It is past the largest if the magnitude overflows.
    fn nearest(self, magnitude: f64) -> i32 {
        let magnitude = magnitude.min(f64::from(f32::MAX));
        let exponent = ((magnitude.to_bits() >> 52) as i32 - 1023 + self.bias).max(self.lowest_exponent());
        // A mantissa that rounds up past its last value carries into the exponent, as it should.
        let steps = (magnitude / self.spacing(exponent)).round_ties_even() as i32;
        (((exponent - 1) << self.mantissa_bits) + steps).max(0)
    }

    /// Rounds as XLA does. A value out of range becomes infinite if the format has an infinity, else NaN if it has that,
    /// and else the largest value.
    fn encode(self, value: f64) -> u8 {
        let sign = if self.has_sign && value.is_sign_negative() { self.magnitudes() } else { 0 };
        let code = self.nearest(value.abs());
        let is_nan =
            value.is_nan() || !self.has_sign && (value < 0.0 || value == 0.0 && self.mantissa_bits == 0);
        let is_finite = !is_nan && code <= self.largest();
        (match self.specials {
            Specials::NanForNegativeZero if !is_finite => self.magnitudes(),
            Specials::NanForNegativeZero if code == 0 => 0,
            _ if is_finite => sign | code,
            Specials::Ieee if is_nan => sign | (self.largest() + 1 + (1 << (self.mantissa_bits - 1))),
            Specials::None if is_nan => sign ^ self.magnitudes(),
            Specials::None => sign | self.largest(),
            _ => sign | (self.largest() + 1),
        }) as u8
    }

    /// Whether the value is out of range, and the format has no code to say so.
    pub(super) fn saturates_at(self, value: f64) -> bool {
        self.specials == Specials::None && self.nearest(value.abs()) > self.largest()
    }
}

/// An element of the type that has this number, in the low bits of a byte.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Small<const NUMBER: i32>(u8);

impl<const NUMBER: i32> Small<NUMBER> {
    const TYPE: ElementType = ElementType::from_number(NUMBER).expect("the table has the number");
}

impl<const NUMBER: i32> Number for Small<NUMBER> {
    fn to_exact(self) -> Exact {
        let unused_bits = 8 - Self::TYPE.bits();
        match Self::TYPE.encoding() {
            Encoding::Mini(format) => Exact::Real(format.decode(self.0)),
            Encoding::Signed(_) => {
                Exact::Signed(((self.0 << unused_bits).cast_signed() >> unused_bits).into())
            }
            _ => Exact::Unsigned(self.0.into()),
        }
    }

    /// An integer keeps its low bits, and a float saturates into an integer.
    fn from_exact(value: Exact) -> Self {
        let mask = (1 << Self::TYPE.bits()) - 1;
        let whole = i64::from_exact(value);
        Self(match (Self::TYPE.encoding(), value) {
            (Encoding::Mini(format), _) => format.encode(f64::from_exact(value)),
            (_, Exact::Signed(_) | Exact::Unsigned(_)) => (whole & mask) as u8,
            (Encoding::Signed(_), _) => (whole.clamp(-1 - mask / 2, mask / 2) & mask) as u8,
            _ => whole.clamp(0, mask) as u8,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_of(element_type: ElementType) -> Option<Minifloat> {
        if let Encoding::Mini(format) = element_type.encoding() { Some(format) } else { None }
    }

    fn rounded(element_type: ElementType, value: f64) -> f64 {
        let format = format_of(element_type).unwrap();
        format.decode(format.encode(value))
    }

    #[test]
    fn e5m2_is_the_upper_byte_of_f16() {
        for code in 0..=255u8 {
            let ours = format_of(ElementType::F8E5M2).unwrap().decode(code);
            let expected = half::f16::from_bits(u16::from(code) << 8).to_f64();
            assert!(ours.to_bits() == expected.to_bits() || ours.is_nan() && expected.is_nan(), "{code:#x}");
        }
    }

    #[test]
    fn every_code_survives_a_round_trip_and_ties_go_to_even() {
        for format in ElementType::ALL.into_iter().filter_map(format_of) {
            for code in 0..=format.largest() as u8 {
                let value = format.decode(code);
                assert_eq!(format.encode(value), code);
                if code > 0 && format.has_sign {
                    assert_eq!(format.encode(-value), code | format.magnitudes() as u8);
                    assert_eq!(format.encode((format.decode(code - 1) + value) / 2.0), code & !1);
                }
            }
        }
    }

    #[test]
    fn the_ends_of_the_range_are_xlas() {
        use ElementType::*;
        assert_eq!(rounded(F8E4M3Fn, 1.0 / 512.0), 1.0 / 512.0);
        assert_eq!(rounded(F8E4M3Fn, 464.0), 448.0);
        assert!(rounded(F8E4M3Fn, 465.0).is_nan());
        assert_eq!(rounded(F8E5M2, 61439.0), 57344.0);
        assert_eq!(rounded(F8E5M2, 61440.0), f64::INFINITY);
        assert_eq!(rounded(F8E4M3Fnuz, -1e-9).to_bits(), 0);
        assert_eq!(rounded(F4E2M1Fn, f64::NEG_INFINITY), -6.0);
        assert_eq!(rounded(F8E8M0Fnu, 1e-40), 2f64.powi(-127));
        assert!(rounded(F8E8M0Fnu, 0.0).is_nan());
    }
}
