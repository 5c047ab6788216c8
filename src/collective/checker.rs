//! Proves schedules by running a whole group on symbols, over links that hold one message.
//!
//! A rank's sends and arrivals are each a fixed sequence, and taking a step never disables another. So if one
//! interleaving finishes, all do. What a send reads could still depend on when it runs, so each group runs
//! twice: with sends as early as the cursor allows, and as late.

use super::schedule::{Arrival, Buffer, Operand, Schedule, Span};
use super::{Algorithm, Cursor, Op, Tuning, schedule};
use crate::kernel::Reduction;
use crate::tensor::ElementType;

/// The input elements, as (rank, index), that were folded into a value, in order.
type Symbol = Vec<(usize, usize)>;

#[derive(Debug, PartialEq)]
enum Flaw {
    Deadlock {
        stuck: Vec<usize>,
    },
    /// Folding a partial result would regroup the sum, or round it twice.
    NotOneLeftFold {
        rank: usize,
    },
    UnequalMessage {
        from: usize,
        to: usize,
    },
    Unreceived {
        from: usize,
        to: usize,
    },
    WrongResult {
        rank: usize,
        index: usize,
        found: Symbol,
    },
    /// A rank left a barrier without having heard from another.
    LeftEarly {
        rank: usize,
    },
}

struct Message {
    symbols: Vec<Symbol>,
    heard_from: u64,
}

struct Rank<'a> {
    schedule: &'a Schedule,
    cursor: Cursor<'a>,
    memory: Vec<Symbol>,
    starts: (usize, usize),
    heard_from: u64,
}

impl Rank<'_> {
    fn segment(&mut self, span: Span, index: usize) -> &mut [Symbol] {
        let span = self.schedule.segment(span, index);
        let start = if span.buffer == Buffer::Input { self.starts.0 } else { self.starts.1 };
        &mut self.memory[start + span.start..][..span.len]
    }

    fn try_send(&mut self, rank: usize, links: &mut [Vec<Option<Message>>]) -> bool {
        let Some((send, segment)) = self.cursor.next_send() else { return false };
        if links[send.to][rank].is_some() {
            return false;
        }
        let symbols = self.segment(send.span, segment).to_vec();
        links[send.to][rank] = Some(Message { symbols, heard_from: self.heard_from });
        self.cursor.finish_send();
        true
    }

    fn try_arrive(&mut self, rank: usize, inbox: &mut [Option<Message>]) -> Result<bool, Flaw> {
        let Some((arrival, segment)) = self.cursor.next_arrival() else { return Ok(false) };
        if arrival
            .operands()
            .iter()
            .any(|operand| matches!(*operand, Operand::Peer(from) if inbox[from].is_none()))
        {
            return Ok(false);
        }
        let mut results = vec![Symbol::new(); self.segment(arrival.target(), segment).len()];
        for operand in arrival.operands() {
            let (from, symbols) = match *operand {
                Operand::Own(span) => (rank, self.segment(span, segment).to_vec()),
                Operand::Peer(from) => {
                    let message = inbox[from].take().ok_or(Flaw::Deadlock { stuck: vec![rank] })?;
                    self.heard_from |= message.heard_from;
                    (from, message.symbols)
                }
            };
            if symbols.len() != results.len() {
                return Err(Flaw::UnequalMessage { from, to: rank });
            }
            if matches!(arrival, Arrival::Fold { .. }) && symbols.iter().any(|symbol| symbol.len() != 1) {
                return Err(Flaw::NotOneLeftFold { rank });
            }
            results.iter_mut().zip(symbols).for_each(|(result, symbol)| result.extend(symbol));
        }
        assert_eq!(arrival.target().buffer, Buffer::Output, "an input is never written");
        self.segment(arrival.target(), segment).swap_with_slice(&mut results);
        self.cursor.finish_arrival();
        Ok(true)
    }
}

/// What the op means: the symbols that `rank` must end with. `ops` holds each rank's view of the call.
pub(crate) fn expected(ops: &[Op], rank: usize) -> Vec<Symbol> {
    let ranks = || 0..ops.len();
    let block =
        |from: usize, start: usize, len: usize| (start..start + len).map(move |index| vec![(from, index)]);
    let folded = |start: usize, len: usize| {
        (start..start + len).map(|index| ranks().map(|from| (from, index)).collect())
    };
    match ops[rank] {
        Op::Reduce { root, .. } | Op::Gather { root, .. } if root != rank => vec![],
        Op::Barrier => vec![],
        Op::AllReduce { count, .. } | Op::Reduce { count, .. } => folded(0, count).collect(),
        Op::ReduceScatter { count, .. } => folded(rank * count, count).collect(),
        Op::Broadcast { count, root } => block(root, 0, count).collect(),
        Op::AllGather { count } => ranks().flat_map(|from| block(from, 0, count)).collect(),
        Op::RaggedAllGather { ref counts } | Op::Gather { ref counts, .. } => {
            ranks().flat_map(|from| block(from, 0, counts[from])).collect()
        }
        Op::Scatter { count, root } => block(root, rank * count, count).collect(),
        Op::AllToAll { count } => ranks().flat_map(|from| block(from, rank * count, count)).collect(),
        Op::RaggedAllToAll { .. } => {
            let sent_by = |from: usize| match &ops[from] {
                Op::RaggedAllToAll { send_counts, .. } => {
                    block(from, send_counts[..rank].iter().sum(), send_counts[rank])
                }
                other => panic!("{other:?} among ragged calls"),
            };
            ranks().flat_map(sent_by).collect()
        }
        Op::Permute { count, source, .. } => {
            source.into_iter().flat_map(|from| block(from, 0, count)).collect()
        }
    }
}

fn run(ops: &[Op], schedules: &[Schedule], in_place: bool, send_early: bool) -> Result<(), Flaw> {
    let size = ops.len();
    let start = |(rank, schedule)| {
        let op: &Op = &ops[rank];
        let (inputs, outputs) = op.buffer_counts(rank, size);
        let starts = op.in_place_starts(rank).filter(|_| in_place).unwrap_or((0, inputs));
        let mut memory = vec![Symbol::new(); (starts.0 + inputs).max(starts.1 + outputs)];
        (0..inputs).for_each(|index| memory[starts.0 + index] = vec![(rank, index)]);
        Rank { schedule, cursor: Cursor::new(schedule), memory, starts, heard_from: 1 << rank }
    };
    let mut ranks: Vec<Rank<'_>> = schedules.iter().enumerate().map(start).collect();
    let mut links: Vec<Vec<Option<Message>>> = (0..size).map(|_| (0..size).map(|_| None).collect()).collect();

    let mut moved = true;
    while std::mem::take(&mut moved) {
        for (rank, state) in ranks.iter_mut().enumerate() {
            loop {
                let may_send = send_early || state.cursor.next_arrival().is_none();
                if !(may_send && state.try_send(rank, &mut links)
                    || state.try_arrive(rank, &mut links[rank])?)
                {
                    break;
                }
                moved = true;
            }
        }
    }

    let stuck: Vec<usize> = (0..size).filter(|&rank| !ranks[rank].cursor.is_done()).collect();
    if !stuck.is_empty() {
        return Err(Flaw::Deadlock { stuck });
    }
    for (rank, state) in ranks.iter().enumerate() {
        if let Some(from) = links[rank].iter().position(Option::is_some) {
            return Err(Flaw::Unreceived { from, to: rank });
        }
        if ops[rank] == Op::Barrier && state.heard_from.count_ones() as usize != size {
            return Err(Flaw::LeftEarly { rank });
        }
        for (index, symbol) in expected(ops, rank).into_iter().enumerate() {
            let found = &state.memory[state.starts.1 + index];
            if *found != symbol {
                return Err(Flaw::WrongResult { rank, index, found: found.clone() });
            }
        }
    }
    Ok(())
}

fn prove(ops: &[Op], schedules: &[Schedule]) -> Result<(), Flaw> {
    let modes = [(false, true), (true, true), (true, false)];
    modes.into_iter().try_for_each(|(in_place, send_early)| run(ops, schedules, in_place, send_early))
}

/// One call of every op, as each rank of a group sees it. No block is longer than `count`.
pub(crate) fn sample_calls(
    random: &mut fastrand::Rng,
    size: usize,
    count: usize,
    reduction: Reduction,
) -> Vec<Vec<Op>> {
    let root = random.usize(..size);
    let matrix: Vec<Vec<usize>> =
        (0..size).map(|_| (0..size).map(|_| random.usize(..=count)).collect()).collect();
    let mut targets: Vec<Option<usize>> =
        (0..size).map(|rank| (random.u8(..5) > 0).then_some(rank)).collect();
    random.shuffle(&mut targets);
    let shared = [
        Op::Barrier,
        Op::AllReduce { count, reduction },
        Op::AllReduce { count: count * size + root, reduction },
        Op::Reduce { count, reduction, root },
        Op::ReduceScatter { count, reduction },
        Op::Broadcast { count, root },
        Op::Broadcast { count: count * size, root },
        Op::AllGather { count },
        Op::RaggedAllGather { counts: matrix[0].clone() },
        Op::Gather { counts: matrix[root].clone(), root },
        Op::Scatter { count, root },
        Op::AllToAll { count },
    ];
    let ragged = |rank: usize| Op::RaggedAllToAll {
        send_counts: matrix[rank].clone(),
        receive_counts: matrix.iter().map(|row| row[rank]).collect(),
    };
    let source = |rank| targets.iter().position(|&target| target == Some(rank));
    let permute = |rank: usize| Op::Permute { count, target: targets[rank], source: source(rank) };
    let own_views = [(0..size).map(ragged).collect(), (0..size).map(permute).collect()];
    shared.into_iter().map(|op| vec![op; size]).chain(own_views).collect()
}

fn plan(ops: &[Op], tuning: Tuning) -> Vec<Schedule> {
    ops.iter().enumerate().map(|(rank, op)| schedule(op, ElementType::U8, rank, ops.len(), &tuning)).collect()
}

#[test]
fn every_algorithm_is_right_for_1_to_33_ranks() {
    let mut random = fastrand::Rng::with_seed(2);
    for size in 1..=33 {
        let mut proved = Vec::new();
        for (count, lag) in [(0, 1), (1, 0), (5, 1 + size % 3)] {
            for ops in sample_calls(&mut random, size, count, Reduction::Sum) {
                let schedules = plan(&ops, Tuning { segment_bytes: 2, lag, latency_bytes: 4 });
                assert_eq!(prove(&ops, &schedules), Ok(()), "{:?} on {size} ranks", ops[0]);
                proved.push(schedules[0].algorithm);
            }
        }
        use Algorithm::*;
        let all = [Direct, GatherAndFold, FoldSlices, BinomialTree, Chain, Dissemination];
        assert!(size < 3 || all.iter().all(|algorithm| proved.contains(algorithm)), "{size} ranks");
    }
}

#[test]
fn slices_move_no_more_than_a_ring() {
    let ops = vec![Op::AllReduce { count: 7 << 20, reduction: Reduction::Sum }; 7];
    for schedule in plan(&ops, Tuning::NETWORK) {
        assert_eq!((schedule.algorithm, schedule.elements_sent()), (Algorithm::FoldSlices, (2 * 6) << 20));
    }
}

#[test]
fn the_checker_finds_planted_flaws() {
    let tuning = Tuning { segment_bytes: 8, lag: 1, latency_bytes: 8 };
    let flaw = |op: Op, plant: fn(&mut Schedule)| {
        let ops = vec![op; 3];
        let mut schedules = plan(&ops, tuning);
        plant(&mut schedules[1]);
        prove(&ops, &schedules).unwrap_err()
    };
    fn operands(schedule: &mut Schedule) -> &mut Vec<Operand> {
        let Arrival::Fold { operands, .. } = &mut schedule.rounds[0].arrivals[0] else { panic!() };
        operands
    }
    let sum = || Op::AllReduce { count: 1, reduction: Reduction::Sum };
    let wrong = |found: &[usize]| Flaw::WrongResult {
        rank: 1,
        index: 0,
        found: found.iter().map(|&rank| (rank, 0)).collect(),
    };

    assert_eq!(flaw(sum(), |schedule| operands(schedule).swap(1, 2)), wrong(&[0, 2, 1]));
    assert_eq!(
        flaw(sum(), |schedule| operands(schedule).push(Operand::Own(Span::input(0, 1)))),
        wrong(&[0, 1, 2, 1])
    );
    assert_eq!(flaw(sum(), |schedule| operands(schedule).truncate(2)), Flaw::Unreceived { from: 2, to: 1 });
    assert_eq!(
        flaw(sum(), |schedule| schedule.rounds[0].sends.truncate(1)),
        Flaw::Deadlock { stuck: vec![0] }
    );
    assert_eq!(
        flaw(sum(), |schedule| schedule.rounds[0].sends[0].span.len = 0),
        Flaw::UnequalMessage { from: 1, to: 2 }
    );
    let fold_again = |schedule: &mut Schedule| {
        let into = Span::output(0, 1);
        schedule.rounds[0].arrivals.push(Arrival::Fold { operands: vec![Operand::Own(into); 2], into });
    };
    assert_eq!(flaw(sum(), fold_again), Flaw::NotOneLeftFold { rank: 1 });

    let barrier = vec![Op::Barrier; 3];
    let mut short = plan(&barrier, tuning);
    short.iter_mut().for_each(|schedule| schedule.rounds.truncate(1));
    assert_eq!(prove(&barrier, &short), Err(Flaw::LeftEarly { rank: 0 }));
}
