//! Which callers a coordinator or a worker serves.

use std::net::IpAddr;
use std::path::PathBuf;

use super::credentials::{Credentials, Pass};
use super::tls::Tls;
use super::tokens::Tokens;
use crate::error::{Result, error, require};

/// Each may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

impl Gate {
    /// `coordinator` is its host, if this is a worker's gate.
    pub(crate) fn new(credentials: Credentials, rules: Rules, coordinator: Option<&str>) -> Result<Self> {
        let Rules { client_token_file, worker_token_file, requires_certificate } = rules;
        let tls = credentials.tls_if_set()?;
        require!(
            tls.is_some() || !requires_certificate,
            "--require-client-cert needs --tls-ca, --tls-cert and --tls-key"
        );
        require!(
            client_token_file.is_none() || worker_token_file.is_some(),
            "--client-token-file needs --worker-token-file, or anyone could join as a worker"
        );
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
        Ok(Self { pass, client_tokens, requires_certificate })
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
            missing.is_empty() || self.pass.is_insecure || ip.to_canonical().is_loopback(),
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
        let is_worker = token.is_some_and(|token| worker_tokens.contain(token));
        let is_client =
            token.zip(self.client_tokens.as_ref()).is_some_and(|(token, tokens)| tokens.contain(token));
        if is_worker && is_client {
            tracing::warn!("a worker token is in the clients' file too, and counts only as a client's");
        }
        match needed {
            _ if is_worker && !is_client => Ok(()),
            Role::Worker if is_client || token.is_none() => Err(error!(
                PermissionDenied,
                "this call needs a worker token: give a worker --worker-token-file, or `drain` --token-file"
            )),
            Role::Client if is_client || self.client_tokens.is_none() => Ok(()),
            _ if token.is_some() => {
                Err(error!(Unauthenticated, "the token is not one that this server knows"))
            }
            _ => Err(error!(
                Unauthenticated,
                "this server needs a token: set CROSSREP_TOKEN_FILE or CROSSREP_TOKEN, or send the header \
                 `authorization: Bearer TOKEN`"
            )),
        }
    }
}
