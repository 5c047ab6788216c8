//! A verified graph: a list of steps on arrays, each of which is freed after its last use.

use std::ops::Range;
use std::sync::Arc;

use super::exchange::Exchange;
use super::traffic::Traffic;
use crate::collective::groups::Grid;
use crate::kernel::elementwise::{BinaryKernel, UnaryKernel};
use crate::tensor::{Shape, Tensor};

/// The place of one array among all that a device makes.
pub(super) type Slot = usize;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Parameter {
    pub(crate) name: String,
    pub(crate) shape: Shape,
}

#[derive(Debug)]
pub(super) enum Action {
    Argument(usize),
    Constant(Tensor),
    ReplicaId,
    PartitionId,
    Unary(UnaryKernel),
    Binary(BinaryKernel),
    Exchange(Exchange),
}

#[derive(Debug)]
pub(super) struct Step {
    pub(super) node: Arc<str>,
    pub(super) action: Action,
    pub(super) inputs: Vec<Slot>,
    pub(super) outputs: Range<Slot>,
    /// The arrays that nothing needs after this step.
    pub(super) frees: Vec<Slot>,
}

/// A verified computation.
#[derive(Debug, Default)]
pub(super) struct Body {
    pub(super) parameters: Vec<Parameter>,
    pub(super) steps: Vec<Step>,
    /// The shape of each slot.
    pub(super) shapes: Vec<Shape>,
    pub(super) results: Vec<Slot>,
}

impl Body {
    pub(super) fn free_after_last_use(&mut self) {
        let mut needed_later = vec![false; self.shapes.len()];
        self.results.iter().for_each(|&slot| needed_later[slot] = true);
        for step in self.steps.iter_mut().rev() {
            let touched = step.inputs.iter().copied().chain(step.outputs.clone());
            step.frees = touched.filter(|&slot| !std::mem::replace(&mut needed_later[slot], true)).collect();
        }
    }

    fn input_shapes(&self, step: &Step) -> Vec<&Shape> {
        step.inputs.iter().map(|&slot| &self.shapes[slot]).collect()
    }

    fn peak_bytes(&self) -> u64 {
        let mut freeable_bytes = vec![0; self.shapes.len()];
        let (mut constants, mut live, mut peak) = (0u128, 0u128, 0u128);
        for step in &self.steps {
            for slot in step.outputs.clone() {
                let bytes = self.shapes[slot].byte_count() as u128;
                match step.action {
                    Action::Argument(_) => {}
                    Action::Constant(_) => constants += bytes,
                    _ => freeable_bytes[slot] = bytes,
                }
                live += freeable_bytes[slot];
            }
            let scratch = match &step.action {
                Action::Exchange(exchange) => exchange.scratch_bytes(&self.input_shapes(step)),
                _ => 0,
            };
            peak = peak.max(live + scratch as u128);
            live -= step.frees.iter().map(|&slot| freeable_bytes[slot]).sum::<u128>();
        }
        u64::try_from(constants + peak).unwrap_or(u64::MAX)
    }
}

/// A graph that has been verified for a number of replicas and partitions.
#[derive(Debug)]
pub(crate) struct Program {
    name: String,
    grid: Grid,
    entry: Body,
    results: Vec<Shape>,
    peak_bytes: u64,
}

impl Program {
    pub(super) fn new(name: String, grid: Grid, entry: Body) -> Self {
        let results = entry.results.iter().map(|&slot| entry.shapes[slot].clone()).collect();
        Self { name, grid, results, peak_bytes: entry.peak_bytes(), entry }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn grid(&self) -> Grid {
        self.grid
    }

    pub(crate) fn replicas(&self) -> usize {
        self.grid.replicas()
    }

    pub(crate) fn partitions(&self) -> usize {
        self.grid.partitions()
    }

    pub(crate) fn device_count(&self) -> usize {
        self.grid.device_count()
    }

    pub(crate) fn parameters(&self) -> &[Parameter] {
        &self.entry.parameters
    }

    /// The shapes of one device's results, with tuples flattened.
    pub(crate) fn results(&self) -> &[Shape] {
        &self.results
    }

    /// The most that one device holds at once: constants, results and scratch, but not arguments.
    pub(crate) fn peak_bytes(&self) -> u64 {
        self.peak_bytes
    }

    /// Each collective call, in the order of execution, if each host holds the next `devices_per_host` devices.
    pub(crate) fn traffic(&self, devices_per_host: usize) -> impl Iterator<Item = Traffic> {
        self.entry.steps.iter().filter_map(move |step| match &step.action {
            Action::Exchange(exchange) => Some(exchange.traffic(
                &step.node,
                self.entry.input_shapes(step)[0],
                self.grid,
                devices_per_host,
            )),
            _ => None,
        })
    }

    pub(super) fn entry(&self) -> &Body {
        &self.entry
    }
}
