//! A rank's registration at the coordinator: the stream that holds its place, and carries its activity.
//!
//! The coordinator keeps no database, so the rank registers again whenever the stream breaks. The stream also tells the rank
//! whose credentials have been revoked.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::stream;
use tokio::sync::watch;
use tokio_stream::{Stream, StreamExt};
use tonic::{Code, Streaming};

use super::epoch::since;
use super::monitor::SharedState;
use crate::error::{ErrorKind, Result, error};
use crate::wire::GrpcChannel;
use crate::wire::address::Address;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::group_service_client::GroupServiceClient;
use crate::wire::proto::pool::v1::join_request::Kind;
use crate::wire::tuning::MESSAGE_BYTES_MAX;

/// The average pause before a rank registers again. It is random, so that the ranks of a large group do not all come at
/// once.
const REREGISTER_INTERVAL: Duration = Duration::from_millis(500);
/// A rank that the coordinator has refused for so long counts as revoked. In a rotation, one of them may be a second late in
/// reading its file.
const REFUSED_TIME_MAX: Duration = Duration::from_secs(3);

/// A rank's open stream, and all that it takes to open another.
pub(super) struct RankRegistration {
    pub server: Address,
    /// The request that opened the stream.
    pub message: pool::Application,
    /// What the rank is doing. It closes when the rank leaves.
    pub activity: watch::Receiver<pool::Activity>,
    pub stream: JoinStream,
}

/// One `Join` call. The rank holds its place for as long as this is open.
pub(super) struct JoinStream {
    answers: Streaming<pool::JoinResponse>,
    /// The number of the coordinator's latest request for the rank's activity.
    probes: watch::Sender<u64>,
}

impl JoinStream {
    /// Sends the request to join, and waits until the group is complete. `updates` and each change of `activity` are
    /// sent on the stream after it. Returns `None` if the rank is a spare.
    pub(super) async fn open(
        coordinator: GrpcChannel,
        application: pool::Application,
        updates: impl Stream<Item = Kind> + Send + 'static,
        activity: watch::Receiver<pool::Activity>,
    ) -> Result<Option<(pool::Formation, Self)>> {
        let probes = watch::Sender::new(0);
        let updates = updates.merge(activity_reports(activity, probes.subscribe()));
        let messages = tokio_stream::once(Kind::Application(application)).chain(updates);
        let mut client = GroupServiceClient::new(coordinator).max_decoding_message_size(MESSAGE_BYTES_MAX);
        let mut answers =
            client.join(messages.map(|kind| pool::JoinRequest { kind: Some(kind) })).await?.into_inner();
        match answers.message().await? {
            Some(pool::JoinResponse { formation: Some(formation), .. }) => {
                Ok(Some((formation, Self { answers, probes })))
            }
            Some(pool::JoinResponse { is_spare: true, .. }) => Ok(None),
            _ => Err(error!(Unavailable, "the coordinator closed the connection")),
        }
    }

    /// Answers the coordinator's requests until it ends the stream, or is lost. It passes on each rank that is revoked.
    async fn serve(mut self, own_rank: u32, note_revoked: &impl Fn(u32)) {
        loop {
            match self.answers.message().await {
                Ok(Some(answer)) => {
                    answer.revoked_ranks.into_iter().for_each(note_revoked);
                    self.probes.send_replace(answer.probe);
                }
                Err(status) if status.code() == Code::Unauthenticated => return note_revoked(own_rank),
                Ok(None) | Err(_) => return,
            }
        }
    }
}

/// The rank's activity, whenever it changes or the coordinator asks for it. The stream ends when the rank leaves.
fn activity_reports(
    activity: watch::Receiver<pool::Activity>,
    probes: watch::Receiver<u64>,
) -> impl Stream<Item = Kind> + Send {
    stream::unfold((activity, probes), |(mut activity, mut probes)| async {
        tokio::select! {
            biased;
            changed = activity.changed() => changed.ok()?,
            changed = probes.changed() => changed.ok()?,
        }
        // In this order, the activity is no older than the probe.
        let probe = *probes.borrow_and_update();
        let report = pool::Activity { probe, ..activity.borrow_and_update().clone() };
        Some((Kind::Activity(report), (activity, probes)))
    })
}

/// Describes the place that a rank has in the epoch of `history`. `is_confirmed` says that all members are known to
/// have entered that epoch.
pub(crate) fn claim(
    history: &pool::History,
    rank: usize,
    world_size: usize,
    is_confirmed: bool,
) -> pool::Claim {
    pool::Claim {
        lineage: history.lineage.clone(),
        epoch: history.epoch,
        epoch_id: history.epoch_id.clone(),
        rank: rank as u32,
        world_size: world_size as u32,
        absent_max: (!is_confirmed).then_some(history.absent_max),
        stayed: history.previous_ranks.len() as u32,
        since: Some(since(history, rank)),
        ended_lineages: history.ended_lineages.clone(),
        ..Default::default()
    }
}

impl RankRegistration {
    /// Keeps the rank registered at `place`. Returns once the rank has left, and its place is free.
    ///
    /// `note_revoked` gets each rank of the group whose credentials are revoked, this one's too.
    pub(super) async fn keep(self, place: pool::Claim, shared: Arc<SharedState>, note_revoked: impl Fn(u32)) {
        let Self { server, message, activity, stream } = self;
        let rank = place.rank;
        let application = pool::Application {
            claim: Some(place),
            is_returning: true,
            request_id: String::new(),
            ..message
        };
        stream.serve(rank, &note_revoked).await;
        let mut refused_since = None;
        loop {
            let mut activity = activity.clone();
            let pause = REREGISTER_INTERVAL.mul_f64(0.5 + fastrand::f64());
            // This wait ends early only when the rank leaves, which closes `activity`.
            if tokio::time::timeout(pause, activity.wait_for(|_| false)).await.is_ok() {
                return;
            }
            // The coordinator may know nothing of this rank, so it gets the activity even if that has not changed.
            activity.mark_changed();
            let application =
                pool::Application { has_claimed: shared.has_claimed.load(Relaxed), ..application.clone() };
            // A failure to connect may be the fault of the coordinator's own certificate, and so revokes nobody.
            let Ok(coordinator) = server.connect().await else {
                refused_since = None;
                continue;
            };
            let opened = JoinStream::open(coordinator, application, stream::empty(), activity).await;
            let is_refused = opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unauthenticated);
            refused_since = is_refused.then(|| refused_since.unwrap_or_else(Instant::now));
            if refused_since.is_some_and(|since| since.elapsed() >= REFUSED_TIME_MAX) {
                return note_revoked(rank);
            }
            if let Ok(Some((_, stream))) = opened {
                stream.serve(rank, &note_revoked).await;
            }
        }
    }
}
