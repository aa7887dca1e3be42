//! The results of timing variants of one model.

use crate::report::Kernel;
use crate::{Machine, table};
use itertools::Itertools;
use qfuse_ir::Feed;
use serde::Serialize;
use std::fmt;

#[derive(Debug, Serialize)]
pub struct Bench {
    /// The next three in words.
    pub machine: String,
    pub target: String,
    pub isa: String,
    pub threads: usize,
    /// Those of the first batch.
    pub inputs: Vec<String>,
    pub batches: usize,
    pub variants: Vec<Variant>,
}

#[derive(Debug, Serialize)]
pub struct Variant {
    pub name: String,
    pub runs: usize,
    pub median_ms: f64,
    /// From the first to the third quartile.
    pub spread_ms: f64,
    /// How much of a call a GPU works for, without the copies to it and from it.
    pub device_ms: Option<f64>,
    /// Over the first variant, by the device's time where there is one.
    pub speed_up: f64,
    /// The lowest signal-to-noise ratio of any output against the first variant's. `None` where they are equal.
    pub snr_db: Option<f64>,
    pub kernels: Vec<Timed>,
}

#[derive(Debug, Serialize)]
pub struct Timed {
    #[serde(flatten)]
    pub kernel: Kernel,
    pub median_ms: f64,
    /// On a CPU, those of its products over one pass. Masked keys count, and padding that was left out does not.
    pub multiply_adds: u64,
    /// Their rate over that of the same threads with every operand in a register.
    pub share_of_peak: Option<f64>,
    /// On a GPU, the name and milliseconds of each of its launches, repeated by itself.
    pub launches: Vec<(&'static str, f64)>,
}

impl Bench {
    pub fn new(variants: Vec<Variant>, feeds: &[Feed], machine: Machine) -> Self {
        let first = feeds.iter().take(1).flatten();
        Self {
            machine: machine.to_string(),
            target: machine.target.to_string(),
            isa: machine.cpu.isa.to_string(),
            threads: machine.cpu.threads.get(),
            inputs: first.map(|(name, tensor)| format!("{} {tensor:?}", name.escape_debug())).collect(),
            batches: feeds.len(),
            variants,
        }
    }
}

impl fmt::Display for Bench {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let more = if self.batches > 1 { format!(", and {} more batches", self.batches - 1) } else { String::new() };
        let on_gpu = self.variants.iter().any(|variant| variant.device_ms.is_some());
        writeln!(f, "{}; {}{more}\n", self.machine, self.inputs.join(", "))?;
        let row = |variant: &Variant| {
            let (median, spread) =
                (format!("{:.3}", variant.median_ms), format!("{:.3}", variant.device_ms.unwrap_or(variant.spread_ms)));
            let snr = variant.snr_db.map_or("-".into(), |db| format!("{db:.1}"));
            [
                variant.name.clone(),
                if variant.kernels.is_empty() { "-".into() } else { variant.kernels.len().to_string() },
                median,
                spread,
                format!("{:.2}x", variant.speed_up),
                snr,
            ]
        };
        let [whole, part] = if on_gpu { ["end-to-end ms", "device ms"] } else { ["median ms", "spread ms"] };
        let header = ["variant", "kernels", whole, part, "speed-up", "SNR dB"];
        writeln!(f, "{}\n", table(header, &[1, 2, 3, 4, 5], self.variants.iter().map(row)))?;

        let Some(last) = self.variants.last() else { return Ok(()) };
        let total: f64 = last.kernels.iter().map(|timed| timed.median_ms).sum();
        let kinds = last
            .kernels
            .iter()
            .into_group_map_by(|Timed { kernel, .. }| [&kernel.op, &kernel.precision, &kernel.result]);
        let sums =
            kinds.into_iter().map(|(kind, all)| (all.iter().map(|timed| timed.median_ms).sum::<f64>(), all, kind));
        let rows = sums.sorted_by(|a, b| b.0.total_cmp(&a.0).then(a.2.cmp(&b.2))).map(
            |(ms, calls, [op, precision, result])| {
                let at_peak: Option<f64> = calls.iter().map(|timed| Some(timed.share_of_peak? * timed.median_ms)).sum();
                [
                    op.clone(),
                    precision.clone(),
                    result.clone(),
                    calls.len().to_string(),
                    format!("{ms:.3}"),
                    format!("{:.1}%", 100.0 * ms / total),
                    at_peak.map_or(String::new(), |at_peak| format!("{:.0}%", 100.0 * at_peak / ms)),
                ]
            },
        );
        f.write_str(&table(
            [&format!("kernels of {}", last.name), "precision", "result", "calls", "ms", "share", "of peak"],
            &[3, 4, 5, 6],
            rows,
        ))
    }
}
