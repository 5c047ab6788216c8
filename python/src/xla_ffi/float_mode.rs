//! A thread's floating-point settings.
//!
//! XLA's threads flush subnormal numbers to zero, and a new thread inherits that. crossrep's reductions keep subnormals,
//! so they must run with the standard settings to give the same bits as everywhere else.

#![allow(unsafe_code, reason = "it reads and writes the processor's control register")]

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

/// The contents of the control register: MXCSR on x86-64, and FPCR on ARM. Other processors are left as they are.
#[derive(Clone, Copy)]
pub(super) struct FloatMode(u64);

impl FloatMode {
    /// IEEE arithmetic, which rounds to nearest and never traps.
    pub(super) const STANDARD: Self = Self(if cfg!(target_arch = "x86_64") { 0x1f80 } else { 0 });

    /// Runs `work` with these settings, and then puts back those that the thread had.
    pub(super) fn apply<T>(self, work: impl FnOnce() -> T) -> T {
        let _restore = Restore(Self::current());
        self.set();
        work()
    }
}

#[cfg(target_arch = "x86_64")]
impl FloatMode {
    pub(super) fn current() -> Self {
        let mut bits = 0u32;
        // SAFETY: the instruction only writes these four bytes.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack)) };
        Self(bits.into())
    }

    fn set(self) {
        // SAFETY: the value is the standard one or was read from the register, so it sets no reserved bit.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &(self.0 as u32), options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
impl FloatMode {
    pub(super) fn current() -> Self {
        let bits: u64;
        // SAFETY: the instruction only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack)) };
        Self(bits)
    }

    fn set(self) {
        // SAFETY: the value is the standard one or was read from the register, so it sets no reserved bit.
        unsafe { asm!("msr fpcr, {}", in(reg) self.0, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
impl FloatMode {
    pub(super) fn current() -> Self {
        Self::STANDARD
    }

    fn set(self) {}
}

/// Sets a mode when it is dropped, so that a panic restores it too.
struct Restore(FloatMode);

impl Drop for Restore {
    fn drop(&mut self) {
        self.0.set();
    }
}
