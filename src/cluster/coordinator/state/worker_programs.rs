//! The programs whose graphs one worker has, and the memory that they claim there.

use std::collections::BTreeMap;

use super::programs::StoredProgram;
use crate::cluster::model::id::ProgramId;
use crate::cluster::model::ledger::{Ledger, in_whole_mebibytes};
use crate::security::Owner;

/// The graphs that a worker has loaded may take this part of its memory, besides those of the latest run.
const LOADED_DIVISOR: u64 = 16;
/// Those that it keeps for the next coordinator may take this part.
const KEPT_DIVISOR: u64 = 4;

/// One graph on a worker.
#[derive(Clone, Copy)]
struct HeldGraph {
    owner: Owner,
    bytes: u64,
    /// The number of its latest use.
    last_use: u64,
}

impl HeldGraph {
    fn claim(ledger: &mut Ledger, program: &StoredProgram) -> Self {
        let (owner, bytes) = (program.owner, program.source.graph.len() as u64);
        ledger.add_records(owner, bytes);
        Self { owner, bytes, last_use: 0 }
    }

    fn release(self, ledger: &mut Ledger) {
        ledger.remove_records(self.owner, self.bytes);
    }
}

/// The methods that take a `ledger` keep it up to date.
#[derive(Default)]
pub(super) struct WorkerPrograms {
    loaded: BTreeMap<ProgramId, HeldGraph>,
    kept: BTreeMap<ProgramId, HeldGraph>,
    uses: u64,
}

fn total_bytes(graphs: &BTreeMap<ProgramId, HeldGraph>) -> u64 {
    graphs.values().map(|graph| graph.bytes).sum()
}

impl WorkerPrograms {
    pub(super) fn has_loaded(&self, program: ProgramId) -> bool {
        self.loaded.contains_key(&program)
    }

    /// What an owner's loaded graphs take.
    pub(super) fn loaded_bytes(&self, owner: Owner) -> u64 {
        in_whole_mebibytes(
            self.loaded.values().filter(|graph| graph.owner == owner).map(|graph| graph.bytes).sum(),
        )
    }

    /// The programs that are used from now on belong to the next run.
    pub(super) fn begin_run(&mut self) {
        self.uses += 1;
    }

    /// Records that the latest run uses a program. Returns whether the worker must first load it.
    pub(super) fn note_use(&mut self, ledger: &mut Ledger, program: &StoredProgram) -> bool {
        let is_new = !self.has_loaded(program.id);
        self.loaded.entry(program.id).or_insert_with(|| HeldGraph::claim(ledger, program)).last_use =
            self.uses;
        is_new
    }

    /// Unloads programs until the rest fit, and returns them. Each is the least recently used of the owner that has most.
    pub(super) fn unload_excess(&mut self, ledger: &mut Ledger) -> Vec<ProgramId> {
        let mut unloaded = Vec::new();
        while in_whole_mebibytes(total_bytes(&self.loaded)) > ledger.capacity().bytes / LOADED_DIVISOR {
            let mut by_owner = BTreeMap::<Owner, u64>::new();
            for graph in self.loaded.values() {
                *by_owner.entry(graph.owner).or_default() += graph.bytes;
            }
            let earlier = self.loaded.iter().filter(|(_, graph)| graph.last_use < self.uses);
            let chosen =
                earlier.max_by_key(|(_, graph)| (by_owner[&graph.owner], std::cmp::Reverse(graph.last_use)));
            let Some((&program, &graph)) = chosen else { break };
            self.loaded.remove(&program);
            graph.release(ledger);
            unloaded.push(program);
        }
        unloaded
    }

    pub(super) fn has_room_to_keep(&self, ledger: &Ledger, program: &StoredProgram) -> bool {
        let bytes = program.source.graph.len() as u64;
        in_whole_mebibytes(bytes) <= ledger.room_for(program.owner).bytes
            && in_whole_mebibytes(total_bytes(&self.kept) + bytes) <= ledger.capacity().bytes / KEPT_DIVISOR
    }

    pub(super) fn keep(&mut self, ledger: &mut Ledger, program: &StoredProgram) {
        self.kept.entry(program.id).or_insert_with(|| HeldGraph::claim(ledger, program));
    }

    /// Returns whether the worker had the program, loaded or kept.
    pub(super) fn forget(&mut self, ledger: &mut Ledger, program: ProgramId) -> bool {
        let held = [self.loaded.remove(&program), self.kept.remove(&program)];
        held.into_iter().flatten().map(|graph| graph.release(ledger)).count() > 0
    }
}
