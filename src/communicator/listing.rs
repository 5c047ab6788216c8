//! A rank's entry at the coordinator, which it makes again whenever the coordinator has lost it.

use std::time::Duration;

use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tokio_stream::{Stream, StreamExt};
use tonic::Streaming;

use crate::error::{Result, error};
use crate::rpc::connect::Address;
use crate::rpc::pool::MESSAGE_BYTES_MAX;
use crate::rpc::proto::pool::v1::group_service_client::GroupServiceClient;
use crate::rpc::proto::pool::v1::{self as pool, join_request::Kind};

/// On average. The ranks of a large group should not all come at once.
const RETURN_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Listing {
    pub server: Address,
    pub application: pool::Application,
    pub activity: watch::Receiver<pool::Activity>,
    /// The rank holds its place for as long as this is open.
    pub answers: Streaming<pool::JoinResponse>,
}

/// Sends an application, and waits for its answer.
pub(super) async fn open(
    server: &Address,
    application: pool::Application,
    news: impl Stream<Item = Kind> + Send + 'static,
) -> Result<(pool::Formation, Streaming<pool::JoinResponse>)> {
    let messages = tokio_stream::once(Kind::Application(application)).chain(news);
    let mut client =
        GroupServiceClient::new(server.connect().await?).max_decoding_message_size(MESSAGE_BYTES_MAX);
    let mut answers =
        client.join(messages.map(|kind| pool::JoinRequest { kind: Some(kind) })).await?.into_inner();
    let formation = answers.message().await?.and_then(|answer| answer.formation);
    Ok((formation.ok_or_else(|| error!(Unavailable, "the coordinator closed the connection"))?, answers))
}

/// The rank's place in this epoch.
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
        ..Default::default()
    }
}

impl Listing {
    /// Returns once the rank has no more activity to report, and its place is free.
    pub(super) async fn keep(self, place: pool::Claim) {
        let Self { server, application, activity, answers } = self;
        let application = pool::Application { claim: Some(place), is_returning: true, ..application };
        let mut answers = Some(answers);
        loop {
            if let Some(mut answers) = answers {
                drop(answers.message().await);
            }
            let mut ended = activity.clone();
            let pause = RETURN_INTERVAL.mul_f64(0.5 + fastrand::f64());
            if tokio::time::timeout(pause, ended.wait_for(|_| false)).await.is_ok() {
                return;
            }
            let news = WatchStream::new(activity.clone()).map(Kind::Activity);
            answers = open(&server, application.clone(), news).await.ok().map(|(_, answers)| answers);
        }
    }
}
