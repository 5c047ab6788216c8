//! The worker protocol's messages, to and from checked types.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::piece;
use super::proto::pool::v1 as pool;
use super::{connect, duration};
use crate::error::{Error, Result, check_name, error, require};
use crate::graph::Piece;
use crate::system::id::Id;
use crate::transport::Endpoint;

/// Raised with every change to `crossrep.pool.v1` that an older process would misread.
pub(crate) const PROTOCOL_VERSION: u32 = 1;
/// No later than the version of the release before this one, so that a pool can be upgraded a process at a time.
pub(crate) const OLDEST_PROTOCOL_VERSION: u32 = 1;
/// The largest message between a worker and the coordinator.
pub(crate) const MESSAGE_BYTES_MAX: usize = 320 << 20;
const SHARDS_PER_BUFFER_MAX: usize = 1 << 14;
const COPIES_MAX: u32 = 8;
const LABELS_MAX: usize = 64;

/// The newest version that this coordinator shares with a worker or a rank that joins.
pub(crate) fn agree_on_version(role: &str, newest: u32, oldest: u32) -> Result<u32> {
    let (oldest, shared) = (if oldest == 0 { newest } else { oldest }, newest.min(PROTOCOL_VERSION));
    match shared >= oldest.max(OLDEST_PROTOCOL_VERSION) {
        true => Ok(shared),
        false => Err(error!(
            FailedPrecondition,
            "the {role} speaks protocol version {newest} and the coordinator {PROTOCOL_VERSION}; upgrade by one \
             release at a time"
        )),
    }
}

/// A worker's labels, or those that it must have to be chosen.
pub(crate) type Labels = BTreeMap<String, String>;

pub(crate) fn labels(field: &str, labels: HashMap<String, String>) -> Result<Labels> {
    require!(labels.len() <= LABELS_MAX, "{field} has {} labels; the limit is {LABELS_MAX}", labels.len());
    labels.iter().flat_map(|(key, value)| [key, value]).try_for_each(|text| check_name("a label", text))?;
    Ok(labels.into_iter().collect())
}

/// How many workers hold each shard of a buffer, and which may.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Custody {
    pub(crate) copies: usize,
    pub(crate) selector: Arc<Labels>,
}

impl Custody {
    pub(crate) fn new(copies: u32, selector: HashMap<String, String>) -> Result<Self> {
        require!(copies <= COPIES_MAX, "copies is {copies}, but may be at most {COPIES_MAX}");
        Ok(Self { copies: copies.max(1) as usize, selector: labels("the selector", selector)?.into() })
    }
}

impl Default for Custody {
    fn default() -> Self {
        Self { copies: 1, selector: Arc::default() }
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
    pub(crate) custody: Custody,
    /// The same for a result and for that of a repeat of its request.
    pub(crate) origin: Option<Id>,
}

impl BufferSpec {
    pub(crate) fn new(id: Id, piece: Piece, device_count: usize, ttl: Duration) -> Result<Self> {
        piece.cuts().map_or(Ok(()), |tiling| tiling.check_devices(device_count))?;
        require!(
            device_count <= SHARDS_PER_BUFFER_MAX,
            "a buffer has {device_count} shards; the limit is {SHARDS_PER_BUFFER_MAX}"
        );
        Ok(Self { id, piece, device_count, ttl, custody: Custody::default(), origin: None })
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
            copies: self.custody.copies as u32,
            selector: (*self.custody.selector).clone().into_iter().collect(),
            origin: self.origin.map(|origin| origin.to_string()).unwrap_or_default(),
            empty_shards: Vec::new(),
        }
    }
}

/// Some of a buffer's shards, on one worker.
#[derive(Clone, Debug)]
pub(crate) struct Holding {
    pub(crate) spec: BufferSpec,
    /// Ascending.
    pub(crate) shards: Vec<usize>,
    /// Those of them that are yet to be uploaded, ascending.
    pub(crate) empty_shards: Vec<usize>,
}

impl TryFrom<pool::Holding> for Holding {
    type Error = Error;

    fn try_from(message: pool::Holding) -> Result<Self> {
        let piece = piece(&message.shape.unwrap_or_default(), message.tiling.as_ref())?;
        let ttl =
            duration::decode("ttl", message.ttl)?.ok_or_else(|| error!(InvalidArgument, "ttl is not set"))?;
        let spec = BufferSpec {
            custody: Custody::new(message.copies, message.selector)?,
            origin: (!message.origin.is_empty()).then(|| message.origin.parse()).transpose()?,
            ..BufferSpec::new(message.buffer.parse()?, piece, message.device_count as usize, ttl)?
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

impl From<&Endpoint> for pool::Endpoint {
    fn from(endpoint: &Endpoint) -> Self {
        Self {
            host: endpoint.host.clone(),
            port: endpoint.port.into(),
            node: endpoint.node.to_string(),
            host_id: endpoint.host_id,
            tenant: endpoint.tenant,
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
        tenant: message.tenant,
    })
}
