//! The definition of each fused operator, in plain ones. It is the reference in tests and the unfused baseline.

mod attention;

use crate::Binary::{Add, Mul};
use crate::DType::F32;
use crate::fused::{Ending, Form, Linear, Norm, View};
use crate::{Builder, Engine, Graph, NormKind, Op, Step, Unary, Value, Values};
use anyhow::{Context, Result};
use smallvec::smallvec;

impl Graph {
    /// The same computation with every fused operator replaced by its definition.
    pub fn unfused(&self, engine: &dyn Engine) -> Result<Self> {
        Builder::new(engine).rebuild(self, |builder, node, operands| {
            builder.origin.rules.clear();
            builder.expand(self[node].op.map_graphs(|graph| graph.unfused(engine))?, operands)
        })
    }
}

fn present<const N: usize>(operands: &[Option<Value>]) -> Result<[Value; N]> {
    let values: Vec<Value> = operands.iter().take(N).flatten().copied().collect();
    values.try_into().ok().context("an operand is missing")
}

impl Builder<'_> {
    /// Adds an operator as plain ones.
    pub fn expand(&mut self, op: Op, operands: &[Option<Value>]) -> Result<Values> {
        if let Some((body, arity, ending)) = op.before_ending() {
            let mut results = self.expand(body, &operands[..arity])?;
            results.extend(self.add(ending.op(), &[&[Some(results[0])], &operands[arity..]].concat())?);
            return Ok(results);
        }
        Ok(smallvec![match &op {
            Op::Chain(steps) => self.chain(steps, operands)?,
            Op::Heads(view) => self.heads(view, operands)?,
            Op::Lookup => self.lookup(operands)?,
            Op::Linear(how) => self.linear(how, operands)?,
            Op::Attention(how) => self.attention(how, operands)?,
            Op::Norm(how) => return self.norm(how, &operands[..3], &operands[3..]),
            Op::TwinNorm(how) => {
                let one = Op::Norm(Norm { ending: Some(Ending::Symmetric), ..how.clone() });
                let first = self.expand(one.clone(), &operands[..6])?;
                let second = self.expand(one, &[&operands[..3], &operands[6..]].concat())?;
                return Ok(smallvec![first[1], first[3], first[4], second[3], second[4]]);
            }
            Op::Embed(how) => {
                let term = |term: &[Option<Value>]| term[0].map(|_| self.lookup(term)).transpose();
                let terms = operands[..12].chunks(4).map(term).collect::<Result<Vec<_>>>()?;
                return self.norm(how, &terms, &operands[12..]);
            }
            _ => return self.add(op, operands),
        }])
    }

    fn chain(&mut self, steps: &[Step], operands: &[Option<Value>]) -> Result<Value> {
        let floats = operands.iter().flatten().map(|&operand| self.cast(operand, F32)).collect::<Result<Vec<_>>>()?;
        let (mut value, mut saved, mut rest) = (floats[0], floats[0], &floats[1..]);
        for step in steps {
            value = match *step {
                Step::Unary(op) => self.unary(op, value)?,
                Step::Binary(op) => self.binary(op, value, rest[0])?,
                Step::Reversed(op) => self.binary(op, rest[0], value)?,
                Step::Save => {
                    saved = value;
                    rest[0]
                }
                Step::Combine(op) => self.binary(op, saved, value)?,
                Step::Select => {
                    let condition = self.cast(value, crate::DType::Bool)?;
                    self.apply(Op::Where, &[condition, rest[0], rest[1]])?
                }
            };
            (value, rest) = (self.cast(value, F32)?, &rest[step.operands()..]);
        }
        Ok(value)
    }

    fn lookup(&mut self, operands: &[Option<Value>]) -> Result<Value> {
        let [table] = present(operands)?;
        let gather = |builder: &mut Self, from| {
            operands[1].map_or(Ok(from), |indices| builder.apply(Op::Gather(0), &[from, indices]))
        };
        let rows = gather(self, table)?;
        let mut chosen = |coding: Option<Value>| match coding {
            Some(each) if self.shape(each)?.iter().any(|size| !size.is(1)) => gather(self, each).map(Some),
            Some(one) => self.reshape(one, &[]).map(Some),
            None => Ok(None),
        };
        match (chosen(operands[2])?, chosen(operands[3])?) {
            (None, _) => self.cast(rows, F32),
            (scale, zero) => Ok(self.add(Op::Dequantize, &[Some(rows), scale, zero])?[0]),
        }
    }

    fn integer_product(&mut self, a: Value, b: Value, a_zero: Option<Value>, b_zero: Option<Value>) -> Result<Value> {
        let sums = self.add(Op::MatmulInteger, &[Some(a), Some(b), a_zero, b_zero])?[0];
        self.cast(sums, F32)
    }

    fn linear(&mut self, how: &Linear, operands: &[Option<Value>]) -> Result<Value> {
        let [x, mut weights] = present(operands)?;
        let (mut y, mut scales, mut weight_zeros) = (x, [operands[4], operands[6]], operands[7]);
        if how.form == Form::Blocks {
            let rows = self.add(Op::Dequantize, &[Some(x), operands[4]])?[0];
            let (columns, last) =
                (self.add(Op::Dequantize, &[Some(weights), operands[6], operands[7]])?[0], self.rank(x)? - 2);
            y = self.regroup(rows, (0..last).map(|axis| axis..axis + 1).chain(std::iter::once(last..last + 2)))?;
            (weights, scales) = (self.regroup(columns, [0..2, 2..3])?, [None; 2]);
        } else if let (Form::Nibbles, Some(multipliers)) =
            (how.form, weight_zeros.take_if(|_| how.form == Form::Nibbles))
        {
            let parts =
                [self.size_of(multipliers, 0..1)?, self.sizes([crate::NIBBLE_GROUP])?, self.size_of(weights, 1..2)?];
            let factors = [self.reshape(weights, &parts)?, self.regroup(multipliers, [0..1, 0..0, 1..2])?];
            let [codes, multipliers] = factors.map(|factor| self.cast(factor, crate::DType::I8));
            let products = self.binary(Mul, codes?, multipliers?)?;
            weights = self.regroup(products, [0..2, 2..3])?;
        } else if self[x].dtype == crate::DType::E4M3 {
            (y, weights) = (self.cast(x, F32)?, self.cast(weights, F32)?);
        }
        if how.form == Form::Transposed {
            weights = self.swap_axes(weights, 2, 1)?;
        }
        y = match (how.form, self[y].dtype) {
            (Form::Convolution(convolution), _) => {
                let sums =
                    self.add(Op::Convolve(convolution), &[Some(y), Some(weights), operands[5], weight_zeros])?[0];
                self.cast(sums, F32)?
            }
            (_, F32) => self.apply(Op::Matmul, &[y, weights])?,
            _ => self.integer_product(y, weights, operands[5], weight_zeros)?,
        };
        for (op, operand) in [(Mul, scales[0]), (Mul, scales[1]), (Add, operands[2])] {
            y = self.maybe(op, y, operand)?;
        }
        y = how.activation.map_or(Ok(y), |activation| self.unary(activation, y))?;
        y = self.maybe(Add, y, operands[3])?;
        how.last_activation.map_or(Ok(y), |activation| self.unary(activation, y))
    }

    fn heads(&mut self, view: &View, operands: &[Option<Value>]) -> Result<Value> {
        let [source] = present(operands)?;
        let mut x = self.view(view, source)?;
        if let [Some(cos), Some(sin)] = operands[1..3] {
            let [first, second] = self.halves(x)?;
            let parts = [self.unary(Unary::Neg, second)?, first];
            let turned = self.apply(Op::Concat(view.order.len() - 1), &parts)?;
            let terms = [self.binary(Mul, x, cos)?, self.binary(Mul, turned, sin)?];
            x = self.apply(Op::Binary(Add), &terms)?;
        }
        operands[3].map_or(Ok(x), |past| self.apply(Op::Concat(view.order.len() - 2), &[past, x]))
    }

    fn norm(&mut self, how: &Norm, terms: &[Option<Value>], affine: &[Option<Value>]) -> Result<Values> {
        let terms = terms.iter().flatten().map(|&term| self.cast(term, how.sum)).collect::<Result<Vec<_>>>()?;
        let mut sum = terms[1..].iter().try_fold(terms[0], |sum, &term| self.binary(Add, sum, term))?;
        if how.kind == NormKind::SiluMul {
            let [gates, values] = self.halves(sum)?;
            let gates = self.unary(Unary::Silu, gates)?;
            sum = self.binary(Mul, gates, values)?;
        }
        let wide = self.cast(sum, F32)?;
        let result = match how.kind {
            NormKind::Identity | NormKind::SiluMul => wide,
            NormKind::Softmax => self.apply(Op::Softmax, &[wide])?,
            kind => self.add(Op::Normalize { kind, epsilon: how.epsilon }, &[Some(wide), affine[0], affine[1]])?[0],
        };
        let rounded = self.cast(result, how.rounding)?;
        Ok(smallvec![self.cast(rounded, F32)?, sum, rounded])
    }

    fn halves(&mut self, x: Value) -> Result<[Value; 2]> {
        let axis = self.rank(x)? - 1;
        let (start, end) = (self.sizes([0usize])?, self.size_of(x, axis..axis + 1)?);
        let middle = self.with_number(crate::Binary::Div, end, 2.0)?;
        let slice = Op::Slice { axis, step: 1 };
        Ok([self.apply(slice.clone(), &[x, start, middle])?, self.apply(slice, &[x, middle, end])?])
    }
}
