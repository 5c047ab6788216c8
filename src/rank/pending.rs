//! The outcome of work that goes on in the background.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio_util::sync::DropGuard;

use crate::error::{Result, error};
use crate::system::interrupt;
use crate::wire::duration::DURATION_MAX;

/// Work that goes on in the background. Get its outcome with [`wait`](Self::wait), or await it in any runtime.
///
/// Dropping it withdraws from a join, but does not stop calls, since the other ranks count on them.
#[must_use = "the work may fail"]
pub struct Pending<T> {
    cell: Arc<OutcomeCell<T>>,
    /// Cancels the work when this is dropped, if the work can be cancelled.
    _cancels: Option<DropGuard>,
    helper: Option<Box<Helper>>,
}

/// Hears that someone waits for the work, and may do some of it on that thread.
type Helper = dyn Fn(Stint<'_>) + Send + Sync;

/// For how long a thread that waits may help with the work.
#[derive(Clone, Copy)]
pub(super) enum Stint<'a> {
    /// It must not block.
    Brief,
    /// Until the function returns true, or the deadline has passed.
    Until(&'a dyn Fn() -> bool, Option<Instant>),
}

impl Stint<'_> {
    pub(super) fn deadline(self) -> Option<Instant> {
        match self {
            Self::Brief => None,
            Self::Until(_, deadline) => deadline,
        }
    }
}

/// The sending end of a [`Pending`]. If it is dropped without an outcome, the `Pending` fails.
pub(crate) struct Promise<T>(Option<Arc<OutcomeCell<T>>>);

/// What a [`Pending`] and its [`Promise`] share.
struct OutcomeCell<T> {
    state: Mutex<OutcomeState<T>>,
    /// Wakes the threads that are blocked until there is an outcome.
    filled: Condvar,
}

struct OutcomeState<T> {
    outcome: Option<Result<T>>,
    /// Wakes the async task that awaits the outcome.
    waker: Option<Waker>,
    /// Called once there is an outcome.
    callbacks: Vec<Box<dyn FnOnce() + Send>>,
}

impl<T> Pending<T> {
    pub(crate) fn new() -> (Promise<T>, Self) {
        let state = Mutex::new(OutcomeState { outcome: None, waker: None, callbacks: Vec::new() });
        let cell = Arc::new(OutcomeCell { state, filled: Condvar::new() });
        (Promise(Some(Arc::clone(&cell))), Self { cell, _cancels: None, helper: None })
    }

    /// Work that has finished already.
    pub(crate) fn ready(outcome: Result<T>) -> Self {
        let (promise, pending) = Self::new();
        promise.keep(outcome);
        pending
    }

    /// Makes dropping this cancel the guard's token.
    pub(super) fn cancelling(self, guard: DropGuard) -> Self {
        Self { _cancels: Some(guard), ..self }
    }

    pub(super) fn helped_by(self, helper: impl Fn(Stint<'_>) + Send + Sync + 'static) -> Self {
        Self { helper: Some(Box::new(helper)), ..self }
    }

    fn help(&self, stint: Stint<'_>) {
        self.helper.as_ref().filter(|_| !self.is_finished()).inspect(|helper| helper(stint));
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.cell.state.lock().outcome.is_some()
    }

    /// Blocks until the work has finished.
    pub fn wait(self) -> Result<T> {
        self.wait_until(None);
        self.cell.state.lock().outcome.take().expect("the work has finished")
    }

    /// Blocks until the work has finished or the deadline has passed, and returns whether it has finished.
    pub(crate) fn wait_until(&self, deadline: Option<Instant>) -> bool {
        self.help(Stint::Until(&|| self.is_finished(), deadline));
        let mut state = self.cell.state.lock();
        interrupt::wait_until(&self.cell.filled, &mut state, deadline, |state| state.outcome.is_some())
    }

    /// Blocks until the work has finished. It fails earlier if `may_go_on` does, or if the thread is interrupted.
    pub(crate) fn wait_while(&self, may_go_on: impl FnMut() -> Result<()>) -> Result<()> {
        interrupt::wait(may_go_on, |limit| self.wait_until(Some(Instant::now() + limit)).then_some(()))
    }
}

/// For language bindings.
#[doc(hidden)]
impl<T: Clone> Pending<T> {
    /// Waits for at most `timeout`, and returns a copy of the outcome if there is one by then. A zero timeout is no wait.
    ///
    /// A message cannot time out meanwhile: the group's timeout starts again at the end of this one.
    pub fn outcome_within(&self, timeout: Option<Duration>) -> Option<Result<T>> {
        if timeout != Some(Duration::ZERO) {
            self.wait_until(timeout.map(|timeout| Instant::now() + timeout.min(DURATION_MAX)));
        }
        self.cell.state.lock().outcome.clone()
    }

    /// Has `callback`, which must not block, called once there is an outcome. That counts as waiting.
    pub fn on_finish(&self, callback: impl FnOnce() + Send + 'static) {
        self.help(Stint::Brief);
        let mut state = self.cell.state.lock();
        if state.outcome.is_none() {
            return state.callbacks.push(Box::new(callback));
        }
        drop(state);
        callback();
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.help(Stint::Brief);
        let mut state = self.cell.state.lock();
        state.waker = Some(context.waker().clone());
        let Some(outcome) = state.outcome.take() else { return Poll::Pending };
        // A later wait must not block for ever.
        state.outcome = Some(Err(error!(FailedPrecondition, "the outcome has already been taken")));
        Poll::Ready(outcome)
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_finished", &self.is_finished()).finish()
    }
}

impl<T> Promise<T> {
    /// Delivers the outcome.
    pub(crate) fn keep(mut self, outcome: Result<T>) {
        self.fill(|| outcome);
    }

    /// Does nothing the second time.
    fn fill(&mut self, outcome: impl FnOnce() -> Result<T>) {
        let Some(cell) = self.0.take() else { return };
        let (waker, callbacks) = {
            let mut state = cell.state.lock();
            state.outcome = Some(outcome());
            (state.waker.take(), std::mem::take(&mut state.callbacks))
        };
        cell.filled.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
        callbacks.into_iter().for_each(|callback| callback());
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        self.fill(|| Err(error!(Internal, "the background work ended without an outcome")));
    }
}
