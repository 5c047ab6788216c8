//! Lowers Fourier transforms. One over several dimensions transforms the rows along each in turn.

use super::{Emitter, filled, inverse};
use crate::error::{Result, listed, require};
use crate::program::compile::body::Array;
use crate::program::compile::compute::Compute;
use crate::program::graph::FftKind;
use crate::program::kernel::fourier::Fourier;
use crate::tensor::{ElementType, Shape};

impl Emitter {
    pub(in crate::program::compile) fn fft(
        &mut self,
        input: &Array,
        kind: FftKind,
        lengths: &[usize],
    ) -> Result<Array> {
        let element_type = input.element_type();
        let takes_reals = kind == FftKind::RealForward;
        require!(
            matches!(element_type.real(), ElementType::F32 | ElementType::F64)
                && element_type.is_complex() != takes_reals,
            "this transform takes {}, but the input is {}",
            if takes_reals { "f32 or f64" } else { "c64 or c128" },
            input.shape
        );
        require!(
            (1..=input.rank()).contains(&lengths.len()),
            "{} cannot be transformed along {} dimensions",
            input.shape,
            lengths.len()
        );
        let (first, last) = (input.rank() - lengths.len(), input.rank() - 1);
        let whole = [&input.dimensions()[..first], lengths].concat();
        // The transform of real numbers is symmetric, so only its first half is stored.
        let mut half = whole.clone();
        half[last] = if whole[last] == 0 { 0 } else { whole[last] / 2 + 1 };
        let (expected, result) = match kind {
            FftKind::Forward | FftKind::Inverse => (&whole, Shape::new(element_type, &whole)?),
            FftKind::RealForward => (&whole, Shape::new(element_type.complex(), &half)?),
            FftKind::RealInverse => (&half, Shape::new(element_type.real(), &whole)?),
        };
        require!(
            input.dimensions() == expected,
            "for the lengths [{}] the input must be [{}], but is {}",
            listed(lengths),
            listed(expected),
            input.shape
        );
        if result.element_count() == 0 {
            return filled(&self.integer(result.element_type(), 0)?, result.dimensions());
        }
        let mut passes = Vec::from_iter((first..last).map(|axis| (axis, kind.of_complex_numbers())));
        passes.insert(if kind == FftKind::RealInverse { passes.len() } else { 0 }, (last, kind));
        let mut array = input.clone();
        for (axis, kind) in passes {
            let order = Vec::from_iter((0..=last).filter(|&it| it != axis).chain([axis]));
            let rows = self.dense(&array.transpose(&order)?);
            let element_type = if axis == last { result.element_type() } else { rows.element_type() };
            let shape = Shape::new(element_type, rows.dimensions())?
                .with_dimension(last, result.dimensions()[axis])?;
            let fourier = Fourier::new(kind, whole[axis], element_type.real());
            array = self
                .step(Compute::Fourier(Box::new(fourier)), vec![rows], &shape)
                .transpose(&inverse(&order))?;
        }
        Ok(array)
    }
}
