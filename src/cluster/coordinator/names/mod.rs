//! Names and their versions. This is async code on top of buffers, and the pool's state machine knows nothing of it.
//!
//! A version's `manifest` says all about it. Its tensors are in a `residence` of buffers, in `files` of the store, or
//! both. With a store the files are the truth. Without one the manifest is a buffer too, from which a restarted
//! coordinator learns of the version again.
//!
//! | Module | Job |
//! | --- | --- |
//! | `publishing`, `checkpoint` | Making a version |
//! | `reading`, `arguments` | Giving its tensors to clients and to runs |
//! | `upkeep` | Finding versions at the start, and freeing memory |
//! | `janitor` | Removing files that nothing needs |

mod arguments;
mod checkpoint;
mod files;
mod janitor;
mod manifest;
mod publishing;
mod reading;
mod residence;
mod upkeep;
mod version;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

pub(super) use self::arguments::{Arguments, HeldBuffers};
use self::janitor::Janitor;
pub(super) use self::publishing::{Contents, Publication};
use self::reading::Base;
use self::residence::Pool;
pub(super) use self::version::Version;
use super::driver::PoolDriver;
use crate::cluster::budget::Budget;
use crate::cluster::model::id::RunId;
use crate::cluster::store::Store;
use crate::error::{Error, Quoted, Result, check_name, error, require};
use crate::security::{Caller, Owner};
use crate::wire::proto::v1;

/// Escaped, a name is the name of a folder, which may have 255 bytes.
const NAME_BYTES_MAX: usize = 64;
/// How long memory keeps a subscriber's base, and the latest version of a name that is in the store, after their last use.
const WARM_TIME: Duration = Duration::from_secs(600);

/// A name. Each owner has names of its own.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Name {
    owner: Owner,
    text: String,
}

impl Name {
    pub(super) fn new(owner: Owner, text: &str) -> Result<Self> {
        require!(!text.is_empty(), "the name is empty");
        require!(
            text.len() <= NAME_BYTES_MAX,
            "the name has {} bytes; the limit is {NAME_BYTES_MAX}",
            text.len()
        );
        check_name("the name", text)?;
        require!(
            !text.contains(':'),
            "the name {} holds a colon, which marks a version's number",
            Quoted(text)
        );
        Ok(Self { owner, text: text.to_owned() })
    }

    /// The name that holds a background run's buffer arguments. No client can publish to it, and none sees it listed.
    fn of_run(owner: Owner, run: RunId) -> Self {
        Self { owner, text: format!(":{run}") }
    }

    /// The run whose arguments it holds, if it is such a name.
    fn run(&self) -> Option<RunId> {
        self.text.strip_prefix(':')?.parse().ok()
    }

    /// A client's name, or a run's.
    fn of_any_kind(owner: Owner, text: &str) -> Result<Self> {
        let name = Self { owner, text: text.to_owned() };
        if name.run().is_some() { Ok(name) } else { Self::new(owner, text) }
    }

    fn is_seen_by(&self, caller: Caller) -> bool {
        caller.sees(self.owner) && self.run().is_none()
    }

    fn unknown(&self, number: u64) -> Error {
        match number {
            0 => error!(NotFound, "nothing is published as {}", Quoted(&self.text)),
            _ => error!(
                NotFound,
                "{} has no version {number}; a name keeps only its latest few",
                Quoted(&self.text)
            ),
        }
    }
}

/// All that is kept under one name.
#[derive(Default)]
struct NameRecord {
    versions: BTreeMap<u64, Arc<Version>>,
    /// The greatest number that a version has had.
    last_number: u64,
    /// The versions that subscribers hold, oldest first.
    bases: VecDeque<Base>,
    /// The unfinished runs in the store that take a version, each with its number. They must find it after a restart.
    claims: Vec<(RunId, u64)>,
    /// Held while a version is added or deleted, which waits for the store.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl NameRecord {
    fn latest(&self) -> Option<&Arc<Version>> {
        self.versions.values().next_back()
    }

    /// Drops the versions that the latest does not keep. Those in use last until that ends.
    fn prune(&mut self) {
        let keep = self.latest().map_or(0, |latest| latest.manifest.keep as usize);
        while self.versions.len() > keep.max(1) {
            self.versions.pop_first().inspect(|(_, version)| version.retire());
        }
    }
}

/// All owners' names.
pub(super) struct Catalog {
    pool: Arc<Pool>,
    store: Option<Store>,
    /// Keeps other coordinators out of a folder.
    folder_lock: Mutex<Option<std::fs::File>>,
    janitor: Janitor,
    /// Take this before the driver's lock, since a version that is dropped releases its buffers.
    names: Mutex<BTreeMap<Name, NameRecord>>,
    /// `None` until the first try to find the versions that exist has ended, and then its outcome or a later try's.
    opening: watch::Sender<Option<Result<()>>>,
    /// Wakes subscribers.
    changed: watch::Sender<()>,
    /// Counts reads, so that each starts at another holder.
    reads: AtomicUsize,
}

impl Catalog {
    /// It answers no call until [`declare`](Self::declare) has been called.
    pub(super) fn new(driver: Arc<PoolDriver>, budget: Budget, store: Option<Store>) -> Self {
        Self {
            janitor: Janitor::start(store.clone(), driver.stopped.clone()),
            pool: Arc::new(Pool::new(driver, budget)),
            store,
            folder_lock: Mutex::default(),
            names: Mutex::default(),
            opening: watch::Sender::new(None),
            changed: watch::Sender::default(),
            reads: AtomicUsize::default(),
        }
    }

    pub(super) fn store(&self) -> Option<&Store> {
        self.store.as_ref()
    }

    /// Has a file of the store removed in the background.
    pub(super) fn discard(&self, path: String) {
        self.janitor.remove(vec![path]);
    }

    /// Lets calls go on, or has them fail with the reason why the store cannot be used.
    pub(super) fn declare(&self, outcome: Result<()>) {
        self.opening.send_replace(Some(outcome));
        self.changed.send_replace(());
    }

    /// Waits until the versions that exist have been found.
    pub(super) async fn until_open(&self) -> Result<()> {
        let mut opening = self.opening.subscribe();
        let outcome = opening.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        outcome.unwrap_or(Ok(()))
    }

    /// Finds a version, or with the number 0 the latest.
    pub(super) async fn find(&self, name: &Name, number: u64) -> Result<Arc<Version>> {
        self.until_open().await?;
        self.find_now(name, number)
    }

    fn find_now(&self, name: &Name, number: u64) -> Result<Arc<Version>> {
        let names = self.names.lock();
        let found =
            names.get(name).and_then(|it| if number == 0 { it.latest() } else { it.versions.get(&number) });
        found.cloned().ok_or_else(|| name.unknown(number))
    }

    /// Waits until nothing else adds or deletes a version of this name.
    async fn take_turn(&self, name: &Name) -> tokio::sync::OwnedMutexGuard<()> {
        let turn = Arc::clone(&self.names.lock().entry(name.clone()).or_default().turn);
        turn.lock_owned().await
    }

    /// Up to `count` of a name's versions, from the number `first` on.
    pub(super) async fn versions(&self, name: &Name, first: u64, count: usize) -> Result<Vec<Arc<Version>>> {
        self.find(name, 0).await?;
        let names = self.names.lock();
        let versions = names.get(name).into_iter().flat_map(|record| record.versions.range(first..));
        Ok(versions.take(count).map(|(_, version)| Arc::clone(version)).collect())
    }

    /// The latest versions of up to `count` of the names that a caller sees, from `first` on.
    pub(super) async fn latest_versions(
        &self,
        caller: Caller,
        first: Option<Name>,
        count: usize,
    ) -> Result<Vec<Arc<Version>>> {
        self.until_open().await?;
        let names = self.names.lock();
        let from_first = names.range((first.map_or(Bound::Unbounded, Bound::Included), Bound::Unbounded));
        let seen = from_first.filter(|(name, _)| name.is_seen_by(caller));
        Ok(seen.filter_map(|(_, record)| record.latest().cloned()).take(count).collect())
    }

    /// Deletes a version, or with the number 0 the whole name. The store has forgotten it when this returns.
    pub(super) async fn delete(&self, name: &Name, number: u64) -> Result<()> {
        self.until_open().await?;
        let _turn = self.take_turn(name).await;
        let version = self.find_now(name, number)?;
        let claims = self.names.lock().get(name).map(|record| record.claims.clone()).unwrap_or_default();
        if let Some((run, taken)) = claims.into_iter().find(|&(_, taken)| [0, taken].contains(&number)) {
            let name = Quoted(&name.text);
            return Err(error!(
                FailedPrecondition,
                "run {run} takes version {taken} of {name}; wait for it or cancel it first"
            ));
        }
        let doomed =
            if number == 0 { self.versions(name, 0, usize::MAX).await? } else { vec![Arc::clone(&version)] };
        if let Some(store) = &self.store
            && self.find_now(name, 0)?.manifest.version == number
        {
            store.put(&files::tombstone_path(name, number), Vec::new()).await?;
        }
        for version in doomed {
            if let Some(store) = &self.store {
                store.delete(&version.manifest_path()).await?;
            }
            version.retire();
            let mut names = self.names.lock();
            let record = names.entry(name.clone()).or_default();
            record.versions.remove(&version.manifest.version);
            record.bases.retain(|base| base.id != version.id);
        }
        if number == 0 {
            // What is left are tombstones, and the manifests of old versions that are still in use.
            if let Some(store) = &self.store {
                for file in store
                    .list(&files::folder_of(name))
                    .await?
                    .0
                    .iter()
                    .filter(|it| files::number_in(&it.path).is_some())
                {
                    store.delete(&file.path).await?;
                }
            }
            self.names
                .lock()
                .entry(name.clone())
                .and_modify(|record| (record.last_number, record.bases) = (0, VecDeque::new()));
        }
        self.changed.send_replace(());
        Ok(())
    }

    /// Adds what the catalog has to say to a status.
    pub(super) fn describe(&self, caller: Caller, status: v1::GetStatusResponse) -> v1::GetStatusResponse {
        let names = self.names.lock();
        let seen =
            names.iter().filter(|(name, record)| name.is_seen_by(caller) && !record.versions.is_empty());
        let problem = self.opening.borrow().clone().and_then(Result::err);
        v1::GetStatusResponse {
            names: seen.count() as u32,
            store: self.store.as_ref().map(|store| store.kind().to_owned()).unwrap_or_default(),
            store_problem: problem.map(|problem| problem.to_string()).unwrap_or_default(),
            ..status
        }
    }
}
