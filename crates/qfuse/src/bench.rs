//! Times a model unfused and fused, side by side, on the same GEMM and threads.

pub use qfuse_feeds::Inputs;
pub use qfuse_measure::bench::{Bench, Timed, Variant, snr_db};

use crate::Options;
use crate::compile::{compile_graph, is_compiled, load, unfused};
use anyhow::{Context, Result};
use itertools::Itertools;
use qfuse_ir::{Graph, Text};
use std::path::Path;

/// Each has a name.
type Graphs = Vec<(String, Graph)>;

fn variants(path: &Path, options: &Options) -> Result<(Graphs, Option<Text>)> {
    let label = |no_fuse: bool| if no_fuse { "unfused" } else { "fused" };
    if is_compiled(path) {
        let model = load(path, options)?;
        return Ok((vec![(label(options.no_fuse).into(), model.graph)], model.text));
    }
    let imported = qfuse_import::load(path, options)?.graph;
    let text = options.text(&imported)?;
    let compile = |options: &Options| {
        compile_graph(&imported, options).with_context(|| format!("cannot compile {}", path.display()))
    };
    let mut graphs = vec![];
    for no_fuse in [true, false] {
        graphs.push((
            format!("{} {}", label(no_fuse), if options.f16 { "f16" } else { "f32" }),
            compile(&Options { no_fuse, padding: options.padding.filter(|_| !no_fuse), ..options.exact() })?.graph,
        ));
    }
    let attention = options.attention.map(|attention| format!("{attention} attention"));
    if let Some(precision) =
        options.quantize.map(|scheme| scheme.to_string()).or(attention).filter(|_| options.approximates())
    {
        let fused = compile(&Options { no_fuse: false, ..options.clone() })?;
        graphs.extend([
            (format!("unfused {precision}"), unfused(&fused, options)?.graph),
            (format!("fused {precision}"), fused.graph),
        ]);
    }
    Ok((graphs.into_iter().step_by(if options.no_fuse { 2 } else { 1 }).collect(), text))
}

/// All the batches of `inputs` are timed as one pass. A `.qf` is timed alone.
pub fn bench(path: impl AsRef<Path>, inputs: &Inputs, options: &Options) -> Result<Bench> {
    let options = &options.with_fallback();
    let (graphs, text) = variants(path.as_ref(), options)?;
    let feeds: Vec<_> = inputs.batches(&graphs[0].1, text.as_ref())?.map_ok(|(_, feed)| feed).try_collect()?;
    qfuse_measure::bench::compare(graphs, &feeds, options.into())
}
