//! Element-wise operators, as generated lines in `map.cu`, and reductions.

use super::{Lowering, fault};
use crate::array::{Array, merged};
use crate::launch::{Launch, type_name};
use anyhow::{Result, bail};
use itertools::Itertools;
use qfuse_ir::{Binary, DType, Op, Reduction, Step};
use std::ops::Range;

const THREADS: usize = 256;

/// The type that arithmetic on `dtype` is done in.
pub(super) fn domain(dtype: DType) -> DType {
    match dtype {
        DType::F64 => dtype,
        _ if dtype.is_float() => DType::F32,
        _ => DType::I64,
    }
}

/// The name of an operator's function in `operations.cuh`.
pub(super) fn function(op: impl Into<&'static str>) -> String {
    format!("op_{}", op.into().replace('-', "_"))
}

fn chain(steps: &[Step]) -> String {
    let mut operands = (1..).map(|index| format!("READ(in{index})"));
    let mut next = || operands.next().unwrap_or_default();
    let line = |step: &Step| match *step {
        Step::Unary(op) => format!("{}(value)", function(op)),
        Step::Binary(op) => format!("{}(value, {})", function(op), next()),
        Step::Reversed(op) => format!("{}({}, value)", function(op), next()),
        Step::Select => format!("value != 0 ? {} : {}", next(), next()),
        Step::Save => format!("(saved = value, {})", next()),
        Step::Combine(op) => format!("{}(saved, value)", function(op)),
    };
    ["READ(in0)".into()].into_iter().chain(steps.iter().map(line)).join("; value = ")
}

impl Lowering<'_> {
    /// A launch that fills `out` with `expression`, in which the operands are `in0`, `in1` and so on.
    pub(super) fn mapping(&self, out: &Array, domain: DType, operands: &[Option<&Array>], expression: &str) -> Launch {
        let spread = |operand: &Option<&Array>| operand.unwrap_or(out).broadcast(&out.shape).strides;
        let strides = operands.iter().chain([&Some(out)]).map(spread).collect_vec();
        let (sizes, strides) = merged(&out.shape, &strides.iter().map(Vec::as_slice).collect_vec());
        let each = if out.count() > 8 * THREADS * self.card.multiprocessors { 4 } else { 1 };
        let launch = Launch::new("map", out.count().div_ceil(THREADS * each), THREADS)
            .alias("D", domain)
            .constant("EACH", each)
            .define("COMPUTE", format_args!("value = {expression}"))
            .int("count", out.count())
            .list("sizes", &sizes);
        let named = operands.iter().enumerate().map(|(index, array)| (format!("in{index}"), *array));
        named.chain([("out".into(), Some(out))]).zip(strides).fold(launch, |launch, ((name, array), strides)| {
            launch.pointer(&name, array).list(&format!("{name}_strides"), &strides)
        })
    }

    pub(super) fn map(&mut self, out: &Array, domain: DType, operands: &[Option<&Array>], expression: &str) {
        self.push(self.mapping(out, domain, operands, expression));
    }

    pub(super) fn dequantize(&mut self, out: &Array, [codes, scale, zero]: [Option<&Array>; 3]) {
        self.map(out, DType::F32, &[codes, scale, zero], "(READ(in0) - READ(in2)) * READ(in1)");
    }

    pub(super) fn elementwise(&mut self, op: &Op) -> Result<()> {
        let operands = (0..op.arity().unwrap_or(0)).map(|index| self.optional(index)).collect_vec();
        let (operands, from) = (operands.iter().map(Option::as_ref).collect_vec(), self.dtype(0));
        // Every kernel reads 16-bit floats as they are.
        if let (Op::Cast(to), Some(x)) = (op, operands[0])
            && x.dtype.is_half()
            && [DType::F32, x.dtype].contains(to)
        {
            self.give(0, x.clone());
            return Ok(());
        }
        let out = self.result(0)?;
        let (dtype, expression) = match op {
            Op::Cast(to) => (if to.is_float() && from == DType::U64 { DType::F64 } else { from }, chain(&[])),
            Op::Unary(op) => (from, chain(&[Step::Unary(*op)])),
            Op::Binary(Binary::Div) if !from.is_float() => {
                let checked = "READ(in1) ? READ(in0) / READ(in1) : (report_fault(p.fault, p.check, 0), 0)";
                let launch = self.mapping(&out, DType::I64, &operands, checked).pointer("fault", &fault());
                let check = self.check(None)?;
                self.push(launch.int("check", check as usize));
                return Ok(());
            }
            Op::Binary(op) => (from, chain(&[Step::Binary(*op)])),
            Op::Where => (self.dtype(1), chain(&[Step::Select])),
            Op::Chain(steps) => (DType::F32, chain(steps)),
            Op::Range => (from, "READ(in0) + op_mul(READ(in2), D(position))".into()),
            Op::Quantize(to) => (from, format!("nearest_code<{}>(READ(in0) / READ(in1), READ(in2))", type_name(*to))),
            Op::Dequantize => {
                self.dequantize(&out, [operands[0], operands[1], operands[2]]);
                return Ok(());
            }
            _ => bail!("it is not element-wise"),
        };
        let used = operands.iter().rposition(Option::is_some).filter(|_| matches!(op, Op::Chain(_)));
        self.map(&out, domain(dtype), &operands[..used.map_or(operands.len(), |last| last + 1)], &expression);
        Ok(())
    }

    pub(super) fn reduction(&mut self, reduction: Reduction, axes: Range<usize>) -> Result<()> {
        let (x, out) = (self.operand(0), self.result(0)?);
        let sizes = [&x.shape[..axes.start], &x.shape[axes.clone()], &x.shape[axes.end..]];
        self.reduce(reduction, &x.reshaped(&sizes.map(|sizes| sizes.iter().product())), &out);
        Ok(())
    }

    /// Folds the middle axis of three. Only the first may have a stride of its own.
    pub(super) fn reduce(&mut self, reduction: Reduction, x: &Array, out: &Array) {
        let (depth, inner, domain) = (x.size(2), x.size(1), domain(x.dtype));
        let end = |sign: &str| match x.dtype {
            DType::Bool => u8::from(sign == "+").to_string(),
            dtype if dtype.is_float() => format!("{sign}INFINITY"),
            dtype => format!("widen(narrow<{}>({sign}INFINITY))", type_name(dtype)),
        };
        let (fold, neutral) = match reduction {
            Reduction::Sum | Reduction::Mean => (Binary::Add, "0".into()),
            Reduction::Max => (Binary::Max, end("-")),
            Reduction::Min => (Binary::Min, end("+")),
        };
        let across = if inner > 1 || depth < 64 {
            32
        } else if depth < 2048 {
            4
        } else {
            1
        };
        let launch = Launch::new("reduce", out.count().div_ceil(across), THREADS)
            .alias("D", domain)
            .constant("ACROSS", across)
            .constant("MEAN", reduction == Reduction::Mean)
            .define("FOLD", function(fold))
            .define("NEUTRAL", neutral)
            .pointer("x", x)
            .pointer("out", out)
            .int("count", out.count())
            .int("outer_stride", x.stride(3))
            .int("depth", depth)
            .int("inner", inner);
        self.push(launch);
    }
}
