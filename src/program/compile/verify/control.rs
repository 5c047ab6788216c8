//! Ops that call computations. A call is inlined, a loop or a branch gets a body of its own, and a reducer or the like
//! becomes a scalar function.

use std::rc::Rc;
use std::sync::Arc;

use super::{BYTES_PER_OPERAND, GraphVerifier, Outline, WORK_MAX};
use crate::error::{Quoted, Result, counted, error, require};
use crate::program::compile::body::{Action, Array, Body};
use crate::program::compile::compute::Compute;
use crate::program::compile::lower::{Emitter, ScalarFunction};
use crate::program::compile::optimize;
use crate::program::compile::value::NodeValue;
use crate::program::graph::{Binary, Op, Unary, ValueShape};
use crate::system::heap;
use crate::tensor::{ElementType, Shape};

const UNROLLED_ITERATIONS_MAX: usize = 5;
/// The most values in the body of a loop that is unrolled, and the least elements of its largest.
const UNROLLED_SLOTS_MAX: usize = 96;
const UNROLLED_ELEMENTS_MIN: usize = 256;

/// A computation that has been compiled into a body of its own, for a loop or a branch.
pub(super) struct CompiledComputation {
    body: Arc<Body>,
    result: ValueShape,
}

/// Whether a loop is only a few element-wise ops, on arrays of some size. JAX writes its random numbers as such a loop.
/// Unrolled, all its iterations become one fusion, which goes through memory once.
fn is_worth_unrolling(condition: &Body, body: &Body) -> bool {
    let is_short_and_fused = |body: &Body| {
        body.shapes.len() <= UNROLLED_SLOTS_MAX
            && body.steps.iter().all(|step| matches!(step.action, Action::Compute(Compute::Fused(_))))
    };
    let mut outputs = body.steps.iter().flat_map(|step| &step.outputs);
    is_short_and_fused(condition)
        && is_short_and_fused(body)
        && outputs.any(|&slot| body.shapes[slot].element_count() >= UNROLLED_ELEMENTS_MIN)
}

impl Outline<'_> {
    /// The op, if all that the computation does is to apply an associative op to its two parameters.
    fn builtin(&self) -> Option<Binary> {
        let nodes = &self.computation.nodes;
        let root = self.order.root;
        let (&Op::Binary(op), &[left, right]) = (&nodes[root].op, &*self.order.predecessors[root]) else {
            return None;
        };
        let takes_both =
            left != right && [left, right].iter().all(|&it| matches!(nodes[it].op, Op::Parameter { .. }));
        (takes_both && self.parameters.len() == 2 && op.reduction().is_some()).then_some(op)
    }
}

impl<'g> GraphVerifier<'g> {
    /// Compiles a computation on scalars, on the first call for it.
    pub(super) fn scalar_function(&mut self, name: &'g str) -> Result<Rc<ScalarFunction>> {
        if !self.scalar_functions.contains_key(name) {
            let (Emitter { mut body, .. }, _) = self.emit(name)?;
            body.steps.retain(|step| !matches!(step.action, Action::Barrier));
            optimize::remove_dead_steps(&mut body);
            let function = ScalarFunction::new(name, body, self.outline(name)?.builtin())?;
            self.scalar_functions.insert(name, Rc::new(function));
        }
        Ok(Rc::clone(&self.scalar_functions[name]))
    }

    /// Checks arguments against a computation's parameters, and returns its outline.
    pub(super) fn check_arguments(
        &mut self,
        name: &'g str,
        arguments: &[NodeValue],
    ) -> Result<Rc<Outline<'g>>> {
        let outline = self.outline(name)?;
        let count = outline.parameters.len();
        let given = arguments.len();
        require!(
            count == given,
            "computation {} takes {}, but gets {given}",
            Quoted(name),
            counted(count, "argument")
        );
        for (number, (argument, (_, shape))) in arguments.iter().zip(&outline.parameters).enumerate() {
            self.charge(argument.element_count())?;
            require!(
                argument.has_shape(shape),
                "parameter {number} of computation {} is {shape}, but gets {argument}",
                Quoted(name)
            );
        }
        Ok(outline)
    }

    /// Checks the argument of a computation that a loop or a branch calls, and compiles the computation on the first
    /// call for it.
    fn compile_callee(&mut self, name: &'g str, argument: &NodeValue) -> Result<Rc<CompiledComputation>> {
        self.check_arguments(name, std::slice::from_ref(argument))?;
        if !self.compiled.contains_key(name) {
            let (Emitter { mut body, .. }, result) = self.emit(name)?;
            optimize::finish(&mut body, true, &mut self.totals)?;
            self.compiled.insert(name, Rc::new(CompiledComputation { body: Arc::new(body), result }));
        }
        Ok(Rc::clone(&self.compiled[name]))
    }

    /// Inlines a call.
    pub(super) fn call(
        &mut self,
        name: &'g str,
        arguments: &[NodeValue],
        emitter: &mut Emitter,
    ) -> Result<NodeValue> {
        let outline = self.check_arguments(name, arguments)?;
        self.inline(&outline, arguments, emitter)
    }

    /// Lowers a loop that starts from `state`.
    pub(super) fn while_loop(
        &mut self,
        condition: &'g str,
        body: &'g str,
        state: &NodeValue,
        emitter: &mut Emitter,
    ) -> Result<NodeValue> {
        let names = [condition, body];
        let condition = self.compile_callee(condition, state)?;
        let body = self.compile_callee(body, state)?;
        let boolean = ValueShape::Array(Shape::scalar(ElementType::Pred));
        require!(
            condition.result == boolean,
            "the condition gives {}, but must give {boolean}",
            condition.result
        );
        require!(state.has_shape(&body.result), "the body gives {}, but the state is {state}", body.result);
        if is_worth_unrolling(&condition.body, &body.body)
            && let Some(last) = self.unroll(names, state, emitter)?
        {
            return Ok(last);
        }
        let action = Action::While { condition: Arc::clone(&condition.body), body: Arc::clone(&body.body) };
        emitter.step_on_values(action, &state.arrays(), &body.result)
    }

    /// Inlines a loop's iterations, and returns its last state if constants show that it ends soon. Otherwise nothing uses
    /// the steps that this has emitted, so they are dropped later.
    fn unroll(
        &mut self,
        [condition, body]: [&'g str; 2],
        state: &NodeValue,
        emitter: &mut Emitter,
    ) -> Result<Option<NodeValue>> {
        let node = Arc::clone(&emitter.node);
        let mut state = state.clone();
        let mut last = None;
        for _ in 0..=UNROLLED_ITERATIONS_MAX {
            if self.work > WORK_MAX / 4 {
                break;
            }
            let goes_on = self.call(condition, std::slice::from_ref(&state), emitter)?.arrays();
            match emitter.constant_values(&goes_on[0])?.map(|goes_on| goes_on.as_bytes() == [1]) {
                Some(true) => state = self.call(body, &[state], emitter)?,
                Some(false) => {
                    last = Some(state);
                    break;
                }
                None => break,
            }
        }
        emitter.node = node;
        Ok(last)
    }

    /// Lowers a conditional. `inputs` are the choice, and then an argument for each branch.
    pub(super) fn conditional(
        &mut self,
        branches: &'g [String],
        inputs: &[NodeValue],
        emitter: &mut Emitter,
    ) -> Result<NodeValue> {
        let count = branches.len();
        let arguments = &inputs[1..];
        require!(
            arguments.len() == count,
            "there are {count} branches, but arguments for {}",
            arguments.len()
        );
        let scalar = |array: &Array, element_type| array.shape == Shape::scalar(element_type);
        let index = match &inputs[0] {
            NodeValue::Array(index) if scalar(index, ElementType::S32) => index.clone(),
            NodeValue::Array(is_first) if scalar(is_first, ElementType::Pred) && count == 2 => {
                let is_second = emitter.unary(Unary::Not, is_first)?;
                emitter.convert(&is_second, ElementType::S32)?
            }
            other => {
                return Err(error!(
                    InvalidArgument,
                    "the first input is {other}, but must be s32[], or pred[] for 2 branches"
                ));
            }
        };
        let functions =
            branches.iter().zip(arguments).map(|(name, argument)| self.compile_callee(name, argument));
        let functions = functions.collect::<Result<Vec<_>>>()?;
        let result = &functions[0].result;
        for other in &functions {
            self.charge(other.body.results.len())?;
            require!(
                other.result == *result,
                "the branches must give one shape, but give {result} and {}",
                other.result
            );
        }
        heap::expect(arguments.iter().map(NodeValue::element_count).sum::<usize>() * BYTES_PER_OPERAND)?;
        let inputs: Vec<Array> =
            std::iter::once(index).chain(arguments.iter().flat_map(NodeValue::arrays)).collect();
        let bodies = functions.iter().map(|function| Arc::clone(&function.body)).collect();
        emitter.step_on_values(Action::Conditional(bodies), &inputs, result)
    }
}
