//! Checks each request's credentials against the role that its method needs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue, Request};

use super::access::{ConnectionInfo, note_refusal};
use super::revocation::{Authorized, ShownCredentials};
use crate::error::{Quoted, Result, error};
use crate::security::{AccessRole, Authorizer, Caller};
use crate::wire::connection::OWNER_HEADER;

/// Fails unless the request may call its method. It must come before anything reads the request's body. It takes the
/// token out of the headers, and leaves in the extensions what later checks need.
pub(super) fn authorize<B>(authorizer: &Authorizer, request: &mut Request<B>) -> Result<Caller> {
    let ConnectionInfo { caller, tcp, probation, .. } =
        request.extensions().get().cloned().expect("the connection gave it");
    let header = request.headers_mut().remove(AUTHORIZATION);
    let token = header.as_ref().and_then(bearer_token);
    let path = request.uri().path();
    let is_authenticated = &probation.is_authenticated;
    if !is_authenticated.load(Relaxed) && authorizer.authorize(&caller, token, AccessRole::Client).is_ok() {
        is_authenticated.store(true, Relaxed);
    }
    let role = role_for(path);
    if role == AccessRole::Anonymous {
        probation.note_health_check();
    }
    let authorized =
        authorizer.authorize(&caller, token, role).and_then(|own| acting(own, role, request.headers()));
    let authorized =
        authorized.inspect_err(|refusal| note_refusal(&tcp, &refusal.clone().context(Quoted(path))))?;
    request.extensions_mut().insert(authorized);
    if authorizer.has_credentials() {
        request
            .extensions_mut()
            .insert(Authorized { shown: ShownCredentials { caller, token: token.map(Arc::from) }, role });
    }
    // tonic's `Request::remote_addr` looks for this.
    request.extensions_mut().insert(tcp);
    Ok(authorized)
}

/// Who the call counts as. The operator may make it as a client of any owner.
fn acting(own: Caller, role: AccessRole, headers: &HeaderMap) -> Result<Caller> {
    let Some(name) = headers.get(OWNER_HEADER).filter(|_| role != AccessRole::Anonymous) else {
        return Ok(own);
    };
    if !own.is_operator {
        return Err(error!(PermissionDenied, "only the operator may set {OWNER_HEADER}"));
    }
    String::from_utf8_lossy(name.as_bytes()).parse().map(Caller::client)
}

/// The token in a header of the form `Bearer TOKEN`.
fn bearer_token(header: &HeaderValue) -> Option<&[u8]> {
    let (scheme, token) = header.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim().as_bytes())
}

/// The least role that may call the method at `path`.
fn role_for(path: &str) -> AccessRole {
    match path.trim_start_matches('/').split_once('/').unwrap_or_default() {
        ("grpc.health.v1.Health", _) => AccessRole::Anonymous,
        ("crossrep.pool.v1.PoolService" | "crossrep.pool.v1.ShardService", _)
        | ("crossrep.v1.ClusterService", "DrainWorker") => AccessRole::Worker,
        _ => AccessRole::Client,
    }
}
