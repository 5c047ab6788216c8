//! All that the coordinator and the workers share: ids, buffers, hosted ranks and the accounting of slots and
//! memory.
//!
//! The types here are the checked forms of the messages that the two exchange. Neither side imports the
//! other's.

pub(crate) mod attach_log;
pub(crate) mod buffer;
pub(crate) mod call;
pub(crate) mod chain;
pub(crate) mod changes;
pub(crate) mod end_reasons;
pub(crate) mod id;
pub(crate) mod labels;
pub(crate) mod ledger;
pub(crate) mod member;
pub(crate) mod rpc;
pub(crate) mod session;
pub(crate) mod shard;

use crate::error::{Error, ErrorKind};

/// Whether an error may be only a consequence of a failure elsewhere, as the loss of a peer is.
pub(crate) fn is_secondary(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Unavailable)
}
pub(crate) mod safetensors;
