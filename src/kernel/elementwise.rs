//! Element-wise arithmetic and conversion, with XLA's results in the corners.

use std::fmt;

use bytemuck::{cast_slice, cast_slice_mut};

use super::arithmetic::{
    Add, And, Arithmetic, Divide, Maximum, Minimum, Multiply, Operator, Or, Ordered, Remainder, Stored,
    Subtract, Xor, instantiate,
};
use super::vectorized;
use crate::error::{Result, error};
use crate::tensor::{ElementType, Number, with_number};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Minimum,
    Maximum,
    And,
    Or,
    Xor,
}

/// Takes two operands and the output. An operand of one element applies to every element of the other.
pub(crate) type BinaryKernel = fn(&[u8], &[u8], &mut [u8]);

impl Binary {
    pub(crate) fn kernel(self, element_type: ElementType) -> Result<BinaryKernel> {
        macro_rules! over {
            ($family:ident, $operator:ty) => {
                instantiate!($family element_type, T => binary::<T, $operator>, BinaryKernel)
            };
        }
        let kernel = match (self, element_type) {
            (Self::Or, _) | (Self::Add | Self::Maximum, ElementType::Pred) => over!(bitwise, Or),
            (Self::And, _) | (Self::Multiply | Self::Minimum, ElementType::Pred) => over!(bitwise, And),
            (Self::Xor, _) => over!(bitwise, Xor),
            (Self::Add, _) => over!(numeric, Add),
            (Self::Subtract, _) => over!(numeric, Subtract),
            (Self::Multiply, _) => over!(numeric, Multiply),
            (Self::Divide, _) => over!(numeric, Divide),
            (Self::Remainder, _) => over!(ordered, Remainder),
            (Self::Minimum, _) => over!(ordered, Minimum),
            (Self::Maximum, _) => over!(ordered, Maximum),
        };
        kernel.ok_or_else(|| error!(InvalidArgument, "{self} is not defined for {element_type}"))
    }
}

fn binary<T: Stored, O: Operator<T::Wide>>(left: &[u8], right: &[u8], output: &mut [u8]) {
    let (left, right, output): (&[T], &[T], &mut [T]) =
        (cast_slice(left), cast_slice(right), cast_slice_mut(output));
    vectorized(
        #[inline(always)]
        || {
            let apply = |left: T, right: T| T::narrow(O::apply(left.widen(), right.widen()).canonical());
            match (left, right) {
                (&[left], _) => {
                    output.iter_mut().zip(right).for_each(|(result, &right)| *result = apply(left, right))
                }
                (_, &[right]) => {
                    output.iter_mut().zip(left).for_each(|(result, &left)| *result = apply(left, right))
                }
                _ => {
                    for ((result, &left), &right) in output.iter_mut().zip(left).zip(right) {
                        *result = apply(left, right);
                    }
                }
            }
        },
    );
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unary {
    Negate,
    Abs,
    Not,
}

pub(crate) type UnaryKernel = fn(&[u8], &mut [u8]);

impl Unary {
    pub(crate) fn kernel(self, element_type: ElementType) -> Result<UnaryKernel> {
        let kernel: Option<UnaryKernel> = match (self, element_type) {
            (Self::Not, ElementType::Pred) => Some(|input, output| map(input, output, |value: u8| value ^ 1)),
            (Self::Not, _) if element_type.is_integer() => {
                Some(|input, output| map(input, output, |byte: u8| !byte))
            }
            (Self::Not, _) => None,
            (Self::Negate, _) => instantiate!(numeric element_type, T => negate::<T>, UnaryKernel),
            (Self::Abs, _) => instantiate!(ordered element_type, T => absolute::<T>, UnaryKernel),
        };
        kernel.ok_or_else(|| error!(InvalidArgument, "{self} is not defined for {element_type}"))
    }
}

fn negate<T: Stored>(input: &[u8], output: &mut [u8]) {
    map(input, output, |value: T| T::narrow(value.widen().negate()));
}

fn absolute<T: Stored<Wide: Ordered>>(input: &[u8], output: &mut [u8]) {
    map(input, output, |value: T| T::narrow(value.widen().absolute()));
}

pub(crate) fn convert(from: ElementType, to: ElementType) -> UnaryKernel {
    fn kernel<From: Number, To: Number>(input: &[u8], output: &mut [u8]) {
        map(input, output, |value: From| To::from_exact(value.to_exact()));
    }
    with_number!(from, From => with_number!(to, To => kernel::<From, To>))
}

#[inline(always)]
fn map<From: bytemuck::Pod, To: bytemuck::Pod>(input: &[u8], output: &mut [u8], apply: impl Fn(From) -> To) {
    for (result, &value) in cast_slice_mut(output).iter_mut().zip(cast_slice(input)) {
        *result = apply(value);
    }
}

impl fmt::Display for Binary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Unary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;
    use num_complex::Complex32;

    use super::*;
    use crate::tensor::{Element, bytes_of, with_bytes_mut};

    fn apply<T: Element>(op: Binary, left: &[T], right: &[T]) -> Vec<T> {
        let mut output = vec![left[0]; left.len().max(right.len())];
        with_bytes_mut(&mut output, |output| {
            op.kernel(T::TYPE).unwrap()(bytes_of(left), bytes_of(right), output)
        });
        output
    }

    #[test]
    fn integer_division_never_traps() {
        assert_eq!(apply(Binary::Divide, &[7, i32::MIN, -7], &[0, -1, 2]), [-1, i32::MIN, -3]);
        assert_eq!(apply(Binary::Remainder, &[7, i32::MIN, -7], &[0, -1, 2]), [7, 0, -1]);
        assert_eq!(apply(Binary::Divide, &[7u8], &[0]), [255]);
    }

    #[test]
    fn a_scalar_applies_on_either_side() {
        assert_eq!(apply(Binary::Subtract, &[10.0], &[1.0, 2.0]), [9.0, 8.0]);
        assert_eq!(apply(Binary::Subtract, &[1.0, 2.0], &[10.0]), [-9.0, -8.0]);
    }

    #[test]
    fn booleans_halves_and_complex_numbers_follow_xla() {
        assert_eq!(apply(Binary::Add, &[true, false], &[true, false]), [true, false]);
        assert!(Binary::Subtract.kernel(ElementType::Pred).is_err());
        assert_eq!(
            apply(Binary::Add, &[bf16::from_f32(256.0)], &[bf16::from_f32(3.0)]),
            [bf16::from_f32(260.0)]
        );
        let huge = Complex32::new(1e30, 2e30);
        assert_eq!(apply(Binary::Divide, &[huge], &[huge]), [Complex32::new(1.0, 0.0)]);
    }

    #[test]
    fn unary_ops_wrap_and_keep_booleans_in_range() {
        let apply = |op: Unary, element_type, input: [u8; 2]| {
            let mut output = [0; 2];
            op.kernel(element_type).unwrap()(&input, &mut output);
            output
        };
        assert_eq!(apply(Unary::Abs, ElementType::S8, [0x80, 0xff]), [0x80, 1]);
        assert_eq!(apply(Unary::Negate, ElementType::U8, [1, 0]), [255, 0]);
        assert_eq!(apply(Unary::Not, ElementType::Pred, [1, 0]), [0, 1]);
    }
}
