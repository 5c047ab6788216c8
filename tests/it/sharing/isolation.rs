//! To one owner, another's things do not exist.

use std::collections::BTreeSet;

use super::*;

const UNKNOWN: &str = "0123456789abcdef0123456789abcdef";

/// The handles and the names by which requests could reach things. Each is written in capitals in [`requests`].
type Names = Vec<(&'static str, String)>;

/// One request or more for every method. All that an owner can have is named in them.
fn requests() -> Vec<(&'static str, String)> {
    let (constant, identity) = (modules::constant(5), modules::identity());
    let member = r#"member { group: "ACTIVE" world_size: 1 rank: 0 }"#;
    let intruder = r#"member { group: "FORMING" world_size: 2 rank: 1 timeout { nanos: 50000000 } }"#;
    let application = format!(
        r#"application {{ protocol_version: 1 group: "FORMING" world_size: 2 timeout {{ nanos: 50000000 }}
           endpoint {{ node: "{UNKNOWN}" host: "127.0.0.1" port: 1 link_version: 3 }} }}"#
    );
    vec![
        ("GetStatus", String::new()),
        ("ListRuns", String::new()),
        ("ListBuffers", String::new()),
        ("GetBuffer", r#"buffer: "FILLED""#.into()),
        ("CreateBuffer", r#"shape { element_type: ELEMENT_TYPE_U8 } beside: "FILLED""#.into()),
        ("DownloadShard", r#"buffer: "FILLED""#.into()),
        ("DownloadShard", r#"buffer: "FILLED" shard: 9 transfer_id: "t""#.into()),
        ("UploadShard", r#"buffer: "EMPTY" data: "intruder""#.into()),
        ("UploadShard", r#"buffer: "EMPTY" data: "intruder" transfer_id: "t""#.into()),
        ("ReleaseBuffers", r#"buffers: ["FILLED", "EMPTY", "RESULT"]"#.into()),
        ("Compile", constant.clone()),
        ("Execute", r#"program: "PROGRAM""#.into()),
        ("Execute", format!(r#"{identity} arguments {{ buffer: "FILLED" }}"#)),
        ("Execute", format!(r#"{constant} request_id: "REQUEST" keep_results: true"#)),
        ("StartRun", r#"execution { program: "PROGRAM" }"#.into()),
        ("StartRun", format!(r#"execution {{ {constant} request_id: "REQUEST" }}"#)),
        (
            "StartRun",
            format!(r#"execution {{ {} request_id: "REQUEST" timeout {{ nanos: 1 }} }}"#, modules::endless()),
        ),
        ("ReleaseProgram", r#"program: "PROGRAM""#.into()),
        ("GetRun", r#"run: "RUNNING""#.into()),
        ("GetRun", r#"run: "FINISHED""#.into()),
        ("WatchRun", r#"run: "RUNNING""#.into()),
        ("CancelRun", r#"run: "RUNNING""#.into()),
        ("ReadCallbacks", r#"request_id: "PRINTING""#.into()),
        ("Publish", r#"publication { name: "own" } tensors { name: "x" buffer: "FILLED" }"#.into()),
        ("Publish", r#"publication { name: "NAME" if_latest: 1 }"#.into()),
        ("GetVersion", r#"name: "NAME""#.into()),
        ("ReadVersion", r#"name: "NAME""#.into()),
        ("CopyVersion", r#"name: "NAME""#.into()),
        ("ListVersions", String::new()),
        ("ListVersions", r#"name: "NAME""#.into()),
        ("DeleteVersions", r#"name: "NAME""#.into()),
        ("Execute", format!(r#"{identity} arguments {{ named {{ name: "NAME" tensor: "x" }} }}"#)),
        ("FillShards", r#"fills { target { buffer: "EMPTY" } }"#.into()),
        ("SaveShards", r#"shards { buffer: "FILLED" }"#.into()),
        ("LeaseDevices", r#"lease: "RUNNING" device_count: 4000"#.into()),
        ("ReleaseDevices", r#"lease: "RUNNING""#.into()),
        ("MakeCall", format!("{member} call {{ sequence: 1 barrier {{}} }}")),
        ("Session", format!("open {{ {member} sequence: 1 }}")),
        ("JoinGroup", intruder.into()),
        ("LeaveGroup", format!(r#"{member} abort_reason: "intruder""#)),
        ("Join", application),
        ("CountNewcomers", r#"group: "ACTIVE""#.into()),
        ("DrainWorker", r#"worker: "w0""#.into()),
        ("Attach", "hello {}".into()),
    ]
}

/// Makes one of everything that an owner can have.
async fn populate(alice: &Caller) -> Names {
    let [filled, empty] =
        [alice.create_buffer(0, 8).await.unwrap(), alice.create_buffer(0, 8).await.unwrap()];
    alice.call("UploadShard", &format!(r#"buffer: {filled:?} data: "a secret""#)).await.unwrap();
    let program = alice.get::<proto::CompileResponse>("Compile", &modules::constant(5)).await.unwrap();
    let labels = r#"name: "secret run" request_id: "secret request""#;
    let finished = alice.start_run(&format!("{} {labels}", modules::constant(5))).await.unwrap();
    let result = alice.await_run(&finished, RunState::Succeeded).await.result_buffers.remove(0);
    let running = alice.start_run(&format!("{} {labels}", modules::endless())).await.unwrap();
    let publication =
        format!(r#"publication {{ name: "secret name" }} tensors {{ name: "x" buffer: {filled:?} }}"#);
    alice.call("Publish", &publication).await.unwrap();
    let printing = r#"request_id: "secret prints""#;
    let execution = format!(
        "graph {{ computations {{ nodes {{ name: 'c' callback {{ label: 'secret' }} }} }} }} {printing} read_callbacks: true"
    );
    let printer = alice.clone();
    tokio::spawn(async move { printer.call("Execute", &execution).await });
    eventually("the callback", async || {
        alice.call("ReadCallbacks", printing).await.ok().filter(|it| it.contains("secret"))
    })
    .await;
    let barrier = r#"member { group: "secret team" world_size: 1 rank: 0 } call { barrier {} }"#;
    alice.call("MakeCall", barrier).await.unwrap();
    for member in [
        r#"group: "secret team" newcomer: true key: "k""#,
        r#"group: "secret pair" world_size: 2 rank: 0 key: "k""#,
    ] {
        let alice = alice.clone();
        tokio::spawn(async move { alice.call("JoinGroup", &format!("member {{ {member} }}")).await });
    }
    let have_come =
        |groups: Vec<proto::Group>| groups.len() == 2 && groups.iter().any(|it| it.newcomers == 1);
    eventually("the ranks", async || have_come(alice.status().await.groups).then_some(())).await;
    vec![
        ("FILLED", filled),
        ("EMPTY", empty),
        ("RESULT", result),
        ("PROGRAM", program.program.unwrap().id),
        ("FINISHED", finished),
        ("RUNNING", running),
        ("REQUEST", "secret request".into()),
        ("PRINTING", "secret prints".into()),
        ("ACTIVE", "secret team".into()),
        ("FORMING", "secret pair".into()),
        ("NAME", "secret name".into()),
    ]
}

/// What a request is answered, with the names in it put back in capitals. For a success it is only what must not vary.
async fn outcome(caller: &Caller, method: &str, request: &str, names: &Names, secrets: &Names) -> String {
    let request = names.iter().fold(request.to_owned(), |text, (word, name)| text.replace(word, name));
    match caller.call(method, &request).await {
        Ok(response) => {
            let handles = secrets.iter().map(|(_, name)| name.as_str());
            let found = handles.chain(["secret", "alice"]).find(|secret| response.contains(secret));
            assert_eq!(found, None, "{method} gave {response}");
            if method == "CountNewcomers" { response } else { String::new() }
        }
        Err(status) => {
            let message =
                names.iter().fold(status.message().to_owned(), |text, (word, name)| text.replace(name, word));
            format!("{:?}: {message}", status.code())
        }
    }
}

#[tokio::test]
async fn no_method_of_the_coordinator_or_a_worker_finds_anything_of_another_owner_s() {
    let methods = BTreeSet::from_iter(caller::all_methods().iter().map(|method| method.name().to_owned()));
    assert_eq!(BTreeSet::from_iter(requests().into_iter().map(|(method, _)| method.to_owned())), methods);
    let pool = SharedPool::start(&[], 1, &[]);
    let alice = pool.caller("alice");
    let secrets = populate(&alice).await;
    let unknown = |(index, (word, _)): (usize, &(&'static str, String))| (*word, format!("{index:032x}"));
    let strangers = Vec::from_iter(secrets.iter().enumerate().map(unknown));

    for name in ["bob", "nameless"] {
        for intruder in [pool.caller(name), pool.worker_caller(name).await] {
            for (method, request) in requests() {
                let for_alice_s = outcome(&intruder, method, &request, &secrets, &secrets).await;
                let for_nobody_s = outcome(&intruder, method, &request, &strangers, &secrets).await;
                assert_eq!(for_alice_s, for_nobody_s, "{method} {request}");
            }
            let mut impostor = intruder.clone();
            impostor.headers.push(("crossrep-owner", "alice".into()));
            let download = impostor.call("DownloadShard", &format!("buffer: {:?}", secrets[0].1)).await;
            refused(download, Code::PermissionDenied, "only the operator");
        }
    }

    // All is as it was, for her and for the operator.
    let with_names =
        |text: &str| secrets.iter().fold(text.to_owned(), |text, (word, name)| text.replace(word, name));
    for caller in [&alice, &pool.caller("operator")] {
        for (method, request, expected) in [
            ("DownloadShard", r#"buffer: "FILLED""#, "a secret"),
            ("GetBuffer", r#"buffer: "RESULT""#, r#"run:"FINISHED",is_filled:true"#),
            ("Execute", r#"program: "PROGRAM""#, "RUN_STATE_SUCCEEDED"),
            ("GetRun", r#"run: "RUNNING""#, "waiting_for:"),
            ("ListRuns", "", "FINISHED"),
            ("ListVersions", "", "NAME"),
            ("ListBuffers", "", "EMPTY"),
            ("GetStatus", "", r#"name:"FORMING",world_size:2"#),
        ] {
            let response = caller.call(method, &with_names(request)).await.unwrap();
            assert!(response.contains(&with_names(expected)), "{method} gave {response}");
        }
    }
    let direct = pool.worker_caller("alice").await;
    direct.call("UploadShard", &with_names(r#"buffer: "EMPTY" data: "her data""#)).await.unwrap();
    let next_call = r#"member { group: "ACTIVE" world_size: 1 rank: 0 } call { sequence: 1 barrier {} }"#;
    direct.call("MakeCall", &with_names(next_call)).await.unwrap();
}

#[tokio::test]
async fn owners_and_the_order_of_buffers_outlast_a_restart() {
    let mut pool = SharedPool::start(&[], 2, &[]);
    let alice = pool.caller("alice");
    let names = populate(&alice).await;
    for _ in 0..20 {
        alice.create_buffer(1, 1).await.unwrap();
    }
    let list = async |caller: &Caller| {
        let buffers = caller.get::<proto::ListBuffersResponse>("ListBuffers", "").await.ok()?.buffers;
        Some(Vec::from_iter(buffers.into_iter().map(|buffer| (buffer.id, buffer.owner, buffer.run))))
    };
    let before = list(&alice).await.unwrap();
    pool.restart();
    let (alice, bob) = (pool.caller("alice"), pool.caller("bob"));
    let after =
        eventually("the buffers", async || list(&alice).await.filter(|it| it.len() == before.len())).await;
    assert_eq!(after, before);
    alice.call("Execute", &format!("program: {:?}", names[3].1)).await.unwrap();
    eventually("her groups", async || (alice.status().await.groups.len() == 2).then_some(())).await;
    assert_eq!((list(&bob).await.unwrap(), bob.status().await.groups), (Vec::new(), Vec::new()));
}
