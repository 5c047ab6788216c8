//! Turns the named tensors among a run's arguments into buffers.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::manifest::Layout;
use super::residence::{Fill, Holder, Residence};
use super::{Catalog, Contents, Name, Publication, Version};
use crate::cluster::coordinator::state::HeldMemory;
use crate::cluster::model::buffer::ReplicationPolicy;
use crate::cluster::model::id::{BufferId, ResidenceId, RunId};
use crate::error::{Quoted, Result, counted, error};
use crate::program::compile::ProgramSignature;
use crate::program::graph::ShardedShape;
use crate::security::Owner;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::fill::Source;
use crate::wire::proto::v1;
use crate::wire::proto::v1::value::Kind;

/// The versions that a run takes. They are kept, with their files, until this is dropped.
#[derive(Clone, Default)]
pub(in crate::cluster::coordinator) struct Arguments(BTreeMap<(String, u64), Arc<Version>>);

impl Arguments {
    pub(in crate::cluster::coordinator) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Keeps the buffers that were found for a run, until the run itself does.
#[derive(Default)]
pub(in crate::cluster::coordinator) struct HeldBuffers(Vec<Arc<Residence>>);

impl HeldBuffers {
    pub(in crate::cluster::coordinator) fn residences(&self) -> Vec<ResidenceId> {
        self.0.iter().map(|residence| residence.id).collect()
    }

    pub(in crate::cluster::coordinator) fn is_any_lost(&self) -> bool {
        self.0.iter().any(|residence| residence.check_now().is_err())
    }
}

/// How a parameter gets a tensor that does not suit it as it is.
enum Recut {
    /// The whole array, from its tiles or from one of its equal shards.
    Join,
    /// Each device gets its slice along the first axis.
    Slice,
}

impl Catalog {
    /// Puts the buffers that a run takes into the store, and has its request name them there. So it outlives the workers.
    pub(in crate::cluster::coordinator) async fn store_arguments(
        self: &Arc<Self>,
        (owner, run): (Owner, RunId),
        request: &mut v1::ExecuteRequest,
    ) -> Result<()> {
        let (name, mut handles) = (Name::of_run(owner, run), BTreeSet::new());
        for value in request.arguments.iter_mut().chain(request.named_arguments.values_mut()) {
            let Some(Kind::Buffer(handle)) = &value.kind else { continue };
            handles.insert(handle.clone());
            let named = v1::NamedTensor { name: name.text.clone(), version: 1, tensor: handle.clone() };
            value.kind = Some(Kind::Named(named));
        }
        if handles.is_empty() {
            return Ok(());
        }
        let source = |handle: String| v1::publish_request::Source {
            name: handle.clone(),
            kind: Some(v1::publish_request::source::Kind::Buffer(handle)),
        };
        let contents = Contents::Tensors(handles.into_iter().map(source).collect());
        let stored = self.make_version(Publication::of_arguments(name), contents).await;
        stored.map(drop).map_err(|error| error.context("cannot store the run's arguments"))
    }

    /// Keeps the versions that a run in the store takes from being deleted.
    pub(in crate::cluster::coordinator) fn claim(&self, run: RunId, arguments: &Arguments) {
        let mut names = self.names.lock();
        for version in arguments.0.values() {
            names.entry(version.name.clone()).or_default().claims.push((run, version.manifest.version));
        }
    }

    /// Undoes that and [`store_arguments`](Self::store_arguments), for the runs that have ended.
    pub(in crate::cluster::coordinator) fn drop_arguments(&self, has_ended: impl Fn(RunId) -> bool) {
        self.names.lock().retain(|name, record| {
            record.claims.retain(|&(run, _)| !has_ended(run));
            let is_needless = name.run().is_some_and(&has_ended);
            record.versions.values().filter(|_| is_needless).for_each(|version| version.retire());
            !is_needless
        });
    }

    /// Finds the versions that a request names, and writes their numbers into it. Nothing is loaded.
    pub(in crate::cluster::coordinator) async fn pin(
        &self,
        owner: Owner,
        request: &mut v1::ExecuteRequest,
    ) -> Result<Arguments> {
        let mut values = request.arguments.iter().chain(request.named_arguments.values());
        if values.any(|value| matches!(value.kind, Some(Kind::Named(_)))) {
            self.until_open().await?;
        }
        self.pin_now(owner, request)
    }

    /// The same, for the runs that are found in the store before the catalog answers any call.
    pub(in crate::cluster::coordinator) fn pin_now(
        &self,
        owner: Owner,
        request: &mut v1::ExecuteRequest,
    ) -> Result<Arguments> {
        let mut found = Arguments::default();
        for value in request.arguments.iter_mut().chain(request.named_arguments.values_mut()) {
            let Some(Kind::Named(named)) = &mut value.kind else { continue };
            // All that ask for the latest get the same version.
            let asked = (named.name.clone(), named.version);
            let version = match found.0.get(&asked) {
                Some(version) => Arc::clone(version),
                None => self.find_now(&Name::of_any_kind(owner, &named.name)?, named.version)?,
            };
            version.place_of(&named.tensor).ok_or_else(|| version.lacks(&named.tensor))?;
            named.version = version.manifest.version;
            found.0.extend([(asked, Arc::clone(&version)), ((named.name.clone(), named.version), version)]);
        }
        Ok(found)
    }

    /// Replaces each named tensor among the values of a program's parameters with a buffer.
    pub(in crate::cluster::coordinator) async fn resolve(
        &self,
        arguments: &Arguments,
        signature: &ProgramSignature,
        values: &mut [Kind],
    ) -> Result<HeldBuffers> {
        let handles = values
            .iter()
            .filter_map(|it| if let Kind::Buffer(handle) = it { handle.parse().ok() } else { None });
        let mut memory =
            Arc::new(if arguments.is_empty() { HeldMemory::default() } else { self.pool.held_by(handles) });
        let mut taken = Vec::new();
        for (value, parameter) in values.iter_mut().zip(&signature.parameters) {
            let Kind::Named(named) = value else { continue };
            let version = arguments.0.get(&(named.name.clone(), named.version));
            let version = version.ok_or_else(|| error!(Internal, "a version was not pinned"))?;
            let place = version.place_of(&named.tensor).ok_or_else(|| version.lacks(&named.tensor))?;
            let recut = recut_for(version, place, &parameter.sharded, signature.device_count());
            taken.push((
                value,
                version,
                place,
                &parameter.sharded,
                recut.map_err(|error| parameter.blame(error))?,
            ));
        }
        let mut residences = BTreeMap::new();
        for &(_, version, ..) in &taken {
            if let Entry::Vacant(entry) = residences.entry(version.id) {
                let residence = entry.insert(self.residence_of(version, Arc::clone(&memory)).await?);
                Arc::make_mut(&mut memory).residences.insert(residence.id);
            }
        }
        let mut held = HeldBuffers(residences.values().cloned().collect());
        for (value, version, place, wanted, recut) in taken {
            let mut buffer = residences[&version.id].buffers[place];
            if let Some(recut) = recut {
                let source = (version.name.owner, buffer, &version.layouts[place]);
                let made =
                    self.recut(source, recut, wanted, signature.device_count(), Arc::clone(&memory)).await?;
                Arc::make_mut(&mut memory).residences.insert(made.id);
                buffer = made.buffers[0];
                held.0.push(Arc::new(made));
            }
            *value = Kind::Buffer(buffer.to_string());
        }
        Ok(held)
    }

    async fn recut(
        &self,
        (owner, source, given): (Owner, BufferId, &Layout),
        recut: Recut,
        wanted: &ShardedShape,
        device_count: usize,
        held: Arc<HeldMemory>,
    ) -> Result<Residence> {
        let layout = match recut {
            Recut::Join => Layout::whole(wanted.whole.clone()),
            Recut::Slice => Layout { sharded: wanted.clone(), device_count },
        };
        let made = self
            .reserve(
                owner,
                &[(&layout, Some(source))],
                &ReplicationPolicy::default(),
                Holder::Residence,
                &held,
            )
            .await?;
        let tiling = given.sharded.tiling.as_ref();
        let cut = self.pool.cut(source, &if tiling.is_some() { given.distinct_shards() } else { vec![0] })?;
        let fill = |shard: usize| {
            let row = matches!(recut, Recut::Slice).then_some(shard as u32);
            let cut = pool::fill::Cut { tiling: tiling.map(Into::into), row, ..cut.clone() };
            Fill { buffer: made.buffers[0], shard, source: Some(Source::Cut(cut)) }
        };
        self.pool
            .fill((0..layout.shard_count()).map(fill).collect(), pool::FillShardsRequest::default())
            .await?;
        Ok(made)
    }
}

/// `None` if the parameter takes the tensor's buffer as it is.
fn recut_for(
    version: &Version,
    place: usize,
    wanted: &ShardedShape,
    device_count: usize,
) -> Result<Option<Recut>> {
    let (Layout { sharded: given, device_count: given_devices }, tensor) =
        (&version.layouts[place], &version.manifest.tensors[place]);
    let is_one_array =
        given.tiling.is_some() || tensor.shards.iter().all(|shard| shard.hash == tensor.shards[0].hash);
    let is_stacked = *given_devices == 0
        && wanted.tiling.is_none()
        && wanted.shape.with_leading(device_count).as_ref() == Ok(&given.shape);
    if wanted.accepts(given) && [0, device_count].contains(given_devices) {
        Ok(None)
    } else if is_one_array && given.whole == wanted.whole {
        Ok(Some(Recut::Join))
    } else if is_stacked {
        Ok(Some(Recut::Slice))
    } else {
        let each = if is_one_array {
            String::new()
        } else {
            format!(" for each of {}", counted(*given_devices, "device"))
        };
        Err(error!(
            InvalidArgument,
            "it takes {} on {}, but tensor {} of {} is {}{each}",
            wanted.whole,
            counted(device_count, "device"),
            Quoted(&tensor.name),
            version.title(),
            given.whole
        ))
    }
}
