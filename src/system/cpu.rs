//! What kind of processor this is, and a hint for its caches.

use std::sync::LazyLock;

/// Whether all cores of a socket share the last-level cache. Intel's do, while AMD's share it in clusters. This goes by
/// the vendor, because a virtual machine reports one cache wherever its cores really run.
pub(crate) fn cores_share_a_cache() -> bool {
    static IS_INTEL: LazyLock<bool> = LazyLock::new(is_intel);
    *IS_INTEL
}

#[cfg(target_arch = "x86_64")]
fn is_intel() -> bool {
    let maker = std::arch::x86_64::__cpuid(0);
    [maker.ebx, maker.edx, maker.ecx].map(u32::to_le_bytes).as_flattened() == b"GenuineIntel"
}

#[cfg(not(target_arch = "x86_64"))]
fn is_intel() -> bool {
    false
}

/// Starts to take a value's cache line from the other cores, so that a later write need not wait for it.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
#[inline]
pub(crate) fn prefetch_for_write<T>(value: &T) {
    // SAFETY: the instruction changes no memory and never faults. Processors that lack it pass over it.
    unsafe { std::arch::asm!("prefetchw [{}]", in(reg) value, options(nostack, preserves_flags, readonly)) }
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn prefetch_for_write<T>(_: &T) {}
