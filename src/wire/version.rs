//! Which releases of crossrep can work together.
//!
//! There are two versions. The *protocol version* covers the protobuf messages that workers and ranks exchange with the
//! coordinator. Those only grow, so releases can mix. The *link version* covers what two ranks exchange directly, where
//! no release keeps an older one's form.

use std::fmt::{self, Display};

use super::printable;
use super::proto::pool::v1 as pool;
use crate::error::{Error, error};

/// Raised with every change to `crossrep.pool.v1` that an older process would misread.
pub(crate) const PROTOCOL_VERSION: u32 = 1;
/// No later than the version of the release before this one, so that a pool can be upgraded a process at a time.
pub(crate) const OLDEST_PROTOCOL_VERSION: u32 = 1;

/// Raised with every change to a link's handshake or frames, to the layout of shared memory, or to the schedules and
/// tunings on which the ranks of a call must agree.
pub(crate) const LINK_VERSION: u32 = 3;

/// The release of crossrep that a process runs, as its endpoint announces it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Release {
    /// Two processes can link only if this is equal.
    pub link_version: u32,
    /// Such as "0.2.0". It is short and printable, and only for people to read.
    pub name: String,
}

impl Release {
    const NAME_BYTES_MAX: usize = 64;

    /// The release of this process.
    pub(crate) fn own() -> Self {
        Self { link_version: LINK_VERSION, name: env!("CARGO_PKG_VERSION").to_owned() }
    }

    /// The release of the process behind `endpoint`. Only release 0.1.0 announces none.
    pub(crate) fn of(endpoint: &pool::Endpoint) -> Self {
        if endpoint.link_version == 0 {
            return Self { link_version: 2, name: "0.1.0".to_owned() };
        }
        let name = &endpoint.release[..endpoint.release.floor_char_boundary(Self::NAME_BYTES_MAX)];
        let name = if name.is_empty() { "unknown".to_owned() } else { printable(name) };
        Self { link_version: endpoint.link_version, name }
    }

    /// Whether a worker reads the `transfer_id` of an upload or a download. That came with link version 3.
    #[cfg(feature = "cluster")]
    pub(crate) fn supports_parallel_transfers(&self) -> bool {
        self.link_version >= 3
    }

    /// Whether a worker keeps owners apart, and can be given more devices than it has slots. That came with link version 3.
    #[cfg(feature = "cluster")]
    pub(crate) fn knows_owners(&self) -> bool {
        self.link_version >= 3
    }

    /// Whether a worker runs chains, and remembers the leases of its shards. That came with link version 3.
    #[cfg(feature = "cluster")]
    pub(crate) fn knows_chains(&self) -> bool {
        self.link_version >= 3
    }

    pub(crate) fn can_link_with(&self, other: &Self) -> bool {
        self.link_version == other.link_version
    }
}

impl Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "crossrep {} (link version {})", self.name, self.link_version)
    }
}

/// The error for two processes that cannot link. `first` and `second` say who they are, such as "rank 2".
pub(crate) fn release_mismatch(
    first: impl Display,
    first_release: &Release,
    second: impl Display,
    second_release: &Release,
) -> Error {
    error!(
        FailedPrecondition,
        "{first} runs {first_release}, but {second} runs {second_release}; all ranks of a group must have the same \
         link version"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_that_announces_nothing_is_of_the_first_release() {
        let first = Release::of(&pool::Endpoint::default());
        assert!(!first.can_link_with(&Release::own()));
        let message = release_mismatch("rank 0", &Release::own(), "rank 1", &first).to_string();
        let own = format!("rank 0 runs crossrep {} (link version {LINK_VERSION})", env!("CARGO_PKG_VERSION"));
        assert!(message.starts_with(&own), "{message}");
        assert!(message.contains("rank 1 runs crossrep 0.1.0 (link version 2)"), "{message}");
    }

    #[test]
    fn a_peer_s_release_is_short_and_printable() {
        let release = format!("9\n\x1b{}", "é".repeat(1000));
        let name = Release::of(&pool::Endpoint { link_version: 9, release, ..Default::default() }).name;
        assert!(name.starts_with("9  é") && name.len() <= Release::NAME_BYTES_MAX, "{name}");
    }
}
