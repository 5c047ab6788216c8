//! What ranks and the cluster share of gRPC: the generated messages, their conversion to and from checked types, and
//! connections to a server.

pub(crate) mod address;
pub(crate) mod backoff;
mod channel;
pub(crate) mod connection;
pub(crate) mod duration;
pub(crate) mod endpoint;
#[cfg(feature = "program")]
pub(crate) mod enums;
pub(crate) mod heartbeats;
pub(crate) mod liveness;
pub(crate) mod proto;
mod proxy;
pub(crate) mod reach;
mod renewal;
pub(crate) mod replay;
mod status;
pub(crate) mod tensor;
pub(crate) mod trace;
pub(crate) mod tuning;
pub(crate) mod version;

pub(crate) use channel::GrpcChannel;
#[cfg(feature = "cluster")]
pub(crate) use proxy::{LIMITED_CALL_BYTES, is_too_large_for_proxy};
#[cfg(feature = "cluster")]
pub(crate) use status::is_from_crossrep;
pub(crate) use status::printable;
#[cfg(feature = "program")]
pub(crate) use status::shortened;
