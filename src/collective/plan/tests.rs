//! Proves every algorithm with the checker, and holds the cost model to the simulator.

use std::collections::HashSet;

use super::checker::{Flaw, Rules, prove, prove_stripes, sample_calls};
use super::cost::{Obstacle, SCRATCH_BYTES_MAX};
use super::simulator::{lower_bounds, simulate};
use super::*;
use crate::collective::algorithm::{Algorithm, FAN_OUT_MAX};
use crate::collective::network::LinkCost;
use crate::collective::reduce::{Grouping, Reduction};
use crate::collective::schedule::{Arrival, Lending, Operand};
use crate::tensor::ElementType::{self, Bf16, F32};

fn planner<'a>(op: &'a FlatOp, topology: &'a Topology, network: &'a Network) -> Planner<'a> {
    Planner { op, element_type: F32, topology, network }
}

/// Each algorithm that may run the call, with every rank's schedule under it.
fn plans(
    ops: &[FlatOp],
    element_type: ElementType,
    topology: &Topology,
    network: &Network,
) -> Vec<(Algorithm, Vec<Schedule>)> {
    let planner = |op| Planner { op, element_type, topology, network };
    let estimates = planner(&ops[0]).estimates();
    let pick =
        |op| planner(op).estimates().iter().map(|it| (it.algorithm, it.segment_bytes)).collect::<Vec<_>>();
    assert!(
        ops.iter().all(|op| op == &ops[0] || pick(op) == pick(&ops[0])),
        "ranks disagree on {:?}",
        ops[0]
    );
    let schedules =
        |estimate| ops.iter().enumerate().map(|(rank, op)| planner(op).schedule(estimate, rank)).collect();
    estimates.iter().map(|estimate| (estimate.algorithm, schedules(estimate))).collect()
}

/// The rules of a call whose values keep the tensor's type.
fn plain(grouping: Grouping) -> Rules {
    Rules { grouping, transit: None }
}

fn hosts_of(size: usize, per_host: usize) -> Topology {
    Topology::new((0..size).map(|rank| rank / per_host))
}

fn prove_every_algorithm(sizes: impl Iterator<Item = usize>) {
    let mut random = fastrand::Rng::with_seed(2);
    for size in sizes {
        let scattered = Topology::new((0..size).map(|_| random.usize(..=size / 3)));
        let cases =
            [(0, hosts_of(size, 4)), (1, hosts_of(size, size)), (2 + usize::from(size < 12) * 3, scattered)];
        let mut proved = HashSet::new();
        for (count, topology) in cases {
            let network = Network {
                segment_bytes: 4 << random.usize(..2),
                lag: random.usize(..4),
                ..Network::ETHERNET
            };
            for ops in sample_calls(&mut random, size, count, Reduction::SumAnyOrder) {
                // Each algorithm is proved under the strictest rule that admits it.
                let allows = |reduction, element_type, algorithm| {
                    let mut op = ops[0].clone();
                    if let FlatOp::AllReduce { reduction: old, .. }
                    | FlatOp::Reduce { reduction: old, .. }
                    | FlatOp::ReduceScatter { reduction: old, .. } = &mut op
                    {
                        *old = reduction;
                    }
                    assert!(
                        op.reduction().is_none_or(|set| set == reduction),
                        "{op:?} belongs in the list above"
                    );
                    let planner = Planner { op: &op, element_type, topology: &topology, network: &network };
                    planner
                        .estimates()
                        .iter()
                        .any(|estimate| estimate.algorithm == algorithm && !estimate.has_partials)
                };
                for (algorithm, schedules) in plans(&ops, F32, &topology, &network) {
                    let grouping = if allows(Reduction::SumAnyOrder, Bf16, algorithm) {
                        Grouping::OneStep
                    } else if allows(Reduction::Sum, F32, algorithm) {
                        Grouping::FromTheLeft
                    } else {
                        Grouping::Any
                    };
                    assert_eq!(
                        prove(&ops, &schedules, plain(grouping)),
                        Ok(()),
                        "{algorithm} for {:?} on {topology:?}",
                        ops[0]
                    );
                    proved.insert(algorithm);
                }
            }
        }
        assert!(size < 3 || proved.len() == 12, "{size} ranks: only {proved:?}");
    }
}

#[test]
fn every_algorithm_is_right_for_1_to_25_ranks() {
    prove_every_algorithm(1..=25);
}

#[test]
fn every_algorithm_is_right_for_26_to_33_ranks() {
    prove_every_algorithm(26..=33);
}

/// Proves every algorithm for a call under its own rules, whole and in stripes. Returns the estimates.
fn prove_whole_and_in_stripes(
    random: &mut fastrand::Rng,
    ops: &[FlatOp],
    element_type: ElementType,
    topology: &Topology,
) -> Vec<Estimate> {
    let lag = random.choice([0, 1, 2, 4, 9, 13]).unwrap();
    let network = Network { segment_bytes: 4 << random.usize(..2), lag, ..Network::ETHERNET };
    let planner = |op| Planner { op, element_type, topology, network: &network };
    let grouping = ops[0].reduction().map_or(Grouping::Any, |reduction| reduction.grouping(element_type));
    let estimates = planner(&ops[0]).estimates();
    for estimate in &estimates {
        let transit = Some(planner(&ops[0]).transit(estimate)).filter(|transit| transit.converts());
        let rules = Rules { grouping, transit };
        let schedules: Vec<Schedule> =
            ops.iter().enumerate().map(|(rank, op)| planner(op).schedule(estimate, rank)).collect();
        assert_eq!(prove(ops, &schedules, rules), Ok(()), "{estimate:?} for {:?} on {topology:?}", ops[0]);

        let (count, run) = (random.usize(2..4), random.usize(1..3));
        let stripes: Vec<Vec<Schedule>> =
            schedules.iter().map(|schedule| schedule.stripes(count, run)).collect();
        let or_whole =
            |rank: usize| if stripes[rank].is_empty() { &schedules[rank..=rank] } else { &stripes[rank][..] };
        assert_eq!(
            prove_stripes(ops, &Vec::from_iter((0..ops.len()).map(or_whole)), rules),
            Ok(()),
            "{estimate:?} for {:?} on {topology:?}, in {count} stripes with runs of {run}",
            ops[0]
        );
    }
    estimates
}

#[test]
fn every_algorithm_is_right_in_stripes() {
    let mut random = fastrand::Rng::with_seed(3);
    for (size, count) in [(1, 9), (2, 30), (3, 30), (4, 17), (5, 11), (8, 7), (19, 3)] {
        let topology = hosts_of(size, random.usize(1..4));
        for ops in sample_calls(&mut random, size, count, Reduction::SumAnyOrder) {
            prove_whole_and_in_stripes(&mut random, &ops, F32, &topology);
        }
    }
}

#[test]
fn wire_formats_and_f32_partial_results_are_rounded_no_more_than_promised() {
    let mut random = fastrand::Rng::with_seed(4);
    for (reduction, element_type, algorithms) in
        [(Reduction::MeanWireBf16, F32, 7), (Reduction::Product, Bf16, 7)]
    {
        let mut proved = HashSet::new();
        for (size, count) in [(1, 5), (2, 30), (3, 0), (3, 30), (4, 17), (5, 1), (7, 9), (19, 3)] {
            let topology = hosts_of(size, random.usize(1..4));
            for ops in sample_calls(&mut random, size, count, reduction) {
                if ops[0].reduction().is_some() {
                    for estimate in prove_whole_and_in_stripes(&mut random, &ops, element_type, &topology) {
                        assert_eq!(estimate.has_partials, estimate.algorithm == Algorithm::Chain);
                        proved.insert(estimate.algorithm);
                    }
                }
            }
        }
        assert_eq!(proved.len(), algorithms, "{reduction}: only {proved:?}");
    }
}

fn schedules_of(op: &FlatOp, algorithm: Algorithm, topology: &Topology) -> Vec<Schedule> {
    let plans = plans(&vec![op.clone(); topology.size()], F32, topology, &Network::ETHERNET);
    plans.into_iter().find(|plan| plan.0 == algorithm).unwrap().1
}

fn sum(count: usize) -> FlatOp {
    FlatOp::AllReduce { count, reduction: Reduction::Sum }
}

#[test]
fn slices_move_no_more_than_a_ring() {
    for schedule in schedules_of(&sum(7 << 20), Algorithm::FoldSlices, &hosts_of(7, 1)) {
        assert_eq!(schedule.sends().map(|send| send.span.len).sum::<usize>(), (2 * 6) << 20);
    }
}

#[test]
fn host_aware_picks_take_a_tensor_into_each_host_once() {
    const COUNT: usize = 24 << 20;
    let (blocked, striped) = (hosts_of(24, 6), Topology::new((0..24).map(|rank| rank % 4)));
    let any_order = FlatOp::AllReduce { count: COUNT, reduction: Reduction::SumAnyOrder };
    let cases = [
        (FlatOp::Broadcast { count: COUNT, root: 7 }, &striped, 1),
        (FlatOp::AllGather { count: COUNT / 24 }, &striped, 1),
        // Once as a partial result, and once as the total.
        (any_order, &striped, 2),
        (sum(COUNT), &blocked, 2),
        (FlatOp::ReduceScatter { count: COUNT / 24, reduction: Reduction::Sum }, &blocked, 2),
    ];
    for (op, topology, passes) in cases {
        let planner = planner(&op, topology, &Network::ETHERNET);
        let mut entering = [0; 4];
        for rank in 0..24 {
            for send in planner.schedule(&planner.estimates()[0], rank).sends() {
                let host = topology.host_of(send.to);
                entering[host] += if host == topology.host_of(rank) { 0 } else { send.span.len };
            }
        }
        assert!(entering.iter().all(|&count| count <= passes * COUNT), "{op:?}: {entering:?}");
    }
}

fn calls(size: usize, bytes: usize) -> [FlatOp; 8] {
    let (count, block) = (bytes / 4, (bytes / 4).div_ceil(size));
    let (exact, any) = (Reduction::Sum, Reduction::SumAnyOrder);
    [
        FlatOp::AllReduce { count, reduction: exact },
        FlatOp::AllReduce { count, reduction: any },
        FlatOp::ReduceScatter { count: block, reduction: exact },
        FlatOp::ReduceScatter { count: block, reduction: any },
        FlatOp::AllGather { count: block },
        FlatOp::AllToAll { count: block },
        FlatOp::Broadcast { count, root: 0 },
        FlatOp::Reduce { count, reduction: exact, root: 0 },
    ]
}

#[test]
fn plans_for_4096_ranks_are_linear_and_small_tensors_need_few_peers() {
    let topology = hosts_of(4096, 8);
    for bytes in [16, 1 << 20, 1 << 30] {
        for op in calls(4096, bytes) {
            let planner = planner(&op, &topology, &Network::ETHERNET);
            for (index, estimate) in planner.estimates().iter().enumerate() {
                let schedule = planner.schedule(estimate, 0);
                let operands =
                    schedule.rounds.iter().flat_map(|round| &round.arrivals).flat_map(Arrival::operands);
                assert!(operands.count() + schedule.sends().count() <= 7 * 4096, "{estimate:?} for {op:?}");
                let for_peers = 4096 * Network::ETHERNET.segment_bytes;
                assert!(
                    schedule.scratch_len * 4 <= SCRATCH_BYTES_MAX.max(for_peers),
                    "{estimate:?} for {op:?}"
                );
                for round in &schedule.rounds {
                    let operands = round.arrivals.iter().flat_map(Arrival::operands);
                    let sources = operands.filter(|operand| matches!(operand, Operand::Peer(_))).count();
                    // Rank 0 is the root of the reduce, and hears from all.
                    let is_bounded = sources <= FAN_OUT_MAX || matches!(op, FlatOp::Reduce { .. });
                    assert!(is_bounded && round.sends.len() <= FAN_OUT_MAX, "{estimate:?} for {op:?}");
                }
                if (index, bytes) == (0, 16) {
                    assert!(schedule.traffic().len() <= 2 * 12, "{estimate:?} for {op:?}");
                }
            }
        }
    }
}

#[test]
fn each_algorithm_that_is_left_out_has_its_reason() {
    use Algorithm::*;
    use Obstacle::*;
    let (op, topology) = (sum(1 << 20), hosts_of(32, 8));
    let excluded = |element_type| {
        let excluded = Planner { element_type, ..planner(&op, &topology, &Network::ETHERNET) }.excluded();
        excluded.iter().map(|it| (it.algorithm, it.obstacle)).collect::<Vec<_>>()
    };
    let always = [(GatherAndFold, FanOut), (Doubling, Scratch), (BinomialTree, Scratch)];
    let regrouping = |obstacle| [Ring, RecursiveDoubling, HalvingDoubling].map(|it| (it, obstacle));
    assert_eq!(excluded(ElementType::S32), always);
    assert_eq!(excluded(F32), [always, regrouping(Order)].concat());
    assert_eq!(excluded(Bf16), [always, regrouping(Rounding)].concat());
}

#[test]
fn the_pick_is_near_the_best_in_simulation_and_nothing_beats_the_bounds() {
    let mut faults = Vec::new();
    for (size, per_host) in [(5, 1), (32, 1), (48, 8)] {
        let topology = hosts_of(size, per_host);
        for op in [16, 16 << 10, 512 << 10, 8 << 20].into_iter().flat_map(|bytes| calls(size, bytes)) {
            let planner = planner(&op, &topology, &Network::ETHERNET);
            let estimates = planner.estimates();
            let times: Vec<f64> = estimates.iter().map(|estimate| simulate(&planner, estimate)).collect();
            let best = times.iter().copied().fold(f64::MAX, f64::min);
            let (latency, bandwidth) = lower_bounds(&planner).unwrap();
            if times[0] > 1.5 * best || best < latency.max(bandwidth) * 0.999 {
                faults.push(format!("{op:?} on {size} by {per_host}: {estimates:?} took {times:?}"));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// A network with a rate in Mbit/s and a round trip in milliseconds, and a lag that covers two round trips.
fn long_network(megabits: f64, round_trip: f64) -> Network {
    let far = LinkCost { latency: round_trip / 2e3, per_byte: 8e-6 / megabits, ..Network::ETHERNET.far };
    let lag = (4.0 * far.latency / far.per_byte) as usize / Network::ETHERNET.segment_bytes;
    Network { far, lag: lag.clamp(8, 512), ..Network::ETHERNET }
}

/// The simulated time of the pick, over the sum of the two lower bounds.
fn times_the_bound(op: &FlatOp, element_type: ElementType, topology: &Topology, network: &Network) -> f64 {
    let planner = Planner { op, element_type, topology, network };
    let (latency, bandwidth) = lower_bounds(&planner).unwrap();
    simulate(&planner, &planner.estimates()[0]) / (latency + bandwidth)
}

#[test]
fn only_large_and_even_sends_to_several_peers_at_once_are_a_fan_out() {
    let (topology, network, count) = (hosts_of(4, 1), long_network(100.0, 40.0), 1 << 20);
    let fan_out = |op: &FlatOp, algorithm, rank| {
        let planner = planner(op, &topology, &network);
        let estimate = planner.estimates().into_iter().find(|it| it.algorithm == algorithm).unwrap();
        planner.schedule(&estimate, rank).fan_out(1000)
    };
    let broadcast = FlatOp::Broadcast { count, root: 0 };
    assert_eq!(fan_out(&broadcast, Algorithm::ScatterAndShare, 0), [1, 2, 3]);
    assert_eq!(fan_out(&broadcast, Algorithm::ScatterAndShare, 2), [1, 3]);
    assert_eq!(fan_out(&broadcast, Algorithm::Chain, 1), [0; 0]);
    let all_reduce = FlatOp::AllReduce { count: count + 1, reduction: Reduction::SumAnyOrder };
    assert_eq!(fan_out(&all_reduce, Algorithm::FoldSlices, 1), [0, 2, 3]);
    // It sends to two peers, but to one after the other.
    assert_eq!(fan_out(&all_reduce, Algorithm::RecursiveDoubling, 1), [0; 0]);
    assert_eq!(fan_out(&FlatOp::AllToAll { count: 1000 }, Algorithm::Direct, 3), [0, 1, 2]);
    assert_eq!(fan_out(&FlatOp::AllToAll { count: 999 }, Algorithm::Direct, 3), [0; 0]);
}

#[test]
fn the_picks_fill_slow_and_long_links() {
    for (megabits, round_trip, mebibytes) in
        [(200.0, 2.0, 16), (200.0, 40.0, 16), (100.0, 40.0, 4), (300.0, 150.0, 48)]
    {
        let (network, count) = (long_network(megabits, round_trip), mebibytes << 18);
        for hosts in [2, 4] {
            let ops = [
                sum(count),
                FlatOp::AllReduce { count: 4 * count, reduction: Reduction::SumWireInt8 },
                FlatOp::ReduceScatter { count: count / hosts, reduction: Reduction::Sum },
                FlatOp::Broadcast { count, root: 0 },
                FlatOp::AllToAll { count: count / hosts },
            ];
            for op in ops {
                let ratio = times_the_bound(&op, F32, &hosts_of(hosts, 1), &network);
                assert!(
                    ratio < 1.2,
                    "{op:?} on {hosts} hosts at {megabits} Mbit/s and {round_trip} ms: {ratio}"
                );
            }
        }
    }
}

#[test]
fn sums_cross_the_network_once_each_way_however_many_ranks_share_a_host() {
    const COUNT: usize = 32 << 20;
    let int8 = FlatOp::AllReduce { count: COUNT, reduction: Reduction::SumWireInt8 };
    let scattered = FlatOp::ReduceScatter { count: COUNT / 32, reduction: Reduction::Sum };
    // Partial results are `f32`, where the bound counts the smaller type or format.
    let cases = [
        (sum(COUNT), F32, 2, 1.3),
        (sum(COUNT), F32, 4, 1.6),
        (sum(COUNT), Bf16, 2, 2.4),
        (sum(COUNT), Bf16, 4, 2.4),
        (scattered, Bf16, 4, 3.3),
        (int8, F32, 4, 4.0),
    ];
    for network in [Network::ETHERNET, long_network(200.0, 40.0)] {
        for (op, element_type, hosts, ratio_max) in &cases {
            let ratio = times_the_bound(op, *element_type, &hosts_of(8 * hosts, 8), &network);
            assert!(ratio < *ratio_max, "{op:?} of {element_type} on {hosts} hosts of {network:?}: {ratio}");
        }
    }
}

#[test]
fn scratch_is_bounded_at_any_lag() {
    let network = long_network(100_000.0, 200.0);
    for (size, per_host) in [(2, 1), (3, 1), (16, 4), (256, 8)] {
        let (topology, count) = (hosts_of(size, per_host), 1 << 32);
        for reduction in [Reduction::Sum, Reduction::SumWireBf16, Reduction::SumWireInt8] {
            let ops = [
                FlatOp::AllReduce { count, reduction },
                FlatOp::Reduce { count, reduction, root: 0 },
                FlatOp::ReduceScatter { count: count / size, reduction },
            ];
            for (op, element_type) in ops.iter().flat_map(|op| [(op, F32), (op, Bf16)]) {
                let planner = Planner { op, element_type, topology: &topology, network: &network };
                for estimate in planner.estimates() {
                    let units =
                        [0, 1, per_host, size - 1].map(|rank| planner.schedule(&estimate, rank).scratch_len);
                    let bytes =
                        units.into_iter().fold(0, usize::max) * planner.transit(&estimate).unit_bytes_max();
                    assert!(
                        bytes <= SCRATCH_BYTES_MAX + size * network.segment_bytes,
                        "{estimate:?} for {op:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn the_checker_finds_extra_roundings_and_stripes_that_overlap() {
    let (topology, network) = (hosts_of(3, 1), Network { segment_bytes: 4, ..Network::ETHERNET });
    let ops = vec![sum(6); 3];
    let transit = Transit { element_type: Bf16, wire: None, has_partials: true };
    let rules = Rules { grouping: Grouping::OneStep, transit: Some(transit) };
    let chain = |element_type| {
        let plans = plans(&ops, element_type, &topology, &network);
        plans.into_iter().find(|plan| plan.0 == Algorithm::Chain).unwrap().1
    };
    assert_eq!(prove(&ops, &chain(F32), rules), Err(Flaw::RoundedAgain { rank: 1 }));
    let mut narrowed = chain(Bf16);
    narrowed[1].rounds[1].sends[0].is_partial = false;
    assert_eq!(prove(&ops, &narrowed, rules), Err(Flaw::UnequalMessage { from: 1, to: 2 }));

    let twice: Vec<_> = chain(Bf16).into_iter().map(|schedule| [schedule.clone(), schedule]).collect();
    let stripes = Vec::from_iter(twice.iter().map(|stripes| &stripes[..]));
    assert_eq!(prove_stripes(&ops, &stripes, rules), Err(Flaw::SharedByStripes { rank: 0 }));
}

#[test]
fn the_checker_finds_planted_flaws() {
    let topology = hosts_of(3, 1);
    let flaw = |op: FlatOp, algorithm, grouping, plant: &dyn Fn(&mut Schedule)| {
        let mut schedules = schedules_of(&op, algorithm, &topology);
        plant(&mut schedules[1]);
        prove(&vec![op; 3], &schedules, plain(grouping)).unwrap_err()
    };
    let in_fold = |grouping, plant: fn(&mut Box<[Operand]>, &mut bool)| {
        flaw(sum(1), Algorithm::GatherAndFold, grouping, &|schedule| {
            let Arrival::Fold { operands, is_total, .. } = &mut schedule.rounds[0].arrivals[0] else {
                panic!()
            };
            plant(operands, is_total);
        })
    };
    let in_sum =
        |plant: &dyn Fn(&mut Schedule)| flaw(sum(1), Algorithm::GatherAndFold, Grouping::OneStep, plant);

    let reordered = Flaw::WrongResult { rank: 1, index: 0, found: vec![(0, 0), (2, 0), (1, 0)] };
    assert_eq!(in_fold(Grouping::OneStep, |operands, _| operands.swap(1, 2)), reordered);
    assert_eq!(
        in_fold(Grouping::Any, |operands, _| operands.swap(1, 2)),
        Flaw::OtherBits { rank: 1, index: 0 }
    );
    assert_eq!(
        in_fold(Grouping::Any, |operands, _| operands[2] = operands[1]),
        Flaw::Unreceived { from: 2, to: 1 }
    );
    assert_eq!(in_fold(Grouping::Any, |_, is_total| *is_total = false), Flaw::WrongTotalMark { rank: 1 });
    assert_eq!(in_sum(&|schedule| schedule.rounds[0].sends.truncate(1)), Flaw::Deadlock { stuck: vec![0] });
    assert_eq!(
        in_sum(&|schedule| schedule.rounds[0].sends[0].span.len = 0),
        Flaw::UnequalMessage { from: 1, to: 2 }
    );
    assert_eq!(in_sum(&|schedule| schedule.lending = Lending::Always), Flaw::Overwritten { rank: 1 });

    let any_order = || FlatOp::AllReduce { count: 3, reduction: Reduction::SumAnyOrder };
    assert!(matches!(flaw(sum(1), Algorithm::Chain, Grouping::OneStep, &|_| ()), Flaw::Regrouped { .. }));
    assert!(matches!(
        flaw(any_order(), Algorithm::Ring, Grouping::FromTheLeft, &|_| ()),
        Flaw::WrongResult { .. }
    ));

    let mut short = schedules_of(&FlatOp::Barrier, Algorithm::Doubling, &topology);
    short.iter_mut().for_each(|schedule| schedule.rounds.truncate(1));
    assert_eq!(
        prove(&vec![FlatOp::Barrier; 3], &short, plain(Grouping::Any)),
        Err(Flaw::LeftEarly { rank: 0 })
    );
}
