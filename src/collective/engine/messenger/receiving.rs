//! What a messenger receives from one peer.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use super::frame::{Envelope, Frame, Tally, UNREAD_BYTES_MAX, UNREAD_MESSAGES_MAX};
use super::matching::Arrival;
use super::request::RequestId;
use super::sending::demand;
use super::{MessageFault, Messenger};
use crate::collective::engine::fault::Fault;
use crate::collective::engine::memory::STREAMED_BYTES_MIN;
use crate::collective::reduce::{self, stream};
use crate::collective::transport::Want;
use crate::error::error;

/// The peer is told what has been read each time that this much more has been.
const CREDIT_STEP: Tally = Tally { messages: 256, bytes: UNREAD_BYTES_MAX / 4 };

/// Where the payload of a frame goes.
enum Destination {
    Request(RequestId, Range<usize>),
    /// A message for which there was no receive as it began to arrive.
    Unread(Vec<u8>),
    Nowhere,
}

#[derive(Default)]
pub(super) struct Inbox {
    /// How many unfinished receives are known to be for this peer.
    pub receives: usize,
    /// Whether the peer has opened its link.
    pub has_called: bool,
    /// Why nothing more will come, once that is so.
    pub loss: Option<String>,
    /// The frame whose header has come.
    current: Option<(Frame, Destination)>,
    /// The receives whose offers have been accepted, by the messages' numbers.
    accepted: BTreeMap<u64, RequestId>,
    /// The receives that have all of a spliced message and wait for its `Confirm`, by the messages' numbers.
    unconfirmed: BTreeMap<u64, RequestId>,
    arrived: Tally,
    read: Tally,
    /// What the peer has been told of `read`.
    credited: Tally,
    /// When values last came from the peer in a `Data` frame.
    pub moved_at: Option<Instant>,
}

impl Inbox {
    pub(super) fn unread_bytes(&self) -> u64 {
        self.arrived.bytes - self.read.bytes
    }
}

fn damaged(peer: usize) -> MessageFault {
    Fault::Lost { peer, cause: "it sent a damaged message".to_owned() }.into()
}

impl Messenger {
    /// Takes at most one frame from the peer, and returns whether one has come whole.
    pub(super) fn receive_from(&mut self, peer: usize) -> Result<bool, MessageFault> {
        let (frame, mut destination) = match self.peer(peer).inbox.current.take() {
            Some(current) => current,
            None => {
                let Some(frame) = self.peek(peer)? else { return Ok(false) };
                (frame, self.destination_of(peer, frame)?)
            }
        };
        if !self.try_payload(peer, frame, &mut destination)? {
            self.peer(peer).inbox.current = Some((frame, destination));
            return Ok(false);
        }
        match (frame, destination) {
            (Frame::Data { number, bytes, is_spliced, .. }, Destination::Request(id, range)) => {
                let request = self.requests.listed(id);
                request.moved = range.end;
                request.parcel.buffer().note_received(range.end);
                self.peer(peer).inbox.moved_at = Some(Instant::now());
                if range.end == bytes {
                    self.peer(peer).inbox.accepted.remove(&number);
                    if is_spliced {
                        self.peer(peer).inbox.unconfirmed.insert(number, id);
                        self.peer(peer).outbox.answers.push_back(Frame::Receipt { number });
                    } else {
                        self.finish_receive(id, peer);
                    }
                }
            }
            (Frame::Confirm { number }, _)
                if let Some(id) = self.peer(peer).inbox.unconfirmed.remove(&number) =>
            {
                self.finish_receive(id, peer)
            }
            (Frame::Receipt { number }, _) if self.peer(peer).outbox.note_receipt(number) => {}
            (Frame::Whole(envelope), Destination::Request(id, _)) => {
                self.note_arrival(peer, envelope.bytes);
                self.note_read(peer, envelope.bytes);
                self.finish_receive(id, peer);
            }
            (Frame::Whole(envelope), Destination::Unread(values)) => {
                self.arrive(peer, envelope, Some(values))?
            }
            (Frame::Offer(envelope), _) => self.arrive(peer, envelope, None)?,
            (Frame::Accept { number }, _) if self.peer(peer).outbox.accept(number) => {}
            (Frame::Credit(read), _) if self.peer(peer).outbox.credit(read) => {}
            _ => return Err(damaged(peer)),
        }
        Ok(true)
    }

    /// The peer's next frame, once its header has come.
    fn peek(&mut self, peer: usize) -> Result<Option<Frame>, MessageFault> {
        if self.incoming.get(peer).is_none() {
            self.incoming.prepare(peer, None);
        }
        let mut header = None;
        let attempt = self.incoming.attempt(peer, Want::Message, |link| {
            header = link.try_peek()?;
            Ok(header.is_some())
        });
        self.peer(peer).inbox.has_called |= self.incoming.get(peer).is_some();
        match attempt {
            // That matters only once someone waits for a message from it.
            Err(Fault::Lost { cause, .. }) => {
                self.peer(peer).inbox.loss = Some(cause);
                self.has_losses = true;
                Ok(None)
            }
            Err(fault) => Err(fault.into()),
            Ok(_) => header.map(|header| Frame::of(header).ok_or_else(|| damaged(peer))).transpose(),
        }
    }

    fn destination_of(&mut self, peer: usize, frame: Frame) -> Result<Destination, MessageFault> {
        let inbox = &self.peers[&peer].inbox;
        let has_room = |bytes: usize| {
            inbox.unread_bytes() + bytes as u64 <= UNREAD_BYTES_MAX
                && inbox.arrived.messages - inbox.read.messages < UNREAD_MESSAGES_MAX
        };
        match frame {
            Frame::Whole(envelope) if has_room(envelope.bytes) => {
                match self.matching.take_receive(envelope.tag, peer) {
                    Some(id) => {
                        self.pair(id, peer, envelope).map(|()| Destination::Request(id, 0..envelope.bytes))
                    }
                    None => Ok(Destination::Unread(vec![0; envelope.bytes])),
                }
            }
            Frame::Data { number, bytes, len, .. } if let Some(&id) = inbox.accepted.get(&number) => {
                let request = self.requests.listed(id);
                let (start, Envelope { element_type, bytes: own_bytes, .. }) =
                    (request.moved, request.subject.envelope);
                if bytes != own_bytes || len > bytes - start || !len.is_multiple_of(element_type.size()) {
                    return Err(damaged(peer));
                }
                if start == 0 {
                    self.incoming.prepare(peer, demand(bytes));
                }
                Ok(Destination::Request(id, start..start + len))
            }
            Frame::Offer(_) if has_room(0) => Ok(Destination::Nowhere),
            Frame::Accept { .. } | Frame::Credit(_) | Frame::Receipt { .. } | Frame::Confirm { .. } => {
                Ok(Destination::Nowhere)
            }
            Frame::Whole(_) | Frame::Offer(_) | Frame::Data { .. } => Err(damaged(peer)),
        }
    }

    /// Returns whether all of the frame's payload is at its destination.
    fn try_payload(
        &mut self,
        peer: usize,
        frame: Frame,
        destination: &mut Destination,
    ) -> Result<bool, Fault> {
        let header = frame.header();
        let copy = if header.span_bytes >= STREAMED_BYTES_MIN as u64 { stream::copy } else { reduce::copy };
        let mut received = Ok(false);
        let mut receive = |into: &mut [u8]| {
            received =
                self.incoming.attempt(peer, Want::Message, |link| link.try_receive(&header, into, copy));
        };
        match destination {
            Destination::Request(id, range) => {
                self.requests.listed(*id).parcel.buffer().write(range.clone(), &mut receive)
            }
            Destination::Unread(values) => receive(values),
            Destination::Nowhere => receive(&mut []),
        }
        received
    }

    /// Takes in a message whose values, if it has brought them, are not in a receive's memory.
    fn arrive(
        &mut self,
        peer: usize,
        envelope: Envelope,
        values: Option<Vec<u8>>,
    ) -> Result<(), MessageFault> {
        let number = self.note_arrival(peer, values.as_ref().map_or(0, Vec::len));
        let arrival = Arrival { peer, number, envelope, values };
        match self.matching.take_receive(envelope.tag, peer) {
            Some(id) => self.deliver(id, arrival)?,
            None => self.matching.keep(arrival),
        }
        Ok(())
    }

    /// Gives a receive its message, or asks the sender for that.
    pub(super) fn deliver(&mut self, id: RequestId, arrival: Arrival) -> Result<(), MessageFault> {
        let Arrival { peer, number, envelope, values } = arrival;
        self.pair(id, peer, envelope)?;
        self.note_read(peer, values.as_ref().map_or(0, Vec::len));
        match values {
            Some(values) => {
                self.requests
                    .listed(id)
                    .parcel
                    .buffer()
                    .write(0..values.len(), &mut |into| into.copy_from_slice(&values));
                self.finish_receive(id, peer);
            }
            None => {
                self.peer(peer).inbox.accepted.insert(number, id);
                self.peer(peer).outbox.answers.push_back(Frame::Accept { number });
            }
        }
        Ok(())
    }

    /// Binds a receive to the message that it has met. Fails unless the two agree.
    fn pair(&mut self, id: RequestId, peer: usize, sent: Envelope) -> Result<(), MessageFault> {
        if self.requests.listed(id).subject.peer.replace(peer).is_none() {
            self.peer(peer).inbox.receives += 1;
        }
        let subject = &self.requests.listed(id).subject;
        if sent == subject.envelope {
            return self.count(id);
        }
        let flat = |it: Envelope| format!("{}[{}]", it.element_type, it.bytes / it.element_type.size());
        let other = if sent.shape_digest == subject.envelope.shape_digest { "" } else { " in another shape" };
        let received = subject.shape.as_ref().map_or_else(|| flat(subject.envelope), ToString::to_string);
        let (tag, rank) = (sent.tag, self.incoming.rank());
        let error = error!(
            Mismatch,
            "ranks disagree on a message with tag {tag}: rank {peer} sends {}{other}, but rank {rank} receives {received}",
            flat(sent)
        );
        Err(MessageFault::Disagreement(error.blaming([rank.min(peer), rank.max(peer)])))
    }

    /// Counts a message that has brought so many bytes along, and returns its number.
    fn note_arrival(&mut self, peer: usize, bytes: usize) -> u64 {
        let arrived = &mut self.peer(peer).inbox.arrived;
        *arrived = Tally { messages: arrived.messages + 1, bytes: arrived.bytes + bytes as u64 };
        arrived.messages - 1
    }

    fn note_read(&mut self, peer: usize, bytes: usize) {
        let super::Peer { inbox: Inbox { read, credited, .. }, outbox } = self.peer(peer);
        *read = Tally { messages: read.messages + 1, bytes: read.bytes + bytes as u64 };
        if read.messages - credited.messages >= CREDIT_STEP.messages
            || read.bytes - credited.bytes >= CREDIT_STEP.bytes
        {
            *credited = *read;
            // One that has not been sent yet is out of date.
            outbox.answers.retain(|frame| !matches!(frame, Frame::Credit(_)));
            outbox.answers.push_back(Frame::Credit(*read));
        }
    }

    fn finish_receive(&mut self, id: RequestId, peer: usize) {
        self.peer(peer).inbox.receives -= 1;
        self.requests.finish(id, Ok(peer));
    }
}
