//! Listening, and finding out the address at which others can reach this process.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use tokio::net::{TcpListener, TcpSocket};

use crate::error::{Result, error};

/// Listens with a backlog that holds a thousand ranks who connect at once.
pub(crate) fn listen(address: SocketAddr) -> Result<TcpListener> {
    const BACKLOG: u32 = 4096;
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        super::fork::close_in_children(&socket);
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().map_err(|cause| error!(Io, "cannot listen on {address}: {cause}"))
}

/// The local address that routes to `remote`. Unlike the host's name, it is never loopback by accident.
pub(crate) fn local_ip_towards(remote: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr =
        if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // Connecting a datagram socket picks a route and sends nothing.
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(remote)?;
    Ok(socket.local_addr()?.ip())
}

/// `host:port`, with brackets around an IPv6 address.
pub(crate) fn authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
