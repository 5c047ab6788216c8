//! What the coordinator knows of an elastic group's job, so that the job neither starts again unnoticed nor stays split.

use std::time::Duration;

use super::{Backend, UntypedGroup};
use crate::rank::monitor::Request;
use crate::wire::duration::DURATION_MAX;
use crate::wire::proto::pool::v1 as pool;

/// How far the job of an elastic group has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobState {
    /// The members hold work that would be lost with them.
    Running,
    /// This member was stopped on purpose. If the others are too, the name is free for a new job.
    Abandoned,
    /// The work is done. The members that wait to join get [`Expelled`](crate::ErrorKind::Expelled).
    Finished,
}

impl UntypedGroup {
    /// Tells the coordinator, in the background. Tell it again in each epoch, since it may have restarted.
    pub fn report_job(&self, state: JobState) {
        let Backend::Joined(channel) = self.share().0 else { return };
        let state = match state {
            JobState::Running => pool::JobState::Running,
            JobState::Abandoned => pool::JobState::Abandoned,
            JobState::Finished => pool::JobState::Finished,
        };
        drop(channel.membership.requests.send(Request::ReportJob(state)));
    }

    /// Whether this is a first epoch, and an earlier group of its name lost all members before its job had finished.
    pub fn follows_lost_job(&self) -> bool {
        matches!(self.share().0, Backend::Joined(channel) if channel.membership.history.follows_lost_job)
    }

    /// Whether this epoch has formed without members that may be going on as another side, under an earlier coordinator.
    pub fn may_have_split(&self) -> bool {
        self.channel().is_some_and(|channel| {
            let history = &channel.membership.history;
            history.ended_lineages.first().is_some_and(|ended| ended.epoch == history.epoch)
        })
    }

    /// Whether this epoch can make no more calls.
    pub fn is_broken(&self) -> bool {
        self.channel().is_some_and(|channel| channel.membership.check().is_err())
    }

    /// Sets how long this epoch of an elastic group waits between steps for a member that is alive.
    pub fn set_busy_timeout(&self, timeout: Duration) {
        self.channel().inspect(|channel| *channel.membership.busy_timeout.lock() = timeout.min(DURATION_MAX));
    }

    /// Says how many loops the job has ended, and how many steps it has taken. Every member that has the job's state calls it between steps.
    ///
    /// `job_id` is a random part of that state, which tells the job from others that have had its name.
    pub fn report_progress(&self, job_id: u64, loops: u64, steps: u64) {
        let progress = Some(pool::JobProgress { job_id, loops, steps });
        self.channel().inspect(|channel| *channel.membership.news.progress.lock() = progress);
    }

    /// Whether the job has split, and another side has come further. Only rank 0 learns that. It must then break the group,
    /// so that all its members join the other side.
    pub fn is_outrun(&self) -> bool {
        self.channel().is_some_and(|channel| channel.membership.is_outrun())
    }
}
