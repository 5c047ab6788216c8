//! What is refused before anything runs, and in which words.

use super::{module, verify};
use crate::graph::Graph;

fn refusal(text: &str) -> String {
    verify(text).unwrap_err().to_string()
}

/// An instruction named `bad` on 4 replicas, and why it is refused.
const INSTRUCTIONS: &str = r#"
    s32[3] negate(x) => the declared shape is s32[3], but negate gives s32[2]
    s32[2] negate(y) => the operand "y" is not the name of an earlier instruction
    s32[2] negate(s32[3] x) => the operand "x" is s32[2], not s32[3]
    s32[2] all-reduce(x), replica_groups={{0,1},{1,2}}, to_apply=add => replica 1 is listed twice
    s32[2] all-reduce(x), replica_groups=[3,2]<=[4], to_apply=add => 3 groups of 2 do not hold 4 ids
    s32[2] all-reduce(x), replica_group={{0,1},{2,3}}, to_apply=add => the attribute "replica_group" is unknown
    s32[2] all-reduce(x) => all-reduce needs to_apply
    s32[2] all-reduce(x), to_apply=sum => "sum" is not the name of a computation
    s32[2] constant({1}) => dimension 0 of s32[2] is given 1 value
    s8[] constant(200) => expected an integer within the range of the type, but found "200)"
    s32[2] constant({...}) => the text leaves out this constant's values; export the module as a .pb file
    s32[<=2] negate(x) => dynamic dimensions are not supported
    s4[2] convert(x) => the element type "s4" is not supported
    s32[2]{1} negate(x) => the layout of s32[2] must list each dimension once"#;

#[test]
fn a_bad_instruction_is_quoted_with_its_line() {
    for (instruction, cause) in INSTRUCTIONS.lines().filter_map(|line| line.trim().split_once(" => ")) {
        let message = refusal(&module(4, "", &format!("bad = {instruction}")));
        assert!(message.starts_with(&format!("line 10: node \"bad\": {cause}")), "{message}");
        assert!(message.ends_with(&format!("\n  in \"bad = {instruction}\"")), "{message}");
    }
}

#[test]
fn unsupported_ops_are_listed_at_once() {
    let body = r#"a = s32[2] fft(x), fft_type=FFT, fft_length={2}
        b = s32[2] custom-call(a), custom_call_target="xla_ffi_python_cpu_callback"
        c = s32[2] fft(b), fft_type=FFT, fft_length={2}"#;
    let listed = r#"the module has ops that crossrep cannot run:
  op "fft": line 10, node "a" and 1 more
  custom call "xla_ffi_python_cpu_callback": line 11, node "b"
A host callback needs Python"#;
    let message = refusal(&module(1, "", body));
    assert!(message.starts_with(listed), "{message}");
}

#[test]
fn the_wrong_export_is_told_the_right_one() {
    assert!(
        refusal("module @jit_f attributes {mhlo.num_replicas = 1 : i32} {\n}").contains("as_text(\"hlo\")")
    );
    let sharded = module(1, "", "y = s32[2] negate(x), sharding={devices=[2]<=[2]}");
    assert!(refusal(&sharded).contains("still needs XLA's partitioner"));
    let as_proto = |bytes: &[u8]| Graph::from_hlo_proto(bytes).unwrap_err().to_string();
    assert!(as_proto(b"ML\xefR\x0d").contains("this is StableHLO"));
    assert!(as_proto(sharded.as_bytes()).contains("this is HLO text"));
}

#[test]
fn each_limit_is_named() {
    let doubling = (1..40).map(|level| {
        format!("c{level} {{ a = call(), to_apply=c{0}  b = call(), to_apply=c{0} }}", level - 1)
    });
    for (text, limit) in [
        (" ".repeat((64 << 20) + 1), "at most 64.0 MiB"),
        (module(1, "", &format!("y = {}", "(".repeat(100_000))), "nests more than 32 deep"),
        (module(1, "", &format!("y = {}", "negate(".repeat(100_000))), "nests more than 32 deep"),
        (module(1, "", &"y = call(), to_apply={".repeat(100_000)), "nests more than 32 deep"),
        (format!("c0 {{ a = tuple() }} {}", String::from_iter(doubling)), "over 1000000 nodes"),
        (module(1, "", "y = all-reduce(x), replica_groups=[1,9999999]<=[9999999], to_apply=add"), "4096"),
        (module(1, "", "y = s32[9999999,9999999] broadcast(r), dimensions={}"), "16 TiB"),
    ] {
        let message = refusal(&text);
        assert!(message.contains(limit) && message.len() < 1000, "{message}");
    }
}

#[test]
fn receives_that_could_never_end_or_would_swap_are_refused() {
    let step = |word: &str| match word.split_at(1) {
        ("r", name) => format!("r{name} = (s32[2], u32[], token[]) recv(t), PAIRS\n"),
        ("d", name) => format!("d{name} = (s32[2], token[]) recv-done(r{name})\n"),
        ("s", name) => format!("s{name} = (s32[2], u32[], token[]) send(x, t), PAIRS\n"),
        _ => "sum = all-reduce(x), to_apply=add\n".to_owned(),
    };
    let text = |steps: &str, pairs: &str| {
        let attribute = format!("frontend_attributes={{_xla_send_recv_source_target_pairs=\"{{{pairs}}}\"}}");
        let body = String::from_iter(steps.split(' ').map(step)).replace("PAIRS", &attribute);
        module(2, "", &format!("t = token[] after-all()  {body}"))
    };
    assert!(verify(&text("r1 d1 s1 all", "{0,1}")).is_ok());
    for (steps, pairs, cause) in [
        ("r1 d1", "{0,1}", "nothing is sent on its channel"),
        ("r1 d1 s1", "{0,1},{1,0}", "devices would wait here for each other in a ring"),
        ("r1 d1 all s1", "{0,1}", "its sender first waits for it in node \"sum\""),
        ("r1 r2 s1 s2 d2 d1", "{0,1}", "a later recv on its channel is done first"),
    ] {
        let message = refusal(&text(steps, pairs));
        assert!(message.starts_with("line 1") && message.contains(cause), "{message}");
    }
    assert!(refusal(&module(1, "", "y = s32[2] banana-update(x)")).contains("cannot run"));
}
