//! Wakes a thread that sleeps in `poll`.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use super::fork;

/// Wakes the one thread that sleeps on it. A wake that comes before the sleep is not lost.
///
/// It has no descriptor of its own, but uses the eventfd of the thread that sleeps. So an idle group costs none.
#[derive(Debug, Default)]
pub(crate) struct Waker(Mutex<WakerState>);

#[derive(Debug, Default)]
struct WakerState {
    is_woken: bool,
    /// The eventfd of the thread that sleeps. It is readable exactly while `is_woken` is set.
    sleeper: Option<Arc<OwnedFd>>,
}

/// A thread's sleep on a waker. Its descriptor becomes readable at a wake, and dropping it uses that wake up.
pub(crate) struct Sleeper<'a> {
    waker: &'a Waker,
    event: Arc<OwnedFd>,
}

impl Waker {
    pub(crate) fn wake(&self) {
        let mut state = self.0.lock();
        if !std::mem::replace(&mut state.is_woken, true)
            && let Some(event) = &state.sleeper
        {
            make_readable(event);
        }
    }

    /// Starts a sleep of the calling thread, which then polls the result.
    pub(crate) fn begin_sleep(&self) -> io::Result<Sleeper<'_>> {
        let event = event_of_thread()?;
        let mut state = self.0.lock();
        state.sleeper = Some(Arc::clone(&event));
        if state.is_woken {
            make_readable(&event);
        }
        Ok(Sleeper { waker: self, event })
    }
}

impl AsFd for Sleeper<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        let state = std::mem::take(&mut *self.waker.0.lock());
        if state.is_woken {
            let _ = rustix::io::read(&self.event, &mut [0; 8]);
        }
    }
}

fn make_readable(event: &OwnedFd) {
    // This fails only when the counter is full, and then it is readable anyway.
    let _ = rustix::io::write(event, &1u64.to_ne_bytes());
}

/// The calling thread's eventfd. A forked child makes a new one, or it would take its parent's wakes.
fn event_of_thread() -> io::Result<Arc<OwnedFd>> {
    thread_local! {
        /// With the fork generation in which it was made.
        static EVENT: RefCell<Option<(u64, Arc<OwnedFd>)>> = const { RefCell::new(None) };
    }
    let generation = fork::generation();
    // A thread that is ending may have lost its variables, and still close a group.
    if let Ok(Some((made_in, event))) = EVENT.try_with(|kept| kept.borrow().clone())
        && made_in == generation
    {
        return Ok(event);
    }
    let event = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
    let _ = EVENT.try_with(|kept| kept.replace(Some((generation, Arc::clone(&event)))));
    Ok(event)
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    fn is_woken_within(sleeper: &Sleeper<'_>, seconds: i64) -> bool {
        let timeout = Timespec { tv_sec: seconds, tv_nsec: 0 };
        poll(&mut [PollFd::new(sleeper, PollFlags::IN)], Some(&timeout)) == Ok(1)
    }

    #[test]
    fn a_wake_ends_one_sleep_on_its_own_waker_whenever_it_comes() {
        let (waker, other) = (Waker::default(), Waker::default());
        waker.wake();
        waker.wake();
        assert!(!is_woken_within(&other.begin_sleep().unwrap(), 0));
        assert!(is_woken_within(&waker.begin_sleep().unwrap(), 0));

        let sleeper = waker.begin_sleep().unwrap();
        other.wake();
        assert!(!is_woken_within(&sleeper, 0));
        std::thread::scope(|scope| {
            scope.spawn(|| waker.wake());
            assert!(is_woken_within(&sleeper, 60));
        });
    }
}
