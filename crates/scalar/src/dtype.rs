use crate::Minifloat;
use serde::{Deserialize, Serialize};

/// The type of a tensor's elements.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum DType {
    Bool,
    /// In memory, each takes a byte.
    U4,
    I4,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    /// Only moved and cast; arithmetic on it is not native.
    U64,
    I64,
    E4M3,
    E4M3Fnuz,
    E5M2,
    E5M2Fnuz,
    E8M0,
    /// HiFloat8, which ONNX does not have.
    Hif8,
    F16,
    BF16,
    F32,
    F64,
}

/// Evaluates `$body` with `$T` naming the Rust type of `$dtype`'s elements.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, |$T:ident| $body:expr) => {
        $crate::with_element!(@arms $dtype, $T, $body,
            Bool $crate::Flag, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64,
            U4 $crate::U4, I4 $crate::I4, E4M3 $crate::E4M3, E4M3Fnuz $crate::E4M3Fnuz, E5M2 $crate::E5M2,
            E5M2Fnuz $crate::E5M2Fnuz, E8M0 $crate::E8M0, Hif8 $crate::Hif8,
            F16 $crate::f16, BF16 $crate::bf16, F32 f32, F64 f64)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($variant:ident $element:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $element;
                $body
            })*
        }
    };
}

/// Like [`with_element!`], for the number types that NumPy has. `$otherwise` is for `Bool`.
#[macro_export]
macro_rules! with_numpy_element {
    ($dtype:expr, |$T:ident| $body:expr, $otherwise:expr) => {
        $crate::with_numpy_element!(@arms $dtype, $T, $body, $otherwise,
            U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64, F16 $crate::f16, F32 f32, F64 f64)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $otherwise:expr, $($variant:ident $element:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $element;
                $body
            })*
            _ => $otherwise,
        }
    };
}

impl DType {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    /// Bytes per element.
    pub fn size(self) -> usize {
        with_element!(self, |T| size_of::<T>())
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::E8M0 | Self::Hif8 | Self::F16 | Self::BF16 | Self::F32 | Self::F64)
            || self.minifloat().is_some()
    }

    /// The format of an FP8 type.
    #[inline(always)]
    pub fn minifloat(self) -> Option<Minifloat> {
        match self {
            Self::E4M3 => Some(Minifloat::E4M3FN),
            Self::E4M3Fnuz => Some(Minifloat::E4M3FNUZ),
            Self::E5M2 => Some(Minifloat::E5M2),
            Self::E5M2Fnuz => Some(Minifloat::E5M2FNUZ),
            _ => None,
        }
    }

    /// The lowest and the highest value of a type that values can be quantized to.
    pub fn code_range(self) -> Option<(f32, f32)> {
        match self {
            Self::U4 => Some((0.0, 15.0)),
            Self::I4 => Some((-8.0, 7.0)),
            Self::U8 => Some((0.0, 255.0)),
            Self::I8 => Some((-128.0, 127.0)),
            Self::U16 => Some((0.0, 65535.0)),
            Self::I16 => Some((-32768.0, 32767.0)),
            Self::Hif8 => Some((-crate::hifloat8::LARGEST, crate::hifloat8::LARGEST)),
            _ => self.minifloat().map(|format| (-format.largest, format.largest)),
        }
    }

    /// This type if NumPy has it, and otherwise one that it has and that holds every value of this.
    pub fn for_numpy(self) -> Self {
        match self {
            Self::U4 => Self::U8,
            Self::I4 => Self::I8,
            Self::F16 | Self::F64 => self,
            _ if self.is_float() => Self::F32,
            _ => self,
        }
    }

    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// Whether it is an 8-bit type that values can be quantized to.
    pub fn is_byte_code(self) -> bool {
        self.is_byte_integer() || self.is_float() && self.code_range().is_some()
    }

    /// Whether the integer matrix kernels take this type.
    pub fn is_byte_integer(self) -> bool {
        matches!(self, Self::U8 | Self::I8)
    }

    /// The name that ONNX uses, as in `tensor(float)`.
    pub fn onnx_name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::U4 => "uint4",
            Self::I4 => "int4",
            Self::U8 => "uint8",
            Self::I8 => "int8",
            Self::U16 => "uint16",
            Self::I16 => "int16",
            Self::U32 => "uint32",
            Self::I32 => "int32",
            Self::U64 => "uint64",
            Self::I64 => "int64",
            Self::E4M3 => "float8e4m3fn",
            Self::E4M3Fnuz => "float8e4m3fnuz",
            Self::E5M2 => "float8e5m2",
            Self::E5M2Fnuz => "float8e5m2fnuz",
            Self::E8M0 => "float8e8m0",
            Self::Hif8 => "hifloat8",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float",
            Self::F64 => "double",
        }
    }
}
