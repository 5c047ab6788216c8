//! Owned bytes, aligned for every element type.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use bytesize::ByteSize;
use memmap2::{Advice, MmapMut};

use super::spare;
use crate::error::{Result, error};

/// From this size on, storage is a mapping of its own: untouched pages cost nothing, huge pages make faults
/// rare, and dropping it hands the memory back to the system within a second.
const MAPPED_BYTES_MIN: usize = 1 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
struct Aligned([u8; 16]);

enum Memory {
    Heap(Box<[Aligned]>),
    Mapped(MmapMut),
}

pub(crate) struct Storage {
    memory: Memory,
    len: usize,
}

impl Storage {
    /// Allocates zeros, or fails without ending the process.
    pub(crate) fn new(len: usize) -> Result<Self> {
        let Some(mut storage) = Self::recycled(len) else { return Self::fresh(len) };
        storage.fill(0);
        Ok(storage)
    }

    /// The bytes may be another tensor's, so none may be shown before it is written.
    pub(crate) fn to_overwrite(len: usize) -> Result<Self> {
        Self::recycled(len).map_or_else(|| Self::fresh(len), Ok)
    }

    fn recycled(len: usize) -> Option<Self> {
        let mapping = if len < MAPPED_BYTES_MIN { None } else { spare::take(len) };
        mapping.map(|mapping| Self { memory: Memory::Mapped(mapping), len })
    }

    fn fresh(len: usize) -> Result<Self> {
        let memory = if len < MAPPED_BYTES_MIN {
            bytemuck::try_zeroed_slice_box(len.div_ceil(size_of::<Aligned>())).ok().map(Memory::Heap)
        } else {
            MmapMut::map_anon(len).ok().inspect(|map| drop(map.advise(Advice::HugePage))).map(Memory::Mapped)
        };
        let memory =
            memory.ok_or_else(|| error!(ResourceExhausted, "cannot allocate {}", ByteSize(len as u64)))?;
        Ok(Self { memory, len })
    }
}

impl Default for Storage {
    fn default() -> Self {
        Self { memory: Memory::Heap(Box::default()), len: 0 }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Memory::Mapped(mapping) = std::mem::replace(&mut self.memory, Memory::Heap(Box::default())) {
            spare::put(mapping);
        }
    }
}

impl Deref for Storage {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.memory {
            Memory::Heap(words) => &bytemuck::cast_slice(words)[..self.len],
            Memory::Mapped(map) => &map[..self.len],
        }
    }
}

impl DerefMut for Storage {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Heap(words) => &mut bytemuck::cast_slice_mut(words)[..self.len],
            Memory::Mapped(map) => &mut map[..self.len],
        }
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
}
