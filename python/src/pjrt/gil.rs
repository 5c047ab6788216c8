//! Keeps PyO3's idea of the GIL right when JAX calls an entry below a call of the plugin's own into Python.
//!
//! A host callback may use JAX, and so may a signal handler during a compilation. JAX then releases the GIL behind PyO3's
//! back, and PyO3 would touch Python's objects without it.

#![allow(unsafe_code, reason = "PyO3 has no safe way to take the GIL whatever its count says")]

use std::cell::Cell;

use pyo3::ffi;
use pyo3::prelude::*;

thread_local!(static IS_IN_PYTHON: Cell<bool> = const { Cell::new(false) });

/// Takes the GIL, unless Python is shutting down.
pub(super) fn with_gil<T>(call: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    let was_in_python = IS_IN_PYTHON.replace(true);
    let outcome = Python::try_attach(call);
    IS_IN_PYTHON.set(was_in_python);
    outcome
}

/// A value that stays on its thread, though `Python::detach` asks that it could leave.
struct OnThisThread<T>(T);

// SAFETY: `detach` runs its closure on the calling thread. It asks for `Send` only to keep out Python's objects, of which
// an entry has none that need the GIL.
unsafe impl<T> Send for OnThisThread<T> {}

impl<T> OnThisThread<T> {
    fn into_inner(self) -> T {
        self.0
    }
}

/// Runs an entry, which must not panic, so that PyO3 does not count on the GIL.
pub(super) fn enter<T>(entry: impl FnOnce() -> T) -> T {
    if !IS_IN_PYTHON.replace(false) {
        return entry();
    }
    let entry = OnThisThread(entry);
    // SAFETY: Python is running, since a call into it is under way on this thread.
    let state = unsafe { ffi::PyGILState_Ensure() };
    let outcome = Python::attach(|py| py.detach(|| OnThisThread(entry.into_inner()())));
    // SAFETY: the state is from the call above.
    unsafe { ffi::PyGILState_Release(state) };
    IS_IN_PYTHON.set(true);
    outcome.into_inner()
}
