//! What a client says and is told of a version.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::cluster::client::value::ValueLayout;
use crate::error::{Result, require};
use crate::program::codec::sharded_shape;
use crate::program::graph::Tiling;
use crate::tensor::Shape;
use crate::wire::proto::v1;

/// Where and how to publish.
#[derive(Clone, Debug)]
#[must_use]
pub struct Publication {
    pub(in crate::cluster::client) message: v1::Publication,
}

impl Publication {
    /// A name has up to 64 bytes of text, with no colon.
    pub fn new(name: impl Into<String>) -> Self {
        Self { message: v1::Publication { name: name.into(), ..Default::default() } }
    }

    /// Adds one of up to 64 labels.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.message.labels.insert(key.into(), value.into());
        self
    }

    /// Text that says how the tensors are nested. Only clients read it.
    pub fn tree(mut self, tree: impl Into<String>) -> Self {
        self.message.tree = tree.into();
        self
    }

    /// Publishing fails unless this is the number of the latest version, or is 0 and there is none.
    pub fn if_latest(mut self, number: u64) -> Self {
        self.message.if_latest = Some(number);
        self
    }

    /// How many of its latest versions the name keeps. By default, as for the version before, or else 3.
    pub fn keep(mut self, count: u32) -> Self {
        self.message.keep = count;
        self
    }

    /// How many workers hold each shard. By default, as for the version before, or else 2.
    pub fn copies(mut self, copies: u32) -> Self {
        self.message.copies = copies;
        self
    }
}

/// A set of tensors under a name. It never changes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Version {
    /// The name.
    pub name: String,
    /// From 1.
    pub number: u64,
    /// As they were published.
    pub labels: BTreeMap<String, String>,
    /// When it was published.
    pub created: SystemTime,
    /// Whether it is in the coordinator's store. If not, it is only in the workers' memory.
    pub is_durable: bool,
    /// The size of its tensors, in one copy.
    pub bytes: u64,
    /// In the order in which they were published. Empty where a version has been published or listed.
    pub tensors: Vec<NamedTensor>,
    /// As it was published. Empty where the tensors are.
    pub tree: String,
}

/// One tensor of a version, which a run can take as an argument.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedTensor {
    pub(in crate::cluster::client) message: v1::NamedTensor,
    pub(super) layout: ValueLayout,
}

impl NamedTensor {
    /// Its name within its version.
    #[allow(clippy::misnamed_getters, reason = "the message's `name` is its version's")]
    pub fn name(&self) -> &str {
        &self.message.tensor
    }

    /// As [`Buffer::shape`](crate::client::Buffer::shape).
    #[allow(clippy::misnamed_getters, reason = "the layout's `shape` is that of one shard")]
    pub fn shape(&self) -> &Shape {
        &self.layout.sharded.whole
    }

    /// As [`Buffer::tiling`](crate::client::Buffer::tiling).
    pub fn tiling(&self) -> Option<(usize, &Tiling)> {
        self.layout.device_count.zip(self.layout.sharded.tiling.as_ref())
    }
}

impl Version {
    pub(in crate::cluster::client) fn decode(message: v1::Version) -> Result<Self> {
        let tensor = |entry: v1::version::Entry| {
            let buffer = entry.buffer.unwrap_or_default();
            let sharded = sharded_shape(&buffer.shape.unwrap_or_default(), buffer.tiling.as_ref())?;
            let layout = ValueLayout {
                sharded,
                device_count: Some(buffer.device_count as usize).filter(|&count| count > 0),
            };
            let message =
                v1::NamedTensor { name: message.name.clone(), version: message.number, tensor: entry.name };
            Ok(NamedTensor { message, layout })
        };
        Ok(Self {
            tensors: message.tensors.into_iter().map(tensor).collect::<Result<_>>()?,
            name: message.name,
            number: message.number,
            labels: message.labels.into_iter().collect(),
            created: message.created.and_then(|time| time.try_into().ok()).unwrap_or(UNIX_EPOCH),
            is_durable: message.is_durable,
            bytes: message.bytes,
            tree: message.tree,
        })
    }
}

/// A request's field for a version's number, in which 0 stands for none.
pub(super) fn number_field(number: Option<u64>) -> Result<u64> {
    require!(number != Some(0), "versions count from 1");
    Ok(number.unwrap_or(0))
}
