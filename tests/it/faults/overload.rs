//! More clients than the pool has room for. `RUNS=50000` gives the long form.

use super::*;

const CLIENTS: u64 = 64;
const BUDGET_MIB: usize = 48;

/// Returns how many runs have succeeded, unless one was refused.
fn one_job(client: &Client, random: &mut fastrand::Rng) -> Result<u64> {
    let (replicas, seed) = (random.usize(1..=8), random.u64(..1 << 40));
    match random.u8(..100) {
        0 => Model::new(13, 1, seed).check_run(client).map(|()| panic!("the pool has only 12 slots")),
        1..3 => Model::new(random.usize(2..=4), 1 << 18, seed).check_run(client).map(|()| 1),
        3..20 => {
            let model = Model::new(replicas, random.usize(..1 << 15), seed);
            let mut training = Training::new(&client.with_copies(random.u32(1..=2)), model)?;
            (0..3).try_for_each(|_| training.step()).map(|()| 3)
        }
        _ => Model::new(replicas, random.usize(..2000), seed).check_run(client).map(|()| 1),
    }
}

#[test]
fn many_clients_get_right_results_or_clean_refusals_and_workers_keep_to_their_memory() {
    let cluster = Cluster::start(3, &["--slots=4", &format!("--memory={BUDGET_MIB}MiB")]);
    let (wanted, done, refused) = (setting("RUNS", 1000), AtomicU64::new(0), AtomicU64::new(0));
    std::thread::scope(|scope| {
        for seed in 0..CLIENTS {
            let (client, done, refused) = (connect(&cluster.url), &done, &refused);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                while done.load(Relaxed) < wanted {
                    match one_job(&client, &mut random) {
                        Ok(runs) => done.fetch_add(runs, Relaxed),
                        Err(error) if error.kind() == ErrorKind::ResourceExhausted => {
                            refused.fetch_add(1, Relaxed)
                        }
                        Err(error) => panic!("{error:?}"),
                    };
                }
            });
        }
    });
    wait_for("all memory to be free", || {
        status(&cluster.url)?["workers"]
            .as_array()?
            .iter()
            .all(|it| it["memory_used_bytes"] == 0)
            .then_some(())
    });
    let peaks = Vec::from_iter(cluster.workers.iter().map(|worker| worker.memory("VmHWM")));
    let coordinator = cluster.coordinator.memory("VmHWM");
    println!("{done:?} runs, {refused:?} refusals; peak MiB: workers {peaks:?}, coordinator {coordinator}");
    assert!(peaks.iter().all(|&peak| peak < BUDGET_MIB + 96));
}
