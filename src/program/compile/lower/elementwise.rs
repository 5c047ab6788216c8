//! Lowers element-wise ops, and those that are built from them: comparisons in total order, bitcasts,
//! `reduce_precision` and `iota`.

use super::{Emitter, filled, inverse};
use crate::error::{Result, error, require};
use crate::program::compile::body::Array;
use crate::program::compile::compute::Compute;
use crate::program::graph::{Binary, Comparison, Unary};
use crate::program::kernel::elementwise::{Kernel, Operation};
use crate::program::kernel::{Axis, View};
use crate::tensor::{ElementType, Encoding, Shape};

/// The signed integer type of the same size.
pub(super) fn signed_like(element_type: ElementType) -> ElementType {
    [ElementType::S8, ElementType::S16, ElementType::S32, ElementType::S64]
        [element_type.size().ilog2() as usize]
}

/// Whether it is a real float of any size, those of 8 bits included.
fn is_real_float(element_type: ElementType) -> bool {
    element_type.widened().is_float()
}

/// Checks that two operands have the same element type.
fn check_operands(one: &Array, other: &Array) -> Result<()> {
    let left = &one.shape;
    let right = &other.shape;
    require!(
        left.element_type() == right.element_type(),
        "the inputs are {left} and {right}, but must have one element type; convert one of them"
    );
    Ok(())
}

impl Emitter {
    /// Emits one element-wise step whose result has the element type `result`. The inputs are scalars, or arrays of the
    /// same dimensions.
    pub(super) fn run_kernel(
        &mut self,
        operation: Operation,
        kernel: Kernel,
        inputs: &[&Array],
        result: ElementType,
    ) -> Result<Array> {
        let largest = inputs.iter().find(|input| input.rank() > 0).unwrap_or(&inputs[0]);
        let spread = |input: &&Array| {
            require!(
                input.rank() == 0 || input.dimensions() == largest.dimensions(),
                "the inputs are {} and {}, but must have the same dimensions unless one is a scalar",
                largest.shape,
                input.shape
            );
            if input.rank() < largest.rank() {
                filled(input, largest.dimensions())
            } else {
                Ok((*input).clone())
            }
        };
        let mut inputs = inputs.iter().map(spread).collect::<Result<Vec<_>>>()?;
        // Along an axis on which every input repeats one element, so does the result. It is computed only for the first
        // index, and then viewed as repeating.
        let repeats = |&axis: &usize| {
            largest.dimensions()[axis] > 1 && inputs.iter().all(|input| input.view.axes[axis].stride == 0)
        };
        let repeating: Vec<usize> = (0..largest.rank()).filter(repeats).collect();
        for input in &mut inputs {
            if !repeating.is_empty() {
                *input = input.viewed(
                    repeating.iter().fold(input.view.clone(), |view, &axis| view.sliced(axis, 0, 1, 1)),
                )?;
            }
        }
        let order = self.best_order(&inputs);
        for input in &mut inputs {
            if !order.is_sorted() {
                *input = input.transpose(&order)?;
            }
            *input = self.readable_in_order(input)?;
        }
        let shape = Shape::new(result, inputs[0].dimensions())?;
        let mut output = self.apply_in_order(operation, kernel, inputs, &shape)?;
        if !order.is_sorted() {
            output = output.transpose(&inverse(&order))?;
        }
        let mut view = output.view.clone();
        for axis in repeating {
            view.axes[axis] = Axis::repeating(largest.dimensions()[axis]);
        }
        output.viewed(view)
    }

    /// Emits an op in the element type of its first input. Fails if it has no kernel for that type.
    fn apply(&mut self, operation: Operation, inputs: &[&Array]) -> Result<Array> {
        let operand = inputs[0].element_type();
        let (kernel, result) = operation
            .kernel(operand)
            .ok_or_else(|| error!(InvalidArgument, "{operation} is not defined for {operand}"))?;
        self.run_kernel(operation, kernel, inputs, result)
    }

    /// Like [`apply`](Self::apply), but computes a narrow type in its wider one, and converts the result back.
    fn apply_widened(&mut self, operation: Operation, inputs: &[&Array]) -> Result<Array> {
        let operand = inputs[0].element_type();
        let wide = operand.widened();
        if wide == operand || operation.kernel(wide).is_none_or(|(_, result)| result.is_complex()) {
            return self.apply(operation, inputs);
        }
        if let Some(result) = self.on_bits_of_narrow_integers(operation, inputs)? {
            return Ok(result);
        }
        let widened = inputs.iter().map(|input| self.convert(input, wide)).collect::<Result<Vec<_>>>()?;
        let result = self.apply(operation, &Vec::from_iter(&widened))?;
        if result.element_type() == wide { self.convert(&result, operand) } else { Ok(result) }
    }

    pub(in crate::program::compile) fn convert(&mut self, input: &Array, to: ElementType) -> Result<Array> {
        if input.element_type() == to {
            Ok(input.clone())
        } else {
            self.apply(Operation::Convert(to), &[input])
        }
    }

    pub(in crate::program::compile) fn unary(&mut self, op: Unary, input: &Array) -> Result<Array> {
        self.apply_widened(Operation::Unary(op), &[input])
    }

    pub(in crate::program::compile) fn binary(
        &mut self,
        op: Binary,
        left: &Array,
        right: &Array,
    ) -> Result<Array> {
        check_operands(left, right)?;
        self.apply_widened(Operation::Binary(op), &[left, right])
    }

    /// A binary op whose right operand is a constant.
    pub(in crate::program::compile) fn with_integer(
        &mut self,
        op: Binary,
        left: &Array,
        right: i64,
    ) -> Result<Array> {
        let right = self.integer(left.element_type(), right)?;
        self.binary(op, left, &right)
    }

    pub(in crate::program::compile) fn compare(
        &mut self,
        direction: Comparison,
        left: &Array,
        right: &Array,
    ) -> Result<Array> {
        check_operands(left, right)?;
        self.apply_widened(Operation::Compare(direction), &[left, right])
    }

    /// A comparison whose right operand is a constant.
    pub(in crate::program::compile) fn compare_integer(
        &mut self,
        direction: Comparison,
        left: &Array,
        right: i64,
    ) -> Result<Array> {
        let right = self.integer(left.element_type(), right)?;
        self.compare(direction, left, &right)
    }

    /// Compares floats in the total order -NaN, -infinity, ..., -0, +0, ..., infinity, NaN.
    pub(in crate::program::compile) fn compare_totally(
        &mut self,
        direction: Comparison,
        left: &Array,
        right: &Array,
    ) -> Result<Array> {
        check_operands(left, right)?;
        let (left, right) = (self.total_order_key(left)?, self.total_order_key(right)?);
        self.compare(direction, &left, &right)
    }

    /// For real floats, signed integers whose order is the floats' total order. Other types stay as they are.
    pub(super) fn total_order_key(&mut self, input: &Array) -> Result<Array> {
        if !is_real_float(input.element_type()) {
            return Ok(input.clone());
        }
        // Not every 8-bit float has its sign in the top bit.
        let input = if input.element_type().is_float() {
            input.clone()
        } else {
            self.convert(input, ElementType::F32)?
        };
        let bits = input.retyped(signed_like(input.element_type()))?;
        // The bits of a negative float rise with its magnitude, so all but its sign are flipped.
        let signs = self.with_integer(Binary::ShiftRightArithmetic, &bits, 64)?;
        let flips = self.with_integer(Binary::ShiftRightLogical, &signs, 1)?;
        self.binary(Binary::Xor, &bits, &flips)
    }

    pub(in crate::program::compile) fn select(
        &mut self,
        choices: &Array,
        on_true: &Array,
        on_false: &Array,
    ) -> Result<Array> {
        require!(
            choices.element_type() == ElementType::Pred,
            "the first input is {}, but must be booleans",
            choices.shape
        );
        check_operands(on_true, on_false)?;
        self.apply(Operation::Select, &[on_true, on_false, choices])
    }

    pub(in crate::program::compile) fn clamp(
        &mut self,
        low: &Array,
        input: &Array,
        high: &Array,
    ) -> Result<Array> {
        let raised = self.binary(Binary::Maximum, low, input)?;
        self.binary(Binary::Minimum, &raised, high)
    }

    /// Narrow floats are not widened here. They have kernels of their own, because computing in `f32` would round
    /// twice.
    pub(in crate::program::compile) fn fma(
        &mut self,
        left: &Array,
        right: &Array,
        addend: &Array,
    ) -> Result<Array> {
        check_operands(left, right)?;
        check_operands(left, addend)?;
        self.apply(Operation::Fma, &[left, right, addend])
    }

    /// Reads the same bytes as another type. A narrower type adds a last dimension, and a wider one removes it.
    pub(in crate::program::compile) fn bitcast(&mut self, input: &Array, to: ElementType) -> Result<Array> {
        let from = input.element_type();
        if to == ElementType::Pred && from != to {
            let bytes = self.bitcast(input, ElementType::U8)?;
            return self.convert(&bytes, to);
        }
        if from.bits() != to.bits() && from.bits().min(to.bits()) < 8 {
            return self.bitcast_within_bytes(input, to);
        }
        let mut dimensions = input.dimensions().to_vec();
        let source = match from.size().cmp(&to.size()) {
            std::cmp::Ordering::Equal => return input.retyped(to),
            std::cmp::Ordering::Greater => {
                dimensions.push(from.size() / to.size());
                self.dense(input)
            }
            std::cmp::Ordering::Less => {
                let parts = to.size() / from.size();
                require!(
                    dimensions.pop() == Some(parts),
                    "to become {to}, {} must end in a dimension of {parts}",
                    input.shape
                );
                // The buffer may be an argument, which is aligned only for its own narrower type.
                self.copy(input)
            }
        };
        Ok(Array::dense(source.slot, Shape::new(to, &dimensions)?))
    }

    /// Rounds floats to a narrower format without changing their type, by integer arithmetic on their bits.
    pub(in crate::program::compile) fn reduce_precision(
        &mut self,
        input: &Array,
        exponent_bits: usize,
        mantissa_bits: usize,
    ) -> Result<Array> {
        let element_type = input.element_type();
        require!(exponent_bits > 0, "a float needs at least 1 exponent bit");
        let (own_exponent, own_mantissa) = match element_type.encoding() {
            Encoding::Float(exponent, mantissa) => (exponent as usize, mantissa as usize),
            Encoding::Mini(format) => {
                return self.reduce_precision_of_minifloats(input, format, exponent_bits, mantissa_bits);
            }
            _ => return Err(error!(InvalidArgument, "reduce_precision is not defined for {element_type}")),
        };
        let mut bits = input.retyped(signed_like(element_type))?;
        if mantissa_bits < own_mantissa {
            // Rounds to nearest even: adds just under half of the last kept bit, or exactly half if that bit is odd.
            let dropped = own_mantissa - mantissa_bits;
            let kept = self.with_integer(Binary::ShiftRightLogical, &bits, dropped as i64)?;
            let odd = self.with_integer(Binary::And, &kept, 1)?;
            let weight = self.with_integer(Binary::Add, &odd, (1 << (dropped - 1)) - 1)?;
            let carried = self.binary(Binary::Add, &bits, &weight)?;
            bits = self.with_integer(Binary::And, &carried, -1 << dropped)?;
        }
        if exponent_bits < own_exponent {
            // An exponent outside the narrower range gives an infinity or a zero of the same sign.
            let bias = (1 << (own_exponent - 1)) - 1;
            let reach = (1 << (exponent_bits - 1)) - 1;
            let infinity = ((1 << own_exponent) - 1) << own_mantissa;
            let exponent = self.with_integer(Binary::And, &bits, infinity)?;
            let zero = self.with_integer(Binary::And, &bits, -1 << (own_exponent + own_mantissa))?;
            let infinite = self.with_integer(Binary::Or, &zero, infinity)?;
            let overflows =
                self.compare_integer(Comparison::Gt, &exponent, (bias + reach) << own_mantissa)?;
            let underflows =
                self.compare_integer(Comparison::Le, &exponent, (bias - reach) << own_mantissa)?;
            bits = self.select(&overflows, &infinite, &bits)?;
            bits = self.select(&underflows, &zero, &bits)?;
        }
        let is_nan = self.compare(Comparison::Ne, input, input)?;
        self.select(&is_nan, input, &bits.retyped(element_type)?)
    }

    /// Counts along one dimension. Only that dimension is stored, and the others repeat it.
    pub(in crate::program::compile) fn iota(&mut self, shape: &Shape, dimension: usize) -> Result<Array> {
        let len = super::infer::size_of(shape, dimension)?;
        let counted = self.step(Compute::Iota, Vec::new(), &Shape::new(shape.element_type(), &[len])?);
        let mut axes: Vec<Axis> = shape.dimensions().iter().map(|&len| Axis::repeating(len)).collect();
        axes[dimension] = counted.view.axes[0];
        counted.viewed(View { offset: 0, axes })
    }
}
