//! Values in this process, and how they are split into the shards of a buffer.

use crate::error::{Result, counted, error, require};
use crate::program::compile::Parameter;
use crate::program::graph::{ShardedShape, Tiling};
use crate::tensor::Tensor;

/// Data in this process, for all the devices of a program. Clones share their tensors.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Value {
    /// One tensor that every device gets. For a program on whole arrays, the array, as an argument or a result.
    Replicated(Tensor),
    /// A tensor for each device, all of one shape. Device `replica * partitions + partition` has that index.
    PerDevice(Vec<Tensor>),
}

impl Value {
    /// The one tensor for all devices, or the tensor of each.
    pub fn tensors(&self) -> &[Tensor] {
        match self {
            Self::Replicated(tensor) => std::slice::from_ref(tensor),
            Self::PerDevice(tensors) => tensors,
        }
    }

    /// Fails if the value has no tensors, or they differ in shape.
    pub(super) fn layout(&self) -> Result<ValueLayout> {
        let tensors = self.tensors();
        let shape =
            tensors.first().ok_or_else(|| error!(InvalidArgument, "the value has no tensors"))?.shape();
        for (device, other) in tensors.iter().map(Tensor::shape).enumerate() {
            require!(other == shape, "device 0 has {shape}, but device {device} has {other}");
        }
        let device_count = matches!(self, Self::PerDevice(_)).then_some(tensors.len());
        Ok(ValueLayout { sharded: shape.clone().into(), device_count })
    }

    pub(super) fn byte_count(&self) -> usize {
        self.tensors().iter().fold(0, |bytes, tensor| tensor.as_bytes().len().saturating_add(bytes))
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Replicated(tensor)
    }
}

impl From<Vec<Tensor>> for Value {
    fn from(tensors: Vec<Tensor>) -> Self {
        Self::PerDevice(tensors)
    }
}

/// The shape of a value or a buffer, and how it is spread over devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ValueLayout {
    pub(super) sharded: ShardedShape,
    /// None if one tensor serves all devices.
    pub(super) device_count: Option<usize>,
}

impl ValueLayout {
    pub(super) fn shard_count(&self) -> usize {
        self.device_count.unwrap_or(1)
    }

    /// The shards that together have all of the data. Of the devices that have the same tile, one is enough.
    pub(super) fn distinct_shards(&self) -> Vec<usize> {
        self.sharded.tiling.as_ref().map_or_else(|| (0..self.shard_count()).collect(), Tiling::holders)
    }

    /// Makes the value from the tensors of [`Self::distinct_shards`].
    pub(super) fn value(&self, mut tensors: Vec<Tensor>) -> Result<Value> {
        Ok(match (&self.sharded.tiling, self.device_count) {
            (Some(tiling), _) => Value::Replicated(tiling.assemble(&tensors)?),
            (None, Some(_)) => Value::PerDevice(tensors),
            (None, None) => Value::Replicated(tensors.remove(0)),
        })
    }

    /// Fails unless `parameter`, in a program for `device_count` devices, can take a value of this layout.
    pub(super) fn check(&self, parameter: &Parameter, device_count: usize) -> Result<()> {
        parameter.check(&self.sharded)?;
        require!(
            self.device_count.is_none_or(|count| count == device_count),
            "the program has {}, but the argument is for {}",
            counted(device_count, "device"),
            self.shard_count()
        );
        Ok(())
    }
}

/// The tensors of a buffer that is to be made.
#[derive(Clone)]
pub(super) struct Shards {
    pub(super) layout: ValueLayout,
    pub(super) tensors: Vec<Tensor>,
}

impl Shards {
    /// A shard for each of the value's tensors.
    pub(super) fn of(value: &Value) -> Result<Self> {
        Ok(Self { layout: value.layout()?, tensors: value.tensors().to_vec() })
    }

    /// The shards that a parameter of this shape takes: the value's tiles if the parameter is tiled. The value must fit
    /// the parameter.
    pub(super) fn cut_for(value: &Value, sharded: &ShardedShape, device_count: usize) -> Result<Self> {
        let Some(tiling) = sharded.cuts() else { return Self::of(value) };
        let layout = ValueLayout { sharded: sharded.clone(), device_count: Some(device_count) };
        Ok(Self { layout, tensors: tiling.distribute(&value.tensors()[0], device_count)? })
    }
}
