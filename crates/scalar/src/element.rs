use crate::{DType, Minifloat, e8m0, hifloat8};
use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

/// A boolean element. Unlike `bool`, any byte read from a file is a valid one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Flag(pub u8);

/// A Rust type that tensors hold, with the conversions of the ONNX `Cast` operator.
/// Floats saturate on the way to integers, integers wrap, and floats overflow as their formats do.
pub trait Element: Pod + Send + Sync {
    const DTYPE: DType;

    fn to_f32(self) -> f32;
    fn to_f64(self) -> f64;
    fn to_i64(self) -> i64;
    fn from_f32(value: f32) -> Self;
    fn from_f64(value: f64) -> Self;
    fn from_i64(value: i64) -> Self;
}

macro_rules! element {
    ($T:ty, $dtype:ident, |$own:ident| $primitive:expr, |$value:ident| $from_single:expr, $from_wide:expr) => {
        #[allow(clippy::unnecessary_cast)]
        impl Element for $T {
            const DTYPE: DType = DType::$dtype;

            element!(@to to_f32 f32, $own, $primitive);
            element!(@to to_f64 f64, $own, $primitive);
            element!(@to to_i64 i64, $own, $primitive);
            element!(@from from_f32 f32, $value, $from_single);
            element!(@from from_f64 f64, $value, $from_wide);
            element!(@from from_i64 i64, $value, $from_wide);
        }
    };
    (@to $name:ident $To:ty, $own:ident, $primitive:expr) => {
        #[inline(always)]
        fn $name(self) -> $To {
            let $own = self;
            $primitive as $To
        }
    };
    (@from $name:ident $From:ty, $value:ident, $body:expr) => {
        #[inline(always)]
        fn $name($value: $From) -> Self {
            $body
        }
    };
    ($($T:ident $dtype:ident),*) => { $(element!($T, $dtype, |own| own, |value| value as $T, value as $T);)* };
}

element!(u8 U8, i8 I8, u16 U16, i16 I16, u32 U32, i32 I32, u64 U64, i64 I64, f32 F32, f64 F64);
element!(f16, F16, |own| f32::from(own), |value| f16::from_f32(value), f16::from_f32(to_odd(value as f64)));
element!(bf16, BF16, |own| f32::from(own), |value| bf16::from_f32(value), bf16::from_f32(to_odd(value as f64)));
element!(
    Flag,
    Bool,
    |own| u8::from(own.0 != 0),
    |value| Flag(u8::from(value != 0.0)),
    Flag(u8::from(value as f64 != 0.0))
);

/// Narrows so that rounding the result again, to fewer bits, gives what rounding once would.
#[inline(always)]
fn to_odd(wide: f64) -> f32 {
    let near = wide as f32;
    let toward_zero = near.to_bits() - u32::from(f64::from(near).abs() > wide.abs());
    f32::from_bits(toward_zero | u32::from(f64::from(near) != wide))
}

macro_rules! byte_floats {
    ($($T:ident $decode:expr, $encode:expr;)*) => {$(
        /// The bits of an 8-bit float.
        #[derive(Clone, Copy, Debug, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $T(pub u8);

        element!($T, $T, |own| $decode(own.0), |value| $T($encode(value)), $T($encode(to_odd(value as f64))));
    )*};
}

byte_floats! {
    E4M3 |code| Minifloat::E4M3FN.decode(code), |x| Minifloat::E4M3FN.encode(x);
    E4M3Fnuz |code| Minifloat::E4M3FNUZ.decode(code), |x| Minifloat::E4M3FNUZ.encode(x);
    E5M2 |code| Minifloat::E5M2.decode(code), |x| Minifloat::E5M2.encode(x);
    E5M2Fnuz |code| Minifloat::E5M2FNUZ.decode(code), |x| Minifloat::E5M2FNUZ.encode(x);
    E8M0 e8m0::decode, e8m0::encode;
    Hif8 hifloat8::decode, hifloat8::encode;
}

macro_rules! nibbles {
    ($($T:ident $Byte:ty;)*) => {$(
        /// A 4-bit integer, widened to a byte.
        #[derive(Clone, Copy, Debug, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $T(pub $Byte);

        element!(
            $T,
            $T,
            |own| own.0,
            |value| $T((value as $Byte).clamp(<$Byte>::MIN >> 4, <$Byte>::MAX >> 4)),
            $T((value as i64 as $Byte) << 4 >> 4)
        );
    )*};
}

nibbles! { U4 u8; I4 i8; }

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nibbles_saturate_from_floats_and_wrap_from_integers() {
        for value in -20..20 {
            assert_eq!(I4::from_f32(value as f32).to_i64(), value.clamp(-8, 7));
            assert_eq!(U4::from_f32(value as f32).to_i64(), value.clamp(0, 15));
            assert_eq!(I4::from_i64(value).to_i64(), (value + 8).rem_euclid(16) - 8);
            assert_eq!(U4::from_i64(value).to_i64(), value.rem_euclid(16));
        }
    }

    #[test]
    fn doubles_are_rounded_once() {
        assert_eq!([1.0625, 1.0625 + 1e-12].map(|x| E4M3::from_f64(x).to_f32()), [1.0, 1.125]);
        assert_eq!(bf16::from_f32(to_odd(1.0 + 2f64.powi(-8) + 1e-12)).to_f32(), 1.0 + 2f32.powi(-7));
    }
}
