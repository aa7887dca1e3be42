//! Times graphs side by side, on the same threads.

use crate::report::{Kernel, OnGpu};
use crate::{Machine, table};
use anyhow::{Result, ensure};
use itertools::Itertools;
use qfuse_cuda::Target;
use qfuse_ir::{Feed, Graph, NodeId};
use qfuse_runtime::{Profile, Session};
use serde::Serialize;
use std::time::{Duration, Instant};
use std::{cell::LazyCell, fmt};

/// The variants take turns, so that a change in the machine's speed hits all of them.
const ROUNDS: usize = 5;
const TURN: Duration = Duration::from_millis(120);

#[derive(Debug, Serialize)]
pub struct Bench {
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

/// The three quartiles, in milliseconds.
fn quartiles(times: impl Iterator<Item = Duration>) -> [f64; 3] {
    let sorted = times.sorted().collect_vec();
    [1, 2, 3].map(|quarter| 1e3 * sorted[quarter * sorted.len() / 4].as_secs_f64())
}

/// The signal-to-noise ratio in decibels. Values that are equal, or both NaN, add no noise.
pub fn snr_db(got: &[f64], wanted: &[f64]) -> f64 {
    let differing = got.iter().zip(wanted).filter(|(got, wanted)| got != wanted && !(got.is_nan() && wanted.is_nan()));
    let noise: f64 = differing.map(|(got, wanted)| (got - wanted).powi(2)).sum();
    let signal: f64 = wanted.iter().filter(|value| value.is_finite()).map(|value| value * value).sum();
    if noise == 0.0 { f64::INFINITY } else { 10.0 * (signal / noise).log10() }
}

/// Some passes over the feeds, each with the profile of every feed.
fn profile(session: &Session, feeds: &[Feed]) -> Result<Vec<Vec<Profile>>> {
    let (start, mut passes) = (Instant::now(), vec![]);
    while passes.len() < 3 || start.elapsed() < TURN {
        passes.push(feeds.iter().map(|feed| session.profile(feed)).try_collect()?);
    }
    Ok(passes)
}

/// `work` has the multiply-adds of each node for each feed, and is empty on a GPU.
fn timed(graph: &Graph, passes: &[Vec<Profile>], work: &[Vec<u64>], machine: Machine) -> Vec<Timed> {
    let peaks = [false, true].map(|integer| LazyCell::new(move || machine.cpu.peak_rate(integer)));
    let gpu = OnGpu::new(graph, machine);
    let totals = |pass: &Vec<Profile>| {
        let spans = pass.iter().flat_map(|profile| &profile.spans);
        spans.map(|span| ((span.node, span.launch), span.time)).into_grouping_map().sum()
    };
    let medians = passes.iter().flat_map(totals).into_group_map().into_iter().sorted();
    let mut by_node =
        medians.map(|((node, launch), times)| (node, (launch, quartiles(times.into_iter())[1]))).into_group_map();
    let timed = |node: NodeId| {
        let spans = by_node.remove(&node.index()).unwrap_or_default();
        let (kernel, median_ms) =
            (Kernel::placed(graph, node, gpu.as_ref()), spans.iter().fold(0.0, |total, (_, ms)| total + ms));
        let multiply_adds: u64 = work.iter().map(|nodes| nodes[node.index()]).sum();
        let peak = || *peaks[usize::from(kernel.precision.starts_with("int"))];
        Timed {
            share_of_peak: (multiply_adds > 0).then(|| 1e3 * multiply_adds as f64 / median_ms / peak()),
            kernel,
            median_ms,
            multiply_adds,
            launches: spans.into_iter().filter_map(|(launch, ms)| Some((launch?, ms))).collect(),
        }
    };
    graph.nodes().filter(|&node| graph[node].op.is_kernel()).map(timed).collect()
}

/// Times passes over all the feeds. The first graph is the one that the others are held against.
pub fn compare(graphs: Vec<(String, Graph)>, feeds: &[Feed], machine: Machine) -> Result<Bench> {
    ensure!(!graphs.is_empty() && !feeds.is_empty(), "there is nothing to time");
    let sessions: Vec<Session> = graphs.iter().map(|(_, graph)| machine.open(graph)).try_collect()?;
    let pass = |session: &Session| feeds.iter().map(|feed| session.run(feed)).flatten_ok().collect::<Result<Feed>>();
    let mut times = vec![vec![]; sessions.len()];
    for (_, variant) in (0..ROUNDS).cartesian_product(0..sessions.len()) {
        pass(&sessions[variant])?;
        let turn = Instant::now();
        while turn.elapsed() < TURN {
            let start = Instant::now();
            pass(&sessions[variant])?;
            times[variant].push(start.elapsed());
        }
    }

    let (reference, mut baseline, mut variants) = (pass(&sessions[0])?, None, vec![]);
    for (((name, graph), session), times) in graphs.into_iter().zip(&sessions).zip(times) {
        let ([low, median_ms, high], passes) = (quartiles(times.iter().copied()), profile(session, feeds)?);
        let on_device = |pass: &Vec<Profile>| pass.iter().map(|profile| profile.device).sum::<Option<Duration>>();
        let device_ms =
            passes.iter().map(on_device).collect::<Option<Vec<_>>>().map(|times| quartiles(times.into_iter())[1]);
        let on_cpu = feeds.iter().filter(|_| machine.target == Target::Cpu);
        let work: Vec<_> = on_cpu.map(|feed| session.multiply_adds(feed)).try_collect()?;
        let compared = device_ms.unwrap_or(median_ms);
        let ratios = pass(session)?
            .into_iter()
            .zip(&reference)
            .map(|((_, got), (_, wanted))| snr_db(&got.to_f64(), &wanted.to_f64()));
        variants.push(Variant {
            name,
            runs: times.len(),
            median_ms,
            spread_ms: high - low,
            device_ms,
            speed_up: *baseline.get_or_insert(compared) / compared,
            snr_db: ratios
                .map(|db| if db.is_nan() { f64::NEG_INFINITY } else { db })
                .reduce(f64::min)
                .filter(|&db| db < f64::INFINITY),
            kernels: timed(&graph, &passes, &work, machine),
        });
    }
    let inputs = feeds[0].iter().map(|(name, tensor)| format!("{} {tensor:?}", name.escape_debug())).collect();
    Ok(Bench {
        target: machine.target.to_string(),
        isa: machine.cpu.isa.to_string(),
        threads: machine.cpu.threads.get(),
        inputs,
        batches: feeds.len(),
        variants,
    })
}

impl fmt::Display for Bench {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let more = if self.batches > 1 { format!(", and {} more batches", self.batches - 1) } else { String::new() };
        let on_gpu = self.variants.iter().any(|variant| variant.device_ms.is_some());
        let machine = if on_gpu { self.target.clone() } else { format!("{}, {} threads", self.isa, self.threads) };
        writeln!(f, "{machine}; {}{more}\n", self.inputs.join(", "))?;
        let row = |variant: &Variant| {
            let (median, spread) =
                (format!("{:.3}", variant.median_ms), format!("{:.3}", variant.device_ms.unwrap_or(variant.spread_ms)));
            let snr = variant.snr_db.map_or("-".into(), |db| format!("{db:.1}"));
            [
                variant.name.clone(),
                variant.kernels.len().to_string(),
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
        let rows = sums.sorted_by(|a, b| b.0.total_cmp(&a.0)).map(|(ms, calls, [op, precision, result])| {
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
        });
        f.write_str(&table(
            [&format!("kernels of {}", last.name), "precision", "result", "calls", "ms", "share", "of peak"],
            &[3, 4, 5, 6],
            rows,
        ))
    }
}
