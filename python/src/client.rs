//! Running programs: the library's graphs, client, compiled programs and buffers, as Python classes.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crossrep::client::{self, Argument, Cluster, Value};
use crossrep::graph::{self, Tiling};
use crossrep::{ElementType, Error, ErrorKind, Result, Shape, Tensor};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::credentials::PyCredentials;
use crate::errors::exception;
use crate::memory::ArrayMemory;
use crate::names::PyNamedTensor;
use crate::process::{Unforked, blocking};
use crate::rank::duration;

/// A mesh, and for each dimension the axes that cut it.
pub(crate) type Cuts = (Vec<usize>, Vec<Vec<usize>>);
/// The name of an element type, and dimensions.
pub(crate) type Description = (String, Vec<usize>);

pub(crate) fn describe(shape: &Shape) -> Description {
    (shape.element_type().to_string(), shape.dimensions().into())
}

/// NumPy's name for an element type such as `f32`. The package `ml_dtypes` has those that NumPy itself lacks.
#[pyfunction]
pub(crate) fn numpy_name(name: &str) -> Option<&'static str> {
    ElementType::from_name(name).map(ElementType::numpy_name)
}

#[pyclass(frozen, name = "Graph")]
pub(crate) struct PyGraph(pub(crate) graph::Graph);

#[pymethods]
impl PyGraph {
    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        blocking(py, None, || graph::Graph::load(path).map(Self))
    }

    #[staticmethod]
    fn from_hlo_text(py: Python<'_>, text: &str) -> PyResult<Self> {
        blocking(py, None, || graph::Graph::from_hlo_text(text).map(Self))
    }

    #[staticmethod]
    #[pyo3(signature = (bytes, failures, can_answer = false))]
    fn from_hlo_proto(
        py: Python<'_>,
        bytes: &[u8],
        failures: HashMap<usize, Vec<String>>,
        can_answer: bool,
    ) -> PyResult<Self> {
        blocking(py, None, || {
            graph::Graph::from_hlo_proto_with_callbacks(bytes, failures, can_answer).map(Self)
        })
    }

    fn with_counts(&self, replicas: Option<usize>, partitions: Option<usize>) -> Self {
        let mut graph = self.0.clone();
        if let Some(replicas) = replicas {
            graph = graph.with_replicas(replicas);
        }
        if let Some(partitions) = partitions {
            graph = graph.with_partitions(partitions);
        }
        Self(graph)
    }

    /// Wraps a program on each device's tiles in one that takes and gives whole arrays.
    fn on_whole_arrays(&self, py: Python<'_>, parameters: Vec<Cuts>, results: Vec<Cuts>) -> PyResult<Self> {
        let tilings =
            |all: &[Cuts]| all.iter().map(|(mesh, axes)| Tiling::new(mesh, axes)).collect::<Result<Vec<_>>>();
        blocking(py, None, || {
            self.0.clone().on_whole_arrays(&tilings(&parameters)?, &tilings(&results)?).map(Self)
        })
    }
}

#[pyclass(frozen, name = "Client")]
pub(crate) struct PyClient(Unforked<client::Client>);

impl PyClient {
    pub(crate) fn get(&self) -> PyResult<&client::Client> {
        self.0.get()
    }
}

#[pymethods]
impl PyClient {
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
        priority: i32,
        stall_timeout: Option<f64>,
        credentials: Option<PyCredentials>,
    ) -> PyResult<Self> {
        let mut cluster = server.map_or(Ok(Cluster::local()), Cluster::remote).map_err(exception)?;
        if let Some(credentials) = credentials {
            cluster = cluster.with_credentials(credentials.into());
        }
        let client = blocking(py, None, || client::Client::connect(cluster))?;
        let mut client = client
            .with_retries(retries)
            .with_copies(copies)
            .with_selector(selector)
            .with_wait_for_pool(wait_for_pool)
            .with_priority(priority);
        if let Some(seconds) = stall_timeout {
            client = client.with_stall_timeout(duration(seconds)?);
        }
        if let Some(seconds) = timeout {
            client = client.with_timeout(duration(seconds)?);
        }
        Ok(Self(Unforked::new(client)))
    }

    fn compile(&self, py: Python<'_>, graph: &PyGraph, callbacks: Vec<Py<PyAny>>) -> PyResult<PyProgram> {
        let client = self.0.get()?;
        let program = blocking(py, None, || client.compile(&graph.0))?;
        Ok(PyProgram(Unforked::new((client.clone(), program)), callbacks.into()))
    }
}

/// A compiled program, with the client that runs it. Then come the functions to call for its callbacks, by their tags.
/// Without any, the callbacks' values are printed.
#[pyclass(frozen, name = "Program")]
pub(crate) struct PyProgram(Unforked<(client::Client, client::Program)>, Arc<[Py<PyAny>]>);

impl PyProgram {
    /// Copies the array for parameter `number`. If it has one more dimension than the parameter, each device gets its
    /// slice along that. Otherwise all get the same.
    fn value(&self, number: usize, array: &Bound<'_, PyAny>) -> PyResult<Value> {
        let memory = ArrayMemory::of(array).map_err(exception)?;
        let (_, program) = self.0.get()?;
        let dimension_count = program.parameters().nth(number).map(|(_, shape)| shape.dimensions().len());
        blocking(array.py(), None, || match memory.shape.dimensions() {
            [count, row @ ..]
                if Some(row.len()) == dimension_count
                    && *count == program.replicas() * program.partitions() =>
            {
                let row = Shape::new(memory.shape.element_type(), row)?;
                let slice = |device| &memory.bytes()[device * row.byte_count()..][..row.byte_count()];
                (0..*count)
                    .map(|device| Tensor::from_bytes(row.clone(), slice(device)))
                    .collect::<Result<_>>()
                    .map(Value::PerDevice)
            }
            _ => Tensor::from_bytes(memory.shape.clone(), memory.bytes()).map(Value::Replicated),
        })
    }

    /// Makes a call that runs the program. An exception in a callback ends the run, and is raised here.
    fn running<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&client::Client, &client::Program) -> Result<T> + Send,
    ) -> PyResult<T> {
        let (client, program) = self.0.get()?;
        if self.1.is_empty() {
            return blocking(py, None, || call(client, program));
        }
        let (functions, raised) = (Arc::clone(&self.1), Arc::new(OnceLock::new()));
        let exception = Arc::clone(&raised);
        let client = client.with_callbacks(move |values| {
            let outcome = Python::try_attach(|py| {
                call_back(py, &functions, &values).map(drop).map_err(|error| _ = exception.set(error))
            });
            outcome.unwrap_or(Err(())).map_err(|()| Error::new(ErrorKind::Cancelled, "a callback has failed"))
        });
        blocking(py, None, || call(&client, program))
            .map_err(|error| raised.get().map_or(error, |it| it.clone_ref(py)))
    }

    pub(crate) fn get(&self) -> PyResult<&client::Program> {
        Ok(&self.0.get()?.1)
    }

    pub(crate) fn arguments(&self, given: &[Bound<'_, PyAny>]) -> PyResult<Vec<Argument>> {
        let argument = |(number, it): (usize, &Bound<'_, PyAny>)| match it.cast::<PyBuffer>() {
            Ok(buffer) => buffer.get().argument(),
            Err(_) if let Ok(tensor) = it.cast::<PyNamedTensor>() => Ok(tensor.get().argument()),
            Err(_) => self.value(number, it).map(Argument::from),
        };
        given.iter().enumerate().map(argument).collect()
    }
}

#[pymethods]
impl PyProgram {
    fn parameters(&self) -> PyResult<Vec<(String, Description)>> {
        Ok(self.0.get()?.1.parameters().map(|(name, shape)| (name.to_owned(), describe(shape))).collect())
    }

    fn results(&self) -> PyResult<Vec<Description>> {
        Ok(self.get()?.results().map(describe).collect())
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        arguments: Vec<Bound<'py, PyAny>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let arguments = self.arguments(&arguments)?;
        let results = self.running(py, |client, program| client.execute(program, arguments))?;
        results.into_iter().map(|value| array(py, &value)).collect()
    }

    fn run_resident(&self, py: Python<'_>, arguments: Vec<Bound<'_, PyAny>>) -> PyResult<Vec<PyBuffer>> {
        let (client, _) = self.0.get()?;
        let arguments = self.arguments(&arguments)?;
        let results = self.running(py, |client, program| client.execute_resident(program, arguments))?;
        Ok(results.into_iter().map(|buffer| PyBuffer::new(client, buffer)).collect())
    }

    fn upload(&self, number: usize, array: &Bound<'_, PyAny>) -> PyResult<PyBuffer> {
        let (client, program) = self.0.get()?;
        let value = self.value(number, array)?;
        let buffer = blocking(array.py(), None, || client.upload_for(program, number, value))?;
        Ok(PyBuffer::new(client, buffer))
    }
}

/// A value that stays in the pool, with the client that can fetch it.
#[pyclass(frozen, name = "Buffer")]
pub(crate) struct PyBuffer(Unforked<(client::Client, client::Buffer)>);

impl PyBuffer {
    pub(crate) fn new(client: &client::Client, buffer: client::Buffer) -> Self {
        Self(Unforked::new((client.clone(), buffer)))
    }

    pub(crate) fn argument(&self) -> PyResult<Argument> {
        Ok((&self.0.get()?.1).into())
    }
}

#[pymethods]
impl PyBuffer {
    fn describe(&self) -> PyResult<Description> {
        Ok(describe(self.0.get()?.1.shape()))
    }

    /// The number of its devices and its cuts, if it is one array that is spread over devices.
    fn tiling(&self) -> PyResult<Option<(usize, Cuts)>> {
        let tiling = self.0.get()?.1.tiling().map(|(count, tiling)| (count, tiling.axes()));
        Ok(tiling.map(|(count, (mesh, axes))| (count, (mesh.into(), axes.into()))))
    }

    fn download<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (client, buffer) = self.0.get()?;
        array(py, &blocking(py, None, || client.download(buffer))?)
    }
}

/// Calls the function for a callback's tag with its arrays, and returns its results.
pub(crate) fn call_back(
    py: Python<'_>,
    functions: &[Py<PyAny>],
    values: &client::CallbackValues,
) -> PyResult<Vec<Tensor>> {
    let Some(function) = functions.get(values.tag) else { return Ok(Vec::new()) };
    let arrays = values.tensors.iter().map(|tensor| array(py, &tensor.clone().into()));
    let arrays = PyTuple::new(py, arrays.collect::<PyResult<Vec<_>>>()?)?;
    let tensor = |result: PyResult<Bound<'_, PyAny>>| {
        let dense = py.import("crossrep._arrays")?.call_method1("readable", (result?,))?;
        ArrayMemory::of(&dense)
            .and_then(|it| Tensor::from_bytes(it.shape.clone(), it.bytes()))
            .map_err(exception)
    };
    function.bind(py).call1(arrays)?.try_iter()?.map(tensor).collect()
}

/// Copies a value into a new NumPy array. If each device has its own tensor, they are stacked along a new first axis.
fn array<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    let tensors = value.tensors();
    let (name, mut dimensions) = describe(tensors[0].shape());
    if let Value::PerDevice(_) = value {
        dimensions.insert(0, tensors.len());
    }
    let array = py.import("crossrep._arrays")?.call_method1("empty", (name, dimensions))?;
    let mut memory = ArrayMemory::writable(&array).map_err(exception)?;
    let rows = memory.bytes_mut().chunks_mut(tensors[0].as_bytes().len().max(1));
    py.detach(|| rows.zip(tensors).for_each(|(row, tensor)| row.copy_from_slice(tensor.as_bytes())));
    Ok(array)
}
