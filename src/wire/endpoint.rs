//! The address of a process's data port, and its conversion to and from protobuf.

use super::address;
use super::proto::pool::v1 as pool;
use super::version::Release;
use crate::error::{Result, error};
use crate::system::id::id_type;

id_type! {
    /// The random id of a node, which is new each time that a process starts to listen.
    pub(crate) struct NodeId;
}

/// How to reach a rank or a worker on the data plane.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Endpoint {
    pub host: String,
    pub port: u16,
    pub node: NodeId,
    /// Equal among nodes on one host, but for the lowest bit, which is set if the node is held to TCP.
    /// It only guides tuning: the kind of each link is found by trying.
    pub host_id: u64,
    /// Which of the hosted ranks that share the node this is, or 0 for the node's own process.
    pub member: u64,
    /// A coordinator of release 0.1.0 drops this from the endpoints that it passes on, so all those look like 0.1.0.
    pub release: Release,
    /// The cores that the process may use.
    pub cores: u32,
    /// The threads that the process was told to run a large call on, or 0.
    pub threads: u32,
    /// Whether the process would splice to other users and other hosts.
    pub trusts_peers: bool,
}

impl Endpoint {
    /// Equal among all nodes on one host.
    pub(crate) fn host_key(&self) -> u64 {
        host_key(self.host_id)
    }

    pub(crate) fn is_on_same_host(&self, other: &Self) -> bool {
        self.host_key() == other.host_key()
    }

    /// False if the node uses only TCP.
    pub(crate) fn offers_shared_memory(&self) -> bool {
        self.host_id & 1 == 0
    }
}

/// The part of an endpoint's `host_id` that tells hosts apart.
pub(crate) fn host_key(host_id: u64) -> u64 {
    host_id >> 1
}

impl From<&Endpoint> for pool::Endpoint {
    fn from(endpoint: &Endpoint) -> Self {
        Self {
            host: endpoint.host.clone(),
            port: endpoint.port.into(),
            node: endpoint.node.to_string(),
            host_id: endpoint.host_id,
            tenant: endpoint.member,
            link_version: endpoint.release.link_version,
            release: endpoint.release.name.clone(),
            cores: endpoint.cores,
            threads: endpoint.threads,
            trusts_peers: endpoint.trusts_peers,
        }
    }
}

/// Reads an endpoint, with `default_host` in place of an empty host.
pub(crate) fn endpoint(message: &pool::Endpoint, default_host: &str) -> Result<Endpoint> {
    let host = if message.host.is_empty() {
        default_host
    } else {
        address::check_host(&message.host)?;
        &message.host
    };
    Ok(Endpoint {
        host: host.to_owned(),
        port: u16::try_from(message.port)
            .map_err(|_| error!(InvalidArgument, "{} is not a port", message.port))?,
        node: message.node.parse()?,
        host_id: message.host_id,
        member: message.tenant,
        release: Release::of(message),
        cores: message.cores,
        threads: message.threads,
        trusts_peers: message.trusts_peers,
    })
}
