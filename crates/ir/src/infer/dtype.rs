//! Which operands each operator needs, of which element types, and the element types of its results.

use crate::DType::{self, Bool, F32, I8, I32, I64, U8};
use crate::fused::{Form, Norm};
use crate::window::Pooling;
use crate::{Bend, Binary, Graph, NormKind, Op, Products, Reduction, Step, Unary};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

struct Operands<'a>(&'a [Option<DType>]);

impl Operands<'_> {
    fn any(&self, index: usize) -> Result<DType> {
        self.0.get(index).copied().flatten().with_context(|| format!("operand {index} is missing"))
    }

    fn such_that(&self, index: usize, allowed: impl Fn(DType) -> bool) -> Result<DType> {
        let dtype = self.any(index)?;
        ensure!(allowed(dtype), "operand {index} has type {}, which is not supported there", dtype.onnx_name());
        Ok(dtype)
    }

    fn exactly(&self, index: usize, wanted: DType) -> Result<DType> {
        let dtype = self.any(index)?;
        ensure!(dtype == wanted, "operand {index} has type {}, not {}", dtype.onnx_name(), wanted.onnx_name());
        Ok(dtype)
    }

    fn optional(&self, indices: impl IntoIterator<Item = usize>, wanted: DType) -> Result<()> {
        indices
            .into_iter()
            .filter(|&index| self.0[index].is_some())
            .try_for_each(|index| self.exactly(index, wanted).map(drop))
    }

    fn absent(&self, mut indices: std::ops::Range<usize>) -> Result<()> {
        indices.try_for_each(|index| if self.0[index].is_none() { Ok(()) } else { bail!("operand {index} is unused") })
    }

    /// The four operands of a lookup from `first` on, whose indices may be absent.
    fn lookup(&self, first: usize) -> Result<()> {
        self.0[first + 1].map(|_| self.such_that(first + 1, is_index)).transpose()?;
        if !self.any(first)?.is_byte_code() {
            return self.such_that(first, is_row_type).and(self.absent(first + 2..first + 4));
        }
        self.exactly(first + 2, F32)?;
        if self.any(first)?.is_integer() {
            self.optional([first + 3], self.any(first)?)
        } else {
            self.absent(first + 3..first + 4)
        }
    }

    /// Three plain terms, and f32 operands after them.
    fn terms(&self) -> Result<()> {
        let terms = (0..3).filter(|&index| index == 0 || self.0[index].is_some());
        terms.into_iter().try_for_each(|index| self.such_that(index, is_row_type).map(drop))?;
        self.optional(3..self.0.len(), F32)
    }
}

fn is_row_type(dtype: DType) -> bool {
    dtype == F32 || dtype.is_half()
}

/// The results of a norm whose terms after the first, weight and shift are `extras`.
fn norm(how: &Norm, extras: [Option<DType>; 4]) -> Result<Vec<DType>> {
    ensure!(is_row_type(how.sum) && is_row_type(how.rounding), "a norm works on f32, f16 or bf16");
    let is_plain = extras[2..] == [None; 2];
    let fits = match how.kind {
        NormKind::Layer | NormKind::Rms => true,
        NormKind::SiluMul => extras == [None; 4] && how.rounding == how.sum,
        NormKind::Identity | NormKind::Softmax => is_plain && how.rounding == F32,
    };
    ensure!(fits, "its operands do not fit its kind");
    Ok(vec![F32, how.sum, how.rounding])
}

/// The element types of a graph's inputs and outputs.
fn signature(graph: &Graph) -> (Vec<Option<DType>>, Vec<Option<DType>>) {
    let inputs = graph.inputs().map(|(_, port)| Some(port.ty.dtype));
    (inputs.collect(), graph.outputs.iter().map(|(_, value)| Some(graph[*value].dtype)).collect())
}

fn is_index(dtype: DType) -> bool {
    matches!(dtype, I32 | I64)
}

pub(super) fn dtypes(op: &Op, operands: &[Option<DType>]) -> Result<Vec<DType>> {
    if let Some((body, arity, ending)) = op.before_ending() {
        let own = dtypes(&body, &operands[..arity])?;
        let codes = dtypes(&ending.op(), &[&[Some(own[0])], &operands[arity..]].concat())?;
        ensure!(codes[0].is_byte_code(), "an ending gives 8-bit codes");
        return Ok([own, codes].concat());
    }
    let of = Operands(operands);
    op.size_operands().try_for_each(|index| of.such_that(index, DType::is_integer).map(drop))?;
    if matches!(op, Op::Unary(_) | Op::Binary(_) | Op::Reduce { .. } | Op::Range) {
        of.such_that(0, |dtype| dtype != DType::U64)?;
    }
    let dtype = match op {
        Op::Input(port) => port.ty.dtype,
        Op::Constant(tensor) => tensor.dtype(),
        Op::Sizes(sizes) => sizes.dtype,
        Op::Shape => of.any(0).and(Ok(I64))?,
        Op::Cast(to) => of.any(0).and(Ok(*to))?,
        Op::Where => of.exactly(0, Bool).and(of.exactly(2, of.any(1)?))?,
        Op::Range | Op::Reshape | Op::Expand | Op::Transpose(_) | Op::Slice { .. } => of.any(0)?,
        Op::Concat(_) => (0..operands.len()).try_fold(of.any(0)?, |dtype, index| of.exactly(index, dtype))?,
        Op::Gather(_) => of.such_that(1, is_index).and(of.any(0))?,
        Op::Reduce { reduction, .. } => {
            of.such_that(0, |x| x != Bool || matches!(reduction, Reduction::Max | Reduction::Min))?
        }
        Op::Unary(Unary::Not) => of.exactly(0, Bool)?,
        Op::Unary(op) => {
            let x = of.such_that(0, |x| x.is_float() || x.is_integer() && op.takes_integers())?;
            if op.gives_bool() { Bool } else { x }
        }
        Op::Binary(Binary::And | Binary::Or) => of.exactly(0, Bool).and(of.exactly(1, Bool))?,
        Op::Binary(op) => {
            let x = of.exactly(1, of.any(0)?)?;
            if op.gives_bool() { Bool } else { x }
        }
        Op::Softmax => of.exactly(0, F32)?,
        Op::Normalize { kind, .. } => {
            ensure!(matches!(kind, NormKind::Layer | NormKind::Rms), "it is no norm");
            of.optional(1..3, F32).and(of.exactly(0, F32))?
        }
        Op::Matmul => of.exactly(0, F32).and(of.exactly(1, F32))?,
        Op::Convolve(_) if of.any(0)? == F32 => of.exactly(1, F32).and(of.absent(2..4)).and(Ok(F32))?,
        Op::Pool { pooling, .. } => of.such_that(0, |x| x == F32 || x.is_byte_integer() && *pooling == Pooling::Max)?,
        Op::Heads(_) => {
            ensure!(operands[1] == operands[2], "it needs both cosines and sines");
            of.optional(1..4, F32).and(of.exactly(0, F32))?
        }
        Op::MatmulInteger | Op::Convolve(_) => {
            of.optional([2], of.such_that(0, DType::is_byte_integer)?)?;
            of.optional([3], of.such_that(1, DType::is_byte_integer)?).and(Ok(I32))?
        }
        Op::Quantize(to) => {
            ensure!(to.code_range().is_some(), "codes of type {} are not supported", to.onnx_name());
            of.exactly(0, F32).and(of.exactly(1, F32)).and(of.optional([2], *to)).and(Ok(*to))?
        }
        Op::Dequantize => of
            .optional([2], of.such_that(0, |codes| codes == I32 || codes.code_range().is_some())?)
            .and(of.exactly(1, F32))?,
        Op::DynamicQuantize | Op::QuantizeTokens | Op::QuantizeRotated => {
            return of.exactly(0, F32).and(of.optional(1..operands.len(), F32)).and(Ok(vec![U8, F32, U8]));
        }
        Op::QuantizeSymmetric => return of.exactly(0, F32).and(of.optional([1], F32)).and(Ok(vec![I8, F32])),
        Op::QuantizeFp8 => return of.exactly(0, F32).and(Ok(vec![DType::E4M3, F32])),
        Op::If(bodies) => {
            of.exactly(0, Bool)?;
            let [then, otherwise] = &bodies.0.iter().map(signature).collect_vec()[..] else {
                bail!("it needs two bodies")
            };
            ensure!(then == otherwise && then.0 == operands[1..], "its branches differ in their types");
            return Ok(then.1.iter().flatten().copied().collect());
        }
        Op::Loop { body, carried } => {
            let [(inputs, outputs)] = &body.0.iter().map(signature).collect_vec()[..] else {
                bail!("it needs one body")
            };
            let passed = operands.get(2..).context("operands are missing")?;
            of.optional([0], I64).and(of.optional([1], Bool))?;
            let takes = *inputs == [&[Some(I64), Some(Bool)], passed].concat();
            let gives =
                passed.get(..*carried).is_some_and(|carried| outputs.starts_with(&[&[Some(Bool)], carried].concat()));
            ensure!(takes && gives, "its body does not take and give the types that it carries");
            return Ok(outputs[1..].iter().flatten().copied().collect());
        }
        Op::Foreign(foreign) => return Ok(foreign.results.iter().map(|ty| ty.dtype).collect()),
        Op::Chain(steps) => {
            let nesting = steps.iter().filter(|step| matches!(step, Step::Save | Step::Combine(_)));
            ensure!(
                nesting.enumerate().all(|(index, step)| (*step == Step::Save) == (index % 2 == 0)),
                "it combines what it has not saved"
            );
            let used = 1 + steps.iter().map(|step| step.operands()).sum::<usize>();
            (0..used).try_for_each(|index| of.any(index).map(drop))?;
            of.absent(used..operands.len()).and(Ok(F32))?
        }
        Op::Lookup => of.any(1).and(of.lookup(0)).and(Ok(F32))?,
        Op::Linear(how) => {
            if how.form == Form::Blocks {
                of.exactly(4, F32).and(of.exactly(6, F32)).and(of.absent(5..6))?;
            }
            if how.form == Form::Nibbles {
                [(0, U8), (1, DType::I4), (5, U8), (6, F32), (7, U8)]
                    .into_iter()
                    .try_for_each(|(index, dtype)| of.exactly(index, dtype).map(drop))?;
            } else if of.any(0)? == F32 {
                of.exactly(1, F32).and(of.absent(4..8))?;
            } else if of.any(0)? == DType::E4M3 && how.form != Form::Blocks {
                of.exactly(1, DType::E4M3).and(of.absent(5..6)).and(of.absent(7..8))?;
            } else {
                dtypes(&Op::MatmulInteger, &[0, 1, 5, 7].map(|index| operands[index]))?;
            }
            of.optional([2, 3, 4, 6], F32).and(Ok(F32))?
        }
        Op::Norm(how) => return of.terms().and(norm(how, [1, 2, 3, 4].map(|index| operands[index]))),
        Op::TwinNorm(how) => {
            ensure!(matches!(how.kind, NormKind::Layer | NormKind::Rms) && how.ending.is_none(), "it is no plain norm");
            return of.terms().and(norm(how, [None; 4])).and(Ok(vec![how.sum, I8, F32, I8, F32]));
        }
        Op::Embed(how) => {
            for term in [0, 4, 8] {
                if term == 0 || operands[term].is_some() { of.lookup(term) } else { of.absent(term..term + 4) }?;
            }
            return of.optional(12..14, F32).and(norm(how, [4, 8, 12, 13].map(|index| operands[index])));
        }
        Op::Attention(how) => {
            let (is_valid, scales) = match how.products {
                Products::Static(codes) => (codes.iter().all(|code| code.is_valid()), 4),
                Products::Blocks { format, p_scale } => (format.allows_p_scale(p_scale.0), 0),
                _ => (true, 0),
            };
            ensure!(
                is_valid && !matches!(how.bend, Some(Bend::Round { code, .. }) if !code.is_valid()),
                "its codes or its p_scale are not valid"
            );
            (0..3).chain(4..4 + scales).try_for_each(|index| of.exactly(index, F32).map(drop))?;
            of.optional([3], if operands[3] == Some(Bool) { Bool } else { F32 })
                .and(of.absent(4 + scales..8))
                .and(Ok(F32))?
        }
    };
    Ok(vec![dtype])
}
