//! Tells a rank's next call from a repeat of its latest, so that no call runs twice. It has no I/O or clock.

use crate::error::{Result, error};

/// `Body` is what a repeat must match, and `Outcome` what it gets.
pub(super) struct Sequence<Body, Outcome> {
    next: u64,
    latest: Option<(Body, Outcome)>,
}

impl<Body: PartialEq, Outcome: Clone> Sequence<Body, Outcome> {
    pub(super) fn new() -> Self {
        Self { next: 0, latest: None }
    }

    pub(super) fn next(&self) -> u64 {
        self.next
    }

    pub(super) fn latest(&self) -> Option<&Outcome> {
        self.latest.as_ref().map(|(_, outcome)| outcome)
    }

    /// Whether this is the number of the next call, and not of the latest.
    pub(super) fn is_new(&self, number: u64) -> Result<bool> {
        match self.next.checked_sub(number) {
            Some(0) => Ok(true),
            Some(1) if self.latest.is_some() => Ok(false),
            Some(_) => Err(error!(
                FailedPrecondition,
                "call {number} is over, and its result is no longer kept; the next call is {}", self.next
            )),
            None => {
                Err(error!(FailedPrecondition, "call {number} skips ahead; the next call is {}", self.next))
            }
        }
    }

    /// Drops the latest result, which a client that begins the next call has no more use for.
    pub(super) fn forget(&mut self) {
        self.latest = None;
    }

    /// The outcome of the call with this number, which `start` begins if it is new.
    pub(super) fn commit(
        &mut self,
        number: u64,
        body: Body,
        start: impl FnOnce() -> Result<Outcome>,
    ) -> Result<Outcome> {
        match (self.is_new(number)?, &self.latest) {
            (false, Some((kept, outcome))) if *kept == body => Ok(outcome.clone()),
            (false, _) => Err(error!(
                FailedPrecondition,
                "call {number} was already made, with other arguments or values; the next call is {}",
                self.next
            )),
            (true, _) => {
                let outcome = start()?;
                (self.next, self.latest) = (number + 1, Some((body, outcome.clone())));
                Ok(outcome)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_next_call_starts_and_only_the_latest_can_be_repeated() {
        let (mut sequence, mut started) = (Sequence::new(), 0);
        let mut commit = |sequence: &mut Sequence<_, _>, number, body| {
            let start = || {
                started += 1;
                Ok(started)
            };
            sequence.commit(number, body, start).map_err(|error| error.to_string())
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
}
