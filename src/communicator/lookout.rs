//! While a group re-forms, finds out what has become of its other members.
//!
//! A process keeps its port through all epochs. So a refused connection shows that it has left for good, where a closed
//! link could also mean that it has gone on in a later epoch.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::error::{self, Error};
use crate::rpc::proto::pool::v1::Absences;
use crate::transport::Endpoint;

const INTERVAL: Duration = Duration::from_millis(100);
/// How long a rank may take to answer if the group has found it silent already.
const SECOND_CHANCE: Duration = Duration::from_millis(300);

/// A process that runs closes a connection on which nothing comes.
async fn knock(endpoint: &Endpoint) -> io::Result<()> {
    let mut socket = TcpStream::connect((endpoint.host.as_str(), endpoint.port)).await?;
    socket.shutdown().await?;
    socket.read(&mut [0]).await.map(drop)
}

/// Each survivor looks at the ranks after its own, up to the first that answers. Together they cover all.
pub(super) async fn watch(
    (rank, endpoints): (usize, &[Endpoint]),
    verdict: Option<Error>,
    heartbeat_timeout: Duration,
    findings: &watch::Sender<Absences>,
) -> Infallible {
    let blamed = verdict.as_ref().map_or(&[][..], Error::ranks);
    let late =
        verdict.as_ref().filter(|it| it.kind() == error::ErrorKind::Timeout).map_or(&[][..], Error::ranks);
    loop {
        let mut absences = Absences::default();
        for peer in (rank + 1..endpoints.len()).chain(0..rank) {
            let patience = if blamed.contains(&peer) { SECOND_CHANCE } else { heartbeat_timeout };
            let started = tokio::time::Instant::now();
            match tokio::time::timeout(patience, knock(&endpoints[peer])).await {
                Ok(Err(cause)) if cause.kind() == ErrorKind::ConnectionRefused => {
                    absences.exited.push(peer as u32)
                }
                Ok(Ok(())) if !late.contains(&peer) => break,
                // It may be in the middle of exiting, which the next round shows.
                Ok(Err(cause)) if cause.kind() == ErrorKind::ConnectionReset => break,
                _ => {
                    tokio::time::sleep_until(started + SECOND_CHANCE).await;
                    absences.silent.push(peer as u32);
                }
            }
        }
        findings.send_if_modified(|known| std::mem::replace(known, absences.clone()) != absences);
        tokio::time::sleep(INTERVAL).await;
    }
}
