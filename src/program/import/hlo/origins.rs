//! Finds the line of the user's program that made each instruction, from the stack frames that JAX records.

use std::collections::HashMap;
use std::sync::Arc;

use super::cursor::TextCursor;
use super::xla::stack_frame_index_proto::{FileLocation, StackFrame};
use super::xla::{OpMetadata, StackFrameIndexProto};
use crate::error::Result;
use crate::program::graph::Graph;
use crate::system::heap;
use crate::wire::printable;

/// A longer path is shown by its end.
const PATH_BYTES_MAX: usize = 200;

/// Such as `train.py:12`, unless the file is part of an installed package.
fn user_line(file: &str, line: i32) -> Option<Arc<str>> {
    let shown = &file[file.ceil_char_boundary(file.len().saturating_sub(PATH_BYTES_MAX))..];
    let is_library = ["/site-packages/", "/dist-packages/"].iter().any(|folder| shown.contains(folder));
    (!is_library && !file.is_empty()).then(|| format!("{}:{line}", printable(shown)).into())
}

fn by_id<T>(items: &[T], id: i32) -> Option<&T> {
    items.get(usize::try_from(id).ok()?.checked_sub(1)?)
}

/// For each stack frame, the innermost line of the user's own code in it or in its callers.
#[derive(Default)]
pub(super) struct StackFrames(Vec<Option<Arc<str>>>);

impl StackFrames {
    pub(super) fn new(index: &StackFrameIndexProto) -> Result<Self> {
        let mut lines = Vec::new();
        for frame in &index.stack_frames {
            heap::check()?;
            let own = || {
                let location = by_id(&index.file_locations, frame.file_location_id)?;
                user_line(by_id(&index.file_names, location.file_name_id)?, location.line)
            };
            lines.push(own().or_else(|| by_id(&lines, frame.parent_frame_id).cloned().flatten()));
        }
        Ok(Self(lines))
    }

    pub(super) fn origin(&self, metadata: &OpMetadata) -> Option<Arc<str>> {
        by_id(&self.0, metadata.stack_frame_id)
            .cloned()
            .flatten()
            .or_else(|| user_line(&metadata.source_file, metadata.source_line))
    }
}

/// The value of one key in text such as `{op_name="f/add" stack_frame_id=3}`.
fn value_in<'a>(text: &'a str, key: &str) -> Option<TextCursor<'a>> {
    let mut cursor = TextCursor::new(text.strip_prefix('{')?);
    loop {
        let name = cursor.word("a key").ok()?;
        cursor.expect("=").ok()?;
        if name == key {
            return Some(cursor);
        }
        cursor.raw().ok()?;
    }
}

fn number_in(text: &str, key: &str) -> i32 {
    value_in(text, key).and_then(|cursor| cursor.peek_word().parse().ok()).unwrap_or(0)
}

/// Reads an instruction's `metadata` in text.
pub(super) fn metadata_from_text(text: &str) -> OpMetadata {
    OpMetadata {
        source_file: value_in(text, "source_file")
            .and_then(|mut cursor| cursor.string().ok())
            .unwrap_or_default(),
        source_line: number_in(text, "source_line"),
        stack_frame_id: number_in(text, "stack_frame_id"),
    }
}

/// Adds the next row of one of the tables that XLA prints before the computations.
pub(super) fn add_row(index: &mut StackFrameIndexProto, table: &str, row: &str) {
    let number = |key| number_in(row, key);
    match table {
        "FileNames" => index.file_names.push(TextCursor::new(row).string().unwrap_or_default()),
        "FileLocations" => index
            .file_locations
            .push(FileLocation { file_name_id: number("file_name_id"), line: number("line") }),
        // XLA prints a parent's id one too high.
        "StackFrames" => index.stack_frames.push(StackFrame {
            file_location_id: number("file_location_id"),
            parent_frame_id: number("parent_frame_id").saturating_sub(1),
        }),
        _ => {}
    }
}

/// Gives each node that has no origin that of a node which calls its computation. JAX traces a library's function apart
/// from its caller.
pub(super) fn inherit_origins(graph: &mut Graph) -> Result<()> {
    let origins = &mut graph.source.origins;
    let mut of_callers = HashMap::<&str, Arc<str>>::new();
    for computation in graph.computations.iter().rev() {
        let inherited = of_callers.get(computation.name.as_str()).cloned();
        for node in &computation.nodes {
            heap::check()?;
            if let Some(origin) = origins.get(&node.offset).or(inherited.as_ref()).cloned() {
                of_callers.extend(node.op.callees().into_iter().map(|callee| (callee, Arc::clone(&origin))));
                origins.insert(node.offset, origin);
            }
        }
    }
    Ok(())
}
