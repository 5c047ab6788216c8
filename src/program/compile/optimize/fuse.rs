//! Joins chains of element-wise steps into fusions, so that the arrays between them are never allocated.
//!
//! A step joins the fusion of its first reader. If a later step reads it too, it becomes one more result of that fusion.
//! The last step of a fusion is its root. It is an element-wise step, or a reduction, which has no further results.

use std::collections::HashMap;

use crate::program::compile::body::{Action, Array, Body, BufferSlot};
use crate::program::compile::compute::Compute;
use crate::program::graph::Binary;
use crate::program::kernel::elementwise::{Kernel, Operation};
use crate::program::kernel::fusion::{Fusion, Term};
use crate::tensor::{ElementType, Tensor};

/// The most steps in one fusion. That is enough for a normal random number.
const MEMBERS_MAX: usize = 320;
/// A fused step is computed later, at its root, and keeps its inputs alive until then. So it may move past only this
/// many steps that allocate an array of some size.
const STEPS_PASSED_MAX: usize = 4;
const NOTABLE_BYTES_MIN: usize = 1 << 10;

/// Who reads a buffer.
#[derive(Clone, Copy)]
struct Readers {
    /// The index of the first step at which it is read. A fused step reads at its root.
    first: usize,
    /// Whether that step is a fusion that reads it only in the buffer's own order.
    can_fuse: bool,
    has_later: bool,
}

impl Readers {
    fn with(earlier: Option<Self>, position: usize, can_fuse: bool) -> Self {
        match earlier {
            None => Self { first: position, can_fuse, has_later: false },
            Some(known) if position == known.first => Self { can_fuse: known.can_fuse && can_fuse, ..known },
            Some(known) if position > known.first => Self { has_later: true, ..known },
            Some(_) => Self { first: position, can_fuse, has_later: true },
        }
    }
}

/// For each step, the index of the root at which it is computed, and whether its result is stored. The index is its own
/// unless it is fused.
fn roots(body: &Body) -> Vec<(usize, bool)> {
    let count = body.steps.len();
    let mut readers: Vec<Option<Readers>> = vec![None; body.shapes.len()];
    for result in &body.results {
        readers[result.slot] = Some(Readers::with(None, count, false));
    }
    let mut roots = Vec::from_iter((0..count).map(|index| (index, true)));
    // For each root, the number of steps in its fusion.
    let mut members = vec![1; count];
    // For each step, how many steps allocate from it to the end.
    let mut allocating = vec![0; count + 1];
    for (index, step) in body.steps.iter().enumerate().rev() {
        let is_notable = |&slot: &BufferSlot| body.shapes[slot].byte_count() >= NOTABLE_BYTES_MIN;
        let allocates = !matches!(step.action, Action::Apply(..)) && step.outputs.iter().any(is_notable);
        allocating[index] = allocating[index + 1] + usize::from(allocates);
        if let Action::Apply(..) = step.action
            && let Some(Readers { first: root, can_fuse: true, has_later }) = readers[step.outputs[0]]
            && (!has_later || matches!(body.steps[root].action, Action::Apply(..)))
            && members[root] < MEMBERS_MAX
            && allocating[index] - allocating[root] <= STEPS_PASSED_MAX
        {
            roots[index] = (root, has_later);
            members[root] += 1;
        }
        for (place, input) in step.inputs.iter().enumerate() {
            // The first input of a reduction is its initial value, which no fusion computes.
            let can_fuse = matches!(
                (&step.action, place),
                (Action::Apply(..), _) | (Action::Compute(Compute::Reduce(..)), 1)
            );
            let is_in_order =
                body.is_whole(input) && input.view.count() == body.shapes[input.slot].element_count();
            readers[input.slot] =
                Some(Readers::with(readers[input.slot], roots[index].0, can_fuse && is_in_order));
        }
    }
    roots
}

/// A fusion that is being put together.
#[derive(Default)]
struct FusionDraft {
    terms: Vec<Term>,
    /// Each array that it reads, with the index of its term.
    inputs: Vec<(Array, usize)>,
    /// The terms that stand for the buffers of its steps.
    fused: HashMap<BufferSlot, usize>,
    /// Those of the buffers that are stored.
    outputs: Vec<BufferSlot>,
}

impl FusionDraft {
    fn push(&mut self, term: Term) -> usize {
        self.terms.push(term);
        self.terms.len() - 1
    }

    /// The index of the term for an array. It becomes a new input unless it is one already, or one element of a constant,
    /// or a fused step makes it.
    fn term_of(&mut self, array: Array, constants: &HashMap<BufferSlot, Tensor>) -> usize {
        if let Some(&term) = self.fused.get(&array.slot) {
            return term;
        }
        if let Some(&(_, term)) = self.inputs.iter().find(|(input, _)| *input == array) {
            return term;
        }
        if let Some(tensor) = constants.get(&array.slot)
            && array.view.axes.iter().all(|axis| axis.len == 1 || axis.len > 1 && axis.stride == 0)
        {
            let size = array.element_type().size();
            return self.push(Term::Constant(
                tensor.as_bytes()[array.view.offset as usize * size..][..size].to_vec(),
            ));
        }
        let term = self.push(Term::Input(self.inputs.len()));
        self.inputs.push((array, term));
        term
    }

    /// The operands of a term, if this op makes it.
    fn operands(&self, term: usize, op: Binary) -> Option<[(usize, ElementType); 2]> {
        match &self.terms[term] {
            Term::Apply { operation, operands, .. } if *operation == Operation::Binary(op) => {
                operands[..].try_into().ok()
            }
            _ => None,
        }
    }

    /// If a term of 32 bits is a value's left shift or its right shift, by constants that make a rotation, returns the
    /// value and the distance to the left.
    fn as_rotation(&self, term: usize) -> Option<[(usize, ElementType); 2]> {
        let [(left, _), (right, _)] = self.operands(term, Binary::Or)?;
        let [value, by] = self.operands(left, Binary::ShiftLeft)?;
        let [same, back] = self.operands(right, Binary::ShiftRightLogical)?;
        let distance = |(term, _): (usize, _)| match &self.terms[term] {
            Term::Constant(bytes) => bytes[..].try_into().ok().map(u32::from_le_bytes),
            _ => None,
        };
        (value == same && distance(by)?.checked_add(distance(back)?) == Some(32)).then_some([value, by])
    }

    fn apply(
        &mut self,
        operation: Operation,
        kernel: Kernel,
        operands: Vec<(usize, ElementType)>,
        result: ElementType,
    ) -> usize {
        if operation == Operation::Binary(Binary::Xor)
            && let Some([value, by]) = self.as_rotation(operands[1].0)
            && let Some((kernel, _)) = Operation::XorRotated.kernel(result)
        {
            let operands = vec![operands[0], value, by];
            return self.push(Term::Apply { operation: Operation::XorRotated, kernel, operands, result });
        }
        self.push(Term::Apply { operation, kernel, operands, result })
    }

    /// The fusion whose results are these terms, and its inputs.
    fn finish(self, results: &[usize]) -> (Fusion, impl Iterator<Item = Array> + use<>) {
        (Fusion::new(&self.terms, results), self.inputs.into_iter().map(|(input, _)| input))
    }
}

pub(super) fn run(body: &mut Body) {
    let roots = roots(body);
    let constants = HashMap::from_iter(body.constants.iter().cloned());
    // The fusions that have begun, by their roots.
    let mut drafts = HashMap::<usize, FusionDraft>::new();
    for (index, mut step) in std::mem::take(&mut body.steps).into_iter().enumerate() {
        if let Action::Apply(operation, kernel) = step.action {
            let (root, is_stored) = roots[index];
            let output = step.outputs[0];
            let mut draft = drafts.remove(&root).unwrap_or_default();
            let operand = |input: Array| {
                let element_type = input.element_type();
                (draft.term_of(input, &constants), element_type)
            };
            let operands = step.inputs.drain(..).map(operand).collect();
            let term = draft.apply(operation, kernel, operands, body.shapes[output].element_type());
            draft.fused.insert(output, term);
            draft.outputs.extend(is_stored.then_some(output));
            if root != index {
                drafts.insert(root, draft);
                continue;
            }
            step.outputs = std::mem::take(&mut draft.outputs);
            let results = Vec::from_iter(step.outputs.iter().map(|slot| draft.fused[slot]));
            let (fusion, inputs) = draft.finish(&results);
            step.action = Compute::Fused(fusion).into();
            step.inputs = inputs.collect();
        } else if let Action::Compute(Compute::Reduce(_, fusion)) = &mut step.action
            && let Some(mut draft) = drafts.remove(&index)
        {
            let term = draft.term_of(step.inputs.remove(1), &constants);
            let inputs;
            (*fusion, inputs) = draft.finish(&[term]);
            step.inputs.extend(inputs);
        }
        body.steps.push(step);
    }
}
