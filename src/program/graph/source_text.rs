//! What a graph was made from, for errors to point to.

use std::collections::HashMap;
use std::sync::Arc;

use crate::error::{Error, Quoted};

/// The sources of an imported graph. A node's *offset* is its place here: where it starts in the text, in bytes, or for a
/// module without text any number that sets it apart.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct SourceText {
    /// The HLO text, if the graph came from text.
    pub(crate) text: Option<Arc<str>>,
    /// For each offset, the file and the line of the user's program that made the node, such as `train.py:12`.
    pub(crate) origins: HashMap<usize, Arc<str>>,
}

impl SourceText {
    /// The number of the line that holds this byte offset, counting from 1.
    pub(crate) fn line_at(&self, offset: usize) -> Option<usize> {
        Some(self.text.as_ref()?[..offset].matches('\n').count() + 1)
    }

    /// Adds to an error the number and the text of the line at this offset, and its origin.
    pub(crate) fn locate(&self, mut error: Error, offset: usize) -> Error {
        if let (Some(text), Some(number)) = (&self.text, self.line_at(offset)) {
            let start = text[..offset].rfind('\n').map_or(0, |end| end + 1);
            let line = text[start..].lines().next().unwrap_or_default().trim();
            let quoted = Quoted(line).to_string().replace("\\\"", "\"");
            error = error.context(format_args!("line {number}")).followed_by(format_args!("\n  in {quoted}"));
        }
        match self.origins.get(&offset) {
            Some(origin) => error.followed_by(format_args!("\n  from {origin}")),
            None => error,
        }
    }
}

impl std::fmt::Debug for SourceText {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SourceText").finish_non_exhaustive()
    }
}
