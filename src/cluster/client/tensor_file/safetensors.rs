//! The safetensors format. The library handles the header, and the data goes straight to its storage.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};

use super::{Entries, Stack, in_tensor};
use crate::cluster::model::safetensors::{self, ListedTensor, malformed};
use crate::error::{Result, error};
use crate::tensor::{ElementType, Shape, Storage, Tensor};

/// Fails if the format lacks the type.
pub(super) fn check_type(element_type: ElementType) -> Result<()> {
    match safetensors::dtype(element_type) {
        Some(_) => Ok(()),
        None if element_type == ElementType::C128 => {
            Err(error!(InvalidArgument, "safetensors cannot hold c128; use .npz"))
        }
        None => Err(super::in_no_file(element_type)),
    }
}

pub(super) fn read(mut file: File, is_wanted: &dyn Fn(&str) -> bool) -> Result<Entries> {
    let (mut prefix, file_bytes) = ([0; 8], file.metadata()?.len());
    file.read_exact(&mut prefix).map_err(malformed)?;
    let mut header = vec![0; safetensors::header_length(prefix, file_bytes)? as usize];
    file.read_exact(&mut header)?;
    let read_one = |ListedTensor { name, shape, offset }| {
        let tensor = is_wanted(&name).then(|| read_tensor(&mut file, shape?, offset));
        let tensor = tensor.transpose().map_err(in_tensor(&name))?;
        Ok((name, tensor))
    };
    safetensors::read_header(&header, file_bytes)?.into_iter().map(read_one).collect()
}

fn read_tensor(file: &mut File, shape: Shape, offset: u64) -> Result<Tensor> {
    let mut storage = Storage::new(shape.byte_count())?;
    file.seek(SeekFrom::Start(offset))?;
    file.read_exact(&mut storage)?;
    Ok(Tensor::from_foreign_storage(shape, storage))
}

pub(super) fn write(writer: &mut impl Write, stacks: &[Stack<'_>]) -> Result<()> {
    stacks.iter().try_for_each(|stack| check_type(stack.shape.element_type()))?;
    // With the widest elements first, every tensor is aligned for readers that map the file.
    let mut stacks: Vec<_> = stacks.iter().collect();
    stacks.sort_by_key(|stack| std::cmp::Reverse(stack.shape.element_type().size()));
    writer.write_all(&safetensors::write_header(stacks.iter().map(|it| (it.name.clone(), &it.shape)))?)?;
    stacks.iter().try_for_each(|stack| stack.write_data(writer))
}
