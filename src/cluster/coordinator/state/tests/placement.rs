//! Where runs go, and in which order they start.

use RunState::{Queued, Running, Succeeded};

use super::*;
use crate::error::ErrorKind;

#[test]
fn a_run_is_placed_whole_or_not_at_all() {
    let mut pool = TestPool::new(&[(2, 100), (2, 100)]);
    let first = pool.run(3, 10, &[]).unwrap();
    assert_eq!(pool.placement(first), "w0[0, 2] w1[1]");
    let second = pool.run(2, 10, &[]).unwrap();
    assert_eq!(pool.used(), [(2, 20), (1, 10)]);
    assert_eq!(
        pool.describe(second).waiting_for,
        "room: it needs 2 slots, and the pool of 2 workers has 1 available"
    );
    pool.succeed(first);
    assert_eq!(pool.states([first, second]), [Succeeded, Running]);
    let devices = [0, 1, 2].map(|device| Bytes::from(vec![device]));
    assert_eq!(pool.outcome(first), Some(&Ok(vec![RunOutput::Inline(devices.into())])));
}

#[test]
fn the_least_loaded_worker_goes_by_slots_then_memory_then_the_machine() {
    let mut pool = TestPool::new(&[(2, 100), (8, 100)]);
    let run = pool.run(5, 1, &[]).unwrap();
    assert_eq!(pool.placement(run), "w0[0] w1[1, 2, 3, 4]");

    let mut pool = TestPool::new(&[(2, 100); 3]);
    pool.buffer(0, 10, None).unwrap();
    pool.call(|state, now| state.handle_heartbeat(now, id(1), 3.0, &[]));
    let run = pool.run(3, 1, &[]).unwrap();
    assert_eq!(pool.placement(run), "w2[0] w1[1] w0[2]");
}

#[test]
fn the_workers_of_one_host_tie_whichever_has_reported_its_load() {
    let on_one_host = |number| {
        let mut worker = registration(number, 1, 100);
        worker.endpoint.host_id = 77;
        worker
    };
    let mut pool = TestPool::new(&[]);
    pool.join(on_one_host(0));
    pool.join(on_one_host(1));
    pool.call(|state, now| state.handle_heartbeat(now, id(0), 3.0, &[]));
    pool.join(on_one_host(2));
    let run = pool.run(3, 1, &[]).unwrap();
    assert_eq!(pool.placement(run), "w0[0] w1[1] w2[2]");
}

#[test]
fn devices_go_to_their_shards_before_they_go_to_idle_workers() {
    let mut pool = TestPool::new(&[(2, 100), (2, 100)]);
    let input = pool.buffer(2, 10, None).unwrap();
    pool.join(registration(2, 8, 100));
    let runs = [(); 3].map(|()| pool.run(2, 1, &[&input]).unwrap());
    assert_eq!(runs.map(|run| pool.placement(run)), ["w0[0] w1[1]", "w0[0] w1[1]", "w2[0, 1]"]);
    // The third has to fetch its shards, and is charged for the copies.
    assert_eq!(pool.used(), [(2, 12), (2, 12), (2, 22)]);
    let Some(start) =
        pool.commands(2).find_map(|it| if let Command::Start(it) = it { Some(it) } else { None })
    else {
        panic!("w2 got no run")
    };
    let hosts = start.arguments[0].sources.iter().map(|source| match &source.kind {
        Some(pool::source::Kind::Shard(shard)) => {
            shard.holder.as_ref().map_or("", |it| &it.endpoint.as_ref().unwrap().host)
        }
        _ => "",
    });
    assert!(hosts.eq(["host0", "host1"]));
}

#[test]
fn a_run_waits_for_memory_that_a_run_holds() {
    let mut pool = TestPool::new(&[(4, 100)]);
    let runs = [60, 60].map(|bytes| pool.run(1, bytes, &[]).unwrap());
    assert_eq!(pool.states(runs), [Running, Queued]);
    pool.succeed(runs[0]);
    assert_eq!(pool.states(runs), [Succeeded, Running]);
}

#[test]
fn a_run_waits_for_a_released_buffer_only_if_an_earlier_run_reads_it() {
    let mut pool = TestPool::new(&[(4, 100)]);
    let input = pool.buffer(0, 60, None).unwrap();
    let reader = pool.run(1, 1, &[&input]).unwrap();
    assert_eq!(pool.run(1, 50, &[]).unwrap_err().kind(), ErrorKind::ResourceExhausted);
    pool.release(input.id);
    assert_eq!(pool.run(1, 101, &[]).unwrap_err().kind(), ErrorKind::ResourceExhausted);
    let large = pool.run(1, 50, &[]).unwrap();
    assert_eq!(pool.states([large]), [Queued]);
    pool.succeed(reader);
    assert_eq!(pool.states([large]), [Running]);

    // Here the reader is behind the large run, so waiting would never end.
    let blocked = pool.run(1, 90, &[]).unwrap();
    let input = pool.buffer(0, 40, None).unwrap();
    assert_eq!(pool.states([blocked]), [Queued]);
    let reader = pool.run(1, 1, &[&input]).unwrap();
    pool.release(input.id);
    assert_eq!(pool.states([blocked, reader]), [RunState::Failed, Running]);
}

#[test]
fn what_can_never_fit_is_refused_with_the_numbers() {
    let mut pool = TestPool::new(&[(2, 100), (3, 50)]);
    let refusal = "the run would not fit even with no other run active: it needs";
    assert_eq!(
        pool.run(6, 1, &[]).unwrap_err().to_string(),
        format!("{refusal} 6 slots, and the pool of 2 workers has 5 available")
    );
    assert_eq!(
        pool.run(2, 70, &[]).unwrap_err().to_string(),
        format!(
            "{refusal} 2 slots with 70 B of memory each, and the pool of 2 workers has 150 B available, at most \
             100 B on one worker"
        )
    );
    assert_eq!(
        pool.buffer(2, 70, None).unwrap_err().to_string(),
        "the buffer needs 2 shards of 70 B, and the pool of 2 workers has 150 B available, at most 100 B on one \
         worker"
    );
    assert_eq!(pool.used(), [(0, 0); 2]);
}

#[test]
fn a_new_coordinator_waits_for_workers_before_it_refuses() {
    let mut pool = TestPool::with(NEVER, 5 * SECOND, &[]);
    let runs = [2, 3].map(|devices| pool.run(devices, 1, &[]).unwrap());
    pool.advance(4 * SECOND);
    pool.join(registration(0, 2, 100));
    assert_eq!(pool.states(runs), [Running, Queued]);
    pool.advance(SECOND);
    assert_eq!(pool.failure(runs[1]).kind(), ErrorKind::ResourceExhausted);
}

#[test]
fn a_taken_name_gets_a_number() {
    let mut pool = TestPool::new(&[(1, 1)]);
    (1..3)
        .for_each(|worker| pool.join(WorkerRegistration { name: "w0".into(), ..registration(worker, 1, 1) }));
    assert!(
        pool.state
            .describe_workers(Caller::OPERATOR)
            .iter()
            .map(|worker| &worker.name)
            .eq(["w0", "w0-2", "w0-3"])
    );
}

#[test]
fn a_run_whose_bits_depend_on_the_cpu_stays_on_one_kind() {
    let mut pool = TestPool::new(&[]);
    for (number, kind) in ["old", "new", "old"].into_iter().enumerate() {
        pool.join(WorkerRegistration { cpu_kind: kind.to_owned(), ..registration(number, 1, 100) });
    }
    let mut submit = |devices| {
        let mut submission = pool.submission(devices, 1, &[]);
        let RunProgram::Single(program) = &mut submission.program else { unreachable!() };
        Arc::get_mut(program).unwrap().signature.depends_on_cpu = true;
        pool.submit(submission)
    };
    let refusal = submit(3).unwrap_err().to_string();
    assert!(refusal.contains(r#"one kind of CPU, and it has "new", "old""#), "{refusal}");
    let run = submit(2).unwrap();
    assert_eq!(pool.placement(run), "w0[0] w2[1]");
}
