//! A link through shared memory, within a process or between two on one host.
//!
//! Each direction is a [`ring`]. A payload travels in the ring itself, in one of the link's [`blocks`], or as a
//! [`loan`]. An end that has gone to sleep is woken by a *doorbell*: a byte on the link's Unix socket.

pub(crate) mod blocks;
pub(crate) mod loan;
pub(crate) mod ring;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::net::SendFlags;
use tokio::net::UnixStream;

use self::blocks::FreeBlocks;
use self::loan::{Borrower, Lender};
use self::ring::{LinkEnd, RingReader, RingWriter, WriteOutcome};
use super::frame::{Header, LinkError};
use super::sleep::{Sleep, Want};
use crate::system::peer_user::PeerUser;
use crate::system::region::Region;
use crate::system::shared_memory::{receive_descriptor, send_descriptor};
use crate::system::waker::Waker;

/// The byte that wakes the other end. No handshake starts with it.
pub(crate) const DOORBELL: u8 = 0;

/// The side channel through which the other end is woken, and is given descriptors.
enum Doorbell {
    /// The socket that carried the handshake. It also closes when the other process dies.
    Socket(OwnedFd),
    /// A link within a process needs no socket. `side` is this end's index in `ends`.
    Local { ends: Arc<[LocalEnd; 2]>, side: usize },
}

/// What stands in for the socket at one end of a link within a process.
#[derive(Default)]
struct LocalEnd {
    /// The waker of the thread that owns this end.
    waker: OnceLock<Arc<Waker>>,
    /// The descriptors that were sent to this end.
    files: Mutex<VecDeque<OwnedFd>>,
}

impl Doorbell {
    fn send_descriptor(&self, file: OwnedFd) -> io::Result<()> {
        match self {
            Self::Socket(socket) => send_descriptor(socket, DOORBELL, file.as_fd()),
            Self::Local { ends, side } => {
                ends[1 - side].files.lock().push_back(file);
                Ok(())
            }
        }
    }
}

/// One end of a link through shared memory. Its methods are described at `Link`.
pub(crate) struct MemoryLink {
    writer: RingWriter,
    reader: RingReader,
    free_blocks: FreeBlocks,
    lender: Lender,
    borrower: Borrower,
    doorbell: Doorbell,
    /// Whether the peer is of this process's user. No other gets a loan, which shows all of a region for as long as that lives.
    may_lend: bool,
    /// Whether the socket has closed or failed, as it does when the other process dies.
    hung_up: bool,
}

impl MemoryLink {
    /// Both ends of a link within this process.
    pub(crate) fn local_pair() -> io::Result<[Self; 2]> {
        let ends = Arc::default();
        let [first, second] = ring::local_pair()?;
        let end = |rings, side| Self::new(rings, Doorbell::Local { ends: Arc::clone(&ends), side }, true);
        Ok([end(first, 0), end(second, 1)])
    }

    pub(crate) fn between_processes(rings: LinkEnd, socket: UnixStream) -> io::Result<Self> {
        let may_lend = PeerUser::of_unix(&socket) == PeerUser::Own;
        Ok(Self::new(rings, Doorbell::Socket(socket.into_std()?.into()), may_lend))
    }

    fn new(rings: LinkEnd, doorbell: Doorbell, may_lend: bool) -> Self {
        let LinkEnd { writer, reader, free_blocks } = rings;
        Self {
            writer,
            reader,
            free_blocks,
            lender: Lender::default(),
            borrower: Borrower::default(),
            doorbell,
            may_lend,
            hung_up: false,
        }
    }

    pub(crate) fn socket(&self) -> Option<BorrowedFd<'_>> {
        match &self.doorbell {
            Doorbell::Socket(socket) => Some(socket.as_fd()),
            Doorbell::Local { .. } => None,
        }
    }

    #[cold]
    fn wake_peer(&self) {
        match &self.doorbell {
            // A full socket already holds a doorbell, and a closed one shows up at the next wait.
            Doorbell::Socket(socket) => drop(rustix::net::send(socket, &[DOORBELL], SendFlags::NOSIGNAL)),
            Doorbell::Local { ends, side } => {
                if let Some(waker) = ends[1 - side].waker.get() {
                    waker.wake();
                }
            }
        }
    }

    #[inline]
    fn is_closed(&self) -> bool {
        self.hung_up || self.reader.is_closed()
    }

    #[inline]
    pub(crate) fn try_send(&mut self, header: &Header, payload: &[u8]) -> Result<bool, LinkError> {
        let outcome = self.writer.try_write(header, payload, &mut self.free_blocks);
        self.finish_send(outcome)
    }

    /// Lends the payload, or sends a copy of it if the region cannot be shared with this peer.
    pub(crate) fn try_lend(
        &mut self,
        header: &Header,
        payload: &[u8],
        region: &Region,
    ) -> Result<bool, LinkError> {
        if !self.writer.has_free_slot() {
            return self.finish_send(WriteOutcome::NoRoom);
        }
        let share =
            || region.read_only_descriptor().and_then(|file| self.doorbell.send_descriptor(file)).is_ok();
        let loan = region
            .offset_of(payload)
            .filter(|_| self.may_lend)
            .and_then(|offset| self.lender.lend(region, offset, share));
        let outcome = match loan {
            Some(loan) => self.writer.try_lend(header, loan),
            None => self.writer.try_write(header, payload, &mut self.free_blocks),
        };
        self.finish_send(outcome)
    }

    /// Wakes the peer if that is needed, and returns whether the message was sent.
    #[inline]
    fn finish_send(&self, outcome: WriteOutcome) -> Result<bool, LinkError> {
        match outcome {
            WriteOutcome::WrittenToSleeper => self.wake_peer(),
            WriteOutcome::Written => {}
            WriteOutcome::NoRoom if self.is_closed() => return Err(LinkError::Closed),
            WriteOutcome::NoRoom => return Ok(false),
        }
        Ok(true)
    }

    #[inline]
    pub(crate) fn is_flushed(&self) -> bool {
        !self.writer.has_loans_out()
    }

    pub(crate) fn try_flush(&mut self) -> Result<bool, LinkError> {
        // In this order, a loan that was read just before closing counts.
        let closed = self.is_closed();
        self.writer.note_returned_loans();
        if closed && !self.is_flushed() { Err(LinkError::Closed) } else { Ok(self.is_flushed()) }
    }

    pub(crate) fn revoke_loans(&self) {
        self.writer.revoke_loans();
    }

    #[inline]
    pub(crate) fn try_peek(&self) -> Result<Option<Header>, LinkError> {
        // In this order, a message that was sent just before closing is not missed.
        let closed = self.is_closed();
        match self.reader.has_message() {
            true => Ok(Some(self.reader.header())),
            false if closed => Err(LinkError::Closed),
            false => Ok(None),
        }
    }

    #[inline]
    pub(crate) fn try_stage(&mut self, expected: &Header) -> Result<bool, LinkError> {
        if self.reader.is_staged() {
            return Ok(true);
        }
        // In this order, a message that was sent just before closing is not missed.
        let closed = self.is_closed();
        if !self.reader.has_message() {
            return if closed { Err(LinkError::Closed) } else { Ok(false) };
        }
        if let Some(loan) = self.reader.stage(expected, &self.free_blocks)? {
            // The descriptor was passed first, so it lies behind at most a few doorbells.
            for _ in 0..ring::SLOT_COUNT {
                if !loan.is_new || !self.borrower.files.is_empty() || !self.read_doorbells() {
                    break;
                }
            }
            self.borrower.stage(loan, expected.payload_len())?;
        }
        Ok(true)
    }

    #[inline]
    pub(crate) fn staged(&self) -> &[u8] {
        self.borrower.staged().unwrap_or_else(|| self.reader.staged())
    }

    #[inline]
    pub(crate) fn consume(&mut self) -> Result<(), LinkError> {
        if self.borrower.finish() && self.reader.are_loans_revoked() {
            return Err(io::Error::other("it gave up the call").into());
        }
        if self.reader.consume(&mut self.free_blocks) {
            self.wake_peer();
        }
        // In a loop of small calls, a message is soon answered.
        self.writer.prefetch_slot();
        Ok(())
    }

    /// Reads some doorbells, and at most one descriptor. Returns whether there was anything to read.
    #[cold]
    fn read_doorbells(&mut self) -> bool {
        let received = match &self.doorbell {
            Doorbell::Socket(socket) => receive_descriptor(socket, &mut [0; 64]),
            Doorbell::Local { ends, side } => {
                ends[*side].files.lock().pop_front().map(Some).ok_or(io::ErrorKind::WouldBlock.into())
            }
        };
        match received {
            // A descriptor arrives before the message that uses it, so an honest peer has at most one waiting for each slot.
            Ok(file) if self.borrower.files.len() <= ring::SLOT_COUNT => {
                self.borrower.files.extend(file);
                return true;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => self.hung_up = true,
        }
        false
    }

    pub(crate) fn prepare_sleep(&self, want: Want, waker: &Arc<Waker>) -> Sleep<'_> {
        if let Doorbell::Local { ends, side } = &self.doorbell {
            ends[*side].waker.get_or_init(|| Arc::clone(waker));
        }
        let ready = match want {
            Want::Message => {
                self.reader.set_sleeping(true);
                self.reader.has_message()
            }
            Want::Room => {
                self.writer.set_sleeping(true);
                self.writer.may_have_room()
            }
            Want::Flush => {
                self.writer.set_sleeping(true);
                self.writer.are_loans_returned()
            }
        };
        match self.socket() {
            _ if ready || self.is_closed() => Sleep::Ready,
            Some(socket) => Sleep::OnSocket(socket, PollFlags::IN),
            None => Sleep::OnWaker,
        }
    }

    pub(crate) fn finish_sleep(&mut self, socket_is_ready: bool) {
        self.reader.set_sleeping(false);
        self.writer.set_sleeping(false);
        if socket_is_ready {
            self.read_doorbells();
        }
    }

    pub(crate) fn has_message(&self) -> bool {
        self.reader.has_message()
    }

    pub(crate) fn is_spent(&mut self) -> bool {
        self.finish_sleep(true);
        self.is_closed() && !self.reader.has_message()
    }
}

impl Drop for MemoryLink {
    fn drop(&mut self) {
        self.writer.close();
        if let Doorbell::Local { .. } = self.doorbell {
            self.wake_peer();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::region::OwnedRegion;

    #[test]
    fn a_sender_does_not_sleep_on_what_has_come_since_it_last_tried() {
        let [mut sender, mut receiver] = MemoryLink::local_pair().unwrap();
        let (owned, waker) = (OwnedRegion::new(64).unwrap(), Arc::default());
        let region = Region::holding(owned.bytes()).unwrap();
        let header = Header { sequence: 0, fingerprint: 0, span_bytes: 64, payload_bytes: 64 };
        while sender.try_lend(&header, owned.bytes(), &region).unwrap() {}
        let is_ready = |link: &MemoryLink, want| matches!(link.prepare_sleep(want, &waker), Sleep::Ready);
        assert!(
            !sender.try_flush().unwrap() && !is_ready(&sender, Want::Room) && !is_ready(&sender, Want::Flush)
        );

        while receiver.try_stage(&header).unwrap() {
            receiver.consume().unwrap();
        }
        assert!(is_ready(&sender, Want::Flush));
        assert!(sender.try_flush().unwrap() && is_ready(&sender, Want::Room));
    }
}
