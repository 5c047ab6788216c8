//! Opens a connection to a peer, of the fastest kind that reaches it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::{TcpStream, UnixStream};

use super::handshake::{Hello, Reply};
use super::link::Link;
use super::mailbox::Mailbox;
use super::memory_link::MemoryLink;
use super::node::{Endpoint, Transport, socket_path};
use super::ring;
use super::tcp_link::TcpLink;
use crate::system::net::authority;
use crate::system::shared_memory::receive_descriptor;
use crate::system::{fork, readiness};

const CONNECT_TIME_MAX: Duration = Duration::from_secs(10);

pub(super) fn within_process(mailbox: &Mailbox, hello: &Hello) -> io::Result<Link> {
    let [near, far] = MemoryLink::local_pair()?;
    mailbox.deliver(hello, far.into(), |_, _| Ok(()))?;
    Ok(near.into())
}

/// Waits for as long as the peer's rank has not started. Its caller has the deadline.
pub(super) async fn link(transport: Transport, endpoint: &Endpoint, hello: &Hello) -> io::Result<Link> {
    if transport != Transport::Tcp
        && let Some(link) = shared_memory(transport, endpoint, hello).await?
    {
        return Ok(link);
    }
    Ok(TcpLink::new(tcp(endpoint, hello).await?)?.into())
}

/// Two ranks share a host if this socket connects, whatever their host names say. `None` if TCP is to be tried.
async fn shared_memory(transport: Transport, endpoint: &Endpoint, hello: &Hello) -> io::Result<Option<Link>> {
    loop {
        let socket = match UnixStream::connect(socket_path(endpoint.node)).await {
            Ok(socket) => socket.into_std()?.into(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tokio::time::sleep(Duration::from_millis(5)).await;
                continue;
            }
            Err(error)
                if transport == Transport::Auto && error.kind() == io::ErrorKind::ConnectionRefused =>
            {
                return Ok(None);
            }
            Err(error) => {
                return Err(io::Error::other(format!("cannot reach it through shared memory: {error}")));
            }
        };
        if let Some(memory) = greet(&socket, hello).await? {
            let memory = memory.ok_or_else(|| io::Error::other("its shared memory did not arrive"))?;
            return Ok(Some(MemoryLink::between_processes(ring::open(memory)?, socket).into()));
        }
    }
}

pub(super) async fn tcp(endpoint: &Endpoint, hello: &Hello) -> io::Result<OwnedFd> {
    loop {
        let connect = TcpStream::connect((endpoint.host.as_str(), endpoint.port));
        let connected =
            tokio::time::timeout(CONNECT_TIME_MAX, connect).await.unwrap_or_else(|late| Err(late.into()));
        let socket = connected.map_err(|error| {
            io::Error::other(format!(
                "cannot connect to {}: {error}",
                authority(&endpoint.host, endpoint.port)
            ))
        })?;
        let socket = socket.into_std()?.into();
        if greet(&socket, hello).await?.is_some() {
            return Ok(socket);
        }
    }
}

/// `None` if it is worth trying again; otherwise the descriptor that came with the welcome, if any.
async fn greet(socket: &OwnedFd, hello: &Hello) -> io::Result<Option<Option<OwnedFd>>> {
    fork::close_in_children(socket);
    hello.send(socket.as_fd())?;
    let socket = readiness::readable(socket.as_fd())?;
    let mut byte = [0];
    let descriptor =
        socket.async_io(Interest::READABLE, |socket| receive_descriptor(socket, &mut byte)).await?;
    match Reply::from_byte(byte[0])? {
        Reply::Welcome => Ok(Some(descriptor)),
        Reply::Unknown => Ok(None),
        refusal => Err(io::Error::other(refusal)),
    }
}
