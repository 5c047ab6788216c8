//! Reading and writing files of named tensors, as `.safetensors` or `.npz`.

mod npz;
mod safetensors;

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::error::{Error, Quoted, Result, error};
use crate::system::files::{check_replaceable, in_file, replace};
use crate::tensor::{ElementType, Shape, Tensor};

/// Tensors of one shape, which are written as one with an extra leading dimension.
pub(crate) struct Stack<'a> {
    name: String,
    shape: Shape,
    rows: &'a [Tensor],
}

impl<'a> Stack<'a> {
    pub(crate) fn new(name: String, row_shape: &Shape, rows: &'a [Tensor]) -> Result<Self> {
        assert!(rows.iter().all(|row| row.shape() == row_shape), "the rows of a stack share a shape");
        Ok(Self { name, shape: row_shape.with_leading(rows.len())?, rows })
    }

    /// One tensor, without the extra dimension.
    pub(crate) fn single(name: String, tensor: &'a Tensor) -> Self {
        Self { name, shape: tensor.shape().clone(), rows: std::slice::from_ref(tensor) }
    }

    fn write_data(&self, writer: &mut impl Write) -> Result<()> {
        Ok(self.rows.iter().try_for_each(|row| writer.write_all(row.as_bytes()))?)
    }
}

/// The format of a file, which its extension decides.
#[derive(Clone, Copy)]
enum TensorFileFormat {
    Safetensors,
    Npz,
}

impl TensorFileFormat {
    fn of(path: &Path) -> Result<Self> {
        match path.extension().map(|extension| extension.to_ascii_lowercase()) {
            Some(extension) if extension == "safetensors" => Ok(Self::Safetensors),
            Some(extension) if extension == "npz" => Ok(Self::Npz),
            _ => Err(in_file(path)(error!(
                InvalidArgument,
                "a tensor file's name ends in .safetensors or .npz, or for an input in .npy"
            ))),
        }
    }

    /// Fails if the format has no way to store this shape's element type.
    fn check(self, shape: &Shape) -> Result<()> {
        match self {
            Self::Safetensors => safetensors::check_type(shape.element_type()),
            Self::Npz => npz::descriptor(shape.element_type()).map(drop),
        }
    }
}

/// The error for a type that neither format has a name for.
fn in_no_file(element_type: ElementType) -> Error {
    let wide = element_type.widened();
    error!(
        InvalidArgument,
        "no tensor file can hold {element_type}; convert it to {wide}, which loses nothing"
    )
}

/// Returns a function that puts the tensor's name in front of an error.
fn in_tensor(name: &str) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("tensor {}", Quoted(name)))
}

/// The name of each entry of a file, with its tensor if it was asked for.
type Entries = Vec<(String, Option<Tensor>)>;

/// Reads the tensors whose names are wanted. The other entries may hold anything.
pub(crate) fn read(path: &Path, is_wanted: &dyn Fn(&str) -> bool) -> Result<Entries> {
    let read = match TensorFileFormat::of(path)? {
        TensorFileFormat::Safetensors => safetensors::read,
        TensorFileFormat::Npz => npz::read,
    };
    File::open(path).map_err(Error::from).and_then(|file| read(file, is_wanted)).map_err(in_file(path))
}

/// Reads the file if it is a `.npy`, whose one tensor has no name.
pub(crate) fn read_unnamed(path: &Path) -> Option<Result<Tensor>> {
    let read = || File::open(path).map_err(Error::from).and_then(npz::read_single).map_err(in_file(path));
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy")).then(read)
}

/// Fails if tensors of these shapes could not be written to `path`. A caller checks this before a run whose results
/// would be lost.
#[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "only the command checks ahead"))]
pub(crate) fn check_output(path: &Path, shapes: &[Shape]) -> Result<()> {
    let format = TensorFileFormat::of(path)?;
    shapes.iter().try_for_each(|shape| format.check(shape)).map_err(in_file(path))?;
    check_replaceable(path)
}

/// Writes a file, which appears whole or not at all.
pub(crate) fn write(path: &Path, stacks: &[Stack<'_>]) -> Result<()> {
    let format = TensorFileFormat::of(path)?;
    let mut names = HashSet::new();
    if let Some(Stack { name, .. }) = stacks.iter().find(|stack| !names.insert(&stack.name)) {
        return Err(in_file(path)(error!(InvalidArgument, "two tensors are named {}", Quoted(name))));
    }
    replace(path, |writer| match format {
        TensorFileFormat::Safetensors => safetensors::write(writer, stacks),
        TensorFileFormat::Npz => npz::write(writer, stacks),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write_sample(path: &Path, element_type: ElementType) -> Result<Tensor> {
        let shape = Shape::new(element_type, &[2, 3])?;
        let bytes: Vec<u8> = (0..shape.byte_count() as u8).collect();
        let whole = Tensor::from_bytes(shape, &bytes)?;
        let rows = [whole.row(0), whole.row(1)];
        write(path, &[Stack::new("out0".into(), rows[0].shape(), &rows)?])?;
        Ok(whole)
    }

    #[test]
    fn every_type_survives_a_format_or_is_refused_by_it() {
        let folder = tempfile::tempdir().unwrap();
        let mut refused = Vec::new();
        for element_type in ElementType::ALL {
            for extension in ["npz", "safetensors"] {
                let path = folder.path().join(format!("{element_type}.{extension}"));
                match write_sample(&path, element_type) {
                    Ok(tensor) => {
                        assert_eq!(read(&path, &|_| true).unwrap(), [("out0".to_owned(), Some(tensor))])
                    }
                    Err(_) if !path.exists() => refused.push(format!("{element_type}.{extension}")),
                    Err(error) => panic!("{error}"),
                }
            }
        }
        let only_safetensors = "f8e5m2 f8e4m3fn f8e5m2fnuz f8e4m3fnuz f8e8m0fnu".split(' ');
        let neither = "f8e4m3 f8e3m4 f8e4m3b11fnuz f8e5m3fnu f4e2m1fn s4 u4 s2 u2".split(' ');
        let in_no_npz = only_safetensors.chain(neither.clone()).map(|name| format!("{name}.npz"));
        let in_no_safetensors = neither.chain(["c128"]).map(|name| format!("{name}.safetensors"));
        assert_eq!(HashSet::<String>::from_iter(refused), in_no_npz.chain(in_no_safetensors).collect());
    }

    #[test]
    fn an_entry_of_another_type_fails_only_if_it_is_wanted_and_is_named_by_its_type() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.npz");
        let mut archive = zip::ZipWriter::new(File::create(&path).unwrap());
        let entries = [("when", "<M8[ns]"), ("e5m2", "<f1"), ("e4m3", "|V1"), ("x", "<u8")];
        for (name, numpy_type) in entries {
            let header = format!("{{'descr': '{numpy_type}', 'fortran_order': False, 'shape': (), }}\n");
            archive.start_file(format!("{name}.npy"), zip::write::SimpleFileOptions::default()).unwrap();
            let parts =
                [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes(), &7u64.to_le_bytes()];
            archive.write_all(&parts.concat()).unwrap();
        }
        archive.finish().unwrap();
        let (_, x) = read(&path, &|name| name == "x").unwrap().remove(3);
        assert_eq!(x.unwrap().as_slice::<u64>().unwrap(), [7]);
        for (name, numpy_type) in &entries[..3] {
            let error = read(&path, &|other| other == *name).unwrap_err().to_string();
            assert!(
                error.contains(&format!("tensor {name:?}: NumPy's type {numpy_type} is not supported")),
                "{error}"
            );
        }
    }

    #[test]
    fn damaged_files_never_panic_and_cut_ones_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["a.npz", "a.safetensors"] {
            let path = folder.path().join(name);
            write_sample(&path, ElementType::F32).unwrap();
            let whole = std::fs::read(&path).unwrap();
            for position in 0..whole.len() {
                std::fs::write(&path, &whole[..position]).unwrap();
                assert!(read(&path, &|_| true).unwrap_err().to_string().contains(name));
                let mut damaged = whole.clone();
                damaged[position] ^= 0xff;
                std::fs::write(&path, damaged).unwrap();
                let _ = read(&path, &|_| true);
            }
        }
    }
}
