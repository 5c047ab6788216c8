//! A send or a receive that has been asked for and has not finished.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Instant;

use super::frame::Envelope;
use crate::error::Result;
use crate::tensor::Shape;

/// Whether a rank sends a message or receives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MessageDirection {
    Send,
    Receive,
}

/// The memory of a message that is passed in the background. Every range holds whole elements.
pub trait MessageBuffer: Send + 'static {
    /// Shows `reader` a part of what is to be sent. The part must stay where it is, unchanged, until the send has ended.
    fn read(&self, range: Range<usize>, reader: &mut dyn FnMut(&[u8]));

    /// Lets `writer` fill a part of what is received.
    fn write(&mut self, range: Range<usize>, writer: &mut dyn FnMut(&mut [u8]));

    /// How many of the first bytes may be sent so far. Whoever raises that must then wake the group's messages.
    fn ready_bytes(&self) -> usize {
        usize::MAX
    }

    /// Hears that this many of the first bytes have been received. It must not block.
    fn note_received(&mut self, _bytes: usize) {}
}

/// A message's memory, together with whoever wants to know the outcome.
pub(crate) trait Parcel: Send {
    fn buffer(&mut self) -> &mut dyn MessageBuffer;

    /// Gives the memory back. A success has the world rank at the other end.
    fn finish(self: Box<Self>, outcome: Result<usize>);
}

/// A copy of a small message, whose send has returned already.
pub(super) struct HeldCopy(pub Vec<u8>);

impl MessageBuffer for HeldCopy {
    fn read(&self, range: Range<usize>, reader: &mut dyn FnMut(&[u8])) {
        reader(&self.0[range]);
    }

    fn write(&mut self, range: Range<usize>, writer: &mut dyn FnMut(&mut [u8])) {
        writer(&mut self.0[range]);
    }
}

impl Parcel for HeldCopy {
    fn buffer(&mut self) -> &mut dyn MessageBuffer {
        self
    }

    fn finish(self: Box<Self>, _: Result<usize>) {}
}

/// What a request is for.
#[derive(Clone, Debug)]
pub(crate) struct Subject {
    pub direction: MessageDirection,
    /// A world rank. A receive from any rank has none until it has met its message.
    pub peer: Option<usize>,
    pub envelope: Envelope,
    /// Set for a tensor that is not a vector.
    pub shape: Option<Shape>,
}

/// Later requests have higher ids.
pub(crate) type RequestId = u64;

pub(super) struct Request {
    pub subject: Subject,
    pub parcel: Box<dyn Parcel>,
    /// The bytes that its `Data` frames have carried.
    pub moved: usize,
    /// Whether the parcel is a [`HeldCopy`].
    pub is_held: bool,
    /// Whether it is among the messages that the two ranks compare as they close.
    pub is_counted: bool,
    /// When its timeout starts. It is set once someone waits for it.
    timeout_start: Option<Instant>,
}

impl Request {
    pub(super) fn new(subject: Subject, parcel: Box<dyn Parcel>) -> Self {
        Self { subject, parcel, moved: 0, is_held: false, is_counted: false, timeout_start: None }
    }

    /// What a held copy of it takes, with its entries in tables.
    pub(super) fn held_bytes(&self) -> usize {
        self.subject.envelope.bytes + 2 * size_of::<Self>()
    }
}

/// All unfinished requests.
#[derive(Default)]
pub(super) struct Requests {
    by_id: BTreeMap<RequestId, Request>,
    /// Those that someone waits for, by the start of their timeouts.
    awaited: BTreeSet<(Instant, RequestId)>,
    /// What the held copies take.
    pub held_bytes: usize,
}

impl Requests {
    pub(super) fn insert(&mut self, id: RequestId, request: Request) {
        self.by_id.insert(id, request);
    }

    pub(super) fn get(&self, id: RequestId) -> Option<&Request> {
        self.by_id.get(&id)
    }

    /// The tables of a messenger name only unfinished requests.
    pub(super) fn listed(&mut self, id: RequestId) -> &mut Request {
        self.by_id.get_mut(&id).expect("the request is unfinished")
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub(super) fn ids(&self) -> Vec<RequestId> {
        self.by_id.keys().copied().collect()
    }

    /// Starts a request's timeout at the deadline of its wait. With none, it starts now, unless it has started already.
    pub(super) fn note_awaited(&mut self, id: RequestId, deadline: Option<Instant>) {
        let Some(request) = self.by_id.get_mut(&id) else { return };
        let (before, now) = (request.timeout_start, Instant::now());
        let start = deadline.unwrap_or_else(|| before.map_or(now, |before| before.min(now)));
        request.timeout_start = Some(start);
        before.map(|before| self.awaited.remove(&(before, id)));
        self.awaited.insert((start, id));
    }

    /// The awaited requests, each with the start of its timeout, the earliest first.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (Instant, RequestId, &Subject)> {
        self.awaited.iter().map(|&(start, id)| (start, id, &self.by_id[&id].subject))
    }

    /// Lets a send return, and keeps a copy of its values in its place.
    pub(super) fn hold(&mut self, id: RequestId, peer: usize) {
        let request = self.listed(id);
        let mut copy = Vec::new();
        request.parcel.buffer().read(0..request.subject.envelope.bytes, &mut |bytes| copy.extend(bytes));
        std::mem::replace(&mut request.parcel, Box::new(HeldCopy(copy))).finish(Ok(peer));
        request.is_held = true;
        let (bytes, start) = (request.held_bytes(), request.timeout_start.take());
        self.held_bytes += bytes;
        start.map(|start| self.awaited.remove(&(start, id)));
    }

    pub(super) fn finish(&mut self, id: RequestId, outcome: Result<usize>) {
        let Some(request) = self.by_id.remove(&id) else { return };
        request.timeout_start.map(|start| self.awaited.remove(&(start, id)));
        self.held_bytes -= if request.is_held { request.held_bytes() } else { 0 };
        request.parcel.finish(outcome);
    }
}
