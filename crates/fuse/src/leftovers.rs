//! Explains what no rule matched at all: the heart of an attention, a norm, a GELU or a layer that is left on its own
//! once everything has been recognised.

use crate::misses::{miss, node_called};
use itertools::Itertools;
use qfuse_ir::{Binary, Graph, Miss, NodeId, Op, Reduction, Unary, Value};
use std::collections::{HashSet, VecDeque};

/// How many nodes are searched for the product before a softmax, or for the one after it.
const MOST_SEARCHED: usize = 64;

/// Those that `known` does not explain already.
pub(crate) fn find(graph: &Graph, known: &[Miss], disabled: &[String]) -> Vec<Miss> {
    let explained: HashSet<&str> = known.iter().flat_map(|miss| &miss.nodes).map(String::as_str).collect();
    let leftover = |node: NodeId| {
        let (rule, reason) = match graph[node].op {
            Op::Softmax => ("attention", attention(graph, node)?),
            Op::Unary(Unary::Sqrt) => norm(graph, node)?,
            Op::Unary(Unary::Erf) => ("gelu", gelu(graph, node)),
            Op::Matmul => ("linear", layer(graph, node)?),
            _ => return None,
        };
        let reason = if disabled.iter().any(|name| name == rule) { "the rule is disabled".into() } else { reason };
        let origin = &graph[node].origin;
        (!origin.names().any(|name| explained.contains(name))).then(|| miss(rule, origin, reason))
    };
    let nested = graph.nodes().flat_map(|node| graph[node].op.bodies()).flat_map(|body| find(body, known, disabled));
    graph.nodes().filter_map(leftover).chain(nested).collect()
}

fn sources(graph: &Graph, node: NodeId) -> Vec<NodeId> {
    graph.operands(node).into_iter().flatten().map(|value| value.node).collect()
}

fn readers(graph: &Graph, node: NodeId) -> Vec<NodeId> {
    graph.results(node).into_iter().flat_map(|value| graph.readers(value)).map(|(reader, _)| reader).collect()
}

/// The shortest way from `start` to a product of two activations, with both ends, that crosses no other product.
fn way_to_product(graph: &Graph, start: NodeId, next: fn(&Graph, NodeId) -> Vec<NodeId>) -> Option<Vec<NodeId>> {
    let (mut ways, mut seen) = (VecDeque::from([vec![start]]), HashSet::new());
    while let Some(way) = ways.pop_front().filter(|_| seen.len() < MOST_SEARCHED) {
        for node in next(graph, way[way.len() - 1]).into_iter().filter(|&node| seen.insert(node)) {
            match graph[node].op {
                Op::Matmul | Op::MatmulInteger if !has_weights(graph, node) => return Some([way, vec![node]].concat()),
                Op::Matmul | Op::MatmulInteger | Op::Linear(_) | Op::Attention(_) | Op::Norm(_) | Op::Softmax => {}
                _ => ways.push_back([&way[..], &[node]].concat()),
            }
        }
    }
    None
}

fn has_weights(graph: &Graph, product: NodeId) -> bool {
    sources(graph, product).into_iter().any(|source| matches!(graph[source].op, Op::Constant(_)))
}

/// The value of a constant with one element.
fn number(graph: &Graph, value: Option<Value>) -> Option<f64> {
    graph.constant(value?).filter(|tensor| tensor.count() == 1).map(|tensor| tensor.to_f64()[0])
}

/// `None` for a softmax that weighs no values, such as a classifier's.
fn attention(graph: &Graph, softmax: NodeId) -> Option<String> {
    let (after, own) = (way_to_product(graph, softmax, readers)?, node_called(graph, softmax));
    let step = |node: NodeId| format!("the {} {}", graph[node].op.name(), node_called(graph, node));
    let Some(before) = way_to_product(graph, softmax, sources) else {
        return Some(format!("the scores of {own} do not come from a product of queries and keys"));
    };
    let steps = before[1..before.len() - 1].iter().rev().copied().collect_vec();
    let objection = |node: NodeId| match graph[node].op {
        Op::Binary(Binary::Add | Binary::Mul) | Op::Unary(Unary::Tanh) => None,
        Op::Where => {
            let fill = graph.operands(node).into_iter().skip(1).find_map(|operand| number(graph, operand))? as f32;
            let (name, advice) = (node_called(graph, node), "fill with -inf, or add the mask to the scores");
            (fill > crate::rules::ABSORBING)
                .then(|| format!("{name} hides scores by setting them to {fill:?}; {advice}"))
        }
        _ => Some(format!("{} changes the scores, where only a constant scale and masks can fuse", step(node))),
    };
    Some(match (steps.iter().copied().find_map(objection), &after[1..]) {
        (Some(objection), _) => objection,
        (_, &[between, _, ..]) => {
            format!("{} stands between the softmax and the values; remove it, or apply it to the values", step(between))
        }
        _ if steps.is_empty() => format!("the operands around {own} do not have the form softmax(q·k)·v in floats"),
        _ => format!(
            "the scores of {own} go through {}; only one constant scale and then masks can fuse",
            steps.iter().map(|&node| graph[node].op.name()).join(", ")
        ),
    })
}

/// For the root of a mean over the last axis.
fn norm(graph: &Graph, root: NodeId) -> Option<(&'static str, String)> {
    let near =
        |node: NodeId| sources(graph, node).into_iter().flat_map(|near| [vec![near], sources(graph, near)].concat());
    let is_mean = |node: &NodeId| match &graph[*node].op {
        Op::Reduce { reduction: Reduction::Mean, axes } => {
            graph[*node].types[0].shape.as_ref().is_some_and(|shape| axes.start + 1 == shape.len())
        }
        _ => false,
    };
    let is_centred = near(near(root).find(is_mean)?).any(|node| graph[node].op == Op::Binary(Binary::Sub));
    let (name, advice) = (node_called(graph, root), "write it as x / sqrt(mean(x·x) + epsilon), in f32");
    let reason = match sources(graph, root).iter().any(is_mean) {
        true => format!("no epsilon is added under the root {name}; {advice}"),
        false => format!("the root {name} of a mean is not used as in a norm; {advice}"),
    };
    Some((if is_centred { "layer-norm" } else { "rms-norm" }, reason))
}

fn gelu(graph: &Graph, erf: NodeId) -> String {
    format!("{} is not used as in 0.5·x·(1 + erf(x/√2)), in f32", node_called(graph, erf))
}

/// For a batch of tokens times one matrix that is an input.
fn layer(graph: &Graph, product: NodeId) -> Option<String> {
    let [Some(x), Some(weights)] = graph.operands(product)[..] else { return None };
    let is_input = matches!(graph[weights.node].op, Op::Input(_));
    let is_layer = graph[x].shape.as_ref()?.len() > 2 && graph[weights].fixed_shape()?.len() == 2;
    let name = node_called(graph, weights.node);
    (is_input && is_layer).then(|| format!("its weights {name} are a graph input; export them as an initializer"))
}
