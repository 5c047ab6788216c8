//! The tower layer around every call: it checks the caller, traces the call, keeps its deadline, and counts its size.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use http::{Request, Response};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::body::Body;
use tonic::{Code, Status};
use tower::{Layer, Service};
use tracing::{Instrument, Span};

use super::access::ConnectionInfo;
use super::authorization;
use super::metering::CallBudget;
use crate::cluster::services::account::CallAccount;
use crate::cluster::services::spans;
use crate::error::{Error, Quoted, error};
use crate::security::{Authorizer, Caller};

/// How much earlier than the caller's deadline the layer gives up. tonic has a timer of its own, which answers
/// `CANCELLED` and not `DEADLINE_EXCEEDED`, so this one must fire on an earlier tick.
const HEAD_START: Duration = Duration::from_millis(2);
/// The headers by which proxies mark what they pass on.
const PROXY_HEADERS: [&str; 4] = ["forwarded", "via", "x-forwarded-for", "x-forwarded-proto"];

/// When the layer will give up on the handler. It is in the extensions of a request that came with a `grpc-timeout`.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(pub(crate) Instant);

/// Who has made a request that has passed the layer.
pub(crate) fn caller_of<T>(request: &tonic::Request<T>) -> Caller {
    *request.extensions().get().expect("the layer has authorized the request")
}

/// The connection on which a client has made a request. Keep this for as long as the request lasts.
///
/// A proxy's connection outlives its clients. So a request that a proxy has marked counts as having one of its own.
pub(crate) struct ClientConnection {
    /// Cancelled once the connection has closed. All requests of one connection have equal tokens.
    pub(crate) end: CancellationToken,
    _request: Option<DropGuard>,
}

impl ClientConnection {
    pub(crate) fn of<T>(request: &tonic::Request<T>) -> Self {
        let closed = &request.extensions().get::<ConnectionInfo>().expect("the connection gave it").closed;
        if !PROXY_HEADERS.iter().any(|&name| request.metadata().contains_key(name)) {
            return Self { end: closed.clone(), _request: None };
        }
        let end = closed.child_token();
        Self { _request: Some(end.clone().drop_guard()), end }
    }
}

/// Wraps a service in a [`CallService`].
#[derive(Clone)]
pub(super) struct CallLayer {
    memory: CallBudget,
    authorizer: Arc<Authorizer>,
}

impl CallLayer {
    pub(super) fn new(authorizer: Authorizer, memory: CallBudget) -> Self {
        Self { memory, authorizer: Arc::new(authorizer) }
    }
}

impl<S> Layer<S> for CallLayer {
    type Service = CallService<S>;

    fn layer(&self, inner: S) -> CallService<S> {
        CallService { inner, memory: self.memory.clone(), authorizer: Arc::clone(&self.authorizer) }
    }
}

/// Does for each call what this module describes, and passes it on to `inner`.
#[derive(Clone)]
pub(super) struct CallService<S> {
    inner: S,
    memory: CallBudget,
    authorizer: Arc<Authorizer>,
}

impl<S> Service<Request<Body>> for CallService<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Error: 'static, Future: Send + 'static>,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, S::Error>> + Send>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let started = Instant::now();
        let admitted = authorization::authorize(&self.authorizer, &mut request).and_then(|caller| {
            let connection: &ConnectionInfo = request.extensions().get().expect("the connection gave it");
            self.memory.admit(request.uri().path(), caller.owner, &connection.memory, connection.distance)
        });
        let meter = match admitted {
            Ok(meter) => meter,
            Err(refusal) => return Box::pin(async { Ok(Status::from(refusal).into_http()) }),
        };
        let span = span_of(&request);
        let timeout =
            request.headers().get("grpc-timeout").and_then(|value| parse_timeout(value.to_str().ok()?));
        let deadline = timeout.map(|timeout| started + timeout.saturating_sub(HEAD_START));
        if let Some(deadline) = deadline {
            request.extensions_mut().insert(Deadline(deadline));
        }
        if let Some(meter) = &meter {
            request = request.map(|body| meter.meter_request(body));
        }
        let uri = request.uri().clone();
        let account = meter.as_ref().map(|meter| meter.account.clone());
        let handler = CallAccount::scope(account, self.inner.call(request));
        let call = async move {
            let response = match deadline {
                None => handler.await?,
                Some(deadline) => match tokio::time::timeout_at(deadline.into(), handler).await {
                    Ok(response) => response?,
                    Err(_) => Status::from(error!(Timeout, "the call's deadline passed")).into_http(),
                },
            };
            // A call that fails at once has its status in the headers; a stream that fails later does not.
            let code = response
                .headers()
                .get("grpc-status")
                .map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
            tracing::debug!(method = %Quoted(uri.path()), ?code, elapsed = ?started.elapsed(), "answered");
            if code != Code::Ok {
                spans::mark_failed(&Span::current(), format_args!("{code:?}"));
            }
            // Only tonic uses this code, for a message over the limit, and it does not say what to do instead.
            if code == Code::OutOfRange {
                let refusal =
                    Status::from_header_map(response.headers()).unwrap_or_else(|| Status::new(code, ""));
                return Ok(Status::from(Error::from(refusal)).into_http());
            }
            let Some(meter) = meter else { return Ok(response) };
            let (head, body) = response.into_parts();
            Ok(Response::from_parts(head, meter.meter_response(body).await))
        };
        Box::pin(call.instrument(span))
    }
}

/// The span of a call, as a child of the caller's. Health checks and the internal services get none, since they are
/// part of nobody's trace.
fn span_of(request: &Request<Body>) -> Span {
    let method = request.uri().path().trim_start_matches('/');
    if !method.starts_with("crossrep.v1.") {
        return Span::none();
    }
    let span = tracing::debug_span!("call", otel.name = method, otel.kind = "server");
    if !span.is_disabled() {
        spans::adopt(&span, &spans::carrier_in(request.headers()));
    }
    span
}

/// Reads a `grpc-timeout` header: up to eight digits and a unit.
fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let count: u64 = digits.parse().ok().filter(|_| digits.len() <= 8)?;
    match unit {
        "H" => Some(Duration::from_secs(count * 3600)),
        "M" => Some(Duration::from_secs(count * 60)),
        "S" => Some(Duration::from_secs(count)),
        "m" => Some(Duration::from_millis(count)),
        "u" => Some(Duration::from_micros(count)),
        "n" => Some(Duration::from_nanos(count)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_are_read_in_every_unit() {
        for text in ["1H", "60M", "3600S", "3600000m"] {
            assert_eq!(parse_timeout(text), Some(Duration::from_secs(3600)));
        }
        assert_eq!(parse_timeout("5u"), parse_timeout("5000n"));
        for text in ["", "S", "5", "5s", "-5S", "123456789S", "5é"] {
            assert_eq!(parse_timeout(text), None, "{text}");
        }
    }
}
