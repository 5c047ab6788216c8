//! One rank of the benchmark: it times out-of-place calls, and checks their results.

use std::hint::black_box;
use std::ops::DerefMut;
use std::time::{Duration, Instant};

use bytesize::ByteSize;

use super::{Args, Inputs, Memory, Op, name};
use crate::error::{Result, error, require};
use crate::system::limits;
use crate::{Collective, CollectiveExt, Communicator, Reduction, SharedBuffer};

const BATCHES: usize = 9;
const BATCH_TIME_MIN: Duration = Duration::from_millis(20);

pub(super) fn run(args: &Args) -> Result<()> {
    let group = Communicator::from_env()?;
    for &size in &args.bytes {
        let fits = size.as_u64().saturating_mul(2 * u64::from(args.ranks)) <= limits::memory_bytes();
        require!(fits, "{} ranks with two tensors of {size} each do not fit in memory", args.ranks);
        let case = Case::new(args, &group, size.as_u64() as usize);
        let seconds = match args.buffers {
            Memory::Private => case.measure(|len| Ok(vec![0.0; len])),
            Memory::Shared => case.measure(SharedBuffer::zeroed),
        };
        let time_us = seconds? * 1e6;
        if group.rank() == 0 {
            report(args, case.whole * size_of::<f32>(), time_us)?;
        }
    }
    group.close()
}

fn report(args: &Args, bytes: usize, time_us: f64) -> Result<()> {
    let (op, ranks, transport) = (name(args.op), args.ranks, name(args.transport));
    crate::cli::print(|output| {
        if args.json {
            let line = serde_json::json!({
                "op": op, "ranks": ranks, "transport": transport, "buffers": name(args.buffers),
                "inputs": name(args.inputs), "bytes": bytes, "time_us": time_us,
            });
            return writeln!(output, "{line}");
        }
        let (size, rate) = (ByteSize(bytes as u64).to_string(), bytes as f64 / time_us / 1e3);
        let inputs = if args.inputs == Inputs::Fresh { ", fresh inputs" } else { "" };
        writeln!(
            output,
            "{op}, {ranks} ranks, {transport}{inputs}: {size:>10} {time_us:>12.2} µs {rate:>8.2} GB/s"
        )
    })
}

struct Case<'a> {
    op: Op,
    inputs: Inputs,
    group: &'a Communicator,
    /// The elements in the larger of the input and the output.
    whole: usize,
    /// The elements in one rank's share of those.
    block: usize,
}

/// Differs from its neighbours in both directions, and has enough digits for a sum's order to show.
fn value(rank: usize, index: usize) -> f32 {
    (index % 8191) as f32 * 0.37 + rank as f32 * 1.1
}

/// Leaves the values as they are, but in no other core's cache.
fn rewrite(tensor: &mut [f32]) {
    let one = black_box(1.0);
    tensor.iter_mut().for_each(|element| *element *= one);
}

impl<'a> Case<'a> {
    fn new(&Args { op, inputs, .. }: &Args, group: &'a Communicator, bytes: usize) -> Self {
        let blocks = if matches!(op, Op::AllReduce | Op::Broadcast) { 1 } else { group.world_size() };
        let block = bytes.div_ceil(size_of::<f32>()).div_ceil(blocks);
        Self { op, inputs, group, whole: block * blocks, block }
    }

    /// Seconds: the median over batches of the slowest rank's mean.
    fn measure<B: DerefMut<Target = [f32]>>(&self, zeroed: fn(usize) -> Result<B>) -> Result<f64> {
        let input_len = if self.op == Op::AllGather { self.block } else { self.whole };
        let output_len = if self.op == Op::ReduceScatter { self.block } else { self.whole };
        let (mut input, mut output) = (zeroed(input_len)?, zeroed(output_len)?);
        input.iter_mut().enumerate().for_each(|(index, slot)| *slot = value(self.group.rank(), index));
        // Programs broadcast in place, so the root has nothing to copy.
        if self.op == Op::Broadcast && self.group.rank() == 0 {
            output.copy_from_slice(&input);
        }
        let mut batch = |calls: u32| {
            self.group.barrier()?;
            let mut seconds = self.time(calls, &mut input, &mut output)?.map(|time| time.as_secs_f64());
            self.group.all_reduce(&mut seconds, Reduction::Max).map(|()| seconds)
        };
        batch(1)?;
        let mut calls = 1;
        while matches!(batch(calls)?, [_, whole] if whole < BATCH_TIME_MIN.as_secs_f64()) {
            calls *= 2;
        }
        let timed = |_| batch(calls).map(|[timed, _]| timed);
        let mut times = (0..BATCHES).map(timed).collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        self.check(&output)?;
        Ok(times[BATCHES / 2] / f64::from(calls))
    }

    /// The time of the calls alone, and that of the whole batch.
    fn time(&self, calls: u32, input: &mut [f32], output: &mut [f32]) -> Result<[Duration; 2]> {
        let (start, mut untimed) = (Instant::now(), Duration::ZERO);
        for _ in 0..calls {
            if self.inputs == Inputs::Fresh {
                let pause = Instant::now();
                rewrite(if self.op == Op::Broadcast { output } else { input });
                // Or else one rank would time its wait for another's writing.
                self.group.barrier()?;
                untimed += pause.elapsed();
            }
            self.call(input, output)?;
        }
        let whole = start.elapsed();
        Ok([whole.saturating_sub(untimed), whole])
    }

    fn call(&self, input: &[f32], output: &mut [f32]) -> Result<()> {
        match self.op {
            Op::AllReduce => self.group.all_reduce_into(input, output, Reduction::Sum),
            Op::AllGather => self.group.all_gather_into(input, output),
            Op::ReduceScatter => self.group.reduce_scatter_into(input, output, Reduction::Sum),
            Op::AllToAll => self.group.all_to_all_into(input, output),
            Op::Broadcast => self.group.broadcast(output, 0),
        }
    }

    fn check(&self, output: &[f32]) -> Result<()> {
        let (rank, block) = (self.group.rank(), self.block);
        let sum =
            |index| (1..self.group.world_size()).fold(value(0, index), |sum, from| sum + value(from, index));
        let expected = |index| match self.op {
            Op::AllReduce => sum(index),
            Op::AllGather => value(index / block, index % block),
            Op::ReduceScatter => sum(rank * block + index),
            Op::AllToAll => value(index / block, rank * block + index % block),
            Op::Broadcast => value(0, index),
        };
        match (0..output.len()).find(|&index| output[index].to_bits() != expected(index).to_bits()) {
            Some(index) => Err(error!(Internal, "element {index} of rank {rank}'s result is wrong")),
            None => Ok(()),
        }
    }
}
