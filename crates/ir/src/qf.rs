//! `.qf` files, alone or at the end of an executable.
//!
//! A `.qf` is a safetensors file. Its tensors are the constants, row-major, and its one metadata entry, `qfuse`, is
//! JSON with the format version and the nodes in order. Types are not stored: loading infers, and so verifies, them.
//! Its last tensor is the CRC-32 of all before it, since a flipped bit in a weight would give wrong answers in silence.
//! An executable is the runner, padding, a `.qf`, the `.qf`'s offset as 8 little-endian bytes, and [`TRAILER`].

use crate::{
    Accuracy, Bodies, Cause, DType, Graph, Miss, Model, NodeId, Op, Operands, Origin, Padding, Tensor, Text, Value,
    mistaken, write_atomically,
};
use anyhow::{Context, Result, ensure};
use crc32fast::Hasher;
use itertools::Itertools;
use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::{fs::File, ops::Range, path::Path, sync::Arc};

pub const FORMAT_VERSION: u32 = 2;
const KEY: &str = "qfuse";
/// What follows the header's length in every `.qf`.
const SIGNATURE: &[u8] = br#"{"__metadata__":{"qfuse":"#;
const TRAILER: &[u8] = b"qfuse-executable";
const TOKENIZER: &str = "tokenizer";
const CHECKSUM: &str = "checksum";
/// That of safetensors.
const MOST_HEADER_BYTES: usize = 100_000_000;
const ALIGNMENT: usize = 64;

#[derive(Serialize, Deserialize)]
struct Header<M> {
    version: u32,
    model: M,
}

#[derive(Serialize, Deserialize)]
struct StoredModel {
    source_hash: String,
    graph: StoredGraph,
    misses: Vec<Miss>,
    accuracy: Option<Accuracy>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    text: Option<Text>,
}

/// A node's position and the index of a result.
type StoredValue = (u32, usize);

type StoredNode = (StoredOp, Vec<Option<StoredValue>>, Origin);

#[derive(Serialize, Deserialize)]
struct StoredGraph {
    nodes: Vec<StoredNode>,
    outputs: Vec<(String, StoredValue)>,
    #[serde(default)]
    padding: Padding,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum StoredOp {
    /// The name of a tensor in the file, its type and its shape. 8-bit floats are stored as bytes, and
    /// 4-bit integers two to a byte.
    Constant(String, DType, Vec<usize>),
    If(Vec<StoredGraph>),
    Loop(Vec<StoredGraph>, usize),
    Op(Op),
}

fn stored_dtype(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::I8 => Dtype::I8,
        DType::U16 => Dtype::U16,
        DType::I16 => Dtype::I16,
        DType::U32 => Dtype::U32,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::U64 => Dtype::U64,
        _ => Dtype::U8,
    }
}

fn store(graph: &Graph, tensors: &mut Vec<(String, Tensor)>) -> StoredGraph {
    let place = |value: Value| (value.node.index() as u32, value.result);
    let nodes = graph.nodes().map(|node| {
        let op = match &graph[node].op {
            Op::Constant(tensor) => {
                let name = tensors.len().to_string();
                tensors.push((name.clone(), tensor.with_nibbles_packed()));
                StoredOp::Constant(name, tensor.dtype(), tensor.shape().to_vec())
            }
            Op::If(bodies) => StoredOp::If(bodies.0.iter().map(|body| store(body, tensors)).collect()),
            Op::Loop { body, carried } => {
                StoredOp::Loop(body.0.iter().map(|body| store(body, tensors)).collect(), *carried)
            }
            op => StoredOp::Op(op.clone()),
        };
        (op, graph.operands(node).into_iter().map(|operand| operand.map(place)).collect(), graph[node].origin.clone())
    });
    let nodes = nodes.collect();
    let outputs = graph.outputs.iter().map(|(name, value)| (name.clone(), place(*value))).collect();
    StoredGraph { nodes, outputs, padding: graph.padding }
}

fn restore(stored: StoredGraph, tensor: &impl Fn(&str, DType, &[usize]) -> Result<Tensor>) -> Result<Graph> {
    let value = |(node, result): StoredValue| Value { node: NodeId::from(node), result };
    let bodies =
        |stored: Vec<StoredGraph>| stored.into_iter().map(|body| restore(body, tensor)).try_collect().map(Bodies);
    let mut graph = Graph::default();
    graph.padding = stored.padding;
    for (op, operands, origin) in stored.nodes {
        let op = match op {
            StoredOp::Constant(name, dtype, shape) => {
                Op::Constant(tensor(&name, dtype, &shape).with_context(|| format!("tensor '{name}'"))?)
            }
            StoredOp::If(stored) => Op::If(bodies(stored)?),
            StoredOp::Loop(stored, carried) => Op::Loop { body: bodies(stored)?, carried },
            StoredOp::Op(op) => op,
        };
        graph.add(op, &operands.into_iter().map(|operand| operand.map(value)).collect::<Operands>(), origin)?;
    }
    for (name, output) in stored.outputs {
        let output = value(output);
        let exists = output.node.index() < graph.nodes().len() && output.result < graph[output.node].types.len();
        ensure!(exists, "output '{name}' does not exist");
        graph.outputs.push((name, output));
    }
    ensure!(!graph.outputs.is_empty(), "it has no outputs");
    Ok(graph)
}

/// Streams the file, so that the weights are never held twice.
pub fn write(model: &Model, out: &mut impl Write) -> Result<()> {
    let mut tensors = vec![];
    let graph = store(&model.graph, &mut tensors);
    tensors
        .extend(model.text.iter().map(|text| (TOKENIZER.into(), Tensor::vector(text.tokenizer.as_bytes().to_vec()))));
    let model = StoredModel {
        source_hash: model.source_hash.clone(),
        graph,
        misses: model.misses.clone(),
        accuracy: model.accuracy.clone(),
        text: model.text.clone(),
    };
    let json = serde_json::to_string(&Header { version: FORMAT_VERSION, model })?;
    // JSON has no infinity, and its parser has a limit on nesting.
    serde_json::from_str::<Header<StoredModel>>(&json)
        .context("a .qf cannot hold it: an attribute is not finite, or it nests too deeply")?;
    // The format allows no gaps, so this order is what aligns tensors: to a cache line where their sizes allow.
    // The small ones stay mapped, so they lie together and do not keep the pages of packed weights in memory.
    let order = |bytes: usize| std::cmp::Reverse(((bytes | ALIGNMENT).trailing_zeros(), bytes));
    tensors.sort_by_key(|(_, tensor)| order(tensor.bytes().len()));
    let (mut end, checksum) = (0, (CHECKSUM.into(), Tensor::vector(vec![0u8; size_of::<u32>()])));
    let infos = tensors.iter().chain([&checksum]).map(|(name, tensor)| {
        let start = end;
        end += tensor.bytes().len();
        let (dtype, shape) = (stored_dtype(tensor.dtype()), tensor.shape().to_vec());
        (name.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) })
    });
    let mut header = serde_json::to_vec(&Metadata::new(Some([(KEY.into(), json)].into()), infos.collect())?)?;
    header.resize((header.len() + 8).next_multiple_of(ALIGNMENT) - 8, b' ');
    ensure!(header.len() <= MOST_HEADER_BYTES, "its graph takes more than the limit of {MOST_HEADER_BYTES} bytes");
    let (start, mut sum) =
        (Tensor::vector([&(header.len() as u64).to_le_bytes(), &header[..]].concat()), Hasher::new());
    for part in [&start].into_iter().chain(tensors.iter().map(|(_, tensor)| tensor)) {
        sum.update(part.bytes());
        out.write_all(part.bytes())?;
        part.release_pages();
    }
    Ok(out.write_all(&sum.finalize().to_le_bytes())?)
}

pub fn save(model: &Model, path: &Path) -> Result<()> {
    write_atomically(path, false, |file| {
        let mut out = BufWriter::new(file);
        write(model, &mut out)?;
        Ok(out.flush()?)
    })
}

/// Writes one file that is the program at `runner` followed by the model.
pub fn save_executable(model: &Model, runner: &Path, path: &Path) -> Result<()> {
    let mut program = std::fs::read(runner).with_context(|| format!("cannot read the runner {}", runner.display()))?;
    program.resize(program.len().next_multiple_of(ALIGNMENT), 0);
    write_atomically(path, true, |file| {
        let mut out = BufWriter::new(file);
        out.write_all(&program)?;
        write(model, &mut out)?;
        out.write_all(&[&(program.len() as u64).to_le_bytes(), TRAILER].concat())?;
        Ok(out.flush()?)
    })
}

/// Whether the file starts as a `.qf` does, or ends as an executable does.
pub fn is_qf(path: &Path) -> bool {
    let has = |place: SeekFrom, wanted: &[u8]| {
        let mut found = vec![0; wanted.len()];
        File::open(path).and_then(|mut file| file.seek(place).and_then(|_| file.read_exact(&mut found))).is_ok()
            && found == wanted
    };
    // Opening a pipe would wait for ever.
    path.is_file() && (has(SeekFrom::Start(8), SIGNATURE) || has(SeekFrom::End(-(TRAILER.len() as i64)), TRAILER))
}

fn verify_checksum(map: &Arc<Mmap>, file: Range<usize>) -> Result<()> {
    let (mut sum, end) = (Hasher::new(), file.end - size_of::<u32>());
    Tensor::stream(map, file.start..end, |piece| sum.update(piece))?;
    ensure!(sum.finalize().to_le_bytes() == map[end..file.end], "it is damaged: its checksum does not match");
    Ok(())
}

fn read(map: &Arc<Mmap>) -> Result<Model> {
    let (start, end) = match map.strip_suffix(TRAILER).and_then(<[u8]>::split_last_chunk) {
        Some((before, offset)) => (usize::try_from(u64::from_le_bytes(*offset))?, before.len()),
        None => (0, map.len()),
    };
    let bytes = map.get(start..end).filter(|bytes| bytes.get(8..).is_some_and(|rest| rest.starts_with(SIGNATURE)));
    if bytes.is_none() {
        mistaken::refuse_other_formats(map)?;
    }
    let (length, metadata) =
        SafeTensors::read_metadata(bytes.context("it is not a .qf file")?).context("it is truncated or damaged")?;
    let json = metadata.metadata().as_ref().and_then(|entries| entries.get(KEY)).context("it holds no graph")?;
    let damaged = "its graph is damaged";
    let Header { version, model: serde::de::IgnoredAny } = serde_json::from_str(json).context(damaged)?;
    ensure!(
        version <= FORMAT_VERSION,
        "it has format version {version}, and this qfuse reads up to version {FORMAT_VERSION}; upgrade qfuse"
    );
    // Version 1 has none, but the version may be what is damaged.
    if version != 1 || metadata.info(CHECKSUM).is_some() {
        verify_checksum(map, start..end)?;
    }
    let stored: StoredModel = serde_json::from_str::<Header<_>>(json).context(damaged)?.model;
    let data = start + 8 + length;
    let tensor = |name: &str, dtype: DType, shape: &[usize]| {
        let (from, to) = metadata.info(name).context("it is missing")?.data_offsets;
        Tensor::from_stored(dtype, shape, |dtype, shape| Tensor::mapped(dtype, shape, map, data + from..data + to))
    };
    let with_tokenizer = |text: Text| {
        let (from, to) = metadata.info(TOKENIZER).context("its tokenizer is missing")?.data_offsets;
        let tokenizer = str::from_utf8(&map[data + from..data + to]).context("its tokenizer is damaged")?.into();
        anyhow::Ok(Text { tokenizer, ..text })
    };
    Ok(Model {
        text: stored.text.map(with_tokenizer).transpose()?,
        graph: restore(stored.graph, &tensor).context(damaged)?,
        misses: stored.misses,
        accuracy: stored.accuracy,
        source_hash: stored.source_hash,
    })
}

/// Opens a `.qf` or an executable. The constants stay in the mapped file.
pub fn load(path: &Path) -> Result<Model> {
    let open = || read(&Tensor::map_file(&File::open(path)?)?);
    open().map_err(|error| Cause::Model.tag(error)).with_context(|| format!("cannot load {}", path.display()))
}
