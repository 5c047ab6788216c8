//! A call's input and output, which may be one buffer.

use crate::collective::call::Lengths;
use crate::collective::op::FlatOp;
use crate::collective::reduce::{self, Reduction};
use crate::error::{Result, require};
use crate::tensor::ElementType;

/// The bytes that a call reads and writes.
pub struct Buffers<'a> {
    /// `None` if the input lies in `output`.
    pub(super) input: Option<&'a [u8]>,
    /// If there are any, these blocks of equal length are the input, and `input` is empty.
    pub(super) input_blocks: &'a [&'a [u8]],
    pub(super) output: &'a mut [u8],
}

impl<'a> Buffers<'a> {
    /// An input that stays as it is, and an output.
    pub fn separate(input: &'a [u8], output: &'a mut [u8]) -> Self {
        Self { input: Some(input), input_blocks: &[], output }
    }

    /// One buffer that holds the input and gets the result. If the two differ in size, the smaller is this rank's own
    /// block of the larger.
    pub fn in_place(buffer: &'a mut [u8]) -> Self {
        Self { input: None, input_blocks: &[], output: buffer }
    }

    /// The buffers of a scatter's root, whose blocks lie apart. No other op reads its input a block at a time.
    pub(crate) fn of_scatter(input_blocks: &'a [&'a [u8]], output: &'a mut [u8]) -> Self {
        match *input_blocks {
            [block] => Self::separate(block, output),
            _ => Self { input: Some(&[]), input_blocks, output },
        }
    }

    /// The input, or the whole buffer of a call in place.
    pub(super) fn input(&self) -> &[u8] {
        self.input.unwrap_or(self.output)
    }

    /// The input, if it lies apart, and the output.
    pub(crate) fn into_parts(self) -> (Option<&'a [u8]>, &'a mut [u8]) {
        (self.input, self.output)
    }

    pub(crate) fn output_bytes(&self) -> usize {
        self.output.len()
    }

    /// The buffers' lengths in elements. It fails unless they are whole, aligned elements.
    #[inline]
    pub(crate) fn lengths(&self, element_type: ElementType) -> Result<Lengths> {
        let size = element_type.size();
        let is_complex = matches!(element_type, ElementType::C64 | ElementType::C128);
        let alignment = if is_complex { size / 2 } else { size };
        // Sizes are powers of two, so a mask and a shift spare a small call the divisions.
        let elements = |bytes: &[u8]| {
            let is_aligned = bytes.is_empty() || bytes.as_ptr().addr() & (alignment - 1) == 0;
            require!(
                is_aligned && bytes.len() & (size - 1) == 0,
                "a buffer does not hold whole, aligned elements of {element_type}"
            );
            Ok(bytes.len() >> size.trailing_zeros())
        };
        let mut input = self.input.map(elements).transpose()?;
        for block in self.input_blocks {
            require!(block.len() == self.output.len(), "each block must be as long as the output");
            input = Some(input.unwrap_or(0) + elements(block)?);
        }
        Ok(Lengths { input, output: elements(self.output)? })
    }

    pub(super) fn reborrow(&mut self) -> Buffers<'_> {
        Buffers { input: self.input, input_blocks: self.input_blocks, output: self.output }
    }

    /// All that an op does in a world of one: it copies the input to the output, and rounds that to any wire format.
    #[inline]
    pub(crate) fn pass_through(self, op: &FlatOp, element_type: ElementType) -> Result<()> {
        if let Some(input) = self.input.filter(|input| input.len() == self.output.len()) {
            reduce::copy(input, self.output);
        }
        match op.reduction().and_then(Reduction::wire) {
            Some(format) => reduce::round_to_wire(format, element_type, self.output),
            None => Ok(()),
        }
    }
}
