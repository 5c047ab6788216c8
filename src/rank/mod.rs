//! Embedded ranks: the [`Collective`] trait, and one process's membership of a group.
//!
//! A call passes through these, from the top down:
//!
//! | Module | Job |
//! | --- | --- |
//! | `typed`, `collective` | The public traits, on slices of any element type |
//! | [`untyped`] | The same calls on bytes. It checks the arguments. Hosted ranks and Python start here |
//! | `channel`, `streams` | Record the call or message in a `journal`, and run it on an engine |
//!
//! Beside the calls, the `monitor` compares journals with the peers and decides why a group broke. `builder` joins a
//! group, `speed` measures its network, and `reform` goes on after it has broken.

mod builder;
mod channel;
mod collective;
mod communicator;
mod epoch;
mod failure_detector;
mod journal;
mod launcher;
mod meeting;
mod membership;
mod message_counts;
mod messages;
mod monitor;
mod news;
mod own_timeout;
mod pending;
mod reform;
mod registration;
mod rendezvous;
mod signature;
mod speed;
mod typed;
pub mod untyped;

pub use builder::CommunicatorBuilder;
#[cfg(feature = "cli")]
pub(crate) use builder::variables;
pub use collective::{Collective, LocalCollective};
pub use communicator::Communicator;
#[cfg(feature = "cluster")]
pub(crate) use epoch::WORLD_SIZE_MAX;
pub use epoch::{Changes, Epoch, Reform};
pub use pending::Pending;
#[cfg(test)]
pub(crate) use registration::claim;
#[cfg(feature = "cluster")]
pub(crate) use rendezvous::{JoinRequest, SizeRange};
pub use typed::CollectiveExt;
#[cfg(feature = "cluster")]
pub(crate) use untyped::Breaker;
