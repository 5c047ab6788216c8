//! Owned bytes, aligned for every element type.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use bytesize::ByteSize;
use memmap2::{Advice, MmapMut};

use crate::error::{Result, error};

/// From this size on, storage is a mapping of its own: untouched pages cost nothing, huge pages make faults
/// rare, and dropping it hands the memory straight back to the system.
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
