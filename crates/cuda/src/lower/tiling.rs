//! Chooses a product's kernel and its tiles.

use super::Lowering;
use super::product::Product;
use crate::{array::Array, launch::Launch};
use qfuse_ir::DType;

/// Bytes of K in a stage.
const STAGE: usize = 128;
/// What a block of Hopper's may use, less room for barriers.
const SHARED_BYTES: usize = 226 << 10;
/// Weights up to this size stay in the second-level cache while rows stream past them.
const CACHED_WEIGHTS: usize = 16 << 20;

/// More stages of weights would leave too few for the rows.
const MOST_RESIDENT: usize = 8;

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
        let tiles = |[m, n]: [usize; 2]| rows.div_ceil(m) * columns.div_ceil(n);
        let small =
            Self { tile: [64, 64], consumers: 1, teams: 1, pairs: 1, splits: 1, resident: false, most_stages: 6 };
        let steps = bytes.div_ceil(STAGE);
        if tiles([128, 128]) * 2 < multiprocessors {
            // One multiprocessor reads a long row too slowly, while most of the others are idle.
            if steps >= 3 * small.most_stages && 4 * tiles(small.tile) <= multiprocessors {
                return Self { splits: 4, ..small };
            }
            return if tiles([64, 32]) <= multiprocessors {
                Self { tile: [64, 32], most_stages: 8, ..small }
            } else {
                small
            };
        }
        let large = Self { tile: [128, 192], consumers: 2, most_stages: 8, ..small };
        let (square, waves) = (Self { tile: [128, 128], ..large }, tiles(large.tile).div_ceil(multiprocessors));
        if waves == 1 {
            return if tiles(square.tile) <= multiprocessors { square } else { large };
        }
        if product.has_activation {
            // Square tiles leave registers for the activation, but ask most of the second-level cache.
            let idle = multiprocessors % columns.div_ceil(128);
            return Self { teams: 2, resident: steps <= MOST_RESIDENT && 10 * idle <= multiprocessors, ..square };
        }
        // With rows this long the epilogue hardly counts, and the loads do.
        if steps >= 32 && waves >= 4 {
            Self { tile: [128, 256], pairs: 2, ..large }
        } else {
            Self { teams: 2, ..large }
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
        let fills =
            |(tile, ..): &([usize; 2], _, _)| blocks(*tile) >= self.card.multiprocessors && 2 * w.size(2) > tile[1];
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
        let clusters =
            if consumers == 1 { tiles } else { tiles.min(if resident { room / across * across } else { room }) };
        // The copy engine stores 16-bit rows faster, but starts later.
        let (staged, chunk) =
            (consumers == 2 && out.dtype.is_half() && columns % 8 == 0, if n % 64 == 0 { 64 } else { 32 });
        let resident = if resident { steps } else { 0 };
        let fixed =
            resident * n * STAGE + if staged { 8 } else { 1 } * 64 * chunk + teams * n * 16 + (splits - 1) * m * n * 4;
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
        if staged {
            launch.map("out_map", &out.reshaped(&[rows, columns]), [16, chunk])
        } else {
            launch.unused_map("out_map")
        }
    }
}

/// The only matrix of a batch.
fn matrix(batch: &Array) -> Array {
    batch.permuted(&[1, 2])
}
