//! Memory that two ends of a link both map, and the passing of its descriptor.

#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

/// A zeroed mapping that someone else may write to at any time.
///
/// It holds only plain bytes, and every access is checked against its bounds. So a peer that breaks the
/// protocol can garble data, but cannot reach any other memory.
#[derive(Debug)]
pub(crate) struct SharedMemory(MmapRaw);

impl SharedMemory {
    /// Memory for two threads of this process.
    pub(crate) fn anonymous(bytes: usize) -> io::Result<Self> {
        Ok(Self(MmapOptions::new().len(bytes).map_anon()?.into()))
    }

    /// Memory for two processes, with the descriptor to pass to the other. It is sealed, so that neither can make the
    /// other fault by shrinking it.
    pub(crate) fn create(bytes: usize) -> io::Result<(Self, OwnedFd)> {
        let file = memfd_create("crossrep", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, bytes as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::open(&file, bytes)?, file))
    }

    /// Maps what a peer made with [`Self::create`].
    pub(crate) fn open(file: &OwnedFd, bytes: usize) -> io::Result<Self> {
        if !fcntl_get_seals(file)?.contains(SealFlags::SHRINK) || fstat(file)?.st_size as u64 != bytes as u64
        {
            return Err(io::Error::other("the peer's shared memory is not sealed at the expected size"));
        }
        Ok(Self(MmapOptions::new().len(bytes).map_raw(file)?))
    }

    /// Maps a peer's memory read-only, at whatever size it has. A write to it would fault.
    pub(crate) fn open_to_read(file: &OwnedFd) -> io::Result<Self> {
        if !fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the peer's shared memory is not sealed"));
        }
        Ok(Self(MmapOptions::new().map_raw_read_only(file)?))
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// The start of `range`. Panics if the range is not inside the mapping.
    #[inline]
    pub(super) fn pointer(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.0.len(), "access outside shared memory");
        self.0.as_mut_ptr().wrapping_add(range.start)
    }

    /// The 64-bit word at a byte offset, which both ends may use at once.
    #[inline]
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8), "misaligned word in shared memory");
        // SAFETY: the word is aligned and inside the mapping, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.pointer(&(offset..offset + 8)).cast()) }
    }

    /// The bytes in `range`.
    ///
    /// # Safety
    /// No thread of this process may write to `range` while the slice lives.
    #[inline]
    pub(crate) unsafe fn read(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the range is inside the mapping, and the caller rules out writes.
        unsafe { std::slice::from_raw_parts(self.pointer(&range), range.len()) }
    }

    /// The bytes in `range`, to write to.
    ///
    /// # Safety
    /// Nothing else in this process may use `range` while the slice lives.
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn slice_mut(&self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the range is inside the mapping, and the caller rules out other users.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(&range), range.len()) }
    }
}

/// Sends one byte, and a descriptor with it, over a Unix socket.
pub(crate) fn send_descriptor(socket: impl AsFd, byte: u8, descriptor: BorrowedFd<'_>) -> io::Result<()> {
    let descriptors = [descriptor];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[byte])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Receives at least one byte, and the descriptor that came with the last, if any.
pub(crate) fn receive_descriptor(socket: impl AsFd, bytes: &mut [u8]) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received =
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    if received.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    // The kernel drops a descriptor for which this process has no room.
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok(descriptor)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_could_shrink_or_is_short_is_refused() {
        let unsealed = memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&unsealed, 4096).unwrap();
        assert!(SharedMemory::open(&unsealed, 4096).is_err());
        let (_, sealed) = SharedMemory::create(4096).unwrap();
        assert!(SharedMemory::open(&sealed, 8192).is_err());
        assert!(ftruncate(&sealed, 0).is_err());
    }
}
