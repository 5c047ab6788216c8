//! Reads the attributes that follow an instruction's operands. An attribute that is unknown, or that its op does not
//! take, is an error.

use super::vocabulary::attributes_of;
use super::{Parser, groups, values};
use crate::error::{Quoted, Result, error, require};
use crate::program::import::hlo::cursor::TextCursor;
use crate::program::import::hlo::instruction::HloInstruction;
use crate::program::import::hlo::origins::metadata_from_text;
use crate::program::import::hlo::xla;
use crate::program::import::hlo::xla::hlo_instruction_proto::SliceDimensions;
use crate::program::import::hlo::xla::padding_config::PaddingConfigDimension;
use crate::program::import::hlo::xla::precision_config::Algorithm;
use crate::program::import::hlo::xla::triangular_solve_options::Transpose;
use crate::program::spelling::suggestion;

/// Attributes that are skipped. They do not change a result, or only in a way that crossrep makes no promise about.
const IGNORED: [&str; 25] = [
    "api_version",
    "async_execution_thread",
    "called_computations",
    "constrain_layout",
    "cross_program_prefetch_index",
    "custom_call_has_side_effect",
    "domain",
    "indices_are_sorted",
    "inferred_dimension",
    "is_composite",
    "is_stable",
    "kind",
    "operand_layout_constraints",
    "operand_precision",
    "origin",
    "outer_dimension_partitions",
    "output_to_operand_aliasing",
    "parameter_replication",
    "precision_config",
    "result_accuracy",
    "schedule",
    "statistics",
    "unique_indices",
    "convolution_kind",
    "is_associative",
];

/// Opcodes, each with an attribute that it must have. Without this check, a missing one would silently count as 0 or as
/// empty.
const REQUIRED: [(&str, &str); 12] = [
    ("fft", "fft_type"),
    ("rng-bit-generator", "algorithm"),
    ("scan", "num_carries"),
    ("collective-permute", "source_target_pairs"),
    ("collective-permute-start", "source_target_pairs"),
    ("gather", "index_vector_dim"),
    ("get-tuple-element", "index"),
    ("reduce-precision", "exponent_bits"),
    ("reduce-precision", "mantissa_bits"),
    ("reverse", "dimensions"),
    ("scatter", "index_vector_dim"),
    ("topk", "k"),
];

impl Parser<'_> {
    /// Reads an instruction's attributes, unless it is one that may have none. A wrong or missing one is recorded in
    /// `attribute_error`.
    pub(super) fn attributes(&mut self, instruction: &mut HloInstruction, are_allowed: bool) -> Result<()> {
        let mut seen = Vec::new();
        // The default in text differs from that of the message.
        instruction.fields.largest = true;
        while are_allowed && self.cursor.eat(",") {
            let name = self.cursor.word("an attribute")?;
            self.cursor.expect("=")?;
            let is_known =
                self.reference(name, instruction)? || setting(&mut self.cursor, name, instruction)?;
            if !is_known {
                self.cursor.raw()?;
            }
            let opcode = &instruction.fields.opcode;
            if is_known && !attributes_of(opcode).any(|it| it == name) {
                instruction.attribute_error =
                    Some(error!(InvalidArgument, "{opcode} takes no attribute {name}"));
            }
            if is_known || IGNORED.contains(&name) {
                require!(!seen.contains(&name), "the attribute {name} is given twice");
                seen.push(name);
            } else {
                // A module could have any number of unknown ones, and only one is reported.
                instruction.attribute_error.get_or_insert_with(|| {
                    let suggestion = suggestion(name, attributes_of(opcode).chain(IGNORED));
                    error!(InvalidArgument, "the attribute {} is unknown{suggestion}", Quoted(name))
                });
            }
        }
        let is_missing =
            |(opcode, name): &(&str, &str)| *opcode == instruction.fields.opcode && !seen.contains(name);
        if let Some((opcode, name)) = REQUIRED.into_iter().find(is_missing) {
            instruction
                .attribute_error
                .get_or_insert(error!(InvalidArgument, "{opcode} needs the attribute {name}"));
        }
        Ok(())
    }

    /// Reads the value of an attribute that names computations or instructions. Returns `false` if `name` is no such
    /// attribute.
    fn reference(&mut self, name: &str, instruction: &mut HloInstruction) -> Result<bool> {
        let place = match name {
            "to_apply" | "calls" | "body" | "select" | "true_computation" => 0,
            "condition" | "scatter" | "false_computation" => 1,
            "branch_computations" => {
                instruction.callees = self.cursor.list("{}", TextCursor::name)?;
                return Ok(true);
            }
            "control-predecessors" => {
                instruction.control_predecessors = self.cursor.list("{}", TextCursor::name)?;
                return Ok(true);
            }
            _ => return Ok(false),
        };
        instruction.callees.resize(instruction.callees.len().max(place + 1), String::new());
        instruction.callees[place] = self.callee()?;
        Ok(true)
    }
}

/// Reads the value of any other attribute that the importer knows. Returns `false` if `name` is not one.
fn setting(cursor: &mut TextCursor<'_>, name: &str, instruction: &mut HloInstruction) -> Result<bool> {
    let fields = &mut instruction.fields;
    match name {
        "index" => fields.tuple_index = cursor.integer()?,
        "iota_dimension" => fields.dimensions = vec![cursor.integer()?],
        "exponent_bits" => fields.exponent_bits = cursor.integer()?,
        "mantissa_bits" => fields.mantissa_bits = cursor.integer()?,
        "feature_group_count" => fields.feature_group_count = cursor.integer()?,
        "batch_group_count" => fields.batch_group_count = cursor.integer()?,
        "k" => fields.k = cursor.integer()?,
        "channel_id" => fields.channel_id = Some(cursor.integer()?),
        "index_vector_dim" => indexing(fields).index_vector_dim = cursor.integer()?,
        "largest" => fields.largest = cursor.boolean()?,
        "use_global_device_ids" => fields.use_global_device_ids = cursor.boolean()?,
        "is_host_transfer" => fields.is_host_transfer = cursor.boolean()?,
        "has_dynamic_root" => fields.has_dynamic_root = cursor.boolean()?,
        "direction" => fields.comparison_direction = cursor.word("a direction")?.to_owned(),
        "type" => fields.comparison_type = cursor.word("a type of comparison")?.to_owned(),
        "order" => fields.comparison_order = cursor.word("an order of comparison")?.to_owned(),
        "num_carries" => fields.num_carries = cursor.integer()?,
        "is_reverse" => fields.is_reverse = cursor.boolean()?,
        "lower" if fields.opcode == "cholesky" => {
            fields.cholesky_options.get_or_insert_default().lower = cursor.boolean()?
        }
        "lower" => fields.triangular_solve_options.get_or_insert_default().lower = cursor.boolean()?,
        "left_side" => {
            fields.triangular_solve_options.get_or_insert_default().left_side = cursor.boolean()?
        }
        "unit_diagonal" => {
            fields.triangular_solve_options.get_or_insert_default().unit_diagonal = cursor.boolean()?
        }
        "transpose_a" => {
            let transpose = cursor.parsed("NO_TRANSPOSE, TRANSPOSE or ADJOINT", Transpose::from_str_name)?;
            fields.triangular_solve_options.get_or_insert_default().set_transpose_a(transpose);
        }
        "fft_type" => {
            fields.set_fft_type(cursor.parsed("FFT, IFFT, RFFT or IRFFT", xla::FftType::from_str_name)?)
        }
        "algorithm" if fields.opcode == "rng-bit-generator" => {
            let known = |word: &str| xla::RandomAlgorithm::from_str_name(&word.to_ascii_uppercase());
            fields.set_rng_algorithm(cursor.parsed("rng_default, rng_philox or rng_three_fry", known)?);
        }
        "backend_config" if fields.opcode != "custom-call" => _ = cursor.raw()?,
        "backend_config" if cursor.is_at("\"") => fields.backend_config = cursor.string()?.into(),
        "backend_config" => fields.backend_config = cursor.raw()?.to_owned().into(),
        "metadata" => instruction.metadata = metadata_from_text(cursor.raw()?),
        "algorithm" => {
            let known = |word: &str| Algorithm::from_str_name(&format!("ALG_{}", word.to_ascii_uppercase()));
            let algorithm = cursor.parsed("a known algorithm", known)?;
            fields.precision_config.get_or_insert_default().set_algorithm(algorithm);
        }
        "custom_call_target" => fields.custom_call_target = cursor.string()?,
        "frontend_attributes" => fields.frontend_attributes = Some(frontend(cursor)?),
        "replica_groups" => groups::read(cursor, fields)?,
        "source_target_pairs" => {
            let pair = |(source, target)| xla::SourceTarget { source, target };
            fields.source_target_pairs = cursor.pairs()?.into_iter().map(pair).collect();
        }
        "slice" => fields.slice_dimensions = cursor.list("{}", range)?,
        "padding" => fields.padding_config = Some(padding(cursor)?),
        "window" => fields.window = Some(window(cursor)?),
        "dim_labels" => fields.convolution_dimension_numbers = Some(labels(cursor.raw()?)?),
        "sharding" => {
            let sharding = cursor.raw()?;
            (instruction.sharded_over, instruction.is_on_one_device) =
                (sharded_over(sharding), sharding.contains("maximal"));
        }
        "literal" => _ = values::shape(cursor).and_then(|_| cursor.raw())?,
        // This marks a collective permute that works in place, which is then refused as unsupported.
        "slice_sizes" if fields.opcode != "gather" => {
            fields.dynamic_slice_sizes = cursor.raw().map(|_| vec![0])?
        }
        _ => match list(name, fields) {
            Some(list) => *list = cursor.integers("{}")?,
            None => return Ok(false),
        },
    }
    Ok(true)
}

/// The field for an attribute that is a list of integers.
fn list<'a>(name: &str, fields: &'a mut xla::HloInstructionProto) -> Option<&'a mut Vec<i64>> {
    Some(match name {
        "dimensions" => &mut fields.dimensions,
        "dynamic_slice_sizes" => &mut fields.dynamic_slice_sizes,
        "slice_sizes" => &mut fields.gather_slice_sizes,
        "lhs_contracting_dims" => {
            &mut fields.dot_dimension_numbers.get_or_insert_default().lhs_contracting_dimensions
        }
        "rhs_contracting_dims" => {
            &mut fields.dot_dimension_numbers.get_or_insert_default().rhs_contracting_dimensions
        }
        "lhs_batch_dims" => &mut fields.dot_dimension_numbers.get_or_insert_default().lhs_batch_dimensions,
        "rhs_batch_dims" => &mut fields.dot_dimension_numbers.get_or_insert_default().rhs_batch_dimensions,
        "lhs_ragged_dims" => {
            &mut fields.ragged_dot_dimension_numbers.get_or_insert_default().lhs_ragged_dimensions
        }
        "rhs_group_dims" => {
            &mut fields.ragged_dot_dimension_numbers.get_or_insert_default().rhs_group_dimensions
        }
        "fft_length" => &mut fields.fft_length,
        "offset_dims" | "update_window_dims" => &mut indexing(fields).offset_dims,
        "collapsed_slice_dims" | "inserted_window_dims" => &mut indexing(fields).collapsed_slice_dims,
        "start_index_map" | "scatter_dims_to_operand_dims" => &mut indexing(fields).start_index_map,
        "operand_batching_dims" | "input_batching_dims" => &mut indexing(fields).operand_batching_dims,
        "start_indices_batching_dims" | "scatter_indices_batching_dims" => {
            &mut indexing(fields).start_indices_batching_dims
        }
        _ => return None,
    })
}

/// The dimension numbers of a gather or a scatter. `proto/xla/` gives both the same message.
fn indexing(fields: &mut xla::HloInstructionProto) -> &mut xla::GatherDimensionNumbers {
    match fields.opcode.as_str() {
        "scatter" => fields.scatter_dimension_numbers.get_or_insert_default(),
        _ => fields.gather_dimension_numbers.get_or_insert_default(),
    }
}

/// Reads frontend attributes, such as `{key="value"}`.
pub(super) fn frontend(cursor: &mut TextCursor<'_>) -> Result<xla::FrontendAttributes> {
    let entries = cursor.list("{}", |cursor| {
        let key = cursor.word("the name of a frontend attribute")?.to_owned();
        cursor.expect("=")?;
        Ok((key, if cursor.is_at("\"") { cursor.string()? } else { cursor.raw()?.to_owned() }))
    })?;
    Ok(xla::FrontendAttributes { map: entries.into_iter().collect() })
}

/// The number of devices that a sharding names, as `devices=[2,4]` or as `mesh['x'=2,'y'=4]`.
fn sharded_over(sharding: &str) -> usize {
    let size = |entry: &str| entry.rsplit('=').next().and_then(|size| size.trim().parse().ok()).unwrap_or(0);
    let count = |after: &str| {
        let entries = after.split(']').next().unwrap_or_default().split(',');
        entries.map(size).fold(1, usize::saturating_mul)
    };
    let lists = ["devices=[", "mesh["].into_iter().flat_map(|start| sharding.split(start).skip(1));
    lists.map(count).max().unwrap_or(0)
}

/// Reads `[start:limit]` or `[start:limit:stride]`.
fn range(cursor: &mut TextCursor<'_>) -> Result<SliceDimensions> {
    let start = cursor.expect("[").and_then(|()| cursor.integer())?;
    let limit = cursor.expect(":").and_then(|()| cursor.integer())?;
    let stride = if cursor.eat(":") { cursor.integer()? } else { 1 };
    cursor.expect("]").map(|()| SliceDimensions { start, limit, stride })
}

/// Reads such as `1_0x2_2`, where `x` separates the dimensions and `_` the numbers of one. `make` turns each
/// dimension's numbers into a value.
fn by_dimension<T>(
    cursor: &mut TextCursor<'_>,
    what: &str,
    make: impl Fn(&[i64]) -> Option<T>,
) -> Result<Vec<T>> {
    let dimension =
        |text: &str| make(&text.split('_').map(|number| number.parse().ok()).collect::<Option<Vec<_>>>()?);
    cursor.parsed(what, |word| word.split('x').map(dimension).collect())
}

fn padding(cursor: &mut TextCursor<'_>) -> Result<xla::PaddingConfig> {
    // The padding of a scalar is written as nothing at all.
    if cursor.is_at(",") || cursor.starts_line() {
        return Ok(xla::PaddingConfig::default());
    }
    let dimensions = by_dimension(cursor, "padding such as 1_1x0_2_1", |numbers| match *numbers {
        [edge_padding_low, edge_padding_high, ref interior @ ..] if interior.len() <= 1 => {
            Some(PaddingConfigDimension {
                edge_padding_low,
                edge_padding_high,
                interior_padding: interior.iter().sum(),
            })
        }
        _ => None,
    });
    Ok(xla::PaddingConfig { dimensions: dimensions? })
}

/// Reads such as `{size=3x3 stride=2x2 pad=1_1x1_1}`.
fn window(cursor: &mut TextCursor<'_>) -> Result<xla::Window> {
    let plain =
        xla::WindowDimension { stride: 1, window_dilation: 1, base_dilation: 1, ..Default::default() };
    let mut dimensions = Vec::new();
    cursor.expect("{")?;
    while !cursor.eat("}") {
        let name = cursor.word("a setting of the window")?;
        cursor.expect("=")?;
        let values = by_dimension(cursor, "numbers such as 3x3", |numbers| Some(numbers.to_vec()))?;
        if dimensions.is_empty() {
            dimensions.resize(values.len(), plain);
        }
        require!(
            values.len() == dimensions.len(),
            "the window's settings differ in their number of dimensions"
        );
        for (dimension, numbers) in dimensions.iter_mut().zip(values) {
            match (name, &*numbers) {
                ("size", &[size]) => dimension.size = size,
                ("stride", &[stride]) => dimension.stride = stride,
                ("pad", &[low, high]) => (dimension.padding_low, dimension.padding_high) = (low, high),
                ("lhs_dilate", &[dilation]) => dimension.base_dilation = dilation,
                ("rhs_dilate", &[dilation]) => dimension.window_dilation = dilation,
                ("rhs_reversal", &[reversal]) => dimension.window_reversal = reversal != 0,
                _ => return Err(error!(InvalidArgument, "a window has no {} of this form", Quoted(name))),
            }
        }
    }
    Ok(xla::Window { dimensions })
}

/// Parses a convolution's `dim_labels`, such as `b01f_01io->b01f`: the dimensions of the input, the kernel and the
/// output.
fn labels(text: &str) -> Result<xla::ConvolutionDimensionNumbers> {
    let places = |labels: &str, [first, second]: [char; 2]| {
        let place = |label: char| labels.find(label).map(|place| place as i64);
        let spatial =
            (0..labels.len().checked_sub(2)?).map(|index| place(char::from_digit(index as u32, 10)?));
        Some((place(first)?, place(second)?, spatial.collect::<Option<_>>()?))
    };
    let numbers = || {
        let ((input, kernel), output) =
            text.split_once("->").and_then(|(both, output)| Some((both.split_once('_')?, output)))?;
        let mut it = xla::ConvolutionDimensionNumbers::default();
        (it.input_batch_dimension, it.input_feature_dimension, it.input_spatial_dimensions) =
            places(input, ['b', 'f'])?;
        (
            it.kernel_output_feature_dimension,
            it.kernel_input_feature_dimension,
            it.kernel_spatial_dimensions,
        ) = places(kernel, ['o', 'i'])?;
        (it.output_batch_dimension, it.output_feature_dimension, it.output_spatial_dimensions) =
            places(output, ['b', 'f'])?;
        Some(it)
    };
    numbers().ok_or_else(|| {
        error!(InvalidArgument, "dim_labels is {}, but must be like b01f_01io->b01f", Quoted(text))
    })
}
