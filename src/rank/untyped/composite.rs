//! Calls of several steps: ragged gathers, and dividing a group into sub-groups.

use bytemuck::{cast_slice, cast_slice_mut};

use super::UntypedGroup;
use crate::collective::call::check_rank;
use crate::collective::engine::{Buffers, Steps};
use crate::collective::groups::{Coverage, DeviceGroups, Grid, GroupMode, ReplicaGroup};
use crate::collective::ids::{Device, Rank};
use crate::collective::op::FlatOp;
use crate::error::{Result, counted, error, listed, require};
use crate::rank::signature::{Kind, Signature};
use crate::tensor::{ElementType, Shape};

impl UntypedGroup {
    /// Gathers inputs that may differ in length: to `root`, or without one to all ranks.
    ///
    /// The result's size is known only during the call, so `collect` provides the memory. It is given the number of
    /// elements, and a function that fills a buffer of that size, which it must call once.
    ///
    /// `row` has an array's dimensions after the first, which ranks compare. The call returns what `collect` does, and
    /// the number of elements from each rank.
    pub fn gather_ragged_with<R>(
        &self,
        root: Option<usize>,
        element_type: ElementType,
        row: &[usize],
        input: &[u8],
        collect: impl FnOnce(usize, &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<R>,
    ) -> Result<(R, Vec<usize>)> {
        Buffers::separate(input, &mut []).lengths(element_type).map_err(|cause| self.refuse(cause))?;
        if let Some(root) = root {
            check_rank("root", root, self.size()).map_err(|cause| self.refuse(cause))?;
        }
        let kind = if root.is_some() { Kind::GatherRagged } else { Kind::AllGatherRagged };
        let mut signature = Signature { root, ..Signature::of(kind, element_type, None) };
        if !row.is_empty() {
            signature = signature.with_rest(format!("in rows of [{}]", listed(row)), row.iter().copied());
        }
        self.call(signature, |steps| {
            let counts = self.gather_words(steps, [(input.len() / element_type.size()) as u64])?;
            let counts: Vec<usize> = counts.into_iter().map(|[count]| count as usize).collect();
            // The counts come from peers, so their sum is held to the limit on a shape before anything is allocated.
            Shape::new(element_type, &[counts.iter().copied().fold(0, usize::saturating_add)])?;
            let op = match root {
                Some(root) => FlatOp::Gather { counts: counts.clone(), root },
                None => FlatOp::RaggedAllGather { counts: counts.clone() },
            };
            let (_, written) = op.buffer_counts(self.own_rank().0, self.size());
            let mut fill = |output: &mut [u8]| {
                if output.len() != written * element_type.size() {
                    return Err(error!(InvalidArgument, "the output is not {element_type}[{written}]"));
                }
                let buffers = Buffers::separate(input, output);
                buffers.lengths(element_type)?;
                steps.run(op.clone(), element_type, buffers)
            };
            Ok((collect(written, &mut fill)?, counts))
        })
    }

    /// See [`Collective::split`](crate::Collective::split).
    pub(in crate::rank) fn split_by_color(&self, color: u64, key: i64) -> Result<Self> {
        self.call(Signature::new(Kind::Split), |steps| {
            let choices = self.gather_words(steps, [color, key as u64])?;
            let mut chosen: Vec<(i64, Rank)> = Vec::new();
            for (rank, [their_color, their_key]) in choices.into_iter().enumerate() {
                if their_color == color {
                    chosen.push((their_key as i64, Rank(rank)));
                }
            }
            // The sort is stable, so ranks with equal keys keep their order.
            chosen.sort_by_key(|&(key, _)| key);
            self.open_sub_group(chosen.into_iter().map(|(_, rank)| rank).collect())
        })
    }

    /// See [`Collective::sub_group`](crate::Collective::sub_group).
    pub(in crate::rank) fn split_into(&self, groups: &[ReplicaGroup]) -> Result<Self> {
        // The list is checked as a program's replica groups are, with a device for each rank.
        let checked = Grid::new(self.size(), 1)
            .and_then(|grid| DeviceGroups::new(groups, GroupMode::CrossReplica, grid, Coverage::Complete))
            .map_err(|cause| {
                let ranks = counted(self.size(), "rank");
                self.refuse(error!(InvalidArgument, "these are not sub-groups of {ranks}: {cause}"))
            })?;
        let own_group = checked.group_of(Device(self.own_rank().0));
        // A separator follows each group, so that lists which are cut differently have different hashes.
        let ids = groups.iter().flat_map(|group| group.replica_ids.iter().copied().chain([usize::MAX]));
        self.call(Signature::new(Kind::SubGroup).with_rest(format!("into {checked}"), ids), |steps| {
            // No rank may use its sub-group before it knows that the others were given the same list.
            steps.barrier()?;
            self.open_sub_group(own_group.into_iter().map(|device| Rank(device.0)).collect())
        })
    }

    /// Opens a sub-group of these ranks, in this order, without a call. So the ranks outside it take no part, and its
    /// members may open it at different times.
    ///
    /// Every member must give the same ranks and `key`, and must open each such pair only once.
    pub fn sub_group_among(&self, ranks: &[usize], key: u64) -> Result<Self> {
        let listed = [ReplicaGroup::new(ranks.iter().copied())];
        DeviceGroups::new(&listed, GroupMode::CrossReplica, Grid::new(self.size(), 1)?, Coverage::Partial)?;
        let own = self.own_rank();
        require!(ranks.contains(&own.0), "rank {own} is not in the sub-group that it opens");
        let ranks = Vec::from_iter(ranks.iter().copied().map(Rank));
        match self.channel() {
            Some(channel) => channel.open_keyed_sub_group(&ranks, key).map(Self::joined),
            None => Ok(self.share()),
        }
    }

    fn open_sub_group(&self, ranks: Vec<Rank>) -> Result<Self> {
        match self.channel() {
            Some(channel) => channel.open_sub_group(&ranks).map(Self::joined),
            None => Ok(self.share()),
        }
    }

    /// An all-gather of a few numbers from each rank.
    fn gather_words<const N: usize>(&self, steps: &mut dyn Steps, words: [u64; N]) -> Result<Vec<[u64; N]>> {
        let mut all = vec![[0; N]; self.size()];
        let buffers = Buffers::separate(cast_slice(&words), cast_slice_mut(&mut all));
        steps.run(FlatOp::AllGather { count: N }, ElementType::U64, buffers)?;
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rank::LocalCollective;

    #[test]
    fn a_sub_group_without_a_call_must_list_real_ranks_once() {
        let group = UntypedGroup::of(&LocalCollective);
        assert_eq!(group.sub_group_among(&[0], 7).unwrap().size(), 1);
        for ranks in [&[][..], &[1], &[0, 0], &[0, 1]] {
            assert!(group.sub_group_among(ranks, 7).is_err(), "{ranks:?}");
        }
    }

    #[test]
    fn a_ragged_gather_refuses_a_partial_element() {
        let input = &bytemuck::bytes_of(&[0u32; 2])[..5];
        let collect =
            |_, fill: &mut dyn FnMut(&mut [u8]) -> Result<()>| fill(bytemuck::bytes_of_mut(&mut 0u32));
        let refusal = UntypedGroup::of(&LocalCollective).gather_ragged_with(
            None,
            ElementType::U32,
            &[],
            input,
            collect,
        );
        assert!(refusal.unwrap_err().to_string().contains("whole, aligned elements of u32"));
    }
}
