//! What collectives mean, and the algorithms for them, as pure functions that return schedules.

mod algorithm;
#[cfg(test)]
pub(crate) mod checker;
mod cost;
mod cursor;
pub(crate) mod groups;
mod network;
mod op;
mod planner;
mod schedule;
#[cfg(test)]
pub(crate) mod simulator;
#[cfg(test)]
mod tests;

pub(crate) use algorithm::Algorithm;
pub(crate) use cost::Excluded;
pub(crate) use cursor::Cursor;
pub(crate) use network::{Network, Topology};
pub(crate) use op::Op;
pub(crate) use planner::{Estimate, Planner};
pub(crate) use schedule::{Arrival, Buffer, Lending, Operand, Schedule, Span};
