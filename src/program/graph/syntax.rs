//! The data types of a graph, as it was written. Nothing here has been checked: that is the compiler's job.
//! `graph.proto` says what each part means.

use std::fmt;

use super::attributes::{
    Callback, Convolution, Dot, Indexing, Padding, RaggedDot, RandomAlgorithm, Scan, SliceDimension,
    WindowDimension,
};
use super::elementwise::{Binary, Comparison, Unary};
use super::linalg::{Factorization, FftKind, TriangularSolve};
use super::source_text::SourceText;
use super::tiling::Tiling;
use crate::collective::groups::{GroupMode, ReplicaGroup};
use crate::collective::reduce::Reduction;
use crate::error::listed;
use crate::tensor::{ElementType, Shape, Tensor};

/// A program that every device runs on its own data. It comes from a [`Builder`](super::Builder) or a file.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(Default))]
pub struct Graph {
    pub(crate) name: String,
    pub(crate) replicas: Option<usize>,
    pub(crate) partitions: Option<usize>,
    pub(crate) computations: Vec<Computation>,
    /// The name of the computation at which the program starts. By default it is the last one.
    pub(crate) entry: Option<String>,
    /// The text that it was imported from.
    pub(crate) source: SourceText,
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

/// A function of a graph: nodes that take their inputs from each other by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Computation {
    pub(crate) name: String,
    pub(crate) nodes: Vec<Instruction>,
    /// The name of the node whose value is the result. By default it is the last one.
    pub(crate) root: Option<String>,
}

/// One node of a computation.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Instruction {
    pub(crate) name: String,
    /// The names of the nodes whose values it takes.
    pub(crate) inputs: Vec<String>,
    /// The names of nodes that must run first, though their values are not used.
    pub(crate) control_inputs: Vec<String>,
    /// The declared shape of its value. Only a parameter and a receive need one. Any other is checked if it is there.
    pub(crate) shape: Option<ValueShape>,
    pub(crate) op: Op,
    /// Its place in the graph's [`SourceText`].
    pub(crate) offset: usize,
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

impl ValueShape {
    /// The shapes of its arrays, depth first.
    pub(crate) fn arrays(&self) -> Vec<&Shape> {
        match self {
            Self::Array(shape) => vec![shape],
            Self::Tuple(elements) => elements.iter().flat_map(Self::arrays).collect(),
        }
    }
}

impl From<Shape> for ValueShape {
    fn from(shape: Shape) -> Self {
        Self::Array(shape)
    }
}

/// What a node computes, with its settings. Every `String` here is the name of a computation.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Op {
    Parameter { number: usize },
    Constant(Tensor),
    ReplicaId,
    PartitionId,
    Iota { shape: Shape, dimension: usize },
    Identity,
    Tuple,
    GetTupleElement { index: usize },

    Convert(ElementType),
    BitcastConvert(ElementType),
    ReducePrecision { exponent_bits: usize, mantissa_bits: usize },
    Binary(Binary),
    Unary(Unary),
    Compare { direction: Comparison, total_order: bool },
    Select,
    Clamp,
    Fma,

    Broadcast { sizes: Vec<usize>, dimensions: Vec<usize> },
    Reshape { sizes: Vec<usize> },
    Transpose { permutation: Vec<usize> },
    Reverse { dimensions: Vec<usize> },
    Slice(Vec<SliceDimension>),
    DynamicSlice { sizes: Vec<usize> },
    DynamicUpdateSlice,
    Pad(Vec<Padding>),
    Concatenate { dimension: usize },
    Gather { indexing: Box<Indexing>, slice_sizes: Vec<usize> },
    Scatter { indexing: Box<Indexing>, combiner: String },

    Reduce { dimensions: Vec<usize>, reducer: String },
    ReduceWindow { window: Vec<WindowDimension>, reducer: String },
    SelectAndScatter { window: Vec<WindowDimension>, selector: String, combiner: String },
    Dot(Box<Dot>),
    Convolution(Box<Convolution>),
    Sort { dimension: usize, comparator: String },
    TopK { k: usize, largest: bool },
    Map { computation: String },
    RaggedDot(Box<RaggedDot>),
    RngBitGenerator { algorithm: RandomAlgorithm, shape: Shape },

    Fft { kind: FftKind, lengths: Vec<usize> },
    Cholesky { lower: bool },
    Factorize(Factorization),
    TriangularSolve(TriangularSolve),
    TridiagonalSolve,
    HouseholderProduct,
    HouseholderMultiply { right_side: bool, adjoint: bool },

    Call { computation: String },
    While { condition: String, body: String },
    Conditional { branches: Vec<String> },
    Scan(Scan),
    OptimizationBarrier,
    Callback(Callback),
    Fail { messages: Vec<String> },

    Collective { collective: CollectiveOp, groups: Vec<ReplicaGroup>, mode: GroupMode },
    Permute { pairs: Vec<(usize, usize)>, mode: GroupMode },
    Send { source_target_pairs: Vec<(usize, usize)>, group_mode: GroupMode, channel: usize },
    Receive { source_target_pairs: Vec<(usize, usize)>, group_mode: GroupMode, channel: usize },
    Split(Tiling),
    Join(Tiling),
}

impl Op {
    /// The names of the computations that it calls.
    pub(crate) fn callees(&self) -> Vec<&str> {
        match self {
            Self::Scatter { combiner: name, .. }
            | Self::Reduce { reducer: name, .. }
            | Self::ReduceWindow { reducer: name, .. }
            | Self::Sort { comparator: name, .. }
            | Self::Map { computation: name }
            | Self::Call { computation: name }
            | Self::Scan(Scan { computation: name, .. })
            | Self::Collective {
                collective:
                    CollectiveOp::AllReduce { reducer: Reducer::Computation(name) }
                    | CollectiveOp::ReduceScatter { reducer: Reducer::Computation(name), .. },
                ..
            } => vec![name],
            Self::SelectAndScatter { selector: first, combiner: second, .. }
            | Self::While { condition: first, body: second } => vec![first, second],
            Self::Conditional { branches } => branches.iter().map(String::as_str).collect(),
            Self::Collective {
                collective:
                    CollectiveOp::AllReduce { reducer: Reducer::Builtin(_) }
                    | CollectiveOp::ReduceScatter { reducer: Reducer::Builtin(_), .. }
                    | CollectiveOp::AllGather { .. }
                    | CollectiveOp::AllToAll { .. }
                    | CollectiveOp::TupleAllToAll
                    | CollectiveOp::RaggedAllToAll
                    | CollectiveOp::Broadcast
                    | CollectiveOp::BroadcastFromRoots,
                ..
            }
            | Self::Parameter { .. }
            | Self::Constant(_)
            | Self::ReplicaId
            | Self::PartitionId
            | Self::Iota { .. }
            | Self::Identity
            | Self::Tuple
            | Self::GetTupleElement { .. }
            | Self::Convert(_)
            | Self::BitcastConvert(_)
            | Self::ReducePrecision { .. }
            | Self::Binary(_)
            | Self::Unary(_)
            | Self::Compare { .. }
            | Self::Select
            | Self::Clamp
            | Self::Fma
            | Self::Broadcast { .. }
            | Self::Reshape { .. }
            | Self::Transpose { .. }
            | Self::Reverse { .. }
            | Self::Slice(_)
            | Self::DynamicSlice { .. }
            | Self::DynamicUpdateSlice
            | Self::Pad(_)
            | Self::Concatenate { .. }
            | Self::Gather { .. }
            | Self::Dot(_)
            | Self::Convolution(_)
            | Self::TopK { .. }
            | Self::RaggedDot(_)
            | Self::RngBitGenerator { .. }
            | Self::Fft { .. }
            | Self::Cholesky { .. }
            | Self::Factorize(_)
            | Self::TriangularSolve(_)
            | Self::TridiagonalSolve
            | Self::HouseholderProduct
            | Self::HouseholderMultiply { .. }
            | Self::Callback(_)
            | Self::Fail { .. }
            | Self::OptimizationBarrier
            | Self::Permute { .. }
            | Self::Send { .. }
            | Self::Receive { .. }
            | Self::Split(_)
            | Self::Join(_) => Vec::new(),
        }
    }
}

/// An op over replica groups. `R` is a [`Reducer`] as it was written, or a builtin [`Reduction`] once it is compiled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CollectiveOp<R = Reducer> {
    AllReduce {
        reducer: R,
    },
    AllGather {
        dimension: usize,
    },
    ReduceScatter {
        reducer: R,
        dimension: usize,
    },
    /// Cuts one array along `dimension` into a block for each member.
    AllToAll {
        dimension: usize,
    },
    /// Takes an array for each member, and gives a tuple.
    TupleAllToAll,
    RaggedAllToAll,
    Broadcast,
    /// A broadcast whose last input has the rank of each array's root.
    BroadcastFromRoots,
}

/// How a collective combines values.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Reducer {
    Builtin(Reduction),
    /// The name of a computation on two scalars. If that only applies a builtin's op to its two parameters, it is
    /// compiled as that builtin, whatever the element type.
    Computation(String),
}

impl From<Reduction> for Reducer {
    fn from(reduction: Reduction) -> Self {
        Self::Builtin(reduction)
    }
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
            Self::Identity => "identity",
            Self::Tuple => "tuple",
            Self::GetTupleElement { .. } => "get_tuple_element",
            Self::Convert(_) => "convert",
            Self::Iota { .. } => "iota",
            Self::BitcastConvert(_) => "bitcast_convert",
            Self::ReducePrecision { .. } => "reduce_precision",
            Self::Compare { .. } => "compare",
            Self::Select => "select",
            Self::Clamp => "clamp",
            Self::Fma => "fma",
            Self::Broadcast { .. } => "broadcast",
            Self::Reshape { .. } => "reshape",
            Self::Transpose { .. } => "transpose",
            Self::Reverse { .. } => "reverse",
            Self::Slice(_) => "slice",
            Self::DynamicSlice { .. } => "dynamic_slice",
            Self::DynamicUpdateSlice => "dynamic_update_slice",
            Self::Pad(_) => "pad",
            Self::Concatenate { .. } => "concatenate",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::Reduce { .. } => "reduce",
            Self::ReduceWindow { .. } => "reduce_window",
            Self::SelectAndScatter { .. } => "select_and_scatter",
            Self::Dot(_) => "dot",
            Self::Convolution(_) => "convolution",
            Self::Sort { .. } => "sort",
            Self::TopK { .. } => "top_k",
            Self::Map { .. } => "map",
            Self::RaggedDot(_) => "ragged_dot",
            Self::RngBitGenerator { .. } => "rng_bit_generator",
            Self::Fft { .. } => "fft",
            Self::Cholesky { .. } => "cholesky",
            Self::Factorize(_) => "factorize",
            Self::TriangularSolve(_) => "triangular_solve",
            Self::TridiagonalSolve => "tridiagonal_solve",
            Self::HouseholderProduct => "householder_product",
            Self::HouseholderMultiply { .. } => "householder_multiply",
            Self::Scan(_) => "scan",
            Self::Callback(_) => "callback",
            Self::Fail { .. } => "fail",
            Self::Call { .. } => "call",
            Self::While { .. } => "while",
            Self::Conditional { .. } => "conditional",
            Self::OptimizationBarrier => "optimization_barrier",
            Self::Binary(op) => return op.fmt(f),
            Self::Unary(op) => return op.fmt(f),
            Self::Collective { collective, .. } => return collective.fmt(f),
            Self::Permute { .. } => "collective_permute",
            Self::Send { .. } => "send",
            Self::Receive { .. } => "receive",
            Self::Split(_) => "split",
            Self::Join(_) => "join",
        })
    }
}

impl<R> fmt::Display for CollectiveOp<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::AllReduce { .. } => "all_reduce",
            Self::AllGather { .. } => "all_gather",
            Self::ReduceScatter { .. } => "reduce_scatter",
            Self::AllToAll { .. } | Self::TupleAllToAll => "all_to_all",
            Self::RaggedAllToAll => "ragged_all_to_all",
            Self::Broadcast | Self::BroadcastFromRoots => "collective_broadcast",
        })
    }
}
