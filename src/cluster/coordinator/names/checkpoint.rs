//! Finds the tensors of a safetensors checkpoint that lies in an owner's part of the store.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::manifest::check_tensor_count;
use crate::cluster::budget::{Budget, Purpose};
use crate::cluster::model::safetensors::{self, ListedTensor, malformed};
use crate::cluster::store::{Store, StoredFile};
use crate::error::{Error, Quoted, Result, error, require};
use crate::security::Owner;
use crate::tensor::Shape;
use crate::wire::proto::pool::v1::fill::Stored;

const FILE_ENDING: &str = ".safetensors";
const INDEX_ENDING: &str = ".safetensors.index.json";
/// About how many times its own size JSON takes once it is read.
const JSON_COPIES: u64 = 16;

/// The file that lists the others of a sharded checkpoint.
#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: BTreeMap<String, String>,
}

/// `path` names a safetensors file, an index, or a folder with either one index or only the checkpoint's files.
pub(super) async fn tensors_of(
    store: &Store,
    budget: &Budget,
    owner: Owner,
    path: &str,
) -> Result<Vec<(String, Shape, Stored)>> {
    let is_plain = |part: &str| !["", ".", ".."].contains(&part);
    let inside = path.trim_end_matches('/');
    require!(
        inside.split('/').all(is_plain),
        "it must be a plain path within the store's folder {}",
        Quoted(owner.name())
    );
    let whole = format!("{owner}/{inside}");
    let is_file = whole.ends_with(FILE_ENDING) || whole.ends_with(INDEX_ENDING);
    let folder = if is_file { whole.rsplit_once('/').map_or("", |(folder, _)| folder) } else { &whole };
    let (listed, _) = store.list(folder).await?;
    let named = |ending: &str| {
        Vec::from_iter(listed.iter().filter(|it| it.path.ends_with(ending) && (!is_file || it.path == whole)))
    };
    let mut indexed = BTreeSet::new();
    let files = match &named(INDEX_ENDING)[..] {
        [] => named(FILE_ENDING),
        [index] => {
            let _memory = budget.reserve(owner, Purpose::Call, index.bytes.saturating_mul(JSON_COPIES))?;
            let Index { weight_map } = serde_json::from_slice(&store.get(&index.path, 0..index.bytes).await?)
                .map_err(|cause| error!(InvalidArgument, "{} is no index: {cause}", Quoted(&index.path)))?;
            indexed.extend(weight_map.keys().cloned());
            let find = |file: String| {
                let missing =
                    || error!(NotFound, "its index lists {}, which is not beside it", Quoted(&file));
                listed.iter().find(|it| it.path == format!("{folder}/{file}")).ok_or_else(missing)
            };
            BTreeSet::from_iter(weight_map.into_values()).into_iter().map(find).collect::<Result<_>>()?
        }
        _ => return Err(error!(InvalidArgument, "the folder has several indexes; name one")),
    };
    if files.is_empty() {
        return Err(error!(NotFound, "the store has no safetensors file at {}", Quoted(&whole)));
    }
    let mut tensors = Vec::new();
    for file in files {
        let in_file = |error: Error| error.context(Quoted(&file.path));
        for ListedTensor { name, shape, offset } in
            header_of(store, budget, owner, file).await.map_err(in_file)?
        {
            let shape =
                shape.map_err(|error| in_file(error.context(format_args!("tensor {}", Quoted(&name)))))?;
            indexed.remove(&name);
            tensors.push((name, shape, Stored { path: file.path.clone(), offset }));
        }
        check_tensor_count(tensors.len())?;
    }
    match indexed.first() {
        Some(name) => {
            Err(error!(NotFound, "its index lists the tensor {}, which none of its files has", Quoted(name)))
        }
        None => Ok(tensors),
    }
}

async fn header_of(
    store: &Store,
    budget: &Budget,
    owner: Owner,
    file: &StoredFile,
) -> Result<Vec<ListedTensor>> {
    let prefix = store.get(&file.path, 0..file.bytes.min(8)).await?;
    let length =
        safetensors::header_length(prefix.try_into().map_err(|_| malformed("it is too short"))?, file.bytes)?;
    let _memory = budget.reserve(owner, Purpose::Call, length * JSON_COPIES)?;
    safetensors::read_header(&store.get(&file.path, 8..8 + length).await?, file.bytes)
}
