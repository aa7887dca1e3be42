//! Transcendental functions. The polynomials are minimax fits, lowest power first.

use crate::{Simd, Vector};
use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

/// `2^f` on `[-0.5, 0.5]`, to a relative error of 1e-7.
#[allow(clippy::approx_constant)]
const EXP2: [f32; 6] = [1.0, 0.693147, 0.24022242, 0.055507336, 0.009671518, 0.0013264742];
/// `2^(f - 0.5)` on `[0, 1]`, to 1e-4.
const COARSE_EXP2: [f32; 4] = [0.70703524, 0.49232832, 0.15969793, 0.05500896];
/// `log2` of the normal distribution's upper tail on `[0, TAIL_END]`. The tail itself comes out within 7e-8.
const LOG2_TAIL: [f32; 8] =
    [-1.0, -1.1511118, -0.4591346, -0.052758045, 0.0074843704, -0.00048385985, -3.484792e-5, 6.314187e-6];
/// The same plus 0.5, within 1.3e-4.
const COARSE_LOG2_TAIL: [f32; 4] = [-0.5, -1.1454167, -0.4812917, -0.029984199];
/// The same for the tail that GELU's form with `tanh` stands on.
const COARSE_LOG2_TANH_TAIL: [f32; 4] = [-0.5, -1.1529405, -0.46319605, -0.03811364];
const TAIL_END: f32 = 6.0;
/// Below this magnitude, odd functions use their Taylor series to keep their relative accuracy.
const NEAR_ZERO: f32 = 0.25;

impl<S: Simd, const N: usize> Vector<S, N> {
    #[inline(always)]
    fn polynomial<const TERMS: usize>(self, coefficients: [f32; TERMS]) -> Self {
        let mut total = Self::splat(self.simd(), coefficients[TERMS - 1]);
        for power in (0..TERMS - 1).rev() {
            total = total.mul_add(self, coefficients[power]);
        }
        total
    }

    #[inline(always)]
    fn exp2_in_range(self) -> Self {
        let whole = self.round();
        (self - whole).polynomial(EXP2).scale(whole)
    }

    /// `2^(x - 0.5)`. The half, which callers add to a constant of theirs, makes the floor a rounding.
    #[inline(always)]
    fn coarse_exp2_less_half(mut self) -> Self {
        let mut whole = self;
        for index in 0..N {
            [self.registers[index], whole.registers[index]] = self.simd().split(self.registers[index]);
        }
        self.polynomial(COARSE_EXP2).scale(whole)
    }

    /// `2^x` for `x` up to 127, which is all that a softmax needs.
    #[inline(always)]
    pub fn exp2(self) -> Self {
        self.at_least(-160.0).exp2_in_range()
    }

    /// `2^(x·factor + addend)` to a relative error of 1e-4, for values about to be rounded to 8 bits.
    #[inline(always)]
    pub fn coarse_exp2(self, factor: f32, addend: f32) -> Self {
        self.mul_add(factor, addend + 0.5).at_least(-100.0).coarse_exp2_less_half()
    }

    /// `gain · exp(sign · x) / 2^(sign · whole)`, where `whole` is the nearest integer to `x / ln 2`.
    #[inline(always)]
    fn exp_rest(self, whole: Self, sign: f32, gain: f64) -> Self {
        // ln 2 in two parts, the first short enough that its product with `whole` is exact.
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let rest = whole.mul_add(-LN_2_LOW, whole.mul_add(-LN_2_HIGH, self));
        let (mut coefficients, mut factor) = (EXP2, gain);
        for coefficient in &mut coefficients {
            *coefficient = (f64::from(*coefficient) * factor) as f32;
            factor *= f64::from(sign) * std::f64::consts::LOG2_E;
        }
        rest.polynomial(coefficients)
    }

    #[inline(always)]
    pub fn exp(self) -> Self {
        let bounded = self.at_least(-110.0).at_most(110.0);
        let whole = (bounded * LOG2_E).round();
        // Scaling in two halves reaches both the subnormals and infinity.
        let half = (whole * 0.5).round();
        bounded.exp_rest(whole, 1.0, 1.0).scale(half).scale(whole - half)
    }

    /// `1 + exp(-x)`. It needs no subnormals, and a gain of 4 on a quarter of the power reaches infinity.
    #[inline(always)]
    pub fn logistic_divisor(self) -> Self {
        // Adding this rounds a power of two, and leaves the exponent of a quarter of it in the low bits.
        const ROUNDER: f32 = ((3 << 22) + 127 - 2) as f32;
        let bounded = self.at_least(-89.5).at_most(30.0);
        let exponent = bounded.mul_add(-LOG2_E, ROUNDER);
        let whole = Self::splat(self.simd(), ROUNDER) - exponent;
        bounded.exp_rest(whole, -1.0, 4.0).mul_add(exponent.shift_left(23), 1.0)
    }

    #[inline(always)]
    pub fn sigmoid(self) -> Self {
        self.logistic_divisor().under(1.0)
    }

    #[inline(always)]
    pub fn silu(self) -> Self {
        self / self.logistic_divisor()
    }

    #[inline(always)]
    pub fn tanh(self) -> Self {
        let size = self.abs();
        let far = ((size * 2.0).exp() + 1.0).under(-2.0) + 1.0;
        let near = size * (size * size).polynomial([1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0]);
        size.select_less(NEAR_ZERO, near, far).xor(self.and(i32::MIN))
    }

    #[inline(always)]
    pub fn erf(self) -> Self {
        let size = self.abs();
        let far = (size * SQRT_2).at_most(TAIL_END).polynomial(LOG2_TAIL).exp2_in_range().mul_add(-2.0, 1.0);
        let near = size * FRAC_2_SQRT_PI * (size * size).polynomial([1.0, -1.0 / 3.0, 0.1, -1.0 / 42.0, 1.0 / 216.0]);
        size.select_less(NEAR_ZERO, near, far).xor(self.and(i32::MIN))
    }

    /// `x·Φ(x)`, as `max(x, 0) - |x|·(1 - Φ(|x|))`.
    #[inline(always)]
    fn gelu_by(self, coarse_tail: Option<[f32; 4]>) -> Self {
        let size = self.abs().at_most(TAIL_END);
        let tail = match coarse_tail {
            Some(coefficients) => size.polynomial(coefficients).coarse_exp2_less_half(),
            None => size.polynomial(LOG2_TAIL).exp2_in_range(),
        };
        (size.xor(i32::MIN)).mul_add(tail, self.at_least(0.0))
    }

    #[inline(always)]
    pub fn gelu(self) -> Self {
        self.gelu_by(None)
    }

    /// [`Self::gelu`] within 2e-4, for values about to be rounded to 8 bits.
    #[inline(always)]
    pub fn coarse_gelu(self) -> Self {
        self.gelu_by(Some(COARSE_LOG2_TAIL))
    }

    /// The same for [`Self::gelu_tanh`].
    #[inline(always)]
    pub fn coarse_gelu_tanh(self) -> Self {
        self.gelu_by(Some(COARSE_LOG2_TANH_TAIL))
    }

    /// `x/2·(1 + tanh u)` is `x·sigmoid(2u)`.
    #[inline(always)]
    pub fn gelu_tanh(self) -> Self {
        const FACTOR: f32 = SQRT_2 * FRAC_2_SQRT_PI;
        self / (self * (self * self).mul_add(0.044715 * FACTOR, FACTOR)).logistic_divisor()
    }
}
