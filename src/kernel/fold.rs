//! The left fold of several arrays, in one pass over memory.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::arithmetic::{
    Add, And, Arithmetic, Maximum, Minimum, Multiply, Operator, Or, Stored, Xor, instantiate,
};
use super::{Reduction, stream, vectorized};
use crate::error::{Result, error};
use crate::tensor::{ElementType, Exact, Number};

/// Elements folded at a time, few enough that their totals stay in the first-level cache.
const BLOCK: usize = 512;

/// The arrays to fold, in order, each as long as the output.
#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    pub count: usize,
    /// What a mean divides by.
    pub ranks: usize,
    /// The result will have left the cache before it is read.
    pub streams: bool,
    /// Gives an operand, or `None` for one that the output holds now.
    pub get: &'a dyn Fn(usize) -> Option<&'a [u8]>,
}

/// A reduction's loop for one element type.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fold(Kernel);

type Kernel = fn(Operands<'_>, &mut [u8]);

impl Fold {
    /// Fails if the reduction makes no sense for the type.
    pub(crate) fn new(reduction: Reduction, element_type: ElementType) -> Result<Self> {
        use ElementType::{C64, C128, F16, F32, F64, Pred};
        use Reduction as R;
        let kernel: Option<Kernel> = match (reduction.in_order(), element_type) {
            (R::Sum, F16) => Some(fold_f16::<Add, false>),
            (R::Mean, F16) => Some(fold_f16::<Add, true>),
            (R::Product, F16) => Some(fold_f16::<Multiply, false>),
            (R::Min, F16) => Some(fold_f16::<Minimum, false>),
            (R::Max, F16) => Some(fold_f16::<Maximum, false>),
            (R::Mean, ElementType::Bf16) => Some(fold::<bf16, Add, true>),
            (R::Mean, F32 | C64) => Some(fold::<f32, Add, true>),
            (R::Mean, F64 | C128) => Some(fold::<f64, Add, true>),
            (R::Mean, _) => None,
            (R::Or, _) | (R::Sum | R::Max, Pred) => {
                instantiate!(bitwise element_type, T => fold::<T, Or, false>, Kernel)
            }
            (R::And, _) | (R::Product | R::Min, Pred) => {
                instantiate!(bitwise element_type, T => fold::<T, And, false>, Kernel)
            }
            (R::Xor, _) => instantiate!(bitwise element_type, T => fold::<T, Xor, false>, Kernel),
            (R::Sum, _) => instantiate!(numeric element_type, T => fold::<T, Add, false>, Kernel),
            (R::Product, _) => instantiate!(numeric element_type, T => fold::<T, Multiply, false>, Kernel),
            (R::Min, _) => instantiate!(ordered element_type, T => fold::<T, Minimum, false>, Kernel),
            (R::Max, _) => instantiate!(ordered element_type, T => fold::<T, Maximum, false>, Kernel),
            (R::SumAnyOrder | R::ProductAnyOrder | R::MeanAnyOrder, _) => None,
        };
        let refusal =
            || error!(InvalidArgument, "the reduction {reduction} is not defined for {element_type}");
        kernel.map(Self).ok_or_else(refusal)
    }

    /// Folds two or more operands into `output`.
    #[inline]
    pub(crate) fn apply(self, operands: Operands<'_>, output: &mut [u8]) {
        debug_assert!(operands.count >= 2, "one operand is a copy, which keeps a NaN's bits");
        if !output.is_empty() {
            self.0(operands, output);
        }
    }
}

#[inline(always)]
fn finish<W: Arithmetic, const MEAN: bool>(total: W, count: W) -> W {
    if MEAN { total.divide(count) } else { total }.canonical()
}

fn fold<T, O, const MEAN: bool>(operands: Operands<'_>, output: &mut [u8])
where
    T: Stored<Wide: Number>,
    O: Operator<T::Wide>,
{
    let output: &mut [T] = cast_slice_mut(output);
    let operand = |index| (operands.get)(index).map(cast_slice::<u8, T>);
    let count = T::Wide::from_exact(Exact::Unsigned(operands.ranks as u64));
    vectorized(
        #[inline(always)]
        || {
            if operands.count == 2 {
                return fold_pair::<T, O, MEAN>(operand(0), operand(1), count, operands.streams, output);
            }
            let mut totals = [T::Wide::zeroed(); BLOCK];
            for (block, output) in output.chunks_mut(BLOCK).enumerate() {
                let totals = &mut totals[..output.len()];
                let values = |index| operand(index).map_or(&*output, |values| &values[block * BLOCK..]);
                for ((total, first), second) in totals.iter_mut().zip(values(0)).zip(values(1)) {
                    *total = O::apply(first.widen(), second.widen());
                }
                for index in 2..operands.count {
                    for (total, value) in totals.iter_mut().zip(values(index)) {
                        *total = O::apply(*total, value.widen());
                    }
                }
                for (result, &total) in output.iter_mut().zip(&*totals) {
                    *result = T::narrow(finish::<_, MEAN>(total, count));
                }
            }
        },
    );
}

#[inline(always)]
fn fold_pair<T: Stored, O: Operator<T::Wide>, const MEAN: bool>(
    first: Option<&[T]>,
    second: Option<&[T]>,
    count: T::Wide,
    streams: bool,
    output: &mut [T],
) {
    match (first, second) {
        (Some(first), Some(second)) => {
            let combine = |first: T, second: T| {
                T::narrow(finish::<_, MEAN>(O::apply(first.widen(), second.widen()), count))
            };
            if streams {
                return stream::write(
                    output,
                    #[inline(always)]
                    |start, run| {
                        let (first, second) = (&first[start..][..run.len()], &second[start..][..run.len()]);
                        for index in 0..run.len() {
                            run[index] = combine(first[index], second[index]);
                        }
                    },
                );
            }
            for ((result, &first), &second) in output.iter_mut().zip(first).zip(second) {
                *result = combine(first, second);
            }
        }
        // Every operator is commutative to the bit, once NaN is canonical.
        (Some(other), None) | (None, Some(other)) => {
            for (result, other) in output.iter_mut().zip(other) {
                *result = T::narrow(finish::<_, MEAN>(O::apply(result.widen(), other.widen()), count));
            }
        }
        (None, None) => unreachable!("the output holds at most one operand"),
    }
}

/// Converts a block at a time, which is how the CPU's own f16 instructions are reached.
fn fold_f16<O: Operator<f32>, const MEAN: bool>(operands: Operands<'_>, output: &mut [u8]) {
    let output: &mut [f16] = cast_slice_mut(output);
    let (mut totals, mut widened) = ([0f32; BLOCK], [0f32; BLOCK]);
    vectorized(
        #[inline(always)]
        || {
            for (block, output) in output.chunks_mut(BLOCK).enumerate() {
                let (totals, widened) = (&mut totals[..output.len()], &mut widened[..output.len()]);
                let values = |index| match (operands.get)(index) {
                    Some(bytes) => &cast_slice::<u8, f16>(bytes)[block * BLOCK..][..output.len()],
                    None => &*output,
                };
                values(0).convert_to_f32_slice(totals);
                for index in 1..operands.count {
                    values(index).convert_to_f32_slice(widened);
                    for (total, &value) in totals.iter_mut().zip(&*widened) {
                        *total = O::apply(*total, value);
                    }
                }
                for total in totals.iter_mut() {
                    *total = finish::<_, MEAN>(*total, operands.ranks as f32);
                }
                output.convert_from_f32_slice(totals);
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::model;
    use crate::tensor::{Storage, Tensor};

    fn folded(reduction: Reduction, inputs: &[Tensor], in_place: Option<usize>) -> Vec<u8> {
        let mut output = Storage::new(inputs[0].as_bytes().len()).unwrap();
        if let Some(index) = in_place {
            output.copy_from_slice(inputs[index].as_bytes());
        }
        let get = |index: usize| (Some(index) != in_place).then(|| inputs[index].as_bytes());
        let fold = Fold::new(reduction, inputs[0].shape().element_type()).unwrap();
        let operands = Operands { count: inputs.len(), ranks: inputs.len(), streams: false, get: &get };
        let mut streamed = Storage::new(output.len()).unwrap();
        streamed.copy_from_slice(&output);
        fold.apply(operands, &mut output);
        fold.apply(Operands { streams: true, ..operands }, &mut streamed);
        assert!(*streamed == *output);
        output.to_vec()
    }

    #[test]
    fn every_kernel_gives_the_models_bits() {
        let mut random = fastrand::Rng::with_seed(1);
        for (reduction, element_type) in model::defined_reductions() {
            for (count, len) in [(2, 1), (2, 1100), (3, 513), (7, 67)] {
                let inputs: Vec<_> =
                    (0..count).map(|_| model::random(&mut random, element_type, len)).collect();
                let expected = model::reduce(reduction, &inputs);
                for in_place in [None, Some(0), Some(count - 1)] {
                    assert!(
                        folded(reduction, &inputs, in_place) == expected,
                        "{reduction} {element_type} x{count}"
                    );
                }
            }
        }
    }

    #[test]
    fn f16_is_exact_over_its_whole_range() {
        let every: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).collect();
        let rotated =
            |by: usize| Tensor::new(&[every.len()], &[&every[by..], &every[..by]].concat()).unwrap();
        for inputs in [vec![rotated(0), rotated(1)], vec![rotated(0), rotated(77), rotated(0x8001)]] {
            assert!(folded(Reduction::Sum, &inputs, None) == model::reduce(Reduction::Sum, &inputs));
        }
    }

    #[test]
    fn the_corners_are_as_documented() {
        let fold = |reduction, values: &[f32]| {
            let inputs: Vec<_> = values.iter().map(|&value| Tensor::new(&[], &[value]).unwrap()).collect();
            u32::from_le_bytes(folded(reduction, &inputs, None).try_into().unwrap())
        };
        assert_eq!(fold(Reduction::Sum, &[-0.0, -0.0]), (-0f32).to_bits());
        assert_eq!(fold(Reduction::Sum, &[1e8, 1.0, -1e8]), 0);
        assert_eq!(fold(Reduction::Min, &[0.0, -0.0]), (-0f32).to_bits());
        assert_eq!(fold(Reduction::Max, &[-0.0, 0.0]), 0);
        assert_eq!(fold(Reduction::Max, &[1.0, -f32::NAN, 2.0]), 0x7fc0_0000);
    }

    #[test]
    fn exactly_the_senseless_pairs_are_refused() {
        let defined: Vec<_> = model::defined_reductions().collect();
        for reduction in Reduction::IN_ORDER {
            for element_type in ElementType::ALL {
                assert_eq!(
                    Fold::new(reduction, element_type).is_ok(),
                    defined.contains(&(reduction, element_type))
                );
            }
        }
    }
}
