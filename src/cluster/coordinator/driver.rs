//! Connects the state machine to the clock, to the workers' streams and to the calls that wait for an
//! outcome.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::attachments::{AttachCall, Attachment, AttachmentKey, Attachments, WorkerHandle};
use super::state::{
    BufferWishes, Effect, PoolState, RunOutput, SeatLocation, Submission, WorkerRegistration,
};
use crate::cluster::model::buffer::BufferSpec;
use crate::cluster::model::id::{AttachmentId, BufferId, RunId, SeatId, WorkerId};
use crate::error::{Error, ErrorKind, Quoted, Result, error};
use crate::metrics::{PoolFault, RunOutcome, count_faults, metrics};
use crate::security::Caller;
use crate::wire::address::Address;
use crate::wire::endpoint::endpoint;
use crate::wire::proto::v1;

/// While workers are expected, a request that does not fit is tried again this often, and whenever one joins.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// What a call that waits for a run gets: the run's description and its results.
pub(super) type RunResult = Result<(v1::Run, Vec<RunOutput>)>;

/// All that is under the driver's lock.
struct DriverState {
    state: PoolState,
    attachments: Attachments,
    /// The calls that wait for a run to finish.
    results: HashMap<RunId, oneshot::Sender<RunResult>>,
    /// The calls that stream a run's description.
    watchers: HashMap<RunId, watch::Sender<v1::Run>>,
    /// The calls that wait for a buffer's shards to be reserved.
    creations: HashMap<BufferId, oneshot::Sender<Result<v1::Buffer>>>,
    /// The new ranks that their workers have not confirmed yet. Removing one wakes the calls that wait for
    /// it.
    unconfirmed_seats: HashMap<SeatId, DropGuard>,
    /// Wakes the calls that wait for callbacks.
    callbacks_came: Arc<Notify>,
    /// When the timer task will next wake by itself.
    alarm: Option<Instant>,
}

/// Owns the [`PoolState`], and carries out its effects.
pub(super) struct PoolDriver {
    inner: Mutex<DriverState>,
    /// Wakes the timer task when a timeout has come up that is earlier than its alarm.
    alarm_moved: Notify,
    pub(super) worker_joined: Notify,
    /// Cancelled when the coordinator stops.
    pub(super) stopped: CancellationToken,
}

impl PoolDriver {
    pub(super) fn new(state: PoolState) -> Self {
        let inner = DriverState {
            state,
            attachments: Attachments::default(),
            results: HashMap::new(),
            watchers: HashMap::new(),
            creations: HashMap::new(),
            unconfirmed_seats: HashMap::new(),
            callbacks_came: Arc::default(),
            alarm: None,
        };
        Self {
            inner: Mutex::new(inner),
            alarm_moved: Notify::new(),
            worker_joined: Notify::new(),
            stopped: CancellationToken::new(),
        }
    }

    /// Calls the state machine with the time, and carries out its effects.
    pub(super) fn with<T>(&self, call: impl FnOnce(&mut PoolState, Instant) -> T) -> T {
        self.with_inner(|inner, now| call(&mut inner.state, now))
    }

    fn with_inner<T>(&self, call: impl FnOnce(&mut DriverState, Instant) -> T) -> T {
        let mut inner = self.inner.lock();
        let now = Instant::now();
        let value = call(&mut inner, now);
        inner.carry_out(now);
        if let Some(due) =
            inner.state.next_timeout().filter(|&due| inner.alarm.is_none_or(|alarm| due < alarm))
        {
            inner.alarm = Some(due);
            self.alarm_moved.notify_one();
        }
        value
    }

    /// The timer task, which calls the state machine at each of its timeouts.
    pub(super) async fn keep_time(&self) -> Infallible {
        loop {
            let alarm = self.with_inner(|inner, now| {
                inner.state.handle_timeout(now);
                inner.alarm = inner.state.next_timeout();
                inner.alarm
            });
            match alarm {
                Some(alarm) => drop(tokio::time::timeout_at(alarm.into(), self.alarm_moved.notified()).await),
                None => self.alarm_moved.notified().await,
            }
        }
    }

    /// Adds a worker in place of any earlier attachment of it. `address` is that of its gRPC services.
    pub(super) fn attach(&self, registration: WorkerRegistration, address: Address) -> Result<AttachCall> {
        let endpoint = endpoint(&registration.endpoint, &address.host)?;
        let (worker, slots, resumable) =
            (registration.id, registration.capacity.slots, registration.attachment);
        let key = AttachmentKey { worker, attachment: resumable.unwrap_or_else(AttachmentId::random) };
        let attached = self.with_inner(|inner, now| {
            inner.state.join_worker(now, registration)?;
            // If the worker had an attachment, the first effect ends that.
            if inner.attachments.of_worker(worker).is_ok()
                && let Some(effect) = inner.state.poll_effect()
            {
                inner.apply(now, effect);
            }
            let name = inner.state.worker_name(worker).unwrap_or_default().to_owned();
            tracing::info!(slots, release = endpoint.release.name, "worker {} joined", Quoted(&name));
            let handle = WorkerHandle { name, address, lost: CancellationToken::new() };
            Ok(inner.attachments.add(key, resumable.is_some(), endpoint, handle))
        });
        self.worker_joined.notify_waiters();
        attached
    }

    /// Goes on with an attachment, on a new call.
    pub(super) fn resume(&self, key: AttachmentKey) -> Result<AttachCall> {
        let call = self.inner.lock().attachments.resume(key)?;
        self.with_worker(key, |state, attachment, now| {
            tracing::info!("worker {} joined again, and has missed nothing", Quoted(&attachment.handle.name));
            state.hear_from(now, key.worker);
        });
        Ok(call)
    }

    /// Makes an attempt, and repeats it while it fails with one of `kinds` and more workers are expected.
    ///
    /// Workers are expected during the warm-up after the start. They are also expected while some are being replaced, but
    /// then they bring only room, and no buffers or programs that were unknown.
    pub(super) async fn retry_while_workers_arrive<T>(
        &self,
        kinds: &[ErrorKind],
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        loop {
            let joined = self.worker_joined.notified();
            let refusal = match attempt() {
                Err(refusal) if kinds.contains(&refusal.kind()) => refusal,
                outcome => return outcome,
            };
            // If the refusal says to try again, that is left to the client.
            let lacks_room = refusal.kind() == ErrorKind::ResourceExhausted && !refusal.is_retryable();
            let next_try = self.with(|state, now| match state.warm_up_ends() {
                Some(ends) if ends > now => Some(ends),
                _ if lacks_room && state.expects_workers() => Some(now + RETRY_INTERVAL),
                _ => None,
            });
            let Some(next_try) = next_try else {
                // The worker that ended the wait may have joined since the attempt.
                if joined.now_or_never().is_some() {
                    continue;
                }
                return Err(refusal);
            };
            drop(tokio::time::timeout_at(next_try.into(), joined).await);
        }
    }

    /// Gives the workers of an earlier coordinator time to bring these buffers back. It does not fail if they
    /// do not, since the caller's next step says so.
    pub(super) async fn await_buffers(&self, caller: Caller, buffers: &[BufferId]) {
        let check =
            || self.with(|state, _| buffers.iter().try_for_each(|&id| state.check_buffer(caller, id)));
        if !buffers.is_empty() {
            drop(
                self.retry_while_workers_arrive(&[ErrorKind::NotFound, ErrorKind::FailedPrecondition], check)
                    .await,
            );
        }
    }

    /// Starts to drain a worker. The channel closes when the worker leaves the pool, and holds whether it was
    /// drained.
    pub(super) fn drain(
        &self,
        name: &str,
        grace: Duration,
    ) -> Result<(AttachmentKey, watch::Receiver<bool>)> {
        self.with_inner(|inner, now| {
            let worker = inner.state.worker_named(name)?;
            let attachment = inner.attachments.of_worker(worker)?;
            inner.state.drain(now, worker, grace);
            Ok((attachment.call.key, attachment.is_drained.subscribe()))
        })
    }

    /// Like [`Self::with`], but only if the attachment has not ended.
    pub(super) fn with_worker<T>(
        &self,
        key: AttachmentKey,
        call: impl FnOnce(&mut PoolState, &mut Attachment, Instant) -> T,
    ) -> Option<T> {
        self.with_inner(|inner, now| Some(call(&mut inner.state, inner.attachments.get(key)?, now)))
    }

    /// The worker that serves a transfer of this shard, and the shard's size.
    pub(super) fn holder(
        &self,
        caller: Caller,
        buffer: BufferId,
        shard: usize,
    ) -> Result<(WorkerHandle, u64)> {
        self.with_inner(|inner, now| {
            let (worker, bytes) = inner.state.locate_shard(now, caller, buffer, shard)?;
            Ok((inner.holder(worker)?, bytes))
        })
    }

    /// The worker of the rank that `locate` finds. If that does not take requests for the rank yet, it also
    /// returns a token that is cancelled once it does.
    pub(super) fn host(
        &self,
        locate: impl FnOnce(&mut PoolState, Instant) -> Result<SeatLocation>,
    ) -> Result<(WorkerHandle, Option<CancellationToken>)> {
        self.with_inner(|inner, now| {
            let SeatLocation { seat, worker, is_confirmed } = locate(&mut inner.state, now)?;
            let holder = inner.holder(worker)?;
            let confirmed = (!is_confirmed).then(|| {
                let guard = inner
                    .unconfirmed_seats
                    .entry(seat)
                    .or_insert_with(|| CancellationToken::new().drop_guard());
                guard.token().clone()
            });
            Ok((holder, confirmed))
        })
    }

    /// Starts to create a buffer. If the receiver is dropped, the buffer is released.
    pub(super) fn create_buffer(
        &self,
        caller: Caller,
        spec: BufferSpec,
        wishes: BufferWishes,
    ) -> Result<oneshot::Receiver<Result<v1::Buffer>>> {
        self.with_inner(|inner, now| {
            let (id, (sender, created)) = (spec.id, oneshot::channel());
            inner.state.create_buffer(now, caller, spec, wishes)?;
            inner.creations.insert(id, sender);
            Ok(created)
        })
    }

    /// Waits for the next batch of a run's callbacks.
    pub(super) async fn read_callbacks(
        &self,
        caller: Caller,
        request: &v1::ReadCallbacksRequest,
    ) -> v1::ReadCallbacksResponse {
        let callbacks_came = Arc::clone(&self.inner.lock().callbacks_came);
        loop {
            let came = callbacks_came.notified();
            if let Some(batch) = self.with(|state, _| state.read_callbacks(caller, request)) {
                return batch;
            }
            came.await;
        }
    }

    /// Submits a run, or takes over the wait for that of an earlier try of its request. If the receiver is dropped, the
    /// run's resident results are released.
    pub(super) fn execute(&self, submission: Submission) -> Result<(RunId, oneshot::Receiver<RunResult>)> {
        self.with_inner(|inner, now| {
            let earlier = inner.state.run_to_share(&submission).filter(|run| inner.results.contains_key(run));
            let (id, (sender, outcome)) = (earlier.unwrap_or(submission.id), oneshot::channel());
            if earlier.is_none() {
                inner.state.submit(now, submission)?;
            }
            if let Some(replaced) = inner.results.insert(id, sender) {
                drop(replaced.send(Err(error!(Cancelled, "its request was repeated"))));
            }
            Ok((id, outcome))
        })
    }

    /// Submits a run that no call waits for, and follows its description as [`Self::watch`] does.
    pub(super) fn start(&self, submission: Submission) -> Result<watch::Receiver<v1::Run>> {
        self.with_inner(|inner, now| {
            let id = submission.id;
            inner.state.submit(now, submission)?;
            let (sender, updates) = watch::channel(inner.state.describe_run(now, Caller::OPERATOR, id)?);
            inner.watchers.insert(id, sender);
            Ok(updates)
        })
    }

    /// Cancels a run from [`Self::execute`], unless a call waits for it.
    pub(super) fn cancel_if_abandoned(&self, run: RunId) {
        self.with_inner(|inner, now| {
            if inner.results.get(&run).is_some_and(oneshot::Sender::is_closed) {
                inner.state.stop_run(now, run, error!(Cancelled, "the run's client went away"));
            }
        });
    }

    /// Follows a run's description. The channel closes after that of the finished run.
    pub(super) fn watch(&self, caller: Caller, id: RunId) -> Result<watch::Receiver<v1::Run>> {
        self.with_inner(|inner, now| {
            let run = inner.state.describe_run(now, caller, id)?;
            if !matches!(run.state(), v1::RunState::Queued | v1::RunState::Running) {
                return Ok(watch::channel(run).1);
            }
            let sender = inner.watchers.entry(id).or_default();
            // Brings the durations up to date for the new watcher, without waking the others.
            sender.send_if_modified(|latest| {
                *latest = run;
                false
            });
            Ok(sender.subscribe())
        })
    }

    /// Ends every worker's stream, every run and every call that holds a lease.
    pub(super) fn shut_down(&self) {
        self.stopped.cancel();
        self.with_inner(|inner, now| {
            inner.results.clear();
            for worker in inner.attachments.end_all() {
                inner.state.lose_worker(now, worker, error!(Unavailable, "the coordinator is stopping"));
            }
        });
    }
}

/// Adds a finished run to the metrics.
fn count_run(run: &v1::Run) {
    let Some(metrics) = metrics() else { return };
    let outcome = match run.state() {
        v1::RunState::Succeeded => RunOutcome::Succeeded,
        v1::RunState::Cancelled => RunOutcome::Cancelled,
        _ => RunOutcome::Failed,
    };
    let [queued, ran] = [run.queued_for, run.ran_for].map(|time| time.and_then(|time| time.try_into().ok()));
    metrics.count_run(&run.owner, outcome, queued.unwrap_or_default(), ran);
    count_faults(PoolFault::RunRetried, run.retries.into());
}

impl DriverState {
    fn holder(&self, worker: WorkerId) -> Result<WorkerHandle> {
        Ok(self.attachments.of_worker(worker)?.handle.clone())
    }

    /// Carries out all pending effects, including those that this causes.
    fn carry_out(&mut self, now: Instant) {
        while let Some(effect) = self.state.poll_effect() {
            self.apply(now, effect);
        }
    }

    fn apply(&mut self, now: Instant, effect: Effect) {
        match effect {
            Effect::Send { worker, command } => {
                if !self.attachments.send(worker, command) {
                    self.state.lose_worker(now, worker, error!(Unavailable, "it no longer takes commands"));
                }
            }
            Effect::Disconnect { worker, reason } => self.attachments.end_lost(worker, reason),
            Effect::SetAside { name } => {
                count_faults(PoolFault::WorkerSetAside, 1);
                tracing::warn!("worker {} keeps failing runs, and is set aside for a while", Quoted(&name));
            }
            Effect::Drained { worker } => self.attachments.end_drained(worker),
            Effect::BufferCreated { buffer, outcome } => {
                let is_delivered =
                    self.creations.remove(&buffer).is_some_and(|call| call.send(outcome).is_ok());
                if !is_delivered {
                    self.state.release_buffers(now, Caller::OPERATOR, &[buffer]);
                }
            }
            Effect::RankSeated { seat } => drop(self.unconfirmed_seats.remove(&seat)),
            Effect::CallbacksCame => self.callbacks_came.notify_waiters(),
            Effect::RunChanged { run } => {
                if let Some(watchers) = self.watchers.get(&run)
                    && let Ok(description) = self.state.describe_run(now, Caller::OPERATOR, run)
                {
                    watchers.send_replace(description);
                }
            }
            Effect::RunFinished { run, description, outcome } => {
                self.finish_run(now, run, description, outcome)
            }
        }
    }

    /// Tells those who wait for a run that it has finished.
    fn finish_run(
        &mut self,
        now: Instant,
        run: RunId,
        description: v1::Run,
        outcome: Result<Vec<RunOutput>>,
    ) {
        tracing::debug!(%run, failure = ?outcome.as_ref().err().map(Error::to_string), "run finished");
        count_run(&description);
        if let Some(watchers) = self.watchers.remove(&run) {
            watchers.send_replace(description.clone());
        }
        let Some(call) = self.results.remove(&run) else { return };
        // If the call has gone, no client will ever learn the handles of the results.
        if let Err(Ok((_, undelivered))) = call.send(outcome.map(|outputs| (description, outputs))) {
            let buffers: Vec<BufferId> = undelivered.iter().filter_map(RunOutput::buffer).collect();
            self.state.release_buffers(now, Caller::OPERATOR, &buffers);
        }
    }
}
