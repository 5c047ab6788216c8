//! An embedded rank's thread, which joins the group and then runs the monitor of each epoch.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::error::{Result, error};
use crate::rank::Communicator;
use crate::rank::membership::{Membership, RankHost, RankPort, RankRuntime};
use crate::rank::pending::{Pending, Promise};
use crate::rank::rendezvous::RankAssignment;
use crate::system::limits;

/// A thread with a runtime. It ends when this is dropped. The ranks that a process has in several groups may share one.
#[derive(Debug)]
pub(in crate::rank) struct RankThread {
    runtime: Handle,
    running: Option<(DropGuard, JoinHandle<()>)>,
}

impl RankThread {
    fn start() -> Result<Arc<Self>> {
        limits::raise_descriptor_limit();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (handle, stop) = (runtime.handle().clone(), CancellationToken::new());
        let guard = stop.clone().drop_guard();
        let thread = thread::Builder::new().name("crossrep-rank".into()).spawn(move || {
            runtime.block_on(stop.cancelled());
            // A name lookup that is stuck must not hold up the rank.
            runtime.shutdown_background();
        });
        let thread = thread.map_err(|cause| error!(ResourceExhausted, "cannot start a thread: {cause}"))?;
        Ok(Arc::new(Self { runtime: handle, running: Some((guard, thread)) }))
    }
}

impl Drop for RankThread {
    fn drop(&mut self) {
        let Some((stop, thread)) = self.running.take() else { return };
        drop(stop);
        if thread.thread().id() != thread::current().id() {
            drop(thread.join());
        }
    }
}

/// A rank's place on its thread. Dropping it waits for the rank's tasks, so that the monitor's last messages go out before
/// the process exits.
pub(in crate::rank) struct ThreadPlace {
    /// Its sender is dropped once the tasks have ended.
    tasks: Mutex<mpsc::Receiver<()>>,
    pub thread: Arc<RankThread>,
}

impl Drop for ThreadPlace {
    fn drop(&mut self) {
        _ = self.tasks.get_mut().recv();
    }
}

/// Runs `joining` on the given thread, or else on a new one.
pub(super) fn start_rank(
    thread: Option<Arc<RankThread>>,
    joining: impl Future<Output = Result<(RankAssignment, RankPort)>> + Send + 'static,
) -> Pending<Communicator> {
    let thread = match thread.map_or_else(RankThread::start, Ok) {
        Ok(thread) => thread,
        Err(error) => return Pending::ready(Err(error)),
    };
    let (promise, pending) = Pending::new();
    let withdrawal = CancellationToken::new();
    let pending = pending.cancelling(withdrawal.clone().drop_guard());
    thread.runtime.clone().spawn(run_rank(joining, promise, thread, withdrawal));
    pending
}

/// Joins, and then runs the monitor.
async fn run_rank(
    joining: impl Future<Output = Result<(RankAssignment, RankPort)>>,
    promise: Promise<Communicator>,
    thread: Arc<RankThread>,
    withdrawal: CancellationToken,
) {
    let (assignment, port) = match withdrawal.run_until_cancelled(joining).await {
        Some(Ok(joined)) => joined,
        Some(Err(error)) => return promise.keep(Err(error)),
        None => return,
    };
    let (handle, monitor) = assignment.into_monitor();
    let (tasks, (_are_running, have_ended)) = (TaskTracker::new(), mpsc::channel());
    let host = RankHost::Thread(ThreadPlace { tasks: Mutex::new(have_ended), thread });
    let membership = Membership::new(handle, RankRuntime::new(port, tasks.clone(), host), None);
    // Entering the group blocks, and so does closing a communicator that nobody waits for any more. Both need the
    // monitor, which runs on this thread, so they happen on another.
    drop(tokio::task::spawn_blocking(move || promise.keep(Ok(Communicator::enter(membership)))));
    tasks.spawn(monitor);
    tasks.close();
    tasks.wait().await;
}
