//! Chooses between the *sides* of a job that has split: two epochs that both take steps of one job. It has no I/O or clock.
//!
//! A second side can arise while no member of the first reaches the coordinator. When that is back, the side that has come
//! furthest is the *lead*, and the members of any other must join it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::lineages::EpochKey;
use crate::cluster::coordinator::state::REGROUP_TIME;

/// A lead that has not been heard of for so long may be gone, so nobody yields to it. Its rank 0 reports five times as often.
const SILENCE_MAX: Duration = Duration::from_secs(1);
// A job that resumes from a checkpoint must not yield to its last members, which left at least that long before.
const _: () = assert!(SILENCE_MAX.as_millis() < REGROUP_TIME.as_millis());
/// A lead remembers at most so many epochs that it has outrun.
const OUTRUN_MAX: usize = 16;

/// How many loops a job has ended, and how many steps it has taken. They compare in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Progress {
    pub loops: u64,
    pub steps: u64,
}

/// An epoch, and how far its job has come there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Side {
    pub epoch: EpochKey,
    pub progress: Progress,
}

struct Lead {
    side: Side,
    heard_at: Instant,
    /// These stay behind. Two sides that are level would otherwise take turns, each with the fresher count.
    outrun: BTreeSet<EpochKey>,
}

/// A job's name and its id. A new job may take the name while a member of the last one still runs.
pub(super) type JobKey = (String, u64);

/// The lead of each job.
#[derive(Default)]
pub(super) struct Leads(BTreeMap<JobKey, Lead>);

impl Leads {
    /// Takes a member's report of its side, and returns the epoch that leads after that.
    ///
    /// `is_latest` says whether an epoch is the last of its lineage. One that is not cannot go on, and so loses to any that is.
    pub(super) fn report(
        &mut self,
        now: Instant,
        job: JobKey,
        side: Side,
        is_latest: impl Fn(EpochKey) -> bool,
    ) -> EpochKey {
        let is_live = |lead: &Lead| now < lead.heard_at + SILENCE_MAX;
        let Some(lead) = self.0.get_mut(&job).filter(|lead| is_live(lead)) else {
            self.0.retain(|_, lead| is_live(lead));
            self.0.insert(job, Lead { side, heard_at: now, outrun: BTreeSet::new() });
            return side.epoch;
        };
        // An epoch starts with the progress of the one before, so its number counts too.
        let standing = |Side { epoch, progress }| (is_latest(epoch), progress, epoch.number);
        if side.epoch == lead.side.epoch {
            (lead.side.progress, lead.heard_at) = (lead.side.progress.max(side.progress), now);
        } else if !lead.outrun.contains(&side.epoch) && standing(side) > standing(lead.side) {
            if lead.outrun.len() >= OUTRUN_MAX {
                lead.outrun.clear();
            }
            lead.outrun.insert(lead.side.epoch);
            (lead.side, lead.heard_at) = (side, now);
        }
        lead.side.epoch
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::id::Id;

    fn epoch(number: u64) -> EpochKey {
        EpochKey { lineage: Id::random(), number, id: Id::random() }
    }

    /// The lead after each report, which has a time in milliseconds, an epoch, and its loops and steps.
    fn leads<const N: usize>(reports: [(u64, EpochKey, u64, u64); N], stale: &[EpochKey]) -> [EpochKey; N] {
        let (mut leads, start) = (Leads::default(), Instant::now());
        reports.map(|(milliseconds, epoch, loops, steps)| {
            let side = Side { epoch, progress: Progress { loops, steps } };
            let now = start + Duration::from_millis(milliseconds);
            leads.report(now, ("job".into(), 0), side, |it| !stale.contains(&it))
        })
    }

    #[test]
    fn the_side_with_more_steps_wins_whatever_its_number_and_stays_the_winner() {
        let (first, second) = (epoch(5), epoch(1));
        let reports =
            [(0, first, 0, 10), (1, second, 0, 9), (2, second, 0, 11), (3, first, 0, 12), (4, second, 0, 12)];
        assert_eq!(leads(reports, &[]), [first, first, second, second, second]);
    }

    #[test]
    fn a_side_in_a_later_loop_wins_though_it_has_taken_fewer_steps() {
        let (behind, ahead) = (epoch(0), epoch(0));
        assert_eq!(leads([(0, behind, 0, 900), (1, ahead, 1, 5)], &[]), [behind, ahead]);
    }

    #[test]
    fn an_epoch_takes_over_from_the_one_before_and_from_a_lead_that_is_silent() {
        let [before, after, resumed] = [0, 1, 2].map(epoch);
        let reports = [(0, before, 0, 7), (1, after, 0, 7), (2, before, 0, 7), (2000, resumed, 0, 3)];
        assert_eq!(leads(reports, &[]), [before, after, after, resumed]);
    }

    #[test]
    fn a_member_that_was_left_out_never_wins_against_a_job_that_has_resumed() {
        let (stale, later) = (epoch(0), epoch(0));
        assert_eq!(leads([(0, later, 0, 1), (1, stale, 0, 900)], &[stale])[1], later);
        assert_eq!(leads([(0, stale, 0, 900), (1, later, 0, 1)], &[stale])[1], later);
    }
}
