//! Processes that die, freeze, give up or leave. Unless a test says otherwise, heartbeats and deadlines are too
//! slow to be what ends a call.

use crossrep::Pending;
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

use super::*;

/// In a script: the error names rank 1, every later call repeats it, and closing needs nobody.
fn check_loss(group: Communicator, error: Error, text: &str) {
    assert_error(&error, ErrorKind::PeerLost, &["rank 1", text]);
    assert_eq!(error.ranks(), [1]);
    assert_eq!(group.barrier().unwrap_err(), error);
    assert_eq!(group.start_send(vec![0u8], 1, 0).wait().unwrap_err(), error);
    assert_eq!(group.close().unwrap_err(), error);
}

/// Sends rank 1 of 3 the signal once it is `ready`. The others must then succeed.
fn lose_rank_1(
    script: &Script,
    flags: &[&str],
    signal: Signal,
    ready: impl Fn(&Cluster, &mut Process) + Sync,
) {
    on_each(["shm", "tcp"], |transport| {
        let cluster = Cluster::serve(flags);
        let mut ranks = start_ranks(script, &cluster, 3, transport);
        ready(&cluster, &mut ranks[1]);
        ranks[1].signal(signal);
        for rank in [0, 2] {
            ranks[rank].wait().success();
        }
    });
}

#[test]
fn a_peer_that_dies_before_its_first_link_opens_is_named() {
    let script = Script::new(|| {
        let group = Communicator::from_env().unwrap();
        if group.rank() == 1 {
            std::process::exit(0);
        }
        let error = group.barrier().unwrap_err();
        check_loss(group, error, "lost rank 1");
    });
    run_ranks(&script, 3);
}

#[test]
fn a_peer_that_dies_while_its_links_open_is_named() {
    let script = Script::new(|| {
        let group = Communicator::from_env().unwrap();
        let error = group.all_gather(&mut [0u8; 3]).unwrap_err();
        check_loss(group, error, "lost rank 1");
    });
    for transport in ["shm", "tcp"] {
        // Stopped before the group forms, it leaves every handshake unanswered.
        let cluster = Cluster::serve(&[]);
        let mut victim = start_rank(&script, &cluster, 3, transport, 1);
        wait_for_groups(&cluster, |groups| !groups.is_empty());
        victim.signal(Signal::STOP);
        let survivors = [0, 2].map(|rank| start_rank(&script, &cluster, 3, transport, rank));
        wait_for_groups(&cluster, |groups| are_waiting(groups, &[0, 2]));
        victim.signal(Signal::KILL);
        for mut survivor in survivors {
            survivor.wait().success();
        }
    }
}

#[test]
fn a_peer_that_dies_in_the_middle_of_a_transfer_is_named() {
    let script = Script::new(|| {
        let (group, mut values) = (Communicator::from_env().unwrap(), vec![0u8; 24 << 20]);
        let mut calls =
            std::iter::repeat_with(|| group.all_to_all(&mut values).inspect(|()| eprintln!("busy")));
        let error = calls.find_map(Result::err).unwrap();
        check_loss(group, error, "lost rank 1");
    });
    lose_rank_1(&script, &[], Signal::KILL, |_, rank| drop(rank.wait_for_log("busy")));
}

#[test]
fn a_frozen_peer_is_named_after_the_heartbeat_timeout() {
    let script = Script::new(|| {
        let group = Communicator::from_env().unwrap();
        if group.rank() == 1 {
            eprintln!("joined");
            idle();
        }
        let error = group.barrier().unwrap_err();
        check_loss(group, error, "nothing came from it for 2s");
    });
    lose_rank_1(&script, &["--heartbeat-timeout", "2s"], Signal::STOP, |_, rank| {
        drop(rank.wait_for_log("joined"))
    });
}

#[test]
fn closing_after_a_peer_died_needs_no_help_from_the_others() {
    let script = Script::new(|| {
        let group = Communicator::from_env().unwrap();
        drop(group.broadcast(&mut [0u8], 0).map(|()| eprintln!("called")));
        if group.rank() != 0 {
            idle();
        }
        // Neither of the others will ever catch up with this call.
        group.permute(&mut [0u8], &[]).unwrap();
        assert_error(&group.close().unwrap_err(), ErrorKind::PeerLost, &["lost rank 1"]);
    });
    let cluster = Cluster::serve(&[]);
    let mut ranks = start_ranks(&script, &cluster, 3, "shm");
    let groups = wait_for_groups(&cluster, |groups| {
        are_waiting(groups, &[0]) && groups[0]["members"][0]["calls"] == 2
    });
    assert!(groups[0]["members"][0]["waits"][0]["call"].as_str().unwrap().starts_with("close, after call 1"));
    ranks[2].signal(Signal::STOP);
    ranks[1].signal(Signal::KILL);
    ranks[0].wait().success();
}

/// In a script: waits for Ctrl-C, which must come before `work` ends, and drops `work`.
fn interrupt<T>(work: impl FnOnce() -> Pending<T>) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut interrupts = signal(SignalKind::interrupt()).unwrap();
        tokio::select! {
            _ = interrupts.recv() => {}
            _ = work() => panic!("the work ended by itself"),
        }
    });
}

#[test]
fn ctrl_c_can_end_a_blocked_call_and_the_peers_are_told() {
    let script = Script::new(|| {
        let group = Communicator::from_env().unwrap();
        if group.rank() != 1 {
            let error = await_failure(&group);
            return check_loss(group, error, "interrupted");
        }
        interrupt(|| group.spawn(|group| group.barrier()));
        group.abort("interrupted");
        // It returns only once the blocked call has.
        assert_error(&group.close().unwrap_err(), ErrorKind::Cancelled, &["interrupted"]);
    });
    let cluster = Cluster::serve(&[]);
    let mut ranks = start_ranks(&script, &cluster, 3, "shm");
    wait_for_groups(&cluster, |groups| are_waiting(groups, &[1]));
    ranks[1].signal(Signal::INT);
    ranks.iter_mut().for_each(|rank| drop(rank.wait().success()));
}

#[test]
fn ctrl_c_can_end_a_rendezvous_and_the_others_are_told_when_they_give_up() {
    let script = Script::new(|| {
        interrupt(|| CommunicatorBuilder::from_env().unwrap().start());
        idle();
    });
    let cluster = Cluster::serve(&[]);
    let _patient = member(&cluster, "job", 3).rank(0).start();
    let mut interrupted = start_rank(&script, &cluster, 3, "shm", 1);
    let misses = |ranks: Value| {
        wait_for_groups(&cluster, |groups| groups.iter().any(|group| group["missing_ranks"] == ranks))
    };
    misses([2].into());
    interrupted.signal(Signal::INT);
    misses([1, 2].into());
    let error = member(&cluster, "job", 3).rank(2).timeout(Duration::from_millis(300)).join().unwrap_err();
    assert_error(&error, ErrorKind::Timeout, &["rank 1 stopped waiting"]);
}

#[test]
fn an_abort_from_another_thread_ends_the_calls_of_all_sub_groups_and_peers() {
    let cluster = Cluster::serve(&[]);
    let groups = form(&cluster, 2, Links::Tcp);
    let parts = on_each(&groups, |group| group.split(0, 0).unwrap());
    let blocked = [groups[0].spawn(|group| group.barrier()), parts[1].spawn(|part| part.barrier())];
    wait_for_groups(&cluster, |groups| are_waiting(groups, &[0, 1]));
    groups[0].abort("the user said so");
    for (call, kind) in blocked.into_iter().zip([ErrorKind::Cancelled, ErrorKind::PeerLost]) {
        assert_error(&call.wait().unwrap_err(), kind, &["rank 0 gave up", "the user said so"]);
    }
}

#[test]
fn a_rank_that_panics_or_returns_early_is_named() {
    let cluster = Cluster::serve(&[]);
    type Leave = fn(Communicator);
    let ways: [(Leave, &str); 3] = [
        (drop, "rank 1 closed the group after 0 calls"),
        (|_group| panic!("as the test wants"), "it panicked"),
        (
            |group| drop(group.spawn::<()>(|_| panic!("as the test wants")).wait()),
            "its background calls panicked",
        ),
    ];
    for ((leave, text), links) in ways.into_iter().zip(Links::ALL) {
        let [stays, leaves] = form(&cluster, 2, links).try_into().unwrap();
        drop(std::thread::spawn(move || leave(leaves)).join());
        let error = stays.barrier().unwrap_err();
        check_loss(stays, error, text);
    }
}

#[test]
fn a_rank_may_close_before_the_others_and_what_it_sent_still_arrives() {
    for links in [Links::Shm, Links::Tcp] {
        let cluster = Cluster::serve(&[]);
        let [stays, leaves] = form(&cluster, 2, links).try_into().unwrap();
        leaves.send(&[7u8], 0, 0).and(leaves.close()).unwrap();
        wait_for_groups(&cluster, |groups| groups[0]["missing_ranks"] == Value::from([1]));
        assert!(status_text(&cluster).contains("rank 1 left"));
        assert_eq!(stays.start_receive(vec![0u8], 1, 0).wait().unwrap(), [7]);
        let error = stays.receive(&mut [0u8], 1, 0).unwrap_err();
        check_loss(stays, error, "closed the group after it sent 1 message");
    }
}

#[test]
fn groups_that_come_and_go_leave_no_thread_or_descriptor() {
    let script = Script::new(|| {
        let in_use =
            || ["task", "fd"].map(|kind| std::fs::read_dir(format!("/proc/self/{kind}")).unwrap().count());
        let live = |round: usize| {
            let group = as_member_of(&round.to_string()).join().unwrap();
            if round % 2 == 1 {
                calls::check_every_call(&group.split(0, 0).unwrap(), 1).unwrap();
            }
            group.close().unwrap();
        };
        // A thread keeps one descriptor from its first sleep on, and any round may be the first in which it sleeps.
        let live = |round| std::thread::spawn(move || live(round)).join().unwrap();
        let before = in_use()[0];
        // tokio keeps a few descriptors for the whole process.
        live(0);
        let before = [before, in_use()[1]];
        (1..20).for_each(live);
        wait_for("threads and descriptors to go", || {
            in_use().iter().zip(before).all(|(now, before)| *now <= before).then_some(())
        });
    });
    run_ranks(&script, 3);
}

#[test]
fn an_abort_or_a_panic_breaks_a_world_of_one_too() {
    let script = Script::new(|| {
        let group = Communicator::from_env().unwrap();
        let part = group.split(0, 0).unwrap();
        part.abort("no data");
        assert_error(&group.barrier().unwrap_err(), ErrorKind::Cancelled, &["rank 0 gave up", "no data"]);

        let group = Communicator::from_env().unwrap();
        let error = group.spawn::<()>(|_| panic!("as the test wants")).wait().unwrap_err();
        assert_error(&error, ErrorKind::Cancelled, &["its background calls panicked"]);
        assert_eq!(group.close().unwrap_err(), error);
    });
    assert!(run(&mut script.command()).success().contains(Script::FIRST_LINE));
}
