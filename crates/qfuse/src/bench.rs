//! Times a model unfused and fused, side by side, on the same GEMM and threads.

pub use qfuse_explain::chart;
pub use qfuse_feeds::Inputs;
pub use qfuse_measure::bench::{Bench, Timed, Variant};

use crate::compile::{is_compiled, load, load_imported, unfused};
use crate::onnxruntime::OnnxRuntime;
use crate::{Feed, Options, Target};
use anyhow::{Result, anyhow};
use itertools::Itertools;
use qfuse_ir::{Cause, Graph, Text};
use qfuse_measure::timing::{Compiled, Contender, race};
use qfuse_quantize::compare::{EXACT_DB, Noise, Padding};
use std::path::Path;

/// Each has a name.
type Graphs = Vec<(String, Graph)>;

fn variants(path: &Path, options: &Options) -> Result<(Graphs, Option<Text>)> {
    let label = |no_fuse: bool| if no_fuse { "unfused" } else { "fused" };
    if is_compiled(path) {
        let model = load(path, options)?;
        return Ok((vec![(label(options.no_fuse).into(), model.graph)], model.text));
    }
    let imported = qfuse_import::load(path, options)?;
    let text = options.text(&imported.graph)?;
    let compile = |options: &Options| load_imported(path, &imported, options);
    let mut graphs = vec![];
    for exact in [options.plain(), options.exact()] {
        let name = format!("{} {}", label(exact.no_fuse), if options.f16 { "f16" } else { "f32" });
        graphs.push((name, compile(&exact)?.graph));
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

pub(crate) fn read(inputs: &Inputs, graph: &Graph, text: Option<&Text>) -> Result<Vec<Feed>> {
    inputs.batches(graph, text)?.map_ok(|(_, feed)| feed).try_collect()
}

/// For each contender, the decibels of its worst output against the first's, without the rows of padding tokens.
fn worst_snrs(contenders: &mut [&mut dyn Contender], feeds: &[Feed], padding: &Padding) -> Result<Vec<Option<f64>>> {
    let mut noises = vec![vec![]; contenders.len()];
    for (batch, feed) in feeds.iter().enumerate() {
        let wanted = contenders[0].outputs(batch)?;
        for (contender, totals) in contenders.iter_mut().zip(&mut noises).skip(1) {
            totals.resize(wanted.len(), Noise::default());
            for ((total, (_, got)), (_, wanted)) in totals.iter_mut().zip(contender.outputs(batch)?).zip(&wanted) {
                *total += Noise::between(padding, feed, &got, wanted);
            }
        }
    }
    let worst = |totals: Vec<Noise>| totals.into_iter().map(Noise::db).reduce(f64::min).filter(|&db| db < EXACT_DB);
    Ok(noises.into_iter().map(worst).collect())
}

/// All the batches of `inputs` are timed as one pass. A `.qf` is timed alone.
pub fn bench(path: impl AsRef<Path>, inputs: &Inputs, options: &Options) -> Result<Bench> {
    bench_against(path.as_ref(), inputs, None, options)
}

/// Given a Python interpreter, the first variant is the ONNX Runtime that it has, running the same file on the same
/// number of threads.
pub fn bench_against(path: &Path, inputs: &Inputs, python: Option<&Path>, options: &Options) -> Result<Bench> {
    if python.is_some() && (is_compiled(path) || options.target != Target::Cpu) {
        return Err(Cause::Options.tag(anyhow!("ONNX Runtime is timed only on an ONNX file, and on the CPU")));
    }
    let options = &options.with_fallback();
    let (graphs, text) = variants(path, options)?;
    let feeds = read(inputs, &graphs[0].1, text.as_ref())?;
    let mut peer = python.map(|python| OnnxRuntime::start(python, path, &feeds, options.cpu.threads)).transpose()?;
    let mut own: Vec<_> =
        graphs.iter().map(|(name, graph)| Compiled::open(name, graph, &feeds, options.into())).try_collect()?;
    let peer = peer.iter_mut().map(|peer| peer as &mut dyn Contender);
    let mut contenders = peer.chain(own.iter_mut().map(|own| own as _)).collect_vec();

    let mut variants = race(&mut contenders)?;
    let snrs = worst_snrs(&mut contenders, &feeds, &Padding::new(&graphs[graphs.len() - 1].1))?;
    variants.iter_mut().zip(snrs).for_each(|(variant, db)| variant.snr_db = db);
    Ok(Bench::new(variants, &feeds, options.into()))
}
