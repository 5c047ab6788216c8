//! Lowers the HLO ops that stay within a device.

use super::{InstructionLowering, OpWithInputs};
use crate::error::{Result, error, require};
use crate::program::graph::{
    Binary, Convolution, Dot, FftKind, Indexing, Op, Padding, RaggedDot, RandomAlgorithm, Scan,
    SliceDimension, Transposition, TriangularSolve, Unary, ValueShape, WindowDimension,
};
use crate::program::import::hlo::instruction::{HloInstruction, Literal, natural, naturals};
use crate::program::import::hlo::xla;
use crate::program::import::hlo::xla::precision_config::Algorithm;
use crate::tensor::{ElementType, Shape, Tensor};

impl InstructionLowering<'_> {
    /// `shape` is that of the op's result. Returns `None` if the op is not supported.
    pub(super) fn local(&mut self, opcode: &str, shape: Option<&ValueShape>) -> Result<Option<OpWithInputs>> {
        let fields = &self.instruction.fields;
        let dimensions = || naturals(&fields.dimensions);
        let result = || self.array(shape);
        let element_type = shape.and_then(|_| result().ok()).map(Shape::element_type);
        let op = match opcode {
            "constant" => {
                let missing = || error!(InvalidArgument, "the constant has no values");
                return self.constant(self.instruction.literal.as_ref().ok_or_else(missing)?).map(Some);
            }
            "bitcast" => return self.bitcast(result()?).map(Some),
            // A token only orders instructions, and nodes run in the order of their instructions anyway.
            "after-all" => return Ok(Some((Op::Tuple, Vec::new()))),
            "add-dependency" => {
                return self.operands().map(|[value, _token]| Some((Op::Identity, vec![value])));
            }
            "parameter" => Op::Parameter { number: natural(fields.parameter_number)? },
            "replica-id" => Op::ReplicaId,
            "partition-id" => Op::PartitionId,
            "iota" => Op::Iota { shape: result()?.clone(), dimension: self.dimension()? },
            "copy" | "domain" => Op::Identity,
            "tuple" => Op::Tuple,
            "get-tuple-element" => Op::GetTupleElement { index: natural(fields.tuple_index)? },
            "convert" => Op::Convert(result()?.element_type()),
            "bitcast-convert" => Op::BitcastConvert(result()?.element_type()),
            "reduce-precision" => Op::ReducePrecision {
                exponent_bits: natural(fields.exponent_bits)?,
                mantissa_bits: natural(fields.mantissa_bits)?,
            },
            "compare" => return self.compare().map(Some),
            "select" => Op::Select,
            "clamp" => Op::Clamp,
            "fma" => Op::Fma,
            "broadcast" => Op::Broadcast { sizes: result()?.dimensions().into(), dimensions: dimensions()? },
            "reshape" => Op::Reshape { sizes: result()?.dimensions().into() },
            "transpose" => Op::Transpose { permutation: dimensions()? },
            "reverse" => Op::Reverse { dimensions: dimensions()? },
            "slice" => Op::Slice(fields.slice_dimensions.iter().map(range).collect::<Result<_>>()?),
            "dynamic-slice" => Op::DynamicSlice { sizes: naturals(&fields.dynamic_slice_sizes)? },
            "dynamic-update-slice" => Op::DynamicUpdateSlice,
            "pad" => Op::Pad(paddings(fields)?),
            "concatenate" => Op::Concatenate { dimension: self.dimension()? },
            "gather" => Op::Gather {
                indexing: indexing(&fields.gather_dimension_numbers)?,
                slice_sizes: naturals(&fields.gather_slice_sizes)?,
            },
            "scatter" => Op::Scatter {
                indexing: indexing(&fields.scatter_dimension_numbers)?,
                combiner: self.applied_computation()?,
            },
            "reduce" => Op::Reduce { dimensions: dimensions()?, reducer: self.applied_computation()? },
            "reduce-window" => {
                Op::ReduceWindow { window: window(fields)?, reducer: self.applied_computation()? }
            }
            "select-and-scatter" => {
                let [selector, combiner] = self.callees(["select", "scatter"])?;
                Op::SelectAndScatter { window: window(fields)?, selector, combiner }
            }
            "dot" => {
                let dot =
                    Op::Dot(Box::new(Dot { element_type, ..dot(fields.dot_dimension_numbers.as_ref())? }));
                return Ok(Some((dot, self.factors()?)));
            }
            "ragged-dot" => Op::RaggedDot(Box::new(ragged_dot(fields, element_type)?)),
            "rng-bit-generator" => {
                let bits = if let Some(ValueShape::Tuple(elements)) = shape { elements.get(1) } else { None };
                let is_three_fry = fields.rng_algorithm() == xla::RandomAlgorithm::RngThreeFry;
                let algorithm =
                    if is_three_fry { RandomAlgorithm::ThreeFry } else { RandomAlgorithm::Philox };
                let misfit = |_| {
                    error!(InvalidArgument, "rng-bit-generator needs a tuple's shape: the state and the bits")
                };
                Op::RngBitGenerator { algorithm, shape: self.array(bits).map_err(misfit)?.clone() }
            }
            "fft" => Op::Fft { kind: fft_kind(fields.fft_type()), lengths: naturals(&fields.fft_length)? },
            "cholesky" => Op::Cholesky { lower: fields.cholesky_options.unwrap_or_default().lower },
            "triangular-solve" => {
                Op::TriangularSolve(triangular_solve(fields.triangular_solve_options.unwrap_or_default()))
            }
            "scan" => Op::Scan(Scan {
                dimension: self.dimension()?,
                carry_count: natural(fields.num_carries)?,
                reverse: fields.is_reverse,
                computation: self.applied_computation()?,
            }),
            "convolution" => Op::Convolution(Box::new(Convolution { element_type, ..convolution(fields)? })),
            "sort" => Op::Sort { dimension: self.dimension()?, comparator: self.applied_computation()? },
            "topk" => Op::TopK { k: natural(fields.k)?, largest: fields.largest },
            "map" => Op::Map { computation: self.applied_computation()? },
            "call" => Op::Call { computation: self.applied_computation()? },
            "fusion" | "async" => self.callees(["calls"]).map(|[computation]| Op::Call { computation })?,
            "while" => {
                self.callees(["body", "condition"]).map(|[body, condition]| Op::While { condition, body })?
            }
            "conditional" => Op::Conditional { branches: self.instruction.callees.clone() },
            "opt-barrier" => Op::OptimizationBarrier,
            _ => match elementwise(opcode) {
                Some(op) => op,
                None => return Ok(None),
            },
        };
        Ok(Some(self.applied(op)))
    }

    /// The operands of a dot, rounded to `bf16` if its algorithm says so. XLA's CPU backend rounds them for this one
    /// algorithm. For the others it keeps their precision, or JAX has converted them already.
    fn factors(&mut self) -> Result<Vec<String>> {
        let HloInstruction { fields, operands, .. } = self.instruction;
        let algorithm = fields.precision_config.as_ref().map(xla::PrecisionConfig::algorithm);
        if algorithm != Some(Algorithm::AlgDotBf16Bf16F32) {
            return Ok(operands.clone());
        }
        let to_bf16 = Op::ReducePrecision { exponent_bits: 8, mantissa_bits: 7 };
        operands.iter().map(|operand| self.part((to_bf16.clone(), vec![operand.clone()]), None)).collect()
    }

    fn constant(&mut self, literal: &Literal) -> Result<OpWithInputs> {
        match literal {
            Literal::Array(tensor) => Ok((Op::Constant(tensor.clone()), Vec::new())),
            Literal::Tuple(elements) => {
                let part = |element| self.constant(element).and_then(|constant| self.part(constant, None));
                Ok((Op::Tuple, elements.iter().map(part).collect::<Result<_>>()?))
            }
        }
    }

    /// Adds a part that is all zeros, and returns its name.
    pub(super) fn zeros(&mut self, shape: &ValueShape) -> Result<String> {
        let node = match shape {
            ValueShape::Tuple(shapes) => {
                (Op::Tuple, shapes.iter().map(|shape| self.zeros(shape)).collect::<Result<_>>()?)
            }
            ValueShape::Array(shape) => {
                let zero = Op::Constant(Tensor::zeros(Shape::scalar(shape.element_type()))?);
                let broadcast = Op::Broadcast { sizes: shape.dimensions().into(), dimensions: Vec::new() };
                (broadcast, vec![self.part((zero, Vec::new()), None)?])
            }
        };
        self.part(node, None)
    }

    /// Lowers a bitcast, which reads the same bytes under another shape and layout. It transposes the operand into the
    /// order in which XLA stores it, reinterprets it, and transposes it out of the result's order of storage.
    fn bitcast(&mut self, to: &Shape) -> Result<OpWithInputs> {
        let [mut value] = self.operands()?;
        let from = self.array(self.scope.shape_of(&value))?.clone();
        let types = [from.element_type(), to.element_type()];
        require!(
            types[0] == types[1] || types.iter().all(|it| it.bits() >= 8),
            "a bitcast from {from} to {to} depends on how XLA packs them; use bitcast-convert"
        );
        require!(from.byte_count() == to.byte_count(), "{from} and {to} differ in size");
        let stored = self.scope.known[&value].1.major_to_minor(&from)?;
        let order = self.instruction.layout.major_to_minor(to)?;
        let parts = to.element_type().size() / from.element_type().size();
        let ops = [
            (!stored.is_sorted()).then_some(Op::Transpose { permutation: stored }),
            (parts > 1).then(|| Op::Reshape { sizes: vec![to.element_count(), parts] }),
            (from.element_type() != to.element_type()).then_some(Op::BitcastConvert(to.element_type())),
        ];
        for op in ops.into_iter().flatten() {
            value = self.part((op, vec![value]), None)?;
        }
        let reshape = (
            Op::Reshape { sizes: order.iter().map(|&dimension| to.dimensions()[dimension]).collect() },
            vec![value],
        );
        if order.is_sorted() {
            return Ok(reshape);
        }
        let mut permutation = Vec::from_iter(0..order.len());
        permutation.sort_by_key(|&place| order[place]);
        Ok((Op::Transpose { permutation }, vec![self.part(reshape, None)?]))
    }
}

/// The opcodes that the importer knows, for finding the one that was meant.
pub(super) fn opcodes() -> impl Iterator<Item = String> {
    const OTHERS: &str = "add-dependency after-all bitcast bitcast-convert broadcast cholesky clamp compare concatenate \
        conditional constant convert convolution dot dynamic-slice dynamic-update-slice fft gather get-tuple-element iota \
        map opt-barrier pad parameter partition-id ragged-dot recv recv-done reduce reduce-precision reduce-window \
        replica-id reshape reverse rng-bit-generator scan scatter select select-and-scatter send send-done slice sort topk \
        transpose triangular-solve tuple while";
    let names = Binary::ALL.iter().map(|op| op.name()).chain(Unary::ALL.iter().map(|op| op.name()));
    let elementwise = names.map(|name| name.replace('_', "-")).filter(|opcode| elementwise(opcode).is_some());
    elementwise.chain(OTHERS.split(' ').chain(super::asynchronous::ASYNCHRONOUS_OPS).map(str::to_owned))
}

/// The element-wise op with this opcode, if there is one.
fn elementwise(opcode: &str) -> Option<Op> {
    // XLA has no opcodes for the gamma functions, which come as custom calls.
    if opcode.contains('_') || matches!(opcode, "lgamma" | "digamma") {
        return None;
    }
    let name = opcode.replace('-', "_");
    let binary = Binary::ALL.iter().find(|op| op.name() == name).copied().map(Op::Binary);
    binary.or_else(|| Unary::ALL.iter().find(|op| op.name() == name).copied().map(Op::Unary))
}

fn range(it: &xla::hlo_instruction_proto::SliceDimensions) -> Result<SliceDimension> {
    Ok(SliceDimension { start: natural(it.start)?, limit: natural(it.limit)?, stride: natural(it.stride)? })
}

fn paddings(fields: &xla::HloInstructionProto) -> Result<Vec<Padding>> {
    let dimensions = fields.padding_config.iter().flat_map(|config| &config.dimensions);
    dimensions
        .map(|it| {
            Ok(Padding::new(it.edge_padding_low, it.edge_padding_high)
                .with_interior(natural(it.interior_padding)?))
        })
        .collect()
}

fn window(fields: &xla::HloInstructionProto) -> Result<Vec<WindowDimension>> {
    let dimension = |it: &xla::WindowDimension| {
        Ok(WindowDimension {
            size: natural(it.size)?,
            stride: natural(it.stride)?,
            padding_low: it.padding_low,
            padding_high: it.padding_high,
            window_dilation: natural(it.window_dilation)?,
            base_dilation: natural(it.base_dilation)?,
            reversed: it.window_reversal,
        })
    };
    fields.window.iter().flat_map(|window| &window.dimensions).map(dimension).collect()
}

fn indexing(numbers: &Option<xla::GatherDimensionNumbers>) -> Result<Box<Indexing>> {
    let numbers = numbers.clone().unwrap_or_default();
    Ok(Box::new(Indexing {
        window_dimensions: naturals(&numbers.offset_dims)?,
        collapsed_dimensions: naturals(&numbers.collapsed_slice_dims)?,
        indexed_dimensions: naturals(&numbers.start_index_map)?,
        index_vector_dimension: natural(numbers.index_vector_dim)?,
        operand_batch_dimensions: naturals(&numbers.operand_batching_dims)?,
        indices_batch_dimensions: naturals(&numbers.start_indices_batching_dims)?,
    }))
}

fn fft_kind(kind: xla::FftType) -> FftKind {
    match kind {
        xla::FftType::Fft => FftKind::Forward,
        xla::FftType::Ifft => FftKind::Inverse,
        xla::FftType::Rfft => FftKind::RealForward,
        xla::FftType::Irfft => FftKind::RealInverse,
    }
}

fn triangular_solve(options: xla::TriangularSolveOptions) -> TriangularSolve {
    use xla::triangular_solve_options::Transpose;
    let transposition = match options.transpose_a() {
        Transpose::Invalid | Transpose::NoTranspose => Transposition::None,
        Transpose::Transpose => Transposition::Transpose,
        Transpose::Adjoint => Transposition::Adjoint,
    };
    TriangularSolve {
        right_side: !options.left_side,
        lower: options.lower,
        unit_diagonal: options.unit_diagonal,
        transposition,
    }
}

fn ragged_dot(fields: &xla::HloInstructionProto, element_type: Option<ElementType>) -> Result<RaggedDot> {
    let numbers = fields.ragged_dot_dimension_numbers.clone().unwrap_or_default();
    let (&[ragged], groups @ ([] | [_])) = (&*numbers.lhs_ragged_dimensions, &*numbers.rhs_group_dimensions)
    else {
        return Err(error!(
            InvalidArgument,
            "ragged-dot needs one entry in lhs_ragged_dims, and at most one in rhs_group_dims"
        ));
    };
    // Text gives the other dimensions in the attributes of a plain dot.
    let dot = dot(numbers.dot_dimension_numbers.as_ref().or(fields.dot_dimension_numbers.as_ref()))?;
    Ok(RaggedDot {
        dot: Dot { element_type, ..dot },
        ragged_dimension: natural(ragged)?,
        group_dimension: naturals(groups)?.pop(),
    })
}

fn dot(numbers: Option<&xla::DotDimensionNumbers>) -> Result<Dot> {
    let numbers = numbers.cloned().unwrap_or_default();
    Ok(Dot {
        left_contracting_dimensions: naturals(&numbers.lhs_contracting_dimensions)?,
        right_contracting_dimensions: naturals(&numbers.rhs_contracting_dimensions)?,
        left_batch_dimensions: naturals(&numbers.lhs_batch_dimensions)?,
        right_batch_dimensions: naturals(&numbers.rhs_batch_dimensions)?,
        element_type: None,
    })
}

fn convolution(fields: &xla::HloInstructionProto) -> Result<Convolution> {
    let missing = || error!(InvalidArgument, "convolution needs the attribute dim_labels");
    let it = fields.convolution_dimension_numbers.as_ref().ok_or_else(missing)?;
    let roles = |first: i64, second: i64, spatial: &[i64]| naturals(&[&[first, second], spatial].concat());
    Ok(Convolution {
        window: window(fields)?,
        input_dimensions: roles(
            it.input_batch_dimension,
            it.input_feature_dimension,
            &it.input_spatial_dimensions,
        )?,
        kernel_dimensions: roles(
            it.kernel_output_feature_dimension,
            it.kernel_input_feature_dimension,
            &it.kernel_spatial_dimensions,
        )?,
        output_dimensions: roles(
            it.output_batch_dimension,
            it.output_feature_dimension,
            &it.output_spatial_dimensions,
        )?,
        feature_group_count: natural(fields.feature_group_count)?.max(1),
        batch_group_count: natural(fields.batch_group_count)?.max(1),
        element_type: None,
    })
}
