//! One call in flight: a state machine that does what its links allow, and never waits.

use super::conversion::Converter;
use super::fault::Fault;
use super::links::Links;
use super::memory::{BufferShare, CallMemory};
use super::plan::Plan;
use crate::collective::cursor::Cursor;
use crate::collective::reduce;
use crate::collective::reduce::{Operands, stream};
use crate::collective::schedule::{Arrival, BufferKind, Operand, Span};
use crate::collective::transport::{Header, Link, Want};

/// How many ticks (see `cursor.rs`) sends may lead arrivals while data is arriving. A longer lead would only push that
/// data out of the cache. While nothing arrives, sends have no such limit.
const LEAD_TICKS: usize = 2;

/// Identifies a call in the header of each of its messages. Ranks exchange data only if their stamps are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    /// The number of the call, or of a program's step.
    pub sequence: u64,
    /// A hash of what the ranks must agree on.
    pub fingerprint: u64,
}

impl Stamp {
    /// The header of the message that carries one segment of a span.
    #[inline]
    pub(super) fn header(self, span: Span, segment: Span, element_bytes: usize) -> Header {
        let bytes = |span: Span| (span.len * element_bytes) as u64;
        let Self { sequence, fingerprint } = self;
        Header { sequence, fingerprint, span_bytes: bytes(span), payload_bytes: bytes(segment) }
    }
}

/// What one pass over the links achieved.
pub(super) enum Advance {
    Done,
    Moved,
    /// Nothing could move. [`Links::wanted`] says what is missing.
    Blocked,
}

/// A plan that is being run: its memory, and how far its sends and arrivals have got.
pub(super) struct CallInFlight<'a, 'buffers> {
    plan: &'a Plan,
    stamp: Stamp,
    memory: CallMemory<'a, 'buffers>,
    cursor: Cursor<'a>,
    /// Makes the steps if the values travel in another form than the tensor's type.
    converter: Option<Converter<'a>>,
}

impl<'a, 'buffers> CallInFlight<'a, 'buffers> {
    #[inline]
    pub(super) fn new(
        plan: &'a Plan,
        stamp: Stamp,
        share: &'a mut BufferShare<'buffers>,
        scratch: &'a mut [u8],
    ) -> Self {
        let (scratch, rest) = scratch.split_at_mut(plan.schedule.scratch_len * plan.element_bytes);
        let converter = plan
            .units
            .as_deref()
            .map(|units| Converter::new(plan, units, stamp, &mut rest[..plan.converter_bytes]));
        let memory = CallMemory::new(plan, share, scratch);
        Self { plan, stamp, memory, cursor: Cursor::new(&plan.schedule), converter }
    }

    /// Makes at most one send and one arrival. Taking turns means that a segment is still in cache when it is next used.
    pub(super) fn advance(&mut self, links: &mut Links) -> Result<Advance, Fault> {
        links.begin_pass();
        let moved = if self.cursor.lead() < LEAD_TICKS {
            self.try_send(links)? | self.try_arrival(links)?
        } else {
            self.try_arrival(links)? || self.try_send(links)?
        };
        let is_flushed = links.try_flush()?;
        Ok(if is_flushed && self.cursor.is_done() {
            Advance::Done
        } else if moved || links.wanted().is_empty() {
            Advance::Moved
        } else {
            Advance::Blocked
        })
    }

    /// One segment of a span, and the header that its message has.
    #[inline]
    fn segment(&self, span: Span, index: usize) -> (Header, Span) {
        let segment = self.plan.schedule.segment(span, index);
        (self.stamp.header(span, segment, self.plan.element_bytes), segment)
    }

    /// Makes the next send if its data is ready and its link has room, and returns whether it did.
    #[inline]
    fn try_send(&mut self, links: &mut Links) -> Result<bool, Fault> {
        let Some((send, index)) = self.cursor.next_send() else { return Ok(false) };
        if !self.plan.fan_out.is_empty() {
            links.pace(&self.plan.fan_out);
        }
        let sent = if let Some(converter) = &mut self.converter {
            converter.try_send(&self.memory, links, send, index)?
        } else {
            let (header, segment) = self.segment(send.span, index);
            let payload = self.memory.read(segment);
            let region = self.memory.lendable_region(payload);
            // Scratch is used again before the call ends.
            let is_spliced = self.plan.closing_barrier.is_some()
                && matches!(segment.buffer, BufferKind::Input | BufferKind::Output)
                && matches!(links.get(send.to), Some(Link::Tcp(_)));
            if is_spliced {
                links.try_splice(send.to, &header, payload)?
            } else {
                links.attempt(send.to, Want::Room, |link| match region {
                    Some(region) => link.try_lend(&header, payload, region),
                    None => link.try_send(&header, payload),
                })?
            }
        };
        if sent {
            self.cursor.finish_send();
        }
        Ok(sent)
    }

    /// Makes the next copy or fold if its operands have come, and returns whether it did.
    #[inline]
    fn try_arrival(&mut self, links: &mut Links) -> Result<bool, Fault> {
        let Some((arrival, index)) = self.cursor.next_arrival() else { return Ok(false) };
        let arrived = match &mut self.converter {
            Some(converter) => converter.try_arrival(&mut self.memory, links, arrival, index)?,
            None => self.try_plain_arrival(links, arrival, index)?,
        };
        if arrived {
            self.cursor.finish_arrival();
        }
        Ok(arrived)
    }

    /// An arrival of values that have the tensor's type.
    #[inline]
    fn try_plain_arrival(
        &mut self,
        links: &mut Links,
        arrival: &Arrival,
        index: usize,
    ) -> Result<bool, Fault> {
        let (header, target) = self.segment(arrival.target(), index);
        let streams =
            self.memory.streams() && target.buffer == BufferKind::Output && self.cursor.is_arrival_final();
        let copy = |source: &[u8], into: &mut [u8]| {
            if streams { stream::copy(source, into) } else { reduce::copy(source, into) }
        };
        Ok(match *arrival {
            Arrival::Move { from: Operand::Peer(peer), .. } => {
                let (into, _) = self.memory.write(target);
                links.attempt(peer, Want::Message, |link| link.try_receive(&header, into, copy))?
            }
            Arrival::Move { from: Operand::Own(span), .. } => {
                let (into, sources) = self.memory.write(target);
                if let Some(source) = sources.get(self.plan.schedule.segment(span, index)) {
                    copy(source, into);
                }
                true
            }
            Arrival::Fold { ref operands, is_total, .. } => {
                let are_staged = stage(links, operands, &header)?;
                if are_staged {
                    self.fold(links, operands, is_total, streams, target, index)?;
                }
                are_staged
            }
        })
    }

    /// Folds one segment. It reads the peers' operands in the links' own buffers, without copying them first.
    #[inline]
    fn fold(
        &mut self,
        links: &mut Links,
        operands: &[Operand],
        is_total: bool,
        streams: bool,
        target: Span,
        index: usize,
    ) -> Result<(), Fault> {
        let (plan, staged) = (self.plan, &*links);
        if target.len > 0 {
            check_alignment(staged, operands, plan.element_bytes.min(8))?;
        }
        let (into, sources) = self.memory.write(target);
        let get = |position: usize| match operands[position] {
            Operand::Peer(peer) => staged.get(peer).map(Link::staged),
            Operand::Own(span) => sources.get(plan.schedule.segment(span, index)),
        };
        let folds = plan.folds.expect("only a reduction folds");
        let fold = if is_total { folds.total } else { folds.partial };
        fold.apply(Operands { count: operands.len(), ranks: plan.group_size, streams, get: &get }, into);
        consume(links, operands)
    }
}

#[inline]
fn peers(operands: &[Operand]) -> impl Iterator<Item = usize> {
    operands.iter().filter_map(|operand| if let Operand::Peer(peer) = *operand { Some(peer) } else { None })
}

/// Makes each peer's next message readable in its link, and returns whether all have come.
#[inline]
pub(super) fn stage(links: &mut Links, operands: &[Operand], header: &Header) -> Result<bool, Fault> {
    peers(operands).try_fold(true, |all, peer| {
        Ok(links.attempt(peer, Want::Message, |link| link.try_stage(header))? & all)
    })
}

/// Checks where the staged messages start. A peer chooses that for a loan, so it cannot be trusted.
#[inline]
pub(super) fn check_alignment(links: &Links, operands: &[Operand], alignment: usize) -> Result<(), Fault> {
    let is_aligned = |link: &Link| link.staged().as_ptr().addr() & (alignment - 1) == 0;
    match peers(operands).find(|&peer| !links.get(peer).is_some_and(is_aligned)) {
        Some(peer) => Err(Fault::Lost { peer, cause: "it lent misaligned memory".to_owned() }),
        None => Ok(()),
    }
}

/// Finishes with the staged messages.
#[inline]
pub(super) fn consume(links: &mut Links, operands: &[Operand]) -> Result<(), Fault> {
    peers(operands).try_for_each(|peer| {
        let link = links.get_mut(peer).expect("the link holds a message");
        link.consume().map_err(|error| Fault::on_link(peer, error))
    })
}
