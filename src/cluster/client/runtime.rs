//! The client's own runtime. Callers wait on a plain channel, so it does not matter what runtime they are in.

use std::sync::mpsc::{self, RecvTimeoutError};

use tokio::runtime::{Builder, Handle, Runtime};

use crate::error::{Result, error};
use crate::system::{interrupt, limits};

/// A few threads are enough, since they only move bytes, and only a few shards at a time.
const THREADS_MAX: usize = 8;

/// A tokio runtime that may be dropped anywhere. It is `None` only during the drop.
pub(super) struct ClientRuntime(Option<Runtime>);

impl ClientRuntime {
    pub(super) fn start() -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(limits::cores().min(THREADS_MAX)).thread_name("crossrep-client").enable_all();
        Ok(Self(Some(builder.build()?)))
    }

    pub(super) fn handle(&self) -> &Handle {
        self.0.as_ref().expect("only drop takes the runtime").handle()
    }

    /// Runs `work` on the runtime, and blocks until it ends or `is_interrupted` says yes. Whatever the outcome, `work`
    /// has been dropped when this returns.
    pub(super) fn wait<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
        is_interrupted: &dyn Fn() -> bool,
    ) -> Result<T> {
        let runtime = self.handle();
        let (sender, outcome) = mpsc::channel();
        let task = runtime.spawn(work);
        let handle = task.abort_handle();
        runtime.spawn(async move { drop(sender.send(task.await)) });
        let may_go_on = || if is_interrupted() { Err(interrupt::interrupted()) } else { Ok(()) };
        let ended = interrupt::wait(may_go_on, |limit| match outcome.recv_timeout(limit) {
            Ok(Ok(outcome)) => Some(outcome),
            Ok(Err(cause)) => Some(Err(error!(Internal, "the client failed: {cause}"))),
            Err(RecvTimeoutError::Disconnected) => Some(Err(error!(Internal, "the client has stopped"))),
            Err(RecvTimeoutError::Timeout) => None,
        });
        ended.unwrap_or_else(|interruption| {
            handle.abort();
            drop(outcome.recv());
            Err(interruption)
        })
    }
}

impl Drop for ClientRuntime {
    /// Does not wait for the runtime's threads, because that would panic inside another runtime.
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
