//! The element-wise ops, and their names.

use std::fmt;

use crate::collective::reduce::Reduction;
use crate::tensor::{ElementType, Exact};

/// Defines an enum of ops from each variant and its name.
macro_rules! named {
    ($(#[$doc:meta])* $family:ident: $($variant:ident $name:literal),*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum $family {
            $($variant),*
        }

        impl $family {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            /// The op's field in `graph.proto`. XLA's opcode has hyphens for the underscores.
            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name),*
                }
            }
        }

        impl fmt::Display for $family {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.name())
            }
        }
    };
}

named!(
    /// An element-wise op with two operands.
    Binary: Add "add", Subtract "subtract", Multiply "multiply", Divide "divide", Remainder "remainder",
    Minimum "minimum", Maximum "maximum", And "and", Or "or", Xor "xor", Power "power", Atan2 "atan2",
    ShiftLeft "shift_left", ShiftRightArithmetic "shift_right_arithmetic",
    ShiftRightLogical "shift_right_logical", Mulhi "mulhi", Complex "complex"
);

named!(
    /// An element-wise op with one operand.
    Unary: Negate "negate", Abs "abs", Not "not", Sign "sign", Floor "floor", Ceil "ceil",
    RoundNearestAfz "round_nearest_afz", RoundNearestEven "round_nearest_even", Sqrt "sqrt", Rsqrt "rsqrt",
    Cbrt "cbrt", Exponential "exponential", ExponentialMinusOne "exponential_minus_one", Log "log",
    LogPlusOne "log_plus_one", Logistic "logistic", Sine "sine", Cosine "cosine", Tan "tan", Asin "asin",
    Acos "acos", Sinh "sinh", Cosh "cosh", Tanh "tanh", Asinh "asinh", Acosh "acosh", Atanh "atanh",
    Erf "erf", IsFinite "is_finite", Popcnt "popcnt", CountLeadingZeros "count_leading_zeros", Real "real",
    Imag "imag", Exp2 "exp2", Log2 "log2", Lgamma "lgamma", Digamma "digamma"
);

impl Binary {
    /// The op that computes this one for an element type. It differs only for booleans, whose arithmetic is bitwise.
    pub(crate) fn for_type(self, element_type: ElementType) -> Self {
        let is_boolean = element_type == ElementType::Pred;
        if is_boolean && matches!(self, Self::Add | Self::Maximum) {
            Self::Or
        } else if is_boolean && matches!(self, Self::Multiply | Self::Minimum) {
            Self::And
        } else {
            self
        }
    }

    /// The value that leaves every other unchanged, if the op is associative. Conversion saturates, so the infinities
    /// serve for integers too.
    pub(crate) fn identity(self, element_type: ElementType) -> Exact {
        match self.for_type(element_type) {
            Self::Multiply => Exact::Signed(1),
            Self::And if element_type == ElementType::Pred => Exact::Signed(1),
            Self::And => Exact::Signed(-1),
            Self::Minimum => Exact::Real(f64::INFINITY),
            Self::Maximum => Exact::Real(f64::NEG_INFINITY),
            _ => Exact::Complex(-0.0, -0.0),
        }
    }

    /// The reduction that folds with this op, if the op is associative and commutative.
    pub(crate) fn reduction(self) -> Option<Reduction> {
        Some(match self {
            Self::Add => Reduction::Sum,
            Self::Multiply => Reduction::Product,
            Self::Minimum => Reduction::Min,
            Self::Maximum => Reduction::Max,
            Self::And => Reduction::And,
            Self::Or => Reduction::Or,
            Self::Xor => Reduction::Xor,
            Self::Subtract
            | Self::Divide
            | Self::Remainder
            | Self::Power
            | Self::Atan2
            | Self::ShiftLeft
            | Self::ShiftRightArithmetic
            | Self::ShiftRightLogical
            | Self::Mulhi
            | Self::Complex => return None,
        })
    }
}

/// How one value must relate to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Comparison {
    /// Equal.
    Eq,
    /// Not equal.
    Ne,
    /// Less.
    Lt,
    /// Less or equal.
    Le,
    /// Greater.
    Gt,
    /// Greater or equal.
    Ge,
}
