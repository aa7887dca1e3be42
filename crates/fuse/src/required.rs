//! Fails a build whose attentions, norms or GELUs no longer fuse.

use anyhow::{Result, bail, ensure};
use qfuse_ir::fused::Norm;
use qfuse_ir::{Graph, Miss, NormKind, Op, Step, Unary};

/// What a user can require to fuse. It does not matter whether the file spells it out or has an operator for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Fusion {
    Attention,
    /// LayerNorm or RMSNorm.
    Norm,
    Gelu,
}

impl Fusion {
    /// Fails unless the graph has this fusion, and missed it nowhere.
    pub fn require(self, graph: &Graph, misses: &[Miss]) -> Result<()> {
        let missed: Vec<&Miss> = misses.iter().filter(|miss| self.rules().contains(&&*miss.rule)).collect();
        match missed[..] {
            [] => ensure!(self.is_in(graph), "{self} is required to fuse, but none was found"),
            [only] => bail!("{self} is required to fuse, but {}", only.reason),
            [first, ..] => bail!("{self} is required to fuse, but fails in {} places: {}", missed.len(), first.reason),
        }
        Ok(())
    }

    fn rules(self) -> [&'static str; 3] {
        match self {
            Self::Attention => ["attention", "qop-attention", crate::ANY_RULE],
            Self::Norm => ["layer-norm", "rms-norm", crate::ANY_RULE],
            Self::Gelu => ["gelu", "gelu-tanh", crate::ANY_RULE],
        }
    }

    fn is_in(self, graph: &Graph) -> bool {
        let mut ops = graph.nodes().map(|node| &graph[node].op);
        ops.any(|op| self.is_done_by(op) || op.bodies().iter().any(|body| self.is_in(body)))
    }

    fn is_done_by(self, op: &Op) -> bool {
        let is_gelu = |op: &Unary| matches!(op, Unary::Gelu | Unary::GeluTanh);
        match (self, op) {
            (Self::Attention, Op::Attention(_)) | (Self::Norm, Op::TwinNorm(_)) => true,
            (Self::Norm, Op::Normalize { kind, .. } | Op::Norm(Norm { kind, .. }) | Op::Embed(Norm { kind, .. })) => {
                matches!(kind, NormKind::Layer | NormKind::Rms)
            }
            (Self::Gelu, Op::Unary(op)) => is_gelu(op),
            (Self::Gelu, Op::Linear(how)) => how.activation.iter().chain(&how.last_activation).any(is_gelu),
            (Self::Gelu, Op::Chain(steps)) => steps.iter().any(|step| matches!(step, Step::Unary(op) if is_gelu(op))),
            _ => false,
        }
    }
}
