//! A buffer as the coordinator and the workers know it, with conversions to and from its message.
//!
//! A *buffer* is a value that stays in the pool between runs. It has one *shard* for each device, or a single
//! shard that all devices read. Each shard is a tensor, which one or more workers hold.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::id::{BufferId, LeaseId, ResidenceId, ResultDigest, RunId};
use super::labels::{Labels, labels};
use crate::error::{Error, Result, error, require};
use crate::program::codec::sharded_shape;
use crate::program::graph::ShardedShape;
use crate::security::Owner;
use crate::wire::duration;
use crate::wire::proto::pool::v1 as pool;

const SHARDS_PER_BUFFER_MAX: usize = 1 << 14;
const COPIES_MAX: u32 = 8;

/// How many workers hold each shard of a buffer, and which workers may.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ReplicationPolicy {
    /// At least 1.
    pub(crate) copies: usize,
    /// The labels that a holder must have.
    pub(crate) selector: Arc<Labels>,
}

impl ReplicationPolicy {
    /// Checks the settings of a request, in which 0 copies stands for 1.
    pub(crate) fn new(copies: u32, selector: HashMap<String, String>) -> Result<Self> {
        require!(copies <= COPIES_MAX, "copies is {copies}, but may be at most {COPIES_MAX}");
        Ok(Self { copies: copies.max(1) as usize, selector: labels("the selector", selector)?.into() })
    }
}

impl Default for ReplicationPolicy {
    fn default() -> Self {
        Self { copies: 1, selector: Arc::default() }
    }
}

/// What never changes about a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct BufferSpec {
    pub(crate) id: BufferId,
    /// The shape of each shard, and how the shards form one array if they do.
    pub(crate) sharded: ShardedShape,
    /// Zero if one shard serves all devices.
    pub(crate) device_count: usize,
    /// How long it is kept after its last use.
    pub(crate) ttl: Duration,
    pub(crate) replication: ReplicationPolicy,
    /// Set for a result of a request that has an id. A repeat of the request finds the result by this.
    pub(crate) origin: Option<ResultDigest>,
    pub(crate) owner: Owner,
    /// When it was made, or 0 until the coordinator has said. Lists are in this order.
    pub(crate) created_unix_nanos: u64,
    /// The run that made it, if any.
    pub(crate) run: Option<RunId>,
    /// The lease of devices that it ends with, if any.
    pub(crate) lease: Option<LeaseId>,
    /// Set if it belongs to a version. It then never expires, and no client can release it.
    pub(crate) residence: Option<ResidencePart>,
}

/// What a buffer is to the version that it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ResidencePart {
    pub(crate) id: ResidenceId,
    /// Whether it holds the version's manifest, and not a tensor.
    pub(crate) is_manifest: bool,
}

impl BufferSpec {
    /// A buffer of the default owner, with one copy of each shard, on any worker.
    pub(crate) fn new(
        id: BufferId,
        sharded: ShardedShape,
        device_count: usize,
        ttl: Duration,
    ) -> Result<Self> {
        if let Some(tiling) = sharded.cuts() {
            tiling.check_devices(device_count)?;
        }
        require!(
            device_count <= SHARDS_PER_BUFFER_MAX,
            "a buffer has {device_count} shards; the limit is {SHARDS_PER_BUFFER_MAX}"
        );
        Ok(Self {
            id,
            sharded,
            device_count,
            ttl,
            replication: ReplicationPolicy::default(),
            origin: None,
            owner: Owner::DEFAULT,
            created_unix_nanos: 0,
            run: None,
            lease: None,
            residence: None,
        })
    }

    /// Whether both describe the same buffer. A worker of release 0.1.0 does not keep its time, or what it belongs to.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        let Self { created_unix_nanos, run, lease, residence, .. } = *self;
        *self == Self { created_unix_nanos, run, lease, residence, ..other.clone() }
    }

    /// Whether all devices read the same shard. This has nothing to do with the number of copies.
    pub(crate) fn is_replicated(&self) -> bool {
        self.device_count == 0
    }

    pub(crate) fn shard_count(&self) -> usize {
        self.device_count.max(1)
    }

    pub(crate) fn shard_bytes(&self) -> u64 {
        self.sharded.shape.byte_count() as u64
    }

    /// The shard that `device` reads.
    pub(crate) fn shard_for(&self, device: usize) -> usize {
        if self.is_replicated() { 0 } else { device }
    }

    /// The message that describes this buffer, with these of its shards on a worker.
    pub(crate) fn holding(&self, shards: impl IntoIterator<Item = usize>) -> pool::Holding {
        pool::Holding {
            buffer: self.id.to_string(),
            shape: Some((&self.sharded.shape).into()),
            tiling: self.sharded.tiling.as_ref().map(Into::into),
            device_count: self.device_count as u32,
            ttl: Some(duration::encode(self.ttl)),
            shards: shards.into_iter().map(|shard| shard as u32).collect(),
            copies: self.replication.copies as u32,
            selector: (*self.replication.selector).clone().into_iter().collect(),
            origin: self.origin.map(|origin| origin.to_string()).unwrap_or_default(),
            empty_shards: Vec::new(),
            owner: self.owner.to_string(),
            created_unix_nanos: self.created_unix_nanos,
            run: self.run.map(|run| run.to_string()).unwrap_or_default(),
            lease: self.lease.map(|lease| lease.to_string()).unwrap_or_default(),
            residence: self.residence.map(|part| part.id.to_string()).unwrap_or_default(),
            is_manifest: self.residence.is_some_and(|part| part.is_manifest),
        }
    }
}

/// Some of a buffer's shards, on one worker.
#[derive(Clone, Debug)]
pub(crate) struct Holding {
    pub(crate) spec: BufferSpec,
    /// The shards' numbers, in ascending order.
    pub(crate) shards: Vec<usize>,
    /// Those of them that have not been uploaded yet, in ascending order.
    pub(crate) empty_shards: Vec<usize>,
}

impl TryFrom<pool::Holding> for Holding {
    type Error = Error;

    fn try_from(message: pool::Holding) -> Result<Self> {
        let sharded = sharded_shape(&message.shape.unwrap_or_default(), message.tiling.as_ref())?;
        let ttl =
            duration::decode("ttl", message.ttl)?.ok_or_else(|| error!(InvalidArgument, "ttl is not set"))?;
        let spec = BufferSpec {
            replication: ReplicationPolicy::new(message.copies, message.selector)?,
            origin: (!message.origin.is_empty()).then(|| message.origin.parse()).transpose()?,
            owner: message.owner.parse()?,
            created_unix_nanos: message.created_unix_nanos,
            run: message.run.parse().ok(),
            lease: message.lease.parse().ok(),
            residence: message
                .residence
                .parse()
                .ok()
                .map(|id| ResidencePart { id, is_manifest: message.is_manifest }),
            ..BufferSpec::new(message.buffer.parse()?, sharded, message.device_count as usize, ttl)?
        };
        let checked = |shards: Vec<u32>| {
            let shards = Vec::from_iter(shards.into_iter().map(|shard| shard as usize));
            require!(
                shards.is_sorted_by(|a, b| a < b)
                    && shards.last().is_none_or(|&last| last < spec.shard_count()),
                "the shards held of buffer {} are out of order or out of range",
                spec.id
            );
            Ok(shards)
        };
        Ok(Self { shards: checked(message.shards)?, empty_shards: checked(message.empty_shards)?, spec })
    }
}
