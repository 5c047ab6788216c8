//! Ranks under other launchers, each of which is mocked by its variables. The Python tests run the real ones.

use super::*;
use crate::harness::reserve_port;

/// Joins so many times, as a program with several phases would, and writes what it finds to its log.
fn report_groups(count: usize) {
    for _ in 0..count {
        let group = match Communicator::from_env() {
            Ok(group) => group,
            Err(error) => return eprintln!("refused: {error:?}, blaming {:?}", error.ranks()),
        };
        let mut sum = [group.rank() as u32 + 1];
        group.all_reduce(&mut sum, Reduction::Sum).unwrap();
        eprintln!("rank {} of {} sums to {}", group.rank(), group.world_size(), sum[0]);
        group.close().unwrap();
    }
}

/// `variables` has pairs such as `RANK=#`, where `#` stands for the rank.
fn start(script: &Script, variables: &str, rank: usize) -> Process {
    let variables = variables.replace('#', &rank.to_string());
    Process::spawn(
        script.command().envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap())),
    )
}

#[track_caller]
fn assert_log(mut process: Process, text: &str) {
    let log = process.wait().stderr;
    assert!(log.contains(text), "{log}");
}

#[track_caller]
fn assert_group_of_three(script: &Script, variables: &str) {
    for (rank, process) in [0, 1, 2].map(|rank| (rank, start(script, variables, rank))) {
        assert_log(process, &format!("rank {rank} of 3 sums to 6\n").repeat(2));
    }
}

/// In each, `@` stands for the job's id.
const WITHOUT_A_STORE: [&str; 6] = [
    "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=prterun-host-@",
    "PMI_RANK=# PMI_SIZE=3 I_MPI_HYDRA_UUID=@",
    "PMI_RANK=# PMI_SIZE=3 PMI_JOBID=7.0 SLURM_RESTART_COUNT=@",
    "SLURM_PROCID=# SLURM_STEP_NUM_TASKS=3 SLURM_NTASKS=8 SLURM_JOB_ID=7 SLURM_STEP_ID=@",
    "SLURM_PROCID=# SLURM_NTASKS=3 SLURM_JOB_ID=@ SLURM_STEP_ID=0",
    // The inner launcher counts.
    "RANK=# WORLD_SIZE=3 TORCHELASTIC_RUN_ID=@ SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_ID=0",
];

#[test]
fn a_launcher_s_ranks_meet_at_a_coordinator_and_never_take_in_one_of_an_earlier_job() {
    let script = Script::new(|| report_groups(2));
    for variables in WITHOUT_A_STORE {
        let cluster = Cluster::serve(&[]);
        let job = |id| format!("{} CROSSREP_SERVER={}", variables.replace('@', id), cluster.url);
        let mut earlier = start(&script, &job("1"), 1);
        wait_for_groups(&cluster, |groups| groups.len() == 1);
        assert_group_of_three(&script, &job("2"));
        assert!(!earlier.has_ended());
    }
}

#[test]
fn with_no_coordinator_named_a_rank_says_what_to_set() {
    let script = Script::new(|| report_groups(1));
    for variables in WITHOUT_A_STORE {
        let variables = variables.replace('@', "1");
        assert_log(start(&script, &variables, 1), "set CROSSREP_SERVER to its address");
        assert_log(start(&script, &format!("{variables} CROSSREP_WORLD_SIZE=1"), 1), "rank 0 of 1");
    }
    assert_log(start(&script, "RANK=first WORLD_SIZE=2", 0), "RANK is \"first\"");
    assert_log(start(&script, "RANK=2 WORLD_SIZE=2", 0), "a world of 2 has no rank 2");
}

#[test]
fn a_process_that_a_launcher_runs_only_once_is_a_world_of_one() {
    let script = Script::new(|| report_groups(1));
    for variables in [
        "RANK=0 WORLD_SIZE=1",
        // A batch script, and two interactive shells.
        "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=7",
        "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=7 SLURM_STEP_ID=4294967290",
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_ID=0 SLURM_PTY_PORT=40000",
    ] {
        assert_log(start(&script, variables, 0), "rank 0 of 1 sums to 1");
    }
}

#[test]
fn under_torchrun_s_variables_ranks_need_no_coordinator() {
    let script = Script::new(|| report_groups(2));
    let (_reserved, port) = reserve_port();
    let job =
        |id| format!("RANK=# WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={port} TORCHELASTIC_RUN_ID={id}");
    let earlier = start(&script, &job("earlier"), 1);
    assert_group_of_three(&script, &job("later"));
    assert!(!earlier.log().contains("sums to"));
    drop(earlier);

    // With no id, the job's name at the coordinator is drawn in the store.
    let cluster = Cluster::serve(&[]);
    assert_group_of_three(&script, &format!("{} CROSSREP_SERVER={}", job("none"), cluster.url));
}

#[test]
fn ranks_of_one_machine_that_torchrun_did_not_start_together_are_refused() {
    let script = Script::new(|| report_groups(1));
    for (local_ranks, outcome) in [([0, 1], "did not start ranks 0 and 1 together"), ([0, 0], "sums to 3")] {
        let (_reservation, port) = reserve_port();
        let ranks = [0, 1].map(|rank| {
            let local = local_ranks[rank];
            let variables = format!(
                "RANK=# WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port} LOCAL_RANK={local} \
                 TORCHELASTIC_ERROR_FILE=/logs/start-#/attempt_0/{local}/error.json"
            );
            start(&script, &variables, rank)
        });
        ranks.into_iter().for_each(|rank| assert_log(rank, outcome));
    }
}

#[test]
fn a_meeting_that_times_out_names_who_is_missing() {
    let script = Script::new(|| report_groups(1));
    let (_reserved, port) = reserve_port();
    let job = format!("RANK=# WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT={port} CROSSREP_TIMEOUT=300ms");
    assert_log(start(&script, &job, 0), "ranks 1, 2 never joined, blaming [1, 2]");
    assert_log(start(&script, &job, 1), "rank 0 never joined");
}

#[test]
fn an_inherited_world_size_of_one_is_refused_under_a_larger_launcher() {
    let script = Script::new(|| report_groups(1));
    let variables = "RANK=0 WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=2";
    assert_log(start(&script, variables, 1), "WORLD_SIZE is 1, but mpirun has started 2 processes");
}

#[test]
fn a_launcher_that_gives_only_half_of_a_place_is_refused() {
    let script = Script::new(|| report_groups(1));
    for (name, value) in [("WORLD_SIZE", "2"), ("PMIX_RANK", "#"), ("PMI_ID", "#")] {
        assert_log(start(&script, &format!("{name}={value}"), 1), &format!("a launcher has set {name}, but"));
    }
}
