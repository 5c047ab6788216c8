//! One rank's end of a group or a sub-group: an ordered series of calls, on links of its own.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::journal::{BARRIER_PERIOD, Journal, JournalScope, WORLD};
use super::membership::Membership;
use super::messages::Messages;
use super::monitor::CallFault;
use super::own_timeout::own_timeout;
use super::signature::{Signature, hash};
use crate::collective::engine::{Engine, Executor, Fault, JobQueue, LinkRole, Stamp, Steps};
use crate::collective::ids::{Members, Rank, WorldRank};
use crate::error::{Error, Result, error};
use crate::system::interrupt;

/// A group or sub-group, as one of its ranks sees it. Calls on different channels never wait for each other.
pub(super) struct Channel {
    pub members: Members,
    /// The collectives that run in the background.
    pub queue: JobQueue,
    pub journal: Arc<Journal>,
    /// A call holds the lock while it runs. It is `None` once the channel is closed.
    engine: Mutex<Option<Engine>>,
    /// `None` once the channel is closed, and `Some(None)` until it has passed a message.
    messages: Mutex<Option<Option<Arc<Messages>>>>,
    /// Fields drop in order. This comes last, so that the links close before the rank leaves the group.
    pub membership: Arc<Membership>,
}

impl Channel {
    /// The channel of the whole group.
    pub(super) fn world(membership: Arc<Membership>) -> Arc<Self> {
        let size = membership.session.roster().endpoints.len();
        let members = Members::new((0..size).map(WorldRank), Rank(membership.session.rank()));
        Self::new(membership, WORLD, members)
    }

    /// A channel for these ranks of the present one, this rank among them. Call it from within the call that makes
    /// the sub-group.
    pub(super) fn open_sub_group(&self, ranks: &[Rank]) -> Result<Arc<Self>> {
        // All members reach the same id, and no other sub-group has both this call and this first rank.
        let call_number = self.journal.position().begun - 1;
        let first = ranks.first().map_or(0, |rank| rank.0 as u64);
        self.open_channel(ranks, hash(&[call_number, first], self.journal.channel))
    }

    /// A channel for these ranks of the present one, this rank among them, whose id follows from the ranks and `key`.
    /// It needs no call.
    pub(super) fn open_keyed_sub_group(&self, ranks: &[Rank], key: u64) -> Result<Arc<Self>> {
        // No call has the first word as its number, so the id differs from those of `open_sub_group`.
        let words = Vec::from_iter([u64::MAX, key].into_iter().chain(ranks.iter().map(|rank| rank.0 as u64)));
        self.open_channel(ranks, hash(&words, self.journal.channel))
    }

    fn open_channel(&self, ranks: &[Rank], id: u64) -> Result<Arc<Self>> {
        let Some(position) = ranks.iter().position(|&rank| rank == self.members.own_rank()) else {
            return Err(error!(Internal, "a rank is not in its own sub-group"));
        };
        let members = Members::new(ranks.iter().map(|&rank| self.members.world_rank(rank)), Rank(position));
        Ok(Self::new(Arc::clone(&self.membership), id, members))
    }

    fn new(membership: Arc<Membership>, id: u64, members: Members) -> Arc<Self> {
        let journal = membership.open_journal(id, JournalScope::Members(Arc::clone(members.world_numbers())));
        let session = Arc::clone(&membership.session);
        let engine = Engine::with_role(session, id, Arc::clone(&journal.signal), LinkRole::Member);
        Arc::new(Self {
            members,
            queue: JobQueue::default(),
            journal,
            engine: Mutex::new(Some(engine)),
            messages: Mutex::new(Some(None)),
            membership,
        })
    }

    /// Records a call in the journal, and runs its steps, after the calls that were started before it.
    ///
    /// Any failure breaks the group, since the other ranks are in the middle of the call.
    #[inline]
    pub(super) fn call<R>(
        &self,
        signature: Signature,
        work: impl FnOnce(&mut dyn Steps) -> Result<R>,
    ) -> Result<R> {
        self.call_within(Duration::ZERO, signature, work)
    }

    /// A [`call`](Self::call) at which the members of an elastic group meet between two steps. One of them may be writing a
    /// checkpoint, so it has far longer than in other calls.
    pub(super) fn call_between_steps<R>(
        &self,
        signature: Signature,
        work: impl FnOnce(&mut dyn Steps) -> Result<R>,
    ) -> Result<R> {
        let is_elastic = self.membership.runtime.port.request.sizes.is_some();
        let timeout_min = if is_elastic { *self.membership.busy_timeout.lock() } else { Duration::ZERO };
        self.call_within(timeout_min, signature, work)
    }

    #[inline]
    fn call_within<R>(
        &self,
        timeout_min: Duration,
        signature: Signature,
        work: impl FnOnce(&mut dyn Steps) -> Result<R>,
    ) -> Result<R> {
        self.queue.wait_for_turn();
        let mut engine = self.engine.try_lock().unwrap_or_else(|| self.wait_for_engine());
        self.journal.signal.check()?;
        let engine = engine.as_mut().ok_or_else(closed)?;
        let Some(stamp) = self.journal.begin(signature) else {
            return Err(self.membership.explain(&self.journal, CallFault::PastClosing));
        };
        let timeout = own_timeout().unwrap_or_else(|| self.membership.shared.timeout()).max(timeout_min);
        let mut executor = Executor {
            engine,
            members: &self.members,
            stamp,
            numbers_steps: false,
            stall_timeout: Some(timeout),
            explain: &|fault| self.explain(fault, timeout),
        };
        if stamp.sequence % BARRIER_PERIOD == 0 && stamp.sequence > 0 {
            executor.barrier()?;
        }
        let result = work(&mut executor).map_err(|error| self.membership.give_up(error))?;
        self.journal.finish();
        Ok(result)
    }

    /// Runs the steps with which all members enter an epoch. They are no call of the user's, so the journal does not
    /// count them. A peer may take `extra_time` beyond the timeout. Any failure breaks the group.
    pub(super) fn before_calls<R>(
        &self,
        extra_time: Duration,
        work: impl FnOnce(&mut dyn Steps) -> Result<R>,
    ) -> Result<R> {
        let mut engine = self.wait_for_engine();
        let engine = engine.as_mut().ok_or_else(closed)?;
        let timeout = self.membership.shared.timeout() + extra_time;
        let outcome = work(&mut Executor {
            engine,
            members: &self.members,
            // No call has this number.
            stamp: Stamp { sequence: u64::MAX, fingerprint: 0 },
            numbers_steps: true,
            stall_timeout: Some(timeout),
            explain: &|fault| self.explain(fault, timeout),
        });
        engine.forget_plans();
        outcome.map_err(|error| self.membership.give_up(error))
    }

    /// Breaks the group for the fault of a call that had this timeout, and returns the reason.
    #[cold]
    fn explain(&self, fault: Fault, timeout: Duration) -> Error {
        self.membership.explain(&self.journal, CallFault::Fault { fault, timeout })
    }

    /// Waits until another thread's call has finished.
    #[cold]
    fn wait_for_engine(&self) -> MutexGuard<'_, Option<Engine>> {
        loop {
            let limit = interrupt::before_sleep(None).unwrap_or(Duration::MAX);
            if let Some(engine) = self.engine.try_lock_for(limit) {
                return engine;
            }
        }
    }

    /// The channel's tagged messages. They take nothing until they are first used.
    pub(super) fn messages(&self) -> Result<Arc<Messages>> {
        let open =
            || Messages::open(&self.membership, &self.journal, Arc::clone(self.members.world_numbers()));
        Ok(Arc::clone(self.messages.lock().as_mut().ok_or_else(closed)?.get_or_insert_with(open)))
    }

    /// The same, unless they have not been used.
    pub(super) fn messages_in_use(&self) -> Option<Arc<Messages>> {
        self.messages.lock().clone().flatten()
    }

    /// Waits for calls in the background, and then until the peers have finished the same calls.
    pub(super) fn close(&self) -> Result<()> {
        self.queue.wait_for_turn();
        self.messages_in_use().inspect(|messages| messages.drain());
        // The engine is kept until the end, so that its links stay open until the peers have read all that is in them.
        let Some(_engine) = self.wait_for_engine().take() else { return Ok(()) };
        let settled = self.membership.settle(&self.journal);
        let messages = self.messages.lock().take().flatten();
        settled.and(messages.map_or(Ok(()), |messages| messages.close()))
    }
}

pub(super) fn closed() -> Error {
    error!(FailedPrecondition, "the group has been closed")
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.members.own_rank(), self.members.size())
    }
}
