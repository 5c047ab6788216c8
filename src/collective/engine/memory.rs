//! The memory that a schedule's spans refer to: the call's buffers, and the scratch of the thread that runs it.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use super::buffers::Buffers;
use super::pieces::{self, Piece, Pieces};
use super::plan::Plan;
use super::units::{SplitUnits, Units};
use crate::collective::schedule::{BufferKind, Lending, Span};
use crate::system::region::Region;

/// Spans up to this size are copied and not lent. A loan ends with a wait for its reader, which costs more than that.
pub(super) const COPIED_BYTES_MAX: usize = 16 << 10;

/// From this size on, an output is written past the cache, since it would not stay in one core's share of it.
pub(super) const STREAMED_BYTES_MIN: usize = 8 << 20;

/// Where the input and the output start, in elements, if one buffer holds both.
type InPlaceStarts = Option<(usize, usize)>;

/// A call's input, where that is not in its output.
#[derive(Clone, Copy)]
struct Input<'a> {
    whole: &'a [u8],
    /// See [`Buffers::input_blocks`].
    blocks: &'a [&'a [u8]],
}

impl<'a> Input<'a> {
    /// Bytes that lie in one block.
    #[inline]
    fn get(&self, range: Range<usize>) -> &'a [u8] {
        match self.blocks.first() {
            Some(first) if !range.is_empty() => {
                &self.blocks[range.start / first.len()][range.start % first.len()..][..range.len()]
            }
            Some(_) => &[],
            None => &self.whole[range],
        }
    }
}

/// What one thread has of a call's buffers.
pub(super) struct BufferShare<'a> {
    input: Input<'a>,
    output: Pieces<'a>,
    in_place_starts: InPlaceStarts,
    /// Empty unless the call is in place.
    split_units: SplitUnits,
    /// The shared memory that holds the input and the output, if peers may read them there.
    regions: [Option<Arc<Region>>; 2],
    /// Whether results are written past the cache.
    streams: bool,
}

impl<'a> BufferShare<'a> {
    /// All of the buffers, for a call on one thread.
    #[inline]
    pub(super) fn whole(plan: &Plan, buffers: Buffers<'a>) -> Self {
        let mut share = Self::without_output(plan, &buffers);
        share.output = Pieces::whole(buffers.output);
        share
    }

    /// A share for each of the plan's stripes.
    pub(super) fn for_stripes(plan: &Plan, buffers: Buffers<'a>) -> Vec<Self> {
        let shares = Vec::from_iter(plan.stripes.iter().map(|_| Self::without_output(plan, &buffers)));
        let mut claims = Vec::new();
        for (thread, stripe) in plan.stripes.iter().enumerate() {
            let spans: HashSet<Span> = stripe.schedule.spans().collect();
            for segment in spans.into_iter().flat_map(|span| stripe.schedule.segments(span)) {
                if let (BufferKind::Output, range) = locate(plan, shares[thread].in_place_starts, segment) {
                    claims.push((range, thread));
                }
            }
        }
        let outputs = Pieces::deal(buffers.output, shares.len(), claims);
        shares.into_iter().zip(outputs).map(|(share, output)| Self { output, ..share }).collect()
    }

    /// A share that has none of the output yet.
    #[inline]
    fn without_output(plan: &Plan, buffers: &Buffers<'a>) -> Self {
        let (input, output) = (buffers.input, &*buffers.output);
        let is_lending_safe = match plan.schedule.lending {
            Lending::Never => false,
            Lending::OutOfPlace => input.is_some(),
            Lending::Always => true,
        };
        let regions = if is_lending_safe && plan.longest_send > COPIED_BYTES_MAX {
            [input.and_then(Region::holding), Region::holding(output)]
        } else {
            [None, None]
        };
        // Writing past the cache gains nothing where the output replaces an input that has just been read into it.
        let overwrites_input =
            input.is_none() && (plan.folds.is_some() || plan.schedule.lending != Lending::Always);
        Self {
            input: Input { whole: input.unwrap_or_default(), blocks: buffers.input_blocks },
            output: Pieces::whole(&mut []),
            in_place_starts: input.is_none().then(|| plan.in_place_starts.expect("the op can run in place")),
            split_units: match &plan.units {
                Some(units) if input.is_none() => SplitUnits::copy(units, output),
                _ => SplitUnits::default(),
            },
            regions,
            streams: output.len() >= STREAMED_BYTES_MIN && !overwrites_input,
        }
    }
}

/// All that one thread reads and writes in a call.
pub(super) struct CallMemory<'a, 'buffers> {
    plan: &'a Plan,
    /// It is borrowed, because moving it costs a small call a twentieth of its time.
    share: &'a mut BufferShare<'buffers>,
    scratch: &'a mut [u8],
}

/// What a step may read while it writes its target.
pub(super) struct Sources<'a> {
    plan: &'a Plan,
    in_place_starts: InPlaceStarts,
    input: &'a Input<'a>,
    /// The pieces of the output that come before and after the target's. All come before a target in the scratch.
    other_pieces: [&'a [Piece<'a>]; 2],
    /// Empty if it holds the target.
    scratch: &'a [u8],
    target: (BufferKind, Range<usize>),
    /// What lies before and after the target, in its own piece or in the scratch.
    around_target: [&'a [u8]; 2],
}

/// The buffer that really holds a segment, and its bytes there.
#[inline]
fn locate(plan: &Plan, in_place_starts: InPlaceStarts, span: Span) -> (BufferKind, Range<usize>) {
    let (buffer, base) = match (span.buffer, in_place_starts) {
        (BufferKind::Input, Some((input, _))) => (BufferKind::Output, input),
        (BufferKind::Output, Some((_, output))) => (BufferKind::Output, output),
        (buffer, _) => (buffer, 0),
    };
    if let Some(units) = &plan.units
        && matches!(span.buffer, BufferKind::Input | BufferKind::Output)
    {
        return (buffer, locate_units(units, in_place_starts.is_some(), base, span));
    }
    let start = (base + span.start) * plan.element_bytes;
    (buffer, start..start + span.len * plan.element_bytes)
}

/// The bytes that a span of units stands for, if its buffer starts at the element `base`. In place, they leave out the
/// input's split units, which are read from their copies.
#[inline(never)]
fn locate_units(units: &Units, is_in_place: bool, base: usize, span: Span) -> Range<usize> {
    let span = if is_in_place && span.buffer == BufferKind::Input { units.cut(span)[1] } else { span };
    let (elements, size) = (units.elements(span), units.transit.element_type.size());
    (base + elements.start) * size..(base + elements.end) * size
}

impl<'a, 'buffers> CallMemory<'a, 'buffers> {
    #[inline]
    pub(super) fn new(plan: &'a Plan, share: &'a mut BufferShare<'buffers>, scratch: &'a mut [u8]) -> Self {
        Self { plan, share, scratch }
    }

    /// Whether results are written past the cache.
    #[inline]
    pub(super) fn streams(&self) -> bool {
        self.share.streams
    }

    /// The shared memory that holds these bytes, if a peer may read them there.
    #[inline]
    pub(super) fn lendable_region(&self, bytes: &[u8]) -> Option<&Region> {
        self.share.regions.iter().flatten().map(Arc::as_ref).find(|region| region.offset_of(bytes).is_some())
    }

    #[inline]
    pub(super) fn read(&self, span: Span) -> &[u8] {
        match locate(self.plan, self.share.in_place_starts, span) {
            (BufferKind::Input, range) => self.share.input.get(range),
            (BufferKind::Output, range) => pieces::read(self.share.output.as_slice(), range),
            (_, range) => &self.scratch[range],
        }
    }

    /// A span of the input's units, as consecutive parts with their bytes.
    pub(super) fn read_units(&self, units: &Units, span: Span) -> [(Span, &[u8]); 3] {
        let [head, middle, tail] = units.cut(span);
        let split = |part: Span| match self.share.in_place_starts {
            Some(_) => self.share.split_units.get(units, part),
            None => self.read(part),
        };
        [(head, split(head)), (middle, self.read(middle)), (tail, split(tail))]
    }

    /// Splits the memory into a span to write, and the rest to read.
    #[inline(always)]
    pub(super) fn write(&mut self, span: Span) -> (&mut [u8], Sources<'_>) {
        let (plan, input, in_place_starts) = (self.plan, &self.share.input, self.share.in_place_starts);
        let (buffer, range) = locate(plan, in_place_starts, span);
        let output = self.share.output.as_mut_slice();
        // What holds the target, where in that the target starts, and all other memory.
        let (holder, start, other_pieces, scratch): (&mut [u8], _, [&[Piece<'_>]; 2], &[u8]) =
            if range.is_empty() {
                // No piece need hold an empty span.
                (&mut [], 0, [output, &[]], self.scratch)
            } else if buffer == BufferKind::Output {
                let (before, rest) = output.split_at_mut(pieces::position(output, range.start));
                let (piece, after) = rest.split_first_mut().expect("a piece holds the target");
                (piece.bytes, range.start - piece.start, [before, after], self.scratch)
            } else {
                (self.scratch, range.start, [output, &[]], &[])
            };
        let (before, rest) = holder.split_at_mut(start);
        let (into, after) = rest.split_at_mut(range.len());
        let (target, around_target) = ((buffer, range), [&*before, &*after]);
        (into, Sources { plan, in_place_starts, input, other_pieces, scratch, target, around_target })
    }
}

impl<'a> Sources<'a> {
    /// `None` if the span is the target itself.
    #[inline]
    pub(super) fn get(&self, span: Span) -> Option<&'a [u8]> {
        let (buffer, range) = locate(self.plan, self.in_place_starts, span);
        let ((target_buffer, target), [before, after]) = (&self.target, self.around_target);
        // Where the target's piece, or the scratch, starts and ends.
        let (start, end) = (target.start - before.len(), target.end + after.len());
        let is_beside_target = buffer == *target_buffer && start <= range.start && range.end <= end;
        Some(match buffer {
            _ if is_beside_target && range == *target => return None,
            _ if is_beside_target && range.start < target.start => {
                &before[range.start - start..range.end - start]
            }
            _ if is_beside_target => &after[range.start - target.end..range.end - target.end],
            BufferKind::Input => self.input.get(range),
            BufferKind::Output => {
                let is_after = *target_buffer == BufferKind::Output && range.start >= end;
                pieces::read(self.other_pieces[usize::from(is_after)], range)
            }
            _ => &self.scratch[range],
        })
    }
}
