//! Awkward data to test with.

use super::{ElementType, Exact, Shape, Tensor};

/// Floats of like magnitude, whose sum depends on the order, mixed with special values and random bits.
pub(crate) fn random_tensor(random: &mut fastrand::Rng, element_type: ElementType, len: usize) -> Tensor {
    let shape = Shape::new(element_type, &[len]).unwrap();
    let mut bytes = vec![0; shape.byte_count()];
    random.fill(&mut bytes);
    for element in bytes.chunks_exact_mut(element_type.size()) {
        let mut float = || match random.u8(..40) {
            0 => random.choice([0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 1e-40, 6e-8]).unwrap(),
            _ => (random.f64() - 0.5) * 8.0,
        };
        let value = Exact::Complex(float(), float());
        if element_type == ElementType::Pred {
            element[0] &= 1;
        } else if !element_type.widened().is_integer() && random.u8(..20) > 0 {
            value.write(element_type, element);
        }
    }
    Tensor::from_bytes(shape, &bytes).unwrap()
}
