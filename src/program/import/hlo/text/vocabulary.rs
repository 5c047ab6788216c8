//! Which ops take which of the attributes that the importer reads.

const OVER_GROUPS: &[&str] = &[
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "ragged-all-to-all",
    "reduce-scatter",
];

/// Attributes that any op may have.
const COMMON: [&str; 5] =
    ["backend_config", "control-predecessors", "frontend_attributes", "metadata", "sharding"];

/// Some attributes, and the ops that take them.
const ATTRIBUTES: &[(&[&str], &[&str])] = &[
    (&["replica_groups", "use_global_device_ids", "channel_id"], OVER_GROUPS),
    (&["channel_id"], &["collective-permute", "recv", "send"]),
    (&["has_dynamic_root"], &["collective-broadcast"]),
    (&["source_target_pairs"], &["collective-permute"]),
    (&["is_host_transfer"], &["recv", "send"]),
    (
        &["to_apply"],
        &[
            "all-reduce",
            "call",
            "custom-call",
            "map",
            "reduce",
            "reduce-scatter",
            "reduce-window",
            "scan",
            "scatter",
            "sort",
        ],
    ),
    (&["calls"], &["async", "fusion"]),
    (&["body", "condition"], &["while"]),
    (&["select", "scatter"], &["select-and-scatter"]),
    (&["branch_computations", "true_computation", "false_computation"], &["conditional"]),
    (&["dimensions"], &["all-gather", "all-to-all", "ragged-all-to-all", "reduce-scatter"]),
    (&["dimensions"], &["broadcast", "concatenate", "map", "reduce", "reverse", "scan", "sort", "transpose"]),
    (&["index"], &["get-tuple-element"]),
    (&["iota_dimension"], &["iota"]),
    (&["exponent_bits", "mantissa_bits"], &["reduce-precision"]),
    (&["direction", "order", "type"], &["compare"]),
    (&["k", "largest"], &["topk"]),
    (&["custom_call_target", "literal"], &["custom-call"]),
    (&["slice"], &["slice"]),
    (&["dynamic_slice_sizes"], &["dynamic-slice"]),
    (&["padding"], &["pad"]),
    (&["window"], &["convolution", "reduce-window", "select-and-scatter"]),
    (&["batch_group_count", "dim_labels", "feature_group_count"], &["convolution"]),
    (
        &["lhs_batch_dims", "lhs_contracting_dims", "rhs_batch_dims", "rhs_contracting_dims"],
        &["dot", "ragged-dot"],
    ),
    (&["lhs_ragged_dims", "rhs_group_dims"], &["ragged-dot"]),
    (&["algorithm"], &["convolution", "dot", "ragged-dot", "rng-bit-generator"]),
    (&["slice_sizes"], &["collective-permute", "gather"]),
    (&["index_vector_dim"], &["gather", "scatter"]),
    (&["collapsed_slice_dims", "offset_dims", "start_index_map"], &["gather"]),
    (&["operand_batching_dims", "start_indices_batching_dims"], &["gather"]),
    (&["inserted_window_dims", "update_window_dims", "scatter_dims_to_operand_dims"], &["scatter"]),
    (&["input_batching_dims", "scatter_indices_batching_dims"], &["scatter"]),
    (&["fft_length", "fft_type"], &["fft"]),
    (&["lower"], &["cholesky", "triangular-solve"]),
    (&["left_side", "transpose_a", "unit_diagonal"], &["triangular-solve"]),
    (&["is_reverse", "num_carries"], &["scan"]),
];

/// The attributes that an op takes. Any other would have no effect on it, which is probably a mistake.
pub(super) fn attributes_of(opcode: &str) -> impl Iterator<Item = &'static str> {
    let op = ["-start", "-update", "-done"].iter().find_map(|end| opcode.strip_suffix(end)).unwrap_or(opcode);
    let own = ATTRIBUTES
        .iter()
        .filter(move |(_, ops)| ops.contains(&op))
        .flat_map(|(names, _)| names.iter().copied());
    own.chain(COMMON)
}
