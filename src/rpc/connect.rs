//! The address of a gRPC server, and connections to it.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use tonic::transport::{Channel, Endpoint};

use super::tuning::{self, Window};
use crate::error::{Error, Quoted, Result, error, require};
use crate::system::net;

const DEFAULT_PORT: u16 = 7420;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a server listens. Parsed from `http://host:port`, `host:port` or `host`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    /// A name or an IP address, without brackets.
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl Address {
    /// The address that this coordinator gave for a worker, in which an empty host stands for its own.
    pub(crate) fn of_worker(&self, host: &str, port: u32) -> Result<Self> {
        let port = u16::try_from(port).map_err(|_| error!(InvalidArgument, "{port} is not a port"))?;
        let host = if host.is_empty() { &self.host } else { host };
        check_host(host)?;
        Ok(Self { host: host.to_owned(), port })
    }

    /// Connects now. Proxy settings in the environment are ignored.
    pub(crate) async fn connect(&self) -> Result<Channel> {
        self.endpoint(Window::Wide)?.connect().await.map_err(|failure| {
            let first: &dyn std::error::Error = &failure;
            let cause = std::iter::successors(Some(first), |cause| cause.source()).last().unwrap_or(first);
            error!(Unavailable, "cannot reach {self}: {cause}")
        })
    }

    /// Connects at the first call, and again after a connection has failed.
    pub(crate) fn connect_lazily(&self, window: Window) -> Result<Channel> {
        Ok(self.endpoint(window)?.connect_lazy())
    }

    fn endpoint(&self, window: Window) -> Result<Endpoint> {
        let endpoint = Endpoint::from_shared(self.to_string())
            .map_err(|_| error!(InvalidArgument, "{} is not a valid host", Quoted(&self.host)))?;
        Ok(endpoint
            .connect_timeout(CONNECT_TIMEOUT)
            .tcp_nodelay(true)
            .initial_stream_window_size(window.bytes())
            .initial_connection_window_size(tuning::CONNECTION_WINDOW_BYTES)
            .max_frame_size(tuning::FRAME_BYTES_MAX)
            .http2_keep_alive_interval(tuning::PING_INTERVAL)
            .keep_alive_timeout(tuning::PING_TIMEOUT)
            .keep_alive_while_idle(true))
    }
}

/// Accepts the characters of host names and of IP addresses.
pub(crate) fn check_host(host: &str) -> Result<()> {
    let is_name = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    let is_valid = (1..=253).contains(&host.len()) && (is_name || host.parse::<std::net::Ipv6Addr>().is_ok());
    require!(is_valid, "{} is not a host name or an IP address", Quoted(host));
    Ok(())
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid =
            |why: &str| error!(InvalidArgument, "{} is not a server's address: {why}", Quoted(text));
        let authority = match text.split_once("://") {
            None => text,
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => rest,
            Some(_) => return Err(invalid("the scheme must be http")),
        };
        let authority = authority.strip_suffix('/').unwrap_or(authority);
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !authority.ends_with(']') => (host, port.parse().ok()),
            _ => (authority, Some(DEFAULT_PORT)),
        };
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(ipv6) => ipv6,
            None if host.contains(':') => return Err(invalid("an IPv6 address goes in brackets")),
            None => host,
        };
        match (check_host(host), port) {
            (Ok(()), Some(port @ 1..)) => Ok(Self { host: host.to_owned(), port }),
            _ => Err(invalid("write http://HOST:PORT or HOST:PORT")),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}", net::authority(&self.host, self.port))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_with_or_without_scheme_and_port() {
        for (text, expected) in [
            ("http://pool.example:80/", "http://pool.example:80"),
            ("127.0.0.1:9", "http://127.0.0.1:9"),
            ("pool", "http://pool:7420"),
            ("[::1]:9", "http://[::1]:9"),
            ("HTTP://[::1]", "http://[::1]:7420"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), expected);
        }
        for text in
            ["", ":9", "https://pool", "pool:0", "pool:65536", "::1", "pool:9/path", "a b:9", "me@pool"]
        {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_worker_without_a_host_is_at_the_coordinator_s() {
        let coordinator: Address = "[::1]:9".parse().unwrap();
        assert_eq!(coordinator.of_worker("", 10).unwrap().to_string(), "http://[::1]:10");
        assert_eq!(coordinator.of_worker("other", 10).unwrap().to_string(), "http://other:10");
    }
}
