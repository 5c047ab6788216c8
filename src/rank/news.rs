//! What a member keeps asking its coordinator: how many newcomers wait, and whether another side of its job has outrun it.

use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::epoch::WORLD_SIZE_MAX;
use super::membership::Membership;
use super::registration;
use crate::error::Quoted;
use crate::wire::address::Address;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::group_service_client::GroupServiceClient;
use crate::wire::tuning::Window;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// What a member tells the coordinator about one epoch, and what it has been told.
pub(super) struct GroupNews {
    /// That of the member's job, if it has said.
    pub progress: Mutex<Option<pool::JobProgress>>,
    answer: Mutex<pool::CountNewcomersResponse>,
    polling: Once,
}

impl GroupNews {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { progress: Mutex::default(), answer: Mutex::default(), polling: Once::new() })
    }
}

impl Membership {
    /// The coordinator's latest answer. The first call starts to poll in the background.
    fn latest_answer(&self) -> pool::CountNewcomersResponse {
        self.news.polling.call_once(|| {
            let port = &self.runtime.port;
            if let Some(server) = &port.server {
                let (rank, size) = (self.session.rank(), self.session.roster().endpoints.len());
                let place = registration::claim(&self.history, rank, size, false);
                self.runtime.tokio.spawn(poll(
                    server.clone(),
                    port.request.group.clone(),
                    place,
                    Arc::downgrade(&self.news),
                ));
            }
        });
        *self.news.answer.lock()
    }

    /// The number of waiting newcomers that the coordinator gave last, up to the room that the group has.
    pub(super) fn newcomers(&self) -> u32 {
        let max_size = self.runtime.port.request.sizes.map_or(WORLD_SIZE_MAX, |sizes| sizes.max);
        let room = max_size.saturating_sub(self.session.roster().endpoints.len());
        self.latest_answer().count.min(room as u32)
    }

    /// Only rank 0 asks, so it is false on the others.
    pub(super) fn is_outrun(&self) -> bool {
        self.session.rank() == 0 && self.latest_answer().is_outrun
    }
}

/// Keeps the answer in `news` up to date, for as long as that is alive.
async fn poll(server: Address, group: String, place: pool::Claim, news: Weak<GroupNews>) {
    let Ok(mut client) = server.connect_lazily(Window::Wide).map(GroupServiceClient::new) else { return };
    while let Some(news) = news.upgrade() {
        let place = Some(pool::Claim { progress: *news.progress.lock(), ..place.clone() });
        let answer =
            client.count_newcomers(pool::CountNewcomersRequest { group: group.clone(), place }).await;
        *news.answer.lock() = answer.map(tonic::Response::into_inner).unwrap_or_else(|status| {
            tracing::debug!("cannot count the newcomers of {}: {status}", Quoted(&group));
            Default::default()
        });
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
