//! Imports XLA's HLO modules.
//!
//! There are two readers: `text` for HLO text, and `binary` for protobuf. Both make an `HloInstruction` of each
//! instruction, and hand it to `lower`, which builds the graph.

mod binary;
mod cursor;
mod device_groups;
mod instruction;
mod lower;
mod origins;
mod schema;
#[cfg(test)]
mod tests;
mod text;

/// The code generated from `proto/xla/`.
#[allow(missing_docs, unreachable_pub, clippy::all, reason = "the code is generated")]
mod xla {
    include!(concat!(env!("OUT_DIR"), "/messages/xla.rs"));
}

use std::collections::HashMap;

use bytes::Bytes;
use bytesize::ByteSize;

pub use self::device_groups::groups_of_hlo_collective;
use crate::error::{Error, Result, error, require};
use crate::program::graph::Graph;
use crate::system::heap;

const MODULE_BYTES_MAX: usize = 64 << 20;

impl Graph {
    /// Imports an HLO module of at most 64 MiB from its text. The graph is verified when it is run, and errors then
    /// quote the text.
    ///
    /// ```
    /// use crossrep::client::{Client, Cluster};
    /// use crossrep::graph::Graph;
    ///
    /// let graph = Graph::from_hlo_text(
    ///     "HloModule ids, replica_count=3
    ///      ENTRY main {
    ///        id = u32[] replica-id()
    ///        own = u32[1] reshape(id)
    ///        ROOT all = u32[3] all-gather(own), dimensions={0}
    ///      }",
    /// )?;
    /// let results = Client::connect(Cluster::local())?.run(&graph, [])?;
    /// assert_eq!(results[0].tensors()[0].as_slice::<u32>()?, [0, 1, 2]);
    /// # Ok::<(), crossrep::Error>(())
    /// ```
    pub fn from_hlo_text(text: &str) -> Result<Self> {
        check_size(text.len())?;
        heap::expect(2 * text.len())?;
        // The reader expects no byte-order mark, and line feeds only.
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        text::read(&text.into())
    }

    /// Imports an encoded `HloModuleProto` or `HloProto` of at most 64 MiB. The graph is verified when it is run.
    pub fn from_hlo_proto(bytes: &[u8]) -> Result<Self> {
        Self::from_hlo_proto_with_callbacks(bytes, HashMap::new(), false)
    }

    /// For language bindings. `failures` has the host callbacks that do nothing but raise an error, by their indices. Each
    /// comes with its messages, of which its last operand picks one. With `can_answer`, a callback may have results.
    #[doc(hidden)]
    pub fn from_hlo_proto_with_callbacks(
        bytes: &[u8],
        failures: HashMap<usize, Vec<String>>,
        can_answer: bool,
    ) -> Result<Self> {
        check_size(bytes.len())?;
        heap::expect(bytes.len())?;
        binary::read(Bytes::copy_from_slice(bytes), failures, can_answer)
    }
}

fn check_size(bytes: usize) -> Result<()> {
    let limit = ByteSize(MODULE_BYTES_MAX as u64);
    require!(bytes <= MODULE_BYTES_MAX, "a module may have at most {limit}; pass large arrays as arguments");
    Ok(())
}

/// The error for a StableHLO module, which says how to export HLO instead.
pub(crate) fn stable_hlo() -> Error {
    error!(
        InvalidArgument,
        "this is StableHLO, and crossrep reads HLO; from JAX, export \
         jax.jit(f).lower(...).compiler_ir(\"hlo\").as_serialized_hlo_module_proto() to a .pb file, or \
         .as_text(\"hlo\") to a .hlo file; in Python, Client.load converts StableHLO"
    )
}
