//! The ids of the things in a pool. Each kind has a type of its own, so that one cannot be passed for another.

use crate::system::id::{Id, id_type};

id_type! {
    /// One process of a coordinator. A coordinator that restarts gets a new id, which the protocol calls its incarnation.
    pub(crate) struct CoordinatorId;
}

id_type! {
    /// One process of a worker. It is the id of the worker's data port, so it stays the same when the worker reconnects.
    pub(crate) struct WorkerId;
}

impl WorkerId {
    /// The worker whose data port this is.
    pub(crate) fn of(node: impl Into<Id>) -> Self {
        Self(node.into())
    }
}

id_type! {
    /// One stay of a worker in a coordinator's pool, which may take several connections.
    pub(crate) struct AttachmentId;
}

id_type! {
    /// One execution of a program, with all its retries.
    pub(crate) struct RunId;
}

id_type! {
    /// The handle of a buffer. Any client of its owner that knows it may read the buffer.
    pub(crate) struct BufferId;
}

id_type! {
    /// The handle of a compiled program.
    pub(crate) struct ProgramId;
}

id_type! {
    /// The handle of a lease of devices. Its client draws it, so that it is the same for a restarted coordinator.
    pub(crate) struct LeaseId;
}

id_type! {
    /// One stay of a hosted rank on a worker. A rank that leaves and joins again gets a new one.
    pub(crate) struct SeatId;
}

id_type! {
    /// A hash of a request to run a program. A repeat of the request has the same one.
    pub(crate) struct RequestDigest;
}

id_type! {
    /// A hash of a [`RequestDigest`] and the index of one result. A repeat of the request finds that result by it.
    pub(crate) struct ResultDigest;
}

id_type! {
    /// One version of a name. Unlike its number, it is never used again.
    pub(crate) struct VersionId;
}

id_type! {
    /// One stay of a version's tensors in the workers' memory.
    pub(crate) struct ResidenceId;
}
