//! Threads that help a busy thread with its work, on the cores that nothing else in the process is using.
//!
//! The busy thread works too, and withdraws its offer when it has finished. So it never waits for a helper that has not
//! begun, as it would in a pool with a queue, and a host with no core to spare costs it nothing.

#![allow(unsafe_code, reason = "it erases the lifetime of a borrow")]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::fork_mutex::{ForkMutex, ForkState};

/// How long a waiting thread stays awake, and offers its core to others. Waking it would take about as long.
const AWAKE_TIME: Duration = Duration::from_micros(150);
/// How long a helper sleeps without work before it ends.
const IDLE_TIME_MAX: Duration = Duration::from_secs(30);

/// Work to share. It takes the number of the thread that runs it, which is 0 for the one that shares it.
type Work<'a> = &'a (dyn Fn(usize) + Sync);

#[derive(Default)]
struct Helper {
    /// The work on offer, and the helper's number. The helper holds the lock while it works.
    offer: Mutex<Option<(Work<'static>, usize)>>,
    has_offer: AtomicBool,
    thread: OnceLock<Thread>,
}

struct Helpers {
    idle: Vec<Arc<Helper>>,
    /// The cores that busy threads and their helpers use.
    busy_cores: usize,
}

static HELPERS: ForkMutex<Helpers> = ForkMutex::new(Helpers { idle: Vec::new(), busy_cores: 0 });

impl ForkState for Helpers {
    fn mutex() -> &'static ForkMutex<Self> {
        &HELPERS
    }

    /// The child has none of these threads.
    fn after_fork_in_child(&mut self) {
        std::mem::forget(std::mem::take(&mut self.idle));
        self.busy_cores = 0;
    }
}

/// Marks one core as used, for as long as it lives.
pub(crate) struct BusyCore(());

impl BusyCore {
    pub(crate) fn new() -> Self {
        HELPERS.lock().busy_cores += 1;
        Self(())
    }
}

impl Drop for BusyCore {
    fn drop(&mut self) {
        HELPERS.lock().busy_cores -= 1;
    }
}

/// Helpers that have been offered some work. Dropping this withdraws the offer, and waits for those that have taken it.
struct Engaged(Vec<Arc<Helper>>);

impl Drop for Engaged {
    fn drop(&mut self) {
        for helper in &self.0 {
            stay_awake_while(|| helper.offer.is_locked());
            helper.offer.lock().take();
        }
        let mut helpers = HELPERS.lock();
        helpers.busy_cores -= self.0.len();
        // In this order, the next work finds each helper under the same number, and so with its data in the cache.
        helpers.idle.extend(self.0.drain(..).rev().filter(|helper| helper.thread.get().is_some()));
    }
}

/// Calls `work` on this thread, and perhaps on up to `helpers_max` others, so that at most `cores` are busy. It returns
/// once every call has. `work` must not panic on a helper.
pub(crate) fn share(work: Work<'_>, helpers_max: usize, cores: usize) {
    let engaged = {
        let mut helpers = HELPERS.lock();
        let count = helpers_max.min(cores.saturating_sub(helpers.busy_cores));
        helpers.busy_cores += count;
        Engaged((0..count).map(|_| helpers.idle.pop().unwrap_or_default()).collect())
    };
    // SAFETY: a helper uses the borrow only while it holds the lock on its offer. Dropping `engaged` takes that lock and
    // removes the borrow, before this function returns or unwinds.
    let lent = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
    for (helper, number) in engaged.0.iter().zip(1..) {
        *helper.offer.lock() = Some((lent, number));
        helper.has_offer.store(true, Release);
        if let Some(thread) = helper.thread.get() {
            thread.unpark();
            continue;
        }
        // If no thread can be started, the others do all the work.
        let own = Arc::clone(helper);
        if let Ok(started) = thread::Builder::new().name("crossrep-helper".into()).spawn(move || serve(&own))
        {
            _ = helper.thread.set(started.thread().clone());
        }
    }
    work(0);
}

fn stay_awake_while(must_wait: impl Fn() -> bool) {
    let start = Instant::now();
    while must_wait() && start.elapsed() < AWAKE_TIME {
        thread::yield_now();
    }
}

/// A helper's thread.
fn serve(helper: &Arc<Helper>) {
    loop {
        stay_awake_while(|| !helper.has_offer.load(Relaxed));
        let idle_since = Instant::now();
        while !helper.has_offer.swap(false, Acquire) {
            thread::park_timeout(IDLE_TIME_MAX);
            let leave_the_list =
                || HELPERS.lock().idle.extract_if(.., |it| Arc::ptr_eq(it, helper)).count() > 0;
            if idle_since.elapsed() >= IDLE_TIME_MAX && leave_the_list() {
                return;
            }
        }
        let mut offer = helper.offer.lock();
        if let Some((work, number)) = offer.take() {
            work(number);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn helpers_borrow_the_work_and_have_finished_when_it_returns() {
        for _ in 0..20 {
            let (barrier, numbers) = (Barrier::new(4), Mutex::new(Vec::new()));
            let work = |number| {
                barrier.wait();
                numbers.lock().push(number);
            };
            share(&work, 3, usize::MAX);
            let mut numbers = numbers.into_inner();
            numbers.sort_unstable();
            assert_eq!(numbers, [0, 1, 2, 3]);
        }
    }

    #[test]
    fn no_helper_joins_while_all_cores_are_busy() {
        let _cores = [BusyCore::new(), BusyCore::new()];
        let work = |number| {
            assert_eq!(number, 0);
            assert!(HELPERS.lock().busy_cores >= 2);
        };
        let calls = Mutex::new(0);
        for _ in 0..1000 {
            share(&|number| (*calls.lock() += 1, work(number)).1, 3, 2);
        }
        assert_eq!(calls.into_inner(), 1000);
    }
}
