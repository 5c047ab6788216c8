//! Walks a graph, checks each node and has it lowered to steps. The time is linear in the graph's size once its calls
//! are inlined.

mod between_devices;
mod calls;
mod control;
mod deadlock;
mod node;
mod order;
mod parameters;
mod scan;

use std::collections::HashMap;
use std::rc::Rc;

use self::between_devices::Communication;
use self::control::CompiledComputation;
use self::order::NodeOrder;
use super::lower::{Emitter, ScalarFunction};
use super::native::HotLoop;
use super::optimize::BodyTotals;
use super::value::NodeValue;
use super::{CALLBACK_BATCH_BYTES, Parameter, Program, ProgramSignature, links, optimize};
use crate::collective::groups::Grid;
use crate::error::{Error, Quoted, Result, check_name, error, require};
use crate::program::graph::{Computation, Graph, Instruction, Op, ShardedShape, ValueShape};
use crate::program::kernel::linalg::Routine;
use crate::system::heap;

/// The most nodes in a graph, and in any computation once its calls are inlined.
pub(crate) const NODES_MAX: usize = 1_000_000;
/// Bounds the time to compile. Nodes, operands and steps each count once for every time that they are inlined.
const WORK_MAX: usize = 16 * NODES_MAX;
/// About the most that the compiler allocates for one array that a node takes, or for one node's place in the order.
const BYTES_PER_OPERAND: usize = 256;

impl Program {
    /// Checks a graph and turns it into a program. Each count of devices is the one given here, else the graph's, else
    /// 1.
    pub(crate) fn compile(graph: &Graph, replicas: Option<usize>, partitions: Option<usize>) -> Result<Self> {
        check_name("the graph's name", &graph.name)?;
        let grid = Grid::new(
            replicas.or(graph.replicas).unwrap_or(1),
            partitions.or(graph.partitions).unwrap_or(1),
        )?;
        let nodes = || graph.computations.iter().flat_map(|computation| &computation.nodes);
        require!(
            nodes().count() <= NODES_MAX,
            "the graph has {} nodes; the limit is {NODES_MAX}",
            nodes().count()
        );
        let last = graph
            .computations
            .last()
            .ok_or_else(|| error!(InvalidArgument, "the graph has no computations"))?;
        let computations = calls::check(graph)?;
        let entry = graph.entry.as_ref().unwrap_or(&last.name);
        require!(
            computations.contains_key(entry.as_str()),
            "the entry {} is not the name of a computation",
            Quoted(entry)
        );
        let mut verifier = GraphVerifier {
            graph,
            grid,
            computations,
            outlines: HashMap::new(),
            compiled: HashMap::new(),
            scalar_functions: HashMap::new(),
            result_shapes: HashMap::new(),
            communication: Communication::default(),
            work: 0,
            totals: BodyTotals::default(),
        };

        let (mut emitter, result_shape) = verifier.emit(entry)?;
        let is_on_whole_arrays = nodes().any(|node| matches!(node.op, Op::Split(_) | Op::Join(_)));
        let (parameters, results) = if is_on_whole_arrays {
            emitter.keep_tiles()?
        } else {
            let body = &emitter.body;
            let parameters = body.shapes[..body.parameter_count].iter().cloned().map(ShardedShape::from);
            let results = body.results.iter().map(|result| ShardedShape::from(result.shape.clone()));
            (parameters.collect(), results.collect())
        };
        heap::expect(emitter.body.parameter_count * 2 * BYTES_PER_OPERAND)?;
        let names = parameters::argument_names(&verifier.outline(entry)?.parameters);
        let parameters =
            names.into_iter().zip(parameters).map(|(name, sharded)| Parameter { name, sharded }).collect();
        optimize::finish(&mut emitter.body, false, &mut verifier.totals)?;
        let kept_bytes = verifier.totals.kept_bytes;
        let hot_loops = (0..verifier.totals.body_count).map(|_| HotLoop::default()).collect();
        let routes = std::mem::take(&mut verifier.communication.routes);
        if !routes.is_empty() {
            deadlock::check(&emitter.body, grid).map_err(|error| {
                match nodes().rfind(|node| error.node() == Some(&node.name)) {
                    Some(node) => graph.source.locate(error, node.offset),
                    None => error,
                }
            })?;
        }
        // Computations that nothing calls must be valid too.
        for computation in graph.computations.iter().rev() {
            if !verifier.outlines.contains_key(computation.name.as_str()) {
                verifier.emit(&computation.name)?;
            }
        }
        let links::LinkNeeds { link_bytes, send_bytes, callback_bytes } =
            links::needs(&emitter.body, routes.len());
        let waiting_bytes = callback_bytes.map_or(0, |bytes| 2 * (bytes + CALLBACK_BATCH_BYTES));
        let peak_bytes = u64::try_from(emitter.body.peak_bytes)
            .unwrap_or(u64::MAX)
            .saturating_add(send_bytes + kept_bytes + waiting_bytes);
        let depends_on_cpu = nodes()
            .any(|node| matches!(node.op, Op::Factorize(kind) if Routine::Factorize(kind).depends_on_cpu()));
        let name = graph.name.clone();
        let signature = ProgramSignature {
            name,
            grid,
            parameters,
            results,
            peak_bytes,
            link_bytes,
            callback_bytes,
            depends_on_cpu,
        };
        Ok(Self { signature, entry: emitter.body, result_shape, routes, send_bytes, hot_loops })
    }
}

/// Where a node is in its graph, so that an error can say so.
#[derive(Clone, Copy)]
struct NodeLocation<'g> {
    graph: &'g Graph,
    computation: &'g Computation,
    node: &'g Instruction,
}

impl NodeLocation<'_> {
    /// Names this node in the error, unless the error already names one, such as a node of a callee.
    fn blame(self, error: Error) -> Error {
        if error.node().is_some() { error } else { self.add_context(error.at_node(&self.node.name)) }
    }

    /// Adds the line of the source text to the error, or else the name of the computation.
    fn add_context(self, error: Error) -> Error {
        let has_text = self.graph.source.text.is_some();
        let error = if has_text { error } else { in_computation(self.graph, self.computation, error) };
        self.graph.source.locate(error, self.node.offset)
    }
}

/// Names the computation in the error, if the graph has several.
fn in_computation(graph: &Graph, computation: &Computation, error: Error) -> Error {
    match graph.computations.len() {
        1 => error,
        _ => error.context(format_args!("computation {}", Quoted(&computation.name))),
    }
}

/// What is known of a computation wherever it is called. It is worked out once, however often the computation is
/// inlined.
struct Outline<'g> {
    computation: &'g Computation,
    order: NodeOrder,
    /// The parameter nodes with their shapes, in the order of their numbers.
    parameters: Vec<(&'g Instruction, &'g ValueShape)>,
    /// For each node that feeds a transpose, by its index, the dimension that the transpose puts last. A dot uses this
    /// to make its result in that order, which saves a copy.
    minor_dimensions: HashMap<usize, usize>,
}

/// The state of one compilation. Its maps are keyed by the name of a computation.
struct GraphVerifier<'g> {
    graph: &'g Graph,
    grid: Grid,
    computations: HashMap<&'g str, &'g Computation>,
    outlines: HashMap<&'g str, Rc<Outline<'g>>>,
    /// The computations that loops and branches call.
    compiled: HashMap<&'g str, Rc<CompiledComputation>>,
    /// The computations that serve as reducers, comparators and the like.
    scalar_functions: HashMap<&'g str, Rc<ScalarFunction>>,
    /// What the computations of scans give.
    result_shapes: HashMap<&'g str, ValueShape>,
    communication: Communication<'g>,
    /// The work so far, which is limited to [`WORK_MAX`].
    work: usize,
    totals: BodyTotals,
}

impl<'g> GraphVerifier<'g> {
    /// Checks a computation's names, order and parameters, on the first call for it.
    fn outline(&mut self, name: &'g str) -> Result<Rc<Outline<'g>>> {
        if let Some(outline) = self.outlines.get(name) {
            return Ok(Rc::clone(outline));
        }
        let graph = self.graph;
        let computation = self.computations[name];
        let locate =
            |error: Error| match computation.nodes.iter().rfind(|node| error.node() == Some(&node.name)) {
                Some(node) => NodeLocation { graph, computation, node }.add_context(error),
                None => in_computation(graph, computation, error),
            };
        heap::expect(computation.nodes.len() * BYTES_PER_OPERAND / 2)?;
        let order = NodeOrder::new(computation).map_err(locate)?;
        let parameters = parameters::parameters(computation).map_err(locate)?;
        let mut minor_dimensions = HashMap::new();
        for (node, inputs) in computation.nodes.iter().zip(&order.predecessors) {
            if let Op::Transpose { permutation } = &node.op
                && let (Some(&input), Some(&last)) = (inputs.first(), permutation.last())
            {
                minor_dimensions.insert(input, last);
            }
        }
        let outline = Rc::new(Outline { computation, order, parameters, minor_dimensions });
        self.outlines.insert(name, Rc::clone(&outline));
        Ok(outline)
    }

    /// Lowers a computation into a new body. Returns the emitter that holds it, and the shape of its result.
    fn emit(&mut self, name: &'g str) -> Result<(Emitter, ValueShape)> {
        let outline = self.outline(name)?;
        let mut emitter = Emitter::default();
        let mut arguments = Vec::new();
        for &(node, shape) in &outline.parameters {
            heap::check()?;
            let location = NodeLocation { graph: self.graph, computation: outline.computation, node };
            arguments.push(
                NodeValue::build(shape, &mut |shape| emitter.slot(shape))
                    .map_err(|error| location.blame(error))?,
            );
        }
        emitter.body.parameter_count = emitter.body.shapes.len();
        let result = self.inline(&outline, &arguments, &mut emitter)?;
        emitter.node = outline.computation.nodes[outline.order.root].name.as_str().into();
        emitter.body.results = emitter.all_dense(&result.arrays());
        self.charge(result.element_count())?;
        Ok((emitter, result.shape()))
    }

    /// Adds a computation's steps to a body, and returns its result. The arguments must have the shapes of its
    /// parameters.
    fn inline(
        &mut self,
        outline: &Outline<'g>,
        arguments: &[NodeValue],
        emitter: &mut Emitter,
    ) -> Result<NodeValue> {
        let Outline { computation, order, minor_dimensions, .. } = outline;
        heap::expect(computation.nodes.len() * size_of::<Option<NodeValue>>())?;
        let mut values: Vec<Option<NodeValue>> = vec![None; computation.nodes.len()];
        for &index in &order.sequence {
            let node = &computation.nodes[index];
            heap::expect(node.inputs.len() * BYTES_PER_OPERAND)?;
            let inputs = order.predecessors[index][..node.inputs.len()].iter();
            let inputs: Vec<NodeValue> =
                inputs.map(|&input| values[input].clone().expect("inputs come first")).collect();
            let location = NodeLocation { graph: self.graph, computation, node };
            let value = self.node(node, inputs, arguments, minor_dimensions.get(&index).copied(), emitter);
            values[index] = Some(value.map_err(|error| location.blame(error))?);
        }
        Ok(values.swap_remove(order.root).expect("every node has a value"))
    }

    /// Counts work towards [`WORK_MAX`], and fails past it.
    fn charge(&mut self, work: usize) -> Result<()> {
        self.work += work;
        require!(
            self.work <= WORK_MAX,
            "with calls inlined the graph has over {WORK_MAX} nodes, operands and steps"
        );
        heap::check()
    }
}
