//! A shard while it is being uploaded. It ends up either filled, or empty again for another try.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::cluster::model::id::BufferId;
use crate::cluster::model::shard::Assembly;
use crate::cluster::worker::WorkerContext;
use crate::error::{Error, Result, error};
use crate::security::{Caller, Owner};
use crate::tensor::{self, Shape, Tensor};

/// How long an upload waits for another of the same shard to end. A client's second try may get here before
/// the worker has noticed that the first has failed.
const TURN_WAIT_MAX: Duration = Duration::from_secs(2);

/// The bytes of a shard that have come so far. They take the memory that was reserved with the buffer.
pub(super) struct Filling {
    /// Fields drop in order. This goes first, so that its memory is free before the next upload can begin.
    pub(super) assembly: Assembly,
    turn: Turn,
}

/// The exclusive right to fill a shard. Dropping it stores the tensor, or leaves the shard empty if there is
/// none.
pub(super) struct Turn {
    context: Arc<WorkerContext>,
    buffer: BufferId,
    shard: usize,
    tensor: Option<Tensor>,
}

impl Turn {
    /// Returns the turn, with the shard's shape and its owner. None if another upload has the shard.
    pub(super) fn try_take(
        context: &Arc<WorkerContext>,
        buffer: BufferId,
        shard: usize,
    ) -> Result<Option<(Self, Shape, Owner)>> {
        let owner = context.state.lock().owner_of(Caller::OPERATOR, buffer)?;
        let shape = context.state.lock().begin_upload(buffer, shard)?;
        Ok(shape
            .map(|shape| (Self { context: Arc::clone(context), buffer, shard, tensor: None }, shape, owner)))
    }

    pub(super) fn fill(mut self, tensor: Tensor) {
        self.tensor = Some(tensor);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // This fails only if the buffer was released meanwhile, and then there is nothing to put right.
        drop(self.context.state.lock().end_upload(self.buffer, self.shard, self.tensor.take()));
        self.context.upload_ended.notify_waiters();
    }
}

impl Filling {
    /// None if another upload has the shard.
    pub(super) fn try_begin(
        context: &Arc<WorkerContext>,
        buffer: BufferId,
        shard: usize,
    ) -> Result<Option<Self>> {
        let Some((turn, shape, owner)) = Turn::try_take(context, buffer, shard)? else { return Ok(None) };
        let assembly = tensor::in_domain(owner.memory_domain(), || Assembly::new(shape));
        Ok(Some(Self { assembly: assembly.map_err(in_upload_of(buffer, shard))?, turn }))
    }

    /// Stores the shard, and waits for its copies. Fails unless all bytes have come.
    pub(super) async fn finish(self) -> Result<()> {
        let Self { assembly, turn } = self;
        let (context, buffer, shard) = (Arc::clone(&turn.context), turn.buffer, turn.shard);
        turn.fill(assembly.finish().await.map_err(in_upload_of(buffer, shard))?);
        let is_copied = context.state.lock().is_copied(buffer);
        context.uploads.announce(buffer, shard, is_copied).await
    }
}

/// Repeats `try_begin` whenever an upload ends, until it gives a value.
pub(super) async fn await_turn<T>(
    context: &WorkerContext,
    buffer: BufferId,
    shard: usize,
    try_begin: impl Fn() -> Result<Option<T>>,
) -> Result<T> {
    let deadline = Instant::now() + TURN_WAIT_MAX;
    loop {
        let ended = pin!(context.upload_ended.notified());
        if let Some(begun) = try_begin()? {
            return Ok(begun);
        }
        let busy =
            |_| error!(FailedPrecondition, "another call is uploading shard {shard} of buffer {buffer}");
        timeout_at(deadline, ended).await.map_err(busy)?;
    }
}

/// Names the upload in an error.
pub(super) fn in_upload_of(buffer: BufferId, shard: usize) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("upload of shard {shard} of buffer {buffer}"))
}
