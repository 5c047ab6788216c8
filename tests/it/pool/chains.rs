//! Chains, chosen shards, leases and the results of queued runs, as a stock client uses them.

use super::*;
use crate::harness::proto::device_service_client::DeviceServiceClient;

/// Compiles a graph for two replicas, whose parameter `x` is a vector of one u64.
async fn compile(cluster: &Cluster, nodes: &str) -> String {
    let x = format!(r#"nodes {{ name: "x" parameter {{}} {} }}"#, u64_shape(1));
    let request: proto::CompileRequest =
        from_text(&format!("replicas: 2 graph {{ computations {{ {x} {nodes} }} }}"));
    ok(cluster.programs().compile(request).await).program.unwrap().id
}

const SUM: &str = r#"nodes { name: "sum" inputs: "x" all_reduce { reduction: REDUCTION_SUM } }"#;

fn value(kind: Kind) -> proto::Value {
    proto::Value { kind: Some(kind) }
}

fn pair(first: u64, second: u64) -> Kind {
    per_device([tensor(&[first]), tensor(&[second])])
}

fn request(text: &str, argument: Kind) -> proto::ExecuteRequest {
    proto::ExecuteRequest { arguments: vec![value(argument)], ..from_text(text) }
}

#[tokio::test]
async fn a_chain_passes_values_between_programs_and_keeps_only_its_results() {
    let cluster = Cluster::start(2, &[]);
    let pairs = "source_target_pairs { source: 0 target: 1 } source_target_pairs { source: 1 target: 0 }";
    let swap = format!(
        r#"nodes {{ name: "sent" inputs: "x" send {{ {pairs} }} }} nodes {{ name: "got" receive {{ {pairs} }} {} }}"#,
        u64_shape(1)
    );
    let (sum, swap) = (compile(&cluster, SUM).await, compile(&cluster, &swap).await);
    let swaps = (0..101).map(|value| format!(r#"steps {{ program: "{swap}" arguments: {value} }}"#));
    let chain = format!(
        r#"keep_results: true chain {{ {} steps {{ program: "{sum}" arguments: 7 }}
            results {{ value: 101 is_inline: true }} results {{ value: 102 }} results {{ value: 0 is_inline: true }} }}"#,
        String::from_iter(swaps)
    );
    let results = ok(cluster.programs().execute(request(&chain, pair(1, 10))).await).results;
    assert_eq!([&results[0], &results[2]], [&value(pair(10, 1)), &value(pair(1, 10))]);
    let Some(Kind::Buffer(kept)) = &results[1].kind else { panic!("{results:?}") };
    assert_eq!(download(cluster.transfers(), kept, 1).await.unwrap(), bytes_of(&[11]));
    cluster.wait_for_use(&[(0, 8), (0, 8)]).await;
}

#[tokio::test]
async fn a_chain_or_a_choice_that_does_not_fit_is_refused() {
    let cluster = Cluster::start(2, &[]);
    let (sum, id) =
        (compile(&cluster, SUM).await, compile(&cluster, r#"nodes { name: "id" replica_id {} }"#).await);
    let step = |program: &str, arguments: &str| {
        format!(r#"steps {{ program: "{program}" arguments: [{arguments}] }}"#)
    };
    for (chain, text) in [
        (String::new(), "the chain has 0 steps"),
        (step(&sum, "0, 0"), "step 0 takes 1 argument, but got 2"),
        (step(&sum, "0") + &step(&sum, "2"), "step 1: parameter \"x\": value 2 comes from no earlier step"),
        (step(&id, "0") + &step(&sum, "1"), "it takes u64[1], but value 1 is u32[]"),
        (step(&sum, "0") + "results { value: 2 }", "a result is value 2, but the chain has 2 values"),
    ] {
        let answer = cluster.programs().execute(request(&format!("chain {{ {chain} }}"), pair(1, 2))).await;
        refused(answer, Code::InvalidArgument, text);
    }
    let (short, long) = (cluster.empty_buffer(2, 1).await.id, cluster.empty_buffer(2, 3).await.id);
    for (second, text) in [
        (String::new(), "the program has 2 devices, but chosen has 1 choice"),
        ("choices {}".to_owned(), "device 1: set either buffer or tensor"),
        (format!(r#"choices {{ buffer: "{short}" shard: 2 }}"#), "has 2 shards, so it has no shard 2"),
        (format!(r#"choices {{ buffer: "{long}" }}"#), "are u64[3]"),
    ] {
        let chosen = Kind::Chosen(from_text(&format!(r#"choices {{ buffer: "{short}" }} {second}"#)));
        refused(cluster.programs().execute(sum_of(2, 1, chosen)).await, Code::InvalidArgument, text);
    }
}

#[tokio::test]
async fn leased_devices_take_chosen_shards_and_queued_results_and_all_ends_with_the_lease() {
    let cluster = Cluster::start(2, &[]);
    let mut service = DeviceServiceClient::new(cluster.channel());
    let lease = proto::LeaseDevicesRequest { lease: UNKNOWN_ID.into(), ..Default::default() };
    let mut holding = ok(service.lease_devices(lease).await);
    let homes = holding.message().await.unwrap().unwrap().homes;
    let on = |devices: &str| format!(r#"leased_devices {{ lease: "{UNKNOWN_ID}" devices: [{devices}] }}"#);

    let create: proto::CreateBufferRequest = from_text(&format!("{} {}", u64_shape(1), on("1")));
    let buffer = ok(cluster.buffers().create_buffer(create).await).buffer.unwrap();
    assert_eq!(buffer.shards[0].holders[0].worker, homes[1]);
    upload(cluster.transfers(), &buffer.id, 0, [bytes_of(&[5])]).await.unwrap();
    let choices = vec![
        proto::chosen_shards::Choice { tensor: Some(tensor(&[2])), ..Default::default() },
        proto::chosen_shards::Choice { buffer: buffer.id, ..Default::default() },
    ];
    let sum = format!(r#"program: "{}" {}"#, compile(&cluster, SUM).await, on("1, 0"));
    let mut argument = Kind::Chosen(proto::ChosenShards { choices });
    for _ in 0..10 {
        let run = cluster.start_run(request(&sum, argument)).await.id;
        argument = Kind::RunResult(proto::RunResult { run, index: 0 });
    }
    let last = ok(cluster.programs().execute(request(&sum, argument)).await);
    assert_eq!(last.results, [value(pair(7 << 10, 7 << 10))]);
    assert_eq!(last.run.unwrap().placements[0].worker, homes[1]);

    ok(service.release_devices(proto::ReleaseDevicesRequest { lease: UNKNOWN_ID.into() }).await);
    cluster.wait_for_use(&[(0, 0), (0, 0)]).await;
    refused(cluster.programs().execute(request(&sum, pair(1, 2))).await, Code::NotFound, "lease");
}

#[tokio::test]
async fn a_callback_gives_the_clients_answer_and_fails_without_one() {
    let cluster = Cluster::start(2, &[]);
    let ask = format!(
        r#"nodes {{ name: "ask" inputs: "x" callback {{ from_every_device: true has_answer: true }} {} }}"#,
        u64_shape(1)
    );
    let program = format!(r#"program: "{}""#, compile(&cluster, &ask).await);
    refused(
        cluster.programs().execute(request(&program, pair(1, 2))).await,
        Code::FailedPrecondition,
        "needs an answer",
    );
    let answering = async |request_id: &str, length: usize| {
        let text = format!(r#"{program} read_callbacks: true request_id: "{request_id}""#);
        let answer = async {
            let mut read =
                proto::ReadCallbacksRequest { request_id: request_id.into(), ..Default::default() };
            loop {
                let batch = ok(cluster.programs().read_callbacks(read.clone()).await);
                let answer = |asked: &proto::CallbackValues| proto::CallbackAnswer {
                    device: asked.device,
                    tensors: vec![tensor(&vec![u64::from(asked.tensors[0].data[0]) * 100; length])],
                };
                (read.answers, read.token) = (batch.callbacks.iter().map(answer).collect(), batch.token);
            }
        };
        let mut programs = cluster.programs();
        tokio::select! { outcome = programs.execute(request(&text, pair(1, 2))) => outcome, never = answer => never }
    };
    assert_eq!(ok(answering("right", 1).await).results, [value(pair(100, 200))]);
    refused(
        answering("wrong", 2).await,
        Code::InvalidArgument,
        "needs an answer of (u64[1]), but got (u64[2])",
    );
}
