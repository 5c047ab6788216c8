//! Ends the open calls of a caller whose token or certificate the server no longer accepts.
//!
//! A call carries its credentials only in its first headers, and may last for weeks. So a server keeps them for each
//! open call, and checks them again twice a second.
//!
//! A rotation must not end the calls of a caller that has the new credentials. For that, a caller names its calls with
//! a secret, in [`CALLER_HEADER`]. A health check with the same secret *renews* them: they then also count as made with
//! that check's credentials. The connection could not stand in for the secret, since a proxy mixes callers on one.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::{BoxFuture, Either};
use futures_util::{FutureExt, StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Body as _;
use tower::{Layer, Service};

use crate::error::Error;
use crate::metrics::metrics;
use crate::security::{AccessRole, Authorizer, CallerIdentity};
use crate::wire::connection::{CALLER_HEADER, CallerSecret};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How many checks in a row may fail before a call is ended. They take longer than a file that was read half written
/// stays in use.
const FAILED_CHECKS_MAX: u32 = 3;

/// The credentials that a request presented.
#[derive(Clone)]
pub(super) struct ShownCredentials {
    pub(super) caller: CallerIdentity,
    pub(super) token: Option<Arc<[u8]>>,
}

/// In the extensions of a request that was authorized by credentials, which may be revoked later.
#[derive(Clone)]
pub(super) struct Authorized {
    pub(super) shown: ShownCredentials,
    pub(super) role: AccessRole,
}

/// A call whose credentials are checked for as long as it lasts.
struct OpenCall {
    role: AccessRole,
    credentials: Mutex<CallCredentials>,
    /// Set before `is_revoked` is cancelled.
    refusal: OnceLock<Error>,
    is_revoked: CancellationToken,
}

/// The credentials that stand for an open call.
struct CallCredentials {
    /// The latest that the server has accepted.
    accepted: ShownCredentials,
    /// Newer ones from a renewal. They take over once the server accepts them, which may be later than the caller sent
    /// them.
    renewal: Option<ShownCredentials>,
    failed_checks: u32,
}

impl OpenCall {
    /// Checks the call's credentials again, and revokes the call if they have failed too often.
    fn check(&self, authorizer: &Authorizer) {
        let authorize =
            |shown: &ShownCredentials| authorizer.authorize(&shown.caller, shown.token.as_deref(), self.role);
        let mut credentials = self.credentials.lock();
        if let Some(renewal) = credentials.renewal.take_if(|renewal| authorize(renewal).is_ok()) {
            credentials.accepted = renewal;
        }
        let Err(refusal) = authorize(&credentials.accepted) else {
            credentials.failed_checks = 0;
            return;
        };
        credentials.failed_checks = credentials.failed_checks.saturating_add(1);
        if credentials.failed_checks > FAILED_CHECKS_MAX
            && self.refusal.set(refusal.context("the call's credentials were revoked")).is_ok()
        {
            if let Some(metrics) = metrics() {
                metrics.count_refusal();
            }
            self.is_revoked.cancel();
        }
    }

    fn status(&self) -> Option<Status> {
        self.refusal.get().cloned().map(Status::from)
    }
}

/// In the extensions of a call that can be revoked, so that its handler can say why it has ended. The call's credentials
/// are checked for as long as this is kept, even after the call has ended.
#[derive(Clone)]
pub(crate) struct Revocation(Arc<OpenCallGuard>);

impl Revocation {
    /// None while the call's credentials are good.
    pub(crate) fn cause(&self) -> Option<Error> {
        self.0.call.refusal.get().cloned()
    }
}

/// The caller's secret, if it sent one, and a number that no other call has.
type OpenCallKey = (Option<CallerSecret>, u64);

/// Sorted by the caller's secret, so that a renewal finds all of that caller's calls.
#[derive(Default)]
struct OpenCallTable {
    calls: BTreeMap<OpenCallKey, Arc<OpenCall>>,
    calls_opened: u64,
}

/// A server's open calls. As a layer it goes inside the one that authorizes requests.
#[derive(Clone, Default)]
pub(super) struct OpenCalls(Arc<Mutex<OpenCallTable>>);

impl OpenCalls {
    /// Checks all open calls at each interval.
    pub(super) async fn keep_checking(&self, authorizer: &Authorizer) -> Infallible {
        if !authorizer.has_credentials() {
            return std::future::pending().await;
        }
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let calls = Vec::from_iter(self.0.lock().calls.values().cloned());
            for call in calls {
                call.check(authorizer);
            }
        }
    }

    fn add(
        &self,
        caller: Option<CallerSecret>,
        Authorized { shown, role }: Authorized,
    ) -> Arc<OpenCallGuard> {
        let credentials = Mutex::new(CallCredentials { accepted: shown, renewal: None, failed_checks: 0 });
        let call = Arc::new(OpenCall {
            role,
            credentials,
            refusal: OnceLock::new(),
            is_revoked: CancellationToken::new(),
        });
        let mut table = self.0.lock();
        table.calls_opened += 1;
        let key = (caller, table.calls_opened);
        table.calls.insert(key, Arc::clone(&call));
        Arc::new(OpenCallGuard { calls: self.clone(), key, call })
    }

    /// Offers new credentials to all the calls that bear the secret `caller`.
    fn renew(&self, caller: CallerSecret, shown: &ShownCredentials) {
        let table = self.0.lock();
        for (_, call) in table.calls.range((Some(caller), 0)..=(Some(caller), u64::MAX)) {
            call.credentials.lock().renewal = Some(shown.clone());
        }
    }
}

/// Keeps a call in the table. Its handler, its request and its response share it, since any may outlive the others.
struct OpenCallGuard {
    calls: OpenCalls,
    key: OpenCallKey,
    call: Arc<OpenCall>,
}

impl Drop for OpenCallGuard {
    fn drop(&mut self) {
        self.calls.0.lock().calls.remove(&self.key);
    }
}

impl OpenCallGuard {
    /// Makes a request's body fail at a revocation, so that the handler cannot take what has come so far for the whole
    /// request.
    fn guard_request(self: Arc<Self>, body: Body) -> Body {
        let frames = BodyStream::new(body).take_until(self.call.is_revoked.clone().cancelled_owned());
        let failure =
            stream::once(async move { self.call.status() }).filter_map(async |status| status.map(Err));
        Body::new(StreamBody::new(frames.chain(failure)))
    }

    /// Makes a response's body end at a revocation, with the refusal as its status, whatever the handler has made of
    /// its failed request.
    fn guard_response(self: Arc<Self>, body: Body) -> Body {
        let frames = BodyStream::new(body).take_until(self.call.is_revoked.clone().cancelled_owned());
        Body::new(StreamBody::new(frames).with_trailers(async move {
            let mut trailers = HeaderMap::new();
            Some(self.call.status()?.add_header(&mut trailers).map(|()| trailers))
        }))
    }
}

impl<S> Layer<S> for OpenCalls {
    type Service = Revocable<S>;

    fn layer(&self, inner: S) -> Revocable<S> {
        Revocable { inner, calls: self.clone() }
    }
}

/// Lists each call of `inner` in [`OpenCalls`], and ends it if it is revoked.
#[derive(Clone)]
pub(super) struct Revocable<S> {
    inner: S,
    calls: OpenCalls,
}

impl<S> Service<Request<Body>> for Revocable<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Future: Send + 'static, Error: Send>,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = Either<S::Future, BoxFuture<'static, Result<Response<Body>, S::Error>>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let Some(authorized) = request.extensions_mut().remove::<Authorized>() else {
            return Either::Left(self.inner.call(request));
        };
        let caller = request.headers().get(CALLER_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
        if authorized.role == AccessRole::Anonymous {
            if let Some(caller) = caller {
                self.calls.renew(caller, &authorized.shown);
            }
            return Either::Left(self.inner.call(request));
        }
        let entry = self.calls.add(caller, authorized);
        request.extensions_mut().insert(Revocation(Arc::clone(&entry)));
        let handler = self.inner.call(request.map(|body| Arc::clone(&entry).guard_request(body)));
        let answer = async move {
            let response = entry.call.is_revoked.run_until_cancelled(handler).await.transpose()?;
            Ok(match (response, entry.call.status()) {
                // A failure is all in the headers, and has no body to guard.
                (Some(response), None) if response.body().is_end_stream() => response,
                (Some(response), None) => response.map(|body| entry.guard_response(body)),
                (_, refusal) => refusal.expect("only a refusal cancels the handler").into_http(),
            })
        };
        Either::Right(answer.boxed())
    }
}
