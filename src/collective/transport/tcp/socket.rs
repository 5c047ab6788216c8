//! A TCP socket that never blocks, with or without TLS.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::set_tcp_cork;
use rustix::net::{RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags};
use tokio::io::Interest;

use crate::security::{RecordReader, Stream, TlsHalves};
use crate::system::peer_user::is_own_user;
use crate::system::splice::Splicer;
use crate::system::{congestion, readiness, tcp};

/// How much is encrypted and sent at a time, so that the peer can start to decrypt a message before all of it is sent.
/// As records, that fits in one of the 64 KiB packets that Linux works in, and four take a whole segment with its header.
const ENCRYPT_BYTES_MAX: usize = (63 << 10) + 544;
/// A plain message of up to this size passes through one buffer. Copying it takes less time than the kernel needs to
/// read a list of its parts.
const JOINED_BYTES_MAX: usize = 2 << 10;

/// A connected socket whose sends always succeed at once, and whose receives never wait.
pub(crate) struct Socket {
    /// A thread that sleeps on the socket shares it, since the socket may be dropped meanwhile.
    pub(super) descriptor: Arc<OwnedFd>,
    layer: Layer,
    /// Whether this process's user owns the other end. The kernel is asked before the first splice.
    is_peer_own_user: Option<bool>,
    has_spliced: bool,
}

/// What lies between a socket's user and the kernel. Each kind keeps what the kernel has no room for.
enum Layer {
    Plain {
        /// What the kernel has not taken yet, from `unsent_start` on.
        unsent: Vec<u8>,
        unsent_start: usize,
    },
    Tls {
        sender: Box<rustls::Connection>,
        /// The mutex is only there so that a receive can take `&self`.
        receiver: Box<Mutex<RecordReader>>,
    },
}

/// Writes to a socket without raising SIGPIPE. If the socket has no room, a write returns 0.
struct SocketWriter<'a>(&'a OwnedFd);

impl Write for SocketWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        zero_if_blocked(rustix::net::send(self.0, bytes, SendFlags::NOSIGNAL))
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let no_control = &mut SendAncillaryBuffer::default();
        zero_if_blocked(rustix::net::sendmsg(self.0, parts, no_control, SendFlags::NOSIGNAL))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The count of a read or a write, which is 0 if it would have blocked.
#[inline]
pub(super) fn zero_if_blocked(count: Result<usize, impl Into<io::Error>>) -> io::Result<usize> {
    match count.map_err(Into::into) {
        Err(error) if would_block(&error) => Ok(0),
        other => other,
    }
}

/// Whether an error only means that nothing could be read or written just now.
pub(crate) fn would_block(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

impl Socket {
    /// Takes over a connection just after its hello has been sent or read. See [`Stream::into_parts`].
    pub(crate) fn new(stream: Stream) -> io::Result<Self> {
        let (stream, tls) = stream.into_parts()?;
        congestion::choose(&stream);
        tcp::keep_alive(&stream);
        let descriptor: OwnedFd = stream.into_std()?.into();
        let Some(TlsHalves { mut sender, receiver }) = tls else { return Ok(Self::plain(descriptor)) };
        sender.set_buffer_limit(None);
        Ok(Self {
            descriptor: descriptor.into(),
            layer: Layer::Tls { sender: Box::new(sender), receiver: Box::new(receiver.into()) },
            is_peer_own_user: None,
            has_spliced: false,
        })
    }

    pub(crate) fn plain(descriptor: OwnedFd) -> Self {
        Self {
            descriptor: descriptor.into(),
            layer: Layer::Plain { unsent: Vec::new(), unsent_start: 0 },
            is_peer_own_user: None,
            has_spliced: false,
        }
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        matches!(self.layer, Layer::Tls { .. })
    }

    /// Sends `head` and then `body`. What the kernel has no room for is kept until [`Self::try_flush`].
    pub(crate) fn send(&mut self, head: &[u8], body: &[u8]) -> io::Result<()> {
        let mut writer = SocketWriter(&self.descriptor);
        match &mut self.layer {
            Layer::Plain { unsent, .. } if head.len() + body.len() <= JOINED_BYTES_MAX => {
                unsent.extend_from_slice(head);
                unsent.extend_from_slice(body);
                self.try_flush()?;
            }
            Layer::Plain { unsent, .. } => {
                let parts = [IoSlice::new(head), IoSlice::new(body)];
                let sent = if unsent.is_empty() { writer.write_vectored(&parts)? } else { 0 };
                unsent.extend_from_slice(head.get(sent..).unwrap_or_default());
                unsent.extend_from_slice(&body[sent.saturating_sub(head.len())..]);
            }
            Layer::Tls { sender, .. } => {
                let (first, rest) = body.split_at(body.len().min(ENCRYPT_BYTES_MAX - head.len()));
                let later = rest.chunks(ENCRYPT_BYTES_MAX).map(|piece| [&[], piece]);
                for [head, piece] in std::iter::once([head, first]).chain(later) {
                    let taken = sender.writer().write_vectored(&[IoSlice::new(head), IoSlice::new(piece)])?;
                    if taken < head.len() + piece.len() {
                        return Err(io::ErrorKind::WriteZero.into());
                    }
                    sender.write_tls(&mut writer)?;
                }
            }
        }
        Ok(())
    }

    /// Like [`Self::send`], but the kernel gets the pages of `body` and no copy, as far as it takes them at once. A peer that
    /// is not trusted with pages gets a copy.
    pub(super) fn splice(&mut self, head: &[u8], body: &[u8], splicer: &mut Splicer) -> io::Result<()> {
        let is_trusted = splicer.trusts_peers
            || *self.is_peer_own_user.get_or_insert_with(|| is_own_user(self.descriptor.as_fd()));
        if self.is_encrypted() || !is_trusted {
            return self.send(head, body);
        }
        // A corked socket that paces stalls for milliseconds. A link that is fast enough to splice has no loss for BBR to overcome.
        if !std::mem::replace(&mut self.has_spliced, true) {
            congestion::stop_pacing(&self.descriptor);
        }
        // The pages reach the socket a few at a time. Without a cork, each few would leave in a packet that is half empty.
        let _ = set_tcp_cork(&self.descriptor, true);
        self.send(head, &[])?;
        let spliced = if self.is_flushed() { splicer.send(self.as_fd(), body)? } else { 0 };
        self.send(&[], &body[spliced..])?;
        let _ = set_tcp_cork(&self.descriptor, false);
        Ok(())
    }

    #[inline]
    pub(crate) fn is_flushed(&self) -> bool {
        match &self.layer {
            Layer::Plain { unsent, .. } => unsent.is_empty(),
            Layer::Tls { sender, .. } => !sender.wants_write(),
        }
    }

    /// Sends as much of the rest as the kernel has room for, and returns whether that was all.
    #[inline]
    pub(crate) fn try_flush(&mut self) -> io::Result<bool> {
        if self.is_flushed() {
            return Ok(true);
        }
        let mut writer = SocketWriter(&self.descriptor);
        match &mut self.layer {
            Layer::Plain { unsent, unsent_start } => {
                *unsent_start += writer.write(&unsent[*unsent_start..])?;
                // More may be appended meanwhile, so the buffer would otherwise grow for as long as it is never empty.
                if *unsent_start >= unsent.len() / 2 {
                    unsent.drain(..std::mem::take(unsent_start));
                }
            }
            Layer::Tls { sender, .. } => drop(sender.write_tls(&mut writer)?),
        }
        Ok(self.is_flushed())
    }

    /// Fails with `WouldBlock` if nothing has come, and returns 0 if nothing more will. It may overwrite all of `parts`.
    pub(crate) fn receive(&self, mut parts: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let Layer::Tls { receiver, .. } = &self.layer else { return self.receive_plain(parts) };
        let mut receiver = receiver.lock();
        let mut received = 0;
        while let Some(part) = parts.iter_mut().find(|part| !part.is_empty()) {
            let count = match receiver.read(part, |room| self.receive_raw(room)) {
                Ok(count @ 1..) => count,
                // An end or a failure shows again at the next call.
                _ if received > 0 => break,
                outcome => return outcome,
            };
            IoSliceMut::advance_slices(&mut parts, count);
            received += count;
        }
        Ok(received)
    }

    fn receive_plain(&self, parts: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let len = parts.iter().map(|part| part.len()).sum();
        if let Some(joined) = [MaybeUninit::uninit(); JOINED_BYTES_MAX].get_mut(..len) {
            let ((received, _), _) = rustix::net::recv(&self.descriptor, joined, RecvFlags::empty())?;
            return (&*received).read_vectored(parts);
        }
        let no_control = &mut RecvAncillaryBuffer::default();
        Ok(rustix::net::recvmsg(&self.descriptor, parts, no_control, RecvFlags::empty())?.bytes)
    }

    /// Receives the bytes as they came, encrypted or not.
    fn receive_raw(&self, into: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::net::recv(&self.descriptor, into, RecvFlags::empty())?.0)
    }

    /// Waits on tokio until `into` is full.
    pub(crate) async fn receive_all(&self, mut into: &mut [u8]) -> io::Result<()> {
        let socket = readiness::readable(self.as_fd())?;
        while !into.is_empty() {
            let mut receive = || self.receive(&mut [IoSliceMut::new(into)]);
            let count = if self.holds_input() {
                receive()?
            } else {
                socket.async_io(Interest::READABLE, |_| receive()).await?
            };
            if count == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            into = &mut into[count..];
        }
        Ok(())
    }

    /// Whether [`Self::receive`] would return more than 0. It fails where that would.
    pub(crate) fn peek(&self) -> io::Result<bool> {
        match &self.layer {
            Layer::Plain { .. } => Ok(rustix::net::recv(&self.descriptor, &mut [0], RecvFlags::PEEK)?.0 > 0),
            Layer::Tls { receiver, .. } => {
                Ok(!receiver.lock().peek(|room| self.receive_raw(room))?.is_empty())
            }
        }
    }

    /// Whether a receive would do anything. Unlike [`Self::peek`] it takes nothing from the kernel, so it may be asked while
    /// another thread sleeps on the socket.
    pub(super) fn is_readable(&self) -> bool {
        self.holds_input() || self.is_ready(PollFlags::IN)
    }

    /// Whether the kernel may still hold pages that were spliced, and has yet to send them or may send them again.
    pub(super) fn holds_pages(&self) -> bool {
        self.has_spliced && tcp::Statistics::of(self).held_bytes > 0
    }

    /// Whether the kernel has room for a good deal more, or the connection has failed.
    pub(super) fn is_writable(&self) -> bool {
        self.is_ready(PollFlags::OUT)
    }

    fn is_ready(&self, events: PollFlags) -> bool {
        poll(&mut [PollFd::new(&self.descriptor, events)], Some(&Timespec::default())) == Ok(1)
    }

    /// Whether there is input that has left the kernel, so that `poll` would not show it.
    pub(crate) fn holds_input(&self) -> bool {
        matches!(&self.layer, Layer::Tls { receiver, .. } if receiver.lock().holds_input())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_a_trusted_peer_sees_what_is_written_to_the_pages_after_a_send() {
        for (is_own_user, trusts_peers) in [(true, false), (false, false), (false, true)] {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let mut socket =
                Socket::plain(TcpStream::connect(listener.local_addr().unwrap()).unwrap().into());
            // The other end belongs to no user until it is accepted.
            let accepted = is_own_user.then(|| listener.accept().unwrap().0);
            let mut pages = vec![1; 8 << 10];
            socket.splice(&[], &pages, &mut Splicer::new(trusts_peers)).unwrap();
            pages.fill(2);
            let mut seen = vec![0; std::hint::black_box(&pages).len()];
            accepted.unwrap_or_else(|| listener.accept().unwrap().0).read_exact(&mut seen).unwrap();
            assert_eq!(seen.contains(&2), is_own_user || trusts_peers);
        }
    }
}
