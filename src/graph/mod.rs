//! The op graph: as it was written ([`Graph`]), verified ([`Program`]), and run on one device ([`evaluate`]).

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
mod value;
mod verify;

pub(crate) use evaluate::evaluate;
pub(crate) use exchange::Traffic;
pub(crate) use program::{Parameter, Program};
pub(crate) use syntax::{Collective, Computation, Graph, Node, Op, ValueShape};
