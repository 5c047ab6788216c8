//! The methods for XLA's other local ops, and for control flow. `local.proto` has the rules in full.

use std::ops::Range;

use super::{Builder, Function, Node};
use crate::program::graph::{
    Callback, Comparison, Convolution, Dot, Indexing, Op, Padding, RaggedDot, RandomAlgorithm, Scan,
    SliceDimension, WindowDimension,
};
use crate::tensor::{ElementType, Shape};

/// # Comparing and selecting
impl Builder {
    /// Booleans that say where the relation holds, by IEEE's rules.
    pub fn compare(&self, left: Node<'_>, direction: Comparison, right: Node<'_>) -> Node<'_> {
        self.push(Op::Compare { direction, total_order: false }, &[left, right])
    }

    /// The same, with floats in the order -NaN, -infinity, ..., -0, +0, ..., infinity, NaN.
    pub fn compare_in_total_order(&self, left: Node<'_>, direction: Comparison, right: Node<'_>) -> Node<'_> {
        self.push(Op::Compare { direction, total_order: true }, &[left, right])
    }

    /// Picks each element by a boolean. Any of the three may be a scalar.
    pub fn select(&self, choices: Node<'_>, on_true: Node<'_>, on_false: Node<'_>) -> Node<'_> {
        self.push(Op::Select, &[choices, on_true, on_false])
    }

    /// `minimum(maximum(low, input), high)`.
    pub fn clamp(&self, low: Node<'_>, input: Node<'_>, high: Node<'_>) -> Node<'_> {
        self.push(Op::Clamp, &[low, input, high])
    }

    /// The bytes as another type. A narrower one adds a last dimension, and a wider one takes it away.
    pub fn bitcast_convert(&self, input: Node<'_>, element_type: ElementType) -> Node<'_> {
        self.push(Op::BitcastConvert(element_type), &[input])
    }

    /// Rounds floats to a narrower format, without changing their type.
    pub fn reduce_precision(&self, input: Node<'_>, exponent_bits: usize, mantissa_bits: usize) -> Node<'_> {
        self.push(Op::ReducePrecision { exponent_bits, mantissa_bits }, &[input])
    }
}

/// # Rearranging
impl Builder {
    /// An array in which each element is its own index along `dimension`.
    pub fn iota(&self, shape: Shape, dimension: usize) -> Node<'_> {
        self.push(Op::Iota { shape, dimension }, &[])
    }

    /// A tuple of a generator's next state, and random integers of this shape.
    pub fn rng_bit_generator(&self, state: Node<'_>, algorithm: RandomAlgorithm, shape: Shape) -> Node<'_> {
        self.push(Op::RngBitGenerator { algorithm, shape }, &[state])
    }

    /// Repeats an array to fill `sizes`. For each of its dimensions, `dimensions` has the one that it becomes.
    pub fn broadcast(&self, input: Node<'_>, sizes: &[usize], dimensions: &[usize]) -> Node<'_> {
        self.push(Op::Broadcast { sizes: sizes.to_vec(), dimensions: dimensions.to_vec() }, &[input])
    }

    /// The elements in the same row-major order.
    pub fn reshape(&self, input: Node<'_>, sizes: &[usize]) -> Node<'_> {
        self.push(Op::Reshape { sizes: sizes.to_vec() }, &[input])
    }

    /// For each dimension of the result, `permutation` has the one of the input that it is.
    pub fn transpose(&self, input: Node<'_>, permutation: &[usize]) -> Node<'_> {
        self.push(Op::Transpose { permutation: permutation.to_vec() }, &[input])
    }

    /// Reverses the order along these dimensions.
    pub fn reverse(&self, input: Node<'_>, dimensions: &[usize]) -> Node<'_> {
        self.push(Op::Reverse { dimensions: dimensions.to_vec() }, &[input])
    }

    /// Takes a range and a step for each dimension.
    pub fn slice(&self, input: Node<'_>, ranges: &[(Range<usize>, usize)]) -> Node<'_> {
        let dimension = |(range, stride): &(Range<usize>, usize)| SliceDimension {
            start: range.start,
            limit: range.end,
            stride: *stride,
        };
        self.push(Op::Slice(ranges.iter().map(dimension).collect()), &[input])
    }

    /// Takes an integer scalar for each dimension: the start, which is clamped so that the slice fits.
    pub fn dynamic_slice<'n>(
        &self,
        input: Node<'n>,
        starts: impl AsRef<[Node<'n>]>,
        sizes: &[usize],
    ) -> Node<'_> {
        self.push(Op::DynamicSlice { sizes: sizes.to_vec() }, &[&[input], starts.as_ref()].concat())
    }

    /// The input with `update` written at the starts, which are clamped so that it fits.
    pub fn dynamic_update_slice<'n>(
        &self,
        input: Node<'n>,
        update: Node<'n>,
        starts: impl AsRef<[Node<'n>]>,
    ) -> Node<'_> {
        self.push(Op::DynamicUpdateSlice, &[&[input, update], starts.as_ref()].concat())
    }

    /// Takes a scalar to pad with, and a padding for each dimension.
    pub fn pad(&self, input: Node<'_>, value: Node<'_>, paddings: &[Padding]) -> Node<'_> {
        self.push(Op::Pad(paddings.to_vec()), &[input, value])
    }

    /// Joins arrays that differ in no other dimension.
    pub fn concatenate<'n>(&self, inputs: impl AsRef<[Node<'n>]>, dimension: usize) -> Node<'_> {
        self.push(Op::Concatenate { dimension }, inputs.as_ref())
    }

    /// Reads a slice at each index. Each start is clamped so that its slice fits.
    pub fn gather(
        &self,
        input: Node<'_>,
        indices: Node<'_>,
        indexing: &Indexing,
        slice_sizes: &[usize],
    ) -> Node<'_> {
        self.push(
            Op::Gather { indexing: Box::new(indexing.clone()), slice_sizes: slice_sizes.to_vec() },
            &[input, indices],
        )
    }

    /// Combines slices into arrays, and skips those that do not fit. `combiner` takes the old scalars and then
    /// the new ones.
    pub fn scatter<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        indices: Node<'n>,
        updates: impl AsRef<[Node<'n>]>,
        indexing: &Indexing,
        combiner: &Function,
    ) -> Node<'_> {
        let op = Op::Scatter { indexing: Box::new(indexing.clone()), combiner: combiner.name.clone() };
        self.push(op, &[inputs.as_ref(), &[indices], updates.as_ref()].concat())
    }
}

/// # Reductions, products and sorts
///
/// A method with `inputs` works on them together. One gives an array, and several give a tuple.
impl Builder {
    /// Takes a scalar to start from for each input. `reducer` takes the totals and then the next elements, in
    /// row-major order unless it has a form that is known to be associative.
    pub fn reduce<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        initials: impl AsRef<[Node<'n>]>,
        dimensions: &[usize],
        reducer: &Function,
    ) -> Node<'_> {
        let op = Op::Reduce { dimensions: dimensions.to_vec(), reducer: reducer.name.clone() };
        self.push(op, &[inputs.as_ref(), initials.as_ref()].concat())
    }

    /// Like [`reduce`](Self::reduce), for each place of a sliding window.
    pub fn reduce_window<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        initials: impl AsRef<[Node<'n>]>,
        window: &[WindowDimension],
        reducer: &Function,
    ) -> Node<'_> {
        let op = Op::ReduceWindow { window: window.to_vec(), reducer: reducer.name.clone() };
        self.push(op, &[inputs.as_ref(), initials.as_ref()].concat())
    }

    /// Starts from `initial` everywhere, and combines each element of `source` into the place that its window
    /// selects in `input`. `selector` says whether to keep the earlier of two scalars.
    pub fn select_and_scatter(
        &self,
        input: Node<'_>,
        source: Node<'_>,
        initial: Node<'_>,
        window: &[WindowDimension],
        selector: &Function,
        combiner: &Function,
    ) -> Node<'_> {
        let (selector, combiner) = (selector.name.clone(), combiner.name.clone());
        self.push(
            Op::SelectAndScatter { window: window.to_vec(), selector, combiner },
            &[input, source, initial],
        )
    }

    /// A matrix product, in any number of dimensions.
    pub fn dot(&self, left: Node<'_>, right: Node<'_>, dot: &Dot) -> Node<'_> {
        self.push(Op::Dot(Box::new(dot.clone())), &[left, right])
    }

    /// A dot in which `ragged_dimension` of the left array is cut into groups of the given sizes. If that is a dimension
    /// of the result, `group_dimension` of the right array has a matrix for each group.
    pub fn ragged_dot(
        &self,
        left: Node<'_>,
        right: Node<'_>,
        group_sizes: Node<'_>,
        dot: &Dot,
        ragged_dimension: usize,
        group_dimension: Option<usize>,
    ) -> Node<'_> {
        let settings = RaggedDot { dot: dot.clone(), ragged_dimension, group_dimension };
        self.push(Op::RaggedDot(Box::new(settings)), &[left, right, group_sizes])
    }

    /// Sums the products of a kernel and sliding windows.
    pub fn convolution(&self, input: Node<'_>, kernel: Node<'_>, convolution: &Convolution) -> Node<'_> {
        self.push(Op::Convolution(Box::new(convolution.clone())), &[input, kernel])
    }

    /// A stable sort. `comparator` takes two scalars of each input in turn, and says whether the first goes first.
    pub fn sort<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        dimension: usize,
        comparator: &Function,
    ) -> Node<'_> {
        self.push(Op::Sort { dimension, comparator: comparator.name.clone() }, inputs.as_ref())
    }

    /// A tuple of the `k` greatest values along the last dimension, in order, and their `s32` indices.
    pub fn top_k(&self, input: Node<'_>, k: usize) -> Node<'_> {
        self.push(Op::TopK { k, largest: true }, &[input])
    }

    /// The same for the `k` least.
    pub fn bottom_k(&self, input: Node<'_>, k: usize) -> Node<'_> {
        self.push(Op::TopK { k, largest: false }, &[input])
    }

    /// Applies a function from a scalar of each input to one scalar.
    pub fn map<'n>(&self, inputs: impl AsRef<[Node<'n>]>, function: &Function) -> Node<'_> {
        self.push(Op::Map { computation: function.name.clone() }, inputs.as_ref())
    }
}

/// # Control flow
impl Builder {
    /// The function's result for these arguments.
    pub fn call<'n>(&self, function: &Function, arguments: impl AsRef<[Node<'n>]>) -> Node<'_> {
        self.push(Op::Call { computation: function.name.clone() }, arguments.as_ref())
    }

    /// Applies `body` to the state for as long as `condition` gives true for it.
    pub fn while_loop(&self, state: Node<'_>, condition: &Function, body: &Function) -> Node<'_> {
        self.push(Op::While { condition: condition.name.clone(), body: body.name.clone() }, &[state])
    }

    /// Calls one branch with its argument. A true boolean picks the first of two. An `s32` is the index of the
    /// branch, and picks the last if it is out of range.
    pub fn conditional<'n>(&self, choice: Node<'n>, branches: &[(&Function, Node<'n>)]) -> Node<'_> {
        let (branches, arguments): (_, Vec<_>) =
            branches.iter().map(|&(function, it)| (function.name.clone(), it)).unzip();
        self.push(Op::Conditional { branches }, &[&[choice], &arguments[..]].concat())
    }

    /// Calls `body` for each index of a dimension, with the inputs' slices there and then the carries. It gives some
    /// outputs and then the next carries. The result has the outputs stacked, and then the last carries.
    pub fn scan<'n>(
        &self,
        inputs: impl AsRef<[Node<'n>]>,
        carries: impl AsRef<[Node<'n>]>,
        dimension: usize,
        reverse: bool,
        body: &Function,
    ) -> Node<'_> {
        let scan =
            Scan { dimension, carry_count: carries.as_ref().len(), reverse, computation: body.name.clone() };
        self.push(Op::Scan(scan), &[inputs.as_ref(), carries.as_ref()].concat())
    }

    /// Every device passes the values to the client while the run goes on. The client prints them after the label, unless
    /// it has a handler of its own. It gives an empty tuple, and runs whether or not the root needs it.
    pub fn callback<'n>(&self, label: impl Into<String>, values: impl AsRef<[Node<'n>]>) -> Node<'_> {
        self.push(
            Op::Callback(Callback {
                label: label.into(),
                tag: 0,
                from_every_device: true,
                has_answer: false,
            }),
            values.as_ref(),
        )
    }

    /// Ends the run with the message that an integer scalar picks. It belongs in a branch of a conditional, and may be
    /// [declared](Node::declared) to have any shape.
    pub fn fail(&self, index: Node<'_>, messages: &[&str]) -> Node<'_> {
        self.push(
            Op::Fail { messages: messages.iter().map(|&message| message.to_owned()).collect() },
            &[index],
        )
    }

    /// The value, unchanged. Collectives are not moved across it.
    pub fn optimization_barrier(&self, value: Node<'_>) -> Node<'_> {
        self.push(Op::OptimizationBarrier, &[value])
    }
}
