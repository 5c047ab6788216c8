//! The values that a run's callbacks have passed, on their way to the client.
//!
//! They go in batches, one at a time. While the client reads one, the next fills, and once that is full the devices wait.
//! So a client that is slow holds its run up, and nothing piles up or is lost. A device that needs an answer waits until its
//! batch has been read.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use prost::Message;
use tokio::sync::Notify;

use crate::collective::engine::Signal;
use crate::error::{Result, listed, require};
use crate::program::compile::CALLBACK_BATCH_BYTES;
use crate::program::run::PassToClient;
use crate::system::id::Id;
use crate::tensor::{Shape, Tensor};
use crate::wire::proto::v1;
use crate::wire::tensor::shape_of;

/// How often a device that waits for room looks whether its run has stopped.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Unread {
    next_batch: Vec<v1::CallbackValues>,
    /// What that takes, with the answers to it.
    bytes: usize,
    /// Set while the client has yet to read the last batch, to the devices that wait for answers to it.
    batch_out: Option<Vec<u32>>,
    /// For each device whose batch has been read, its answer. It is empty if the client gave none.
    answers: BTreeMap<u32, Vec<v1::Tensor>>,
}

/// Shared by a run's devices on this worker and the attachment.
pub(super) struct CallbackQueue {
    unread: Mutex<Unread>,
    /// Wakes the devices that wait for room or for an answer.
    has_changed: Condvar,
    was_read: Notify,
    /// Wakes the attachment when there is a batch to send.
    is_due: Arc<Notify>,
}

impl CallbackQueue {
    pub(super) fn new(is_due: Arc<Notify>) -> Arc<Self> {
        Arc::new(Self {
            unread: Mutex::default(),
            has_changed: Condvar::new(),
            was_read: Notify::new(),
            is_due,
        })
    }

    /// What one device's callbacks call.
    pub(super) fn for_device(self: &Arc<Self>, device: usize) -> PassToClient {
        let queue = Arc::clone(self);
        let (device, passed) = (device as u32, AtomicU64::new(0));
        Box::new(move |callback, tensors, shapes, signal| {
            let values = v1::CallbackValues {
                device,
                label: callback.label.clone(),
                tag: callback.tag as i64,
                tensors: tensors.iter().map(Into::into).collect(),
                awaits_answer: callback.has_answer,
                number: passed.fetch_add(1, Relaxed),
            };
            queue.push(values, shapes.iter().map(|shape| shape.byte_count()).sum(), signal)?;
            if callback.has_answer { queue.await_answer(device, shapes, signal) } else { Ok(Vec::new()) }
        })
    }

    fn await_answer(&self, device: u32, shapes: &[&Shape], signal: &Signal) -> Result<Vec<Tensor>> {
        let mut unread = self.unread.lock();
        while !unread.answers.contains_key(&device) {
            signal.check()?;
            self.has_changed.wait_for(&mut unread, POLL_INTERVAL);
        }
        let answer = unread.answers.remove(&device).unwrap_or_default();
        drop(unread);
        let given = answer.iter().map(shape_of).collect::<Result<Vec<_>>>()?;
        let (wanted, found) = (listed(shapes), listed(&given));
        require!(
            given.iter().eq(shapes.iter().copied()),
            "it needs an answer of ({wanted}), but got ({found})"
        );
        answer.iter().map(Tensor::try_from).collect()
    }

    fn push(&self, values: v1::CallbackValues, answer_bytes: usize, signal: &Signal) -> Result<()> {
        let mut unread = self.unread.lock();
        while unread.bytes as u64 >= CALLBACK_BATCH_BYTES {
            signal.check()?;
            self.has_changed.wait_for(&mut unread, POLL_INTERVAL);
        }
        unread.bytes +=
            size_of_val(&values) + size_of_val(&values.tensors[..]) + values.encoded_len() + answer_bytes;
        unread.next_batch.push(values);
        if unread.batch_out.is_none() && unread.next_batch.len() == 1 {
            self.is_due.notify_one();
        }
        Ok(())
    }

    /// The next batch, if there is one and the client has read the last.
    pub(super) fn take_batch(&self) -> Option<v1::ReadCallbacksResponse> {
        let mut unread = self.unread.lock();
        if unread.batch_out.is_some() || unread.next_batch.is_empty() {
            return None;
        }
        let callbacks = std::mem::take(&mut unread.next_batch);
        unread.batch_out = Some(callbacks.iter().filter(|it| it.awaits_answer).map(|it| it.device).collect());
        unread.bytes = 0;
        self.has_changed.notify_all();
        Some(v1::ReadCallbacksResponse { callbacks, token: Id::random().to_string() })
    }

    pub(super) fn note_read(&self, answers: Vec<v1::CallbackAnswer>) {
        let mut given =
            BTreeMap::from_iter(answers.into_iter().map(|answer| (answer.device, answer.tensors)));
        let mut unread = self.unread.lock();
        for device in unread.batch_out.take().unwrap_or_default() {
            unread.answers.insert(device, given.remove(&device).unwrap_or_default());
        }
        self.has_changed.notify_all();
        self.is_due.notify_one();
        self.was_read.notify_one();
    }

    /// Returns once the client has read everything.
    pub(super) async fn all_read(&self) {
        let is_pending = |unread: &Unread| unread.batch_out.is_some() || !unread.next_batch.is_empty();
        while is_pending(&self.unread.lock()) {
            self.was_read.notified().await;
        }
    }
}
