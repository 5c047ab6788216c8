//! Op graphs: programs that every device runs on its own data.
//!
//! Make a [`Graph`] with a [`Builder`] or with [`Graph::load`], and run it with a [`Client`](crate::client::Client).

mod builder;
mod call;
mod evaluate;
mod exchange;
mod infer;
mod order;
mod program;
mod ragged;
mod syntax;
#[cfg(test)]
mod tests;
mod traffic;
mod value;
mod verify;

pub use builder::{Builder, Groups, Node};
pub(crate) use evaluate::evaluate;
pub(crate) use program::{Parameter, Program};
pub(crate) use syntax::{Collective, Computation, Instruction, Op};
pub use syntax::{Graph, ValueShape};
pub(crate) use traffic::Cost;

pub use crate::collective::groups::GroupMode;
