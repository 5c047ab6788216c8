//! Processes that make different calls.

use crossrep::{ReplicaGroup, bf16, f16};

use super::*;

/// The call that a rank makes, given whether it is the odd one out.
type Call = fn(&Communicator, bool) -> Result<()>;

/// In a script: rank 1 is the odd one out. Only the ranks in `may_finish`, which take in nothing that was sent
/// under another call, may see their own succeed. Every rank then learns the reason without another.
fn check(name: &str, may_finish: &[usize], texts: &[&str], call: Call) {
    let group = as_member_of(name).join().unwrap();
    let outcome = call(&group, group.rank() == 1);
    assert!(outcome.is_err() || may_finish.contains(&group.rank()), "{name} went unnoticed");
    let error = outcome.err().unwrap_or_else(|| await_failure(&group));
    assert_error(&error, ErrorKind::Mismatch, texts);
    assert!(error.ranks().len() == 2 && error.ranks().contains(&1), "{error:?}");
    assert_eq!(group.barrier().unwrap_err(), error);
    assert_eq!(group.close().unwrap_err(), error);
}

fn sum(group: &Communicator, len: usize) -> Result<()> {
    group.all_reduce(&mut vec![1f32; len], Reduction::Sum)
}

#[test]
fn lengths_that_differ_by_two_or_by_eighty_times_show_both_shapes() {
    let script = Script::new(|| {
        check("by two", &[], &["rank 1 made all_reduce (sum) of f32[1002]", "f32[1000]"], |group, is_odd| {
            sum(group, if is_odd { 1002 } else { 1000 })
        });
        check("by eighty times", &[], &["f32[80000]", "f32[1000]"], |group, is_odd| {
            sum(group, if is_odd { 80_000 } else { 1000 })
        });
        check("from nothing", &[], &["f32[0]", "f32[4]"], |group, is_odd| {
            sum(group, if is_odd { 0 } else { 4 })
        });
        check("in a list", &[], &["lengths [1, 2]", "lengths [2, 1]"], |group, is_odd| {
            let mut tensors = if is_odd { [1, 2] } else { [2, 1] }.map(|len| vec![0u8; len]);
            group.all_reduce_fused(&mut tensors, Reduction::Sum)
        });
    });
    run_ranks(&script, 3);
}

#[test]
fn types_of_one_width_reductions_roots_ops_and_groups_that_differ_show_both_calls() {
    let script = Script::new(|| {
        check("type", &[], &["rank 1 made all_reduce (sum) of bf16[8]", "of f16[8]"], |group, is_odd| {
            match is_odd {
                true => group.all_reduce(&mut [bf16::ONE; 8], Reduction::Sum),
                false => group.all_reduce(&mut [f16::ONE; 8], Reduction::Sum),
            }
        });
        check("reduction", &[], &["(max)", "(sum)"], |group, is_odd| {
            group.all_reduce(&mut [1u8], if is_odd { Reduction::Max } else { Reduction::Sum })
        });
        check(
            "root",
            &[0, 2],
            &["rank 1 made broadcast of u8[1] with root 2", "with root 0"],
            |group, is_odd| group.broadcast(&mut [1u8], if is_odd { 2 } else { 0 }),
        );
        check("op", &[], &["rank 1 made all_to_all of u8[3]", "all_reduce"], |group, is_odd| match is_odd {
            true => group.all_to_all(&mut [1u8; 3]),
            false => group.all_reduce(&mut [1u8; 3], Reduction::Sum),
        });
        check("groups", &[], &["sub_group into", "{1, 0}, {2}", "{0, 1}, {2}"], |group, is_odd| {
            let pair = ReplicaGroup::new(if is_odd { [1, 0] } else { [0, 1] });
            group.sub_group(&[pair, ReplicaGroup::new([2])]).map(drop)
        });
        check("pairs", &[0, 1, 2], &["[1 -> 2]", "[0 -> 2]"], |group, is_odd| {
            group.permute(&mut [1u8], &[(usize::from(is_odd), 2)])
        });
        check("refusal", &[], &["rank 1 made a call that was refused", "mean", "(sum)"], |group, is_odd| {
            group
                .all_reduce(&mut [1u8], if is_odd { Reduction::Mean } else { Reduction::Sum })
                .or_else(|_| group.barrier())
        });
        check("in a sub-group", &[0], &["call 0 of sub-group {1, 2}", "f32[2]", "f32[3]"], |group, _| {
            sum(&group.split(u64::from(group.rank() > 0), 0)?, group.rank() + 1)
        });
    });
    run_ranks(&script, 3);
}

#[test]
fn an_extra_call_is_found_at_the_first_call_that_differs() {
    let script = Script::new(|| {
        check("extra", &[], &["disagree on call 3:", "f32[4]", "f32[3]"], |group, is_odd| {
            let lens = if is_odd { &[1, 2, 3, 3, 4, 5][..] } else { &[1, 2, 3, 4, 5] };
            lens.iter().try_for_each(|&len| sum(group, len))
        });
        check(
            "extra, far behind the root",
            &[],
            &["disagree on call 700:", "u8[2]", "u8[1]"],
            |group, is_odd| {
                (0..5000).try_for_each(|call| {
                    group.broadcast(&mut vec![0u8; 1 + usize::from(is_odd && call == 700)], 0)
                })
            },
        );
    });
    run_ranks(&script, 3);
}

#[test]
fn the_two_ends_of_a_ragged_split_or_a_message_must_agree() {
    /// Rank 0 sends `sent` elements to rank 1, which expects `expected`. Nothing else moves.
    fn ragged(group: &Communicator, sent: usize, expected: usize) -> Result<()> {
        let (sent, expected) = [(sent, 0), (0, expected), (0, 0)][group.rank()];
        group.all_to_all_ragged(&vec![0u32; sent], &[0, sent, 0], &mut vec![0; expected], &[expected, 0, 0])
    }
    let script = Script::new(|| {
        let texts = ["all_to_all_ragged of u32: rank 0 sends 5 elements to rank 1, which expects 3"];
        check("more", &[0, 2], &texts, |group, _| ragged(group, 5, 3));
        check("unexpected", &[0, 2], &["sends 2 elements", "expects 0"], |group, _| ragged(group, 2, 0));
        check("none", &[0, 2], &["sends 0 elements", "expects 900000"], |group, _| ragged(group, 0, 900_000));
        let texts = ["tag 7: rank 0 sends f32[2], but rank 1 receives u32[2]"];
        check("message", &[0, 2], &texts, |group, _| match group.rank() {
            0 => group.send(&[0f32; 2], 1, 7),
            1 => group.receive(&mut [0u32; 2], 0, 7),
            _ => Ok(()),
        });
    });
    run_ranks(&script, 3);
}

#[test]
fn calls_whose_schedules_never_meet_are_found_too() {
    let script = Script::new(|| {
        let texts = ["with root 0", "with root 1"];
        check("each waits", &[], &texts, |group, _| group.broadcast(&mut [1u8], 1 - group.rank()));
        check("each sends", &[0, 1], &texts, |group, _| group.broadcast(&mut [1u8], group.rank()));
        check("each sends much", &[], &texts, |group, _| {
            group.broadcast(&mut vec![0u8; 64 << 20], group.rank())
        });
        check("each gathers", &[], &texts, |group, _| group.gather_into(&[1u8], &mut [0; 2], group.rank()));
        check("neither sends", &[0, 1], &["[0 -> 0]", "[1 -> 1]"], |group, _| {
            group.permute(&mut [1u8], &[(group.rank(), group.rank())])
        });
    });
    run_ranks(&script, 2);
}

#[test]
fn a_rank_whose_own_call_succeeded_learns_as_it_closes() {
    let script = Script::new(|| {
        let group = Communicator::from_env().unwrap();
        drop(group.broadcast(&mut [1u8], group.rank()));
        assert_error(&group.close().unwrap_err(), ErrorKind::Mismatch, &["with root 0", "with root 1"]);
    });
    run_ranks(&script, 2);
}

#[test]
fn in_a_large_group_two_ranks_that_wait_for_each_other_need_no_other_to_find_out() {
    let cluster = Cluster::serve(&[]);
    on_each(form(&cluster, 20, Links::Shm), |group| {
        let error = match group.rank() {
            rank @ (3 | 7) => group.permute(&mut [0u8], &[(10 - rank, rank)]).unwrap_err(),
            _ => await_failure(&group),
        };
        assert_error(&error, ErrorKind::Mismatch, &["[7 -> 3]", "[3 -> 7]"]);
    });
}

#[test]
fn status_shows_why_a_group_broke() {
    let cluster = Cluster::serve(&[]);
    let groups = form(&cluster, 2, Links::Shm);
    let error = on_each(&groups, |group| sum(group, group.rank()).unwrap_err()).remove(0);
    let status = wait_for_groups(&cluster, |groups| groups[0]["state"] == "GROUP_STATE_BROKEN");
    assert_eq!(status[0]["failure"]["message"], error.to_string());
    assert!(status_text(&cluster).contains(&format!("broken  2 of 2  {error}")));
}
