//! Checks a graph and turns it into steps, in time that is linear in its size.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::exchange::Exchange;
use super::order::Order;
use super::program::{Action, Body, Step};
use super::value::{Array, Value};
use super::{Collective, Computation, Graph, Instruction, Op, Parameter, Program, ValueShape, infer};
use crate::collective::groups::{Coverage, Grid, GroupMode, Groups, Pairs, ReplicaGroup};
use crate::error::{Error, Quoted, Result, check_name, counted, error, require};
use crate::kernel::elementwise;
use crate::tensor::{ElementType, Shape};

const NODES_MAX: usize = 1_000_000;
const PARAMETERS_MAX: usize = 1 << 16;

impl Program {
    /// Each count is the one given here, else the graph's, else 1.
    pub(crate) fn verify(graph: &Graph, replicas: Option<usize>, partitions: Option<usize>) -> Result<Self> {
        check_name("the graph's name", &graph.name)?;
        let grid = Grid::new(
            replicas.or(graph.replicas).unwrap_or(1),
            partitions.or(graph.partitions).unwrap_or(1),
        )?;
        let nodes: usize = graph.computations.iter().map(|computation| computation.nodes.len()).sum();
        require!(nodes <= NODES_MAX, "the graph has {nodes} nodes; the limit is {NODES_MAX}");
        let last = graph
            .computations
            .last()
            .ok_or_else(|| error!(InvalidArgument, "the graph has no computations"))?;
        let entry_name = graph.entry.as_ref().unwrap_or(&last.name);

        let mut names = HashSet::new();
        let mut entry = None;
        for computation in &graph.computations {
            let name = &computation.name;
            check_name("a computation's name", name)?;
            require!(names.insert(name), "two computations are named {}", Quoted(name));
            let in_computation = |error: Error| match graph.computations.len() {
                1 => error,
                _ => error.context(format_args!("computation {}", Quoted(name))),
            };
            let verified = Verifier::run(computation, grid).map_err(in_computation)?;
            if name == entry_name {
                entry = Some(verified);
            }
        }
        let (mut body, root) = entry.ok_or_else(|| {
            error!(InvalidArgument, "the entry {} is not the name of a computation", Quoted(entry_name))
        })?;
        let mut results = Vec::new();
        root.flatten_into(&mut results);
        body.results = results.iter().map(|array| array.slot).collect();
        body.free_after_last_use();
        Ok(Self::new(graph.name.clone(), grid, body))
    }
}

struct Verifier {
    grid: Grid,
    body: Body,
    parameters: BTreeMap<usize, Parameter>,
    /// The name of the node that is being verified.
    node: Arc<str>,
}

impl Verifier {
    /// Returns the steps and the root's value.
    fn run(computation: &Computation, grid: Grid) -> Result<(Body, Value)> {
        let order = Order::new(computation)?;
        let mut verifier = Self { grid, body: Body::default(), parameters: BTreeMap::new(), node: "".into() };
        let mut values: Vec<Option<Value>> = vec![None; computation.nodes.len()];
        for &place in &order.sequence {
            let node = &computation.nodes[place];
            let inputs = order.predecessors[place][..node.inputs.len()].iter();
            let inputs: Vec<Value> =
                inputs.map(|&input| values[input].clone().expect("inputs come first")).collect();
            values[place] = Some(verifier.node(node, inputs).map_err(|error| error.at_node(&node.name))?);
        }
        for (expected, (number, parameter)) in verifier.parameters.into_iter().enumerate() {
            if number != expected {
                let error = error!(
                    InvalidArgument,
                    "this is parameter {number}, but there is no parameter {expected}"
                );
                return Err(error.at_node(&parameter.name));
            }
            verifier.body.parameters.push(parameter);
        }
        Ok((verifier.body, values.swap_remove(order.root).expect("every node has a value")))
    }

    fn node(&mut self, node: &Instruction, inputs: Vec<Value>) -> Result<Value> {
        self.node = node.name.as_str().into();
        match input_count(&node.op) {
            Some(count) => require!(
                inputs.len() == count,
                "{} takes {}, but has {}",
                node.op,
                counted(count, "input"),
                inputs.len()
            ),
            None => {
                require!(!inputs.is_empty() || node.op == Op::Tuple, "{} takes at least 1 input", node.op)
            }
        }
        let value = match node.op {
            Op::Tuple => Value::tuple(inputs)?,
            Op::GetTupleElement { index } => element_of(&inputs[0], index)?,
            _ => self.on_arrays(node, &arrays(node, inputs)?)?,
        };
        if let Some(declared) = &node.shape {
            require!(
                value.has_shape(declared),
                "the declared shape is {declared}, but {} gives {value}",
                node.op
            );
        }
        Ok(value)
    }

    fn on_arrays(&mut self, node: &Instruction, inputs: &[Array]) -> Result<Value> {
        let id = Shape::scalar(ElementType::U32);
        let (action, shape) = match &node.op {
            &Op::Parameter { number } => (Action::Argument(number), self.parameter(node, number)?),
            Op::Constant(tensor) => (Action::Constant(tensor.clone()), tensor.shape().clone()),
            Op::ReplicaId => (Action::ReplicaId, id),
            Op::PartitionId => (Action::PartitionId, id),
            &Op::Convert(to) => {
                let from = &inputs[0].shape;
                if from.element_type() == to {
                    return Ok(Value::Array(inputs[0].clone()));
                }
                (
                    Action::Unary(elementwise::convert(from.element_type(), to)),
                    Shape::new(to, from.dimensions())?,
                )
            }
            Op::Unary(op) => {
                (Action::Unary(op.kernel(inputs[0].shape.element_type())?), inputs[0].shape.clone())
            }
            Op::Binary(op) => {
                let shape = infer::binary(&inputs[0].shape, &inputs[1].shape)?;
                (Action::Binary(op.kernel(shape.element_type())?), shape)
            }
            Op::Collective { collective, groups, mode } => {
                return self.collective(*collective, groups, *mode, inputs);
            }
            Op::Permute { pairs, mode } => {
                let exchange = Exchange::Permute(Arc::new(Pairs::new(pairs, *mode, self.grid)?));
                return self.each_on_its_own(&exchange, inputs, |shape| Ok(shape.clone()));
            }
            Op::Tuple | Op::GetTupleElement { .. } => unreachable!("tuples make no steps"),
        };
        Ok(self.step(action, inputs, &shape, 1).remove(0))
    }

    fn parameter(&mut self, node: &Instruction, number: usize) -> Result<Shape> {
        let Some(ValueShape::Array(shape)) = &node.shape else {
            return Err(error!(
                InvalidArgument,
                "a parameter needs the shape of an array in the node's shape"
            ));
        };
        require!(
            number < PARAMETERS_MAX,
            "this is parameter {number}; the limit is {PARAMETERS_MAX} parameters"
        );
        match self.parameters.insert(number, Parameter { name: node.name.clone(), shape: shape.clone() }) {
            Some(other) => {
                Err(error!(InvalidArgument, "node {} is parameter {number} too", Quoted(&other.name)))
            }
            None => Ok(shape.clone()),
        }
    }

    fn collective(
        &mut self,
        collective: Collective,
        groups: &[ReplicaGroup],
        mode: GroupMode,
        inputs: &[Array],
    ) -> Result<Value> {
        let coverage = match collective {
            Collective::AllReduce { .. } => Coverage::Complete,
            Collective::Broadcast => Coverage::Partial,
            _ => Coverage::Equal,
        };
        let groups = Groups::new(groups, mode, self.grid, coverage)?;
        let size = groups.size();
        let exchange = Exchange::Collective(collective, Arc::new(groups));
        if !matches!(collective, Collective::TupleAllToAll | Collective::RaggedAllToAll) {
            return self
                .each_on_its_own(&exchange, inputs, |shape| infer::collective(collective, &[shape], size));
        }
        let shape = infer::collective(
            collective,
            &inputs.iter().map(|input| &input.shape).collect::<Vec<_>>(),
            size,
        )?;
        match collective {
            Collective::TupleAllToAll => {
                Value::tuple(self.step(Action::Exchange(exchange), inputs, &shape, size))
            }
            _ => Ok(self.step(Action::Exchange(exchange), inputs, &shape, 1).remove(0)),
        }
    }

    /// XLA's variadic rule: one input gives an array, and several give a tuple.
    fn each_on_its_own(
        &mut self,
        exchange: &Exchange,
        inputs: &[Array],
        infer: impl Fn(&Shape) -> Result<Shape>,
    ) -> Result<Value> {
        let mut values = Vec::with_capacity(inputs.len());
        for input in inputs.chunks(1) {
            values.extend(self.step(Action::Exchange(exchange.clone()), input, &infer(&input[0].shape)?, 1));
        }
        if values.len() == 1 { Ok(values.remove(0)) } else { Value::tuple(values) }
    }

    /// Adds a step that makes `count` arrays of one shape.
    fn step(&mut self, action: Action, inputs: &[Array], shape: &Shape, count: usize) -> Vec<Value> {
        let outputs = self.body.shapes.len()..self.body.shapes.len() + count;
        self.body.shapes.resize(outputs.end, shape.clone());
        self.body.steps.push(Step {
            node: Arc::clone(&self.node),
            action,
            inputs: inputs.iter().map(|input| input.slot).collect(),
            outputs: outputs.clone(),
            frees: Vec::new(),
        });
        outputs.map(|slot| Value::Array(Array { slot, shape: shape.clone() })).collect()
    }
}

/// None for an op that takes any number.
fn input_count(op: &Op) -> Option<usize> {
    match op {
        Op::Parameter { .. } | Op::Constant(_) | Op::ReplicaId | Op::PartitionId => Some(0),
        Op::GetTupleElement { .. } | Op::Convert(_) | Op::Unary(_) => Some(1),
        Op::Binary(_) => Some(2),
        Op::Collective { collective: Collective::AllToAll { .. }, .. } => Some(1),
        Op::Collective { collective: Collective::RaggedAllToAll, .. } => Some(6),
        Op::Tuple | Op::Collective { .. } | Op::Permute { .. } => None,
    }
}

fn arrays(node: &Instruction, inputs: Vec<Value>) -> Result<Vec<Array>> {
    let array = |(input, name): (Value, &String)| match input {
        Value::Array(array) => Ok(array),
        tuple => Err(error!(InvalidArgument, "{} takes arrays, but {} is {tuple}", node.op, Quoted(name))),
    };
    inputs.into_iter().zip(&node.inputs).map(array).collect()
}

fn element_of(tuple: &Value, index: usize) -> Result<Value> {
    let Value::Tuple { elements, .. } = tuple else {
        return Err(error!(InvalidArgument, "get_tuple_element takes a tuple, but its input is {tuple}"));
    };
    elements.get(index).cloned().ok_or_else(|| error!(InvalidArgument, "{tuple} has no element {index}"))
}
