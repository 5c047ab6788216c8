//! Which runs are accepted, and what each would do if its turn came now.
//!
//! A run that waits for the pool to grow is *parked* outside its owner's queue.

use std::collections::BTreeMap;
use std::time::Instant;

use super::placement::{Demand, RunShare};
use super::run_table::FinishedRun;
use super::runs::{ActiveRun, Submission};
use super::timers::Timer;
use super::{Choice, PoolState, RunArgument, RunProgram};
use crate::cluster::model::id::{BufferId, RequestDigest, RunId, WorkerId};
use crate::cluster::model::ledger::{Claimant, Ledger, Resources, Usage, in_whole_mebibytes};
use crate::error::{Culprit, Error, Quoted, Result, counted, error, listed};
use crate::program::compile::Parameter;
use crate::security::Caller;

/// The most runs of one owner that may wait.
pub(crate) const QUEUED_MAX: usize = 4096;
/// A request that has been on this many workers that died may be what kills them.
const CASUALTIES_MAX: usize = 2;

/// The workers of a run, each with its part.
pub(super) type Placement = BTreeMap<WorkerId, RunShare>;

/// What a run does when its turn comes.
pub(super) enum NextStep {
    Start(Placement),
    /// It waits for other runs to end. The text says why it does not fit.
    Wait(String),
    /// It waits for the pool to grow, outside the queue.
    Park(String),
}

impl PoolState {
    /// Queues a run, and starts it if it fits. Unless it is refused, [`Effect::RunFinished`](super::Effect) follows.
    pub(crate) fn submit(&mut self, now: Instant, mut submission: Submission) -> Result<()> {
        let owner = submission.caller.owner;
        submission.leased.iter().try_for_each(|leased| self.settle_devices(owner, leased))?;
        self.take_finished_results(now, &mut submission)?;
        self.check_arguments(&submission)?;
        self.check_room_for_records(owner, submission.kept())?;
        if self.runs.of(owner).waiting >= QUEUED_MAX {
            return Err(error!(
                ResourceExhausted,
                "the queue holds {QUEUED_MAX} runs of owner {owner}, which is the limit"
            ));
        }
        let casualties = self.runs.casualties_of(owner, &submission.request_id);
        let run = ActiveRun { casualties, ..ActiveRun::new(now, self.runs.submitted + 1, submission) };
        // A repeated request whose results are still kept needs no room, so it cannot be refused for lack of any.
        let awaited = Vec::from_iter(run.submission.awaited_runs());
        let next_step = match self.earlier_results(&run) {
            None if awaited.is_empty() => Some(self.next_step_of(&run)?),
            _ => None,
        };

        let id = run.submission.id;
        let earlier = self.active_run_of(run.submission.request);
        for buffer in run.submission.buffers() {
            self.pin_buffer(buffer);
        }
        self.buffers.add_shard_count(owner, run.submission.kept_shard_count());
        self.runs.submitted = run.number;
        if let Some(deadline) = run.submission.deadline {
            self.timers.set(Timer::Run(id), deadline);
        }
        let is_next = self.runs.are_queues_empty() && !self.is_regrouping();
        self.runs.insert(run);
        if awaited.is_empty() {
            self.runs.enqueue(id);
        }
        for run in awaited {
            self.runs.dependents.entry(run).or_default().insert(id);
        }
        match (earlier, next_step) {
            (None, Some(NextStep::Start(shares))) if is_next => self.start(now, id, shares),
            (Some(earlier), _) => {
                self.stop_run(now, earlier, error!(Cancelled, "its request was repeated"));
                self.schedule(now);
            }
            _ => self.schedule(now),
        }
        Ok(())
    }

    /// The run of this request that is still going on.
    fn active_run_of(&self, request: Option<RequestDigest>) -> Option<RunId> {
        let request = request?;
        let is_going_on = |run: &&ActiveRun| run.submission.request == Some(request) && !run.is_given_up;
        self.runs.active.values().find(is_going_on).map(|run| run.submission.id)
    }

    /// The run that an earlier try of this request is waiting for, if a repeat can as well wait for that.
    pub(crate) fn run_to_share(&self, repeat: &Submission) -> Option<RunId> {
        if repeat.request_id.is_empty() || repeat.answer_by.is_some() {
            return None;
        }
        let kept = |it: &Submission| {
            Vec::from_iter(it.destinations.iter().map(|spec| spec.as_ref().map(|it| it.ttl)))
        };
        let is_alike = |earlier: &&Submission| {
            earlier.request_id == repeat.request_id
                && earlier.caller.owner == repeat.caller.owner
                && (earlier.request, earlier.program.digest()) == (repeat.request, repeat.program.digest())
                && earlier.leased == repeat.leased
                && (earlier.keeps_results, earlier.timeline_bytes)
                    == (repeat.keeps_results, repeat.timeline_bytes)
                && earlier.reads_callbacks == repeat.reads_callbacks
                && earlier.answer_by.is_none()
                && earlier.deadline.is_some() == repeat.deadline.is_some()
                && earlier.selector == repeat.selector
                && kept(earlier) == kept(repeat)
                && earlier.arguments == repeat.arguments
        };
        let going_on = self.runs.active.values().filter(|run| !run.is_given_up);
        going_on.map(|run| &run.submission).find(is_alike).map(|earlier| earlier.id)
    }

    /// The run that an earlier try of this request has started, unless it has failed or its results are gone.
    pub(crate) fn run_of(&self, repeat: &Submission) -> Option<RunId> {
        let request = repeat.request?;
        if let Some(active) = self.active_run_of(Some(request)) {
            return Some(active);
        }
        let is_kept =
            |handle: &String| handle.parse().is_ok_and(|id| self.check_buffer(repeat.caller, id).is_ok());
        let has_succeeded = |run: &&FinishedRun| {
            run.request == Some(request)
                && run.description.failure.is_none()
                && run.description.result_buffers.iter().all(is_kept)
        };
        self.runs.finished(Caller::client(repeat.caller.owner)).find(has_succeeded).map(|run| run.id)
    }

    /// The buffers in which an earlier try of the request has left all its results.
    pub(super) fn earlier_results(&self, run: &ActiveRun) -> Option<Vec<BufferId>> {
        // A run with no results leaves no trace, and has yet to pass its callbacks or to fail.
        run.submission.request.filter(|_| !run.submission.destinations.is_empty())?;
        run.submission.destinations.iter().map(|spec| self.buffers.earlier_result(spec.as_ref()?)).collect()
    }

    /// Works out what a run needs, and which workers it should avoid. Fails if a shard or a result that it reads is lost.
    pub(super) fn demand(
        &self,
        ActiveRun { submission, number, suspects, missing_result, .. }: &ActiveRun,
    ) -> Result<Demand<'_>> {
        if let Some(cause) = missing_result {
            return Err(cause.clone());
        }
        let signature = submission.program.signature();
        let result_bytes = signature
            .results
            .iter()
            .fold(0, |sum, sharded| (sharded.shape.byte_count() as u64).saturating_add(sum));
        let program = &submission.program;
        let graphs =
            program.programs().iter().map(|it| (it.id, in_whole_mebibytes(it.source.graph.len() as u64)));
        let mut demand = Demand {
            owner: submission.caller.owner,
            programs: graphs.filter(|&(_, bytes)| bytes > 0).collect(),
            needs_chains: submission.leased.is_some() || matches!(program, RunProgram::Chain(_)),
            homes: self.homes(submission.caller.owner, submission.leased.as_ref()),
            chosen: Vec::new(),
            device_count: signature.device_count(),
            depends_on_cpu: signature.depends_on_cpu,
            bytes_per_device: signature.peak_bytes.max(result_bytes).saturating_add(program.link_claim()),
            bytes_per_worker: program.compile_claim(),
            buffers: Vec::new(),
            selector: submission.selector.clone(),
            number: *number,
            needs_only_healthy: true,
            avoided: suspects.clone(),
        };
        for (Parameter { sharded, .. }, argument) in signature.parameters.iter().zip(&submission.arguments) {
            let bytes = sharded.shape.byte_count() as u64;
            match argument {
                RunArgument::Replicated(_) => demand.bytes_per_worker += bytes,
                RunArgument::PerDevice(_) => {
                    demand.bytes_per_device = demand.bytes_per_device.saturating_add(bytes)
                }
                RunArgument::Buffer(id) => {
                    let buffer = &self.buffers.by_id[id];
                    buffer.check_shards()?;
                    if sharded.must_retile(&buffer.spec.sharded) {
                        // The tiles are gathered, and then put together.
                        demand.bytes_per_device =
                            demand.bytes_per_device.saturating_add(2 * sharded.whole.byte_count() as u64);
                    }
                    demand.buffers.push(buffer);
                }
                RunArgument::Chosen(choices) => {
                    if choices.iter().any(|choice| matches!(choice, Choice::Tensor(_))) {
                        demand.bytes_per_device = demand.bytes_per_device.saturating_add(bytes);
                    }
                    demand.chosen.resize_with(choices.len(), Vec::new);
                    for (choice, shards) in choices.iter().zip(&mut demand.chosen) {
                        let Some((id, shard)) = choice.shard() else { continue };
                        let buffer = &self.buffers.by_id[&id];
                        buffer.check_shard(shard)?;
                        shards.push((buffer, shard));
                    }
                }
                RunArgument::Awaited { run, .. } => {
                    return Err(error!(Internal, "run {run} has not finished"));
                }
            }
        }
        // Avoid the unhealthy workers and the suspects if that leaves enough. Failing that, avoid only the suspects.
        let has_choice = !suspects.is_empty() || !self.workers.values().all(|record| record.is_healthy());
        let fits =
            |demand: &Demand| !has_choice || demand.place(&self.workers, demand.room_when_idle()).is_some();
        demand.needs_only_healthy = fits(&demand);
        if !demand.needs_only_healthy && !fits(&demand) {
            demand.avoided.clear();
        }
        Ok(demand)
    }

    /// Fails unless a run that does not fit now will fit once the runs before it have ended.
    fn check_could_fit(&self, run: &ActiveRun, demand: &Demand) -> Result<()> {
        if self.warm_up_ends().is_some() || demand.place(&self.workers, demand.room_when_idle()).is_some() {
            return Ok(());
        }
        if self.awaits_released_buffers(demand)
            && demand
                .place(&self.workers, |ledger| ledger.room_when_idle_without(demand.owner, ledger.claims()))
                .is_some()
        {
            return Ok(());
        }
        let shortfall = demand.shortfall(&self.workers, demand.room_when_idle());
        // If temporary buffers or stored versions are in the way, the client is told to try again. In the queue the run could wait for
        // ever, since the runs that those buffers are for may be behind it.
        let purposes = demand.buffers.iter().filter_map(|it| it.temporary_for.as_ref()).collect();
        let own = demand.buffers.iter().filter_map(|it| Some(it.spec.residence?.id));
        let staying =
            self.staying_residences(own.chain(run.submission.residences.iter().copied()), run.number);
        if demand
            .place(&self.workers, self.buffers.room_when_quiet(demand.owner, &purposes, staying))
            .is_some()
        {
            let error = error!(
                ResourceExhausted,
                "the run does not fit beside other runs' temporary buffers and versions: {shortfall}"
            );
            return Err(error.retryable(true).caused_by(Culprit::Load));
        }
        Err(error!(ResourceExhausted, "the run would not fit even with no other run active: {shortfall}"))
    }

    /// Whether an earlier run of the same owner reads a buffer that has been released. That goes when such runs end, and
    /// they do not wait for this one.
    fn awaits_released_buffers(&self, demand: &Demand) -> bool {
        let earlier =
            self.runs.active.values().filter(|run| run.number < demand.number && run.owner() == demand.owner);
        self.buffers.by_id.len() > self.buffers.listed.len()
            && earlier
                .flat_map(|run| run.submission.buffers())
                .any(|buffer| self.buffers.by_id[&buffer].is_released)
    }

    /// The error for a run whose request has been on too many workers that died. One that is back in the pool did not die.
    pub(super) fn deadliness(&self, run: &ActiveRun) -> Option<Error> {
        let dead = Vec::from_iter(run.casualties.iter().filter(|it| !self.workers.contains_key(&it.worker)));
        (dead.len() >= CASUALTIES_MAX).then(|| {
            let names = listed(dead.iter().map(|casualty| Quoted(&casualty.name)));
            error!(
                PeerLost,
                "the request has been on {} that died ({names}), and may be the cause",
                counted(dead.len(), "worker")
            )
            .caused_by(Culprit::Request)
        })
    }

    /// Places a run in what `room` says is available, unless that would take its owner past a cap.
    pub(super) fn place_within_caps(
        &self,
        run: &ActiveRun,
        demand: &Demand,
        room: impl Fn(&Ledger) -> Resources,
    ) -> Result<Option<Placement>> {
        // A worker that has not answered for an earlier attempt may still be running it.
        let room = |ledger: &Ledger| {
            if ledger.has(Claimant::Run(run.submission.id)) { Resources::default() } else { room(ledger) }
        };
        let Some(placement) = demand.place(&self.workers, room) else { return Ok(None) };
        let needed = placement.values().map(|share| share.claim).sum();
        self.check_caps(demand.owner, needed, Usage::all).map(|()| Some(placement))
    }

    /// Decides what a run does when its turn comes. Fails if its inputs are lost, or if the pool is too small
    /// for it.
    pub(super) fn next_step_of(&self, run: &ActiveRun) -> Result<NextStep> {
        if let Some(refusal) = self.deadliness(run) {
            // If all workers went at once, the network may be at fault, and then they come back.
            let may_be_outage = self.workers.is_empty() && self.expects_workers();
            return if may_be_outage {
                Ok(NextStep::Park("its workers were lost".to_owned()))
            } else {
                Err(refusal)
            };
        }
        let demand = self.demand(run)?;
        let room = |ledger: &Ledger| ledger.room_for(demand.owner);
        let past_cap = match self.place_within_caps(run, &demand, room) {
            Ok(Some(placement)) => return Ok(NextStep::Start(placement)),
            outcome => outcome.err(),
        };
        if !self.awaits_released_buffers(&demand) {
            let idle = demand.place(&self.workers, demand.room_when_idle());
            let needed =
                idle.map_or(demand.least(), |placement| placement.values().map(|share| share.claim).sum());
            let within_caps = self.check_caps(demand.owner, needed, |usage| usage.lasting);
            within_caps
                .map_err(|refusal| refusal.context("the run would not fit even with no other run active"))?;
        }
        let waits_for_pool = run.submission.waits_for_pool || self.expects_workers();
        match self.check_could_fit(run, &demand) {
            Ok(()) => Ok(NextStep::Wait(
                past_cap.map_or_else(|| demand.shortfall(&self.workers, room), |it| it.to_string()),
            )),
            Err(refusal) if waits_for_pool && !refusal.is_retryable() => {
                Ok(NextStep::Park(demand.shortfall(&self.workers, demand.room_when_idle())))
            }
            Err(refusal) => Err(refusal),
        }
    }

    /// Puts the parked runs back in their queues.
    pub(super) fn unpark_runs(&mut self) {
        for id in Vec::from_iter(self.runs.active.iter().filter(|(_, run)| run.is_parked).map(|(&id, _)| id))
        {
            self.timers.clear(Timer::Retry(id));
            self.runs.enqueue(id);
        }
    }
}
