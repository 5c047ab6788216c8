//! Real engines on real links, for tests.

use std::sync::{Arc, LazyLock};

use tokio::runtime::Runtime;

use super::Engine;
use crate::collective::transport::{DataNode, GroupSecret, LinkSettings, Roster, Transport};
use crate::security::{Credentials, LocalUsers, Tls};
use crate::system::net::listen;

pub(crate) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
});

/// The kinds of link between the ranks of a test.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Wiring {
    InProcess,
    SharedMemory,
    Tcp,
    Tls,
    /// Ranks 0 and 1 share a node, rank 2 is held to TCP, and so on in threes.
    Mixed,
}

impl Wiring {
    pub(crate) const ALL: [Self; 5] =
        [Self::InProcess, Self::SharedMemory, Self::Tcp, Self::Tls, Self::Mixed];

    /// The node of each rank.
    pub(crate) fn nodes(self, size: usize) -> Vec<DataNode> {
        self.nodes_with(size, LinkSettings::default())
    }

    pub(crate) fn nodes_with(self, size: usize, settings: LinkSettings) -> Vec<DataNode> {
        let _context = RUNTIME.enter();
        let tls = matches!(self, Self::Tls).then(tls);
        let bind = |transport| {
            let listener = listen(([127, 0, 0, 1], 0).into()).unwrap();
            DataNode::with_settings(listener, transport, tls.clone(), LocalUsers::All, settings).unwrap()
        };
        let mut nodes: Vec<DataNode> = Vec::new();
        for rank in 0..size {
            nodes.push(match (self, rank % 3) {
                (Self::InProcess, _) if rank > 0 => nodes[0].clone(),
                (Self::Mixed, 1) => nodes[rank - 1].clone(),
                (Self::Tcp | Self::Tls, _) | (Self::Mixed, 2) => bind(Transport::Tcp),
                _ => bind(Transport::Auto),
            });
        }
        nodes
    }
}

/// TLS settings with a self-signed certificate.
fn tls() -> Tls {
    let (made, file) =
        (rcgen::generate_simple_self_signed([]).unwrap(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
    Credentials::default().tls_ca(file.path()).tls_cert(file.path()).tls_key(file.path()).tls(true).unwrap()
}

pub(crate) fn roster(nodes: &[DataNode]) -> Roster {
    let endpoints = nodes.iter().map(|node| node.endpoint("127.0.0.1".into())).collect();
    Roster {
        secret: GroupSecret::random(),
        epoch: 0,
        endpoints,
        speed: Default::default(),
        heartbeat_timeout: Default::default(),
    }
}

/// An engine for each rank of a new roster.
pub(crate) fn engines(nodes: &[DataNode]) -> Vec<Engine> {
    let roster = roster(nodes);
    let engine = |(rank, node): (usize, &DataNode)| {
        Engine::new(node.session(roster.clone(), rank).unwrap(), 0, Arc::default())
    };
    nodes.iter().enumerate().map(engine).collect()
}

/// Runs `work` for every rank at once, each on its own thread.
pub(crate) fn on_each<T: Send, R: Send>(ranks: Vec<T>, work: impl Fn(usize, T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> =
            ranks.into_iter().enumerate().map(|(rank, item)| scope.spawn(move || work(rank, item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
