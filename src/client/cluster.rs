//! Where programs run.

use crate::error::Result;
use crate::rpc::connect::Address;

/// Where a [`Client`](super::Client) runs programs, and how it gets there.
#[derive(Clone, Debug)]
pub struct Cluster {
    /// None for a cluster inside this process.
    pub(super) server: Option<Address>,
    pub(super) relay_only: bool,
}

impl Cluster {
    /// A cluster inside this process, with a thread for each running device. It starts when a client connects,
    /// listens on loopback, and stops when that client and its handles are gone.
    pub fn local() -> Self {
        Self { server: None, relay_only: false }
    }

    /// The cluster whose coordinator is at `http://HOST:PORT`, `HOST:PORT` or `HOST` (port 7420).
    pub fn remote(url: &str) -> Result<Self> {
        Ok(Self { server: Some(url.parse()?), relay_only: false })
    }

    /// Whether all tensors go through the coordinator. By default they go straight to each worker that can be
    /// reached.
    #[must_use]
    pub fn with_relay_only(self, relay_only: bool) -> Self {
        Self { relay_only, ..self }
    }
}
