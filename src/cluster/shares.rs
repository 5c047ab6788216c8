//! How much of a server's memory each owner may take.

use std::collections::BTreeMap;

use crate::security::Owner;

/// The limits of the owners of one server's memory.
///
/// Where there are several, each may take only three quarters of what the others leave. However many take all that they may,
/// some is then left for the next. And no memory lies idle for an owner that never comes.
#[derive(Debug, Default)]
pub(crate) struct Shares {
    /// Whether there are several owners.
    pub(crate) is_shared: bool,
    /// The memory that each owner has been using, with a quarter more. It may go on using that after others have made its
    /// share smaller, so that their arrival fails no job that was running.
    grants: BTreeMap<Owner, u64>,
}

fn share_of(bytes: u64) -> u64 {
    bytes - bytes / 4
}

impl Shares {
    /// What the owner may take of the bytes that the others have `left`.
    pub(crate) fn limit(&self, owner: Owner, left: u64) -> u64 {
        if !self.is_shared {
            return left;
        }
        let grant = self.grants.get(&owner).copied().unwrap_or(0);
        share_of(left).max(grant.min(left - left / 16))
    }

    /// Takes note that the owner now has `used`. Its grant grows only within its share, and goes with most of its memory.
    pub(crate) fn follow(&mut self, owner: Owner, used: u64, left: u64) {
        let grant = self.grants.entry(owner).or_default();
        let kept = used.saturating_mul(4).min(*grant);
        *grant = kept.max(used.saturating_add(used / 4).min(share_of(left)));
    }
}
