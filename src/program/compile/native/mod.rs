//! Turns a loop on small arrays into machine code, with Cranelift, once it has run for long.
//!
//! Such a loop spends its time starting steps and not computing. Even the plainest interpreter of single values takes
//! over ten times as long as code that keeps them in the CPU's registers. The machine code gives the same bits as the
//! kernels, so it makes no difference when it takes over, or whether a host allows it at all.

mod arithmetic;
mod code;
mod control;
mod steps;
mod values;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) use self::code::NativeLoop;
use super::body::Body;

/// A loop is compiled after this many iterations, in all the runs of its program together.
const HOT_ITERATIONS: u64 = 2000;
/// A run adds its iterations to the count this often.
const COUNTED_ITERATIONS: u64 = 256;

/// What all the runs of a program know of one loop.
#[derive(Default)]
pub(crate) struct HotLoop {
    iterations: AtomicU64,
    /// Set once the loop is hot, with the index of the condition that was compiled. It holds `None` if the loop is too
    /// large, or has a step that only a kernel can run.
    native: OnceLock<Option<(usize, NativeLoop)>>,
}

impl std::fmt::Debug for HotLoop {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HotLoop").finish_non_exhaustive()
    }
}

impl HotLoop {
    pub(crate) fn count(&self, iterations: u64) {
        if self.native.get().is_none() {
            self.iterations.fetch_add(iterations, Relaxed);
        }
    }

    /// The loop's machine code, if it is hot and can have some. `uncounted` are the caller's iterations so far, which this
    /// may add to the count and reset.
    #[inline]
    pub(crate) fn native(&self, condition: &Body, body: &Body, uncounted: &mut u64) -> Option<&NativeLoop> {
        if !uncounted.is_multiple_of(COUNTED_ITERATIONS) {
            return None;
        }
        self.count(std::mem::take(uncounted));
        if self.iterations.load(Relaxed) < HOT_ITERATIONS {
            return None;
        }
        let compile = || Some((condition.index, NativeLoop::compile(condition, body)?));
        // Two loops may share a body and differ in their conditions.
        let (_, native) =
            self.native.get_or_init(compile).as_ref().filter(|(index, _)| *index == condition.index)?;
        Some(native)
    }

    #[cfg(test)]
    pub(crate) fn is_native(&self) -> bool {
        self.native.get().is_some_and(Option::is_some)
    }

    /// Makes the loop count as hot from now on, or as one that cannot be compiled.
    #[cfg(test)]
    pub(crate) fn decide(&self, is_hot: bool) {
        self.iterations.store(HOT_ITERATIONS, Relaxed);
        if !is_hot {
            self.native.get_or_init(|| None);
        }
    }
}
