//! Copying elements between strided views. Only the size of an element matters here, and not its type.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::transpose::transpose_into;
use super::{Axis, Team, View};
use crate::error::Result;

/// A view is copied as a transpose only if both of its crossing axes have this many elements.
const CROSSING_LEN_MIN: usize = 8;
/// The size of the buffer through which a copy goes if its target is not contiguous.
const STAGED_BYTES: usize = 4 << 10;
/// Runs of this many elements are copied straight to their place.
const DIRECT_RUN_LEN_MIN: usize = 128;

/// Evaluates an expression with `$alias` naming a type of `$size` bytes. It is for code that only moves elements, so
/// all types of one size share one copy of that code.
macro_rules! with_width {
    ($size:expr, $alias:ident => $body:expr) => {
        with_width!(@match $size, $alias, $body, 1 => u8, 2 => u16, 4 => u32, 8 => u64, _ => [u64; 2])
    };
    (@match $size:expr, $alias:ident, $body:expr, $($bytes:pat => $type:ty),*) => {
        match $size {
            $($bytes => {
                type $alias = $type;
                $body
            })*
        }
    };
}

pub(super) use with_width;

/// A borrowed array: a buffer, and a view that says where its elements lie. Reading is quickest if the view is
/// [collapsed](View::collapsed).
#[derive(Clone, Copy)]
pub(crate) struct ArrayRef<'a> {
    pub bytes: &'a [u8],
    pub view: &'a View,
    /// The bytes of an element.
    pub size: usize,
}

impl<'a> ArrayRef<'a> {
    /// Fills `output` with the elements from the row-major index `start`.
    pub(super) fn read(self, start: usize, output: &mut [u8]) {
        with_width!(self.size, T => read::<T>(cast_slice(self.bytes), self.view, 0, start, cast_slice_mut(output)));
    }

    /// The bytes of its first element.
    pub(crate) fn first(self) -> &'a [u8] {
        &self.bytes[self.view.offset as usize * self.size..][..self.size]
    }

    /// The `count` elements from `start` if they lie side by side, or only one if they are all the same element.
    #[inline]
    pub(super) fn borrow(self, start: usize, count: usize) -> Option<&'a [u8]> {
        let (position, step) = match *self.view.axes {
            [] => (self.view.offset, 0),
            [only] => (self.view.offset + start as isize * only.stride, only.stride),
            [.., last] if count <= last.len && start % last.len + count <= last.len => {
                (self.view.position(start), last.stride)
            }
            _ => return None,
        };
        let len = match step {
            0 => 1,
            1 => count,
            _ => return None,
        };
        Some(&self.bytes[position as usize * self.size..][..len * self.size])
    }

    /// Copies all the elements to the places of `view` in `target`.
    pub(crate) fn copy(self, target: &mut [u8], view: &View) {
        self.copy_range(0..view.count(), target, view, 0);
    }

    /// Like [`copy`](Self::copy), on the team's threads. The places must lie in rising order.
    pub(crate) fn copy_together(self, mut target: &mut [u8], view: &View, team: &mut Team<'_>) -> Result<()> {
        let count = view.count();
        let threads = team.threads_for(count * self.size / 10);
        if threads == 1 {
            self.copy(target, view);
            return Ok(());
        }
        let unit_len = match crossing_axis(self.view) {
            Some(0) => count / self.view.axes[0].len * CROSSING_LEN_MIN * 4,
            Some(_) => count / self.view.axes[0].len,
            None => 1024,
        };
        let piece_len = super::team::units_per_piece(count.div_ceil(unit_len), threads) * unit_len;
        let mut pieces = Vec::new();
        for start in (0..count).step_by(piece_len).rev() {
            let origin = view.position(start);
            let part;
            (target, part) = target.split_at_mut(origin as usize * self.size);
            pieces.push((start..count.min(start + piece_len), part, origin));
        }
        team.each(threads, pieces.into_iter().rev(), |(range, part, origin), _| {
            self.copy_range(range, part, view, -origin);
            Ok(())
        })
    }

    /// Copies the elements with these row-major indices. `shift` is added to every place.
    pub(super) fn copy_range(self, range: Range<usize>, target: &mut [u8], view: &View, shift: isize) {
        with_width!(self.size, T => copy::<T>(cast_slice(self.bytes), self.view, range, cast_slice_mut(target), view, shift));
    }
}

/// Fills `output` with `values`, which are as many elements or just one.
#[inline]
pub(crate) fn repeat(values: &[u8], output: &mut [u8]) {
    if values.len() == output.len() {
        return output.copy_from_slice(values);
    }
    with_width!(values.len(), T => cast_slice_mut::<u8, T>(output).fill(bytemuck::pod_read_unaligned(values)));
}

/// Fills `output` with the elements of `view` from the row-major index `start`. `shift` is added to every position.
#[inline]
pub(super) fn read<T: Pod>(source: &[T], view: &View, shift: isize, start: usize, output: &mut [T]) {
    let step = view.step();
    view.runs(start, output.len(), |position, places| {
        let first = (position + shift) as usize;
        let run = &mut output[places];
        match step {
            0 => run.fill(source[first]),
            1 => run.copy_from_slice(&source[first..][..run.len()]),
            _ => {
                for (index, value) in run.iter_mut().enumerate() {
                    *value = source[first.wrapping_add_signed(index as isize * step)];
                }
            }
        }
    });
}

/// Writes `values` to the elements of `view` from the row-major index `start`. `shift` is added to every position.
#[inline]
pub(super) fn write<T: Pod>(values: &[T], target: &mut [T], view: &View, shift: isize, start: usize) {
    let step = view.step();
    view.runs(start, values.len(), |position, places| {
        let first = (position + shift) as usize;
        let run = &values[places];
        if step == 1 {
            return target[first..][..run.len()].copy_from_slice(run);
        }
        for (index, &value) in run.iter().enumerate() {
            target[first.wrapping_add_signed(index as isize * step)] = value;
        }
    });
}

fn copy<T: Pod>(source: &[T], from: &View, range: Range<usize>, target: &mut [T], to: &View, shift: isize) {
    if range.is_empty() {
        return;
    }
    if to.axes.len() <= 1 && to.step() == 1 {
        let output = &mut target[(to.position(range.start) + shift) as usize..][..range.len()];
        return match crossing_axis(from) {
            Some(axis) => read_transposed(source, from, axis, range, output),
            None => read(source, from, 0, range.start, output),
        };
    }
    if to.step() == 1 && to.axes.last().is_some_and(|axis| axis.len >= DIRECT_RUN_LEN_MIN) {
        return to.runs(range.start, range.len(), |position, places| {
            let output = &mut target[(position + shift) as usize..][..places.len()];
            read(source, from, 0, range.start + places.start, output);
        });
    }
    let mut staged = [[0u64; 2]; STAGED_BYTES / 16];
    let staged: &mut [T] = cast_slice_mut(&mut staged);
    for start in range.clone().step_by(staged.len()) {
        let len = staged.len().min(range.end - start);
        read(source, from, 0, start, &mut staged[..len]);
        write(&staged[..len], target, to, shift, start);
    }
}

/// Detects a transposed view, for which reading in row-major order would jump from each element to the next. Returns the
/// axis whose elements lie side by side. The view must be collapsed.
#[inline]
pub(crate) fn crossing_axis(view: &View) -> Option<usize> {
    let is_long = |axis: &Axis| axis.len >= CROSSING_LEN_MIN;
    view.axes.last().filter(|last| is_long(last) && last.stride.unsigned_abs() >= CROSSING_LEN_MIN)?;
    view.axes.iter().position(|axis| is_long(axis) && axis.stride == 1)
}

/// Copies a transposed view to a dense output. `along` is its [`crossing_axis`], and `range` covers whole indices of its
/// first axis.
fn read_transposed<T: Pod>(source: &[T], view: &View, along: usize, range: Range<usize>, output: &mut [T]) {
    let inner_len = view.count() / view.axes[0].len;
    let view = view.clone().sliced(0, range.start / inner_len, range.len() / inner_len, 1);
    let last = view.axes.len() - 1;
    let dense = View::dense(&view.dimensions());
    let others = || (0..last).filter(|&axis| axis != along);
    let (from, to) = (view.picked(others()), dense.picked(others()));
    for plane in 0..from.count() {
        let output = &mut output[to.position(plane) as usize..];
        transpose_into(source, from.position(plane), view.axes[last], output, dense.axes[along]);
    }
}

/// Reads `input` as a matrix of `rows` by `columns` equal blocks, and writes its transpose.
pub(crate) fn transpose_blocks(input: &[u8], rows: usize, columns: usize, output: &mut [u8]) {
    if input.is_empty() {
        return;
    }
    // Copying a block of a constant size takes one instruction, where any other size takes a call.
    match input.len() / (rows * columns) {
        1 => transpose(input, rows, columns, 1, output),
        2 => transpose(input, rows, columns, 2, output),
        4 => transpose(input, rows, columns, 4, output),
        8 => transpose(input, rows, columns, 8, output),
        block_bytes => transpose(input, rows, columns, block_bytes, output),
    }
}

#[inline(always)]
fn transpose(input: &[u8], rows: usize, columns: usize, block_bytes: usize, output: &mut [u8]) {
    for (column, line) in output.chunks_exact_mut(rows * block_bytes).enumerate() {
        for (row, block) in line.chunks_exact_mut(block_bytes).enumerate() {
            block.copy_from_slice(&input[(row * columns + column) * block_bytes..][..block_bytes]);
        }
    }
}
