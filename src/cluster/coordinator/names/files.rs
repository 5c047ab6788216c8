//! A version's files in the store, and the moving of shards to and from them.
//!
//! Workers read and write a bucket themselves. A folder's bytes pass through the coordinator, a few parts at a time.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::Name;
use super::manifest::{Layout, TensorEntry};
use super::residence::{Fill, Pool, worth_repeating};
use crate::cluster::budget::Purpose;
use crate::cluster::coordinator::attachments::WorkerHandle;
use crate::cluster::model::id::{BufferId, VersionId};
use crate::cluster::model::safetensors;
use crate::cluster::model::shard::{next_piece, piece_ranges};
use crate::cluster::services::shard_service_client::ShardServiceClient;
use crate::cluster::services::transfer_service_client::TransferServiceClient;
use crate::cluster::store::{Store, TRANSFER_BYTES};
use crate::error::{Error, Result};
use crate::security::Owner;
use crate::wire::GrpcChannel;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::fill::{Source, Stored};
use crate::wire::proto::v1;

/// A file takes no further shard past this size. With several, one is flushed to its disk while the next is written.
const FILE_BYTES: u64 = 128 << 20;
const SHARDS_PER_FILE_MAX: usize = 4096;
const FOLDER_TRANSFERS_AT_ONCE: usize = 3;
const BUCKET_TRANSFERS_AT_ONCE: usize = 16;

/// Where an owner's names are.
pub(super) fn names_folder(owner: &str) -> String {
    format!("{owner}/names")
}

/// Every byte of the name but letters, digits, `-` and `_` is escaped, so that no name is a path.
pub(super) fn folder_of(name: &Name) -> String {
    let escape = |byte: u8| match byte {
        b'-' | b'_' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).to_string(),
        _ => format!("={byte:02X}"),
    };
    format!("{}/{}", names_folder(name.owner.name()), String::from_iter(name.text.bytes().map(escape)))
}

/// The name whose folder this is, if it is one's.
pub(super) fn name_of(owner: Owner, folder: &str) -> Option<Name> {
    let mut parts = folder.rsplit('/').next()?.split('=');
    let mut bytes = Vec::from(parts.next()?);
    for part in parts {
        bytes.push(u8::from_str_radix(part.get(..2)?, 16).ok()?);
        bytes.extend(part[2..].bytes());
    }
    Name::of_any_kind(owner, str::from_utf8(&bytes).ok()?).ok().filter(|name| folder_of(name) == folder)
}

pub(super) fn path_in(name: &Name, file: &str) -> String {
    format!("{}/{file}", folder_of(name))
}

/// With the id in it, removing an old manifest can never remove a later one with the same number.
pub(super) fn manifest_path(name: &Name, number: u64, id: VersionId) -> String {
    path_in(name, &format!("{number:08}-{id}.json"))
}

/// An empty file, which keeps the number of a latest version that was deleted from being used again.
pub(super) fn tombstone_path(name: &Name, number: u64) -> String {
    path_in(name, &format!("{number:08}-deleted"))
}

/// The number in the path of a manifest or a tombstone.
pub(super) fn number_in(path: &str) -> Option<u64> {
    let (number, rest) = path.rsplit('/').next()?.split_once('-')?;
    number.parse().ok().filter(|_| rest == "deleted" || rest.ends_with(".json"))
}

/// Whether a path has the form of those that hold tensors.
pub(super) fn is_data(path: &str) -> bool {
    let parts = path.rsplit('/').next().and_then(|file| file.strip_suffix(".safetensors")?.split_once('-'));
    parts.is_some_and(|(id, _)| id.parse::<VersionId>().is_ok())
}

/// A file to write, from the shards of one worker.
pub(super) struct PlannedFile {
    pub path: String,
    worker: (WorkerHandle, GrpcChannel),
    header: Bytes,
    shards: Vec<(BufferId, usize)>,
    bytes: u64,
}

/// Shares a version's distinct shards out over files, and notes in `tensors` where each will be.
pub(super) fn plan(
    pool: &Pool,
    (name, id): (&Name, VersionId),
    buffers: &[BufferId],
    layouts: &[Layout],
    tensors: &mut [TensorEntry],
) -> Result<Vec<PlannedFile>> {
    // Each worker's batches of shards, as their tensors' places and their own numbers.
    let mut by_worker = BTreeMap::<String, (_, Vec<(u64, Vec<(usize, usize)>)>)>::new();
    for (place, layout) in layouts.iter().enumerate() {
        for shard in layout.distinct_shards() {
            let holder = pool.holder(buffers[place], shard).map_err(worth_repeating)?;
            let (_, batches) = by_worker.entry(holder.0.name.clone()).or_insert((holder, Vec::new()));
            match batches
                .last_mut()
                .filter(|(bytes, it)| *bytes < FILE_BYTES && it.len() < SHARDS_PER_FILE_MAX)
            {
                Some((bytes, batch)) => {
                    *bytes += layout.shard_bytes();
                    batch.push((place, shard));
                }
                None => batches.push((layout.shard_bytes(), vec![(place, shard)])),
            }
        }
    }
    let mut files = Vec::new();
    for (worker, batches) in by_worker.into_values() {
        for (_, mut batch) in batches {
            let (file, shape) = (format!("{id}-{:05}.safetensors", files.len()), |place: usize| {
                &layouts[place].sharded.shape
            });
            // With the widest elements first, every tensor is aligned for readers that map the file.
            batch.sort_by_key(|&(place, _)| std::cmp::Reverse(shape(place).element_type().size()));
            let keys = Vec::from_iter(batch.iter().map(|&(place, shard)| key_of(&tensors[place], shard)));
            let header =
                safetensors::write_header(keys.iter().cloned().zip(batch.iter().map(|it| shape(it.0))))?;
            let mut offset = header.len() as u64;
            for (&(place, shard), key) in batch.iter().zip(keys) {
                let entry = &mut tensors[place].shards[shard];
                (entry.file, entry.key, entry.offset) = (file.clone(), key, offset);
                offset += layouts[place].shard_bytes();
            }
            let shards = batch.into_iter().map(|(place, shard)| (buffers[place], shard)).collect();
            files.push(PlannedFile {
                path: path_in(name, &file),
                worker: worker.clone(),
                header: header.into(),
                shards,
                bytes: offset,
            });
        }
    }
    for (tensor, layout) in tensors.iter_mut().zip(layouts) {
        let distinct = layout.distinct_shards();
        for shard in 0..layout.shard_count() {
            tensor.shards[shard] = tensor.shards[distinct[layout.distinct_place_of(shard)]].clone();
        }
    }
    Ok(files)
}

/// A shard's name in its file. No tensor's own name has a tab.
fn key_of(tensor: &TensorEntry, shard: usize) -> String {
    let is_reserved = tensor.name == "__metadata__";
    if tensor.devices == 0 && !is_reserved {
        tensor.name.clone()
    } else {
        format!("{}\t{shard}", tensor.name)
    }
}

/// Writes the files. After a failure it starts no more, but lets the others end, so that nothing appears later.
pub(super) async fn save(pool: &Pool, store: &Store, owner: Owner, files: &[PlannedFile]) -> Result<()> {
    let has_failed = &AtomicBool::new(false);
    let writes = Vec::from_iter(files.iter().map(|file| async move {
        let outcome = match store.bucket_url() {
            _ if has_failed.load(Relaxed) => Ok(()),
            Some(url) => save_from_worker(url, file).await,
            None => save_through_here(pool, store, owner, file).await,
        };
        outcome.inspect_err(|_| has_failed.store(true, Relaxed))
    }));
    let at_once =
        if store.bucket_url().is_some() { BUCKET_TRANSFERS_AT_ONCE } else { FOLDER_TRANSFERS_AT_ONCE };
    stream::iter(writes).buffer_unordered(at_once).collect::<Vec<_>>().await.into_iter().collect()
}

async fn save_from_worker(url: &str, file: &PlannedFile) -> Result<()> {
    let (worker, channel) = &file.worker;
    let name = |&(buffer, shard): &(BufferId, usize)| pool::ShardName {
        buffer: buffer.to_string(),
        shard: shard as u32,
    };
    let request = pool::SaveShardsRequest {
        store: url.to_owned(),
        path: file.path.clone(),
        header: file.header.clone(),
        shards: file.shards.iter().map(name).collect(),
    };
    let mut client = ShardServiceClient::new(channel.clone());
    worker.answer(client.save_shards(request)).await.map(drop).map_err(|error| worker.blame(error))
}

async fn save_through_here(pool: &Pool, store: &Store, owner: Owner, file: &PlannedFile) -> Result<()> {
    let _memory = pool.budget.reserve(owner, Purpose::Call, file.bytes.min(TRANSFER_BYTES))?;
    let (worker, channel) = &file.worker;
    let (sender, pieces) = mpsc::channel(1);
    let download = async move {
        drop(sender.send(Ok(file.header.clone())).await);
        let forward = async {
            for &(buffer, shard) in &file.shards {
                let request = v1::DownloadShardRequest {
                    buffer: buffer.to_string(),
                    shard: shard as u32,
                    ..Default::default()
                };
                let mut messages =
                    TransferServiceClient::new(channel.clone()).download_shard(request).await?.into_inner();
                while let Some(message) = next_piece(&mut messages).await? {
                    if sender.send(Ok(message.data)).await.is_err() {
                        return Ok(());
                    }
                }
            }
            Ok::<_, Error>(())
        };
        if let Err(cause) = worker.answer(forward).await {
            drop(sender.send(Err(worker.blame(cause))).await);
        }
    };
    tokio::join!(download, store.write(&file.path, file.bytes, ReceiverStream::new(pieces))).1
}

/// Fills shards from the store. Each comes with its size. Returns their hashes, in order.
pub(super) async fn load(
    pool: &Pool,
    store: &Store,
    owner: Owner,
    shards: Vec<(BufferId, usize, Stored, u64)>,
) -> Result<Vec<String>> {
    if store.bucket_url().is_none() {
        let uploads = Vec::from_iter(shards.iter().map(|shard| load_through_here(pool, store, owner, shard)));
        stream::iter(uploads).buffer_unordered(FOLDER_TRANSFERS_AT_ONCE).try_collect::<()>().await?;
    }
    let url = store.bucket_url();
    let fill =
        |(buffer, shard, stored, _)| Fill { buffer, shard, source: url.map(|_| Source::Stored(stored)) };
    let request = pool::FillShardsRequest {
        store: url.unwrap_or_default().to_owned(),
        wants_hashes: true,
        ..Default::default()
    };
    pool.fill(shards.into_iter().map(fill).collect(), request).await
}

async fn load_through_here(
    pool: &Pool,
    store: &Store,
    owner: Owner,
    &(buffer, shard, ref stored, bytes): &(BufferId, usize, Stored, u64),
) -> Result<()> {
    let _memory = pool.budget.reserve(owner, Purpose::Call, bytes.min(TRANSFER_BYTES))?;
    let (worker, channel) = pool.holder(buffer, shard).map_err(worth_repeating)?;
    let (sender, pieces) = mpsc::channel(1);
    let read = async move {
        let first =
            v1::UploadShardRequest { buffer: buffer.to_string(), shard: shard as u32, ..Default::default() };
        // A send fails only when the worker has answered, and then its answer is what counts.
        drop(sender.send(first).await);
        let mut parts =
            std::pin::pin!(store.read(&stored.path, stored.offset..stored.offset.saturating_add(bytes)));
        while let Some(part) = parts.try_next().await? {
            for range in piece_ranges(part.len()) {
                drop(
                    sender
                        .send(v1::UploadShardRequest { data: part.slice(range), ..Default::default() })
                        .await,
                );
            }
        }
        Ok(())
    };
    let mut client = TransferServiceClient::new(channel);
    let upload = async {
        worker.answer(client.upload_shard(ReceiverStream::new(pieces))).await.map_err(|it| worker.blame(it))
    };
    tokio::try_join!(biased; read, upload).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_has_a_folder_of_its_own_within_its_owner_s() {
        for text in [
            "policy",
            ".",
            "..",
            "../other/names/x",
            "/etc",
            "a b",
            "=41",
            "é\u{202e}",
            "a#1",
            "%2e%2e",
            "a\\b",
        ] {
            let name = Name::new(Owner::DEFAULT, text).unwrap();
            let folder = folder_of(&name);
            let own = folder.strip_prefix("default/names/").unwrap();
            assert!(own.bytes().all(|it| it.is_ascii_alphanumeric() || b"=-_".contains(&it)), "{folder}");
            assert!(name_of(Owner::DEFAULT, &folder) == Some(name), "{folder}");
        }
        for stranger in ["a.b", "=4", "=41", "=é", "=+1"] {
            assert!(name_of(Owner::DEFAULT, &format!("default/names/{stranger}")).is_none(), "{stranger}");
        }
    }
}
