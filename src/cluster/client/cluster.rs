//! Where programs run.

use crate::error::Result;
use crate::security::{Credentials, Owner};
use crate::wire::address::Url;

/// Where a [`Client`](super::Client) runs programs, and how it gets there.
#[derive(Clone, Debug)]
pub struct Cluster {
    /// None for a cluster inside this process.
    pub(super) server: Option<Url>,
    /// None for those of the environment.
    pub(super) credentials: Option<Credentials>,
    pub(super) relay_only: bool,
    /// The owner for whom the operator calls.
    pub(super) acts_for: Option<Owner>,
}

impl Cluster {
    #[cfg(feature = "cli")]
    pub(crate) fn at(server: Url, acts_for: Option<Owner>) -> Self {
        Self { server: Some(server), acts_for, ..Self::local() }
    }

    /// A cluster inside this process, with a thread for each running device. It starts when a client connects,
    /// listens on loopback, and stops when that client and its handles are gone. It serves only this process's user,
    /// unless the credentials are [`insecure`](Credentials::insecure).
    pub fn local() -> Self {
        Self { server: None, credentials: None, relay_only: false, acts_for: None }
    }

    /// The cluster whose coordinator is at `https://HOST:PORT` or `http://HOST:PORT`. The port is 7420 by default.
    /// Without a scheme, TLS is on if the credentials have settings for it.
    pub fn remote(url: &str) -> Result<Self> {
        Ok(Self { server: Some(url.parse()?), ..Self::local() })
    }

    /// The certificates and the token for a remote cluster, in place of
    /// [those in the environment](Credentials::from_env).
    #[must_use]
    pub fn with_credentials(self, credentials: Credentials) -> Self {
        Self { credentials: Some(credentials), ..self }
    }

    /// Whether all tensors go through the coordinator. By default they go straight to each worker that can be
    /// reached.
    #[must_use]
    pub fn with_relay_only(self, relay_only: bool) -> Self {
        Self { relay_only, ..self }
    }
}
