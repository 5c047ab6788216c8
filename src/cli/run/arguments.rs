//! Finds a program's arguments in tensor files and in published versions.

use std::ffi::OsString;
use std::path::Path;

use crate::cli::names::VersionName;
use crate::cluster::client::inputs::{self, InputFile, OtherTypes};
use crate::cluster::client::{Argument, Client};
use crate::error::{Quoted, Result, counted, error, listed, require};
use crate::program::compile::{Parameter, ProgramSignature};

/// One value of `--inputs`.
#[derive(Clone)]
pub(super) enum Input {
    File(InputFile),
    /// With the parameter that it is for, if the user has said so.
    Version(Option<String>, VersionName),
}

/// Reads `FILE` or `@NAME`, with or without `PARAMETER=` before it. A file that exists may have those signs in its own name.
pub(super) fn input(text: OsString) -> Result<Input> {
    let Some(plain) = text.to_str().filter(|_| !Path::new(&text).exists()) else {
        return Ok(Input::File(InputFile { parameter: None, path: text.into() }));
    };
    let (parameter, place) = match plain.split_once('=').filter(|_| !plain.starts_with('@')) {
        Some((parameter, place)) => (Some(parameter.to_owned()), place),
        None => (None, plain),
    };
    Ok(match place.starts_with('@') && !Path::new(place).exists() {
        true => Input::Version(parameter, place.parse()?),
        false => Input::File(InputFile { parameter, path: place.into() }),
    })
}

/// For each parameter, its argument from the files, or the error if no version has one either.
pub(super) fn from_files(
    inputs: &[Input],
    signature: &ProgramSignature,
    may_cast: bool,
) -> Result<Vec<Result<Argument>>> {
    let parameters = &signature.parameters;
    require!(
        parameters.is_empty() || !inputs.is_empty(),
        "the program takes {} ({}); give a tensor file with --inputs",
        counted(parameters.len(), "argument"),
        listed(parameters.iter().map(|it| format!("{} of {}", Quoted(&it.name), it.sharded.whole)))
    );
    let files = Vec::from_iter(
        inputs.iter().filter_map(|it| if let Input::File(file) = it { Some(file.clone()) } else { None }),
    );
    let other_types = if may_cast { OtherTypes::Cast } else { OtherTypes::SuggestCast };
    let found = inputs::read(&files, parameters, signature.device_count(), other_types)?;
    let arguments = Vec::from_iter(found.values.into_iter().map(|value| value.map(Argument::from)));
    if files.len() == inputs.len()
        && let Some(Err(missing)) = arguments.iter().find(|it| it.is_err())
    {
        return Err(missing.clone());
    }
    if !found.unused.is_empty() {
        tracing::warn!("no parameter takes the input {}", found.unused);
    }
    Ok(arguments)
}

/// Adds the tensors of the versions among the inputs, each for the parameter that it is named after.
pub(super) fn with_versions(
    client: &Client,
    inputs: &[Input],
    parameters: &[Parameter],
    mut arguments: Vec<Result<Argument>>,
) -> Result<Vec<Argument>> {
    let (number_of, mut held) = (inputs::numbering(parameters), Vec::new());
    for input in inputs {
        let Input::Version(parameter, name) = input else { continue };
        let version = client.version(&name.name, name.number)?;
        let known = listed(version.tensors.iter().map(|tensor| Quoted(tensor.name())));
        held.push(format!("{} has {known}", Quoted(&name.name)));
        let taken = match (parameter, &version.tensors[..]) {
            (None, tensors) => {
                Vec::from_iter(tensors.iter().filter_map(|it| Some((number_of(it.name())?, it))))
            }
            (Some(parameter), tensors) => {
                let number = number_of(parameter);
                let number = number.ok_or_else(|| {
                    error!(InvalidArgument, "the program has no parameter {}", Quoted(parameter))
                })?;
                Vec::from_iter(
                    tensors
                        .iter()
                        .find(|it| tensors.len() == 1 || it.name() == parameter)
                        .map(|it| (number, it)),
                )
            }
        };
        for (number, tensor) in taken {
            let is_first = std::mem::replace(&mut arguments[number], Ok(tensor.into())).is_err();
            require!(
                is_first,
                "two inputs have a tensor for the parameter {}",
                Quoted(&parameters[number].name)
            );
        }
    }
    let missing = |parameter: &Parameter| {
        error!(InvalidArgument, "no tensor is named {}; {}", Quoted(&parameter.name), held.join(", and "))
            .at_node(&parameter.name)
    };
    arguments
        .into_iter()
        .zip(parameters)
        .map(|(argument, parameter)| argument.map_err(|_| missing(parameter)))
        .collect()
}
