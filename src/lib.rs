//! XLA's cross-replica ops as a gRPC service and a library.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
pub mod client;
mod collective;
mod communicator;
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
pub use communicator::{
    Collective, CollectiveExt, Communicator, CommunicatorBuilder, LocalCollective, Pending,
};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use kernel::Reduction;
pub use num_complex::{Complex32, Complex64};
pub use tensor::{Element, ElementType, Shape, SharedBuffer, Tensor};
pub use transport::Transport;
