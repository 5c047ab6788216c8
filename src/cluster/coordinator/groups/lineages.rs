//! What the coordinator knows of each group's latest epoch. It has no I/O, clock or randomness.
//!
//! A *lineage* is a group through all its epochs. The coordinator is sure of an epoch that it has formed itself. Of one
//! that an earlier coordinator formed, it knows only what the members tell it, and a later epoch may be out of reach.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::error::{Result, require};
use crate::rank::WORLD_SIZE_MAX;
use crate::system::id::Id;
use crate::wire::proto::pool::v1 as pool;

/// The groups whose latest epoch is remembered, so that a rank that was left out can be told.
const LINEAGES_MAX: usize = 1 << 16;

/// Names one epoch of one group. After a restart, two epochs may have one number, but never one id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EpochKey {
    pub lineage: Id,
    pub number: u64,
    pub id: Id,
}

impl TryFrom<&pool::Claim> for EpochKey {
    type Error = crate::error::Error;

    fn try_from(claim: &pool::Claim) -> Result<Self> {
        let is_valid = claim.rank < claim.world_size && claim.world_size as usize <= WORLD_SIZE_MAX;
        require!(is_valid && claim.epoch < u64::MAX, "the claim is not valid");
        Ok(Self { lineage: claim.lineage.parse()?, number: claim.epoch, id: claim.epoch_id.parse()? })
    }
}

/// How the coordinator knows of an epoch.
pub(super) enum EpochOrigin {
    FormedHere,
    /// An earlier coordinator formed it. The *witnesses* are the ranks that have told this coordinator that they are
    /// still in it. None of them can be in a later epoch that an earlier coordinator formed.
    Inherited {
        witnesses: BTreeSet<u16>,
    },
}

/// The latest epoch of one lineage that the coordinator knows of.
struct LatestEpoch {
    key: EpochKey,
    origin: EpochOrigin,
}

/// The latest epoch of each lineage.
#[derive(Default)]
pub(super) struct Lineages {
    latest: BTreeMap<Id, LatestEpoch>,
    /// The keys of `latest`, in the order in which they are forgotten once there are too many.
    oldest_first: VecDeque<Id>,
}

impl Lineages {
    /// The greatest number of any epoch that the coordinator has formed or heard of.
    pub(super) fn latest_number(&self, lineage: Id) -> Option<u64> {
        self.latest.get(&lineage).map(|latest| latest.key.number)
    }

    /// `None` unless this is the latest epoch that the coordinator has formed or heard of.
    pub(super) fn origin(&self, key: EpochKey) -> Option<&EpochOrigin> {
        self.latest.get(&key.lineage).filter(|latest| latest.key == key).map(|latest| &latest.origin)
    }

    /// Records an epoch that this coordinator has formed.
    pub(super) fn note_formed(&mut self, key: EpochKey) {
        self.replace(LatestEpoch { key, origin: EpochOrigin::FormedHere });
    }

    /// Records that an epoch exists, and a witness of it if there is one.
    pub(super) fn note_heard(&mut self, key: EpochKey, witness: Option<u32>) {
        if self.latest_number(key.lineage).is_none_or(|latest| latest < key.number) {
            self.replace(LatestEpoch { key, origin: EpochOrigin::Inherited { witnesses: BTreeSet::new() } });
        }
        if let Some(LatestEpoch { key: latest, origin: EpochOrigin::Inherited { witnesses } }) =
            self.latest.get_mut(&key.lineage)
            && *latest == key
        {
            witnesses.extend(witness.map(|rank| rank as u16));
        }
    }

    fn replace(&mut self, latest: LatestEpoch) {
        let lineage = latest.key.lineage;
        if self.latest.insert(lineage, latest).is_none() {
            self.oldest_first.push_back(lineage);
        }
        if self.oldest_first.len() > LINEAGES_MAX
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.latest.remove(&oldest);
        }
    }
}
