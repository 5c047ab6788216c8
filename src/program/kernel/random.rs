//! XLA's two generators of random bits. Each encrypts a counter, so any block of bits can be made on its own.

use bytemuck::{cast_slice, cast_slice_mut};

use super::Team;
use crate::collective::reduce::dispatch::vectorized;
use crate::error::Result;
use crate::program::graph::RandomAlgorithm;

/// Fills the second output with words, and the first with the state that follows.
pub(crate) fn generate(
    algorithm: RandomAlgorithm,
    state: &[u8],
    outputs: &mut [&mut [u8]],
    team: &mut Team<'_>,
) -> Result<()> {
    let [next, words] = outputs else { unreachable!("a generator has two results") };
    next.copy_from_slice(state);
    let (state, next): (&[u64], &mut [u64]) = (cast_slice(state), cast_slice_mut(next));
    let key = halves(state[0]);
    match algorithm {
        RandomAlgorithm::ThreeFry => {
            let blocks = fill(words, team, |index| threefry(key, halves(state[1].wrapping_add(index))))?;
            next[1] = state[1].wrapping_add(blocks);
        }
        RandomAlgorithm::Philox => {
            // A state of two words has no upper half of the counter, and the key stands in for it.
            let first = u128::from(state[1]) | u128::from(state[2 % state.len()]) << 64;
            let counter = |index: u64| first.wrapping_add(index.into());
            let after = counter(fill(words, team, |index| philox(key, bytemuck::cast(counter(index))))?);
            next[1..].copy_from_slice(&[after as u64, (after >> 64) as u64][..state.len() - 1]);
        }
    }
    Ok(())
}

fn halves(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}

/// Makes each block from its index, and returns the number of blocks.
fn fill<const WORDS: usize>(
    output: &mut [u8],
    team: &mut Team<'_>,
    block: impl Fn(u64) -> [u32; WORDS] + Sync,
) -> Result<u64> {
    let (blocks, _) = cast_slice_mut::<u8, u32>(output).as_chunks_mut::<WORDS>();
    team.each_run(blocks.len() * WORDS, blocks, 1, |first, run, _| {
        vectorized(
            #[inline(always)]
            || {
                for (index, words) in run.iter_mut().enumerate() {
                    *words = block((first + index) as u64);
                }
            },
        );
        Ok(())
    })?;
    Ok(blocks.len() as u64)
}

/// Threefry 2x32 with 20 rounds, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3".
#[inline(always)]
fn threefry(key: [u32; 2], counter: [u32; 2]) -> [u32; 2] {
    const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    let keys = [key[0], key[1], key[0] ^ key[1] ^ 0x1bd1_1bda];
    let [mut low, mut high] = [counter[0].wrapping_add(keys[0]), counter[1].wrapping_add(keys[1])];
    for group in 1..=5 {
        for rotation in ROTATIONS[(group - 1) % 2] {
            low = low.wrapping_add(high);
            high = high.rotate_left(rotation) ^ low;
        }
        low = low.wrapping_add(keys[group % 3]);
        high = high.wrapping_add(keys[(group + 1) % 3]).wrapping_add(group as u32);
    }
    [low, high]
}

/// Philox 4x32 with 10 rounds, from the same paper.
#[inline(always)]
fn philox(mut key: [u32; 2], mut words: [u32; 4]) -> [u32; 4] {
    for _ in 0..10 {
        let first = halves(u64::from(words[0]) * 0xd251_1f53);
        let second = halves(u64::from(words[2]) * 0xcd9e_8d57);
        words = [second[1] ^ words[1] ^ key[0], second[0], first[1] ^ words[3] ^ key[1], first[0]];
        key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
    }
    words
}
