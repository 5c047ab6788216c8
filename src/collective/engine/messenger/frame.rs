//! The frames in which tagged messages travel. Each fits in a link's header.
//!
//! The messages from one rank to another are numbered from 0, in the order of their `Whole` and `Offer` frames.

use crate::collective::transport::{Header, SEGMENT_BYTES_MAX};
use crate::tensor::ElementType;

/// The largest message that may be sent before its receiver has asked for it.
pub(super) const WHOLE_BYTES_MAX: usize = SEGMENT_BYTES_MAX;
/// The most that a receiver holds of one sender's unread messages. Any further ones are only offered.
pub(super) const UNREAD_BYTES_MAX: u64 = 1 << 20;
/// The most of one sender's messages that a receiver knows of and has not read. Any further ones wait at the sender.
pub(super) const UNREAD_MESSAGES_MAX: u64 = 1 << 16;

/// The bits of a header's fingerprint below the digest of the shape: the kind of frame, and the element type.
const DIGEST_SHIFT: u32 = 16;

/// What the two ends of a message must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub tag: u64,
    pub element_type: ElementType,
    /// 0 for a vector.
    pub shape_digest: u64,
    pub bytes: usize,
}

impl Envelope {
    /// It keeps only as much of the digest as a frame has room for.
    pub(crate) fn new(tag: u64, element_type: ElementType, shape_digest: u64, bytes: usize) -> Self {
        Self { tag, element_type, shape_digest: shape_digest >> DIGEST_SHIFT, bytes }
    }
}

/// How many of a sender's messages, and how many bytes of its `Whole` frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Tally {
    pub messages: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// A message, with all its values as the payload.
    Whole(Envelope),
    /// A message whose values stay with the sender until it is accepted.
    Offer(Envelope),
    /// The receiver has room for the offered message with this number.
    Accept { number: u64 },
    /// The next `len` bytes of an accepted message, which has `bytes` in all.
    Data { number: u64, bytes: usize, len: usize, is_spliced: bool },
    /// The receiver has all of the spliced message with this number.
    Receipt { number: u64 },
    /// The sender has kept the spliced message with this number unchanged until its receipt, so it can be trusted.
    Confirm { number: u64 },
    /// What the receiver has read so far.
    Credit(Tally),
}

impl Frame {
    pub(super) fn header(self) -> Header {
        let described = |kind: u64, Envelope { tag, element_type, shape_digest, bytes }, len| {
            (tag, kind | (element_type as u64) << 8 | shape_digest << DIGEST_SHIFT, bytes as u64, len)
        };
        let (sequence, fingerprint, span_bytes, len) = match self {
            Self::Whole(envelope) => described(1, envelope, envelope.bytes),
            Self::Offer(envelope) => described(2, envelope, 0),
            Self::Accept { number } => (number, 3, 0, 0),
            Self::Data { number, bytes, len, is_spliced } => {
                (number, if is_spliced { 6 } else { 4 }, bytes as u64, len)
            }
            Self::Receipt { number } => (number, 7, 0, 0),
            Self::Confirm { number } => (number, 8, 0, 0),
            Self::Credit(Tally { messages, bytes }) => (messages, 5, bytes, 0),
        };
        Header { sequence, fingerprint, span_bytes, payload_bytes: len as u64 }
    }

    /// `None` if no frame has this header. The payload of any frame fits in a link.
    pub(super) fn of(header: Header) -> Option<Self> {
        let Header { sequence, fingerprint, span_bytes, payload_bytes } = header;
        let bytes = usize::try_from(span_bytes).ok()?;
        let envelope = || {
            let element_type = ElementType::from_number(i32::from((fingerprint >> 8) as u8))?;
            Some(Envelope::new(sequence, element_type, fingerprint, bytes))
        };
        let frame = match fingerprint as u8 {
            1 => Self::Whole(envelope()?),
            2 => Self::Offer(envelope()?),
            3 => Self::Accept { number: sequence },
            kind @ (4 | 6) => {
                Self::Data { number: sequence, bytes, len: payload_bytes as usize, is_spliced: kind == 6 }
            }
            5 => Self::Credit(Tally { messages: sequence, bytes: span_bytes }),
            7 => Self::Receipt { number: sequence },
            8 => Self::Confirm { number: sequence },
            _ => return None,
        };
        (frame.header() == header && payload_bytes <= SEGMENT_BYTES_MAX as u64).then_some(frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A change here needs a new link version.
    #[test]
    fn the_headers_of_frames_are_fixed() {
        let envelope = Envelope::new(7, ElementType::F32, 0xabcd_0000, 12);
        for (frame, words) in [
            (Frame::Whole(envelope), [7, 0xabcd_0b01, 12, 12]),
            (Frame::Offer(envelope), [7, 0xabcd_0b02, 12, 0]),
            (Frame::Accept { number: 5 }, [5, 3, 0, 0]),
            (Frame::Data { number: 5, bytes: 100, len: 8, is_spliced: false }, [5, 4, 100, 8]),
            (Frame::Data { number: 5, bytes: 100, len: 8, is_spliced: true }, [5, 6, 100, 8]),
            (Frame::Receipt { number: 5 }, [5, 7, 0, 0]),
            (Frame::Confirm { number: 5 }, [5, 8, 0, 0]),
            (Frame::Credit(Tally { messages: 2, bytes: 9 }), [2, 5, 9, 0]),
        ] {
            assert_eq!(bytemuck::cast::<Header, [u64; 4]>(frame.header()), words);
            assert_eq!(Frame::of(frame.header()), Some(frame));
        }
    }

    #[test]
    fn a_header_with_a_wrong_length_or_kind_is_no_frame() {
        let large = SEGMENT_BYTES_MAX as u64 + 1;
        for words in [
            [7, 0xb01, 12, 8],
            [7, 0xb01, large, large],
            [7, 0xff01, 0, 0],
            [5, 4, large, large],
            [5, 3, 0, 1],
            [0, 9, 0, 0],
        ] {
            assert_eq!(Frame::of(bytemuck::cast::<[u64; 4], Header>(words)), None, "{words:?}");
        }
    }
}
