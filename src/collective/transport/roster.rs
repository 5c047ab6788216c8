//! Who is in a group or a run, and where each member listens.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use super::handshake::{GroupSecret, RankAddress};
use super::settings::THREADS_MAX;
use crate::collective::link_speed::LinkSpeed;
use crate::collective::network::{Network, Topology};
use crate::wire::endpoint::Endpoint;
use crate::wire::heartbeats::HeartbeatTimeout;

/// The members of one epoch of a group or run. All members have the same roster.
#[derive(Clone, Debug)]
pub(crate) struct Roster {
    pub secret: GroupSecret,
    pub epoch: u64,
    /// By rank.
    pub endpoints: Arc<[Endpoint]>,
    /// The speed between the members' hosts. It is set before their first call, or never if there is no measurement.
    pub speed: OnceLock<LinkSpeed>,
    /// How long a member may be out of reach.
    pub heartbeat_timeout: HeartbeatTimeout,
}

impl Roster {
    /// What a handshake names to reach `rank`.
    pub(super) fn address(&self, rank: usize) -> RankAddress {
        RankAddress { secret: self.secret, epoch: self.epoch, rank: rank as u64 }
    }

    /// Which of `members` share a host, and the kind of network between them. The cost model chooses by these.
    pub(crate) fn placement(&self, members: &[usize]) -> (Topology, Network) {
        let endpoints = || members.iter().map(|&member| &self.endpoints[member]);
        // A rank that uses only TCP counts as a host of its own.
        let host = |(place, endpoint): (usize, &Endpoint)| {
            (endpoint.host_id, (!endpoint.offers_shared_memory()).then_some(place))
        };
        let topology = Topology::new(endpoints().enumerate().map(host));
        let network = if topology.host_count() == 1 {
            Network::ONE_HOST
        } else if endpoints().all(|endpoint| endpoint.is_on_same_host(&self.endpoints[members[0]])) {
            Network::LOOPBACK
        } else {
            self.speed.get().copied().map_or(Network::ETHERNET, Network::between_hosts)
        };
        (topology, network)
    }

    /// The threads that every one of `members` can spare for a large call.
    pub(crate) fn threads(&self, members: &[usize]) -> usize {
        /// More would move data faster than a 100 Gbit/s link does.
        const UNASKED_MAX: usize = 8;
        let mut ranks_by_host = HashMap::<u64, usize>::new();
        for endpoint in &*self.endpoints {
            *ranks_by_host.entry(endpoint.host_key()).or_default() += 1;
        }
        let spare = |endpoint: &Endpoint| match endpoint.threads {
            // Half of a rank's cores are left to its own computing, which often goes on during a call.
            0 => (endpoint.cores as usize / ranks_by_host[&endpoint.host_key()] / 2).clamp(1, UNASKED_MAX),
            pinned => (pinned as usize).min(THREADS_MAX),
        };
        members.iter().map(|&member| spare(&self.endpoints[member])).min().unwrap_or(1)
    }

    /// How many ranks run on the same host as `rank`, and so compete for its cores. It counts `rank` too.
    pub(crate) fn ranks_on_same_host(&self, rank: usize) -> usize {
        self.endpoints.iter().filter(|endpoint| endpoint.is_on_same_host(&self.endpoints[rank])).count()
    }

    /// Whether all the links of `rank` are shared memory.
    #[cfg(feature = "program")]
    pub(crate) fn shares_memory_with_all(&self, rank: usize) -> bool {
        let host_id = self.endpoints[rank].host_id;
        self.endpoints.iter().all(|endpoint| endpoint.host_id == host_id && endpoint.offers_shared_memory())
    }

    /// A hash of the roster's secret and epoch, and of `channel`. Headers mix it in, so that a message of one group or
    /// channel never matches another's.
    pub(crate) fn salt(&self, channel: u64) -> u64 {
        xxhash_rust::xxh3::xxh3_64_with_seed(bytemuck::bytes_of(&self.address(0)), channel)
    }
}
