//! The first bytes on a connection, which say whom it is for and prove that the sender belongs.

use std::io;
use std::os::fd::BorrowedFd;

use bytemuck::{Pod, Zeroable};
use rustix::net::{RecvFlags, SendFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::memory_link::DOORBELL;
use crate::system::id::Id;

const MAGIC: [u8; 8] = *b"crossrep";
/// Covers the handshake, the frames, the ring's layout, and the schedules and tunings that ranks must share.
const VERSION: u64 = 1;

/// A rank of one epoch of one group or run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Address {
    pub secret: Id,
    pub epoch: u64,
    pub rank: u64,
}

/// Its size and its first two fields never change, so that any two releases can tell that they differ.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Hello {
    magic: [u8; 8],
    version: u64,
    /// Guards against another process having taken over the port.
    pub node: Id,
    pub to: Address,
    pub from: u64,
    pub channel: u64,
}

impl Hello {
    /// The channel of a connection that carries heartbeats, not tensors.
    pub(super) const WATCH: u64 = u64::MAX;
    /// The channel of a connection that only asks whether the tenant in `from` is there.
    pub(super) const KNOCK: u64 = u64::MAX - 1;

    pub(super) fn new(node: Id, to: Address, from: usize, channel: u64) -> Self {
        Self { magic: MAGIC, version: VERSION, node, to, from: from as u64, channel }
    }

    pub(super) fn check(&self, node: Id) -> Result<(), Reply> {
        match self {
            _ if self.version != VERSION => Err(Reply::OtherVersion),
            _ if self.node != node => Err(Reply::OtherNode),
            _ => Ok(()),
        }
    }

    /// Never blocks, because it is the only thing in the socket's buffer.
    pub(super) fn send(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        let sent = rustix::net::send(socket, bytemuck::bytes_of(self), SendFlags::NOSIGNAL)?;
        if sent == size_of::<Self>() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
    }

    /// Skips doorbells left from the link's last use, and reads nothing past the end.
    pub(super) async fn receive(socket: &AsyncFd<BorrowedFd<'_>>) -> io::Result<Self> {
        let mut bytes = [0; size_of::<Self>()];
        let mut filled = 0;
        while filled < bytes.len() {
            let read = |socket: &BorrowedFd<'_>| {
                Ok(rustix::net::recv(socket, &mut bytes[filled..], RecvFlags::empty())?.0)
            };
            match socket.async_io(Interest::READABLE, read).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => filled += count,
            }
            let doorbells = bytes[..filled].iter().take_while(|&&byte| byte == DOORBELL).count();
            bytes.copy_within(doorbells..filled, 0);
            filled -= doorbells;
            if !MAGIC.starts_with(&bytes[..filled.min(MAGIC.len())]) {
                return Err(io::Error::other("not a crossrep handshake"));
            }
        }
        Ok(bytemuck::pod_read_unaligned(&bytes))
    }
}

/// The one byte that answers a [`Hello`] on a new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Reply {
    #[error("it accepted the link")]
    Welcome = 1,
    #[error("it runs another version of the data protocol than {VERSION}")]
    OtherVersion = 2,
    #[error("another process now has its port")]
    OtherNode = 3,
    /// The rank may yet start, so the dialer tries again.
    #[error("it does not know this group")]
    Unknown = 4,
    #[error("it has too many links from this rank that it has not read from")]
    Full = 5,
}

impl Reply {
    pub(super) fn from_byte(byte: u8) -> io::Result<Self> {
        let all = [Self::Welcome, Self::OtherVersion, Self::OtherNode, Self::Unknown, Self::Full];
        all.into_iter()
            .find(|&reply| reply as u8 == byte)
            .ok_or_else(|| io::Error::other("it is not a crossrep peer"))
    }

    pub(super) fn send(self, socket: BorrowedFd<'_>) -> io::Result<()> {
        Ok(rustix::net::send(socket, &[self as u8], SendFlags::NOSIGNAL).map(drop)?)
    }
}
