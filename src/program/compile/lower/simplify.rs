//! Spares an element-wise step if its inputs are small constants, or if a recent step computes the same.

use std::hash::Hash;

use xxhash_rust::xxh3::Xxh3;

use super::Emitter;
use crate::error::Result;
use crate::program::compile::body::{Action, Array};
use crate::program::kernel::View;
use crate::program::kernel::elementwise::{Kernel, Operation};
use crate::program::kernel::movement::ArrayRef;
use crate::tensor::{Shape, Tensor};

/// The most elements that are computed at compile time.
const FOLDED_ELEMENTS_MAX: usize = 16;
/// A result is reused only within this many steps, since it must stay in memory until then.
const REUSE_DISTANCE_MAX: usize = 512;

impl Emitter {
    /// The values of a small array, if it is a view of a constant.
    pub(in crate::program::compile) fn constant_values(&self, array: &Array) -> Result<Option<Tensor>> {
        let count = array.view.count();
        let Some(Action::Constant(tensor)) = self.maker_of(array).filter(|_| count <= FOLDED_ELEMENTS_MAX)
        else {
            return Ok(None);
        };
        let source =
            ArrayRef { bytes: tensor.as_bytes(), view: &array.view, size: array.element_type().size() };
        let values = Tensor::overwrite(array.shape.clone(), |output| {
            source.copy(output, &View::dense(&[count]));
            Ok(())
        });
        values.map(Some)
    }

    /// The result of an element-wise op on inputs of the same dimensions, in row-major order.
    pub(super) fn apply_in_order(
        &mut self,
        operation: Operation,
        kernel: Kernel,
        inputs: Vec<Array>,
        shape: &Shape,
    ) -> Result<Array> {
        let values =
            inputs.iter().map(|input| self.constant_values(input)).collect::<Result<Option<Vec<_>>>>()?;
        if let Some(values) = values.filter(|_| shape.element_count() > 0) {
            let operand = |position: usize| values.get(position).map_or(&[][..], Tensor::as_bytes);
            let result = Tensor::overwrite(shape.clone(), |output| {
                kernel(std::array::from_fn(operand), output);
                Ok(())
            })?;
            return Ok(self.constant(result));
        }
        let key = self.key_of(operation, &inputs);
        let step_count = self.body.steps.len();
        let is_recent = |earlier: &Array| {
            self.makers[earlier.slot].is_some_and(|it| step_count - it <= REUSE_DISTANCE_MAX)
        };
        if let Some(earlier) = self.computed.get(&key).filter(|earlier| is_recent(earlier)) {
            return Ok(earlier.clone());
        }
        if self.computed.len() >= 2 * REUSE_DISTANCE_MAX {
            self.computed.retain(|_, earlier| is_recent(earlier));
        }
        let output = self.step(Action::Apply(operation, kernel), inputs, shape);
        self.computed.insert(key, output.clone());
        Ok(output)
    }

    /// A hash of what a step would compute. Scalar constants count by their values, since a module repeats those.
    fn key_of(&self, operation: Operation, inputs: &[Array]) -> u128 {
        let mut hasher = Xxh3::new();
        operation.hash(&mut hasher);
        for input in inputs {
            match self.maker_of(input) {
                Some(Action::Constant(tensor)) if tensor.shape().element_count() == 1 => {
                    Err(tensor.as_bytes())
                }
                _ => Ok(input.slot),
            }
            .hash(&mut hasher);
            (input.element_type(), &input.view).hash(&mut hasher);
        }
        hasher.digest128()
    }
}
