//! Reads HLO text, as people write it and as XLA prints it.

mod attributes;
mod groups;
mod values;
mod vocabulary;

use std::sync::Arc;

use super::cursor::TextCursor;
use super::instruction::{HloInstruction, NESTING_MAX, too_deep};
use super::lower::{ComputationScope, ModuleHeader, ModuleLowering};
use super::origins::{self, StackFrames};
use super::{stable_hlo, xla};
use crate::error::{Error, Quoted, Result, error, require};
use crate::program::graph::{Graph, SourceText};
use crate::system::heap;

/// The headings of the tables of source locations that XLA prints before the computations.
const DEBUG_TABLES: [&str; 4] = ["FileNames", "FunctionNames", "FileLocations", "StackFrames"];

/// The attributes of a module that cannot change a result.
const MODULE_HINTS: [&str; 9] = [
    "alias_passthrough_params",
    "allow_spmd_sharding_propagation_to_output",
    "allow_spmd_sharding_propagation_to_parameters",
    "backend_config",
    "buffer_donor",
    "debug_attributes",
    "entry_computation_layout",
    "input_output_alias",
    "origin_recovery_table",
];

/// All the attributes that a computation may have. Neither can change a result.
const COMPUTATION_HINTS: [&str; 2] = ["backend_config", "execution_thread"];

/// How the text of a StableHLO module may start.
const STABLE_HLO_STARTS: [&str; 6] =
    ["module @", "module {", "module attributes", "func.func", "#loc", "\"builtin.module\""];

/// Imports a module.
pub(super) fn read(text: &Arc<str>) -> Result<Graph> {
    let mut cursor = TextCursor::new(text);
    let source = SourceText { text: Some(Arc::clone(text)), ..SourceText::default() };
    if STABLE_HLO_STARTS.iter().any(|start| cursor.is_at(start)) {
        return Err(stable_hlo());
    }
    let start = cursor.offset();
    let header = header(&mut cursor).map_err(|error| source.locate(error, cursor.blamed_offset()))?;
    let lowering =
        ModuleLowering::new(header, source.clone()).map_err(|error| source.locate(error, start))?;
    let mut parser = Parser { cursor, lowering, source, depth: 0 };
    let entry = parser.computations().map_err(|error| parser.blame(error, None))?;
    parser.lowering.finish(entry)
}

/// Reads the `HloModule` line, if there is one.
fn header(cursor: &mut TextCursor<'_>) -> Result<ModuleHeader> {
    let mut header = ModuleHeader::default();
    if cursor.eat_word("HloModule") {
        header.name = cursor.name()?;
        let mut seen = Vec::new();
        while cursor.eat(",") {
            let name = cursor.word("an attribute of the module")?;
            require!(!seen.contains(&name), "the module's attribute {name} is given twice");
            seen.push(name);
            cursor.expect("=")?;
            match name {
                "replica_count" => header.replicas = Some(cursor.integer()?),
                "num_partitions" => header.partitions = Some(cursor.integer()?),
                "is_scheduled" => header.is_scheduled = cursor.boolean()?,
                "frontend_attributes" => header.attributes = attributes::frontend(cursor)?,
                _ if MODULE_HINTS.contains(&name) => _ = cursor.raw()?,
                _ => {
                    return Err(error!(
                        InvalidArgument,
                        "the module's attribute {} is unknown; the numbers of devices are replica_count and \
                         num_partitions",
                        Quoted(name)
                    ));
                }
            }
        }
    }
    Ok(header)
}

/// A recursive-descent parser, which lowers each instruction as soon as it has read it.
struct Parser<'a> {
    cursor: TextCursor<'a>,
    lowering: ModuleLowering,
    source: SourceText,
    /// How deep the current instruction is written inside others.
    depth: usize,
}

impl Parser<'_> {
    /// Adds the line and the instruction to an error, unless it names a node already.
    fn blame(&self, error: Error, instruction: Option<&HloInstruction>) -> Error {
        match (error.node(), instruction) {
            (Some(_), _) => error,
            (None, None) => self.source.locate(error, self.cursor.blamed_offset()),
            // If the cursor has reached a new line, the fault is more likely in the instruction than at the start of
            // that line.
            (None, Some(it)) => {
                let offset = if self.cursor.starts_line() { it.offset } else { self.cursor.blamed_offset() };
                self.source.locate(error.at_node(&it.fields.name), offset)
            }
        }
    }

    fn debug_tables(&mut self) -> Result<()> {
        let mut index = xla::StackFrameIndexProto::default();
        while DEBUG_TABLES.contains(&self.cursor.peek_word()) && !self.cursor.is_at_word_before("{") {
            let table = self.cursor.raw()?;
            while self.cursor.integer().is_ok() {
                heap::check()?;
                origins::add_row(&mut index, table, self.cursor.raw()?);
            }
        }
        self.lowering.frames = StackFrames::new(&index)?;
        Ok(())
    }

    /// Reads all computations, and returns the name of the one that is marked `ENTRY`, if any.
    fn computations(&mut self) -> Result<Option<String>> {
        let mut entry = None;
        self.debug_tables()?;
        loop {
            let is_entry = self.cursor.eat_word("ENTRY");
            let name = self.cursor.name().map_err(|_| self.cursor.expected("a computation"))?;
            require!(!is_entry || entry.replace(name.clone()).is_none(), "two computations are marked ENTRY");
            // The signature is skipped, since the instructions say the same.
            if self.cursor.is_at("(") {
                self.cursor.raw()?;
                self.cursor.expect("->")?;
                values::shape(&mut self.cursor)?;
            }
            self.computation(name)?;
            while self.cursor.eat(",") {
                let name = self.cursor.word("an attribute of the computation")?;
                require!(
                    COMPUTATION_HINTS.contains(&name),
                    "the computation's attribute {} is unknown",
                    Quoted(name)
                );
                self.cursor.expect("=")?;
                self.cursor.raw()?;
            }
            if self.cursor.rest().is_empty() {
                return Ok(entry);
            }
        }
    }

    /// Reads a computation's instructions, in braces.
    fn computation(&mut self, name: String) -> Result<()> {
        let mut scope = ComputationScope::default();
        let mut root = None;
        self.cursor.expect("{")?;
        while !self.cursor.eat("}") {
            let offset = self.cursor.offset();
            let is_root = self.cursor.eat_word("ROOT");
            let name = self.cursor.name().map_err(|_| self.cursor.expected("an instruction or `}`"))?;
            require!(!is_root || root.replace(name.clone()).is_none(), "two instructions are marked ROOT");
            self.cursor.expect("=")?;
            let mut instruction = HloInstruction { offset, ..HloInstruction::default() };
            instruction.fields.name = name;
            self.instruction(&mut scope, instruction, true)?;
        }
        self.lowering.close(name, scope, root)
    }

    /// Reads what follows an instruction's name and `=`, and lowers it. One that is written in place of an operand has
    /// no attributes.
    fn instruction(
        &mut self,
        scope: &mut ComputationScope,
        mut instruction: HloInstruction,
        has_attributes: bool,
    ) -> Result<()> {
        let mut read = || {
            self.depth += 1;
            if self.depth > NESTING_MAX {
                return Err(too_deep());
            }
            self.shape_opcode_and_operands(scope, &mut instruction)?;
            self.attributes(&mut instruction, has_attributes)?;
            self.depth -= 1;
            Ok(())
        };
        read().map_err(|error| self.blame(error, Some(&instruction)))?;
        self.lowering.add(scope, instruction)
    }

    /// Reads such as `f32[2] add(x, y)`.
    fn shape_opcode_and_operands(
        &mut self,
        scope: &mut ComputationScope,
        instruction: &mut HloInstruction,
    ) -> Result<()> {
        if let Some((shape, layout)) = values::optional_shape(&mut self.cursor)? {
            (instruction.shape, instruction.layout) = (Some(shape), layout);
        }
        let opcode = self.cursor.word("an opcode")?;
        instruction.fields.opcode = opcode.to_owned();
        self.cursor.expect("(")?;
        match (opcode, &instruction.shape) {
            ("parameter", _) => instruction.fields.parameter_number = self.cursor.integer()?,
            ("constant", Some(shape)) => {
                instruction.literal = Some(values::literal(&mut self.cursor, shape)?)
            }
            ("constant", None) => return Err(error!(InvalidArgument, "a constant needs its shape")),
            _ if self.cursor.is_at(")") => {}
            _ => loop {
                heap::check()?;
                instruction.operands.push(self.operand(scope)?);
                if !self.cursor.eat(",") {
                    break;
                }
            },
        }
        self.cursor.expect(")")
    }

    /// Reads an operand and returns its name. It may be an instruction that is written in place, which gets a made-up
    /// name.
    fn operand(&mut self, scope: &mut ComputationScope) -> Result<String> {
        let start = self.cursor;
        let written = values::optional_shape(&mut self.cursor)?;
        if self.cursor.is_at_word_before("(") {
            let name = format!("{}@{}", self.cursor.peek_word(), start.offset());
            let mut inner = HloInstruction { offset: start.offset(), ..HloInstruction::default() };
            inner.fields.name = name.clone();
            self.cursor = start;
            return self.instruction(scope, inner, false).map(|()| name);
        }
        let name = self.cursor.name()?;
        if let (Some((written, _)), Some(shape)) = (written, scope.shape_of(&name)) {
            require!(written == *shape, "the operand {} is {shape}, not {written}", Quoted(&name));
        }
        Ok(name)
    }

    /// Reads the name of a computation. It may be a computation that is written in place, which gets a made-up name.
    fn callee(&mut self) -> Result<String> {
        if !self.cursor.is_at("{") {
            return self.cursor.name();
        }
        let name = format!("@{}", self.cursor.offset());
        self.computation(name.clone()).map(|()| name)
    }
}
