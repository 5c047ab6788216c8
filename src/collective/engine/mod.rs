//! Runs one rank's collectives and messages over its links. Ranks and programs both use it.
//!
//! | Type | Job |
//! | --- | --- |
//! | [`Engine`] | Owns one channel's links and plan cache, and runs one op at a time, on the calling thread unless it is large |
//! | [`Executor`] | Runs the steps of one call by one group on an engine |
//! | [`packing`] | Packs several tensors into one step |
//! | [`Messenger`](messenger::Messenger) | A rank's tagged messages, on one link to each peer |
//! | `MessageStream` | A program's messages to or from one peer, on an engine of its own |
//! | [`JobQueue`] | Runs calls or messages in order in the background |
//! | [`Signal`] | Stops an engine from another thread |

mod buffers;
mod conversion;
mod driver;
mod executor;
mod fault;
mod links;
mod memory;
pub(crate) mod messenger;
pub(crate) mod packing;
mod parallelism;
mod pieces;
mod plan;
mod plan_cache;
mod queue;
mod runner;
mod signal;
mod stopwatch;
#[cfg(feature = "program")]
mod stream;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod threads;
mod transfer;
mod units;
mod waiter;

use std::sync::Arc;
use std::time::Duration;

pub use self::buffers::Buffers;
pub(crate) use self::executor::{Executor, Steps};
pub(crate) use self::fault::Fault;
pub(crate) use self::links::LinkRole;
pub(crate) use self::messenger::MessageDirection;
use self::plan_cache::PlanCache;
pub use self::queue::JobQueue;
use self::runner::Runner;
pub(crate) use self::signal::Signal;
pub(crate) use self::stopwatch::Stopwatch;
#[cfg(feature = "program")]
pub(crate) use self::stream::MessageStream;
pub(crate) use self::transfer::Stamp;
use super::ids::Members;
use super::network::Network;
use super::op::FlatOp;
use super::transport::{BLOCK_BYTES, SEGMENT_BYTES_MAX, Session};
use crate::tensor::ElementType;

// The planner's segments must fit in the links' frames and blocks.
const _: () = assert!(Network::ETHERNET.segment_bytes <= SEGMENT_BYTES_MAX);
const _: () = assert!(Network::LOOPBACK.segment_bytes <= SEGMENT_BYTES_MAX);
const _: () = assert!(Network::ONE_HOST.segment_bytes == BLOCK_BYTES && BLOCK_BYTES <= SEGMENT_BYTES_MAX);

/// One rank's end of one channel: its links to the peers, and the plans of the ops that it has run.
pub(crate) struct Engine {
    runner: Runner,
    plans: PlanCache,
}

impl Engine {
    /// An engine for a program's device. When it is dropped its links go back to the pool, unless a call failed.
    #[cfg(any(test, feature = "cluster"))]
    pub(crate) fn new(session: Arc<Session>, channel: u64, signal: Arc<Signal>) -> Self {
        Self::with_role(session, channel, signal, LinkRole::Replica)
    }

    /// Engines on different threads need different signals.
    pub(crate) fn with_role(
        session: Arc<Session>,
        channel: u64,
        signal: Arc<Signal>,
        role: LinkRole,
    ) -> Self {
        Self { runner: Runner::new(session, channel, signal, role), plans: PlanCache::default() }
    }

    #[cfg(feature = "program")]
    pub(crate) fn session(&self) -> &Arc<Session> {
        self.runner.driver.links.session()
    }

    #[cfg(any(test, feature = "program"))]
    pub(crate) fn signal(&self) -> &Arc<Signal> {
        &self.runner.driver.signal
    }

    /// Drops the cached plans. They would be stale once the roster's speed has been set.
    pub(crate) fn forget_plans(&mut self) {
        self.plans = PlanCache::default();
    }

    /// Runs `op` among `members`, and plans it first if it is new. It fails if nothing moves for `stall_timeout`.
    ///
    /// The buffers must be at least as long as [`FlatOp::buffer_counts`] says, and aligned for their elements.
    #[inline]
    fn execute(
        &mut self,
        op: FlatOp,
        element_type: ElementType,
        members: &Members,
        stamp: Stamp,
        buffers: Buffers<'_>,
        stall_timeout: Option<Duration>,
    ) -> Result<(), Fault> {
        let links = &self.runner.driver.links;
        let plan = self.plans.get(op, element_type, members, links).map_err(Fault::Aborted)?;
        self.runner.run(plan, stamp, buffers, stall_timeout)
    }
}
