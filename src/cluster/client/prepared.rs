//! A graph that is ready to be sent to a cluster.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::leases::ProgramLease;
use super::value::{Shards, Value};
use crate::error::{Error, Result, counted, error};
use crate::program::codec;
use crate::program::compile::{Parameter, Program, ProgramSignature};
use crate::program::graph::Graph;
use crate::wire::proto::v1::{self, execute_request};

/// A graph that was compiled in this process first, so that nothing is uploaded for a run that would be refused.
pub(super) struct PreparedProgram {
    pub(super) message: v1::Graph,
    pub(super) signature: ProgramSignature,
    /// For each node by its name, the line of the user's program that made it.
    origins: HashMap<String, Arc<str>>,
    /// The cluster's copy. None if the graph is sent with each run.
    pub(super) compiled: Mutex<Option<ProgramLease>>,
}

impl PreparedProgram {
    pub(super) fn new(graph: &Graph) -> Result<Arc<Self>> {
        let signature = Program::compile(graph, None, None)?.signature;
        let nodes = graph.computations.iter().flat_map(|computation| &computation.nodes);
        let origins = nodes.filter_map(|node| {
            graph.source.origins.get(&node.offset).map(|it| (node.name.clone(), Arc::clone(it)))
        });
        let message = codec::graph_message(graph)?;
        Ok(Arc::new(Self { message, signature, origins: origins.collect(), compiled: Mutex::default() }))
    }

    /// Adds to a run's error the line that made the node which failed.
    pub(super) fn locate(&self, error: Error) -> Error {
        match error.node().and_then(|node| self.origins.get(node)) {
            Some(origin) => error.followed_by(format_args!("\n  from {origin}")),
            None => error,
        }
    }

    /// Fails unless `parameter` can take `value`.
    pub(super) fn check(&self, parameter: &Parameter, value: &Value) -> Result<()> {
        if parameter.sharded.tiling.is_some() && matches!(value, Value::PerDevice(_)) {
            return Err(parameter.sharded.only_whole());
        }
        value.layout()?.check(parameter, self.signature.device_count())
    }

    /// The shards to upload so that the parameter with this number gets `value`.
    pub(super) fn shards(&self, number: usize, value: &Value) -> Result<Shards> {
        let parameters = &self.signature.parameters;
        let Some(parameter) = parameters.get(number) else {
            let count = counted(parameters.len(), "parameter");
            return Err(error!(InvalidArgument, "the program has {count}, so it has no parameter {number}"));
        };
        self.check(parameter, value).map_err(|error| parameter.blame(error))?;
        Shards::cut_for(value, &parameter.sharded, self.signature.device_count())
    }

    /// How a request names this program: by the cluster's handle if there is one, and else by the whole graph.
    pub(super) fn source(&self) -> execute_request::Source {
        match &*self.compiled.lock() {
            Some(lease) => execute_request::Source::Program(lease.id.to_string()),
            None => execute_request::Source::Graph(self.message.clone()),
        }
    }
}
