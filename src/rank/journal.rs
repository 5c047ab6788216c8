//! The record of one rank's calls on one channel, which the calling thread writes and the monitor reads.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::message_counts::MessageCounts;
use super::signature::Signature;
use crate::collective::engine::{Signal, Stamp};
use crate::error::listed;

/// Every call whose number is a multiple of this starts with a barrier. So no rank gets more than two periods ahead of
/// another, and the first call on which two ranks differ is still in both their journals.
pub(super) const BARRIER_PERIOD: u64 = 512;
const CALLS_KEPT: usize = 2 * BARRIER_PERIOD as usize + 1;

/// The id of the whole group's channel.
pub(super) const WORLD: u64 = 0;

/// Whom a journal's calls are with. Ranks are world ranks.
#[derive(Clone, Debug)]
pub(super) enum JournalScope {
    /// The members of a group or sub-group, in rank order.
    Members(Arc<[usize]>),
    /// A channel's tagged messages. Its latest call is the send or the receive that has been awaited longest.
    Messages,
}

/// The latest calls on one channel, or on its messages.
#[derive(Debug)]
pub(super) struct Journal {
    /// The id of the channel, which is the same on all its ranks.
    pub channel: u64,
    pub scope: JournalScope,
    /// Stops the engine that makes these calls.
    pub signal: Arc<Signal>,
    /// The tagged messages of a channel.
    pub message_counts: MessageCounts,
    record: Mutex<Record>,
}

#[derive(Debug, Default)]
struct Record {
    /// The latest calls, each with the digest of all up to it.
    calls: VecDeque<(u64, Signature)>,
    position: Position,
    /// Once a member has closed the channel, the number of calls that it had made. No later call can ever finish.
    limit: Option<u64>,
}

/// How far a rank has got on a channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Position {
    /// The number of calls that it has begun.
    pub begun: u64,
    /// The digest of all those calls.
    pub digest: u64,
    pub is_in_call: bool,
}

impl Position {
    pub(super) fn finished(self) -> u64 {
        self.begun - u64::from(self.is_in_call)
    }
}

impl Journal {
    pub(super) fn new(channel: u64, scope: JournalScope, signal: Arc<Signal>) -> Self {
        Self { channel, scope, signal, message_counts: MessageCounts::default(), record: Mutex::default() }
    }

    /// Records a call, and returns its stamp. It returns `None` if a member has closed the channel without making it.
    #[inline(always)]
    pub(super) fn begin(&self, signature: Signature) -> Option<Stamp> {
        let mut record = self.record.lock();
        let sequence = record.position.begun;
        let digest = signature.digest(record.position.digest);
        let calls_kept = match self.scope {
            JournalScope::Members(_) => CALLS_KEPT,
            JournalScope::Messages => 1,
        };
        if record.calls.len() == calls_kept {
            record.calls.pop_front();
        }
        record.calls.push_back((digest, signature));
        record.position = Position { begun: sequence + 1, digest, is_in_call: true };
        record.limit.is_none_or(|limit| sequence < limit).then_some(Stamp { sequence, fingerprint: digest })
    }

    #[inline]
    pub(super) fn finish(&self) {
        self.record.lock().position.is_in_call = false;
    }

    pub(super) fn position(&self) -> Position {
        self.record.lock().position
    }

    /// Records that a member has closed the channel after this many calls.
    pub(super) fn limit_calls(&self, calls: u64) {
        let limit = &mut self.record.lock().limit;
        *limit = Some(limit.map_or(calls, |earlier| earlier.min(calls)));
    }

    /// The call with this number, and the digest of all up to it, if it has been made and is still kept.
    pub(super) fn call(&self, number: u64) -> Option<(u64, Signature)> {
        let record = self.record.lock();
        let first = record.position.begun - record.calls.len() as u64;
        record.calls.get(usize::try_from(number.checked_sub(first)?).ok()?).cloned()
    }

    /// The number of the first call that is still kept, and the calls from there on.
    pub(super) fn history(&self) -> (u64, Vec<(u64, Signature)>) {
        let record = self.record.lock();
        (record.position.begun - record.calls.len() as u64, record.calls.iter().cloned().collect())
    }

    pub(super) fn latest(&self) -> Option<Signature> {
        self.record.lock().calls.back().map(|(_, signature)| signature.clone())
    }

    /// Such as `call 3` or `call 3 of sub-group {0, 2}`.
    pub(super) fn name_call(&self, number: u64) -> String {
        match &self.scope {
            JournalScope::Members(members) if self.channel != WORLD => {
                format!("call {number} of sub-group {{{}}}", listed(members.iter()))
            }
            _ => format!("call {number}"),
        }
    }
}

/// The latest call, such as `call 3, all_reduce (sum) of f32[4]`.
impl fmt::Display for Journal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(signature) = self.latest() else {
            return f.write_str(if self.channel == WORLD { "the start of the group" } else { "no call" });
        };
        match self.scope {
            JournalScope::Members(_) => {
                write!(f, "{}, {signature}", self.name_call(self.position().begun - 1))
            }
            JournalScope::Messages => write!(f, "{signature}"),
        }
    }
}
