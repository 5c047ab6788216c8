//! What the coordinator remembers of a name when its group has gone. It has no I/O, clock or randomness.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use crate::wire::proto::pool::v1::JobState;

/// The oldest names are forgotten past this many.
const NAMES_MAX: usize = 1 << 14;

/// The latest news under one name.
#[derive(Clone, Copy, Default)]
pub(super) struct PastJob {
    /// What a member said last.
    pub state: JobState,
    /// When a member last left, or lost its connection.
    pub departure: Option<Instant>,
}

#[derive(Default)]
pub(super) struct PastJobs {
    by_name: BTreeMap<String, PastJob>,
    oldest_first: VecDeque<String>,
}

impl PastJobs {
    pub(super) fn get(&self, name: &str) -> PastJob {
        self.by_name.get(name).copied().unwrap_or_default()
    }

    pub(super) fn entry(&mut self, name: &str) -> &mut PastJob {
        if !self.by_name.contains_key(name) {
            self.oldest_first.push_back(name.to_owned());
            if self.oldest_first.len() > NAMES_MAX
                && let Some(oldest) = self.oldest_first.pop_front()
            {
                self.by_name.remove(&oldest);
            }
        }
        self.by_name.entry(name.to_owned()).or_default()
    }
}
