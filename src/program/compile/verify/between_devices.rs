//! Checks the groups, pairs and reducers of the ops between devices, before those are lowered.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::GraphVerifier;
use crate::collective::groups::{Coverage, DeviceGroups, GroupMode, Pairs, ReplicaGroup};
use crate::error::{Result, require};
use crate::program::compile::body::{Array, Route};
use crate::program::compile::exchange::Exchange;
use crate::program::compile::lower::Emitter;
use crate::program::compile::value::NodeValue;
use crate::program::graph::{Binary, CollectiveOp, Reducer};
use crate::system::heap;

/// The most routes in a program. A device may need a thread and two links for each.
const ROUTES_MAX: usize = 256;
/// Hashing this many ids counts as much work as one node.
const IDS_PER_WORK: usize = 16;

/// Pairs of source and target, as a node lists them.
type ListedPairs = [(usize, usize)];

/// The groups, pairs and routes of a program. Ops that list the same ids share one checked copy, so the optimiser and
/// the evaluator can compare them by address.
#[derive(Default)]
pub(super) struct Communication<'g> {
    groups: HashMap<(&'g [ReplicaGroup], GroupMode, Coverage), Arc<DeviceGroups>>,
    pairs: HashMap<(&'g ListedPairs, GroupMode), Arc<Pairs>>,
    pub(super) routes: Vec<Route>,
}

impl<'g> GraphVerifier<'g> {
    /// Checks pairs of source and target against the grid, unless an earlier op had the same.
    fn pairs(&mut self, pairs: &'g ListedPairs, mode: GroupMode) -> Result<Arc<Pairs>> {
        self.charge(pairs.len() / IDS_PER_WORK)?;
        let checked = match self.communication.pairs.entry((pairs, mode)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Arc::new(Pairs::new(pairs, mode, self.grid)?)),
        };
        Ok(Arc::clone(checked))
    }

    /// Checks replica groups against the grid, unless an earlier op had the same.
    fn groups(
        &mut self,
        groups: &'g [ReplicaGroup],
        mode: GroupMode,
        coverage: Coverage,
    ) -> Result<Arc<DeviceGroups>> {
        self.charge(groups.iter().map(|group| group.replica_ids.len()).sum::<usize>() / IDS_PER_WORK)?;
        let checked = match self.communication.groups.entry((groups, mode, coverage)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Arc::new(DeviceGroups::new(groups, mode, self.grid, coverage)?)),
        };
        Ok(Arc::clone(checked))
    }

    /// Lowers an op over replica groups.
    pub(super) fn collective(
        &mut self,
        collective: &'g CollectiveOp,
        groups: &'g [ReplicaGroup],
        mode: GroupMode,
        inputs: &[Array],
        emitter: &mut Emitter,
    ) -> Result<NodeValue> {
        let coverage = match collective {
            CollectiveOp::AllReduce { .. } => Coverage::Complete,
            CollectiveOp::Broadcast | CollectiveOp::BroadcastFromRoots => Coverage::Partial,
            CollectiveOp::AllGather { .. }
            | CollectiveOp::ReduceScatter { .. }
            | CollectiveOp::AllToAll { .. }
            | CollectiveOp::TupleAllToAll
            | CollectiveOp::RaggedAllToAll => Coverage::Equal,
        };
        let groups = self.groups(groups, mode, coverage)?;
        let resolved = match *collective {
            CollectiveOp::AllReduce { ref reducer } => {
                return self.reduction(reducer, None, groups, inputs, emitter);
            }
            CollectiveOp::ReduceScatter { ref reducer, dimension } => {
                return self.reduction(reducer, Some(dimension), groups, inputs, emitter);
            }
            CollectiveOp::AllGather { dimension } => CollectiveOp::AllGather { dimension },
            CollectiveOp::AllToAll { dimension } => CollectiveOp::AllToAll { dimension },
            CollectiveOp::TupleAllToAll => CollectiveOp::TupleAllToAll,
            CollectiveOp::RaggedAllToAll => CollectiveOp::RaggedAllToAll,
            CollectiveOp::Broadcast => CollectiveOp::Broadcast,
            CollectiveOp::BroadcastFromRoots => return emitter.broadcast_from_roots(groups, inputs),
        };
        emitter.collective(resolved, groups, inputs)
    }

    /// Lowers an all-reduce, or a reduce-scatter along the dimension `scattered`.
    fn reduction(
        &mut self,
        reducer: &'g Reducer,
        scattered: Option<usize>,
        groups: Arc<DeviceGroups>,
        inputs: &[Array],
        emitter: &mut Emitter,
    ) -> Result<NodeValue> {
        let reducer = match reducer {
            &Reducer::Builtin(reduction) => reduction,
            Reducer::Computation(name) => {
                let function = self.scalar_function(name)?;
                let Some(reduction) = function.builtin.and_then(Binary::reduction) else {
                    // Each array gets a copy of the reducer.
                    let folds = inputs.iter().map(|input| {
                        heap::check().and_then(|()| emitter.fold_across(&function, &groups, scattered, input))
                    });
                    return NodeValue::of_arrays(folds.collect::<Result<_>>()?);
                };
                reduction
            }
        };
        let collective = match scattered {
            Some(dimension) => CollectiveOp::ReduceScatter { reducer, dimension },
            None => CollectiveOp::AllReduce { reducer },
        };
        emitter.collective(collective, groups, inputs)
    }

    /// Lowers a collective permute.
    pub(super) fn permute(
        &mut self,
        pairs: &'g ListedPairs,
        mode: GroupMode,
        inputs: &[Array],
        emitter: &mut Emitter,
    ) -> Result<Vec<Array>> {
        let exchange = Exchange::Permute(self.pairs(pairs, mode)?);
        inputs.iter().map(|input| emitter.exchange(&exchange, input)).collect()
    }

    /// The route of a send or a receive. It is added to the program's routes if it is new.
    pub(super) fn route(&mut self, pairs: &'g ListedPairs, mode: GroupMode, channel: usize) -> Result<Route> {
        let route = Route { channel, pairs: self.pairs(pairs, mode)? };
        let routes = &mut self.communication.routes;
        let is_known =
            routes.iter().any(|known| known.channel == channel && Arc::ptr_eq(&known.pairs, &route.pairs));
        if !is_known {
            require!(
                routes.len() < ROUTES_MAX,
                "sends and receives may use at most {ROUTES_MAX} channels and sets of pairs"
            );
            routes.push(route.clone());
        }
        Ok(route)
    }
}
