//! Who may talk to whom: TLS, tokens, and the files that hold them.
//!
//! A user's [`Credentials`] name those files. Loaded, they are the [`ClientCredentials`] that a process presents when it calls a
//! server. A server checks its callers with its [`Authorizer`].

#[cfg(feature = "cluster")]
mod authorizer;
mod credentials;
mod local_users;
mod material;
#[cfg(feature = "cluster")]
mod owner;
#[cfg(feature = "p521")]
mod p521;
#[cfg(feature = "cluster")]
mod peer_certificate;
mod records;
mod sealing;
mod stream;
mod tls;
mod tls_errors;
mod tokens;
mod verifier;
mod watched;

#[cfg(any(feature = "cli", all(test, feature = "cluster")))]
pub(crate) use authorizer::AccessRules;
#[cfg(feature = "cluster")]
pub(crate) use authorizer::{AccessRole, Authorizer, CallerIdentity};
pub(crate) use credentials::ClientCredentials;
pub use credentials::Credentials;
#[cfg(feature = "cli")]
pub(crate) use credentials::variables;
pub(crate) use local_users::LocalUsers;
pub(crate) use material::Plane;
#[cfg(feature = "cluster")]
pub(crate) use owner::{Caller, Owner};
pub(crate) use records::RecordReader;
pub(crate) use sealing::{OneTimeKey, seal};
pub(crate) use stream::{Stream, TlsHalves};
pub(crate) use tls::Tls;
pub(crate) use tls_errors::handshake_failure;
pub(crate) use verifier::ExpectedName;
