//! Making a hosted rank's call: allocating its tensors, and running it on the rank's communicator.

use std::sync::Arc;

use bytes::Bytes;

use super::communicators::Communicators;
use super::tensor::{HostedTensor, RankMemory};
use crate::cluster::model::call::{HostedCall, HostedOp};
use crate::collective::footprint;
use crate::error::{Result, require};
use crate::rank::untyped::{Buffers, Call, MessageRoute, UntypedGroup};
use crate::rank::{Collective, Communicator, Reform};
use crate::tensor::{ElementType, Shape};
use crate::wire::proto::v1;

/// The result of a call. Each op sets only the fields that it has. Clones share the tensor.
#[derive(Clone, Default)]
pub(super) struct CallReply {
    pub(super) tensor: Option<(Shape, Bytes)>,
    /// For a ragged gather, the elements from each rank.
    counts: Vec<usize>,
    sub_group: Option<v1::call_result::SubGroup>,
    pub(super) epoch: Option<v1::Epoch>,
    agreed: Option<bool>,
    newcomers: Option<u32>,
    leaving: Vec<u32>,
}

impl CallReply {
    fn of(tensor: Option<HostedTensor>) -> Self {
        let tensor = tensor.map(|tensor| (tensor.shape.clone(), Bytes::from_owner(tensor)));
        Self { tensor, ..Self::default() }
    }

    /// The result's message, without the tensor's values.
    pub(super) fn outline(&self, sequence: u64) -> v1::CallResult {
        let tensor = self.tensor.as_ref().map(|(shape, _)| {
            let v1::Shape { element_type, dimensions, .. } = shape.into();
            v1::Tensor { element_type, dimensions, ..Default::default() }
        });
        v1::CallResult {
            sequence,
            tensor,
            counts: self.counts.iter().map(|&count| count as u64).collect(),
            sub_group: self.sub_group,
            epoch: self.epoch.clone(),
            agreed: self.agreed,
            newcomers: self.newcomers,
            leaving: self.leaving.clone(),
        }
    }
}

/// Where a call leaves this rank's result. `T` is first the result's shape, and then its memory.
enum ResultPlace<T> {
    /// The rank has no result, or its size is not known ahead.
    None,
    OverInput,
    Apart(T),
}

impl ResultPlace<Shape> {
    /// It fails if the op's tensor does not suit a group of this size.
    fn of(op: &HostedOp, rank: usize, size: usize) -> Result<Self> {
        match op {
            HostedOp::Collective { call, shape } => {
                if call.is_ragged() {
                    require_vector(shape)?;
                }
                if !call.has_result_on(rank) {
                    return Ok(Self::None);
                }
                let dimensions = call.result_dimensions(shape.dimensions(), size)?;
                if call.keeps_size() && op.reads(Some(rank)) {
                    return Ok(Self::OverInput);
                }
                Shape::new(shape.element_type(), &dimensions).map(Self::Apart)
            }
            HostedOp::GatherRagged { shape, .. } => require_vector(shape).map(|()| Self::None),
            HostedOp::Receive { shape, .. } => Ok(Self::Apart(shape.clone())),
            HostedOp::Send { .. }
            | HostedOp::Barrier
            | HostedOp::Split { .. }
            | HostedOp::SubGroup(_)
            | HostedOp::Close
            | HostedOp::Reform { .. }
            | HostedOp::Agree(_)
            | HostedOp::Newcomers
            | HostedOp::Changes { .. } => Ok(Self::None),
        }
    }
}

/// Ranks do not compare the shapes of a ragged call, so rows of different widths would go unnoticed.
fn require_vector(shape: &Shape) -> Result<()> {
    require!(shape.dimensions().len() == 1, "a ragged call takes a vector, not {shape}");
    Ok(())
}

/// The memory of one call.
struct CallTensors {
    /// `None` if the op does not read this rank's values.
    input: Option<HostedTensor>,
    result: ResultPlace<HostedTensor>,
}

impl CallTensors {
    fn allocate(memory: &RankMemory, input: Option<&Shape>, result: ResultPlace<Shape>) -> Result<Self> {
        let input = input.map(|shape| HostedTensor::new(memory, shape.clone())).transpose()?;
        let result = match result {
            ResultPlace::None => ResultPlace::None,
            ResultPlace::OverInput => ResultPlace::OverInput,
            ResultPlace::Apart(shape) => ResultPlace::Apart(HostedTensor::new(memory, shape)?),
        };
        Ok(Self { input, result })
    }

    fn buffers(&mut self) -> Buffers<'_> {
        let input = self.input.as_mut().map_or(&mut [][..], |tensor| &mut tensor.storage);
        match &mut self.result {
            ResultPlace::None => Buffers::separate(input, &mut []),
            ResultPlace::OverInput => Buffers::in_place(input),
            ResultPlace::Apart(result) => Buffers::separate(input, &mut result.storage),
        }
    }

    fn into_reply(self) -> CallReply {
        CallReply::of(match self.result {
            ResultPlace::None => None,
            ResultPlace::OverInput => self.input,
            ResultPlace::Apart(result) => Some(result),
        })
    }

    fn exchange(mut self, group: &UntypedGroup, call: &Call, shape: &Shape) -> Result<CallReply> {
        let compared = match &self.result {
            ResultPlace::Apart(result) if call.compares_result_shape() => result.shape.clone(),
            _ => shape.clone(),
        };
        group.exchange(call, shape.element_type(), Some(&compared), self.buffers())?;
        Ok(self.into_reply())
    }

    fn pass_message(mut self, group: &UntypedGroup, route: MessageRoute, shape: &Shape) -> Result<CallReply> {
        group.pass_message(route, shape.element_type(), Some(shape), self.buffers())?;
        Ok(self.into_reply())
    }

    fn gather_ragged(
        self,
        memory: &RankMemory,
        group: &UntypedGroup,
        root: Option<usize>,
        shape: &Shape,
    ) -> Result<CallReply> {
        let input = self.input.as_ref().map_or(&[][..], AsRef::as_ref);
        let (result, counts) =
            group.gather_ragged_with(root, shape.element_type(), &[], input, |count, fill| {
                let mut result = HostedTensor::new(memory, shape.with_dimension(0, count)?)?;
                fill(&mut result.storage)?;
                Ok(result)
            })?;
        let has_result = root.is_none_or(|root| root == group.rank());
        Ok(CallReply { counts, ..CallReply::of(has_result.then_some(result)) })
    }
}

/// A call whose memory has been allocated. Its input is filled in as it arrives, and then it is run.
pub(super) struct PreparedCall {
    memory: RankMemory,
    communicators: Arc<Communicators>,
    call: HostedCall,
    /// An error if the arguments do not suit the group. The call still counts, as an embedded rank's would.
    tensors: Result<CallTensors>,
}

impl PreparedCall {
    /// A failure here leaves no trace, so the client can make the same call again.
    pub(super) fn new(
        memory: &RankMemory,
        communicators: &Arc<Communicators>,
        call: HostedCall,
    ) -> Result<Self> {
        let (rank, size) = communicators.place_in(call.within)?;
        if matches!(call.op, HostedOp::Split { .. } | HostedOp::SubGroup(_)) {
            communicators.check_room()?;
        }
        let input = call.op.shape().filter(|_| call.op.reads(Some(rank)));
        let tensors = match ResultPlace::of(&call.op, rank, size) {
            Ok(result) => Ok(CallTensors::allocate(memory, input, result)?),
            Err(refusal) => Err(refusal),
        };
        // A message has a link to its peer and one back.
        let is_message = matches!(call.op, HostedOp::Send { .. } | HostedOp::Receive { .. });
        let call_bytes =
            call.op.shape().filter(|_| tensors.is_ok()).map_or(0, |shape| shape.byte_count() as u64);
        let link_bytes = if is_message {
            footprint::link_bytes(2, call_bytes) + communicators.held_message_bytes(call.within)
        } else {
            footprint::engine_bytes(size - 1, call_bytes)
        };
        communicators.claim_links(memory, call.within, link_bytes)?;
        Ok(Self { memory: memory.clone(), communicators: Arc::clone(communicators), call, tensors })
    }

    /// Stores a piece of the input, which must lie within it. A rank whose values are not read drops it.
    pub(super) fn fill(&mut self, start: usize, piece: &[u8]) {
        let Ok(CallTensors { input: Some(input), .. }) = &mut self.tensors else { return };
        let target = &mut input.storage[start..][..piece.len()];
        target.copy_from_slice(piece);
        if input.shape.element_type() == ElementType::Pred {
            // A client may send any non-zero byte for true, but the kernels expect 1.
            for byte in target {
                *byte = u8::from(*byte != 0);
            }
        }
    }

    /// Checks that `bytes` fill the input. Only here is it known whether the rank is a broadcast's or a scatter's root.
    pub(super) fn check_filled(&self, bytes: usize) -> Result<()> {
        let Ok(CallTensors { input: Some(HostedTensor { shape, .. }), .. }) = &self.tensors else {
            return Ok(());
        };
        require!(bytes == shape.byte_count(), "this rank is the root, so it must give the values of {shape}");
        Ok(())
    }

    /// Blocks until the call is over.
    pub(super) fn run(self) -> Result<CallReply> {
        let Self { memory, communicators, call: HostedCall { sequence, within, op }, tensors } = self;
        // Each arm gets the group for itself, because closing and re-forming need it not to be held.
        let group = || communicators.get(within);
        let tensors = match tensors {
            Ok(tensors) => tensors,
            Err(refusal) => return Err(UntypedGroup::of(&group()?).refuse(refusal)),
        };
        let add_sub_group = |sub_group: Communicator| {
            let (rank, world_size) = (sub_group.rank() as u32, sub_group.world_size() as u32);
            communicators.add(sequence, sub_group);
            CallReply {
                sub_group: Some(v1::call_result::SubGroup { rank, world_size }),
                ..CallReply::default()
            }
        };
        match op {
            HostedOp::Collective { call, shape } => {
                tensors.exchange(UntypedGroup::of(&group()?), &call, &shape)
            }
            HostedOp::GatherRagged { root, shape } => {
                tensors.gather_ragged(&memory, UntypedGroup::of(&group()?), root, &shape)
            }
            HostedOp::Send { target, tag, shape } => {
                tensors.pass_message(UntypedGroup::of(&group()?), MessageRoute::send_to(target, tag), &shape)
            }
            HostedOp::Receive { source, tag, shape } => tensors.pass_message(
                UntypedGroup::of(&group()?),
                MessageRoute::receive_from(Some(source), tag),
                &shape,
            ),
            HostedOp::Barrier => group()?.barrier().map(|()| CallReply::default()),
            HostedOp::Split { color, key } => group()?.split(color, key).map(add_sub_group),
            HostedOp::SubGroup(replica_groups) => group()?.sub_group(&replica_groups).map(add_sub_group),
            HostedOp::Close => communicators.close(within).map(|()| CallReply::default()),
            HostedOp::Reform { min_size, accepts_minority } => {
                let conditions = Reform::default().accept_minority(accepts_minority);
                communicators.reform(if min_size == 0 {
                    conditions
                } else {
                    conditions.min_size(min_size)
                })?;
                Ok(CallReply { epoch: Some(communicators.epoch()?), ..CallReply::default() })
            }
            HostedOp::Agree(vote) => {
                Ok(CallReply { agreed: Some(group()?.agree(vote)?), ..CallReply::default() })
            }
            HostedOp::Changes { is_leaving } => {
                let changes = group()?.announce_changes(is_leaving)?;
                let leaving = changes.leaving.iter().map(|&rank| rank as u32).collect();
                Ok(CallReply { newcomers: Some(changes.newcomers as u32), leaving, ..CallReply::default() })
            }
            HostedOp::Newcomers => {
                Ok(CallReply { newcomers: Some(group()?.newcomers()? as u32), ..CallReply::default() })
            }
        }
    }
}
