//! The examples' exact output.

use super::{Folder, example};
use crate::harness::{Cluster, crossrep, run};

const PRINTED: [(&str, &str); 3] = [
    (
        "all_reduce",
        "out0
  replica 0: f32[3] [2, 20, 200]
  replica 1: f32[3] [4, 40, 400]
  replica 2: f32[3] [2, 20, 200]
  replica 3: f32[3] [4, 40, 400]
",
    ),
    (
        "all_to_all",
        "out0
  replica 0: u32[4] [22, 23, 2, 3]
  replica 1: u32[4] [32, 33, 12, 13]
  replica 2: u32[4] [20, 21, 0, 1]
  replica 3: u32[4] [30, 31, 10, 11]
",
    ),
    (
        "broadcast",
        "out0
  replica 0: u32[2] [102, 202]
  replica 1: u32[2] [102, 202]
  replica 2: u32[2] [102, 202]
",
    ),
];

fn check_all(flags: &[&str]) {
    for (name, printed) in PRINTED {
        let outcome = run(&mut Folder::new().crossrep(&[&["run", &example(name)], flags].concat()));
        assert_eq!(outcome.stderr, "");
        assert_eq!(outcome.success(), printed);
    }
}

#[test]
fn the_examples_need_no_other_argument() {
    check_all(&[]);
}

#[test]
fn three_worker_processes_give_the_same_results() {
    let cluster = Cluster::start(3, &["--slots", "2"]);
    check_all(&["--server", &cluster.url]);
    let runs = super::block_on(cluster.status()).runs;
    assert_eq!(runs.iter().map(|run| run.placements.len()).collect::<Vec<_>>(), [3; 3]);
}

#[test]
fn the_local_cluster_fits_the_counts_of_the_flags() {
    let printed =
        run(&mut crossrep(&["run", &example("broadcast"), "--replicas", "20", "--partitions", "2"]));
    let printed = printed.success();
    let lines: Vec<_> = printed.lines().collect();
    assert_eq!(lines.len(), 41);
    assert_eq!(lines[4], "  replica 1, partition 1: u32[2] [102, 202]");
    assert_eq!(lines[39], "  replica 19, partition 0: u32[2] [0, 0]");
}

#[test]
fn check_shows_groups_algorithms_and_bytes() {
    assert_eq!(
        run(&mut crossrep(&["check", &example("all_reduce")])).success(),
        r#"program "all_reduce": 4 replicas of 1 partition
  out0: f32[3]
  memory: 36 B a device, besides its arguments
node "sum": all_reduce (sum) of f32[3]
  groups {2, 0}, {3, 1}
  on 1 host, algorithm gather and fold: moves 48 B, at most 12 B from one device
    estimated at 252.0ns, against 502.0ns for fold a slice per rank
  on 4 hosts, algorithm gather and fold: moves 48 B, at most 12 B from one device, 48 B between hosts
    estimated at 29.0µs, against 58.0µs for fold a slice per rank
"#
    );
    let folder = Folder::new();
    super::sum_graph(4, 1 << 18).save(folder.file("large.json")).unwrap();
    let report = run(&mut folder.crossrep(&["check", "large.json"])).success();
    assert!(report.contains("arg0 \"x\": u32[262144]"), "{report}");
    assert!(
        report.contains("fold a slice per rank: moves 6.0 MiB, at most 1.5 MiB from one device"),
        "{report}"
    );
}
