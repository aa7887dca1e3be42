use crate::{Op, Padding, Port, Tensor, Type, infer};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use petgraph::Direction::{Incoming, Outgoing};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, EdgeRef, Reversed};
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};
use std::{collections::BTreeSet, ops::Index, sync::Arc};

pub type NodeId = NodeIndex;
/// A node's operands, with `None` for the absent ones.
pub type Operands = SmallVec<[Option<Value>; 4]>;
pub type Values = SmallVec<[Value; 4]>;

/// One result of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value {
    pub node: NodeId,
    pub result: usize,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub types: Vec<Type>,
    pub origin: Origin,
    arity: usize,
}

/// Where a node came from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The ONNX nodes that it covers, by position in the file and name.
    pub nodes: BTreeSet<(u32, Arc<str>)>,
    /// The paths of the PyTorch modules that those came from, where the file says.
    pub modules: BTreeSet<Arc<str>>,
    pub rules: BTreeSet<Arc<str>>,
}

impl Origin {
    pub fn absorb(&mut self, other: &Self) {
        self.nodes.extend(other.nodes.iter().cloned());
        self.modules.extend(other.modules.iter().cloned());
        self.rules.extend(other.rules.iter().cloned());
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().map(|(_, name)| &**name)
    }

    /// The module paths, and then the names of the nodes.
    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.modules.iter().map(|module| &**module).chain(self.names())
    }

    /// The one label that says most to a user.
    pub fn title(&self) -> String {
        // A kernel may cover a node of an outer module too, such as the making of a mask.
        let is_outer = |label: &str| {
            self.modules.iter().any(|inner| inner.strip_prefix(label).is_some_and(|rest| rest.starts_with('.')))
        };
        self.labels().find(|label| !is_outer(label)).unwrap_or_default().into()
    }

    /// Names a node for a message.
    pub fn describe(&self, op: &Op) -> String {
        match self.nodes.len() {
            0 => op.name().into(),
            1 => format!("node '{}'", self.names().format("")),
            _ => format!("{} kernel of nodes '{}'", op.name(), self.names().format("', '")),
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Edge {
    result: usize,
    operand: usize,
}

/// Nodes are only ever appended, after their operands, so their order is a valid order of execution.
/// Adding a node verifies it, so every graph is well typed.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    dag: DiGraph<Node, Edge>,
    pub outputs: Vec<(String, Value)>,
    /// Set once the graph is compiled, since no pass carries it over.
    pub padding: Padding,
}

impl Graph {
    /// Appends a node as it is. Operands left off at the end are absent.
    pub fn add(&mut self, op: Op, operands: &[Option<Value>], origin: Origin) -> Result<Values> {
        let types = self.infer(&op, operands).with_context(|| origin.describe(&op))?;
        Ok(self.append(op, operands, types, origin))
    }

    pub(crate) fn infer(&self, op: &Op, operands: &[Option<Value>]) -> Result<Vec<Type>> {
        let exists =
            |value: &Value| self.dag.node_weight(value.node).is_some_and(|node| value.result < node.types.len());
        ensure!(operands.iter().flatten().all(exists), "an operand does not exist");
        let types = operands.iter().map(|operand| operand.map(|value| &self[value]));
        infer::types(op, &types.pad_using(op.arity().unwrap_or(0), |_| None).collect_vec())
    }

    pub(crate) fn append(&mut self, op: Op, operands: &[Option<Value>], types: Vec<Type>, origin: Origin) -> Values {
        let arity = op.arity().unwrap_or(operands.len());
        let node = self.dag.add_node(Node { op, types, origin, arity });
        for (operand, value) in operands.iter().enumerate() {
            if let Some(Value { node: source, result }) = *value {
                self.dag.add_edge(source, node, Edge { result, operand });
            }
        }
        self.results(node)
    }

    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = NodeId> + ExactSizeIterator + Clone + use<> {
        self.dag.node_indices()
    }

    pub fn operands(&self, node: NodeId) -> Operands {
        let mut operands: Operands = smallvec![None; self[node].arity];
        for edge in self.dag.edges_directed(node, Incoming) {
            operands[edge.weight().operand] = Some(Value { node: edge.source(), result: edge.weight().result });
        }
        operands
    }

    pub fn results(&self, node: NodeId) -> Values {
        (0..self[node].types.len()).map(|result| Value { node, result }).collect()
    }

    /// The nodes that read a value, each with the position it has among their operands.
    pub fn readers(&self, value: Value) -> impl Iterator<Item = (NodeId, usize)> {
        let edges = self.dag.edges_directed(value.node, Outgoing);
        edges
            .filter(move |edge| edge.weight().result == value.result)
            .map(|edge| (edge.target(), edge.weight().operand))
    }

    pub fn inputs(&self) -> impl Iterator<Item = (NodeId, &Port)> {
        self.nodes().filter_map(|node| if let Op::Input(port) = &self[node].op { Some((node, port)) } else { None })
    }

    pub fn output_ports(&self) -> Vec<Port> {
        self.outputs.iter().map(|(name, value)| Port { name: name.clone(), ty: self[*value].clone() }).collect()
    }

    pub fn constant(&self, value: Value) -> Option<&Tensor> {
        if let Op::Constant(tensor) = &self[value.node].op { Some(tensor) } else { None }
    }

    pub(crate) fn origin_mut(&mut self, node: NodeId) -> &mut Origin {
        &mut self.dag[node].origin
    }

    /// For each node, whether any of `values` depends on it.
    pub fn needed_by(&self, values: impl IntoIterator<Item = Value>) -> Vec<bool> {
        let mut needed = vec![false; self.dag.node_count()];
        let mut search = Dfs::empty(Reversed(&self.dag));
        search.stack.extend(values.into_iter().map(|value| value.node));
        while let Some(node) = search.next(Reversed(&self.dag)) {
            needed[node.index()] = true;
        }
        needed
    }

    /// Drops the nodes that no output needs. Inputs stay.
    pub fn pruned(&self) -> Self {
        let needed = self.needed_by(self.outputs.iter().map(|(_, value)| *value));
        let (mut graph, mut places) = (Self::default(), vec![NodeId::end(); needed.len()]);
        for node in self.nodes().filter(|&node| needed[node.index()] || matches!(self[node].op, Op::Input(_))) {
            let moved = |value: Value| Value { node: places[value.node.index()], ..value };
            let operands: Operands = self.operands(node).into_iter().map(|operand| operand.map(moved)).collect();
            let Node { op, types, origin, .. } = self[node].clone();
            graph.append(op, &operands, types, origin);
            places[node.index()] = NodeId::new(graph.dag.node_count() - 1);
        }
        let moved =
            |(name, value): &(String, Value)| (name.clone(), Value { node: places[value.node.index()], ..*value });
        graph.outputs = self.outputs.iter().map(moved).collect();
        graph
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, node: NodeId) -> &Node {
        &self.dag[node]
    }
}

impl Index<Value> for Graph {
    type Output = Type;

    fn index(&self, value: Value) -> &Type {
        &self.dag[value.node].types[value.result]
    }
}
