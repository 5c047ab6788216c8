//! Living in a Python process: running its signal handlers during a blocked call, and surviving its forks.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossrep::untyped::Breaker;
use crossrep::{Error, ErrorKind, Result, fork_generation, with_interrupt_check};
use pyo3::prelude::*;

use crate::errors::exception;
use crate::sigint;

/// What a signal does to a group's blocked calls.
pub(crate) struct Interruption {
    pub(crate) breaker: Breaker,
    /// Whether all handlers but that of Ctrl-C wait until the call has ended, so that they can make calls of their own.
    pub(crate) defers_handlers: AtomicBool,
}

impl Interruption {
    pub(crate) fn new(breaker: Breaker) -> Arc<Self> {
        Arc::new(Self { breaker, defers_handlers: AtomicBool::new(false) })
    }

    fn give_up(&self, exception: &str) {
        let cause = format!("it was interrupted by {}", exception.trim_end_matches([':', ' ']));
        self.breaker.give_up(Error::new(ErrorKind::Cancelled, cause));
    }
}

/// The call in which a thread is blocked.
#[derive(Default)]
struct Blocked {
    /// Set if the call is on a group.
    interruption: Option<Arc<Interruption>>,
    /// What a signal handler raised.
    raised: Option<PyErr>,
    is_in_handler: bool,
    /// Whether a SIGINT has been kept from the user's own handler.
    has_deferred_sigint: bool,
}

thread_local! {
    static BLOCKED: RefCell<Blocked> = RefCell::default();
    /// For a call in the background: its group, and how many SIGINTs had been counted when it was started.
    static WATCHED: RefCell<Option<(Arc<Interruption>, u64)>> = RefCell::default();
}

/// Whether the pending signals' handlers may run in the middle of this thread's call.
///
/// A user's own handler for SIGINT may want to make calls too, so it runs there only after a second Ctrl-C.
fn may_run_handlers(py: Python<'_>) -> bool {
    let defers =
        |blocked: &Blocked| blocked.interruption.as_ref().is_some_and(|it| it.defers_handlers.load(Relaxed));
    if !BLOCKED.with_borrow(defers) {
        return true;
    }
    if !sigint::take(py) {
        return false;
    }
    let is_urgent =
        sigint::has_default_handler(py) || BLOCKED.with_borrow(|blocked| blocked.has_deferred_sigint);
    BLOCKED.with_borrow_mut(|blocked| blocked.has_deferred_sigint = !is_urgent);
    is_urgent.then(sigint::put_back).is_some()
}

/// Runs Python's signal handlers, and returns whether one has raised during this call. That also breaks the call's
/// group, which ends the call.
fn is_interrupted() -> bool {
    if BLOCKED.with_borrow(|blocked| blocked.raised.is_some()) {
        return true;
    }
    // Python runs handlers only on the main thread, so no other needs to take the GIL.
    if rustix::thread::gettid() != rustix::process::getpid() {
        return false;
    }
    BLOCKED.with_borrow_mut(|blocked| blocked.is_in_handler = true);
    let outcome = Python::attach(|py| match may_run_handlers(py) {
        true => py.check_signals().map_err(|raised| (raised.to_string(), raised)),
        false => Ok(()),
    });
    BLOCKED.with_borrow_mut(|blocked| {
        blocked.is_in_handler = false;
        let Err((text, raised)) = outcome else { return false };
        blocked.interruption.as_ref().inspect(|it| it.give_up(&text));
        blocked.raised = Some(raised);
        true
    })
}

/// Prepares a call for the background. If its group defers handlers, Ctrl-C ends it there, because the main thread may be
/// waiting for it in code that never looks at signals, such as PyTorch's backward pass.
pub(crate) fn watch_for_ctrl_c(py: Python<'_>, interruption: &Arc<Interruption>) -> CtrlCWatch {
    CtrlCWatch(
        interruption
            .defers_handlers
            .load(Relaxed)
            .then(|| (Arc::clone(interruption), sigint::start_counting(py))),
    )
}

pub(crate) struct CtrlCWatch(Option<(Arc<Interruption>, u64)>);

impl CtrlCWatch {
    /// For a call that starts now, on a thread without the GIL. Only [`sigint::start_counting`] lets it see Ctrl-C.
    pub(crate) fn from_now(interruption: &Arc<Interruption>) -> Self {
        Self(Some((Arc::clone(interruption), sigint::count())))
    }

    pub(crate) fn run<T>(self, call: impl FnOnce() -> T) -> T {
        if self.0.is_none() {
            return call();
        }
        let outer = WATCHED.replace(self.0);
        let outcome = with_interrupt_check(has_seen_ctrl_c, call);
        WATCHED.set(outer);
        outcome
    }
}

/// Breaks the group of this thread's background call if Ctrl-C has been pressed since that was started.
fn has_seen_ctrl_c() -> bool {
    let Some((interruption, before)) = WATCHED.with_borrow(Clone::clone) else { return false };
    let is_urgent = match sigint::count() - before {
        0 => false,
        1 => Python::attach(sigint::has_default_handler),
        _ => true,
    };
    is_urgent.then(|| interruption.give_up("KeyboardInterrupt")).is_some()
}

/// Whether this thread is running a signal handler that has interrupted a blocked call.
pub(crate) fn is_in_handler() -> bool {
    BLOCKED.with_borrow(|blocked| blocked.is_in_handler)
}

/// Runs work that may block, without the GIL. If a signal handler raises meanwhile, that exception is the outcome.
#[inline]
pub(crate) fn blocking<T: Send>(
    py: Python<'_>,
    interruption: Option<&Arc<Interruption>>,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    let outer = BLOCKED.replace(Blocked { interruption: interruption.cloned(), ..Blocked::default() });
    // Other threads run no handlers. One may be within a call in the background, whose own check then stays in place.
    let is_watched = WATCHED.with_borrow(Option::is_some);
    let outcome = py.detach(|| if is_watched { work() } else { with_interrupt_check(is_interrupted, work) });
    let Blocked { raised, has_deferred_sigint, .. } = BLOCKED.replace(outer);
    has_deferred_sigint.then(sigint::put_back);
    match raised {
        Some(raised) => Err(raised),
        None => outcome.map_err(exception),
    }
}

/// A value with threads or links, which a forked child can neither use nor drop.
pub(crate) struct Unforked<T> {
    value: Option<T>,
    /// Tells the process that made the value from its forked children.
    generation: u64,
}

impl<T> Unforked<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Some(value), generation: fork_generation() }
    }

    /// Fails in a forked child.
    #[inline]
    pub(crate) fn get(&self) -> PyResult<&T> {
        self.value.as_ref().filter(|_| self.generation == fork_generation()).ok_or_else(|| {
            let message = "this belongs to the process that forked this one; join or connect anew";
            exception(Error::new(ErrorKind::FailedPrecondition, message))
        })
    }
}

impl<T> Drop for Unforked<T> {
    fn drop(&mut self) {
        if self.generation != fork_generation() {
            std::mem::forget(self.value.take());
        }
    }
}
