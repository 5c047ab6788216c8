//! The code of bodies, loops and branches.

use std::sync::Arc;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I64};
use cranelift_codegen::ir::{
    AbiParam, Block, BlockArg, Function, InstBuilder, MemFlagsData, Signature, StackSlotData, StackSlotKind,
};
use cranelift_codegen::isa::TargetIsa;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};

use super::values::{
    KERNEL_AREA_BYTES, Referents, SlotContents, StateArray, StateUse, Translator, is_small, value_type,
};
use crate::program::compile::body::{Action, Array, Body};
use crate::tensor::{ElementType, Shape};

/// How deep loops and branches may nest within a compiled loop.
const DEPTH_MAX: usize = 8;

/// The function that runs a loop to its end, what it does with each array of the state, and what it refers to.
/// `kernel_caller` is the address of the function through which it calls kernels.
pub(super) fn translate_loop(
    target: &dyn TargetIsa,
    condition: &Body,
    body: &Body,
    kernel_caller: usize,
) -> Option<(Function, Vec<StateUse>, Referents)> {
    if target.pointer_type() != I64 || body.communicates || condition.communicates {
        return None;
    }
    // Both this function and the one that calls kernels take two addresses.
    let mut signature = Signature::new(target.default_call_conv());
    signature.params = vec![AbiParam::new(I64); 2];
    let mut function = Function::with_name_signature(Default::default(), signature.clone());
    let mut context = FunctionBuilderContext::new();
    let mut builder = FunctionBuilder::new(&mut function, &mut context);
    let (entry, exit) = (builder.create_block(), builder.create_block());
    builder.append_block_params_for_function_params(entry);
    builder.switch_to_block(entry);
    let (addresses, abort_flag) = (builder.block_params(entry)[0], builder.block_params(entry)[1]);
    let areas = StackSlotData::new(StackSlotKind::ExplicitSlot, 4 * KERNEL_AREA_BYTES as u32, 4);
    let kernel_caller =
        (builder.import_signature(signature), kernel_caller, builder.create_sized_stack_slot(areas));
    let mut translator = Translator {
        builder,
        state: Vec::new(),
        version_count: 1,
        referents: Referents::default(),
        unsettled: Default::default(),
        abort: (abort_flag, exit),
        kernel_caller,
        step_count: 0,
    };

    let shapes = &body.shapes[..body.parameter_count];
    let mut first = Vec::new();
    for (index, shape) in shapes.iter().enumerate() {
        let address = translator.load(ElementType::U64, addresses, index as isize)?;
        translator.state.push(StateArray { address, bytes: shape.byte_count(), version: 0 });
        first.push(translator.as_shape(&SlotContents::State { index, version: 0 }, shape)?);
    }
    let last = translator.repeat(condition, body, first.clone(), 0)?;
    let mut uses = Vec::new();
    for ((first, last), array) in first.iter().zip(&last).zip(translator.state.clone()) {
        uses.push(StateUse { bytes: array.bytes, is_written: first != last || array.version != 0 });
        if let (SlotContents::Elements(values), true) = (last, first != last) {
            (0..)
                .zip(values)
                .try_for_each(|(position, &value)| translator.store(value, array.address, position))?;
        }
    }
    let Translator { mut builder, referents, .. } = translator;
    builder.ins().jump(exit, &[]);
    builder.switch_to_block(exit);
    builder.ins().return_(&[]);
    builder.seal_all_blocks();
    builder.finalize(target.frontend_config());
    Some((function, uses, referents))
}

impl Translator<'_> {
    /// The contents in the form that a slot of this shape has: the elements of a small array, and else as they are.
    fn as_shape(&mut self, contents: &SlotContents, shape: &Shape) -> Option<SlotContents> {
        if is_small(shape) {
            return self.read(contents, &Array::dense(0, shape.clone())).map(SlotContents::Elements);
        }
        Some(contents.clone()).filter(|contents| !matches!(contents, SlotContents::Elements(_)))
    }

    /// Runs a body on its arguments, and gives its results.
    fn body(&mut self, body: &Body, arguments: Vec<SlotContents>, depth: usize) -> Option<Vec<SlotContents>> {
        self.step_count += body.shapes.len() / 8;
        self.check_size().filter(|()| depth <= DEPTH_MAX)?;
        let mut slots = Vec::from_iter(arguments.into_iter().map(Some));
        slots.resize(body.shapes.len(), None);
        for (slot, tensor) in &body.constants {
            slots[*slot] = Some(self.contents_of(tensor)?);
        }
        for step in &body.steps {
            self.step_count += 1;
            self.check_size()?;
            let inputs =
                step.inputs.iter().map(|input| slots[input.slot].clone()).collect::<Option<Vec<_>>>()?;
            let outputs = match &step.action {
                Action::Compute(compute) => {
                    self.compute(compute, step, &inputs, &body.output_shapes(step))?
                }
                Action::While { condition, body } => {
                    let state = self.all_as_shapes(&inputs, &step.inputs)?;
                    self.repeat(condition, body, state, depth + 1)?
                }
                Action::Conditional(branches) => {
                    let inputs = self.all_as_shapes(&inputs, &step.inputs)?;
                    self.branch(branches, &inputs, depth + 1)?
                }
                Action::Barrier => Vec::new(),
                _ => return None,
            };
            for (&slot, output) in step.outputs.iter().zip(outputs) {
                slots[slot] = Some(output);
            }
        }
        let results =
            body.results.iter().map(|result| slots[result.slot].clone()).collect::<Option<Vec<_>>>()?;
        self.all_as_shapes(&results, &body.results)
    }

    fn all_as_shapes(&mut self, contents: &[SlotContents], arrays: &[Array]) -> Option<Vec<SlotContents>> {
        contents.iter().zip(arrays).map(|(contents, array)| self.as_shape(contents, &array.shape)).collect()
    }

    /// Gives a block a parameter for each element of a small array, and returns those.
    fn parameters_for(&mut self, block: Block, shape: &Shape) -> Option<SlotContents> {
        let value_type = value_type(shape.element_type())?;
        let values = (0..shape.element_count()).map(|_| self.builder.append_block_param(block, value_type));
        Some(SlotContents::Elements(values.collect()))
    }

    /// Jumps to a block, with the elements of the small arrays among these.
    fn jump<'a>(&mut self, block: Block, arrays: impl IntoIterator<Item = &'a SlotContents>) {
        let mut arguments = Vec::new();
        for array in arrays {
            if let SlotContents::Elements(values) = array {
                arguments.extend(values.iter().map(|&value| BlockArg::from(self.settled(value))));
            }
        }
        self.builder.ins().jump(block, &arguments);
    }

    /// Whether the contents can still be read.
    fn is_current(&self, contents: &SlotContents) -> bool {
        !matches!(*contents, SlotContents::State { index, version } if self.state[index].version != version)
    }

    /// Marks a large array of the state as changed, and returns its new contents.
    pub(super) fn change(&mut self, index: usize) -> SlotContents {
        self.state[index].version = self.version_count;
        self.version_count += 1;
        SlotContents::State { index, version: self.state[index].version }
    }

    /// A loop. It gives the last state.
    fn repeat(
        &mut self,
        condition: &Body,
        body: &Body,
        mut state: Vec<SlotContents>,
        depth: usize,
    ) -> Option<Vec<SlotContents>> {
        // A large array that is there twice would change under its other name.
        let mut large = Vec::from_iter(state.iter().filter_map(|it| match *it {
            SlotContents::State { index, .. } => Some(index),
            _ => None,
        }));
        large.sort_unstable();
        if large.windows(2).any(|pair| pair[0] == pair[1]) || !state.iter().all(|it| self.is_current(it)) {
            return None;
        }
        let [head, test, work, end] = std::array::from_fn(|_| self.builder.create_block());
        let is_carried = |&index: &usize| is_small(&body.shapes[index]) && body.results[index].slot != index;
        let carried = Vec::from_iter((0..state.len()).filter(is_carried));
        self.jump(head, carried.iter().map(|&index| &state[index]));
        for &index in &carried {
            state[index] = self.parameters_for(head, &body.shapes[index])?;
        }

        self.builder.switch_to_block(head);
        let (abort_flag, exit) = self.abort;
        let is_aborted = self.builder.ins().atomic_load(I8, MemFlagsData::trusted(), abort_flag);
        self.builder.ins().brif(is_aborted, exit, &[], test, &[]);

        self.builder.switch_to_block(test);
        let version_count = self.version_count;
        let [SlotContents::Elements(goes_on)] = &self.body(condition, state.clone(), depth)?[..] else {
            return None;
        };
        if self.version_count != version_count {
            return None;
        }
        self.builder.ins().brif(goes_on[0], work, &[], end, &[]);

        self.builder.switch_to_block(work);
        let next = self.body(body, state.clone(), depth)?;
        self.jump(head, carried.iter().map(|&index| &next[index]));
        // A large array must come back to its own place.
        for (contents, next) in state.iter_mut().zip(next) {
            match (&*contents, &next) {
                (SlotContents::Elements(_), _) => {}
                (SlotContents::State { index, .. }, SlotContents::State { index: same, .. })
                    if index == same && self.is_current(&next) =>
                {
                    *contents = next
                }
                _ if *contents == next && self.is_current(&next) => {}
                _ => return None,
            }
        }
        self.builder.switch_to_block(end);
        Some(state)
    }

    /// A conditional. `inputs` are the index of the branch, and then the arguments of every branch.
    fn branch(
        &mut self,
        branches: &[Arc<Body>],
        inputs: &[SlotContents],
        depth: usize,
    ) -> Option<Vec<SlotContents>> {
        let (SlotContents::Elements(choice), mut rest) = inputs.split_first()? else { return None };
        let (end, before) = (self.builder.create_block(), self.state.clone());
        let mut is_changed = vec![false; before.len()];
        let mut merged: Vec<SlotContents> = Vec::new();
        for (index, branch) in branches.iter().enumerate() {
            let otherwise = (index + 1 < branches.len()).then(|| {
                let [taken, otherwise] = std::array::from_fn(|_| self.builder.create_block());
                let is_taken = self.builder.ins().icmp_imm_u(IntCC::Equal, choice[0], index as i64);
                self.builder.ins().brif(is_taken, taken, &[], otherwise, &[]);
                self.builder.switch_to_block(taken);
                otherwise
            });
            let arguments = rest.split_off(..branch.parameter_count)?;
            let results = self.body(branch, arguments.to_vec(), depth)?;
            self.jump(end, &results);
            for (place, result) in results.into_iter().enumerate() {
                // Every branch must give the same large array, in any version.
                let result = match result {
                    SlotContents::State { index, .. } if self.is_current(&result) => {
                        SlotContents::State { index, version: 0 }
                    }
                    SlotContents::State { .. } => return None,
                    SlotContents::Elements(_) if index == 0 => {
                        self.parameters_for(end, &branch.results[place].shape)?
                    }
                    SlotContents::Elements(_) => continue,
                    constant @ SlotContents::Constant { .. } => constant,
                };
                if index == 0 {
                    merged.push(result);
                } else if merged[place] != result {
                    return None;
                }
            }
            for ((array, earlier), is_changed) in self.state.iter_mut().zip(&before).zip(&mut is_changed) {
                *is_changed |= std::mem::replace(&mut array.version, earlier.version) != earlier.version;
            }
            self.builder.switch_to_block(otherwise.unwrap_or(end));
        }
        for index in (0..before.len()).filter(|&index| is_changed[index]) {
            self.change(index);
        }
        for contents in &mut merged {
            if let SlotContents::State { index, version } = contents {
                *version = self.state[*index].version;
            }
        }
        Some(merged)
    }
}
