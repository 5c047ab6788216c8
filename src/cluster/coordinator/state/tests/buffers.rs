//! Where buffers go, when they expire, and how they come back.

use super::*;
use crate::cluster::model::buffer::Holding;
use crate::error::ErrorKind;

/// The worker of each shard of each buffer, oldest first.
fn holders(pool: &TestPool) -> Vec<String> {
    let shard = |shard: &v1::Shard| shard.holders.first().map_or("lost".to_owned(), |it| it.worker.clone());
    let buffers = pool.state.list_buffers(pool.now, Caller::OPERATOR, None, 100).0;
    buffers.iter().map(|buffer| buffer.shards.iter().map(shard).collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn shards_spread_unless_they_go_beside_others() {
    let mut pool = TestPool::new(&[(2, 100); 3]);
    let first = pool.buffer(2, 10, None).unwrap();
    pool.buffer(2, 10, Some(first.id)).unwrap();
    pool.buffer(2, 10, None).unwrap();
    assert_eq!(holders(&pool), ["w0 w1", "w0 w1", "w2 w0"]);
}

#[test]
fn a_buffer_expires_a_ttl_after_its_last_use() {
    let mut pool = TestPool::new(&[(1, 100)]);
    let buffer = pool.buffer(0, 10, None).unwrap();
    pool.advance(TTL - SECOND);
    pool.call(|state, now| state.describe_buffer(now, Caller::OPERATOR, buffer.id)).unwrap();
    pool.advance(TTL - SECOND);
    pool.call(|state, now| state.handle_heartbeat(now, id(0), 0.0, &[buffer.id]));
    pool.advance(TTL - SECOND);
    let run = pool.run(1, 1, &[&buffer]).unwrap();
    pool.advance(10 * TTL);
    pool.succeed(run);
    pool.advance(TTL - SECOND);
    assert_eq!(pool.used(), [(0, 10)]);
    pool.advance(SECOND);
    assert_eq!(pool.used(), [(0, 0)]);
    assert!(pool.was_told_to_forget(0, buffer.id));
    assert_eq!(pool.run(1, 1, &[&buffer]).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_released_buffer_stays_for_the_runs_that_have_it() {
    let mut pool = TestPool::new(&[(1, 100)]);
    let buffer = pool.buffer(0, 10, None).unwrap();
    let runs = [(); 2].map(|()| pool.run(1, 1, &[&buffer]).unwrap());
    pool.release(buffer.id);
    assert_eq!(pool.run(1, 1, &[&buffer]).unwrap_err().kind(), ErrorKind::NotFound);
    for run in runs {
        assert!(!pool.was_told_to_forget(0, buffer.id));
        pool.succeed(run);
    }
    assert!(pool.was_told_to_forget(0, buffer.id));
}

#[test]
fn one_refused_reservation_undoes_the_others() {
    let mut pool = TestPool::new(&[(1, 100); 2]);
    let spec = pool.spec(2, 10);
    pool.call(|state, now| state.create_buffer(now, Caller::OPERATOR, spec.clone(), BufferWishes::default()))
        .unwrap();
    pool.call(|state, now| state.handle_reserved(now, id(0), spec.id, Ok(())));
    pool.call(|state, now| {
        state.handle_reserved(now, id(1), spec.id, Err(error!(ResourceExhausted, "full")))
    });
    let outcome = Err(error!(ResourceExhausted, r#"worker "w1": full"#));
    assert!(pool.effects.contains(&Effect::BufferCreated { buffer: spec.id, outcome }));
    assert!(pool.was_told_to_forget(0, spec.id));
    assert_eq!(pool.used(), [(0, 0); 2]);
}

#[test]
fn a_lost_shard_is_named_until_its_worker_brings_it_back() {
    let mut pool = TestPool::new(&[(2, 100); 2]);
    let [kept, released] = [(); 2].map(|()| pool.buffer(2, 10, None).unwrap());
    pool.lose(1);
    pool.release(released.id);
    assert_eq!(holders(&pool), ["w0 lost"]);
    assert_eq!(
        pool.run(2, 1, &[&kept]).unwrap_err().to_string(),
        format!(r#"shard 1 of buffer {} was lost with worker "w1""#, kept.id)
    );
    let holdings = [&kept, &released]
        .map(|spec| Holding { spec: spec.clone(), shards: vec![1], empty_shards: Vec::new() })
        .into();
    pool.join(WorkerRegistration { holdings, incarnation: Some(id(999)), ..registration(1, 2, 100) });
    assert_eq!(holders(&pool), ["w0 w1"]);
    assert!(pool.was_told_to_forget(1, released.id));
}

#[test]
fn a_new_coordinator_adopts_what_workers_hold() {
    let mut pool = TestPool::new(&[]);
    let spec = pool.spec(2, 10);
    for worker in 0..2 {
        let holdings =
            vec![Holding { spec: spec.clone(), shards: vec![1 - worker], empty_shards: Vec::new() }];
        pool.join(WorkerRegistration {
            holdings,
            incarnation: Some(id(998)),
            ..registration(worker, 1, 100)
        });
    }
    let run = pool.run(2, 1, &[&spec]).unwrap();
    assert_eq!(pool.placement(run), "w1[0] w0[1]");
}
