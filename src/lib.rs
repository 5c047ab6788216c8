//! XLA's cross-replica ops as a gRPC service and a library.
#![allow(dead_code, unused_imports)]

mod error;
mod kernel;
mod rpc;
mod system;
mod tensor;

pub use error::{Error, ErrorKind, Result};
pub use kernel::Reduction;
pub use tensor::{Element, ElementType, Shape, Tensor};
