//! The measured speed of the network between hosts, in the coarse form on which ranks agree.

use std::fmt;
use std::time::Duration;

use crate::wire::proto::pool::v1 as pool;

/// A shorter round trip would gain nothing, since it takes as long to wake a thread.
const ROUND_TRIP_MICROS_MIN: u32 = 50;
const ROUND_TRIP_MICROS_MAX: u32 = 2_000_000;
const MEGABITS_MIN: u32 = 1;
const MEGABITS_MAX: u32 = 500_000;

/// A round trip and a rate. Each is 1, 2 or 5 times a power of ten, so that noise seldom changes an algorithm's pick.
///
/// The greatest of several speeds stands for all their links. It has the longest round trip, which pipelines must
/// cover. Among those it has the highest rate, because noise only ever lowers a measured rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LinkSpeed {
    round_trip_micros: u32,
    megabits_per_second: u32,
}

impl LinkSpeed {
    /// Rounds the figures, and brings them into the range of real networks. So they may come from a peer.
    pub(crate) fn new(round_trip_micros: u32, megabits_per_second: u32) -> Self {
        Self {
            round_trip_micros: nearest_step(
                round_trip_micros.clamp(ROUND_TRIP_MICROS_MIN, ROUND_TRIP_MICROS_MAX),
            ),
            megabits_per_second: nearest_step(megabits_per_second.clamp(MEGABITS_MIN, MEGABITS_MAX)),
        }
    }

    /// Whether a link with this round trip is no longer, once that is rounded.
    pub(super) fn covers(self, round_trip: Duration) -> bool {
        Self::new(round_trip.as_micros().try_into().unwrap_or(u32::MAX), self.megabits_per_second) <= self
    }

    pub(super) fn round_trip_seconds(self) -> f64 {
        f64::from(self.round_trip_micros) / 1e6
    }

    pub(super) fn bytes_per_second(self) -> f64 {
        f64::from(self.megabits_per_second) * 125e3
    }

    /// A number for a reduction to the maximum. Speeds keep their order, and all are greater than no speed.
    pub(crate) fn pack(speed: Option<Self>) -> u64 {
        speed.map_or(0, |speed| {
            u64::from(speed.round_trip_micros) << 32 | u64::from(speed.megabits_per_second)
        })
    }

    pub(crate) fn unpack(number: u64) -> Option<Self> {
        (number != 0).then(|| Self::new((number >> 32) as u32, number as u32))
    }
}

/// The nearest of 1, 2, 5, 10, 20 and so on, by ratio. `value` must be from 1 to 10^9.
fn nearest_step(value: u32) -> u32 {
    let power = 10u32.pow(value.ilog10());
    let square = u64::from(value).pow(2);
    // The border between two steps is their geometric mean.
    let is_below_border =
        |&(step, next): &(u32, u32)| square < u64::from(step * next) * u64::from(power).pow(2);
    [(1, 2), (2, 5), (5, 10)].into_iter().find(is_below_border).map_or(10, |(step, _)| step) * power
}

impl From<LinkSpeed> for pool::LinkSpeed {
    fn from(LinkSpeed { round_trip_micros, megabits_per_second }: LinkSpeed) -> Self {
        Self { round_trip_micros, megabits_per_second }
    }
}

impl From<pool::LinkSpeed> for LinkSpeed {
    fn from(message: pool::LinkSpeed) -> Self {
        Self::new(message.round_trip_micros, message.megabits_per_second)
    }
}

/// Such as `a round trip of 2ms and 200 Mbit/s`.
impl fmt::Display for LinkSpeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let round_trip = Duration::from_micros(self.round_trip_micros.into());
        write!(f, "a round trip of {round_trip:?} and {} Mbit/s", self.megabits_per_second)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_go_to_the_nearest_step() {
        let values = [1, 3, 4, 14, 15, 31, 32, 70, 71, 96, 940, 25_000, 150_000];
        assert_eq!(values.map(nearest_step), [1, 2, 5, 10, 20, 20, 50, 50, 100, 100, 1000, 20_000, 200_000]);
        assert_eq!(LinkSpeed::new(2_300, 187).to_string(), "a round trip of 2ms and 200 Mbit/s");
    }

    #[test]
    fn a_speed_covers_the_round_trips_up_to_its_own_step() {
        let covers = |milliseconds| LinkSpeed::new(50_000, 200).covers(Duration::from_millis(milliseconds));
        assert_eq!([0, 40, 70, 71, u64::MAX].map(covers), [true, true, true, false, false]);
    }

    #[test]
    fn any_number_from_a_peer_gives_a_real_speed_that_travels_unchanged() {
        assert_eq!(LinkSpeed::unpack(1).unwrap().to_string(), "a round trip of 50µs and 1 Mbit/s");
        assert_eq!(LinkSpeed::unpack(u64::MAX).unwrap().to_string(), "a round trip of 2s and 500000 Mbit/s");
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let mut figure = || random.u32(..) >> random.u32(..32);
            let speed = LinkSpeed::new(figure(), figure());
            assert_eq!(LinkSpeed::unpack(LinkSpeed::pack(Some(speed))), Some(speed));
            assert_eq!(LinkSpeed::from(pool::LinkSpeed::from(speed)), speed);
        }
    }

    #[test]
    fn the_longest_link_stands_for_all_with_the_best_rate_that_was_seen_on_it() {
        let [near, disturbed, far] = [(100, 10_000), (40_000, 20), (41_000, 200)]
            .map(|(round_trip, rate)| Some(LinkSpeed::new(round_trip, rate)));
        let speeds = [None, near, disturbed, far];
        assert!(speeds.is_sorted() && speeds.map(LinkSpeed::pack).is_sorted());
        assert_eq!(LinkSpeed::unpack(LinkSpeed::pack(None)), None);
    }
}
