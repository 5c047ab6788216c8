//! Converts a graph's ops to and from their protobuf messages.

use crate::collective::groups::{GroupMode, ReplicaGroup};
use crate::collective::reduce::codec::{decode_reduction, encode_reduction};
use crate::error::{Error, Result, error, require};
use crate::program::graph::{
    Binary, Callback, CollectiveOp, Comparison, Convolution, Dot, Factorization, FftKind, Indexing, Op,
    Padding, RaggedDot, RandomAlgorithm, Reducer, Scan, SliceDimension, Tiling, Transposition,
    TriangularSolve, Unary, WindowDimension,
};
use crate::tensor::ElementType;
use crate::wire::enums::{decode_enum, encode_enum};
use crate::wire::proto::v1::{self, node};
use crate::wire::tensor::element_type;

const COMPARISONS: [(Comparison, v1::Comparison); 6] = [
    (Comparison::Eq, v1::Comparison::Eq),
    (Comparison::Ne, v1::Comparison::Ne),
    (Comparison::Lt, v1::Comparison::Lt),
    (Comparison::Le, v1::Comparison::Le),
    (Comparison::Gt, v1::Comparison::Gt),
    (Comparison::Ge, v1::Comparison::Ge),
];

const GROUP_MODES: [(GroupMode, v1::GroupMode); 5] = [
    (GroupMode::CrossReplica, v1::GroupMode::CrossReplica),
    (GroupMode::CrossPartition, v1::GroupMode::CrossPartition),
    (GroupMode::CrossReplicaAndPartition, v1::GroupMode::CrossReplicaAndPartition),
    (GroupMode::FlattenedId, v1::GroupMode::FlattenedId),
    (GroupMode::CrossReplica, v1::GroupMode::Unspecified),
];

const FFT_KINDS: [(FftKind, v1::FftKind); 4] = [
    (FftKind::Forward, v1::FftKind::Forward),
    (FftKind::Inverse, v1::FftKind::Inverse),
    (FftKind::RealForward, v1::FftKind::RealForward),
    (FftKind::RealInverse, v1::FftKind::RealInverse),
];

const TRANSPOSITIONS: [(Transposition, v1::Transposition); 3] = [
    (Transposition::None, v1::Transposition::Unspecified),
    (Transposition::Transpose, v1::Transposition::Transpose),
    (Transposition::Adjoint, v1::Transposition::Adjoint),
];

const RANDOM_ALGORITHMS: [(RandomAlgorithm, v1::RandomAlgorithm); 3] = [
    (RandomAlgorithm::Philox, v1::RandomAlgorithm::Philox),
    (RandomAlgorithm::ThreeFry, v1::RandomAlgorithm::ThreeFry),
    (RandomAlgorithm::Philox, v1::RandomAlgorithm::Unspecified),
];

/// Each factorisation, with these settings if it has them.
fn factorizations(lower: bool, full_matrices: bool) -> [(Factorization, v1::Factorization); 10] {
    [
        (Factorization::Cholesky { lower }, v1::Factorization::Cholesky),
        (Factorization::Lu, v1::Factorization::Lu),
        (Factorization::Qr, v1::Factorization::Qr),
        (Factorization::PivotedQr, v1::Factorization::PivotedQr),
        (Factorization::Hessenberg, v1::Factorization::Hessenberg),
        (Factorization::Tridiagonal { lower }, v1::Factorization::Tridiagonal),
        (Factorization::SymmetricEigen { lower }, v1::Factorization::SymmetricEigen),
        (Factorization::Svd { full_matrices }, v1::Factorization::Svd),
        (Factorization::Eigen, v1::Factorization::Eigen),
        (Factorization::Schur, v1::Factorization::Schur),
    ]
}

fn decode_factorization(message: &v1::Factorize) -> Result<Factorization> {
    let kind = decode_enum(&factorizations(message.lower, message.full_matrices), "kind", message.kind)?;
    require!(
        encode_factorization(kind) == *message,
        "it sets lower or full_matrices, which its kind does not take"
    );
    Ok(kind)
}

fn encode_factorization(kind: Factorization) -> v1::Factorize {
    use Factorization::{Cholesky, Svd, SymmetricEigen, Tridiagonal};
    let lower = matches!(
        kind,
        Cholesky { lower: true } | Tridiagonal { lower: true } | SymmetricEigen { lower: true }
    );
    let full_matrices = kind == Svd { full_matrices: true };
    v1::Factorize { kind: encode_enum(&factorizations(lower, full_matrices), kind), lower, full_matrices }
}

/// Checks that a size or an index is not negative.
fn index(field: &str, value: i64) -> Result<usize> {
    usize::try_from(value).map_err(|_| error!(InvalidArgument, "{field} cannot be negative, but is {value}"))
}

/// A setting of an op, which a message holds as a `Wire`. `name` is the field's, for errors.
trait Field<Wire>: Sized {
    fn decode(wire: &Wire, name: &str) -> Result<Self>;
    fn encode(&self) -> Wire;
}

/// Implements [`Field`] from our type, the message's type, a closure that decodes and a closure that encodes.
macro_rules! fields {
    ($($ours:ty, $wire:ty, $decode:expr, $encode:expr;)*) => {$(
        impl Field<$wire> for $ours {
            fn decode(wire: &$wire, name: &str) -> Result<Self> {
                let decode: fn(&$wire, &str) -> Result<Self> = $decode;
                decode(wire, name)
            }

            fn encode(&self) -> $wire {
                let encode: fn(&Self) -> $wire = $encode;
                encode(self)
            }
        }
    )*};
}

fields! {
    usize, i64, |&wire, name| index(name, wire), |&value| i64::try_from(value).unwrap_or(i64::MAX);
    i64, i64, |&wire, _| Ok(wire), |&value| value;
    bool, bool, |&wire, _| Ok(wire), |&value| value;
    String, String, |wire, _| Ok(wire.clone()), String::clone;
    Comparison, i32, |&wire, name| decode_enum(&COMPARISONS, name, wire), |&value| encode_enum(&COMPARISONS, value);
    GroupMode, i32, |&wire, name| decode_enum(&GROUP_MODES, name, wire), |&value| encode_enum(&GROUP_MODES, value);
    FftKind, i32, |&wire, name| decode_enum(&FFT_KINDS, name, wire), |&value| encode_enum(&FFT_KINDS, value);
    Transposition, i32, |&wire, name| decode_enum(&TRANSPOSITIONS, name, wire),
        |&value| encode_enum(&TRANSPOSITIONS, value);
    RandomAlgorithm, i32, |&wire, name| decode_enum(&RANDOM_ALGORITHMS, name, wire),
        |&value| encode_enum(&RANDOM_ALGORITHMS, value);
    Option<usize>, Option<i64>, |wire, name| wire.map(|wire| index(name, wire)).transpose(),
        |value| value.map(|value| value.encode());
    Dot, Option<v1::Dot>, |wire, name| Field::decode(required(wire, name)?, name), |dot| Some(dot.encode());
    ElementType, i32, |&wire, _| element_type(wire), |&value| value as i32;
    Option<ElementType>, i32, |&wire, _| (wire != 0).then(|| element_type(wire)).transpose(),
        |value| value.map_or(0, |value| value as i32);
    crate::tensor::Shape, Option<v1::Shape>, |wire, name| required(wire, name)?.try_into(), |shape| Some(shape.into());
    Box<Indexing>, Option<v1::Indexing>, |wire, name| Field::decode(required(wire, name)?, name).map(Box::new),
        |indexing| Some(Indexing::encode(indexing));
    Tiling, Option<v1::Tiling>, |wire, name| required(wire, name)?.try_into(), |tiling| Some(tiling.into());
    ReplicaGroup, v1::ReplicaGroup,
        |wire, _| Ok(ReplicaGroup { replica_ids: Field::decode(&wire.replica_ids, "an id in a group")? }),
        |group| v1::ReplicaGroup { replica_ids: group.replica_ids.encode() };
    (usize, usize), v1::SourceTarget, |wire, _| Ok((index("source", wire.source)?, index("target", wire.target)?)),
        |(source, target)| v1::SourceTarget { source: source.encode(), target: target.encode() };
}

fn required<'a, T>(field: &'a Option<T>, name: &str) -> Result<&'a T> {
    field.as_ref().ok_or_else(|| error!(InvalidArgument, "{name} is not set"))
}

impl<Wire, T: Field<Wire>> Field<Vec<Wire>> for Vec<T> {
    fn decode(wire: &Vec<Wire>, name: &str) -> Result<Self> {
        wire.iter().map(|item| T::decode(item, name)).collect()
    }

    fn encode(&self) -> Vec<Wire> {
        self.iter().map(T::encode).collect()
    }
}

impl TryFrom<&v1::Tiling> for Tiling {
    type Error = Error;

    fn try_from(message: &v1::Tiling) -> Result<Self> {
        let dimensions =
            message.dimensions.iter().map(|dimension| Field::decode(&dimension.axes, "a mesh axis"));
        let dimensions: Vec<Vec<usize>> = dimensions.collect::<Result<_>>()?;
        Self::new(&Vec::decode(&message.mesh, "the size of a mesh axis")?, &dimensions)
    }
}

impl From<&Tiling> for v1::Tiling {
    fn from(tiling: &Tiling) -> Self {
        let dimensions = tiling.dimensions.iter().map(|axes| v1::tiling::Dimension { axes: axes.encode() });
        Self { mesh: tiling.mesh.encode(), dimensions: dimensions.collect() }
    }
}

/// Implements [`Field`] for structs that have the same name and the same fields as their messages. For the fields after
/// the semicolon, an unset value of 0 means 1.
macro_rules! messages {
    ($($name:ident { $($field:ident)*; $($step:ident)* })*) => {$(
        impl Field<v1::$name> for $name {
            fn decode(wire: &v1::$name, _: &str) -> Result<Self> {
                Ok(Self {
                    $($field: Field::decode(&wire.$field, stringify!($field))?,)*
                    $($step: index(stringify!($step), wire.$step)?.max(1),)*
                })
            }

            fn encode(&self) -> v1::$name {
                v1::$name { $($field: self.$field.encode(),)* $($step: self.$step.encode(),)* }
            }
        }
    )*};
}

messages! {
    SliceDimension { start limit; stride }
    Padding { low high interior; }
    WindowDimension { size padding_low padding_high reversed; stride window_dilation base_dilation }
    Indexing {
        window_dimensions collapsed_dimensions indexed_dimensions index_vector_dimension
        operand_batch_dimensions indices_batch_dimensions;
    }
    Dot {
        left_contracting_dimensions right_contracting_dimensions left_batch_dimensions right_batch_dimensions
        element_type;
    }
    Convolution {
        window input_dimensions kernel_dimensions output_dimensions element_type;
        feature_group_count batch_group_count
    }
    RaggedDot { dot ragged_dimension group_dimension; }
    TriangularSolve { right_side lower unit_diagonal transposition; }
    Scan { dimension carry_count reverse computation; }
    Callback { label tag from_every_device has_answer; }
}

/// Writes the conversion of an op in both directions. Most ops and their fields have the same names on both sides, so
/// each is listed only once below, under its form:
///
/// `binary` and `unary` are the element-wise ops. `one_field` are variants that wrap the one field of their message.
/// `settings` are variants that wrap a struct with the fields of their message. `fields` are variants with named fields, each followed by the name of its message.
///
/// The other ops have arms of their own here.
macro_rules! convert_ops {
    (
        binary: $($binary:ident)*;
        unary: $($unary:ident)*;
        one_field: $($wrapper:ident($only:ident))*;
        settings: $($settings:ident)*;
        fields: $($variant:ident $message:ident { $($field:ident)* })*
    ) => {
        impl TryFrom<&node::Op> for Op {
            type Error = Error;

            fn try_from(message: &node::Op) -> Result<Self> {
                Ok(match message {
                    $(node::Op::$binary(_) => Self::Binary(Binary::$binary),)*
                    $(node::Op::$unary(_) => Self::Unary(Unary::$unary),)*
                    $(node::Op::$wrapper(op) => Self::$wrapper(Field::decode(&op.$only, stringify!($only))?),)*
                    $(node::Op::$variant(v1::$message { $($field),* }) => {
                        Self::$variant { $($field: Field::decode($field, stringify!($field))?),* }
                    })*
                    $(node::Op::$settings(op) => Self::$settings($settings::decode(op, "the op")?.into()),)*
                    node::Op::Constant(tensor) => Self::Constant(tensor.try_into()?),
                    node::Op::Factorize(op) => Self::Factorize(decode_factorization(op)?),
                    node::Op::TopK(op) => Self::TopK { k: index("k", op.k)?, largest: !op.smallest },
                    node::Op::CollectivePermute(op) => Self::Permute {
                        pairs: Field::decode(&op.source_target_pairs, "source_target_pairs")?,
                        mode: Field::decode(&op.group_mode, "group_mode")?,
                    },
                    node::Op::AllReduce(op) => {
                        let reducer = decode_reducer(op.reduction, &op.reducer)?;
                        over_groups(CollectiveOp::AllReduce { reducer }, &op.replica_groups, op.group_mode)?
                    }
                    node::Op::AllGather(op) => {
                        let dimension = index("dimension", op.dimension)?;
                        over_groups(CollectiveOp::AllGather { dimension }, &op.replica_groups, op.group_mode)?
                    }
                    node::Op::ReduceScatter(op) => {
                        let reducer = decode_reducer(op.reduction, &op.reducer)?;
                        let dimension = index("dimension", op.dimension)?;
                        let collective = CollectiveOp::ReduceScatter { reducer, dimension };
                        over_groups(collective, &op.replica_groups, op.group_mode)?
                    }
                    node::Op::AllToAll(op) => {
                        let collective = match op.dimension {
                            Some(dimension) => CollectiveOp::AllToAll { dimension: index("dimension", dimension)? },
                            None => CollectiveOp::TupleAllToAll,
                        };
                        over_groups(collective, &op.replica_groups, op.group_mode)?
                    }
                    node::Op::RaggedAllToAll(op) => {
                        over_groups(CollectiveOp::RaggedAllToAll, &op.replica_groups, op.group_mode)?
                    }
                    node::Op::CollectiveBroadcast(op) => {
                        let collective =
                            if op.has_dynamic_root { CollectiveOp::BroadcastFromRoots } else { CollectiveOp::Broadcast };
                        over_groups(collective, &op.replica_groups, op.group_mode)?
                    }
                })
            }
        }

        impl From<&Op> for node::Op {
            fn from(op: &Op) -> Self {
                match op {
                    $(Op::Binary(Binary::$binary) => Self::$binary(v1::Binary {}),)*
                    $(Op::Unary(Unary::$unary) => Self::$unary(v1::Unary {}),)*
                    $(Op::$wrapper(value) => Self::$wrapper(v1::$wrapper { $only: value.encode() }),)*
                    $(Op::$variant { $($field),* } => Self::$variant(v1::$message { $($field: $field.encode()),* }),)*
                    Op::Constant(tensor) => Self::Constant(tensor.into()),
                    $(Op::$settings(settings) => Self::$settings($settings::encode(settings)),)*
                    &Op::Factorize(kind) => Self::Factorize(encode_factorization(kind)),
                    Op::TopK { k, largest } => Self::TopK(v1::TopK { k: k.encode(), smallest: !largest }),
                    Op::Permute { pairs, mode } => Self::CollectivePermute(v1::CollectivePermute {
                        source_target_pairs: pairs.encode(),
                        group_mode: mode.encode(),
                    }),
                    Op::Collective { collective, groups, mode } => {
                        encode_collective(collective, groups.encode(), mode.encode())
                    }
                }
            }
        }
    };
}

convert_ops! {
    binary: Add Subtract Multiply Divide Remainder Minimum Maximum And Or Xor Power Atan2 ShiftLeft
        ShiftRightArithmetic ShiftRightLogical Mulhi Complex;
    unary: Negate Abs Not Sign Floor Ceil RoundNearestAfz RoundNearestEven Sqrt Rsqrt Cbrt Exponential
        ExponentialMinusOne Log LogPlusOne Logistic Sine Cosine Tan Asin Acos Sinh Cosh Tanh Asinh Acosh
        Atanh Erf IsFinite Popcnt CountLeadingZeros Real Imag Exp2 Log2 Lgamma Digamma;
    one_field: Convert(element_type) BitcastConvert(element_type) Slice(dimensions) Pad(dimensions)
        Split(tiling) Join(tiling);
    settings: Dot Convolution RaggedDot TriangularSolve Scan Callback;
    fields:
        Parameter Parameter { number }
        ReplicaId ReplicaId {}
        PartitionId PartitionId {}
        Iota Iota { shape dimension }
        Identity Identity {}
        Tuple Tuple {}
        GetTupleElement GetTupleElement { index }
        ReducePrecision ReducePrecision { exponent_bits mantissa_bits }
        Compare Compare { direction total_order }
        Select Select {}
        Clamp Clamp {}
        Fma Fma {}
        Broadcast Broadcast { sizes dimensions }
        Reshape Reshape { sizes }
        Transpose Transpose { permutation }
        Reverse Reverse { dimensions }
        DynamicSlice DynamicSlice { sizes }
        DynamicUpdateSlice DynamicUpdateSlice {}
        Concatenate Concatenate { dimension }
        Gather Gather { indexing slice_sizes }
        Scatter Scatter { indexing combiner }
        Reduce Reduce { dimensions reducer }
        ReduceWindow ReduceWindow { window reducer }
        SelectAndScatter SelectAndScatter { window selector combiner }
        Sort Sort { dimension comparator }
        Map MapElements { computation }
        Call CallComputation { computation }
        While While { condition body }
        Conditional Conditional { branches }
        OptimizationBarrier OptimizationBarrier {}
        RngBitGenerator RngBitGenerator { algorithm shape }
        Fft Fft { kind lengths }
        Cholesky Cholesky { lower }
        TridiagonalSolve TridiagonalSolve {}
        HouseholderProduct HouseholderProduct {}
        HouseholderMultiply HouseholderMultiply { right_side adjoint }
        Fail Fail { messages }
        Send SendValue { source_target_pairs group_mode channel }
        Receive ReceiveValue { source_target_pairs group_mode channel }
}

/// A message gives either the number of a builtin reduction or the name of a computation.
fn decode_reducer(number: i32, name: &str) -> Result<Reducer> {
    if name.is_empty() {
        return decode_reduction(number).map(Reducer::Builtin);
    }
    require!(number == 0, "reduction and reducer are both set");
    Ok(Reducer::Computation(name.to_owned()))
}

fn encode_reducer(reducer: &Reducer) -> (i32, String) {
    match reducer {
        &Reducer::Builtin(reduction) => (encode_reduction(reduction), String::new()),
        Reducer::Computation(name) => (0, name.clone()),
    }
}

/// Completes a collective with its groups and their mode.
fn over_groups(collective: CollectiveOp, groups: &[v1::ReplicaGroup], mode: i32) -> Result<Op> {
    let groups = groups.iter().map(|group| Field::decode(group, "replica_groups")).collect::<Result<_>>()?;
    Ok(Op::Collective { collective, groups, mode: Field::decode(&mode, "group_mode")? })
}

fn encode_collective(
    collective: &CollectiveOp,
    replica_groups: Vec<v1::ReplicaGroup>,
    group_mode: i32,
) -> node::Op {
    match collective {
        CollectiveOp::AllReduce { reducer } => {
            let (reduction, reducer) = encode_reducer(reducer);
            node::Op::AllReduce(v1::AllReduce { replica_groups, group_mode, reduction, reducer })
        }
        CollectiveOp::AllGather { dimension } => {
            node::Op::AllGather(v1::AllGather { replica_groups, group_mode, dimension: dimension.encode() })
        }
        CollectiveOp::ReduceScatter { reducer, dimension } => {
            let (reduction, reducer) = encode_reducer(reducer);
            let dimension = dimension.encode();
            node::Op::ReduceScatter(v1::ReduceScatter {
                replica_groups,
                group_mode,
                reduction,
                dimension,
                reducer,
            })
        }
        CollectiveOp::AllToAll { dimension } => node::Op::AllToAll(v1::AllToAll {
            replica_groups,
            group_mode,
            dimension: Some(dimension.encode()),
        }),
        CollectiveOp::TupleAllToAll => {
            node::Op::AllToAll(v1::AllToAll { replica_groups, group_mode, dimension: None })
        }
        CollectiveOp::RaggedAllToAll => {
            node::Op::RaggedAllToAll(v1::RaggedAllToAll { replica_groups, group_mode })
        }
        CollectiveOp::Broadcast | CollectiveOp::BroadcastFromRoots => {
            let has_dynamic_root = *collective == CollectiveOp::BroadcastFromRoots;
            node::Op::CollectiveBroadcast(v1::CollectiveBroadcast {
                replica_groups,
                group_mode,
                has_dynamic_root,
            })
        }
    }
}
