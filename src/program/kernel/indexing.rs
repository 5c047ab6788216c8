//! Gather and scatter: reading and updating windows of an array, at offsets that the program computes.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::accumulate::CombineKernel;
use super::fusion::{BLOCK_LEN, Fusion, Operands};
use super::movement::{ArrayRef, read, with_width, write};
use super::registers::{Registers, Workspace};
use super::{Team, View};
use crate::error::Result;
use crate::program::graph::Binary;

/// For each offset, moves `window` by it and appends the window's elements to `output`. Every moved window must lie
/// within the buffer.
pub(crate) fn gather(
    window: ArrayRef<'_>,
    offsets: &[i64],
    output: &mut [u8],
    team: &mut Team<'_>,
) -> Result<()> {
    fn copy<T: Pod>(source: &[T], view: &View, offsets: &[i64], output: &mut [T]) {
        if view.axes.is_empty() {
            for (value, &offset) in output.iter_mut().zip(offsets) {
                *value = source[(view.offset + offset as isize) as usize];
            }
            return;
        }
        for (output, &offset) in output.chunks_mut(view.count()).zip(offsets) {
            read(source, view, offset as isize, 0, output);
        }
    }
    let nanos = 2 * offsets.len() + output.len() / 10;
    team.each_run(nanos, output, window.view.count() * window.size, |first, output, _| {
        with_width!(window.size, T => {
            copy::<T>(cast_slice(window.bytes), window.view, &offsets[first..], cast_slice_mut(output));
        });
        Ok(())
    })
}

/// Fills `output` with the elements at these positions. `size` is the bytes of one element.
pub(super) fn pick(source: &[u8], size: usize, positions: impl Iterator<Item = usize>, output: &mut [u8]) {
    with_width!(size, T => {
        let source: &[T] = cast_slice(source);
        for (value, position) in cast_slice_mut::<u8, T>(output).iter_mut().zip(positions) {
            *value = source[position];
        }
    });
}

/// How a scatter combines an update with the element that is already there.
#[derive(Debug)]
pub(crate) enum Combiner {
    /// The update replaces the element.
    Replace,
    /// One associative op, such as addition.
    Builtin(Binary, CombineKernel),
    /// Any other function. It takes the old elements and then the updates, and gives the new elements.
    Fusion(Fusion),
}

/// A planned scatter into one or more dense arrays of the same dimensions.
#[derive(Debug)]
pub(crate) struct Scatter {
    /// The places that one update covers, at offset 0.
    pub window: View,
    pub combiner: Combiner,
}

impl Scatter {
    /// Applies the updates in order. Each of `updates` has one window for each offset, and a negative offset skips its
    /// window.
    pub(crate) fn run(
        &self,
        targets: &mut [&mut [u8]],
        offsets: &[i64],
        updates: &[ArrayRef<'_>],
        team: &mut Team<'_>,
    ) -> Result<()> {
        let window_len = self.window.count();
        if let (Combiner::Replace, &[offset @ (0..)]) = (&self.combiner, offsets) {
            for (target, update) in targets.iter_mut().zip(updates) {
                update.copy_range(0..window_len, target, &self.window, offset as isize);
            }
            return Ok(());
        }
        let Workspace { loads, terms, stores, .. } = &mut team.workspace;
        let loads = loads.first(updates.len());
        let count = offsets.len() * window_len;
        // Where the updates go that have been collected but not yet combined.
        let mut positions = Vec::new();
        for start in (0..count).step_by(BLOCK_LEN) {
            team.signal.check()?;
            let len = BLOCK_LEN.min(count - start);
            let mut blocks = Operands::new();
            for (update, register) in updates.iter().zip(&mut *loads) {
                update.read(start, register.resized(len * update.size));
                blocks.push(register.bytes());
            }
            // The elements of this block that are done, the current window, and the position within that window.
            let mut done = 0;
            let mut index = start / window_len;
            let mut within = start % window_len;
            positions.clear();
            while done < len {
                let part = (window_len - within).min(len - done);
                let offset = offsets[index] as isize;
                match self.combiner {
                    _ if offset < 0 => {}
                    Combiner::Replace => {
                        for ((target, block), update) in targets.iter_mut().zip(&blocks).zip(updates) {
                            with_width!(update.size, T => {
                                let values = &cast_slice::<u8, T>(block)[done..][..part];
                                write(values, cast_slice_mut(target), &self.window, offset, within);
                            });
                        }
                    }
                    Combiner::Builtin(..) | Combiner::Fusion(_) => {
                        self.window.runs(within, part, |first, places| {
                            let position =
                                |index: isize| (offset + first + index * self.window.step()) as usize;
                            positions.extend((0..places.len() as isize).map(position));
                        })
                    }
                }
                done += part;
                index += 1;
                within = 0;
                // The collected updates are consecutive in the block. Combine them before a skipped window breaks the
                // run.
                if !positions.is_empty() && (done == len || offsets[index] < 0) {
                    let values = blocks.iter().zip(updates).map(|(block, update)| {
                        (&block[(done - positions.len()) * update.size..done * update.size], update.size)
                    });
                    match &self.combiner {
                        Combiner::Replace => {}
                        Combiner::Builtin(_, combine) => {
                            for (values, _) in values {
                                combine(targets[0], &positions, values);
                            }
                        }
                        Combiner::Fusion(fusion) => {
                            combine_in_batches(
                                fusion,
                                targets,
                                &positions,
                                &values.collect::<Vec<_>>(),
                                terms,
                                stores,
                            );
                        }
                    }
                    positions.clear();
                }
            }
        }
        Ok(())
    }
}

/// Combines updates with a fusion. It takes as many at once as have different positions, since a later update of one
/// position must see the earlier result. Each of `updates` comes with the size of its elements.
fn combine_in_batches(
    fusion: &Fusion,
    targets: &mut [&mut [u8]],
    positions: &[usize],
    updates: &[(&[u8], usize)],
    terms: &mut Registers,
    stores: &mut Registers,
) {
    let (olds, news) = stores.first(2 * targets.len()).split_at_mut(targets.len());
    // For each hash of a position, the start of the last batch that had it. A collision only shortens a batch.
    let mut taken_by = [u16::MAX; 2 * BLOCK_LEN];
    let mut start = 0;
    while start < positions.len() {
        let mut end = start;
        while end < positions.len() {
            let last_batch = &mut taken_by[positions[end] % (2 * BLOCK_LEN - 1)];
            if *last_batch == start as u16 {
                break;
            }
            *last_batch = start as u16;
            end += 1;
        }
        let batch = &positions[start..end];
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
        for (((old, new), target), &(_, size)) in olds.iter_mut().zip(&mut *news).zip(&*targets).zip(updates)
        {
            let old = old.resized(batch.len() * size);
            pick(target, size, batch.iter().copied(), old);
            inputs.push(&*old);
            outputs.push(new.resized(batch.len() * size));
        }
        inputs.extend(updates.iter().map(|&(values, size)| &values[start * size..][..batch.len() * size]));
        fusion.apply(&inputs, batch.len(), terms, &mut outputs);
        for ((target, new), &(_, size)) in targets.iter_mut().zip(outputs).zip(updates) {
            with_width!(size, T => {
                let target: &mut [T] = cast_slice_mut(target);
                for (&position, &value) in batch.iter().zip(cast_slice::<u8, T>(new)) {
                    target[position] = value;
                }
            });
        }
        start += batch.len();
    }
}
