//! Chooses between the *sides* of a job that has split: two epochs that both take steps of one job. It has no I/O or clock.
//!
//! A coordinator lets no second side arise. But one that has restarted may not have heard of the first, which was cut off. When
//! that is back, the side that has taken the most steps is the *lead*, and the members of any other must join it.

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

/// An epoch, and how many steps its job has taken there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Side {
    pub epoch: EpochKey,
    pub steps: u64,
}

/// Two sides that have been compared.
#[derive(Debug, PartialEq)]
pub(super) struct Contest {
    pub winner: EpochKey,
    pub loser: EpochKey,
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
    /// Takes a member's report of its side, and compares that with the lead if it is another.
    ///
    /// `is_latest` says whether an epoch is the last of its lineage. One that is not cannot go on, and so never wins
    /// against another lineage. Within a lineage, a later epoch may be a rival and not a successor.
    pub(super) fn report(
        &mut self,
        now: Instant,
        job: JobKey,
        side: Side,
        is_latest: impl Fn(EpochKey) -> bool,
    ) -> Option<Contest> {
        let is_live = |lead: &Lead| now < lead.heard_at + SILENCE_MAX;
        let Some(lead) = self.0.get_mut(&job).filter(|lead| is_live(lead)) else {
            self.0.retain(|_, lead| is_live(lead));
            self.0.insert(job, Lead { side, heard_at: now, outrun: BTreeSet::new() });
            return None;
        };
        let (held, reported) = (lead.side.epoch, side.epoch);
        if held == reported {
            (lead.side.steps, lead.heard_at) = (lead.side.steps.max(side.steps), now);
            return None;
        }
        // Compares whether a side may win, then its steps, and then its number. An epoch starts with the steps of the one before.
        let standing = |Side { epoch, steps }| {
            (held.lineage == reported.lineage || is_latest(epoch), steps, epoch.number)
        };
        if lead.outrun.contains(&reported) || standing(side) <= standing(lead.side) {
            return Some(Contest { winner: held, loser: reported });
        }
        if lead.outrun.len() >= OUTRUN_MAX {
            lead.outrun.clear();
        }
        lead.outrun.insert(held);
        (lead.side, lead.heard_at) = (side, now);
        Some(Contest { winner: reported, loser: held })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::id::Id;

    fn epoch(lineage: Id, number: u64) -> EpochKey {
        EpochKey { lineage, number, id: Id::random() }
    }

    /// The winner at each report, which has a time in milliseconds, an epoch and its steps.
    fn winners<const N: usize>(
        reports: [(u64, EpochKey, u64); N],
        stale: &[EpochKey],
    ) -> [Option<EpochKey>; N] {
        let (mut leads, start) = (Leads::default(), Instant::now());
        reports.map(|(milliseconds, epoch, steps)| {
            let now = start + Duration::from_millis(milliseconds);
            Some(
                leads
                    .report(now, ("job".into(), 0), Side { epoch, steps }, |it| !stale.contains(&it))?
                    .winner,
            )
        })
    }

    #[test]
    fn the_side_with_more_steps_wins_whatever_its_number_and_stays_the_winner() {
        for lineage in [Id::LEAST, Id::random()] {
            let (first, second) = (epoch(Id::LEAST, 5), epoch(lineage, 1));
            let reports = [(0, first, 10), (1, second, 9), (2, second, 11), (3, first, 12), (4, second, 12)];
            assert_eq!(winners(reports, &[]), [None, Some(first), Some(second), Some(second), None]);
        }
    }

    #[test]
    fn an_epoch_takes_over_from_the_one_before_and_from_a_lead_that_is_silent() {
        let [before, after, resumed] = [0, 1, 2].map(|number| epoch(Id::LEAST, number));
        let reports = [(0, before, 7), (1, after, 7), (2, before, 7), (2000, resumed, 3)];
        assert_eq!(winners(reports, &[]), [None, Some(after), Some(after), None]);
    }

    #[test]
    fn a_member_that_was_left_out_never_wins_against_a_job_that_has_resumed() {
        let (stale, later) = (epoch(Id::random(), 0), epoch(Id::random(), 0));
        assert_eq!(winners([(0, later, 1), (1, stale, 900)], &[stale])[1], Some(later));
        assert_eq!(winners([(0, stale, 900), (1, later, 1)], &[stale])[1], Some(later));
    }
}
