//! The Python module. Its types are described in `python/qfuse/_qfuse.pyi`.

mod arrays;
mod options;

use pyo3::exceptions::{PyRuntimeError, PyUserWarning};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping};
use pyo3::{IntoPyObjectExt, create_exception};
use qfuse::{Dim, Port, Session};
use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

create_exception!(qfuse, Error, PyRuntimeError, "A model or an input that qfuse refuses.");

fn refusal(error: anyhow::Error) -> PyErr {
    Error::new_err(format!("{error:#}"))
}

/// Compiles an ONNX file and writes a .qf. Gives the signal-to-noise ratio of each output that quantizing measured.
#[pyfunction]
#[pyo3(signature = (source, target, **options))]
fn compile(
    py: Python,
    source: PathBuf,
    target: PathBuf,
    options: Option<&Bound<PyDict>>,
) -> PyResult<BTreeMap<String, f64>> {
    let options = options::parse(options)?;
    let accuracy = py.detach(|| qfuse::compile(source, target, &options)).map_err(refusal)?.accuracy;
    if accuracy.as_ref().is_some_and(|accuracy| !accuracy.real_data || accuracy.snr.is_empty()) {
        let message =
            c"the quantization error was not measured on real data; pass calibration, or check with `qfuse verify`";
        PyErr::warn(py, &py.get_type::<PyUserWarning>(), message, 1)?;
    }
    Ok(accuracy.into_iter().flat_map(|accuracy| accuracy.snr).collect())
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

/// An .onnx or .qf file, ready to run. Threads may share it.
#[pyclass(frozen, module = "qfuse")]
struct InferenceSession(Arc<Session>);

#[pymethods]
impl InferenceSession {
    #[new]
    #[pyo3(signature = (path, **options))]
    fn new(py: Python, path: PathBuf, options: Option<&Bound<PyDict>>) -> PyResult<Self> {
        let options = options::parse(options)?;
        py.detach(|| qfuse::open(path, &options).map(Arc::new)).map(Self).map_err(refusal)
    }

    fn get_inputs(&self) -> Vec<NodeArg> {
        self.0.inputs().iter().cloned().map(NodeArg).collect()
    }

    fn get_outputs(&self) -> Vec<NodeArg> {
        self.0.outputs().iter().cloned().map(NodeArg).collect()
    }

    /// Computes the named outputs, or all of them for None or an empty list.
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

    /// A stream of decoding that keeps the model's KV cache inside.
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
    module.add_class::<InferenceSession>()?;
    module.add_function(wrap_pyfunction!(compile, module)?)
}
