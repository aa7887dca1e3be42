//! Measures values inside a graph on calibration batches, one batch at a time.

use anyhow::{Context, Result, ensure};
use qfuse_ir::{Builder, Engine, Feed, Graph, NodeId, Op, Reduction, Unary, Value};

/// Calibration inputs, with a name for messages.
pub struct Batch {
    pub name: String,
    pub feed: Feed,
}

/// The largest magnitude of each channel of the values that `watch` picks, in the order in which it picks them.
/// It is called before each node, with that node's operands, and may build what it wants to watch.
pub(crate) fn channel_maxima(
    graph: &Graph,
    batches: impl Iterator<Item = Result<Batch>>,
    engine: &dyn Engine,
    mut watch: impl FnMut(&mut Builder, NodeId, &[Option<Value>]) -> Result<Vec<Value>>,
) -> Result<Vec<Vec<f32>>> {
    let (mut builder, mut outputs) = (Builder::new(engine), vec![]);
    builder.copy(graph, |builder, node, operands| {
        // Reducing right away lets each activation go as soon as the model is done with it.
        for value in watch(builder, node, operands)? {
            let sizes = builder.unary(Unary::Abs, value)?;
            let axes = 0..builder.rank(sizes)? - 1;
            outputs.push((String::new(), builder.apply(Op::Reduce { reduction: Reduction::Max, axes }, &[sizes])?));
        }
        builder.add(graph[node].op.clone(), operands)
    })?;
    let mut maxima = vec![vec![]; outputs.len()];
    let run = engine.prepare(&builder.finish(outputs))?;
    for batch in batches {
        let Batch { name, feed } = batch?;
        let mut observe = || -> Result<()> {
            for (largest, seen) in maxima.iter_mut().zip(run(&feed)?) {
                let seen = seen.values::<f32>().context("an activation is not f32")?;
                // A batch without tokens gives -∞.
                ensure!(seen.iter().all(|&seen| seen < f32::INFINITY), "it makes an activation NaN or infinite");
                largest.resize(largest.len().max(seen.len()), 0f32);
                largest.iter_mut().zip(seen).for_each(|(largest, &seen)| *largest = largest.max(seen));
            }
            Ok(())
        };
        observe().with_context(|| format!("cannot calibrate on {name}"))?;
    }
    Ok(maxima)
}
