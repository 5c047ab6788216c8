//! Every op, between hosted ranks and beside an embedded one.

use crossrep::{Collective, CollectiveExt, Communicator, Reduction, ReplicaGroup};

use super::*;

/// The dimensions and the values of a result, if it has a tensor.
fn contents(result: proto::CallResult) -> Option<(Vec<i64>, Vec<i64>)> {
    result.tensor.map(|tensor| (tensor.dimensions, tensor.ints))
}

#[tokio::test]
async fn four_unary_calls_are_an_all_reduce_spread_over_the_pool() {
    let cluster = Cluster::start(2, &[]);
    let ranks = Rank::all::<4>(&cluster, "");
    let sums =
        join_all(ranks.iter().map(async |rank| values(rank.call(0, &sum_of(&[1, rank.number()])).await)));
    assert_eq!(sums.await, [[4, 6]; 4]);
    wait_for_use(&cluster, &[(2, 32), (2, 32)]).await;
    for rank in &ranks {
        rank.leave("").await.unwrap();
    }
    let status = cluster.status().await;
    assert!(status.groups.is_empty() && status.workers.iter().all(|worker| worker.slots_used == 0));
    wait_for_use(&cluster, &[(0, 0), (0, 0)]).await;
}

#[tokio::test]
async fn ops_cut_and_join_along_the_first_dimension() {
    let cluster = Cluster::start(2, &[]);
    let ranks = Rank::all::<2>(&cluster, "");
    let inputs = [tensor(&[2, 2], &[1, 2, 3, 4]), tensor(&[2, 2], &[10, 20, 30, 40])];
    let some = |dimensions: &[i64], values: &[i64]| Some((dimensions.to_vec(), values.to_vec()));
    let (sum, all) = (some(&[2, 2], &[11, 22, 33, 44]), some(&[4, 2], &[1, 2, 3, 4, 10, 20, 30, 40]));
    let second = some(&[2, 2], &[10, 20, 30, 40]);
    let cases = [
        (SUM, [sum.clone(), sum.clone()]),
        ("reduce { reduction: REDUCTION_SUM root: 1 }", [None, sum]),
        ("reduce_scatter { reduction: REDUCTION_MAX }", [some(&[1, 2], &[10, 20]), some(&[1, 2], &[30, 40])]),
        ("broadcast { root: 1 }", [second.clone(), second.clone()]),
        ("all_gather {}", [all.clone(), all.clone()]),
        ("gather {}", [all, None]),
        ("scatter {}", [some(&[1, 2], &[1, 2]), some(&[1, 2], &[3, 4])]),
        ("all_to_all {}", [some(&[2, 2], &[1, 2, 10, 20]), some(&[2, 2], &[3, 4, 30, 40])]),
        ("permute { source_target_pairs { source: 1 } }", [second, some(&[2, 2], &[0; 4])]),
    ];
    for (sequence, (op, expected)) in (0..).zip(cases) {
        let calls = ranks.iter().zip(&inputs).map(async |(rank, input)| {
            contents(rank.call(sequence, &format!("{op} {input}")).await.unwrap())
        });
        assert_eq!(join_all(calls).await, expected, "{op}");
    }
    let scalars = ranks.iter().map(async |rank| {
        contents(rank.call(9, &format!("all_gather {{}} {}", tensor(&[], &[rank.number()]))).await.unwrap())
    });
    assert_eq!(join_all(scalars).await, [some(&[2], &[0, 1]), some(&[2], &[0, 1])]);
    let empty = join_all(ranks.iter().map(async |rank| values(rank.call(10, &sum_of(&[])).await))).await;
    assert_eq!(empty, [[0; 0]; 2]);
}

/// Rank 1's side of the test below.
fn embedded_rank(url: String) -> crossrep::Result<()> {
    let group = Communicator::builder("g", 2).server(url).join()?;
    let after = |call: &dyn Fn(&mut [i64]) -> crossrep::Result<()>| {
        let mut values = [10, 20];
        call(&mut values).map(|()| values)
    };
    assert_eq!(after(&|values| group.all_reduce(values, Reduction::Sum))?, [11, 22]);
    assert_eq!(after(&|values| group.reduce(values, Reduction::Product, 1))?, [10, 40]);
    assert_eq!(after(&|values| group.reduce_scatter(values, Reduction::Sum))?, [10, 22]);
    assert_eq!(after(&|values| group.broadcast(values, 1))?, [10, 20]);
    assert_eq!(after(&|values| group.all_gather(values))?, [1, 20]);
    assert_eq!(after(&|values| group.gather(values, 0))?, [10, 20]);
    assert_eq!(after(&|values| group.scatter(values, 1))?, [10, 20]);
    assert_eq!(after(&|values| group.all_to_all(values))?, [2, 20]);
    assert_eq!(after(&|values| group.permute(values, &[(0, 1), (1, 0)]))?, [1, 2]);
    assert_eq!(group.all_gather_ragged(&[30i64])?, (vec![1, 2, 30], vec![2, 1]));
    assert_eq!(group.gather_ragged(&[30i64], 1)?, (vec![1, 2, 30], vec![2, 1]));
    assert_eq!(after(&|values| group.all_to_all_ragged(&[7, 8, 9], &[3, 0], values, &[2, 0]))?, [1, 2]);
    assert_eq!(after(&|values| group.receive(values, 0, 5))?, [1, 2]);
    group.send(&[6i64], 0, 7)?;
    group.barrier()?;
    // Both make the same mistake, which fails the call and leaves the group whole.
    group.reduce_scatter(&mut [1i64; 3], Reduction::Sum).unwrap_err();
    let reversed = group.split(3, -1)?;
    assert_eq!(after(&|values| reversed.broadcast(values, 1))?, [1, 2]);
    reversed.close()?;
    group.sub_group(&[ReplicaGroup::new([0]), ReplicaGroup::new([1])])?.close()?;
    group.close()
}

#[tokio::test]
async fn every_call_matches_an_embedded_rank_s() {
    let cluster = Cluster::start(1, &["--slots", "1"]);
    let url = cluster.url.clone();
    let embedded = tokio::task::spawn_blocking(|| embedded_rank(url));
    let rank = Rank::new(&cluster, "g", 2, 0, "hosted_ranks: 1");
    let (pair, one, none) = (&*tensor(&[2], &[1, 2]), &*tensor(&[1], &[1]), &*tensor(&[2], &[]));
    let swap = "permute { source_target_pairs { source: 1 } source_target_pairs { target: 1 } }";
    let cases: [(&str, &str, Option<&[i64]>); 15] = [
        (SUM, pair, Some(&[11, 22])),
        ("reduce { reduction: REDUCTION_PRODUCT root: 1 }", pair, None),
        ("reduce_scatter { reduction: REDUCTION_SUM }", pair, Some(&[11])),
        ("broadcast { root: 1 }", none, Some(&[10, 20])),
        ("all_gather {}", one, Some(&[1, 20])),
        ("gather {}", pair, Some(&[1, 2, 10, 20])),
        ("scatter { root: 1 }", none, Some(&[10])),
        ("all_to_all {}", pair, Some(&[1, 10])),
        (swap, pair, Some(&[10, 20])),
        ("all_gather { ragged: true }", pair, Some(&[1, 2, 30])),
        ("gather { ragged: true root: 1 }", pair, None),
        ("all_to_all_ragged { send_counts: [0, 2] receive_counts: [0, 3] }", pair, Some(&[7, 8, 9])),
        ("send { target: 1 tag: 5 }", pair, None),
        ("receive { source: 1 tag: 7 }", &tensor(&[1], &[]), Some(&[6])),
        (BARRIER, "", None),
    ];
    for (sequence, (op, input, expected)) in (0..).zip(cases) {
        let result = rank.call(sequence, &format!("{op} {input}")).await.unwrap();
        assert_eq!(result.counts, if op.contains("ragged: true") { &[2, 1][..] } else { &[] });
        assert_eq!(result.tensor.map(|tensor| tensor.ints).as_deref(), expected, "{op}");
    }
    let uneven = format!("reduce_scatter {{ reduction: REDUCTION_SUM }} {}", tensor(&[3], &[1; 3]));
    refused(rank.call(15, &uneven).await, Code::InvalidArgument, "cannot be cut into 2 equal blocks");
    let place = |result: proto::CallResult| result.sub_group.map(|it| (it.rank, it.world_size));
    assert_eq!(place(rank.call(16, "split { color: 3 }").await.unwrap()), Some((1, 2)));
    assert_eq!(values(rank.call(17, &format!("within: 16 broadcast {{ root: 1 }} {pair}")).await), [1, 2]);
    rank.call(18, "within: 16 close {}").await.unwrap();
    refused(rank.call(19, "within: 16 barrier {}").await, Code::NotFound, "call 16 made no sub-group");
    let apart = "sub_group { replica_groups { replica_ids: 0 } replica_groups { replica_ids: 1 } }";
    assert_eq!(place(rank.call(19, apart).await.unwrap()), Some((0, 1)));
    rank.leave("").await.unwrap();
    embedded.await.unwrap().unwrap();
}

#[tokio::test]
async fn any_nonzero_byte_is_a_true_boolean() {
    let cluster = Cluster::start(1, &[]);
    let ranks = Rank::all::<2>(&cluster, "");
    let calls = ranks.iter().zip([r"\002\002\000", r"\001\000\000"]).map(async |(rank, data)| {
        let tensor = format!("tensor {{ element_type: ELEMENT_TYPE_PRED dimensions: 3 data: '{data}' }}");
        let call = from_text(&format!("all_reduce {{ reduction: REDUCTION_XOR }} {tensor}"));
        rank.make(call, proto::TensorEncoding::Unspecified).await.unwrap().tensor.unwrap().data
    });
    assert_eq!(join_all(calls).await, [&[0, 1, 0][..]; 2]);
}

#[tokio::test]
async fn a_call_that_cannot_be_read_is_refused_and_leaves_its_number_unused() {
    let cluster = Cluster::start(1, &[]);
    let [rank] = Rank::all(&cluster, "");
    let bytes =
        |data: &str| format!("{SUM} tensor {{ element_type: ELEMENT_TYPE_U8 dimensions: 2 data: '{data}' }}");
    for (call, text) in [
        (tensor(&[1], &[1]), "the call has no op"),
        (SUM.to_owned(), "the call has no tensor"),
        (format!("all_reduce {{}} {}", tensor(&[1], &[1])), "reduction is not set"),
        (format!("{BARRIER} {}", tensor(&[1], &[1])), "takes no tensor"),
        (format!("{SUM} {}", tensor(&[2], &[1])), "s64[2] takes 2 values, but ints has 1"),
        (format!("{SUM} {}", tensor(&[1 << 40], &[])), "but only 0 were sent"),
        (bytes("a"), "u8[2] takes 2 bytes, but only 1 were sent"),
        (bytes("abc"), "at least 3 were sent"),
        (format!("broadcast {{}} {}", tensor(&[2], &[])), "this rank is the root"),
        (format!("permute {{ source_target_pairs {{ source: -1 }} }} {}", tensor(&[], &[1])), "negative"),
        ("close {}".to_owned(), "close needs a sub-group"),
    ] {
        refused(rank.call(0, &call).await, Code::InvalidArgument, text);
    }
    assert_eq!(values(rank.call(0, &sum_of(&[5])).await), [5]);
}

#[tokio::test]
async fn a_rank_has_a_limited_number_of_open_sub_groups() {
    let cluster = Cluster::start(1, &[]);
    let [rank] = Rank::all(&cluster, "");
    for sequence in 0..64 {
        rank.call(sequence, "split {}").await.unwrap();
    }
    refused(rank.call(64, "split {}").await, Code::ResourceExhausted, "limit of 64 open sub-groups");
    rank.call(64, "within: 7 close {}").await.unwrap();
    rank.call(65, "split {}").await.unwrap();
    rank.leave("").await.unwrap();
}
