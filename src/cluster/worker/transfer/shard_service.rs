//! `ShardService`, through which the coordinator has a worker fill a version's shards, and write them to a bucket.

use std::pin::pin;
use std::sync::Arc;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tonic::{Request, Response};

use super::filling::Turn;
use crate::cluster::model::id::BufferId;
use crate::cluster::model::ledger::Unplanned;
use crate::cluster::model::rpc::RpcResult;
use crate::cluster::model::shard::{Assembly, hash_of, piece_ranges};
use crate::cluster::services::limits::PIECE_BYTES;
use crate::cluster::services::shard_service_server::ShardService;
use crate::cluster::store::{Store, TRANSFER_BYTES};
use crate::cluster::worker::WorkerContext;
use crate::cluster::worker::fetching::{Fetcher, ShardHolder};
use crate::cluster::worker::unplanned::UnplannedClaim;
use crate::error::{Result, error, require};
use crate::program::graph::Tiling;
use crate::security::Owner;
use crate::tensor::{self, Shape, Tensor};
use crate::wire::address::Address;
use crate::wire::duration;
use crate::wire::heartbeats::HeartbeatTimeout;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::fill::Source;

const FILLS_AT_ONCE: usize = 4;

/// Implements the service.
pub(in crate::cluster::worker) struct Shards {
    context: Arc<WorkerContext>,
    coordinator: Address,
    /// The bucket that was used last, with its connections.
    bucket: Mutex<Option<Store>>,
}

fn parse(name: Option<&pool::ShardName>) -> Result<(BufferId, usize)> {
    let name = name.ok_or_else(|| error!(InvalidArgument, "no shard is named"))?;
    Ok((name.buffer.parse()?, name.shard as usize))
}

/// Does work on tensors of this many bytes. Long work must not hold up other calls.
async fn compute<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if bytes <= PIECE_BYTES {
        return work();
    }
    tokio::task::spawn_blocking(work).await.map_err(|cause| error!(Internal, "{cause}"))?
}

impl Shards {
    pub(in crate::cluster::worker) fn new(context: Arc<WorkerContext>, coordinator: Address) -> Self {
        Self { context, coordinator, bucket: Mutex::default() }
    }

    fn bucket(&self, url: &str) -> Result<Store> {
        let mut last = self.bucket.lock();
        match last.as_ref().filter(|bucket| bucket.bucket_url() == Some(url)) {
            Some(bucket) => Ok(bucket.clone()),
            None => Ok(last.insert(Store::open(url)?).clone()),
        }
    }

    /// Fills one shard, and returns its tensor.
    async fn fill(&self, fill: &pool::Fill, store: &str, fetcher: &Fetcher) -> Result<Tensor> {
        let (buffer, shard) = parse(fill.target.as_ref())?;
        let Some(source) = &fill.source else { return self.context.state.lock().read(buffer, shard) };
        let taken = || error!(FailedPrecondition, "shard {shard} of buffer {buffer} is being filled");
        let (turn, shape, owner) = Turn::try_take(&self.context, buffer, shard)?.ok_or_else(taken)?;
        let tensor = match source {
            Source::Tensor(message) => Tensor::try_from(message)?,
            Source::Cut(cut) => self.cut(cut, &shape, owner, fetcher).await?,
            Source::Stored(stored) => self.load(store, stored, &shape, owner).await?,
        };
        require!(*tensor.shape() == shape, "the shard takes {shape}, but got {}", tensor.shape());
        turn.fill(tensor.clone());
        Ok(tensor)
    }

    /// A shard that is here shares its memory with the result.
    async fn cut(
        &self,
        cut: &pool::fill::Cut,
        shape: &Shape,
        owner: Owner,
        fetcher: &Fetcher,
    ) -> Result<Tensor> {
        let tiling = cut.tiling.as_ref().map(Tiling::try_from).transpose()?;
        // Tiles that are fetched lie beside their whole array for a moment.
        let extra_bytes = if tiling.is_some() { shape.byte_count() as u64 } else { 0 };
        let _memory = UnplannedClaim::new(&self.context, owner, Unplanned::Calls, extra_bytes)?;
        let mut tiles = Vec::new();
        for source in &cut.shards {
            let (buffer, shard) = (source.buffer.parse()?, source.shard as usize);
            let here = self.context.state.lock().read(buffer, shard);
            tiles.push(match (here, &source.holder) {
                (Err(_), Some(holder)) => {
                    fetcher.fetch(&ShardHolder::new(holder, &self.coordinator)?, buffer, shard, None).await?
                }
                (here, _) => here?,
            });
        }
        let first = tiles.first().cloned().ok_or_else(|| error!(InvalidArgument, "no source is named"))?;
        let (row, domain) = (cut.row.map(|row| row as usize), owner.memory_domain());
        match (tiling, row) {
            (Some(tiling), _) => {
                require!(tiles.len() == tiling.tile_count(), "the tiling does not fit the shards");
                compute(shape.byte_count(), move || tensor::in_domain(domain, || tiling.assemble(&tiles)))
                    .await
            }
            (None, Some(row)) => {
                require!(first.shape().dimensions().first() > Some(&row), "the shard has no row {row}");
                // A copy, since a slice would keep all of the source's memory.
                let row = first.row(row);
                let copy = move || {
                    tensor::in_domain(domain, || Tensor::from_bytes(row.shape().clone(), row.as_bytes()))
                };
                compute(shape.byte_count(), copy).await
            }
            (None, None) => Ok(first),
        }
    }

    async fn load(
        &self,
        url: &str,
        stored: &pool::fill::Stored,
        shape: &Shape,
        owner: Owner,
    ) -> Result<Tensor> {
        let bytes = shape.byte_count() as u64;
        let _memory = UnplannedClaim::new(&self.context, owner, Unplanned::Calls, bytes.min(TRANSFER_BYTES))?;
        let mut assembly = tensor::in_domain(owner.memory_domain(), || Assembly::new(shape.clone()))?;
        let mut parts =
            pin!(self.bucket(url)?.read(&stored.path, stored.offset..stored.offset.saturating_add(bytes)));
        while let Some(part) = parts.try_next().await? {
            assembly.push(&part)?;
        }
        assembly.finish().await
    }
}

#[tonic::async_trait]
impl ShardService for Shards {
    async fn fill_shards(
        &self,
        request: Request<pool::FillShardsRequest>,
    ) -> RpcResult<pool::FillShardsResponse> {
        let request = &request.into_inner();
        let heartbeat_timeout = duration::decode("heartbeat_timeout", request.heartbeat_timeout)?;
        let fetcher = &Fetcher::new(HeartbeatTimeout(heartbeat_timeout.unwrap_or_default()));
        let fills = Vec::from_iter(request.fills.iter().map(|fill| async move {
            let tensor = self.fill(fill, &request.store, fetcher).await?;
            if !request.wants_hashes {
                return Ok(None);
            }
            compute(tensor.as_bytes().len(), move || Ok(Some(hash_of(tensor.as_bytes())))).await
        }));
        let hashes: Vec<_> = stream::iter(fills).buffered(FILLS_AT_ONCE).try_collect().await?;
        let announcements =
            request.fills.iter().filter(|fill| fill.source.is_some()).map(|fill| async move {
                let (buffer, shard) = parse(fill.target.as_ref())?;
                let awaits_copies = request.awaits_copies && self.context.state.lock().is_copied(buffer);
                self.context.uploads.announce(buffer, shard, awaits_copies).await
            });
        try_join_all(Vec::from_iter(announcements)).await?;
        Ok(Response::new(pool::FillShardsResponse { hashes: hashes.into_iter().flatten().collect() }))
    }

    async fn save_shards(
        &self,
        request: Request<pool::SaveShardsRequest>,
    ) -> RpcResult<pool::SaveShardsResponse> {
        let pool::SaveShardsRequest { store, path, header, shards } = request.into_inner();
        let mut pieces = vec![header];
        for name in &shards {
            let (buffer, shard) = parse(Some(name))?;
            let bytes = self.context.state.lock().read(buffer, shard)?.to_shared_bytes();
            pieces.extend(piece_ranges(bytes.len()).map(|range| bytes.slice(range)));
        }
        let bytes = pieces.iter().map(|piece| piece.len() as u64).sum();
        self.bucket(&store)?.write(&path, bytes, stream::iter(pieces).map(Ok)).await?;
        Ok(Response::new(pool::SaveShardsResponse {}))
    }
}
