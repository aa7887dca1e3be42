//! Keyword arguments, named as the command's options.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyIterator, PyList, PyMapping};
use qfuse::{Attention, Calibration, Options, Padding, TextOptions};
use std::{str::FromStr, sync::Arc};

fn named<T: FromStr + strum::VariantNames>(key: &str, name: &str) -> PyResult<T> {
    let unknown = |_| PyValueError::new_err(format!("{key} is '{name}', but must be '{}'", T::VARIANTS.join("' or '")));
    name.parse().map_err(unknown)
}

fn one_of<T: FromStr + strum::VariantNames>(key: &str, value: &Bound<PyAny>) -> PyResult<Option<T>> {
    named(key, &value.extract::<String>()?).map(Some)
}

fn strings(value: &Bound<PyAny>) -> PyResult<Vec<String>> {
    value.extract().map(|one| vec![one]).or_else(|_| value.extract())
}

/// A path, one feed, or an iterable of feeds. That is read one at a time, unless it must last for two passes.
fn calibration(value: &Bound<PyAny>, is_read_twice: bool) -> PyResult<Calibration> {
    if let Ok(folder) = value.extract() {
        return Ok(Calibration::Folder(folder));
    }
    let feeds = match (value.cast::<PyMapping>(), is_read_twice && value.cast::<PyIterator>().is_ok()) {
        (Ok(feed), _) => PyList::new(value.py(), [feed])?.into_any().unbind(),
        (_, true) => value.py().get_type::<PyList>().call1((value,))?.unbind(),
        _ => value.clone().unbind(),
    };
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

pub(crate) fn parse(keywords: &Bound<PyDict>) -> PyResult<Options> {
    let (mut options, mut data) = (Options::default(), None);
    let (mut tokenizer, mut max_tokens, mut pooling) = (None, None, None);
    for (key, value) in keywords.iter().filter(|(_, value)| !value.is_none()) {
        match key.extract::<String>()?.as_str() {
            "quantize" => options.quantize = one_of("quantize", &value)?,
            "calibration" => data = Some(value),
            "min_snr" => options.min_snr = value.extract()?,
            "keep_float" => options.keep_float = strings(&value)?,
            "attention" => options.attention = one_of("attention", &value)?,
            "attention_scales" => options.attention_scales = value.extract()?,
            "no_fuse" => options.no_fuse = value.extract()?,
            "disable_rule" => options.disabled_rules = strings(&value)?,
            "require_fused" => {
                let fusions = strings(&value)?.into_iter().map(|name| named("require_fused", &name));
                options.require_fused = fusions.collect::<PyResult<_>>()?;
            }
            switch @ ("skip_padding" | "keep_padding") => {
                let padding = if switch == "skip_padding" { Padding::Skip } else { Padding::Keep };
                if value.extract()? && options.padding.replace(padding).is_some() {
                    return Err(PyValueError::new_err("skip_padding and keep_padding exclude each other"));
                }
            }
            "tokenizer" => tokenizer = value.extract()?,
            "max_tokens" => max_tokens = value.extract()?,
            "pooling" => pooling = one_of("pooling", &value)?,
            "target" => options.target = one_of("target", &value)?.unwrap_or_default(),
            "f16" => options.f16 = value.extract()?,
            "threads" => {
                let threads = value.extract().map_err(|_| PyValueError::new_err("threads must be 1 or more"))?;
                options.cpu = qfuse::Cpu::new(Some(options.cpu.isa), Some(threads));
            }
            "isa" => options.cpu.isa = value.extract::<String>()?.parse().map_err(PyValueError::new_err)?,
            other => return Err(PyTypeError::new_err(format!("unexpected keyword argument '{other}'"))),
        }
    }
    if tokenizer.is_none() && (max_tokens.is_some() || pooling.is_some()) {
        return Err(PyValueError::new_err("max_tokens and pooling need a tokenizer"));
    }
    options.text = tokenizer.map(|tokenizer| TextOptions { tokenizer, max_tokens, pooling });
    let is_read_twice = options.quantize.is_some() && options.attention == Some(Attention::Fp8);
    Ok(Options { calibration: data.map(|data| calibration(&data, is_read_twice)).transpose()?, ..options })
}
