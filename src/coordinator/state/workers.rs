//! Workers joining and leaving the pool.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::timers::Timer;
use super::{Command, Effect, State};
use crate::error::{Error, Result, error};
use crate::rpc::duration;
use crate::rpc::pool::Holding;
use crate::rpc::proto::pool::v1 as pool;
use crate::system::id::Id;
use crate::worker::hosting::News;
use crate::worker::ledger::{Ledger, Resources};

const WORKERS_MAX: usize = 4096;
const HEARTBEATS_PER_TIMEOUT: u32 = 5;
/// Heartbeats also carry the load and keep buffers in use alive, however long the timeout is.
const HEARTBEAT_INTERVAL_MAX: Duration = Duration::from_secs(1);
/// A timer that fires later than this shows that the coordinator itself stood still.
const TIMER_LATENESS_MAX: Duration = Duration::from_millis(50);
/// Time to read the heartbeats that came meanwhile.
const CATCH_UP_TIME: Duration = Duration::from_millis(500);

/// A worker's `Hello`, checked.
pub(crate) struct Registration {
    pub(crate) id: Id,
    pub(crate) name: String,
    pub(crate) capacity: Resources,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) endpoint: pool::Endpoint,
    pub(crate) transfer_port: u16,
    pub(crate) holdings: Vec<Holding>,
    pub(crate) hosted: News,
    /// The coordinator that it was last attached to.
    pub(crate) incarnation: Option<Id>,
}

pub(super) struct Member {
    pub(super) name: String,
    pub(super) labels: BTreeMap<String, String>,
    pub(super) endpoint: pool::Endpoint,
    pub(super) transfer_port: u16,
    pub(super) ledger: Ledger,
    pub(super) load: f64,
    /// The programs that it has loaded.
    pub(super) programs: BTreeSet<Id>,
}

impl State {
    /// Adds a worker. If it is here already, it must have been lost first.
    pub(crate) fn join_worker(&mut self, now: Instant, registration: Registration) -> Result<()> {
        let Registration {
            id,
            name,
            capacity,
            labels,
            endpoint,
            transfer_port,
            holdings,
            hosted,
            incarnation,
        } = registration;
        if self.workers.len() >= WORKERS_MAX {
            return Err(error!(ResourceExhausted, "the pool has reached its limit of {WORKERS_MAX} workers"));
        }
        let name = self.unique_name(name);
        let interval = (self.settings.heartbeat_timeout / HEARTBEATS_PER_TIMEOUT).min(HEARTBEAT_INTERVAL_MAX);
        let welcome = pool::Welcome {
            name: name.clone(),
            heartbeat_interval: Some(duration::encode(interval)),
            incarnation: self.settings.incarnation.to_string(),
        };
        let (ledger, programs) = (Ledger::new(capacity), BTreeSet::new());
        let load = self.workers_on(endpoint.host_id).next().map_or(0.0, |member| member.load);
        self.workers.insert(id, Member { name, labels, endpoint, transfer_port, ledger, load, programs });
        self.timers.set(Timer::Worker(id), now + self.settings.heartbeat_timeout);
        self.send(id, Command::Welcome(welcome));
        self.adopt_holdings(now, id, holdings, incarnation == Some(self.settings.incarnation));
        self.adopt_seats(id, hosted);
        self.schedule(now);
        Ok(())
    }

    fn workers_on(&mut self, host: u64) -> impl Iterator<Item = &mut Member> {
        self.workers.values_mut().filter(move |member| member.endpoint.host_id == host)
    }

    fn unique_name(&self, wanted: String) -> String {
        let taken: BTreeSet<&str> = self.workers.values().map(|member| member.name.as_str()).collect();
        let mut names =
            std::iter::once(wanted.clone()).chain((2..).map(|number| format!("{wanted}-{number}")));
        names.find(|name| !taken.contains(name.as_str())).expect("there are more numbers than workers")
    }

    pub(crate) fn handle_heartbeat(&mut self, now: Instant, worker: Id, load: f64, used_buffers: &[Id]) {
        let Some(member) = self.workers.get_mut(&worker) else { return };
        let load = if load.is_finite() { load.max(0.0) } else { 0.0 };
        // Placement compares whole numbers, and must not tell a host's workers apart by who reported last.
        if std::mem::replace(&mut member.load, load) as u64 != load as u64 {
            let host = member.endpoint.host_id;
            self.workers_on(host).for_each(|member| member.load = load);
        }
        self.timers.set(Timer::Worker(worker), now + self.settings.heartbeat_timeout);
        used_buffers.iter().for_each(|&buffer| self.touch_buffer(now, buffer));
    }

    pub(super) fn handle_silence(&mut self, now: Instant, worker: Id, lateness: Duration) {
        if lateness > TIMER_LATENESS_MAX {
            return self.timers.set(Timer::Worker(worker), now + CATCH_UP_TIME);
        }
        let silence = humantime::format_duration(self.settings.heartbeat_timeout);
        self.lose_worker(now, worker, error!(Unavailable, "it sent no heartbeat for {silence}"));
    }

    /// Removes a worker, failing its runs. Its shards count as lost until it announces them again.
    pub(crate) fn lose_worker(&mut self, now: Instant, worker: Id, reason: Error) {
        let Some(member) = self.workers.remove(&worker) else { return };
        self.timers.clear(Timer::Worker(worker));
        self.effects.push_back(Effect::Disconnect { worker, reason: reason.clone() });
        self.lose_shards(worker, &member.name);
        self.lose_seats(now, worker, &member.name, &reason);
        self.lose_devices(now, worker, &reason);
        self.schedule(now);
    }

    pub(crate) fn worker_count(&self) -> usize {
        self.workers.len()
    }

    pub(crate) fn worker_name(&self, worker: Id) -> Option<&str> {
        self.workers.get(&worker).map(|member| member.name.as_str())
    }
}
