//! What a member keeps asking its coordinator: how many newcomers wait, and whether its epoch is still the group's latest.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::epoch::WORLD_SIZE_MAX;
use super::membership::Membership;
use super::registration;
use crate::error::{Quoted, Result, error};
use crate::wire::address::Address;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::group_service_client::GroupServiceClient;
use crate::wire::tuning::Window;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The coordinator's latest answers.
#[derive(Clone, Copy)]
pub(super) struct GroupNews {
    newcomers: u32,
    /// A time at which the epoch is known to have been the latest.
    latest_at: Instant,
    /// Whether a rival has taken the epoch's place.
    is_replaced: bool,
}

impl Membership {
    /// The first call starts to poll in the background.
    fn news(&self) -> GroupNews {
        let news = self.news.get_or_init(|| {
            let news = Arc::new(Mutex::new(GroupNews {
                newcomers: 0,
                latest_at: self.entered_at,
                is_replaced: false,
            }));
            let port = &self.runtime.port;
            if let Some(server) = &port.server {
                let (rank, size) = (self.session.rank(), self.session.roster().endpoints.len());
                let place = Some(registration::claim(&self.history, rank, size, false));
                let request = pool::CountNewcomersRequest { group: port.request.group.clone(), place };
                self.runtime.tokio.spawn(poll(server.clone(), request, Arc::downgrade(&news)));
            }
            news
        });
        *news.lock()
    }

    /// The number of waiting newcomers that the coordinator gave last, up to the room that the group has.
    pub(super) fn newcomers(&self) -> u32 {
        let max_size = self.runtime.port.request.sizes.map_or(WORLD_SIZE_MAX, |sizes| sizes.max);
        let room = max_size.saturating_sub(self.session.roster().endpoints.len());
        self.news().newcomers.min(room as u32)
    }

    /// Whether no rival of this epoch can be at work. If there may be one, the coordinator must have said within the
    /// heartbeat timeout that this is the latest. It fails once the coordinator has said that it is not.
    pub(super) fn is_unrivalled(&self) -> Result<bool> {
        let GroupNews { latest_at, is_replaced, .. } = self.news();
        if is_replaced {
            return Err(error!(Expelled, "other members have gone on apart from these"));
        }
        let age_max = self.session.roster().heartbeat_timeout.0 + POLL_INTERVAL;
        Ok(!self.history.may_have_rival || latest_at.elapsed() < age_max)
    }
}

/// Keeps `news` up to date, for as long as it is alive.
async fn poll(server: Address, request: pool::CountNewcomersRequest, news: Weak<Mutex<GroupNews>>) {
    let Ok(mut client) = server.connect_lazily(Window::Wide).map(GroupServiceClient::new) else { return };
    while let Some(news) = news.upgrade() {
        let asked_at = Instant::now();
        let answer = client.count_newcomers(request.clone()).await.map(tonic::Response::into_inner);
        let pool::CountNewcomersResponse { count, is_latest } = answer.unwrap_or_else(|status| {
            tracing::debug!("cannot count the newcomers of {}: {status}", Quoted(&request.group));
            Default::default()
        });
        {
            let mut news = news.lock();
            news.newcomers = count;
            match is_latest {
                Some(true) => news.latest_at = asked_at,
                Some(false) => news.is_replaced = true,
                None => {}
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
