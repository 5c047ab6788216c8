//! The side of an engine that other threads see.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::stopwatch::Stopwatch;
use crate::error::{Error, Result};
use crate::system::waker::Waker;

/// Stops an engine from outside, and shows whom it is waiting for.
#[derive(Debug, Default)]
pub(crate) struct Signal {
    /// Why the engine was aborted, once it has been.
    reason: OnceLock<Error>,
    /// Set just after `reason`, for machine code that cannot read that.
    is_aborted: AtomicBool,
    waker: Arc<Waker>,
    waiting_for: Mutex<Vec<usize>>,
    /// The signals of the other threads that share the engine's large calls.
    children: Mutex<Vec<Weak<Signal>>>,
    /// The time that the engine has spent waiting.
    pub(crate) waited: Arc<Stopwatch>,
    /// Set whenever a call moves something, on any of the engine's threads. Whoever watches for a standstill clears it.
    pub(crate) has_moved: Arc<AtomicBool>,
}

impl Signal {
    /// A signal whose waits count on a stopwatch that others share.
    pub(crate) fn timed_by(waited: Arc<Stopwatch>) -> Self {
        Self { waited, ..Self::default() }
    }

    /// A signal for an engine that works for this one's user in the background. Only what moves counts for both.
    #[cfg(feature = "program")]
    pub(crate) fn for_background(&self) -> Self {
        Self { has_moved: Arc::clone(&self.has_moved), ..Self::default() }
    }

    #[inline]
    pub(crate) fn note_movement(&self) {
        // Reading first keeps the cache line shared between the threads of a call.
        if !self.has_moved.load(Relaxed) {
            self.has_moved.store(true, Relaxed);
        }
    }

    /// A signal for another thread of the engine. What is done to this signal is done to that one too.
    pub(super) fn child(&self) -> Arc<Self> {
        let child = Arc::new(Self {
            has_moved: Arc::clone(&self.has_moved),
            ..Self::timed_by(Arc::clone(&self.waited))
        });
        let mut children = self.children.lock();
        children.retain(|child| child.strong_count() > 0);
        children.push(Arc::downgrade(&child));
        if let Err(reason) = self.check() {
            child.abort(reason);
        }
        child
    }

    fn for_each_child(&self, mut action: impl FnMut(&Self)) {
        self.children.lock().iter().filter_map(Weak::upgrade).for_each(|child| action(&child));
    }

    /// Ends the present call and all later ones. The first reason stands.
    pub(crate) fn abort(&self, reason: Error) {
        let reason = self.reason.get_or_init(|| reason);
        self.is_aborted.store(true, Release);
        self.waker.wake();
        self.for_each_child(|child| child.abort(reason.clone()));
    }

    /// Wakes a sleeping call, so that it checks its links again.
    pub(crate) fn wake(&self) {
        self.waker.wake();
        self.for_each_child(Self::wake);
    }

    /// Fails if the engine has been aborted.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.reason.get().map_or(Ok(()), |reason| Err(reason.clone()))
    }

    /// A flag that is set once [`check`](Self::check) fails.
    #[cfg(feature = "program")]
    pub(crate) fn abort_flag(&self) -> &AtomicBool {
        &self.is_aborted
    }

    /// The world ranks that the present call last slept on. A failed call leaves them here.
    pub(crate) fn waiting_for(&self) -> Vec<usize> {
        let mut ranks = self.waiting_for.lock().clone();
        self.for_each_child(|child| ranks.extend(child.waiting_for()));
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    pub(super) fn set_waiting_for(&self, ranks: impl Iterator<Item = usize>) {
        let mut waiting_for = self.waiting_for.lock();
        waiting_for.clear();
        waiting_for.extend(ranks);
    }

    pub(super) fn waker(&self) -> &Arc<Waker> {
        &self.waker
    }
}
