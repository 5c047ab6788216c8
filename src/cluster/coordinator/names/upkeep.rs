//! Finding the versions that exist when a coordinator starts, and freeing the memory of those that are idle.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::manifest::{self, Manifest};
use super::{Catalog, Name, NameRecord, Version, WARM_TIME, files};
use crate::cluster::budget::Purpose;
use crate::cluster::model::buffer::BufferSpec;
use crate::cluster::model::id::{BufferId, ResidenceId};
use crate::cluster::store::{Store, StoredFile};
use crate::cluster::transfer::RemoteShard;
use crate::cluster::transfer::connections::Connections;
use crate::cluster::transfer::download::download;
use crate::error::{Error, ErrorKind, Quoted, Result, require};
use crate::security::Owner;

const ROUND_INTERVAL: Duration = Duration::from_millis(500);
const BUCKET_WATCH_INTERVAL: Duration = Duration::from_secs(5);
const WORKER_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long buffers that belong to no known version are kept, since the worker that has their manifest may still come.
const ORPHAN_TIME: Duration = Duration::from_secs(120);
const NAMES_AT_ONCE: usize = 16;

impl Catalog {
    /// Finds the versions in the store, and returns the owners that have a folder there.
    pub(in crate::cluster::coordinator) async fn read_store(&self, store: &Store) -> Result<Vec<Owner>> {
        drop(self.folder_lock.lock().take());
        *self.folder_lock.lock() = store.lock_folder()?;
        store.take_bucket().await?;
        let owners =
            Vec::from_iter(store.list("").await?.1.iter().filter_map(|folder| folder.parse::<Owner>().ok()));
        let mut found = BTreeMap::<Name, Vec<StoredFile>>::new();
        for &owner in &owners {
            let folder = files::names_folder(owner.name());
            store.remove_unfinished(&folder).await?;
            for file in store.list_all(&folder).await? {
                if let Some(name) =
                    file.path.rsplit_once('/').and_then(|(folder, _)| files::name_of(owner, folder))
                {
                    found.entry(name).or_default().push(file);
                }
            }
        }
        let reads = Vec::from_iter(found.into_iter().map(|(name, files)| async move {
            self.read_name(store, &name, &files).await.map(|record| (name, record))
        }));
        let names = stream::iter(reads).buffer_unordered(NAMES_AT_ONCE).try_collect().await?;
        *self.names.lock() = names;
        Ok(owners)
    }

    /// Reads one name's manifests, and removes the files that none lists. A manifest that makes no sense is passed over, and
    /// then no file is removed, since it may be of a later release.
    async fn read_name(&self, store: &Store, name: &Name, listed: &[StoredFile]) -> Result<NameRecord> {
        let (mut record, mut has_doubts) = (NameRecord::default(), false);
        let present = BTreeSet::from_iter(listed.iter().map(|file| &file.path));
        let mut unused =
            BTreeSet::from_iter(listed.iter().map(|file| file.path.clone()).filter(|it| files::is_data(it)));
        for file in listed {
            let Some(number) = files::number_in(&file.path) else { continue };
            record.last_number = record.last_number.max(number);
            if !file.path.ends_with(".json") {
                continue;
            }
            let bytes = store.get(&file.path, 0..file.bytes.min(manifest::BYTES_MAX)).await?;
            let checked = self.version_of(name.owner, &bytes).and_then(|version| {
                require!(
                    version.manifest_path() == file.path,
                    "it belongs at {}",
                    Quoted(&version.manifest_path())
                );
                Ok(version)
            });
            let version = match checked {
                Ok(version) => Arc::new(version),
                Err(cause) => {
                    tracing::warn!("the store's file {} is passed over: {cause}", Quoted(&file.path));
                    has_doubts = true;
                    continue;
                }
            };
            let needed =
                Vec::from_iter(version.manifest.files().into_iter().map(|it| files::path_in(name, it)));
            needed.iter().for_each(|path| _ = unused.remove(path));
            // A manifest can reach a bucket after its write has been given up, and its files have been removed.
            if let Some(missing) = needed.iter().find(|path| !present.contains(path)) {
                tracing::warn!("{} is passed over, since {} is missing", version.title(), Quoted(missing));
                continue;
            }
            // Of two with one number, the earlier was reported as failed.
            let mut rivals = Vec::from_iter(record.versions.remove(&number).into_iter().chain([version]));
            rivals.sort_by_key(|version| version.manifest.created_unix_nanos);
            record.versions.extend(rivals.pop().map(|version| (number, version)));
            rivals.iter().for_each(|version| version.retire());
        }
        if !has_doubts {
            self.janitor.remove(unused.into_iter().collect());
        }
        Ok(record)
    }

    /// Its memory is granted in any case, since it was admitted when it was published.
    fn version_of(&self, owner: Owner, bytes: &[u8]) -> Result<Version> {
        let manifest = Manifest::decode(bytes)?;
        let memory = self.pool.budget.force(owner, Purpose::Buffer, manifest.memory_bytes());
        Version::new(self, Name::of_any_kind(owner, &manifest.name)?, manifest, memory)
    }

    /// Drops the old versions that were still in use when the last coordinator ended. Runs must have been given theirs.
    pub(in crate::cluster::coordinator) fn prune_all(&self) {
        self.names.lock().values_mut().for_each(NameRecord::prune);
    }

    /// Without a store, waits for the workers of an earlier coordinator, and finds the versions that they hold.
    pub(in crate::cluster::coordinator) async fn read_pool(&self, regroup_time: Duration) {
        tokio::time::sleep(regroup_time).await;
        while !self.pool.driver.with(|state, _| state.has_heard_from_workers()) {
            tokio::time::sleep(WORKER_POLL_INTERVAL).await;
        }
        self.adopt_strays(&mut HashMap::new()).await;
    }

    /// Frees memory as time passes, and looks after what late workers bring.
    pub(in crate::cluster::coordinator) async fn keep_up(&self) -> Infallible {
        let mut orphans = HashMap::new();
        loop {
            self.adopt_strays(&mut orphans).await;
            self.evict(self.pool.driver.with(|state, _| state.take_want_of_memory()));
            tokio::time::sleep(ROUND_INTERVAL).await;
        }
    }

    /// Once another coordinator has taken the bucket, has all calls fail. What this one knows of names is stale by then.
    pub(in crate::cluster::coordinator) async fn watch_bucket(&self) -> Infallible {
        while let Some(store) = self.store.as_ref().filter(|store| store.bucket_url().is_some()) {
            tokio::time::sleep(BUCKET_WATCH_INTERVAL).await;
            if let Err(loss) = store.check_bucket_is_own().await
                && loss.kind() == ErrorKind::FailedPrecondition
            {
                tracing::error!("{loss}");
                self.declare(Err(loss));
                break;
            }
        }
        std::future::pending().await
    }

    /// If work was refused for lack of memory, frees all that can be spared. Returns whether there was any.
    pub(in crate::cluster::coordinator) fn can_make_room(&self, refusal: &Error) -> bool {
        refusal.kind() == ErrorKind::ResourceExhausted && self.evict(true)
    }

    /// The same for work that cannot be tried again here. The refusal then tells the client to.
    pub(in crate::cluster::coordinator) fn make_room(&self, refusal: Error) -> Error {
        if self.can_make_room(&refusal) { refusal.retryable(true) } else { refusal }
    }

    fn evict(&self, is_needed: bool) -> bool {
        let (now, mut has_freed) = (Instant::now(), false);
        self.names.lock().retain(|_, record| {
            let count = record.bases.len();
            record.bases.retain(|base| !is_needed && base.until > now);
            has_freed |= record.bases.len() < count;
            record.versions.values().for_each(|version| has_freed |= version.evict(is_needed));
            record.last_number > 0 || Arc::strong_count(&record.turn) > 1
        });
        has_freed
    }

    /// Deals with the residences of an earlier coordinator. With a store they are not needed. Without one, each that has a
    /// manifest is a version again. `orphans` has the time at which each of the others was first seen.
    async fn adopt_strays(&self, orphans: &mut HashMap<ResidenceId, Instant>) {
        let all = self.pool.driver.with(|state, _| Vec::from_iter(state.residences()));
        let strays = Vec::from_iter(all.into_iter().filter(|id| !self.pool.known.lock().contains(id)));
        orphans.retain(|id, _| strays.contains(id));
        for id in strays {
            let specs = self.pool.driver.with(|state, _| Vec::from_iter(state.buffers_of(id).cloned()));
            let Some(owner) = specs.first().map(|spec| spec.owner) else { continue };
            let manifest = specs.iter().find(|spec| spec.residence.is_some_and(|part| part.is_manifest));
            if let Some(manifest) = manifest.filter(|_| self.store.is_none()) {
                match self.adopt(id, manifest).await {
                    Ok(()) => continue,
                    Err(cause) => tracing::debug!("cannot read the manifest of residence {id}: {cause}"),
                }
            }
            if self.store.is_some() || orphans.entry(id).or_insert_with(Instant::now).elapsed() >= ORPHAN_TIME
            {
                drop(self.pool.residence(id, owner, specs.iter().map(|spec| spec.id).collect()));
            }
        }
    }

    async fn adopt(&self, id: ResidenceId, manifest: &BufferSpec) -> Result<()> {
        let (worker, channel) = self.pool.holder(manifest.id, 0)?;
        let shard = RemoteShard { buffer: manifest.id, index: 0, allows_parallel: false };
        let bytes = worker.answer(download(&Connections::new(channel), shard, None, &|_| {})).await?;
        let version = self.version_of(manifest.owner, bytes.as_bytes())?;
        let buffers =
            version.manifest.tensors.iter().map(|it| it.buffer.parse()).collect::<Result<Vec<BufferId>>>()?;
        let residence = Arc::new(self.pool.residence(id, manifest.owner, buffers));
        *residence.manifest.lock() = Some(manifest.id);
        version.keep_resident(&residence, WARM_TIME);
        let _turn = self.take_turn(&version.name).await;
        let mut names = self.names.lock();
        let record = names.entry(version.name.clone()).or_default();
        // It came too late if the name has counted from 1 again since.
        let is_older =
            |other: &Arc<Version>| other.manifest.created_unix_nanos < version.manifest.created_unix_nanos;
        let number = version.manifest.version;
        if record.versions.contains_key(&number)
            || !record.versions.range(..number).all(|(_, it)| is_older(it))
        {
            return Ok(());
        }
        record.last_number = record.last_number.max(number);
        record.versions.insert(number, Arc::new(version));
        record.prune();
        self.changed.send_replace(());
        Ok(())
    }
}
