//! Compares a compiled model with the unfused float graph on the user's inputs.

mod results;
mod tally;

pub use results::{Comparison, Culprit, Limits, Row, Verification};

use crate::compile::{compile_graph, load_with_source};
use crate::report::Kernel;
use crate::{Inputs, Options, Session};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use qfuse_import::Imported;
use qfuse_ir::{Graph, Model, NodeId};
use qfuse_quantize::compare::{Noise, Padding, Probe, decibels};
use qfuse_quantize::{blame, fingerprint};
use std::{collections::HashMap, path::Path};
use tally::Tally;

const WORST_LAYERS: usize = 10;
/// Blaming takes a run for each layer, so it uses the batches with the worst rows alone.
const BLAMED_BATCHES: usize = 2;

/// `model` is a `.qf`, with its float ONNX file as `reference`, or an ONNX file that is compiled with `options`.
pub fn verify(
    model: &Path,
    reference: Option<&Path>,
    inputs: impl Into<Inputs>,
    options: &Options,
) -> Result<Verification> {
    let options = &options.with_fallback();
    let (compiled, imported) = load_with_source(model, reference, options)?;
    let imported = imported.context("a compiled model needs its float ONNX file as the reference")?;
    Ok(compare(&compiled, &imported, &inputs.into(), options)?.0)
}

/// Also gives the decibels of each quantized kernel alone.
pub(crate) fn compare(
    compiled: &Model,
    imported: &Imported,
    inputs: &Inputs,
    options: &Options,
) -> Result<(Verification, HashMap<NodeId, f64>)> {
    let batches = inputs.batches(&compiled.graph, compiled.text.as_ref())?;
    let count = batches.len();
    let unfused = compile_graph(&imported.graph, &options.plain())?.graph;
    let recognised = qfuse_fuse::Fuser::new(&options.cpu, &options.disabled_rules)?
        .recognise(&imported.graph)?
        .finished(&options.cpu)?;
    let (sessions, padding) =
        ([options.session(&compiled.graph)?, Session::new(&unfused, options.cpu)?], Padding::new(&recognised));
    let [names, reference_names] =
        sessions.each_ref().map(|session| session.outputs().iter().map(|port| port.name.clone()).collect_vec());
    ensure!(
        names == reference_names,
        "the model gives '{}', but the reference '{}'",
        names.join("', '"),
        reference_names.join("', '")
    );

    let (mut tallies, mut also_calibrated, mut probes) =
        (names.iter().map(|_| Tally::default()).collect_vec(), 0, vec![]);
    for batch in batches {
        options.check_interrupt()?;
        let ((name, feed), mut worst) = (batch?, 0f64);
        let [got, wanted] =
            sessions.each_ref().map(|session| session.run(&feed).with_context(|| format!("cannot run on {name}")));
        let wanted = wanted?;
        for ((tally, (output, got)), (_, wanted)) in tallies.iter_mut().zip(got?).zip(&wanted) {
            ensure!(
                got.shape() == wanted.shape(),
                "on {name}, '{output}' is {got:?}, but the reference gives {wanted:?}"
            );
            let mut scores = (vec![], vec![]);
            padding.pairs(&feed, &got, wanted, |row, got, wanted| {
                tally.add(&name, row, got, wanted);
                worst = worst.max(Noise::of(got, wanted).ratio());
                if got.len() == 1 { scores.extend([(got[0], wanted[0])]) } else { tally.rank(got, wanted) }
            });
            if !scores.0.is_empty() {
                tally.rank(&scores.0, &scores.1);
            }
        }
        let known =
            |print: &u64| compiled.accuracy.as_ref().is_some_and(|accuracy| accuracy.calibration.contains(print));
        also_calibrated += fingerprint(&recognised, &feed).into_iter().filter(known).count();
        probes.push((worst, Probe { feed, outputs: wanted.into_iter().map(|(_, tensor)| tensor).collect() }));
        probes.sort_by(|a, b| b.0.total_cmp(&a.0));
        probes.truncate(BLAMED_BATCHES);
    }
    drop((sessions, unfused));
    let probes = probes.into_iter().map(|(_, probe)| probe).collect_vec();
    let noises = blame::kernels_of(&compiled.graph, &recognised, &probes, options)?;
    let alone = noises.iter().map(|&([_, twin], noise)| (twin, decibels(noise))).collect();
    let verification = Verification {
        batches: count,
        also_calibrated,
        same_source: compiled.source_hash == imported.source_hash,
        outputs: tallies.into_iter().zip(names).map(|(tally, name)| tally.finish(name)).collect(),
        layers: culprits(&recognised, noises),
    };
    Ok((verification, alone))
}

fn culprits(float: &Graph, noises: Vec<([NodeId; 2], f64)>) -> Vec<Culprit> {
    let total: f64 = noises.iter().map(|(_, noise)| noise.min(1e30)).sum();
    let culprit = |([node, _], noise): ([NodeId; 2], f64)| {
        let (Kernel { title, op, nodes, .. }, share) =
            (Kernel::new(float, node), noise.min(1e30) / total.max(f64::MIN_POSITIVE));
        Culprit { layer: title, op, nodes, snr_db: decibels(noise), share }
    };
    noises.into_iter().sorted_by(|a, b| b.1.total_cmp(&a.1)).take(WORST_LAYERS).map(culprit).collect()
}
