//! An array on one leased device, and where its elements really are.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::promise::Promise;
use crate::cluster::client::leases::BufferLease;
use crate::error::Error;
use crate::tensor::{Shape, Tensor};

/// Where an array's elements are.
#[derive(Clone)]
pub(super) enum Place {
    /// They have yet to be computed or uploaded.
    Coming,
    /// In this process. A run that needs them takes them along.
    Client(Tensor),
    Pool(ResidentShard),
    /// They will never exist.
    Failed(Error),
}

/// One shard of a buffer.
#[derive(Clone)]
pub(super) struct ResidentShard {
    pub(super) buffer: Arc<BufferLease>,
    pub(super) shard: usize,
    /// The name of the worker that it was put on.
    pub(super) worker: Arc<str>,
}

struct ArrayState {
    shape: Shape,
    device: usize,
    place: Mutex<Place>,
    ready: Promise<()>,
}

/// An array on one device. It never changes, and is freed when its last clone is dropped.
#[derive(Clone)]
pub struct DeviceArray(Arc<ArrayState>);

/// Tells the arrays that exist at one time apart. Clones have the same.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ArrayKey(usize);

impl DeviceArray {
    /// An array whose place will be set before `ready` is kept.
    pub(super) fn coming(shape: Shape, device: usize, ready: Promise<()>) -> Self {
        Self(Arc::new(ArrayState { shape, device, place: Mutex::new(Place::Coming), ready }))
    }

    pub(super) fn carried(device: usize, tensor: Tensor) -> Self {
        let (shape, ready) = (tensor.shape().clone(), Promise::settled(Ok(())));
        Self(Arc::new(ArrayState { shape, device, place: Mutex::new(Place::Client(tensor)), ready }))
    }

    /// Its element type and its dimensions.
    pub fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// The number of its device in the lease.
    pub fn device(&self) -> usize {
        self.0.device
    }

    /// Kept once the array has been computed or uploaded.
    pub fn ready(&self) -> &Promise<()> {
        &self.0.ready
    }

    pub(super) fn place(&self) -> Place {
        self.0.place.lock().clone()
    }

    /// Looks at its place without a copy.
    pub(super) fn with_place<T>(&self, look: impl FnOnce(&Place) -> T) -> T {
        look(&self.0.place.lock())
    }

    pub(super) fn set_place(&self, place: Place) {
        *self.0.place.lock() = place;
    }

    pub(super) fn key(&self) -> ArrayKey {
        ArrayKey(Arc::as_ptr(&self.0).addr())
    }

    /// How many clones it has, counting itself.
    pub(super) fn clone_count(&self) -> usize {
        Arc::strong_count(&self.0)
    }
}

impl fmt::Debug for DeviceArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceArray").field("shape", self.shape()).field("device", &self.device()).finish()
    }
}
