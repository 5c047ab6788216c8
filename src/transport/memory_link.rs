//! A link through a pair of rings, within a process or between two on one host.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use super::frame::{Header, LinkError};
use super::link::{Sleep, Want};
use super::ring::{self, Reader, Writer};
use crate::system::waker::Waker;

/// The byte that wakes the other end. No handshake starts with it.
pub(super) const DOORBELL: u8 = 0;

/// How the other end is woken.
enum Bell {
    /// The socket that carried the handshake. It also closes when the other process dies.
    Socket(OwnedFd),
    /// The wakers of both ends' owners, so that a link within a process takes no descriptor.
    Local { wakers: Arc<[OnceLock<Arc<Waker>>; 2]>, side: usize },
}

pub(crate) struct MemoryLink {
    writer: Writer,
    reader: Reader,
    bell: Bell,
    hung_up: bool,
}

impl MemoryLink {
    pub(super) fn local_pair() -> io::Result<[Self; 2]> {
        let wakers = Arc::new([OnceLock::new(), OnceLock::new()]);
        let [first, second] = ring::local_pair()?;
        let end = |rings, side| Self::new(rings, Bell::Local { wakers: Arc::clone(&wakers), side });
        Ok([end(first, 0), end(second, 1)])
    }

    pub(super) fn between_processes(rings: (Writer, Reader), socket: OwnedFd) -> Self {
        Self::new(rings, Bell::Socket(socket))
    }

    fn new((writer, reader): (Writer, Reader), bell: Bell) -> Self {
        Self { writer, reader, bell, hung_up: false }
    }

    pub(super) fn socket(&self) -> Option<BorrowedFd<'_>> {
        match &self.bell {
            Bell::Socket(socket) => Some(socket.as_fd()),
            Bell::Local { .. } => None,
        }
    }

    #[cold]
    fn wake_peer(&self) {
        match &self.bell {
            // A full socket already holds a doorbell, and a closed one shows up at the next wait.
            Bell::Socket(socket) => drop(rustix::net::send(socket, &[DOORBELL], SendFlags::NOSIGNAL)),
            Bell::Local { wakers, side } => wakers[1 - side].get().into_iter().for_each(|waker| waker.wake()),
        }
    }

    #[inline]
    fn is_closed(&self) -> bool {
        self.hung_up || self.reader.is_closed()
    }

    #[inline]
    pub(super) fn try_send(&mut self, header: &Header, payload: &[u8]) -> Result<bool, LinkError> {
        match self.writer.try_write(header, payload) {
            Some(true) => self.wake_peer(),
            Some(false) => {}
            None if self.is_closed() => return Err(LinkError::Closed),
            None => return Ok(false),
        }
        Ok(true)
    }

    #[inline]
    pub(super) fn try_stage(&mut self, expected: &Header) -> Result<bool, LinkError> {
        // In this order, a message that was sent just before closing is not missed.
        let closed = self.is_closed();
        match self.reader.try_stage(expected)? {
            false if closed => Err(LinkError::Closed),
            staged => Ok(staged),
        }
    }

    #[inline]
    pub(super) fn staged(&self) -> &[u8] {
        self.reader.staged()
    }

    #[inline]
    pub(super) fn consume(&mut self) {
        if self.reader.consume() {
            self.wake_peer();
        }
    }

    pub(super) fn prepare_sleep(&self, want: Want, waker: &Arc<Waker>) -> Sleep<'_> {
        if let Bell::Local { wakers, side } = &self.bell {
            wakers[*side].get_or_init(|| Arc::clone(waker));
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
        };
        match self.socket() {
            _ if ready || self.is_closed() => Sleep::Ready,
            Some(socket) => Sleep::OnSocket(socket, PollFlags::IN),
            None => Sleep::OnWaker,
        }
    }

    pub(super) fn finish_sleep(&mut self, socket_is_ready: bool) {
        self.reader.set_sleeping(false);
        self.writer.set_sleeping(false);
        if socket_is_ready && let Bell::Socket(socket) = &self.bell {
            match rustix::net::recv(socket, &mut [0; 64], RecvFlags::empty()) {
                Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
                _ => self.hung_up = true,
            }
        }
    }

    pub(super) fn is_spent(&mut self) -> bool {
        self.finish_sleep(true);
        self.is_closed() && !self.reader.has_message()
    }
}

impl Drop for MemoryLink {
    fn drop(&mut self) {
        self.writer.close();
        if let Bell::Local { .. } = self.bell {
            self.wake_peer();
        }
    }
}
