//! A timeout that some collective calls have in place of their group's.
//!
//! It belongs to the thread that makes the calls, so it changes nothing for the group's other calls and messages.

use std::cell::Cell;
use std::time::Duration;

use crate::wire::duration::DURATION_MAX;

thread_local! {
    static OWN_TIMEOUT: Cell<Option<Duration>> = const { Cell::new(None) };
}

/// Sets the timeout of the collective calls that this thread makes or starts from now on, and returns the one before.
///
/// With `None`, each call has its group's.
pub fn replace_own_timeout(timeout: Option<Duration>) -> Option<Duration> {
    OWN_TIMEOUT.replace(timeout.map(|timeout| timeout.min(DURATION_MAX)))
}

#[inline]
pub(super) fn own_timeout() -> Option<Duration> {
    OWN_TIMEOUT.get()
}
