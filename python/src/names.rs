//! Names and background runs. Tensors pass as their bytes, since NumPy lacks some of PyTorch's types.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use crossrep::client::{self, Argument, NamedTensor, Publication, Value, Version};
use crossrep::{ElementType, Result, Shape, Tensor};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::client::{Cuts, Description, PyBuffer, PyClient, PyProgram, describe};
use crate::errors::{exception, invalid};
use crate::memory::ArrayMemory;
use crate::process::{Unforked, blocking};

/// A name, labels, a tree, `if_latest`, `keep` and `copies`.
type Settings = (String, Vec<(String, String)>, String, Option<u64>, u32, u32);
/// A version's number, name, labels, time in seconds, whether it is durable, its size and its tree.
type Facts = (u64, String, BTreeMap<String, String>, f64, bool, u64, String);
/// A tensor's name, NumPy's name for its type, its dimensions and its bytes.
type Block<'py> = (String, &'static str, Vec<usize>, Bound<'py, PyAny>);

fn publication((name, labels, tree, if_latest, keep, copies): Settings) -> Publication {
    let settings = Publication::new(name).tree(tree).keep(keep).copies(copies);
    let labelled = labels.into_iter().fold(settings, |it, (key, value)| it.label(key, value));
    if_latest.into_iter().fold(labelled, Publication::if_latest)
}

fn facts(version: &Version) -> Facts {
    let created = version.created.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let Version { number, name, labels, is_durable, bytes, tree, .. } = version;
    (*number, name.clone(), labels.clone(), created, *is_durable, *bytes, tree.clone())
}

/// Copies a fetched version's tensors into new arrays. If each device has its own, they are stacked along a new first axis.
fn blocks(py: Python<'_>, (version, values): (Version, Vec<Value>)) -> PyResult<(Facts, Vec<Block<'_>>)> {
    let block = |(tensor, value): (&NamedTensor, Value)| {
        let (shape, tensors) = (tensor.shape(), value.tensors());
        let leading = matches!(value, Value::PerDevice(_)).then_some(tensors.len());
        let bytes = py
            .import("crossrep._arrays")?
            .call_method1("empty", ("u8", [shape.byte_count() * tensors.len()]))?;
        let mut memory = ArrayMemory::writable(&bytes).map_err(exception)?;
        let rows = memory.bytes_mut().chunks_mut(shape.byte_count().max(1));
        py.detach(|| rows.zip(tensors).for_each(|(row, tensor)| row.copy_from_slice(tensor.as_bytes())));
        let dimensions = leading.into_iter().chain(shape.dimensions().iter().copied()).collect();
        Ok((tensor.name().to_owned(), shape.element_type().numpy_name(), dimensions, bytes))
    };
    Ok((facts(&version), version.tensors.iter().zip(values).map(block).collect::<PyResult<_>>()?))
}

/// A buffer, or else NumPy's name for a type, dimensions and bytes.
fn argument(given: &Bound<'_, PyAny>) -> PyResult<Argument> {
    if let Ok(buffer) = given.cast::<PyBuffer>() {
        return buffer.get().argument();
    }
    if let Ok(tensor) = given.cast::<PyNamedTensor>() {
        return Ok(tensor.get().argument());
    }
    let (name, dimensions, bytes): (String, Vec<usize>, Bound<'_, PyAny>) = given.extract()?;
    let memory = ArrayMemory::of(&bytes).map_err(exception)?;
    blocking(given.py(), None, || {
        let unsupported = || invalid(format_args!("the type {name} is not supported"));
        let element_type = ElementType::from_numpy_name(&name).ok_or_else(unsupported)?;
        Ok(Tensor::from_bytes(Shape::new(element_type, &dimensions)?, memory.bytes())?.into())
    })
}

/// The part of a client that is about names.
#[pyclass(frozen, name = "Names")]
pub(crate) struct PyNames(Unforked<client::Client>);

impl PyNames {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&client::Client) -> Result<T> + Send,
    ) -> PyResult<T> {
        let client = self.0.get()?;
        blocking(py, None, || call(client))
    }
}

#[pymethods]
impl PyNames {
    #[new]
    fn new(client: &PyClient) -> PyResult<Self> {
        Ok(Self(Unforked::new(client.get()?.clone())))
    }

    fn publish(
        &self,
        py: Python<'_>,
        settings: Settings,
        tensors: Vec<(String, Bound<'_, PyAny>)>,
    ) -> PyResult<Facts> {
        let tensors = tensors.into_iter().map(|(name, given)| Ok((name, argument(&given)?)));
        let tensors = tensors.collect::<PyResult<Vec<_>>>()?;
        self.call(py, |client| client.publish(&publication(settings), tensors)).map(|it| facts(&it))
    }

    fn publish_checkpoint(&self, py: Python<'_>, settings: Settings, path: &str) -> PyResult<Facts> {
        self.call(py, |client| client.publish_checkpoint(&publication(settings), path)).map(|it| facts(&it))
    }

    fn fetch<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        number: Option<u64>,
    ) -> PyResult<(Facts, Vec<Block<'py>>)> {
        blocks(py, self.call(py, |client| client.fetch(name, number))?)
    }

    fn fetch_resident(
        &self,
        py: Python<'_>,
        name: &str,
        number: Option<u64>,
    ) -> PyResult<(Facts, Vec<(String, PyBuffer)>)> {
        let ((version, buffers), client) =
            (self.call(py, |client| client.fetch_resident(name, number))?, self.0.get()?);
        let named =
            |(tensor, buffer): (&NamedTensor, _)| (tensor.name().to_owned(), PyBuffer::new(client, buffer));
        Ok((facts(&version), version.tensors.iter().zip(buffers).map(named).collect()))
    }

    fn refer(
        &self,
        py: Python<'_>,
        name: &str,
        number: Option<u64>,
    ) -> PyResult<(Facts, Vec<(String, PyNamedTensor)>)> {
        let version = self.call(py, |client| client.version(name, number))?;
        let named = |tensor: &NamedTensor| (tensor.name().to_owned(), PyNamedTensor(tensor.clone()));
        Ok((facts(&version), version.tensors.iter().map(named).collect()))
    }

    fn subscribe(&self, name: &str) -> PyResult<PySubscription> {
        Ok(PySubscription(Unforked::new(Mutex::new(self.0.get()?.subscribe(name)))))
    }

    fn list(&self, py: Python<'_>, name: Option<&str>) -> PyResult<Vec<Facts>> {
        let versions =
            self.call(py, |client| name.map_or_else(|| client.names(), |name| client.versions(name)))?;
        Ok(versions.iter().map(facts).collect())
    }

    fn delete(&self, py: Python<'_>, name: &str, number: Option<u64>) -> PyResult<()> {
        self.call(py, |client| client.delete(name, number))
    }

    fn start(
        &self,
        py: Python<'_>,
        program: &PyProgram,
        arguments: Vec<Bound<'_, PyAny>>,
        settings: Settings,
        result_names: Vec<String>,
    ) -> PyResult<String> {
        let (arguments, program) = (program.arguments(&arguments)?, program.get()?);
        self.call(py, |client| client.start(program, arguments, &publication(settings), &result_names))
    }

    fn wait(&self, py: Python<'_>, run: &str, timeout: Option<f64>) -> PyResult<Facts> {
        let timeout = timeout.map(crate::rank::duration).transpose()?;
        let wait =
            |client: &client::Client| timeout.map_or(client.clone(), |it| client.with_timeout(it)).wait(run);
        self.call(py, wait).map(|it| facts(&it))
    }

    fn cancel(&self, py: Python<'_>, run: &str) -> PyResult<()> {
        self.call(py, |client| client.cancel(run))
    }
}

#[pyclass(frozen, name = "Subscription")]
pub(crate) struct PySubscription(Unforked<Mutex<client::Subscription>>);

#[pymethods]
impl PySubscription {
    fn next<'py>(&self, py: Python<'py>) -> PyResult<(Facts, Vec<Block<'py>>)> {
        let subscription = self.0.get()?;
        let busy = || invalid("another thread is waiting for this subscription");
        blocks(
            py,
            blocking(py, None, || subscription.try_lock().and_then(|mut it| it.next()).ok_or_else(busy)?)?,
        )
    }
}

/// A tensor of a version, for a run to take. It has the methods of a buffer.
#[pyclass(frozen, name = "NamedTensor")]
pub(crate) struct PyNamedTensor(NamedTensor);

impl PyNamedTensor {
    pub(crate) fn argument(&self) -> Argument {
        (&self.0).into()
    }
}

#[pymethods]
impl PyNamedTensor {
    fn describe(&self) -> Description {
        describe(self.0.shape())
    }

    fn tiling(&self) -> Option<(usize, Cuts)> {
        self.0
            .tiling()
            .map(|(count, tiling)| (count, tiling.axes()))
            .map(|(count, (mesh, axes))| (count, (mesh.into(), axes.into())))
    }

    fn download(&self) -> PyResult<()> {
        Err(exception(invalid(
            "it only refers to a tensor of a version, for a run to take; fetch gives the values",
        )))
    }
}
