//! `TransferService` on a worker, through which clients upload and download shards, and other workers fetch
//! them.

mod downloads;
mod filling;
mod parallel_uploads;
mod shard_service;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tonic::{Request, Response, Streaming};

use self::downloads::Downloads;
use self::filling::Filling;
use self::parallel_uploads::ParallelUploads;
pub(super) use self::shard_service::Shards;
use super::WorkerContext;
use crate::cluster::model::id::BufferId;
use crate::cluster::model::rpc::{ResponseStream, RpcResult};
use crate::cluster::model::shard::next_piece;
use crate::cluster::server::call::caller_of;
use crate::cluster::services::transfer_service_server::TransferService;
use crate::cluster::transfer::TransferKey;
use crate::error::{Result, error, require};
use crate::wire::proto::v1;

/// A shard that has been uploaded.
pub(super) struct FilledShard {
    pub(super) buffer: BufferId,
    pub(super) shard: usize,
    /// Set if the upload waits for the shard's copies.
    pub(super) waiter: Option<oneshot::Sender<Result<()>>>,
}

/// Takes the news of uploads to the current attachment. The channel is bounded by the shards, as each is
/// filled only once.
#[derive(Default)]
pub(super) struct Uploads(Mutex<Option<mpsc::UnboundedSender<FilledShard>>>);

impl Uploads {
    /// Returns the uploads that end from now on. An earlier subscriber gets no more.
    pub(super) fn subscribe(&self) -> mpsc::UnboundedReceiver<FilledShard> {
        let (sender, receiver) = mpsc::unbounded_channel();
        *self.0.lock() = Some(sender);
        receiver
    }

    /// Tells the coordinator of an upload, and if it `is_copied` waits for the copies. Without a coordinator it returns at
    /// once, and the copies are made when there is one again.
    async fn announce(&self, buffer: BufferId, shard: usize, is_copied: bool) -> Result<()> {
        let (waiter, secured) = oneshot::channel();
        self.send(FilledShard { buffer, shard, waiter: is_copied.then_some(waiter) });
        secured.await.unwrap_or(Ok(()))
    }

    fn send(&self, filled: FilledShard) {
        if let Some(attachment) = &*self.0.lock() {
            drop(attachment.send(filled));
        }
    }
}

/// Implements the service.
pub(super) struct Transfers {
    context: Arc<WorkerContext>,
    parallel_uploads: ParallelUploads,
    downloads: Downloads,
}

impl Transfers {
    pub(super) fn new(context: Arc<WorkerContext>) -> Self {
        Self { context, parallel_uploads: ParallelUploads::default(), downloads: Downloads::default() }
    }

    /// Receives a shard from one call. Returns the filling, which has had all of the call's pieces.
    async fn receive_alone(
        &self,
        buffer: BufferId,
        shard: usize,
        first: v1::UploadShardRequest,
        mut rest: Streaming<v1::UploadShardRequest>,
    ) -> Result<Filling> {
        let try_begin = || Filling::try_begin(&self.context, buffer, shard);
        let mut filling = filling::await_turn(&self.context, buffer, shard, try_begin).await?;
        let receive = async {
            let mut next = Some(first);
            while let Some(message) = next {
                require!(message.offset == 0, "a piece has an offset, but the upload has no transfer_id");
                self.context.state.lock().touch(buffer)?;
                filling.assembly.push(&message.data)?;
                next = next_piece(&mut rest).await?;
            }
            Ok(())
        };
        receive.await.map_err(filling::in_upload_of(buffer, shard))?;
        Ok(filling)
    }
}

#[tonic::async_trait]
impl TransferService for Transfers {
    async fn upload_shard(
        &self,
        request: Request<Streaming<v1::UploadShardRequest>>,
    ) -> RpcResult<v1::UploadShardResponse> {
        let (caller, mut messages) = (caller_of(&request), request.into_inner());
        let first = next_piece(&mut messages).await?;
        let first = first.ok_or_else(|| error!(InvalidArgument, "the upload has no messages"))?;
        let (buffer, shard) = (first.buffer.parse()?, first.shard as usize);
        self.context.state.lock().owner_of(caller, buffer)?;
        match TransferKey::of(buffer, shard, &first.transfer_id)? {
            Some(key) => self.parallel_uploads.receive(&self.context, key, first, messages).await?,
            None => self.receive_alone(buffer, shard, first, messages).await?.finish().await?,
        }
        Ok(Response::new(v1::UploadShardResponse {}))
    }

    type DownloadShardStream = ResponseStream<v1::DownloadShardResponse>;

    async fn download_shard(
        &self,
        request: Request<v1::DownloadShardRequest>,
    ) -> RpcResult<Self::DownloadShardStream> {
        self.context.state.lock().owner_of(caller_of(&request), request.get_ref().buffer.parse()?)?;
        Ok(self.downloads.start(&self.context, request.get_ref())?)
    }
}
