//! Checks the number of each node's inputs, and hands the node to the lowering of its op.

use std::ops::RangeInclusive;

use bytesize::ByteSize;

use super::GraphVerifier;
use crate::error::{Quoted, Result, check_name, counted, error, require};
use crate::program::compile::body::{Action, Array};
use crate::program::compile::lower::Emitter;
use crate::program::compile::value::NodeValue;
use crate::program::graph::{Callback, CollectiveOp, Factorization, Instruction, Op, ValueShape};
use crate::tensor::{ElementType, Shape};

/// The most that one callback passes to the client.
const CALLBACK_BYTES_MAX: u64 = 16 << 20;

impl<'g> GraphVerifier<'g> {
    /// Lowers one node, and returns its value.
    ///
    /// `arguments` are those of the node's computation. `minor` is as [`Emitter::dot`] takes it.
    pub(super) fn node(
        &mut self,
        node: &'g Instruction,
        inputs: Vec<NodeValue>,
        arguments: &[NodeValue],
        minor: Option<usize>,
        emitter: &mut Emitter,
    ) -> Result<NodeValue> {
        let op = &node.op;
        let count = inputs.len();
        check_input_count(op, count)?;
        emitter.node = node.name.as_str().into();
        // A collective with control inputs must stay behind them, so it may not be combined with an earlier one.
        let is_ordered_collective = matches!(op, Op::Collective { .. }) && !node.control_inputs.is_empty();
        if *op == Op::OptimizationBarrier || is_ordered_collective {
            emitter.push(Action::Barrier, Vec::new(), &[]);
        }
        // Computations nest, so this function is recursive. The ops that recurse are lowered from here, and callees on
        // scalars are compiled from here, to keep the large stack frame of `lower` out of the recursion.
        let value = if let Op::Call { computation } = op {
            self.call(computation, &inputs, emitter)?
        } else if let Op::While { condition, body } = op {
            self.while_loop(condition, body, &inputs[0], emitter)?
        } else if let Op::Conditional { branches } = op {
            self.conditional(branches, &inputs, emitter)?
        } else if let Op::Scan(scan) = op {
            self.scan(scan, &as_arrays(node, &inputs)?, emitter)?
        } else {
            for name in op.callees() {
                self.scalar_function(name)?;
            }
            self.lower(node, inputs, arguments, minor, emitter)?
        };
        self.charge(1 + count + node.control_inputs.len() + std::mem::take(&mut emitter.work))?;
        if let Some(declared) = &node.shape {
            self.charge(value.element_count())?;
            require!(value.has_shape(declared), "the declared shape is {declared}, but {op} gives {value}");
        }
        Ok(value)
    }

    /// Lowers any op but a call, a loop, a scan or a conditional.
    #[inline(never)]
    fn lower(
        &mut self,
        node: &'g Instruction,
        values: Vec<NodeValue>,
        arguments: &[NodeValue],
        minor: Option<usize>,
        emitter: &mut Emitter,
    ) -> Result<NodeValue> {
        let op = &node.op;
        let takes_tuples = matches!(
            op,
            Op::Identity
                | Op::OptimizationBarrier
                | Op::Tuple
                | Op::GetTupleElement { .. }
                | Op::Send { .. }
                | Op::Callback(_)
        );
        let arrays = if takes_tuples { Vec::new() } else { as_arrays(node, &values)? };
        let inputs = arrays.as_slice();
        let x = |index: usize| &inputs[index];
        let id = || Shape::scalar(ElementType::U32);
        // Most ops give one array. The others return early.
        let array = match op {
            &Op::Parameter { number } => return Ok(arguments[number].clone()),
            Op::Identity | Op::OptimizationBarrier => return Ok(values[0].clone()),
            Op::Tuple => return NodeValue::tuple(values),
            &Op::GetTupleElement { index } => return element_of(&values[0], index),
            Op::Constant(tensor) => Ok(emitter.constant(tensor.clone())),
            Op::ReplicaId => Ok(emitter.step(Action::ReplicaId, Vec::new(), &id())),
            Op::PartitionId => Ok(emitter.step(Action::PartitionId, Vec::new(), &id())),
            Op::Iota { shape, dimension } => emitter.iota(shape, *dimension),

            &Op::Convert(to) => emitter.convert(x(0), to),
            &Op::BitcastConvert(to) => emitter.bitcast(x(0), to),
            &Op::ReducePrecision { exponent_bits, mantissa_bits } => {
                emitter.reduce_precision(x(0), exponent_bits, mantissa_bits)
            }
            &Op::Binary(op) => emitter.binary(op, x(0), x(1)),
            &Op::Unary(op) => emitter.unary(op, x(0)),
            &Op::Compare { direction, total_order: false } => emitter.compare(direction, x(0), x(1)),
            &Op::Compare { direction, total_order: true } => emitter.compare_totally(direction, x(0), x(1)),
            Op::Select => emitter.select(x(0), x(1), x(2)),
            Op::Clamp => emitter.clamp(x(0), x(1), x(2)),
            Op::Fma => emitter.fma(x(0), x(1), x(2)),

            Op::Broadcast { sizes, dimensions } => x(0).broadcast(sizes, dimensions),
            Op::Reshape { sizes } => emitter.reshape(x(0), sizes),
            Op::Transpose { permutation } => x(0).transpose(permutation),
            Op::Reverse { dimensions } => x(0).reverse(dimensions),
            Op::Slice(dimensions) => x(0).slice(dimensions),
            Op::DynamicSlice { sizes } => emitter.dynamic_slice(x(0), &inputs[1..], sizes),
            Op::DynamicUpdateSlice => emitter.dynamic_update_slice(x(0), x(1), &inputs[2..]),
            Op::Pad(paddings) => emitter.pad(x(0), x(1), paddings),
            &Op::Concatenate { dimension } => emitter.concatenate(inputs, dimension),
            Op::Gather { indexing, slice_sizes } => emitter.gather(x(0), x(1), indexing, slice_sizes),
            Op::Scatter { indexing, combiner } => {
                let combiner = self.scalar_function(combiner)?;
                return NodeValue::of_arrays(emitter.scatter(inputs, indexing, &combiner)?);
            }

            Op::Reduce { dimensions, reducer } => {
                let reducer = self.scalar_function(reducer)?;
                return NodeValue::of_arrays(emitter.reduce(inputs, dimensions, &reducer)?);
            }
            Op::ReduceWindow { window, reducer } => {
                let reducer = self.scalar_function(reducer)?;
                return NodeValue::of_arrays(emitter.reduce_window(inputs, window, &reducer)?);
            }
            Op::SelectAndScatter { window, selector, combiner } => {
                let selector = self.scalar_function(selector)?;
                let combiner = self.scalar_function(combiner)?;
                emitter.select_and_scatter([x(0), x(1), x(2)], window, &selector, &combiner)
            }
            Op::Dot(dot) => emitter.dot(x(0), x(1), dot, minor),
            Op::Convolution(convolution) => emitter.convolution(x(0), x(1), convolution),
            Op::Sort { dimension, comparator } => {
                let comparator = self.scalar_function(comparator)?;
                return NodeValue::of_arrays(emitter.sort(inputs, *dimension, &comparator)?);
            }
            &Op::TopK { k, largest } => return NodeValue::of_arrays(emitter.top_k(x(0), k, largest)?),
            Op::Map { computation } => emitter.map(&*self.scalar_function(computation)?, inputs),

            Op::RaggedDot(settings) => emitter.ragged_dot([x(0), x(1), x(2)], settings),
            Op::RngBitGenerator { algorithm, shape } => {
                return NodeValue::of_arrays(emitter.random_bits(x(0), *algorithm, shape)?);
            }

            Op::Fft { kind, lengths } => emitter.fft(x(0), *kind, lengths),
            &Op::Cholesky { lower } => emitter.cholesky(x(0), lower),
            &Op::Factorize(kind) => return NodeValue::of_arrays(emitter.factorize(inputs, kind)?),
            &Op::TriangularSolve(settings) => emitter.triangular_solve(x(0), x(1), settings),
            Op::TridiagonalSolve => return NodeValue::of_arrays(emitter.tridiagonal_solve(inputs)?),
            Op::HouseholderProduct => emitter.householder_product(x(0), x(1)),
            &Op::HouseholderMultiply { right_side, adjoint } => {
                emitter.householder_multiply([x(0), x(1), x(2)], right_side, adjoint)
            }

            Op::Callback(callback) => return pass_to_client(callback, &values, node.shape.as_ref(), emitter),
            Op::Fail { messages } => return fail(messages, x(0), node.shape.as_ref(), emitter),

            Op::Collective { collective, groups, mode } => {
                return self.collective(collective, groups, *mode, inputs, emitter);
            }
            Op::Permute { pairs, mode } => {
                return NodeValue::of_arrays(self.permute(pairs, *mode, inputs, emitter)?);
            }
            Op::Send { source_target_pairs, group_mode, channel } => {
                let route = self.route(source_target_pairs, *group_mode, *channel)?;
                let nothing = ValueShape::Tuple(Vec::new());
                return emitter.step_on_values(Action::Send(route), &values[0].arrays(), &nothing);
            }
            Op::Receive { source_target_pairs, group_mode, channel } => {
                let route = self.route(source_target_pairs, *group_mode, *channel)?;
                let Some(shape) = &node.shape else {
                    return Err(error!(InvalidArgument, "a receive needs the node's shape"));
                };
                return emitter.step_on_values(Action::Receive(route), &[], shape);
            }
            Op::Split(tiling) => emitter.split(x(0), tiling, self.grid),
            Op::Join(tiling) => emitter.join(x(0), tiling, self.grid),

            Op::Call { .. } | Op::While { .. } | Op::Conditional { .. } | Op::Scan(_) => {
                Err(error!(Internal, "{op} must be lowered by the caller"))
            }
        };
        array.map(NodeValue::Array)
    }
}

fn pass_to_client(
    callback: &Callback,
    values: &[NodeValue],
    shape: Option<&ValueShape>,
    emitter: &mut Emitter,
) -> Result<NodeValue> {
    check_name("a callback's label", &callback.label)?;
    let arrays = NodeValue::tuple(values.to_vec())?.arrays();
    let bytes = ByteSize(arrays.iter().map(|array| array.shape.byte_count() as u64).sum());
    let limit = ByteSize(CALLBACK_BYTES_MAX);
    require!(
        bytes <= limit,
        "it passes {bytes} to the client, which is over the limit of {limit}; return large arrays as results"
    );
    let nothing = ValueShape::Tuple(Vec::new());
    let answer =
        if callback.has_answer { shape.filter(|_| callback.from_every_device) } else { Some(&nothing) };
    let answer = answer
        .ok_or_else(|| error!(InvalidArgument, "has_answer needs the node's shape, and from_every_device"))?;
    let bytes =
        ByteSize(answer.arrays().iter().map(|shape| shape.byte_count() as u64).fold(0, u64::saturating_add));
    require!(bytes <= limit, "it takes {bytes} from the client, which is over the limit of {limit}");
    emitter.step_on_values(Action::Callback(callback.clone()), &arrays, answer)
}

/// The node never has a value, so it may claim any shape.
fn fail(
    messages: &[String],
    index: &Array,
    shape: Option<&ValueShape>,
    emitter: &mut Emitter,
) -> Result<NodeValue> {
    require!(!messages.is_empty(), "it needs a message");
    require!(
        index.rank() == 0 && index.element_type().is_integer(),
        "the index of the message is {}, but must be an integer scalar",
        index.shape
    );
    let index = emitter.convert(index, ElementType::S64)?;
    emitter.step_on_values(
        Action::Fail(messages.to_vec()),
        &[index],
        shape.unwrap_or(&ValueShape::Tuple(Vec::new())),
    )
}

fn check_input_count(op: &Op, count: usize) -> Result<()> {
    let allowed = input_counts(op);
    if allowed.contains(&count) {
        return Ok(());
    }
    let least = counted(*allowed.start(), "input");
    if allowed.start() == allowed.end() {
        Err(error!(InvalidArgument, "{op} takes {least}, but has {count}"))
    } else if count > *allowed.end() {
        Err(error!(InvalidArgument, "{op} takes at most {} inputs, but has {count}", allowed.end()))
    } else {
        Err(error!(InvalidArgument, "{op} takes at least {least}"))
    }
}

/// The numbers of inputs that an op may have.
fn input_counts(op: &Op) -> RangeInclusive<usize> {
    use Op::*;
    match op {
        Parameter { .. } | Constant(_) | ReplicaId | PartitionId | Iota { .. } | Receive { .. } => 0..=0,
        Tuple | Call { .. } | Callback(_) => 0..=usize::MAX,
        RngBitGenerator { .. } | Fft { .. } | Cholesky { .. } | Fail { .. } => 1..=1,
        Factorize(Factorization::PivotedQr) => 1..=2,
        Factorize(_) => 1..=1,
        TriangularSolve(_) | HouseholderProduct => 2..=2,
        RaggedDot(_) | HouseholderMultiply { .. } => 3..=3,
        TridiagonalSolve => 4..=4,
        Scan(_) => 1..=usize::MAX,
        Identity | GetTupleElement { .. } | While { .. } | OptimizationBarrier => 1..=1,
        Convert(_) | BitcastConvert(_) | ReducePrecision { .. } | Unary(_) | TopK { .. } => 1..=1,
        Broadcast { .. } | Reshape { .. } | Transpose { .. } | Reverse { .. } | Slice(_) => 1..=1,
        Send { .. } | Split(_) | Join(_) => 1..=1,
        Binary(_) | Compare { .. } | Pad(_) | Gather { .. } | Dot(_) | Convolution(_) => 2..=2,
        Select | Clamp | Fma | SelectAndScatter { .. } => 3..=3,
        DynamicSlice { .. } | Concatenate { .. } | Scatter { .. } => 1..=usize::MAX,
        Sort { .. } | Map { .. } | Permute { .. } => 1..=usize::MAX,
        DynamicUpdateSlice | Reduce { .. } | ReduceWindow { .. } | Conditional { .. } => 2..=usize::MAX,
        Collective { collective, .. } => match collective {
            CollectiveOp::AllToAll { .. } => 1..=1,
            CollectiveOp::RaggedAllToAll => 6..=6,
            CollectiveOp::BroadcastFromRoots => 2..=usize::MAX,
            CollectiveOp::AllReduce { .. }
            | CollectiveOp::AllGather { .. }
            | CollectiveOp::ReduceScatter { .. }
            | CollectiveOp::TupleAllToAll
            | CollectiveOp::Broadcast => 1..=usize::MAX,
        },
    }
}

/// The inputs of a node that takes no tuples.
fn as_arrays(node: &Instruction, inputs: &[NodeValue]) -> Result<Vec<Array>> {
    let array = |(input, name): (&NodeValue, &String)| match input {
        NodeValue::Array(array) => Ok(array.clone()),
        tuple => Err(error!(InvalidArgument, "{} takes arrays, but {} is {tuple}", node.op, Quoted(name))),
    };
    inputs.iter().zip(&node.inputs).map(array).collect()
}

fn element_of(tuple: &NodeValue, index: usize) -> Result<NodeValue> {
    let NodeValue::Tuple { elements, .. } = tuple else {
        return Err(error!(InvalidArgument, "get_tuple_element takes a tuple, but its input is {tuple}"));
    };
    elements.get(index).cloned().ok_or_else(|| error!(InvalidArgument, "{tuple} has no element {index}"))
}
