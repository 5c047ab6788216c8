//! What the planner knows of where ranks run. All ranks of a group know the same.

use std::collections::HashMap;
use std::hash::Hash;

use super::link_speed::LinkSpeed;

/// What a kind of link costs, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LinkCost {
    /// From the end of a send until the message can be read.
    pub latency: f64,
    /// The sender's and the receiver's time for one more message.
    pub per_message: f64,
    pub per_byte: f64,
}

/// The links within a host and between hosts, and the segments that suit them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Network {
    /// Between ranks on one host.
    pub near: LinkCost,
    /// Between hosts. All ranks of a host share one such link in each direction.
    pub far: LinkCost,
    /// The most that one message carries.
    pub segment_bytes: usize,
    /// See [`super::schedule::Pace::Overlapped`].
    pub lag: usize,
}

const MEMORY: LinkCost = LinkCost { latency: 0.15e-6, per_message: 0.1e-6, per_byte: 1.0 / 10e9 };

/// A shorter message is copied, which takes less time than the further system calls of a splice.
pub(crate) const SPLICED_BYTES_MIN: usize = 128 << 10;
/// From this many bytes a second on, a core's copying and not the link limits a transfer.
const SPLICED_RATE_MIN: f64 = 2e9;
/// A link with a longer latency may need the pacing that a spliced connection gives up.
const SPLICED_LATENCY_MAX: f64 = 0.5e-3;
/// A transfer is spliced only if it takes this many times as long as the messages that must then end it.
const SPLICED_TIME_RATIO_MIN: f64 = 16.0;

/// The most that a segment of a spliced call is longer than others.
const LENGTHENING_MAX: usize = 4;
/// Each link has a buffer for one segment. So with longer segments, all of a rank's together may be only so many of the others.
const STAGED_SEGMENTS_MAX: usize = 16;
/// A call has at least so many of the longer segments, so that its ranks still work at the same time.
const LONG_SEGMENTS_MIN: f64 = 8.0;

/// The least lag on a measured link. A large transfer spreads over several connections, and each needs a segment.
const MEASURED_LAG_MIN: usize = 8;
/// The greatest lag. The send buffers of a link's connections hold no more segments.
const LAG_MAX: usize = 128;

impl Network {
    /// Ranks that all share memory.
    pub(crate) const ONE_HOST: Self = Self { near: MEMORY, far: MEMORY, segment_bytes: 64 << 10, lag: 2 };
    /// Ranks on one machine, some of which are held to TCP and so count as hosts of their own.
    pub(crate) const LOOPBACK: Self =
        Self { far: LinkCost { latency: 2e-6, per_message: 6e-6, per_byte: 1.0 / 4e9 }, ..Self::ETHERNET };
    /// 10 Gbit/s within a data centre. It stands for a network that has not been measured.
    pub(crate) const ETHERNET: Self = Self {
        near: MEMORY,
        far: LinkCost { latency: 25e-6, per_message: 4e-6, per_byte: 1.0 / 1.25e9 },
        // With its headers, that fits in four of the 64 KiB packets that Linux works in, so no tiny fifth one is sent.
        segment_bytes: 254 << 10,
        lag: 4,
    };

    /// Hosts whose links have this speed.
    ///
    /// A segment needs half a round trip to reach the next stage, and a lost packet holds it up for another one and a
    /// half. The lag covers both. A schedule in which so long a lag would cost time or scratch takes a shorter one.
    pub(crate) fn between_hosts(speed: LinkSpeed) -> Self {
        let (round_trip, rate) = (speed.round_trip_seconds(), speed.bytes_per_second());
        let lag = (2.0 * round_trip * rate / Self::ETHERNET.segment_bytes as f64).ceil() as usize;
        Self {
            far: LinkCost { latency: round_trip / 2.0, per_byte: 1.0 / rate, ..Self::ETHERNET.far },
            lag: lag.clamp(MEASURED_LAG_MIN, LAG_MAX),
            ..Self::ETHERNET
        }
    }

    /// Whether a transfer of so many seconds gains by splicing, if so many empty messages must then follow each other.
    pub(crate) fn is_worth_splicing(&self, seconds: f64, closing_messages: usize) -> bool {
        let closing = closing_messages as f64 * (self.far.latency + self.far.per_message);
        let is_fast = self.far.per_byte * SPLICED_RATE_MIN <= 1.0 && self.far.latency <= SPLICED_LATENCY_MAX;
        is_fast && seconds >= SPLICED_TIME_RATIO_MIN * closing
    }

    /// The network for a spliced call of so many seconds. That gains by longer segments, since a splice costs more for each
    /// message than a copy, and fills no cache. A link through shared memory has no room for them.
    pub(crate) fn with_long_segments(self, topology: &Topology, seconds: f64) -> Self {
        if topology.most_per_host() > 1 {
            return self;
        }
        let segments = seconds / (self.segment_bytes as f64 * self.far.per_byte);
        let within_memory = STAGED_SEGMENTS_MAX / topology.size();
        let factor = ((segments / LONG_SEGMENTS_MIN) as usize).min(within_memory).clamp(1, LENGTHENING_MAX);
        Self { segment_bytes: self.segment_bytes * factor, lag: self.lag.div_ceil(factor), ..self }
    }
}

/// Which ranks of a group share a host.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Topology {
    /// Each rank's host. Hosts are numbered in the order of their first ranks.
    hosts: Vec<usize>,
    /// The number of ranks on each host.
    populations: Vec<usize>,
}

impl Topology {
    /// Takes a key for each rank, which is equal for ranks on the same host.
    pub(crate) fn new<K: Hash + Eq>(keys: impl IntoIterator<Item = K>) -> Self {
        let mut numbers = HashMap::new();
        let mut hosts = Vec::new();
        let mut populations = Vec::new();
        for key in keys {
            let host = *numbers.entry(key).or_insert(populations.len());
            if host == populations.len() {
                populations.push(0);
            }
            populations[host] += 1;
            hosts.push(host);
        }
        Self { hosts, populations }
    }

    pub(crate) fn size(&self) -> usize {
        self.hosts.len()
    }

    pub(crate) fn host_count(&self) -> usize {
        self.populations.len()
    }

    pub(crate) fn host_of(&self, rank: usize) -> usize {
        self.hosts[rank]
    }

    pub(super) fn most_per_host(&self) -> usize {
        self.populations.iter().copied().max().unwrap_or(0)
    }

    /// How often a walk through the ranks in order changes host.
    pub(super) fn crossings(&self) -> usize {
        self.hosts.windows(2).filter(|pair| pair[0] != pair[1]).count()
    }

    /// The number and the largest size of the [`Teams`].
    pub(super) fn team_shape(&self) -> (usize, usize) {
        if self.host_count() == 1 { (self.size(), 1) } else { (self.host_count(), self.most_per_host()) }
    }

    /// Sorts the ranks into teams, so that rank `first` leads the first.
    pub(super) fn teams(&self, first: usize) -> Teams {
        let size = self.size();
        let (count, _) = self.team_shape();
        let from_first = (first..size).chain(0..first);
        if count == size {
            return Teams { ranks: from_first.collect(), starts: (0..=size).collect() };
        }
        let mut starts = vec![0];
        for team in 0..count {
            starts.push(starts[team] + self.populations[(team + self.hosts[first]) % count]);
        }
        let mut ranks = vec![0; size];
        // The next free place in each team.
        let mut next = starts.clone();
        for rank in from_first {
            let place = &mut next[(self.hosts[rank] + count - self.hosts[first]) % count];
            ranks[*place] = rank;
            *place += 1;
        }
        Teams { ranks, starts }
    }
}

/// The ranks sorted into a *team* for each host, whose first rank is its *leader*. If there is only one host, each rank
/// is a team of its own.
pub(super) struct Teams {
    /// All ranks, team after team.
    pub ranks: Vec<usize>,
    /// Where each team starts in `ranks`, and then the length of `ranks`.
    pub starts: Vec<usize>,
}

impl Teams {
    pub(super) fn count(&self) -> usize {
        self.starts.len() - 1
    }

    pub(super) fn members(&self, team: usize) -> &[usize] {
        &self.ranks[self.starts[team]..self.starts[team + 1]]
    }

    pub(super) fn leader(&self, team: usize) -> usize {
        self.ranks[self.starts[team]]
    }

    /// The rank's team, and its place in that.
    pub(super) fn find(&self, rank: usize) -> (usize, usize) {
        let place = self.ranks.iter().position(|&other| other == rank).expect("every rank is in a team");
        let team = self.starts.partition_point(|&start| start <= place) - 1;
        (team, place - self.starts[team])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collective::algorithm::Algorithm;
    use crate::collective::op::FlatOp;
    use crate::collective::plan::Planner;
    use crate::collective::plan::simulator::{lower_bounds, simulate};
    use crate::collective::reduce::Reduction;
    use crate::tensor::ElementType;

    #[test]
    fn the_lag_grows_with_what_a_link_holds_within_its_bounds() {
        let lag = |(round_trip_micros, megabits)| {
            Network::between_hosts(LinkSpeed::new(round_trip_micros, megabits)).lag
        };
        assert_eq!([(0, 0), (2000, 10_000), (200_000, 200), (u32::MAX, u32::MAX)].map(lag), [8, 20, 39, 128]);
    }

    #[test]
    fn only_a_long_transfer_on_a_fast_and_short_link_is_spliced() {
        let splices = |(round_trip_micros, megabits, seconds)| {
            Network::between_hosts(LinkSpeed::new(round_trip_micros, megabits)).is_worth_splicing(seconds, 2)
        };
        let cases = [(100, 20_000, 0.01), (100, 20_000, 0.001), (100, 10_000, 1.0), (2000, 100_000, 1.0)];
        assert_eq!(cases.map(splices), [true, false, false, false]);
        assert!(!Network::ETHERNET.is_worth_splicing(1.0, 2));
    }

    #[test]
    fn the_measured_lag_fills_a_long_link_that_the_fixed_one_leaves_idle() {
        let op = FlatOp::AllReduce { count: 64 << 20, reduction: Reduction::Sum };
        let topology = Topology::new(0..2);
        let share_of_rate = |network: &Network| {
            let planner = Planner { op: &op, element_type: ElementType::F32, topology: &topology, network };
            let slices = planner.estimates().into_iter().find(|it| it.algorithm == Algorithm::FoldSlices);
            lower_bounds(&planner).unwrap().1 / simulate(&planner, &slices.unwrap())
        };
        let measured = Network::between_hosts(LinkSpeed::new(100_000, 1000));
        let shares =
            [measured, Network { lag: Network::ETHERNET.lag, ..measured }].each_ref().map(share_of_rate);
        assert!(shares[0] > 0.9 && shares[1] < 0.5, "{shares:?}");
    }
}
