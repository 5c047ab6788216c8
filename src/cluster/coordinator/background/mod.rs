//! Background runs that do more than the pool's state machine does: they take names, publish, or are in the store.
//!
//! A `task` takes each from its submission to its end. Its description here stands in front of the state machine's, since it
//! may wait before it is submitted, and goes on while its results are published.

mod record;
mod submission;
mod task;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::driver::PoolDriver;
use super::names::Catalog;
use super::offload::Offload;
use super::state::{QUEUED_MAX, for_a_list};
use crate::cluster::budget::Reservation;
use crate::cluster::model::id::RunId;
use crate::error::{Result, error};
use crate::security::{Caller, Owner};
use crate::wire::proto::v1::value::Kind;
use crate::wire::proto::v1::{self, RunState};

/// How many of an owner's finished background runs are remembered.
const FINISHED_MAX: usize = 1000;

/// One background run, before and after its end.
struct BackgroundRun {
    id: RunId,
    owner: Owner,
    started_unix_nanos: u64,
    /// By this a repeat of its request finds it. Empty if that has no id.
    request_digest: String,
    description: watch::Sender<v1::Run>,
    cancelled: CancellationToken,
    /// Held until its request has been answered.
    starting: Arc<tokio::sync::Mutex<()>>,
    /// What its description takes, once it has finished.
    memory: Mutex<Option<Reservation>>,
}

pub(super) fn has_finished(run: &v1::Run) -> bool {
    !matches!(run.state(), RunState::Queued | RunState::Running)
}

/// All owners' background runs.
pub(super) struct Background {
    driver: Arc<PoolDriver>,
    offload: Arc<Offload>,
    catalog: Arc<Catalog>,
    runs: Mutex<BTreeMap<RunId, Arc<BackgroundRun>>>,
    /// Held while a run that has had to wait loads its versions and is submitted.
    waiting_turn: tokio::sync::Mutex<()>,
}

impl Background {
    pub(super) fn new(driver: Arc<PoolDriver>, offload: Arc<Offload>, catalog: Arc<Catalog>) -> Self {
        Self { driver, offload, catalog, runs: Mutex::default(), waiting_turn: Default::default() }
    }

    /// Whether a request needs more than the state machine. A run on leased devices ends with its client, so no store keeps it.
    pub(super) fn is_needed_for(
        &self,
        request: &v1::StartRunRequest,
        execution: &v1::ExecuteRequest,
    ) -> bool {
        let mut values = execution.arguments.iter().chain(execution.named_arguments.values());
        let is_durable = self.catalog.store().is_some() && execution.leased_devices.is_none();
        is_durable
            || request.publication.is_some()
            || values.any(|value| matches!(value.kind, Some(Kind::Named(_))))
    }

    /// With a store, a run that is not known may only not have been read yet.
    async fn find(&self, caller: Caller, id: RunId) -> Option<Arc<BackgroundRun>> {
        if self.catalog.store().is_some()
            && self.driver.with(|state, now| state.describe_run(now, caller, id).is_err())
        {
            drop(self.catalog.until_open().await);
        }
        self.runs.lock().get(&id).filter(|run| caller.sees(run.owner)).cloned()
    }

    /// The error for a run that is not known, which is the store's if that cannot be read.
    async fn explain<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() && self.catalog.store().is_some() {
            self.catalog.until_open().await?;
        }
        outcome
    }

    /// The state machine's description has the present times, if the run is active there.
    fn describe(&self, run: &BackgroundRun) -> v1::Run {
        let own = run.description.borrow().clone();
        let fresh = self.driver.with(|state, now| state.describe_run(now, Caller::OPERATOR, run.id));
        match fresh.ok().filter(|fresh| !has_finished(fresh) && !has_finished(&own)) {
            Some(fresh) => v1::Run { is_durable: own.is_durable, ..fresh },
            None => v1::Run { timelines: Vec::new(), ..own },
        }
    }

    /// Describes any run, in the background or not. So do the next three.
    pub(super) async fn get(&self, caller: Caller, id: RunId) -> Result<v1::Run> {
        match self.find(caller, id).await {
            Some(run) => Ok(self.describe(&run)),
            None => self.explain(self.driver.with(|state, now| state.describe_run(now, caller, id))).await,
        }
    }

    pub(super) async fn watch(&self, caller: Caller, id: RunId) -> Result<watch::Receiver<v1::Run>> {
        match self.find(caller, id).await {
            Some(run) => Ok(run.description.subscribe()),
            None => self.explain(self.driver.watch(caller, id)).await,
        }
    }

    pub(super) async fn cancel(&self, caller: Caller, id: RunId) -> Result<v1::Run> {
        let Some(run) = self.find(caller, id).await else {
            return self.explain(self.driver.with(|state, now| state.cancel_run(now, caller, id))).await;
        };
        run.cancelled.cancel();
        drop(self.driver.with(|state, now| state.cancel_run(now, caller, id)));
        Ok(self.describe(&run))
    }

    /// One page of runs. Those that the state machine does not know follow its last page, newest first.
    pub(super) async fn list(
        &self,
        caller: Caller,
        from: Option<u64>,
        size: usize,
    ) -> (Vec<v1::Run>, Option<u64>) {
        // The state machine numbers its runs from 1, and far below this. From here on, a token counts the others.
        const OTHERS: u64 = 1 << 63;
        if self.catalog.store().is_some() {
            drop(self.catalog.until_open().await);
        }
        let (mut page, next) = match from {
            Some(OTHERS..) => (Vec::new(), None),
            _ => self.driver.with(|state, now| state.list_runs(now, caller, from, size)),
        };
        self.correct(&mut page);
        if next.is_some() {
            return (page, next);
        }
        let known = self.driver.with(|state, _| HashSet::<RunId>::from_iter(state.run_ids(caller)));
        let is_other = |run: &&Arc<BackgroundRun>| caller.sees(run.owner) && !known.contains(&run.id);
        let mut others = Vec::from_iter(self.runs.lock().values().filter(is_other).cloned());
        others.sort_by_key(|run| std::cmp::Reverse(run.started_unix_nanos));
        let first = from.map_or(0, |from| from.saturating_sub(OTHERS)) as usize;
        let end = first.saturating_add(size.saturating_sub(page.len()));
        page.extend(others.iter().take(end).skip(first).map(|run| for_a_list(&run.description.borrow())));
        (page, (end < others.len()).then_some(OTHERS + end as u64))
    }

    /// Puts the descriptions of background runs in place of the state machine's, which may have one for each submission.
    pub(super) fn correct(&self, listed: &mut Vec<v1::Run>) {
        let mut seen = HashSet::new();
        listed.retain(|run| seen.insert(run.id.clone()));
        for description in listed {
            let run = description.id.parse().ok().and_then(|id| self.runs.lock().get(&id).cloned());
            if let Some(run) = run {
                *description = for_a_list(&self.describe(&run));
            }
        }
    }

    /// Adds a run, unless its request is a repeat. Returns the earlier run in that case.
    fn add(&self, run: &Arc<BackgroundRun>) -> Result<Option<Arc<BackgroundRun>>> {
        let mut runs = self.runs.lock();
        let own = || runs.values().filter(|other| other.owner == run.owner);
        if let Some(earlier) =
            own().find(|it| !run.request_digest.is_empty() && it.request_digest == run.request_digest)
        {
            return Ok(Some(Arc::clone(earlier)));
        }
        if own().filter(|it| !has_finished(&it.description.borrow())).count() >= 2 * QUEUED_MAX {
            return Err(error!(
                ResourceExhausted,
                "owner {} has too many runs that have not finished", run.owner
            ));
        }
        runs.insert(run.id, Arc::clone(run));
        Ok(None)
    }

    /// Forgets an owner's oldest finished runs, if it has too many.
    fn forget_oldest(&self, owner: Owner) {
        let mut runs = self.runs.lock();
        let finished =
            runs.values().filter(|run| run.owner == owner && has_finished(&run.description.borrow()));
        let mut finished = Vec::from_iter(finished.map(|run| (run.started_unix_nanos, run.id)));
        finished.sort_unstable();
        for (_, id) in finished.iter().rev().skip(FINISHED_MAX) {
            runs.remove(id);
            self.catalog.discard(record::path(owner, *id));
        }
    }
}
