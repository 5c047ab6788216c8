//! The bounds on what the coordinator keeps.

use super::*;
use crate::cluster::coordinator::state::programs::CACHED_MAX;
use crate::cluster::coordinator::state::queue::QUEUED_MAX;
use crate::cluster::coordinator::state::run_table::FINISHED_MAX;
use crate::error::ErrorKind;

#[test]
fn the_queue_and_the_list_of_finished_runs_are_bounded() {
    let mut pool = TestPool::new(&[(1, 100)]);
    let runs: Vec<RunId> = (0..=QUEUED_MAX).map(|_| pool.run(1, 1, &[]).unwrap()).collect();
    assert!(pool.run(1, 1, &[]).unwrap_err().to_string().starts_with("the queue holds 4096 runs"));
    runs.iter().for_each(|&run| pool.succeed(run));
    let (page, next) = pool.state.list_runs(pool.now, Caller::OPERATOR, None, 600);
    let (rest, end) = pool.state.list_runs(pool.now, Caller::OPERATOR, next, 600);
    let latest = runs.iter().rev().take(FINISHED_MAX).map(RunId::to_string);
    assert!(page.into_iter().chain(rest).map(|run| run.id).eq(latest) && end.is_none());
    assert_eq!(
        pool.state.describe_run(pool.now, Caller::OPERATOR, runs[0]).unwrap_err().kind(),
        ErrorKind::NotFound
    );
}

#[test]
fn shards_are_bounded_even_if_they_are_empty() {
    let mut pool = TestPool::new(&[(1, 100)]);
    let buffers: Vec<_> = (0..16).map(|_| pool.buffer(1 << 14, 0, None).unwrap()).collect();
    assert!(pool.buffer(0, 0, None).unwrap_err().to_string().contains("the limit of 262144"));
    pool.release(buffers[0].id);
    pool.buffer(0, 0, None).unwrap();
}

#[test]
fn kept_programs_are_bounded_and_expire() {
    let mut pool = TestPool::new(&[]);
    let keep = |pool: &mut TestPool| {
        let program = pool.program(1, 1, &[]);
        pool.call(|state, now| state.keep_program(now, Arc::clone(&program), TTL, None)).map(|()| program.id)
    };
    let programs: Vec<ProgramId> = std::iter::from_fn(|| keep(&mut pool).ok()).take(5000).collect();
    assert_eq!(programs.len(), 4096);
    pool.advance(TTL - SECOND);
    assert!(pool.call(|state, now| state.use_program(now, Caller::OPERATOR, programs[0])).is_ok());
    pool.advance(SECOND);
    assert_eq!(
        [0, 1].map(|index| pool
            .call(|state, now| state.use_program(now, Caller::OPERATOR, programs[index]))
            .is_ok()),
        [true, false]
    );
    keep(&mut pool).unwrap();
}

#[test]
fn a_worker_loads_a_cached_program_once_and_forgets_it_when_it_is_evicted() {
    let mut pool = TestPool::new(&[(2, 100)]);
    let cache = |pool: &mut TestPool| {
        pool.advance(SECOND);
        let program = pool.program(1, 1, &[]);
        pool.call(|state, now| state.cache_program(now, program))
    };
    let oldest = cache(&mut pool);
    for _ in 0..2 {
        let submission = pool.submission(1, 1, &[]);
        pool.submit(Submission { program: RunProgram::Single(Arc::clone(&oldest)), ..submission }).unwrap();
    }
    (0..CACHED_MAX).for_each(|_| drop(cache(&mut pool)));
    assert!(pool.call(|state, now| state.cached_program(now, Owner::DEFAULT, &oldest.source)).is_none());
    use Command::{Forget, Load, Start, Welcome};
    let commands: Vec<_> = pool.commands(0).collect();
    assert!(matches!(commands[..], [Welcome(_), Load(_), Start(_), Start(_), Forget(_)]), "{commands:?}");
}
