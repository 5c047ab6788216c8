//! Fusions: chains of element-wise ops that run a block of elements at a time, so that the values between the ops stay
//! in the cache.

use bytemuck::{Pod, Zeroable};

pub(crate) use super::blocks::Operands;
use super::blocks::{BlockReader, Blocking};
use super::elementwise::{Kernel, Operation};
use super::movement::{ArrayRef, repeat};
use super::registers::{Register, Registers, Workspace};
use super::team::{Team, units_per_piece};
use crate::error::Result;
use crate::tensor::ElementType;

/// The most elements that a fusion takes at once.
pub(crate) const BLOCK_LEN: usize = 1024;
/// A fusion with more registers than this takes half as many, so that they all stay in the first-level cache.
const FULL_REGISTERS_MAX: usize = 4;
/// Up to this many elements, of up to this many sources that need no copy, are one block with no planning.
const SHORT_LEN_MAX: usize = BLOCK_LEN / 2;
const SHORT_SOURCES_MAX: usize = 6;

/// The bytes of one element of any type, aligned for it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(16))]
pub(crate) struct Scalar(pub(crate) [u8; 16]);

impl Scalar {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        let mut scalar = Self::zeroed();
        scalar.0[..bytes.len()].copy_from_slice(bytes);
        scalar
    }
}

/// One value of a fusion.
#[derive(Clone, Debug)]
pub(crate) enum Term {
    /// The fusion's input with this index.
    Input(usize),
    /// The bytes of one element.
    Constant(Vec<u8>),
    /// An op on earlier terms.
    Apply {
        operation: Operation,
        kernel: Kernel,
        /// The indices of those terms, each with the type as which it is read.
        operands: Vec<(usize, ElementType)>,
        result: ElementType,
    },
}

/// Where a value lies while a fusion runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    Input(u32),
    Constant(u32),
    Register(u32),
    Output(u32),
}

/// One op of a fusion, with the places of its values.
#[derive(Debug)]
pub(crate) struct FusedOp {
    pub(crate) operation: Operation,
    pub(crate) kernel: Kernel,
    pub(crate) operands: [Option<(Place, ElementType)>; 3],
    pub(crate) target: Place,
    pub(crate) result: ElementType,
    /// The bytes of one element of the result, and of all the operands together.
    sizes: (u8, u8),
}

/// A list of element-wise ops with its registers allocated, ready to run on any number of blocks.
#[derive(Debug)]
pub(crate) struct Fusion {
    pub(crate) ops: Vec<FusedOp>,
    /// Each with its size.
    pub(crate) constants: Vec<(Scalar, usize)>,
    register_count: usize,
    /// Where each result lies. It is copied at the end, unless that is its own output.
    pub(crate) results: Vec<Place>,
}

impl Fusion {
    /// Leaves out the terms that no result needs, and lets the others share a register unless they are live together.
    pub(crate) fn new(terms: &[Term], results: &[usize]) -> Self {
        let mut fusion =
            Self { ops: Vec::new(), constants: Vec::new(), register_count: 0, results: Vec::new() };
        let mut places: Vec<Option<Place>> = vec![None; terms.len()];
        let mut free = Vec::new();
        for (output, &result) in (0..).zip(results) {
            if matches!(terms[result], Term::Apply { .. }) {
                places[result].get_or_insert(Place::Output(output));
            }
            let place = *places[result].get_or_insert_with(|| fusion.place_for(&terms[result], &mut free));
            fusion.results.push(place);
        }
        // Going backwards, a term takes its register at its last use, and frees it where the term is computed.
        for (index, term) in terms.iter().enumerate().rev() {
            let (&Term::Apply { operation, kernel, ref operands, result }, Some(target)) =
                (term, places[index])
            else {
                continue;
            };
            let sizes = (result.size() as u8, operands.iter().map(|(_, it)| it.size() as u8).sum());
            let operands = std::array::from_fn(|position| {
                let &(operand, element_type) = operands.get(position)?;
                let place =
                    places[operand].get_or_insert_with(|| fusion.place_for(&terms[operand], &mut free));
                Some((*place, element_type))
            });
            fusion.ops.push(FusedOp { operation, kernel, operands, target, result, sizes });
            if let Place::Register(register) = target {
                free.push(register);
            }
        }
        fusion.ops.reverse();
        fusion.ops.shrink_to_fit();
        fusion
    }

    /// The fusion that gives its only input unchanged.
    pub(crate) fn identity() -> Self {
        Self::new(&[Term::Input(0)], &[0])
    }

    fn place_for(&mut self, term: &Term, free: &mut Vec<u32>) -> Place {
        match term {
            &Term::Input(input) => Place::Input(input as u32),
            Term::Constant(bytes) => {
                self.constants.push((Scalar::new(bytes), bytes.len()));
                Place::Constant(self.constants.len() as u32 - 1)
            }
            Term::Apply { .. } => Place::Register(free.pop().unwrap_or_else(|| {
                self.register_count += 1;
                self.register_count as u32 - 1
            })),
        }
    }

    /// The most elements in one of its blocks.
    pub(super) fn block_len(&self) -> usize {
        if self.register_count > FULL_REGISTERS_MAX { BLOCK_LEN / 2 } else { BLOCK_LEN }
    }

    /// About how long it takes one thread for this many elements.
    pub(crate) fn nanos(&self, count: usize) -> usize {
        count.saturating_mul(self.ops.len() + 2) / 12
    }

    /// Computes `len` elements of each result. An input has as many, or one that stands for all. `len` is at most
    /// [`BLOCK_LEN`].
    pub(crate) fn apply(
        &self,
        inputs: &[&[u8]],
        len: usize,
        registers: &mut Registers,
        outputs: &mut [&mut [u8]],
    ) {
        let registers = registers.first(self.register_count);
        for op in &self.ops {
            let (size, operand_bytes) = (usize::from(op.sizes.0), usize::from(op.sizes.1));
            let mut register = Register::default();
            let mut output: &mut [u8] = &mut [];
            match op.target {
                Place::Output(index) => std::mem::swap(&mut output, &mut outputs[index as usize]),
                Place::Register(index) => std::mem::swap(&mut register, &mut registers[index as usize]),
                Place::Input(_) | Place::Constant(_) => {}
            }
            let operand = |position: usize| match op.operands[position] {
                Some((place, _)) => self.value(place, inputs, registers, outputs),
                None => &[],
            };
            let operands = [operand(0), operand(1), operand(2)];
            // If every operand is one element, so is the result.
            let is_single = operands[0].len() + operands[1].len() + operands[2].len() == operand_bytes;
            let bytes = if is_single { size } else { len * size };
            match op.target {
                Place::Output(index) => {
                    (op.kernel)(operands, &mut output[..bytes]);
                    if bytes < output.len() {
                        repeat(&Scalar::new(&output[..size]).0[..size], output);
                    }
                    outputs[index as usize] = output;
                }
                Place::Register(index) => {
                    (op.kernel)(operands, register.resized(bytes));
                    std::mem::forget(std::mem::replace(&mut registers[index as usize], register));
                }
                Place::Input(_) | Place::Constant(_) => {}
            }
        }
        for (index, &place) in self.results.iter().enumerate() {
            if place != Place::Output(index as u32) {
                let output = std::mem::take(&mut outputs[index]);
                repeat(self.value(place, inputs, registers, outputs), output);
                outputs[index] = output;
            }
        }
    }

    #[inline(always)]
    fn value<'a>(
        &'a self,
        place: Place,
        inputs: &[&'a [u8]],
        registers: &'a [Register],
        outputs: &'a [&mut [u8]],
    ) -> &'a [u8] {
        match place {
            Place::Input(index) => inputs[index as usize],
            Place::Constant(index) => {
                let (scalar, size) = &self.constants[index as usize];
                &scalar.0[..*size]
            }
            Place::Register(index) => registers[index as usize].bytes(),
            Place::Output(index) => outputs[index as usize],
        }
    }

    /// The `len` elements of its only result. They are borrowed if they are those of an input.
    #[inline]
    pub(super) fn only_result<'a>(
        &self,
        inputs: &[&'a [u8]],
        (len, size): (usize, usize),
        terms: &mut Registers,
        store: &'a mut Register,
    ) -> &'a [u8] {
        if let [Place::Input(index)] = *self.results
            && inputs[index as usize].len() == len * size
        {
            return inputs[index as usize];
        }
        self.apply(inputs, len, terms, &mut [store.resized(len * size)]);
        store.bytes()
    }

    /// Fills the outputs with its results, for the `count` elements of each source.
    pub(crate) fn evaluate(
        &self,
        sources: &[ArrayRef<'_>],
        count: usize,
        outputs: &mut [&mut [u8]],
        team: &mut Team<'_>,
    ) -> Result<()> {
        if count <= SHORT_LEN_MAX && sources.len() <= SHORT_SOURCES_MAX {
            let mut inputs: [&[u8]; SHORT_SOURCES_MAX] = Default::default();
            let mut pairs = inputs.iter_mut().zip(sources);
            if pairs.all(|(input, source)| source.borrow(0, count).map(|bytes| *input = bytes).is_some()) {
                self.apply(&inputs, count, &mut team.workspace.terms, outputs);
                return Ok(());
            }
        }
        let blocking = Blocking::new(sources, count, self.block_len());
        in_pieces(team, self.nanos(count), count, blocking.unit_len(), outputs, |range, outputs, team| {
            let Workspace { loads, terms, .. } = &mut team.workspace;
            let mut reader = BlockReader::new(sources, loads);
            for (start, len) in blocking.blocks(range.clone()) {
                if len == range.len() {
                    self.apply(&reader.read(start, len), len, terms, outputs);
                    break;
                }
                team.signal.check()?;
                let mut blocks = split_off_front(outputs, len, range.end - start);
                self.apply(&reader.read(start, len), len, terms, &mut blocks);
            }
            Ok(())
        })
    }

    /// Folds the sources into `totals`, one row at a time and in order. Each total is as long as a row. The fusion takes
    /// the totals and then a row of each source, and gives the new totals.
    pub(crate) fn fold(
        &self,
        rows: &[ArrayRef<'_>],
        totals: &mut [&mut [u8]],
        team: &mut Team<'_>,
    ) -> Result<()> {
        let width = totals[0].len() / rows[0].size;
        let count = rows[0].view.count();
        let block_len = self.block_len();
        in_pieces(team, 4 * self.nanos(count), width, block_len, totals, |columns, totals, team| {
            let Workspace { loads, terms, stores, .. } = &mut team.workspace;
            let mut reader = BlockReader::new(rows, loads);
            // The fusion cannot write over its own operands, so it reads copies of the totals.
            let copies = stores.first(rows.len());
            for column in columns.clone().step_by(block_len) {
                let len = block_len.min(columns.end - column);
                let mut outputs = split_off_front(totals, len, columns.end - column);
                for start in (column..count).step_by(width) {
                    team.signal.check()?;
                    for (copy, total) in copies.iter_mut().zip(&outputs) {
                        copy.resized(total.len()).copy_from_slice(total);
                    }
                    let inputs: Operands<_> =
                        copies.iter().map(Register::bytes).chain(reader.read(start, len)).collect();
                    self.apply(&inputs, len, terms, &mut outputs);
                }
            }
            Ok(())
        })
    }
}

/// Takes the first `len` elements off each array, of the `count` that each has.
#[inline]
fn split_off_front<'a>(arrays: &mut [&'a mut [u8]], len: usize, count: usize) -> Operands<&'a mut [u8]> {
    let mut fronts = Operands::new();
    for array in arrays {
        // The size of an element is a power of two, so this needs no division.
        let bytes = len << (array.len().ilog2() - count.ilog2());
        let (front, rest) = std::mem::take(array).split_at_mut(bytes);
        *array = rest;
        fronts.push(front);
    }
    fronts
}

/// Cuts outputs of `count` elements each into pieces of whole units. `work` gets each piece's range and its part of
/// every output, which it may use up.
#[inline]
fn in_pieces(
    team: &mut Team<'_>,
    nanos: usize,
    count: usize,
    unit_len: usize,
    outputs: &mut [&mut [u8]],
    work: impl Fn(std::ops::Range<usize>, &mut [&mut [u8]], &mut Team<'_>) -> Result<()> + Sync,
) -> Result<()> {
    let threads = team.threads_for(nanos);
    if threads == 1 || count <= unit_len {
        return work(0..count, outputs, team);
    }
    let piece_len = units_per_piece(count.div_ceil(unit_len), threads) * unit_len;
    let piece = |start: usize| {
        let len = piece_len.min(count - start);
        (start..start + len, split_off_front(outputs, len, count - start))
    };
    let pieces = Vec::from_iter((0..count).step_by(piece_len).map(piece));
    team.each(threads, pieces.into_iter(), |(range, mut outputs), team| work(range, &mut outputs, team))
}
