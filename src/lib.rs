//! XLA's cross-replica ops as a gRPC service and a library.
#![allow(dead_code, unused_imports)]

mod collective;
mod coordinator;
mod engine;
mod error;
mod graph;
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
