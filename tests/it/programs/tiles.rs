//! Programs on whole arrays, whose tiles stay on the workers.

use crossrep::graph::{Builder, Graph, GroupMode, Groups, Tiling};
use crossrep::{ElementType, Reduction, Shape, Tensor};

use super::conformance::{assert_same_tensors, case_file};
use super::{Folder, block_on, connect};
use crate::harness::Cluster;
use crate::harness::proto::{self, execute_request::Source, hlo_module::Form};

/// Over a 2 by 2 mesh, adds to each tile of an 8 by 6 array the number of its device.
fn marking(tiling: &Tiling) -> Graph {
    let b = Builder::new("mark", 1).with_partitions(4);
    let tile = b.split(b.parameter(Shape::new(ElementType::U32, &[8, 6]).unwrap()).named("w"), tiling);
    b.build(b.join(b.add(tile, b.partition_id()), tiling)).unwrap()
}

fn matrix(value: impl Fn(u32, u32) -> u32) -> Tensor {
    Tensor::new(&[8, 6], &Vec::from_iter((0..48).map(|index| value(index / 6, index % 6)))).unwrap()
}

#[test]
fn tiles_stay_resident_and_come_back_from_a_file() {
    let (cluster, folder) = (Cluster::start(2, &["--slots=2"]), Folder::new());
    let client = connect(&cluster.url);
    let mark = client.compile(&marking(&Tiling::new(&[2, 2], &[vec![1], vec![0]]).unwrap())).unwrap();
    let device = |row, column| column / 3 * 2 + row / 4;

    let mut weights = client.upload_for(&mark, 0, matrix(|row, column| 100 * row + 10 * column)).unwrap();
    let held: u64 = block_on(cluster.status()).workers.iter().map(|worker| worker.memory_used_bytes).sum();
    assert_eq!(held, 8 * 6 * 4, "each element is on one worker");
    for _ in 0..2 {
        weights = client.execute_resident(&mark, [weights.into()]).unwrap().remove(0);
    }
    client.save(folder.file("weights.safetensors"), [("w", &weights)]).unwrap();

    let restored = client.restore(&mark, folder.file("weights.safetensors")).unwrap().remove(0).unwrap();
    let result = client.execute(&mark, [restored.into()]).unwrap().remove(0);
    assert_eq!(result.tensors(), [matrix(|row, column| 100 * row + 10 * column + 3 * device(row, column))]);

    let by_rows = client.compile(&marking(&Tiling::new(&[4], &[vec![0]]).unwrap())).unwrap();
    let retiled = client.execute(&by_rows, [weights.into()]).unwrap().remove(0);
    assert_eq!(
        retiled.tensors(),
        [matrix(|row, column| 100 * row + 10 * column + 2 * device(row, column) + row / 2)]
    );
}

#[test]
fn a_whole_array_too_large_for_a_message_is_split_and_joined() {
    let (len, tiling) = (2 * super::LARGE, Tiling::new(&[2], &[vec![0]]).unwrap());
    let b = Builder::new("halves", 1).with_partitions(2);
    let half = b.split(b.parameter(super::vector_shape(len)), &tiling);
    let sum = b.all_reduce(half, Reduction::Sum, &Groups::all().with_mode(GroupMode::CrossPartition));
    let (cluster, graph) = (Cluster::start(2, &["--slots=1"]), b.build(b.join(sum, &tiling)).unwrap());
    let results = connect(&cluster.url).run(&graph, [super::vector(len, |index| index).into()]).unwrap();
    let half = super::LARGE as u32;
    assert!(results[0].tensors() == [super::vector(len, |index| index % half * 2 + half)]);
}

#[test]
fn a_lowered_step_is_restored_run_and_saved() {
    let (cluster, folder) = (Cluster::start(2, &[]), Folder::new());
    let (client, file) =
        (connect(&cluster.url), |extension| case_file("lowered/sharded-weights-step", extension));
    let step = client.compile(&Graph::load(file("pb")).unwrap()).unwrap();
    let arguments = client.restore(&step, file("in.safetensors")).unwrap();
    let weights = client.execute_resident(&step, arguments.into_iter().map(|it| it.unwrap().into())).unwrap();
    client.save(folder.file("out.safetensors"), ["out0", "out1"].into_iter().zip(&weights)).unwrap();
    assert_same_tensors(&folder.file("out.safetensors"), &file("out.safetensors"), 1e-4);
}

#[tokio::test]
async fn a_module_comes_through_grpc_in_either_form() {
    let cluster = Cluster::start(1, &[]);
    let text = "HloModule m, replica_count=2\nENTRY e {\n  ROOT id = u32[] replica-id()\n}";
    let request = |text: &str| proto::ExecuteRequest {
        source: Some(Source::Hlo(proto::HloModule { form: Some(Form::Text(text.into())) })),
        result_encoding: proto::TensorEncoding::Lists.into(),
        ..Default::default()
    };
    let result = cluster.programs().execute(request(text)).await.unwrap().into_inner().results.remove(0);
    let Some(proto::value::Kind::PerDevice(list)) = result.kind else { panic!("{result:?}") };
    assert_eq!(Vec::from_iter(list.tensors.iter().map(|tensor| tensor.uints[0])), [0, 1]);
    let refusal = cluster.programs().execute(request(&text.replace("u32", "f32"))).await.unwrap_err();
    assert!(refusal.message().starts_with("line 3: node \"id\": "), "{refusal}");

    // Inside an `HloProto`, whose field 1 is the module.
    let (module, mut wrapped) = (std::fs::read(case_file("lowered/ring-matmul", "pb")).unwrap(), Vec::new());
    prost::encoding::bytes::encode(1, &module, &mut wrapped);
    let hlo = proto::HloModule { form: Some(Form::Proto(wrapped.into())) };
    let request = proto::CompileRequest {
        source: Some(proto::compile_request::Source::Hlo(hlo)),
        ..Default::default()
    };
    let program = cluster.programs().compile(request).await.unwrap().into_inner().program.unwrap();
    let shapes = [&program.parameters[0].shape, &program.parameters[0].whole_shape];
    assert_eq!(shapes.map(|shape| shape.clone().unwrap().dimensions), [[2, 12], [8, 12]]);
}
