//! The gRPC edge: generated code, and conversion between its messages and checked types.

pub(crate) mod call;
pub(crate) mod connect;
pub(crate) mod duration;
pub(crate) mod proto;
pub(crate) mod server;
mod status;
pub(crate) mod tensor;
pub(crate) mod tuning;
