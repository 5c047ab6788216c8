//! A graph as it was written. Nothing here has been checked; `graph.proto` says what each part means.

use std::fmt;

use crate::collective::groups::{GroupMode, ReplicaGroup};
use crate::error::listed;
use crate::kernel::Reduction;
use crate::kernel::elementwise::{Binary, Unary};
use crate::tensor::{ElementType, Shape, Tensor};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Graph {
    pub(crate) name: String,
    pub(crate) replicas: Option<usize>,
    pub(crate) partitions: Option<usize>,
    pub(crate) computations: Vec<Computation>,
    /// By default the last computation.
    pub(crate) entry: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Computation {
    pub(crate) name: String,
    pub(crate) nodes: Vec<Node>,
    /// By default the last node.
    pub(crate) root: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Node {
    pub(crate) name: String,
    pub(crate) inputs: Vec<String>,
    pub(crate) control_inputs: Vec<String>,
    pub(crate) shape: Option<ValueShape>,
    pub(crate) op: Op,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ValueShape {
    Array(Shape),
    Tuple(Vec<ValueShape>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Op {
    Parameter { number: usize },
    Constant(Tensor),
    ReplicaId,
    PartitionId,
    Tuple,
    GetTupleElement { index: usize },
    Convert(ElementType),
    Binary(Binary),
    Unary(Unary),
    Collective { collective: Collective, groups: Vec<ReplicaGroup>, mode: GroupMode },
    Permute { pairs: Vec<(usize, usize)>, mode: GroupMode },
}

/// An op over replica groups.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Collective {
    AllReduce { reduction: Reduction },
    AllGather { dimension: usize },
    ReduceScatter { reduction: Reduction, dimension: usize },
    AllToAll { dimension: usize },
    TupleAllToAll,
    RaggedAllToAll,
    Broadcast,
}

/// As in XLA: `f32[2]` or `(f32[2], u32[])`.
impl fmt::Display for ValueShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Array(shape) => shape.fmt(f),
            Self::Tuple(elements) => write!(f, "({})", listed(elements)),
        }
    }
}

/// The name of the op's field in `graph.proto`.
impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Parameter { .. } => "parameter",
            Self::Constant(_) => "constant",
            Self::ReplicaId => "replica_id",
            Self::PartitionId => "partition_id",
            Self::Tuple => "tuple",
            Self::GetTupleElement { .. } => "get_tuple_element",
            Self::Convert(_) => "convert",
            Self::Binary(op) => return op.fmt(f),
            Self::Unary(op) => return op.fmt(f),
            Self::Collective { collective, .. } => return collective.fmt(f),
            Self::Permute { .. } => "collective_permute",
        })
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::AllReduce { .. } => "all_reduce",
            Self::AllGather { .. } => "all_gather",
            Self::ReduceScatter { .. } => "reduce_scatter",
            Self::AllToAll { .. } | Self::TupleAllToAll => "all_to_all",
            Self::RaggedAllToAll => "ragged_all_to_all",
            Self::Broadcast => "collective_broadcast",
        })
    }
}
