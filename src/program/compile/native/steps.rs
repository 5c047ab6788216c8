//! The code of the kernels' steps. Each combines its values in the same order as its kernel.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{InstBuilder, Value};

use super::values::{READ_ELEMENTS_MAX, SlotContents, Translator, is_small, value_type};
use crate::program::compile::body::{Array, Step};
use crate::program::compile::compute::Compute;
use crate::program::graph::Binary;
use crate::program::kernel::View;
use crate::program::kernel::accumulate::LANES;
use crate::program::kernel::elementwise::Operation;
use crate::program::kernel::fusion::{Fusion, Place};
use crate::program::kernel::indexing::{Combiner, Scatter};
use crate::program::kernel::product::{Matrices, Product};
use crate::program::kernel::reduction::AxisReduction;
use crate::tensor::{ElementType, Exact, Shape};

impl Translator<'_> {
    /// `inputs` are the contents of the slots that the step's inputs view, and `shapes` those of its results.
    pub(super) fn compute(
        &mut self,
        compute: &Compute,
        step: &Step,
        inputs: &[SlotContents],
        shapes: &[&Shape],
    ) -> Option<Vec<SlotContents>> {
        if let Compute::Scatter(scatter) = compute {
            return self.scatter(scatter, step, inputs).map(|target| vec![target]);
        }
        let (element_type, count) = (shapes[0].element_type(), shapes[0].element_count());
        if !is_small(shapes[0]) || count == 0 {
            return None;
        }
        let results = match compute {
            Compute::Iota => {
                let number = |index| {
                    let bytes = &mut [0; 16][..element_type.size()];
                    Exact::Signed(index).write(element_type, bytes);
                    self.element(element_type, bytes)
                };
                vec![(0..count as i64).map(number).collect::<Option<_>>()?]
            }
            Compute::Fused(fusion) => {
                let inputs = self.read_all(inputs, &step.inputs)?;
                self.fusion(fusion, &inputs, count, element_type)?
            }
            Compute::Reduce(reduction, fusion) => {
                let inputs = self.read_all(inputs, &step.inputs)?;
                let value_count = Some(count * reduction.depth).filter(|&it| it <= READ_ELEMENTS_MAX)?;
                let values = self.fusion(fusion, &inputs[1..], value_count, reduction.operand)?.pop()?;
                vec![self.reduce(reduction, inputs[0][0], element_type, &values)?]
            }
            Compute::Assemble(places) => {
                let mut output = vec![None; count];
                for (values, places) in self.read_all(inputs, &step.inputs)?.into_iter().zip(places) {
                    for (index, value) in values.into_iter().enumerate() {
                        *output.get_mut(places.position(index) as usize)? = Some(value);
                    }
                }
                vec![output.into_iter().collect::<Option<_>>()?]
            }
            Compute::Gather => {
                let (window, memory) = (&step.inputs[0].view, self.in_memory(&inputs[0])?);
                let mut output = Vec::new();
                for offset in self.read(&inputs[1], &step.inputs[1])? {
                    let address = self.window_address(memory, element_type, window, offset)?;
                    output.extend(self.load_window(element_type, address, window)?);
                }
                vec![output]
            }
            Compute::Product(product) => vec![self.product(product, inputs)?],
            _ => return None,
        };
        Some(results.into_iter().map(SlotContents::Elements).collect())
    }

    fn read_all(&mut self, contents: &[SlotContents], arrays: &[Array]) -> Option<Vec<Vec<Value>>> {
        contents.iter().zip(arrays).map(|(contents, array)| self.read(contents, array)).collect()
    }

    /// The `count` elements of each result. If a result is a constant, it has the type `result`.
    fn fusion(
        &mut self,
        fusion: &Fusion,
        inputs: &[Vec<Value>],
        count: usize,
        result: ElementType,
    ) -> Option<Vec<Vec<Value>>> {
        let mut made: Vec<(Place, Vec<Value>)> = Vec::new();
        let values_at = |translator: &mut Self, made: &[(Place, Vec<Value>)], place, element_type| match place
        {
            Place::Input(index) => Some(inputs[index as usize].clone()),
            Place::Constant(index) => {
                let (scalar, size) = &fusion.constants[index as usize];
                Some(vec![translator.element(element_type, &scalar.0[..*size])?; count])
            }
            _ => made.iter().rfind(|(target, _)| *target == place).map(|(_, values)| values.clone()),
        };
        for op in &fusion.ops {
            let mut operands = Vec::new();
            for &(place, element_type) in op.operands.iter().flatten() {
                let values = values_at(self, &made, place, element_type)?;
                let values = values
                    .into_iter()
                    .map(|value| self.retyped(value, element_type))
                    .collect::<Option<_>>()?;
                operands.push((values, element_type));
            }
            made.push((op.target, self.apply(op.operation, op.kernel, &operands, op.result)?));
        }
        fusion.results.iter().map(|&place| values_at(self, &made, place, result)).collect()
    }

    /// Applies an op to lists of values of one type.
    fn apply_to(
        &mut self,
        operation: Operation,
        element_type: ElementType,
        operands: &[&[Value]],
    ) -> Option<Vec<Value>> {
        if operation == Operation::Convert(element_type) {
            return Some(operands[0].to_vec());
        }
        let (kernel, result) = operation.kernel(element_type)?;
        let operands = Vec::from_iter(operands.iter().map(|values| (values.to_vec(), element_type)));
        self.apply(operation, kernel, &operands, result)
    }

    fn reduce(
        &mut self,
        reduction: &AxisReduction,
        initial: Value,
        result: ElementType,
        values: &[Value],
    ) -> Option<Vec<Value>> {
        let &AxisReduction { op, operand, depth, width, .. } = reduction;
        let total_type = reduction.accumulator.total_type;
        let values = values.iter().map(|&value| self.retyped(value, operand)).collect::<Option<Vec<_>>>()?;
        let values = self.apply_to(Operation::Convert(total_type), operand, &[&values])?;
        let start = self.apply_to(Operation::Convert(total_type), result, &[&[initial]])?;
        let mut combine =
            |one: &[Value], other: &[Value]| self.apply_to(Operation::Binary(op), total_type, &[one, other]);
        let mut totals = Vec::new();
        for mut plane in values.chunks(depth * width) {
            let mut row = start.repeat(width);
            if width == 1 && depth >= LANES {
                let mut lanes = plane.split_off(..LANES)?.to_vec();
                while let Some(chunk) = plane.split_off(..LANES) {
                    lanes = combine(&lanes, chunk)?;
                }
                while let (low, high @ [_, _, ..]) = lanes.split_at(lanes.len() / 2) {
                    lanes = combine(low, high)?;
                }
                let sum = combine(&lanes[..1], &lanes[1..])?;
                row = combine(&row, &sum)?;
            }
            for values in plane.chunks(width) {
                row = combine(&row, values)?;
            }
            totals.extend(row);
        }
        self.apply_to(Operation::Convert(result), total_type, &[&totals])
    }

    fn product(&mut self, product: &Product, inputs: &[SlotContents]) -> Option<Vec<Value>> {
        let (element_type, (rows, depth, columns)) = (product.element_type, product.size());
        let value_type = value_type(element_type).filter(|_| product.sums_in_order())?;
        let [left, right] =
            if product.is_swapped { [&inputs[1], &inputs[0]] } else { [&inputs[0], &inputs[1]] };
        let mut sums = Vec::new();
        for index in 0..product.left.batch.count() {
            let position = |it: &Matrices, row, column| {
                it.batch.position(index) + it.rows.position(row) + it.columns.position(column)
            };
            for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
                self.check_size()?;
                let lefts = self.read_at(
                    left,
                    element_type,
                    (0..depth).map(|term| position(&product.left, row, term)),
                )?;
                let rights = self.read_at(
                    right,
                    element_type,
                    (0..depth).map(|term| position(&product.right, term, column)),
                )?;
                let mut sum = vec![self.constant(value_type, 0)];
                for (left, right) in lefts.chunks(1).zip(rights.chunks(1)) {
                    sum = if value_type.is_float() {
                        self.apply_to(Operation::Fma, element_type, &[left, right, &sum])?
                    } else {
                        let term =
                            self.apply_to(Operation::Binary(Binary::Multiply), element_type, &[left, right])?;
                        self.apply_to(Operation::Binary(Binary::Add), element_type, &[&sum, &term])?
                    };
                }
                sums.extend(sum);
            }
        }
        Some(sums)
    }

    /// The address from which a window's positions count, once it is moved by `offset`. The program has clamped that
    /// already, and this clamps it again, so that safety does not rest on the lowering.
    fn window_address(
        &mut self,
        (start, bytes): (Value, usize),
        element_type: ElementType,
        window: &View,
        offset: Value,
    ) -> Option<Value> {
        let positions = || (0..window.count()).map(|index| window.position(index) as i64);
        let (lowest, highest) =
            (-positions().min()?, (bytes / element_type.size()) as i64 - 1 - positions().max()?);
        if lowest > highest {
            return None;
        }
        let [lowest, highest] = [lowest, highest].map(|limit| self.constant(I64, limit as u64));
        let offset = self.builder.ins().smax(offset, lowest);
        let offset = self.builder.ins().smin(offset, highest);
        let bytes = self.builder.ins().imul_imm_u(offset, element_type.size() as i64);
        Some(self.builder.ins().iadd(start, bytes))
    }

    fn load_window(
        &mut self,
        element_type: ElementType,
        address: Value,
        window: &View,
    ) -> Option<Vec<Value>> {
        (0..window.count()).map(|index| self.load(element_type, address, window.position(index))).collect()
    }

    /// A scatter into one array.
    fn scatter(&mut self, scatter: &Scatter, step: &Step, inputs: &[SlotContents]) -> Option<SlotContents> {
        let ([target, _, _], Scatter { window, combiner }) = (inputs, scatter) else { return None };
        if matches!(target, SlotContents::Constant { .. })
            || !(1..=READ_ELEMENTS_MAX).contains(&window.count())
        {
            return None;
        }
        let element_type = step.inputs[0].element_type();
        let [offsets, updates] = self.read_all(&inputs[1..], &step.inputs[1..])?.try_into().ok()?;
        let memory = self.in_memory(target)?;
        for (&offset, updates) in offsets.iter().zip(updates.chunks(window.count())) {
            self.check_size()?;
            let [update, next] = std::array::from_fn(|_| self.builder.create_block());
            let is_skipped = self.builder.ins().icmp_imm_s(IntCC::SignedLessThan, offset, 0);
            self.builder.ins().brif(is_skipped, next, &[], update, &[]);
            self.builder.switch_to_block(update);
            let address = self.window_address(memory, element_type, window, offset)?;
            let news = match combiner {
                Combiner::Replace => updates.to_vec(),
                &Combiner::Builtin(op, _) => {
                    let olds = self.load_window(element_type, address, window)?;
                    self.apply_to(Operation::Binary(op), element_type, &[&olds, updates])?
                }
                Combiner::Fusion(fusion) => {
                    let olds = self.load_window(element_type, address, window)?;
                    self.fusion(fusion, &[olds, updates.to_vec()], updates.len(), element_type)?.pop()?
                }
            };
            for (index, value) in news.into_iter().enumerate() {
                let value = self.retyped(value, element_type)?;
                self.store(value, address, window.position(index))?;
            }
            self.builder.ins().jump(next, &[]);
            self.builder.switch_to_block(next);
        }
        if let SlotContents::State { index, .. } = *target {
            return Some(self.change(index));
        }
        let whole = View::dense(&[memory.1 / element_type.size()]);
        self.load_window(element_type, memory.0, &whole).map(SlotContents::Elements)
    }
}
