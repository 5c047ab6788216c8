//! Going from one epoch of a group to the next, and the votes by which members agree on what the last one achieved.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::channel::Channel;
use super::epoch::{Changes, Epoch, Reform};
use super::journal::WORLD;
use super::membership::Membership;
use super::rendezvous::{JoinKind, MonitorHandle, SizeRange};
use super::signature::{Kind, Signature};
use super::speed::agree_on_speed;
use super::{Collective, Communicator, Pending, failure_detector, registration};
use crate::collective::engine::Buffers;
use crate::collective::op::FlatOp;
use crate::collective::reduce::Reduction;
use crate::error::{Result, error, require};
use crate::tensor::ElementType;
use crate::wire::proto::pool::v1 as pool;

/// # Going on after a failure
///
/// These are for a whole group, and not for a sub-group.
impl Communicator {
    /// How the present members came together.
    pub fn epoch(&self) -> Epoch {
        match self.channel() {
            Some(channel) => channel.membership.epoch.clone(),
            None => Epoch::new(&pool::History::default(), 1, None),
        }
    }

    /// Starts a new epoch with the survivors of this one, broken or not, and any newcomers that wait.
    ///
    /// It waits for every member that still runs, up to the group's timeout. It needs the coordinator, and a majority
    /// of the members that have not exited, so a partition never leaves two groups. A rank that the others have gone on
    /// without gets [`Expelled`](crate::ErrorKind::Expelled).
    pub fn reform(self) -> Result<Self> {
        self.reform_with(Reform::default())
    }

    /// [`reform`](Self::reform), with conditions.
    pub fn reform_with(self, conditions: Reform) -> Result<Self> {
        self.start_reform(conditions)?.finish()
    }

    /// Votes on whether a step counts. All members call it, and it returns whether all said yes.
    ///
    /// If it fails, [`reform`](Self::reform), and find the outcome in [`Epoch::vote`]. That is the one that any other
    /// member, living or dead, has been given.
    pub fn agree(&self, vote: bool) -> Result<bool> {
        let Some(channel) = self.whole_group()? else { return self.barrier().map(|()| vote) };
        let votes = &channel.membership.votes;
        {
            let mut votes = votes.lock();
            // A vote after one that failed is not cast, since the group is broken.
            if !votes.is_open {
                votes.is_open = true;
                votes.begun += 1;
            }
        }
        channel.call(Signature::new(Kind::Agree), |steps| {
            let mut all = [u8::from(vote)];
            let op = FlatOp::AllReduce { count: 1, reduction: Reduction::And };
            steps.run(op, ElementType::Pred, Buffers::in_place(&mut all))?;
            if all == [1] {
                let mut votes = votes.lock();
                votes.last_yes = votes.begun;
            }
            // Once this ends every member holds the outcome, so any survivor can tell the others.
            steps.barrier()?;
            votes.lock().is_open = false;
            Ok(all == [1])
        })
    }

    /// How many newcomers wait to be taken in by a [`reform`](Self::reform). All members call it, and get the same
    /// number. It may lag by a moment, and is 0 while the coordinator is down.
    pub fn newcomers(&self) -> Result<usize> {
        let Some(channel) = self.whole_group()? else { return self.barrier().map(|()| 0) };
        // Only rank 0 asks the coordinator, so that all get the same number.
        let mut count = [if self.rank() == 0 { channel.membership.newcomers() } else { 0 }];
        channel.call_between_steps(Signature::new(Kind::Newcomers), |steps| {
            let buffers = Buffers::in_place(bytemuck::cast_slice_mut(&mut count));
            steps.run(FlatOp::Broadcast { count: 1, root: 0 }, ElementType::U32, buffers)
        })?;
        Ok(count[0] as usize)
    }

    /// Like [`newcomers`](Self::newcomers), but it also tells who leaves. All members call it, except those that call
    /// [`leave`](Self::leave) in its place.
    ///
    /// In an [elastic](Self::elastic) group, both wait for a member that is busy but alive for an hour, or for the group's
    /// timeout if that is longer.
    pub fn changes(&self) -> Result<Changes> {
        self.announce_changes(false)
    }

    /// Leaves the group without failing any call of the others. Call it where they call [`changes`](Self::changes).
    pub fn leave(self) -> Result<()> {
        self.announce_changes(true)?;
        self.close()
    }

    /// For language bindings: [`changes`](Self::changes), from a member that will close next if it `is_leaving`.
    #[doc(hidden)]
    pub fn announce_changes(&self, is_leaving: bool) -> Result<Changes> {
        let Some(channel) = self.whole_group()? else { return self.barrier().map(|()| Changes::default()) };
        // The number of newcomers, and then a bit for each rank.
        let mut words = vec![0u32; 1 + self.world_size().div_ceil(32)];
        words[0] = if self.rank() == 0 { channel.membership.newcomers() } else { 0 };
        words[1 + self.rank() / 32] = u32::from(is_leaving) << (self.rank() % 32);
        channel.call_between_steps(Signature::new(Kind::Changes), |steps| {
            let op = FlatOp::AllReduce { count: words.len(), reduction: Reduction::Sum };
            steps.run(op, ElementType::U32, Buffers::in_place(bytemuck::cast_slice_mut(&mut words)))
        })?;
        let leaving = (0..self.world_size()).filter(|rank| words[1 + rank / 32] & 1 << (rank % 32) != 0);
        Ok(Changes { newcomers: words[0] as usize, leaving: leaving.collect() })
    }

    /// The group's channel, or `None` in a world of one. Fails for a sub-group.
    fn whole_group(&self) -> Result<Option<&Arc<Channel>>> {
        require!(
            self.channel().is_none_or(|it| it.journal.channel == WORLD),
            "this needs the whole group, not a sub-group"
        );
        Ok(self.channel())
    }

    /// Ends this epoch's calls, and claims a place in the next.
    pub(crate) fn start_reform(&self, conditions: Reform) -> Result<Reforming> {
        let unable =
            || error!(FailedPrecondition, "only a group that was joined through a coordinator can re-form");
        let old = Arc::clone(&self.whole_group()?.ok_or_else(unable)?.membership);
        let runtime = Arc::clone(&old.runtime);
        // The task below gets a copy of the port, because it must not hold the runtime.
        let port = runtime.port.clone();
        let server = port.server.clone().ok_or_else(unable)?;
        // The others count a revoked rank as exited, even if it has new credentials by now.
        if old.shared.has_exited(self.rank()) {
            return Err(error!(
                Unauthenticated,
                "this rank's credentials were revoked; join again with new ones"
            ));
        }
        require!(!old.shared.has_claimed.swap(true, Relaxed), "the group has re-formed already");
        let failure = self.settle().err().or(old.check().err());
        let votes = *old.votes.lock();
        let session = Arc::clone(&old.session);
        let (min_size, max_size) = SizeRange::encode(port.request.sizes);
        let claim = pool::Claim {
            min_size: conditions.min_size.map_or(min_size, |asked| asked.try_into().unwrap_or(u32::MAX)),
            max_size,
            accepts_minority: conditions.accepts_minority,
            last_yes: votes.last_yes,
            progress: *old.news.progress.lock(),
            ..registration::claim(
                &old.history,
                session.rank(),
                self.world_size(),
                old.is_confirmed.load(Relaxed),
            )
        };
        let (promise, pending) = Pending::new();
        let withdrawal = CancellationToken::new();
        let pending = pending.cancelling(withdrawal.clone().drop_guard());
        let tasks = runtime.tasks.clone();
        let shared = Arc::clone(&old.shared);
        let rejoin = async move {
            let (findings, absences) = watch::channel(pool::Absences::default());
            let kind = JoinKind::Survivor { claim, absences };
            let deadline = Instant::now() + port.request.timeout;
            let detector = failure_detector::report_absences(&session, &shared, failure, &findings);
            let assigned = tokio::select! {
                assigned = port.request.submit(&server, &port.node, &port.endpoint, &kind, deadline) => assigned,
                never = detector => match never {},
                () = withdrawal.cancelled() => return,
            };
            promise.keep(assigned.map(|assignment| {
                let (handle, monitor) = assignment.into_monitor();
                tasks.spawn(monitor);
                handle
            }));
        };
        runtime.tasks.spawn_on(rejoin, &runtime.tokio);
        Ok(Reforming { pending, open_vote: votes.is_open.then_some(votes.begun), old })
    }
}

/// A rank's request for a place in the next epoch. Dropping it withdraws the request.
pub(crate) struct Reforming {
    /// Ends when the next epoch has formed, or cannot.
    pub(crate) pending: Pending<MonitorHandle>,
    /// The number of the vote that failed on this rank, if one did.
    open_vote: Option<u64>,
    /// Keeps the rank's thread running, and its place at the coordinator.
    old: Arc<Membership>,
}

impl Reforming {
    /// Waits for the next epoch, and enters it.
    pub(crate) fn finish(self) -> Result<Communicator> {
        let monitor = self.pending.wait()?;
        Ok(Communicator::enter(Membership::new(monitor, Arc::clone(&self.old.runtime), self.open_vote)))
    }
}

impl Communicator {
    /// Makes the communicator of an epoch, once its members have agreed on the speed between their hosts. Every epoch but
    /// the first then has a barrier, which shows that all members have entered it. If either fails, so does the next call.
    pub(super) fn enter(membership: Membership) -> Self {
        let channel = Channel::world(Arc::new(membership));
        let group = Self::joined(Arc::clone(&channel));
        drop(agree_on_speed(&channel));
        let is_confirmed = channel.membership.epoch.number == 0 || group.barrier().is_ok();
        channel.membership.is_confirmed.store(is_confirmed, Relaxed);
        group
    }
}
