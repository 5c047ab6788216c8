//! Turns HLO instructions into a graph's nodes, one at a time as they are read. Shapes and groups are checked later, by
//! the compiler.

mod asynchronous;
pub(super) mod collectives;
mod comparison;
pub(super) mod groups;
mod host_calls;
mod local;
mod pairing;
mod regions;
mod unsupported;

use std::collections::{HashMap, HashSet};

use self::asynchronous::{Channels, OpenReceive};
use self::pairing::{OpenStarts, Pairing};
use self::regions::Meshes;
use self::unsupported::Unsupported;
use super::instruction::{HloInstruction, HloLayout, natural};
use super::origins::{StackFrames, inherit_origins};
use super::xla;
use crate::error::{Quoted, Result, check_name, counted, error, require};
use crate::program::compile::NODES_MAX;
use crate::program::graph::{self, Computation, Graph, Op, SourceText, ValueShape};
use crate::system::heap;
use crate::tensor::Shape;

/// Lowering an instruction takes at most this many times what the instruction itself does.
const COPIES_MAX: usize = 4;

/// The settings of a whole module.
#[derive(Default)]
pub(super) struct ModuleHeader {
    pub(super) name: String,
    pub(super) replicas: Option<i64>,
    pub(super) partitions: Option<i64>,
    /// Whether XLA has compiled it, which means that its partitioner has run.
    pub(super) is_scheduled: bool,
    pub(super) attributes: xla::FrontendAttributes,
}

/// The state of a computation that is being read.
#[derive(Default)]
pub(super) struct ComputationScope {
    nodes: Vec<graph::Instruction>,
    /// For each instruction so far, by its name, the index of its node and its layout.
    known: HashMap<String, (usize, HloLayout)>,
    starts: OpenStarts,
    /// By their names, the receives that have started here and are not done.
    open_receives: HashMap<String, OpenReceive>,
}

impl ComputationScope {
    /// The shape of an earlier instruction, if that was written.
    pub(super) fn shape_of(&self, name: &str) -> Option<&ValueShape> {
        self.nodes[self.known.get(name)?.0].shape.as_ref()
    }
}

/// The state of a module that is being read. A reader calls `add` for each instruction, `close` at the end of each
/// computation, and then `finish`.
pub(super) struct ModuleLowering {
    graph: Graph,
    pub(super) frames: StackFrames,
    /// The messages of each host callback that only raises an error, by its index.
    pub(super) failures: HashMap<usize, Vec<String>>,
    /// Whether the client answers the host callbacks that have results.
    pub(super) can_answer: bool,
    is_scheduled: bool,
    meshes: Meshes,
    channels: Channels,
    pairing: Pairing,
    unsupported: Unsupported,
    /// The names of the computations that only add their two parameters.
    sums: HashSet<String>,
    /// The most devices that any sharding names.
    sharded_over: usize,
    node_count: usize,
    /// The number of ids in all groups and pairs so far.
    id_count: usize,
    /// What the thread had allocated once the last instruction was added.
    heap_bytes: u64,
}

impl ModuleLowering {
    pub(super) fn new(header: ModuleHeader, source: SourceText) -> Result<Self> {
        let [replicas, partitions] =
            [header.replicas, header.partitions].map(|count| count.map(natural).transpose());
        Ok(Self {
            graph: Graph {
                name: header.name,
                replicas: replicas?,
                partitions: partitions?,
                computations: Vec::new(),
                entry: None,
                source,
            },
            frames: StackFrames::default(),
            failures: HashMap::new(),
            can_answer: false,
            is_scheduled: header.is_scheduled,
            meshes: Meshes::new(&header.attributes)?,
            channels: Channels::default(),
            pairing: Pairing::default(),
            unsupported: Unsupported::default(),
            sums: HashSet::new(),
            sharded_over: 0,
            node_count: 0,
            id_count: 0,
            heap_bytes: heap::used().live,
        })
    }

    /// Adds an instruction's nodes to the computation that is being read.
    pub(super) fn add(&mut self, scope: &mut ComputationScope, instruction: HloInstruction) -> Result<()> {
        // What the reader has just built is copied for the nodes, and grows on the way. A constant's values are shared.
        let copies = if instruction.fields.opcode == "constant" { 0 } else { COPIES_MAX };
        heap::expect(copies * heap::used().live.saturating_sub(self.heap_bytes) as usize)?;
        self.sharded_over = self.sharded_over.max(instruction.sharded_over);
        self.graph
            .source
            .origins
            .extend(self.frames.origin(&instruction.metadata).map(|origin| (instruction.offset, origin)));
        let added =
            InstructionLowering { module: self, scope, instruction: &instruction, part_count: 0 }.add();
        let added = added.map_err(|error| {
            self.graph.source.locate(error.at_node(&instruction.fields.name), instruction.offset)
        });
        drop(instruction);
        self.heap_bytes = heap::used().live;
        added
    }

    /// Ends a computation. Without a `root`, its last instruction is the root.
    pub(super) fn close(
        &mut self,
        name: String,
        scope: ComputationScope,
        root: Option<String>,
    ) -> Result<()> {
        check_name("a computation's name", &name)?;
        let Some(last) = scope.nodes.last() else {
            return Err(error!(InvalidArgument, "computation {} has no instructions", Quoted(&name)));
        };
        self.pairing.close(&name, scope.starts, root.as_ref().unwrap_or(&last.name), &self.graph.source)?;
        self.channels.close(&name, self.graph.computations.len(), scope.open_receives);
        let computation = Computation { name, nodes: scope.nodes, root };
        if collectives::is_sum(&computation) {
            self.sums.insert(computation.name.clone());
        }
        self.graph.computations.push(computation);
        Ok(())
    }

    /// Makes the checks that need the whole module, and returns its graph.
    pub(super) fn finish(mut self, entry: Option<String>) -> Result<Graph> {
        inherit_origins(&mut self.graph)?;
        self.unsupported.check(&self.graph.source)?;
        self.pairing.finish(&self.graph.source)?;
        self.channels.connect(&mut self.graph)?;
        asynchronous::match_by_pairs(&mut self.graph);
        let ops = || self.graph.computations.iter().flat_map(|it| &it.nodes).map(|node| &node.op);
        let devices = self.meshes.device_count().max(self.sharded_over);
        // A module that has shardings but no op between devices is still a program for one big device.
        let is_partitioned = self.is_scheduled
            || ops().any(|op| {
                use Op::*;
                matches!(
                    op,
                    Split(_) | Join(_) | Collective { .. } | Permute { .. } | Send { .. } | PartitionId
                )
            });
        require!(
            is_partitioned || devices <= 1,
            "the module is sharded over {devices} devices, but still needs XLA's partitioner; export it after \
             jax.jit(f).lower(...).compile(), or put the parallel part in jax.shard_map"
        );
        let partitions = self.graph.partitions.or(Some(devices).filter(|&count| count > 1));
        Ok(Graph { entry, partitions, ..self.graph })
    }
}

/// An op and the names of its inputs: a node without its name.
type OpWithInputs = (Op, Vec<String>);

/// Lowers one instruction. It becomes a node of the same name, perhaps after some helper nodes, which are called its
/// parts.
struct InstructionLowering<'a> {
    module: &'a mut ModuleLowering,
    scope: &'a mut ComputationScope,
    instruction: &'a HloInstruction,
    /// The number of parts so far.
    part_count: usize,
}

impl InstructionLowering<'_> {
    fn add(&mut self) -> Result<()> {
        let HloInstruction { fields, shape, layout, operands, attribute_error, .. } = self.instruction;
        check_name("an instruction's name", &fields.name)?;
        require!(!self.scope.known.contains_key(&fields.name), "two instructions have this name");
        if let Some(unknown) = operands.iter().find(|&name| !self.scope.known.contains_key(name)) {
            return Err(error!(
                InvalidArgument,
                "the operand {} is not the name of an earlier instruction",
                Quoted(unknown)
            ));
        }
        if let (Some(ValueShape::Array(shape)), HloLayout::MinorToMajor(_)) = (shape, layout) {
            layout.major_to_minor(shape)?;
        }
        self.module.pairing.add(&mut self.scope.starts, self.instruction)?;
        let node = match self.lower()? {
            Some(node) => match attribute_error {
                Some(error) => return Err(error.clone()),
                None => node,
            },
            None => {
                // Reading goes on with a placeholder, so that one error can list every unsupported op.
                self.module.unsupported.add(self.instruction);
                (Op::Tuple, Vec::new())
            }
        };
        self.push(fields.name.clone(), node, shape.clone())?;
        self.scope.known.insert(fields.name.clone(), (self.scope.nodes.len() - 1, layout.clone()));
        Ok(())
    }

    /// Lowers an op that is not split into a start and a done. `shape` is that of its result. Returns `None` if the op
    /// is not supported.
    fn synchronous(&mut self, opcode: &str, shape: Option<&ValueShape>) -> Result<Option<OpWithInputs>> {
        if opcode == "custom-call" {
            return self.custom_call(shape);
        }
        // If an attribute was wrong, that explains a failure better than the error that follows from it.
        let explained = |error| self.instruction.attribute_error.clone().unwrap_or(error);
        let op = match self.collective(opcode) {
            Ok(None) => return self.local(opcode, shape).map_err(explained),
            op => op.map_err(explained)?,
        };
        Ok(op.map(|op| self.applied(op)))
    }

    /// Adds a node. The first one of an instruction gets its control predecessors.
    fn push(&mut self, name: String, (op, inputs): OpWithInputs, shape: Option<ValueShape>) -> Result<()> {
        heap::check()?;
        self.module.node_count += 1;
        require!(
            self.module.node_count <= NODES_MAX,
            "the module has more than the limit of {NODES_MAX} instructions"
        );
        let is_first = self.part_count == 0;
        let control_inputs =
            if is_first { self.instruction.control_predecessors.clone() } else { Vec::new() };
        self.scope.nodes.push(graph::Instruction {
            name,
            inputs,
            control_inputs,
            shape,
            op,
            offset: self.instruction.offset,
        });
        Ok(())
    }

    /// Adds a helper node for the instruction's own node to use, and returns its name.
    fn part(&mut self, node: OpWithInputs, shape: Option<&ValueShape>) -> Result<String> {
        let name = format!("{}#{}", self.instruction.fields.name, self.part_count + 1);
        self.push(name.clone(), node, shape.cloned())?;
        self.part_count += 1;
        Ok(name)
    }

    /// The op with the instruction's own operands.
    fn applied(&self, op: Op) -> OpWithInputs {
        (op, self.instruction.operands.clone())
    }

    /// The instruction's operands, of which there must be `COUNT`.
    fn operands<const COUNT: usize>(&self) -> Result<[String; COUNT]> {
        let opcode = &self.instruction.fields.opcode;
        let given = self.instruction.operands.len();
        let misfit =
            |_| error!(InvalidArgument, "{opcode} takes {}, but has {given}", counted(COUNT, "operand"));
        self.instruction.operands.clone().try_into().map_err(misfit)
    }

    /// The computations that the instruction calls. `attributes` are the names of those in text, for the error if one
    /// is missing.
    fn callees<const COUNT: usize>(&self, attributes: [&str; COUNT]) -> Result<[String; COUNT]> {
        let callees = <[String; COUNT]>::try_from(self.instruction.callees.clone())
            .ok()
            .filter(|all| !all.contains(&String::new()));
        callees.ok_or_else(|| {
            error!(InvalidArgument, "{} needs {}", self.instruction.fields.opcode, attributes.join(" and "))
        })
    }

    /// The computation in the attribute `to_apply`.
    fn applied_computation(&self) -> Result<String> {
        self.callees(["to_apply"]).map(|[name]| name)
    }

    /// The only entry of the attribute `dimensions`.
    fn dimension(&self) -> Result<usize> {
        match *self.instruction.fields.dimensions {
            [dimension] => natural(dimension),
            _ => {
                Err(error!(InvalidArgument, "{} needs exactly one dimension", self.instruction.fields.opcode))
            }
        }
    }

    /// Checks that a shape was written, and is that of an array.
    fn array<'s>(&self, shape: Option<&'s ValueShape>) -> Result<&'s Shape> {
        match shape {
            Some(ValueShape::Array(shape)) => Ok(shape),
            _ => {
                Err(error!(InvalidArgument, "{} needs the shape of an array", self.instruction.fields.opcode))
            }
        }
    }
}
