//! A compiled computation: a list of steps on arrays. By now calls are inlined and tuples are gone.

use std::ops::Range;
use std::sync::Arc;

use super::compute::Compute;
use super::exchange::Exchange;
use crate::collective::groups::Pairs;
use crate::error::Result;
use crate::program::graph::{Callback, Tiling};
use crate::program::kernel::View;
use crate::program::kernel::elementwise::{Kernel, Operation};
use crate::tensor::{ElementType, Shape, Tensor};

/// The index of one buffer among all that a body takes or makes.
pub(crate) type BufferSlot = usize;

/// An array as the compiler sees it: a view of a buffer that will exist when the program runs.
///
/// After a bitcast, its element type differs from the one that the buffer was made with.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Array {
    pub(crate) slot: BufferSlot,
    pub(crate) shape: Shape,
    pub(crate) view: View,
}

impl Array {
    /// The array that is all of a buffer, in row-major order.
    pub(crate) fn dense(slot: BufferSlot, shape: Shape) -> Self {
        Self { slot, view: View::dense(shape.dimensions()), shape }
    }

    pub(crate) fn element_type(&self) -> ElementType {
        self.shape.element_type()
    }

    pub(crate) fn dimensions(&self) -> &[usize] {
        self.shape.dimensions()
    }

    /// The number of dimensions.
    pub(crate) fn rank(&self) -> usize {
        self.view.axes.len()
    }

    /// Another view of the same buffer. Fails if it is past the limits on a shape.
    pub(crate) fn viewed(&self, view: View) -> Result<Self> {
        Ok(Self { slot: self.slot, shape: Shape::new(self.element_type(), &view.dimensions())?, view })
    }

    /// The same bits as another element type, which must have the same size.
    pub(crate) fn retyped(&self, element_type: ElementType) -> Result<Self> {
        Ok(Self { shape: Shape::new(element_type, self.dimensions())?, ..self.clone() })
    }
}

/// What a step does. Unless a variant says that it takes views, its inputs are whole buffers in row-major order.
#[derive(Debug)]
pub(crate) enum Action {
    /// The optimiser moves each of these to the body's constants, so none is ever run.
    Constant(Tensor),
    /// One element-wise op on views. The optimiser turns each of these into a part of a fusion, so none is ever run.
    Apply(Operation, Kernel),
    Compute(Compute),
    ReplicaId,
    PartitionId,
    /// Takes the arrays of the first state, and gives those of the last.
    While {
        condition: Arc<Body>,
        body: Arc<Body>,
    },
    /// Takes the `s32` index of the branch to run, and then the arguments of every branch.
    Conditional(Vec<Arc<Body>>),
    /// Does nothing, but the optimiser moves no collective across it.
    Barrier,
    /// A collective.
    Exchange(Exchange),
    /// A collective that may go on in the background. Its results are there after the `Await` for it.
    StartExchange(Exchange),
    /// Waits for the collective whose first result goes to this slot. It takes that one's inputs and results, which keeps
    /// them alive.
    Await(BufferSlot),
    Send(Route),
    Receive(Route),
    /// Gives this device's tile of a whole array.
    Split(Tiling),
    /// Gives the whole array from this device's tile. The exchange is the all-gather of the tiles.
    Join(Tiling, Exchange),
    /// Gives its input unchanged. It replaces the split of an argument that already arrives as a tile.
    Keep,
    /// Passes its inputs to the client.
    Callback(Callback),
    /// Takes an `s64`, and fails the run with the message of that index.
    Fail(Vec<String>),
}

impl From<Compute> for Action {
    fn from(compute: Compute) -> Self {
        Self::Compute(compute)
    }
}

/// The channel of a send or a receive, and its pairs of source and target.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub(crate) channel: usize,
    pub(crate) pairs: Arc<Pairs>,
}

impl Action {
    /// The bodies that it runs: a loop's condition and body, or the branches.
    pub(crate) fn bodies(&self) -> Vec<&Arc<Body>> {
        match self {
            Self::While { condition, body } => vec![condition, body],
            Self::Conditional(branches) => branches.iter().collect(),
            Self::Constant(_)
            | Self::Apply(..)
            | Self::Compute(_)
            | Self::ReplicaId
            | Self::PartitionId
            | Self::Barrier
            | Self::Exchange(_)
            | Self::StartExchange(_)
            | Self::Await(_)
            | Self::Send(_)
            | Self::Receive(_)
            | Self::Split(_)
            | Self::Join(..)
            | Self::Keep
            | Self::Callback(_)
            | Self::Fail(_) => Vec::new(),
        }
    }

    /// The collective that it runs, if any.
    pub(crate) fn exchange(&self) -> Option<&Exchange> {
        if let Self::Exchange(exchange) | Self::StartExchange(exchange) | Self::Join(_, exchange) = self {
            Some(exchange)
        } else {
            None
        }
    }

    /// Whether it may wait for another device.
    pub(crate) fn communicates(&self) -> bool {
        self.exchange().is_some()
            || matches!(self, Self::Send(_) | Self::Receive(_))
            || self.bodies().iter().any(|body| body.communicates)
    }

    /// Whether it may pass something to the client, or fail the run on purpose.
    pub(crate) fn is_heard_by_client(&self) -> bool {
        matches!(self, Self::Callback(_) | Self::Fail(_))
            || self.bodies().iter().any(|body| body.is_heard_by_client)
    }
}

/// One action, with the arrays that it reads and the buffers that it makes.
#[derive(Debug)]
pub(crate) struct Step {
    /// The name of the graph's node that it came from, for errors and timelines.
    pub(crate) node: Arc<str>,
    pub(crate) action: Action,
    pub(crate) inputs: Vec<Array>,
    pub(crate) outputs: Vec<BufferSlot>,
    /// The buffers that nothing needs after this step. Constants are never among them.
    pub(crate) frees: Vec<BufferSlot>,
}

/// The steps of the entry computation, of a loop's condition or body, or of a branch.
#[derive(Debug, Default)]
pub(crate) struct Body {
    /// The number of its arguments, which are in the first slots.
    pub(crate) parameter_count: usize,
    /// The slots of those that it reads.
    pub(crate) used_parameters: Vec<BufferSlot>,
    pub(crate) steps: Vec<Step>,
    /// The shape of each slot.
    pub(crate) shapes: Vec<Shape>,
    pub(crate) results: Vec<Array>,
    /// The constants that its steps and results read. They stay in their slots, and are in the order of those.
    pub(crate) constants: Vec<(BufferSlot, Tensor)>,
    /// For each slot, whether its memory is kept after its last use, to be written again in the next iteration.
    pub(crate) is_kept: Vec<bool>,
    /// For each result, whether nothing else shares its buffer, so that it may be moved out of its slot.
    pub(crate) is_movable: Vec<bool>,
    /// Its place among the bodies of its program.
    pub(crate) index: usize,
    /// The numbers of its steps. Every step of a program has a number of its own.
    pub(crate) numbers: Range<u64>,
    /// Whether any of its steps may wait for another device.
    pub(crate) communicates: bool,
    pub(crate) is_heard_by_client: bool,
    /// The most that it holds at once: constants, results and scratch, but not arguments.
    pub(crate) peak_bytes: u128,
}

impl Body {
    /// Whether the array is all of its buffer, in order.
    pub(crate) fn is_whole(&self, array: &Array) -> bool {
        array.view.is_dense() && array.shape.byte_count() == self.shapes[array.slot].byte_count()
    }

    /// The most that a step allocates besides its results.
    pub(crate) fn scratch_bytes(&self, step: &Step) -> u128 {
        let shapes = || step.inputs.iter().map(|input| &input.shape).collect::<Vec<_>>();
        let bytes = |shapes: &[Shape]| shapes.iter().map(|shape| shape.byte_count() as u128).sum::<u128>();
        match &step.action {
            Action::Compute(compute) => compute.scratch_bytes(&shapes(), &self.output_shapes(step)),
            Action::Exchange(exchange) | Action::StartExchange(exchange) => {
                exchange.scratch_bytes(&shapes()) as u128
            }
            Action::Join(..) => self.shapes[step.outputs[0]].byte_count() as u128,
            // Besides its result, a loop holds the state that the current iteration started from.
            Action::While { condition, body } => {
                condition.peak_bytes.max(body.peak_bytes).max(bytes(&body.shapes[..body.parameter_count]))
            }
            Action::Conditional(branches) => branches.iter().map(|body| body.peak_bytes).max().unwrap_or(0),
            Action::Constant(_)
            | Action::Apply(..)
            | Action::ReplicaId
            | Action::PartitionId
            | Action::Barrier
            | Action::Await(_)
            | Action::Send(_)
            | Action::Receive(_)
            | Action::Split(_)
            | Action::Keep
            | Action::Callback(_)
            | Action::Fail(_) => 0,
        }
    }

    pub(crate) fn output_shapes(&self, step: &Step) -> Vec<&Shape> {
        step.outputs.iter().map(|&slot| &self.shapes[slot]).collect()
    }
}
