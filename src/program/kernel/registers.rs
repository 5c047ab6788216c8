//! The small buffers that a thread reuses from one step to the next.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use crate::collective::reduce::stream::CacheLine;

/// Aligned memory for a block of any element type. It grows on demand.
#[derive(Default)]
pub(crate) struct Register {
    lines: Vec<CacheLine>,
    /// The bytes that it holds now.
    len: usize,
}

impl Register {
    const fn new() -> Self {
        Self { lines: Vec::new(), len: 0 }
    }

    /// The bytes that were last asked for with [`resized`](Self::resized).
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        &cast_slice(&self.lines)[..self.len]
    }

    /// Room for `len` values, which may hold anything.
    #[inline]
    pub(crate) fn resized<T: Pod>(&mut self, len: usize) -> &mut [T] {
        self.len = len * size_of::<T>();
        if self.len > size_of_val(&*self.lines) {
            self.grow();
        }
        &mut cast_slice_mut(&mut self.lines)[..len]
    }

    #[cold]
    fn grow(&mut self) {
        self.lines = vec![CacheLine::zeroed(); self.len.div_ceil(size_of::<CacheLine>())];
    }
}

/// A pool of registers.
#[derive(Default)]
pub(crate) struct Registers(Vec<Register>);

impl Registers {
    /// The first `count` registers, which are created if need be.
    #[inline]
    pub(super) fn first(&mut self, count: usize) -> &mut [Register] {
        if count > self.0.len() {
            self.0.resize_with(count, Register::default);
        }
        &mut self.0[..count]
    }
}

/// All the registers of one thread.
#[derive(Default)]
pub(crate) struct Workspace {
    /// For a fusion's inputs.
    pub(super) loads: Registers,
    /// For the values between its ops.
    pub(crate) terms: Registers,
    /// For its results.
    pub(super) stores: Registers,
    /// For the parts of a product's left and right matrix.
    pub(super) panels: [Register; 2],
}

impl Workspace {
    pub(super) const fn new() -> Self {
        Self {
            loads: Registers(Vec::new()),
            terms: Registers(Vec::new()),
            stores: Registers(Vec::new()),
            panels: [Register::new(), Register::new()],
        }
    }
}
