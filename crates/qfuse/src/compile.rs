//! The pipeline: import, recognise, quantize, fuse.

use crate::{Attention, Options, Quantize, Session, examples};
use anyhow::{Context, Result, anyhow, bail, ensure};
use qfuse_fuse::Fuser;
use qfuse_import::Imported;
use qfuse_ir::padding::Packing;
use qfuse_ir::{Accuracy, BlockFormat, Cause, Graph, Model, Padding, Products, Text, qf};
use qfuse_quantize::{Batch, Batches, Scales, Scheme, Settings};
use std::path::Path;

/// Compiles an ONNX file and writes a `.qf`.
pub fn compile(source: impl AsRef<Path>, target: impl AsRef<Path>, options: &Options) -> Result<Model> {
    options.refuse_overwriting(target.as_ref(), &[source.as_ref()])?;
    let model = load(source, options)?;
    qf::save(&model, target.as_ref())?;
    Ok(model)
}

/// Makes an ONNX or `.qf` file ready to run.
pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Session> {
    options.session(&load(path, options)?.graph)
}

/// Makes a tract model ready to run. It must not have been through tract's `into_optimized`.
pub fn from_tract(model: &qfuse_import::tract::TypedModel, options: &Options) -> Result<Session> {
    let graph =
        qfuse_import::tract::import(model, &options.with_fallback()).context("cannot import the tract model")?;
    options.session(&compile_graph(&graph, options)?.graph)
}

/// The hash that a `.qf` compiled from this ONNX file has as its `source_hash`.
pub fn source_hash(path: impl AsRef<Path>, options: &Options) -> Result<String> {
    Ok(qfuse_import::load(path.as_ref(), &options.with_fallback())?.source_hash)
}

pub(crate) fn is_compiled(path: &Path) -> bool {
    qf::is_qf(path) || path.extension().is_some_and(|extension| extension == "qf")
}

/// The model, and the ONNX graph to hold it against: `reference`, or else its own if it has one.
pub(crate) fn load_with_source(
    path: &Path,
    reference: Option<&Path>,
    options: &Options,
) -> Result<(Model, Option<Imported>)> {
    let source = reference.or((!is_compiled(path)).then_some(path));
    let imported = source.map(|source| qfuse_import::load(source, options)).transpose()?;
    let model = match (&imported, reference) {
        (Some(imported), None) => load_imported(path, imported, options)?,
        _ => load(path, options)?,
    };
    Ok((model, imported))
}

/// Compiles an ONNX file in memory, or reads a `.qf`.
pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Model> {
    let (path, options) = (path.as_ref(), &options.with_fallback());
    if !is_compiled(path) {
        return load_imported(path, &qfuse_import::load(path, options)?, options);
    }
    let model = qf::load(path)?;
    options.check()?;
    if options.quantize.is_some() || options.attention.is_some() || !options.disabled_rules.is_empty() {
        let error =
            anyhow!("{} is compiled already; quantizing and disabling rules need the ONNX file", path.display());
        return Err(Cause::Options.tag(error));
    }
    options.check_fused(&model.graph, &model.misses).with_context(|| format!("cannot use {}", path.display()))?;
    let text = options.text(&model.graph)?.or(model.text);
    let model = with_padding(Model { text, ..model }, options).map_err(|error| Cause::Options.tag(error))?;
    if options.no_fuse { unfused(&model, options) } else { Ok(model) }
}

/// Compiles what was imported from `path`.
pub(crate) fn load_imported(path: &Path, imported: &Imported, options: &Options) -> Result<Model> {
    let model =
        compile_graph(&imported.graph, options).with_context(|| format!("cannot compile {}", path.display()))?;
    Ok(Model { source_hash: imported.source_hash.clone(), ..model })
}

fn with_padding(mut model: Model, options: &Options) -> Result<Model> {
    model.graph.padding = options.padding.unwrap_or(model.graph.padding);
    if model.graph.padding == Padding::Skip {
        ensure!(!options.no_fuse, "skipping padding needs fusion, which finds the attentions");
        let packing = Packing::of(&model.graph).map_err(|why| anyhow!("its padding cannot be skipped: {why}"))?;
        if let Some((name, _)) = model.graph.outputs.iter().find(|(_, output)| packing.axis(*output) > Some(1)) {
            bail!("its padding cannot be skipped: output '{name}' holds keys or values");
        }
    }
    Ok(model)
}

/// Compiles a graph of plain operators.
pub fn compile_graph(graph: &Graph, options: &Options) -> Result<Model> {
    let compiled = stages(graph, &options.with_fallback());
    // A stage may have taken the interruption for a graph that cannot run, and gone on.
    options.check_interrupt().and(compiled)
}

fn stages(graph: &Graph, options: &Options) -> Result<Model> {
    options.check()?;
    let (engine, text, source_hash) = (options, options.text(graph)?, String::new());
    let mut fuser = Fuser::new(engine, &options.disabled_rules).map_err(|error| Cause::Options.tag(error))?;
    if options.no_fuse && !options.approximates() {
        return with_padding(
            Model { graph: graph.finished(engine)?, misses: vec![], accuracy: None, source_hash, text },
            options,
        );
    }
    let graph = fuser.recognise(graph)?;
    options.check_fused(&graph, fuser.misses())?;
    let scheme = attention_scheme(&graph, text.as_ref(), options)?;
    let (graph, accuracy) = match (options.quantize, &scheme) {
        // Weights that were stored as codes, and that no integer product took, are floats to the quantizer.
        (Some(quantize), _) => quantized(&graph.finished(engine)?, quantize, scheme.as_ref(), text.as_ref(), options)
            .map(|(graph, accuracy)| (graph, Some(accuracy)))?,
        (None, Some(scheme)) => (qfuse_quantize::attention(&graph, scheme, engine)?, None),
        (None, None) => (graph, None),
    };
    let model = Model {
        graph: fuser.finish(&graph)?.finished(engine)?.tied(engine)?,
        misses: fuser.misses().to_vec(),
        accuracy,
        source_hash,
        text,
    };
    let model = with_padding(model, options).map_err(|error| Cause::Options.tag(error))?;
    if options.no_fuse { unfused(&model, options) } else { Ok(model) }
}

pub(crate) fn unfused(model: &Model, options: &Options) -> Result<Model> {
    Ok(Model { graph: model.graph.unfused(&options.cpu)?.finished(&options.cpu)?, misses: vec![], ..model.clone() })
}

/// What the user asked all attentions to be.
fn attention_scheme(graph: &Graph, text: Option<&Text>, options: &Options) -> Result<Option<Scheme>> {
    let blocks = |format| Scheme::Dynamic(Products::blocks(format));
    let scheme = match (options.attention, &options.attention_scales, &options.calibration) {
        (Some(Attention::Int8), ..) => Scheme::Dynamic(Products::Int8),
        (Some(Attention::Mxfp8), ..) => blocks(BlockFormat::Mxfp8),
        (Some(Attention::Fp8Block), ..) => blocks(BlockFormat::Fp8),
        (Some(Attention::Hif8), ..) => blocks(BlockFormat::Hif8),
        (Some(Attention::Fp8), Some(file), _) => Scheme::Static(Scales::read(file)?),
        (Some(Attention::Fp8), _, Some(data)) => {
            Scheme::Static(Scales::measure(graph, data.batches(graph, text)?, options)?)
        }
        _ => return Ok(None),
    };
    ensure!(qfuse_quantize::has_float_attention(graph), "no float attention was recognised in it");
    Ok(Some(scheme))
}

fn quantized(
    graph: &Graph,
    quantize: Quantize,
    forced_attention: Option<&Scheme>,
    text: Option<&Text>,
    options: &Options,
) -> Result<(Graph, Accuracy)> {
    let settings = Settings {
        precision: quantize,
        min_snr: options.min_snr.unwrap_or(quantize.default_min_snr()),
        keep_float: &options.keep_float,
        // A file that is quantized already keeps its meaning, unless the user asks for another attention.
        plans_attention: options.attention.is_none() && !qfuse_quantize::is_quantized(graph),
        forced_attention,
        real_data: options.calibration.is_some(),
    };
    let made_up = || {
        let batch = |feed| Ok(Batch { feed, name: "made-up inputs".into() });
        examples::that_run(graph, options.cpu).map(|feeds| Box::new(feeds.into_iter().map(batch)) as Batches)
    };
    let batches = options.calibration.as_ref().map(|data| data.batches(graph, text)).transpose()?.or_else(made_up);
    qfuse_quantize::quantize(graph, &settings, batches, options)
}
