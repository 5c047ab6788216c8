//! A process's settings for large transfers over TCP.

use crate::error::{Result, require};
use crate::system::environment::variable;

/// The most threads that one call runs on.
pub(super) const THREADS_MAX: usize = 16;
/// The most connections that one link has.
pub(super) const CONNECTIONS_MAX: usize = 16;

/// What a process was told. `None` leaves the choice to crossrep.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LinkSettings {
    /// The threads that a large call runs on.
    pub threads: Option<usize>,
    /// The connections of each link that carries a large call.
    pub connections: Option<usize>,
    /// Whether it may [splice](crate::system::splice) to other users and other hosts too.
    pub trusts_peers: bool,
}

impl LinkSettings {
    pub(crate) fn from_env() -> Result<Self> {
        Ok(Self {
            threads: count("CROSSREP_THREADS", THREADS_MAX)?,
            connections: count("CROSSREP_CONNECTIONS", CONNECTIONS_MAX)?,
            trusts_peers: false,
        })
    }
}

fn count(name: &str, count_max: usize) -> Result<Option<usize>> {
    let Some(count) = variable::<usize>(name)? else { return Ok(None) };
    require!((1..=count_max).contains(&count), "{name} is {count}, but must be from 1 to {count_max}");
    Ok(Some(count))
}
