//! The product of two strided matrices of floats.
//!
//! An element of the result takes its terms in order, in *stretches* of [`STRETCH_LEN`]. Each stretch is summed by fused
//! multiply-adds, and then added to the element. Nothing else affects the bits, so they are the same on any number of
//! threads and on every CPU that has the instruction. Libraries choose their stretches by the CPU's caches, which is why
//! none is used.

mod microkernel;

use std::ops::Range;

use bytemuck::{Pod, cast_slice};
use faer::MatMut;
use faer::reborrow::ReborrowMut;
use smallvec::SmallVec;

pub(crate) use self::microkernel::Real;
use self::microkernel::{LeftRows, Microkernel, ROWS_MAX};
use super::transpose::transpose_into;
use super::view::{count, position, runs};
use super::{Axis, Team};
use crate::collective::reduce::arithmetic::Arithmetic;
use crate::error::Result;

/// The number of terms in a stretch.
pub(crate) const STRETCH_LEN: usize = 256;
/// The bytes of one term's columns in a block of the right matrix. A stretch of them stays in the second-level cache.
const BLOCK_COLUMN_BYTES: usize = 1024;
/// The left matrix is read in bands of this many rows, which is a whole number of any microkernel's.
const BAND_ROWS: usize = 48;

/// What a product does with its output.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Update {
    Replace,
    Add,
    Subtract,
}

impl Update {
    #[inline(always)]
    fn apply<T: Arithmetic>(self, sums: &[T], output: &mut [T]) {
        let pairs = output.iter_mut().zip(sums);
        match self {
            Self::Replace => pairs.for_each(|(value, &sum)| *value = sum.canonical()),
            Self::Add => pairs.for_each(|(value, &sum)| *value = value.add(sum).canonical()),
            Self::Subtract => pairs.for_each(|(value, &sum)| *value = value.subtract(sum).canonical()),
        }
    }
}

/// A matrix in a buffer. Its rows and its columns may each run over several axes, as the windows of a convolution do. It
/// has at least one of each.
#[derive(Clone, Copy)]
pub(super) struct Factor<'a, T> {
    pub(super) values: &'a [T],
    /// The position of the first element.
    pub(super) offset: isize,
    pub(super) rows: &'a [Axis],
    pub(super) columns: &'a [Axis],
}

/// The stride of the last axis.
fn step(axes: &[Axis]) -> isize {
    axes.last().map_or(1, |axis| axis.stride)
}

impl<T: Pod> Factor<'_, T> {
    fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self }
    }

    /// Copies a block of the matrix, so that `output` has its rows `stride` apart.
    #[inline]
    pub(super) fn pack(&self, rows: Range<usize>, columns: Range<usize>, output: &mut [T], stride: usize) {
        let (row_step, column_step) = (step(self.rows), step(self.columns));
        runs(self.rows, rows.start, rows.len(), |row_start, rows| {
            runs(self.columns, columns.start, columns.len(), |column_start, columns| {
                let start = self.offset + row_start + column_start;
                let output = &mut output[rows.start * stride + columns.start..];
                if column_step != 1 && row_step == 1 {
                    let (columns, rows) = (
                        Axis { len: columns.len(), stride: column_step },
                        Axis { len: rows.len(), stride: stride as isize },
                    );
                    return transpose_into(self.values, start, columns, output, rows);
                }
                for row in 0..rows.len() {
                    let line = &mut output[row * stride..][..columns.len()];
                    copy_line(self.values, start + row as isize * row_step, column_step, line);
                }
            });
        });
    }
}

#[inline(always)]
fn copy_line<T: Pod>(values: &[T], start: isize, step: isize, line: &mut [T]) {
    if step != 1 {
        return (0..).zip(line).for_each(|(index, value)| *value = values[(start + index * step) as usize]);
    }
    let source = &values[start as usize..][..line.len()];
    // A copy of a constant length takes a few instructions, where any other takes a call.
    match line.len() {
        8 => line[..8].copy_from_slice(&source[..8]),
        16 => line[..16].copy_from_slice(&source[..16]),
        _ => line.copy_from_slice(source),
    }
}

/// The microkernel that takes the fewest cycles for an output of this size.
#[inline]
fn best_microkernel<T: Real>(rows: usize, columns: usize) -> &'static Microkernel<T> {
    let half_cycles = |microkernel: &&Microkernel<T>| {
        // A CPU starts two multiply-adds and two loads in a cycle, and a sum is ready for its next term after five.
        let each =
            (microkernel.rows * microkernel.vectors).max(microkernel.rows + microkernel.vectors + 1).max(10);
        (rows as u32).div_ceil(microkernel.rows as u32) as usize
            * (columns as u32).div_ceil(microkernel.columns as u32) as usize
            * each
    };
    T::microkernels().iter().min_by_key(half_cycles).expect("every CPU has some microkernels")
}

/// About how long one thread takes for a product with this many multiplications.
pub(crate) fn nanos(multiplications: usize, size: usize) -> usize {
    multiplications.saturating_mul(size) / 160
}

/// Multiplies two real matrices into `output`, whose rows must be dense.
pub(super) fn multiply<T: Real>(
    left: Factor<'_, T>,
    right: Factor<'_, T>,
    output: MatMut<'_, T>,
    update: Update,
    team: &mut Team<'_>,
) -> Result<()> {
    let (rows, columns, depth) = (output.nrows(), output.ncols(), count(left.columns));
    let microkernel = best_microkernel::<T>(rows.min(1 << 20), columns.min(1 << 20));
    let threads =
        team.threads_for(nanos((rows.max(4) * columns.max(4)).saturating_mul(depth), size_of::<T>()));
    let block_columns = BLOCK_COLUMN_BYTES / size_of::<T>();
    if threads == 1 && columns <= block_columns {
        return multiply_block(microkernel, left, right, (0, 0), output, update, team);
    }
    // Each piece packs its own part of the right matrix, so the rows are cut only if the columns give too few pieces.
    let wanted = if threads == 1 { 1 } else { 2 * threads };
    let mut column_pieces = columns.div_ceil(block_columns);
    if column_pieces > 1 || rows < columns {
        column_pieces = column_pieces.next_multiple_of(threads);
    }
    let piece_columns = columns.div_ceil(column_pieces).next_multiple_of(microkernel.columns);
    let row_pieces = wanted.div_ceil(column_pieces).min((rows / 128).max(threads / column_pieces)).max(1);
    let piece_rows = rows.div_ceil(row_pieces).next_multiple_of(microkernel.rows);
    let mut pieces = SmallVec::<[_; 8]>::new();
    let mut below = output;
    for row in (0..rows).step_by(piece_rows) {
        let mut beside;
        (beside, below) = below.split_at_row_mut(piece_rows.min(rows - row));
        for column in (0..columns).step_by(piece_columns) {
            let piece;
            (piece, beside) = beside.split_at_col_mut(piece_columns.min(columns - column));
            pieces.push(((row, column), piece));
        }
    }
    team.each(threads, pieces.into_iter(), |(origin, piece), team| {
        multiply_block(microkernel, left, right, origin, piece, update, team)
    })
}

/// Computes the block of the product that starts at this row and column.
fn multiply_block<T: Real>(
    microkernel: &Microkernel<T>,
    left: Factor<'_, T>,
    right: Factor<'_, T>,
    (first_row, first_column): (usize, usize),
    mut output: MatMut<'_, T>,
    mut update: Update,
    team: &mut Team<'_>,
) -> Result<()> {
    let (rows, columns, depth) = (output.nrows(), output.ncols(), count(left.columns));
    let [left_register, right_register] = &mut team.workspace.panels;
    // The right matrix is read in *panels* of the microkernel's columns. Packing one pays unless it is used by few rows, or its
    // rows lie close together already.
    let right_stride = match (right.rows, right.columns) {
        ([Axis { stride: stride @ 0.., .. }], [Axis { stride: 1, .. }]) => Some(*stride as usize),
        _ => None,
    };
    let right_stride =
        right_stride.filter(|&stride| rows <= 2 * microkernel.rows || stride * size_of::<T>() <= 256);
    let unpacked_columns = if right_stride.is_some() { columns - columns % microkernel.columns } else { 0 };
    // A left matrix whose terms lie far apart would take a cache line for each, and those compete for the same places.
    let packs_left =
        step(left.columns).unsigned_abs() * size_of::<T>() > 256 && columns > microkernel.columns;
    let mut term_runs = SmallVec::<[(isize, usize); 8]>::new();
    for term in (0..depth).step_by(STRETCH_LEN) {
        let terms = term..depth.min(term + STRETCH_LEN);
        let panel_len = terms.len() * microkernel.columns;
        let panels = right_register
            .resized::<T>((columns - unpacked_columns).div_ceil(microkernel.columns) * panel_len);
        for (column, panel) in
            (unpacked_columns..).step_by(microkernel.columns).zip(panels.chunks_mut(panel_len))
        {
            if column + microkernel.columns > columns {
                panel.fill(T::zeroed());
            }
            let block = first_column + column..first_column + columns.min(column + microkernel.columns);
            right.pack(terms.clone(), block, panel, microkernel.columns);
        }
        let panels: &[T] = cast_slice(right_register.bytes());
        term_runs.clear();
        if packs_left {
            term_runs.push((0, terms.len()));
        } else {
            runs(left.columns, term, terms.len(), |start, places| term_runs.push((start, places.len())));
        }

        for band in (0..rows).step_by(BAND_ROWS) {
            team.signal.check()?;
            let band_rows = BAND_ROWS.min(rows - band);
            let mut starts = [0; BAND_ROWS];
            let (values, term_step) = if packs_left {
                let packed = left_register.resized(terms.len() * BAND_ROWS);
                left.transposed().pack(
                    terms.clone(),
                    first_row + band..first_row + band + band_rows,
                    packed,
                    BAND_ROWS,
                );
                (0..).zip(&mut starts).for_each(|(row, start)| *start = row);
                (&*packed, BAND_ROWS as isize)
            } else {
                runs(left.rows, first_row + band, band_rows, |start, places| {
                    for (index, place) in (0..).zip(&mut starts[places]) {
                        *place = left.offset + start + index * step(left.rows);
                    }
                });
                (left.values, step(left.columns))
            };
            for (row, starts) in (band..)
                .step_by(microkernel.rows)
                .zip(starts[..band_rows].chunks(microkernel.rows.min(ROWS_MAX)))
            {
                let left_rows = LeftRows::new(values, starts, &term_runs, term_step);
                let mut packed_start = 0;
                for column in (0..columns).step_by(microkernel.columns) {
                    let panel = match right_stride {
                        Some(stride) if column < unpacked_columns => {
                            let start =
                                right.offset + position(right.rows, term) + (first_column + column) as isize;
                            (&right.values[start as usize..], stride)
                        }
                        _ => {
                            packed_start += panel_len;
                            (&panels[packed_start - panel_len..], microkernel.columns)
                        }
                    };
                    let part = output.rb_mut().submatrix_mut(
                        row,
                        column,
                        starts.len(),
                        microkernel.columns.min(columns - column),
                    );
                    microkernel.multiply(&left_rows, panel, part, update);
                }
            }
        }
        if update == Update::Replace {
            update = Update::Add;
        }
    }
    Ok(())
}

/// Multiplies two complex matrices, as real ones of twice the size. The factors and the output are given as their real
/// and imaginary parts, side by side, but the factors' offsets and strides count complex numbers.
///
/// `expanded` is scratch for four parts for each element of the right matrix.
pub(super) fn multiply_complex<T: Real>(
    left: Factor<'_, T>,
    right: Factor<'_, T>,
    expanded: &mut [T],
    output: MatMut<'_, T>,
    update: Update,
    team: &mut Team<'_>,
) -> Result<()> {
    let (depth, width) = (count(right.rows), output.ncols());
    let numbers: &[[T; 2]] = cast_slice(right.values);
    let right = Factor { values: numbers, offset: right.offset, rows: right.rows, columns: right.columns };
    // Each row of the right matrix becomes two: itself for a real part of the left, and itself times i for an imaginary one.
    right.pack(0..depth, 0..width / 2, bytemuck::cast_slice_mut(expanded), width);
    for rows in expanded.chunks_exact_mut(2 * width) {
        let (row, times_i) = rows.split_at_mut(width);
        for (product, number) in times_i.chunks_exact_mut(2).zip(row.chunks_exact(2)) {
            (product[0], product[1]) = (number[1].negate(), number[0]);
        }
    }
    let doubled = |axes: &[Axis]| -> SmallVec<[Axis; 4]> {
        axes.iter().map(|axis| Axis { stride: 2 * axis.stride, ..*axis }).collect()
    };
    let (rows, mut terms) = (doubled(left.rows), doubled(left.columns));
    match terms.last_mut() {
        Some(last) if last.stride == 2 => *last = Axis { len: 2 * last.len, stride: 1 },
        _ => terms.push(Axis { len: 2, stride: 1 }),
    }
    let left = Factor { values: left.values, offset: 2 * left.offset, rows: &rows, columns: &terms };
    let (rows, columns) =
        ([Axis { len: 2 * depth, stride: width as isize }], [Axis { len: width, stride: 1 }]);
    multiply(
        left,
        Factor { values: expanded, offset: 0, rows: &rows, columns: &columns },
        output,
        update,
        team,
    )
}
