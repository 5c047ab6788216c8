//! The header in front of every message on a link, and the ways in which a link fails.

use std::io;

use bytemuck::{Pod, Zeroable};

use super::tcp::lane::LaneEnd;

/// The largest payload that every link has room for. A link over TCP takes longer ones too.
pub(crate) const SEGMENT_BYTES_MAX: usize = 256 << 10;

/// Identifies a message. In a collective, the receiver knows beforehand which header it expects, and takes a message only if
/// all of it matches. So nothing that a peer sends is used as a length. Tagged messages peek at it, and check it themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    /// The number of the call.
    pub sequence: u64,
    /// A hash of what all ranks must agree on.
    pub fingerprint: u64,
    /// The size of the whole span of a tensor, of which this message carries one segment.
    pub span_bytes: u64,
    pub payload_bytes: u64,
}

impl Header {
    /// The last message from the end that accepted a link: the other end may now rebind it.
    pub(crate) const RELEASE: Self =
        Self { sequence: u64::MAX, fingerprint: 0, span_bytes: 0, payload_bytes: 0 };

    #[inline]
    pub(super) fn payload_len(&self) -> usize {
        self.payload_bytes as usize
    }

    /// Fails unless `found` is this header.
    #[inline]
    pub(super) fn expect(&self, found: Self) -> Result<(), LinkError> {
        if found == *self {
            Ok(())
        } else if found == Self::RELEASE {
            Err(LinkError::Closed)
        } else {
            Err(LinkError::Unexpected { expected: *self, found })
        }
    }
}

/// Why a link cannot be used any more. In the messages, "it" is the peer.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LinkError {
    #[error("it closed the link")]
    Closed,
    /// Like `Closed`, but not all that it sent may have come. Even a sender of messages may not close its link so.
    #[error("it closed the link")]
    Abandoned,
    /// The network has broken the link, and the peer may well be alive.
    #[error("{0}")]
    Cut(String),
    #[error("it sent a message of another call")]
    Unexpected { expected: Header, found: Header },
    #[error("{0}")]
    Io(io::Error),
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.downcast() {
            Ok(LaneEnd::Closed) => Self::Closed,
            Ok(LaneEnd::Abandoned) => Self::Abandoned,
            Ok(LaneEnd::Cut(cause)) => Self::Cut(cause),
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) => {
                Self::Closed
            }
            Err(error) => Self::Io(error),
        }
    }
}
