//! Groups and runs on several hosts, which measure the network between those and plan by it.

use crossrep::{Collective, CollectiveExt, Communicator};

use super::hosts::{SERVER, as_rank};
use super::*;

const TESTED: &str = "and found a round trip of ";
const AGREED: &str = "plans for ";

/// In a process from [`as_rank`], its group. It logs all that it measures.
fn own_group() -> Option<Communicator> {
    std::env::var_os("CROSSREP_RANK")?;
    tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(std::io::stderr).init();
    Some(Communicator::from_env().unwrap())
}

/// The rest of each line of `log` that holds `text`.
fn after<'a>(text: &str, log: &'a str) -> Vec<&'a str> {
    log.lines().filter_map(|line| Some(line.split_once(text)?.1)).collect()
}

/// Sums tensors of sizes that take different algorithms.
fn check_sums(group: &Communicator) {
    let size = group.world_size() as u64;
    for length in [1, 1000, 50_000, 600_000] {
        let mut values = Vec::from_iter((0..length).map(|index| index + group.rank() as u64));
        group.all_reduce(&mut values, Reduction::Sum).unwrap();
        assert!(values.into_iter().eq((0..length).map(|index| size * index + size * (size - 1) / 2)));
    }
}

#[test]
fn all_ranks_plan_for_one_measured_speed_in_each_epoch_that_has_several_hosts() {
    Network::isolate(&Script::new(|| {
        if let Some(mut group) = own_group() {
            for leaving in [4, 2] {
                check_sums(&group);
                check_sums(&group.split(group.rank() as u64 % 2, 0).unwrap());
                if group.rank() >= leaving {
                    return group.close().unwrap();
                }
                group = group.reform().unwrap();
            }
            assert_eq!(group.world_size(), 2);
            check_sums(&group);
            return group.close().unwrap();
        }
        let network = Network::with_hosts(3);
        let _cluster = Cluster::serve(&["--insecure", "--listen", SERVER]);
        // The three epochs have three hosts, two and one. The second has no newcomer, so it keeps the first's speed.
        let hosts = [0, 0, 1, 1, 2];
        let start = |rank: usize| Process::spawn(&mut network.on(hosts[rank], &as_rank(rank, 5, SERVER)));
        let logs = [0, 1, 2, 3, 4].map(start).map(|mut rank| rank.wait().failure(0));
        assert_eq!(logs.each_ref().map(|log| after(TESTED, log).len()), [1, 0, 1, 0, 1], "{logs:#?}");
        let speeds = after(AGREED, &logs[0]);
        assert!(speeds.len() == 2 && speeds[0].contains("Mbit/s") && speeds[0] == speeds[1], "{speeds:?}");
        assert!(logs[..4].iter().all(|log| after(AGREED, log) == speeds), "{logs:#?}");
        assert_eq!(after(AGREED, &logs[4]), speeds[..1]);
    }));
}

#[test]
fn ranks_that_cannot_reach_each_other_join_and_their_first_call_names_both() {
    Network::isolate(&Script::new(|| {
        if let Some(group) = own_group() {
            let failure = group.barrier().unwrap_err();
            let names_both = ["rank 0", "rank 1"].iter().all(|name| failure.to_string().contains(name));
            return assert!(failure.kind() == ErrorKind::PeerLost && names_both, "{failure:?}");
        }
        let network = Network::with_hosts(2);
        network.set_cut([0, 1], true);
        let _cluster = Cluster::serve(&["--insecure", "--listen", SERVER, "--heartbeat-timeout=2s"]);
        let ranks = [0, 1].map(|host| Process::spawn(&mut network.on(host, &as_rank(host, 2, SERVER))));
        ranks.into_iter().for_each(|mut rank| drop(rank.wait().success()));
    }));
}

#[test]
fn ranks_may_leave_as_soon_as_they_have_joined() {
    Network::isolate(&Script::new(|| {
        if let Some(group) = own_group() {
            return group.close().unwrap();
        }
        let network = Network::with_hosts(3);
        let _cluster = Cluster::serve(&["--insecure", "--listen", SERVER]);
        let start = |rank: usize| Process::spawn(&mut network.on(rank % 3, &as_rank(rank, 7, SERVER)));
        Vec::from_iter((0..7).map(start)).into_iter().for_each(|mut rank| drop(rank.wait().success()));
    }));
}

#[test]
fn workers_measure_when_they_join_and_a_run_plans_for_that_on_all_of_them() {
    Network::isolate(&Script::new(|| {
        let network = Network::with_hosts(2);
        let cluster = Cluster::serve(&["--insecure", "--listen", SERVER]);
        let worker = crossrep(&["worker", "--insecure", "--server", SERVER, "--slots=2", "--log=debug"]);
        let workers = [0, 1].map(|host| Process::spawn(&mut network.on(host, &worker)));
        wait_for_health(&cluster.url, 2);
        let (client, model) = (connect(&cluster.url), Model::new(4, 100_000, 1));
        let logs = wait_for("a run that plans for a measured speed", || {
            model.check_run(&client).unwrap();
            Some(workers.each_ref().map(Process::log)).filter(|logs| logs[0].contains(AGREED))
        });
        assert_eq!(after(TESTED, &logs.concat()).len(), 1, "{logs:#?}");
        assert_eq!(after(AGREED, &logs[0]), after(AGREED, &logs[1]));
    }));
}
