//! What the importer does not know is refused by name, in protobuf and in text. Hints pass.

use bytes::Bytes;
use prost::{Message, encoding};

use super::{module, run, verify};
use crate::program::graph::Graph;
use crate::program::import::hlo::xla;

fn number(field: u32, value: u64) -> Vec<u8> {
    let mut encoded = Vec::new();
    encoding::uint64::encode(field, &value, &mut encoded);
    encoded
}

/// Wraps encoded fields in a message at each number of `path`, outermost first.
fn inside(path: &[u32], content: Vec<u8>) -> Vec<u8> {
    path.iter().rev().fold(content, |content, &field| {
        let mut encoded = Vec::new();
        encoding::bytes::encode(field, &content, &mut encoded);
        encoded
    })
}

/// Fields to add to the messages of a module that holds one constant.
#[derive(Default)]
struct Extra {
    module: Vec<u8>,
    computation: Vec<u8>,
    instruction: Vec<u8>,
    literal: Vec<u8>,
    shape_of_literal: Vec<u8>,
}

impl Extra {
    fn encode(self, opcode: &str) -> Vec<u8> {
        let with = |message: Vec<u8>, extra: Vec<u8>| Bytes::from([message, extra].concat());
        let shape = xla::ShapeProto { element_type: 11, ..Default::default() };
        let literal = xla::LiteralProto {
            shape: with(shape.encode_to_vec(), self.shape_of_literal),
            f32s: vec![1.0],
            ..Default::default()
        };
        let instruction = xla::HloInstructionProto {
            name: "one".into(),
            opcode: opcode.into(),
            shape: Some(shape),
            literal: Some(with(literal.encode_to_vec(), self.literal)),
            ..Default::default()
        };
        let computation = xla::HloComputationProto {
            name: "main".into(),
            instructions: vec![with(instruction.encode_to_vec(), self.instruction)],
            ..Default::default()
        };
        let computations = vec![with(computation.encode_to_vec(), self.computation)];
        [xla::HloModuleProto { computations, ..Default::default() }.encode_to_vec(), self.module].concat()
    }

    fn refusal(self) -> String {
        Graph::from_hlo_proto(&self.encode("constant")).unwrap_err().to_string()
    }
}

fn in_instruction(path: &[u32], fields: Vec<u8>) -> Extra {
    Extra { instruction: inside(path, fields), ..Extra::default() }
}

#[test]
fn an_unknown_field_is_refused_in_every_message() {
    let unknown = || number(999, 1);
    let outer = [
        (Extra { module: unknown(), ..Extra::default() }, "HloModuleProto"),
        (Extra { module: inside(&[15], unknown()), ..Extra::default() }, "DeviceAssignmentProto"),
        (Extra { computation: unknown(), ..Extra::default() }, "HloComputationProto"),
        (Extra { literal: unknown(), ..Extra::default() }, "LiteralProto"),
        (Extra { shape_of_literal: inside(&[5], unknown()), ..Extra::default() }, "LayoutProto"),
    ];
    let paths: [(&[u32], &str); 18] = [
        (&[], "HloInstructionProto"),
        (&[3], "ShapeProto"),
        (&[3, 5], "LayoutProto"),
        (&[15, 1], "WindowDimension"),
        (&[16], "ConvolutionDimensionNumbers"),
        (&[17], "HloInstructionProto.SliceDimensions"),
        (&[21, 1], "PaddingConfig.PaddingConfigDimension"),
        (&[30], "DotDimensionNumbers"),
        (&[33], "GatherDimensionNumbers"),
        (&[40, 5], "OpSharding"),
        (&[49], "ReplicaGroup"),
        (&[51], "PrecisionConfig"),
        (&[52], "SourceTarget"),
        (&[68], "FrontendAttributes"),
        (&[87], "CollectiveDeviceListProto"),
        (&[92], "IotaReplicaGroupListProto"),
        (&[93, 1], "MeshProto"),
        (&[93, 2, 2], "AxisRefProto.SubAxis"),
    ];
    for (extra, message) in
        outer.into_iter().chain(paths.map(|(path, it)| (in_instruction(path, unknown()), it)))
    {
        let refusal = extra.refusal();
        assert!(refusal.contains(&format!("field 999 of xla.{message} is unknown")), "{refusal}");
    }
    let wrapped = [inside(&[1], Extra::default().encode("constant")), unknown()].concat();
    assert!(Graph::from_hlo_proto(&wrapped).unwrap_err().to_string().contains("field 999 of xla.HloProto"));
}

#[test]
fn an_unsupported_field_and_an_unknown_enum_value_are_named() {
    for (extra, cause) in [
        (
            in_instruction(&[98, 1], number(1, 2)),
            "node \"one\": field 98 (sparsity_config) of xla.HloInstructionProto",
        ),
        (
            in_instruction(&[3, 5], number(15, 4)),
            "shape: layout: field 15 (dynamic_shape_metadata_prefix_bytes) of xla.LayoutProto",
        ),
        (in_instruction(&[40], number(1, 77)), "type has the unknown value 77 (field 1 of xla.OpSharding)"),
        (in_instruction(&[51, 1], vec![2, 9]), "operand_precision has the unknown value 9"),
    ] {
        let refusal = extra.refusal();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn hints_and_empty_fields_pass() {
    let (metadata, memory_space, no_sparsity) =
        (inside(&[7], number(999, 1)), inside(&[3, 5], number(8, 1)), inside(&[98], Vec::new()));
    let extra = Extra {
        module: number(23, 7),
        computation: inside(&[8], b"host".into()),
        instruction: [metadata, memory_space, no_sparsity].concat(),
        ..Extra::default()
    };
    assert_eq!(
        Graph::from_hlo_proto(&extra.encode("constant")).unwrap(),
        Graph::from_hlo_proto(&Extra::default().encode("constant")).unwrap()
    );
}

#[test]
fn an_unsupported_op_is_named_rather_than_its_fields() {
    let refusal = Graph::from_hlo_proto(&in_instruction(&[], number(23, 2)).encode("rng")).unwrap_err();
    assert!(refusal.to_string().contains("op \"rng\""), "{refusal}");
}

#[test]
fn text_may_have_only_known_attributes() {
    let text =
        |header: &str, after: &str| format!("HloModule m{header}\ne {{ x = s32[] constant(1) }}{after}");
    let hinted = text(", buffer_donor={}, is_scheduled=true", ", execution_thread=\"main\"");
    assert_eq!(run(&hinted).unwrap(), "1");
    assert_eq!(run(&module(1, "", "y = s32[2]{0:T(2,4)(2,1)L(2)S(1)} negate(x)")).unwrap(), "[0, -10]");
    for (text, cause) in [
        (text(", replicas=2", ""), "line 1: the module's attribute \"replicas\" is unknown"),
        (text(", replica_count=2, replica_count=3", ""), "replica_count is given twice"),
        (text("", ", thread=\"main\""), "line 2: the computation's attribute \"thread\" is unknown"),
        (module(1, "", "y = s32[2]{0:D(C)} negate(x)"), "attributes of a layout, but found \"D(C)}\""),
        (module(1, "", "y = negate(x), dimensions={0}"), "negate takes no attribute dimensions"),
        (
            module(2, "", "y = all-reduce(x), source_target_pairs={{0,1}}, to_apply=add"),
            "all-reduce takes no attribute source_target_pairs",
        ),
        (module(1, "", "y = compare(x, x), direction=LT, order=ODD"), "the order is \"ODD\""),
        (module(1, "", "y = compare(x, x), direction=LT, type=FLOAT, order=TOTAL"), "contradicts the order"),
    ] {
        let refusal = verify(&text).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
