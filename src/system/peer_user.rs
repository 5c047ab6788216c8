//! Which user of this machine is at the other end of a connection.
//!
//! A Unix socket knows its peer. For TCP the kernel is asked for the owner of the other end's socket: by `sock_diag`,
//! which takes the same time however many sockets there are, or else through `/proc/net/tcp`.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use tokio::net::{TcpStream, UnixStream};

use super::net::local_ip_towards;

/// A read of `/proc/net/tcp` can miss a socket while others come and go.
const TABLE_READS_MAX: usize = 3;

/// The user at the other end of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum PeerUser {
    /// The user that this process runs as.
    Own,
    /// Any other user, root included, by its id.
    Other(u32),
    /// The peer is on this machine, but no process has its end open: it is not accepted yet, or it is closed.
    Unopened,
    /// The peer is on this machine, but its user cannot be told, for this reason.
    Unknown(Arc<str>),
    /// The peer is on another machine, or in another network namespace.
    Remote,
}

impl fmt::Display for PeerUser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own => write!(f, "this user"),
            Self::Other(uid) => write!(f, "another user (uid {uid})"),
            Self::Unopened => write!(f, "an unknown user (no process has the connection open)"),
            Self::Unknown(why) => write!(f, "an unknown user ({why})"),
            Self::Remote => write!(f, "another machine"),
        }
    }
}

impl PeerUser {
    /// Asks the kernel who owns the other end's socket.
    pub(crate) async fn of_tcp(tcp: &TcpStream) -> Self {
        let found = async {
            let ends = SocketEnds::of_peer(tcp)?;
            let is_known_at_once = |owner: &SocketOwner| !may_be_unmapped_user(owner.uid);
            let user = match ask_sock_diag(ends) {
                Ok(owner) if is_known_at_once(&owner) => owner.user(),
                Err(_) if !ends.are_on_one_machine() => Self::Remote,
                // These look through files of `/proc`, which can be long.
                asked => {
                    let search = move || {
                        let owner = asked.map(Some).or_else(|_| search_tables(ends))?;
                        io::Result::Ok(owner.map_or(Self::Unopened, SocketOwner::user))
                    };
                    tokio::task::spawn_blocking(search).await??
                }
            };
            // If the connection had been reset, the answer might be about a later one between the same ports.
            tcp.peer_addr().map(|_| user)
        };
        found.await.unwrap_or_else(|cause: io::Error| Self::Unknown(cause.to_string().into()))
    }

    pub(crate) fn of_unix(unix: &UnixStream) -> Self {
        match unix.peer_cred() {
            Ok(peer) => Self::of_uid(peer.uid(), || {
                peer.pid().is_some_and(|pid| fs::read_link(format!("/proc/{pid}/exe")).is_ok())
            }),
            Err(cause) => Self::Unknown(cause.to_string().into()),
        }
    }

    /// Classifies the id that the kernel gave. `may_inspect` says whether this process may look into the peer's through
    /// `/proc`, which settles an id that may stand for several users.
    fn of_uid(uid: u32, may_inspect: impl FnOnce() -> bool) -> Self {
        if uid != rustix::process::geteuid().as_raw() {
            Self::Other(uid)
        } else if may_be_unmapped_user(uid) && !may_inspect() {
            Self::Unknown("it is outside this process's user namespace".into())
        } else {
            Self::Own
        }
    }
}

/// Whether the kernel says at once that this process's user owns the other end of a TCP connection.
pub(crate) fn is_own_user(tcp: BorrowedFd<'_>) -> bool {
    let owner = SocketEnds::of_peer(&tcp).and_then(ask_sock_diag);
    owner.is_ok_and(|owner| owner.inode != 0 && PeerUser::of_uid(owner.uid, || false) == PeerUser::Own)
}

/// Whether `uid` may stand for other users too. Within a user namespace, all users that it does not map appear under
/// one id, which is usually `nobody`'s.
fn may_be_unmapped_user(uid: u32) -> bool {
    let overflow_uid = fs::read_to_string("/proc/sys/kernel/overflowuid").ok();
    let maps_everyone = |map: String| map.split_whitespace().nth(2) == Some("4294967295");
    uid == overflow_uid.and_then(|text| text.trim().parse().ok()).unwrap_or(65534)
        && !fs::read_to_string("/proc/self/uid_map").is_ok_and(maps_everyone)
}

/// The addresses of a TCP socket. IPv4 addresses are in their own form, also where the socket is one of IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct SocketEnds {
    source: SocketAddr,
    destination: SocketAddr,
}

impl SocketEnds {
    fn new(source: SocketAddr, destination: SocketAddr) -> Self {
        let canonical = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        Self { source: canonical(source), destination: canonical(destination) }
    }

    /// The addresses as the socket at the other end of `tcp` has them.
    fn of_peer(tcp: &impl AsFd) -> io::Result<Self> {
        let socket = socket2::SockRef::from(tcp);
        let ends = socket.peer_addr()?.as_socket().zip(socket.local_addr()?.as_socket());
        ends.map(|(peer, local)| Self::new(peer, local)).ok_or_else(|| io::ErrorKind::InvalidInput.into())
    }

    fn are_on_one_machine(self) -> bool {
        let ip = self.source.ip();
        ip.is_loopback()
            || ip == self.destination.ip()
            || local_ip_towards(self.source).is_ok_and(|routed| routed == ip)
    }
}

/// What the kernel says of a socket's owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct SocketOwner {
    uid: u32,
    /// 0 if no process has the socket open. The kernel may then show root as its owner, whoever that was.
    inode: u64,
}

impl SocketOwner {
    fn user(self) -> PeerUser {
        if self.inode == 0 {
            return PeerUser::Unopened;
        }
        PeerUser::of_uid(self.uid, || self.is_open_in_a_process_that_may_be_inspected())
    }

    fn is_open_in_a_process_that_may_be_inspected(self) -> bool {
        let name = format!("socket:[{}]", self.inode);
        let entries =
            |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
        entries(Path::new("/proc"))
            .flat_map(|process| entries(&process.join("fd")))
            .any(|descriptor| fs::read_link(descriptor).is_ok_and(|target| target == Path::new(&name)))
    }
}

/// The kernel's `nlmsghdr`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct NetlinkHeader {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// The kernel's `inet_diag_sockid`. Ports and addresses are big-endian.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SocketId {
    ports: [u16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// A header, and the kernel's `inet_diag_req_v2`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DiagRequest {
    header: NetlinkHeader,
    family: u8,
    protocol: u8,
    extensions_and_padding: [u8; 2],
    states: u32,
    id: SocketId,
}

/// A header, and the kernel's `inet_diag_msg`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DiagAnswer {
    header: NetlinkHeader,
    family_state_and_timers: [u8; 4],
    id: SocketId,
    expiry_and_queues: [u32; 3],
    uid: u32,
    inode: u32,
}

/// Looks a socket up by netlink. Fails if there is no such socket, and also where the kernel or a sandbox lacks
/// `sock_diag`.
fn ask_sock_diag(ends: SocketEnds) -> io::Result<SocketOwner> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const ANY_COOKIE: [u32; 2] = [u32::MAX; 2];
    let addresses = [ends.source, ends.destination].map(|address| match address.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    });
    let ports = [ends.source, ends.destination].map(|address| address.port().to_be());
    let request = DiagRequest {
        header: NetlinkHeader {
            len: size_of::<DiagRequest>() as u32,
            kind: SOCK_DIAG_BY_FAMILY,
            flags: libc::NLM_F_REQUEST as u16,
            ..Zeroable::zeroed()
        },
        family: if ends.source.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8,
        protocol: libc::IPPROTO_TCP as u8,
        extensions_and_padding: [0; 2],
        states: u32::MAX,
        id: SocketId { ports, addresses, interface: 0, cookie: ANY_COOKIE },
    };
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let socket = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
    // Once it is connected to the kernel, no process can send to it.
    rustix::net::connect(&socket, &netlink::SocketAddrNetlink::new(0, 0))?;
    rustix::net::send(&socket, bytemuck::bytes_of(&request), SendFlags::empty())?;
    // The kernel answers during the send, so this need not wait.
    let mut answer = DiagAnswer::zeroed();
    let (len, _, sender) =
        rustix::net::recvfrom(&socket, bytemuck::bytes_of_mut(&mut answer), RecvFlags::DONTWAIT)?;
    let sender = sender.and_then(|sender| netlink::SocketAddrNetlink::try_from(sender).ok());
    let is_answer = sender.is_some_and(|sender| sender.pid() == 0)
        && len == size_of::<DiagAnswer>()
        && answer.header.kind == SOCK_DIAG_BY_FAMILY;
    // Where no connection matches, the kernel answers with any listener at the source's port.
    if !is_answer || answer.id.ports != ports {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(SocketOwner { uid: answer.uid, inode: answer.inode.into() })
}

/// Looks a socket up in `/proc/net`, which takes longer the more sockets there are. `None` if it is not listed.
fn search_tables(ends: SocketEnds) -> io::Result<Option<SocketOwner>> {
    for _ in 0..TABLE_READS_MAX {
        // A socket of IPv6 can have IPv4 addresses too.
        for path in ["/proc/net/tcp", "/proc/net/tcp6"] {
            let table = match File::open(path) {
                Ok(table) => table,
                Err(_) if path.ends_with('6') => continue,
                Err(cause) => return Err(io::Error::other(format!("cannot read {path}: {cause}"))),
            };
            let mut rows = BufReader::new(table).lines().map_while(Result::ok);
            if let Some(owner) = rows.find_map(|row| owner_in_row(&row, ends)) {
                return Ok(Some(owner));
            }
        }
    }
    Ok(None)
}

/// Reads a row of such a table. None unless it is that of the socket with these ends.
fn owner_in_row(row: &str, ends: SocketEnds) -> Option<SocketOwner> {
    let mut fields = row.split_whitespace().skip(1);
    if SocketEnds::new(parse_address(fields.next()?)?, parse_address(fields.next()?)?) != ends {
        return None;
    }
    Some(SocketOwner { uid: fields.nth(4)?.parse().ok()?, inode: fields.nth(1)?.parse().ok()? })
}

/// Reads `0100007F:1CFC`. The address is in words of four bytes, each in the machine's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (digits, port) = text.split_once(':')?;
    let word = |index: usize| {
        let word = u32::from_str_radix(digits.get(index * 8..index * 8 + 8)?, 16).ok()?;
        Some(word.to_ne_bytes())
    };
    let ip = if digits.len() == 8 {
        IpAddr::from(word(0)?)
    } else {
        IpAddr::from(bytemuck::cast::<_, [u8; 16]>([word(0)?, word(1)?, word(2)?, word(3)?]))
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// The dialling end and the accepted end.
    async fn connection(listen: &str, dial: &str) -> io::Result<(TcpStream, TcpStream)> {
        let listener = TcpListener::bind((listen, 0)).await?;
        let near = TcpStream::connect((dial, listener.local_addr()?.port())).await?;
        Ok((near, listener.accept().await?.0))
    }

    #[tokio::test]
    async fn both_ways_of_asking_find_the_peer_s_socket_in_every_family() {
        let has_ipv6 = TcpListener::bind("[::1]:0").await.is_ok();
        let ipv4 = [("127.0.0.1", "127.0.0.1"), ("127.0.0.2", "127.0.0.2")];
        let ipv6 = [("::1", "::1"), ("::ffff:127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1")];
        for (listen, dial) in ipv4.into_iter().chain(ipv6.into_iter().filter(|_| has_ipv6)) {
            let (near, far) = connection(listen, dial).await.unwrap();
            let status = rustix::fs::fstat(near.as_fd()).unwrap();
            let owner = SocketOwner { uid: status.st_uid, inode: status.st_ino };
            let ends = SocketEnds::of_peer(&far).unwrap();
            assert_eq!(ask_sock_diag(ends).unwrap(), owner, "{listen} {dial}");
            assert_eq!(search_tables(ends).unwrap(), Some(owner), "{listen} {dial}");
            assert!(owner.is_open_in_a_process_that_may_be_inspected());
            assert_eq!(PeerUser::of_tcp(&far).await, PeerUser::Own);
            assert_eq!(PeerUser::of_tcp(&near).await, PeerUser::Own);
            assert!(is_own_user(near.as_fd()) && is_own_user(far.as_fd()));
        }
    }

    #[tokio::test]
    async fn a_peer_that_has_closed_is_nobody_s_even_if_a_listener_has_taken_its_port() {
        let (mut near, mut far) = connection("127.0.0.1", "127.0.0.1").await.unwrap();
        near.shutdown().await.unwrap();
        assert_eq!(far.read(&mut [0]).await.unwrap(), 0);
        assert_eq!(PeerUser::of_tcp(&far).await, PeerUser::Own);
        drop(near);
        // A child that another test is starting holds the socket for a moment.
        let closed = async {
            while PeerUser::of_tcp(&far).await == PeerUser::Own {
                tokio::task::yield_now().await;
            }
        };
        tokio::time::timeout(std::time::Duration::from_secs(60), closed).await.unwrap();
        assert_eq!(PeerUser::of_tcp(&far).await, PeerUser::Unopened);

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let ends = SocketEnds::new(listener.local_addr().unwrap(), far.local_addr().unwrap());
        assert!(ask_sock_diag(ends).is_err() && search_tables(ends).unwrap().is_none());
    }

    #[tokio::test]
    async fn a_listener_s_end_has_an_owner_only_once_it_is_accepted() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        assert_eq!(PeerUser::of_tcp(&near).await, PeerUser::Unopened);
        assert!(!is_own_user(near.as_fd()));
        let _far = listener.accept().await.unwrap();
        assert_eq!(PeerUser::of_tcp(&near).await, PeerUser::Own);
    }
}
