//! An HLO instruction as both readers produce it, and the checks and errors that they share.

use std::fmt::Display;

use super::xla::{HloInstructionProto, OpMetadata};
use crate::error::{Error, Result, error};
use crate::program::graph::ValueShape;
use crate::tensor::{ElementType, Shape, Tensor};

/// How deep tuples may nest, and instructions or computations that are written inside others.
pub(super) const NESTING_MAX: usize = 32;
/// The most axes in a mesh of devices.
pub(super) const AXES_MAX: usize = 32;

/// One instruction. The text reader fills in XLA's message too, so that one lowering serves both readers.
#[derive(Default)]
pub(super) struct HloInstruction {
    /// The name, the opcode, and every attribute that has no field below.
    pub(super) fields: HloInstructionProto,
    /// Its shape. Text may leave that out, to be inferred. A token's shape is the empty tuple.
    pub(super) shape: Option<ValueShape>,
    pub(super) layout: HloLayout,
    /// The names of its operands.
    pub(super) operands: Vec<String>,
    pub(super) control_predecessors: Vec<String>,
    /// The names of the computations that it calls, in the order of XLA's `called_computation_ids`.
    pub(super) callees: Vec<String>,
    /// The value of a constant.
    pub(super) literal: Option<Literal>,
    /// The number of devices that its sharding names, or 0 if it has none.
    pub(super) sharded_over: usize,
    /// Whether its sharding puts it on a single device.
    pub(super) is_on_one_device: bool,
    pub(super) metadata: OpMetadata,
    /// What is wrong with its attributes, if anything. This is reported only if the op is supported, since otherwise
    /// the op is the better thing to name.
    pub(super) attribute_error: Option<Error>,
    /// The byte offset at which it starts in the text, or in a protobuf its number.
    pub(super) offset: usize,
}

impl HloInstruction {
    pub(super) fn frontend_attribute(&self, name: &str) -> Option<&String> {
        self.fields.frontend_attributes.as_ref()?.map.get(name)
    }
}

/// How XLA would store an array. crossrep's arrays are all row-major, so this matters only for a bitcast and for a
/// literal's bytes.
#[derive(Clone, Default)]
pub(super) enum HloLayout {
    #[default]
    RowMajor,
    /// The dimensions, fastest-varying first.
    MinorToMajor(Vec<i64>),
    Tiled,
}

impl HloLayout {
    /// The dimensions, slowest-varying first.
    pub(super) fn major_to_minor(&self, shape: &Shape) -> Result<Vec<usize>> {
        let rank = shape.dimensions().len();
        match self {
            Self::RowMajor => Ok((0..rank).collect()),
            Self::MinorToMajor(order) => {
                let misfit =
                    || error!(InvalidArgument, "the layout of {shape} must list each dimension once");
                Ok(permutation(order, rank).ok_or_else(misfit)?.into_iter().rev().collect())
            }
            Self::Tiled => Err(error!(InvalidArgument, "the layout of {shape} is tiled; compile for a CPU")),
        }
    }
}

/// The value of a constant.
pub(super) enum Literal {
    Array(Tensor),
    Tuple(Vec<Literal>),
}

/// The entries as indices, if they are a permutation of `0..len`.
pub(super) fn permutation(entries: &[i64], len: usize) -> Option<Vec<usize>> {
    let mut sorted = entries.to_vec();
    sorted.sort_unstable();
    sorted.into_iter().eq(0..len as i64).then(|| entries.iter().map(|&entry| entry as usize).collect())
}

/// Checks that a count or an index is not negative.
pub(super) fn natural(value: i64) -> Result<usize> {
    usize::try_from(value)
        .map_err(|_| error!(InvalidArgument, "{value} stands where no number may be negative"))
}

pub(super) fn naturals(values: &[i64]) -> Result<Vec<usize>> {
    values.iter().copied().map(natural).collect()
}

pub(super) fn array_shape(element_type: ElementType, dimensions: &[i64]) -> Result<ValueShape> {
    Shape::new(element_type, &naturals(dimensions)?).map(ValueShape::Array)
}

pub(super) fn unknown_type(name: impl Display) -> Error {
    let known: Vec<String> = ElementType::ALL.iter().map(ElementType::to_string).collect();
    error!(InvalidArgument, "the element type {name} is not supported; there are {}", known.join(", "))
}

pub(super) fn dynamic_shape() -> Error {
    error!(InvalidArgument, "dynamic dimensions are not supported; export the program for fixed shapes")
}

pub(super) fn too_deep() -> Error {
    error!(InvalidArgument, "this nests more than {NESTING_MAX} deep")
}
