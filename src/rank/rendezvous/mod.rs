//! How a rank learns its group's roster: from the coordinator, or from the other ranks directly.
//!
//! An [`JoinRequest`] says which group the rank wants. Either way of meeting ends in a [`RankAssignment`], from which
//! the rank starts the monitor of that epoch.

mod assignment;
mod coordinator;
mod peer_info;
mod request;

pub(super) use self::assignment::{MonitorHandle, RankAssignment};
pub(super) use self::coordinator::{JoinKind, retry_while_unavailable};
pub(super) use self::peer_info::Exchange;
pub(crate) use self::request::{JoinRequest, SizeRange};
