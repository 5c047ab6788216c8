//! Running this worker's devices of one run, each on a thread of its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tracing::{Instrument, debug_span};

use super::WorkerContext;
use super::assignment::{ArgumentSource, Assignment};
use super::fetching::Fetcher;
use super::unplanned::UnplannedClaim;
use crate::cluster::model::is_secondary;
use crate::cluster::model::ledger::Unplanned;
use crate::cluster::services::spans;
use crate::collective::engine::{Engine, Signal};
use crate::collective::transport::first_silent_peer;
use crate::error::{Error, Result, error};
use crate::program::run::{DeviceArgument, PassToClient, Supervision, Timeline, evaluate};
use crate::security::Owner;
use crate::system::net::authority;
use crate::tensor::{self, Tensor};

/// Of the other workers that its devices wait for, a worker probes at most this many at a time.
const PROBES_MAX: usize = 16;
/// How long a run that is stopped from outside waits for its client to read the callbacks.
const CALLBACK_GRACE: Duration = Duration::from_secs(1);

/// The signals that stop the devices. Dropping this stops them too, so that no thread outlives the run's
/// task.
struct DeviceSignals(Vec<Arc<Signal>>);

impl DeviceSignals {
    fn abort(&self, cause: &Error) {
        for signal in &self.0 {
            signal.abort(cause.clone());
        }
    }
}

impl Drop for DeviceSignals {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            self.abort(&error!(Cancelled, "the worker is stopping"));
        }
    }
}

/// Fetches the arguments and runs the devices. Once every device has stopped, it returns each one's results,
/// or the likeliest root cause of their failure.
pub(super) async fn run(
    context: &Arc<WorkerContext>,
    fetcher: &Fetcher,
    assignment: Assignment,
    abort: oneshot::Receiver<Error>,
) -> Result<Vec<Vec<Tensor>>> {
    let mut abort =
        std::pin::pin!(async { abort.await.unwrap_or_else(|_| error!(Cancelled, "the worker is stopping")) });
    if let Some(speed) = assignment.roster.speed.get() {
        tracing::debug!("the run plans for {speed} between hosts");
    }
    // Sessions come first, so that peers can open their links while this worker still fetches shards.
    let sessions =
        assignment.devices.iter().map(|&device| context.node.session(assignment.roster.clone(), device));
    let sessions = sessions.collect::<Result<Vec<_>>>()?;
    let arguments = tokio::select! {
        biased;
        arguments = gather(context, fetcher, &assignment.arguments).instrument(debug_span!("arguments")) => {
            arguments.map_err(|error| if is_secondary(&error) { error.blaming(assignment.devices.clone()) } else { error })?
        }
        cause = &mut abort => return Err(cause.context("while fetching shards")),
    };
    let mut signals = DeviceSignals(sessions.iter().map(|_| Arc::default()).collect());

    let (sender, mut outcomes) = mpsc::channel(sessions.len().max(1));
    for (index, session) in sessions.iter().enumerate() {
        let device = assignment.devices[index];
        let programs = Arc::clone(&assignment.programs);
        let session = Arc::clone(session);
        let signal = Arc::clone(&signals.0[index]);
        // A parameter has one tensor for each device here, or a single one for all of them.
        let argument = |(tensors, tiling): (&Vec<Tensor>, _)| DeviceArgument {
            tensor: tensors[index % tensors.len()].clone(),
            tiling,
        };
        let arguments = arguments.iter().zip(assignment.tilings.iter().cloned()).map(argument).collect();
        let observation = Arc::clone(&assignment.observation);
        let (owner, timeline_bytes) = (assignment.owner, assignment.timeline_bytes);
        let supervision =
            supervise(context, owner, assignment.callbacks.as_ref().map(|queue| queue.for_device(device)));
        observation.watch(device, Arc::clone(&signal), Arc::clone(&supervision));
        let span = debug_span!("replica", device);
        let work = move || {
            let span = span.entered();
            programs.compile()?;
            let engine = &mut Engine::new(session, 0, signal);
            let mut timeline = (timeline_bytes > 0).then(|| Timeline::new(timeline_bytes));
            let evaluate = |program: &_, arguments| {
                evaluate(program, device, arguments, engine, &supervision, timeline.as_mut())
            };
            let results = tensor::in_domain(owner.memory_domain(), || programs.run(arguments, evaluate))
                .inspect_err(|error| spans::mark_failed(&span, error))?;
            if let Some(timeline) = timeline {
                observation.add_timeline(device, timeline);
            }
            Ok(results)
        };
        let reporter = sender.clone();
        if let Err(error) =
            context.threads.spawn(work, move |outcome| drop(reporter.try_send((index, outcome))))
        {
            drop(sender.try_send((index, Err(error))));
        }
    }
    drop((sender, arguments));

    let mut results = vec![Vec::new(); sessions.len()];
    let mut failure: Option<Error> = None;
    let mut is_aborted = false;
    let mut cut = Box::pin(cut_link(&assignment, signals.0.clone()));
    for _ in 0..sessions.len() {
        let outcome = loop {
            tokio::select! {
                outcome = outcomes.recv() => break outcome,
                cause = &mut abort, if !is_aborted => signals.abort(&cause),
                cause = &mut cut, if !is_aborted => signals.abort(&cause),
            }
            is_aborted = true;
        };
        let (index, outcome) = outcome.ok_or_else(|| error!(Internal, "a replica's thread vanished"))?;
        let device = assignment.devices[index];
        // A device that has failed may yet wait for its callbacks to be read, and its peers are not deadlocked meanwhile.
        if outcome.is_ok() || assignment.callbacks.is_none() {
            assignment.observation.note_finished(index);
        }
        match outcome {
            Ok(tensors) if tensors.len() == assignment.destinations.len() => results[index] = tensors,
            outcome => {
                let error =
                    outcome.err().unwrap_or_else(|| error!(Internal, "results and destinations differ"));
                // The report waits for all devices here, and some of them may be waiting for this one.
                signals.abort(&error!(PeerLost, "device {device} failed").blaming([device]));
                if failure.as_ref().is_none_or(|first| is_secondary(first) && !is_secondary(&error)) {
                    let names_it = error.ranks() == [device];
                    failure =
                        Some(if names_it { error } else { error.context(format_args!("device {device}")) });
                }
            }
        }
    }
    // All devices have stopped, so there is nothing to abort on drop.
    signals.0.clear();
    if let Some(callbacks) = &assignment.callbacks {
        if !is_aborted {
            tokio::select! {
                () = callbacks.all_read() => {}
                cause = &mut abort => failure = failure.or(Some(cause.context("while the client read the callbacks"))),
            }
        }
        // What was printed before a failure may explain it.
        drop(tokio::time::timeout(CALLBACK_GRACE, callbacks.all_read()).await);
    }
    failure.map_or(Ok(results), Err)
}

/// Lets a device claim the memory that its plan does not cover, as for the sends that run ahead of it.
fn supervise(
    context: &Arc<WorkerContext>,
    owner: Owner,
    pass_to_client: Option<PassToClient>,
) -> Arc<Supervision> {
    let context = Arc::clone(context);
    let claim =
        move |bytes| Ok(Box::new(UnplannedClaim::new(&context, owner, Unplanned::QueuedSends, bytes)?) as _);
    Arc::new(Supervision { claim_memory: Some(Box::new(claim)), pass_to_client, ..Supervision::default() })
}

/// Returns an error once a worker that the devices wait for has not answered probes for the heartbeat timeout.
/// The coordinator cannot see that two of its workers no longer reach each other.
async fn cut_link(assignment: &Assignment, signals: Vec<Arc<Signal>>) -> Error {
    let timeout = assignment.roster.heartbeat_timeout;
    let endpoints = &assignment.roster.endpoints;
    let awaited = || {
        let waits = assignment.devices.iter().zip(&signals);
        let pairs = waits
            .flat_map(|(&device, signal)| signal.waiting_for().into_iter().map(move |peer| (device, peer)));
        let remote = pairs.filter(|&(device, peer)| endpoints[peer].node != endpoints[device].node);
        let by_node =
            BTreeMap::from_iter(remote.map(|pair| (endpoints[pair.1].node, (pair, &endpoints[pair.1]))));
        fastrand::choose_multiple(by_node.into_values(), PROBES_MAX)
    };
    let (device, peer) = first_silent_peer(timeout.0, awaited).await;
    let place = authority(&endpoints[peer].host, endpoints[peer].port);
    error!(
        PeerLost,
        "the link between device {device} and device {peer}, at {place}, has been cut for {timeout}"
    )
    .blaming([device, peer])
}

/// Gets the tensor of each source, from the command, from this worker's shards or from another worker.
async fn gather(
    context: &WorkerContext,
    fetcher: &Fetcher,
    arguments: &[Vec<ArgumentSource>],
) -> Result<Vec<Vec<Tensor>>> {
    let mut gathered = Vec::with_capacity(arguments.len());
    for sources in arguments {
        let mut tensors = Vec::with_capacity(sources.len());
        for source in sources {
            tensors.push(match *source {
                ArgumentSource::Inline(ref tensor) => tensor.clone(),
                ArgumentSource::Shard { buffer, shard, holder: None } => {
                    context.state.lock().read(buffer, shard)?
                }
                ArgumentSource::Shard { buffer, shard, holder: Some(ref holder) } => {
                    fetcher.fetch(holder, buffer, shard, None).await?
                }
            });
        }
        gathered.push(tensors);
    }
    Ok(gathered)
}
