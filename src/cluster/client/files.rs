//! Saving buffers in a tensor file, and restoring them.

use std::path::Path;
use std::sync::Arc;

use super::tensor_file::{self, Stack};
use super::{Buffer, Client, Program, Value, inputs};
use crate::error::{Result, error};
use crate::system::files::in_file;

impl Client {
    /// Writes buffers under these names to a `.safetensors` or `.npz` file, which appears whole or not at all. Tiles
    /// are saved as their whole array, and a tensor for each device with a leading axis of devices.
    pub fn save<'a>(
        &self,
        path: impl AsRef<Path>,
        buffers: impl IntoIterator<Item = (impl Into<String>, &'a Buffer)>,
    ) -> Result<()> {
        let (names, leases): (Vec<String>, Vec<_>) =
            buffers.into_iter().map(|(name, buffer)| (name.into(), Arc::clone(&buffer.lease))).unzip();
        let values = self.call("download", |call| async move { call.download(&leases).await })?;
        write(path.as_ref(), names.into_iter().zip(&values))
    }

    /// Uploads the tensors of a file for a program, as [`upload_for`](Self::upload_for) does. Each parameter gets
    /// the one that has its name, or `arg0`, `arg1`... by its number, or else none. Every tensor must find a use.
    pub fn restore(&self, program: &Program, path: impl AsRef<Path>) -> Result<Vec<Option<Buffer>>> {
        let program = self.own(program)?;
        let path = path.as_ref();
        let file = inputs::InputFile { parameter: None, path: path.to_owned() };
        let (parameters, device_count) = (&program.signature.parameters, program.signature.device_count());
        let found = inputs::read(&[file], parameters, device_count, inputs::OtherTypes::Refuse)?;
        if !found.unused.is_empty() {
            return Err(in_file(path)(error!(
                InvalidArgument,
                "no parameter takes the tensor {}", found.unused
            )));
        }
        let mut shards = Vec::new();
        for (number, value) in found.values.iter().enumerate() {
            if let Ok(value) = value {
                shards.push(program.shards(number, value)?);
            }
        }
        let leases = self.call("upload", |call| async move {
            call.retry_while_unavailable(|| call.upload(&shards, None, None)).await
        })?;
        let mut buffers = leases.into_iter().map(|lease| self.buffer(lease));
        Ok(found.values.iter().map(|value| if value.is_ok() { buffers.next() } else { None }).collect())
    }
}

/// Saves named values in a tensor file. One with a tensor for each device gets a leading axis of devices.
pub(crate) fn write<'a>(path: &Path, values: impl Iterator<Item = (String, &'a Value)>) -> Result<()> {
    let stack = |(name, value): (String, &'a Value)| match value {
        Value::Replicated(tensor) => Ok(Stack::single(name, tensor)),
        Value::PerDevice(rows) => Stack::new(name, rows[0].shape(), rows),
    };
    tensor_file::write(path, &values.map(stack).collect::<Result<Vec<_>>>()?)
}
