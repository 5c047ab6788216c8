//! The graph builder: what its graphs compute, and what it refuses.

use crossrep::client::{Client, Cluster};
use crossrep::graph::{Builder, Graph, GroupMode, Groups, Node, ValueShape};
use crossrep::{ElementType, Reduction, ReplicaGroup, Tensor};

use super::{Folder, vector, vector_shape};

fn constant<'a>(builder: &'a Builder, values: &[i32]) -> Node<'a> {
    builder.constant(Tensor::new(&[values.len()], values).unwrap())
}

/// Checks each node's values on all devices, joined. The graph goes through each file format first.
#[track_caller]
fn check(builder: &Builder, cases: &[(Node<'_>, &[i32])]) {
    let graph = builder.build(builder.tuple(cases.iter().map(|case| case.0).collect::<Vec<_>>())).unwrap();
    let folder = Folder::new();
    for name in ["graph.txtpb", "graph.json", "graph.binpb"] {
        graph.save(folder.file(name)).unwrap();
        assert_eq!(Graph::load(folder.file(name)).unwrap(), graph);
    }
    let results = Client::connect(Cluster::local()).unwrap().run(&graph, []).unwrap();
    assert_eq!(results.len(), cases.len());
    for (index, (result, (_, expected))) in results.iter().zip(cases).enumerate() {
        let values: Vec<&[i32]> = result.tensors().iter().map(|it| it.as_slice().unwrap()).collect();
        assert_eq!(values.concat(), *expected, "case {index}");
    }
}

#[test]
fn every_element_wise_op_is_the_one_of_its_name() {
    let b = Builder::new("arithmetic", 1);
    let (x, y) = (constant(&b, &[14, -7]), constant(&b, &[3, 2]));
    check(
        &b,
        &[
            (b.add(x, y), &[17, -5]),
            (b.subtract(x, y), &[11, -9]),
            (b.multiply(x, y), &[42, -14]),
            (b.divide(x, y), &[4, -3]),
            (b.remainder(x, y), &[2, -1]),
            (b.minimum(x, y), &[3, -7]),
            (b.maximum(x, y), &[14, 2]),
            (b.and(x, y), &[2, 0]),
            (b.or(x, y), &[15, -5]),
            (b.xor(x, y), &[13, -5]),
            (b.negate(x), &[-14, 7]),
            (b.abs(x), &[14, 7]),
            (b.not(x), &[-15, 6]),
        ],
    );
}

#[test]
fn every_collective_is_the_one_of_its_name() {
    let b = Builder::new("collectives", 2);
    let (all, backwards) = (Groups::all(), Groups::new([ReplicaGroup::new([1, 0])]));
    let id = b.convert(b.replica_id(), ElementType::S32);
    // [1, 2] on replica 0, and [11, 22] on replica 1.
    let x = b.add(constant(&b, &[1, 2]), b.multiply(id, constant(&b, &[10, 20])));
    let pair = ValueShape::Tuple(vec![crossrep::Shape::new(ElementType::S32, &[2]).unwrap().into(); 2]);
    let (ones, places) = (constant(&b, &[1, 1]), b.add(id, constant(&b, &[1, 1])));
    let ragged =
        b.ragged_all_to_all(x, constant(&b, &[9; 3]), constant(&b, &[1, 0]), ones, places, ones, &all);
    check(
        &b,
        &[
            (b.all_reduce(x, Reduction::Sum, &all), &[12, 24, 12, 24]),
            (b.get_tuple_element(b.all_reduce([x, id], Reduction::Max, &all), 1), &[1, 1]),
            (b.all_gather(x, 0, &backwards), &[11, 22, 1, 2, 11, 22, 1, 2]),
            (b.reduce_scatter(x, Reduction::Product, 0, &backwards), &[44, 11]),
            (b.all_to_all(x, 0, &all), &[1, 11, 2, 22]),
            (b.get_tuple_element(b.all_to_all_tuple([x, ones], &all).declared(pair), 1), &[11, 22, 1, 1]),
            (ragged, &[9, 2, 22, 9, 1, 11]),
            (b.collective_broadcast(x, &backwards).after([ragged, id]), &[11, 22, 11, 22]),
            (b.collective_permute(x, &[(0, 1)], GroupMode::CrossReplica), &[0, 0, 1, 2]),
        ],
    );
}

#[test]
fn groups_can_count_partitions_or_devices() {
    let b = Builder::new("modes", 2).with_partitions(2);
    let partition = b.convert(b.partition_id(), ElementType::S32);
    let sum = |groups: Groups, mode| b.all_reduce(partition, Reduction::Sum, &groups.with_mode(mode));
    let uneven = Groups::new([ReplicaGroup::new([3, 0, 1]), ReplicaGroup::new([2])]);
    check(
        &b,
        &[
            (sum(Groups::all(), GroupMode::CrossReplica), &[0, 2, 0, 2]),
            (sum(Groups::all(), GroupMode::CrossPartition), &[1, 1, 1, 1]),
            (sum(Groups::all(), GroupMode::CrossReplicaAndPartition), &[2, 2, 2, 2]),
            (sum(uneven, GroupMode::FlattenedId), &[2, 2, 0, 2]),
        ],
    );
}

#[test]
fn a_node_of_another_builder_is_an_error() {
    let refusal = |add: for<'a> fn(&'a Builder, Node<'a>, Node<'a>) -> Node<'a>| {
        let (ours, theirs) = (Builder::new("", 1), Builder::new("", 1));
        ours.build(add(&ours, ours.replica_id(), theirs.replica_id())).unwrap_err().to_string()
    };
    assert_eq!(
        refusal(|b, ours, theirs| b.add(ours, theirs)),
        "node \"add.1\": input 1 is a node of another builder"
    );
    assert_eq!(
        refusal(|_, ours, theirs| ours.named("id").after(theirs)),
        "node \"id\": control input 0 is a node of another builder"
    );
    assert_eq!(refusal(|_, _, theirs| theirs), "the root is a node of another builder");
}

#[test]
fn errors_name_the_node() {
    let refusal = |add: for<'a> fn(&'a Builder, Node<'a>) -> Node<'a>| {
        let builder = Builder::new("", 2);
        let error = builder.build(add(&builder, builder.parameter(vector_shape(3)).named("x"))).unwrap_err();
        error.to_string().replace(&format!("node {:?}", error.node().unwrap()), error.node().unwrap())
    };
    assert_eq!(
        refusal(|b, x| b.collective_broadcast(x, &Groups::all()).declared(vector_shape(4))),
        "collective_broadcast.1: the declared shape is u32[4], but collective_broadcast gives u32[3]"
    );
    assert_eq!(
        refusal(|b, x| b.all_to_all(x, 0, &Groups::all()).named("swap")),
        "swap: dimension 0 of u32[3] cannot be cut into equal blocks for a group of 2"
    );
    assert_eq!(refusal(|b, x| x.after(b.not(x))), "x: it depends on itself, through \"not.1\"");
    assert_eq!(refusal(|b, x| b.not(x).named("x")), "x: two nodes have this name");
}

#[test]
fn a_made_up_name_never_takes_a_chosen_one() {
    let b = Builder::new("", 1);
    let x = constant(&b, &[5]).named("negate.1");
    check(&b, &[(b.add(b.negate(x), b.add(x, x)), &[5])]);
}

#[test]
fn a_graph_runs_with_other_counts() {
    let graph = super::sum_graph(1, 1).with_replicas(3).with_partitions(2);
    let results = Client::connect(Cluster::local()).unwrap().run(&graph, [vector(1, |_| 5).into()]).unwrap();
    assert_eq!(results[0].tensors(), vec![vector(1, |_| 15); 6]);
}
