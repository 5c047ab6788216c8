//! Compiled programs: those that clients hold by handle, and a cache of graphs that came inline.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use bytesize::ByteSize;

use super::timers::Timer;
use super::{Command, State};
use crate::error::{Result, error};
use crate::graph::{Parameter, Piece};
use crate::rpc::proto::pool::v1 as pool;
use crate::system::id::Id;

const HANDLES_MAX: usize = 4096;
const HANDLE_BYTES_MAX: usize = 256 << 20;
pub(super) const CACHED_MAX: usize = 64;
const CACHED_BYTES_MAX: usize = 64 << 20;
const CACHED_TTL: Duration = Duration::from_secs(600);

/// An encoded graph and the counts that were asked for, which together decide the program.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Recipe {
    pub(crate) replicas: Option<usize>,
    pub(crate) partitions: Option<usize>,
    pub(crate) graph: Bytes,
}

/// What the coordinator must know of a verified program.
#[derive(Debug)]
pub(crate) struct Compiled {
    pub(crate) id: Id,
    pub(crate) recipe: Recipe,
    pub(crate) name: String,
    pub(crate) replicas: usize,
    pub(crate) partitions: usize,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) results: Vec<Piece>,
    pub(crate) peak_bytes: u64,
}

impl Compiled {
    pub(crate) fn device_count(&self) -> usize {
        self.replicas * self.partitions
    }
}

#[derive(Default)]
pub(super) struct Programs {
    entries: BTreeMap<Id, (Arc<Compiled>, Duration)>,
    /// The entries that no client holds.
    cached: BTreeMap<Recipe, Id>,
    handle_bytes: usize,
    cached_bytes: usize,
}

impl State {
    /// Keeps a program for a client.
    pub(crate) fn keep_program(&mut self, now: Instant, program: Arc<Compiled>, ttl: Duration) -> Result<()> {
        let count = self.programs.entries.len() - self.programs.cached.len();
        let bytes = self.programs.handle_bytes + program.recipe.graph.len();
        if count >= HANDLES_MAX || bytes > HANDLE_BYTES_MAX {
            return Err(error!(
                ResourceExhausted,
                "{count} programs of {} are kept, and the limits are {HANDLES_MAX} and {}; release some",
                ByteSize(self.programs.handle_bytes as u64),
                ByteSize(HANDLE_BYTES_MAX as u64)
            ));
        }
        self.programs.handle_bytes = bytes;
        self.timers.set(Timer::Program(program.id), now + ttl);
        self.programs.entries.insert(program.id, (program, ttl));
        Ok(())
    }

    /// Remembers an inline graph in place of the least recently used, and returns the program to run.
    pub(crate) fn cache_program(&mut self, now: Instant, program: Arc<Compiled>) -> Arc<Compiled> {
        if let Some(earlier) = self.cached_program(now, &program.recipe) {
            return earlier;
        }
        let bytes = program.recipe.graph.len();
        while self.programs.cached.len() >= CACHED_MAX
            || self.programs.cached_bytes + bytes > CACHED_BYTES_MAX
        {
            let oldest = self.programs.cached.values().min_by_key(|&&id| self.timers.due(Timer::Program(id)));
            let Some(&oldest) = oldest else { break };
            self.release_program(oldest);
        }
        self.programs.cached_bytes += bytes;
        self.programs.cached.insert(program.recipe.clone(), program.id);
        self.programs.entries.insert(program.id, (Arc::clone(&program), CACHED_TTL));
        self.timers.set(Timer::Program(program.id), now + CACHED_TTL);
        program
    }

    pub(crate) fn cached_program(&mut self, now: Instant, recipe: &Recipe) -> Option<Arc<Compiled>> {
        self.use_program(now, *self.programs.cached.get(recipe)?).ok()
    }

    pub(crate) fn use_program(&mut self, now: Instant, id: Id) -> Result<Arc<Compiled>> {
        let unknown =
            || error!(NotFound, "program {id} is unknown; it may have been released or have expired");
        let (program, ttl) = self.programs.entries.get(&id).ok_or_else(unknown)?;
        self.timers.set(Timer::Program(id), now + *ttl);
        Ok(Arc::clone(program))
    }

    pub(crate) fn release_program(&mut self, id: Id) {
        let Some((program, _)) = self.programs.entries.remove(&id) else { return };
        self.timers.clear(Timer::Program(id));
        if self.programs.cached.get(&program.recipe) == Some(&id) {
            self.programs.cached.remove(&program.recipe);
            self.programs.cached_bytes -= program.recipe.graph.len();
        } else {
            self.programs.handle_bytes -= program.recipe.graph.len();
        }
        for worker in self.workers.keys().copied().collect::<Vec<_>>() {
            self.unload(worker, id);
        }
    }

    /// Sends `start`, after the program if the worker lacks it.
    pub(super) fn start_on(&mut self, worker: Id, program: &Compiled, start: pool::Start) {
        if self.workers.get_mut(&worker).is_some_and(|member| member.programs.insert(program.id)) {
            let load = pool::Load {
                program: program.id.to_string(),
                graph: program.recipe.graph.clone(),
                replicas: program.replicas as u32,
                partitions: program.partitions as u32,
            };
            self.send(worker, Command::Load(load));
        }
        self.send(worker, Command::Start(start));
        // It may have been released while the run was queued.
        if !self.programs.entries.contains_key(&program.id) {
            self.unload(worker, program.id);
        }
    }

    fn unload(&mut self, worker: Id, program: Id) {
        if self.workers.get_mut(&worker).is_some_and(|member| member.programs.remove(&program)) {
            self.send(
                worker,
                Command::Forget(pool::Forget { programs: vec![program.to_string()], buffers: Vec::new() }),
            );
        }
    }
}
