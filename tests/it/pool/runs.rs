//! Runs that succeed, wait or are refused.

use rustix::process::Signal;
use tokio::task::JoinSet;
use tokio_stream::StreamExt;

use super::*;
use crate::harness::proto::execute_request::Source;

#[tokio::test]
async fn workers_use_the_transport_that_they_are_told_to() {
    for (transports, shares_memory) in
        [(["auto", "auto"], true), (["shm", "shm"], true), (["tcp", "tcp"], false), (["auto", "tcp"], false)]
    {
        let mut cluster = Cluster::serve(&[]);
        transports.iter().for_each(|transport| cluster.add_worker(&["--transport", transport]));
        // The later runs take over the links of the first.
        for _ in 0..3 {
            cluster.check_that_a_run_spans(2).await;
        }
        let maps = cluster.workers[0].proc_file("maps");
        assert_eq!(maps.contains("memfd:crossrep"), shares_memory, "{transports:?}");
    }
}

#[tokio::test]
async fn workers_inside_and_outside_the_coordinator_share_a_run() {
    let mut cluster = Cluster::serve(&["--workers", "2"]);
    cluster.add_worker(&["--transport", "tcp"]);
    cluster.check_that_a_run_spans(3).await;
}

#[tokio::test]
async fn arguments_go_by_name_and_results_come_as_lists() {
    let cluster = Cluster::start(2, &[]);
    let request: proto::ExecuteRequest = from_text(
        r#"replicas: 2 partitions: 2 result_encoding: TENSOR_ENCODING_LISTS
        named_arguments { key: "x" value { replicated { element_type: ELEMENT_TYPE_U32 ints: 10 } } }
        graph { computations {
            nodes { name: "x" parameter {} shape { element_type: ELEMENT_TYPE_U32 } }
            nodes { name: "replica" replica_id {} }
            nodes { name: "partition" partition_id {} }
            nodes { name: "sum" inputs: ["x", "replica"] add {} }
            nodes { name: "both" inputs: ["sum", "partition"] tuple {} }
        } }"#,
    );
    let value = |values: [u32; 4]| {
        let tensors =
            values.map(|value| from_text(&format!("element_type: ELEMENT_TYPE_U32 uints: {value}")));
        proto::Value { kind: Some(per_device(tensors)) }
    };
    let results = ok(cluster.programs().execute(request).await).results;
    assert_eq!(results, [value([10, 10, 11, 11]), value([0, 1, 0, 1])]);
}

#[tokio::test]
async fn bad_requests_are_refused_with_no_worker_to_see_them() {
    let cluster = Cluster::serve(&[]);
    let good = || sum_of(2, 1, Kind::Replicated(tensor(&[1])));
    let named = |name: &str| [(name.to_owned(), good().arguments.remove(0))].into();
    for (request, text) in [
        (proto::ExecuteRequest::default(), "set one of graph, hlo and program"),
        (
            sum_of(2, 1, Kind::Replicated(tensor(&[1, 2]))),
            r#"parameter "x": it takes u64[1], but got u64[2]"#,
        ),
        (sum_of(2, 1, per_device([tensor(&[1])])), "the program has 2 devices, but per_device has 1 tensor"),
        (sum_of(2, 1, Kind::Buffer("nonsense".into())), r#""nonsense" is not an id"#),
        (proto::ExecuteRequest { arguments: Vec::new(), ..good() }, "it has no argument"),
        (proto::ExecuteRequest { named_arguments: named("x"), ..good() }, "by position and another by name"),
        (proto::ExecuteRequest { named_arguments: named("y"), ..good() }, r#"no parameter "y""#),
        (proto::ExecuteRequest { name: "a\nb".into(), ..good() }, "control character"),
        (proto::ExecuteRequest { timeout: Some(Default::default()), ..good() }, "more than zero"),
        (proto::ExecuteRequest { replicas: u32::MAX, ..good() }, "4096"),
    ] {
        refused(cluster.programs().execute(request).await, Code::InvalidArgument, text);
    }
    assert_eq!(cluster.status().await.runs, []);
}

#[tokio::test]
async fn a_program_is_compiled_once_and_fed_its_own_results() {
    let cluster = Cluster::start(2, &[]);
    let compile = proto::CompileRequest {
        source: Some(proto::compile_request::Source::Graph(sum_graph(2))),
        replicas: 2,
        ..Default::default()
    };
    let program = ok(cluster.programs().compile(compile).await).program.unwrap();
    assert_eq!((program.name.as_str(), program.replicas, program.partitions), ("sum", 2, 1));
    assert_eq!(program.parameters[0].name, "x");
    assert_eq!(program.results, [program.parameters[0].shape.clone().unwrap()]);

    let source = Some(Source::Program(program.id.clone()));
    let step = |value, keep_results| proto::ExecuteRequest {
        source: source.clone(),
        keep_results,
        ..sum_of(0, 2, value)
    };
    let mut value = per_device([tensor(&[1, 2]), tensor(&[0, 1])]);
    for _ in 0..10 {
        let next = cluster.result_of(step(value.clone(), true)).await;
        if let Kind::Buffer(used) = std::mem::replace(&mut value, next) {
            cluster.release(&used).await;
        }
    }
    cluster.wait_for_use(&[(0, 16); 2]).await;
    let last = step(value, false);
    assert_eq!(cluster.result_of(last.clone()).await, per_device(vec![tensor(&[1 << 10, 3 << 10]); 2]));

    let wider = proto::ExecuteRequest { replicas: 3, ..last.clone() };
    refused(cluster.programs().execute(wider).await, Code::InvalidArgument, "compiled for 2 replicas, not 3");
    for _ in 0..2 {
        ok(cluster
            .programs()
            .release_program(proto::ReleaseProgramRequest { program: program.id.clone() })
            .await);
    }
    refused(cluster.programs().execute(last).await, Code::NotFound, &program.id);
}

#[tokio::test]
async fn runs_queue_and_can_be_got_listed_and_watched() {
    let mut cluster = Cluster::start(2, &["--slots", "1"]);
    cluster.workers[1].signal(Signal::STOP);
    let first = cluster.start_run(sum_of_ids(2)).await;
    let second = cluster.start_run(proto::ExecuteRequest { name: "second".into(), ..sum_of_ids(2) }).await;
    assert_eq!([first.state(), second.state()], [RunState::Running, RunState::Queued]);
    assert!(second.waiting_for.contains("it needs 2 slots") && second.placements.is_empty(), "{second:?}");

    let mut programs = cluster.programs();
    let page = ok(programs.list_runs(proto::ListRunsRequest { page_size: 1, ..Default::default() }).await);
    let rest = ok(programs
        .list_runs(proto::ListRunsRequest { page_size: 1, page_token: page.next_page_token })
        .await);
    assert_eq!([&page.runs[0].name, &rest.runs[0].id, &rest.next_page_token], ["second", &first.id, ""]);

    let watch = proto::WatchRunRequest { run: second.id.clone() };
    let mut states = ok(programs.watch_run(watch.clone()).await).map(|message| message.unwrap().run.unwrap());
    assert_eq!(states.next().await.unwrap().state(), RunState::Queued);
    cluster.workers[1].signal(Signal::CONT);
    let finished = states.collect::<Vec<_>>().await.pop().unwrap();
    assert_eq!(finished.state(), RunState::Succeeded);
    assert_eq!(
        download(cluster.transfers(), &finished.result_buffers[0], 1).await.unwrap(),
        1u32.to_le_bytes()
    );

    assert_eq!(ok(programs.get_run(proto::GetRunRequest { run: second.id }).await).run.unwrap(), finished);
    let again = ok(programs.watch_run(watch).await).map(|message| message.unwrap().run.unwrap());
    assert_eq!(again.collect::<Vec<_>>().await, [finished]);

    let run = || UNKNOWN_ID.to_owned();
    refused(programs.get_run(proto::GetRunRequest { run: run() }).await, Code::NotFound, UNKNOWN_ID);
    refused(programs.watch_run(proto::WatchRunRequest { run: run() }).await, Code::NotFound, UNKNOWN_ID);
    refused(programs.cancel_run(proto::CancelRunRequest { run: run() }).await, Code::NotFound, UNKNOWN_ID);
}

#[tokio::test]
async fn what_can_never_fit_is_refused_with_the_numbers() {
    let cluster = Cluster::start(2, &["--slots", "2", "--memory", "1MiB"]);
    let (wide, large) = (sum_of_ids(5), sum_of(1, 1 << 17, Kind::Replicated(tensor(&vec![0; 1 << 17]))));
    for (request, text) in [
        (wide, "it needs 5 slots, and the pool of 2 workers has 4 available"),
        (
            large,
            "2.0 MiB of memory each, and the pool of 2 workers has 2.0 MiB available, at most 1.0 MiB on one",
        ),
    ] {
        refused(cluster.programs().execute(request).await, Code::ResourceExhausted, text);
    }
}

#[tokio::test]
async fn work_that_comes_before_the_workers_waits_out_the_warm_up() {
    let mut cluster = Cluster::serve(&["--warm-up", "10m"]);
    let mut buffers = cluster.buffers();
    let request: proto::CreateBufferRequest = from_text(&u64_shape(1));
    let created = tokio::spawn(async move { buffers.create_buffer(request).await });
    assert_eq!(cluster.start_run(sum_of_ids(2)).await.state(), RunState::Queued);
    cluster.add_worker(&[]);
    cluster.newest_run(RunState::Succeeded).await;
    assert_eq!(ok(created.await.unwrap()).buffer.unwrap().shards[0].holders[0].worker, "w0");
}

#[tokio::test]
async fn many_clients_get_their_own_results_from_a_crowded_pool() {
    let mut cluster = Cluster::start(2, &["--slots", "3"]);
    cluster.add_worker(&["--slots", "2", "--transport", "tcp"]);
    let mut clients = JoinSet::new();
    for client in 0..32u64 {
        let mut programs = cluster.programs();
        clients.spawn(async move {
            for round in 0..10 {
                let replicas = 1 + (client + round) % 8;
                let request = sum_of(replicas as u32, 2, Kind::Replicated(tensor(&[client, round])));
                let sums = (0..replicas).map(|_| tensor(&[client * replicas, round * replicas]));
                assert_eq!(ok(programs.execute(request).await).results[0].kind, Some(per_device(sums)));
            }
        });
    }
    clients.join_all().await;
    cluster.wait_for_use(&[(0, 0); 3]).await;
}
