//! A compiled program as its callers see it: what it takes, what it gives and what it needs.

use crate::collective::groups::Grid;
use crate::error::{Error, Quoted, Result, require};
use crate::program::graph::ShardedShape;

/// All that is needed to check a program's arguments and to place it, without its steps.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "cluster"), allow(dead_code, reason = "only the cluster uses it"))]
pub(crate) struct ProgramSignature {
    /// The graph's name.
    pub(crate) name: String,
    /// The numbers of replicas and partitions that it was compiled for.
    pub(crate) grid: Grid,
    /// One for each array that it takes. Tuples are flattened, depth first.
    pub(crate) parameters: Vec<Parameter>,
    /// One for each array that it gives. Tuples are flattened, depth first.
    pub(crate) results: Vec<ShardedShape>,
    /// The most that one device holds at once: constants, results, scratch and one send, but not arguments.
    pub(crate) peak_bytes: u64,
    /// What one device's links take, with the engine's scratch memory.
    pub(crate) link_bytes: u64,
    /// The most that one of its callbacks passes to the client, or `None` if it has none.
    pub(crate) callback_bytes: Option<u64>,
    /// Whether the bits of a result may depend on the kind of CPU, so that all its workers must have the same.
    pub(crate) depends_on_cpu: bool,
}

impl ProgramSignature {
    #[cfg_attr(not(feature = "cluster"), allow(dead_code, reason = "only the cluster uses it"))]
    pub(crate) fn replicas(&self) -> usize {
        self.grid.replicas()
    }

    #[cfg_attr(not(feature = "cluster"), allow(dead_code, reason = "only the cluster uses it"))]
    pub(crate) fn partitions(&self) -> usize {
        self.grid.partitions()
    }

    #[cfg_attr(not(feature = "cluster"), allow(dead_code, reason = "only the cluster uses it"))]
    pub(crate) fn device_count(&self) -> usize {
        self.grid.device_count()
    }
}

/// One array that a program takes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Parameter {
    /// The name of its node, with the path to the array if the node is a tuple: `state/1/0`.
    pub(crate) name: String,
    pub(crate) sharded: ShardedShape,
}

impl Parameter {
    /// Names the parameter in an error about its argument.
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.context(format_args!("parameter {}", Quoted(&self.name))).with_node(Some(self.name.clone()))
    }

    /// Fails if an argument of the `given` shape does not fit.
    pub(crate) fn check(&self, given: &ShardedShape) -> Result<()> {
        require!(self.sharded.accepts(given), "it takes {}, but got {given}", self.sharded.whole);
        Ok(())
    }
}
