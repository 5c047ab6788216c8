//! Runs that take the results of others. Such a *dependent* waits outside its queue until those have finished.

use std::time::Instant;

use super::timers::Timer;
use super::{PoolState, RunArgument, Submission};
use crate::cluster::model::id::{BufferId, RunId};
use crate::error::{Culprit, Error, Result, error};
use crate::wire::proto::v1;

/// The buffer that keeps one result of a run that has finished.
fn result_buffer(finished: &v1::Run, index: usize) -> Result<BufferId> {
    let run = &finished.id;
    if let Some(failure) = finished.failure.clone() {
        let cause = Error::from(failure);
        // Only the first failure of a series is quoted, so that the text does not grow with each dependent.
        let text = cause.to_string();
        let root = text.split_once(HAS_FAILED).map_or(&*text, |(_, root)| root);
        return Err(error!(FailedPrecondition, "run {run}{HAS_FAILED}{root}").caused_by(Culprit::Request));
    }
    let handle = finished.result_buffers.get(index);
    handle.ok_or_else(|| error!(InvalidArgument, "run {run} keeps no result {index}"))?.parse()
}

const HAS_FAILED: &str = ", whose result it takes, has failed: ";

impl Submission {
    /// The runs whose results it still waits for. One may come several times.
    pub(super) fn awaited_runs(&self) -> impl Iterator<Item = RunId> {
        let run =
            |argument: &_| if let &RunArgument::Awaited { run, .. } = argument { Some(run) } else { None };
        self.arguments.iter().filter_map(run)
    }
}

impl PoolState {
    /// Turns the results of finished runs among a new run's arguments into their buffers. Those that are left are of active
    /// runs, which its caller may see.
    pub(super) fn take_finished_results(&self, now: Instant, submission: &mut Submission) -> Result<()> {
        let caller = submission.caller;
        for (parameter, argument) in
            submission.program.signature().parameters.iter().zip(&mut submission.arguments)
        {
            let RunArgument::Awaited { run, index } = *argument else { continue };
            if self.runs.active.get(&run).is_none_or(|active| !caller.sees(active.owner())) {
                let buffer = self.describe_run(now, caller, run).and_then(|it| result_buffer(&it, index));
                *argument = RunArgument::Buffer(buffer.map_err(|error| parameter.blame(error))?);
            }
        }
        Ok(())
    }

    /// Gives the results of a run that has just finished to its dependents. Each is queued once it has all, or cannot get one.
    pub(super) fn pass_results(&mut self, now: Instant, id: RunId, finished: &v1::Run) {
        for dependent in self.runs.dependents.remove(&id).unwrap_or_default() {
            let Some(waiting) = self.runs.active.get_mut(&dependent) else { continue };
            let mut taken = Vec::new();
            for argument in &mut waiting.submission.arguments {
                let RunArgument::Awaited { run, index } = *argument else { continue };
                match (run == id).then(|| result_buffer(finished, index)) {
                    Some(Ok(buffer)) => {
                        *argument = RunArgument::Buffer(buffer);
                        taken.push(buffer);
                    }
                    Some(Err(cause)) => waiting.missing_result = Some(cause),
                    None => {}
                }
            }
            // The timer queues it. If it failed here and now, a long series of dependents would overflow the stack.
            if waiting.missing_result.is_some() || waiting.submission.awaited_runs().next().is_none() {
                self.timers.set(Timer::Retry(dependent), now);
            }
            for buffer in taken {
                self.pin_buffer(buffer);
            }
        }
    }
}
