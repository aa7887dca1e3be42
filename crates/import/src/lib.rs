//! Reads ONNX files into qfuse's graph. tract-onnx parses the file; the translation is ours, because tract's own
//! rewrites lose the forms that the fusion rules match.

mod catalog;
mod control;
mod files;
mod folder;
mod functions;
mod modules;
mod node;
mod ops;
mod scope;
mod tensor;
mod term;
pub mod tract;

pub use catalog::{catalog, operators};
pub use files::external_files;

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use prost::{DecodeError, Message};
use qfuse_ir::{Cause, Engine, Graph, mistaken};
use std::{collections::BTreeMap, ops::RangeInclusive, path::Path};
use tract_onnx::pb::{GraphProto, ModelProto, NodeProto};

/// The versions of the default operator set whose definitions were checked.
pub const OPSETS: RangeInclusive<i64> = 7..=29;

/// Graphs within graphs. Every pass recurses into them, and so does the parser of a `.qf`.
const MOST_NESTING: usize = 16;
const DAMAGED: &str = "it is truncated, or not an ONNX file";

pub struct Imported {
    /// Constants and shape arithmetic are folded.
    pub graph: Graph,
    pub source_hash: String,
}

pub fn load(path: &Path, engine: &dyn Engine) -> Result<Imported> {
    let import = if tract::is_nnef(path) { tract::import_nnef } else { import };
    import(path, engine)
        .map_err(|error| Cause::Model.tag(error))
        .with_context(|| format!("cannot import {}", path.display()))
}

fn import(path: &Path, engine: &dyn Engine) -> Result<Imported> {
    let mut tensors = tensor::Reader::new(path)?;
    mistaken::refuse_other_formats(tensors.model_file())?;
    let model = ModelProto::decode(tensors.model_file()).map_err(undecodable)?;
    let (mut graph, opsets) = (model.graph.context(DAMAGED)?, model.opset_import);
    if !model.functions.is_empty() {
        functions::inline(&mut graph, tensors.model_file())?;
    }

    refuse_deep_nesting(&graph.node, 0)?;
    let mut unsupported = BTreeMap::new();
    survey(&mut graph, &mut 0, &mut unsupported);
    refuse_unsupported(&unsupported)?;
    // A graph that only calls functions may leave the opset to them.
    let mut opsets = opsets.iter().chain(model.functions.iter().flat_map(|function| &function.opset_import));
    let opset = opsets.find(|set| is_standard(&set.domain)).context("it is truncated, or names no opset")?.version;
    ensure!(OPSETS.contains(&opset), "it has opset {opset}; qfuse reads {} to {}", OPSETS.start(), OPSETS.end());
    let modules = modules::paths(tensors.model_file());
    let mut importer = scope::Importer { opset, tensors: &mut tensors, modules, nodes_seen: 0, turns: 0 };
    let graph = importer.model(graph, engine)?;
    Ok(Imported { graph, source_hash: tensors.source_hash()? })
}

/// prost tells its errors apart only in words.
fn undecodable(error: DecodeError) -> anyhow::Error {
    if error.to_string().contains("recursion limit") { too_deep() } else { anyhow!(DAMAGED) }
}

fn too_deep() -> anyhow::Error {
    anyhow!("its graphs are nested deeper than the limit of {MOST_NESTING}")
}

fn refuse_deep_nesting(nodes: &[NodeProto], depth: usize) -> Result<()> {
    ensure!(depth <= MOST_NESTING, too_deep());
    nodes.iter().flat_map(nested).try_for_each(|body| refuse_deep_nesting(&body.node, depth + 1))
}

/// Refuses all the operators at once, each with the names of its nodes.
fn refuse_unsupported(unsupported: &BTreeMap<String, Vec<String>>) -> Result<()> {
    let describe = |(operator, nodes): (&String, &Vec<String>)| match nodes.len() {
        1 => format!("{operator} (node '{}')", nodes[0]),
        count => format!("{operator} (node '{}' and {} more)", nodes[0], count - 1),
    };
    if unsupported.is_empty() {
        return Ok(());
    }
    let error = anyhow!("unsupported operators: {}", unsupported.iter().map(describe).format(", "));
    Err(Cause::Unsupported(unsupported.keys().cloned().collect()).tag(error))
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn nested(node: &NodeProto) -> impl Iterator<Item = &GraphProto> {
    node.attribute.iter().flat_map(|attribute| &attribute.g)
}

/// Names the nodes that have no name, and lists those that cannot be imported by operator.
fn survey(graph: &mut GraphProto, count: &mut usize, unsupported: &mut BTreeMap<String, Vec<String>>) {
    for node in &mut graph.node {
        if node.name.is_empty() {
            node.name = format!("{}_{count}", node.op_type);
        }
        *count += 1;
        if !control::has(&node.domain, &node.op_type) && !ops::has(&node.domain, &node.op_type) {
            let domain = if is_standard(&node.domain) { String::new() } else { format!("{}.", node.domain) };
            unsupported.entry(domain + &node.op_type).or_default().push(node.name.clone());
        }
        node.attribute
            .iter_mut()
            .flat_map(|attribute| &mut attribute.g)
            .for_each(|body| survey(body, count, unsupported));
    }
}
