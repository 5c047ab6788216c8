//! The methods for values, collectives and element-wise arithmetic.

use super::{Builder, Function, Node};
use crate::collective::groups::{GroupMode, ReplicaGroup};
use crate::collective::reduce::Reduction;
use crate::program::graph::{Binary, CollectiveOp, Op, Reducer, Tiling, Unary, ValueShape};
use crate::tensor::{ElementType, Tensor};

/// Who takes part in a collective with whom. A device's rank is its position in its group.
///
/// Groups must hold every id exactly once and be of one size, unless an op says otherwise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Groups {
    groups: Vec<ReplicaGroup>,
    mode: GroupMode,
}

impl Groups {
    /// One group of every id, in order.
    pub fn all() -> Self {
        Self::new([])
    }

    /// These groups. None at all are the same as [`all`](Self::all).
    pub fn new(groups: impl IntoIterator<Item = ReplicaGroup>) -> Self {
        Self { groups: groups.into_iter().collect(), mode: GroupMode::default() }
    }

    /// Sets what the ids count. By default they are replicas.
    #[must_use]
    pub fn with_mode(self, mode: GroupMode) -> Self {
        Self { mode, ..self }
    }
}

/// # Values
impl Builder {
    /// The next argument, of which each device takes this shape. In a graph with a [`split`](Self::split) or a
    /// [`join`](Self::join) it is the shape of the whole array.
    pub fn parameter(&self, shape: impl Into<ValueShape>) -> Node<'_> {
        let node = {
            let mut draft = self.draft.lock();
            let number = draft.parameter_count;
            draft.parameter_count += 1;
            self.push_to(&mut draft, Op::Parameter { number }, &[])
        };
        node.declared(shape)
    }

    /// A value that is the same on every device.
    pub fn constant(&self, value: Tensor) -> Node<'_> {
        self.push(Op::Constant(value), &[])
    }

    /// The device's replica, as a `u32` scalar.
    pub fn replica_id(&self) -> Node<'_> {
        self.push(Op::ReplicaId, &[])
    }

    /// The device's partition, as a `u32` scalar.
    pub fn partition_id(&self) -> Node<'_> {
        self.push(Op::PartitionId, &[])
    }

    /// A tuple. At the root it gives several results, flattened depth first.
    pub fn tuple<'n>(&self, elements: impl AsRef<[Node<'n>]>) -> Node<'_> {
        self.push(Op::Tuple, elements.as_ref())
    }

    /// One element of a tuple.
    pub fn get_tuple_element(&self, tuple: Node<'_>, index: usize) -> Node<'_> {
        self.push(Op::GetTupleElement { index }, &[tuple])
    }

    /// An array in another element type. Floats round to the nearest value, or toward zero and saturating to an
    /// integer. Integers keep their low bits.
    pub fn convert(&self, input: Node<'_>, element_type: ElementType) -> Node<'_> {
        self.push(Op::Convert(element_type), &[input])
    }
}

/// # Collectives
///
/// A method with `inputs` treats each array on its own. One gives an array, and several give a tuple.
impl Builder {
    /// Every member gets the reduction of its group's arrays. The groups may differ in size.
    ///
    /// Here and in [`reduce_scatter`](Self::reduce_scatter), the reduction may have a [wire format](Reduction::with_wire).
    pub fn all_reduce<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        reduction: Reduction,
        groups: &Groups,
    ) -> Node<'_> {
        self.collective(CollectiveOp::AllReduce { reducer: reduction.into() }, inputs.as_ref(), groups)
    }

    /// Every member gets its group's arrays, joined along `dimension` in rank order.
    pub fn all_gather<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        dimension: usize,
        groups: &Groups,
    ) -> Node<'_> {
        self.collective(CollectiveOp::AllGather { dimension }, inputs.as_ref(), groups)
    }

    /// The group's reduction is cut along `dimension` into a block per member, and rank i gets block i.
    pub fn reduce_scatter<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        reduction: Reduction,
        dimension: usize,
        groups: &Groups,
    ) -> Node<'_> {
        self.collective(
            CollectiveOp::ReduceScatter { reducer: reduction.into(), dimension },
            inputs.as_ref(),
            groups,
        )
    }

    /// Cuts `dimension` into a block per member. Block j of rank i's result is block i of rank j.
    pub fn all_to_all(&self, input: Node<'_>, dimension: usize, groups: &Groups) -> Node<'_> {
        self.collective(CollectiveOp::AllToAll { dimension }, &[input], groups)
    }

    /// Takes a block for each member and gives a tuple. Element j of rank i's result is block i of rank j.
    pub fn all_to_all_tuple<'n>(&self, blocks: impl AsRef<[Node<'n>]>, groups: &Groups) -> Node<'_> {
        self.collective(CollectiveOp::TupleAllToAll, blocks.as_ref(), groups)
    }

    /// Exchanges runs of rows whose lengths are data. The operands are in XLA's order.
    ///
    /// The result starts as `output`. With U updates per member, for entry `e = j*U + u`, rank i copies
    /// `send_sizes[e]` rows from its `input` at `input_offsets[e]` into the result of rank j at
    /// `output_offsets[e]`. Rank j's `receive_sizes[i*U + u]` must be that size.
    #[expect(clippy::too_many_arguments, reason = "XLA's op has six operands")]
    pub fn ragged_all_to_all(
        &self,
        input: Node<'_>,
        output: Node<'_>,
        input_offsets: Node<'_>,
        send_sizes: Node<'_>,
        output_offsets: Node<'_>,
        receive_sizes: Node<'_>,
        groups: &Groups,
    ) -> Node<'_> {
        let inputs = [input, output, input_offsets, send_sizes, output_offsets, receive_sizes];
        self.collective(CollectiveOp::RaggedAllToAll, &inputs, groups)
    }

    /// Every member gets the arrays of the member that is listed first. The groups may differ in size, and a
    /// device in no group gets zeros.
    pub fn collective_broadcast<'n>(&self, inputs: impl AsRef<[Node<'n>]>, groups: &Groups) -> Node<'_> {
        self.collective(CollectiveOp::Broadcast, inputs.as_ref(), groups)
    }

    /// A broadcast whose roots are data. `roots` has an `s32` for each input: the rank of the member that sends it.
    pub fn collective_broadcast_from<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        roots: Node<'n>,
        groups: &Groups,
    ) -> Node<'_> {
        self.collective(CollectiveOp::BroadcastFromRoots, &[inputs.as_ref(), &[roots]].concat(), groups)
    }

    /// In each `(source, target)` pair the target gets the source's arrays. Any other device gets zeros.
    pub fn collective_permute<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        pairs: &[(usize, usize)],
        mode: GroupMode,
    ) -> Node<'_> {
        self.push(Op::Permute { pairs: pairs.to_vec(), mode }, inputs.as_ref())
    }

    /// An all-reduce that folds in rank order with a function from two scalars to one.
    pub fn all_reduce_with<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        reducer: &Function,
        groups: &Groups,
    ) -> Node<'_> {
        self.collective(
            CollectiveOp::AllReduce { reducer: Reducer::Computation(reducer.name.clone()) },
            inputs.as_ref(),
            groups,
        )
    }

    /// A reduce-scatter that folds in rank order with a function from two scalars to one.
    pub fn reduce_scatter_with<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        reducer: &Function,
        dimension: usize,
        groups: &Groups,
    ) -> Node<'_> {
        let reducer = Reducer::Computation(reducer.name.clone());
        self.collective(CollectiveOp::ReduceScatter { reducer, dimension }, inputs.as_ref(), groups)
    }

    /// Each source starts to send the value to its target, and goes on. It gives an empty tuple. Messages between
    /// two devices on one channel arrive in order, and every one must be received.
    pub fn send(
        &self,
        value: Node<'_>,
        pairs: &[(usize, usize)],
        mode: GroupMode,
        channel: usize,
    ) -> Node<'_> {
        self.push(Op::Send { source_target_pairs: pairs.to_vec(), group_mode: mode, channel }, &[value])
    }

    /// Each target waits for the next value that its source sends on the channel. Any other device gets zeros.
    pub fn receive(
        &self,
        shape: impl Into<ValueShape>,
        pairs: &[(usize, usize)],
        mode: GroupMode,
        channel: usize,
    ) -> Node<'_> {
        self.push(Op::Receive { source_target_pairs: pairs.to_vec(), group_mode: mode, channel }, &[])
            .declared(shape)
    }

    /// This device's tile of an array that is the same on all. The graph then takes and returns whole arrays, and
    /// an argument that is only split reaches each device as its tile.
    pub fn split(&self, whole: Node<'_>, tiling: &Tiling) -> Node<'_> {
        self.push(Op::Split(tiling.clone()), &[whole])
    }

    /// The whole array whose tiles the devices hold. The graph then takes and returns whole arrays, and a result
    /// that is only joined stays on the devices as tiles.
    pub fn join(&self, tile: Node<'_>, tiling: &Tiling) -> Node<'_> {
        self.push(Op::Join(tiling.clone()), &[tile])
    }

    fn collective(&self, collective: CollectiveOp, inputs: &[Node<'_>], groups: &Groups) -> Node<'_> {
        let Groups { groups, mode } = groups.clone();
        self.push(Op::Collective { collective, groups, mode }, inputs)
    }
}

/// Writes a documented method for each element-wise op with two operands.
macro_rules! binary {
    ($($(#[$doc:meta])* $method:ident => $op:ident,)*) => {$(
        $(#[$doc])*
        pub fn $method(&self, left: Node<'_>, right: Node<'_>) -> Node<'_> {
            self.push(Op::Binary(Binary::$op), &[left, right])
        }
    )*};
}

/// Writes a documented method for each element-wise op with one operand.
macro_rules! unary {
    ($($(#[$doc:meta])* $method:ident => $op:ident,)*) => {$(
        $(#[$doc])*
        pub fn $method(&self, input: Node<'_>) -> Node<'_> {
            self.push(Op::Unary(Unary::$op), &[input])
        }
    )*};
}

/// # Element-wise arithmetic
///
/// Two operands have one element type, and the same dimensions unless one is a scalar. Integers wrap.
impl Builder {
    binary! {
        /// The sum. On booleans it is or.
        add => Add,
        /// The difference.
        subtract => Subtract,
        /// The product. On booleans it is and.
        multiply => Multiply,
        /// The quotient. Integers round toward zero, and an integer divided by 0 has all bits set.
        divide => Divide,
        /// The remainder, with the sign of `left`. An integer's remainder by 0 is that integer.
        remainder => Remainder,
        /// The lesser value. NaN wins, and -0 is below +0.
        minimum => Minimum,
        /// The greater value. NaN wins, and +0 is above -0.
        maximum => Maximum,
        /// Bitwise and, for integers and booleans.
        and => And,
        /// Bitwise or, for integers and booleans.
        or => Or,
        /// Bitwise exclusive or, for integers and booleans.
        xor => Xor,
        /// The first input to the power of the second. An integer to a negative power is 0, unless it is 1 or -1.
        power => Power,
        /// The angle of the point whose y is the first input and whose x is the second, for real floats.
        atan2 => Atan2,
        /// A shift of integers. By the width or more, or a negative amount, it gives 0.
        shift_left => ShiftLeft,
        /// A shift of integers that repeats the top bit.
        shift_right_arithmetic => ShiftRightArithmetic,
        /// A shift of integers that brings in zeros.
        shift_right_logical => ShiftRightLogical,
        /// The upper half of the full product of two integers.
        mulhi => Mulhi,
        /// The complex number with this real and this imaginary part, from f32 or f64.
        complex => Complex,
    }

    /// `left * right + addend` for real floats, rounded once. Any of the three may be a scalar.
    pub fn fma(&self, left: Node<'_>, right: Node<'_>, addend: Node<'_>) -> Node<'_> {
        self.push(Op::Fma, &[left, right, addend])
    }

    unary! {
        /// The negative.
        negate => Negate,
        /// The absolute value, which is real for a complex number.
        abs => Abs,
        /// Bitwise not, for integers and booleans.
        not => Not,
        /// -1, 0 or 1. Zeros and NaN stay as they are, and a complex number is divided by its magnitude.
        sign => Sign,
        /// Rounds real floats down.
        floor => Floor,
        /// Rounds real floats up.
        ceil => Ceil,
        /// Rounds real floats to whole numbers, with ties away from zero.
        round_nearest_afz => RoundNearestAfz,
        /// Rounds real floats to whole numbers, with ties to even.
        round_nearest_even => RoundNearestEven,
        /// The square root.
        sqrt => Sqrt,
        /// One over the square root.
        rsqrt => Rsqrt,
        /// The cube root of a real float.
        cbrt => Cbrt,
        /// e to the power of the input.
        exponential => Exponential,
        /// The exponential less 1, accurate near 0.
        exponential_minus_one => ExponentialMinusOne,
        /// The natural logarithm.
        log => Log,
        /// The logarithm of 1 more than the input, accurate near 0.
        log_plus_one => LogPlusOne,
        /// `1 / (1 + exponential(-x))`.
        logistic => Logistic,
        /// The sine.
        sine => Sine,
        /// The cosine.
        cosine => Cosine,
        /// The tangent.
        tan => Tan,
        /// The inverse sine.
        asin => Asin,
        /// The inverse cosine.
        acos => Acos,
        /// The hyperbolic sine.
        sinh => Sinh,
        /// The hyperbolic cosine.
        cosh => Cosh,
        /// The hyperbolic tangent.
        tanh => Tanh,
        /// The inverse hyperbolic sine.
        asinh => Asinh,
        /// The inverse hyperbolic cosine.
        acosh => Acosh,
        /// The inverse hyperbolic tangent.
        atanh => Atanh,
        /// The error function of a real float.
        erf => Erf,
        /// Whether a real float is neither infinite nor NaN.
        is_finite => IsFinite,
        /// The number of bits that are set in an integer.
        popcnt => Popcnt,
        /// The number of zeros above the highest bit that is set in an integer.
        count_leading_zeros => CountLeadingZeros,
        /// The real part.
        real => Real,
        /// The imaginary part, which is 0 for a real float.
        imag => Imag,
        /// 2 to the power of the input.
        exp2 => Exp2,
        /// The logarithm to base 2.
        log2 => Log2,
        /// The natural logarithm of the absolute value of the gamma function, for real floats.
        lgamma => Lgamma,
        /// The derivative of [`lgamma`](Self::lgamma), for real floats. It is NaN at the negative integers.
        digamma => Digamma,
    }
}
