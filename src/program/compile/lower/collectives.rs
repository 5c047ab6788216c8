//! Lowers the ops between devices: collectives, and cutting arrays into tiles and joining them again.

use std::sync::Arc;

use super::{Emitter, ScalarFunction, infer};
use crate::collective::groups::{DeviceGroups, Grid};
use crate::collective::reduce::Reduction;
use crate::error::{Result, require};
use crate::program::compile::body::{Action, Array};
use crate::program::compile::exchange::Exchange;
use crate::program::compile::value::NodeValue;
use crate::program::graph::{CollectiveOp, ShardedShape, Tiling};
use crate::tensor::{ElementType, Shape};

impl Emitter {
    /// Emits an exchange of one array.
    pub(in crate::program::compile) fn exchange(
        &mut self,
        exchange: &Exchange,
        input: &Array,
    ) -> Result<Array> {
        let shape = match exchange {
            Exchange::Collective(collective, groups) => {
                infer::collective(*collective, &[&input.shape], groups.size())?
            }
            Exchange::Folded(..) | Exchange::Permute(_) => input.shape.clone(),
        };
        let inputs = vec![self.dense(input)];
        Ok(self.step(Action::Exchange(exchange.clone()), inputs, &shape))
    }

    /// Emits a collective node. Most take each input on its own, but the tuple and ragged all-to-alls take them together.
    pub(in crate::program::compile) fn collective(
        &mut self,
        collective: CollectiveOp<Reduction>,
        groups: Arc<DeviceGroups>,
        inputs: &[Array],
    ) -> Result<NodeValue> {
        let size = groups.size();
        let exchange = Exchange::Collective(collective, groups);
        if !matches!(collective, CollectiveOp::TupleAllToAll | CollectiveOp::RaggedAllToAll) {
            return NodeValue::of_arrays(
                inputs.iter().map(|input| self.exchange(&exchange, input)).collect::<Result<_>>()?,
            );
        }
        let shape =
            infer::collective(collective, &Vec::from_iter(inputs.iter().map(|input| &input.shape)), size)?;
        let inputs = self.all_dense(inputs);
        if collective == CollectiveOp::RaggedAllToAll {
            return Ok(NodeValue::Array(self.step(Action::Exchange(exchange), inputs, &shape)));
        }
        let outputs: Vec<Array> = (0..size).map(|_| self.slot(&shape)).collect();
        self.push(Action::Exchange(exchange), inputs, &outputs);
        NodeValue::tuple(outputs.into_iter().map(NodeValue::Array).collect())
    }

    /// Emits a broadcast of each input but the last, which has the rank of each one's root.
    pub(in crate::program::compile) fn broadcast_from_roots(
        &mut self,
        groups: Arc<DeviceGroups>,
        inputs: &[Array],
    ) -> Result<NodeValue> {
        let (arrays, roots) = (&inputs[..inputs.len() - 1], &inputs[inputs.len() - 1]);
        let expected = Shape::new(ElementType::S32, &[arrays.len()])?;
        require!(roots.shape == expected, "the roots are {}, but must be {expected}", roots.shape);
        let exchange = Exchange::Collective(CollectiveOp::BroadcastFromRoots, groups);
        let mut results = Vec::new();
        for (index, array) in arrays.iter().enumerate() {
            let inputs = self.all_dense(&[array.clone(), roots.at(0, index)?]);
            results.push(self.step(Action::Exchange(exchange.clone()), inputs, &array.shape));
        }
        NodeValue::of_arrays(results)
    }

    /// Emits a reduction over the group with a reducer that is not built in, as the left fold in rank order.
    ///
    /// It is an all-reduce, or if `scattered` names a dimension, a reduce-scatter along that.
    pub(in crate::program::compile) fn fold_across(
        &mut self,
        reducer: &ScalarFunction,
        groups: &Arc<DeviceGroups>,
        scattered: Option<usize>,
        input: &Array,
    ) -> Result<Array> {
        reducer.check(&[input.clone(), input.clone()], [input.element_type()])?;
        let Some(dimension) = scattered else {
            return self.exchange(&Exchange::Folded(Arc::new(reducer.fusion()), Arc::clone(groups)), input);
        };
        let blocks = self.exchange(
            &Exchange::Collective(CollectiveOp::AllToAll { dimension }, Arc::clone(groups)),
            input,
        )?;
        let len = blocks.dimensions()[dimension] / groups.size();
        let block = |rank: usize| blocks.narrowed(dimension, rank * len, len, 1);
        (1..groups.size()).try_fold(block(0)?, |total, rank| {
            Ok(self.call_on_arrays(reducer, &[total, block(rank)?])?.remove(0))
        })
    }

    /// Gives each device its tile of an array. Cutting what was just joined in the same way emits nothing.
    pub(in crate::program::compile) fn split(
        &mut self,
        whole: &Array,
        tiling: &Tiling,
        grid: Grid,
    ) -> Result<Array> {
        tiling.check_devices(grid.device_count())?;
        let shape = tiling.tile_shape(&whole.shape)?;
        if tiling.is_replicated() {
            return Ok(whole.clone());
        }
        if let Some((joined_by, tile)) = self.joined(whole)
            && joined_by == tiling
        {
            return Ok(tile.clone());
        }
        let inputs = vec![self.dense(whole)];
        Ok(self.step(Action::Split(tiling.clone()), inputs, &shape))
    }

    /// Gives every device the whole array of which it has a tile.
    pub(in crate::program::compile) fn join(
        &mut self,
        tile: &Array,
        tiling: &Tiling,
        grid: Grid,
    ) -> Result<Array> {
        tiling.check_devices(grid.device_count())?;
        if tiling.is_replicated() {
            return Ok(tile.clone());
        }
        self.work += grid.device_count();
        let shape = tiling.whole_shape(&tile.shape)?;
        let tile = self.dense(tile);
        let whole = self.step(
            Action::Join(tiling.clone(), Exchange::of_tiles(tiling, grid)?),
            vec![tile.clone()],
            &shape,
        );
        self.joins.insert(whole.slot, (tiling.clone(), tile));
        Ok(whole)
    }

    /// If the array is the unchanged result of a join, returns the tiling and the tile that were joined.
    fn joined(&self, array: &Array) -> Option<&(Tiling, Array)> {
        self.joins
            .get(&array.slot)
            .filter(|_| array.view.is_dense() && array.shape == self.body.shapes[array.slot])
    }

    /// Removes the splits and joins at the edges of an entry computation on whole arrays.
    ///
    /// A result that is only joined stays as tiles, and an argument that is only split is taken as tiles. It returns
    /// what a device holds of each parameter and of each result.
    pub(in crate::program::compile) fn keep_tiles(
        &mut self,
    ) -> Result<(Vec<ShardedShape>, Vec<ShardedShape>)> {
        let mut results = Vec::new();
        for index in 0..self.body.results.len() {
            let whole = &self.body.results[index];
            let (tiling, tile) =
                self.joined(whole).cloned().unwrap_or_else(|| (Tiling::default(), whole.clone()));
            results.push(ShardedShape::new(tile.shape.clone(), Some(tiling))?);
            self.body.results[index] = tile;
        }
        let body = &mut self.body;
        crate::program::compile::optimize::remove_dead_steps(body);
        // For each parameter, the tiling by which all its uses split it. Any other use makes it replicated.
        let mut tilings: Vec<Option<Tiling>> = vec![None; body.parameter_count];
        let uses = body.steps.iter().flat_map(|step| step.inputs.iter().map(|input| (input, &step.action)));
        for (array, action) in uses.chain(body.results.iter().map(|result| (result, &Action::Keep))) {
            let Some(agreed) = tilings.get_mut(array.slot) else { continue };
            *agreed = Some(match action {
                Action::Split(tiling)
                    if array.shape == body.shapes[array.slot]
                        && agreed.as_ref().is_none_or(|it| it == tiling) =>
                {
                    tiling.clone()
                }
                _ => Tiling::default(),
            });
        }
        let mut parameters = Vec::new();
        for (shape, tiling) in body.shapes.iter_mut().zip(tilings) {
            let tiling = tiling.unwrap_or_default();
            *shape = tiling.tile_shape(shape)?;
            parameters.push(ShardedShape::new(shape.clone(), Some(tiling))?);
        }
        // The splits of parameters that now come as tiles have nothing left to do.
        for step in &mut body.steps {
            if let [Array { slot, .. }] = *step.inputs
                && let Some(sharded) = parameters.get(slot).filter(|sharded| sharded.cuts().is_some())
            {
                step.action = Action::Keep;
                step.inputs[0] = Array::dense(slot, sharded.shape.clone());
            }
        }
        Ok((parameters, results))
    }
}
