//! Calls that are open while a token or an authority is replaced.

use std::time::Duration;

use crossrep::{Collective, CollectiveExt, ErrorKind};
use rustix::process::Signal;
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Request, Status, Streaming};

use super::*;
use crate::harness::proto::rank_service_client::RankServiceClient;
use crate::harness::proto::transfer_service_client::TransferServiceClient;
use crate::harness::proto::{self, from_text};
use crate::harness::{Relay, wait_for};
use crate::ranks::member;

const NEW_CLIENT_TOKEN: &str = "client-renewed-0123456789";
const NEW_WORKER_TOKEN: &str = "worker-renewed-0123456789";

fn with_token<T>(token: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    request
}

#[track_caller]
fn is_revoked<T>(outcome: Result<T, Status>) {
    let status = outcome.err().expect("the call must fail");
    assert!(status.code() == Code::Unauthenticated && status.message().contains("revoked"), "{status}");
}

/// A hosted rank that is alone in its group.
struct Session {
    outbox: mpsc::Sender<proto::SessionRequest>,
    answers: Streaming<proto::SessionResponse>,
}

impl Session {
    async fn open(channel: &Channel, token: &str, group: &str) -> Self {
        let (outbox, messages) = mpsc::channel(1);
        let open = format!("open {{ member {{ group: '{group}' world_size: 1 rank: 0 }} }}");
        outbox.try_send(from_text(&open)).unwrap();
        let request = with_token(token, ReceiverStream::new(messages));
        let answers = RankServiceClient::new(channel.clone()).session(request).await.unwrap().into_inner();
        let mut session = Self { outbox, answers };
        session.next().await.unwrap();
        session
    }

    async fn next(&mut self) -> Result<proto::SessionResponse, Status> {
        Ok(tokio::time::timeout(PATIENCE, self.answers.message()).await.unwrap()?.unwrap())
    }
}

#[tokio::test]
async fn a_removed_token_ends_its_open_calls_and_no_others_on_the_same_connection() {
    let secrets = Secrets::new();
    secrets.write("client.token", format!("{CLIENT_TOKEN}\n{NEW_CLIENT_TOKEN}"));
    let flags = secrets.flags(&[("tls-ca", ""), ("tls-cert", ""), ("tls-key", "")]);
    let flags = Vec::from_iter(flags.iter().map(String::as_str));
    let mut cluster = Cluster::serve(&flags);
    cluster.add_worker(&flags);
    let coordinator = cluster.channel();
    let mut kept = Session::open(&coordinator, NEW_CLIENT_TOKEN, "kept").await;
    let mut removed = Session::open(&coordinator, CLIENT_TOKEN, "removed").await;

    // A unary call that waits for a rank that never comes, and a run that waits for workers that never do.
    let mut ranks = RankServiceClient::new(coordinator.clone());
    let join: proto::JoinGroupRequest = from_text("member { group: 'half' world_size: 2 rank: 0 }");
    let joining = tokio::spawn(async move { ranks.join_group(with_token(CLIENT_TOKEN, join)).await });
    let start = "execution { replicas: 1000 wait_for_pool: true \
                 graph { computations { nodes { name: 'id' replica_id {} } } } }";
    let started = cluster.programs().start_run(with_token(CLIENT_TOKEN, from_text(start))).await;
    let watch = proto::WatchRunRequest { run: started.unwrap().into_inner().run.unwrap().id };
    let watched = cluster.programs().watch_run(with_token(CLIENT_TOKEN, watch)).await.unwrap().into_inner();

    // An upload straight to the worker, which stops halfway.
    let create = from_text("device_count: 1 shape { element_type: ELEMENT_TYPE_U8 dimensions: 2 }");
    let buffer = cluster.buffers().create_buffer(with_token(CLIENT_TOKEN, create)).await;
    let buffer = buffer.unwrap().into_inner().buffer.unwrap();
    let worker = format!("http://127.0.0.1:{}", buffer.shards[0].holders[0].port);
    let mut transfers = TransferServiceClient::connect(worker).await.unwrap();
    let half =
        proto::UploadShardRequest { buffer: buffer.id, shard: 0, data: vec![1].into(), ..Default::default() };
    let pieces = with_token(CLIENT_TOKEN, tokio_stream::once(half).chain(tokio_stream::pending()));
    let uploading = tokio::spawn(async move { transfers.upload_shard(pieces).await });

    kept.outbox.send(from_text("call { sequence: 0 barrier {} }")).await.unwrap();
    kept.next().await.unwrap();
    secrets.write("client.token", NEW_CLIENT_TOKEN);
    is_revoked(removed.next().await);
    is_revoked(watched.collect::<Result<Vec<_>, _>>().await);
    // On a slow machine these two may arrive only now, and are then refused in other words.
    assert_eq!(joining.await.unwrap().unwrap_err().code(), Code::Unauthenticated);
    assert_eq!(uploading.await.unwrap().unwrap_err().code(), Code::Unauthenticated);
    kept.outbox.send(from_text("call { sequence: 1 barrier {} }")).await.unwrap();
    kept.next().await.unwrap();
}

#[tokio::test]
async fn a_worker_whose_token_is_removed_ends_its_hosted_ranks() {
    let secrets = Secrets::new();
    secrets.write("own.token", WORKER_TOKEN);
    let no_tls = [("tls-ca", ""), ("tls-cert", ""), ("tls-key", "")];
    let mut cluster = Cluster::serve(&Vec::from_iter(secrets.flags(&no_tls).iter().map(String::as_str)));
    let flags = secrets.flags(&[&no_tls[..], &[("worker-token-file", "own.token")]].concat());
    cluster.add_worker(&Vec::from_iter(flags.iter().map(String::as_str)));
    let join: proto::JoinGroupRequest =
        from_text("member { group: 'g' world_size: 1 rank: 0 lease { seconds: 600 } }");
    let joined = RankServiceClient::new(cluster.channel()).join_group(with_token(CLIENT_TOKEN, join)).await;
    let port = joined.unwrap().into_inner().place.unwrap().port;
    let mut direct = RankServiceClient::connect(format!("http://127.0.0.1:{port}")).await.unwrap();
    let mut barrier = async |sequence| {
        let call = format!(
            "member {{ group: 'g' world_size: 1 rank: 0 }} call {{ sequence: {sequence} barrier {{}} }}"
        );
        direct.make_call(with_token(CLIENT_TOKEN, from_text(&call))).await
    };
    barrier(0).await.unwrap();

    secrets.write("worker.token", NEW_WORKER_TOKEN);
    assert!(cluster.workers[0].wait_for_log("lost the coordinator").contains("revoked"));
    assert_eq!(barrier(1).await.unwrap_err().code(), Code::NotFound);
}

#[test]
fn a_rank_whose_token_is_removed_is_put_out_of_its_group_and_the_others_go_on() {
    for trouble in ["none", "it is cut off from the coordinator", "the coordinator restarts"] {
        let secrets = Secrets::new();
        secrets.write("client.token", format!("{CLIENT_TOKEN}\n{NEW_CLIENT_TOKEN}"));
        let flags = secrets.flags(&[("tls-ca", ""), ("tls-cert", ""), ("tls-key", "")]);
        let flags = Vec::from_iter(flags.iter().map(String::as_str));
        let mut cluster = Cluster::serve(&flags);
        let relay = Relay::to(&cluster.url);
        let rank = |rank, token: &str| {
            member(&cluster, "g", 2)
                .rank(rank)
                .credentials(Credentials::default().token(token).insecure(true))
        };
        let joining = [rank(0, NEW_CLIENT_TOKEN).start(), rank(1, CLIENT_TOKEN).server(relay.url()).start()];
        let [kept, removed] = joining.map(|it| it.wait().unwrap());
        match trouble {
            "none" => secrets.write("client.token", NEW_CLIENT_TOKEN),
            "the coordinator restarts" => {
                cluster.coordinator.signal(Signal::STOP);
                secrets.write("client.token", NEW_CLIENT_TOKEN);
                cluster.restart(&flags);
            }
            _ => {
                relay.set_down(true);
                relay.reset();
                secrets.write("client.token", NEW_CLIENT_TOKEN);
            }
        }
        // Neither receive ever gets a message, so each ends only as the group breaks.
        for group in [&kept, &removed] {
            let error = group.receive(&mut [0u8], 1 - group.rank(), 0).unwrap_err();
            assert!(error.to_string().contains("credentials of rank 1 were revoked"), "{trouble}: {error}");
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[1][..]));
        }
        assert_eq!(kept.reform().unwrap().world_size(), 1, "{trouble}");
        drop(removed);
    }
}

fn status(secrets: &Secrets, cluster: &Cluster) -> serde_json::Value {
    let mut command = secrets.command(cluster, "client.token", &["status", "--json"]);
    command.args(["--tls-cert", &secrets.path("server.crt"), "--tls-key", &secrets.path("server.key")]);
    serde_json::from_str(&run(&mut command).success()).unwrap()
}

fn add_worker(secrets: &Secrets, cluster: &mut Cluster, changes: &[(&str, &str)], more: &[&str]) {
    let flags = secrets.flags(changes);
    let flags = Vec::from_iter(flags.iter().map(String::as_str));
    cluster.add_worker(&[&flags[..], &["--tls-name", CLUSTER_NAME], more].concat());
}

#[test]
fn a_worker_and_a_rank_with_removed_tokens_are_dropped_and_the_worker_returns_with_a_new_one() {
    let secrets = Secrets::new();
    secrets.write("worker.token", format!("{NEW_WORKER_TOKEN}\n{WORKER_TOKEN}"));
    secrets.write("own.token", format!("{WORKER_TOKEN}\n{NEW_WORKER_TOKEN}"));
    let mut cluster = secrets.cluster(0, &[]);
    add_worker(&secrets, &mut cluster, &[("worker-token-file", "own.token")], &[]);
    let client = connect(&cluster.url, secrets.trusting().token_file(secrets.path("client.token"))).unwrap();
    let buffer = client.upload(vector(10, |index| index)).unwrap();
    let _rank = member(&cluster, "g", 1).credentials(secrets.certify(secrets.client())).join().unwrap();
    assert_eq!(status(&secrets, &cluster)["groups"][0]["name"], "g");

    secrets.write("worker.token", NEW_WORKER_TOKEN);
    secrets.write("client.token", NEW_CLIENT_TOKEN);
    assert!(cluster.coordinator.wait_for_log("was lost: ").contains("revoked"));
    wait_for("the rank's stream to end", || status(&secrets, &cluster)["groups"][0].is_null().then_some(()));
    assert!(status(&secrets, &cluster)["workers"][0].is_null());
    // An upload waits for another worker, and is not given to this one.
    let hasty = client.clone().with_timeout(Duration::from_millis(300));
    assert_eq!(hasty.upload(vector(10, |_| 1)).unwrap_err().kind(), ErrorKind::Timeout);

    secrets.write("own.token", NEW_WORKER_TOKEN);
    wait_for("the worker to return", || status(&secrets, &cluster)["workers"][0].as_object().map(drop));
    let results = client.run(&sum_graph(1, 10), [buffer.into()]).unwrap();
    assert!(results[0].tensors() == [vector(10, |index| index)]);
}

/// Goes through the `steps` of a rotation while a worker is attached and two calls wait: a run, and a rank for its peer.
/// A second worker keeps the old credentials in `stale_files`, so its loss shows that the old ones have been revoked.
fn rotate(secrets: &Secrets, flags: &[&str], stale_files: &[(&str, &str)], steps: &[&dyn Fn()]) {
    let mut cluster = secrets.cluster(0, flags);
    add_worker(secrets, &mut cluster, &[], &[flags, &["--slots=1"]].concat());
    add_worker(secrets, &mut cluster, stale_files, &[flags, &["--slots=1"]].concat());
    let credentials = secrets.certify(secrets.trusting().token_file(secrets.path("client.token")));
    let client = connect(&cluster.url, credentials.clone()).unwrap().with_retries(0).with_wait_for_pool(true);
    let rank = |rank| member(&cluster, "g", 2).rank(rank).credentials(credentials.clone());
    let (first, second) = (rank(0).start(), rank(1));
    let queued = std::thread::spawn(move || sum(&client, 3, 1));
    wait_for("the run and the rank", || {
        let status = status(secrets, &cluster);
        (status["runs"][0].is_object() && status["groups"][0].is_object()).then_some(())
    });
    for step in steps {
        step();
        // Files are read again within a second, and nothing shows that every process has done so.
        std::thread::sleep(Duration::from_millis(1500));
    }
    cluster.coordinator.wait_for_log("\"w1\" was lost");
    cluster.workers[1].signal(Signal::KILL);

    add_worker(secrets, &mut cluster, &[], &[flags, &["--slots=2"]].concat());
    queued.join().unwrap().unwrap();
    let second = second.start();
    crate::ranks::on_each([first, second], |joining| joining.wait().unwrap().barrier().unwrap());
    assert!(!cluster.coordinator.log().contains("\"w0\" was lost"));
}

#[test]
fn a_rotation_of_the_tokens_ends_no_call_even_if_a_file_is_caught_empty() {
    let secrets = Secrets::new();
    secrets.write("stale.token", WORKER_TOKEN);
    let write = |client: &[&str], worker: &[&str]| {
        secrets.write("client.token", client.join("\n"));
        secrets.write("worker.token", worker.join("\n"));
    };
    write(&[CLIENT_TOKEN, NEW_CLIENT_TOKEN], &[WORKER_TOKEN, NEW_WORKER_TOKEN]);
    let steps: [&dyn Fn(); 3] = [
        &|| write(&[], &[]),
        &|| write(&[NEW_CLIENT_TOKEN, CLIENT_TOKEN], &[NEW_WORKER_TOKEN, WORKER_TOKEN]),
        &|| write(&[NEW_CLIENT_TOKEN], &[NEW_WORKER_TOKEN]),
    ];
    rotate(&secrets, &[], &[("worker-token-file", "stale.token")], &steps);
}

#[test]
fn a_rotation_of_the_authority_ends_only_the_calls_of_old_certificates() {
    let (secrets, next) = (Secrets::new(), Secrets::new());
    secrets.write("ca.crt", secrets.read("ca.crt") + &next.read("ca.crt"));
    for (stale, file) in [("stale.crt", "server.crt"), ("stale.key", "server.key"), ("both.crt", "ca.crt")] {
        secrets.write(stale, secrets.read(file));
    }
    let replace = |files: &[&str]| files.iter().for_each(|file| secrets.write(file, next.read(file)));
    let steps: [&dyn Fn(); 2] =
        [&|| replace(&["server.crt", "server.key", "client.crt", "client.key"]), &|| replace(&["ca.crt"])];
    let stale = [("tls-cert", "stale.crt"), ("tls-key", "stale.key"), ("tls-ca", "both.crt")];
    rotate(&secrets, &["--require-client-cert"], &stale, &steps);
}
