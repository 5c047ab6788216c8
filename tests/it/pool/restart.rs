//! What outlives a coordinator.

use super::*;

#[tokio::test]
async fn handles_work_at_once_and_a_repeated_request_gets_the_first_one_s_result() {
    let mut cluster = Cluster::start(2, &[]);
    let source = Some(proto::compile_request::Source::Graph(sum_graph(1)));
    let compile = proto::CompileRequest { source, replicas: 2, ..Default::default() };
    let program = ok(cluster.programs().compile(compile).await).program.unwrap().id;
    let [input, released] = [cluster.empty_buffer(2, 1).await.id, cluster.empty_buffer(2, 1).await.id];
    for shard in 0..2 {
        upload(cluster.transfers(), &input, shard, [bytes_of(&[7])]).await.unwrap();
    }
    let request = |id: &str, input: &str| {
        from_text::<proto::ExecuteRequest>(&format!(
            r#"program: "{program}" arguments {{ buffer: "{input}" }} keep_results: true request_id: "{id}""#
        ))
    };
    let first = cluster.result_of(request("one", &input)).await;

    cluster.restart(&["--warm-up=1m"]);
    cluster.release(&released).await;
    assert_eq!(cluster.result_of(request("one", &input)).await, first);
    let Kind::Buffer(sums) = first else { panic!("the result is inline") };
    let Kind::Buffer(next) = cluster.result_of(request("one", &sums)).await else {
        panic!("the result is inline")
    };
    assert_eq!(download(cluster.transfers(), &next, 1).await.unwrap(), bytes_of(&[28]));
    let started =
        [cluster.start_run(request("two", &input)).await, cluster.start_run(request("two", &input)).await];
    assert_eq!(started[0].id, started[1].id);
    cluster.wait_for_use(&[(0, 4 * 8); 2]).await;
}

#[tokio::test]
async fn an_upload_returns_with_its_copies_made() {
    let mut cluster = Cluster::start(3, &[]);
    let request = proto::CreateBufferRequest { copies: 2, ..from_text(&u64_shape(1 << 20)) };
    let buffer = ok(cluster.buffers().create_buffer(request).await).buffer.unwrap();
    let pieces = std::iter::repeat_n(bytes_of(&[7; 1 << 16]), 16);
    upload(holder(&buffer, 0).await, &buffer.id, 0, pieces.clone()).await.unwrap();
    let first: usize = buffer.shards[0].holders[0].worker[1..].parse().unwrap();
    drop(cluster.workers.remove(first));
    cluster.restart(&["--warm-up=1m"]);
    assert!(download(cluster.transfers(), &buffer.id, 0).await.unwrap() == Vec::from_iter(pieces).concat());
    cluster.wait_for_use(&[(0, 8 << 20); 2]).await;
}
