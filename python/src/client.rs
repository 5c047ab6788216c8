//! Running programs.

use std::path::PathBuf;

use crossrep::client::{self, Argument, Cluster, Value};
use crossrep::graph::{self, Tiling};
use crossrep::{Result, Shape, Tensor, bindings};
use pyo3::prelude::*;

use crate::credentials::Credentials;
use crate::errors::exception;
use crate::process::{Unforked, blocking, is_interrupted};
use crate::rank::duration;
use crate::span::Span;

/// A mesh, and for each dimension the axes that cut it.
type Cuts = (Vec<usize>, Vec<Vec<usize>>);
/// The name of an element type, and dimensions.
type Description = (String, Vec<usize>);

fn describe(shape: &Shape) -> Description {
    (shape.element_type().to_string(), shape.dimensions().into())
}

#[pyclass(frozen)]
pub(crate) struct Graph(graph::Graph);

#[pymethods]
impl Graph {
    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        blocking(py, None, || graph::Graph::load(path).map(Self))
    }

    #[staticmethod]
    fn from_hlo_text(py: Python<'_>, text: &str) -> PyResult<Self> {
        blocking(py, None, || graph::Graph::from_hlo_text(text).map(Self))
    }

    #[staticmethod]
    fn from_hlo_proto(py: Python<'_>, bytes: &[u8]) -> PyResult<Self> {
        blocking(py, None, || graph::Graph::from_hlo_proto(bytes).map(Self))
    }

    fn with_counts(&self, replicas: Option<usize>, partitions: Option<usize>) -> Self {
        let graph = replicas.into_iter().fold(self.0.clone(), graph::Graph::with_replicas);
        Self(partitions.into_iter().fold(graph, graph::Graph::with_partitions))
    }

    fn on_whole_arrays(&self, py: Python<'_>, parameters: Vec<Cuts>, results: Vec<Cuts>) -> PyResult<Self> {
        let tilings =
            |all: &[Cuts]| all.iter().map(|(mesh, axes)| Tiling::new(mesh, axes)).collect::<Result<Vec<_>>>();
        blocking(py, None, || {
            bindings::on_whole_arrays(self.0.clone(), &tilings(&parameters)?, &tilings(&results)?).map(Self)
        })
    }
}

#[pyclass(frozen)]
pub(crate) struct Client(Unforked<client::Client>);

#[pymethods]
impl Client {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are those of `crossrep.Client`")]
    fn new(
        py: Python<'_>,
        server: Option<&str>,
        timeout: Option<f64>,
        retries: u32,
        copies: u32,
        selector: Vec<(String, String)>,
        wait_for_pool: bool,
        credentials: Option<Credentials>,
    ) -> PyResult<Self> {
        let cluster = server.map_or(Ok(Cluster::local()), Cluster::remote).map_err(exception)?;
        let cluster = credentials.map(Into::into).into_iter().fold(cluster, Cluster::with_credentials);
        let client = blocking(py, None, || client::Client::connect(cluster))?.with_interrupt(is_interrupted);
        let client = client
            .with_retries(retries)
            .with_copies(copies)
            .with_selector(selector)
            .with_wait_for_pool(wait_for_pool);
        let timeout = timeout.map(duration).transpose()?;
        Ok(Self(Unforked::new(timeout.map_or(client.clone(), |timeout| client.with_timeout(timeout)))))
    }

    fn compile(&self, py: Python<'_>, graph: &Graph) -> PyResult<Program> {
        let client = self.0.get()?;
        Ok(Program(Unforked::new((client.clone(), blocking(py, None, || client.compile(&graph.0))?))))
    }
}

#[pyclass(frozen)]
pub(crate) struct Program(Unforked<(client::Client, client::Program)>);

impl Program {
    /// An array with one more dimension than its parameter has a slice for each device.
    fn value(&self, number: usize, array: &Bound<'_, PyAny>) -> PyResult<Value> {
        let (span, program) = (Span::of(array).map_err(exception)?, &self.0.get()?.1);
        let rank = program.parameters().nth(number).map(|(_, shape)| shape.dimensions().len());
        blocking(array.py(), None, || match span.shape.dimensions() {
            [count, row @ ..]
                if Some(row.len()) == rank && *count == program.replicas() * program.partitions() =>
            {
                let row = Shape::new(span.shape.element_type(), row)?;
                let slice = |device| &span.bytes()[device * row.byte_count()..][..row.byte_count()];
                (0..*count)
                    .map(|device| Tensor::from_bytes(row.clone(), slice(device)))
                    .collect::<Result<_>>()
                    .map(Value::PerDevice)
            }
            _ => Tensor::from_bytes(span.shape.clone(), span.bytes()).map(Value::Replicated),
        })
    }

    fn arguments(&self, given: &[Bound<'_, PyAny>]) -> PyResult<Vec<Argument>> {
        let argument = |(number, it): (usize, &Bound<'_, PyAny>)| match it.cast::<Buffer>() {
            Ok(buffer) => Ok((&buffer.get().0.get()?.1).into()),
            Err(_) => self.value(number, it).map(Argument::from),
        };
        given.iter().enumerate().map(argument).collect()
    }
}

#[pymethods]
impl Program {
    fn parameters(&self) -> PyResult<Vec<(String, Description)>> {
        Ok(self.0.get()?.1.parameters().map(|(name, shape)| (name.to_owned(), describe(shape))).collect())
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        arguments: Vec<Bound<'py, PyAny>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let ((client, program), arguments) = (self.0.get()?, self.arguments(&arguments)?);
        let results = blocking(py, None, || client.execute(program, arguments))?;
        results.into_iter().map(|value| array(py, &value)).collect()
    }

    fn run_resident(&self, py: Python<'_>, arguments: Vec<Bound<'_, PyAny>>) -> PyResult<Vec<Buffer>> {
        let ((client, program), arguments) = (self.0.get()?, self.arguments(&arguments)?);
        let results = blocking(py, None, || client.execute_resident(program, arguments))?;
        Ok(results.into_iter().map(|buffer| Buffer(Unforked::new((client.clone(), buffer)))).collect())
    }

    fn upload(&self, number: usize, array: &Bound<'_, PyAny>) -> PyResult<Buffer> {
        let ((client, program), value) = (self.0.get()?, self.value(number, array)?);
        let buffer = blocking(array.py(), None, || client.upload_for(program, number, value))?;
        Ok(Buffer(Unforked::new((client.clone(), buffer))))
    }
}

#[pyclass(frozen)]
pub(crate) struct Buffer(Unforked<(client::Client, client::Buffer)>);

#[pymethods]
impl Buffer {
    fn describe(&self) -> PyResult<Description> {
        Ok(describe(self.0.get()?.1.shape()))
    }

    fn download<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (client, buffer) = self.0.get()?;
        array(py, &blocking(py, None, || client.download(buffer))?)
    }
}

/// A tensor for each device gets a leading axis.
fn array<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    let (tensors, (name, mut dimensions)) = (value.tensors(), describe(value.tensors()[0].shape()));
    if let Value::PerDevice(_) = value {
        dimensions.insert(0, tensors.len());
    }
    let array = py.import("crossrep._arrays")?.call_method1("empty", (name, dimensions))?;
    let mut span = Span::writable(&array).map_err(exception)?;
    let rows = span.bytes_mut().chunks_mut(tensors[0].as_bytes().len().max(1));
    py.detach(|| rows.zip(tensors).for_each(|(row, tensor)| row.copy_from_slice(tensor.as_bytes())));
    Ok(array)
}
