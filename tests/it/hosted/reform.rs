//! Hosted ranks that go on after a loss.

use crossrep::{Collective, CollectiveExt, Communicator, Reduction};

use super::*;
use crate::harness::{crossrep, run};

const REFORM: &str = "reform {}";

fn newcomer(cluster: &Cluster) -> Rank {
    Rank {
        client: RankServiceClient::new(cluster.channel()),
        member: from_text(r#"group: "g" key: "new" newcomer: true"#),
    }
}

#[tokio::test]
async fn a_rank_that_announces_its_leaving_fails_no_call() {
    let cluster = Cluster::start(1, &[]);
    let [leaver, stayers @ ..] = Rank::joined::<3>(&cluster, "key: 'k'").await;
    let leave = async {
        leaver.call(0, "changes { leave: true }").await.unwrap();
        leaver.leave("").await.unwrap();
    };
    let stay = join_all(stayers.iter().map(async |rank| {
        assert_eq!(rank.call(0, "changes {}").await.unwrap().leaving, [0]);
        assert_eq!(rank.call(1, REFORM).await.unwrap().epoch.unwrap().left, [0]);
        rank.call(2, "barrier {}").await.unwrap();
    }));
    tokio::join!(leave, stay);
}

#[tokio::test]
async fn survivors_go_on_without_a_rank_that_left_its_worker_and_take_in_a_newcomer() {
    let cluster = Cluster::start(1, &[]);
    let [gone, survivors @ ..] = Rank::joined::<3>(&cluster, "key: 'k'").await;
    gone.leave("enough").await.unwrap();
    join_all(survivors.iter().map(async |rank| {
        assert_eq!(refused(rank.call(0, "agree { vote: true }").await, Code::Aborted, "enough"), "0");
        let epoch = rank.call(1, REFORM).await.unwrap().epoch.unwrap();
        let expected = format!(
            "number: 1 rank: {} world_size: 2 stayed: [1, 2] left: 0 since: [0, 0] vote: false",
            rank.number() - 1
        );
        assert_eq!(epoch, from_text(&expected));
        assert_eq!(rank.call(1, REFORM).await.unwrap().epoch, Some(epoch));
    }))
    .await;

    let mean = |value: i64| {
        format!(
            "all_reduce {{ reduction: REDUCTION_MEAN }} tensor {{ element_type: ELEMENT_TYPE_F32 floats: {value} }}"
        )
    };
    let old = join_all(survivors.iter().map(async |rank| {
        let mut sequence = 2;
        while rank.call(sequence, "newcomers {}").await.unwrap().newcomers == Some(0) {
            sequence += 1;
        }
        rank.call(sequence + 1, REFORM).await.unwrap();
        rank.call(sequence + 2, &mean(rank.number())).await.unwrap().tensor.unwrap().floats
    }));
    let new = async {
        let rank = newcomer(&cluster);
        assert_eq!(
            rank.join().await.unwrap().epoch,
            Some(from_text("number: 2 rank: 2 world_size: 3 stayed: [0, 1] since: [0, 0, 2]"))
        );
        rank.call(0, &mean(9)).await.unwrap().tensor.unwrap().floats
    };
    assert_eq!(tokio::join!(old, new), (vec![vec![4.0]; 2], vec![4.0]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_drain_breaks_the_group_after_its_grace_and_hosted_and_embedded_ranks_go_on() {
    let mut cluster = Cluster::start(2, &[]);
    let builder = Communicator::builder("g", 3).server(&cluster.url).timeout(PATIENCE).rank(2);
    let embedded = tokio::task::spawn_blocking(|| {
        let group = builder.join().unwrap();
        assert!(group.barrier().unwrap_err().to_string().contains("its worker was drained"));
        let (group, mut sum) = (group.reform().unwrap(), [10i64]);
        group.all_reduce(&mut sum, Reduction::Sum).unwrap();
        (group.rank(), sum)
    });
    let [drained, other] = [0, 1].map(|rank| Rank::new(&cluster, "g", 3, rank, "hosted_ranks: 2"));
    let worker = tokio::join!(drained.join(), other.join()).0.unwrap().worker;

    run(&mut crossrep(&["drain", &worker, "--grace=100ms", "--server", &cluster.url])).success();
    cluster.workers[worker[1..].parse::<usize>().unwrap()].wait().success();
    refused(drained.call(0, BARRIER).await, Code::Aborted, "it was drained");
    assert_eq!(other.call(0, REFORM).await.unwrap().epoch.unwrap().left, [0]);
    assert_eq!(values(other.call(1, &sum_of(&[1])).await), [11]);
    assert_eq!(embedded.await.unwrap(), (1, [11]));
}

#[tokio::test]
async fn leaving_ends_a_reform_that_waits_and_a_failed_one_ends_the_membership() {
    let cluster = Cluster::start(1, &[]);
    let [waiting, failing] =
        [("", 0), ("timeout { seconds: 3 }", 1)].map(|(more, rank)| Rank::new(&cluster, "g", 2, rank, more));
    let both = "reform { min_size: 3 }";
    let give_up = async {
        refused(failing.call(0, both).await, Code::DeadlineExceeded, "needs at least 3");
        refused(failing.call(1, BARRIER).await, Code::NotFound, "has left its group");
        waiting.leave("enough").await.unwrap();
        failing.leave("").await.unwrap();
    };
    refused(tokio::join!(waiting.call(0, both), give_up).0, Code::NotFound, "has left its group");
    wait_for_use(&cluster, &[(0, 0)]).await;
}

#[tokio::test]
async fn members_with_a_min_size_found_their_group_and_one_that_starts_again_takes_its_place_back() {
    let cluster = Cluster::start(1, &[]);
    let [stayer, restarted] = ["a", "b"].map(|key| Rank {
        client: RankServiceClient::new(cluster.channel()),
        member: from_text(&format!("group: 'g' key: '{key}' min_size: 2 max_size: 2")),
    });
    for place in join_all([stayer.join(), restarted.join()]).await {
        assert_eq!(place.unwrap().epoch.map(|epoch| (epoch.number, epoch.world_size)), Some((0, 2)));
    }
    restarted.leave("it has started again").await.unwrap();
    refused(stayer.call(0, "barrier {}").await, Code::Aborted, "it has started again");
    let (reformed, rejoined) = tokio::join!(stayer.call(1, REFORM), restarted.join());
    assert_eq!(reformed.unwrap().epoch.unwrap().world_size, 2);
    assert_eq!(rejoined.unwrap().epoch.unwrap().since, [0, 1]);
}
