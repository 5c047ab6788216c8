//! Accepts connections from peers, checks their handshakes, and hands each to the rank that it is for.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::dialer::Peer;
use super::handshake::{HandshakeReply, Hello};
use super::link::Link;
use super::mailbox::{Directory, Mailbox, PeerEvent};
use super::repair;
use super::settings::CONNECTIONS_MAX;
use super::shm::{MemoryLink, ring};
use super::tcp::TcpLink;
use super::tcp::dock::{ExtraLane, LinkId};
use super::tcp::lane::{LaneName, SharedLane};
use super::tcp::socket::Socket;
use crate::security::{LocalUsers, Plane, Stream, Tls};
use crate::system::peer_user::PeerUser;
use crate::system::shared_memory::send_descriptor;
use crate::system::{fork, net};
use crate::wire::endpoint::NodeId;

/// How long a new connection may take to say hello, and then how long it may wait for its rank.
pub(super) const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(10);
/// How many handshakes may be under way. Further connections wait in the kernel's backlog.
const HANDSHAKES_MAX: usize = 4096;

/// A connection whose handshake has not been read yet.
pub(super) enum IncomingSocket {
    /// With the node's TLS settings.
    Tcp(TcpStream, Option<Tls>),
    /// From a process on this host, which wants a link through shared memory.
    Unix(UnixStream),
}

/// Handles each connection that `accept` returns, until it is dropped. A bad connection ends only itself.
pub(super) async fn serve<F>(
    node: NodeId,
    users: LocalUsers,
    directory: Arc<Directory>,
    accept: impl Fn() -> F,
) where
    F: Future<Output = io::Result<IncomingSocket>>,
{
    let mut handshakes = JoinSet::new();
    loop {
        tokio::select! {
            connection = net::accept(&accept), if handshakes.len() < HANDSHAKES_MAX => {
                handshakes.spawn(accept_connection(node, users, Arc::clone(&directory), connection));
            }
            Some(finished) = handshakes.join_next() => {
                if let Ok(Err(error)) = finished {
                    tracing::debug!(%error, "closed a connection to the data port");
                }
            }
        }
    }
}

/// What a hello that has passed its checks is for.
enum Addressee {
    Rank(Arc<Mailbox>),
    /// The connection is a further lane of a link.
    Link,
    /// The connection may replace that of this lane.
    Lane(Arc<SharedLane>),
}

/// Reads a hello, and returns it with what it is for. Sends the refusal if there is one.
///
/// `objection` is the refusal that this peer has earned by its user or its lack of TLS. A probe is answered here even
/// so, because it reveals nothing, and then the result is `None`. So it is after a speed test.
async fn read_hello(
    node: NodeId,
    directory: &Directory,
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    objection: Option<HandshakeReply>,
) -> io::Result<Option<(Hello, Addressee)>> {
    let hello = timeout(HANDSHAKE_TIME_MAX, Hello::receive(stream)).await??;
    let is_probe = hello.channel == Hello::PROBE;
    let addressee = if let Err(refusal) = hello.check(node) {
        if hello.node == node && !is_probe && objection.is_none() {
            report_other_version(directory, &hello).await;
        }
        Err(refusal)
    } else if is_probe {
        let reply =
            if directory.has_member(hello.from) { HandshakeReply::Welcome } else { HandshakeReply::Unknown };
        reply.send(stream).await?;
        return Ok(None);
    } else if let Some(objection) = objection {
        Err(objection)
    } else if hello.channel == Hello::SPEED_TEST {
        return super::speed_test::answer(stream).await.map(|()| None);
    } else if hello.channel == Hello::LANE {
        Ok(Addressee::Link)
    } else if hello.channel == Hello::REPAIR {
        directory
            .lanes
            .get(hello.lane())
            .map(|(lane, _)| Addressee::Lane(lane))
            .ok_or(HandshakeReply::Unknown)
    } else {
        let mailbox = timeout(HANDSHAKE_TIME_MAX, directory.wait_for(&hello.to)).await;
        mailbox.map(Addressee::Rank).map_err(|_| HandshakeReply::Unknown)
    };
    match addressee {
        Ok(addressee) => Ok(Some((hello, addressee))),
        Err(refusal) => {
            refusal.send(stream).await?;
            Err(io::Error::other(refusal))
        }
    }
}

/// Adds a further lane to the link that it is for.
fn accept_lane(directory: &Directory, name: LaneName, mut socket: Socket) -> io::Result<()> {
    let first = directory.lanes.get(LaneName { number: 0, ..name }).filter(|_| !name.is_opener);
    let (Some((_, peer)), Some(dock)) = (first, directory.docks.get(name.link)) else {
        return socket.send(&[HandshakeReply::Unknown as u8], &[]);
    };
    // A dialer that has missed the reply tries again. It finds this connection closed, and has its lane repaired.
    if directory.lanes.get(name).is_some() {
        return socket.send(&[HandshakeReply::Welcome as u8], &[]);
    }
    let permit = directory.docks.permit(name.number).filter(|_| (1..CONNECTIONS_MAX).contains(&name.number));
    let Some((_permit, lane)) = permit.and_then(|permit| Some((permit, directory.lanes.add(name, &peer)?)))
    else {
        return socket.send(&[HandshakeReply::Full as u8], &[]);
    };
    socket.send(&[HandshakeReply::Welcome as u8], &[])?;
    dock.deliver(name.number, Ok(ExtraLane { lane: lane.open(socket), _permit }));
    Ok(())
}

/// Makes a link of a connection from `peer`, and gives it to the rank.
fn accept_link(
    directory: &Directory,
    mailbox: &Mailbox,
    (hello, link): (&Hello, LinkId),
    peer: Peer,
    mut socket: Socket,
) -> io::Result<()> {
    let name = LaneName { link, number: 0, is_opener: false };
    let Some(lane) = directory.lanes.add(name, &Arc::new(peer)) else {
        // As for a further lane.
        return socket.send(&[HandshakeReply::Welcome as u8], &[]);
    };
    let accepted = TcpLink::new(lane.open(socket));
    directory.docks.add(link, accepted.dock());
    mailbox.deliver(hello, accepted.into(), |accepted, reply| {
        let Link::Tcp(accepted) = accepted else { unreachable!("it was made above") };
        let sent = accepted.first_lane().with_socket(|socket| socket.send(&[reply as u8], &[]));
        sent.unwrap_or(Err(io::ErrorKind::NotConnected.into()))
    })
}

/// Tells the monitor of the rank that `hello` is for that a member of its group has another link version.
///
/// This comes before the refusal, because the peer may exit as soon as it has that. The rank would then find only a
/// closed port, and could not say why. A version that lays out its hello differently names no rank here.
async fn report_other_version(directory: &Directory, hello: &Hello) {
    /// The peer may have its roster a moment before this rank does.
    const RANK_WAIT_MAX: Duration = Duration::from_secs(2);
    let report = async {
        let mailbox = directory.wait_for(&hello.to).await;
        if mailbox.check(hello).is_ok()
            && let Some(monitor) = &mailbox.monitor
        {
            let link_version = u32::try_from(hello.version).unwrap_or(u32::MAX);
            drop(monitor.send(PeerEvent::OtherVersion { peer: hello.from as usize, link_version }).await);
        }
    };
    drop(timeout(RANK_WAIT_MAX, report).await);
}

async fn accept_connection(
    node: NodeId,
    users: LocalUsers,
    directory: Arc<Directory>,
    connection: IncomingSocket,
) -> io::Result<()> {
    match connection {
        IncomingSocket::Tcp(tcp, tls) => accept_tcp(node, users, &directory, tcp, tls).await,
        IncomingSocket::Unix(unix) => accept_unix(node, users, &directory, unix).await,
    }
}

/// Makes a TCP link of the connection, adds it to one, or gives it to the rank's monitor.
async fn accept_tcp(
    node: NodeId,
    users: LocalUsers,
    directory: &Directory,
    tcp: TcpStream,
    tls: Option<Tls>,
) -> io::Result<()> {
    fork::close_in_children(&tcp);
    tcp.set_nodelay(true)?;
    let mut stream = match &tls {
        Some(tls) => timeout(HANDSHAKE_TIME_MAX, tls.accept(tcp, Plane::Data)).await??,
        None => Stream::Plain(tcp),
    };
    let objection = match &tls {
        Some(_) => stream.peer_certificates().is_none().then_some(HandshakeReply::NeedsTls),
        None => match users.check_tcp_peer(stream.tcp()).await {
            Ok(()) => None,
            Err(PeerUser::Other(_)) => Some(HandshakeReply::OtherUser),
            Err(_) => Some(HandshakeReply::UnknownUser),
        },
    };
    let (hello, mailbox) = match read_hello(node, directory, &mut stream, objection).await? {
        None => return Ok(()),
        Some((hello, Addressee::Rank(mailbox))) => (hello, mailbox),
        Some((hello, Addressee::Link)) => return accept_lane(directory, hello.lane(), Socket::new(stream)?),
        Some((_, Addressee::Lane(lane))) => return repair::answer(lane, Socket::new(stream)?).await,
    };
    mailbox.check(&hello)?;
    if hello.channel != Hello::MONITOR {
        let mut link = LinkId::zeroed();
        timeout(HANDSHAKE_TIME_MAX, stream.read_exact(bytemuck::bytes_of_mut(&mut link))).await??;
        let peer = Peer::of(&mailbox.roster, hello.from as usize, tls, users);
        return accept_link(directory, &mailbox, (&hello, link), peer, Socket::new(stream)?);
    }
    let monitor = mailbox.monitor.as_ref().ok_or_else(|| io::Error::other("nobody is watching"))?;
    HandshakeReply::Welcome.send(&mut stream).await?;
    let event = PeerEvent::Connected { peer: hello.from as usize, stream };
    monitor.send(event).await.map_err(|_| io::Error::other("the rank has left"))
}

/// Makes a shared-memory link. The memory's descriptor goes to the peer with the reply.
async fn accept_unix(
    node: NodeId,
    users: LocalUsers,
    directory: &Directory,
    mut unix: UnixStream,
) -> io::Result<()> {
    fork::close_in_children(&unix);
    let objection = (!users.include_unix_peer(&unix)).then_some(HandshakeReply::OtherUser);
    let Some((hello, Addressee::Rank(mailbox))) = read_hello(node, directory, &mut unix, objection).await?
    else {
        return Ok(());
    };
    let (rings, memory) = ring::create()?;
    let answer = |link: &mut Link, reply: HandshakeReply| {
        let Link::Memory(link) = link else { unreachable!("it is made below") };
        send_descriptor(link.socket().expect("the link was made from a socket"), reply as u8, memory.as_fd())
    };
    let link = MemoryLink::between_processes(rings, unix)?;
    mailbox.deliver(&hello, link.into(), answer)
}
