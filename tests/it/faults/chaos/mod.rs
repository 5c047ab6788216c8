//! A coordinator, four workers and four ranks, each on a host of its own, go through one fault after another under
//! a load whose every result is checked. Connections are reset and hosts unplugged for a moment meanwhile.
//! A second test has only those, and then nothing may fail. `FAULTS=200` gives the long forms, and `SEED` another order.

mod load;

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::*;

const SERVER: &str = "http://10.9.0.1:7420";
const COORDINATOR: usize = 0;
const WORKERS: [usize; 4] = [1, 2, 3, 4];
const RANKS: [usize; 4] = [5, 6, 7, 8];
/// These are never ended, so that what they leak adds up. Nor is the coordinator, in the second half.
const WATCHED: [usize; 3] = [COORDINATOR, WORKERS[0], RANKS[0]];
const NAMES: [&str; 3] = ["coordinator", "worker", "rank"];
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);
/// How much more than before a process may use without counting as leaking it.
const SLACK: Use = [4, 4, 16];
/// What comes and goes under load. Links keep up to 8 MiB to send again, and a worker has a thread for each device and
/// hosted rank and idle links by the dozen. So the worker's threads and descriptors are judged only at rest.
const PASSING: [Use; 3] = [[0, 0, 0], [8, usize::MAX, usize::MAX], [8, 0, 0]];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Terminate,
    Freeze,
    Isolate,
    /// From another of its kind.
    Cut,
}

const FAULTS: [(Fault, &[usize]); 12] = [
    (Fault::Kill, &[COORDINATOR]),
    (Fault::Kill, &WORKERS),
    (Fault::Kill, &RANKS),
    (Fault::Isolate, &WORKERS),
    (Fault::Isolate, &RANKS),
    (Fault::Freeze, &WORKERS),
    (Fault::Freeze, &RANKS),
    (Fault::Terminate, &WORKERS),
    (Fault::Cut, &WORKERS),
    (Fault::Cut, &RANKS),
    (Fault::Freeze, &[COORDINATOR]),
    (Fault::Isolate, &[COORDINATOR]),
];

struct Site {
    network: Network,
    heartbeat_timeout: Duration,
    random: Rng,
    processes: Vec<Process>,
}

/// MiB, threads and descriptors.
type Use = [usize; 3];

fn add(left: Use, right: Use) -> Use {
    std::array::from_fn(|figure| left[figure].saturating_add(right[figure]))
}

fn is_within(used: Use, limit: Use) -> bool {
    used.iter().zip(limit).all(|(&used, limit)| used <= limit)
}

impl Site {
    fn new(heartbeat_timeout: Duration) -> Self {
        let random = Rng::with_seed(setting("SEED", 0));
        let mut site =
            Self { network: Network::with_hosts(9), heartbeat_timeout, random, processes: Vec::new() };
        site.processes = (0..9).map(|host| site.start(host, true)).collect();
        wait_for_health(SERVER, WORKERS.len());
        site
    }

    /// Resets some or all connections of a process.
    fn reset(&mut self, host: usize) {
        let share = self.random.choice([0.2, 1.0]).unwrap();
        self.processes[host].reset_connections(|| self.random.f64() < share);
    }

    /// Lets `length` pass, with resets and with outages of the hosts that `spared` does not list.
    fn disturb_for(&mut self, length: Duration, spared: [usize; 2]) {
        let end = Instant::now() + length;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let host = self.random.usize(..self.processes.len());
            let is_outage = !spared.contains(&host) && self.random.u8(..4) == 0;
            if is_outage {
                self.network.set_unplugged(host, true)
            } else {
                self.reset(host)
            }
            std::thread::sleep(left.min(HEARTBEAT_TIMEOUT.mul_f64(self.random.f64() / 8.0)));
            self.network.set_unplugged(host, false);
        }
    }

    fn start(&self, host: usize, is_first: bool) -> Process {
        let mut command = if RANKS.contains(&host) { Script::again() } else { crossrep(&[]) };
        let timeout = format!("--heartbeat-timeout={:?}", self.heartbeat_timeout);
        match host {
            COORDINATOR => {
                command.args(["serve", "--insecure", "--listen=10.9.0.1:7420", "--workers=0", &timeout])
            }
            _ if RANKS.contains(&host) => command.env(load::IS_NEWCOMER, (!is_first).to_string()),
            _ => command.args([
                "worker",
                "--insecure",
                "--server",
                SERVER,
                "--drain-grace=200ms",
                &format!("--name=w{host}"),
            ]),
        };
        // With this glibc gives freed blocks back, so that resident memory shows what is in use.
        command.env("MALLOC_MMAP_THRESHOLD_", "65536");
        Process::spawn(&mut self.network.on(host, &command))
    }

    fn strike(&mut self, fault: Fault, [host, other]: [usize; 2], length: Duration) {
        let process = &mut self.processes[host];
        match fault {
            Fault::Kill => process.signal(Signal::KILL),
            Fault::Terminate => process.signal(Signal::TERM),
            Fault::Freeze => process.signal(Signal::STOP),
            Fault::Isolate => self.network.set_isolated(host, true),
            Fault::Cut => self.network.set_cut([host, other], true),
        }
        self.disturb_for(length, [host, other]);
        let process = &mut self.processes[host];
        match fault {
            Fault::Kill | Fault::Terminate => {
                assert_eq!(process.wait().code, (fault == Fault::Terminate).then_some(0));
                self.processes[host] = self.start(host, false);
            }
            Fault::Freeze => process.signal(Signal::CONT),
            Fault::Isolate => self.network.set_isolated(host, false),
            Fault::Cut => self.network.set_cut([host, other], false),
        }
    }

    fn wait_for_recovery(&mut self, loads: &[Load]) {
        for rank in RANKS {
            let before = self.processes[rank].log().len();
            wait_for("the group to be whole", || {
                assert!(!self.processes.iter_mut().any(Process::has_ended), "a process has failed");
                std::thread::sleep(Duration::from_millis(20));
                self.processes[rank].log()[before..].find(load::WHOLE)
            });
        }
        loads.iter().for_each(Load::wait_for_progress);
        wait_for_health(SERVER, WORKERS.len());
    }

    /// Kills the peers of the watched processes. Once their links have closed and their spare threads have ended, they must
    /// use no more than they did `earlier` under load, and the worker no more descriptors than a new one.
    fn check_use_at_rest(mut self, earlier: [Use; 3]) {
        for &host in WORKERS[1..].iter().chain(&RANKS[1..]) {
            self.processes[host].signal(Signal::KILL);
        }
        self.processes[WORKERS[1]].wait();
        let new = self.start(WORKERS[1], false);
        wait_for("a new worker", || new.log().find("joined "));
        let mut limits = earlier.map(|used| add(used, SLACK));
        limits[1][2] = new.descriptors() + SLACK[2];
        for (process, name) in NAMES.into_iter().enumerate() {
            let limit = limits[process];
            let used = wait_for(&format!("the {name} to use at most {limit:?}"), || {
                Some(self.uses()[process]).filter(|&used| is_within(used, limit))
            });
            println!("the {name} came to rest with {used:?}");
        }
    }

    fn uses(&self) -> [Use; 3] {
        WATCHED.map(|host| &self.processes[host]).map(|process| {
            [
                process.memory("RssAnon") + process.memory("RssShmem"),
                process.proc_status("Threads").parse().unwrap(),
                process.descriptors(),
            ]
        })
    }
}

/// The least of each figure, which leaves out what is in use for the moment.
fn floor(samples: &[[Use; 3]]) -> [Use; 3] {
    std::array::from_fn(|process| {
        std::array::from_fn(|figure| samples.iter().map(|sample| sample[process][figure]).min().unwrap())
    })
}

/// Returns what the watched processes used in the third quarter of the faults.
fn play(site: &mut Site, loads: &[Load], errors: &load::Errors) -> [Use; 3] {
    let (count, mut random) = (setting("FAULTS", 12) as usize, Rng::with_seed(setting("SEED", 0)));
    let mut samples = Vec::new();
    site.wait_for_recovery(loads);
    for number in 0..count {
        let choices = usize::from(number >= count / 2)..FAULTS.len();
        let (fault, hosts) = FAULTS[if number < FAULTS.len() { number } else { random.usize(choices) }];
        let ends = matches!(fault, Fault::Kill | Fault::Terminate);
        let mut hosts = hosts[usize::from(ends && hosts.len() > 1)..].to_vec();
        random.shuffle(&mut hosts);
        let length = HEARTBEAT_TIMEOUT.mul_f64(random.f64() * if ends { 0.3 } else { 1.8 });
        site.strike(fault, [hosts[0], hosts[hosts.len() - 1]], length);
        let healed = Instant::now();
        site.wait_for_recovery(loads);
        let errors = std::mem::take(&mut *errors.lock().unwrap());
        println!(
            "{number}: {fault:?} host {} for {length:.1?}; whole after {:.1?}; {} errors",
            hosts[0],
            healed.elapsed(),
            errors.len()
        );
        // A coordinator that is cut off loses all its workers for a while, and says so. It cannot tell that from their death.
        assert!(errors.is_empty() || (fault, hosts[0]) == (Fault::Isolate, COORDINATOR), "{errors:?}");
        let is_honest = |error: &crossrep::Error| {
            ["was lost", "the pool of", "workers that died"].iter().any(|it| error.to_string().contains(it))
        };
        assert!(errors.iter().all(is_honest), "{errors:?}");
        samples.push(site.uses());
    }
    let (earlier, later) = samples[count / 2..].split_at(count / 4);
    let (earlier, later) = (floor(earlier), floor(later));
    for (process, name) in NAMES.into_iter().enumerate() {
        let (earlier, later) = (earlier[process], later[process]);
        println!("the {name}'s MiB, threads and descriptors went from {earlier:?} to {later:?}");
        assert!(is_within(later, add(add(earlier, SLACK), PASSING[process])));
    }
    earlier
}

/// Makes resets and outages of up to 4 s, alone and together, under the default heartbeat timeout of 5 s.
fn play_brief_trouble(site: &mut Site, loads: &[Load], errors: &load::Errors) {
    site.wait_for_recovery(loads);
    for number in 0..setting("FAULTS", 10) {
        std::thread::sleep(Duration::from_millis(site.random.u64(..50)));
        let [host, other] = [(); 2].map(|()| site.random.usize(..site.processes.len()));
        let (kind, length) = (site.random.u8(..6), Duration::from_millis(site.random.u64(..=4000)));
        let set_outage = |network: &Network, is_on| match kind {
            0 => network.set_isolated(host, is_on),
            1 => network.set_unplugged(host, is_on),
            _ if host != other => network.set_cut([host, other], is_on),
            _ => {}
        };
        if kind < 3 {
            let started = Instant::now();
            set_outage(&site.network, true);
            std::thread::sleep(length / 2);
            if site.random.bool() {
                site.reset(host);
            }
            std::thread::sleep(length.saturating_sub(started.elapsed()));
            set_outage(&site.network, false);
            println!("{number}: an outage of host {host} for {length:.1?}");
        } else {
            [host, other].into_iter().for_each(|host| site.reset(host));
            println!("{number}: resets on hosts {host} and {other}");
        }
        site.wait_for_recovery(loads);
        assert_eq!(*errors.lock().unwrap(), []);
        assert!(!site.processes[COORDINATOR].log().contains("was lost"));
        assert_eq!(site.processes[COORDINATOR].log().matches("has formed").count(), 2, "a group has broken");
    }
}

/// Plays faults under load. The clients' buffers have so many `copies`, and their runs so many `retries`.
fn under_load<T>(
    heartbeat_timeout: Duration,
    (copies, retries): (u32, u32),
    play: fn(&mut Site, &[Load], &load::Errors) -> T,
) -> (Site, T) {
    if let Ok(is_newcomer) = std::env::var(load::IS_NEWCOMER) {
        load::be_a_rank(is_newcomer == "true");
    }
    let mut site = Site::new(heartbeat_timeout);
    let (loads, errors): ([Load; 3], load::Errors) = Default::default();
    let client = || connect(SERVER).with_retries(retries);
    let outcome = std::thread::scope(|scope| {
        let _endings = loads.each_ref().map(Ending);
        scope.spawn(|| load::train(&client().with_copies(copies), &loads[0], &errors));
        scope.spawn(|| load::run_programs(&client(), &loads[1], &errors));
        scope.spawn(|| load::be_hosted_ranks(&loads[2]));
        play(&mut site, &loads, &errors)
    });
    let [steps, runs, sums] = loads.map(|load| load.rounds.into_inner());
    println!("checked: {steps} resident steps, {runs} runs and {sums} sums of hosted ranks");
    (site, outcome)
}

#[test]
fn chaos_brings_no_wrong_result_no_hang_and_no_growth() {
    Network::isolate(&Script::new(|| {
        let (site, earlier) = under_load(HEARTBEAT_TIMEOUT, (2, 10), play);
        site.check_use_at_rest(earlier);
    }));
}

#[test]
fn resets_and_short_outages_alone_fail_no_call_with_one_copy_and_no_retries() {
    Network::isolate(&Script::new(|| drop(under_load(Duration::from_secs(5), (1, 0), play_brief_trouble))));
}
