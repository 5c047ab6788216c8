//! A *residence* is one stay of some tensors in the workers' memory: a buffer for each, which ends with it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::manifest::Layout;
use crate::cluster::budget::Budget;
use crate::cluster::coordinator::attachments::WorkerHandle;
use crate::cluster::coordinator::driver::PoolDriver;
use crate::cluster::coordinator::state::{BufferWishes, HeldMemory};
use crate::cluster::model::buffer::{BufferSpec, ReplicationPolicy, ResidencePart};
use crate::cluster::model::id::{BufferId, ResidenceId};
use crate::cluster::services::shard_service_client::ShardServiceClient;
use crate::error::{Error, ErrorKind, Result, error};
use crate::security::{Caller, Owner};
use crate::tensor::Tensor;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::fill::Source;
use crate::wire::tuning::Window;
use crate::wire::{GrpcChannel, duration};

/// The most shards that one call to a worker fills.
const FILLS_PER_CALL_MAX: usize = 512;
const CALLS_AT_ONCE_MAX: usize = 32;
/// A residence's buffers never expire, but each must have a ttl.
const TTL: Duration = Duration::from_secs(3600);

/// The catalog's way to the workers.
pub(super) struct Pool {
    pub driver: Arc<PoolDriver>,
    pub budget: Budget,
    /// The residences that this coordinator has made or adopted, and has not released.
    pub known: Mutex<HashSet<ResidenceId>>,
    /// By the worker's name, each with the token that is cancelled when it leaves the pool.
    channels: Mutex<HashMap<String, (CancellationToken, GrpcChannel)>>,
}

/// Dropping it releases its buffers. Runs that have been given them still finish.
pub(super) struct Residence {
    pub id: ResidenceId,
    pub owner: Owner,
    /// One for each tensor.
    pub buffers: Vec<BufferId>,
    /// Without a store, the buffer that holds the version's manifest.
    pub manifest: Mutex<Option<BufferId>>,
    pool: Arc<Pool>,
}

impl Drop for Residence {
    fn drop(&mut self) {
        self.buffers.extend(self.manifest.get_mut().take());
        // A coordinator that stops leaves the buffers to the next.
        if !self.pool.driver.stopped.is_cancelled() {
            self.pool
                .driver
                .with(|state, now| state.release_buffers(now, Caller::client(self.owner), &self.buffers));
        }
        self.pool.known.lock().remove(&self.id);
    }
}

impl Residence {
    /// Fails if a shard has been lost.
    pub(super) async fn check(&self) -> Result<()> {
        self.pool.driver.await_buffers(Caller::OPERATOR, &self.buffers).await;
        self.check_now()
    }

    pub(super) fn check_now(&self) -> Result<()> {
        self.pool
            .driver
            .with(|state, _| self.buffers.iter().try_for_each(|&id| state.check_buffer(Caller::OPERATOR, id)))
    }

    pub(super) fn release_manifest(&self) {
        if let Some(manifest) = self.manifest.lock().take() {
            self.pool
                .driver
                .with(|state, now| state.release_buffers(now, Caller::client(self.owner), &[manifest]));
        }
    }

    /// Leaves its buffers to a client.
    pub(super) fn hand_over(mut self) {
        self.buffers.clear();
    }
}

/// A buffer to reserve, with another whose workers should get its shards.
pub(super) type Wish<'a> = (&'a Layout, Option<BufferId>);

/// Who has the buffers that are reserved.
#[derive(Clone, Copy)]
pub(super) enum Holder {
    Residence,
    /// A client, for this long after their last use.
    Client(Duration),
}

/// One shard, and where its values are. With no source it has been filled already.
pub(super) struct Fill {
    pub buffer: BufferId,
    pub shard: usize,
    pub source: Option<Source>,
}

impl Pool {
    pub(super) fn new(driver: Arc<PoolDriver>, budget: Budget) -> Self {
        Self { driver, budget, known: Mutex::default(), channels: Mutex::default() }
    }

    /// What work holds that takes these buffers.
    pub(super) fn held_by(&self, buffers: impl Iterator<Item = BufferId>) -> HeldMemory {
        self.driver.with(|state, _| {
            let mut held = HeldMemory::default();
            for id in buffers {
                held.calls.extend(state.temporary_for(id));
                held.residences.extend(state.residence_of(id));
            }
            held
        })
    }

    /// Takes charge of buffers.
    pub(super) fn residence(
        self: &Arc<Self>,
        id: ResidenceId,
        owner: Owner,
        buffers: Vec<BufferId>,
    ) -> Residence {
        self.known.lock().insert(id);
        Residence { id, owner, buffers, manifest: Mutex::default(), pool: Arc::clone(self) }
    }

    /// Reserves an empty buffer for each wish, or none.
    pub(super) async fn reserve(
        self: &Arc<Self>,
        owner: Owner,
        wishes: &[Wish<'_>],
        replication: &ReplicationPolicy,
        holder: Holder,
        held: &Arc<HeldMemory>,
    ) -> Result<Residence> {
        let residence =
            self.residence(ResidenceId::random(), owner, wishes.iter().map(|_| BufferId::random()).collect());
        let (ttl, part) = match holder {
            Holder::Residence => (TTL, Some(ResidencePart { id: residence.id, is_manifest: false })),
            Holder::Client(ttl) => (ttl, None),
        };
        let mut creations = Vec::new();
        for (&id, &(layout, beside)) in residence.buffers.iter().zip(wishes) {
            let spec = BufferSpec::new(id, layout.sharded.clone(), layout.device_count, ttl)?;
            let spec = BufferSpec { replication: replication.clone(), residence: part, ..spec };
            let wishes = BufferWishes { beside, held: Arc::clone(held), ..Default::default() };
            creations.push(self.create(owner, spec, wishes).await?);
        }
        for creation in creations {
            creation.await?;
        }
        Ok(residence)
    }

    /// Gives a residence the buffer that holds its manifest. From then on, a restarted coordinator finds the version.
    pub(super) async fn add_manifest(
        &self,
        residence: &Residence,
        manifest: &[u8],
        replication: ReplicationPolicy,
        held: Arc<HeldMemory>,
    ) -> Result<()> {
        let tensor = Tensor::new(&[manifest.len()], manifest)?;
        let (buffer, part) = (BufferId::random(), ResidencePart { id: residence.id, is_manifest: true });
        *residence.manifest.lock() = Some(buffer);
        let spec = BufferSpec::new(buffer, tensor.shape().clone().into(), 0, TTL)?;
        let spec = BufferSpec { replication, residence: Some(part), ..spec };
        let wishes = BufferWishes { beside: residence.buffers.first().copied(), held, ..Default::default() };
        self.create(residence.owner, spec, wishes).await?.await?;
        let fill = Fill { buffer, shard: 0, source: Some(Source::Tensor((&tensor).into())) };
        self.fill(vec![fill], pool::FillShardsRequest { awaits_copies: true, ..Default::default() })
            .await
            .map(drop)
    }

    /// Starts to create a buffer, and returns the wait for its workers.
    async fn create(
        &self,
        owner: Owner,
        spec: BufferSpec,
        wishes: BufferWishes,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        let caller = Caller::client(owner);
        let create = || {
            let beside = wishes
                .beside
                .filter(|&id| self.driver.with(|state, _| state.buffer_spec(caller, id).is_ok()));
            self.driver.create_buffer(caller, spec.clone(), BufferWishes { beside, ..wishes.clone() })
        };
        let created = self.driver.retry_while_workers_arrive(&[ErrorKind::ResourceExhausted], create).await?;
        Ok(async { created.await.map_err(|_| error!(Unavailable, "the coordinator is stopping"))?.map(drop) })
    }

    /// The source that is some shards of a buffer.
    pub(super) fn cut(&self, buffer: BufferId, shards: &[usize]) -> Result<pool::fill::Cut> {
        let sources = self
            .driver
            .with(|state, _| shards.iter().map(|&it| state.shard_source(buffer, it)).collect::<Result<_>>());
        Ok(pool::fill::Cut { shards: sources?, tiling: None, row: None })
    }

    /// The fills that give each shard of `target` the shard of `source` that has its number.
    pub(super) fn copy(&self, source: BufferId, target: BufferId, layout: &Layout) -> Result<Vec<Fill>> {
        let fill = |shard| {
            Ok(Fill { buffer: target, shard, source: Some(Source::Cut(self.cut(source, &[shard])?)) })
        };
        (0..layout.shard_count()).map(fill).collect()
    }

    /// The worker that serves a shard, and a channel on which the coordinator calls it as the operator.
    pub(super) fn holder(&self, buffer: BufferId, shard: usize) -> Result<(WorkerHandle, GrpcChannel)> {
        let (worker, _) = self.driver.holder(Caller::OPERATOR, buffer, shard)?;
        let mut channels = self.channels.lock();
        if let Some((_, channel)) = channels.get(&worker.name).filter(|(lost, _)| *lost == worker.lost) {
            return Ok((worker, channel.clone()));
        }
        channels.retain(|_, (lost, _)| !lost.is_cancelled());
        let channel = worker.address.connect_lazily(Window::Narrow)?;
        channels.insert(worker.name.clone(), (worker.lost.clone(), channel.clone()));
        Ok((worker, channel))
    }

    /// Has the shards' workers fill them, with the settings of `request`. Returns their hashes in order, if it asks for those.
    pub(super) async fn fill(
        &self,
        fills: Vec<Fill>,
        request: pool::FillShardsRequest,
    ) -> Result<Vec<String>> {
        let heartbeat_timeout =
            Some(duration::encode(self.driver.with(|state, _| state.heartbeat_timeout().0)));
        let mut hashes = vec![String::new(); fills.len()];
        let mut by_worker = BTreeMap::<String, (_, Vec<_>)>::new();
        for (place, Fill { buffer, shard, source }) in fills.into_iter().enumerate() {
            let holder = self.holder(buffer, shard).map_err(worth_repeating)?;
            let target = Some(pool::ShardName { buffer: buffer.to_string(), shard: shard as u32 });
            let (_, own) = by_worker.entry(holder.0.name.clone()).or_insert((holder, Vec::new()));
            own.push((place, pool::Fill { target, source }));
        }
        let mut calls = Vec::new();
        for ((worker, channel), own) in by_worker.into_values() {
            for (turn, batch) in own.chunks(FILLS_PER_CALL_MAX).enumerate() {
                let (places, fills): (Vec<_>, _) = batch.iter().cloned().unzip();
                let request = pool::FillShardsRequest { fills, heartbeat_timeout, ..request.clone() };
                let (worker, mut client) = (worker.clone(), ShardServiceClient::new(channel.clone()));
                calls.push((turn, async move {
                    let answer =
                        worker.answer(client.fill_shards(request)).await.map_err(|it| worker.blame(it))?;
                    Ok::<_, Error>(Vec::from_iter(places.into_iter().zip(answer.into_inner().hashes)))
                }));
            }
        }
        // All workers get their first call before any gets its second.
        calls.sort_by_key(|&(turn, _)| turn);
        let calls = Vec::from_iter(calls.into_iter().map(|(_, call)| call));
        let answers: Vec<_> = stream::iter(calls).buffer_unordered(CALLS_AT_ONCE_MAX).try_collect().await?;
        for (place, hash) in answers.into_iter().flatten() {
            hashes[place] = hash;
        }
        Ok(hashes)
    }
}

/// The error for a new buffer that was lost with its worker. Another try gets other workers.
pub(super) fn worth_repeating(error: Error) -> Error {
    error!(Unavailable, "{error}")
}
