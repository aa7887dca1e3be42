//! Element-wise operations on short blocks.
//!
//! Operands of any type are widened to one of three [`Domain`]s, worked on there and narrowed again, so that the code
//! grows with the number of types plus the number of operations, not with their product.

use crate::Isa;
use bytemuck::{cast_slice, cast_slice_mut};
use qfuse_scalar::{Binary, DType, Element, Reduction, Unary, with_element};
use qfuse_simd::{Simd, Storage, Vector, dispatch, sweep, with_storage};

/// A type that arithmetic is done in. Truth values are 0 and 1.
pub trait Domain: Element + PartialOrd {
    /// Fills `block` from every `stride`th element of `bytes`.
    fn load(isa: Isa, dtype: DType, bytes: &[u8], stride: usize, block: &mut [Self]);
    fn store(isa: Isa, block: &[Self], dtype: DType, bytes: &mut [u8]);
    fn unary(isa: Isa, op: Unary, block: &mut [Self]);
    /// `left = left ∘ right`
    fn binary(isa: Isa, op: Binary, left: &mut [Self], right: &[Self]);
    /// Replaces each condition by `then` where it is not zero and by `otherwise` elsewhere.
    fn select(isa: Isa, conditions: &mut [Self], then: &[Self], otherwise: &[Self]);
}

/// The operation that a reduction folds with, and its neutral value.
pub fn fold_of<T: Element>(reduction: Reduction) -> (Binary, T) {
    match reduction {
        Reduction::Sum | Reduction::Mean => (Binary::Add, T::from_f32(0.0)),
        Reduction::Max => (Binary::Max, T::from_f32(f32::NEG_INFINITY)),
        Reduction::Min => (Binary::Min, T::from_f32(f32::INFINITY)),
    }
}

#[inline(always)]
fn map<T: Copy>(block: &mut [T], function: impl Fn(T) -> T) {
    for value in block {
        *value = function(*value);
    }
}

#[inline(always)]
fn zip<T: Copy>(left: &mut [T], right: &[T], function: impl Fn(T, T) -> T) {
    for (left, &right) in left.iter_mut().zip(right) {
        *left = function(*left, right);
    }
}

fn widen(isa: Isa, dtype: DType, bytes: &[u8], block: &mut [f32]) {
    with_storage!(dtype, |T| {
        let source: &[T] = cast_slice(bytes);
        dispatch!(isa, |simd| sweep!(simd, block.len(), |at| at.store(block, Storage::load(at, source))))
    })
}

fn narrow(isa: Isa, block: &[f32], dtype: DType, bytes: &mut [u8]) {
    with_storage!(dtype, |T| {
        let target: &mut [T] = cast_slice_mut(bytes);
        dispatch!(isa, |simd| sweep!(simd, block.len(), |at| Storage::store(at, target, at.load(block))))
    })
}

macro_rules! domain {
    ($T:ident, $widen:ident, $narrow:ident, $unary:ident, $add:expr, $sub:expr, $mul:expr, $div:expr, $pow:expr) => {
        impl Domain for $T {
            fn load(isa: Isa, dtype: DType, bytes: &[u8], stride: usize, block: &mut [Self]) {
                if Self::DTYPE == DType::F32 && dtype.is_half() && stride == 1 {
                    return widen(isa, dtype, bytes, cast_slice_mut(block));
                }
                with_element!(dtype, |E| {
                    let source: &[E] = cast_slice(bytes);
                    match stride {
                        0 => block.fill(source[0].$widen()),
                        1 => dispatch!(isa, |_simd| {
                            let source = &source[..block.len()];
                            block.iter_mut().zip(source).for_each(|(wide, value)| *wide = value.$widen())
                        }),
                        _ => (0..block.len()).for_each(|index| block[index] = source[index * stride].$widen()),
                    }
                })
            }

            fn store(isa: Isa, block: &[Self], dtype: DType, bytes: &mut [u8]) {
                if Self::DTYPE == DType::F32 && dtype.is_half() {
                    return narrow(isa, cast_slice(block), dtype, bytes);
                }
                with_element!(dtype, |E| {
                    let target: &mut [E] = &mut cast_slice_mut(bytes)[..block.len()];
                    dispatch!(isa, |_simd| target.iter_mut().zip(block).for_each(|(to, &wide)| *to = E::$narrow(wide)))
                })
            }

            fn unary(isa: Isa, op: Unary, block: &mut [Self]) {
                $unary(isa, op, block)
            }

            #[allow(clippy::eq_op)]
            fn binary(isa: Isa, op: Binary, left: &mut [Self], right: &[Self]) {
                let (truth, zero) = (|holds: bool| u8::from(holds) as $T, 0 as $T);
                dispatch!(isa, |_simd| match op {
                    Binary::Add => zip(left, right, $add),
                    Binary::Sub => zip(left, right, $sub),
                    Binary::Mul => zip(left, right, $mul),
                    Binary::Div => zip(left, right, $div),
                    Binary::Pow if right.iter().all(|&power| power == 2 as $T) => map(left, |a| $mul(a, a)),
                    Binary::Pow => zip(left, right, $pow),
                    Binary::Max => zip(left, right, |a, b| if a > b || a != a { a } else { b }),
                    Binary::Min => zip(left, right, |a, b| if a < b || a != a { a } else { b }),
                    Binary::And => zip(left, right, |a, b| truth((a != zero) & (b != zero))),
                    Binary::Or => zip(left, right, |a, b| truth((a != zero) | (b != zero))),
                    Binary::Equal => zip(left, right, |a, b| truth(a == b)),
                    Binary::Less => zip(left, right, |a, b| truth(a < b)),
                    Binary::LessOrEqual => zip(left, right, |a, b| truth(a <= b)),
                })
            }

            fn select(isa: Isa, conditions: &mut [Self], then: &[Self], otherwise: &[Self]) {
                dispatch!(isa, |_simd| {
                    for ((condition, &then), &otherwise) in conditions.iter_mut().zip(then).zip(otherwise) {
                        *condition = if *condition != 0 as $T { then } else { otherwise };
                    }
                })
            }
        }
    };
    ($T:ident, $widen:ident, $narrow:ident, $unary:ident) => {
        domain!($T, $widen, $narrow, $unary, |a, b| a + b, |a, b| a - b, std::ops::Mul::mul, |a, b| a / b, $T::powf);
    };
}

domain!(f32, to_f32, from_f32, single_unary);
domain!(f64, to_f64, from_f64, double_unary);
domain!(
    i64,
    to_i64,
    from_i64,
    integer_unary,
    i64::wrapping_add,
    i64::wrapping_sub,
    i64::wrapping_mul,
    |a: i64, b| a.checked_div(b).unwrap_or(0),
    |a: i64, b| u32::try_from(b).map_or_else(|_| (a as f64).powf(b as f64) as i64, |power| a.wrapping_pow(power))
);

macro_rules! map_vectors {
    ($simd:expr, $block:expr, |$x:ident| $body:expr) => {
        sweep!($simd, $block.len(), |at| {
            let $x = at.load($block);
            at.store($block, $body)
        })
    };
}

fn single_unary(isa: Isa, op: Unary, block: &mut [f32]) {
    dispatch!(isa, |simd| match op {
        Unary::Abs => map(block, f32::abs),
        Unary::Neg => map(block, |x| -x),
        Unary::Ceil => map(block, f32::ceil),
        Unary::Floor => map(block, f32::floor),
        Unary::Round => map_vectors!(simd, block, |x| x.round()),
        Unary::Relu => map_vectors!(simd, block, |x| x.at_least(0.0)),
        Unary::Sqrt => map(block, f32::sqrt),
        Unary::Reciprocal => map(block, f32::recip),
        Unary::Exp => map_vectors!(simd, block, |x| x.exp()),
        Unary::Erf => map_vectors!(simd, block, |x| x.erf()),
        Unary::Tanh => map_vectors!(simd, block, |x| x.tanh()),
        Unary::Sigmoid => map_vectors!(simd, block, |x| x.sigmoid()),
        Unary::Silu => map_vectors!(simd, block, |x| x.silu()),
        Unary::Gelu => map_vectors!(simd, block, |x| x.gelu()),
        Unary::GeluTanh => map_vectors!(simd, block, |x| x.gelu_tanh()),
        Unary::Log | Unary::Sin | Unary::Cos | Unary::IsNan | Unary::Not => map(block, |x| exact(op, x.into()) as f32),
    })
}

/// An activation whose result is about to be rounded to 8 bits, and may be off by 2e-4 if that is faster.
pub fn coarse_unary(isa: Isa, op: Unary, block: &mut [f32]) {
    match op {
        Unary::Gelu => dispatch!(isa, |simd| map_vectors!(simd, block, |x| x.coarse_gelu())),
        Unary::GeluTanh => dispatch!(isa, |simd| map_vectors!(simd, block, |x| x.coarse_gelu_tanh())),
        _ => single_unary(isa, op, block),
    }
}

fn double_unary(_: Isa, op: Unary, block: &mut [f64]) {
    map(block, |x| exact(op, x));
}

/// The definition of each function.
#[inline(always)]
pub fn exact(op: Unary, x: f64) -> f64 {
    use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
    match op {
        Unary::Abs => x.abs(),
        Unary::Ceil => x.ceil(),
        Unary::Cos => x.cos(),
        Unary::Erf => libm::erf(x),
        Unary::Exp => x.exp(),
        Unary::Floor => x.floor(),
        Unary::Gelu => 0.5 * x * (1.0 + libm::erf(x * FRAC_1_SQRT_2)),
        Unary::GeluTanh => 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh()),
        Unary::IsNan => f64::from(x.is_nan()),
        Unary::Log => x.ln(),
        Unary::Neg => -x,
        Unary::Not => f64::from(x == 0.0),
        Unary::Reciprocal => x.recip(),
        Unary::Relu if x < 0.0 => 0.0,
        Unary::Relu => x,
        Unary::Round => x.round_ties_even(),
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::Silu => x / (1.0 + (-x).exp()),
        Unary::Sin => x.sin(),
        Unary::Sqrt => x.sqrt(),
        Unary::Tanh => x.tanh(),
    }
}

fn integer_unary(_: Isa, op: Unary, block: &mut [i64]) {
    match op {
        Unary::Abs => map(block, i64::wrapping_abs),
        Unary::Neg => map(block, i64::wrapping_neg),
        Unary::Relu => map(block, |x| x.max(0)),
        _ => map(block, |x| exact(op, x as f64) as i64),
    }
}

/// The sum of a row, kept in many partial sums for speed and for accuracy.
pub fn sum(isa: Isa, row: &[f32]) -> f32 {
    #[inline(always)]
    fn sum_with<S: Simd>(simd: S, row: &[f32]) -> f64 {
        let mut total = Vector::splat(simd, 0f32);
        sweep!(simd, row.len(), |at| at.load(row).add_into(&mut total));
        total.sum_across().first::<f32>().into()
    }
    row.chunks(4096).map(|chunk| dispatch!(isa, |simd| sum_with(simd, chunk))).sum::<f64>() as f32
}
