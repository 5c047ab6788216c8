//! Lowering: checks each op against the shapes of its operands, and turns it into steps.
//!
//! There are only a few kinds of step. Most ops become views, element-wise arithmetic, and at most one step of another
//! kind. Each file here adds the methods for one family of ops to [`Emitter`].

mod associative;
mod collectives;
mod elementwise;
mod fourier;
mod indexing;
mod infer;
mod layout;
mod linalg;
mod movement;
mod narrow;
mod products;
mod random;
mod reduction;
mod scalar;
mod simplify;
mod sorting;
mod windows;

use std::collections::HashMap;
use std::sync::Arc;

use self::movement::Piece;
pub(super) use self::scalar::ScalarFunction;
use super::body::{Action, Array, Body, BufferSlot, Step};
use super::compute::Compute;
use super::value::NodeValue;
use crate::error::{Result, listed, require};
use crate::program::graph::{Tiling, ValueShape};
use crate::program::kernel::{Axis, View};
use crate::tensor::{ElementType, Exact, Shape, Tensor};

/// Appends steps to a body.
#[derive(Default)]
pub(super) struct Emitter {
    pub(super) body: Body,
    /// The name of the node that the next steps are for.
    pub(super) node: Arc<str>,
    /// The number of steps and operands emitted since the verifier last took this count.
    pub(super) work: usize,
    /// For each join, by the slot of its result, the tiling and the tile that it took. A later split by the same tiling
    /// can then use that tile directly.
    joins: HashMap<BufferSlot, (Tiling, Array)>,
    /// For a concatenation or a padding, by the slot of its result, the pieces that it is made of.
    pieces: HashMap<BufferSlot, Vec<Piece>>,
    /// For each slot, the index of the step that makes it. An argument has none.
    makers: Vec<Option<usize>>,
    /// The results of recent element-wise steps, by a hash of what each computes.
    computed: HashMap<u128, Array>,
}

impl Emitter {
    /// Adds a buffer, for an argument or for the result of a step.
    pub(super) fn slot(&mut self, shape: &Shape) -> Array {
        self.body.shapes.push(shape.clone());
        self.makers.push(None);
        Array::dense(self.body.shapes.len() - 1, shape.clone())
    }

    /// Adds a step. Its outputs must come from [`slot`](Self::slot).
    pub(super) fn push(&mut self, action: impl Into<Action>, inputs: Vec<Array>, outputs: &[Array]) {
        let action = action.into();
        // A program puts a barrier before what it wants computed again, to save memory.
        if let Action::Barrier = action {
            self.computed.clear();
        }
        for output in outputs {
            self.makers[output.slot] = Some(self.body.steps.len());
        }
        self.work += 1 + inputs.len() + outputs.len();
        let outputs = outputs.iter().map(|output| output.slot).collect();
        self.body.steps.push(Step {
            node: Arc::clone(&self.node),
            action,
            inputs,
            outputs,
            frees: Vec::new(),
        });
    }

    /// Adds a step with one result.
    pub(super) fn step(&mut self, action: impl Into<Action>, inputs: Vec<Array>, shape: &Shape) -> Array {
        let output = self.slot(shape);
        self.push(action, inputs, std::slice::from_ref(&output));
        output
    }

    /// Adds a step with several results.
    fn step_with_results(&mut self, compute: Compute, inputs: Vec<Array>, shapes: &[Shape]) -> Vec<Array> {
        let outputs = Vec::from_iter(shapes.iter().map(|shape| self.slot(shape)));
        self.push(compute, inputs, &outputs);
        outputs
    }

    /// What the step does that makes the array's buffer, or `None` for an argument.
    fn maker_of(&self, array: &Array) -> Option<&Action> {
        self.makers[array.slot].map(|index| &self.body.steps[index].action)
    }

    /// Adds a step that takes whole buffers, and gives an array or a tuple.
    pub(super) fn step_on_values(
        &mut self,
        action: Action,
        inputs: &[Array],
        shape: &ValueShape,
    ) -> Result<NodeValue> {
        let inputs = self.all_dense(inputs);
        let value = NodeValue::build(shape, &mut |shape| self.slot(shape))?;
        self.push(action, inputs, &value.arrays());
        self.work += value.element_count();
        Ok(value)
    }

    /// The array as a whole buffer in row-major order. It is copied unless it is one already.
    pub(super) fn dense(&mut self, array: &Array) -> Array {
        if self.body.is_whole(array) { array.clone() } else { self.copy(array) }
    }

    pub(super) fn all_dense(&mut self, arrays: &[Array]) -> Vec<Array> {
        arrays.iter().map(|array| self.dense(array)).collect()
    }

    /// Copies the array into a new buffer, in row-major order.
    fn copy(&mut self, array: &Array) -> Array {
        let everywhere = View::dense(&[array.view.count()]);
        self.step(Compute::Assemble(vec![everywhere]), vec![array.clone()], &array.shape)
    }

    pub(super) fn constant(&mut self, tensor: Tensor) -> Array {
        let shape = tensor.shape().clone();
        self.step(Action::Constant(tensor), Vec::new(), &shape)
    }

    /// A scalar constant, converted to this type.
    fn scalar(&mut self, element_type: ElementType, value: Exact) -> Result<Array> {
        let tensor = Tensor::build(Shape::scalar(element_type), |bytes| {
            value.write(element_type, bytes);
            Ok(())
        });
        Ok(self.constant(tensor?))
    }

    /// A scalar constant with an integer's value, in any element type.
    pub(super) fn integer(&mut self, element_type: ElementType, value: i64) -> Result<Array> {
        self.scalar(element_type, Exact::Signed(value))
    }
}

/// A view that repeats a scalar over these dimensions.
pub(super) fn filled(scalar: &Array, dimensions: &[usize]) -> Result<Array> {
    let axes = dimensions.iter().map(|&len| Axis::repeating(len)).collect();
    scalar.viewed(View { offset: scalar.view.offset, axes })
}

/// Checks that `dimensions` are distinct and below `rank`, and returns the dimensions that are not among them, in
/// order. `what` names the list in the error.
fn other_dimensions(what: &str, dimensions: &[usize], rank: usize) -> Result<Vec<usize>> {
    let mut is_listed = vec![false; rank];
    require!(
        dimensions.iter().all(|&it| it < rank && !std::mem::replace(&mut is_listed[it], true)),
        "{what} are [{}], but must differ from each other and be below {rank}",
        listed(dimensions)
    );
    Ok((0..rank).filter(|&dimension| !is_listed[dimension]).collect())
}

/// The inverse of a permutation of `0..n`.
fn inverse(permutation: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; permutation.len()];
    for (index, &value) in permutation.iter().enumerate() {
        inverse[value] = index;
    }
    inverse
}

/// Checks that a list of `count` settings has one for each dimension of the array.
fn check_one_for_each(what: &str, count: usize, array: &Array) -> Result<()> {
    require!(
        count == array.rank(),
        "{} needs {what} for each of its dimensions, but there are {count}",
        array.shape
    );
    Ok(())
}

fn check_same_dimensions(arrays: &[Array]) -> Result<()> {
    for array in arrays {
        let first = &arrays[0].shape;
        let other = &array.shape;
        require!(
            first.dimensions() == other.dimensions(),
            "{first} and {other} must have the same dimensions"
        );
    }
    Ok(())
}

/// Checks that `scalar` is a scalar of the array's element type.
fn check_scalar_for(what: &str, scalar: &Array, array: &Array) -> Result<()> {
    let wanted = Shape::scalar(array.element_type());
    require!(scalar.shape == wanted, "{what} for {} is {}, but must be {wanted}", array.shape, scalar.shape);
    Ok(())
}
