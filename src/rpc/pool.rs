//! The worker protocol's messages, to and from checked types.

use std::time::Duration;

use super::piece;
use super::proto::pool::v1 as pool;
use super::{connect, duration};
use crate::error::{Error, Result, error, require};
use crate::graph::Piece;
use crate::system::id::Id;
use crate::transport::Endpoint;

/// Raised with every change to `crossrep.pool.v1` that an older process would misread.
pub(crate) const PROTOCOL_VERSION: u32 = 1;
/// The largest message between a worker and the coordinator.
pub(crate) const MESSAGE_BYTES_MAX: usize = 256 << 20;
const SHARDS_PER_BUFFER_MAX: usize = 1 << 14;

/// Checks the version of a worker or a rank that joins.
pub(crate) fn check_version(role: &str, theirs: u32) -> Result<()> {
    match theirs {
        PROTOCOL_VERSION => Ok(()),
        _ => Err(error!(
            FailedPrecondition,
            "the {role} speaks protocol version {theirs} and the coordinator {PROTOCOL_VERSION}; run one release on both"
        )),
    }
}

/// What never changes about a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct BufferSpec {
    pub(crate) id: Id,
    pub(crate) piece: Piece,
    /// Zero if one shard serves all devices.
    pub(crate) device_count: usize,
    pub(crate) ttl: Duration,
}

impl BufferSpec {
    pub(crate) fn new(id: Id, piece: Piece, device_count: usize, ttl: Duration) -> Result<Self> {
        piece.cuts().map_or(Ok(()), |tiling| tiling.check_devices(device_count))?;
        require!(
            device_count <= SHARDS_PER_BUFFER_MAX,
            "a buffer has {device_count} shards; the limit is {SHARDS_PER_BUFFER_MAX}"
        );
        Ok(Self { id, piece, device_count, ttl })
    }

    pub(crate) fn is_replicated(&self) -> bool {
        self.device_count == 0
    }

    pub(crate) fn shard_count(&self) -> usize {
        self.device_count.max(1)
    }

    pub(crate) fn shard_bytes(&self) -> u64 {
        self.piece.shape.byte_count() as u64
    }

    /// The shard that `device` reads.
    pub(crate) fn shard_for(&self, device: usize) -> usize {
        if self.is_replicated() { 0 } else { device }
    }

    pub(crate) fn holding(&self, shards: impl IntoIterator<Item = usize>) -> pool::Holding {
        pool::Holding {
            buffer: self.id.to_string(),
            shape: Some((&self.piece.shape).into()),
            tiling: self.piece.tiling.as_ref().map(Into::into),
            device_count: self.device_count as u32,
            ttl: Some(duration::encode(self.ttl)),
            shards: shards.into_iter().map(|shard| shard as u32).collect(),
        }
    }
}

/// Some of a buffer's shards, on one worker.
#[derive(Clone, Debug)]
pub(crate) struct Holding {
    pub(crate) spec: BufferSpec,
    /// Ascending.
    pub(crate) shards: Vec<usize>,
}

impl TryFrom<pool::Holding> for Holding {
    type Error = Error;

    fn try_from(message: pool::Holding) -> Result<Self> {
        let piece = piece(&message.shape.unwrap_or_default(), message.tiling.as_ref())?;
        let ttl =
            duration::decode("ttl", message.ttl)?.ok_or_else(|| error!(InvalidArgument, "ttl is not set"))?;
        let spec = BufferSpec::new(message.buffer.parse()?, piece, message.device_count as usize, ttl)?;
        let shards: Vec<usize> = message.shards.iter().map(|&shard| shard as usize).collect();
        require!(
            shards.is_sorted_by(|a, b| a < b) && shards.last().is_none_or(|&last| last < spec.shard_count()),
            "the shards held of buffer {} are out of order or out of range",
            spec.id
        );
        Ok(Self { spec, shards })
    }
}

impl From<&Endpoint> for pool::Endpoint {
    fn from(endpoint: &Endpoint) -> Self {
        Self {
            host: endpoint.host.clone(),
            port: endpoint.port.into(),
            node: endpoint.node.to_string(),
            host_id: endpoint.host_id,
        }
    }
}

/// Reads an endpoint, with `default_host` in place of an empty host.
pub(crate) fn endpoint(message: &pool::Endpoint, default_host: &str) -> Result<Endpoint> {
    if !message.host.is_empty() {
        connect::check_host(&message.host)?;
    }
    Ok(Endpoint {
        host: if message.host.is_empty() { default_host } else { &message.host }.to_owned(),
        port: u16::try_from(message.port)
            .map_err(|_| error!(InvalidArgument, "{} is not a port", message.port))?,
        node: message.node.parse()?,
        host_id: message.host_id,
    })
}
