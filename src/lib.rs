//! XLA's cross-replica ops as a gRPC service and a library.
#![allow(dead_code, unused_imports)]

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
pub mod client;
mod collective;
mod coordinator;
mod engine;
mod error;
pub mod graph;
mod kernel;
mod rpc;
mod system;
mod tensor;
mod transport;
mod worker;

pub use collective::groups::ReplicaGroup;
pub use error::{Error, ErrorKind, Result};
pub use kernel::Reduction;
pub use tensor::{Element, ElementType, Shape, Tensor};
