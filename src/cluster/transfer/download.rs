//! The caller's side of a download.

use std::time::Duration;

use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use tokio_util::sync::CancellationToken;

use super::connections::{Claim, Connections};
use super::{RemoteShard, TransferId, is_server_busy};
use crate::cluster::model::changes;
use crate::cluster::model::shard::{Assembly, next_piece, within_stall_limit};
use crate::cluster::services::transfer_service_client::TransferServiceClient;
use crate::error::{Error, ErrorKind, Result, error};
use crate::tensor::{Shape, Storage, Tensor};
use crate::wire::GrpcChannel;
use crate::wire::proto::v1;

/// How long the calls of a parallel download are given to end, once all bytes have come.
const ENDING_TIME_MAX: Duration = Duration::from_secs(5);

/// The messages of one call.
type Pieces = BoxStream<'static, Result<v1::DownloadShardResponse>>;

/// Reads a shard, over as many connections as its size is worth. If the caller does not know the `shape`, all but the
/// first start once the first message has brought it. `on_piece` is told the size of each piece that comes.
pub(crate) async fn download(
    connections: &Connections,
    shard: RemoteShard,
    shape: Option<&Shape>,
    on_piece: &(dyn Fn(usize) + Sync),
) -> Result<Tensor> {
    let shard_bytes = shape.map_or(usize::MAX, Shape::byte_count);
    let is_parallel = shard.allows_parallel && connections.count_for(shard_bytes) > 1;
    let request = v1::DownloadShardRequest {
        buffer: shard.buffer.to_string(),
        shard: shard.index as u32,
        ..Default::default()
    };
    let mut assembly = None;
    let mut outcome = if is_parallel {
        let request =
            v1::DownloadShardRequest { transfer_id: TransferId::random().to_string(), ..request.clone() };
        download_in_parallel(connections, request, shape, &mut assembly, on_piece).await
    } else {
        download_in_order(connections, request.clone(), shape, &mut assembly, on_piece).await
    };
    // A proxy may limit a call's time, as Envoy does to 15 seconds. So the download goes on for as long as it gets further.
    let mut start = 0;
    while let (Err(error), Some(partial)) = (&outcome, &assembly)
        && shard.allows_parallel
        && matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Internal | ErrorKind::Cancelled)
        && partial.first_gap() > start
    {
        start = partial.first_gap();
        let request = v1::DownloadShardRequest { start: start as u64, ..request.clone() };
        outcome = download_in_order(connections, request, shape, &mut assembly, on_piece).await;
    }
    outcome?;
    assembly.ok_or_else(|| error!(Internal, "the download has no messages"))?.finish().await
}

/// Reads a shard as its changes from `base`, which is this shard of `base_buffer`. The caller should check the result's hash.
pub(crate) async fn download_changes(
    connections: &Connections,
    shard: RemoteShard,
    (base_buffer, base): (&str, &Tensor),
) -> Result<Tensor> {
    let request = v1::DownloadShardRequest {
        buffer: shard.buffer.to_string(),
        shard: shard.index as u32,
        base_buffer: base_buffer.to_owned(),
        ..Default::default()
    };
    let (_claim, channel) = connections.claim();
    let mut messages = TransferServiceClient::new(channel).download_shard(request).await?.into_inner();
    let (mut storage, mut offset) = (Storage::to_overwrite(base.as_bytes().len())?, 0);
    storage.copy_from_slice(base.as_bytes());
    while let Some(message) = next_piece(&mut messages).await? {
        offset = message.offset.map_or(offset, |given| given as usize);
        changes::apply(&mut storage, offset, &message, base.shape().element_type().size())?;
        offset = offset.saturating_add(message.data.len());
    }
    Ok(Tensor::from_foreign_storage(base.shape().clone(), storage))
}

/// Reads the pieces from the request's start on, in one call. It makes the assembly if there is none yet.
async fn download_in_order(
    connections: &Connections,
    request: v1::DownloadShardRequest,
    shape: Option<&Shape>,
    assembly: &mut Option<Assembly>,
    on_piece: &(dyn Fn(usize) + Sync),
) -> Result<()> {
    let (_claim, channel) = connections.claim();
    let mut messages = TransferServiceClient::new(channel).download_shard(request).await?.into_inner();
    let mut offset = 0;
    while let Some(message) = next_piece(&mut messages).await? {
        let assembly = match assembly {
            Some(assembly) => assembly,
            None => {
                assembly.insert(Assembly::new(shape.cloned().map_or_else(|| shape_in(Some(&message)), Ok)?)?)
            }
        };
        let missing = assembly.missing_bytes();
        offset = message.offset.unwrap_or(offset);
        assembly.place(offset, &message.data)?;
        offset += message.data.len() as u64;
        on_piece(missing - assembly.missing_bytes());
    }
    Ok(())
}

fn shape_in(first: Option<&v1::DownloadShardResponse>) -> Result<Shape> {
    Shape::try_from(&first.and_then(|message| message.shape.clone()).unwrap_or_default())
}

async fn download_in_parallel(
    connections: &Connections,
    request: v1::DownloadShardRequest,
    shape: Option<&Shape>,
    assembly: &mut Option<Assembly>,
    on_piece: &(dyn Fn(usize) + Sync),
) -> Result<()> {
    let (claim, channel) = connections.claim();
    let mut calls = SelectAll::new();
    calls.push(call(channel, request.clone()));
    let mut early = None;
    // The number of connections also depends on the distance, which the first of them finds out.
    let shape = match shape.filter(|_| connections.is_distance_known()) {
        Some(shape) => shape.clone(),
        None => {
            early = within_stall_limit(calls.next()).await?.transpose()?;
            shape_in(early.as_ref())?
        }
    };
    let others = connections.claim_besides(&claim, connections.count_for(shape.byte_count()) - 1);
    let is_complete = CancellationToken::new();
    calls.extend(others.into_iter().map(|other| joining_call(other, request.clone(), is_complete.clone())));
    let assembly = assembly.insert(Assembly::new(shape)?);
    while !assembly.is_complete() {
        let next = match early.take() {
            Some(message) => Some(message),
            None => within_stall_limit(calls.next()).await?.transpose()?,
        };
        let Some(message) = next else { break };
        // The relay may have turned to a holder of release 0.1.0 since the holders were listed.
        let offset =
            message.offset.ok_or_else(|| error!(Unavailable, "the holder sent a piece with no offset"))?;
        assembly.place(offset, &message.data)?;
        on_piece(message.data.len());
    }
    is_complete.cancel();
    // Dropping the calls would reset their streams, which a server takes as abuse if it happens often. So they are read
    // to their ends, which follow at once, but the caller does not wait for that.
    tokio::spawn(tokio::time::timeout(ENDING_TIME_MAX, async move { drop(calls.next().await) }));
    Ok(())
}

/// Makes one call of a parallel download.
fn call(channel: GrpcChannel, request: v1::DownloadShardRequest) -> Pieces {
    let start =
        async move { Ok(TransferServiceClient::new(channel).download_shard(request).await?.into_inner()) };
    start.try_flatten_stream().map(|message| message.map_err(Error::from)).boxed()
}

/// Makes a further call once its connection is free. The download does without it if the connection fails to open, is
/// free too late, or leads to a relay that has no room.
fn joining_call(claim: Claim, request: v1::DownloadShardRequest, is_complete: CancellationToken) -> Pieces {
    let start = async move {
        let Some(Some((claim, channel))) = is_complete.run_until_cancelled(claim.await_turn()).await else {
            return stream::empty().boxed();
        };
        let pieces = call(channel, request).take_while(move |piece| {
            let _held_by_the_call = &claim;
            std::future::ready(!piece.as_ref().is_err_and(is_server_busy))
        });
        pieces.boxed()
    };
    start.flatten_stream().boxed()
}
