//! The ops that XLA's CPU backend has no answer for, and the builder's methods for linear algebra.

use std::sync::Arc;

use super::{compile_hlo, run};
use crate::collective::engine::testing::{Wiring, engines};
use crate::error::{ErrorKind, error};
use crate::program::compile::Program;
use crate::program::compile::body::Action;
use crate::program::graph::{
    Builder, Dot, Factorization, FftKind, Graph, Groups, RandomAlgorithm, TriangularSolve,
};
use crate::program::run::{Supervision, evaluate};
use crate::tensor::{ElementType, Shape, Tensor};
use crate::wire::proto::v1;

const RING: &str = r#"frontend_attributes={_xla_send_recv_source_target_pairs="{{0,1},{1,2},{2,0}}"}"#;

fn results(program: &Program) -> String {
    format!("{:?}", run(program, &[]).unwrap())
}

#[test]
fn a_broadcast_takes_its_roots_from_data() {
    let broadcast = |roots: [i32; 2]| {
        let builder = Builder::new("", 3);
        let id = builder.replica_id();
        let roots = builder.constant(Tensor::new(&[2], &roots).unwrap());
        let graph = builder
            .build(builder.collective_broadcast_from([id, builder.add(id, id)], roots, &Groups::all()))
            .unwrap();
        run(&Program::compile(&graph, None, None).unwrap(), &[])
    };
    for device in broadcast([1, 2]).unwrap() {
        assert_eq!(format!("{device:?}"), "[u32[] 1, u32[] 4]");
    }
    assert!(broadcast([0, 3]).unwrap_err().to_string().contains('3'));
}

#[test]
fn a_receive_in_an_async_computation_is_done_after_its_sends() {
    let message = "(u32[], u32[], token[])";
    let program = compile_hlo(&format!(
        "HloModule ring, replica_count=3
         both {{
           data = u32[] parameter(0)
           token = token[] parameter(1)
           received = {message} recv(token), {RING}
           sent = {message} send(data, token), {RING}
           ROOT pair = ({message}, {message}) tuple(sent, received)
         }}
         ENTRY main {{
           id = u32[] replica-id()
           token = token[] after-all()
           start = ((u32[], token[]), ({message}, {message}), s32[]) async-start(id, token), calls=both
           done = ({message}, {message}) async-done(start)
           received = {message} get-tuple-element(done), index=1
           ROOT data = u32[] get-tuple-element(received), index=0
         }}"
    ));
    assert_eq!(results(&program), "[[u32[] 2], [u32[] 0], [u32[] 1]]");
}

#[test]
fn a_send_and_a_receive_on_different_channels_meet_by_their_pairs() {
    let program = compile_hlo(&format!(
        "HloModule ring, num_partitions=3
         ENTRY main {{
           id = u32[] partition-id()
           token = token[] after-all()
           receive = (u32[], u32[], token[]) recv(token), channel_id=1, {RING}
           send = (u32[], u32[], token[]) send(id, token), channel_id=2, {RING}
           received = (u32[], token[]) recv-done(receive), channel_id=1
           sent = token[] send-done(send), channel_id=2
           ROOT data = u32[] get-tuple-element(received), index=0
         }}"
    ));
    assert_eq!(results(&program), "[[u32[] 2], [u32[] 0], [u32[] 1]]");
}

#[test]
fn a_bitcast_to_pred_makes_any_nonzero_byte_true() {
    let program = compile_hlo(
        "main { a = u8[3] constant({0, 1, 6})  b = pred[3] bitcast-convert(a)  c = u8[3] convert(b) }",
    );
    assert_eq!(results(&program), "[[u8[3] [0, 1, 1]]]");
}

#[test]
fn the_builder_s_ops_compute_and_each_survives_its_message() {
    let builder = Builder::new("", 1);
    let floats =
        |dimensions: &[usize], values: &[f32]| builder.constant(Tensor::new(dimensions, values).unwrap());
    let first = |tuple| builder.get_tuple_element(tuple, 0);
    let (a, b) = (floats(&[2, 2], &[4.0, 2.0, 2.0, 10.0]), floats(&[2, 1], &[8.0, 20.0]));
    let qr = builder.factorize(floats(&[2, 1], &[0.0, 2.0]), Factorization::Qr);
    let scales = builder.get_tuple_element(qr, 1);
    let diagonals = [[0.0, 1.0], [2.0, 1.0], [0.0, 0.0]].map(|values| floats(&[2], &values));
    let scalar = Shape::scalar(ElementType::F32);
    let running_sum = builder.function("running sum", |f| {
        let sum = f.add(f.parameter(scalar.clone()), f.parameter(scalar));
        f.tuple([sum, sum])
    });
    let dot =
        Dot { left_contracting_dimensions: vec![1], right_contracting_dimensions: vec![1], ..Dot::default() };
    let sizes = builder.constant(Tensor::new(&[2], &[1i32, 1]).unwrap());
    let state = builder.constant(Tensor::new(&[3], &[0u64; 3]).unwrap());
    let bits = builder.rng_bit_generator(state, RandomAlgorithm::Philox, Shape::scalar(ElementType::U32));
    builder.callback("a", a);
    let expected = [
        (builder.cholesky(a, true), "f32[2,2] [[2, 0], [1, 3]]"),
        (first(builder.factorize(a, Factorization::Lu)), "f32[2,2] [[4, 2], [0.5, 9]]"),
        (builder.triangular_solve(a, b, TriangularSolve::default()), "f32[2,1] [[1], [2]]"),
        (first(builder.tridiagonal_solve(diagonals, b)), "f32[2,1] [[4], [16]]"),
        (builder.householder_product(first(qr), scales), "f32[2,1] [[0], [-1]]"),
        (builder.householder_multiply(first(qr), scales, b, false, true), "f32[2,1] [[-20], [-8]]"),
        (builder.real(builder.fft(a, FftKind::RealForward, &[2])), "f32[2,2] [[6, 2], [12, -8]]"),
        (first(builder.scan(diagonals[1], floats(&[], &[1.0]), 0, true, &running_sum)), "f32[2] [4, 2]"),
        (builder.ragged_dot(b, floats(&[2, 1], &[1.0, -1.0]), sizes, &dot, 0, Some(0)), "f32[2] [8, -20]"),
        // The first word of Philox's published answer for a key and a counter of zeros, 0x6627e8d5.
        (builder.get_tuple_element(bits, 1), "u32[] 1713891541"),
    ];
    let graph = builder.build(builder.tuple(expected.map(|(node, _)| node))).unwrap();
    assert_eq!(Graph::try_from(&v1::Graph::from(&graph)).unwrap(), graph);
    let found = run(&Program::compile(&graph, None, None).unwrap(), &[]).unwrap().remove(0);
    assert_eq!(Vec::from_iter(found.iter().map(Tensor::to_string)), expected.map(|(_, text)| text));
}

#[test]
fn fail_ends_the_run_only_in_the_branch_that_is_taken() {
    let builder = Builder::new("", 1);
    let scalar = Shape::scalar(ElementType::S32);
    let choice = builder.parameter(scalar.clone());
    let pass = builder.function("pass", |f| f.parameter(scalar.clone()));
    let fail = builder.function("fail", |f| {
        f.fail(f.parameter(scalar.clone()), &["never", "one", "more"]).declared(scalar)
    });
    let graph = builder.build(builder.conditional(choice, &[(&pass, choice), (&fail, choice)])).unwrap();
    let program = Program::compile(&graph, None, None).unwrap();
    let outcome = |choice: i32| run(&program, &[vec![Tensor::new(&[], &[choice]).unwrap()]]);
    outcome(0).unwrap();
    for (choice, message) in [(1, "one"), (7, "more")] {
        let error = outcome(choice).unwrap_err();
        assert!(
            error.kind() == ErrorKind::FailedPrecondition && error.to_string().ends_with(message),
            "{error}"
        );
    }
}

/// The callback just before a factorisation says that it is about to begin, and each would take minutes.
#[test]
fn a_long_factorisation_stops_with_its_run() {
    use Factorization::*;
    for kind in [Cholesky { lower: true }, Lu, Qr, PivotedQr, SymmetricEigen { lower: true }, Schur] {
        let builder = Builder::new("", 1);
        let size = builder.constant(Tensor::new(&[], &[4000f32]).unwrap());
        let [rows, columns] = [0, 1]
            .map(|dimension| builder.iota(Shape::new(ElementType::F32, &[4000, 4000]).unwrap(), dimension));
        let matrix = builder.subtract(size, builder.maximum(rows, columns));
        let ready = builder.callback("ready", builder.slice(matrix, &[(0..1, 1), (0..1, 1)]));
        let graph = builder.build(builder.factorize(matrix, kind).after(ready)).unwrap();
        let program = Program::compile(&graph, None, None).unwrap();
        let mut engine = engines(&Wiring::InProcess.nodes(1)).remove(0);
        let signal = Arc::clone(engine.signal());
        let stop_soon = Box::new(move |_: &_, _, _: &[&Shape], _: &_| {
            let signal = Arc::clone(&signal);
            std::thread::spawn(move || {
                std::thread::sleep(std::time::Duration::from_millis(300));
                signal.abort(error!(Cancelled, "stopped"));
            });
            Ok(Vec::new())
        });
        let supervision = Supervision { pass_to_client: Some(stop_soon), ..Supervision::default() };
        let error = evaluate(&program, 0, Vec::new(), &mut engine, &supervision, None).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Cancelled, "{kind:?}");
    }
}

#[test]
fn a_collective_goes_on_beside_the_product_that_does_not_need_it() {
    let program = compile_hlo(
        "HloModule overlap, replica_count=2
         sum { a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }
         ENTRY main {
           id = u32[] replica-id()
           own = f32[] convert(id)
           x = f32[256,256] broadcast(own), dimensions={}
           y = f32[256,256] parameter(0)
           total = f32[256,256] all-reduce(x), to_apply=sum
           square = f32[256,256] dot(y, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}
           ROOT both = f32[256,256] add(total, square)
         }",
    );
    let place = |is_it: &dyn Fn(&Action) -> bool| {
        program.entry.steps.iter().position(|step| is_it(&step.action)).unwrap()
    };
    let product = place(&|it| matches!(it, Action::Compute(compute) if compute.name() == "product"));
    assert!(
        place(&|it| matches!(it, Action::StartExchange(_))) < product
            && product < place(&|it| matches!(it, Action::Await(_)))
    );
    let ones = vec![Tensor::new(&[256, 256], &[1f32; 1 << 16]).unwrap()];
    for device in super::run_on_cores(&program, &[ones.clone(), ones], Some(2)).unwrap() {
        assert_eq!(device[0].as_slice::<f32>().unwrap(), [257.0; 1 << 16]);
    }
}
