//! Lowers a scan to a loop, whose state is a counter, the carries, the inputs and the outputs so far.

use std::sync::Arc;

use super::GraphVerifier;
use crate::error::{Result, counted, listed, require};
use crate::program::compile::body::{Action, Array, Body};
use crate::program::compile::lower::{Emitter, filled};
use crate::program::compile::optimize;
use crate::program::compile::value::NodeValue;
use crate::program::graph::{Binary, Comparison, Scan, ValueShape};
use crate::tensor::{ElementType, Shape};

/// An emitter for a body whose arguments have the shapes of these arrays, and those arguments.
fn body_taking(node: &Arc<str>, arrays: &[Array]) -> (Emitter, Vec<Array>) {
    let mut emitter = Emitter::default();
    emitter.node = Arc::clone(node);
    let arguments = arrays.iter().map(|array| emitter.slot(&array.shape)).collect();
    emitter.body.parameter_count = arrays.len();
    (emitter, arguments)
}

impl<'g> GraphVerifier<'g> {
    /// `operands` are the inputs, and then the first carries.
    #[inline(never)]
    pub(super) fn scan(
        &mut self,
        scan: &'g Scan,
        operands: &[Array],
        emitter: &mut Emitter,
    ) -> Result<NodeValue> {
        let &Scan { dimension, carry_count, reverse, ref computation } = scan;
        require!(
            carry_count < operands.len(),
            "it has {}, so it can have at most {} carries",
            counted(operands.len(), "input"),
            operands.len() - 1
        );
        let (inputs, carries) = operands.split_at(operands.len() - carry_count);
        let len = inputs[0].dimensions().get(dimension).copied();
        require!(
            len.is_some() && inputs.iter().all(|input| input.dimensions().get(dimension).copied() == len),
            "the inputs must have one size in dimension {dimension}, but are {}",
            listed(inputs.iter().map(|input| &input.shape))
        );
        let len = len.unwrap_or(0);
        let result = self.result_shape(computation)?;
        let shapes = result.arrays();
        require!(
            shapes.len() >= carry_count
                && shapes[shapes.len() - carry_count..]
                    .iter()
                    .copied()
                    .eq(carries.iter().map(|carry| &carry.shape)),
            "the computation gives {result}, which must end in the carries: {}",
            listed(carries.iter().map(|carry| &carry.shape))
        );

        // In the state, the scanned dimension comes first.
        let mut state = [&[emitter.integer(ElementType::S64, 0)?], carries].concat();
        for input in inputs {
            state.push(input.transpose(&Vec::from_iter(
                [dimension].into_iter().chain((0..input.rank()).filter(|&it| it != dimension)),
            ))?);
        }
        for shape in &shapes[..shapes.len() - carry_count] {
            require!(
                dimension <= shape.dimensions().len(),
                "outputs of {shape} cannot be stacked in dimension {dimension}"
            );
            state.push(filled(
                &emitter.integer(shape.element_type(), 0)?,
                &[&[len], shape.dimensions()].concat(),
            )?);
        }
        if len == 0 {
            let slice =
                |input: &Array| input.viewed(input.view.picked(1..input.rank())).map(NodeValue::Array);
            let slices = state[1 + carry_count..][..inputs.len()].iter().map(slice);
            let arguments = slices
                .chain(carries.iter().cloned().map(NodeValue::Array).map(Ok))
                .collect::<Result<Vec<_>>>()?;
            self.check_arguments(computation, &arguments)?;
        } else {
            let (mut condition, arguments) = body_taking(&emitter.node, &state);
            let goes_on = condition.compare_integer(Comparison::Lt, &arguments[0], len as i64)?;
            let condition = self.finish_body(condition, &[goes_on])?;
            let body = self.scan_body(
                computation,
                (carry_count, inputs.len(), reverse),
                body_taking(&emitter.node, &state),
            )?;
            let shape = ValueShape::Tuple(state.iter().map(|array| array.shape.clone().into()).collect());
            state = emitter.step_on_values(Action::While { condition, body }, &state, &shape)?.arrays();
        }

        let stacked = |output: &Array| {
            let mut order = Vec::from_iter(0..output.rank());
            order[..=dimension].rotate_left(1);
            output.transpose(&order)
        };
        let outputs = state[1 + carry_count + inputs.len()..].iter().map(stacked);
        let results =
            outputs.chain(state[1..=carry_count].iter().cloned().map(Ok)).collect::<Result<Vec<_>>>()?;
        match result {
            ValueShape::Array(_) => NodeValue::of_arrays(results),
            ValueShape::Tuple(_) => NodeValue::tuple(results.into_iter().map(NodeValue::Array).collect()),
        }
    }

    /// One iteration: it slices the inputs, calls the computation and stores its outputs.
    fn scan_body(
        &mut self,
        computation: &'g str,
        (carry_count, input_count, reverse): (usize, usize, bool),
        (mut emitter, state): (Emitter, Vec<Array>),
    ) -> Result<Arc<Body>> {
        let (carries, rest) = state[1..].split_at(carry_count);
        let (inputs, outputs) = rest.split_at(input_count);
        let last = emitter.integer(ElementType::S64, inputs[0].dimensions()[0] as i64 - 1)?;
        let index =
            if reverse { emitter.binary(Binary::Subtract, &last, &state[0])? } else { state[0].clone() };
        let zero = emitter.integer(ElementType::S64, 0)?;
        let starts = |array: &Array| [vec![index.clone()], vec![zero.clone(); array.rank() - 1]].concat();
        let one_row = |array: &Array| -> Result<Shape> { array.shape.with_dimension(0, 1) };

        let mut arguments = Vec::new();
        for input in inputs {
            arguments
                .push(emitter.dynamic_slice(input, &starts(input), one_row(input)?.dimensions())?.at(0, 0)?);
        }
        let arguments =
            Vec::from_iter(arguments.into_iter().chain(carries.iter().cloned()).map(NodeValue::Array));
        let results = self.call(computation, &arguments, &mut emitter)?.arrays();
        let mut next =
            [&[emitter.with_integer(Binary::Add, &state[0], 1)?], &results[outputs.len()..], inputs].concat();
        for (output, result) in outputs.iter().zip(&results) {
            let row = emitter.reshape(result, one_row(output)?.dimensions())?;
            next.push(emitter.dynamic_update_slice(output, &row, &starts(output))?);
        }
        self.finish_body(emitter, &next)
    }

    fn finish_body(&mut self, mut emitter: Emitter, results: &[Array]) -> Result<Arc<Body>> {
        emitter.body.results = emitter.all_dense(results);
        self.charge(emitter.work)?;
        optimize::finish(&mut emitter.body, true, &mut self.totals)?;
        Ok(Arc::new(emitter.body))
    }

    /// The shape of a computation's result. The first call for it compiles it, to find out.
    fn result_shape(&mut self, name: &'g str) -> Result<ValueShape> {
        if !self.result_shapes.contains_key(name) {
            let (_, shape) = self.emit(name)?;
            self.result_shapes.insert(name, shape);
        }
        Ok(self.result_shapes[name].clone())
    }
}
