//! Which way tensors travel, as seen by a tunnel in front of the coordinator.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossrep::client::{self, Client};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};

use super::{LARGE, vector};
use crate::harness::Cluster;

/// Takes a large tensor to the cluster and back, through a tunnel at `host`. Returns the bytes that it carried.
async fn tunnelled_bytes(cluster: &Cluster, host: &str, relay_only: bool) -> usize {
    let listener = TcpListener::bind((host, 0)).await.unwrap();
    let target = client::Cluster::remote(&listener.local_addr().unwrap().to_string()).unwrap();
    let round_trip = tokio::task::spawn_blocking(move || {
        let client = Client::connect(target.with_relay_only(relay_only)).unwrap();
        let tensor = vector(LARGE, |index| index);
        assert_eq!(client.download(&client.upload(tensor.clone()).unwrap()).unwrap(), tensor.into());
    });
    let (near, _) = listener.accept().await.unwrap();
    let far = TcpStream::connect(cluster.url.trim_start_matches("http://")).await.unwrap();
    let carried = Arc::new(AtomicUsize::new(0));
    let ((near_in, near_out), (far_in, far_out)) = (near.into_split(), far.into_split());
    for (mut from, mut to) in [(near_in, far_out), (far_in, near_out)] {
        let carried = Arc::clone(&carried);
        tokio::spawn(async move {
            while let Ok(count @ 1..) = tokio::io::copy(&mut (&mut from).take(1 << 16), &mut to).await {
                carried.fetch_add(count as usize, Ordering::Relaxed);
            }
        });
    }
    round_trip.await.unwrap();
    carried.load(Ordering::Relaxed)
}

/// More than one of the two directions could make up.
const BOTH_WAYS: usize = LARGE * 6;

#[tokio::test]
async fn tensors_go_straight_to_workers_unless_told_not_to() {
    let cluster = Cluster::start(1, &[]);
    assert!(tunnelled_bytes(&cluster, "127.0.0.1", false).await < LARGE);
    assert!(tunnelled_bytes(&cluster, "127.0.0.1", true).await > BOTH_WAYS);
}

#[tokio::test]
async fn a_worker_that_does_not_answer_is_reached_through_the_coordinator() {
    // A worker inside the coordinator is looked for at the tunnel's host, where a stranger has its port.
    let cluster = Cluster::serve(&["--workers", "1"]);
    let port = cluster.status().await.workers[0].grpc_port as u16;
    let stranger = TcpListener::bind(("127.0.0.2", port)).await.unwrap();
    assert!(tunnelled_bytes(&cluster, "127.0.0.2", false).await > BOTH_WAYS);
    let mut heard = Vec::new();
    stranger.accept().await.unwrap().0.read_to_end(&mut heard).await.unwrap();
    assert!(heard.len() < 1000, "the stranger got a question, and no tensor");
}
