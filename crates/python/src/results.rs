//! What the command prints, as text and as JSON, from which the Python side makes objects.

use crate::{options, refusal, work::interruptibly};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping};
use qfuse::{Inputs, Options, report::explain};
use std::path::{Path, PathBuf};
use std::{fmt::Display, io::Write};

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

/// The sizes of named axes, for inputs that are made up.
type Dims = Option<Vec<(String, usize)>>;

fn given(data: Option<&Bound<PyAny>>, dims: Dims) -> PyResult<Option<Inputs>> {
    match (data, dims) {
        (Some(_), Some(_)) => Err(PyValueError::new_err("inputs and dims exclude each other")),
        (data, dims) => Ok(data.map(inputs).transpose()?.or(dims.map(Inputs::Generated))),
    }
}

/// Before the work starts.
fn refuse_overwriting(
    target: Option<&Path>,
    models: [Option<&Path>; 2],
    inputs: Option<&Inputs>,
    options: &Options,
) -> PyResult<()> {
    let sources: Vec<_> = models.into_iter().flatten().chain(inputs.into_iter().flat_map(Inputs::paths)).collect();
    target.map_or(Ok(()), |target| options.refuse_overwriting(target, &sources)).map_err(refusal)
}

fn write(target: Option<PathBuf>, text: impl FnOnce() -> anyhow::Result<String>) -> PyResult<()> {
    let Some(target) = target else { return Ok(()) };
    qfuse::write_atomically(&target, false, |file| Ok(writeln!(file, "{}", text()?)?)).map_err(refusal)
}

#[pyfunction]
pub(crate) fn report(
    path: PathBuf,
    reference: Option<PathBuf>,
    data: Option<&Bound<PyAny>>,
    dims: Dims,
    html: Option<PathBuf>,
    options: &Bound<PyDict>,
) -> PyResult<Printed> {
    let (inputs, title) = (given(data, dims)?, path.display().to_string());
    let (py, options) = (options.py(), options::parse(options)?);
    refuse_overwriting(html.as_deref(), [Some(&path), reference.as_deref()], inputs.as_ref(), &options)?;
    let job = move |options: &_| explain(&path, reference.as_deref(), inputs.as_ref(), options);
    let explanation = interruptibly(py, options, job)?;
    write(html, || explanation.html(&title))?;
    printed(&explanation.report)
}

/// `python` is the interpreter whose ONNX Runtime is timed too.
#[pyfunction]
pub(crate) fn bench(
    path: PathBuf,
    data: Option<&Bound<PyAny>>,
    dims: Dims,
    python: Option<PathBuf>,
    chart: Option<PathBuf>,
    options: &Bound<PyDict>,
) -> PyResult<Printed> {
    let (inputs, title) = (given(data, dims)?.unwrap_or(Inputs::Generated(vec![])), path.display().to_string());
    let (py, options) = (options.py(), options::parse(options)?);
    refuse_overwriting(chart.as_deref(), [Some(&path), None], Some(&inputs), &options)?;
    let job = move |options: &_| qfuse::bench::bench_against(&path, &inputs, python.as_deref(), options);
    let results = interruptibly(py, options, job)?;
    write(chart, || qfuse::bench::chart(&title, &results))?;
    printed(&results)
}

#[pyfunction]
pub(crate) fn diff(
    old: PathBuf,
    new: PathBuf,
    data: Option<&Bound<PyAny>>,
    dims: Dims,
    options: &Bound<PyDict>,
) -> PyResult<Printed> {
    let inputs = given(data, dims)?;
    let job = move |options: &_| qfuse::diff::diff(&old, &new, inputs.as_ref(), options);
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
