//! Runs one device's part of a program: its steps in order, on the calling thread and its helpers.

mod calls;
mod control;
mod exchange;
mod frame;
mod local;
mod messages;
#[cfg_attr(not(feature = "cluster"), allow(dead_code, reason = "only workers read positions"))]
mod position;
mod ragged;
mod send_memory;
#[cfg_attr(not(feature = "cluster"), allow(dead_code, reason = "only workers keep timelines"))]
mod timeline;

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::Scope;

use parking_lot::Mutex;

use self::calls::{BackgroundCalls, DeviceCaller};
use self::frame::Frame;
use self::messages::DeviceMessages;
use self::position::Position;
pub(crate) use self::timeline::Timeline;
use super::compile::body::{Action, Body, BufferSlot, Step};
use super::compile::exchange::Exchange;
use super::compile::{Parameter, Program};
use super::graph::{Callback, ShardedShape, Tiling};
use super::kernel::{ClaimMemory, Cores, Team};
use crate::collective::engine::{Buffers, Engine, Signal, Steps};
use crate::collective::groups::{Coverage, DeviceGroups, GroupMode};
use crate::collective::ids::Device;
use crate::collective::op::FlatOp;
use crate::error::{Error, ErrorKind, Result, counted, error, named, require};
use crate::system::helpers::BusyCore;
use crate::system::limits;
use crate::tensor::{ElementType, Shape, Tensor};
use crate::wire::{printable, shortened};

/// The step number of the exchange at a program's end. The exchanges that retile arguments count down from it, and the
/// program's own steps count up from 0.
const CLOSING_STEP: u64 = u64::MAX - 1;

/// A device's tensor for one parameter.
#[derive(Clone, Debug)]
pub(crate) struct DeviceArgument {
    pub(crate) tensor: Tensor,
    /// Set if the tensor is a tile of a larger array.
    pub(crate) tiling: Option<Tiling>,
}

/// Passes a callback's arrays on to the client, and returns its answer, which must have these shapes. It may wait, until the
/// signal stops it.
pub(crate) type PassToClient =
    Box<dyn Fn(&Callback, Vec<Tensor>, &[&Shape], &Signal) -> Result<Vec<Tensor>> + Send + Sync>;

/// What a device shares with the worker that runs it.
#[derive(Default)]
pub(crate) struct Supervision {
    pub(crate) position: Position,
    /// For memory that the program's plan does not cover. Without it, that has no limit.
    pub(crate) claim_memory: Option<ClaimMemory>,
    /// Without it, callbacks do nothing.
    pub(crate) pass_to_client: Option<PassToClient>,
    /// The cores to compute on. By default the run's devices on one host share its cores equally.
    pub(crate) cores: Option<Cores>,
}

/// Blocks until the device has its results. The engine's roster must be the program's devices, in order.
#[cfg_attr(not(feature = "cluster"), allow(dead_code, reason = "only workers run programs"))]
pub(crate) fn evaluate(
    program: &Program,
    device: usize,
    arguments: Vec<DeviceArgument>,
    engine: &mut Engine,
    supervision: &Supervision,
    timeline: Option<&mut Timeline>,
) -> Result<Vec<Tensor>> {
    let parameter_count = program.signature.parameters.len();
    require!(
        arguments.len() == parameter_count,
        "the program takes {}, but got {}",
        counted(parameter_count, "argument"),
        arguments.len()
    );
    let _core = BusyCore::new();
    let roster = engine.session().roster();
    let of_process = limits::cores();
    let share = Cores { of_device: (of_process / roster.ranks_on_same_host(device)).max(1), of_process };
    let cores = supervision.cores.unwrap_or(share);
    // Where every link is shared memory, a call is all work and no waiting, so it needs a core of its own.
    let may_overlap = cores.of_device > 1 || !roster.shares_memory_with_all(device);
    let signal = Arc::clone(engine.signal());
    let messages = DeviceMessages::new(program, Device(device), engine, supervision);
    let caller =
        DeviceCaller { device: Device(device), engine: Mutex::new(engine), position: &supervision.position };
    std::thread::scope(|scope| {
        let mut evaluator = Evaluator {
            program,
            supervision,
            caller: &caller,
            signal: &signal,
            messages,
            timeline,
            team: Team::new(cores, &signal, supervision.claim_memory.as_ref()),
            frames: std::iter::repeat_with(|| None).take(program.hot_loops.len()).collect(),
            scope: may_overlap.then_some(scope),
            background: None,
            started: VecDeque::new(),
        };
        evaluator.run_program(arguments)
    })
}

/// One device during one run.
struct Evaluator<'scope, 'env, 'engine> {
    program: &'env Program,
    supervision: &'env Supervision,
    caller: &'env DeviceCaller<'engine>,
    /// The engine's signal, which also stops local work.
    signal: &'env Signal,
    messages: DeviceMessages<'env>,
    timeline: Option<&'env mut Timeline>,
    team: Team<'env>,
    /// For each body by its index, its frame if it has run before and is not running now.
    frames: Vec<Option<Box<Frame>>>,
    /// Set if collectives may go on in the background.
    scope: Option<&'scope Scope<'scope, 'env>>,
    background: Option<BackgroundCalls<'scope>>,
    /// The steps of the collectives that are going on there, oldest first.
    started: VecDeque<&'env Step>,
}

/// The scope waits for the background thread, so a call that is still going on there must be stopped.
impl Drop for Evaluator<'_, '_, '_> {
    fn drop(&mut self) {
        if !self.started.is_empty() {
            self.signal.abort(error!(Cancelled, "the device has stopped"));
        }
    }
}

impl<'env> Evaluator<'_, 'env, '_> {
    fn run_program(&mut self, arguments: Vec<DeviceArgument>) -> Result<Vec<Tensor>> {
        let Program { entry, signature, .. } = self.program;
        let mut frame = Frame::new(entry);
        for (index, (parameter, argument)) in signature.parameters.iter().zip(arguments).enumerate() {
            let fitted = self.fit_argument(parameter, argument, CLOSING_STEP - 1 - index as u64);
            frame.slots[index] = Some(fitted.map_err(|error| parameter.blame(self.explain(error)))?);
        }
        self.run(entry, &mut frame)?;
        let results = entry
            .results
            .iter()
            .map(|result| frame.get(result.slot).clone().with_shape(result.shape.clone()));
        let results = results.collect();
        self.close().map_err(|error| self.explain(error).context("at the end of the program"))?;
        Ok(results)
    }

    /// Checks an argument. If it is tiled in another way than its parameter, the devices join it and cut it anew.
    fn fit_argument(&self, parameter: &Parameter, argument: DeviceArgument, number: u64) -> Result<Tensor> {
        let DeviceArgument { mut tensor, tiling } = argument;
        let given = ShardedShape::new(tensor.shape().clone(), tiling)?;
        parameter.check(&given)?;
        if !parameter.sharded.must_retile(&given) {
            return Ok(tensor);
        }
        if let Some(tiling) = given.cuts() {
            let gather = Exchange::of_tiles(tiling, self.program.signature.grid)?;
            tensor = self.join(tiling, &gather, tensor, number)?;
        }
        match parameter.sharded.cuts() {
            Some(tiling) => tiling.cut(&tensor, tiling.tile_of(self.caller.device.0)),
            None => Ok(tensor),
        }
    }

    /// Runs the steps of a body, whose arguments are in the frame.
    fn run(&mut self, body: &'env Body, frame: &mut Frame) -> Result<()> {
        for (step, number) in body.steps.iter().zip(body.numbers.clone()) {
            let entry = match &mut self.timeline {
                Some(timeline) => timeline.begin(step, self.signal.waited.elapsed()),
                None => None,
            };
            if let Err(error) = self.signal.check().and_then(|()| self.step(body, step, number, frame)) {
                // An error from inside a loop or a branch names its own node.
                return Err(if error.node().is_some() {
                    error
                } else {
                    self.explain(error).at_node(&step.node)
                });
            }
            if let (Some(timeline), Some(entry)) = (&mut self.timeline, entry) {
                let bytes = step.outputs.iter().map(|&slot| body.shapes[slot].byte_count()).sum();
                timeline.end(entry, self.signal.waited.elapsed(), bytes);
            }
            frame.free_after(body, step);
        }
        Ok(())
    }

    /// `number` is the step's number in the whole program, which is the same on all devices.
    #[inline(always)]
    fn step(&mut self, body: &'env Body, step: &'env Step, number: u64, frame: &mut Frame) -> Result<()> {
        match &step.action {
            Action::Compute(compute) => local::run(compute, step, body, frame, &mut self.team),
            Action::While { condition, body: inner } => self.run_loop(condition, inner, body, step, frame),
            Action::Conditional(branches) => self.run_branch(branches, body, step, frame),
            _ => self.step_on_tensors(body, step, number, frame),
        }
    }

    /// Runs a step that involves other devices or the client, or only passes a tensor on.
    #[inline(never)]
    fn step_on_tensors(
        &mut self,
        body: &'env Body,
        step: &'env Step,
        number: u64,
        frame: &mut Frame,
    ) -> Result<()> {
        let grid = self.program.signature.grid;
        let caller = self.caller;
        let Device(device) = caller.device;
        let call = move |exchange: &Exchange, inputs: Vec<Tensor>| {
            let _span =
                tracing::debug_span!("collective", op = exchange.name(), node = &*step.node).entered();
            caller.position.set_node(Some(&step.node));
            caller.exchange(exchange, &inputs, &body.shapes[step.outputs[0]], number)
        };
        if let (Action::StartExchange(exchange), Some(scope)) = (&step.action, self.scope) {
            let background = match &mut self.background {
                Some(background) => background,
                none => none.insert(BackgroundCalls::spawn(scope)?),
            };
            let (inputs, span) = (frame.shaped_inputs(step), tracing::Span::current());
            background.start(Box::new(move || span.in_scope(|| call(exchange, inputs))));
            self.started.push_back(step);
            return Ok(());
        }
        if step.action.communicates() {
            self.finish_started(None, frame)?;
            caller.position.set_node(Some(&step.node));
        }
        let outputs = match &step.action {
            Action::Barrier => Vec::new(),
            Action::Keep => frame.shaped_inputs(step),
            Action::ReplicaId => vec![Tensor::new(&[], &[grid.replica_of(device) as u32])?],
            Action::PartitionId => vec![Tensor::new(&[], &[grid.partition_of(device) as u32])?],
            Action::Exchange(exchange) | Action::StartExchange(exchange) => {
                call(exchange, frame.shaped_inputs(step))?
            }
            &Action::Await(slot) => return self.finish_started(Some(slot), frame),
            Action::Send(route) => return self.messages.send(route, frame.shaped_inputs(step)),
            Action::Receive(route) => step
                .outputs
                .iter()
                .map(|&slot| self.messages.receive(route, &body.shapes[slot]))
                .collect::<Result<_>>()?,
            Action::Split(tiling) => vec![tiling.cut(&frame.shaped_inputs(step)[0], tiling.tile_of(device))?],
            Action::Join(tiling, exchange) => {
                let _span =
                    tracing::debug_span!("collective", op = exchange.name(), node = &*step.node).entered();
                vec![self.join(tiling, exchange, frame.shaped_inputs(step).remove(0), number)?]
            }
            Action::Callback(callback) => {
                let shapes = Vec::from_iter(step.outputs.iter().map(|&slot| &body.shapes[slot]));
                match self
                    .supervision
                    .pass_to_client
                    .as_ref()
                    .filter(|_| callback.from_every_device || device == 0)
                {
                    Some(pass) => pass(callback, frame.shaped_inputs(step), &shapes, self.signal)?,
                    None if callback.has_answer => {
                        return Err(error!(
                            FailedPrecondition,
                            "it needs an answer, but the run's client does not read callbacks"
                        ));
                    }
                    None => Vec::new(),
                }
            }
            Action::Fail(messages) => {
                let index: i64 = bytemuck::pod_read_unaligned(frame.get(step.inputs[0].slot).as_bytes());
                let message = &messages[index.clamp(0, messages.len() as i64 - 1) as usize];
                return Err(error!(FailedPrecondition, "{}", printable(&shortened(message))));
            }
            // The optimiser leaves neither of the first two, and `step` runs the others.
            Action::Constant(_)
            | Action::Apply(..)
            | Action::Compute(_)
            | Action::While { .. }
            | Action::Conditional(_) => {
                return Err(error!(Internal, "{:?} is no step on tensors", step.action));
            }
        };
        for (&slot, output) in step.outputs.iter().zip(outputs) {
            frame.slots[slot] = Some(output);
        }
        Ok(())
    }

    /// Waits for the collectives in the background, or only for those up to the one with a result in this slot. They all
    /// belong to this frame, since none goes on during a loop or a branch that communicates.
    fn finish_started(&mut self, slot: Option<BufferSlot>, frame: &mut Frame) -> Result<()> {
        let is_awaited = |step: &&Step| slot.is_none_or(|slot| step.outputs[0] == slot);
        while let (Some(background), true) = (&self.background, self.started.iter().any(is_awaited)) {
            let step = self.started[0];
            let outputs = background.wait().map_err(|error| self.explain(error).at_node(&step.node))?;
            for (&slot, output) in step.outputs.iter().zip(outputs) {
                frame.slots[slot] = Some(output);
            }
            self.started.pop_front();
        }
        Ok(())
    }

    /// Gathers every device's tile, and puts the whole array together.
    fn join(&self, tiling: &Tiling, gather: &Exchange, tile: Tensor, number: u64) -> Result<Tensor> {
        let shape = tile.shape().clone();
        let count = tiling.tile_count();
        let stacked = Shape::new(shape.element_type(), &[count, shape.element_count()])?;
        let gathered = self.caller.exchange(gather, &[tile], &stacked, number)?.remove(0);
        // Tiles that are cut along the first dimension only are in their places already.
        if tiling.dimensions.len() == 1 {
            return Ok(gathered.with_shape(tiling.whole_shape(&shape)?));
        }
        let tiles: Vec<Tensor> =
            (0..count).map(|tile| gathered.row(tile).with_shape(shape.clone())).collect();
        tiling.assemble(&tiles)
    }

    /// Checks that no other device still expects anything of this one.
    ///
    /// Devices may take different paths through loops and branches. If collectives lie on those, each device ends by
    /// sending every other an empty message. A device that still waits for a call then fails, instead of hanging.
    fn close(&mut self) -> Result<()> {
        self.caller.position.set_node(None);
        self.messages.announce_end()?;
        let mut inner_bodies = self.program.entry.steps.iter().flat_map(|step| step.action.bodies());
        if inner_bodies.any(|body| body.communicates) {
            let grid = self.program.signature.grid;
            let everyone =
                DeviceGroups::new(&[], GroupMode::CrossReplicaAndPartition, grid, Coverage::Equal)?;
            let members = self.caller.members_in(&everyone).expect("the group has every device");
            let nothing = vec![0; members.size()];
            let op = FlatOp::RaggedAllToAll { send_counts: nothing.clone(), receive_counts: nothing };
            let nothing = Buffers::separate(&[], &mut []);
            self.caller
                .call(&members, CLOSING_STEP, 0, |executor| executor.run(op, ElementType::U8, nothing))?;
        }
        self.messages.finish()
    }

    /// If the device was aborted while it waited for others, adds them to the error.
    fn explain(&self, error: Error) -> Error {
        let awaited = self.signal.waiting_for();
        if self.signal.check().is_ok() || awaited.is_empty() {
            return error;
        }
        let error = error.context(format_args!("waiting for {}", named("device", &awaited)));
        let is_unblamed_timeout = error.kind() == ErrorKind::Timeout && error.ranks().is_empty();
        if is_unblamed_timeout { error.blaming(awaited) } else { error }
    }
}
