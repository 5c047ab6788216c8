//! A device's sends and receives, on the engine's message streams.
//!
//! A send must not wait for its receiver, so sends run in the background. When the program ends, each sender sends an
//! end marker and each receiver reads one. A send or a receive without its other half then meets a marker where it
//! expects an array, or the reverse, and so is an error and not a hang.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::Supervision;
use super::position::{Position, Wait};
use super::send_memory::SendMemory;
use crate::collective::engine::{Buffers, Engine, Fault, MessageDirection, MessageStream, Signal, Stamp};
use crate::collective::ids::Device;
use crate::collective::transport::Session;
use crate::error::{Culprit, Error, Result, error};
use crate::program::compile::Program;
use crate::program::compile::body::Route;
use crate::program::kernel::MemoryClaim;
use crate::tensor::{ElementType, Shape, Tensor};

/// The arrays that may wait for one receiver. A further send waits.
const QUEUED_MAX: usize = 1024;

/// The stamp of an end marker. That of an array has sequence 1.
const END_STAMP: Stamp = Stamp { sequence: 0, fingerprint: 0 };

/// Names one of a device's streams.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct StreamKey {
    /// The channel of the program's send and receive nodes.
    channel: usize,
    /// The device at the other end.
    peer: Device,
}

/// All of one device's messages during one run.
pub(super) struct DeviceMessages<'a> {
    device: Device,
    session: Arc<Session>,
    /// The device's own signal.
    signal: Arc<Signal>,
    /// Every stream on which the program may send. Each is opened when it is first used.
    outboxes: BTreeMap<StreamKey, Option<Outbox>>,
    inboxes: BTreeMap<StreamKey, MessageStream>,
    /// What the device has sent to itself, by channel.
    own: BTreeMap<usize, VecDeque<(Tensor, MemoryClaim)>>,
    memory: SendMemory<'a>,
    position: &'a Position,
}

/// The id of a stream's link, and of its series. It is odd, so that it is never that of the collectives, which is 0.
fn link_channel(channel: usize, source: Device, target: Device) -> u64 {
    (xxh3_64(bytemuck::bytes_of(&[channel, source.0, target.0])) >> 1) | 1
}

/// Sends or receives an array of this shape, or without a shape the end marker.
fn pass(stream: &MessageStream, shape: Option<&Shape>, buffers: Buffers<'_>) -> Result<(), Fault> {
    let stamp = match shape {
        Some(shape) => Stamp { sequence: 1, fingerprint: xxh3_64(shape.to_string().as_bytes()) },
        None => END_STAMP,
    };
    stream.take_turn().pass(stamp, ElementType::U8, buffers, None)
}

/// The error when a receiver finds something other than it `awaited`: an array of some shape, or else the end.
fn unpaired(key: StreamKey, awaited: Option<&Shape>, found_array: bool) -> Error {
    let StreamKey { channel, peer: source } = key;
    let error = match awaited {
        None => error!(Mismatch, "a message from device {source} on channel {channel} was never received"),
        Some(_) if !found_array => {
            error!(Mismatch, "device {source} sends nothing more on channel {channel}")
        }
        Some(shape) => error!(Mismatch, "what device {source} sent on channel {channel} is not {shape}"),
    };
    error.blaming([source.0])
}

impl<'a> DeviceMessages<'a> {
    pub(super) fn new(
        program: &Program,
        device: Device,
        engine: &Engine,
        supervision: &'a Supervision,
    ) -> Self {
        let session = Arc::clone(engine.session());
        let signal = Arc::clone(engine.signal());
        let mut outboxes = BTreeMap::new();
        let mut inboxes = BTreeMap::new();
        for &Route { channel, ref pairs } in &program.routes {
            if let Some(peer) = pairs.target(device).filter(|&peer| peer != device) {
                outboxes.insert(StreamKey { channel, peer }, None);
            }
            if let Some(peer) = pairs.source(device).filter(|&peer| peer != device) {
                // Receives run on the device's thread, so they share its signal.
                let stream = MessageStream::new(
                    Arc::clone(&session),
                    link_channel(channel, peer, device),
                    Arc::clone(&signal),
                    peer.into(),
                    MessageDirection::Receive,
                );
                inboxes.insert(StreamKey { channel, peer }, stream);
            }
        }
        let memory = SendMemory::new(program.send_bytes, supervision.claim_memory.as_ref());
        let position = &supervision.position;
        Self { device, session, signal, outboxes, inboxes, own: BTreeMap::new(), memory, position }
    }

    /// Queues the arrays for the device's target. A device without a target sends nothing.
    pub(super) fn send(&mut self, route: &Route, tensors: Vec<Tensor>) -> Result<()> {
        let Some(peer) = route.pairs.target(self.device) else { return Ok(()) };
        if peer == self.device {
            let queue = self.own.entry(route.channel).or_default();
            for tensor in tensors {
                // Waiting could not help, since only this device can receive.
                let claim = self.memory.try_claim(&tensor).map_err(|refusal| {
                    refusal.context("too much waits for its own sender").caused_by(Culprit::Request)
                })?;
                queue.push_back((tensor, claim));
            }
            if queue.len() > QUEUED_MAX {
                return Err(error!(ResourceExhausted, "over {QUEUED_MAX} arrays wait for their own sender"));
            }
            return Ok(());
        }
        for tensor in tensors {
            self.enqueue(StreamKey { channel: route.channel, peer }, Some(tensor))?;
        }
        Ok(())
    }

    /// Waits for the next array from the device's source. A device without a source gets zeros.
    pub(super) fn receive(&mut self, route: &Route, shape: &Shape) -> Result<Tensor> {
        let Some(peer) = route.pairs.source(self.device) else { return Tensor::zeros(shape.clone()) };
        let key = StreamKey { channel: route.channel, peer };
        if peer != self.device {
            return Tensor::overwrite(shape.clone(), |output| self.read(key, Some(shape), output));
        }
        match self.own.entry(route.channel).or_default().pop_front() {
            Some((tensor, _)) if tensor.shape() == shape => Ok(tensor),
            other => Err(unpaired(key, Some(shape), other.is_some())),
        }
    }

    /// Queues the end marker on every stream on which the device may send.
    pub(super) fn announce_end(&mut self) -> Result<()> {
        let keys: Vec<StreamKey> = self.outboxes.keys().copied().collect();
        keys.into_iter().try_for_each(|key| self.enqueue(key, None))
    }

    /// Checks that no message is left unread, and waits until the device's own have gone.
    pub(super) fn finish(&self) -> Result<()> {
        if let Some((&channel, _)) = self.own.iter().find(|(_, queue)| !queue.is_empty()) {
            return Err(unpaired(StreamKey { channel, peer: self.device }, None, true));
        }
        for &key in self.inboxes.keys() {
            self.read(key, None, &mut [])?;
        }
        for (&key, outbox) in &self.outboxes {
            let Some(outbox) = outbox else { continue };
            self.position.waiting(self.wait_to_send(key), || outbox.wait_for_backlog(0))?;
        }
        Ok(())
    }

    /// Receives an array of this shape, or without a shape the end marker.
    fn read(&self, key: StreamKey, shape: Option<&Shape>, output: &mut [u8]) -> Result<()> {
        let stream = self.inboxes.get(&key).expect("every route has its streams");
        let series = link_channel(key.channel, key.peer, self.device);
        self.position.begin(series);
        let receive = || pass(stream, shape, Buffers::separate(&[], output));
        self.position.waiting(Wait { series, ..Wait::default() }, receive).map_err(|fault| match fault {
            Fault::Unexpected { found, .. } => unpaired(key, shape, found.sequence != END_STAMP.sequence),
            other => other.into(),
        })
    }

    /// The wait for the receiver to take what is queued on a stream.
    fn wait_to_send(&self, key: StreamKey) -> Wait {
        Wait {
            series: link_channel(key.channel, self.device, key.peer),
            receiver: Some(key.peer.0),
            ..Wait::default()
        }
    }

    /// Claims the memory to queue an array on a stream. If there is none, it waits for earlier arrays to go.
    fn claim_memory(&self, key: StreamKey, tensor: &Tensor) -> Result<MemoryClaim> {
        self.memory.try_claim(tensor).or_else(|_| {
            let mut open = self.outboxes.iter().filter_map(|(&key, outbox)| Some((key, outbox.as_ref()?)));
            let backed_up =
                open.find(|(_, outbox)| outbox.stream.queue.is_busy()).map_or(key, |(key, _)| key);
            let wait = Wait { lacks_memory: true, ..self.wait_to_send(backed_up) };
            self.position.waiting(wait, || self.memory.claim(tensor, || self.signal.check()))
        })
    }

    /// Queues an array, or without one the end marker.
    fn enqueue(&mut self, key: StreamKey, tensor: Option<Tensor>) -> Result<()> {
        let claim = tensor.as_ref().map(|tensor| self.claim_memory(key, tensor)).transpose()?;
        let wait = self.wait_to_send(key);
        let outbox = match self.outboxes.get_mut(&key).expect("every route has its streams") {
            Some(outbox) => outbox,
            unopened => unopened.insert(Outbox::open(&self.session, self.device, key, &self.signal)),
        };
        self.position.waiting(wait, || outbox.wait_for_backlog(QUEUED_MAX - 1))?;
        self.position.begin(wait.series);
        outbox.push(tensor, claim)
    }
}

/// The sending end of a stream. Dropping it abandons the messages that have not gone.
struct Outbox {
    stream: Arc<MessageStream>,
    /// Stops the sends, which run on the stream's own thread.
    signal: Arc<Signal>,
    /// A send that fails aborts the device through this.
    device_signal: Arc<Signal>,
}

impl Outbox {
    fn open(session: &Arc<Session>, device: Device, key: StreamKey, device_signal: &Arc<Signal>) -> Self {
        let signal = Arc::new(device_signal.for_background());
        let stream = MessageStream::new(
            Arc::clone(session),
            link_channel(key.channel, device, key.peer),
            Arc::clone(&signal),
            key.peer.into(),
            MessageDirection::Send,
        );
        Self { stream: Arc::new(stream), signal, device_signal: Arc::clone(device_signal) }
    }

    fn push(&self, tensor: Option<Tensor>, claim: Option<MemoryClaim>) -> Result<()> {
        let stream = Arc::clone(&self.stream);
        let signal = Arc::clone(&self.signal);
        let device_signal = Arc::clone(&self.device_signal);
        self.stream.queue.push(move || {
            // The array is dropped first, and then the claim on its memory.
            let _claim = claim;
            let message = tensor;
            if signal.check().is_err() {
                return;
            }
            let bytes = message.as_ref().map_or(&[][..], Tensor::as_bytes);
            let send =
                || pass(&stream, message.as_ref().map(Tensor::shape), Buffers::separate(bytes, &mut []));
            let failure = match catch_unwind(AssertUnwindSafe(send)) {
                Ok(Ok(())) => return,
                // The outbox has been dropped, so the device has its outcome already.
                Ok(Err(Fault::Aborted(_))) if signal.check().is_err() => return,
                Ok(Err(fault)) => fault.into(),
                Err(_) => error!(Internal, "the thread of a send has panicked"),
            };
            // The link may hold half a message, so no later one may follow it.
            signal.abort(failure.clone());
            device_signal.abort(failure);
        })
    }

    /// Waits until at most `count` messages are left. It fails if a send has failed, or the device has been aborted.
    fn wait_for_backlog(&self, count: usize) -> Result<()> {
        self.stream.queue.wait_for_backlog(count, || self.device_signal.check())?;
        self.device_signal.check()
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.signal.abort(error!(Cancelled, "the program has ended"));
    }
}
