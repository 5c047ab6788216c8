//! Programs: op graphs that every device runs on its own data.
//!
//! A [`graph`] comes from its builder, from a [`file`](mod@file), from its protobuf message through [`codec`], or from
//! HLO through [`import`]. [`compile`] checks it and turns it into steps, and [`run`] takes one device through those. A
//! step that involves no other device is computed by a [`kernel`].

pub(crate) mod codec;
pub(crate) mod compile;
pub(crate) mod decoded_size;
pub(crate) mod file;
pub mod graph;
pub(crate) mod import;
mod json_check;
pub(crate) mod kernel;
pub(crate) mod run;
mod spelling;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod unknown_fields;
