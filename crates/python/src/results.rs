//! What the command prints, as text and as JSON, from which the Python side makes objects.

use crate::{options, refusal, work::interruptibly};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping};
use qfuse::{Inputs, report::Report};
use std::{fmt::Display, path::PathBuf};

pub(crate) type Printed = (String, String);

pub(crate) fn printed(results: &(impl Display + serde::Serialize)) -> PyResult<Printed> {
    Ok((results.to_string(), serde_json::to_string(results).map_err(|error| refusal(error.into()))?))
}

/// A path, one feed, or an iterable of feeds.
fn inputs(value: &Bound<PyAny>) -> PyResult<Inputs> {
    if let Ok(path) = value.extract() {
        return Ok(Inputs::Path(path));
    }
    Ok(Inputs::Feeds(match value.cast::<PyMapping>() {
        Ok(feed) => vec![crate::arrays::copy(feed)?],
        Err(_) => value.try_iter()?.map(|feed| crate::arrays::copy(feed?.cast()?)).collect::<PyResult<_>>()?,
    }))
}

#[pyfunction]
pub(crate) fn report(py: Python, path: PathBuf, options: &Bound<PyDict>) -> PyResult<Printed> {
    let job = |options: &_| Ok(Report::for_target(&qfuse::load(path, options)?, options));
    printed(&interruptibly(py, options::parse(options)?, job)?)
}

#[pyfunction]
pub(crate) fn bench(
    path: PathBuf,
    data: Option<&Bound<PyAny>>,
    dims: Vec<(String, usize)>,
    options: &Bound<PyDict>,
) -> PyResult<Printed> {
    let inputs = data.map_or(Ok(Inputs::Generated(dims)), inputs)?;
    let job = move |options: &_| qfuse::bench::bench(path, &inputs, options);
    printed(&interruptibly(options.py(), options::parse(options)?, job)?)
}

#[pyfunction]
pub(crate) fn verify(
    path: PathBuf,
    reference: Option<PathBuf>,
    data: &Bound<PyAny>,
    options: &Bound<PyDict>,
) -> PyResult<Printed> {
    let inputs = inputs(data)?;
    let job = move |options: &_| qfuse::verify::verify(&path, reference.as_deref(), inputs, options);
    printed(&interruptibly(options.py(), options::parse(options)?, job)?)
}
