//! The cases of `tests/conformance`, through `crossrep run`.

use std::path::{Path, PathBuf};

use crossrep::{bf16, f16};
use safetensors::SafeTensors;
use safetensors::tensor::{Dtype, TensorView};
use serde_json::Value;

use super::Folder;
use crate::harness::{Cluster, run};

pub(super) fn case_file(name: &str, extension: &str) -> PathBuf {
    file_in("cases", name, extension)
}

fn file_in(set: &str, name: &str, extension: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/conformance/{set}/{name}.{extension}"))
}

fn floats(tensor: &TensorView<'_>) -> Option<Vec<f64>> {
    let read: fn(&[u8]) -> f64 = match tensor.dtype() {
        Dtype::F16 => |bytes| bytemuck::pod_read_unaligned::<f16>(bytes).into(),
        Dtype::BF16 => |bytes| bytemuck::pod_read_unaligned::<bf16>(bytes).into(),
        Dtype::F32 => |bytes| bytemuck::pod_read_unaligned::<f32>(bytes).into(),
        Dtype::F64 => bytemuck::pod_read_unaligned,
        _ => return None,
    };
    Some(tensor.data().chunks(tensor.dtype().bitsize() / 8).map(read).collect())
}

#[track_caller]
pub(super) fn assert_same_tensors(ours: &Path, expected: &Path, tolerance: f64) {
    let bytes = [ours, expected].map(|path| std::fs::read(path).unwrap());
    let [ours, theirs] = bytes.each_ref().map(|bytes| SafeTensors::deserialize(bytes).unwrap());
    assert_eq!(ours.len(), theirs.len(), "{expected:?}");
    for (name, theirs) in theirs.iter() {
        let (ours, place) = (ours.tensor(name).unwrap(), format!("{name} of {expected:?}"));
        assert_eq!((ours.dtype(), ours.shape()), (theirs.dtype(), theirs.shape()), "{place}");
        let Some((ours, theirs)) = floats(&ours).zip(floats(&theirs)) else {
            assert_eq!(ours.data(), theirs.data(), "{place}");
            continue;
        };
        for (index, (ours, theirs)) in ours.into_iter().zip(theirs).enumerate() {
            let is_same = ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan();
            let is_close = (ours - theirs).abs() < tolerance * (1.0 + theirs.abs());
            assert!(is_same || is_close, "element {index} of {place} is {ours}, not {theirs}");
        }
    }
}

fn run_every_case(flags: &[&str]) {
    run_set("cases", 248, flags);
    run_set("newer-cases", 89, flags);
}

fn run_set(set: &str, count_min: usize, flags: &[&str]) {
    let (folder, index) = (Folder::new(), std::fs::read(file_in(set, "cases", "json")).unwrap());
    let cases: Vec<Value> = serde_json::from_slice(&index).unwrap();
    assert!(cases.len() >= count_min);
    for case in &cases {
        let file = |extension| file_in(set, case["name"].as_str().unwrap(), extension);
        for program in [file("hlo")].into_iter().chain(Some(file("pb")).filter(|path| path.exists())) {
            let mut command = folder.crossrep(&["run", "--output=out.safetensors"]);
            command.arg(&program).arg("--inputs").arg(file("in.safetensors")).args(flags);
            for count in ["replicas", "partitions"] {
                command.args(case.get(count).map(|value| format!("--{count}={value}")));
            }
            let outcome = run(&mut command);
            if let Some(instruction) = case["error_names"].as_str() {
                let message = outcome.failure(1);
                assert!(message.contains(instruction) && message.contains("line "), "{message}");
                continue;
            }
            outcome.success();
            let output = folder.file("out.safetensors");
            assert_same_tensors(&output, &file("out.safetensors"), case["tolerance"].as_f64().unwrap());
            std::fs::remove_file(output).unwrap();
        }
    }
}

#[test]
fn every_case_passes_embedded() {
    run_every_case(&[]);
}

#[test]
fn every_case_passes_on_three_workers() {
    run_every_case(&["--server", &Cluster::start(3, &[]).url]);
}
