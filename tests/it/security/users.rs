//! A server without credentials, and the other users of its machine.

use std::path::Path;
use std::process::Command;

use crossrep::{Collective, CollectiveExt, Communicator, Reduction, SharedBuffer};
use tonic::Code;
use tonic::transport::Channel;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::*;
use crate::harness::proto::{DownloadShardRequest, transfer_service_client::TransferServiceClient};
use crate::harness::{Process, Script};
use crate::programs::{block_on, example};

const REFUSAL: &str = "serves only the user that it runs as";
const NOBODY: u32 = 65534;

/// Whether this process can start others under another user.
fn is_root() -> bool {
    if !crate::harness::is_installed("setpriv") {
        return false;
    }
    let is_root =
        Command::new("setpriv").args(["--reuid=65534", "true"]).output().is_ok_and(|it| it.status.success())
            && rustix::process::geteuid().is_root();
    if !is_root {
        crate::harness::skip("root, to act as a second user");
    }
    is_root
}

/// Runs the program as another user. It starts in its own folder, since that user may not search those above.
fn as_user(uid: u32, program: impl AsRef<Path>) -> Command {
    let program = program.as_ref();
    let mut command = Command::new("setpriv");
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.args([format!("--reuid={uid}"), format!("--regid={uid}"), "--clear-groups".into()]);
    command.arg(Path::new(".").join(program.file_name().unwrap())).current_dir(program.parent().unwrap());
    command
}

fn nobody(arguments: &[&str]) -> Command {
    let mut command = as_user(NOBODY, env!("CARGO_BIN_EXE_crossrep"));
    command.args(arguments);
    command
}

/// Runs the script as `nobody`.
fn script_of_nobody(script: &Script) -> Command {
    let template = script.command();
    let mut command = as_user(NOBODY, std::env::current_exe().unwrap());
    command.args(template.get_args().skip(1));
    command.envs(template.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

#[test]
fn another_user_can_neither_call_nor_join_as_a_worker() {
    if !is_root() {
        return;
    }
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    for listen in ["127.0.0.1:0", "[::1]:0"].into_iter().take(if has_ipv6 { 2 } else { 1 }) {
        let cluster = Cluster::serve(&["--listen", listen]);
        for command in ["status", "worker"] {
            let refusal = run(&mut nobody(&[command, "--server", &cluster.url])).failure(1);
            assert!(refusal.contains(REFUSAL) && refusal.contains("uid 65534"), "{refusal}");
        }
        run(&mut crossrep(&["status", "--server", &cluster.url])).success();
    }
}

#[test]
fn root_is_another_user_too_at_the_coordinator_and_at_workers_but_may_check_health() {
    if !is_root() {
        return;
    }
    let mut server = Process::spawn(&mut nobody(&["serve", "--listen=127.0.0.1:0"]));
    let url = server.wait_for_log("listening on ");
    let status = run(&mut nobody(&["status", "--json", "--server", &url])).success();
    let status: serde_json::Value = serde_json::from_str(&status).unwrap();
    for url in [url, format!("http://127.0.0.1:{}", status["workers"][0]["grpc_port"])] {
        let refusal = block_on(async {
            let channel = Channel::from_shared(url).unwrap().connect_lazy();
            HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.unwrap();
            TransferServiceClient::new(channel)
                .download_shard(DownloadShardRequest::default())
                .await
                .unwrap_err()
        });
        assert!(refusal.code() == Code::PermissionDenied && refusal.message().contains(REFUSAL), "{refusal}");
    }
}

#[test]
fn neither_tls_nor_worker_tokens_let_other_users_be_clients() {
    if !is_root() {
        return;
    }
    let secrets = Secrets::new();
    crate::harness::shell(&format!("chmod -R a+rX {}", secrets.path("")));
    let status = |cluster: &Cluster, token: &str| {
        let mut command = nobody(&["status", "--server", &cluster.url, "--tls-name", CLUSTER_NAME]);
        run(command.args(["--tls-ca", &secrets.path("ca.crt")]).env("CROSSREP_TOKEN", token))
    };
    let serve = |changes: &[(&str, &str)]| {
        Cluster::serve(&Vec::from_iter(secrets.flags(changes).iter().map(String::as_str)))
    };
    let only_tls = serve(&[("client-token-file", ""), ("worker-token-file", "")]);
    assert!(status(&only_tls, WORKER_TOKEN).failure(1).contains(REFUSAL));
    let only_worker_tokens = serve(&[("client-token-file", "")]);
    assert!(status(&only_worker_tokens, CLIENT_TOKEN).failure(1).contains(REFUSAL));
    status(&only_worker_tokens, WORKER_TOKEN).success();
    status(&serve(&[]), CLIENT_TOKEN).success();
}

#[test]
fn an_insecure_pool_takes_another_user_s_workers_and_ranks() {
    let script = Script::new(|| {
        let (group, mut count) = (Communicator::from_env().unwrap(), [1u32]);
        group.all_reduce(&mut count, Reduction::Sum).unwrap();
        assert_eq!(count, [2]);
        group.close().unwrap();
    });
    if !is_root() {
        return;
    }
    let mut cluster = Cluster::serve(&["--insecure"]);
    cluster.add_worker(&["--insecure", "--slots=1"]);
    let mut worker =
        Process::spawn(&mut nobody(&["worker", "--insecure", "--slots=1", "--server", &cluster.url]));
    worker.wait_for_log("joined ");
    sum(&connect(&cluster.url, Credentials::default()).unwrap(), 2, 1000).unwrap();

    let settings =
        [("CROSSREP_SERVER", &*cluster.url), ("CROSSREP_GROUP", "g"), ("CROSSREP_WORLD_SIZE", "2")];
    let ranks = [script.command(), script_of_nobody(&script)].map(|mut it| Process::spawn(it.envs(settings)));
    for mut rank in ranks {
        rank.wait().success();
    }
}

#[test]
fn a_rank_lends_a_shared_buffer_only_to_its_own_user() {
    let script = Script::new(|| {
        let group = Communicator::from_env().unwrap();
        let mut values = SharedBuffer::<u8>::zeroed(32 << 20).unwrap();
        let mappings = || fs::read_to_string("/proc/self/maps").unwrap().matches("r--s").count();
        let before = mappings();
        values.fill(u8::from(group.rank() == 0));
        group.broadcast(&mut values, 0).unwrap();
        assert!(values.iter().all(|&value| value == 1));
        // A loan is mapped read-only.
        eprintln!("borrowed: {}", mappings() > before);
        group.close().unwrap();
    });
    if !is_root() {
        return;
    }
    let cluster = Cluster::serve(&["--insecure"]);
    for is_own_user in [true, false] {
        let settings =
            [("CROSSREP_SERVER", &*cluster.url), ("CROSSREP_GROUP", "g"), ("CROSSREP_WORLD_SIZE", "2")];
        let second = if is_own_user { script.command() } else { script_of_nobody(&script) };
        let [mut root, mut receiver] = [(script.command(), "0"), (second, "1")]
            .map(|(mut it, rank)| Process::spawn(it.envs(settings).env("CROSSREP_RANK", rank)));
        root.wait().success();
        assert!(receiver.wait().stderr.contains(&format!("borrowed: {is_own_user}")));
    }
}

#[test]
fn a_data_port_without_credentials_links_with_no_other_user() {
    if !is_root() {
        return;
    }
    // The lower device dials, so each order of the workers puts the guarded one at another end of the link.
    for (transport, is_guarded_first) in [("auto", true), ("auto", false), ("shm", true), ("shm", false)] {
        let cluster = Cluster::serve(&["--insecure"]);
        let flags = ["worker", "--slots=1", "--transport", transport, "--server", &cluster.url];
        let names = if is_guarded_first { ["--name=a", "--name=b"] } else { ["--name=b", "--name=a"] };
        let mut workers = [
            Process::spawn(crossrep(&flags).arg(names[0])),
            Process::spawn(nobody(&flags).args([names[1], "--insecure"])),
        ];
        workers.iter_mut().for_each(|worker| drop(worker.wait_for_log("joined ")));
        let client = connect(&cluster.url, Credentials::default()).unwrap().with_retries(0);
        let error = sum(&client, 2, 1).unwrap_err();
        assert!(error.to_string().contains("another user"), "{error}");
    }
}

/// The ports on which this process listens.
fn own_ports() -> Vec<u16> {
    let links = fs::read_dir("/proc/self/fd").unwrap().filter_map(|it| fs::read_link(it.ok()?.path()).ok());
    let links = Vec::from_iter(links);
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    rows.filter(|row| row[3] == "0A" && links.contains(&format!("socket:[{}]", row[9]).into()))
        .map(|row| u16::from_str_radix(row[1].split_once(':').unwrap().1, 16).unwrap())
        .collect()
}

#[test]
fn a_local_cluster_serves_another_user_only_if_it_is_insecure() {
    let script = Script::new(|| {
        let _client = Client::connect(client::Cluster::local()).unwrap();
        let ask = |port| run(&mut nobody(&["status", "--server", &format!("127.0.0.1:{port}")]));
        let outcomes = Vec::from_iter(own_ports().into_iter().map(ask));
        let served = outcomes.iter().filter(|it| it.code == Some(0)).count();
        let refused = outcomes.iter().filter(|it| it.stderr.contains(REFUSAL)).count();
        println!("{served} served, {refused} refused");
    });
    if !is_root() {
        return;
    }
    assert!(run(&mut script.command()).success().contains("0 served, 2 refused"));
    assert!(run(script.command().env("CROSSREP_INSECURE", "true")).success().contains("1 served, 0 refused"));
}

#[test]
fn another_user_cannot_reach_a_launched_job() {
    if !is_root() {
        return;
    }
    let status = nobody(&["status"]);
    let launch = |flags: &[&str]| {
        let mut command = crossrep(&["launch", "-n1"]);
        command.args(flags).arg("--").arg(status.get_program()).args(status.get_args());
        run(command.current_dir(status.get_current_dir().unwrap()))
    };
    assert!(launch(&[]).failure(1).contains(REFUSAL));
    launch(&["--insecure"]).success();
}

/// In a user namespace that maps no user, every user shows as `nobody`, the server's own included.
#[test]
fn users_that_a_namespace_does_not_map_are_told_apart() {
    if !is_root() {
        return;
    }
    let unmapped = |arguments: &[&str]| {
        let mut command = Command::new("unshare");
        command.args(["--user", env!("CARGO_BIN_EXE_crossrep")]).args(arguments);
        command
    };
    run(&mut unmapped(&["run", &example("all_reduce")])).success();
    let mut server = Process::spawn(&mut unmapped(&["serve", "--listen=127.0.0.1:0"]));
    let url = server.wait_for_log("listening on ");
    let refusal = run(&mut nobody(&["status", "--server", &url])).failure(1);
    assert!(refusal.contains("outside this process's user namespace"), "{refusal}");
}
