//! Lowers the ops on the narrowest types that depend on their bits, so that a wider type would give another result.

use super::Emitter;
use crate::error::{Result, require};
use crate::program::compile::body::Array;
use crate::program::graph::{Binary, Unary};
use crate::program::kernel::elementwise::Operation;
use crate::tensor::ElementType::{self, S8, U8};
use crate::tensor::small::Minifloat;

impl Emitter {
    /// Returns `None` unless the inputs are integers of under 8 bits, and the op depends on their width.
    pub(super) fn on_bits_of_narrow_integers(
        &mut self,
        operation: Operation,
        inputs: &[&Array],
    ) -> Result<Option<Array>> {
        let element_type = inputs[0].element_type();
        if !element_type.widened().is_integer() {
            return Ok(None);
        }
        let bits = i64::from(element_type.bits());
        // The unused bits of each byte are 0.
        let unsigned = |position: usize| inputs[position].retyped(U8);
        let result = match operation {
            Operation::Unary(Unary::Popcnt) => self.unary(Unary::Popcnt, &unsigned(0)?)?,
            Operation::Unary(Unary::CountLeadingZeros) => {
                let of_byte = self.unary(Unary::CountLeadingZeros, &unsigned(0)?)?;
                self.with_integer(Binary::Subtract, &of_byte, 8 - bits)?
            }
            Operation::Binary(op @ (Binary::ShiftLeft | Binary::ShiftRightLogical)) => {
                self.binary(op, &unsigned(0)?, &unsigned(1)?)?
            }
            Operation::Binary(op @ Binary::ShiftRightArithmetic) => {
                let at_the_top = self.with_integer(Binary::ShiftLeft, &unsigned(0)?, 8 - bits)?;
                let distance = self.with_integer(Binary::Add, &unsigned(1)?, 8 - bits)?;
                self.binary(op, &at_the_top, &distance)?
            }
            Operation::Binary(Binary::Mulhi) => {
                let (left, right) = (self.convert(inputs[0], S8)?, self.convert(inputs[1], S8)?);
                let product = self.binary(Binary::Multiply, &left, &right)?;
                self.with_integer(Binary::ShiftRightLogical, &product, bits)?
            }
            _ => return Ok(None),
        };
        self.convert(&result, element_type).map(Some)
    }

    /// A bitcast between types of different widths, of which one has under 8 bits. The first part is the lowest bits.
    pub(super) fn bitcast_within_bytes(&mut self, input: &Array, to: ElementType) -> Result<Array> {
        let from = input.element_type();
        let (narrow_bits, wide_bits) = (from.bits().min(to.bits()), from.bits().max(to.bits()));
        let parts = (wide_bits / narrow_bits) as usize;
        // Each element of the wide type is one byte, or several.
        let parts_per_byte = (wide_bits.min(8) / narrow_bits) as usize;
        let byte_count = parts / parts_per_byte;
        let shift = |part: usize| part as i64 * i64::from(narrow_bits);
        if from.bits() > to.bits() {
            let bytes = if from.size() == 1 { input.retyped(U8)? } else { self.bitcast(input, U8)? };
            let bytes = self.reshape(&bytes, &[bytes.view.count(), 1])?;
            let mut columns = Vec::new();
            for part in 0..parts_per_byte {
                let shifted = self.with_integer(Binary::ShiftRightLogical, &bytes, shift(part))?;
                columns.push(self.with_integer(Binary::And, &shifted, (1 << narrow_bits) - 1)?);
            }
            let all = self.concatenate(&columns, 1)?;
            return self.reshape(&all, &[input.dimensions(), &[parts]].concat())?.retyped(to);
        }
        let mut dimensions = input.dimensions().to_vec();
        require!(
            dimensions.pop() == Some(parts),
            "to become {to}, {} must end in a dimension of {parts}",
            input.shape
        );
        let columns =
            self.reshape(&input.retyped(U8)?, &[input.view.count() / parts_per_byte, parts_per_byte])?;
        let mut bytes = columns.at(1, 0)?;
        for part in 1..parts_per_byte {
            let shifted = self.with_integer(Binary::ShiftLeft, &columns.at(1, part)?, shift(part))?;
            bytes = self.binary(Binary::Or, &bytes, &shifted)?;
        }
        if byte_count == 1 {
            return self.reshape(&bytes, &dimensions)?.retyped(to);
        }
        let bytes = self.reshape(&bytes, &[&dimensions[..], &[byte_count]].concat())?;
        self.bitcast(&bytes, to)
    }

    /// Rounds in `f32`, which holds every such float as a normal number. The format's own subnormals stay, unless the
    /// exponent is narrowed.
    pub(super) fn reduce_precision_of_minifloats(
        &mut self,
        input: &Array,
        format: Minifloat,
        exponent_bits: usize,
        mantissa_bits: usize,
    ) -> Result<Array> {
        let wide = self.convert(input, ElementType::F32)?;
        let exponent_bits = if exponent_bits < format.exponent_bits as usize { exponent_bits } else { 8 };
        let rounded = self.reduce_precision(&wide, exponent_bits, mantissa_bits)?;
        self.convert(&rounded, input.element_type())
    }
}
