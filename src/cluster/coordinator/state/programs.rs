//! Compiled programs: those that clients hold by a handle, and a cache of the graphs that came inside
//! requests.
//!
//! The coordinator has no storage. So it gives the graph of each program with a handle to a few workers, its
//! *keepers*, which bring it back to the next coordinator.

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::timers::Timer;
use super::workers::WorkerRecord;
use super::{Command, Effect, PoolState};
use crate::cluster::budget::Reservation;
use crate::cluster::model::id::{LeaseId, ProgramId, WorkerId};
use crate::cluster::model::ledger::Resources;
use crate::error::{Error, Result, error};
use crate::program::compile::ProgramSignature;
use crate::security::{Caller, Owner};
use crate::system::id::Id;
use crate::wire::duration;
use crate::wire::proto::pool::v1 as pool;

/// The most programs that one owner may hold by their handles.
const HANDLES_MAX: usize = 4096;
/// The most programs of one owner in the cache.
pub(super) const CACHED_MAX: usize = 64;
/// The cache may take this part of the coordinator's budget.
const CACHE_DIVISOR: u64 = 8;
/// How long a program stays in the cache unused.
const CACHED_TTL: Duration = Duration::from_secs(600);
/// How many workers keep each program that a client holds.
const KEEPERS: usize = 2;

/// An encoded graph and the numbers of replicas and partitions that were asked for. Together they decide the
/// program.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ProgramSource {
    pub(crate) replicas: Option<usize>,
    pub(crate) partitions: Option<usize>,
    pub(crate) graph: Bytes,
}

/// A program that has been checked. The coordinator needs only its signature; workers compile its source again.
#[derive(Debug)]
pub(crate) struct CompiledProgram {
    pub(crate) id: ProgramId,
    /// A hash of the program, which is the same under another handle.
    pub(crate) digest: Id,
    pub(crate) source: ProgramSource,
    pub(crate) signature: ProgramSignature,
    pub(crate) owner: Owner,
    /// The most that compiling it took. Its compiled form may keep as much from the system, since it lies scattered in that.
    pub(crate) compile_bytes: u64,
    /// What its source and its signature take here.
    pub(crate) memory: Reservation,
}

/// A program in the form that workers keep. Its source always has both numbers set.
#[derive(Clone)]
pub(crate) struct StoredProgram {
    pub(crate) id: ProgramId,
    pub(crate) owner: Owner,
    pub(crate) source: ProgramSource,
    pub(crate) ttl: Duration,
    /// The lease of devices that it ends with, if any.
    pub(crate) lease: Option<LeaseId>,
}

impl TryFrom<pool::KeptProgram> for StoredProgram {
    type Error = Error;

    fn try_from(message: pool::KeptProgram) -> Result<Self> {
        let pool::Load { program, graph, replicas, partitions, .. } = message.load.unwrap_or_default();
        let source =
            ProgramSource { replicas: Some(replicas as usize), partitions: Some(partitions as usize), graph };
        Ok(Self {
            id: program.parse()?,
            owner: message.owner.parse()?,
            source,
            ttl: duration::decode("ttl", message.ttl)?.unwrap_or_default(),
            lease: message.lease.parse().ok(),
        })
    }
}

impl CompiledProgram {
    fn kept(&self, ttl: Duration) -> StoredProgram {
        let source = ProgramSource {
            replicas: Some(self.signature.replicas()),
            partitions: Some(self.signature.partitions()),
            graph: self.source.graph.clone(),
        };
        StoredProgram { id: self.id, owner: self.owner, source, ttl, lease: None }
    }

    /// The form in which a background run stores it. The ttl means nothing there.
    pub(crate) fn to_message(&self) -> pool::KeptProgram {
        self.kept(CACHED_TTL).to_message()
    }
}

impl StoredProgram {
    fn to_message(&self) -> pool::KeptProgram {
        let (ttl, owner) = (Some(duration::encode(self.ttl)), self.owner.to_string());
        let lease = self.lease.map(|lease| lease.to_string()).unwrap_or_default();
        pool::KeptProgram { load: Some(self.load()), ttl, owner, lease }
    }

    fn load(&self) -> pool::Load {
        let ProgramSource { replicas, partitions, graph } = self.source.clone();
        let [replicas, partitions] = [replicas, partitions].map(|count| count.unwrap_or(1) as u32);
        pool::Load { program: self.id.to_string(), graph, replicas, partitions, compiled_bytes: 0 }
    }
}

/// One program, with a handle or in the cache.
struct ProgramEntry {
    kept: StoredProgram,
    /// `None` if it came from a keeper and has not been used since. It is compiled at its next use.
    verified: Option<Arc<CompiledProgram>>,
    /// `None` if it is in the cache, where no client holds it.
    keepers: Option<Vec<WorkerId>>,
    /// What its source takes, if that came from a keeper. Otherwise the compiled program has that memory.
    _source_memory: Option<Reservation>,
}

/// A program as its handle finds it.
pub(crate) enum FoundProgram {
    Compiled(Arc<CompiledProgram>),
    /// A keeper has brought it back. Compile it, and pass the outcome to [`PoolState::restore_program`].
    Uncompiled(StoredProgram),
    /// A keeper is about to bring it back.
    Arriving,
}

/// All programs, of both kinds.
#[derive(Default)]
pub(super) struct ProgramTable {
    entries: BTreeMap<ProgramId, ProgramEntry>,
    /// For each owner, the entries that no client holds.
    cached: BTreeMap<Owner, BTreeMap<ProgramSource, Arc<CompiledProgram>>>,
    /// For each owner, how many it holds by their handles.
    handle_counts: BTreeMap<Owner, usize>,
}

impl PoolState {
    /// Keeps a program for a client.
    pub(crate) fn keep_program(
        &mut self,
        now: Instant,
        program: Arc<CompiledProgram>,
        ttl: Duration,
        lease: Option<LeaseId>,
    ) -> Result<()> {
        lease.map(|lease| self.lease(program.owner, lease)).transpose()?;
        let (id, copies) = (program.id, KEEPERS.min(self.workers.len()));
        let kept_bytes = Resources::memory((copies * program.source.graph.len()) as u64);
        self.check_caps(program.owner, kept_bytes, |usage| usage.lasting)
            .map_err(|refusal| refusal.context("the workers cannot keep the program"))?;
        self.add_handle(now, StoredProgram { lease, ..program.kept(ttl) }, Some(program))?;
        self.store_program(id);
        Ok(())
    }

    fn add_handle(
        &mut self,
        now: Instant,
        kept: StoredProgram,
        verified: Option<Arc<CompiledProgram>>,
    ) -> Result<()> {
        let count = self.programs.handle_counts.entry(kept.owner).or_default();
        if *count >= HANDLES_MAX {
            return Err(error!(
                ResourceExhausted,
                "{HANDLES_MAX} programs are kept, which is the limit; release some"
            ));
        }
        let reserve = || self.settings.budget.readmit(kept.owner, kept.source.graph.len() as u64);
        let source_memory = verified.is_none().then(reserve).transpose()?;
        *count += 1;
        self.expect_lease(now, kept.owner, kept.lease);
        self.timers.set(Timer::Program(kept.id), now + kept.ttl);
        self.programs.entries.insert(
            kept.id,
            ProgramEntry { kept, verified, keepers: Some(Vec::new()), _source_memory: source_memory },
        );
        Ok(())
    }

    /// Gives a client's program to more keepers, if too few of its keepers are staying.
    fn store_program(&mut self, id: ProgramId) {
        let Some(ProgramEntry { kept, keepers: Some(keepers), .. }) = self.programs.entries.get_mut(&id)
        else {
            return;
        };
        let lacking =
            KEEPERS.saturating_sub(keepers.iter().filter(|it| self.workers[it].drain.is_none()).count());
        // Starting at the program's random id spreads programs evenly over the workers.
        let in_turn = self.workers.range(WorkerId(id.0)..).chain(self.workers.range(..WorkerId(id.0)));
        let others = in_turn.filter(|(worker, record)| {
            record.drain.is_none()
                && !keepers.contains(worker)
                && record.suits(kept.owner, &Default::default())
                && record.programs.has_room_to_keep(&record.ledger, kept)
        });
        let chosen = Vec::from_iter(others.map(|(&worker, _)| worker).take(lacking));
        keepers.extend(&chosen);
        for worker in chosen {
            self.workers.entry(worker).and_modify(|record| record.programs.keep(&mut record.ledger, kept));
            self.effects.push_back(Effect::Send { worker, command: Command::Keep(kept.to_message()) });
        }
    }

    /// Makes sure that every client's program has its keepers.
    pub(super) fn store_programs(&mut self) {
        if self.is_regrouping() || !self.recalls.is_empty() {
            return;
        }
        for id in Vec::from_iter(self.programs.entries.keys().copied()) {
            self.store_program(id);
        }
    }

    /// Records the programs that a joining worker keeps, by the same rules as [`Self::adopt_holdings`].
    pub(super) fn adopt_programs(
        &mut self,
        now: Instant,
        worker: WorkerId,
        programs: Vec<StoredProgram>,
        is_reconnecting: bool,
    ) {
        let released = &self.released;
        let is_released = LazyCell::new(|| released.to_test());
        let is_wanted = |kept: &StoredProgram| !is_reconnecting && !is_released(kept.owner, kept.id.0);
        let mut unwanted = Vec::new();
        for (is_wanted, kept) in Vec::from_iter(programs.into_iter().map(|kept| (is_wanted(&kept), kept))) {
            let id = kept.id;
            if is_wanted
                && !self.programs.entries.contains_key(&id)
                && let Err(refusal) = self.add_handle(now, kept.clone(), None)
            {
                tracing::warn!("program {id} of owner {} is dropped: {refusal}", kept.owner);
            }
            match self.programs.entries.get_mut(&id).and_then(|entry| entry.keepers.as_mut()) {
                Some(keepers) if keepers.contains(&worker) => {}
                Some(keepers) if keepers.len() < KEEPERS => {
                    keepers.push(worker);
                    self.workers
                        .entry(worker)
                        .and_modify(|record| record.programs.keep(&mut record.ledger, &kept));
                }
                _ => {
                    // The worker unloads it too, if a run has loaded it there since the worker joined.
                    self.workers
                        .entry(worker)
                        .and_modify(|record| _ = record.programs.forget(&mut record.ledger, id));
                    unwanted.push(id.to_string());
                }
            }
        }
        if !unwanted.is_empty() {
            self.send(worker, Command::Forget(pool::Forget { programs: unwanted, ..Default::default() }));
        }
    }

    /// Finds other keepers for the programs of a worker that has left the pool.
    pub(super) fn lose_keeper(&mut self, worker: WorkerId) {
        for keepers in self.programs.entries.values_mut().filter_map(|entry| entry.keepers.as_mut()) {
            keepers.retain(|&keeper| keeper != worker);
        }
        self.store_programs();
    }

    /// Records the compiled form of a program that [`Self::use_program`] found uncompiled.
    pub(crate) fn restore_program(&mut self, program: Arc<CompiledProgram>) {
        if let Some(entry) = self.programs.entries.get_mut(&program.id) {
            entry.verified = Some(program);
        }
    }

    /// Adds a program to the cache, evicting others if need be. Returns the program to run, which is an earlier one if two
    /// requests compiled the same source at once.
    pub(crate) fn cache_program(
        &mut self,
        now: Instant,
        program: Arc<CompiledProgram>,
    ) -> Arc<CompiledProgram> {
        if let Some(earlier) = self.cached_program(now, program.owner, &program.source) {
            return earlier;
        }
        while let Some(evicted) = self.program_to_evict(&program) {
            self.drop_program(evicted);
        }
        self.programs
            .cached
            .entry(program.owner)
            .or_default()
            .insert(program.source.clone(), Arc::clone(&program));
        let entry = ProgramEntry {
            kept: program.kept(CACHED_TTL),
            verified: Some(Arc::clone(&program)),
            keepers: None,
            _source_memory: None,
        };
        self.programs.entries.insert(program.id, entry);
        self.timers.set(Timer::Program(program.id), now + CACHED_TTL);
        program
    }

    /// The program that must leave the cache before `new` can enter: the least recently used of its owner's, or of the
    /// owner that takes most.
    fn program_to_evict(&self, new: &CompiledProgram) -> Option<ProgramId> {
        let bytes = |cached: &BTreeMap<_, Arc<CompiledProgram>>| {
            cached.values().map(|it| it.memory.bytes()).sum::<u64>()
        };
        let caches = &self.programs.cached;
        let is_full = caches.values().map(bytes).sum::<u64>() + new.memory.bytes()
            > self.settings.budget.capacity() / CACHE_DIVISOR;
        let cache = match caches.get(&new.owner).filter(|own| own.len() >= CACHED_MAX) {
            Some(own) => own,
            None if is_full => caches.values().min_by_key(|cached| Reverse(bytes(cached)))?,
            None => return None,
        };
        cache.values().map(|program| program.id).min_by_key(|&id| self.timers.due(Timer::Program(id)))
    }

    pub(crate) fn cached_program(
        &mut self,
        now: Instant,
        owner: Owner,
        source: &ProgramSource,
    ) -> Option<Arc<CompiledProgram>> {
        let program = self.programs.cached.get(&owner)?.get(source)?;
        self.timers.set(Timer::Program(program.id), now + CACHED_TTL);
        Some(Arc::clone(program))
    }

    /// Finds a program by its handle, and restarts its ttl.
    pub(crate) fn use_program(
        &mut self,
        now: Instant,
        caller: Caller,
        id: ProgramId,
    ) -> Result<FoundProgram> {
        if !self.programs.entries.contains_key(&id) && self.is_being_recalled(id) {
            return Ok(FoundProgram::Arriving);
        }
        let unknown =
            || error!(NotFound, "program {id} is unknown; it may have been released or have expired");
        let entry = self.programs.entries.get(&id).filter(|entry| caller.sees(entry.kept.owner));
        let ProgramEntry { kept, verified, .. } = entry.ok_or_else(unknown)?;
        self.timers.set(Timer::Program(id), now + kept.ttl);
        Ok(match verified {
            Some(program) => FoundProgram::Compiled(Arc::clone(program)),
            None => FoundProgram::Uncompiled(kept.clone()),
        })
    }

    /// Releases a program as a client does. A handle that is unknown to it is ignored.
    pub(crate) fn release_program(&mut self, now: Instant, caller: Caller, id: ProgramId) {
        if self.programs.entries.get(&id).is_some_and(|entry| caller.sees(entry.kept.owner)) {
            self.drop_program(id);
            self.schedule(now);
        } else {
            self.released.note(caller, id.0);
        }
    }

    pub(super) fn drop_programs_of_lease(&mut self, owner: Owner, lease: LeaseId) {
        let all = self.programs.entries.values().map(|entry| &entry.kept);
        for id in
            Vec::from_iter(all.filter(|it| it.owner == owner && it.lease == Some(lease)).map(|it| it.id))
        {
            self.drop_program(id);
        }
    }

    /// Drops a program whose ttl has passed, unless a run uses it.
    pub(super) fn expire_program(&mut self, now: Instant, id: ProgramId) {
        let mut used = self.runs.active.values().flat_map(|run| run.submission.program.programs());
        match self.programs.entries.get(&id).filter(|_| used.any(|program| program.id == id)) {
            Some(entry) => {
                self.timers.set(Timer::Program(id), now + entry.kept.ttl.max(Duration::from_millis(100)))
            }
            None => self.drop_program(id),
        }
    }

    /// Restarts the ttl of the programs that a run has used.
    pub(super) fn touch_programs(&mut self, now: Instant, used: &[Arc<CompiledProgram>]) {
        for entry in used.iter().filter_map(|program| self.programs.entries.get(&program.id)) {
            if entry.keepers.is_some() {
                self.timers.set(Timer::Program(entry.kept.id), now + entry.kept.ttl);
            }
        }
    }

    /// Drops a program, and tells the workers that have it to forget it.
    pub(super) fn drop_program(&mut self, id: ProgramId) {
        let Some(ProgramEntry { kept, verified, keepers, .. }) = self.programs.entries.remove(&id) else {
            return;
        };
        self.timers.clear(Timer::Program(id));
        if keepers.is_some() {
            self.released.note(Caller::client(kept.owner), id.0);
            *self.programs.handle_counts.entry(kept.owner).or_default() -= 1;
        } else if let Some(program) = verified {
            self.programs.cached.entry(kept.owner).or_default().remove(&program.source);
        }
        for worker in self.workers.keys().copied().collect::<Vec<_>>() {
            self.forget_program(worker, id);
        }
    }

    /// Sends `start`, after those of its programs that the worker lacks.
    pub(super) fn start_on(&mut self, worker: WorkerId, used: &[Arc<CompiledProgram>], start: pool::Start) {
        let Some(WorkerRecord { programs, ledger, release, .. }) = self.workers.get_mut(&worker) else {
            return;
        };
        programs.begin_run();
        let mut loads = Vec::new();
        for program in used {
            let stored = program.kept(Duration::ZERO);
            if programs.note_use(ledger, &stored) {
                loads.push(pool::Load { compiled_bytes: program.compile_bytes, ..stored.load() });
            }
        }
        // A worker of release 0.1.0 can only forget a program altogether.
        if !loads.is_empty() && release.knows_owners() {
            let unloaded_programs =
                Vec::from_iter(programs.unload_excess(ledger).iter().map(ProgramId::to_string));
            if !unloaded_programs.is_empty() {
                self.send(worker, Command::Forget(pool::Forget { unloaded_programs, ..Default::default() }));
            }
        }
        for load in loads {
            self.send(worker, Command::Load(load));
        }
        self.send(worker, Command::Start(start));
        // One may have been released while the run was queued.
        for program in used {
            if !self.programs.entries.contains_key(&program.id) {
                self.forget_program(worker, program.id);
            }
        }
    }

    /// Tells a worker to forget a program, if it has it.
    fn forget_program(&mut self, worker: WorkerId, program: ProgramId) {
        if self
            .workers
            .get_mut(&worker)
            .is_some_and(|record| record.programs.forget(&mut record.ledger, program))
        {
            let programs = vec![program.to_string()];
            self.send(worker, Command::Forget(pool::Forget { programs, ..Default::default() }));
        }
    }
}
