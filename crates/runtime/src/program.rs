//! A graph flattened for execution. Values are numbered in the order in which steps give them.

use crate::cpu::{Threads, Weights};
use crate::{Cpu, ForeignKernel, Isa, plan::Plan};
use anyhow::{Context, Result};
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
    pub bodies: Vec<(Program, Arc<Plan>)>,
    pub foreign: Option<ForeignKernel>,
}

impl Program {
    pub fn new(graph: &Graph, cpu: Cpu, threads: &Threads) -> Result<Self> {
        let weights = Weights::pack(graph, cpu.isa, threads)?;
        let (mut steps, mut types) = (Vec::<Step>::new(), vec![]);
        let number = |steps: &[Step], value: Value| steps[value.node.index()].results.start + value.result;
        for id in graph.nodes() {
            let node = &graph[id];
            let mut bodies = vec![];
            for body in node.op.bodies() {
                let program = Self::new(body, cpu, threads)?;
                let plan = Plan::new(&program, &(0..body.outputs.len()).collect::<Vec<_>>());
                bodies.push((program, Arc::new(plan)));
            }
            let prepare = |foreign| cpu.fallback.context("this program was built without tract")?.prepare(foreign, cpu);
            let foreign = if let Op::Foreign(foreign) = &node.op { Some(prepare(foreign)) } else { None };
            let foreign = foreign.transpose().with_context(|| node.origin.describe(&node.op))?;
            let op = match &node.op {
                // The packed copy stands in for it, so its memory can go.
                Op::Constant(_) if weights.replaces(graph, id) => Op::Constant(Tensor::vector::<f32>(vec![])),
                op => op.clone(),
            };
            let operands =
                graph.operands(id).into_iter().map(|operand| operand.map(|value| number(&steps, value))).collect();
            let results = types.len()..types.len() + node.types.len();
            types.extend(node.types.iter().cloned());
            steps.push(Step { op, origin: node.origin.clone(), operands, results, bodies, foreign });
        }
        Ok(Self {
            isa: cpu.isa,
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
