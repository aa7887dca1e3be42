//! Gives recognised float attentions quantized products.

use crate::Scales;
use anyhow::Result;
use qfuse_ir::fused::Attention;
use qfuse_ir::{Builder, Engine, Graph, Op, Products};

pub enum Scheme {
    /// Products that find their scales in each call.
    Dynamic(Products),
    Static(Scales),
}

pub(crate) fn float_attention(op: &Op) -> Option<&Attention> {
    if let Op::Attention(how @ Attention { products: Products::Float, .. }) = op { Some(how) } else { None }
}

pub fn has_float_attention(graph: &Graph) -> bool {
    graph
        .nodes()
        .map(|node| &graph[node].op)
        .any(|op| float_attention(op).is_some() || op.bodies().iter().any(has_float_attention))
}

pub fn attention(graph: &Graph, scheme: &Scheme, engine: &dyn Engine) -> Result<Graph> {
    if let Scheme::Static(scales) = scheme {
        scales.check_names(graph)?;
    }
    convert(graph, scheme, engine)
}

fn convert(graph: &Graph, scheme: &Scheme, engine: &dyn Engine) -> Result<Graph> {
    Builder::new(engine).rebuild(graph, |builder, node, operands| {
        let op = graph[node].op.map_graphs(|body| convert(body, scheme, engine))?;
        match (float_attention(&op), scheme) {
            (Some(how), Scheme::Dynamic(products)) => {
                builder.add(Op::Attention(Attention { products: *products, ..how.clone() }), operands)
            }
            (Some(how), Scheme::Static(scales)) => scales.apply(builder, how, operands),
            (None, _) => builder.add(op, operands),
        }
    })
}
