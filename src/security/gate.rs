//! Which callers a coordinator or a worker serves.

use std::net::IpAddr;
use std::path::PathBuf;

use super::credentials::{Credentials, Pass};
use super::tls::Tls;
use super::tokens::Tokens;
use crate::error::{Result, error, require};

/// Each may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    /// A load balancer, which may ask for the server's health.
    Stranger,
    Client,
    Worker,
}

/// What a connection's handshake has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caller {
    Plain,
    Encrypted,
    /// It has a certificate from a trusted authority.
    Certified,
}

/// What an operator demands of callers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rules {
    pub(crate) client_token_file: Option<PathBuf>,
    pub(crate) worker_token_file: Option<PathBuf>,
    pub(crate) requires_certificate: bool,
}

/// The default admits everyone, and only on loopback.
#[derive(Clone, Default)]
pub(crate) struct Gate {
    /// For the server's own calls. It has the worker tokens.
    pub(crate) pass: Pass,
    client_tokens: Option<Tokens>,
    requires_certificate: bool,
    is_insecure: bool,
}

impl Gate {
    /// `coordinator` is its host, if this is a worker's gate.
    pub(crate) fn new(credentials: Credentials, rules: Rules, coordinator: Option<&str>) -> Result<Self> {
        let Rules { client_token_file, worker_token_file, requires_certificate } = rules;
        let tls = credentials.has_tls().then(|| credentials.tls(true)).transpose()?;
        require!(
            tls.is_some() || !requires_certificate,
            "--require-client-cert needs --tls-ca, --tls-cert and --tls-key"
        );
        require!(
            client_token_file.is_none() || worker_token_file.is_some(),
            "--client-token-file needs --worker-token-file, or anyone could join as a worker"
        );
        let is_insecure = credentials.is_insecure;
        let pass = worker_token_file
            .into_iter()
            .fold(credentials, Credentials::token_file)
            .pass(tls, coordinator)?;
        let client_tokens = client_token_file.as_deref().map(Tokens::of_file).transpose()?;
        require!(
            !client_tokens
                .as_ref()
                .zip(pass.tokens.as_ref())
                .is_some_and(|(ours, theirs)| ours.overlap(theirs)),
            "a client token is a worker token too, so a client could join as a worker"
        );
        Ok(Self { pass, client_tokens, requires_certificate, is_insecure })
    }

    pub(crate) fn tls(&self) -> Option<&Tls> {
        self.pass.tls.as_ref().map(|(tls, _)| tls)
    }

    /// Whether the server may listen on this address.
    pub(crate) fn check_exposure(&self, ip: IpAddr) -> Result<()> {
        let knows_clients = self.client_tokens.is_some() || self.requires_certificate;
        let needs = [
            (self.tls().is_some(), "TLS (--tls-ca, --tls-cert, --tls-key)"),
            (self.pass.tokens.is_some(), "--worker-token-file"),
            (knows_clients, "--client-token-file or --require-client-cert"),
        ];
        let missing = Vec::from_iter(needs.into_iter().filter(|(has, _)| !has).map(|(_, need)| need));
        require!(
            missing.is_empty() || self.is_insecure || ip.to_canonical().is_loopback(),
            "other hosts can reach {ip}, so listening there takes {}. On a network that you trust, pass --insecure",
            missing.join(", and ")
        );
        Ok(())
    }

    pub(crate) fn admit(&self, caller: Caller, token: Option<&[u8]>, needed: Role) -> Result<()> {
        if caller == Caller::Plain && self.tls().is_some() {
            return Err(error!(Unauthenticated, "this server takes only TLS: connect with https://"));
        }
        if needed == Role::Stranger {
            return Ok(());
        }
        if caller != Caller::Certified && self.requires_certificate {
            return Err(error!(Unauthenticated, "this server needs a client certificate"));
        }
        let Some(worker_tokens) = &self.pass.tokens else { return Ok(()) };
        // Clients come first, so that a token which an edit has put into both files gives the lesser role.
        let role = match (token, &self.client_tokens) {
            (Some(token), Some(client_tokens)) if client_tokens.contain(token) => Role::Client,
            (Some(token), _) if worker_tokens.contain(token) => Role::Worker,
            (_, None) => Role::Client,
            (Some(_), Some(_)) => {
                return Err(error!(Unauthenticated, "the token is not one that this server knows"));
            }
            (None, Some(_)) => {
                return Err(error!(
                    Unauthenticated,
                    "this server needs a token: set CROSSREP_TOKEN_FILE or CROSSREP_TOKEN, or send the header \
                     `authorization: Bearer TOKEN`"
                ));
            }
        };
        match role >= needed {
            true => Ok(()),
            false => Err(error!(PermissionDenied, "this call needs a worker token")),
        }
    }
}
