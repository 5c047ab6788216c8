//! Bringing a version's tensors into this process, whole or as their changes from an earlier version.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tonic::Streaming;

use super::version::{Version, number_field};
use crate::cluster::client::Client;
use crate::cluster::client::call::ClientCall;
use crate::cluster::client::progress::Direction;
use crate::cluster::client::transfer::ShardTransfer;
use crate::cluster::client::value::Value;
use crate::cluster::model::shard::hash_of;
use crate::error::{ErrorKind, Quoted, Result, error};
use crate::tensor::{Shape, Tensor};
use crate::wire::proto::v1;

/// A read from this many workers has enough connections with one to each.
const MANY_WORKERS: usize = 4;

/// The version that a subscriber has.
#[derive(Default)]
struct HeldVersion {
    id: String,
    /// Each distinct shard with its hash, by its tensor's name and its own number.
    shards: HashMap<(String, usize), (String, Tensor)>,
}

/// The versions of one name, from [`Client::subscribe`]. It never ends, and can be asked again after an error.
pub struct Subscription {
    client: Client,
    name: String,
    held: Arc<HeldVersion>,
}

impl Client {
    /// Copies a version's tensors into this process, and checks their hashes. Tiles come back as their whole array.
    pub fn fetch(&self, name: &str, number: Option<u64>) -> Result<(Version, Vec<Value>)> {
        let request = v1::ReadVersionRequest {
            name: name.to_owned(),
            version: number_field(number)?,
            ..Default::default()
        };
        self.read(request, Arc::default()).map(|(version, values, _)| (version, values))
    }

    /// Gives the name's latest version, as soon as it has one, and then each newer one that the caller keeps up with.
    /// Only what has changed is received.
    pub fn subscribe(&self, name: &str) -> Subscription {
        Subscription { client: self.clone(), name: name.to_owned(), held: Arc::default() }
    }

    fn read(
        &self,
        request: v1::ReadVersionRequest,
        held: Arc<HeldVersion>,
    ) -> Result<(Version, Vec<Value>, HeldVersion)> {
        self.call_at_once("fetch", |call| async move {
            call.retry_while_crowded("the version", || call.read_once(&request, &held)).await
        })
    }
}

impl Iterator for Subscription {
    type Item = Result<(Version, Vec<Value>)>;

    fn next(&mut self) -> Option<Self::Item> {
        let request = v1::ReadVersionRequest {
            name: self.name.clone(),
            version: 0,
            subscribe: true,
            after: self.held.id.clone(),
        };
        Some(self.client.read(request, Arc::clone(&self.held)).map(|(version, values, held)| {
            self.held = Arc::new(held);
            (version, values)
        }))
    }
}

impl std::fmt::Debug for Subscription {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Subscription").field("name", &self.name).finish_non_exhaustive()
    }
}

impl ClientCall {
    /// Returns the version, and the call that keeps its buffers.
    async fn open(
        &self,
        request: &v1::ReadVersionRequest,
    ) -> Result<(v1::Version, Streaming<v1::ReadVersionResponse>), tonic::Status> {
        let mut answers = self.names().read_version(request.clone()).await?.into_inner();
        while let Some(answer) = answers.message().await? {
            if let Some(version) = answer.version {
                return Ok((version, answers));
            }
        }
        Err(tonic::Status::unavailable("the coordinator ended the read"))
    }

    async fn read_once(
        &self,
        request: &v1::ReadVersionRequest,
        held: &HeldVersion,
    ) -> Result<(Version, Vec<Value>, HeldVersion)> {
        let (mut message, _keeps_the_buffers) = self.repeat_while_cut_short(|| self.open(request)).await?;
        let version = Version::decode(message.clone())?;
        spare_connections(&mut message, &version);
        let (mut downloads, mut keys) = (Vec::new(), Vec::new());
        for (entry, tensor) in message.tensors.into_iter().zip(&version.tensors) {
            let (buffer, shape) = (entry.buffer.unwrap_or_default(), &tensor.layout.sharded.shape);
            let transfers = self.transfers(buffer.id.parse()?, &tensor.layout, buffer.shards)?;
            for shard in tensor.layout.distinct_shards() {
                let (key, hash) =
                    ((entry.name.clone(), shard), entry.hashes.get(shard).cloned().unwrap_or_default());
                let base = held.shards.get(&key).filter(|(_, base)| base.shape() == shape).cloned();
                let wanted =
                    WantedShard { tensor: entry.name.clone(), shape: shape.clone(), hash: hash.clone() };
                downloads.push((
                    shape.byte_count(),
                    wanted.download(transfers[shard].clone(), base, entry.base_buffer.clone()),
                ));
                keys.push((key, hash));
            }
        }
        // The buffers go away only with a worker or a coordinator, and another read then gets others.
        let tensors =
            self.run_transfers(Direction::Download, downloads).await.map_err(|error| match error.kind() {
                ErrorKind::NotFound | ErrorKind::FailedPrecondition => error!(Unavailable, "{error}"),
                _ => error,
            })?;
        let mut rest = tensors.iter().cloned();
        let values = version
            .tensors
            .iter()
            .map(|it| it.layout.value(rest.by_ref().take(it.layout.distinct_shards().len()).collect()));
        let values = values.collect::<Result<_>>()?;
        let shards =
            keys.into_iter().zip(tensors).map(|((key, hash), tensor)| (key, (hash, tensor))).collect();
        Ok((version, values, HeldVersion { id: message.id, shards }))
    }
}

/// In a read from many workers, leaves parallel transfers only to the shards that are a large part of it. Many readers with
/// several connections each would flood a worker's link, and then wait for their lost packets.
fn spare_connections(message: &mut v1::Version, version: &Version) {
    let shards = message.tensors.iter().flat_map(|entry| &entry.buffer).flat_map(|buffer| &buffer.shards);
    let workers =
        HashSet::<&str>::from_iter(shards.filter_map(|it| Some(it.holders.first()?.worker.as_str())));
    if workers.len() < MANY_WORKERS {
        return;
    }
    for (entry, tensor) in message.tensors.iter_mut().zip(&version.tensors) {
        if tensor.layout.sharded.shape.byte_count() as u64 <= version.bytes / MANY_WORKERS as u64 {
            let shards = entry.buffer.iter_mut().flat_map(|buffer| &mut buffer.shards);
            shards.flat_map(|shard| &mut shard.holders).for_each(|it| it.supports_parallel_transfers = false);
        }
    }
}

/// One shard of a version.
struct WantedShard {
    tensor: String,
    shape: Shape,
    hash: String,
}

impl WantedShard {
    /// `base` is the same shard of the version that is held, with its hash. The pool has that in `base_buffer`, unless it is empty.
    async fn download(
        self,
        transfer: ShardTransfer,
        base: Option<(String, Tensor)>,
        base_buffer: String,
    ) -> Result<Tensor> {
        match base {
            Some((hash, base)) if hash == self.hash => return Ok(base),
            Some((_, base)) if !base_buffer.is_empty() => {
                let changed = transfer.download_changes((&base_buffer, &base)).await?;
                if hash_of(changed.as_bytes()) == self.hash {
                    return Ok(changed);
                }
            }
            _ => {}
        }
        let whole = transfer.download(self.shape).await?;
        if hash_of(whole.as_bytes()) != self.hash {
            return Err(error!(
                Io,
                "tensor {} does not have the hash that it was published with",
                Quoted(&self.tensor)
            ));
        }
        Ok(whole)
    }
}
