//! Runs the stripes of one call side by side: the first on the calling thread, and each other on a thread of its own.
//!
//! The threads last only as long as the call. So they can borrow its buffers, and a fork or an idle group has none.

use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, OnceLock};
use std::thread;

use parking_lot::{Condvar, Mutex};

use super::buffers::Buffers;
use super::driver::{CallTerms, Driver};
use super::fault::Fault;
use super::memory::BufferShare;
use super::plan::Plan;
use super::signal::Signal;
use crate::system::interrupt;

/// How far the threads of a call have got.
struct Progress<'a> {
    terms: CallTerms<'a>,
    /// The signal of the first stripe, which wakes them all.
    signal: Arc<Signal>,
    first_fault: OnceLock<Fault>,
    /// The stripes that have not ended.
    running: Mutex<usize>,
    ended: Condvar,
}

/// Counts a stripe as running. Unless the stripe has succeeded, dropping this stops the others, also in a panic.
struct RunningStripe<'a> {
    progress: &'a Progress<'a>,
    has_succeeded: bool,
}

impl<'a> RunningStripe<'a> {
    fn new(progress: &'a Progress<'a>) -> Self {
        *progress.running.lock() += 1;
        Self { progress, has_succeeded: false }
    }

    fn run(mut self, driver: &mut Driver, plan: &Plan, mut share: BufferShare<'_>) {
        match driver.run(plan, &mut share, self.progress.terms) {
            Ok(()) => self.has_succeeded = true,
            Err(fault) => drop(self.progress.first_fault.set(fault)),
        }
    }
}

impl Drop for RunningStripe<'_> {
    fn drop(&mut self) {
        if !self.has_succeeded {
            self.progress.terms.has_failed.store(true, Release);
            self.progress.signal.wake();
        }
        *self.progress.running.lock() -= 1;
        self.progress.ended.notify_one();
    }
}

/// Runs each of the plan's stripes on a driver. `others` must have enough for all but the first.
pub(super) fn run_stripes(
    first: &mut Driver,
    others: &mut [Driver],
    plan: &Plan,
    buffers: Buffers<'_>,
    terms: CallTerms<'_>,
) -> Result<(), Fault> {
    let progress = Progress {
        terms,
        signal: Arc::clone(&first.signal),
        first_fault: OnceLock::new(),
        running: Mutex::new(0),
        ended: Condvar::new(),
    };
    let mut stripes = plan.stripes.iter().zip(BufferShare::for_stripes(plan, buffers));
    let (own_plan, own_share) = stripes.next().expect("the plan has stripes");
    let mut spawn_error = None;
    thread::scope(|scope| {
        for ((plan, share), driver) in stripes.zip(others) {
            let stripe = RunningStripe::new(&progress);
            let builder = thread::Builder::new().name("crossrep-stripe".into());
            if let Err(cause) = builder.spawn_scoped(scope, move || stripe.run(driver, plan, share)) {
                spawn_error = Some(super::queue::no_thread(&cause));
            }
        }
        RunningStripe::new(&progress).run(first, own_plan, own_share);
        // The end of the scope would wait too, but could not be interrupted.
        interrupt::wait_until(&progress.ended, &mut progress.running.lock(), None, |&running| running == 0);
    });
    spawn_error.map(Fault::Aborted).or(progress.first_fault.into_inner()).map_or(Ok(()), Err)
}
