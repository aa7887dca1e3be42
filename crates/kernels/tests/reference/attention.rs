use crate::{assert_close, floats, on_every_isa};
use fastrand::Rng;
use itertools::{Itertools, iproduct};
use qfuse_kernels::attention::{Head, Keys, Plane, Scratch};
use qfuse_kernels::{Isa, Matrix, MatrixMut};
use qfuse_scalar::{Code, DType, Element, Products, with_element};

const SCALE: f32 = 0.2;
/// Queries, keys, their depth, and the width of the values.
const SHAPES: [[usize; 4]; 5] = [[1, 1, 1, 1], [5, 7, 6, 3], [16, 16, 32, 32], [41, 67, 20, 50], [9, 600, 64, 64]];

struct Case {
    sizes: [usize; 4],
    operands: [Vec<f32>; 3],
    /// One row for each query, or one for all.
    mask: Vec<f32>,
    /// Static scales with their strides.
    scales: [(Vec<f32>, [usize; 2]); 4],
}

impl Case {
    fn new(random: &mut Rng, sizes @ [queries, keys, depth, width]: [usize; 4], mask_rows: usize) -> Self {
        let operands = [queries * depth, keys * depth, keys * width].map(|size| floats(random, size));
        let mask = (0..mask_rows * keys).map(|_| if random.u8(..4) == 0 { f32::MIN } else { random.f32() }).collect();
        // With a row for each query, the mask is causal too.
        let is_ahead = |index: usize| mask_rows > 1 && index % keys > index / keys + keys / 3;
        let mask = Vec::into_iter(mask)
            .enumerate()
            .map(|(index, mask)| if is_ahead(index) { f32::NEG_INFINITY } else { mask })
            .collect();
        Self { sizes, operands, mask, scales: [(); 4].map(|()| (vec![1.0], [0, 0])) }
    }

    fn run(&self, isa: Isa, products: Products, zero_undefined_rows: bool) -> Vec<f32> {
        let ([queries, keys, depth, width], [q, k, v]) = (self.sizes, &self.operands);
        let head = Head {
            mask: Some(Plane {
                values: &self.mask,
                row_stride: if self.mask.len() > keys { keys } else { 0 },
                column_stride: 1,
            }),
            scale: SCALE,
            products,
            scales: self.scales.each_ref().map(|(values, [row_stride, column_stride])| Plane {
                values,
                row_stride: *row_stride,
                column_stride: *column_stride,
            }),
            zero_undefined_rows,
            ..Head::new(Matrix::new(q, queries, depth), Matrix::new(k, keys, depth), Matrix::new(v, keys, width))
        };
        let (mut out, mut scratch) = (vec![7.0; queries * width], Scratch::default());
        head.attend(isa, 0..queries, MatrixMut::new(&mut out, queries, width), &mut scratch);
        // The other layout of the keys, a part of the queries and the mask as remembered must give the very same numbers.
        let transposed = iproduct!(0..depth, 0..keys).map(|(d, key)| k[key * depth + d]).collect_vec();
        let (mut last, head) = (
            vec![7.0; width],
            Head { keys: Keys::Columns(Matrix::new(&transposed, depth, keys)), repeats_mask: true, ..head },
        );
        head.attend(isa, queries - 1..queries, MatrixMut::new(&mut last, 1, width), &mut scratch);
        assert_close(&last, &out[(queries - 1) * width..].iter().copied().map(f64::from).collect_vec(), 0.0, isa);
        out
    }

    /// `round` is given each operand's index, with 3 for the probabilities, and the value's row and column.
    fn reference(&self, round: impl Fn(usize, [usize; 2], f64) -> f64) -> Vec<f64> {
        let [queries, keys, depth, width] = self.sizes;
        let at = |operand: usize, index: usize| {
            let length = if operand == 2 { width } else { depth };
            round(operand, [index / length, index % length], self.operands[operand][index].into())
        };
        let row = |query: usize| {
            let score = |key: usize| {
                let product: f64 = (0..depth).map(|d| at(0, query * depth + d) * at(1, key * depth + d)).sum();
                product * f64::from(SCALE) + f64::from(self.mask[(query * keys + key) % self.mask.len()])
            };
            let scores = (0..keys).map(score).collect_vec();
            let peak = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let total: f64 = scores.iter().map(|score| (score - peak).exp()).sum();
            let weights = (0..keys).map(|key| round(3, [query, key], (scores[key] - peak).exp() / total)).collect_vec();
            (0..width).map(|d| (0..keys).map(|key| weights[key] * at(2, key * width + d)).sum()).collect_vec()
        };
        (0..queries).flat_map(row).collect()
    }
}

fn for_each_case(check: impl Fn(Isa, Case)) {
    on_every_isa(|isa, random| {
        iproduct!(SHAPES, [false, true])
            .for_each(|(sizes, full)| check(isa, Case::new(random, sizes, if full { sizes[0] } else { 1 })));
    });
}

#[test]
fn float_and_int8_follow_the_definition() {
    for_each_case(|isa, case| {
        let wanted = case.reference(|_, _, x| x);
        assert_close(&case.run(isa, Products::Float, false), &wanted, 2e-6, (isa, case.sizes));
        assert_close(&case.run(isa, Products::Int8, false), &wanted, 0.05, (isa, case.sizes));
    });
}

#[test]
fn heads_of_one_token_read_the_past_in_place_of_the_first_keys_and_values() {
    on_every_isa(|isa, random| {
        for sizes @ [heads, keys, depth, width] in SHAPES {
            let case = Case::new(random, sizes, 1);
            let ([q, k, v], past) = (&case.operands, keys * 2 / 3);
            let [spoiled_keys, spoiled_values] =
                [(k, depth), (v, width)].map(|(all, row)| [&vec![f32::NAN; past * row], &all[past * row..]].concat());
            let head = Head {
                pasts: [Some(Matrix::new(k, past, depth)), Some(Matrix::new(v, past, width))],
                is_one_token: true,
                mask: Some(Plane { values: &case.mask, row_stride: 0, column_stride: 1 }),
                scale: SCALE,
                ..Head::new(
                    Matrix::new(q, heads, depth),
                    Matrix::new(&spoiled_keys, keys, depth),
                    Matrix::new(&spoiled_values, keys, width),
                )
            };
            let mut out = vec![7.0; heads * width];
            head.attend(isa, 0..heads, MatrixMut::new(&mut out, heads, width), &mut Scratch::default());
            assert_close(&out, &case.reference(|_, _, x| x), 2e-6, (isa, sizes));
        }
    });
}

#[test]
fn a_mask_counts_from_its_first_entry_that_is_not_zero() {
    on_every_isa(|isa, random| {
        for (untouched, hides_zeros) in iproduct!([0, 15, 16, 40, 64], [false, true]) {
            let mut case = Case::new(random, [70, 80, 16, 16], 70);
            for (query, row) in case.mask.chunks_mut(80).enumerate() {
                row[0] = 0.0;
                row[..untouched + query / 8].fill(0.0);
                if hides_zeros {
                    row[73..].iter_mut().for_each(|entry| *entry = 6e3 + random.f32());
                }
            }
            let wanted = case.reference(|_, _, x| x);
            assert_close(&case.run(isa, Products::Int8, false), &wanted, 0.05, (isa, untouched));
        }
    });
}

#[test]
fn static_scales_round_the_probabilities_after_normalising() {
    let integers =
        [(DType::I8, -3), (DType::U8, 120), (DType::I8, 5), (DType::U8, 4)].map(|(dtype, zero)| Code { dtype, zero });
    let floats = [DType::E4M3Fnuz, DType::E4M3, DType::E5M2, DType::E4M3Fnuz].map(Code::from);
    // One scale each; scales that can wait until after the product; and scales that cannot.
    let strides = [[[0, 0]; 4], [[1, 0], [1, 0], [0, 1], [1, 0]], [[0, 1], [0, 1], [1, 0], [0, 1]]];
    for_each_case(|isa, mut case| {
        for (codes, strides) in iproduct!([integers, floats], strides) {
            case.scales =
                strides.map(|strides| ((0..600).map(|index| 0.03125 / (1 << (index % 3)) as f32).collect(), strides));
            let wanted = case.reference(|operand, [row, column], x| {
                let (Code { dtype, zero }, (scales, [down, across])) = (codes[operand], &case.scales[operand]);
                let (scale, (low, high)) =
                    (f64::from(scales[row * down + column * across]), dtype.code_range().unwrap());
                let clamped = (x / scale).clamp(f64::from(low) - f64::from(zero), f64::from(high) - f64::from(zero));
                scale
                    * if dtype.is_integer() {
                        clamped.round_ties_even()
                    } else {
                        with_element!(dtype, |T| T::from_f64(clamped).to_f64())
                    }
            });
            assert_close(
                &case.run(isa, Products::Static(codes), false),
                &wanted,
                1e-5,
                (isa, case.sizes, codes, strides),
            );
        }
    });
}

#[test]
fn int8_takes_scores_far_from_zero_and_keeps_nan_in_its_row() {
    on_every_isa(|isa, random| {
        let mut case = Case::new(random, [37, 130, 64, 20], 37);
        for (row, mask) in case.mask.chunks_mut(130).enumerate() {
            mask.iter_mut().for_each(|mask| *mask += [0.0, -200.0, 3000.0][row % 3]);
        }
        case.mask[20 * 130 + 3] = f32::NAN;
        assert_close(&case.run(isa, Products::Int8, false), &case.reference(|_, _, x| x), 0.05, isa);
    });
}

#[test]
fn hidden_keys_do_not_touch_int8_results() {
    on_every_isa(|isa, random| {
        let mut case = Case::new(random, [6, 40, 8, 8], 1);
        case.mask[30..].fill(-1e4);
        let before = case.run(isa, Products::Int8, false);
        case.operands[1..].iter_mut().for_each(|operand| operand[30 * 8..].fill(50.0));
        assert_eq!(case.run(isa, Products::Int8, false), before);
    });
}

#[test]
fn a_row_with_every_key_hidden_is_nan_or_zero() {
    on_every_isa(|isa, random| {
        let mut case = Case::new(random, [3, 5, 4, 2], 3);
        case.mask.fill(0.0);
        case.mask[..5].fill(f32::NEG_INFINITY);
        for products in [Products::Float, Products::Int8] {
            let (plain, guarded) = (case.run(isa, products, false), case.run(isa, products, true));
            assert!(plain[..2].iter().all(|x| x.is_nan()) && guarded[..2] == [0.0; 2] && plain[2..] == guarded[2..]);
        }
    });
}
