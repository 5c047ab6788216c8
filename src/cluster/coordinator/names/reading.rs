//! Giving a version's tensors to clients, and loading them from the store for that.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::manifest::Layout;
use super::residence::{Holder, Residence, Wish};
use super::{Catalog, Name, Version, WARM_TIME, files};
use crate::cluster::coordinator::state::HeldMemory;
use crate::cluster::model::buffer::ReplicationPolicy;
use crate::cluster::model::id::{BufferId, VersionId};
use crate::error::{Quoted, Result, error};
use crate::security::{Caller, Owner};
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::v1;

/// How long an earlier version stays in memory after it was read from the store.
const COOL_TIME: Duration = Duration::from_secs(30);
/// The most bases that one name keeps.
const BASES_MAX: usize = 8;

/// A version that subscribers have, from which their next changes are worked out. Unlike a read, it gives way whenever the
/// pool needs its memory.
pub(super) struct Base {
    pub id: VersionId,
    /// Each tensor's layout and buffer, by its name.
    tensors: HashMap<String, (Layout, BufferId)>,
    residence: Arc<Residence>,
    /// How many have read it, and no later one.
    subscribers: usize,
    pub until: Instant,
}

/// Keeps a version's buffers and files, and those of its base, until it is dropped.
pub(in crate::cluster::coordinator) struct Reading {
    _version: Arc<Version>,
    residences: Vec<Arc<Residence>>,
}

impl Catalog {
    /// Reserves buffers. If the pool lacks room, it first frees what can come back from the store.
    pub(super) async fn reserve(
        &self,
        owner: Owner,
        wishes: &[Wish<'_>],
        replication: &ReplicationPolicy,
        holder: Holder,
        held: &Arc<HeldMemory>,
    ) -> Result<Residence> {
        match self.pool.reserve(owner, wishes, replication, holder, held).await {
            Err(refusal) if self.can_make_room(&refusal) => {
                self.pool.reserve(owner, wishes, replication, holder, held).await
            }
            outcome => outcome,
        }
    }

    /// A version's buffers, which are loaded from the store if they are not in memory, or were lost.
    pub(super) async fn residence_of(
        &self,
        version: &Version,
        held: Arc<HeldMemory>,
    ) -> Result<Arc<Residence>> {
        let _turn = version.loading.lock().await;
        let resident = version.resident.lock().as_ref().map(|resident| Arc::clone(&resident.residence));
        let residence = match (resident, &self.store) {
            (Some(residence), Some(_)) if residence.check_now().is_ok() => residence,
            (Some(residence), None) => {
                let lost = |cause| {
                    error!(FailedPrecondition, "{} was only in memory, and is lost: {cause}", version.title())
                };
                residence.check().await.map_err(lost).map(|()| residence)?
            }
            (lost, _) => {
                drop((lost, version.resident.lock().take()));
                let loaded = self.load(version, held).await;
                Arc::new(
                    loaded.map_err(|error| error.context(format_args!("cannot load {}", version.title())))?,
                )
            }
        };
        let is_latest = self.find_now(&version.name, 0).is_ok_and(|latest| latest.id == version.id);
        version.keep_resident(&residence, if is_latest { WARM_TIME } else { COOL_TIME });
        Ok(residence)
    }

    async fn load(&self, version: &Version, held: Arc<HeldMemory>) -> Result<Residence> {
        let store =
            self.store.as_ref().ok_or_else(|| error!(Internal, "it is neither in memory nor in a store"))?;
        let (owner, replication) =
            (version.name.owner, ReplicationPolicy::new(version.manifest.copies, Default::default())?);
        let wishes = Vec::from_iter(version.layouts.iter().map(|layout| (layout, None)));
        let residence = self.reserve(owner, &wishes, &replication, Holder::Residence, &held).await?;
        let mut shards = Vec::new();
        for ((tensor, layout), &buffer) in
            version.manifest.tensors.iter().zip(&version.layouts).zip(&residence.buffers)
        {
            shards.extend(tensor.shards.iter().enumerate().map(|(shard, entry)| {
                let stored = pool::fill::Stored {
                    path: files::path_in(&version.name, &entry.file),
                    offset: entry.offset,
                };
                (buffer, shard, stored, layout.shard_bytes())
            }));
        }
        let hashes = files::load(&self.pool, store, owner, shards).await?;
        let entries = version
            .manifest
            .tensors
            .iter()
            .flat_map(|it| it.shards.iter().map(move |shard| (&it.name, shard)));
        match entries.zip(hashes).find(|((_, entry), hash)| entry.hash != *hash) {
            Some(((tensor, entry), _)) => {
                Err(error!(Io, "tensor {} is damaged in the file {}", Quoted(tensor), entry.file))
            }
            None => Ok(residence),
        }
    }

    /// Describes a version with these buffers. Each read gets their holders in another order, so that readers spread.
    fn describe_with(&self, version: &Version, buffers: &[BufferId]) -> Result<v1::Version> {
        let (mut description, turn) = (version.describe(), self.reads.fetch_add(1, Relaxed));
        for (place, (entry, &id)) in description.tensors.iter_mut().zip(buffers).enumerate() {
            let mut buffer =
                self.pool.driver.with(|state, now| state.describe_buffer(now, Caller::OPERATOR, id))?;
            for (number, v1::Shard { holders, .. }) in buffer.shards.iter_mut().enumerate() {
                holders.sort_by(|a, b| a.worker.cmp(&b.worker));
                let first = (turn + place + number) % holders.len().max(1);
                holders.rotate_left(first);
            }
            entry.buffer = Some(buffer);
        }
        Ok(description)
    }

    pub(in crate::cluster::coordinator) async fn read(
        &self,
        version: Arc<Version>,
    ) -> Result<(v1::Version, Reading)> {
        let residence = self.residence_of(&version, Arc::default()).await?;
        let description = self.describe_with(&version, &residence.buffers)?;
        Ok((description, Reading { _version: version, residences: vec![residence] }))
    }

    /// Waits until the name's latest version is another than `after`, and reads it for a subscriber.
    pub(in crate::cluster::coordinator) async fn read_next(
        &self,
        name: &Name,
        after: Option<VersionId>,
    ) -> Result<(v1::Version, Reading)> {
        let mut changed = self.changed.subscribe();
        let version = loop {
            self.until_open().await?;
            match self.find_now(name, 0) {
                Ok(latest) if Some(latest.id) != after => break latest,
                _ => {}
            }
            drop(changed.changed().await);
        };
        let (mut description, mut reading) = self.read(Arc::clone(&version)).await?;
        let residence = Arc::clone(&reading.residences[0]);
        let mut names = self.names.lock();
        let bases = &mut names.entry(name.clone()).or_default().bases;
        if let Some(base) = bases.iter_mut().find(|base| Some(base.id) == after) {
            base.subscribers -= 1;
            reading.residences.push(Arc::clone(&base.residence));
            for (entry, layout) in description.tensors.iter_mut().zip(&version.layouts) {
                let alike = base.tensors.get(&entry.name).filter(|(earlier, _)| earlier == layout);
                entry.base_buffer = alike.map(|(_, buffer)| buffer.to_string()).unwrap_or_default();
            }
        }
        bases.retain(|base| base.subscribers > 0);
        let until = Instant::now() + WARM_TIME;
        match bases.iter_mut().find(|base| base.id == version.id && base.residence.id == residence.id) {
            Some(base) => (base.subscribers, base.until) = (base.subscribers + 1, until),
            None => {
                let forms = version.layouts.iter().cloned().zip(residence.buffers.iter().copied());
                let tensors = version.manifest.tensors.iter().map(|it| it.name.clone()).zip(forms).collect();
                bases.push_back(Base { id: version.id, tensors, residence, subscribers: 1, until });
                bases.drain(..bases.len().saturating_sub(BASES_MAX));
            }
        }
        Ok((description, reading))
    }

    /// Makes buffers of the owner's own with a version's tensors. They share its memory where they can.
    pub(in crate::cluster::coordinator) async fn copy(
        &self,
        version: &Version,
        replication: &ReplicationPolicy,
        ttl: Duration,
    ) -> Result<v1::Version> {
        let source = self.residence_of(version, Arc::default()).await?;
        let wishes = Vec::from_iter(version.layouts.iter().zip(source.buffers.iter().copied().map(Some)));
        let held = Arc::new(HeldMemory { residences: [source.id].into(), ..Default::default() });
        let target =
            self.reserve(version.name.owner, &wishes, replication, Holder::Client(ttl), &held).await?;
        let mut fills = Vec::new();
        for ((&from, &to), layout) in source.buffers.iter().zip(&target.buffers).zip(&version.layouts) {
            fills.extend(self.pool.copy(from, to, layout)?);
        }
        self.pool.fill(fills, pool::FillShardsRequest { awaits_copies: true, ..Default::default() }).await?;
        let description = self.describe_with(version, &target.buffers)?;
        target.hand_over();
        Ok(description)
    }
}
