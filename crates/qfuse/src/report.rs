//! What a model was compiled to, and what that saves and costs.

pub use qfuse_measure::report::*;

use crate::compile::load_with_source;
use crate::{Feed, Inputs, Options, verify};
use anyhow::{Result, anyhow};
use qfuse_ir::{Cause, Graph, Model};
use qfuse_measure::bench::Variant;
use qfuse_measure::timing::{Compiled, race};
use std::{path::Path, ptr};

/// A report, with the graphs that its page draws.
pub struct Explanation {
    pub report: Report,
    pub model: Model,
    before: Graph,
}

impl Explanation {
    /// Of a model whose ONNX file is not at hand. Its kernels are held against their definitions in plain operators.
    pub fn new(model: Model, options: &Options) -> Result<Self> {
        let before = qfuse_explain::definitions(&model.graph, &options.with_fallback())?;
        Ok(Self::between(before, model, &[], options))
    }

    fn between(before: Graph, model: Model, feeds: &[Feed], options: &Options) -> Self {
        let mut report = Report::for_target(&model, options);
        qfuse_explain::count_bytes(&mut report, &before, &model.graph, feeds);
        Self { report, model, before }
    }

    /// One page that needs no other file.
    pub fn html(&self, title: &str) -> Result<String> {
        qfuse_explain::page(title, &self.report, &self.before, &self.model.graph)
    }
}

/// With `inputs`, each kernel is timed and its error measured. For the error, and to be held against the graph that it
/// came from, a `.qf` needs that ONNX file as its `reference`.
pub fn explain(
    path: &Path,
    reference: Option<&Path>,
    inputs: Option<&Inputs>,
    options: &Options,
) -> Result<Explanation> {
    let options = &options.with_fallback();
    let (model, imported) = load_with_source(path, reference, options)?;
    if let Some((reference, _)) = reference.zip(imported.as_ref()).filter(|(_, it)| it.source_hash != model.source_hash)
    {
        return Err(Cause::Options.tag(anyhow!("{} was not compiled from {}", path.display(), reference.display())));
    }
    let feeds = inputs.map_or(Ok(vec![]), |inputs| crate::bench::read(inputs, &model.graph, model.text.as_ref()))?;
    let before = match &imported {
        Some(imported) => imported.graph.clone(),
        None => qfuse_explain::definitions(&model.graph, options)?,
    };
    let mut explanation = Explanation::between(before, model, &feeds, options);
    let (Explanation { report, model, .. }, Some(inputs)) = (&mut explanation, inputs) else { return Ok(explanation) };

    let timed = race(&mut [&mut Compiled::open("", &model.graph, &feeds, options.into())?])?;
    add_times(report, &model.graph, &timed[0]);
    let mut snr = vec![];
    if let Some(imported) = &imported {
        let (verification, alone) = verify::compare(model, imported, inputs, options)?;
        own_kernels(report, &model.graph).for_each(|(node, kernel)| kernel.snr_db = alone.get(&node).copied());
        snr.extend(verification.outputs.into_iter().map(|output| (output.name, output.snr_db)));
    }
    report.measured = Some(Measured {
        machine: crate::Machine::from(options).to_string(),
        batches: feeds.len(),
        real_data: !matches!(inputs, Inputs::Generated(_)),
        median_ms: timed[0].median_ms,
        snr,
    });
    Ok(explanation)
}

/// Those that are not inside an `If` or a `Loop`.
fn own_kernels<'a>(
    report: &'a mut Report,
    whole: &'a Graph,
) -> impl Iterator<Item = (qfuse_ir::NodeId, &'a mut Kernel)> {
    let kernels = kernel_nodes(whole).into_iter().zip(&mut report.kernels);
    kernels.filter(move |((graph, _), _)| ptr::eq(*graph, whole)).map(|((_, node), kernel)| (node, kernel))
}

pub(crate) fn add_times(report: &mut Report, graph: &Graph, variant: &Variant) {
    for ((_, kernel), timed) in own_kernels(report, graph).zip(&variant.kernels) {
        kernel.median_ms = Some(timed.median_ms);
    }
}
