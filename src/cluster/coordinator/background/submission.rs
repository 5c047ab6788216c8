//! Giving a background run to the pool's state machine, and deciding whether it waits if that refuses.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use prost::Message;
use tokio::sync::watch;

use super::{Background, BackgroundRun, has_finished};
use crate::cluster::budget::Reservation;
use crate::cluster::coordinator::names::{HeldBuffers, Publication};
use crate::cluster::coordinator::request::{Pinned, Submitter};
use crate::cluster::coordinator::state::Submission;
use crate::cluster::model::id::RunId;
use crate::cluster::store::Store;
use crate::error::{Error, ErrorKind, Result, counted, error, require};
use crate::security::Caller;
use crate::wire::duration;
use crate::wire::proto::v1::value::Kind;
use crate::wire::proto::v1::{self, RunState};

/// What it takes to submit a run, at first or again.
pub(super) struct Job {
    pub(super) run: Arc<BackgroundRun>,
    /// A `v1::StartRunRequest`, which takes less memory so.
    pub(super) request: Bytes,
    pub(super) pinned: Pinned,
    /// Whether an earlier coordinator took it, and may have published its results.
    pub(super) is_resumed: bool,
    pub(super) _memory: Reservation,
}

/// A submission that the state machine has taken.
pub(super) struct Submitted {
    pub(super) updates: watch::Receiver<v1::Run>,
    pub(super) held: HeldBuffers,
}

/// Why a run is given to the state machine.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Attempt {
    /// Its caller waits for the answer.
    First,
    /// It had to wait.
    Later,
    /// The coordinator has restarted, or its arguments were lost. It then waits for a pool that fits.
    AfterLoss,
}

pub(super) fn now_unix_nanos() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

impl Background {
    pub(super) fn submitter(&self) -> Submitter<'_> {
        Submitter { driver: &self.driver, offload: &self.offload, catalog: &self.catalog }
    }

    pub(super) fn store_of(&self, run: &BackgroundRun) -> Option<&Store> {
        self.catalog.store().filter(|_| run.description.borrow().is_durable)
    }

    /// The run's request, and the publication that it asks for.
    pub(super) fn request_of(
        &self,
        job: &Job,
    ) -> Result<(v1::ExecuteRequest, Option<Publication>, Vec<String>)> {
        let request =
            v1::StartRunRequest::decode(job.request.clone()).map_err(|cause| error!(Internal, "{cause}"))?;
        let publication =
            request.publication.map(|it| Publication::new(job.run.owner, it, job.run.id.to_string()));
        Ok((request.execution.unwrap_or_default(), publication.transpose()?, request.result_names))
    }

    /// Gives the run to the state machine. Returns `None` if it must wait for something first, which its description then says.
    pub(super) async fn submit(&self, job: &Job, attempt: Attempt) -> Result<Option<Submitted>> {
        let (run, caller) = (&job.run, Caller::client(job.run.owner));
        let (mut execution, publication, result_names) = self.request_of(job)?;
        if let Some(publication) = &publication {
            self.catalog.check_publication(publication)?;
            Publication::check_names(result_names.iter().map(String::as_str))?;
        }
        if let Some(timeout) = duration::decode("timeout", execution.timeout)? {
            let left = timeout.saturating_sub(Duration::from_nanos(
                now_unix_nanos().saturating_sub(run.started_unix_nanos),
            ));
            if left.is_zero() {
                return Err(error!(Timeout, "the run's timeout passed before it could start"));
            }
            execution.timeout = Some(duration::encode(left));
        }
        if let Some(awaited) = self.take_results(caller, &mut execution)? {
            run.show_wait(RunState::Queued, format!("the results of run {awaited}"));
            return Ok(None);
        }
        execution.wait_for_pool |= attempt == Attempt::AfterLoss;
        execution.keep_results = true;
        // By its own id, it finds the results that it left before a restart, and never those of another run.
        execution.request_id = run.id.to_string();
        let waits_for_pool = execution.wait_for_pool;
        let should_wait = |refusal: &Error| match refusal.kind() {
            // Unless the store has a new run's arguments, its caller must keep them and try again.
            ErrorKind::ResourceExhausted if refusal.is_retryable() => {
                attempt != Attempt::First || self.store_of(run).is_some()
            }
            ErrorKind::ResourceExhausted => waits_for_pool,
            // A new run's caller is still there to be told of a fault.
            ErrorKind::Unavailable | ErrorKind::PeerLost => attempt != Attempt::First,
            _ => false,
        };
        // Runs whose versions do not fit together would otherwise load them at once, and crowd each other out each time.
        let needs_turn = attempt != Attempt::First && !job.pinned.versions.is_empty();
        let _turn = if needs_turn { Some(self.waiting_turn.lock().await) } else { None };
        let is_published = publication.is_some();
        let submitted = async {
            let mut earlier = None;
            loop {
                let (submission, held) =
                    self.submitter().submission(caller, execution.clone(), &job.pinned, None).await?;
                let count = submission.program.signature().results.len();
                let (results, names) = (counted(count, "result"), counted(result_names.len(), "name"));
                require!(
                    [0, count].contains(&result_names.len()),
                    "the program has {results}, but result_names has {names}"
                );
                match self.driver.start(Submission { id: run.id, is_published, ..submission }) {
                    // Its own versions are held meanwhile. Freeing those would only have them loaded again.
                    Err(refusal) if earlier.is_none() && self.catalog.can_make_room(&refusal) => {
                        earlier = Some(held)
                    }
                    started => return Ok(Submitted { updates: started?, held }),
                }
            }
        };
        match submitted.await {
            Ok(submitted) => {
                let description = submitted.updates.borrow().clone();
                // One that has finished already is shown so only once all is done.
                run.show(if has_finished(&description) {
                    running(description, "its end")
                } else {
                    description
                });
                Ok(Some(submitted))
            }
            Err(refusal) if should_wait(&refusal) => {
                run.show_wait(RunState::Queued, format!("the pool: {refusal}"));
                Ok(None)
            }
            Err(refusal) => Err(refusal),
        }
    }

    /// Turns the results of background runs that the state machine does not know into their buffers. Returns such a run if
    /// it has not finished.
    fn take_results(&self, caller: Caller, execution: &mut v1::ExecuteRequest) -> Result<Option<RunId>> {
        for value in execution.arguments.iter_mut().chain(execution.named_arguments.values_mut()) {
            let Some(Kind::RunResult(v1::RunResult { run, index })) = &value.kind else { continue };
            let id = run.parse()?;
            let Some(earlier) = self.runs.lock().get(&id).filter(|run| caller.sees(run.owner)).cloned()
            else {
                continue;
            };
            if self.driver.with(|state, now| state.describe_run(now, caller, id).is_ok()) {
                continue;
            }
            let earlier = earlier.description.borrow();
            if !has_finished(&earlier) {
                return Ok(Some(id));
            }
            let missing =
                || error!(FailedPrecondition, "run {id}, whose result it takes, has left no result {index}");
            value.kind =
                Some(Kind::Buffer(earlier.result_buffers.get(*index as usize).ok_or_else(missing)?.clone()));
        }
        Ok(None)
    }
}

/// The description of a run that has finished in the state machine, but still waits for something here.
pub(super) fn running(finished: v1::Run, waiting_for: &str) -> v1::Run {
    let (state, waiting_for) = (RunState::Running.into(), waiting_for.to_owned());
    v1::Run { state, waiting_for, failure: None, timelines: Vec::new(), ..finished }
}
