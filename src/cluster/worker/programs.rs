//! The programs that a worker has loaded.
//!
//! The coordinator bounds their graphs, and says which to forget. A run's claim covers its program's compiled form. After
//! the run that stays only in memory that nothing else needs.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use crate::error::{Error, Result, error};
use crate::program::codec::decode_graph;
use crate::program::compile::Program;
use crate::system::{heap, priority};
use crate::wire::proto::pool::v1 as pool;

/// The compiled programs that the process has room for outside its ledger.
const UNCLAIMED_BYTES: u64 = 1 << 20;
/// A larger program takes long enough to compile that it gives way to other runs.
const HEAVY_BYTES_MIN: u64 = 8 << 20;
/// The compiled forms of idle programs may take this part of the worker's memory, or so many bytes if that is more.
const IDLE_DIVISOR: u64 = 8;
const IDLE_BYTES_MIN: u64 = 256 << 20;
/// So many of the latest may take more.
const RECENT_PROGRAMS: usize = 4;

/// A program that is compiled by the first device to need it.
pub(super) struct LazyProgram {
    source: pool::Load,
    compiled: OnceLock<Result<Program>>,
}

impl LazyProgram {
    pub(super) fn get(&self) -> Result<&Program> {
        let pool::Load { graph, replicas, partitions, compiled_bytes, .. } = &self.source;
        let compile = || {
            crate::tensor::make_way(*compiled_bytes as usize);
            Program::compile(
                &decode_graph(graph.clone())?,
                Some(*replicas as usize),
                Some(*partitions as usize),
            )
        };
        let compile =
            || if *compiled_bytes > HEAVY_BYTES_MIN { priority::in_background(compile)? } else { compile() };
        self.compiled.get_or_init(compile).as_ref().map_err(Error::clone)
    }

    /// Whether the next run will have to compile it, at some cost.
    pub(super) fn awaits_heavy_compiling(&self) -> bool {
        self.source.compiled_bytes > UNCLAIMED_BYTES && self.compiled.get().is_none()
    }
}

struct LoadedProgram {
    program: Arc<LazyProgram>,
    /// The number of its latest use, or `None` if it has not been compiled since it was loaded or dropped.
    last_use: Option<u64>,
}

impl LoadedProgram {
    fn new(source: pool::Load) -> Self {
        Self { program: Arc::new(LazyProgram { source, compiled: OnceLock::new() }), last_use: None }
    }

    /// What its compiled form takes, if it has one.
    fn compiled_bytes(&self) -> u64 {
        self.last_use.map_or(0, |_| self.program.source.compiled_bytes)
    }

    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.program) == 1
    }
}

/// The loaded programs, by their handles.
#[derive(Default)]
pub(super) struct LoadedPrograms {
    by_handle: BTreeMap<String, LoadedProgram>,
    uses: u64,
    /// What the graphs of all take.
    graph_bytes: u64,
    /// What all compiled forms take, idle or not.
    compiled_bytes: u64,
}

impl LoadedPrograms {
    pub(super) fn load(&mut self, source: pool::Load) {
        self.unload(&source.program);
        self.graph_bytes += source.graph.len() as u64;
        self.by_handle.insert(source.program.clone(), LoadedProgram::new(source));
    }

    pub(super) fn unload(&mut self, handle: &str) {
        let Some(loaded) = self.by_handle.remove(handle) else { return };
        self.graph_bytes -= loaded.program.source.graph.len() as u64;
        self.compiled_bytes -= loaded.compiled_bytes();
        drop(EvictedPrograms(vec![loaded]));
    }

    /// The program for a run.
    pub(super) fn take_for_run(&mut self, handle: &str) -> Result<Arc<LazyProgram>> {
        let loaded =
            self.by_handle.get_mut(handle).ok_or_else(|| error!(Internal, "the program is not loaded"))?;
        self.uses += 1;
        if loaded.last_use.replace(self.uses).is_none() {
            self.compiled_bytes += loaded.compiled_bytes();
        }
        Ok(Arc::clone(&loaded.program))
    }

    pub(super) fn graph_bytes(&self) -> u64 {
        self.graph_bytes
    }

    /// What the compiled forms take that no run is using.
    pub(super) fn idle_bytes(&self) -> u64 {
        self.by_handle.values().filter(|loaded| loaded.is_idle()).map(LoadedProgram::compiled_bytes).sum()
    }

    /// Drops idle compiled forms if they do not fit in `room` bytes. It leaves only a quarter of that, since each that stays also
    /// holds on to the pages that it has shared with others.
    pub(super) fn shrink_to(&mut self, room: u64) {
        let limit = room.saturating_add(UNCLAIMED_BYTES);
        if self.compiled_bytes > limit && self.idle_bytes() > limit {
            drop(self.evict(room / 4 + UNCLAIMED_BYTES, 0));
        }
    }

    /// Takes out the idle compiled forms that are beyond their share of the worker's `capacity`. Otherwise one buffer could
    /// displace so many that all runs would stand still meanwhile.
    pub(super) fn evict_surplus(&mut self, capacity: u64) -> EvictedPrograms {
        self.evict(IDLE_BYTES_MIN.max(capacity / IDLE_DIVISOR), RECENT_PROGRAMS)
    }

    /// Takes out idle compiled forms, the least recently used first, until the rest fit in `room` or only `spared` are left.
    fn evict(&mut self, room: u64, spared: usize) -> EvictedPrograms {
        if self.compiled_bytes <= room {
            return EvictedPrograms::default();
        }
        let mut idle =
            Vec::from_iter(self.by_handle.values_mut().filter(|it| it.is_idle() && it.last_use.is_some()));
        idle.sort_by_key(|loaded| loaded.last_use);
        let mut idle_bytes: u64 = idle.iter().map(|loaded| loaded.compiled_bytes()).sum();
        idle.truncate(idle.len().saturating_sub(spared));
        let mut evicted = EvictedPrograms::default();
        for loaded in idle {
            if idle_bytes > room {
                idle_bytes -= loaded.compiled_bytes();
                self.compiled_bytes -= loaded.compiled_bytes();
                evicted.0.push(std::mem::replace(loaded, LoadedProgram::new(loaded.program.source.clone())));
            }
        }
        evicted
    }
}

/// Compiled forms that are no longer kept. Dropping this gives their memory back to the system, which takes a while.
#[derive(Default)]
pub(super) struct EvictedPrograms(Vec<LoadedProgram>);

impl EvictedPrograms {
    /// Drops them on another thread, so that no other run's command waits for that.
    pub(super) async fn free(self) {
        if !self.0.is_empty() {
            drop(tokio::task::spawn_blocking(|| drop(self)).await);
        }
    }
}

impl Drop for EvictedPrograms {
    fn drop(&mut self) {
        if self.0.drain(..).map(|loaded| loaded.compiled_bytes()).sum::<u64>() > UNCLAIMED_BYTES {
            heap::trim();
        }
    }
}
