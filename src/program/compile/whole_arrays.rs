//! Wraps a program that takes and gives each device's tiles in one that takes and gives whole arrays.

use std::collections::BTreeMap;

use super::Program;
use crate::error::{Result, require};
use crate::program::graph::{Computation, Graph, Instruction, Op, Tiling, ValueShape};

impl Graph {
    /// For language bindings. Adds an entry computation that splits each argument by its tiling, calls the old entry,
    /// and joins each result by its tiling.
    ///
    /// Tuples are flattened. A graph that is on whole arrays already stays as it is.
    #[doc(hidden)]
    pub fn on_whole_arrays(mut self, parameters: &[Tiling], results: &[Tiling]) -> Result<Self> {
        let Program { signature, result_shape, .. } = Program::compile(&self, None, None)?;
        require!(
            signature.parameters.len() == parameters.len() && signature.results.len() == results.len(),
            "the module has {} parameters and {} results, not {} and {}",
            signature.parameters.len(),
            signature.results.len(),
            parameters.len(),
            results.len()
        );
        let mut shapes =
            signature.parameters.iter().map(|parameter| &parameter.sharded).chain(&signature.results);
        if shapes.any(|shape| shape.tiling.is_some()) {
            return Ok(self);
        }

        let old_entry =
            self.entry.take().or(self.computations.last().map(|last| last.name.clone())).unwrap_or_default();
        let nodes = self.computations.iter().filter(|it| it.name == old_entry).flat_map(|it| &it.nodes);
        let parameter_shapes = BTreeMap::from_iter(nodes.filter_map(|node| match node.op {
            Op::Parameter { number } => Some((number, node.shape.as_ref()?)),
            _ => None,
        }));
        let mut entry = NewEntry::default();
        let mut tilings = parameters.iter().enumerate();
        let tiles =
            parameter_shapes.values().map(|shape| entry.split(shape, &mut tilings)).collect::<Result<_>>()?;
        let value = entry.add("call".into(), Op::Call { computation: old_entry }, tiles);
        let mut wholes = Vec::new();
        entry.join(value, &result_shape, results, &mut wholes);
        entry.add("results".into(), Op::Tuple, wholes);
        self.computations.push(Computation { name: "on whole arrays".into(), nodes: entry.0, root: None });
        Ok(self)
    }
}

/// The nodes of the new entry computation.
#[derive(Default)]
struct NewEntry(Vec<Instruction>);

impl NewEntry {
    /// Adds a node, and returns its name.
    fn add(&mut self, name: String, op: Op, inputs: Vec<String>) -> String {
        self.0.push(Instruction {
            name: name.clone(),
            inputs,
            control_inputs: Vec::new(),
            shape: None,
            op,
            offset: 0,
        });
        name
    }

    /// Makes a value of this shape from the tiles of new parameters. `tilings` has the number and the tiling of each.
    fn split<'t>(
        &mut self,
        shape: &ValueShape,
        tilings: &mut impl Iterator<Item = (usize, &'t Tiling)>,
    ) -> Result<String> {
        match shape {
            ValueShape::Tuple(shapes) => {
                let elements =
                    shapes.iter().map(|shape| self.split(shape, tilings)).collect::<Result<_>>()?;
                Ok(self.add(format!("tuple{}", self.0.len()), Op::Tuple, elements))
            }
            ValueShape::Array(tile) => {
                let (number, tiling) = tilings.next().expect("each parameter has a tiling");
                let whole = self.add(format!("arg{number}"), Op::Parameter { number }, Vec::new());
                self.0.last_mut().expect("it was just added").shape = Some(tiling.whole_shape(tile)?.into());
                Ok(self.add(format!("split{number}"), Op::Split(tiling.clone()), vec![whole]))
            }
        }
    }

    /// Joins each array of a value, and adds the names of those to `wholes`.
    fn join(&mut self, value: String, shape: &ValueShape, tilings: &[Tiling], wholes: &mut Vec<String>) {
        let ValueShape::Tuple(shapes) = shape else {
            let index = wholes.len();
            return wholes.push(self.add(
                format!("out{index}"),
                Op::Join(tilings[index].clone()),
                vec![value],
            ));
        };
        for (index, shape) in shapes.iter().enumerate() {
            let element = self.add(
                format!("element{}", self.0.len()),
                Op::GetTupleElement { index },
                vec![value.clone()],
            );
            self.join(element, shape, tilings, wholes);
        }
    }
}
