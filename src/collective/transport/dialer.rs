//! Opens a connection to a peer, of the fastest kind that reaches it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, Interest};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use super::acceptor::HANDSHAKE_TIME_MAX;
use super::handshake::{HandshakeReply, Hello, socket_path};
use super::kind::Transport;
use super::link::Link;
use super::mailbox::Mailbox;
use super::redial::with_patience;
use super::repair::LaneTable;
use super::roster::Roster;
use super::shm::{MemoryLink, ring};
use super::tcp::TcpLink;
use super::tcp::dock::LinkId;
use super::tcp::lane::{Lane, LaneName};
use super::tcp::socket::Socket;
use crate::error::{Error, ErrorKind};
use crate::security::{ExpectedName, LocalUsers, Plane, Stream, Tls, handshake_failure};
use crate::system::fork;
use crate::system::net::{self, authority};
use crate::system::peer_user::PeerUser;
use crate::system::shared_memory::receive_descriptor;
use crate::wire::backoff::Backoff;
use crate::wire::endpoint::Endpoint;
use crate::wire::heartbeats::HeartbeatTimeout;
use crate::wire::version::{Release, release_mismatch};

const CONNECT_TIME_MAX: Duration = Duration::from_secs(10);
const ACCEPT_POLL_INTERVAL_MAX: Duration = Duration::from_millis(100);

/// Another node, with all that it takes to dial it.
pub(super) struct Peer {
    pub endpoint: Endpoint,
    pub tls: Option<Tls>,
    /// The users of this machine that it may belong to.
    pub users: LocalUsers,
    pub heartbeat_timeout: HeartbeatTimeout,
}

impl Peer {
    pub(super) fn of(roster: &Roster, rank: usize, tls: Option<Tls>, users: LocalUsers) -> Self {
        Self {
            endpoint: roster.endpoints[rank].clone(),
            tls,
            users,
            heartbeat_timeout: roster.heartbeat_timeout,
        }
    }

    /// How long a link waits while the peer is out of reach. Heartbeats end that wait sooner, and with a better reason,
    /// unless only this link is affected.
    pub(super) fn patience(&self) -> Duration {
        self.heartbeat_timeout.silence_max() + Duration::from_secs(4)
    }
}

/// Opens a link to a rank on the same node.
pub(super) fn within_process(mailbox: &Mailbox, hello: &Hello) -> io::Result<Link> {
    let [near, far] = MemoryLink::local_pair()?;
    mailbox.deliver(hello, far.into(), |_, _| Ok(()))?;
    Ok(near.into())
}

/// Opens a link to a rank in another process. It waits for as long as that rank has not started, so the caller needs a
/// timeout.
pub(super) async fn link(
    transport: Transport,
    lanes: &Arc<LaneTable>,
    peer: Peer,
    hello: &Hello,
) -> io::Result<Link> {
    if transport != Transport::Tcp
        && let Some(link) = shared_memory(transport, peer.users, &peer.endpoint, hello).await?
    {
        return Ok(link);
    }
    let (peer, link) = (Arc::new(peer), LinkId::random());
    // The lane is listed first, since the peer may ask about it before its reply has come.
    let lane = lanes
        .add(LaneName { link, number: 0, is_opener: true }, &peer)
        .ok_or(io::ErrorKind::AlreadyExists)?;
    loop {
        let (socket, reply) = socket_with_patience(&peer, hello, bytemuck::bytes_of(&link)).await?;
        if is_welcome(reply, &peer.endpoint)? {
            return Ok(TcpLink::new(lane.open(socket)).into());
        }
    }
}

/// Opens a further lane of a link over TCP.
pub(super) async fn lane(lanes: &Arc<LaneTable>, link: LinkId, number: usize) -> io::Result<Lane> {
    let first = LaneName { link, number: 0, is_opener: true };
    let (_, peer) = lanes.get(first).ok_or(io::ErrorKind::NotConnected)?;
    let lane = lanes.add(LaneName { number, ..first }, &peer).ok_or(io::ErrorKind::AlreadyExists)?;
    match socket_with_patience(&peer, &Hello::for_lane(peer.endpoint.node, link, number), &[]).await? {
        (socket, HandshakeReply::Welcome) => Ok(lane.open(socket)),
        (_, refusal) => Err(refusal.into_error()),
    }
}

/// Like [`socket`], but it tries again through resets and outages.
async fn socket_with_patience(
    peer: &Peer,
    hello: &Hello,
    rest: &[u8],
) -> io::Result<(Socket, HandshakeReply)> {
    let attempt =
        || async { timeout(CONNECT_TIME_MAX + 2 * HANDSHAKE_TIME_MAX, socket(peer, hello, rest)).await? };
    with_patience(peer.patience(), attempt).await
}

/// Connects over TCP, sends the hello and `rest`, and reads the reply.
pub(super) async fn socket(peer: &Peer, hello: &Hello, rest: &[u8]) -> io::Result<(Socket, HandshakeReply)> {
    let socket = Socket::new(greet(peer.tls.as_ref(), peer.users, &peer.endpoint, hello, rest).await?)?;
    let mut reply = [0];
    socket.receive_all(&mut reply).await.map_err(|cause| reply_failure(socket.is_encrypted(), cause))?;
    Ok((socket, HandshakeReply::from_byte(reply[0])?))
}

/// Opens a connection that stays on tokio, for a monitor or a speed test. It tries again for as long as the peer's rank
/// has not started.
pub(super) async fn stream(
    tls: Option<&Tls>,
    users: LocalUsers,
    endpoint: &Endpoint,
    hello: &Hello,
) -> io::Result<Stream> {
    loop {
        let mut stream = greet(tls, users, endpoint, hello, &[]).await?;
        let reply = stream.read_u8().await.map_err(|cause| reply_failure(tls.is_some(), cause))?;
        if is_welcome(HandshakeReply::from_byte(reply)?, endpoint)? {
            return Ok(stream);
        }
    }
}

/// Opens a link through shared memory, or returns `None` if TCP is to be tried. Two ranks share a host if the peer's
/// Unix socket can be reached, whatever their host names say.
async fn shared_memory(
    transport: Transport,
    users: LocalUsers,
    endpoint: &Endpoint,
    hello: &Hello,
) -> io::Result<Option<Link>> {
    loop {
        let mut unix = match UnixStream::connect(socket_path(endpoint.node)).await {
            Ok(unix) => unix,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                // The listener's backlog is full.
                tokio::time::sleep(Duration::from_millis(5)).await;
                continue;
            }
            // The peer is on another host, or a sandbox forbids Unix sockets.
            Err(error)
                if transport == Transport::Auto
                    && matches!(
                        error.kind(),
                        io::ErrorKind::ConnectionRefused | io::ErrorKind::PermissionDenied
                    ) =>
            {
                return Ok(None);
            }
            Err(error) => {
                return Err(io::Error::other(format!("cannot reach it through shared memory: {error}")));
            }
        };
        fork::close_in_children(&unix);
        if !users.include_unix_peer(&unix) {
            return with_other_user(transport);
        }
        hello.send(&mut unix, &[]).await?;
        let mut reply = [0];
        let memory = unix.async_io(Interest::READABLE, || receive_descriptor(&unix, &mut reply)).await?;
        if reply[0] == HandshakeReply::OtherUser as u8 {
            return with_other_user(transport);
        }
        if is_welcome(HandshakeReply::from_byte(reply[0])?, endpoint)? {
            let memory = memory.ok_or_else(|| io::Error::other("its shared memory did not arrive"))?;
            let link = MemoryLink::between_processes(ring::open(memory)?, unix)?;
            return Ok(Some(link.into()));
        }
    }
}

/// What to do about a peer that runs as another user. Shared memory has no certificates, so it is refused there, but it
/// may have one to show over TCP.
fn with_other_user(transport: Transport) -> io::Result<Option<Link>> {
    if transport == Transport::Auto { Ok(None) } else { Err(io::Error::other(HandshakeReply::OtherUser)) }
}

/// Connects over TCP, and sends the hello and `rest`.
async fn greet(
    tls: Option<&Tls>,
    users: LocalUsers,
    endpoint: &Endpoint,
    hello: &Hello,
    rest: &[u8],
) -> io::Result<Stream> {
    let connect = timeout(CONNECT_TIME_MAX, net::connect(&endpoint.host, endpoint.port));
    let tcp = connect.await.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("cannot connect to {}: {error}", authority(&endpoint.host, endpoint.port)),
        )
    })?;
    if tls.is_none() {
        check_listener(users, &tcp).await?;
    }
    let greeting = async {
        let mut stream = match tls {
            Some(tls) => tls.connect(tcp, Plane::Data, ExpectedName::Anyone).await?,
            None => Stream::Plain(tcp),
        };
        hello.send(&mut stream, rest).await?;
        Ok(stream)
    };
    greeting.await.map_err(|cause| greeting_failure(tls.is_some(), cause))
}

/// Explains why a hello could not be sent.
fn greeting_failure(is_encrypted: bool, cause: io::Error) -> io::Error {
    match cause.kind() {
        kind if is_encrypted => match handshake_failure(cause) {
            broken if broken.kind() == ErrorKind::Unavailable => io::Error::new(kind, broken),
            refusal => io::Error::other(refusal),
        },
        io::ErrorKind::UnexpectedEof => unanswered(),
        _ => cause,
    }
}

/// Explains why a hello got no reply. A peer that has made its TLS handshake runs, so a reset then is the network's.
fn reply_failure(is_encrypted: bool, cause: io::Error) -> io::Error {
    if is_encrypted && cause.kind() == io::ErrorKind::ConnectionReset {
        return io::Error::new(io::ErrorKind::ConnectionAborted, cause);
    }
    greeting_failure(is_encrypted, cause)
}

fn unanswered() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection")
}

/// Refuses a listener of another user before the hello is sent. So that user never sees the group's secret, and never
/// holds a link whose closing it could report in place of this refusal.
async fn check_listener(users: LocalUsers, tcp: &TcpStream) -> io::Result<()> {
    let mut backoff = Backoff::new(Duration::from_millis(1), ACCEPT_POLL_INTERVAL_MAX);
    loop {
        match users.check_tcp_peer(tcp).await {
            Ok(()) => return Ok(()),
            Err(PeerUser::Other(_)) => return Err(io::Error::other(HandshakeReply::OtherUser)),
            // A socket has an owner only once it is accepted, and nothing signals that.
            Err(PeerUser::Unopened) => {}
            Err(_) if tcp.peer_addr().is_err() => return Err(unanswered()),
            Err(unknown) => return Err(io::Error::other(format!("it belongs to {unknown}"))),
        }
        // A data port never speaks first, so this ends early only if the other end has gone.
        if timeout(backoff.next_delay(), tcp.peek(&mut [0])).await.is_ok() {
            return Err(unanswered());
        }
    }
}

/// Reads the reply from `endpoint`: true if the link is accepted, false if it is worth trying again, and else an error.
fn is_welcome(reply: HandshakeReply, endpoint: &Endpoint) -> io::Result<bool> {
    match reply {
        HandshakeReply::Welcome => Ok(true),
        HandshakeReply::Unknown => Ok(false),
        // If the peer announced this process's version, the reply is from another process that has taken its port.
        HandshakeReply::OtherVersion if !endpoint.release.can_link_with(&Release::own()) => {
            let mismatch = release_mismatch("it", &endpoint.release, "this process", &Release::own());
            Err(io::Error::other(RefusedVersion(mismatch)))
        }
        refusal => Err(refusal.into_error()),
    }
}

/// The cause of a dial that the peer refused because its link version differs.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct RefusedVersion(Error);

/// Whether a dial failed because the peer has another link version.
pub(crate) fn is_other_version(failure: &io::Error) -> bool {
    failure.get_ref().is_some_and(|cause| cause.is::<RefusedVersion>())
}
