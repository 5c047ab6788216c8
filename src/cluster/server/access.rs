//! Accepts a server's connections: the TLS handshake, who the caller is, and a time limit for callers without
//! credentials.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Sleep;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::transport::server::{Connected, TcpConnectInfo};

use super::metering::ConnectionMemory;
use crate::error::{Error, ErrorKind};
use crate::metrics::metrics;
use crate::security::{Authorizer, CallerIdentity, Plane, Stream, handshake_failure};
use crate::system::distance::{self, Distance};
use crate::system::net;
use crate::wire::liveness::WatchedStream;

const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(10);
/// How many handshakes may be under way. Further connections wait in the kernel's backlog.
const HANDSHAKES_MAX: usize = 4096;
/// A connection on which nobody has presented a client's credentials is closed after this long, so that strangers
/// cannot use up a server's file descriptors.
const ANONYMOUS_TIME_MAX: Duration = Duration::from_secs(60);
/// So many connections may stay longer, if they check the server's health.
const HEALTH_CHECKERS_MAX: usize = 256;
/// A connection for which there is no memory stays this long, so that its client gets the refusal.
const REFUSED_TIME_MAX: Duration = Duration::from_millis(500);
/// A connection gives way to other tasks each time that it has read this much. HTTP/2 would otherwise fill the windows of
/// all its streams before any of them was read.
const READ_BYTES_PER_TURN: usize = 256 << 10;

/// What is known of a request's connection. tonic puts it into the extensions of every request.
#[derive(Clone)]
pub(crate) struct ConnectionInfo {
    pub(super) caller: CallerIdentity,
    pub(super) tcp: TcpConnectInfo,
    pub(crate) distance: Distance,
    pub(super) probation: Arc<Probation>,
    pub(super) memory: Arc<ConnectionMemory>,
    /// Set if it ends with a reset. Its client did not choose that, and may come back.
    pub(crate) was_reset: Arc<AtomicBool>,
    /// Cancelled once it has closed, for whatever reason.
    pub(super) closed: CancellationToken,
}

/// Whether a connection may outlast [`ANONYMOUS_TIME_MAX`].
#[derive(Default)]
pub(super) struct Probation {
    /// Whether some request on it has presented a client's credentials.
    pub(super) is_authenticated: AtomicBool,
    /// Set if it has checked the server's health, and there was room for one more such connection.
    health_checker: OnceLock<SemaphorePermit<'static>>,
}

impl Probation {
    /// Load balancers keep a connection for their health checks, and take its end for a failure.
    pub(super) fn note_health_check(&self) {
        static HEALTH_CHECKERS: Semaphore = Semaphore::const_new(HEALTH_CHECKERS_MAX);
        if !self.is_passed()
            && let Ok(permit) = HEALTH_CHECKERS.try_acquire()
        {
            drop(self.health_checker.set(permit));
        }
    }

    fn is_passed(&self) -> bool {
        self.is_authenticated.load(Relaxed) || self.health_checker.get().is_some()
    }
}

/// A connection that is ready for HTTP/2. Its reads and writes fail once it has been anonymous for too long.
pub(crate) struct AcceptedConnection {
    stream: WatchedStream,
    pub(super) distance: Distance,
    caller: CallerIdentity,
    probation: Arc<Probation>,
    memory: Arc<ConnectionMemory>,
    was_reset: Arc<AtomicBool>,
    closed: DropGuard,
    anonymous_timeout: Pin<Box<Sleep>>,
    /// Set once there has been no memory for it.
    refused_timeout: Option<Pin<Box<Sleep>>>,
    /// What it has read since it last gave way.
    read_bytes: usize,
}

impl AcceptedConnection {
    async fn new(
        stream: Stream,
        distance: Distance,
        authorizer: &Authorizer,
        anonymous_timeout: Duration,
    ) -> Self {
        let caller = authorizer.identify(&stream).await;
        Self {
            stream: WatchedStream::new(stream, Arc::default(), Arc::default()),
            distance,
            caller,
            probation: Arc::default(),
            memory: Arc::default(),
            was_reset: Arc::default(),
            closed: CancellationToken::new().drop_guard(),
            refused_timeout: None,
            read_bytes: 0,
            anonymous_timeout: Box::pin(tokio::time::sleep(anonymous_timeout)),
        }
    }

    /// Runs `action` on the stream, unless its time is up. Every use goes through this, since a connection may be stuck in
    /// a read or in a write.
    fn drive<T>(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        action: impl FnOnce(Pin<&mut WatchedStream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let this = self.get_mut();
        if !this.probation.is_passed() && this.anonymous_timeout.as_mut().poll(context).is_ready() {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        if this.memory.is_refused.load(Relaxed) {
            let timeout =
                this.refused_timeout.get_or_insert_with(|| Box::pin(tokio::time::sleep(REFUSED_TIME_MAX)));
            if timeout.as_mut().poll(context).is_ready() {
                return Poll::Ready(Err(io::ErrorKind::OutOfMemory.into()));
            }
        }
        action(Pin::new(&mut this.stream), context).map_err(|error| {
            if matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::ConnectionAborted) {
                this.was_reset.store(true, Relaxed);
            }
            error
        })
    }
}

impl Connected for AcceptedConnection {
    type ConnectInfo = ConnectionInfo;

    fn connect_info(&self) -> ConnectionInfo {
        let caller = self.caller.clone();
        let tcp = self.stream.stream().tcp().connect_info();
        let (probation, was_reset) = (Arc::clone(&self.probation), Arc::clone(&self.was_reset));
        ConnectionInfo {
            caller,
            tcp,
            distance: self.distance,
            probation,
            memory: Arc::clone(&self.memory),
            was_reset,
            closed: self.closed.token().clone(),
        }
    }
}

impl AsyncRead for AcceptedConnection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.read_bytes >= READ_BYTES_PER_TURN {
            self.read_bytes = 0;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = into.filled().len();
        let outcome = self.as_mut().drive(context, |stream, context| stream.poll_read(context, into));
        self.read_bytes = if outcome.is_ready() { self.read_bytes + into.filled().len() - before } else { 0 };
        outcome
    }
}

impl AsyncWrite for AcceptedConnection {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.drive(context, |stream, context| stream.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.drive(context, |stream, context| stream.poll_write_vectored(context, parts))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.drive(context, |stream, context| stream.poll_flush(context))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.drive(context, |stream, context| stream.poll_shutdown(context))
    }
}

/// The connections of a listener, once their handshakes are done. A handshake that stalls or fails holds up no other.
pub(crate) fn connections(
    listener: TcpListener,
    authorizer: Authorizer,
) -> impl tokio_stream::Stream<Item = io::Result<AcceptedConnection>> {
    let accepted = futures_util::stream::unfold(listener, async |listener| {
        Some((net::accept(|| listener.accept()).await.0, listener))
    });
    let authorizer = Arc::new(authorizer);
    let welcome = move |tcp| {
        let authorizer = Arc::clone(&authorizer);
        async move {
            let distance = distance::tune(&tcp);
            let stream = tls_handshake(tcp, &authorizer).await?;
            Some(AcceptedConnection::new(stream, distance, &authorizer, ANONYMOUS_TIME_MAX).await)
        }
    };
    accepted.map(welcome).buffer_unordered(HANDSHAKES_MAX).filter_map(async |accepted| accepted.map(Ok))
}

async fn tls_handshake(tcp: TcpStream, authorizer: &Authorizer) -> Option<Stream> {
    tcp.set_nodelay(true).ok()?;
    let Some(tls) = authorizer.tls() else { return Some(Stream::Plain(tcp)) };
    let origin = tcp.connect_info();
    let shaken = tokio::time::timeout(HANDSHAKE_TIME_MAX, tls.accept(tcp, Plane::Control)).await.ok()?;
    shaken.map_err(|cause| note_refusal(&origin, &handshake_failure(cause))).ok()
}

/// Logs and counts a caller that was refused.
pub(super) fn note_refusal(origin: &TcpConnectInfo, refusal: &Error) {
    tracing::debug!(peer = origin.remote_addr().map(tracing::field::display), "refused a caller: {refusal}");
    // A probe that only opens the port and closes it is no refusal.
    if refusal.kind() != ErrorKind::Unavailable
        && let Some(metrics) = metrics()
    {
        metrics.count_refusal();
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use http::Request;
    use http::header::AUTHORIZATION;

    use super::*;
    use crate::cluster::server::authorization::authorize;
    use crate::security::{AccessRules, Credentials};

    #[tokio::test]
    async fn only_a_connection_that_has_shown_a_token_or_checks_health_outlasts_its_probation() {
        let files = ["client-0123456789", "worker-0123456789"].map(|token| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, token).map(|()| file).unwrap()
        });
        let [client_token_file, worker_token_file] =
            files.each_ref().map(|file| Some(file.path().to_owned()));
        let rules = AccessRules { client_token_file, worker_token_file, requires_certificate: false };
        let authorizer = Authorizer::new(Credentials::default(), rules, None).unwrap();
        let listener = net::listen(([127, 0, 0, 1], 0).into()).unwrap();
        let (health, status) = ("/grpc.health.v1.Health/Check", "/crossrep.v1.ClusterService/GetStatus");
        for (path, header, outlasts) in
            [(status, "", false), (status, "Bearer client-0123456789", true), (health, "", true)]
        {
            let mut near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            let far = Stream::Plain(listener.accept().await.unwrap().0);
            let mut far = AcceptedConnection::new(far, Distance::SameHost, &authorizer, Duration::ZERO).await;
            let request = Request::post(path).header(AUTHORIZATION, header).extension(far.connect_info());
            assert_eq!(authorize(&authorizer, &mut request.body(()).unwrap()).is_ok(), outlasts);
            far.anonymous_timeout.as_mut().await;
            near.write_u8(7).await.unwrap();
            assert_eq!(far.read_u8().await.is_ok(), outlasts);
        }
    }
}
