//! What the fuzzers do with a file. Each step may refuse it, and none may panic.

use qfuse::{Cpu, Dim, Isa, Model, Options, Quantize, Sample, Tokenizer, examples, qf, report::Report};
use qfuse_ir::{Graph, Op};
use std::num::NonZero;

const OPEN_SIZE: usize = 3;
const MOST_ELEMENTS: usize = 1 << 16;

pub fn options() -> Options {
    Options { cpu: Cpu { fallback: Some(&qfuse::Tract), ..Cpu::new(None, NonZero::new(1)) }, ..Options::default() }
}

pub fn load(file: &[u8], extension: &str, options: &Options) -> anyhow::Result<Model> {
    let named = tempfile::NamedTempFile::with_suffix(format!(".{extension}"))?;
    std::fs::write(&named, file)?;
    qfuse::load(&named, options)
}

/// A valid model may ask for any amount of work, and doing it is no fault.
fn is_quick(graph: &Graph, open_size: usize) -> bool {
    let size = |size: &Dim| size.evaluate(&|_| Some(open_size as i64)).unwrap_or(1).max(1) as usize;
    graph.nodes().all(|id| {
        let node = &graph[id];
        let work = match &node.op {
            Op::Pool { window, .. } => window.taps(),
            Op::Loop { .. } => match graph.operands(id)[0] {
                Some(trips) => graph.constant(trips).map_or(1, |trips| trips.to_i64().pop().unwrap_or(1) as usize),
                None => usize::MAX,
            },
            _ => 1,
        };
        let works = node.types.iter().map(|ty| ty.shape.iter().flatten().map(size).fold(work, usize::saturating_mul));
        works.max() <= Some(MOST_ELEMENTS) && node.op.bodies().iter().all(|body| is_quick(body, open_size))
    })
}

/// `choice` picks the instruction set and the size of the inputs.
fn use_model(model: &Model, choice: usize) -> anyhow::Result<()> {
    let (graph, isas) = (&model.graph, Isa::available().collect::<Vec<_>>());
    _ = (Report::new(model).to_string(), graph.to_string());
    let session = qfuse::Session::new(graph, Cpu { isa: isas[choice / 4 % isas.len()], ..options().cpu })?;
    let size = [OPEN_SIZE, 1, 0, 17][choice % 4];
    anyhow::ensure!(is_quick(graph, size));
    let axes = session.inputs().iter().flat_map(|port| port.ty.shape.iter().flatten()).flat_map(Dim::as_symbol);
    session.run(&examples::generate(graph, &axes.map(|name| (name.to_string(), size)).collect::<Vec<_>>())?)?;
    Tokenizer::of(graph, model.text.as_ref())?.answer(&session, &["a finer café".into(), Sample::default()]).map(drop)
}

pub fn onnx(file: &[u8]) {
    let (Ok(model), choice) = (load(file, "onnx", &options()), crc32fast::hash(file) as usize) else { return };
    let mut stored = vec![];
    if qf::write(&model, &mut stored).is_ok() {
        _ = use_model(&load(&stored, "qf", &options()).expect("what is written can be read"), choice);
    }
    // Quantizing runs the model on inputs of up to this size.
    if choice.is_multiple_of(3) && is_quick(&model.graph, 224) {
        let quantize = [Quantize::Int8, Quantize::Int4, Quantize::Fp8][choice / 3 % 3];
        _ = load(file, "onnx", &Options { quantize: Some(quantize), ..options() })
            .map(|model| use_model(&model, choice));
    }
}

pub fn qf(file: &[u8]) {
    let choice = crc32fast::hash(&file[..file.len().saturating_sub(4)]) as usize;
    let options = Options { no_fuse: choice.is_multiple_of(7), ..options() };
    _ = load(&super::sealed(file), "qf", &options).map(|model| use_model(&model, choice));
}
