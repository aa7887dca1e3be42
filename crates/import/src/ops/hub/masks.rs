//! Masks made of positions and lengths. All broadcast against scores of shape `[B, H, queries, keys]`.

use crate::node::Node;
use crate::ops::positions::positions;
use anyhow::Result;
use qfuse_ir::{Binary, DType, Op, Value};

/// One integer for each of `like`'s sequences, as int64 of shape `[B, 1, 1, 1]`.
pub(super) fn per_sequence(n: &mut Node, integers: Value, like: Value) -> Result<Value> {
    let parts = [n.size_of(like, 0..1)?, n.sizes([1usize; 3])?];
    let wide = n.cast(integers, DType::I64)?;
    n.reshape(wide, &parts)
}

/// 0 where `allowed`, and `fill` elsewhere.
pub(super) fn additive(n: &mut Node, allowed: Value, fill: f32) -> Result<Value> {
    let operands = [allowed, n.scalar(DType::F32, 0.0)?, n.scalar(DType::F32, fill.into())?];
    n.apply(Op::Where, &operands)
}

/// Joins the parts that are present.
pub(super) fn join(n: &mut Node, op: Binary, parts: impl IntoIterator<Item = Option<Value>>) -> Result<Option<Value>> {
    let mut parts = parts.into_iter().flatten();
    parts.next().map(|first| parts.try_fold(first, |joined, part| n.binary(op, joined, part))).transpose()
}

/// The keys that each query may see.
#[derive(Default)]
pub(super) struct Band {
    /// The position of the first query among the keys.
    pub offset: Option<Value>,
    /// How far a key may lie before its query.
    pub before: Option<usize>,
    /// How far a key may lie after its query: 0 is causal.
    pub after: Option<usize>,
    /// How many of the keys are not padding.
    pub length: Option<Value>,
}

impl Band {
    /// Booleans, unless every key is allowed.
    pub fn allowed(&self, n: &mut Node, q: Value, k: Value) -> Result<Option<Value>> {
        let (rows, columns) = (positions(n, q, 2)?, positions(n, k, 2)?);
        let rows = n.regroup(rows, [0..1, 0..0])?;
        let rows = n.maybe(Binary::Add, rows, self.offset)?;
        let mut within = |reach: Option<usize>, earlier: Value, later: Value| {
            let Some(reach) = reach else { return Ok(None) };
            // A reach near the largest integer must not overflow.
            let reach = (reach > 0).then(|| n.sizes([reach.min(i32::MAX as usize)])).transpose()?;
            let furthest = n.maybe(Binary::Add, earlier, reach)?;
            n.binary(Binary::LessOrEqual, later, furthest).map(Some)
        };
        let sides = [within(self.before, columns, rows)?, within(self.after, rows, columns)?];
        let real = self.length.map(|length| n.binary(Binary::Less, columns, length)).transpose()?;
        join(n, Binary::And, sides.into_iter().chain([real]))
    }

    /// `given`, with -∞ added outside the band.
    pub fn bias(&self, n: &mut Node, q: Value, k: Value, given: Option<Value>) -> Result<Option<Value>> {
        let own = self.allowed(n, q, k)?.map(|allowed| additive(n, allowed, f32::NEG_INFINITY)).transpose()?;
        join(n, Binary::Add, [own, given])
    }
}
