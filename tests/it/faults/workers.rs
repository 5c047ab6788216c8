//! Workers that die, drain or come late, under a client that should not notice.

use super::*;

/// Every step must succeed. `faults` gets a function that waits for a few more.
fn train_through(client: &Client, faults: impl FnOnce(&dyn Fn())) {
    let (load, mut training) = (Load::default(), Training::new(client, Model::new(3, 1 << 12, 1)).unwrap());
    std::thread::scope(|scope| {
        let _ending = Ending(&load);
        scope.spawn(|| load.keep_up(|| training.step().map(|()| true).unwrap()));
        load.wait_for_progress();
        faults(&|| load.wait_for_progress());
    });
}

#[test]
fn a_training_loop_with_two_copies_goes_on_as_workers_and_the_coordinator_are_killed() {
    let mut cluster = Cluster::start(4, &[]);
    train_through(&connect(&cluster.url).with_copies(2), |go_on| {
        for left in (1..4).rev() {
            cluster.workers.pop();
            go_on();
            if left > 1 {
                cluster.restart(&["--warm-up=1m"]);
                go_on();
                wait_for_health(&cluster.url, left);
            }
        }
    });
}

#[test]
fn workers_that_are_terminated_or_drained_fail_no_run_and_lose_no_buffer() {
    let mut cluster = Cluster::start(3, &[]);
    train_through(&connect(&cluster.url).with_retries(0), |go_on| {
        for number in 0..4 {
            if number % 2 == 0 {
                cluster.workers[number].signal(Signal::TERM);
            } else {
                run(&mut crossrep(&["drain", &format!("w{number}"), "--server", &cluster.url])).success();
            }
            cluster.workers[number].wait().success();
            go_on();
            cluster.add_worker(&[]);
        }
    });
    assert!(!cluster.coordinator.log().contains("was lost"));
}

#[test]
fn a_drain_that_would_lose_a_buffer_says_so_and_a_signal_s_wait_is_bounded() {
    let mut cluster = Cluster::start(1, &["--drain-timeout=200ms"]);
    let mut training = Training::new(&connect(&cluster.url), Model::new(2, 4, 1)).unwrap();
    let drain =
        |name| run(&mut crossrep(&["drain", name, "--timeout=200ms", "--server", &cluster.url])).failure(1);
    assert!(drain("w9").contains(r#"the pool has no worker "w9""#));
    assert!(drain("w0").contains("still waited for another worker to take shard 0 of buffer"));
    training.step().unwrap();
    cluster.workers[0].signal(Signal::TERM);
    assert!(cluster.workers[0].wait().failure(1).contains("it was not drained within 200ms"));
    wait_for_health(&cluster.url, 0);
    let loss = training.step().unwrap_err();
    assert!(
        loss.kind() == ErrorKind::FailedPrecondition && loss.to_string().contains("was lost with worker")
    );
}

#[test]
fn a_run_waits_for_a_worker_with_its_labels_if_it_is_asked_to() {
    let mut cluster = Cluster::start(1, &["--labels=zone=west"]);
    let mut command =
        crossrep(&["run", "examples/all_reduce.txtpb", "--selector=zone=east", "--server", &cluster.url]);
    assert!(run(&mut command).failure(1).contains(r#"the pool of 0 workers with "zone=east""#));
    let client = connect(&cluster.url).with_selector([("zone", "east")]).with_wait_for_pool(true);
    let large = Model::new(2, 1 << 18, 1);
    let late = large.check_run(&client.with_timeout(std::time::Duration::from_millis(500))).unwrap_err();
    assert_eq!(late.kind(), ErrorKind::Timeout, "{late}");
    let mut waiting = Process::spawn(command.arg("--wait-for-pool"));
    wait_for("the run to wait", || {
        status(&cluster.url)?["runs"][0]["waiting_for"].as_str()?.find("the pool to grow")
    });
    cluster.add_worker(&["--labels=disk=ssd,zone=east"]);
    waiting.wait().success();
    large.check_run(&client).unwrap();
    let status = status(&cluster.url).unwrap();
    assert_eq!(
        status["runs"][0]["placements"].as_array().map(|it| (it.len(), &it[0]["worker"])),
        Some((1, &"w1".into()))
    );
}

#[test]
fn large_arguments_are_uploaded_again_if_their_worker_is_killed() {
    let mut cluster = Cluster::start(2, &[]);
    let (client, model) = (connect(&cluster.url), Model::new(2, 1 << 18, 1));
    cluster.workers[1].signal(Signal::STOP);
    std::thread::scope(|scope| {
        let call = scope.spawn(|| model.check_run(&client));
        wait_for("a reservation", || {
            (status(&cluster.url)?["workers"][1]["memory_used_bytes"] != 0).then_some(())
        });
        cluster.workers.pop();
        call.join().unwrap().unwrap();
    });
}
