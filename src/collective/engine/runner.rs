//! Runs one plan to its end over a rank's links, on the calling thread or on several.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use super::buffers::Buffers;
use super::driver::{CallTerms, Driver};
use super::fault::Fault;
use super::links::LinkRole;
use super::memory::BufferShare;
use super::plan::{Plan, PlannedPeer};
use super::signal::Signal;
use super::threads::run_stripes;
use super::transfer::Stamp;
use crate::collective::transport::{Link, LinkKind, Session};
use crate::metrics::{Metrics, metrics};

/// The part of an engine that a running call changes. The plans are kept apart, so that a call can borrow one.
pub(super) struct Runner {
    /// Runs a call on the calling thread, or the first stripe of one that has several.
    pub driver: Driver,
    /// Run the other stripes. They are made on first use, and keep their links between calls.
    stripe_drivers: Vec<Driver>,
    /// Mixed into every fingerprint, so that a message left on a reused link is never taken for a new one.
    salt: u64,
}

impl Runner {
    pub(super) fn new(session: Arc<Session>, channel: u64, signal: Arc<Signal>, role: LinkRole) -> Self {
        let salt = session.roster().salt(channel);
        Self { driver: Driver::new(session, channel, signal, role), stripe_drivers: Vec::new(), salt }
    }

    /// Blocks until the op is complete and its links are flushed. It fails if nothing moves for `stall_timeout`.
    pub(super) fn run(
        &mut self,
        plan: &Plan,
        stamp: Stamp,
        buffers: Buffers<'_>,
        stall_timeout: Option<Duration>,
    ) -> Result<(), Fault> {
        let terms = CallTerms {
            stamp: Stamp { fingerprint: stamp.fingerprint ^ self.salt, ..stamp },
            stall_timeout,
            threads: plan.stripes.len().max(1),
            moved_at: &parking_lot::Mutex::default(),
            has_failed: &AtomicBool::new(false),
        };
        let metered = metrics().map(|metrics| (metrics, Instant::now(), self.driver.signal.waited.elapsed()));
        let outcome = if plan.stripes.is_empty() {
            self.driver.run(plan, &mut BufferShare::whole(plan, buffers), terms)
        } else {
            self.run_on_threads(plan, buffers, terms)
        };
        let outcome = match &plan.closing_barrier {
            Some(barrier) => self.close_spliced_call(outcome, barrier, terms),
            None => outcome,
        };
        if let Some((metrics, began, waited)) = metered {
            let waited = self.driver.signal.waited.elapsed().saturating_sub(waited);
            metrics.count_wait(self.driver.links.rank(), waited);
            if outcome.is_ok() {
                self.count(metrics, plan, began.elapsed());
            }
        }
        outcome.map_err(|fault| fault.unsalted(self.salt))
    }

    /// Ends a call whose sends were spliced, with two barriers. After the first, all ranks have received everything, so this
    /// rank's buffers may change. After the second, all ranks have got that far. So none has failed and given its buffers back
    /// while they were still read, and what this rank has received can be trusted.
    #[cold]
    fn close_spliced_call(
        &mut self,
        outcome: Result<(), Fault>,
        barrier: &Plan,
        terms: CallTerms<'_>,
    ) -> Result<(), Fault> {
        let terms = CallTerms { threads: 1, ..terms };
        let mut meet =
            || self.driver.run(barrier, &mut BufferShare::whole(barrier, Buffers::in_place(&mut [])), terms);
        outcome.and_then(|()| meet()).and_then(|()| meet()).inspect_err(|_| {
            // A driver that has finished its stripe knows nothing of the failure.
            self.driver.links.recall();
            self.stripe_drivers.iter_mut().for_each(|driver| driver.links.recall());
        })
    }

    #[cold]
    fn run_on_threads(
        &mut self,
        plan: &Plan,
        buffers: Buffers<'_>,
        terms: CallTerms<'_>,
    ) -> Result<(), Fault> {
        for index in self.stripe_drivers.len() + 1..plan.stripes.len() {
            self.stripe_drivers.push(self.driver.for_stripe(index));
        }
        run_stripes(&mut self.driver, &mut self.stripe_drivers, plan, buffers, terms)
    }

    /// Adds a finished op to the metrics, under the slowest kind of link that it used.
    #[cold]
    fn count(&self, metrics: &Metrics, plan: &Plan, time: Duration) {
        let kind = |peer: usize| self.driver.links.get(peer).map_or(LinkKind::Process, Link::kind) as usize;
        let slowest = plan.peers.iter().map(|&PlannedPeer { rank, .. }| kind(rank)).max().unwrap_or(0);
        metrics.count_call(plan.op_name, LinkKind::NAMES[slowest], time);
        let mut sent = [0; LinkKind::NAMES.len()];
        for send in plan.schedule.sends() {
            sent[kind(send.to)] += plan.sent_bytes(send) as u64;
        }
        for (transport, bytes) in LinkKind::NAMES.into_iter().zip(sent).filter(|&(_, bytes)| bytes > 0) {
            metrics.count_bytes(plan.op_name, transport, bytes);
        }
    }
}
