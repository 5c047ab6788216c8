//! One interface over every kind of link. Nothing here blocks: `Ok(false)` means "not yet, try again".
//!
//! A message is received in one of two ways. [`Link::try_receive`] puts it into the caller's buffer.
//! [`Link::try_stage`] *stages* it: the caller reads it where it lies, as a reduction does, and then consumes it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::net::{RecvFlags, SendFlags};
use tokio::io::Interest;

use super::frame::{Header, LinkError};
use super::kind::LinkKind;
use super::shm::MemoryLink;
use super::sleep::{Sleep, Want};
use super::tcp::TcpLink;
use crate::system::readiness;
use crate::system::region::Region;
use crate::system::splice::Splicer;
use crate::system::waker::Waker;

/// An ordered, two-way stream of messages, which has room for at least one in each direction.
pub(crate) enum Link {
    Memory(Box<MemoryLink>),
    Tcp(Box<TcpLink>),
}

impl Link {
    pub(crate) fn kind(&self) -> LinkKind {
        match self {
            Self::Memory(link) if link.socket().is_none() => LinkKind::Process,
            Self::Memory(_) => LinkKind::Shm,
            Self::Tcp(link) if link.is_encrypted() => LinkKind::Tls,
            Self::Tcp(_) => LinkKind::Tcp,
        }
    }

    /// Sends a whole message, or nothing. Some of it may stay in this process until [`Self::try_flush`] succeeds.
    #[inline]
    pub(crate) fn try_send(&mut self, header: &Header, payload: &[u8]) -> Result<bool, LinkError> {
        match self {
            Self::Memory(link) => link.try_send(header, payload),
            Self::Tcp(link) => link.try_send(header, payload),
        }
    }

    /// Like [`Self::try_send`], but a peer on this host reads the payload where it lies, in `region`. So the payload
    /// must not change until the link is flushed, or else until after [`Self::recall`].
    #[inline]
    pub(crate) fn try_lend(
        &mut self,
        header: &Header,
        payload: &[u8],
        region: &Region,
    ) -> Result<bool, LinkError> {
        match self {
            Self::Memory(link) => link.try_lend(header, payload, region),
            Self::Tcp(link) => link.try_send(header, payload),
        }
    }

    /// Like [`Self::try_send`], but a plain socket gets the pages of a large payload, and no copy. So the payload must not
    /// change until the peer has received it, and the peer must learn that it has not. The link does nothing to ensure either.
    pub(crate) fn try_splice(
        &mut self,
        header: &Header,
        payload: &[u8],
        splicer: &mut Splicer,
    ) -> Result<bool, LinkError> {
        match self {
            Self::Memory(link) => link.try_send(header, payload),
            Self::Tcp(link) => link.try_splice(header, payload, splicer),
        }
    }

    /// Takes back what was lent or spliced, which may change from now on. That fails any call that still reads a loan.
    ///
    /// It returns true if the link must then be dropped, since only that keeps a socket from sending the pages that it holds.
    #[must_use]
    pub(crate) fn recall(&self) -> bool {
        match self {
            Self::Memory(link) => {
                if !link.is_flushed() {
                    link.revoke_loans();
                }
                false
            }
            Self::Tcp(link) => link.recall_splices(),
        }
    }

    /// Whether all that was sent had left this process, and all loans had been read, at the last try.
    #[inline]
    pub(crate) fn is_flushed(&self) -> bool {
        match self {
            Self::Memory(link) => link.is_flushed(),
            Self::Tcp(link) => link.is_flushed(),
        }
    }

    pub(crate) fn try_flush(&mut self) -> Result<bool, LinkError> {
        match self {
            Self::Memory(link) => link.try_flush(),
            Self::Tcp(link) => link.try_flush(),
        }
    }

    /// Moves the next message into `into`. A link through memory does that with `copy`. Until this succeeds, it must be
    /// repeated with the same arguments.
    #[inline]
    pub(crate) fn try_receive(
        &mut self,
        expected: &Header,
        into: &mut [u8],
        copy: impl FnOnce(&[u8], &mut [u8]),
    ) -> Result<bool, LinkError> {
        match self {
            Self::Memory(link) => {
                let staged = link.try_stage(expected)?;
                if staged {
                    copy(link.staged(), into);
                    link.consume()?;
                }
                Ok(staged)
            }
            Self::Tcp(link) => link.try_receive(expected, into),
        }
    }

    /// The header of the next message, once that has come. The caller must check it before it receives by it.
    #[inline]
    pub(crate) fn try_peek(&mut self) -> Result<Option<Header>, LinkError> {
        match self {
            Self::Memory(link) => link.try_peek(),
            Self::Tcp(link) => link.try_peek(),
        }
    }

    /// Makes the next message readable where it lies, through [`Self::staged`], until [`Self::consume`].
    #[inline]
    pub(crate) fn try_stage(&mut self, expected: &Header) -> Result<bool, LinkError> {
        match self {
            Self::Memory(link) => link.try_stage(expected),
            Self::Tcp(link) => link.try_stage(expected),
        }
    }

    /// The payload of the staged message.
    #[inline]
    pub(crate) fn staged(&self) -> &[u8] {
        match self {
            Self::Memory(link) => link.staged(),
            Self::Tcp(link) => link.staged(),
        }
    }

    /// Finishes with the staged message. Fails if it was a loan that has been revoked, so that what was read cannot be
    /// trusted.
    #[inline]
    pub(crate) fn consume(&mut self) -> Result<(), LinkError> {
        match self {
            Self::Memory(link) => link.consume()?,
            Self::Tcp(link) => link.consume(),
        }
        Ok(())
    }

    /// Arranges for the owner to be woken when it may get what it wants. `waker` is the owner's, and always the same.
    pub(crate) fn prepare_sleep(&self, want: Want, waker: &Arc<Waker>) -> Sleep<'_> {
        match self {
            Self::Memory(link) => link.prepare_sleep(want, waker),
            Self::Tcp(link) => link.prepare_sleep(want, waker),
        }
    }

    /// Must follow each [`Self::prepare_sleep`]. `socket_is_ready` says whether `poll` reported the link's socket.
    pub(crate) fn finish_sleep(&mut self, socket_is_ready: bool) {
        if let Self::Memory(link) = self {
            link.finish_sleep(socket_is_ready);
        }
    }

    /// Whether some of what was sent still needs this process, in case its connection breaks.
    pub(crate) fn is_delivering(&self) -> bool {
        matches!(self, Self::Tcp(link) if link.is_delivering())
    }

    /// Whether the other end has closed, and left nothing to read.
    pub(crate) fn is_spent(&mut self) -> bool {
        match self {
            Self::Memory(link) => link.is_spent(),
            Self::Tcp(link) => link.is_spent(),
        }
    }

    /// Whether a message, or the start of one, has arrived.
    pub(crate) fn has_message(&self) -> bool {
        match self {
            Self::Memory(link) => link.has_message(),
            Self::Tcp(link) => link.has_message(),
        }
    }

    /// The sockets of a link over TCP that are open so far.
    #[cfg(test)]
    pub(crate) fn sockets(&mut self) -> Vec<Arc<std::os::fd::OwnedFd>> {
        match self {
            Self::Memory(_) => Vec::new(),
            Self::Tcp(link) => link.sockets(),
        }
    }

    /// Does to a link over TCP what its node's sweep does.
    #[cfg(test)]
    pub(crate) fn count_stall(&self) {
        if let Self::Tcp(link) = self {
            link.first_lane().shared().count_stall();
        }
    }

    /// Drops the copy of what was sent, once the other end is known to have read it all.
    pub(super) fn clear_history(&self) {
        if let Self::Tcp(link) = self {
            link.clear_history();
        }
    }

    /// Sends the hello that gives a released link to another rank. It never has to wait, because nothing else is being
    /// sent then.
    pub(super) fn send_hello(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Memory(link) => {
                let socket = link.socket().ok_or(io::ErrorKind::NotConnected)?;
                let is_sent = rustix::net::send(socket, bytes, SendFlags::NOSIGNAL)? == bytes.len();
                if is_sent { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
            }
            // If the connection has just broken, the hello goes out on the next one. So the link must be used even then.
            Self::Tcp(link) => {
                link.first_lane().send(bytes, &[]).map(|()| link.first_lane().ensure_arrival())
            }
        }
    }

    /// Waits on tokio for a part of that hello.
    pub(super) async fn receive_hello(&self, into: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Memory(link) => {
                let socket = readiness::readable(link.socket().ok_or(io::ErrorKind::NotConnected)?)?;
                let receive = |socket: &BorrowedFd<'_>| {
                    Ok(rustix::net::recv(socket, &mut *into, RecvFlags::empty())?.0)
                };
                socket.async_io(Interest::READABLE, receive).await
            }
            Self::Tcp(link) => link.first_lane().receive_some(into).await,
        }
    }

    /// Waits on tokio until the other end has closed the link, whether or not input is left.
    pub(super) async fn until_closed(&self) -> io::Result<()> {
        match self {
            Self::Memory(link) => {
                readiness::until_closed(link.socket().ok_or(io::ErrorKind::NotConnected)?).await
            }
            Self::Tcp(link) => link.first_lane().until_closed().await,
        }
    }
}

impl From<MemoryLink> for Link {
    fn from(link: MemoryLink) -> Self {
        Self::Memory(Box::new(link))
    }
}

impl From<TcpLink> for Link {
    fn from(link: TcpLink) -> Self {
        Self::Tcp(Box::new(link))
    }
}
