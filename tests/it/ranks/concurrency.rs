//! Sub-groups, tagged messages, calls in the background, and other people's runtimes.

use std::sync::mpsc;

use crossrep::{LocalCollective, ReplicaGroup};

use super::calls::check_every_call;
use super::*;

/// The ranks in `whole` of the members of `part`, in its order.
fn members(whole: &dyn Collective, part: &dyn Collective) -> Vec<u64> {
    part.all_gather_ragged(&[whole.rank() as u64]).unwrap().0
}

#[test]
fn sub_groups_keep_the_order_that_was_asked_for() {
    in_group(5, Links::Mixed, |group| {
        let rank = group.rank();
        let listed = group.sub_group(&[
            ReplicaGroup::new([3, 0, 4]),
            ReplicaGroup::new([2]),
            ReplicaGroup::new([1]),
        ])?;
        assert_eq!(members(group, &listed), [&[3, 0, 4][..], &[1], &[2], &[3, 0, 4], &[3, 0, 4]][rank]);
        assert_eq!(members(group, &group.sub_group(&[])?), [0, 1, 2, 3, 4]);
        let split = group.split(rank as u64 % 2, [0, 7, -1, 7, 0][rank])?;
        assert_eq!(members(group, &split), [&[2, 0, 4][..], &[1, 3]][rank % 2]);
        let nested = split.split(u64::from(split.rank() == 1), -(split.rank() as i64))?;
        assert_eq!(members(group, &nested), [&[0][..], &[1], &[4, 2], &[3], &[4, 2]][rank]);
        [listed, split, nested].into_iter().try_for_each(|part| check_every_call(&part, 3).and(part.close()))
    });
    assert_eq!(LocalCollective.split(3, 4).unwrap().world_size(), 1);
}

#[test]
fn threads_use_rows_columns_and_the_whole_group_at_once() {
    for links in [Links::Shm, Links::Tcp] {
        in_group(6, links, |group| {
            let rank = group.rank() as u64;
            let (row, column) = (group.split(rank / 3, 0)?, group.split(rank % 3, 0)?);
            on_each([&row, &column, group], |part| check_every_call(part, 1500).unwrap());
            row.close().and(column.close())
        });
    }
}

#[test]
fn a_sub_group_that_is_held_up_delays_no_other_and_outlives_its_parent() {
    let cluster = Cluster::serve(&[]);
    on_each(form(&cluster, 2, Links::Shm), |group| {
        let [first, second] = [(); 2].map(|()| group.split(0, 0).unwrap());
        let (early, late) = if group.rank() == 0 { (first, second) } else { (second, first) };
        group.close().unwrap();
        let waiting = early.spawn(|part| part.barrier());
        late.barrier().and(waiting.wait()).and(early.close()).and(late.close()).unwrap();
    });
    wait_for_groups(&cluster, <[_]>::is_empty);
}

#[test]
fn messages_keep_their_order_within_a_tag_and_wait_for_nothing_else() {
    for links in [Links::Shm, Links::Tcp] {
        in_group(2, links, |group| {
            let (peer, large) =
                (1 - group.rank(), |rank: usize| (0..1 << 19).map(move |index| index + rank as u32));
            let sending = group.start_send(large(group.rank()).collect(), peer, 1);
            group.send(&[0u8; 16 << 10], peer, 2)?;
            (0..3u64).try_for_each(|number| group.send(&[number], peer, 3))?;
            group.send::<f32>(&[], peer, 4)?;
            group.barrier()?;
            group.receive::<f32>(&mut [], peer, 4)?;
            let receipts: Vec<_> = (0..3).map(|_| group.start_receive(vec![9u64], peer, 3)).collect();
            assert_eq!(
                receipts.into_iter().flat_map(|receipt| receipt.wait().unwrap()).collect::<Vec<_>>(),
                [0, 1, 2]
            );
            group.receive(&mut [1u8; 16 << 10], peer, 2)?;
            assert!(group.start_receive(vec![0u32; 1 << 19], peer, 1).wait()?.into_iter().eq(large(peer)));
            sending.wait().map(drop)
        });
    }
}

#[test]
fn tags_can_be_used_once_each_or_again_after_many_others() {
    for links in [Links::Shm, Links::Tcp] {
        in_group(2, links, |group| {
            for number in 0..600u64 {
                let mut value = [number];
                if group.rank() == 0 {
                    group.send(&value, 1, number % 200)?;
                } else {
                    group.receive(&mut value, 0, number % 200)?;
                    assert_eq!(value, [number]);
                }
            }
            Ok(())
        });
    }
}

#[test]
fn spawned_calls_overlap_with_the_caller_and_keep_their_order() {
    in_group(3, Links::Mixed, |group| {
        let (release, released) = mpsc::channel();
        let held = group.spawn(move |group| {
            released.recv().unwrap();
            check_every_call(group, 2)
        });
        let sums: Vec<_> = (1..20)
            .map(|len| {
                group.spawn(move |group| {
                    let mut values = vec![1i64; len];
                    group.allreduce_sum_i64(&mut values).map(|()| values)
                })
            })
            .collect();
        assert!(!held.is_finished() && !sums[0].is_finished());
        release.send(()).unwrap();
        group.barrier()?;
        for (len, sum) in (1..).zip(sums) {
            assert!(sum.is_finished());
            assert_eq!(sum.wait()?, vec![3; len]);
        }
        // Its outcome is not wanted, but the call is still made before the group closes.
        drop(group.spawn(|group| group.barrier()));
        held.wait()
    });
}

#[test]
fn a_spawned_call_can_wait_for_one_that_it_spawns() {
    in_group(2, Links::Shm, |group| group.spawn(|group| group.spawn(|group| group.barrier()).wait()).wait());
}

/// Both ranks are tasks of one runtime, which on a single thread works only if neither blocks it.
async fn await_calls_in_two_tasks() {
    let cluster = Cluster::serve(&[]);
    let rank = |builder: CommunicatorBuilder| async {
        let group = builder.start().await?;
        group.spawn(|group| check_every_call(group, 100)).await?;
        let peer = 1 - group.rank();
        let (receipt, sending) =
            (group.start_receive(vec![0], peer, 0), group.start_send(vec![peer as u8], peer, 0));
        assert_eq!(tokio::try_join!(receipt, sending)?.0, [group.rank() as u8]);
        group.close()
    };
    for task in [(); 2].map(|()| tokio::spawn(rank(member(&cluster, "tasks", 2)))) {
        task.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn calls_can_be_awaited_in_a_runtime_of_one_thread() {
    await_calls_in_two_tasks().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_can_be_awaited_in_a_runtime_of_many_threads() {
    await_calls_in_two_tasks().await;
}

#[test]
fn blocking_calls_work_inside_a_runtime_and_after_it_has_gone() {
    let cluster = Cluster::serve(&[]);
    on_each(0..2, |_| {
        // It has no timers and no I/O to lend.
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let group = runtime.block_on(async {
            let group = member(&cluster, "blocking", 2).join().unwrap();
            check_every_call(&group.split(0, 0).unwrap(), 10).unwrap();
            group
        });
        drop(runtime);
        check_every_call(&group, 10).and(group.close()).unwrap();
    });
}
