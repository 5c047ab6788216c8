//! What a messenger sends to one peer.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::frame::{Frame, Tally, UNREAD_BYTES_MAX, UNREAD_MESSAGES_MAX, WHOLE_BYTES_MAX};
use super::request::{RequestId, Requests};
use crate::collective::engine::fault::Fault;
use crate::collective::engine::links::Links;
use crate::collective::engine::memory::COPIED_BYTES_MAX;
use crate::collective::engine::parallelism;
use crate::collective::network::Network;
use crate::collective::transport::{Demand, Link, Want};
use crate::system::region::Region;

/// A send of up to this size returns without its receiver, if there is room to hold a copy.
const HELD_MESSAGE_BYTES_MAX: usize = 16 << 10;
/// The most that the held copies of one messenger may take.
const HELD_BYTES_MAX: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Outbox {
    /// The `Accept`, `Receipt` and `Credit` frames for the peer's own messages. They go first.
    pub answers: VecDeque<Frame>,
    /// The sends that the peer has not heard of yet, in order.
    queued: VecDeque<RequestId>,
    /// The sends that have been offered, by their numbers.
    offered: BTreeMap<u64, RequestId>,
    /// The sends that have been accepted, with their numbers.
    accepted: VecDeque<(u64, RequestId)>,
    /// The spliced sends that wait for their receipts, by their numbers.
    spliced: BTreeMap<u64, RequestId>,
    /// Those that have their receipts, and end with a `Confirm`.
    received: VecDeque<(u64, RequestId)>,
    /// Whether the oldest accepted send is being spliced.
    is_splicing: bool,
    /// The send that ends once the link is flushed. Nothing else is sent meanwhile.
    flushing: Option<RequestId>,
    /// The small sends that have not had their chance to be held.
    small: Vec<RequestId>,
    announced: Tally,
    /// What the peer is known to have read.
    credited: Tally,
    /// When values last went to the peer in a `Data` frame.
    pub moved_at: Option<Instant>,
}

impl Outbox {
    pub(super) fn push(&mut self, id: RequestId, bytes: usize) {
        self.queued.push_back(id);
        self.small.extend((bytes <= HELD_MESSAGE_BYTES_MAX).then_some(id));
    }

    /// A send that has not finished.
    pub(super) fn any_send(&self) -> Option<RequestId> {
        let under_way = self.received.iter().chain(&self.accepted).map(|(_, id)| id);
        let awaiting_answers = self.spliced.values().chain(self.offered.values());
        self.flushing.iter().chain(under_way).chain(awaiting_answers).chain(&self.queued).next().copied()
    }

    /// Whether a message would be lost or left waiting if the link failed now.
    pub(super) fn is_needed(&self) -> bool {
        self.any_send().is_some() || self.answers.iter().any(|frame| !matches!(frame, Frame::Credit(_)))
    }

    /// Whether it waits for an `Accept` or a `Receipt`, or would do better with a `Credit`.
    pub(super) fn awaits_answers(&self) -> bool {
        let Tally { messages, bytes } = self.unread();
        let is_short =
            bytes + WHOLE_BYTES_MAX as u64 > UNREAD_BYTES_MAX || messages >= UNREAD_MESSAGES_MAX / 2;
        !self.offered.is_empty() || !self.spliced.is_empty() || is_short && !self.queued.is_empty()
    }

    fn unread(&self) -> Tally {
        Tally {
            messages: self.announced.messages - self.credited.messages,
            bytes: self.announced.bytes - self.credited.bytes,
        }
    }

    /// Returns whether a message with this number was on offer.
    pub(super) fn accept(&mut self, number: u64) -> bool {
        self.offered.remove(&number).map(|id| self.accepted.push_back((number, id))).is_some()
    }

    /// Returns whether a spliced message with this number was waiting for its receipt.
    pub(super) fn note_receipt(&mut self, number: u64) -> bool {
        self.spliced.remove(&number).map(|id| self.received.push_back((number, id))).is_some()
    }

    /// Returns whether the peer can have read that much.
    pub(super) fn credit(&mut self, read: Tally) -> bool {
        let is_possible = read.messages <= self.announced.messages && read.bytes <= self.announced.bytes;
        if is_possible {
            self.credited = read;
        }
        is_possible
    }

    /// Sends at most one frame, and returns whether anything has moved.
    pub(super) fn advance(
        &mut self,
        peer: usize,
        links: &mut Links,
        requests: &mut Requests,
    ) -> Result<bool, Fault> {
        let has_moved = if let Some(id) = self.flushing {
            let is_flushed = links.attempt(peer, Want::Flush, Link::try_flush)?;
            if is_flushed {
                self.flushing = None;
                requests.finish(id, Ok(peer));
            }
            is_flushed
        } else {
            self.try_answer(peer, links)?
                || self.try_confirm(peer, links, requests)?
                || self.try_announce(peer, links, requests)?
                || self.try_data(peer, links, requests)?
        };
        // A send waits for its link to open and to take what it can, so that it is not lost if its process then exits.
        if !has_moved && links.get(peer).is_some() {
            self.hold_small_sends(peer, requests);
        }
        Ok(has_moved)
    }

    fn hold_small_sends(&mut self, peer: usize, requests: &mut Requests) {
        for id in self.small.drain(..) {
            let Some(bytes) = requests.get(id).map(|request| request.held_bytes()) else { continue };
            let is_ready = requests.listed(id).parcel.buffer().ready_bytes() >= HELD_MESSAGE_BYTES_MAX;
            if is_ready && requests.held_bytes + bytes <= HELD_BYTES_MAX {
                requests.hold(id, peer);
            }
        }
    }

    fn try_answer(&mut self, peer: usize, links: &mut Links) -> Result<bool, Fault> {
        let Some(frame) = self.answers.front() else { return Ok(false) };
        if links.get(peer).is_none() {
            links.prepare(peer, None);
        }
        let is_sent = links.attempt(peer, Want::Room, |link| link.try_send(&frame.header(), &[]))?;
        Ok(is_sent && self.answers.pop_front().is_some())
    }

    /// Ends the oldest spliced send that has its receipt.
    fn try_confirm(
        &mut self,
        peer: usize,
        links: &mut Links,
        requests: &mut Requests,
    ) -> Result<bool, Fault> {
        let Some(&(number, id)) = self.received.front() else { return Ok(false) };
        let header = Frame::Confirm { number }.header();
        let is_sent = links.attempt(peer, Want::Room, |link| link.try_send(&header, &[]))?;
        if is_sent {
            self.received.pop_front();
            self.end_once_flushed(id, peer, links, requests);
        }
        Ok(is_sent)
    }

    /// Tells the peer of the next send, with its values if the peer has room for them.
    fn try_announce(
        &mut self,
        peer: usize,
        links: &mut Links,
        requests: &mut Requests,
    ) -> Result<bool, Fault> {
        let unread = self.unread();
        let Some(&id) = self.queued.front().filter(|_| unread.messages < UNREAD_MESSAGES_MAX) else {
            return Ok(false);
        };
        if links.session().has_left(peer) {
            return Err(Fault::Lost { peer, cause: "it has left".to_owned() });
        }
        if self.accepted.is_empty() || links.get(peer).is_none() {
            links.prepare(peer, None);
        }
        let request = requests.listed(id);
        let (envelope, buffer) = (request.subject.envelope, request.parcel.buffer());
        let is_whole = envelope.bytes <= WHOLE_BYTES_MAX.min(buffer.ready_bytes())
            && unread.bytes + envelope.bytes as u64 <= UNREAD_BYTES_MAX;
        let header = if is_whole { Frame::Whole(envelope) } else { Frame::Offer(envelope) }.header();
        let mut sent = Ok(false);
        buffer.read(0..header.payload_bytes as usize, &mut |payload| {
            sent = links.attempt(peer, Want::Room, |link| link.try_send(&header, payload));
        });
        if !sent? {
            return Ok(false);
        }
        self.queued.pop_front();
        if is_whole {
            self.end_once_flushed(id, peer, links, requests);
        } else {
            self.offered.insert(self.announced.messages, id);
        }
        self.announced.messages += 1;
        self.announced.bytes += header.payload_bytes;
        Ok(true)
    }

    /// Sends the next segment of the oldest accepted message.
    fn try_data(&mut self, peer: usize, links: &mut Links, requests: &mut Requests) -> Result<bool, Fault> {
        let Some(&(number, id)) = self.accepted.front() else { return Ok(false) };
        let request = requests.listed(id);
        let (start, bytes, buffer) = (request.moved, request.subject.envelope.bytes, request.parcel.buffer());
        let is_memory = matches!(links.get(peer), Some(Link::Memory(_)));
        let network = if is_memory { Network::ONE_HOST } else { Network::ETHERNET };
        let end = bytes.min(start + network.segment_bytes);
        if end > buffer.ready_bytes() {
            return Ok(false);
        }
        if start == 0 {
            links.prepare(peer, demand(bytes));
            self.is_splicing = !is_memory && is_worth_splicing(links, peer, bytes);
        }
        let is_spliced = self.is_splicing;
        let header = Frame::Data { number, bytes, len: end - start, is_spliced }.header();
        let mut sent = Ok(false);
        buffer.read(start..end, &mut |payload| {
            if is_spliced {
                sent = links.try_splice(peer, &header, payload);
                return;
            }
            let region = (is_memory && bytes > COPIED_BYTES_MAX).then(|| Region::holding(payload)).flatten();
            sent = links.attempt(peer, Want::Room, |link| match region {
                Some(region) => link.try_lend(&header, payload, &region),
                None => link.try_send(&header, payload),
            });
        });
        if !sent? {
            return Ok(false);
        }
        (request.moved, self.moved_at) = (end, Some(Instant::now()));
        if end == bytes {
            self.accepted.pop_front();
            if is_spliced {
                self.spliced.insert(number, id);
                links.close_splicer();
            } else {
                self.end_once_flushed(id, peer, links, requests);
            }
        }
        Ok(true)
    }

    fn end_once_flushed(&mut self, id: RequestId, peer: usize, links: &Links, requests: &mut Requests) {
        if links.get(peer).is_some_and(Link::is_flushed) {
            requests.finish(id, Ok(peer));
            self.small.pop_if(|last| *last == id);
        } else {
            self.flushing = Some(id);
        }
    }
}

/// Whether a message of this size takes so long that copying less outweighs waiting for its `Receipt` and `Confirm`.
fn is_worth_splicing(links: &Links, peer: usize, bytes: usize) -> bool {
    let pair = [links.rank(), peer];
    let (_, network) = links.roster().placement(&pair);
    links.session().may_splice(&pair) && network.is_worth_splicing(bytes as f64 * network.far.per_byte, 2)
}

/// What a message of this size asks of its link.
pub(super) fn demand(bytes: usize) -> Option<Demand> {
    Demand::new(bytes, parallelism::connections(1, 1))
}
