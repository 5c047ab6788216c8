//! The bits that reductions give.

use std::fmt::Debug;

use crossrep::client::{self, Client};
use crossrep::graph::{Builder, Groups};
use crossrep::{Complex32, Complex64, Element, Shape, Tensor, bf16, f16};

use super::*;

const SIZES: [usize; 4] = [2, 3, 5, 8];

/// Past the last switch of algorithm. Two ranks make theirs at 4 MiB, and write past the cache from 8 MiB.
fn bytes_max(size: usize) -> usize {
    if size == 2 { 8 << 20 } else { 1 << 20 }
}

/// One tensor for each rank, and their sum as the left fold in `f32`, rounded once.
struct Sum<T> {
    inputs: Vec<Vec<T>>,
    expected: Vec<T>,
}

impl<T: Element + bytemuck::Pod> Sum<T> {
    fn new(size: usize, narrow: fn(f32) -> T, widen: fn(T) -> f32) -> Self {
        let (mut random, len) = (fastrand::Rng::with_seed(size as u64), bytes_max(size) / size_of::<T>() + 1);
        let mut inputs: Vec<Vec<T>> = Vec::new();
        for rank in 0..size {
            // At even places rank 2 takes back a huge value of rank 0, which bares the rounding in between.
            let value = |index: usize| match (rank, index % 2) {
                (0, 0) => narrow(random.f32() * 1e9),
                (2, 0) => narrow(-widen(inputs[0][index])),
                _ => narrow((random.f32() - 0.5) * (1 << random.u32(..12)) as f32),
            };
            let input = (0..len).map(value).collect();
            inputs.push(input);
        }
        let fold = |order: &[usize], index: usize| {
            narrow(
                order.iter().map(|&rank| widen(inputs[rank][index])).reduce(|sum, next| sum + next).unwrap(),
            )
        };
        let mut order: Vec<usize> = (0..size).collect();
        let expected: Vec<T> = (0..len).map(|index| fold(&order, index)).collect();
        order.rotate_right(1);
        let order_shows = (0..1000).any(|index| widen(fold(&order, index)) != widen(expected[index]));
        assert!(order_shows || size == 2, "another order would pass too");
        Self { inputs, expected }
    }

    /// Every power of two and the lengths beside it, so that each switch of algorithm has some on both sides.
    fn lens(&self) -> impl Iterator<Item = usize> {
        let powers = (0..=self.expected.len().ilog2()).map(|exponent| 1 << exponent);
        powers.flat_map(|power| [power - 1, power, power + 1])
    }

    #[track_caller]
    fn check(&self, found: &[T], start: usize) {
        let bits = bytemuck::cast_slice::<T, u8>;
        let is_right = bits(found) == bits(&self.expected[start..][..found.len()]);
        assert!(is_right, "{}[{}] over {} ranks", T::TYPE, found.len(), self.inputs.len());
    }

    fn check_in(&self, group: &Communicator) -> Result<()> {
        let (rank, size) = (group.rank(), group.world_size());
        for len in self.lens() {
            let (input, mut output) = (&self.inputs[rank][..len], vec![T::zeroed(); len]);
            group.all_reduce_into(input, &mut output, Reduction::Sum)?;
            self.check(&output, 0);
            if !len.is_power_of_two() {
                continue;
            }
            output.copy_from_slice(input);
            group.all_reduce(&mut output, Reduction::Sum)?;
            self.check(&output, 0);
            output.copy_from_slice(input);
            group.reduce(&mut output, Reduction::Sum, size - 1)?;
            self.check(if rank == size - 1 { &output } else { &[] }, 0);
            let block = &mut output[..len / size];
            group.reduce_scatter_into(&input[..len / size * size], block, Reduction::Sum)?;
            self.check(block, len / size * rank);
        }
        Ok(())
    }

    /// Replicas on one worker have links within the process.
    fn check_as_program(&self, client: &Client) -> Result<()> {
        for len in self.lens() {
            let builder = Builder::new("sum", self.inputs.len());
            let input = builder.parameter(Shape::new(T::TYPE, &[len])?);
            let graph = builder.build(builder.all_reduce(input, Reduction::Sum, &Groups::all()))?;
            let inputs = self.inputs.iter().map(|input| Tensor::new(&[len], &input[..len]));
            let results = client.run(&graph, [inputs.collect::<Result<Vec<_>>>()?.into()])?;
            for tensor in results[0].tensors() {
                assert_eq!(tensor.shape().dimensions(), [len]);
                self.check(tensor.as_slice()?, 0);
            }
        }
        Ok(())
    }
}

fn check_everywhere<T: Element + bytemuck::Pod>(narrow: fn(f32) -> T, widen: fn(T) -> f32) {
    let client = Client::connect(client::Cluster::local()).unwrap();
    for size in SIZES {
        let sum = Sum::new(size, narrow, widen);
        Links::ALL.into_iter().for_each(|links| in_group(size, links, |group| sum.check_in(group)));
        sum.check_as_program(&client).unwrap();
    }
}

#[test]
fn f32_sums_are_the_left_fold_on_every_link_and_at_every_size() {
    check_everywhere(|value| value, |value| value);
}

#[test]
fn bf16_sums_are_the_left_fold_on_every_link_and_at_every_size() {
    check_everywhere(bf16::from_f32, bf16::to_f32);
}

/// Rank `r` brings `inputs[r]`.
#[track_caller]
fn reduces_to<T: Element + PartialEq + Debug>(
    group: &Communicator,
    reduction: Reduction,
    inputs: [T; 3],
    expected: T,
) {
    let mut values = [inputs[group.rank()]; 5];
    group.all_reduce(&mut values, reduction).unwrap();
    assert_eq!(values, [expected; 5], "{reduction}");
}

#[test]
fn every_element_type_has_the_reductions_that_make_sense_for_it() {
    use Reduction::*;
    in_group(3, Links::Mixed, |group| {
        macro_rules! integers {
            ($($integer:ty),*) => {$(
                for (reduction, expected) in [(Sum, 21), (Product, 315), (Min, 5), (Max, 9), (And, 1), (Or, 15), (Xor, 11)] {
                    reduces_to::<$integer>(group, reduction, [7, 5, 9], expected as $integer);
                }
                reduces_to(group, Sum, [<$integer>::MAX, 1, 2], <$integer>::MIN + 2);
            )*};
        }
        integers!(i8, i16, i32, i64, u8, u16, u32, u64);
        for (reduction, expected) in [(Sum, 4.5), (Product, -15.0), (Min, -2.0), (Max, 5.0), (Mean, 1.5)] {
            let inputs = [1.5, -2.0, 5.0];
            reduces_to(group, reduction, inputs, expected);
            reduces_to(group, reduction, inputs.map(f64::from), f64::from(expected));
            reduces_to(group, reduction, inputs.map(f16::from_f32), f16::from_f32(expected));
            reduces_to(group, reduction, inputs.map(bf16::from_f32), bf16::from_f32(expected));
        }
        for (reduction, expected) in
            [(Sum, true), (Max, true), (Or, true), (Product, false), (Min, false), (Xor, false)]
        {
            reduces_to(group, reduction, [true, false, true], expected);
        }
        let inputs = [(1.0, 2.0), (0.0, 1.0), (2.0, 0.0)];
        reduces_to(group, Product, inputs.map(|(re, im)| Complex32::new(re, im)), Complex32::new(-4.0, 2.0));
        reduces_to(
            group,
            Mean,
            inputs.map(|(re, im)| Complex64::new(re.into(), im.into())),
            Complex64::new(1.0, 1.0),
        );

        let (mut floats, mut integers) = ([0.5 + group.rank() as f64], [1 << (20 * group.rank())]);
        group.allreduce_sum_f64(&mut floats)?;
        group.allreduce_sum_i64(&mut integers)?;
        assert_eq!((floats, integers), ([4.5], [1 << 40 | 1 << 20 | 1]));
        Ok(())
    });
}
