//! A link over TCP. It starts with one connection, on which a small message takes one system call on each side. A large
//! call adds more, and its messages are then cut into parts that travel side by side.

pub(crate) mod demand;
pub(crate) mod dock;
pub(crate) mod fan_out;
mod history;
mod incoming;
pub(crate) mod lane;
mod lanes;
mod pacer;
mod route;
pub(crate) mod socket;

use std::io;
use std::sync::Arc;

use rustix::event::PollFlags;

use self::demand::Demand;
use self::dock::{Dock, LinkId};
use self::incoming::{IncomingMessage, RoutedHeader, has_route};
use self::lane::Lane;
use self::lanes::Lanes;
use self::route::LaneSet;
use self::socket::would_block;
use super::frame::{Header, LinkError};
use super::sleep::{Sleep, Want};
use crate::collective::network::SPLICED_BYTES_MIN;
use crate::system::splice::Splicer;
use crate::system::waker::Waker;
use crate::system::{congestion, tcp};
use crate::tensor::Storage;

/// One end of a link over TCP. Most of its methods are described at `Link`.
pub(crate) struct TcpLink {
    lanes: Lanes,
    is_encrypted: bool,
    is_within_host: bool,
    incoming: IncomingMessage,
    /// The buffer for staged payloads, which are reduced into their destination and so cannot be read straight into it.
    stage: Option<Storage>,
}

impl TcpLink {
    /// `first` is the lane with which the link was opened.
    pub(crate) fn new(first: Lane) -> Self {
        let facts = first.with_socket(|socket| (socket.is_encrypted(), congestion::is_within_host(&*socket)));
        let (is_encrypted, is_within_host) = facts.unwrap_or_default();
        let (lanes, incoming) = (Lanes::new(first), IncomingMessage::new());
        Self { lanes, is_encrypted, is_within_host, incoming, stage: None }
    }

    pub(super) fn first_lane(&self) -> &Lane {
        &self.lanes.first
    }

    pub(super) fn is_encrypted(&self) -> bool {
        self.is_encrypted
    }

    #[cfg(test)]
    pub(super) fn sockets(&mut self) -> Vec<Arc<std::os::fd::OwnedFd>> {
        self.lanes.admit();
        self.lanes.open().filter_map(|(_, lane)| lane.shared().descriptor()).collect()
    }

    pub(super) fn dock(&self) -> &Arc<Dock> {
        &self.lanes.dock
    }

    /// Prepares for a call that is too small to spread. It gets the first lane, at the link's whole rate.
    #[inline]
    pub(super) fn begin_small_call(&mut self) {
        self.lanes.begin_call(1);
    }

    /// Prepares for a large call, on the `pinned` number of lanes if there is one. At the end that opened the link, it has
    /// `open` start to open each lane that is missing, until that returns false.
    pub(super) fn begin_large_call(
        &mut self,
        demand: Demand,
        pinned: Option<usize>,
        mut open: impl FnMut(LinkId, usize, &Arc<Dock>) -> bool,
    ) {
        // Within a host, one connection is as fast as several.
        let adapted = if self.is_within_host { 1 } else { demand.connections(self.lanes.round_trip) };
        self.lanes.begin_call(pinned.unwrap_or(adapted));
        let name = self.lanes.first.shared().name;
        if name.is_opener {
            self.lanes.open_missing(|number, dock| open(name.link, number, dock));
        }
    }

    pub(super) fn clear_history(&self) {
        self.lanes.open().for_each(|(_, lane)| lane.clear_history());
    }

    pub(super) fn is_delivering(&self) -> bool {
        self.lanes.open().any(|(_, lane)| lane.is_delivering())
    }

    /// Each lane keeps the rest of at most one message, so a link always has room for one.
    #[inline]
    pub(crate) fn try_send(&mut self, header: &Header, payload: &[u8]) -> Result<bool, LinkError> {
        if has_route(header) {
            return self.try_route(header, payload, None);
        }
        self.lanes.busy = LaneSet::FIRST;
        let has_room = self.lanes.first.try_flush()?;
        if has_room {
            self.lanes.first.send(bytemuck::bytes_of(header), payload)?;
        }
        Ok(has_room)
    }

    pub(super) fn try_splice(
        &mut self,
        header: &Header,
        payload: &[u8],
        splicer: &mut Splicer,
    ) -> Result<bool, LinkError> {
        if payload.len() < SPLICED_BYTES_MIN || !has_route(header) {
            return self.try_send(header, payload);
        }
        self.try_route(header, payload, Some(splicer))
    }

    /// Sends a message that has a route.
    fn try_route(
        &mut self,
        header: &Header,
        payload: &[u8],
        splicer: Option<&mut Splicer>,
    ) -> Result<bool, LinkError> {
        let Some(route) = self.lanes.choose(payload.len(), splicer.is_some())? else { return Ok(false) };
        let head = RoutedHeader { header: *header, route };
        self.lanes.send(bytemuck::bytes_of(&head), payload, route, splicer)?;
        Ok(true)
    }

    pub(super) fn recall_splices(&self) -> bool {
        let holds_pages = |lane: &Lane| lane.with_socket(|socket| socket.holds_pages()) == Some(true);
        let must_close = self.lanes.open().any(|(_, lane)| holds_pages(lane));
        if must_close {
            for (_, lane) in self.lanes.open() {
                lane.with_socket(|socket| tcp::reset_on_close(socket));
            }
        }
        must_close
    }

    #[inline]
    pub(crate) fn is_flushed(&self) -> bool {
        self.lanes.is_flushed()
    }

    pub(crate) fn try_flush(&mut self) -> Result<bool, LinkError> {
        Ok(self.lanes.try_flush()?)
    }

    pub(crate) fn try_receive(&mut self, expected: &Header, into: &mut [u8]) -> Result<bool, LinkError> {
        let complete = self.incoming.try_complete(&mut self.lanes, expected, into)?;
        if complete {
            self.consume();
        }
        Ok(complete)
    }

    pub(crate) fn try_peek(&mut self) -> Result<Option<Header>, LinkError> {
        Ok(self.incoming.try_read_header(&self.lanes.first)?)
    }

    pub(crate) fn try_stage(&mut self, expected: &Header) -> Result<bool, LinkError> {
        let len = expected.payload_len();
        let stage = match &mut self.stage {
            Some(stage) if stage.len() >= len => stage,
            other => other.insert(Storage::new(len.next_power_of_two()).map_err(io::Error::other)?),
        };
        self.incoming.try_complete(&mut self.lanes, expected, &mut stage[..len])
    }

    pub(crate) fn staged(&self) -> &[u8] {
        &self.stage.as_ref().expect("a message is staged")[..self.incoming.payload_len()]
    }

    pub(crate) fn consume(&mut self) {
        self.incoming = IncomingMessage::new();
    }

    pub(crate) fn prepare_sleep(&self, want: Want, waker: &Arc<Waker>) -> Sleep<'_> {
        let (lanes, events) = match want {
            Want::Message => (self.incoming.awaited, PollFlags::IN),
            Want::Room => (self.lanes.busy, PollFlags::OUT),
            Want::Flush => {
                let unflushed = self.lanes.open().filter(|(_, lane)| !lane.is_flushed());
                (unflushed.map(|(number, _)| number).collect(), PollFlags::OUT)
            }
        };
        let awaited =
            || self.lanes.open().filter(|&(number, _)| lanes.contains(number)).map(|(_, lane)| lane);
        // The awaited message may be on a lane that has yet to arrive.
        let lacks_a_lane = awaited().count() < lanes.len();
        let mut sockets = Vec::new();
        let may_sleep = awaited().all(|lane| lane.prepare_sleep(want == Want::Message, waker, &mut sockets));
        if lanes.len() == 0 || !may_sleep || lacks_a_lane && !self.lanes.dock.wake_on_arrival(waker) {
            return Sleep::Ready;
        }
        Sleep::OnLanes(sockets, events)
    }

    /// A lane that has ended with a loss counts too, so that a receive reports that.
    pub(crate) fn has_message(&self) -> bool {
        self.lanes.first.peek().err().is_none_or(|error| !would_block(&error) && !is_closed(error))
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.lanes.first.peek().is_err_and(is_closed)
    }
}

fn is_closed(error: io::Error) -> bool {
    matches!(error.into(), LinkError::Closed)
}
