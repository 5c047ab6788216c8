//! What the catalog of names needs to know of the buffers that hold versions, and of the pool.

use super::PoolState;
use crate::cluster::model::buffer::BufferSpec;
use crate::cluster::model::id::{BufferId, ResidenceId};
use crate::error::{Result, error};
use crate::security::Caller;
use crate::system::id::Id;
use crate::wire::proto::pool::v1 as pool;

impl PoolState {
    pub(crate) fn buffer_spec(&self, caller: Caller, id: BufferId) -> Result<BufferSpec> {
        Ok(self.buffers.get(caller, id)?.spec.clone())
    }

    /// Whether a buffer belongs to a version.
    pub(crate) fn is_of_version(&self, id: BufferId) -> bool {
        self.buffers.by_id.get(&id).is_some_and(|buffer| buffer.spec.residence.is_some())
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

    pub(crate) fn is_any_worker_draining(&self) -> bool {
        !self.draining.is_empty()
    }

    /// Whether the workers of an earlier coordinator have had their time to say what they hold.
    pub(crate) fn has_heard_from_workers(&self) -> bool {
        !self.is_regrouping() && (!self.workers.is_empty() || self.warm_up_ends().is_none())
    }
}
