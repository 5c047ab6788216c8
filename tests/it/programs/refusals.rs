//! Bad input to `run` and `check`: the exit status, and a message that names the cause.

use std::fs;

use crossrep::graph::Builder;
use crossrep::{ElementType, Shape, Tensor};

use super::{Folder, example, sum_graph, vector};
use crate::harness::run;

#[track_caller]
fn refusal(folder: &Folder, arguments: &[&str]) -> String {
    let outcome = run(&mut folder.crossrep(arguments));
    assert_eq!(outcome.stdout, "");
    outcome.failure(1).strip_prefix("error: ").unwrap().trim_end().to_owned()
}

#[test]
fn bad_usage_has_status_2() {
    let (folder, program) = (Folder::new(), example("all_reduce"));
    run(&mut folder.crossrep(&["run"])).failure(2);
    run(&mut folder.crossrep(&["check", &program, "--partitions=0"])).failure(2);
    for flag in ["--replicas=0", "--replicas=-1", "--timeout=soon", "--server=ftp://pool", "--relay-only"] {
        let message = run(&mut folder.crossrep(&["run", &program, flag])).failure(2);
        assert!(message.contains(flag.split('=').next().unwrap()), "{message}");
    }
}

#[test]
fn a_bad_program_is_refused_with_its_node_or_line() {
    let folder = Folder::new();
    let text = fs::read_to_string(example("all_reduce")).unwrap();
    for (from, to, expected) in [
        ("[3, 1]", "[3, 0]", "node \"sum\": replica 0 is listed twice"),
        ("replicas: 4", "replicas: 5", "node \"sum\": the groups must hold all 5 replicas, but leave out 4"),
        (
            "inputs: \"mine\"",
            "inputs: \"mien\"",
            "node \"sum\": the input \"mien\" is not the name of a node",
        ),
        ("REDUCTION_SUM", "REDUCTION_XOR", "node \"sum\": the reduction xor is not defined for f32"),
        ("multiply", "times", "line 11, column 47: field 'times' not found for message 'crossrep.v1.Node'"),
    ] {
        fs::write(folder.file("bad.txtpb"), text.replace(from, to)).unwrap();
        for command in ["run", "check"] {
            assert_eq!(refusal(&folder, &[command, "bad.txtpb"]), format!("bad.txtpb: {expected}"));
        }
    }
    assert!(refusal(&folder, &["run", "missing.json"]).starts_with("missing.json: No such file"));
    assert!(
        refusal(&folder, &["run", "program.yaml"]).contains(".txtpb, .textproto, .pbtxt, .json or .binpb")
    );
}

#[test]
fn bad_inputs_are_refused_with_their_parameter() {
    let folder = Folder::new();
    sum_graph(2, 3).save(folder.file("sum.txtpb")).unwrap();
    assert_eq!(
        refusal(&folder, &["run", "sum.txtpb"]),
        "the program takes 1 argument (\"x\" of u32[3]); give a tensor file with --inputs"
    );
    let (good, floats) = (vector(3, |index| index), Tensor::new(&[3], &[0f32; 3]).unwrap());
    let three_rows = Tensor::new(&[3, 3], &[0u32; 9]).unwrap();
    let shapes = "but must be u32[3] for all devices, or u32[2,3] with a slice for each";
    for (tensors, expected) in [
        (&[][..], "no tensor is named \"x\" or \"arg0\"; the file has none".to_owned()),
        (&[("arr_1", &good)], "no tensor is named \"x\" or \"arg0\"; the file has \"arr_1\"".into()),
        (&[("x", &good), ("arg0", &good)], "the file has both \"arg0\" and \"x\"; keep one".into()),
        (&[("x", &floats)], format!("tensor \"x\" is f32[3], {shapes}; --cast converts its type")),
        (&[("arg0", &three_rows)], format!("tensor \"arg0\" is u32[3,3], {shapes}")),
    ] {
        folder.write_inputs(tensors);
        let message = refusal(&folder, &["run", "sum.txtpb", "--inputs", "in.safetensors"]);
        assert_eq!(message, format!("in.safetensors: node \"x\": {expected}"));
    }
}

#[test]
fn a_bad_output_is_refused_before_the_inputs_are_read() {
    let (folder, builder) = (Folder::new(), Builder::new("", 1));
    let complex = builder.parameter(Shape::new(ElementType::C128, &[]).unwrap());
    builder.build(complex).unwrap().save(folder.file("complex.txtpb")).unwrap();
    fs::create_dir(folder.file("folder.npz")).unwrap();
    for (output, expected) in [
        ("out.csv", "a tensor file's name ends in .safetensors or .npz, or for an input in .npy"),
        ("out.safetensors", "safetensors cannot hold c128; use .npz"),
        ("missing/out.npz", "its folder does not exist"),
        ("folder.npz", "this exists, and is not a plain file"),
    ] {
        let message = refusal(&folder, &["run", "complex.txtpb", "--inputs=missing.npz", "--output", output]);
        assert_eq!(message, format!("{output}: {expected}"));
    }
    assert_eq!(folder.names(), ["complex.txtpb", "folder.npz"]);
}

#[test]
fn a_server_that_is_down_is_named() {
    // The port stays ours, but nothing listens on it.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    let message = refusal(&Folder::new(), &["run", &example("broadcast"), "--server", &url]);
    assert!(message.starts_with(&format!("cannot reach {url}: Connection refused")), "{message}");
}
