//! The gRPC edge: generated code, and conversion between its messages and checked types.

pub(crate) mod proto;
mod status;
pub(crate) mod tensor;
