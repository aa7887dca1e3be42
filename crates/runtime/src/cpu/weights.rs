//! Packs constant right operands for this processor, once, into one region in the order of their use.

use super::{Team, Threads, matrix};
use anyhow::{Context, Result};
use qfuse_ir::{DType, Graph, NodeId, Op, Tensor, TensorView, Value};
use qfuse_kernels::gemm::{Cell, Layout, Packed};
use qfuse_kernels::{Buffer, Isa};
use std::{collections::HashMap, sync::Mutex};

pub(crate) struct Weights {
    region: Buffer,
    /// For each node that has packed weights, their layout and first cell.
    places: Vec<Option<(Layout, usize)>>,
}

/// The layout for the matrices in the last two axes of `view`.
pub(super) fn layout_of(isa: Isa, view: TensorView) -> Layout {
    let rank = view.shape.len();
    Layout::new(
        isa,
        if view.dtype == DType::F32 { Cell::Float } else { Cell::Bytes },
        view.shape[rank - 2],
        view.shape[rank - 1],
    )
}

/// Packs the matrix at `index` among those of `view`.
pub(super) fn pack<'a>(isa: Isa, view: TensorView, index: usize, cells: &'a mut [u32]) -> Packed<'a> {
    let layout = layout_of(isa, view);
    let rows = index * layout.depth..(index + 1) * layout.depth;
    match view.dtype {
        DType::F32 => layout.pack_floats(isa, matrix(view).rows(rows), cells),
        dtype => layout.pack_codes(isa, matrix(view).rows(rows), dtype == DType::I8, cells),
    }
    Packed { layout, cells }
}

fn packable(graph: &Graph, node: NodeId) -> Option<(Value, &Tensor)> {
    let is_product = matches!(graph[node].op, Op::Matmul | Op::MatmulInteger | Op::Linear(_));
    let value = is_product.then(|| graph.operands(node)[1])??;
    Some((value, graph.constant(value).filter(|tensor| tensor.shape().len() == 2)?))
}

impl Weights {
    pub fn pack(graph: &Graph, isa: Isa, threads: &Threads) -> Result<Self> {
        let (mut tensors, mut seen, mut cells) = (vec![], HashMap::new(), 0);
        let mut place = |(value, tensor): (Value, &Tensor)| {
            *seen.entry(value).or_insert_with(|| {
                let layout = layout_of(isa, tensor.view());
                tensors.push((tensor.clone(), layout));
                cells += layout.cells();
                (layout, cells - layout.cells())
            })
        };
        let places = graph.nodes().map(|node| packable(graph, node).map(&mut place)).collect();
        let mut region = Buffer::default();
        region.reserve(4 * cells).context("no memory for the weights")?;
        let mut rest = region.take::<u32>(cells);
        let parts: Vec<_> =
            tensors.iter().map(|(_, layout)| Mutex::new(rest.split_off_mut(..layout.cells()))).collect();
        Team::new(threads).run(tensors.len(), &|task, _| {
            let (tensor, part) = (&tensors[task].0, parts[task].lock().ok().and_then(|mut part| part.take()));
            pack(isa, tensor.view(), 0, part.expect("each part is packed once"));
            tensor.release_pages();
        });
        drop(parts);
        Ok(Self { region, places })
    }

    /// Whether a constant is read only in its packed form.
    pub fn replaces(&self, graph: &Graph, constant: NodeId) -> bool {
        let value = graph.results(constant)[0];
        graph.readers(value).all(|(reader, position)| position == 1 && self.places[reader.index()].is_some())
            && graph.outputs.iter().all(|(_, output)| *output != value)
    }

    pub fn of(&self, node: usize) -> Option<Packed<'_>> {
        let (layout, first) = self.places[node]?;
        Some(Packed { layout, cells: bytemuck::cast_slice(&self.region.bytes()[4 * first..][..4 * layout.cells()]) })
    }
}
