//! Attention on block-scaled codes, through the packed interface, against the formats' definitions.

use crate::{assert_close, floats, on_every_isa};
use itertools::{Itertools, iproduct};
use qfuse_kernels::attention::packed::{Attention, Order, Quantized, Scales, Shape};
use qfuse_scalar::{BlockFormat, Minifloat, Role, hifloat8};

const FORMATS: [BlockFormat; 3] = [BlockFormat::Mxfp8, BlockFormat::Fp8, BlockFormat::Hif8];

fn nearest(format: BlockFormat, x: f32) -> f32 {
    if format == BlockFormat::Hif8 { hifloat8::nearest(x) } else { Minifloat::E4M3FN.nearest(x) }
}

/// Where each token of one head of one sequence starts.
fn starts(shape: &Shape, sequence: usize, head: usize) -> Vec<usize> {
    let (start, end) = (if sequence == 0 { 0 } else { shape.ends[sequence - 1] }, shape.ends[sequence]);
    let row = |token: usize| {
        if shape.order == Order::TokensFirst { token * shape.heads + head } else { head * (end - start) + token }
    };
    (0..end - start).map(|token| (start * shape.heads + row(token)) * shape.width).collect()
}

fn decoded(format: BlockFormat, role: Role, rows: Vec<&[f32]>) -> Vec<Vec<f64>> {
    let (tokens, channels) = match (format, role) {
        (BlockFormat::Mxfp8, Role::Value) => (32, 1),
        (BlockFormat::Mxfp8, _) => (1, 32),
        (_, Role::Query) => (128, 1000),
        (BlockFormat::Hif8, Role::Value) => (512, 1000),
        _ => (256, 1000),
    };
    let members = rows
        .iter()
        .enumerate()
        .flat_map(|(t, row)| row.iter().enumerate().map(move |(c, x)| ((t / tokens, c / channels), x.abs())));
    let largest = members.into_grouping_map().max_by(|_, a, b| a.total_cmp(b));
    let value = |token: usize, channel: usize| {
        let largest: f32 = largest[&(token / tokens, channel / channels)];
        let factor = match format {
            BlockFormat::Mxfp8 => (8.0 - largest.log2().floor()).exp2(),
            BlockFormat::Fp8 => 448.0 / (largest + 1e-8),
            BlockFormat::Hif8 => 15.0 / (largest + 1e-8),
        };
        f64::from(nearest(format, rows[token][channel] * factor)) / f64::from(factor)
    };
    (0..rows.len()).map(|token| (0..rows[token].len()).map(|channel| value(token, channel)).collect()).collect()
}

#[test]
fn ragged_grouped_batches_follow_the_definition() {
    on_every_isa(|isa, random| {
        for (format, order) in iproduct!(FORMATS, [Order::TokensFirst, Order::HeadsFirst]) {
            let shape = |ends: [usize; 3], heads, width| Shape { ends: ends.to_vec(), heads, width, order };
            let shapes = [shape([133, 134, 140], 4, 39), shape([45, 580, 581], 2, 39), shape([45, 580, 581], 2, 20)];
            let data = shapes.each_ref().map(|shape| {
                let values = floats(random, shape.ends[2] * shape.heads * shape.width);
                values.into_iter().enumerate().map(|(index, x)| x * (1.0 + (index / 5000 % 3) as f32)).collect_vec()
            });
            let roles = [Role::Query, Role::Key, Role::Value];
            let [q, k, v] =
                [0, 1, 2].map(|at| Quantized::new(isa, format, roles[at], shapes[at].clone(), &data[at]).unwrap());
            let attention = Attention { scale: 0.02, p_scale: 3.0, ..Attention::new(format, &q, &k, &v) };
            let (out, mut flipped) = (attention.run(isa).unwrap(), 0);
            for (sequence, head) in iproduct!(0..3, 0..4) {
                let [q, k, v] = [0, 1, 2].map(|at| {
                    let starts = starts(&shapes[at], sequence, if at == 0 { head } else { head / 2 });
                    decoded(
                        format,
                        roles[at],
                        starts.into_iter().map(|start| &data[at][start..][..shapes[at].width]).collect(),
                    )
                });
                for (query, start) in q.iter().zip(starts(&Shape { width: 20, ..shapes[0].clone() }, sequence, head)) {
                    let scores =
                        k.iter().map(|key| 0.02 * query.iter().zip(key).map(|(a, b)| a * b).sum::<f64>()).collect_vec();
                    let peak = scores.iter().copied().fold(f64::MIN, f64::max);
                    let weights = scores
                        .iter()
                        .map(|score| f64::from(nearest(format, 3.0 * (score - peak).exp() as f32)))
                        .collect_vec();
                    let channel = |c: usize| {
                        weights.iter().zip(&v).map(|(w, row)| w * row[c]).sum::<f64>() / weights.iter().sum::<f64>()
                    };
                    let wanted = (0..20).map(channel).collect_vec();
                    assert_close(&out[start..][..20], &wanted, 0.03, (isa, format, order));
                    flipped += usize::from(
                        wanted.iter().zip(&out[start..]).any(|(wanted, &got)| (wanted - f64::from(got)).abs() > 1e-5),
                    );
                }
            }
            assert!(flipped <= 2, "{flipped} rows have a weight on the other side of a rounding boundary");
        }
    });
}

#[test]
fn given_codes_and_scales_and_their_refusals() {
    on_every_isa(|isa, _| {
        let shape = Shape { ends: vec![600], heads: 1, width: 8, order: Order::TokensFirst };
        let filled = |code: u8, blocks: usize| Quantized {
            shape: shape.clone(),
            codes: vec![code; 4800],
            scales: Scales::Floats(vec![1.0; blocks]),
        };
        for (code, value) in [(0x08, 1.0), (0x01, 2f32.powi(-22))] {
            let (q, k, v) = (filled(code, 5), filled(code, 3), filled(code, 2));
            let attention = Attention::new(BlockFormat::Hif8, &q, &k, &v);
            assert!(attention.run(isa).unwrap().iter().all(|got| (got / value - 1.0).abs() < 1e-6));
            assert!(Attention { p_scale: 0.0, ..attention }.run(isa).unwrap_err().contains("p_scale"));
            assert!(
                Attention::new(BlockFormat::Fp8, &q, &k, &v).run(isa).unwrap_err().contains("Value: it needs 3 scales")
            );
        }
        let shape = Shape { ends: vec![3], heads: 1, width: 1, order: Order::TokensFirst };
        let coded = Quantized::new(isa, BlockFormat::Mxfp8, Role::Query, shape, &[500.0, 150.0, 0.0]).unwrap();
        assert_eq!((coded.scales, coded.codes[0]), (Scales::Exponents(vec![127, 126, 0]), 0x7e));
    });
}
