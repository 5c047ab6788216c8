//! Epochs: each set of members that a group has had. A rank knows how its epoch came to be, and sets conditions for the
//! next.

use crate::wire::proto::pool::v1 as pool;

/// The most ranks that a group can have.
pub(crate) const WORLD_SIZE_MAX: usize = 4096;

/// One membership of a group. [`reform`](super::Communicator::reform) starts the next.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Epoch {
    /// From 0.
    pub number: u64,
    /// The ranks that the survivors had in the last epoch. They are now the first ranks, in the same order, and all
    /// after them are newcomers.
    pub stayed: Vec<usize>,
    /// The ranks of the last epoch that are gone.
    pub left: Vec<usize>,
    /// For each rank, the number of the first epoch that it was in. That is 0 for the members that founded the group.
    ///
    /// Rank 0 is the oldest member, but once all founders are gone, it too came as a newcomer.
    pub since: Vec<u64>,
    /// If this rank's last [`agree`](super::Communicator::agree) failed, the outcome of that vote.
    pub vote: Option<bool>,
}

impl Epoch {
    /// Reads the coordinator's history of an epoch. `open_vote` is the number of the vote that failed on this rank, if
    /// one did.
    pub(super) fn new(history: &pool::History, world_size: usize, open_vote: Option<u64>) -> Self {
        let stayed = Vec::from_iter(history.previous_ranks.iter().map(|&rank| rank as usize));
        let ranks = 0..WORLD_SIZE_MAX.min(history.previous_size as usize);
        Self {
            number: history.epoch,
            left: ranks.filter(|rank| stayed.binary_search(rank).is_err()).collect(),
            stayed,
            since: (0..world_size).map(|rank| since(history, rank)).collect(),
            vote: open_vote.map(|vote| history.last_yes == vote),
        }
    }

    pub(super) fn has_newcomers(&self) -> bool {
        self.stayed.len() < self.since.len()
    }
}

/// The number of the first epoch that a rank was in. The history lists only the survivors, and the others are new.
pub(super) fn since(history: &pool::History, rank: usize) -> u64 {
    history.since.get(rank).copied().unwrap_or(history.epoch)
}

/// Who wants to enter a group or to leave it, as [`changes`](super::Communicator::changes) tells every member.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changes {
    /// How many newcomers wait, and have room in the group.
    pub newcomers: usize,
    /// The ranks that have called [`leave`](super::Communicator::leave), and make no more calls.
    pub leaving: Vec<usize>,
}

impl Changes {
    /// Whether the members stay as they are. If not, all that stay should [`reform`](super::Communicator::reform).
    pub fn is_empty(&self) -> bool {
        self.newcomers == 0 && self.leaving.is_empty()
    }
}

/// Conditions for [`reform_with`](super::Communicator::reform_with).
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Reform {
    pub(super) min_size: Option<usize>,
    pub(super) accepts_minority: bool,
}

impl Reform {
    /// Waits until survivors and newcomers together are so many. The greatest that any survivor asks for counts.
    /// By default it is the `min_size` of an [elastic](super::Communicator::elastic) group, and otherwise 1.
    pub fn min_size(self, min_size: usize) -> Self {
        Self { min_size: Some(min_size), ..self }
    }

    /// Goes on without a majority of the last epoch, if all who are there say so. The others may then go on too.
    pub fn accept_minority(self, accepts_minority: bool) -> Self {
        Self { accepts_minority, ..self }
    }
}

/// A rank's votes in one epoch, which are numbered from 1.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Votes {
    /// The number of the last one that this rank began.
    pub begun: u64,
    /// Whether that one has not returned successfully.
    pub is_open: bool,
    /// The last one for which this rank has seen every member say yes.
    pub last_yes: u64,
}
