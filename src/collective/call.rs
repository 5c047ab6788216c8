//! [`Call`]: a collective with all its arguments but the data, and the rules that follow from it.
//!
//! Embedded ranks, hosted ranks, Python and programs all describe a collective with it. Each `match` here lists every
//! variant, so the compiler shows what a new one needs.

use std::ops::Range;

use super::ids::Rank;
use super::op::FlatOp;
use super::reduce::{Fold, Reduction};
use crate::error::{Result, counted, error, listed, require};
use crate::tensor::ElementType;

/// A collective with all its arguments but the data.
///
/// Each variant does what the method of [`CollectiveExt`](crate::CollectiveExt) with its name does. A *block* is one of
/// as many equal parts as the group has ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Call {
    /// Every rank gets the reduction of all ranks' values.
    AllReduce {
        /// How values are combined.
        reduction: Reduction,
    },
    /// The root gets the reduction of all ranks' values.
    Reduce {
        /// How values are combined.
        reduction: Reduction,
        /// The rank that gets the result.
        root: usize,
    },
    /// Each rank gets its block of the reduction.
    ReduceScatter {
        /// How values are combined.
        reduction: Reduction,
    },
    /// Every rank gets the root's values.
    Broadcast {
        /// The rank that has the values.
        root: usize,
    },
    /// Every rank gets all ranks' values, joined.
    AllGather,
    /// The root gets all ranks' values, joined.
    Gather {
        /// The rank that gets the result.
        root: usize,
    },
    /// Each rank gets its block of the root's values.
    Scatter {
        /// The rank that has the values.
        root: usize,
    },
    /// Each rank gets its block of every rank's values, joined.
    AllToAll,
    /// An all-to-all whose parts may differ in length.
    AllToAllRagged {
        /// The elements that this rank sends to each rank.
        send_counts: Vec<usize>,
        /// The elements that this rank receives from each rank.
        receive_counts: Vec<usize>,
    },
    /// Each target gets its source's values, and a rank that is no target gets zeros.
    Permute {
        /// `(source, target)` pairs of ranks.
        pairs: Vec<(usize, usize)>,
    },
}

/// Where [`Call::from_name`] reads a call's arguments. Each method takes the next one.
pub trait CallArguments {
    /// Reads a reduction.
    fn reduction(&mut self) -> Result<Reduction>;
    /// Reads a rank.
    fn rank(&mut self) -> Result<usize>;
    /// Reads a count for each rank.
    fn counts(&mut self) -> Result<Vec<usize>>;
    /// Reads `(source, target)` pairs.
    fn pairs(&mut self) -> Result<Vec<(usize, usize)>>;
}

/// The number and the name of each call that a rank records in its journal: a [`Call`], or one that takes no tensor
/// or several steps.
///
/// The numbers go into a call's digest, which ranks of different builds compare. So they never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Barrier = 0,
    AllReduce = 1,
    Reduce = 2,
    ReduceScatter = 3,
    Broadcast = 4,
    AllGather = 5,
    Gather = 6,
    Scatter = 7,
    AllToAll = 8,
    Permute = 9,
    AllGatherRagged = 10,
    GatherRagged = 11,
    AllToAllRagged = 12,
    AllReduceFused = 13,
    BroadcastFused = 14,
    Split = 15,
    SubGroup = 16,
    Send = 17,
    Receive = 18,
    /// A call with bad arguments. It is counted like any other, so that peers never match the rank's next call to it.
    Refused = 19,
    Agree = 20,
    Newcomers = 21,
    Changes = 22,
}

impl Kind {
    /// The name in error messages.
    pub(crate) fn name(self) -> &'static str {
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
            Self::Changes => "changes",
            Self::Refused => "a call that was refused",
        }
    }
}

/// Which ranks give values, and which get a result.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    /// All give, and all get.
    Everyone,
    /// Only this rank gives.
    FromRoot(usize),
    /// Only this rank gets.
    ToRoot(usize),
}

/// How the size of the result follows from that of the input.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sizing<'a> {
    Same,
    /// The result joins an input's worth from every rank.
    Joined,
    /// The result is as large as one block of the input.
    Block,
    /// The same size, but the input must be whole blocks.
    SameInBlocks,
    /// The call lists the elements to and from each rank.
    Counted {
        send_counts: &'a [usize],
        receive_counts: &'a [usize],
    },
}

/// The facts about a call from which most of its rules follow.
#[derive(Clone, Copy)]
struct Profile<'a> {
    kind: Kind,
    reduction: Option<Reduction>,
    flow: Flow,
    sizing: Sizing<'a>,
}

/// The lengths of one rank's buffers, in elements.
#[derive(Clone, Copy)]
pub(crate) struct Lengths {
    /// `None` for a call in place, whose input lies in its output.
    pub input: Option<usize>,
    pub output: usize,
}

/// A call whose buffers have been checked on one rank.
pub(crate) struct CheckedCall {
    pub op: FlatOp,
    /// The number of elements that all ranks must agree on, or `None` if they may differ.
    pub count: Option<usize>,
}

impl Call {
    /// Makes a call from the name of its method, such as `all_reduce`, and its arguments in the order of its fields.
    pub fn from_name(name: &str, arguments: &mut dyn CallArguments) -> Result<Self> {
        Ok(match name {
            "all_reduce" => Self::AllReduce { reduction: arguments.reduction()? },
            "reduce" => Self::Reduce { reduction: arguments.reduction()?, root: arguments.rank()? },
            "reduce_scatter" => Self::ReduceScatter { reduction: arguments.reduction()? },
            "broadcast" => Self::Broadcast { root: arguments.rank()? },
            "all_gather" => Self::AllGather,
            "gather" => Self::Gather { root: arguments.rank()? },
            "scatter" => Self::Scatter { root: arguments.rank()? },
            "all_to_all" => Self::AllToAll,
            "all_to_all_ragged" => {
                Self::AllToAllRagged { send_counts: arguments.counts()?, receive_counts: arguments.counts()? }
            }
            "permute" => Self::Permute { pairs: arguments.pairs()? },
            unknown => return Err(error!(InvalidArgument, "there is no collective named {unknown:?}")),
        })
    }

    /// One call of each variant, valid in a world of one with two elements. Tests use it to show that every way in
    /// has every call, also [`Self::from_name`] and `python/crossrep/_group.py`, which the compiler cannot check.
    #[cfg(test)]
    pub(crate) fn examples() -> Vec<Self> {
        let reduction = Reduction::Max;
        super::every_variant![Call:
            AllReduce { reduction },
            Reduce { reduction, root: 0 },
            ReduceScatter { reduction },
            Broadcast { root: 0 },
            AllGather {},
            Gather { root: 0 },
            Scatter { root: 0 },
            AllToAll {},
            AllToAllRagged { send_counts: vec![2], receive_counts: vec![2] },
            Permute { pairs: vec![(0, 0)] },
        ]
    }

    #[inline]
    fn profile(&self) -> Profile<'_> {
        use Flow::{Everyone, FromRoot, ToRoot};
        use Sizing::{Block, Counted, Joined, Same, SameInBlocks};
        let (kind, reduction, flow, sizing) = match *self {
            Self::AllReduce { reduction } => (Kind::AllReduce, Some(reduction), Everyone, Same),
            Self::Reduce { reduction, root } => (Kind::Reduce, Some(reduction), ToRoot(root), Same),
            Self::ReduceScatter { reduction } => (Kind::ReduceScatter, Some(reduction), Everyone, Block),
            Self::Broadcast { root } => (Kind::Broadcast, None, FromRoot(root), Same),
            Self::AllGather => (Kind::AllGather, None, Everyone, Joined),
            Self::Gather { root } => (Kind::Gather, None, ToRoot(root), Joined),
            Self::Scatter { root } => (Kind::Scatter, None, FromRoot(root), Block),
            Self::AllToAll => (Kind::AllToAll, None, Everyone, SameInBlocks),
            Self::AllToAllRagged { ref send_counts, ref receive_counts } => {
                (Kind::AllToAllRagged, None, Everyone, Counted { send_counts, receive_counts })
            }
            Self::Permute { .. } => (Kind::Permute, None, Everyone, Same),
        };
        Profile { kind, reduction, flow, sizing }
    }

    /// What `rank` of `size` ranks has to do. `count` is [`CheckedCall::count`]: the elements in the input, or for a
    /// scatter in the result.
    #[inline(always)]
    pub(crate) fn op(&self, rank: Rank, size: usize, count: usize) -> Result<FlatOp> {
        Ok(match *self {
            Self::AllReduce { reduction } => FlatOp::AllReduce { count, reduction },
            Self::Reduce { reduction, root } => FlatOp::Reduce { count, reduction, root },
            Self::ReduceScatter { reduction } => {
                FlatOp::ReduceScatter { count: self.block_of(count, size)?, reduction }
            }
            Self::Broadcast { root } => FlatOp::Broadcast { count, root },
            Self::AllGather => FlatOp::AllGather { count },
            Self::Gather { root } => FlatOp::Gather { counts: vec![count; size], root },
            Self::Scatter { root } => FlatOp::Scatter { count, root },
            Self::AllToAll => FlatOp::AllToAll { count: self.block_of(count, size)? },
            Self::AllToAllRagged { ref send_counts, ref receive_counts } => FlatOp::RaggedAllToAll {
                send_counts: send_counts.clone(),
                receive_counts: receive_counts.clone(),
            },
            Self::Permute { ref pairs } => permute_op(pairs, rank, size, count)?,
        })
    }

    /// The arguments that ranks must agree on besides the reduction and the root: in words, and as numbers to hash.
    #[inline]
    pub(crate) fn other_arguments(&self) -> Option<(String, Vec<usize>)> {
        match self {
            Self::Permute { pairs } => Some(describe_pairs(pairs)),
            Self::AllReduce { .. }
            | Self::Reduce { .. }
            | Self::ReduceScatter { .. }
            | Self::Broadcast { .. }
            | Self::AllGather
            | Self::Gather { .. }
            | Self::Scatter { .. }
            | Self::AllToAll
            | Self::AllToAllRagged { .. } => None,
        }
    }

    /// The kind of this call on several tensors, if small ones may be packed into one buffer for it.
    pub(crate) fn packed_kind(&self) -> Option<Kind> {
        match self {
            Self::AllReduce { .. } => Some(Kind::AllReduceFused),
            Self::Broadcast { .. } => Some(Kind::BroadcastFused),
            Self::Reduce { .. }
            | Self::ReduceScatter { .. }
            | Self::AllGather
            | Self::Gather { .. }
            | Self::Scatter { .. }
            | Self::AllToAll
            | Self::AllToAllRagged { .. }
            | Self::Permute { .. } => None,
        }
    }
}

/// The rules that follow from a call's profile. A new collective usually changes none of them.
impl Call {
    #[inline]
    pub(crate) fn kind(&self) -> Kind {
        self.profile().kind
    }

    #[inline]
    pub(crate) fn reduction(&self) -> Option<Reduction> {
        self.profile().reduction
    }

    #[inline]
    pub(crate) fn root(&self) -> Option<usize> {
        match self.profile().flow {
            Flow::Everyone => None,
            Flow::FromRoot(root) | Flow::ToRoot(root) => Some(root),
        }
    }

    /// The one rank whose values are read, or `None` if every rank's are.
    #[inline]
    pub fn only_source(&self) -> Option<usize> {
        if let Flow::FromRoot(root) = self.profile().flow { Some(root) } else { None }
    }

    /// Whether this rank gets a result.
    #[inline]
    pub fn has_result_on(&self, rank: usize) -> bool {
        !matches!(self.profile().flow, Flow::ToRoot(root) if root != rank)
    }

    /// Whether ranks may give different numbers of elements.
    pub fn is_ragged(&self) -> bool {
        matches!(self.profile().sizing, Sizing::Counted { .. })
    }

    /// Whether the result is as large as the input, so that it can replace it.
    pub fn keeps_size(&self) -> bool {
        matches!(self.profile().sizing, Sizing::Same | Sizing::SameInBlocks)
    }

    /// Whether the shape that ranks compare is the result's and not the input's. In a scatter, only the root has the
    /// whole input.
    pub fn compares_result_shape(&self) -> bool {
        self.only_source().is_some() && !self.keeps_size()
    }

    /// Whether an input and an output at these addresses are laid out as the call needs them to run in place.
    pub fn is_in_place(&self, input: &Range<usize>, output: &Range<usize>, rank: usize, size: usize) -> bool {
        let Profile { flow, sizing, .. } = self.profile();
        if flow == Flow::Everyone && sizing == Sizing::Joined {
            let is_own_block =
                input.start.checked_sub(output.start) == Some(rank.saturating_mul(input.len()));
            return is_own_block && input.len().checked_mul(size) == Some(output.len());
        }
        self.keeps_size() && input == output
    }

    /// The rule for result shapes: how long the result is along the dimension that the call cuts or joins, given the
    /// input's length there. It is `None` if the input cannot be cut into equal blocks.
    pub(crate) fn result_length(&self, length: usize, size: usize) -> Option<usize> {
        let block = length.checked_div(size).filter(|_| length.is_multiple_of(size));
        match self.profile().sizing {
            Sizing::Same => Some(length),
            Sizing::Joined => Some(length.saturating_mul(size)),
            Sizing::Block => block,
            Sizing::SameInBlocks => block.map(|_| length),
            Sizing::Counted { receive_counts, .. } => {
                Some(receive_counts.iter().copied().fold(0, usize::saturating_add))
            }
        }
    }

    /// The dimensions of the result in a group of `size` ranks, where arrays are cut and joined along their first
    /// dimension. Joining scalars gives a vector.
    pub fn result_dimensions(&self, input: &[usize], size: usize) -> Result<Vec<usize>> {
        let uneven = || {
            let blocks = counted(size, "equal block");
            error!(InvalidArgument, "the first dimension of [{}] cannot be cut into {blocks}", listed(input))
        };
        let Some((&rows, row)) = input.split_first() else {
            return match self.profile().sizing {
                Sizing::Same => Ok(Vec::new()),
                Sizing::Joined => Ok(vec![size]),
                Sizing::Block | Sizing::SameInBlocks | Sizing::Counted { .. } => Err(error!(
                    InvalidArgument,
                    "a scalar cannot be cut into {}",
                    counted(size, "equal block")
                )),
            };
        };
        let mut result = input.to_vec();
        result[0] = self.result_length(rows, size).ok_or_else(uneven)?;
        if self.is_ragged() {
            // Its counts are in elements, not in rows.
            result[0] /= row.iter().copied().fold(1, usize::saturating_mul).max(1);
        }
        Ok(result)
    }

    /// Checks that the root is in the group, and that the reduction is defined on the element type.
    #[inline(always)]
    pub(crate) fn check_arguments(&self, element_type: ElementType, size: usize) -> Result<()> {
        if let Some(root) = self.root() {
            check_rank("root", root, size)?;
        }
        if let Some(reduction) = self.reduction() {
            Fold::new(reduction, element_type)?;
        }
        Ok(())
    }

    /// Checks one rank's buffers, and works out its part in the call.
    #[inline(always)]
    pub(crate) fn check_buffers(&self, lengths: Lengths, rank: Rank, size: usize) -> Result<CheckedCall> {
        let Profile { kind, flow, sizing, .. } = self.profile();
        let is_in_place = lengths.input.is_none();
        let output = lengths.output;
        let input = lengths.input.unwrap_or(output);
        // A rank other than the root only sends or only receives. In place its buffer is one block, where the root's holds all.
        let is_non_root = self.root().is_some_and(|root| root != rank.0);
        let holds_all_blocks = is_in_place && !is_non_root;
        let is_from_root = matches!(flow, Flow::FromRoot(_));

        let count = match sizing {
            Sizing::Counted { send_counts, receive_counts } => {
                require!(!is_in_place, "{} cannot run in place", kind.name());
                check_counts("send_counts", send_counts, "input", input, size)?;
                check_counts("receive_counts", receive_counts, "output", output, size)?;
                let (sent, expected) = (send_counts[rank.0], receive_counts[rank.0]);
                require!(
                    sent == expected,
                    "rank {rank} sends itself {}, but expects {expected}",
                    counted(sent, "element")
                );
                return Ok(CheckedCall { op: self.op(rank, size, input)?, count: None });
            }
            Sizing::Joined if holds_all_blocks => self.block_of(output, size)?,
            Sizing::Block if is_from_root && holds_all_blocks => self.block_of(input, size)?,
            Sizing::Same | Sizing::Block if is_from_root => output,
            Sizing::Same | Sizing::Joined | Sizing::Block | Sizing::SameInBlocks => input,
        };
        let op = self.op(rank, size, count)?;

        if !is_in_place && !is_non_root {
            // A permute may leave a buffer unused on some ranks, but all pass two of the same length.
            let (reads, writes) =
                if sizing == Sizing::Same { (count, count) } else { op.buffer_counts(rank.0, size) };
            let name = kind.name();
            require!(
                input == reads,
                "{name} needs an input of {}, but it has {input}",
                counted(reads, "element")
            );
            require!(
                output == writes,
                "{name} needs an output of {}, but it has {output}",
                counted(writes, "element")
            );
        }
        Ok(CheckedCall { op, count: Some(count) })
    }

    /// The elements in each of `size` equal blocks.
    #[inline]
    fn block_of(&self, whole: usize, size: usize) -> Result<usize> {
        require!(
            whole.is_multiple_of(size),
            "{} cannot cut {} into {size} equal blocks",
            self.kind().name(),
            counted(whole, "element")
        );
        Ok(whole / size)
    }
}

/// Checks a rank that a user gave. `role` names it in the error, as in "root".
#[inline]
pub(crate) fn check_rank(role: &str, rank: usize, size: usize) -> Result<Rank> {
    require!(rank < size, "the {role} is rank {rank}, but the group has {}", counted(size, "rank"));
    Ok(Rank(rank))
}

/// Checks that a ragged call has a count for each rank, and that they add up to its buffer's length.
fn check_counts(name: &str, counts: &[usize], buffer: &str, length: usize, size: usize) -> Result<()> {
    require!(
        counts.len() == size,
        "{name} has {}, but the group has {}",
        counted(counts.len(), "count"),
        counted(size, "rank")
    );
    let total: u128 = counts.iter().map(|&count| count as u128).sum();
    require!(
        total == length as u128,
        "{name} add up to {total}, but the {buffer} has {}",
        counted(length, "element")
    );
    Ok(())
}

/// Checks a permute's pairs, and finds this rank's target and source among them.
fn permute_op(pairs: &[(usize, usize)], rank: Rank, size: usize, count: usize) -> Result<FlatOp> {
    let mut targets = vec![None; size];
    let mut sources = vec![None; size];
    for &(source, target) in pairs {
        check_rank("source", source, size)?;
        check_rank("target", target, size)?;
        require!(targets[source].replace(target).is_none(), "rank {source} is a source twice");
        require!(sources[target].replace(source).is_none(), "rank {target} is a target twice");
    }
    Ok(FlatOp::Permute { count, target: targets[rank.0], source: sources[rank.0] })
}

/// Sorts the pairs first, since ranks may list them in different orders.
fn describe_pairs(pairs: &[(usize, usize)]) -> (String, Vec<usize>) {
    let mut pairs: Vec<[usize; 2]> = pairs.iter().map(|&pair| pair.into()).collect();
    pairs.sort_unstable();
    let text = format!("with pairs [{}]", listed(pairs.iter().map(|[from, to]| format!("{from} -> {to}"))));
    (text, pairs.into_flattened())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives the arguments that [`Call::examples`] have.
    struct ExampleArguments;

    impl CallArguments for ExampleArguments {
        fn reduction(&mut self) -> Result<Reduction> {
            Ok(Reduction::Max)
        }

        fn rank(&mut self) -> Result<usize> {
            Ok(0)
        }

        fn counts(&mut self) -> Result<Vec<usize>> {
            Ok(vec![2])
        }

        fn pairs(&mut self) -> Result<Vec<(usize, usize)>> {
            Ok(vec![(0, 0)])
        }
    }

    #[test]
    fn every_call_is_found_by_its_name_and_an_unknown_name_is_refused() {
        for call in Call::examples() {
            assert_eq!(Call::from_name(call.kind().name(), &mut ExampleArguments), Ok(call));
        }
        let unknown = Call::from_name("shuffle", &mut ExampleArguments).unwrap_err();
        assert_eq!(unknown.to_string(), "there is no collective named \"shuffle\"");
    }

    #[test]
    fn every_call_has_a_method_in_python() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/python/crossrep/_group.py");
        let source = std::fs::read_to_string(path).unwrap();
        for call in Call::examples() {
            let name = call.kind().name();
            assert!(source.contains(&format!("def {name}(")), "{path} has no method {name}");
        }
    }

    #[test]
    fn results_are_cut_and_joined_along_the_first_dimension() {
        let among_three = |call: Call, input: &[usize]| call.result_dimensions(input, 3).ok();
        assert_eq!(among_three(Call::Broadcast { root: 0 }, &[]), Some(vec![]));
        assert_eq!(among_three(Call::AllGather, &[]), Some(vec![3]));
        assert_eq!(among_three(Call::AllGather, &[2, 5]), Some(vec![6, 5]));
        assert_eq!(among_three(Call::Scatter { root: 1 }, &[6, 5]), Some(vec![2, 5]));
        assert_eq!(among_three(Call::AllToAll, &[6, 5]), Some(vec![6, 5]));
        assert_eq!(among_three(Call::AllToAll, &[5, 6]), None);
        assert_eq!(among_three(Call::AllToAll, &[]), None);
        let ragged = Call::AllToAllRagged { send_counts: vec![5, 0, 5], receive_counts: vec![5, 10, 5] };
        assert_eq!(among_three(ragged, &[2, 5]), Some(vec![4, 5]));
    }
}
