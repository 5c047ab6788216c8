//! A rank's calls on untyped bytes, for language bindings and for servers that act for a rank.
//!
//! The Python package and hosted ranks are built on this, and so are the typed calls of
//! [`CollectiveExt`](crate::CollectiveExt). Unlike the rest of the crate, it may change in any release.
//!
//! ```
//! use crossrep::untyped::{Buffers, Call, UntypedGroup};
//! use crossrep::{ElementType, LocalCollective};
//!
//! let group = UntypedGroup::of(&LocalCollective);
//! let call = Call::AllGather;
//! let input = [1, 2, 3];
//! let mut output = vec![0; call.result_dimensions(&[input.len()], group.size())?[0]];
//! group.exchange(&call, ElementType::U8, None, Buffers::separate(&input, &mut output))?;
//! assert_eq!(output, input);
//! # Ok::<(), crossrep::Error>(())
//! ```

mod alone;
mod background;
mod breaker;
mod composite;
mod fused;
mod job;
mod messages;

use std::sync::Arc;
use std::time::Duration;

use self::alone::Alone;
pub use self::breaker::Breaker;
pub use self::job::JobState;
pub use self::messages::MessageRoute;
use super::channel::Channel;
pub use super::own_timeout::replace_own_timeout;
use super::signature::{Kind, Signature};
use crate::collective::call::CheckedCall;
pub use crate::collective::call::{Call, CallArguments};
use crate::collective::engine::Steps;
pub use crate::collective::engine::messenger::MessageBuffer;
pub use crate::collective::engine::{Buffers, JobQueue};
use crate::collective::ids::Rank;
use crate::error::{Error, Result};
use crate::tensor::{ElementType, Shape};
use crate::wire::duration::DURATION_MAX;

/// One rank of a group, with its calls on untyped bytes. Every [`Collective`](crate::Collective) has one.
///
/// It checks arguments in the same way in a real group and in a world of one.
#[derive(Debug)]
pub struct UntypedGroup(Backend);

/// What makes a rank's calls.
#[derive(Debug)]
enum Backend {
    Joined(Arc<Channel>),
    Alone(Alone),
}

/// What is behind every [`LocalCollective`](crate::LocalCollective).
pub(super) static LOCAL: UntypedGroup = UntypedGroup(Backend::Alone(Alone::UNBREAKABLE));

impl UntypedGroup {
    pub(super) fn joined(channel: Arc<Channel>) -> Self {
        Self(Backend::Joined(channel))
    }

    /// A new world of one.
    pub(super) fn alone() -> Self {
        Self(Backend::Alone(Alone::new()))
    }

    /// Another handle to the same rank of the same group.
    fn share(&self) -> Self {
        Self(match &self.0 {
            Backend::Joined(channel) => Backend::Joined(Arc::clone(channel)),
            Backend::Alone(alone) => Backend::Alone(alone.share()),
        })
    }

    /// `None` in a world of one.
    #[inline]
    pub(super) fn channel(&self) -> Option<&Arc<Channel>> {
        match &self.0 {
            Backend::Joined(channel) => Some(channel),
            Backend::Alone(_) => None,
        }
    }

    #[inline]
    pub(super) fn own_rank(&self) -> Rank {
        self.channel().map_or(Rank(0), |channel| channel.members.own_rank())
    }

    /// The number of ranks in the group.
    #[inline]
    pub fn size(&self) -> usize {
        self.channel().map_or(1, |channel| channel.members.size())
    }

    /// Makes one collective call.
    ///
    /// The buffers are those of the typed call, and must be aligned for the element type. If `shape` is given, ranks
    /// compare it and not only the length. It is the input's, unless [`Call::compares_result_shape`]. A call without a
    /// shape matches one on a vector.
    pub fn exchange(
        &self,
        call: &Call,
        element_type: ElementType,
        shape: Option<&Shape>,
        buffers: Buffers<'_>,
    ) -> Result<()> {
        let CheckedCall { op, count } = match self.check(call, element_type, &buffers) {
            Ok(checked) => checked,
            Err(cause) => return Err(self.refuse(cause)),
        };
        let mut signature = Signature::of_call(call, Some(element_type), count);
        if count.is_some() {
            signature.shape = unless_flat(shape).cloned();
        }
        self.call(signature, |steps| steps.run(op, element_type, buffers))
    }

    /// The root's part in a [`Call::Scatter`] of vectors, with a block for each rank. The blocks need not lie end to end.
    pub fn scatter_blocks(
        &self,
        element_type: ElementType,
        blocks: &[&[u8]],
        output: &mut [u8],
    ) -> Result<()> {
        let call = Call::Scatter { root: self.own_rank().0 };
        self.exchange(&call, element_type, None, Buffers::of_scatter(blocks, output))
    }

    /// Counts a call whose arguments were bad, and returns the error to report.
    ///
    /// A binding that refuses a collective call itself must call this. Otherwise the peers, whose arguments may have
    /// been good, would take this rank's next call for the one that it refused.
    #[cold]
    pub fn refuse(&self, cause: Error) -> Error {
        let signature = Signature::new(Kind::Refused).with_rest(format!("({cause})"), []);
        self.call(signature, |_| Ok(())).err().unwrap_or(cause)
    }

    /// Does what [`Communicator::close`](crate::Communicator::close) does, while other threads may still hold the
    /// group. Closing a real group again does nothing.
    pub fn close(&self) -> Result<()> {
        match &self.0 {
            Backend::Joined(channel) => channel.close(),
            Backend::Alone(alone) => alone.check(),
        }
    }

    /// Changes how long later calls of the group and of its sub-groups may wait with nothing moving.
    pub fn set_timeout(&self, timeout: Duration) {
        self.channel().inspect(|channel| channel.membership.shared.set_timeout(timeout.min(DURATION_MAX)));
    }

    /// Breaks the group, and returns why it is broken. That is an earlier reason, if there is one.
    pub(super) fn give_up(&self, cause: Error) -> Error {
        match &self.0 {
            Backend::Joined(channel) => channel.membership.give_up(cause),
            Backend::Alone(alone) => alone.give_up(cause),
        }
    }

    /// Makes one call, of any number of steps.
    #[inline]
    pub(super) fn call<R>(
        &self,
        signature: Signature,
        work: impl FnOnce(&mut dyn Steps) -> Result<R>,
    ) -> Result<R> {
        match &self.0 {
            Backend::Joined(channel) => channel.call(signature, work),
            Backend::Alone(alone) => alone.call(work),
        }
    }

    #[inline(always)]
    fn check(&self, call: &Call, element_type: ElementType, buffers: &Buffers<'_>) -> Result<CheckedCall> {
        call.check_arguments(element_type, self.size())?;
        call.check_buffers(buffers.lengths(element_type)?, self.own_rank(), self.size())
    }
}

/// Drops the shape of a vector, which ranks compare by its length. It then matches a slice of the typed calls.
#[inline]
fn unless_flat(shape: Option<&Shape>) -> Option<&Shape> {
    shape.filter(|shape| shape.dimensions().len() != 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collective::reduce::Reduction;

    #[test]
    fn buffers_that_the_typed_calls_could_not_pass_are_refused() {
        let refusal = |call: Call, bytes: &mut [u8]| {
            LOCAL.exchange(&call, ElementType::U32, None, Buffers::in_place(bytes)).unwrap_err().to_string()
        };
        let mut words = [0u32; 2];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        for range in [1..5, 0..6] {
            let sum = Call::AllReduce { reduction: Reduction::Sum };
            assert_eq!(
                refusal(sum, &mut bytes[range]),
                "a buffer does not hold whole, aligned elements of u32"
            );
        }
        let ragged = Call::AllToAllRagged { send_counts: vec![2], receive_counts: vec![2] };
        assert_eq!(refusal(ragged, bytes), "all_to_all_ragged cannot run in place");
    }
}
