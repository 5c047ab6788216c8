//! Holds the lanes of a long link to the rate that they reach together.
//!
//! Under BBR each connection overrates its share of a link. Several then overflow the link's queue, in both directions
//! during an all-reduce, and the call ends with some round trips of repairing losses. Just above the measured rate, the
//! queue stays short. The pacer has no I/O and no clock.

use std::time::{Duration, Instant};

/// On a shorter link, losses are repaired too quickly to matter.
pub(super) const ROUND_TRIP_MIN: Duration = Duration::from_millis(10);
/// The length of one sample of the rate, in round trips.
const SAMPLE_ROUND_TRIPS: f64 = 2.5;
/// While each sample is this many times the best before it, the link is not full yet.
const GROWTH_MIN: f64 = 1.2;
/// The limit, as a multiple of the best rate. What it leaves over shows when the link has become faster.
const HEADROOM: f64 = 1.06;
/// Two samples in a row of this multiple of the best rate lift the limit.
const FASTER: f64 = 1.035;
/// The best rate fades by this with each sample, so that one sample that was too high does not count for ever.
const FADING: f64 = 0.99;

/// Rates are in bytes a second.
pub(super) struct Pacer {
    round_trip: Duration,
    is_limited: bool,
    best: f64,
    /// The best rate never fades below this.
    floor: f64,
    last_sample: f64,
    /// When the present sample ends, or the first of a call starts. `None` until the call sends.
    due: Option<Instant>,
    /// When the present sample started, and the packets that had been delivered then.
    start: Option<(Instant, u32)>,
}

impl Pacer {
    pub(super) fn new(round_trip: Duration) -> Self {
        Self {
            round_trip,
            is_limited: false,
            best: 0.0,
            floor: 0.0,
            last_sample: 0.0,
            due: None,
            start: None,
        }
    }

    /// A pacer for links that are known to reach this rate. It starts there, and only ever finds a higher one.
    pub(super) fn with_floor(round_trip: Duration, floor: f64) -> Self {
        Self { is_limited: true, best: floor, floor, ..Self::new(round_trip) }
    }

    /// The most that the lanes may send together.
    pub(super) fn limit(&self) -> Option<f64> {
        self.is_limited.then_some(self.best * HEADROOM)
    }

    /// Drops the present sample, because the link has been idle.
    pub(super) fn begin_call(&mut self) {
        (self.due, self.start) = (None, None);
    }

    /// Called whenever there is more to send. Returns whether [`Self::record`] should be called now.
    pub(super) fn is_due(&mut self, now: Instant) -> bool {
        // For a round trip after a call's first send, nothing is known to have been delivered.
        now >= *self.due.get_or_insert(now + self.round_trip)
    }

    /// Ends a sample and starts the next. `delivered` counts the packets of all lanes, and wraps round.
    pub(super) fn record(&mut self, now: Instant, delivered: u32, packet_bytes: u32) {
        self.due = Some(now + self.round_trip.mul_f64(SAMPLE_ROUND_TRIPS));
        let Some((since, before)) = self.start.replace((now, delivered)) else { return };
        let sample =
            f64::from(delivered.wrapping_sub(before)) * f64::from(packet_bytes) / (now - since).as_secs_f64();
        // A sample is too high when acknowledgements catch up, and then the one before it was too low.
        let sustained = sample.min(std::mem::replace(&mut self.last_sample, sample));
        if self.is_limited {
            self.is_limited = sustained < self.best * FASTER;
            self.best = sustained.max(self.best * FADING).max(self.floor);
        } else {
            // A link that has all but stopped waits for its receiver, and says nothing about its rate.
            self.is_limited = self.best / 2.0 < sample && sample < self.best * GROWTH_MIN;
            self.best = self.best.max(sample);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A pacer on a virtual clock. A packet is a byte, and a sample takes a second.
    struct Bench {
        pacer: Pacer,
        now: Instant,
        delivered: u32,
    }

    impl Bench {
        fn new() -> Self {
            let mut bench = Self {
                pacer: Pacer::new(Duration::from_millis(400)),
                now: Instant::now(),
                delivered: u32::MAX - 9,
            };
            assert!(!bench.pacer.is_due(bench.now));
            bench.deliver(&[0]);
            bench
        }

        /// Returns the limit after these samples.
        fn deliver(&mut self, samples: &[u32]) -> Option<f64> {
            for &sample in samples {
                self.now += Duration::from_secs(1);
                self.delivered = self.delivered.wrapping_add(sample);
                assert!(self.pacer.is_due(self.now));
                self.pacer.record(self.now, self.delivered, 1);
            }
            self.pacer.limit().map(f64::round)
        }

        /// Sends on a link of this rate for so many samples, and returns the last.
        fn saturate(&mut self, rate: f64, samples: usize) -> f64 {
            for _ in 0..samples {
                self.deliver(&[rate.min(self.pacer.limit().unwrap_or(rate)) as u32]);
            }
            self.pacer.last_sample
        }
    }

    #[test]
    fn the_limit_is_set_once_the_rate_stops_growing_and_stays_through_outliers() {
        let mut bench = Bench::new();
        assert_eq!(bench.deliver(&[10, 100, 2, 900]), None);
        assert_eq!(bench.deliver(&[1000]), Some(1060.0));
        assert_eq!(bench.deliver(&[1000, 500, 1500, 1000, 1000]), Some(1060.0));
    }

    #[test]
    fn the_limit_follows_a_link_that_becomes_faster_or_slower() {
        let mut bench = Bench::new();
        assert_eq!(bench.saturate(1000.0, 20), 1000.0);
        assert_eq!(bench.saturate(8000.0, 3), 8000.0);
        assert_eq!(bench.saturate(8000.0, 2), 8000.0);
        assert_eq!(bench.deliver(&[]), Some(8480.0));
        bench.saturate(4000.0, 80);
        assert_eq!(bench.deliver(&[]), Some(4240.0));
    }

    #[test]
    fn a_receiver_that_stalls_for_long_slows_only_the_first_samples_after_it() {
        let mut bench = Bench::new();
        bench.saturate(1e6, 5);
        bench.saturate(0.0, 300);
        assert_eq!(bench.saturate(1e6, 3), 1e6);
    }

    #[test]
    fn a_limit_starts_at_its_floor_and_follows_only_a_faster_link() {
        let mut bench = Bench::new();
        bench.pacer = Pacer::with_floor(bench.pacer.round_trip, 1000.0);
        assert!(!bench.pacer.is_due(bench.now));
        assert_eq!(bench.deliver(&[]), Some(1060.0));
        assert_eq!(bench.deliver(&[0, 200, 300, 310, 300]), Some(1060.0));
        assert_eq!(bench.saturate(8000.0, 5), 8000.0);
        bench.saturate(100.0, 300);
        assert_eq!(bench.deliver(&[]), Some(1060.0));
    }

    #[test]
    fn the_gap_between_two_calls_is_in_no_sample() {
        let mut bench = Bench::new();
        bench.deliver(&[100]);
        bench.pacer.begin_call();
        bench.now += Duration::from_secs(9);
        assert!(!bench.pacer.is_due(bench.now));
        assert_eq!(bench.deliver(&[900, 1000]), None);
    }
}
