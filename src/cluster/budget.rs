//! A server's budget for the memory that it spends on its clients' behalf.
//!
//! Two rules keep one client from using it all. Where there are several owners, each may take only a [share](Shares) of
//! what the others leave. And large needs leave a margin of that share, so that the owner's small calls still go through.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bytesize::ByteSize;
use parking_lot::Mutex;

use super::shares::Shares;
use crate::error::{Culprit, Error, Result, error};
use crate::security::Owner;

/// The part of an owner's share that is kept for small needs.
const MARGIN_DIVISOR: u64 = 8;

/// What memory is reserved for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The messages of a call, or a connection.
    Call,
    Compiling,
    /// A run that has not ended, or a cached program.
    Run,
    /// A program that a client holds by its handle.
    Program,
    /// The record of a buffer.
    Buffer,
}

impl Purpose {
    /// Whether the memory stays taken until its client acts, so that it is not worth waiting for.
    fn is_lasting(self) -> bool {
        matches!(self, Self::Program | Self::Buffer)
    }

    fn subject(self) -> &'static str {
        match self {
            Self::Call => "the request",
            Self::Compiling => "compiling the program",
            Self::Run => "the run",
            Self::Program => "keeping the program",
            Self::Buffer => "the buffer's record",
        }
    }
}

/// Some memory from outside a budget. Dropping it frees that.
pub(crate) type Overdraft = Box<dyn Send + Sync>;
/// Gives an owner so many bytes from outside a budget, or says why not.
pub(crate) type Lender = Box<dyn Fn(Owner, u64) -> Result<Overdraft> + Send + Sync>;

/// The bytes that are reserved.
#[derive(Clone, Copy, Default)]
struct Reserved {
    all: u64,
    /// The part of `all` that is for lasting purposes.
    lasting: u64,
}

impl Reserved {
    /// The least limit within which an owner could have this much. Lasting reservations may take only half of a limit.
    fn needed_limit(self) -> u64 {
        self.all.max(self.lasting.saturating_mul(2))
    }
}

#[derive(Default)]
struct Accounts {
    total: Reserved,
    by_owner: BTreeMap<Owner, Reserved>,
    shares: Shares,
}

struct BudgetState {
    /// Names the server in errors.
    server: &'static str,
    capacity: u64,
    accounts: Mutex<Accounts>,
    lender: Option<Lender>,
}

/// Clones share the budget.
#[derive(Clone)]
pub(crate) struct Budget(Arc<BudgetState>);

impl Budget {
    pub(crate) fn of_coordinator(capacity: u64) -> Self {
        Self(Arc::new(BudgetState {
            server: "the coordinator",
            capacity,
            accounts: Mutex::default(),
            lender: None,
        }))
    }

    /// What does not fit in `capacity` is asked of `lender`.
    pub(crate) fn of_worker(capacity: u64, lender: Lender) -> Self {
        Self(Arc::new(BudgetState {
            server: "the worker",
            capacity,
            accounts: Mutex::default(),
            lender: Some(lender),
        }))
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.0.capacity
    }

    /// Says whether there are several owners.
    pub(crate) fn set_shared(&self, is_shared: bool) {
        self.0.accounts.lock().shares.is_shared = is_shared;
    }

    /// What each owner has reserved.
    pub(crate) fn used(&self) -> BTreeMap<Owner, u64> {
        self.0.accounts.lock().by_owner.iter().map(|(&owner, reserved)| (owner, reserved.all)).collect()
    }

    /// A reservation that holds nothing yet.
    pub(crate) fn open(&self, owner: Owner, purpose: Purpose) -> Reservation {
        Reservation {
            budget: self.clone(),
            owner,
            purpose,
            bytes: 0,
            overdrafts: Vec::new(),
            overdrawn_bytes: 0,
        }
    }

    pub(crate) fn reserve(&self, owner: Owner, purpose: Purpose, bytes: u64) -> Result<Reservation> {
        let mut reservation = self.open(owner, purpose);
        reservation.grow_to(bytes).map(|()| reservation)
    }

    /// Counts a program that an earlier coordinator admitted. Shares do not apply, since they depend on who came first.
    pub(crate) fn readmit(&self, owner: Owner, bytes: u64) -> Result<Reservation> {
        let room = (self.0.capacity - self.0.capacity / MARGIN_DIVISOR)
            .saturating_sub(self.0.accounts.lock().total.lasting);
        if bytes > room {
            return Err(self.open(owner, Purpose::Program).too_large(bytes, room));
        }
        let reservation = self.force(owner, Purpose::Program, bytes);
        let mut accounts = self.0.accounts.lock();
        let needed = accounts.by_owner[&owner].needed_limit();
        accounts.shares.follow(owner, needed, self.0.capacity);
        Ok(reservation)
    }

    /// Counts memory that must be taken whether or not there is room. Later needs wait for it.
    pub(crate) fn force(&self, owner: Owner, purpose: Purpose, bytes: u64) -> Reservation {
        let mut reservation = self.open(owner, purpose);
        reservation.record(&mut self.0.accounts.lock(), bytes);
        reservation
    }
}

impl Accounts {
    /// The most that an owner may have for large needs, while the others have `others`.
    fn limit(&self, owner: Owner, capacity: u64, others: u64, uses_margin: bool) -> u64 {
        let share = self.shares.limit(owner, capacity.saturating_sub(others));
        if uses_margin { share } else { share - share / MARGIN_DIVISOR }
    }
}

/// Some of a budget. Dropping it frees that.
pub(crate) struct Reservation {
    budget: Budget,
    owner: Owner,
    purpose: Purpose,
    /// What it has of the budget itself.
    bytes: u64,
    overdrafts: Vec<Overdraft>,
    overdrawn_bytes: u64,
}

impl Reservation {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes + self.overdrawn_bytes
    }

    /// Grows to this size, if it is smaller. The error is retryable if there will be room once other work has ended.
    pub(crate) fn grow_to(&mut self, bytes: u64) -> Result<()> {
        self.grow(bytes, 0, false)
    }

    /// Like [`Self::grow_to`], but only if `spare` bytes are then still free for the owner.
    pub(crate) fn grow_leaving(&mut self, bytes: u64, spare: u64) -> Result<()> {
        self.grow(bytes, spare, false)
    }

    /// Like [`Self::grow_to`], for a need that is small enough to come out of the margin.
    pub(crate) fn grow_a_little(&mut self, bytes: u64) -> Result<()> {
        self.grow(bytes, 0, true)
    }

    pub(crate) fn shrink_to(&mut self, bytes: u64) {
        if bytes < self.bytes {
            let budget = self.budget.clone();
            self.record(&mut budget.0.accounts.lock(), bytes);
        }
    }

    /// Fails unless it could have this size once all passing work has ended.
    pub(crate) fn check_could_hold(&self, bytes: u64) -> Result<()> {
        let room = self.room_when_quiet(&self.budget.0.accounts.lock(), false);
        if bytes <= room { Ok(()) } else { Err(self.too_large(bytes, room)) }
    }

    fn grow(&mut self, bytes: u64, spare: u64, uses_margin: bool) -> Result<()> {
        let more = bytes.saturating_sub(self.bytes());
        if more == 0 {
            return Ok(());
        }
        let budget = self.budget.clone();
        let mut accounts = budget.0.accounts.lock();
        let own = accounts.by_owner.get(&self.owner).copied().unwrap_or_default();
        let free = accounts
            .limit(self.owner, budget.0.capacity, accounts.total.all - own.all, uses_margin)
            .saturating_sub(own.all);
        let room_when_quiet = self.room_when_quiet(&accounts, uses_margin);
        if more.saturating_add(spare) <= free && bytes <= room_when_quiet {
            self.record(&mut accounts, self.bytes + more);
            return Ok(());
        }
        drop(accounts);
        let refusal = match &budget.0.lender {
            Some(lend) => match lend(self.owner, more) {
                Ok(overdraft) => {
                    self.overdrafts.push(overdraft);
                    self.overdrawn_bytes += more;
                    return Ok(());
                }
                Err(refusal) => refusal.context(self.purpose.subject()),
            },
            None if bytes > room_when_quiet => return Err(self.too_large(bytes, room_when_quiet)),
            None => error!(
                ResourceExhausted,
                "{} needs {} of memory, and beside other work {} has {} for it; try again",
                self.purpose.subject(),
                ByteSize(bytes),
                budget.0.server,
                ByteSize(self.bytes + free.saturating_sub(spare))
            ),
        };
        Err(refusal.retryable(true).caused_by(Culprit::Load))
    }

    /// The most that it could hold if only lasting reservations were left. Those may take half of an owner's share, so that
    /// the owner can still make use of them.
    fn room_when_quiet(&self, accounts: &Accounts, uses_margin: bool) -> u64 {
        let own = accounts.by_owner.get(&self.owner).copied().unwrap_or_default().lasting;
        let limit =
            accounts.limit(self.owner, self.budget.0.capacity, accounts.total.lasting - own, uses_margin);
        if self.purpose.is_lasting() {
            (limit / 2).saturating_sub(own - self.bytes)
        } else {
            limit.saturating_sub(own)
        }
    }

    fn too_large(&self, bytes: u64, room: u64) -> Error {
        let advice = if self.purpose.is_lasting() {
            "release some programs or buffers, or"
        } else {
            "make it smaller, or"
        };
        error!(
            ResourceExhausted,
            "{} needs at least {} of memory, and {} has {} for it; {advice} raise --coordinator-memory",
            self.purpose.subject(),
            ByteSize(bytes),
            self.budget.0.server,
            ByteSize(room)
        )
    }

    /// Sets what it has of the budget itself.
    fn record(&mut self, accounts: &mut Accounts, bytes: u64) {
        for reserved in [&mut accounts.total, accounts.by_owner.entry(self.owner).or_default()] {
            reserved.all = reserved.all - self.bytes + bytes;
            if self.purpose.is_lasting() {
                reserved.lasting = reserved.lasting - self.bytes + bytes;
            }
        }
        self.bytes = bytes;
        let own = accounts.by_owner[&self.owner];
        let left = self.budget.0.capacity.saturating_sub(accounts.total.all - own.all);
        accounts.shares.follow(self.owner, own.needed_limit(), left);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} for {}", ByteSize(self.bytes()), self.owner, self.purpose.subject())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reserves a byte at a time until it is refused.
    fn take_all(budget: &Budget, owner: &str, purpose: Purpose) -> (Reservation, Error) {
        let mut reservation = budget.open(owner.parse().unwrap(), purpose);
        let refusal = (1..).find_map(|bytes| reservation.grow_to(bytes).err()).unwrap();
        (reservation, refusal)
    }

    #[test]
    fn each_owner_leaves_room_for_the_next_and_for_its_own_small_calls() {
        let budget = Budget::of_coordinator(3200);
        budget.set_shared(true);
        let [(a, _), (b, _), (c, _)] = ["a", "b", "c"].map(|owner| take_all(&budget, owner, Purpose::Call));
        assert_eq!([&a, &b, &c].map(Reservation::bytes), [2100, 722, 249]);
        budget.open("c".parse().unwrap(), Purpose::Call).grow_a_little(30).unwrap();
        drop((a, b, c));
        assert_eq!(budget.used().into_values().sum::<u64>(), 0);
    }

    #[test]
    fn a_refusal_is_retryable_only_if_waiting_can_help() {
        let budget = Budget::of_coordinator(800);
        let (programs, refusal) = take_all(&budget, "a", Purpose::Program);
        assert_eq!((programs.bytes(), refusal.is_retryable()), (350, false));
        let (compiling, refusal) = take_all(&budget, "a", Purpose::Compiling);
        assert_eq!((compiling.bytes(), refusal.is_retryable()), (350, false));
        assert!(refusal.to_string().contains("at least 351 B of memory, and the coordinator has 350 B"));
        assert!(take_all(&budget, "a", Purpose::Run).1.is_retryable());
    }
}
