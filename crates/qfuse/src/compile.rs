//! The pipeline: import, recognise, quantize, fuse.

use crate::{Attention, Options, Quantize, Session};
use anyhow::{Context, Result, ensure};
use qfuse_fuse::Fuser;
use qfuse_ir::{BlockFormat, Graph, Miss, Model, Products, npz, qf, refuse_overwriting};
use qfuse_quantize::{Batch, Scales, Scheme, Statistics};
use std::path::Path;

/// Compiles an ONNX file and writes a `.qf`.
pub fn compile(source: impl AsRef<Path>, target: impl AsRef<Path>, options: &Options) -> Result<Model> {
    refuse_overwriting(target.as_ref(), &[source.as_ref()])?;
    let model = load(source, options)?;
    qf::save(&model, target.as_ref())?;
    Ok(model)
}

/// Makes an ONNX or `.qf` file ready to run.
pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Session> {
    Session::new(&load(path, options)?.graph, options.with_fallback().cpu)
}

/// Makes a tract model ready to run. It must not have been through tract's `into_optimized`.
pub fn from_tract(model: &qfuse_import::tract::TypedModel, options: &Options) -> Result<Session> {
    let graph = qfuse_import::tract::import(model, &options.cpu).context("cannot import the tract model")?;
    Session::new(&compile_graph(&graph, options)?.0, options.cpu)
}

pub(crate) fn is_compiled(path: &Path) -> bool {
    qf::is_qf(path) || path.extension().is_some_and(|extension| extension == "qf")
}

/// Compiles an ONNX file in memory, or reads a `.qf`.
pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Model> {
    let (path, options) = (path.as_ref(), &options.with_fallback());
    if !is_compiled(path) {
        let imported = qfuse_import::load(path, &options.cpu)?;
        let (graph, misses) =
            compile_graph(&imported.graph, options).with_context(|| format!("cannot compile {}", path.display()))?;
        return Ok(Model { graph, misses, source_hash: imported.source_hash });
    }
    let model = qf::load(path)?;
    options.check()?;
    ensure!(
        options.quantize.is_none() && options.attention.is_none() && options.disabled_rules.is_empty(),
        "{} is compiled already; quantizing and disabling rules need the ONNX file",
        path.display()
    );
    Ok(if options.no_fuse {
        Model { graph: model.graph.unfused(&options.cpu)?, misses: vec![], ..model }
    } else {
        model
    })
}

/// Compiles a graph of plain operators, and says what did not fuse.
pub fn compile_graph(graph: &Graph, options: &Options) -> Result<(Graph, Vec<Miss>)> {
    options.check()?;
    let engine = &options.cpu;
    let mut fuser = Fuser::new(engine, &options.disabled_rules)?;
    if options.no_fuse && !options.approximates() {
        return Ok((graph.finished(engine)?, vec![]));
    }
    let mut graph = fuser.recognise(graph)?;
    // A file that is quantized already keeps its meaning, unless the user asks for another attention.
    let attention = if qfuse_quantize::is_quantized(&graph) { options.attention } else { Some(options.attention()) };
    if let Some(Quantize::Int8) = options.quantize {
        // Weights that were stored as codes, and that no integer product took, are floats to the quantizer.
        graph = graph.finished(engine)?;
        let statistics = options
            .calibration
            .as_deref()
            .map(|folder| Statistics::collect(&graph, batches(folder)?, engine))
            .transpose()?;
        graph = qfuse_quantize::layers(&graph, statistics.as_ref(), engine)?;
    }
    let blocks =
        |format: BlockFormat| Scheme::Dynamic(Products::Blocks { format, p_scale: format.default_p_scale().into() });
    let scheme = match (attention, &options.attention_scales, &options.calibration) {
        (Some(Attention::Int8), ..) => Some(Scheme::Dynamic(Products::Int8)),
        (Some(Attention::Mxfp8), ..) => Some(blocks(BlockFormat::Mxfp8)),
        (Some(Attention::Fp8Block), ..) => Some(blocks(BlockFormat::Fp8)),
        (Some(Attention::Hif8), ..) => Some(blocks(BlockFormat::Hif8)),
        (Some(Attention::Fp8), Some(file), _) => Some(Scheme::Static(Scales::read(file)?)),
        (Some(Attention::Fp8), _, Some(folder)) => {
            Some(Scheme::Static(Scales::measure(&graph, batches(folder)?, engine)?))
        }
        _ => None,
    };
    if let Some(scheme) = scheme {
        ensure!(
            options.attention.is_none() || qfuse_quantize::has_float_attention(&graph),
            "no float attention was recognised in it"
        );
        graph = qfuse_quantize::attention(&graph, &scheme, engine)?;
    }
    if options.no_fuse {
        return Ok((graph.unfused(engine)?.finished(engine)?, vec![]));
    }
    Ok((fuser.finish(&graph)?.finished(engine)?.tied(engine)?, fuser.into_misses()))
}

fn batches(folder: &Path) -> Result<impl Iterator<Item = Result<Batch>>> {
    Ok(npz::files_in(folder)?
        .into_iter()
        .map(|path| Ok(Batch { feed: npz::read(&path)?, name: path.display().to_string() })))
}
