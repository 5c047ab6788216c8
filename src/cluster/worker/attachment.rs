//! One stay in a coordinator's pool: commands come in, heartbeats and reports go out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;
use tracing::Instrument;

use super::assignment::Assignment;
use super::callbacks::CallbackQueue;
use super::copies::Copies;
use super::fetching::Fetcher;
use super::hosting::Hosting;
use super::line::Line;
use super::observation::Observation;
use super::run_programs::RunPrograms;
use super::speed_tests::SpeedTests;
use super::transfer::FilledShard;
use super::{DrainTrigger, WorkerContext, replicas};
use crate::cluster::model::buffer::Holding;
use crate::cluster::model::id::{BufferId, RunId};
use crate::cluster::server::ServerPhase;
use crate::cluster::services::spans;
use crate::error::{Error, Result, error};
use crate::system::limits;
use crate::tensor::Tensor;
use crate::wire::address::Address;
use crate::wire::duration;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::attach_request::Kind as Message;
use crate::wire::proto::pool::v1::attach_response::Kind as Command;
use crate::wire::reach::locate;

/// More than this is freed on another thread, since unmapping it could delay heartbeats.
const QUICK_FREE_BYTES_MAX: usize = 256 << 20;
/// A heartbeat says what the devices wait for in at most this many runs.
const RUNS_REPORTED_MAX: usize = 64;

/// A worker's line to the coordinator, with all that ends when the line does: loaded programs, runs and copies.
pub(super) struct Attachment {
    context: Arc<WorkerContext>,
    hosting: Arc<Hosting>,
    coordinator: Address,
    pub(super) welcome: pool::Welcome,
    line: Line,
    /// Stops each run that has not been stopped yet.
    aborts: BTreeMap<RunId, oneshot::Sender<Error>>,
    observations: BTreeMap<RunId, Arc<Observation>>,
    /// For the runs whose clients read their callbacks.
    callbacks: BTreeMap<RunId, Arc<CallbackQueue>>,
    are_callbacks_due: Arc<Notify>,
    /// The task of each run, which gives each device's results.
    runs: JoinSet<(RunId, Result<Vec<Vec<Tensor>>>)>,
    fetcher: Arc<Fetcher>,
    copies: Copies,
    speed_tests: SpeedTests,
    /// The uploads that have ended, of which the coordinator must hear.
    filled: mpsc::UnboundedReceiver<FilledShard>,
    /// The uploads that wait for their copies.
    uploads: BTreeMap<(BufferId, usize), oneshot::Sender<Result<()>>>,
}

impl Attachment {
    /// Connects, sends `hello` with all that the worker holds, and waits for the `Welcome`.
    pub(super) async fn open(
        context: Arc<WorkerContext>,
        hosting: Arc<Hosting>,
        server: &Address,
        hello: pool::Hello,
    ) -> Result<Self> {
        let coordinator = server.at(locate(server).await?);
        // Subscribing comes first, so that an upload that ends meanwhile is in the `Hello`, or is reported later.
        let filled = context.uploads.subscribe();
        let (holdings, (programs, further_programs), memory_bytes) = {
            let state = context.state.lock();
            (state.holdings(), state.kept_programs(), state.ledger().capacity().bytes)
        };
        let hello = pool::Hello {
            holdings,
            programs,
            further_programs,
            memory_bytes,
            hosted: Some(hosting.announce()),
            ..hello
        };
        let (line, welcome) = Line::open(server, &coordinator, hello).await?;
        let fetcher = Arc::new(Fetcher::new(line.heartbeat_timeout));
        let copies = Copies::new(Arc::clone(&context), Arc::clone(&fetcher));
        let speed_tests = SpeedTests::new(context.node.clone());

        Ok(Self {
            context,
            hosting,
            coordinator,
            welcome,
            line,
            aborts: BTreeMap::new(),
            observations: BTreeMap::new(),
            callbacks: BTreeMap::new(),
            are_callbacks_due: Arc::default(),
            runs: JoinSet::new(),
            fetcher,
            copies,
            speed_tests,
            filled,
            uploads: BTreeMap::new(),
        })
    }

    /// Works until the worker is drained. If the attachment ends first, it stops all runs and says why.
    pub(super) async fn serve(mut self, drain_trigger: &DrainTrigger) -> Result<()> {
        let Err(reason) = self.exchange(drain_trigger).await else { return Ok(()) };
        let cause = error!(Unavailable, "the worker lost the coordinator");
        for run in self.aborts.keys().copied().collect::<Vec<_>>() {
            self.abort(run, cause.clone());
        }
        // The next attachment starts with no run on the coordinator's ledger, and so must have none on ours.
        drop((self.line, self.copies, self.filled, self.uploads));
        while let Some(ended) = self.runs.join_next().await {
            if let Ok((run, _)) = ended {
                drop(self.context.state.lock().end_run(run, Err(cause.clone())));
            }
        }
        let mut state = self.context.state.lock();
        state.programs = Default::default();
        state.allowances.clear();
        Err(reason)
    }

    /// Handles commands and sends messages, until the worker is drained or the line fails.
    async fn exchange(&mut self, drain_trigger: &DrainTrigger) -> Result<()> {
        let interval = duration::decode("the heartbeat interval", self.welcome.heartbeat_interval)?;
        let mut heartbeats = tokio::time::interval(interval.unwrap_or(Duration::from_secs(1)));
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut is_leaving = false;
        loop {
            let message = tokio::select! {
                command = self.line.next_command() => match command? {
                    Command::Farewell(_) => return Ok(()),
                    command => self.handle_command(command)?,
                },
                Some(ended) = self.runs.join_next() => {
                    let (run, outcome) = ended.map_err(|cause| error!(Internal, "a run's task failed: {cause}"))?;
                    Some(Message::Report(self.end_run(run, outcome)))
                }
                () = self.are_callbacks_due.notified() => {
                    for (run, queue) in &self.callbacks {
                        if let batch @ Some(_) = queue.take_batch() {
                            self.line.send(Message::Callbacks(pool::Callbacks { run: run.to_string(), batch }));
                        }
                    }
                    None
                }
                Some(copied) = self.copies.next() => Some(Message::Copied(copied)),
                Some(measured) = self.speed_tests.next() => Some(Message::Measured(measured)),
                Some(filled) = self.filled.recv() => Some(Message::Filled(self.note_upload(filled))),
                () = drain_trigger.requested.cancelled(), if !is_leaving => {
                    is_leaving = true;
                    let [grace, timeout] = [drain_trigger.grace, drain_trigger.timeout].map(|it| Some(duration::encode(it)));
                    Some(Message::Leaving(pool::Leaving { grace, timeout }))
                }
                () = self.context.hosting_changed.notified() => self.hosting.take_news().map(Message::Hosted),
                _ = heartbeats.tick() => {
                    let is_cut_off = self.line.silence() > self.line.heartbeat_timeout.redial_after();
                    if is_leaving && is_cut_off && self.context.state.lock().is_vacant() {
                        return Ok(());
                    }
                    self.beat()
                }
            };
            if let Some(message) = message {
                self.line.send(message);
            }
        }
    }

    /// The next heartbeat. There is none once the coordinator has been silent for the timeout, or they would pile up.
    fn beat(&mut self) -> Option<Message> {
        let is_attached = self.line.silence() <= self.line.heartbeat_timeout.silence_max();
        *self.context.is_attached.lock() = Some(is_attached);
        if !is_attached {
            // These uploads return now, and are copied when there is a coordinator again.
            self.uploads.clear();
            return None;
        }
        self.context.follow_settings();
        // Small changes in unplanned memory are reported only now.
        self.context.hosting_changed.notify_one();
        Some(Message::Heartbeat(self.heartbeat()))
    }

    fn heartbeat(&self) -> pool::Heartbeat {
        let mut runs =
            Vec::from_iter(self.observations.iter().map(|(&run, observation)| observation.report(run)));
        // Those that stand still come first, since the coordinator must end them. Chance gives each of those its turn.
        fastrand::shuffle(&mut runs);
        runs.sort_by_key(|run| run.standstills.is_empty() && run.still_for.is_none());
        runs.truncate(RUNS_REPORTED_MAX);
        let mut state = self.context.state.lock();
        pool::Heartbeat {
            load: limits::load(),
            used_buffers: state.take_used().iter().map(BufferId::to_string).collect(),
            runs,
            memory_bytes: Some(state.ledger().capacity().bytes),
            idle_program_bytes: state.programs.idle_bytes(),
            has_lacked_memory: std::mem::take(&mut state.has_lacked_memory),
        }
    }

    /// Keeps the resident results of a run whose devices have all stopped, and returns its report.
    fn end_run(&mut self, run: RunId, outcome: Result<Vec<Vec<Tensor>>>) -> pool::Report {
        self.aborts.remove(&run);
        self.callbacks.remove(&run);
        let timelines = self.observations.remove(&run).map(|it| it.take_timelines()).unwrap_or_default();
        let inline_results = self.context.state.lock().end_run(run, outcome);
        pool::Report { timelines, ..report(run, inline_results) }
    }

    /// Keeps an upload waiting until the coordinator says that its shard has been copied, and returns the shard's name.
    fn note_upload(&mut self, FilledShard { buffer, shard, waiter }: FilledShard) -> pool::ShardName {
        // The coordinator will not answer for a buffer that has been forgotten meanwhile.
        if let Some(waiter) = waiter
            && self.context.state.lock().is_copied(buffer)
        {
            self.uploads.insert((buffer, shard), waiter);
        }
        pool::ShardName { buffer: buffer.to_string(), shard: shard as u32 }
    }

    /// Drops a buffer's shards, with the copies and the uploads that are under way for it.
    fn forget_buffer(&mut self, buffer: BufferId) {
        self.copies.cancel(buffer);
        self.uploads.retain(|&(uploaded, _), _| uploaded != buffer);
        let tensors = self.context.state.lock().forget(buffer);
        let bytes: usize = tensors.iter().map(|tensor| tensor.as_bytes().len()).sum();
        if bytes > QUICK_FREE_BYTES_MAX {
            tokio::task::spawn_blocking(|| drop(tensors));
        }
    }

    /// Carries out a command, and returns the answer if it has one that is ready.
    fn handle_command(&mut self, command: Command) -> Result<Option<Message>> {
        match command {
            Command::Welcome(_) | Command::Farewell(_) => {
                return Err(error!(Internal, "the coordinator broke the protocol"));
            }
            Command::Copy(order) => {
                return Ok(self.copies.begin(order, &self.coordinator)?.map(Message::Copied));
            }
            Command::Secured(pool::Secured { shard, failure }) => {
                let pool::ShardName { buffer, shard } = shard.unwrap_or_default();
                if let Some(upload) = self.uploads.remove(&(buffer.parse()?, shard as usize)) {
                    drop(upload.send(failure.map_or(Ok(()), |failure| Err(failure.into()))));
                }
            }
            Command::Draining(pool::Draining { is_draining }) => {
                self.context.phase.send_replace(if is_draining {
                    ServerPhase::Draining
                } else {
                    ServerPhase::Serving
                });
            }
            Command::Measure(order) => self.speed_tests.begin(&order, &self.coordinator)?,
            Command::Keep(program) => self.context.state.lock().keep_program(program),
            Command::Recall(pool::Recall { program }) => {
                return Ok(Some(Message::Recalled(self.context.state.lock().recall(&program))));
            }
            Command::Allowance(pool::Allowance { owner, bytes }) => {
                self.context.state.lock().allowances.insert(owner.parse()?, bytes);
            }
            Command::Reserve(holding) => {
                let buffer = holding.buffer.clone();
                let failure =
                    self.context.state.lock().reserve(Holding::try_from(holding)?).err().map(Into::into);
                return Ok(Some(Message::Reserved(pool::Reserved { buffer, failure })));
            }
            Command::Forget(pool::Forget { buffers, programs, unloaded_programs }) => {
                let mut state = self.context.state.lock();
                programs.iter().for_each(|program| state.stop_keeping(program));
                programs.iter().chain(&unloaded_programs).for_each(|program| state.programs.unload(program));
                drop(state);
                for buffer in buffers {
                    self.forget_buffer(buffer.parse()?);
                }
            }
            Command::Load(load) => self.context.state.lock().programs.load(load),
            Command::Start(start) => {
                let run = start.run.parse()?;
                if let Err(refusal) = self.start(run, start) {
                    // The coordinator may not know yet what has taken the memory.
                    self.context.hosting_changed.notify_one();
                    return Ok(Some(Message::Report(report(run, Err(refusal)))));
                }
            }
            Command::Abort(abort) => self.abort(abort.run.parse()?, abort.failure.unwrap_or_default().into()),
            Command::CallbacksRead(read) => {
                if let Some(queue) = self.callbacks.get(&read.run.parse()?) {
                    queue.note_read(read.answers);
                }
            }
            Command::Host(host) => self.hosting.host(host, &self.welcome.name)?,
            Command::Dismiss(dismiss) => self.hosting.dismiss(dismiss.seat.parse()?, dismiss.is_drained),
        }
        Ok(None)
    }

    fn start(&mut self, run: RunId, start: pool::Start) -> Result<()> {
        let programs = RunPrograms::new(&start, &mut self.context.state.lock().programs)?;
        let is_heavy = programs.await_heavy_compiling();
        let span = tracing::debug_span!(parent: None, "run", %run, worker = self.welcome.name);
        spans::adopt(&span, &start.trace);
        let callbacks =
            start.passes_callbacks.then(|| CallbackQueue::new(Arc::clone(&self.are_callbacks_due)));
        let assignment =
            Assignment::new(start, programs, &self.coordinator, self.line.heartbeat_timeout, callbacks)?;
        self.context.state.lock().begin_run(
            run,
            assignment.owner,
            assignment.needed,
            assignment.destinations.clone(),
        )?;
        let context = Arc::clone(&self.context);
        let (abort, aborted) = oneshot::channel();
        self.aborts.insert(run, abort);
        let fetcher = Arc::clone(&self.fetcher);
        self.observations.insert(run, Arc::clone(&assignment.observation));
        self.callbacks.extend(assignment.callbacks.clone().map(|queue| (run, queue)));
        // Only a run that adds to the compiled programs waits until others are freed.
        let surplus = is_heavy.then(|| {
            let mut state = self.context.state.lock();
            let capacity = state.ledger().capacity().bytes;
            state.programs.evict_surplus(capacity)
        });
        let work = async move {
            surplus.unwrap_or_default().free().await;
            (run, replicas::run(&context, &fetcher, assignment, aborted).await)
        };
        self.runs.spawn(work.instrument(span));
        Ok(())
    }

    fn abort(&mut self, run: RunId, cause: Error) {
        self.context.state.lock().abort_run(run, &cause);
        if let Some(abort) = self.aborts.remove(&run) {
            drop(abort.send(cause));
        }
    }
}

fn report(run: RunId, outcome: Result<Vec<Bytes>>) -> pool::Report {
    let failure = outcome.as_ref().err().map(Into::into);
    pool::Report {
        run: run.to_string(),
        failure,
        results: outcome.unwrap_or_default(),
        timelines: Vec::new(),
    }
}
