//! A graph flattened for execution. Values are numbered in the order in which steps give them.

use crate::cpu::{Threads, Weights};
use crate::{Isa, plan::Plan};
use anyhow::Result;
use qfuse_ir::{Graph, Op, Origin, Port, Tensor, Type, Value};
use smallvec::SmallVec;
use std::{ops::Range, sync::Arc};

pub(crate) struct Program {
    pub isa: Isa,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub output_values: Vec<usize>,
    /// One for each node of the graph.
    pub steps: Vec<Step>,
    pub types: Vec<Type>,
    pub weights: Weights,
}

pub(crate) struct Step {
    pub op: Op,
    pub origin: Origin,
    pub operands: SmallVec<[Option<usize>; 4]>,
    pub results: Range<usize>,
    /// The two bodies of an `If`.
    pub branches: Vec<(Program, Arc<Plan>)>,
}

impl Program {
    pub fn new(graph: &Graph, isa: Isa, threads: &Threads) -> Result<Self> {
        let weights = Weights::pack(graph, isa, threads)?;
        let (mut steps, mut types) = (Vec::<Step>::new(), vec![]);
        let number = |steps: &[Step], value: Value| steps[value.node.index()].results.start + value.result;
        for id in graph.nodes() {
            let node = &graph[id];
            let mut branches = vec![];
            let op = match &node.op {
                // The packed copy stands in for it, so its memory can go.
                Op::Constant(_) if weights.replaces(graph, id) => Op::Constant(Tensor::vector::<f32>(vec![])),
                Op::If(bodies) => {
                    for body in bodies.0.iter() {
                        let program = Self::new(body, isa, threads)?;
                        let plan = Plan::new(&program, &(0..body.outputs.len()).collect::<Vec<_>>());
                        branches.push((program, Arc::new(plan)));
                    }
                    node.op.clone()
                }
                op => op.clone(),
            };
            let operands =
                graph.operands(id).into_iter().map(|operand| operand.map(|value| number(&steps, value))).collect();
            let results = types.len()..types.len() + node.types.len();
            types.extend(node.types.iter().cloned());
            steps.push(Step { op, origin: node.origin.clone(), operands, results, branches });
        }
        Ok(Self {
            isa,
            inputs: graph.inputs().map(|(_, port)| port.clone()).collect(),
            outputs: graph
                .outputs
                .iter()
                .map(|(name, value)| Port { name: name.clone(), ty: graph[*value].clone() })
                .collect(),
            output_values: graph.outputs.iter().map(|(_, value)| number(&steps, *value)).collect(),
            steps,
            types,
            weights,
        })
    }
}
