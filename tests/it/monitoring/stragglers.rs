//! `status`, where one rank or device holds the others up.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crossrep::{Collective, CollectiveExt, Reduction};

use super::*;
use crate::ranks::{member, on_each};

fn watch(cluster: &Cluster) -> Process {
    Process::spawn(&mut crossrep(&["status", "--watch", "--server", &cluster.url]))
}

#[track_caller]
fn straggler(watch: &Process, finding: &str) -> String {
    let is_finding = |line: &&str| line.starts_with("Straggler") && line.contains(finding);
    wait_for("a straggler", || watch.output().lines().find(is_finding).map(str::to_owned))
}

#[test]
fn a_rank_that_is_slow_in_every_step_is_named() {
    let cluster = Cluster::serve(&[]);
    let (watch, is_over) = (watch(&cluster), AtomicBool::new(false));
    let groups = on_each(0..3, |rank| member(&cluster, ODD_NAME, 3).rank(rank).join().unwrap());
    let step = |group: &crossrep::Communicator| {
        if group.rank() == 2 {
            // Its work.
            std::thread::sleep(Duration::from_millis(30));
            is_over.store(watch.output().contains("% of the time"), Relaxed);
        }
        let mut vote = [group.rank() == 2 && is_over.load(Relaxed)];
        group.all_reduce(&mut vote, Reduction::Max).unwrap();
        vote[0]
    };
    on_each(&groups, |group| wait_for("the finding", || step(group).then_some(())));
    let finding = straggler(&watch, "% of the time");
    assert!(finding.starts_with(&format!("Straggler in group {ODD_NAME:?}: rank 2 (")), "{finding}");
    assert!(!watch.output().contains(['\u{202e}', '\x1b']));
}

#[test]
fn a_device_that_never_reaches_its_collective_is_named_with_its_worker() {
    // Replica 1 loops for ever.
    let program = "HloModule stuck, replica_count=2
        is_one { x = u32[] parameter(0)  one = u32[] constant(1)  ROOT r = pred[] compare(x, one), direction=EQ }
        same { ROOT x = u32[] parameter(0) }
        add { a = u32[] parameter(0)  b = u32[] parameter(1)  ROOT r = u32[] add(a, b) }
        ENTRY main {
            id = u32[] replica-id()
            late = u32[] while(id), condition=is_one, body=same
            ROOT sum = u32[] all-reduce(late), replica_groups={}, to_apply=add
        }";
    let file = tempfile::Builder::new().suffix(".hlo").tempfile().unwrap();
    std::fs::write(&file, program).unwrap();
    let mut cluster = Cluster::serve(&["--heartbeat-timeout=5s"]);
    (0..2).for_each(|_| cluster.add_worker(&["--slots=1"]));
    let _run = Process::spawn(crossrep(&["run", "--server", &cluster.url]).arg(file.path()));
    let finding = straggler(&watch(&cluster), "");
    assert!(finding.starts_with(r#"Straggler in run "stuck": device 1 (worker "w"#), "{finding}");
}

#[test]
fn a_watch_outlasts_the_coordinator() {
    let mut cluster = Cluster::serve(&[]);
    let watch = Process::spawn(&mut crossrep(&["status", "--watch", "--json", "--server", &cluster.url]));
    wait_for("a first line", || watch.output().contains('\n').then_some(()));
    cluster.restart(&["--workers=1"]);
    let has_worker =
        |line: &str| serde_json::from_str::<Value>(line).is_ok_and(|it| it["workers"][0].is_object());
    wait_for("the new coordinator's worker", || watch.output().lines().any(has_worker).then_some(()));
}
