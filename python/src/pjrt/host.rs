//! Arrays in JAX's own memory: the numbers of their element types, and their strides.

use std::ffi::c_int;

use crossrep::{ElementType, Result, Shape, Tensor};

use super::abi::Elements;
use crate::errors::invalid;

/// The name of each `PJRT_Buffer_Type`, in the order of their numbers.
#[rustfmt::skip]
const TYPE_NAMES: &[&str] = &[
    "invalid", "pred", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "f16", "f32", "f64", "bf16", "c64", "c128",
    "f8e5m2", "f8e4m3fn", "f8e4m3b11fnuz", "f8e5m2fnuz", "f8e4m3fnuz", "s4", "u4", "token", "s2", "u2", "f8e4m3", "f8e3m4",
    "f8e8m0fnu", "f4e2m1fn", "s1", "u1", "f6e2m3fn", "f6e3m2fn", "f8e5m3fnu",
];

pub(super) fn type_number(element_type: ElementType) -> c_int {
    let name = element_type.to_string();
    TYPE_NAMES.iter().position(|known| *known == name).unwrap_or_default() as c_int
}

/// The shape of the array that stands for a token. JAX passes those to put effects in order.
pub(super) fn token_shape() -> Shape {
    Shape::new(ElementType::Pred, &[0]).expect("an empty vector is a shape")
}

pub(super) fn shape(type_number: c_int, dimensions: &[i64]) -> Result<Shape> {
    let name =
        usize::try_from(type_number).ok().and_then(|number| TYPE_NAMES.get(number)).unwrap_or(&"this type");
    if *name == "token" {
        return Ok(token_shape());
    }
    let element_type = ElementType::from_name(name)
        .ok_or_else(|| invalid(format_args!("arrays of {name} are not supported")))?;
    let dimensions = dimensions.iter().map(|&size| usize::try_from(size).map_err(invalid));
    Shape::new(element_type, &dimensions.collect::<Result<Vec<_>>>()?)
}

/// Copies an array whose dimensions have these strides in bytes. Without any it is dense.
pub(super) fn gather(shape: Shape, data: &Elements<u8>, strides: &[i64]) -> Result<Tensor> {
    let dimensions = shape.dimensions();
    // The dimensions from `outer` on are dense, so that each of their blocks is one copy.
    let (mut outer, mut block_bytes) = (strides.len().min(dimensions.len()), shape.element_type().size());
    while outer > 0 && (dimensions[outer - 1] == 1 || strides[outer - 1] == block_bytes as i64) {
        outer -= 1;
        block_bytes *= dimensions[outer];
    }
    let byte_count = shape.byte_count();
    if outer == 0 || byte_count == 0 {
        return Tensor::from_bytes(shape, data.at(0, byte_count));
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(byte_count).map_err(invalid)?;
    let (mut index, mut offset) = (vec![0; outer], 0);
    while bytes.len() < byte_count {
        bytes.extend_from_slice(data.at(offset, block_bytes));
        for axis in (0..outer).rev() {
            index[axis] += 1;
            offset += strides[axis] as isize;
            if index[axis] < dimensions[axis] {
                break;
            }
            offset -= strides[axis] as isize * dimensions[axis] as isize;
            index[axis] = 0;
        }
    }
    Tensor::from_bytes(shape, &bytes)
}
