//! MXFP8, block FP8 and HiFloat8 attention on whole batches of codes, in the layouts of vendors' kernels.
//!
//! ```
//! use qfuse_kernels::Isa;
//! use qfuse_kernels::attention::packed::{Attention, Order, Quantized, Shape};
//! use qfuse_scalar::{BlockFormat, Role};
//!
//! // Two packed sequences, of 3 and 2 tokens, with four query heads on one key head.
//! let shape = |heads| Shape { ends: vec![3, 5], heads, width: 32, order: Order::TokensFirst };
//! let coded = |role, heads, value| {
//!     Quantized::new(Isa::best(), BlockFormat::Mxfp8, role, shape(heads), &vec![value; 5 * heads * 32])
//! };
//! let (q, k, v) = (coded(Role::Query, 4, 0.5)?, coded(Role::Key, 1, 1.0)?, coded(Role::Value, 1, 500.0)?);
//! let out = Attention::new(BlockFormat::Mxfp8, &q, &k, &v).run(Isa::best())?;
//! assert!(out.iter().all(|value| (value - 448.0).abs() < 1e-3));
//! # Ok::<(), String>(())
//! ```

use super::blocks::{self, Blocks, ROLES};
use super::{Scratch, tiled::Tiled};
use crate::{Buffer, Isa, Matrix, MatrixMut};
use qfuse_scalar::{BlockFormat, Products, Role, e8m0};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// `[tokens, heads, width]`, sequence after sequence: TND, or BSND when all have one length.
    TokensFirst,
    /// `[heads, tokens, width]` for each sequence: BNSD.
    HeadsFirst,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The cumulative end of each sequence, in tokens, with no leading 0.
    pub ends: Vec<usize>,
    pub heads: usize,
    pub width: usize,
    pub order: Order,
}

/// Decoding scales. Blocks restart at each sequence's first token.
#[derive(Clone, Debug, PartialEq)]
pub enum Scales {
    /// MXFP8's e8m0 bytes: `[tokens, heads, ⌈width/32⌉]` for queries and keys, and for values
    /// `[⌈tokens/32⌉, heads, width]` for each sequence.
    Exponents(Vec<u8>),
    /// `[heads, blocks of tokens]` for each sequence.
    Floats(Vec<f32>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Quantized {
    pub shape: Shape,
    pub codes: Vec<u8>,
    pub scales: Scales,
}

/// One sequence of one operand.
struct Sequence {
    tokens: Range<usize>,
    blocks: Blocks,
    first_scale: usize,
}

impl Shape {
    fn check(&self, elements: usize) -> Result<(), String> {
        let size =
            [self.heads, self.width].into_iter().try_fold(self.ends.last().copied().unwrap_or(0), usize::checked_mul);
        match () {
            () if !self.ends.is_sorted() => Err("the ends of its sequences fall".into()),
            () if size != Some(elements) => {
                Err(format!("it has {elements} elements, which is not what its shape holds"))
            }
            () => Ok(()),
        }
    }

    /// The sequences, and the number of scales in all of them.
    fn sequences(&self, format: BlockFormat, role: Role) -> (Vec<Sequence>, usize) {
        let (mut start, mut scales) = (0, 0);
        let sequence = |&end: &usize| {
            let (tokens, first_scale) = (std::mem::replace(&mut start, end)..end, scales);
            let blocks = Blocks::new(format, role, tokens.len(), self.width);
            scales += self.heads * blocks.count();
            Sequence { tokens, blocks, first_scale }
        };
        (self.ends.iter().map(sequence).collect(), scales)
    }

    /// The first element of a head, and the distance between its tokens.
    fn place(&self, tokens: &Range<usize>, head: usize) -> (usize, usize) {
        let start = tokens.start * self.heads * self.width;
        match self.order {
            Order::TokensFirst => (start + head * self.width, self.heads * self.width),
            Order::HeadsFirst => (start + head * tokens.len() * self.width, self.width),
        }
    }

    fn head<'a, T>(&self, data: &'a [T], tokens: &Range<usize>, head: usize) -> Matrix<'a, T> {
        let (first, stride) = self.place(tokens, head);
        Matrix::strided(&data[first.min(data.len())..], tokens.len(), self.width, stride)
    }

    fn head_mut<'a, T>(&self, data: &'a mut [T], tokens: &Range<usize>, head: usize) -> MatrixMut<'a, T> {
        let (first, stride) = self.place(tokens, head);
        MatrixMut::strided(data.get_mut(first..).unwrap_or_default(), tokens.len(), self.width, stride)
    }
}

impl Sequence {
    /// Where a head's `index`th scale lies among the operand's.
    fn scale_position(&self, format: BlockFormat, heads: usize, head: usize, index: usize) -> usize {
        let across = self.blocks.grid[1];
        self.first_scale
            + match format {
                BlockFormat::Mxfp8 => (index / across * heads + head) * across + index % across,
                _ => head * self.blocks.count() + index,
            }
    }
}

impl Quantized {
    /// Codes `values`, which are laid out as `shape` says.
    pub fn new(isa: Isa, format: BlockFormat, role: Role, shape: Shape, values: &[f32]) -> Result<Self, String> {
        shape.check(values.len())?;
        let (sequences, count) = shape.sequences(format, role);
        let (mut codes, mut scales, mut room) = (vec![0; values.len()], vec![0.0; count], Buffer::default());
        for (sequence, head) in sequences.iter().flat_map(|sequence| (0..shape.heads).map(move |head| (sequence, head)))
        {
            let (mut own, out) =
                (vec![0.0; sequence.blocks.count()], shape.head_mut(&mut codes, &sequence.tokens, head));
            sequence.blocks.encode(isa, shape.head(values, &sequence.tokens, head), out, &mut own, &mut room);
            own.into_iter()
                .enumerate()
                .for_each(|(index, scale)| scales[sequence.scale_position(format, shape.heads, head, index)] = scale);
        }
        let scales = match format {
            BlockFormat::Mxfp8 => Scales::Exponents(scales.into_iter().map(e8m0::encode).collect()),
            _ => Scales::Floats(scales),
        };
        Ok(Self { shape, codes, scales })
    }

    fn sequences(&self, format: BlockFormat, role: Role) -> Result<Vec<Sequence>, String> {
        self.shape.check(self.codes.len())?;
        let (sequences, count) = self.shape.sequences(format, role);
        match (&self.scales, format == BlockFormat::Mxfp8) {
            (Scales::Exponents(scales), true) if scales.len() == count => Ok(sequences),
            (Scales::Floats(scales), false) if scales.len() == count => Ok(sequences),
            _ => Err(format!("it needs {count} scales of the kind that {format:?} has")),
        }
    }

    fn scale(&self, position: usize) -> f32 {
        match &self.scales {
            Scales::Exponents(scales) => e8m0::decode(scales[position]),
            Scales::Floats(scales) => scales[position],
        }
    }
}

/// Unmasked attention in which each query sees its own sequence's keys.
/// Query head `h` reads key and value head `h / (query heads / key heads)`.
pub struct Attention<'a> {
    pub format: BlockFormat,
    /// Queries, keys and values.
    pub operands: [&'a Quantized; 3],
    /// What the products of queries and keys are multiplied by.
    pub scale: f32,
    /// The largest weight of each row, before rounding.
    pub p_scale: f32,
}

impl<'a> Attention<'a> {
    /// With the scale `1/√width` and the format's usual `p_scale`.
    pub fn new(format: BlockFormat, queries: &'a Quantized, keys: &'a Quantized, values: &'a Quantized) -> Self {
        let scale = (queries.shape.width as f32).sqrt().recip();
        Self { format, operands: [queries, keys, values], scale, p_scale: format.default_p_scale() }
    }

    /// The result, on the calling thread, laid out as the queries are with the width of the values.
    pub fn run(&self, isa: Isa) -> Result<Vec<f32>, String> {
        let (format, [q, k, v]) = (self.format, self.operands.map(|operand| &operand.shape));
        let sequences = |index: usize| {
            self.operands[index].sequences(format, ROLES[index]).map_err(|why| format!("{:?}: {why}", ROLES[index]))
        };
        let sequences = [sequences(0)?, sequences(1)?, sequences(2)?];
        if q.ends.len() != k.ends.len() || q.width != k.width || (&k.ends, k.heads) != (&v.ends, v.heads) {
            return Err("the queries, keys and values do not fit each other".into());
        }
        if k.heads == 0 || !q.heads.is_multiple_of(k.heads) {
            return Err(format!("{} query heads cannot share {} key heads", q.heads, k.heads));
        }
        if !format.allows_p_scale(self.p_scale) {
            return Err(format!("p_scale {} is not a positive number within the format's range", self.p_scale));
        }
        let shape = Shape { width: v.width, ..q.clone() };
        let (mut out, mut scratch) = (vec![0.0; q.ends.last().unwrap_or(&0) * q.heads * v.width], Scratch::default());
        for (index, head) in (0..q.ends.len()).flat_map(|index| (0..q.heads).map(move |head| (index, head))) {
            let mut operands = self.operands.iter().zip(&sequences);
            let decoded = scratch.operands.each_mut().map(|room| {
                let (operand, sequences) = operands.next().expect("there are three");
                let (heads, sequence) = (operand.shape.heads, &sequences[index]);
                let (head, scales) = (head / (q.heads / heads), room.scales.take(sequence.blocks.count()));
                for (index, scale) in scales.iter_mut().enumerate() {
                    *scale = operand.scale(sequence.scale_position(format, heads, head, index));
                }
                sequence.blocks.decode(
                    isa,
                    operand.shape.head(&operand.codes, &sequence.tokens, head),
                    scales,
                    &mut room.values,
                )
            });
            let ([queries, keys, values], scheme) = blocks::scheme(decoded, format, self.p_scale);
            let (hiding_gap, scale) = (Products::Float.hiding_gap(), self.scale);
            let tiled = Tiled {
                pasts: [None; 2],
                is_one_token: false,
                queries,
                keys,
                values,
                mask: None,
                repeats_mask: false,
                hiding_gap,
                scale,
                bend: None,
                scheme,
                zero_undefined_rows: false,
            };
            tiled.run(
                isa,
                0..queries.rows,
                shape.head_mut(&mut out, &sequences[0][index].tokens, head),
                &mut scratch.tiled,
            );
        }
        Ok(out)
    }
}
