//! The digest by which the members of an elastic job compare their states.

use pyo3::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use crate::errors::exception;
use crate::memory::ArrayMemory;

/// The 128-bit XXH3 of dense arrays' bytes, end to end. It is several times as fast as any hash that Python has.
#[pyfunction]
pub(crate) fn digest(py: Python<'_>, arrays: Vec<Bound<'_, PyAny>>) -> PyResult<[u8; 16]> {
    let memories: Result<Vec<_>, _> = arrays.iter().map(ArrayMemory::of).collect();
    let memories = memories.map_err(exception)?;
    Ok(py.detach(|| {
        let mut hasher = Xxh3::new();
        memories.iter().for_each(|memory| hasher.update(memory.bytes()));
        hasher.digest128().to_le_bytes()
    }))
}
