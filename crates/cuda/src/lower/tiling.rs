//! Chooses a product's kernel and its tiles.

use super::product::Product;
use super::{Lowering, dev};
use crate::launch::Launch;
use qfuse_ir::DType;

/// Bytes of K in a stage.
const STAGE: usize = 128;
/// What a block of Hopper's may use, less room for barriers.
const SHARED_BYTES: usize = 226 << 10;
/// Weights up to this size stay in the second-level cache while rows stream past them.
const CACHED_WEIGHTS: usize = 16 << 20;

/// The constants of `hopper_product.cu`.
#[derive(Clone, Copy, Debug)]
struct Tiling {
    tile: [usize; 2],
    consumers: usize,
    teams: usize,
    pairs: usize,
    splits: usize,
    resident: bool,
    most_stages: usize,
}

impl Tiling {
    fn new(product: &Product, multiprocessors: usize) -> Self {
        let (rows, columns, bytes) = (product.a.size(2), product.w.size(2), product.a.size(1) * product.a.dtype.size());
        if let Some(&[m, n, consumers, teams, pairs, splits, resident, most_stages]) = dev(&format!("T_{bytes}_{columns}")).as_deref() { // DEV
            return Self { tile: [m, n], consumers, teams, pairs, splits, resident: resident > 0, most_stages };
        }
        let tiles = |[m, n]: [usize; 2]| rows.div_ceil(m) * columns.div_ceil(n);
        let small = Self { tile: [64, 64], consumers: 1, teams: 1, pairs: 1, splits: 1, resident: false, most_stages: 6 };
        if tiles([128, 128]) * 2 < multiprocessors {
            return if tiles([64, 32]) <= multiprocessors { Self { tile: [64, 32], most_stages: 8, ..small } } else { small };
        }
        let large = Self { tile: [128, 192], consumers: 2, most_stages: 8, ..small };
        match tiles(large.tile) {
            _ if tiles([128, 128]) <= multiprocessors => Self { tile: [128, 128], ..large },
            count if count <= multiprocessors => large,
            _ if product.has_activation => Self { tile: [128, 128], teams: 2, ..large },
            _ => Self { teams: 2, ..large },
        }
    }
}

impl Lowering<'_> {
    /// A launch that lacks only the epilogue's arguments.
    pub(super) fn tiled(&self, product: &Product) -> Launch {
        let a = &product.a;
        if self.is_hopper() && a.dtype != DType::F32 && a.size(3) == 1 && a.size(1) > 0 {
            return self.on_hopper(product, Tiling::new(product, self.card.multiprocessors));
        }
        let Product { w, out, grouped, .. } = product;
        let blocks = |[m, n]: [usize; 2]| a.size(3) * a.size(2).div_ceil(m) * w.size(2).div_ceil(n);
        let tilings = [([128, 128], [2, 4], 3), ([64, 64], [2, 2], 4), ([32, 32], [2, 2], 6)];
        let fills = |(tile, ..): &([usize; 2], _, _)| blocks(*tile) >= self.card.multiprocessors && 2 * w.size(2) > tile[1];
        let ([m, n], [down, across], stages) = tilings.into_iter().find(fills).unwrap_or(tilings[2]);
        Launch::new("product", blocks([m, n]), 32 * down * across)
            .alias("W", w.dtype)
            .constant("TILE_M", m)
            .constant("TILE_N", n)
            .constant("WARPS_M", down)
            .constant("WARPS_N", across)
            .constant("STAGES", stages)
            .constant("GROUPED", grouped)
            .pointer("a", a)
            .pointer("w", w)
            .int("a_pitch", a.strides[1] as usize * a.dtype.size())
            .int("w_pitch", w.strides[1] as usize * w.dtype.size())
            .int("out_pitch", out.size(1))
    }

    fn on_hopper(&self, Product { a, w, out, constant_columns, .. }: &Product, tiling: Tiling) -> Launch {
        let Tiling { tile: [m, n], consumers, teams, pairs, splits, resident, most_stages } = tiling;
        let (rows, columns, tile_k) = (a.size(2), w.size(2), STAGE / a.dtype.size());
        let (across, steps) = (columns.div_ceil(n), a.size(1).div_ceil(tile_k * splits));
        let (tiles, room) = (rows.div_ceil(m * pairs) * across, self.card.multiprocessors / pairs);
        let clusters = if consumers == 1 { tiles } else { tiles.min(if resident { room / across * across } else { room }) };
        // The copy engine stores 16-bit rows faster, but starts later.
        let (staged, chunk) = (consumers == 2 && out.dtype.is_half() && columns % 8 == 0, if n % 64 == 0 { 64 } else { 32 });
        let resident = if resident { steps } else { 0 };
        let fixed = resident * n * STAGE + if staged { 8 } else { 1 } * 64 * chunk + teams * n * 16 + (splits - 1) * m * n * 4;
        let stages = ((SHARED_BYTES - fixed) / ((m + if resident > 0 { 0 } else { n }) * STAGE)).min(most_stages);
        let threads = if consumers == 1 { 160 } else { 384 };
        let mut launch = Launch::new("hopper_product", clusters * pairs * splits, threads)
            .wgmma("wgmma", n, [a.dtype, w.dtype], false)
            .alias("Out", if staged { out.dtype } else { DType::F16 })
            .constant("TILE_M", m)
            .constant("TILE_N", n)
            .constant("CONSUMERS", consumers)
            .constant("TEAMS", teams)
            .constant("PAIRS", pairs)
            .constant("SPLITS", splits)
            .constant("STAGES", stages)
            .constant("RESIDENT", resident)
            .constant("BAND", if resident > 0 || w.count() * w.dtype.size() <= CACHED_WEIGHTS { 1 } else { 16 / pairs })
            .constant("STAGED", staged)
            .constant("CONSTANT_COLUMNS", constant_columns)
            .map("a", &matrix(a), [m, tile_k])
            .map("w", &matrix(w), [n / pairs, tile_k]);
        launch.cluster = pairs * splits;
        match staged {
            true => launch.map("out_map", &out.reshaped(&[rows, columns]), [16, chunk]),
            false => launch.map("out_map", &matrix(a), [m, tile_k]),
        }
    }
}

/// The only matrix of a batch.
fn matrix(batch: &crate::array::Array) -> crate::array::Array {
    batch.permuted(&[1, 2])
}
