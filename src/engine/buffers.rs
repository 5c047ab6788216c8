//! A call's input and output, which may be one buffer.

use std::ops::Range;

use super::Plan;
use crate::collective::{Buffer, Span};

pub(crate) struct Buffers<'a> {
    /// `None` if the input lies in `output`.
    input: Option<&'a [u8]>,
    output: &'a mut [u8],
}

impl<'a> Buffers<'a> {
    pub(crate) fn separate(input: &'a [u8], output: &'a mut [u8]) -> Self {
        Self { input: Some(input), output }
    }

    /// One buffer, laid out as [`crate::collective::Op::in_place_starts`] says.
    pub(crate) fn in_place(buffer: &'a mut [u8]) -> Self {
        Self { input: None, output: buffer }
    }

    pub(crate) fn input_len(&self) -> Option<usize> {
        self.input.map(<[u8]>::len)
    }

    pub(crate) fn output_len(&self) -> usize {
        self.output.len()
    }

    pub(crate) fn output(&mut self) -> &mut [u8] {
        self.output
    }

    pub(crate) fn reborrow(&mut self) -> Buffers<'_> {
        Buffers { input: self.input, output: self.output }
    }

    /// What every collective does in a world of one.
    pub(crate) fn pass_through(self) {
        if let Some(input) = self.input.filter(|input| input.len() == self.output.len()) {
            self.output.copy_from_slice(input);
        }
    }

    /// The span's bytes, within the buffer that holds it.
    #[inline]
    fn range(&self, plan: &Plan, span: Span) -> Range<usize> {
        let base = match self.input {
            Some(_) => 0,
            None => {
                let (input, output) = plan.in_place_starts.expect("the op can run in place");
                if span.buffer == Buffer::Input { input } else { output }
            }
        };
        let start = (base + span.start) * plan.element_bytes;
        start..start + span.len * plan.element_bytes
    }

    #[inline]
    pub(super) fn read(&self, plan: &Plan, span: Span) -> &[u8] {
        let buffer = self.input.filter(|_| span.buffer == Buffer::Input).unwrap_or(self.output);
        &buffer[self.range(plan, span)]
    }

    /// Borrows `target` to write, and `source` to read unless they are the same memory.
    #[inline]
    pub(super) fn read_and_write(
        &mut self,
        plan: &Plan,
        source: Span,
        target: Span,
    ) -> (Option<&[u8]>, &mut [u8]) {
        let (from, into) = (self.range(plan, source), self.range(plan, target));
        match self.input.filter(|_| source.buffer == Buffer::Input) {
            Some(input) => (Some(&input[from]), &mut self.output[into]),
            None => {
                assert_eq!(from, into, "in place, a step reads only what it overwrites");
                (None, &mut self.output[into])
            }
        }
    }

    #[inline]
    pub(super) fn write(&mut self, plan: &Plan, span: Span) -> &mut [u8] {
        let range = self.range(plan, span);
        &mut self.output[range]
    }
}
