//! How runs end: the workers' reports, the root cause of a failure, deadlines, cancellation and retries.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::runs::{ActiveRun, Casualty, Certainty, RunPart};
use super::timers::Timer;
use super::{Command, Effect, PoolState, RunOutput};
use crate::cluster::model::buffer::BufferSpec;
use crate::cluster::model::id::{BufferId, RunId, WorkerId};
use crate::cluster::model::is_secondary;
use crate::cluster::model::ledger::{Claimant, Resources};
use crate::error::{Culprit, Error, ErrorKind, Quoted, Result, error, listed, named};
use crate::security::Caller;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::v1;

/// How long a stopping run waits for reports, one of which may show the root cause.
pub(super) const REPORT_WAIT_MAX: Duration = Duration::from_secs(1);
/// The pause before the first retry. It doubles with each retry, up to 64 times this.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

impl RunPart {
    fn label(&self) -> String {
        format!("worker {} ({})", Quoted(&self.worker_name), named("device", &self.devices))
    }
}

impl ActiveRun {
    /// The parts whose workers have not reported.
    pub(super) fn silent(&self) -> impl Iterator<Item = &RunPart> {
        self.parts.values().filter(|part| part.reported.is_none())
    }

    /// Names those workers and their devices.
    pub(super) fn silent_labels(&self) -> String {
        listed(self.silent().map(RunPart::label))
    }

    /// The bytes of each inline result, on one device.
    fn inline_sizes(&self) -> impl Iterator<Item = usize> {
        let results = self.submission.program.signature().results.iter().zip(&self.submission.destinations);
        results.filter(|(_, kept)| kept.is_none()).map(|(sharded, _)| sharded.shape.byte_count())
    }

    /// Puts the reported bytes in the order of results and devices.
    fn outputs(&self) -> Vec<RunOutput> {
        // A worker reports all inline results of its first device, then those of its second, and so on.
        let count = self.inline_sizes().count();
        let mut position = 0;
        let output = |destination: &Option<_>| match destination {
            Some(BufferSpec { id, .. }) => RunOutput::Buffer(*id),
            None => {
                let mut devices = vec![Bytes::new(); self.submission.program.signature().device_count()];
                for part in self.parts.values() {
                    let reported = part.reported.iter().flatten().skip(position).step_by(count);
                    for (&device, bytes) in part.devices.iter().zip(reported) {
                        devices[device] = bytes.clone();
                    }
                }
                position += 1;
                RunOutput::Inline(devices)
            }
        };
        self.submission.destinations.iter().map(output).collect()
    }
}

impl PoolState {
    /// Takes a worker's report, which it sends once all its devices of a run have stopped.
    pub(crate) fn handle_report(
        &mut self,
        now: Instant,
        worker: WorkerId,
        id: RunId,
        outcome: Result<Vec<Bytes>>,
    ) {
        let Some(record) = self.workers.get_mut(&worker) else { return };
        // The run may have ended without this report, but only now are its slots free.
        record.ledger.release(Claimant::Run(id));
        if let Some(run) = self.runs.active.get_mut(&id)
            && let Some(part) = run.parts.get(&worker).filter(|part| part.reported.is_none())
        {
            let sizes = part.devices.iter().flat_map(|_| run.inline_sizes());
            let outcome = outcome.and_then(|results| {
                if !results.iter().map(Bytes::len).eq(sizes) {
                    return Err(error!(Internal, "its results have the wrong sizes"));
                }
                Ok(results)
            });
            let failure = outcome.as_ref().err().map(|error| {
                let error = error.clone().context(format_args!("worker {}", Quoted(&record.name)));
                if error.culprit() != Culprit::Request && !is_secondary(&error) {
                    error.blaming(part.devices.clone())
                } else {
                    error
                }
            });
            if failure.is_none() {
                // Resident results take their memory from now on, though they have no handle until all succeed.
                let bytes =
                    run.submission.kept().map(|spec| spec.shard_bytes() * part.devices.len() as u64).sum();
                record.ledger.claim(Claimant::Run(id), run.owner(), Resources::memory(bytes));
            }
            run.parts.entry(worker).and_modify(|part| part.reported = Some(outcome.unwrap_or_default()));
            match failure {
                Some(error) if is_secondary(&error) => self.stop(now, id, Certainty::Echo, error),
                Some(error) => self.stop(now, id, Certainty::Origin, error),
                None if run.silent().next().is_some() => {
                    self.effects.push_back(Effect::RunChanged { run: id })
                }
                None if run.failure.is_none() && run.submission.kept().next().is_some() => {
                    self.publish_results(now, id)
                }
                None => self.finish(now, id),
            }
        }
        self.schedule(now);
    }

    /// Turns a run's resident results into buffers. The run succeeds once they have their copies.
    fn publish_results(&mut self, now: Instant, id: RunId) {
        let mut run = self.runs.remove(id).expect("its last report has just come");
        self.release_claims(&run);
        for spec in run.submission.kept() {
            let buffer = self.add_buffer(now, spec.clone());
            buffer.temporary_for =
                (!run.submission.keeps_results || run.submission.is_published).then(|| id.to_string());
            buffer.copying.run = Some(id);
            buffer.is_unpublished = true;
            self.pin_buffer(spec.id);
            for (&worker, part) in &run.parts {
                self.add_shards(spec.id, worker, &part.devices);
            }
        }
        let results = BTreeSet::from_iter(run.submission.kept().map(|spec| spec.id));
        run.uncopied = Some(results.clone());
        self.runs.insert(run);
        for buffer in results {
            self.replenish(now, buffer, None);
        }
        // If no copy was needed, the run has finished by now.
        if self.runs.active.contains_key(&id) {
            self.effects.push_back(Effect::RunChanged { run: id });
        }
    }

    /// Takes the news that one of a run's results has all the copies that it can get, or that copying has
    /// failed.
    pub(super) fn handle_result_copied(
        &mut self,
        now: Instant,
        id: RunId,
        buffer: BufferId,
        failure: Option<Error>,
    ) {
        let Some(uncopied) = self.runs.active.get_mut(&id).and_then(|run| run.uncopied.as_mut()) else {
            return;
        };
        if !uncopied.remove(&buffer) {
            return;
        }
        match failure {
            Some(error) => self.stop(now, id, Certainty::Echo, error),
            None if uncopied.is_empty() => self.finish(now, id),
            None => {}
        }
    }

    /// Ends a queued run with the results that an earlier try of its request has left.
    pub(super) fn finish_with_earlier_results(&mut self, now: Instant, id: RunId, buffers: &[BufferId]) {
        let run = self.runs.active.get_mut(&id).expect("a queued run is active");
        for (spec, &buffer) in run.submission.destinations.iter_mut().flatten().zip(buffers) {
            spec.id = buffer;
        }
        for &buffer in buffers {
            self.touch_buffer(now, buffer);
        }
        self.finish(now, id);
    }

    /// Fails the runs that still need a worker that is gone.
    pub(super) fn lose_devices(&mut self, now: Instant, worker: WorkerId, reason: &Error) {
        let mut failures = Vec::new();
        for (&id, run) in self.runs.active.iter_mut().filter(|(_, run)| run.needs(worker)) {
            let part = run.parts.get_mut(&worker).expect("the run needs the worker");
            let was_running = part.reported.replace(Vec::new()).is_none();
            if was_running && run.casualties.iter().all(|casualty| casualty.worker != worker) {
                run.casualties.push(Casualty { worker, name: part.worker_name.clone() });
            }
            let error = error!(PeerLost, "{} was lost: {reason}", part.label());
            failures.push((id, error.blaming(part.devices.iter().copied())));
        }
        for (id, error) in failures {
            self.stop(now, id, Certainty::LostWorker, error);
        }
    }

    /// Stops a run as a client does, and describes it.
    pub(crate) fn cancel_run(&mut self, now: Instant, caller: Caller, id: RunId) -> Result<v1::Run> {
        self.describe_run(now, caller, id)?;
        self.stop_run(now, id, error!(Cancelled, "the run was cancelled"));
        self.describe_run(now, caller, id)
    }

    /// Stops a run for a reason from outside. Does nothing if it has finished.
    pub(crate) fn stop_run(&mut self, now: Instant, id: RunId, cause: Error) {
        self.runs.active.entry(id).and_modify(|run| run.is_given_up = true);
        if self.runs.active.get(&id).is_some_and(|run| run.failure.is_none()) {
            self.stop(now, id, Certainty::Decided, cause);
            self.schedule(now);
        }
    }

    /// Stops a run whose deadline has passed, or finishes a stopping run that has waited long enough for
    /// reports.
    pub(super) fn handle_run_timeout(&mut self, now: Instant, id: RunId) {
        let Some(run) = self.runs.active.get(&id) else { return };
        if run.failure.is_some() {
            self.finish(now, id);
            self.schedule(now);
        } else if run.placed.is_some() && run.uncopied.is_none() {
            self.stop_run(now, id, error!(Timeout, "the run's deadline passed"));
        } else {
            let waiting_for = self.waiting_for(run);
            self.stop_run(
                now,
                id,
                error!(Timeout, "the run's deadline passed while it waited for {waiting_for}"),
            );
        }
    }

    /// Records one more account of a run's failure, and keeps the most certain. The first one aborts the run
    /// on all its workers. It finishes once they have all reported.
    pub(super) fn stop(&mut self, now: Instant, id: RunId, certainty: Certainty, error: Error) {
        let Some(run) = self.runs.active.get_mut(&id) else { return };
        let silent: Vec<WorkerId> =
            run.parts.iter().filter(|(_, part)| part.reported.is_none()).map(|(&id, _)| id).collect();
        match &mut run.failure {
            // A device's account of a deadline is better than ours: it says where it was, and whom it waited for.
            Some((Certainty::Decided, cause)) => {
                if cause.kind() == ErrorKind::Timeout
                    && error.kind() == cause.kind()
                    && cause.ranks().is_empty()
                {
                    *cause = error;
                }
            }
            Some(known) if known.0 < certainty => *known = (certainty, error),
            Some(_) => {}
            None => {
                let echo = error!(PeerLost, "the run failed on another worker");
                let failure = Some(if certainty == Certainty::Decided { &error } else { &echo }.into());
                run.failure = Some((certainty, error));
                let wait_ends = now + REPORT_WAIT_MAX;
                self.timers
                    .set(Timer::Run(id), run.submission.answer_by.map_or(wait_ends, |by| by.min(wait_ends)));
                for &worker in &silent {
                    self.send(
                        worker,
                        Command::Abort(pool::Abort { run: id.to_string(), failure: failure.clone() }),
                    );
                }
            }
        }
        if silent.is_empty() {
            self.finish(now, id)
        } else {
            self.effects.push_back(Effect::RunChanged { run: id })
        }
    }

    /// Frees a run's claims on the workers that have reported. The others keep theirs until they do.
    fn release_claims(&mut self, run: &ActiveRun) {
        for (&worker, _) in run.parts.iter().filter(|(_, part)| part.reported.is_some()) {
            self.workers
                .entry(worker)
                .and_modify(|record| record.ledger.release(Claimant::Run(run.submission.id)));
        }
    }

    /// Makes a run's resident results the client's, or drops them if the run has failed.
    fn settle_results(&mut self, now: Instant, run: &mut ActiveRun) {
        if run.uncopied.is_none() {
            // The results never became buffers here, but the workers whose devices succeeded hold their shards.
            if run.failure.is_some() {
                for &worker in run.parts.keys() {
                    self.forget_buffers(worker, run.submission.kept().map(|spec| spec.id));
                }
            }
            return;
        }
        for spec in run.submission.destinations.iter_mut().flatten() {
            // If an earlier try of the request has left this result, the client gets that handle again.
            let own = spec.id;
            let earlier = self.buffers.earlier_result(spec).filter(|_| run.failure.is_none());
            if let Some(buffer) = self.buffers.by_id.get_mut(&own) {
                buffer.copying.run = None;
                buffer.is_unpublished = false;
            }
            self.unpin_buffer(now, own);
            if run.failure.is_some() || earlier.is_some() {
                self.retire_buffer(own);
            }
            spec.id = earlier.unwrap_or(own);
            self.touch_buffer(now, spec.id);
        }
    }

    /// Makes a new attempt of a failed run, which is queued after a pause.
    fn retry(&mut self, now: Instant, mut run: ActiveRun, cause: Error) {
        let id = run.submission.id;
        self.timers.set(Timer::Retry(id), now + RETRY_PAUSE * (1 << run.retried.min(6)));
        if let Some(deadline) = run.submission.deadline {
            self.timers.set(Timer::Run(id), deadline);
        }
        // Nothing that the last attempt left, on a link or on a worker, may pass for this one's.
        run.submission.secret = run.submission.secret.successor();
        for spec in run.submission.destinations.iter_mut().flatten() {
            spec.id = BufferId(spec.id.0.successor());
        }
        self.runs.insert(ActiveRun {
            retried: run.retried + 1,
            suspects: run.suspects,
            casualties: run.casualties,
            earlier_failure: Some(cause),
            ..ActiveRun::new(now, run.number, run.submission)
        });
        self.effects.push_back(Effect::RunChanged { run: id });
    }

    /// Counts a failure against the workers of `devices`, and marks one of them for the retry to avoid.
    fn blame_workers(&mut self, now: Instant, run: &mut ActiveRun, devices: &[usize]) {
        let has = |part: &RunPart, device| part.devices.binary_search(device).is_ok();
        for (&worker, part) in &run.parts {
            if devices.iter().any(|device| has(part, device)) {
                self.count_failure(now, &part.worker_name);
            }
            // A cut link blames the devices at both ends. It is enough to avoid one of them.
            if devices.last().is_some_and(|device| has(part, device)) {
                run.suspects.push(worker);
            }
        }
    }

    /// Ends an attempt. The run is retried unless it was at fault itself, and otherwise it gets its
    /// [`Effect::RunFinished`].
    fn finish(&mut self, now: Instant, id: RunId) {
        let Some(mut run) = self.runs.remove(id) else { return };
        self.timers.clear(Timer::Run(id));
        self.timers.clear(Timer::Retry(id));
        self.release_claims(&run);
        self.settle_results(now, &mut run);
        let outcome = match run.failure.take() {
            None => {
                for part in run.parts.values() {
                    self.failures.clear(&part.worker_name);
                }
                Ok(run.outputs())
            }
            Some((certainty, cause)) => {
                let culprit =
                    if certainty == Certainty::Decided { Culprit::Request } else { cause.culprit() };
                // A lost worker's failure was counted when it was removed, once for all its runs.
                if culprit == Culprit::Worker && certainty != Certainty::LostWorker {
                    self.blame_workers(now, &mut run, cause.ranks());
                }
                let may_retry =
                    culprit != Culprit::Request && !run.is_given_up && run.retried < run.submission.retries;
                let cause = with_silent_workers(cause, &run);
                match may_retry.then(|| self.next_step_of(&run).map(drop)) {
                    Some(Ok(())) => return self.retry(now, run, cause),
                    Some(Err(why)) => Err(cause.followed_by(format_args!("; it cannot run again: {why}"))),
                    None => Err(cause),
                }
            }
        };
        // This tells the client, too, not to try again.
        let is_deadly = self.deadliness(&run).is_some();
        let outcome =
            outcome.map_err(|cause| if is_deadly { cause.caused_by(Culprit::Request) } else { cause });
        self.buffers.remove_shard_count(run.owner(), run.submission.kept_shard_count());
        for buffer in run.submission.buffers() {
            self.unpin_buffer(now, buffer);
        }
        self.touch_programs(now, run.submission.program.programs());
        let mut description = self.describe_finished(now, &run, outcome.as_ref().err());
        for awaited in run.submission.awaited_runs() {
            self.runs.dependents.entry(awaited).and_modify(|dependents| _ = dependents.remove(&id));
        }
        self.pass_results(now, id, &description);
        self.runs.add_finished(&self.settings.budget, &run, description.clone());
        if outcome.is_ok() {
            description.timelines = run.parts.into_values().flat_map(|part| part.timelines).collect();
            description.timelines.sort_by_key(|timeline| timeline.device);
        }
        self.effects.push_back(Effect::RunFinished { run: id, description, outcome });
    }
}

/// Adds to an error which workers never reported.
fn with_silent_workers(cause: Error, run: &ActiveRun) -> Error {
    if run.silent().next().is_none() {
        return cause;
    }
    let silent = run.silent().flat_map(|part| part.devices.iter().copied());
    let ranks = if cause.ranks().is_empty() { silent.collect() } else { cause.ranks().to_vec() };
    Error::new(cause.kind(), format_args!("{cause}; no answer came from {}", run.silent_labels()))
        .blaming(ranks)
        .caused_by(cause.culprit())
        .with_node(cause.node().map(str::to_owned))
}
