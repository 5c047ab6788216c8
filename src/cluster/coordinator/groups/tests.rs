//! The registry: who gets which rank, who is refused, and what a timeout says.

use std::time::Duration;

use prost::Message;

use super::registry::{Registry, Ticket};
use crate::cluster::services::limits::STOCK_MESSAGE_BYTES_MAX;
use crate::error::{ErrorKind, Result};
use crate::rank::JoinRequest;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::v1::{self, GroupState};

fn join(
    registry: &mut Registry,
    world_size: usize,
    rank: Option<usize>,
) -> Result<(Ticket, Vec<Ticket>), String> {
    let join_request = JoinRequest {
        group: "g".into(),
        world_size,
        rank,
        sizes: None,
        process: "p".into(),
        timeout: Duration::MAX,
    };
    let (ticket, formation) =
        registry.join(join_request, Default::default()).map_err(|error| error.to_string())?;
    Ok((ticket, formation.into_iter().flatten().map(|(ticket, _)| ticket).collect()))
}

#[test]
fn a_chosen_rank_is_never_assigned_to_an_earlier_member() {
    let mut registry = Registry::default();
    assert_eq!(join(&mut registry, 3, None), Ok((1, vec![])));
    assert_eq!(join(&mut registry, 3, None), Ok((2, vec![])));
    assert_eq!(join(&mut registry, 3, Some(0)), Ok((3, vec![3, 1, 2])));
}

#[test]
fn conflicts_are_refused_while_forming_and_afterwards() {
    let mut registry = Registry::default();
    for rank in 0..2 {
        join(&mut registry, 2, Some(rank)).unwrap();
        assert_eq!(join(&mut registry, 2, Some(0)).unwrap_err(), "rank 0 is taken by p");
        assert_eq!(join(&mut registry, 3, Some(2)).unwrap_err(), "the group has a world size of 2, not 3");
    }
    assert_eq!(join(&mut registry, 2, None).unwrap_err(), "all 2 ranks are taken");
}

#[test]
fn a_name_is_free_for_each_rank_that_has_left_or_whose_group_is_broken() {
    let mut registry = Registry::default();
    let first = [0, 1].map(|rank| join(&mut registry, 2, Some(rank)).unwrap().0);
    registry.leave(first[0]);
    let (again, _) = join(&mut registry, 2, Some(0)).unwrap();
    assert!(join(&mut registry, 2, Some(1)).is_err());
    registry.report(first[1], pool::Activity { failure: Some(Default::default()), ..Default::default() });
    let (last, formation) = join(&mut registry, 2, Some(1)).unwrap();
    assert_eq!(formation, [again, last]);
    let states: Vec<_> = registry.describe().iter().map(v1::Group::state).collect();
    assert_eq!(states, [GroupState::Broken, GroupState::Active]);
    [first[1], again, last].into_iter().for_each(|ticket| registry.leave(ticket));
    assert!(registry.describe().is_empty());
}

#[test]
fn a_timeout_tells_those_who_never_came_from_those_who_left() {
    let mut registry = Registry::default();
    let tickets = [0, 2].map(|rank| join(&mut registry, 4, Some(rank)).unwrap().0);
    let [first, second] = tickets.map(|ticket| registry.time_out(ticket).unwrap());
    assert_eq!(first.to_string(), "timed out with 2 of 4 ranks present; ranks 1, 3 never joined");
    assert_eq!(
        second.to_string(),
        "timed out with 1 of 4 ranks present; ranks 1, 3 never joined; rank 0 stopped waiting"
    );
    assert_eq!((first.ranks(), second.ranks()), (&[1, 3][..], &[1, 3][..]));
}

#[test]
fn a_timeout_lists_the_ranks_that_unranked_members_could_have_taken() {
    let mut registry = Registry::default();
    let [chosen, any] = [Some(1), None].map(|rank| join(&mut registry, 3, rank).unwrap().0);
    registry.leave(chosen);
    assert_eq!(
        registry.time_out(any).unwrap().to_string(),
        "timed out with 1 of 3 ranks present; 1 member would take any of ranks 0, 1, 2; rank 1 stopped waiting"
    );
}

#[test]
fn a_timeout_that_comes_after_the_last_rank_changes_nothing() {
    let mut registry = Registry::default();
    let [first, _] = [0, 1].map(|rank| join(&mut registry, 2, Some(rank)).unwrap().0);
    assert_eq!(registry.time_out(first), None);
    assert_eq!(registry.describe()[0].members.len(), 2);
}

#[test]
fn ranks_past_the_limit_are_refused_and_a_stock_client_can_read_the_status_of_all_others() {
    let mut registry = Registry::default();
    let refusal = (0..).find_map(|index: usize| {
        let (group, process) = (format!("{:0256}", index / 4096), "p".repeat(256));
        let join_request =
            JoinRequest { group, world_size: 4096, rank: None, sizes: None, process, timeout: Duration::MAX };
        registry.join(join_request, Default::default()).err().map(|error| (index, error.kind()))
    });
    assert_eq!(refusal, Some((1 << 16, ErrorKind::ResourceExhausted)));
    let status = v1::GetStatusResponse { groups: registry.describe(), ..Default::default() };
    assert_eq!(status.groups.len(), 16);
    assert!(status.encoded_len() < STOCK_MESSAGE_BYTES_MAX / 2);
}

#[test]
fn whatever_comes_and_goes_each_member_is_admitted_at_most_once_and_to_the_rank_that_it_chose() {
    let mut formations = 0;
    for seed in 0..200 {
        let (mut random, mut registry) = (fastrand::Rng::with_seed(seed), Registry::default());
        // Each with its world size, its choice and whether it has been admitted.
        let mut members = std::collections::BTreeMap::<Ticket, (usize, Option<usize>, bool)>::new();
        for _ in 0..100 {
            let someone = random.choice(members.keys().copied());
            match (random.u8(..8), someone) {
                (0..=1, Some(ticket)) => {
                    registry.leave(ticket);
                    members.remove(&ticket);
                }
                (2, Some(ticket)) => {
                    assert_eq!(registry.time_out(ticket).is_none(), members[&ticket].2, "seed {seed}");
                    members.retain(|&other, member| other != ticket || member.2);
                }
                (3, Some(ticket)) => {
                    _ = registry.report(
                        ticket,
                        pool::Activity { failure: Some(Default::default()), ..Default::default() },
                    )
                }
                _ => {
                    let size = random.usize(2..=3);
                    let choice = random.bool().then(|| random.usize(..size));
                    let Ok((ticket, formation)) = join(&mut registry, size, choice) else { continue };
                    members.insert(ticket, (size, choice, false));
                    formations += usize::from(!formation.is_empty());
                    for (rank, ticket) in formation.iter().enumerate() {
                        let (size, choice, is_admitted) = members.get_mut(ticket).unwrap();
                        assert_eq!((*size, choice.unwrap_or(rank)), (formation.len(), rank), "seed {seed}");
                        assert!(!std::mem::replace(is_admitted, true), "seed {seed}");
                    }
                }
            }
            let groups = registry.describe();
            assert_eq!(groups.iter().map(|group| group.members.len()).sum::<usize>(), members.len());
            assert!(groups.iter().filter(|group| group.state() == GroupState::Forming).count() <= 1);
        }
    }
    assert!(formations > 500, "{formations}");
}

#[test]
fn a_member_that_was_late_or_has_been_left_out_does_not_keep_its_group_running() {
    for kind in [v1::FailureKind::Timeout, v1::FailureKind::PeerLost] {
        let mut registry = Registry::default();
        let [hung, other] = [0, 1].map(|rank| join(&mut registry, 2, Some(rank)).unwrap().0);
        let failure = Some(v1::Failure { kind: kind.into(), ranks: vec![0], ..Default::default() });
        registry.report(hung, pool::Activity { failure, ..Default::default() });
        assert_eq!(registry.running_size("g"), Some(2));
        registry.leave(other);
        assert_eq!(registry.running_size("g").is_some(), kind == v1::FailureKind::PeerLost);
        registry.install("g".into(), vec![(other, Default::default())]);
        assert_eq!(registry.running_size("g"), Some(1));
        registry.leave(other);
        assert_eq!(registry.running_size("g"), None);
    }
}
