//! Paces the long links of a call that sends to several peers at once.
//!
//! Those links leave through the same interface, and overrate their shares of it just as one link's lanes do. So one
//! [`Pacer`] takes over from their own for that call.

use std::time::Instant;

use super::TcpLink;
use super::pacer::Pacer;

/// What the pacer does in the present call.
#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    /// It has yet to see the call's links.
    #[default]
    Starting,
    Pacing,
    /// Fewer than two of the links need it.
    Idle,
}

/// The pacer of a *fan-out*: a call that sends as much to each of several peers, at the same time.
#[derive(Default)]
pub(crate) struct FanOutPacer {
    /// It keeps its limit from one call to the next.
    pacer: Option<Pacer>,
    phase: Phase,
}

impl FanOutPacer {
    #[inline]
    pub(crate) fn begin_call(&mut self) {
        self.phase = Phase::Starting;
    }

    /// Called whenever there is more to send. Returns whether [`Self::pace`] should be called now.
    pub(crate) fn is_due(&mut self) -> bool {
        match (self.phase, &mut self.pacer) {
            (Phase::Starting, _) => true,
            (Phase::Pacing, Some(pacer)) => pacer.is_due(Instant::now()),
            (Phase::Pacing, None) | (Phase::Idle, _) => false,
        }
    }

    /// Takes a sample, unless the call is only starting, and gives each long link an equal share of the limit.
    ///
    /// The limit is never below the `measured_rate` of the group's speed test, in bytes a second. A fan-out's sends also
    /// wait for its peers, so its first samples are far too low.
    pub(crate) fn pace<'a>(&mut self, links: impl Iterator<Item = &'a mut TcpLink>, measured_rate: f64) {
        let long = Vec::from_iter(links.map(|link| &mut link.lanes).filter(|lanes| lanes.needs_pacer()));
        let round_trip = long.iter().map(|lanes| lanes.round_trip).max();
        let Some(round_trip) = round_trip.filter(|_| long.len() > 1) else {
            self.phase = Phase::Idle;
            return;
        };
        let pacer = self.pacer.get_or_insert_with(|| Pacer::with_floor(round_trip, measured_rate));
        if std::mem::replace(&mut self.phase, Phase::Pacing) == Phase::Starting {
            pacer.begin_call();
        } else if let Some(packet_bytes) = long[0].packet_bytes() {
            let delivered = long.iter().map(|lanes| lanes.delivered_packets()).fold(0, u32::wrapping_add);
            pacer.record(Instant::now(), delivered, packet_bytes);
        }
        let share = pacer.limit().map(|limit| limit / long.len() as f64);
        long.into_iter().for_each(|lanes| lanes.follow_fan_out(share));
    }
}
