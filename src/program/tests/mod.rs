//! Graphs are written as text here, as users write them, and run on real engines.

mod collectives;
mod evaluation;
mod fuzz;
mod rare_ops;
mod refusals;
mod same_bits;

use std::sync::Arc;

use super::compile::Program;
use super::compile::body::{Action, Body, Step};
use super::compile::compute::Compute;
use super::file as graph_file;
use super::graph::Graph;
use super::kernel::Cores;
use super::run::{DeviceArgument, Supervision, evaluate};
use crate::collective::engine::testing::{Wiring, engines, on_each};
use crate::error::Result;
use crate::tensor::Tensor;
use crate::wire::proto::v1;

fn parse(text: &str) -> Result<Graph> {
    let graph = graph_file::parse(text.as_bytes(), graph_file::GraphFormat::Text)?;
    assert_eq!(Graph::try_from(&v1::Graph::from(&graph)).unwrap(), graph, "a graph survives its message");
    Ok(graph)
}

/// Each line of `nodes` is the inside of one node.
fn verify(replicas: usize, nodes: &str) -> Result<Program> {
    let nodes: String = nodes.lines().map(|node| format!("nodes {{ {node} }}\n")).collect();
    Program::compile(&parse(&format!("computations {{ {nodes} }}"))?, Some(replicas), None)
}

fn compile_hlo(text: &str) -> Program {
    Program::compile(&Graph::from_hlo_text(text).unwrap(), None, None).unwrap()
}

/// Runs every device. Like a worker, it stops them all with the first error, which it returns.
pub(crate) fn run(program: &Program, arguments: &[Vec<Tensor>]) -> Result<Vec<Vec<Tensor>>> {
    run_on_cores(program, arguments, None)
}

/// Like [`run`], as if each device had this many cores to itself.
fn run_on_cores(
    program: &Program,
    arguments: &[Vec<Tensor>],
    cores: Option<usize>,
) -> Result<Vec<Vec<Tensor>>> {
    let cores = cores.map(|of_device| Cores { of_device, of_process: usize::MAX });
    let mut engines = engines(&Wiring::InProcess.nodes(program.signature.device_count()));
    let signals: Vec<_> = engines.iter().map(|engine| Arc::clone(engine.signal())).collect();
    let results = on_each(engines.iter_mut().collect(), |device, engine| {
        let tensors = arguments.get(device).cloned().unwrap_or_default();
        let arguments = tensors.into_iter().map(|tensor| DeviceArgument { tensor, tiling: None }).collect();
        evaluate(program, device, arguments, engine, &Supervision { cores, ..Supervision::default() }, None)
            .inspect_err(|error| signals.iter().for_each(|signal| signal.abort(error.clone())))
    });
    signals[0].check()?;
    results.into_iter().collect()
}

impl Program {
    /// How many reductions take their elements one by one, also within loops.
    pub(crate) fn folds_in_order(&self) -> usize {
        fn count(body: &Body) -> usize {
            let of_step = |step: &Step| match &step.action {
                Action::Compute(Compute::FoldInOrder(_)) => 1,
                Action::While { body, .. } => count(body),
                _ => 0,
            };
            body.steps.iter().map(of_step).sum()
        }
        count(&self.entry)
    }
}
