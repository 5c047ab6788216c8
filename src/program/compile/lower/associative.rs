//! Recognises the reducers that may be regrouped, by their structure.
//!
//! A reducer takes N totals and N elements, and gives N totals. It is known to be associative if each result is:
//!
//! - a sum, product, minimum, maximum, and, or or xor of its own total and its own element;
//! - the greater or the lesser of those two, picked by a comparison; or
//! - the index that goes with such a pick, as in JAX's argmax and argmin.
//!
//! Not all of these are commutative, so regrouping must keep the elements in their order.

use crate::program::compile::body::{Action, Array, Body};
use crate::program::graph::{Binary, Comparison};
use crate::program::kernel::elementwise::Operation;
use crate::tensor::ElementType;

/// The index of a value in [`ReducerGraph::values`].
type ValueId = usize;

/// A parameter, a constant, or the result of an op.
struct ReducerValue {
    /// None for a parameter or a constant.
    operation: Option<Operation>,
    operands: Vec<ValueId>,
    /// The narrowest type that is known to hold it exactly.
    precision: ElementType,
}

/// A parameter of the reducer, which may have been rounded to a narrower float. XLA compiles a reducer of `bf16` into
/// one of `f32` that rounds in this way.
#[derive(Clone, Copy, PartialEq)]
struct ReducerInput {
    parameter: usize,
    precision: ElementType,
}

/// A total and the element that is combined with it, both in the same precision.
#[derive(Clone, Copy, PartialEq)]
struct TotalAndElement {
    total: ReducerInput,
    element: ReducerInput,
}

/// A reducer's data flow, without the conversions that change no value.
struct ReducerGraph {
    /// The parameters come first.
    values: Vec<ReducerValue>,
    results: Vec<ValueId>,
}

/// Whether every result of the reducer has one of the associative forms above. The body must have been checked to be a
/// reducer on scalars.
pub(super) fn has_known_form(body: &Body) -> bool {
    ReducerGraph::new(body).is_some_and(|reducer| {
        (0..reducer.results.len()).all(|result| {
            reducer.is_builtin(result) || reducer.pick(result).is_some() || reducer.is_index_of_pick(result)
        })
    })
}

/// If the reducer picks the greater or the lesser of a number of at least 16 bits, with its index, returns the op that
/// gives that number.
pub(super) fn extreme_with_index(body: &Body) -> Option<Binary> {
    let reducer = ReducerGraph::new(body).filter(|it| it.results.len() == 2 && it.is_index_of_pick(1))?;
    let (TotalAndElement { total, element }, keeps_total) = reducer.pick(0)?;
    let element_type = body.shapes[0].element_type();
    let wins_if = |direction| {
        let mut conditions =
            reducer.either_order(keeps_total, Binary::Or).map(|[wins, _]| wins).chain([keeps_total]);
        conditions.any(|wins| reducer.compares(wins, total, direction, element))
    };
    let op = if wins_if(Comparison::Gt) { Binary::Maximum } else { Binary::Minimum };
    (total.precision == element_type && element_type.size() > 1).then_some(op)
}

fn is_real_float(element_type: ElementType) -> bool {
    element_type.widened().is_float()
}

/// Whether both are real floats, and every value of `from` is one of `to`.
fn holds_exactly(from: ElementType, to: ElementType) -> bool {
    let exceeds_f16 =
        to == ElementType::F16 && matches!(from, ElementType::F8E8M0Fnu | ElementType::F8E5M3Fnu);
    is_real_float(from) && is_real_float(to) && (from == to || from.size() < to.size() && !exceeds_f16)
}

impl ReducerGraph {
    /// Returns `None` if the body reads the bits of a value as another type, which no known form does.
    fn new(body: &Body) -> Option<Self> {
        let leaf = |precision| ReducerValue { operation: None, operands: Vec::new(), precision };
        let parameters = &body.shapes[..body.parameter_count];
        let mut values = Vec::from_iter(parameters.iter().map(|shape| leaf(shape.element_type())));
        let mut value_of_slot = Vec::from_iter(0..body.shapes.len());
        let find = |arrays: &[Array], value_of_slot: &[ValueId]| {
            let value = |array: &Array| {
                (array.element_type() == body.shapes[array.slot].element_type())
                    .then(|| value_of_slot[array.slot])
            };
            arrays.iter().map(value).collect::<Option<Vec<_>>>()
        };
        for step in &body.steps {
            let slot = step.outputs[0];
            let operands = find(&step.inputs, &value_of_slot)?;
            let mut value = leaf(body.shapes[slot].element_type());
            if let Action::Apply(operation, _) = step.action {
                let precision = |operand: usize| values[operands[operand]].precision;
                if let Operation::Convert(to) = operation
                    && holds_exactly(precision(0), to)
                {
                    value_of_slot[slot] = operands[0];
                    continue;
                }
                if operation == Operation::Select && precision(0) == precision(1) {
                    value.precision = precision(0);
                }
                value.operation = Some(operation);
                value.operands = operands;
            }
            value_of_slot[slot] = values.len();
            values.push(value);
        }
        Some(Self { values, results: find(&body.results, &value_of_slot)? })
    }

    /// The operands of a value, if this operation makes it.
    fn operands<const COUNT: usize>(&self, value: ValueId, operation: Operation) -> Option<[ValueId; COUNT]> {
        let value = &self.values[value];
        if value.operation == Some(operation) { value.operands[..].try_into().ok() } else { None }
    }

    /// The operands of a commutative op, in both orders. There are none if another op makes the value.
    fn either_order(&self, value: ValueId, op: Binary) -> impl Iterator<Item = [ValueId; 2]> {
        self.operands(value, Operation::Binary(op))
            .into_iter()
            .flat_map(|[one, other]| [[one, other], [other, one]])
    }

    /// The float that was rounded to make this value, or else the value itself.
    fn before_rounding(&self, value: ValueId) -> ValueId {
        let precision = self.values[value].precision;
        match self.operands(value, Operation::Convert(precision)) {
            Some([source]) if is_real_float(precision) && is_real_float(self.values[source].precision) => {
                source
            }
            _ => value,
        }
    }

    /// The parameter that a value is, perhaps after rounding.
    fn argument(&self, value: ValueId) -> Option<ReducerInput> {
        let parameter = self.before_rounding(value);
        (parameter < 2 * self.results.len())
            .then_some(ReducerInput { parameter, precision: self.values[value].precision })
    }

    /// Checks that two values are the total and then the element that belong to this result.
    fn pair(&self, result: usize, [total, element]: [ValueId; 2]) -> Option<TotalAndElement> {
        let (total, element) = (self.argument(total)?, self.argument(element)?);
        let are_its_own = total.parameter == result && element.parameter == self.results.len() + result;
        (are_its_own && total.precision == element.precision).then_some(TotalAndElement { total, element })
    }

    /// Whether a value is the comparison `left direction right`, written either way round.
    fn compares(
        &self,
        value: ValueId,
        left: ReducerInput,
        direction: Comparison,
        right: ReducerInput,
    ) -> bool {
        let mirrored = match direction {
            Comparison::Lt => Comparison::Gt,
            Comparison::Le => Comparison::Ge,
            Comparison::Gt => Comparison::Lt,
            Comparison::Ge => Comparison::Le,
            Comparison::Eq | Comparison::Ne => direction,
        };
        [(direction, [left, right]), (mirrored, [right, left])].into_iter().any(|(direction, wanted)| {
            let operands = self.operands(value, Operation::Compare(direction));
            operands.is_some_and(|operands| operands.map(|it| self.argument(it)) == wanted.map(Some))
        })
    }

    /// Whether the result is one associative op on its own total and element.
    fn is_builtin(&self, result: usize) -> bool {
        let value = self.before_rounding(self.results[result]);
        let Some(Operation::Binary(op)) = self.values[value].operation else { return false };
        op.reduction().is_some() && self.either_order(value, op).any(|both| self.pair(result, both).is_some())
    }

    /// Recognises a result that selects the greater or the lesser of its total and its element. Returns those two, and
    /// the boolean value that says to keep the total.
    fn pick(&self, result: usize) -> Option<(TotalAndElement, ValueId)> {
        let [on_true, on_false, keeps_total] = self.operands(self.results[result], Operation::Select)?;
        let pair @ TotalAndElement { total, element } = self.pair(result, [on_true, on_false])?;
        let total_wins = |value| {
            [Comparison::Gt, Comparison::Lt]
                .into_iter()
                .any(|direction| self.compares(value, total, direction, element))
        };
        // A NaN fails every comparison. Unless a total that is NaN is kept, the result depends on the grouping.
        let lets_nan_win = self
            .either_order(keeps_total, Binary::Or)
            .any(|[wins, is_nan]| total_wins(wins) && self.compares(is_nan, total, Comparison::Ne, total));
        (lets_nan_win || !is_real_float(total.precision) && total_wins(keeps_total))
            .then_some((pair, keeps_total))
    }

    /// Recognises a first result that picks between booleans, which XLA compiles into a plain or or and. Returns its
    /// total and element, and the comparison under which the total wins.
    fn pick_of_booleans(&self) -> Option<(TotalAndElement, Comparison)> {
        [(Binary::Or, Comparison::Gt), (Binary::And, Comparison::Lt)].into_iter().find_map(
            |(op, direction)| {
                let pair = self.either_order(self.results[0], op).find_map(|both| self.pair(0, both))?;
                (pair.total.precision == ElementType::Pred).then_some((pair, direction))
            },
        )
    }

    /// If the value `wins` is true just when the first result keeps its total, returns that result's total and element.
    /// Only the first result is tried, because JAX puts the values before the indices.
    fn pick_decided_by(&self, wins: ValueId) -> Option<TotalAndElement> {
        if let Some((pair, keeps_total)) = self.pick(0) {
            return (wins == keeps_total).then_some(pair);
        }
        let (pair, direction) = self.pick_of_booleans()?;
        self.compares(wins, pair.total, direction, pair.element).then_some(pair)
    }

    /// Whether the result is the index of an argmax or argmin: an integer that is selected along with the first result,
    /// and is the lower one where the values tie.
    fn is_index_of_pick(&self, result: usize) -> bool {
        let Some([on_true, on_false, keeps_index]) = self.operands(self.results[result], Operation::Select)
        else {
            return false;
        };
        let Some(index) = self.pair(result, [on_true, on_false]).filter(|it| it.total.precision.is_integer())
        else {
            return false;
        };
        let wins_tie = |value, values: TotalAndElement| {
            self.either_order(value, Binary::And).any(|[is_tie, is_lower]| {
                self.compares(is_tie, values.total, Comparison::Eq, values.element)
                    && self.compares(is_lower, index.total, Comparison::Lt, index.element)
            })
        };
        self.either_order(keeps_index, Binary::Or)
            .any(|[wins, tie]| self.pick_decided_by(wins).is_some_and(|values| wins_tie(tie, values)))
    }
}
