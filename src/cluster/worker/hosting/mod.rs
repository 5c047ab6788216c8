//! Hosted ranks: the worker is a member of a group on behalf of a gRPC client.
//!
//! The coordinator tells the worker to host a rank. The rank's `life` is a state machine that says when it
//! joins its group and when it ends, and a `driver` task carries that out. Requests reach the `rank` through
//! the `service`. Each call is checked against the rank's `sequence`, and then runs on a thread, as a `PreparedCall`.

mod communicators;
mod driver;
mod life;
mod prepared_call;
mod rank;
mod sequence;
mod service;
mod tensor;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use self::life::LifeEvent;
use self::rank::{HostedRank, LeaseGuard};
use super::WorkerContext;
use crate::cluster::model::end_reasons::EndReasons;
use crate::cluster::model::id::SeatId;
use crate::cluster::model::member::{HostedMember, MemberName};
use crate::cluster::server::call::ClientConnection;
use crate::error::{Error, Result};
use crate::security::Owner;
use crate::wire::address::Address;
use crate::wire::proto::pool::v1::{self as pool, SeatPhase};
use crate::wire::proto::v1;

/// The index to a worker's hosted ranks, and what the coordinator has been told of them.
#[derive(Default)]
struct HostedRanks {
    /// Each rank, with the phase that was last reported for it.
    seats: BTreeMap<SeatId, (Arc<HostedRank>, SeatPhase)>,
    /// The latest seat under each name.
    names: BTreeMap<MemberName, SeatId>,
    /// The reports that have not been sent to the coordinator yet.
    changes: BTreeMap<SeatId, pool::Seat>,
    /// The worker's unplanned memory, as the coordinator was last told.
    reported_memory: Vec<pool::UnplannedMemory>,
    /// The errors of requests to leave, so that a repeat gets the same answer.
    failed_leaves: EndReasons,
}

/// A worker's hosted ranks. They outlast its connection to the coordinator.
pub(super) struct Hosting {
    context: Arc<WorkerContext>,
    /// The coordinator, through which the ranks join their groups.
    server: Address,
    /// The host that this worker advertises.
    host: String,
    grpc_port: u16,
    table: Mutex<HostedRanks>,
    /// Cancelled when the worker stops, which ends all its ranks.
    stop: CancellationToken,
    /// The drivers of the ranks.
    drivers: TaskTracker,
}

fn describe(rank: &HostedRank, phase: SeatPhase) -> pool::Seat {
    pool::Seat {
        seat: rank.seat.to_string(),
        member: Some((&rank.member).into()),
        phase: phase.into(),
        failed_leave: None,
        owner: rank.member.owner().to_string(),
    }
}

fn news(seats: Vec<pool::Seat>, unplanned: Vec<pool::UnplannedMemory>) -> pool::Hosted {
    pool::Hosted {
        seats,
        memory_bytes: unplanned.iter().map(|memory| memory.hosted_rank_bytes).sum(),
        unplanned,
    }
}

fn has_ended(phase: SeatPhase) -> bool {
    matches!(phase, SeatPhase::Left | SeatPhase::Expired)
}

impl Hosting {
    pub(super) fn new(context: Arc<WorkerContext>, server: Address, host: String, grpc_port: u16) -> Self {
        Self {
            context,
            server,
            host,
            grpc_port,
            table: Mutex::default(),
            stop: CancellationToken::new(),
            drivers: TaskTracker::new(),
        }
    }

    /// Returns a guard that ends all ranks when it is dropped.
    pub(super) fn stop_on_drop(&self) -> DropGuard {
        self.stop.clone().drop_guard()
    }

    /// Starts to host a rank, as the coordinator has commanded.
    pub(super) fn host(self: &Arc<Self>, host: pool::Host, worker_name: &str) -> Result<()> {
        let seat = host.seat.parse()?;
        let member = HostedMember::new(host.owner.parse()?, host.member.as_ref())?;
        let address = v1::Place {
            worker: worker_name.to_owned(),
            host: self.host.clone(),
            port: self.grpc_port.into(),
            ..Default::default()
        };
        let rank = Arc::new(HostedRank::new(Arc::clone(&self.context), seat, member, address));
        self.context.state.lock().take_seat(seat, rank.member.owner());
        let mut table = self.table.lock();
        table.failed_leaves.forget(&rank.member.name);
        table.names.insert(rank.member.name.clone(), seat);
        table.seats.insert(seat, (Arc::clone(&rank), SeatPhase::Forming));
        drop(table);
        self.report(&rank, SeatPhase::Forming, None);
        self.drivers.spawn(driver::drive(Arc::clone(self), rank, host.process));
        Ok(())
    }

    /// Frees a rank's slot and its name, and ends it if it has not ended.
    pub(super) fn dismiss(&self, seat: SeatId, is_drained: bool) {
        let mut table = self.table.lock();
        let Some((rank, _)) = table.seats.remove(&seat) else { return };
        if table.names.get(&rank.member.name) == Some(&seat) {
            table.names.remove(&rank.member.name);
        }
        drop(table);
        self.context.state.lock().free_seat(seat);
        rank.handle(LifeEvent::Dismissed { is_drained });
    }

    /// Waits until all ranks are gone, so that those that were dismissed have told their peers why.
    pub(super) async fn drain(&self) {
        self.drivers.close();
        self.drivers.wait().await;
    }

    /// Queues a report of a rank's phase for the coordinator. `failed_leave` is the error of its request to leave.
    fn report(&self, rank: &HostedRank, phase: SeatPhase, failed_leave: Option<Error>) {
        let mut table = self.table.lock();
        let Some((_, reported_phase)) = table.seats.get_mut(&rank.seat) else { return };
        *reported_phase = phase;
        let seat =
            pool::Seat { failed_leave: failed_leave.as_ref().map(Into::into), ..describe(rank, phase) };
        table.changes.insert(rank.seat, seat);
        if let Some(error) = failed_leave {
            table.failed_leaves.note(Instant::now(), &rank.member, error);
        }
        drop(table);
        if has_ended(phase) {
            self.context.state.lock().free_seat(rank.seat);
        }
        self.context.hosting_changed.notify_one();
    }

    /// Describes all ranks that have not ended, for the `Hello` of a new connection.
    pub(super) fn announce(&self) -> pool::Hosted {
        let unplanned = self.context.state.lock().unplanned();
        let mut table = self.table.lock();
        table.changes.clear();
        table.reported_memory.clone_from(&unplanned);
        let living = table.seats.values().filter(|&&(_, phase)| !has_ended(phase));
        news(living.map(|(rank, phase)| describe(rank, *phase)).collect(), unplanned)
    }

    /// What has changed since the coordinator last heard, if anything.
    pub(super) fn take_news(&self) -> Option<pool::Hosted> {
        let mut table = self.table.lock();
        let unplanned = self.context.state.lock().unplanned();
        let seats: Vec<_> = std::mem::take(&mut table.changes).into_values().collect();
        let reported = std::mem::replace(&mut table.reported_memory, unplanned.clone());
        (!seats.is_empty() || reported != unplanned).then(|| news(seats, unplanned))
    }

    /// The answer to a request to leave, for a rank that is gone.
    fn repeat_leave(&self, owner: Owner, member: Option<&v1::Member>) -> Result<()> {
        self.table
            .lock()
            .failed_leaves
            .reason(Instant::now(), &HostedMember::new(owner, member)?)
            .map_or(Ok(()), Err)
    }

    /// Finds the rank that a request is for, and keeps its lease from running.
    fn hold_lease(
        &self,
        owner: Owner,
        member: Option<&v1::Member>,
        connection: ClientConnection,
    ) -> Result<LeaseGuard> {
        let member = HostedMember::new(owner, member)?;
        let table = self.table.lock();
        let seat = table.names.get(&member.name).ok_or_else(|| member.name.unknown())?;
        let (rank, _) = &table.seats[seat];
        // A rank whose group is broken is free for a job with new keys. `NotFound` tells the coordinator so.
        if rank.member.key != member.key && rank.is_broken() {
            return Err(member.name.unknown());
        }
        rank.member.recognize(&member)?;
        Ok(LeaseGuard::new(Arc::clone(rank), connection))
    }
}
