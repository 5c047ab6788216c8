//! The ways in which an embedded rank meets the others: through a coordinator, through torchrun's store, or through a
//! function of the caller's.

use std::net::IpAddr;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::thread::start_rank;
use super::{CommunicatorBuilder, variables};
use crate::collective::transport::{DataNode, LinkSettings};
use crate::error::{Result, error};
use crate::rank::Communicator;
use crate::rank::launcher::StoreAddress;
use crate::rank::meeting::Meeting;
use crate::rank::membership::RankPort;
use crate::rank::rendezvous::{Exchange, RankAssignment, retry_while_unavailable};
use crate::security::{Credentials, LocalUsers, Tls};
use crate::system::environment::variable;
use crate::system::net;
use crate::wire::address::{Url, check_host};
use crate::wire::endpoint::Endpoint;
use crate::wire::reach::{bind_and_advertise, locate};

const DEFAULT_SERVER: &str = "http://127.0.0.1:7420";
/// The heartbeat timeout of a group that has no coordinator to set it.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);

/// Has the thread that called [`CommunicatorBuilder::meet`] make each all-gather.
struct CallerExchange(mpsc::Sender<AllGather>);

/// This rank's bytes, and where those of all ranks go.
type AllGather = (Vec<u8>, oneshot::Sender<Vec<Vec<u8>>>);

impl Exchange for CallerExchange {
    async fn all_gather(&mut self, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let (answer, all) = oneshot::channel();
        drop(self.0.send((own, answer)));
        all.await.map_err(|_| error!(Cancelled, "the rank withdrew"))
    }
}

impl CommunicatorBuilder {
    /// Meets the other ranks, through the coordinator or through the launcher's store.
    pub(super) async fn find_group(mut self) -> Result<(RankAssignment, RankPort)> {
        self.request.check()?;
        let Some(job) = self.job.take() else { return self.join_through_coordinator().await };
        match job.store {
            // With a coordinator, the store is needed only to make the group's name unique, where the job's id may not
            // be.
            Some(store)
                if !self.is_newcomer && (self.server.is_none() || store.is_served || job.id.is_empty()) =>
            {
                self.meet_in_store(&store).await
            }
            _ if self.server.is_some() => self.join_through_coordinator().await,
            _ => Err(error!(
                InvalidArgument,
                "this process is rank {} of {} under {}, and needs a coordinator to meet the others: run `crossrep serve`, \
                 and set {} to its address in every rank. For a world of one in each process, set {}=1",
                job.rank,
                job.world_size,
                job.launcher,
                variables::SERVER,
                variables::WORLD_SIZE
            )),
        }
    }

    /// Meets the other ranks in torchrun's store. With a coordinator, they only agree there on a fresh group name.
    async fn meet_in_store(mut self, store: &StoreAddress) -> Result<(RankAssignment, RankPort)> {
        let request = self.request.clone();
        let cannot_join = |error| request.cannot_join(error);
        let users = local_users(&Credentials::or_from_env(self.credentials.clone())?);
        let mut meeting = Meeting::open(store, &request, users).await.map_err(cannot_join)?;
        let (token, routed) = match meeting.gather(self.server.is_some()).await {
            Ok(gathered) => gathered,
            Err(error) => return Err(meeting.fail(cannot_join(error)).await),
        };
        if self.server.is_some() {
            meeting.close().await;
            self.request.group = format!("{}-{}", request.group, &token[..token.floor_char_boundary(12)]);
            return self.join_through_coordinator().await;
        }
        match self.exchange_peer_infos(routed, &mut meeting).await {
            Ok(met) => {
                meeting.close().await;
                Ok(met)
            }
            Err(error) => Err(meeting.fail(cannot_join(error)).await),
        }
    }

    /// For language bindings: joins without a coordinator.
    ///
    /// `exchange` takes bytes of this rank, and returns those of all ranks in rank order. It is called several times, and
    /// others may read the bytes. `routed` is the local address from which this host reaches the others.
    #[doc(hidden)]
    pub fn meet(
        self,
        routed: IpAddr,
        mut exchange: impl FnMut(Vec<u8>) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Communicator> {
        self.request.check()?;
        let request = self.request.clone();
        // The rank's thread makes the bytes, but `exchange` must run on the caller's thread.
        let (asks, asked) = mpsc::channel();
        let joining = start_rank(self.shared_thread(), async move {
            self.exchange_peer_infos(routed, &mut CallerExchange(asks)).await
        });
        // This ends once the rank's thread has met the others, or has failed. `joining` then has the outcome.
        for (own, answer) in asked {
            drop(answer.send(exchange(own)?));
        }
        joining.wait().map_err(|error| request.cannot_join(error))
    }

    /// The part of [`meet`](Self::meet) that runs on the rank's thread.
    async fn exchange_peer_infos(
        self,
        routed: IpAddr,
        exchange: &mut impl Exchange,
    ) -> Result<(RankAssignment, RankPort)> {
        let heartbeat_timeout = variable::<humantime::Duration>(variables::HEARTBEAT_TIMEOUT)?;
        let heartbeat_timeout = heartbeat_timeout.map_or(HEARTBEAT_TIMEOUT, Into::into);
        let credentials = Credentials::or_from_env(self.credentials.clone())?;
        let (node, endpoint) =
            self.listen(routed, &credentials, credentials.tls_if_set()?, local_users(&credentials))?;
        let assignment = self.request.meet_peers((&node, &endpoint), heartbeat_timeout, exchange).await?;
        Ok((assignment, RankPort { request: self.request, server: None, node, endpoint }))
    }

    /// Opens the rank's data port, unless it shares one.
    fn listen(
        &self,
        routed: IpAddr,
        credentials: &Credentials,
        tls: Option<Tls>,
        users: LocalUsers,
    ) -> Result<(DataNode, Endpoint)> {
        if let Some(neighbour) = &self.beside {
            return Ok((neighbour.node.clone(), neighbour.endpoint.clone()));
        }
        if let Some(host) = &self.advertise {
            check_host(host)?;
        }
        let (ip, host) = bind_and_advertise(routed, self.bind, self.advertise.clone());
        let listener = net::listen_within(ip, self.data_ports.clone()?)?;
        let settings = LinkSettings { trusts_peers: credentials.is_insecure, ..LinkSettings::from_env()? };
        let node = DataNode::with_settings(listener, self.transport, tls, users, settings)?;
        let endpoint = node.endpoint(host);
        Ok((node, endpoint))
    }

    /// Joins through the coordinator.
    async fn join_through_coordinator(self) -> Result<(RankAssignment, RankPort)> {
        if let Some(host) = &self.advertise {
            check_host(host)?;
        }
        let credentials = Credentials::or_from_env(self.credentials.clone())?;
        let server =
            self.server.as_deref().unwrap_or(DEFAULT_SERVER).parse::<Url>()?.with(&credentials, true)?;
        let deadline = Instant::now() + self.request.timeout;
        let found = retry_while_unavailable(deadline, || locate(&server)).await;
        let routed = net::local_ip_towards(found.map_err(|error| self.request.cannot_join(error))?)?;
        // The coordinator tells the secret only to callers that it admits, whichever users those are.
        let tls = server.client_credentials.tls.clone().map(|(tls, _)| tls);
        let (node, endpoint) = self.listen(routed, &credentials, tls, LocalUsers::All)?;
        let kind = self.request.kind(self.is_newcomer);
        let assignment = self.request.submit(&server, &node, &endpoint, &kind, deadline).await?;
        Ok((assignment, RankPort { request: self.request, server: Some(server), node, endpoint }))
    }
}

/// The local users who may connect to a rank that has no coordinator. The ranks meet in a store to which every user
/// may be able to write, so the secret alone may not keep one out.
fn local_users(credentials: &Credentials) -> LocalUsers {
    if credentials.is_insecure { LocalUsers::All } else { LocalUsers::Own }
}
