use crate::DType;
use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

/// A boolean element. Unlike `bool`, any byte read from a file is a valid one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Flag(pub u8);

/// A Rust type that tensors hold, with the conversions of the ONNX `Cast` operator.
/// Floats saturate on the way to integers, and integers wrap.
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

element!(u8 U8, i8 I8, u16 U16, i16 I16, u32 U32, i32 I32, i64 I64, f32 F32, f64 F64);
element!(f16, F16, |own| f32::from(own), |value| f16::from_f32(value), f16::from_f64(value as f64));
element!(bf16, BF16, |own| f32::from(own), |value| bf16::from_f32(value), bf16::from_f64(value as f64));
element!(
    Flag,
    Bool,
    |own| u8::from(own.0 != 0),
    |value| Flag(u8::from(value != 0.0)),
    Flag(u8::from(value as f64 != 0.0))
);
