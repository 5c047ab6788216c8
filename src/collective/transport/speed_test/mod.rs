//! A speed test: it measures the round trip and the rate to another host's data port.
//!
//! The tester sends a few *bursts* on connections of its own. A burst is a length of 32 bits and then so many bytes, and
//! the other end answers it with one byte. That reveals nothing and costs the tester more, so it needs no secret.

mod estimator;

use std::io;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use futures_util::future::try_join_all;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use self::estimator::{BURST_BYTES_MAX, BURSTS_MAX, RateEstimator};
use super::dialer;
use super::handshake::{HandshakeReply, Hello, RankAddress};
use crate::collective::link_speed::LinkSpeed;
use crate::security::{LocalUsers, Stream, Tls};
use crate::system::net::authority;
use crate::system::tcp::Statistics;
use crate::wire::endpoint::Endpoint;

/// A test ends after this long, with what it has found by then.
pub(crate) const SPEED_TEST_TIME_MAX: Duration = Duration::from_secs(3);
/// As many as a large transfer uses, so that a cap on each connection is not taken for the link's rate.
const CONNECTIONS: usize = 8;
/// The most empty bursts that are sent to time a round trip.
const PINGS_MAX: usize = 4;

/// Returns `None` if the peer cannot be reached in time. That is no error here: a call that needs the peer reports it.
///
/// It also does if the round trip is no longer than that of the `known` speed, which then stands for this link too.
pub(super) async fn measure(
    tls: Option<&Tls>,
    users: LocalUsers,
    peer: &Endpoint,
    known: Option<LinkSpeed>,
) -> Option<LinkSpeed> {
    let started = Instant::now();
    let mut estimator = None;
    let outcome = timeout(SPEED_TEST_TIME_MAX, run(tls, users, peer, known, &mut estimator)).await;
    let place = authority(&peer.host, peer.port);
    if let Err(cause) = outcome.unwrap_or_else(|late| Err(late.into())) {
        tracing::debug!("the speed test to {place} ended early: {cause}");
    }
    let (round_trip, bytes_per_second) = estimator?.estimate()?;
    let megabits = (bytes_per_second / 125e3) as u32;
    tracing::debug!(
        "the speed test to {place} took {:.1?}, and found a round trip of {round_trip:.1?} and {megabits} Mbit/s",
        started.elapsed()
    );
    Some(LinkSpeed::new(round_trip.as_micros() as u32, megabits))
}

/// Runs the test. Its findings are in `estimator`, where they outlast a failure or a timeout.
async fn run(
    tls: Option<&Tls>,
    users: LocalUsers,
    peer: &Endpoint,
    known: Option<LinkSpeed>,
    estimator: &mut Option<RateEstimator>,
) -> io::Result<()> {
    let hello = Hello::new(peer.node, RankAddress::zeroed(), 0, Hello::SPEED_TEST);
    let started = Instant::now();
    let mut streams =
        try_join_all((0..CONNECTIONS).map(|_| dialer::stream(tls, users, peer, &hello))).await?;
    let opening = started.elapsed();
    for stream in &streams {
        // BBR would spread a burst over the round trip, which hides the link's rate. Any process may ask for Reno.
        let _ = rustix::net::sockopt::set_tcp_congestion(stream.tcp(), "reno");
    }
    let round_trip = find_round_trip(&mut streams, opening).await?;
    if known.is_some_and(|known| known.covers(round_trip)) {
        return Ok(());
    }
    let estimator = estimator.insert(RateEstimator::new(round_trip));
    while let Some(bytes) = estimator.next_burst() {
        let burst = burst(bytes);
        let started = Instant::now();
        estimator.record(try_join_all(streams.iter_mut().map(|stream| send(stream, &burst, started))).await?);
    }
    Ok(())
}

/// The round trip of connections that took `opening` to open.
///
/// The kernel's figure is exact even on a busy machine. But behind a proxy, as in a service mesh, it is only the time
/// to that proxy. So it counts only if an exchange with the peer itself was nearly as quick.
async fn find_round_trip(streams: &mut [Stream], opening: Duration) -> io::Result<Duration> {
    let kernels = streams.iter().filter_map(|stream| Statistics::of(stream.tcp()).shortest_round_trip).min();
    // An opening takes two round trips, or three with TLS.
    let if_borne_out = |timed: Duration| kernels.filter(|&time| timed < 4 * time + Duration::from_millis(1));
    let mut timed = opening;
    for _ in 0..PINGS_MAX {
        if if_borne_out(timed).is_none() {
            timed = timed.min(send(&mut streams[0], &burst(0), Instant::now()).await?);
        }
    }
    Ok(if_borne_out(timed).unwrap_or(timed))
}

/// A burst's bytes are random, so that a tunnel cannot compress them.
fn burst(bytes: usize) -> Vec<u8> {
    let mut burst = Vec::from((bytes as u32).to_be_bytes());
    burst.resize(size_of::<u32>() + bytes, 0);
    fastrand::fill(&mut burst[size_of::<u32>()..]);
    burst
}

/// Sends a burst, and returns how long after `started` its answer came.
async fn send(stream: &mut Stream, burst: &[u8], started: Instant) -> io::Result<Duration> {
    stream.write_all(burst).await?;
    stream.flush().await?;
    stream.read_u8().await?;
    Ok(started.elapsed())
}

/// The other end of one of a test's connections. It takes no more bytes and no more time than a test needs.
pub(super) async fn answer(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
    let answer_all = async {
        HandshakeReply::Welcome.send(stream).await?;
        let mut room = Vec::new();
        for _ in 0..PINGS_MAX + BURSTS_MAX {
            // The tester closes the connection when it has seen enough.
            let Ok(bytes) = stream.read_u32().await.map(|bytes| bytes as usize) else { break };
            if bytes > BURST_BYTES_MAX {
                return Err(io::Error::other(format!("a speed test sent a burst of {bytes} bytes")));
            }
            room.resize(bytes, 0);
            stream.read_exact(&mut room).await?;
            stream.write_u8(0).await?;
            stream.flush().await?;
        }
        Ok(())
    };
    timeout(SPEED_TEST_TIME_MAX, answer_all).await?
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpStream;

    use super::*;
    use crate::collective::engine::testing::{RUNTIME, Wiring};
    use crate::system::net::listen;

    #[test]
    fn a_peer_is_measured_with_or_without_tls_but_not_by_a_node_that_it_would_refuse() {
        let [plain, encrypted] = [Wiring::Tcp, Wiring::Tls].map(|wiring| wiring.nodes(2));
        for (nodes, peers, is_measured) in
            [(&plain, &plain, true), (&encrypted, &encrypted, true), (&plain, &encrypted, false)]
        {
            let speed =
                RUNTIME.block_on(nodes[0].measure_speed(&peers[1].endpoint("127.0.0.1".into()), None));
            assert_eq!(speed.is_some(), is_measured);
        }
    }

    #[test]
    fn a_link_that_is_no_longer_than_a_known_one_is_not_measured() {
        let nodes = Wiring::Tcp.nodes(2);
        let (peer, far) = (nodes[1].endpoint("127.0.0.1".into()), LinkSpeed::new(u32::MAX, 1));
        assert_eq!(RUNTIME.block_on(nodes[0].measure_speed(&peer, Some(far))), None);
    }

    #[test]
    fn a_peer_that_never_answers_gives_no_speed() {
        let node = Wiring::Tcp.nodes(1).remove(0);
        RUNTIME.block_on(async {
            let silent = listen(([127, 0, 0, 1], 0).into()).unwrap();
            let peer =
                Endpoint { port: silent.local_addr().unwrap().port(), ..node.endpoint("127.0.0.1".into()) };
            assert_eq!(node.measure_speed(&peer, None).await, None);
        });
    }

    #[tokio::test]
    async fn behind_a_proxy_the_round_trip_is_timed() {
        const DELAY: Duration = Duration::from_millis(20);
        let proxy = listen(([127, 0, 0, 1], 0).into()).unwrap();
        let near = Stream::Plain(TcpStream::connect(proxy.local_addr().unwrap()).await.unwrap());
        let (mut far, _) = proxy.accept().await.unwrap();
        tokio::spawn(async move {
            while far.read_u32().await.is_ok() {
                tokio::time::sleep(DELAY).await;
                far.write_u8(0).await.unwrap();
            }
        });
        assert!(find_round_trip(&mut [near], 2 * DELAY).await.unwrap() >= DELAY);
    }

    #[tokio::test]
    async fn the_other_end_takes_only_so_many_bursts_and_none_that_is_too_large() {
        let too_many = burst(1).repeat(100);
        for (sent, is_accepted, answers) in
            [(too_many, true, PINGS_MAX + BURSTS_MAX), (u32::MAX.to_be_bytes().into(), false, 0)]
        {
            let mut stream = tokio::io::join(&sent[..], Vec::new());
            assert_eq!(answer(&mut stream).await.is_ok(), is_accepted);
            assert_eq!(stream.writer().len(), 1 + answers);
        }
    }
}
