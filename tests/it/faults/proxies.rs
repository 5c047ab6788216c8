//! Workers, ranks and clients behind a real nginx, which routes by name and has its stock limit on a request's size.

use std::process::Command;

use crossrep::{CollectiveExt, Communicator};
use tempfile::TempDir;

use super::*;
use crate::harness::{is_installed, reserve_port};

/// An nginx with one route, for crossrep's own services at the name `localhost`.
struct Nginx {
    process: Process,
    folder: TempDir,
    port: u16,
    upstream: String,
}

impl Nginx {
    fn start(upstream: &str, settings: &str) -> Self {
        let (folder, (_reserved, port)) = (tempfile::tempdir().unwrap(), reserve_port());
        let upstream = format!("grpc_pass {};", upstream.replace("http://", "grpc://"));
        Self::configure(&folder, port, &format!("{settings} {upstream}"));
        let mut command = Command::new("nginx");
        let process =
            Process::spawn(command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path()));
        wait_for("nginx to listen", || std::net::TcpStream::connect(("127.0.0.1", port)).ok());
        Self { process, folder, port, upstream }
    }

    fn configure(folder: &TempDir, port: u16, route: &str) {
        let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|it| format!("{it}_temp_path {it};"))
            .concat();
        let text = format!(
            "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths}
             server {{ listen 127.0.0.1:{port} http2 default_server; return 404; }}
             server {{ listen 127.0.0.1:{port} http2; server_name localhost; location /crossrep. {{ {route} }} }} }}"
        );
        std::fs::write(folder.path().join("nginx.conf"), text).unwrap();
    }

    /// Starts again with another route, which ends all connections.
    fn restart(&mut self, route: &str) {
        self.process.signal(Signal::KILL);
        self.process.wait();
        Self::configure(&self.folder, self.port, route);
        let mut command = Command::new("nginx");
        self.process =
            Process::spawn(command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(self.folder.path()));
    }

    fn url(&self) -> String {
        format!("http://localhost:{}", self.port)
    }

    fn client(&self) -> Client {
        let cluster = client::Cluster::remote(&self.url()).unwrap().with_relay_only(true);
        Client::connect(cluster).unwrap().with_timeout(PATIENCE).with_retries(0)
    }
}

#[test]
fn workers_ranks_and_large_tensors_go_through_nginx_and_outlast_a_missing_route() {
    if !is_installed("nginx") {
        return;
    }
    let mut cluster = Cluster::serve(&[]);
    let mut nginx = Nginx::start(&cluster.url, "");
    (0..2).for_each(|_| cluster.add_worker_through(&nginx.url(), &[]));
    let client = nginx.client();
    // The first is over nginx's limit inline, and together the results pass it on the workers' calls.
    for length in [100_000, 40_000, 40_000, 40_000, 1 << 20] {
        Model::new(2, length, 1).check_run(&client).unwrap();
    }
    let small = crossrep::Tensor::new(&[5000], &[1.0f32; 5000]).unwrap();
    let many = (0..100).map(|number| (number.to_string(), small.clone().into()));
    let published = nginx.client().publish(&crossrep::client::Publication::new("many"), many);
    assert_eq!(published.unwrap().number, 1);
    let (starter, model) = (nginx.client(), Model::new(2, 100_000, 1));
    let program = starter.compile(&step_graph(2, 100_000)).unwrap();
    let run =
        starter.start(&program, [model.tensors().into()], &crossrep::client::Publication::new("many"), &[]);
    assert_eq!(starter.wait(&run.unwrap()).unwrap().number, 2);
    let mut training = Training::new(&client, Model::new(2, 1 << 19, 1)).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                let group =
                    Communicator::builder("g", 2).server(nginx.url()).timeout(PATIENCE).join().unwrap();
                let mut sum = [1u32];
                group.all_reduce(&mut sum, Reduction::Sum).unwrap();
                assert_eq!(sum, [2]);
            });
        }
    });

    // Envoy answers so while it has no route.
    nginx.restart("access_log /dev/stderr; add_header grpc-status 12 always; default_type application/grpc; return 200;");
    wait_for("the workers to try again", || {
        (nginx.process.log().matches("PoolService/Attach").count() > 5).then_some(())
    });
    nginx.restart(&nginx.upstream.clone());
    training.step().unwrap();
    assert!(!cluster.coordinator.log().contains("was lost"));
}

/// nginx's time limits are a minute by default. Here they are two seconds.
#[test]
fn a_proxy_s_time_limits_cut_off_no_idle_worker_and_restart_no_long_run() {
    if !is_installed("nginx") {
        return;
    }
    let mut cluster = Cluster::serve(&[]);
    let nginx = Nginx::start(&cluster.url, "grpc_read_timeout 2s; client_body_timeout 2s;");
    cluster.add_worker_through(&nginx.url(), &["--slots=1"]);
    let client = nginx.client().with_wait_for_pool(true);
    std::thread::scope(|scope| {
        let run = scope.spawn(|| Model::new(2, 8, 1).check_run(&client));
        wait_for("three calls to be cut", || {
            (nginx.process.log().matches("ProgramService/Execute HTTP").count() >= 3).then_some(())
        });
        cluster.add_worker(&[]);
        run.join().unwrap().unwrap();
    });
    assert_eq!(status(&cluster.url).unwrap()["runs"].as_array().unwrap().len(), 1);
    assert!(!cluster.coordinator.log().contains("is away"));
}

#[test]
fn a_drain_outlasts_a_proxy_s_time_limit() {
    if !is_installed("nginx") {
        return;
    }
    let mut cluster = Cluster::start(1, &[]);
    let nginx = Nginx::start(&cluster.url, "grpc_read_timeout 9s;");
    let _buffer = connect(&cluster.url).upload(Model::new(1, 8, 1).tensors()).unwrap();
    let mut drain = Process::spawn(&mut crossrep(&["drain", "w0", "--server", &nginx.url()]));
    wait_for("a call to be cut", || nginx.process.log().contains("DrainWorker HTTP").then_some(()));
    cluster.add_worker(&[]);
    drain.wait().success();
    cluster.workers[0].wait().success();
}

#[test]
fn a_download_whose_calls_keep_breaking_goes_on_where_it_was() {
    let cluster = Cluster::start(1, &[]);
    let relay = Relay::to(&cluster.url);
    let client =
        Client::connect(client::Cluster::remote(&relay.url()).unwrap().with_relay_only(true)).unwrap();
    let model = Model::new(1, 3 << 20, 1);
    let buffer = client.upload(model.tensors()).unwrap();
    // No call lasts long enough for the whole shard.
    relay.limit_rate(8 << 20);
    std::thread::scope(|scope| {
        let download = scope.spawn(|| client.download(&buffer).unwrap());
        while !download.is_finished() {
            std::thread::sleep(std::time::Duration::from_millis(1500));
            relay.reset();
        }
        assert!(download.join().unwrap().tensors() == model.tensors());
    });
}
