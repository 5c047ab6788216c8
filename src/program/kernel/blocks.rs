//! Reading several views in step, a block of elements at a time.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::movement::ArrayRef;
use super::registers::{Register, Registers};

/// Rows of this many elements make blocks of their own. Shorter ones share a block.
pub(super) const LONG_ROW_LEN: usize = 192;
/// Blocks within a row are a multiple of this, which is what an unrolled vector loop takes at once.
const UNROLLED_LEN: usize = 32;

/// A list with an entry for each operand of a step. Most need no allocation.
pub(crate) type Operands<T> = SmallVec<[T; 12]>;

/// Where blocks end. They follow the rows of the sources, so that most can be read where they lie.
#[derive(Clone, Copy)]
pub(super) struct Blocking {
    /// No block crosses a multiple of this.
    period: usize,
    block_len: usize,
}

impl Blocking {
    /// `count` is the number of elements in each source, which is not 0.
    #[inline]
    pub(super) fn new(sources: &[ArrayRef<'_>], count: usize, len_max: usize) -> Self {
        if count <= len_max && count < 2 * LONG_ROW_LEN {
            return Self { period: count, block_len: count };
        }
        let row_lens = sources.iter().filter_map(|source| source.view.axes.last().map(|axis| axis.len));
        match row_lens.min().unwrap_or(count) {
            row_len @ LONG_ROW_LEN.. => {
                let even_len = row_len.div_ceil(row_len.div_ceil(len_max)).next_multiple_of(UNROLLED_LEN);
                Self { period: row_len, block_len: even_len.min(len_max) }
            }
            row_len => {
                // A multiple of both, if one fits.
                let unit = row_len * (UNROLLED_LEN >> row_len.trailing_zeros().min(UNROLLED_LEN.ilog2()));
                let unit = if unit <= len_max { unit } else { row_len };
                Self { period: count, block_len: len_max / unit * unit }
            }
        }
    }

    /// The same, with no block across a multiple of `len` either.
    pub(super) fn within(self, len: usize) -> Self {
        if len.is_multiple_of(self.period) { self } else { Self { period: len, ..self } }
    }

    /// A length of which the pieces for several threads should be a multiple.
    pub(super) fn unit_len(self) -> usize {
        if self.period <= 8 * self.block_len { self.period } else { self.block_len }
    }

    /// The start and the length of each block of a range.
    #[inline]
    pub(super) fn blocks(self, mut range: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let mut period_end =
            if range.start == 0 { self.period } else { (range.start / self.period + 1) * self.period };
        std::iter::from_fn(move || {
            let start = range.start;
            range.start = (start + self.block_len).min(period_end).min(range.end);
            if range.start == period_end {
                period_end += self.period;
            }
            (start < range.end).then(|| (start, range.start - start))
        })
    }
}

/// Reads the same block of every source.
pub(super) struct BlockReader<'a> {
    sources: &'a [ArrayRef<'a>],
    registers: &'a mut [Register],
    /// For each source, the start and the length of what its register holds.
    loaded: Operands<(usize, usize)>,
}

impl<'a> BlockReader<'a> {
    #[inline]
    pub(super) fn new(sources: &'a [ArrayRef<'a>], registers: &'a mut Registers) -> Self {
        Self { sources, registers: registers.first(sources.len()), loaded: smallvec![(0, 0); sources.len()] }
    }

    /// The `len` elements of each source from `start`, or only one if they are all the same element.
    ///
    /// Elements that lie side by side are borrowed. Others are copied into a register, unless they are still there.
    #[inline]
    pub(super) fn read(&mut self, start: usize, len: usize) -> Operands<&[u8]> {
        let mut blocks = Operands::new();
        for ((source, register), loaded) in
            self.sources.iter().zip(&mut *self.registers).zip(&mut self.loaded)
        {
            blocks.push(source.borrow(start, len).unwrap_or_else(|| {
                // A view that repeats along its first axis has the same elements again after each index of that.
                let phase = match *source.view.axes {
                    [first, ..] if first.stride == 0 && start > 0 => {
                        start % (source.view.count() / first.len)
                    }
                    _ => start,
                };
                if std::mem::replace(loaded, (phase, len)) != (phase, len) {
                    source.read(start, register.resized(len * source.size));
                }
                let register: &Register = register;
                register.bytes()
            }));
        }
        blocks
    }
}
