//! Lowers `rng_bit_generator`. A kernel makes the 32-bit words, and this lays them out as XLA does.

use super::Emitter;
use crate::error::{Result, require};
use crate::program::compile::body::Array;
use crate::program::compile::compute::Compute;
use crate::program::graph::RandomAlgorithm;
use crate::tensor::ElementType::{U32, U64};
use crate::tensor::Shape;

impl Emitter {
    /// Gives the next state and the random integers.
    pub(in crate::program::compile) fn random_bits(
        &mut self,
        state: &Array,
        algorithm: RandomAlgorithm,
        shape: &Shape,
    ) -> Result<Vec<Array>> {
        let is_philox = algorithm == RandomAlgorithm::Philox;
        require!(
            state.element_type() == U64
                && (state.dimensions() == [2] || is_philox && state.dimensions() == [3]),
            "the state is {}, but must be u64[2], or for Philox u64[3]",
            state.shape
        );
        let element_type = shape.element_type();
        require!(element_type.widened().is_integer(), "random bits are integers, not {shape}");
        let is_wide = element_type.size() == 8;
        let word_count = shape.element_count() * if is_wide { 2 } else { 1 };
        // Threefry gives two words at a time. For 32 bits they become neighbours along one dimension: the first of even
        // size, or else the first of the longest.
        let mut sizes = if shape.dimensions().is_empty() { vec![1] } else { shape.dimensions().to_vec() };
        let longest = (0..sizes.len()).rev().max_by_key(|&axis| sizes[axis]).unwrap_or(0);
        let paired = sizes.iter().position(|size| size.is_multiple_of(2)).unwrap_or(longest);
        let len = sizes[paired];
        sizes[paired] = len.div_ceil(2);
        let blocks = match algorithm {
            RandomAlgorithm::Philox => vec![word_count.next_multiple_of(4)],
            RandomAlgorithm::ThreeFry if is_wide => vec![word_count],
            RandomAlgorithm::ThreeFry => [&sizes[..], &[2]].concat(),
        };
        let inputs = vec![self.dense(state)];
        let shapes = [state.shape.clone(), Shape::new(U32, &blocks)?];
        let mut results = self.step_with_results(Compute::RandomBits(algorithm), inputs, &shapes);

        let words = if is_philox || is_wide {
            results[1].narrowed(0, 0, word_count, 1)?
        } else {
            let mut order = Vec::from_iter(0..blocks.len());
            order[paired + 1..].rotate_right(1);
            sizes[paired] *= 2;
            self.reshape(&results[1].transpose(&order)?, &sizes)?.narrowed(paired, 0, len, 1)?
        };
        results[1] = if is_wide {
            let pairs = self.reshape(&words, &[shape.dimensions(), &[2]].concat())?;
            self.bitcast(&pairs, element_type)?
        } else {
            let words = self.reshape(&words, shape.dimensions())?;
            self.convert(&words, element_type)?
        };
        Ok(results)
    }
}
