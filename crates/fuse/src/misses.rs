//! Records why a rule that matched was not used: a guard failed, or extraction turned the fusion down.
//!
//! A reason puts what it says of one model, such as a node's name, in single quotes. Two exports' reasons are
//! compared without that.

use egg::Id;
use indexmap::IndexMap;
use itertools::Itertools;
use qfuse_ir::{Graph, Miss, NodeId, Op, Origin, Value};
use std::collections::HashMap;

/// The matches of the rules that users look for, by rule and by the class that they would replace.
#[derive(Default)]
pub(crate) struct Attempts(IndexMap<(&'static str, Id), Vec<Attempt>>);

pub(crate) struct Attempt {
    /// Of all the operators that matched.
    pub origin: Origin,
    /// The classes of the values that fusing would do away with, operands first.
    pub inner: Vec<Id>,
    /// The guard's, if it had one.
    pub objection: Option<String>,
}

/// What a stage extracted.
pub(crate) struct Extracted<'a> {
    pub graph: &'a Graph,
    pub outputs: &'a [(String, Value)],
    /// Where a class is computed, if it is.
    pub value: &'a dyn Fn(Id) -> Option<Value>,
}

/// What a reason calls an operator: by the last ONNX node that it covers, since that one gives its result.
pub(crate) fn called(op: &Op, origin: &Origin) -> String {
    match op {
        Op::Input(port) => format!("'{}'", port.name),
        _ => format!("'{}'", origin.names().last().unwrap_or(op.name())),
    }
}

pub(crate) fn node_called(graph: &Graph, node: NodeId) -> String {
    called(&graph[node].op, &graph[node].origin)
}

pub(crate) fn miss(rule: &str, origin: &Origin, reason: String) -> Miss {
    Miss { rule: rule.into(), nodes: origin.names().map(String::from).collect(), reason }
}

impl Attempt {
    /// Extraction turns a fusion down when something else needs a value inside it.
    fn why_turned_down(&self, Extracted { graph, outputs, value }: &Extracted) -> String {
        let escapes = |value: Value| {
            let name = node_called(graph, value.node);
            if let Some((output, _)) = outputs.iter().find(|(_, output)| *output == value) {
                return Some(format!("{name} is also the graph output '{output}'; export without that output"));
            }
            let is_outside = |reader: &NodeId| !graph[*reader].origin.nodes.is_subset(&self.origin.nodes);
            let reader = node_called(graph, graph.readers(value).map(|(reader, _)| reader).filter(is_outside).min()?);
            Some(format!("{name} is also read by {reader}, so fusing would compute it twice; remove that use"))
        };
        let reason = self.inner.iter().rev().filter_map(|&class| value(class)).find_map(escapes);
        reason.unwrap_or_else(|| "a value inside it is needed elsewhere, so fusing would compute it twice".into())
    }
}

impl Attempts {
    pub fn record(&mut self, rule: &'static str, root: Id, attempt: Attempt) {
        self.0.entry((rule, root)).or_default().push(attempt);
    }

    pub fn unused_in(&self, extracted: &Extracted) -> Vec<Miss> {
        let origins = extracted.graph.nodes().map(|node| &extracted.graph[node].origin);
        let covering: HashMap<_, Vec<&Origin>> =
            origins.flat_map(|origin| origin.nodes.iter().map(move |node| (node, origin))).into_group_map();
        let is_fused = |Attempt { origin, .. }: &Attempt| {
            let kernels = origin.nodes.last().and_then(|node| covering.get(node));
            kernels.is_some_and(|kernels| kernels.iter().any(|kernel| kernel.nodes.is_superset(&origin.nodes)))
        };
        let furthest = |((rule, _), attempts): (&(&str, Id), &Vec<Attempt>)| {
            let attempt =
                attempts.iter().max_by_key(|attempt| (attempt.objection.is_none(), attempt.origin.nodes.len()))?;
            let reason = attempt.objection.clone().unwrap_or_else(|| attempt.why_turned_down(extracted));
            Some(miss(rule, &attempt.origin, reason))
        };
        let unused = self.0.iter().filter(|(_, attempts)| !attempts.iter().any(is_fused));
        unused.filter_map(furthest).sorted().dedup().collect()
    }
}
