//! The kernels that convert between element types. [`Number`] has the rules.
//!
//! A loop for each pair of types would be slow to compile. So only the common pairs have their own, and
//! the others go through a small buffer of [`Exact`] values.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use num_complex::Complex32;

use super::loops::{Kernel, map};
use crate::collective::reduce::arithmetic::{Arithmetic, Stored};
use crate::collective::reduce::dispatch::instantiate;
use crate::tensor::number::Pred;
use crate::tensor::{ElementType, Exact, Number, with_number};

/// The number of values that go through the buffer at a time.
const BUFFER_LEN: usize = 32;

pub(crate) fn kernel(from: ElementType, to: ElementType) -> Kernel {
    use ElementType::{Bf16, C64, F16, F32, F64, U8};
    if from == to {
        return |[values, ..], output| output.copy_from_slice(values);
    }
    // A boolean is the byte 0 or 1.
    let from = if from == ElementType::Pred { U8 } else { from };
    match (from, to) {
        (Bf16, F32) => |[values, ..], output| map(values, output, bf16::widen),
        (F32, Bf16) => {
            |[values, ..], output| map(values, output, |value: f32| bf16::narrow(value.canonical()))
        }
        (F16, F32) => {
            |[values, ..], output| cast_slice::<u8, f16>(values).convert_to_f32_slice(cast_slice_mut(output))
        }
        (F32, F16) => |[values, ..], output| {
            cast_slice_mut::<u8, f16>(output).convert_from_f32_slice(cast_slice(values))
        },
        (U8, F32) => |[values, ..], output| map(values, output, |value: u8| f32::from(value)),
        (F64, F32) => |[values, ..], output| map(values, output, |value: f64| value as f32),
        (F32, C64) => directly::<f32, Complex32>,
        (C64, F32) => directly::<Complex32, f32>,
        _ => between_primitives(from, to)
            .unwrap_or_else(|| with_number!(from, From => with_number!(to, To => buffered::<From, To>))),
    }
}

/// The kernel from an integer, `f32` or `f64` to one of those or to a boolean. It is `None` for other pairs.
fn between_primitives(from: ElementType, to: ElementType) -> Option<Kernel> {
    let from_integer = instantiate!(integer from, From => {
        // An integer keeps its low bits, so the sign of the target makes no difference.
        instantiate!(unsigned to, To => directly::<From, To>, Kernel)
            .or(instantiate!(real to, To => directly::<From, To>, Kernel))
    }, Option<Kernel>);
    let from_real = instantiate!(real from, From => {
        instantiate!(wide_ordered to, To => directly::<From, To>, Kernel)
    }, Option<Kernel>);
    let to_boolean = instantiate!(unsigned from, From => directly::<From, Pred>, Kernel)
        .or(instantiate!(real from, From => directly::<From, Pred>, Kernel));
    if to == ElementType::Pred { to_boolean } else { from_integer.or(from_real).flatten() }
}

fn directly<From: Number, To: Number>([values, ..]: [&[u8]; 3], output: &mut [u8]) {
    for (result, &value) in cast_slice_mut(output).iter_mut().zip(cast_slice::<u8, From>(values)) {
        *result = To::from_exact(value.to_exact());
    }
}

/// Gives the same results as [`directly`], from one loop for each source type and one for each target type.
fn buffered<From: Number, To: Number>([values, ..]: [&[u8]; 3], output: &mut [u8]) {
    through_buffer(values, size_of::<From>(), read::<From>, output, size_of::<To>(), write::<To>);
}

#[inline(never)]
fn through_buffer(
    values: &[u8],
    value_bytes: usize,
    read: fn(&[u8], &mut [Exact]),
    output: &mut [u8],
    result_bytes: usize,
    write: fn(&[Exact], &mut [u8]),
) {
    let mut buffer = [Exact::Unsigned(0); BUFFER_LEN];
    for (values, output) in
        values.chunks(BUFFER_LEN * value_bytes).zip(output.chunks_mut(BUFFER_LEN * result_bytes))
    {
        read(values, &mut buffer);
        write(&buffer, output);
    }
}

fn read<T: Number>(values: &[u8], buffer: &mut [Exact]) {
    for (exact, value) in buffer.iter_mut().zip(cast_slice::<u8, T>(values)) {
        *exact = value.to_exact();
    }
}

fn write<T: Number>(buffer: &[Exact], output: &mut [u8]) {
    for (result, &exact) in cast_slice_mut::<u8, T>(output).iter_mut().zip(buffer) {
        *result = T::from_exact(exact);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::random::random_tensor;
    use crate::tensor::{Shape, Tensor};

    #[test]
    fn every_pair_of_types_follows_the_rules_for_single_values() {
        let mut random = fastrand::Rng::with_seed(1);
        for from in ElementType::ALL {
            let input = random_tensor(&mut random, from, 5 * BUFFER_LEN + 3);
            for to in ElementType::ALL.into_iter().filter(|&to| to != from) {
                let shape = Shape::new(to, input.shape().dimensions()).unwrap();
                let convert = |output: &mut [u8]| {
                    kernel(from, to)([input.as_bytes(), &[], &[]], output);
                    Ok(())
                };
                let output = Tensor::build(shape, convert).unwrap();
                for (value, found) in input.exact_values().zip(output.exact_values()) {
                    let mut bytes = vec![0; to.size()];
                    value.write(to, &mut bytes);
                    // As text, every NaN is the same, and the two zeros differ.
                    let expected = format!("{:?}", Exact::read(to, &bytes));
                    assert_eq!(format!("{found:?}"), expected, "{value:?} from {from} to {to}");
                }
            }
        }
    }
}
