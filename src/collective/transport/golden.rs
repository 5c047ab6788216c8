//! The bytes that two ranks must agree on. A change that fails these tests needs a new link version.

use std::io::Read;
use std::net::TcpListener;

use tokio::net::TcpStream;

use super::Roster;
use super::frame::Header;
use super::handshake::{GroupSecret, HandshakeReply, Hello, RankAddress};
use super::tcp::TcpLink;
use super::tcp::lane::Lane;
use super::tcp::socket::Socket;
use crate::security::Stream;

/// The bytes 0 to 15.
fn secret() -> GroupSecret {
    "000102030405060708090a0b0c0d0e0f".parse().unwrap()
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

#[tokio::test]
async fn a_hello_has_the_version_the_node_the_address_the_sender_and_the_channel() {
    let to = RankAddress { secret: secret(), epoch: 3, rank: 4 };
    let mut sent = Vec::new();
    Hello::new("f".repeat(32).parse().unwrap(), to, 5, 6).send(&mut sent, &[]).await.unwrap();
    let expected =
        [b"crossrep".to_vec(), words(&[3]), vec![0xff; 16], (0..16).collect(), words(&[3, 4, 5, 6])];
    assert_eq!(sent, expected.concat());
    assert_eq!([Hello::MONITOR, Hello::PROBE], [u64::MAX, u64::MAX - 1]);
}

#[test]
fn a_reply_is_one_byte() {
    use HandshakeReply::*;
    let replies = [Welcome, OtherVersion, OtherNode, Unknown, Full, NeedsTls, OtherUser, UnknownUser];
    for (byte, reply) in (1..).zip(replies) {
        assert_eq!((reply as u8, HandshakeReply::from_byte(byte).unwrap()), (byte, reply));
    }
}

#[tokio::test]
async fn a_frame_is_a_header_and_then_its_payload() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let mut link = TcpLink::new(Lane::alone(Socket::new(Stream::Plain(near)).unwrap()));
    let header = Header { sequence: 7, fingerprint: 8, span_bytes: 9, payload_bytes: 3 };
    assert!(link.try_send(&header, b"abc").unwrap() && link.try_send(&Header::RELEASE, b"").unwrap());
    let expected = [words(&[7, 8, 9, 3]), b"abc".to_vec(), words(&[u64::MAX, 0, 0, 0])].concat();
    let mut received = vec![0; expected.len()];
    listener.accept().unwrap().0.read_exact(&mut received).unwrap();
    assert_eq!(received, expected);
}

#[tokio::test]
async fn a_frame_of_a_large_span_has_a_route_after_its_header() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let mut link = TcpLink::new(Lane::alone(Socket::new(Stream::Plain(near)).unwrap()));
    let header = Header { sequence: 7, fingerprint: 8, span_bytes: 128 << 10, payload_bytes: 3 };
    assert!(link.try_send(&header, b"abc").unwrap());
    let expected = [words(&[7, 8, 128 << 10, 3, 1]), b"abc".to_vec()].concat();
    let mut received = vec![0; expected.len()];
    listener.accept().unwrap().0.read_exact(&mut received).unwrap();
    assert_eq!(received, expected);
    assert_eq!([Hello::LANE, Hello::REPAIR], [u64::MAX - 2, u64::MAX - 4]);
}

#[test]
fn a_channel_s_salt_follows_from_the_secret_and_the_epoch() {
    let roster = Roster {
        secret: secret(),
        epoch: 3,
        endpoints: [].into(),
        speed: Default::default(),
        heartbeat_timeout: Default::default(),
    };
    assert_eq!(roster.salt(9), 0xccbd_2998_ccc1_4deb);
}
