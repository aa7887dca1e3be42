//! Runs the float graph on calibration batches, a small piece at a time, and shows values inside it to an observer.

use anyhow::{Context, Result, ensure};
use qfuse_ir::{Builder, Engine, Feed, Graph, NodeId, Tensor, Value};

/// A batch is cut so that a piece has about this many tokens. Every watched activation of a piece is held at once.
const PIECE_ELEMENTS: usize = 1024;

/// Calibration inputs, with a name for messages.
pub struct Batch {
    pub name: String,
    pub feed: Feed,
}

pub type Batches<'a> = Box<dyn Iterator<Item = Result<Batch>> + 'a>;

/// A short hash of each sequence or image in a feed, by which the same data can be known again in other batches.
pub fn fingerprint(graph: &Graph, feed: &Feed) -> Vec<u64> {
    let hash = |mut piece: Feed| {
        piece.sort_by(|a, b| a.0.cmp(&b.0));
        let mut hasher = blake3::Hasher::new();
        for (_, tensor) in &piece {
            // Without the zeros at the end, which may be padding.
            hasher.update(
                &tensor.bytes()[..tensor.bytes().iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)],
            );
        }
        hasher.finalize().as_bytes().first_chunk().copied().map_or(0, u64::from_le_bytes)
    };
    pieces(graph, feed, 0).into_iter().map(hash).collect()
}

/// Cuts a feed along its first axis, if all inputs share that, into pieces of about `elements` in the smallest input.
pub(crate) fn pieces(graph: &Graph, feed: &Feed, elements: usize) -> Vec<Feed> {
    let mut axes = graph.inputs().map(|(_, port)| port.ty.shape.as_ref().and_then(|shape| shape.first()?.as_symbol()));
    let shared = axes.next().flatten().filter(|&first| axes.all(|axis| axis == Some(first)));
    let batch = feed.first().and_then(|(_, tensor)| tensor.shape().first().copied()).filter(|&batch| batch > 1);
    let Some(batch) =
        shared.and(batch).filter(|batch| feed.iter().all(|(_, tensor)| tensor.shape().first() == Some(batch)))
    else {
        return vec![feed.clone()];
    };
    let each = feed.iter().map(|(_, tensor)| tensor.count() / batch).filter(|&count| count > 0).min().unwrap_or(1);
    let step = (elements / each).max(1);
    let piece = |start: usize| {
        feed.iter().map(|(name, tensor)| (name.clone(), tensor.rows(start..batch.min(start + step)))).collect()
    };
    (0..batch).step_by(step).map(piece).collect()
}

/// `watch` is called before each node, with that node's operands, and may build what it wants to see.
/// `observe` gets each piece's inputs, the watched values in order, and the graph's outputs.
pub(crate) fn stream(
    graph: &Graph,
    batches: Batches,
    engine: &dyn Engine,
    mut watch: impl FnMut(&mut Builder, NodeId, &[Option<Value>]) -> Result<Vec<Value>>,
    mut observe: impl FnMut(&Feed, &[Tensor], &[Tensor]) -> Result<()>,
) -> Result<()> {
    let (mut builder, mut watched) = (Builder::new(engine), vec![]);
    let outputs = builder.copy(graph, |builder, node, operands| {
        watched.extend(watch(builder, node, operands)?.into_iter().map(|value| (String::new(), value)));
        builder.add(graph[node].op.clone(), operands)
    })?;
    let (count, run, mut seen) = (watched.len(), engine.prepare(&builder.finish([watched, outputs].concat()))?, 0);
    for batch in batches {
        let Batch { name, feed } = batch?;
        let mut observe_all = || -> Result<()> {
            for (input, tensor) in feed.iter().filter(|(_, tensor)| tensor.dtype().is_float()) {
                ensure!(!tensor.to_f64().iter().any(|value| value.is_nan()), "input '{input}' holds NaN");
            }
            pieces(graph, &feed, PIECE_ELEMENTS).iter().try_for_each(|piece| {
                let results = run(piece)?;

                observe(piece, &results[..count], &results[count..])
            })
        };
        observe_all().with_context(|| format!("cannot calibrate on {name}"))?;
        seen += usize::from(feed.is_empty() || feed.iter().any(|(_, tensor)| tensor.count() > 0));
    }
    ensure!(seen > 0, "the calibration data holds no batches, or only empty ones");
    Ok(())
}
