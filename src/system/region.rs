//! Memory that this process owns, and that its neighbours on the host can map and read.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::RwLock;
use rustix::fs::{FallocateFlags, fallocate};

use super::shared_memory::SharedMemory;

/// By address. Calls take plain slices, so this is how they learn that a slice can be lent.
static REGIONS: RwLock<BTreeMap<usize, Arc<Region>>> = RwLock::new(BTreeMap::new());
/// Spares the lock in a process that has none.
static REGION_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Where an [`OwnedRegion`] lies, and how to share it.
#[derive(Debug)]
pub(crate) struct Region {
    /// Never used again in this process, unlike the address.
    pub id: u64,
    address: usize,
    len: usize,
    file: OwnedFd,
}

impl Region {
    /// The region that holds all of `bytes`.
    #[inline]
    pub(crate) fn holding(bytes: &[u8]) -> Option<Arc<Self>> {
        if REGION_COUNT.load(Relaxed) == 0 {
            return None;
        }
        let regions = REGIONS.read();
        let (_, region) = regions.range(..=bytes.as_ptr().addr()).next_back()?;
        region.offset_of(bytes).map(|_| Arc::clone(region))
    }

    #[inline]
    pub(crate) fn offset_of(&self, bytes: &[u8]) -> Option<usize> {
        bytes.as_ptr().addr().checked_sub(self.address).filter(|offset| offset + bytes.len() <= self.len)
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Zeroed, page-aligned bytes.
#[derive(Debug)]
pub(crate) struct OwnedRegion {
    memory: SharedMemory,
    region: Arc<Region>,
    creator: u32,
}

impl OwnedRegion {
    pub(crate) fn new(len: usize) -> io::Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (memory, file) = SharedMemory::create(len.max(1))?;
        let address = memory.pointer(&(0..len)).addr();
        let region = Arc::new(Region { id: NEXT_ID.fetch_add(1, Relaxed), address, len, file });
        REGIONS.write().insert(address, Arc::clone(&region));
        REGION_COUNT.fetch_add(1, Relaxed);
        Ok(Self { memory, region, creator: std::process::id() })
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: this process writes only through `bytes_mut`, which cannot be called while this is borrowed.
        unsafe { self.memory.read(0..self.region.len) }
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is inside the mapping, which only `self` gives access to. Peers map it to read.
        unsafe { std::slice::from_raw_parts_mut(self.memory.pointer(&(0..self.region.len)), self.region.len) }
    }
}

impl Drop for OwnedRegion {
    fn drop(&mut self) {
        REGIONS.write().remove(&self.region.address);
        REGION_COUNT.fetch_sub(1, Relaxed);
        // Peers keep their mappings, which would keep the pages. A forked child must leave its parent's alone.
        if self.creator == std::process::id() {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.region.file, hole, 0, self.region.len as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_is_found_by_its_bytes_and_frees_its_pages_while_a_peer_maps_it() {
        let mut owned = OwnedRegion::new(1 << 20).unwrap();
        owned.bytes_mut().fill(1);
        let region = Region::holding(&owned.bytes()[5..]).unwrap();
        assert_eq!(region.offset_of(&owned.bytes()[5..9]), Some(5));
        assert!(Region::holding(&[0; 4]).is_none());

        let _peer = SharedMemory::open_to_read(&region.file).unwrap();
        let blocks = || rustix::fs::fstat(region.file()).unwrap().st_blocks;
        assert!(blocks() >= 2048);
        drop(owned);
        assert_eq!(blocks(), 0);
    }
}
