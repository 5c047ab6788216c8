//! The messages of downloads, and the cursors that the calls of a parallel download share.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tonic::Response;

use crate::cluster::model::changes;
use crate::cluster::model::id::BufferId;
use crate::cluster::model::rpc::ResponseStream;
use crate::cluster::model::shard::piece_ranges;
use crate::cluster::services::account::CallAccount;
use crate::cluster::transfer::TransferKey;
use crate::cluster::transfer::cursor::{PIECE_BYTES_MIN, PieceCursor};
use crate::cluster::transfer::pacing::Paced;
use crate::cluster::worker::WorkerContext;
use crate::error::{Result, require};
use crate::security::Caller;
use crate::wire::proto::v1;

/// How long a cursor is kept at least. A call may arrive after the others have sent everything, and without the cursor
/// it would send it all again.
const CURSOR_AGE_MIN: Duration = Duration::from_secs(20);
/// With this many cursors, those that no call uses are dropped whatever their age.
const CURSORS_MAX: usize = 1024;

/// The cursors of recent parallel downloads, each with the time at which it was made.
#[derive(Default)]
pub(super) struct Downloads(Mutex<HashMap<TransferKey, (Arc<PieceCursor>, Instant)>>);

impl Downloads {
    pub(super) fn start(
        &self,
        context: &Arc<WorkerContext>,
        request: &v1::DownloadShardRequest,
    ) -> Result<Response<ResponseStream<v1::DownloadShardResponse>>> {
        let (context, buffer, shard) = (Arc::clone(context), request.buffer.parse()?, request.shard as usize);
        let key = TransferKey::of(buffer, shard, &request.transfer_id)?;
        let tensor = context.state.lock().read(buffer, shard)?;
        let (is_parallel, bytes) = (key.is_some(), tensor.as_bytes().len());
        require!(
            request.start <= bytes as u64,
            "the download starts at {}, past the shard's {bytes} bytes",
            request.start
        );
        require!(request.start == 0 || !is_parallel, "a parallel download has no start");
        // A call of a parallel download that was refused later would lose a piece.
        CallAccount::current().map_or(Ok(()), |account| account.expect_shard(bytes as u64, false))?;
        let start = request.start as usize;
        // A shard of one piece is not worth a cursor, and an empty one needs a message all the same.
        let pieces: Box<dyn Iterator<Item = Range<usize>> + Send> =
            match key.filter(|_| bytes > PIECE_BYTES_MIN) {
                Some(key) => {
                    let cursor = self.cursor(key, bytes);
                    Box::new(std::iter::from_fn(move || cursor.take()))
                }
                None => Box::new(
                    piece_ranges(bytes - start).map(move |piece| start + piece.start..start + piece.end),
                ),
            };
        let base = request.base_buffer.parse().ok().filter(|_| !is_parallel && start == 0);
        let base = base.filter(|&base| can_be_base(&context, base, buffer, shard));
        let has_base = !request.base_buffer.is_empty();
        let element_bytes = tensor.shape().element_type().size();
        let mut shape: Option<v1::Shape> = Some(tensor.shape().into());
        // The tensor is looked up for each piece, so that a client that stops reading cannot keep it alive.
        let messages = pieces.map(move |piece| {
            let mut state = context.state.lock();
            state.touch(buffer)?;
            let bytes = state.read(buffer, shard)?.to_shared_bytes();
            let base = base.and_then(|base| state.read(base, shard).ok());
            drop(state);
            let message = match base {
                Some(base) => changes::piece(base.as_bytes(), &bytes, piece, element_bytes),
                None => v1::DownloadShardResponse {
                    offset: (is_parallel || start > 0 || has_base).then_some(piece.start as u64),
                    data: bytes.slice(piece),
                    ..Default::default()
                },
            };
            Ok(v1::DownloadShardResponse {
                shape: if is_parallel { shape.clone() } else { shape.take() },
                ..message
            })
        });
        let mut response = Response::<ResponseStream<_>>::new(Box::pin(tokio_stream::iter(messages)));
        if is_parallel {
            response.extensions_mut().insert(Paced);
        }
        Ok(response)
    }

    fn cursor(&self, key: TransferKey, shard_bytes: usize) -> Arc<PieceCursor> {
        let mut cursors = self.0.lock();
        if let Some((cursor, _)) = cursors.get(&key) {
            return Arc::clone(cursor);
        }
        let (now, has_room) = (Instant::now(), cursors.len() < CURSORS_MAX);
        cursors.retain(|_, (cursor, made)| {
            Arc::strong_count(cursor) > 1 || has_room && now - *made < CURSOR_AGE_MIN
        });
        let cursor = Arc::new(PieceCursor::new(shard_bytes));
        cursors.insert(key, (Arc::clone(&cursor), now));
        cursor
    }
}

/// Whether this worker has that shard of `base` too, with the same owner and shape.
fn can_be_base(context: &WorkerContext, base: BufferId, buffer: BufferId, shard: usize) -> bool {
    let mut state = context.state.lock();
    let mut facts =
        |id| Some((state.owner_of(Caller::OPERATOR, id).ok()?, state.read(id, shard).ok()?.shape().clone()));
    facts(base).is_some_and(|of_base| Some(of_base) == facts(buffer))
}
