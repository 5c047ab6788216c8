//! How the ranks of a torchrun job find each other with no coordinator, through the job's key-value store.
//!
//! The ranks all-gather small values through the store. Rank 0 publishes a random token, every other rank writes its
//! value under that token, and rank 0 publishes the list of all.

mod server;
mod store;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use prost::Message;
use tokio::time::sleep;

use self::server::StoreServer;
use self::store::StoreClient;
use super::launcher::{StoreAddress, own_launch, own_torchrun};
use super::rendezvous::{Exchange, JoinRequest};
use crate::error::{Error, Result, error, named, require};
use crate::security::LocalUsers;
use crate::system::id::Id;
use crate::system::net;
use crate::system::process::Process;
use crate::wire::backoff::Backoff;
use crate::wire::proto::pool::v1 as pool;
use crate::wire::proto::pool::v1::meeting::{Entry, Launch};

/// The first and the longest pause between two polls of the store.
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const PAUSE_MAX: Duration = Duration::from_millis(100);
/// How long a rank 0 that has failed goes on serving the store.
const FAILED_SERVING_TIME_MAX: Duration = Duration::from_secs(5);

/// Fails if two ranks of one machine were not started together. That shows a leftover rank where `/proc` hides its age.
fn refuse_mixed_launches(entries: &[Entry]) -> Result<()> {
    let mut first_of_machine = BTreeMap::new();
    for (rank, entry) in entries.iter().enumerate() {
        let Some(launch) = &entry.launch else { continue };
        let &mut (first, folder) =
            first_of_machine.entry(launch.first_rank).or_insert((rank, &launch.folder));
        if *folder != launch.folder {
            let error = error!(
                FailedPrecondition,
                "torchrun did not start ranks {first} and {rank} together, so one must be left from an earlier job; end what \
                 is left of that job, and start this one again"
            );
            return Err(error.blaming([first, rank]));
        }
    }
    Ok(())
}

/// One rank's connection to the store, for the time that it takes to meet.
pub(super) struct Meeting {
    store: StoreClient,
    /// Set on a rank 0 that serves the store itself.
    server: Option<StoreServer>,
    /// The start of every key. It holds the job's id, so that a rank of another job finds nobody.
    prefix: String,
    rank: usize,
    world_size: usize,
    /// That of the latest all-gather, which names the next.
    token: String,
    deadline: Instant,
    /// The pauses between polls of the store.
    pauses: Backoff,
    /// The torchrun process that started this rank.
    torchrun: Option<Process>,
}

impl Exchange for Meeting {
    async fn all_gather(&mut self, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let entries = self.share(&self.token.clone(), own, None).await?;
        Ok(entries.into_iter().map(|entry| entry.value.into()).collect())
    }
}

impl Meeting {
    /// Connects to the store, which may not be there yet. If this rank serves it, it does so to `users`.
    pub(super) async fn open(
        address: &StoreAddress,
        request: &JoinRequest,
        users: LocalUsers,
    ) -> Result<Self> {
        let deadline = Instant::now() + request.timeout;
        let mut pauses = Backoff::for_polling(FIRST_PAUSE, PAUSE_MAX);
        let rank = request.rank.unwrap_or(0);
        // If the port is taken, it is by the store of a PyTorch process group that this job has made already.
        let server =
            if rank == 0 && !address.is_served { StoreServer::start(address, users).ok() } else { None };
        let store = loop {
            match StoreClient::connect(address, deadline).await {
                Ok(store) => break store,
                Err(cause) if Instant::now() >= deadline && !address.is_served && rank > 0 => {
                    return Err(error!(Timeout, "timed out: rank 0 never joined ({cause})").blaming([0]));
                }
                Err(cause) if Instant::now() >= deadline => return Err(cause),
                Err(_) => sleep(pauses.next_delay()).await,
            }
        };
        let prefix = format!("crossrep/{}", request.group);
        Ok(Self {
            store,
            server,
            prefix,
            rank,
            world_size: request.world_size,
            token: String::new(),
            deadline,
            pauses,
            torchrun: own_torchrun(),
        })
    }

    /// The time that is left of the timeout.
    fn remaining(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Waits for all ranks. Returns a token that is new to this meeting, and the local address from which this machine
    /// reaches the others.
    ///
    /// Ranks that have a coordinator need no address, and give none. Either all ranks must have a coordinator, or none.
    pub(super) async fn gather(&mut self, has_coordinator: bool) -> Result<(String, IpAddr)> {
        let own = self.store.local_ip();
        let value = if has_coordinator { Vec::new() } else { own.to_string().into_bytes() };
        let entries = self.share("addresses", value, own_launch()).await?;
        let token = self.token.clone();
        require!(
            entries.iter().all(|entry| entry.value.is_empty() == has_coordinator),
            "a coordinator is named on some ranks, but not on all"
        );
        let have_torchrun: Option<Vec<bool>> = entries.iter().map(|entry| entry.has_torchrun).collect();
        if have_torchrun.is_some_and(|have| have.contains(&true)) {
            self.refuse_leftover_ranks().await?;
        }
        refuse_mixed_launches(&entries)?;
        // On the store's own machine its name may stand for loopback, which ranks elsewhere cannot reach.
        let mut addresses =
            entries.iter().filter_map(|entry| str::from_utf8(&entry.value).ok()?.parse::<IpAddr>().ok());
        let routed = match addresses.find(|address| !address.is_loopback()) {
            Some(remote) if own.is_loopback() => net::local_ip_towards((remote, self.store.port()).into())?,
            _ => own,
        };
        Ok((token, routed))
    }

    /// Fails if a rank is left from an earlier job. With a fixed port, torchrun gives every job the same variables.
    ///
    /// torchrun starts no rank until every machine's torchrun is there. So a rank that is older than this one's torchrun
    /// is not of its job. The ranks compare ages, and not times, since the machines' clocks may differ.
    async fn refuse_leftover_ranks(&mut self) -> Result<()> {
        let own_age = Process::own().age().unwrap_or_default();
        let ages = self.all_gather(own_age.as_millis().to_string().into_bytes()).await?;
        // This is read after the ranks' ages, so a delay can only make torchrun seem older.
        let Some(torchrun_age) = self.torchrun.and_then(Process::age) else { return Ok(()) };
        // Two machines' clocks may also run at slightly different rates.
        let age_max = torchrun_age + torchrun_age / 1000;
        let is_older = |age: &[u8]| {
            let milliseconds = str::from_utf8(age).ok().and_then(|text| text.parse().ok());
            milliseconds.is_some_and(|milliseconds| Duration::from_millis(milliseconds) > age_max)
        };
        let leftovers: Vec<usize> = (0..ages.len()).filter(|&rank| is_older(&ages[rank])).collect();
        if leftovers.is_empty() {
            return Ok(());
        }
        let error = error!(
            FailedPrecondition,
            "{} started before this job's torchrun, and so must be left from an earlier job; end what is left of that \
             job, and start this one again",
            named("rank", &leftovers)
        );
        Err(error.blaming(leftovers))
    }

    /// All-gathers `value` under the name `subject`, and returns the ranks' entries.
    ///
    /// The store may still hold the keys of an earlier attempt. So rank 0 takes only entries under its new token, and
    /// another rank takes only a list that repeats its own new nonce.
    async fn share(&mut self, subject: &str, value: Vec<u8>, launch: Option<Launch>) -> Result<Vec<Entry>> {
        let subject = format!("{}/{subject}", self.prefix);
        let has_torchrun = Some(self.torchrun.is_some());
        let own = Entry { nonce: Id::random().to_string(), value: value.into(), has_torchrun, launch };
        let (token, entries) = if self.rank == 0 {
            self.collect(&subject, own).await
        } else {
            self.answer(&subject, own).await
        }?;
        self.token = token;
        Ok(entries)
    }

    /// Waits until the other ranks have read what they need, if this one serves the store.
    pub(super) async fn close(self) {
        let remaining = self.remaining();
        drop(self.store);
        if let Some(server) = self.server {
            drop(tokio::time::timeout(remaining, server.finish()).await);
        }
    }

    /// Closes after an error, and returns that. The others get a moment to read what shows them the same error.
    pub(super) async fn fail(self, error: Error) -> Error {
        drop(tokio::time::timeout(FAILED_SERVING_TIME_MAX, self.close()).await);
        error
    }

    /// Rank 0's part of `share`.
    async fn collect(&mut self, subject: &str, own: Entry) -> Result<(String, Vec<Entry>)> {
        let token = Id::random().to_string();
        self.store.set(subject, token.as_bytes()).await?;
        let mut entries = BTreeMap::from([(0, own)]);
        loop {
            self.read_entries(subject, &token, &mut entries).await?;
            if entries.len() == self.world_size {
                break;
            }
            if self.remaining().is_zero() {
                return Err(self.timed_out(&entries));
            }
            sleep(self.pauses.next_delay()).await;
        }
        // All are connected, and none can go on yet. The port must be free for a store that the job starts next.
        if let Some(server) = &mut self.server {
            server.stop_listening().await;
        }
        let list = pool::Meeting { entries: entries.into_values().collect() };
        self.store.set(&format!("{subject}/{token}"), &list.encode_to_vec()).await?;
        Ok((token, list.entries))
    }

    /// The other ranks' part of `share`.
    async fn answer(&mut self, subject: &str, own: Entry) -> Result<(String, Vec<Entry>)> {
        let mut token = String::new();
        loop {
            let latest = self.store.get(subject).await?.unwrap_or_default();
            if latest != token.as_bytes() {
                token = String::from_utf8_lossy(&latest).into_owned();
                self.store.set(&format!("{subject}/{token}/{}", self.rank), &own.encode_to_vec()).await?;
            }
            let list = self.read::<pool::Meeting>(&format!("{subject}/{token}")).await?;
            match list {
                Some(list) if list.entries.get(self.rank).is_some_and(|entry| entry.nonce == own.nonce) => {
                    return Ok((token, list.entries));
                }
                _ if !self.remaining().is_zero() => sleep(self.pauses.next_delay()).await,
                None if !token.is_empty() => {
                    let mut entries = BTreeMap::from([(0, Entry::default())]);
                    self.read_entries(subject, &token, &mut entries).await?;
                    return Err(self.timed_out(&entries));
                }
                // There is no token, or only that of an attempt that is over.
                _ => return Err(error!(Timeout, "timed out: rank 0 never joined").blaming([0])),
            }
        }
    }

    /// Adds the entries that have come since the last time.
    async fn read_entries(
        &mut self,
        subject: &str,
        token: &str,
        entries: &mut BTreeMap<usize, Entry>,
    ) -> Result<()> {
        for rank in self.missing(entries) {
            if let Some(entry) = self.read(&format!("{subject}/{token}/{rank}")).await? {
                entries.insert(rank, entry);
            }
        }
        Ok(())
    }

    /// The message under `key`, or `None` if the key is not there yet.
    async fn read<T: Message + Default>(&mut self, key: &str) -> Result<Option<T>> {
        let decode = |bytes: Vec<u8>| {
            T::decode(&bytes[..])
                .map_err(|cause| error!(InvalidArgument, "the store holds a bad entry: {cause}"))
        };
        self.store.get(key).await?.map(decode).transpose()
    }

    fn missing(&self, entries: &BTreeMap<usize, Entry>) -> Vec<usize> {
        (0..self.world_size).filter(|rank| !entries.contains_key(rank)).collect()
    }

    fn timed_out(&self, entries: &BTreeMap<usize, Entry>) -> Error {
        let missing = self.missing(entries);
        if missing.is_empty() {
            return error!(Timeout, "timed out: rank 0 stopped waiting").blaming([0]);
        }
        error!(Timeout, "timed out: {} never joined", named("rank", &missing)).blaming(missing)
    }
}
