//! The memory of the arrays that a device has sent, from the send until they have gone.
//!
//! The program's plan has room for its largest send. A device that runs further ahead claims more from its worker.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::error::Result;
use crate::program::kernel::{ClaimMemory, MemoryClaim};
use crate::tensor::Tensor;

/// What a queued array takes besides its values.
const ENTRY_BYTES: u64 = 256;
/// Small arrays may take this much beyond the plan, so that they need not ask the worker.
const SLACK_BYTES: u64 = 64 << 10;
/// How often a send that has no room asks the worker again.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// What is left of the planned memory.
struct PlannedRoom {
    bytes: Mutex<u64>,
    grown: Condvar,
}

/// A part of the planned memory.
struct PlannedClaim {
    room: Arc<PlannedRoom>,
    bytes: u64,
}

impl Drop for PlannedClaim {
    fn drop(&mut self) {
        *self.room.bytes.lock() += self.bytes;
        self.room.grown.notify_one();
    }
}

/// One device's memory for sends.
pub(super) struct SendMemory<'a> {
    planned: Arc<PlannedRoom>,
    claim_more: Option<&'a ClaimMemory>,
}

impl<'a> SendMemory<'a> {
    /// Without `claim_more`, there is no limit.
    pub(super) fn new(planned_bytes: u64, claim_more: Option<&'a ClaimMemory>) -> Self {
        let bytes = Mutex::new(planned_bytes.saturating_add(SLACK_BYTES));
        Self { planned: Arc::new(PlannedRoom { bytes, grown: Condvar::new() }), claim_more }
    }

    /// Claims the memory to queue an array, if there is some now.
    pub(super) fn try_claim(&self, tensor: &Tensor) -> Result<MemoryClaim> {
        let bytes = tensor.as_bytes().len() as u64 + ENTRY_BYTES;
        let mut room = self.planned.bytes.lock();
        if let Some(left) = room.checked_sub(bytes) {
            *room = left;
            return Ok(Box::new(PlannedClaim { room: Arc::clone(&self.planned), bytes }));
        }
        drop(room);
        self.claim_more.map_or_else(|| Ok(Box::new(()) as MemoryClaim), |claim| claim(bytes))
    }

    /// Waits until there is memory to queue an array. It fails once `may_go_on` does.
    pub(super) fn claim(&self, tensor: &Tensor, may_go_on: impl Fn() -> Result<()>) -> Result<MemoryClaim> {
        loop {
            may_go_on()?;
            if let Ok(claim) = self.try_claim(tensor) {
                return Ok(claim);
            }
            self.planned.grown.wait_for(&mut self.planned.bytes.lock(), RETRY_INTERVAL);
        }
    }
}
