//! The flags for TLS and tokens.

use std::path::PathBuf;

use super::flags::switch;
use crate::cluster::client::{Client, Cluster};
use crate::error::Result;
use crate::security::{AccessRules, Authorizer, Credentials, Owner, variables};
use crate::wire::address::{Address, Url};

#[derive(clap::Args)]
#[command(next_help_heading = "Security")]
struct TlsArgs {
    /// The authorities to trust, in PEM
    #[arg(long, env = variables::TLS_CA, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// This process's certificate, in PEM
    #[arg(long, env = variables::TLS_CERT, value_name = "FILE", hide_env_values = true)]
    tls_cert: Option<PathBuf>,
    /// The certificate's key, in PEM
    #[arg(long, env = variables::TLS_KEY, value_name = "FILE", hide_env_values = true)]
    tls_key: Option<PathBuf>,
    /// The name that the cluster's certificates must bear [default: the coordinator's]
    #[arg(long, env = variables::TLS_NAME, value_name = "NAME")]
    tls_name: Option<String>,
    /// Do without TLS or tokens, also beyond loopback and for other users
    #[arg(long, env = variables::INSECURE, value_parser = switch)]
    insecure: bool,
}

impl TlsArgs {
    /// Replaces the TLS settings of `credentials` with these.
    fn set(self, mut credentials: Credentials) -> Credentials {
        credentials.tls_ca = self.tls_ca;
        credentials.tls_cert = self.tls_cert;
        credentials.tls_key = self.tls_key;
        credentials.tls_name = self.tls_name;
        credentials.insecure(self.insecure)
    }
}

#[derive(clap::Args)]
pub(super) struct ClientArgs {
    #[command(flatten)]
    tls: TlsArgs,
    // There is no --token, since `ps` would show it.
    /// A file with the token [default: the token in CROSSREP_TOKEN]
    #[arg(long, env = variables::TOKEN_FILE, value_name = "FILE", hide_env_values = true)]
    token_file: Option<PathBuf>,
}

impl ClientArgs {
    /// The credentials that the flags give, with the token from the environment unless a file is named.
    pub(super) fn credentials(self) -> Result<Credentials> {
        let credentials = self.tls.set(Credentials::from_env()?);
        Ok(match self.token_file {
            Some(path) => credentials.token_file(path),
            None => credentials,
        })
    }
}

/// For a command that makes one call to a coordinator.
#[derive(clap::Args)]
pub(super) struct CoordinatorArgs {
    /// The coordinator
    #[arg(long, env = "CROSSREP_SERVER", value_name = "URL", default_value = DEFAULT_SERVER)]
    server: Url,
    #[command(flatten)]
    security: ClientArgs,
}

impl CoordinatorArgs {
    pub(super) fn address(self) -> Result<Address> {
        self.server.with(&self.security.credentials()?, false)
    }

    pub(super) fn client(self) -> Result<Client> {
        self.client_for(None)
    }

    /// A client with which the operator acts as an owner.
    pub(super) fn client_for(self, owner: Option<Owner>) -> Result<Client> {
        Client::connect(Cluster::at(self.server, owner).with_credentials(self.security.credentials()?))
    }
}

#[derive(clap::Args)]
pub(super) struct ServerArgs {
    #[command(flatten)]
    tls: TlsArgs,
    /// The tokens that clients may present, one on each line
    #[arg(long, env = "CROSSREP_CLIENT_TOKEN_FILE", value_name = "FILE", hide_env_values = true)]
    client_token_file: Option<PathBuf>,
    /// The tokens that workers may present, one on each line. This process presents the first
    #[arg(long, env = "CROSSREP_WORKER_TOKEN_FILE", value_name = "FILE", hide_env_values = true)]
    worker_token_file: Option<PathBuf>,
    /// Serve only callers that have a certificate from a trusted authority
    #[arg(long, env = "CROSSREP_REQUIRE_CLIENT_CERT", value_parser = switch)]
    require_client_cert: bool,
}

impl ServerArgs {
    /// Builds what authorizes a server's callers. A worker passes its coordinator's host, which is the default name on
    /// the cluster's certificates.
    pub(super) fn authorizer(self, coordinator: Option<&str>) -> Result<Authorizer> {
        let rules = AccessRules {
            client_token_file: self.client_token_file,
            worker_token_file: self.worker_token_file,
            requires_certificate: self.require_client_cert,
        };
        Authorizer::new(self.tls.set(Credentials::default()), rules, coordinator)
    }
}

/// Where `crossrep serve` listens unless it is told otherwise.
pub(super) const DEFAULT_SERVER: &str = "http://127.0.0.1:7420";
