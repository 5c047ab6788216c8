//! The messages between a worker and the coordinator, which arrive once and in order however often their call breaks.
//!
//! [`AttachLog`] has no I/O or clock. [`SharedLog`] feeds one to the present call.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, stream};
use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result, error, require};
use crate::wire::proto::pool::v1 as pool;
use crate::wire::replay::ReplayLog;
use crate::wire::tuning::MESSAGE_BYTES_MAX;

/// A larger message goes in pieces. One takes half a second at 1 Mbit/s.
const PIECE_BYTES: usize = 64 << 10;
/// The numbers of the fields that lead from a message to a program's graph. `keep` and `recalled` have the same number.
const PATH_TO_LOADED_GRAPH: [u32; 2] = [4, 2];
const PATH_TO_KEPT_GRAPH: [u32; 3] = [11, 1, 2];

/// The type of the messages in one direction.
pub(crate) trait Envelope: Message + Default + Clone {
    fn delivery(&mut self) -> &mut Option<pool::Delivery>;

    /// Takes a program's graph out of the message, and gives the numbers of the fields that lead to it.
    fn take_graph(&mut self) -> Option<(Bytes, &'static [u32])>;

    /// The encoded message, in parts. A program's graph is a part of its own, and so is not copied. It is written as a second
    /// message with nothing else in it, which protobuf merges with the first.
    fn into_parts(mut self) -> Vec<Bytes> {
        let Some((graph, path)) = self.take_graph() else { return vec![self.encode_to_vec().into()] };
        let mut headers = Vec::new();
        for &number in path.iter().rev() {
            let mut header = Vec::new();
            encode_key(number, WireType::LengthDelimited, &mut header);
            encode_varint((headers.len() + graph.len()) as u64, &mut header);
            headers.splice(..0, header);
        }
        vec![[self.encode_to_vec(), headers].concat().into(), graph]
    }

    fn only(delivery: pool::Delivery) -> Self {
        let mut message = Self::default();
        *message.delivery() = Some(delivery);
        message
    }
}

impl Envelope for pool::AttachRequest {
    fn delivery(&mut self) -> &mut Option<pool::Delivery> {
        &mut self.delivery
    }

    fn take_graph(&mut self) -> Option<(Bytes, &'static [u32])> {
        let Some(pool::attach_request::Kind::Recalled(kept)) = &mut self.kind else { return None };
        Some((std::mem::take(&mut kept.load.as_mut()?.graph), &PATH_TO_KEPT_GRAPH))
    }
}

impl Envelope for pool::AttachResponse {
    fn delivery(&mut self) -> &mut Option<pool::Delivery> {
        &mut self.delivery
    }

    fn take_graph(&mut self) -> Option<(Bytes, &'static [u32])> {
        use pool::attach_response::Kind;
        let (load, path): (_, &[u32]) = match self.kind.as_mut()? {
            Kind::Load(load) => (load, &PATH_TO_LOADED_GRAPH),
            Kind::Keep(kept) => (kept.load.as_mut()?, &PATH_TO_KEPT_GRAPH),
            _ => return None,
        };
        Some((std::mem::take(&mut load.graph), path))
    }
}

/// One end's record of an attachment. It sends messages of the type `Out`.
#[derive(Default)]
pub(crate) struct AttachLog<Out> {
    /// False if the other end is of release 0.1.0. Messages then go as they are, and are not kept.
    pub(crate) is_resumable: bool,
    log: ReplayLog<Out>,
    /// The pieces so far of an incoming message.
    pieces: Vec<u8>,
}

impl<Out: Envelope> AttachLog<Out> {
    pub(crate) fn push(&mut self, message: Out) {
        if !self.is_resumable || message.encoded_len() <= PIECE_BYTES {
            return self.log.push(message);
        }
        let parts = message.into_parts();
        let mut bytes_left: usize = parts.iter().map(Bytes::len).sum();
        for mut rest in parts {
            while !rest.is_empty() {
                let piece = rest.split_to(rest.len().min(PIECE_BYTES));
                bytes_left -= piece.len();
                self.log.push(Out::only(pool::Delivery {
                    piece,
                    is_last: bytes_left == 0,
                    ..Default::default()
                }));
            }
        }
    }

    /// How many messages the other end is not known to have.
    pub(crate) fn backlog(&self) -> usize {
        self.log.unacknowledged()
    }

    /// What a call sends next, if it has sent all up to the number `sent`, which this advances. A new call starts at 0.
    pub(crate) fn next_after(&mut self, sent: &mut u64) -> Option<Out> {
        let (number, message) = self.log.after(*sent)?;
        let mut message = message.clone();
        *sent = number;
        if self.is_resumable {
            let delivery = message.delivery().get_or_insert_default();
            (delivery.number, delivery.received) = (number, self.log.received());
        } else {
            self.log.acknowledge(number);
        }
        Some(message)
    }

    /// A message that only acknowledges.
    pub(crate) fn acknowledgement(&self) -> Out {
        Out::only(pool::Delivery { received: self.log.received(), ..Default::default() })
    }

    /// Takes what a call has brought, and returns the message that it completes, if that is new.
    pub(crate) fn take<In: Envelope>(&mut self, mut message: In) -> Result<Option<In>> {
        let Some(delivery) = message.delivery().take() else { return Ok(Some(message)) };
        self.log.acknowledge(delivery.received);
        if delivery.number == 0 || !self.log.admit(delivery.number)? {
            return Ok(None);
        }
        if delivery.piece.is_empty() {
            return Ok(Some(message));
        }
        require!(self.pieces.len() + delivery.piece.len() <= MESSAGE_BYTES_MAX, "its message is too large");
        self.pieces.extend_from_slice(&delivery.piece);
        let whole = delivery.is_last.then(|| In::decode(Bytes::from(std::mem::take(&mut self.pieces))));
        whole.transpose().map_err(|cause| error!(Internal, "its message cannot be read: {cause}"))
    }
}

/// An [`AttachLog`] that its owner fills, and the present call drains.
#[derive(Default)]
pub(crate) struct SharedLog<Out> {
    log: Mutex<AttachLog<Out>>,
    /// How the attachment has ended, if it has.
    end: Mutex<Option<Result<()>>>,
    changed: Notify,
}

impl<Out: Envelope> SharedLog<Out> {
    pub(crate) fn lock(&self) -> MutexGuard<'_, AttachLog<Out>> {
        self.log.lock()
    }

    pub(crate) fn push(&self, message: Out) {
        self.lock().push(message);
        self.changed.notify_waiters();
    }

    /// Ends the call: at once with an error, or else after its last message.
    pub(crate) fn end(&self, end: Result<()>) {
        *self.end.lock() = Some(end);
        self.changed.notify_waiters();
    }

    /// The messages for one call, until `stop` is cancelled. With a `heartbeat_interval`, the call is never idle for longer.
    pub(crate) fn messages(
        self: Arc<Self>,
        stop: CancellationToken,
        heartbeat_interval: Option<Duration>,
    ) -> impl Stream<Item = Result<Out, Error>> + use<Out> {
        stream::unfold((self, stop, 0), move |(shared, stop, mut sent)| async move {
            let next = stop.run_until_cancelled(shared.next_after(&mut sent, heartbeat_interval)).await??;
            if next.is_err() {
                stop.cancel();
            }
            Some((next, (shared, stop, sent)))
        })
    }

    async fn next_after(&self, sent: &mut u64, heartbeat_interval: Option<Duration>) -> Option<Result<Out>> {
        loop {
            let changed = self.changed.notified();
            let end = self.end.lock().clone();
            if let Some(Err(reason)) = end {
                return Some(Err(reason));
            }
            let next = self.lock().next_after(sent);
            if next.is_some() || end.is_some() {
                return next.map(Ok);
            }
            match heartbeat_interval {
                Some(interval) => {
                    if tokio::time::timeout(interval, changed).await.is_err() {
                        return Some(Ok(self.lock().acknowledgement()));
                    }
                }
                None => changed.await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::proto::pool::v1::attach_request::Kind;

    #[test]
    fn a_large_message_gets_through_calls_that_each_carry_only_a_few_pieces() {
        let report = pool::Report { results: vec![vec![7; 10 * PIECE_BYTES].into()], ..Default::default() };
        let message = pool::AttachRequest { kind: Some(Kind::Report(report)), delivery: None };
        let mut worker = AttachLog { is_resumable: true, ..Default::default() };
        let mut coordinator = AttachLog::<pool::AttachResponse> { is_resumable: true, ..Default::default() };
        worker.push(message.clone());
        let mut taken = Vec::new();
        while worker.backlog() > 0 {
            let mut sent = 0;
            for piece in std::iter::from_fn(|| worker.next_after(&mut sent)).take(3) {
                assert!(piece.encoded_len() < PIECE_BYTES + 100);
                taken.extend(coordinator.take(piece).unwrap());
            }
            assert_eq!(worker.take(coordinator.acknowledgement()), Ok(None));
        }
        assert!(taken == [message]);
    }

    #[test]
    fn a_large_graph_arrives_whole_though_it_is_not_copied() {
        use pool::attach_response::Kind::{Keep, Load};
        let graph = Bytes::from(vec![7; 3 * PIECE_BYTES + 1]);
        let load =
            pool::Load { program: "p".into(), graph: graph.clone(), replicas: 2, ..Default::default() };
        let kept = pool::KeptProgram {
            lease: String::new(),
            load: Some(load.clone()),
            owner: "a".into(),
            ttl: None,
        };
        for kind in [Load(load), Keep(kept)] {
            let message = pool::AttachResponse { kind: Some(kind), delivery: None };
            assert_eq!(message.clone().into_parts()[1].as_ptr(), graph.as_ptr());
            let mut coordinator = AttachLog { is_resumable: true, ..Default::default() };
            let (mut worker, mut sent) = (AttachLog::<pool::AttachRequest>::default(), 0);
            coordinator.push(message.clone());
            let pieces = std::iter::from_fn(|| coordinator.next_after(&mut sent));
            assert!(pieces.filter_map(|piece| worker.take(piece).unwrap()).eq([message]));
        }
    }
}
