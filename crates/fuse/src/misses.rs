//! Records what did not fuse and why: a guard that failed, a fusion that extraction turned down, or no match at all.

use egg::Id;
use indexmap::IndexMap;
use itertools::Itertools;
use qfuse_ir::{Graph, Miss, Op, Origin};
use std::collections::HashMap;

const TURNED_DOWN: &str = "a value inside it has other readers or is an output, so fusing would compute it twice";

/// The matches of the rules that users look for, by rule and by the class that they would replace.
#[derive(Default)]
pub(crate) struct Attempts(IndexMap<(&'static str, Id), Vec<Attempt>>);

/// The nodes that matched, and the guard's objection if it had one.
type Attempt = (Origin, Option<&'static str>);

impl Attempts {
    pub fn record<'a>(
        &mut self,
        rule: &'static str,
        root: Id,
        parts: impl Iterator<Item = &'a Origin>,
        objection: Option<&'static str>,
    ) {
        let mut origin = Origin::default();
        parts.for_each(|part| origin.absorb(part));
        self.0.entry((rule, root)).or_default().push((origin, objection));
    }

    pub fn unused_in(&self, graph: &Graph) -> Vec<Miss> {
        let origins = graph.nodes().map(|node| &graph[node].origin);
        let covering: HashMap<_, Vec<&Origin>> =
            origins.flat_map(|origin| origin.nodes.iter().map(move |node| (node, origin))).into_group_map();
        let is_fused = |attempt: &Origin| {
            let kernels = attempt.nodes.last().and_then(|node| covering.get(node));
            kernels.is_some_and(|kernels| kernels.iter().any(|kernel| kernel.nodes.is_superset(&attempt.nodes)))
        };
        let miss = |((rule, _), attempts): (&(&str, Id), &Vec<Attempt>)| {
            let (origin, objection) =
                attempts.iter().max_by_key(|(origin, objection)| (objection.is_none(), origin.nodes.len()))?;
            let nodes = origin.names().map(String::from).collect();
            Some(Miss { rule: (*rule).into(), nodes, reason: objection.unwrap_or(TURNED_DOWN).into() })
        };
        let unused = self.0.iter().filter(|(_, attempts)| !attempts.iter().any(|(origin, _)| is_fused(origin)));
        unused.filter_map(miss).sorted().dedup().collect()
    }
}

/// Softmaxes over a batch of matrices that are outside any attention and that no other miss explains.
pub(crate) fn leftovers(graph: &Graph, known: &[Miss]) -> Vec<Miss> {
    let softmaxes = graph.nodes().filter(|&node| graph[node].op == Op::Softmax);
    let miss = |node| {
        let (value, nodes) = (graph.results(node)[0], graph[node].origin.names().map(String::from).collect_vec());
        let is_explained = known.iter().any(|miss| miss.nodes.iter().any(|name| nodes.contains(name)));
        let reason = if graph.readers(value).any(|(reader, position)| position == 0 && graph[reader].op == Op::Matmul) {
            "the scores are not a product of queries and keys with only a constant scale and masks after it"
        } else {
            "the softmax does not go straight into a product with values"
        };
        let is_batched = graph[value].shape.as_ref().is_some_and(|shape| shape.len() >= 3);
        (is_batched && !is_explained).then(|| Miss { rule: "attention".into(), nodes, reason: reason.into() })
    };
    softmaxes.filter_map(miss).collect()
}
