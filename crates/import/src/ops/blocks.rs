//! Products with weights that are quantized in blocks.

use super::{Results, Translation, positions::slab};
use crate::node::Node;
use anyhow::{Context, Result, ensure};
use qfuse_ir::{Binary, DType, Op, Tensor, Value};

pub(super) const OPERATORS: &[(&str, &str, Translation)] = &[("com.microsoft", "MatMulNBits", |n| n.in_f32(n_bits))];

/// The `accuracy_level` at which the file lets activations be rounded to int8, block by block.
const INT8_ACTIVATIONS: i64 = 4;

/// Takes `rows` rows of packed unsigned codes, low bits first, to `[length, rows]` signed ones around their middle.
fn unpacked(n: &mut Node, input: usize, bits: usize, [rows, length]: [usize; 2]) -> Result<Value> {
    let packed =
        n.constant(n.input(input)?).and_then(Tensor::values::<u8>).context("its codes must be constant bytes")?;
    let stride = (length * bits).div_ceil(8);
    ensure!(
        Some(packed.len()) == rows.checked_mul(stride),
        "input {input} does not have the size that K, N and bits give"
    );
    let code =
        |row: usize, at: usize| (packed[row * stride + at * bits / 8] >> (at * bits % 8)) & (u8::MAX >> (8 - bits));
    let codes = (0..length).flat_map(|at| (0..rows).map(move |row| code(row, at).wrapping_sub(1 << (bits - 1)) as i8));
    let tensor = Tensor::new(&[length, rows], codes.collect());
    n.made(tensor.count(), || Ok(tensor))
}

fn n_bits(n: &mut Node) -> Results {
    let mut size = |name: &str, default: i64| {
        let size = u32::try_from(n.int(name)?.unwrap_or(default)).ok().filter(|&size| size > 0);
        size.map(|size| size as usize).with_context(|| format!("its {name} is not a positive number"))
    };
    let (depth, columns, bits, block) = (size("K", 0)?, size("N", 0)?, size("bits", 4)?, size("block_size", 0)?);
    ensure!(
        matches!(bits, 2 | 4 | 8) && block.is_multiple_of(16),
        "only 2, 4 or 8 bits in blocks of a multiple of 16 are supported"
    );
    ensure!(n.optional(4).is_none(), "g_idx is not supported");
    let blocks = depth.div_ceil(block);
    let shaped = |n: &mut Node, value: Value, shape: &[usize]| {
        let shape = n.sizes(shape.iter().copied())?;
        n.reshape(value, &[shape])
    };
    let codes = unpacked(n, 1, bits, [columns, blocks * block])?;
    let zeros = n
        .optional(3)
        .map(|_| unpacked(n, 3, bits, [columns, blocks]).and_then(|zeros| shaped(n, zeros, &[blocks, 1, columns])));
    let scales = shaped(n, n.input(2)?, &[columns, 1, blocks])?;
    let operands =
        [Some(shaped(n, codes, &[blocks, block, columns])?), Some(n.swap_axes(scales, 3, 1)?), zeros.transpose()?];
    let weights = n.add(Op::Dequantize, &operands)?[0];
    let weights = n.regroup(weights, [0..2, 2..3])?;

    let mut x = n.input(0)?;
    let last = n.rank(x)?.checked_sub(1).context("its input is a scalar")?;
    if blocks * block > depth {
        // The last block is short, and the weights come padded.
        let (zero, missing) = (n.scalar(DType::F32, 0.0)?, n.sizes([blocks * block - depth])?);
        let padding = slab(n, zero, x, last, missing)?;
        x = n.apply(Op::Concat(last), &[x, padding])?;
    }
    if n.int("accuracy_level")? == Some(INT8_ACTIVATIONS) {
        let split = n.split_last_axis(x, blocks, block)?;
        let coded = n.add(Op::QuantizeSymmetric, &[Some(split)])?;
        let rounded = n.apply(Op::Dequantize, &coded)?;
        x = n.regroup(rounded, (0..last).map(|axis| axis..axis + 1).chain(std::iter::once(last..last + 2)))?;
    }
    let y = n.apply(Op::Matmul, &[x, weights])?;
    Ok(vec![n.builder.maybe(Binary::Add, y, n.optional(5))?])
}
