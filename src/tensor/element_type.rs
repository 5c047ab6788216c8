//! The table of element types. A new integer or float of at most 8 bits needs only its row, and its number in
//! `tensor.proto`.

use std::fmt;

use super::small::{Minifloat, Specials};

/// How the bits of an element are read.
#[derive(Clone, Copy)]
pub(crate) enum Encoding {
    Boolean,
    /// An integer of this many bits, in two's complement.
    Signed(u32),
    Unsigned(u32),
    /// An IEEE float of at least 16 bits, with this many bits of exponent and of mantissa.
    Float(u32, u32),
    Mini(Minifloat),
    /// Two floats, of this many bits together.
    Complex(u32),
}

const fn minifloat(exponent_bits: u32, mantissa_bits: u32, bias: i32, specials: Specials) -> Encoding {
    Encoding::Mini(Minifloat { has_sign: true, exponent_bits, mantissa_bits, bias, specials })
}

/// A float of 8 bits with no sign and no infinity.
const fn magnitude(exponent_bits: u32, bias: i32) -> Encoding {
    let mantissa_bits = 8 - exponent_bits;
    Encoding::Mini(Minifloat { has_sign: false, exponent_bits, mantissa_bits, bias, specials: Specials::Nan })
}

/// Defines [`ElementType`] and `with_number!` from the table below. `$d` is a dollar sign, for the inner macro.
macro_rules! element_types {
    ($d:tt $($(#[$doc:meta])* $variant:ident = $number:literal, $name:literal, $numpy:literal, $encoding:expr $(, $rust:ty)?;)*) => {
        /// The type of a tensor's elements. Each has the number that XLA's `PrimitiveType` gives it.
        ///
        /// A type of under 8 bits lies in the low bits of a byte. Collectives move those and the 8-bit floats, but do not
        /// reduce them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ElementType {
            $($(#[$doc])* $variant = $number,)*
        }

        impl ElementType {
            pub(crate) const ALL: [Self; [$($number),*].len()] = [$(Self::$variant),*];

            /// Its name in XLA.
            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// For language bindings. The name of its dtype, in NumPy or else in `ml_dtypes`.
            #[doc(hidden)]
            pub fn numpy_name(self) -> &'static str {
                match self {
                    $(Self::$variant => $numpy,)*
                }
            }

            /// The type with this number in XLA's `PrimitiveType`.
            #[doc(hidden)]
            pub const fn from_number(number: i32) -> Option<Self> {
                match number {
                    $($number => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// For language bindings. The type whose dtype has this name.
            #[doc(hidden)]
            pub fn from_numpy_name(name: &str) -> Option<Self> {
                Self::ALL.into_iter().find(|element_type| element_type.numpy_name() == name)
            }

            #[inline]
            pub(crate) const fn encoding(self) -> Encoding {
                use Encoding::*;
                match self {
                    $(Self::$variant => const { $encoding },)*
                }
            }

            /// The bytes that one element takes.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => const { Self::$variant.bits().div_ceil(8) as usize },)*
                }
            }
        }

        /// Evaluates an expression with `$alias` naming the [`Number`](super::Number) that stores an element type.
        macro_rules! with_number {
            ($d element_type:expr, $d alias:ident => $d body:expr) => {
                match $d element_type {
                    $($crate::tensor::ElementType::$variant => {
                        type $d alias = $crate::tensor::number_type!($number $(, $rust)?);
                        $d body
                    })*
                }
            };
        }

        pub(crate) use with_number;
    };
}

/// The Rust type of a row, which is [`Small`](super::small::Small) unless the row names another.
macro_rules! number_type {
    ($number:literal) => { $crate::tensor::small::Small<$number> };
    ($number:literal, $rust:ty) => { $rust };
}

pub(crate) use number_type;

// The columns are XLA's number, XLA's name, NumPy's name, the encoding and the Rust type.
element_types! { $
    /// A boolean, stored as a byte that is 0 or 1.
    Pred = 1, "pred", "bool", Boolean, crate::tensor::number::Pred;
    /// `i8`.
    S8 = 2, "s8", "int8", Signed(8), i8;
    /// `i16`.
    S16 = 3, "s16", "int16", Signed(16), i16;
    /// `i32`.
    S32 = 4, "s32", "int32", Signed(32), i32;
    /// `i64`.
    S64 = 5, "s64", "int64", Signed(64), i64;
    /// `u8`.
    U8 = 6, "u8", "uint8", Unsigned(8), u8;
    /// `u16`.
    U16 = 7, "u16", "uint16", Unsigned(16), u16;
    /// `u32`.
    U32 = 8, "u32", "uint32", Unsigned(32), u32;
    /// `u64`.
    U64 = 9, "u64", "uint64", Unsigned(64), u64;
    /// IEEE half precision.
    F16 = 10, "f16", "float16", Float(5, 10), half::f16;
    /// The upper half of an `f32`.
    Bf16 = 16, "bf16", "bfloat16", Float(8, 7), half::bf16;
    /// `f32`.
    F32 = 11, "f32", "float32", Float(8, 23), f32;
    /// `f64`.
    F64 = 12, "f64", "float64", Float(11, 52), f64;
    /// A complex number of two `f32`.
    C64 = 15, "c64", "complex64", Complex(64), num_complex::Complex32;
    /// A complex number of two `f64`.
    C128 = 18, "c128", "complex128", Complex(128), num_complex::Complex64;
    /// An 8-bit float with five exponent bits.
    F8E5M2 = 19, "f8e5m2", "float8_e5m2", minifloat(5, 2, 15, Specials::Ieee);
    /// An 8-bit float with four exponent bits and no infinity.
    F8E4M3Fn = 20, "f8e4m3fn", "float8_e4m3fn", minifloat(4, 3, 7, Specials::Nan);
    /// An 8-bit float with four exponent bits.
    F8E4M3 = 28, "f8e4m3", "float8_e4m3", minifloat(4, 3, 7, Specials::Ieee);
    /// An 8-bit float with three exponent bits.
    F8E3M4 = 29, "f8e3m4", "float8_e3m4", minifloat(3, 4, 3, Specials::Ieee);
    /// An 8-bit float with five exponent bits, no infinity and no -0.
    F8E5M2Fnuz = 24, "f8e5m2fnuz", "float8_e5m2fnuz", minifloat(5, 2, 16, Specials::NanForNegativeZero);
    /// An 8-bit float with four exponent bits, no infinity and no -0.
    F8E4M3Fnuz = 25, "f8e4m3fnuz", "float8_e4m3fnuz", minifloat(4, 3, 8, Specials::NanForNegativeZero);
    /// The same with an exponent bias of 11.
    F8E4M3B11Fnuz = 23, "f8e4m3b11fnuz", "float8_e4m3b11fnuz", minifloat(4, 3, 11, Specials::NanForNegativeZero);
    /// An 8-bit float with five exponent bits, no sign and no infinity.
    F8E5M3Fnu = 37, "f8e5m3fnu", "float8_e5m3fnu", magnitude(5, 15);
    /// A power of two in 8 bits, with no sign, no zero and no infinity.
    F8E8M0Fnu = 33, "f8e8m0fnu", "float8_e8m0fnu", magnitude(8, 127);
    /// A 4-bit float with two exponent bits, no infinity and no NaN.
    F4E2M1Fn = 32, "f4e2m1fn", "float4_e2m1fn", minifloat(2, 1, 1, Specials::None);
    /// A signed 4-bit integer.
    S4 = 21, "s4", "int4", Signed(4);
    /// An unsigned 4-bit integer.
    U4 = 22, "u4", "uint4", Unsigned(4);
    /// A signed 2-bit integer.
    S2 = 26, "s2", "int2", Signed(2);
    /// An unsigned 2-bit integer.
    U2 = 27, "u2", "uint2", Unsigned(2);
}

impl ElementType {
    /// The bits that one element uses. A boolean counts as a byte.
    #[doc(hidden)]
    #[inline]
    pub const fn bits(self) -> u32 {
        match self.encoding() {
            Encoding::Boolean => 8,
            Encoding::Signed(bits) | Encoding::Unsigned(bits) | Encoding::Complex(bits) => bits,
            Encoding::Float(exponent_bits, mantissa_bits) => 1 + exponent_bits + mantissa_bits,
            Encoding::Mini(format) => format.has_sign as u32 + format.exponent_bits + format.mantissa_bits,
        }
    }

    /// For language bindings. The type with this name in XLA, such as `f32`.
    #[doc(hidden)]
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|element_type| element_type.name() == name)
    }

    /// Whether it is an integer of at least 8 bits.
    pub(crate) fn is_integer(self) -> bool {
        matches!(self.encoding(), Encoding::Signed(8..) | Encoding::Unsigned(8..))
    }

    /// The type in which its arithmetic is done: `f32` for the narrower floats, a byte for the narrower integers, and
    /// else itself.
    pub(crate) fn widened(self) -> Self {
        match self.encoding() {
            Encoding::Float(_, ..23) | Encoding::Mini(_) => Self::F32,
            Encoding::Signed(..8) => Self::S8,
            Encoding::Unsigned(..8) => Self::U8,
            _ => self,
        }
    }

    /// Whether it is a real floating-point type of at least 16 bits.
    pub(crate) fn is_float(self) -> bool {
        matches!(self.encoding(), Encoding::Float(..))
    }

    pub(crate) fn is_complex(self) -> bool {
        matches!(self.encoding(), Encoding::Complex(_))
    }

    /// The type of a complex number's parts. Any other type stays as it is.
    #[cfg(feature = "program")]
    pub(crate) fn real(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            _ => self,
        }
    }

    /// The complex type whose parts are `f64` for `f64` and `c128`, and else `f32`.
    #[cfg(feature = "program")]
    pub(crate) fn complex(self) -> Self {
        if self.real() == Self::F64 { Self::C128 } else { Self::C64 }
    }

    /// Whether converting this number to the type gives a finite value in place of one that it cannot hold.
    pub(crate) fn saturates_at(self, value: f64) -> bool {
        matches!(self.encoding(), Encoding::Mini(format) if format.saturates_at(value))
    }
}

/// XLA's spelling, such as `f32` or `pred`.
impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
