//! Making calls in the background.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::UntypedGroup;
use crate::error::{Result, error};
use crate::rank::own_timeout::{own_timeout, replace_own_timeout};
use crate::rank::pending::Pending;

impl UntypedGroup {
    /// Runs `calls` in the background, as [`CollectiveExt::spawn`](crate::CollectiveExt::spawn) does.
    pub fn start<R: Send + 'static>(
        &self,
        calls: impl FnOnce(&Self) -> Result<R> + Send + 'static,
    ) -> Pending<R> {
        let (group, timeout) = (self.share(), own_timeout());
        let run = move || {
            let outer_timeout = replace_own_timeout(timeout);
            let outcome = catch_unwind(AssertUnwindSafe(|| calls(&group)));
            replace_own_timeout(outer_timeout);
            outcome.unwrap_or_else(|_| Err(group.give_up(error!(Cancelled, "its background calls panicked"))))
        };
        let Some(channel) = self.channel() else { return Pending::ready(run()) };
        let (promise, pending) = Pending::new();
        match channel.queue.push(move || promise.keep(run())) {
            Ok(()) => pending,
            Err(error) => Pending::ready(Err(self.give_up(error))),
        }
    }
}
