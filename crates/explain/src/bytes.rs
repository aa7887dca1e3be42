//! Counts the bytes that each kernel does not have to write.

use crate::pairing::{Pairing, Row, pairings};
use itertools::Itertools;
use qfuse_ir::{Dim, Feed, Graph, NodeId, Value};
use qfuse_measure::report::Report;
use std::collections::HashMap;

/// Without inputs, the size of an open axis that is not the first.
const TYPICAL_SIZE: usize = 128;

/// The size of each open axis, in the order of the inputs.
fn sizes(graph: &Graph, feed: Option<&Feed>) -> Vec<(String, usize)> {
    let axes = graph.inputs().flat_map(|(_, port)| {
        let given = feed.into_iter().flatten().find(|(name, _)| *name == port.name).map(|(_, tensor)| tensor.shape());
        port.ty.shape.iter().flatten().enumerate().filter_map(move |(axis, size)| {
            let typical = if axis == 0 { 1 } else { TYPICAL_SIZE };
            Some((size.as_symbol()?.to_string(), given.map_or(Some(&typical), |shape| shape.get(axis)).copied()?))
        })
    });
    axes.unique_by(|(name, _)| name.clone()).collect()
}

/// `None` where only running tells the size of a result. One that nothing reads is not written.
fn written(graph: &Graph, node: NodeId, sizes: &HashMap<String, usize>) -> Option<i64> {
    let is_output = |value: &Value| graph.outputs.iter().any(|(_, output)| output == value);
    let mut used =
        graph.results(node).into_iter().filter(|value| graph.readers(*value).count() > 0 || is_output(value));
    let size = |size: &Dim| size.evaluate(&|name| i64::try_from(*sizes.get(name)?).ok()).filter(|&size| size >= 0);
    used.try_fold(0i64, |total, value| {
        let (mut shape, each) = (graph[value].shape.as_ref()?.iter(), graph[value].dtype.size() as i64);
        total.checked_add(shape.try_fold(each, |bytes, axis| bytes.checked_mul(size(axis)?))?)
    })
}

/// Adds to the report of `after` the bytes saved over all `feeds`, or at typical sizes where there are none.
pub fn count_bytes(report: &mut Report, before: &Graph, after: &Graph, feeds: &[Feed]) {
    let batches = feeds.iter().map(Some).pad_using(1, |_| None).map(|feed| sizes(after, feed)).collect_vec();
    report.sizes.clone_from(&batches[0]);
    let batches = batches.into_iter().map(HashMap::from_iter).collect_vec();
    for Pairing { before, after, rows, .. } in pairings(before, after) {
        for Row { kernel, number, replaced } in rows {
            report.kernels[number].bytes_saved = batches.iter().try_fold(0i64, |saved, sizes| {
                let add = |saved: i64, &node: &NodeId| saved.checked_add(written(before, node, sizes)?);
                replaced.iter().try_fold(saved.checked_sub(written(after, kernel, sizes)?)?, add)
            });
        }
    }
}
