//! The connections that a server takes, and the role that each call needs.

use std::io;
use std::time::Duration;

use futures_util::StreamExt;
use http::Request;
use http::header::AUTHORIZATION;
use tokio::net::{TcpListener, TcpStream};
use tonic::transport::server::{Connected, TcpConnectInfo};

use crate::error::Result;
use crate::security::{Caller, Gate, Plane, Role, Stream, Tls};
use crate::system::net;

const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(10);
/// Further connections wait in the kernel's backlog.
const HANDSHAKES_MAX: usize = 4096;

/// In the extensions of every request.
#[derive(Clone)]
pub(crate) struct Origin {
    caller: Caller,
    tcp: TcpConnectInfo,
}

impl Connected for Stream {
    type ConnectInfo = Origin;

    fn connect_info(&self) -> Origin {
        Origin { caller: self.caller(), tcp: self.tcp().connect_info() }
    }
}

/// A handshake that stalls or fails holds up no other.
pub(crate) fn connections(
    listener: TcpListener,
    tls: Option<Tls>,
) -> impl tokio_stream::Stream<Item = io::Result<Stream>> {
    let accepted = futures_util::stream::unfold(listener, async |listener| {
        Some((net::accept(|| listener.accept()).await.0, listener))
    });
    accepted.map(move |tcp| shake_hands(tcp, tls.clone())).buffer_unordered(HANDSHAKES_MAX).filter_map(
        async |stream| {
            stream.inspect_err(|error| tracing::debug!(%error, "closed a connection")).ok().map(Ok)
        },
    )
}

async fn shake_hands(tcp: TcpStream, tls: Option<Tls>) -> io::Result<Stream> {
    tcp.set_nodelay(true)?;
    match tls {
        None => Ok(Stream::Plain(tcp)),
        Some(tls) => tokio::time::timeout(HANDSHAKE_TIME_MAX, tls.accept(tcp, Plane::Control)).await?,
    }
}

/// Comes before anything reads the request's body.
pub(super) fn admit<B>(gate: &Gate, request: &mut Request<B>) -> Result<()> {
    let origin = request.extensions_mut().remove::<Origin>();
    let caller = origin.as_ref().map_or(Caller::Plain, |origin| origin.caller);
    // This is where `remote_addr` looks.
    origin.map(|origin| request.extensions_mut().insert(origin.tcp));
    let header = request.headers_mut().remove(AUTHORIZATION);
    let token = header.as_ref().and_then(|value| value.to_str().ok()?.split_once(' '));
    let token =
        token.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    gate.admit(caller, token.map(str::as_bytes), role_for(request.uri().path()))
}

fn role_for(path: &str) -> Role {
    match path.trim_start_matches('/').split_once('/').unwrap_or_default() {
        ("grpc.health.v1.Health", _) => Role::Stranger,
        ("crossrep.pool.v1.PoolService", _) | ("crossrep.v1.ClusterService", "DrainWorker") => Role::Worker,
        _ => Role::Client,
    }
}
