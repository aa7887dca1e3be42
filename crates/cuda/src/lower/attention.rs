//! Attention: finds each head's operands by stride, and runs the kernel that every card has.

use super::Lowering;
use super::movement::viewed;
use crate::array::{ALIGNMENT, Array, merged};
use crate::launch::{Launch, type_name};
use anyhow::Result;
use itertools::Itertools;
use qfuse_ir::fused::Attention;
use qfuse_ir::{Bend, BlockFormat, Code, DType, Graph, Products, Role, Value};

pub(crate) const WIDEST_HEAD: usize = 256;
/// What every card lets a block use.
const SHARED_BYTES: usize = 99 << 10;

/// Whether the kernels take an attention of these sizes. Others run as their definition.
pub(crate) fn fits_attention(graph: &Graph, how: &Attention, operands: &[Option<Value>]) -> bool {
    let matrix = |index: usize| {
        let shape =
            how.views[index].arrange(&graph[operands[index]?].fixed_shape()?, |heads| [heads.count, heads.width]);
        shape.last_chunk::<2>().copied()
    };
    let (Some([depth, keys]), Some([_, width])) = (matrix(1), matrix(2)) else { return false };
    keys > 0 && [depth, width].iter().all(|size| (1..=WIDEST_HEAD).contains(size))
}

/// The operands of an attention, each with a row for a token, before their heads are repeated.
pub(super) struct Heads<'a> {
    pub how: &'a Attention,
    pub operands: [Array; 3],
    /// `[.., 1 or queries, keys]`
    pub mask: Option<Array>,
    pub out: Array,
    /// What the result is multiplied by, where `out` holds its codes.
    pub code_gain: f32,
}

impl Heads<'_> {
    pub fn count(&self) -> usize {
        self.out.leading(2).iter().product()
    }

    /// Adds what both kernels need. `arrays` are the queries, keys and values, and anything else with two last axes.
    pub fn describe(&self, launch: Launch, arrays: &[(&str, Option<&Array>)], visits: Option<&Array>) -> Launch {
        let Self { how, operands: [q, k, v], mask, out, code_gain } = self;
        let shared = [("mask", mask.as_ref()), ("visits", visits), ("out", Some(out))];
        // The heads of a group are one more axis.
        let (batch, group) = (out.leading(2), how.views[1].group.max(how.views[2].group));
        let strides = |(index, (_, array)): (usize, &(&str, Option<&Array>))| {
            let array = array.unwrap_or(out);
            let is_shared = how.views.get(index).is_some_and(|view| view.group > 1);
            let mut shape = [batch, &[array.size(2), array.size(1)]].concat();
            let spread = match batch.len().checked_sub(1) {
                Some(heads) if is_shared => {
                    shape[heads] /= group;
                    array.broadcast(&shape).repeated(heads + 1, group)
                }
                Some(heads) => array.broadcast(&shape).split(heads, group),
                None => array.broadcast(&shape),
            };
            (spread.leading(2).to_vec(), spread.strides)
        };
        let (shapes, strides): (Vec<_>, Vec<_>) = arrays.iter().chain(&shared).enumerate().map(strides).unzip();
        let (sizes, strides) = merged(&shapes[0], &strides.iter().map(Vec::as_slice).collect_vec());
        let launch = arrays
            .iter()
            .chain(&shared)
            .zip(strides)
            .fold(launch, |launch, ((name, _), strides)| launch.list(&format!("{name}_heads"), &strides));
        shared
            .iter()
            .fold(launch, |launch, (name, array)| launch.pointer(name, *array))
            .constant("MASK_HAS_ROWS", mask.as_ref().is_some_and(|mask| mask.size(2) > 1))
            .constant("ZERO_UNDEFINED", how.zero_undefined_rows)
            .constant("WHOLE", v.size(1) % 8 == 0)
            .list("heads", &sizes)
            .int("queries", q.size(2))
            .int("keys", k.size(2))
            .int("depth", k.size(1))
            .int("width", v.size(1))
            .int("mask_stride", k.size(2))
            .int("visits_stride", visits.map_or(0, |visits| visits.stride(2)))
            .int("out_stride", out.stride(2))
            .float("scale", how.scale.0)
            .float("code_gain", *code_gain)
    }
}

/// The constants of `attention.cu`.
#[derive(Clone, Copy)]
struct Tiling {
    warps: usize,
    slabs: usize,
    keys: usize,
    buffers: usize,
}

impl Tiling {
    /// `widths` are the padded sizes of a key and a value.
    fn new(heads: &Heads, dtype: DType, widths: [usize; 2], multiprocessors: usize) -> Self {
        let ([q, k, _], is_narrow) = (&heads.operands, dtype.is_half() && widths[1] <= 64);
        let fills =
            |queries: usize| q.size(2) > queries / 2 && heads.count() * q.size(2).div_ceil(queries) >= multiprocessors;
        let (warps, slabs) = if is_narrow && fills(128) {
            (4, 2)
        } else if fills(64) {
            (4, 1)
        } else {
            (2, 1)
        };
        let most_keys = if is_narrow && warps == 2 {
            128
        } else if widths[1] > 128 {
            32
        } else {
            64
        };
        let [key, value] = widths.map(|width| width * dtype.size() + 16);
        let choices = [128, 64, 32, 16].into_iter().filter(|&keys| keys <= most_keys).cartesian_product([2, 1]);
        let mut tilings = choices
            .filter(|&(keys, buffers)| buffers == 1 || keys < k.size(2))
            .map(|(keys, buffers)| Self { warps, slabs, keys, buffers });
        let fits =
            |tiling: &Self| 16 * warps * slabs * key + tiling.buffers * tiling.keys * (key + value) <= SHARED_BYTES;
        tilings.find(fits).expect("the widest heads fit with 16 keys")
    }
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, how: &Attention) -> Result<()> {
        let (mut how, written) = (how.clone(), self.written()?);
        let result = &written.array;
        let mut operands = [0, 1, 2].map(|index| viewed(&self.operand(index), &how.views[index]));
        operands[1] = operands[1].transposed();
        let out = match how.merge_heads {
            true => {
                let (rank, heads) = (result.rank(), result.split(result.rank() - 1, operands[2].size(1)));
                heads.permuted(&(0..rank - 2).chain([rank - 1, rank - 2, rank]).collect_vec())
            }
            false => result.clone(),
        };
        // The kernels repeat the heads of keys and values alike. Anything else is spelled out.
        let is_regular = how.views[1].group == how.views[2].group && !matches!(how.products, Products::Static(_));
        for (index, operand) in operands.iter_mut().enumerate() {
            let (group, mut shape) = (how.views[index].group, operand.shape.clone());
            if group > 1 && (index == 0 || !is_regular) {
                shape[operand.rank() - 3] *= group;
                *operand = self.dense(&operand.repeated(operand.rank() - 2, group), operand.dtype)?.reshaped(&shape);
                how.views[index].group = 1;
            }
        }
        let sequences = self.sequences.get(&self.node);
        let mask = self.optional(3).or(sequences.map(|sequences| self.arrays[&sequences.mask].clone()));
        let keys = sequences.map_or(operands[1].size(2), |sequences| sequences.tokens);
        let whole_rows = |mask: Array| {
            let queries = if mask.rank() > 1 { mask.size(2) } else { 1 };
            self.dense(&mask.broadcast(&[mask.leading(2), &[queries, keys]].concat()), mask.dtype)
        };
        let mask = mask.map(whole_rows).transpose()?;
        let heads = Heads { how: &how, operands, mask, out, code_gain: written.code_gain.unwrap_or(1.0) };
        if self.suits_hopper(&heads) { self.hopper_attention(&heads) } else { self.portable_attention(&heads) }?;
        self.finish(&written)
    }

    /// For each tile of queries, the list of the tiles of keys that it must visit.
    pub(super) fn visits(&mut self, heads: &Heads, [queries, keys]: [usize; 2]) -> Result<Option<Array>> {
        let (Some(mask), gap) = (&heads.mask, heads.how.products.hiding_gap()) else { return Ok(None) };
        let key = (mask.clone(), [queries, keys, gap.to_bits() as usize]);
        if let Some(known) = self.visits.get(&key) {
            return Ok(Some(known.clone()));
        }
        let tiles = [mask.size(2).div_ceil(queries), mask.size(1).div_ceil(keys) + 1];
        let (visits, threads) =
            (self.scratch(DType::I32, &[mask.leading(2), &tiles].concat())?, if mask.size(2) > 1 { 1024 } else { 32 });
        let launch = Launch::new("visits", visits.count() / tiles[1], threads)
            .constant("THREADS", threads)
            .constant("QUERY_TILE", queries)
            .constant("KEY_TILE", keys)
            .pointer("mask", mask)
            .pointer("visits", &visits)
            .int("queries", mask.size(2))
            .int("keys", mask.size(1))
            .float("hiding_gap", gap);
        self.push(launch);
        self.visits.insert(key, visits.clone());
        Ok(Some(visits))
    }

    fn rounded_by_block(&mut self, x: &Array, format: BlockFormat, role: Role) -> Result<Array> {
        let (out, (tokens, channels)) = (self.padded(DType::F32, &x.shape)?, format.block(role));
        let (width, threads) = (channels.unwrap_or(x.size(1)), if channels.is_some() { 32 } else { 1024 });
        let blocks = x.leading(2).iter().product::<usize>() * x.size(2).div_ceil(tokens) * x.size(1).div_ceil(width);
        let (sizes, strides) = merged(x.leading(2), &[&x.strides]);
        let launch = Launch::new("blocks", blocks, threads)
            .alias("Code", format.dtype())
            .constant("THREADS", threads)
            .constant("TOKENS", tokens)
            .constant("POWER_OF_TWO", format == BlockFormat::Mxfp8)
            .pointer("x", x)
            .pointer("out", &out)
            .list("heads", &sizes)
            .list("x_heads", &strides[0])
            .int("x_stride", x.stride(2))
            .int("tokens", x.size(2))
            .int("width", x.size(1))
            .int("block_width", width)
            .int("pitch", out.strides[out.rank() - 2] as usize)
            .float("top", format.top())
            .float("guard", BlockFormat::GUARD);
        self.push(launch);
        Ok(out)
    }

    /// An operand as the portable kernel multiplies it.
    fn prepared(&mut self, heads: &Heads, index: usize, dtype: DType) -> Result<Array> {
        let x = &heads.operands[index];
        match heads.how.products {
            Products::Blocks { format, .. } => {
                let rows = self.with_contiguous_rows(x)?;
                self.rounded_by_block(&rows, format, [Role::Query, Role::Key, Role::Value][index])
            }
            Products::Static(codes) => {
                let (Code { dtype: code, zero }, out) = (codes[index], self.padded(dtype, &x.shape)?);
                let scale = self.operand(4 + index);
                let scale = if index == 1 { scale.broadcast(&x.transposed().shape).transposed() } else { scale };
                let rounded =
                    format!("(nearest_code<{}>(READ(in0) / READ(in1), p.zero) - p.zero) * READ(in1)", type_name(code));
                self.push(self.mapping(&out, dtype, &[Some(x), Some(&scale)], &rounded).float("zero", zero as f32));
                Ok(out)
            }
            _ if x.dtype == dtype && x.has_aligned_rows(ALIGNMENT / dtype.size()) => Ok(x.clone()),
            _ => self.padded_copy(x, dtype),
        }
    }

    pub(super) fn with_contiguous_rows(&mut self, x: &Array) -> Result<Array> {
        if x.has_aligned_rows(1) { Ok(x.clone()) } else { self.copied(x, x.dtype) }
    }

    fn portable_attention(&mut self, heads: &Heads) -> Result<()> {
        let how = heads.how;
        let dtype = self.cuda.precision(self.graph, self.node).unwrap_or(DType::F32);
        let (rounding, code, gain) = match how.products {
            Products::Float | Products::Int8 => ("Never", DType::U8.into(), 1.0),
            Products::Blocks { format, p_scale } => ("Before", format.dtype().into(), p_scale.0),
            Products::Static(codes) => ("After", codes[3], 1.0),
        };
        let (bend, bend_code, bend_factor) = match how.bend {
            None => ("Straight", code, 1.0),
            Some(Bend::Tanh { factor }) => ("Tanh", code, factor.0),
            Some(Bend::Round { code, factor }) => ("Round", code, factor.0),
        };
        let (q, k, v) =
            (self.prepared(heads, 0, dtype)?, self.prepared(heads, 1, dtype)?, self.prepared(heads, 2, dtype)?);
        // Each packed sequence is seen with its whole length, from the first token. The kernel adds its start.
        let (mut operands, mut out, sequences) = ([q, k, v], heads.out.clone(), self.sequences.get(&self.node));
        let starts = sequences.map(|sequences| self.arrays[&sequences.starts].clone());
        let packs_queries = sequences.is_some_and(|sequences| sequences.packs_queries);
        if let Some((sequences, starts)) = sequences.zip(starts.as_ref()) {
            let [q, k, v] = &mut operands;
            for array in [k, v, q, &mut out].into_iter().take(if packs_queries { 4 } else { 2 }) {
                (array.shape[0], array.strides[0], array.shape[2]) = (starts.count() - 1, 0, sequences.tokens);
            }
        }
        let heads = &Heads { how, operands, mask: heads.mask.clone(), out, code_gain: heads.code_gain };
        let [q, k, v] = &heads.operands;
        let widths = [k.size(1), v.size(1)].map(|width| width.next_multiple_of(16));
        let Tiling { warps, slabs, keys, buffers } = Tiling::new(heads, dtype, widths, self.card.multiprocessors);
        let visits = self.visits(heads, [16 * warps * slabs, keys])?;
        let of_weights = |scales: Array| scales.broadcast(&[scales.leading(2), &[q.size(2), k.size(2)]].concat());
        let scales = self.optional(7).map(of_weights);
        let arrays = [("q", Some(q)), ("k", Some(k)), ("v", Some(v)), ("weight_scales", scales.as_ref())];
        let launch = Launch::new("attention", heads.count() * q.size(2).div_ceil(16 * warps * slabs), 32 * warps);
        let launch = arrays.iter().fold(heads.describe(launch, &arrays, visits.as_ref()), |launch, (name, array)| {
            launch.pointer(name, *array).int(&format!("{name}_stride"), array.map_or(0, |array| array.stride(2)))
        });
        let launch = launch
            .alias("T", dtype)
            .alias("Code", code.dtype)
            .alias("BendCode", bend_code.dtype)
            .define("ROUNDING", rounding)
            .define("BEND", bend)
            .constant("DEPTH", widths[0])
            .constant("WIDTH", widths[1])
            .constant("WARPS", warps)
            .constant("SLABS", slabs)
            .constant("KEY_TILE", keys)
            .constant("BUFFERS", buffers)
            .constant("PACKS_QUERIES", packs_queries)
            .pointer("starts", starts.as_ref())
            .int("sequence_heads", heads.count() / heads.out.shape[0])
            .int("weight_scales_step", scales.as_ref().map_or(0, |scales| scales.stride(1)))
            .float("weight_zero", code.zero as f32)
            .float("gain", gain)
            .float("bend_zero", bend_code.zero as f32)
            .float("bend_factor", bend_factor);
        self.push(launch);
        Ok(())
    }
}
