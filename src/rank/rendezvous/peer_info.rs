//! Meeting the other ranks without a coordinator, in two all-gathers that the caller makes.
//!
//! In the first, each rank describes itself in a *peer info*, and all join those into the same roster. In the second, rank 0
//! gives the group's secret, sealed for each rank. So it is hidden from whoever else can read what the ranks exchange.

use std::time::Duration;

use prost::Message;

use super::assignment::{RankAssignment, check_releases};
use super::request::JoinRequest;
use crate::collective::transport::DataNode;
use crate::error::{Result, error, require};
use crate::security::{OneTimeKey, seal};
use crate::system::id::Id;
use crate::wire::duration;
use crate::wire::endpoint::Endpoint;
use crate::wire::proto::pool::v1 as pool;

/// What carries bytes between ranks that have no links yet.
pub(in crate::rank) trait Exchange {
    /// Takes this rank's bytes, and returns those of all ranks in rank order.
    fn all_gather(&mut self, own: Vec<u8>) -> impl Future<Output = Result<Vec<Vec<u8>>>> + Send;
}

impl JoinRequest {
    /// The group takes the heartbeat timeout of rank 0.
    pub(in crate::rank) async fn meet_peers(
        &self,
        (node, own): (&DataNode, &Endpoint),
        heartbeat_timeout: Duration,
        exchange: &mut impl Exchange,
    ) -> Result<RankAssignment> {
        let (rank, key) = (self.rank.unwrap_or(0), OneTimeKey::random()?);
        let own_info = pool::PeerInfo {
            endpoint: Some(own.into()),
            heartbeat_timeout: Some(duration::encode(heartbeat_timeout)),
            public_key: key.public.clone().into(),
        };
        let infos = exchange.all_gather(own_info.encode_to_vec()).await?;
        let infos: Vec<pool::PeerInfo> = infos.iter().map(|info| decode(info)).collect::<Result<_>>()?;
        require!(infos.len() == self.world_size, "the ranks differ on the size of their group");
        let mut roster = pool::Roster {
            endpoints: infos.iter().map(|info| info.endpoint.clone().unwrap_or_default()).collect(),
            heartbeat_timeout: infos[0].heartbeat_timeout,
            ..Default::default()
        };
        check_releases(&roster, rank)?;

        let given =
            exchange.all_gather(if rank == 0 { seal_new_secret(&infos)? } else { Vec::new() }).await?;
        let sealed: pool::SealedSecrets = decode(given.first().map_or(&[], Vec::as_slice))?;
        roster.secret = key.open(sealed.secrets.get(rank).map_or(&[], |it| it))?.to_string();
        RankAssignment::new(node, &roster, rank, "", self.timeout)
    }
}

fn seal_new_secret(infos: &[pool::PeerInfo]) -> Result<Vec<u8>> {
    let secret = Id::random();
    let secrets =
        infos.iter().map(|info| Ok(seal(secret, &info.public_key)?.into())).collect::<Result<_>>()?;
    Ok(pool::SealedSecrets { secrets }.encode_to_vec())
}

fn decode<T: Message + Default>(bytes: &[u8]) -> Result<T> {
    T::decode(bytes).map_err(|cause| error!(InvalidArgument, "a rank has given a bad entry: {cause}"))
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::sync::watch;

    use super::*;
    use crate::collective::transport::Transport;
    use crate::system::net::listen;

    /// What three ranks have given in each of two rounds.
    type Store = watch::Sender<[[Option<Vec<u8>>; 3]; 2]>;

    struct StoreUser {
        store: Store,
        rank: usize,
        round: usize,
    }

    impl Exchange for StoreUser {
        async fn all_gather(&mut self, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
            let (round, mut changes) = (self.round, self.store.subscribe());
            self.round += 1;
            self.store.send_modify(|store| store[round][self.rank] = Some(own));
            let store = changes.wait_for(|store| !store[round].contains(&None)).await.unwrap();
            Ok(store[round].iter().flatten().cloned().collect())
        }
    }

    #[tokio::test]
    async fn all_ranks_get_one_secret_that_is_in_nothing_that_they_exchange() {
        let store = Store::default();
        let meet = async |rank: usize| {
            let node =
                DataNode::new(listen(([127, 0, 0, 1], 0).into()).unwrap(), Transport::Tcp, None).unwrap();
            let timeout = Duration::from_secs(60);
            let (group, process) = ("g".to_owned(), String::new());
            let request =
                JoinRequest { group, world_size: 3, rank: Some(rank), sizes: None, process, timeout };
            let exchange = &mut StoreUser { store: store.clone(), rank, round: 0 };
            let endpoint = node.endpoint("127.0.0.1".to_owned());
            let assignment = request.meet_peers((&node, &endpoint), timeout, exchange).await.unwrap();
            assignment.into_monitor().0.session.roster().secret
        };
        let secrets = join_all((0..3).map(meet)).await;
        assert_eq!(secrets, [secrets[0]; 3]);
        let exchanged = Vec::from_iter(store.borrow().as_flattened().iter().flatten().flatten().copied());
        for form in [secrets[0].to_string().as_bytes(), bytemuck::bytes_of(&secrets[0])] {
            assert!(!exchanged.windows(form.len()).any(|bytes| bytes == form));
        }
    }
}
