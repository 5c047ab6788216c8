//! The client's several connections to a server on another host, as seen by a tunnel that can stall or break them.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crossrep::client::{self, Client};
use crossrep::{ErrorKind, Tensor};
use rustix::process::Signal;

use super::vector;
use crate::harness::proto::{DownloadShardRequest, ListBuffersRequest};
use crate::harness::{Cluster, Network, Script, shell, wait_for};

/// An address that is this host's, but is reached from another. So a client takes it for another host.
const ELSEWHERE: &str = "10.9.0.2";
const CONNECTIONS_MAX: usize = 6;
/// More than a connection carries unless it has pieces of a tensor.
const PIECE_BYTES: usize = 32 << 10;

fn set_up_addresses() {
    shell(&format!(
        "ip link set lo up; ip address add 10.9.0.1/32 dev lo; ip route add local {ELSEWHERE} dev lo src 10.9.0.1"
    ));
}

/// Larger than what one connection's buffers take in.
fn large_tensor() -> Tensor {
    vector((4 << 20) + 3, |index| index)
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// In each direction, the second connection that carries a piece is cut.
    Break,
    /// No connection carries more than a piece.
    Stall,
}

/// Passes connections on to a port on loopback, and counts their bytes.
struct Tunnel {
    port: u16,
    /// In each direction, no connection carries more than a piece until this many have carried one.
    connections_awaited: usize,
    fault: Fault,
    /// The bytes of each connection, to the server and from it.
    carried: Mutex<Vec<[usize; 2]>>,
    has_broken: [AtomicBool; 2],
}

impl Tunnel {
    fn start(address: (&str, u16), target: u16, connections_awaited: usize, fault: Fault) -> Arc<Self> {
        let listener = TcpListener::bind(address).unwrap();
        let port = listener.local_addr().unwrap().port();
        let tunnel = Arc::new(Self {
            port,
            connections_awaited,
            fault,
            carried: Mutex::default(),
            has_broken: Default::default(),
        });
        let shared = Arc::clone(&tunnel);
        std::thread::spawn(move || {
            for (connection, near) in listener.incoming().enumerate() {
                shared.carried.lock().unwrap().push([0; 2]);
                // At a test's end the target stops first.
                let Ok(far) = TcpStream::connect(("127.0.0.1", target)) else { return };
                let ends = Arc::new([near.unwrap(), far]);
                for direction in 0..2 {
                    let (tunnel, ends) = (Arc::clone(&shared), Arc::clone(&ends));
                    std::thread::spawn(move || {
                        tunnel.carry(connection, direction, &ends[direction], &ends[1 - direction]);
                        ends.iter().for_each(|end| drop(end.shutdown(Shutdown::Both)));
                    });
                }
            }
        });
        tunnel
    }

    fn carry(&self, connection: usize, direction: usize, mut from: &TcpStream, mut to: &TcpStream) {
        let (mut bytes, mut total) = (vec![0; PIECE_BYTES], 0);
        while let Ok(count @ 1..) = from.read(&mut bytes)
            && to.write_all(&bytes[..count]).is_ok()
        {
            total += count;
            self.carried.lock().unwrap()[connection][direction] = total;
            if total < PIECE_BYTES {
                continue;
            }
            let is_second = self.connections_with_pieces(direction) > 1;
            if self.fault == Fault::Break && is_second && !self.has_broken[direction].swap(true, Relaxed) {
                return;
            }
            wait_for("other connections to carry pieces", || {
                let are_enough = self.connections_with_pieces(direction) >= self.connections_awaited;
                (are_enough && self.fault != Fault::Stall).then_some(())
            });
        }
    }

    fn connections(&self) -> usize {
        self.carried.lock().unwrap().len()
    }

    fn connections_with_pieces(&self, direction: usize) -> usize {
        self.carried.lock().unwrap().iter().filter(|bytes| bytes[direction] >= PIECE_BYTES).count()
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Runtime::new().unwrap().block_on(future)
}

/// A cluster of one worker and its client, all of whose tensors pass the tunnel.
fn behind_tunnel(
    host: &str,
    is_direct: bool,
    awaited: usize,
    fault: Fault,
) -> (Cluster, Client, Arc<Tunnel>) {
    // A worker inside the coordinator is looked for at the host at which the client reached the coordinator.
    let cluster = Cluster::serve(&["--workers", "1"]);
    let coordinator_port = cluster.url.rsplit(':').next().unwrap().parse().unwrap();
    let (entrance, tunnel) = if is_direct {
        let worker_port =
            wait_for("the worker", || Some(block_on(cluster.status()).workers.first()?.grpc_port as u16));
        let tunnel = Tunnel::start((host, worker_port), worker_port, awaited, fault);
        (Tunnel::start((host, 0), coordinator_port, 1, Fault::None), tunnel)
    } else {
        let tunnel = Tunnel::start((host, 0), coordinator_port, awaited, fault);
        (Arc::clone(&tunnel), tunnel)
    };
    let target = client::Cluster::remote(&format!("{host}:{}", entrance.port)).unwrap();
    (cluster, Client::connect(target.with_relay_only(!is_direct)).unwrap(), tunnel)
}

fn check_round_trip(client: &Client, tensor: &Tensor) {
    assert!(client.download(&client.upload(tensor.clone()).unwrap()).unwrap() == tensor.clone().into());
}

fn wait_until_nothing_is_held(cluster: &Cluster) {
    wait_for("the buffers to be released", || {
        let buffers = block_on(async { cluster.buffers().list_buffers(ListBuffersRequest::default()).await });
        let used_bytes = block_on(cluster.status()).workers[0].memory_used_bytes;
        (buffers.unwrap().into_inner().buffers.is_empty() && used_bytes == 0).then_some(())
    });
}

#[test]
fn on_this_host_a_large_tensor_takes_one_connection() {
    for is_direct in [true, false] {
        let (_cluster, client, tunnel) = behind_tunnel("127.0.0.2", is_direct, 1, Fault::None);
        check_round_trip(&client, &large_tensor());
        assert_eq!((tunnel.connections(), tunnel.connections_with_pieces(0)), (1, 1));
    }
}

#[test]
fn to_another_host_only_a_large_tensor_takes_several_connections_and_they_are_kept() {
    Network::isolate(&Script::new(|| {
        set_up_addresses();
        let tensor = large_tensor();
        for is_direct in [true, false] {
            let (_cluster, client, tunnel) = behind_tunnel(ELSEWHERE, is_direct, 2, Fault::None);
            check_round_trip(&client, &vector(100, |index| index));
            assert_eq!(tunnel.connections(), 1);
            check_round_trip(&client, &tensor);
            assert!((0..2).all(|direction| tunnel.connections_with_pieces(direction) > 1));
            wait_for("all connections", || (tunnel.connections() >= CONNECTIONS_MAX).then_some(()));
            check_round_trip(&client, &tensor);
            assert_eq!(tunnel.connections(), CONNECTIONS_MAX);
        }
    }));
}

#[test]
fn a_transfer_is_repeated_if_one_of_its_connections_breaks() {
    Network::isolate(&Script::new(|| {
        set_up_addresses();
        let tensor = large_tensor();
        for is_direct in [true, false] {
            let (cluster, client, tunnel) = behind_tunnel(ELSEWHERE, is_direct, 2, Fault::Break);
            check_round_trip(&client, &tensor);
            assert!(tunnel.has_broken.iter().all(|has_broken| has_broken.load(Relaxed)));
            wait_until_nothing_is_held(&cluster);
        }
    }));
}

#[test]
fn an_upload_that_is_interrupted_on_several_connections_leaks_nothing() {
    Network::isolate(&Script::new(|| {
        set_up_addresses();
        let (cluster, client, tunnel) = behind_tunnel(ELSEWHERE, true, CONNECTIONS_MAX, Fault::Stall);
        let client = client.with_interrupt(move || tunnel.connections_with_pieces(0) == CONNECTIONS_MAX);
        assert_eq!(client.upload(large_tensor()).unwrap_err().kind(), ErrorKind::Cancelled);
        wait_until_nothing_is_held(&cluster);
    }));
}

#[test]
fn a_busy_relay_takes_a_large_tensor_on_one_call() {
    Network::isolate(&Script::new(|| {
        set_up_addresses();
        let (cluster, client, _tunnel) = behind_tunnel(ELSEWHERE, false, 1, Fault::None);
        let tensor = large_tensor();
        let _buffer = client.upload(tensor.clone()).unwrap();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        // Downloads that nobody reads keep their places in the relay.
        let _unread = runtime.block_on(async {
            let listed = cluster.buffers().list_buffers(ListBuffersRequest::default()).await.unwrap();
            let buffer = listed.into_inner().buffers.remove(0).id;
            let mut unread = Vec::new();
            loop {
                let request = DownloadShardRequest {
                    start: 0,
                    buffer: buffer.clone(),
                    shard: 0,
                    transfer_id: unread.len().to_string(),
                    ..Default::default()
                };
                match cluster.transfers().download_shard(request).await {
                    Ok(messages) => unread.push(messages),
                    Err(refusal) => {
                        assert!(refusal.message().contains("beside other work"), "{refusal}");
                        return unread;
                    }
                }
            }
        });
        check_round_trip(&client, &tensor);
    }));
}

#[test]
fn a_worker_copies_a_large_shard_from_another_host_over_several_connections() {
    Network::isolate(&Script::new(|| {
        set_up_addresses();
        let mut cluster = Cluster::serve(&[]);
        // The first worker can be reached only through tunnels.
        let tunnel = Tunnel::start((ELSEWHERE, 7421), 7421, 1, Fault::None);
        let _for_probes = Tunnel::start((ELSEWHERE, 7422), 7422, 1, Fault::None);
        cluster.add_worker(&[
            "--bind=127.0.0.1",
            "--advertise",
            ELSEWHERE,
            "--grpc-port=7421",
            "--data-port=7422",
        ]);
        let client = Client::connect(client::Cluster::remote(&cluster.url).unwrap()).unwrap().with_copies(2);
        let tensor = large_tensor();
        let buffer = client.upload(tensor.clone()).unwrap();
        wait_for("the client's connections", || (tunnel.connections() == CONNECTIONS_MAX).then_some(()));

        cluster.add_worker(&[]);
        wait_for("the copy", || {
            let listed =
                block_on(async { cluster.buffers().list_buffers(ListBuffersRequest::default()).await });
            (listed.unwrap().into_inner().buffers[0].shards[0].holders.len() == 2).then_some(())
        });
        wait_for("the second worker's connections", || {
            (tunnel.connections() == 2 * CONNECTIONS_MAX).then_some(())
        });
        cluster.workers[0].signal(Signal::KILL);
        assert!(client.download(&buffer).unwrap() == tensor.into());
    }));
}
