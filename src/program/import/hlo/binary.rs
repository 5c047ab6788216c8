//! Reads an encoded `HloModuleProto`.
//!
//! `proto/xla/` declares computations, instructions and literals as bytes. They are decoded one at a time, so that the
//! memory for a large module stays bounded.

use std::collections::HashMap;

use bytemuck::cast_slice;
use bytes::Bytes;
use bytesize::ByteSize;
use prost::encoding::{self, DecodeContext, WireType};
use prost::{Message, Name};

use super::instruction::{
    HloInstruction, HloLayout, Literal, NESTING_MAX, array_shape, dynamic_shape, too_deep, unknown_type,
};
use super::lower::{ComputationScope, ModuleHeader, ModuleLowering};
use super::origins::StackFrames;
use super::schema::check_fields;
use super::{stable_hlo, xla};
use crate::error::{Quoted, Result, error, require};
use crate::program::decoded_size;
use crate::program::graph::{Graph, SourceText, ValueShape};
use crate::program::kernel::View;
use crate::program::kernel::movement::ArrayRef;
use crate::system::heap;
use crate::tensor::{ElementType, Shape, Tensor, bytes_of};

/// The numbers of the two types in XLA's `PrimitiveType` that are not arrays.
const TUPLE: i32 = 13;
const TOKEN: i32 = 17;
/// The types that crossrep does not have, for errors to name.
const OTHER_TYPES: [(i32, &str); 6] =
    [(14, "opaque"), (30, "s1"), (31, "u1"), (34, "buffer"), (35, "f6e3m2fn"), (36, "f6e2m3fn")];
/// The most bytes of one instruction, without a constant's values. A message takes many times its encoded size once it
/// is decoded.
const STRUCTURE_BYTES_MAX: usize = 2 << 20;

fn decode<T: Message + Name + Default>(bytes: &Bytes) -> Result<T> {
    decoded_size::decode(bytes)?
        .map_err(|cause| error!(InvalidArgument, "not a valid HloModuleProto: {cause}"))
}

fn check_structure(bytes: usize) -> Result<()> {
    let limit = ByteSize(STRUCTURE_BYTES_MAX as u64);
    require!(
        bytes <= STRUCTURE_BYTES_MAX,
        "an instruction may have at most {limit}, besides a constant's values"
    );
    Ok(())
}

/// Imports a module.
pub(super) fn read(bytes: Bytes, failures: HashMap<usize, Vec<String>>, can_answer: bool) -> Result<Graph> {
    if bytes.starts_with(b"ML\xefR") || bytes.starts_with(b"module ") {
        return Err(stable_hlo());
    }
    require!(!bytes.starts_with(b"HloModule"), "this is HLO text, not a protobuf; a file of it ends in .hlo");
    let module = module(&bytes)?;
    let assignment = module.device_assignment.unwrap_or_default();
    let header = ModuleHeader {
        name: module.name,
        replicas: Some(assignment.replica_count.into()).filter(|&count| count > 0),
        partitions: Some(assignment.computation_count.into()).filter(|&count| count > 0),
        is_scheduled: module.schedule.is_some(),
        attributes: module.frontend_attributes.unwrap_or_default(),
    };
    let mut lowering = ModuleLowering::new(header, SourceText::default())?;
    (lowering.failures, lowering.can_answer) = (failures, can_answer);
    lowering.frames =
        StackFrames::new(&decoded_size::decode(&module.stack_frame_index)?.unwrap_or_default())?;
    let mut count = 0;
    // The names of the computations so far, by their ids.
    let mut names = HashMap::new();
    for bytes in &module.computations {
        let message: xla::HloComputationProto = decode(bytes)?;
        let named = format_args!("computation {}", Quoted(&message.name));
        check_fields("xla.HloComputationProto", bytes)
            .and_then(|()| computation(&message, &names, &module.payloads, &mut count, &mut lowering))
            .map_err(|error| error.context(named))?;
        require!(
            names.insert(message.id, message.name).is_none(),
            "two computations have the id {}",
            message.id
        );
    }
    lowering.finish(Some(name_of(&names, module.entry_computation_id, "the entry computation")?))
}

/// Decodes an `HloModuleProto`, or an `HloProto` that wraps one.
fn module(bytes: &Bytes) -> Result<xla::HloModuleProto> {
    // Field 1 is the module in the wrapper, and the name in a bare module. So the bytes are a wrapper only if that
    // field decodes as a module.
    if let Ok(xla::HloProto { hlo_module }) = decode(bytes)
        && let Ok(module) = decode::<xla::HloModuleProto>(&hlo_module)
        && !module.computations.is_empty()
    {
        check_fields("xla.HloProto", bytes)?;
        check_fields("xla.HloModuleProto", &hlo_module)?;
        return Ok(module);
    }
    let module: xla::HloModuleProto = decode(bytes)?;
    require!(!module.computations.is_empty(), "not an HloModuleProto: it has no computations");
    check_fields("xla.HloModuleProto", bytes)?;
    Ok(module)
}

/// Looks up an id. `role` says in the error what the id stood for.
fn name_of(names: &HashMap<i64, String>, id: i64, role: &str) -> Result<String> {
    // A byte of an id becomes a copy of a name.
    heap::check()?;
    names
        .get(&id)
        .cloned()
        .ok_or_else(|| error!(InvalidArgument, "{role} has the id {id}, which nothing before has"))
}

/// Lowers one computation. `callees` has the names of the earlier ones, by their ids. `count` counts instructions.
fn computation(
    message: &xla::HloComputationProto,
    callees: &HashMap<i64, String>,
    payloads: &[Bytes],
    count: &mut usize,
    lowering: &mut ModuleLowering,
) -> Result<()> {
    // The upper 32 bits of an instruction's id are the id of its computation.
    let local = |id: i64| i64::from(id as u32);
    let mut scope = ComputationScope::default();
    let mut names = HashMap::new();
    for bytes in &message.instructions {
        if bytes.len() > STRUCTURE_BYTES_MAX {
            let bulk: xla::HloInstructionBulk = decode(bytes)?;
            check_structure(bytes.len() - bulk.literal.len() - bulk.backend_config.len())?;
        }
        let mut fields: xla::HloInstructionProto = decode(bytes)?;
        // Its shape and its lists are converted with no further check.
        heap::expect(bytes.len().min(STRUCTURE_BYTES_MAX) * size_of::<i64>() * 2)?;
        // Old modules give the channel as `all_reduce_id`.
        fields.channel_id = fields.channel_id.max(Some(fields.all_reduce_id)).filter(|&id| id > 0);
        if let Some(xla::Payload { value, id }) = fields.backend_config_payload.take() {
            let shared = id.and_then(|id| payloads.get(usize::try_from(id).ok()?));
            fields.backend_config = shared.cloned().unwrap_or(value);
        }
        *count += 1;
        let id = local(fields.id);
        let name = fields.name.clone();
        let instruction = || {
            let named = |ids: &[i64], role| {
                ids.iter().map(|&id| name_of(&names, local(id), role)).collect::<Result<_>>()
            };
            let called =
                fields.called_computation_ids.iter().map(|&id| name_of(callees, id, "a called computation"));
            let written = fields.shape.as_ref().ok_or_else(|| error!(InvalidArgument, "it has no shape"))?;
            let values = fields.literal.as_ref().filter(|_| fields.opcode == "constant");
            Ok(HloInstruction {
                shape: Some(shape(written)?),
                layout: layout(written),
                operands: named(&fields.operand_ids, "an operand")?,
                control_predecessors: named(&fields.control_predecessor_ids, "a control predecessor")?,
                callees: called.collect::<Result<_>>()?,
                literal: values.map(|bytes| literal(bytes, 0)).transpose()?,
                sharded_over: fields.sharding.as_ref().map_or(0, sharded_over),
                attribute_error: check_fields("xla.HloInstructionProto", bytes).err(),
                is_on_one_device: fields
                    .sharding
                    .as_ref()
                    .is_some_and(|it| it.r#type() == xla::op_sharding::Type::Maximal),
                metadata: decoded_size::decode(&fields.metadata)?.unwrap_or_default(),
                offset: *count,
                fields,
            })
        };
        lowering
            .add(&mut scope, instruction().map_err(|error: crate::error::Error| error.at_node(&name))?)?;
        require!(names.insert(id, name).is_none(), "two instructions have the id {id}");
    }
    lowering.close(message.name.clone(), scope, Some(name_of(&names, local(message.root_id), "the root")?))
}

/// This recurses as deep as the message nests, which prost has limited.
fn shape(message: &xla::ShapeProto) -> Result<ValueShape> {
    match message.element_type {
        TUPLE | TOKEN => message.tuple_shapes.iter().map(shape).collect::<Result<_>>().map(ValueShape::Tuple),
        _ if message.is_dynamic_dimension.contains(&true) => Err(dynamic_shape()),
        number => {
            let unknown = || match OTHER_TYPES.iter().find(|(other, _)| *other == number) {
                Some((_, name)) => unknown_type(name),
                None => unknown_type(format_args!("with XLA's number {number}")),
            };
            array_shape(ElementType::from_number(number).ok_or_else(unknown)?, &message.dimensions)
        }
    }
}

fn layout(message: &xla::ShapeProto) -> HloLayout {
    match &message.layout {
        None => HloLayout::RowMajor,
        Some(layout) if layout.tiles.is_empty() => HloLayout::MinorToMajor(layout.minor_to_major.clone()),
        Some(_) => HloLayout::Tiled,
    }
}

/// The number of devices that a sharding names. For a tuple it is the greatest among the elements.
fn sharded_over(sharding: &xla::OpSharding) -> usize {
    let sizes = match sharding.named_sharding.as_ref().and_then(|named| named.mesh.as_ref()) {
        Some(mesh) => mesh.axes.iter().map(|axis| axis.size).collect(),
        None => sharding.tile_assignment_dimensions.clone(),
    };
    let own = sizes.into_iter().reduce(i64::saturating_mul);
    sharding.tuple_shardings.iter().map(sharded_over).fold(own.unwrap_or(0).max(0) as usize, usize::max)
}

/// Decodes a constant's value. `depth` is the number of tuples around it.
fn literal(bytes: &Bytes, depth: usize) -> Result<Literal> {
    use ElementType::*;
    if depth > NESTING_MAX {
        return Err(too_deep());
    }
    let message: xla::LiteralProto = decode(bytes)?;
    check_structure(message.shape.len())?;
    let written = decode(&message.shape)?;
    let shape = shape(&written)?;
    check_fields("xla.LiteralProto", bytes)?;
    check_fields("xla.ShapeProto", &message.shape)?;
    let ValueShape::Array(shape) = shape else {
        let elements = message.tuple_literals.iter().map(|bytes| literal(bytes, depth + 1));
        return elements.collect::<Result<_>>().map(Literal::Tuple);
    };
    let bytes: &[u8] = match shape.element_type() {
        Pred => bytes_of(&message.preds),
        S8 => &message.s8s,
        S16 => &message.s16s,
        S32 => cast_slice(&message.s32s),
        S64 => cast_slice(&message.s64s),
        U8 => &message.u8s,
        U16 => &message.u16s,
        U32 => cast_slice(&message.u32s),
        U64 => cast_slice(&message.u64s),
        F16 => &message.f16s,
        Bf16 => &message.bf16s,
        F32 => cast_slice(&message.f32s),
        F64 => cast_slice(&message.f64s),
        C64 => cast_slice(&message.c64s),
        C128 => cast_slice(&message.c128s),
        small => field_bytes(bytes, small as u32).unwrap_or_default(),
    };
    in_row_major_order(&Tensor::from_bytes(shape.clone(), bytes)?, &layout(&written)).map(Literal::Array)
}

/// The bytes of the first field with this number, in a message that prost has decoded.
fn field_bytes(mut message: &[u8], number: u32) -> Option<&[u8]> {
    loop {
        let (tag, wire_type) = encoding::decode_key(&mut message).ok()?;
        if (tag, wire_type) == (number, WireType::LengthDelimited) {
            let len = encoding::decode_varint(&mut message).ok()?;
            return message.get(..len as usize);
        }
        encoding::skip_field(wire_type, tag, &mut message, DecodeContext::default()).ok()?;
    }
}

/// Reorders elements that are stored in `layout`.
fn in_row_major_order(stored: &Tensor, layout: &HloLayout) -> Result<Tensor> {
    let shape: &Shape = stored.shape();
    let places = View::dense(shape.dimensions()).picked(layout.major_to_minor(shape)?).collapsed();
    let view = View::dense(&[shape.element_count()]);
    Tensor::overwrite(shape.clone(), |output| {
        ArrayRef { bytes: stored.as_bytes(), view: &view, size: shape.element_type().size() }
            .copy(output, &places);
        Ok(())
    })
}
