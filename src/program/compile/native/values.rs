//! How arrays stand in generated code: a small one as a value for each element, and a large one as an address.
//!
//! Every method that returns an `Option` gives `None` if the loop does not suit machine code.

use std::collections::HashSet;

use cranelift_codegen::ir::condcodes::FloatCC;
use cranelift_codegen::ir::immediates::{Ieee32, Ieee64};
use cranelift_codegen::ir::types::{F32, F64, I64};
use cranelift_codegen::ir::{
    Block, InstBuilder, MemFlagsData, SigRef, StackSlot, StackSlotData, StackSlotKind, Type, Value,
};
use cranelift_frontend::FunctionBuilder;

use crate::program::compile::body::Array;
use crate::program::kernel::elementwise::Kernel;
use crate::tensor::{ElementType, Shape, Tensor};

/// The most elements of an array that is held as values.
pub(super) const SMALL_ELEMENTS_MAX: usize = 32;
/// The most elements that one step may read of an input.
pub(super) const READ_ELEMENTS_MAX: usize = 256;
/// The room for each operand of a kernel that the code calls, and for its result.
pub(super) const KERNEL_AREA_BYTES: usize = READ_ELEMENTS_MAX * size_of::<u64>();
/// The most instructions for one loop, which bounds the time to compile it.
const INSTRUCTIONS_MAX: usize = 6000;

/// What the code does with one array of the loop's state.
#[derive(Clone, Copy)]
pub(super) struct StateUse {
    pub(super) bytes: usize,
    pub(super) is_written: bool,
}

/// A kernel, with the bytes of its three operands and of its result.
pub(super) struct KernelCall {
    pub(super) kernel: Kernel,
    pub(super) bytes: [usize; 4],
}

/// The things whose addresses are in the code.
#[derive(Default)]
pub(super) struct Referents {
    #[expect(clippy::vec_box, reason = "their addresses must not change")]
    pub(super) calls: Vec<Box<KernelCall>>,
    pub(super) constants: Vec<Tensor>,
}

/// The contents of a slot.
#[derive(Clone, PartialEq)]
pub(super) enum SlotContents {
    Elements(Vec<Value>),
    /// A large array of the state, which is changed in place. Each change makes a new version, and an older one can no
    /// longer be read.
    State {
        index: usize,
        version: usize,
    },
    /// A large constant, at this address.
    Constant {
        address: usize,
        bytes: usize,
    },
}

/// A large array of the state.
#[derive(Clone, Copy)]
pub(super) struct StateArray {
    pub(super) address: Value,
    pub(super) bytes: usize,
    pub(super) version: usize,
}

/// Writes the code of one loop.
pub(super) struct Translator<'a> {
    pub(super) builder: FunctionBuilder<'a>,
    pub(super) state: Vec<StateArray>,
    pub(super) version_count: usize,
    pub(super) referents: Referents,
    /// The floats that may be a NaN with other bits than the kernels give. They are made canonical only where their bits
    /// could show, which keeps that out of a chain of arithmetic.
    pub(super) unsettled: HashSet<Value>,
    /// The address of the flag that stops the code, and the block that then returns.
    pub(super) abort: (Value, Block),
    /// The signature and the address of the function that calls a kernel, and the room for its arrays.
    pub(super) kernel_caller: (SigRef, usize, StackSlot),
    /// How many steps have been translated, including those that need no instruction.
    pub(super) step_count: usize,
}

/// The type of an element's value. Any type without instructions of its own is held as an integer.
pub(super) fn value_type(element_type: ElementType) -> Option<Type> {
    match element_type {
        ElementType::F32 => Some(F32),
        ElementType::F64 => Some(F64),
        ElementType::C128 => None,
        _ => Type::int_with_byte_size(element_type.size() as u16),
    }
}

pub(super) fn is_small(shape: &Shape) -> bool {
    shape.element_count() <= SMALL_ELEMENTS_MAX
}

impl Translator<'_> {
    pub(super) fn check_size(&self) -> Option<()> {
        (self.builder.func.dfg.num_insts() + self.step_count <= INSTRUCTIONS_MAX).then_some(())
    }

    pub(super) fn type_of(&self, value: Value) -> Type {
        self.builder.func.dfg.value_type(value)
    }

    /// The constant with these bits.
    pub(super) fn constant(&mut self, value_type: Type, bits: u64) -> Value {
        match value_type {
            F32 => self.builder.ins().f32const(Ieee32::with_bits(bits as u32)),
            F64 => self.builder.ins().f64const(Ieee64::with_bits(bits)),
            _ => {
                self.builder.ins().iconst(value_type, (bits & (u64::MAX >> (64 - value_type.bits()))) as i64)
            }
        }
    }

    pub(super) fn element(&mut self, element_type: ElementType, bytes: &[u8]) -> Option<Value> {
        let value_type = value_type(element_type)?;
        let mut bits = [0; 8];
        bits[..bytes.len()].copy_from_slice(bytes);
        Some(self.constant(value_type, u64::from_le_bytes(bits)))
    }

    pub(super) fn contents_of(&mut self, tensor: &Tensor) -> Option<SlotContents> {
        if !is_small(tensor.shape()) {
            self.referents.constants.push(tensor.clone());
            let bytes = tensor.as_bytes();
            return Some(SlotContents::Constant {
                address: bytes.as_ptr().expose_provenance(),
                bytes: bytes.len(),
            });
        }
        let element_type = tensor.shape().element_type();
        let elements =
            tensor.as_bytes().chunks(element_type.size()).map(|bytes| self.element(element_type, bytes));
        elements.collect::<Option<_>>().map(SlotContents::Elements)
    }

    /// The value with the bits that a kernel would have given.
    pub(super) fn settled(&mut self, value: Value) -> Value {
        if !self.unsettled.contains(&value) {
            return value;
        }
        let value_type = self.type_of(value);
        let nan = self.constant(value_type, if value_type == F32 { 0x7fc0_0000 } else { 0x7ff8 << 48 });
        let is_nan = self.builder.ins().fcmp(FloatCC::Unordered, value, value);
        self.builder.ins().select(is_nan, nan, value)
    }

    /// The same bits as an element of this type, which must have their size.
    pub(super) fn retyped(&mut self, value: Value, element_type: ElementType) -> Option<Value> {
        let (from, to) = (self.type_of(value), value_type(element_type)?);
        if from == to {
            return Some(value);
        }
        let value = self.settled(value);
        (from.bits() == to.bits()).then(|| self.builder.ins().bitcast(to, MemFlagsData::new(), value))
    }

    pub(super) fn load(
        &mut self,
        element_type: ElementType,
        address: Value,
        position: isize,
    ) -> Option<Value> {
        let offset = i32::try_from(position * element_type.size() as isize).ok()?;
        Some(self.builder.ins().load(
            value_type(element_type)?,
            MemFlagsData::new().with_notrap(),
            address,
            offset,
        ))
    }

    pub(super) fn store(&mut self, value: Value, address: Value, position: isize) -> Option<()> {
        let offset = i32::try_from(position * self.type_of(value).bytes() as isize).ok()?;
        let value = self.settled(value);
        self.builder.ins().store(MemFlagsData::new().with_notrap(), value, address, offset);
        Some(())
    }

    /// The address of a slot's bytes, and their number. A small array is first stored on the stack.
    pub(super) fn in_memory(&mut self, contents: &SlotContents) -> Option<(Value, usize)> {
        match *contents {
            SlotContents::State { index, version } => {
                let array = self.state[index];
                (array.version == version).then_some((array.address, array.bytes))
            }
            SlotContents::Constant { address, bytes } => Some((self.constant(I64, address as u64), bytes)),
            SlotContents::Elements(ref values) => {
                let bytes = values.iter().map(|&value| self.type_of(value).bytes()).sum();
                let slot = self.builder.create_sized_stack_slot(StackSlotData::new(
                    StackSlotKind::ExplicitSlot,
                    bytes,
                    3,
                ));
                let address = self.builder.ins().stack_addr(I64, slot, 0);
                for (position, &value) in (0..).zip(values) {
                    self.store(value, address, position)?;
                }
                Some((address, bytes as usize))
            }
        }
    }

    /// The elements of a view of a slot, in row-major order.
    pub(super) fn read(&mut self, contents: &SlotContents, array: &Array) -> Option<Vec<Value>> {
        let (element_type, count) = (array.element_type(), array.view.count());
        let positions =
            (count <= READ_ELEMENTS_MAX).then(|| (0..count).map(|index| array.view.position(index)))?;
        self.check_size()?;
        self.read_at(contents, element_type, positions)
    }

    pub(super) fn read_at(
        &mut self,
        contents: &SlotContents,
        element_type: ElementType,
        positions: impl Iterator<Item = isize>,
    ) -> Option<Vec<Value>> {
        if let SlotContents::Elements(values) = contents
            && values.first().is_none_or(|&value| self.type_of(value).bytes() as usize == element_type.size())
        {
            return positions
                .map(|position| self.retyped(*values.get(position as usize)?, element_type))
                .collect();
        }
        let (address, bytes) = self.in_memory(contents)?;
        let is_within = |position: &isize| (*position as usize) < bytes / element_type.size();
        positions
            .map(|position| self.load(element_type, address, Some(position).filter(is_within)?))
            .collect()
    }
}
