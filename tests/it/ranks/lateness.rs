//! Processes that are alive, but late.

use serde_json::json;

use super::*;

#[test]
fn the_deadline_of_every_call_names_the_rank_that_never_made_it() {
    type Call = fn(&Communicator) -> Result<()>;
    let script = Script::new(|| {
        let calls: [(&str, Call); 17] = [
            ("barrier", |group| group.barrier()),
            ("all_reduce", |group| group.all_reduce(&mut [0u8; 3], Reduction::Sum)),
            ("all_reduce_fused", |group| group.all_reduce_fused(&mut [[0u8; 3]], Reduction::Sum)),
            ("reduce", |group| group.reduce(&mut [0u8; 3], Reduction::Sum, 0)),
            ("reduce_scatter", |group| group.reduce_scatter(&mut [0u8; 3], Reduction::Sum)),
            ("broadcast", |group| group.broadcast(&mut [0u8; 3], 2)),
            ("all_gather", |group| group.all_gather(&mut [0u8; 3])),
            ("all_gather_ragged", |group| group.all_gather_ragged(&[0u8]).map(drop)),
            ("gather", |group| group.gather_into(&[0u8], &mut [0; 3], 0)),
            ("scatter", |group| group.scatter_into(&[], &mut [0u8], 2)),
            ("all_to_all", |group| group.all_to_all(&mut [0u8; 3])),
            ("all_to_all_ragged", |group| group.all_to_all_ragged(&[0u8; 3], &[1; 3], &mut [0; 3], &[1; 3])),
            ("permute", |group| group.permute(&mut [0u8], &[(2, 0)])),
            ("split", |group| group.split(0, 0).map(drop)),
            ("sub_group", |group| group.sub_group(&[]).map(drop)),
            ("receive", |group| group.receive(&mut [0u8], 2, 0)),
            ("send", |group| group.send(&vec![0u8; 64 << 20], 2, 0)),
        ];
        // Rank 0 alone is impatient, and it joins last, so that its timeout is not spent on the others' start.
        let everyone = as_member_of("everyone").join().unwrap();
        let join = |name: &str| {
            as_member_of(name).timeout(if everyone.rank() == 0 { SHORT } else { PATIENCE }).start()
        };
        let joins = (everyone.rank() != 0).then(|| calls.map(|(name, _)| join(name)));
        everyone.barrier().unwrap();
        let joins = joins.unwrap_or_else(|| calls.map(|(name, _)| join(name)));
        on_each(calls.into_iter().zip(joins), |((name, call), joining)| {
            let group = joining.wait().unwrap();
            let outcome = if group.rank() == 2 { Ok(()) } else { call(&group) };
            let error = outcome.err().unwrap_or_else(|| await_failure(&group));
            assert_error(
                &error,
                ErrorKind::Timeout,
                &["rank 0 timed out after 3s", name, "rank 2 did not make the call"],
            );
            assert_eq!(error.ranks(), [2], "{error}");
        });
    });
    const SHORT: Duration = Duration::from_secs(3);
    run_ranks(&script, 3);
}

#[test]
fn status_shows_who_waits_for_whom_and_ranks_that_are_many_heartbeats_late_are_not_dead() {
    let script = Script::new(|| {
        let group = Communicator::from_env().unwrap();
        group.barrier().unwrap();
        if group.rank() >= 2 {
            as_member_of("released").join().unwrap();
        }
        let mut values = [1.0; 4];
        group.allreduce_sum_f64(&mut values).and(group.close()).unwrap();
        assert_eq!(values, [4.0; 4]);
    });
    let cluster = Cluster::serve(&["--heartbeat-timeout", "2s"]);
    let ranks = start_ranks(&script, &cluster, 4, "shm");
    let seconds = |groups: &[Value]| {
        groups[0]["members"][0]["waits"][0]["duration"]
            .as_str()
            .unwrap()
            .trim_end_matches('s')
            .parse::<f64>()
            .unwrap()
    };
    let groups = wait_for_groups(&cluster, |groups| are_waiting(groups, &[0, 1]) && seconds(groups) > 5.0);
    assert_eq!((&groups[0]["name"], &groups[0]["state"]), (&json!("job"), &json!("GROUP_STATE_ACTIVE")));
    let [early, late] = [0, 3].map(|rank| &groups[0]["members"][rank]);
    assert_eq!((&early["calls"], &late["calls"], &late["waits"]), (&json!(2), &json!(1), &json!([])));
    assert_eq!(early["waits"][0]["ranks"], json!([2, 3]));
    let text = status_text(&cluster);
    assert_eq!(
        text.matches("waits for ranks 2, 3 in call 1, all_reduce (sum) of f64[4]").count(),
        2,
        "{text}"
    );

    on_each(0..2, |rank| member(&cluster, "released", 4).rank(rank).join().unwrap());
    for mut rank in ranks {
        rank.wait().success();
    }
}

#[test]
fn ranks_that_wait_for_each_other_in_different_sub_groups_are_told_where_the_other_is() {
    let cluster = Cluster::serve(&[]);
    let patient = member(&cluster, "g", 2).rank(1).start();
    let groups =
        [member(&cluster, "g", 2).timeout(Duration::from_secs(3)).join().unwrap(), patient.wait().unwrap()];
    on_each(groups, |group| {
        let parts = [0, 1].map(|key| group.split(0, key * -(group.rank() as i64)).unwrap());
        let texts = [
            "sub-group {0, 1}, barrier: rank 1 did not make the call",
            "for rank 0 in call 0 of sub-group {1, 0}",
        ];
        assert_error(&parts[group.rank()].barrier().unwrap_err(), ErrorKind::Timeout, &texts);
    });
}
