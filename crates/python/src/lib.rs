//! The Python module. Its types are described in `python/qfuse/_qfuse.pyi`.

mod arrays;
mod options;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping};
use pyo3::{IntoPyObjectExt, create_exception};
use qfuse::{Dim, Port, Session};
use std::path::PathBuf;

create_exception!(qfuse, Error, PyRuntimeError, "A model or an input that qfuse refuses.");

fn refusal(error: anyhow::Error) -> PyErr {
    Error::new_err(format!("{error:#}"))
}

/// Compiles an ONNX file and writes a .qf.
#[pyfunction]
#[pyo3(signature = (source, target, **options))]
fn compile(py: Python, source: PathBuf, target: PathBuf, options: Option<&Bound<PyDict>>) -> PyResult<()> {
    let options = options::parse(options)?;
    py.detach(|| qfuse::compile(source, target, &options).map(drop)).map_err(refusal)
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
struct InferenceSession(Session);

#[pymethods]
impl InferenceSession {
    #[new]
    #[pyo3(signature = (path, **options))]
    fn new(py: Python, path: PathBuf, options: Option<&Bound<PyDict>>) -> PyResult<Self> {
        let options = options::parse(options)?;
        py.detach(|| qfuse::open(path, &options)).map(Self).map_err(refusal)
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
        let mut arrays = vec![];
        for item in input_feed.items()? {
            let (name, value): (String, Bound<PyAny>) = item.extract()?;
            let declared = self.0.inputs().iter().find(|port| port.name == name).map(|port| port.ty.dtype);
            let array = arrays::Input::new(&value, declared)
                .map_err(|error| Error::new_err(format!("input '{name}': {error}")))?;
            arrays.push((name, array));
        }
        let inputs: Vec<_> = arrays.iter().map(|(name, array)| (name.as_str(), array.view())).collect();
        let names: Vec<&str> = output_names.iter().flatten().map(String::as_str).collect();
        let mut outputs = vec![];
        let wanted = (!names.is_empty()).then_some(&names[..]);
        py.detach(|| self.0.run_with(&inputs, wanted, |view| outputs.push(arrays::output(view)))).map_err(refusal)?;
        outputs.into_iter().map(|output| output(py)).collect()
    }
}

#[pymodule]
fn _qfuse(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add_class::<NodeArg>()?;
    module.add_class::<InferenceSession>()?;
    module.add_function(wrap_pyfunction!(compile, module)?)
}
