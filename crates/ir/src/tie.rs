//! Language models use their embedding table as their last layer too, and exporters write a transposed copy of it.

use crate::fused::{Form, Linear};
use crate::{Builder, Engine, Graph, Op, Tensor};
use anyhow::Result;

fn is_transpose(matrix: &Tensor, table: &Tensor) -> bool {
    let (&[rows, columns], size) = (matrix.shape(), matrix.dtype().size()) else { return false };
    // A band of columns at a time keeps both sides in cache.
    let band =
        |first: usize| (0..rows).flat_map(move |row| (first..columns.min(first + 64)).map(move |column| (row, column)));
    let (own, other) = (matrix.bytes(), table.bytes());
    let equal =
        |(row, column)| own[(row * columns + column) * size..][..size] == other[(column * rows + row) * size..][..size];
    (table.dtype(), table.shape()) == (matrix.dtype(), &[columns, rows][..])
        && (0..columns).step_by(64).flat_map(band).all(equal)
}

impl Graph {
    /// Makes each linear layer whose weights are a table's transpose read that table.
    pub fn tied(&self, engine: &dyn Engine) -> Result<Self> {
        let lookups = self.nodes().filter(|&node| matches!(self[node].op, Op::Lookup | Op::Embed(_)));
        let tables = lookups.flat_map(|node| self.operands(node).into_iter().take(12).step_by(4).flatten());
        let tables: Vec<&Tensor> = tables.filter_map(|table| self.constant(table)).collect();
        Builder::new(engine).rebuild(self, |builder, node, operands| {
            let weights = operands.get(1).copied().flatten().and_then(|weights| builder.constant(weights));
            let table = |weights| tables.iter().find(|table| is_transpose(weights, table));
            if let Op::Linear(how @ Linear { form: Form::Matrix, .. }) = &self[node].op
                && let Some(&table) = weights.and_then(table)
            {
                let operands = [&operands[..1], &[Some(builder.tensor(table.clone())?)], &operands[2..]].concat();
                return builder.add(Op::Linear(Linear { form: Form::Transposed, ..how.clone() }), &operands);
            }
            builder.add(self[node].op.clone(), operands)
        })
    }
}
