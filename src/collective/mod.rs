//! What collectives mean, and the algorithms for them, as pure functions that return schedules.

mod algorithm;
#[cfg(test)]
pub(crate) mod checker;
mod cursor;
pub(crate) mod groups;
mod op;
mod schedule;

pub(crate) use algorithm::{Algorithm, Tuning, schedule};
pub(crate) use cursor::Cursor;
pub(crate) use op::Op;
pub(crate) use schedule::{Arrival, Buffer, Operand, Schedule, Span};
