//! What a run evaluates: one compiled program, or a chain of them.

use std::sync::Arc;

use super::CompiledProgram;
use crate::cluster::model::chain::Chain;
use crate::cluster::model::ledger::UNCLAIMED_BYTES_PER_SLOT;
use crate::error::{Quoted, Result, counted, error, require};
use crate::program::compile::{Parameter, ProgramSignature};
use crate::program::graph::ShardedShape;
use crate::system::id::Id;
use crate::wire::proto::v1;

/// Bounds the commands to workers, which list every argument and result of every device.
pub(crate) const DEVICE_VALUES_MAX: usize = 1 << 19;
/// Bounds the time and the memory that checking a chain takes.
const CHAIN_VALUES_MAX: usize = 1 << 18;

/// To the rest of the coordinator, a chain is a program with a signature like any other.
#[derive(Clone)]
pub(crate) enum RunProgram {
    Single(Arc<CompiledProgram>),
    Chain(Arc<CheckedChain>),
}

/// A chain whose steps fit together.
pub(crate) struct CheckedChain {
    /// As workers get it.
    pub(super) message: v1::Chain,
    programs: Vec<Arc<CompiledProgram>>,
    signature: ProgramSignature,
    digest: Id,
}

impl RunProgram {
    pub(crate) fn signature(&self) -> &ProgramSignature {
        match self {
            Self::Single(program) => &program.signature,
            Self::Chain(chain) => &chain.signature,
        }
    }

    /// A hash of what it computes, which is the same under other handles.
    pub(crate) fn digest(&self) -> Id {
        match self {
            Self::Single(program) => program.digest,
            Self::Chain(chain) => chain.digest,
        }
    }

    /// The programs that its workers must load.
    pub(super) fn programs(&self) -> &[Arc<CompiledProgram>] {
        match self {
            Self::Single(program) => std::slice::from_ref(program),
            Self::Chain(chain) => &chain.programs,
        }
    }

    /// What a run claims on each of its workers, to compile the programs there and to hold them.
    pub(super) fn compile_claim(&self) -> u64 {
        let bytes: u64 = self.programs().iter().map(|program| program.compile_bytes).sum();
        bytes.saturating_sub(UNCLAIMED_BYTES_PER_SLOT)
    }

    /// What a run claims for the links of each device.
    pub(super) fn link_claim(&self) -> u64 {
        self.signature().link_bytes.saturating_sub(UNCLAIMED_BYTES_PER_SLOT)
    }
}

impl CheckedChain {
    /// `programs` are those that `chain` names, and `chain` is the checked form of `message`.
    pub(crate) fn new(
        message: v1::Chain,
        chain: &Chain,
        programs: Vec<Arc<CompiledProgram>>,
        argument_count: usize,
    ) -> Result<Self> {
        let signatures = || programs.iter().map(|program| &program.signature);
        let first = &programs[0].signature;
        let devices = first.device_count();
        if let Some(other) = signatures().find(|it| it.device_count() != devices) {
            return Err(error!(
                InvalidArgument,
                "the chain's first program has {}, but program {} has {}",
                counted(devices, "device"),
                Quoted(&other.name),
                other.device_count()
            ));
        }
        let (parameters, shapes) = value_shapes(chain, &programs, argument_count)?;
        let result = |&value: &usize| {
            let count = shapes.len();
            let &sharded = shapes.get(value).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "a result is value {value}, but the chain has {}",
                    counted(count, "value")
                )
            })?;
            let is_whole_argument = value < argument_count && sharded.tiling.is_some();
            require!(!is_whole_argument, "argument {value} has a tiling, so it cannot be a result");
            Ok(sharded.clone())
        };
        let values = argument_count + chain.results.len();
        require!(
            values * devices <= DEVICE_VALUES_MAX,
            "{values} arguments and results on each of {} pass the limit of {DEVICE_VALUES_MAX} in all",
            counted(devices, "device")
        );
        let signature = ProgramSignature {
            name: first.name.clone(),
            grid: first.grid,
            parameters,
            results: chain.results.iter().map(result).collect::<Result<_>>()?,
            peak_bytes: peak_bytes(chain, &programs, &shapes, argument_count),
            link_bytes: signatures().map(|it| it.link_bytes).max().unwrap_or_default(),
            callback_bytes: signatures().filter_map(|it| it.callback_bytes).max(),
            depends_on_cpu: signatures().any(|it| it.depends_on_cpu),
        };
        let steps = chain.steps.iter().flat_map(|step| {
            [bytemuck::bytes_of(&programs[step.program].digest), bytemuck::cast_slice(&step.arguments)]
        });
        let digest = Id::digest(steps.chain([bytemuck::cast_slice(&chain.results)]));
        Ok(Self { message, programs, signature, digest })
    }
}

/// Gives the chain's parameters, and the shape of each of its values. A parameter has the name and the shape that the
/// first step to take it has for it.
fn value_shapes<'a>(
    chain: &Chain,
    programs: &'a [Arc<CompiledProgram>],
    argument_count: usize,
) -> Result<(Vec<Parameter>, Vec<&'a ShardedShape>)> {
    let mut parameters: Vec<Option<&Parameter>> = vec![None; argument_count];
    let mut results: Vec<&ShardedShape> = Vec::new();
    for (index, step) in chain.steps.iter().enumerate() {
        let signature = &programs[step.program].signature;
        let (count, given) = (signature.parameters.len(), step.arguments.len());
        require!(count == given, "step {index} takes {}, but got {given}", counted(count, "argument"));
        for (parameter, &value) in signature.parameters.iter().zip(&step.arguments) {
            let found = match value.checked_sub(argument_count) {
                None => Some(&parameters[value].get_or_insert(parameter).sharded),
                Some(result) => results.get(result).copied(),
            };
            let problem = match found {
                Some(found) if *found == parameter.sharded => continue,
                Some(found) => format!("it takes {}, but value {value} is {found}", parameter.sharded),
                None => format!("value {value} comes from no earlier step"),
            };
            return Err(parameter
                .blame(error!(InvalidArgument, "{problem}"))
                .context(format_args!("step {index}")));
        }
        results.extend(&signature.results);
        require!(results.len() <= CHAIN_VALUES_MAX, "the chain's steps give over {CHAIN_VALUES_MAX} values");
    }
    let taken = parameters.into_iter().enumerate().map(|(number, parameter)| {
        parameter.ok_or_else(|| error!(InvalidArgument, "no step of the chain takes argument {number}"))
    });
    let parameters = taken.collect::<Result<Vec<_>>>()?;
    let shapes = parameters.iter().map(|parameter| &parameter.sharded).chain(results).collect();
    Ok((parameters.into_iter().cloned().collect(), shapes))
}

/// The most that one device holds at once besides the run's arguments: one step's own, and the earlier results that are
/// still needed.
fn peak_bytes(
    chain: &Chain,
    programs: &[Arc<CompiledProgram>],
    shapes: &[&ShardedShape],
    argument_count: usize,
) -> u64 {
    let last_uses = chain.last_uses();
    // For each step, the bytes of the values that are free once it has ended.
    let mut freed = vec![0u128; chain.steps.len() + 1];
    let (mut held, mut peak, mut next_value) = (0u128, 0, argument_count);
    for (index, step) in chain.steps.iter().enumerate() {
        let signature = &programs[step.program].signature;
        let values = next_value..next_value + signature.results.len();
        next_value = values.end;
        let bytes = |value: usize| shapes[value].shape.byte_count() as u128;
        peak = peak.max(held + values.clone().map(bytes).sum::<u128>().max(signature.peak_bytes.into()));
        for value in values {
            held += bytes(value);
            freed[last_uses.get(&value).copied().unwrap_or(index)] += bytes(value);
        }
        held -= freed[index];
    }
    peak.try_into().unwrap_or(u64::MAX)
}
