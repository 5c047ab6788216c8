//! The Fourier transform of each row. RustFFT picks its loops by the CPU, so the bits may differ between kinds of CPU.

use std::fmt;
use std::sync::{Arc, OnceLock};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use num_complex::Complex;
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use rustfft::{Fft, FftDirection, FftNum, FftPlanner};

use super::Team;
use crate::error::Result;
use crate::program::graph::FftKind;
use crate::tensor::{ElementType, Shape};

/// A program keeps the plans of transforms up to this length. A longer one's tables would take too much memory.
const KEPT_LEN_MAX: usize = 4096;
/// A plan's tables, and a thread's scratch, each take at most this many complex numbers for each element of a row. The
/// worst is a prime length, which is done as a convolution of up to four times that.
const NUMBERS_PER_ELEMENT_MAX: usize = 12;
/// The most threads that share a transform's rows, which bounds their scratch.
const THREADS_MAX: usize = 16;

enum Plan<T> {
    Complex(Arc<dyn Fft<T>>),
    FromReals(Arc<dyn RealToComplex<T>>),
    ToReals(Arc<dyn ComplexToReal<T>>),
}

/// One kind of transform, for rows of one length.
pub(crate) struct Fourier {
    kind: FftKind,
    len: usize,
    /// `f32` or `f64`.
    real_type: ElementType,
    single_plan: OnceLock<Plan<f32>>,
    double_plan: OnceLock<Plan<f64>>,
}

impl fmt::Debug for Fourier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {}[{}]", self.kind, self.real_type, self.len)
    }
}

impl Fourier {
    /// `len` is that of a row, on the real side if there is one.
    pub(crate) fn new(kind: FftKind, len: usize, real_type: ElementType) -> Self {
        Self { kind, len, real_type, single_plan: OnceLock::new(), double_plan: OnceLock::new() }
    }

    pub(crate) fn scratch_bytes(&self, input: &Shape) -> u128 {
        let rows = input.element_count() / input.dimensions().last().map_or(1, |&len| len.max(1));
        (1 + rows.min(THREADS_MAX)) as u128
            * (NUMBERS_PER_ELEMENT_MAX * 2 * self.real_type.size()) as u128
            * self.len as u128
    }

    pub(crate) fn run(&self, input: &[u8], output: &mut [u8], team: &mut Team<'_>) -> Result<()> {
        match self.real_type {
            ElementType::F32 => {
                self.transform(&self.single_plan, cast_slice(input), cast_slice_mut(output), team)
            }
            _ => self.transform(&self.double_plan, cast_slice(input), cast_slice_mut(output), team),
        }
    }

    fn plan<T: FftNum>(&self) -> Plan<T> {
        match self.kind {
            FftKind::Forward => Plan::Complex(FftPlanner::new().plan_fft(self.len, FftDirection::Forward)),
            FftKind::Inverse => Plan::Complex(FftPlanner::new().plan_fft(self.len, FftDirection::Inverse)),
            FftKind::RealForward => Plan::FromReals(RealFftPlanner::new().plan_fft_forward(self.len)),
            FftKind::RealInverse => Plan::ToReals(RealFftPlanner::new().plan_fft_inverse(self.len)),
        }
    }

    /// A complex number is given as its two parts.
    fn transform<T: FftNum + Pod>(
        &self,
        kept: &OnceLock<Plan<T>>,
        input: &[T],
        output: &mut [T],
        team: &mut Team<'_>,
    ) -> Result<()> {
        let passing = OnceLock::new();
        let plan = if self.len <= KEPT_LEN_MAX { kept } else { &passing }.get_or_init(|| self.plan());
        let half = 2 * (self.len / 2 + 1);
        let (input_len, output_len, scratch_len) = match plan {
            Plan::Complex(fft) => (2 * self.len, 2 * self.len, fft.get_inplace_scratch_len()),
            Plan::FromReals(fft) => (self.len, half, fft.get_scratch_len()),
            Plan::ToReals(fft) => (half, self.len, fft.get_scratch_len()),
        };
        let is_inverse = self.kind.of_complex_numbers() == FftKind::Inverse;
        let scale = T::from_f64(1.0 / self.len as f64).expect("it is a float");
        let threads = team.threads_for(size_of_val(output) / 4).min(THREADS_MAX);
        let rows = super::team::units_per_piece(output.len() / output_len, threads);
        let pieces = input.chunks(rows * input_len).zip(output.chunks_mut(rows * output_len));
        team.each(threads, pieces, |(input, output), team| {
            let mut scratch = vec![Complex::new(T::zero(), T::zero()); scratch_len];
            // The transforms with a real side overwrite their input.
            let mut copy = Vec::new();
            for (input, output) in input.chunks(input_len).zip(output.chunks_mut(output_len)) {
                team.signal.check()?;
                match plan {
                    Plan::Complex(fft) => {
                        output.copy_from_slice(input);
                        fft.process_with_scratch(cast_slice_mut(output), &mut scratch);
                    }
                    Plan::FromReals(fft) => {
                        input.clone_into(&mut copy);
                        fft.process_with_scratch(&mut copy, cast_slice_mut(output), &mut scratch)
                            .expect("the lengths fit");
                    }
                    Plan::ToReals(fft) => {
                        input.clone_into(&mut copy);
                        // The first term of a real row's transform is real, and for an even length the last is too.
                        copy[1] = T::zero();
                        if self.len.is_multiple_of(2) {
                            copy[half - 1] = T::zero();
                        }
                        fft.process_with_scratch(cast_slice_mut(&mut copy), output, &mut scratch)
                            .expect("the input fits");
                    }
                }
                if is_inverse {
                    output.iter_mut().for_each(|value| *value = *value * scale);
                }
            }
            Ok(())
        })
    }
}
