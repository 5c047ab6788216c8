//! Building a graph in Rust.

mod linalg;
mod local;
mod ops;

use std::collections::HashSet;
use std::fmt;

use parking_lot::Mutex;

pub use self::ops::Groups;
use super::{Computation, Graph, Instruction, Op, ValueShape};
use crate::error::{Result, error, require};

/// Builds a [`Graph`] a node at a time. Adding a node never fails: [`build`](Self::build) reports the first
/// fault, and names the node.
///
/// ```
/// use crossrep::graph::{Builder, Groups};
/// use crossrep::{ElementType, Reduction, ReplicaGroup, Shape};
///
/// let shape = Shape::new(ElementType::F32, &[1024])?;
/// let builder = Builder::new("share weights", 4);
/// let weights = builder.parameter(shape.clone()).named("weights");
/// let ready = builder.all_reduce(builder.replica_id(), Reduction::Max, &Groups::all());
/// // Replica 2 sends to replica 0, and replica 3 to replica 1.
/// let pairs = Groups::new([ReplicaGroup::new([2, 0]), ReplicaGroup::new([3, 1])]);
/// let shared = builder.collective_broadcast(weights, &pairs).declared(shape).after(ready);
/// let graph = builder.build(shared)?;
/// # Ok::<(), crossrep::Error>(())
/// ```
#[derive(Debug)]
pub struct Builder {
    name: String,
    replicas: usize,
    partitions: usize,
    draft: Mutex<GraphDraft>,
}

/// What a builder has been given so far.
#[derive(Debug, Default)]
struct GraphDraft {
    nodes: Vec<DraftNode>,
    parameter_count: usize,
    /// The functions, including those made within other functions. An error is kept here until the graph is built.
    computations: Vec<Result<Computation>>,
}

/// A computation that nodes can call, from [`Builder::function`]. It serves anywhere in the graph.
#[derive(Clone, Debug)]
pub struct Function {
    name: String,
}

/// A node that may have no name yet. Each input is an index in the list of nodes, or `None` for a node of another
/// builder.
#[derive(Debug)]
struct DraftNode {
    name: Option<String>,
    inputs: Vec<Option<usize>>,
    control_inputs: Vec<Option<usize>>,
    shape: Option<ValueShape>,
    op: Op,
}

impl Builder {
    /// An empty graph for this many replicas, of one partition each. Its name is a label for lists of runs.
    pub fn new(name: impl Into<String>, replicas: usize) -> Self {
        Self { name: name.into(), replicas, partitions: 1, draft: Mutex::default() }
    }

    /// Sets the number of partitions of each replica.
    #[must_use]
    pub fn with_partitions(self, partitions: usize) -> Self {
        Self { partitions, ..self }
    }

    /// Adds a computation, whose name must be unique in the graph. `body` makes its parameters and its other nodes
    /// with a builder of its own, and returns its result.
    ///
    /// ```
    /// # use crossrep::{ElementType, Shape, Tensor, graph::Builder};
    /// let builder = Builder::new("row sums", 1);
    /// let scalar = Shape::new(ElementType::F32, &[])?;
    /// let add = builder.function("add", |f| f.add(f.parameter(scalar.clone()), f.parameter(scalar)));
    /// let matrix = builder.parameter(Shape::new(ElementType::F32, &[3, 5])?);
    /// let zero = builder.constant(Tensor::new(&[], &[0f32])?);
    /// let graph = builder.build(builder.reduce(matrix, zero, &[1], &add))?;
    /// # Ok::<(), crossrep::Error>(())
    /// ```
    pub fn function(&self, name: impl Into<String>, body: impl FnOnce(&Self) -> Node<'_>) -> Function {
        let name = name.into();
        let inner = Self::new("", self.replicas);
        let computation = inner.computation(&name, body(&inner));
        let mut draft = self.draft.lock();
        draft.computations.extend(inner.draft.into_inner().computations);
        draft.computations.push(computation);
        Function { name }
    }

    /// The graph whose result is `root`, before the compiler has checked it.
    pub(in crate::program) fn unchecked_graph(&self, root: Node<'_>) -> Result<Graph> {
        let functions = self.draft.lock().computations.clone();
        Ok(Graph {
            name: self.name.clone(),
            replicas: Some(self.replicas),
            partitions: Some(self.partitions),
            computations: functions.into_iter().chain([self.computation("", root)]).collect::<Result<_>>()?,
            entry: None,
            source: Default::default(),
        })
    }

    /// Turns the nodes so far into a computation, in which they refer to each other by name.
    fn computation(&self, name: &str, root: Node<'_>) -> Result<Computation> {
        require!(std::ptr::eq(root.builder, self), "the root is a node of another builder");
        let draft = self.draft.lock();
        let names = names(&draft.nodes);
        let instruction = |(node, name): (&DraftNode, &String)| {
            let resolve = |role: &str, places: &[Option<usize>]| {
                let foreign = |index| error!(InvalidArgument, "{role} {index} is a node of another builder");
                let found = places.iter().enumerate().map(|(index, place)| match place {
                    Some(place) => Ok(names[*place].clone()),
                    None => Err(foreign(index).at_node(name)),
                });
                found.collect::<Result<_>>()
            };
            Ok(Instruction {
                name: name.clone(),
                inputs: resolve("input", &node.inputs)?,
                control_inputs: resolve("control input", &node.control_inputs)?,
                shape: node.shape.clone(),
                op: node.op.clone(),
                offset: 0,
            })
        };
        let nodes = draft.nodes.iter().zip(&names).map(instruction).collect::<Result<_>>()?;
        Ok(Computation { name: name.to_owned(), nodes, root: Some(names[root.place].clone()) })
    }

    /// Adds a node.
    fn push(&self, op: Op, inputs: &[Node<'_>]) -> Node<'_> {
        self.push_to(&mut self.draft.lock(), op, inputs)
    }

    /// Adds a node, for a caller that holds the lock already.
    fn push_to(&self, draft: &mut GraphDraft, op: Op, inputs: &[Node<'_>]) -> Node<'_> {
        let inputs = self.places(inputs).collect();
        draft.nodes.push(DraftNode { name: None, inputs, control_inputs: Vec::new(), shape: None, op });
        Node { builder: self, place: draft.nodes.len() - 1 }
    }

    /// The index of each node, or `None` for a node of another builder.
    fn places(&self, nodes: &[Node<'_>]) -> impl Iterator<Item = Option<usize>> {
        nodes.iter().map(move |node| std::ptr::eq(node.builder, self).then_some(node.place))
    }
}

/// The name of each node. One without a name gets one such as `add.3`, with underscores added if the user chose that
/// name for another node.
fn names(nodes: &[DraftNode]) -> Vec<String> {
    let chosen: HashSet<&str> = nodes.iter().filter_map(|node| node.name.as_deref()).collect();
    let made_up = |place: usize, op: &Op| {
        let mut name = format!("{op}.{place}");
        while chosen.contains(name.as_str()) {
            name.push('_');
        }
        name
    };
    let name =
        |(place, node): (usize, &DraftNode)| node.name.clone().unwrap_or_else(|| made_up(place, &node.op));
    nodes.iter().enumerate().map(name).collect()
}

/// A node of the [`Builder`] that made it. Where a method takes several nodes, it takes one, an array or a `Vec`.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    builder: &'a Builder,
    /// Its index in the builder's list of nodes.
    place: usize,
}

impl Node<'_> {
    /// Gives the node a name, which errors and files use. It must be unique. By default it is the op and the
    /// count of earlier nodes, such as `add.3`.
    pub fn named(self, name: impl Into<String>) -> Self {
        let name = Some(name.into());
        self.edit(|node| node.name = name)
    }

    /// Declares the element type and dimensions of the node's value, which must then be the inferred ones.
    pub fn declared(self, shape: impl Into<ValueShape>) -> Self {
        let shape = Some(shape.into());
        self.edit(|node| node.shape = shape)
    }

    /// Adds control inputs: nodes that must run first, though their values are not used.
    pub fn after<'n>(self, nodes: impl AsRef<[Node<'n>]>) -> Self {
        let places = self.builder.places(nodes.as_ref());
        self.edit(|node| node.control_inputs.extend(places))
    }

    fn edit(self, change: impl FnOnce(&mut DraftNode)) -> Self {
        change(&mut self.builder.draft.lock().nodes[self.place]);
        self
    }
}

impl<'a> AsRef<[Node<'a>]> for Node<'a> {
    fn as_ref(&self) -> &[Self] {
        std::slice::from_ref(self)
    }
}

impl fmt::Debug for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(&self.place).finish()
    }
}
