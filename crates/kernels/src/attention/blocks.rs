//! Codes one head's operands by block, and makes such codes ready for the tiles.

use super::tiled::{Coded, Line, Scheme};
use super::weights::Rounding;
use crate::{Buffer, Isa, Matrix, MatrixMut, codes, gemm::Cell};
use qfuse_scalar::{Affine, BlockFormat, Role, e8m0};
use qfuse_simd::dispatch;

pub(super) const ROLES: [Role; 3] = [Role::Query, Role::Key, Role::Value];

#[derive(Default)]
pub(super) struct Scratch {
    pub values: Buffer,
    pub scales: Buffer,
}

/// The values of an operand's codes, and the scales that are still to be applied.
type Decoded<'a> = (Matrix<'a, f32>, Line<'a>);

/// How one operand of one head is cut. Its decoding scales are row-major, one row for each run of tokens.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    format: BlockFormat,
    tokens: usize,
    channels: usize,
    /// The number of blocks along each axis.
    pub grid: [usize; 2],
}

fn larger(largest: f32, value: f32) -> f32 {
    f32::from_bits(largest.to_bits().max(value.abs().to_bits()))
}

impl Blocks {
    pub fn new(format: BlockFormat, role: Role, length: usize, width: usize) -> Self {
        let (tokens, channels) = format.block(role);
        let channels = channels.unwrap_or(width).max(1);
        Self { format, tokens, channels, grid: [length.div_ceil(tokens), width.div_ceil(channels).max(1)] }
    }

    pub fn count(self) -> usize {
        self.grid[0] * self.grid[1]
    }

    /// Multiplies a token by its blocks' factors.
    #[inline(always)]
    fn scale(self, token: usize, row: &mut [f32], factors: &[f32]) {
        let factors = &factors[token / self.tokens * self.grid[1]..][..self.grid[1]];
        if self.channels == 1 {
            return row.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
        }
        for (block, factor) in row.chunks_mut(self.channels).zip(factors) {
            block.iter_mut().for_each(|value| *value *= factor);
        }
    }

    /// The values on the scale of their codes, but not yet rounded. It also finds the decoding `scales`.
    fn stretch<'a>(self, isa: Isa, source: Matrix<f32>, scales: &mut [f32], room: &'a mut Buffer) -> &'a mut [f32] {
        scales.fill(0.0);
        let out = room.take::<f32>(source.rows * source.columns);
        dispatch!(isa, |_simd| {
            for token in 0..source.rows {
                let (values, largest) = (source.row(token), scales[token / self.tokens * self.grid[1]..].iter_mut());
                if self.channels == 1 {
                    largest.zip(values).for_each(|(largest, &value)| *largest = larger(*largest, value));
                } else {
                    let blocks = largest.zip(values.chunks(self.channels));
                    blocks.for_each(|(largest, block)| *largest = block.iter().copied().fold(*largest, larger));
                }
            }
            for largest in scales.iter_mut() {
                *largest = match self.format {
                    BlockFormat::Mxfp8 => e8m0::decode(((largest.to_bits() >> 23) as u8).saturating_sub(8)).recip(),
                    _ => self.format.top() / (*largest + BlockFormat::GUARD),
                };
            }
            for (token, row) in out.chunks_exact_mut(source.columns.max(1)).enumerate() {
                row.copy_from_slice(source.row(token));
                self.scale(token, row, scales);
            }
            scales.iter_mut().for_each(|factor| *factor = factor.recip());
        });
        out
    }

    /// Powers of two keep the values of codes exact in bf16 and are applied; other scales are left.
    fn operand<'a>(
        self,
        isa: Isa,
        values: &'a mut [f32],
        [rows, columns]: [usize; 2],
        scales: &'a [f32],
    ) -> Decoded<'a> {
        let mut left = Line { scales, stride: 1, block: self.tokens };
        if self.format == BlockFormat::Mxfp8 {
            left = Line::ONE;
            dispatch!(isa, |_simd| for (token, row) in values.chunks_exact_mut(columns.max(1)).enumerate() {
                self.scale(token, row, scales);
            });
        }
        (Matrix::new(values, rows, columns), left)
    }

    fn coding(self) -> Affine {
        Affine { scale: 1.0, code: self.format.dtype().into() }
    }

    pub fn encode(self, isa: Isa, source: Matrix<f32>, mut out: MatrixMut<u8>, scales: &mut [f32], room: &mut Buffer) {
        for (token, row) in self.stretch(isa, source, scales, room).chunks_exact(source.columns.max(1)).enumerate() {
            codes::encode(isa, row, self.coding(), out.row(token));
        }
    }

    pub fn decode<'a>(self, isa: Isa, source: Matrix<u8>, scales: &'a [f32], room: &'a mut Buffer) -> Decoded<'a> {
        let values = room.take::<f32>(source.rows * source.columns);
        for (token, row) in values.chunks_exact_mut(source.columns.max(1)).enumerate() {
            codes::decode(isa, source.row(token), self.coding(), row);
        }
        self.operand(isa, values, [source.rows, source.columns], scales)
    }

    /// What encoding and decoding would give, without the codes between.
    fn round<'a>(self, isa: Isa, source: Matrix<f32>, room: &'a mut Scratch) -> Decoded<'a> {
        let scales = room.scales.take(self.count());
        let values = self.stretch(isa, source, scales, &mut room.values);
        codes::round(isa, self.coding().code, values);
        self.operand(isa, values, [source.rows, source.columns], scales)
    }
}

/// Takes the decoded queries, keys and values.
pub(super) fn scheme<'a>(
    decoded: [Decoded<'a>; 3],
    format: BlockFormat,
    p_scale: f32,
) -> ([Matrix<'a, f32>; 3], Scheme<'a>) {
    let [query_scales, key_scales, value_scales] = decoded.map(|(_, scales)| scales);
    let (rounding, channel_scales) = (Rounding::BeforeNormalising(format.dtype().into(), p_scale), Line::ONE);
    let coded =
        Coded { cell: Cell::Halves, zeros: [0; 4], query_scales, key_scales, channel_scales, value_scales, rounding };
    (decoded.map(|(values, _)| values), Scheme::Coded(coded))
}

pub(super) fn prepare<'a>(
    isa: Isa,
    operands: [Matrix<f32>; 3],
    format: BlockFormat,
    p_scale: f32,
    [queries, keys, values]: &'a mut [Scratch; 3],
) -> ([Matrix<'a, f32>; 3], Scheme<'a>) {
    let each = |index: usize, room: &'a mut Scratch| {
        let source @ Matrix { rows, columns, .. } = operands[index];
        Blocks::new(format, ROLES[index], rows, columns).round(isa, source, room)
    };
    scheme([each(0, queries), each(1, keys), each(2, values)], format, p_scale)
}
