//! Element-wise arithmetic and conversion, with XLA's results in the corner cases.
//!
//! Floats of fewer than 32 bits and integers of fewer than 8 have kernels only for conversion, selection and `fma`. For
//! any other op, the compiler converts them to a wider type and back.

mod binary;
mod compare;
mod convert;
mod fma;
mod gamma;
mod loops;
mod transcendental;
mod unary;

use std::fmt;

pub(crate) use self::convert::kernel as conversion;
pub(crate) use self::loops::Kernel;
use crate::program::graph::{Binary, Comparison, Unary};
use crate::tensor::ElementType;

/// What an element-wise step computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operation {
    Unary(Unary),
    Binary(Binary),
    Compare(Comparison),
    Convert(ElementType),
    /// Takes the value for true, the value for false, and the boolean.
    Select,
    /// The product of the first two operands plus the third, rounded once.
    Fma,
    /// The first operand xor the second, rotated left by the third, which is a constant. The optimiser makes this of four
    /// ops. It is most of the work in JAX's random numbers.
    XorRotated,
}

impl Operation {
    /// The kernel for a first operand of this type, and the type of its result. It is `None` if the op is not defined
    /// for the type.
    pub(crate) fn kernel(self, operand: ElementType) -> Option<(Kernel, ElementType)> {
        match self {
            Self::Unary(op) => unary::kernel(op, operand),
            Self::Binary(op) => binary::kernel(op, operand),
            Self::Compare(direction) => Some((compare::kernel(direction, operand)?, ElementType::Pred)),
            Self::Convert(to) => Some((convert::kernel(operand, to), to)),
            Self::Select => Some((compare::select_kernel(operand), operand)),
            Self::Fma => Some((fma::kernel(operand)?, operand)),
            Self::XorRotated => (operand.size() == 4).then_some((binary::xor_rotated, operand)),
        }
    }
}

/// How an error names the op.
impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unary(op) => op.fmt(f),
            Self::Binary(op) => op.fmt(f),
            Self::Compare(_) => f.write_str("an ordering"),
            Self::Convert(_) => f.write_str("convert"),
            Self::Select => f.write_str("select"),
            Self::Fma => f.write_str("fma"),
            Self::XorRotated => f.write_str("xor"),
        }
    }
}

#[cfg(test)]
mod tests {
    use num_complex::Complex32;

    use super::*;
    use crate::tensor::{Element, bytes_of, with_bytes_mut};

    fn apply<T: Element>(op: Binary, left: &[T], right: &[T]) -> Vec<T> {
        let (mut output, (kernel, _)) = (left.to_vec(), Operation::Binary(op).kernel(T::TYPE).unwrap());
        with_bytes_mut(&mut output, |output| kernel([bytes_of(left), bytes_of(right), &[]], output));
        output
    }

    #[test]
    fn integer_division_never_traps() {
        assert_eq!(apply(Binary::Divide, &[7, i32::MIN, -7], &[0, -1, 2]), [-1, i32::MIN, -3]);
        assert_eq!(apply(Binary::Remainder, &[7, i32::MIN, -7], &[0, -1, 2]), [7, 0, -1]);
        assert_eq!(apply(Binary::Divide, &[7u8], &[0]), [255]);
    }

    #[test]
    fn integer_powers_shifts_and_high_products_have_no_undefined_corners() {
        assert_eq!(
            apply(Binary::Power, &[3, 1, -1, -1, 2, 0, 2], &[4, -5, -3, -2, -1, 0, 40]),
            [81, 1, -1, 1, 0, 1, 0]
        );
        assert_eq!(apply(Binary::ShiftLeft, &[1i64, 1, 1], &[63, 1 << 32, -1]), [i64::MIN, 0, 0]);
        assert_eq!(
            apply(Binary::ShiftRightArithmetic, &[0x80u8, 0x80, 0x40], &[1, 200, 200]),
            [0xc0, 0xff, 0]
        );
        assert_eq!(apply(Binary::ShiftRightLogical, &[-2i8, -2], &[1, 8]), [127, 0]);
        assert_eq!(apply(Binary::Mulhi, &[u64::MAX], &[u64::MAX]), [u64::MAX - 1]);
        assert_eq!(apply(Binary::Mulhi, &[-128i8], &[3]), [-2]);
    }

    #[test]
    fn booleans_and_complex_numbers_follow_xla() {
        assert_eq!(apply(Binary::Add, &[true, false], &[true, false]), [true, false]);
        assert!(Operation::Binary(Binary::Subtract).kernel(ElementType::Pred).is_none());
        let huge = Complex32::new(1e30, 2e30);
        assert_eq!(apply(Binary::Divide, &[huge], &[huge]), [Complex32::new(1.0, 0.0)]);
    }

    #[test]
    fn comparisons_respect_signs_and_nan() {
        fn compare<T: Element>(direction: Comparison, left: [T; 3], right: [T; 3]) -> [u8; 3] {
            let mut output = [0; 3];
            let (kernel, _) = Operation::Compare(direction).kernel(T::TYPE).unwrap();
            kernel([bytes_of(&left), bytes_of(&right), &[]], &mut output);
            output
        }
        for (direction, of_integers, of_floats) in [
            (Comparison::Eq, [0, 1, 0], [0, 1, 0]),
            (Comparison::Ne, [1, 0, 1], [1, 0, 1]),
            (Comparison::Lt, [1, 0, 0], [0, 0, 0]),
            (Comparison::Le, [1, 1, 0], [0, 1, 0]),
            (Comparison::Gt, [0, 0, 1], [0, 0, 1]),
            (Comparison::Ge, [0, 1, 1], [0, 1, 1]),
        ] {
            assert_eq!(compare(direction, [-1i16, 5, 1], [1, 5, -1]), of_integers);
            assert_eq!(compare(direction, [f32::NAN, -0.0, 1.0], [1.0, 0.0, -1.0]), of_floats);
        }
    }

    #[test]
    fn unary_ops_wrap_and_keep_booleans_in_range() {
        let apply = |op: Unary, element_type, input: [u8; 2]| {
            let mut output = [0; 2];
            Operation::Unary(op).kernel(element_type).unwrap().0([&input, &[], &[]], &mut output);
            output
        };
        assert_eq!(apply(Unary::Abs, ElementType::S8, [0x80, 0xff]), [0x80, 1]);
        assert_eq!(apply(Unary::Negate, ElementType::U8, [1, 0]), [255, 0]);
        assert_eq!(apply(Unary::Not, ElementType::Pred, [1, 0]), [0, 1]);
    }
}
