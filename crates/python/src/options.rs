//! Keyword arguments, named as the command's options.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use qfuse::{Calibration, Options};
use std::{str::FromStr, sync::Arc};

fn one_of<T: FromStr + strum::VariantNames>(key: &str, value: &Bound<PyAny>) -> PyResult<Option<T>> {
    let name: String = value.extract()?;
    let unknown = |_| PyValueError::new_err(format!("{key} is '{name}', but must be '{}'", T::VARIANTS.join("' or '")));
    name.parse().map(Some).map_err(unknown)
}

fn strings(value: &Bound<PyAny>) -> PyResult<Vec<String>> {
    value.extract().map(|one| vec![one]).or_else(|_| value.extract())
}

/// A folder, or an iterable of feeds that is read one at a time.
fn calibration(value: &Bound<PyAny>) -> PyResult<Calibration> {
    if let Ok(folder) = value.extract() {
        return Ok(Calibration::Folder(folder));
    }
    let feeds = value.clone().unbind();
    Ok(Calibration::Feeds(Arc::new(move || {
        let iterator = Python::attach(|py| feeds.bind(py).try_iter().map(Bound::unbind))?;
        let next = move || {
            Python::attach(|py| {
                Some(iterator.bind(py).clone().next()?.and_then(|feed| crate::arrays::copy(feed.cast()?)))
            })
        };
        Ok(Box::new(std::iter::from_fn(next).map(|feed| Ok(feed?))))
    })))
}

pub(crate) fn parse(keywords: Option<&Bound<PyDict>>) -> PyResult<Options> {
    let mut options = Options::default();
    for (key, value) in keywords.into_iter().flatten().filter(|(_, value)| !value.is_none()) {
        match key.extract::<String>()?.as_str() {
            "quantize" => options.quantize = one_of("quantize", &value)?,
            "calibration" => options.calibration = Some(calibration(&value)?),
            "min_snr" => options.min_snr = value.extract()?,
            "keep_float" => options.keep_float = strings(&value)?,
            "attention" => options.attention = one_of("attention", &value)?,
            "attention_scales" => options.attention_scales = value.extract()?,
            "no_fuse" => options.no_fuse = value.extract()?,
            "disable_rule" => options.disabled_rules = strings(&value)?,
            "threads" => {
                options.cpu.threads = value.extract().map_err(|_| PyValueError::new_err("threads must be 1 or more"))?
            }
            "isa" => options.cpu.isa = value.extract::<String>()?.parse().map_err(PyValueError::new_err)?,
            other => return Err(PyTypeError::new_err(format!("unexpected keyword argument '{other}'"))),
        }
    }
    Ok(options)
}
