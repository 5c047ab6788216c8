//! A queue of messages in shared memory, with one writer and one reader.
//!
//! A link's memory holds a ring for each direction, and then the blocks. A ring has some control words, [`SLOT_COUNT`]
//! slots of one cache line each, and a data area.
//!
//! Each message takes a slot, which the reader polls. Its payload goes into the slot if it is tiny, else into a free
//! block, and else into a *run* of the data area. Both ends work out where that run lies from the sizes so far.
//!
//! The writer owns a slot and its run until it stores the message's number in the slot. The reader owns them from then
//! until it counts the message as consumed. A block stays with the reader.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use super::blocks::{BLOCK_BYTES, BLOCK_COUNT, BLOCKS_PER_END, BlockNumber, FreeBlocks};
use super::loan::Loan;
use crate::collective::reduce;
use crate::collective::reduce::stream;
use crate::collective::transport::frame::{Header, LinkError, SEGMENT_BYTES_MAX};
use crate::system::cpu;
use crate::system::shared_memory::SharedMemory;

/// The size of a cache line.
const LINE: usize = 64;
const PAGE: usize = 4096;
// The offsets of a ring's control words: the count of messages that the reader has consumed, and four flags. Words that
// different cores write lie two lines apart, because CPUs fetch lines in pairs.
const CONSUMED: usize = 0;
const READER_SLEEPS: usize = 2 * LINE;
const WRITER_SLEEPS: usize = 4 * LINE;
const CLOSED: usize = 6 * LINE;
const LOANS_REVOKED: usize = CLOSED + 8;
const SLOTS: usize = 8 * LINE;
pub(crate) const SLOT_COUNT: usize = 32;
/// The offset of a ring's data area, which starts half-way through a page. Large allocations start just after a page
/// does, and a copy is slower when its target is a few bytes past its source within their pages.
const DATA: usize = PAGE + PAGE / 2;
const DATA_BYTES: usize = SEGMENT_BYTES_MAX;
const RING_BYTES: usize = (DATA + DATA_BYTES).next_multiple_of(PAGE);
/// The offset of the first block in a link's memory.
const BLOCKS: usize = RING_BYTES + DATA + DATA_BYTES;
const LINK_BYTES: usize = BLOCKS + BLOCK_COUNT * BLOCK_BYTES;
// A slot holds the message's number, its header, a mark that says where the payload is, and a tiny payload or a loan's
// offset. The mark's low byte is the number of the block or of the lent region.
const SLOT_HEADER: usize = 8;
const SLOT_MARK: usize = 40;
const IS_LENT: u64 = 1 << 8;
const IS_NEW: u64 = 1 << 9;
const IS_IN_BLOCK: u64 = 1 << 10;
const SLOT_PAYLOAD: usize = 48;
const TINY_BYTES_MAX: usize = LINE - SLOT_PAYLOAD;
/// Where cores may share no cache, longer runs are written past it, which spares fetching their lines back from
/// the reader's core.
const CACHED_BYTES_MAX: usize = 4096;

/// One end of a link: the ring that it writes, the ring that it reads, and the blocks that it holds.
pub(crate) struct LinkEnd {
    pub writer: RingWriter,
    pub reader: RingReader,
    pub free_blocks: FreeBlocks,
}

/// The outcome of an attempt to write a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteOutcome {
    /// Nothing was written.
    NoRoom,
    Written,
    /// The reader is asleep, and the caller must wake it.
    WrittenToSleeper,
}

/// Both ends of a link within one process.
pub(crate) fn local_pair() -> io::Result<[LinkEnd; 2]> {
    let memory = Arc::new(SharedMemory::anonymous(LINK_BYTES)?);
    Ok([link_end(Arc::clone(&memory), 0), link_end(memory, 1)])
}

/// One end of a new link, and the descriptor from which another process can [`open`] the other end.
pub(crate) fn create() -> io::Result<(LinkEnd, OwnedFd)> {
    let (memory, file) = SharedMemory::create(LINK_BYTES)?;
    Ok((link_end(Arc::new(memory), 0), file))
}

pub(crate) fn open(file: OwnedFd) -> io::Result<LinkEnd> {
    Ok(link_end(Arc::new(SharedMemory::open(&file, LINK_BYTES)?), 1))
}

/// End 0 writes the first ring and reads the second, and end 1 the other way round.
fn link_end(memory: Arc<SharedMemory>, side: usize) -> LinkEnd {
    let ring = |side| Ring { memory: Arc::clone(&memory), base: side * RING_BYTES, count: 0, position: 0 };
    LinkEnd {
        writer: RingWriter { ring: ring(side), consumed: 0, starts: [0; SLOT_COUNT], lent_until: 0 },
        reader: RingReader { ring: ring(1 - side), staged: None },
        free_blocks: FreeBlocks::new(side),
    }
}

#[inline]
fn offset_of(block: BlockNumber) -> usize {
    BLOCKS + usize::from(block.number()) * BLOCK_BYTES
}

/// The writer's or the reader's view of one ring.
struct Ring {
    memory: Arc<SharedMemory>,
    /// The ring's offset in the link's memory.
    base: usize,
    /// How many messages this end has written, or has consumed.
    count: u64,
    /// How many bytes of the data area those have used. It only grows, and is wrapped where it is used.
    position: u64,
}

impl Ring {
    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        self.memory.word(self.base + offset)
    }

    /// The offset in the ring of the next message's slot.
    #[inline]
    fn slot(&self) -> usize {
        SLOTS + self.count as usize % SLOT_COUNT * LINE
    }

    /// Where the next payload of `len` bytes goes: its offset in the link's memory, and the positions that its run
    /// takes. A run that would pass the end of the data area starts at the beginning instead.
    #[inline]
    fn place(&self, len: usize) -> (usize, Range<u64>) {
        if len <= TINY_BYTES_MAX {
            return (self.base + self.slot() + SLOT_PAYLOAD, self.position..self.position);
        }
        assert!(len <= DATA_BYTES, "schedules keep to the largest segment");
        let fits = self.position as usize % DATA_BYTES + len <= DATA_BYTES;
        let start = if fits { self.position } else { self.position.next_multiple_of(DATA_BYTES as u64) };
        (self.base + DATA + start as usize % DATA_BYTES, start..start + len.next_multiple_of(LINE) as u64)
    }

    /// Clears the other end's sleeping flag, and returns whether it was set.
    ///
    /// The fence pairs with the one in [`Self::set_sleeping`]. Either the other end sees what this end has just stored,
    /// or this end sees the flag, so no wake-up is lost.
    #[inline]
    fn take_sleeper(&self, flag: usize) -> bool {
        fence(SeqCst);
        self.word(flag).load(Relaxed) != 0 && self.word(flag).swap(0, Relaxed) != 0
    }

    fn set_sleeping(&self, flag: usize, sleeping: bool) {
        self.word(flag).store(sleeping.into(), Relaxed);
        fence(SeqCst);
    }
}

/// The end of a ring that sends.
pub(crate) struct RingWriter {
    ring: Ring,
    /// The reader's count when it was last loaded. A load costs a cache miss, so it waits until the ring seems full.
    consumed: u64,
    /// For each slot, the position at which its message's run starts.
    starts: [u64; SLOT_COUNT],
    /// The count that the reader must reach for all loans to be returned, or 0 if none is out.
    lent_until: u64,
}

impl RingWriter {
    #[inline]
    fn unread(&self) -> u64 {
        self.ring.count.wrapping_sub(self.consumed)
    }

    /// Whether a slot is free, and the data area up to the position `end`, going by the count that was last loaded.
    #[inline]
    fn has_room(&self, end: u64) -> bool {
        match self.unread() {
            0 => true,
            unread if unread >= SLOT_COUNT as u64 => false,
            _ => end - self.starts[self.consumed as usize % SLOT_COUNT] <= DATA_BYTES as u64,
        }
    }

    /// Like [`Self::has_room`], but loads the reader's count again before it says no.
    #[inline]
    fn find_room(&mut self, end: u64) -> bool {
        if self.has_room(end) {
            return true;
        }
        self.consumed = self.ring.word(CONSUMED).load(Acquire);
        self.has_room(end)
    }

    /// Copies a message into a free block, or else into the ring.
    #[inline]
    pub(crate) fn try_write(
        &mut self,
        header: &Header,
        payload: &[u8],
        free_blocks: &mut FreeBlocks,
    ) -> WriteOutcome {
        if (TINY_BYTES_MAX + 1..=BLOCK_BYTES).contains(&payload.len())
            && self.has_free_slot()
            && let Some(block) = free_blocks.take()
        {
            let start = offset_of(block);
            // SAFETY: the block was among this end's free blocks, so the other end has finished with it.
            reduce::copy(payload, unsafe { self.ring.memory.slice_mut(start..start + payload.len()) });
            return self.try_publish(header, IS_IN_BLOCK | u64::from(block.number()), &[]);
        }
        // In an exchange a block will soon come back, which is better than running further ahead.
        if payload.len() == BLOCK_BYTES && self.unread() >= BLOCKS_PER_END as u64 {
            self.consumed = self.ring.word(CONSUMED).load(Acquire);
            if self.unread() >= BLOCKS_PER_END as u64 {
                return WriteOutcome::NoRoom;
            }
        }
        self.try_publish(header, 0, payload)
    }

    #[inline]
    pub(crate) fn has_free_slot(&mut self) -> bool {
        self.find_room(self.ring.position)
    }

    /// Starts to fetch the next slot's cache line from the reader's core, which the next write would have to wait for.
    #[inline]
    pub(crate) fn prefetch_slot(&self) {
        cpu::prefetch_for_write(self.ring.word(self.ring.slot()));
    }

    /// Writes a message whose payload is a loan.
    #[inline]
    pub(crate) fn try_lend(&mut self, header: &Header, loan: Loan) -> WriteOutcome {
        let mark = IS_LENT | if loan.is_new { IS_NEW } else { 0 } | u64::from(loan.number);
        let outcome = self.try_publish(header, mark, &loan.offset.to_ne_bytes());
        if outcome != WriteOutcome::NoRoom {
            self.lent_until = self.ring.count;
        }
        outcome
    }

    /// Fills the next slot and its run, and hands both to the reader.
    #[inline]
    fn try_publish(&mut self, header: &Header, mark: u64, payload: &[u8]) -> WriteOutcome {
        let (offset, run) = self.ring.place(payload.len());
        if !self.find_room(run.end) {
            return WriteOutcome::NoRoom;
        }
        let ring = &mut self.ring;
        // SAFETY: there is room, so the reader has finished with this slot and run; and this is the only writer.
        unsafe {
            let target = ring.memory.slice_mut(offset..offset + payload.len());
            if payload.len() > CACHED_BYTES_MAX && !cpu::cores_share_a_cache() {
                stream::copy(payload, target);
            } else {
                reduce::copy(payload, target);
            }
            let start = ring.base + ring.slot() + SLOT_HEADER;
            ring.memory
                .slice_mut(start..start + size_of::<Header>())
                .copy_from_slice(bytemuck::bytes_of(header));
        }
        ring.word(ring.slot() + SLOT_MARK).store(mark, Relaxed);
        ring.word(ring.slot()).store(ring.count + 1, Release);
        self.starts[ring.count as usize % SLOT_COUNT] = run.start;
        ring.count += 1;
        ring.position = run.end;
        if ring.take_sleeper(READER_SLEEPS) { WriteOutcome::WrittenToSleeper } else { WriteOutcome::Written }
    }

    /// Whether a loan was still unread at the last [`Self::note_returned_loans`].
    #[inline]
    pub(crate) fn has_loans_out(&self) -> bool {
        self.lent_until != 0
    }

    pub(crate) fn are_loans_returned(&self) -> bool {
        self.ring.word(CONSUMED).load(Acquire) >= self.lent_until
    }

    pub(crate) fn note_returned_loans(&mut self) {
        if self.are_loans_returned() {
            self.lent_until = 0;
        }
    }

    /// Warns the reader that what was lent may change from now on.
    pub(crate) fn revoke_loans(&self) {
        self.ring.word(LOANS_REVOKED).store(1, Relaxed);
        fence(SeqCst);
    }

    pub(crate) fn set_sleeping(&self, sleeping: bool) {
        self.ring.set_sleeping(WRITER_SLEEPS, sleeping);
    }

    /// Whether the reader has made room since a write last failed.
    pub(crate) fn may_have_room(&self) -> bool {
        self.ring.word(CONSUMED).load(Relaxed) != self.consumed
    }

    pub(crate) fn close(&self) {
        self.ring.word(CLOSED).store(1, SeqCst);
    }
}

/// The end of a ring that receives.
pub(crate) struct RingReader {
    ring: Ring,
    /// The message that is next, once it has come.
    staged: Option<StagedMessage>,
}

/// A message whose header has been checked, and whose payload may be read.
struct StagedMessage {
    /// Where the payload is in the link's memory.
    payload: Range<usize>,
    block: Option<BlockNumber>,
    /// The ring's position after the message.
    end: u64,
}

impl RingReader {
    #[inline]
    pub(crate) fn has_message(&self) -> bool {
        self.ring.word(self.ring.slot()).load(Acquire) == self.ring.count + 1
    }

    #[inline]
    pub(crate) fn is_staged(&self) -> bool {
        self.staged.is_some()
    }

    /// The header of the next message, which must have arrived.
    #[inline]
    pub(crate) fn header(&self) -> Header {
        let start = self.ring.base + self.ring.slot() + SLOT_HEADER;
        // SAFETY: the slot is published and not yet consumed, so the writer leaves it alone.
        bytemuck::pod_read_unaligned(unsafe { self.ring.memory.read(start..start + size_of::<Header>()) })
    }

    /// Stages the next message, which must have arrived. Returns the loan that stands for its payload, if any.
    #[inline]
    pub(crate) fn stage(
        &mut self,
        expected: &Header,
        free_blocks: &FreeBlocks,
    ) -> Result<Option<Loan>, LinkError> {
        let (ring, slot) = (&self.ring, self.ring.slot());
        expected.expect(self.header())?;
        let mark = ring.word(slot + SLOT_MARK).load(Relaxed);
        let loan = (mark & IS_LENT != 0).then(|| {
            let offset = ring.word(slot + SLOT_PAYLOAD).load(Relaxed);
            Loan { number: mark as u8, is_new: mark & IS_NEW != 0, offset }
        });
        let len = if loan.is_some() { 0 } else { expected.payload_len() };
        let block = (mark & IS_IN_BLOCK != 0).then(|| free_blocks.check(mark as u8, len)).transpose()?;
        let (offset, run) = ring.place(if block.is_some() { 0 } else { len });
        let offset = block.map_or(offset, offset_of);
        self.staged = Some(StagedMessage { payload: offset..offset + len, block, end: run.end });
        Ok(loan)
    }

    /// Whether the writer has revoked its loans. If not, all that was read of a loan so far is what was sent.
    pub(crate) fn are_loans_revoked(&self) -> bool {
        fence(Acquire);
        self.ring.word(LOANS_REVOKED).load(Relaxed) != 0
    }

    #[inline]
    pub(crate) fn staged(&self) -> &[u8] {
        let payload = self.staged.as_ref().expect("a message is staged").payload.clone();
        // SAFETY: both ends leave the payload alone until `consume`, which cannot be called while this is borrowed.
        unsafe { self.ring.memory.read(payload) }
    }

    /// Gives the staged message's room back to the writer. Returns whether the writer must be woken.
    #[inline]
    pub(crate) fn consume(&mut self, free_blocks: &mut FreeBlocks) -> bool {
        let StagedMessage { block, end, .. } = self.staged.take().expect("a message is staged");
        if let Some(block) = block {
            free_blocks.put(block);
        }
        self.ring.count += 1;
        self.ring.position = end;
        self.ring.word(CONSUMED).store(self.ring.count, Release);
        self.ring.take_sleeper(WRITER_SLEEPS)
    }

    pub(crate) fn set_sleeping(&self, sleeping: bool) {
        self.ring.set_sleeping(READER_SLEEPS, sleeping);
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.ring.word(CLOSED).load(Acquire) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Both ends work these out for themselves, so a change needs a new link version.
    #[test]
    fn the_layout_of_a_link_s_memory_is_fixed() {
        assert_eq!([CONSUMED, READER_SLEEPS, WRITER_SLEEPS, CLOSED, LOANS_REVOKED], [0, 128, 256, 384, 392]);
        assert_eq!([SLOTS, SLOT_COUNT, SLOT_HEADER, SLOT_MARK, SLOT_PAYLOAD], [512, 32, 8, 40, 48]);
        assert_eq!([IS_LENT, IS_NEW, IS_IN_BLOCK], [0x100, 0x200, 0x400]);
        assert_eq!([DATA, DATA_BYTES, RING_BYTES], [6144, 262_144, 270_336]);
        assert_eq!([BLOCKS, BLOCK_BYTES, LINK_BYTES], [538_624, 65_536, 931_840]);
    }

    #[test]
    fn messages_of_any_size_come_out_whole_and_an_empty_ring_takes_any() {
        let mut ends = local_pair().unwrap();
        let mut random = fastrand::Rng::with_seed(3);
        let mut noise = vec![0; SEGMENT_BYTES_MAX + 256];
        random.fill(&mut noise);
        let mut unread = [(); 2].map(|()| std::collections::VecDeque::new());
        let mut side = 0;
        for sequence in 0..20_000 {
            // Runs in one direction use up that end's blocks.
            side ^= usize::from(random.u8(..8) == 0);
            let limit =
                random.choice([0, 16, 17, 200, BLOCK_BYTES, BLOCK_BYTES + 8000, SEGMENT_BYTES_MAX]).unwrap();
            let len = if random.bool() { limit } else { random.usize(limit / 2..=limit) };
            let payload = &noise[random.usize(..256)..][..len];
            let header = Header { sequence, fingerprint: 1, span_bytes: 0, payload_bytes: len as u64 };
            let [near, far] = ends.get_disjoint_mut([side, 1 - side]).unwrap();
            let LinkEnd { reader, free_blocks: far_blocks, .. } = far;
            while near.writer.try_write(&header, payload, &mut near.free_blocks) == WriteOutcome::NoRoom {
                let (header, payload): (Header, &[u8]) =
                    unread[side].pop_front().expect("an empty ring has room");
                assert!(reader.has_message());
                assert_eq!(reader.stage(&header, far_blocks).unwrap(), None);
                assert!(reader.staged() == payload);
                reader.consume(far_blocks);
            }
            unread[side].push_back((header, payload));
        }
    }
}
