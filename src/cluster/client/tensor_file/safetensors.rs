//! The safetensors format. The library handles the header, and the data goes straight to its storage.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};

use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::{Entries, Stack, in_tensor};
use crate::error::{Error, Result, error, require};
use crate::tensor::{ElementType, Shape, Storage, Tensor};

const HEADER_BYTES_MAX: u64 = 100_000_000;

pub(super) fn dtype(element_type: ElementType) -> Result<Dtype> {
    Ok(match element_type {
        ElementType::Pred => Dtype::BOOL,
        ElementType::S8 => Dtype::I8,
        ElementType::S16 => Dtype::I16,
        ElementType::S32 => Dtype::I32,
        ElementType::S64 => Dtype::I64,
        ElementType::U8 => Dtype::U8,
        ElementType::U16 => Dtype::U16,
        ElementType::U32 => Dtype::U32,
        ElementType::U64 => Dtype::U64,
        ElementType::F16 => Dtype::F16,
        ElementType::Bf16 => Dtype::BF16,
        ElementType::F32 => Dtype::F32,
        ElementType::F64 => Dtype::F64,
        ElementType::C64 => Dtype::C64,
        ElementType::F8E5M2 => Dtype::F8_E5M2,
        ElementType::F8E4M3Fn => Dtype::F8_E4M3,
        ElementType::F8E5M2Fnuz => Dtype::F8_E5M2FNUZ,
        ElementType::F8E4M3Fnuz => Dtype::F8_E4M3FNUZ,
        ElementType::F8E8M0Fnu => Dtype::F8_E8M0,
        ElementType::C128 => return Err(error!(InvalidArgument, "safetensors cannot hold c128; use .npz")),
        _ => return Err(super::in_no_file(element_type)),
    })
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    error!(InvalidArgument, "not a valid safetensors file: {cause}")
}

pub(super) fn read(mut file: File, is_wanted: &dyn Fn(&str) -> bool) -> Result<Entries> {
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix).map_err(malformed)?;
    let header_bytes = u64::from_le_bytes(prefix);
    let remaining = file.metadata()?.len().saturating_sub(8);
    if header_bytes > remaining.min(HEADER_BYTES_MAX) {
        return Err(malformed("it does not start with the length of a header"));
    }
    let mut header = vec![0; header_bytes as usize];
    file.read_exact(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header).map_err(malformed)?;
    let (expected, found) = (metadata.data_len() as u64, remaining - header_bytes);
    require!(expected == found, "its header describes {expected} bytes of data, but the file has {found}");

    let mut infos: Vec<_> = metadata.tensors().into_iter().collect();
    infos.sort_by_key(|(_, info)| info.data_offsets);
    let read_one = |(name, info): (String, &TensorInfo)| {
        file.seek(SeekFrom::Start(8 + header_bytes + info.data_offsets.0 as u64))?;
        let tensor =
            is_wanted(&name).then(|| read_tensor(&mut file, info)).transpose().map_err(in_tensor(&name))?;
        Ok((name, tensor))
    };
    infos.into_iter().map(read_one).collect()
}

fn read_tensor(file: &mut File, info: &TensorInfo) -> Result<Tensor> {
    let element_type = (ElementType::ALL.into_iter().find(|&candidate| dtype(candidate) == Ok(info.dtype)))
        .ok_or_else(|| error!(InvalidArgument, "the type {} is not supported", info.dtype))?;
    let shape = Shape::new(element_type, &info.shape)?;
    let mut storage = Storage::new(shape.byte_count())?;
    file.read_exact(&mut storage)?;
    Ok(Tensor::from_foreign_storage(shape, storage))
}

pub(super) fn write(writer: &mut impl Write, stacks: &[Stack<'_>]) -> Result<()> {
    // With the widest elements first, every tensor is aligned for readers that map the file.
    let mut stacks: Vec<_> = stacks.iter().collect();
    stacks.sort_by_key(|stack| std::cmp::Reverse(stack.shape.element_type().size()));
    let mut infos = Vec::new();
    let mut offset = 0;
    for Stack { name, shape, .. } in &stacks {
        let data_offsets = (offset, offset + shape.byte_count());
        let info = TensorInfo {
            dtype: dtype(shape.element_type())?,
            shape: shape.dimensions().into(),
            data_offsets,
        };
        infos.push((name.clone(), info));
        offset = data_offsets.1;
    }
    let mut header =
        serde_json::to_vec(&Metadata::new(None, infos).map_err(malformed)?).map_err(malformed)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    writer.write_all(&(header.len() as u64).to_le_bytes())?;
    writer.write_all(&header)?;
    stacks.iter().try_for_each(|stack| stack.write_data(writer))
}
