use super::Results;
use super::{positions::shaped_like, shape::repeat};
use crate::node::Node;
use anyhow::{Context, Result, ensure};
use qfuse_ir::{Binary, DType, Op, Value};

/// A tensor with its scale and zero point shaped to broadcast against it.
pub(super) struct Coded {
    pub x: Value,
    pub scale: Value,
    pub zero: Option<Value>,
}

impl Coded {
    /// For one scale, or for a vector of them along `axis`.
    pub fn along(n: &mut Node, x: Value, scale: Value, zero: Option<Value>, axis: i64) -> Result<Self> {
        let per_axis = n.shape(scale)?.iter().any(|size| !size.is(1));
        let trailing = if per_axis { n.rank(x)? - (crate::node::resolve(axis, n.rank(x)?)? + 1) } else { 0 };
        let scale = n.cast(scale, DType::F32)?;
        let mut shaped = |value: Value| {
            ensure!(n.rank(value)? <= 1, "a scale or zero point is a scalar or a vector");
            let runs = std::iter::once(0..n.rank(value)?).chain(std::iter::repeat_n(0..0, trailing));
            n.regroup(value, runs.filter(|_| per_axis))
        };
        Ok(Self { x, scale: shaped(scale)?, zero: zero.map(shaped).transpose()? })
    }

    /// For a scale that covers `block` elements of `axis`. Where blocks divide the axis, `x` comes back with it split.
    fn blocked(
        n: &mut Node,
        mut x: Value,
        scale: Value,
        zero: Option<Value>,
        axis: usize,
        block: usize,
    ) -> Result<Self> {
        let (shape, scale) = (n.shape(x)?, n.cast(scale, DType::F32)?);
        ensure!(n.rank(scale)? == shape.len(), "a blocked scale has the rank of its tensor");
        let single = |axis: usize| axis..axis + 1;
        let (blocks, length) = (shape[axis].divided_by(&block.into()), n.size_of(x, single(axis))?);
        let (start, times) = (n.sizes([0usize])?, n.sizes([block])?);
        if let Some(blocks) = &blocks {
            let mut parts = (0..shape.len()).map(|axis| n.size_of(x, single(axis))).collect::<Result<Vec<_>>>()?;
            parts[axis] = n.sizes([blocks.clone(), block.into()])?;
            x = n.reshape(x, &parts)?;
        }
        let mut shaped = |value: Value| {
            if blocks.is_some() {
                let before = (0..=axis).map(single).chain(std::iter::once(0..0));
                return n.regroup(value, before.chain((axis + 1..shape.len()).map(single)));
            }
            let repeated = repeat(n, value, axis, times, false)?;
            n.apply(Op::Slice { axis, step: 1 }, &[repeated, start, length])
        };
        Ok(Self { x, scale: shaped(scale)?, zero: zero.map(shaped).transpose()? })
    }

    /// Applies `convert` to the first three inputs, as the node's attributes lay them out.
    fn with_inputs(n: &mut Node, convert: impl FnOnce(&mut Node, Self) -> Result<Value>) -> Results {
        let (x, scale, zero) = (n.input(0)?, n.input(1)?, n.optional(2));
        let block = usize::try_from(n.int("block_size")?.unwrap_or(0)).context("its block_size is negative")?;
        if block == 0 {
            let axis = n.int("axis")?.unwrap_or(1);
            let coded = Self::along(n, x, scale, zero, axis)?;
            return Ok(vec![convert(n, coded)?]);
        }
        let axis = n.axis(x, 1)?;
        let coded = Self::blocked(n, x, scale, zero, axis, block)?;
        let blocks = convert(n, coded)?;
        Ok(vec![shaped_like(n, blocks, x)?])
    }

    pub fn apply(self, n: &mut Node, op: Op) -> Result<Value> {
        // Zero points that are all zero say nothing but the type, and would hide that from the rules.
        let matters = |zero: &Value| n.constant(*zero).is_none_or(|zero| zero.to_f64().iter().any(|&zero| zero != 0.0));
        let operands = [Some(self.x), Some(self.scale), self.zero.filter(matters)];
        Ok(n.add(op, &operands)?[0])
    }
}

pub(super) fn quantize(n: &mut Node) -> Results {
    let (saturate, scale_type) = (n.flag("saturate", true)?, n[n.input(1)?].dtype);
    let precision = n.dtype("precision")?.unwrap_or(if scale_type.is_half() { scale_type } else { DType::F32 });
    let to = n.optional(2).map(|zero| n[zero].dtype).or(n.dtype("output_dtype")?).unwrap_or(DType::U8);
    Coded::with_inputs(n, |n, Coded { mut x, mut scale, zero }| {
        let overflows = !saturate && to.is_float();
        if precision != DType::F32 || overflows {
            // The division itself is rounded to that precision.
            let operands = [n.cast(x, precision)?, n.cast(scale, precision)?];
            (x, scale) = (n.apply(Op::Binary(Binary::Div), &operands)?, n.scalar(DType::F32, 1.0)?);
        }
        x = n.cast(x, DType::F32)?;
        if !overflows {
            return Coded { x, scale, zero }.apply(n, Op::Quantize(to));
        }
        let zero = zero.map(|zero| n.cast(zero, DType::F32)).transpose()?;
        x = n.maybe(Binary::Add, x, zero)?;
        n.cast(x, to)
    })
}

pub(super) fn dequantize(n: &mut Node) -> Results {
    let scale_type = n[n.input(1)?].dtype;
    let to = n.dtype("output_dtype")?.unwrap_or(if scale_type == DType::E8M0 { DType::F32 } else { scale_type });
    let values = Coded::with_inputs(n, |n, coded| coded.apply(n, Op::Dequantize))?[0];
    Ok(vec![n.cast(values, to)?])
}
