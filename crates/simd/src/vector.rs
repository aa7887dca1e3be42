use crate::{MAX_LANES, Simd};
use bytemuck::{Pod, cast, must_cast_slice, must_cast_slice_mut};
use std::ops;

/// `N` registers that move together. Several at a time hide the latency of long chains of operations.
#[derive(Clone, Copy)]
pub struct Vector<S: Simd, const N: usize = 1> {
    pub(crate) registers: [S::Register; N],
}

/// A vector, or a scalar that stands for one with the same value in every lane.
pub trait Operand<S: Simd, const N: usize>: Copy {
    fn vector(self, simd: S) -> Vector<S, N>;
}

impl<S: Simd, const N: usize> Operand<S, N> for Vector<S, N> {
    #[inline(always)]
    fn vector(self, _: S) -> Self {
        self
    }
}

macro_rules! scalar_operands {
    ($($T:ty),*) => {$(
        impl<S: Simd, const N: usize> Operand<S, N> for $T {
            #[inline(always)]
            fn vector(self, simd: S) -> Vector<S, N> {
                Vector::splat(simd, self)
            }
        }
    )*};
}
scalar_operands!(f32, i32, u32);

/// Lifts operations of [`Simd`] from a register to a vector.
macro_rules! lifted {
    ($($visibility:vis $name:ident($($argument:ident: $Type:ty),*);)*) => {$(
        #[doc = concat!("[`Simd::", stringify!($name), "`] on every register.")]
        #[inline(always)]
        $visibility fn $name(mut self, $($argument: $Type),*) -> Self {
            $(let $argument = $argument.vector(self.simd());)*
            for index in 0..N {
                self.registers[index] = self.simd().$name(self.registers[index], $($argument.registers[index]),*);
            }
            self
        }
    )*};
}

macro_rules! operators {
    ($($Trait:ident $name:ident),*) => {$(
        impl<S: Simd, const N: usize, B: Operand<S, N>> ops::$Trait<B> for Vector<S, N> {
            type Output = Self;

            lifted! { $name(other: B); }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

/// Folds every lane of a vector into the lanes of a one-register accumulator, and those lanes into one.
macro_rules! reductions {
    ($($fold:ident $across:ident $operation:ident;)*) => {$(
        #[doc = concat!("Combines the registers with each other and with `total` by [`Simd::", stringify!($operation), "`].")]
        #[inline(always)]
        pub fn $fold(self, total: &mut Vector<S>) {
            let mut folded = self.registers[0];
            for index in 1..N {
                folded = self.simd().$operation(folded, self.registers[index]);
            }
            total.registers[0] = self.simd().$operation(total.registers[0], folded);
        }

        #[doc = concat!("Puts into every lane the [`Simd::", stringify!($operation), "`] of all its register's lanes.")]
        #[inline(always)]
        pub fn $across(mut self) -> Self {
            for distance in [8, 4, 2, 1] {
                if distance < S::LANES {
                    let simd = self.simd();
                    for register in &mut self.registers {
                        *register = simd.$operation(*register, simd.swap_lanes(*register, distance));
                    }
                }
            }
            self
        }
    )*};
}

impl<S: Simd, const N: usize> Vector<S, N> {
    /// A vector is itself the proof of its instruction set. Holding a token would double its size.
    #[inline(always)]
    pub(crate) fn simd(self) -> S {
        // SAFETY: no vector is made without a token.
        unsafe { S::assume() }
    }

    /// The same 32-bit value in every lane.
    #[inline(always)]
    pub fn splat(simd: S, value: impl Pod) -> Self {
        Self { registers: [simd.splat(cast(value)); N] }
    }

    lifted! {
        pub mul_add(factor: impl Operand<S, N>, addend: impl Operand<S, N>);
        pub max(other: impl Operand<S, N>);
        pub min(other: impl Operand<S, N>);
        pub round();
        pub scale(exponent: impl Operand<S, N>);
        pub select_less(bound: impl Operand<S, N>, then: impl Operand<S, N>, otherwise: impl Operand<S, N>);
        pub to_int();
        pub to_float();
        pub int_add(other: impl Operand<S, N>);
        pub int_mul(other: impl Operand<S, N>);
        pub int_max(other: impl Operand<S, N>);
        pub uint_max(other: impl Operand<S, N>);
        pub and(other: impl Operand<S, N>);
        pub xor(other: impl Operand<S, N>);
        pub dot_offset_bytes(unsigned: impl Operand<S, N>, signed: impl Operand<S, N>);
        pub dot_bounded_bytes(unsigned: impl Operand<S, N>, signed: impl Operand<S, N>);
        pub dot_bytes(unsigned: impl Operand<S, N>, signed: impl Operand<S, N>);
    }

    reductions! {
        add_into sum_across add;
        int_add_into int_sum_across int_add;
        max_into max_across max;
        int_max_into int_max_across int_max;
        uint_max_into uint_max_across uint_max;
    }

    /// [`Self::add_into`] for the squares of the lanes.
    #[inline(always)]
    pub fn add_squares_into(self, total: &mut Vector<S>) {
        let mut folded = self.simd().mul(self.registers[0], self.registers[0]);
        for index in 1..N {
            folded = self.simd().mul_add(self.registers[index], self.registers[index], folded);
        }
        total.registers[0] = self.simd().add(total.registers[0], folded);
    }

    #[inline(always)]
    pub fn shift_left(mut self, bits: u32) -> Self {
        let simd = self.simd();
        for register in &mut self.registers {
            *register = simd.shift_left(*register, bits);
        }
        self
    }

    #[inline(always)]
    pub fn shift_right(mut self, bits: u32) -> Self {
        let simd = self.simd();
        for register in &mut self.registers {
            *register = simd.shift_right(*register, bits);
        }
        self
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        self.and(i32::MAX)
    }

    /// The larger of this and `bound`. NaN stays NaN.
    #[inline(always)]
    pub fn at_least(self, bound: f32) -> Self {
        Self::splat(self.simd(), bound).max(self)
    }

    /// The smaller of this and `bound`. NaN stays NaN.
    #[inline(always)]
    pub fn at_most(self, bound: f32) -> Self {
        Self::splat(self.simd(), bound).min(self)
    }

    /// `numerator / self`
    #[inline(always)]
    pub fn under(self, numerator: f32) -> Self {
        Self::splat(self.simd(), numerator) / self
    }
}

impl<S: Simd> Vector<S> {
    /// Loads up to one register of 32-bit values. Missing lanes are zero.
    #[inline(always)]
    pub fn load<T: Pod>(simd: S, values: &[T]) -> Self {
        Self { registers: [simd.load(must_cast_slice(values), simd.splat(0))] }
    }

    /// Stores as many lanes as fit.
    #[inline(always)]
    pub fn store<T: Pod>(self, values: &mut [T]) {
        self.simd().store(self.registers[0], must_cast_slice_mut(values));
    }

    /// [`Simd::dot_bf16`], which only `simd` itself knows the processor to have.
    #[inline(always)]
    pub fn dot_bf16(self, simd: S, a: u32, b: Self) -> Self {
        Self { registers: [simd.dot_bf16(self.registers[0], simd.splat(a), b.registers[0])] }
    }

    /// Swaps lane `i` with lane `i ^ distance`.
    #[inline(always)]
    pub fn swap_lanes(self, distance: usize) -> Self {
        Self { registers: [self.simd().swap_lanes(self.registers[0], distance)] }
    }

    /// [`Simd::zip`]
    #[inline(always)]
    pub fn zip(self, other: Self) -> [Self; 2] {
        let [low, high] = self.simd().zip(self.registers[0], other.registers[0]);
        [Self { registers: [low] }, Self { registers: [high] }]
    }

    /// The first lane, read as `T`.
    #[inline(always)]
    pub fn first<T: Pod>(self) -> T {
        let mut lanes = [0u32; MAX_LANES];
        self.store(&mut lanes);
        cast(lanes[0])
    }

    /// Transposes the square that the first `LANES` vectors make.
    #[inline(always)]
    pub fn transpose(rows: &mut [Self; MAX_LANES]) {
        let mut registers = [rows[0].registers[0]; MAX_LANES];
        for index in 0..S::LANES {
            registers[index] = rows[index].registers[0];
        }
        rows[0].simd().transpose(&mut registers);
        for index in 0..S::LANES {
            rows[index].registers[0] = registers[index];
        }
    }
}
