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
//! | Feature | Adds |
//! | --- | --- |
//! | None | Embedded ranks |
//! | `program` | [`graph`]: building, importing, loading and saving graphs |
//! | `cluster` | [`client`], which runs graphs on a cluster or inside this process. It turns on `program` |
//! | `cli` | The `crossrep` command. It turns on `cluster` |
//! | `p521` | Certificates with keys on the curve P-521 |
//! | `kubernetes` | The command's flags for a standby coordinator and for guarded scaling. It turns on `cli` |
//!
//! All but `kubernetes` are on by default.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "cluster")]
mod cluster;
mod collective;
mod error;
mod metrics;
#[cfg(feature = "program")]
mod program;
mod rank;
mod security;
mod system;
mod tensor;
mod wire;

#[cfg(feature = "cluster")]
pub use cluster::client;
pub use collective::groups::ReplicaGroup;
pub use collective::reduce::{Reduction, WireFormat};
pub use collective::transport::Transport;
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use num_complex::{Complex32, Complex64};
#[cfg(feature = "program")]
pub use program::graph;
// For the Python package, which runs the collectives of programs that XLA has compiled.
#[cfg(feature = "program")]
#[doc(hidden)]
pub use program::import::hlo::groups_of_hlo_collective;
pub use rank::untyped;
pub use rank::{
    Changes, Collective, CollectiveExt, Communicator, CommunicatorBuilder, Epoch, LocalCollective, Pending,
    Reform,
};
pub use security::Credentials;
// For language bindings, whose processes have signals and forks to deal with.
#[doc(hidden)]
pub use system::{fork::generation as fork_generation, interrupt::with_interrupt_check};
pub use tensor::{Element, ElementType, Shape, SharedBuffer, Tensor};
