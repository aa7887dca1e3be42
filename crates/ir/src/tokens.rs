//! Which nodes work token by token. Values of shape `[batch, tokens, ..]` can then lose some tokens, at compile time
//! (dead rows) or in each call (padding), without a change to the others.

use crate::fused::{Ending, Form};
use crate::{Graph, NodeId, Op, Products};

/// Where the tokens lie in a node's results and operands.
pub struct TokenAxes {
    pub result: usize,
    /// `None` for an operand that is absent, or that every token reads whole. Along its axis an operand may broadcast.
    pub operands: Vec<Option<usize>>,
}

impl Graph {
    /// `None` unless each token's results come from that token's part of the operands and from the shared ones.
    /// For an attention the tokens are the queries.
    pub fn token_axes(&self, node: NodeId) -> Option<TokenAxes> {
        let (op, operands) = (&self[node].op, self.operands(node));
        let shapes = operands.iter().map(|operand| operand.map_or(Some(&[][..]), |value| self[value].shape.as_deref()));
        let (shapes, shape) = (shapes.collect::<Option<Vec<_>>>()?, self[node].types[0].shape.as_deref()?);
        let (inner, mut result, mut axes) = (shape.len().checked_sub(2)?, 1, vec![None; operands.len()]);
        // Broadcasting lines operands up by their last axes, of which `inner` follow the tokens.
        let mut align = |positions: &[usize], inner: usize| {
            positions.iter().for_each(|&at| axes[at] = shapes[at].len().checked_sub(inner + 1));
        };
        let all: Vec<usize> = (0..operands.len()).collect();
        match op {
            // One scale for the whole tensor ties all tokens together.
            _ if op.ending() == Some(Ending::Dynamic) => return None,
            Op::Unary(_) | Op::Binary(_) | Op::Cast(_) | Op::Where | Op::Chain(_) => align(&all, inner),
            Op::Quantize(_) | Op::Dequantize | Op::Concat(2..) => align(&all, inner),
            Op::Reshape => {
                let keeps = |axis: usize| shapes[0].get(axis).is_some_and(|size| size.same(&shape[axis]));
                (keeps(0) && keeps(1) && self[node].types[0].known_shape().is_some()).then(|| axes[0] = Some(1))?
            }
            Op::Slice { axis: 2.., .. } | Op::Gather(2..) => axes[0] = Some(1),
            Op::Reduce { axes: reduced, .. } if reduced.start >= 2 => axes[0] = Some(1),
            _ if inner == 0 => return None,
            Op::Softmax | Op::Normalize { .. } => align(&[0], inner),
            Op::QuantizeTokens | Op::QuantizeRotated | Op::QuantizeSymmetric | Op::QuantizeFp8 => align(&[0], inner),
            Op::Norm(_) | Op::TwinNorm(_) => align(&[0, 1, 2], inner),
            Op::Matmul if shapes[1].len() == 2 => align(&[0], inner),
            Op::Linear(how) if how.form == Form::Blocks => {
                align(&[0, 4, 5], inner + 1);
                align(&[3], inner);
            }
            Op::Linear(how) if !matches!(how.form, Form::Convolution(_)) && shapes[1].len() == 2 => {
                align(&[0, 3, 4, 5], inner)
            }
            Op::Lookup | Op::Embed(_) => {
                for table in (0..operands.len().min(12)).step_by(4) {
                    match operands[table + 1] {
                        Some(_) => align(&[table + 1], inner - 1),
                        None => align(&[table, table + 2, table + 3], inner),
                    }
                }
            }
            Op::Heads(view) if view.order == [0, 2, 1, 3] && view.group == 1 && operands[3].is_none() => {
                shapes[1..3]
                    .iter()
                    .all(|angles| angles.iter().nth_back(2).is_none_or(|heads| heads.is(1)))
                    .then_some(())?;
                align(&[1, 2], 1);
                (axes[0], result) = (Some(1), 2);
            }
            // The other products share scales between queries.
            Op::Attention(how) if matches!(how.products, Products::Float | Products::Int8) && how.merge_heads => {
                align(&[3], 1);
                axes[0] = Some(how.views[0].token_axis(0).filter(|_| inner == 1)?);
            }
            _ => return None,
        }
        Some(TokenAxes { result, operands: axes })
    }
}
