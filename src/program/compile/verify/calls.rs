//! Checks how computations call each other, before anything is inlined: no recursion, no unknown name, and limits on
//! depth, size and memory.

use std::collections::{HashMap, HashSet};

use super::{NODES_MAX, NodeLocation};
use crate::error::{Quoted, Result, check_name, error, require};
use crate::program::compile::body::{Array, Step};
use crate::program::graph::{Computation, Graph, Op};
use crate::system::heap;

/// How deep computations may call each other. The compiler and the evaluator recurse that deep.
pub(super) const NESTING_MAX: usize = 100;
/// The least that a step with one input takes.
const STEP_BYTES: usize = size_of::<Step>() + size_of::<Array>();
/// A reducer or the like is written out at each use, and takes at least this fraction of what its steps would.
const SCALAR_FUNCTION_SHARE: usize = 8;

/// The size of a computation together with its callees.
#[derive(Clone, Copy)]
struct CallExtent {
    /// How deep its calls nest, counting itself.
    depth: usize,
    /// The number of its nodes once its calls are inlined.
    nodes: usize,
    /// The least that its steps then take.
    bytes: usize,
}

/// A depth-first search of the call graph.
struct CallWalk<'a, 'g> {
    graph: &'g Graph,
    computations: &'a HashMap<&'g str, &'g Computation>,
    /// The extent of each computation that was reached. It is `None` while the search is inside that computation.
    extents: HashMap<&'g str, Option<CallExtent>>,
}

/// Returns the computations by name.
pub(super) fn check(graph: &Graph) -> Result<HashMap<&str, &Computation>> {
    let mut computations = HashMap::new();
    heap::expect(graph.computations.len() * size_of::<Computation>() * 4)?;
    for computation in &graph.computations {
        let name = computation.name.as_str();
        check_name("a computation's name", name)?;
        require!(
            computations.insert(name, computation).is_none(),
            "two computations are named {}",
            Quoted(name)
        );
    }
    let mut walk = CallWalk { graph, computations: &computations, extents: HashMap::new() };
    let ops = graph.computations.iter().flat_map(|computation| &computation.nodes).map(|node| &node.op);
    let inlined: HashSet<&str> = ops.filter(|op| !has_bodies(op)).flat_map(Op::callees).collect();
    let mut bytes: usize = 0;
    for computation in &graph.computations {
        let extent = walk.extent(computation, 0)?;
        if !inlined.contains(computation.name.as_str()) {
            bytes = bytes.saturating_add(extent.bytes);
        }
    }
    heap::expect(bytes)?;
    Ok(computations)
}

/// Whether the op's callees are compiled once, into bodies of their own.
fn has_bodies(op: &Op) -> bool {
    matches!(op, Op::While { .. } | Op::Conditional { .. })
}

/// Whether the op is sure to become a step. Many others become views, or nothing.
fn is_step(op: &Op) -> bool {
    matches!(
        op,
        Op::Unary(_) | Op::Binary(_) | Op::Compare { .. } | Op::Select | Op::Constant(_) | Op::Reduce { .. }
    )
}

impl<'g> CallWalk<'_, 'g> {
    /// Measures a computation that is called at this depth.
    fn extent(&mut self, computation: &'g Computation, depth: usize) -> Result<CallExtent> {
        let too_deep = || error!(InvalidArgument, "computations nest more than {NESTING_MAX} deep");
        match self.extents.get(computation.name.as_str()) {
            Some(&Some(extent)) if depth + extent.depth <= NESTING_MAX => return Ok(extent),
            Some(Some(_)) => return Err(too_deep()),
            Some(None) => {
                return Err(error!(
                    InvalidArgument,
                    "computation {} calls itself",
                    Quoted(&computation.name)
                ));
            }
            None if depth == NESTING_MAX => return Err(too_deep()),
            None => self.extents.insert(&computation.name, None),
        };
        let bytes = computation.nodes.iter().filter(|node| is_step(&node.op)).count() * STEP_BYTES;
        let mut extent = CallExtent { depth: 1, nodes: computation.nodes.len(), bytes };
        for node in &computation.nodes {
            let location = NodeLocation { graph: self.graph, computation, node };
            for name in node.op.callees() {
                let unknown = || error!(InvalidArgument, "{} is not the name of a computation", Quoted(name));
                let callee = self.computations.get(name).copied().ok_or_else(unknown);
                let inner = callee
                    .and_then(|callee| self.extent(callee, depth + 1))
                    .map_err(|error| location.blame(error))?;
                extent.depth = extent.depth.max(inner.depth + 1);
                if matches!(node.op, Op::Call { .. } | Op::Scan(_)) {
                    extent.nodes += inner.nodes;
                    extent.bytes = extent.bytes.saturating_add(inner.bytes);
                } else if !has_bodies(&node.op) {
                    extent.bytes = extent.bytes.saturating_add(inner.bytes / SCALAR_FUNCTION_SHARE);
                }
                if extent.nodes > NODES_MAX {
                    return Err(location.blame(error!(
                        InvalidArgument,
                        "with calls inlined there are over {NODES_MAX} nodes"
                    )));
                }
            }
        }
        self.extents.insert(&computation.name, Some(extent));
        Ok(extent)
    }
}
