//! Runs that take the results of others.

use super::*;

impl TestPool {
    /// A run on one device that keeps its result, and takes that of `awaited`.
    fn dependent(&mut self, awaited: Option<RunId>) -> Result<RunId> {
        let spec = self.spec(1, 1);
        let submission = self.submission(1, 1, Vec::from_iter(awaited.map(|_| &spec)).as_slice());
        let arguments = Vec::from_iter(awaited.map(|run| RunArgument::Awaited { run, index: 0 }));
        let destinations = vec![Some(BufferSpec { owner: self.caller.owner, ..spec })];
        self.submit(Submission { arguments, destinations, ..submission })
    }
}

#[test]
fn a_dependent_takes_no_slot_until_it_has_its_result_and_keeps_that_though_it_is_released() {
    let mut pool = TestPool::new(&[(2, 100)]);
    let first = pool.dependent(None).unwrap();
    let second = pool.dependent(Some(first)).unwrap();
    assert_eq!(pool.describe(second).waiting_for, format!("the results of run {first}"));
    let unrelated = pool.run(1, 1, &[]).unwrap();
    assert_eq!(pool.states([second, unrelated]), [RunState::Queued, RunState::Running]);

    pool.report(0, first, Ok(Vec::new()));
    let result = pool.describe(first).result_buffers[0].parse().unwrap();
    pool.release(result);
    pool.advance(Duration::ZERO);
    assert_eq!(pool.states([second]), [RunState::Running]);
    assert!(!pool.was_told_to_forget(0, result));
    pool.report(0, second, Ok(Vec::new()));
    assert!(pool.was_told_to_forget(0, result));
    let late = pool.dependent(Some(second)).unwrap();
    assert_eq!(pool.states([late]), [RunState::Running]);
}

#[test]
fn a_failure_ends_a_long_series_of_dependents_with_its_cause() {
    let mut pool = TestPool::new(&[(1, 100)]);
    let mut runs = vec![pool.dependent(None).unwrap()];
    for _ in 0..4000 {
        runs.push(pool.dependent(runs.last().copied()).unwrap());
    }
    pool.report(0, runs[0], Err(error!(InvalidArgument, "it is wrong")));
    pool.advance(Duration::ZERO);
    let expected =
        format!("run {}, whose result it takes, has failed: worker \"w0\": it is wrong", runs[3999]);
    assert_eq!(pool.failure(runs[4000]).to_string(), expected);
    assert!(pool.state.runs.active.is_empty() && pool.state.runs.dependents.is_empty());
    assert!(pool.dependent(Some(runs[4000])).unwrap_err().to_string().ends_with("it is wrong"));
}

#[test]
fn another_owners_run_is_unknown() {
    let mut pool = TestPool::new(&[(1, 100)]);
    let hers = pool.act_as("alice").dependent(None).unwrap();
    assert!(pool.act_as("bob").dependent(Some(hers)).unwrap_err().to_string().contains("is unknown"));
}
