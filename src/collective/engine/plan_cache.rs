//! Keeps the plans of recent ops, so that a loop plans each of its calls once.

use std::collections::HashMap;

use super::links::Links;
use super::plan::Plan;
use crate::collective::ids::Members;
use crate::collective::op::FlatOp;
use crate::error::Result;
use crate::tensor::ElementType;

const PLANS_MAX: usize = 256;
/// A plan's size grows with its group, so the sizes of all cached plans' groups may add up to only this.
const MEMBERS_MAX: usize = 1 << 14;

/// All that a plan depends on, besides its engine.
#[derive(Clone, PartialEq, Eq, Hash)]
struct PlanKey {
    op: FlatOp,
    element_type: ElementType,
    members: Members,
}

/// When it is full, it is emptied.
#[derive(Default)]
pub(super) struct PlanCache {
    plans: Vec<(PlanKey, Plan)>,
    /// The index of each key in `plans`.
    indices: HashMap<PlanKey, usize>,
    /// The index of the plan that was used last. A loop is likely to want it again, and then needs no hashing.
    latest: usize,
    member_count: usize,
}

impl PlanCache {
    #[inline]
    pub(super) fn get(
        &mut self,
        op: FlatOp,
        element_type: ElementType,
        members: &Members,
        links: &Links,
    ) -> Result<&Plan> {
        let is_latest = self.plans.get(self.latest).is_some_and(|(key, _)| {
            key.op == op && key.element_type == element_type && key.members == *members
        });
        if !is_latest {
            self.latest = self.find_or_plan(PlanKey { op, element_type, members: members.clone() }, links)?;
        }
        Ok(&self.plans[self.latest].1)
    }

    #[cold]
    fn find_or_plan(&mut self, key: PlanKey, links: &Links) -> Result<usize> {
        if let Some(&index) = self.indices.get(&key) {
            return Ok(index);
        }
        if self.plans.len() >= PLANS_MAX || self.member_count + key.members.size() > MEMBERS_MAX {
            self.plans.clear();
            self.indices.clear();
            self.member_count = 0;
        }
        let plan = Plan::quickest(&key.op, key.element_type, &key.members, links)?;
        let index = self.plans.len();
        self.member_count += key.members.size();
        self.indices.insert(key.clone(), index);
        self.plans.push((key, plan));
        Ok(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collective::engine::testing::{Wiring, engines};
    use crate::collective::ids::{Rank, WorldRank};

    #[test]
    fn an_op_is_planned_once_for_each_group_and_the_cache_is_bounded() {
        let engine = engines(&Wiring::InProcess.nodes(3)).remove(0);
        let links = &engine.runner.driver.links;
        let mut cache = PlanCache::default();
        let mut gather_with = |peer: usize, count: usize| {
            let members = Members::new([WorldRank(0), WorldRank(peer)], Rank(0));
            let plan = cache.get(FlatOp::AllGather { count }, ElementType::U8, &members, links).unwrap();
            assert!(plan.peers.iter().map(|it| it.rank).eq([peer]));
            cache.plans.len()
        };
        assert_eq!([1, 1, 2, 1, 2].map(|peer| gather_with(peer, 4)), [1, 1, 2, 2, 2]);
        assert!((0..2 * PLANS_MAX).all(|count| gather_with(1, count) <= PLANS_MAX));
    }
}
