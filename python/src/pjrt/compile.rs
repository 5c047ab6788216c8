//! The entry that compiles a module, which Python first turns into a graph.

use std::sync::Arc;

use crossrep::Result as CrossrepResult;
use prost::Message;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::abi::{Header, Out, Ref, Slice, entries};
use super::buffer::BufferShape;
use super::client::Client;
use super::executable::{Executable, OutputLists};
use super::{hooks, host, protos, with_python};
use crate::client::{PyGraph, call_back};
use crate::errors::invalid;

/// The attributes of `crossrep.jax._convert.Converted`.
#[derive(FromPyObject)]
struct Converted {
    name: String,
    graph: Py<PyGraph>,
    module: Vec<u8>,
    callbacks: Vec<Py<PyAny>>,
    assignment: Vec<u8>,
    fingerprint: String,
}

/// `PJRT_Program`, as JAX passes one.
#[repr(C)]
struct Source {
    _header: Header,
    code: Slice<u8>,
    format: Slice<u8>,
}

fn executable(client: &Client, converted: Converted) -> CrossrepResult<Executable> {
    let Converted { name, graph, module, callbacks, assignment, fingerprint } = converted;
    let facts = protos::Module::decode(&module[..]).map_err(invalid)?;
    let shape = protos::ProgramShape::decode(&facts.host_program_shape[..]).map_err(invalid)?;
    let [token_parameters, token_results] = shape.tokens();
    let assigned = protos::Assignment::decode(&assignment[..]).map_err(invalid)?;
    let devices = assigned.device_ids().map(|id| client.device(id)).collect::<CrossrepResult<Vec<_>>>()?;
    let partitions = assigned.computation_devices.len();
    let replicas = devices.len().checked_div(partitions).filter(|&count| count > 0);
    let replicas = replicas.ok_or_else(|| invalid("the program has no devices"))?;

    let mut program = client.lease.devices()?.compile(&graph.get().0)?;
    if !callbacks.is_empty() {
        program = program.with_callbacks(move |values| with_python(|py| call_back(py, &callbacks, &values)));
    }
    let mut outputs = Vec::from_iter(program.results().map(BufferShape::new));
    for &place in &token_results {
        outputs.insert(place.min(outputs.len()), BufferShape::new(&host::token_shape()));
    }
    let donated = facts.donated();
    let config = protos::ModuleConfig {
        entry_computation_layout: facts.host_program_shape,
        replica_count: replicas as u64,
        num_partitions: partitions as u64,
    };
    Ok(Executable {
        name,
        fingerprint,
        program,
        replicas,
        partitions,
        module: protos::ModuleWithConfig { hlo_module: module, config: Some(config) }.encode_to_vec(),
        device_numbers: devices.iter().map(|device| device.number).collect(),
        devices,
        assignment,
        token_parameters,
        token_results,
        donated,
        output_lists: OutputLists::new(&outputs),
        outputs,
        lease: Arc::clone(&client.lease),
    })
}

entries! {
    fn compile(client: Ref<Client>, source: Ref<Source>, options: Slice<u8>, compiled: Out<Box<Arc<Executable>>>) {
        if &*source.format != b"mlir" {
            Err(invalid("a program must be StableHLO"))?
        }
        let converted = with_python(|py| {
            hooks().convert.call1(py, (PyBytes::new(py, &source.code), PyBytes::new(py, options)))?.extract(py)
        })?;
        compiled.set(Box::new(Arc::new(executable(client, converted)?)))
    }
}
