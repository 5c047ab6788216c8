//! Threads for heavy work, which give way to those that answer calls and run devices.

use std::io;
use std::panic::resume_unwind;
use std::thread::{self, Builder};

const NICENESS: i32 = 5;

fn builder() -> Builder {
    Builder::new().name("crossrep-heavy".into())
}

/// A thread cannot get its priority back, so such work never runs on one from a pool.
fn giving_way<T>(work: impl FnOnce() -> T) -> T {
    _ = rustix::process::nice(NICENESS);
    work()
}

/// Starts `work` on a new thread.
pub(crate) fn spawn_in_background(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    builder().spawn(|| giving_way(work)).map(drop)
}

/// Does `work` on a new thread, and waits for it.
pub(crate) fn in_background<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let worker = builder().spawn_scoped(scope, || giving_way(work))?;
        Ok(worker.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}
