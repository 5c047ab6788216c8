//! A program's bits depend neither on the number of threads, nor on whether a loop has become machine code.

use fastrand::Rng;

use super::{compile_hlo, run, run_on_cores};
use crate::program::compile::Program;
use crate::tensor::random::random_tensor;
use crate::tensor::{ElementType, Exact, Tensor};

const REDUCERS: &str = "
    sum { a = T[] parameter(0)  b = T[] parameter(1)  c = T[] add(a, b) }
    less { a = T[] parameter(0)  b = T[] parameter(1)  c = pred[] compare(a, b), direction=LT }";

/// Arguments between -1 and 1, whose sums depend on their order.
fn ordinary_arguments(program: &Program, random: &mut Rng) -> Vec<Tensor> {
    let argument = |parameter: &crate::program::compile::Parameter| {
        let shape = parameter.sharded.shape.clone();
        let element_type = shape.element_type();
        let fill = |bytes: &mut [u8]| {
            let mut value = || random.f64() * 2.0 - 1.0;
            bytes
                .chunks_exact_mut(element_type.size())
                .for_each(|it| Exact::Complex(value(), value()).write(element_type, it));
            Ok(())
        };
        Tensor::overwrite(shape, fill).unwrap()
    };
    program.signature.parameters.iter().map(argument).collect()
}

#[test]
fn one_two_and_five_threads_give_the_same_bits() {
    let mut random = Rng::with_seed(1);
    for element_type in ["f32", "f64", "bf16"] {
        let (m, n, k) = (random.usize(250..400), random.usize(500..700), random.usize(9..30));
        let lapack = |routine: &str| format!("custom_call_target=\"lapack_d{routine}_ffi\"");
        let (getrf, geqrf) = (lapack("getrf"), lapack("geqrf"));
        let mut bodies = vec![
            format!("y = T[{m},{n}] tanh(x)  z = T[{m},{n}] multiply(x, y)  t = T[{n},{m}] transpose(z), dimensions={{1,0}}"),
            "all = T[] reduce(x, zero), dimensions={0,1}, to_apply=sum".to_owned(),
            format!("rows = T[{m}] reduce(x, zero), dimensions={{1}}, to_apply=sum"),
            format!("columns = T[{n}] reduce(x, zero), dimensions={{0}}, to_apply=sum"),
            format!("w = T[{n},{k}] parameter(1)  y = T[{m},{k}] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"),
            format!("w = T[{m},{k}] parameter(1)  y = T[{k},{n}] dot(w, x), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}"),
            format!(
                "image = T[1,{m},{n},1] reshape(x)  w = T[3,3,1,2] parameter(1)
                 y = T[1,{m},{n},2] convolution(image, w), window={{size=3x3 pad=1_1x1_1}}, dim_labels=b01f_01io->b01f"
            ),
            format!("part = T[40,{n}] slice(x), slice={{[0:40],[0:{n}]}}  y = T[40,{n}] sort(part), dimensions={{1}}, to_apply=less"),
            format!("part = T[60,{n}] slice(x), slice={{[0:60],[0:{n}]}}  flat = T[{0}] reshape(part)
                     y = T[{0}] sort(flat), dimensions={{0}}, to_apply=less", 60 * n),
        ];
        if element_type == "f64" {
            bodies.extend([
                format!("y = c128[{m},{}] fft(x), fft_type=RFFT, fft_length={{{n}}}", n / 2 + 1),
                format!("a = T[{m},130] parameter(1)  y = (T[{m},130], s32[130], s32[]) custom-call(a), {getrf}"),
                format!("a = T[{m},70] parameter(1)  y = (T[{m},70], T[70]) custom-call(a), {geqrf}"),
                format!("a = T[{m},9,9] parameter(1)  y = (T[{m},9,9], T[{m},9]) custom-call(a), {geqrf}"),
                format!("s = u64[2] constant({{1, 2}})  y = (u64[2], u32[{m},{n}]) rng-bit-generator(s), algorithm=rng_philox"),
            ]);
        }
        for body in bodies {
            let text = format!(
                "{REDUCERS} ENTRY main {{ x = T[{m},{n}] parameter(0)  zero = T[] constant(0)  {body} }}"
            );
            let program = compile_hlo(&text.replace("T[", &format!("{element_type}[")));
            let arguments = [ordinary_arguments(&program, &mut random)];
            let [one, two, five] =
                [1, 2, 5].map(|cores| run_on_cores(&program, &arguments, Some(cores)).unwrap());
            assert!(one == two && one == five, "{element_type}: {body}");
        }
    }
}

/// The model is what the kernel promises, whatever the CPU: fused multiply-adds in order, in stretches of 256.
#[test]
fn a_product_has_the_bits_of_its_model() {
    let mut random = Rng::with_seed(2);
    for _ in 0..12 {
        let (m, n, k) = (random.usize(5..30), random.usize(5..70), random.usize(20..600));
        let program = compile_hlo(&format!(
            "main {{ a = f32[{m},{k}] parameter(0)  b = f32[{k},{n}] parameter(1)
                     c = f32[{m},{n}] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}} }}"
        ));
        let arguments = [ordinary_arguments(&program, &mut random)];
        let [a, b] = [0, 1].map(|index| arguments[0][index].as_slice::<f32>().unwrap());
        let model = (0..m * n).map(|place| {
            let term = |sum: f32, term: usize| a[place / n * k + term].mul_add(b[term * n + place % n], sum);
            (0..k).step_by(256).map(|start| (start..k.min(start + 256)).fold(0.0, term)).sum::<f32>()
        });
        assert!(
            run(&program, &arguments).unwrap()[0][0].as_slice::<f32>().unwrap() == Vec::from_iter(model),
            "{m} {n} {k}"
        );
    }
}

/// One random instruction on the arrays `v0` to `v{last}`, which all have this shape.
fn random_instruction(random: &mut Rng, element_type: ElementType, dimensions: &str, last: usize) -> String {
    let [a, b] = [(); 2].map(|()| format!("v{}", random.usize(..=last)));
    let (shape, result) = (format!("{element_type}[{dimensions}]"), format!("v{}", last + 1));
    let (binary, unary) = if element_type.is_integer() {
        (
            "divide remainder and xor shift-left shift-right-arithmetic shift-right-logical",
            "not popcnt count-leading-zeros",
        )
    } else {
        (
            "divide remainder power",
            "floor ceil round-nearest-even round-nearest-afz sqrt rsqrt tanh exponential log sine",
        )
    };
    let mut pick = |common: &str, own: &str| {
        random.choice(Vec::from_iter(common.split(' ').chain(own.split(' ')).map(str::to_owned))).unwrap()
    };
    let (binary, unary) =
        (pick("add subtract multiply minimum maximum", binary), pick("negate abs sign", unary));
    let (direction, other) = (pick("EQ NE LT", "LE GT GE"), pick("f32 f64 pred", "s8 u16 s32 u32 s64 u64"));
    match random.u8(..6) {
        0 => format!("{result} = {shape} {unary}({a})"),
        1 => format!(
            "p{last} = pred[{dimensions}] compare({a}, {b}), direction={direction}  {result} = {shape} select(p{last}, {a}, v0)"
        ),
        2 => format!("c{last} = {other}[{dimensions}] convert({a})  {result} = {shape} convert(c{last})"),
        _ => format!("{result} = {shape} {binary}({a}, {b})"),
    }
}

#[test]
fn a_loop_in_machine_code_gives_the_bits_of_the_kernels() {
    use ElementType::*;
    let mut random = Rng::with_seed(3);
    let (mut loops, mut native_loops) = (0, 0);
    while loops < 150 {
        let element_type = random.choice([F32, F32, F64, S8, U16, S32, U32, S64, U64]).unwrap();
        let len = random.choice([1, 3]).unwrap();
        let steps = Vec::from_iter(
            (1..5).map(|last| random_instruction(&mut random, element_type, &len.to_string(), last)),
        );
        let array = format!("{element_type}[{len}]");
        let state = format!("(s32[], {array}, {array})");
        let text = format!(
            "test {{ s = {state} parameter(0)  i = s32[] get-tuple-element(s), index=0  end = s32[] constant(2)
                     more = pred[] compare(i, end), direction=LT }}
             body {{ s = {state} parameter(0)  i = s32[] get-tuple-element(s), index=0  one = s32[] constant(1)
                     v0 = {array} get-tuple-element(s), index=1  v1 = {array} get-tuple-element(s), index=2
                     {}  next = s32[] add(i, one)  t = {state} tuple(next, v5, v3) }}
             main {{ a = {array} parameter(0)  b = {array} parameter(1)  zero = s32[] constant(0)  s = {state} tuple(zero, a, b)
                     last = {state} while(s), condition=test, body=body }}",
            steps.join("\n")
        );
        // A short loop of known length is unrolled, so this one's end must be data.
        let text = text.replace("zero = s32[] constant(0)", "zero = s32[] parameter(2)");
        let Ok(native) =
            Program::compile(&crate::program::graph::Graph::from_hlo_text(&text).unwrap(), None, None)
        else {
            continue;
        };
        let interpreted = compile_hlo(&text);
        native.hot_loops.iter().for_each(|it| it.decide(true));
        interpreted.hot_loops.iter().for_each(|it| it.decide(false));
        for _ in 0..6 {
            let mut array = || random_tensor(&mut random, element_type, len);
            let arguments = [vec![array(), array(), Tensor::new(&[], &[0i32]).unwrap()]];
            assert_eq!(
                run(&native, &arguments).unwrap(),
                run(&interpreted, &arguments).unwrap(),
                "{arguments:?}\n{text}"
            );
        }
        loops += 1;
        native_loops += usize::from(native.hot_loops.iter().any(|it| it.is_native()));
    }
    assert!(native_loops > 140, "only {native_loops} loops were compiled");
}
