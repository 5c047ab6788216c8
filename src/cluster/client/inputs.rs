//! Matches the tensors of some files to a program's parameters.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use super::tensor_file;
use super::value::Value;
use crate::error::{Error, Quoted, Result, error, listed, require};
use crate::program::compile::Parameter;
use crate::program::graph::ShardedShape;
use crate::system::files::in_file;
use crate::tensor::{ElementType, Exact, Shape, Tensor};

/// A tensor file, and the parameter that it is for, if the user has said so.
#[derive(Clone)]
pub(crate) struct InputFile {
    pub(crate) parameter: Option<String>,
    pub(crate) path: PathBuf,
}

/// What to do with a tensor whose element type is not its parameter's.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "only the command casts"))]
pub(crate) enum OtherTypes {
    Refuse,
    /// Refuses it, and names the command's flag.
    SuggestCast,
    Cast,
}

/// What the files have for a program's parameters.
pub(crate) struct Found {
    /// For each parameter its value, or the error for a caller that needs one.
    pub(crate) values: Vec<Result<Value>>,
    /// The names of the tensors that are left over, in words.
    pub(crate) unused: String,
}

/// A tensor, and where it was found.
struct Input<'a> {
    path: &'a Path,
    name: String,
    tensor: Tensor,
}

/// Returns a function that finds the parameter for a tensor's name.
pub(crate) fn numbering(parameters: &[Parameter]) -> impl Fn(&str) -> Option<usize> {
    let numbers =
        BTreeMap::from_iter(parameters.iter().enumerate().map(|(number, it)| (it.name.as_str(), number)));
    // JAX calls the parameter for an argument `w` such as `w.1`.
    let mut short_names = BTreeMap::new();
    for (name, &number) in &numbers {
        if let Some((short, _)) = name.rsplit_once('.').filter(|(_, end)| end.parse::<u64>().is_ok()) {
            short_names.entry(short).and_modify(|twice| *twice = None).or_insert(Some(number));
        }
    }
    // A parameter that is called `arg1` keeps that name to itself, wherever it stands.
    move |name: &str| {
        let numbered = || ["arg", "arr_"].iter().find_map(|start| name.strip_prefix(start)?.parse().ok());
        numbers
            .get(name)
            .copied()
            .or_else(numbered)
            .or_else(|| *short_names.get(name)?)
            .filter(|&number| number < parameters.len())
    }
}

/// Gives each parameter the tensor that has its name, or `argN` or `arr_N` by its number. A `.npy` file goes by its own
/// name. If no parameter has that, it goes to the first that is left.
pub(crate) fn read(
    files: &[InputFile],
    parameters: &[Parameter],
    device_count: usize,
    other_types: OtherTypes,
) -> Result<Found> {
    let number_of = numbering(parameters);
    let mut inputs = BTreeMap::<usize, Input<'_>>::new();
    let (mut held, mut unused, mut unnamed) = (Vec::new(), Vec::new(), VecDeque::new());
    for InputFile { parameter, path } in files {
        let entries = match (tensor_file::read_unnamed(path), parameter) {
            (_, Some(name)) if number_of(name).is_none() => {
                let known = listed(parameters.iter().map(|it| Quoted(&it.name)));
                return Err(error!(
                    InvalidArgument,
                    "the program has no parameter {}; it has {known}",
                    Quoted(name)
                ));
            }
            (Some(tensor), Some(name)) => vec![(name.clone(), Some(tensor?))],
            (Some(tensor), None) => {
                let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
                if number_of(&name).is_none() {
                    unnamed.push_back(Input { path, name, tensor: tensor? });
                    continue;
                }
                vec![(name, Some(tensor?))]
            }
            (None, Some(name)) => vec![(name.clone(), Some(only_tensor(path, name)?))],
            (None, None) => tensor_file::read(path, &|name| number_of(name).is_some())?,
        };
        for (name, tensor) in entries {
            held.push(name.clone());
            let Some((number, tensor)) = number_of(&name).zip(tensor) else {
                unused.push(name);
                continue;
            };
            if let Some(other) = inputs.insert(number, Input { path, name: name.clone(), tensor }) {
                let (first, second) = (Quoted(&other.name), Quoted(&name));
                let twice = if other.path == path {
                    error!(InvalidArgument, "the file has both {first} and {second}; keep one")
                } else {
                    error!(
                        InvalidArgument,
                        "it has {second}, and {} has {first}; keep one",
                        other.path.display()
                    )
                };
                return Err(in_file(path)(twice.at_node(&parameters[number].name)));
            }
        }
    }
    held.sort();
    let held = if held.is_empty() { "none".into() } else { listed(held.iter().map(|name| Quoted(name))) };
    let mut values = Vec::new();
    for (number, Parameter { name, sharded }) in parameters.iter().enumerate() {
        let Some(input) = inputs.remove(&number).or_else(|| unnamed.pop_front()) else {
            let numbered = Some(format!("arg{number}"))
                .filter(|numbered| parameters.iter().all(|it| it.name != *numbered));
            let or = numbered.map(|numbered| format!(" or {numbered:?}")).unwrap_or_default();
            let missing = |holder: &str| {
                error!(InvalidArgument, "no tensor is named {}{or}; {holder} {held}", Quoted(name))
                    .at_node(name)
            };
            values.push(Err(match files {
                [only] => in_file(&only.path)(missing("the file has")),
                _ => missing("the files have"),
            }));
            continue;
        };
        let blame = |error: Error| in_file(input.path)(error.at_node(name));
        values.push(Ok(distribute(&input, sharded, device_count, other_types).map_err(blame)?));
    }
    unused.extend(unnamed.into_iter().map(|input| input.name));
    unused.sort();
    Ok(Found { values, unused: listed(unused.iter().map(|name| Quoted(name))) })
}

/// The tensor that a file of several has under this name, or else its only one.
fn only_tensor(path: &Path, name: &str) -> Result<Tensor> {
    let mut entries = tensor_file::read(path, &|other| other == name)?;
    if entries.len() == 1 && entries[0].1.is_none() {
        entries = tensor_file::read(path, &|_| true)?;
    }
    let held = listed(entries.iter().map(|(name, _)| Quoted(name)));
    let missing =
        || in_file(path)(error!(InvalidArgument, "no tensor is named {}; the file has {held}", Quoted(name)));
    entries.into_iter().find_map(|(_, tensor)| tensor).ok_or_else(missing)
}

/// Takes a tensor as the value of all devices, or as one value for each if it has a leading axis of devices.
fn distribute(
    input: &Input<'_>,
    sharded: &ShardedShape,
    device_count: usize,
    other_types: OtherTypes,
) -> Result<Value> {
    let (name, given, shape) = (Quoted(&input.name), input.tensor.shape(), &sharded.whole);
    let is_other_type = given.element_type() != shape.element_type();
    let is_stacked = sharded.tiling.is_none()
        && given.dimensions().split_first() == Some((&device_count, shape.dimensions()));
    let has_dimensions = is_stacked || given.dimensions() == shape.dimensions();
    if !has_dimensions || is_other_type && other_types != OtherTypes::Cast {
        let advice = if is_other_type && other_types == OtherTypes::SuggestCast {
            "; --cast converts its type"
        } else {
            ""
        };
        require!(
            sharded.tiling.is_none(),
            "tensor {name} is {given}, but must be the whole array, {shape}{advice}"
        );
        let stacked = shape.with_leading(device_count)?;
        return Err(error!(
            InvalidArgument,
            "tensor {name} is {given}, but must be {shape} for all devices, or {stacked} with a slice for each{advice}"
        ));
    }
    let tensor = match is_other_type {
        true => cast(&input.tensor, shape.element_type())
            .map_err(|error| error.context(format_args!("tensor {name}")))?,
        false => input.tensor.clone(),
    };
    Ok(if is_stacked {
        Vec::from_iter((0..device_count).map(|device| tensor.row(device))).into()
    } else {
        tensor.into()
    })
}

/// Converts a tensor. Floats are rounded, but any greater change is an error.
fn cast(tensor: &Tensor, to: ElementType) -> Result<Tensor> {
    let from = tensor.shape().element_type();
    require!(
        to.is_complex() || !from.is_complex(),
        "a cast from {from} to {to} would lose the imaginary parts"
    );
    let parts = |value: Exact| match value {
        Exact::Signed(value) => (value as f64, 0.0),
        Exact::Unsigned(value) => (value as f64, 0.0),
        Exact::Real(value) => (value, 0.0),
        Exact::Complex(real, imaginary) => (real, imaginary),
    };
    let is_finite = |value: Exact| parts(value).0.is_finite() && parts(value).1.is_finite();
    let is_rounded = to.is_complex() || to.widened().is_float();
    Tensor::overwrite(Shape::new(to, tensor.shape().dimensions())?, |output| {
        for (value, bytes) in tensor.exact_values().zip(output.chunks_exact_mut(to.size())) {
            value.write(to, bytes);
            let kept = Exact::read(to, bytes);
            let fits =
                if is_rounded { is_finite(kept) == is_finite(value) } else { parts(kept) == parts(value) };
            require!(
                fits,
                "it has the value {}, which {to} cannot hold",
                format!("{:?}", parts(value).0).trim_end_matches(".0")
            );
        }
        Ok(())
    })
}
