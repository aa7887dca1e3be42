//! What one pass over the calibration data keeps: samples to fit codings to, and outputs to measure plans against.

use crate::Settings;
use crate::calibration::{Batches, fingerprint, stream};
use crate::coding::Seen;
use crate::compare::{Padding, Probe};
use crate::plan::{Plan, Precision};
use crate::units::Layer;
use anyhow::Result;
use indexmap::IndexMap;
use itertools::Itertools;
use qfuse_ir::{Value, fused::Form};
use std::collections::BTreeSet;

/// The float outputs of the first pieces are kept, up to these limits, to measure each plan against.
const MOST_PROBES: usize = 24;
const MOST_PROBE_BYTES: usize = 192 << 20;
/// One piece in this many is kept from the fitting of 4-bit weights.
const HELD_OUT: usize = 6;
const MOST_FINGERPRINTS: usize = 4096;

#[derive(Default)]
pub(crate) struct Evidence {
    pub probes: Vec<Probe>,
    pub activations: IndexMap<Value, Seen>,
    pub fingerprints: BTreeSet<u64>,
}

pub(crate) fn gather(plan: &Plan, settings: &Settings, batches: Batches) -> Result<Evidence> {
    let (graph, padding, mut evidence) = (plan.graph, Padding::new(plan.graph), Evidence::default());
    let layers = plan.precisions.keys().sorted().filter_map(|&node| Some((node, Layer::at(graph, node)?)));
    let fits_codings = settings.real_data && settings.precision != Precision::Fp8;
    let watched = layers.filter(|_| fits_codings).unique_by(|(_, layer)| layer.input).collect_vec();
    let is_narrow = settings.precision == Precision::Int4;
    let (room, mut kept_bytes, mut pieces) = (if is_narrow { 4096 } else { 256 }, 0, 0);
    stream(
        graph,
        batches,
        plan.engine,
        |_, node, operands| {
            Ok(watched
                .binary_search_by_key(&node, |(own, _)| *own)
                .ok()
                .and_then(|_| operands[0])
                .into_iter()
                .collect())
        },
        |feed, activations, outputs| {
            pieces += 1;
            // 4-bit weights are fitted so closely to their sample that only other data shows their error.
            let holds_out = is_narrow && fits_codings && pieces >= HELD_OUT;
            let is_held_out = holds_out && pieces % HELD_OUT == 0;
            if is_held_out && pieces == HELD_OUT {
                (evidence.probes, kept_bytes) = (vec![], 0);
            }
            for ((_, layer), x) in watched.iter().zip(activations).filter(|_| !is_held_out) {
                let is_image = graph
                    .readers(layer.input)
                    .any(|(reader, _)| Layer::at(graph, reader).is_some_and(|layer| layer.form != Form::Matrix));
                evidence.activations.entry(layer.input).or_default().observe(
                    x,
                    &padding.real_rows(feed, x.shape()),
                    is_image,
                    room,
                )?;
            }
            if is_held_out == holds_out && evidence.probes.len() < MOST_PROBES && kept_bytes < MOST_PROBE_BYTES {
                kept_bytes += outputs.iter().map(|output| output.bytes().len()).sum::<usize>();
                evidence.probes.push(Probe { feed: feed.clone(), outputs: outputs.to_vec() });
            }
            let room = if settings.real_data { MOST_FINGERPRINTS - evidence.fingerprints.len() } else { 0 };
            if room > 0 {
                evidence.fingerprints.extend(fingerprint(graph, feed).into_iter().take(room));
            }
            Ok(())
        },
    )?;
    Ok(evidence)
}
