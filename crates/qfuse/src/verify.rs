//! Compares a compiled model with the unfused float graph on the user's inputs.

use crate::compile::{compile_graph, is_compiled, load};
use crate::report::Kernel;
use crate::{Inputs, Options, Session};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use qfuse_ir::Model;
use qfuse_measure::table;
use qfuse_quantize::compare::{Noise, Padding, Probe, decibels};
use qfuse_quantize::{blame, fingerprint};
use serde::Serialize;
use std::{fmt, path::Path};

const WORST_ROWS: usize = 5;
const WORST_LAYERS: usize = 10;
/// Only the order of a row's highest entries matters to a user, and only of these many.
const RANKED: usize = 20;
/// Blaming takes a run for each layer, so it uses the batches with the worst rows alone.
const BLAMED_BATCHES: usize = 2;

#[derive(Debug, Serialize)]
pub struct Verification {
    pub batches: usize,
    /// How many of the sequences or images were also calibration data, which flatters the result.
    pub also_calibrated: usize,
    /// Whether the model was compiled from the reference file itself.
    pub same_source: bool,
    pub outputs: Vec<Comparison>,
    /// The quantized kernels that cause most error, each measured alone in the float model.
    pub layers: Vec<Culprit>,
}

/// Over the rows along the last axis, without those of padding tokens.
#[derive(Debug, Serialize)]
pub struct Comparison {
    pub name: String,
    pub rows: usize,
    pub snr_db: f64,
    pub mean_cosine: f64,
    pub worst_cosine: f64,
    /// Rows whose largest entry moved. Where a row is one score, each batch's scores count as a row.
    pub changed_top: usize,
    /// The share of rows whose largest entry stayed.
    pub agreement: f64,
    /// The share of pairs among each row's highest entries that kept their order.
    pub rank_agreement: f64,
    pub worst_rows: Vec<Row>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub file: String,
    pub row: usize,
    pub snr_db: f64,
    pub cosine: f64,
}

#[derive(Debug, Serialize)]
pub struct Culprit {
    pub layer: String,
    pub op: String,
    pub nodes: Vec<String>,
    pub snr_db: f64,
    /// Of the summed noise of all layers.
    pub share: f64,
}

/// The least that every output must reach.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub snr_db: Option<f64>,
    /// For the worst row.
    pub cosine: Option<f64>,
    pub agreement: Option<f64>,
}

#[derive(Default)]
struct Tally {
    noise: Noise,
    cosines: (f64, usize),
    worst_cosine: Option<f64>,
    /// How many were kept, of how many.
    tops: (usize, usize),
    pairs: (usize, usize),
    worst_rows: Vec<Row>,
}

fn cosine(got: &[f64], wanted: &[f64]) -> f64 {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let cosine = dot(got, wanted) / (dot(got, got) * dot(wanted, wanted)).sqrt();
    if cosine.is_nan() { f64::from(Noise::of(got, wanted).ratio() == 0.0) } else { cosine }
}

impl Tally {
    fn add(&mut self, file: &str, row: usize, got: &[f64], wanted: &[f64]) {
        let (noise, cosine) = (Noise::of(got, wanted), cosine(got, wanted));
        self.noise += noise;
        (self.cosines, self.worst_cosine) = (
            (self.cosines.0 + cosine, self.cosines.1 + 1),
            Some(self.worst_cosine.map_or(cosine, |worst| worst.min(cosine))),
        );
        let place = self.worst_rows.partition_point(|worse| worse.snr_db <= noise.db());
        self.worst_rows.insert(place, Row { file: file.into(), row, snr_db: noise.db(), cosine });
        self.worst_rows.truncate(WORST_ROWS);
    }

    fn rank(&mut self, got: &[f64], wanted: &[f64]) {
        let highest = |row: &[f64], count| {
            (0..row.len()).k_smallest_by(count, |&a, &b| row[b].total_cmp(&row[a]).then(a.cmp(&b))).collect_vec()
        };
        let order = highest(wanted, RANKED);
        self.tops = (self.tops.0 + usize::from(highest(got, 1).first() == order.first()), self.tops.1 + 1);
        for (&a, &b) in order.iter().tuple_combinations() {
            self.pairs = (self.pairs.0 + usize::from(got[a] > got[b] || wanted[a] == wanted[b]), self.pairs.1 + 1);
        }
    }

    fn finish(self, name: String) -> Comparison {
        let share = |(part, all): (usize, usize)| if all == 0 { 1.0 } else { part as f64 / all as f64 };
        Comparison {
            name,
            rows: self.cosines.1,
            snr_db: self.noise.db(),
            mean_cosine: self.cosines.0 / self.cosines.1.max(1) as f64,
            worst_cosine: self.worst_cosine.unwrap_or(1.0),
            changed_top: self.tops.1 - self.tops.0,
            agreement: share(self.tops),
            rank_agreement: share(self.pairs),
            worst_rows: self.worst_rows,
        }
    }
}

/// `model` is a `.qf`, with its float ONNX file as `reference`, or an ONNX file that is compiled with `options`.
pub fn verify(
    model: &Path,
    reference: Option<&Path>,
    inputs: impl Into<Inputs>,
    options: &Options,
) -> Result<Verification> {
    let options = &options.with_fallback();
    let reference = reference
        .or((!is_compiled(model)).then_some(model))
        .context("a compiled model needs its float ONNX file as the reference")?;
    let (compiled, imported) = (load(model, options)?, qfuse_import::load(reference, options)?);
    let batches = inputs.into().batches(&compiled.graph, compiled.text.as_ref())?;
    let count = batches.len();
    let unfused = compile_graph(&imported.graph, &Options { no_fuse: true, ..options.exact() })?.graph;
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
    let layers = culprits(&compiled, &recognised, &probes.into_iter().map(|(_, probe)| probe).collect_vec(), options)?;
    let outputs = tallies.into_iter().zip(names).map(|(tally, name)| tally.finish(name)).collect();
    Ok(Verification {
        batches: count,
        also_calibrated,
        same_source: compiled.source_hash == imported.source_hash,
        outputs,
        layers,
    })
}

fn culprits(compiled: &Model, float: &qfuse_ir::Graph, probes: &[Probe], options: &Options) -> Result<Vec<Culprit>> {
    let noises = blame::kernels_of(&compiled.graph, float, probes, options)?;
    let total: f64 = noises.iter().map(|(_, noise)| noise.min(1e30)).sum();
    let culprit = |(node, noise): (_, f64)| {
        let (Kernel { op, nodes, .. }, share) =
            (Kernel::new(float, node), noise.min(1e30) / total.max(f64::MIN_POSITIVE));
        Culprit { layer: float[node].origin.title(), op, nodes, snr_db: decibels(noise), share }
    };
    Ok(noises.into_iter().sorted_by(|a, b| b.1.total_cmp(&a.1)).take(WORST_LAYERS).map(culprit).collect())
}

impl Verification {
    /// Fails, naming the output and the figure, if any falls short.
    pub fn check(&self, limits: Limits) -> Result<()> {
        for output in &self.outputs {
            let figures = [
                ("SNR", output.snr_db, limits.snr_db),
                ("worst cosine", output.worst_cosine, limits.cosine),
                ("agreement", output.agreement, limits.agreement),
            ];
            for (what, measured, least) in
                figures.into_iter().filter_map(|(what, measured, least)| Some((what, measured, least?)))
            {
                ensure!(measured >= least, "the {what} of '{}' is {measured:.4}, below {least}", output.name);
            }
        }
        Ok(())
    }
}

impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = |share: f64| format!("{:.2}%", 100.0 * share);
        let output = |output: &Comparison| {
            let [mean, worst] = [output.mean_cosine, output.worst_cosine].map(|cosine| format!("{cosine:.6}"));
            let (snr, changed) = (
                format!("{:.1}", output.snr_db),
                format!("{} ({})", output.changed_top, percent(1.0 - output.agreement)),
            );
            [output.name.clone(), output.rows.to_string(), snr, mean, worst, changed, percent(output.rank_agreement)]
        };
        let header = ["output", "rows", "SNR dB", "mean cosine", "worst cosine", "changed top", "rank agreement"];
        writeln!(f, "{}\n", table(header, &[1, 2, 3, 4, 5, 6], self.outputs.iter().map(output)))?;
        let rows = self.outputs.iter().flat_map(|output| output.worst_rows.iter().map(move |row| (output, row)));
        let rows = rows.sorted_by(|a, b| a.1.snr_db.total_cmp(&b.1.snr_db)).take(WORST_ROWS).map(|(output, row)| {
            [
                output.name.clone(),
                row.file.clone(),
                row.row.to_string(),
                format!("{:.1}", row.snr_db),
                format!("{:.6}", row.cosine),
            ]
        });
        writeln!(f, "{}\n", table(["worst rows of", "file", "row", "SNR dB", "cosine"], &[2, 3, 4], rows))?;
        if !self.layers.is_empty() {
            let layers = self.layers.iter().map(|layer| {
                [layer.layer.clone(), layer.op.clone(), format!("{:.1}", layer.snr_db), percent(layer.share)]
            });
            writeln!(f, "{}\n", table(["layer", "kernel", "SNR dB alone", "share of noise"], &[2, 3], layers))?;
        }
        write!(f, "Compared on {} batches.", self.batches)?;
        if self.also_calibrated > 0 {
            write!(f, " {} of their inputs were also calibration data; new data may do worse.", self.also_calibrated)?;
        }
        if self.same_source {
            Ok(())
        } else {
            f.write_str(" The model was not compiled from this very reference file.")
        }
    }
}
