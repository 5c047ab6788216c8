//! Making a version. It exists from the moment that its manifest is written, which is last.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Instant, UNIX_EPOCH};

use super::manifest::{self, Layout, Manifest, TensorEntry, check_tensor_count};
use super::residence::{Fill, Holder, Residence, Wish};
use super::{Catalog, Name, Version, WARM_TIME, checkpoint, files};
use crate::cluster::budget::Purpose;
use crate::cluster::coordinator::state::HeldMemory;
use crate::cluster::model::buffer::ReplicationPolicy;
use crate::cluster::model::id::{BufferId, VersionId};
use crate::cluster::model::labels::{Labels, labels};
use crate::cluster::services::limits::STOCK_MESSAGE_BYTES_MAX;
use crate::error::{ErrorKind, Quoted, Result, check_name, error, require};
use crate::security::{Caller, Owner};
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::fill::{Source, Stored};
use crate::wire::proto::v1;
use crate::wire::proto::v1::publish_request::source::Kind;
use crate::wire::tensor;

const KEEP_DEFAULT: u32 = 3;
const KEEP_MAX: u32 = 10_000;
const COPIES_DEFAULT: u32 = 2;
const TREE_BYTES_MAX: usize = 8 << 20;
const TENSOR_NAME_BYTES_MAX: usize = 1024;

/// A checked `v1::Publication`.
#[derive(Clone)]
pub(in crate::cluster::coordinator) struct Publication {
    name: Name,
    labels: Labels,
    tree: String,
    if_latest: Option<u64>,
    keep: u32,
    copies: u32,
    /// Empty if a repeat is to make another version.
    request_id: String,
}

impl Publication {
    pub(in crate::cluster::coordinator) fn new(
        owner: Owner,
        message: v1::Publication,
        request_id: String,
    ) -> Result<Self> {
        let v1::Publication { name, labels: given, tree, if_latest, keep, copies } = message;
        check_name("request_id", &request_id)?;
        require!(
            tree.len() <= TREE_BYTES_MAX,
            "the tree has {} bytes; the limit is {TREE_BYTES_MAX}",
            tree.len()
        );
        require!(keep <= KEEP_MAX, "keep is {keep}, but may be at most {KEEP_MAX}");
        ReplicationPolicy::new(copies, Default::default())?;
        let (name, labels) = (Name::new(owner, &name)?, labels("the version", given)?);
        Ok(Self { name, labels, tree, if_latest, keep, copies, request_id })
    }

    /// The store has a run's arguments, so memory needs only one copy.
    pub(super) fn of_arguments(name: Name) -> Self {
        Self {
            name,
            labels: Labels::new(),
            tree: String::new(),
            if_latest: None,
            keep: 1,
            copies: 1,
            request_id: String::new(),
        }
    }

    /// Fails unless a version can have tensors of these names.
    pub(in crate::cluster::coordinator) fn check_names<'a>(
        names: impl ExactSizeIterator<Item = &'a str>,
    ) -> Result<()> {
        check_tensor_count(names.len())?;
        let mut seen = HashSet::new();
        for name in names {
            let is_plain = name.len() <= TENSOR_NAME_BYTES_MAX && !name.contains(char::is_control);
            require!(
                is_plain,
                "the tensor {} needs a name of up to {TENSOR_NAME_BYTES_MAX} bytes, with no control character",
                Quoted(name)
            );
            require!(seen.insert(name), "two tensors are named {}", Quoted(name));
        }
        Ok(())
    }
}

/// What a version is to hold.
pub(in crate::cluster::coordinator) enum Contents {
    Tensors(Vec<v1::publish_request::Source>),
    /// A path within the owner's part of the store.
    Checkpoint(String),
}

/// Where one tensor's values are.
enum Origin {
    Buffer(BufferId),
    Inline(v1::Tensor),
    Stored(Stored),
}

impl Origin {
    fn buffer(&self) -> Option<BufferId> {
        if let Self::Buffer(id) = self { Some(*id) } else { None }
    }
}

impl Catalog {
    /// It goes on even if the caller stops waiting, so that it never leaves half of its work.
    pub(in crate::cluster::coordinator) async fn publish(
        self: &Arc<Self>,
        publication: Publication,
        contents: Contents,
    ) -> Result<Arc<Version>> {
        self.until_open().await?;
        let catalog = Arc::clone(self);
        let task = tokio::spawn(async move {
            let name = Quoted(&publication.name.text).to_string();
            catalog
                .make_version(publication, contents)
                .await
                .map_err(|it| it.context(format_args!("cannot publish {name}")))
        });
        task.await.map_err(|_| error!(Unavailable, "the coordinator is stopping"))?
    }

    /// The version that an earlier try of the request made, if there is one. Otherwise it fails unless the condition holds.
    pub(in crate::cluster::coordinator) fn check_publication(
        &self,
        publication: &Publication,
    ) -> Result<Option<Arc<Version>>> {
        let names = self.names.lock();
        let versions =
            || names.get(&publication.name).into_iter().flat_map(|record| record.versions.values());
        let is_repeated = |it: &&Arc<Version>| {
            !publication.request_id.is_empty() && it.manifest.request_id == publication.request_id
        };
        if let Some(earlier) = versions().rfind(is_repeated) {
            return Ok(Some(Arc::clone(earlier)));
        }
        match (publication.if_latest, versions().next_back().map_or(0, |latest| latest.manifest.version)) {
            (Some(wanted), 0) if wanted != 0 => {
                Err(error!(FailedPrecondition, "it has no version, so its latest is not {wanted}"))
            }
            (Some(wanted), latest) if wanted != latest => {
                Err(error!(FailedPrecondition, "its latest version is {latest}, not {wanted}"))
            }
            _ => Ok(None),
        }
    }

    pub(super) async fn make_version(
        &self,
        publication: Publication,
        contents: Contents,
    ) -> Result<Arc<Version>> {
        if let Some(earlier) = self.check_publication(&publication)? {
            return Ok(earlier);
        }
        let (name, id) = (&publication.name, VersionId::random());
        let (tensor_names, (layouts, origins)): (Vec<_>, (Vec<_>, Vec<_>)) =
            self.inspect(name.owner, contents).await?.into_iter().unzip();
        Publication::check_names(tensor_names.iter().map(String::as_str))?;
        let previous = self.find_now(name, 0).ok();
        let inherited = previous
            .as_ref()
            .map_or([KEEP_DEFAULT, COPIES_DEFAULT], |it| [it.manifest.keep, it.manifest.copies]);
        let given_or = |given: u32, other: u32| if given == 0 { other } else { given };
        let (keep, copies) =
            (given_or(publication.keep, inherited[0]), given_or(publication.copies, inherited[1]));
        let replication = ReplicationPolicy::new(copies, Default::default())?;

        // Beside its predecessor, a tensor's worker can work out what has changed. Beside its source, it shares its memory.
        let beside = |(tensor, origin): (&String, &Origin)| {
            let earlier = previous
                .as_ref()
                .and_then(|it| Some(it.resident.lock().as_ref()?.residence.buffers[it.place_of(tensor)?]));
            earlier.or(origin.buffer())
        };
        let wishes = Vec::from_iter(layouts.iter().zip(tensor_names.iter().zip(&origins).map(beside)));
        drop(previous);
        let held = Arc::new(self.pool.held_by(origins.iter().filter_map(Origin::buffer)));
        let (residence, buffers) = self.find_room(name.owner, &wishes, &origins, &replication, &held).await?;
        let residence = Arc::new(residence);
        let mut hashes = self.fill_from(name.owner, &buffers, &layouts, origins).await?.into_iter();
        let entry = |(name, layout): (String, &Layout)| {
            TensorEntry::new(name, layout, hashes.by_ref().take(layout.shard_count()).collect())
        };
        let mut manifest = Manifest {
            format: manifest::FORMAT,
            name: name.text.clone(),
            version: 0,
            id: id.to_string(),
            created_unix_nanos: 0,
            labels: publication.labels.clone(),
            keep,
            copies,
            request_id: publication.request_id.clone(),
            tensors: tensor_names.into_iter().zip(&layouts).map(entry).collect(),
            tree: publication.tree.clone(),
        };
        let Some(store) = &self.store else {
            for (tensor, buffer) in manifest.tensors.iter_mut().zip(&residence.buffers) {
                tensor.buffer = buffer.to_string();
            }
            return self.commit(&publication, manifest, &residence, held).await;
        };
        let planned = files::plan(&self.pool, (name, id), &buffers, &layouts, &mut manifest.tensors)?;
        if let Err(cause) = files::save(&self.pool, store, name.owner, &planned).await {
            self.janitor.remove(planned.into_iter().map(|file| file.path).collect());
            return Err(cause);
        }
        self.commit(&publication, manifest, &residence, held).await
    }

    /// Each tensor's name, its layout, and where its values are.
    async fn inspect(&self, owner: Owner, contents: Contents) -> Result<Vec<(String, (Layout, Origin))>> {
        let sources = match contents {
            Contents::Tensors(sources) => sources,
            Contents::Checkpoint(path) => {
                let store = self.store.as_ref().ok_or_else(|| {
                    error!(FailedPrecondition, "the coordinator has no store to take a checkpoint from")
                })?;
                let tensors = checkpoint::tensors_of(store, &self.pool.budget, owner, &path).await;
                let tensors =
                    tensors.map_err(|error| error.context(format_args!("checkpoint {}", Quoted(&path))))?;
                return Ok(Vec::from_iter(
                    tensors
                        .into_iter()
                        .map(|(name, shape, at)| (name, (Layout::whole(shape), Origin::Stored(at)))),
                ));
            }
        };
        let (mut tensors, mut inline_bytes) = (Vec::new(), 0usize);
        for v1::publish_request::Source { name, kind } in sources {
            let inspected = match kind {
                None => Err(error!(InvalidArgument, "set either buffer or tensor")),
                Some(Kind::Tensor(message)) => tensor::shape_of(&message).map(|shape| {
                    inline_bytes = inline_bytes.saturating_add(shape.byte_count());
                    (Layout::whole(shape), Origin::Inline(message))
                }),
                Some(Kind::Buffer(handle)) => self.inspect_buffer(Caller::client(owner), &handle).await,
            };
            let inspected =
                inspected.map_err(|error| error.context(format_args!("tensor {}", Quoted(&name))))?;
            tensors.push((name, inspected));
        }
        if inline_bytes > STOCK_MESSAGE_BYTES_MAX {
            return Err(error!(
                ResourceExhausted,
                "its inline tensors pass the limit of 4 MiB; put large ones in buffers"
            ));
        }
        Ok(tensors)
    }

    async fn inspect_buffer(&self, caller: Caller, handle: &str) -> Result<(Layout, Origin)> {
        let id = handle.parse()?;
        self.pool.driver.await_buffers(caller, &[id]).await;
        let spec = self.pool.driver.with(|state, _| state.buffer_spec(caller, id))?;
        Ok((Layout::of(&spec), Origin::Buffer(id)))
    }

    /// Reserves a new version's residence, and returns it with the buffer that has each tensor.
    ///
    /// If there is no room for all, the store takes the tensors that are in buffers straight from those. The residence
    /// then has only the others, and the version is loaded when it is first used.
    async fn find_room(
        &self,
        owner: Owner,
        wishes: &[Wish<'_>],
        origins: &[Origin],
        replication: &ReplicationPolicy,
        held: &Arc<HeldMemory>,
    ) -> Result<(Residence, Vec<BufferId>)> {
        let refusal = match self.reserve(owner, wishes, replication, Holder::Residence, held).await {
            Ok(residence) => {
                let buffers = residence.buffers.clone();
                return Ok((residence, buffers));
            }
            Err(refusal) => refusal,
        };
        let others =
            Vec::from_iter(wishes.iter().zip(origins).filter(|it| it.1.buffer().is_none()).map(|it| *it.0));
        if refusal.kind() != ErrorKind::ResourceExhausted || others.len() == wishes.len() {
            return Err(refusal);
        }
        if self.store.is_none() {
            return Err(refusal.followed_by(
                "; with no store, a version needs room beside the buffers that it is made from",
            ));
        }
        let residence =
            self.reserve(owner, &others, &ReplicationPolicy::default(), Holder::Residence, held).await?;
        let mut reserved = residence.buffers.iter().copied();
        let buffers =
            origins.iter().filter_map(|origin| origin.buffer().or_else(|| reserved.next())).collect();
        Ok((residence, buffers))
    }

    /// Fills a new version's shards, and returns their hashes in order.
    async fn fill_from(
        &self,
        owner: Owner,
        buffers: &[BufferId],
        layouts: &[Layout],
        origins: Vec<Origin>,
    ) -> Result<Vec<String>> {
        let (mut fills, mut stored) = (Vec::new(), Vec::new());
        for ((&buffer, layout), origin) in buffers.iter().zip(layouts).zip(origins) {
            match origin {
                Origin::Buffer(source) if source == buffer => {
                    fills.extend((0..layout.shard_count()).map(|shard| Fill { buffer, shard, source: None }))
                }
                Origin::Buffer(source) => fills.extend(self.pool.copy(source, buffer, layout)?),
                Origin::Inline(tensor) => {
                    fills.push(Fill { buffer, shard: 0, source: Some(Source::Tensor(tensor)) })
                }
                Origin::Stored(place) => stored.push((buffer, 0, place, layout.shard_bytes())),
            }
        }
        match &self.store {
            Some(store) if !stored.is_empty() => files::load(&self.pool, store, owner, stored).await,
            // What the store will hold need not wait for its second copy.
            store => {
                let request = pool::FillShardsRequest {
                    awaits_copies: store.is_none(),
                    wants_hashes: true,
                    ..Default::default()
                };
                self.pool.fill(fills, request).await
            }
        }
    }

    /// Numbers a version whose tensors are in place, and writes its manifest. If that fails, its files are removed.
    async fn commit(
        &self,
        publication: &Publication,
        mut manifest: Manifest,
        residence: &Arc<Residence>,
        held: Arc<HeldMemory>,
    ) -> Result<Arc<Version>> {
        let name = &publication.name;
        let _turn = self.take_turn(name).await;
        manifest.version = self.names.lock().get(name).map_or(0, |record| record.last_number) + 1;
        manifest.created_unix_nanos = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let (encoded, bytes) = (manifest.encode(), manifest.memory_bytes());
        let room = self.pool.budget.open(name.owner, Purpose::Buffer).check_could_hold(bytes);
        let version = Arc::new(Version::new(
            self,
            name.clone(),
            manifest,
            self.pool.budget.force(name.owner, Purpose::Buffer, bytes),
        )?);
        let write = async {
            if let Some(earlier) = self.check_publication(publication)? {
                return Ok(Some(earlier));
            }
            room?;
            require!(
                encoded.len() as u64 <= manifest::BYTES_MAX,
                "its manifest would have {} bytes",
                encoded.len()
            );
            match &self.store {
                Some(store) => store.put(&version.manifest_path(), encoded).await?,
                None => {
                    let replication = ReplicationPolicy::new(version.manifest.copies, Default::default())?;
                    self.pool.add_manifest(residence, &encoded, replication, held).await?;
                }
            }
            Ok(None)
        };
        if let Some(outcome) = write.await.transpose() {
            version.retire();
            return outcome;
        }
        if residence.buffers.len() == version.layouts.len() {
            version.keep_resident(residence, WARM_TIME);
        }
        let mut names = self.names.lock();
        let record = names.entry(name.clone()).or_default();
        if let Some(superseded) = record.latest() {
            superseded.resident.lock().iter_mut().for_each(|resident| resident.until = Instant::now());
            superseded.evict(false);
        }
        record.last_number = version.manifest.version;
        record.versions.insert(record.last_number, Arc::clone(&version));
        record.prune();
        self.changed.send_replace(());
        Ok(version)
    }
}
