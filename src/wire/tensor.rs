//! Converts shapes and tensors to and from their protobuf messages.
//!
//! A tensor's message holds its values either as raw bytes in `data`, or in one of four lists of numbers.

use super::proto::v1::{self, TensorEncoding};
use crate::error::{Error, Result, counted, error, require};
use crate::tensor::{ElementType, Encoding, Exact, Shape, Tensor};

/// Reads the element type of an array from its protobuf number.
pub(crate) fn element_type(number: i32) -> Result<ElementType> {
    ElementType::from_number(number).ok_or_else(|| match v1::ElementType::try_from(number) {
        Ok(v1::ElementType::Unspecified) => error!(InvalidArgument, "element_type is not set"),
        Ok(v1::ElementType::Tuple) => error!(InvalidArgument, "an array is needed here, not a tuple"),
        _ => error!(InvalidArgument, "element type {number} is not supported"),
    })
}

fn shape(element_type_number: i32, dimensions: &[i64]) -> Result<Shape> {
    let size = |&size: &i64| {
        usize::try_from(size).map_err(|_| error!(InvalidArgument, "a dimension has the negative size {size}"))
    };
    Shape::new(element_type(element_type_number)?, &dimensions.iter().map(size).collect::<Result<Vec<_>>>()?)
}

impl TryFrom<&v1::Shape> for Shape {
    type Error = Error;

    fn try_from(message: &v1::Shape) -> Result<Self> {
        require!(message.tuple_shapes.is_empty(), "an array is needed here, but tuple_shapes is set");
        shape(message.element_type, &message.dimensions)
    }
}

impl From<&Shape> for v1::Shape {
    fn from(shape: &Shape) -> Self {
        Self {
            element_type: shape.element_type() as i32,
            dimensions: shape.dimensions().iter().map(|&size| size as i64).collect(),
            tuple_shapes: Vec::new(),
        }
    }
}

/// The shape that a tensor's message declares, without a look at its values.
pub(crate) fn shape_of(message: &v1::Tensor) -> Result<Shape> {
    shape(message.element_type, &message.dimensions)
}

impl TryFrom<&v1::Tensor> for Tensor {
    type Error = Error;

    fn try_from(message: &v1::Tensor) -> Result<Self> {
        let shape = shape_of(message)?;
        let kind = shape.element_type();
        let v1::Tensor { data, floats, ints, uints, bools, .. } = message;
        let lengths = [data.len(), floats.len(), ints.len(), uints.len(), bools.len()];
        let fields: Vec<_> = ["data", "floats", "ints", "uints", "bools"].into_iter().zip(lengths).collect();
        let mut given = fields.into_iter().filter(|&(_, length)| length > 0);
        let (field, length) = match (given.next(), given.next()) {
            (Some((first, _)), Some((second, _))) => {
                return Err(error!(InvalidArgument, "a tensor has both {first} and {second}; give only one"));
            }
            (Some(("data", _)), None) => return Tensor::from_bytes(shape, data),
            (Some(only), None) => only,
            (None, _) => (list_field_for(kind), 0),
        };
        require!(
            field == list_field_for(kind)
                || (kind.widened().is_integer() && matches!(field, "ints" | "uints")),
            "the values of {shape} go in {} or data, not in {field}",
            list_field_for(kind)
        );
        let expected = shape.element_count() * if kind.is_complex() { 2 } else { 1 };
        require!(
            length == expected,
            "{shape} takes {}, but {field} has {length}",
            counted(expected, "value")
        );
        let value_at = |index: usize| match field {
            "ints" => Exact::Signed(ints[index]),
            "uints" => Exact::Unsigned(uints[index]),
            "bools" => Exact::Unsigned(bools[index].into()),
            _ if kind.is_complex() => Exact::Complex(floats[2 * index], floats[2 * index + 1]),
            _ => Exact::Real(floats[index]),
        };
        Tensor::build(shape, |bytes| {
            for (index, element) in bytes.chunks_exact_mut(kind.size()).enumerate() {
                let value = value_at(index);
                value.write(kind, element);
                if let Some(lost) = out_of_range(kind, value, Exact::read(kind, element)) {
                    return Err(error!(
                        InvalidArgument,
                        "{lost} (element {index}) is out of range for {kind}"
                    ));
                }
            }
            Ok(())
        })
    }
}

/// The name of the list in a tensor's message that holds values of this type.
fn list_field_for(element_type: ElementType) -> &'static str {
    match element_type.encoding() {
        Encoding::Boolean => "bools",
        Encoding::Signed(_) => "ints",
        Encoding::Unsigned(_) => "uints",
        Encoding::Float(..) | Encoding::Mini(_) | Encoding::Complex(_) => "floats",
    }
}

/// The `given` number as text, if storing it did more than round it: it wrapped, saturated, or became infinite or
/// NaN.
fn out_of_range(kind: ElementType, given: Exact, stored: Exact) -> Option<String> {
    let real = |given: f64, stored: f64| {
        (given.classify() != stored.classify() && !stored.is_finite() || kind.saturates_at(given))
            .then(|| format!("{given:?}"))
    };
    let whole = |value| match value {
        Exact::Signed(value) => i128::from(value),
        Exact::Unsigned(value) => i128::from(value),
        Exact::Real(_) | Exact::Complex(..) => unreachable!("a list of integers is stored as integers"),
    };
    match (given, stored) {
        (Exact::Real(given), Exact::Real(stored)) => real(given, stored),
        (Exact::Complex(a, b), Exact::Complex(c, d)) => real(a, c).or_else(|| real(b, d)),
        _ => (whole(given) != whole(stored)).then(|| whole(given).to_string()),
    }
}

/// The message for a tensor. As bytes, it shares the tensor's memory.
pub(crate) fn encode(tensor: &Tensor, encoding: TensorEncoding) -> v1::Tensor {
    let v1::Shape { element_type, dimensions, .. } = tensor.shape().into();
    let mut message = v1::Tensor { element_type, dimensions, ..Default::default() };
    if encoding != TensorEncoding::Lists {
        message.data = tensor.to_shared_bytes();
        return message;
    }
    let boolean = tensor.shape().element_type() == ElementType::Pred;
    for value in tensor.exact_values() {
        match value {
            Exact::Unsigned(value) if boolean => message.bools.push(value != 0),
            Exact::Unsigned(value) => message.uints.push(value),
            Exact::Signed(value) => message.ints.push(value),
            Exact::Real(value) => message.floats.push(value),
            Exact::Complex(real, imaginary) => message.floats.extend([real, imaginary]),
        }
    }
    message
}

impl From<&Tensor> for v1::Tensor {
    fn from(tensor: &Tensor) -> Self {
        encode(tensor, TensorEncoding::Bytes)
    }
}

/// The most bytes that a tensor of this shape takes as a field of another message.
#[cfg(any(test, feature = "cluster"))]
pub(crate) fn encoded_bytes_max(shape: &Shape, encoding: TensorEncoding) -> usize {
    const VARINT_BYTES_MAX: usize = 10;
    let kind = shape.element_type();
    let element_bytes = match list_field_for(kind) {
        _ if encoding != TensorEncoding::Lists => kind.size(),
        "bools" => 1,
        "floats" if kind.is_complex() => 16,
        "floats" => 8,
        _ => VARINT_BYTES_MAX,
    };
    shape.element_count() * element_bytes + (shape.dimensions().len() + 3) * VARINT_BYTES_MAX
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::tensor::random::random_tensor;

    #[test]
    fn every_type_survives_both_encodings_within_the_stated_size() {
        let mut random = fastrand::Rng::with_seed(1);
        for (kind, len) in ElementType::ALL.into_iter().flat_map(|kind| [(kind, 0), (kind, 200)]) {
            let tensor = random_tensor(&mut random, kind, len);
            assert_eq!(Tensor::try_from(&v1::Tensor::from(&tensor)).unwrap(), tensor);
            // As text, because a list does not keep the payload of a NaN.
            let listed = Tensor::try_from(&encode(&tensor, TensorEncoding::Lists)).unwrap();
            let values = |tensor: &Tensor| format!("{:?}", tensor.exact_values().collect::<Vec<_>>());
            assert_eq!(values(&listed), values(&tensor));
            for encoding in [TensorEncoding::Bytes, TensorEncoding::Lists] {
                let bytes = encode(&tensor, encoding).encode_length_delimited_to_vec().len();
                assert!(bytes < encoded_bytes_max(tensor.shape(), encoding));
            }
        }
    }

    #[test]
    fn values_that_do_not_fit_are_refused() {
        use ElementType::*;
        let refusal = |kind: ElementType, dimensions: &[i64], values: v1::Tensor| {
            let message = v1::Tensor { element_type: kind as i32, dimensions: dimensions.into(), ..values };
            Tensor::try_from(&message).unwrap_err().to_string()
        };
        let ints = |ints: &[i64]| v1::Tensor { ints: ints.into(), ..Default::default() };
        let floats = |floats: &[f64]| v1::Tensor { floats: floats.into(), ..Default::default() };
        assert_eq!(refusal(S8, &[2], ints(&[127, 128])), "128 (element 1) is out of range for s8");
        assert_eq!(refusal(U64, &[], ints(&[-1])), "-1 (element 0) is out of range for u64");
        assert_eq!(refusal(F16, &[], floats(&[7e4])), "70000.0 (element 0) is out of range for f16");
        assert_eq!(refusal(C64, &[], floats(&[0.0, 1e39])), "1e39 (element 0) is out of range for c64");
        assert_eq!(
            refusal(F8E4M3Fn, &[], floats(&[f64::INFINITY])),
            "inf (element 0) is out of range for f8e4m3fn"
        );
        assert_eq!(
            refusal(S32, &[], floats(&[1.0])),
            "the values of s32[] go in ints or data, not in floats"
        );
        assert_eq!(
            refusal(F32, &[1 << 40], floats(&[])),
            "f32[1099511627776] takes 1099511627776 values, but floats has 0"
        );
        assert_eq!(refusal(F32, &[-1], floats(&[])), "a dimension has the negative size -1");
        let both = v1::Tensor { data: vec![1].into(), ..ints(&[1]) };
        assert_eq!(refusal(S8, &[], both), "a tensor has both data and ints; give only one");
    }
}
