//! A connection to a gRPC server, which puts the token and the trace on every call.

use std::task::{Context, Poll};
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, Uri};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncBufReadExt;
use tonic::body::Body;
use tonic::transport::{self, Endpoint};
use tower::{Service, ServiceExt};

use super::connect::Address;
use super::trace;
use super::tuning::{self, Window};
use crate::error::{Error, ErrorKind, Quoted, Result, error};
use crate::security::{Pass, Plane, Stream, handshake_failure};
use crate::system::{fork, net};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// For a server's first words, which a proxy may hold back until the client has spoken.
const GREETING_WAIT_MAX: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(crate) struct Channel {
    inner: transport::Channel,
    pass: Pass,
}

impl Channel {
    pub(super) async fn open(server: &Address) -> Result<Self> {
        let pass = server.pass.clone();
        let connector = tower::service_fn(move |uri| dial(uri, pass.clone()));
        let inner =
            endpoint(server, Window::Wide)?.connect_with_connector(connector).await.map_err(|failure| {
                let cause = root_cause(&failure);
                let kind = cause.downcast_ref().map_or(ErrorKind::Unavailable, Error::kind);
                Error::new(kind, format_args!("cannot reach {server}: {cause}"))
            })?;
        Ok(Self { inner, pass: server.pass.clone() })
    }

    pub(super) fn lazy(server: &Address, window: Window) -> Result<Self> {
        let pass = server.pass.clone();
        let connector = tower::service_fn(move |uri| dial(uri, pass.clone()));
        let inner = endpoint(server, window)?.connect_with_connector_lazy(connector);
        Ok(Self { inner, pass: server.pass.clone() })
    }
}

/// For a library that makes its own calls.
impl From<Channel> for transport::Channel {
    fn from(channel: Channel) -> Self {
        channel.inner
    }
}

impl Service<Request<Body>> for Channel {
    type Response = http::Response<Body>;
    type Error = transport::Error;
    type Future = transport::channel::ResponseFuture;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        if let Some(Ok(mut value)) =
            self.pass.token().map(|token| HeaderValue::try_from(format!("Bearer {token}")))
        {
            value.set_sensitive(true);
            request.headers_mut().insert(AUTHORIZATION, value);
        }
        trace::attach(request.headers_mut());
        self.inner.call(request)
    }
}

fn root_cause<'a>(failure: &'a (dyn std::error::Error + 'static)) -> &'a (dyn std::error::Error + 'static) {
    std::iter::successors(Some(failure), |cause| cause.source()).last().unwrap_or(failure)
}

fn endpoint(server: &Address, window: Window) -> Result<Endpoint> {
    let invalid = |_| error!(InvalidArgument, "{} is not a valid host", Quoted(&server.host));
    // To tonic it is always a plain connection, since `dial` does the TLS.
    let plain: Uri =
        format!("http://{}", net::authority(&server.host, server.port)).parse().map_err(invalid)?;
    Ok(Endpoint::from(plain)
        .origin(server.to_string().parse().map_err(invalid)?)
        .connect_timeout(CONNECT_TIMEOUT)
        .initial_stream_window_size(window.bytes())
        .initial_connection_window_size(tuning::CONNECTION_WINDOW_BYTES)
        .max_frame_size(tuning::FRAME_BYTES_MAX)
        .http2_keep_alive_interval(tuning::PING_INTERVAL)
        .keep_alive_timeout(tuning::PING_TIMEOUT)
        .keep_alive_while_idle(true))
}

async fn dial(uri: Uri, pass: Pass) -> Result<TokioIo<Stream>> {
    let connected = HttpConnector::new().oneshot(uri).await;
    let tcp = connected.map_err(|failure| error!(Unavailable, "{}", root_cause(&failure)))?.into_inner();
    fork::close_in_children(&tcp);
    tcp.set_nodelay(true).map_err(|cause| error!(Unavailable, "{cause}"))?;
    let Some((tls, expected)) = pass.tls else { return Ok(TokioIo::new(Stream::Plain(tcp))) };
    let mut stream = tls.connect(tcp, Plane::Control, expected).await.map_err(handshake_failure)?;
    // A server refuses a certificate only after the client's handshake is over. Later, that would look like any
    // broken connection.
    if let Stream::Tls(stream) = &mut stream
        && let Ok(Err(cause)) = tokio::time::timeout(GREETING_WAIT_MAX, stream.fill_buf()).await
    {
        return Err(handshake_failure(cause));
    }
    Ok(TokioIo::new(stream))
}
