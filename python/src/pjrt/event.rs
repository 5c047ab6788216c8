//! The entries for errors, and for events, which are promises.

use std::ffi::c_int;

use crossrep::client::devices::Promise;

use super::abi::{Failure, LentSlice, Listener, Out, Ref, entries};

/// `PJRT_Event`.
pub(super) type Event = Promise<()>;

entries! {
    fn destroy_failure(failure: Option<Box<Failure>>) {
        *failure = None
    }

    fn failure_message(failure: Ref<Failure>, message: Out<LentSlice<u8>>) {
        message.set(failure.message.as_str().into())
    }

    fn failure_code(failure: Ref<Failure>, code: Out<c_int>) {
        code.set(failure.code)
    }

    fn destroy(event: Option<Box<Event>>) {
        *event = None
    }

    fn is_ready(event: Ref<Event>, is_ready: Out<bool>) {
        is_ready.set(event.outcome().is_some())
    }

    fn wait(event: Ref<Event>) {
        event.wait()?
    }

    fn on_ready(event: Ref<Event>, listener: Listener) {
        let listener = listener.take();
        event.on_outcome(|outcome| listener(outcome.err().map(|error| Box::new(error.into()))))
    }
}
