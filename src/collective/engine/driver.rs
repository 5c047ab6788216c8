//! Drives one plan to its end on the present thread. The plan is a whole call's, or one stripe's.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::fault::Fault;
use super::links::{LinkRole, Links};
use super::memory::BufferShare;
use super::plan::Plan;
use super::signal::Signal;
use super::transfer::{Advance, CallInFlight, Stamp};
use super::waiter::Waiter;
use crate::collective::transport::Session;
use crate::error::{Result, error};
use crate::tensor::Storage;

/// What one thread needs for its part in a call.
pub(super) struct Driver {
    pub links: Links,
    pub signal: Arc<Signal>,
    waiter: Waiter,
    /// Grows to the most that a call has needed.
    scratch: Storage,
}

/// What all threads of a call have in common.
#[derive(Clone, Copy)]
pub(super) struct CallTerms<'a> {
    pub stamp: Stamp,
    /// The call fails if nothing moves for so long.
    pub stall_timeout: Option<Duration>,
    pub threads: usize,
    /// Set when one of the threads has failed, so that the others stop.
    pub has_failed: &'a AtomicBool,
    /// When any thread last moved something. It is kept only if there are several.
    pub moved_at: &'a Mutex<Option<Instant>>,
}

impl CallTerms<'_> {
    /// How much longer the call may wait, if nothing has moved on this thread since `blocked_since`.
    fn patience(&self, blocked_since: Instant) -> Option<Duration> {
        let blocked = self.moved_at.lock().map_or(blocked_since, |moved| moved.max(blocked_since)).elapsed();
        self.stall_timeout.map(|stall_timeout| stall_timeout.saturating_sub(blocked))
    }
}

impl Driver {
    pub(super) fn new(session: Arc<Session>, channel: u64, signal: Arc<Signal>, role: LinkRole) -> Self {
        let waiter = Waiter::new(session.roster().ranks_on_same_host(session.rank()));
        let links = Links::new(session, channel, role, Arc::clone(signal.waker()));
        Self { links, signal, waiter, scratch: Storage::default() }
    }

    /// The driver of another stripe of this driver's calls. It has a channel of its own, and stops when this one does.
    pub(super) fn for_stripe(&self, index: usize) -> Self {
        let channel =
            xxhash_rust::xxh3::xxh3_64_with_seed(&(index as u64).to_le_bytes(), self.links.channel());
        Self::new(Arc::clone(self.links.session()), channel, self.signal.child(), self.links.role())
    }

    /// Blocks until the plan is complete and its links are flushed.
    #[inline]
    pub(super) fn run(
        &mut self,
        plan: &Plan,
        share: &mut BufferShare<'_>,
        terms: CallTerms<'_>,
    ) -> Result<(), Fault> {
        self.links.begin_call(&plan.peers);
        self.waiter.begin(terms.threads);
        // A panic gives the caller its buffers back just as an error does, so both must recall them from the links.
        let outcome = catch_unwind(AssertUnwindSafe(|| self.drive(plan, share, terms)));
        let succeeded = matches!(outcome, Ok(Ok(())));
        if succeeded {
            self.links.finish_call();
        } else {
            self.links.recall();
        }
        self.waiter.finish(&self.signal, succeeded);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Advances the plan until it is done, and waits whenever it is blocked.
    #[inline]
    fn drive(&mut self, plan: &Plan, share: &mut BufferShare<'_>, terms: CallTerms<'_>) -> Result<(), Fault> {
        let scratch_bytes = plan.scratch_bytes();
        if scratch_bytes > self.scratch.len() {
            self.scratch = Storage::new(scratch_bytes.next_power_of_two()).map_err(Fault::Aborted)?;
        }
        let mut transfer = CallInFlight::new(plan, terms.stamp, share, &mut self.scratch);
        loop {
            self.signal.check().map_err(Fault::Aborted)?;
            if terms.has_failed.load(Acquire) {
                return Err(Fault::Aborted(error!(Cancelled, "another thread of the call has failed")));
            }
            match transfer.advance(&mut self.links)? {
                Advance::Done => return Ok(()),
                Advance::Moved => {
                    self.waiter.note_progress();
                    self.signal.note_movement();
                    if terms.threads > 1 {
                        *terms.moved_at.lock() = Some(Instant::now());
                    }
                }
                Advance::Blocked => {
                    self.waiter.wait(&mut [&mut self.links], &self.signal, &|since| terms.patience(since))?
                }
            }
        }
    }
}
