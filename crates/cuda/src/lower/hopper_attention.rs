//! Block-scaled FP8 attention on Hopper's own FP8 products.

use super::Lowering;
use super::attention::Heads;
use crate::array::{Array, merged};
use crate::launch::Launch;
use anyhow::Result;
use qfuse_ir::{BlockFormat, DType, Products, Role};

const QUERY_TILE: usize = 128;
const KEY_TILE: usize = 128;
/// The tokens that a block of `hopper_codes.cu` covers.
const CODED_TOKENS: usize = 256;

impl Lowering<'_> {
    pub(super) fn suits_hopper(&self, Heads { how, operands, .. }: &Heads) -> bool {
        let is_fp8 = matches!(how.products, Products::Blocks { format: BlockFormat::Fp8, .. });
        self.is_hopper()
            && is_fp8
            && how.bend.is_none()
            && how.scale.0 > 0.0
            && operands.iter().all(|x| x.size(1) <= 128)
    }

    pub(super) fn hopper_attention(&mut self, heads: &Heads) -> Result<()> {
        let head = if heads.operands.iter().all(|x| x.size(1) <= 64) { 64 } else { 128 };
        let visits = self.visits(heads, [QUERY_TILE, KEY_TILE])?;
        let blocks = heads.count() * heads.out.size(2).div_ceil(QUERY_TILE);
        let mut attend = Launch::new("hopper_attention", blocks.min(self.card.multiprocessors), 384);
        let (mut encode, mut numbered, mut is_whole) = (Launch::new("hopper_codes", 0, 2 * head), vec![], true);
        for ((name, role), x) in
            [("q", Role::Query), ("k", Role::Key), ("v", Role::Value)].into_iter().zip(&heads.operands)
        {
            let x = self.with_contiguous_rows(x)?;
            let (count, tokens) = (x.leading(2).iter().product::<usize>(), x.size(2));
            let (shape, tile) = match role {
                Role::Query => ([count, tokens, head], [QUERY_TILE, head]),
                Role::Key => ([count, tokens, head], [KEY_TILE, head]),
                Role::Value => ([count, head, tokens.next_multiple_of(16)], [head, KEY_TILE]),
            };
            let codes = self.scratch(DType::E4M3, &shape)?;
            let scales = self.scratch(DType::F32, &[count, tokens.div_ceil(BlockFormat::Fp8.block(role).0)])?;
            let ((sizes, strides), field) =
                (merged(x.leading(2), &[&x.strides]), |suffix: &str| format!("{name}_{suffix}"));
            encode.blocks += count * tokens.div_ceil(CODED_TOKENS);
            encode = encode
                .pointer(name, &x)
                .pointer(&field("codes"), &codes)
                .pointer(&field("scales"), &scales)
                .list(&field("sizes"), &sizes)
                .list(&field("heads"), &strides[0])
                .int(&field("stride"), x.stride(2))
                .int(&field("tokens"), tokens)
                .int(&field("width"), x.size(1))
                .int(&field("blocks"), count * tokens.div_ceil(CODED_TOKENS));
            attend = attend.map(name, &codes, tile).pointer(&field("scales"), &scales);
            is_whole &= x.has_aligned_rows(8) && x.size(1) % 8 == 0;
            // Its strides count heads.
            numbered.push((name, codes.reshaped(&[x.leading(2), &[1, 1]].concat())));
        }
        self.push(encode.constant("HEAD", head).constant("WHOLE", is_whole));

        let gain = if let Products::Blocks { p_scale, .. } = heads.how.products { p_scale.0 } else { 1.0 };
        let arrays: Vec<(&str, Option<&Array>)> = numbered.iter().map(|(name, array)| (*name, Some(array))).collect();
        let attend = heads
            .describe(attend, &arrays, visits.as_ref())
            .wgmma("wgmma_keys", KEY_TILE, [DType::E4M3; 2], false)
            .wgmma("wgmma_values", head + 8, [DType::E4M3; 2], true)
            .constant("HEAD", head)
            .constant("KEY_TILE", KEY_TILE)
            .constant("QUERY_TILE", QUERY_TILE)
            .int("head_count", heads.count())
            .float("log2_gain", gain.log2());
        self.push(attend);
        Ok(())
    }
}
