//! The time that a rank spends asleep, waiting for its peers. Waits too short to sleep for do not count.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// It runs while at least one of the rank's threads sleeps.
#[derive(Debug, Default)]
pub(crate) struct Stopwatch(Mutex<Reading>);

#[derive(Debug, Default)]
struct Reading {
    earlier: Duration,
    /// Since when, and how many threads.
    running: Option<(Instant, usize)>,
}

impl Stopwatch {
    pub(crate) fn elapsed(&self) -> Duration {
        let reading = self.0.lock();
        reading.earlier + reading.running.map_or(Duration::ZERO, |(since, _)| since.elapsed())
    }

    pub(super) fn time<T>(&self, sleep: impl FnOnce() -> T) -> T {
        self.0.lock().running.get_or_insert_with(|| (Instant::now(), 0)).1 += 1;
        let outcome = sleep();
        let mut reading = self.0.lock();
        match reading.running.take() {
            Some((since, 1)) => reading.earlier += since.elapsed(),
            running => reading.running = running.map(|(since, sleepers)| (since, sleepers - 1)),
        }
        outcome
    }
}
