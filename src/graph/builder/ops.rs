//! A method for each op of `graph.proto`.

use super::{Builder, Node};
use crate::collective::groups::{GroupMode, ReplicaGroup};
use crate::graph::{Collective, Op};
use crate::kernel::Reduction;
use crate::kernel::elementwise::{Binary, Unary};
use crate::tensor::{ElementType, Shape, Tensor};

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
    /// The next argument, of which each device takes this shape.
    pub fn parameter(&self, shape: Shape) -> Node<'_> {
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
    pub fn all_reduce<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        reduction: Reduction,
        groups: &Groups,
    ) -> Node<'_> {
        self.collective(Collective::AllReduce { reduction }, inputs.as_ref(), groups)
    }

    /// Every member gets its group's arrays, joined along `dimension` in rank order.
    pub fn all_gather<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        dimension: usize,
        groups: &Groups,
    ) -> Node<'_> {
        self.collective(Collective::AllGather { dimension }, inputs.as_ref(), groups)
    }

    /// The group's reduction is cut along `dimension` into a block per member, and rank i gets block i.
    pub fn reduce_scatter<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        reduction: Reduction,
        dimension: usize,
        groups: &Groups,
    ) -> Node<'_> {
        self.collective(Collective::ReduceScatter { reduction, dimension }, inputs.as_ref(), groups)
    }

    /// Cuts `dimension` into a block per member. Block j of rank i's result is block i of rank j.
    pub fn all_to_all(&self, input: Node<'_>, dimension: usize, groups: &Groups) -> Node<'_> {
        self.collective(Collective::AllToAll { dimension }, &[input], groups)
    }

    /// Takes a block for each member and gives a tuple. Element j of rank i's result is block i of rank j.
    pub fn all_to_all_tuple<'n>(&self, blocks: impl AsRef<[Node<'n>]>, groups: &Groups) -> Node<'_> {
        self.collective(Collective::TupleAllToAll, blocks.as_ref(), groups)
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
        self.collective(Collective::RaggedAllToAll, &inputs, groups)
    }

    /// Every member gets the arrays of the member that is listed first. The groups may differ in size, and a
    /// device in no group gets zeros.
    pub fn collective_broadcast<'n>(&self, inputs: impl AsRef<[Node<'n>]>, groups: &Groups) -> Node<'_> {
        self.collective(Collective::Broadcast, inputs.as_ref(), groups)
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

    fn collective(&self, collective: Collective, inputs: &[Node<'_>], groups: &Groups) -> Node<'_> {
        let Groups { groups, mode } = groups.clone();
        self.push(Op::Collective { collective, groups, mode }, inputs)
    }
}

macro_rules! binary {
    ($($(#[$doc:meta])* $method:ident => $op:ident,)*) => {$(
        $(#[$doc])*
        pub fn $method(&self, left: Node<'_>, right: Node<'_>) -> Node<'_> {
            self.push(Op::Binary(Binary::$op), &[left, right])
        }
    )*};
}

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
    }

    unary! {
        /// The negative.
        negate => Negate,
        /// The absolute value of an integer or a real number.
        abs => Abs,
        /// Bitwise not, for integers and booleans.
        not => Not,
    }
}
