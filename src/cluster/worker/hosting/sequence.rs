//! Tells a rank's next call from a repeat of its latest, so that no call runs twice. It has no I/O or clock.

use crate::error::{Error, Result, error};

/// The numbering of one rank's calls, with the outcome of the latest. `Body` is what a repeat must match, and
/// `Outcome` is what it gets.
pub(super) struct Sequence<Body, Outcome> {
    /// Whether the member has a key. Without one, a repeat cannot be told from the same job started again, so
    /// each answer is sent only once.
    has_key: bool,
    /// The number of the next call.
    next: u64,
    /// The latest call, unless it has been forgotten.
    latest: Option<(Body, Outcome)>,
    /// Whether the latest call's answer has been sent.
    is_answered: bool,
    /// How many requests have made or repeated a call.
    requests: u64,
}

/// One request for a call. Later ones are greater.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct RequestNumber(u64);

impl<Body: PartialEq, Outcome: Clone> Sequence<Body, Outcome> {
    pub(super) fn new(has_key: bool) -> Self {
        Self { has_key, next: 0, latest: None, is_answered: false, requests: 0 }
    }

    pub(super) fn next(&self) -> u64 {
        self.next
    }

    pub(super) fn latest(&self) -> Option<&Outcome> {
        self.latest.as_ref().map(|(_, outcome)| outcome)
    }

    /// Returns true for the number of the next call, and false for a repeat of the latest. Any other is
    /// refused.
    pub(super) fn is_new(&self, number: u64) -> Result<bool> {
        match self.next.checked_sub(number) {
            Some(0) => Ok(true),
            Some(1) if self.is_answered && !self.has_key => {
                Err(self.refusal(format_args!("call {number} has been answered already")))
            }
            Some(1) if self.latest.is_some() => Ok(false),
            Some(_) => {
                Err(self.refusal(format_args!("call {number} is over, and its result is no longer kept")))
            }
            None => {
                Err(error!(FailedPrecondition, "call {number} skips ahead; the next call is {}", self.next))
            }
        }
    }

    /// Drops the latest call and its result. A client that begins the next call has no more use for them.
    pub(super) fn forget(&mut self) {
        self.latest = None;
    }

    /// The outcome of the call with this number, which `start` begins if it is new.
    pub(super) fn commit(
        &mut self,
        number: u64,
        body: Body,
        start: impl FnOnce() -> Result<Outcome>,
    ) -> Result<(Outcome, RequestNumber)> {
        let outcome = match (self.is_new(number)?, &self.latest) {
            (false, Some((kept, outcome))) if *kept == body => outcome.clone(),
            (false, _) => {
                let what = format_args!("call {number} was already made, with other arguments or values");
                return Err(self.refusal(what));
            }
            (true, _) => {
                let outcome = start()?;
                self.next = number + 1;
                self.latest = Some((body, outcome.clone()));
                self.is_answered = false;
                outcome
            }
        };
        self.requests += 1;
        Ok((outcome, RequestNumber(self.requests)))
    }

    /// Records that a request is about to get its answer. Without a key only the last request does, since the earlier
    /// ones may have lost their connections.
    pub(super) fn answer(&mut self, request: RequestNumber) -> Result<()> {
        if request.0 == self.requests {
            self.is_answered = true;
        } else if !self.has_key {
            return Err(self.refusal("a later request has taken the place of this one"));
        }
        Ok(())
    }

    pub(super) fn refusal(&self, what: impl std::fmt::Display) -> Error {
        let error = error!(FailedPrecondition, "{what}; the next call is {}", self.next);
        if self.has_key {
            return error;
        }
        error.followed_by(
            ". This rank has no key, so a repeat cannot be told from a new job: give each run of a job a new \
             member.key, and call LeaveGroup at its end",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_next_call_starts_and_only_the_latest_can_be_repeated() {
        let (mut sequence, mut started) = (Sequence::new(true), 0);
        let mut commit = |sequence: &mut Sequence<_, _>, number, body| {
            let start = || {
                started += 1;
                Ok(started)
            };
            sequence
                .commit(number, body, start)
                .map(|(outcome, _)| outcome)
                .map_err(|error| error.to_string())
        };
        assert!(commit(&mut sequence, 1, 'a').unwrap_err().contains("skips ahead"));
        assert!(sequence.commit(0, 'z', || Err(error!(ResourceExhausted, "no thread"))).is_err());
        assert_eq!([0, 0, 1, 1].map(|number| commit(&mut sequence, number, 'a').unwrap()), [1, 1, 2, 2]);
        assert!(commit(&mut sequence, 1, 'b').unwrap_err().contains("other arguments"));
        assert!(commit(&mut sequence, 0, 'a').unwrap_err().contains("no longer kept"));
        assert!(commit(&mut sequence, u64::MAX, 'a').unwrap_err().contains("skips ahead"));
        sequence.forget();
        assert!(commit(&mut sequence, 1, 'a').unwrap_err().contains("no longer kept"));
        assert_eq!(commit(&mut sequence, 2, 'a'), Ok(3));
    }

    #[test]
    fn without_a_key_only_the_last_request_is_answered_and_only_once() {
        for has_key in [false, true] {
            let mut sequence = Sequence::new(has_key);
            let [first, second] = [(); 2].map(|()| sequence.commit(0, 'a', || Ok(())).unwrap().1);
            assert_eq!(sequence.answer(first).is_ok(), has_key);
            sequence.answer(second).unwrap();
            assert_eq!(sequence.commit(0, 'a', || Ok(())).is_ok(), has_key);
            let ((), next) = sequence.commit(1, 'a', || Ok(())).unwrap();
            sequence.answer(next).unwrap();
        }
    }
}
