//! The header of a safetensors file, for tensor files and for the store.

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::error::{Error, Result, error, require};
use crate::tensor::{ElementType, Shape};

/// `None` for a type that the format lacks.
pub(crate) fn dtype(element_type: ElementType) -> Option<Dtype> {
    Some(match element_type {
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
        _ => return None,
    })
}

pub(crate) fn malformed(cause: impl std::fmt::Display) -> Error {
    error!(InvalidArgument, "not a valid safetensors file: {cause}")
}

/// The length of the header, from a file's first bytes.
pub(crate) fn header_length(prefix: [u8; 8], file_bytes: u64) -> Result<u64> {
    const HEADER_BYTES_MAX: u64 = 100_000_000;
    let length = u64::from_le_bytes(prefix);
    if length > file_bytes.saturating_sub(8).min(HEADER_BYTES_MAX) {
        return Err(malformed("it does not start with the length of a header"));
    }
    Ok(length)
}

/// A tensor that a header lists.
pub(crate) struct ListedTensor {
    pub(crate) name: String,
    /// An error if it is of a kind that crossrep does not have.
    pub(crate) shape: Result<Shape>,
    /// Where its bytes start in the file.
    pub(crate) offset: u64,
}

/// The tensors of a file, in the order of their bytes.
pub(crate) fn read_header(header: &[u8], file_bytes: u64) -> Result<Vec<ListedTensor>> {
    let metadata: Metadata = serde_json::from_slice(header).map_err(malformed)?;
    let start = 8 + header.len() as u64;
    let (expected, found) = (metadata.data_len() as u64, file_bytes.saturating_sub(start));
    require!(expected == found, "its header describes {expected} bytes of data, but the file has {found}");
    let mut infos = Vec::from_iter(metadata.tensors());
    infos.sort_by(|(a, of_a), (b, of_b)| (of_a.data_offsets, a).cmp(&(of_b.data_offsets, b)));
    let listed = |(name, info): (String, &TensorInfo)| {
        let element_type = ElementType::ALL.into_iter().find(|&it| dtype(it) == Some(info.dtype));
        let unknown = || error!(InvalidArgument, "the type {} is not supported", info.dtype);
        let shape = element_type.ok_or_else(unknown).and_then(|it| Shape::new(it, &info.shape));
        ListedTensor { name, shape, offset: start + info.data_offsets.0 as u64 }
    };
    Ok(infos.into_iter().map(listed).collect())
}

/// All that comes before the bytes of these tensors. One of a type that the format lacks is listed as its bytes.
pub(crate) fn write_header<'a>(tensors: impl Iterator<Item = (String, &'a Shape)>) -> Result<Vec<u8>> {
    let mut offset = 0;
    let infos = tensors.map(|(name, shape)| {
        let data_offsets = (offset, offset + shape.byte_count());
        offset = data_offsets.1;
        let (dtype, shape) = match dtype(shape.element_type()) {
            Some(dtype) => (dtype, shape.dimensions().into()),
            None => (Dtype::U8, [shape.dimensions(), &[shape.element_type().size()]].concat()),
        };
        (name, TensorInfo { dtype, shape, data_offsets })
    });
    let metadata = Metadata::new(None, infos.collect()).map_err(malformed)?;
    let mut header = serde_json::to_vec(&metadata).map_err(malformed)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok([&(header.len() as u64).to_le_bytes()[..], &header].concat())
}
