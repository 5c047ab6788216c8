//! The accounting of a worker's slots and memory.
//!
//! A worker keeps a *ledger* of itself, and the coordinator keeps one for each worker. The coordinator sends
//! a worker only what fits in its ledger, so the worker's own check normally passes.
//!
//! Where there are several owners, each may take only its [share](Shares) of the memory that the others leave.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::ops::{Add, Sub};

use super::id::{BufferId, RunId, SeatId};
use crate::cluster::shares::Shares;
use crate::security::Owner;
use crate::system::id::Id;

/// What a worker's record of one buffer takes.
const BUFFER_RECORD_BYTES: u64 = 1 << 10;
/// What a device or a hosted rank may take for its links and its program without a claim. The process sets that aside.
pub(crate) const UNCLAIMED_BYTES_PER_SLOT: u64 = 256 << 10;

/// What records and programs of this size count for. The process sets aside the first mebibyte of each owner's.
pub(crate) fn in_whole_mebibytes(bytes: u64) -> u64 {
    bytes >> 20 << 20
}

/// An amount of what a worker offers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Resources {
    /// A device of a run takes one slot, and so does a hosted rank.
    pub(crate) slots: usize,
    pub(crate) bytes: u64,
}

impl Resources {
    pub(crate) const SLOT: Self = Self { slots: 1, bytes: 0 };

    pub(crate) fn memory(bytes: u64) -> Self {
        Self { slots: 0, bytes }
    }

    /// Whether this has at least the slots and the memory of `other`.
    pub(crate) fn covers(self, other: Self) -> bool {
        self.slots >= other.slots && self.bytes >= other.bytes
    }
}

/// Saturates, since sizes come from users.
impl Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { slots: self.slots.saturating_add(other.slots), bytes: self.bytes.saturating_add(other.bytes) }
    }
}

/// Stops at zero.
impl Sub for Resources {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { slots: self.slots.saturating_sub(other.slots), bytes: self.bytes.saturating_sub(other.bytes) }
    }
}

impl Sum for Resources {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Add::add)
    }
}

/// A use of memory that the worker grants by itself, and reports to the coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Unplanned {
    /// The tensors, links and scratch memory of hosted ranks.
    HostedRanks,
    /// The arrays that runs have sent ahead of their receivers, and the work that a stopped run could not stop.
    QueuedSends,
    /// The messages of gRPC calls.
    Calls,
}

/// Something that takes slots or memory. Those that can take slots sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Claimant {
    Run(RunId),
    /// On a worker, a hosted rank.
    Seat(SeatId),
    /// On the coordinator, the slot of a hosted rank, which may have yet to come.
    Slot(u64),
    Buffer(BufferId),
    Unplanned(Owner, Unplanned),
    /// The graphs of an owner's programs, and the records of its buffers.
    Records(Owner),
}

impl Claimant {
    /// Whether the claim ends without any action by a client, so that its resources are worth waiting for.
    fn is_transient(self) -> bool {
        matches!(self, Self::Run(_) | Self::Unplanned(_, Unplanned::QueuedSends | Unplanned::Calls))
    }
}

/// What one claimant takes, and whose it is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub(crate) claimant: Claimant,
    pub(crate) owner: Owner,
    pub(crate) amount: Resources,
}

/// A sum of claims.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    transient: Resources,
    /// What stays taken with no run active.
    pub(crate) lasting: Resources,
}

impl Usage {
    pub(crate) fn all(self) -> Resources {
        self.transient + self.lasting
    }

    fn part_for(&mut self, claimant: Claimant) -> &mut Resources {
        if claimant.is_transient() { &mut self.transient } else { &mut self.lasting }
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(usages: I) -> Self {
        usages.fold(Self::default(), |a, b| Self {
            transient: a.transient + b.transient,
            lasting: a.lasting + b.lasting,
        })
    }
}

/// A worker's capacity, and the claims on it.
#[derive(Debug)]
pub(crate) struct Ledger {
    capacity: Resources,
    pub(crate) shares: Shares,
    claims: BTreeMap<Claimant, (Owner, Resources)>,
    total: Usage,
    by_owner: BTreeMap<Owner, Usage>,
    /// The exact size of each owner's [`Claimant::Records`].
    record_bytes: BTreeMap<Owner, u64>,
}

impl Ledger {
    pub(crate) fn new(capacity: Resources) -> Self {
        let (claims, total, by_owner, shares, record_bytes) = Default::default();
        Self { capacity, shares, claims, total, by_owner, record_bytes }
    }

    pub(crate) fn capacity(&self) -> Resources {
        self.capacity
    }

    /// Changes the memory on offer. Claims stay, even if they no longer fit.
    pub(crate) fn resize(&mut self, bytes: u64) {
        self.capacity.bytes = bytes;
    }

    pub(crate) fn used(&self) -> Resources {
        self.total.all()
    }

    pub(crate) fn used_by(&self, owner: Owner) -> Usage {
        self.by_owner.get(&owner).copied().unwrap_or_default()
    }

    /// The owners that have had a claim.
    pub(crate) fn owners(&self) -> impl Iterator<Item = Owner> {
        self.by_owner.keys().copied()
    }

    pub(crate) fn free(&self) -> Resources {
        self.capacity - self.used()
    }

    /// What would be free with no run active.
    pub(crate) fn free_when_idle(&self) -> Resources {
        self.capacity - self.total.lasting
    }

    /// What an owner may still take, if all claims add up to `used` and its own to `own`.
    fn room(&self, owner: Owner, used: Resources, own: Resources) -> Resources {
        let left = (self.capacity - (used - own)).bytes;
        let share = self.shares.limit(owner, left);
        Resources { slots: (self.capacity - used).slots, bytes: share.saturating_sub(own.bytes) }
    }

    /// What an owner may take now.
    pub(crate) fn room_for(&self, owner: Owner) -> Resources {
        self.room_without(owner, [])
    }

    /// What an owner could take without these claims.
    pub(crate) fn room_without(&self, owner: Owner, gone: impl IntoIterator<Item = Claim>) -> Resources {
        let (used, own) = without(self.used(), self.used_by(owner).all(), owner, gone);
        self.room(owner, used, own)
    }

    /// What an owner could take with no run active. That includes the slots of other owners' hosted ranks, which it can borrow.
    pub(crate) fn room_when_idle(&self, owner: Owner) -> Resources {
        self.room_when_idle_without(owner, [])
    }

    /// The same without these claims too.
    pub(crate) fn room_when_idle_without(
        &self,
        owner: Owner,
        gone: impl IntoIterator<Item = Claim>,
    ) -> Resources {
        let gone = gone.into_iter().filter(|claim| !claim.claimant.is_transient());
        let (used, own) = without(self.total.lasting, self.used_by(owner).lasting, owner, gone);
        self.room(owner, Resources { slots: own.slots, ..used }, own)
    }

    pub(crate) fn claim_of(&self, claimant: Claimant) -> Resources {
        self.claims.get(&claimant).map(|&(_, amount)| amount).unwrap_or_default()
    }

    pub(crate) fn claims(&self) -> impl Iterator<Item = Claim> {
        self.claims.iter().map(as_claim)
    }

    /// The claims of runs and hosted ranks. They are few, however many buffers there are.
    pub(crate) fn claims_on_slots(&self) -> impl Iterator<Item = Claim> {
        self.claims.range(..Claimant::Buffer(BufferId(Id::LEAST))).map(as_claim)
    }

    pub(crate) fn claimants(&self) -> impl Iterator<Item = Claimant> {
        self.claims.keys().copied()
    }

    /// All claimants, starting at `first` and wrapping around.
    pub(crate) fn claimants_from(&self, first: Claimant) -> impl Iterator<Item = Claimant> {
        self.claims.range(first..).chain(self.claims.range(..first)).map(|(&claimant, _)| claimant)
    }

    pub(crate) fn has(&self, claimant: Claimant) -> bool {
        self.claims.contains_key(&claimant)
    }

    /// Sets the claimant's claim. The caller has checked that there is room.
    pub(crate) fn claim(&mut self, claimant: Claimant, owner: Owner, amount: Resources) {
        self.release(claimant);
        self.claims.insert(claimant, (owner, amount));
        for usage in [&mut self.total, self.by_owner.entry(owner).or_default()] {
            *usage.part_for(claimant) = *usage.part_for(claimant) + amount;
        }
        self.update_grant(owner);
        if let Claimant::Buffer(_) = claimant {
            self.add_records(owner, BUFFER_RECORD_BYTES);
        }
    }

    pub(crate) fn release(&mut self, claimant: Claimant) {
        let Some((owner, amount)) = self.claims.remove(&claimant) else { return };
        for usage in [&mut self.total, self.by_owner.entry(owner).or_default()] {
            *usage.part_for(claimant) = *usage.part_for(claimant) - amount;
        }
        self.update_grant(owner);
        if let Claimant::Buffer(_) = claimant {
            self.remove_records(owner, BUFFER_RECORD_BYTES);
        }
    }

    fn update_grant(&mut self, owner: Owner) {
        let own = self.used_by(owner).all();
        let left = (self.capacity - (self.used() - own)).bytes;
        self.shares.follow(owner, own.bytes, left);
    }

    /// What one owner has for one unplanned use.
    pub(crate) fn unplanned(&self, owner: Owner, purpose: Unplanned) -> u64 {
        self.claim_of(Claimant::Unplanned(owner, purpose)).bytes
    }

    pub(crate) fn set_unplanned(&mut self, owner: Owner, purpose: Unplanned, bytes: u64) {
        self.set_memory(Claimant::Unplanned(owner, purpose), owner, bytes);
    }

    /// The part of an owner's unplanned memory that counts towards its cap.
    pub(crate) fn capped_unplanned(&self, owner: Owner) -> u64 {
        self.unplanned(owner, Unplanned::HostedRanks) + self.unplanned(owner, Unplanned::QueuedSends)
    }

    /// What the records of all owners claim.
    pub(crate) fn records(&self) -> u64 {
        self.record_bytes.values().copied().map(in_whole_mebibytes).sum()
    }

    /// By how much the record of one more buffer would raise an owner's claims.
    pub(crate) fn next_record_bytes(&self, owner: Owner) -> u64 {
        let bytes = self.record_bytes.get(&owner).copied().unwrap_or_default();
        in_whole_mebibytes(bytes + BUFFER_RECORD_BYTES) - in_whole_mebibytes(bytes)
    }

    pub(crate) fn add_records(&mut self, owner: Owner, bytes: u64) {
        self.change_records(owner, |before| before + bytes);
    }

    pub(crate) fn remove_records(&mut self, owner: Owner, bytes: u64) {
        self.change_records(owner, |before| before - bytes);
    }

    fn change_records(&mut self, owner: Owner, change: impl FnOnce(u64) -> u64) {
        let bytes = self.record_bytes.entry(owner).or_default();
        let before = in_whole_mebibytes(*bytes);
        *bytes = change(*bytes);
        let after = in_whole_mebibytes(*bytes);
        if after != before {
            self.set_memory(Claimant::Records(owner), owner, after);
        }
    }

    /// Sets a claim on memory alone. One of nothing is removed.
    fn set_memory(&mut self, claimant: Claimant, owner: Owner, bytes: u64) {
        if bytes == 0 {
            self.release(claimant)
        } else {
            self.claim(claimant, owner, Resources::memory(bytes))
        }
    }
}

fn as_claim((&claimant, &(owner, amount)): (&Claimant, &(Owner, Resources))) -> Claim {
    Claim { claimant, owner, amount }
}

/// Takes claims off the sum of all, and those of `owner` off its `own` sum too.
fn without(
    mut used: Resources,
    mut own: Resources,
    owner: Owner,
    gone: impl IntoIterator<Item = Claim>,
) -> (Resources, Resources) {
    for claim in gone {
        used = used - claim.amount;
        if claim.owner == owner {
            own = own - claim.amount;
        }
    }
    (used, own)
}
