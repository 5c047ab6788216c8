//! The task that carries out the actions of a hosted rank's [`Life`], and gives it the time.

use std::future::pending;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::{BoxFuture, FutureExt};
use tokio::sync::oneshot;
use tokio_util::task::TaskTracker;

use super::Hosting;
use super::communicators::Communicators;
use super::life::{Life, LifeAction, LifeEvent};
use super::rank::HostedRank;
use crate::error::{Error, Result, error};
use crate::wire::proto::pool::v1::SeatPhase;

/// Runs until the rank is gone. `process` describes the rank in the cluster's status.
pub(super) async fn drive(hosting: Arc<Hosting>, rank: Arc<HostedRank>, process: String) {
    // The tasks that a member runs beside its calls. One of them keeps its place in the group.
    let tasks = TaskTracker::new();
    // The one slow operation that is under way. It ends with the event that answers it.
    let mut operation: BoxFuture<'_, LifeEvent> = join(&hosting, &rank, process, &tasks).boxed();
    let mut breaker = None;
    let mut changes = rank.subscribe();
    let mut is_stopping = false;
    loop {
        while let Some(action) = rank.poll_action() {
            match action {
                LifeAction::Report(phase) => hosting.report(&rank, phase, None),
                LifeAction::StopJoining => {
                    operation = pending().boxed();
                    rank.handle(LifeEvent::StoppedJoining);
                }
                LifeAction::Close { cause } => {
                    let communicators = rank.communicators().expect("only a rank that has joined is closed");
                    breaker = communicators.breaker();
                    operation = close(&hosting, communicators, cause).map(LifeEvent::Closed).boxed();
                }
                LifeAction::Abort(cause) => {
                    if let Some(breaker) = breaker.take() {
                        breaker.give_up(cause);
                    }
                }
                LifeAction::AwaitUnlisting => {
                    breaker = None;
                    tasks.close();
                    operation = tasks.wait().map(|()| LifeEvent::Unlisted).boxed();
                }
                LifeAction::ReportEnd { phase, failed_leave } => {
                    if phase == SeatPhase::Expired {
                        tracing::warn!("the lease of {} has ended", rank.member.name);
                    }
                    rank.forget_result();
                    hosting.report(&rank, phase, failed_leave);
                }
                LifeAction::Remove => {
                    hosting.dismiss(rank.seat, false);
                    return rank.handle(LifeEvent::Removed);
                }
            }
        }
        // An event since the last action has marked `changes`, so the loop comes round again for its actions.
        let timeout = changes.borrow().next_timeout();
        tokio::select! {
            event = &mut operation => {
                operation = pending().boxed();
                rank.handle(event);
            }
            () = sleep_until(timeout) => rank.handle(LifeEvent::Timeout),
            () = hosting.stop.cancelled(), if !is_stopping => {
                is_stopping = true;
                rank.handle(LifeEvent::Dismissed { is_drained: false });
            }
            _ = changes.changed() => {}
        }
    }
}

async fn sleep_until(timeout: Option<Instant>) {
    match timeout {
        Some(timeout) => tokio::time::sleep_until(timeout.into()).await,
        None => pending().await,
    }
}

async fn join(hosting: &Hosting, rank: &HostedRank, process: String, tasks: &TaskTracker) -> LifeEvent {
    // Until a request has come, no connection is known whose end would show that the client is gone.
    if rank.member.depends_on_connection(0) {
        drop(rank.subscribe().wait_for(Life::has_had_request).await);
    }
    let join_request = rank.member.join_request(process);
    let place = (&hosting.context.node, hosting.host.as_str());
    let server = hosting.server.acting_for(rank.member.owner());
    let joined = join_request.join(rank.member.is_newcomer, &server, place, tasks).await;
    LifeEvent::Joined(joined.map(|communicator| rank.set_communicators(Communicators::new(communicator))))
}

/// Closes the communicators on a thread, since that blocks.
async fn close(hosting: &Hosting, communicators: Arc<Communicators>, cause: Option<Error>) -> Result<()> {
    let (report, closed) = oneshot::channel();
    hosting.context.threads.spawn(move || communicators.end(cause), |outcome| drop(report.send(outcome)))?;
    closed.await.unwrap_or_else(|_| Err(error!(Internal, "the closing thread vanished")))
}
