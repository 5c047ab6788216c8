//! The steps of a call whose values travel in another form than the tensor's type (see [`Transit`]).
//!
//! The input and the output have the tensor's type. Messages and scratch hold encoded values. So a step encodes what it
//! reads from the input, and decodes what it writes to the output, one segment at a time.

use super::fault::Fault;
use super::links::Links;
use super::memory::CallMemory;
use super::plan::Plan;
use super::transfer::{Stamp, check_alignment, consume, stage};
use super::units::Units;
use crate::collective::reduce::{self, Operands, Transit};
use crate::collective::schedule::{Arrival, BufferKind, Operand, Schedule, Span, Transmit};
use crate::collective::transport::{Header, Link, Want};

/// One thread's state for the steps of such a call.
pub(super) struct Converter<'a> {
    plan: &'a Plan,
    units: &'a Units,
    transit: Transit,
    stamp: Stamp,
    /// Holds an encoded segment of the input until the links have taken it.
    outgoing: &'a mut [u8],
    /// The segment that `outgoing` holds.
    encoded: Option<Span>,
    /// Holds this rank's operand of a fold, and then the result if that is yet to be converted.
    operand: &'a mut [u8],
    /// Holds rounded totals on their way to the output.
    totals: &'a mut [u8],
}

impl<'a> Converter<'a> {
    /// The scratch that a converter needs, beside that of the schedule.
    pub(super) fn scratch_bytes(schedule: &Schedule, unit_bytes_max: usize) -> usize {
        let longest = schedule.spans().map(|span| span.len).fold(0, usize::max);
        3 * longest.min(schedule.segment_len) * unit_bytes_max
    }

    pub(super) fn new(plan: &'a Plan, units: &'a Units, stamp: Stamp, scratch: &'a mut [u8]) -> Self {
        let (outgoing, rest) = scratch.split_at_mut(scratch.len() / 3);
        let (operand, totals) = rest.split_at_mut(outgoing.len());
        Self { plan, units, transit: units.transit, stamp, outgoing, encoded: None, operand, totals }
    }

    /// One segment of a span, and the header that its message has.
    fn segment(&self, span: Span, index: usize, is_partial: bool) -> (Header, Span) {
        let segment = self.plan.schedule.segment(span, index);
        (self.stamp.header(span, segment, self.transit.unit_bytes(is_partial)), segment)
    }

    /// Sends a segment if its link has room, and returns whether it did.
    pub(super) fn try_send(
        &mut self,
        memory: &CallMemory<'_, '_>,
        links: &mut Links,
        send: &Transmit,
        index: usize,
    ) -> Result<bool, Fault> {
        let (header, segment) = self.segment(send.span, index, send.is_partial);
        let len = header.payload_bytes as usize;
        let payload = if segment.buffer == BufferKind::Input {
            if self.encoded.replace(segment) != Some(segment) {
                encode_input(self.units, memory, segment, &mut self.outgoing[..len]);
            }
            &self.outgoing[..len]
        } else {
            &memory.read(segment)[..len]
        };
        links.attempt(send.to, Want::Room, |link| link.try_send(&header, payload))
    }

    /// Makes a segment of an arrival if its operands have come, and returns whether it did.
    pub(super) fn try_arrival(
        &mut self,
        memory: &mut CallMemory<'_, '_>,
        links: &mut Links,
        arrival: &Arrival,
        index: usize,
    ) -> Result<bool, Fault> {
        let takes_partials = self.transit.has_partials && matches!(arrival, Arrival::Fold { .. });
        let (header, target) = self.segment(arrival.target(), index, takes_partials);
        let operands = arrival.operands();
        if !stage(links, operands, &header)? {
            return Ok(false);
        }
        if takes_partials && target.len > 0 {
            check_alignment(links, operands, size_of::<f32>())?;
        }
        let schedule = &self.plan.schedule;
        let own = &mut self.operand[..header.payload_bytes as usize];
        for operand in operands {
            if let Operand::Own(span @ Span { buffer: BufferKind::Input, .. }) = *operand {
                encode_input(self.units, memory, schedule.segment(span, index), own);
            }
        }

        let (into, sources) = memory.write(target);
        let (staged, len) = (&*links, own.len());
        let is_input = |operand| matches!(operand, Operand::Own(Span { buffer: BufferKind::Input, .. }));
        // An operand other than the input. It is `None` if it is the target itself.
        let other = |operand: Operand| match operand {
            Operand::Peer(peer) => staged.get(peer).map(Link::staged),
            Operand::Own(span) => sources.get(schedule.segment(span, index)).map(|bytes| &bytes[..len]),
        };
        let store = |values: &[u8], into: &mut [u8]| {
            if target.buffer == BufferKind::Output {
                self.transit.decode_totals(values, self.units.skipped(target), into);
            } else {
                reduce::copy(values, &mut into[..values.len()]);
            }
        };
        match *arrival {
            Arrival::Move { from, .. } => {
                if let Some(values) = if is_input(from) { Some(&*own) } else { other(from) } {
                    store(values, into);
                }
            }
            Arrival::Fold { is_total, .. } => {
                let folds = self.plan.folds.expect("only a reduction folds");
                let fold = if is_total { folds.total } else { folds.partial };
                let (count, ranks) = (operands.len(), self.plan.group_size);
                let must_round = takes_partials && is_total;
                if must_round || target.buffer == BufferKind::Output {
                    let get = |position: usize| {
                        Some(operands[position]).filter(|&it| !is_input(it)).and_then(other)
                    };
                    fold.apply(Operands { count, ranks, streams: false, get: &get }, own);
                    if must_round {
                        let totals = &mut self.totals[..target.len * self.transit.unit_bytes(false)];
                        self.transit.round_totals(own, totals);
                        store(totals, into);
                    } else {
                        store(own, into);
                    }
                } else {
                    let get = |position: usize| {
                        if is_input(operands[position]) { Some(&*own) } else { other(operands[position]) }
                    };
                    fold.apply(Operands { count, ranks, streams: false, get: &get }, into);
                }
            }
        }
        consume(links, operands).map(|()| true)
    }
}

/// Encodes a segment of the input as an operand.
fn encode_input(units: &Units, memory: &CallMemory<'_, '_>, segment: Span, mut encoded: &mut [u8]) {
    for (part, elements) in memory.read_units(units, segment) {
        let len = part.len * units.transit.unit_bytes_max();
        units
            .transit
            .encode_input(elements, encoded.split_off_mut(..len).expect("the parts fill the segment"));
    }
}
