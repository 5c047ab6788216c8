//! The operands and the results of a custom call, as slices.

#![allow(unsafe_code, reason = "it reads and writes XLA's buffers")]

use std::ops::Range;

use crossrep::{ElementType, Result, Shape, Tensor};

use super::abi;
use crate::errors::invalid;

/// A result of at least this many bytes asks for huge pages, as NumPy's arrays do.
const HUGE_PAGES_BYTES_MIN: usize = 4 << 20;
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// An operand. Its bytes are in the order of the layout that XLA has chosen.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub(super) shape: &'a Shape,
    pub(super) bytes: &'a [u8],
}

impl Input<'_> {
    /// The elements of an array of integers, none of which may be negative. `noun` says in an error what one is.
    pub(super) fn indices(&self, noun: &str) -> Result<Vec<usize>> {
        use ElementType::{S8, S16, S32, S64, U8, U16, U32, U64};
        let element_type = self.shape.element_type();
        let is_signed = matches!(element_type, S8 | S16 | S32 | S64);
        if !is_signed && !matches!(element_type, U8 | U16 | U32 | U64) {
            return Err(invalid(format_args!("a {noun} must be an integer, not {element_type}")));
        }
        let index = |bytes: &[u8]| {
            if is_signed && bytes.last().is_some_and(|&highest| highest >= 0x80) {
                return Err(invalid(format_args!("a {noun} is negative")));
            }
            Ok(bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
        };
        self.bytes.chunks(element_type.size()).map(index).collect()
    }
}

/// A result, which the call must fill.
pub(super) struct Output<'a> {
    pub(super) shape: &'a Shape,
    pub(super) bytes: &'a mut [u8],
}

pub(super) struct Arrays<'a> {
    pub(super) inputs: Vec<Input<'a>>,
    pub(super) outputs: Vec<Output<'a>>,
}

/// The slice at an address, which may be null if the slice is empty.
///
/// # Safety
///
/// Unless `len` is 0, the conditions of [`std::slice::from_raw_parts`] must hold.
pub(super) unsafe fn slice_at<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller vouches for it.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}

/// One of XLA's buffers.
struct Place {
    shape: Shape,
    start: *mut u8,
}

impl Place {
    /// All but the last of a frame's operands or results.
    ///
    /// # Safety
    ///
    /// The list must be that of a running call.
    unsafe fn all_but_last(list: &abi::Buffers) -> Result<Vec<Self>> {
        let place = |index: usize| {
            // SAFETY: both lists have `count` entries, and a buffer has as many dimensions as it says.
            let (buffer, dimensions) = unsafe {
                if *list.kinds.add(index) != abi::BUFFER {
                    return Err(invalid("a collective takes only arrays"));
                }
                let buffer = &**list.buffers.add(index);
                (buffer, slice_at(buffer.dimensions, buffer.dimension_count as usize))
            };
            // XLA packs narrower types, so the rewritten program widens them first.
            let element_type =
                ElementType::from_number(buffer.data_type).filter(|it| it.bits() >= 8).ok_or_else(|| {
                    invalid(format_args!("a collective cannot take XLA's element type {}", buffer.data_type))
                })?;
            let shape =
                Shape::new(element_type, &Vec::from_iter(dimensions.iter().map(|&len| len as usize)))?;
            // An empty buffer may have any address, but even an empty slice must be aligned for its elements.
            let start =
                if shape.byte_count() == 0 { std::ptr::dangling_mut::<u128>().cast() } else { buffer.data };
            Ok(Self { shape, start })
        };
        (0..(list.count as usize).saturating_sub(1)).map(place).collect()
    }

    fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.shape.byte_count()
    }

    /// XLA maps a large buffer anew for each run. Faulting that in by small pages takes longer than the collective does.
    fn ask_for_huge_pages(&self) {
        let Range { start, end } = self.addresses();
        if end - start >= HUGE_PAGES_BYTES_MIN {
            let first = start.next_multiple_of(HUGE_PAGE_BYTES);
            let len = (end - first) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
            // SAFETY: the range lies within the buffer, and this hint changes no contents. Some kernels refuse it.
            unsafe { libc::madvise(self.start.with_addr(first).cast(), len, libc::MADV_HUGEPAGE) };
        }
    }

    /// # Safety
    ///
    /// XLA must still lend the buffer, and nothing may write to it while the slice lives.
    unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the caller vouches for it, and the buffer holds an array of this shape.
        unsafe { std::slice::from_raw_parts(self.start, self.shape.byte_count()) }
    }
}

/// The buffers that XLA lends to one call.
pub(super) struct XlaMemory {
    operands: Vec<Place>,
    results: Vec<Place>,
}

impl XlaMemory {
    /// Takes all operands and results but the last of each.
    ///
    /// # Safety
    ///
    /// The lists must be those of a call that runs until this is dropped. Nothing else may use its results meanwhile.
    pub(super) unsafe fn new(operands: &abi::Buffers, results: &abi::Buffers) -> Result<Self> {
        // SAFETY: the caller vouches for it.
        unsafe {
            Ok(Self { operands: Place::all_but_last(operands)?, results: Place::all_but_last(results)? })
        }
    }

    /// Runs `work` on the arrays. An operand that shares its memory with a result is copied first. XLA arranges that in
    /// a loop whose state a ragged all-to-all updates.
    pub(super) fn with_arrays(&mut self, work: impl FnOnce(&mut Arrays<'_>) -> Result<()>) -> Result<()> {
        let mut written =
            Vec::from_iter(self.results.iter().map(Place::addresses).filter(|it| !it.is_empty()));
        written.sort_unstable_by_key(|addresses| addresses.start);
        if written.windows(2).any(|pair| pair[1].start < pair[0].end) {
            return Err(invalid("two results of a collective share their memory"));
        }
        self.results.iter().for_each(Place::ask_for_huge_pages);
        let copy_if_written = |place: &Place| {
            let read = place.addresses();
            let next = written.get(written.partition_point(|it| it.end <= read.start));
            // SAFETY: XLA still lends the buffer, and no slice of a result exists yet.
            let copy = || Tensor::from_bytes(place.shape.clone(), unsafe { place.bytes() });
            next.is_some_and(|it| it.start < read.end).then(copy).transpose()
        };
        let copies = self.operands.iter().map(copy_if_written).collect::<Result<Vec<_>>>()?;

        let inputs = self.operands.iter().zip(&copies).map(|(place, copy)| Input {
            shape: &place.shape,
            // SAFETY: XLA still lends the buffer, and it overlaps no result unless it has a copy.
            bytes: copy.as_ref().map_or_else(|| unsafe { place.bytes() }, Tensor::as_bytes),
        });
        let outputs = self.results.iter().map(|place| Output {
            shape: &place.shape,
            // SAFETY: XLA still lends the buffer, it overlaps no other slice, and `self` is borrowed exclusively.
            bytes: unsafe { std::slice::from_raw_parts_mut(place.start, place.shape.byte_count()) },
        });
        work(&mut Arrays { inputs: inputs.collect(), outputs: outputs.collect() })
    }
}
