//! A lane: a two-way stream of bytes that outlives the TCP connections that carry it.
//!
//! The thread that holds a [`Lane`] sends and receives on it. If its connection breaks, the lane just seems slow, while
//! `transport::repair` finds out whether the peer has closed it. If not, that gives it a new connection, on which each end
//! first sends what the other lacks.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::dock::LinkId;
use super::history::History;
use super::socket::{Socket, would_block};
use crate::system::splice::Splicer;
use crate::system::waker::Waker;
use crate::system::{readiness, tcp};

/// The most unread input that is saved from broken connections. The peer sends the rest again.
const SAVED_INPUT_BYTES_MAX: usize = 16 << 20;

/// Names one end of a lane, among all that a node has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LaneName {
    pub link: LinkId,
    pub number: usize,
    /// Whether this end opened the link.
    pub is_opener: bool,
}

/// How far one end of a lane has come, as it tells the other. Offsets count from the first byte in each direction.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Position {
    /// Counts the lane's connections, so that both ends agree on which is the latest.
    pub generation: u64,
    pub received: u64,
    pub sent: u64,
    /// The oldest offset from which it can send again.
    pub kept_from: u64,
    /// Not 0 if it will send nothing more.
    pub is_closed: u64,
}

impl Position {
    /// Whether each end still has all that the other lacks.
    pub(crate) fn can_resume_with(&self, other: &Self) -> bool {
        (self.kept_from..=self.sent).contains(&other.received)
            && (other.kept_from..=other.sent).contains(&self.received)
    }
}

/// Why a lane carries nothing more. In the messages, "it" is the peer.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum LaneEnd {
    /// After all that the peer sent.
    #[error("it closed the link")]
    Closed,
    /// The peer has closed the lane or exited, and some of what it sent may be lost.
    #[error("it closed the link")]
    Abandoned,
    /// Both ends still run, but cannot go on where they were.
    #[error("{0}")]
    Cut(String),
}

/// What looks after a node's lanes.
pub(crate) trait Repairer: Send + Sync {
    /// The lane has lost its connection.
    fn repair(&self, lane: Arc<SharedLane>);
    /// The lane has been dropped, but its peer may yet ask for what it sent.
    fn linger(&self, lane: Arc<SharedLane>);
}

/// One end of a lane, as its holder has it. Dropping it closes the lane.
pub(crate) struct Lane(Arc<SharedLane>);

/// One end of a lane, as its holder shares it with the tasks that repair it.
pub(crate) struct SharedLane {
    pub name: LaneName,
    repairer: Box<dyn Repairer>,
    state: Mutex<LaneState>,
    /// Wakes the tasks that wait for the lane to lose a connection, to get one, or to end.
    changed: Notify,
}

#[derive(Default)]
struct LaneState {
    /// `None` before the first connection, between two, and after the last.
    socket: Option<Socket>,
    generation: u64,
    history: History,
    /// Counts `saved_input` too.
    received: u64,
    /// What earlier connections have brought, and the holder has not read yet.
    saved_input: VecDeque<u8>,
    /// While there is no socket, whether something was sent that no kernel has taken.
    has_unsent: bool,
    /// Whether the last connection ended in good order. Behind a relay, a reset can look like that too.
    has_seen_close: bool,
    is_being_replaced: bool,
    end: Option<LaneEnd>,
    is_dropped: bool,
    /// To be set on each connection.
    unsent_bytes_max: Option<u32>,
    /// Set while the holder waits for bytes that do not come.
    stall: Option<Stall>,
    /// Of the thread that last slept on the lane.
    waker: Option<Arc<Waker>>,
}

/// A wait for the peer, which may be late or may be behind a connection that the network has forgotten.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stall {
    /// How often [`SharedLane::count_stall`] has seen it.
    pub age: u32,
    /// If not 0, the holder waits for no bytes, but needs the peer to receive up to this offset.
    pub must_arrive: u64,
}

impl Lane {
    /// A lane that has yet to be [opened](Self::open).
    pub(crate) fn new(name: LaneName, repairer: Box<dyn Repairer>) -> Self {
        Self(Arc::new(SharedLane { name, repairer, state: Mutex::default(), changed: Notify::new() }))
    }

    /// A lane that ends with its first connection.
    #[cfg(test)]
    pub(crate) fn alone(socket: Socket) -> Self {
        struct Nobody;
        impl Repairer for Nobody {
            fn repair(&self, lane: Arc<SharedLane>) {
                lane.end(LaneEnd::Closed);
            }
            fn linger(&self, _: Arc<SharedLane>) {}
        }
        Self::new(LaneName { link: LinkId::random(), number: 0, is_opener: false }, Box::new(Nobody))
            .open(socket)
    }

    /// Gives the lane its first connection, unless the peer has replaced that already.
    pub(crate) fn open(self, socket: Socket) -> Self {
        let mut state = self.0.state.lock();
        if state.generation == 0 {
            state.socket = Some(socket);
        }
        drop(state);
        self
    }

    pub(crate) fn shared(&self) -> &Arc<SharedLane> {
        &self.0
    }

    /// Runs `action` on the present connection, if there is one. What it sends is no part of the lane's stream.
    pub(crate) fn with_socket<T>(&self, action: impl FnOnce(&mut Socket) -> T) -> Option<T> {
        self.0.state.lock().socket.as_mut().map(action)
    }

    /// See [`tcp::limit_unsent_bytes`].
    pub(super) fn limit_unsent_bytes(&self, bytes: u32) {
        self.0.state.lock().unsent_bytes_max = Some(bytes);
        self.with_socket(|socket| tcp::limit_unsent_bytes(socket, bytes));
    }

    /// Sends `head` and then `body`. What the kernel has no room for is kept until [`Self::try_flush`].
    #[inline]
    pub(crate) fn send(&self, head: &[u8], body: &[u8]) -> io::Result<()> {
        self.send_or_splice(head, body, None)
    }

    /// Like [`Self::send`], but with a splicer the kernel gets the pages of `body`, and no copy.
    #[inline]
    pub(super) fn send_or_splice(
        &self,
        head: &[u8],
        body: &[u8],
        splicer: Option<&mut Splicer>,
    ) -> io::Result<()> {
        let mut state = self.0.state.lock();
        state.check_end()?;
        let unsent_bytes_max = state.unsent_bytes_max;
        let outcome = state.socket.as_mut().map(|socket| match splicer {
            Some(splicer) => {
                // The limit is there to show when the lane is free. Here it would only have the rest copied.
                unsent_bytes_max.inspect(|_| tcp::limit_unsent_bytes(&*socket, i32::MAX as u32));
                let outcome = socket.splice(head, body, splicer);
                unsent_bytes_max.inspect(|&bytes| tcp::limit_unsent_bytes(&*socket, bytes));
                outcome
            }
            None => socket.send(head, body),
        });
        let is_lost = !matches!(outcome, Some(Ok(())));
        let LaneState { history, socket, .. } = &mut *state;
        let carrier = socket.as_ref().filter(|_| !is_lost);
        history.record(head, body, carrier.map(|socket| move || tcp::Statistics::of(socket)));
        state.has_unsent |= is_lost;
        drop(state);
        if let Some(Err(_)) = outcome {
            self.0.break_connection();
        }
        Ok(())
    }

    /// Fails with a [`LaneEnd`] if the lane has ended.
    pub(super) fn check_end(&self) -> io::Result<()> {
        self.0.state.lock().check_end()
    }

    #[inline]
    pub(crate) fn is_flushed(&self) -> bool {
        self.0.state.lock().is_flushed()
    }

    /// Sends as much of the rest as the kernel has room for, and returns whether that was all.
    #[inline]
    pub(crate) fn try_flush(&self) -> io::Result<bool> {
        self.0.try_flush()
    }

    /// Fails with `WouldBlock` if nothing has come, and with a [`LaneEnd`] if nothing more will.
    #[inline]
    pub(crate) fn receive(&self, parts: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.read(|state| {
            let count = match &state.socket {
                _ if !state.saved_input.is_empty() => return state.saved_input.read_vectored(parts),
                Some(socket) => socket.receive(parts)?,
                None => 0,
            };
            if count > 0 {
                state.received += count as u64;
                state.stall = None;
            }
            Ok(count)
        })
    }

    /// Succeeds if [`Self::receive`] would, and else fails as that would.
    pub(crate) fn peek(&self) -> io::Result<()> {
        let has_input = |state: &mut LaneState| {
            Ok(!state.saved_input.is_empty() || state.socket.as_ref().map_or(Ok(false), Socket::peek)?)
        };
        self.read(|state| has_input(state).map(usize::from)).map(drop)
    }

    /// Makes an `attempt` to read, which returns 0 at the end of the connection and if there is none.
    #[inline]
    fn read(&self, mut attempt: impl FnMut(&mut LaneState) -> io::Result<usize>) -> io::Result<usize> {
        loop {
            let mut state = self.0.state.lock();
            let failure = match attempt(&mut state) {
                Ok(0) if state.socket.is_none() => {
                    return state.check_end().and(Err(io::ErrorKind::WouldBlock.into()));
                }
                Ok(0) => None,
                Err(error) if !would_block(&error) => Some(error),
                outcome => return outcome,
            };
            state.has_seen_close =
                failure.as_ref().is_none_or(|it| it.kind() == io::ErrorKind::UnexpectedEof);
            drop(state);
            match failure.filter(|error| error.kind() == io::ErrorKind::Other) {
                // What came cannot be decrypted.
                Some(damage) => self.0.end(LaneEnd::Cut(damage.to_string())),
                None => self.0.break_connection(),
            }
        }
    }

    /// Has `waker` woken when the lane changes its connection, and adds the present one to `sockets`. Returns false if
    /// there is no need to sleep.
    pub(super) fn prepare_sleep(
        &self,
        wants_input: bool,
        waker: &Arc<Waker>,
        sockets: &mut Vec<Arc<OwnedFd>>,
    ) -> bool {
        let mut state = self.0.state.lock();
        state.waker = Some(Arc::clone(waker));
        sockets.extend(state.socket.as_ref().map(|socket| Arc::clone(&socket.descriptor)));
        if wants_input {
            state.stall.get_or_insert_default().must_arrive = 0;
        }
        let holds_input =
            !state.saved_input.is_empty() || state.socket.as_ref().is_some_and(Socket::holds_input);
        state.end.is_none() && !(wants_input && holds_input)
    }

    /// Has the repairer make sure that what was sent so far arrives. The peer does not wait for it, and so would not ask.
    pub(crate) fn ensure_arrival(&self) {
        let mut state = self.0.state.lock();
        state.stall = Some(Stall { age: 0, must_arrive: state.history.end() });
    }

    /// For when the peer is known to have read all that was sent.
    pub(super) fn clear_history(&self) {
        self.0.state.lock().history.clear();
    }

    /// Whether bytes that were sent would be lost if a reset came after this process had gone. It is false while the peer
    /// takes no more, since it may not read for a long time.
    pub(super) fn is_delivering(&self) -> bool {
        let state = self.0.state.lock();
        let Some(socket) = &state.socket else { return state.end.is_none() };
        let kernel = tcp::Statistics::of(socket);
        kernel.is_closed || !kernel.is_blocked && (kernel.held_bytes > 0 || !socket.is_flushed())
    }

    /// Waits on tokio until some bytes have come.
    pub(crate) async fn receive_some(&self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            let changed = self.0.changed.notified();
            match self.receive(&mut [IoSliceMut::new(into)]) {
                Err(error) if would_block(&error) => {}
                outcome => return outcome,
            }
            let Some(descriptor) = self.0.descriptor() else {
                changed.await;
                continue;
            };
            let socket = readiness::readable(descriptor.as_fd())?;
            tokio::select! {
                () = changed => {}
                ready = socket.readable() => drop(ready?),
            }
        }
    }

    /// Waits on tokio until the peer has closed the lane, whether or not input is left.
    pub(crate) async fn until_closed(&self) -> io::Result<()> {
        loop {
            let changed = self.0.changed.notified();
            match self.0.descriptor() {
                Some(descriptor) => tokio::select! {
                    () = changed => {}
                    closed = readiness::until_closed(descriptor.as_fd()) => closed.map(|()| self.0.break_connection())?,
                },
                None if self.0.state.lock().end.is_some() => return Ok(()),
                None => changed.await,
            }
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        (state.socket, state.is_dropped, state.stall) = (None, true, None);
        // Only the sender of a message stream closes a lane before it knows that the peer has everything.
        let lingers =
            self.0.name.is_opener && state.received == 0 && state.history.end() > 0 && state.end.is_none();
        self.0.announce_change(state);
        if lingers {
            self.0.repairer.linger(Arc::clone(&self.0));
        }
    }
}

impl LaneState {
    #[inline]
    fn check_end(&self) -> io::Result<()> {
        self.end.as_ref().map_or(Ok(()), |end| Err(io::Error::other(end.clone())))
    }

    #[inline]
    fn is_flushed(&self) -> bool {
        self.socket.as_ref().map_or(!self.has_unsent, Socket::is_flushed)
    }

    fn position(&self) -> Position {
        Position {
            generation: self.generation,
            received: self.received,
            sent: self.history.end(),
            kept_from: self.history.start(),
            is_closed: self.is_dropped.into(),
        }
    }

    /// Saves what the present connection has brought, and resets it. Returns false if there was none.
    fn give_up_socket(&mut self) -> bool {
        let Some(socket) = self.socket.take() else { return false };
        self.has_unsent |= !socket.is_flushed();
        let mut piece = vec![0; 64 << 10];
        while self.saved_input.len() < SAVED_INPUT_BYTES_MAX {
            match socket.receive(&mut [IoSliceMut::new(&mut piece)]) {
                Ok(count @ 1..) => {
                    self.saved_input.extend(&piece[..count]);
                    self.received += count as u64;
                }
                _ => break,
            }
        }
        tcp::reset_on_close(&socket);
        true
    }
}

/// What the tasks that repair a lane do with it.
impl SharedLane {
    pub(crate) fn position(&self) -> Position {
        self.state.lock().position()
    }

    /// Whether the lane gave up its last connection for a new one, and not because that broke.
    pub(crate) fn is_being_replaced(&self) -> bool {
        self.state.lock().is_being_replaced
    }

    pub(crate) fn descriptor(&self) -> Option<Arc<OwnedFd>> {
        self.state.lock().socket.as_ref().map(|socket| Arc::clone(&socket.descriptor))
    }

    fn announce_change(&self, mut state: parking_lot::MutexGuard<'_, LaneState>) {
        let waker = state.waker.take();
        drop(state);
        waker.inspect(|waker| waker.wake());
        self.changed.notify_waiters();
    }

    /// Gives up the present connection, and starts a repair.
    #[cold]
    pub(crate) fn break_connection(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if state.give_up_socket() {
            state.is_being_replaced = false;
            self.announce_change(state);
            self.repairer.repair(Arc::clone(self));
        }
    }

    /// Gives up the present connection for one of `generation`, or of the next if that is `None`. Returns where this end
    /// stands, unless it knows of a later connection. A repair starts too, in case the new connection fails.
    pub(crate) fn begin_generation(self: &Arc<Self>, generation: Option<u64>) -> Option<Position> {
        let mut state = self.state.lock();
        let present = state.generation;
        state.generation = generation.or(present.checked_add(1)).filter(|&next| next > present)?;
        let was_whole = state.give_up_socket() || present == 0;
        state.is_being_replaced = true;
        let position = state.position();
        self.announce_change(state);
        if was_whole {
            self.repairer.repair(Arc::clone(self));
        }
        Some(position)
    }

    /// Goes on with `socket`, at whose other end the peer stands at `theirs`. Returns whether it has.
    pub(crate) fn resume(&self, mut socket: Socket, theirs: &Position) -> bool {
        let mut state = self.state.lock();
        if state.generation != theirs.generation || state.end.is_some() {
            return false;
        }
        let can_resume = state.position().can_resume_with(theirs);
        let Some(lost) = state.history.since(theirs.received).filter(|_| can_resume) else {
            let cut = LaneEnd::Cut("its connection broke in the middle of a transfer".to_owned());
            state.end = Some(if theirs.is_closed == 0 { cut } else { LaneEnd::Abandoned });
            self.announce_change(state);
            return false;
        };
        if !lost.is_empty() && socket.send(&[], lost).is_err() {
            return false;
        }
        state.unsent_bytes_max.inspect(|&bytes| tcp::limit_unsent_bytes(&socket, bytes));
        (state.socket, state.has_unsent, state.has_seen_close) = (Some(socket), false, false);
        state.stall = state.stall.map(|stall| Stall { age: 0, ..stall });
        self.announce_change(state);
        true
    }

    #[inline]
    pub(crate) fn try_flush(self: &Arc<Self>) -> io::Result<bool> {
        let mut state = self.state.lock();
        if state.is_flushed() {
            return Ok(true);
        }
        state.check_end()?;
        let outcome = state.socket.as_mut().map_or(Ok(false), Socket::try_flush);
        drop(state);
        outcome.or_else(|_| {
            self.break_connection();
            Ok(false)
        })
    }

    /// Closes the connection on which a lane that was dropped has sent its end again.
    pub(crate) fn close_if_dropped(&self) {
        let mut state = self.state.lock();
        if state.is_dropped {
            state.socket = None;
        }
    }

    /// Ends the lane, unless it has ended. Its holder can still read what has come.
    pub(crate) fn end(&self, end: LaneEnd) {
        let mut state = self.state.lock();
        state.has_unsent = !state.is_flushed();
        state.socket = None;
        state.end.get_or_insert(end);
        self.announce_change(state);
    }

    /// Ends a lane that has lost its connection, and whose peer has exited or no longer knows it.
    pub(crate) fn end_without_peer(&self) {
        let has_seen_close = self.state.lock().has_seen_close;
        self.end(if has_seen_close { LaneEnd::Closed } else { LaneEnd::Abandoned });
    }

    /// Waits until the lane needs no repair: it has a connection, has ended, or has been dropped.
    pub(crate) async fn until_settled(&self) {
        loop {
            let changed = self.changed.notified();
            let is_settled =
                |state: &LaneState| state.socket.is_some() || state.end.is_some() || state.is_dropped;
            if is_settled(&self.state.lock()) {
                return;
            }
            changed.await;
        }
    }

    /// Makes the present stall older by one, and returns it. There is none while input waits to be read.
    pub(crate) fn count_stall(&self) -> Option<Stall> {
        let state = &mut *self.state.lock();
        let (socket, stall) = (state.socket.as_ref()?, state.stall.as_mut()?);
        if socket.is_readable() {
            state.stall = None;
            return None;
        }
        stall.age += 1;
        Some(*stall)
    }

    /// See [`History::trim`]. A lane that still has bytes to hand to its kernel keeps all.
    pub(crate) fn trim_history(&self, patience: Duration) {
        let LaneState { history, socket, .. } = &mut *self.state.lock();
        if let Some(socket) = socket.as_ref().filter(|socket| socket.is_flushed()) {
            history.trim(patience, || tcp::Statistics::of(socket));
        }
    }

    /// The present stall, if there is one.
    pub(crate) fn stall(&self) -> Option<Stall> {
        self.state.lock().stall
    }

    /// Ends a stall that only needed the peer to receive what it has now, at `received`.
    pub(crate) fn note_arrival(&self, received: u64) {
        self.state.lock().stall.take_if(|stall| (1..=received).contains(&stall.must_arrive));
    }
}
