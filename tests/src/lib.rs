//! What the tests share: graphs from text with seeded constants, seeded inputs, and comparison.

pub mod hostile;

use itertools::Itertools;
use qfuse::{Cpu, DType, Element, Feed, Session, Tensor, with_element};
use qfuse_ir::{Graph, text};

pub const ENCODER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../models/encoder.onnx");

fn random_tensor(random: &mut fastrand::Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let mut draw = || match dtype {
        DType::U8 | DType::I8 => f64::from(random.u8(..)) - if dtype == DType::I8 { 128.0 } else { 0.0 },
        _ if dtype.is_float() => 2.0 * random.f64() - 1.0,
        // Fit for masks and for indices.
        _ => f64::from(random.u8(..4) != 0),
    };
    with_element!(dtype, |T| Tensor::new(shape, (0..shape.iter().product()).map(|_| T::from_f64(draw())).collect()))
}

pub fn graph(text: &str) -> Graph {
    try_graph(text).unwrap_or_else(|error| panic!("{error:#}"))
}

pub fn try_graph(text: &str) -> anyhow::Result<Graph> {
    let mut random = fastrand::Rng::with_seed(1);
    let fill = |ty: &qfuse::Type| random_tensor(&mut random, ty.dtype, &ty.fixed_shape().unwrap());
    text::parse(text, &Cpu::default(), fill)
}

/// Inputs in which the axis `b` has size `batch`, and other open axes `length`.
pub fn feed(graph: &Graph, batch: i64, length: i64) -> Feed {
    let mut random = fastrand::Rng::with_seed(2);
    let size = |size: &qfuse::Dim| {
        size.evaluate(&|name| Some(if name.starts_with('b') { batch } else { length })).unwrap() as usize
    };
    let input = |(_, port): (_, &qfuse::Port)| {
        let shape: Vec<usize> = port.ty.shape.iter().flatten().map(size).collect();
        (port.name.clone(), random_tensor(&mut random, port.ty.dtype, &shape))
    };
    graph.inputs().map(input).collect()
}

pub fn run(graph: &Graph, cpu: Cpu, feed: &Feed) -> Feed {
    Session::new(graph, cpu).and_then(|session| session.run(feed)).unwrap_or_else(|error| panic!("{error:#}\n{graph}"))
}

/// The lowest signal-to-noise ratio of any output, in decibels. Names, types and shapes must be equal.
/// Values that are equal, or both NaN, add no noise. It shares no code with the measure that it is used to test.
pub fn agreement(got: &Feed, wanted: &Feed) -> f64 {
    assert_eq!(format!("{got:?}"), format!("{wanted:?}"));
    let decibels = |((_, got), (_, wanted)): (&(_, Tensor), &(_, Tensor))| {
        let (got, wanted) = (got.to_f64(), wanted.to_f64());
        let differing = got.iter().zip(&wanted).filter(|(a, b)| a != b && !(a.is_nan() && b.is_nan()));
        let noise: f64 = differing.map(|(a, b)| (a - b).powi(2)).sum();
        let signal: f64 = wanted.iter().filter(|value| value.is_finite()).map(|value| value * value).sum();
        if noise == 0.0 { f64::INFINITY } else { (10.0 * (signal / noise).log10()).max(f64::NEG_INFINITY) }
    };
    got.iter().zip(wanted).map(decibels).fold(f64::INFINITY, f64::min)
}

/// The message of a refusal.
pub fn refusal<T>(outcome: anyhow::Result<T>) -> String {
    format!("{:#}", outcome.err().expect("it was not refused"))
}

/// The cases in `tests/rules`, each with its title as a comment on its first line.
pub fn rule_cases() -> Vec<String> {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/rules")).unwrap();
    let files = folder.map(|entry| entry.unwrap().path()).sorted().map(|path| std::fs::read_to_string(path).unwrap());
    // What comes before a file's first case is shared by all of them.
    let with_preamble = |file: String| {
        let mut parts = file.split("== ");
        let preamble = parts.next().unwrap();
        parts.map(|case| format!("# {}", case.replacen('\n', &format!("\n{preamble}"), 1))).collect_vec()
    };
    files.flat_map(with_preamble).collect()
}
