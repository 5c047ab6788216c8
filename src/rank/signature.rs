//! What all ranks must agree on in a call.

use std::fmt;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::collective::call::Call;
pub(super) use crate::collective::call::Kind;
use crate::collective::reduce::Reduction;
use crate::tensor::{ElementType, Shape};

/// What a call is, without its data. Ranks compare its digest, and show it in words when they differ.
#[derive(Clone, Debug)]
pub(super) struct Signature {
    pub kind: Kind,
    pub element_type: Option<ElementType>,
    /// Unset where ranks may differ in it.
    pub count: Option<usize>,
    /// Set in place of `count` for a tensor that is not flat.
    pub shape: Option<Shape>,
    pub reduction: Option<Reduction>,
    pub root: Option<usize>,
    pub rest: Option<Arc<OtherArguments>>,
}

/// Any arguments that a [`Signature`] has no field for.
#[derive(Debug)]
pub(super) struct OtherArguments {
    /// For errors. It may be cut short.
    text: String,
    pub digest: u64,
}

impl Signature {
    #[inline]
    pub(super) fn new(kind: Kind) -> Self {
        Self { kind, element_type: None, count: None, shape: None, reduction: None, root: None, rest: None }
    }

    #[inline]
    pub(super) fn of(kind: Kind, element_type: ElementType, count: Option<usize>) -> Self {
        Self { element_type: Some(element_type), count, ..Self::new(kind) }
    }

    #[inline(always)]
    pub(super) fn of_call(call: &Call, element_type: Option<ElementType>, count: Option<usize>) -> Self {
        let signature = Self {
            element_type,
            count,
            reduction: call.reduction(),
            root: call.root(),
            ..Self::new(call.kind())
        };
        match call.other_arguments() {
            Some((text, numbers)) => signature.with_rest(text, numbers),
            None => signature,
        }
    }

    /// Sets the other arguments. Ranks compare the numbers, and not the text.
    pub(super) fn with_rest(self, text: String, numbers: impl IntoIterator<Item = usize>) -> Self {
        let digest = numbers.into_iter().fold(0, |digest, number| hash(&[number as u64], digest));
        Self { rest: Some(Arc::new(OtherArguments { text, digest })), ..self }
    }

    /// Extends the digest of all earlier calls by this one.
    #[inline]
    pub(super) fn digest(&self, earlier: u64) -> u64 {
        let small = self.kind as u64
            | self.element_type.map_or(0, |element_type| element_type as u64) << 8
            | self.reduction.map_or(0, reduction_number) << 16
            | self.root.map_or(0, |root| root as u64 + 1) << 24;
        let size = self.shape.as_ref().map_or(self.count.unwrap_or(0) as u64, shape_digest);
        hash(&[small, size, self.rest.as_ref().map_or(0, |rest| rest.digest)], earlier)
    }
}

/// What stands for a reduction in a call's digest. Like those of [`Kind`], the numbers never change.
#[inline]
fn reduction_number(reduction: Reduction) -> u64 {
    match reduction {
        Reduction::Sum => 1,
        Reduction::Product => 2,
        Reduction::Min => 3,
        Reduction::Max => 4,
        Reduction::And => 5,
        Reduction::Or => 6,
        Reduction::Xor => 7,
        Reduction::Mean => 8,
        Reduction::SumAnyOrder => 9,
        Reduction::ProductAnyOrder => 10,
        Reduction::MeanAnyOrder => 11,
        Reduction::SumWireBf16 => 12,
        Reduction::MeanWireBf16 => 13,
        Reduction::SumWireInt8 => 14,
        Reduction::MeanWireInt8 => 15,
    }
}

pub(super) fn shape_digest(shape: &Shape) -> u64 {
    shape.dimensions().iter().fold(!0, |digest, &size| hash(&[size as u64], digest))
}

#[inline]
pub(super) fn hash(words: &[u64], seed: u64) -> u64 {
    xxh3_64_with_seed(bytemuck::cast_slice(words), seed)
}

/// Such as `reduce (sum) of f32[4] with root 1`.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.name())?;
        if let Some(reduction) = self.reduction {
            write!(f, " ({reduction})")?;
        }
        match (&self.shape, self.element_type, self.count) {
            (Some(shape), ..) => write!(f, " of {shape}")?,
            (None, Some(element_type), Some(count)) => write!(f, " of {element_type}[{count}]")?,
            (None, Some(element_type), None) => write!(f, " of {element_type}")?,
            (None, None, _) => {}
        }
        if self.kind == Kind::Scatter {
            f.write_str(" to each rank")?;
        }
        if let Some(root) = self.root {
            write!(f, " with root {root}")?;
        }
        if let Some(rest) = &self.rest {
            write!(f, " {}", rest.text)?;
        }
        Ok(())
    }
}

/// A change that fails these tests needs a new link version.
#[cfg(test)]
mod tests {
    use super::*;

    fn chain(calls: impl IntoIterator<Item = Signature>) -> u64 {
        calls.into_iter().fold(0, |earlier, call| call.digest(earlier))
    }

    #[test]
    fn each_argument_has_its_fixed_place_in_the_digest() {
        assert_eq!(Signature::new(Kind::Barrier).digest(0), 0x743d_f94e_e4c7_8a2a);

        let flat = Signature::of(Kind::Reduce, ElementType::F32, Some(1000));
        let reduce = Signature { reduction: Some(Reduction::Mean), root: Some(3), ..flat };
        assert_eq!(reduce.digest(5), 0x3c1a_b67f_8548_e817);

        let shaped = Signature {
            shape: Some(Shape::new(ElementType::Bf16, &[2, 3]).unwrap()),
            reduction: Some(Reduction::Sum),
            ..Signature::of(Kind::AllReduce, ElementType::Bf16, None)
        };
        assert_eq!(shaped.digest(0), 0xc686_06f8_c23a_47d9);

        let permute = Signature::of(Kind::Permute, ElementType::S32, Some(4));
        assert_eq!(permute.with_rest("any words".to_owned(), [0, 1, 1, 0]).digest(0), 0xd6a8_ce30_3217_449d);
    }

    #[test]
    fn each_kind_of_call_has_its_fixed_number() {
        use Kind::*;
        let kinds = [
            Barrier,
            AllReduce,
            Reduce,
            ReduceScatter,
            Broadcast,
            AllGather,
            Gather,
            Scatter,
            AllToAll,
            Permute,
            AllGatherRagged,
            GatherRagged,
            AllToAllRagged,
            AllReduceFused,
            BroadcastFused,
            Split,
            SubGroup,
            Send,
            Receive,
            Refused,
            Agree,
            Newcomers,
            Changes,
        ];
        assert_eq!(chain(kinds.map(Signature::new)), 0x2dad_d654_8c13_ac5e);
    }

    #[test]
    fn each_reduction_has_its_fixed_number() {
        use Reduction::*;
        let reductions =
            [Sum, Product, Min, Max, And, Or, Xor, Mean, SumAnyOrder, ProductAnyOrder, MeanAnyOrder];
        let call = |reduction| Signature { reduction: Some(reduction), ..Signature::new(Kind::AllReduce) };
        assert_eq!(chain(reductions.map(call)), 0xc10c_baac_cbf8_8411);
    }

    #[test]
    fn each_element_type_has_its_fixed_number() {
        use ElementType::*;
        let types =
            [Pred, S8, S16, S32, S64, U8, U16, U32, U64, F16, F32, F64, C64, Bf16, C128, F8E5M2, F8E4M3Fn];
        let call = |element_type| Signature::of(Kind::AllReduce, element_type, None);
        assert_eq!(chain(types.map(call)), 0x4659_b1fb_9c74_5975);
    }
}
