//! Slots, and who may be which rank.

use super::*;

#[tokio::test]
async fn a_group_gets_slots_for_all_its_ranks_or_is_refused() {
    let cluster = Cluster::start(2, &["--slots", "2"]);
    let [first, second, third] = Rank::all(&cluster, "");
    let waiting = tokio::spawn(async move { first.join().await });
    wait_for_use(&cluster, &[(2, 0), (1, 0)]).await;
    let text = "it needs 2 slots for 2 hosted ranks, and the pool of 2 workers has 1 of 4 free";
    refused(Rank::new(&cluster, "other", 2, 0, "").join().await, Code::ResourceExhausted, text);
    tokio::try_join!(second.join(), third.join()).unwrap();
    assert_eq!(waiting.await.unwrap().unwrap().worker, "w0");
    let members = cluster.status().await.groups.remove(0).members;
    assert_eq!(members[0].process, "client 127.0.0.1 on worker w0");
}

#[tokio::test]
async fn a_taken_rank_or_another_world_size_is_refused_with_the_reason() {
    let cluster = Cluster::start(1, &[]);
    let url = cluster.url.clone();
    let embedded =
        tokio::task::spawn_blocking(|| crossrep::Communicator::builder("g", 2).rank(1).server(url).join());
    let holder = Rank::new(&cluster, "g", 2, 0, "key: 'mine'");
    holder.join().await.unwrap();
    let _embedded = embedded.await.unwrap().unwrap();
    let conflict = Code::FailedPrecondition;
    let rival = Rank::new(&cluster, "g", 2, 0, "key: 'theirs'");
    assert_eq!(refused(rival.call(0, BARRIER).await, conflict, "taken by a client with another key"), "0");
    refused(rival.leave("").await, conflict, "taken");
    refused(Rank { member: rival.member, ..holder.direct().await }.join().await, conflict, "taken");
    assert_eq!(refused(Rank::new(&cluster, "g", 2, 1, "").join().await, conflict, "taken by pid"), "1");
    for (size, rank) in [(3, 0), (3, 2), (100, 99)] {
        refused(Rank::new(&cluster, "g", size, rank, "").join().await, conflict, "world size of 2, not");
    }
    assert_eq!(cluster.status().await.workers[0].slots_used, 1);
}

#[tokio::test]
async fn a_join_that_times_out_lists_who_is_missing_and_can_be_tried_again() {
    let cluster = Cluster::start(1, &[]);
    let impatient = Rank::new(&cluster, "g", 3, 1, "timeout { nanos: 200000000 }");
    let answer = impatient.call(0, BARRIER).await;
    assert_eq!(refused(answer, Code::DeadlineExceeded, "ranks 0, 2 never joined"), "0,2");
    assert_eq!(cluster.status().await.workers[0].slots_used, 0);
    Rank::joined::<3>(&cluster, "").await;
}

#[tokio::test]
async fn members_with_only_a_key_are_assigned_ranks() {
    let cluster = Cluster::start(1, &[]);
    let mut ranks = Rank::all::<3>(&cluster, "");
    for (index, key) in [(0, "a"), (2, "b")] {
        (ranks[index].member.rank, ranks[index].member.key) = (None, key.into());
    }
    let mut numbers = join_all(ranks.iter().map(async |rank| rank.join().await.unwrap().rank)).await;
    let gathers = ranks.iter().zip(&numbers).map(async |(rank, &number)| {
        values(rank.call(0, &format!("all_gather {{}} {}", tensor(&[], &[number.into()]))).await)
    });
    assert_eq!(join_all(gathers).await, [[0, 1, 2]; 3]);
    assert_eq!(numbers.remove(1), 1);
}

#[tokio::test]
async fn a_rank_that_has_left_can_join_again_at_once_in_a_full_pool() {
    let cluster = Cluster::start(2, &["--slots", "1"]);
    let lives = Rank::all::<2>(&cluster, "").map(async |rank| {
        for life in 0..20 {
            assert_eq!(values(rank.call(0, &sum_of(&[life])).await), [2 * life]);
            rank.leave("").await.unwrap();
        }
        rank.leave("").await.unwrap();
    });
    join_all(lives).await;
}

#[tokio::test]
async fn a_bad_member_is_refused() {
    let cluster = Cluster::start(1, &[]);
    let long_key = format!("group: 'g' world_size: 1 key: '{}'", "k".repeat(257));
    for (member, text) in [
        ("world_size: 1 rank: 0", "the group's name is empty"),
        (r"group: 'a\nb' world_size: 1 rank: 0", "control character"),
        ("group: 'g' rank: 0", "the world size is 0"),
        ("group: 'g' world_size: 4294967295 rank: 0", "must be from 1 to 4096"),
        ("group: 'g' world_size: 2 rank: 2", "has no rank 2"),
        ("group: 'g' world_size: 2", "set rank"),
        ("group: 'g' world_size: 2 rank: 0 hosted_ranks: 3", "hosted_ranks is 3"),
        ("group: 'g' world_size: 2 rank: 0 lease { nanos: 1 }", "lease must be"),
        ("group: 'g' world_size: 2 rank: 0 timeout { seconds: -1 }", "timeout must be"),
        (&long_key, "the key has 257 bytes"),
    ] {
        let rank = Rank { client: RankServiceClient::new(cluster.channel()), member: from_text(member) };
        refused(rank.join().await, Code::InvalidArgument, text);
    }
}
