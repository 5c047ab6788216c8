//! What the catalog of names needs to know of the buffers that hold versions, and of the pool.

use std::collections::BTreeSet;

use super::PoolState;
use super::placement::Demand;
use super::runs::ActiveRun;
use crate::cluster::model::buffer::BufferSpec;
use crate::cluster::model::id::{BufferId, ResidenceId};
use crate::cluster::model::ledger::{Claim, Claimant, Ledger};
use crate::error::{Result, error};
use crate::security::Caller;
use crate::system::id::Id;
use crate::wire::proto::pool::v1 as pool;

impl PoolState {
    pub(crate) fn buffer_spec(&self, caller: Caller, id: BufferId) -> Result<BufferSpec> {
        Ok(self.buffers.get(caller, id)?.spec.clone())
    }

    /// If a buffer is temporary, the client's call that it lasts for.
    pub(crate) fn temporary_for(&self, id: BufferId) -> Option<String> {
        self.buffers.by_id.get(&id)?.temporary_for.clone()
    }

    /// Has buffers count as lasting, such as results that could not be published.
    pub(crate) fn make_lasting(&mut self, buffers: &[BufferId]) {
        for &id in buffers {
            self.buffers.by_id.entry(id).and_modify(|buffer| buffer.temporary_for = None);
        }
    }

    /// If a buffer belongs to a version, its residence.
    pub(crate) fn residence_of(&self, id: BufferId) -> Option<ResidenceId> {
        Some(self.buffers.by_id.get(&id)?.spec.residence?.id)
    }

    /// Where a worker can fetch a shard.
    pub(crate) fn shard_source(&self, id: BufferId, shard: usize) -> Result<pool::ShardSource> {
        let buffer = self.buffers.get(Caller::OPERATOR, id)?;
        buffer.holders.get(shard).ok_or_else(|| error!(Internal, "buffer {id} has no shard {shard}"))?;
        buffer.check_shard(shard)?;
        let holder = self.workers[&buffer.source_of(shard, &self.workers)].as_holder();
        Ok(pool::ShardSource { buffer: id.to_string(), shard: shard as u32, holder: Some(holder) })
    }

    /// All residences that have a buffer.
    pub(crate) fn residences(&self) -> impl Iterator<Item = ResidenceId> {
        let first_from =
            |id| self.buffers.of_residences.range((id, BufferId(Id::LEAST))..).next().map(|it| it.0);
        std::iter::successors(first_from(ResidenceId(Id::LEAST)), move |id| {
            first_from(ResidenceId(id.0.successor())).filter(|next| next > id)
        })
    }

    pub(crate) fn buffers_of(&self, residence: ResidenceId) -> impl Iterator<Item = &BufferSpec> {
        let from_it = self.buffers.of_residences.range((residence, BufferId(Id::LEAST))..);
        from_it.take_while(move |it| it.0 == residence).map(|(_, id)| &self.buffers.by_id[id].spec)
    }

    /// Whether something lacks memory that idle versions may have, and gets no refusal from the coordinator: a drain, a
    /// parked run, or since the last time that this was asked, a call on a worker.
    pub(crate) fn take_want_of_memory(&mut self) -> bool {
        std::mem::take(&mut self.has_worker_lacked_memory)
            || !self.draining.is_empty()
            || !self.buffers.of_residences.is_empty()
                && self.runs.active.values().any(|run| self.is_parked_by_versions(run))
    }

    /// The residences that stay while some work waits for room: its `own`, and those of the parked runs that were submitted
    /// `before` a number. Others leave memory once they are idle. It is `None` if all stay, since there is no store.
    pub(super) fn staying_residences(
        &self,
        own: impl Iterator<Item = ResidenceId>,
        before: u64,
    ) -> Option<BTreeSet<ResidenceId>> {
        let parked = self.runs.active.values().filter(|run| run.is_parked && run.number < before);
        let of_parked = parked.flat_map(|run| run.submission.residences.iter().copied());
        self.settings.has_store.then(|| own.chain(of_parked).collect())
    }

    /// Whether a run is parked, and would fit but for the versions that no run reads.
    fn is_parked_by_versions(&self, run: &ActiveRun) -> bool {
        let is_of_idle_version = |claim: &Claim| {
            let Claimant::Buffer(id) = claim.claimant else { return false };
            self.buffers.by_id.get(&id).is_some_and(|it| it.spec.residence.is_some() && it.readers == 0)
        };
        let room = |ledger: &Ledger| {
            ledger.room_when_idle_without(run.owner(), ledger.claims().filter(is_of_idle_version))
        };
        let fits = |demand: Demand| {
            demand.place(&self.workers, demand.room_when_idle()).is_none()
                && demand.place(&self.workers, room).is_some()
        };
        run.is_parked && self.demand(run).is_ok_and(fits)
    }

    /// Whether the workers of an earlier coordinator have had their time to say what they hold.
    pub(crate) fn has_heard_from_workers(&self) -> bool {
        !self.is_regrouping() && (!self.workers.is_empty() || self.warm_up_ends().is_none())
    }
}
