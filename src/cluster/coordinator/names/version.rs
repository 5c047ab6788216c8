//! One version. Its files and its buffers last for as long as anything refers to it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, UNIX_EPOCH};

use parking_lot::Mutex;

use super::janitor::Janitor;
use super::manifest::{Layout, Manifest};
use super::residence::Residence;
use super::{Catalog, Name, files};
use crate::cluster::budget::Reservation;
use crate::cluster::model::id::VersionId;
use crate::error::{Error, Quoted, Result, error};
use crate::wire::proto::v1;

/// A version's residence, and until when it is worth its memory.
pub(super) struct Resident {
    pub residence: Arc<Residence>,
    pub until: Instant,
}

pub(in crate::cluster::coordinator) struct Version {
    pub(super) name: Name,
    pub(super) id: VersionId,
    pub(in crate::cluster::coordinator) manifest: Manifest,
    /// Those of the manifest's tensors.
    pub(super) layouts: Vec<Layout>,
    /// The place of each tensor, by its name.
    places: HashMap<String, usize>,
    /// `None` while it is only in the store.
    pub(super) resident: Mutex<Option<Resident>>,
    /// Held while it is being loaded, so that many readers load it once.
    pub(super) loading: tokio::sync::Mutex<()>,
    /// Set if it is in the store.
    janitor: Option<Janitor>,
    /// Whether its files are to go with it.
    is_retired: AtomicBool,
    _memory: Reservation,
}

impl Version {
    /// Checks a manifest. `memory` is what that takes.
    pub(super) fn new(
        catalog: &Catalog,
        name: Name,
        manifest: Manifest,
        memory: Reservation,
    ) -> Result<Self> {
        Ok(Self {
            name,
            id: manifest.id.parse()?,
            layouts: manifest.tensors.iter().map(|tensor| tensor.layout()).collect::<Result<_>>()?,
            places: manifest.tensors.iter().enumerate().map(|(place, it)| (it.name.clone(), place)).collect(),
            manifest,
            resident: Mutex::default(),
            loading: tokio::sync::Mutex::default(),
            janitor: catalog.store.is_some().then(|| catalog.janitor.clone()),
            is_retired: AtomicBool::new(false),
            _memory: memory,
        })
    }

    pub(super) fn is_durable(&self) -> bool {
        self.janitor.is_some()
    }

    pub(super) fn manifest_path(&self) -> String {
        files::manifest_path(&self.name, self.manifest.version, self.id)
    }

    /// Marks it as no longer kept by its name.
    pub(super) fn retire(&self) {
        self.is_retired.store(true, Relaxed);
        // Its tensors may stay for a read or as a base, but a restarted coordinator must not find it.
        self.resident.lock().iter().for_each(|resident| resident.residence.release_manifest());
    }

    pub(super) fn place_of(&self, tensor: &str) -> Option<usize> {
        self.places.get(tensor).copied()
    }

    /// Keeps its tensors in memory for at least this long, unless the pool needs the room.
    pub(super) fn keep_resident(&self, residence: &Arc<Residence>, time: Duration) {
        *self.resident.lock() =
            Some(Resident { residence: Arc::clone(residence), until: Instant::now() + time });
    }

    /// Frees its memory if the store has it, nothing uses it, and its time is up or `is_needed`. Returns whether it did.
    pub(super) fn evict(&self, is_needed: bool) -> bool {
        let can_go = |it: &mut Resident| {
            Arc::strong_count(&it.residence) == 1 && (is_needed || it.until <= Instant::now())
        };
        self.is_durable() && self.resident.lock().take_if(can_go).is_some()
    }

    /// Such as `version 3 of "policy"`.
    pub(super) fn title(&self) -> String {
        format!("version {} of {}", self.manifest.version, Quoted(&self.name.text))
    }

    pub(super) fn lacks(&self, tensor: &str) -> Error {
        error!(NotFound, "{} has no tensor {}", self.title(), Quoted(tensor))
    }

    /// Describes it without its tensors and its tree.
    pub(in crate::cluster::coordinator) fn summary(&self) -> v1::Version {
        let bytes = self.layouts.iter().map(|it| it.shard_bytes() * it.distinct_shards().len() as u64);
        v1::Version {
            name: self.name.text.clone(),
            number: self.manifest.version,
            id: self.manifest.id.clone(),
            labels: self.manifest.labels.clone().into_iter().collect(),
            created: Some((UNIX_EPOCH + Duration::from_nanos(self.manifest.created_unix_nanos)).into()),
            is_durable: self.is_durable(),
            tensor_count: self.layouts.len() as u32,
            bytes: bytes.fold(0, u64::saturating_add),
            owner: self.name.owner.to_string(),
            tensors: Vec::new(),
            tree: String::new(),
        }
    }

    /// Describes all of it but its buffers' handles and holders.
    pub(in crate::cluster::coordinator) fn describe(&self) -> v1::Version {
        let entries =
            self.manifest.tensors.iter().zip(&self.layouts).map(|(tensor, layout)| v1::version::Entry {
                name: tensor.name.clone(),
                buffer: Some(v1::Buffer {
                    shape: Some((&layout.sharded.shape).into()),
                    whole_shape: Some((&layout.sharded.whole).into()),
                    tiling: layout.sharded.tiling.as_ref().map(Into::into),
                    device_count: layout.device_count as u32,
                    ..Default::default()
                }),
                hashes: tensor.shards.iter().map(|shard| shard.hash.clone()).collect(),
                base_buffer: String::new(),
            });
        v1::Version { tensors: entries.collect(), tree: self.manifest.tree.clone(), ..self.summary() }
    }
}

impl Drop for Version {
    fn drop(&mut self) {
        if let Some(janitor) = self.janitor.as_ref().filter(|_| self.is_retired.load(Relaxed)) {
            // The manifest goes first, so that none ever lacks its files.
            let data = self.manifest.files().into_iter().map(|file| files::path_in(&self.name, file));
            // Nothing is ever written to the folder of a run's arguments again.
            let folder = self.name.run().map(|_| files::path_in(&self.name, ""));
            janitor.remove([self.manifest_path()].into_iter().chain(data).chain(folder).collect());
        }
    }
}
