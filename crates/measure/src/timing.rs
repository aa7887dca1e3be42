//! Times contenders side by side.

use crate::Machine;
use crate::bench::{Timed, Variant};
use crate::{gpu::OnGpu, report::Kernel};
use anyhow::{Result, ensure};
use itertools::Itertools;
use qfuse_cuda::Target;
use qfuse_ir::{Feed, Graph, NodeId};
use qfuse_runtime::{Profile, Session};
use std::cell::LazyCell;
use std::time::{Duration, Instant};

/// The contenders take turns, so that a change in the machine's speed hits all of them.
const ROUNDS: usize = 5;
pub const TURN: Duration = Duration::from_millis(120);

/// A way to run some batches.
pub trait Contender {
    fn name(&self) -> &str;

    /// Warms up with one pass through the batches, and then times passes until [`TURN`] is over.
    fn turn(&mut self) -> Result<Vec<Duration>>;

    fn outputs(&mut self, batch: usize) -> Result<Feed>;

    /// The times of its kernels, and the milliseconds that a GPU works for, as far as it can tell.
    fn profile(&self) -> Result<(Vec<Timed>, Option<f64>)> {
        Ok((vec![], None))
    }
}

/// The first contender is the one that the others' speed is held against.
pub fn race(contenders: &mut [&mut dyn Contender]) -> Result<Vec<Variant>> {
    let mut times = vec![vec![]; contenders.len()];
    for (_, index) in (0..ROUNDS).cartesian_product(0..contenders.len()) {
        times[index].extend(contenders[index].turn()?);
    }
    let mut baseline = None;
    let variant = |(contender, times): (&&mut dyn Contender, Vec<Duration>)| {
        let ((kernels, device_ms), runs) = (contender.profile()?, times.len());
        let [low, median_ms, high] = quartiles(times);
        let compared = device_ms.unwrap_or(median_ms);
        let (name, speed_up) = (contender.name().into(), *baseline.get_or_insert(compared) / compared);
        Ok(Variant { name, runs, median_ms, spread_ms: high - low, device_ms, speed_up, snr_db: None, kernels })
    };
    contenders.iter().zip(times).map(variant).collect()
}

/// The three quartiles, in milliseconds.
fn quartiles(mut times: Vec<Duration>) -> [f64; 3] {
    times.sort();
    [1, 2, 3].map(|quarter| 1e3 * times[quarter * times.len() / 4].as_secs_f64())
}

/// A graph on qfuse's own runtime.
pub struct Compiled<'a> {
    name: &'a str,
    graph: &'a Graph,
    feeds: &'a [Feed],
    machine: Machine,
    session: Session,
}

impl<'a> Compiled<'a> {
    pub fn open(name: &'a str, graph: &'a Graph, feeds: &'a [Feed], machine: Machine) -> Result<Self> {
        ensure!(!feeds.is_empty(), "there is nothing to time");
        Ok(Self { name, graph, feeds, machine, session: machine.open(graph)? })
    }

    fn pass(&self) -> Result<Duration> {
        let start = Instant::now();
        self.feeds.iter().try_for_each(|feed| self.session.run(feed).map(drop))?;
        Ok(start.elapsed())
    }

    /// Each pass has the profile of every feed.
    fn timed(&self, passes: &[Vec<Profile>]) -> Result<Vec<Timed>> {
        let Self { graph, machine, .. } = *self;
        let on_cpu = self.feeds.iter().filter(|_| machine.target == Target::Cpu);
        let work: Vec<_> = on_cpu.map(|feed| self.session.multiply_adds(feed)).try_collect()?;
        let peaks = [false, true].map(|integer| LazyCell::new(move || machine.cpu.peak_rate(integer)));
        let gpu = OnGpu::new(graph, machine);
        let totals = |pass: &Vec<Profile>| {
            let spans = pass.iter().flat_map(|profile| &profile.spans);
            spans.map(|span| ((span.node, span.launch), span.time)).into_grouping_map().sum()
        };
        let medians = passes.iter().flat_map(totals).into_group_map().into_iter().sorted();
        let mut by_node = medians.map(|((node, launch), times)| (node, (launch, quartiles(times)[1]))).into_group_map();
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
        Ok(graph.nodes().filter(|&node| graph[node].op.is_kernel()).map(timed).collect())
    }
}

impl Contender for Compiled<'_> {
    fn name(&self) -> &str {
        self.name
    }

    fn turn(&mut self) -> Result<Vec<Duration>> {
        self.pass()?;
        let (start, mut times) = (Instant::now(), vec![self.pass()?]);
        while start.elapsed() < TURN {
            times.push(self.pass()?);
        }
        Ok(times)
    }

    fn outputs(&mut self, batch: usize) -> Result<Feed> {
        self.session.run(&self.feeds[batch])
    }

    fn profile(&self) -> Result<(Vec<Timed>, Option<f64>)> {
        let (start, mut passes) = (Instant::now(), Vec::<Vec<Profile>>::new());
        while passes.len() < 3 || start.elapsed() < TURN {
            passes.push(self.feeds.iter().map(|feed| self.session.profile(feed)).try_collect()?);
        }
        let on_device = |pass: &Vec<Profile>| pass.iter().map(|profile| profile.device).sum::<Option<Duration>>();
        let device_ms = passes.iter().map(on_device).collect::<Option<_>>().map(|times| quartiles(times)[1]);
        Ok((self.timed(&passes)?, device_ms))
    }
}
