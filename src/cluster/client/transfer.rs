//! A call's steps to move values to and from buffers, a few shards at a time.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task::JoinSet;
use tracing::Instrument;

use super::call::ClientCall;
use super::leases::BufferLease;
use super::progress::{Direction, TransferProgress};
use super::routes::Routes;
use super::value::{Shards, Value, ValueLayout};
use crate::cluster::model::id::BufferId;
use crate::cluster::transfer::download::{download, download_changes};
use crate::cluster::transfer::upload::{OnPiece, upload};
use crate::error::{ErrorKind, Result, error};
use crate::system::id::id_type;
use crate::tensor::{Shape, Tensor};
use crate::wire::proto::v1;

/// How many shards move at once, however large they are.
const TRANSFERS_AT_ONCE_MIN: usize = 4;
/// More may start while those under way have fewer bytes than this, since small shards spend most of their time waiting
/// for a round trip.
const BYTES_AT_ONCE_MIN: usize = 16 << 20;
const TRANSFERS_AT_ONCE_MAX: usize = 16;
/// How many buffers are reserved, or looked up, in one round trip.
const REQUESTS_AT_ONCE_MAX: usize = 64;

id_type! {
    /// Marks the temporary buffers that one attempt at a run uploads for its arguments.
    pub(super) struct UploadId;
}

/// The upload or the download of one shard. It holds no lease, so that the lease ends as soon as the call does.
#[derive(Clone)]
pub(super) struct ShardTransfer {
    buffer: BufferId,
    /// The shard's number in its buffer.
    index: usize,
    /// Which workers hold it.
    shard: v1::Shard,
    routes: Arc<Routes>,
    progress: Arc<TransferProgress>,
}

impl ClientCall {
    /// Makes a buffer for each of `values`, and fills it. All are reserved before anything is sent. They are placed on
    /// the workers of `beside`, or else on the same workers as each other.
    pub(super) async fn upload(
        &self,
        values: &[Shards],
        mut beside: Option<Arc<BufferLease>>,
        temporary_for: Option<UploadId>,
    ) -> Result<Vec<Arc<BufferLease>>> {
        let mut leases = Vec::new();
        let mut uploads = Vec::new();
        let mut waiting = values;
        while !waiting.is_empty() {
            // Later buffers go beside the first that has a shard for each device, so they wait for it. One with a single
            // shard would draw all theirs to one worker.
            let has_devices = |value: &Shards| value.layout.device_count.is_some();
            let anchor = waiting.iter().position(has_devices).filter(|_| beside.is_none());
            let batch;
            (batch, waiting) =
                waiting.split_at(anchor.map_or(waiting.len(), |index| index + 1).min(REQUESTS_AT_ONCE_MAX));
            let start = |value: &Shards| self.reserve(value.layout.clone(), beside.as_deref(), temporary_for);
            // All are awaited before any failure is returned, so that a second try finds the others released.
            let reserved = futures_util::future::join_all(batch.iter().map(start)).await;
            for (value, reserved) in batch.iter().zip(reserved) {
                let (lease, shards) = reserved?;
                if self.connection.routes.is_coordinator_far() {
                    *lease.known_shards.lock() = Some(shards.clone());
                }
                for (transfer, tensor) in
                    self.transfers(lease.id, &lease.layout, shards)?.into_iter().zip(&value.tensors)
                {
                    uploads.push((tensor.as_bytes().len(), transfer.upload(tensor.clone())));
                }
                if has_devices(value) {
                    beside.get_or_insert_with(|| Arc::clone(&lease));
                }
                leases.push(lease);
            }
        }
        // Nobody else knows these buffers, so such errors mean that a worker was lost. An upload to new buffers may
        // succeed.
        let is_fault =
            |kind| matches!(kind, ErrorKind::FailedPrecondition | ErrorKind::NotFound | ErrorKind::PeerLost);
        match self.run_transfers(Direction::Upload, uploads).await {
            Err(error) if is_fault(error.kind()) => Err(error!(Unavailable, "{error}")),
            outcome => outcome.map(|_| leases),
        }
    }

    /// Creates an empty buffer, and returns it with its shards. A task does this, so that the buffer gets its lease, and
    /// is released, even if the call is interrupted meanwhile.
    fn reserve(
        &self,
        layout: ValueLayout,
        beside: Option<&BufferLease>,
        temporary_for: Option<UploadId>,
    ) -> impl Future<Output = Result<(Arc<BufferLease>, Vec<v1::Shard>)>> + use<> {
        let request = v1::CreateBufferRequest {
            shape: Some((&layout.sharded.shape).into()),
            tiling: layout.sharded.tiling.as_ref().map(Into::into),
            device_count: layout.device_count.unwrap_or(0).try_into().unwrap_or(u32::MAX),
            ttl: None,
            beside: beside.map(|other| other.id.to_string()).unwrap_or_default(),
            temporary_for: temporary_for.map(|id| id.to_string()).unwrap_or_default(),
            // A temporary one can be uploaded again.
            copies: if temporary_for.is_some() { 1 } else { self.options.copies },
            selector: self.options.selector.clone(),
            leased_devices: self.options.leased_devices.clone(),
        };
        let (mut buffers, leases) = (self.buffers(), Arc::clone(&self.connection.leases));
        let create = async move {
            let buffer = buffers.create_buffer(request).await?.into_inner().buffer.unwrap_or_default();
            Ok((leases.buffer(buffer.id.parse()?, layout), buffer.shards))
        };
        let task = tokio::spawn(create.in_current_span());
        async { task.await.map_err(|cause| error!(Internal, "cannot reserve a buffer: {cause}"))? }
    }

    /// Whether the cluster says that the buffer has lost a shard.
    pub(super) async fn has_lost(&self, lease: &BufferLease) -> bool {
        match self.buffers().get_buffer(v1::GetBufferRequest { buffer: lease.id.to_string() }).await {
            Ok(answer) => {
                answer.into_inner().buffer.iter().flat_map(|it| &it.shards).any(|it| it.holders.is_empty())
            }
            Err(status) => status.code() == tonic::Code::NotFound,
        }
    }

    pub(super) async fn download(&self, leases: &[Arc<BufferLease>]) -> Result<Vec<Value>> {
        self.retry_while_unavailable(|| self.download_once(leases)).await
    }

    pub(super) async fn download_shard(&self, lease: &BufferLease, shard: usize) -> Result<Tensor> {
        let attempt = async || {
            let transfer =
                self.transfers(lease.id, &lease.layout, self.locate(lease).await?)?.swap_remove(shard);
            transfer.download(lease.layout.sharded.shape.clone()).await
        };
        self.retry_while_unavailable(attempt).await
    }

    async fn download_once(&self, leases: &[Arc<BufferLease>]) -> Result<Vec<Value>> {
        let lookups = Vec::from_iter(leases.iter().map(|lease| self.locate(lease)));
        let located: Vec<_> = stream::iter(lookups).buffered(REQUESTS_AT_ONCE_MAX).try_collect().await?;
        let mut downloads = Vec::new();
        for (lease, shards) in leases.iter().zip(located) {
            let transfers = self.transfers(lease.id, &lease.layout, shards)?;
            let shape = &lease.layout.sharded.shape;
            for shard in lease.layout.distinct_shards() {
                downloads.push((shape.byte_count(), transfers[shard].clone().download(shape.clone())));
            }
        }
        let mut tensors = self.run_transfers(Direction::Download, downloads).await?.into_iter();
        let layouts = leases.iter().map(|lease| &lease.layout);
        layouts
            .map(|layout| layout.value(tensors.by_ref().take(layout.distinct_shards().len()).collect()))
            .collect()
    }

    /// Where a buffer's shards are. If that is known from earlier, it does not wait for the coordinator's answer, which
    /// then serves the next download. A shard that has moved meanwhile is reached through the relay.
    fn locate(&self, lease: &BufferLease) -> impl Future<Output = Result<Vec<v1::Shard>>> + use<> {
        let (mut buffers, request) = (self.buffers(), v1::GetBufferRequest { buffer: lease.id.to_string() });
        let known = lease.known_shards.lock().take();
        let memory = self.connection.routes.is_coordinator_far().then(|| Arc::clone(&lease.known_shards));
        let ask = async move {
            let shards = buffers.get_buffer(request).await?.into_inner().buffer.unwrap_or_default().shards;
            if let Some(memory) = memory {
                *memory.lock() = Some(shards.clone());
            }
            Ok(shards)
        };
        async move {
            let Some(known) = known else { return ask.await };
            tokio::spawn(ask.in_current_span());
            Ok(known)
        }
    }

    /// A transfer for each shard of a buffer, as the coordinator has described them.
    pub(super) fn transfers(
        &self,
        buffer: BufferId,
        layout: &ValueLayout,
        shards: Vec<v1::Shard>,
    ) -> Result<Vec<ShardTransfer>> {
        let (count, expected) = (shards.len(), layout.shard_count());
        if count != expected {
            return Err(error!(Internal, "the coordinator describes {count} shards, not {expected}"));
        }
        let transfer = |(index, shard)| ShardTransfer {
            buffer,
            index,
            shard,
            routes: Arc::clone(&self.connection.routes),
            progress: Arc::clone(&self.progress),
        };
        Ok(shards.into_iter().enumerate().map(transfer).collect())
    }

    /// Runs transfers a few at a time, and returns their outputs in order. Each comes with its size in bytes. The first
    /// failure stops the rest.
    pub(super) async fn run_transfers<T: Send + 'static>(
        &self,
        direction: Direction,
        transfers: Vec<(usize, impl Future<Output = Result<T>> + Send + 'static)>,
    ) -> Result<Vec<T>> {
        let sizes = transfers.iter().map(|&(bytes, _)| bytes);
        self.progress.begin(direction, sizes.fold(0, usize::saturating_add) as u64);
        let mut outputs: Vec<Option<T>> = transfers.iter().map(|_| None).collect();
        let mut waiting = transfers.into_iter().enumerate();
        let (mut running, mut running_bytes) = (JoinSet::new(), 0);
        loop {
            while (running.len() < TRANSFERS_AT_ONCE_MIN
                || running.len() < TRANSFERS_AT_ONCE_MAX && running_bytes < BYTES_AT_ONCE_MIN)
                && let Some((index, (bytes, transfer))) = waiting.next()
            {
                running_bytes += bytes;
                running.spawn(async move { (index, bytes, transfer.await) }.in_current_span());
            }
            let Some(ended) = running.join_next().await else { break };
            let (index, bytes, output) =
                ended.map_err(|cause| error!(Internal, "a transfer failed: {cause}"))?;
            running_bytes -= bytes;
            outputs[index] = Some(output?);
        }
        self.progress.end();
        Ok(outputs.into_iter().flatten().collect())
    }
}

impl ShardTransfer {
    async fn upload(self, tensor: Tensor) -> Result<()> {
        let on_piece: OnPiece = Arc::new(move |bytes| self.progress.advance(bytes));
        let send = |connections, shard| {
            let (bytes, on_piece) = (tensor.to_shared_bytes(), Arc::clone(&on_piece));
            async move { upload(&connections, shard, bytes, on_piece).await }
        };
        let sent = self.routes.transfer(self.buffer, self.index, &self.shard, send).await;
        sent.map_err(|error| error.context(format_args!("cannot upload shard {}", self.index)))
    }

    pub(super) async fn download_changes(&self, base: (&str, &Tensor)) -> Result<Tensor> {
        let receive = |connections, shard| async move { download_changes(&connections, shard, base).await };
        let received = self.routes.transfer(self.buffer, self.index, &self.shard, receive).await;
        received.map_err(|error| error.context(format_args!("cannot download shard {}", self.index)))
    }

    pub(super) async fn download(self, shape: Shape) -> Result<Tensor> {
        let (shape, on_piece) = (&shape, &|bytes| self.progress.advance(bytes));
        let receive =
            |connections, shard| async move { download(&connections, shard, Some(shape), on_piece).await };
        let received = self.routes.transfer(self.buffer, self.index, &self.shard, receive).await;
        received.map_err(|error| error.context(format_args!("cannot download shard {}", self.index)))
    }
}
