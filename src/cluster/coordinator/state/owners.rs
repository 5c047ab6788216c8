//! What each owner takes of the pool, and the operator's caps on that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use bytesize::ByteSize;

use super::{Command, PoolState};
use crate::cluster::model::id::WorkerId;
use crate::cluster::model::ledger::{Resources, Usage};
use crate::error::{Result, counted, error};
use crate::security::Owner;
use crate::wire::proto::pool::v1 as pool;

/// The most of one resource that owners may take.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cap {
    pub(crate) by_owner: BTreeMap<Owner, u64>,
    /// For each owner that has none of its own.
    pub(crate) for_others: Option<u64>,
}

impl Cap {
    pub(super) fn of(&self, owner: Owner) -> Option<u64> {
        self.by_owner.get(&owner).copied().or(self.for_others)
    }
}

/// The operator's caps, each over all workers together.
#[derive(Clone, Debug, Default)]
pub(crate) struct Caps {
    pub(crate) slots: Cap,
    pub(crate) memory: Cap,
}

impl PoolState {
    /// Takes the owners that have a token now.
    pub(crate) fn set_owners(&mut self, now: Instant, owners: BTreeSet<Owner>) {
        if owners != self.owners {
            self.owners = owners;
            for record in self.workers.values_mut() {
                record.ledger.shares.is_shared = self.owners.len() > 1;
            }
            self.schedule(now);
        }
    }

    /// What an owner takes of all workers.
    pub(super) fn usage_of(&self, owner: Owner) -> Usage {
        self.workers.values().map(|record| record.ledger.used_by(owner)).sum()
    }

    /// The part of that which counts towards its caps. Loaded graphs do not, since the owner cannot free them.
    fn capped_usage_of(&self, owner: Owner) -> Usage {
        let mut usage = self.usage_of(owner);
        let loaded = self.workers.values().map(|record| record.programs.loaded_bytes(owner)).sum();
        usage.lasting = usage.lasting - Resources::memory(loaded);
        usage
    }

    /// Fails if `needed` would take an owner past a cap. `counted_part` picks the part of its usage that counts.
    pub(super) fn check_caps(
        &self,
        owner: Owner,
        needed: Resources,
        counted_part: impl FnOnce(Usage) -> Resources,
    ) -> Result<()> {
        let Caps { slots, memory } = &self.settings.caps;
        let (slots_max, bytes_max) = (slots.of(owner), memory.of(owner));
        if (slots_max, bytes_max) == (None, None) {
            return Ok(());
        }
        let used = counted_part(self.capped_usage_of(owner));
        let total = used + needed;
        if let Some(cap) = slots_max.filter(|&cap| needed.slots > 0 && total.slots as u64 > cap) {
            let (needed, used) = (counted(needed.slots, "slot"), used.slots);
            return Err(error!(
                ResourceExhausted,
                "it needs {needed}, and owner {owner} has taken {used} of its cap of {cap}"
            ));
        }
        if let Some(cap) = bytes_max.filter(|&cap| needed.bytes > 0 && total.bytes > cap) {
            let [needed, used, cap] = [needed.bytes, used.bytes, cap].map(ByteSize);
            return Err(error!(
                ResourceExhausted,
                "it needs {needed}, and owner {owner} has taken {used} of its cap of {cap}"
            ));
        }
        Ok(())
    }

    /// Tells a worker how much unplanned memory it may grant to each owner with a cap that has slots there. What is left of
    /// a cap is divided among the workers by those slots.
    pub(super) fn send_allowances(&mut self, worker: WorkerId) {
        let Some(record) = self.workers.get(&worker) else { return };
        let allowance = |owner: Owner| {
            let cap = self.settings.caps.memory.of(owner)?;
            let slots_here =
                Some(record.ledger.used_by(owner).all().slots as u64).filter(|&slots| slots > 0)?;
            let used = self.capped_usage_of(owner).all();
            let bytes = record.ledger.capped_unplanned(owner)
                + cap.saturating_sub(used.bytes) / used.slots as u64 * slots_here;
            (record.allowances.get(&owner) != Some(&bytes)).then_some((owner, bytes))
        };
        for (owner, bytes) in Vec::from_iter(record.ledger.owners().filter_map(allowance)) {
            self.workers.entry(worker).and_modify(|record| _ = record.allowances.insert(owner, bytes));
            self.send(worker, Command::Allowance(pool::Allowance { owner: owner.to_string(), bytes }));
        }
    }
}
