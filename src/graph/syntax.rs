//! A graph as it was written. Nothing here has been checked; `graph.proto` says what each part means.

use std::fmt;

use crate::collective::groups::{GroupMode, ReplicaGroup};
use crate::error::listed;
use crate::kernel::Reduction;
use crate::kernel::elementwise::{Binary, Unary};
use crate::tensor::{ElementType, Shape, Tensor};

/// A program that every device runs on its own data. It comes from a [`Builder`](super::Builder) or a file.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(Default))]
pub struct Graph {
    pub(crate) name: String,
    pub(crate) replicas: Option<usize>,
    pub(crate) partitions: Option<usize>,
    pub(crate) computations: Vec<Computation>,
    /// By default the last computation.
    pub(crate) entry: Option<String>,
}

impl Graph {
    /// The same graph for another number of replicas. It is verified for that number when it is run.
    #[must_use]
    pub fn with_replicas(self, replicas: usize) -> Self {
        Self { replicas: Some(replicas), ..self }
    }

    /// The same graph for another number of partitions. It is verified for that number when it is run.
    #[must_use]
    pub fn with_partitions(self, partitions: usize) -> Self {
        Self { partitions: Some(partitions), ..self }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Computation {
    pub(crate) name: String,
    pub(crate) nodes: Vec<Instruction>,
    /// By default the last node.
    pub(crate) root: Option<String>,
}

/// What is written for one node.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Instruction {
    pub(crate) name: String,
    pub(crate) inputs: Vec<String>,
    pub(crate) control_inputs: Vec<String>,
    pub(crate) shape: Option<ValueShape>,
    pub(crate) op: Op,
}

/// The shape of a node's value.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ValueShape {
    /// An array's element type and dimensions.
    Array(Shape),
    /// The shapes of a tuple's elements.
    Tuple(Vec<ValueShape>),
}

impl From<Shape> for ValueShape {
    fn from(shape: Shape) -> Self {
        Self::Array(shape)
    }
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
