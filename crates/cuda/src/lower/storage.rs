//! Decides which f32 values are stored in 16 bits. Unless the user asked for f16, that is only done where it is exact,
//! or where qfuse's own 8-bit rounding beside it is far coarser.

use super::Lowering;
use qfuse_ir::DType::{self, BF16, F16, F32};
use qfuse_ir::fused::{Ending, Norm};
use qfuse_ir::{NodeId, NormKind, Op, Products, Value};

/// A norm's result is kept in f16 if it cannot exceed the first, and its largest weight is not below the second.
const F16_RANGE: [f64; 2] = [6e4, 1e-2];

impl Lowering<'_> {
    pub(super) fn storage(&self, value: Value) -> DType {
        let (op, dtype) = (&self.graph[value.node].op, self.graph[value].dtype);
        if dtype != F32 || matches!(op, Op::Input(_)) || self.is_output(value) {
            return dtype;
        }
        let all_readers = |test: &dyn Fn(&Op, usize) -> bool| {
            self.readers(value).all(|(reader, position)| test(&self.graph[reader].op, position))
        };
        let is_cast_to = |half| op.ending().is_none() && all_readers(&|reader, _| *reader == Op::Cast(half));
        if let Some(half) = [F16, BF16].into_iter().find(|&half| is_cast_to(half)) {
            return half;
        }
        let has_own_ending = self.has_own_ending(value.node);
        let ends_inexactly = op.ending().is_none() || has_own_ending;
        if value.result > 0 || !ends_inexactly || !all_readers(&|reader, position| self.tolerates(reader, position)) {
            return F32;
        }
        let has_residual = matches!(op, Op::Linear(_)) && self.graph.operands(value.node)[3].is_some();
        match op {
            // A residual stream gathers many roundings.
            _ if has_residual => F32,
            Op::Linear(_) if self.multiplies_own_codes(value.node) => BF16,
            Op::Attention(how) if how.products == Products::Int8 || has_own_ending => BF16,
            Op::Linear(_) | Op::Attention(_) | Op::Norm(_) | Op::Embed(_) | Op::Normalize { .. } if self.cuda.f16 => {
                F16
            }
            Op::Norm(how) | Op::Embed(how) if has_own_ending && self.fits_f16(value, how) => F16,
            _ => F32,
        }
    }

    fn tolerates(&self, reader: &Op, position: usize) -> bool {
        match reader {
            Op::Attention(how) => {
                position < 3 && (matches!(how.products, Products::Int8 | Products::Blocks { .. }) || self.cuda.f16)
            }
            Op::Norm(how) | Op::Embed(how) => how.kind != NormKind::Softmax,
            Op::Linear(_) => self.cuda.f16,
            Op::QuantizeTokens | Op::QuantizeRotated | Op::QuantizeFp8 | Op::Heads(_) => position == 0,
            _ => false,
        }
    }

    /// Whether a node ends in a quantizer that qfuse chose, and not one that some file prescribes.
    pub(super) fn has_own_ending(&self, node: NodeId) -> bool {
        match self.graph[node].op.ending() {
            Some(Ending::PerToken | Ending::Rotated | Ending::Fp8) => true,
            Some(Ending::Static(DType::E4M3)) => self.graph.results(node).last().is_some_and(|&codes| {
                !self.is_output(codes) && self.readers(codes).all(|(reader, _)| self.multiplies_own_codes(reader))
            }),
            _ => false,
        }
    }

    /// Whether a node is a layer whose input qfuse quantized. No other layer multiplies e4m3 codes.
    fn multiplies_own_codes(&self, node: NodeId) -> bool {
        let (Op::Linear(_), [Some(codes), _, _, _, Some(scales), ..]) =
            (&self.graph[node].op, &self.graph.operands(node)[..])
        else {
            return false;
        };
        let quantizer = &self.graph[scales.node].op;
        self.graph[*codes].dtype == DType::E4M3
            || matches!(quantizer, Op::QuantizeTokens | Op::QuantizeRotated)
            || matches!(quantizer.ending(), Some(Ending::PerToken | Ending::Rotated))
    }

    /// No element of a normalised row exceeds the root of its width.
    fn fits_f16(&self, value: Value, how: &Norm) -> bool {
        let (operands, shape) = (self.graph.operands(value.node), self.graph[value].fixed_shape().unwrap_or_default());
        let largest = |from_last: usize, absent: f64| match operands[operands.len() - from_last] {
            Some(vector) => {
                self.graph.constant(vector).map(|tensor| tensor.to_f64().iter().fold(0.0, |most, x| x.abs().max(most)))
            }
            None => Some(absent),
        };
        let (Some(weight), Some(shift), Some(&width)) = (largest(3, 1.0), largest(2, 0.0), shape.last()) else {
            return false;
        };
        matches!(how.kind, NormKind::Layer | NormKind::Rms)
            && weight * (width as f64).sqrt() + shift < F16_RANGE[0]
            && weight >= F16_RANGE[1]
    }
}
