//! One hosted rank, as its client's requests see it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;
use xxhash_rust::xxh3::Xxh3Default;

use super::communicators::Communicators;
use super::life::{Life, LifeAction, LifeEvent, RankEnd};
use super::prepared_call::{CallReply, PreparedCall};
use super::sequence::{RequestNumber, Sequence};
use super::tensor::RankMemory;
use crate::cluster::model::call::HostedCall;
use crate::cluster::model::id::SeatId;
use crate::cluster::model::member::HostedMember;
use crate::cluster::server::call::ClientConnection;
use crate::cluster::worker::WorkerContext;
use crate::error::{Error, ErrorKind, Quoted, Result, error};
use crate::wire::proto::v1;

/// Holds `None` while the call runs. Every request that makes or repeats the call waits on a clone.
type CallOutcome = watch::Receiver<Option<Result<CallReply>>>;

/// What a repeat of a call must match: the call, and a hash of its values.
type CallIdentity = (HostedCall, u128);

/// A kind of request that tells a rank its place.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Opening {
    JoinGroup,
    Session,
}

/// A rank that this worker hosts. Its driver and its open requests share it.
pub(super) struct HostedRank {
    pub(super) seat: SeatId,
    pub(super) member: HostedMember,
    context: Arc<WorkerContext>,
    /// Where it is hosted, for clients that connect to the worker directly.
    address: v1::Place,
    /// The channel is the state machine's lock. It wakes the driver and the waiting requests after each event.
    life: watch::Sender<Life>,
    /// Set once it has joined.
    communicators: OnceLock<Arc<Communicators>>,
    calls: Mutex<RankCalls>,
}

/// What the rank's requests must agree on, under one lock.
struct RankCalls {
    sequence: Sequence<CallIdentity, CallOutcome>,
    /// Ends the latest session. It is cancelled unless that is still open.
    session: Option<CancellationToken>,
    /// Watches the connection on which the rank [depends](HostedMember::depends_on_connection), while it does.
    connection_watch: Option<AbortOnDropHandle<()>>,
    /// For a rank with no key that has made no call, the end of the connection that last got its place in each way.
    openings: BTreeMap<Opening, CancellationToken>,
}

impl HostedRank {
    pub(super) fn new(
        context: Arc<WorkerContext>,
        seat: SeatId,
        member: HostedMember,
        address: v1::Place,
    ) -> Self {
        let life = watch::Sender::new(Life::new(Instant::now(), member.clone()));
        let sequence = Sequence::new(!member.key.is_empty());
        let calls = Mutex::new(RankCalls {
            sequence,
            session: None,
            connection_watch: None,
            openings: BTreeMap::new(),
        });
        Self { seat, member, context, address, life, communicators: OnceLock::new(), calls }
    }

    pub(super) fn handle(&self, event: LifeEvent) {
        self.life.send_modify(|life| life.handle(Instant::now(), event));
    }

    /// For the driver. Taking an action wakes nobody.
    pub(super) fn poll_action(&self) -> Option<LifeAction> {
        let mut action = None;
        self.life.send_if_modified(|life| {
            action = life.poll_action();
            false
        });
        action
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Life> {
        self.life.subscribe()
    }

    pub(super) fn is_broken(&self) -> bool {
        self.life.borrow().is_broken()
    }

    pub(super) fn communicators(&self) -> Option<Arc<Communicators>> {
        self.communicators.get().cloned()
    }

    pub(super) fn set_communicators(&self, communicators: Communicators) {
        self.communicators.get_or_init(|| Arc::new(communicators));
    }

    /// Frees the memory of the latest result.
    pub(super) fn forget_result(&self) {
        self.calls.lock().sequence.forget();
    }

    /// Gives the rank `event` once a connection has closed.
    fn watch_connection(&self, connection: &ClientConnection, event: LifeEvent) -> AbortOnDropHandle<()> {
        let (life, end) = (self.life.clone(), connection.end.clone());
        AbortOnDropHandle::new(tokio::spawn(async move {
            end.cancelled().await;
            life.send_modify(|life| life.handle(Instant::now(), event));
        }))
    }

    /// Runs a call on a thread of its own.
    fn start(&self, prepared: PreparedCall) -> Result<CallOutcome> {
        let (sender, outcome) = watch::channel(None);
        let life = self.life.clone();
        let report = move |reply: Result<CallReply>| {
            let event = match &reply {
                // Bad arguments are refused before the group hears of the call. Any other error breaks it.
                Err(error) if error.kind() != ErrorKind::InvalidArgument => Some(LifeEvent::GroupBroken),
                Ok(CallReply { epoch: Some(_), .. }) => Some(LifeEvent::GroupReformed),
                Ok(_) | Err(_) => None,
            };
            // The rank must know before its client does, since that may start again at once.
            if let Some(event) = event {
                life.send_modify(|life| life.handle(Instant::now(), event));
            }
            drop(sender.send(Some(reply)));
        };
        self.context.threads.spawn(|| prepared.run(), report)?;
        Ok(outcome)
    }
}

/// An open request or session. The rank's lease does not run while one exists.
pub(super) struct LeaseGuard {
    rank: Arc<HostedRank>,
    connection: ClientConnection,
    /// Whether the request came before the group was complete, and has not seen that since. It stays set if the request is
    /// cancelled.
    awaits_group: AtomicBool,
    /// Whether it has been refused as one that may be from another job.
    is_stranger: AtomicBool,
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        let is_stranger = *self.is_stranger.get_mut();
        self.rank.handle(if is_stranger { LifeEvent::StrangerRefused } else { LifeEvent::RequestClosed });
        let mut calls = self.rank.calls.lock();
        if *self.awaits_group.get_mut() && self.rank.member.depends_on_connection(calls.sequence.next()) {
            calls.connection_watch =
                Some(self.rank.watch_connection(&self.connection, LifeEvent::JoinerGone));
        }
    }
}

impl LeaseGuard {
    pub(super) fn new(rank: Arc<HostedRank>, connection: ClientConnection) -> Self {
        rank.handle(LifeEvent::RequestOpened);
        let awaits_group = !rank.life.borrow().has_joined();
        Self { rank, connection, awaits_group: awaits_group.into(), is_stranger: false.into() }
    }

    /// Passes on the refusal of a request that does not follow from the rank's earlier ones.
    fn out_of_turn(&self, refusal: Error) -> Error {
        self.is_stranger.store(self.rank.member.key.is_empty(), Relaxed);
        refusal
    }

    /// Waits until the rank's life meets a condition, and returns its end if it is gone by then.
    async fn wait_for(&self, condition: impl FnMut(&Life) -> bool) -> Option<RankEnd> {
        let mut changes = self.rank.subscribe();
        let life = changes.wait_for(condition).await.expect("the rank holds the sender");
        life.end().cloned()
    }

    /// Waits until the group is complete. Fails if the rank is gone.
    async fn joined(&self) -> Result<Arc<Communicators>> {
        let end = self.wait_for(|life| life.has_joined() || life.end().is_some()).await;
        self.awaits_group.store(false, Relaxed);
        if let Some(end) = end {
            return Err(end.reason);
        }
        // This request takes the place of any that was cancelled while it waited.
        let mut calls = self.rank.calls.lock();
        if calls.sequence.next() == 0 {
            calls.connection_watch = None;
        }
        Ok(self.rank.communicators().expect("a rank that has joined has communicators"))
    }

    /// Waits until the rank is gone.
    pub(super) async fn gone(&self) -> RankEnd {
        self.wait_for(|life| life.end().is_some()).await.expect("its end was awaited")
    }

    /// Waits until the group is complete, and describes the rank's place in it.
    ///
    /// A job that starts again opens as the last one did. If it has no keys, that is the only sign of it before its call 0,
    /// which could meet what the last job's other ranks have sent.
    pub(super) async fn place(&self, opening: Opening) -> Result<v1::Place> {
        let epoch = self.joined().await?.epoch()?;
        let mut calls = self.rank.calls.lock();
        let next_sequence = calls.sequence.next();
        if self.rank.member.depends_on_connection(next_sequence) {
            if calls.openings.get(&opening).is_some_and(CancellationToken::is_cancelled) {
                let name = &self.rank.member.name;
                let what = format_args!("{name} has joined already, on a connection that has closed");
                return Err(self.out_of_turn(calls.sequence.refusal(what)));
            }
            calls.openings.insert(opening, self.connection.end.clone());
        }
        Ok(v1::Place { rank: epoch.rank, epoch: Some(epoch), next_sequence, ..self.rank.address.clone() })
    }

    /// Makes this the rank's only session, which goes on with call number `sequence`. It lasts until the guard is dropped,
    /// or until a later session cancels the guard's token.
    pub(super) fn open_session(&self, sequence: u64) -> Result<DropGuard> {
        let mut calls = self.rank.calls.lock();
        // A new session normally replaces the old one, whose stream may linger after its connection has dropped. But with
        // no key and no call made, the new one could as well be a second process that wants the same rank.
        let has_session = calls.session.as_ref().is_some_and(|session| !session.is_cancelled());
        if has_session && sequence == 0 && self.rank.member.key.is_empty() {
            return Err(self.rank.member.taken("another session"));
        }
        calls.sequence.is_new(sequence).map_err(|refusal| self.out_of_turn(refusal))?;
        let token = CancellationToken::new();
        if let Some(earlier) = calls.session.replace(token.clone()) {
            earlier.cancel();
        }
        Ok(token.drop_guard())
    }

    /// Gets ready for a call's values, once the group is complete.
    pub(super) async fn begin(&self, call: HostedCall) -> Result<CallUpload<'_>> {
        // A wrong number is refused at once, without waiting for the group.
        self.rank.calls.lock().sequence.is_new(call.sequence).map_err(|refusal| self.out_of_turn(refusal))?;
        let communicators = self.joined().await?;
        let prepared = if self.make_way_for(call.sequence)? {
            let memory =
                RankMemory { context: Arc::clone(&self.rank.context), owner: self.rank.member.owner() };
            Some(PreparedCall::new(&memory, &communicators, call.clone())?)
        } else {
            None
        };
        Ok(CallUpload { request: self, call, prepared, digest: Xxh3Default::new(), bytes: 0 })
    }

    /// Returns whether the call with this number is new. If so, it frees the latest result, whose memory it may need.
    fn make_way_for(&self, number: u64) -> Result<bool> {
        let sequence = &mut self.rank.calls.lock().sequence;
        if !sequence.is_new(number)? {
            return Ok(false);
        }
        if sequence.latest().is_some_and(|outcome| outcome.borrow().is_none()) {
            let running = number - 1;
            return Err(error!(
                FailedPrecondition,
                "call {running} is still running; repeat it to wait for it"
            ));
        }
        sequence.forget();
        Ok(true)
    }

    /// Call this just before a call's result or error is sent. It fails if the request may not have it.
    pub(super) fn answer(&self, request: RequestNumber) -> Result<()> {
        let mut calls = self.rank.calls.lock();
        calls.sequence.answer(request)?;
        calls.connection_watch = None;
        Ok(())
    }

    /// Ends the rank, and waits until it is gone. If `abort_reason` is not empty, that breaks the group.
    pub(super) async fn leave(&self, abort_reason: &str) -> Result<()> {
        let is_abort = !abort_reason.is_empty();
        let abort = is_abort.then(|| error!(Cancelled, "it was aborted: {}", Quoted(abort_reason)));
        self.rank.handle(LifeEvent::LeaveRequested { abort });
        let end = self.gone().await;
        if is_abort { Ok(()) } else { end.closing }
    }
}

/// A call whose values are arriving. If this is dropped, the call is not made.
pub(super) struct CallUpload<'a> {
    request: &'a LeaseGuard,
    call: HostedCall,
    /// `None` for a repeat, whose values are only compared with the first request's.
    prepared: Option<PreparedCall>,
    /// A hash of the values so far.
    digest: Xxh3Default,
    /// How many bytes have come.
    bytes: usize,
}

impl CallUpload<'_> {
    /// Takes the next piece of the values.
    pub(super) fn push(&mut self, piece: &[u8]) -> Result<()> {
        self.call.check_length(self.bytes + piece.len(), false)?;
        if let Some(prepared) = &mut self.prepared {
            prepared.fill(self.bytes, piece);
        }
        self.digest.update(piece);
        self.bytes += piece.len();
        Ok(())
    }

    /// Makes the call, unless it has been made, and waits for it. The call goes on if this future is dropped.
    ///
    /// The outer error refuses the request. The inner one is the outcome of the call.
    pub(super) async fn finish(self) -> Result<(Result<CallReply>, RequestNumber)> {
        let Self { request: LeaseGuard { rank, connection, .. }, call, prepared, digest, bytes } = self;
        call.check_length(bytes, true)?;
        let start = || {
            let prepared = prepared.ok_or_else(|| error!(Internal, "a repeat has become a new call"))?;
            prepared.check_filled(bytes)?;
            rank.start(prepared)
        };
        let number = call.sequence;
        let (mut outcome, request) = {
            let mut calls = rank.calls.lock();
            let committed = calls.sequence.commit(number, (call, digest.digest128()), start)?;
            let depends = rank.member.depends_on_connection(number);
            calls.connection_watch =
                depends.then(|| rank.watch_connection(connection, LifeEvent::ConnectionClosed));
            committed
        };
        let reply = outcome.wait_for(Option::is_some).await.ok().and_then(|reply| reply.clone());
        Ok((reply.unwrap_or_else(|| Err(error!(Internal, "the call's thread vanished"))), request))
    }
}
