//! The choice of a TCP connection's congestion control.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use rustix::net::sockopt::{set_tcp_congestion, tcp_congestion};

/// Linux's usual defaults. They take every lost packet for congestion, so a long link that loses one in a thousand runs
/// at a fraction of its rate. Any other default is someone's choice, and is kept.
const LOSS_BASED: [&str; 2] = ["cubic", "reno"];

/// Whether both ends of a connected socket have the same address.
pub(crate) fn is_within_host(socket: impl AsFd) -> bool {
    let ip = |address| SocketAddr::try_from(address).ok().map(|address| address.ip());
    let local = rustix::net::getsockname(&socket).ok().and_then(ip);
    local.is_some() && local == rustix::net::getpeername(&socket).ok().flatten().and_then(ip)
}

/// Asks for the congestion control that suits a connected socket. If the kernel lacks it, or does not let this process
/// choose it, the socket keeps the system's.
pub(crate) fn choose(socket: impl AsFd) {
    let Ok(default) = tcp_congestion(&socket) else { return };
    if let Some(better) = better_than(&default, is_within_host(&socket)) {
        let _ = set_tcp_congestion(&socket, better);
    }
}

/// Replaces BBR with Reno, which does not pace.
pub(crate) fn stop_pacing(socket: impl AsFd) {
    if is_bbr(&socket) {
        let _ = set_tcp_congestion(&socket, "reno");
    }
}

pub(crate) fn is_bbr(socket: impl AsFd) -> bool {
    tcp_congestion(socket).is_ok_and(|name| name.starts_with("bbr"))
}

fn better_than(default: &str, is_within_host: bool) -> Option<&'static str> {
    if is_within_host {
        // Nothing is lost here, and pacing only costs time. Reno does not pace, and every process may ask for it.
        Some("reno")
    } else {
        LOSS_BASED.contains(&default).then_some("bbr")
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn between_hosts_only_a_loss_based_default_is_replaced() {
        let picks = ["cubic", "reno", "bbr", "bbr2", "dctcp"].map(|default| better_than(default, false));
        assert_eq!(picks, [Some("bbr"), Some("bbr"), None, None, None]);
    }

    #[test]
    fn a_connection_within_the_host_gets_reno() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        choose(&socket);
        assert_eq!(tcp_congestion(&socket).unwrap(), "reno");
    }
}
