//! Keyword arguments, named as the command's options.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use qfuse::Options;
use std::str::FromStr;

fn one_of<T: FromStr + strum::VariantNames>(key: &str, value: &Bound<PyAny>) -> PyResult<Option<T>> {
    let name: String = value.extract()?;
    let unknown = |_| PyValueError::new_err(format!("{key} is '{name}', but must be '{}'", T::VARIANTS.join("' or '")));
    name.parse().map(Some).map_err(unknown)
}

pub(crate) fn parse(keywords: Option<&Bound<PyDict>>) -> PyResult<Options> {
    let mut options = Options::default();
    for (key, value) in keywords.into_iter().flatten() {
        match key.extract::<String>()?.as_str() {
            "quantize" | "calibration" | "attention" | "attention_scales" | "disable_rule" | "threads" | "isa"
                if value.is_none() => {}
            "quantize" => options.quantize = one_of("quantize", &value)?,
            "calibration" => options.calibration = value.extract()?,
            "attention" => options.attention = one_of("attention", &value)?,
            "attention_scales" => options.attention_scales = value.extract()?,
            "no_fuse" => options.no_fuse = value.extract()?,
            "disable_rule" => {
                options.disabled_rules = value.extract().map(|one| vec![one]).or_else(|_| value.extract())?
            }
            "threads" => {
                options.cpu.threads = value.extract().map_err(|_| PyValueError::new_err("threads must be 1 or more"))?
            }
            "isa" => options.cpu.isa = value.extract::<String>()?.parse().map_err(PyValueError::new_err)?,
            other => return Err(PyTypeError::new_err(format!("unexpected keyword argument '{other}'"))),
        }
    }
    Ok(options)
}
