//! `crossrep.Credentials`, as the library's.

use std::path::PathBuf;

use pyo3::prelude::*;

#[derive(FromPyObject)]
pub(crate) struct Credentials {
    tls_ca: Option<PathBuf>,
    tls_cert: Option<PathBuf>,
    tls_key: Option<PathBuf>,
    tls_name: Option<String>,
    token: Option<String>,
    token_file: Option<PathBuf>,
    insecure: bool,
}

impl From<Credentials> for crossrep::Credentials {
    fn from(given: Credentials) -> Self {
        let mut credentials = Self::default().insecure(given.insecure);
        credentials = given.tls_ca.into_iter().fold(credentials, Self::tls_ca);
        credentials = given.tls_cert.into_iter().fold(credentials, Self::tls_cert);
        credentials = given.tls_key.into_iter().fold(credentials, Self::tls_key);
        credentials = given.tls_name.into_iter().fold(credentials, Self::tls_name);
        credentials = given.token.into_iter().fold(credentials, Self::token);
        given.token_file.into_iter().fold(credentials, Self::token_file)
    }
}
