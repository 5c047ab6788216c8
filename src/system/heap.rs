//! Measuring what a piece of work allocates, so that it can be stopped before it takes too much.
//!
//! A few kilobytes of a program can take gigabytes to import or compile, in more ways than could each be given a limit. So
//! the [`CountingAllocator`] counts what each thread allocates, and such work calls [`check`] as it goes. Where another
//! allocator is installed, only what the work announces with [`expect`] is counted.

#![allow(unsafe_code, reason = "it is a global allocator, and calls `malloc_trim` and `mallopt`")]
#![cfg_attr(
    not(feature = "cli"),
    allow(dead_code, unreachable_pub, reason = "the command exports the allocator")
)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use crate::error::{Error, Result};

/// Metered work asks for approval each time that it has allocated this much more.
const APPROVAL_STEP_BYTES: u64 = 128 << 10;
/// Blocks of at least this size are also counted for the whole process.
const LARGE_BYTES_MIN: usize = 4 << 10;
/// When the large blocks have shrunk by this much, it is worth returning their memory to the system.
const SHRINKAGE_BYTES_MIN: isize = 32 << 20;
/// The heap may always keep this much freed memory, since returning it holds up every thread that allocates.
#[cfg(feature = "cluster")]
const UNRETURNED_BYTES_MIN: u64 = 8 << 20;

/// What a thread has allocated since its metered work began.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HeapUse {
    /// What it holds now.
    pub(crate) live: u64,
    /// The most that it has held.
    pub(crate) peak: u64,
    /// All that it has allocated, freed or not. This is a measure of its effort.
    pub(crate) total: u64,
}

/// A thread's counters. They need no destructor, so the allocator can use them until the thread's very end.
struct Counters {
    /// It falls below zero if the thread frees what another has allocated.
    live: Cell<i64>,
    peak: Cell<i64>,
    total: Cell<u64>,
    /// The `total` at which the next approval is due.
    approved_until: Cell<u64>,
}

/// The judge of a thread's metered work.
struct Meter {
    approve: Box<dyn FnMut(HeapUse) -> Result<()>>,
    /// It is kept, since a parser may put an error of its own in its place.
    refusal: Option<Error>,
}

thread_local! {
    static COUNTERS: Counters = const {
        Counters { live: Cell::new(0), peak: Cell::new(0), total: Cell::new(0), approved_until: Cell::new(u64::MAX) }
    };
    static METER: RefCell<Option<Meter>> = const { RefCell::new(None) };
}

static LARGE_BYTES: AtomicIsize = AtomicIsize::new(0);
/// The most that [`LARGE_BYTES`] has been since the last trim.
static LARGE_BYTES_PEAK: AtomicIsize = AtomicIsize::new(0);
/// How much freed memory the heap may keep while the process takes more.
static UNRETURNED_BYTES_MAX: AtomicIsize = AtomicIsize::new(isize::MAX);

/// The system's allocator, with counts. The `crossrep` command and the Python package install it.
pub struct CountingAllocator;

#[cfg(test)]
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Counts memory that this thread has got, or with a negative number given up. It is also for mappings, which the allocator
/// does not see.
#[inline]
pub(crate) fn count(bytes: isize) {
    COUNTERS.with(|counters| {
        let live = counters.live.get().wrapping_add(bytes as i64);
        counters.live.set(live);
        counters.peak.set(counters.peak.get().max(live));
        counters.total.set(counters.total.get().wrapping_add(bytes.max(0) as u64));
    });
}

/// What a block takes, with `malloc`'s header and alignment.
#[inline]
pub(crate) fn block_bytes(size: usize) -> usize {
    if size == 0 { 0 } else { (size.saturating_add(23) & !15).max(32) }
}

/// Counts a block that changes its size. A size of 0 stands for no block.
#[inline]
fn count_block(old_size: usize, new_size: usize) {
    count(block_bytes(new_size).wrapping_sub(block_bytes(old_size)) as isize);
    let [old, new] = [old_size, new_size].map(|size| if size < LARGE_BYTES_MIN { 0 } else { size as isize });
    if old != new {
        let large = LARGE_BYTES.fetch_add(new - old, Relaxed).wrapping_add(new - old);
        if large > LARGE_BYTES_PEAK.load(Relaxed) {
            LARGE_BYTES_PEAK.store(large, Relaxed);
        }
    }
}

// SAFETY: every call goes to `System` unchanged. The counting neither allocates nor panics.
unsafe impl GlobalAlloc for CountingAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count_block(0, layout.size());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count_block(0, layout.size());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        count_block(layout.size(), new_size);
        // SAFETY: the caller keeps the same contract, and the block is from `System`.
        unsafe { System.realloc(block, layout, new_size) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count_block(layout.size(), 0);
        // SAFETY: the caller keeps the same contract, and the block is from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Removes the thread's meter, also after a panic.
struct Unmeter;

impl Drop for Unmeter {
    fn drop(&mut self) {
        COUNTERS.with(|counters| counters.approved_until.set(u64::MAX));
        METER.take();
    }
}

/// Does `work` on this thread, and now and then asks `approve` whether it may go on. It fails with the first refusal.
pub(crate) fn metered<T>(
    approve: impl FnMut(HeapUse) -> Result<()> + 'static,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let _unmeter = Unmeter;
    METER.set(Some(Meter { approve: Box::new(approve), refusal: None }));
    COUNTERS.with(|Counters { live, peak, total, approved_until }| {
        live.set(0);
        peak.set(0);
        total.set(0);
        approved_until.set(APPROVAL_STEP_BYTES);
    });
    let outcome = work();
    METER.take().and_then(|meter| meter.refusal).map_or(outcome, Err)
}

/// Does `work` without counting it. It is for a table that the process builds once, on whichever thread first needs it.
pub(crate) fn uncounted<T>(work: impl FnOnce() -> T) -> T {
    let before = COUNTERS.with(|it| (it.live.get(), it.peak.get(), it.total.get()));
    let outcome = work();
    COUNTERS.with(|it| {
        it.live.set(before.0);
        it.peak.set(before.1);
        it.total.set(before.2);
    });
    outcome
}

/// What this thread's latest metered work has allocated.
pub(crate) fn used() -> HeapUse {
    COUNTERS.with(|Counters { live, peak, total, .. }| HeapUse {
        live: live.get().max(0) as u64,
        peak: peak.get() as u64,
        total: total.get(),
    })
}

/// Fails if this thread's work is metered, and must stop.
#[inline]
pub(crate) fn check() -> Result<()> {
    expect(0)
}

/// Like [`check`], for work that is about to allocate this much with no further check.
#[inline]
pub(crate) fn expect(bytes: usize) -> Result<()> {
    let is_due = COUNTERS.with(|it| it.total.get().saturating_add(bytes as u64) > it.approved_until.get());
    if is_due { ask_for_approval(bytes as u64) } else { Ok(()) }
}

#[cold]
fn ask_for_approval(bytes: u64) -> Result<()> {
    METER.with_borrow_mut(|meter| {
        let Some(Meter { approve, refusal }) = meter else { return Ok(()) };
        let now = used();
        let live = now.live.saturating_add(bytes);
        if refusal.is_none() {
            *refusal =
                approve(HeapUse { live, peak: now.peak.max(live), total: now.total.saturating_add(bytes) })
                    .err();
        }
        let next = if refusal.is_some() { 0 } else { now.total + APPROVAL_STEP_BYTES };
        COUNTERS.with(|counters| counters.approved_until.set(next));
        refusal.clone().map_or(Ok(()), Err)
    })
}

/// Returns the heap's free pages to the system. glibc keeps them for the thread that freed them, and there they would count
/// against the cgroup's limit while other work takes new ones.
pub(crate) fn trim() {
    LARGE_BYTES_PEAK.store(LARGE_BYTES.load(Relaxed), Relaxed);
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions, and any thread may call it.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Keeps `malloc` from holding on to much freed memory, for a server that must stay within a limit. An operator's own setting stays.
///
/// - A block that is larger than a stock gRPC message goes back to the system as soon as it is freed. By default blocks of up
///   to 32 MiB are kept, and with requests of many sizes a quarter of a coordinator's memory is then gaps.
/// - The free end of a thread's arena goes back as it arises, since [`trim`] cannot reach it. By default it may be 64 MiB long.
///   Small blocks must be merged as they are freed, or they would join that end only in a trim, and then stay.
#[cfg(feature = "cli")]
pub(crate) fn return_memory_promptly() {
    if std::env::var_os("MALLOC_MMAP_THRESHOLD_").is_some() {
        return;
    }
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in
        [(libc::M_MMAP_THRESHOLD, 9 << 19), (libc::M_TRIM_THRESHOLD, 9 << 20), (libc::M_MXFAST, 0)]
    {
        // SAFETY: it only changes settings of `malloc`, under its lock.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// About how much has been freed since the last [`trim`], and not used again.
fn unreturned_bytes() -> isize {
    LARGE_BYTES_PEAK.load(Relaxed) - LARGE_BYTES.load(Relaxed)
}

/// Calls [`trim`] if much has been freed since the last time.
pub(crate) fn trim_if_shrunk() {
    if unreturned_bytes() >= SHRINKAGE_BYTES_MIN {
        trim();
    }
}

/// Sets how much freed memory [`trim_if_over_limit`] lets the heap keep, and applies that.
#[cfg(feature = "cluster")]
pub(crate) fn limit_unreturned_bytes(bytes: u64) {
    UNRETURNED_BYTES_MAX.store(bytes.max(UNRETURNED_BYTES_MIN).try_into().unwrap_or(isize::MAX), Relaxed);
    trim_if_over_limit();
}

/// Call this before taking much new memory, which may not be able to reuse what the heap has free.
pub(crate) fn trim_if_over_limit() {
    if unreturned_bytes() > UNRETURNED_BYTES_MAX.load(Relaxed) {
        trim();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::error;

    fn up_to(limit: u64) -> impl FnMut(HeapUse) -> Result<()> {
        move |heap| if heap.peak <= limit { Ok(()) } else { Err(error!(ResourceExhausted, "too much")) }
    }

    #[test]
    fn work_stops_soon_after_its_limit_whatever_it_makes_of_the_refusal() {
        let outcome = metered(up_to(1 << 20), || {
            let mut blocks = Vec::new();
            while check().is_ok() {
                blocks.push(vec![0u8; 1000]);
            }
            Ok(())
        });
        assert_eq!(outcome.unwrap_err().to_string(), "too much");
        assert!(used().live < 1000 && (1 << 20..5 << 18).contains(&used().peak), "{:?}", used());
        expect(usize::MAX).unwrap();
    }

    #[test]
    fn freed_memory_counts_only_as_effort_and_expected_memory_before_it_is_taken() {
        let churn = || (0..100).try_for_each(|_| expect(std::hint::black_box(vec![0u8; 100_000]).len()));
        metered(up_to(1 << 20), churn).unwrap();
        assert!(used().total >= 10_000_000);
        assert!(metered(up_to(1 << 20), || expect(2 << 20)).is_err());
    }
}
