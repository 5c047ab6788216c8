//! What crossrep needs of Linux: sockets, shared memory, forks, files, and the limits of the process.

pub(crate) mod congestion;
pub(crate) mod cpu;
pub(crate) mod distance;
pub(crate) mod environment;
#[cfg(feature = "program")]
pub(crate) mod files;
pub(crate) mod fork;
pub(crate) mod fork_mutex;
pub(crate) mod heap;
pub(crate) mod hedge;
#[cfg(feature = "program")]
pub(crate) mod helpers;
pub(crate) mod id;
pub(crate) mod interrupt;
pub(crate) mod limits;
pub(crate) mod loan;
pub(crate) mod net;
pub(crate) mod peer_user;
#[cfg(feature = "cluster")]
pub(crate) mod priority;
pub(crate) mod process;
pub(crate) mod readiness;
pub(crate) mod region;
#[cfg(test)]
pub(crate) mod seeds;
pub(crate) mod shared_memory;
pub(crate) mod splice;
pub(crate) mod tcp;
pub(crate) mod waker;
