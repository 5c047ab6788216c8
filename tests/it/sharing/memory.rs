//! All that a client can make a worker or the coordinator allocate is counted.

use futures_util::future::join_all;
use tonic_types::StatusExt;

use super::*;
use crate::harness::Process;

/// What a worker's process may take besides its `--memory`.
const WORKER_OVERHEAD: usize = 96 * MIB;

#[track_caller]
fn assert_peak_within(process: &Process, limit: usize) {
    assert!(process.memory("VmHWM") <= limit / MIB, "the peak was {} MiB", process.memory("VmHWM"));
}

#[tokio::test]
async fn sends_that_run_ahead_are_counted_shown_and_stopped_at_the_worker_s_memory() {
    let pool = SharedPool::start(&[], 1, &["--memory=64MiB"]);
    let alice = pool.caller("alice");
    alice.call("Execute", &modules::unread_sends(15, 1)).await.unwrap();

    let run = alice.start_run(&modules::unread_sends(150, 1)).await.unwrap();
    let is_shown = |worker: &proto::Worker| worker.memory_use.unwrap().queued_send_bytes > 20 * MIB as u64;
    eventually("the sends", async || is_shown(&alice.status().await.workers[0]).then_some(())).await;
    let run = alice.await_run(&run, RunState::Failed).await;
    let failure = run.failure.unwrap();
    assert!(failure.message.contains("with no memory to queue another send"), "{failure:?}");
    assert_eq!((failure.kind(), run.retries), (proto::FailureKind::ResourceExhausted, 0));

    for _ in 0..3 {
        refused(
            alice.call("Execute", &modules::unread_sends(150, 0)).await,
            Code::ResourceExhausted,
            "its own sender",
        );
    }
    let status = alice.status().await;
    assert_eq!((status.workers[0].state(), status.runs[0].retries), (proto::WorkerState::Ready, 0));
    assert_peak_within(&pool.cluster.workers[0], 64 * MIB + WORKER_OVERHEAD);
    eventually("the memory", async || (alice.status().await.workers[0].memory_used_bytes == 0).then_some(()))
        .await;
}

#[tokio::test]
async fn compiled_programs_are_shown_and_give_way_to_buffers() {
    let pool = SharedPool::start(&[], 1, &["--memory=24MiB"]);
    let alice = pool.caller("alice");
    for salt in 0..8 {
        alice.call("Execute", &modules::nested(8, salt)).await.unwrap();
    }
    let programs = async || alice.status().await.workers[0].memory_use.unwrap().program_bytes as usize;
    eventually("the programs", async || (programs().await > 8 * MIB).then_some(())).await;
    let refusal = alice.call("Execute", &modules::nested(10, 0)).await;
    refused(refusal, Code::ResourceExhausted, "would not fit even with no other run active");
    let before = pool.cluster.workers[0].memory("RssAnon");
    alice.create_buffer(0, 18 * MIB).await.unwrap();
    let after = pool.cluster.workers[0].memory("RssAnon");
    assert!(
        after < before - 4,
        "from {before} MiB to {after}, with {} bytes of programs left",
        programs().await
    );
}

#[tokio::test]
async fn the_memory_of_small_buffers_goes_back_to_the_system_before_a_large_one_takes_their_room() {
    let pool = SharedPool::start(&[], 1, &["--memory=512MiB"]);
    let alice = pool.caller("alice");
    let (small, large) = (modules::filling(1000 << 10), modules::filling(370 * MIB));
    // A periodic return of memory could come just in time once.
    for _ in 0..3 {
        for (module, count) in [(&small, 370), (&large, 1)] {
            let mut handles = String::new();
            for _ in 0..count {
                handles += &format!("buffers: {:?} ", alice.keep_result(module).await.unwrap());
            }
            alice.call("ReleaseBuffers", &handles).await.unwrap();
        }
    }
    assert_peak_within(&pool.cluster.workers[0], 512 * MIB + WORKER_OVERHEAD);
}

#[tokio::test]
async fn programs_and_a_large_buffer_that_take_turns_never_hold_their_memory_at_once() {
    let pool = SharedPool::start(&[], 1, &["--memory=256MiB"]);
    let alice = pool.caller("alice");
    for round in 0..3 {
        let mut runs = Vec::new();
        for salt in 0..3 {
            runs.push(alice.start_run(&modules::nested(10, 3 * round + salt)).await.unwrap());
        }
        for run in runs {
            alice.await_run(&run, RunState::Succeeded).await;
        }
        let buffer = alice.keep_result(&modules::filling(180 * MIB)).await.unwrap();
        alice.call("ReleaseBuffers", &format!("buffers: {buffer:?}")).await.unwrap();
    }
    assert_peak_within(&pool.cluster.workers[0], 256 * MIB + WORKER_OVERHEAD);
}

#[tokio::test]
async fn links_and_scratch_are_planned_for_runs_and_claimed_for_hosted_ranks() {
    let pool = SharedPool::start(&[], 1, &[]);
    let alice = pool.caller("alice");
    let module = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  c = add(a, b) }
        c { x = f32[262144] parameter(0)  r = pred[] constant(true) }
        b { x = f32[262144] parameter(0)  r = all-reduce(x), to_apply=add }
        ENTRY e { x = f32[262144] iota(), iota_dimension=0  w = while(x), condition=c, body=b }";
    let run = alice.start_run(&format!("hlo {{ text: {module:?} }} replicas: 2")).await.unwrap();
    let worker = alice.status().await.workers.remove(0);
    let parts = worker.memory_use.unwrap();
    assert!(parts.link_bytes > 2 * MIB as u64, "{parts:?}");
    assert_eq!(parts.link_bytes + parts.run_bytes + parts.program_bytes, worker.memory_used_bytes);
    alice.call("CancelRun", &format!("run: {run:?}")).await.unwrap();

    let reduce = |rank: u32| {
        let tensor = format!(
            "tensor {{ element_type: ELEMENT_TYPE_U8 dimensions: {MIB} data: {:?} }}",
            "x".repeat(MIB)
        );
        format!(
            r#"member {{ group: "g" world_size: 2 rank: {rank} }} call {{ {tensor} all_reduce {{ reduction: REDUCTION_MAX }} }}"#
        )
    };
    let calls = [0, 1].map(|rank| caller::encode("MakeCall", &reduce(rank)));
    join_all(calls.map(|call| alice.send("MakeCall", call)))
        .await
        .into_iter()
        .for_each(|answer| drop(answer.unwrap()));
    let hosted = async || alice.status().await.workers[0].memory_use.unwrap().hosted_rank_bytes as usize;
    eventually("the ranks' links", async || (hosted().await > 3 * MIB).then_some(())).await;
}

#[tokio::test]
async fn what_would_expand_past_the_budget_is_refused_with_the_numbers() {
    let pool = SharedPool::start(&["--coordinator-memory=128MiB"], 0, &[]);
    let alice = pool.caller("alice");
    for module in [
        modules::many_large_loops(),
        modules::repeated_reducer(),
        modules::nested(13, 0),
        modules::nested(11, 0),
    ] {
        let refusal =
            refused(alice.call("Compile", &module).await, Code::ResourceExhausted, "needs at least");
        assert!(refusal.get_details_retry_info().is_none());
    }
    for request in bad_loads::empty_entries(4 * MIB) {
        refused(alice.send("Execute", request).await, Code::ResourceExhausted, "the request needs at least");
    }
    alice.call("Compile", &modules::nested(8, 0)).await.unwrap();
    assert_peak_within(&pool.cluster.coordinator, 128 * MIB);
}

#[tokio::test]
async fn kept_programs_fill_only_a_part_of_their_owner_s_share() {
    let pool = SharedPool::start(&["--coordinator-memory=128MiB"], 1, &[]);
    let (alice, request) = (pool.caller("alice"), bad_loads::large_constant(2 * MIB));
    let mut kept = 0;
    while alice.send("Compile", request.clone()).await.is_ok() {
        kept += 1;
    }
    assert!((5..12).contains(&kept), "{kept}");
    refused(alice.send("Compile", request.clone()).await, Code::ResourceExhausted, "release some programs");
    assert!(alice.status().await.workers[0].memory_use.unwrap().program_bytes >= kept * 2 * MIB as u64);
    alice.call("Execute", &modules::constant(1)).await.unwrap();
    pool.caller("bob").send("Compile", request).await.unwrap();
}

#[tokio::test]
async fn large_kept_programs_come_back_after_a_restart_within_the_coordinator_s_memory() {
    let mut pool = SharedPool::start(&[], 3, &[]);
    let mut handles = Vec::new();
    for _ in 0..7 {
        let answer = pool.caller("alice").send("Compile", bad_loads::large_constant(16 * MIB)).await.unwrap();
        handles.push(<proto::CompileResponse as prost::Message>::decode(answer).unwrap().program.unwrap().id);
    }
    // A run on every worker shows that each has taken the commands before it.
    let slots: u32 = pool.caller("alice").status().await.workers.iter().map(|worker| worker.slots).sum();
    pool.caller("alice")
        .call("Execute", &format!("{} replicas: {slots}", modules::constant(1)))
        .await
        .unwrap();
    pool.restart();
    let alice = pool.caller("alice");
    let kept_bytes = |status: proto::GetStatusResponse| -> u64 {
        status.workers.iter().map(|worker| worker.memory_use.unwrap().program_bytes).sum()
    };
    let are_back = async || (kept_bytes(alice.status().await) >= 2 * 7 * 16 * MIB as u64).then_some(());
    eventually("both keepers of each program", are_back).await;
    assert_peak_within(&pool.cluster.coordinator, (7 * 16 + 64 + 32) * MIB);

    pool.restart();
    for handle in handles {
        pool.caller("alice").keep_result(&format!("program: {handle:?}")).await.unwrap();
    }
}

#[tokio::test]
async fn every_owner_s_programs_can_be_used_after_a_restart_though_their_shares_were_full() {
    let mut pool = SharedPool::start(&[], 1, &[]);
    let mut handles = Vec::new();
    for owner in OWNERS {
        while let Ok(answer) = pool.caller(owner).send("Compile", bad_loads::large_constant(9 * MIB)).await {
            let response: proto::CompileResponse = prost::Message::decode(answer).unwrap();
            handles.push((owner, response.program.unwrap().id));
        }
    }
    pool.caller("alice").keep_result(&modules::constant(1)).await.unwrap();
    pool.restart();
    for (owner, handle) in handles {
        pool.caller(owner).call("Execute", &format!("program: {handle:?}")).await.unwrap();
    }
}

#[tokio::test]
async fn a_cap_counts_the_programs_that_an_owner_keeps_and_not_those_in_the_cache() {
    let pool = SharedPool::start(&["--owner-memory=alice=16MiB"], 1, &[]);
    let alice = pool.caller("alice");
    for extra in 0..20 {
        alice.send("Execute", bad_loads::large_constant(MIB + extra)).await.unwrap();
    }
    let compile = async || alice.send("Compile", bad_loads::large_constant(6 * MIB)).await;
    compile().await.unwrap();
    compile().await.unwrap();
    refused(compile().await, Code::ResourceExhausted, "its cap of 16.0 MiB");
}

#[tokio::test]
async fn many_idle_programs_stay_within_the_worker_s_memory() {
    let pool = SharedPool::start(&[], 1, &["--memory=160MiB"]);
    let alice = pool.caller("alice");
    for salt in 0..24 {
        alice.call("Execute", &modules::nested(8, salt)).await.unwrap();
    }
    let shown = alice.status().await.workers[0].memory_use.unwrap().program_bytes as usize;
    let taken = pool.cluster.workers[0].memory("RssAnon") * MIB;
    assert!(taken <= shown + 32 * MIB, "it takes {taken} bytes, and shows {shown}");
}

#[tokio::test(flavor = "multi_thread")]
async fn relayed_transfers_stay_within_the_budget_and_leave_room_for_other_clients() {
    let pool = SharedPool::start(&["--coordinator-memory=256MiB"], 1, &[]);
    let alice = pool.caller("alice");
    let buffer = alice.create_buffer(60, 6 * MIB).await.unwrap();
    let uploads = join_all((0..60).map(|shard| alice.upload(&buffer, shard, 6))).await;
    for refusal in uploads.iter().filter_map(|upload| upload.as_ref().err()) {
        assert!(refusal.get_details_retry_info().is_some(), "{refusal}");
    }
    assert!(uploads.iter().any(Result::is_ok));

    let large = alice.keep_result(&modules::filling(32 * MIB)).await.unwrap();
    let unread = bad_loads::unread_downloads(&alice, &large, 200).await;
    assert!((5..100).contains(&unread.len()), "{}", unread.len());
    for other in [pool.caller("bob"), pool.caller("alice")] {
        let buffer = other.create_buffer(0, 6 * MIB).await.unwrap();
        other.upload(&buffer, 0, 6).await.unwrap();
    }
    assert_peak_within(&pool.cluster.coordinator, 256 * MIB);
    drop(unread);
    let is_freed =
        |status: proto::GetStatusResponse| status.owners[0].coordinator_memory_used_bytes < MIB as u64;
    eventually("the memory", async || is_freed(alice.status().await).then_some(())).await;
}

#[tokio::test]
async fn the_operator_s_caps_hold_for_runs_buffers_sends_and_hosted_ranks() {
    let pool = SharedPool::start(&["--owner-slots=alice=2, *=5", "--owner-memory=alice=32MiB"], 1, &[]);
    let (alice, bob) = (pool.caller("alice"), pool.caller("bob"));
    let on = |replicas: u32| format!("{} replicas: {replicas}", modules::constant(1));
    refused(
        alice.call("Execute", &on(3)).await,
        Code::ResourceExhausted,
        "owner alice has taken 0 of its cap of 2",
    );
    refused(bob.call("Execute", &on(6)).await, Code::ResourceExhausted, "its cap of 5");
    refused(alice.create_buffer(0, 33 * MIB).await, Code::ResourceExhausted, "its cap of 32.0 MiB");
    refused(
        alice.call("Execute", &modules::unread_sends(20, 0)).await,
        Code::ResourceExhausted,
        "the cap of owner alice",
    );
    bob.call("Execute", &modules::unread_sends(20, 0)).await.unwrap();

    let group = r#"member { group: "g" world_size: 3 rank: 0 }"#;
    refused(alice.call("JoinGroup", group).await, Code::ResourceExhausted, "its cap of 2");
    let tensor = format!("tensor {{ element_type: ELEMENT_TYPE_U8 dimensions: {} }}", 33 * MIB);
    let receive =
        format!(r#"member {{ group: "h" world_size: 1 rank: 0 }} call {{ {tensor} receive {{}} }}"#);
    refused(alice.call("MakeCall", &receive).await, Code::ResourceExhausted, "the cap of owner alice");
}
