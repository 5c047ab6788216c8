//! The life of one background run: it is submitted when it can be, followed, published and recorded.
//!
//! A run that is found unfinished in the store starts again from its beginning. It publishes under its own id as the request's,
//! so it never makes two versions.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::submission::{Attempt, Job, Submitted, now_unix_nanos, running};
use super::{Background, BackgroundRun, has_finished, record};
use crate::cluster::budget::Purpose;
use crate::cluster::coordinator::compile::UncompiledProgram;
use crate::cluster::coordinator::names::{Contents, Publication};
use crate::cluster::coordinator::request::Pinned;
use crate::cluster::coordinator::state::StoredProgram;
use crate::cluster::model::id::{BufferId, RunId};
use crate::cluster::store::Store;
use crate::error::{Culprit, Error, ErrorKind, Result, error};
use crate::security::{Caller, Owner};
use crate::system::id::{Id, abridged};
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::v1::publish_request::{Source, source};
use crate::wire::proto::v1::{self, RunState};

/// The pause before a step that may succeed later is tried again.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// A failure that a lost worker may have caused counts only after this long. The whole pool may be ending, and the next
/// coordinator then starts the run again.
const DOUBT_TIME: Duration = Duration::from_secs(1);
/// How often a run is submitted again after its named arguments were lost from memory, or idle versions have made room for it.
const RELOADS_MAX: usize = 3;
/// How often the publishing of results is tried while a worker or the store fails.
const PUBLISH_TRIES_MAX: usize = 20;

/// Covers all that tells two requests with one id apart.
fn digest_of(request: &v1::StartRunRequest, execution: &v1::ExecuteRequest) -> String {
    if execution.request_id.is_empty() {
        return String::new();
    }
    let mut parts = vec![execution.request_id.clone().into_bytes(), Vec::new()];
    execution.source.iter().for_each(|source| source.encode(&mut parts[1]));
    parts.extend(request.publication.iter().map(|publication| publication.name.clone().into_bytes()));
    parts.extend(execution.arguments.iter().map(Message::encode_to_vec));
    for (name, value) in BTreeMap::from_iter(&execution.named_arguments) {
        parts.extend([name.clone().into_bytes(), value.encode_to_vec()]);
    }
    Id::digest(parts.iter().map(Vec::as_slice)).to_string()
}

fn results_of(finished: &v1::Run) -> Vec<BufferId> {
    finished.result_buffers.iter().filter_map(|handle| handle.parse().ok()).collect()
}

fn failed(run: &v1::Run, error: &Error) -> v1::Run {
    let state = if error.kind() == ErrorKind::Cancelled { RunState::Cancelled } else { RunState::Failed };
    v1::Run { state: state.into(), failure: Some(error.into()), waiting_for: String::new(), ..run.clone() }
}

impl BackgroundRun {
    fn new(id: RunId, owner: Owner, record: &pool::StoredRun) -> Arc<Self> {
        Arc::new(Self {
            id,
            owner,
            started_unix_nanos: record.started_unix_nanos,
            request_digest: record.request_digest.clone(),
            description: watch::Sender::new(record.run.clone().unwrap_or_default()),
            cancelled: CancellationToken::new(),
            starting: Arc::default(),
            memory: Mutex::default(),
        })
    }

    pub(super) fn show(&self, description: v1::Run) {
        self.description
            .send_modify(|shown| *shown = v1::Run { is_durable: shown.is_durable, ..description });
    }

    pub(super) fn show_wait(&self, state: RunState, waiting_for: String) {
        self.description.send_if_modified(|shown| {
            shown.set_state(state);
            std::mem::replace(&mut shown.waiting_for, waiting_for) != shown.waiting_for
        });
    }
}

impl Background {
    /// Starts a run, and returns once the store has it. It goes on even if the caller stops waiting.
    pub(in crate::cluster::coordinator) async fn start(
        self: &Arc<Self>,
        caller: Caller,
        request: v1::StartRunRequest,
        mut execution: v1::ExecuteRequest,
    ) -> Result<v1::Run> {
        self.catalog.until_open().await?;
        let (id, owner) = (RunId::random(), caller.owner);
        let description = v1::Run {
            id: id.to_string(),
            name: abridged(&execution.name),
            state: RunState::Queued.into(),
            owner: owner.to_string(),
            priority: execution.priority,
            is_durable: self.catalog.store().is_some() && execution.leased_devices.is_none(),
            ..Default::default()
        };
        let (started_unix_nanos, request_digest) = (now_unix_nanos(), digest_of(&request, &execution));
        let record = pool::StoredRun {
            run: Some(description),
            started_unix_nanos,
            request_digest,
            ..Default::default()
        };
        let run = BackgroundRun::new(id, owner, &record);
        let turn = Arc::clone(&run.starting).lock_owned().await;
        if let Some(earlier) = self.add(&run)? {
            return self.await_start(&earlier).await;
        }
        let background = Arc::clone(self);
        let starting = tokio::spawn(async move {
            let _turn = turn;
            let begin = async {
                if background.store_of(&run).is_some() {
                    background.catalog.store_arguments((owner, id), &mut execution).await?;
                }
                let pinned = background.submitter().pin(caller, &mut execution, true).await?;
                if background.store_of(&run).is_some() {
                    background.catalog.claim(id, &pinned.versions);
                }
                let request = Bytes::from(
                    v1::StartRunRequest { execution: Some(execution), ..request }.encode_to_vec(),
                );
                let memory = background.offload.budget.reserve(
                    owner,
                    Purpose::Run,
                    4096 + 2 * request.len() as u64,
                )?;
                background
                    .begin(Job { run: Arc::clone(&run), request, pinned, is_resumed: false, _memory: memory })
                    .await
            };
            let outcome = begin.await.map(|()| background.describe(&run));
            if outcome.is_err() {
                background.runs.lock().remove(&id);
                background.catalog.drop_arguments(|other| other == id);
            }
            outcome
        });
        starting.await.map_err(|_| error!(Unavailable, "the coordinator is stopping"))?
    }

    /// Answers a repeat, once the first try of its request has been answered.
    async fn await_start(&self, earlier: &BackgroundRun) -> Result<v1::Run> {
        drop(earlier.starting.lock().await);
        let has_started = self.runs.lock().contains_key(&earlier.id);
        if has_started {
            Ok(self.describe(earlier))
        } else {
            Err(error!(Unavailable, "an earlier try of the request has just failed"))
        }
    }

    /// Submits a new run, so that a fault in its request goes to the caller, and stores it.
    async fn begin(self: &Arc<Self>, job: Job) -> Result<()> {
        let submitted = self.submit(&job, Attempt::First).await?;
        if let Some(store) = self.store_of(&job.run) {
            let programs = job.pinned.programs.iter().map(|program| program.to_message()).collect();
            let record = record::of(&job.run, job.run.description.borrow().clone());
            let record = pool::StoredRun { request: job.request.clone(), programs, ..record };
            if let Err(cause) = record::write(store, &job.run, &record).await {
                self.driver.with(|state, now| state.stop_run(now, job.run.id, cause.clone()));
                self.catalog.discard(record::path(job.run.owner, job.run.id));
                if let Some(mut submitted) = submitted {
                    let finished = submitted.updates.wait_for(has_finished).await.map(|run| run.clone());
                    finished.iter().for_each(|finished| self.release_results(job.run.owner, finished));
                }
                return Err(cause.context("cannot start the run"));
            }
        }
        let background = Arc::clone(self);
        self.spawn(async move {
            background.complete(&job.run, background.run_to_end(&job, submitted).await).await
        });
        Ok(())
    }

    /// A coordinator that stops leaves its runs as the store has them.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stopped = self.driver.stopped.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = stopped.cancelled() => {}
                () = task => {}
            }
        });
    }

    /// Finds the runs in the store, and starts those again that have not finished.
    pub(in crate::cluster::coordinator) async fn resume(
        self: &Arc<Self>,
        store: &Store,
        owners: &[Owner],
    ) -> Result<()> {
        let mut found = Vec::new();
        for &owner in owners {
            found.extend(
                record::read_all(store, owner).await?.into_iter().map(|(id, record)| (id, owner, record)),
            );
        }
        found.sort_by_key(|(.., record)| record.started_unix_nanos);
        let mut unfinished = Vec::new();
        for (id, owner, record) in found {
            let run = BackgroundRun::new(id, owner, &record);
            self.runs.lock().insert(id, Arc::clone(&run));
            if has_finished(&run.description.borrow()) {
                self.count_memory(&run);
                continue;
            }
            run.show_wait(RunState::Queued, "the pool, after a restart of the coordinator".to_owned());
            // Its versions are found now, before anything can drop them.
            let request = v1::StartRunRequest::decode(record.request.clone())
                .map_err(|cause| error!(Internal, "{cause}"));
            let versions =
                request.and_then(|it| self.catalog.pin_now(owner, &mut it.execution.unwrap_or_default()));
            versions.iter().for_each(|versions| self.catalog.claim(id, versions));
            unfinished.push((run, record, versions));
        }
        let needed = HashSet::<RunId>::from_iter(unfinished.iter().map(|(run, ..)| run.id));
        self.catalog.drop_arguments(|id| !needed.contains(&id));
        for (run, record, versions) in unfinished {
            let background = Arc::clone(self);
            self.spawn(async move {
                let resume = async {
                    let mut pinned = Pinned { versions: versions?, programs: Vec::new() };
                    for program in record.programs {
                        let uncompiled = UncompiledProgram::of_stored(StoredProgram {
                            owner: run.owner,
                            ..program.try_into()?
                        });
                        pinned.programs.push(uncompiled.compile(&background.offload).await?);
                    }
                    let _memory =
                        background.offload.budget.force(run.owner, Purpose::Run, record.request.len() as u64);
                    let job = Job {
                        run: Arc::clone(&run),
                        request: record.request,
                        pinned,
                        is_resumed: true,
                        _memory,
                    };
                    background.run_to_end(&job, None).await
                };
                background.complete(&run, resume.await).await;
            });
        }
        owners.iter().for_each(|&owner| self.forget_oldest(owner));
        Ok(())
    }

    /// Returns the run's last description.
    async fn run_to_end(&self, job: &Job, mut submitted: Option<Submitted>) -> Result<v1::Run> {
        let (run, (_, publication, result_names)) = (&job.run, self.request_of(job)?);
        let earlier =
            publication.as_ref().filter(|_| job.is_resumed).map(|it| self.catalog.check_publication(it));
        if let Some(version) = earlier.transpose()?.flatten() {
            let state = RunState::Succeeded.into();
            let shown = run.description.borrow().clone();
            return Ok(v1::Run {
                state,
                version: Some(version.summary()),
                waiting_for: String::new(),
                ..shown
            });
        }
        let mut reloads = 0;
        let finished = loop {
            if run.cancelled.is_cancelled() && submitted.is_none() {
                return Err(error!(Cancelled, "the run was cancelled"));
            }
            let Some(Submitted { updates, held }) = submitted.take() else {
                let attempt = if job.is_resumed || reloads > 0 { Attempt::AfterLoss } else { Attempt::Later };
                submitted = self.submit(job, attempt).await?;
                if submitted.is_none() {
                    run.cancelled.run_until_cancelled(tokio::time::sleep(RETRY_INTERVAL)).await;
                }
                continue;
            };
            let finished = self.follow(run, updates).await;
            let Some(failure) = finished.failure.clone().map(Error::from) else { break finished };
            let may_be_loss = matches!(
                failure.kind(),
                ErrorKind::PeerLost | ErrorKind::FailedPrecondition | ErrorKind::ResourceExhausted
            );
            if !may_be_loss || self.store_of(run).is_none() {
                break finished;
            }
            // Others were in its way when its turn came. It lets go of its versions, and waits.
            if failure.culprit() == Culprit::Load && finished.placements.is_empty() && finished.retries == 0 {
                drop(held);
                run.cancelled.run_until_cancelled(tokio::time::sleep(RETRY_INTERVAL)).await;
                continue;
            }
            tokio::time::sleep(DOUBT_TIME).await;
            reloads += 1;
            if !(self.catalog.can_make_room(&failure) || held.is_any_lost()) || reloads > RELOADS_MAX {
                break finished;
            }
        };
        let Some(publication) = publication.filter(|_| finished.failure.is_none()) else {
            return Ok(finished);
        };
        run.show(running(finished.clone(), "its results to be published"));
        // If this fails, the description still names the results' buffers.
        let version = self.publish(publication, &finished.result_buffers, result_names).await;
        let version = version
            .inspect_err(|_| self.driver.with(|state, _| state.make_lasting(&results_of(&finished))))?;
        self.release_results(run.owner, &finished);
        Ok(v1::Run { version: Some(version), result_buffers: Vec::new(), ..finished })
    }

    /// Shows the state machine's descriptions, and returns that of the finished run without showing it.
    async fn follow(&self, run: &BackgroundRun, mut updates: watch::Receiver<v1::Run>) -> v1::Run {
        if run.cancelled.is_cancelled() {
            drop(self.driver.with(|state, now| state.cancel_run(now, Caller::OPERATOR, run.id)));
        }
        loop {
            let description = updates.borrow_and_update().clone();
            if has_finished(&description) {
                return description;
            }
            run.show(description);
            if updates.changed().await.is_err() {
                return updates.borrow().clone();
            }
        }
    }

    async fn publish(
        &self,
        publication: Publication,
        buffers: &[String],
        names: Vec<String>,
    ) -> Result<v1::Version> {
        let names = names.into_iter().chain((0..).map(|index| format!("out{index}")));
        let source =
            |(buffer, name): (&String, _)| Source { name, kind: Some(source::Kind::Buffer(buffer.clone())) };
        let sources = Vec::from_iter(buffers.iter().zip(names).map(source));
        let mut tries = 1;
        loop {
            match self.catalog.publish(publication.clone(), Contents::Tensors(sources.clone())).await {
                Ok(version) => return Ok(version.summary()),
                Err(cause) if tries < PUBLISH_TRIES_MAX && (cause.is_retryable() || is_fault(&cause)) => {
                    tries += 1
                }
                Err(cause) => {
                    tokio::time::sleep(DOUBT_TIME).await;
                    return Err(cause);
                }
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    fn release_results(&self, owner: Owner, finished: &v1::Run) {
        let buffers = results_of(finished);
        self.driver.with(|state, now| state.release_buffers(now, Caller::client(owner), &buffers));
    }

    /// Stores how the run has ended, and only then shows it.
    async fn complete(&self, run: &BackgroundRun, outcome: Result<v1::Run>) {
        let shown = run.description.borrow().clone();
        let mut finished = v1::Run {
            is_durable: shown.is_durable,
            ..outcome.unwrap_or_else(|error| failed(&shown, &error))
        };
        while let Some(store) = self.store_of(run)
            && let Err(cause) = record::write(store, run, &record::of(run, finished.clone())).await
        {
            // Another coordinator has the store, and the run with it.
            if cause.kind() == ErrorKind::FailedPrecondition {
                finished = failed(&shown, &cause);
                break;
            }
            run.show_wait(RunState::Running, format!("the store to take its end: {cause}"));
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
        self.catalog.drop_arguments(|id| id == run.id);
        run.show(finished);
        self.count_memory(run);
        self.forget_oldest(run.owner);
    }

    fn count_memory(&self, run: &BackgroundRun) {
        let bytes = 1024 + 4 * run.description.borrow().encoded_len() as u64;
        *run.memory.lock() = Some(self.offload.budget.force(run.owner, Purpose::Buffer, bytes));
    }
}

/// Whether a worker, the network or the store is at fault, and not the request.
fn is_fault(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::PeerLost | ErrorKind::Io)
}
