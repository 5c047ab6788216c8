//! A chain: programs that run one after another as one run, each on the run's arguments and on earlier results.

use std::collections::BTreeMap;

use super::id::ProgramId;
use crate::error::{Error, Result, counted, require};
use crate::wire::proto::v1;

const STEPS_MAX: usize = 4096;

/// One call of a program.
#[derive(Debug)]
pub(crate) struct ChainStep {
    /// The program's place in [`Chain::programs`].
    pub(crate) program: usize,
    /// For each parameter, the number of a value.
    pub(crate) arguments: Vec<usize>,
}

/// Its *values* are numbered from 0: first the run's arguments, and then the results of each step. Only the programs'
/// signatures tell whether those numbers are in range.
#[derive(Debug)]
pub(crate) struct Chain {
    /// Each program once, in the order of their first steps.
    pub(crate) programs: Vec<ProgramId>,
    pub(crate) steps: Vec<ChainStep>,
    /// The numbers of the values that are the run's results.
    pub(crate) results: Vec<usize>,
}

impl Chain {
    /// For each value that is used, the index of the last step that takes it. For a result, that is past the last step.
    pub(crate) fn last_uses(&self) -> BTreeMap<usize, usize> {
        let lists = self.steps.iter().map(|step| &step.arguments).chain([&self.results]);
        lists.enumerate().flat_map(|(step, values)| values.iter().map(move |&value| (value, step))).collect()
    }
}

impl TryFrom<&v1::Chain> for Chain {
    type Error = Error;

    fn try_from(message: &v1::Chain) -> Result<Self> {
        let count = message.steps.len();
        require!(
            (1..=STEPS_MAX).contains(&count),
            "the chain has {}, but must have from 1 to {STEPS_MAX}",
            counted(count, "step")
        );
        let (mut programs, mut places, mut steps) = (Vec::new(), BTreeMap::new(), Vec::new());
        for step in &message.steps {
            let id: ProgramId = step.program.parse()?;
            let program = *places.entry(id).or_insert_with(|| {
                programs.push(id);
                programs.len() - 1
            });
            let arguments = step.arguments.iter().map(|&value| value as usize).collect();
            steps.push(ChainStep { program, arguments });
        }
        let results = message.results.iter().map(|result| result.value as usize).collect();
        Ok(Self { programs, steps, results })
    }
}
