//! A cache of large allocations that were just freed. A loop allocates the same sizes again and again, and faulting in
//! new pages costs as much as a copy.
//!
//! A request that finds none of its size, or other work that [makes way](make_way), first releases as many cached bytes, unless the cache is within its allowance.
//! So the cache raises the process's peak memory by no more than that. Only a worker has one, out of the memory that
//! nothing has claimed.
//!
//! An allocation keeps its contents only within one *domain*, which on a worker is one owner. So even a kernel that failed to
//! write all of its result could not show one owner's data to another.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::storage::Allocation;
use crate::system::fork_mutex::{ForkMutex, ForkState};
use crate::system::heap;

/// How long an allocation stays in the cache.
const KEEP_TIME: Duration = Duration::from_millis(500);
/// The most allocations in the cache.
const KEPT_MAX: usize = 256;
/// More than this is no use to a loop, whose arrays then take long to compute anyway.
#[cfg(feature = "cluster")]
const ALLOWANCE_BYTES_MAX: u64 = 256 << 20;

/// What the cache may hold while other sizes are allocated.
static ALLOWANCE_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The domain in which this thread allocates.
    static DOMAIN: Cell<u64> = const { Cell::new(0) };
}

#[cfg(feature = "cluster")]
pub(crate) fn allow_spare_bytes(bytes: u64) {
    ALLOWANCE_BYTES.store(bytes.min(ALLOWANCE_BYTES_MAX) as usize, Relaxed);
}

pub(super) fn has_allowance() -> bool {
    ALLOWANCE_BYTES.load(Relaxed) > 0
}

pub(crate) fn current_domain() -> u64 {
    DOMAIN.get()
}

/// Does `work`, whose allocations on this thread belong to `domain`.
#[cfg(any(test, feature = "program"))]
pub(crate) fn in_domain<T>(domain: u64, work: impl FnOnce() -> T) -> T {
    /// Puts the earlier domain back, also after a panic.
    struct Earlier(u64);

    impl Drop for Earlier {
        fn drop(&mut self) {
            DOMAIN.set(self.0);
        }
    }

    let _earlier = Earlier(DOMAIN.replace(domain));
    work()
}

/// An allocation in the cache. It counts as no thread's memory.
struct Spare {
    allocation: Allocation,
    /// The domain whose data it holds.
    domain: u64,
    freed: Instant,
}

impl Spare {
    fn len(&self) -> usize {
        self.allocation.bytes().len()
    }

    /// Makes it this thread's memory again.
    fn adopt(self) -> Allocation {
        heap::count(self.allocation.bytes().len() as isize);
        self.allocation
    }
}

struct Spares {
    /// Oldest first.
    spares: Vec<Spare>,
    /// Whether the thread that releases old ones is running.
    has_sweeper: bool,
}

static SPARES: ForkMutex<Spares> = ForkMutex::new(Spares { spares: Vec::new(), has_sweeper: false });

impl ForkState for Spares {
    fn mutex() -> &'static ForkMutex<Self> {
        &SPARES
    }

    /// The child has no sweeper thread, so it releases them all now.
    fn after_fork_in_child(&mut self) {
        self.spares.clear();
        self.has_sweeper = false;
    }
}

/// Takes an allocation of this length from the cache, if there is one. It has zeros, or old contents of this thread's domain.
pub(super) fn take(len: usize) -> Option<Allocation> {
    let mut cache = SPARES.lock();
    if let Some(index) = cache.spares.iter().rposition(|spare| spare.len() == len) {
        let mut spare = cache.spares.remove(index);
        drop(cache);
        if spare.domain != DOMAIN.get() {
            spare.allocation.bytes_mut().fill(0);
        }
        return Some(spare.adopt());
    }
    drop(cache);
    make_way(len);
    None
}

/// Returns freed memory to the system, before the process takes `len` bytes that are new.
pub(crate) fn make_way(len: usize) {
    let mut cache = SPARES.lock();
    let excess =
        cache.spares.iter().map(Spare::len).sum::<usize>().saturating_sub(ALLOWANCE_BYTES.load(Relaxed));
    let mut released_bytes = 0;
    let mut count = 0;
    while released_bytes < excess.min(len) {
        released_bytes += cache.spares[count].len();
        count += 1;
    }
    let released: Vec<_> = cache.spares.drain(..count).map(Spare::adopt).collect();
    // Unmapping is slow, so it happens after the lock is released.
    drop(cache);
    drop(released);
    heap::trim_if_over_limit();
}

/// Puts a freed allocation into the cache. If that is full, the oldest one is released.
pub(super) fn put(allocation: Allocation, domain: u64) {
    let mut cache = SPARES.lock();
    if !cache.has_sweeper {
        cache.has_sweeper = std::thread::Builder::new().name("crossrep-sweep".into()).spawn(sweep).is_ok();
    }
    if cache.has_sweeper {
        heap::count(-(allocation.bytes().len() as isize));
        cache.spares.push(Spare { allocation, domain, freed: Instant::now() });
    }
    let oldest = (cache.spares.len() > KEPT_MAX).then(|| cache.spares.remove(0).adopt());
    drop(cache);
    drop(oldest);
}

/// The sweeper thread. It releases what has been kept long enough, and ends when the cache is empty.
fn sweep() {
    loop {
        std::thread::sleep(KEEP_TIME / 2);
        let mut cache = SPARES.lock();
        let expired: Vec<_> =
            cache.spares.extract_if(.., |spare| spare.freed.elapsed() >= KEEP_TIME).collect();
        cache.has_sweeper = !cache.spares.is_empty();
        let is_done = !cache.has_sweeper;
        drop(cache);
        drop(expired);
        if is_done {
            return;
        }
    }
}
