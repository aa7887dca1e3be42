use crate::{Simd, Span, Vector};
use bytemuck::Zeroable;
use qfuse_scalar::{Element, bf16, f16};

/// A float type that rows are stored in, and that kernels widen to f32 to work on.
pub trait Storage: Element {
    fn load<S: Simd, const N: usize>(at: Span<S, N>, row: &[Self]) -> Vector<S, N>;
    /// Rounds to nearest, ties to even.
    fn store<S: Simd, const N: usize>(at: Span<S, N>, row: &mut [Self], values: Vector<S, N>);
    /// What storing and loading again would give.
    fn round<S: Simd, const N: usize>(values: Vector<S, N>) -> Vector<S, N>;
}

/// Evaluates `$body` with `$T` naming the [`Storage`] type of `$dtype`.
#[macro_export]
macro_rules! with_storage {
    ($dtype:expr, |$T:ident| $body:expr) => {
        $crate::with_storage!(@arms $dtype, $T, $body, F16 qfuse_scalar::f16, BF16 qfuse_scalar::bf16, F32 f32)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($variant:ident $element:ty),*) => {
        match $dtype {
            $(qfuse_scalar::DType::$variant => {
                type $T = $element;
                $body
            })*
            other => panic!("rows are not stored as {other}"),
        }
    };
}

/// The 16-bit values that go with a [`Vector`].
pub(crate) struct Halves<S: Simd, const N: usize> {
    simd: S,
    pub parts: [S::Halves; N],
}

/// Lifts pairs of conversions of [`Simd`] from a register to a vector.
macro_rules! conversions {
    ($($narrow:ident $widen:ident;)*) => {$(
        #[inline(always)]
        fn $narrow(vector: Vector<S, N>) -> Self {
            let mut halves = Self::zero(vector.simd());
            for index in 0..N {
                halves.parts[index] = vector.simd().$narrow(vector.registers[index]);
            }
            halves
        }

        #[inline(always)]
        fn $widen(self) -> Vector<S, N> {
            let mut vector = Vector::splat(self.simd, 0);
            for index in 0..N {
                vector.registers[index] = self.simd.$widen(self.parts[index]);
            }
            vector
        }
    )*};
}

impl<S: Simd, const N: usize> Halves<S, N> {
    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        Self { simd, parts: [S::Halves::zeroed(); N] }
    }

    conversions! {
        to_f16 widen_f16;
        low_halves widen_halves;
    }
}

macro_rules! storage {
    ($T:ty, |$at:ident, $row:ident, $values:ident| $load:expr, $store:expr, $round:expr) => {
        impl Storage for $T {
            #[inline(always)]
            fn load<S: Simd, const N: usize>($at: Span<S, N>, $row: &[Self]) -> Vector<S, N> {
                $load
            }

            #[inline(always)]
            fn store<S: Simd, const N: usize>($at: Span<S, N>, $row: &mut [Self], $values: Vector<S, N>) {
                $store
            }

            #[inline(always)]
            fn round<S: Simd, const N: usize>($values: Vector<S, N>) -> Vector<S, N> {
                $round
            }
        }
    };
}

storage!(f32, |at, row, values| at.load(row), at.store(row, values), values);
storage!(
    f16,
    |at, row, values| at.load_halves(row).widen_f16(),
    at.store_halves(row, Halves::to_f16(values)),
    Halves::to_f16(values).widen_f16()
);
storage!(
    bf16,
    |at, row, values| at.load_halves(row).widen_halves().shift_left(16),
    at.store_halves(row, Halves::low_halves(Self::round(values).shift_right(16))),
    {
        let nearest = values.int_add(values.shift_right(16).and(1)).int_add(0x7fff);
        values.select_less(f32::INFINITY, nearest, values + 0.0).and(0xffff_0000u32)
    }
);
