//! Symmetric int8 codes of constant matrices.

use anyhow::{Context, Result, ensure};
use qfuse_ir::Tensor;

/// The rows of a float matrix.
pub(crate) fn rows(matrix: &Tensor) -> impl Iterator<Item = &[f32]> {
    matrix.values().unwrap_or_default().chunks_exact(matrix.shape()[1].max(1))
}

/// The larger magnitude, or NaN if either is.
fn larger(largest: f32, value: f32) -> f32 {
    f32::from_bits(largest.to_bits().max(value.abs().to_bits()))
}

pub(crate) fn largest(row: &[f32]) -> f32 {
    row.iter().copied().fold(0.0, larger)
}

fn scale(largest: f32) -> Result<f32> {
    ensure!(largest.is_finite(), "its weights hold NaN or infinity, which int8 cannot");
    Ok((largest / 127.0).max(f32::MIN_POSITIVE))
}

fn code(scaled: f32) -> i8 {
    // Adding this rounds a small float, halves to even, and leaves the integer in its low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    (scaled + ROUNDER).to_bits() as i8
}

/// Codes and a scale for each row, as `[rows, 1]`.
pub(crate) fn by_row(table: &Tensor) -> Result<[Tensor; 2]> {
    let scales = rows(table).map(|row| scale(largest(row))).collect::<Result<Vec<f32>>>()?;
    let mut codes = Vec::with_capacity(table.count());
    rows(table).zip(&scales).for_each(|(row, scale)| codes.extend(row.iter().map(|value| code(value / scale))));
    Ok([Tensor::new(table.shape(), codes), Tensor::new(&[scales.len(), 1], scales)])
}

/// Codes and a scale for each column, after dividing each row by what multiplies its activations.
pub(crate) fn by_column(weights: &Tensor, smoothing: Option<&Tensor>) -> Result<[Tensor; 2]> {
    let smoothing = smoothing.map(|factors| factors.values::<f32>().context("smoothing is in f32")).transpose()?;
    let smoothed =
        || rows(weights).enumerate().map(|(index, row)| (row, smoothing.map_or(1.0, |factors| factors[index].recip())));
    let mut columns = vec![0f32; weights.shape()[1]];
    for (row, factor) in smoothed() {
        columns.iter_mut().zip(row).for_each(|(largest, value)| *largest = larger(*largest, value * factor));
    }
    let scales = columns.into_iter().map(scale).collect::<Result<Vec<f32>>>()?;
    let mut codes = Vec::with_capacity(weights.count());
    for (row, factor) in smoothed() {
        codes.extend(row.iter().zip(&scales).map(|(value, scale)| code(value * factor / scale)));
    }
    Ok([Tensor::new(weights.shape(), codes), Tensor::vector(scales)])
}
