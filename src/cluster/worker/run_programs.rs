//! What each device of a run evaluates: one program, or a chain of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::programs::{LazyProgram, LoadedPrograms};
use crate::cluster::model::chain::Chain;
use crate::error::{Result, error};
use crate::program::compile::Program;
use crate::program::run::DeviceArgument;
use crate::tensor::Tensor;
use crate::wire::proto::pool::v1 as pool;

/// The loaded programs of one run.
pub(super) struct RunPrograms {
    programs: Vec<Arc<LazyProgram>>,
    /// The chain, with the last use of each of its values. Without one there is a single program.
    chain: Option<(Chain, BTreeMap<usize, usize>)>,
}

impl RunPrograms {
    pub(super) fn new(start: &pool::Start, loaded: &mut LoadedPrograms) -> Result<Self> {
        let Some(message) = &start.chain else {
            return Ok(Self { programs: vec![loaded.take_for_run(&start.program)?], chain: None });
        };
        let chain = Chain::try_from(message)?;
        let programs = chain.programs.iter().map(|id| loaded.take_for_run(&id.to_string()));
        let last_uses = chain.last_uses();
        Ok(Self { programs: programs.collect::<Result<_>>()?, chain: Some((chain, last_uses)) })
    }

    /// Whether the run will have to compile one of them, at some cost.
    pub(super) fn await_heavy_compiling(&self) -> bool {
        self.programs.iter().any(|program| program.awaits_heavy_compiling())
    }

    /// Compiles those that no device has compiled yet.
    pub(super) fn compile(&self) -> Result<()> {
        self.programs.iter().try_for_each(|program| program.get().map(drop))
    }

    /// Gives one device's results. `evaluate` runs a program on that device.
    pub(super) fn run(
        &self,
        arguments: Vec<DeviceArgument>,
        mut evaluate: impl FnMut(&Program, Vec<DeviceArgument>) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let Some((chain, last_uses)) = &self.chain else {
            return evaluate(self.programs[0].get()?, arguments);
        };
        let mut values = Vec::from_iter(arguments.into_iter().map(Some));
        for (index, step) in chain.steps.iter().enumerate() {
            let program = self.programs[step.program].get()?;
            let arguments = pick(&values, &step.arguments)?;
            // A program that has the only reference to an array can free it early, or update it in place.
            for &value in step.arguments.iter().filter(|value| last_uses[value] == index) {
                values[value] = None;
            }
            let results = evaluate(program, arguments).map_err(|error| match chain.steps.len() {
                1 => error,
                _ => error.context(format_args!("step {index}")),
            })?;
            for (tensor, sharded) in results.into_iter().zip(&program.signature.results) {
                let is_used = last_uses.contains_key(&values.len());
                values.push(is_used.then(|| DeviceArgument { tensor, tiling: sharded.cuts().cloned() }));
            }
        }
        Ok(pick(&values, &chain.results)?.into_iter().map(|value| value.tensor).collect())
    }
}

fn pick(values: &[Option<DeviceArgument>], numbers: &[usize]) -> Result<Vec<DeviceArgument>> {
    let value = |&number: &usize| {
        values
            .get(number)
            .cloned()
            .flatten()
            .ok_or_else(|| error!(Internal, "the chain has no value {number}"))
    };
    numbers.iter().map(value).collect()
}
