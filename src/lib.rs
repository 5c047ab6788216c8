//! XLA's cross-replica ops as a gRPC service and a library.
//!
//! A collective's result depends only on its inputs and the group's order. A call that cannot finish fails with an
//! [`Error`] that names the rank, the op and the cause.
//!
//! | Way in | When | Start at |
//! | --- | --- | --- |
//! | [Program](#programs) | One process has all the data | [`graph::Builder`], [`client::Client`] |
//! | [Embedded rank](#embedded-ranks) | Each Rust process has its own | [`Communicator`], [`CollectiveExt`] |
//! | [Hosted rank](#hosted-ranks) | Each process has its own, in any language | `RankService` in `proto/crossrep/v1` |
//!
//! # Programs
//!
//! A graph runs once for each replica, on a cluster's workers or inside this process.
//!
//! ```
//! use crossrep::client::{Client, Cluster};
//! use crossrep::graph::{Builder, Groups};
//! use crossrep::{ElementType, Reduction, Shape, Tensor};
//!
//! let builder = Builder::new("sum", 2);
//! let input = builder.parameter(Shape::new(ElementType::F32, &[2])?);
//! let graph = builder.build(builder.all_reduce(input, Reduction::Sum, &Groups::all()))?;
//!
//! let inputs = vec![Tensor::new(&[2], &[1f32, 2.0])?, Tensor::new(&[2], &[10f32, 20.0])?];
//! let results = Client::connect(Cluster::local())?.run(&graph, [inputs.into()])?;
//! assert_eq!(results[0].tensors()[1].as_slice::<f32>()?, [11.0, 22.0]);
//! # Ok::<(), crossrep::Error>(())
//! ```
//!
//! # Embedded ranks
//!
//! Each process joins a group, and exchanges tensors with the others directly. This is one of four ranks under
//! `crossrep launch -n 4 -- PROGRAM`, and the only one when it is started alone.
//!
//! ```
//! use crossrep::{Collective, CollectiveExt, Communicator, Reduction, bf16};
//!
//! let group = Communicator::from_env()?;
//!
//! let mut weights = if group.rank() == 0 { [0.5f32, -2.0] } else { [0.0; 2] };
//! group.broadcast(&mut weights, 0)?;
//! assert_eq!(weights, [0.5, -2.0]);
//!
//! let mut gradient = [bf16::from_f32(group.rank() as f32)];
//! group.all_reduce(&mut gradient, Reduction::Mean)?;
//! assert_eq!(gradient[0].to_f32(), (group.world_size() - 1) as f32 / 2.0);
//!
//! group.close()?;
//! # Ok::<(), crossrep::Error>(())
//! ```
//!
//! # Hosted ranks
//!
//! Any gRPC client can be a rank, and a worker acts for it. It can share a group with embedded ranks.
//!
//! ```sh
#![doc = include_str!("../examples/hosted_rank.sh")]
//! ```
//!
//! # Element types and features
//!
//! An [`Element`] is `bool`, an integer of 8 to 64 bits, `f32`, `f64`, [`f16`](struct@f16) or [`bf16`] of the `half`
//! crate, or [`Complex32`] or [`Complex64`] of `num-complex`.
//!
//! The default feature `cli` builds the `crossrep` command. A library does without it.

// Tensor files and a few other parts serve only the command.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

#[doc(hidden)]
pub mod bindings;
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
mod hlo;
mod kernel;
mod metrics;
mod rpc;
mod security;
mod system;
mod tensor;
mod transport;
mod worker;

pub use collective::groups::ReplicaGroup;
pub use communicator::{
    Collective, CollectiveExt, Communicator, CommunicatorBuilder, Epoch, LocalCollective, Pending, Reform,
};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use kernel::Reduction;
pub use num_complex::{Complex32, Complex64};
pub use security::Credentials;
pub use tensor::{Element, ElementType, Shape, SharedBuffer, Tensor};
pub use transport::Transport;
