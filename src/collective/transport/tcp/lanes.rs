//! The connections of one link, and the choice among them for each large message.
//!
//! A sender gives data only to lanes that have nearly run out of it. So each lane carries as much as it can, and one that
//! is slow or has lost a packet holds up little.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::dock::{Dock, ExtraLane};
use super::lane::Lane;
use super::pacer::{self, Pacer};
use super::route::LaneSet;
use crate::system::congestion;
use crate::system::splice::Splicer;
use crate::system::tcp::{self, Statistics};

/// The least of a message that is worth a lane of its own.
const PART_BYTES_MIN: usize = 48 << 10;
/// The same for a message that is spliced, which takes more system calls for each part.
const SPLICED_PART_BYTES_MIN: usize = 500 << 10;
/// A lane counts as full while its kernel holds so much that it has not sent.
const UNSENT_BYTES_MAX: u32 = 64 << 10;

/// How long a lane that could not be opened is left alone.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// A lane other than the first.
#[derive(Default)]
enum LaneSlot {
    #[default]
    Absent,
    /// This end is dialling it.
    Opening,
    Open(ExtraLane),
    /// Why and when it could not be opened.
    Failed(String, Instant),
}

/// The connections of one link.
pub(super) struct Lanes {
    /// Lane 0, with which the link was opened. It carries every header, and all small messages.
    pub first: Lane,
    /// Lane 1 and on.
    extra: Vec<LaneSlot>,
    pub dock: Arc<Dock>,
    /// This end sends on the lanes below this number.
    width: usize,
    /// The shortest that the first lane had seen when the link was opened.
    pub round_trip: Duration,
    /// Set on a link that needs one.
    pacer: Option<Pacer>,
    /// Whether the pacer of a [fan-out](super::fan_out) has taken over for the present call.
    follows_fan_out: bool,
    /// The lane at which the next choice starts, so that free lanes take turns.
    turn: usize,
    /// The lanes that were too full at the last choice.
    pub busy: LaneSet,
}

/// The kernel's counts for a lane's present connection.
fn statistics(lane: &Lane) -> Option<Statistics> {
    lane.with_socket(|socket| Statistics::of(socket))
}

impl Lanes {
    pub(super) fn new(first: Lane) -> Self {
        let round_trip = statistics(&first).and_then(|it| it.shortest_round_trip).unwrap_or_default();
        let needs_pacer = round_trip >= pacer::ROUND_TRIP_MIN
            && first.with_socket(|socket| congestion::is_bbr(&*socket)).unwrap_or(false);
        Self {
            first,
            extra: Vec::new(),
            dock: Arc::default(),
            width: 1,
            round_trip,
            pacer: needs_pacer.then(|| Pacer::new(round_trip)),
            follows_fan_out: false,
            turn: 0,
            busy: LaneSet::default(),
        }
    }

    /// Starts a call on `width` lanes.
    #[inline]
    pub(super) fn begin_call(&mut self, width: usize) {
        if (self.width, width) == (1, 1) && !self.follows_fan_out {
            return;
        }
        (self.width, self.follows_fan_out) = (width, false);
        if let Some(pacer) = &mut self.pacer {
            pacer.begin_call();
        }
        self.apply_own_limit();
    }

    /// Has `open` start to open each lane that the call lacks, until it returns false.
    pub(super) fn open_missing(&mut self, mut open: impl FnMut(usize, &Arc<Dock>) -> bool) {
        self.admit();
        let extra_count = self.width - 1;
        self.extra.resize_with(self.extra.len().max(extra_count), LaneSlot::default);
        for (number, slot) in (1..).zip(&mut self.extra[..extra_count]) {
            match slot {
                LaneSlot::Opening | LaneSlot::Open(_) => {}
                LaneSlot::Failed(_, time) if time.elapsed() < RETRY_INTERVAL => {}
                LaneSlot::Absent | LaneSlot::Failed(..) if open(number, &self.dock) => {
                    *slot = LaneSlot::Opening
                }
                LaneSlot::Absent | LaneSlot::Failed(..) => return,
            }
        }
    }

    pub(super) fn needs_pacer(&self) -> bool {
        self.pacer.is_some()
    }

    /// Applies the pacer's limit. One lane alone needs none.
    fn apply_own_limit(&self) {
        if let Some(pacer) = &self.pacer {
            self.limit_rate(pacer.limit().filter(|_| self.in_use().count() > 1));
        }
    }

    /// Applies this limit, and no longer the link's own, for the rest of the call.
    pub(super) fn follow_fan_out(&mut self, limit: Option<f64>) {
        if !std::mem::replace(&mut self.follows_fan_out, true) {
            // Samples are taken as the call sends, so the kernel must not take all of it at once.
            self.first.limit_unsent_bytes(UNSENT_BYTES_MAX);
        }
        self.limit_rate(limit);
    }

    /// Gives each lane in use an equal share of so many bytes a second.
    fn limit_rate(&self, limit: Option<f64>) {
        let share = limit.map(|limit| (limit / self.in_use().count() as f64) as u64);
        for (_, lane) in self.in_use() {
            lane.with_socket(|socket| tcp::limit_rate(socket, share));
        }
    }

    /// What all lanes have delivered. The count wraps round.
    pub(super) fn delivered_packets(&self) -> u32 {
        self.open()
            .filter_map(|(_, lane)| Some(statistics(lane)?.delivered_packets))
            .fold(0, u32::wrapping_add)
    }

    pub(super) fn packet_bytes(&self) -> Option<u32> {
        Some(statistics(&self.first)?.packet_bytes)
    }

    /// Lets the pacer take a sample, if it is time for one.
    fn pace(&mut self) {
        let now = Instant::now();
        if self.follows_fan_out || !self.pacer.as_mut().is_some_and(|pacer| pacer.is_due(now)) {
            return;
        }
        let (delivered, packet_bytes) = (self.delivered_packets(), self.packet_bytes());
        if let Some((pacer, packet_bytes)) = self.pacer.as_mut().zip(packet_bytes) {
            pacer.record(now, delivered, packet_bytes);
        }
        self.apply_own_limit();
    }

    /// Takes in the lanes that have been opened since the last time.
    #[inline]
    pub(super) fn admit(&mut self) {
        for (number, extra) in self.dock.take_arrivals() {
            if self.extra.len() < number {
                self.extra.resize_with(number, LaneSlot::default);
            }
            self.extra[number - 1] = match extra {
                Ok(extra) => {
                    self.first.limit_unsent_bytes(UNSENT_BYTES_MAX);
                    extra.lane.limit_unsent_bytes(UNSENT_BYTES_MAX);
                    LaneSlot::Open(extra)
                }
                Err(error) => LaneSlot::Failed(error.to_string(), Instant::now()),
            };
        }
    }

    /// The lane with this number, or `None` if it has yet to arrive. The other end may have it a moment sooner.
    pub(super) fn get(&self, number: usize) -> io::Result<Option<&Lane>> {
        match number.checked_sub(1).map(|index| self.extra.get(index)) {
            None => Ok(Some(&self.first)),
            Some(Some(LaneSlot::Open(extra))) => Ok(Some(&extra.lane)),
            Some(Some(LaneSlot::Failed(cause, _))) => Err(io::Error::other(cause.clone())),
            Some(None | Some(LaneSlot::Absent | LaneSlot::Opening)) => Ok(None),
        }
    }

    /// The open lanes, each with its number.
    #[inline]
    pub(super) fn open(&self) -> impl Iterator<Item = (usize, &Lane)> {
        let extra = (1..).zip(&self.extra).filter_map(|(number, lane)| match lane {
            LaneSlot::Open(extra) => Some((number, &extra.lane)),
            LaneSlot::Absent | LaneSlot::Opening | LaneSlot::Failed(..) => None,
        });
        std::iter::once((0, &self.first)).chain(extra)
    }

    /// The open lanes that this end sends on.
    fn in_use(&self) -> impl Iterator<Item = (usize, &Lane)> {
        self.open().take_while(|&(number, _)| number < self.width)
    }

    #[inline]
    pub(super) fn is_flushed(&self) -> bool {
        self.open().all(|(_, lane)| lane.is_flushed())
    }

    pub(super) fn try_flush(&mut self) -> io::Result<bool> {
        self.open().try_fold(true, |all, (_, lane)| Ok(lane.try_flush()? && all))
    }

    /// The route for a payload of `len` bytes, or `None` if too few lanes are free. Once the peer has read all that was
    /// sent, all are.
    pub(super) fn choose(&mut self, len: usize, is_spliced: bool) -> io::Result<Option<LaneSet>> {
        self.admit();
        self.try_flush()?;
        self.in_use().try_for_each(|(_, lane)| lane.check_end())?;
        let count = self.in_use().count();
        if count == 1 {
            self.busy = LaneSet::FIRST;
            // What the socket has no room for would be copied after all.
            let is_full = is_spliced && self.first.with_socket(|socket| socket.is_writable()) == Some(false);
            return Ok((self.first.is_flushed() && !is_full).then_some(LaneSet::FIRST));
        }
        self.pace();
        let free = self.free()?;
        self.busy =
            self.in_use().map(|(number, _)| number).filter(|&number| !free.contains(number)).collect();
        let parts = (len / if is_spliced { SPLICED_PART_BYTES_MIN } else { PART_BYTES_MIN }).max(1);
        // If one lane took a whole message, the call would end with all the others waiting for it.
        if free.len() < parts.min(count.div_ceil(2)) {
            return Ok(None);
        }
        let in_turn = (self.turn..self.turn + self.width).map(|number| number % self.width);
        let chosen = in_turn.filter(|&number| free.contains(number)).take(parts);
        self.turn = chosen.clone().last().map_or(0, |last| last + 1);
        Ok(Some(chosen.collect()))
    }

    /// The lanes that have little left to send. One that has failed counts too, so that a send finds the failure.
    fn free(&self) -> io::Result<LaneSet> {
        let flushed = self.in_use().filter(|(_, lane)| lane.is_flushed());
        let descriptors =
            Vec::from_iter(flushed.filter_map(|(number, lane)| Some((number, lane.shared().descriptor()?))));
        let mut sockets =
            Vec::from_iter(descriptors.iter().map(|(_, socket)| PollFd::new(socket, PollFlags::OUT)));
        match poll(&mut sockets, Some(&Timespec::default())) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let ready = descriptors.iter().zip(&sockets).filter(|(_, socket)| !socket.revents().is_empty());
        Ok(ready.map(|(&(number, _), _)| number).collect())
    }

    /// Sends `head` on the first lane, and the payload along a route from [`Self::choose`].
    pub(super) fn send(
        &mut self,
        head: &[u8],
        payload: &[u8],
        route: LaneSet,
        mut splicer: Option<&mut Splicer>,
    ) -> io::Result<()> {
        let mut parts = route.parts(payload.len()).peekable();
        for (number, lane) in self.open() {
            let part = parts.next_if(|(next, _)| *next == number).map_or(&[][..], |(_, part)| &payload[part]);
            let splicer = splicer.as_deref_mut().filter(|_| !part.is_empty());
            if number == 0 {
                lane.send_or_splice(head, part, splicer)?;
            } else if !part.is_empty() {
                lane.send_or_splice(&[], part, splicer)?;
            }
        }
        Ok(())
    }
}
