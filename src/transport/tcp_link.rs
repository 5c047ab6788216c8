//! A link over TCP. A message is one system call on each side, and lands where it is needed.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytemuck::Zeroable;
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags};

use super::frame::{Header, LinkError, SEGMENT_BYTES_MAX};
use crate::tensor::Storage;

const HEADER_BYTES: usize = size_of::<Header>();

pub(crate) struct TcpLink {
    socket: OwnedFd,
    incoming: Incoming,
    /// Holds a payload that is folded, not stored.
    stage: Option<Storage>,
    /// What the socket did not take of the last message. With this, a link always has room for one.
    unsent: Vec<u8>,
    unsent_start: usize,
}

struct Incoming {
    header: Header,
    /// Bytes of the header and the payload so far.
    received: usize,
}

fn nothing_if_blocked(result: Result<usize, Errno>) -> Result<usize, LinkError> {
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        other => Ok(other.map_err(io::Error::from)?),
    }
}

fn is_within_host(socket: &OwnedFd) -> bool {
    let ip = |address| SocketAddr::try_from(address).ok().map(|address| address.ip());
    let local = rustix::net::getsockname(socket).ok().and_then(ip);
    local.is_some() && local == rustix::net::getpeername(socket).ok().flatten().and_then(ip)
}

impl Incoming {
    /// Reads on towards the end of one message, and never past it.
    fn try_complete(
        &mut self,
        socket: &OwnedFd,
        expected: &Header,
        payload: &mut [u8],
    ) -> Result<bool, LinkError> {
        let total = HEADER_BYTES + payload.len();
        if self.received < total {
            let mut parts =
                [IoSliceMut::new(bytemuck::bytes_of_mut(&mut self.header)), IoSliceMut::new(payload)];
            let mut parts = &mut parts[..];
            IoSliceMut::advance_slices(&mut parts, self.received);
            let result =
                rustix::net::recvmsg(socket, parts, &mut RecvAncillaryBuffer::default(), RecvFlags::empty());
            match result.map(|message| message.bytes) {
                Ok(0) => return Err(LinkError::Closed),
                result => self.received += nothing_if_blocked(result)?,
            }
            if self.received >= HEADER_BYTES {
                expected.expect(self.header)?;
            }
        }
        Ok(self.received == total)
    }
}

impl TcpLink {
    /// Takes a non-blocking socket.
    pub(super) fn new(socket: OwnedFd) -> io::Result<Self> {
        rustix::net::sockopt::set_tcp_nodelay(&socket, true)?;
        // Within a host pacing only costs time. Between hosts, BBR leaves a sixth of a link idle under a
        // collective's bursts. Any process may ask for Reno, which does not pace.
        let is_bbr = rustix::net::sockopt::tcp_congestion(&socket).is_ok_and(|name| name.starts_with("bbr"));
        if is_bbr || is_within_host(&socket) {
            let _ = rustix::net::sockopt::set_tcp_congestion(&socket, "reno");
        }
        let incoming = Incoming { header: Header::zeroed(), received: 0 };
        Ok(Self { socket, incoming, stage: None, unsent: Vec::new(), unsent_start: 0 })
    }

    pub(super) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub(super) fn try_send(&mut self, header: &Header, payload: &[u8]) -> Result<bool, LinkError> {
        if !self.try_flush()? {
            return Ok(false);
        }
        let mut parts = [IoSlice::new(bytemuck::bytes_of(header)), IoSlice::new(payload)];
        let result = rustix::net::sendmsg(
            &self.socket,
            &parts,
            &mut SendAncillaryBuffer::default(),
            SendFlags::NOSIGNAL,
        );
        let mut parts = &mut parts[..];
        IoSlice::advance_slices(&mut parts, nothing_if_blocked(result)?);
        parts.iter().for_each(|part| self.unsent.extend_from_slice(part));
        Ok(true)
    }

    #[inline]
    pub(super) fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    pub(super) fn try_flush(&mut self) -> Result<bool, LinkError> {
        if !self.is_flushed() {
            let result =
                rustix::net::send(&self.socket, &self.unsent[self.unsent_start..], SendFlags::NOSIGNAL);
            self.unsent_start += nothing_if_blocked(result)?;
            if self.unsent_start == self.unsent.len() {
                self.unsent.clear();
                self.unsent_start = 0;
            }
        }
        Ok(self.is_flushed())
    }

    pub(super) fn try_receive(&mut self, expected: &Header, into: &mut [u8]) -> Result<bool, LinkError> {
        let complete = self.incoming.try_complete(&self.socket, expected, into)?;
        if complete {
            self.consume();
        }
        Ok(complete)
    }

    pub(super) fn try_stage(&mut self, expected: &Header) -> Result<bool, LinkError> {
        let len = expected.payload_len();
        let stage = match &mut self.stage {
            Some(stage) if stage.len() >= len => stage,
            other => {
                let room = len.next_power_of_two().min(SEGMENT_BYTES_MAX);
                other.insert(Storage::new(room).map_err(io::Error::other)?)
            }
        };
        self.incoming.try_complete(&self.socket, expected, &mut stage[..len])
    }

    pub(super) fn staged(&self) -> &[u8] {
        &self.stage.as_ref().expect("a message is staged")[..self.incoming.header.payload_len()]
    }

    pub(super) fn consume(&mut self) {
        self.incoming.received = 0;
    }

    pub(super) fn has_message(&self) -> bool {
        matches!(rustix::net::recv(&self.socket, &mut [0], RecvFlags::PEEK), Ok((1.., _)))
    }

    pub(super) fn is_spent(&self) -> bool {
        !matches!(
            rustix::net::recv(&self.socket, &mut [0], RecvFlags::PEEK),
            Ok((1.., _)) | Err(Errno::AGAIN)
        )
    }
}
