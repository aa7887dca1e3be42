//! Packs constant right operands for this processor, once, into one region in the order of their use.

use super::{Team, Threads, matrix};
use anyhow::{Context, Result, ensure};
use qfuse_ir::fused::Form;
use qfuse_ir::{DType, Graph, NodeId, Op, Tensor, TensorView};
use qfuse_kernels::gemm::{Cell, Layout, Nibbles, Packed};
use qfuse_kernels::{Buffer, Isa, Matrix};
use std::{collections::HashMap, ops::Range, sync::Mutex};

pub(crate) struct Weights {
    region: Buffer,
    /// For each node that has packed weights, their cells.
    places: Vec<Option<Range<usize>>>,
}

/// The layout for the matrices in the last two axes of `view`.
pub(super) fn layout_of(isa: Isa, view: TensorView, form: Form) -> Layout {
    let (rows, columns) = (view.shape[view.shape.len() - 2], view.shape[view.shape.len() - 1]);
    let (depth, columns) = if form == Form::Transposed { (columns, rows) } else { (rows, columns) };
    Layout::new(isa, if view.dtype.is_float() { Cell::Float } else { Cell::Bytes }, depth, columns)
}

/// Packs the matrix at `index` among those of `view`.
pub(super) fn pack<'a>(isa: Isa, view: TensorView, form: Form, index: usize, cells: &'a mut [u32]) -> Packed<'a> {
    let layout = layout_of(isa, view, form);
    let rows = index * layout.depth..(index + 1) * layout.depth;
    match view.dtype {
        // The processor has no FP8 products, and f32 holds these codes exactly.
        DType::E4M3 => {
            let floats = Tensor::new::<f32>(view.shape, view.converted());
            return pack(isa, floats.view(), form, index, cells);
        }
        dtype if form == Form::Transposed => {
            let columns = Matrix::new(view.bytes, layout.columns, layout.depth * dtype.size());
            layout.pack_columns(isa, columns, if dtype == DType::U8 { 0x80 } else { 0 }, cells);
        }
        DType::F32 => layout.pack_floats(isa, matrix(view).rows(rows), cells),
        dtype => layout.pack_codes(isa, matrix(view).rows(rows), dtype == DType::I8, cells),
    }
    Packed { layout, cells }
}

fn packable(graph: &Graph, node: NodeId) -> Option<(&Tensor, Form)> {
    let form = match &graph[node].op {
        Op::Linear(how) if matches!(how.form, Form::Transposed | Form::Blocks | Form::Nibbles) => how.form,
        Op::Matmul | Op::MatmulInteger | Op::Convolve(_) | Op::Linear(_) => Form::Matrix,
        _ => return None,
    };
    graph
        .constant(graph.operands(node)[1]?)
        .filter(|tensor| tensor.shape().len() == 2 || form == Form::Blocks)
        .map(|tensor| (tensor, form))
}

/// A language model's last layer may have packed it, and its rows are then read from there.
fn first_table(graph: &Graph, node: NodeId) -> Option<&Tensor> {
    let operands = matches!(graph[node].op, Op::Lookup | Op::Embed(_)).then(|| graph.operands(node))?;
    graph.constant(operands[1].and(operands[0])?).filter(|table| matches!(table.dtype(), DType::F32 | DType::I8))
}

impl Weights {
    pub fn pack(graph: &Graph, isa: Isa, threads: &Threads) -> Result<Self> {
        let (mut matrices, mut seen, mut places, mut cells) = (vec![], HashMap::new(), vec![], 0);
        for node in graph.nodes() {
            let has_nibbles = matches!(&graph[node].op, Op::Linear(how) if how.form == Form::Nibbles);
            let multipliers = has_nibbles.then(|| graph.constant(graph.operands(node)[7]?)).flatten();
            ensure!(!has_nibbles || multipliers.and(packable(graph, node)).is_some(), "4-bit weights must be constant");
            places.push(packable(graph, node).map(|(tensor, form)| {
                let first = || {
                    let (layout, start) = (layout_of(isa, tensor.view(), form), cells);
                    let size = if has_nibbles { Nibbles::cells(layout) } else { layout.cells() };
                    for index in 0..if form == Form::Blocks { tensor.shape()[0] } else { 1 } {
                        matrices.push((tensor, multipliers, form, index, size));
                        cells += size;
                    }
                    start..cells
                };
                seen.entry((tensor, multipliers, form)).or_insert_with(first).clone()
            }));
        }
        for node in graph.nodes() {
            if let Some(table) = first_table(graph, node) {
                places[node.index()] = seen.get(&(table, None, Form::Transposed)).cloned();
            }
        }
        let mut region = Buffer::default();
        region.reserve(4 * cells).context("no memory for the weights")?;
        let mut rest = region.take::<u32>(cells);
        let parts: Vec<_> = matrices.iter().map(|&(.., size)| Mutex::new(rest.split_off_mut(..size))).collect();
        Team::new(threads).run(matrices.len(), &|task, _| {
            let ((tensor, multipliers, form, index, _), part) =
                (matrices[task], parts[task].lock().ok().and_then(|mut part| part.take()));
            let part = part.expect("each part is packed once");
            match multipliers {
                Some(multipliers) => Nibbles::pack(isa, matrix(tensor.view()), matrix(multipliers.view()), part),
                None => _ = pack(isa, tensor.view(), form, index, part),
            }
            if form != Form::Blocks || index + 1 == tensor.shape()[0] {
                tensor.release_pages();
            }
        });
        drop(parts);
        Ok(Self { region, places })
    }

    /// Whether a constant is read only in its packed form.
    pub fn replaces(&self, graph: &Graph, constant: NodeId) -> bool {
        let value = graph.results(constant)[0];
        let packed_operand = |reader: NodeId| usize::from(first_table(graph, reader).is_none());
        graph
            .readers(value)
            .all(|(reader, position)| self.places[reader.index()].is_some() && position == packed_operand(reader))
            && graph.outputs.iter().all(|(_, output)| *output != value)
    }

    pub fn of(&self, node: usize) -> Option<&[u32]> {
        self.places[node].clone().map(|cells| &bytemuck::cast_slice(self.region.bytes())[cells])
    }
}
