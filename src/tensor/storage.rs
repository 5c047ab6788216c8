//! Owned bytes, aligned for every element type.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use bytesize::ByteSize;
use memmap2::{Advice, MmapMut};

use super::spare;
use crate::error::{Culprit, Result, error};
use crate::system::heap;

/// From this size on, storage is a memory mapping of its own. Untouched pages then cost nothing, huge pages make page
/// faults rare, and dropping it returns the memory to the system within a second.
const MAPPED_BYTES_MIN: usize = 1 << 20;

/// From this size on, a worker keeps freed storage for a moment, to be used again. Other processes keep only mappings.
const RECYCLED_BYTES_MIN: usize = 32 << 10;

/// The unit of a heap allocation, which aligns it for the largest element type.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
pub(super) struct Aligned([u8; 16]);

pub(super) enum Allocation {
    Heap(Box<[Aligned]>),
    Mapped(MmapMut),
}

impl Allocation {
    /// Allocates zeros. `len` must be a multiple of the alignment.
    fn new(len: usize) -> Option<Self> {
        if len < MAPPED_BYTES_MIN {
            return bytemuck::try_zeroed_slice_box(len / size_of::<Aligned>()).ok().map(Self::Heap);
        }
        let pages = MmapMut::map_anon(len).ok()?;
        // This is only a hint, which some kernels refuse.
        let _ = pages.advise(Advice::HugePage);
        heap::count(len as isize);
        Some(Self::Mapped(pages))
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(words) => bytemuck::cast_slice(words),
            Self::Mapped(pages) => pages,
        }
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(words) => bytemuck::cast_slice_mut(words),
            Self::Mapped(pages) => pages,
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Self::Mapped(pages) = self {
            heap::count(-(pages.len() as isize));
        }
    }
}

/// The bytes of a tensor or of a scratch buffer. If there is no memory, allocating one returns an error and does not
/// abort the process.
pub(crate) struct Storage {
    memory: Allocation,
    len: usize,
    /// The domain in which it was allocated.
    domain: u64,
}

impl Storage {
    /// Allocates `len` zeros.
    pub(crate) fn new(len: usize) -> Result<Self> {
        let Some(mut storage) = Self::recycled(len) else { return Self::fresh(len) };
        storage.fill(0);
        Ok(storage)
    }

    /// Allocates `len` bytes without zeroing them. They may hold the data of another tensor of the same
    /// [domain](spare::in_domain), so the caller must write each one before it is read.
    pub(crate) fn to_overwrite(len: usize) -> Result<Self> {
        Self::recycled(len).map_or_else(|| Self::fresh(len), Ok)
    }

    /// Reuses an allocation that was just freed, with its old contents.
    fn recycled(len: usize) -> Option<Self> {
        let padded = len.checked_next_multiple_of(size_of::<Aligned>()).filter(|_| len >= RECYCLED_BYTES_MIN);
        Some(Self { memory: spare::take(padded?)?, len, domain: spare::current_domain() })
    }

    /// Allocates new memory, which is zeros.
    fn fresh(len: usize) -> Result<Self> {
        let memory = len.checked_next_multiple_of(size_of::<Aligned>()).and_then(Allocation::new);
        let refusal = || error!(ResourceExhausted, "cannot allocate {}", ByteSize(len as u64));
        let memory = memory.ok_or_else(|| refusal().caused_by(Culprit::Worker))?;
        Ok(Self { memory, len, domain: spare::current_domain() })
    }
}

impl Default for Storage {
    fn default() -> Self {
        Self { memory: Allocation::Heap(Box::default()), len: 0, domain: 0 }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if self.len >= MAPPED_BYTES_MIN || self.len >= RECYCLED_BYTES_MIN && spare::has_allowance() {
            spare::put(std::mem::replace(&mut self.memory, Allocation::Heap(Box::default())), self.domain);
        }
    }
}

impl Deref for Storage {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.memory.bytes()[..self.len]
    }
}

impl DerefMut for Storage {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory.bytes_mut()[..self.len]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_storage_is_zeros_even_when_it_is_recycled() {
        for _ in 0..5 {
            let mut storage = Storage::new(MAPPED_BYTES_MIN + 17).unwrap();
            assert!(storage.iter().all(|&byte| byte == 0));
            storage.fill(7);
        }
    }

    #[test]
    fn recycled_storage_never_shows_the_data_of_another_domain() {
        for domain in 1..20 {
            let mut storage =
                spare::in_domain(domain, || Storage::to_overwrite(MAPPED_BYTES_MIN + 33)).unwrap();
            assert!(storage.iter().all(|&byte| byte == 0));
            storage.fill(7);
        }
    }
}
