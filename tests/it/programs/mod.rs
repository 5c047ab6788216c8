//! Programs, through the command line and through the Rust client.

mod builder;
mod callbacks;
mod client;
mod conformance;
mod connections;
mod examples;
mod files;
mod interruption;
mod refusals;
mod routes;
mod tiles;
mod unknown_fields;

use std::path::{Path, PathBuf};
use std::process::Command;

use crossrep::client::{self as api, Client};
use crossrep::graph::{Builder, Graph, Groups};
use crossrep::{ElementType, Reduction, Shape, Tensor};
use safetensors::tensor::{Dtype, TensorView};

use crate::harness::proto::{ListBuffersRequest, RunState};
use crate::harness::{Cluster, crossrep, wait_for};

/// A tensor of this many `u32` is too large for one message, and does not end at the edge of a piece.
pub(crate) const LARGE: usize = (5 << 18) + 3;

pub(crate) fn example(name: &str) -> String {
    format!("{}/examples/{name}.txtpb", env!("CARGO_MANIFEST_DIR"))
}

/// A folder in which commands run, so that files go by short names.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn file(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    fn crossrep(&self, arguments: &[&str]) -> Command {
        let mut command = crossrep(arguments);
        command.current_dir(self.path());
        command
    }

    fn names(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.path()).unwrap();
        let mut names: Vec<_> = entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Writes `in.safetensors`, without any of the crate's code.
    fn write_inputs(&self, tensors: &[(&str, &Tensor)]) {
        let views = tensors.iter().map(|&(name, tensor)| {
            let dtype = match tensor.shape().element_type() {
                ElementType::U32 => Dtype::U32,
                ElementType::F32 => Dtype::F32,
                other => panic!("no test writes {other}"),
            };
            (name, TensorView::new(dtype, tensor.shape().dimensions().into(), tensor.as_bytes()).unwrap())
        });
        std::fs::write(self.file("in.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();
    }
}

pub(crate) fn vector(len: usize, value: impl Fn(u32) -> u32) -> Tensor {
    Tensor::new(&[len], &(0..len as u32).map(value).collect::<Vec<_>>()).unwrap()
}

fn vector_shape(len: usize) -> Shape {
    Shape::new(ElementType::U32, &[len]).unwrap()
}

/// Adds up one `u32` vector of each replica.
pub(crate) fn sum_graph(replicas: usize, len: usize) -> Graph {
    let builder = Builder::new("sum", replicas);
    let x = builder.parameter(vector_shape(len)).named("x");
    builder.build(builder.all_reduce(x, Reduction::Sum, &Groups::all())).unwrap()
}

pub(crate) fn connect(url: &str) -> Client {
    Client::connect(api::Cluster::remote(url).unwrap()).unwrap().with_timeout(crate::harness::PATIENCE)
}

pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

fn buffer_count(cluster: &Cluster) -> usize {
    let listed = block_on(async { cluster.buffers().list_buffers(ListBuffersRequest::default()).await });
    listed.unwrap().into_inner().buffers.len()
}

#[track_caller]
fn wait_for_run(cluster: &Cluster, name: &str, state: RunState) {
    wait_for(&format!("run {name} to be {state:?}"), || {
        block_on(cluster.status()).runs.into_iter().find(|run| run.name == name && run.state() == state)
    });
}
