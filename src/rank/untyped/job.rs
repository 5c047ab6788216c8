//! What the coordinator knows of an elastic group's job, so that the job neither starts again unnoticed nor runs twice.

use super::{Backend, UntypedGroup};
use crate::error::Result;
use crate::rank::monitor::Request;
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

    /// Whether the job may take a step. It may not while the coordinator is out of reach, if members that were left out could
    /// go on under another. It fails with [`Expelled`](crate::ErrorKind::Expelled) if they have.
    pub fn is_unrivalled(&self) -> Result<bool> {
        self.channel().map_or(Ok(true), |channel| channel.membership.is_unrivalled())
    }

    /// Text that all epochs of this group share, and no other group of its name.
    pub fn lineage(&self) -> String {
        self.channel().map(|channel| channel.membership.history.lineage.clone()).unwrap_or_default()
    }
}
