//! Lowers asynchronous ops, which XLA splits into a start and a done.
//!
//! Here the start does all the work, and the done only picks out the result. A receive is the other way round, because
//! a program may start one before the send that it waits for.

use std::collections::{BTreeMap, HashMap};

use super::collectives::pairs;
use super::{InstructionLowering, OpWithInputs};
use crate::collective::groups::DEVICES_MAX;
use crate::error::{Result, error, require};
use crate::program::graph::{Graph, GroupMode, Op, ValueShape};
use crate::program::import::hlo::cursor::TextCursor;
use crate::program::import::hlo::instruction::natural;

const PAIRS_ATTRIBUTE: &str = "_xla_send_recv_source_target_pairs";

/// The ops that have a start and a done, besides `send` and `recv`.
pub(super) const ASYNCHRONOUS_OPS: [&str; 12] = [
    "all-gather",
    "all-reduce",
    "all-to-all",
    "async",
    "call",
    "collective-broadcast",
    "collective-permute",
    "copy",
    "custom-call",
    "fusion",
    "ragged-all-to-all",
    "reduce-scatter",
];

/// Pairs of source and target.
type PairList = Vec<(usize, usize)>;

/// Tracks receives by channel. A `recv-done` needs the pairs of its `recv`, which may be in another computation or in
/// an earlier iteration of its loop.
#[derive(Default)]
pub(super) struct Channels {
    /// The pairs of each channel's receives, or `None` if those differ.
    pairs: HashMap<usize, Option<PairList>>,
    /// For each `recv` that is not done, by its name, its number and its pairs.
    started: HashMap<String, (usize, PairList)>,
    /// The number of `recv` instructions so far.
    start_count: usize,
    /// For each channel and pairs, the number of the `recv` that was last done.
    done: HashMap<(usize, PairList), usize>,
    /// By name, the index of each computation that ends with receives that are not done, and those receives.
    unfinished: HashMap<String, (usize, Vec<OpenReceive>)>,
}

/// A `recv` that is not done. Until it is, zeros stand for its data.
pub(super) struct OpenReceive {
    /// The index of the node that has those zeros.
    node: usize,
    op: Op,
    shape: ValueShape,
}

/// Puts sends and receives whose channels have no partner on one channel, if they have the same pairs. XLA's GPU backend
/// matches them by their pairs alone, and programs rely on that.
pub(super) fn match_by_pairs(graph: &mut Graph) {
    // For each set of pairs, whether each of its channels has a send, and whether it has a receive.
    let mut uses = HashMap::<_, BTreeMap<usize, [bool; 2]>>::new();
    let mut messages = Vec::new();
    for node in graph.computations.iter_mut().flat_map(|computation| &mut computation.nodes) {
        let is_receive = matches!(node.op, Op::Receive { .. });
        if let Op::Send { source_target_pairs, channel, .. }
        | Op::Receive { source_target_pairs, channel, .. } = &mut node.op
        {
            // Channel 0 counts replicas, and the others partitions.
            let key = (&*source_target_pairs, *channel == 0);
            uses.entry(key).or_default().entry(*channel).or_default()[usize::from(is_receive)] = true;
            messages.push((key, channel));
        }
    }
    uses.values_mut().for_each(|channels| channels.retain(|_, ends| *ends != [true; 2]));
    for (key, channel) in messages {
        if let (true, Some(&first)) = (uses[&key].contains_key(channel), uses[&key].keys().next()) {
            *channel = first;
        }
    }
}

impl Channels {
    /// Ends a computation, which gets this index in the graph.
    pub(super) fn close(&mut self, computation: &str, index: usize, open: HashMap<String, OpenReceive>) {
        if !open.is_empty() {
            self.unfinished.insert(computation.to_owned(), (index, open.into_values().collect()));
        }
    }

    /// For a computation that is called asynchronously, whose receives have no `recv-done`. Each is done after the
    /// computation's last send.
    fn finish_receives(&mut self, computation: &str, graph: &mut Graph) {
        let Some((index, receives)) = self.unfinished.remove(computation) else { return };
        let nodes = &mut graph.computations[index].nodes;
        let last_send =
            nodes.iter().rfind(|node| matches!(node.op, Op::Send { .. })).map(|node| node.name.clone());
        for OpenReceive { node, op, shape } in receives {
            let node = &mut nodes[node];
            (node.op, node.shape, node.inputs) = (op, Some(shape), Vec::new());
            node.control_inputs.extend(last_send.clone());
        }
    }

    /// Gives each receive that has no pairs yet those of its channel.
    pub(super) fn connect(&self, graph: &mut Graph) -> Result<()> {
        for node in graph.computations.iter_mut().flat_map(|computation| &mut computation.nodes) {
            if let Op::Receive { source_target_pairs, channel, .. } = &mut node.op
                && source_target_pairs.is_empty()
            {
                let unknown = || {
                    error!(
                        InvalidArgument,
                        "its recv cannot be told from its channel; give it {PAIRS_ATTRIBUTE}"
                    )
                };
                let known = self.pairs.get(channel).cloned().flatten();
                *source_target_pairs =
                    known.ok_or_else(|| graph.source.locate(unknown().at_node(&node.name), node.offset))?;
            }
        }
        Ok(())
    }
}

impl<'a> InstructionLowering<'a> {
    /// Lowers any instruction, and passes those that are not asynchronous on. Returns `None` if the op is not
    /// supported.
    pub(super) fn lower(&mut self) -> Result<Option<OpWithInputs>> {
        let it = self.instruction;
        let element = |index| Op::GetTupleElement { index };
        let opcode = it.fields.opcode.as_str();
        let op = match (opcode, opcode.rsplit_once('-').filter(|(inner, _)| ASYNCHRONOUS_OPS.contains(inner)))
        {
            _ if it.fields.is_host_transfer => return Ok(None),
            ("send" | "send-done" | "recv" | "recv-done", _) => return self.message().map(Some),
            ("all-reduce-start", _) => return self.synchronous("all-reduce", it.shape.as_ref()),
            ("all-reduce-done", _) | (_, Some((_, "update"))) => Op::Identity,
            ("copy-done", _) => element(0),
            (_, Some((_, "done"))) => element(1),
            (_, Some((inner, "start"))) => {
                it.callees
                    .iter()
                    .for_each(|name| self.module.channels.finish_receives(name, &mut self.module.graph));
                return self.start(inner);
            }
            _ => return self.synchronous(opcode, it.shape.as_ref()),
        };
        Ok(Some(self.applied(op)))
    }

    /// The elements of the instruction's shape, which must be a tuple of at least two.
    fn elements(&self) -> Result<&'a [ValueShape]> {
        match &self.instruction.shape {
            Some(ValueShape::Tuple(elements)) if elements.len() >= 2 => Ok(elements),
            _ => Err(error!(
                InvalidArgument,
                "the shape of {} must be a tuple of two or more", self.instruction.fields.opcode
            )),
        }
    }

    /// Makes the instruction's tuple from these first elements. The rest are XLA's internal context, and become zeros.
    fn with_context(&mut self, mut values: Vec<String>) -> Result<OpWithInputs> {
        for shape in &self.elements()?[values.len()..] {
            values.push(self.zeros(shape)?);
        }
        Ok((Op::Tuple, values))
    }

    /// Lowers a start. Its value is a tuple of its operands, its result and some context.
    fn start(&mut self, opcode: &str) -> Result<Option<OpWithInputs>> {
        let elements = self.elements()?;
        let Some(node) = self.synchronous(opcode, Some(&elements[1]))? else { return Ok(None) };
        let result = self.part(node, Some(&elements[1]))?;
        let operands = match &*self.instruction.operands {
            [only] if self.scope.shape_of(only) == Some(&elements[0]) => only.clone(),
            _ => self.part(self.applied(Op::Tuple), None)?,
        };
        self.with_context(vec![operands, result]).map(Some)
    }

    /// The pairs in the instruction's frontend attribute, if it has that.
    fn written_pairs(&self) -> Result<Option<PairList>> {
        let read = |text: &String| pairs(TextCursor::new(text).pairs()?);
        let pairs = self
            .instruction
            .frontend_attribute(PAIRS_ATTRIBUTE)
            .map(read)
            .transpose()
            .map_err(|it| it.context(PAIRS_ATTRIBUTE))?;
        require!(
            pairs.as_ref().is_none_or(|pairs| pairs.len() <= DEVICES_MAX),
            "there are more pairs than devices"
        );
        Ok(pairs)
    }

    /// Lowers `send`, `send-done`, `recv` and `recv-done`.
    fn message(&mut self) -> Result<OpWithInputs> {
        let fields = &self.instruction.fields;
        let written = self.written_pairs()?;
        let channel = natural(fields.channel_id.unwrap_or(0))?;
        let group_mode = if channel > 0 { GroupMode::CrossPartition } else { GroupMode::CrossReplica };
        let missing =
            || error!(InvalidArgument, "{} needs the frontend attribute {PAIRS_ATTRIBUTE}", fields.opcode);
        match fields.opcode.as_str() {
            "send" => {
                let [data, _token] = self.operands()?;
                let source_target_pairs = written.ok_or_else(missing)?;
                self.part((Op::Send { source_target_pairs, group_mode, channel }, vec![data.clone()]), None)?;
                self.with_context(vec![data])
            }
            "recv" => {
                let pairs = written.ok_or_else(missing)?;
                let channels = &mut self.module.channels;
                let known = channels.pairs.entry(channel).or_insert_with(|| Some(pairs.clone()));
                known.take_if(|known| *known != pairs);
                channels.start_count += 1;
                channels.started.insert(fields.name.clone(), (channels.start_count, pairs.clone()));
                let shape = self.elements()?[0].clone();
                let zeros = self.zeros(&shape)?;
                let op = Op::Receive { source_target_pairs: pairs, group_mode, channel };
                self.scope
                    .open_receives
                    .insert(fields.name.clone(), OpenReceive { node: self.scope.nodes.len() - 1, op, shape });
                self.with_context(vec![zeros])
            }
            "recv-done" => {
                let [start] = self.operands()?;
                let channels = &mut self.module.channels;
                let started = channels.started.remove(&start);
                self.scope.open_receives.remove(&start);
                if let Some((number, pairs)) = started.clone() {
                    require!(
                        channels.done.insert((channel, pairs), number) < Some(number),
                        "a later recv on its channel is done first; finish them in order, or give each a channel"
                    );
                }
                let source_target_pairs = written.or(started.map(|(_, pairs)| pairs)).unwrap_or_default();
                // Pairs that `connect` fills in later may be as many as there are devices.
                let pair_count =
                    if source_target_pairs.is_empty() { DEVICES_MAX } else { source_target_pairs.len() };
                self.module.count_ids(2 * pair_count)?;
                let receive = Op::Receive { source_target_pairs, group_mode, channel };
                let data = self.part((receive, Vec::new()), self.elements()?.first())?;
                self.with_context(vec![data])
            }
            // A `send-done` gives only a token.
            _ => Ok((Op::Tuple, Vec::new())),
        }
    }
}
