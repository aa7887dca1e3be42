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
    codes: Buffer,
}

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

    pub fn encode(self, isa: Isa, source: Matrix<f32>, mut out: MatrixMut<u8>, scales: &mut [f32], room: &mut Buffer) {
        scales.fill(0.0);
        let row = room.take::<f32>(source.columns);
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
            for token in 0..source.rows {
                row.copy_from_slice(source.row(token));
                self.scale(token, row, scales);
                codes::encode(isa, row, Affine { scale: 1.0, code: self.format.dtype().into() }, out.row(token));
            }
            scales.iter_mut().for_each(|factor| *factor = factor.recip());
        })
    }

    /// The values of the codes. Powers of two keep them exact in bf16 and are applied; other scales are left.
    pub fn decode<'a>(
        self,
        isa: Isa,
        source: Matrix<u8>,
        scales: &'a [f32],
        room: &'a mut Buffer,
    ) -> (Matrix<'a, f32>, Line<'a>) {
        let (is_exact, out) = (self.format == BlockFormat::Mxfp8, room.take::<f32>(source.rows * source.columns));
        dispatch!(isa, |_simd| {
            for (token, row) in out.chunks_exact_mut(source.columns.max(1)).enumerate() {
                codes::decode(isa, source.row(token), Affine { scale: 1.0, code: self.format.dtype().into() }, row);
                if is_exact {
                    self.scale(token, row, scales);
                }
            }
        });
        let left = if is_exact { Line::ONE } else { Line { scales, stride: 1, block: self.tokens } };
        (Matrix::new(out, source.rows, source.columns), left)
    }
}

/// Takes the decoded queries, keys and values.
pub(super) fn scheme<'a>(
    decoded: [(Matrix<'a, f32>, Line<'a>); 3],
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
        let blocks = Blocks::new(format, ROLES[index], rows, columns);
        let (codes, scales) = (room.codes.take(rows * columns), room.scales.take(blocks.count()));
        blocks.encode(isa, source, MatrixMut::new(codes, rows, columns), scales, &mut room.values);
        blocks.decode(isa, Matrix::new(codes, rows, columns), scales, &mut room.values)
    };
    scheme([each(0, queries), each(1, keys), each(2, values)], format, p_scale)
}
