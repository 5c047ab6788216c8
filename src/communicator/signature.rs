//! What all ranks must agree on in a call.

use std::fmt;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::kernel::Reduction;
use crate::tensor::{ElementType, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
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
    /// It takes a number like any other call, so that the rank's next cannot pass for it.
    Refused,
    Agree,
    Newcomers,
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::AllReduce => "all_reduce",
            Self::Reduce => "reduce",
            Self::ReduceScatter => "reduce_scatter",
            Self::Broadcast => "broadcast",
            Self::AllGather => "all_gather",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::AllToAll => "all_to_all",
            Self::Permute => "permute",
            Self::AllGatherRagged => "all_gather_ragged",
            Self::GatherRagged => "gather_ragged",
            Self::AllToAllRagged => "all_to_all_ragged",
            Self::AllReduceFused => "all_reduce_fused",
            Self::BroadcastFused => "broadcast_fused",
            Self::Split => "split",
            Self::SubGroup => "sub_group",
            Self::Send => "send",
            Self::Receive => "receive",
            Self::Agree => "agree",
            Self::Newcomers => "newcomers",
            Self::Refused => "a call that was refused",
        }
    }
}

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
    /// Any further arguments: in words, which may be cut short, and as a hash.
    pub rest: Option<Arc<(String, u64)>>,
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

    pub(super) fn with_rest(self, text: String, numbers: impl IntoIterator<Item = usize>) -> Self {
        let digest = numbers.into_iter().fold(0, |digest, number| hash(&[number as u64], digest));
        Self { rest: Some(Arc::new((text, digest))), ..self }
    }

    /// Extends the digest of all earlier calls by this one.
    #[inline]
    pub(super) fn digest(&self, earlier: u64) -> u64 {
        let small = self.kind as u64
            | self.element_type.map_or(0, |element_type| element_type as u64) << 8
            | self.reduction.map_or(0, |reduction| reduction as u64 + 1) << 16
            | self.root.map_or(0, |root| root as u64 + 1) << 24;
        let size = self.shape.as_ref().map_or(self.count.unwrap_or(0) as u64, shape_digest);
        hash(&[small, size, self.rest.as_ref().map_or(0, |rest| rest.1)], earlier)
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
        self.rest.iter().try_for_each(|rest| write!(f, " {}", rest.0))
    }
}
