//! Takes connections from peers, and hands each to the rank that it is for.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::handshake::{Hello, Reply};
use super::link::Link;
use super::mailbox::{Directory, Mailbox};
use super::memory_link::MemoryLink;
use super::pool::IDLE_TIME_MAX;
use super::ring;
use super::tcp_link::TcpLink;
use crate::system::id::Id;
use crate::system::shared_memory::send_descriptor;
use crate::system::{fork, readiness};

/// How long a new connection may take to say hello, and then how long it may wait for its rank.
const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(10);
/// Further connections wait in the kernel's backlog.
const HANDSHAKES_MAX: usize = 4096;

pub(super) enum Connection {
    Tcp(OwnedFd),
    Unix(OwnedFd),
}

/// Runs until dropped. A bad connection ends only itself.
pub(super) async fn serve<F>(node: Id, directory: Arc<Directory>, accept: impl Fn() -> F)
where
    F: Future<Output = io::Result<Connection>>,
{
    let mut handshakes = JoinSet::new();
    loop {
        tokio::select! {
            accepted = accept(), if handshakes.len() < HANDSHAKES_MAX => match accepted {
                Ok(connection) => drop(handshakes.spawn(welcome(node, Arc::clone(&directory), connection))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a link");
                    // Most likely out of descriptors, which takes time to pass.
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            },
            Some(finished) = handshakes.join_next() => {
                if let Ok(Err(error)) = finished {
                    tracing::debug!(%error, "closed a connection to the data port");
                }
            }
        }
    }
}

/// None if it was only a knock, which is answered here.
async fn identify(
    node: Id,
    directory: &Directory,
    socket: BorrowedFd<'_>,
) -> io::Result<Option<(Hello, Arc<Mailbox>)>> {
    let hello = timeout(HANDSHAKE_TIME_MAX, Hello::receive(&readiness::readable(socket)?)).await??;
    let refusal = match hello.check(node) {
        Ok(()) if hello.channel == Hello::KNOCK => {
            let is_here = hello.from == 0 || directory.tenants.lock().contains(&hello.from);
            return if is_here { Reply::Welcome } else { Reply::Unknown }.send(socket).map(|()| None);
        }
        Ok(()) => match timeout(HANDSHAKE_TIME_MAX, directory.wait_for(&hello.to)).await {
            Ok(mailbox) => return Ok(Some((hello, mailbox))),
            Err(_) => Reply::Unknown,
        },
        Err(refusal) => refusal,
    };
    refusal.send(socket)?;
    Err(io::Error::other(refusal))
}

async fn welcome(node: Id, directory: Arc<Directory>, connection: Connection) -> io::Result<()> {
    let (Connection::Tcp(socket) | Connection::Unix(socket)) = &connection;
    fork::close_in_children(socket);
    let Some((hello, mailbox)) = identify(node, &directory, socket.as_fd()).await? else { return Ok(()) };
    fn socket_of(link: &Link) -> BorrowedFd<'_> {
        link.socket().expect("the link was made from a socket")
    }
    match connection {
        Connection::Tcp(socket) if hello.channel == Hello::WATCH => {
            mailbox.check(&hello)?;
            let watches = mailbox.watches.as_ref().ok_or_else(|| io::Error::other("nobody is watching"))?;
            Reply::Welcome.send(socket.as_fd())?;
            let watch = (hello.from as usize, TcpStream::from_std(socket.into())?);
            watches.send(watch).await.map_err(io::Error::other)
        }
        Connection::Tcp(socket) => {
            mailbox.deliver(&hello, TcpLink::new(socket)?.into(), |link, reply| reply.send(socket_of(link)))
        }
        Connection::Unix(socket) => {
            let (rings, memory) = ring::create()?;
            let answer =
                |link: &Link, reply: Reply| send_descriptor(socket_of(link), reply as u8, memory.as_fd());
            mailbox.deliver(&hello, MemoryLink::between_processes(rings, socket).into(), answer)
        }
    }
}

/// Holds a released link until the end that opened it binds it anew, or closes it.
pub(super) async fn park(directory: Arc<Directory>, link: Link) -> io::Result<()> {
    /// The other end is already sending, so it cannot be told to try again; and it has proved itself before.
    const RANK_WAIT_MAX: Duration = Duration::from_secs(3600);
    let Some(socket) = link.socket() else { return Ok(()) };
    let socket = readiness::readable(socket)?;
    let hello = timeout(2 * IDLE_TIME_MAX, Hello::receive(&socket)).await??;
    let closed = async {
        loop {
            let mut guard = socket.readable().await?;
            if guard.ready().is_read_closed() {
                return io::Result::Ok(());
            }
            guard.clear_ready();
        }
    };
    let mailbox = tokio::select! {
        biased;
        mailbox = timeout(RANK_WAIT_MAX, directory.wait_for(&hello.to)) => mailbox?,
        closed = closed => return closed,
    };
    drop(socket);
    mailbox.deliver(&hello, link, |_, _| Ok(()))
}
