//! Leases of devices.

use super::super::leases::ABSENCE_MAX;
use super::super::{LeaseRequest, LeasedDevices};
use super::*;
use crate::cluster::model::id::LeaseId;

impl TestPool {
    fn lease(&mut self, device_count: usize, homes: &[&str]) -> Result<LeaseId> {
        let homes = homes.iter().map(|&name| name.to_owned()).collect();
        let request = LeaseRequest { id: self.new_id(), device_count, selector: Default::default(), homes };
        let owner = self.caller.owner;
        self.call(|state, _| state.begin_lease_call(owner, &request)).map(|()| request.id)
    }

    fn homes(&mut self, lease: LeaseId) -> String {
        let owner = self.caller.owner;
        self.call(|state, _| state.describe_lease(owner, lease)).unwrap().homes.join(" ")
    }

    /// A run that keeps its result.
    fn run_on(&mut self, lease: LeaseId, devices: &[u32]) -> Result<RunId> {
        let message = v1::LeasedDevices { lease: lease.to_string(), devices: devices.into() };
        let leased = Some(LeasedDevices::new(&message, devices.len())?);
        let destinations = vec![Some(BufferSpec { lease: Some(lease), ..self.spec(devices.len(), 1) })];
        let submission = Submission { leased, destinations, ..self.submission(devices.len(), 1, &[]) };
        self.submit(submission)
    }
}

#[test]
fn each_device_runs_at_home_unless_that_is_busy_and_leases_spread() {
    let mut pool = TestPool::new(&[(1, 100); 3]);
    let (pair, single, all) =
        (pool.lease(2, &[]).unwrap(), pool.lease(1, &[]).unwrap(), pool.lease(0, &[]).unwrap());
    assert_eq!([pair, single, all].map(|lease| pool.homes(lease)), ["w0 w1", "w2", "w0 w1 w2"]);
    let runs = [pool.run_on(pair, &[1, 0]).unwrap(), pool.run_on(all, &[0]).unwrap()];
    assert_eq!(runs.map(|run| pool.placement(run)), ["w1[0] w0[1]", "w2[0]"]);
    assert!(pool.run_on(pair, &[2]).unwrap_err().to_string().ends_with("so it has no device 2"));
    assert!(pool.act_as("bob").run_on(pair, &[0]).unwrap_err().to_string().contains("is unknown"));
}

#[test]
fn devices_share_slots_while_the_pool_is_short_of_them() {
    let mut pool = TestPool::new(&[(1, 100); 2]);
    assert!(pool.lease(9, &[]).unwrap_err().to_string().starts_with("cannot lease 9 devices"));
    let lease = pool.lease(0, &[]).unwrap();
    assert_eq!(pool.homes(lease), "w0 w1");
    pool.lose(0);
    let run = pool.run_on(lease, &[0, 1]).unwrap();
    assert_eq!((pool.placement(run), pool.used()[0].0), ("w1[0, 1]".to_owned(), 1));
    pool.join(registration(2, 1, 100));
    assert_eq!(pool.homes(lease), "w1 w2");
}

#[test]
fn a_lease_that_goes_on_keeps_its_homes_unless_they_are_uneven() {
    let mut pool = TestPool::new(&[(4, 100); 3]);
    let lease = pool.lease(4, &["w2", "gone", "w2", "w1"]).unwrap();
    assert_eq!(pool.homes(lease), "w2 w0 w2 w1");
    let piled_up = pool.lease(3, &["w2"; 3]).unwrap();
    assert_eq!(pool.homes(piled_up), "w2 w0 w1");
}

#[test]
fn a_lease_outlasts_its_calls_for_a_while_and_then_frees_all() {
    for (was_reset, grace) in [(false, 5 * SECOND), (true, ABSENCE_MAX - SECOND)] {
        let mut pool = TestPool::with(5 * SECOND, Duration::ZERO, &[(1, 100)]);
        let wait = |pool: &mut TestPool, time: Duration| {
            for _ in 0..time.as_secs() {
                pool.call(|state, now| state.hear_from(now, id(0)));
                pool.advance(SECOND);
            }
        };
        let lease = pool.lease(1, &[]).unwrap();
        let finished = pool.run_on(lease, &[0]).unwrap();
        pool.report(0, finished, Ok(Vec::new()));
        let result = pool.describe(finished).result_buffers[0].parse().unwrap();
        pool.call(|state, _| state.pin_buffer(result));
        let (running, queued) = (pool.run_on(lease, &[0]).unwrap(), pool.run_on(lease, &[0]).unwrap());
        let program = pool.program(1, 1, &[]);
        let program_id = program.id;
        pool.call(|state, now| state.keep_program(now, program, NEVER, Some(lease))).unwrap();

        pool.call(|state, now| state.end_lease_call(now, Owner::DEFAULT, lease, was_reset));
        wait(&mut pool, grace);
        assert_eq!(pool.states([running, queued]), [RunState::Running, RunState::Queued]);
        pool.call(|state, now| state.unpin_buffer(now, result));
        wait(&mut pool, 3 * SECOND);
        assert_eq!(pool.states([running, queued]), [RunState::Cancelled; 2]);
        assert!(pool.was_told_to_forget(0, result));
        assert!(pool.call(|state, now| state.use_program(now, Caller::OPERATOR, program_id)).is_err());
    }
}

#[test]
fn after_a_restart_the_buffers_of_a_lease_that_nobody_holds_are_freed() {
    let mut pool = TestPool::new(&[]);
    let specs = [1, 2].map(|lease| BufferSpec { lease: Some(id(lease)), ttl: NEVER, ..pool.spec(1, 1) });
    let holdings = specs.iter().map(|spec| spec.holding([0]).try_into().unwrap()).collect();
    pool.join(WorkerRegistration { holdings, ..registration(0, 1, 100) });
    let request =
        LeaseRequest { id: id(2), device_count: 1, selector: Default::default(), homes: vec!["w0".into()] };
    pool.call(|state, _| state.begin_lease_call(Owner::DEFAULT, &request)).unwrap();
    pool.advance(ABSENCE_MAX);
    assert_eq!(specs.map(|spec| pool.was_told_to_forget(0, spec.id)), [true, false]);
}
