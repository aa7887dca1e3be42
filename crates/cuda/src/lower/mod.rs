//! Turns a graph of fixed sizes into launches. Nothing here needs a GPU.

mod attention;
mod elementwise;
mod hopper_attention;
mod movement;
mod product;
mod rows;
mod storage;
mod tiling;
mod window;

pub(crate) use attention::{WIDEST_HEAD, fits_attention};

use crate::array::{ALIGNMENT, Array, Memory};
use crate::launch::Launch;
use crate::weights::Weight;
use crate::{Card, Cuda, fixed::Fixed, packed::Sequences};
use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use qfuse_ir::{DType, Graph, NodeId, Op, Tensor, Value, show_shape};

use std::collections::HashMap;

/// The buffer in which a kernel leaves the number of a failed check, and the value that failed it.
pub(crate) const FAULT: usize = 0;
/// Kernels count elements in 32 bits.
const MOST_ELEMENTS: usize = (1 << 31) - (1 << 24);

/// Something that only a kernel can find wrong with a call.
pub(crate) struct Check {
    node: String,
    /// The size that an index must be inside of. Without one, the check is for a division by zero.
    size: Option<usize>,
}

impl Check {
    pub fn error(&self, value: i64) -> anyhow::Error {
        let cause = match self.size {
            Some(size) => anyhow!("index {value} is outside a table of {size} entries"),
            None => anyhow!("it divides an integer by zero"),
        };
        cause.context(self.node.clone())
    }
}

#[derive(Default)]
pub(crate) struct Lowered {
    /// The size of each, in bytes.
    pub buffers: Vec<usize>,
    /// The buffer of each input that is read.
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<Array>,
    pub launches: Vec<Launch>,
    /// Numbered from 1.
    pub checks: Vec<Check>,
}

struct Lowering<'a> {
    graph: &'a Graph,
    outputs: &'a [Value],
    sequences: &'a HashMap<NodeId, Sequences>,
    needed: Vec<bool>,
    cuda: Cuda,
    card: Card,
    arrays: HashMap<Value, Array>,
    /// For a mask and the sizes of its tiles, the lists of tiles to visit. Every layer needs the same.
    visits: HashMap<(Array, [usize; 3]), Array>,
    lowered: Lowered,
    node: NodeId,
}

pub(crate) fn lower(fixed: &Fixed, cuda: Cuda, card: Card) -> Result<Lowered> {
    let (graph, outputs, sequences) = (&*fixed.graph, &fixed.outputs[..], &fixed.sequences);
    let beside = sequences.values().flat_map(|sequences| [sequences.mask, sequences.starts]);
    let needed = graph.needed_by(outputs.iter().copied().chain(beside));
    let lowered = Lowered { buffers: vec![16], ..Lowered::default() };
    let (arrays, visits, node) = Default::default();
    let mut lowering = Lowering { graph, outputs, sequences, needed, cuda, card, arrays, visits, lowered, node };
    for node in graph.nodes() {
        if lowering.needed[node.index()] {
            lowering.node = node;
            lowering.lower().with_context(|| graph[node].origin.describe(&graph[node].op))?;
        }
    }
    let buffer = |value: &Value| match lowering.arrays.get(value)?.memory {
        Memory::Scratch(buffer) => Some(buffer),
        Memory::Weight(_) => None,
    };
    lowering.lowered.inputs = fixed.inputs.iter().map(buffer).collect();
    for &value in outputs {
        lowering.node = value.node;
        let (array, dtype) = (lowering.arrays[&value].clone(), graph[value].dtype);
        let is_input =
            matches!(array.memory, Memory::Scratch(buffer) if lowering.lowered.inputs.contains(&Some(buffer)));
        let output = if is_input { lowering.copied(&array, dtype) } else { lowering.dense(&array, dtype) }?;
        lowering.lowered.outputs.push(output);
    }
    lowering.lowered.launches.iter_mut().for_each(|launch| launch.node = fixed.sources[launch.node].index());
    Ok(lowering.lowered)
}

fn constant(tensor: Tensor) -> Array {
    Array::new(Memory::Weight(Weight::Plain(tensor.clone())), tensor.dtype(), tensor.shape())
}

impl Array {
    /// The elements of a constant.
    fn tensor(&self) -> Option<&Tensor> {
        if let Memory::Weight(Weight::Plain(tensor)) = &self.memory { Some(tensor) } else { None }
    }
}

impl Lowering<'_> {
    fn lower(&mut self) -> Result<()> {
        let op = &self.graph[self.node].op;
        let results = self.graph.results(self.node);
        let shapes: Vec<_> = results.iter().map(|value| self.shape(value.result)).try_collect()?;
        ensure!(
            shapes.iter().all(|shape| fits(shape)),
            "a tensor of shape {} is too large for a GPU",
            show_shape(&shapes[0])
        );
        match op {
            Op::Constant(tensor) => self.give(0, constant(tensor.clone())),
            Op::Input(_) => _ = self.result(0)?,
            _ if shapes.iter().all(|shape| shape.contains(&0)) => {
                (0..results.len()).try_for_each(|result| self.result(result).map(drop))?;
            }
            Op::Reshape => self.give(0, self.operand(0).reshaped(&shapes[0])),
            Op::Expand | Op::Transpose(_) | Op::Slice { .. } | Op::Concat(_) | Op::Gather(_) | Op::Heads(_) => {
                self.movement(op)?
            }
            Op::Cast(_) | Op::Unary(_) | Op::Binary(_) | Op::Where | Op::Chain(_) | Op::Range => {
                self.elementwise(op)?
            }
            Op::Quantize(_) | Op::Dequantize => self.elementwise(op)?,
            Op::Reduce { reduction, axes } => self.reduction(*reduction, axes.clone())?,
            Op::DynamicQuantize
            | Op::QuantizeTokens
            | Op::QuantizeRotated
            | Op::QuantizeSymmetric
            | Op::QuantizeFp8 => self.quantizer(op)?,
            Op::Softmax | Op::Normalize { .. } | Op::Lookup | Op::Norm(_) | Op::Embed(_) | Op::TwinNorm(_) => {
                self.rows(op)?
            }
            Op::Matmul | Op::MatmulInteger | Op::Convolve(_) | Op::Linear(_) => self.product(op)?,
            Op::Pool { window, pooling } => self.pool(*window, *pooling)?,
            Op::Attention(how) => self.attention(how)?,
            Op::Sizes(_) | Op::Shape | Op::If(_) | Op::Loop { .. } | Op::Foreign(_) => bail!("it has no GPU kernel"),
        }
        Ok(())
    }

    fn is_hopper(&self) -> bool {
        self.card.capability == 90 && !self.cuda.portable
    }

    fn value(&self, result: usize) -> Value {
        Value { node: self.node, result }
    }

    fn shape(&self, result: usize) -> Result<Vec<usize>> {
        self.graph[self.value(result)].fixed_shape().context("its shape is not known before it runs")
    }

    fn optional(&self, operand: usize) -> Option<Array> {
        self.graph.operands(self.node).get(operand).copied().flatten().map(|value| self.arrays[&value].clone())
    }

    fn operand(&self, operand: usize) -> Array {
        self.optional(operand).expect("the verifier requires this operand")
    }

    /// An operand's type in the graph, whatever it is stored as.
    fn dtype(&self, operand: usize) -> DType {
        self.graph[self.graph.operands(self.node)[operand].expect("the verifier requires this operand")].dtype
    }

    fn give(&mut self, result: usize, array: Array) {
        self.arrays.insert(self.value(result), array);
    }

    fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<Array> {
        ensure!(fits(shape), "it needs a tensor of shape {}, which is too large for a GPU", show_shape(shape));
        self.lowered.buffers.push(shape.iter().product::<usize>() * dtype.size());
        Ok(Array::new(Memory::Scratch(self.lowered.buffers.len() - 1), dtype, shape))
    }

    /// Scratch whose rows are aligned.
    fn padded(&mut self, dtype: DType, shape: &[usize]) -> Result<Array> {
        let (&width, leading) = shape.split_last().context("a scalar has no rows")?;
        let whole = self.scratch(dtype, &[leading, &[width.next_multiple_of(ALIGNMENT / dtype.size())]].concat())?;
        Ok(whole.sliced(leading.len(), 0, width, 1))
    }

    /// Makes room for a result of the node.
    fn result(&mut self, result: usize) -> Result<Array> {
        let array = self.scratch(self.storage(self.value(result)), &self.shape(result)?)?;
        self.give(result, array.clone());
        Ok(array)
    }

    fn wanted_result(&mut self, result: usize) -> Result<Option<Array>> {
        self.is_read(self.value(result)).then(|| self.result(result)).transpose()
    }

    fn is_read(&self, value: Value) -> bool {
        self.is_output(value) || self.readers(value).next().is_some()
    }

    /// Whether something other than a node reads a value: the caller, or an attention whose tokens are packed.
    fn is_output(&self, value: Value) -> bool {
        self.outputs.contains(&value) || self.sequences.values().any(|sequences| sequences.mask == value)
    }

    fn readers(&self, value: Value) -> impl Iterator<Item = (NodeId, usize)> {
        self.graph.readers(value).filter(|(reader, _)| self.needed[reader.index()])
    }

    fn push(&mut self, mut launch: Launch) {
        launch.node = self.node.index();
        self.lowered.launches.extend((launch.blocks > 0).then_some(launch));
    }

    /// The number of a new check.
    fn check(&mut self, size: Option<usize>) -> Result<isize> {
        ensure!(size != Some(0), "its indices are outside a table of 0 entries");
        let node = &self.graph[self.node];
        self.lowered.checks.push(Check { node: node.origin.describe(&node.op), size });
        Ok(self.lowered.checks.len() as isize)
    }
}

fn fits(shape: &[usize]) -> bool {
    shape
        .iter()
        .try_fold(1usize, |count, &size| count.checked_mul(size.max(1)))
        .is_some_and(|count| count <= MOST_ELEMENTS)
}

fn fault() -> Array {
    Array::new(Memory::Scratch(FAULT), DType::I64, &[2])
}
