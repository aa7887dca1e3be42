//! tract's element types, symbolic sizes and tensors as qfuse's.

use anyhow::{Context, Result, bail};
use qfuse_ir::{Builder, DType, Dim, Tensor, Value};
use tract_nnef::prelude::{self as tract, DatumType, TDim};

pub(super) fn dtype(datum: DatumType) -> Result<DType> {
    Ok(match datum {
        DatumType::Bool => DType::Bool,
        DatumType::U8 => DType::U8,
        DatumType::U16 => DType::U16,
        DatumType::U32 => DType::U32,
        DatumType::U64 => DType::U64,
        DatumType::I8 => DType::I8,
        DatumType::I16 => DType::I16,
        DatumType::I32 => DType::I32,
        DatumType::I64 | DatumType::TDim => DType::I64,
        DatumType::F16 => DType::F16,
        DatumType::BF16 => DType::BF16,
        DatumType::F32 => DType::F32,
        DatumType::F64 => DType::F64,
        other => bail!("element type {other:?} is not supported"),
    })
}

pub(super) fn dim(size: &TDim) -> Result<Dim> {
    let joined = |terms: &[TDim], join: fn(&Dim, &Dim) -> Option<Dim>| {
        let mut terms = dims(terms).ok()?.into_iter();
        let first = terms.next()?;
        terms.try_fold(first, |joined, term| join(&joined, &term))
    };
    let converted = match size {
        TDim::Val(value) => Some(Dim::Fixed(*value)),
        TDim::Sym(symbol) => Some(Dim::symbol(&symbol.to_string())),
        TDim::Add(terms) => joined(terms, |a, b| Some(a + b)),
        TDim::Mul(terms) => joined(terms, |a, b| Some(a * b)),
        TDim::MulInt(factor, term) => Some(&Dim::Fixed(*factor) * &dim(term)?),
        TDim::Div(term, divisor) => dim(term)?.divided_by(&Dim::Fixed(i64::try_from(*divisor)?)),
        TDim::Broadcast(terms) => joined(terms, Dim::broadcast),
        TDim::Min(terms) => joined(terms, smaller),
        TDim::Max(terms) => joined(terms, |a, b| Some(&(a + b) - &smaller(a, b)?)),
        TDim::Ge(..) | TDim::Eq(..) => None,
    };
    converted.filter(Dim::is_known).with_context(|| format!("the size {size} is not supported"))
}

/// For terms of either sign.
fn smaller(a: &Dim, b: &Dim) -> Option<Dim> {
    let is_ordered = (a - b).never_negative() || (b - a).never_negative();
    (is_ordered || a.never_negative() && b.never_negative()).then(|| a.smaller(b))
}

pub(super) fn dims(sizes: &[TDim]) -> Result<Vec<Dim>> {
    sizes.iter().map(dim).collect()
}

pub(super) fn constant(builder: &mut Builder, tensor: &tract::Tensor) -> Result<Value> {
    let plain = tensor.try_as_plain_ram().context("packed and block-quantized tensors are not supported")?;
    if tensor.datum_type() != DatumType::TDim {
        return builder.tensor(Tensor::from_bytes(
            dtype(tensor.datum_type())?,
            tensor.shape(),
            plain.as_bytes().into(),
        )?);
    }
    let (sizes, shape) = (builder.sizes(dims(plain.as_slice()?)?)?, builder.sizes(tensor.shape().to_vec())?);
    builder.reshape(sizes, &[shape])
}
