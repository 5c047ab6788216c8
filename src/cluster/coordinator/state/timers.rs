//! The state machine's deadlines.

use super::leases::LeaseKey;
use crate::cluster::model::id::{BufferId, ProgramId, RunId, WorkerId};
use crate::system::id::Id;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

/// What a deadline is for. Each has at most one at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// The end of the wait for workers after the coordinator's start.
    WarmUp,
    /// The end of the wait, after a restart, for the other workers of the last coordinator.
    Regroup,
    /// Comes often while there are workers. If it is late, the coordinator itself has stood still.
    Pulse,
    /// The end of the wait for a worker that takes the place of the last one.
    Vacancy,
    /// Another look at whether the workers that stay have room for those that drain.
    Admission,
    /// Another look at whether a waiting run may borrow slots.
    Lending,
    /// Another try at making the copies that buffers lack.
    Replenish,
    /// An upgrade has made no progress for so long that it counts as abandoned.
    Upgrade,
    /// The end of the time that a draining worker's hosted ranks may stay.
    Grace(WorkerId),
    /// The failures under a worker's name no longer count against it. The id is a hash of the name.
    FailuresExpire(Id),
    /// A worker has been silent for too long.
    Worker(WorkerId),
    /// A run's deadline, or the end of the wait for a stopping run's reports.
    Run(RunId),
    /// The end of a run's pause before it is queued again, or of its wait for other runs' results.
    Retry(RunId),
    /// A buffer has not been used for its ttl.
    Buffer(BufferId),
    /// A program has not been used for its ttl.
    Program(ProgramId),
    /// No call has held a lease for too long.
    Lease(LeaseKey),
}

/// The timers that are set, in the order of their deadlines.
#[derive(Default)]
pub(super) struct Timers {
    by_time: BTreeSet<(Instant, Timer)>,
    by_subject: BTreeMap<Timer, Instant>,
}

impl Timers {
    /// Replaces the timer's earlier deadline, if it has one.
    pub(super) fn set(&mut self, timer: Timer, due: Instant) {
        self.clear(timer);
        self.by_subject.insert(timer, due);
        self.by_time.insert((due, timer));
    }

    pub(super) fn clear(&mut self, timer: Timer) {
        if let Some(due) = self.by_subject.remove(&timer) {
            self.by_time.remove(&(due, timer));
        }
    }

    pub(super) fn due(&self, timer: Timer) -> Option<Instant> {
        self.by_subject.get(&timer).copied()
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.by_time.first().map(|&(due, _)| due)
    }

    /// Removes the earliest timer that is due by `now`, and returns it with its deadline.
    pub(super) fn pop_due(&mut self, now: Instant) -> Option<(Instant, Timer)> {
        let &(due, timer) = self.by_time.first().filter(|&&(due, _)| due <= now)?;
        self.clear(timer);
        Some((due, timer))
    }
}
