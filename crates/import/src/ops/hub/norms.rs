//! ONNX Runtime's norms, with the sums in front of them.

use crate::node::Node;
use crate::ops::positions::positions;
use crate::ops::{Results, norm};
use anyhow::{Result, ensure};
use qfuse_ir::{Binary, DType, NormKind, Op, Reduction, Value};

fn normalize(n: &mut Node, kind: NormKind, sum: Value, weight: Value, shift: Option<Value>) -> Result<Value> {
    let epsilon = n.float("epsilon")?.unwrap_or(1e-12).into();
    Ok(n.add(Op::Normalize { kind, epsilon }, &[Some(sum), Some(weight), shift])?[0])
}

pub(super) fn simplified(n: &mut Node) -> Results {
    ensure!(!n.wants_output(1), "its output inv_std_var is not supported");
    // Unlike RMSNormalization, it rounds to half precision only after the weight.
    n.in_f32(|n| norm::normalization(n, NormKind::Rms))
}

pub(super) fn skip(n: &mut Node, kind: NormKind) -> Results {
    ensure!(!n.wants_output(1) && !n.wants_output(2), "its outputs mean and inv_std_var are not supported");
    let (x, skip, weight) = (n.input(0)?, n.input(1)?, n.input(2)?);
    let (shift, bias) = if kind == NormKind::Layer { (n.optional(3), n.optional(4)) } else { (None, n.optional(3)) };
    // The bias comes first, so that it can go back into the product that it was taken from.
    let biased = n.maybe(Binary::Add, x, bias)?;
    let sum = n.binary(Binary::Add, biased, skip)?;
    let y = normalize(n, kind, sum, weight, shift)?;
    // Nothing reads the two in the middle.
    Ok(vec![y, y, y, sum])
}

/// How many tokens of each sequence the mask marks with a 1.
fn lengths(n: &mut Node, ids: Value) -> Result<Value> {
    let mask = n.optional(7).map_or_else(|| n.with_number(Binary::Mul, ids, 0.0), Ok)?;
    let marked = n.with_number(Binary::Equal, mask, 1.0)?;
    let marked = n.cast(marked, DType::I32)?;
    let counts = n.reduce(Reduction::Sum, marked, 1)?;
    n.regroup(counts, std::iter::once(0..1))
}

pub(super) fn embed(n: &mut Node) -> Results {
    n.ignore(&["mask_index_type"]);
    let ids = n.input(0)?;
    ensure!(n.rank(ids)? == 2, "its input_ids must have rank 2");
    let places = n.optional(8).map_or_else(|| positions(n, ids, 1), Ok)?;
    let rows = |n: &mut Node, table: usize, indices: Value| n.builder.apply(Op::Gather(0), &[n.input(table)?, indices]);
    let (words, places) = (rows(n, 2, ids)?, rows(n, 3, places)?);
    let segments = n.optional(1).map(|segments| rows(n, 4, segments)).transpose()?;
    let sum = n.binary(Binary::Add, words, places)?;
    let sum = n.maybe(Binary::Add, sum, segments)?;
    Ok(vec![normalize(n, NormKind::Layer, sum, n.input(5)?, n.optional(6))?, lengths(n, ids)?, sum])
}
