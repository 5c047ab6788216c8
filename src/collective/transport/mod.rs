//! Links between two ranks: within a process, over shared memory, and over TCP.
//!
//! A [`DataNode`] owns a process's data port. A [`Session`] is one rank of one [`Roster`] on a node, and opens a [`Link`] to
//! a peer when a call first needs one. The `dialer` connects and sends a handshake. The peer's `acceptor` checks that,
//! and puts the link into the `mailbox` of the rank that it is for.
//!
//! Handshakes run on tokio. After that a link is driven, without blocking, by the thread that holds it. If one of its
//! TCP connections breaks, `repair` replaces it in the background.

mod acceptor;
mod dialer;
mod frame;
#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod golden;
mod handshake;
mod kind;
mod link;
mod mailbox;
mod node;
mod node_state;
mod parking;
mod pool;
mod probe;
mod redial;
mod repair;
mod roster;
mod session;
mod settings;
mod shm;
mod sleep;
mod speed_test;
mod tcp;
#[cfg(feature = "cluster")]
mod watchdog;

pub(crate) use self::shm::blocks::BLOCK_BYTES;
pub(crate) use dialer::is_other_version;
pub(crate) use frame::{Header, LinkError, SEGMENT_BYTES_MAX};
#[cfg(test)]
pub(crate) use handshake::GroupSecret;
pub(crate) use kind::LinkKind;
pub use kind::Transport;
pub(crate) use link::Link;
#[cfg(feature = "cluster")]
pub(crate) use mailbox::MemberGuard;
pub(crate) use mailbox::PeerEvent;
pub(crate) use node::DataNode;
#[cfg(feature = "cluster")]
pub(crate) use probe::is_there;
pub(crate) use probe::probe;
pub(crate) use redial::DialFailure;
pub(crate) use roster::Roster;
pub(crate) use session::{Dialing, Session};
pub(crate) use settings::LinkSettings;
pub(crate) use sleep::{Sleep, Want};
pub(crate) use speed_test::SPEED_TEST_TIME_MAX;
pub(crate) use tcp::demand::Demand;
pub(crate) use tcp::fan_out::FanOutPacer;
#[cfg(feature = "cluster")]
pub(crate) use watchdog::first_silent_peer;
