//! Loading and saving graphs: in protobuf's text format, its JSON mapping or its binary form. HLO modules can be loaded
//! too.

use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use bytesize::ByteSize;
use miette::Diagnostic;
use prost::Message;
use prost_reflect::DynamicMessage;
use prost_reflect::text_format::FormatOptions;

use super::codec::{GRAPH, check_graph_fields};
use super::graph::{Graph, Op};
use super::import::hlo;
use super::json_check;
use super::spelling::{stray_character, suggestion};
use crate::error::{Error, Result, error, require};
use crate::system::files::{self, in_file};
use crate::wire::proto::v1;
use crate::wire::tensor;
use crate::wire::{printable, shortened};

const FILE_BYTES_MAX: u64 = 64 << 20;
/// How deep messages may nest in the text format. Its parser recurses, and has no limit of its own.
const NESTING_MAX: usize = 64;

/// The format of a graph's file, which follows from its extension.
#[derive(Clone, Copy)]
pub(crate) enum GraphFormat {
    Text,
    Json,
    Binary,
    HloText,
    HloProto,
}

impl GraphFormat {
    fn of(path: &Path) -> Result<Self> {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("txtpb" | "textproto" | "pbtxt") => Ok(Self::Text),
            Some("json") => Ok(Self::Json),
            Some("binpb") => Ok(Self::Binary),
            Some("hlo" | "txt") => Ok(Self::HloText),
            Some("pb") => Ok(Self::HloProto),
            Some("mlir" | "mlirbc" | "stablehlo") => Err(hlo::stable_hlo()),
            _ => Err(error!(
                InvalidArgument,
                "a graph file's name ends in .txtpb, .textproto, .pbtxt, .json or .binpb, and an HLO module's in .hlo, \
                 .txt or .pb"
            )),
        }
    }
}

impl Graph {
    /// Reads a file of at most 64 MiB: a graph as `.txtpb` (or `.textproto` or `.pbtxt`), `.json` or `.binpb`, HLO text as
    /// `.hlo` or `.txt`, or an `HloModuleProto` as `.pb`. The graph is verified when it is run.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let load = || {
            let format = GraphFormat::of(path)?;
            let mut bytes = Vec::new();
            File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)?;
            check_size(&bytes)?;
            parse(&bytes, format)
        };
        load().map_err(in_file(path))
    }

    /// Writes a file that [`load`](Self::load) and `crossrep run` read. The extension chooses the format.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let bytes = GraphFormat::of(path).and_then(|format| print(self, format)).map_err(in_file(path))?;
        files::replace(path, |writer| Ok(writer.write_all(&bytes)?))
    }
}

fn check_size(bytes: &[u8]) -> Result<()> {
    require!(
        bytes.len() as u64 <= FILE_BYTES_MAX,
        "a graph file may have at most {}; pass large tensors as arguments",
        ByteSize(FILE_BYTES_MAX)
    );
    Ok(())
}

/// The contents of a file for the graph.
fn print(graph: &Graph, format: GraphFormat) -> Result<Vec<u8>> {
    require!(graph.replicas != Some(0) && graph.partitions != Some(0), "a count of 0 cannot be saved");
    let bytes = match format {
        GraphFormat::Text => {
            (readable(graph)?.to_text_format_with_options(&FormatOptions::new().pretty(true)) + "\n").into()
        }
        GraphFormat::Json => {
            (serde_json::to_string_pretty(&readable(graph)?).map_err(parser_error)? + "\n").into()
        }
        GraphFormat::Binary => v1::Graph::from(graph).encode_to_vec(),
        GraphFormat::HloText | GraphFormat::HloProto => {
            return Err(error!(
                InvalidArgument,
                "a graph cannot be saved as HLO; use .txtpb, .json or .binpb"
            ));
        }
    };
    check_size(&bytes)?;
    Ok(bytes)
}

/// The graph's message, for writing as text or JSON. Small constants are written as lists of numbers, unless they hold
/// a NaN, whose bits a list does not keep.
fn readable(graph: &Graph) -> Result<DynamicMessage> {
    const LISTED_ELEMENTS_MAX: usize = 1024;
    let mut message = v1::Graph::from(graph);
    let written = message.computations.iter_mut().flat_map(|computation| &mut computation.nodes);
    for (node, written) in graph.computations.iter().flat_map(|computation| &computation.nodes).zip(written) {
        if let Op::Constant(constant) = &node.op
            && constant.shape().element_count() <= LISTED_ELEMENTS_MAX
            && let listed = tensor::encode(constant, v1::TensorEncoding::Lists)
            && !listed.floats.iter().any(|value| value.is_nan())
        {
            written.op = Some(v1::node::Op::Constant(listed));
        }
    }
    let mut readable = DynamicMessage::new(GRAPH.clone());
    readable.transcode_from(&message).map_err(parser_error)?;
    Ok(readable)
}

/// The graph in the contents of a file.
pub(crate) fn parse(bytes: &[u8], format: GraphFormat) -> Result<Graph> {
    let transcoded = |message: DynamicMessage| message.transcode_to().map_err(parser_error);
    let message: v1::Graph = match format {
        GraphFormat::Text => transcoded(parse_text(&decode(bytes)?)?)?,
        GraphFormat::Json => transcoded(parse_json(&decode(bytes)?)?)?,
        GraphFormat::Binary => {
            let message = v1::Graph::decode(bytes).map_err(parser_error)?;
            check_graph_fields(bytes)?;
            message
        }
        GraphFormat::HloText => return Graph::from_hlo_text(&decode(bytes)?),
        GraphFormat::HloProto => return Graph::from_hlo_proto(bytes),
    };
    Graph::try_from(&message)
}

/// Turns a parser's message into an error. The message may quote any amount of the file, so it is shortened and made
/// printable.
fn parser_error(cause: impl Display) -> Error {
    error!(InvalidArgument, "{}", printable(&shortened(&cause.to_string())))
}

/// The line and column of a byte offset, such as `line 2, column 3`.
fn position_in(text: &str, offset: usize) -> String {
    let before = &text[..text.floor_char_boundary(offset)];
    let column = before.chars().rev().take_while(|&character| character != '\n').count() + 1;
    format!("line {}, column {column}", before.matches('\n').count() + 1)
}

/// Decodes text as UTF-8, unless a byte-order mark says UTF-16.
fn decode(bytes: &[u8]) -> Result<std::borrow::Cow<'_, str>> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    require!(
        !malformed,
        "{}: this is not {} text",
        position_in(&text, text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0)),
        encoding.name()
    );
    Ok(text)
}

fn parse_text(text: &str) -> Result<DynamicMessage> {
    // The parser ends a comment only at a line feed, so with other line ends a comment would swallow the following
    // lines.
    let text = &text.replace("\r\n", "\n").replace('\r', "\n");
    check_nesting(text)?;
    DynamicMessage::parse_text_format(GRAPH.clone(), text).map_err(|cause| {
        let label = cause.labels().and_then(|mut labels| labels.next());
        let offset = text.floor_char_boundary(label.map_or(text.trim_end().len(), |label| label.offset()));
        let advice =
            advice_for(&cause.to_string()).unwrap_or_else(|| stray_character(next_characters(text, offset)));
        parser_error(&cause).followed_by(advice).context(position_in(text, offset))
    })
}

/// The first two characters from an offset on. A parser's position may be just before the one at fault.
fn next_characters(text: &str, offset: usize) -> &str {
    let rest = &text[text.floor_char_boundary(offset)..];
    &rest[..rest.char_indices().nth(2).map_or(rest.len(), |(end, _)| end)]
}

/// The nearest valid name, if the text parser's message is such as `field 'a' not found for message 'b'`.
fn advice_for(message: &str) -> Option<String> {
    let [_, word, _, parent, _] = *Vec::from_iter(message.split('\'')) else { return None };
    let pool = GRAPH.parent_pool();
    Some(match pool.get_message_by_name(parent) {
        Some(message) => suggestion(word, message.fields().map(|field| field.name().to_owned())),
        None => {
            suggestion(word, pool.get_enum_by_name(parent)?.values().map(|value| value.name().to_owned()))
        }
    })
}

/// Counts brackets, outside comments and strings, and fails past [`NESTING_MAX`].
fn check_nesting(text: &str) -> Result<()> {
    let mut depth = 0usize;
    let mut bytes = text.bytes().enumerate();
    while let Some((offset, byte)) = bytes.next() {
        match byte {
            b'{' | b'<' => depth += 1,
            b'}' | b'>' => depth = depth.saturating_sub(1),
            b'#' => _ = bytes.find(|&(_, byte)| byte == b'\n'),
            b'"' | b'\'' => {
                while let Some((_, inner)) = bytes.next().filter(|&(_, inner)| inner != byte) {
                    if inner == b'\\' {
                        bytes.next();
                    }
                }
            }
            _ => {}
        }
        require!(
            depth <= NESTING_MAX,
            "{}: messages nest more than {NESTING_MAX} deep",
            position_in(text, offset)
        );
    }
    Ok(())
}

fn parse_json(text: &str) -> Result<DynamicMessage> {
    let mut deserializer = serde_json::Deserializer::from_str(text);
    let read = |()| {
        DynamicMessage::deserialize(GRAPH.clone(), &mut deserializer)
            .and_then(|it| deserializer.end().map(|()| it))
    };
    json_check::check(text, GRAPH.clone()).and_then(read).map_err(|cause| {
        let line = text.lines().nth(cause.line().saturating_sub(1)).unwrap_or_default();
        let rest = line.get(cause.column().saturating_sub(1)..).unwrap_or_default();
        let message = cause.to_string();
        if let Some((question, _)) = message.rsplit_once("? at line ") {
            parser_error(format_args!("line {}, column {}: {question}?", cause.line(), cause.column()))
        } else if cause.is_data() {
            parser_error(cause)
        } else if rest.starts_with("NaN") || rest.starts_with("Infinity") {
            // Python's `json` module writes these without quotes by default.
            parser_error(format_args!("JSON needs \"NaN\" and \"Infinity\" in quotes: {cause}"))
        } else {
            parser_error(cause)
                .context("not valid JSON")
                .followed_by(stray_character(next_characters(rest, 0)))
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "# A comment with ' and {.\ncomputations {\n  nodes { name: 'é{' constant { element_type: \
        ELEMENT_TYPE_F64 dimensions: 2 floats: [-0.0, 0.30000000000000004] } }\n}\n";
    const JSON: &str = r#"{"computations": [{"nodes": [{"name": "é{", "constant":
        {"elementType": "ELEMENT_TYPE_F64", "dimensions": [2], "floats": [-0.0, 0.30000000000000004]}}]}]}"#;

    #[test]
    fn formats_marks_and_line_ends_make_no_difference() {
        let graph = parse(TEXT.as_bytes(), GraphFormat::Text).unwrap();
        assert_eq!(parse(&v1::Graph::from(&graph).encode_to_vec(), GraphFormat::Binary).unwrap(), graph);
        for (text, format) in [(TEXT, GraphFormat::Text), (JSON, GraphFormat::Json)] {
            let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
            for bytes in [text.as_bytes(), windows.as_bytes(), &wide, text.replace('\n', "\r").as_bytes()] {
                assert_eq!(parse(bytes, format).unwrap(), graph);
            }
        }
    }

    #[test]
    fn printed_constants_keep_every_bit() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut graph = parse(TEXT.as_bytes(), GraphFormat::Text).unwrap();
        for (kind, len) in
            crate::tensor::ElementType::ALL.into_iter().flat_map(|kind| [(kind, 0), (kind, 2000)])
        {
            let sizes = std::iter::repeat_n(1, len / 10).chain([len]);
            for tensor in sizes.map(|size| crate::tensor::random::random_tensor(&mut random, kind, size)) {
                graph.computations[0].nodes[0].op = Op::Constant(tensor);
                for format in [GraphFormat::Text, GraphFormat::Json, GraphFormat::Binary] {
                    assert_eq!(parse(&print(&graph, format).unwrap(), format).unwrap(), graph);
                }
            }
        }
    }

    #[test]
    fn json_numbers_are_read_exactly() {
        let mut random = fastrand::Rng::with_seed(1);
        let floats: Vec<f64> = (0..1000).map(|_| random.f64() * 1e-5).collect();
        let constant = serde_json::json!({"elementType": 12, "dimensions": [1000], "floats": floats});
        let json = serde_json::json!({"computations": [{"nodes": [{"constant": constant}]}]}).to_string();
        let expected = Op::Constant(crate::tensor::Tensor::new(&[1000], &floats).unwrap());
        assert_eq!(parse(json.as_bytes(), GraphFormat::Json).unwrap().computations[0].nodes[0].op, expected);
    }

    #[test]
    fn syntax_errors_say_where() {
        let refusal = |bytes: &[u8], format| parse(bytes, format).unwrap_err().to_string();
        assert_eq!(
            refusal(b"name: 'a'\n  nmae: 'b'", GraphFormat::Text),
            "line 2, column 3: field 'nmae' not found for message 'crossrep.v1.Graph'; did you mean \"name\"?"
        );
        assert_eq!(
            refusal(b"computations {\n", GraphFormat::Text),
            "line 1, column 15: expected '}' or a field name, but reached end of input"
        );
        assert_eq!(refusal(b"\nname: '\xe9'", GraphFormat::Text), "line 2, column 8: this is not UTF-8 text");
        assert_eq!(
            refusal(b"{\n\"\\u001b\": 1}", GraphFormat::Json),
            "unrecognized field name ' ' at line 2 column 8"
        );
        assert_eq!(
            refusal(b"{} {}", GraphFormat::Json),
            "not valid JSON: trailing characters at line 1 column 4"
        );
        for number in ["NaN", "Infinity", "-Infinity"] {
            let json = format!(r#"{{"computations": [{{"nodes": [{{"constant": {{"floats": [{number}]"#);
            assert!(refusal(json.as_bytes(), GraphFormat::Json).contains("in quotes"), "{number}");
        }
    }

    #[test]
    fn a_misspelling_gets_the_nearest_name_and_a_stray_character_is_shown() {
        use GraphFormat::{HloText, Json, Text};
        for (text, format, advice) in [
            ("computations { nodes { allreduce {} } }", Text, r#"did you mean "all_reduce"?"#),
            (
                "computations { nodes { all_reduce { reduction: SUM } } }",
                Text,
                r#"did you mean "REDUCTION_SUM"?"#,
            ),
            ("name: “a”", Text, "“ (U+201C) is not ASCII; use a straight quote"),
            ("name:\u{a0}'a'", Text, "(U+00A0) is not ASCII; use a plain space"),
            (r#"{"computations": [{"nodes": [{"allRedcue": {}}]}]}"#, Json, r#"did you mean "allReduce"?"#),
            (
                r#"{"computations": [{"nodes": [{"convert": {"elementType": "F32"}}]}]}"#,
                Json,
                r#""ELEMENT_TYPE_F32"?"#,
            ),
            ("{“name”: 1}", Json, "“ (U+201C)"),
            ("main { a = f32[] constant(−1) }", HloText, "(U+2212) is not ASCII; use a hyphen"),
            (
                "main { a = f32[] parameter(0)  b = f32[] multipy(a, a) }",
                HloText,
                r#"did you mean "multiply"?"#,
            ),
            ("main { a = f32[2] iota(), iota_dimesion=0 }", HloText, r#"did you mean "iota_dimension"?"#),
            ("main { a = fp32[] parameter(0) }", HloText, r#"did you mean "f32"?"#),
        ] {
            let error = parse(text.as_bytes(), format).unwrap_err().to_string();
            assert!(error.contains(advice), "{text}: {error}");
        }
    }

    #[test]
    fn deep_or_long_input_is_refused_without_a_crash() {
        let text = "computations { nodes { shape { ".to_owned() + &"tuple_shapes < ".repeat(100_000);
        assert!(
            parse(text.as_bytes(), GraphFormat::Text)
                .unwrap_err()
                .to_string()
                .contains("nest more than 64 deep")
        );
        let json =
            r#"{"computations": [{"nodes": [{"shape": "#.to_owned() + &r#"{"tupleShapes": ["#.repeat(100_000);
        assert!(
            parse(json.as_bytes(), GraphFormat::Json).unwrap_err().to_string().contains("recursion limit")
        );
        for start in ["", "#\n1", "name: '", "replicas: 1"] {
            let long = start.to_owned() + &"1a"[usize::from(start.is_empty())..][..1].repeat(1 << 20);
            assert!(parse(long.as_bytes(), GraphFormat::Text).unwrap_err().to_string().len() < 2000);
        }
    }

    #[test]
    fn damaged_files_never_panic() {
        let binary = v1::Graph::from(&parse(TEXT.as_bytes(), GraphFormat::Text).unwrap()).encode_to_vec();
        let mut random = fastrand::Rng::with_seed(1);
        for (whole, format) in [
            (TEXT.as_bytes(), GraphFormat::Text),
            (JSON.as_bytes(), GraphFormat::Json),
            (&binary, GraphFormat::Binary),
        ] {
            let refused = (0..1000).filter(|_| {
                let mut bytes = whole.to_vec();
                bytes[random.usize(..whole.len())] = random.u8(..);
                parse(&bytes, format)
                    .and_then(|graph| crate::program::compile::Program::compile(&graph, None, None))
                    .is_err()
            });
            assert!(refused.count() > 300);
        }
    }

    #[test]
    fn json_with_a_field_twice_or_an_integer_out_of_range_is_refused() {
        let parse_constant = |fields: &str| {
            let json = format!(r#"{{"computations": [{{"nodes": [{{"constant": {{{fields}}}}}]}}]}}"#);
            parse(json.as_bytes(), GraphFormat::Json)
        };
        for (fields, cause) in [
            (r#""elementType": 5, "ints": [1], "ints": [2]"#, r#""ints" is given twice at line 1"#),
            (r#""elementType": 4, "element_type": 5, "ints": [1]"#, r#""element_type" is given twice"#),
            (r#""elementType": 5, "ints": [9223372036854775808.0]"#, "out of the range"),
            (r#""elementType": 5, "ints": [-9223372036854775809]"#, "out of the range"),
            (r#""elementType": 9, "uints": [18446744073709551616]"#, "out of the range"),
        ] {
            let error = parse_constant(fields).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        for fields in [r#""ints": [-9223372036854775808]"#, r#""ints": [4e18]"#] {
            parse_constant(&format!(r#""elementType": "ELEMENT_TYPE_S64", {fields}"#)).unwrap();
        }
    }
}
