//! A program for leased devices.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::cluster::client::CallbackValues;
use crate::cluster::client::callbacks::CallbackHandler;
use crate::cluster::client::leases::ProgramLease;
use crate::cluster::client::prepared::PreparedProgram;
use crate::error::{Result, require};
use crate::program::compile::ProgramSignature;
use crate::program::graph::Graph;
use crate::tensor::{Shape, Tensor};

/// How long a program is taken to run until it has been timed.
const FIRST_ESTIMATE: Duration = Duration::from_millis(1);

thread_local!(static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// Fails on a thread that handles a callback. The callback's step holds up all later ones, so it must not wait for them.
pub(super) fn refuse_in_callback(action: &str) -> Result<()> {
    require!(
        !IS_IN_CALLBACK.get(),
        "a host callback cannot {action}, since the devices wait for it; pass it what it needs as an argument"
    );
    Ok(())
}

pub(super) struct ProgramState {
    pub(super) prepared: Arc<PreparedProgram>,
    /// The pool's copy, if it has one. The lock is held while it gets one.
    pub(super) handle: tokio::sync::Mutex<Option<Arc<ProgramLease>>>,
    /// About how long it runs, in nanoseconds.
    estimate: AtomicU64,
}

/// A checked graph, from [`Devices::compile`](super::Devices::compile). Clones share it.
#[derive(Clone)]
pub struct DeviceProgram {
    pub(super) state: Arc<ProgramState>,
    pub(super) callbacks: CallbackHandler,
}

impl DeviceProgram {
    pub(super) fn new(graph: &Graph, callbacks: CallbackHandler) -> Result<Self> {
        let prepared = PreparedProgram::new(graph)?;
        let ProgramSignature { parameters, results, .. } = &prepared.signature;
        require!(
            parameters
                .iter()
                .map(|parameter| &parameter.sharded)
                .chain(results)
                .all(|it| it.tiling.is_none()),
            "a program for leased devices takes and gives each device's own arrays, and not whole ones"
        );
        let estimate = AtomicU64::new(FIRST_ESTIMATE.as_nanos() as u64);
        Ok(Self {
            state: Arc::new(ProgramState { prepared, handle: Default::default(), estimate }),
            callbacks,
        })
    }

    /// The same program with a handler of its own, as in [`Client::with_callbacks`](crate::client::Client::with_callbacks).
    /// It returns the answer, for the callbacks that have one. It can neither launch a step nor read an array that is not ready.
    #[must_use]
    pub fn with_callbacks(
        self,
        handle: impl Fn(CallbackValues) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Self {
        let handle = move |values| {
            IS_IN_CALLBACK.set(true);
            let answer = handle(values);
            IS_IN_CALLBACK.set(false);
            answer
        };
        Self { callbacks: CallbackHandler(Arc::new(handle)), ..self }
    }

    /// The shape of each result on one device.
    pub fn results(&self) -> impl ExactSizeIterator<Item = &Shape> {
        self.signature().results.iter().map(|sharded| &sharded.shape)
    }

    /// The memory that one device needs, besides its arguments.
    pub fn working_bytes(&self) -> u64 {
        self.signature().peak_bytes
    }

    pub(super) fn signature(&self) -> &ProgramSignature {
        &self.state.prepared.signature
    }

    pub(super) fn has_callbacks(&self) -> bool {
        self.signature().callback_bytes.is_some()
    }

    pub(super) fn estimate(&self) -> Duration {
        Duration::from_nanos(self.state.estimate.load(Relaxed))
    }

    pub(super) fn set_estimate(&self, time: Duration) {
        self.state.estimate.store(time.as_nanos() as u64, Relaxed);
    }
}

impl fmt::Debug for DeviceProgram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceProgram").field("name", &self.signature().name).finish_non_exhaustive()
    }
}
