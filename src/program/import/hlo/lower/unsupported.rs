//! Collects the ops that crossrep cannot run, so that one error can list them all, with advice.

use std::collections::HashMap;
use std::fmt::Write;

use crate::error::{Quoted, Result, error};
use crate::program::graph::SourceText;
use crate::program::import::hlo::instruction::HloInstruction;
use crate::program::spelling::suggestion;

/// The most ops that the error lists.
const LISTED_MAX: usize = 100;

const CALLBACK: &str = "Workers have no Python, so a host callback cannot give results to the program. Compute them \
    before the run, and pass them as arguments. Callbacks that only report, such as jax.debug.print, do work, and \
    under JAX_PLATFORMS=crossrep all do.";
const LIBRARY: &str =
    "This form of a LAPACK or BLAS call is from an old JAX. Export the program with a newer one.";
const PARTITIONER: &str = "These shard_map regions are for the older GSPMD partitioner. Export with \
    jax.config.update(\"jax_use_shardy_partitioner\", True), or after jax.jit(f).lower(...).compile().";

/// One unsupported op, and where it is first used.
struct UnsupportedOp {
    /// How the error describes it.
    op: String,
    /// The opcode, if it may be a misspelling.
    unknown_opcode: Option<String>,
    /// The name of the first instruction that has it.
    name: String,
    offset: usize,
    /// The number of further instructions that have it.
    others: usize,
}

/// The unsupported ops of a module, in the order of their first use.
#[derive(Default)]
pub(super) struct Unsupported {
    uses: Vec<UnsupportedOp>,
    /// The index in `uses` of each op.
    places: HashMap<String, usize>,
    advice: Vec<&'static str>,
}

impl Unsupported {
    pub(super) fn add(&mut self, HloInstruction { fields, offset, .. }: &HloInstruction) {
        let opcode = Quoted(&fields.opcode);
        let target = fields.custom_call_target.as_str();
        let op = match fields.opcode.as_str() {
            _ if !target.is_empty() => format!("custom call {}", Quoted(target)),
            _ if fields.is_host_transfer => format!("op {opcode} with the host"),
            "collective-permute" | "collective-permute-start" => format!("op {opcode} in place"),
            _ => format!("op {opcode}"),
        };
        let advice = match fields.opcode.as_str() {
            "infeed" | "outfeed" => Some(CALLBACK),
            _ if fields.is_host_transfer || target.contains("callback") => Some(CALLBACK),
            _ if target.starts_with("lapack_") || target.starts_with("blas_") => Some(LIBRARY),
            _ => target.starts_with("SPMD").then_some(PARTITIONER),
        };
        self.advice.extend(advice.filter(|advice| !self.advice.contains(advice)));
        match self.places.get(&op) {
            Some(&place) => self.uses[place].others += 1,
            None => {
                self.places.insert(op.clone(), self.uses.len());
                self.uses.push(UnsupportedOp {
                    unknown_opcode: (op == format!("op {opcode}")).then(|| fields.opcode.clone()),
                    op,
                    name: fields.name.clone(),
                    offset: *offset,
                    others: 0,
                });
            }
        }
    }

    /// Fails if any op was added.
    pub(super) fn check(&self, source: &SourceText) -> Result<()> {
        let Some(first) = self.uses.first() else { return Ok(()) };
        let mut text = String::new();
        for UnsupportedOp { op, unknown_opcode, name, offset, others } in self.uses.iter().take(LISTED_MAX) {
            let line = source.line_at(*offset).map(|line| format!("line {line}, ")).unwrap_or_default();
            let more = if *others > 0 { format!(" and {others} more") } else { String::new() };
            _ = write!(text, "\n  {op}: {line}node {}{more}", Quoted(name));
            text.extend(source.origins.get(offset).map(|origin| format!(", from {origin}")));
            text.extend(unknown_opcode.as_ref().map(|opcode| suggestion(opcode, super::local::opcodes())));
        }
        if let more @ 1.. = self.uses.len().saturating_sub(LISTED_MAX) {
            _ = write!(text, "\n  and {more} more");
        }
        for advice in &self.advice {
            _ = write!(text, "\n{advice}");
        }
        Err(error!(InvalidArgument, "the module has ops that crossrep cannot run:{text}")
            .with_node(Some(first.name.clone())))
    }
}
