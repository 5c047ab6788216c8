//! [`Team`]: the threads that compute one device's steps.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::registers::Workspace;
use crate::collective::engine::Signal;
use crate::error::{Result, error};
use crate::system::helpers;
use crate::tensor::{current_domain, in_domain};

/// The least work, in nanoseconds, that is worth a thread of its own.
const NANOS_PER_THREAD_MIN: usize = 15_000;
/// Work is cut into this many pieces for each thread, so that a thread that starts late holds up little.
const PIECES_PER_THREAD: usize = 8;

thread_local! {
    /// A helper's workspace, from one piece of work to the next.
    static WORKSPACE: std::cell::Cell<Workspace> = const { std::cell::Cell::new(Workspace::new()) };
}

/// Some of a worker's memory. Dropping it frees that.
pub(crate) type MemoryClaim = Box<dyn Send>;
/// Claims so many bytes of the worker's memory, or says why not.
pub(crate) type ClaimMemory = Box<dyn Fn(u64) -> Result<MemoryClaim> + Send + Sync>;

/// How many cores a device may compute on.
#[derive(Clone, Copy)]
pub(crate) struct Cores {
    /// Its share of its host's.
    pub(crate) of_device: usize,
    /// The most that all devices of the process may use together.
    pub(crate) of_process: usize,
}

impl Cores {
    pub(crate) const ONE: Self = Self { of_device: 1, of_process: 1 };
}

/// A device's thread with the helpers that it may call on. Within a piece of shared work, it is one thread alone.
pub(crate) struct Team<'a> {
    cores: Cores,
    /// Stops the work. A kernel that may run for long checks it now and then.
    pub(crate) signal: &'a Signal,
    /// For work that goes on after the run has stopped.
    pub(super) claim_memory: Option<&'a ClaimMemory>,
    /// This thread's own.
    pub(crate) workspace: Workspace,
}

impl<'a> Team<'a> {
    pub(crate) fn new(cores: Cores, signal: &'a Signal, claim_memory: Option<&'a ClaimMemory>) -> Self {
        Self { cores, signal, claim_memory, workspace: Workspace::new() }
    }

    /// The threads for work that takes one thread about this many nanoseconds.
    #[inline]
    pub(super) fn threads_for(&self, nanos: usize) -> usize {
        (nanos / NANOS_PER_THREAD_MIN).clamp(1, self.cores.of_device)
    }

    /// Calls `work` for each piece, on up to this many threads. The pieces must not depend on each other.
    #[inline]
    pub(super) fn each<P>(
        &mut self,
        threads: usize,
        mut pieces: impl DoubleEndedIterator<Item = P> + Send,
        work: impl Fn(P, &mut Team<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        if threads == 1 {
            return pieces.try_for_each(|piece| self.signal.check().and_then(|()| work(piece, self)));
        }
        let pieces = Mutex::new(pieces);
        self.share(threads, &|from_the_back, team| {
            let piece = if from_the_back { pieces.lock().next_back() } else { pieces.lock().next() };
            piece.map(|piece| work(piece, team))
        })
    }

    /// Cuts `output` into runs of whole units, and calls `work` with the number of each run's first unit, and the run.
    /// Where the cuts fall depends on the threads, so a unit's result must not depend on its neighbours.
    #[inline]
    pub(super) fn each_run<T: Send>(
        &mut self,
        nanos: usize,
        output: &mut [T],
        unit_len: usize,
        work: impl Fn(usize, &mut [T], &mut Team<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        let threads = self.threads_for(nanos);
        if threads == 1 || output.len() <= unit_len {
            return work(0, output, self);
        }
        let units = units_per_piece(output.len().div_ceil(unit_len), threads);
        let runs = output.chunks_mut(units * unit_len).enumerate();
        self.each(threads, runs, |(index, run), team| work(index * units, run, team))
    }

    /// Has each thread call `next` until that gives `None`. It takes whether to work from the back, which every other
    /// thread does. So from step to step a thread tends to get the same part of an array, which is still in its cache.
    fn share(
        &mut self,
        threads: usize,
        next: &(dyn Fn(bool, &mut Team<'_>) -> Option<Result<()>> + Sync),
    ) -> Result<()> {
        let (signal, domain, failure) = (self.signal, current_domain(), OnceLock::new());
        let claim_memory = self.claim_memory;
        let own_workspace = Mutex::new(&mut self.workspace);
        let work = |number: usize| {
            let workspace =
                if number == 0 { std::mem::take(*own_workspace.lock()) } else { WORKSPACE.take() };
            let mut team = Team { cores: Cores::ONE, signal, claim_memory, workspace };
            let work_through = || {
                while let (None, Some(outcome)) = (failure.get(), next(number % 2 == 1, &mut team)) {
                    outcome.and_then(|()| signal.check())?;
                }
                Ok(())
            };
            let outcome = catch_unwind(AssertUnwindSafe(|| in_domain(domain, work_through)));
            if let Err(error) = outcome.unwrap_or_else(|_| Err(error!(Internal, "a kernel has panicked"))) {
                _ = failure.set(error);
            }
            if number == 0 { **own_workspace.lock() = team.workspace } else { WORKSPACE.set(team.workspace) }
        };
        helpers::share(&work, threads - 1, self.cores.of_process);
        failure.into_inner().map_or(Ok(()), Err)
    }
}

/// How many of `count` units each piece gets.
pub(super) fn units_per_piece(count: usize, threads: usize) -> usize {
    count.div_ceil(threads * PIECES_PER_THREAD).max(1)
}
