//! Large calls that spread over several connections and threads.

use std::time::Instant;

use super::*;
use crate::collective::transport::LinkSettings;
use crate::system::tcp::Statistics;

const CONNECTIONS: usize = 5;
/// So many elements of 16 bytes make a span that is spread.
const LARGE: usize = 17_000;

pub(super) fn pinned(threads: usize) -> LinkSettings {
    LinkSettings { threads: Some(threads), connections: Some(CONNECTIONS), ..Default::default() }
}

pub(super) fn exchange(random: &mut fastrand::Rng, size: usize) -> EngineCase {
    EngineCase::new(random, vec![FlatOp::AllToAll { count: LARGE }; size], ElementType::C128)
}

/// Makes a large call, and waits until it has given each link over TCP all its connections.
pub(super) fn widen(engine: &mut Engine, rank: usize, case: &EngineCase) {
    case.run(engine, rank, 0).unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    for peer in (0..case.ops.len()).filter(|&peer| peer != rank) {
        let link = engine.runner.driver.links.get_mut(peer).unwrap();
        while (1..CONNECTIONS).contains(&link.sockets().len()) {
            assert!(Instant::now() < deadline, "the link to rank {peer} stays narrow");
            std::thread::yield_now();
        }
    }
}

#[test]
fn every_op_gives_the_models_bits_on_several_connections_and_threads() {
    let mut random = fastrand::Rng::with_seed(12);
    for (wiring, size) in [(Wiring::Tcp, 2), (Wiring::Tls, 3), (Wiring::Mixed, 3)] {
        let opening = exchange(&mut random, size);
        let mut cases = Vec::new();
        for ops in sample_calls(&mut random, size, LARGE, Reduction::Sum) {
            let mut case = EngineCase::new(&mut random, ops, ElementType::C128);
            let segment_bytes = random.choice([5 << 10, 100_000, 254 << 10]).unwrap();
            let network = Network { segment_bytes, lag: random.usize(..4), ..Network::ETHERNET };
            case.forced = Some((network, Topology::new(0..size), random.usize(..)));
            case.stripes = (random.usize(1..4), random.usize(1..3));
            cases.push(case);
        }
        let engines = on_each(engines(&wiring.nodes_with(size, pinned(1))), |rank, mut engine| {
            widen(&mut engine, rank, &opening);
            engine
        });
        check(engines, &cases, wiring);
    }
}

#[test]
fn a_small_call_after_a_large_one_goes_back_to_the_first_connection() {
    let mut random = fastrand::Rng::with_seed(2);
    let large = exchange(&mut random, 2);
    let small = EngineCase::new(
        &mut random,
        vec![FlatOp::Broadcast { count: 200 << 10, root: 0 }; 2],
        ElementType::U8,
    );
    let mut engines = on_each(engines(&Wiring::Tcp.nodes_with(2, pinned(1))), |rank, mut engine| {
        widen(&mut engine, rank, &large);
        engine
    });
    let sockets = engines[0].runner.driver.links.get_mut(1).unwrap().sockets();
    let packets = || Vec::from_iter(sockets.iter().map(|socket| Statistics::of(socket).delivered_packets));
    while sockets.iter().any(|socket| Statistics::of(socket).held_bytes > 0) {
        std::thread::yield_now();
    }
    let before = packets();
    on_each(engines.iter_mut().collect(), |rank, engine| {
        (1..9)
            .for_each(|sequence| assert!(small.run(engine, rank, sequence).unwrap() == small.expected(rank)));
    });
    assert_eq!(packets()[1..], before[1..]);
}

#[test]
fn a_call_runs_on_as_many_threads_as_its_size_and_every_rank_allow() {
    let nodes = [4, 3].map(|threads| Wiring::Tcp.nodes_with(1, pinned(threads)).remove(0));
    for (rank, engine) in engines(&nodes).into_iter().enumerate() {
        let stripes = [1 << 10, 256 << 10, 768 << 10, 64 << 20].map(|count| {
            let plan = engine.plan(&FlatOp::Broadcast { count, root: 0 }, ElementType::U8, &[0, 1]).unwrap();
            plan.stripes.len()
        });
        assert_eq!(stripes, [0, 0, 2, 3], "rank {rank}");
    }
}

#[test]
fn no_thread_has_over_one_and_a_half_times_its_share_of_the_bytes() {
    for (size, threads) in [(2, 2), (2, 8), (4, 3)] {
        let engine = engines(&Wiring::Tcp.nodes_with(size, pinned(threads))).remove(0);
        let op = FlatOp::AllReduce { count: 16 << 20, reduction: Reduction::Sum };
        let plan = engine.plan(&op, ElementType::F32, &Vec::from_iter(0..size)).unwrap();
        let elements = |plan: &Plan| plan.schedule.traffic().iter().map(|&(_, count)| count).sum::<usize>();
        let shares = Vec::from_iter(plan.stripes.iter().map(elements));
        assert_eq!((shares.len(), shares.iter().sum()), (threads, elements(&plan)));
        assert!(shares.iter().all(|share| 2 * share * threads <= 3 * elements(&plan)), "{shares:?}");
    }
}

#[test]
fn a_call_on_several_threads_ends_whole_on_a_mismatch_a_deadline_or_an_abort() {
    let broadcast = |engine: &mut Engine, count, stall_timeout| {
        let plan = engine.plan(&FlatOp::Broadcast { count, root: 0 }, ElementType::U8, &[0, 1]).unwrap();
        assert_eq!(plan.stripes.len(), 3);
        let stamp = Stamp { sequence: 0, fingerprint: 0 };
        engine.run(&plan, stamp, Buffers::in_place(&mut vec![0; count]), stall_timeout).map_err(Error::from)
    };
    let new_engines = || engines(&Wiring::Tcp.nodes_with(2, pinned(3)));

    let outcomes = on_each(new_engines(), |rank, mut engine| broadcast(&mut engine, (2 + rank) << 20, None));
    let mismatch = outcomes[1].as_ref().unwrap_err();
    assert_eq!(mismatch.to_string(), "device 0 sent 2097152 bytes where 3145728 were expected");

    let late = broadcast(&mut new_engines()[1], 2 << 20, Some(Duration::from_millis(5))).unwrap_err();
    assert_eq!((late.kind(), late.ranks()), (ErrorKind::Timeout, &[0][..]));

    let mut engines = new_engines();
    let signal = Arc::clone(engines[1].signal());
    std::thread::scope(|scope| {
        let blocked = scope.spawn(|| broadcast(&mut engines[1], 2 << 20, None));
        while signal.waiting_for() != [0] {
            std::thread::yield_now();
        }
        signal.abort(error!(Cancelled, "stop"));
        assert_eq!(blocked.join().unwrap().unwrap_err().to_string(), "stop");
    });
}
