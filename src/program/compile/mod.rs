//! The compiler, which turns a graph into a [`Program`].
//!
//! `verify` walks the graph and checks each node. For each it calls `lower`, which emits the node's steps into a
//! [`Body`]. `optimize` then fuses and combines those steps, and decides when each buffer is freed. Later, `native`
//! turns a small loop that has run for long into machine code.

pub(crate) mod body;
pub(crate) mod compute;
pub(crate) mod exchange;
mod links;
mod lower;
pub(super) mod native;
mod optimize;
mod signature;
pub(crate) mod traffic;
mod value;
mod verify;
mod whole_arrays;

use std::collections::HashSet;
use std::sync::Arc;

use self::body::{Body, Route, Step};
use self::native::HotLoop;
pub(crate) use self::signature::{Parameter, ProgramSignature};
use self::traffic::Traffic;
pub(crate) use self::verify::NODES_MAX;
use super::graph::{Builder, Graph, Node, ValueShape};
use crate::error::Result;
use crate::tensor::Shape;

/// Callbacks go to the client in batches. One is full once it has this many bytes.
pub(crate) const CALLBACK_BATCH_BYTES: u64 = 256 << 10;

/// A graph that has been checked and turned into steps, for one number of replicas and partitions.
#[derive(Debug)]
pub(crate) struct Program {
    pub(crate) signature: ProgramSignature,
    /// The steps of the entry computation.
    pub(super) entry: Body,
    /// The shape of the entry computation's result, before its tuples are flattened.
    result_shape: ValueShape,
    /// The route of every send and receive.
    pub(super) routes: Vec<Route>,
    /// The part of the signature's `peak_bytes` that is for the arrays that a device has sent, until they have gone.
    pub(super) send_bytes: u64,
    /// For each body by its index, what is known of the loop that it may be the body of.
    pub(super) hot_loops: Vec<HotLoop>,
}

impl Builder {
    /// Verifies the nodes so far, and returns the graph whose result is `root`. Every collective runs, whether or
    /// not the root needs it.
    pub fn build(&self, root: Node<'_>) -> Result<Graph> {
        let graph = self.unchecked_graph(root)?;
        Program::compile(&graph, None, None)?;
        Ok(graph)
    }
}

impl Program {
    /// The traffic of each collective call, in order, if each host holds the next `devices_per_host` devices. A call in
    /// a loop or a branch is listed once.
    #[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "only `crossrep check` uses it"))]
    pub(crate) fn traffic(&self, devices_per_host: usize) -> impl Iterator<Item = Traffic> {
        let mut steps = Vec::new();
        collect_steps(&self.entry, &mut HashSet::new(), &mut steps);
        steps.into_iter().filter_map(move |step| {
            let exchange = step.action.exchange()?;
            let first = &step.inputs[0].shape;
            // An all-reduce with several inputs was combined by the optimiser, and moves them as one flat array.
            let is_combined = exchange.reduction().is_some() && step.inputs.len() > 1;
            let count = exchange.packed_count(step.inputs.iter().map(|input| &input.shape));
            let combined = Shape::new(first.element_type(), &[count]).ok().filter(|_| is_combined);
            Some(exchange.traffic(
                &step.node,
                combined.as_ref().unwrap_or(first),
                self.signature.grid,
                devices_per_host,
            ))
        })
    }
}

/// Lists the steps of a body and of the bodies within it. `seen` keeps a shared body from being listed twice.
fn collect_steps<'a>(body: &'a Body, seen: &mut HashSet<*const Body>, steps: &mut Vec<&'a Step>) {
    for step in &body.steps {
        steps.push(step);
        for inner in step.action.bodies() {
            if seen.insert(Arc::as_ptr(inner)) {
                collect_steps(inner, seen, steps);
            }
        }
    }
}
