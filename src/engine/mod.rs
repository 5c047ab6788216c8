//! Runs one rank's schedules over its links, on the calling thread.

mod buffers;
mod fault;
mod links;
mod signal;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod transfer;
mod waiter;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use buffers::Buffers;
pub(crate) use fault::Fault;
pub(crate) use links::Role;
pub(crate) use signal::Signal;

use self::links::Links;
use self::transfer::{Progress, Transfer};
use self::waiter::Waiter;
use crate::collective::{self, Op, Schedule, Tuning};
use crate::error::{Result, error};
use crate::kernel::Fold;
use crate::system::limits;
use crate::tensor::ElementType;
use crate::transport::{SEGMENT_BYTES_MAX, Session};

const _: () = assert!(Tuning::NETWORK.segment_bytes <= SEGMENT_BYTES_MAX);
const _: () = assert!(Tuning::ONE_HOST.segment_bytes <= SEGMENT_BYTES_MAX);

/// Marks every message of a call. Ranks exchange data only where their stamps are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub sequence: u64,
    pub fingerprint: u64,
}

/// All that a call needs to know ahead, so that running it allocates nothing.
#[derive(Debug)]
pub(crate) struct Plan {
    /// In the roster's ranks, not the group's.
    schedule: Schedule,
    peers: Vec<usize>,
    fold: Option<Fold>,
    element_bytes: usize,
    in_place_starts: Option<(usize, usize)>,
}

/// One rank's end of one channel. When it is dropped its links go back to the pool, unless a call failed.
pub(crate) struct Engine {
    links: Links,
    waiter: Waiter,
    signal: Arc<Signal>,
    tuning: Tuning,
    /// Mixed into every fingerprint, so that nothing left on a reused link can pass for new.
    salt: u64,
}

impl Engine {
    /// Each engine needs a signal of its own.
    pub(crate) fn new(session: Arc<Session>, channel: u64, signal: Arc<Signal>) -> Self {
        Self::with_role(session, channel, signal, Role::Replica)
    }

    pub(crate) fn with_role(session: Arc<Session>, channel: u64, signal: Arc<Signal>, role: Role) -> Self {
        let roster = session.roster();
        let tuning = if roster.shares_memory() { Tuning::ONE_HOST } else { Tuning::NETWORK };
        let waiter = Waiter::new(roster.ranks_beside(session.rank()) > limits::cores());
        let salt = roster.salt(channel);
        Self {
            links: Links::new(session, channel, role, Arc::clone(signal.waker())),
            waiter,
            signal,
            tuning,
            salt,
        }
    }

    pub(crate) fn signal(&self) -> &Arc<Signal> {
        &self.signal
    }

    /// Plans `op` among `members`: ranks of the roster, in the group's order, this one among them.
    pub(crate) fn plan(&self, op: &Op, element_type: ElementType, members: &[usize]) -> Result<Plan> {
        let rank = (members.iter().position(|&member| member == self.links.rank())).ok_or_else(|| {
            error!(Internal, "rank {} planned for a group that it is not in", self.links.rank())
        })?;
        let mut schedule = collective::schedule(op, element_type, rank, members.len(), &self.tuning);
        Ok(Plan {
            peers: schedule.relabel(members),
            schedule,
            fold: op.reduction().map(|reduction| Fold::new(reduction, element_type)).transpose()?,
            element_bytes: element_type.size(),
            in_place_starts: op.in_place_starts(rank),
        })
    }

    /// Blocks until the call is complete and its links are flushed. The buffers must be as long as
    /// [`Op::buffer_counts`] says, and aligned for their elements. Fails if nothing moves for `patience`.
    pub(crate) fn run(
        &mut self,
        plan: &Plan,
        stamp: Stamp,
        buffers: Buffers<'_>,
        patience: Option<Duration>,
    ) -> Result<(), Fault> {
        let stamp = Stamp { fingerprint: stamp.fingerprint ^ self.salt, ..stamp };
        self.links.begin_call(&plan.peers);
        let outcome = self.drive(Transfer::new(plan, stamp, buffers), patience);
        self.waiter.finish(&self.signal, outcome.is_ok());
        if outcome.is_ok() {
            self.links.finish_call();
        }
        outcome.map_err(|fault| fault.unsalted(self.salt))
    }

    fn drive(&mut self, mut transfer: Transfer<'_>, patience: Option<Duration>) -> Result<(), Fault> {
        loop {
            self.signal.check().map_err(Fault::Aborted)?;
            match transfer.advance(&mut self.links)? {
                Progress::Done => return Ok(()),
                Progress::Moved => self.waiter.note_progress(),
                Progress::Blocked => self.waiter.wait(&mut self.links, &self.signal, patience)?,
            }
        }
    }

    /// Whether every link is gone or has been closed by its peer with nothing left to read.
    pub(crate) fn is_spent(&mut self) -> bool {
        self.links.are_spent()
    }
}
