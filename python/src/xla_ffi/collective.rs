//! What one of XLA's collectives does, as calls on its group.

use crossrep::untyped::{Buffers, Call, UntypedGroup};
use crossrep::{Collective as _, ElementType, Reduction, Result};

use super::arrays::{Arrays, Input, Output};
use super::frame::Frame;
use super::ragged;
use crate::call::reduction_named;
use crate::errors::invalid;

/// An all-to-all whose blocks are separate arrays joins them for one call if each has at most this many bytes.
const JOINED_BLOCK_BYTES_MAX: usize = 16 << 10;

/// A collective, as the attributes of its custom call describe it.
pub(super) struct Collective {
    op: Op,
    /// The program's name and the operands' shapes. Ranks compare it, and errors show it.
    label: String,
}

enum Op {
    /// The same call on each operand, which gives the result of the same number.
    OnEach(Call),
    /// An all-to-all with a result for each rank. It has an operand for each rank, or one that holds all blocks.
    AllToAll,
    /// A broadcast whose last operand has the root for each of the others.
    BroadcastFromRoots,
    RaggedAllToAll,
}

impl Collective {
    pub(super) fn read(frame: &Frame<'_>) -> Result<Self> {
        let reduction = || -> Result<Reduction> {
            let name = frame.text("reduction")?;
            reduction_named(name).ok_or_else(|| invalid(format_args!("there is no reduction named {name:?}")))
        };
        let op = match frame.text("op")? {
            "all-reduce" => Op::OnEach(Call::AllReduce { reduction: reduction()? }),
            "reduce-scatter" => Op::OnEach(Call::ReduceScatter { reduction: reduction()? }),
            "all-gather" => Op::OnEach(Call::AllGather),
            "collective-broadcast" => Op::OnEach(Call::Broadcast { root: 0 }),
            "collective-permute" => {
                let pairs = frame.integers("pairs")?.chunks_exact(2);
                Op::OnEach(Call::Permute {
                    pairs: pairs.map(|it| (it[0] as usize, it[1] as usize)).collect(),
                })
            }
            "all-to-all" => Op::AllToAll,
            "broadcast-from-roots" => Op::BroadcastFromRoots,
            "ragged-all-to-all" => Op::RaggedAllToAll,
            unknown => return Err(invalid(format_args!("there is no collective named {unknown:?}"))),
        };
        Ok(Self { op, label: frame.text("label")?.to_owned() })
    }

    /// Blocks until this rank's results are written.
    pub(super) fn run(&self, group: &UntypedGroup, arrays: &mut Arrays<'_>) -> Result<()> {
        let Arrays { inputs, outputs } = arrays;
        match &self.op {
            Op::OnEach(call) => self.on_each(group, call, inputs, outputs),
            Op::AllToAll => self.all_to_all(group, inputs, outputs),
            Op::BroadcastFromRoots => self.broadcast_from_roots(group, inputs, outputs),
            Op::RaggedAllToAll => ragged::all_to_all(group, &self.label, inputs, outputs),
        }
    }

    fn on_each(
        &self,
        group: &UntypedGroup,
        call: &Call,
        inputs: &[Input<'_>],
        outputs: &mut [Output<'_>],
    ) -> Result<()> {
        self.check(inputs.len() == outputs.len())?;
        let pairs = inputs.iter().zip(outputs);
        let tensors = pairs.map(|(input, output)| {
            (input.shape.element_type(), Buffers::separate(input.bytes, output.bytes))
        });
        group.exchange_fused(call, tensors.collect(), &self.label)
    }

    fn all_to_all(
        &self,
        group: &UntypedGroup,
        inputs: &[Input<'_>],
        outputs: &mut [Output<'_>],
    ) -> Result<()> {
        let (rank, size) = (group.rank(), group.size());
        self.check(outputs.len() == size)?;
        let block_bytes = outputs[0].bytes.len();
        self.check(outputs.iter().all(|output| output.bytes.len() == block_bytes))?;
        if block_bytes == 0 {
            return Ok(());
        }
        let blocks = Vec::from_iter(inputs.iter().flat_map(|input| input.bytes.chunks(block_bytes)));
        self.check(blocks.len() == size && blocks.iter().all(|block| block.len() == block_bytes))?;

        if block_bytes <= JOINED_BLOCK_BYTES_MAX {
            let mut received = vec![0; size * block_bytes];
            exchange_bytes(group, &Call::AllToAll, &self.label, &blocks.concat(), &mut received)?;
            for (output, block) in outputs.iter_mut().zip(received.chunks(block_bytes)) {
                output.bytes.copy_from_slice(block);
            }
            return Ok(());
        }
        // Large blocks go straight into place. In each step, every rank sends to the one that is `distance` ahead.
        outputs[rank].bytes.copy_from_slice(blocks[rank]);
        for distance in 1..size {
            let call = Call::Permute { pairs: (0..size).map(|it| (it, (it + distance) % size)).collect() };
            let (target, source) = ((rank + distance) % size, (rank + size - distance) % size);
            exchange_bytes(group, &call, &self.label, blocks[target], outputs[source].bytes)?;
        }
        Ok(())
    }

    fn broadcast_from_roots(
        &self,
        group: &UntypedGroup,
        inputs: &[Input<'_>],
        outputs: &mut [Output<'_>],
    ) -> Result<()> {
        self.check(inputs.len() == outputs.len() + 1)?;
        let roots = inputs[outputs.len()].indices("root of a broadcast")?;
        self.check(roots.len() == outputs.len())?;
        for ((input, output), root) in inputs.iter().zip(outputs).zip(roots) {
            exchange_bytes(group, &Call::Broadcast { root }, &self.label, input.bytes, output.bytes)?;
        }
        Ok(())
    }

    /// Fails unless the operands and the results suit the op.
    fn check(&self, do_arrays_fit: bool) -> Result<()> {
        if do_arrays_fit {
            return Ok(());
        }
        Err(invalid(format_args!("the operands and results do not suit the collective in {}", self.label)))
    }
}

/// Makes a call that only moves data, to which the element type makes no difference.
pub(super) fn exchange_bytes(
    group: &UntypedGroup,
    call: &Call,
    label: &str,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    group.exchange_fused(call, vec![(ElementType::U8, Buffers::separate(input, output))], label)
}
