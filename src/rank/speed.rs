//! How the ranks of a group on several hosts agree on the speed between those, as they enter an epoch.
//!
//! The hosts stand in a ring, and the first rank of each runs a speed test to the next. So a host's link carries one test
//! each way, however large the group is. An all-reduce then gives every rank the [greatest](LinkSpeed) of the speeds.
//!
//! Training stands still meanwhile, so a later epoch keeps the last one's speed where it can. With no newcomer it runs no
//! test. With one, a test sends its bursts only if it finds a longer round trip than the group knows.

use std::collections::HashSet;

use tokio_util::task::AbortOnDropHandle;

use super::channel::Channel;
use super::membership::Membership;
use super::pending::Pending;
use crate::collective::engine::{Buffers, Steps};
use crate::collective::link_speed::LinkSpeed;
use crate::collective::op::FlatOp;
use crate::collective::reduce::Reduction;
use crate::collective::transport::SPEED_TEST_TIME_MAX;
use crate::error::{Quoted, Result};
use crate::tensor::ElementType;
use crate::wire::endpoint::Endpoint;

/// Sets the roster's speed, before any call on `world`. A group on one host does nothing. A failure breaks the group.
pub(super) fn agree_on_speed(world: &Channel) -> Result<()> {
    let membership = &world.membership;
    let (roster, rank) = (membership.session.roster(), membership.session.rank());
    let leaders = first_ranks_of_hosts(&roster.endpoints);
    if leaders.len() == 1 {
        return Ok(());
    }
    let kept = *membership.runtime.speed.lock();
    let agreed = world.before_calls(SPEED_TEST_TIME_MAX, |steps| {
        // This also opens the links. So a rank that ends the second all-reduce, and leaves at once, is not missed by a
        // peer that is still opening its link to that rank.
        let kept = greatest(steps, kept)?;
        let own = match next_in_ring(&leaders, rank) {
            Some(peer) if kept.is_none() || membership.epoch.has_newcomers() => {
                test_speed(membership, roster.endpoints[peer].clone(), kept)?.or(kept)
            }
            _ => kept,
        };
        greatest(steps, own)
    })?;
    *membership.runtime.speed.lock() = agreed;
    let group = Quoted(&membership.runtime.port.request.group);
    if let Some(speed) = agreed {
        let speed = roster.speed.get_or_init(|| speed);
        tracing::debug!("rank {rank} of group {group} plans for {speed} between hosts");
    } else {
        tracing::debug!(
            "rank {rank} of group {group} plans for a data centre's network, as no speed test succeeded"
        );
    }
    Ok(())
}

/// Runs a speed test on the rank's thread. The wait for it ends if the group breaks.
fn test_speed(
    membership: &Membership,
    peer: Endpoint,
    known: Option<LinkSpeed>,
) -> Result<Option<LinkSpeed>> {
    let (promise, measured) = Pending::new();
    let node = membership.runtime.port.node.clone();
    let test = async move { promise.keep(Ok(node.measure_speed(&peer, known).await)) };
    let _test = AbortOnDropHandle::new(membership.runtime.tokio.spawn(test));
    measured.wait_while(|| membership.check())?;
    measured.wait()
}

/// The first rank of each host, in order.
fn first_ranks_of_hosts(endpoints: &[Endpoint]) -> Vec<usize> {
    let mut hosts = HashSet::new();
    (0..endpoints.len()).filter(|&rank| hosts.insert(endpoints[rank].host_key())).collect()
}

/// The rank after `rank` in `ring`, if `rank` is in it.
fn next_in_ring(ring: &[usize], rank: usize) -> Option<usize> {
    ring.binary_search(&rank).ok().map(|place| ring[(place + 1) % ring.len()])
}

/// The greatest of all ranks' speeds.
fn greatest(steps: &mut dyn Steps, own: Option<LinkSpeed>) -> Result<Option<LinkSpeed>> {
    let mut packed = [LinkSpeed::pack(own)];
    let op = FlatOp::AllReduce { count: 1, reduction: Reduction::Max };
    steps.run(op, ElementType::U64, Buffers::in_place(bytemuck::cast_slice_mut(&mut packed)))?;
    Ok(LinkSpeed::unpack(packed[0]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collective::engine::testing::{Wiring, engines, on_each};
    use crate::collective::engine::{Executor, Stamp};
    use crate::collective::ids::{Members, Rank, WorldRank};
    use crate::error::error;

    #[test]
    fn each_host_tests_one_other_and_is_tested_by_one() {
        let endpoint = Wiring::Tcp.nodes(1)[0].endpoint(String::new());
        let peers = |host_ids: &[u64]| {
            let endpoints =
                Vec::from_iter(host_ids.iter().map(|&host_id| Endpoint { host_id, ..endpoint.clone() }));
            let leaders = first_ranks_of_hosts(&endpoints);
            Vec::from_iter((0..host_ids.len()).map(|rank| next_in_ring(&leaders, rank)))
        };
        // The lowest bit of a host's id only says that the rank is held to TCP.
        assert_eq!(peers(&[8, 9, 2, 8, 4, 2]), [Some(2), None, Some(4), None, Some(0), None]);
    }

    #[test]
    fn all_ranks_get_the_speed_of_the_longest_link_whoever_has_none() {
        let (near, far) = (Some(LinkSpeed::new(100, 10_000)), Some(LinkSpeed::new(40_000, 200)));
        for (own, expected) in
            [([near, None, far, Some(LinkSpeed::new(40_000, 10)), near], far), ([None; 5], None)]
        {
            let agreed = on_each(engines(&Wiring::Mixed.nodes(own.len())), |rank, mut engine| {
                let mut executor = Executor {
                    engine: &mut engine,
                    members: &Members::new((0..own.len()).map(WorldRank), Rank(rank)),
                    stamp: Stamp { sequence: 0, fingerprint: 0 },
                    numbers_steps: false,
                    stall_timeout: None,
                    explain: &|fault| error!(Internal, "{fault:?}"),
                };
                (greatest(&mut executor, own[rank]).unwrap(), engine)
            });
            assert!(agreed.iter().all(|(speed, _)| *speed == expected));
        }
    }
}
