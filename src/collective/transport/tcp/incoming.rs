//! Reads one message from a link's lanes, straight into its destination.

use std::io::{self, IoSliceMut};

use bytemuck::{Pod, Zeroable};

use super::lane::Lane;
use super::lanes::Lanes;
use super::route::LaneSet;
use super::socket::zero_if_blocked;
use crate::collective::transport::frame::{Header, LinkError};
use crate::collective::transport::settings::CONNECTIONS_MAX;

/// The messages of a span of this size or more have a route.
const ROUTED_SPAN_BYTES_MIN: u64 = 128 << 10;

/// What comes before the payload of a message that has a route. Any other message has only the header, and its payload
/// follows on the first lane.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RoutedHeader {
    pub header: Header,
    pub route: LaneSet,
}

#[inline]
pub(super) fn has_route(header: &Header) -> bool {
    header.span_bytes >= ROUTED_SPAN_BYTES_MIN
}

/// The message that is being received.
pub(super) struct IncomingMessage {
    head: RoutedHeader,
    /// The bytes so far of the head and, if there is no route, of the payload.
    received: usize,
    /// The bytes so far of each lane's part.
    part_received: [u32; CONNECTIONS_MAX],
    /// The lanes from which more must come.
    pub awaited: LaneSet,
}

/// Reads into `parts`, which hold `received` bytes already and have room for more.
#[inline]
fn receive(lane: &Lane, mut parts: &mut [IoSliceMut<'_>], received: usize) -> io::Result<usize> {
    IoSliceMut::advance_slices(&mut parts, received);
    zero_if_blocked(lane.receive(parts))
}

impl IncomingMessage {
    pub(super) fn new() -> Self {
        let part_received = [0; CONNECTIONS_MAX];
        Self { head: RoutedHeader::zeroed(), received: 0, part_received, awaited: LaneSet::FIRST }
    }

    pub(super) fn payload_len(&self) -> usize {
        self.head.header.payload_len()
    }

    /// Reads no more than the header, and returns that once all of it is there.
    pub(super) fn try_read_header(&mut self, lane: &Lane) -> io::Result<Option<Header>> {
        if self.received < size_of::<Header>() {
            let header = bytemuck::bytes_of_mut(&mut self.head.header);
            self.received += receive(lane, &mut [IoSliceMut::new(header)], self.received)?;
        }
        Ok((self.received >= size_of::<Header>()).then_some(self.head.header))
    }

    /// Reads on towards the end of the message, and never past it. Returns whether all of it is there.
    #[inline]
    pub(super) fn try_complete(
        &mut self,
        lanes: &mut Lanes,
        expected: &Header,
        payload: &mut [u8],
    ) -> Result<bool, LinkError> {
        if !has_route(expected) {
            return self.read_first_lane(&lanes.first, expected, size_of::<Header>(), payload);
        }
        if !self.read_first_lane(&lanes.first, expected, size_of::<RoutedHeader>(), &mut [])? {
            return Ok(false);
        }
        self.read_parts(lanes, payload).map_err(|error| match error.into() {
            LinkError::Closed => LinkError::Abandoned,
            other => other,
        })
    }

    /// Reads `head_bytes` of the head and then the payload, in one system call.
    #[inline]
    fn read_first_lane(
        &mut self,
        lane: &Lane,
        expected: &Header,
        head_bytes: usize,
        payload: &mut [u8],
    ) -> Result<bool, LinkError> {
        let total = head_bytes + payload.len();
        if self.received < total {
            let head = &mut bytemuck::bytes_of_mut(&mut self.head)[..head_bytes];
            self.received +=
                receive(lane, &mut [IoSliceMut::new(head), IoSliceMut::new(payload)], self.received)?;
            if self.received >= size_of::<Header>() {
                expected.expect(self.head.header)?;
            }
        }
        Ok(self.received == total)
    }

    /// Reads what has come of each lane's part.
    fn read_parts(&mut self, lanes: &mut Lanes, payload: &mut [u8]) -> io::Result<bool> {
        if !self.head.route.is_route() {
            return Err(io::Error::other("it sent a damaged message"));
        }
        lanes.admit();
        let (len, route) = (payload.len(), self.head.route);
        for (number, part) in route.parts(len) {
            let received = self.part_received[number] as usize;
            if received < part.len()
                && let Some(lane) = lanes.get(number)?
            {
                self.part_received[number] +=
                    receive(lane, &mut [IoSliceMut::new(&mut payload[part])], received)? as u32;
            }
        }
        let unfinished =
            route.parts(len).filter(|(lane, part)| (self.part_received[*lane] as usize) < part.len());
        self.awaited = unfinished.map(|(lane, _)| lane).collect();
        Ok(self.awaited.len() == 0)
    }
}
