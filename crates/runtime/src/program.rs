//! A graph flattened for execution. Values are numbered in the order in which steps give them.

use crate::cpu::{Threads, Weights};
use crate::{Cpu, ForeignKernel, Isa, plan::Plan};
use anyhow::{Context, Result};
use itertools::Itertools;
use qfuse_ir::padding::{Packing, Role};
use qfuse_ir::{Graph, NodeId, Op, Origin, Padding, Port, Tensor, Type, Value};
use smallvec::SmallVec;
use std::{ops::Range, sync::Arc};

pub(crate) struct Program {
    pub isa: Isa,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub input_values: Vec<usize>,
    pub output_values: Vec<usize>,
    /// One for each node of the graph. Those that decide which tokens are packed come first.
    pub steps: Vec<Step>,
    pub types: Vec<Type>,
    pub weights: Weights,
    /// For each value, its token axis if calls may pack it.
    pub packed: Vec<Option<usize>>,
    pub padding: Padding,
}

pub(crate) struct Step {
    /// Its index in the graph.
    pub node: usize,
    pub op: Op,
    pub role: Option<Role>,
    pub origin: Origin,
    pub operands: SmallVec<[Option<usize>; 4]>,
    /// For an attention's keys and values, the inputs that their first tokens were copied from.
    pub pasts: [Option<usize>; 2],
    pub results: Range<usize>,
    pub bodies: Vec<(Program, Arc<Plan>)>,
    pub foreign: Option<ForeignKernel>,
}

/// The input that an attention's operand lengthens by some tokens. An input lives as long as the call.
fn past_of(graph: &Graph, node: NodeId, position: usize) -> Option<Value> {
    let Op::Attention(how) = &graph[node].op else { return None };
    let (view, source) = (&how.views[position], graph.operands(node)[position]?.node);
    let keeps_rows = view.heads.is_none() && view.order[view.order.len() - position] == view.order.len() - 2;
    let past = matches!(graph[source].op, Op::Heads(_)).then(|| graph.operands(source)[3])??;
    (keeps_rows && matches!(graph[past.node].op, Op::Input(_))).then_some(past)
}

impl Program {
    pub fn new(graph: &Graph, cpu: Cpu, threads: &Threads) -> Result<Self> {
        let weights = Weights::pack(graph, cpu.isa, threads)?;
        let (mut steps, mut types) = (Vec::<Step>::new(), vec![]);
        let packing = (graph.padding != Padding::Keep).then(|| Packing::of(graph).ok()).flatten();
        let is_late = |node: &NodeId| {
            !matches!(graph[*node].op, Op::Input(_))
                && packing.as_ref().is_some_and(|packing| !packing.decides[node.index()])
        };
        let (mut firsts, mut packed) = (vec![0; graph.nodes().len()], vec![]);
        let number = |firsts: &[usize], value: Value| firsts[value.node.index()] + value.result;
        for id in graph.nodes().sorted_by_key(is_late) {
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
                graph.operands(id).into_iter().map(|operand| operand.map(|value| number(&firsts, value))).collect();
            let pasts = [1, 2].map(|position| past_of(graph, id, position).map(|value| number(&firsts, value)));
            let results = types.len()..types.len() + node.types.len();
            types.extend(node.types.iter().cloned());
            firsts[id.index()] = results.start;
            let role = packing.as_ref().and_then(|packing| packing.roles[id.index()].clone());
            packed.resize(types.len(), role.as_ref().and_then(|role| role.packed));
            steps.push(Step {
                node: id.index(),
                op,
                role,
                origin: node.origin.clone(),
                operands,
                pasts,
                results,
                bodies,
                foreign,
            });
        }
        Ok(Self {
            isa: cpu.isa,
            inputs: graph.inputs().map(|(_, port)| port.clone()).collect(),
            outputs: graph.output_ports(),
            input_values: graph.inputs().map(|(node, _)| firsts[node.index()]).collect(),
            output_values: graph.outputs.iter().map(|(_, value)| number(&firsts, *value)).collect(),
            steps,
            types,
            weights,
            packed,
            padding: graph.padding,
        })
    }
}
