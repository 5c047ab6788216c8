//! The values that a run's callbacks have passed, on their way to the client.
//!
//! They go in batches, one at a time. While the client reads one, the next fills, and once that is full the devices wait.
//! So a client that is slow holds its run up, and nothing piles up or is lost.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use prost::Message;
use tokio::sync::Notify;

use crate::collective::engine::Signal;
use crate::error::Result;
use crate::program::compile::CALLBACK_BATCH_BYTES;
use crate::program::run::PassToClient;
use crate::system::id::Id;
use crate::wire::proto::v1;

/// How often a device that waits for room looks whether its run has stopped.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Unread {
    next_batch: Vec<v1::CallbackValues>,
    bytes: usize,
    /// Whether the client has yet to read the last batch.
    is_batch_out: bool,
}

/// Shared by a run's devices on this worker and the attachment.
pub(super) struct CallbackQueue {
    unread: Mutex<Unread>,
    has_room: Condvar,
    was_read: Notify,
    /// Wakes the attachment when there is a batch to send.
    is_due: Arc<Notify>,
}

impl CallbackQueue {
    pub(super) fn new(is_due: Arc<Notify>) -> Arc<Self> {
        Arc::new(Self { unread: Mutex::default(), has_room: Condvar::new(), was_read: Notify::new(), is_due })
    }

    /// What one device's callbacks call.
    pub(super) fn for_device(self: &Arc<Self>, device: usize) -> PassToClient {
        let queue = Arc::clone(self);
        Box::new(move |callback, tensors, signal| {
            let (label, tensors) = (callback.label.clone(), tensors.iter().map(Into::into).collect());
            queue.push(
                v1::CallbackValues { device: device as u32, label, tag: callback.tag as i64, tensors },
                signal,
            )
        })
    }

    fn push(&self, values: v1::CallbackValues, signal: &Signal) -> Result<()> {
        let mut unread = self.unread.lock();
        while unread.bytes as u64 >= CALLBACK_BATCH_BYTES {
            signal.check()?;
            self.has_room.wait_for(&mut unread, POLL_INTERVAL);
        }
        unread.bytes += size_of_val(&values) + size_of_val(&values.tensors[..]) + values.encoded_len();
        unread.next_batch.push(values);
        if !unread.is_batch_out && unread.next_batch.len() == 1 {
            self.is_due.notify_one();
        }
        Ok(())
    }

    /// The next batch, if there is one and the client has read the last.
    pub(super) fn take_batch(&self) -> Option<v1::ReadCallbacksResponse> {
        let mut unread = self.unread.lock();
        if unread.is_batch_out || unread.next_batch.is_empty() {
            return None;
        }
        let taken = std::mem::replace(&mut *unread, Unread { is_batch_out: true, ..Unread::default() });
        self.has_room.notify_all();
        Some(v1::ReadCallbacksResponse { callbacks: taken.next_batch, token: Id::random().to_string() })
    }

    pub(super) fn note_read(&self) {
        self.unread.lock().is_batch_out = false;
        self.is_due.notify_one();
        self.was_read.notify_one();
    }

    /// Returns once the client has read everything.
    pub(super) async fn all_read(&self) {
        let is_pending = |unread: &Unread| unread.is_batch_out || !unread.next_batch.is_empty();
        while is_pending(&self.unread.lock()) {
            self.was_read.notified().await;
        }
    }
}
