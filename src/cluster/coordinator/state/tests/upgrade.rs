//! Pools whose workers have two link versions.

use RunState::{Failed, Queued, Running};

use super::seats::member;
use super::*;
use crate::cluster::coordinator::state::upgrade::UPGRADE_STALL_MAX;
use crate::cluster::coordinator::state::{NewSeat, RankRequest};
use crate::error::ErrorKind;
use crate::wire::proto::pool::v1::SeatPhase;
use crate::wire::version::Release;

/// A worker of release 0.1.0, which announces no version.
fn old(worker: usize, slots: usize) -> WorkerRegistration {
    let mut registration = new(worker, slots);
    registration.endpoint.link_version = 0;
    registration.endpoint.release.clear();
    registration
}

fn new(worker: usize, slots: usize) -> WorkerRegistration {
    registration(worker, slots, 100)
}

fn pool_of<const N: usize>(workers: [WorkerRegistration; N]) -> TestPool {
    let mut pool = TestPool::new(&[]);
    for worker in workers {
        pool.join(worker);
    }
    pool
}

/// Drains a worker that has no run, and checks that it leaves.
fn drain(pool: &mut TestPool, worker: u128) {
    pool.call(|state, now| state.drain(now, id(worker), SECOND));
    pool.end_copies(&Ok(()));
    assert!(pool.effects.contains(&Effect::Drained { worker: id(worker) }));
}

#[test]
fn the_status_gives_each_worker_s_release() {
    let workers = pool_of([old(0, 1), new(1, 1)]).state.describe_workers(Caller::OPERATOR);
    assert_eq!(Vec::from_iter(workers.iter().map(|worker| &worker.release)), ["0.1.0", "new"]);
}

#[test]
fn a_run_takes_the_newest_link_version_that_has_room_for_all_of_it() {
    let mut pool = pool_of([old(0, 2), old(1, 2), new(2, 3)]);
    let runs = [2, 2, 3].map(|devices| pool.run(devices, 1, &[]).unwrap());
    assert_eq!(runs.map(|run| pool.placement(run)), ["w2[0, 1]", "w0[0] w1[1]", ""]);
    let waiting_for = pool.describe(runs[2]).waiting_for;
    assert!(waiting_for.starts_with("room: it needs 3 slots, and the pool of 3 workers has 3 available; "));
    pool.succeed(runs[0]);
    assert_eq!(pool.placement(runs[2]), "w2[0, 1, 2]");
}

#[test]
fn a_run_goes_to_the_link_version_with_most_of_its_shards_and_fetches_the_rest() {
    let mut pool = pool_of([old(0, 2), old(1, 2), new(2, 3)]);
    let input = pool.buffer(3, 10, None).unwrap();
    assert_eq!(pool.holders(input.id), "w0 w1 w2");
    let run = pool.run(3, 1, &[&input]).unwrap();
    assert_eq!(pool.placement(run), "w0[0, 2] w1[1]");
    assert_eq!(pool.state.runs.active[&run].sources, [id::<WorkerId>(2)].into());
}

#[test]
fn a_run_that_needs_the_whole_pool_waits_through_an_upgrade_and_its_buffer_is_handed_over() {
    let mut pool = pool_of([old(0, 2), old(1, 2)]);
    let input = pool.buffer(4, 10, None).unwrap();
    drain(&mut pool, 0);
    let run = pool.run(4, 1, &[&input]).unwrap();
    pool.join(new(2, 2));
    let waiting_for = pool.describe(run).waiting_for;
    assert!(
        waiting_for.contains("2 slots on crossrep 0.1.0") && waiting_for.contains("2 slots on crossrep new")
    );

    // Small runs pass it, and it does not hold up the drain.
    let small = pool.run(1, 1, &[]).unwrap();
    assert_eq!(pool.states([run, small]), [Queued, Running]);
    pool.succeed(small);
    drain(&mut pool, 1);
    assert_eq!(pool.holders(input.id), "w2 w2 w2 w2");
    pool.advance(30 * SECOND);
    assert_eq!(pool.states([run]), [Queued]);
    pool.join(new(3, 2));
    assert_eq!(pool.placement(run), "w2[0, 1] w3[2, 3]");
    assert!(!pool.state.is_upgrading());
}

#[test]
fn a_run_that_never_fits_is_refused_when_the_upgrade_is_complete() {
    let mut pool = pool_of([old(0, 2), new(1, 2)]);
    let run = pool.run(3, 1, &[]).unwrap();
    drain(&mut pool, 0);
    assert_eq!(pool.failure(run).kind(), ErrorKind::ResourceExhausted);
    assert!(pool.run(3, 1, &[]).is_err());
}

#[test]
fn an_upgrade_that_has_stalled_refuses_what_needs_both_releases_and_names_them() {
    let mut pool = pool_of([old(0, 2), new(1, 2)]);
    let run = pool.run(3, 1, &[]).unwrap();
    pool.advance(UPGRADE_STALL_MAX - SECOND);
    assert_eq!(pool.states([run]), [Queued]);
    pool.advance(SECOND);
    assert_eq!(pool.states([run]), [Failed]);
    assert_eq!(
        pool.failure(run).to_string(),
        format!(
            "the run would not fit even with no other run active: it needs 3 slots, and the pool of 2 workers has 4 \
             available; it can use only one link version, and the pool has 2 slots on crossrep 0.1.0 (link version 2), \
             2 slots on crossrep new (link version {LINK_VERSION})"
        )
    );
}

#[test]
fn a_hosted_group_stays_on_one_link_version() {
    let mut pool = pool_of([old(0, 3), new(1, 2)]);
    let refusal = pool.seat(&member("a", 4, 0, ""), RankRequest::Join(0)).unwrap_err();
    assert!(refusal.to_string().contains("only one link version"), "{refusal}");
    for rank in 0..3 {
        assert_eq!(pool.seat(&member("a", 3, rank, ""), RankRequest::Join(0)).unwrap().worker, id(0));
    }
    assert_eq!(pool.seat(&member("b", 2, 0, ""), RankRequest::Join(0)).unwrap().worker, id(1));
}

#[test]
fn a_hosted_rank_goes_to_the_link_version_of_its_embedded_peers() {
    let mut pool = pool_of([old(0, 2), new(1, 4)]);
    let mut seat = |group| {
        let peers = Some(Release::of(&pool::Endpoint::default()));
        let new = NewSeat { id: pool.new_id(), client: None, peers };
        pool.call(|state, now| state.seat_rank(now, &member(group, 2, 0, ""), RankRequest::Join(0), new))
    };
    assert_eq!(seat("a").unwrap().worker, id(0));
    let refusal = seat("b").unwrap_err().to_string();
    assert!(refusal.contains("crossrep 0.1.0") && refusal.contains("crossrep new"), "{refusal}");
}

#[test]
fn a_broken_group_starts_again_on_the_new_workers_without_its_old_slots() {
    let mut pool = pool_of([old(0, 2)]);
    let first = [0, 1].map(|rank| member("a", 2, rank, "first"));
    let seats = first.each_ref().map(|member| pool.seat(member, RankRequest::Join(0)).unwrap());
    for (member, seat) in first.iter().zip(&seats) {
        pool.reach(member, seat, SeatPhase::Broken);
    }
    pool.join(new(1, 2));
    for rank in 0..2 {
        let again = member("a", 2, rank, "second");
        let seat = pool.seat(&again, RankRequest::Join(0)).unwrap();
        pool.reach(&again, &seat, SeatPhase::Forming);
        assert_eq!((seat.worker, pool.slots_used()), (id(1), vec![1 - rank, 2]));
    }
}
