//! Counts each connection, request and response against its owner's part of the server's budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use parking_lot::Mutex;
use tokio_stream::StreamExt;
use tonic::Status;
use tonic::body::Body;

use crate::cluster::budget::{Budget, Purpose, Reservation};
use crate::cluster::services::account::{CallAccount, StreamCost, StreamTerms};
use crate::error::{Result, error};
use crate::security::Owner;
use crate::system::distance::Distance;

/// What an idle connection takes, with its buffers for TLS and HTTP/2.
const CONNECTION_BYTES: u64 = 48 << 10;
/// How long a client may stall in the middle of a request, before it loses its memory. Only whole frames show, and the
/// largest takes 17 s through a tunnel of 0.5 Mbit/s.
const PAUSE_MAX: Duration = Duration::from_secs(20);

/// The memory that a server has for calls, and what its streams take.
#[derive(Clone)]
pub(crate) struct CallBudget {
    pub(crate) budget: Budget,
    pub(crate) stream_cost: fn(Distance) -> StreamCost,
}

/// What one connection has reserved.
#[derive(Default)]
pub(super) struct ConnectionMemory {
    /// For the connection itself. The owner of its first call pays for that.
    own: Mutex<Option<Reservation>>,
    /// Set if there was no room for that. The connection is then closed.
    pub(super) is_refused: AtomicBool,
    stream_bytes: Arc<AtomicU64>,
}

/// How a method's messages flow.
#[derive(Clone, Copy, PartialEq)]
enum Flow {
    /// One request, and one response.
    Unary,
    /// Small messages, for as long as the call lasts.
    Messages,
    /// The pieces of tensors.
    Tensors,
}

/// `None` for the calls that must get through however full the server is.
fn flow_of(path: &str) -> Option<Flow> {
    match path.trim_start_matches('/').split_once('/').unwrap_or_default() {
        ("grpc.health.v1.Health" | "crossrep.pool.v1.PoolService", _) => None,
        ("crossrep.v1.TransferService", _) | (_, "Session") => Some(Flow::Tensors),
        (_, "Join" | "LeaseDevices" | "ReadVersion" | "WatchRun" | "ServerReflectionInfo") => {
            Some(Flow::Messages)
        }
        _ => Some(Flow::Unary),
    }
}

/// Counts the messages of one call.
pub(super) struct CallMeter {
    pub(super) account: CallAccount,
    flow: Flow,
}

impl CallBudget {
    /// Admits a call to the method at `path`, unless there is no room for it. It gives no meter for a call that is not counted.
    pub(super) fn admit(
        &self,
        path: &str,
        owner: Owner,
        connection: &ConnectionMemory,
        distance: Distance,
    ) -> Result<Option<CallMeter>> {
        let Some(flow) = flow_of(path) else { return Ok(None) };
        let mut own = connection.own.lock();
        if own.is_none() {
            let mut reservation = self.budget.open(owner, Purpose::Call);
            reservation
                .grow_a_little(CONNECTION_BYTES)
                .inspect_err(|_| connection.is_refused.store(true, Relaxed))?;
            *own = Some(reservation);
        }
        let stream = (flow == Flow::Tensors).then(|| StreamTerms {
            cost: (self.stream_cost)(distance),
            connection_bytes: Arc::clone(&connection.stream_bytes),
        });
        Ok(Some(CallMeter { account: CallAccount::open(&self.budget, owner, stream)?, flow }))
    }
}

/// The bytes of a response's frame. HTTP/2 holds them until the client reads them, which may be after the call has ended.
struct CountedFrame {
    bytes: Bytes,
    _account: CallAccount,
}

impl AsRef<[u8]> for CountedFrame {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl CallMeter {
    /// Wraps a request's body, so that it fails where its bytes would not fit.
    pub(super) fn meter_request(&self, body: Body) -> Body {
        // The messages of such a call are small, and not all have a codec that says where each ends.
        if self.flow == Flow::Messages {
            return body;
        }
        let account = self.account.clone();
        let count = move |frame: Result<Frame<Bytes>, Status>| {
            let frame = frame?;
            account.note_received(frame.data_ref().map_or(0, Bytes::len))?;
            Ok::<_, Status>(frame)
        };
        if self.flow == Flow::Tensors {
            return Body::new(StreamBody::new(BodyStream::new(body).map(count)));
        }
        let stalled = |_| error!(Timeout, "the request stood still for {PAUSE_MAX:?}");
        let frames =
            BodyStream::new(body).timeout(PAUSE_MAX).map(move |frame| count(frame.map_err(stalled)?));
        Body::new(StreamBody::new(frames))
    }

    /// Wraps a response's body, so that it ends with a refusal where its bytes would not fit.
    pub(super) async fn meter_response(self, mut body: Body) -> Body {
        if body.is_end_stream() {
            return body;
        }
        let Self { account, flow } = self;
        let count = move |frame: Result<Frame<Bytes>, Status>| {
            let bytes = match frame?.into_data() {
                Ok(bytes) => bytes,
                Err(trailers) => return Ok(trailers),
            };
            let Err(refusal) = account.note_sent(bytes.len()) else {
                return Ok(Frame::data(Bytes::from_owner(CountedFrame { bytes, _account: account.clone() })));
            };
            let mut trailers = HeaderMap::new();
            Status::from(refusal).add_header(&mut trailers).map(|()| Frame::trailers(trailers))
        };
        // A single response is in memory already, so it is counted now and not when the client is ready for it.
        let first = if flow == Flow::Unary { body.frame().await.map(&count) } else { None };
        Body::new(StreamBody::new(tokio_stream::iter(first).chain(BodyStream::new(body).map(count))))
    }
}
