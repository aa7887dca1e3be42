//! ONNX has channels first, and our windows want them last. The transpose after a window moves down through the
//! element-wise work that follows, as the graph is built, until the next window takes it away.

use crate::{Builder, Op, Value, Values};
use anyhow::{Result, ensure};
use smallvec::smallvec;

impl Builder<'_> {
    pub fn channels_last(&mut self, image: Value) -> Result<Value> {
        if let Some(&source) = self.sources.get(&image) {
            return Ok(source);
        }
        let rank = self.rank(image)?;
        ensure!(rank >= 3, "an image has a batch, channels and at least one more axis");
        self.apply(Op::Transpose([0].into_iter().chain(2..rank).chain([1]).collect()), &[image])
    }

    pub fn channels_first(&mut self, source: Value) -> Result<Value> {
        let rank = self.rank(source)?;
        let image = self.apply(Op::Transpose([0, rank - 1].into_iter().chain(1..rank - 1).collect()), &[source])?;
        self.sources.insert(image, source);
        Ok(image)
    }

    /// The results of a node whose work can be done before the transpose of its operands.
    pub(crate) fn before_transpose(&mut self, op: &Op, operands: &[Option<Value>]) -> Result<Option<Values>> {
        let Some(&image) = operands.iter().flatten().find(|operand| self.sources.contains_key(operand)) else {
            return Ok(None);
        };
        let rank = self.rank(image)?;
        let op = match op {
            Op::Unary(_) | Op::Binary(_) | Op::Cast(_) | Op::Where | Op::Quantize(_) | Op::Dequantize => op.clone(),
            Op::Concat(1) => Op::Concat(rank - 1),
            Op::Reduce { reduction, axes } if axes.start >= 2 => {
                Op::Reduce { reduction: *reduction, axes: axes.start - 1..axes.end - 1 }
            }
            _ => return Ok(None),
        };
        let can_follow = |operand: &Value| {
            let own = self[*operand].shape.as_ref().map_or(usize::MAX, |shape| shape.len());
            own == 0
                || own == rank && self.sources.contains_key(operand)
                || own <= rank && self.constant(*operand).is_some()
        };
        if !operands.iter().flatten().all(can_follow) {
            return Ok(None);
        }
        let mut moved = |operand: Value| match self.rank(operand)? {
            0 => Ok(operand),
            own => {
                let runs = std::iter::repeat_n(0..0, rank - own).chain((0..own).map(|axis| axis..axis + 1));
                self.regroup(operand, runs).and_then(|full| self.channels_last(full))
            }
        };
        let operands =
            operands.iter().map(|operand| operand.map(&mut moved).transpose()).collect::<Result<Vec<_>>>()?;
        let result = self.add(op, &operands)?[0];
        Ok(Some(smallvec![self.channels_first(result)?]))
    }
}
