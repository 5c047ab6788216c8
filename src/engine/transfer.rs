//! One call in flight: a state machine that does what its links allow, and never waits.

use super::links::Links;
use super::{Buffers, Fault, Plan, Stamp};
use crate::collective::{Arrival, Cursor, Operand, Span};
use crate::kernel::Operands;
use crate::transport::{Header, Link, Want};

pub(super) enum Progress {
    Done,
    Moved,
    /// [`Links::wanted`] says by what.
    Blocked,
}

pub(super) struct Transfer<'a> {
    plan: &'a Plan,
    stamp: Stamp,
    buffers: Buffers<'a>,
    cursor: Cursor<'a>,
}

impl<'a> Transfer<'a> {
    #[inline]
    pub(super) fn new(plan: &'a Plan, stamp: Stamp, buffers: Buffers<'a>) -> Self {
        Self { plan, stamp, buffers, cursor: Cursor::new(&plan.schedule) }
    }

    /// Tries one send and one arrival. Taking turns means that a segment is still in cache when it is next used.
    pub(super) fn advance(&mut self, links: &mut Links) -> Result<Progress, Fault> {
        links.begin_pass();
        let moved = self.try_send(links)? | self.try_arrival(links)?;
        Ok(match links.try_flush()? {
            true if self.cursor.is_done() => Progress::Done,
            _ if moved || links.wanted().is_empty() => Progress::Moved,
            _ => Progress::Blocked,
        })
    }

    #[inline]
    fn segment(&self, span: Span, index: usize) -> (Header, Span) {
        let segment = self.plan.schedule.segment(span, index);
        let bytes = |span: Span| (span.len * self.plan.element_bytes) as u64;
        let Stamp { sequence, fingerprint } = self.stamp;
        (Header { sequence, fingerprint, span_bytes: bytes(span), payload_bytes: bytes(segment) }, segment)
    }

    #[inline]
    fn try_send(&mut self, links: &mut Links) -> Result<bool, Fault> {
        let Some((send, index)) = self.cursor.next_send() else { return Ok(false) };
        let (header, segment) = self.segment(send.span, index);
        let payload = self.buffers.read(self.plan, segment);
        let sent = links.attempt(send.to, Want::Room, |link| link.try_send(&header, payload))?;
        if sent {
            self.cursor.finish_send();
        }
        Ok(sent)
    }

    #[inline]
    fn try_arrival(&mut self, links: &mut Links) -> Result<bool, Fault> {
        let Some((arrival, index)) = self.cursor.next_arrival() else { return Ok(false) };
        let (header, target) = self.segment(arrival.target(), index);
        let arrived = match *arrival {
            Arrival::Move { from: Operand::Peer(peer), .. } => {
                let into = self.buffers.write(self.plan, target);
                links.attempt(peer, Want::Message, |link| link.try_receive(&header, into))?
            }
            Arrival::Move { from: Operand::Own(span), .. } => {
                let source = self.plan.schedule.segment(span, index);
                if let (Some(source), into) = self.buffers.read_and_write(self.plan, source, target) {
                    into.copy_from_slice(source);
                }
                true
            }
            Arrival::Fold { ref operands, .. } => self.try_fold(links, operands, &header, target, index)?,
        };
        if arrived {
            self.cursor.finish_arrival();
        }
        Ok(arrived)
    }

    /// Folds the segment where its operands lie, once they have all come.
    fn try_fold(
        &mut self,
        links: &mut Links,
        operands: &[Operand],
        header: &Header,
        target: Span,
        index: usize,
    ) -> Result<bool, Fault> {
        let mut own = target;
        let mut complete = true;
        for operand in operands {
            match *operand {
                Operand::Peer(peer) => {
                    complete &= links.attempt(peer, Want::Message, |link| link.try_stage(header))?
                }
                Operand::Own(span) => own = self.plan.schedule.segment(span, index),
            }
        }
        if !complete {
            return Ok(false);
        }
        let (own, into) = self.buffers.read_and_write(self.plan, own, target);
        let staged: &Links = links;
        let get = |position: usize| match operands[position] {
            Operand::Peer(peer) => staged.get(peer).map(Link::staged),
            Operand::Own(_) => own,
        };
        self.plan
            .fold
            .expect("only a reduction folds")
            .apply(Operands { count: operands.len(), get: &get }, into);
        for operand in operands {
            if let Operand::Peer(peer) = *operand {
                links.get_mut(peer).expect("the link holds a message").consume();
            }
        }
        Ok(true)
    }
}
