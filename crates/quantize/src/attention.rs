use anyhow::Result;
use qfuse_ir::fused::Attention;
use qfuse_ir::{Builder, Engine, Graph, NodeId, Op, Products};

/// Gives every recognised float attention these products.
pub fn attention(graph: &Graph, products: Products, engine: &dyn Engine) -> Result<Graph> {
    Builder::new(engine).rebuild(graph, |builder, node, operands| {
        let op = match graph[node].op.map_graphs(|body| attention(body, products, engine))? {
            Op::Attention(how) if how.products == Products::Float && !has_one_query(graph, node, &how) => {
                Op::Attention(Attention { products, ..how })
            }
            op => op,
        };
        builder.add(op, operands)
    })
}

/// Quantizing keys and values costs more than one query's products do.
fn has_one_query(graph: &Graph, node: NodeId, how: &Attention) -> bool {
    let source = graph.operands(node)[0].and_then(|queries| graph[queries].shape.as_ref());
    let shape = source.map(|source| how.views[0].arrange(source, |heads| [heads.count.into(), heads.width.into()]));
    shape.is_some_and(|shape| shape[shape.len() - 2].is(1))
}
