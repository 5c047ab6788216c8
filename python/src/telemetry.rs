//! Exports the client's spans, if the environment names a collector.

use crossrep::cli::telemetry::Exporter;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::exception;

#[pyclass(frozen)]
pub(crate) struct SpanExporter(Mutex<Option<Exporter>>);

#[pymethods]
impl SpanExporter {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Mutex::new(Exporter::from_env("crossrep-client").map_err(exception)?)))
    }

    /// Sends the spans that are left.
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.lock().take()));
    }
}
