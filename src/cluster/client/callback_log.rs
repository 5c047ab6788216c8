//! Which of a run's callbacks the client has handled, so that none is handled twice if the run is tried again.
//!
//! With the same answers, each device passes the same callbacks in every attempt. So their numbers tell the repeats. A
//! reduction in any order can make attempts differ, so a kept answer is given only for the same values.

use std::collections::BTreeMap;

use prost::Message;

use crate::error::{Quoted, Result, error};
use crate::tensor::Tensor;
use crate::wire::proto::v1;

/// The most memory that the answers kept for a later attempt may take.
const ANSWER_BYTES_MAX: usize = 256 << 20;

/// The callbacks of one run that have been handled.
#[derive(Default)]
pub(super) struct CallbackLog {
    /// How many there are of each device.
    handled: BTreeMap<u32, u64>,
    /// The first answers, by a hash of the values that they answer. Those include the device and the number.
    answers: BTreeMap<u128, v1::CallbackAnswer>,
    /// What all answers would take.
    answer_bytes: usize,
}

impl CallbackLog {
    /// Passes a callback to `handle`, unless an earlier attempt has passed it. Returns its answer, if it awaits one.
    pub(super) fn handle_once(
        &mut self,
        values: v1::CallbackValues,
        handle: impl FnOnce(v1::CallbackValues) -> Result<Vec<Tensor>>,
    ) -> Result<Option<v1::CallbackAnswer>> {
        let v1::CallbackValues { device, number, awaits_answer, .. } = values;
        let handled = self.handled.entry(device).or_default();
        if number < *handled {
            return awaits_answer.then(|| self.kept_answer(&values)).transpose();
        }
        *handled = number.saturating_add(1);
        let key = awaits_answer.then(|| hash_of(&values));
        let tensors = handle(values)?;
        let Some(key) = key else { return Ok(None) };
        let answer = v1::CallbackAnswer { device, tensors: tensors.iter().map(Into::into).collect() };
        self.answer_bytes += size_of_val(&answer) + size_of_val(&answer.tensors[..]) + answer.encoded_len();
        if self.answer_bytes <= ANSWER_BYTES_MAX {
            self.answers.insert(key, answer.clone());
        }
        Ok(Some(answer))
    }

    fn kept_answer(&self, values: &v1::CallbackValues) -> Result<v1::CallbackAnswer> {
        self.answers.get(&hash_of(values)).cloned().ok_or_else(|| {
            error!(
                FailedPrecondition,
                "the run failed, and cannot be tried again without repeating the callback {}: its values have changed, or the \
                 run's answers have passed the {} MiB that are kept",
                Quoted(&values.label),
                ANSWER_BYTES_MAX >> 20
            )
        })
    }
}

fn hash_of(values: &v1::CallbackValues) -> u128 {
    xxhash_rust::xxh3::xxh3_128(&values.encode_to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn awaiting(device: u32, number: u64) -> v1::CallbackValues {
        v1::CallbackValues { device, number, awaits_answer: true, ..Default::default() }
    }

    #[test]
    fn a_repeat_gets_the_first_answer_or_an_error_and_is_never_handled() {
        let (mut log, mut calls) = (CallbackLog::default(), 0u32);
        let mut pass = |log: &mut CallbackLog, device, number| -> Result<u32> {
            let answer = log.handle_once(awaiting(device, number), |_| {
                calls += 1;
                Ok(vec![Tensor::new(&[], &[calls])?])
            })?;
            Ok(Tensor::try_from(&answer.unwrap().tensors[0])?.as_slice::<u32>()?[0])
        };
        let passed = [(0, 0), (0, 1), (1, 0), (1, 0), (0, 0), (0, 1), (1, 1)];
        assert_eq!(
            passed.map(|(device, number)| pass(&mut log, device, number).unwrap()),
            [1, 2, 3, 3, 1, 2, 4]
        );
        assert!(
            log.handle_once(v1::CallbackValues { tag: 1, ..awaiting(0, 0) }, |_| Ok(Vec::new())).is_err()
        );
        log.answer_bytes = ANSWER_BYTES_MAX;
        assert_eq!(pass(&mut log, 0, 2), Ok(5));
        assert!(pass(&mut log, 0, 2).unwrap_err().to_string().contains("without repeating the callback"));
    }
}
