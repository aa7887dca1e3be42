//! Packs the visible keys and values as right operands, quantizing them on the way.

use super::{Head, Keys, Products, Right};
use crate::gemm::{Layout, Packed};
use crate::{Buffer, Matrix, quantize};
use qfuse_scalar::Affine;
use qfuse_simd::{MAX_LANES, Simd, Vector, sweep};

#[derive(Default)]
pub(super) struct Scratch {
    keys: Side,
    values: Side,
    /// The keys turned into rows, when they came as columns.
    key_rows: Buffer,
    mean: Buffer,
    /// One strip of floats on its way to codes.
    strip: Buffer,
}

#[derive(Default)]
struct Side {
    cells: Buffer,
    scales: Buffer,
    zeros: Buffer,
}

pub(super) struct Operands<'a> {
    pub keys: Right<'a>,
    pub values: Right<'a>,
}

impl Head<'_> {
    #[inline(always)]
    pub(super) fn pack<'a, S: Simd>(&self, simd: S, visible: &[usize], scratch: &'a mut Scratch) -> Operands<'a> {
        let (depth, count) = (self.queries.columns, visible.len());
        let integer = !matches!(self.products, Products::Float);
        let (key_coding, value_coding) = match self.products {
            Products::Static { key, value, .. } => (Some(key.with_sign(true)), Some(value.with_sign(true))),
            _ => (None, None),
        };
        let keys = match self.keys {
            Keys::Rows(rows) => rows,
            Keys::Columns(columns) => to_rows(columns, &mut scratch.key_rows),
        };
        // Moving every key by one vector leaves the softmax as it is, and the codes cover less.
        let mean = scratch.mean.take::<f32>(depth);
        mean.fill(0.0);
        if matches!(self.products, Products::Int8) {
            mean_row(simd, keys, visible, mean);
        }

        let layout = Layout { lanes: S::LANES, integer, depth, columns: count.next_multiple_of(S::LANES) };
        let mut packer = Packer::new(layout, key_coding, &mut scratch.keys);
        let strip = scratch.strip.take::<f32>(depth.max(count).next_multiple_of(MAX_LANES) * S::LANES);
        for (index, chosen) in visible.chunks(S::LANES).enumerate() {
            transpose_keys(simd, keys, chosen, mean, strip);
            packer.add_strip(simd, index, strip);
        }
        let keys = packer.finish(integer);

        let layout = Layout { lanes: S::LANES, integer, depth: count, columns: self.values.columns };
        let mut packer = Packer::new(layout, value_coding, &mut scratch.values);
        for index in 0..layout.columns.div_ceil(S::LANES) {
            for (&key, step) in visible.iter().zip(strip.chunks_exact_mut(S::LANES)) {
                Vector::load(simd, &self.values.row(key)[index * S::LANES..]).store(step);
            }
            packer.add_strip(simd, index, strip);
        }
        Operands { keys, values: packer.finish(value_coding.is_some()) }
    }
}

fn to_rows<'a>(columns: Matrix<f32>, buffer: &'a mut Buffer) -> Matrix<'a, f32> {
    let rows = buffer.take::<f32>(columns.rows * columns.columns);
    for channel in 0..columns.rows {
        for (key, &value) in columns.row(channel).iter().enumerate() {
            rows[key * columns.rows + channel] = value;
        }
    }
    Matrix::new(rows, columns.columns, columns.rows)
}

#[inline(always)]
fn mean_row<S: Simd>(simd: S, matrix: Matrix<f32>, rows: &[usize], mean: &mut [f32]) {
    sweep!(simd, mean.len(), |at| {
        let mut total = at.load(mean);
        for &row in rows {
            total = total + at.load(matrix.row(row));
        }
        at.store(mean, total / rows.len() as f32);
    });
}

/// Writes up to one register's worth of keys, less their mean, as a register for each channel.
#[inline(always)]
fn transpose_keys<S: Simd>(simd: S, keys: Matrix<f32>, chosen: &[usize], mean: &[f32], strip: &mut [f32]) {
    for channel in (0..keys.columns).step_by(S::LANES) {
        let mean = Vector::load(simd, &mean[channel..]);
        let mut square = [Vector::splat(simd, 0); MAX_LANES];
        for (lane, register) in square.iter_mut().enumerate().take(S::LANES) {
            if let Some(&key) = chosen.get(lane) {
                *register = Vector::load(simd, &keys.row(key)[channel..]) - mean;
            }
        }
        Vector::transpose(&mut square);
        let steps = &mut strip[channel * S::LANES..][..S::LANES * S::LANES];
        for lane in 0..S::LANES {
            square[lane].store(&mut steps[lane * S::LANES..]);
        }
    }
}

struct Packer<'a> {
    layout: Layout,
    /// Without one, each column of an integer layout gets a symmetric scale of its own.
    coding: Option<Affine>,
    cells: &'a mut [u32],
    scales: &'a mut [f32],
    zeros: &'a mut Buffer,
}

impl<'a> Packer<'a> {
    #[inline(always)]
    fn new(layout: Layout, coding: Option<Affine>, side: &'a mut Side) -> Self {
        let (cells, scales) = (side.cells.take(layout.cells()), side.scales.take(layout.columns));
        Self { layout, coding, cells, scales, zeros: &mut side.zeros }
    }

    /// `floats` holds a register for each position along the summed axis, and has room up to a multiple of four.
    #[inline(always)]
    fn add_strip<S: Simd>(&mut self, simd: S, index: usize, floats: &mut [f32]) {
        let (depth, size) = (self.layout.depth, self.layout.strip_cells());
        let cells = &mut self.cells[index * size..][..size];
        if !self.layout.integer {
            return cells[..depth * S::LANES].copy_from_slice(bytemuck::cast_slice(&floats[..depth * S::LANES]));
        }
        let mut scale = Vector::splat(simd, self.coding.map_or(0.0, |coding| coding.scale.0));
        if self.coding.is_none() {
            sweep!(simd, depth * S::LANES, |at| at.load(floats).abs().int_max_into(&mut scale));
            scale = (scale * (1.0 / 127.0)).at_least(f32::MIN_POSITIVE);
        }
        scale.store(&mut self.scales[index * S::LANES..]);
        let inverse = scale.under(1.0);
        let steps = floats.chunks_exact(4 * S::LANES).zip(cells.chunks_exact_mut(S::LANES));
        for (step, (four, out)) in steps.take(self.layout.steps()).enumerate() {
            let mut cell = Vector::splat(simd, 0);
            for byte in 0..4 {
                let values = Vector::load(simd, &four[byte * S::LANES..]);
                let codes = match self.coding {
                    Some(coding) => quantize::encode(values, coding),
                    None => (values * inverse).to_int(),
                };
                cell = cell.xor(codes.and(0xff).shift_left(8 * byte as u32));
            }
            cell.and(u32::MAX >> (8 * (4 * step + 4).saturating_sub(depth))).store(out);
        }
        Layout::sum_columns(simd, cells);
    }

    #[inline(always)]
    fn finish(self, meets_zero_points: bool) -> Right<'a> {
        let mut zeros = None;
        if let Some(Affine { zero, .. }) = self.coding.filter(|coding| coding.zero != 0) {
            let filled = self.zeros.take(self.layout.columns);
            filled.fill(zero);
            zeros = Some(&*filled);
        }
        let scales = self.layout.integer.then_some(&*self.scales);
        Right { packed: Packed { layout: self.layout, cells: self.cells }, scales, zeros, meets_zero_points }
    }
}
