//! While a group re-forms, finds out what has become of its other members.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::time::Duration;

use tokio::sync::watch;

use crate::error::{self, Error};
use crate::rpc::proto::pool::v1::Absences;
use crate::transport::{Endpoint, knock};

const INTERVAL: Duration = Duration::from_millis(100);
/// How long a rank may take to answer if the group has found it silent already.
const SECOND_CHANCE: Duration = Duration::from_millis(300);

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
                Ok(Ok(false)) => absences.exited.push(peer as u32),
                Ok(Ok(true)) if !late.contains(&peer) => break,
                // It may be in the middle of exiting, which the next round shows.
                Ok(Err(cause))
                    if matches!(cause.kind(), ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof) =>
                {
                    break;
                }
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
