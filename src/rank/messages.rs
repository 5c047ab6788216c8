//! Drives a channel's [`Messenger`], and shows the monitor what it waits for.
//!
//! One thread drives at a time, and the others leave it commands. A thread that waits for a message drives if it can, which
//! saves a wake-up. Whatever is unfinished when it goes is left to one thread in the background.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::journal::{Journal, JournalScope};
use super::membership::Membership;
use super::monitor::CallFault;
use super::pending::{Pending, Promise, Stint};
use super::signature::{Kind, Signature, hash};
use crate::collective::engine::messenger::{MessageFault, Messenger, Parcel, RequestId, Subject};
use crate::collective::engine::{Fault, JobQueue, MessageDirection};
use crate::error::{Error, Result, error};
use crate::wire::backoff::Backoff;

/// How long the background thread stays for more work. It outlasts the gap between two steps of a training loop.
const IDLE_TIME_MAX: Duration = Duration::from_secs(2);
/// A thread that only starts a message makes at most this many passes, so that it does not copy a large one itself.
const PASSES_WITHOUT_WAITING_MAX: usize = 4;
/// How often a close asks the kernel whether the last messages have arrived.
const POLL_INTERVAL_MIN: Duration = Duration::from_millis(1);
const POLL_INTERVAL_MAX: Duration = Duration::from_millis(20);

enum Command {
    Post(RequestId, Subject, Box<dyn Parcel>),
    /// Someone waits for a request, until a deadline of their own if they have one.
    Await(RequestId, Option<Instant>),
    WithdrawReceives,
    /// Awaits all requests, and tells the peers that there will be no more. The promise is kept once they have finished.
    Drain(Promise<()>),
}

/// Who drives the messenger.
#[derive(Clone, Copy, Default, PartialEq)]
enum Driver {
    #[default]
    Nobody,
    /// The background thread has been asked to, but any other may still come first.
    Summoned,
    Present,
}

#[derive(Default)]
struct Desk {
    commands: VecDeque<Command>,
    driver: Driver,
}

/// What only the driver uses.
struct Core {
    /// `None` once the channel is closed.
    messenger: Option<Messenger>,
    /// Why all requests fail, once they do.
    failure: Option<Error>,
    drains: Vec<Promise<()>>,
    /// The request that the journal shows.
    shown: Option<RequestId>,
}

/// The tagged messages of one channel.
pub(super) struct Messages {
    desk: Mutex<Desk>,
    /// Whether the desk has commands. The driver reads it in every pass, and so need not take the lock.
    has_commands: AtomicBool,
    is_closing: AtomicBool,
    core: Mutex<Core>,
    next_id: AtomicU64,
    /// What [`Messenger::held_bytes`] last gave.
    held_bytes: AtomicUsize,
    background: JobQueue,
    journal: Arc<Journal>,
    channel_journal: Arc<Journal>,
    /// Fields drop in order. This comes last, so that the links close before the rank leaves the group.
    membership: Arc<Membership>,
}

impl Messages {
    pub(super) fn open(
        membership: &Arc<Membership>,
        channel_journal: &Arc<Journal>,
        members: Arc<[usize]>,
    ) -> Arc<Self> {
        let id = hash(&[u64::MAX], channel_journal.channel);
        let journal = membership.open_journal(id, JournalScope::Messages);
        let counted = Arc::clone(channel_journal);
        let count = move |peer, subject: &Subject| {
            counted.message_counts.begin(
                peer,
                subject.envelope.tag,
                subject.direction == MessageDirection::Send,
            )
        };
        let messenger =
            Messenger::new(&membership.session, id, members, Arc::clone(&journal.signal), Box::new(count));
        Arc::new(Self {
            desk: Mutex::default(),
            has_commands: AtomicBool::new(false),
            is_closing: AtomicBool::new(false),
            core: Mutex::new(Core {
                messenger: Some(messenger),
                failure: None,
                drains: Vec::new(),
                shown: None,
            }),
            next_id: AtomicU64::new(0),
            held_bytes: AtomicUsize::new(0),
            background: JobQueue::new("crossrep-messages", IDLE_TIME_MAX),
            journal,
            channel_journal: Arc::clone(channel_journal),
            membership: Arc::clone(membership),
        })
    }

    /// Leaves a send or a receive for the driver. [`Self::drive`] must follow.
    pub(super) fn post(&self, subject: Subject, parcel: Box<dyn Parcel>) -> RequestId {
        let mut desk = self.desk.lock();
        let id = self.next_id.fetch_add(1, Relaxed);
        desk.commands.push_back(Command::Post(id, subject, parcel));
        id
    }

    /// Says that someone waits for a request, and drives for it.
    pub(super) fn await_request(self: &Arc<Self>, id: RequestId, stint: Stint<'_>) {
        self.command(Command::Await(id, stint.deadline()), stint);
    }

    pub(super) fn withdraw_receives(self: &Arc<Self>) {
        self.command(Command::WithdrawReceives, Stint::Brief);
    }

    /// Makes the driver look again at the buffers that were not ready.
    pub(super) fn wake(&self) {
        self.journal.signal.wake();
    }

    #[cfg(feature = "cluster")]
    pub(super) fn held_bytes(&self) -> usize {
        self.held_bytes.load(Relaxed)
    }

    fn command(self: &Arc<Self>, command: Command, stint: Stint<'_>) {
        self.desk.lock().commands.push_back(command);
        self.drive(stint);
    }

    /// Drives for a stint. If another thread is driving, it only wakes that one.
    pub(super) fn drive(self: &Arc<Self>, stint: Stint<'_>) {
        let was_present = {
            let mut desk = self.desk.lock();
            self.has_commands.store(true, Relaxed);
            std::mem::replace(&mut desk.driver, Driver::Present) == Driver::Present
        };
        if was_present { self.wake() } else { self.take_turn(stint) }
    }

    /// Drives for a stint, and then hands what is left to the background. The caller has made itself the driver.
    fn take_turn(self: &Arc<Self>, stint: Stint<'_>) {
        let mut core = self.core.lock();
        loop {
            match catch_unwind(AssertUnwindSafe(|| self.work(&mut core, stint))) {
                Ok(Ok(())) => {}
                Ok(Err(fault)) => {
                    let reason = self.explain(&mut core, fault);
                    core.fail(reason);
                }
                Err(_) => core.fail(self.membership.give_up(error!(Internal, "its messages panicked"))),
            }
            self.show_wait(&mut core);
            self.held_bytes.store(core.messenger.as_ref().map_or(0, Messenger::held_bytes), Relaxed);
            let mut desk = self.desk.lock();
            if desk.commands.is_empty() && core.working().is_none_or(|messenger| messenger.is_idle()) {
                desk.driver = Driver::Nobody;
                return;
            }
            if core.failure.is_some() {
                self.has_commands.store(true, Relaxed);
                continue;
            }
            let messages = Arc::clone(self);
            match self.background.push_last(move || messages.answer_summons()) {
                Ok(()) => {
                    desk.driver = Driver::Summoned;
                    return;
                }
                Err(error) => {
                    drop(desk);
                    core.fail(self.membership.give_up(error));
                }
            }
        }
    }

    /// The background thread's job.
    fn answer_summons(self: Arc<Self>) {
        let mut desk = self.desk.lock();
        if desk.driver == Driver::Summoned {
            desk.driver = Driver::Present;
            self.has_commands.store(true, Relaxed);
            drop(desk);
            self.take_turn(Stint::Until(&|| false, None));
        }
    }

    /// Carries out commands and advances the messenger, until the stint is over or there is nothing to do.
    fn work(&self, core: &mut Core, stint: Stint<'_>) -> Result<(), MessageFault> {
        for passes in 1usize.. {
            if self.is_closing.load(Relaxed) && core.failure.is_none() {
                core.fail(super::channel::closed());
            }
            while self.has_commands.load(Relaxed) {
                let mut desk = self.desk.lock();
                let command = desk.commands.pop_front();
                self.has_commands.store(!desk.commands.is_empty(), Relaxed);
                drop(desk);
                command.map_or(Ok(()), |command| self.carry_out(core, command))?;
            }
            let Some(messenger) = core.working() else { break };
            let has_moved = messenger.advance()?;
            let is_idle = messenger.is_idle();
            if messenger.is_drained() {
                core.drains.drain(..).for_each(|drain| drain.keep(Ok(())));
            }
            match stint {
                _ if is_idle => break,
                Stint::Brief if !has_moved || passes == PASSES_WITHOUT_WAITING_MAX => break,
                Stint::Until(is_over, deadline)
                    if is_over() || deadline.is_some_and(|it| it <= Instant::now()) =>
                {
                    break;
                }
                Stint::Until(_, deadline) if !has_moved => {
                    self.show_wait(core);
                    let Some(messenger) = core.working() else { break };
                    self.held_bytes.store(messenger.held_bytes(), Relaxed);
                    messenger.wait(self.membership.shared.timeout(), deadline)?;
                }
                Stint::Brief | Stint::Until(..) => {}
            }
        }
        Ok(())
    }

    fn carry_out(&self, core: &mut Core, command: Command) -> Result<(), MessageFault> {
        let (Some(messenger), None) = (&mut core.messenger, &core.failure) else {
            let failure = core.failure.clone().unwrap_or_else(super::channel::closed);
            match command {
                Command::Post(_, _, parcel) => parcel.finish(Err(failure)),
                Command::Drain(promise) => promise.keep(Err(failure)),
                Command::Await(..) | Command::WithdrawReceives => {}
            }
            return Ok(());
        };
        match command {
            Command::Post(id, subject, parcel) => messenger.post(id, subject, parcel)?,
            Command::Await(id, deadline) => messenger.note_awaited(id, deadline)?,
            Command::WithdrawReceives => messenger.withdraw_receives(),
            Command::Drain(promise) => {
                core.drains.push(promise);
                messenger.await_all()?;
                // A peer may be waiting for this rank in turn. Once it knows that no more will come, it fails instead.
                if !messenger.is_drained() {
                    self.membership.stop_sending(&self.channel_journal, !messenger.listens_to_all());
                }
            }
        }
        Ok(())
    }

    /// Puts the awaited request whose timeout starts first in the journal.
    fn show_wait(&self, core: &mut Core) {
        let awaited = core.messenger.as_ref().and_then(Messenger::first_awaited);
        match awaited {
            _ if awaited.map(|(id, _)| id) == core.shown => return,
            Some((_, subject)) => _ = self.journal.begin(signature(subject)),
            None => self.journal.finish(),
        }
        core.shown = awaited.map(|(id, _)| id);
    }

    /// Breaks the group for a fault, and returns the best reason that the members can find.
    #[cold]
    fn explain(&self, core: &mut Core, fault: MessageFault) -> Error {
        if let Some(subject) = core.messenger.as_ref().and_then(Messenger::stopped_by_fault) {
            self.journal.begin(signature(subject));
        }
        match fault {
            MessageFault::Link(fault) => self.explain_link_fault(fault),
            MessageFault::Disagreement(error) => {
                self.membership.explain(&self.journal, CallFault::Explained(error))
            }
            MessageFault::Unpaired(peer) => {
                self.membership.explain(&self.channel_journal, CallFault::Unpaired(peer))
            }
            MessageFault::NoSender(error) => self.membership.give_up(error),
        }
    }

    fn explain_link_fault(&self, fault: Fault) -> Error {
        let timeout = self.membership.shared.timeout();
        self.membership.explain(&self.journal, CallFault::Fault { fault, timeout })
    }

    /// Waits until all requests have finished or failed.
    pub(super) fn drain(self: &Arc<Self>) {
        let (promise, drained) = Pending::new();
        self.command(Command::Drain(promise), Stint::Until(&|| drained.is_finished(), None));
        drop(drained.wait());
    }

    /// Closes the links. If the group is intact, it first waits until the peers' hosts have what was sent, since a reset could
    /// lose that once this rank has gone.
    pub(super) fn close(&self) -> Result<()> {
        // This sends away a driver that has only credits left to send.
        self.is_closing.store(true, Relaxed);
        self.wake();
        let Some(messenger) = self.core.lock().messenger.take() else { return Ok(()) };
        // Its jobs would keep the rank in the group for a moment longer.
        self.background.wait_for_turn();
        let (started, mut backoff) =
            (Instant::now(), Backoff::for_polling(POLL_INTERVAL_MIN, POLL_INTERVAL_MAX));
        while let Some(peer) = messenger.undelivered_peer() {
            self.membership.check()?;
            if started.elapsed() >= self.membership.shared.timeout() {
                return Err(self.explain_link_fault(Fault::Late(vec![peer])));
            }
            std::thread::sleep(backoff.next_delay());
        }
        Ok(())
    }
}

impl Core {
    /// The messenger, unless it has failed or is closed.
    fn working(&mut self) -> Option<&mut Messenger> {
        self.messenger.as_mut().filter(|_| self.failure.is_none())
    }

    fn fail(&mut self, reason: Error) {
        self.messenger.iter_mut().for_each(|messenger| messenger.fail(&reason));
        self.drains.drain(..).for_each(|drain| drain.keep(Err(reason.clone())));
        self.failure = Some(reason);
    }
}

/// Such as `receive of f32[4] from rank 1 with tag 7`.
fn signature(subject: &Subject) -> Signature {
    let (kind, preposition) = match subject.direction {
        MessageDirection::Send => (Kind::Send, "to"),
        MessageDirection::Receive => (Kind::Receive, "from"),
    };
    let (envelope, peer) =
        (subject.envelope, subject.peer.map_or("any rank".to_owned(), |peer| format!("rank {peer}")));
    let flat =
        Signature::of(kind, envelope.element_type, Some(envelope.bytes / envelope.element_type.size()));
    Signature { shape: subject.shape.clone(), ..flat }
        .with_rest(format!("{preposition} {peer} with tag {}", envelope.tag), [])
}
