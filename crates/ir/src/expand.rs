//! The definition of each fused operator, in plain ones. It is the reference in tests and the unfused baseline.

use crate::Binary::{Add, Div, Less, Max, Mul, Sub};
use crate::DType::{F32, I8, U8};
use crate::fused::{Attention, Linear, Norm, View};
use crate::{Affine, Builder, Engine, Graph, Op, Products, Reduction, Step, Unary, Value, Values};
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
            Op::Embed(how) => {
                let term =
                    |term: &[Option<Value>]| if term[1].is_some() { self.lookup(term).map(Some) } else { Ok(term[0]) };
                let terms = operands[..12].chunks(4).map(term).collect::<Result<Vec<_>>>()?;
                return self.norm(how, &terms, &operands[12..]);
            }
            _ => return self.add(op, operands),
        }])
    }

    fn chain(&mut self, steps: &[Step], operands: &[Option<Value>]) -> Result<Value> {
        let floats = operands.iter().flatten().map(|&operand| self.cast(operand, F32)).collect::<Result<Vec<_>>>()?;
        let (mut value, mut rest) = (floats[0], &floats[1..]);
        for step in steps {
            value = match *step {
                Step::Unary(op) => self.unary(op, value)?,
                Step::Binary(op) => self.binary(op, value, rest[0])?,
                Step::Reversed(op) => self.binary(op, rest[0], value)?,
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
        let [table, indices] = present(operands)?;
        let rows = self.apply(Op::Gather(0), &[table, indices])?;
        let mut chosen = |coding: Option<Value>| match coding {
            Some(each) if self.shape(each)?.iter().any(|size| !size.is(1)) => {
                self.apply(Op::Gather(0), &[each, indices]).map(Some)
            }
            Some(one) => self.reshape(one, &[]).map(Some),
            None => Ok(None),
        };
        match (chosen(operands[2])?, chosen(operands[3])?) {
            (None, _) => Ok(rows),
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
        let [first] = present(terms)?;
        let sum = terms[1..].iter().try_fold(first, |sum, &term| self.maybe(Add, sum, term))?;
        let op = Op::Normalize { kind: how.kind, epsilon: how.epsilon };
        Ok(smallvec![self.add(op, &[Some(sum), affine[0], affine[1]])?[0], sum])
    }

    fn view(&mut self, view: &View, mut source: Value) -> Result<Value> {
        if let Some(heads) = view.heads {
            let (start, end) = (heads.first_column, heads.first_column + heads.count * heads.width);
            let (axis, start, end) = (self.rank(source)? - 1, self.sizes([start])?, self.sizes([end])?);
            let columns = self.apply(Op::Slice { axis, step: 1 }, &[source, start, end])?;
            source = self.split_last_axis(columns, heads.count, heads.width)?;
        }
        self.apply(Op::Transpose(view.order.clone()), &[source])
    }

    fn attention(&mut self, how: &Attention, operands: &[Option<Value>]) -> Result<Value> {
        let (sources, mask) = (present::<3>(operands)?, operands[3]);
        let [q, k, v] = [0, 1, 2].map(|index| self.view(&how.views[index], sources[index]));
        let (q, k, v) = (q?, k?, v?);
        let softmax = |builder: &mut Self, products: Value, scale: f32| {
            let scores = builder.with_number(Mul, products, scale)?;
            let scores = builder.maybe(Add, scores, mask)?;
            let weights = builder.apply(Op::Softmax, &[scores])?;
            if how.zero_undefined_rows { builder.zero_nan(weights) } else { Ok(weights) }
        };
        let out = match how.products {
            Products::Float => {
                let products = self.apply(Op::Matmul, &[q, k])?;
                let weights = softmax(self, products, how.scale.0)?;
                self.apply(Op::Matmul, &[weights, v])?
            }
            Products::Static { query, key, value, probability } => {
                let products = self.coded_product(q, query, k, key)?;
                let weights = softmax(self, products, how.scale.0 * query.scale.0 * key.scale.0)?;
                let sums = self.coded_product(weights, probability, v, value)?;
                self.with_number(Mul, sums, probability.scale.0 * value.scale.0)?
            }
            Products::Int8 => self.int8_attention(how, [q, k, v], mask)?,
        };
        if how.merge_heads { self.merge_heads(out) } else { Ok(out) }
    }

    fn coded_product(&mut self, a: Value, a_coding: Affine, b: Value, b_coding: Affine) -> Result<Value> {
        let mut encode = |x: Value, coding: Affine| -> Result<_> {
            let dtype = if coding.signed { I8 } else { U8 };
            let (scale, zero) = (self.scalar(F32, coding.scale.0.into())?, self.scalar(dtype, coding.zero.into())?);
            Ok((self.apply(Op::Quantize(dtype), &[x, scale, zero])?, Some(zero)))
        };
        let ((a, a_zero), (b, b_zero)) = (encode(a, a_coding)?, encode(b, b_coding)?);
        self.integer_product(a, b, a_zero, b_zero)
    }

    /// Signed codes of a matrix, and the scale of each column.
    fn quantize_columns(&mut self, x: Value) -> Result<(Value, Value)> {
        let sizes = self.unary(Unary::Abs, x)?;
        let largest = self.reduce(Reduction::Max, sizes, 2)?;
        let scale = self.with_number(Div, largest, 127.0)?;
        let scale = self.with_number(Max, scale, f32::MIN_POSITIVE)?;
        Ok((self.apply(Op::Quantize(I8), &[x, scale])?, scale))
    }

    /// `[.., 1, S]`: 1 for each key that some query can see, and 0 for the rest.
    fn visible_keys(&mut self, k: Value, mask: Value) -> Result<Value> {
        let (rank, one) = (self.rank(k)?, self.sizes([1usize])?);
        let keys = self.size_of(k, rank - 1..rank)?;
        let shape = self.apply(Op::Concat(0), &[one, keys])?;
        let mask = self.apply(Op::Expand, &[mask, shape])?;
        let highest = self.reduce(Reduction::Max, mask, 1)?;
        let below = self.binary(Sub, mask, highest)?;
        let hidden = self.with_number(Less, below, -Products::Int8.hiding_gap())?;
        let seen = self.unary(Unary::Not, hidden)?;
        let seen = self.cast(seen, F32)?;
        self.reduce(Reduction::Max, seen, 2)
    }

    fn int8_attention(&mut self, how: &Attention, [q, k, v]: [Value; 3], mask: Option<Value>) -> Result<Value> {
        let visible = mask.map(|mask| self.visible_keys(k, mask)).transpose()?;
        let k = self.maybe(Mul, k, visible)?;
        let mean = self.reduce(Reduction::Mean, k, 1)?;
        let share = visible.map(|visible| self.reduce(Reduction::Mean, visible, 1)).transpose()?;
        let mean = self.maybe(Div, mean, share)?;
        let k = self.binary(Sub, k, mean)?;
        let k = self.maybe(Mul, k, visible)?;
        let visible_rows = visible.map(|visible| self.swap_axes(visible, 2, 1)).transpose()?;
        let v = self.maybe(Mul, v, visible_rows)?;
        let ((k, k_scale), (v, v_scale)) = (self.quantize_columns(k)?, self.quantize_columns(v)?);
        let q = self.add(Op::QuantizeTokens, &[Some(q)])?;

        let mut scores = self.integer_product(q[0], k, Some(q[2]), None)?;
        let q_scale = self.with_number(Mul, q[1], how.scale.0)?;
        for (op, operand) in [(Mul, Some(q_scale)), (Mul, Some(k_scale)), (Add, mask)] {
            scores = self.maybe(op, scores, operand)?;
        }
        let peak = self.reduce(Reduction::Max, scores, 1)?;
        let scores = self.binary(Sub, scores, peak)?;
        let weights = self.unary(Unary::Exp, scores)?;
        let weights = self.with_number(Mul, weights, 255.0)?;
        let weights = self.unary(Unary::Round, weights)?;
        let inverse = self.reduce(Reduction::Sum, weights, 1)?;
        let inverse = self.unary(Unary::Reciprocal, inverse)?;
        let inverse = if how.zero_undefined_rows { self.zero_nan(inverse)? } else { inverse };
        let codes = self.cast(weights, U8)?;
        let sums = self.integer_product(codes, v, None, None)?;
        let out = self.binary(Mul, sums, inverse)?;
        self.binary(Mul, out, v_scale)
    }
}
