//! The ways in which an embedded rank meets the others: through a coordinator, through torchrun's store, or through a
//! function of the caller's.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::thread::start_rank;
use super::{CommunicatorBuilder, variables};
use crate::collective::transport::DataNode;
use crate::error::{Result, error};
use crate::rank::launcher::StoreAddress;
use crate::rank::meeting::Meeting;
use crate::rank::membership::RankPort;
use crate::rank::rendezvous::{RankAssignment, peer_info, retry_while_unavailable};
use crate::rank::{Communicator, Pending};
use crate::security::{Credentials, LocalUsers, Tls};
use crate::system::environment::variable;
use crate::system::net;
use crate::wire::address::{Url, check_host};
use crate::wire::endpoint::Endpoint;
use crate::wire::reach::{bind_and_advertise, locate};

const DEFAULT_SERVER: &str = "http://127.0.0.1:7420";
/// The heartbeat timeout of a group that has no coordinator to set it.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);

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
        let (token, routed) = meeting.gather(self.server.is_some()).await.map_err(cannot_join)?;
        if self.server.is_some() {
            meeting.close().await;
            self.request.group = format!("{}-{}", request.group, &token[..token.floor_char_boundary(12)]);
            return self.join_through_coordinator().await;
        }
        self.exchange_peer_infos(routed, async |own_info| {
            let (_, infos) = meeting.share(&token, own_info).await.map_err(cannot_join)?;
            meeting.close().await;
            Ok(infos)
        })
        .await
    }

    /// For language bindings: joins without a coordinator.
    ///
    /// `exchange` takes the bytes that describe this rank, and returns those of all ranks in rank order. They hold the
    /// group's secret. `routed` is the local address from which this host reaches the others.
    #[doc(hidden)]
    pub fn meet(
        self,
        routed: IpAddr,
        exchange: impl FnOnce(Vec<u8>) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Communicator> {
        self.request.check()?;
        // The rank's thread makes the peer info, but `exchange` must run on the caller's thread.
        let (own_info_promise, own_info) = Pending::new();
        let (all_infos_sender, all_infos) = tokio::sync::oneshot::channel::<Vec<_>>();
        let joining = start_rank(
            self.shared_thread(),
            self.exchange_peer_infos(routed, async |info| {
                own_info_promise.keep(Ok(info));
                all_infos.await.map_err(|_| error!(Cancelled, "the rank withdrew"))
            }),
        );
        // If there is no peer info, the rank's thread has failed, and `joining` has the reason.
        if let Ok(own_info) = own_info.wait() {
            drop(all_infos_sender.send(exchange(own_info)?));
        }
        joining.wait()
    }

    /// The part of [`meet`](Self::meet) that runs on the rank's thread.
    async fn exchange_peer_infos(
        self,
        routed: IpAddr,
        exchange: impl AsyncFnOnce(Vec<u8>) -> Result<Vec<Vec<u8>>>,
    ) -> Result<(RankAssignment, RankPort)> {
        let heartbeat_timeout = variable::<humantime::Duration>(variables::HEARTBEAT_TIMEOUT)?;
        let heartbeat_timeout = heartbeat_timeout.map_or(HEARTBEAT_TIMEOUT, Into::into);
        let credentials = Credentials::or_from_env(self.credentials.clone())?;
        let (node, endpoint) = self.listen(routed, credentials.tls_if_set()?, local_users(&credentials))?;
        let infos = exchange(peer_info(&endpoint, heartbeat_timeout)).await?;
        let assignment = self.request.assign_from_peer_infos(&node, &infos)?;
        Ok((assignment, RankPort { request: self.request, server: None, node, endpoint }))
    }

    /// Opens the rank's data port, unless it shares one.
    fn listen(&self, routed: IpAddr, tls: Option<Tls>, users: LocalUsers) -> Result<(DataNode, Endpoint)> {
        if let Some(neighbour) = &self.beside {
            return Ok((neighbour.node.clone(), neighbour.endpoint.clone()));
        }
        if let Some(host) = &self.advertise {
            check_host(host)?;
        }
        let (ip, host) = bind_and_advertise(routed, self.bind, self.advertise.clone());
        let listener = net::listen_within(ip, self.data_ports.clone()?)?;
        let node = DataNode::for_users(listener, self.transport, tls, users)?;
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
        let (node, endpoint) = self.listen(routed, tls, LocalUsers::All)?;
        let kind = self.request.kind(self.is_newcomer);
        let assignment = self.request.submit(&server, &node, &endpoint, &kind, deadline).await?;
        Ok((assignment, RankPort { request: self.request, server: Some(server), node, endpoint }))
    }
}

/// The local users who may connect to a rank that has no coordinator. The group's secret passes through a store that
/// every user may be able to read, so the secret alone keeps nobody out.
fn local_users(credentials: &Credentials) -> LocalUsers {
    if credentials.is_insecure { LocalUsers::All } else { LocalUsers::Own }
}
