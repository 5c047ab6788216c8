//! A version's manifest. It is a stored format, which `docs/names.md` gives, so its fields only grow.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::cluster::model::buffer::BufferSpec;
use crate::cluster::model::labels::Labels;
use crate::error::{Quoted, Result, error, require};
use crate::program::graph::{ShardedShape, Tiling};
use crate::tensor::{ElementType, Shape};

pub(super) const FORMAT: u32 = 1;
/// No larger manifest is written or read.
pub(super) const BYTES_MAX: u64 = 256 << 20;
const TENSORS_MAX: usize = 1 << 16;

pub(super) fn check_tensor_count(count: usize) -> Result<()> {
    require!(count <= TENSORS_MAX, "a version may have at most {TENSORS_MAX} tensors");
    Ok(())
}

#[derive(Serialize, Deserialize)]
pub(in crate::cluster::coordinator) struct Manifest {
    pub(super) format: u32,
    pub(super) name: String,
    pub(in crate::cluster::coordinator) version: u64,
    pub(super) id: String,
    pub(super) created_unix_nanos: u64,
    pub(super) labels: Labels,
    pub(super) keep: u32,
    pub(super) copies: u32,
    pub(super) request_id: String,
    pub(super) tensors: Vec<TensorEntry>,
    pub(super) tree: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TensorEntry {
    pub name: String,
    #[serde(rename = "type")]
    pub element_type: String,
    /// That of one shard.
    pub shape: Vec<usize>,
    /// 0 if one shard serves all devices.
    pub devices: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tiling: Option<TilingEntry>,
    pub shards: Vec<ShardEntry>,
    /// Its buffer's handle, in a manifest that is only in memory.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub buffer: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TilingEntry {
    mesh: Vec<usize>,
    axes: Vec<Vec<usize>>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct ShardEntry {
    pub hash: String,
    /// The path from the name's folder, the tensor's name in that file, and where its bytes start there.
    pub file: String,
    pub key: String,
    pub offset: u64,
    /// For other tools: the index of a tile's first element in the whole array.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub origin: Vec<usize>,
}

/// The shape of a tensor, and how it is spread over devices.
#[derive(Clone, PartialEq)]
pub(super) struct Layout {
    pub sharded: ShardedShape,
    /// 0 if one shard serves all devices.
    pub device_count: usize,
}

impl Layout {
    pub(super) fn whole(shape: Shape) -> Self {
        Self { sharded: shape.into(), device_count: 0 }
    }

    /// That of a buffer. An array that all devices hold whole needs only one shard.
    pub(super) fn of(spec: &BufferSpec) -> Self {
        match &spec.sharded.tiling {
            Some(tiling) if tiling.is_replicated() => Self::whole(spec.sharded.whole.clone()),
            _ => Self { sharded: spec.sharded.clone(), device_count: spec.device_count },
        }
    }

    pub(super) fn shard_count(&self) -> usize {
        self.device_count.max(1)
    }

    /// The shards that together have all of the data. Of the devices that have the same tile, one is enough.
    pub(super) fn distinct_shards(&self) -> Vec<usize> {
        self.sharded.tiling.as_ref().map_or_else(|| (0..self.shard_count()).collect(), Tiling::holders)
    }

    /// The place among those of the one with this shard's data.
    pub(super) fn distinct_place_of(&self, shard: usize) -> usize {
        self.sharded.tiling.as_ref().map_or(shard, |tiling| tiling.tile_of(shard))
    }

    pub(super) fn shard_bytes(&self) -> u64 {
        self.sharded.shape.byte_count() as u64
    }
}

impl TensorEntry {
    /// `hashes` has one for each shard. Where they are stored is not known yet.
    pub(super) fn new(name: String, layout: &Layout, hashes: Vec<String>) -> Self {
        let ShardedShape { shape, tiling, .. } = &layout.sharded;
        let origin =
            |shard| tiling.as_ref().map(|it| it.origin(shape, it.tile_of(shard))).unwrap_or_default();
        let shard = |(shard, hash)| ShardEntry { hash, origin: origin(shard), ..Default::default() };
        Self {
            name,
            element_type: shape.element_type().to_string(),
            shape: shape.dimensions().into(),
            devices: layout.device_count,
            tiling: tiling
                .as_ref()
                .map(Tiling::axes)
                .map(|(mesh, axes)| TilingEntry { mesh: mesh.into(), axes: axes.into() }),
            shards: hashes.into_iter().enumerate().map(shard).collect(),
            buffer: String::new(),
        }
    }

    pub(super) fn layout(&self) -> Result<Layout> {
        let unknown = || error!(InvalidArgument, "the type {} is unknown", Quoted(&self.element_type));
        let shape = Shape::new(ElementType::from_name(&self.element_type).ok_or_else(unknown)?, &self.shape)?;
        let tiling = self.tiling.as_ref().map(|it| Tiling::new(&it.mesh, &it.axes)).transpose()?;
        tiling.iter().try_for_each(|tiling| tiling.check_devices(self.devices))?;
        require!(self.shards.len() == self.devices.max(1), "tensor {} lacks shards", Quoted(&self.name));
        Ok(Layout { sharded: ShardedShape::new(shape, tiling)?, device_count: self.devices })
    }
}

impl Manifest {
    pub(super) fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a manifest has only text, numbers and containers")
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct AnyFormat {
            format: u32,
        }
        let malformed = |cause| error!(InvalidArgument, "it is no manifest: {cause}");
        let AnyFormat { format } = serde_json::from_slice(bytes).map_err(malformed)?;
        require!(format == FORMAT, "it has format {format}, and this release reads format {FORMAT}");
        serde_json::from_slice(bytes).map_err(malformed)
    }

    /// The paths of its files, from the name's folder.
    pub(super) fn files(&self) -> BTreeSet<&str> {
        self.tensors.iter().flat_map(|tensor| &tensor.shards).map(|shard| shard.file.as_str()).collect()
    }

    /// About what it takes in the coordinator's memory, with its tensors' layouts.
    pub(super) fn memory_bytes(&self) -> u64 {
        let of_shard = |shard: &ShardEntry| 256 + shard.key.len() + 8 * shard.origin.len();
        let of_tensor = |it: &TensorEntry| {
            512 + 2 * it.name.len() + 32 * it.shape.len() + it.shards.iter().map(of_shard).sum::<usize>()
        };
        let labels = self.labels.iter().map(|(key, value)| 128 + key.len() + value.len());
        (2048 + self.tree.len() + self.tensors.iter().map(of_tensor).chain(labels).sum::<usize>()) as u64
    }
}
