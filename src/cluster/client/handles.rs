//! Handles to programs and buffers on a cluster.

use std::fmt;
use std::sync::Arc;

use super::ClientState;
use super::leases::BufferLease;
use super::prepared::PreparedProgram;
use crate::program::graph::{ShardedShape, Tiling};
use crate::tensor::Shape;

/// A graph that a cluster has verified and keeps, from [`Client::compile`](super::Client::compile). It is
/// released when its last clone is dropped.
#[derive(Clone)]
pub struct Program {
    pub(super) prepared: Arc<PreparedProgram>,
    /// Fields drop in order. This comes last, so that the client is still there to release the lease.
    pub(super) state: Arc<ClientState>,
}

impl Program {
    /// The number of replicas.
    pub fn replicas(&self) -> usize {
        self.prepared.signature.replicas()
    }

    /// The number of partitions of each replica.
    pub fn partitions(&self) -> usize {
        self.prepared.signature.partitions()
    }

    /// The name of each parameter, and the shape that one device takes. For a program on whole arrays, such as one
    /// from `shard_map`, that of the whole array.
    pub fn parameters(&self) -> impl ExactSizeIterator<Item = (&str, &Shape)> {
        self.prepared
            .signature
            .parameters
            .iter()
            .map(|parameter| (parameter.name.as_str(), &parameter.sharded.whole))
    }

    /// The shape of each result, on one device or as a whole, with tuples flattened.
    pub fn results(&self) -> impl ExactSizeIterator<Item = &Shape> {
        self.prepared.signature.results.iter().map(|sharded| &sharded.whole)
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let signature = &self.prepared.signature;
        f.debug_struct("Program")
            .field("parameters", &signature.parameters)
            .field("results", &signature.results)
            .finish_non_exhaustive()
    }
}

/// A value that stays on the workers, and never changes. It is released when its last clone is dropped, or an
/// hour after this process has died.
#[derive(Clone)]
pub struct Buffer {
    pub(super) lease: Arc<BufferLease>,
    /// Fields drop in order. This comes last, so that the client is still there to release the lease.
    pub(super) _state: Arc<ClientState>,
}

impl Buffer {
    /// The shape of each device's tensor, or of the whole array if they are its tiles.
    pub fn shape(&self) -> &Shape {
        let ShardedShape { whole, .. } = &self.lease.layout.sharded;
        whole
    }

    /// The number of its devices and how it is cut over them, if it is one whole array that is spread over devices.
    pub fn tiling(&self) -> Option<(usize, &Tiling)> {
        self.lease.layout.device_count.zip(self.lease.layout.sharded.tiling.as_ref())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("id", &self.lease.id.to_string())
            .field("shape", self.shape())
            .finish_non_exhaustive()
    }
}
