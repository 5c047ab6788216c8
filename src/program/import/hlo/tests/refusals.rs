//! What is refused before anything runs, and in which words.

use super::{module, verify};
use crate::program::graph::Graph;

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
    s32[2] fma(x, x, x) => fma is not defined for s32
    s32[2] constant({...}) => the text leaves out this constant's values; export the module as a .pb file
    s32[<=2] negate(x) => dynamic dimensions are not supported
    s1[2] convert(x) => the element type "s1" is not supported
    s32[2] custom-call(x), custom_call_target="lapack_sgetrf_ffi", backend_config={a=1} => backend_config: the setting "a"
    s32[2] cholesky(x) => it takes matrices of f32, f64, c64 or c128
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
    let body = r#"a = s32[2] rng(x, x), distribution=rng_uniform
        b = s32[2] custom-call(a), custom_call_target="xla_ffi_python_cpu_callback", backend_config={index = 0 : ui64}
        c = s32[2] rng(b, b), distribution=rng_uniform"#;
    let listed = r#"the module has ops that crossrep cannot run:
  op "rng": line 10, node "a" and 1 more
  custom call "xla_ffi_python_cpu_callback": line 11, node "b"
Workers have no Python"#;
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

#[test]
fn a_constant_must_be_in_the_range_of_its_type() {
    // The boundaries are those of XLA's parser.
    for (kind, largest, too_large) in [
        ("f8e4m3fn", "464", "465"),
        ("f8e5m2", "61439", "61440"),
        ("f16", "-65519.9", "-65520"),
        ("bf16", "3.3961e38", "3.3962e38"),
        ("f32", "3.40282356e38", "3.40282357e38"),
        ("f64", "1.7976931348623157e308", "1.8e308"),
        ("f32", "-inf", "-1e400"),
        ("c64", "(0, 3.40282347e+38)", "(0, 3.4028235e38)"),
        ("c128", "(1e308, nan)", "(1e400, 0)"),
        ("u8", "255", "256"),
        ("u32", "0", "-1"),
        ("s64", "9223372036854775807", "9223372036854775808"),
    ] {
        let text = |value: &str| module(1, "", &format!("y = {kind}[1] constant({{{value}}})"));
        assert!(verify(&text(largest)).is_ok(), "{kind} {largest}");
        let message = refusal(&text(too_large));
        assert!(message.starts_with("line 10: node \"y\"") && message.contains(" range "), "{message}");
    }
}

#[test]
fn each_done_needs_a_start_of_its_own() {
    let swap = "swap { p = s32[2] parameter(0)  ROOT q = s32[2] all-to-all(p), dimensions={0} }";
    let pairs = "frontend_attributes={_xla_send_recv_source_target_pairs=\"{{0,1}}\"}";
    let text = |body: &str| {
        let body = body
            .replace("PAIR", "p = (s32[2], s32[2]) tuple(x, x)")
            .replace("REDUCE", "s = s32[2] all-reduce-start(x), to_apply=add")
            .replace("COPY", "s = (s32[2], s32[2], u32[]) copy-start(x)")
            .replace("ASYNC", "s = ((s32[2]), s32[2]) async-start(x), calls=swap")
            .replace("SEND", &format!("s = (s32[2], u32[], token[]) send(x, t), channel_id=1, {pairs}"))
            .replace("RECV", &format!("s = (s32[2], u32[], token[]) recv(t), {pairs}"));
        module(2, swap, &format!("t = token[] after-all()  {body}"))
    };
    for body in ["ASYNC  u = async-update(s)  d = async-done(u)", "ASYNC  d = all-to-all-done(s)"] {
        assert!(verify(&text(body)).is_ok(), "{body}");
    }
    let ops = "all-gather all-reduce all-to-all async call collective-broadcast collective-permute copy custom-call \
        fusion ragged-all-to-all recv reduce-scatter send";
    for op in ops.split(' ') {
        let message = refusal(&text(&format!("PAIR  d = {op}-done(p)")));
        assert!(message.contains(&format!("node \"d\": {op}-done must take its {op}")), "{message}");
    }
    for (body, cause) in [
        ("PAIR  u = async-update(p)", "must take its async-start, but \"p\" is \"tuple\""),
        ("COPY  d = all-gather-done(s)", "must take its all-gather-start, but \"s\" is \"copy-start\""),
        ("COPY  d = async-done(s)", "must take its async-start"),
        ("ASYNC  d = reduce-scatter-done(s)", "must take its reduce-scatter-start"),
        ("SEND  d = (s32[2], token[]) recv-done(s)", "must take its recv"),
        (
            "REDUCE  d = all-reduce-done(s)  e = all-reduce-done(s)",
            "\"s\" is taken twice: here, and by \"d\"",
        ),
        ("REDUCE  d = all-reduce-done(s)  e = all-reduce-done(d)", "must take its all-reduce-start"),
        ("SEND  d = send-done(s)  e = send-done(s)", "is taken twice"),
        ("RECV  d = (s32[2], token[]) recv-done(s)  e = (s32[2], token[]) recv-done(s)", "is taken twice"),
        ("SEND  d = send-done(s), channel_id=2", "its channel_id is not that of its send"),
        ("PAIR  g = get-tuple-element(p), index=0  d = send-done(g)", "no send on its channel is left"),
        ("REDUCE  y = negate(s)", "which only its done may take"),
        ("REDUCE", "node \"s\": this all-reduce-start has no done"),
    ] {
        let message = refusal(&text(body));
        assert!(message.starts_with("line 10") && message.contains(cause), "{body}: {message}");
    }
}
