//! The gRPC server that the coordinator and the workers share, with health and reflection beside their services.
//!
//! `access` accepts the connections. Each request then passes two tower layers: `call`, which authorizes, traces and
//! limits it, and `revocation`, which ends it if its credentials are withdrawn.

pub(crate) mod access;
mod authorization;
pub(crate) mod call;
pub(crate) mod metering;
pub(crate) mod revocation;

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::try_join;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;
use tower::util::MapResponseLayer;

use self::call::CallLayer;
use self::metering::CallBudget;
use self::revocation::OpenCalls;
use crate::cluster::transfer::pacing;
use crate::error::{Result, error};
use crate::security::Authorizer;
use crate::system::distance::Distance;
use crate::system::heap;
use crate::wire::proto::DESCRIPTORS;
use crate::wire::tuning::{self, Window};

/// How many calls one connection may have open. The coordinator may relay a call for every rank of the largest group to
/// one worker, and those wait for each other.
const STREAMS_PER_CONNECTION_MAX: u32 = 8192;

/// The window of a far client's streams. A stream moves at most one window in a round trip.
pub(crate) const FAR_WINDOW: Window = Window::Wide;

/// How long a server that stops gives its connections to send their GOAWAY.
const FAREWELL_TIME: Duration = Duration::from_millis(100);

const TENDING_INTERVAL: Duration = Duration::from_millis(500);

/// How far a server is on its way out. Its health checks say `SERVING` only at first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ServerPhase {
    Serving,
    /// It still takes calls, but new work should go elsewhere.
    Draining,
    /// It tells its connections to make no more calls, and ends.
    Stopping,
}

/// Serves until `phase` is [`ServerPhase::Stopping`]. `services` has the names that health and reflection show.
/// `near_window` is for the clients that are not far.
pub(crate) async fn serve(
    listener: TcpListener,
    routes: Routes,
    services: &[&str],
    near_window: Window,
    authorizer: Authorizer,
    memory: CallBudget,
    phase: watch::Receiver<ServerPhase>,
) -> Result<()> {
    let (reporter, health) = tonic_health::server::health_reporter();
    report_health(&reporter, services, ServerPhase::Serving).await;
    let stopping = CancellationToken::new();
    let follow_phase = async {
        let mut phase = phase;
        while !stopping.is_cancelled() {
            let present =
                phase.changed().await.map_or(ServerPhase::Stopping, |()| *phase.borrow_and_update());
            report_health(&reporter, services, present).await;
            if present == ServerPhase::Stopping {
                stopping.cancel();
            }
        }
        tokio::time::sleep(FAREWELL_TIME).await;
    };
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // Lets grpcurl show the details of errors.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
            .with_service_name("grpc.health.v1.Health");
        services.iter().fold(builder, |builder, &service| builder.with_service_name(service))
    };
    let unreadable = |cause| error!(Internal, "cannot read the built-in descriptors: {cause}");
    let routes = routes
        .add_service(health)
        .add_service(reflection().build_v1().map_err(unreadable)?)
        .add_service(reflection().build_v1alpha().map_err(unreadable)?);
    let (calls, open_calls) = (CallLayer::new(authorizer.clone(), memory.clone()), OpenCalls::default());
    let server = |window: Window, connections| {
        Server::builder()
            .initial_stream_window_size(window.bytes())
            .initial_connection_window_size(tuning::CONNECTION_WINDOW_BYTES)
            .max_frame_size(tuning::FRAME_BYTES_MAX)
            .max_concurrent_streams(STREAMS_PER_CONNECTION_MAX)
            // By default, a client that cancels over 20 calls at once has its connection closed.
            .http2_max_pending_accept_reset_streams(Some(STREAMS_PER_CONNECTION_MAX as usize))
            .http2_keepalive_interval(Some(tuning::PING_INTERVAL))
            .http2_keepalive_timeout(Some(tuning::PING_TIMEOUT))
            .layer(calls.clone())
            .layer(open_calls.clone())
            .layer(MapResponseLayer::new(pacing::pace_marked_response))
            .add_routes(routes.clone())
            .serve_with_incoming_shutdown(
                ReceiverStream::new(connections).map(Ok::<_, Infallible>),
                stopping.cancelled(),
            )
    };
    // tonic gives all of a server's connections one window, so the far ones go to a second server.
    let (to_near_server, near) = mpsc::channel(1);
    let (to_far_server, far) = mpsc::channel(1);
    let accept = async {
        let mut connections = pin!(access::connections(listener, authorizer.clone()));
        while let Some(Ok(connection)) = connections.next().await {
            let server = if connection.distance == Distance::Far { &to_far_server } else { &to_near_server };
            drop(server.send(connection).await);
        }
    };
    let failed = |cause| error!(Io, "the gRPC server failed: {cause}");
    tokio::select! {
        () = accept => Ok(()),
        () = follow_phase => Ok(()),
        ended = try_join(server(near_window, near), server(FAR_WINDOW, far)) => ended.map(drop).map_err(failed),
        never = open_calls.keep_checking(&authorizer) => match never {},
        never = tend_memory(&authorizer, &memory) => match never {},
    }
}

/// Follows the number of owners, and returns freed memory to the system.
async fn tend_memory(authorizer: &Authorizer, memory: &CallBudget) -> Infallible {
    loop {
        memory.budget.set_shared(authorizer.owners().len() > 1);
        heap::trim_if_shrunk();
        tokio::time::sleep(TENDING_INTERVAL).await;
    }
}

async fn report_health(reporter: &HealthReporter, services: &[&str], phase: ServerPhase) {
    let status =
        if phase == ServerPhase::Serving { ServingStatus::Serving } else { ServingStatus::NotServing };
    // The empty name stands for the whole server.
    reporter.set_service_status("", status).await;
    for service in services {
        reporter.set_service_status(service, status).await;
    }
}
