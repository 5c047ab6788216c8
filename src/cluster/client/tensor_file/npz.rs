//! NumPy's `.npz` format: a zip archive of `.npy` arrays.

use std::fs::File;
use std::io::{BufReader, Read, Seek, Write};

use npyz::{DType, Endianness, NpyHeader, Order, WriteOptions, WriterBuilder};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Entries, Stack, in_no_file, in_tensor, safetensors};
use crate::error::{Error, Result, error, require};
use crate::tensor::{ElementType, Shape, Storage, Tensor};

/// NumPy's name for a type, without the byte order.
pub(super) fn descriptor(element_type: ElementType) -> Result<&'static str> {
    Ok(match element_type {
        ElementType::Pred => "b1",
        ElementType::S8 => "i1",
        ElementType::S16 => "i2",
        ElementType::S32 => "i4",
        ElementType::S64 => "i8",
        ElementType::U8 => "u1",
        ElementType::U16 => "u2",
        ElementType::U32 => "u4",
        ElementType::U64 => "u8",
        ElementType::F16 => "f2",
        // What NumPy writes for the bfloat16 of ml_dtypes and JAX.
        ElementType::Bf16 => "V2",
        ElementType::F32 => "f4",
        ElementType::F64 => "f8",
        ElementType::C64 => "c8",
        ElementType::C128 => "c16",
        _ if safetensors::check_type(element_type).is_ok() => {
            return Err(error!(InvalidArgument, ".npz cannot hold {element_type}; use .safetensors"));
        }
        _ => return Err(in_no_file(element_type)),
    })
}

/// The type that NumPy has this name for. Its first character is the byte order.
fn element_type(name: &str) -> Result<ElementType> {
    let rest = name.get(1..).unwrap_or_default();
    let found = ElementType::ALL.into_iter().find(|&candidate| descriptor(candidate).ok() == Some(rest));
    let advice = if matches!(rest, "V1" | "f1") { "; keep 8-bit floats in .safetensors" } else { "" };
    found.ok_or_else(|| {
        error!(InvalidArgument, "NumPy's type {} is not supported{advice}", name.escape_debug())
    })
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    error!(InvalidArgument, "not a valid NumPy file: {}", cause.to_string().escape_debug())
}

pub(super) fn read(file: File, is_wanted: &dyn Fn(&str) -> bool) -> Result<Entries> {
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(malformed)?;
    let count = archive.len();
    let read_one = |index| {
        let mut entry = archive.by_index(index).map_err(malformed)?;
        let name = entry.name().map_err(malformed)?;
        let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
        let entry_bytes = entry.size();
        let tensor = is_wanted(&name)
            .then(|| read_array(&mut entry, entry_bytes))
            .transpose()
            .map_err(in_tensor(&name))?;
        Ok((name, tensor))
    };
    (0..count).map(read_one).collect()
}

/// Reads a `.npy` file, which is one array without a name.
pub(super) fn read_single(file: File) -> Result<Tensor> {
    let bytes = file.metadata()?.len();
    read_array(&mut BufReader::new(file), bytes)
}

/// Reads the header of a `.npy` array. `npyz` sizes its buffer and its recursion by what a header says, so it is given
/// only short ones without nesting.
fn read_header(reader: &mut impl Read) -> Result<NpyHeader> {
    const HEADER_BYTES_MAX: usize = 4096;
    let mut bytes = vec![0; 12];
    reader.read_exact(&mut bytes).map_err(malformed)?;
    // After six bytes of magic and two of version comes the text's length: 16 bits in version 1, and 32 after that.
    let (text_start, text_bytes) = match bytes[..] {
        [0x93, .., 1, _, a, b, _, _] => (10, usize::from(u16::from_le_bytes([a, b]))),
        [0x93, .., a, b, c, d] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => return Err(malformed("this is not a NumPy array")),
    };
    require!((2..=HEADER_BYTES_MAX).contains(&text_bytes), "its header does not describe a plain array");
    bytes.resize(text_start + text_bytes, 0);
    reader.read_exact(&mut bytes[12..]).map_err(malformed)?;
    // NumPy writes the type first. Some, such as dates and 8-bit floats, would look like damage to `npyz`.
    if let Some(rest) = bytes[text_start..].strip_prefix(b"{'descr': '") {
        element_type(&String::from_utf8_lossy(rest.split(|&byte| byte == b'\'').next().unwrap_or_default()))?;
    }
    let brackets = bytes[text_start..].iter().filter(|byte| b"{[(".contains(byte)).count();
    require!(brackets <= 2, "arrays of records are not supported");
    NpyHeader::from_reader(&bytes[..]).map_err(malformed)
}

fn read_array(reader: &mut impl Read, entry_bytes: u64) -> Result<Tensor> {
    let header = read_header(reader)?;
    let DType::Plain(numpy_type) = header.dtype() else {
        return Err(error!(InvalidArgument, "arrays of records are not supported"));
    };
    let element_type = element_type(&numpy_type.to_string())?;
    let dimensions: Vec<usize> = header.shape().iter().map(|&size| size as usize).collect();
    let shape = Shape::new(element_type, &dimensions)?;
    require!(shape.byte_count() as u64 <= entry_bytes, "the file is too short for {shape}");

    let mut storage = Storage::new(shape.byte_count())?;
    reader.read_exact(&mut storage).map_err(malformed)?;
    // Reading to the end is what verifies the checksum.
    require!(reader.read(&mut [0]).map_err(malformed)? == 0, "there is more data than {shape} holds");
    if numpy_type.endianness() == Endianness::Big {
        let part_bytes = element_type.size() / if element_type.is_complex() { 2 } else { 1 };
        storage.chunks_exact_mut(part_bytes).for_each(<[u8]>::reverse);
    }
    if header.order() == Order::Fortran {
        storage = to_row_major(&shape, header.strides(), &storage)?;
    }
    Ok(Tensor::from_foreign_storage(shape, storage))
}

/// Reorders the elements of an array that was stored with these strides.
fn to_row_major(shape: &Shape, strides: &[u64], source: &[u8]) -> Result<Storage> {
    let element_bytes = shape.element_type().size();
    let mut target = Storage::new(source.len())?;
    for (mut index, element) in target.chunks_exact_mut(element_bytes).enumerate() {
        let mut position = 0;
        for (&size, &stride) in shape.dimensions().iter().zip(strides).rev() {
            position += index % size * stride as usize;
            index /= size;
        }
        element.copy_from_slice(&source[position * element_bytes..][..element_bytes]);
    }
    Ok(target)
}

pub(super) fn write(writer: &mut (impl Write + Seek), stacks: &[Stack<'_>]) -> Result<()> {
    let mut archive = ZipWriter::new(writer);
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for stack in stacks {
        let numpy_type =
            format!("<{}", descriptor(stack.shape.element_type())?).parse().map_err(malformed)?;
        let dimensions: Vec<u64> = stack.shape.dimensions().iter().map(|&size| size as u64).collect();
        archive.start_file(format!("{}.npy", stack.name), options).map_err(std::io::Error::from)?;
        let header = WriteOptions::new_header_only().dtype(DType::Plain(numpy_type)).shape(&dimensions);
        stack.write_data(header.writer(&mut archive).write_header_only()?)?;
    }
    archive.finish().map_err(std::io::Error::from)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn array(header: &str, data: &[u8]) -> Result<Tensor> {
        let bytes = [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
            .concat();
        read_array(&mut &bytes[..], bytes.len() as u64)
    }

    #[test]
    fn fortran_order_and_big_endian_give_the_same_values() {
        let data = [0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6];
        let tensor = array("{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }\n", &data).unwrap();
        assert_eq!(tensor.to_string(), "s16[2,3] [[1, 2, 3], [4, 5, 6]]");
    }

    #[test]
    fn pickles_records_and_false_sizes_are_refused() {
        let refusal = |descr: &str, shape: &str| {
            let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n");
            array(&header, &[0; 8]).unwrap_err().to_string()
        };
        assert!(refusal("'|O'", "(1,)").contains("not supported"));
        assert!(refusal("[('a', '<f4')]", "(1,)").contains("records"));
        assert!(refusal("'<f4'", "(1000000000000,)").contains("too short"));
        assert!(refusal("'<f4'", "(1,)").contains("more data"));
    }
}
