//! Who is served, and who is refused.

use std::io::Write;
use std::net::TcpStream;

use crossrep::ErrorKind;
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::*;
use crate::harness::proto::{
    GetStatusRequest, ListBuffersRequest, cluster_service_client::ClusterServiceClient,
};
use crate::harness::wait_for;
use crate::monitoring::{METRICS, sample};
use crate::programs::{LARGE, example};

#[track_caller]
fn refused(outcome: Result<()>, cause: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == ErrorKind::Unauthenticated && error.to_string().contains(cause), "{error:?}");
}

#[test]
fn large_tensors_go_directly_and_by_relay_and_no_secret_shows() {
    let secrets = Secrets::new();
    let cluster = secrets.cluster(2, &[]);
    // A handshake that never ends holds up no other.
    let mut stalled = TcpStream::connect(cluster.url.strip_prefix("https://").unwrap()).unwrap();
    stalled.write_all(&[22, 3, 1]).unwrap();
    for relay_only in [false, true] {
        let target = client::Cluster::remote(&cluster.url).unwrap().with_credentials(secrets.client());
        sum(&Client::connect(target.with_relay_only(relay_only)).unwrap(), 4, LARGE).unwrap();
    }
    let direct =
        run(&mut secrets.command(&cluster, "client.token", &["run", &example("all_reduce")])).success();
    assert_eq!(direct, run(&mut crossrep(&["run", &example("all_reduce")])).success());

    let status = run(&mut secrets.command(&cluster, "client.token", &["status", "--json"])).success();
    let help = run(crossrep(&["status", "--help"]).env("CROSSREP_TOKEN", CLIENT_TOKEN)).success();
    let logs = cluster.workers.iter().chain([&cluster.coordinator]).map(|it| it.log()).collect::<String>();
    assert!(logs.contains("run finished"));
    let is_id = |word: &str| word.len() == 32 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    assert!(!logs.split(|it: char| !it.is_alphanumeric()).any(is_id));
    assert!([status, help, logs].iter().all(|text| !text.contains("secret-") && !text.contains("PRIVATE")));
}

#[test]
fn the_workers_inside_a_coordinator_work_with_those_outside() {
    let secrets = Secrets::new();
    let mut flags = secrets.flags(&[]);
    flags.extend(["--slots=1", "--transport=tcp"].map(String::from));
    let flags = Vec::from_iter(flags.iter().map(String::as_str));
    let mut cluster = Cluster::serve(&[&flags[..], &["--workers=2"]].concat());
    cluster.add_worker(&[&flags[..], &["--tls-name", CLUSTER_NAME]].concat());
    let client = connect(&cluster.url, secrets.client()).unwrap();
    // Each of the other two workers fetches it from the one that holds it.
    let everywhere = client.upload(vector(LARGE, |_| 1)).unwrap();
    let results = client.run(&sum_graph(3, LARGE), [everywhere.into()]).unwrap();
    assert!(results[0].tensors() == vec![vector(LARGE, |_| 3); 3]);
}

#[test]
fn each_wrong_credential_is_refused_at_once_with_its_cause() {
    let (secrets, foreign) = (Secrets::new(), Secrets::new());
    let mut cluster = secrets.cluster(1, &[METRICS]);
    let url = &cluster.url.clone();
    refused(attempt(url, secrets.trusting()), "needs a token");
    refused(
        attempt(url, secrets.trusting().token("another-0123456789abc")),
        "not one that this server knows",
    );
    refused(attempt(url, foreign.client()), "an authority that is not trusted");
    refused(attempt(url, foreign.certify(secrets.client())), "does not trust the authority");
    refused(attempt(url, secrets.client().tls_name("other.example")), "not valid for name");
    refused(attempt(&url.replace("https", "http"), Credentials::default()), "takes only TLS");
    let refusals = || sample(&mut cluster.coordinator, "refused_calls_total").filter(|&count| count == 6.0);
    wait_for("all six to be counted", refusals);
    let plain = Cluster::serve(&[]);
    refused(attempt(&plain.url.replace("http", "https"), secrets.client()), "does not speak TLS");
    attempt(url, secrets.certify(secrets.client())).unwrap();
    attempt(url.strip_prefix("https://").unwrap(), secrets.trusting().token(WORKER_TOKEN)).unwrap();
}

#[test]
fn mutual_tls_takes_a_certificate_as_well_as_the_token() {
    let secrets = Secrets::new();
    let cluster = secrets.cluster(1, &["--require-client-cert"]);
    refused(attempt(&cluster.url, secrets.client()), "needs a client certificate");
    refused(attempt(&cluster.url, secrets.certify(secrets.trusting())), "needs a token");
    attempt(&cluster.url, secrets.certify(secrets.client())).unwrap();
}

#[test]
fn a_client_can_neither_join_as_a_worker_nor_drain_one() {
    let secrets = Secrets::new();
    let mut cluster = secrets.cluster(1, &[]);
    let as_client = [
        ("tls-cert", "client.crt"),
        ("tls-key", "client.key"),
        ("client-token-file", ""),
        ("worker-token-file", "client.token"),
    ];
    let mut worker = crossrep(&["worker", "--server", &cluster.url, "--tls-name", CLUSTER_NAME]);
    assert!(run(worker.args(secrets.flags(&as_client))).failure(1).contains("needs a worker token"));
    let drain = |token_file| run(&mut secrets.command(&cluster, token_file, &["drain", "w0"]));
    assert!(drain("client.token").failure(1).contains("needs a worker token"));
    drain("worker.token").success();
    cluster.workers[0].wait().success();
}

#[tokio::test]
async fn a_stock_client_sends_its_token_as_a_header_to_the_coordinator_and_to_workers() {
    let secrets = Secrets::new();
    let flags = secrets.flags(&[("tls-ca", ""), ("tls-cert", ""), ("tls-key", "")]);
    let flags = Vec::from_iter(flags.iter().map(String::as_str));
    let mut cluster = Cluster::serve(&flags);
    cluster.add_worker(&flags);
    let mut request = tonic::Request::new(GetStatusRequest {});
    request.metadata_mut().insert("authorization", format!("bearer  {CLIENT_TOKEN}").parse().unwrap());
    let status = ClusterServiceClient::new(cluster.channel()).get_status(request).await.unwrap().into_inner();

    let worker = format!("http://127.0.0.1:{}", status.workers[0].grpc_port);
    for channel in [cluster.channel(), tonic::transport::Channel::from_shared(worker).unwrap().connect_lazy()]
    {
        HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.unwrap();
        let mut transfers =
            crate::harness::proto::transfer_service_client::TransferServiceClient::new(channel);
        let download = transfers.download_shard(crate::harness::proto::DownloadShardRequest::default()).await;
        assert_eq!(download.unwrap_err().code(), Code::Unauthenticated);
    }
    let listing = cluster.buffers().list_buffers(ListBuffersRequest::default()).await;
    assert_eq!(listing.unwrap_err().code(), Code::Unauthenticated);
}

#[test]
fn listening_beyond_loopback_takes_credentials_or_the_flag() {
    let secrets = Secrets::new();
    // The check comes before the socket, and this address is reserved for documentation, so nothing ever listens.
    let serve = |changes: &[(&str, &str)], more: &[&str]| {
        run(crossrep(&["serve", "--listen=192.0.2.1:0"]).args(secrets.flags(changes)).args(more)).failure(1)
    };
    let no_tls = [("tls-ca", ""), ("tls-cert", ""), ("tls-key", "")];
    assert!(serve(&no_tls, &[]).contains("takes TLS (--tls-ca, --tls-cert, --tls-key). On a network"));
    assert!(serve(&[("client-token-file", "")], &[]).contains("takes --client-token-file or --require"));
    assert!(serve(&[("worker-token-file", "")], &[]).contains("anyone could join as a worker"));
    assert!(serve(&[("worker-token-file", "client.token")], &[]).contains("a client could join as a worker"));
    for passed in [
        serve(&[], &[]),
        serve(&no_tls, &["--insecure"]),
        serve(&[("client-token-file", "")], &["--require-client-cert"]),
    ] {
        assert!(passed.contains("cannot listen on 192.0.2.1"), "{passed}");
    }
    let cluster = Cluster::serve(&[]);
    for command in [
        &["worker", "--server", &cluster.url, "--bind=192.0.2.1"][..],
        &["launch", "-n1", "--listen=192.0.2.1:0", "true"],
    ] {
        assert!(run(&mut crossrep(command)).failure(1).contains("pass --insecure"));
        assert!(run(crossrep(command).env("CROSSREP_INSECURE", "1")).failure(1).contains("cannot listen"));
    }
}
