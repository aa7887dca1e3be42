//! Symmetric 8-bit codes of constant matrices.

use crate::plan::Coding;
use anyhow::{Result, ensure};
use qfuse_ir::{DType, Engine, Graph, Minifloat, Op, ROTATION_BLOCK, Tensor};
use rayon::prelude::*;

/// The rows of a float matrix.
pub(crate) fn rows(matrix: &Tensor) -> std::slice::ChunksExact<'_, f32> {
    matrix.values().unwrap_or_default().chunks_exact(matrix.shape().last().map_or(1, |&width| width.max(1)))
}

/// The larger magnitude, or NaN if either is.
pub(crate) fn larger(largest: f32, value: f32) -> f32 {
    f32::from_bits((largest.to_bits() as i32).max(value.abs().to_bits() as i32) as u32)
}

pub(crate) fn largest(row: &[f32]) -> f32 {
    row.iter().copied().fold(0.0, larger)
}

/// The scale for each column that maps its largest magnitude to `top`.
pub(crate) fn column_scales(matrix: &Tensor, top: f32) -> Result<Vec<f32>> {
    let mut columns = vec![0f32; matrix.shape()[1]];
    rows(matrix)
        .for_each(|row| columns.iter_mut().zip(row).for_each(|(largest, &value)| *largest = larger(*largest, value)));
    columns.into_iter().map(|largest| scale(largest, top)).collect()
}

fn scale(largest: f32, top: f32) -> Result<f32> {
    ensure!(largest.is_finite(), "its weights hold NaN or infinity, which codes cannot");
    Ok((largest / top).max(f32::MIN_POSITIVE))
}

pub(crate) fn nearest(scaled: f32) -> i8 {
    // Adding this rounds a small float, halves to even, and leaves the integer in its low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    (scaled + ROUNDER).to_bits() as i8
}

/// Multiplies each row by its factor, and then mixes each block of rows by the Hadamard matrix if the coding rotates.
pub(crate) fn mixed(matrix: &Tensor, coding: &Coding, factor: impl Fn(f32) -> f32 + Sync) -> Tensor {
    if *coding == Coding::default() {
        return matrix.clone();
    }
    let (width, mut values) = (matrix.shape()[1].max(1), matrix.values::<f32>().unwrap_or_default().to_vec());
    let smoothing = coding.smoothing.as_ref().and_then(Tensor::values::<f32>);
    let norm = if coding.rotates { (ROTATION_BLOCK as f32).sqrt().recip() } else { 1.0 };
    values.par_chunks_mut(ROTATION_BLOCK * width).enumerate().for_each(|(index, block)| {
        for (row, values) in block.chunks_exact_mut(width).enumerate() {
            let factor = norm * smoothing.map_or(1.0, |smoothing| factor(smoothing[index * ROTATION_BLOCK + row]));
            values.iter_mut().for_each(|value| *value *= factor);
        }
        for half in (0..ROTATION_BLOCK.ilog2()).map(|stage| width << stage).filter(|_| coding.rotates) {
            for (low, high) in block.chunks_exact_mut(2 * half).map(|pair| pair.split_at_mut(half)) {
                low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
            }
        }
    });
    Tensor::new(matrix.shape(), values)
}

/// The weights that give the same product from activations under `coding`.
pub(crate) fn undoing(weights: &Tensor, coding: &Coding) -> Tensor {
    mixed(weights, coding, f32::recip)
}

/// int8 codes, and a scale for each row as `[rows, 1]`.
pub(crate) fn by_row(table: &Tensor) -> Result<Vec<Tensor>> {
    let scales = rows(table).map(|row| scale(largest(row), 127.0)).collect::<Result<Vec<f32>>>()?;
    let mut codes = Vec::with_capacity(table.count());
    rows(table).zip(&scales).for_each(|(row, scale)| codes.extend(row.iter().map(|value| nearest(value / scale))));
    Ok(vec![Tensor::new(table.shape(), codes), Tensor::new(&[scales.len(), 1], scales)])
}

/// int8 or e4m3 codes, and a scale for each column.
pub(crate) fn by_column(weights: &Tensor, dtype: DType) -> Result<Vec<Tensor>> {
    let (format, mut codes) = (Minifloat::E4M3FN, Vec::with_capacity(weights.count()));
    let scales = column_scales(weights, if dtype == DType::I8 { 127.0 } else { format.largest })?;
    for row in rows(weights) {
        let scaled = row.iter().zip(&scales).map(|(value, scale)| value / scale);
        match dtype {
            DType::I8 => codes.extend(scaled.map(|value| nearest(value) as u8)),
            _ => codes.extend(scaled.map(|value| format.encode(format.nearest(value)))),
        }
    }
    Ok(vec![Tensor::from_bytes(dtype, weights.shape(), codes)?, Tensor::vector(scales)])
}

/// Runs one operator on constants.
pub(crate) fn evaluate(engine: &dyn Engine, op: Op, operands: &[&Tensor]) -> Result<Tensor> {
    let mut graph = Graph::default();
    let mut add = |op, operands: &[_]| graph.add(op, operands, Default::default()).map(|values| Some(values[0]));
    let operands = operands.iter().map(|&tensor| add(Op::Constant(tensor.clone()), &[])).collect::<Result<Vec<_>>>()?;
    graph.outputs = add(op, &operands)?.into_iter().map(|value| (String::new(), value)).collect();
    Ok(engine.prepare(&graph)?(&[])?.remove(0))
}
