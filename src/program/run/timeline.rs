//! A record of what one device did, and when.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crate::program::compile::body::{Action, Step};

/// The most that an entry takes in a message, besides its node's name.
const ENTRY_BYTES_MAX: usize = 64;

/// The steps of one device in one run, for as long as there is room.
pub(crate) struct Timeline {
    pub(crate) started: SystemTime,
    /// The same moment as `started`, on the clock that entries are timed by.
    origin: Instant,
    /// The bytes that further entries may take in the message that reports them.
    room_bytes: usize,
    pub(crate) entries: Vec<TimelineEntry>,
    /// The steps for which there was no room.
    pub(crate) omitted: u64,
}

/// One step.
pub(crate) struct TimelineEntry {
    pub(crate) node: Arc<str>,
    pub(crate) op: &'static str,
    /// Since the timeline started.
    pub(crate) start: Duration,
    pub(crate) duration: Duration,
    /// The part of `duration` that was spent waiting for other devices.
    pub(crate) waited: Duration,
    pub(crate) result_bytes: usize,
    may_wait: bool,
}

impl Timeline {
    pub(crate) fn new(room_bytes: usize) -> Self {
        Self {
            started: SystemTime::now(),
            origin: Instant::now(),
            room_bytes,
            entries: Vec::new(),
            omitted: 0,
        }
    }

    /// Adds an entry for a step that is about to run, and returns its index. `waited` is the device's total so far.
    ///
    /// The entry is added before the step, so that a long loop has one even if its body's steps use up the room.
    pub(super) fn begin(&mut self, step: &Step, waited: Duration) -> Option<usize> {
        let op = op_name(&step.action)?;
        let Some(left) = self.room_bytes.checked_sub(ENTRY_BYTES_MAX + step.node.len()) else {
            self.room_bytes = 0;
            self.omitted += 1;
            return None;
        };
        self.room_bytes = left;
        let node = Arc::clone(&step.node);
        let start = self.origin.elapsed();
        self.entries.push(TimelineEntry {
            node,
            op,
            start,
            duration: Duration::ZERO,
            waited,
            result_bytes: 0,
            may_wait: step.action.communicates() || matches!(step.action, Action::Await(_)),
        });
        Some(self.entries.len() - 1)
    }

    /// Completes an entry once its step has run.
    pub(super) fn end(&mut self, index: usize, waited: Duration, result_bytes: usize) {
        let entry = &mut self.entries[index];
        entry.duration = self.origin.elapsed() - entry.start;
        // A collective in the background waits during other steps too, which are not held up by that.
        entry.waited = if entry.may_wait { waited.saturating_sub(entry.waited) } else { Duration::ZERO };
        entry.result_bytes = result_bytes;
    }
}

/// The name of a step in the timeline, or `None` if it does no work.
fn op_name(action: &Action) -> Option<&'static str> {
    Some(match action {
        Action::Constant(_)
        | Action::Apply(..)
        | Action::ReplicaId
        | Action::PartitionId
        | Action::Barrier
        | Action::Keep => {
            return None;
        }
        Action::Compute(compute) => compute.name(),
        Action::Split(_) => "copy",
        Action::While { .. } => "while",
        Action::Conditional(_) => "conditional",
        Action::Exchange(exchange) | Action::StartExchange(exchange) | Action::Join(_, exchange) => {
            exchange.name()
        }
        Action::Await(_) => "wait",
        Action::Send(_) => "send",
        Action::Receive(_) => "receive",
        Action::Callback(_) => "callback",
        Action::Fail(_) => "fail",
    })
}
