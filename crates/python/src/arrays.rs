//! NumPy arrays in, without a copy where their layout allows, and out.

use numpy::ndarray::ArrayViewMutD;
use numpy::{PyArray1, PyArrayDescrMethods, PyArrayDyn, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyMapping;
use qfuse::{DType, Element, Lease, Output, Port, Tensor, TensorView, with_numpy_element};
use std::fmt::Display;

/// A row-major, aligned array in the machine's byte order.
struct Input<'py> {
    array: Bound<'py, PyUntypedArray>,
    dtype: DType,
    shape: Vec<usize>,
    /// Stands in for the array where the model takes another width of number.
    converted: Option<Tensor>,
}

fn numpy_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float32",
        DType::F64 => "float64",
        other => other.onnx_name(),
    }
}

impl<'py> Input<'py> {
    fn new(value: &Bound<'py, PyAny>) -> PyResult<Self> {
        let numpy = || value.py().import("numpy");
        let mut array = match value.cast::<PyUntypedArray>() {
            Ok(array) => array.clone(),
            Err(_) => numpy()?.call_method1("asarray", (value,))?.cast_into()?,
        };
        if !array.is_c_contiguous() || !array.is_aligned() || array.dtype().is_native_byteorder() == Some(false) {
            let native = array.dtype().call_method1("newbyteorder", ("=",))?;
            array = numpy()?.call_method1("require", (array, native, "CA"))?.cast_into()?;
        }
        let (kind, size) = (array.dtype().kind(), array.dtype().itemsize());
        let kind_of = |dtype: DType| numpy_name(dtype).as_bytes()[0];
        let dtype = DType::ALL
            .iter()
            .find(|&&dtype| dtype == dtype.for_numpy() && (kind_of(dtype), dtype.size()) == (kind, size));
        let dtype =
            *dtype.ok_or_else(|| PyTypeError::new_err(format!("arrays of {} are not supported", array.dtype())))?;
        Ok(Self { shape: array.shape().to_vec(), array, dtype, converted: None })
    }

    fn view(&self) -> TensorView<'_> {
        if let Some(converted) = &self.converted {
            return converted.view();
        }
        let length = self.shape.iter().product::<usize>() * self.dtype.size();
        // SAFETY: the array is contiguous and has this many bytes, and our reference keeps NumPy from freeing them.
        let bytes = unsafe { std::slice::from_raw_parts((*self.array.as_array_ptr()).fields.data.cast(), length) };
        TensorView { dtype: self.dtype, shape: &self.shape, bytes }
    }
}

/// A result that has left the workspace, and becomes an array once the interpreter is attached again.
type Pending = Box<dyn FnOnce(Python) -> PyResult<Py<PyAny>> + Send>;

/// Keeps an array's memory alive.
#[pyclass(frozen)]
struct Memory {
    _lease: Lease,
}

fn copied<T: numpy::Element + 'static>(view: TensorView, values: Vec<T>) -> Pending {
    let shape = view.shape.to_vec();
    Box::new(move |py| Ok(PyArray1::from_vec(py, values).reshape(shape)?.into_any().unbind()))
}

fn numbers<T: numpy::Element + Element>(output: Output) -> Pending {
    match output {
        Output::Leased(mut lease) if lease.dtype == T::DTYPE => Box::new(move |py| {
            let (shape, start) = (lease.shape.clone(), lease.bytes_mut().as_mut_ptr().cast::<T>());
            let owner = Bound::new(py, Memory { _lease: lease })?.into_any();
            // SAFETY: the elements are aligned, fill the shape, and stay where they are for as long as `owner` lives.
            let array = unsafe { PyArrayDyn::borrow_from_array(&ArrayViewMutD::from_shape_ptr(shape, start), owner) };
            Ok(array.into_any().unbind())
        }),
        output => copied(output.view(), output.view().converted::<T>()),
    }
}

/// Types that NumPy lacks come as wider ones that hold them exactly.
fn output(output: Output) -> Pending {
    with_numpy_element!(
        output.view().dtype.for_numpy(),
        |T| numbers::<T>(output),
        copied(output.view(), output.view().bytes.iter().map(|&flag| flag != 0).collect())
    )
}

fn inputs<'py>(ports: &[Port], feed: &Bound<'py, PyMapping>) -> PyResult<Vec<(String, Input<'py>)>> {
    let input = |item: Bound<'py, PyAny>| {
        let (name, value): (String, Bound<PyAny>) = item.extract()?;
        let refusal = |error: &dyn Display| crate::Error::new_err(format!("input '{name}': {error}"));
        let mut array = Input::new(&value).map_err(|error| refusal(&error))?;
        array.converted = match ports.iter().find(|port| port.name == name) {
            // A list has no type of its own, and takes the model's.
            Some(port) if !value.is_instance_of::<PyUntypedArray>() && port.ty.dtype != array.dtype => {
                Some(qfuse::convert(array.view(), port.ty.dtype).map_err(|error| refusal(&error))?)
            }
            _ => qfuse::conformed(ports, &name, array.view()).map_err(crate::refusal)?,
        };
        Ok((name, array))
    };
    feed.items()?.into_iter().map(input).collect()
}

pub(crate) fn copy(feed: &Bound<PyMapping>) -> PyResult<qfuse::Feed> {
    Ok(inputs(&[], feed)?.into_iter().map(|(name, array)| (name, array.view().to_tensor())).collect())
}

/// Calls `run` on the arrays of `feed` with the interpreter released, and gives what it passes to its second argument.
pub(crate) fn call(
    py: Python,
    ports: &[Port],
    feed: &Bound<PyMapping>,
    run: impl FnOnce(&[(&str, TensorView)], &mut dyn FnMut(Output)) -> anyhow::Result<()> + Send,
) -> PyResult<Vec<Py<PyAny>>> {
    let arrays = inputs(ports, feed)?;
    let inputs: Vec<_> = arrays.iter().map(|(name, array)| (name.as_str(), array.view())).collect();
    let mut outputs = vec![];
    py.detach(|| run(&inputs, &mut |result| outputs.push(output(result)))).map_err(crate::refusal)?;
    outputs.into_iter().map(|output| output(py)).collect()
}
