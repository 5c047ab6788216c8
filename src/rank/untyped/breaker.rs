//! Breaking a group from a thread that must not block, such as one that handles a signal.

use super::{Backend, UntypedGroup};
use crate::error::{Error, Quoted, error};
use crate::rank::monitor::Request;
use crate::rank::pending::Pending;

/// Breaks a group without blocking, even while the group closes. Holding one does not keep the rank in the group.
pub struct Breaker(Box<dyn Fn(Error) + Send + Sync>);

impl Breaker {
    /// Breaks the group, and tells the peers the cause. It does nothing if the group is broken or gone.
    pub fn give_up(&self, cause: Error) {
        (self.0)(cause);
    }

    /// Does what [`Communicator::abort`](crate::Communicator::abort) does, but returns at once.
    pub fn abort(&self, reason: &str) {
        self.give_up(aborted(reason));
    }
}

impl UntypedGroup {
    /// A handle with which another thread can break this group.
    pub fn breaker(&self) -> Breaker {
        match self.share().0 {
            Backend::Joined(channel) => {
                let requests = channel.membership.requests.downgrade();
                Breaker(Box::new(move |cause| {
                    if let Some(requests) = requests.upgrade() {
                        // Nobody waits for the monitor's answer.
                        let (promise, _) = Pending::new();
                        drop(requests.send(Request::GiveUp(cause, promise)));
                    }
                }))
            }
            Backend::Alone(alone) => Breaker(Box::new(move |cause| drop(alone.give_up(cause)))),
        }
    }

    /// Fails this rank's calls in the group and in its sub-groups, once it has left their epoch. The peers are not told, since
    /// some may still be closing.
    pub fn end_calls(&self) {
        let ended = || error!(FailedPrecondition, "the group's epoch has ended");
        self.channel().inspect(|channel| _ = channel.membership.shared.publish(ended()));
    }

    pub(in crate::rank) fn abort(&self, reason: &str) {
        self.give_up(aborted(reason));
    }
}

fn aborted(reason: &str) -> Error {
    error!(Cancelled, "it was aborted: {}", Quoted(reason))
}
