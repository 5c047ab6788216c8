//! Matches the tensors of a file to a program's parameters.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use crate::client::Argument;
use crate::error::{Quoted, Result, counted, error, listed, require};
use crate::graph::{Parameter, Program};
use crate::tensor::file::{self, in_file};
use crate::tensor::{Shape, Tensor};

pub(super) fn read(path: Option<&Path>, program: &Program) -> Result<Vec<Argument>> {
    let parameters = program.parameters();
    let Some(path) = path else {
        require!(
            parameters.is_empty(),
            "the program takes {} ({}); give a tensor file with --inputs",
            counted(parameters.len(), "argument"),
            listed(parameters.iter().map(|it| format!("{} of {}", Quoted(&it.name), it.shape)))
        );
        return Ok(Vec::new());
    };
    bind(&file::read(path)?.into_iter().collect(), program).map_err(in_file(path))
}

fn bind(tensors: &BTreeMap<String, Tensor>, program: &Program) -> Result<Vec<Argument>> {
    let names: HashSet<&str> = program.parameters().iter().map(|it| it.name.as_str()).collect();
    let mut used = HashSet::new();
    let mut argument = |number: usize, Parameter { name, shape }: &Parameter| {
        // A parameter that is called `arg1` keeps that name to itself, wherever it stands.
        let numbered = Some(format!("arg{number}")).filter(|numbered| !names.contains(numbered.as_str()));
        let by_number = numbered.as_ref().and_then(|numbered| tensors.get_key_value(numbered));
        let (key, tensor) = match (tensors.get_key_value(name), by_number) {
            (Some(found), None) | (None, Some(found)) => found,
            (Some(_), Some((other, _))) => {
                return Err(error!(
                    InvalidArgument,
                    "the file has both {} and {other:?}; keep one",
                    Quoted(name)
                ));
            }
            (None, None) => {
                let or = numbered.map(|numbered| format!(" or {numbered:?}")).unwrap_or_default();
                let held = if tensors.is_empty() {
                    "none".into()
                } else {
                    listed(tensors.keys().map(|it| Quoted(it)))
                };
                return Err(error!(
                    InvalidArgument,
                    "no tensor is named {}{or}; the file has {held}",
                    Quoted(name)
                ));
            }
        };
        used.insert(key);
        distribute(key, tensor, shape, program.device_count())
    };
    let parameters = program.parameters().iter().enumerate();
    let arguments =
        parameters.map(|(number, it)| argument(number, it).map_err(|error| error.at_node(&it.name)));
    let arguments = arguments.collect::<Result<_>>()?;
    if used.len() < tensors.len() {
        let unused = tensors.keys().filter(|name| !used.contains(name));
        tracing::warn!("no parameter takes the input {}", listed(unused.map(|name| Quoted(name))));
    }
    Ok(arguments)
}

fn distribute(name: &str, tensor: &Tensor, shape: &Shape, device_count: usize) -> Result<Argument> {
    let given = tensor.shape();
    if given == shape {
        return Ok(tensor.clone().into());
    }
    let stacked = shape.with_leading(device_count)?;
    require!(
        *given == stacked,
        "tensor {} is {given}, but must be {shape} for all devices, or {stacked} with a slice for each",
        Quoted(name)
    );
    Ok((0..device_count).map(|device| tensor.row(device)).collect::<Vec<_>>().into())
}
