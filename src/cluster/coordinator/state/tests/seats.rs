//! The slots of hosted ranks.

use super::*;
use crate::cluster::coordinator::state::{NewSeat, RankRequest, SeatLocation};
use crate::cluster::model::ledger::Unplanned;
use crate::cluster::model::member::{HostedMember, HostingUpdate};
use crate::error::ErrorKind;
use crate::wire::proto::pool::v1::SeatPhase;

pub(super) fn member(group: &str, world_size: u32, rank: u32, key: &str) -> HostedMember {
    let message = v1::Member {
        group: group.into(),
        world_size,
        rank: Some(rank),
        key: key.into(),
        ..Default::default()
    };
    HostedMember::new(Owner::DEFAULT, Some(&message)).unwrap()
}

impl TestPool {
    pub(super) fn seat(&mut self, member: &HostedMember, request: RankRequest) -> Result<SeatLocation> {
        let new = NewSeat { id: self.new_id(), client: None, peers: None };
        self.call(|state, now| state.seat_rank(now, member, request, new))
    }

    pub(super) fn reach(&mut self, member: &HostedMember, location: &SeatLocation, phase: SeatPhase) {
        let news =
            HostingUpdate { seats: vec![(location.seat, member.clone(), phase)], ..HostingUpdate::default() };
        self.call(|state, now| state.handle_hosted(now, location.worker, news));
    }

    pub(super) fn slots_used(&self) -> Vec<u32> {
        self.used().into_iter().map(|(slots, _)| slots).collect()
    }

    fn was_dismissed(&self, worker: usize, seat: SeatId) -> bool {
        self.commands(worker).any(|it| matches!(it, Command::Dismiss(it) if it.seat == seat.to_string()))
    }
}

#[test]
fn the_first_rank_takes_slots_for_all_and_the_last_to_go_frees_them() {
    let mut pool = TestPool::new(&[(4, 0), (2, 0)]);
    let members = [0, 1].map(|rank| member("a", 3, rank, ""));
    let seats = members.each_ref().map(|member| pool.seat(member, RankRequest::Call(0)).unwrap());
    assert_eq!((pool.slots_used(), seats.each_ref().map(|it| it.worker)), (vec![2, 1], [id(0), id(1)]));
    assert_eq!(
        pool.seat(&member("b", 4, 0, ""), RankRequest::Join(0)).unwrap_err().to_string(),
        "cannot join group \"b\": it needs 4 slots for 4 hosted ranks, and the pool of 2 workers has 3 of 6 free"
    );
    assert_eq!(pool.run(4, 0, &[]).unwrap_err().kind(), ErrorKind::ResourceExhausted);
    pool.reach(&members[0], &seats[0], SeatPhase::Left);
    assert_eq!(pool.slots_used(), [2, 1]);
    pool.reach(&members[1], &seats[1], SeatPhase::Expired);
    assert_eq!(pool.slots_used(), [0, 0]);
}

#[test]
fn slots_that_embedded_ranks_leave_unused_are_freed_once_the_group_is_complete() {
    let mut pool = TestPool::new(&[(4, 0)]);
    let hosted = member("a", 4, 2, "");
    let location = pool.seat(&hosted, RankRequest::Join(0)).unwrap();
    pool.reach(&hosted, &location, SeatPhase::Forming);
    assert!(pool.effects.contains(&Effect::RankSeated { seat: location.seat }));
    assert_eq!(pool.slots_used(), [4]);
    pool.reach(&hosted, &location, SeatPhase::Active);
    assert_eq!(pool.slots_used(), [1]);
}

#[test]
fn a_group_that_fills_the_pool_can_start_again_rank_by_rank() {
    let mut pool = TestPool::new(&[(2, 0)]);
    let members = [0, 1].map(|rank| member("a", 2, rank, ""));
    let seats = members.each_ref().map(|member| pool.seat(member, RankRequest::Join(0)).unwrap());
    (0..2).for_each(|rank| pool.reach(&members[rank], &seats[rank], SeatPhase::Active));
    for rank in 0..2 {
        pool.reach(&members[rank], &seats[rank], SeatPhase::Left);
        assert_eq!(pool.slots_used(), [rank as u32 + 1]);
        let again = pool.seat(&members[rank], RankRequest::Join(0)).unwrap();
        // Late news of the earlier rank does not touch the new one.
        pool.reach(&members[rank], &seats[rank], SeatPhase::Left);
        assert_eq!(
            (pool.seat(&members[rank], RankRequest::Call(0)), pool.slots_used()),
            (Ok(again), vec![2])
        );
    }
}

#[test]
fn an_expired_rank_is_remembered_for_a_while() {
    let mut pool = TestPool::new(&[(2, 0)]);
    let only = member("a", 1, 0, "k");
    let location = pool.seat(&only, RankRequest::Call(0)).unwrap();
    pool.reach(&only, &location, SeatPhase::Expired);
    pool.advance(599 * SECOND);
    for request in [RankRequest::Call(0), RankRequest::Call(1), RankRequest::Join(0)] {
        assert_eq!(pool.seat(&only, request), Err(only.expired()));
    }
    pool.advance(SECOND);
    assert_eq!(pool.seat(&only, RankRequest::Call(1)), Err(only.name.unknown()));
    pool.seat(&only, RankRequest::Call(0)).unwrap();
}

#[test]
fn a_worker_that_returns_keeps_its_ranks_unless_their_clients_have_given_them_up() {
    let mut pool = TestPool::new(&[(4, 9)]);
    let members = [0, 1, 2, 3].map(|rank| member("a", 4, rank, "old"));
    let seats = members.each_ref().map(|member| pool.seat(member, RankRequest::Join(0)).unwrap());
    pool.lose(0);
    assert!(seats.iter().all(|it| pool.effects.contains(&Effect::RankSeated { seat: it.seat })));
    // Rank 0 joins anew, rank 1 makes no request, rank 2 is told of the loss, and rank 3 leaves.
    let loss = pool.seat(&members[2], RankRequest::Call(3)).unwrap_err();
    assert_eq!(loss.to_string(), "rank 2 of group \"a\" was lost with worker \"w0\": it died");
    assert!(pool.call(|state, now| state.locate_for_leave(now, &members[3], false)).is_err());
    pool.join(registration(1, 4, 0));
    pool.seat(&member("a", 4, 0, "new"), RankRequest::Join(0)).unwrap();
    let kept = (0..4).map(|rank| (seats[rank].seat, members[rank].clone(), SeatPhase::Active)).collect();
    pool.join(WorkerRegistration {
        hosted: HostingUpdate {
            seats: kept,
            unplanned: vec![(Owner::DEFAULT, Unplanned::HostedRanks, 7)],
            ..HostingUpdate::default()
        },
        ..registration(0, 4, 9)
    });
    assert_eq!(seats.each_ref().map(|it| pool.was_dismissed(0, it.seat)), [true, false, true, true]);
    assert_eq!(
        pool.seat(&members[1], RankRequest::Call(3)),
        Ok(SeatLocation { is_confirmed: true, ..seats[1] })
    );
    assert_eq!(pool.seat(&members[2], RankRequest::Call(3)), Err(loss));
    assert_eq!(pool.used()[0], (1, 7));
}
