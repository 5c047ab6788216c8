//! How a blocked call waits: it spins at first, then yields its core, and then sleeps in `poll`.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::fault::Fault;
use super::links::Links;
use super::signal::Signal;
use crate::collective::transport::{Sleep, Want};
use crate::system::{interrupt, limits};

/// A peer on a core of its own answers within this.
const SPIN_TIME: Duration = Duration::from_micros(10);
/// The first passes do not read the clock, which takes longer than a pass and so would delay a small call.
const UNTIMED_PASSES: u32 = 16;
/// Waking from `poll` costs tens of microseconds, so shorter gaps are spent offering the core to others.
const YIELD_TIME: Duration = Duration::from_micros(200);
/// Where ranks outnumber cores, a few turns let the peers run, and more would only use up the cgroup's CPU quota.
const CROWDED_YIELDS: u32 = 8;
/// How long a thread sleeps at a time if nothing can wake it, because the process has no descriptor for its eventfd.
const UNWAKEABLE_SLEEP_MAX: Duration = Duration::from_millis(2);

/// Takes the time since which nothing has moved, and gives how much longer that may last. `None` stands for no limit.
pub(super) type Patience<'a> = dyn Fn(Instant) -> Option<Duration> + 'a;

/// How long the present call has been blocked, which decides how it waits.
pub(super) struct Waiter {
    /// The cores for each rank on this host, rounded down.
    cores: usize,
    /// Whether the host's ranks have more threads than cores. Spinning would then keep one of them from running.
    crowded: bool,
    /// Blocked passes since the call last moved.
    passes: u32,
    blocked_since: Option<Instant>,
    has_slept: bool,
}

impl Waiter {
    pub(super) fn new(ranks_on_host: usize) -> Self {
        let cores = limits::cores() / ranks_on_host;
        Self { cores, crowded: false, passes: 0, blocked_since: None, has_slept: false }
    }

    /// Starts a call that runs on so many threads in each rank.
    #[inline]
    pub(super) fn begin(&mut self, threads: usize) {
        self.crowded = threads > self.cores;
    }

    #[inline]
    pub(super) fn note_progress(&mut self) {
        self.passes = 0;
        self.blocked_since = None;
    }

    #[inline]
    pub(super) fn finish(&mut self, signal: &Signal, succeeded: bool) {
        self.note_progress();
        if succeeded && std::mem::take(&mut self.has_slept) {
            signal.set_waiting_for(std::iter::empty());
        }
    }

    /// Returns when it is worth trying again.
    pub(super) fn wait(
        &mut self,
        all_links: &mut [&mut Links],
        signal: &Signal,
        patience: &Patience<'_>,
    ) -> Result<(), Fault> {
        self.passes = self.passes.saturating_add(1);
        // A link that is still opening needs a core for its handshake.
        let opening =
            all_links.iter().any(|links| links.wanted().iter().any(|&(peer, _)| links.get(peer).is_none()));
        if opening || self.crowded && self.passes > CROWDED_YIELDS {
            return self.sleep(all_links, signal, patience);
        }
        if self.crowded {
            signal.waited.yield_from(Instant::now());
            return Ok(());
        }
        if self.passes <= UNTIMED_PASSES {
            return Ok(());
        }
        let now = Instant::now();
        match now - *self.blocked_since.get_or_insert(now) {
            blocked if blocked < SPIN_TIME => std::hint::spin_loop(),
            blocked if blocked < YIELD_TIME => signal.waited.yield_from(now),
            _ => return self.sleep(all_links, signal, patience),
        }
        Ok(())
    }

    /// Sleeps until a wanted link is ready, the signal wakes this thread, or the timeout passes.
    #[cold]
    fn sleep(
        &mut self,
        all_links: &mut [&mut Links],
        signal: &Signal,
        patience: &Patience<'_>,
    ) -> Result<(), Fault> {
        self.has_slept = true;
        signal.set_waiting_for(all_links.iter().flat_map(|links| links.wanted()).map(|&(peer, _)| peer));
        let mut remaining = patience(*self.blocked_since.get_or_insert_with(Instant::now));
        if remaining == Some(Duration::ZERO) {
            return Err(Fault::Late(signal.waiting_for()));
        }

        remaining = interrupt::before_sleep(remaining);

        // Each link's place is the index of its set and its peer.
        let mut sleeps = Vec::new();
        for (set, links) in all_links.iter().enumerate() {
            let prepare = |&(peer, want): &(usize, Want)| {
                Some(((set, peer), links.get(peer)?.prepare_sleep(want, signal.waker())))
            };
            sleeps.extend(links.wanted().iter().filter_map(prepare));
        }
        let sleeper = signal.waker().begin_sleep().ok();
        if sleeper.is_none() {
            remaining = Some(remaining.map_or(UNWAKEABLE_SLEEP_MAX, |time| time.min(UNWAKEABLE_SLEEP_MAX)));
        }
        let mut sockets = Vec::from_iter(sleeper.iter().map(|sleeper| PollFd::new(sleeper, PollFlags::IN)));
        // Each link that was asked to wake this thread, with the indices of its sockets.
        let mut prepared = Vec::new();
        for (place, sleep) in &sleeps {
            let first_socket = sockets.len();
            match sleep {
                Sleep::Ready => remaining = Some(Duration::ZERO),
                Sleep::OnWaker => {}
                Sleep::OnSocket(socket, events) => sockets.push(PollFd::new(socket, *events)),
                Sleep::OnLanes(own, events) => {
                    sockets.extend(own.iter().map(|socket| PollFd::new(socket, *events)))
                }
            }
            prepared.push((*place, first_socket..sockets.len()));
        }
        let timeout = remaining.and_then(|remaining| Timespec::try_from(remaining).ok());
        match signal.waited.time(|| poll(&mut sockets, timeout.as_ref())) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(Fault::Aborted(std::io::Error::from(error).into())),
        }

        let ready: Vec<bool> = sockets.iter().map(|socket| !socket.revents().is_empty()).collect();
        drop((sleeps, sleeper));
        for ((set, peer), indices) in prepared {
            if let Some(link) = all_links[set].get_mut(peer) {
                link.finish_sleep(ready[indices].contains(&true));
            }
        }
        Ok(())
    }
}
