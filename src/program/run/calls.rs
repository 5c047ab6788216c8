//! A device's collective calls: on its own thread, or on another while it goes on computing.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, Scope};

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::exchange;
use super::position::{Position, Wait};
use crate::collective::engine::{Engine, Executor, Stamp};
use crate::collective::groups::DeviceGroups;
use crate::collective::ids::{Device, Members, Rank, WorldRank};
use crate::error::{Error, Result, error};
use crate::program::compile::exchange::Exchange;
use crate::tensor::{Shape, Tensor, current_domain, in_domain};

/// Makes one device's calls, one at a time.
pub(super) struct DeviceCaller<'a> {
    pub(super) device: Device,
    pub(super) engine: Mutex<&'a mut Engine>,
    pub(super) position: &'a Position,
}

impl DeviceCaller<'_> {
    /// The device's group among `groups`, or `None` if it is in none.
    pub(super) fn members_in(&self, groups: &DeviceGroups) -> Option<Members> {
        let rank = groups.rank(self.device)?;
        Some(Members::new(groups.group_of(self.device).into_iter().map(WorldRank::from), rank))
    }

    /// Makes a collective call. A device that is in none of its groups gets zeros.
    pub(super) fn exchange(
        &self,
        exchange: &Exchange,
        inputs: &[Tensor],
        result: &Shape,
        number: u64,
    ) -> Result<Vec<Tensor>> {
        let Some(members) = self.members_in(exchange.groups()) else {
            return Ok(vec![Tensor::zeros(result.clone())?]);
        };
        // A device that is in none of a permute's pairs may leave it out. So each permute is a series of its own.
        let salt = if matches!(exchange, Exchange::Permute(_)) { number + 1 } else { 0 };
        self.call(&members, number, salt, |executor| exchange::run(exchange, inputs, result, executor))
    }

    /// Makes the call of step `number`, and records it in the position. Calls by the same members with the same `salt` are
    /// one series.
    pub(super) fn call<T>(
        &self,
        members: &Members,
        number: u64,
        salt: u64,
        call: impl FnOnce(&mut Executor<'_>) -> T,
    ) -> T {
        let ranks = (0..members.size()).map(|rank| members.world_rank(Rank(rank)).0);
        let series = ranks.fold(salt, |hash, rank| xxh3_64_with_seed(&rank.to_le_bytes(), hash));
        self.position.begin(series);
        self.position.waiting(Wait { series, step: number, ..Wait::default() }, || {
            // All devices run the same program, so a step's number identifies its call. The worker enforces the run's
            // timeout.
            call(&mut Executor {
                engine: &mut self.engine.lock(),
                members,
                stamp: Stamp { sequence: number, fingerprint: 0 },
                numbers_steps: true,
                stall_timeout: None,
                explain: &Error::from,
            })
        })
    }
}

type Job<'a> = Box<dyn FnOnce() -> Result<Vec<Tensor>> + Send + 'a>;

/// A thread that runs calls in the order in which they were started. It ends after a failed one, and when this is dropped.
pub(super) struct BackgroundCalls<'scope> {
    jobs: Sender<Job<'scope>>,
    outcomes: Receiver<Result<Vec<Tensor>>>,
}

impl<'scope> BackgroundCalls<'scope> {
    pub(super) fn spawn(scope: &'scope Scope<'scope, '_>) -> Result<Self> {
        let ((jobs, queue), (finished, outcomes)) = (mpsc::channel::<Job<'scope>>(), mpsc::channel());
        let domain = current_domain();
        thread::Builder::new().name("crossrep-calls".into()).spawn_scoped(scope, move || {
            for job in queue {
                let outcome = in_domain(domain, job);
                let has_failed = outcome.is_err();
                if finished.send(outcome).is_err() || has_failed {
                    return;
                }
            }
        })?;
        Ok(Self { jobs, outcomes })
    }

    /// If an earlier call has failed, this one never runs, and the wait for the earlier one says why.
    pub(super) fn start(&self, job: Job<'scope>) {
        drop(self.jobs.send(job));
    }

    /// Waits for the oldest call that has not been waited for.
    pub(super) fn wait(&self) -> Result<Vec<Tensor>> {
        self.outcomes
            .recv()
            .unwrap_or_else(|_| Err(error!(Internal, "the thread of a collective has panicked")))
    }
}
