//! Reducing the result of a fusion along a dimension, without ever storing that result whole.
//!
//! The order in which values are combined follows from the shapes alone. Threads only share out pieces that are fixed.

use std::ops::Range;

use super::Team;
use super::accumulate::Accumulator;
use super::blocks::{BlockReader, Blocking, LONG_ROW_LEN};
use super::elementwise::{self, Kernel};
use super::fusion::{BLOCK_LEN, Fusion, Scalar};
use super::movement::{ArrayRef, repeat};
use super::registers::Workspace;
use crate::error::Result;
use crate::program::graph::Binary;
use crate::tensor::{ElementType, Storage};

/// With few totals, threads cannot share the work by totals. The reduced dimension is then cut into *sections* of at
/// least this many values in all, which are reduced apart and then combined in order.
const SECTION_VALUES_MIN: usize = 1 << 15;
const SECTIONS_MAX: usize = 64;
/// The most totals that count as few.
const FEW_TOTALS_MAX: usize = BLOCK_LEN;

/// A reduction of the middle dimension of a row-major array `[any, depth, width]`, which gives totals `[any, width]`.
#[derive(Debug)]
pub(crate) struct AxisReduction {
    pub(crate) op: Binary,
    pub(crate) operand: ElementType,
    pub(crate) depth: usize,
    pub(crate) width: usize,
    pub(crate) accumulator: Accumulator,
    /// For the totals of sections.
    of_totals: Accumulator,
    /// Converts the initial value to the type of the totals, and the totals to that of the result.
    conversions: [Kernel; 2],
    result_size: usize,
}

impl AxisReduction {
    /// Returns `None` if `op` is not associative or not defined for `operand`. The initial value and the totals have the
    /// type `result`.
    pub(crate) fn new(
        op: Binary,
        operand: ElementType,
        result: ElementType,
        depth: usize,
        width: usize,
    ) -> Option<Self> {
        let accumulator = Accumulator::new(op, operand)?;
        let total = accumulator.total_type;
        let conversions = [elementwise::conversion(result, total), elementwise::conversion(total, result)];
        let of_totals = Accumulator::new(op, total)?;
        Some(Self {
            op,
            operand,
            depth,
            width,
            accumulator,
            of_totals,
            conversions,
            result_size: result.size(),
        })
    }

    /// The number of rows in one section, if there are this many totals.
    fn section_depth(&self, total_count: usize) -> usize {
        let sections = (total_count * self.depth / SECTION_VALUES_MIN).min(SECTIONS_MAX);
        if total_count > FEW_TOTALS_MAX || sections < 2 { self.depth } else { self.depth.div_ceil(sections) }
    }

    /// What [`run`](Self::run) allocates for the totals of sections.
    pub(crate) fn scratch_bytes(&self, total_count: usize) -> usize {
        match self.depth.div_ceil(self.section_depth(total_count)) {
            1 => 0,
            sections => sections * total_count * self.accumulator.total_type.size(),
        }
    }

    /// Fills `output` with the reduction of `initial` and what `fusion` makes of `sources`.
    pub(crate) fn run(
        &self,
        initial: &[u8],
        fusion: &Fusion,
        sources: &[ArrayRef<'_>],
        output: &mut [u8],
        team: &mut Team<'_>,
    ) -> Result<()> {
        let total_size = self.accumulator.total_type.size();
        let total_count = output.len() / self.result_size;
        let nanos = fusion.nanos(total_count * self.depth);
        let mut start = Scalar::new(&[]);
        (self.conversions[0])([initial, &[], &[]], &mut start.0[..total_size]);
        let start = &start.0[..total_size];
        let section_depth = self.section_depth(total_count);
        if section_depth < self.depth {
            let mut partials = Storage::to_overwrite(self.scratch_bytes(total_count))?;
            let mut identity = Scalar::new(&[]);
            self.op.identity(self.operand).write(self.accumulator.total_type, &mut identity.0[..total_size]);
            let (first, others) = partials.split_at_mut(total_count * total_size);
            repeat(start, first);
            repeat(&identity.0[..total_size], others);
            let sections = partials.chunks_mut(total_count * total_size).enumerate();
            team.each(team.threads_for(nanos), sections, |(section, totals), team| {
                let rows = section * section_depth..self.depth.min((section + 1) * section_depth);
                self.combine(fusion, sources, rows, 0, totals, team)
            })?;
            let (totals, others) = partials.split_at_mut(total_count * total_size);
            (self.of_totals.down_columns)(others, totals);
            self.finish(totals, output);
            return Ok(());
        }
        // The totals are made a group at a time, so that they stay in the cache.
        let group_len = match self.width {
            LONG_ROW_LEN.. => BLOCK_LEN,
            width => (BLOCK_LEN / width).min((BLOCK_LEN * 8).div_ceil(self.depth * width)) * width,
        };
        team.each_run(nanos, output, group_len * self.result_size, |first_group, output, team| {
            let mut register = std::mem::take(&mut team.workspace.panels[0]);
            for (group, output) in (first_group..).zip(output.chunks_mut(group_len * self.result_size)) {
                let totals = register.resized(output.len() / self.result_size * total_size);
                repeat(start, totals);
                self.combine(fusion, sources, 0..self.depth, group * group_len, totals, team)?;
                self.finish(totals, output);
            }
            team.workspace.panels[0] = register;
            Ok(())
        })
    }

    fn finish(&self, totals: &mut [u8], output: &mut [u8]) {
        (self.accumulator.canonicalize)(totals);
        (self.conversions[1])([totals, &[], &[]], output);
    }

    /// Combines these rows into `totals`, of which the first has the index `first_total`.
    fn combine(
        &self,
        fusion: &Fusion,
        sources: &[ArrayRef<'_>],
        rows: Range<usize>,
        first_total: usize,
        totals: &mut [u8],
        team: &mut Team<'_>,
    ) -> Result<()> {
        let &Self { depth, width, accumulator, .. } = self;
        let (size, total_size) = (self.operand.size(), accumulator.total_type.size());
        let wanted = first_total..first_total + totals.len() / total_size;
        let Workspace { loads, terms, stores, .. } = &mut team.workspace;
        let store = &mut stores.first(1)[0];
        let mut reader = BlockReader::new(sources, loads);
        // Computes `len` values from `start`, and has `combine` add them to the totals with these indices.
        let mut feed =
            |start: usize, len: usize, targets: Range<usize>, combine: &dyn Fn(&[u8], &mut [u8])| {
                let totals =
                    &mut totals[(targets.start - first_total) * total_size..][..targets.len() * total_size];
                combine(fusion.only_result(&reader.read(start, len), (len, size), terms, store), totals);
                team.signal.check()
            };
        let block_len = fusion.block_len();
        let plane_len = depth * width;

        if width >= LONG_ROW_LEN {
            // Each block of columns goes down all the rows.
            let count = sources.first().map_or(width, |source| source.view.count());
            for (total, len) in Blocking::new(sources, count, block_len).within(width).blocks(wanted) {
                let start = total / width * plane_len + total % width;
                for row in rows.clone() {
                    feed(start + row * width, len, total..total + len, &accumulator.down_columns)?;
                }
            }
            return Ok(());
        }
        let planes = wanted.start / width..wanted.end / width;
        let combine = |rows: usize| {
            move |values: &[u8], totals: &mut [u8]| match width {
                1 => (accumulator.along_rows)(values, rows, totals),
                _ => {
                    for (plane, totals) in
                        values.chunks(rows * width * size).zip(totals.chunks_mut(width * total_size))
                    {
                        (accumulator.down_columns)(plane, totals);
                    }
                }
            }
        };
        if rows.len() == depth && plane_len < LONG_ROW_LEN {
            // Each block holds some whole planes.
            let planes_per_block = block_len / plane_len;
            for plane in planes.clone().step_by(planes_per_block) {
                let count = planes_per_block.min(planes.end - plane);
                feed(
                    plane * plane_len,
                    count * plane_len,
                    plane * width..(plane + count) * width,
                    &combine(depth),
                )?;
            }
            return Ok(());
        }
        // Each block holds some rows of one plane.
        let rows_per_block = block_len / width;
        for plane in planes {
            for row in rows.clone().step_by(rows_per_block) {
                let count = rows_per_block.min(rows.end - row);
                let targets = plane * width..(plane + 1) * width;
                feed(plane * plane_len + row * width, count * width, targets, &combine(count))?;
            }
        }
        Ok(())
    }
}
