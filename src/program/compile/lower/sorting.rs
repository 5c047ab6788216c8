//! Lowers sort and top-k. One step finds the order of each row, and a gather for each array applies it.

use super::{Emitter, ScalarFunction, check_same_dimensions, infer, inverse};
use crate::error::{Result, require};
use crate::program::compile::body::Array;
use crate::program::compile::compute::Compute;
use crate::program::graph::{Binary, Unary};
use crate::program::kernel::View;
use crate::tensor::{ElementType, Shape};

impl Emitter {
    /// The offsets of the first `count` elements of each row, in the order of their keys. Floats are in total order.
    /// Every type of key is first mapped to `s64`, so that one kernel serves all.
    fn order_by(&mut self, keys: &Array, is_descending: bool, count: usize) -> Result<Array> {
        let mut keys = self.total_order_key(keys)?;
        if keys.element_type() == ElementType::U64 {
            // Flipping the top bit turns the unsigned order into the signed one.
            keys = self.with_integer(Binary::Xor, &keys, i64::MIN)?;
        }
        keys = self.convert(&keys, ElementType::S64)?;
        if is_descending {
            keys = self.unary(Unary::Not, &keys)?;
        }
        let shape = keys.shape.with_dimension(keys.rank() - 1, count)?;
        let keys = self.dense(&keys);
        Ok(self.step(Compute::OrderByKeys, vec![keys], &shape))
    }

    /// Sorts the inputs together along one dimension. If the comparator only compares one key of each element, this
    /// sorts by those keys, which is much quicker than calling the comparator.
    pub(in crate::program::compile) fn sort(
        &mut self,
        inputs: &[Array],
        dimension: usize,
        comparator: &ScalarFunction,
    ) -> Result<Vec<Array>> {
        let len = infer::size_of(&inputs[0].shape, dimension)?;
        // A comparator takes two elements of each array.
        let twice = |array: &Array| [array.clone(), array.clone()];
        check_same_dimensions(inputs)?;
        comparator.check(&Vec::from_iter(inputs.iter().flat_map(twice)), [ElementType::Pred])?;
        // The sorted dimension moves to the end, so that each row is contiguous.
        let order = Vec::from_iter((0..inputs[0].rank()).filter(|&it| it != dimension).chain([dimension]));
        let rows =
            self.all_dense(&inputs.iter().map(|input| input.transpose(&order)).collect::<Result<Vec<_>>>()?);
        let offsets = match comparator.key() {
            Some(key) => {
                let keys = self
                    .trace(comparator, &Vec::from_iter(rows.iter().flat_map(twice)), &[key.value])?
                    .remove(0);
                // The comparator takes -0 and +0 as equal, but total order does not. Adding 0 turns -0 into +0.
                let keys = if keys.element_type().is_float() {
                    self.with_integer(Binary::Add, &keys, 0)?
                } else {
                    keys
                };
                self.order_by(&keys, key.is_descending, len)?
            }
            None => {
                let shape = Shape::new(ElementType::S64, rows[0].dimensions())?;
                self.step(Compute::OrderByComparator(comparator.fusion()), rows.clone(), &shape)
            }
        };
        rows.iter()
            .map(|rows| self.gather_at(rows, View::default(), &offsets)?.transpose(&inverse(&order)))
            .collect()
    }

    /// The `count` largest or smallest elements of each row, and their indices.
    pub(in crate::program::compile) fn top_k(
        &mut self,
        input: &Array,
        count: usize,
        largest: bool,
    ) -> Result<Vec<Array>> {
        let len = infer::size_of(&input.shape, input.rank().saturating_sub(1))?;
        require!(!input.element_type().is_complex(), "complex numbers have no order");
        require!(
            count <= len && i32::try_from(len).is_ok(),
            "{} has no top {count} with s32 indices",
            input.shape
        );
        let rows = self.dense(input);
        let offsets = self.order_by(&rows, largest, count)?;
        let indices = self.with_integer(Binary::Remainder, &offsets, len as i64)?;
        Ok(vec![self.gather_at(&rows, View::default(), &offsets)?, self.convert(&indices, ElementType::S32)?])
    }
}
