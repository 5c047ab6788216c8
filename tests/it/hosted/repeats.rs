//! A repeated call gives the kept result, and never runs twice.

use super::*;

#[tokio::test]
async fn only_the_latest_call_can_be_repeated_and_only_as_it_was() {
    let cluster = Cluster::start(2, &[]);
    let ranks = Rank::all::<2>(&cluster, "key: 'k'");
    for sequence in 0..2 {
        let call = sum_of(&[sequence as i64 + 1]);
        join_all(ranks.iter().map(async |rank| values(rank.call(sequence, &call).await))).await;
    }
    let [rank, other] = ranks;
    assert_eq!(values(rank.call(1, &sum_of(&[2])).await), [4]);
    assert_eq!(values(rank.direct().await.call(1, &sum_of(&[2])).await), [4]);
    let maximum = format!("all_reduce {{ reduction: REDUCTION_MAX }} {}", tensor(&[1], &[2]));
    for changed in [sum_of(&[3]), maximum, format!("{SUM} {}", tensor(&[1, 1], &[2])), BARRIER.to_owned()] {
        refused(rank.call(1, &changed).await, Code::FailedPrecondition, "other arguments or values");
    }
    refused(
        rank.call(0, &sum_of(&[1])).await,
        Code::FailedPrecondition,
        "no longer kept; the next call is 2",
    );
    refused(rank.call(3, BARRIER).await, Code::FailedPrecondition, "skips ahead; the next call is 2");
    tokio::try_join!(rank.call(2, BARRIER), other.call(2, BARRIER)).unwrap();
}

#[tokio::test]
async fn a_job_without_keys_that_starts_again_never_gets_the_last_job_s_answers() {
    let cluster = Cluster::start(2, &[]);
    let broadcast = format!("broadcast {{ root: 0 }} {}", tensor(&[1], &[5]));
    for call in [sum_of(&[1]), broadcast, BARRIER.to_owned()] {
        let ranks = Rank::all::<2>(&cluster, "");
        let first = async {
            let (mut session, _) = ranks[0].open(0).await.unwrap();
            session.call(0, &call, &Bytes::new()).await
        };
        let (by_session, by_unary_call) = tokio::join!(first, ranks[1].call(0, &call));
        by_session.and(by_unary_call).unwrap();
        for rank in &ranks {
            let text = "give each run of a job a new member.key";
            refused(rank.call(0, &call).await, Code::FailedPrecondition, text);
            refused(rank.direct().await.call(0, &call).await, Code::FailedPrecondition, text);
        }
        refused(ranks[1].open(0).await, Code::FailedPrecondition, "has been answered already");
        tokio::try_join!(ranks[0].leave(""), ranks[1].leave("")).unwrap();
    }
}

#[tokio::test]
async fn a_job_without_keys_that_dies_in_its_first_call_leaves_that_call_to_no_later_job() {
    let cluster = Cluster::start(2, &[]);
    let (call, no_data) = (sum_of(&[1]), Bytes::new());
    for (is_direct, is_session) in [(false, false), (false, true), (true, false), (true, true)] {
        let group = format!("{is_direct} {is_session}");
        let new_job = || [0, 1].map(|rank| Rank::new(&cluster, &group, 2, rank, ""));
        let [rank, late] = new_job();
        tokio::try_join!(rank.join(), late.join()).unwrap();
        let rank = if is_direct { rank.direct().await } else { rank };
        let first_call = async {
            if is_session {
                drop(rank.open(0).await.unwrap().0.call(0, &call, &no_data).await);
            } else {
                drop(rank.call(0, &call).await);
            }
        };
        tokio::select! {
            () = first_call => panic!("the call cannot end before the other rank makes it"),
            _ = wait_of(&cluster, 0) => {}
        }
        drop((rank, late));
        eventually("rank 0 to expire", async || {
            (cluster.status().await.workers.iter().map(|it| it.slots_used).sum::<u32>() == 1).then_some(())
        })
        .await;

        let [rank, late] = new_job();
        let text = "its connection closed during call 0";
        assert_eq!(refused(late.call(0, &call).await, Code::Aborted, text), "0");
        assert_eq!(refused(rank.call(0, &call).await, Code::NotFound, text), "0");
        tokio::try_join!(rank.leave("over"), late.leave("over")).unwrap();
    }
}

#[tokio::test]
async fn a_job_without_keys_that_has_joined_and_died_leaves_its_group_to_no_later_job() {
    let cluster = Cluster::start(2, &[]);
    for is_session in [false, true] {
        let open = async |rank: &Rank| {
            if is_session {
                rank.open(0).await.map(|(session, _)| Some(session))
            } else {
                rank.join().await.map(|_| None)
            }
        };
        let rank = |rank| Rank::new(&cluster, &is_session.to_string(), 2, rank, "");
        let [root, other] = [0, 1].map(rank);
        let (_, session) = tokio::try_join!(root.join(), open(&other)).unwrap();
        root.call(0, &format!("broadcast {{ root: 0 }} {}", tensor(&[1], &[5]))).await.unwrap();
        // The same client may still renew its lease.
        if !is_session {
            other.join().await.unwrap();
        }
        drop((session, other));
        // Until the server has seen a connection close, its client may still be there.
        let has_closed = |refusal: &Status| refusal.message().contains("on a connection that has closed");
        let refusal = eventually("a refusal", async || open(&rank(1)).await.err().filter(has_closed)).await;
        refused(Err::<(), _>(refusal), Code::FailedPrecondition, "give each run of a job a new member.key");
    }
}

#[tokio::test]
async fn a_rank_without_a_key_whose_client_dies_while_it_joins_makes_way_for_the_next() {
    let cluster = Cluster::start(1, &[]);
    let members =
        async || cluster.status().await.groups.iter().map(|group| group.members.len()).sum::<usize>();
    for way in ["call", "join", "session", "proxy"] {
        let rank = |rank| Rank::new(&cluster, way, 2, rank, "");
        let dying = rank(0);
        let request = async {
            match way {
                "call" => drop(dying.call(0, BARRIER).await),
                "join" => drop(dying.join().await),
                "session" => drop(dying.open(0).await),
                _ => {
                    let mut request =
                        tonic::Request::new(proto::JoinGroupRequest { member: Some(dying.member.clone()) });
                    request.metadata_mut().insert("x-forwarded-proto", "http".parse().unwrap());
                    drop(dying.client.clone().join_group(request).await);
                }
            }
        };
        tokio::select! {
            () = request => panic!("the group cannot form without the other rank"),
            () = eventually("the rank to come", async || (members().await == 1).then_some(())) => {}
        }
        // A proxy's connection stays open.
        let _proxy = Some(dying).filter(|_| way == "proxy");
        eventually("the rank to leave", async || (members().await == 0).then_some(())).await;
        wait_for_use(&cluster, &[(0, 0)]).await;
        let (ranks, call) = ([0, 1].map(rank), sum_of(&[2]));
        assert_eq!(
            join_all(ranks.iter().map(async |rank| values(rank.call(0, &call).await))).await,
            [[4]; 2]
        );
        tokio::try_join!(ranks[0].leave(""), ranks[1].leave("")).unwrap();
    }
}

#[tokio::test]
async fn a_rank_without_a_key_may_make_each_request_on_a_new_connection() {
    let cluster = Cluster::start(2, &[]);
    let rank = |rank| Rank::new(&cluster, "g", 2, rank, "");
    let broadcast = |values: &str| {
        format!("broadcast {{ root: 0 }} tensor {{ element_type: ELEMENT_TYPE_S64 dimensions: 1 {values} }}")
    };
    join_all([0, 1].map(async |number| rank(number).join().await.unwrap())).await;
    // The root's call returns before the other rank has made it.
    rank(0).call(0, &broadcast("ints: 5")).await.unwrap();
    assert_eq!(values(rank(1).call(0, &broadcast("")).await), [5]);
    rank(1).join().await.unwrap();
    join_all([0, 1].map(async |number| rank(number).call(1, BARRIER).await.unwrap())).await;
}

#[tokio::test]
async fn a_call_goes_on_when_its_request_is_cancelled() {
    let cluster = Cluster::start(1, &[]);
    let [rank, other] = Rank::joined(&cluster, "").await;
    let call = sum_of(&[1]);
    tokio::select! {
        _ = rank.call(0, &call) => panic!("the call cannot end before the other rank makes it"),
        _ = wait_of(&cluster, 0) => {}
    }
    refused(rank.call(1, BARRIER).await, Code::FailedPrecondition, "call 0 is still running");
    assert_eq!(values(other.call(0, &sum_of(&[2])).await), [3]);
    assert_eq!(values(rank.call(0, &call).await), [3]);
}

#[tokio::test]
async fn an_expired_rank_is_an_error_until_it_has_left() {
    let cluster = Cluster::start(1, &[]);
    let [rank] = Rank::all(&cluster, "lease { seconds: 1 }");
    rank.call(0, BARRIER).await.unwrap();
    wait_for_use(&cluster, &[(0, 0)]).await;
    for sequence in [0, 1] {
        let text = r#"rank 0 of group "g" has expired, after a lease of 1s"#;
        assert_eq!(refused(rank.call(sequence, BARRIER).await, Code::NotFound, text), "0");
    }
    rank.leave("").await.unwrap();
    refused(rank.call(1, BARRIER).await, Code::NotFound, "is not hosted here");
    assert_eq!(values(rank.call(0, &sum_of(&[7])).await), [7]);
}

#[tokio::test]
async fn ranks_outlast_the_coordinator() {
    let mut cluster = Cluster::start(2, &[]);
    let ranks = Rank::joined::<2>(&cluster, "").await;
    let direct = [ranks[0].direct().await, ranks[1].direct().await];
    let (mut relayed, _) = ranks[0].open(0).await.unwrap();
    cluster.coordinator.signal(rustix::process::Signal::KILL);
    cluster.coordinator.wait();
    relayed.next().await.unwrap_err();
    let call = sum_of(&[2]);
    assert_eq!(join_all(direct.iter().map(async |rank| values(rank.call(0, &call).await))).await, [[4]; 2]);

    let listen = cluster.url.trim_start_matches("http://");
    cluster.coordinator = Cluster::serve(&["--listen", listen, "--warm-up", "2m"]).coordinator;
    let ranks = Rank::all::<2>(&cluster, "");
    let calls = ranks.iter().map(async |rank| values(rank.call(1, &sum_of(&[3])).await));
    assert_eq!(join_all(calls).await, [[6]; 2]);
    wait_for_use(&cluster, &[(1, 8), (1, 8)]).await;
}

#[tokio::test]
async fn a_leave_that_failed_fails_again() {
    let cluster = Cluster::start(1, &[]);
    let [rank, other] = Rank::joined(&cluster, "").await;
    let (direct, sum) = (rank.direct().await, sum_of(&[1]));
    tokio::join!(rank.call(0, BARRIER), other.call(0, &sum)).0.unwrap_err();
    for client in [&rank, &rank, &direct] {
        refused(client.leave("").await, Code::FailedPrecondition, "ranks disagree");
    }
}
