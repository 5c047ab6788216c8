//! Meeting the other ranks through the coordinator.

use std::time::{Duration, Instant};

use prost::Message;
use tokio::sync::watch;
use tokio::time::timeout_at;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;

use super::assignment::RankAssignment;
use super::request::{JoinRequest, SizeRange};
use crate::collective::transport::DataNode;
use crate::error::{ErrorKind, Quoted, Result, error};
use crate::rank::registration::{JoinStream, RankRegistration};
use crate::system::id::Id;
use crate::wire::address::Address;
use crate::wire::backoff::Backoff;
use crate::wire::duration;
use crate::wire::endpoint::Endpoint;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::join_request::Kind;
use crate::wire::reach::locate;
use crate::wire::version::{OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION};

/// How long past its deadline a rank waits for the coordinator's answer. The coordinator enforces the deadline, because
/// only it can say which ranks are missing.
const ANSWER_GRACE: Duration = Duration::from_secs(2);

/// In what capacity a rank asks for a place.
pub(in crate::rank) enum JoinKind {
    /// As a member of a group's first epoch.
    Founder,
    /// As a new member of a running group's next epoch. If the group is elastic and does not run, as a founder.
    Newcomer,
    /// As a member of the epoch that is ending. `absences` follows what it finds out about the other members.
    Survivor { claim: pool::Claim, absences: watch::Receiver<pool::Absences> },
}

impl JoinRequest {
    /// The capacity in which a rank that is no member yet makes this request.
    pub(in crate::rank) fn kind(&self, is_newcomer: bool) -> JoinKind {
        if is_newcomer || self.sizes.is_some() { JoinKind::Newcomer } else { JoinKind::Founder }
    }

    /// Asks the coordinator for a place, and waits until the group is complete. While the coordinator is unavailable, it
    /// tries again until the deadline. A spare's deadline moves on for as long as the group is full.
    pub(in crate::rank) async fn submit(
        &self,
        server: &Address,
        node: &DataNode,
        own: &Endpoint,
        kind: &JoinKind,
        mut deadline: Instant,
    ) -> Result<RankAssignment> {
        self.check()?;
        let (request_id, mut was_spare) = (Id::random(), false);
        let outcome = loop {
            let attempt = || self.submit_once(server, (node, own), (kind, was_spare), request_id, deadline);
            if let Some(outcome) = retry_while_unavailable(deadline, attempt).await.transpose() {
                break outcome;
            }
            if !std::mem::replace(&mut was_spare, true) {
                tracing::info!("group {} is full, so this member waits as a spare", Quoted(&self.group));
            }
            deadline = Instant::now() + self.timeout;
        };
        outcome.map_err(|error| match kind {
            JoinKind::Survivor { .. } => {
                error.context(format_args!("cannot re-form group {}", Quoted(&self.group)))
            }
            JoinKind::Founder | JoinKind::Newcomer => self.cannot_join(error),
        })
    }

    /// Returns `None` if the rank is a spare.
    async fn submit_once(
        &self,
        server: &Address,
        (node, own): (&DataNode, &Endpoint),
        (kind, was_spare): (&JoinKind, bool),
        request_id: Id,
        deadline: Instant,
    ) -> Result<Option<RankAssignment>> {
        let found = server.at(locate(server).await?);
        let remaining = deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
        let (claim, absences) = match kind {
            JoinKind::Survivor { claim, absences } => (Some(claim.clone()), absences.clone()),
            JoinKind::Founder | JoinKind::Newcomer => (None, watch::channel(pool::Absences::default()).1),
        };
        let (min_size, max_size) = SizeRange::encode(self.sizes);
        let message = pool::Application {
            claim,
            min_size,
            max_size,
            was_spare,
            is_newcomer: matches!(kind, JoinKind::Newcomer),
            is_returning: false,
            has_claimed: false,
            answers_probes: true,
            request_id: request_id.to_string(),
            protocol_version: PROTOCOL_VERSION,
            oldest_protocol_version: OLDEST_PROTOCOL_VERSION,
            group: self.group.clone(),
            world_size: self.world_size as u32,
            rank: self.rank.map(|rank| rank as u32),
            endpoint: Some(own.into()),
            process: self.process.clone(),
            timeout: Some(duration::encode(remaining)),
        };
        let (activity, activity_changes) = watch::channel(pool::Activity::default());
        let updates = WatchStream::new(absences).map(Kind::Absences);
        let opened =
            JoinStream::open(found.connect().await?, message.clone(), updates, activity_changes).await?;
        let Some((formation, stream)) = opened else { return Ok(None) };
        let roster = pool::Roster::decode(formation.roster).map_err(|cause| error!(Internal, "{cause}"))?;
        let assignment =
            RankAssignment::new(node, &roster, formation.rank as usize, &found.host, self.timeout)?;
        let registration =
            RankRegistration { server: server.clone(), message, activity: activity.subscribe(), stream };
        Ok(Some(assignment.registered(registration, activity)))
    }
}

/// Repeats `attempt`, with back-off, for as long as it fails because the coordinator is unavailable. At the deadline it
/// returns the last such error.
pub(in crate::rank) async fn retry_while_unavailable<T, F: Future<Output = Result<T>>>(
    deadline: Instant,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let mut backoff = Backoff::default();
    loop {
        match timeout_at((deadline + ANSWER_GRACE).into(), attempt()).await {
            Ok(Err(error)) if error.kind() == ErrorKind::Unavailable => {
                if timeout_at(deadline.into(), backoff.wait(&error)).await.is_err() {
                    return Err(error);
                }
            }
            Ok(outcome) => return outcome,
            Err(_) => return Err(error!(Unavailable, "the coordinator does not answer")),
        }
    }
}
