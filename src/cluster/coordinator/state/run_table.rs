//! The runs that the coordinator knows: the active ones, and for each owner its queue and its latest finished runs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use prost::Message;

use super::runs::{ActiveRun, Casualty};
use crate::cluster::budget::{Budget, Purpose, Reservation};
use crate::cluster::model::id::{RequestDigest, RunId};
use crate::security::{Caller, Owner};
use crate::wire::proto::v1;

/// How many finished runs are remembered for each owner, and the most that their descriptions may take.
pub(super) const FINISHED_MAX: usize = 1000;
const FINISHED_BYTES_MAX: u64 = 8 << 20;
/// For how many of an owner's failed requests the workers that died under them are remembered.
const DEADLY_REQUESTS_MAX: usize = 256;

/// What is remembered of a run after its end.
pub(super) struct FinishedRun {
    pub(super) number: u64,
    /// Its place in the order in which runs finished.
    pub(super) ending_number: u64,
    pub(super) id: RunId,
    pub(super) request: Option<RequestDigest>,
    pub(super) description: v1::Run,
    memory: Reservation,
}

/// A run that waits for its turn.
#[derive(Clone, Copy)]
pub(super) struct QueuedRun {
    pub(super) id: RunId,
    pub(super) device_count: usize,
}

/// Orders an owner's queue: by priority, and then by the order of submission.
pub(super) type QueuePlace = (Reverse<i32>, u64);

/// One owner's runs.
#[derive(Default)]
pub(super) struct OwnerRuns {
    /// Those that wait for their turn. One that is parked, or pauses before a retry, is not here.
    pub(super) queue: BTreeMap<QueuePlace, QueuedRun>,
    /// How many of its active runs are not placed.
    pub(super) waiting: usize,
    /// How many are.
    pub(super) placed: usize,
    /// The start number of its latest run to be placed.
    pub(super) last_start: u64,
    /// In the order in which they finished.
    pub(super) finished: VecDeque<FinishedRun>,
    finished_bytes: u64,
    /// The ids of failed requests, each with the workers that died while they ran it.
    deadly_requests: VecDeque<(String, Vec<Casualty>)>,
}

/// All active runs, and the latest that have finished.
#[derive(Default)]
pub(super) struct RunTable {
    pub(super) active: BTreeMap<RunId, ActiveRun>,
    pub(super) by_owner: BTreeMap<Owner, OwnerRuns>,
    /// For an active run, those that were submitted to take its results.
    pub(super) dependents: BTreeMap<RunId, BTreeSet<RunId>>,
    /// The number of the latest run.
    pub(super) submitted: u64,
    /// The start number of the latest run to be placed.
    pub(super) started: u64,
    /// How many runs have finished.
    ended: u64,
}

impl RunTable {
    pub(super) fn of(&mut self, owner: Owner) -> &mut OwnerRuns {
        self.by_owner.entry(owner).or_default()
    }

    /// Adds an active run, but does not queue it.
    pub(super) fn insert(&mut self, run: ActiveRun) {
        let runs = self.of(run.owner());
        *if run.placed.is_some() { &mut runs.placed } else { &mut runs.waiting } += 1;
        self.active.insert(run.submission.id, run);
    }

    pub(super) fn remove(&mut self, id: RunId) -> Option<ActiveRun> {
        let run = self.active.remove(&id)?;
        let runs = self.of(run.owner());
        *if run.placed.is_some() { &mut runs.placed } else { &mut runs.waiting } -= 1;
        runs.queue.remove(&run.queue_place());
        Some(run)
    }

    /// Queues an active run. It keeps its number, and so its place before later ones.
    pub(super) fn enqueue(&mut self, id: RunId) {
        let run = &self.active[&id];
        let (place, device_count) = (run.queue_place(), run.submission.program.signature().device_count());
        self.of(run.owner()).queue.insert(place, QueuedRun { id, device_count });
    }

    /// Takes a run out of its queue, and leaves it active.
    pub(super) fn dequeue(&mut self, id: RunId) {
        let run = &self.active[&id];
        let place = run.queue_place();
        self.of(run.owner()).queue.remove(&place);
    }

    pub(super) fn are_queues_empty(&self) -> bool {
        self.by_owner.values().all(|runs| runs.queue.is_empty())
    }

    /// The finished runs that a caller may see, those of each owner from the latest back.
    pub(super) fn finished(&self, caller: Caller) -> impl Iterator<Item = &FinishedRun> {
        let seen = self.by_owner.iter().filter(move |(owner, _)| caller.sees(**owner));
        seen.flat_map(|(_, runs)| runs.finished.iter().rev())
    }

    /// Remembers a run that has ended, in place of its owner's oldest if there are too many.
    pub(super) fn add_finished(&mut self, budget: &Budget, run: &ActiveRun, description: v1::Run) {
        let bytes = (size_of::<FinishedRun>() + 2 * description.encoded_len()) as u64;
        let has_failed = description.failure.is_some();
        self.ended += 1;
        let ending_number = self.ended;
        let runs = self.of(run.owner());
        runs.finished_bytes += bytes;
        while (runs.finished.len() >= FINISHED_MAX
            || runs.finished_bytes > FINISHED_BYTES_MAX.min(budget.capacity() / 64))
            && let Some(oldest) = runs.finished.pop_front()
        {
            runs.finished_bytes -= oldest.memory.bytes();
        }
        let (id, request) = (run.submission.id, run.submission.request);
        let memory = budget.force(run.owner(), Purpose::Run, bytes);
        runs.finished.push_back(FinishedRun {
            number: run.number,
            ending_number,
            id,
            request,
            description,
            memory,
        });

        if has_failed && !run.casualties.is_empty() && !run.submission.request_id.is_empty() {
            runs.deadly_requests.push_front((run.submission.request_id.clone(), run.casualties.clone()));
            runs.deadly_requests.truncate(DEADLY_REQUESTS_MAX);
        }
    }

    /// The workers that have died under earlier tries of a request.
    pub(super) fn casualties_of(&self, owner: Owner, request_id: &str) -> Vec<Casualty> {
        let mut deadly = self.by_owner.get(&owner).into_iter().flat_map(|runs| &runs.deadly_requests);
        deadly.find(|(id, _)| id == request_id).map(|(_, casualties)| casualties.clone()).unwrap_or_default()
    }
}
