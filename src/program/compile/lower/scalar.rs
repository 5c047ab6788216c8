//! Computations on scalars, such as reducers and comparators.
//!
//! They are never called for one element at a time. Either they become a [`Fusion`], or each of their ops is emitted
//! again on whole arrays.

use std::cell::OnceCell;
use std::collections::HashMap;

use super::{Emitter, associative, check_same_dimensions, filled};
use crate::error::{Quoted, Result, error, listed, require};
use crate::program::compile::body::{Action, Array, Body, BufferSlot, Step};
use crate::program::graph::{Binary, Comparison};
use crate::program::kernel::accumulate;
use crate::program::kernel::elementwise::{Kernel, Operation};
use crate::program::kernel::fusion::{Fusion, Term};
use crate::program::kernel::indexing::Combiner;
use crate::system::heap;
use crate::tensor::{ElementType, Shape, Tensor};

/// The most ops in one computation on scalars, which bounds the registers of its fusion.
const STEPS_MAX: usize = 4096;
/// The most steps and operands that applying one may emit for a single node.
const WORK_PER_NODE_MAX: usize = 1 << 21;

/// A compiled computation on scalars.
pub(in crate::program::compile) struct ScalarFunction {
    /// Its name, quoted for errors.
    name: String,
    /// Only constants and element-wise steps, each on one element.
    body: Body,
    /// Set if it is just an associative op on its two parameters.
    pub(in crate::program::compile) builtin: Option<Binary>,
    /// The result of the method of this name, once it has been worked out.
    is_associative: OnceCell<bool>,
}

/// A step of a [`ScalarFunction`], which has only these two kinds.
enum ScalarStep<'a> {
    Constant(&'a Tensor),
    Apply(Operation, Kernel),
}

impl<'a> ScalarStep<'a> {
    fn of(step: &'a Step) -> Self {
        if let Action::Constant(tensor) = &step.action {
            return Self::Constant(tensor);
        }
        let Action::Apply(operation, kernel) = step.action else {
            unreachable!("`ScalarFunction::new` admits no other step")
        };
        Self::Apply(operation, kernel)
    }
}

/// What a comparator sorts by, if it applies the same function to two elements of one array and compares the results.
pub(super) struct SortKey {
    /// The value in the comparator's body that holds the key of one of the two elements.
    pub(super) value: Array,
    pub(super) is_descending: bool,
}

impl ScalarFunction {
    /// Fails unless the body has only element-wise ops on scalars.
    pub(in crate::program::compile) fn new(name: &str, body: Body, builtin: Option<Binary>) -> Result<Self> {
        let name = Quoted(name).to_string();
        let count = body.steps.len();
        require!(
            count <= STEPS_MAX,
            "computation {name} has {count} ops; the limit for one on scalars is {STEPS_MAX}"
        );
        for step in &body.steps {
            let is_single = |array: &Array| body.is_whole(array) && array.view.count() == 1;
            require!(
                matches!(step.action, Action::Constant(_) | Action::Apply(..))
                    && step.inputs.iter().all(is_single)
                    && body.shapes[step.outputs[0]].element_count() == 1,
                "computation {name} may hold only element-wise ops on scalars, but has node {}",
                Quoted(&step.node)
            );
        }
        Ok(Self { name, body, builtin, is_associative: OnceCell::new() })
    }

    fn parameters(&self) -> &[Shape] {
        &self.body.shapes[..self.body.parameter_count]
    }

    /// Checks that it takes an element of each array, and gives scalars of these types.
    pub(super) fn check(
        &self,
        arguments: &[Array],
        results: impl IntoIterator<Item = ElementType>,
    ) -> Result<()> {
        let parameters: Vec<Shape> = arguments.iter().map(|it| Shape::scalar(it.element_type())).collect();
        let results: Vec<Shape> = results.into_iter().map(Shape::scalar).collect();
        let own_results = || self.body.results.iter().map(|result| &result.shape);
        require!(
            self.parameters() == parameters && own_results().eq(&results),
            "computation {} is ({}) -> ({}), but must be ({}) -> ({})",
            self.name,
            listed(self.parameters()),
            listed(own_results()),
            listed(&parameters),
            listed(&results)
        );
        Ok(())
    }

    /// The function as a fusion, whose inputs are its parameters.
    pub(super) fn fusion(&self) -> Fusion {
        let mut terms: Vec<Term> = (0..self.body.parameter_count).map(Term::Input).collect();
        let mut term_of = Vec::from_iter(0..self.body.shapes.len());
        for step in &self.body.steps {
            term_of[step.outputs[0]] = terms.len();
            terms.push(match ScalarStep::of(step) {
                ScalarStep::Constant(tensor) => Term::Constant(tensor.as_bytes().to_vec()),
                ScalarStep::Apply(operation, kernel) => Term::Apply {
                    operation,
                    kernel,
                    operands: step
                        .inputs
                        .iter()
                        .map(|input| (term_of[input.slot], input.element_type()))
                        .collect(),
                    result: self.body.shapes[step.outputs[0]].element_type(),
                },
            });
        }
        Fusion::new(&terms, &Vec::from_iter(self.body.results.iter().map(|result| term_of[result.slot])))
    }

    /// Whether it has a form that is known to be associative. It must have been checked to be a reducer.
    pub(super) fn is_associative(&self) -> bool {
        *self.is_associative.get_or_init(|| associative::has_known_form(&self.body))
    }

    /// Its builtin op, if that has typed loops for this type. The minimum and the maximum of complex numbers have none.
    pub(super) fn builtin_for(&self, element_type: ElementType) -> Option<Binary> {
        self.builtin
            .filter(|op| !(element_type.is_complex() && matches!(op, Binary::Minimum | Binary::Maximum)))
    }

    /// If it is JAX's reducer for an argmax or an argmin, the op that gives the value. It must have been checked to be a
    /// reducer.
    pub(super) fn extreme_with_index(&self) -> Option<Binary> {
        associative::extreme_with_index(&self.body)
    }

    /// Builds another function, which may call this one, under the same name. It takes a scalar for each of
    /// `arguments`. `write` is given those scalars, emits the body and returns the results.
    pub(super) fn composed(
        &self,
        arguments: &[Array],
        write: impl FnOnce(&mut Emitter, &[Array]) -> Result<Vec<Array>>,
    ) -> Result<Self> {
        let mut emitter = Emitter::default();
        let parameters =
            Vec::from_iter(arguments.iter().map(|it| emitter.slot(&Shape::scalar(it.element_type()))));
        emitter.body.parameter_count = parameters.len();
        emitter.body.results = write(&mut emitter, &parameters)?;
        Ok(Self {
            name: self.name.clone(),
            body: emitter.body,
            builtin: None,
            is_associative: OnceCell::new(),
        })
    }

    /// How a scatter applies it. It must have been checked to take the old elements and then the updates.
    pub(super) fn combiner(&self) -> Combiner {
        let results = &self.body.results;
        // A function that just returns its updates replaces the old elements.
        if results.iter().map(|result| result.slot).eq(results.len()..2 * results.len()) {
            return Combiner::Replace;
        }
        let builtin = self
            .builtin
            .and_then(|op| Some(Combiner::Builtin(op, accumulate::combiner(op, results[0].element_type())?)));
        builtin.unwrap_or_else(|| Combiner::Fusion(self.fusion()))
    }

    /// What it sorts by, if it only compares one key of each element. It must have been checked to be a comparator.
    ///
    /// This numbers the values of the body. Two get the same number if they are the same expression, apart from whether
    /// they read the earlier or the later element. The comparator has a key if it compares two values of one number.
    pub(super) fn key(&self) -> Option<SortKey> {
        #[derive(PartialEq, Eq, Hash)]
        enum Expression<'a> {
            Constant(&'a [u8]),
            Apply(Operation, Vec<(usize, ElementType)>),
        }
        #[derive(Clone, Copy)]
        struct Numbered {
            number: usize,
            /// The elements that it depends on, as a set of the two bits below.
            reads: u8,
        }
        const EARLIER: u8 = 1;
        const LATER: u8 = 2;

        let count = self.body.parameter_count;
        let mut numbers = HashMap::new();
        let mut values: HashMap<BufferSlot, Numbered> = HashMap::new();
        for slot in 0..count {
            let reads = if slot % 2 == 0 { EARLIER } else { LATER };
            values.insert(slot, Numbered { number: slot / 2, reads });
        }
        for step in &self.body.steps {
            let expression = match ScalarStep::of(step) {
                ScalarStep::Constant(tensor) => Expression::Constant(tensor.as_bytes()),
                ScalarStep::Apply(operation, _) => {
                    let operands =
                        step.inputs.iter().map(|input| (values[&input.slot].number, input.element_type()));
                    Expression::Apply(operation, operands.collect())
                }
            };
            let reads = step.inputs.iter().fold(0, |reads, input| reads | values[&input.slot].reads);
            let next = count + numbers.len();
            let number = *numbers.entry(expression).or_insert(next);
            values.insert(step.outputs[0], Numbered { number, reads });
        }
        let last = self.body.steps.last()?;
        let (Action::Apply(Operation::Compare(direction), _), [left, right]) = (&last.action, &*last.inputs)
        else {
            return None;
        };
        let (one, other) = (values[&left.slot], values[&right.slot]);
        let is_descending = match (direction, one.reads, other.reads) {
            (Comparison::Lt, EARLIER, LATER) | (Comparison::Gt, LATER, EARLIER) => false,
            (Comparison::Gt, EARLIER, LATER) | (Comparison::Lt, LATER, EARLIER) => true,
            _ => return None,
        };
        (one.number == other.number).then(|| SortKey { value: left.clone(), is_descending })
    }
}

impl Emitter {
    /// Emits the function's ops on whole arrays, with `arguments` in place of its scalar parameters. Returns the arrays
    /// that stand for the `wanted` values of its body.
    pub(super) fn trace(
        &mut self,
        function: &ScalarFunction,
        arguments: &[Array],
        wanted: &[Array],
    ) -> Result<Vec<Array>> {
        require!(
            self.work <= WORK_PER_NODE_MAX,
            "computation {} is too large to be applied so often",
            function.name
        );
        heap::check()?;
        let mut arrays: HashMap<BufferSlot, Array> = arguments.iter().cloned().enumerate().collect();
        for step in &function.body.steps {
            let array = match ScalarStep::of(step) {
                ScalarStep::Constant(tensor) => {
                    self.constant(tensor.clone().with_shape(Shape::scalar(tensor.shape().element_type())))
                }
                ScalarStep::Apply(operation, kernel) => {
                    let inputs: Vec<&Array> = step.inputs.iter().map(|input| &arrays[&input.slot]).collect();
                    let result = function.body.shapes[step.outputs[0]].element_type();
                    self.run_kernel(operation, kernel, &inputs, result)?
                }
            };
            arrays.insert(step.outputs[0], array);
        }
        let largest = arguments.iter().max_by_key(|argument| argument.rank());
        let dimensions = largest.map_or(&[][..], Array::dimensions);
        let found = |value: &Array| {
            let array = arrays[&value.slot].retyped(value.element_type())?;
            if array.rank() == 0 { filled(&array, dimensions) } else { Ok(array) }
        };
        wanted.iter().map(found).collect()
    }

    /// Applies the function to each element of the arguments, against which it must have been checked.
    pub(super) fn call_on_arrays(
        &mut self,
        function: &ScalarFunction,
        arguments: &[Array],
    ) -> Result<Vec<Array>> {
        self.trace(function, arguments, &function.body.results)
    }

    pub(in crate::program::compile) fn map(
        &mut self,
        function: &ScalarFunction,
        inputs: &[Array],
    ) -> Result<Array> {
        check_same_dimensions(inputs)?;
        let result = function.body.results.first();
        let result =
            result.ok_or_else(|| error!(InvalidArgument, "computation {} gives nothing", function.name))?;
        function.check(inputs, [result.element_type()])?;
        Ok(self.call_on_arrays(function, inputs)?.remove(0))
    }
}
