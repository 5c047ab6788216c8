//! Tensor files in and out of `crossrep run`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;

use crossrep::Tensor;
use crossrep::graph::Builder;
use safetensors::SafeTensors;

use super::{Folder, LARGE, buffer_count, example, sum_graph, vector, vector_shape};
use crate::harness::{Cluster, run};

/// NumPy wrote this with `savez_compressed`, in big-endian f32. `arg0` is `[10, 20, 30]`, and `gradient` is
/// `[[1, 2, 3], [3, 6, 9]]` in Fortran order.
const FROM_NUMPY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/programs/numpy.npz");

fn read_output(folder: &Folder, name: &str) -> (Vec<usize>, Vec<u8>) {
    let bytes = fs::read(folder.file("out.safetensors")).unwrap();
    let view = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    (view.shape().into(), view.data().into())
}

#[test]
fn npz_goes_in_and_comes_out_with_a_leading_axis() {
    let folder = Folder::new();
    let outcome = run(&mut folder.crossrep(&[
        "run",
        &example("sgd_step"),
        "--inputs",
        FROM_NUMPY,
        "--output",
        "out.npz",
    ]));
    assert_eq!(outcome.success(), "");
    let mut archive = zip::ZipArchive::new(File::open(folder.file("out.npz")).unwrap()).unwrap();
    for (name, row) in [("out0.npy", [9.0, 18.0, 27.0]), ("out1.npy", [2.0, 4.0, 6.0])] {
        let array = npyz::NpyFile::new(archive.by_name(name).unwrap()).unwrap();
        assert_eq!(array.shape(), [2, 3]);
        assert_eq!(array.into_vec::<f32>().unwrap(), [row, row].concat());
    }
    assert_eq!(folder.names(), ["out.npz"]);
}

#[test]
fn slices_go_to_devices_replica_by_replica() {
    let folder = Folder::new();
    sum_graph(1, 1).save(folder.file("sum.binpb")).unwrap();
    let slices = Tensor::new(&[6, 1], &[1u32, 2, 4, 10, 20, 40]).unwrap();
    folder.write_inputs(&[("arg0", &slices), ("spare", &slices)]);
    let flags = ["--replicas=2", "--partitions=3", "--inputs=in.safetensors", "--output=out.safetensors"];
    let outcome = run(&mut folder.crossrep(&[&["run", "sum.binpb"], &flags[..]].concat()));
    assert!(outcome.stderr.contains("no parameter takes the input \"spare\""), "{outcome:?}");
    outcome.success();
    let sums = bytemuck::cast_slice(&[11u32, 22, 44, 11, 22, 44]).to_vec();
    assert_eq!(read_output(&folder, "out0"), (vec![6, 1], sums));
}

#[test]
fn a_parameter_s_own_name_comes_before_a_number() {
    let (folder, builder) = (Folder::new(), Builder::new("", 1));
    let [first, second] = ["arg1", "arg0"].map(|name| builder.parameter(vector_shape(1)).named(name));
    builder.build(builder.subtract(first, second)).unwrap().save(folder.file("swapped.txtpb")).unwrap();
    folder.write_inputs(&[("arg0", &vector(1, |_| 2)), ("arg1", &vector(1, |_| 7))]);
    let printed =
        run(&mut folder.crossrep(&["run", "swapped.txtpb", "--inputs", "in.safetensors"])).success();
    assert_eq!(printed, "out0\n  replica 0: u32[1] [5]\n");
}

#[test]
fn large_tensors_go_each_way_and_leave_nothing_behind() {
    let (folder, cluster) = (Folder::new(), Cluster::start(2, &[]));
    sum_graph(2, LARGE).save(folder.file("sum.txtpb")).unwrap();
    let rows = vector(2 * LARGE, |index| index);
    folder.write_inputs(&[("x", &Tensor::new(&[2, LARGE], rows.as_slice::<u32>().unwrap()).unwrap())]);
    let expected = vector(LARGE, |index| 2 * index + LARGE as u32).as_bytes().repeat(2);
    for flags in [&[][..], &["--server", &cluster.url], &["--server", &cluster.url, "--relay-only"]] {
        let command = ["run", "sum.txtpb", "--inputs", "in.safetensors", "--output", "out.safetensors"];
        let outcome = run(&mut folder.crossrep(&[&command, flags].concat()));
        assert_eq!(outcome.stderr, "", "progress is only for terminals");
        outcome.success();
        assert!(read_output(&folder, "out0") == (vec![2, LARGE], expected.clone()), "{flags:?}");
        assert_eq!(buffer_count(&cluster), 0);
        fs::remove_file(folder.file("out.safetensors")).unwrap();
    }
}

#[test]
fn an_old_output_survives_a_failure_and_keeps_its_link_and_permissions() {
    let (folder, empty_pool) = (Folder::new(), Cluster::start(0, &[]));
    fs::write(folder.file("out.safetensors"), "old").unwrap();
    fs::set_permissions(folder.file("out.safetensors"), Permissions::from_mode(0o600)).unwrap();
    std::os::unix::fs::symlink("out.safetensors", folder.file("link.safetensors")).unwrap();
    let command = ["run", &example("broadcast"), "--output", "link.safetensors"];

    let refusal =
        run(&mut folder.crossrep(&[&command[..], &["--server", &empty_pool.url]].concat())).failure(1);
    assert!(refusal.contains("3 slots"), "{refusal}");
    assert_eq!(fs::read(folder.file("out.safetensors")).unwrap(), b"old");

    run(&mut folder.crossrep(&command)).success();
    assert_eq!(read_output(&folder, "out0").0, [3, 2]);
    assert_eq!(fs::metadata(folder.file("out.safetensors")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(folder.names(), ["link.safetensors", "out.safetensors"]);
}
