//! Lets a thread that is blocked in a call attend to something else now and then, such as an interpreter's signals.

use std::cell::Cell;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, MutexGuard};

const INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    static TICK: Cell<Option<fn()>> = const { Cell::new(None) };
    static DUE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Runs `work`, whose waits call `tick` about 20 times a second. To end a wait, it breaks the group.
#[inline]
pub fn with_ticks<R>(tick: fn(), work: impl FnOnce() -> R) -> R {
    let outer = TICK.replace(Some(tick));
    DUE.set(None);
    let result = work();
    TICK.set(outer);
    result
}

/// Comes before each sleep, with no lock held that a tick may need. Returns how long the sleep may last.
pub(crate) fn before_sleep(wanted: Option<Duration>) -> Option<Duration> {
    let Some(tick) = TICK.take() else { return wanted };
    let now = Instant::now();
    let mut due = DUE.get().unwrap_or(now + INTERVAL);
    if due <= now {
        tick();
        due = now + INTERVAL;
    }
    DUE.set(Some(due));
    TICK.set(Some(tick));
    Some(wanted.map_or(due - now, |wanted| wanted.min(due - now)))
}

/// Waits until `is_ready` holds or the deadline passes, and returns whether it holds.
pub(crate) fn wait_until<T>(
    changed: &Condvar,
    state: &mut MutexGuard<'_, T>,
    deadline: Option<Instant>,
    is_ready: impl Fn(&T) -> bool,
) -> bool {
    while !is_ready(state) {
        let remaining = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if remaining == Some(Duration::ZERO) {
            return false;
        }
        let limit = MutexGuard::unlocked(state, || before_sleep(remaining));
        changed.wait_while_for(state, |state| !is_ready(state), limit.unwrap_or(Duration::MAX));
    }
    true
}
