//! The first bytes on a connection to a data port. The dialer sends a [`Hello`], which says whom the connection is for
//! and proves that the sender belongs, and the acceptor answers with one byte. The hello of a new link over TCP is
//! followed by the link's id.

use std::io;

use bytemuck::{Pod, Zeroable};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::shm::DOORBELL;
use super::tcp::dock::LinkId;
use super::tcp::lane::LaneName;
use crate::system::id::id_type;
use crate::wire::endpoint::NodeId;
use crate::wire::version::LINK_VERSION;

const MAGIC: [u8; 8] = *b"crossrep";

id_type! {
    /// Proves that a link is from a member of a group or a run. Only the members know it.
    pub(crate) struct GroupSecret;
}

/// The name of a node's Unix socket. It is an abstract one, which needs no file and vanishes with the process.
pub(super) fn socket_path(node: NodeId) -> String {
    format!("\0crossrep-{node}")
}

/// Names a rank of one epoch of one group or run, among all the ranks that a node serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RankAddress {
    pub secret: GroupSecret,
    pub epoch: u64,
    pub rank: u64,
}

/// What a dialer sends first. Its size and its first two fields never change, so that any two releases can tell that
/// they differ.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Hello {
    magic: [u8; 8],
    /// The sender's link version.
    pub version: u64,
    /// The node that the sender means to reach. It guards against another process having taken over the port.
    pub node: NodeId,
    pub to: RankAddress,
    /// The sender's rank. In a probe, the hosted rank that is asked about. For a lane, its number.
    pub from: u64,
    /// The channel that the link is for, or one of the constants below.
    pub channel: u64,
}

impl Hello {
    /// The channel of a connection between two monitors, which carries heartbeats and no tensors.
    pub(super) const MONITOR: u64 = u64::MAX;
    /// The channel of a connection that only asks whether a member is still there. It needs no secret.
    pub(super) const PROBE: u64 = u64::MAX - 1;
    /// The channel of a further connection for a link over TCP. The link's id takes the place of the secret.
    pub(super) const LANE: u64 = u64::MAX - 2;
    /// The channel of a connection that carries a speed test. It is for the node, and names no rank.
    pub(super) const SPEED_TEST: u64 = u64::MAX - 3;
    /// The channel of a connection that asks about a lane, and may then take the place of the lane's present one.
    pub(super) const REPAIR: u64 = u64::MAX - 4;

    /// `lane` is the name that the receiver has for it.
    pub(super) fn for_repair(node: NodeId, lane: LaneName) -> Self {
        let to = RankAddress { secret: GroupSecret(lane.link.into()), epoch: 0, rank: lane.is_opener.into() };
        Self::new(node, to, lane.number, Self::REPAIR)
    }

    /// The lane that a hello of [`Self::REPAIR`] or [`Self::LANE`] is about.
    pub(super) fn lane(&self) -> LaneName {
        LaneName { link: self.to.secret.0.into(), number: self.from as usize, is_opener: self.to.rank != 0 }
    }

    pub(super) fn for_lane(node: NodeId, link: LinkId, number: usize) -> Self {
        Self::new(
            node,
            RankAddress { secret: GroupSecret(link.into()), epoch: 0, rank: 0 },
            number,
            Self::LANE,
        )
    }

    pub(super) fn new(node: NodeId, to: RankAddress, from: usize, channel: u64) -> Self {
        Self { magic: MAGIC, version: LINK_VERSION.into(), node, to, from: from as u64, channel }
    }

    /// Returns the refusal if the hello is not for this link version and this node.
    pub(super) fn check(&self, node: NodeId) -> Result<(), HandshakeReply> {
        if self.version != u64::from(LINK_VERSION) {
            return Err(HandshakeReply::OtherVersion);
        }
        if self.node != node {
            return Err(HandshakeReply::OtherNode);
        }
        Ok(())
    }

    /// Sends the hello and `rest` in one write, which under TLS is one record.
    pub(super) async fn send(&self, stream: &mut (impl AsyncWrite + Unpin), rest: &[u8]) -> io::Result<()> {
        stream.write_all(&[bytemuck::bytes_of(self), rest].concat()).await?;
        stream.flush().await
    }

    pub(super) async fn receive(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut partial = PartialHello::new();
        loop {
            let count = stream.read(partial.room()).await?;
            if let Some(hello) = partial.advance(count)? {
                return Ok(hello);
            }
        }
    }
}

/// A hello that is being read. It skips doorbells that are left from the link's last use, and never reads past the
/// hello's end, where the first message starts.
pub(super) struct PartialHello {
    bytes: [u8; size_of::<Hello>()],
    filled: usize,
}

impl PartialHello {
    pub(super) fn new() -> Self {
        Self { bytes: [0; size_of::<Hello>()], filled: 0 }
    }

    /// Where to read the next bytes into.
    pub(super) fn room(&mut self) -> &mut [u8] {
        &mut self.bytes[self.filled..]
    }

    /// Records that `count` bytes were read into [`Self::room`]. Returns the hello once it is whole.
    pub(super) fn advance(&mut self, count: usize) -> io::Result<Option<Hello>> {
        if count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let end = self.filled + count;
        let doorbells = self.bytes[..end].iter().take_while(|&&byte| byte == DOORBELL).count();
        self.bytes.copy_within(doorbells..end, 0);
        self.filled = end - doorbells;
        if !MAGIC.starts_with(&self.bytes[..self.filled.min(MAGIC.len())]) {
            return Err(io::Error::other("not a crossrep handshake"));
        }
        Ok(self.room().is_empty().then(|| bytemuck::pod_read_unaligned(&self.bytes)))
    }
}

/// The one byte that answers a [`Hello`] on a new connection. In the messages, "it" is the peer that replied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum HandshakeReply {
    #[error("it accepted the link")]
    Welcome = 1,
    #[error("it has another link version than {LINK_VERSION}")]
    OtherVersion = 2,
    #[error("another process now has its port")]
    OtherNode = 3,
    /// The rank may yet start, so the dialer tries again.
    #[error("it does not know this group")]
    Unknown = 4,
    #[error("it has too many links from this rank that it has not read from")]
    Full = 5,
    #[error("it takes only TLS, for which this process has no settings")]
    NeedsTls = 6,
    #[error("it runs as another user of this machine; use TLS, or set CROSSREP_INSECURE=true for both")]
    OtherUser = 7,
    #[error("it cannot tell which user this process runs as; it may have too many open files")]
    UnknownUser = 8,
}

impl HandshakeReply {
    pub(super) fn from_byte(byte: u8) -> io::Result<Self> {
        let all = [
            Self::Welcome,
            Self::OtherVersion,
            Self::OtherNode,
            Self::Unknown,
            Self::Full,
            Self::NeedsTls,
            Self::OtherUser,
            Self::UnknownUser,
        ];
        all.into_iter()
            .find(|&reply| reply as u8 == byte)
            .ok_or_else(|| io::Error::other("it is not a crossrep peer"))
    }

    /// The error for a dialer that has got this refusal.
    pub(super) fn into_error(self) -> io::Error {
        let has_exited = matches!(self, Self::OtherNode | Self::OtherVersion);
        io::Error::new(if has_exited { io::ErrorKind::ConnectionRefused } else { io::ErrorKind::Other }, self)
    }

    pub(super) async fn send(self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        stream.write_u8(self as u8).await?;
        stream.flush().await
    }
}
