use super::present;
use crate::Binary::{Add, Div, Less, Max, Min, Mul, Sub};
use crate::DType::{Bool, E8M0, F32, I8, I64, U8};
use crate::fused::{Attention, View};
use crate::{Bend, BlockFormat, Builder, Code, Op, Products, Reduction, Role, Unary, Value, e8m0};
use anyhow::Result;

impl Builder<'_> {
    /// An attention's queries, transposed keys or values, from their source.
    pub fn view(&mut self, view: &View, mut source: Value) -> Result<Value> {
        if let Some(heads) = view.heads {
            let (start, end) = (heads.first_column, heads.first_column + heads.count * heads.width);
            let (axis, start, end) = (self.rank(source)? - 1, self.sizes([start])?, self.sizes([end])?);
            let columns = self.apply(Op::Slice { axis, step: 1 }, &[source, start, end])?;
            source = self.split_last_axis(columns, heads.count, heads.width)?;
        }
        let heads = self.apply(Op::Transpose(view.order.clone()), &[source])?;
        if view.group == 1 {
            return Ok(heads);
        }
        let rank = view.order.len();
        let spaced = self.regroup(
            heads,
            (0..rank - 2).map(|axis| axis..axis + 1).chain([0..0, rank - 2..rank - 1, rank - 1..rank]),
        )?;
        let group = self.sizes([view.group, 1, 1])?;
        let repeated = self.apply(Op::Expand, &[spaced, group])?;
        self.regroup(
            repeated,
            (0..rank - 3).map(|axis| axis..axis + 1).chain([rank - 3..rank - 1, rank - 1..rank, rank..rank + 1]),
        )
    }

    pub(super) fn attention(&mut self, how: &Attention, operands: &[Option<Value>]) -> Result<Value> {
        let (sources, mut mask) = (present::<3>(operands)?, operands[3]);
        if let Some(shown) = mask.filter(|&mask| self[mask].dtype == Bool) {
            let choices = [shown, self.scalar(F32, 0.0)?, self.scalar(F32, f64::NEG_INFINITY)?];
            mask = Some(self.apply(Op::Where, &choices)?);
        }
        let [q, k, v] = [0, 1, 2].map(|index| self.view(&how.views[index], sources[index]));
        let (q, k, v) = (q?, k?, v?);
        let out = match how.products {
            Products::Int8 => self.int8_attention(how, [q, k, v], mask)?,
            Products::Blocks { format, p_scale } => {
                let keys = self.swap_axes(k, 2, 1)?;
                let keys = self.rounded_by_block(keys, format, Role::Key)?;
                let (q, k) = (self.rounded_by_block(q, format, Role::Query)?, self.swap_axes(keys, 2, 1)?);
                let (scores, v) = (self.scores(how, q, k, mask)?, self.rounded_by_block(v, format, Role::Value)?);
                let (weights, one) = (self.exponentials(scores, p_scale.0)?, self.scalar(F32, 1.0)?);
                let weights = self.rounded(weights, format.dtype().into(), one)?;
                let total = self.reduce(Reduction::Sum, weights, 1)?;
                let weights = self.binary(Div, weights, total)?;
                let weights = self.guarded(how, weights)?;
                self.apply(Op::Matmul, &[weights, v])?
            }
            Products::Float | Products::Static(_) => {
                let coded = |builder: &mut Self, index: usize, x: Value| match (how.products, operands[4 + index]) {
                    (Products::Static(codes), Some(scale)) => builder.rounded(x, codes[index], scale),
                    _ => Ok(x),
                };
                let (q, k, v) = (coded(self, 0, q)?, coded(self, 1, k)?, coded(self, 2, v)?);
                let scores = self.scores(how, q, k, mask)?;
                let weights = self.apply(Op::Softmax, &[scores])?;
                let weights = self.guarded(how, weights)?;
                let weights = coded(self, 3, weights)?;
                self.apply(Op::Matmul, &[weights, v])?
            }
        };
        if how.merge_heads { self.merge_heads(out) } else { Ok(out) }
    }

    fn scores(&mut self, how: &Attention, q: Value, k: Value, mask: Option<Value>) -> Result<Value> {
        let products = self.apply(Op::Matmul, &[q, k])?;
        let scaled = self.with_number(Mul, products, how.scale.0)?;
        self.masked(how, scaled, mask)
    }

    fn masked(&mut self, how: &Attention, scaled: Value, mask: Option<Value>) -> Result<Value> {
        let (bent, factor) = match how.bend {
            None => return self.maybe(Add, scaled, mask),
            Some(Bend::Tanh { factor }) => (self.unary(Unary::Tanh, scaled)?, factor),
            Some(Bend::Round { code, factor }) => {
                let one = self.scalar(F32, 1.0)?;
                (self.rounded(scaled, code, one)?, factor)
            }
        };
        let bent = self.with_number(Mul, bent, factor.0)?;
        self.maybe(Add, bent, mask)
    }

    fn guarded(&mut self, how: &Attention, x: Value) -> Result<Value> {
        if how.zero_undefined_rows { self.zero_nan(x) } else { Ok(x) }
    }

    /// `top · exp(scores - their row's largest)`
    fn exponentials(&mut self, scores: Value, top: f32) -> Result<Value> {
        let peak = self.reduce(Reduction::Max, scores, 1)?;
        let scores = self.binary(Sub, scores, peak)?;
        let weights = self.unary(Unary::Exp, scores)?;
        self.with_number(Mul, weights, top)
    }

    /// Quantizes and dequantizes.
    fn rounded(&mut self, x: Value, code: Code, scale: Value) -> Result<Value> {
        let zero = (code.zero != 0).then(|| self.scalar(code.dtype, code.zero.into())).transpose()?;
        let codes = self.add(Op::Quantize(code.dtype), &[Some(x), Some(scale), zero])?[0];
        Ok(self.add(Op::Dequantize, &[Some(codes), Some(scale), zero])?[0])
    }

    /// Puts at each position the largest value of its block along an axis, which is counted from the last.
    fn block_maxima(&mut self, x: Value, from_last: usize, block: usize) -> Result<Value> {
        let (rank, zero, one) = (self.rank(x)?, self.scalar(I64, 0.0)?, self.scalar(I64, 1.0)?);
        let (axis, step) = (rank - from_last, self.scalar(I64, block as f64)?);
        let length = self.size_of(x, axis..axis + 1)?;
        let (starts, offsets) =
            (self.apply(Op::Range, &[zero, length, step])?, self.apply(Op::Range, &[zero, step, one])?);
        let starts = self.regroup(starts, [0..1, 0..0])?;
        // A short last block repeats its last element.
        let (members, last) = (self.binary(Add, starts, offsets)?, self.binary(Sub, length, one)?);
        let members = self.binary(Min, members, last)?;
        let blocks = self.apply(Op::Gather(axis), &[x, members])?;
        let maxima = self.reduce(Reduction::Max, blocks, from_last)?;
        let positions = self.apply(Op::Range, &[zero, length, one])?;
        let owners = self.binary(Div, positions, step)?;
        let (spread, shape) = (self.apply(Op::Gather(axis), &[maxima, owners])?, self.apply(Op::Shape, &[x])?);
        self.apply(Op::Reshape, &[spread, shape])
    }

    /// For an operand with one row a token.
    fn rounded_by_block(&mut self, x: Value, format: BlockFormat, role: Role) -> Result<Value> {
        let ((tokens, channels), sizes) = (format.block(role), self.unary(Unary::Abs, x)?);
        let largest = match channels {
            Some(channels) => self.block_maxima(sizes, 1, channels)?,
            None => self.reduce(Reduction::Max, sizes, 1)?,
        };
        let largest = self.block_maxima(largest, 2, tokens)?;
        let (code, one) = (format.dtype().into(), self.scalar(F32, 1.0)?);
        if format != BlockFormat::Mxfp8 {
            let (top, guarded) =
                (self.scalar(F32, format.top().into())?, self.with_number(Add, largest, BlockFormat::GUARD)?);
            let factor = self.binary(Div, top, guarded)?;
            let (scaled, scale) = (self.binary(Mul, x, factor)?, self.unary(Unary::Reciprocal, factor)?);
            let codes = self.rounded(scaled, code, one)?;
            return self.binary(Mul, codes, scale);
        }
        let above = self.cast(largest, E8M0)?;
        let above = self.cast(above, F32)?;
        let (is_above, below) = (self.binary(Less, largest, above)?, self.with_number(Mul, above, 0.5)?);
        let floor = self.apply(Op::Where, &[is_above, below, above])?;
        let scale = self.with_number(Div, floor, format.top())?;
        let scale = self.with_number(Max, scale, e8m0::decode(0))?;
        self.rounded(x, code, scale)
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
        // Under a bend the softmax would notice the shift.
        let k = self.maybe(Sub, k, how.bend.is_none().then_some(mean))?;
        let k = self.maybe(Mul, k, visible)?;
        let visible_rows = visible.map(|visible| self.swap_axes(visible, 2, 1)).transpose()?;
        let v = self.maybe(Mul, v, visible_rows)?;
        let ((k, k_scale), (v, v_scale)) = (self.quantize_columns(k)?, self.quantize_columns(v)?);
        let q = self.add(Op::QuantizeTokens, &[Some(q)])?;

        let mut scores = self.integer_product(q[0], k, Some(q[2]), None)?;
        let q_scale = self.with_number(Mul, q[1], how.scale.0)?;
        for scale in [q_scale, k_scale] {
            scores = self.binary(Mul, scores, scale)?;
        }
        let scores = self.masked(how, scores, mask)?;
        let weights = self.exponentials(scores, 255.0)?;
        let weights = self.unary(Unary::Round, weights)?;
        let inverse = self.reduce(Reduction::Sum, weights, 1)?;
        let inverse = self.unary(Unary::Reciprocal, inverse)?;
        let inverse = self.guarded(how, inverse)?;
        let codes = self.cast(weights, U8)?;
        let sums = self.integer_product(codes, v, None, None)?;
        let out = self.binary(Mul, sums, inverse)?;
        self.binary(Mul, out, v_scale)
    }
}
