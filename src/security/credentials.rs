//! What a process presents to a cluster, and how it recognises one: as the user's settings, and loaded.

use std::fmt;
use std::path::PathBuf;

use super::tls::Tls;
use super::tokens::Tokens;
use super::verifier::{CertificateName, ExpectedName};
use crate::error::{Quoted, Result, error, require};
use crate::system::environment::{Switch, variable};

/// The names of the environment variables.
pub(crate) mod variables {
    pub(crate) const TLS_CA: &str = "CROSSREP_TLS_CA";
    pub(crate) const TLS_CERT: &str = "CROSSREP_TLS_CERT";
    pub(crate) const TLS_KEY: &str = "CROSSREP_TLS_KEY";
    pub(crate) const TLS_NAME: &str = "CROSSREP_TLS_NAME";
    pub(crate) const TOKEN: &str = "CROSSREP_TOKEN";
    pub(crate) const TOKEN_FILE: &str = "CROSSREP_TOKEN_FILE";
    pub(crate) const INSECURE: &str = "CROSSREP_INSECURE";
}

/// The certificates and the token with which a client or a rank reaches a cluster.
///
/// A [`Cluster`](crate::client::Cluster) or a [`CommunicatorBuilder`](crate::CommunicatorBuilder) that is given none
/// takes them [from the environment](Self::from_env). Files are read again when they change.
///
/// ```no_run
/// use crossrep::Credentials;
/// use crossrep::client::{Client, Cluster};
///
/// let credentials = Credentials::default().tls_ca("ca.crt").token_file("token");
/// let client = Client::connect(Cluster::remote("https://crossrep:7420")?.with_credentials(credentials))?;
/// # Ok::<(), crossrep::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Credentials {
    pub(crate) tls_ca: Option<PathBuf>,
    pub(crate) tls_cert: Option<PathBuf>,
    pub(crate) tls_key: Option<PathBuf>,
    pub(crate) tls_name: Option<String>,
    token: Option<TokenSource>,
    pub(crate) is_insecure: bool,
}

/// Where the bearer token comes from.
#[derive(Clone)]
enum TokenSource {
    Text(String),
    File(PathBuf),
}

impl fmt::Debug for TokenSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(_) => f.write_str("<secret>"),
            Self::File(path) => path.fmt(f),
        }
    }
}

impl Credentials {
    /// Reads `CROSSREP_TLS_CA`, `CROSSREP_TLS_CERT`, `CROSSREP_TLS_KEY`, `CROSSREP_TLS_NAME`, `CROSSREP_INSECURE`, and
    /// `CROSSREP_TOKEN_FILE` or else `CROSSREP_TOKEN`. All are optional.
    pub fn from_env() -> Result<Self> {
        use variables::*;
        Ok(Self {
            tls_ca: variable(TLS_CA)?,
            tls_cert: variable(TLS_CERT)?,
            tls_key: variable(TLS_KEY)?,
            tls_name: variable(TLS_NAME)?,
            token: variable(TOKEN_FILE)?.map(TokenSource::File).or(variable(TOKEN)?.map(TokenSource::Text)),
            is_insecure: variable::<Switch>(INSECURE)?.unwrap_or_default().0,
        })
    }

    /// A PEM file with the authorities to trust. By default, those that the system does.
    pub fn tls_ca(self, path: impl Into<PathBuf>) -> Self {
        Self { tls_ca: Some(path.into()), ..self }
    }

    /// A PEM file with this process's certificate, and any intermediates after it. A rank needs one.
    pub fn tls_cert(self, path: impl Into<PathBuf>) -> Self {
        Self { tls_cert: Some(path.into()), ..self }
    }

    /// A PEM file with the certificate's key.
    pub fn tls_key(self, path: impl Into<PathBuf>) -> Self {
        Self { tls_key: Some(path.into()), ..self }
    }

    /// The name that the cluster's certificates must bear. By default, the host in the coordinator's address.
    pub fn tls_name(self, name: impl Into<String>) -> Self {
        Self { tls_name: Some(name.into()), ..self }
    }

    /// The bearer token, in place of any [`token_file`](Self::token_file).
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(TokenSource::Text(token.into())), ..self }
    }

    /// A file whose first token is the one to present, in place of any [`token`](Self::token).
    pub fn token_file(self, path: impl Into<PathBuf>) -> Self {
        Self { token: Some(TokenSource::File(path.into())), ..self }
    }

    /// Whether the token may go to another host without TLS, as it does under a service mesh that encrypts. It also
    /// lets the machine's other users reach a [local cluster](crate::client::Cluster::local), and lets a rank give its own
    /// memory pages to peers of other users and hosts.
    pub fn insecure(self, is_insecure: bool) -> Self {
        Self { is_insecure, ..self }
    }

    /// The credentials that were given, or else those of the environment.
    pub(crate) fn or_from_env(given: Option<Self>) -> Result<Self> {
        given.map_or_else(Self::from_env, Ok)
    }

    /// Loads the TLS settings if there are any. This is for a process that listens, and has no address whose scheme
    /// would say whether to use TLS.
    pub(crate) fn tls_if_set(&self) -> Result<Option<Tls>> {
        self.has_tls().then(|| self.tls(true)).transpose()
    }

    /// Whether any TLS setting is given.
    pub(crate) fn has_tls(&self) -> bool {
        self.tls_ca.is_some() || self.tls_cert.is_some() || self.tls_key.is_some()
    }

    /// Loads the TLS settings. A process that `listens` needs a certificate, and an authority for those of its peers.
    pub(crate) fn tls(&self, listens: bool) -> Result<Tls> {
        use variables::*;
        let own = self.tls_cert.as_deref().zip(self.tls_key.as_deref()).map(<[_; 2]>::from);
        require!(
            self.tls_cert.is_some() == self.tls_key.is_some(),
            "a certificate and its key go together: set both {TLS_CERT} and {TLS_KEY}"
        );
        require!(
            !listens || own.is_some() && self.tls_ca.is_some(),
            "peers connect to this process, so with TLS it needs an authority, a certificate and a key: set {TLS_CA}, \
             {TLS_CERT} and {TLS_KEY}"
        );
        Tls::new(self.tls_ca.as_deref(), own, listens)
    }

    /// Loads the credentials for calls to the cluster whose coordinator is at `host`. Without a host, this process is
    /// that coordinator, and calls its workers.
    pub(crate) fn load(&self, tls: Option<Tls>, host: Option<&str>) -> Result<ClientCredentials> {
        let given = self.tls_name.as_deref().or(host).filter(|_| tls.is_some());
        let parse = |name: &str| {
            CertificateName::parse(name.trim())
                .ok_or_else(|| error!(InvalidArgument, "{} cannot be a name in a certificate", Quoted(name)))
        };
        let mut names = given.iter().flat_map(|it| it.split(',')).map(parse).collect::<Result<Vec<_>>>()?;
        // A handshake can only ask for a host, by which a proxy may route.
        if names.iter().all(|name| matches!(name, CertificateName::Uri(_))) {
            names.extend(host.and_then(CertificateName::parse));
        }
        let expected = if host.is_some() { ExpectedName::Named(names) } else { ExpectedName::Sibling(names) };
        let tokens = self.token.as_ref().map(|token| match token {
            TokenSource::Text(text) => Tokens::of_text(text),
            TokenSource::File(path) => Tokens::of_file(path),
        });
        Ok(ClientCredentials {
            tls: tls.map(|tls| (tls, expected)),
            tokens: tokens.transpose()?,
            is_insecure: self.is_insecure,
            acts_for: None,
        })
    }
}

/// The loaded credentials with which a process calls a server. The default has neither TLS nor a token.
#[derive(Clone, Default)]
pub(crate) struct ClientCredentials {
    /// The TLS settings, and the name that the server's certificate must bear.
    pub(crate) tls: Option<(Tls, ExpectedName)>,
    pub(super) tokens: Option<Tokens>,
    pub(super) is_insecure: bool,
    /// The name of the owner on whose behalf a coordinator or a worker calls.
    pub(crate) acts_for: Option<&'static str>,
}

impl ClientCredentials {
    /// The token to present now.
    pub(crate) fn token(&self) -> Option<String> {
        self.tokens.as_ref()?.first()
    }

    /// Whether it has a token or a certificate that a rotation could replace.
    pub(crate) fn may_change(&self) -> bool {
        self.tokens.as_ref().is_some_and(Tokens::may_change)
            || self.tls.as_ref().is_some_and(|(tls, _)| tls.own_certificates().is_some())
    }

    /// Whether it has a token that must not leave this host.
    pub(crate) fn is_local_only(&self) -> bool {
        self.tokens.is_some() && self.tls.is_none() && !self.is_insecure
    }
}

impl fmt::Debug for ClientCredentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientCredentials").field("has_tls", &self.tls.is_some()).finish_non_exhaustive()
    }
}
