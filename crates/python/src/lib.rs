//! The compiled part of the Python package. Its types are described in `python/qfuse/_qfuse.pyi`.

mod arrays;
mod options;
mod results;
mod work;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyMapping};
use pyo3::{IntoPyObjectExt, create_exception};
use qfuse::{Dim, Options, Port, qf, report::Explanation};
use std::{collections::BTreeMap, path::PathBuf, sync::Arc};
use work::interruptibly;

create_exception!(qfuse, Error, PyRuntimeError, "A model or an input that qfuse refuses.");

fn refusal(error: anyhow::Error) -> PyErr {
    Error::new_err(format!("{error:#}"))
}

/// Gives the signal-to-noise ratio of each output, and whether quantizing left it unmeasured on real data.
#[pyfunction]
fn compile(
    py: Python,
    source: PathBuf,
    target: PathBuf,
    runners: Option<PathBuf>,
    options: &Bound<PyDict>,
) -> PyResult<(BTreeMap<String, f64>, bool)> {
    let options = options::parse(options)?;
    options.refuse_overwriting(&target, &[&source]).map_err(refusal)?;
    // Saving waits for the job to end, so that one that was interrupted writes nothing.
    let model = interruptibly(py, options, |options| qfuse::load(source, options))?;
    let save =
        || runners.map_or_else(|| qf::save(&model, &target), |from| qfuse::save_executable(&model, from, &target));
    py.detach(save).map_err(refusal)?;
    let is_doubtful = model.accuracy.as_ref().is_some_and(|accuracy| !accuracy.real_data || accuracy.snr.is_empty());
    Ok((model.accuracy.into_iter().flat_map(|accuracy| accuracy.snr).collect(), is_doubtful))
}

#[pyfunction]
fn source_hash(py: Python, path: PathBuf) -> PyResult<String> {
    interruptibly(py, Options::default(), |options| qfuse::source_hash(path, options))
}

/// A compiled model, from which a forked child opens a session of its own.
#[pyclass(frozen, module = "qfuse._qfuse")]
struct Model(qfuse::Model);

#[pymethods]
impl Model {
    #[new]
    fn new(path: PathBuf, options: &Bound<PyDict>) -> PyResult<Self> {
        interruptibly(options.py(), options::parse(options)?, |options| qfuse::load(path, options)).map(Self)
    }

    #[getter]
    fn source_hash(&self) -> &str {
        &self.0.source_hash
    }

    fn open(&self, py: Python, options: &Bound<PyDict>) -> PyResult<Session> {
        let options = options::parse(options)?;
        py.detach(|| options.session(&self.0.graph)).map(|session| Session(Arc::new(session))).map_err(refusal)
    }

    fn report(&self, options: &Bound<PyDict>) -> PyResult<results::Printed> {
        results::printed(&Explanation::new(self.0.clone(), &options::parse(options)?).map_err(refusal)?.report)
    }

    /// As a .qf file holds it.
    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let mut bytes = vec![];
        py.detach(|| qf::write(&self.0, &mut bytes)).map_err(refusal)?;
        Ok(PyBytes::new(py, &bytes))
    }
}

/// The name, shape and type of an input or output.
#[pyclass(frozen, module = "qfuse")]
struct NodeArg(Port);

#[pymethods]
impl NodeArg {
    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    #[getter]
    fn r#type(&self) -> String {
        format!("tensor({})", self.0.ty.dtype.onnx_name())
    }

    #[getter]
    fn shape(&self, py: Python) -> PyResult<Option<Vec<Py<PyAny>>>> {
        let size = |size: &Dim| match size.fixed() {
            Some(fixed) => fixed.into_py_any(py),
            None => size.is_known().then(|| size.to_string()).into_py_any(py),
        };
        self.0.ty.shape.as_ref().map(|shape| shape.iter().map(size).collect()).transpose()
    }

    fn __repr__(&self) -> String {
        format!("NodeArg({:?}, {})", self.0.name, self.0.ty)
    }
}

#[pyclass(frozen, module = "qfuse._qfuse")]
struct Session(Arc<qfuse::Session>);

#[pymethods]
impl Session {
    fn get_inputs(&self) -> Vec<NodeArg> {
        self.0.inputs().iter().cloned().map(NodeArg).collect()
    }

    fn get_outputs(&self) -> Vec<NodeArg> {
        self.0.outputs().iter().cloned().map(NodeArg).collect()
    }

    fn run(
        &self,
        py: Python,
        output_names: Option<Vec<String>>,
        input_feed: &Bound<PyMapping>,
    ) -> PyResult<Vec<Py<PyAny>>> {
        let names: Vec<&str> = output_names.iter().flatten().map(String::as_str).collect();
        let wanted = (!names.is_empty()).then_some(&names[..]);
        arrays::call(py, self.0.inputs(), input_feed, |inputs, take| self.0.run_with(inputs, wanted, take))
    }

    fn decoder(&self) -> PyResult<Decoder> {
        qfuse::Decoder::new(self.0.clone()).map(Decoder).map_err(refusal)
    }
}

/// Takes the model's inputs less its past, and gives its outputs less its present. Its length is the cache's.
#[pyclass(module = "qfuse")]
struct Decoder(qfuse::Decoder);

#[pymethods]
impl Decoder {
    fn get_inputs(&self) -> Vec<NodeArg> {
        self.0.inputs().iter().cloned().map(NodeArg).collect()
    }

    fn get_outputs(&self) -> Vec<NodeArg> {
        self.0.outputs().iter().cloned().map(NodeArg).collect()
    }

    fn step(&mut self, py: Python, input_feed: &Bound<PyMapping>) -> PyResult<Vec<Py<PyAny>>> {
        let ports = self.0.inputs().to_vec();
        arrays::call(py, &ports, input_feed, |inputs, take| self.0.step_with(inputs, take))
    }

    /// Forgets all but the first tokens.
    fn truncate(&mut self, tokens: usize) {
        self.0.truncate(tokens);
    }

    fn __len__(&self) -> usize {
        self.0.tokens()
    }
}

#[pymodule]
fn _qfuse(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add_class::<Decoder>()?;
    module.add_class::<NodeArg>()?;
    module.add_class::<Model>()?;
    module.add_class::<Session>()?;
    module.add_function(wrap_pyfunction!(results::bench, module)?)?;
    module.add_function(wrap_pyfunction!(results::diff, module)?)?;
    module.add_function(wrap_pyfunction!(results::report, module)?)?;
    module.add_function(wrap_pyfunction!(results::verify, module)?)?;
    module.add_function(wrap_pyfunction!(source_hash, module)?)?;
    module.add_function(wrap_pyfunction!(compile, module)?)
}
