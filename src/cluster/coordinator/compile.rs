//! Turning the graph or the HLO module of a request into a checked program.

use std::sync::Arc;

use prost::Message;

use super::driver::PoolDriver;
use super::offload::{LIGHT_BYTES_MAX, Offload};
use super::state::{CompiledProgram, DEVICE_VALUES_MAX, ProgramSource, StoredProgram};
use crate::cluster::budget::{Budget, Purpose};
use crate::cluster::model::id::ProgramId;
use crate::error::{Result, counted, require};
use crate::program::codec;
use crate::program::compile::{Parameter, Program, ProgramSignature};
use crate::program::decoded_size::DecodedSize;
use crate::program::graph::Graph;
use crate::security::Owner;
use crate::system::heap;
use crate::system::id::Id;
use crate::wire::proto::v1;

/// The form in which a program has come.
pub(super) enum ProgramForm {
    Graph(v1::Graph),
    Hlo(v1::HloModule),
    /// As a worker has brought it back from an earlier coordinator.
    Stored(StoredProgram),
}

/// A program that has not been checked yet.
pub(super) struct UncompiledProgram {
    pub(super) owner: Owner,
    pub(super) form: ProgramForm,
    /// As in a request, where 0 leaves the number to the graph.
    pub(super) replicas: u32,
    pub(super) partitions: u32,
}

impl UncompiledProgram {
    pub(super) fn of_stored(stored: StoredProgram) -> Self {
        Self { owner: stored.owner, form: ProgramForm::Stored(stored), replicas: 0, partitions: 0 }
    }

    /// Compiles a program that a client is to hold by its handle.
    pub(super) async fn compile(self, offload: &Offload) -> Result<Arc<CompiledProgram>> {
        self.offload(offload, None).await
    }

    /// Finds the program in the cache, or compiles it and puts it there.
    pub(super) async fn compile_cached(
        self,
        offload: &Offload,
        driver: &Arc<PoolDriver>,
    ) -> Result<Arc<CompiledProgram>> {
        // The usual request has a small graph that is in the cache, and is spared another thread.
        if let ProgramForm::Graph(graph) = &self.form
            && graph.encoded_len() <= LIGHT_BYTES_MAX
        {
            let source = self.source_of(graph)?;
            if let Some(program) = driver.with(|state, now| state.cached_program(now, self.owner, &source)) {
                return Ok(program);
            }
        }
        let program = self.offload(offload, Some(Arc::clone(driver))).await?;
        Ok(driver.with(|state, now| state.cache_program(now, program)))
    }

    /// This always runs on another thread, since even a short graph can be heavy to compile.
    async fn offload(
        self,
        offload: &Offload,
        cache: Option<Arc<PoolDriver>>,
    ) -> Result<Arc<CompiledProgram>> {
        let input_bytes = match &self.form {
            ProgramForm::Graph(graph) => graph.computations.iter().map(|it| size_of_val(&*it.nodes)).sum(),
            ProgramForm::Hlo(module) => module.encoded_len(),
            ProgramForm::Stored(stored) => stored.source.graph.len(),
        };
        let budget = offload.budget.clone();
        offload
            .run_metered(self.owner, input_bytes, move || self.compile_here(&budget, cache.as_deref()))
            .await
    }

    fn source_of(&self, graph: &v1::Graph) -> Result<ProgramSource> {
        heap::expect(graph.encoded_len())?;
        let given = |count: u32| (count > 0).then_some(count as usize);
        let graph = graph.encode_to_vec().into();
        Ok(ProgramSource { replicas: given(self.replicas), partitions: given(self.partitions), graph })
    }

    /// Compiles the program on this thread, which must be metered, unless `cache` has it.
    fn compile_here(&self, budget: &Budget, cache: Option<&PoolDriver>) -> Result<Arc<CompiledProgram>> {
        // An imported graph has the instructions' text, which errors quote.
        let (source, imported) = match &self.form {
            ProgramForm::Graph(message) => (self.source_of(message)?, None),
            ProgramForm::Hlo(module) => {
                let graph = Graph::try_from(module)?;
                (self.source_of(&codec::graph_message(&graph)?)?, Some(graph))
            }
            ProgramForm::Stored(stored) => (stored.source.clone(), None),
        };
        let cached =
            cache.and_then(|it| it.with(|state, now| state.cached_program(now, self.owner, &source)));
        if let Some(program) = cached {
            return Ok(program);
        }
        let graph = match (imported, &self.form) {
            (Some(graph), _) => graph,
            (None, ProgramForm::Graph(message)) => Graph::try_from(message)?,
            (None, _) => codec::decode_graph(source.graph.clone())?,
        };
        let id = if let ProgramForm::Stored(stored) = &self.form { stored.id } else { ProgramId::random() };
        let graph_bytes = heap::used().live;
        let program = Program::compile(&graph, source.replicas, source.partitions)?;
        drop(graph);
        // A worker decodes the source, converts that to a graph, and then compiles as here. Its ledger has the source apart.
        let decoded_bytes = DecodedSize::of_type::<v1::Graph>().measure(&source.graph) as u64;
        let source_bytes = if let ProgramForm::Stored(_) = self.form { 0 } else { source.graph.len() as u64 };
        let compile_bytes = heap::used().peak.max(graph_bytes + decoded_bytes).saturating_sub(source_bytes);

        let signature = program.signature;
        let values = signature.parameters.len() + signature.results.len();
        require!(
            values * signature.device_count() <= DEVICE_VALUES_MAX,
            "{values} parameters and results on each of {} pass the limit of {DEVICE_VALUES_MAX} in all",
            counted(signature.device_count(), "device")
        );
        // The request digest covers this one, so it must not change between releases either.
        let counts = [signature.replicas(), signature.partitions()];
        let digest = Id::digest([&source.graph[..], bytemuck::bytes_of(&counts)]);
        let purpose = if cache.is_some() { Purpose::Run } else { Purpose::Program };
        let (owner, bytes) = (self.owner, source_bytes + signature_bytes(&signature));
        let memory = match self.form {
            // It was admitted before the restart.
            ProgramForm::Stored(_) => budget.force(owner, purpose, bytes),
            _ => budget.reserve(owner, purpose, bytes)?,
        };
        Ok(Arc::new(CompiledProgram { id, digest, source, signature, owner, compile_bytes, memory }))
    }
}

/// About what a signature takes, with its program's entries in tables.
fn signature_bytes(signature: &ProgramSignature) -> u64 {
    let names: usize = signature.parameters.iter().map(|parameter| parameter.name.len()).sum();
    (1024 + names + (signature.parameters.len() + signature.results.len()) * 2 * size_of::<Parameter>())
        as u64
}
