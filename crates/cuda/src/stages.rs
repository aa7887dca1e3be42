//! Decides which nodes run on the GPU, and cuts a graph into stages that take turns with the CPU.

use itertools::Itertools;
use qfuse_ir::{Graph, NodeId, Op, Part, Value};

pub(crate) struct Stage {
    pub on_gpu: bool,
    pub part: Part,
    /// The values of the whole that its outputs are.
    pub given: Vec<Value>,
}

/// Where a graph runs under the CUDA target.
pub struct Placement {
    /// For each node, its stage. Odd ones are on the GPU. Inputs, constants and sizes have none.
    stages: Vec<Option<usize>>,
}

/// A value that each call moves between the host and the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Transfer {
    pub value: Value,
    pub to_gpu: bool,
}

impl Placement {
    pub fn new(graph: &Graph) -> Self {
        // For each node, whether the shapes of a stage's inputs decide its results.
        let (mut stages, mut follows_shapes) = (Vec::<Option<usize>>::new(), Vec::<bool>::new());
        for node in graph.nodes() {
            let (op, operands) = (&graph[node].op, graph.operands(node));
            let follows = |value: &Value| follows_shapes[value.node.index()];
            // A stage's sizes are fixed before it runs, so data that decides one must come from an earlier stage.
            let earliest = operands.iter().enumerate().filter_map(|(position, operand)| {
                let stage = stages[operand.as_ref()?.node.index()]?;
                Some(stage + usize::from(op.size_operands().contains(&position) && !follows(operand.as_ref()?)))
            });
            let (earliest, on_gpu) = (earliest.max().unwrap_or(0), !op.sizes_itself());
            let is_source = matches!(op, Op::Input(_) | Op::Constant(_) | Op::Sizes(_));
            let own =
                *op == Op::Shape || on_gpu && !matches!(op, Op::Input(_)) && operands.iter().flatten().all(follows);
            stages.push((!is_source).then_some(earliest + (earliest + usize::from(on_gpu)) % 2));
            follows_shapes.push(own);
        }
        Self { stages }
    }

    pub fn is_on_gpu(&self, node: NodeId) -> bool {
        self.stages[node.index()].is_some_and(|stage| stage % 2 == 1)
    }

    /// The stages that compute some values, in order. Those that no node computes come out of the last.
    pub(crate) fn stages(&self, graph: &Graph, outputs: &[Value]) -> Vec<Stage> {
        let (needed, stage_of) = (graph.needed_by(outputs.iter().copied()), |node: NodeId| self.stages[node.index()]);
        let placed = graph.nodes().filter(|node| needed[node.index()]).filter_map(|node| Some((stage_of(node)?, node)));
        let mut stages = placed.into_group_map().into_iter().sorted().collect_vec();
        if stages.is_empty() {
            stages.push((0, vec![]));
        }
        let last = stages[stages.len() - 1].0;
        let stage = |(stage, nodes): (usize, Vec<NodeId>)| {
            let is_read_later = |&value: &Value| {
                !outputs.contains(&value)
                    && graph.readers(value).any(|(reader, _)| needed[reader.index()] && stage_of(reader) != Some(stage))
            };
            let own = outputs.iter().copied().filter(|value| stage_of(value.node).unwrap_or(last) == stage);
            let given =
                own.chain(nodes.iter().flat_map(|&node| graph.results(node)).filter(is_read_later)).collect_vec();
            Stage { on_gpu: stage % 2 == 1, part: graph.part(&nodes, &given), given }
        };
        stages.into_iter().map(stage).collect()
    }

    /// In the order of a call.
    pub fn copies(&self, graph: &Graph) -> Vec<Transfer> {
        let stages = self.stages(graph, &graph.outputs.iter().map(|(_, value)| *value).collect_vec());
        let copies = |Stage { part, given, .. }: &Stage| {
            let inputs = graph.inputs().map(|(node, _)| Value { node, result: 0 }).chain(part.taken.iter().copied());
            let is_read = |node| part.graph.readers(Value { node, result: 0 }).next().is_some();
            let own = part.graph.inputs().zip(crate::fixed::sizing_inputs(&part.graph));
            let taken = inputs.zip(own).filter(|(_, ((node, _), decides_sizes))| is_read(*node) && !decides_sizes);
            let given = given.iter().map(|&value| Transfer { value, to_gpu: false });
            taken.map(|(value, _)| Transfer { value, to_gpu: true }).chain(given).collect_vec()
        };
        stages.iter().filter(|stage| stage.on_gpu).flat_map(copies).collect()
    }
}
