//! Real engines on every kind of link, compared with a naive model.

mod formats;
mod resets;
mod splicing;
mod spreading;

use std::io::{Read, Write};
use std::time::Duration;

use super::plan::Plan;
use super::testing::{Wiring, engines, on_each, roster};
use super::*;
use crate::collective::ids::{Rank, WorldRank};
use crate::collective::network::Topology;
use crate::collective::plan::Planner;
use crate::collective::plan::checker::{expected, sample_calls};
use crate::collective::reduce::{Fold, Reduction, model};
use crate::error::{Error, ErrorKind, Result, error};
use crate::system::interrupt::with_interrupt_check;
use crate::tensor::random::random_tensor;
use crate::tensor::{Shape, SharedBuffer, Storage, Tensor};

/// A group of these world ranks, as `own` sees it.
fn group(world_ranks: &[usize], own: usize) -> Members {
    let rank = world_ranks.iter().position(|&member| member == own).unwrap();
    Members::new(world_ranks.iter().copied().map(WorldRank), Rank(rank))
}

/// Planning and running as separate steps, so that a test can force an algorithm.
impl Engine {
    fn plan(&self, op: &FlatOp, element_type: ElementType, world_ranks: &[usize]) -> Result<Plan> {
        let links = &self.runner.driver.links;
        Plan::quickest(op, element_type, &group(world_ranks, links.rank()), links)
    }

    fn run(
        &mut self,
        plan: &Plan,
        stamp: Stamp,
        buffers: Buffers<'_>,
        stall_timeout: Option<Duration>,
    ) -> Result<(), Fault> {
        self.runner.run(plan, stamp, buffers, stall_timeout)
    }
}

/// One call, with each rank's op and input.
struct EngineCase {
    ops: Vec<FlatOp>,
    element_type: ElementType,
    inputs: Vec<Tensor>,
    in_place: bool,
    /// Replaces the roster's network, and picks among the algorithms that may run, by any number.
    forced: Option<(Network, Topology, usize)>,
    /// For a forced algorithm: the threads, and the segments in a stripe's run.
    stripes: (usize, usize),
}

impl EngineCase {
    fn new(random: &mut fastrand::Rng, ops: Vec<FlatOp>, element_type: ElementType) -> Self {
        let input = |(rank, op): (usize, &FlatOp)| {
            random_tensor(random, element_type, op.buffer_counts(rank, ops.len()).0)
        };
        let inputs = ops.iter().enumerate().map(input).collect();
        Self { ops, element_type, inputs, in_place: random.bool(), forced: None, stripes: (1, 1) }
    }

    fn expected(&self, rank: usize) -> Vec<u8> {
        let (symbols, size) = (expected(&self.ops, rank), self.element_type.size());
        let operand = |position: usize| {
            let element = |symbol: &Vec<(usize, usize)>| {
                let (from, index) = symbol[position];
                &self.inputs[from].as_bytes()[index * size..][..size]
            };
            let bytes: Vec<u8> = symbols.iter().flat_map(element).copied().collect();
            Tensor::from_bytes(Shape::new(self.element_type, &[symbols.len()]).unwrap(), &bytes).unwrap()
        };
        match self.ops[rank].reduction() {
            // Blocks count from the start of the whole input.
            Some(reduction) if reduction.wire().is_some() => {
                let start = symbols.first().map_or(0, |terms| terms[0].1);
                model::reduce(reduction, &self.inputs)[start * size..][..symbols.len() * size].to_vec()
            }
            Some(reduction) => {
                model::reduce(reduction, &(0..self.ops.len()).map(operand).collect::<Vec<_>>())
            }
            None => operand(0).as_bytes().to_vec(),
        }
    }

    fn run(&self, engine: &mut Engine, rank: usize, sequence: u64) -> Result<Vec<u8>> {
        let (op, input, size) = (&self.ops[rank], self.inputs[rank].as_bytes(), self.element_type.size());
        let members = Vec::from_iter(0..self.ops.len());
        let plan = match &self.forced {
            None => engine.plan(op, self.element_type, &members)?,
            Some((network, topology, pick)) => {
                let planner = Planner { op, element_type: self.element_type, topology, network };
                let estimates = planner.estimates();
                Plan::new(&planner, &estimates[pick % estimates.len()], &group(&members, rank))?
                    .in_stripes(self.stripes.0, self.stripes.1)
            }
        };
        let output_bytes = op.buffer_counts(rank, self.ops.len()).1 * size;
        let starts = op.in_place_starts(rank).filter(|_| self.in_place);
        let (input_start, output_start) = starts.map_or((0, 0), |starts| (starts.0 * size, starts.1 * size));
        let mut memory = Storage::new((input_start + input.len()).max(output_start + output_bytes))?;
        let buffers = match starts {
            Some(_) => {
                memory[input_start..][..input.len()].copy_from_slice(input);
                Buffers::in_place(&mut memory)
            }
            None => Buffers::separate(input, &mut memory[..output_bytes]),
        };
        engine.run(&plan, Stamp { sequence, fingerprint: 7 }, buffers, Some(Duration::from_secs(60)))?;
        Ok(memory[output_start..][..output_bytes].to_vec())
    }
}

fn check(engines: Vec<Engine>, cases: &[EngineCase], wiring: Wiring) {
    on_each(engines, |rank, mut engine| {
        for (sequence, case) in cases.iter().enumerate() {
            let found = case.run(&mut engine, rank, sequence as u64).unwrap();
            assert!(found == case.expected(rank), "{:?} of {} on {wiring:?}", case.ops, case.element_type);
        }
    });
}

fn sum(random: &mut fastrand::Rng, size: usize, count: usize) -> EngineCase {
    EngineCase::new(
        random,
        vec![FlatOp::AllReduce { count, reduction: Reduction::Sum }; size],
        ElementType::F32,
    )
}

#[test]
fn every_op_type_and_link_gives_the_models_bits() {
    let mut random = fastrand::Rng::with_seed(4);
    let f8 = [ElementType::F8E5M2, ElementType::F8E4M3Fn].map(|element_type| (Reduction::Sum, element_type));
    for wiring in Wiring::ALL {
        for size in [1, 2, 3, 5] {
            let mut cases = Vec::new();
            for (reduction, element_type) in model::defined_reductions().chain(f8) {
                let count = random.choice([0, 1, 2, 7, 13, 33]).unwrap();
                for ops in sample_calls(&mut random, size, count, reduction) {
                    // Movement does not depend on the reduction, so it runs once for each type.
                    let wanted = match ops[0].reduction() {
                        Some(_) => Fold::new(reduction, element_type).is_ok(),
                        None => reduction == Reduction::Sum,
                    };
                    if wanted {
                        cases.push(EngineCase::new(&mut random, ops, element_type));
                    }
                }
            }
            for case in &mut cases {
                let network = Network { segment_bytes: 24, lag: random.usize(..4), ..Network::ETHERNET };
                let topology = Topology::new((0..size).map(|_| random.usize(..size)));
                case.forced = Some((network, topology, random.usize(..)));
                case.stripes = (random.choice([1, 1, 2, 3]).unwrap(), random.usize(1..3));
            }
            check(engines(&wiring.nodes(size)), &cases, wiring);
        }
    }
}

/// Runs `op` under each algorithm, in shared buffers on the even ranks. The values are small integers, so that every
/// order of folding gives the same bits.
fn check_on_shared_buffers(engine: &mut Engine, rank: usize, ops: &[FlatOp], in_place: bool) {
    let (op, size) = (&ops[rank], ops.len());
    let value = |&(from, index): &(usize, usize)| (from * 1000 + index % 997) as f32;
    let divisor = if op.reduction().is_some() { size as f32 } else { 1.0 };
    let wanted: Vec<f32> =
        expected(ops, rank).iter().map(|terms| terms.iter().map(value).sum::<f32>() / divisor).collect();
    let (inputs, outputs) = op.buffer_counts(rank, size);
    let starts = op.in_place_starts(rank).filter(|_| in_place);
    let (input_start, output_start) = starts.unwrap_or((0, inputs));
    let len = (input_start + inputs).max(output_start + outputs);
    let (mut shared, mut private) = (SharedBuffer::<f32>::zeroed(len).unwrap(), vec![0.0; len]);
    let memory: &mut [f32] = if rank.is_multiple_of(2) { &mut shared } else { &mut private };

    let topology = Topology::new((0..size).map(|rank| rank / 2));
    let planner =
        Planner { op, element_type: ElementType::F32, topology: &topology, network: &Network::ONE_HOST };
    for estimate in planner.estimates() {
        memory.fill(-1.0);
        (0..inputs).for_each(|index| memory[input_start + index] = value(&(rank, index)));
        let bytes = bytemuck::cast_slice_mut(memory);
        let buffers = match starts {
            Some(_) => Buffers::in_place(bytes),
            None => {
                let (input, output) = bytes.split_at_mut(4 * inputs);
                Buffers::separate(input, output)
            }
        };
        let plan = Plan::new(&planner, &estimate, &group(&Vec::from_iter(0..size), rank)).unwrap();
        engine
            .run(&plan, Stamp { sequence: 0, fingerprint: 0 }, buffers, Some(Duration::from_secs(60)))
            .unwrap();
        assert!(memory[output_start..][..outputs] == wanted, "{} for {op:?}", estimate.algorithm);
    }
}

#[test]
fn every_algorithm_works_on_shared_buffers_and_divides_a_mean_once() {
    let mut random = fastrand::Rng::with_seed(10);
    for (wiring, size) in [(Wiring::SharedMemory, 2), (Wiring::InProcess, 3), (Wiring::Mixed, 5)] {
        let calls = sample_calls(&mut random, size, 9001, Reduction::MeanAnyOrder);
        on_each(engines(&wiring.nodes(size)), |rank, mut engine| {
            for ops in &calls {
                check_on_shared_buffers(&mut engine, rank, ops, false);
                check_on_shared_buffers(&mut engine, rank, ops, true);
            }
        });
    }
}

#[test]
fn reductions_in_windows_of_peers_give_the_models_bits() {
    const SIZE: usize = 19;
    let mut random = fastrand::Rng::with_seed(11);
    let calls = sample_calls(&mut random, SIZE, 15_001, Reduction::Mean);
    on_each(engines(&Wiring::Mixed.nodes(SIZE)), |rank, mut engine| {
        for ops in
            calls.iter().filter(|ops| matches!(ops[0], FlatOp::ReduceScatter { .. } | FlatOp::Reduce { .. }))
        {
            check_on_shared_buffers(&mut engine, rank, ops, rank % 2 == 0);
        }
    });
}

#[test]
fn a_link_lends_from_more_buffers_than_it_keeps_mapped() {
    on_each(engines(&Wiring::SharedMemory.nodes(2)), |rank, mut engine| {
        let plan =
            engine.plan(&FlatOp::Broadcast { count: 20_000, root: 0 }, ElementType::U8, &[0, 1]).unwrap();
        let mut first = SharedBuffer::<u8>::zeroed(20_000).unwrap();
        for sequence in 0..600 {
            let mut new = SharedBuffer::zeroed(20_000).unwrap();
            let buffer = if sequence % 50 == 0 { &mut first } else { &mut new };
            buffer.fill(if rank == 0 { sequence as u8 } else { 255 });
            engine.run(&plan, Stamp { sequence, fingerprint: 0 }, Buffers::in_place(buffer), None).unwrap();
            assert!(buffer[..] == [sequence as u8; 20_000]);
        }
    });
}

#[test]
fn a_buffer_whose_owner_gave_up_or_panicked_is_not_taken_for_its_message() {
    for (wiring, panics) in
        [Wiring::InProcess, Wiring::SharedMemory].map(|it| [(it, false), (it, true)]).concat()
    {
        let broadcast = |engine: &mut Engine, buffer: &mut [u8], stall_timeout| {
            let plan = engine
                .plan(&FlatOp::Broadcast { count: buffer.len(), root: 0 }, ElementType::U8, &[0, 1])
                .unwrap();
            let stamp = Stamp { sequence: 0, fingerprint: 0 };
            engine.run(&plan, stamp, Buffers::in_place(buffer), stall_timeout).map_err(Error::from)
        };
        let mut engines = on_each(engines(&wiring.nodes(2)), |_, mut engine| {
            broadcast(&mut engine, &mut [], None).unwrap();
            engine
        });
        let mut lent = SharedBuffer::zeroed(20_000).unwrap();
        if panics {
            // The engine calls this while it waits for the reader.
            let check = || panic!("in the caller's own code");
            let call = || with_interrupt_check(check, || broadcast(&mut engines[0], &mut lent, None));
            assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).is_err());
        } else {
            let late = broadcast(&mut engines[0], &mut lent, Some(Duration::from_millis(1))).unwrap_err();
            assert_eq!((late.kind(), late.ranks()), (ErrorKind::Timeout, &[1][..]));
        }
        lent.fill(9);
        let error = broadcast(&mut engines[1], &mut [0; 20_000], None).unwrap_err();
        assert_eq!(error.to_string(), "lost device 0: it gave up the call");
    }
}

#[test]
fn f32_and_bf16_sums_have_the_left_folds_bits_on_both_sides_of_every_switch() {
    let mut random = fastrand::Rng::with_seed(11);
    for (wiring, size) in Wiring::ALL.into_iter().flat_map(|wiring| [2, 3, 5, 8].map(|size| (wiring, size))) {
        let nodes = wiring.nodes(size);
        let (topology, network) = roster(&nodes).placement(&Vec::from_iter(0..size));
        let mut cases = Vec::new();
        for element_type in [ElementType::F32, ElementType::Bf16] {
            let op = |count| FlatOp::AllReduce { count, reduction: Reduction::Sum };
            let pick = |count| {
                Planner { op: &op(count), element_type, topology: &topology, network: &network }.estimates()
                    [0]
                .algorithm
            };
            for mut high in (1..18).map(|shift| 1 << shift).filter(|&high| pick(high / 2) != pick(high)) {
                let mut low = high / 2;
                while high - low > 1 {
                    let middle = low.midpoint(high);
                    *(if pick(middle) == pick(low) { &mut low } else { &mut high }) = middle;
                }
                cases.extend(
                    [low, high]
                        .map(|count| EngineCase::new(&mut random, vec![op(count); size], element_type)),
                );
            }
        }
        assert!(size == 2 || !cases.is_empty(), "{size} ranks on {wiring:?} never switch");
        check(engines(&nodes), &cases, wiring);
    }
}

#[test]
fn tensors_larger_than_any_links_buffer_move_both_ways_at_once() {
    const COUNT: usize = 3 << 20;
    for wiring in Wiring::ALL {
        on_each(engines(&wiring.nodes(3)), |rank, mut engine| {
            let plan = engine.plan(
                &FlatOp::AllReduce { count: COUNT, reduction: Reduction::Sum },
                ElementType::U64,
                &[2, 0, 1],
            );
            let mut values: Vec<u64> = (0..COUNT as u64).map(|index| index << (8 * rank)).collect();
            let buffers = Buffers::in_place(bytemuck::cast_slice_mut(&mut values));
            engine.run(&plan.unwrap(), Stamp { sequence: 0, fingerprint: 0 }, buffers, None).unwrap();
            assert!(values.into_iter().eq((0..COUNT as u64).map(|index| index * 0x01_01_01)), "{wiring:?}");
        });
    }
}

#[test]
fn links_are_reused_by_the_next_roster() {
    let mut random = fastrand::Rng::with_seed(5);
    for wiring in [Wiring::SharedMemory, Wiring::Tcp] {
        let nodes = wiring.nodes(3);
        for _ in 0..20 {
            check(engines(&nodes), &[sum(&mut random, 3, 5000)], wiring);
            assert_eq!(nodes.iter().map(|node| node.idle_links()).collect::<Vec<_>>(), [2, 1, 0]);
        }
    }
}

#[test]
fn a_message_left_by_an_earlier_roster_is_never_accepted() {
    let mut random = fastrand::Rng::with_seed(6);
    let nodes = Wiring::SharedMemory.nodes(2);
    let broadcast =
        EngineCase::new(&mut random, vec![FlatOp::Broadcast { count: 4, root: 0 }; 2], ElementType::U8);
    on_each(engines(&nodes), |rank, mut engine| {
        for _ in rank..2 {
            broadcast.run(&mut engine, rank, 0).unwrap();
        }
    });
    let outcomes = on_each(engines(&nodes), |rank, mut engine| broadcast.run(&mut engine, rank, 0));
    assert_eq!(outcomes[1].as_ref().unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn a_peer_that_goes_away_is_named() {
    let mut random = fastrand::Rng::with_seed(7);
    for wiring in Wiring::ALL {
        for leaver in 0..2 {
            let case = sum(&mut random, 2, 10);
            on_each(engines(&wiring.nodes(2)), |rank, mut engine| {
                case.run(&mut engine, rank, 0).unwrap();
                if rank == leaver {
                    return engine.runner.driver.links.begin_call(&[]);
                }
                let error = case.run(&mut engine, rank, 1).unwrap_err();
                assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[leaver][..]), "{error}");
            });
        }
    }
}

#[test]
fn lengths_that_differ_by_whole_segments_are_caught_on_the_first() {
    let mut random = fastrand::Rng::with_seed(8);
    for wiring in Wiring::ALL {
        let ops = [16, 8].map(|count| FlatOp::Broadcast { count, root: 0 });
        let mut case = EngineCase::new(&mut random, ops.into(), ElementType::U8);
        case.forced = Some((Network { segment_bytes: 8, ..Network::ETHERNET }, Topology::new(0..2), 0));
        let outcomes = on_each(engines(&wiring.nodes(2)), |rank, mut engine| case.run(&mut engine, rank, 0));
        assert_eq!(
            outcomes[1].as_ref().unwrap_err().to_string(),
            "device 0 sent 16 bytes where 8 were expected"
        );
    }
}

#[test]
fn a_blocked_call_shows_whom_it_waits_for_and_ends_on_abort_or_deadline() {
    for wiring in Wiring::ALL {
        let mut engines = engines(&wiring.nodes(3));
        let engine = &mut engines[1];
        let plan = engine
            .plan(&FlatOp::AllReduce { count: 0, reduction: Reduction::Or }, ElementType::U8, &[1, 0])
            .unwrap();
        let signal = Arc::clone(engine.signal());
        let mut run = |stall_timeout| {
            let stamp = Stamp { sequence: 0, fingerprint: 0 };
            Error::from(engine.run(&plan, stamp, Buffers::in_place(&mut []), stall_timeout).unwrap_err())
        };
        let late = run(Some(Duration::from_millis(5)));
        assert_eq!((late.kind(), late.ranks()), (ErrorKind::Timeout, &[0][..]));

        signal.set_waiting_for(std::iter::empty());
        std::thread::scope(|scope| {
            let blocked = scope.spawn(|| run(None));
            while signal.waiting_for() != [0] {
                std::thread::yield_now();
            }
            signal.abort(error!(Cancelled, "stop"));
            assert_eq!(blocked.join().unwrap().to_string(), "stop");
        });
    }
}

#[test]
fn garbage_on_the_data_port_closes_only_that_connection() {
    let nodes = Wiring::Tcp.nodes(2);
    let port = roster(&nodes).endpoints[1].port;
    let other_version = [&b"crossrep"[..], &[9; 72]].concat();
    for (bytes, reply) in [(&b"GET / HTTP/1.1\r\n\r\n"[..], &[][..]), (&other_version, &[2])] {
        let mut socket = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
        socket.write_all(bytes).unwrap();
        let mut answer = Vec::new();
        socket.read_to_end(&mut answer).unwrap();
        assert_eq!(answer, reply);
    }
    check(engines(&nodes), &[sum(&mut fastrand::Rng::with_seed(9), 2, 3)], Wiring::Tcp);
}
