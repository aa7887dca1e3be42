//! What verifying finds, the limits that it is held to, and its text.

use anyhow::{Result, ensure};
use itertools::Itertools;
use qfuse_measure::table;
use serde::Serialize;
use std::fmt;

pub(super) const WORST_ROWS: usize = 5;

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
