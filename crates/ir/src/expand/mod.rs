//! The definition of each fused operator, in plain ones. It is the reference in tests and the unfused baseline.

mod attention;

use crate::Binary::{Add, Mul};
use crate::DType::F32;
use crate::fused::{Ending, Linear, Norm};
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
    fn expand(&mut self, op: Op, operands: &[Option<Value>]) -> Result<Values> {
        if let Some((body, arity, ending)) = op.before_ending() {
            let mut results = self.expand(body, &operands[..arity])?;
            results.extend(self.add(ending.op(), &[&[Some(results[0])], &operands[arity..]].concat())?);
            return Ok(results);
        }
        Ok(smallvec![match &op {
            Op::Chain(steps) => self.chain(steps, operands)?,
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
        let [x, weights] = present(operands)?;
        let mut y = match self[x].dtype {
            F32 => self.apply(Op::Matmul, &[x, weights])?,
            _ => self.integer_product(x, weights, operands[5], operands[7])?,
        };
        for (op, operand) in [(Mul, 4), (Mul, 6), (Add, 2)] {
            y = self.maybe(op, y, operands[operand])?;
        }
        y = how.activation.map_or(Ok(y), |activation| self.unary(activation, y))?;
        self.maybe(Add, y, operands[3])
    }

    fn norm(&mut self, how: &Norm, terms: &[Option<Value>], affine: &[Option<Value>]) -> Result<Values> {
        let terms = terms.iter().flatten().map(|&term| self.cast(term, how.sum)).collect::<Result<Vec<_>>>()?;
        let mut sum = terms[1..].iter().try_fold(terms[0], |sum, &term| self.binary(Add, sum, term))?;
        if how.kind == NormKind::SiluMul {
            sum = self.silu_mul(sum)?;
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

    fn silu_mul(&mut self, x: Value) -> Result<Value> {
        let axis = self.rank(x)? - 1;
        let (start, end) = (self.sizes([0usize])?, self.size_of(x, axis..axis + 1)?);
        let middle = self.with_number(crate::Binary::Div, end, 2.0)?;
        let gates = self.apply(Op::Slice { axis, step: 1 }, &[x, start, middle])?;
        let values = self.apply(Op::Slice { axis, step: 1 }, &[x, middle, end])?;
        let gates = self.unary(Unary::Silu, gates)?;
        self.binary(Mul, gates, values)
    }
}
