//! Cuts some nodes out of a graph, for a back end that runs only those.

use crate::{Graph, NodeId, Op, Operands, Origin, Port, Type, Value};
use std::collections::HashMap;

pub struct Part {
    /// It takes all inputs of the whole, whose sizes give its symbols their values, and then `taken`.
    pub graph: Graph,
    /// The values of other parts that it reads.
    pub taken: Vec<Value>,
    /// For each of its nodes, that of the whole.
    pub sources: Vec<NodeId>,
}

impl Graph {
    /// The graph that computes `outputs` with `nodes`, which are in order. Constants and sizes come along.
    pub fn part(&self, nodes: &[NodeId], outputs: &[Value]) -> Part {
        let (mut part, mut moved) = (Part { graph: Self::default(), taken: vec![], sources: vec![] }, HashMap::new());
        let own_inputs = self.inputs().map(|(node, _)| Value { node, result: 0 });
        own_inputs.for_each(|input| _ = part.bring(self, input, &mut moved));
        part.taken.clear();
        for &node in nodes {
            let mut bring = |operand: Option<Value>| operand.map(|value| part.bring(self, value, &mut moved));
            let operands: Operands = self.operands(node).into_iter().map(&mut bring).collect();
            let own = &self[node];
            let results = part.graph.append(own.op.clone(), &operands, own.types.clone(), own.origin.clone());
            moved.extend(self.results(node).into_iter().zip(results));
            part.sources.push(node);
        }
        let outputs = outputs.iter().enumerate();
        part.graph.outputs =
            outputs.map(|(index, &value)| (index.to_string(), part.bring(self, value, &mut moved))).collect();
        part
    }
}

impl Part {
    fn bring(&mut self, whole: &Graph, value: Value, moved: &mut HashMap<Value, Value>) -> Value {
        *moved.entry(value).or_insert_with(|| {
            let (op, ty) = match &whole[value.node].op {
                op @ (Op::Constant(_) | Op::Sizes(_)) => (op.clone(), whole[value].clone()),
                _ => {
                    self.taken.push(value);
                    let ty = Type { elements: None, ..whole[value].clone() };
                    (Op::Input(Port { name: self.sources.len().to_string(), ty: ty.clone() }), ty)
                }
            };
            self.sources.push(value.node);
            self.graph.append(op, &[], vec![ty], Origin::default())[0]
        })
    }
}
