//! [`NativeLoop`]: a loop's machine code, and how it is called.

#![allow(unsafe_code, reason = "it calls generated code, which calls back")]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use cranelift_codegen::Context;
use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_codegen::settings::{self, Configurable};
use memmap2::{Mmap, MmapMut};
use smallvec::SmallVec;

use super::control::translate_loop;
use super::values::{KERNEL_AREA_BYTES, KernelCall, Referents, StateUse};
use crate::collective::engine::Signal;
use crate::error::Result;
use crate::program::compile::body::Body;
use crate::tensor::Tensor;

/// The most loops of a process that have machine code, since that takes memory which no ledger counts.
const LOOPS_MAX: usize = 512;
static LOOP_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The compiler for this CPU, if Cranelift has one.
static TARGET: LazyLock<Option<OwnedTargetIsa>> = LazyLock::new(|| {
    let mut flags = settings::builder();
    let verifies = if cfg!(debug_assertions) { "true" } else { "false" };
    for (name, value) in [
        ("opt_level", "speed"),
        ("enable_verifier", verifies),
        ("enable_probestack", "true"),
        ("probestack_strategy", "inline"),
    ] {
        flags.set(name, value).ok()?;
    }
    cranelift_native::builder().ok()?.finish(settings::Flags::new(flags)).ok()
});

/// Takes the address of each array of the state, and the flag that stops it.
type Entry = unsafe extern "C" fn(*const *mut u8, *const AtomicBool);

/// Runs a loop from any state to its end.
pub(crate) struct NativeLoop {
    code: Mmap,
    state: Vec<StateUse>,
    /// What the code holds the addresses of.
    _referents: Referents,
}

impl NativeLoop {
    /// Returns `None` if the loop does not suit, or if the host allows no new code.
    pub(super) fn compile(condition: &Body, body: &Body) -> Option<Self> {
        let target = Arc::clone(TARGET.as_ref().filter(|_| LOOP_COUNT.load(Relaxed) < LOOPS_MAX)?);
        let (function, state, referents) =
            translate_loop(&*target, condition, body, call_kernel as *const () as usize)?;
        let mut context = Context::for_function(function);
        let compiled = context.compile(&*target, &mut Default::default());
        let compiled = compiled
            .inspect_err(|error| tracing::debug!("a loop cannot be compiled: {}", error.inner))
            .ok()?;
        // A relocation stands for a call to the C library, in place of an instruction that this CPU lacks.
        if !compiled.buffer.relocs().is_empty() {
            return None;
        }
        let mut pages = MmapMut::map_anon(compiled.code_buffer().len()).ok()?;
        pages.copy_from_slice(compiled.code_buffer());
        let code = pages.make_exec().ok()?;
        LOOP_COUNT.fetch_add(1, Relaxed);
        Some(Self { code, state, _referents: referents })
    }

    /// Changes the state to the loop's last.
    pub(crate) fn run(&self, state: &mut [Option<Tensor>], signal: &Signal) -> Result<()> {
        assert_eq!(state.len(), self.state.len(), "the state is the loop's");
        let mut addresses = SmallVec::<[*mut u8; 32]>::new();
        for (tensor, &StateUse { bytes, is_written }) in state.iter_mut().zip(&self.state) {
            let tensor =
                tensor.as_mut().filter(|it| it.as_bytes().len() == bytes).expect("the state is the loop's");
            addresses.push(if is_written {
                tensor.make_mut()?.as_mut_ptr()
            } else {
                tensor.as_bytes().as_ptr().cast_mut()
            });
        }
        // SAFETY: the code has this signature. It stays within the sizes that were just checked, and clamps every offset
        // that is data. It writes only to the arrays that are borrowed exclusively here.
        unsafe {
            std::mem::transmute::<*const u8, Entry>(self.code.as_ptr())(
                addresses.as_ptr(),
                signal.abort_flag(),
            )
        };
        signal.check()
    }
}

impl Drop for NativeLoop {
    fn drop(&mut self) {
        LOOP_COUNT.fetch_sub(1, Relaxed);
    }
}

/// The generated code calls this for an op that has no instruction. `areas` has the three operands and the result.
extern "C" fn call_kernel(call: &KernelCall, areas: &mut [[u8; KERNEL_AREA_BYTES]; 4]) {
    let [first, second, third, result] = areas;
    let [a, b, c, result_bytes] = call.bytes;
    (call.kernel)([&first[..a], &second[..b], &third[..c]], &mut result[..result_bytes]);
}
