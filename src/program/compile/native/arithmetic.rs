//! The code of element-wise ops. The common ones become instructions, and any other a call of its kernel.

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32, F64, I8, I64};
use cranelift_codegen::ir::{InstBuilder, Type, Value};

use super::values::{KERNEL_AREA_BYTES, KernelCall, Translator, value_type};
use crate::program::graph::{Binary, Comparison, Unary};
use crate::program::kernel::elementwise::{Kernel, Operation};
use crate::tensor::{ElementType, Encoding};

/// How the instructions see an element type.
#[derive(Clone, Copy, PartialEq)]
enum NumberKind {
    Signed,
    /// Booleans too, which are 0 or 1.
    Unsigned,
    Float,
}

fn kind_of(element_type: ElementType) -> Option<NumberKind> {
    match element_type.encoding() {
        Encoding::Signed(8..) => Some(NumberKind::Signed),
        Encoding::Unsigned(8..) | Encoding::Boolean => Some(NumberKind::Unsigned),
        Encoding::Float(_, 23..) => Some(NumberKind::Float),
        _ => None,
    }
}

impl Translator<'_> {
    /// Applies an op to each element. The operands are equally long, and each comes with its type.
    pub(super) fn apply(
        &mut self,
        operation: Operation,
        kernel: Kernel,
        operands: &[(Vec<Value>, ElementType)],
        result: ElementType,
    ) -> Option<Vec<Value>> {
        self.check_size()?;
        let (firsts, element_type) = &operands[0];
        let with_instructions = (0..firsts.len()).map(|index| {
            let values = Vec::from_iter(operands.iter().map(|(values, _)| values[index]));
            self.instructions(operation, *element_type, &values)
        });
        with_instructions.collect::<Option<_>>().or_else(|| self.call_kernel(kernel, operands, result))
    }

    /// Passes the operands to the kernel on the stack, and reads its result from there.
    fn call_kernel(
        &mut self,
        kernel: Kernel,
        operands: &[(Vec<Value>, ElementType)],
        result: ElementType,
    ) -> Option<Vec<Value>> {
        let (signature, function, slot) = self.kernel_caller;
        let count = operands[0].0.len();
        let areas: [Value; 4] = std::array::from_fn(|area| {
            self.builder.ins().stack_addr(I64, slot, (area * KERNEL_AREA_BYTES) as i32)
        });
        let mut bytes = [0, 0, 0, count * result.size()];
        for (area, (values, element_type)) in operands.iter().enumerate() {
            bytes[area] = count * element_type.size();
            for (position, &value) in (0..).zip(values) {
                self.store(value, areas[area], position)?;
            }
        }
        let call = Box::new(KernelCall { kernel, bytes });
        let [function, address] = [function, std::ptr::from_ref(&*call).expose_provenance()]
            .map(|it| self.constant(I64, it as u64));
        self.referents.calls.push(call);
        self.builder.ins().call_indirect(signature, function, &[address, areas[0]]);
        let fits = bytes.iter().all(|&bytes| bytes <= KERNEL_AREA_BYTES);
        (0..count as isize).map(|position| self.load(result, areas[3], position).filter(|_| fits)).collect()
    }

    /// The op on one element. It is `None` if that takes the kernel.
    fn instructions(
        &mut self,
        operation: Operation,
        element_type: ElementType,
        values: &[Value],
    ) -> Option<Value> {
        if let (Operation::Select, &[on_true, on_false, choice]) = (operation, values) {
            let (on_true, on_false) = (self.settled(on_true), self.settled(on_false));
            return Some(self.builder.ins().select(choice, on_true, on_false));
        }
        let kind = kind_of(element_type)?;
        match (operation, values) {
            (Operation::Compare(direction), &[x, y]) => Some(self.compare(direction, kind, x, y)),
            (Operation::Convert(to), &[x]) => self.convert(x, kind, to),
            (Operation::Unary(op), &[x]) if kind == NumberKind::Float => self.float_unary(op, x),
            (Operation::Unary(Unary::Not), &[x]) if element_type == ElementType::Pred => {
                let one = self.constant(I8, 1);
                Some(self.builder.ins().bxor(x, one))
            }
            (Operation::Unary(op), &[x]) => self.integer_unary(op, kind, x),
            (Operation::Binary(op), &[x, y]) if kind == NumberKind::Float => self.float_binary(op, x, y),
            (Operation::Binary(op), &[x, y]) => self.integer_binary(op.for_type(element_type), kind, x, y),
            (Operation::Fma, &[x, y, addend]) => {
                let result = self.builder.ins().fma(x, y, addend);
                Some(self.unsettle(result))
            }
            (Operation::XorRotated, &[other, x, distance]) => {
                let rotated = self.builder.ins().rotl(x, distance);
                Some(self.builder.ins().bxor(other, rotated))
            }
            _ => None,
        }
    }

    fn unsettle(&mut self, value: Value) -> Value {
        self.unsettled.insert(value);
        value
    }

    fn compare(&mut self, direction: Comparison, kind: NumberKind, x: Value, y: Value) -> Value {
        let (of_floats, of_signed) = match direction {
            Comparison::Eq => (FloatCC::Equal, IntCC::Equal),
            Comparison::Ne => (FloatCC::NotEqual, IntCC::NotEqual),
            Comparison::Lt => (FloatCC::LessThan, IntCC::SignedLessThan),
            Comparison::Le => (FloatCC::LessThanOrEqual, IntCC::SignedLessThanOrEqual),
            Comparison::Gt => (FloatCC::GreaterThan, IntCC::SignedGreaterThan),
            Comparison::Ge => (FloatCC::GreaterThanOrEqual, IntCC::SignedGreaterThanOrEqual),
        };
        match kind {
            NumberKind::Float => self.builder.ins().fcmp(of_floats, x, y),
            NumberKind::Signed => self.builder.ins().icmp(of_signed, x, y),
            NumberKind::Unsigned => self.builder.ins().icmp(of_signed.unsigned(), x, y),
        }
    }

    /// An integer with more or fewer bits.
    fn resized(&mut self, x: Value, kind: NumberKind, to: Type) -> Value {
        match self.type_of(x).bits().cmp(&to.bits()) {
            std::cmp::Ordering::Equal => x,
            std::cmp::Ordering::Greater => self.builder.ins().ireduce(to, x),
            std::cmp::Ordering::Less if kind == NumberKind::Signed => self.builder.ins().sextend(to, x),
            std::cmp::Ordering::Less => self.builder.ins().uextend(to, x),
        }
    }

    fn convert(&mut self, x: Value, kind: NumberKind, to: ElementType) -> Option<Value> {
        let (from_type, to_type) = (self.type_of(x), value_type(to)?);
        if to == ElementType::Pred {
            let zero = self.constant(from_type, 0);
            return Some(self.compare(Comparison::Ne, kind, x, zero));
        }
        Some(match (kind, kind_of(to)?) {
            (NumberKind::Float, NumberKind::Float) => {
                let converted = match to_type {
                    F64 => self.builder.ins().fpromote(F64, x),
                    _ => self.builder.ins().fdemote(F32, x),
                };
                if self.unsettled.contains(&x) { self.unsettle(converted) } else { converted }
            }
            (NumberKind::Float, _) if to_type.bits() < 32 => return None,
            (NumberKind::Float, NumberKind::Signed) => self.builder.ins().fcvt_to_sint_sat(to_type, x),
            (NumberKind::Float, NumberKind::Unsigned) => self.builder.ins().fcvt_to_uint_sat(to_type, x),
            (NumberKind::Unsigned, NumberKind::Float) if from_type == I64 => {
                self.builder.ins().fcvt_from_uint(to_type, x)
            }
            (_, NumberKind::Float) => {
                let wide = self.resized(x, kind, I64);
                self.builder.ins().fcvt_from_sint(to_type, wide)
            }
            _ => self.resized(x, kind, to_type),
        })
    }

    fn float_unary(&mut self, op: Unary, x: Value) -> Option<Value> {
        if let Unary::Sqrt | Unary::Rsqrt = op {
            let root = self.builder.ins().sqrt(x);
            let one = self.constant(
                self.type_of(x),
                if self.type_of(x) == F32 { 1f32.to_bits().into() } else { 1f64.to_bits() },
            );
            let result = if op == Unary::Sqrt { root } else { self.builder.ins().fdiv(one, root) };
            return Some(self.unsettle(result));
        }
        // The others keep a NaN's bits.
        let x = self.settled(x);
        Some(match op {
            Unary::Negate => self.builder.ins().fneg(x),
            Unary::Abs => self.builder.ins().fabs(x),
            Unary::Floor => self.builder.ins().floor(x),
            Unary::Ceil => self.builder.ins().ceil(x),
            Unary::RoundNearestEven => self.builder.ins().nearest(x),
            _ => return None,
        })
    }

    fn float_binary(&mut self, op: Binary, x: Value, y: Value) -> Option<Value> {
        let instruction = self.builder.ins();
        let result = match op {
            Binary::Add => instruction.fadd(x, y),
            Binary::Subtract => instruction.fsub(x, y),
            Binary::Multiply => instruction.fmul(x, y),
            Binary::Divide => instruction.fdiv(x, y),
            Binary::Minimum => instruction.fmin(x, y),
            Binary::Maximum => instruction.fmax(x, y),
            _ => return None,
        };
        Some(self.unsettle(result))
    }

    fn integer_unary(&mut self, op: Unary, kind: NumberKind, x: Value) -> Option<Value> {
        let value_type = self.type_of(x);
        let [zero, one] = [0, 1].map(|bits| self.constant(value_type, bits));
        Some(match op {
            Unary::Negate => self.builder.ins().ineg(x),
            Unary::Not => self.builder.ins().bnot(x),
            Unary::Abs if kind == NumberKind::Unsigned => x,
            Unary::Abs => {
                let negated = self.builder.ins().ineg(x);
                self.builder.ins().smax(x, negated)
            }
            Unary::Sign => {
                let is_positive = self.compare(Comparison::Gt, kind, x, zero);
                let top_bit = self.constant(value_type, u64::from(value_type.bits() - 1));
                let otherwise =
                    if kind == NumberKind::Signed { self.builder.ins().sshr(x, top_bit) } else { zero };
                self.builder.ins().select(is_positive, one, otherwise)
            }
            _ => return None,
        })
    }

    fn integer_binary(&mut self, op: Binary, kind: NumberKind, x: Value, y: Value) -> Option<Value> {
        let is_signed = kind == NumberKind::Signed;
        Some(match op {
            Binary::Add => self.builder.ins().iadd(x, y),
            Binary::Subtract => self.builder.ins().isub(x, y),
            Binary::Multiply => self.builder.ins().imul(x, y),
            Binary::And => self.builder.ins().band(x, y),
            Binary::Or => self.builder.ins().bor(x, y),
            Binary::Xor => self.builder.ins().bxor(x, y),
            Binary::Minimum if is_signed => self.builder.ins().smin(x, y),
            Binary::Minimum => self.builder.ins().umin(x, y),
            Binary::Maximum if is_signed => self.builder.ins().smax(x, y),
            Binary::Maximum => self.builder.ins().umax(x, y),
            Binary::Divide | Binary::Remainder => self.divide(op == Binary::Remainder, is_signed, x, y),
            Binary::ShiftLeft | Binary::ShiftRightLogical | Binary::ShiftRightArithmetic => {
                self.shift(op, x, y)
            }
            _ => return None,
        })
    }

    /// The instructions trap on a divisor of 0, and may on one of -1. So those become 1, and the result is put right.
    fn divide(&mut self, wants_remainder: bool, is_signed: bool, x: Value, y: Value) -> Value {
        let value_type = self.type_of(x);
        let [zero, one, all_ones] = [0, 1, u64::MAX].map(|bits| self.constant(value_type, bits));
        let is_zero = self.builder.ins().icmp(IntCC::Equal, y, zero);
        let is_minus_one =
            if is_signed { self.builder.ins().icmp(IntCC::Equal, y, all_ones) } else { self.constant(I8, 0) };
        let divisor = self.builder.ins().select(is_zero, one, y);
        let divisor = self.builder.ins().select(is_minus_one, one, divisor);
        if wants_remainder {
            let remainder = if is_signed {
                self.builder.ins().srem(x, divisor)
            } else {
                self.builder.ins().urem(x, divisor)
            };
            return self.builder.ins().select(is_zero, x, remainder);
        }
        let quotient =
            if is_signed { self.builder.ins().sdiv(x, divisor) } else { self.builder.ins().udiv(x, divisor) };
        let negated = self.builder.ins().ineg(x);
        let quotient = self.builder.ins().select(is_minus_one, negated, quotient);
        self.builder.ins().select(is_zero, all_ones, quotient)
    }

    /// The instructions take the distance modulo the width, where XLA shifts everything out.
    fn shift(&mut self, op: Binary, x: Value, distance: Value) -> Value {
        let value_type = self.type_of(x);
        let [zero, top_bit] =
            [0, u64::from(value_type.bits() - 1)].map(|bits| self.constant(value_type, bits));
        let is_too_far = self.builder.ins().icmp(IntCC::UnsignedGreaterThan, distance, top_bit);
        let (shifted, emptied) = match op {
            Binary::ShiftLeft => (self.builder.ins().ishl(x, distance), zero),
            Binary::ShiftRightLogical => (self.builder.ins().ushr(x, distance), zero),
            _ => (self.builder.ins().sshr(x, distance), self.builder.ins().sshr(x, top_bit)),
        };
        self.builder.ins().select(is_too_far, emptied, shifted)
    }
}
