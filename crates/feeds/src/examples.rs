//! Makes plausible inputs for a model, for when the user has none at hand.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use qfuse_ir::{Dim, Element, Feed, Graph, NodeId, Op, Tensor, Value, byte_count, with_element};
use qfuse_runtime::{Cpu, Session};
use std::collections::HashMap;

/// The size of an open axis that the user did not set. A first axis is taken for the batch, and is 1.
const OTHER_AXES: usize = 128;
const MOST_BYTES: usize = 1 << 30;

/// The size of the smallest table that a value indexes, directly or after a reshape or cast.
pub(crate) fn table_size(graph: &Graph, indices: Value) -> Option<usize> {
    let size = |(reader, position): (_, usize)| {
        let along = |axis: usize| graph[graph.operands(reader)[position - 1]?].shape.as_ref()?.get(axis)?.size();
        match (&graph[reader].op, position) {
            (Op::Gather(axis), 1) => along(*axis),
            (Op::Lookup, 1) | (Op::Embed(_), 1 | 5 | 9) => along(0),
            _ => None,
        }
    };
    let (mut spellings, mut sizes) = (vec![indices], vec![]);
    while let Some(value) = spellings.pop() {
        sizes.extend(graph.readers(value).filter_map(size));
        let passes_on = |&(reader, position): &(NodeId, usize)| {
            position == 0 && matches!(graph[reader].op, Op::Reshape | Op::Cast(_))
        };
        spellings.extend(graph.readers(value).filter(passes_on).map(|(reader, _)| graph.results(reader)[0]));
    }
    sizes.into_iter().min()
}

/// The open axis along which an input is the past of a KV cache.
fn past_axis(graph: &Graph, input: Value) -> Option<&str> {
    let shape = graph[input].shape.as_ref().filter(|shape| shape.len() == 4)?;
    let is_appended_to = |(reader, position): (NodeId, usize)| {
        matches!((&graph[reader].op, position), (Op::Concat(2), 0) | (Op::Heads(_), 3))
    };
    graph.readers(input).any(is_appended_to).then_some(&**shape[2].as_symbol()?)
}

/// Inputs that the graph accepts, to check it on. `None` if it takes none that are made up.
pub fn that_run(graph: &Graph, cpu: Cpu) -> Option<Vec<Feed>> {
    let session = Session::new(graph, cpu).ok()?;
    let of_length = |length: usize| {
        let feeds = (0..2).map(|seed| seeded(graph, &[], length, seed).ok()).collect::<Option<Vec<Feed>>>()?;
        session.run(&feeds[0]).is_ok().then_some(feeds)
    };
    [64, 8, 224].into_iter().find_map(of_length)
}

/// Seeded inputs: floats between -1 and 1, indices all over their table, positions that count up,
/// 1 for other integers such as masks, and an empty KV cache.
pub fn generate(graph: &Graph, dims: &[(String, usize)]) -> Result<Feed> {
    seeded(graph, dims, OTHER_AXES, 0)
}

fn seeded(graph: &Graph, dims: &[(String, usize)], length: usize, seed: u64) -> Result<Feed> {
    let pasts = graph.inputs().filter_map(|(node, _)| past_axis(graph, graph.results(node)[0]));
    let mut sizes: HashMap<&str, usize> = pasts.map(|name| (name, 0)).collect();
    for (axis, size) in graph.inputs().flat_map(|(_, port)| port.ty.shape.iter().flatten().enumerate()) {
        size.as_symbol()
            .into_iter()
            .for_each(|name| _ = sizes.entry(name).or_insert(if axis == 0 { 1 } else { length }));
    }
    for (name, size) in dims {
        let known = sizes.keys().sorted().join("', '");
        *sizes
            .get_mut(name.as_str())
            .with_context(|| format!("the model has no open axis '{name}'; it has '{known}'"))? = *size;
    }
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut feed, mut bytes) = (Feed::new(), 0);
    for (node, port) in graph.inputs() {
        let size = |size: &Dim| size.size().or_else(|| Some(sizes[&**size.as_symbol()?]));
        let shape = port.ty.shape.as_ref().and_then(|shape| shape.iter().map(size).collect::<Option<Vec<usize>>>());
        let shape = shape
            .with_context(|| format!("input '{}' has no declared shape, so none can be made for it", port.name))?;
        bytes += byte_count(port.ty.dtype, &shape).with_context(|| format!("input '{}'", port.name))?;
        ensure!(bytes <= MOST_BYTES, "with '{}', made-up inputs pass the limit of {MOST_BYTES} bytes", port.name);
        let count: usize = shape.iter().product();
        let table = table_size(graph, graph.results(node)[0]);
        let mut draw = |index: usize| match table {
            _ if port.ty.dtype.is_float() => 2.0 * random.f64() - 1.0,
            _ if port.name.contains("position") => (index % shape.last().unwrap_or(&1)) as f64,
            Some(rows) => random.usize(..rows.max(1)) as f64,
            None => 1.0,
        };
        let tensor = with_element!(port.ty.dtype, |T| Tensor::new(
            &shape,
            (0..count).map(|index| T::from_f64(draw(index))).collect()
        ));
        feed.push((port.name.clone(), tensor));
    }
    Ok(feed)
}
