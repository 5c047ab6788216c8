//! The outcome of work that goes on in the background.

use std::fmt;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use crate::error::Result;
use crate::system::interrupt;

type Listener<T> = Box<dyn FnOnce(Result<T>) + Send>;

enum PromiseState<T> {
    Open(Vec<Listener<T>>),
    Settled(Result<T>),
}

/// An outcome that comes later, and then never changes. Clones share it.
pub struct Promise<T>(Arc<(Mutex<PromiseState<T>>, Condvar)>);

impl<T: Clone> Promise<T> {
    pub(super) fn open() -> Self {
        Self(Arc::new((Mutex::new(PromiseState::Open(Vec::new())), Condvar::new())))
    }

    /// A promise whose outcome is known already.
    pub fn settled(outcome: Result<T>) -> Self {
        Self(Arc::new((Mutex::new(PromiseState::Settled(outcome)), Condvar::new())))
    }

    /// Gives it its outcome, unless it has one. The listeners run on this thread, so the caller must hold no lock.
    pub(super) fn settle(&self, outcome: Result<T>) {
        let mut state = self.0.0.lock();
        let PromiseState::Open(listeners) = &mut *state else { return };
        let listeners = std::mem::take(listeners);
        *state = PromiseState::Settled(outcome.clone());
        drop(state);
        self.0.1.notify_all();
        for listener in listeners {
            listener(outcome.clone());
        }
    }

    /// The outcome, if it has come.
    pub fn outcome(&self) -> Option<Result<T>> {
        if let PromiseState::Settled(outcome) = &*self.0.0.lock() { Some(outcome.clone()) } else { None }
    }

    /// Blocks until the outcome has come, or [an interrupt check](crate::with_interrupt_check) says to stop.
    pub fn wait(&self) -> Result<T> {
        interrupt::wait(
            || Ok(()),
            |limit| {
                let is_open = |state: &mut PromiseState<T>| matches!(state, PromiseState::Open(_));
                self.0.1.wait_while_for(&mut self.0.0.lock(), is_open, limit);
                self.outcome()
            },
        )?
    }

    /// Calls `listener` with the outcome: now if it has come, and else on one of the client's threads. It must not block.
    pub fn on_outcome(&self, listener: impl FnOnce(Result<T>) + Send + 'static) {
        let outcome = match &mut *self.0.0.lock() {
            PromiseState::Open(listeners) => return listeners.push(Box::new(listener)),
            PromiseState::Settled(outcome) => outcome.clone(),
        };
        listener(outcome);
    }

    /// A promise of what `convert` makes of this one's value. That runs as a listener does.
    pub fn map<U: Clone + Send + 'static>(
        &self,
        convert: impl FnOnce(T) -> U + Send + 'static,
    ) -> Promise<U> {
        let converted = Promise::open();
        let own = converted.clone();
        self.on_outcome(move |outcome| own.settle(outcome.map(convert)));
        converted
    }
}

impl<T> Clone for Promise<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> fmt::Debug for Promise<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Promise").finish_non_exhaustive()
    }
}
